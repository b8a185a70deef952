"""Round the routed experts of one layer, a few at a time.

Every stream follows the unquantized model's routing. A token that went to another expert would differ in a
way that no weight can undo, and would hide the drift that weights can.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from fp4mix.calibration.dense import observe_inputs
from fp4mix.calibration.findings import Findings, Inputs
from fp4mix.calibration.pieces import Matrices, decode_piece, round_matrices
from fp4mix.calibration.sides import Reference, RoundedModel
from fp4mix.calibration.statistics import Moments, Observations, quiet_level
from fp4mix.models.weights import Weight, fused_amaxes
from fp4mix.network.forward import Routing
from fp4mix.network.layers import InputTap
from fp4mix.network.stream import Stream
from fp4mix.network.trace import Expert, RoutedStep
from fp4mix.quantize.covariance import (
    Covariance,
    fit_drift,
    regularise_covariance,
    regularise_importance,
    shifted,
)
from fp4mix.quantize.rounding import Piece
from fp4mix.recipes.plan import Plan

# The most numbers that a group's weights and covariances may have. Solving takes about five times that.
_CPU_NUMBERS, _GPU_NUMBERS = 1 << 24, 1 << 29
# How many of an expert's own tokens the whole layer's statistics count as.
_PRIOR_TOKENS_A_COLUMN = 1.0
_PRIOR_TOKENS_OF_ENERGY = 64.0

# From the places of some experts in a group, to what guides their rounding and any shifts of their weights.
Prepare = Callable[[list[int]], tuple[Covariance | Tensor, Callable[[Tensor], Tensor]]]
# Yields pieces, and returns the matrices as they then are.
Rounds = Generator[Piece, None, dict[Weight, Tensor]]


@dataclass(frozen=True)
class _Prior:
    """The inputs of all the layer's experts, in the model as rounded so far."""

    covariance: Tensor
    # The tokens that it counts as.
    tokens: Tensor
    # [columns, columns]: from the inputs to their drift.
    fitted: Tensor


@dataclass(frozen=True)
class _RoutedLayer:
    """What the groups of one layer share."""

    step: RoutedStep
    place: int
    reference: Reference
    routing: Routing
    seen: Observations
    priors: dict[RoundedModel, _Prior] = field(default_factory=dict)


def observe_experts(
    step: RoutedStep, place: int, reference: Reference, plans: Sequence[Plan], findings: Findings
) -> Iterator[ExpertGroup]:
    """Each group, once it has added its outputs to "routed" in the reference."""
    routing = Routing(reference.stream, step)
    counts = torch.tensor(routing.counts, device=reference.loader.device)
    findings.routed_tokens = reference.ranks.total(counts).tolist()
    seen = observe_inputs(reference, step.experts[0].ups[0].module)
    layer = _RoutedLayer(step, place, reference, routing, seen)
    inputs: dict[Weight, Inputs] = {}
    inner_blocks: list[Tensor] = []
    for numbers in _grouped(step, plans, reference):
        group = ExpertGroup(layer, numbers)
        for own, expert in enumerate(group.experts):
            inputs |= dict.fromkeys(expert.ups, group.outer.inputs(own)) | {
                expert.down: group.inner.inputs(own)
            }
        inner_blocks.append(group.inner.blocks)
        yield group
        del group
    ups = [up for expert in step.experts for up in expert.ups]
    downs = [expert.down for expert in step.experts]
    for weights, blocks in ((ups, seen.blocks), (downs, torch.stack(inner_blocks).sum(0))):
        # An expert that saw no token gets the widest range that its kind of matrix saw in the layer.
        widest = max(inputs[weight].amax for weight in weights)
        quiet = quiet_level(blocks, widest)
        for weight in weights:
            found = replace(inputs[weight], quiet=quiet)
            findings.inputs[weight.name] = found if found.tokens else replace(found, amax=widest)


