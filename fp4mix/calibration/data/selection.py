"""Which rows are used, and how their tokens are cut and ordered. The same data always gives the same."""

from __future__ import annotations

import heapq
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import TypeVar

from fp4mix.calibration.data.rows import Row

# A passage holds about four samples' worth of ordinary text.
PASSAGE_CHARACTERS_PER_TOKEN = 16
_SHORTEST_PASSAGE = 4096
# What a row costs in memory, beyond its text.
_ROW_OVERHEAD = 32

Item = TypeVar("Item")


def passages(row: Row, seq_len: int) -> Iterator[Row]:
    """A long text in pieces that end at a line or a word, so that no one document crowds out the rest."""
    size = max(seq_len * PASSAGE_CHARACTERS_PER_TOKEN, _SHORTEST_PASSAGE)
    text, start = row.text, 0
    while not row.images and len(text) - start > 2 * size:
        ends = (text.find(mark, start + size, start + 2 * size) for mark in ("\n", " "))
        end = next((end + 1 for end in ends if end >= 0), start + size)
        yield replace(row, text=text[start:end])
        start = end
    yield replace(row, text=text[start:]) if start else row


def draw_rows(rows: Iterable[Row], samples: int, seq_len: int, scan: int) -> tuple[list[Row], bool]:
    """Several times the rows needed, drawn evenly from the first `scan` characters, in random order.

    Also says whether the data went on beyond those.
    """
    passage = seq_len * PASSAGE_CHARACTERS_PER_TOKEN
    room = 4 * samples * passage
    chance = random.Random(0)
    kept: list[tuple[float, int, int, Row]] = []
    held, unread = 0, False
    for index, row in enumerate(chain.from_iterable(passages(row, seq_len) for row in rows)):
        if unread := scan < 0:
            break
        # A row with images or token ids gives one sample, whatever its length.
        size = passage if row.images or row.input_ids else len(row.text) + _ROW_OVERHEAD
        size += sum(len(message["content"]) for message in row.messages if not row.images)
        size = min(size, passage)
        heapq.heappush(kept, (chance.random(), index, size, row))
        held += size
        scan -= size
        while held - kept[0][2] >= room:
            held -= heapq.heappop(kept)[2]
    return [row for *_, row in sorted(kept, reverse=True)], unread


def cut(documents: Iterable[Sequence[int]], length: int) -> tuple[list[list[int]], list[int]]:
    """Runs of `length` tokens and a remainder. Only short documents and the ends of long ones share a run."""
    runs: list[list[int]] = []
    ends: list[int] = []
    for tokens in documents:
        whole = len(tokens) // length * length
        runs += [list(tokens[start : start + length]) for start in range(0, whole, length)]
        ends += tokens[whole:]
        if len(ends) >= length:
            runs.append(ends[:length])
            ends = ends[length:]
    return runs, ends


def interleave(groups: Iterable[Sequence[Item]]) -> list[Item]:
    """All items, ordered so that every prefix holds each group's share, from all over the group."""
    chance = random.Random(1)
    placed: list[tuple[float, Item]] = []
    for group in groups:
        offset = chance.random()
        # Only `random()` is promised to give the same numbers in every Python.
        shuffled = sorted(group, key=lambda _: chance.random())
        placed += [((rank + offset) / len(group), item) for rank, item in enumerate(shuffled)]
    return [item for _, item in sorted(placed, key=lambda pair: pair[0])]
