"""Unfinished work, kept beside the output so that the same command can go on with it."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from fp4mix.checkpoint.store import FolderStore
from fp4mix.errors import InputError
from fp4mix.export.destination import nearest_existing, work_folder
from fp4mix.export.job import Job
from fp4mix.export.stage_record import StageRecord
from fp4mix.inputs.records import replace_text


@contextmanager
def locked(output: Path) -> Iterator[None]:
    """Keep other runs away from this output. The system drops the lock when the process dies."""
    folder, found = work_folder(output), nearest_existing(output.parent)
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / "lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another run is writing {output}. Wait for it, or choose another output.") from None
    try:
        yield
    finally:
        (folder / "lock").unlink(missing_ok=True)
        with suppress(OSError):
            for made in (folder, *folder.parents[: folder.parents.index(found)]):
                made.rmdir()
        lock.release()


class Workspace:
    def __init__(self, output: Path, variant: str) -> None:
        self.folder = work_folder(output) / f"variant-{variant}"
        # What becomes the output.
        self.files = self.folder / "files"
        # The target's own.
        self.kept = self.folder / "kept"
        self.scratch = self.folder / "scratch"
        # A size budget's sensitivities, which outlast a fresh start.
        self.measurements = work_folder(output) / "measurements"
        self._stages = self.folder / "stages"

    def create(self) -> None:
        for folder in (self.files, self.kept, self._stages):
            folder.mkdir(parents=True, exist_ok=True)

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def used_bytes(self) -> int:
        paths = (*self.folder.rglob("*"), *self.measurements.rglob("*"))
        return sum(path.stat().st_blocks * 512 for path in paths)

    def saved_process_counts(self) -> set[int]:
        return {int(path.name.rpartition("-")[2]) for path in self.folder.glob("streams-*-of-*")}

    def streams(self, stages: int, rank: int, ranks: int) -> Path:
        """Where a rank keeps its activations as they are after this many stages."""
        return self.folder / f"streams-{rank}-of-{ranks}" / str(stages)

    def record(self, stage: int, record: StageRecord) -> None:
        path = self._stages / f"{stage}.json"
        replace_text(path, record.model_dump_json())
        with path.open("rb") as file:
            os.fsync(file.fileno())

    def finished_stages(self, job: Job) -> list[StageRecord]:
        """What an earlier run finished and this one can use."""
        records: list[StageRecord] = []
        with suppress(FileNotFoundError, ValueError):
            while True:
                records.append(
                    StageRecord.model_validate_json((self._stages / f"{len(records)}.json").read_bytes())
                )
        changed = [name for name, now in job.inputs.items() if records and records[0].inputs.get(name) != now]
        if changed and not job.options.overwrite:
            is_local = isinstance(job.plan.model.checkpoint.store, FolderStore)
            moved = "source" in changed and records[0].revision and not is_local
            remedy = f"Pass --revision {records[0].revision}" if moved else "Go back to the earlier ones"
            raise InputError(
                f"{self.folder.parent} holds an unfinished export, and the {' and the '.join(changed)} "
                f"changed since. {remedy} to finish it, or pass --overwrite to start again."
            )
        paths = [(self.files / layout.name, layout.size) for layout in job.target.layouts()]
        whole = all(path.is_file() and path.stat().st_size == size for path, size in paths)
        return records if whole and not changed else []
