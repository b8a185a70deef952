"""A run: one job's writes, stage by stage, and its progress on disk."""

from __future__ import annotations

import errno
import logging
import shutil
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from fp4mix.calibration.findings import Findings
from fp4mix.checkpoint.writer import TensorWriter
from fp4mix.errors import DeadEndError, Fp4mixError, InputError, explain_exhaustion
from fp4mix.export.finish import ExportResult, complete_folder, describe_export
from fp4mix.export.job import Job
from fp4mix.export.publishing import check_replaceable, publish
from fp4mix.export.remaining import round_remaining
from fp4mix.export.resources import check_resources
from fp4mix.export.stage_record import StageRecord, record_stage, static_scales
from fp4mix.export.workspace import Workspace
from fp4mix.quantize.rounding import Piece
from fp4mix.ranks import Ranks

if TYPE_CHECKING:
    from fp4mix.calibration.calibrate import Calibration

_log = logging.getLogger(__name__)

# Activations are forced to disk only after a stage that took this long, beside which that costs little.
_DURABLE_AFTER_SECONDS = 30


class Run:
    """Every rank makes the same calls. Only the leader holds a writer."""

    def __init__(self, job: Job, ranks: Ranks) -> None:
        self.job, self._ranks = job, ranks
        self.workspace = Workspace(job.output, job.target.variant)
        self.failure: Exception | None = None
        self.result: ExportResult | None = None
        self.first_stage = 0
        self._started = self._stage_started = time.monotonic()
        self._records: list[StageRecord] = []
        self._writer: TensorWriter | None = None
        self._owns_workspace = False
        # Hashing and flushing a stage overlap the work on the next.
        self._settler = ThreadPoolExecutor(1)
        self._settling: Future[None] | None = None
        # What the stage has written so far, without the data.
        self._pieces: dict[str, list[Piece]] = defaultdict(list)
        self._pieces_lock = threading.Lock()
        # Raised at the stage's end, where the other ranks can hear of it.
        self._write_failure: OSError | None = None

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """A failure inside ends this job and no other, unless it leaves the ranks out of step."""
        try:
            yield
        except Exception as error:
            if not self._ranks.is_common(error):
                raise
            self.fail(error)

    def fail(self, error: Exception) -> None:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            error = Fp4mixError(
                f"There is no room left for {self.job.output}: {error.strerror}. Free some space and run the "
                "same command again, which goes on from the last finished layer."
            )
        self.failure = self.failure or explain_exhaustion(error)

    def streams(self, stages: int) -> Path:
        return self.workspace.streams(stages, self._ranks.index, self._ranks.count)

    def open(self, beside: Sequence[Job]) -> None:
        """Find where an earlier run stopped, and open the files. The output must be locked.

        `beside` are the jobs that will fill the disk at the same time.
        """
        job, ranks = self.job, self._ranks
        done = ranks.from_leader(self._read_progress)
        ranks.from_leader(lambda: check_resources([*beside, job], ranks.count))
        if job.samples and 0 < done < len(job.plan.stages):
            from fp4mix.calibration.calibrate import can_resume

            if not all(ranks.from_all(lambda: can_resume(job.plan, self.streams(done)))):
                ranks.from_leader(self._refuse_another_launch)
                _log.warning(
                    "The saved activations are damaged or from an older release, so the export starts again."
                )
                done = 0
        self.first_stage = done
        ranks.from_leader(self._open_files)

    def _read_progress(self) -> int:
        job = self.job
        check_replaceable(job)
        self._records = self.workspace.finished_stages(job)
        return len(self._records)

    def _refuse_another_launch(self) -> None:
        others = self.workspace.saved_process_counts() - {self._ranks.count}
        if others and not self.job.options.overwrite:
            raise InputError(
                f"The unfinished export of {self.job.output} was shared among {min(others)} processes, not "
                f"{self._ranks.count}. Start as many to finish it, or pass --overwrite to start again."
            )

    def _open_files(self) -> None:
        job, stages = self.job, self.job.plan.stages
        del self._records[self.first_stage :]
        if self._records:
            _log.info(f"Going on with {job.output.name} after the {stages[self.first_stage - 1].label}.")
        else:
            self.workspace.discard()
        self._owns_workspace = True
        self.workspace.create()
        self._writer = writer = TensorWriter(self.workspace.files, job.target.layouts())
        constants = job.target.constants()
        for name, array in constants.items():
            writer.write(name, array)
        finished = [spec.name for stage in stages[: self.first_stage] for spec in job.plan.tensors_of(stage)]
        self._settling = self._settler.submit(writer.settle, [*constants, *finished])

    def write(self, piece: Piece) -> None:
        """Safe to call from threads."""
        if self._writer and not self._write_failure:
            try:
                self.job.target.store(self._writer, self.job.plan.entries[piece.name], piece)
            except OSError as error:
                self._write_failure = error
        with self._pieces_lock:
            self._pieces[piece.name].append(replace(piece, parts={}))

    def write_remaining(self, index: int) -> None:
        job = self.job
        left = [entry for entry in job.plan.stages[index].entries if entry.weight.name not in self._pieces]
        round_remaining(left, job.target, self._ranks, job.options.device, self.write)

    def commit(self, index: int, findings: Findings, calibration: Calibration | None) -> None:
        """Write the static scales, keep the activations, and mark the stage once it is safe on disk."""
        self._ranks.from_all(lambda: self._close_stage(index, findings))
        # The stage before this one is on record by now, so nothing older can be resumed from.
        shutil.rmtree(self.streams(index - 1), ignore_errors=True)
        if calibration and index + 1 < len(self.job.plan.stages):
            durable = time.monotonic() - self._stage_started > _DURABLE_AFTER_SECONDS
            self._ranks.from_all(lambda: calibration.save(self.job.plan, self.streams(index + 1), durable))
        if self._writer:
            self._settling = self._settler.submit(self._settle, self._writer, index)
        self._stage_started = time.monotonic()

    def _close_stage(self, index: int, findings: Findings) -> None:
        job, stage = self.job, self.job.plan.stages[index]
        pieces, self._pieces = self._pieces, defaultdict(list)
        if self._write_failure:
            raise self._write_failure
        if self._writer:
            for entry, inputs in findings.of_quantized(job.plan):
                job.target.observe(entry, inputs, self.workspace.kept)
            for name, scale in static_scales(job.plan, stage, findings).items():
                self._writer.write(name, scale)
            record = record_stage(job, stage, pieces, findings)
            self._wait_for_disk()
            self._records.append(record)

    def _settle(self, writer: TensorWriter, index: int) -> None:
        plan = self.job.plan
        writer.settle(spec.name for spec in plan.tensors_of(plan.stages[index]))
        writer.flush()
        self.workspace.record(index, self._records[index])

    def _wait_for_disk(self) -> None:
        if self._settling:
            self._settling.result()

    def finish(self) -> None:
        self.result = self._ranks.from_leader(self._publish)

    def _publish(self) -> ExportResult:
        assert self._writer
        job = self.job
        self._wait_for_disk()
        warnings = complete_folder(job, self.workspace, self._writer.finish(), self._records)
        if problems := job.target.verify(self.workspace.files):
            self._records.clear()
            raise Fp4mixError(
                "The export failed its own verification, so nothing was published. Run it again, and report "
                "this if it comes back:\n" + "\n".join(problems)
            )
        warnings += publish(job, self.workspace)
        return describe_export(job, warnings, time.monotonic() - self._started)

    def close(self) -> None:
        """Keep the workspace only if a rerun could use it."""
        with suppress(Exception):
            self._wait_for_disk()
        self._settler.shutdown()
        if self._writer:
            self._writer.close()
        stale = isinstance(self.failure, DeadEndError)
        if stale and self._ranks.leads and not self._owns_workspace:
            # It failed before it could go on with an earlier run's work, which is as stale.
            with suppress(InputError):
                self._owns_workspace = bool(self.workspace.finished_stages(self.job))
        if self._owns_workspace and stale:
            shutil.rmtree(self.workspace.measurements, ignore_errors=True)
        if self._owns_workspace and (stale or not self._records):
            self.workspace.discard()
