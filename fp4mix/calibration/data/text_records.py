"""Records from JSON, CSV or plain text, read as a stream."""

from __future__ import annotations

import csv
import io
import json
import logging
import re
from collections.abc import Iterator
from itertools import chain, islice, tee
from typing import Any, TextIO

from fp4mix.calibration.data.rows import CONTENT_KEYS, Records, fold_key, used_keys
from fp4mix.errors import InputError
from fp4mix.inputs.json_text import unique_keys
from fp4mix.inputs.text import NOT_TEXT

MAX_ROW_CHARACTERS = 8_000_000

_TEXT_PIECE = 1 << 20
_HEADER_LINES = 30
_NOT_SPACE = re.compile(r"[^\s\ufeff]")
_NEXT_ROW = re.compile(r"\n(?=[ \t]*\{|[^\s\]}])")
_NEXT_OBJECT = re.compile(r'[\s,]*\{\s*"')
_COMMENT = re.compile(r"\s*(#|//)\s*\w")
_DECODER = json.JSONDecoder(object_pairs_hook=unique_keys, strict=False)

_log = logging.getLogger(__name__)


def text_records(file: TextIO, name: str, kind: str | None, column: str | None) -> Records:
    pieces = iter(lambda: file.read(_TEXT_PIECE) + file.readline(_TEXT_PIECE), "")
    head = next(pieces, "")
    if "\0" in head[:4096] or head.startswith("%PDF-"):
        cause = "it holds NUL characters" if "\0" in head else "it is a PDF"
        raise InputError(f"{name}: {NOT_TEXT} ({cause}). Save it as UTF-8 text, JSON Lines, CSV or Parquet.")
    wanted = (fold_key(column),) if column else CONTENT_KEYS
    if kind == "JSON" or starts_with_json_rows(head, wanted):
        yield from _json_records(_JsonStream(head, file, name))
    elif kind == "CSV":
        rest = iter(lambda: file.readline(MAX_ROW_CHARACTERS), "")
        yield from _table_records(chain(io.StringIO(head + next(rest, "")), rest), name, wanted)
    else:
        yield from ((name, text) for piece in chain([head], pieces) if (text := piece.strip()))


def starts_with_json_rows(text: str, wanted: tuple[str, ...] = CONTENT_KEYS) -> bool:
    """Editors add `.txt` to names, and JSON read as prose would calibrate on escapes."""
    if not (opening := re.match(r"\s*(\[\s*)?(?=\{)", text)):
        return False
    try:
        first, end = _DECODER.raw_decode(text, opening.end())
    except (ValueError, RecursionError):
        return False
    if _NEXT_OBJECT.match(text, end):
        return True
    follows = _NOT_SPACE.search(text, end)
    return any(fold_key(key) in wanted for key in first) and (not follows or follows[0] in "{,]")


def _too_long(where: str) -> InputError:
    return InputError(f"{where}: a row is over the limit of {MAX_ROW_CHARACTERS:,} characters. Split it.")


