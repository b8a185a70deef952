"""`fp4mix batch`"""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

import fp4mix
from fp4mix.cli import flags
from fp4mix.cli.output import format_seconds, print_json, print_table, say, show_progress

if TYPE_CHECKING:
    from fp4mix.batch.run import JobResult


def batch(
    jobs: Annotated[str, Argument(metavar="JOBS.yaml", help="The job list.")],
    dry_run: Annotated[bool, Option("--dry-run", help="Plan and check every job, but run none.")] = False,
    as_json: flags.Json = False,
) -> None:
    """Export, evaluate and upload a list of jobs. A rerun skips what is finished and resumes the rest."""
    with show_progress() as progress:
        result = fp4mix.run_batch(jobs, dry_run=dry_run, progress=progress)
    if as_json:
        print_json(result)
    else:
        header = ["Output", "Recipe", "Status", "Size", "Bits", "KLD", "Same top", "Time"]
        print_table(header, map(_row, result.jobs), text_columns=3)
        for job in result.jobs:
            if job.error or job.uploaded:
                say(f"{job.output.name} ({job.recipe or 'default recipe'}): {job.error or job.uploaded}")
    if not result.ok:
        raise Exit(1)


def _row(job: JobResult) -> list[str]:
    from fp4mix.inputs import format_size

    return [
        job.output.name,
        job.recipe or "-",
        job.status,
        "-" if job.output_bytes is None else format_size(job.output_bytes),
        "-" if job.bits_per_weight is None else f"{job.bits_per_weight:.2f}",
        "-" if job.kld is None else f"{job.kld:.4f}",
        "-" if job.same_top is None else f"{job.same_top:.1%}",
        format_seconds(job.seconds),
    ]
