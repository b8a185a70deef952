"""How work reports to its caller: failures that users see as a message, and progress."""

from __future__ import annotations

from collections.abc import Callable


class Fp4mixError(Exception):
    """The work failed. The message names the cause and the remedy. The command exits with 1."""


class InputError(Fp4mixError):
    """The input was refused. The command exits with 2."""


class DeadEndError(InputError):
    """No rerun could go on with the work done so far, so it is not kept."""


class DamagedWeightsError(DeadEndError):
    """The source's weights need repair, which will make any work done on them stale."""


def explain_exhaustion(error: Exception) -> Exception:
    """Running out of memory as a message with a remedy. Any other error as it is."""
    # torch's class is known by name, because importing torch takes seconds.
    if type(error).__name__ == "OutOfMemoryError":
        return Fp4mixError("The GPU ran out of memory. Free it of other programs, or pass --device cpu.")
    if isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error):
        return Fp4mixError("Out of memory. Close other programs, or use shorter samples.")
    return error


# Takes what is being done, and the share of the whole that is finished, from 0 to 1.
Progress = Callable[[str, float], None]


def no_progress(activity: str, finished: float) -> None:
    """For callers that show none."""
