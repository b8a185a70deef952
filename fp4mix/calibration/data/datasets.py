"""The records of what `--calib` names: a file, a folder, a glob or a Hub dataset."""

from __future__ import annotations

import glob
import logging
import os
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

from fp4mix.calibration.data.code import code_names, records_of_files
from fp4mix.calibration.data.files import data_names, file_records, kind_of, of_one_kind, read_records
from fp4mix.calibration.data.rows import Records
from fp4mix.errors import InputError
from fp4mix.inputs import read_text
from fp4mix.recipes.data_sources import DataSource

# The words by which `datasets` tells a file's split.
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}

_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff")
_CAPTIONS = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
_INSIDE = ("hf://", "zip://", "tar://")

Split = TypeVar("Split")

_log = logging.getLogger(__name__)


@dataclass
class Dataset:
    records: Records
    # Where the paths of images start, for the record last read. None on the Hub.
    folder: Path | None
    # Whether reading imports `datasets`, and with it torch.
    is_heavy: bool = False
    # Warnings, which are published.
    remarks: Sequence[str] = ()


def open_dataset(source: DataSource) -> Dataset:
    """Nothing is read until the records are."""
    options, path = source.options, Path(os.path.expanduser(source.location))
    if path.is_dir():
        return _open_folder(path, options)
    if path.is_file():
        _refuse_parts(f"{path} is one file", options)
        if _holds_images(path.parent, [path.name]):
            stream = _stream_dataset(str(path), options, data_files=glob.escape(str(path.absolute())))
            return Dataset(stream, path.parent, is_heavy=True)
        return Dataset(read_records(path, options.get("column")), path.parent)
    if path.exists():
        raise InputError(f"{path} is not a regular file, and a rerun could not read it again. Save it first.")
    if source.is_glob:
        return _open_glob(path, options)
    if kind_of(path.name) or path.suffix.lower() == ".md" or not source.names_dataset:
        raise InputError(f"The calibration data {path} does not exist. Check the path.")
    return Dataset(_stream_dataset(source.location, options), None, is_heavy=True)


def _refuse_parts(what: str, options: Mapping[str, str]) -> None:
    if "config" in options or options.get("split", "train") != "train":
        unused = min(options.keys() - {"column"})
        raise InputError(f"{what}, so it has no {unused}. Remove `{unused}=`.")


def _open_glob(pattern: Path, options: Mapping[str, str]) -> Dataset:
    _refuse_parts(f"{pattern} is a glob", options)
    # The folders that exist are no part of the pattern, whatever brackets their names have.
    root = next(folder for folder in pattern.parents if folder.is_dir())
    names = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)
    if not (
        paths := sorted({root / name for name in _without_exports(root, names) if (root / name).is_file()})
    ):
        raise InputError(
            f"The calibration data {pattern} does not exist, and matches no file. Check the path."
        )

    def records() -> Records:
        for path in paths:
            dataset.folder = path.parent
            yield from records_of_files([path], options.get("column"))

    dataset = Dataset(records(), root)
    return dataset


def _without_exports(root: Path, names: Iterable[str]) -> list[str]:
    """An export into the data's own folder must not change the data of its rerun."""

    @cache
    def is_export(folder: Path) -> bool:
        if folder == folder.parent:
            return False
        is_own = folder.suffix == ".fp4mix-partial" or os.path.exists(root / folder / "fp4mix-manifest.json")
        return is_own or is_export(folder.parent)

    return [name for name in names if not is_export(Path(name).parent)]


def _open_folder(folder: Path, options: Mapping[str, str]) -> Dataset:
    location, card, split = str(folder), folder / "README.md", options.get("split")
    if "config" in options or (card.is_file() and re.match(r"---\n((?!---).*\n)*configs:", read_text(card))):
        return Dataset(_stream_dataset(location, options), folder, is_heavy=True)
    names = [
        Path(parent, name).relative_to(folder).as_posix()
        for parent, _, files in os.walk(folder)
        for name in files
        # What `map` and `filter` leave beside a saved dataset.
        if not re.fullmatch(r"cache-\w+\.arrow", name)
    ]
    names = _without_exports(folder, names)
    code, remarks = code_names(folder, names, _IMAGE_SUFFIXES) if not options else ([], [])
    if code:
        return Dataset(records_of_files((folder / name for name in code), None), folder, remarks=remarks)
    if _holds_images(folder, names):
        return Dataset(_stream_dataset(location, options, data_dir=location), folder, is_heavy=True)
    if not (names := data_names(names)):
        return Dataset(_stream_dataset(location, options), folder, is_heavy=True)
    if (split or "train") not in (splits := _by_split(folder, names)):
        # Notes such as eval_results.txt make no split.
        splits = _by_split(folder, of_one_kind(names, location))
    named = {name: files for name, files in splits.items() if name}
    if named and None in splits:
        _log.warning(f"Files of {folder} that name no split are not read: {', '.join(splits[None])[:200]}.")
    chosen = of_one_kind(_choose_split(named or {"train": splits[None]}, location, split), location)
    return Dataset(
        records_of_files((folder / name for name in chosen), options.get("column")), folder, remarks=remarks
    )


def _holds_images(folder: Path, names: list[str]) -> bool:
    """Whether these files, zipped or not, are images with no rows but their captions."""
    inner = [name for name in names if kind_of(name) != "ZIP"]
    for name in {*names} - {*inner}:
        # Reading its rows names the damage.
        with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(folder / name) as archive:
            inner += archive.namelist()
    data = data_names(inner)
    tables = [name for name in data if kind_of(name) != "text"]
    has_images = any(name.lower().endswith(_IMAGE_SUFFIXES) for name in inner)
    return has_images and all(Path(name).name in _CAPTIONS for name in tables or data)


def _by_split(folder: Path, names: list[str]) -> dict[str | None, list[str]]:
    splits = defaultdict(list)
    for name in names:
        if (folder / "dataset_dict.json").exists():
            split: str | None = name.partition("/")[0]
        elif sharded := re.match(r"data/(\w+)-\d{5}-of-\d{5}", name):
            split = sharded[1]
        else:
            split = next(filter(None, map(_SPLIT_WORDS.get, re.split(r"[-._ /\d]", name))), None)
        splits[split].append(name)
    return splits


def _choose_split(splits: Mapping[str, Split], location: str, split: str | None) -> Split:
    if split is None:
        split = next(iter(splits)) if len(splits) == 1 else "train"
    if split not in splits:
        raise InputError(
            f"{location} has no split `{split}`, only: {', '.join(map(str, splits))}. "
            "Put `:split=NAME` after its name."
        )
    return splits[split]


def _stream_dataset(location: str, options: Mapping[str, str], **images: str) -> Records:
    """`images` tells `datasets` where an image folder is."""
    try:
        for where, record in _dataset_records(location, options, images):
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


def _dataset_records(location: str, options: Mapping[str, str], images: Mapping[str, Any]) -> Records:
    """`datasets` only finds the files, if we can read them: it fails on rows whose types vary."""
    import datasets
    import fsspec

    # Or reading a local folder would send a usage count to Amazon S3.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    builder = datasets.load_dataset_builder(
        "imagefolder" if images else location, options.get("config"), **images
    )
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
