"""The processes that share a job. This class is the single process; all ranks make the same calls."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, TypeVar

from fp4mix.errors import InputError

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

    def is_common(self, failure: Exception) -> bool:
        """Whether every rank met this failure in the same call, so that all can go on in step."""
        return True

    def announce(self, failure: Exception) -> None:
        """Have the other ranks raise this failure from their next call."""


@cache
def join_ranks() -> Ranks:
    """The processes that a launcher started together, or else this one alone."""
    size = os.environ.get("WORLD_SIZE", "").strip() or "1"
    if not size.isdecimal():
        raise InputError(f"WORLD_SIZE is {size!r}, not a number of processes. Unset it, or use a launcher.")
    if int(size) == 1:
        return Ranks()
    from fp4mix.distributed import LaunchedRanks

    return LaunchedRanks()


def is_follower() -> bool:
    """Whether this process shares its work with a leader. A launcher's variables alone do not say so."""
    return join_ranks.cache_info().currsize > 0 and not join_ranks().leads
