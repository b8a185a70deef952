"""The records in one file, which may be compressed or an archive of others. `rows` says what they mean."""

from __future__ import annotations

import bz2
import gzip
import io
import logging
import lzma
import re
import tarfile
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from fp4mix.calibration.data.rows import Records
from fp4mix.calibration.data.text_records import text_records
from fp4mix.errors import InputError
from fp4mix.inputs.text import decode_text


def _open_zstd(raw: Any) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(raw, "zstd")


_DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
}
# Where a folder has as many files of one kind as of another, the earlier is read.
_SUFFIXES = {
    "Parquet": (".parquet", ".pq"),
    "Arrow": (".arrow",),
    "JSON": (".jsonl", ".ndjson", ".json"),
    "CSV": (".csv", ".tsv"),
    "ZIP": (".zip",),
    "tar": (".tar", ".tgz"),
    "text": (".txt", ".raw"),
}
_BOOKKEEPING = re.compile(
    r"(^|/)(\.[^./]|__.*/|(state|config|dataset_(infos?|dict))\.json$|(?i:licen[sc]e|readme|requirements)\.txt$)"
)

_log = logging.getLogger(__name__)


def kind_of(name: str) -> str | None:
    path = PurePosixPath(name.lower())
    if path.suffix in _DECOMPRESSORS:
        return kind_of(path.stem) or "text"
    return next((kind for kind, suffixes in _SUFFIXES.items() if path.suffix in suffixes), None)


def data_names(names: Iterable[str]) -> list[str]:
    return sorted(name for name in names if kind_of(name) and not _BOOKKEEPING.search(name))


def of_one_kind(names: Iterable[str], holder: str) -> list[str]:
    """The files of the commonest kind. Others tend to be notes, or the same rows again."""
    kinds = defaultdict(list)
    for name in names:
        kinds[kind_of(name)].append(name)
    kind = max(_SUFFIXES, key=lambda kind: len(kinds[kind]))
    chosen = kinds.pop(kind)
    if others := [name for group in kinds.values() for name in group]:
        _log.warning(f"Only the {kind} files of {holder} are read, and not: {', '.join(others)[:200]}.")
    return chosen


def read_records(path: Path, column: str | None = None) -> Records:
    return file_records(partial(path.open, "rb"), str(path), column)


def file_records(open_file: Callable[[], Any], name: str, column: str | None) -> Records:
    """`name` gives the format by its suffix, and names the file in messages."""
    kind, suffix = kind_of(name), PurePosixPath(name.lower()).suffix
    try:
        with io.BufferedReader(open_file()) as stored:
            if stored.peek(1).startswith(b"version https://git-lfs"):
                raise InputError(f"{name} is a Git LFS pointer, not the data. Run `git lfs pull`.")
            raw = io.BufferedReader(_DECOMPRESSORS[suffix](stored)) if suffix in _DECOMPRESSORS else stored
            if kind in ("Parquet", "Arrow"):
                from fp4mix.calibration.data.arrow_records import arrow_records

                yield from arrow_records(raw, name, kind)
            elif kind in ("ZIP", "tar"):
                yield from _archive_records(raw, name, kind, column)
            else:
                with decode_text(raw, name) as file:
                    yield from text_records(file, name, kind, column)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Each format's library has errors of its own.
        raise InputError(
            f"{name} cannot be read as {kind or 'text'} ({getattr(error, 'strerror', None) or error}). "
            "Download or save it again."
        ) from None


def _archive_records(raw: io.BufferedReader, name: str, kind: str, column: str | None) -> Records:
    open_member: Callable[[str], Any]
    with zipfile.ZipFile(raw) if kind == "ZIP" else tarfile.open(fileobj=raw) as archive:
        if isinstance(archive, zipfile.ZipFile):
            members, open_member = (
                [item.filename for item in archive.filelist if not item.is_dir()],
                archive.open,
            )
        else:
            members, open_member = [item.name for item in archive if item.isfile()], archive.extractfile
        for member in of_one_kind(data_names(members), name):
            yield from file_records(partial(open_member, member), f"{name}/{member}", column)
