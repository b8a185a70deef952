"""What the runners share."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from torch import Tensor

from fp4mix.models.blocks import Runner
from fp4mix.models.loader import Loader
from fp4mix.models.model import Model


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
