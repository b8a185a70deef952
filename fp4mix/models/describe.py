"""Find a checkpoint's decoder, and give each of its tensors a role."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from fp4mix.checkpoint.source import CONFIG_NAME, Checkpoint
from fp4mix.checkpoint.tensors import QUANTIZABLE_DTYPES
from fp4mix.errors import InputError
from fp4mix.models.config import declared_layers, declares_drafts, text_config, ties_head, why_not_runnable
from fp4mix.models.families.base import Config, Family
from fp4mix.models.families.declared import family_of
from fp4mix.models.model import Model
from fp4mix.models.roles import (
    DRAFT,
    NOT_LINEAR,
    UNKNOWN_MODULE,
    Role,
    role_in_layer,
    role_outside_layers,
    tower_of,
)
from fp4mix.models.shapes import missing_tensors
from fp4mix.models.stacks import unstack
from fp4mix.models.weights import Weight

MERGE_ADAPTER = "Merge it with PEFT's merge_and_unload, and save the result to a new folder"

_IN_LAYER = re.compile(r"((?:[^.]+\.)*?(?:layers?|h|blocks?|mtp)\.)(\d{1,6})\.")
_EXPERT = re.compile(r"((?:.+\.)?experts)\.(\d+)\.[^.]+")


def describe_model(checkpoint: Checkpoint) -> Model:
    model = assign_roles(checkpoint)
    # vLLM loads a quantized checkpoint with holes in it, so a source with holes must stop here.
    if missing := missing_tensors(model):
        if adapted := next((name for name in checkpoint.tensors if ".base_layer." in name), None):
            raise InputError(
                f"{checkpoint.store.label} has {adapted}, of an adapter in place. {MERGE_ADAPTER}."
            )
        more = f" and {len(missing) - 1:,} more" if len(missing) > 1 else ""
        raise InputError(
            f"{checkpoint.store.label} lacks {missing[0]}{more}. "
            f"Download the whole model, with its own {CONFIG_NAME}."
        )
    beyond = model.layer_prefix(model.layer_count)
    if not declares_drafts(model.text_config) and any(name.startswith(beyond) for name in model.weights):
        raise InputError(
            f"{checkpoint.store.label} holds {beyond}*, and its {CONFIG_NAME} has only {model.layer_count} "
            "layers. Take the config and the weights from one version."
        )
    return model


def assign_roles(checkpoint: Checkpoint) -> Model:
    """The model as it stands, whatever it lacks."""
    config = text_config(checkpoint)
    family, stack = family_of(config), _decoder_stack(checkpoint)
    declared = declared_layers(config, family)
    weights: dict[str, Weight] = {}
    for weight in _Describer(checkpoint, config, family, stack, declared).weights():
        if weights.setdefault(weight.name, weight) is not weight:
            raise InputError(
                f"{checkpoint.store.label} holds {weight.name} both on its own and in a stacked tensor. "
                "Take all the shards from one version."
            )
    embeddings, head = (_nearest(weights.values(), kind, stack) for kind in ("embeddings", "lm_head"))
    if ties_head(checkpoint.config, config, family.ties_by_default or head is None, head is not None):
        if head:
            weights[head] = replace(weights[head], protected="the head is tied to the embeddings")
        head = embeddings
    count = declared or len({weight.layer for weight in weights.values()} - {None})
    cannot_run = why_not_runnable(checkpoint.config, config, family)
    return Model(checkpoint, family, config, stack, count, weights, embeddings, head, cannot_run)


def _decoder_stack(checkpoint: Checkpoint) -> str:
    """Of the stacks of numbered layers, the language model's is the largest that is no tower or draft."""
    sizes: Counter[str] = Counter()
    for name, tensor in checkpoint.tensors.items():
        if match := _IN_LAYER.match(name):
            sizes[match[1]] += tensor.size
    if stacks := [stack for stack in sizes if not (tower_of(stack) or DRAFT.search(stack))]:
        return max(stacks, key=lambda stack: ("encoder" not in stack, sizes[stack]))
    raise InputError(
        f"{checkpoint.store.label} has no tensors named like model.layers.0.* or transformer.h.0.*, so "
        "fp4mix finds no decoder in it. Pass a language model."
    )


