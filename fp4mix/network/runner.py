"""Runs any model that transformers has, a layer at a time.

A rehearsal on noise shows each layer's steps and what it hands on. A layer's arguments then come from the
model's own forward pass, in which the layers before it only give back the state.
"""

from __future__ import annotations

from collections import UserDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fp4mix.errors import DeadEndError, Fp4mixError, InputError, explain_exhaustion
from fp4mix.models.model import Model
from fp4mix.models.weights import Weight
from fp4mix.network.adapters import is_experts
from fp4mix.network.attention import lean_attention
from fp4mix.network.deferred import Stop, overriding
from fp4mix.network.layers import Layer, LayerTrace
from fp4mix.network.layout import POSITIONS, SAMPLES, Layout, State
from fp4mix.network.loader import Loader
from fp4mix.network.skeleton import Skeleton, Values
from fp4mix.network.trace import Step, find_steps, snapshot, watching
from fp4mix.network.values import Noise, Stored

# The index before the first layer's. The head's is the one after the last layer's.
EMBEDDINGS = -1
DATA_FREE = "`fp4mix export SOURCE OUT --recipe mlp-nvfp4 --rounding search` exports it without data."


@contextmanager
def refusing(model: Model, where: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # transformers checks few settings, and fails in many ways on the rest.
        if isinstance(explain_exhaustion(error), Fp4mixError | OSError):
            raise
        cause = f"it does not know {error}" if isinstance(error, KeyError) else str(error).strip().rstrip(".")
        raise DeadEndError(
            f"fp4mix cannot run {where()} of {model.checkpoint.store.label}: {cause}. If config.json was "
            f"changed, restore it. Otherwise it cannot be calibrated or scored. {DATA_FREE}"
        ) from error


@lru_cache(maxsize=1)
def runner_for(model: Model, device: torch.device) -> Runner:
    return Runner(model, device)


class Runner:
    def __init__(self, model: Model, device: torch.device) -> None:
        self.model = model
        self.traces: list[LayerTrace] = []
        # The parameters outside the layers, by the index of the stage that they lead to.
        self._outer: dict[int, set[str]] = defaultdict(set)
        self._index = EMBEDDINGS
        with refusing(model, lambda: self.label(self._index)), torch.no_grad():
            self.skeleton = Skeleton(model, device)
            self.noise = Noise(self.skeleton)
            self._rehearse()
            self._opening = self._outer[EMBEDDINGS] | self._outer[0]
            self._reopening = {0, *filter(self._takes_embeddings, range(1, model.layer_count + 1))}

    def label(self, index: int) -> str:
        if 0 <= index < self.model.layer_count:
            return self.model.layer_prefix(index) + "*"
        return "the head" if index > 0 else "the model"

    def _rehearse(self) -> None:
        skeleton, count = self.skeleton, self.model.layer_count
        chain = self._chain = [*skeleton.layers[:count], skeleton.head]
        # Ordinary tokens, since the first and the last ids tend to stand for padding or images.
        ids = torch.arange(SAMPLES * POSITIONS, device=skeleton.device).view(SAMPLES, POSITIONS)
        self._ids = ids + self.model.weights[str(self.model.embeddings)].rows // 3
        state: State = {"ids": self._ids}
        shared: dict[Any, Layout] = {}
        attended: list[int] = []

        def values(key: str) -> Values:
            if not key.startswith(skeleton.names[chain[0]].removesuffix("0")):
                self._outer[min(self._index, count)].add(key)
            return self.noise

        def embed(forward: Any, *args: Any, **kwargs: Any) -> Tensor:
            state["hidden"], self._index = snapshot(output := forward(*args, **kwargs)), 0
            return output

        def trace(index: int, forward: Any, *args: Any, **kwargs: Any) -> Any:
            if index != self._index:
                self._index = EMBEDDINGS
                raise ValueError("its layers do not each run once, in order")
            given = snapshot(
                (args, {k: v.copy() if isinstance(v, UserDict) else v for k, v in kwargs.items()})
            )
            probe, module = dict(state), chain[index]
            with watching(list(module.modules())[1:]) as calls:
                output = forward(*args, **kwargs)
            if index < count:
                steps, kept = find_steps(skeleton, index, calls), snapshot(output)
            else:
                # The head may be larger than any layer, so it is read in runs and never built.
                module, kept, self._logits = nn.Identity(), given[0][0], snapshot(output)
                steps = [Step([self.model.weights[str(self.model.head)]], module)]
            layouts = Layout(given, "hidden"), Layout(kept, "hidden")
            layouts[1].store(kept, state)
            if "hidden" not in state:
                raise ValueError("its output does not have a position for each token")
            if not state["hidden"].isfinite().all():
                raise ValueError("it gives NaN or Inf whatever its weights are")
            for mapping in (each for each in kwargs.values() if isinstance(each, UserDict)):
                for key, value in mapping.items():
                    shared.setdefault(key, Layout(value, f"shared{len(shared)}")).store(
                        snapshot(value), state
                    )
            self.traces.append(LayerTrace(module, steps, *layouts, shared, index in attended, probe, given))
            self._index += 1
            return output

        def attend(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
            attended.append(self._index)
            return keys, values

        forwards: dict[nn.Module, Callable[..., Any]] = {
            module: lambda *args, **kwargs: tree_leaves((args, kwargs))[0].cos()
            for module in filter(is_experts, skeleton.names)
        }
        traced = {module: partial(trace, index, module.forward) for index, module in enumerate(chain)}
        traced[skeleton.embedding] = partial(embed, skeleton.embedding.forward)
        first, head = (skeleton.names[module] for module in (chain[0], skeleton.head))
        around = [each for each, name in skeleton.names.items() if first.startswith(f"{name}.")]
        around = [each for each in around if not head.startswith(f"{skeleton.names[each]}.")]
        with overriding(forwards | traced), watching(around) as calls:
            logits = self._forward(self._ids, values, {}, attend).logits
        if len(self.traces) <= count:
            raise ValueError("the model's forward pass leaves it out")
        self._decoder, self._decoded = calls[0].module, calls[0].output
        some = self._logits[0, :, :POSITIONS]
        if logits.shape != self._logits.shape or not torch.allclose(
            self._after_head(some, lambda key: self.noise), logits[0, :, :POSITIONS]
        ):
            raise ValueError("the model does not treat all its logits alike")
        del self._logits

    def _forward(self, ids: Tensor, values: Callable[[str], Values], forwards: Any, tap: Any = None) -> Any:
        with self.skeleton.filled(values), lean_attention(tap), overriding(forwards):
            return self.skeleton.network(input_ids=ids, use_cache=False, return_dict=True)

    def _until(self, last: nn.Module, ids: Tensor, values: Callable[[str], Values], forwards: Any) -> Any:
        """The arguments that the model gives to `last`."""

        def stop(*args: Any, **kwargs: Any) -> None:
            raise Stop(args, kwargs)

        try:
            self._forward(ids, values, forwards | {last: stop})
        except Stop as stopped:
            return stopped.args

    def enter(self, index: int, values: Callable[[str], Values], state: State) -> Any:
        before = self.traces[index - 1].output.restore(state) if index else state["hidden"].clone()
        done = dict.fromkeys(self._chain[:index] or [self.skeleton.embedding], lambda *args, **kwargs: before)
        return self._until(self._chain[index], state["ids"], values, done)

    def _takes_embeddings(self, index: int) -> bool:
        """Whether what comes before the first layer reaches this one, other than by the residual stream."""
        found = []
        for opening in (self.noise, Noise(self.skeleton, seed=1)):
            given = self.enter(
                index, partial(self._choose, opening, self.noise), dict(self.traces[index].probe)
            )
            found.append([leaf for leaf in tree_leaves(given) if type(leaf) is Tensor])
        return not all(map(torch.equal, *found))

    def _choose(self, opening: Values, rest: Values, key: str) -> Values:
        return opening if key in self._opening else rest

    def _stored(self, loader: Loader, index: int) -> Callable[[str], Values]:
        """What comes before the first layer is not read again for a layer that it does not reach."""
        stored = Stored(self.skeleton, loader, lambda weight, inputs: inputs @ loader.held(weight).T)
        return partial(self._choose, stored if index in self._reopening else self.noise, stored)

    def reads(self, index: int) -> list[str]:
        """The source's tensors outside the layers that this stage needs, but for the head's matrix."""
        keys = self._outer[index] | (self._opening if index and index in self._reopening else set())
        keys -= {self.skeleton.key(self.skeleton.head)}
        return [name for key in sorted(keys) for name in self.skeleton.origins[key].tensors]

    def embed(self, loader: Loader, ids: Tensor) -> Tensor:
        values, embedding = self._stored(loader, 0), self.skeleton.embedding
        args, kwargs = self._until(embedding, ids, values, {})
        with self.skeleton.filled(values):
            return embedding(*args, **kwargs)

    def layer(self, loader: Loader, index: int) -> Layer:
        """After the last layer comes one that leaves the head's input in "hidden"."""
        enter = partial(self.enter, index, self._stored(loader, index))
        return Layer(self.skeleton, self.traces[index], loader, enter)

    def finish_logits(self, loader: Loader, logits: Tensor, first: int = 0) -> Tensor:
        """From the products of the head's rows, starting with row `first`, to the model's logits."""
        values, head = self._stored(loader, EMBEDDINGS), self.skeleton.head
        if head.bias is not None:
            key = self.skeleton.key(head, "bias")
            logits = logits + values(key).tensor(key)[first : first + logits.shape[1]]
        return self._after_head(logits, values)

    def _after_head(self, logits: Tensor, values: Callable[[str], Values]) -> Tensor:
        given = {
            self._decoder: lambda *args, **kwargs: self._decoded,
            self.skeleton.head: lambda _: logits[None],
        }
        return self._forward(self._ids, values, given).logits[0]

    def require(self, weights: Iterable[Weight], cached_layers: Iterable[int]) -> None:
        """Refuse unless the inputs of these matrices, and these layers' keys and values, can be seen."""
        reached = {weight.name for trace in self.traces for step in trace.steps for weight in step.weights}
        unseen = [(f"the inputs of {each.name}", "Give it") for each in weights if each.name not in reached]
        blind = (index for index in cached_layers if not self.traces[index].attends)
        unseen += [(f"the keys of {self.label(index)}", "Give `kv_cache`") for index in blind]
        if unseen:
            what, remedy = unseen[0]
            raise InputError(
                f"Calibration cannot see {what}, since transformers runs that part in a way of its own, or "
                f"not at all. {remedy} the format bf16 in the recipe. {DATA_FREE}"
            )
