"""What can be wrong with a GGUF file, by itself and against its source."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from functools import partial

import numpy as np

from fp4mix.checkpoint.gguf import PLAIN_TYPE_IDS, GgufFile, UnknownTypeError
from fp4mix.checkpoint.gguf_writer import gguf_package
from fp4mix.checkpoint.store import FileStore
from fp4mix.checkpoint.tensors import as_matrix, row_runs
from fp4mix.errors import InputError
from fp4mix.machine import run_in_threads
from fp4mix.models.gguf import Slot, gguf_row_reader, gguf_slots
from fp4mix.models.model import Model
from fp4mix.models.weights import RowReader, Weight
from fp4mix.output.manifest import Variant
from fp4mix.quantize.formats.ggml import GGUF_FORMATS, GgmlFormat
from fp4mix.quantize.kernels.magnitude import absolute_max

_RUN_ELEMENTS = 1 << 20
# Three bits miss by about 0.3 of a matrix's norm. Zeros, shuffled rows or a doubled scale miss by 1 or more.
_LARGEST_ERROR = 0.6
# Weights below a format's smallest step miss by more, but then plain rounding does too.
_LARGEST_ERROR_OVER_PLAIN = 1.5


def check_gguf(store: FileStore, name: str, variant: Variant | None, source: Model | None) -> list[str]:
    """The faults of a model file. With a source, every weight is compared with it."""
    if name not in store.sizes:
        return [f"{name} is missing."]
    try:
        file = GgufFile(store, name)
    except InputError as error:
        # Unless a manifest says that fp4mix wrote the file, a type without a decoder is no damage.
        if variant is None and isinstance(error, UnknownTypeError):
            raise _unreadable(name, f"has tensors of {_type_name(error.type_id)}") from None
        return [str(error)]
    if (kind := file.header.text("general.type")) in ("adapter", "imatrix"):
        raise _unreadable(name, f"is an {kind}")
    if (parts := file.header.number("split.count") or 1) > 1:
        raise _unreadable(name, f"is one of {parts} parts of a split model")
    faults = [
        *_metadata_faults(file),
        *_missing_tensors(file),
        *(_size_faults(file, variant) if variant else ()),
    ]
    faults += filter(
        None, run_in_threads(partial(_tensor_fault, file, tensor) for tensor in file.header.tensors)
    )
    if source and not faults:
        try:
            read = gguf_row_reader(source, file)
        except InputError as error:
            return [str(error)]
        tasks = [
            partial(_difference, source, source.weights[weight], read, _rounded_as(file, slot))
            for weight, slot in gguf_slots(source).items()
        ]
        faults += filter(None, run_in_threads(tasks))
    return [f"{name}: {fault}." for fault in faults]


def _unreadable(name: str, reason: str) -> InputError:
    return InputError(
        f"{name} {reason}, which fp4mix cannot check. Pass a model in one file, in types that fp4mix writes."
    )


def _type_name(type_id: int) -> str:
    try:
        return f"ggml type {type_id} ({gguf_package().GGMLQuantizationType(type_id).name})"
    except (InputError, ValueError):
        return f"ggml type {type_id}"


def _metadata_faults(file: GgufFile) -> Iterator[str]:
    header = file.header
    if header.text("general.architecture") is None:
        yield "it names no architecture"
    tokens, embeddings = header.metadata.get("tokenizer.ggml.tokens"), header.tensors.get("token_embd.weight")
    if tokens and tokens.item_kind is not None and embeddings and len(tokens.value) != embeddings.shape[0]:
        yield f"it has {len(tokens.value):,} tokens and {embeddings.shape[0]:,} embeddings"


def _missing_tensors(file: GgufFile) -> Iterator[str]:
    """Those that every dense Llama and Gemma 4 has."""
    header, architecture = file.header, file.header.text("general.architecture")
    if architecture not in ("llama", "gemma4") or header.number(f"{architecture}.expert_count"):
        return
    layers = header.number(f"{architecture}.block_count") or 0
    if not 0 < layers <= len(header.tensors):
        yield f"it says that it has {layers:,} layers"
        return
    keyed = layers - (header.number(f"{architecture}.attention.shared_kv_layers") or 0)
    modules = ["token_embd", "output_norm"]
    for layer in range(layers):
        inside = ["attn_norm", "attn_output", "ffn_norm", "ffn_gate", "ffn_up", "ffn_down"]
        if f"blk.{layer}.attn_qkv.weight" not in header.tensors:
            inside += ["attn_q", *["attn_k"] * (layer < keyed), *["attn_v"] * (architecture == "llama")]
        modules += [f"blk.{layer}.{module}" for module in inside]
    yield from (f"it lacks {module}.weight" for module in modules if f"{module}.weight" not in header.tensors)


def _size_faults(file: GgufFile, variant: Variant) -> Iterator[str]:
    """Quantized weights of each format, against the plan's table in the manifest."""
    found: Counter[str] = Counter()
    for name, tensor in file.header.tensors.items():
        if number_format := file.format_of(name):
            found[number_format.name] += math.prod(tensor.shape)
    planned: Counter[str] = Counter()
    for row in variant.components:
        if row.format.upper() not in PLAIN_TYPE_IDS:
            planned[row.format] += row.parameters
    for name in sorted(found.keys() | planned.keys()):
        if found[name] != planned[name]:
            yield f"it has {found[name]:,} weights in {name}, and the manifest says {planned[name]:,}"


def _tensor_fault(file: GgufFile, tensor: str) -> str | None:
    if number_format := file.format_of(tensor):
        for run in row_runs(*as_matrix(file.header.tensors[tensor].shape), _RUN_ELEMENTS):
            if fault := number_format.fault(file.read_parts(tensor, *run)):
                return f"in {tensor}, {fault}"
    return None


def _rounded_as(file: GgufFile, slot: Slot) -> GgmlFormat | None:
    """None for a copy. An F16 matrix may be none: error feedback moves its weights like any other's."""
    is_half = file.header.tensors[slot.tensor].dtype == "F16" and not slot.protected
    return GGUF_FORMATS["f16"] if is_half else file.format_of(slot.tensor)


def _difference(
    source: Model, weight: Weight, read: RowReader, number_format: GgmlFormat | None
) -> str | None:
    runs = row_runs(weight.rows, weight.columns, _RUN_ELEMENTS)
    error = energy = 0.0
    for run in runs:
        original, stored = source.read(weight, *run), read(weight, *run)
        if number_format:
            original = original.astype(np.float32)
            error, energy = error + _energy(stored - original), energy + _energy(original)
        elif stored.tobytes() != original.astype(stored.dtype).tobytes():
            return f"{weight.name} differs from the source's, which was to be copied"
    if not number_format or error <= _LARGEST_ERROR**2 * energy:
        return None
    plain = 0.0
    for run in runs:
        original = source.read(weight, *run)
        plain += number_format.squared_error(
            original, number_format.encode(original, absolute_max(original))
        )[0]
    if error <= _LARGEST_ERROR_OVER_PLAIN**2 * plain:
        return None
    return f"{weight.name} is further from the source's than {number_format.name} explains"


def _energy(values: np.ndarray) -> float:
    return float(np.einsum("ij,ij->", values, values, dtype=np.float64))
