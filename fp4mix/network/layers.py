"""A layer that can stop at any step and go on later. It runs its own forward pass each time, and the
branches that are finished give their kept outputs."""

from __future__ import annotations

from collections import UserDict
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn

from fp4mix.errors import DeadEndError
from fp4mix.models.weights import Weight
from fp4mix.network.attention import CacheTap, lean_attention
from fp4mix.network.deferred import Deferred, Stop, overriding
from fp4mix.network.layout import Layout, State, forget
from fp4mix.network.loader import Loader
from fp4mix.network.skeleton import Skeleton
from fp4mix.network.trace import RoutedStep, Step, first_tensor, overwriting
from fp4mix.network.values import Multiply, Stored

DATA_FREE = "`fp4mix export SOURCE OUT --recipe mlp-nvfp4 --rounding search` exports it without data."
# The place before a layer's first step.
START = -1
_ROUTING = ("input", "chosen", "shares")

# Sees the inputs of a matrix, and returns those that the matrix is to take.
InputTap = Callable[[Weight, Tensor], Tensor]


@dataclass(frozen=True)
class LayerTrace:
    """What the rehearsal showed of one layer."""

    module: nn.Module
    steps: list[Step]
    # Both are kept as "hidden", which is the residual stream and whatever comes with it.
    arguments: Layout
    output: Layout
    # What layers leave for later ones in a mapping that they are all given, such as keys and values.
    shared: Mapping[Any, Layout]
    attends: bool
    # Whether it changes its arguments or its modules' outputs in place, so that it must be given copies.
    overwrites: bool
    # The state that it began with, and the arguments that the model made of that.
    probe: Mapping[str, Tensor]
    probe_arguments: Any


@dataclass(eq=False)
class Layer:
    skeleton: Skeleton
    trace: LayerTrace
    loader: Loader
    # From the state after the layer before, to this one's arguments.
    enter: Callable[[State], Any]
    # Take the place of the source's.
    matrices: dict[Weight, Tensor] = field(default_factory=dict)
    tap: InputTap = lambda weight, inputs: inputs
    cache_tap: CacheTap | None = None
    # Masks and angles, by the batch's shape.
    _constants: dict[tuple[int, ...], list[Any]] = field(default_factory=dict, init=False)
    # For each value that this run was given uncopied, whether it has been written into.
    _lent: list[Callable[[], bool]] = field(default_factory=list, init=False)

    @property
    def steps(self) -> list[Step]:
        return self.trace.steps

    @property
    def routed_places(self) -> list[int]:
        return [place for place, step in enumerate(self.steps) if isinstance(step, RoutedStep)]

    def multiply(self, weight: Weight, inputs: Tensor) -> Tensor:
        matrix = self.matrices[weight] if weight in self.matrices else self.loader.held(weight)
        return self.tap(weight, inputs) @ matrix.T

    def run(self, state: State, start: int, stop: int, multiply: Multiply | None = None) -> None:
        """From the step at one place to that at another, or to the end. No routed step may lie between."""
        trace, shape = self.trace, tuple(state["ids"].shape)
        if start == START:
            self._constants[shape] = trace.arguments.store(self.enter(state), state)
        args, kwargs = self._lend(trace.arguments, state, self._constants[shape])
        known = {key: each.restore(state) for key, each in trace.shared.items() if each.key in set(state)}
        shared = UserDict(known)
        kwargs = {name: shared if isinstance(each, UserDict) else each for name, each in kwargs.items()}
        values = Stored(self.skeleton, self.loader, multiply or self.multiply)
        with self.skeleton.filled(lambda key: values), lean_attention(self.cache_tap), ExitStack() as stack:
            for place, step in enumerate(self.steps[: stop + 1]):
                for module, change in self._changes(step, place, start, stop):
                    stack.enter_context(overriding({module: partial(change, step, state, module.forward)}))
            with suppress(Stop):
                output = trace.module(*args, **kwargs)
                if stop < len(self.steps):
                    raise ValueError(f"{self.steps[stop].weights[0].name} does not run on every sample")
                forget(state, *_ROUTING, "routed", *(step.output.key for step in self.steps if step.output))
                trace.output.store(output, state)
        lent, self._lent = self._lent, []
        if any(is_overwritten() for is_overwritten in lent):
            raise DeadEndError(
                f"{self.skeleton.names[trace.module]} writes into its inputs on some samples only, so it "
                f"cannot be run in steps. {DATA_FREE}"
            )
        for key, value in shared.items():
            if value is not known.get(key):
                trace.shared[key].store(value, state)

    def _lend(self, layout: Layout, state: State, rest: list[Any] | None = None) -> Any:
        value = layout.restore(state, rest, copies=self.trace.overwrites)
        if not self.trace.overwrites:
            self._lent.append(overwriting(value))
        return value

    def _give_branch(self, step: Any, state: State, *args: Any, **kwargs: Any) -> Any:
        return self._lend(step.output, state)

    def _changes(self, step: Step, place: int, start: int, stop: int) -> list[tuple[Any, Callable[..., Any]]]:
        """Modules, and what runs in their place."""
        if isinstance(step, RoutedStep):
            return [(step.entry, _stop_at_experts if place == stop else _give_routed)]
        if not step.branch:
            return [(step.entry, _stop)] if place == stop else []
        if place == stop:
            return [(step.linear, _skip_linear), (step.branch, _stop_after_branch)]
        give = self._give_branch
        if place <= start:
            assert step.linear
            change = partial(_finish_branch, step.linear.forward, give) if place == start else give
            return [(step.branch, change), *([(step.feeder, _put_off)] if step.feeder else [])]
        return [(step.branch, partial(_keep_branch, give))] if stop < len(self.steps) else []


