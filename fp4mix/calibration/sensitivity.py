"""How much KL divergence each group would add in each format: one pass forward and one back.

Every stage starts from activations on disk and leaves its own there. So memory holds one layer, and a run
that was stopped goes on from its last stage.
"""

from __future__ import annotations

import logging
import math
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor

from fp4mix.calibration.backward import Losses, backward_layer, head_gradients, input_name
from fp4mix.calibration.calibrate import embed_samples, embedding_tensors
from fp4mix.calibration.data.samples import Samples
from fp4mix.errors import DamagedWeightsError, Progress
from fp4mix.inputs.records import Record, replace_text
from fp4mix.models.model import Model
from fp4mix.models.weights import Weight
from fp4mix.network.forward import run_layer
from fp4mix.network.guard import guard
from fp4mix.network.layout import State
from fp4mix.network.limits import MEASURED_TOKENS
from fp4mix.network.loader import Loader
from fp4mix.network.pool import make_pool
from fp4mix.network.runner import runner_for
from fp4mix.network.stream import Batch, Stream, is_intact, make_batches
from fp4mix.quantize.formats.base import Format
from fp4mix.ranks import Ranks
from fp4mix.recipes.schema import Recipe

_log = logging.getLogger(__name__)

# Autograd keeps every intermediate of a batch, so batches are smaller than in calibration.
_BATCH_TOKENS = 512
# The time of a stage backward, which runs its layer forward again, in stages forward.
_BACKWARD_COST = 3


class _Findings(Record):
    """What the finished stages found, over all the ranks."""

    key: str
    stages: int = 0
    # The largest magnitudes, by `input_name`.
    ranges: dict[str, float] = {}  # noqa: RUF012
    losses: dict[str, dict[str, float]] = {}  # noqa: RUF012


