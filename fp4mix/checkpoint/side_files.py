"""Which of a checkpoint's other files travel with its weights."""

from __future__ import annotations

from dataclasses import dataclass

from fp4mix.checkpoint.fp8_source import Fp8Checkpoint
from fp4mix.checkpoint.header import read_header
from fp4mix.checkpoint.source import CONFIG_NAME, INDEX_NAME, NUMBERED_SHARD, PICKLE_SUFFIXES, Checkpoint

_WEIGHT_SUFFIXES = (
    *PICKLE_SUFFIXES,
    ".safetensors",
    ".gguf",
    ".onnx",
    ".onnx_data",
    ".h5",
    ".msgpack",
    ".ot",
    ".tflite",
)
# They describe the source's weights, not ours.
_DESCRIPTIONS = (CONFIG_NAME, INDEX_NAME, "hf_quant_config.json")


@dataclass(frozen=True)
class SideFiles:
    kept: tuple[str, ...]
    # Other copies of the weights, their indexes, and training logs.
    left_behind: tuple[str, ...]


def find_side_files(checkpoint: Checkpoint) -> SideFiles:
    used = {*checkpoint.shards, *_DESCRIPTIONS}
    # Hidden files belong to git and to the operating system.
    others = [
        name
        for name in checkpoint.store.sizes
        if name not in used and not name.split("/")[-1].startswith(".")
    ]
    stale = {name for name in others if _is_stale(checkpoint, name)}
    return SideFiles(tuple(name for name in others if name not in stale), tuple(sorted(stale)))


def _is_stale(checkpoint: Checkpoint, name: str) -> bool:
    if name == "recipe.yaml" and isinstance(checkpoint, Fp8Checkpoint):
        # llm-compressor's record of the quantization that is being replaced.
        return True
    if name.endswith(".safetensors") and "/" not in name:
        if name.startswith("consolidated") or NUMBERED_SHARD.search(name):
            return True
        # With names of its own it is an extra that the model's code may open.
        return not checkpoint.tensors.keys().isdisjoint(read_header(checkpoint.store, name))
    return name.removesuffix(".index.json").endswith(_WEIGHT_SUFFIXES) or ".tfevents." in name
