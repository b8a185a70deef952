"""What the steps of a calibration pass work with."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from torch import Tensor

from fp4mix.calibration.results import Sink
from fp4mix.network.loader import Loader
from fp4mix.network.stream import Stream
from fp4mix.ranks import Ranks
from fp4mix.recipes.plan import Entry, Plan


@dataclass(eq=False)
class Track:
    """One plan's share of a pass that may serve several."""

    plan: Plan
    sink: Sink
    # Work for this track alone goes inside `with track.guard():`, so that its failure spares the others.
    guard: Callable[[], AbstractContextManager[object]]
    failed: Callable[[], bool]
    # The activations of the model as rounded so far. Only `gptq` has them.
    stream: Stream | None = None

    @property
    def rounds(self) -> bool:
        """Whether calibration rounds the weights. Otherwise it only reports their inputs."""
        return self.plan.rounding in ("weighted", "gptq")

    def quantized(self, names: Iterable[str]) -> list[Entry]:
        entries = (self.plan.entries.get(name) for name in names)
        return [entry for entry in entries if entry and entry.format]


@dataclass(frozen=True)
class Workbench:
    # The activations of the unquantized model, for this rank's samples.
    reference: Stream
    loader: Loader
    ranks: Ranks
    # For each of its tokens, whether it may guide rounding.
    counts: Tensor
    # What such a token is worth as evidence of the inputs that other text will bring.
    token_worth: float
