"""Calibrate the routed experts of one layer, a few at a time.

Every stream follows the unquantized model's routing. A token that went to another expert would differ in a
way that no weight can undo, and would hide the drift that weights can.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import torch
from torch import Tensor

from fp4mix.calibration.dense import observe
from fp4mix.calibration.results import Inputs, Piece
from fp4mix.calibration.rounding import Matrices, decode_piece, round_matrices
from fp4mix.calibration.statistics import Moments, Observations
from fp4mix.calibration.tracks import Track, Workbench
from fp4mix.models.weights import Weight
from fp4mix.network.forward import EXPERT_TOKENS, Routing, close_routed, open_routed
from fp4mix.network.layers import Expert, RoutedStep
from fp4mix.network.stream import Stream
from fp4mix.quantize.covariance import Feedback, fit_drift, prepare_feedback, prepare_importance, shifted

# The most numbers that a wave's weights and covariances may have. Solving takes about five times that.
_CPU_NUMBERS, _GPU_NUMBERS = 1 << 24, 1 << 29


@dataclass(frozen=True)
class Wave:
    """Neighbouring experts that have the same shapes and formats."""

    step: RoutedStep
    routing: Routing
    numbers: Sequence[int]
    # The source's matrices, each [experts, rows, columns]: the ups and then the down.
    matrices: Sequence[Tensor]

    def weights(self, role: int) -> list[Weight]:
        """The weights behind `matrices[role]`."""
        return [_weights(self.step.experts[number])[role] for number in self.numbers]

    def runs(self) -> Iterator[tuple[int, Tensor, Tensor]]:
        """An expert's place in the wave, some of its tokens, and the router's weights for them."""
        for place, number in enumerate(self.numbers):
            tokens, shares = self.routing.tokens[number], self.routing.shares[number]
            for start in range(0, len(tokens), EXPERT_TOKENS):
                yield place, tokens[start : start + EXPERT_TOKENS], shares[start : start + EXPERT_TOKENS]


def load_waves(
    step: RoutedStep, routing: Routing, tracks: Sequence[Track], bench: Workbench
) -> Iterator[Wave]:
    def kind(number: int) -> object:
        weights = _weights(step.experts[number])
        entries = [track.plan.entries.get(weight.name) for track in tracks for weight in weights]
        return [weight.shape for weight in weights], [entry and entry.format_name for entry in entries]

    for _, alike in groupby(range(len(step.experts)), kind):
        numbers = list(alike)
        size = _wave_size(step, step.experts[numbers[0]], bench)
        for start in range(0, len(numbers), size):
            chosen = numbers[start : start + size]
            roles = zip(*(_weights(step.experts[number]) for number in chosen), strict=True)
            matrices = [torch.stack([bench.loader.rows(weight) for weight in role]) for role in roles]
            yield Wave(step, routing, chosen, matrices)


def _weights(expert: Expert) -> tuple[Weight, ...]:
    return (*expert.ups, expert.down)


def _wave_size(step: RoutedStep, expert: Expert, bench: Workbench) -> int:
    numbers = sum(weight.parameters for weight in _weights(expert)) + sum(
        side**2 for side in expert.down.shape
    )
    fitting = (_CPU_NUMBERS if bench.loader.device.type == "cpu" else _GPU_NUMBERS) // numbers
    # Each wave undoes drift that the waves before it left, so a token's experts should seldom share one.
    apart = len(step.experts) // bench.reference.arrays["chosen"].row_shape[0]
    return max(min(fitting, apart), bench.ranks.count)


# How many of an expert's own tokens the whole layer's statistics count as.
_PRIOR_TOKENS_A_COLUMN = 1.0
_PRIOR_TOKENS_OF_ENERGY = 64.0

# From the places of some experts in a wave, to what guides their rounding and any shifts of their weights.
Prepare = Callable[[list[int]], tuple[Feedback | Tensor, Callable[[Tensor], Tensor]]]


@dataclass(frozen=True)
class _Prior:
    """The inputs of all the layer's experts, in the model as rounded so far."""

    covariance: Tensor
    # The tokens that it counts as.
    tokens: Tensor
    # [columns, columns]: from the inputs to their drift.
    fitted: Tensor


