"""The geometry of the report's charts: values by layer, on a logarithmic axis."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

WIDTH, HEIGHT = 920, 260
LEFT, RIGHT, TOP, BOTTOM = 84, 906, 12, 222
# A logarithmic axis has no place for zero, so zeros get a row of their own below it.
_ZERO_ROW = 22


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    layer: int
    value: float


@dataclass(frozen=True)
class Chart:
    lines: dict[str, list[Point]]
    # Positions, and the layer or value at each.
    x_ticks: list[tuple[float, int]]
    y_ticks: list[tuple[float, float]]


def layer_chart(series: Mapping[str, Mapping[int, float]]) -> Chart | None:
    """None if there is nothing to draw."""
    series = {
        name: {layer: value for layer, value in sorted(values.items()) if math.isfinite(value)}
        for name, values in series.items()
    }
    layers = [layer for values in series.values() for layer in values]
    if not layers:
        return None
    values = [value for line in series.values() for value in line.values()]
    positive = [value for value in values if value > 0] or [1.0]
    has_zero = min(values) <= 0
    ticks = _round_values(min(positive), max(positive))
    first, last = min(layers), max(layers)
    floor = BOTTOM - _ZERO_ROW * has_zero

    def x_of(layer: int) -> float:
        return round(LEFT + (RIGHT - LEFT) * (layer - first + 0.5) / (last - first + 1), 1)

    def y_of(value: float) -> float:
        if value <= 0:
            return BOTTOM
        return round(floor - (floor - TOP) * math.log(value / ticks[0]) / math.log(ticks[-1] / ticks[0]), 1)

    return Chart(
        lines={
            name: [Point(x_of(layer), y_of(value), layer, value) for layer, value in line.items()]
            for name, line in series.items()
            if line
        },
        x_ticks=[(x_of(layer), layer) for layer in range(first, last + 1, (last - first) // 22 + 1)],
        y_ticks=[(y_of(value), value) for value in [0.0] * has_zero + ticks],
    )


def _round_values(low: float, high: float) -> list[float]:
    """Two or more round values that span the range, denser the narrower it is."""
    decades = math.log10(high / low)
    leading = range(1, 10) if decades < 0.6 else (1, 2, 5) if decades < 2 else (1,)
    powers = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 2)
    values = [digit * 10.0**power for power in powers for digit in leading]
    start = max(index for index, value in enumerate(values) if value <= low)
    stop = min(index for index, value in enumerate(values) if value >= high and index > start)
    step = (stop - start) // 10 + 1
    return [*values[start:stop:step], values[stop]]
