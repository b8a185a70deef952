"""One forward pass of the whole model on noise. It shows each layer's steps, and what the layer hands on."""

from __future__ import annotations

from collections import UserDict, defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fp4mix.network.adapters import is_experts
from fp4mix.network.deferred import overriding
from fp4mix.network.layers import LayerTrace, copy_shared
from fp4mix.network.layout import POSITIONS, SAMPLES, Layout, State
from fp4mix.network.skeleton import Skeleton, Values
from fp4mix.network.trace import Step, find_steps, first_tensor, overwriting, snapshot, watching
from fp4mix.network.values import Noise

# The index before the first layer's. The head's is the one after the last layer's.
EMBEDDINGS = -1


class Rehearsal:
    """Call `run` before reading. If that fails, `index` tells where."""

    def __init__(self, skeleton: Skeleton) -> None:
        self._skeleton, self._model, self.index = skeleton, skeleton.model, EMBEDDINGS
        self.traces: list[LayerTrace] = []
        # The parameters outside the layers, by the index of the stage that they lead to.
        self.outer: dict[int, set[str]] = defaultdict(set)
        # Ordinary tokens, since the first and the last ids tend to stand for padding or images.
        first = self._model.weights[str(self._model.embeddings)].rows // 3
        self._ids = first + torch.arange(SAMPLES * POSITIONS, device=skeleton.device).view(SAMPLES, POSITIONS)
        self._state: State = {"ids": self._ids}
        self._shared: dict[Any, Layout] = {}
        self._attending: set[int] = set()

    def run(self) -> None:
        skeleton, names = self._skeleton, self._skeleton.names
        forwards: dict[nn.Module, Callable[..., Any]] = {
            module: partial(self._trace, index, module.forward) for index, module in enumerate(skeleton.chain)
        }
        forwards[skeleton.embedding] = partial(self._embed, skeleton.embedding.forward)
        forwards |= dict.fromkeys(
            filter(is_experts, names), lambda *given, **named: first_tensor((given, named)).cos()
        )
        first, head = names[skeleton.chain[0]], names[skeleton.head]
        decoders = [
            each
            for each, name in names.items()
            if first.startswith(f"{name}.") and not head.startswith(f"{name}.")
        ]
        with overriding(forwards), watching(decoders) as calls:
            logits = skeleton.forward(self._ids, self._values, {}, self._attend).logits
        if len(self.traces) < len(skeleton.chain):
            raise ValueError("the model's forward pass leaves it out")
        self._decoded = calls[0]
        products = self._products
        some = self.after_head(products[0, :, :POSITIONS], self._values)
        if logits.shape != products.shape or not torch.allclose(some, logits[0, :, :POSITIONS]):
            raise ValueError("the model does not treat all its logits alike")
        del self._products

    def after_head(self, outputs: Tensor, values: Callable[[str], Values]) -> Tensor:
        """What the model makes of its head's outputs. The decoder only gives back what it gave here."""
        given = {self._decoded.module: lambda *args, **kwargs: self._decoded.output}
        given[self._skeleton.head] = lambda *args: outputs[None]
        return self._skeleton.forward(self._ids, values, given).logits[0]

    def _values(self, key: str) -> Values:
        if not key.startswith(self._skeleton.names[self._skeleton.chain[0]].removesuffix("0")):
            self.outer[min(self.index, self._model.layer_count)].add(key)
        return Noise(self._skeleton)

    def _attend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        self._attending.add(self.index)
        return keys, values

    def _embed(self, forward: Any, *args: Any, **kwargs: Any) -> Tensor:
        output = forward(*args, **kwargs)
        self._state["hidden"], self.index = snapshot(output), 0
        return output

    def _trace(self, index: int, forward: Any, *args: Any, **kwargs: Any) -> Any:
        if index != self.index:
            self.index = EMBEDDINGS
            raise ValueError("its layers do not each run once, in order")
        module, probe = self._skeleton.chain[index], dict(self._state)
        given, is_overwritten = snapshot((args, copy_shared(kwargs))), overwriting((args, kwargs))
        with watching(list(module.modules())[1:]) as calls:
            output = forward(*args, **kwargs)
        if index < self._model.layer_count:
            steps, kept = find_steps(self._skeleton, index, calls), snapshot(output)
        else:
            # The head may be larger than any layer, so it is read in runs and never built.
            module, kept, self._products = nn.Identity(), given[0][0], snapshot(output)
            steps = [Step([self._model.weights[str(self._model.head)]], module)]
        layouts, attends = (Layout(given, "hidden"), Layout(kept, "hidden")), index in self._attending
        overwrites = is_overwritten() or any(call.is_overwritten() for call in calls)
        self.traces.append(
            LayerTrace(module, steps, *layouts, self._shared, attends, overwrites, probe, given)
        )
        self._hand_on(layouts[1], kept, [each for each in kwargs.values() if isinstance(each, UserDict)])
        self.index += 1
        return output

    def _hand_on(self, layout: Layout, output: Any, mappings: list[UserDict[Any, Any]]) -> None:
        layout.store(output, self._state)
        if "hidden" not in self._state:
            raise ValueError("its output does not have a position for each token")
        if not self._state["hidden"].isfinite().all():
            raise ValueError("it gives NaN or Inf whatever its weights are")
        for key, value in (item for mapping in mappings for item in mapping.items()):
            own = self._shared.setdefault(key, Layout(value, f"shared{len(self._shared)}"))
            own.store(snapshot(value), self._state)
