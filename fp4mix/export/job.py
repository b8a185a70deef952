"""A job: an export for which everything that can be refused has been checked."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

from fp4mix.errors import InputError
from fp4mix.export.destination import check_destination, check_place, holds_variant, work_folder
from fp4mix.export.options import ExportOptions
from fp4mix.export.planner import make_target, resolve_recipe
from fp4mix.export.targets.base import Target
from fp4mix.models.model import Model
from fp4mix.models.source import open_source
from fp4mix.output.manifest import SourceRecord
from fp4mix.ranks import Ranks
from fp4mix.recipes.plan import Plan

if TYPE_CHECKING:
    from fp4mix.calibration.data.samples import Samples

_CHOICE = "choice of formats"


@dataclass(frozen=True, eq=False)
class Job:
    options: ExportOptions
    # Absolute, with links resolved.
    output: Path
    target: Target
    # None: the export is data-free.
    samples: Samples | None

    @property
    def plan(self) -> Plan:
        return self.target.plan

    @property
    def warnings(self) -> list[str]:
        of_data = [*self.samples.warnings, *self.samples.evidence.warnings] if self.samples else []
        return [*self.target.notes, *of_data]

    @cached_property
    def source(self) -> SourceRecord:
        checkpoint = self.plan.model.checkpoint
        return SourceRecord(
            name=checkpoint.store.label,
            repo_id=self.options.base_model or checkpoint.store.repo_id,
            revision=checkpoint.store.revision,
            tensor_bytes=checkpoint.tensor_bytes,
            sample_sha256=checkpoint.sample_digest if self.plan.recipe.target == "gguf" else None,
        )

    @cached_property
    def inputs(self) -> Mapping[str, str]:
        """A hash of each thing that shapes the weights, under the name that messages use for it."""
        checkpoint = self.plan.model.checkpoint
        recipe = self.target.request.published()
        shaping = {key: recipe[key] for key in recipe.keys() - {"name", "description", "calibration"}}
        chosen = {_CHOICE: digest(self.plan.recipe.published()["rules"])} if "target_size" in recipe else {}
        return chosen | {
            "source": digest([checkpoint.config, self._stamps(checkpoint.shards)]),
            "recipe": digest([shaping, self.target.settings]),
            "calibration data": self.samples.digest if self.samples else "",
            "version of fp4mix": metadata.version("fp4mix"),
        }

    @property
    def fingerprint(self) -> str:
        # The other inputs settle a budget's choice, so a finished job is known without measuring.
        inputs = {name: value for name, value in self.inputs.items() if name != _CHOICE}
        return digest([inputs, self._stamps(self.target.source_files())])

    def _stamps(self, names: Iterable[str]) -> dict[str, str]:
        return {name: self.plan.model.checkpoint.store.stamp(name) for name in names}

    def is_finished(self) -> bool:
        """Whether the output already holds this very export."""
        return holds_variant(self.output, self.target.variant, self.fingerprint)

    def check_destination(self) -> None:
        target = self.plan.recipe.target
        check_destination(self.output, self.source, target, self.target.variant, self.options.overwrite)


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def prepare(
    options: ExportOptions,
    ranks: Ranks,
    opened: dict[object, Model] | None = None,
    may_be_finished: bool = False,
) -> Job:
    """Plan the export and load its samples. Nothing is written.

    Jobs prepared with the same `opened` share their sources, and so can share a calibration pass.
    With `may_be_finished`, an output that already holds this export is not refused.
    """
    output = options.output.expanduser().resolve()
    opened = {} if opened is None else opened
    key = (str(options.source), options.revision, options.stream_download)
    if key not in opened:
        downloads = work_folder(output) / f"downloads-{ranks.index}" if options.stream_download else None
        opened[key] = open_source(options.source, options.revision, downloads)
    model = opened[key]
    ranks.from_leader(lambda: check_place(output, model.checkpoint.store))
    target = make_target(model, resolve_recipe(model, options), options)
    # These find what the plan does not look at, such as an unfetched file or a GGUF file's tokenizer.
    target.side_files()
    target.layouts()
    job = Job(options, output, target, None)
    if not may_be_finished:
        ranks.from_leader(job.check_destination)
    if target.plan.calibrated or options.device == "cuda":
        job = Job(options, output, target, _prepare_calibration(target.plan, options, ranks))
    if may_be_finished and not ranks.from_leader(job.is_finished):
        ranks.from_leader(job.check_destination)
    return job


def _prepare_calibration(plan: Plan, options: ExportOptions, ranks: Ranks) -> Samples | None:
    from fp4mix.network.pool import choose_device

    device = choose_device(options.device)
    if not plan.calibrated:
        return None
    from fp4mix.calibration.calibrate import rehearse
    from fp4mix.calibration.data.samples import load_samples

    checkpoint = plan.model.checkpoint
    rehearse(plan, device)
    samples = load_samples(
        plan.recipe.calibration, checkpoint.store, dict(checkpoint.config), options.trust_remote_code
    )
    if len(samples) < ranks.count:
        raise InputError(
            f"There are {ranks.count} processes and only {len(samples)} samples. "
            "Pass more data and --samples, or start fewer processes."
        )
    return samples
