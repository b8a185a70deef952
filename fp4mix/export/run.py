"""The one loop of every export: for each stage, read, observe, round and write. Then verify and publish."""

from __future__ import annotations

import logging
import os
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from fp4mix.errors import Progress, no_progress
from fp4mix.export.budget import Fitter
from fp4mix.export.destination import work_folder
from fp4mix.export.finish import ExportResult, describe_export
from fp4mix.export.job import Job, prepare
from fp4mix.export.options import ExportOptions
from fp4mix.export.publishing import resume_publishing
from fp4mix.export.source_state import fetch_source
from fp4mix.export.stage import RunningJob
from fp4mix.export.workspace import locked
from fp4mix.models.model import Model
from fp4mix.output.manifest import read_manifest
from fp4mix.ranks import Ranks, join_ranks

if TYPE_CHECKING:
    from fp4mix.calibration.calibrate import CalibrationPass

_log = logging.getLogger(__name__)


def export_model(
    source: str | Path, output: str | Path, *, progress: Progress = no_progress, **options: object
) -> ExportResult:
    """Quantize a folder or a Hub id into the folder `output`.

    `options` are the flags of `fp4mix export`, such as `recipe="mlp-nvfp4"` or `seq_len=512`. Raises
    `InputError` for what is refused and `Fp4mixError` for work that fails.
    """
    checked = ExportOptions.of(source=source, output=output, **options)
    ranks = join_ranks()
    progress("planning", 0.0)
    opened: dict[object, Model] = {}
    folder, started = checked.output.resolve(), time.monotonic()
    # A run that left its work folder behind may have been killed with its export already in place.
    was_killed = ranks.from_leader(lambda: os.path.isdir(work_folder(folder))) and not checked.overwrite
    published = ranks.from_leader(lambda: resume_publishing(folder))
    try:
        job = prepare(checked, ranks, opened, may_be_finished=was_killed or bool(published))
        # Said now, while the user can still act on them.
        for warning in job.warnings:
            _log.warning(warning)
        if (was_killed or job.target.variant in published) and ranks.from_leader(job.is_finished):
            return _describe_finished(job, time.monotonic() - started)
        [(_, outcome)] = run_jobs([job], ranks, progress)
    finally:
        for model in opened.values():
            model.checkpoint.store.close()
    if isinstance(outcome, Exception):
        raise outcome
    for warning in outcome.warnings:
        if warning not in job.warnings:
            _log.warning(warning)
    return outcome


def _describe_finished(job: Job, seconds: float) -> ExportResult:
    # Under a size budget, the plan made beforehand is only the smallest choice.
    [variant] = read_manifest(job.output).only(job.target.variant).variants
    result = describe_export(job, job.warnings, seconds)
    return replace(result, output_bytes=variant.tensor_bytes, bits_per_weight=variant.bits_per_weight)


T = TypeVar("T")

# Activations are forced to disk only after a stage that took this long, beside which that costs little.
_DURABLE_AFTER_SECONDS = 30
# Copying a weight costs about this share of the time to calibrate and round it.
_COPY_COST = 0.002


def run_jobs(
    jobs: Sequence[Job], ranks: Ranks, progress: Progress = no_progress
) -> Iterator[tuple[Job, ExportResult | Exception]]:
    """Each job with its result or its failure. Jobs with the same source and samples share one pass."""
    for group in _grouped(jobs, _shared_pass):
        runs = [RunningJob(job, ranks) for job in group]
        with ExitStack() as cleanup:
            try:
                _open(runs, ranks, cleanup, progress)
                for together in _grouped(_alive(runs), lambda run: run.first_stage):
                    _run_stages(together, ranks, progress)
                    for run in _alive(together):
                        progress("verifying", 1.0)
                        with run.guard():
                            run.finish()
            except Exception as error:
                ranks.announce(error)
                for run in runs:
                    run.fail(error)
        for job, run in zip(group, runs, strict=True):
            outcome = run.result or run.failure
            assert outcome
            yield job, outcome


