"""A checkpoint: its config, its tensors by name, and their rows on demand."""

from __future__ import annotations

import hashlib
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fp4mix.checkpoint.safetensors import read_header
from fp4mix.checkpoint.store import FileStore, FolderStore
from fp4mix.checkpoint.tensors import DTYPES, StoredTensor, as_matrix
from fp4mix.errors import Fp4mixError, InputError
from fp4mix.inputs import MAX_JSON_BYTES, format_size, parse_json

CONFIG_NAME = "config.json"
INDEX_NAME = "model.safetensors.index.json"
SINGLE_SHARD_NAME = "model.safetensors"
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
NUMBERED_SHARD = re.compile(r"-(\d+)-of-(\d+)\.safetensors$")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_ENTRY_KEY = "transformers_weights"
_HEADER_READERS = 8
_SAMPLED_TENSORS, _SAMPLE_BYTES = 32, 256


@dataclass(frozen=True, eq=False)
class Checkpoint:
    store: FileStore
    config: Mapping[str, Any]
    # In the order of the files, and of the data in each.
    tensors: Mapping[str, StoredTensor]

    @property
    def shards(self) -> list[str]:
        return list(dict.fromkeys(tensor.file for tensor in self.tensors.values()))

    @property
    def tensor_bytes(self) -> int:
        return sum(tensor.size for tensor in self.tensors.values())

    def stored_size(self, name: str) -> int:
        """The bytes that this tensor takes in the shards."""
        return self.tensors[name].size

    @cached_property
    def sample_digest(self) -> str:
        """A hash of the first bytes of tensors from all over the model. No shard is downloaded for it."""
        names = sorted(name for name, tensor in self.tensors.items() if tensor.size >= 4 * _SAMPLE_BYTES)
        sampled = [self.tensors[name] for name in names[:: max(1, len(names) // _SAMPLED_TENSORS)]]
        with ThreadPoolExecutor(_HEADER_READERS) as pool:
            starts = pool.map(
                lambda each: self.store.read_range(each.file, each.offset, _SAMPLE_BYTES), sampled
            )
            return hashlib.sha256(b"".join(starts)).hexdigest()

    def files_of(self, name: str) -> tuple[str, ...]:
        """The shards that reading this tensor touches."""
        return (self.tensors[name].file,)

    def walk(self, stages: Sequence[Iterable[str]], first: int = 0) -> Iterator[int]:
        """The number of each stage, given the tensors that it reads. Shards are fetched ahead of need."""
        shards = [dict.fromkeys(shard for name in names for shard in self.files_of(name)) for names in stages]
        for index in range(first, len(stages)):
            later = dict.fromkeys(shard for stage in shards[index + 1 :] for shard in stage)
            self.store.look_ahead(list(shards[index]), list(later))
            yield index

    def read(self, name: str) -> np.ndarray:
        shape = self.tensors[name].shape
        return self.read_rows(name, 0, as_matrix(shape)[0]).reshape(shape)

    def read_rows(self, name: str, start: int, stop: int) -> np.ndarray:
        """Rows of the tensor seen `as_matrix`. Read and not mapped: mapped pages count as our memory."""
        tensor = self.tensors[name]
        rows = np.empty((stop - start, as_matrix(tensor.shape)[1]), DTYPES[tensor.dtype])
        unfilled = rows.reshape(-1).view(np.uint8).data
        try:
            with self.store.path(tensor.file).open("rb", buffering=0) as file:
                file.seek(tensor.offset + start * rows.shape[1] * rows.itemsize)
                while unfilled and (count := file.readinto(unfilled)):
                    unfilled = unfilled[count:]
        finally:
            # After every read, so that no byte of another state of the file is ever used.
            self.store.require_unchanged([tensor.file])
        if unfilled:
            raise Fp4mixError(f"{tensor.file} was cut short while {name} was read. Run the command again.")
        return rows

    def renamed(self, names: Mapping[str, str]) -> Checkpoint:
        tensors = self.tensors
        if len({names.get(name, name) for name in tensors}) < len(tensors):
            raise InputError(
                f"{self.store.label} holds tensors both with and without a wrapper's name, such as that in "
                f"{next(iter(names))}. Take all the shards from one version."
            )
        renamed = (
            replace(each, name=names[name]) if name in names else each for name, each in tensors.items()
        )
        return replace(self, tensors={each.name: each for each in renamed})


def open_store(source: str | Path, revision: str | None = None, stream_into: Path | None = None) -> FileStore:
    """A folder, or else a Hub id. With `stream_into`, shards are downloaded there, a few at a time."""
    path = Path(source).expanduser()
    if os.path.isdir(path):
        if revision is not None:
            raise InputError(f"{path} is a folder, and only a Hub id has revisions. Leave --revision out.")
        return FolderStore(path)
    if os.path.exists(path):
        raise InputError(f"{path} is a file. Pass the model's folder, which holds {CONFIG_NAME}.")
    if isinstance(source, Path) or not _HUB_ID.fullmatch(source):
        raise InputError(f"There is no folder {path}. Pass a model's folder, or a Hub id such as owner/name.")
    from fp4mix.checkpoint.hub import HubStore

    return HubStore(source, revision, stream_into)


def read_json(store: FileStore, name: str) -> dict[str, Any]:
    """A file that holds one JSON object."""
    where = f"{name} in {store.label}"
    if store.sizes[name] > MAX_JSON_BYTES:
        raise InputError(f"{where} is over the limit of {format_size(MAX_JSON_BYTES)}. Restore the file.")
    fields = parse_json(store.path(name).read_bytes(), where)
    if not isinstance(fields, dict):
        raise InputError(f"{where} does not hold a JSON object. Restore the file.")
    return fields


def open_checkpoint(store: FileStore) -> Checkpoint:
    """Read the config and every header, and check them against the index."""
    if CONFIG_NAME not in store.sizes:
        raise InputError(f"{store.label} has no {CONFIG_NAME}. Pass a model in the Hugging Face layout.")
    config = read_json(store, CONFIG_NAME)
    entry = _entry_file(store, config)
    index = _read_index(store, entry) if entry and entry.endswith(".json") else None
    shards = sorted(set(index.values())) if index else [entry] if entry else _find_shards(store)
    with ThreadPoolExecutor(_HEADER_READERS) as pool:
        headers = list(pool.map(lambda shard: read_header(store, shard), shards))
    tensors: dict[str, StoredTensor] = {}
    for header in headers:
        for name, tensor in header.items():
            if tensors.setdefault(name, tensor) is not tensor:
                raise InputError(
                    f"{name} is in both {tensors[name].file} and {tensor.file} of {store.label}. "
                    "Remove the shard that is left from an older version."
                )
    if index:
        _check_index(index, tensors, store.label)
    if not any(math.prod(tensor.shape) for tensor in tensors.values()):
        raise InputError(f"The shards of {store.label} hold no weights. Download the model again.")
    return Checkpoint(store, config, tensors)


def _entry_file(store: FileStore, config: dict[str, Any]) -> str | None:
    """The shard or the index that transformers starts from. An export's config must not name the source's."""
    if named := config.get(_ENTRY_KEY):
        if not (isinstance(named, str) and named in store.sizes):
            raise InputError(f"{store.label} lacks {named}, which its config names as {_ENTRY_KEY}. Copy it.")
        return named if named == INDEX_NAME else str(config.pop(_ENTRY_KEY))
    if INDEX_NAME not in store.sizes:
        return SINGLE_SHARD_NAME if SINGLE_SHARD_NAME in store.sizes else None
    if SINGLE_SHARD_NAME not in store.sizes:
        return INDEX_NAME
    # The index is left from an earlier save, unless it makes this file one shard of several.
    try:
        shards = _read_weight_map(store, INDEX_NAME).values()
    except InputError:
        return SINGLE_SHARD_NAME
    return INDEX_NAME if {SINGLE_SHARD_NAME} < set(shards) else SINGLE_SHARD_NAME


def _read_weight_map(store: FileStore, name: str) -> dict[str, str]:
    index = read_json(store, name).get("weight_map")
    if not (isinstance(index, dict) and index and all(isinstance(shard, str) for shard in index.values())):
        raise InputError(
            f"{name} in {store.label} has no weight_map from tensor names to shards. Restore the file."
        )
    return index


def _read_index(store: FileStore, name: str) -> dict[str, str]:
    where, index = f"{name} in {store.label}", _read_weight_map(store, name)
    for shard in sorted(set(index.values())):
        if shard.startswith("/") or ".." in shard.split("/") or "\\" in shard:
            raise InputError(f"{where} points outside the folder, to {shard}. Restore the file.")
        if shard not in store.sizes:
            raise InputError(f"{where} lists {shard}, which is missing. Download or copy that shard.")
    return index


def _check_index(index: Mapping[str, str], tensors: Mapping[str, StoredTensor], label: str) -> None:
    found = {name: tensor.file for name, tensor in tensors.items()}
    if found == index:
        return
    name = min(name for name in found.keys() | index.keys() if found.get(name) != index.get(name))
    raise InputError(
        f"{INDEX_NAME} in {label} disagrees with its shards: it puts {name} in "
        f"{index.get(name, 'no shard')}, and it is in {found.get(name, 'none of them')}. "
        "Take the index and the shards from one version."
    )


def _find_shards(store: FileStore) -> list[str]:
    shards = [name for name in store.sizes if name.endswith(".safetensors") and "/" not in name]
    numbered = [match for match in map(NUMBERED_SHARD.search, shards) if match]
    if any(int(match[2]) != len(numbered) for match in numbered):
        raise InputError(
            f"{store.label} has {len(numbered)} of {int(numbered[0][2])} shards and no {INDEX_NAME}. "
            "Download the whole model."
        )
    if shards:
        return shards
    if pickles := [name for name in store.sizes if name.endswith(PICKLE_SUFFIXES)]:
        raise InputError(
            f"{store.label} has its weights only as pickles ({pickles[0]}), which can run code and are never "
            "loaded. Convert them to safetensors first, for example with transformers' save_pretrained."
        )
    raise InputError(f"{store.label} has no .safetensors file. Download the model's weights.")