def _nearest(weights: Iterable[Weight], component: str, stack: str) -> str | None:
    """The name of the decoder's own matrix of this kind, where other parts of the model have one too."""
    found = (weight for weight in weights if weight.component == component and len(weight.shape) == 2)
    best = max(found, key=lambda weight: (stack.startswith(_parent(weight)), weight.rows), default=None)
    return best.name if best else None


@dataclass(frozen=True)
class _Describer:
    checkpoint: Checkpoint
    config: Config
    family: Family
    stack: str
    layer_count: int | None

    def weights(self) -> Iterator[Weight]:
        """In the order of the checkpoint."""
        placed = list(self._placed())
        neighbours = defaultdict(set)
        for weight, _, _ in placed:
            parent, _, name = _module(weight).rpartition(".")
            neighbours[parent].add(name)
        for weight, start, layer in placed:
            module = _module(weight)
            if weight.protected:
                weight = replace(weight, layer=layer)
            elif start:
                inner, others = module.removeprefix(start), neighbours[module.rpartition(".")[0]]
                weight = self._with_role(weight, role_in_layer(inner, others, self.family), layer)
            elif DRAFT.search(weight.name):
                weight = self._with_role(weight, Role("draft", protected=UNKNOWN_MODULE), None)
            else:
                weight = self._with_role(weight, role_outside_layers(module), None)
            yield self._as_draft(weight) if start and layer is None else weight

    def _as_draft(self, weight: Weight) -> Weight:
        if weight.name.startswith(self.stack) and not declares_drafts(self.config):
            weight = replace(weight, protected=f"{CONFIG_NAME} has no such layer")
        return replace(weight, component="draft", on_request=True)

    def _placed(self) -> Iterator[tuple[Weight, str, int | None]]:
        """Each weight, what its layer's names start with, and that layer's number unless it is a draft."""
        tensors = self.checkpoint.tensors
        for name, tensor in tensors.items():
            whole, match = Weight(name, tensor.dtype, tensor.shape, name), _IN_LAYER.match(name)
            if not match or not (match[1] == self.stack or DRAFT.search(match[1])):
                yield whole, "", None
                continue
            number = int(match[2])
            runs = match[1] == self.stack and (self.layer_count is None or number < self.layer_count)
            for weight in unstack(whole, match[0], tensors, self.config):
                yield weight, match[0], number if runs else None

    def _with_role(self, weight: Weight, role: Role, layer: int | None) -> Weight:
        module = _module(weight)
        routed = _EXPERT.fullmatch(module) if role.component == "experts" else None
        fused = f"{module.rpartition('.')[0]}.{role.fused_as}" if role.fused_as else module
        kept = next((why for pattern, why in self.family.kept.items() if re.search(pattern, module)), None)
        protected = role.protected
        if protected in (None, UNKNOWN_MODULE):
            protected = _why_not_linear(weight) or kept or protected
        return Weight(
            weight.name,
            weight.dtype,
            weight.shape,
            weight.tensor,
            weight.first_row,
            weight.turned,
            aliases=weight.aliases,
            component=role.component,
            layer=layer,
            expert=int(routed[2]) if routed else None,
            protected=protected,
            fused=fused,
            leads=role.leads,
            group=routed[1] if routed else fused,
            split=role.split,
            on_request=role.on_request,
        )


def _parent(weight: Weight) -> str:
    return weight.module.rpartition(".")[0]


def _module(weight: Weight) -> str:
    return weight.module.removesuffix(".bias")


def _why_not_linear(weight: Weight) -> str | None:
    if len(weight.shape) != 2 or not weight.name.endswith(".weight") or not weight.parameters:
        return NOT_LINEAR
    return None if weight.dtype in QUANTIZABLE_DTYPES else f"its dtype is {weight.dtype}"
