"""The backward pass, a layer at a time, with a `FisherProbe` on every matrix. Call it with gradients off."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from fp4mix.checkpoint.tensors import row_runs
from fp4mix.models.weights import Weight, fused_amaxes
from fp4mix.network.forward import LayerPass, Routing
from fp4mix.network.layers import START, Layer
from fp4mix.network.layout import State
from fp4mix.network.loader import Loader
from fp4mix.network.stream import Batch, Stream
from fp4mix.network.trace import RoutedStep
from fp4mix.quantize.formats.base import Format
from fp4mix.quantize.rounding import ROUNDINGS, Rounding, round_rows
from fp4mix.recipes.schema import Recipe

_RUN_ELEMENTS = 1 << 18


class FisherProbe:
    """For a matrix or a run of its rows. Losses are sums of KL divergences over the tokens, by format."""

    def __init__(self, matrix: Tensor, formats: Sequence[Format]) -> None:
        self.matrix, self._formats = matrix, formats
        self._fisher = torch.zeros_like(matrix) if formats else matrix.new_empty(0)
        self._input_squares = matrix.new_zeros(matrix.shape[1])

    def watch(self, inputs: Tensor, output_gradient: Tensor) -> None:
        """Both are [tokens, width]. The tokens of one sample go in together, since their effects add up."""
        if self._formats:
            gradient = output_gradient.T @ inputs
            self._fisher.addcmul_(gradient, gradient)
            self._input_squares += inputs.square().mean(0)

    def losses(self, amax: float, rounding: Rounding) -> dict[str, float]:
        """Of rounding the weights. `gptq` is judged by `weighted`, which needs no covariance."""
        if not self._formats:
            return {}
        matrix, fisher = self.matrix.cpu().numpy(), self._fisher.cpu().numpy()
        importance = self._input_squares.cpu().numpy() if rounding.needs_data else None

        def loss(number_format: Format, run: tuple[int, int]) -> float:
            rows = matrix[slice(*run)]
            parts = round_rows(number_format, rows, amax, rounding, importance)
            miss = number_format.decode(parts) - rows
            return float(np.einsum("ij,ij->i", miss * miss, fisher[slice(*run)]).sum(dtype=np.float64)) / 2

        runs = row_runs(len(matrix), matrix.shape[1], _RUN_ELEMENTS)
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return {each.name: sum(pool.map(loss, [each] * len(runs), runs)) for each in self._formats}


def input_losses(
    inputs: Tensor, gradient: Tensor, formats: Sequence[Format], amax: float, recipe: Recipe
) -> dict[str, float]:
    """Of rounding a matrix's inputs, whose largest magnitude over all the samples is `amax`."""
    losses = {}
    for number_format in formats:
        setting, input_range = recipe.input_scale(number_format.name), number_format.input_range
        scale = float(setting.of(input_range, amax)) if input_range else None
        rounded = number_format.round_inputs(inputs, scale)
        if rounded is not inputs:
            losses[number_format.name] = (rounded - inputs).mul_(gradient).square_().sum().item() / 2
    return losses


_HEAD_ROWS = 2048


def input_name(weight: Weight) -> str:
    """Matrices that share this name share an input scale in vLLM, as the experts of a layer do."""
    return f"{weight.group}:{weight.split}"


