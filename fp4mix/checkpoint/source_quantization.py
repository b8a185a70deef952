"""What a source says of its quantization, as transformers, compressed-tensors and ModelOpt spell it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from fp4mix.checkpoint.quant_config import HF_QUANT_CONFIG_NAME
from fp4mix.checkpoint.source import Checkpoint, read_json
from fp4mix.errors import InputError

# The rows and columns that share a scale.
Block = tuple[int, int]

_KEYS = ("quantization_config", "compression_config")
# In these an FP8 weight times its scale is the whole story.
_METHODS = ("fp8", "fbgemm_fp8", "compressed-tensors", "modelopt")
_PACKED_SUFFIXES = (".weight_packed", ".qweight", ".absmax", ".SCB", ".weight_scale_2", ".pre_quant_scale")


def declared_blocks(checkpoint: Checkpoint) -> list[Block] | None:
    """The sizes of block that the configs name. None: they say nothing of quantization.

    A checkpoint is refused if its weights need more than a scale to be read.
    """
    configs = [checkpoint.config, *(inner for inner in checkpoint.config.values() if isinstance(inner, dict))]
    descriptions = [config[key] for config in configs for key in _KEYS if config.get(key)]
    if HF_QUANT_CONFIG_NAME in checkpoint.store.sizes:
        descriptions.append(read_json(checkpoint.store, HF_QUANT_CONFIG_NAME))
    obstacles = [obstacle for description in descriptions for obstacle in _obstacles(description)]
    obstacles += [
        f"it has the tensor {name}" for name in checkpoint.tensors if name.endswith(_PACKED_SUFFIXES)
    ]
    if obstacles:
        raise InputError(
            f"{checkpoint.store.label} is already quantized: {obstacles[0]}. "
            "Pass the model's own release, in BF16 or FP8."
        )
    if not descriptions:
        return None
    blocks = (block for description in descriptions for block in _blocks(description))
    return list(dict.fromkeys(_checked(block, checkpoint.store.label) for block in blocks if block))


def without_quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: without_quantization(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _KEYS
    }


def _section(fields: Any, key: str) -> dict[str, Any]:
    inner = fields.get(key) if isinstance(fields, dict) else None
    return inner if isinstance(inner, dict) else {}


def _weight_schemes(description: Any) -> list[dict[str, Any]]:
    return [_section(group, "weights") for group in _section(description, "config_groups").values()]


def _obstacles(description: Any) -> Iterator[str]:
    if not isinstance(description, dict):
        yield "it has a quantization_config that fp4mix cannot read"
        return
    if _section(description, "exporter").get("name") == "fp4mix":
        yield "it is an export of fp4mix"
    if (method := description.get("quant_method")) and str(method).lower() not in _METHODS:
        yield f"its quant_method is {str(method)[:80]!r}"
    if description.get("transform_config"):
        yield "its transform_config says that the weights are rotated"
    if any(scheme.get("symmetric") is False for scheme in _weight_schemes(description)):
        yield "its weights have zero points"


def _blocks(description: dict[str, Any]) -> Iterator[Any]:
    yield description.get("weight_block_size")
    for scheme in _weight_schemes(description):
        yield scheme.get("block_structure")
        if scheme.get("strategy") == "group":
            yield [1, scheme.get("group_size")]


def _checked(block: Any, label: str) -> Block:
    # Older releases of compressed-tensors write "128x128".
    sides = (
        [int(x) if x.isdecimal() else x for x in block[:20].split("x")] if isinstance(block, str) else block
    )
    if not (
        isinstance(sides, list) and len(sides) == 2 and all(type(x) is int and 0 < x < 1 << 31 for x in sides)
    ):
        raise InputError(
            f"The quantization_config of {label} gives the block size {str(block)[:80]}, where two positive "
            "whole numbers belong. Restore config.json."
        )
    return int(sides[0]), int(sides[1])
