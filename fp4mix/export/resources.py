"""Whether an export fits this machine."""

from __future__ import annotations

import shutil

from fp4mix.errors import InputError
from fp4mix.export.destination import nearest_existing
from fp4mix.export.job import Job
from fp4mix.inputs import format_size


def check_resources(job: Job, already_written: int, processes: int) -> None:
    needed = sum(layout.size for layout in job.target.layouts()) - already_written
    folder = nearest_existing(job.output.parent)
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise InputError(
            f"The export needs {format_size(needed)} more in {folder}, which has {format_size(free)} free. "
            "Free some space, or choose another output."
        )