class Losses:
    """The losses of one stage on one rank, by group and format."""

    def __init__(
        self, formats: Mapping[str, Sequence[Format]], ranges: Mapping[str, float], recipe: Recipe
    ) -> None:
        self._formats, self._ranges, self._recipe = formats, ranges, recipe
        self.by_group: dict[str, dict[str, float]] = defaultdict(dict)

    def probe(self, weight: Weight, matrix: Tensor) -> FisherProbe:
        return FisherProbe(matrix, self._formats.get(weight.group, ()))

    def add_inputs(self, weight: Weight, inputs: Tensor, gradient: Tensor) -> None:
        if formats := self._formats.get(weight.group):
            self._add(
                weight,
                input_losses(inputs, gradient, formats, self._ranges[input_name(weight)], self._recipe),
            )

    def add_weights(self, weight: Weight, probe: FisherProbe, amax: float) -> None:
        self._add(weight, probe.losses(amax, ROUNDINGS[self._recipe.rounding or "gptq"]))

    def add_whole(self, probes: Mapping[Weight, FisherProbe]) -> None:
        """Whole matrices, with their fused partners."""
        amaxes = fused_amaxes({weight: _largest(probe.matrix) for weight, probe in probes.items()})
        for weight, probe in probes.items():
            self.add_weights(weight, probe, amaxes[weight])

    def _add(self, weight: Weight, losses: Mapping[str, float]) -> None:
        for name, loss in losses.items():
            self.by_group[weight.group][name] = self.by_group[weight.group].get(name, 0.0) + loss


def _largest(tensor: Tensor) -> float:
    return torch.linalg.vector_norm(tensor, torch.inf).item()


class _Probed(torch.autograd.Function):
    """A matrix times inputs [samples, positions, width]. The weights' gradient is used and not kept."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Weight, probe: FisherProbe, losses: Losses) -> Tensor:
        context.save_for_backward(inputs)
        context.watchers = weight, probe, losses
        return inputs @ probe.matrix.T

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        (inputs,), (weight, probe, losses) = context.saved_tensors, context.watchers
        for sample in zip(inputs, gradient, strict=True):
            probe.watch(*sample)
        input_gradient = gradient @ probe.matrix
        losses.add_inputs(weight, inputs, input_gradient)
        return input_gradient, None, None, None


def backward_layer(stream: Stream, gradient: Stream, layer: Layer, losses: Losses) -> None:
    """Take `gradient` from the layer's output to its input, which `stream` holds. That is used up."""
    # The routed experts need all the tokens at once, so the layer is cut there.
    for start, stop in reversed(list(pairwise([START, *layer.routed_places, len(layer.steps)]))):
        inputs = stream if start == START else stream.copy()
        if start != START:
            LayerPass(inputs, layer).run_experts(start)
        _through_steps(inputs, gradient, layer, (start, stop), losses)
        if start != START:
            _through_experts(inputs, gradient, cast(RoutedStep, layer.steps[start]), layer.loader, losses)
        inputs.close()


def _through_steps(
    stream: Stream, gradient: Stream, layer: Layer, places: tuple[int, int], losses: Losses
) -> None:
    probes: dict[Weight, FisherProbe] = {}

    def multiply(samples: int, weight: Weight, inputs: Tensor) -> Tensor:
        if weight not in probes:
            probes[weight] = losses.probe(weight, layer.loader.held(weight))
        by_sample = inputs.reshape(samples if inputs.ndim == 2 else len(inputs), -1, inputs.shape[-1])
        return (
            _Probed.apply(by_sample, weight, probes[weight], losses).reshape(*inputs.shape[:-1], -1).clone()
        )

    def run(batch: Batch, gradients: State) -> None:
        shape = (batch.samples, batch.length)
        state = {key: array.read(*batch.span).unflatten(0, shape) for key, array in stream.arrays.items()}
        leaves = {
            key: rows.detach().requires_grad_() for key, rows in state.items() if rows.is_floating_point()
        }
        state |= leaves
        with torch.enable_grad():
            layer.run(state, *places, partial(multiply, batch.samples))
        later = {key: gradients.pop(key) for key in list(gradients)}
        later = {key: rows for key, rows in later.items() if state[key].requires_grad}
        earlier = torch.autograd.grad(
            [state[key] for key in later], list(leaves.values()), list(later.values()), allow_unused=True
        )
        gradients.update({key: rows for key, rows in zip(leaves, earlier, strict=True) if rows is not None})

    gradient.advance(run)
    losses.add_whole(probes)
    probes.clear()


