"""An FP8 checkpoint, seen as the 16-bit one that it stands for. Weights are dequantized as they are read."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fp4mix.checkpoint.quant_config import HF_QUANT_CONFIG_NAME
from fp4mix.checkpoint.source import Checkpoint, read_json
from fp4mix.checkpoint.tensors import DTYPES, QUANTIZABLE_DTYPES, StoredTensor, as_matrix, row_runs
from fp4mix.errors import DamagedWeightsError, InputError

_FP8_DTYPES = ("F8_E4M3", "F8_E5M2")
# vLLM and transformers multiply by all of these, `weight_scale_inv` included.
_SCALE = re.compile(r"(.+?)(?:[._]weight_scale|[._]weight_scale_inv|_scale_inv|_scale|\.scale)")
# What described the source's activations and KV cache, and the zeros of a symmetric scheme.
_LEFTOVER = re.compile(
    r".+(?:[._](?:input|output|activation)_scale(?:_ub)?|\.(?:q|k|v|kv|prob)_scale|\.[kv]_bias"
    r"|\.(?:weight|input|output|k|v)_zero_point)"
)
_USUAL_BLOCK = (128, 128)
_RUN_ELEMENTS = 1 << 17
_USE_BF16 = "Download the model again, or pass its BF16 release."


@dataclass(frozen=True)
class _Scaling:
    tensor: str
    # The weight is a stack of matrices of this many rows. Blocks start afresh in each.
    matrix_rows: int
    block: Block


@dataclass(frozen=True, eq=False)
class Fp8Checkpoint(Checkpoint):
    """Its `tensors` and `config` show no sign of FP8. Their data can be had only through `read_rows`."""

    stored: Checkpoint
    scalings: Mapping[str, _Scaling]

    @property
    def shards(self) -> list[str]:
        return self.stored.shards

    @property
    def tensor_bytes(self) -> int:
        return self.stored.tensor_bytes

    def stored_size(self, name: str) -> int:
        return sum(self.stored.tensors[part].size for part in self._parts(name))

    def files_of(self, name: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.stored.tensors[part].file for part in self._parts(name)))

    def _parts(self, name: str) -> list[str]:
        return [name, self.scalings[name].tensor] if name in self.scalings else [name]

    def read_rows(self, name: str, start: int, stop: int) -> np.ndarray:
        codes = self.stored.read_rows(name, start, stop)
        if name not in self.scalings:
            return codes
        rows = np.empty(codes.shape, DTYPES[self.tensors[name].dtype])
        if not rows.size:
            return rows
        columns = codes.shape[1]
        scales, width = self._row_scales(name, start, stop), self.scalings[name].block[1]
        values = np.arange(256, dtype=np.uint8).view(codes.dtype).astype(np.float32)
        for first, last in row_runs(len(codes), columns, _RUN_ELEMENTS):
            own = scales[first:last]
            if width < columns:
                own = own.repeat(width, axis=1)[:, :columns]
            rows[first:last] = values.take(codes[first:last].view(np.uint8)) * own
        return rows

    def has_blocks(self, name: str, side: int) -> bool:
        """Whether the tensor is E4M3, and one scale covers each square of this side."""
        if name not in self.scalings or self.stored.tensors[name].dtype != "F8_E4M3":
            return False
        scaling = self.scalings[name]
        sizes = (scaling.matrix_rows, self.tensors[name].shape[-1])
        return all(own % side == 0 or own >= size for own, size in zip(scaling.block, sizes, strict=True))

    def read_blocks(self, name: str, start: int, stop: int, side: int) -> tuple[np.ndarray, np.ndarray]:
        """The stored codes of rows that start a square of `has_blocks`, and an F32 scale for each square."""
        codes = self.stored.read_rows(name, start, stop)
        columns = np.arange(0, codes.shape[1], side) // self.scalings[name].block[1]
        return codes, self._row_scales(name, start, stop)[::side].take(columns, axis=1)

    def _row_scales(self, name: str, start: int, stop: int) -> np.ndarray:
        """F32 [rows, blocks a row]."""
        scaling = self.scalings[name]
        matrix, row = np.divmod(np.arange(start, stop), scaling.matrix_rows)
        places = matrix * math.ceil(scaling.matrix_rows / scaling.block[0]) + row // scaling.block[0]
        scales = self.stored.read_rows(scaling.tensor, int(places[0]), int(places[-1]) + 1).astype(np.float32)
        if not np.isfinite(scales).all():
            raise DamagedWeightsError(f"{scaling.tensor} holds NaN or Inf. {_USE_BF16}")
        return scales[places - places[0]]


def dequantized(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint itself if it is not quantized. Any quantization but FP8 is refused."""
    blocks = declared_blocks(checkpoint)
    stored, label = dict(checkpoint.tensors), checkpoint.store.label
    candidates = defaultdict(list)
    for name in stored:
        if (match := _SCALE.fullmatch(name)) and not _LEFTOVER.fullmatch(name):
            owner = next((owner for owner in (f"{match[1]}.weight", match[1]) if owner in stored), "")
            candidates[owner].append(name)
    scalings = {}
    for name, weight in checkpoint.tensors.items():
        if weight.dtype in _FP8_DTYPES and not _LEFTOVER.fullmatch(name):
            scale = stored[_only_scale(weight, candidates[name], label)]
            scalings[name], shape = _scaling(weight, scale, blocks or [_USUAL_BLOCK])
            stored[scale.name] = replace(scale, shape=shape)
    scales = {scaling.tensor for scaling in scalings.values()}
    for name in stored:
        if "weight_scale" in name and name not in scales:
            raise InputError(
                f"{label} is already quantized, and not to FP8: {name} is the scale of no FP8 weight. "
                "Pass the model's BF16 or FP8 release."
            )
    if not scalings:
        if blocks is not None:
            separate = HF_QUANT_CONFIG_NAME in checkpoint.store.sizes
            sign = HF_QUANT_CONFIG_NAME if separate else "a quantization_config"
            raise InputError(
                f"{label} is already quantized: it has {sign}, and no FP8 weight. Pass the model's BF16 or "
                "FP8 release. If the weights are plain after all, remove that description."
            )
        return checkpoint
    kept = [tensor for name, tensor in stored.items() if name not in scales and not _LEFTOVER.fullmatch(name)]
    dtype = _model_dtype(kept)
    tensors = {each.name: replace(each, dtype=dtype) if each.name in scalings else each for each in kept}
    config = without_quantization(checkpoint.config)
    return Fp8Checkpoint(checkpoint.store, config, tensors, replace(checkpoint, tensors=stored), scalings)


