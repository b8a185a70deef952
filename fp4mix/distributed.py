"""Ranks that `accelerate launch` or `torchrun` started, joined through torch.distributed."""

from __future__ import annotations

import atexit
import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from fp4mix.errors import Fp4mixError
from fp4mix.ranks import Ranks

T = TypeVar("T")

# The leader may download or upload for hours while the others wait. A dead rank is noticed at once.
_PATIENCE = timedelta(hours=24)


class LaunchedRanks(Ranks):
    def __init__(self) -> None:
        self._lost = False
        # Failures that every rank met in the same call, and those that a rank announced from elsewhere.
        self._common: list[Exception] = []
        self._announced: list[Exception] = []
        if not dist.is_initialized():
            # NCCL needs a GPU for each process. Gloo takes CUDA tensors too, through host memory.
            own_gpus = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
            with self._talking():
                dist.init_process_group("cpu:gloo,cuda:nccl" if own_gpus else "gloo", timeout=_PATIENCE)
            atexit.register(dist.destroy_process_group)
        self.index, self.count = dist.get_rank(), dist.get_world_size()

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            if self._lost:
                raise RuntimeError("the connection was lost earlier")
            yield
        except (RuntimeError, ValueError) as error:
            self._lost = True
            raise Fp4mixError(
                "Another process of this launch stopped or cannot be reached. Start the same command again, "
                f"which goes on from the last finished layer. ({str(error).splitlines()[0][:200]})"
            ) from error

    def _exchange(self, value: Any) -> list[Any]:
        values = [None] * self.count
        with self._talking():
            dist.all_gather_object(values, value)
        return values

    def _meet(self, failure: Exception | None = None) -> None:
        """Comes before every exchange, so that a rank that failed elsewhere can still be heard."""
        failures = torch.tensor([failure is not None], dtype=torch.int32)
        with self._talking():
            dist.all_reduce(failures)
        if failures.item():
            first = next(error for error in self._exchange(failure and _portable(failure)) if error)
            self._announced.append(first)
            raise first

    def _reduce(self, tensor: Tensor, operation: Any) -> Tensor:
        self._meet()
        whole = tensor.contiguous()
        with self._talking():
            dist.all_reduce(whole, operation)
        return tensor.copy_(whole)

    def total(self, tensor: Tensor) -> Tensor:
        return self._reduce(tensor, dist.ReduceOp.SUM)

    def largest(self, tensor: Tensor) -> Tensor:
        # A maximum may drop NaN, and it keeps Inf.
        return self._reduce(tensor.nan_to_num_(torch.inf, torch.inf, -torch.inf), dist.ReduceOp.MAX)

    def from_all(self, work: Callable[[], T]) -> list[T]:
        result, failure = None, None
        try:
            result = work()
        except Exception as error:
            failure = error
        self._meet()
        outcomes = self._exchange((result, failure and _portable(failure)))
        if first := failure or next((error for _, error in outcomes if error), None):
            self._common.append(first)
            raise first
        return [result for result, _ in outcomes]

    def from_leader(self, work: Callable[[], T]) -> T:
        results: list[Any] = self.from_all(work if self.leads else lambda: None)
        return results[0]

    def is_common(self, failure: Exception) -> bool:
        return failure in self._common

    def announce(self, failure: Exception) -> None:
        if not (self.is_common(failure) or failure in self._announced):
            with suppress(Exception):
                self._meet(failure)


def _portable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:  # Any class may refuse in its own way.
        return Fp4mixError(f"{type(error).__name__}: {error}")