def _shared_pass(job: Job) -> Hashable:
    return id(job.plan.model.checkpoint), job.samples and job.samples.digest, job.options.device


def _grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _alive(runs: Iterable[RunningJob]) -> list[RunningJob]:
    return [run for run in runs if run.failure is None]


def _open(runs: Sequence[RunningJob], ranks: Ranks, cleanup: ExitStack, progress: Progress) -> None:
    held: set[Path] = set()
    fitter = Fitter(ranks, progress)

    def lock(output: Path) -> None:
        if output not in held:
            cleanup.enter_context(locked(output))
            held.add(output)

    for place, run in enumerate(runs):
        with run.guard():
            ranks.from_leader(partial(lock, run.job.output))
            cleanup.callback(run.close)
            ranks.from_leader(partial(fetch_source, run.job))
            run.job = fitter.fit(run.job, run.workspace.measurements)
            run.open([earlier.job for earlier in _alive(runs[:place])])
    cleanup.callback(runs[0].job.plan.model.checkpoint.store.close)


def _run_stages(runs: Sequence[RunningJob], ranks: Ranks, progress: Progress) -> None:
    first, plan = runs[0].first_stage, runs[0].job.plan
    if first == len(plan.stages):
        return
    calibration, save = _start_calibration(runs, ranks) if runs[0].job.samples else (None, None)
    shards = [_shards_read(runs, calibration, index) for index in range(len(plan.stages))]
    costs = list(accumulate((_cost(runs, index) for index in range(first, len(plan.stages))), initial=0.0))
    for index in range(first, len(plan.stages)):
        started = time.monotonic()
        progress(plan.stages[index].label, costs[index - first] / (costs[-1] or 1))
        later = dict.fromkeys(shard for stage in shards[index + 1 :] for shard in stage)
        plan.model.checkpoint.store.look_ahead(shards[index], list(later))
        if calibration:
            calibration.run(index)
        for run in _alive(runs):
            with run.guard():
                run.fill(index)
                if save and index + 1 < len(plan.stages):
                    durable = time.monotonic() - started > _DURABLE_AFTER_SECONDS
                    ranks.from_all(partial(save, run, index + 1, durable))
                run.commit(index)
        if not _alive(runs):
            return


def _start_calibration(
    runs: Sequence[RunningJob], ranks: Ranks
) -> tuple[CalibrationPass, Callable[[RunningJob, int, bool], None]]:
    """The pass, at the runs' first stage, and a function that saves a run's activations."""
    from fp4mix.calibration.calibrate import CalibrationPass
    from fp4mix.calibration.tracks import Track
    from fp4mix.network.pool import choose_device

    def has_failed(run: RunningJob) -> bool:
        return run.failure is not None

    job, first = runs[0].job, runs[0].first_stage
    assert job.samples
    tracks = {run: Track(run.job.plan, run.collector, run.guard, partial(has_failed, run)) for run in runs}
    device = choose_device(job.options.device)
    calibration = CalibrationPass(
        list(tracks.values()), job.samples, device, ranks, runs[0].workspace.scratch
    )
    if first:
        calibration.load([run.streams(first) for run in runs])

    def save(run: RunningJob, stages: int, durable: bool) -> None:
        calibration.save(tracks[run], run.streams(stages), durable)

    return calibration, save


def _shards_read(runs: Sequence[RunningJob], calibration: CalibrationPass | None, index: int) -> list[str]:
    checkpoint = runs[0].job.plan.model.checkpoint
    names = [entry.weight.tensor for run in runs for entry in run.job.plan.stages[index].entries]
    names += calibration.reads(index) if calibration else []
    return list(dict.fromkeys(shard for name in dict.fromkeys(names) for shard in checkpoint.files_of(name)))


def _cost(runs: Sequence[RunningJob], index: int) -> float:
    """The stage's share of the time, in arbitrary units."""
    cost = 0.0
    for run in runs:
        stage = run.job.plan.stages[index]
        for entry in stage.entries:
            only_copied = run.job.samples and stage.layer is None and not entry.format
            cost += entry.weight.parameters * (_COPY_COST if only_copied else 1)
    return cost