def copy_shared(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A layer's arguments, with a mapping of its own to leave things in."""
    return {name: each.copy() if isinstance(each, UserDict) else each for name, each in kwargs.items()}


def _by_token(state: State, rows: Tensor) -> Tensor:
    shape = (*state["ids"].shape, rows.shape[-1])
    # The stream copies a view before it keeps it.
    return rows if rows.shape == shape else rows.reshape(shape)


def _stop(step: Step, state: State, forward: Any, *args: Any, **kwargs: Any) -> None:
    state["input"] = _by_token(state, first_tensor((args, kwargs)))
    raise Stop


def _stop_at_experts(step: Step, state: State, forward: Any, *args: Any, **kwargs: Any) -> None:
    for key, rows in zip(_ROUTING, (*args, *kwargs.values()), strict=False):
        state[key] = _by_token(state, rows)
    raise Stop


def _give_routed(step: Step, state: State, forward: Any, *args: Any, **kwargs: Any) -> Tensor:
    return state["routed"].reshape_as(first_tensor((args, kwargs))).clone()


def _put_off(step: Step, state: State, forward: Any, *args: Any, **kwargs: Any) -> Tensor:
    """It still runs if the layer has another use for its output."""
    like = first_tensor((args, kwargs))
    return Deferred.of(like.shape, like.dtype, like.device, fetch=partial(forward, *args, **kwargs))


def _skip_linear(step: Step, state: State, forward: Any, rows: Tensor) -> Tensor:
    state["input"] = _by_token(state, rows)
    return rows.new_empty(*rows.shape[:-1], step.weights[0].rows)


def _stop_after_branch(step: Any, state: State, forward: Any, *args: Any, **kwargs: Any) -> None:
    """The branch has run to its end for what else it returns, such as the positions that it chose."""
    step.output.store(forward(*args, **kwargs), state)
    del state[step.output.key]
    raise Stop


def _finish_branch(linear: Any, give: Any, step: Any, state: State, *args: Any, **kwargs: Any) -> Any:
    state[step.output.key] = linear(state.pop("input"))
    return give(step, state)


def _keep_branch(give: Any, step: Any, state: State, forward: Any, *args: Any, **kwargs: Any) -> Any:
    step.output.store(forward(*args, **kwargs), state)
    return give(step, state)
