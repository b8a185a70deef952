"""The records of what `--calib` names: a file, a folder or a Hub dataset."""

from __future__ import annotations

import logging
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from fp4mix.calibration.data.files import data_names, file_records, kind_of, of_one_kind, read_records
from fp4mix.calibration.data.rows import Records
from fp4mix.errors import InputError
from fp4mix.inputs import read_text
from fp4mix.recipes.schema import CalibrationSettings

# The words by which `datasets` tells a file's split.
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}

_INSIDE = ("hf://", "zip://", "tar://")

Split = TypeVar("Split")

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dataset:
    records: Records
    # Where the paths of images start. None on the Hub.
    folder: Path | None
    # Whether reading imports `datasets`, and with it torch.
    is_heavy: bool = False


def open_dataset(settings: CalibrationSettings) -> Dataset:
    """Nothing is read until the records are."""
    options, path = settings.options, Path(os.path.expanduser(settings.location))
    if path.is_dir():
        if "config" in options or not (splits := _list_splits(path)):
            return Dataset(_stream_dataset(str(path), options), path, is_heavy=True)
        names = _choose_split(splits, str(path), options.get("split"))
        files = (read_records(path / name, options.get("column")) for name in names)
        return Dataset((record for record in chain.from_iterable(files)), path)
    if path.is_file():
        if "config" in options or options.get("split", "train") != "train":
            unused = min(options.keys() - {"column"})
            raise InputError(f"{path} is one file, so it has no {unused}. Remove `{unused}=`.")
        return Dataset(read_records(path, options.get("column")), path.parent)
    if path.exists():
        raise InputError(f"{path} is not a regular file, and a rerun could not read it again. Save it first.")
    if kind_of(path.name) or path.suffix.lower() == ".md" or not settings.names_dataset:
        raise InputError(f"The calibration data {path} does not exist. Check the path.")
    return Dataset(_stream_dataset(settings.location, options), None, is_heavy=True)


def _list_splits(folder: Path) -> dict[str, list[str]]:
    """The data files by split. Empty if a card says which they are, or they only describe images."""
    card = folder / "README.md"
    if card.is_file() and re.match(r"---\n((?!---).*\n)*configs:", read_text(card)):
        return {}
    names = data_names(
        Path(parent, name).relative_to(folder).as_posix()
        for parent, _, files in os.walk(folder)
        for name in files
        # What `map` and `filter` leave beside a saved dataset.
        if not re.fullmatch(r"cache-\w+\.arrow", name)
    )
    if all(Path(name).stem == "metadata" for name in names):
        return {}
    splits = defaultdict(list)
    for name in of_one_kind(names, str(folder)):
        if (folder / "dataset_dict.json").exists():
            split: str | None = name.partition("/")[0]
        elif sharded := re.match(r"data/(\w+)-\d{5}-of-\d{5}", name):
            split = sharded[1]
        else:
            split = next(filter(None, map(_SPLIT_WORDS.get, re.split(r"[-._ /\d]", name))), None)
        splits[split].append(name)
    named = {split: files for split, files in splits.items() if split}
    if named and None in splits:
        _log.warning(f"Files of {folder} that name no split are not read: {', '.join(splits[None])[:200]}.")
    return named or {"train": splits[None]}


def _choose_split(splits: Mapping[str, Split], location: str, split: str | None) -> Split:
    if split is None:
        split = next(iter(splits)) if len(splits) == 1 else "train"
    if split not in splits:
        raise InputError(
            f"{location} has no split `{split}`, only: {', '.join(map(str, splits))}. "
            "Put `:split=NAME` after its name."
        )
    return splits[split]


def _stream_dataset(location: str, options: Mapping[str, str]) -> Records:
    try:
        for where, record in _dataset_records(location, options):
            if isinstance(record, dict):
                record |= {key: _fetch_images(record[key]) for key in ("image", "images") if key in record}
            yield where, record
    except InputError:
        raise
    except Exception as error:  # `datasets` passes on the errors of many libraries.
        cause = " ".join(str(error).split())[:400]
        raise InputError(
            f"{location!r} cannot be loaded as a calibration dataset ({type(error).__name__}: {cause}). "
            "Check the name or the path. Options follow the name: `NAME:config=CONFIG,split=SPLIT`."
        ) from None


def _dataset_records(location: str, options: Mapping[str, str]) -> Records:
    """`datasets` only finds the files, if we can read them: it fails on rows whose types vary."""
    import datasets
    import fsspec

    # Or reading a local folder would send a usage count to Amazon S3.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    builder = datasets.load_dataset_builder(location, options.get("config"))
    # A card may say where in a JSON file the rows are, or name a table's columns.
    is_plain = not any(getattr(builder.config, key, None) for key in ("field", "names", "column_names"))
    if is_plain and builder.name in ("arrow", "csv", "json", "parquet", "text"):
        for url in _choose_split(builder.config.data_files, location, options.get("split")):
            system, path = fsspec.core.url_to_fs(url)
            yield from file_records(partial(system.open, path, "rb"), url, options.get("column"))
        return
    stream = _choose_split(builder.as_streaming_dataset(), location, options.get("split"))
    # Images stay encoded, which is some ten times smaller.
    for number, record in enumerate(stream.decode(False) if stream.features else stream, 1):
        yield f"{location}, row {number}", record


def _fetch_images(value: Any) -> Any:
    """A streamed image folder gives each image as a path within the dataset."""
    if isinstance(value, list):
        return [_fetch_images(item) for item in value]
    if isinstance(value, dict) and not value.get("bytes") and (value.get("path") or "").startswith(_INSIDE):
        import fsspec

        with fsspec.open(value["path"]) as file:
            return file.read()
    return value
