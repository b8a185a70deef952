"""The processes that share a job. This class is the single process; all ranks make the same calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")


class Ranks:
    index = 0
    count = 1

    @property
    def leads(self) -> bool:
        """The leader alone writes the output."""
        return self.index == 0

    def mine(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.index :: self.count]

    def total(self, tensor: Tensor) -> Tensor:
        """The sum over the ranks, in place."""
        return tensor

    def largest(self, tensor: Tensor) -> Tensor:
        """The maximum over the ranks, in place. NaN on any rank comes back not finite."""
        return tensor

    def from_all(self, work: Callable[[], T]) -> list[T]:
        """Every rank does its `work` and gets all the results. A failure on one is raised on all."""
        return [work()]

    def from_leader(self, work: Callable[[], T]) -> T:
        """The leader does `work`, and every rank gets its result or its failure."""
        return work()


def join_ranks() -> Ranks:
    return Ranks()
