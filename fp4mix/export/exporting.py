"""`export_model`: one export, from options to a published folder."""

from __future__ import annotations

import logging
from pathlib import Path

from fp4mix.export.job import prepare
from fp4mix.export.options import ExportOptions
from fp4mix.export.pipeline import run_jobs
from fp4mix.export.result import ExportResult
from fp4mix.models.model import Model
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
    try:
        job = prepare(checked, ranks, opened)
        # Said now, while the user can still act on them.
        for warning in job.warnings:
            _log.warning(warning)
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
