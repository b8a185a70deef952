"""Generated sections in a file that users edit.

Each section carries a checksum of its text. A refresh replaces the sections that still match theirs, and
leaves everything else as it is: text between sections, edited sections, and the absence of deleted ones.
"""

from __future__ import annotations

import re
import zlib
from collections.abc import Mapping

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
