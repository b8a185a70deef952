"""How long work tells its caller where it is."""

from __future__ import annotations

from collections.abc import Callable

# Takes what is being done, and the share of the whole that is finished, from 0 to 1.
Progress = Callable[[str, float], None]


def no_progress(activity: str, finished: float) -> None:
    """For callers that show none."""
