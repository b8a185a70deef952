"""The report as one self-contained page. It summarises, so its size follows the layers, not the matrices."""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import resources
from statistics import fmean, median, median_low
from typing import TYPE_CHECKING

from fp4mix.output import report_chart
from fp4mix.output.report_chart import Chart, layer_chart

if TYPE_CHECKING:
    from fp4mix.output.report import MatrixError, Report, VariantReport

_LISTED = 10


@dataclass(frozen=True)
class Spread:
    median: float
    worst: float


@dataclass(frozen=True)
class ComponentSummary:
    component: str
    format: str
    matrices: int
    bits: float
    weight_error: Spread | None
    output_error: Spread | None


def render_page(report: Report) -> str:
    import jinja2  # Slow to import, and `verify` has no use for it.

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"figure": _figure, "percent": _percent}
    template = resources.files(__package__).joinpath("report_page.html").read_text(encoding="utf-8")
    views = [_view(variant) for variant in report.variants]
    return environment.from_string(template).render(report=report, views=views, frame=report_chart)


def _view(variant: VariantReport) -> dict[str, object]:
    matrices = variant.matrices
    # An output error says more, but only calibrated exports have one.
    ranked_by = "output_error" if any(row.output_error is not None for row in matrices) else "weight_error"
    ranked = [row for row in matrices if getattr(row, ranked_by) is not None]
    counts = [count for layer in variant.experts for count in layer.tokens]
    return {
        "variant": variant,
        "components": _summarise_components(matrices),
        "weight_chart": _error_chart(matrices, "weight_error"),
        "output_chart": _error_chart(matrices, "output_error"),
        "worst": heapq.nlargest(_LISTED, ranked, key=lambda row: getattr(row, ranked_by)),
        "expert_counts": sorted(counts),
        "expert_chart": _expert_chart(variant),
        "activation_chart": _activation_chart(variant),
        "widest": heapq.nlargest(_LISTED, variant.activations, key=lambda row: row.amax),
    }


def _summarise_components(matrices: list[MatrixError]) -> list[ComponentSummary]:
    groups = defaultdict(list)
    for row in matrices:
        groups[row.component, row.format].append(row)
    return [
        ComponentSummary(
            component,
            format_name,
            len(rows),
            fmean(row.bits for row in rows),
            _spread(row.weight_error for row in rows),
            _spread(row.output_error for row in rows),
        )
        for (component, format_name), rows in sorted(groups.items())
    ]


def _spread(errors: Iterable[float | None]) -> Spread | None:
    measured = [error for error in errors if error is not None]
    return Spread(median(measured), max(measured)) if measured else None


def _error_chart(matrices: list[MatrixError], field: str) -> Chart | None:
    errors: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in matrices:
        if row.layer is not None and (error := getattr(row, field)) is not None:
            errors[row.component][row.layer].append(error)
    return layer_chart(
        {
            component: {layer: math.hypot(*found) / math.sqrt(len(found)) for layer, found in layers.items()}
            for component, layers in sorted(errors.items())
        }
    )


def _expert_chart(variant: VariantReport) -> Chart | None:
    counts = {layer.layer: sorted(layer.tokens) for layer in variant.experts if layer.tokens}
    return layer_chart(
        {
            "busiest expert": {layer: tokens[-1] for layer, tokens in counts.items()},
            "median": {layer: median_low(tokens) for layer, tokens in counts.items()},
            "10th percentile": {layer: tokens[len(tokens) // 10] for layer, tokens in counts.items()},
            "idlest expert": {layer: tokens[0] for layer, tokens in counts.items()},
        }
    )


def _activation_chart(variant: VariantReport) -> Chart | None:
    largest: dict[str, dict[int, float]] = defaultdict(dict)
    for row in variant.activations:
        if row.layer is not None:
            largest[row.component][row.layer] = max(row.amax, largest[row.component].get(row.layer, 0.0))
    return layer_chart(dict(sorted(largest.items())))


def _figure(value: float) -> str:
    return f"{value:,.0f}" if 100 <= value < 1e9 else f"{value:.3g}"


def _percent(value: float | None) -> str:
    return "–" if value is None else f"{_figure(100 * value)}%"
