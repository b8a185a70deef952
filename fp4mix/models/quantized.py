"""A checkpoint in ModelOpt's format, seen as the model that vLLM makes of it."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from fp4mix.checkpoint.quant_config import MIXED, QuantConfig
from fp4mix.checkpoint.source import Checkpoint
from fp4mix.checkpoint.tensors import StoredTensor, TensorSpec
from fp4mix.errors import InputError
from fp4mix.models.describe import assign_roles
from fp4mix.models.model import Model
from fp4mix.models.shapes import meaning
from fp4mix.models.weights import Weight
from fp4mix.quantize.formats.base import Format
from fp4mix.quantize.formats.fp8 import Fp8, Fp8Block
from fp4mix.quantize.formats.nvfp4 import Nvfp4
from fp4mix.quantize.formats.vllm import VLLM_FORMATS, VllmFormat

FORMATS = {number_format.algorithm: number_format for number_format in VLLM_FORMATS.values()}
_KNOWN = ", ".join(FORMATS)
_ROUTED_BLOCK_SCALE = "weight_scale_inv"
SCALE_PARTS = ("weight_scale", _ROUTED_BLOCK_SCALE, "weight_scale_2", "input_scale")
_SCALES = {*SCALE_PARTS, "k_scale", "v_scale", "q_scale"}
_INPUT_SCALE = TensorSpec("input_scale", "F32", ())
_ROUTED = re.compile(r"(.*\.experts)\.\d+\.[^.]+")


@cache
def stored_parts(number_format: Format, shape: tuple[int, ...], is_routed: bool) -> Mapping[str, TensorSpec]:
    """The tensors that vLLM expects of a matrix, by part, each with the last word of its name."""
    specs = {part: TensorSpec(part, *spec) for part, spec in number_format.part_specs(*shape).items()}
    if number_format.input_range is not None:
        specs["input_scale"] = _INPUT_SCALE
    if is_routed and isinstance(number_format, Fp8Block):
        # Another of vLLM's loaders takes these. The numbers are the same, despite the name.
        specs["weight_scale"] = TensorSpec(_ROUTED_BLOCK_SCALE, "F32", specs["weight_scale"].shape[::2])
    return specs


@dataclass(frozen=True, eq=False)
class DecodedCheckpoint(Checkpoint):
    """It has no scales: a quantized matrix has its true shape, and its rows come decoded."""

    stored: Checkpoint
    # The stored tensors of each quantized matrix, by its name and then by part.
    parts: Mapping[str, Mapping[str, StoredTensor]]

    def read_rows(self, name: str, start: int, stop: int) -> np.ndarray:
        """A quantized matrix must have its format's parts."""
        rows = self.stored.read_rows(name, start, stop)
        if name not in self.parts:
            return rows
        scale = self.parts[name]["weight_scale"]
        if self.parts[name]["weight"].dtype != "U8":
            codec = Fp8Block() if len(scale.shape) > 1 else Fp8()
            return codec.decode({"weight": rows, "weight_scale": self.stored.read(scale.name)}, start)
        overall = self.stored.read(self.parts[name]["weight_scale_2"].name).reshape(())
        blocks = self.stored.read_rows(scale.name, start, stop)
        return Nvfp4().decode({"weight": rows, "weight_scale": blocks, "weight_scale_2": overall})


@dataclass(frozen=True)
class ServedModule:
    """The matrices that vLLM runs as one, in one format: fused partners, or a layer's routed experts."""

    name: str
    weights: list[Weight]
    # None: unquantized.
    algorithm: str | None = None
    # Why vLLM cannot tell its algorithm. None: it can.
    conflict: str | None = None

    @property
    def format(self) -> VllmFormat | None:
        return FORMATS.get(self.algorithm or "")


