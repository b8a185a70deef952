"""Score quantized models against one pass of their source."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fp4mix.checkpoint.tensors import row_runs
from fp4mix.errors import Fp4mixError, Progress, no_progress
from fp4mix.evaluation.candidates import SEE_VERIFY, Candidate
from fp4mix.evaluation.final_states import (
    FINAL,
    candidate_loader,
    candidate_states,
    scored_positions,
    source_states,
)
from fp4mix.models.model import Model
from fp4mix.network.loader import Loader
from fp4mix.network.pool import ActivationPool, TokenArray
from fp4mix.network.runner import Runner, runner_for
from fp4mix.ranks import Ranks

# About the share of the work that is the heads'.
_HEAD_SHARE = 0.15


@dataclass(frozen=True)
class Score:
    kld: float
    kld_stderr: float
    kld_p99: float
    same_top: float
    perplexity: float
    source_perplexity: float


def score(
    model: Model,
    candidates: Sequence[Candidate],
    chunks: np.ndarray,
    pool: ActivationPool,
    ranks: Ranks,
    cache: Path | None = None,
    progress: Progress = no_progress,
) -> list[Score]:
    """`chunks` holds token ids, a chunk a row, and each rank takes its share of them."""
    own = chunks[list(ranks.mine(range(len(chunks))))]
    shares = ranks.from_all(partial(_measure, model, candidates, own, pool, cache, progress))
    figures = np.concatenate(shares, axis=1).astype(np.float64)
    if not np.isfinite(figures[..., SOURCE_LOSS]).all():
        raise Fp4mixError(
            f"{model.checkpoint.store.label} gives NaN or Inf on this text. Check that it runs."
        )
    return [_summarize(*each) for each in zip(candidates, figures, strict=True)]


@torch.no_grad()
def _measure(
    model: Model,
    candidates: Sequence[Candidate],
    chunks: np.ndarray,
    pool: ActivationPool,
    cache: Path | None,
    progress: Progress,
) -> np.ndarray:
    if not len(chunks):
        return np.empty((len(candidates), 0, len(MEASURES)), np.float32)
    runner, layers = runner_for(model, pool.device), model.layer_count

    def announced(turn: int, label: str, stages: Iterable[int]) -> Iterator[int]:
        for index in stages:
            finished = (turn + index / layers) / (len(candidates) + 1) * (1 - _HEAD_SHARE)
            progress(f"{label}: layer {min(index + 1, layers)} of {layers}", finished)
            yield index

    # The candidates come first, as they are the likelier to fail.
    theirs = [
        candidate_states(model, runner, each, chunks, pool, announced(turn, each.label, range(layers + 1)))
        for turn, each in enumerate(candidates)
    ]
    stages = announced(
        len(candidates), model.checkpoint.store.label, model.checkpoint.walk(_reads(model, runner))
    )
    reference = source_states(model, runner, chunks, pool, stages, cache)
    loaders = [Loader(model, pool.device), *(candidate_loader(model, each, pool) for each in candidates)]
    held = pool.free_bytes // (model.weights[str(model.head)].parameters * torch.float32.itemsize)
    source, *heads = (
        Head(runner, loader, states.arrays[FINAL], hold=place < held)
        for place, (loader, states) in enumerate(zip(loaders, [reference, *theirs], strict=True))
    )
    next_tokens = chunks[:, scored_positions(chunks.shape[1]).start + 1 :].flatten()
    figures = measure(
        source,
        heads,
        torch.from_numpy(next_tokens).to(pool.device),
        lambda finished: progress("comparing", 1 - _HEAD_SHARE * (1 - finished)),
    )
    for states in (reference, *theirs):
        states.close()
    return figures


def _reads(model: Model, runner: Runner) -> list[list[str]]:
    """The tensors that each layer reads, and then those of the final norm and the head."""
    stages = [*(model.layers[layer] for layer in range(model.layer_count)), [model.weights[str(model.head)]]]
    return [[*(each.tensor for each in own), *runner.reads(index)] for index, own in enumerate(stages)]


def _summarize(candidate: Candidate, figures: np.ndarray) -> Score:
    if not np.isfinite(figures).all():
        raise Fp4mixError(f"{candidate.label} gives NaN or Inf on this text. {SEE_VERIFY}")
    kld, means = figures[:, KLD], figures.mean(axis=0)
    # A broken model's loss may be past what exp can hold.
    perplexity, source_perplexity = (math.exp(min(means[key], 700)) for key in (LOSS, SOURCE_LOSS))
    return Score(
        kld=float(means[KLD]),
        kld_stderr=float(kld.std(ddof=1) / math.sqrt(len(kld))),
        kld_p99=float(np.quantile(kld, 0.99)),
        same_top=float(means[SAME_TOP]),
        perplexity=perplexity,
        source_perplexity=source_perplexity,
    )


# What is measured at a position.
MEASURES = KLD, SAME_TOP, LOSS, SOURCE_LOSS = range(4)

# llama.cpp leaves the tokens that are less likely than this out of the sum.
_LEAST_LOG_PROBABILITY = -16.0
_LOGIT_ELEMENTS = 1 << 26
_HEAD_RUN_ELEMENTS = 1 << 23
# On a CPU the passes over this many logits stay in its cache.
_CACHED_ELEMENTS = 1 << 18


class Head:
    """A model's last matrix and its inputs. Unless it is held, each use reads it again, in runs."""

    def __init__(self, runner: Runner, loader: Loader, inputs: TokenArray, hold: bool) -> None:
        self.finish, self._loader, self._inputs = partial(runner.finish_logits, loader), loader, inputs
        self.weight = loader.model.weights[str(loader.model.head)]
        self._held = loader.rows(self.weight) if hold else None

    def multiply(self, start: int, stop: int, out: Tensor) -> Tensor:
        inputs, out = self._inputs.read(start, stop), out[: stop - start]
        if self._held is not None:
            return torch.mm(inputs, self._held.T, out=out)
        for first, last in row_runs(self.weight.rows, self.weight.columns, _HEAD_RUN_ELEMENTS):
            out[:, first:last] = inputs @ self._loader.rows(self.weight, first, last).T
        return out


