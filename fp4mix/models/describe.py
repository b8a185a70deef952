"""Find a checkpoint's family, and give each of its tensors a role."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from fp4mix.checkpoint.source import CONFIG_NAME, Checkpoint
from fp4mix.checkpoint.tensors import QUANTIZABLE_DTYPES, TensorSpec
from fp4mix.errors import InputError
from fp4mix.models.families import gemma4, llama, moe, nemotron_h, unknown
from fp4mix.models.families.base import NOT_LINEAR, Config, Family, Stack
from fp4mix.models.model import Model
from fp4mix.models.shapes import missing_tensors
from fp4mix.models.weights import Weight

FAMILIES: tuple[Family, ...] = (nemotron_h.FAMILY, llama.FAMILY, gemma4.FAMILY, moe.FAMILY)

MERGE_ADAPTER = "Merge it with PEFT's merge_and_unload, and save the result to a new folder"

_IN_LAYER = re.compile(r"((?:[^.]+\.)*?)layers\.(\d{1,6})\.(.+)")
_VISION = re.compile(r"(^|\.)(\w*vision\w*|visual|mlp1|multi_modal_projector)\.")
_SOUND = re.compile(r"(^|\.)\w*(audio|sound)\w*\.")
_DRAFT = re.compile(r"(^|\.)mtp\w*\.")
_DRAFT_REASON = "draft layers are outside the model's forward pass"
_UNKNOWN_REASON = "fp4mix does not know how vLLM loads it"
_COUNTS = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "n_groups")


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
    drafts = any(value and re.search("nextn|mtp", key) for key, value in model.text_config.items())
    beyond = model.layer_prefix(model.layer_count)
    if not drafts and any(name.startswith(beyond) for name in model.weights):
        raise InputError(
            f"{checkpoint.store.label} holds {beyond}*, and its {CONFIG_NAME} has only {model.layer_count} "
            "layers. Take the config and the weights from one version."
        )
    return model


def assign_roles(checkpoint: Checkpoint) -> Model:
    """The model as it stands, whatever it lacks."""
    config = _text_config(checkpoint)
    family = next((family for family in FAMILIES if family.fits(config)), unknown.FAMILY)
    prefix = _decoder_prefix(checkpoint)
    declared = family.declared_layers(config)
    weights: dict[str, Weight] = {}
    for tensor in checkpoint.tensors.values():
        for weight in _describe(tensor, family, config, prefix, declared):
            if weights.setdefault(weight.name, weight) is not weight:
                raise InputError(
                    f"{checkpoint.store.label} holds {weight.name} both on its own and in a stacked tensor. "
                    "Take all the shards from one version."
                )
    embeddings = next((name for name, weight in weights.items() if weight.component == "embeddings"), None)
    head = next((name for name, weight in weights.items() if weight.component == "lm_head"), None)
    default = checkpoint.config.get("tie_word_embeddings", family.ties_by_default or head is None)
    if config.get("tie_word_embeddings", default):
        if head:
            weights[head] = replace(weights[head], protected="the head is tied to the embeddings")
        head = embeddings
    layers = {weight.layer for weight in weights.values() if weight.layer is not None}
    model = Model(
        checkpoint, family, config, prefix, declared or len(layers), weights, embeddings, head, None
    )
    if family is unknown.FAMILY:
        return replace(model, cannot_run=unknown.explain(config, FAMILIES))
    return model


def _text_config(checkpoint: Checkpoint) -> Config:
    nested = (checkpoint.config.get(key) for key in ("llm_config", "text_config"))
    config = next((inner for inner in nested if isinstance(inner, dict)), checkpoint.config)
    for key in (*_COUNTS, "mamba_num_heads"):
        value = config.get(key)
        if value is not None and not (type(value) is int and 0 < value < 1 << 20):
            raise InputError(
                f"{key} in {CONFIG_NAME} of {checkpoint.store.label} is {value!r}, where a positive whole "
                "number belongs. Restore the file."
            )
    return config


def _decoder_prefix(checkpoint: Checkpoint) -> str:
    """Of the stacks of numbered layers, the language model's is the largest that is no tower or draft."""
    sizes: Counter[str] = Counter()
    for name, tensor in checkpoint.tensors.items():
        if match := _IN_LAYER.fullmatch(name):
            sizes[match[1]] += tensor.size
    for prefix, _ in sizes.most_common():
        if not any(pattern.search(prefix) for pattern in (_VISION, _SOUND, _DRAFT)):
            return prefix
    raise InputError(
        f"{checkpoint.store.label} has no tensors named like model.layers.0.*, so fp4mix cannot tell which "
        "matrices vLLM takes quantized. Its architecture needs a model family: see docs/architecture.md."
    )


