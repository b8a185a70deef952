"""What the unquantized model showed in one stage: the static scales and the report come from it."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from fp4mix.recipes.plan import Entry, Plan


@dataclass(frozen=True)
class Inputs:
    """What a matrix was given in the unquantized model."""

    amax: float
    # For each column. None: the rounding did not call for them.
    mean_squares: np.ndarray | None
    tokens: int
    # The first percentile of the largest magnitudes of NVFP4's blocks. Zero: no recipe called for it.
    quiet: float = 0.0


@dataclass
class Findings:
    # By weight name.
    inputs: dict[str, Inputs] = field(default_factory=dict)
    # The largest magnitudes among the keys and among the values, if the layer attends.
    cache_amaxes: list[float] = field(default_factory=list)
    # The tokens routed to each expert, if it has experts.
    routed_tokens: list[int] = field(default_factory=list)

    def of_quantized(self, plan: Plan) -> list[tuple[Entry, Inputs]]:
        pairs = ((plan.entries.get(name), inputs) for name, inputs in self.inputs.items())
        return [(entry, inputs) for entry, inputs in pairs if entry and entry.format]
