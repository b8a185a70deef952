"""Records from a local text, JSON, CSV or Parquet file, read as a stream."""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Generator, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from fp4mix.calibration.rows import CONTENT_KEYS, fold_key
from fp4mix.errors import InputError
from fp4mix.inputs import open_text
from fp4mix.inputs.json_text import unique_keys

MAX_ROW_CHARACTERS = 8_000_000

# The place of each record, and the record.
Records = Generator[tuple[str, Any], None, None]

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv")
FILE_SUFFIXES = (*_JSON_SUFFIXES, *_TABLE_SUFFIXES, ".parquet", ".txt", ".md", ".raw")

_TEXT_PIECE = 1 << 20
_NOT_SPACE = re.compile(r"[^\s\ufeff]")
_DECODER = json.JSONDecoder(object_pairs_hook=unique_keys, strict=False)


def read_records(path: Path, column: str | None = None) -> Records:
    suffix = path.suffix.lower()
    if suffix in (".parquet", ".pq"):
        yield from _parquet_records(path)
        return
    with open_text(path) as file:
        start = file.read(4096)
        file.seek(0)
        if start.startswith("version https://git-lfs"):
            raise InputError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
        if "\0" in start or start.startswith("%PDF-"):
            raise InputError(f"{path} is not text. Save it as text, JSON Lines, CSV or Parquet.")
        # Editors add `.txt` to names, and JSON read as prose would calibrate on escapes.
        if suffix in _JSON_SUFFIXES or re.match(r'\s*(\[\s*)?\{\s*"', start):
            yield from _json_records(_JsonStream(file, path))
        elif suffix in _TABLE_SUFFIXES:
            yield from _table_records(file, path, (fold_key(column),) if column else CONTENT_KEYS)
        else:
            while piece := file.read(_TEXT_PIECE):
                yield str(path), (piece + file.readline(_TEXT_PIECE)).strip()


class _JsonStream:
    """JSON values one after another, so that a large array need not fit in memory."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self.file = file
        self.path = path
        self.text = ""
        self.position = 0
        self.line = 1
        self.ended = False

    @property
    def where(self) -> str:
        return f"{self.path}, line {self.line}"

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

    def value(self) -> tuple[str, Any]:
        self.peek()
        where = self.where
        too_long = InputError(
            f"{where}: a row is over the limit of {MAX_ROW_CHARACTERS:,} characters. Split it."
        )
        try:
            value, end = _DECODER.raw_decode(self.text, self.position)
        except json.JSONDecodeError as error:
            unterminated = error.msg.startswith("Unterminated") and not self.ended
            if unterminated or error.pos - self.position > MAX_ROW_CHARACTERS:
                raise too_long from None
            raise InputError(
                f"{where}: the row that starts here is not valid JSON ({error.msg}). Check its quotes, "
                "commas and brackets. Plain text belongs in a .txt file."
            ) from None
        except RecursionError:
            raise InputError(f"{where}: this row is nested too deeply. Is the file damaged?") from None
        except ValueError as error:
            raise InputError(f"{where}: {error}") from None
        if end - self.position > MAX_ROW_CHARACTERS:
            raise too_long
        self._advance(end)
        return where, value

    def _advance(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position


def _json_records(stream: _JsonStream) -> Records:
    in_array = stream.take("[")
    while stream.peek() not in ("", "]"):
        yield stream.value()
        stream.take(",")
    if in_array and not stream.take("]"):
        raise InputError(f"{stream.where}: the file ends before the array's `]`. Is it cut short?")
    if stream.peek():
        raise InputError(f"{stream.where}: more follows the last row. Give one array, or one object a line.")


def _table_records(file: TextIO, path: Path, wanted: tuple[str, ...]) -> Records:
    lines = iter(lambda: file.readline(MAX_ROW_CHARACTERS), "")
    above, heading = _find_heading(lines)
    if not heading:
        return
    delimiter = next(
        (
            mark
            for mark in ",;\t|"
            if {fold_key(cell.strip(' "\n')) for cell in heading.split(mark)} & {*wanted}
        ),
        None,
    )
    if delimiter is None:
        name = "text" if "text" in wanted else wanted[0]
        raise InputError(
            f"{path}, line {above + 1}: the header has no `{name}` column: "
            f"{heading.strip()[:200]!r}. Start the file with a header that names it, or put `:column=NAME` "
            "after the file's name."
        )
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    reader = csv.reader(chain([heading], lines), delimiter=delimiter, strict=True, skipinitialspace=True)
    header: list[str] = []
    where = f"{path}, line {above + 1}"
    try:
        for cells in reader:
            if not header:
                header = [fold_key(cell) for cell in cells]
                if twice := [name for name in wanted if header.count(name) > 1]:
                    raise InputError(f"{where}: two columns are called `{twice[0]}`. Keep one.")
            elif any(cell.strip() for cell in cells) and [fold_key(cell) for cell in cells] != header:
                if any(cells[len(header) :]) or any(name in wanted for name in header[len(cells) :]):
                    raise InputError(
                        f"{where}: this row has {len(cells)} cells and the header has {len(header)}. "
                        f"Put text that holds {delimiter!r} or a line break in double quotes."
                    )
                yield where, dict(zip(header, cells, strict=False))
            where = f"{path}, line {above + reader.line_num + 1}"
    except csv.Error as error:
        raise InputError(
            f"{where}: not valid CSV ({error}). Close each quoted cell, and double the quotes inside it."
        ) from None


def _find_heading(lines: Iterator[str]) -> tuple[int, str]:
    for above, line in enumerate(lines):
        # Excel writes `sep=;` above the header.
        if line.strip(",;\t \n") and not re.fullmatch(r'"?sep=."?\s*', line):
            return above, line
    return 0, ""


def _parquet_records(path: Path) -> Records:
    import pyarrow
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            batches = file.iter_batches(batch_size=64, use_threads=False)
            for number, record in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1):
                yield f"{path}, row {number}", record
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} cannot be read as Parquet ({error}). Download or save it again.") from None
