"""Which levels each ggml type has, and where every bit of a block goes.

A block is seen as a row of one-byte symbols: a code for each value, and the numbers that make up its scales.
A layout is a table that moves runs of bits between those symbols and the stored bytes.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np


class IntegerGrid(NamedTuple):
    """Whole numbers from `low` to `high`: 1 apart near zero, then 2 apart, then 4."""

    low: float
    high: float
    doubles_at: float = 256.0
    quadruples_at: float = 512.0


class Bits(NamedTuple):
    """`width` bits of a symbol, from `low_bit` up, stored from bit `position` of the block."""

    symbol: int
    low_bit: int
    width: int
    position: int


def sign_and_magnitude(magnitudes: Iterable[int]) -> tuple[int, ...]:
    """The level of each code, when the top bit is the sign."""
    positive = tuple(magnitudes)
    return (*positive, *(-level for level in positive))


INT8_LEVELS = (*range(128), *range(-128, 0))


def move_table(layout: Iterable[Bits]) -> np.ndarray:
    """Rows of (symbol, its shift, byte, its shift, mask), none of which crosses a byte."""
    rows = []
    for symbol, low_bit, width, position in layout:
        while width:
            byte, shift = divmod(position, 8)
            taken = min(width, 8 - shift)
            rows.append((symbol, low_bit, byte, shift, (1 << taken) - 1))
            low_bit, width, position = low_bit + taken, width - taken, position + taken
    return np.array(rows, np.int64)


def in_sequence(count: int, width: int, byte: int, first: int = 0) -> list[Bits]:
    """Symbols `first` onward, back to back."""
    return [Bits(first + index, 0, width, 8 * byte + index * width) for index in range(count)]


def in_planes(count: int, low_bit: int, width: int, span: int, byte: int) -> list[Bits]:
    """`span` symbols fill the lowest bits of `span` bytes, the next `span` the bits above, and so on."""
    layout = []
    for symbol in range(count):
        plane, offset = divmod(symbol, span)
        run, plane = divmod(plane, 8 // width)
        layout.append(Bits(symbol, low_bit, width, 8 * (byte + run * span + offset) + plane * width))
    return layout


def five_bit_codes(byte: int) -> list[Bits]:
    """Q5_0 and Q5_1: the 32 top bits, then the low nibbles."""
    top_bits = [Bits(symbol, 4, 1, 8 * byte + symbol) for symbol in range(32)]
    return top_bits + in_planes(32, 0, 4, 16, byte + 4)


def k_quant_scales() -> Iterator[Bits]:
    """Q4_K and Q5_K: two F16 numbers, then eight steps and eight shifts of 6 bits each in 12 bytes."""
    yield from in_sequence(4, 8, 0)
    for kind in (0, 1):
        for index in range(4):
            symbol, byte = 4 + 8 * kind + index, 4 + 4 * kind + index
            yield Bits(symbol, 0, 6, 8 * byte)
            yield Bits(symbol + 4, 4, 2, 8 * byte + 6)
            yield Bits(symbol + 4, 0, 4, 8 * (12 + index) + 4 * kind)
