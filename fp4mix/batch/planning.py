"""What a batch checks about its jobs before any starts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING

from fp4mix.batch.job_list import JobSettings, ListedJob
from fp4mix.errors import InputError
from fp4mix.evaluation.run import EvalOptions, check_runnable, cut_text
from fp4mix.evaluation.text import EvalText, load_text
from fp4mix.export.job import Job, prepare
from fp4mix.export.publishing import check_replaceable, resume_publishing
from fp4mix.export.resources import check_resources
from fp4mix.models.model import Model
from fp4mix.output.report import Quality, read_report
from fp4mix.ranks import Ranks

if TYPE_CHECKING:
    from huggingface_hub import HfApi


@dataclass(frozen=True, eq=False)
class PlannedJob:
    listed: ListedJob
    export: Job
    # Whether the output already holds this export.
    finished: bool
    # None: the job asks for no eval.
    evaluation: EvalOptions | None
    # The figures of the same eval on the same files, if an earlier run has them.
    quality: Quality | None
    # Only creating its repository can show whether the job may upload.
    access_unproven: bool

    @property
    def is_gguf(self) -> bool:
        return self.export.plan.recipe.target == "gguf"


@dataclass
class JobPlanner:
    """Holds what the jobs share: open sources, eval texts and the Hub login."""

    ranks: Ranks
    dry_run: bool
    sources: dict[object, Model] = field(default_factory=dict)
    _texts: dict[Path | None, EvalText] = field(default_factory=dict)
    _unfinished: list[Job] = field(default_factory=list)

    def plan(self, listed: ListedJob) -> PlannedJob:
        settings, ranks = listed.settings, self.ranks
        if not self.dry_run:
            ranks.from_leader(lambda: resume_publishing(settings.output.resolve()))
        export = prepare(settings, ranks, self.sources, may_be_finished=True)
        finished = ranks.from_leader(export.is_finished)
        if not finished:
            ranks.from_leader(lambda: check_replaceable(export))
            ranks.from_leader(lambda: check_resources([*self._unfinished, export], ranks.count))
        evaluation = _eval_options(settings, export)
        quality = self._check_eval(export, evaluation, finished) if evaluation else None
        unproven = bool(settings.upload) and not ranks.from_leader(lambda: self._may_upload(export, settings))
        # One rank's failure must reach the others within this job.
        ranks.from_all(lambda: None)
        if not finished:
            self._unfinished.append(export)
        return PlannedJob(listed, export, finished, evaluation, quality, unproven)

    @cached_property
    def _hub(self) -> HfApi:
        from huggingface_hub import HfApi

        return HfApi()

    def _may_upload(self, export: Job, settings: JobSettings) -> bool:
        from fp4mix.upload.access import check_access, check_repo_id

        assert settings.upload
        check_repo_id(settings.upload, export.source.repo_id)
        return check_access(
            self._hub, settings.upload, export.source, export.plan.recipe.target, replace=settings.replace
        )

    def _check_eval(self, export: Job, options: EvalOptions, finished: bool) -> Quality | None:
        """Refuses an eval that cannot run, and returns its figures if they are on record."""
        check_runnable(export.plan.model)
        if options.text not in self._texts:
            self._texts[options.text] = load_text(options.text)
        text = self._texts[options.text]
        chunks = cut_text(text, export.plan.model, options)
        weights_only = options.weights_only or export.plan.recipe.target == "gguf"
        old = self.ranks.from_leader(lambda: _recorded_quality(export)) if finished else None
        asked = (text.sha256, *chunks.shape, weights_only)
        return (
            old
            if old and (old.text_sha256, old.chunks, old.chunk_tokens, old.weights_only) == asked
            else None
        )


def _recorded_quality(export: Job) -> Quality | None:
    report = read_report(export.output)
    entry = report.variant(export.target.variant) if report else None
    return entry.quality if entry else None


def _eval_options(settings: JobSettings, export: Job) -> EvalOptions | None:
    if settings.evaluation is None:
        return None
    shared = settings.model_dump(include={"revision", "device", "trust_remote_code", "stream_download"})
    return EvalOptions.of(**shared, **settings.evaluation.model_dump(), variant=export.target.variant)


def check_collisions(jobs: Sequence[PlannedJob]) -> None:
    """Refuse a list in which one job would undo another's work."""
    for first, second in combinations(jobs, 2):
        if clash := _collision(first, second):
            places = " and ".join(dict.fromkeys(job.listed.where for job in (first, second)))
            raise InputError(f"{places}: two jobs {clash}")


def _collision(first: PlannedJob, second: PlannedJob) -> str | None:
    ours, theirs = first.export, second.export
    if ours.output in theirs.output.parents or theirs.output in ours.output.parents:
        return f"write {ours.output} and {theirs.output}, one inside the other. Keep them apart."
    presets = first.is_gguf and second.is_gguf and ours.target.variant != theirs.target.variant
    if presets and ours.source.name == theirs.source.name:
        return None
    if ours.output == theirs.output:
        return f"write {ours.output}. Put {{recipe}} or {{model}} in `output`."
    repository, other = (job.listed.settings.upload for job in (first, second))
    if repository and other and repository.lower() == other.lower():
        return f"upload to {repository}. Put {{recipe}} or {{model}} in `upload`."
    return None
