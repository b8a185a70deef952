"""A layer as a short list of steps, so that the input of every linear layer can be seen and kept."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fp4mix.errors import InputError
from fp4mix.models.model import Model
from fp4mix.models.weights import Weight
from fp4mix.network.loader import Loader

# One batch's activations by name, each [samples, positions, ...]. "hidden" is the residual stream.
State = MutableMapping[str, Tensor]
# Gives the outputs of a matrix for these inputs.
Multiply = Callable[[Weight, Tensor], Tensor]


@dataclass(frozen=True)
class Step:
    """Advances a state. All its `linears` take `state[reads]` as their input."""

    run: Callable[[State], None]
    # By weight name. None: the checkpoint has the matrix and transformers does not run it.
    linears: dict[str, nn.Linear | None] | None = None
    reads: str = "input"
    # The output of its one linear, times this, is added to "hidden". None: it goes elsewhere.
    residual_gain: float | None = None
    # The attention module that it runs, if any.
    attention: nn.Module | None = None


@dataclass(frozen=True)
class Expert:
    # The gate, if there is one, and the up projection.
    ups: tuple[Weight, ...]
    down: Weight

    @property
    def weights(self) -> tuple[Weight, ...]:
        return (*self.ups, self.down)


@dataclass(frozen=True)
class RoutedStep:
    """The routed experts, which the caller reads a few at a time.

    It takes "expert_input", "chosen" (the experts of each token) and "shares" (their weights) from the
    state, and leaves the weighted sum of the outputs in "routed".
    """

    experts: Sequence[Expert]
    # From the outputs of an expert's `ups` to the input of its `down`.
    activate: Callable[[Sequence[Tensor]], Tensor]
    # "routed", times this, is added to "hidden". None: it goes elsewhere.
    residual_gain: float | None = None

    def run_expert(self, number: int, inputs: Tensor, multiply: Multiply) -> tuple[Tensor, Tensor]:
        """The inputs of the expert's `down`, and its outputs before the router weights them."""
        expert = self.experts[number]
        inner = self.activate([multiply(up, inputs) for up in expert.ups])
        return inner, multiply(expert.down, inner)


Layer = Sequence[Step | RoutedStep]


class Runner(ABC):
    """Builds the parts of one model from transformers' classes. Each call gives modules of its own."""

    @abstractmethod
    def embed(self, loader: Loader, ids: Tensor) -> Tensor:
        """The input embeddings, as `inputs_embeds` would take them."""

    def start(self, ids: Tensor, embeddings: Tensor) -> dict[str, Tensor]:
        """The state before the first layer."""
        return {"hidden": embeddings}

    @abstractmethod
    def layer(self, loader: Loader, index: int) -> Layer: ...

    @abstractmethod
    def final_norm(self, loader: Loader) -> Callable[[Tensor], Tensor]:
        """From the last "hidden" to the input of the head."""

    def finish_logits(self, logits: Tensor) -> Tensor:
        """What the model does to each of the head's outputs."""
        return logits

    def lasting_weights(self) -> list[Weight]:
        """The weights outside the layers that every layer reads."""
        return []


Norm = Callable[[Tensor], Tensor]


def normalize(norm: Norm) -> Step:
    def run(state: State) -> None:
        state["input"] = norm(state["hidden"])

    return Step(run)


