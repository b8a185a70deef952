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

from fp4mix.calibration.findings import Findings
from fp4mix.errors import Progress, no_progress
from fp4mix.export.budget import Fitter
from fp4mix.export.destination import work_folder
from fp4mix.export.finish import ExportResult, describe_export
from fp4mix.export.job import Job, prepare
from fp4mix.export.options import ExportOptions
from fp4mix.export.publishing import resume_publishing
from fp4mix.export.source_state import fetch_source
from fp4mix.export.stage import Run
from fp4mix.export.workspace import locked
from fp4mix.models.model import Model
from fp4mix.output.manifest import read_manifest
from fp4mix.ranks import Ranks, join_ranks

if TYPE_CHECKING:
    from fp4mix.calibration.calibrate import Calibration

_log = logging.getLogger(__name__)

T = TypeVar("T")

# Copying a weight costs about this share of the time to calibrate and round it.
_COPY_COST = 0.002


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


def run_jobs(
    jobs: Sequence[Job], ranks: Ranks, progress: Progress = no_progress
) -> Iterator[tuple[Job, ExportResult | Exception]]:
    """Each job with its result or its failure. Jobs with the same source and samples share one pass."""
    for group in _grouped(jobs, _shared_pass):
        runs = [Run(job, ranks) for job in group]
        with ExitStack() as cleanup:
            try:
                _open(runs, ranks, cleanup, progress)
                for together in _grouped(_alive(runs), lambda run: run.first_stage):
                    _run_stages(together, ranks, progress)
                    for run in _alive(together):
                        progress("verifying", 1.0)
                        with run.isolated():
                            run.finish()
            except Exception as error:
                ranks.announce(error)
                for run in runs:
                    run.fail(error)
        for job, run in zip(group, runs, strict=True):
            outcome = run.result or run.failure
            assert outcome
            yield job, outcome


def _run_stages(runs: Sequence[Run], ranks: Ranks, progress: Progress) -> None:
    """The loop. `prepare` has made every refusal, and the runs all stand at one stage."""
    first, plan = runs[0].first_stage, runs[0].job.plan
    calibration = _start_calibration(runs, ranks)
    finished = _shares_finished(runs)
    for stage in plan.model.checkpoint.walk(_reads(runs, calibration), first):
        progress(plan.stages[stage].label, finished[stage])
        findings = _calibrate(calibration, stage, runs) if calibration else Findings()
        for run in _alive(runs):
            with run.isolated():
                run.write_remaining(stage)
                run.commit(stage, findings, calibration)
        if not _alive(runs):
            return


def _calibrate(calibration: Calibration, stage: int, runs: Sequence[Run]) -> Findings:
    findings = Findings()
    for group in calibration.observe(stage, [run.job.plan for run in _alive(runs)], findings):
        for run in _alive(runs):
            with run.isolated():
                for piece in group.round(calibration.rounded[run.job.plan]):
                    run.write(piece)
        # Its weights must be gone before the next group's are read.
        del group
    for run in _alive(runs):
        with run.isolated():
            calibration.rounded[run.job.plan].finish_layer()
    return findings


def _shared_pass(job: Job) -> Hashable:
    return id(job.plan.model.checkpoint), job.samples and job.samples.digest, job.options.device


def _grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _alive(runs: Iterable[Run]) -> list[Run]:
    return [run for run in runs if run.failure is None]


def _open(runs: Sequence[Run], ranks: Ranks, cleanup: ExitStack, progress: Progress) -> None:
    held: set[Path] = set()
    fitter = Fitter(ranks, progress)

    def lock(output: Path) -> None:
        if output not in held:
            cleanup.enter_context(locked(output))
            held.add(output)

    for place, run in enumerate(runs):
        with run.isolated():
            ranks.from_leader(partial(lock, run.job.output))
            cleanup.callback(run.close)
            ranks.from_leader(partial(fetch_source, run.job))
            run.job = fitter.fit(run.job, run.workspace.measurements)
            run.open([earlier.job for earlier in _alive(runs[:place])])
    cleanup.callback(runs[0].job.plan.model.checkpoint.store.close)


def _start_calibration(runs: Sequence[Run], ranks: Ranks) -> Calibration | None:
    """None if the runs take no data, or have no stage left."""
    job, first = runs[0].job, runs[0].first_stage
    if not job.samples or first == len(job.plan.stages):
        return None
    from fp4mix.calibration.calibrate import Calibration

    plans = [run.job.plan for run in runs]
    calibration = Calibration(plans, job.samples, job.options.device, ranks, runs[0].workspace.scratch)
    if first:
        calibration.load({run.job.plan: run.streams(first) for run in runs})
    return calibration


def _reads(runs: Sequence[Run], calibration: Calibration | None) -> list[list[str]]:
    """The source's tensors that each stage reads."""
    return [
        [entry.weight.tensor for run in runs for entry in run.job.plan.stages[index].entries]
        + (calibration.reads(index) if calibration else [])
        for index in range(len(runs[0].job.plan.stages))
    ]


def _shares_finished(runs: Sequence[Run]) -> dict[int, float]:
    """How much of the remaining time has passed when each stage starts."""
    stages = range(runs[0].first_stage, len(runs[0].job.plan.stages))
    *costs, total = accumulate((_cost(runs, index) for index in stages), initial=0.0)
    return {index: cost / (total or 1) for index, cost in zip(stages, costs, strict=True)}


def _cost(runs: Sequence[Run], index: int) -> float:
    """The stage's share of the time, in arbitrary units."""
    cost = 0.0
    for run in runs:
        stage = run.job.plan.stages[index]
        for entry in stage.entries:
            only_copied = run.job.samples and stage.layer is None and not entry.format
            cost += entry.weight.parameters * (_COPY_COST if only_copied else 1)
    return cost
