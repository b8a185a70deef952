"""`run_batch`: a list of exports, each with its eval, its quality gate and its upload."""

from __future__ import annotations

import logging
import time
import traceback
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

from fp4mix.batch.job_list import JobSettings, ListedJob, read_job_list
from fp4mix.batch.planning import JobPlanner, PlannedJob, check_collisions
from fp4mix.errors import Fp4mixError, Progress, no_progress
from fp4mix.evaluation.run import evaluate_checkpoint
from fp4mix.export.job import Job
from fp4mix.export.run import run_jobs
from fp4mix.output.card import write_card
from fp4mix.output.manifest import read_manifest, write_manifest
from fp4mix.output.report import Quality
from fp4mix.ranks import Ranks, join_ranks

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class JobResult:
    source: str
    recipe: str | None
    output: Path
    # skipped: an earlier run did it all. blocked: exported, but outside the quality gate. planned: a dry run.
    status: Literal["done", "skipped", "blocked", "failed", "planned"]
    # Whether this run quantized it.
    exported: bool = False
    # Tensor data only.
    source_bytes: int | None = None
    output_bytes: int | None = None
    bits_per_weight: float | None = None
    kld: float | None = None
    same_top: float | None = None
    # Jobs that share a calibration pass each count all of it.
    seconds: float = 0.0
    # The repository's address.
    uploaded: str | None = None
    error: str | None = None


@dataclass(frozen=True)
class BatchResult:
    # No job failed or was blocked.
    ok: bool
    seconds: float
    jobs: list[JobResult]


def run_batch(jobs: str | Path, *, dry_run: bool = False, progress: Progress = no_progress) -> BatchResult:
    """Run a YAML job list. A job's failure is in its result; `InputError` means that the list is wrong."""
    started = time.monotonic()
    listed = read_job_list(Path(jobs))
    ranks = join_ranks()
    planner = JobPlanner(ranks, dry_run)
    results: dict[ListedJob, JobResult] = {}
    planned: dict[Job, PlannedJob] = {}
    with ExitStack() as cleanup:
        for number, entry in enumerate(listed, 1):
            progress(f"planning job {number} of {len(listed)}", 0.0)
            try:
                job = planner.plan(entry)
            except Exception as error:
                ranks.announce(error)
                results[entry] = _failed(_unplanned(entry.settings), entry, error)
            else:
                planned[job.export], results[entry] = job, _planned(job)
        for model in planner.sources.values():
            cleanup.callback(model.checkpoint.store.close)
        check_collisions(list(planned.values()))
        if not dry_run:
            # Only now, so that a list that is refused leaves no repository behind.
            for job in [job for job in planned.values() if job.access_unproven]:
                try:
                    ranks.from_leader(partial(_create_repository, job.listed.settings))
                except Fp4mixError as error:
                    results[job.listed] = _failed(results[job.listed], job.listed, error)
                    del planned[job.export]
            for job in planned.values():
                if job.finished:
                    results[job.listed] = _follow_up(job, _planned(job), ranks, progress)
            unfinished = [job.export for job in planned.values() if not job.finished]
            for export, outcome in run_jobs(unfinished, ranks, progress):
                job = planned[export]
                if isinstance(outcome, Exception):
                    results[job.listed] = _failed(_planned(job), job.listed, outcome)
                    continue
                for warning in outcome.warnings:
                    log.warning("%s: %s", _name(job), warning)
                result = replace(_planned(job), status="done", exported=True, seconds=outcome.seconds)
                results[job.listed] = _follow_up(job, result, ranks, progress)
    ok = not any(result.error for result in results.values())
    return BatchResult(ok, time.monotonic() - started, list(results.values()))


def _name(job: PlannedJob) -> str:
    return f"{job.export.output.name} ({job.export.plan.recipe.name})"


def _unplanned(settings: JobSettings) -> JobResult:
    recipe = Path(settings.recipe).name if settings.recipe else None
    return JobResult(str(settings.source), recipe, settings.output, "planned")