@dataclass(frozen=True, eq=False)
class QuantizedModel:
    checkpoint: DecodedCheckpoint
    model: Model
    config: QuantConfig

    @cached_property
    def modules(self) -> list[ServedModule]:
        """All that may be quantized, and whatever else is so on disk."""
        groups: dict[str, list[Weight]] = defaultdict(list)
        for weight in self.model.weights.values():
            if not (weight.protected or self.model.never_runs(weight)):
                groups[weight.group].append(weight)
            elif weight.name in self.checkpoint.parts:
                routed = _ROUTED.fullmatch(weight.module)
                groups[routed[1] if routed else weight.module].append(weight)
        return [self._resolve(name, weights) for name, weights in groups.items()]

    def _resolve(self, name: str, weights: list[Weight]) -> ServedModule:
        is_routed = name.endswith(".experts")
        shards = [] if is_routed or len(weights) == 1 else [weight.module for weight in weights]
        module = ServedModule(name if is_routed or shards else weights[0].module, weights)
        try:
            key = self.model.family.key
            return replace(module, algorithm=self.config.algorithm_of(key(module.name), [*map(key, shards)]))
        except ValueError as error:
            return replace(module, conflict=str(error))

    def faults(self, module: ServedModule) -> Iterator[str]:
        """Where the tensors on disk are not those that vLLM will expect. Reads only headers."""
        file, number_format = self.config.file, module.format
        packed = [weight for weight in module.weights if weight.name in self.checkpoint.parts]
        if module.conflict:
            yield f"vLLM runs {module.name} as one module, and in {file} {module.conflict}."
        elif module.algorithm and not number_format:
            yield f"{file} gives {module.name} the quant_algo {module.algorithm}, not one of {_KNOWN}."
        elif packed and not number_format:
            yield (
                f"{module.name} is quantized on disk, and vLLM takes it as unquantized: {file} leaves it "
                "out, or has an exclusion that matches it, be it as a substring."
            )
        elif number_format and not packed:
            yield (
                f"{module.name} is not quantized on disk, and by {file} vLLM takes it as {module.algorithm}. "
                "It belongs among the exclusions."
            )
        elif number_format:
            for weight in module.weights:
                yield from self.part_faults(weight, number_format)

    def part_faults(self, weight: Weight, number_format: VllmFormat) -> Iterator[str]:
        algorithm, parts = number_format.algorithm, self.checkpoint.parts.get(weight.name)
        wanted = dict(stored_parts(number_format, (weight.rows, weight.columns), weight.expert is not None))
        found = parts["weight"].dtype if parts else weight.dtype
        if not parts or found != wanted["weight"].dtype or len(weight.shape) != 2:
            yield f"{weight.name} is {found}, and {algorithm} needs a {wanted['weight'].dtype} matrix."
            return
        if weight.columns % number_format.row_multiple:
            yield f"{weight.name} has {weight.columns} inputs, which do not make whole blocks."
            return
        # vLLM drops the input scale of a format that has none.
        if "input_scale" in parts:
            wanted["input_scale"] = _INPUT_SCALE
        for part, spec in wanted.items():
            tensor, name = parts.get(part), f"{weight.module}.{spec.name}"
            if tensor is None or tensor.name != name:
                yield f"{name} is missing, which {algorithm} needs."
            elif tensor.dtype != spec.dtype or tensor.shape not in (spec.shape, spec.shape or (1,)):
                yield (
                    f"{name} is {tensor.dtype} {list(tensor.shape)}, and {algorithm} needs "
                    f"{spec.dtype} {list(spec.shape)}."
                )
        for part in parts.keys() - wanted.keys():
            yield f"{parts[part].name} is no part of {algorithm}, and vLLM has no place for it."

    def scalar(self, name: str) -> float:
        """The value of a stored tensor of one element."""
        return float(self.checkpoint.stored.read(name).ravel()[0])

    @cached_property
    def cache_scales(self) -> dict[int, tuple[str, str]]:
        """For each attention layer the names of its key and value scales, which may be missing."""
        return {
            layer: (self._cache_scale(attention, "k"), self._cache_scale(attention, "v"))
            for layer, attention in self.model.cached_attention.items()
        }

    def _cache_scale(self, attention: str, kind: str) -> str:
        names = [f"{attention}.{holder}{kind}_scale" for holder in (f"{kind}_proj.", "attn.", "")]
        return next((name for name in names if name in self.checkpoint.stored.tensors), names[0])

    def counterparts(self, source: Model) -> dict[str, Weight]:
        """Our weight for each of the source's that we have, by the source's name for it.

        ModelOpt saves a model under transformers' names, which are not always the source's.
        """
        ours = self.model.weights
        found = {name: ours[name] for name in source.weights if name in ours}
        left = {meaning(self.model, name): weight for name, weight in ours.items() if name not in found}
        for name in source.weights:
            if name not in found and (other := left.get(meaning(source, name))):
                found[name] = other
        return found


def refuse_other_formats(config: QuantConfig, label: str) -> None:
    for algorithm in (config.algorithm, *config.layers.values()):
        if algorithm not in (*FORMATS, MIXED):
            raise InputError(f"{label} holds weights in {algorithm}, and fp4mix reads only {_KNOWN}.")


def describe_quantized(stored: Checkpoint, config: QuantConfig) -> QuantizedModel:
    """Holes and mismatches are left for the caller to find."""
    tensors, parts = {}, {}
    for name, tensor in stored.tensors.items():
        if name.rpartition(".")[2] in _SCALES:
            continue
        tensors[name], module = tensor, name.removesuffix("weight")
        if not module.endswith("."):
            continue
        scales = {
            part: stored.tensors[module + part] for part in SCALE_PARTS if module + part in stored.tensors
        }
        if _ROUTED_BLOCK_SCALE in scales and "weight_scale" not in scales:
            scales["weight_scale"] = scales.pop(_ROUTED_BLOCK_SCALE)
        in_blocks = tensor.dtype == "U8" and len(tensor.shape) == 2
        if scales or tensor.dtype == "F8_E4M3" or (in_blocks and module.endswith("_proj.")):
            parts[name] = {"weight": tensor, **scales}
            shape = (tensor.shape[0], 2 * tensor.shape[1]) if in_blocks else tensor.shape
            tensors[name] = StoredTensor(name, "F32", shape, tensor.file, tensor.offset)
    checkpoint = DecodedCheckpoint(stored.store, stored.config, tensors, stored, parts)
    return QuantizedModel(checkpoint, assign_roles(checkpoint), config)