def residual_branch(
    model: Model,
    prefix: str,
    module: Any,
    firsts: Sequence[str],
    last: str,
    call: Callable[[State], Tensor] | None = None,
    gain: float = 1.0,
    post_norm: Norm | None = None,
    attends: bool = False,
    gate: Norm | None = None,
) -> list[Step]:
    """Add `module(state["input"])` to "hidden", in two steps that meet at the input of its linear `last`.

    `firsts` are the linears that take the module's input. `call` runs a module that needs more than that.
    `gate` takes that input too, and gives each token's factor for the module's output.
    """
    output = getattr(module, last)
    setattr(module, last, nn.Identity())

    def enter(state: State) -> None:
        state["inner"] = call(state) if call else module(state["input"])
        if gate:
            state["gate"] = gate(state["input"])
        del state["input"]

    def leave(state: State) -> None:
        change = output(state.pop("inner"))
        if gate:
            change = change * state.pop("gate")
        state["hidden"] = torch.add(state["hidden"], post_norm(change) if post_norm else change, alpha=gain)

    names = {f"{prefix}.{name}.weight": name for name in firsts}
    entering = {
        weight: getattr(module, name, None) for weight, name in names.items() if weight in model.weights
    }
    return [
        Step(enter, entering, attention=module if attends else None),
        Step(leave, {f"{prefix}.{last}.weight": output}, "inner", None if post_norm or gate else gain),
    ]


def attention(
    model: Model, prefix: str, module: Any, extras: Callable[[State], dict[str, Any]], **options: Any
) -> list[Step]:
    """`extras` gives the module's further arguments, such as its rotary angles."""

    def call(state: State) -> Tensor:
        return module(hidden_states=state["input"], attention_mask=None, **extras(state))[0]

    firsts = ("q_proj", "k_proj", "v_proj")
    return residual_branch(model, prefix, module, firsts, "o_proj", call, attends=True, **options)


def mlp(model: Model, prefix: str, module: Any, **options: Any) -> list[Step]:
    return residual_branch(model, prefix, module, ("gate_proj", "up_proj"), "down_proj", **options)


def rotary_angles(rotary: nn.Module, hidden: Tensor, *arguments: Any) -> list[Tensor]:
    """Pass a new module each time, because dynamic rotary embeddings remember the longest sample."""
    # Some look at the positions' values, which the meta device lacks.
    like = hidden.new_empty(0, device="cpu" if hidden.is_meta else hidden.device)
    positions = torch.arange(hidden.shape[1], device=like.device)[None]
    return [part.to(hidden.device) for part in rotary.to(like.device)(like, positions, *arguments)]


def route(router: nn.Module) -> Step:
    """Choose each token's experts from "input", which is their input too unless a later step replaces it."""

    def run(state: State) -> None:
        inputs = state["input"]
        _, shares, chosen = router(inputs.flatten(0, 1))
        state["shares"] = shares.unflatten(0, inputs.shape[:2])
        state["chosen"] = chosen.unflatten(0, inputs.shape[:2])
        state["expert_input"] = inputs

    return Step(run)


def routed_experts(model: Model, layer: int, activation: Norm, gain: float | None) -> RoutedStep:
    by_number: dict[int, list[Weight]] = defaultdict(list)
    for weight in model.layers[layer]:
        if weight.expert is not None and len(weight.shape) == 2:
            by_number[weight.expert].append(weight)
    if not by_number:
        raise InputError(
            f"{model.layer_prefix(layer)}* has a router and no experts. Download the whole model."
        )
    experts = []
    for _, matrices in sorted(by_number.items()):
        # By name the gate comes first, as gate_proj or as w1.
        ups = sorted((weight for weight in matrices if weight.split == "rows"), key=lambda up: up.name)
        downs = [weight for weight in matrices if weight.split == "columns"]
        if not ups or len(downs) != 1 or any(up.shape != downs[0].shape[::-1] for up in ups):
            raise InputError(
                f"{matrices[0].name} and the expert's other matrices do not fit together. "
                "Download the model again."
            )
        experts.append(Expert(tuple(ups), downs[0]))

    def activate(outputs: Sequence[Tensor]) -> Tensor:
        return activation(outputs[0]) * outputs[1] if len(outputs) == 2 else activation(outputs[0])

    return RoutedStep(experts, activate, gain)


def add_routed(gain: float) -> Step:
    def run(state: State) -> None:
        state["hidden"] = torch.add(state["hidden"], state.pop("routed"), alpha=gain)

    return Step(run)