def _planned(job: PlannedJob) -> JobResult:
    plan = job.export.plan
    return JobResult(
        source=str(job.listed.settings.source),
        recipe=plan.recipe.name,
        output=job.export.output,
        status="skipped" if job.finished else "planned",
        source_bytes=job.export.source.tensor_bytes,
        output_bytes=plan.output_bytes,
        bits_per_weight=plan.bits_per_weight,
        kld=job.quality.kld if job.quality else None,
        same_top=job.quality.same_top if job.quality else None,
    )


def _failed(result: JobResult, listed: ListedJob, error: Exception) -> JobResult:
    expected = isinstance(error, Fp4mixError | OSError)
    message = str(error) if expected else f"{type(error).__name__}: {error}"
    log.error("The job at %s failed: %s", listed.where, message)
    if not expected:
        log.error("%s", "".join(traceback.format_exception(error)))
    return replace(result, status="failed", error=message)


def _follow_up(job: PlannedJob, result: JobResult, ranks: Ranks, progress: Progress) -> JobResult:
    """Evaluate, gate and upload an export that is on disk."""
    started, settings, quality = time.monotonic(), job.listed.settings, job.quality
    try:
        # Under a size budget, the plan made beforehand is only the smallest choice.
        written = ranks.from_leader(lambda: read_manifest(job.export.output).only(job.export.target.variant))
        [variant] = written.variants
        result = replace(result, output_bytes=variant.tensor_bytes, bits_per_weight=variant.bits_per_weight)
        ranks.from_leader(lambda: _name_base_model(job.export))
        if job.evaluation and quality is None:
            quality = evaluate_checkpoint(
                job.export.output,
                settings.source,
                progress=lambda activity, finished: progress(f"evaluating {activity}", finished),
                **job.evaluation.model_dump(),
            ).quality
            result = replace(result, status="done", kld=quality.kld, same_top=quality.same_top)
        if missed := _gate(settings, quality):
            result = replace(result, status="blocked", error=missed)
        elif settings.upload:
            progress(f"uploading {_name(job)}", 0.0)
            url, changed = ranks.from_leader(lambda: _upload(job))
            result = replace(result, status="done" if changed else result.status, uploaded=url)
        # One rank's failure must reach the others within this job.
        ranks.from_all(lambda: None)
    except Exception as error:
        ranks.announce(error)
        result = _failed(result, job.listed, error)
    return replace(result, seconds=result.seconds + time.monotonic() - started)


def _name_base_model(export: Job) -> None:
    """Adding `base_model` to a finished job changes its card, and is no reason to quantize again."""
    manifest, repo_id = read_manifest(export.output), export.options.base_model
    if repo_id and manifest.source.repo_id != repo_id:
        source = manifest.source.model_copy(update={"repo_id": repo_id})
        manifest = manifest.model_copy(update={"source": source})
        # The manifest goes last, since it tells a rerun that this is done.
        write_card(export.output, manifest)
        write_manifest(export.output, manifest)


def _gate(settings: JobSettings, quality: Quality | None) -> str | None:
    missed = []
    # Written so that NaN does not pass.
    if quality and settings.max_kld is not None and not quality.kld <= settings.max_kld:
        missed.append(f"KLD {quality.kld:.4g} is over max_kld {settings.max_kld:g}")
    if quality and settings.min_same_top is not None and not quality.same_top >= settings.min_same_top:
        missed.append(f"same top {quality.same_top:.4g} is under min_same_top {settings.min_same_top:g}")
    return (
        " and ".join(missed) + (", so it was not uploaded." if settings.upload else ".") if missed else None
    )


def _create_repository(settings: JobSettings) -> None:
    from fp4mix.upload.access import create_repository

    assert settings.upload
    create_repository(settings.upload, private=settings.private)


def _upload(job: PlannedJob) -> tuple[str, bool]:
    """The repository's address, and whether it changed."""
    from fp4mix.upload.run import upload_checkpoint

    settings = job.listed.settings
    assert settings.upload
    # Only this job's variant: another in the same folder may have missed its gate.
    result = upload_checkpoint(
        job.export.output,
        settings.upload,
        private=settings.private,
        replace=settings.replace,
        variant=job.export.target.variant,
    )
    return result.url, bool(result.changed or result.deleted)
