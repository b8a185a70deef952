"""The plain forward pass, a layer at a time over all the samples. Call it with gradients off."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fp4mix.models.weights import Weight
from fp4mix.network.layers import Block, RoutedStep, Runner, State, Step
from fp4mix.network.limits import EXPERT_TOKENS
from fp4mix.network.loader import Loader
from fp4mix.network.pool import Room, tokens_per_batch
from fp4mix.network.stream import Batch, Stream, make_batches

# Sees the inputs of an expert's matrix, and returns those that the matrix is to take.
InputTap = Callable[[Weight, Tensor], Tensor]
# Takes a sample's number and its text embeddings [positions, width], and returns those to use.
Merge = Callable[[int, Tensor], Tensor]


def empty_stream(samples: Sequence[np.ndarray], room: Room, width: int) -> Stream:
    """`width`, the numbers that a token takes, sets the size of the batches."""
    return Stream(make_batches([len(ids) for ids in samples], tokens_per_batch(room.device, width)), room)


def embed(
    runner: Runner, loader: Loader, samples: Sequence[np.ndarray], room: Room, merge: Merge | None = None
) -> Stream:
    """The stream before the first layer, from each sample's token ids."""

    def run(batch: Batch, state: State) -> None:
        numbers = range(batch.first_sample, batch.first_sample + batch.samples)
        ids = torch.from_numpy(np.stack([samples[number] for number in numbers])).to(room.device)
        embeddings = runner.embed(loader, ids)
        if merge:
            embeddings = torch.stack(
                [merge(number, rows) for number, rows in zip(numbers, embeddings, strict=True)]
            )
        state.update(runner.start(ids, embeddings))

    stream = empty_stream(samples, room, loader.model.width)
    stream.advance(run)
    return stream


def run_steps(stream: Stream, steps: Sequence[Step]) -> None:
    """Take each batch through all the steps, so that what lies between them is never stored."""

    def run(batch: Batch, state: State) -> None:
        for step in steps:
            step.run(state)

    if steps:
        stream.advance(run)


@dataclass(frozen=True)
class Routing:
    """For each expert, its tokens in rising order and the router's weight for each."""

    tokens: Sequence[Tensor]
    shares: Sequence[Tensor]


def read_routing(stream: Stream, experts: int) -> Routing:
    chosen, shares = (torch.cat(list(stream.rows(key))) for key in ("chosen", "shares"))
    order = chosen.flatten().argsort(stable=True)
    counts = chosen.flatten().bincount(minlength=experts).tolist()
    return Routing((order // chosen.shape[1]).split(counts), shares.flatten()[order].split(counts))


def open_routed(stream: Stream, step: RoutedStep) -> Routing:
    stream.create("routed", like=stream.arrays["expert_input"])
    return read_routing(stream, len(step.experts))


def close_routed(stream: Stream) -> None:
    stream.drop("expert_input", "chosen", "shares")


def run_expert(
    stream: Stream,
    step: RoutedStep,
    routing: Routing,
    number: int,
    matrices: Sequence[Tensor],
    tap: InputTap = lambda weight, inputs: inputs,
) -> None:
    """Add one expert's outputs to "routed". `matrices` are its `ups` and then its `down`."""
    expert, (*ups, down) = step.experts[number], matrices
    for start in range(0, len(routing.tokens[number]), EXPERT_TOKENS):
        tokens, shares = (
            part[number][start : start + EXPERT_TOKENS] for part in (routing.tokens, routing.shares)
        )
        inputs = tap(expert.ups[0], stream.arrays["expert_input"].take(tokens))
        inner = tap(expert.down, step.activate([inputs @ up.T for up in ups]))
        stream.arrays["routed"].add(tokens, (inner @ down.T).mul_(shares[:, None]))


def run_block(
    stream: Stream, block: Block, loader: Loader, tap: InputTap = lambda weight, inputs: inputs
) -> None:
    waiting: list[Step] = []
    for step in block:
        if isinstance(step, Step):
            waiting.append(step)
            continue
        run_steps(stream, waiting)
        waiting = []
        routing = open_routed(stream, step)
        for number, expert in enumerate(step.experts):
            if len(routing.tokens[number]):
                matrices = [loader.rows(weight) for weight in (*expert.ups, expert.down)]
                run_expert(stream, step, routing, number, matrices, tap)
        close_routed(stream)
    run_steps(stream, waiting)
