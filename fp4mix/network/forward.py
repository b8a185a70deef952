"""The plain forward pass, a layer at a time over all the samples. Call it with gradients off."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from fp4mix.errors import DeadEndError
from fp4mix.network.layers import DATA_FREE, START, Layer
from fp4mix.network.layout import State
from fp4mix.network.limits import EXPERT_TOKENS
from fp4mix.network.loader import Loader
from fp4mix.network.pool import ActivationPool, tokens_per_batch
from fp4mix.network.runner import Runner
from fp4mix.network.stream import Batch, Stream, make_batches
from fp4mix.network.trace import RoutedStep

# Takes a sample's number and its text embeddings [positions, width], and returns those to use.
Merge = Callable[[int, Tensor], Tensor]


def empty_stream(samples: Sequence[np.ndarray], pool: ActivationPool, width: int) -> Stream:
    """`width`, the numbers that a token takes, sets the size of the batches."""
    return Stream(make_batches([len(ids) for ids in samples], tokens_per_batch(pool.device, width)), pool)


def embed(
    runner: Runner,
    loader: Loader,
    samples: Sequence[np.ndarray],
    pool: ActivationPool,
    merge: Merge | None = None,
) -> Stream:
    """The stream before the first layer, from each sample's token ids."""

    def run(batch: Batch, state: State) -> None:
        numbers = range(batch.first_sample, batch.first_sample + batch.samples)
        ids = torch.from_numpy(np.stack([samples[number] for number in numbers])).to(pool.device)
        embeddings = runner.embed(loader, ids)
        if merge:
            embeddings = torch.stack(
                [merge(number, rows) for number, rows in zip(numbers, embeddings, strict=True)]
            )
        state.update(ids=ids, hidden=embeddings)

    stream = empty_stream(samples, pool, loader.model.width)
    stream.advance(run)
    return stream


class Routing:
    """Which tokens of a stream go to which expert."""

    def __init__(self, stream: Stream, step: RoutedStep) -> None:
        chosen, shares = (torch.cat(list(stream.rows(key))) for key in ("chosen", "shares"))
        order = chosen.flatten().argsort(stable=True)
        self.counts: list[int] = chosen.flatten().bincount(minlength=len(step.experts)).tolist()
        if len(self.counts) > len(step.experts):
            raise DeadEndError(
                f"The router sends tokens to expert {len(self.counts) - 1} of {step.weights[0].group}, which "
                f"has no weights. {DATA_FREE}"
            )
        self._tokens = (order // chosen.shape[1]).split(self.counts)
        self._shares = shares.flatten()[order].split(self.counts)

    def batches(self, expert: int) -> Iterator[tuple[Tensor, Tensor]]:
        """The expert's tokens in rising order, some at a time, with the router's weight for each."""
        for start in range(0, self.counts[expert], EXPERT_TOKENS):
            batch = slice(start, start + EXPERT_TOKENS)
            yield self._tokens[expert][batch], self._shares[expert][batch]


class LayerPass:
    """A stream on its way through a layer, which can stop before any step."""

    def __init__(self, stream: Stream, layer: Layer) -> None:
        self.stream, self.layer, self._place = stream, layer, START

    def run_to(self, place: int) -> None:
        """At a `RoutedStep`, stop and add the experts' outputs to "routed" before going on."""
        start, self._place = self._place, place
        if place != start:
            self.stream.advance(lambda batch, state: self.layer.run(state, start, place))

    def open_routed(self, place: int) -> None:
        self.run_to(place)
        if "routed" not in self.stream.arrays:
            self.stream.create("routed", like=self.stream.arrays["input"])

    def run_experts(self, place: int) -> None:
        """They are read one at a time, and only if a token goes to them."""
        self.open_routed(place)
        layer, arrays = self.layer, self.stream.arrays
        step = cast(RoutedStep, layer.steps[place])
        routing = Routing(self.stream, step)
        for number in filter(routing.counts.__getitem__, range(len(step.experts))):
            layer.matrices = {each: layer.loader.rows(each) for each in step.experts[number].weights}
            for tokens, shares in routing.batches(number):
                _, outputs = step.run_expert(number, arrays["input"].take(tokens), layer.multiply)
                arrays["routed"].add(tokens, outputs.mul_(shares[:, None]))
            layer.matrices = {}

    def finish(self) -> None:
        self.run_to(len(self.layer.steps))


def run_layer(stream: Stream, layer: Layer) -> None:
    passing = LayerPass(stream, layer)
    for place in layer.routed_places:
        passing.run_experts(place)
    passing.finish()
