"""How often the scored text goes beyond what a static scale can hold."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Clipping:
    # The scale's tensor. Matrices that share one in vLLM go by the first, and experts by `*`.
    name: str
    # Of the tokens that met the scale, those with a value beyond its range.
    share: float
    # The largest value over that range.
    peak: float


@dataclass
class ClipCount:
    name: str
    limit: float
    tokens: int = 0
    clipped: int = 0
    largest: float = 0.0

    def around(
        self, rounding: Callable[[Tensor], Tensor], axes: tuple[int, ...] = (-1,)
    ) -> Callable[[Tensor], Tensor]:
        """The same rounding, counted. `axes` hold one token's values."""

        def counted(values: Tensor) -> Tensor:
            largest = values.abs().amax(axes)
            self.tokens += largest.numel()
            self.clipped += int((largest > self.limit).sum())
            self.largest = max(self.largest, float(largest.max()))
            return rounding(values)

        return counted


def summarize_clipping(by_rank: Iterable[Sequence[ClipCount]]) -> list[Clipping]:
    return [
        Clipping(
            name=counts[0].name,
            share=sum(each.clipped for each in counts) / tokens,
            peak=max(each.largest for each in counts) / counts[0].limit,
        )
        for counts in zip(*by_rank, strict=True)
        if (tokens := sum(each.tokens for each in counts))
    ]
