"""The stored numbers: scales that the kernels can use, and weights that are finite."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial

import numpy as np

from fp4mix.checkpoint.source import CONFIG_NAME, Checkpoint
from fp4mix.checkpoint.tensors import DTYPES, QUANTIZABLE_DTYPES, StoredTensor
from fp4mix.machine import run_in_threads
from fp4mix.models.quantized import QuantizedModel
from fp4mix.quantize.grids import HIGHEST_SCALE_CODE, LOWEST_SCALE_CODE
from fp4mix.quantize.kernels.magnitude import absolute_max
from fp4mix.verify.findings import Findings

_PIECE_BYTES = 1 << 22
_E4M3_NAN = 0x7F
_FULL_SCHEME = '"kv_cache_scheme": {"dynamic": false, "num_bits": 8, "type": "float"}'


def _pieces(checkpoint: Checkpoint, tensors: Iterable[StoredTensor]) -> Iterator[tuple[StoredTensor, bytes]]:
    """Each shard is opened once: most of the tensors are a few bytes, and there may be 80,000."""
    by_shard: dict[str, list[StoredTensor]] = defaultdict(list)
    for tensor in tensors:
        by_shard[tensor.file].append(tensor)
    for shard, own in by_shard.items():
        with checkpoint.store.path(shard).open("rb") as file:
            for tensor in own:
                file.seek(tensor.offset)
                for left in range(tensor.size, 0, -_PIECE_BYTES):
                    yield tensor, file.read(min(left, _PIECE_BYTES))


def check_scales(quantized: QuantizedModel, sound: Collection[str], findings: Findings) -> None:
    """`sound` names the matrices whose parts have the right dtypes and shapes."""
    parts = quantized.checkpoint.parts
    scales = [tensor for name in parts if name in sound for tensor in list(parts[name].values())[1:]]
    values = _read_factors(quantized, (scale for scale in scales if scale.dtype == "F32"), findings)
    _check_blocks(quantized, [scale for scale in scales if scale.dtype != "F32"], findings)
    _check_partners(quantized, values, findings)


def _read_factors(
    quantized: QuantizedModel, scales: Iterable[StoredTensor], findings: Findings
) -> dict[str, float]:
    """The usable F32 scales of one element, by name."""
    values = {}
    for scale, data in _pieces(quantized.checkpoint, scales):
        numbers = memoryview(data).cast("f")
        # An FP8 source may give a block of zeros the scale 0.
        checked = (
            (number for number in numbers if number) if len(scale.shape) > 1 and any(numbers) else numbers
        )
        if (bad := next((number for number in checked if not 0 < number < math.inf), None)) is not None:
            findings.problems.append(f"{scale.name} holds {bad:g}, where a positive number belongs.")
        elif scale.shape in ((), (1,)):
            values[scale.name] = numbers[0]
    return values


def _check_blocks(quantized: QuantizedModel, scales: Iterable[StoredTensor], findings: Findings) -> None:
    counts: dict[StoredTensor, np.ndarray] = defaultdict(partial(np.zeros, 256, np.int64))
    for scale, data in _pieces(quantized.checkpoint, scales):
        codes = np.frombuffer(data, np.uint8)
        if codes.min() < LOWEST_SCALE_CODE or codes.max() > HIGHEST_SCALE_CODE:
            counts[scale] += np.bincount(codes, minlength=256)
    for scale, count in counts.items():
        if nans := count[_E4M3_NAN] + count[-1]:
            findings.problems.append(f"{scale.name} holds NaN in {nans:,} of its block scales.")
        if negatives := count[_E4M3_NAN + 2 : -1].sum():
            findings.problems.append(f"{scale.name} is negative in {negatives:,} of its block scales.")
        if count[0] == scale.size:
            findings.problems.append(f"{scale.name} is all zeros, and so is its matrix.")
        if subnormals := count[1:LOWEST_SCALE_CODE].sum():
            findings.oddities.append(
                f"{scale.name} is subnormal in {subnormals:,} of its block scales, which Marlin zeroes."
            )


def _check_partners(quantized: QuantizedModel, values: Mapping[str, float], findings: Findings) -> None:
    partners: dict[str, list[str]] = defaultdict(list)
    for name, weight in quantized.model.weights.items():
        if name in quantized.checkpoint.parts and not weight.protected:
            partners[weight.fused].append(weight.module)
    for modules in partners.values():
        # vLLM requantizes FP8 partners to their largest scale, and for NVFP4 just takes one.
        for part, kind in (
            ("weight_scale_2", findings.problems),
            ("weight_scale", findings.oddities),
            ("input_scale", findings.oddities),
        ):
            if len({values.get(f"{module}.{part}") for module in modules} - {None}) > 1:
                kind.append(f"{', '.join(modules)} are fused in vLLM under one {part}, and theirs differ.")


def check_cache(quantized: QuantizedModel, findings: Findings) -> None:
    config, stored = quantized.config, quantized.checkpoint.stored.tensors
    names = [name for pair in quantized.cache_scales.values() for name in pair]
    scales = [stored[name] for name in names if name in stored]
    if config.kv_cache == "NVFP4":
        findings.warnings.append("The KV cache is NVFP4, whose scales fp4mix does not check.")
        return
    if config.kv_cache is None or not config.loads_kv_scales:
        if scales or config.mentions_kv_cache:
            effect = "drops the KV scales and takes 1.0" if config.kv_cache else "leaves the KV scales unused"
            findings.problems.append(
                f"vLLM {effect}: the quantization_config of {CONFIG_NAME} needs {_FULL_SCHEME}."
            )
        return
    for name in names:
        if name not in stored:
            # ModelOpt writes none for a cache that it only casts, nor for a layer that shares another's.
            has_keys = name.rpartition(".")[0] + ".weight" in stored
            kind = findings.problems if scales and has_keys else findings.oddities
            kind.append(f"{name} is missing, so the FP8 KV cache takes the scale 1.0.")
    well_formed = [scale for scale in scales if scale.dtype == "F32" and scale.shape in ((), (1,))]
    findings.problems += [
        f"{scale.name} is {scale.dtype} {list(scale.shape)}, and a KV scale is F32 []."
        for scale in scales
        if scale not in well_formed
    ]
    for name, value in _read_factors(quantized, well_formed, findings).items():
        if value == 1:
            findings.oddities.append(f"{name} is 1.0, the default, and not a calibrated scale.")


def check_finite(quantized: QuantizedModel) -> list[str]:
    """Reads all the FP8 and unquantized weights of the language model. NVFP4 has no code for NaN."""
    stored, model = quantized.checkpoint.stored, quantized.model

    def check(tensor: StoredTensor) -> str | None:
        for _, data in _pieces(stored, [tensor]):
            if tensor.dtype in QUANTIZABLE_DTYPES:
                is_finite = math.isfinite(absolute_max(np.frombuffer(data, DTYPES[tensor.dtype])))
            else:
                is_finite = not (bytes([_E4M3_NAN]) in data or b"\xff" in data)
            if not is_finite:
                return f"{tensor.name} holds NaN or Inf."
        return None

    names = dict.fromkeys(w.tensor for w in model.weights.values() if w.must_be_finite)
    tensors = [stored.tensors[name] for name in names]
    tasks = (partial(check, tensor) for tensor in tensors if tensor.dtype in (*QUANTIZABLE_DTYPES, "F8_E4M3"))
    return list(filter(None, run_in_threads(tasks)))
