"""`export_model`: one export, from options to a published folder."""

from __future__ import annotations

from pathlib import Path

from fp4mix.export.job import prepare
from fp4mix.export.options import ExportOptions
from fp4mix.export.pipeline import run_jobs
from fp4mix.export.result import ExportResult
from fp4mix.progress import Progress, no_progress
from fp4mix.ranks import join_ranks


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
    [(_, outcome)] = run_jobs([prepare(checked, ranks)], ranks, progress)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
