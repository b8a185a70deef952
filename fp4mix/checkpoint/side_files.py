"""Which of a checkpoint's other files travel with its weights."""

from __future__ import annotations

import re
from dataclasses import dataclass

from fp4mix.checkpoint.fp8_source import Fp8Checkpoint
from fp4mix.checkpoint.header import LFS_POINTER, read_header
from fp4mix.checkpoint.source import CONFIG_NAME, INDEX_NAME, NUMBERED_SHARD, PICKLE_SUFFIXES, Checkpoint
from fp4mix.checkpoint.store import FileStore, FolderStore
from fp4mix.errors import InputError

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
# What a training run leaves in its folder. It names local paths, and an export gets published.
_TRAINING = re.compile(
    r"^(checkpoint-\d+|global_step\d+|wandb|runs)/|\.tfevents\.|\.log$|^(nohup\.out|trainer_state\.json)$"
)
_TOKENIZER = re.compile(r"tokenizer\.(json|model.*)|vocab\.(json|txt)|tekken\.json|.*\.(model|tiktoken)")
_LOADED_SUFFIXES = (".json", ".jinja", ".model", ".py", ".tiktoken", ".txt")
_LARGEST_POINTER = 1024


@dataclass(frozen=True)
class SideFiles:
    kept: tuple[str, ...]
    # Other copies of the weights, their indexes, training logs, and Git LFS pointers.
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
    for name in others:
        if name not in stale and _is_pointer(checkpoint.store, name):
            if name.endswith(_LOADED_SUFFIXES):
                raise InputError(
                    f"{name} in {checkpoint.store.label} is a Git LFS pointer, not the file. "
                    "Run `git lfs pull` there, or pass the Hub id."
                )
            stale.add(name)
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
    return name.removesuffix(".index.json").endswith(_WEIGHT_SUFFIXES) or bool(_TRAINING.search(name))


def _is_pointer(store: FileStore, name: str) -> bool:
    small = isinstance(store, FolderStore) and store.sizes[name] < _LARGEST_POINTER
    return small and store.read_range(name, 0, len(LFS_POINTER)) == LFS_POINTER


def describe_gaps(checkpoint: Checkpoint) -> list[str]:
    """What the source lacks that a server will ask for."""
    names, label = checkpoint.store.sizes, checkpoint.store.label
    gaps = []
    if not any(_TOKENIZER.fullmatch(name) for name in names):
        gaps.append(f"{label} has no tokenizer. Add its files, or serve the export with --tokenizer.")
    configs = [checkpoint.config, *(inner for inner in checkpoint.config.values() if isinstance(inner, dict))]
    maps = [config["auto_map"] for config in configs if isinstance(config.get("auto_map"), dict)]
    # "owner/name--module.Class" names code in another repository.
    files = {
        f"{name.split('.')[0]}.py" for each in maps if "--" not in (name := str(each.get("AutoConfig", "--")))
    }
    if missing := sorted(files - names.keys()):
        gaps.append(f"{label} lacks {', '.join(missing)}, which its config names. vLLM will need that code.")
    return gaps
