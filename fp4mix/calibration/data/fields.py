"""The values in a record, checked. Each function raises ValueError with the cause and the remedy."""

from __future__ import annotations

import base64
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fp4mix.errors import InputError
from fp4mix.inputs import parse_json

# An encoded image, or the file that holds it.
ImageSource = bytes | Path


def fold_key(key: Any) -> str:
    return str(key).strip().lower().replace(" ", "_").replace("-", "_")


def as_fields(record: Any, what: str) -> dict[str, Any]:
    if not isinstance(record, Mapping):
        raise ValueError(f"{what} should be an object with keys, but is {str(record)[:60]!r}.")
    fields = {fold_key(key): value for key, value in record.items()}
    if len(fields) < len(record):
        raise ValueError(f"two keys of {what} differ only in capitals or spaces. Keep one.")
    return fields


def as_text(value: Any, key: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"`{key}` should be text, but is {str(value)[:60]}.")
    if not value.isascii() and re.search("[\ud800-\udfff]", value):
        raise ValueError(f"`{key}` holds half of a character, such as a lone \\ud83d. Remove it.")
    return value


def as_list(value: Any, key: str) -> list[Any]:
    # Tables hold nested values as JSON text.
    if isinstance(value, str):
        try:
            value = parse_json(value.encode(errors="replace"), key)
        except InputError:
            raise ValueError(f"`{key}` should be a JSON list, but is {value[:60]!r}.") from None
    if not isinstance(value, list):
        raise ValueError(f"`{key}` should be a list, but is {str(value)[:60]}.")
    return value


def as_image(value: Any, folder: Path | None) -> ImageSource:
    if isinstance(value, Mapping):
        value = value.get("bytes") or value.get("path") or value.get("url")
    if isinstance(value, bytes):
        return value
    name = as_text(value, "image").strip()
    if name.startswith("data:"):
        return base64.b64decode(name.partition(",")[2])
    name = name.removeprefix("file://")
    if "://" in name or folder is None:
        raise ValueError(
            f"the image {name[:100]} is not part of the data, and is not fetched. Give a local file's path "
            "in a local data file, or a dataset with an image column."
        )
    return folder / name.replace("\\", "/")