def calibrate_routed(step: RoutedStep, tracks: Sequence[Track], bench: Workbench) -> None:
    """Round the experts, and leave their outputs in "routed" in every stream."""
    reference, first = bench.reference, step.experts[0].ups[0]
    routing = open_routed(reference, step)
    counts = torch.tensor([len(tokens) for tokens in routing.tokens], device=bench.loader.device)
    routed_tokens = bench.ranks.total(counts).tolist()
    layer = observe("expert_input", first.module, bench)

    priors: dict[Track, _Prior] = {}
    for track in tracks:
        assert first.layer is not None
        track.sink.saw_routing(first.layer, routed_tokens)
        if track.stream:
            track.stream.create("routed", like=reference.arrays["routed"])
            if track.quantized(up.name for expert in step.experts for up in expert.ups):
                with track.guard():
                    priors[track] = _measure_prior(track.stream, bench)

    inputs: dict[str, Inputs] = {}
    for wave in load_waves(step, routing, tracks, bench):
        outer, inner = _run_reference(wave, bench)
        for role in range(len(wave.matrices)):
            seen = inner if role == len(wave.matrices) - 1 else outer
            inputs |= {weight.name: seen.inputs(place) for place, weight in enumerate(wave.weights(role))}
        for track in tracks:
            if not track.failed():
                with track.guard():
                    if track.stream:
                        ups = _round_ups(wave, track, track.stream, priors.get(track), outer, bench)
                        _round_downs(wave, track, track.stream, ups, inner, bench)
                    elif track.rounds:
                        _round_weighted(wave, track, layer, outer, inner, bench)

    for stream in (reference, *(track.stream for track in tracks if track.stream)):
        close_routed(stream)
    _report_inputs(step, inputs, tracks)


def _measure_prior(stream: Stream, bench: Workbench) -> _Prior:
    columns = stream.arrays["expert_input"].row_shape[0]
    moments = Moments(1, columns, columns, bench.loader.device)
    for batch in stream.batches:
        rows, exact = (each.arrays["expert_input"].read(*batch.span) for each in (stream, bench.reference))
        moments.add(0, rows, exact - rows, bench.counts[slice(*batch.span)])
    moments.finish(bench.ranks)
    fitted = fit_drift(moments.covariance, moments.cross, moments.tokens)[0]
    return _Prior(moments.covariance[0], moments.tokens.clamp(1, _PRIOR_TOKENS_A_COLUMN * columns), fitted)


def _run_reference(wave: Wave, bench: Workbench) -> tuple[Observations, Observations]:
    """Add the wave's outputs to the reference. Returns what its ups and its downs were given."""
    arrays, (*ups, downs) = bench.reference.arrays, wave.matrices
    outer, inner = (Observations(len(downs), columns, downs.device) for columns in downs.shape[1:])
    for place, tokens, shares in wave.runs():
        rows = arrays["expert_input"].take(tokens)
        activated = wave.step.activate([rows @ up[place].T for up in ups])
        outer.add(place, rows, bench.counts[tokens])
        inner.add(place, activated, bench.counts[tokens])
        arrays["routed"].add(tokens, (activated @ downs[place].T).mul_(shares[:, None]))
    for seen, role in ((outer, 0), (inner, -1)):
        seen.finish(bench.ranks, [weight.module for weight in wave.weights(role)])
    return outer, inner


def _round_weighted(
    wave: Wave, track: Track, layer: Observations, outer: Observations, inner: Observations, bench: Workbench
) -> None:
    prior_tokens = layer.tokens.clamp(1, _PRIOR_TOKENS_OF_ENERGY)
    tokens = outer.tokens + prior_tokens
    energy = torch.lerp(outer.energy, layer.energy, (prior_tokens / tokens)[:, None])
    ups, downs = prepare_importance(energy, tokens), prepare_importance(inner.energy, inner.tokens)
    last = len(wave.matrices) - 1
    _round(wave, range(last), track, outer, bench, lambda mine: (ups[mine], _unchanged))
    _round(wave, [last], track, inner, bench, lambda mine: (downs[mine], _unchanged))


def _unchanged(weights: Tensor) -> Tensor:
    return weights


def _round_ups(
    wave: Wave, track: Track, stream: Stream, prior: _Prior | None, seen: Observations, bench: Workbench
) -> Sequence[Tensor]:
    *ups, downs = wave.matrices
    if prior is None:
        return ups
    moments = Moments(len(downs), downs.shape[1], 0, downs.device)
    for place, tokens, shares in wave.runs():
        moments.add(place, stream.arrays["expert_input"].take(tokens), None, shares * bench.counts[tokens])
    moments.finish(bench.ranks)

    def prepare(mine: list[int]) -> tuple[Feedback, Callable[[Tensor], Tensor]]:
        tokens = moments.tokens[mine] + prior.tokens
        covariance = moments.covariance[mine].lerp_(prior.covariance, (prior.tokens / tokens)[:, None, None])
        feedback = prepare_feedback(covariance, tokens * bench.token_worth)
        return feedback, lambda weights: shifted(weights, weights @ prior.fitted)

    return _round(wave, range(len(ups)), track, seen, bench, prepare)


