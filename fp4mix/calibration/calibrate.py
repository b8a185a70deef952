"""Calibration: the samples go through the unquantized model a stage at a time, once for all the plans."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fp4mix.calibration.data.encoder import Sample
from fp4mix.calibration.data.evidence import COUNTS
from fp4mix.calibration.data.images import ImageEmbedder, vision_tensors
from fp4mix.calibration.data.samples import Samples
from fp4mix.calibration.dense import InputGroup, observe_inputs
from fp4mix.calibration.experts import observe_experts
from fp4mix.calibration.findings import Findings
from fp4mix.calibration.sides import Group, Reference, RoundedModel
from fp4mix.errors import InputError
from fp4mix.network.forward import LayerPass, embed, empty_stream
from fp4mix.network.guard import guard
from fp4mix.network.loader import Loader
from fp4mix.network.pool import ActivationPool, choose_device, make_pool
from fp4mix.network.rehearsal import EMBEDDINGS
from fp4mix.network.runner import Runner, runner_for
from fp4mix.network.stream import Stream, is_intact
from fp4mix.network.trace import RoutedStep
from fp4mix.ranks import Ranks
from fp4mix.recipes.plan import Plan

_REFERENCE, _QUANTIZED = "reference", "quantized"


def rehearse(plan: Plan, device: torch.device) -> None:
    """Run the model without its weights, so that whatever calibration cannot do stops the export now."""
    entries = (entry for stage in plan.stages if stage.layer is not None for entry in stage.entries)
    rounded = (entry.weight for entry in entries if entry.format and not entry.is_carried)
    runner_for(plan.model, device).require(rounded, plan.kv_scales)


def can_resume(plan: Plan, folder: Path) -> bool:
    names = (_REFERENCE, _QUANTIZED) if plan.rounding.feeds_back else (_REFERENCE,)
    return all(is_intact(folder / name) for name in names)


class _CacheRange:
    def __init__(self, device: torch.device) -> None:
        self.amaxes = torch.zeros(2, device=device)

    def __call__(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        self.amaxes = torch.maximum(self.amaxes, torch.stack([keys.abs().amax(), values.abs().amax()]))
        return keys, values


def embedding_tensors(runner: Runner, samples: Sequence[Sample]) -> list[str]:
    has_images = any(sample.images for sample in samples)
    return [*runner.reads(EMBEDDINGS), *(vision_tensors(runner.model.checkpoint) if has_images else ())]


def embed_samples(runner: Runner, loader: Loader, samples: Sequence[Sample], pool: ActivationPool) -> Stream:
    ids = [sample.input_ids for sample in samples]
    if not any(sample.images for sample in samples):
        return embed(runner, loader, ids, pool)
    embedder = ImageEmbedder(loader.model.checkpoint, loader.device)
    return embed(runner, loader, ids, pool, lambda number, rows: embedder.merge(samples[number], rows))


class Calibration:
    """Each rank carries its share of the samples."""

    _stream: Stream

    def __init__(
        self, plans: Sequence[Plan], samples: Samples, device: str, ranks: Ranks, scratch: Path
    ) -> None:
        self.rounded = {plan: RoundedModel(plan) for plan in plans}
        self._pool, self._model, self._ranks = (
            make_pool(choose_device(device), scratch),
            plans[0].model,
            ranks,
        )
        self._runner = runner_for(self._model, self._pool.device)
        # Equal lengths side by side make full batches, and give every rank about as many tokens.
        mine = ranks.mine(sorted(range(len(samples)), key=lambda number: -len(samples[number].input_ids)))
        self._samples = [samples[number] for number in mine]
        verdicts = np.concatenate([samples.evidence.verdicts[number] for number in mine])
        self._counts = torch.from_numpy(verdicts == COUNTS).to(self._pool.device)
        self._token_worth = samples.evidence.token_worth

    def reads(self, stage: int) -> list[str]:
        """The tensors outside the stage's own that it reads."""
        return self._runner.reads(stage - 1) if stage else embedding_tensors(self._runner, self._samples)

    @torch.no_grad()
    def observe(self, stage: int, plans: Sequence[Plan], findings: Findings) -> Iterator[Group]:
        """Run the stage, and stop before each group that a plan rounds. `findings` is whole at the end."""
        loader, models = Loader(self._model, self._pool.device), [self.rounded[plan] for plan in plans]
        head = self._model.weights[str(self._model.head)]
        if stage == 0:
            self._stream = embed_samples(self._runner, loader, self._samples, self._pool)
            for model in models:
                if model.plan.rounding.feeds_back:
                    model.stream = self._stream.copy()
        elif stage <= self._model.layer_count or any(model.quantized([head]) for model in models):
            yield from self._observe_layer(stage - 1, loader, models, findings)

    def _observe_layer(
        self, index: int, loader: Loader, models: Sequence[RoundedModel], findings: Findings
    ) -> Iterator[Group]:
        gains = guard(self._runner, loader, index)
        position = LayerPass(self._stream, self._runner.layer(loader, index))
        for model in models:
            if model.stream:
                model.enter(model.stream, self._runner.layer(loader, index))
        scales = [each for model in models for each in (model.plan.recipe.input_scales or {}).values()]
        counts_blocks = any(scale.headroom == "auto" for scale in scales)
        reference = Reference(
            self._stream, loader, self._ranks, self._counts, self._token_worth, gains, counts_blocks
        )
        cache = position.layer.cache_tap = _CacheRange(loader.device)
        for place, step in enumerate(position.layer.steps):
            if isinstance(step, RoutedStep):
                position.open_routed(place)
                yield from observe_experts(step, place, reference, [m.plan for m in models], findings)
            elif any(model.quantized(step.weights) for model in models):
                position.run_to(place)
                seen = observe_inputs(reference, step.weights[0].module)
                findings.inputs |= dict.fromkeys((weight.name for weight in step.weights), seen.inputs(0))
                yield InputGroup(step, place, reference, seen)
        position.finish()
        if position.layer.trace.attends:
            findings.cache_amaxes = self._ranks.largest(cache.amaxes).tolist()
            if not math.isfinite(sum(findings.cache_amaxes)):
                raise InputError(
                    f"The keys or values of {self._model.layer_prefix(index)}* are NaN or Inf on the "
                    "calibration data. Check that the source model runs."
                )

    def save(self, plan: Plan, folder: Path, durable: bool) -> None:
        """Keep both streams for a rerun."""
        self._stream.save(folder / _REFERENCE, durable)
        if stream := self.rounded[plan].stream:
            stream.save(folder / _QUANTIZED, durable)

    def load(self, folders: Mapping[Plan, Path]) -> None:
        """Go on from what `save` left for each plan."""

        def restored(folder: Path) -> Stream:
            stream = empty_stream([each.input_ids for each in self._samples], self._pool, self._model.width)
            stream.load(folder)
            return stream

        self._stream = restored(next(iter(folders.values())) / _REFERENCE)
        for plan, folder in folders.items():
            if plan.rounding.feeds_back:
                self.rounded[plan].stream = restored(folder / _QUANTIZED)
