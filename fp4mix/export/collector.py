"""Take what rounding and calibration produce: tensors go to the files, and figures to the report."""

from __future__ import annotations

import math
import threading
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fp4mix.calibration.results import Inputs, Piece
from fp4mix.checkpoint.writer import TensorWriter
from fp4mix.errors import Fp4mixError
from fp4mix.export.job import Job
from fp4mix.export.targets.base import Target
from fp4mix.export.workspace import StageRecord
from fp4mix.output.report import ActivationRange, ExpertTokens, MatrixError
from fp4mix.quantize.grids import E4M3_MAX, scale_for
from fp4mix.recipes.plan import INPUT_SCALE, Entry, Stage


class Collector:
    """A calibration `Sink` for one stage. Ranks that do not lead have no writer."""

    def __init__(self, target: Target, writer: TensorWriter | None, kept: Path) -> None:
        self._target, self._writer, self._kept = target, writer, kept
        self._plan = target.plan
        self._lock = threading.Lock()
        self._start_stage()

    def _start_stage(self) -> None:
        self._pieces: dict[str, list[Piece]] = defaultdict(list)
        self._scales: dict[str, np.ndarray] = {}
        self._ranges: dict[str, ActivationRange] = {}
        self._experts: list[ExpertTokens] = []
        # Raised at the stage's end, where the other ranks can hear of it.
        self._failure: OSError | None = None

    def has(self, entry: Entry) -> bool:
        return entry.weight.name in self._pieces

    def put(self, piece: Piece) -> None:
        if self._writer and not self._failure:
            try:
                self._target.store(self._writer, self._plan.entries[piece.name], piece)
            except OSError as error:
                self._failure = error
        figures = Piece(piece.name, piece.first_row, piece.rows, {}, piece.weight_error, piece.output_error)
        with self._lock:
            self._pieces[piece.name].append(figures)

    def saw_inputs(self, name: str, inputs: Inputs) -> None:
        entry = self._plan.entries[name]
        weight = entry.weight
        if entry.format and entry.format.input_range:
            self._scales[entry.outputs[INPUT_SCALE].name] = scale_for(inputs.amax, entry.format.input_range)
        if self._writer:
            self._target.observe(entry, inputs, self._kept)
        # A layer's experts get one line for each of their matrices.
        label = weight.module if weight.expert is None else f"{weight.group}.*.{weight.module.split('.')[-1]}"
        self._note_range(label, weight.layer, weight.component, inputs.amax)

    def saw_cache(self, layer: int, key_amax: float, value_amax: float) -> None:
        for spec, amax in zip(self._plan.kv_scales.get(layer, ()), (key_amax, value_amax), strict=False):
            self._scales[spec.name] = scale_for(amax, E4M3_MAX)
            self._note_range(spec.name, layer, "kv_cache", amax)

    def saw_routing(self, layer: int, tokens: Sequence[int]) -> None:
        self._experts.append(ExpertTokens(layer=layer, tokens=list(tokens)))

    def _note_range(self, name: str, layer: int | None, component: str, amax: float) -> None:
        if name not in self._ranges or amax > self._ranges[name].amax:
            self._ranges[name] = ActivationRange(name=name, layer=layer, component=component, amax=amax)

    def end_stage(self, stage: Stage, job: Job) -> StageRecord | None:
        """Write the scales, and make sure that nothing planned for the stage was missed."""
        try:
            if not self._writer:
                return None
            if self._failure:
                raise self._failure
            self._write_scales(self._writer, stage)
            for entry in stage.entries:
                if sum(piece.rows for piece in self._pieces[entry.weight.name]) != entry.weight.rows:
                    raise Fp4mixError(f"{entry.weight.name} was not written whole. This is a bug in fp4mix.")
            return StageRecord(
                inputs=dict(job.inputs),
                revision=job.source.revision,
                matrices=[self._matrix_error(entry) for entry in stage.entries if entry.format],
                experts=self._experts,
                activations=list(self._ranges.values()),
            )
        finally:
            self._start_stage()

    def _write_scales(self, writer: TensorWriter, stage: Stage) -> None:
        specs = [entry.outputs[INPUT_SCALE] for entry in stage.entries if INPUT_SCALE in entry.outputs]
        for spec in (*specs, *(() if stage.layer is None else self._plan.kv_scales.get(stage.layer, ()))):
            if spec.name not in self._scales:
                raise Fp4mixError(
                    f"Calibration never ran the module of {spec.name}, so the scale is unknown. "
                    "Keep that module as bf16."
                )
            writer.write(spec.name, self._scales[spec.name])

    def _matrix_error(self, entry: Entry) -> MatrixError:
        weight, pieces = entry.weight, self._pieces[entry.weight.name]
        return MatrixError(
            name=weight.module,
            layer=weight.layer,
            component=weight.component,
            format=entry.format_name,
            bits=round(8 * entry.size / weight.parameters, 4),
            weight_error=_relative([piece.weight_error for piece in pieces]),
            output_error=_relative([piece.output_error for piece in pieces]),
        )


def _relative(sums: Sequence[tuple[float, float] | None]) -> float | None:
    known = [pair for pair in sums if pair]
    if len(known) < len(sums):
        return None
    # Summed exactly, so that the order in which threads finish leaves no trace.
    error, energy = (math.fsum(pair[place] for pair in known) for place in (0, 1))
    return float(f"{math.sqrt(max(error, 0) / energy):.5g}") if energy > 0 else 0.0
