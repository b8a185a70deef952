"""What calibration left of a stage, or all of it: copied or rounded without data, on all the cores."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from fp4mix.checkpoint.fp8 import Fp8Checkpoint
from fp4mix.checkpoint.tensors import QUANTIZABLE_DTYPES, row_runs
from fp4mix.export.targets.base import Target
from fp4mix.machine import run_in_threads
from fp4mix.models.weights import Weight, finite_magnitude
from fp4mix.quantize.formats.fp8 import FP8_BLOCK, fp8_parts
from fp4mix.quantize.rounding import Piece, round_rows
from fp4mix.ranks import Ranks
from fp4mix.recipes.plan import Entry

Task = Callable[[], list[Piece]]

# Small enough to stay in the cache between encoding and measuring the error.
_RUN_ELEMENTS = 1 << 20
# Fused partners up to this size are read once and held. Larger ones are read twice, a run at a time.
_HELD_ELEMENTS = 1 << 23
# Each rank sends the leader the results of this many tasks at a time.
_TASKS_A_MESSAGE = 32


def round_remaining(
    entries: Sequence[Entry], target: Target, ranks: Ranks, device: str, write: Callable[[Piece], None]
) -> None:
    """`write` is called from several threads."""
    _Encoder(target, ranks, write, device).write(entries)


class _Encoder:
    def __init__(self, target: Target, ranks: Ranks, put: Callable[[Piece], None], device: str) -> None:
        self._target, self._ranks, self._put = target, ranks, put
        self._model = target.plan.model
        self._device = _device_for(device, target.plan.calibrated)

    def write(self, entries: Sequence[Entry]) -> None:
        groups: dict[str, list[Entry]] = defaultdict(list)
        copies: list[Task] = []
        for entry in entries:
            if entry.is_carried:
                copies += [partial(self._carry, entry.weight, *run) for run in _runs(entry)]
            elif entry.format:
                groups[entry.weight.fused_name].append(entry)
            else:
                copies += [partial(self._copy, entry.weight, *run) for run in _runs(entry)]
        tasks = [task for group in groups.values() for task in self._tasks(group)]
        if self._ranks.count == 1:
            self._run_and_put([*tasks, *copies])
            return
        self._ranks.from_leader(lambda: self._run_and_put(copies))
        wave = _TASKS_A_MESSAGE * self._ranks.count
        for start in range(0, len(tasks), wave):
            mine = self._ranks.mine(tasks[start : start + wave])
            for results in self._ranks.from_all(partial(run_in_threads, mine)):
                for pieces in results:
                    self._put_all(pieces)

    def _put_all(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            self._put(piece)

    def _run_and_put(self, tasks: Sequence[Task]) -> None:
        def finish(task: Task) -> None:
            self._put_all(task())

        run_in_threads(partial(finish, task) for task in tasks)

    def _tasks(self, group: list[Entry]) -> list[Task]:
        if sum(entry.weight.parameters for entry in group) <= _HELD_ELEMENTS:
            return [partial(self._encode_group, group)]
        runs = [(entry, *run) for entry in group for run in _runs(entry)]
        amax = 0.0
        if any(entry.format and entry.format.has_global_scale for entry in group):
            mine = [partial(self._magnitude, *run) for run in self._ranks.mine(runs)]
            amax = max(self._ranks.from_all(lambda: max(run_in_threads(mine), default=0.0)))
        return [partial(self._encode_run, *run, amax) for run in runs]

    def _copy(self, weight: Weight, start: int, stop: int) -> list[Piece]:
        rows = self._model.read_stored(weight, start, stop)
        if weight.must_be_finite and weight.dtype in QUANTIZABLE_DTYPES:
            finite_magnitude(weight, rows)
        return [Piece(weight.name, start, stop - start, {"weight": rows})]

    def _carry(self, weight: Weight, start: int, stop: int) -> list[Piece]:
        source, first = self._model.checkpoint, weight.first_row
        assert isinstance(source, Fp8Checkpoint)
        codes, scales = source.read_blocks(weight.tensor, first + start, first + stop, FP8_BLOCK)
        finite_magnitude(weight, self._model.read(weight, start, stop))
        return [Piece(weight.name, start, stop - start, fp8_parts(codes, scales), weight_error=(0.0, 0.0))]

    def _magnitude(self, entry: Entry, start: int, stop: int) -> float:
        return finite_magnitude(entry.weight, self._model.read(entry.weight, start, stop))

    def _encode_run(self, entry: Entry, start: int, stop: int, amax: float) -> list[Piece]:
        rows = self._model.read(entry.weight, start, stop)
        if not amax:
            finite_magnitude(entry.weight, rows)
        return [self._encode(entry, start, rows, amax)]

    def _encode_group(self, group: list[Entry]) -> list[Piece]:
        held = [(entry, self._model.read(entry.weight)) for entry in group]
        amax = max(finite_magnitude(entry.weight, matrix) for entry, matrix in held)
        return [
            self._encode(entry, start, matrix[start:stop], amax)
            for entry, matrix in held
            for start, stop in _runs(entry)
        ]

    def _encode(self, entry: Entry, first_row: int, rows: np.ndarray, amax: float) -> Piece:
        assert entry.format
        rounding, importance = self._target.plan.rounding, self._target.importance(entry)
        parts = round_rows(entry.format, rows, amax, rounding, importance, self._device)
        return Piece(entry.weight.name, first_row, len(rows), parts, entry.format.squared_error(rows, parts))


def _device_for(device: str, calibrated: bool) -> str:
    """Without calibration `auto` stays on the CPU: torch would take seconds to load, and gain little."""
    if device == "cpu" or (device == "auto" and not calibrated):
        return "cpu"
    from fp4mix.network.pool import choose_device

    return str(choose_device(device))


def _runs(entry: Entry) -> list[tuple[int, int]]:
    block_rows = entry.format.block_rows if entry.format else 1
    return row_runs(entry.weight.rows, entry.weight.columns, _RUN_ELEMENTS, block_rows)
