"""Records from whatever `datasets` loads, streamed: a Hub dataset, a folder, or an archive."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fp4mix.calibration.data_files import Records
from fp4mix.errors import InputError

ARCHIVE_SUFFIXES = (".arrow", ".bz2", ".gz", ".tar", ".xz", ".zip", ".zst")


def stream_dataset(location: str, options: Mapping[str, str]) -> Records:
    try:
        dataset = _choose_split(_open(location, options.get("config")), location, options.get("split"))
        # Images stay encoded, which is some ten times smaller.
        stream = dataset.to_iterable_dataset() if hasattr(dataset, "to_iterable_dataset") else dataset
        for number, record in enumerate(stream.decode(False) if stream.features else stream, 1):
            images = {key: _fetch_images(record[key]) for key in ("image", "images") if key in record}
            yield f"{location}, row {number}", record | images
    except InputError:
        raise
    except Exception as error:  # `datasets` passes on the errors of many libraries.
        cause = " ".join(str(error).split())[:400]
        raise InputError(
            f"{location!r} cannot be loaded as a calibration dataset ({type(error).__name__}: {cause}). "
            "Check the name or the path. Options follow the name: `NAME:config=CONFIG,split=SPLIT`."
        ) from None


def _open(location: str, config: str | None) -> Any:
    import datasets

    # Or reading a local folder would send a usage count to Amazon S3.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    path = Path(location)
    if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
        return datasets.load_from_disk(location)
    if path.is_file():
        return datasets.load_dataset(str(path.parent.absolute()), data_files=path.name, streaming=True)
    return datasets.load_dataset(location, config, streaming=True)


def _choose_split(loaded: Any, location: str, split: str | None) -> Any:
    splits = loaded if isinstance(loaded, dict) else {"train": loaded}
    if split is None:
        split = str(next(iter(splits))) if len(splits) == 1 else "train"
    if split not in splits:
        raise InputError(
            f"{location} has no split `{split}`, only: {', '.join(map(str, splits))}. "
            "Put `:split=NAME` after its name."
        )
    return splits[split]


def _fetch_images(value: Any) -> Any:
    """A streamed image folder gives each image as a path within the dataset."""
    if isinstance(value, list):
        return [_fetch_images(item) for item in value]
    if isinstance(value, dict) and not value.get("bytes") and "://" in (value.get("path") or ""):
        import fsspec

        with fsspec.open(value["path"]) as file:
            return file.read()
    return value
