"""What rounding one matrix would cost, from the gradients that pass through it.

For a small change d of anything in the model, the KL divergence of the outputs is half the mean of (g . d)^2,
where g is the gradient of a random probe whose covariance is the outputs' Fisher matrix. Rounding errors are
independent of one another, so of that square only the sum of g^2 d^2 remains.
"""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from fp4mix.checkpoint.tensors import row_runs
from fp4mix.quantize.formats.base import Format, Rounding
from fp4mix.quantize.minifloat import scale_for

_RUN_ELEMENTS = 1 << 18


class Meter:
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
        importance = self._input_squares.cpu().numpy() if rounding in ("weighted", "gptq") else None

        def loss(number_format: Format, run: tuple[int, int]) -> float:
            rows = matrix[slice(*run)]
            parts = number_format.encode(rows, amax, search=rounding != "max", importance=importance)
            miss = number_format.decode(parts) - rows
            return float(np.einsum("ij,ij->i", miss * miss, fisher[slice(*run)]).sum(dtype=np.float64)) / 2

        runs = row_runs(len(matrix), matrix.shape[1], _RUN_ELEMENTS)
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return {each.name: sum(pool.map(loss, [each] * len(runs), runs)) for each in self._formats}


def input_losses(
    inputs: Tensor, gradient: Tensor, formats: Sequence[Format], amax: float
) -> dict[str, float]:
    """Of rounding a matrix's inputs, whose largest magnitude over all the samples is `amax`."""
    losses = {}
    for number_format in formats:
        scale = float(scale_for(amax, number_format.input_range)) if number_format.input_range else None
        rounded = number_format.round_inputs(inputs, scale)
        if rounded is not inputs:
            losses[number_format.name] = (rounded - inputs).mul_(gradient).square_().sum().item() / 2
    return losses
