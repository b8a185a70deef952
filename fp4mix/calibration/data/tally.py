"""A few empty or broken rows are passed over and counted. Data that is half broken is refused."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from fp4mix.calibration.data.rows import BrokenRowError
from fp4mix.errors import InputError

# So many broken rows are judged without reading on.
_ENOUGH_TO_JUDGE = 1000

Result = TypeVar("Result")

_log = logging.getLogger(__name__)


@dataclass
class Tally:
    used: int = 0
    empty: int = 0
    broken: int = 0
    first_error: BrokenRowError | None = None

    def attempt(self, read: Callable[..., Result | None], *arguments: Any) -> Result | None:
        try:
            result = read(*arguments)
        except BrokenRowError as error:
            self.broken += 1
            self.first_error = self.first_error or error
            if self.broken >= _ENOUGH_TO_JUDGE:
                self._judge()
            return None
        self.used += result is not None
        self.empty += result is None
        return result

    def close(self) -> list[str]:
        """The warning, if any. It is published, so the cause, which quotes paths and data, is only logged."""
        self._judge()
        counts = [f"{self.empty:,} empty"] if self.empty else []
        if self.first_error:
            _log.warning(f"Passed over {self.first_error}")
            counts.append(f"{self.broken:,} broken, the first at {os.path.basename(self.first_error.where)}")
        total = self.used + self.empty + self.broken
        return (
            [f"Of {total:,} calibration rows, some were passed over: {'; '.join(counts)}."] if counts else []
        )

    def _judge(self) -> None:
        if self.first_error and self.broken >= self.used:
            others = f" {self.broken:,} of {self.broken + self.used:,} rows are broken." * (self.broken > 1)
            raise InputError(f"{self.first_error}{others}")
