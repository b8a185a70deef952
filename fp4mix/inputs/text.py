"""Text files in UTF-8, or in UTF-16 with a byte-order mark, with any line ending."""

import codecs
import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from fp4mix.errors import InputError

MAX_TEXT_CHARACTERS = 256_000_000
NOT_TEXT = "this is not UTF-8 text, nor UTF-16 with a byte-order mark"


@contextmanager
def decode_text(raw: io.BufferedReader, label: str) -> Iterator[TextIO]:
    """The text without its byte-order mark, with every line ending read as a newline."""
    head = raw.peek(4)
    try:
        with io.TextIOWrapper(raw, json.detect_encoding(head[:4])) as file:
            yield file
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding, "replace").split("\n")
        # The error holds only the piece that was being decoded, so lines can be counted only in the first.
        line = f", line {len(before)}" if error.object.startswith(head.removeprefix(codecs.BOM_UTF8)) else ""
        raise InputError(
            f"{label}{line}: {NOT_TEXT} (byte 0x{error.object[error.start]:02X} after {before[-1][-40:]!r}). "
            "Save the file as UTF-8."
        ) from None


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    try:
        with open(path, "rb") as raw, decode_text(raw, str(path)) as file:
            yield file
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Give a readable file.") from None


def read_text(path: Path, limit: int = MAX_TEXT_CHARACTERS) -> str:
    with open_text(path) as file:
        pieces, length = [], 0
        # One read of `limit` characters would reserve that much memory.
        while piece := file.read(1 << 20):
            pieces.append(piece)
            length += len(piece)
            if length > limit:
                raise InputError(f"{path} is over the limit of {limit:,} characters. Is it the right file?")
    return "".join(pieces)
