"""What the checks found."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

_NUMBER = re.compile(r"-?\d[\d.,]*(e[-+]\d+)?")
_SHOWN_OF_A_KIND = 20


@dataclass
class Findings:
    """Each is a sentence that names a tensor or a file."""

    # The model is wrong, or does not load.
    problems: list[str] = field(default_factory=list)
    # vLLM copes with these and other tools write them. fp4mix never does, so in its exports they are damage.
    oddities: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    made_by_fp4mix: bool = False

    def all_problems(self) -> list[str]:
        return list(dict.fromkeys(self.problems + (self.oddities if self.made_by_fp4mix else [])))

    def all_warnings(self) -> list[str]:
        return list(dict.fromkeys(([] if self.made_by_fp4mix else self.oddities) + self.warnings))


def condense(sentences: Sequence[str]) -> list[str]:
    """For people to read: one fault may come back in each of 28,000 matrices."""
    kinds = [_NUMBER.sub("", sentence) for sentence in sentences]
    totals, seen, lines = Counter(kinds), Counter[str](), []
    for kind, sentence in zip(kinds, sentences, strict=True):
        seen[kind] += 1
        if seen[kind] == _SHOWN_OF_A_KIND < totals[kind]:
            lines.append(f"{sentence} And {totals[kind] - seen[kind]:,} more like it.")
        elif seen[kind] <= _SHOWN_OF_A_KIND:
            lines.append(sentence)
    return lines