def _only_scale(weight: StoredTensor, names: Sequence[str], label: str) -> str:
    if len(names) != 1:
        found = f"two scales, {names[0]} and {names[1]}" if names else "no scale, such as a weight_scale"
        raise InputError(f"The {weight.dtype} tensor {weight.name} of {label} has {found}. {_USE_BF16}")
    return names[0]


def _scaling(
    weight: StoredTensor, scale: StoredTensor, blocks: Sequence[Block]
) -> tuple[_Scaling, tuple[int, int]]:
    """How the scale lies over the weight, and the scale's shape with one row for each row of blocks."""
    if scale.dtype not in (*QUANTIZABLE_DTYPES, "F8_E8M0"):
        raise InputError(f"{scale.name} is {scale.dtype}, which fp4mix cannot read as a scale. {_USE_BF16}")
    if math.prod(scale.shape) == 1:
        rows, columns = (max(1, count) for count in as_matrix(weight.shape))
        return _Scaling(scale.name, rows, (rows, columns)), (1, 1)
    stack = weight.shape[:-2]
    if len(weight.shape) >= 2 and weight.size and scale.shape[: len(stack)] == stack:
        rows, columns = weight.shape[-2:]
        grid = scale.shape[len(stack) :]
        # ModelOpt stores a grid of blocks as [rows, 1, columns, 1].
        grid = grid[::2] if len(grid) == 4 and grid[1::2] == (1, 1) else (*grid, 1, 1)[: max(2, len(grid))]
        # The block's size never comes from the grid's, which a ragged edge would make ambiguous.
        for block in (*blocks, (1, columns), (rows, columns)):
            if grid == (math.ceil(rows / block[0]), math.ceil(columns / block[1])):
                return _Scaling(scale.name, rows, block), (math.prod(stack) * grid[0], grid[1])
    sizes = " or ".join(f"{rows} x {columns}" for rows, columns in blocks)
    raise InputError(
        f"{scale.name} has the shape {list(scale.shape)}, which does not fit the {list(weight.shape)} of "
        f"{weight.name} as one scale, one a row, or one for each block of {sizes}. {_USE_BF16}"
    )


def _model_dtype(tensors: Sequence[StoredTensor]) -> str:
    """That of the largest tensor that was left alone, such as the embeddings."""
    plain = [tensor for tensor in tensors if tensor.dtype in QUANTIZABLE_DTYPES]
    return max(plain, key=lambda tensor: math.prod(tensor.shape)).dtype if plain else "BF16"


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
    if sign := _sign_of_mxfp4(checkpoint, descriptions):
        raise InputError(
            f"{checkpoint.store.label} is already quantized, to MXFP4 ({sign}), which fp4mix cannot read. "
            "Serve it as it is, or pass a BF16 or FP8 version."
        )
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


def _sign_of_mxfp4(checkpoint: Checkpoint, descriptions: Sequence[Any]) -> str | None:
    for name, tensor in checkpoint.tensors.items():
        if tensor.dtype in ("U8", "I8"):
            scale = checkpoint.tensors.get(re.sub(r"_blocks$", "_scales", re.sub(r"weight$", "scale", name)))
            if scale and scale is not tensor and scale.dtype in ("U8", "F8_E8M0"):
                return f"see {scale.name}"
    return "says its config" if "mxfp4" in str(descriptions).lower() else None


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
