"""A layer as a short list of steps, so that the input of every linear layer can be seen and kept."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor, nn

    from fp4mix.models.weights import Weight
    from fp4mix.network.loader import Loader

# One batch's activations by name, each [samples, positions, ...]. "hidden" is the residual stream.
State = MutableMapping[str, "Tensor"]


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


Block = Sequence[Step | RoutedStep]


class Runner(ABC):
    """Builds the parts of one model from transformers' classes. Each call gives modules of its own."""

    @abstractmethod
    def embed(self, loader: Loader, ids: Tensor) -> Tensor:
        """The input embeddings, as `inputs_embeds` would take them."""

    def start(self, ids: Tensor, embeddings: Tensor) -> dict[str, Tensor]:
        """The state before the first layer."""
        return {"hidden": embeddings}

    @abstractmethod
    def layer(self, loader: Loader, index: int) -> Block: ...

    @abstractmethod
    def final_norm(self, loader: Loader) -> Callable[[Tensor], Tensor]:
        """From the last "hidden" to the input of the head."""

    def finish_logits(self, logits: Tensor) -> Tensor:
        """What the model does to each of the head's outputs."""
        return logits

    def lasting_weights(self) -> list[Weight]:
        """The weights outside the layers that every layer reads."""
        return []
