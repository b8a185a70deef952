"""Runs any model that transformers has, a layer at a time.

A layer's arguments come from the model's own forward pass, in which the layers before it only give back the
state.
"""

from __future__ import annotations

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
from fp4mix.network.deferred import Stop
from fp4mix.network.layers import DATA_FREE, Layer
from fp4mix.network.layout import State
from fp4mix.network.loader import Loader
from fp4mix.network.rehearsal import EMBEDDINGS, Rehearsal
from fp4mix.network.skeleton import Skeleton, Values
from fp4mix.network.values import Noise, Stored


@contextmanager
def refusing(model: Model, where: Callable[[], str]) -> Iterator[None]:
    try:
        # A caller's inference mode would hide gradients and writes in place.
        with torch.inference_mode(False), torch.no_grad():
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
        with refusing(model, lambda: "the model"):
            self.skeleton = Skeleton(model, device)
        self.noise, self._rehearsal = Noise(self.skeleton), Rehearsal(self.skeleton)
        self.traces, self._outer = self._rehearsal.traces, self._rehearsal.outer
        with refusing(model, lambda: self.label(self._rehearsal.index)):
            self._rehearsal.run()
            # The parameters that come before the first layer, and the stages that they reach.
            self._opening = self._outer[EMBEDDINGS] | self._outer[0]
            self._reopening = {0, *filter(self._takes_embeddings, range(1, model.layer_count + 1))}

    def label(self, index: int) -> str:
        if 0 <= index < self.model.layer_count:
            return self.model.layer_prefix(index) + "*"
        return "the head" if index > 0 else "the model"

    def _until(self, last: nn.Module, ids: Tensor, values: Callable[[str], Values], forwards: Any) -> Any:
        """The arguments that the model gives to `last`."""

        def stop(*args: Any, **kwargs: Any) -> None:
            raise Stop(args, kwargs)

        try:
            self.skeleton.forward(ids, values, forwards | {last: stop})
        except Stop as stopped:
            return stopped.args

    def enter(self, index: int, values: Callable[[str], Values], state: State) -> Any:
        before = self.traces[index - 1].output.restore(state) if index else state["hidden"].clone()
        done = dict.fromkeys(
            self.skeleton.chain[:index] or [self.skeleton.embedding], lambda *args, **kwargs: before
        )
        return self._until(self.skeleton.chain[index], state["ids"], values, done)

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
        return self._rehearsal.after_head(logits, values)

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