class _JsonStream:
    """JSON values one after another, so that a large array need not fit in memory."""

    def __init__(self, head: str, file: TextIO, name: str) -> None:
        self.file = file
        self.name = name
        self.text = head
        self.position = 0
        self.line = 1
        self.ended = False

    @property
    def where(self) -> str:
        return f"{self.name}, line {self.line}"

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while True:
            found = _NOT_SPACE.search(self.text, self.position)
            self._advance(found.start() if found else len(self.text))
            if self.ended or len(self.text) - self.position > MAX_ROW_CHARACTERS:
                return self.text[self.position : self.position + 1]
            more = self.file.read(MAX_ROW_CHARACTERS)
            self.text, self.position, self.ended = self.text[self.position :] + more, 0, not more

    def take(self, character: str) -> bool:
        if found := self.peek() == character:
            self.position += 1
        return found

    def value(self) -> Any:
        try:
            value, end = _DECODER.raw_decode(self.text, self.position)
        except json.JSONDecodeError as error:
            unterminated = error.msg.startswith("Unterminated") and not self.ended
            if unterminated or error.pos - self.position > MAX_ROW_CHARACTERS:
                raise _too_long(self.where) from None
            raise ValueError(
                f"the row that starts here is not valid JSON ({error.msg}). Check its quotes, commas and "
                "brackets. Plain text belongs in a .txt file."
            ) from None
        except RecursionError:
            raise ValueError("this row is nested too deeply. Is the file damaged?") from None
        if end - self.position > MAX_ROW_CHARACTERS:
            raise _too_long(self.where)
        self._advance(end)
        return value

    def skip_row(self) -> None:
        found = _NEXT_ROW.search(self.text, self.position)
        self._advance(found.end() if found else len(self.text))

    def _advance(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position


def _json_records(stream: _JsonStream) -> Records:
    in_array = stream.take("[")
    while stream.peek() not in ("", "]"):
        where = stream.where
        try:
            record = stream.value()
        except ValueError as error:
            # Only a file of one row a line shows where the next row starts.
            if in_array:
                raise InputError(f"{where}: {error}") from None
            record = error
            stream.skip_row()
        yield where, record
        stream.take(",")
    if in_array and not stream.take("]"):
        raise InputError(f"{stream.where}: the file ends before the array's `]`. Is it cut short?")
    if stream.peek():
        raise InputError(f"{stream.where}: more follows the last row. Give one array, or one object a line.")


def _table_records(lines: Iterator[str], name: str, wanted: tuple[str, ...]) -> Records:
    top = list(islice(lines, _HEADER_LINES))
    if not "".join(top).strip():
        return
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    above, delimiter, header = _find_header(top, name, wanted)
    if twice := [key for key in wanted if header.count(key) > 1]:
        raise InputError(f"{name}, line {above + 1}: two columns are called `{twice[0]}`. Keep one.")
    # Excel writes `sep=;` above the header.
    if any(line.strip(",;\t \n") and "sep=" not in line for line in top[:above]):
        _log.warning(f"{name}: line {above + 1} is taken as the header, and the lines above it are not read.")
    needed = wanted if len(wanted) == 1 else used_keys(header)
    lines, number = chain(top[above + 1 :], lines), above + 2
    while True:
        lines, ahead = tee(lines)
        reader = csv.reader(ahead, delimiter=delimiter, strict=True, skipinitialspace=True)
        where = f"{name}, line {number}"
        try:
            cells, used = next(reader), reader.line_num
            next(islice(lines, used - 1, None))
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise _too_long(where) from None
            # Its writer quotes nothing, or left a quote open: the row is this line as it stands.
            cells, used = next(lines).removesuffix("\n").split(delimiter), 1
        number += used
        if not "".join(cells).strip() or [fold_key(cell) for cell in cells] == header:
            continue
        if any(cells[len(header) :]) or any(key in needed for key in header[len(cells) :]):
            cause = f"this row has {len(cells)} cells and the header has {len(header)}."
            yield (
                where,
                ValueError(f"{cause} Put text that holds {delimiter!r} or a line break in double quotes."),
            )
        else:
            yield where, dict(zip(header, cells, strict=False))


def _as_header(line: str, wanted: tuple[str, ...]) -> tuple[str, list[str]] | None:
    """The separator that splits a wanted column off this line, and the cells."""
    # The last stands for none: in a single column, commas and tabs are text.
    for delimiter in [*(mark for mark in ",;\t|" if mark in line), "\x1f"]:
        cells = next(csv.reader([line[:_TEXT_PIECE]], delimiter=delimiter, skipinitialspace=True), [])
        if {*(header := [fold_key(cell) for cell in cells])} & {*wanted}:
            return delimiter, header
    return None


def _find_header(top: list[str], name: str, wanted: tuple[str, ...]) -> tuple[int, str, list[str]]:
    """Its index, separator and cells. A title or comment may name a column too, and so may a row."""
    above, delimiter, header = 0, "", list[str]()
    for index, line in enumerate(top):
        if header and _COMMENT.match(line):
            continue
        mark, cells = _as_header(line, wanted) or ("", [])
        if cells and not header:
            above, delimiter, header = index, mark, cells
        elif cells and not any(map(str.isdecimal, cells)):
            if _COMMENT.match(top[above]):
                return index, mark, cells
            if len(cells) > 1 and (len(cells) != len(header) or (cells[-1] and not header[-1])):
                raise InputError(
                    f"{name}, line {above + 1}: either this or line {index + 1} could be the header. "
                    "Remove the title above the header, or put the row's text in double quotes."
                )
        if header and index > above and (delimiter in line.rstrip(f"{delimiter} \n") or '"' in line):
            break  # The rows have begun.
    if header:
        return above, delimiter, header
    raise InputError(
        f"{name}, line 1: the header has no `{'text' if 'text' in wanted else wanted[0]}` column: "
        f"{''.join(top).strip()[:200]!r}. Start the file with a header that names it, or put `:column=NAME` "
        "after the file's name."
    )