def _grouped(step: RoutedStep, plans: Sequence[Plan], reference: Reference) -> Iterator[list[int]]:
    def kind(number: int) -> object:
        weights = step.experts[number].weights
        entries = [plan.entries.get(weight.name) for plan in plans for weight in weights]
        return [weight.shape for weight in weights], [
            each and (each.format_name, each.is_carried) for each in entries
        ]

    # Each group undoes drift that the groups before it left, so a token's experts should seldom share one.
    apart = len(step.experts) // reference.stream.arrays["chosen"].row_shape[0]
    most = _CPU_NUMBERS if reference.loader.device.type == "cpu" else _GPU_NUMBERS
    for _, alike in groupby(range(len(step.experts)), kind):
        numbers = list(alike)
        expert = step.experts[numbers[0]]
        each = sum(weight.parameters for weight in expert.weights) + sum(
            side**2 for side in expert.down.shape
        )
        size = max(min(most // each, apart), reference.ranks.count)
        yield from (numbers[start : start + size] for start in range(0, len(numbers), size))


class ExpertGroup:
    """Neighbouring experts with the same shapes and formats, held in memory together."""

    def __init__(self, layer: _RoutedLayer, numbers: Sequence[int]) -> None:
        self._layer, self._reference, self._numbers = layer, layer.reference, numbers
        self.experts: list[Expert] = [layer.step.experts[number] for number in numbers]
        # For the gate, the up and the down in turn, that matrix of every expert.
        *self._ups, self._downs = zip(*(expert.weights for expert in self.experts), strict=True)
        loader = layer.reference.loader
        self._source = {weight: loader.rows(weight) for expert in self.experts for weight in expert.weights}
        # What the ups and the downs are given in the reference.
        self.outer, self.inner = (
            layer.reference.observations(len(numbers), side) for side in self._downs[0].shape
        )
        for own, tokens, _, inputs, inner in self._run(layer.reference.stream, self._source):
            self.outer.add(own, inputs, layer.reference.counts[tokens])
            self.inner.add(own, inner, layer.reference.counts[tokens])
        for seen, weights in ((self.outer, self._ups[0]), (self.inner, self._downs)):
            seen.finish(layer.reference.ranks, [weight.module for weight in weights])

    @torch.no_grad()
    def round(self, model: RoundedModel) -> Iterator[Piece]:
        if model.position:
            model.position.open_routed(self._layer.place)
            model.set_input_scale((up for role in self._ups for up in role), self._layer.seen)
            # The server takes the largest of all the layer's experts, which is not known yet.
            model.set_input_scale(self._downs, self.inner)
            ups = yield from self._round_ups(model, model.position.stream)
            yield from self._round_downs(model, model.position.stream, self._source | ups)
        elif model.plan.rounding.needs_data:
            yield from self._round_weighted(model)

    def _batches(self) -> Iterator[tuple[int, Tensor, Tensor]]:
        """An expert's place in the group, some of its tokens, and the router's weights for them."""
        for own, number in enumerate(self._numbers):
            for tokens, shares in self._layer.routing.batches(number):
                yield own, tokens, shares

    def _run(
        self, stream: Stream, matrices: Mapping[Weight, Tensor], tap: InputTap = lambda weight, rows: rows
    ) -> Iterator[tuple[int, Tensor, Tensor, Tensor, Tensor]]:
        """Add the experts' outputs to the stream. Yields each batch, with the ups' and the down's inputs."""

        def multiply(weight: Weight, rows: Tensor) -> Tensor:
            return tap(weight, rows) @ matrices[weight].T

        for own, tokens, shares in self._batches():
            inputs = stream.arrays["input"].take(tokens)
            inner, outputs = self._layer.step.run_expert(self._numbers[own], inputs, multiply)
            stream.arrays["routed"].add(tokens, outputs.mul_(shares[:, None]))
            yield own, tokens, shares, inputs, inner

    def _round_weighted(self, model: RoundedModel) -> Iterator[Piece]:
        layer = self._layer.seen
        prior_tokens = layer.tokens.clamp(1, _PRIOR_TOKENS_OF_ENERGY)
        tokens = self.outer.tokens + prior_tokens
        energy = torch.lerp(self.outer.energy, layer.energy, (prior_tokens / tokens)[:, None])
        ups, downs = (
            regularise_importance(energy, tokens),
            regularise_importance(self.inner.energy, self.inner.tokens),
        )
        yield from self._round(self._ups, model, self.outer, lambda mine: (ups[mine], _unchanged))
        yield from self._round([self._downs], model, self.inner, lambda mine: (downs[mine], _unchanged))

    def _round_ups(self, model: RoundedModel, stream: Stream) -> Rounds:
        reference, priors = self._reference, self._layer.priors
        if not model.quantized(weight for role in self._ups for weight in role):
            return {}
        served = partial(model.served, self._ups[0][0])
        if model not in priors:
            priors[model] = _measure_prior(stream, reference, served)
        prior = priors[model]
        moments = Moments(len(self.experts), self._downs[0].rows, 0, reference.loader.device)
        for own, tokens, shares in self._batches():
            moments.add(
                own, served(stream.arrays["input"].take(tokens)), None, shares * reference.counts[tokens]
            )
        moments.finish(reference.ranks)

        def prepare(mine: list[int]) -> tuple[Covariance, Callable[[Tensor], Tensor]]:
            tokens = moments.tokens[mine] + prior.tokens
            blended = moments.covariance[mine].lerp_(prior.covariance, (prior.tokens / tokens)[:, None, None])
            stats = regularise_covariance(blended, tokens * reference.token_worth)
            return stats, lambda weights: shifted(weights, weights @ prior.fitted)

        return (yield from self._round(self._ups, model, self.outer, prepare))

    def _round_downs(
        self, model: RoundedModel, stream: Stream, matrices: Mapping[Weight, Tensor]
    ) -> Iterator[Piece]:
        """Hidden units differ by expert, so these have no prior."""
        reference, (rows, columns) = self._reference, self._downs[0].shape
        is_rounded = model.quantized(self._downs)
        with ExitStack() as cleanup:
            batches = []
            for own, tokens, shares, _, inner in self._run(stream, matrices, model.served):
                if is_rounded:
                    held = stream.pool.allocate(len(tokens), (columns,), inner.dtype)
                    cleanup.enter_context(closing(held)).write(0, model.served(self._downs[own], inner))
                    batches.append((own, tokens, shares, held))
            if not is_rounded:
                return

            # The group's experts divide the drift of a token that they have in common.
            sharers = torch.zeros(stream.tokens, device=reference.loader.device)
            for _, tokens, _, _ in batches:
                sharers[tokens] += 1
            moments = Moments(len(self.experts), columns, rows, reference.loader.device)
            for own, tokens, shares, held in batches:
                drift = self._drift(stream, tokens).div_(sharers[tokens, None])
                moments.add(own, held.read(0, len(tokens)), drift, shares * reference.counts[tokens])
            moments.finish(reference.ranks)

            def prepare(mine: list[int]) -> tuple[Covariance, Callable[[Tensor], Tensor]]:
                covariance, tokens = moments.covariance[mine], moments.tokens[mine]
                fitted = fit_drift(covariance, moments.cross[mine], tokens)
                stats = regularise_covariance(covariance, tokens * reference.token_worth)
                return stats, lambda weights: shifted(weights, fitted)

            rounded = yield from self._round([self._downs], model, self.inner, prepare)
            changes = [rounded[weight].sub_(self._source[weight]) for weight in self._downs]
            for own, tokens, shares, held in batches:
                outputs = held.read(0, len(tokens)) @ changes[own].T
                stream.arrays["routed"].add(tokens, outputs.mul_(shares[:, None]))

    def _drift(self, stream: Stream, tokens: Tensor) -> Tensor:
        """What the experts so far would have to add to put these tokens where the reference has them."""
        drift = (
            self._reference.stream.arrays["routed"].take(tokens).sub_(stream.arrays["routed"].take(tokens))
        )
        behind = self._reference.behind(stream, "routed", lambda array: array.take(tokens))
        return drift if behind is None else drift.add_(behind)

    def _round(
        self, roles: Sequence[Sequence[Weight]], model: RoundedModel, seen: Observations, prepare: Prepare
    ) -> Rounds:
        """Round the matrices that take one input, each rank some of the experts."""
        ranks, device = self._reference.ranks, self._reference.loader.device
        quantized = [entries for role in roles if (entries := model.quantized(role))]
        mine = list(ranks.mine(range(len(self.experts))))

        def round_mine() -> list[Piece]:
            if not (mine and quantized):
                return []
            stats, refit = prepare(mine)
            chosen = [[entries[own] for own in mine] for entries in quantized]
            weights = [entry.weight for entries in chosen for entry in entries]
            largest = torch.stack([self._source[weight].abs().amax() for weight in weights]).tolist()
            amaxes = fused_amaxes(dict(zip(weights, largest, strict=True)))
            probes, pieces = [seen.probes[own] for own in mine], []
            for entries in chosen:
                source = torch.stack([self._source[entry.weight] for entry in entries])
                amax = source.new_tensor([amaxes[entry.weight] for entry in entries])
                pieces += round_matrices(Matrices(entries, 0, source, refit(source), amax, probes), stats)
            return pieces

        pieces = [piece for share in ranks.from_all(round_mine) for piece in share]
        yield from pieces
        if not model.position:
            return {}
        written = [(model.plan.entries[piece.name], piece) for piece in pieces]
        return {entry.weight: decode_piece(entry, piece, device) for entry, piece in written}


def _unchanged(weights: Tensor) -> Tensor:
    return weights


def _measure_prior(stream: Stream, reference: Reference, served: Callable[[Tensor], Tensor]) -> _Prior:
    columns = stream.arrays["input"].row_shape[0]
    moments = Moments(1, columns, columns, reference.loader.device)
    for batch in stream.batches:
        rows, exact = (each.arrays["input"].read(*batch.span) for each in (stream, reference.stream))
        rows = served(rows)
        moments.add(0, rows, exact - rows, reference.counts[slice(*batch.span)])
    moments.finish(reference.ranks)
    fitted = fit_drift(moments.covariance, moments.cross, moments.tokens)[0]
    return _Prior(moments.covariance[0], moments.tokens.clamp(1, _PRIOR_TOKENS_A_COLUMN * columns), fitted)
