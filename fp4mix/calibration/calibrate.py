"""The calibration pass: the samples go through the model a layer at a time, for one plan or several."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import Tensor

from fp4mix.calibration.data.evidence import COUNTS
from fp4mix.calibration.data.images import ImageEmbedder, vision_tensors
from fp4mix.calibration.data.samples import Samples
from fp4mix.calibration.dense import calibrate_dense
from fp4mix.calibration.experts import calibrate_routed
from fp4mix.calibration.tracks import Track, Workbench
from fp4mix.errors import InputError
from fp4mix.network.attention import tap_cache
from fp4mix.network.forward import Merge, embed, empty_stream, run_steps
from fp4mix.network.layers import Block, RoutedStep, Step, normalize
from fp4mix.network.loader import Loader
from fp4mix.network.pool import make_room
from fp4mix.network.stream import Stream, is_intact
from fp4mix.ranks import Ranks
from fp4mix.recipes.plan import Plan

_REFERENCE, _QUANTIZED = "reference", "quantized"


def rehearse(plan: Plan) -> None:
    """Build every layer without its weights, so that a config that does not fit them stops the run now."""
    model = plan.model
    runner, loader = model.family.runner(model), Loader(model, torch.device("meta"))
    runner.final_norm(loader)
    for stage in plan.stages:
        if stage.layer is None:
            continue
        reached = {name for step in runner.layer(loader, stage.layer) for name in _matrices(step)}
        for entry in stage.entries:
            if entry.format and entry.weight.name not in reached:
                raise InputError(
                    f"{entry.weight.name} is not used by the layer that the config describes, so calibration "
                    "would never run it. Take config and weights from one version, or keep it as bf16."
                )


def _matrices(step: Step | RoutedStep) -> list[str]:
    if isinstance(step, Step):
        return list(step.linears or ())
    return [weight.name for expert in step.experts for weight in (*expert.ups, expert.down)]


def can_resume(plan: Plan, folder: Path) -> bool:
    names = (_REFERENCE, _QUANTIZED) if plan.rounding == "gptq" else (_REFERENCE,)
    return all(is_intact(folder / name) for name in names)


class _CacheRange:
    def __init__(self, device: torch.device) -> None:
        self.amaxes = torch.zeros(2, device=device)

    def __call__(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        self.amaxes = torch.maximum(self.amaxes, torch.stack([keys.abs().amax(), values.abs().amax()]))
        return keys, values


class CalibrationPass:
    """The unquantized model runs once for all the tracks. Each rank carries its share of the samples."""

    _reference: Stream

    def __init__(
        self, tracks: Sequence[Track], samples: Samples, device: torch.device, ranks: Ranks, scratch: Path
    ) -> None:
        self._all_tracks, self._ranks = tracks, ranks
        self._model = tracks[0].plan.model
        self._runner = self._model.family.runner(self._model)
        # Equal lengths side by side make full batches, and give every rank about as many tokens.
        mine = ranks.mine(sorted(range(len(samples)), key=lambda number: -len(samples[number].input_ids)))
        self._samples = [samples[number] for number in mine]
        self._has_images = any(sample.images for sample in self._samples)
        self._token_worth = samples.evidence.token_worth
        verdicts = np.concatenate([samples.evidence.verdicts[number] for number in mine])
        self._counts = torch.from_numpy(verdicts == COUNTS).to(device)
        self._room = make_room(device, scratch)

    @property
    def _tracks(self) -> list[Track]:
        return [track for track in self._all_tracks if not track.failed()]

    def _loader(self) -> Loader:
        return Loader(self._model, self._room.device)

    def reads(self, stage: int) -> list[str]:
        """The tensors outside the stage's own that it reads."""
        model = self._model
        if stage == 0:
            return [str(model.embeddings), *(vision_tensors(model.checkpoint) if self._has_images else ())]
        if stage <= model.layer_count:
            return [weight.tensor for weight in self._runner.lasting_weights()]
        return [f"{model.prefix}{model.family.final_norm}.weight"]

    @torch.no_grad()
    def run(self, stage: int) -> None:
        if stage == 0:
            self._start()
        elif stage <= self._model.layer_count:
            self._run_layer(stage - 1)
        else:
            self._run_head()

    def _start(self) -> None:
        ids = [sample.input_ids for sample in self._samples]
        self._reference = embed(self._runner, self._loader(), ids, self._room, self._image_merger())
        for track in self._tracks:
            if track.plan.rounding == "gptq":
                track.stream = self._reference.copy()

    def _image_merger(self) -> Merge | None:
        if not self._has_images:
            return None
        embedder = ImageEmbedder(self._model.checkpoint, self._room.device)
        return lambda number, embeddings: embedder.merge(self._samples[number], embeddings)

    def _run_layer(self, index: int) -> None:
        loader = self._loader()
        block = self._runner.layer(loader, index)
        twins = {track: self._runner.layer(loader, index) for track in self._tracks if track.stream}
        loader.release()
        attends = [step.attention for step in block if isinstance(step, Step) and step.attention]
        cache = _CacheRange(loader.device)
        for attention in attends:
            tap_cache(attention, cache)
        self._run_block(block, twins, loader)
        if attends:
            key, value = self._ranks.largest(cache.amaxes).tolist()
            if not math.isfinite(key + value):
                raise InputError(
                    f"The keys or values of {self._model.layer_prefix(index)}* are NaN or Inf on the "
                    "calibration data. Check that the source model runs."
                )
            for track in self._tracks:
                track.sink.saw_cache(index, key, value)

    def _run_head(self) -> None:
        head = str(self._model.head)
        if any(track.quantized([head]) for track in self._tracks):
            loader = self._loader()
            # The head may be larger than any layer, so it is read in runs and never built.
            block = [normalize(self._runner.final_norm(loader)), Step(lambda state: None, {head: None})]
            self._run_block(block, {track: block for track in self._tracks if track.stream}, loader)

    def _run_block(self, block: Block, twins: dict[Track, Block], loader: Loader) -> None:
        """Stop the streams before each step that has something to round, and run the other steps unbroken."""
        bench = Workbench(self._reference, loader, self._ranks, self._counts, self._token_worth)
        done = 0

        def catch_up(end: int) -> None:
            lanes = [(track.stream, twins[track]) for track in self._tracks if track.stream]
            for stream, steps in [(self._reference, block), *lanes]:
                run_steps(stream, [step for step in steps[done:end] if isinstance(step, Step)])

        for place, step in enumerate(block):
            if isinstance(step, RoutedStep):
                catch_up(place)
                done = place + 1
                calibrate_routed(step, self._tracks, bench)
            elif tracks := [track for track in self._tracks if track.quantized(_matrices(step))]:
                catch_up(place)
                done = place
                own_steps = {track: cast(Step, twins[track][place]) for track in tracks if track.stream}
                calibrate_dense(step, tracks, own_steps, bench)
        catch_up(len(block))

    def save(self, track: Track, folder: Path, durable: bool) -> None:
        self._reference.save(folder / _REFERENCE, durable)
        if track.stream:
            track.stream.save(folder / _QUANTIZED, durable)

    def load(self, folders: Sequence[Path]) -> None:
        """Go on from what `save` left for each track."""

        def restored(folder: Path) -> Stream:
            stream = empty_stream(
                [sample.input_ids for sample in self._samples], self._room, self._model.width
            )
            stream.load(folder)
            return stream

        self._reference = restored(folders[0] / _REFERENCE)
        for track, folder in zip(self._all_tracks, folders, strict=True):
            if track.plan.rounding == "gptq":
                track.stream = restored(folder / _QUANTIZED)
