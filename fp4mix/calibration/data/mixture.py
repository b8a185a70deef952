"""Blend the samples of several sources, so that each has its share of the tokens."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence


def blend(lengths: Sequence[Sequence[int]], shares: Sequence[float], count: int) -> list[tuple[int, int]]:
    """Up to `count` samples, each as its source's number and its place there. `lengths` are in tokens.

    Every source gets one. Then the source furthest behind its share gives its next, so any start of the
    result is in proportion too. When a source runs out, the others go on.
    """
    waiting = [deque(enumerate(own)) for own in lengths]
    tokens, chosen = [0] * len(lengths), list[tuple[int, int]]()

    def progress(source: int) -> tuple[bool, float]:
        return tokens[source] > 0, (tokens[source] + waiting[source][0][1] / 2) / shares[source]

    while len(chosen) < count and (left := [source for source, own in enumerate(waiting) if own]):
        source = min(left, key=progress)
        place, length = waiting[source].popleft()
        tokens[source] += length
        chosen.append((source, place))
    return chosen
