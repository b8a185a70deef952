"""Markdown in which other people's text stays text."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

# Markup anywhere; a list or a rule at the start; emphasis at a word's edge; a bare address.
_MARKUP = re.compile(r"[\\`*\[\]<>&|~$#@]|\A[-+=]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


def text(value: object) -> str:
    escaped = _MARKUP.sub(r"\\\g<0>", _one_line(value))
    return re.sub(r"\A(\d+)([.)]) ", r"\1\\\2 ", escaped)


def code(value: object) -> str:
    line = _one_line(value)
    ticks, gap = _backticks(line, 1), " " * ("`" in line)
    return f"{ticks}{gap}{line}{gap}{ticks}"


def code_block(body: str, language: str) -> str:
    ticks = _backticks(body, 3)
    return f"{ticks}{language}\n{body.rstrip()}\n{ticks}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]], *, text_columns: int) -> str:
    """The columns after the first `text_columns` hold numbers, and are aligned to the right."""
    rule = ["---" if index < text_columns else "---:" for index in range(len(header))]
    # A bar ends a cell even inside a code span.
    lines = ([re.sub(r"(?<!\\)\|", r"\\|", cell) for cell in row] for row in (header, rule, *rows))
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _one_line(value: object) -> str:
    return " ".join("".join(char if char.isprintable() else " " for char in str(value)).split())


def _backticks(body: str, fewest: int) -> str:
    return "`" * max([fewest, *(len(run) + 1 for run in re.findall("`+", body))])
