"""Run a model up to its head, a layer at a time, and keep the positions that are scored."""

from __future__ import annotations

import hashlib
import json
import math
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib import metadata
from pathlib import Path

import numpy as np
from torch import Tensor

from fp4mix.errors import InputError
from fp4mix.evaluation.candidates import SEE_VERIFY, Candidate
from fp4mix.models.model import Model
from fp4mix.models.weights import Weight
from fp4mix.network.forward import embed, empty_stream, run_layer
from fp4mix.network.guard import guard
from fp4mix.network.loader import Loader
from fp4mix.network.pool import ActivationPool
from fp4mix.network.runner import Runner
from fp4mix.network.stream import Stream, is_intact
from fp4mix.quantize.kernels.magnitude import absolute_max

FINAL = "final"
# Raise it when the runner is corrected, so that states cached before are not used.
_CACHE_VERSION = 2


def scored_positions(chunk_tokens: int) -> slice:
    """As in llama-perplexity: the second half, but for the last position, which has no next token."""
    return slice(chunk_tokens // 2, chunk_tokens - 1)


def candidate_loader(model: Model, candidate: Candidate, pool: ActivationPool) -> Loader:
    def read(weight: Weight, start: int, stop: int) -> np.ndarray:
        rows = candidate.read(weight, start, stop)
        if not math.isfinite(absolute_max(rows)):
            raise InputError(f"{weight.name} of {candidate.label} holds NaN or Inf. {SEE_VERIFY}")
        return rows

    return Loader(model, pool.device, read)


def candidate_states(
    model: Model,
    runner: Runner,
    candidate: Candidate,
    chunks: np.ndarray,
    pool: ActivationPool,
    stages: Iterable[int],
) -> Stream:
    """The head's inputs at the scored positions, under the key FINAL.

    `stages` gives the number of each layer as it is about to run, and then one more for the head.
    """
    return _run(runner, candidate_loader(model, candidate, pool), candidate, chunks, pool, stages)


def source_states(
    model: Model,
    runner: Runner,
    chunks: np.ndarray,
    pool: ActivationPool,
    stages: Iterable[int],
    cache: Path | None,
) -> Stream:
    """The same for the source. The folder `cache` keeps them for later calls."""
    kept = cache and cache / _cache_key(model, chunks)
    if kept and is_intact(kept):
        states = _empty_states(model, chunks, pool)
        states.load(kept)
        return states
    source = Candidate(model.checkpoint.store.label, model.read)
    loader = Loader(model, pool.device)

    def guarded() -> Iterator[int]:
        for index in stages:
            guard(runner, loader, index)
            yield index

    states = _run(runner, loader, source, chunks, pool, guarded())
    if kept:
        with tempfile.TemporaryDirectory(prefix=".", dir=cache) as unfinished:
            states.save(Path(unfinished, FINAL), durable=False)
            shutil.rmtree(kept, ignore_errors=True)
            # Another process may have put the same states there meanwhile.
            with suppress(OSError):
                Path(unfinished, FINAL).rename(kept)
    return states


def _cache_key(model: Model, chunks: np.ndarray) -> str:
    checkpoint = model.checkpoint
    stamps = {shard: checkpoint.store.stamp(shard) for shard in checkpoint.shards}
    versions = [_CACHE_VERSION, *map(metadata.version, ("fp4mix", "transformers"))]
    described = json.dumps([checkpoint.store.label, stamps, checkpoint.config, versions, chunks.shape])
    return hashlib.sha256(described.encode() + chunks.tobytes()).hexdigest()[:32]


def _empty_states(model: Model, chunks: np.ndarray, pool: ActivationPool) -> Stream:
    # Each batch of these becomes logits.
    vocabulary = model.weights[str(model.embeddings)].rows
    return empty_stream(list(chunks[:, scored_positions(chunks.shape[1])]), pool, vocabulary)


def _run(
    runner: Runner,
    loader: Loader,
    candidate: Candidate,
    chunks: np.ndarray,
    pool: ActivationPool,
    stages: Iterable[int],
) -> Stream:
    def round_inputs(weight: Weight, inputs: Tensor) -> Tensor:
        return _round(candidate.round_inputs, weight.name, inputs)

    scored = scored_positions(chunks.shape[1])
    stream = embed(runner, loader, list(chunks), pool)
    for index in stages:
        layer = runner.layer(loader, index)
        # The layer rounds its activations and its cache as the serving kernels do.
        layer.tap = round_inputs
        if roundings := candidate.round_cache.get(index):
            layer.cache_tap = partial(_through_cache, roundings)
        run_layer(stream, layer)
        loader.cache.clear()
    hidden = stream.arrays["hidden"]
    states = _empty_states(loader.model, chunks, pool)
    final = states.arrays[FINAL] = pool.allocate(states.tokens, hidden.row_shape, hidden.dtype)
    for number in range(len(chunks)):
        first = number * chunks.shape[1]
        rows = hidden.read(first + scored.start, first + scored.stop)
        final.write(number * len(rows), _round(candidate.round_inputs, str(loader.model.head), rows))
    stream.close()
    return states


def _round(roundings: Mapping[str, Callable[[Tensor], Tensor]], name: str, inputs: Tensor) -> Tensor:
    return roundings[name](inputs) if name in roundings else inputs


def _through_cache(
    roundings: Sequence[Callable[[Tensor], Tensor]], keys: Tensor, values: Tensor
) -> tuple[Tensor, Tensor]:
    return roundings[0](keys), roundings[1](values)
