"""A few experts of one layer, held in memory together with the tokens that are routed to them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from fp4mix.calibration.tracks import Track, Workbench
from fp4mix.models.weights import Weight
from fp4mix.network.forward import EXPERT_TOKENS, Routing
from fp4mix.network.layers import Expert, RoutedStep

# The most numbers that a wave's weights and covariances may have. Solving takes about five times that.
_CPU_NUMBERS, _GPU_NUMBERS = 1 << 24, 1 << 29


@dataclass(frozen=True)
class Wave:
    """Neighbouring experts that have the same shapes and formats."""

    step: RoutedStep
    routing: Routing
    numbers: Sequence[int]
    # The source's matrices, each [experts, rows, columns]: the ups and then the down.
    matrices: Sequence[Tensor]

    def weights(self, role: int) -> list[Weight]:
        """The weights behind `matrices[role]`."""
        return [_weights(self.step.experts[number])[role] for number in self.numbers]

    def runs(self) -> Iterator[tuple[int, Tensor, Tensor]]:
        """An expert's place in the wave, some of its tokens, and the router's weights for them."""
        for place, number in enumerate(self.numbers):
            tokens, shares = self.routing.tokens[number], self.routing.shares[number]
            for start in range(0, len(tokens), EXPERT_TOKENS):
                yield place, tokens[start : start + EXPERT_TOKENS], shares[start : start + EXPERT_TOKENS]


def load_waves(
    step: RoutedStep, routing: Routing, tracks: Sequence[Track], bench: Workbench
) -> Iterator[Wave]:
    def kind(number: int) -> object:
        weights = _weights(step.experts[number])
        entries = [track.plan.entries.get(weight.name) for track in tracks for weight in weights]
        return [weight.shape for weight in weights], [entry and entry.format_name for entry in entries]

    for _, alike in groupby(range(len(step.experts)), kind):
        numbers = list(alike)
        size = _wave_size(step, step.experts[numbers[0]], bench)
        for start in range(0, len(numbers), size):
            chosen = numbers[start : start + size]
            roles = zip(*(_weights(step.experts[number]) for number in chosen), strict=True)
            matrices = [torch.stack([bench.loader.rows(weight) for weight in role]) for role in roles]
            yield Wave(step, routing, chosen, matrices)


def _weights(expert: Expert) -> tuple[Weight, ...]:
    return (*expert.ups, expert.down)


def _wave_size(step: RoutedStep, expert: Expert, bench: Workbench) -> int:
    numbers = sum(weight.parameters for weight in _weights(expert)) + sum(
        side**2 for side in expert.down.shape
    )
    fitting = (_CPU_NUMBERS if bench.loader.device.type == "cpu" else _GPU_NUMBERS) // numbers
    # Each wave undoes drift that the waves before it left, so a token's experts should seldom share one.
    apart = len(step.experts) // bench.reference.arrays["chosen"].row_shape[0]
    return max(min(fitting, apart), bench.ranks.count)