def _through_experts(
    stream: Stream, gradient: Stream, step: RoutedStep, loader: Loader, losses: Losses
) -> None:
    def multiply(weight: Weight, inputs: Tensor) -> Tensor:
        return _Probed.apply(inputs, weight, probes[weight], losses)

    routing = Routing(stream, step)
    for key in ("input", "shares"):
        gradient.create(key, like=stream.arrays[key])
    for number, expert in enumerate(step.experts):
        if not routing.counts[number]:
            continue
        probes = {weight: losses.probe(weight, loader.rows(weight)) for weight in expert.weights}
        for tokens, shares in routing.batches(number):
            # An expert's tokens pass as one sample. The vectors of different samples are independent, so
            # the terms that mix them have a mean of zero.
            inputs = stream.arrays["input"].take(tokens)[None].requires_grad_()
            with torch.enable_grad():
                _, outputs = step.run_expert(number, inputs, multiply)
            later = gradient.arrays["routed"].take(tokens)
            (earlier,) = torch.autograd.grad(outputs, inputs, (later * shares[:, None])[None])
            gradient.arrays["input"].add(tokens, earlier[0])
            own_place = stream.arrays["chosen"].take(tokens) == number
            of_share = (later * outputs[0]).sum(1, keepdim=True)
            gradient.arrays["shares"].add(tokens, own_place * of_share.to(shares.dtype))
        losses.add_whole(probes)
    gradient.drop("routed")


def head_gradients(
    inputs: Mapping[int, Tensor], loader: Loader, finish: Callable[[Tensor, int], Tensor], losses: Losses
) -> dict[int, Tensor]:
    """The random vector's gradient at the head's inputs, which are [positions, width] by the sample's number.

    With probabilities p and random signs r, that vector is sqrt(p) r - p sum(sqrt(p) r). Its covariance is
    that of a sampled token's gradient, diag(p) - p p^T, without the heavy tails of rare tokens. The head may
    be larger than any layer, so it is read in runs of rows, once for the sums and once for the gradient.
    """
    head = loader.model.weights[str(loader.model.head)]
    runs = row_runs(head.rows, 1, _HEAD_ROWS)
    totals = {number: torch.full_like(rows[:, :1], -torch.inf) for number, rows in inputs.items()}
    sums = {number: torch.zeros_like(total) for number, total in totals.items()}
    amax = 0.0
    for start, stop in runs:
        matrix = loader.rows(head, start, stop)
        amax = max(amax, _largest(matrix))
        for number, rows in inputs.items():
            logits = finish(rows @ matrix.T, start)
            total = torch.logaddexp(totals[number], logits.logsumexp(1, keepdim=True))
            own = (logits - total).div_(2).exp_().mul_(_signs(number, start, logits)).sum(1, keepdim=True)
            sums[number], totals[number] = sums[number] * ((totals[number] - total) / 2).exp() + own, total
    gradients = {number: torch.zeros_like(rows) for number, rows in inputs.items()}
    for start, stop in runs:
        fisher = losses.probe(head, loader.rows(head, start, stop))
        for number, rows in inputs.items():
            outputs = (rows @ fisher.matrix.T).requires_grad_()
            with torch.enable_grad():
                logits = finish(outputs, start)
            roots = (logits - totals[number]).div_(2).exp_()
            vector = roots * (_signs(number, start, logits) - roots * sums[number])
            (later,) = torch.autograd.grad(logits, outputs, vector)
            fisher.watch(rows, later)
            gradients[number].addmm_(later, fisher.matrix)
        losses.add_weights(head, fisher, amax)
    for number, rows in inputs.items():
        losses.add_inputs(head, rows, gradients[number])
    return gradients


def _signs(sample: int, first_row: int, like: Tensor) -> Tensor:
    """The same on every device and for any number of ranks."""
    noise = np.random.default_rng([sample, first_row]).bytes((like.numel() + 7) // 8)
    bits = np.unpackbits(np.frombuffer(noise, np.uint8), count=like.numel())
    return torch.from_numpy(bits).to(like.device).view(like.shape).float().mul_(2).sub_(1)
