"""From the inputs of the heads to llama-perplexity's figures for each position."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from fp4mix.checkpoint.tensors import row_runs
from fp4mix.network.layers import Runner
from fp4mix.network.loader import Loader
from fp4mix.network.pool import TokenArray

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
        self.finish, self._loader, self._inputs = runner.finish_logits, loader, inputs
        self.weight = loader.weight(str(loader.model.head))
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
    source_room, own_room = torch.empty(2, blocks[0][1], vocabulary, device=device)
    figures = torch.empty(len(candidates), positions, len(MEASURES), device=device)
    piece = _CACHED_ELEMENTS if device.type == "cpu" else _LOGIT_ELEMENTS
    for start, stop in blocks:
        progress(start / positions)
        pieces = [slice(*run) for run in row_runs(stop - start, vocabulary, piece)]
        expected = source.multiply(start, stop, source_room)
        for rows in pieces:
            expected[rows] = source.finish(expected[rows]).log_softmax(-1)
        for head, own in zip(candidates, figures[:, start:stop], strict=True):
            logits = head.multiply(start, stop, own_room)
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
