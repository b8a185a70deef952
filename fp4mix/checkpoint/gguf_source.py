"""A BF16, F16 or F32 GGUF file as a source, whole or split."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from fp4mix.checkpoint.gguf import Field, read_gguf_header
from fp4mix.checkpoint.source import Checkpoint
from fp4mix.checkpoint.store import FileStore, FolderStore
from fp4mix.checkpoint.tensors import StoredTensor
from fp4mix.errors import InputError

SUFFIX = ".gguf"
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


@dataclass(frozen=True, eq=False)
class GgufCheckpoint(Checkpoint):
    """Its config has only `model_type`, which is the file's architecture, and `num_hidden_layers`."""

    metadata: Mapping[str, Field]


class GgufStore(FolderStore):
    """One GGUF file, or the parts of a split one, without the rest of their folder."""

    def __init__(self, path: Path) -> None:
        self.folder, self.place = path.parent, path
        names = _parts(path.name)
        self.label = names[0]
        if missing := next((name for name in names if not os.path.isfile(self.path(name))), None):
            raise InputError(f"{self.path(missing)} is missing. Download or copy it.")
        self._fix(names)


def open_gguf_file(source: str | Path, revision: str | None) -> GgufStore | None:
    """None unless the source is the path of a GGUF file, which need not exist."""
    path = Path(source).expanduser()
    if not path.name.endswith(SUFFIX) or os.path.isdir(path):
        return None
    if revision is not None:
        raise InputError(f"{path} is a file, and only a Hub id has revisions. Leave --revision out.")
    return GgufStore(path)


def holds_only_gguf(store: FileStore) -> bool:
    suffixes = {os.path.splitext(name)[1] for name in store.sizes}
    return SUFFIX in suffixes and ".safetensors" not in suffixes


def model_name(label: str) -> str:
    """A store's label without its owner, part number, file suffix and precision."""
    name = label.rpartition("/")[2]
    name = part[1] if (part := _PART.fullmatch(name)) else name.removesuffix(SUFFIX)
    return re.sub(r"([-_.](bf16|fp?16|fp?32|gguf))+$", "", name, flags=re.IGNORECASE) or name


def _parts(name: str) -> list[str]:
    if not (match := _PART.fullmatch(name)):
        return [name]
    return [f"{match[1]}-{part:05}-of-{match[2]}{SUFFIX}" for part in range(1, max(1, int(match[2])) + 1)]


def open_gguf_checkpoint(store: FileStore) -> GgufCheckpoint:
    files = _find_parts(store)
    headers = [read_gguf_header(store, file) for file in files]
    architecture = headers[0].text("general.architecture")
    if architecture is None or headers[0].text("general.type") not in (None, "model"):
        raise InputError(
            f"{files[0]} is not a model: it may be an importance matrix or an adapter. Pass the model."
        )
    tensors: dict[str, StoredTensor] = {}
    for file, header in zip(files, headers, strict=True):
        for name, tensor in header.tensors.items():
            if tensor.dtype is None:
                raise InputError(
                    f"{file} is already quantized ({name} has ggml type {tensor.type_id}). "
                    "Use the model's BF16 or F16 file."
                )
            if name in tensors:
                raise InputError(
                    f"{name} is in both {tensors[name].file} and {file}. Use parts of one split."
                )
            tensors[name] = StoredTensor(name, tensor.dtype, tensor.shape, file, header.offsets[name])
    if not tensors:
        raise InputError(f"{files[0]} holds no weights. Pass a whole model.")
    if (declared := headers[0].number("split.tensors.count")) not in (None, len(tensors)):
        raise InputError(
            f"{files[0]} is a part of a model of {declared} tensors, of which {len(tensors)} were found. "
            "Keep all the parts together, with names like model-00001-of-00003.gguf."
        )
    config = {
        "model_type": architecture,
        "num_hidden_layers": headers[0].number(f"{architecture}.block_count"),
    }
    return GgufCheckpoint(store, config, tensors, headers[0].metadata)


def _find_parts(store: FileStore) -> list[str]:
    """The one model in the store, or of several the one whose name says BF16."""
    firsts = sorted({_parts(name)[0] for name in store.sizes if name.endswith(SUFFIX)})
    models = [name for name in firsts if not re.search("mmproj|imatrix", name, re.IGNORECASE)] or firsts
    chosen = models if len(models) == 1 else [name for name in models if "bf16" in name.lower()]
    if len(chosen) != 1:
        raise InputError(
            f"{store.label} holds {len(models)} GGUF files, and not exactly one is named BF16. "
            "Pass the path of the unquantized one."
        )
    files = _parts(chosen[0])
    if missing := next((name for name in files if name not in store.sizes), None):
        raise InputError(f"{store.label} lacks {missing}. Download or copy that part.")
    return files
