"""What a batch checks about its jobs before any starts."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING

from fp4mix.errors import InputError
from fp4mix.evaluation.report import Quality, read_report
from fp4mix.evaluation.text import EvalText, load_text
from fp4mix.export.card import read_card
from fp4mix.export.card_sections import is_unedited
from fp4mix.export.evaluating import EvalOptions, check_runnable, cut_text
from fp4mix.export.job import Job, prepare
from fp4mix.export.job_list import JobSettings, ListedJob
from fp4mix.export.manifest import CARD_NAME, MANIFEST_NAME, UNHASHED_NAMES, can_share, read_manifest
from fp4mix.export.resources import check_resources
from fp4mix.models.model import Model
from fp4mix.ranks import Ranks

if TYPE_CHECKING:
    from huggingface_hub import HfApi

_LITTER = re.compile(r"(^|/)(__pycache__/|\.DS_Store$)")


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
        # Unless told otherwise, a job replaces its own earlier export.
        by_default = "overwrite" not in settings.model_fields_set
        options = settings.model_copy(update={"overwrite": True}) if by_default else settings
        export = prepare(options, ranks, self.sources, may_be_finished=True)
        finished = ranks.from_leader(export.is_finished)
        if not finished:
            if by_default:
                ranks.from_leader(lambda: _refuse_losses(export))
            ranks.from_leader(lambda: check_resources([*self._unfinished, export], ranks.count))
        evaluation = _eval_options(settings, export)
        quality = self._check_eval(export, evaluation, finished) if evaluation else None
        if settings.upload:
            ranks.from_leader(lambda: self._check_upload(export, settings))
        # One rank's failure must reach the others within this job.
        ranks.from_all(lambda: None)
        if not finished:
            self._unfinished.append(export)
        return PlannedJob(listed, export, finished, evaluation, quality)

    @cached_property
    def _hub(self) -> HfApi:
        from huggingface_hub import HfApi

        return HfApi()

    def _check_upload(self, export: Job, settings: JobSettings) -> None:
        from fp4mix.export.upload_access import check_access, check_repo_id, create_repository

        assert settings.upload
        check_repo_id(settings.upload, export.source.repo_id)
        known = check_access(
            self._hub, settings.upload, export.source, export.plan.recipe.target, replace=settings.replace
        )
        if not (known or self.dry_run):
            create_repository(settings.upload, private=settings.private)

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


def _refuse_losses(export: Job) -> None:
    """An export replaces the whole folder, unless it is a GGUF file that joins the others."""
    folder, target = export.output, export.plan.recipe.target
    if not (folder / MANIFEST_NAME).is_file():
        return
    old = read_manifest(folder)
    if can_share(old, export.source, target):
        return
    ours = {*old.files, *UNHASHED_NAMES, MANIFEST_NAME}
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())
    if old.source.name != export.source.name or "gguf" in (target, old.variants[0].target):
        loss = f"a {old.variants[0].target} export of {old.source.name}"
    elif added := sorted(name for name in names if name not in ours and not _LITTER.search(name)):
        loss = f"files that fp4mix did not write, such as {added[0]}"
    elif not is_unedited(read_card(folder) or ""):
        loss = f"an edited {CARD_NAME}"
    else:
        return
    raise InputError(
        f"{folder} holds {loss}, which this job would delete. Choose another output or add `overwrite: true`."
    )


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
