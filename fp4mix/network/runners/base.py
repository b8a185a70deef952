"""What the runners share."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from fp4mix.errors import Fp4mixError, InputError
from fp4mix.models.model import Model
from fp4mix.network.layers import RoutedStep, Runner, State
from fp4mix.network.loader import Loader

_rehearsed: WeakSet[Model] = WeakSet()


class TransformersRunner(Runner):
    """Finds transformers' classes by their package and the start of their names."""

    def __init__(self, model: Model, package: str, class_prefix: str) -> None:
        self.model = model
        self._classes = importlib.import_module(f"transformers.models.{package}.modeling_{package}")
        self._class_prefix = class_prefix

    def kind(self, suffix: str) -> Any:
        return getattr(self._classes, self._class_prefix + suffix)

    def embed(self, loader: Loader, ids: Tensor) -> Tensor:
        return loader.look_up(loader.weight(str(self.model.embeddings)), ids)

    def norm(self, loader: Loader, name: str, width: int, eps: float) -> Callable[[Tensor], Tensor]:
        """An RMS norm outside the layers."""
        return loader.build(lambda: self.kind("RMSNorm")(width, eps=eps), f"{self.model.prefix}{name}.")

    def rehearse(self) -> None:
        """Run the model on shapes alone, so that a slip in the config is refused before any work."""
        if self.model in _rehearsed:
            return
        loader = Loader(self.model, torch.device("meta"))
        ids = torch.zeros(1, 2, dtype=torch.int64, device=loader.device)
        try:
            state = self.start(ids, self.embed(loader, ids))
            for index in range(self.model.layer_count):
                for step in self.layer(loader, index):
                    (_skip_experts if isinstance(step, RoutedStep) else step.run)(state)
            self.finish_logits(self.final_norm(loader)(state["hidden"]))
        except Fp4mixError:
            raise
        except Exception as error:  # transformers checks few settings, and fails in many ways on the rest.
            cause = f"it does not know {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
            raise InputError(
                f"transformers cannot run {self.model.checkpoint.store.label} as its config.json describes "
                f"it: {cause}. Correct that file, or restore it."
            ) from error
        _rehearsed.add(self.model)


def _skip_experts(state: State) -> None:
    if not state["chosen"].numel():
        raise ValueError("num_experts_per_tok is 0")
    state["routed"] = state["expert_input"]
