"""The plain forward pass, a layer at a time over all the samples. Call it with gradients off."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from fp4mix.models.weights import Weight
from fp4mix.network.layers import Layer, Multiply, RoutedStep, Runner, State, Step
from fp4mix.network.limits import EXPERT_TOKENS
from fp4mix.network.loader import Loader
from fp4mix.network.pool import ActivationPool, tokens_per_batch
from fp4mix.network.stream import Batch, Stream, make_batches

# Sees the inputs of an expert's matrix, and returns those that the matrix is to take.
InputTap = Callable[[Weight, Tensor], Tensor]
# Takes a sample's number and its text embeddings [positions, width], and returns those to use.
Merge = Callable[[int, Tensor], Tensor]


def _untapped(weight: Weight, inputs: Tensor) -> Tensor:
    return inputs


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
        state.update(runner.start(ids, embeddings))

    stream = empty_stream(samples, pool, loader.model.width)
    stream.advance(run)
    return stream


def run_steps(stream: Stream, steps: Sequence[Step]) -> None:
    """Take each batch through all the steps, so that what lies between them is never stored."""

    def run(batch: Batch, state: State) -> None:
        for step in steps:
            step.run(state)

    if steps:
        stream.advance(run)


class Routing:
    """Which tokens of a stream go to which expert."""

    def __init__(self, stream: Stream, experts: int) -> None:
        chosen, shares = (torch.cat(list(stream.rows(key))) for key in ("chosen", "shares"))
        order = chosen.flatten().argsort(stable=True)
        self.counts: list[int] = chosen.flatten().bincount(minlength=experts).tolist()
        self._tokens = (order // chosen.shape[1]).split(self.counts)
        self._shares = shares.flatten()[order].split(self.counts)

    def batches(self, expert: int) -> Iterator[tuple[Tensor, Tensor]]:
        """The expert's tokens in rising order, some at a time, with the router's weight for each."""
        for start in range(0, self.counts[expert], EXPERT_TOKENS):
            batch = slice(start, start + EXPERT_TOKENS)
            yield self._tokens[expert][batch], self._shares[expert][batch]


def multiply_by(matrices: Mapping[Weight, Tensor], tap: InputTap = _untapped) -> Multiply:
    return lambda weight, inputs: tap(weight, inputs) @ matrices[weight].T


class LayerPass:
    """A stream on its way through a layer, which can stop before any step."""

    def __init__(self, stream: Stream, layer: Layer) -> None:
        self.stream, self.layer, self._done = stream, layer, 0

    def run_to(self, place: int) -> None:
        """At a `RoutedStep`, stop and add the experts' outputs to "routed" before going on."""
        if place == self._done:
            return
        steps, self._done = self.layer[self._done : place], place
        if isinstance(steps[0], RoutedStep):
            self.stream.drop("expert_input", "chosen", "shares")
        run_steps(self.stream, [step for step in steps if isinstance(step, Step)])

    def open_routed(self, place: int) -> None:
        self.run_to(place)
        if "routed" not in self.stream.arrays:
            self.stream.create("routed", like=self.stream.arrays["expert_input"])

    def finish(self) -> None:
        self.run_to(len(self.layer))
        # Its weights must be gone before the next layer's are read.
        self.layer, self._done = (), 0


def run_layer(stream: Stream, layer: Layer, loader: Loader, tap: InputTap = _untapped) -> None:
    """Experts are read one at a time, and only if a token goes to them."""
    passing = LayerPass(stream, layer)
    for place, step in enumerate(layer):
        if not isinstance(step, RoutedStep):
            continue
        passing.open_routed(place)
        routing = Routing(stream, len(step.experts))
        for number in filter(routing.counts.__getitem__, range(len(step.experts))):
            multiply = multiply_by({each: loader.rows(each) for each in step.experts[number].weights}, tap)
            for tokens, shares in routing.batches(number):
                _, outputs = step.run_expert(number, stream.arrays["expert_input"].take(tokens), multiply)
                stream.arrays["routed"].add(tokens, outputs.mul_(shares[:, None]))
    passing.finish()
