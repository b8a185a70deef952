"""Turn a job that has a size budget into one whose formats are chosen, measuring only if nobody has."""

from __future__ import annotations

import logging
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fp4mix.errors import DeadEndError, Progress
from fp4mix.export.job import Job, digest
from fp4mix.export.resources import check_resources
from fp4mix.export.targets.sized import SENSITIVITY_NAME, BudgetTarget, Sensitivities, best_within
from fp4mix.inputs.records import replace_text
from fp4mix.quantize.formats.vllm import VLLM_FORMATS
from fp4mix.ranks import Ranks

_log = logging.getLogger(__name__)


class Fitter:
    """Remembers what it measured, for the next job. Every rank makes the same calls."""

    def __init__(self, ranks: Ranks, progress: Progress) -> None:
        self._ranks, self._progress = ranks, progress
        self._known: list[Sensitivities] = []

    def fit(self, job: Job, folder: Path) -> Job:
        """`folder` keeps the measurements for a rerun. The job's output must be locked."""
        target = job.target
        if not isinstance(target, BudgetTarget):
            return job
        sensitivities = self._ranks.from_leader(lambda: self._find(job, target, folder))
        sensitivities = sensitivities or self._measure(job, target, folder / "pass")
        self._known.append(sensitivities)

        def keep() -> None:
            folder.mkdir(parents=True, exist_ok=True)
            replace_text(folder / SENSITIVITY_NAME, sensitivities.to_json())

        self._ranks.from_leader(keep)
        shutil.rmtree(folder / "pass", ignore_errors=True)
        choice = self._ranks.from_leader(lambda: best_within(target, sensitivities))
        return replace(job, target=BudgetTarget(target.budget, choice, sensitivities))

    def _find(self, job: Job, target: BudgetTarget, folder: Path) -> Sensitivities | None:
        """From an interrupted run, from the export that is being replaced, or from another job."""
        saved = []
        for place in (folder, job.output):
            with suppress(OSError, ValueError):
                saved.append(Sensitivities.model_validate_json((place / SENSITIVITY_NAME).read_bytes()))
        for found in (*saved, *self._known):
            if found.key == _key(job) and found.covers(target.budget.groups):
                _log.info(f"The sensitivities for {job.output.name} are already measured.")
                return found
        return None

    def _measure(self, job: Job, target: BudgetTarget, folder: Path) -> Sensitivities:
        from fp4mix.calibration.sensitivity import SensitivityPass
        from fp4mix.network.pool import choose_device

        assert job.samples
        ranks, plan, groups = self._ranks, job.plan, target.budget.groups

        def check() -> str:
            check_resources([job], ranks.count)
            return _key(job)

        key = ranks.from_leader(check)
        formats = {group.name: [VLLM_FORMATS[name] for name in group.formats] for group in groups}
        device = choose_device(job.options.device)
        measuring = SensitivityPass(plan.model, formats, plan.recipe, job.samples, device, ranks, folder)
        try:
            kld = measuring.run(
                digest([key, {group.name: group.formats for group in groups}]), self._progress
            )
        except DeadEndError:
            shutil.rmtree(folder.parent, ignore_errors=True)
            raise
        rounded = {group: {name: float(f"{x:.5g}") for name, x in own.items()} for group, own in kld.items()}
        return Sensitivities(key=key, tokens=measuring.tokens, kld=rounded)


def _key(job: Job) -> str:
    rounding = "weighted" if job.plan.rounding.needs_data else job.plan.rounding.name
    inputs = (job.inputs[name] for name in ("source", "calibration data", "version of fp4mix"))
    return digest([rounding, *inputs, *job.plan.recipe.published().get("input_scales", {}).items()])