class SensitivityPass:
    """Stage 0 embeds. Then come the layers and the final norm, the head, and the same layers backward."""

    def __init__(
        self,
        model: Model,
        formats: Mapping[str, Sequence[Format]],
        recipe: Recipe,
        samples: Samples,
        device: torch.device,
        ranks: Ranks,
        folder: Path,
    ) -> None:
        """`formats` are those to judge, by group. `folder` is this pass's own."""
        self._model, self._formats, self._recipe, self._ranks = model, formats, recipe, ranks
        self._runner = runner_for(model, device)
        starts = accumulate((len(sample.input_ids) for sample in samples[:-1]), initial=0)
        used = samples[: max(ranks.count, sum(start < MEASURED_TOKENS for start in starts))]
        self.tokens = sum(len(sample.input_ids) for sample in used)
        self._samples = ranks.mine(sorted(enumerate(used), key=lambda pair: -len(pair[1].input_ids)))
        self._batches = make_batches([len(sample.input_ids) for _, sample in self._samples], _BATCH_TOKENS)
        self._pool = make_pool(device, folder)
        self._record = folder / "findings.json"
        self._streams = folder / f"streams-{ranks.index}-of-{ranks.count}"
        self._head_stage = model.layer_count + 2

    def run(self, key: str, progress: Progress) -> dict[str, dict[str, float]]:
        """The mean KL divergence a token, by group and format. Work saved under the same `key` is used."""
        found = self._resume(key)
        stages = range(found.stages, 2 * self._head_stage)
        costs = [0, *accumulate(1 if stage < self._head_stage else _BACKWARD_COST for stage in stages)]
        for place in self._model.checkpoint.walk([self._reads(stage) for stage in stages]):
            stage = stages[place]
            progress(f"measuring {self._label(stage)}", costs[place] / costs[-1])
            found = _merge(found, self._ranks.from_all(partial(self._run_stage, stage, found)))
            self._ranks.from_leader(partial(replace_text, self._record, found.model_dump_json()))
            for path in set(self._streams.iterdir()).difference(self._needed(found.stages)):
                shutil.rmtree(path)
        # A group that the model never runs loses nothing.
        return {
            group: {
                each.name: found.losses.get(group, {}).get(each.name, 0) / self.tokens for each in formats
            }
            for group, formats in self._formats.items()
        }

    def _resume(self, key: str) -> _Findings:
        def read() -> _Findings:
            with suppress(OSError, ValueError):
                return _Findings.model_validate_json(self._record.read_bytes())
            return _Findings(key=key)

        found = self._ranks.from_leader(read)
        if found.key == key and found.stages:
            if all(self._ranks.from_all(lambda: all(map(is_intact, self._needed(found.stages))))):
                _log.info(f"Going on with measuring after {self._label(found.stages - 1)}.")
                return found
            _log.warning(
                "The saved activations are damaged, or from other processes or an older release, so "
                "measuring starts again."
            )
        self._ranks.from_leader(partial(shutil.rmtree, self._record.parent, ignore_errors=True))
        return _Findings(key=key)

    def _layer_number(self, stage: int) -> int:
        """The layer that a stage runs. The embeddings are -1, and the final norm follows the layers."""
        return stage - 1 if stage <= self._head_stage else 2 * self._head_stage - 1 - stage

    def _needed(self, finished: int) -> list[Path]:
        """The last stage's result, and the inputs of the layers that are still to be run backward."""
        inputs = range(min(finished, 2 * self._head_stage - finished))
        return [self._streams / str(stage) for stage in {*inputs, finished - 1}]

    def _label(self, stage: int) -> str:
        number, count = self._layer_number(stage), self._model.layer_count
        if not 0 <= number < count:
            return {-1: "the embeddings", count: "the final norm"}.get(number, "the head")
        return f"layer {number + 1} of {count}, {'forward' if stage < self._head_stage else 'backward'}"

    def _reads(self, stage: int) -> list[str]:
        model, number = self._model, self._layer_number(stage)
        if stage == 0:
            return embedding_tensors(self._runner, [sample for _, sample in self._samples])
        if stage == self._head_stage:
            return [str(model.head)]
        return [*(weight.tensor for weight in model.layers.get(number, ())), *self._runner.reads(number)]

    def _load(self, stage: int) -> Stream:
        stream = Stream(self._batches, self._pool)
        stream.load(self._streams / str(stage))
        return stream

    @torch.no_grad()
    def _run_stage(self, stage: int, found: _Findings) -> _Findings:
        loader, number = Loader(self._model, self._pool.device), self._layer_number(stage)
        losses, ranges = Losses(self._formats, found.ranges, self._recipe), {}
        samples = [sample for _, sample in self._samples]
        stream = self._load(stage - 1) if stage else embed_samples(self._runner, loader, samples, self._pool)
        if 0 < stage < self._head_stage:
            ranges = self._forward(stream, number, loader)
        elif stage == self._head_stage:
            self._turn_around(stream, loader, losses)
        elif stage:
            backward_layer(self._load(number), stream, self._runner.layer(loader, number), losses)
        each_loss = [loss for formats in losses.by_group.values() for loss in formats.values()]
        if not all(map(math.isfinite, [*ranges.values(), *each_loss])):
            raise DamagedWeightsError(
                f"Measuring met NaN or Inf in {self._label(stage)}. Check that the source model runs."
            )
        stream.save(self._streams / str(stage), durable=False)
        stream.close()
        return _Findings(key=found.key, ranges=ranges, losses=losses.by_group)

    def _forward(self, stream: Stream, number: int, loader: Loader) -> dict[str, float]:
        """Returns the range of each matrix's inputs, from which the export would take its input scale."""
        ranges: dict[str, Tensor] = {}

        def tap(weight: Weight, inputs: Tensor) -> Tensor:
            largest, name = inputs.abs().amax(), input_name(weight)
            ranges[name] = torch.maximum(largest, ranges.get(name, largest))
            return inputs

        guard(self._runner, loader, number)
        run_layer(stream, replace(self._runner.layer(loader, number), tap=tap))
        if number == self._model.layer_count:
            for rows in stream.rows("hidden"):
                tap(self._model.weights[str(self._model.head)], rows)
        return {name: largest.item() for name, largest in ranges.items()}

    def _turn_around(self, stream: Stream, loader: Loader, losses: Losses) -> None:
        """Replace the activations with the random vector's gradient."""
        numbers = [number for number, _ in self._samples]
        rows = stream.arrays["hidden"].read(0, stream.tokens)
        inputs = rows.split([len(sample.input_ids) for _, sample in self._samples])
        gradients = head_gradients(
            dict(zip(numbers, inputs, strict=True)),
            loader,
            partial(self._runner.finish_logits, loader),
            losses,
        )

        def run(batch: Batch, state: State) -> None:
            own = numbers[batch.first_sample : batch.first_sample + batch.samples]
            state["hidden"] = torch.stack([gradients[number] for number in own])

        stream.drop(*stream.arrays)
        stream.advance(run)


def _merge(found: _Findings, parts: Sequence[_Findings]) -> _Findings:
    """Add what each rank found in one more stage."""
    ranges, losses = dict(found.ranges), dict(found.losses)
    for part in parts:
        ranges |= {name: max(largest, ranges.get(name, 0.0)) for name, largest in part.ranges.items()}
        for group, own in part.losses.items():
            losses[group] = {name: loss + losses.get(group, {}).get(name, 0.0) for name, loss in own.items()}
    return _Findings(key=found.key, stages=found.stages + 1, ranges=ranges, losses=losses)
