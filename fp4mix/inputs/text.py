"""Text files in any Unicode encoding, with any line ending."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from fp4mix.errors import InputError

MAX_TEXT_CHARACTERS = 256_000_000


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """The file without its byte-order mark, with every line ending read as a newline."""
    try:
        with open(path, "rb") as raw:
            encoding = json.detect_encoding(raw.peek(4)[:4])
            try:
                with io.TextIOWrapper(raw, encoding) as file:
                    yield file
            except UnicodeDecodeError as error:
                raise InputError(
                    f"{path}{_undecodable_line(path, encoding)}: this is not UTF-8 or UTF-16 text "
                    f"(byte 0x{error.object[error.start]:02X}). Save the file as UTF-8."
                ) from None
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


def _undecodable_line(path: Path, encoding: str) -> str:
    # A pipe cannot be read twice.
    if Path(path).is_file():
        with open(path, encoding=encoding, errors="replace") as file:
            number = 1
            while piece := file.read(1 << 20):
                before, bad, _ = piece.partition("\ufffd")
                number += before.count("\n")
                if bad:
                    return f", line {number}"
    return ""
