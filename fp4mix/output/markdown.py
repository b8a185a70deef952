"""Markdown in which other people's text stays text, and generated sections stand beside users' edits."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterable, Mapping, Sequence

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


METADATA = "metadata"

_SECTION = re.compile(
    r"^<!-- fp4mix:(?P<name>[a-z]+) (?P<sum>[0-9a-f]{8}) -->\n(?P<text>.*?)^<!-- /fp4mix:(?P=name) -->$",
    re.DOTALL | re.MULTILINE,
)
_METADATA = re.compile(
    rf"\A---\n# fp4mix:(?P<name>{METADATA}) (?P<sum>[0-9a-f]{{8}})\n(?P<text>.*?)^---$",
    re.DOTALL | re.MULTILINE,
)


def compose(sections: Mapping[str, str]) -> str:
    return "\n\n".join(_wrap(name, text) for name, text in sections.items()) + "\n"


def refresh(card: str, sections: Mapping[str, str]) -> tuple[str, list[str]]:
    """The card with its untouched sections up to date, and the names of the others."""
    refreshed = set()

    def replace(found: re.Match[str]) -> str:
        if found["name"] not in sections or not _is_untouched(found):
            return found[0]
        refreshed.add(found["name"])
        return _wrap(found["name"], sections[found["name"]])

    card = _SECTION.sub(replace, _METADATA.sub(replace, card))
    return card, [name for name in sections if name not in refreshed]


def is_unedited(card: str) -> bool:
    """Whether the card holds untouched sections and nothing else."""
    for pattern in (_METADATA, _SECTION):
        card = pattern.sub(lambda found: "" if _is_untouched(found) else found[0], card)
    return not card.strip()


def _wrap(name: str, text: str) -> str:
    text = text.strip()
    label = f"fp4mix:{name} {_checksum(text)}"
    if name == METADATA:
        return f"---\n# {label}\n{text}\n---"
    return f"<!-- {label} -->\n\n{text}\n\n<!-- /fp4mix:{name} -->"


def _is_untouched(found: re.Match[str]) -> bool:
    return _checksum(found["text"]) == found["sum"]


def _checksum(text: str) -> str:
    # Editors change white space on saving, which is no edit.
    return f"{zlib.crc32(''.join(text.split()).encode()):08x}"
