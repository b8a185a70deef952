"""Where a skeleton's parameters come from: a checkpoint, or noise that needs no weight to be read."""

from __future__ import annotations

import copy
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fp4mix.errors import InputError
from fp4mix.models.weights import Weight
from fp4mix.network.loader import Loader, to_tensor
from fp4mix.network.skeleton import HELD_EXPERTS, Skeleton

# Gives the outputs of a matrix for these inputs.
Multiply = Callable[[Weight, Tensor], Tensor]

_REMEDY = "Take the config and the weights from one version of the model."
_NOISE_ROWS = 61


@dataclass(frozen=True)
class Noise:
    """Cheap, bounded, and different for each parameter, so that equal activations have one origin."""

    skeleton: Skeleton
    seed: int = 0

    def _draw(self, key: str, *shape: int) -> Tensor:
        if key not in self.skeleton.origins:
            raise InputError(f"{self.skeleton.model.checkpoint.store.label} lacks {key}. {_REMEDY}")
        if weight := self.skeleton.weight(key):
            _require_shape(weight.name, weight.shape, self.skeleton.parameters[key])
        generator = torch.Generator().manual_seed(zlib.crc32(key.encode()) + self.seed)
        return torch.rand(shape, generator=generator).to(self.skeleton.device)

    def tensor(self, key: str) -> Tensor:
        like = self.skeleton.parameters[key].like
        row = self._draw(key, *like.shape[-1:]) + 1
        return (row / (len(row) if like.ndim > 1 else 1)).to(like.dtype).expand_as(like).contiguous()

    def multiply(self, key: str, inputs: Tensor) -> Tensor:
        rows, columns = self.skeleton.parameters[key].shape
        noise = self._draw(key, rows)
        return (inputs[..., (noise * columns).long() % columns] + noise).sin()

    def look_up(self, key: str, ids: Tensor) -> Tensor:
        return (self._draw(key, _NOISE_ROWS, self.skeleton.parameters[key].shape[1]) - 0.5)[ids % _NOISE_ROWS]


@dataclass(frozen=True)
class Stored:
    skeleton: Skeleton
    loader: Loader
    # For the linear layers, by the source's weights.
    product: Multiply

    def tensor(self, key: str) -> Tensor:
        if key in self.skeleton.experts:
            return self._fitting(key, self._first_experts)
        if weight := self.skeleton.weight(key):
            return self.loader.held(weight)
        if key not in self.loader.cache:
            self.loader.cache[key] = self._fitting(key, self._whole)
        return self.loader.cache[key]

    def _fitting(self, key: str, read: Callable[[str], Tensor]) -> Tensor:
        tensor = self._convert(key, read)
        _require_shape(min(self.skeleton.origins[key].tensors), tensor.shape, self.skeleton.parameters[key])
        return tensor

    def _convert(self, key: str, read: Callable[[str], Tensor]) -> Tensor:
        """As transformers does when it loads the source."""
        origin, network = self.skeleton.origins[key], self.skeleton.network
        converter: Any = copy.deepcopy(origin.converter)
        if not converter:
            return read(min(origin.tensors))
        for name, pattern in origin.tensors.items():
            converter.add_tensor(origin.first_key, name, pattern, read(name))
        return converter.convert(origin.first_key, model=network, config=network.config)[key]

    def _whole(self, name: str) -> Tensor:
        return self.loader.whole(self.loader.model.weights[name])

    def _first_experts(self, name: str) -> Tensor:
        """Past fp4mix's own idea of how they are stacked, which the guard is to judge."""
        checkpoint = self.loader.model.checkpoint
        if len(shape := checkpoint.tensors[name].shape) != 3:
            return self._whole(name)
        rows = to_tensor(checkpoint.read_rows(name, 0, HELD_EXPERTS * shape[1]))
        return rows.to(self.loader.device, torch.float32).view(HELD_EXPERTS, *shape[1:])

    def multiply(self, key: str, inputs: Tensor) -> Tensor:
        if weight := self.skeleton.weight(key):
            return self.product(weight, inputs)
        if not (weights := self.skeleton.matrices(key)):
            return inputs @ self.tensor(key).T
        # Converting the numbers of their rows tells where each row goes.
        sizes = [weight.rows for weight in weights]
        numbers = torch.arange(sum(sizes), device=inputs.device)[:, None].split(sizes)
        by_name = {weight.name: rows for weight, rows in zip(weights, numbers, strict=True)}
        order = self._convert(key, by_name.__getitem__)[:, 0]
        return torch.cat([self.product(weight, inputs) for weight in weights], dim=-1)[..., order]

    def look_up(self, key: str, ids: Tensor) -> Tensor:
        return self.loader.look_up(self.skeleton.stored(key), ids)


def _require_shape(name: str, shape: tuple[int, ...], like: Tensor) -> None:
    if tuple(shape) != like.shape:
        raise InputError(
            f"{name} has the shape {list(shape)}, and the config implies {list(like.shape)}. {_REMEDY}"
        )