def measure(
    source: Head, candidates: Sequence[Head], next_tokens: Tensor, progress: Callable[[float], None]
) -> np.ndarray:
    """[candidates, positions, MEASURES]. The source's logits are found once for all the candidates."""
    positions, vocabulary, device = len(next_tokens), source.weight.rows, next_tokens.device
    blocks = row_runs(positions, vocabulary, _LOGIT_ELEMENTS)
    source_buffer, own_buffer = torch.empty(2, blocks[0][1], vocabulary, device=device)
    figures = torch.empty(len(candidates), positions, len(MEASURES), device=device)
    piece = _CACHED_ELEMENTS if device.type == "cpu" else _LOGIT_ELEMENTS
    for start, stop in blocks:
        progress(start / positions)
        pieces = [slice(*run) for run in row_runs(stop - start, vocabulary, piece)]
        expected = source.multiply(start, stop, source_buffer)
        for rows in pieces:
            expected[rows] = source.finish(expected[rows]).log_softmax(-1)
        for head, own in zip(candidates, figures[:, start:stop], strict=True):
            logits = head.multiply(start, stop, own_buffer)
            for rows in pieces:
                found = head.finish(logits[rows]).log_softmax(-1)
                own[rows] = _compare(expected[rows], found, next_tokens[start:stop][rows, None])
    return figures.cpu().numpy()


def _compare(expected: Tensor, found: Tensor, next_tokens: Tensor) -> Tensor:
    """Takes log probabilities, and overwrites `found`."""
    same_top = _top(expected) == _top(found)
    loss, source_loss = (-each.gather(1, next_tokens)[:, 0] for each in (found, expected))
    # Clamped first, because exp is many times slower where it underflows.
    shares = expected.clamp(min=_LEAST_LOG_PROBABILITY).exp_().mul_(expected > _LEAST_LOG_PROBABILITY)
    kld = torch.sub(expected, found, out=found).mul_(shares).sum(-1)
    return torch.stack([kld, same_top.float(), loss, source_loss], dim=1)


def _top(values: Tensor) -> Tensor:
    """Each row's first largest entry. On a CPU numpy finds it with vector instructions and torch does not."""
    return torch.from_numpy(values.numpy().argmax(-1)) if values.device.type == "cpu" else values.argmax(-1)
