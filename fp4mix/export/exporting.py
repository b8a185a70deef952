"""`export_model`: one export, from options to a published folder."""

from __future__ import annotations

import logging
import os
import time
from dataclasses import replace
from pathlib import Path

from fp4mix.export.destination import work_folder
from fp4mix.export.job import Job, prepare
from fp4mix.export.options import ExportOptions
from fp4mix.export.publishing import resume_publishing
from fp4mix.export.result import ExportResult, describe_export
from fp4mix.export.run import run_jobs
from fp4mix.models.model import Model
from fp4mix.output.manifest import read_manifest
from fp4mix.progress import Progress, no_progress
from fp4mix.ranks import join_ranks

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
