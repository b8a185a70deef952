"""The files as such: the index against the shards, and everything against the manifest."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from fp4mix.checkpoint.safetensors import read_header
from fp4mix.checkpoint.side_files import damaged_files
from fp4mix.checkpoint.source import (
    CONFIG_NAME,
    INDEX_NAME,
    NUMBERED_SHARD,
    SINGLE_SHARD_NAME,
    Checkpoint,
    read_json,
)
from fp4mix.checkpoint.store import FileStore
from fp4mix.checkpoint.tensors import StoredTensor
from fp4mix.errors import InputError
from fp4mix.machine import run_in_threads
from fp4mix.models.source import true_names
from fp4mix.output.manifest import FileRecord, record_file
from fp4mix.verify.findings import Findings


def check_hashes(store: FileStore, records: Mapping[str, FileRecord]) -> list[str]:
    def check(name: str, record: FileRecord) -> str | None:
        if name not in store.sizes:
            return f"{name} is missing, and the manifest lists it."
        if store.sizes[name] != record.size:
            return f"{name} has {store.sizes[name]:,} bytes, and the manifest says {record.size:,}."
        if record_file(store.path(name)) != record:
            return f"{name} has changed: its SHA-256 is not the manifest's."
        return None

    return list(filter(None, run_in_threads(partial(check, *file) for file in records.items())))


def open_despite_faults(store: FileStore, findings: Findings) -> Checkpoint | None:
    """The tensors that vLLM would load. None if the config or a shard cannot be read."""
    before = len(findings.problems)
    config = _read_document(store, CONFIG_NAME, findings)
    index = _read_index(store, findings)
    present = [name for name in store.sizes if name.endswith(".safetensors") and "/" not in name]
    # With an index vLLM reads the shards that it names, and without one all there are.
    shards = sorted(set(index.values())) if index else present
    tensors: dict[str, StoredTensor] = {}
    doubles = []
    for shard in shards:
        for name, tensor in _read_shard(store, shard, findings).items():
            if tensors.setdefault(name, tensor) is not tensor:
                doubles.append(f"{name} is in both {tensors[name].file} and {shard}.")
    if not shards:
        findings.problems.append("There is no .safetensors file.")
    if config is None or len(findings.problems) > before:
        return None
    findings.problems += doubles
    findings.problems += damaged_files(store, store.sizes)
    findings.problems += [
        f"{old} is not loaded under that name: vLLM looks for {new}."
        for old, new in true_names(config, tensors).items()
    ]
    numbered = [name for name in present if NUMBERED_SHARD.search(name)]
    if index:
        findings.problems += _disagreements(index, tensors)
        findings.oddities += [f"{name} is not in {INDEX_NAME}." for name in numbered if name not in shards]
        if SINGLE_SHARD_NAME in present and SINGLE_SHARD_NAME not in shards:
            findings.oddities.append(
                f"{SINGLE_SHARD_NAME} is not in {INDEX_NAME}, and transformers loads it instead. Move it."
            )
    elif numbered:
        findings.problems.append(f"{INDEX_NAME} is missing.")
    return Checkpoint(store, config, tensors)


def _read_document(store: FileStore, name: str, findings: Findings) -> dict | None:
    if name not in store.sizes:
        findings.problems.append(f"{name} is missing.")
        return None
    try:
        return read_json(store, name)
    except InputError as error:
        findings.problems.append(str(error))
        return None


def _read_index(store: FileStore, findings: Findings) -> dict[str, str]:
    if INDEX_NAME not in store.sizes or (document := _read_document(store, INDEX_NAME, findings)) is None:
        return {}
    index = document.get("weight_map")
    if isinstance(index, dict) and index and all(isinstance(shard, str) for shard in index.values()):
        return index
    findings.problems.append(f"{INDEX_NAME} has no weight_map from tensor names to shards.")
    return {}


def _read_shard(store: FileStore, shard: str, findings: Findings) -> dict[str, StoredTensor]:
    if shard not in store.sizes:
        findings.problems.append(f"{shard} is missing, and {INDEX_NAME} lists it.")
        return {}
    try:
        return read_header(store, shard)
    except InputError as error:
        findings.problems.append(str(error))
        return {}


def _disagreements(index: dict[str, str], tensors: dict[str, StoredTensor]) -> list[str]:
    found = {name: tensor.file for name, tensor in tensors.items()}
    if found == index:
        return []
    return [
        f"{INDEX_NAME} puts {name} in {index.get(name, 'no shard')}, and it is in {found.get(name, 'none')}."
        for name in index | found
        if index.get(name) != found.get(name)
    ]
