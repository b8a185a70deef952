"""Open the model that an export starts from."""

from __future__ import annotations

from pathlib import Path

from fp4mix.checkpoint.gguf_source import holds_only_gguf, open_gguf_checkpoint, open_gguf_file
from fp4mix.checkpoint.source import Checkpoint, open_checkpoint, open_store
from fp4mix.errors import InputError
from fp4mix.export.vllm_config import HF_QUANT_CONFIG_NAME
from fp4mix.models.describe import describe_model
from fp4mix.models.gguf_model import describe_gguf
from fp4mix.models.model import Model

_PACKED_SUFFIXES = (".weight_scale", ".weight_scale_inv", ".weight_packed", ".qweight", ".absmax", ".SCB")


def open_source(source: str | Path, revision: str | None = None, stream_into: Path | None = None) -> Model:
    store = open_gguf_file(source, revision) or open_store(source, revision, stream_into)
    if holds_only_gguf(store):
        return describe_gguf(open_gguf_checkpoint(store))
    checkpoint = open_checkpoint(store)
    if sign := _sign_of_quantization(checkpoint):
        raise InputError(
            f"{checkpoint.store.label} is already quantized: it has {sign}. Pass the model's BF16 release."
        )
    return describe_model(checkpoint)


def _sign_of_quantization(checkpoint: Checkpoint) -> str | None:
    configs = [checkpoint.config, *(inner for inner in checkpoint.config.values() if isinstance(inner, dict))]
    if any(config.get("quantization_config") for config in configs):
        return "a quantization_config"
    if HF_QUANT_CONFIG_NAME in checkpoint.store.sizes:
        return HF_QUANT_CONFIG_NAME
    for name, tensor in checkpoint.tensors.items():
        if name.endswith(_PACKED_SUFFIXES) or (tensor.dtype.startswith("F8") and name.endswith(".weight")):
            return f"the {tensor.dtype} tensor {name}"
    return None