def _describe(
    tensor: TensorSpec, family: Family, config: Config, prefix: str, layer_count: int | None
) -> Iterator[Weight]:
    whole = Weight(tensor.name, tensor.dtype, tensor.shape, tensor.name)
    match = _IN_LAYER.fullmatch(tensor.name)
    if not match or match[1] != prefix:
        yield _outside_layers(whole, family, prefix)
        return
    layer, inner = int(match[2]), match[3]
    if layer_count is not None and layer >= layer_count:
        yield replace(whole, component="draft", protected=_DRAFT_REASON)
        return
    start = tensor.name.removesuffix(inner)
    stack = next((stack for stack in family.stacks if stack.tensor == inner.removesuffix(".weight")), None)
    for weight in _unstack(whole, stack, start, config) if stack else [whole]:
        yield _inside_layer(weight, family, start, layer)


def _unstack(whole: Weight, stack: Stack, start: str, config: Config) -> Iterator[Weight]:
    # The family says which axis is which, since a square matrix cannot.
    outer = config.get("moe_latent_size") or config.get("hidden_size")
    if len(whole.shape) != 3 or outer not in whole.shape[1:] or whole.shape[1] % len(stack.matrices):
        raise InputError(
            f"{whole.name} has the shape {list(whole.shape)}, which is not [experts, outputs, inputs] for a "
            f"model of width {outer}. Take the config and the weights from one version."
        )
    experts, stacked_rows, columns = whole.shape
    rows = stacked_rows // len(stack.matrices)
    for expert in range(experts):
        for place, matrix in enumerate(stack.matrices):
            yield replace(
                whole,
                name=f"{start}{stack.experts}.{expert}.{matrix}.weight",
                shape=(rows, columns),
                first_row=expert * stacked_rows + place * rows,
                aliases=(whole.module,),
            )


def _why_not_linear(weight: Weight) -> str | None:
    if len(weight.shape) != 2 or not weight.name.endswith(".weight") or not weight.parameters:
        return NOT_LINEAR
    return None if weight.dtype in QUANTIZABLE_DTYPES else f"its dtype is {weight.dtype}"


def _inside_layer(weight: Weight, family: Family, start: str, layer: int) -> Weight:
    inner = weight.name.removeprefix(start)
    module = inner.removesuffix(".weight").removesuffix(".bias")
    for role in family.roles:
        if match := role.match(module):
            break
    else:
        if "norm" in module:
            return replace(weight, layer=layer, component="norms", protected=NOT_LINEAR)
        return replace(weight, layer=layer, protected=_why_not_linear(weight) or _UNKNOWN_REASON)
    names = match.groupdict()
    fused = f"{start}{module.rpartition('.')[0]}.{role.fused_as}" if role.fused_as else start + module
    return Weight(
        weight.name,
        weight.dtype,
        weight.shape,
        weight.tensor,
        weight.first_row,
        aliases=weight.aliases,
        component=role.component,
        layer=layer,
        expert=int(names["expert"]) if "expert" in names else None,
        protected=role.protected or _why_not_linear(weight),
        fused=fused,
        group=start + names["group"] if "group" in names else fused,
        split=role.split,
    )


def _outside_layers(weight: Weight, family: Family, prefix: str) -> Weight:
    inner = weight.module.removeprefix(prefix)
    if _DRAFT.search(weight.name):
        return replace(weight, component="draft", protected=_DRAFT_REASON)
    if _VISION.search(weight.name):
        return replace(weight, component="vision", protected="vLLM runs the vision tower unquantized")
    if inner in family.embeddings:
        return replace(weight, component="embeddings", protected="embeddings are looked up, not multiplied")
    if inner == family.final_norm:
        return replace(weight, component="norms", protected=NOT_LINEAR)
    if weight.module.rpartition(".")[2] == "lm_head" and not _SOUND.search(weight.name):
        module, protected = weight.module, _why_not_linear(weight)
        return replace(weight, component="lm_head", fused=module, group=module, protected=protected)
    component = "per_layer" if "per_layer" in inner else "other"
    return replace(weight, component=component, protected=_why_not_linear(weight) or _UNKNOWN_REASON)