def _round_downs(
    wave: Wave, track: Track, stream: Stream, ups: Sequence[Tensor], seen: Observations, bench: Workbench
) -> None:
    """Add the wave's outputs to the track's stream. Hidden units differ by expert, so these have no prior."""
    downs, routed, runs = wave.matrices[-1], stream.arrays["routed"], list(wave.runs())
    is_rounded = track.quantized(weight.name for weight in wave.weights(-1))
    activations = []
    try:
        for place, tokens, shares in runs:
            rows = stream.arrays["expert_input"].take(tokens)
            activated = wave.step.activate([rows @ up[place].T for up in ups])
            routed.add(tokens, (activated @ downs[place].T).mul_(shares[:, None]))
            if is_rounded:
                activations.append(stream.room.allocate(len(tokens), (downs.shape[2],), activated.dtype))
                activations[-1].write(0, activated)
        if not is_rounded:
            return

        # The wave's experts divide the drift of a token that they have in common.
        sharers = downs.new_zeros(stream.tokens)
        for _, tokens, _ in runs:
            sharers[tokens] += 1
        moments = Moments(len(downs), downs.shape[2], downs.shape[1], downs.device)
        for (place, tokens, shares), held in zip(runs, activations, strict=True):
            drift = _drift(wave.step, stream, bench.reference, tokens).div_(sharers[tokens, None])
            moments.add(place, held.read(0, len(tokens)), drift, shares * bench.counts[tokens])
        moments.finish(bench.ranks)

        def prepare(mine: list[int]) -> tuple[Feedback, Callable[[Tensor], Tensor]]:
            covariance, tokens = moments.covariance[mine], moments.tokens[mine]
            fitted = fit_drift(covariance, moments.cross[mine], tokens)
            feedback = prepare_feedback(covariance, tokens * bench.token_worth)
            return feedback, lambda weights: shifted(weights, fitted)

        changes = _round(wave, [len(ups)], track, seen, bench, prepare)[0].sub_(downs)
        for (place, tokens, shares), held in zip(runs, activations, strict=True):
            routed.add(tokens, (held.read(0, len(tokens)) @ changes[place].T).mul_(shares[:, None]))
    finally:
        for held in activations:
            held.close()


def _drift(step: RoutedStep, stream: Stream, reference: Stream, tokens: Tensor) -> Tensor:
    """What the experts so far would have to add to put these tokens where the reference has them."""
    drift = reference.arrays["routed"].take(tokens).sub_(stream.arrays["routed"].take(tokens))
    if step.residual_gain:
        behind = reference.arrays["hidden"].take(tokens).sub_(stream.arrays["hidden"].take(tokens))
        drift.add_(behind, alpha=1 / step.residual_gain)
    return drift


def _round(
    wave: Wave, roles: Sequence[int], track: Track, seen: Observations, bench: Workbench, prepare: Prepare
) -> list[Tensor]:
    """Round the matrices that take one input, each rank some of the experts. Returns them as they now are."""
    entries = {role: track.quantized(weight.name for weight in wave.weights(role)) for role in roles}
    rounded_roles = [role for role in roles if entries[role]]
    mine = list(bench.ranks.mine(range(len(wave.numbers))))

    def round_mine() -> list[Piece]:
        if not (mine and rounded_roles):
            return []
        guide, refit = prepare(mine)
        sources = {role: wave.matrices[role][mine] for role in rounded_roles}
        amaxes = {role: source.abs().amax(dim=(1, 2)) for role, source in sources.items()}
        fused = {role: entries[role][0].weight.fused or role for role in rounded_roles}
        probes, pieces = [seen.probes[place] for place in mine], []
        for role, source in sources.items():
            amax = torch.stack([amaxes[other] for other in fused if fused[other] == fused[role]]).amax(dim=0)
            chosen = [entries[role][place] for place in mine]
            pieces += round_matrices(Matrices(chosen, 0, source, refit(source), amax, probes), guide)
        return pieces

    pieces = {piece.name: piece for share in bench.ranks.from_all(round_mine) for piece in share}
    for piece in pieces.values():
        track.sink.put(piece)
    if not track.stream:
        return []
    device = bench.loader.device
    return [
        torch.stack([decode_piece(entry, pieces[entry.weight.name], device) for entry in entries[role]])
        if entries[role]
        else wave.matrices[role]
        for role in roles
    ]


def _report_inputs(step: RoutedStep, inputs: dict[str, Inputs], tracks: Sequence[Track]) -> None:
    """An expert that saw no token gets the widest range that its kind of matrix saw in the layer."""
    ups = [up.name for expert in step.experts for up in expert.ups]
    for names in (ups, [expert.down.name for expert in step.experts]):
        widest = max(inputs[name].amax for name in names)
        for track in tracks:
            if not track.failed():
                with track.guard():
                    for entry in track.quantized(names):
                        seen = inputs[entry.weight.name]
                        track.sink.saw_inputs(
                            entry.weight.name, seen if seen.tokens else replace(seen, amax=widest)
                        )
