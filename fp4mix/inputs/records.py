"""Versioned JSON files that an export holds, and writing a file whole or not at all."""

from __future__ import annotations

import os
import uuid
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from fp4mix.errors import InputError
from fp4mix.inputs.json_text import parse_json


class NewerVersionError(InputError):
    """The file is not damaged: a later fp4mix wrote it."""


class Record(BaseModel):
    # Unknown keys are refused, so a new key needs a new version of the file.
    # Schemas are built on first use, which keeps the commands' start short.
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, ser_json_inf_nan="strings")


RecordT = TypeVar("RecordT", bound=Record)


def parse_record(kind: type[RecordT], data: bytes, *, where: object, version: int, remedy: str) -> RecordT:
    """Parse a JSON object whose `version` is at most ours. `remedy` ends the message for a damaged one."""
    fields = parse_json(data, str(where), remedy)
    found = fields.get("version") if isinstance(fields, dict) else None
    if type(found) is not int or found < 1:
        raise InputError(f"{where} has no version number. {remedy}")
    if found > version:
        raise NewerVersionError(
            f"{where} has version {found}, and this fp4mix reads up to version {version}. Upgrade fp4mix."
        )
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        raise InputError(f"{where} is damaged at {key}: {first['msg']}. {remedy}") from None


def replace_text(path: Path, text: str) -> None:
    """Write by rename, so that a crash or a full disk leaves the old file."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        partial.write_bytes(text.encode())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
