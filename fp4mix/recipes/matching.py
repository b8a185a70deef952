"""Apply a recipe's rules to a model's weights."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase

from fp4mix.errors import InputError
from fp4mix.models.roles import NOT_LINEAR
from fp4mix.models.stacks import UNSPLIT_STACKS
from fp4mix.models.weights import Weight
from fp4mix.recipes.layers import parse_layers, parse_spans
from fp4mix.recipes.schema import KEEP, Recipe, Rule

ASK_FOR_DRAFTS = "only a rule with `component: draft` quantizes draft layers"
_ASK_BY_NAME = "wildcards leave linear and latent attention alone, so name the `component` or the module"
_PASSED_OVER = (ASK_FOR_DRAFTS, _ASK_BY_NAME)


@dataclass(frozen=True)
class Matches:
    # The format of each weight that is to be quantized, by name.
    formats: dict[str, str]
    # What the rules name and do not get.
    notes: tuple[str, ...]


def match_rules(weights: Collection[Weight], recipe: Recipe, layer_count: int) -> Matches:
    """The first rule that holds wins. A rule that has no effect is refused, unless it is optional."""
    formats: dict[str, str] = {}
    spared: dict[str, Weight] = {}
    notes: list[str] = []
    unclaimed = list(weights)
    for number, rule in enumerate(recipe.rules, 1):
        label = f"Rule {number} of the recipe {recipe.name}"
        layers = {layer for layer in (None, *range(layer_count)) if rule.holds_for(layer, layer_count)}
        claimed = [weight for weight in unclaimed if weight.layer in layers and _selects(rule, weight)]
        if rule.format != KEEP:
            claimed = [_as_seen_by(rule, weight) for weight in claimed]
            _refuse_unsplit_stacks(label, claimed)
            formats |= {weight.name: rule.format for weight in claimed if not weight.protected}
            spared |= {weight.name: weight for weight in claimed if weight.protected}
        # What counts as `other` shrinks as fp4mix learns, which must not break a stored rule that keeps it.
        if not rule.optional and (rule.format, rule.component) != (KEEP, ("other",)):
            _require_effect(label, rule, weights, claimed)
            if idle := _idle_parts(rule, claimed, layer_count):
                notes.append(
                    f"{label} has no effect on {', '.join(idle)}: its other selectors or an earlier rule "
                    "leave no module there. Correct it, or add `optional: true`."
                )
        # What a wildcard passed over is left for a later rule that names it.
        names = {weight.name for weight in claimed if weight.protected not in _PASSED_OVER}
        unclaimed = [weight for weight in unclaimed if weight.name not in names]
    left = [weight for name, weight in spared.items() if name not in formats]
    return Matches(formats, (*notes, *_describe_spared(left)))


def _names(weight: Weight) -> tuple[str, ...]:
    # vLLM and ModelOpt name the routed experts of a layer as one module.
    return (weight.module, *weight.aliases, *(() if weight.expert is None else (weight.group,)))


def _selects(rule: Rule, weight: Weight) -> bool:
    if rule.component and weight.component not in rule.component:
        return False
    return not rule.match or any(rule.selects(name, weight.component) for name in _names(weight))


def _as_seen_by(rule: Rule, weight: Weight) -> Weight:
    """Protected, if it is quantized only on request and the rule does not name it."""
    if not weight.on_request or weight.protected or rule.component:
        return weight
    if weight.component == "draft":
        return replace(weight, protected=ASK_FOR_DRAFTS)
    patterns = (pattern for pattern in rule.match if fnmatchcase(weight.module, pattern))
    spelt = {word for pattern in patterns for word in re.findall(r"[A-Za-z]\w*", pattern)}
    below_layer = re.split(r"\.\d+\.", weight.module, maxsplit=1)[-1].split(".")
    return weight if spelt.intersection(below_layer) else replace(weight, protected=_ASK_BY_NAME)


def _refuse_unsplit_stacks(label: str, claimed: list[Weight]) -> None:
    for weight in claimed:
        if weight.protected in UNSPLIT_STACKS:
            raise InputError(
                f"{label} reaches {weight.name}, and {weight.protected}. Keep the experts with a first rule "
                "`component: experts`, `format: bf16`."
            )


def _require_effect(label: str, rule: Rule, weights: Collection[Weight], claimed: list[Weight]) -> None:
    remedy = "Correct it, or add `optional: true`."
    for pattern in rule.match:
        if not any(fnmatchcase(name, pattern) for weight in weights for name in _names(weight)):
            raise InputError(f"{label}: {pattern!r} matches no module. {_hint(pattern, weights)} {remedy}")
    if not claimed:
        if any(_selects(rule, weight) for weight in weights):
            reason = "`layers` or an earlier rule leaves it no module, and the first match wins"
        else:
            present = ", ".join(dict.fromkeys(weight.component for weight in weights))
            reason = f"it selects no module. This model's components are {present}"
        raise InputError(f"{label} has no effect: {reason}. {remedy}")
    if rule.format != KEEP and all(weight.protected for weight in claimed):
        example = max(claimed, key=lambda weight: (weight.protected in _PASSED_OVER, weight.parameters))
        raise InputError(
            f"{label} reaches only what must stay as it is, such as {example.name}: "
            f"{example.protected}. {remedy}"
        )


def _idle_parts(rule: Rule, claimed: list[Weight], layer_count: int) -> list[str]:
    """The items of `layers` and of `match` that fit nothing, in a rule whose others do."""
    layers = {weight.layer for weight in claimed if weight.layer is not None}
    items = rule.layers.split(",") if rule.layers and parse_spans(rule.layers) else []
    return [
        f"`layers: {item.strip()}`"
        for item in items
        if not any(parse_layers(item)(layer, layer_count) for layer in layers)
    ] + [
        repr(pattern)
        for pattern in rule.match
        if not any(fnmatchcase(name, pattern) for weight in claimed for name in _names(weight))
    ]


def _hint(pattern: str, weights: Collection[Weight]) -> str:
    if pattern.endswith(".weight"):
        return "Module names have no `.weight` at the end."
    shapes = {re.sub(r"\.\d+(?=\.|$)", ".*", name) for weight in weights for name in _names(weight)}
    return f"Patterns match whole names, like {get_close_matches(pattern, sorted(shapes), 1, 0)[0]!r}."


def _describe_spared(spared: list[Weight]) -> tuple[str, ...]:
    counts = Counter(weight.protected for weight in spared)
    # Of norms, biases and convolutions, the largest makes the best example.
    examples = {weight.protected: weight for weight in sorted(spared, key=lambda weight: weight.parameters)}
    return tuple(
        f"The rules reach {examples[reason].name}"
        + (f" and {count - 1:,} more, which stay as they are" if count > 1 else ", which stays as it is")
        + f": {reason}."
        for reason, count in sorted(counts.items(), key=lambda item: item[0] == NOT_LINEAR)
    )
