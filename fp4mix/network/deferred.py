"""Two ways to change how transformers' modules run, without restating what they compute."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

_METADATA = {Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point} | {
    getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "requires_grad")
}


class Deferred(Tensor):
    """Has a shape from the start. Its values are fetched by each operation that needs them."""

    like: Tensor
    fetch: Callable[[], Tensor]
    # Gives some rows of a table, without fetching it whole.
    look_up: Callable[[Tensor], Tensor]

    @classmethod
    def of(cls, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, **attributes: Any) -> Any:
        like = torch.empty((), dtype=dtype, device=device).expand(shape)
        deferred = like.as_subclass(cls)
        vars(deferred).update(attributes, like=like)
        return deferred

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _METADATA:
            return function(args[0].like, *args[1:], **kwargs or {})
        if function is nn.functional.embedding:
            return args[1].look_up(args[0])
        match args:
            case (Deferred(ndim=2) as table, (int(row), columns)) if function is Tensor.__getitem__:
                return table.look_up(torch.tensor([row], device=table.device))[0, columns]
        args, kwargs = tree_map_only(cls, lambda each: each.fetch(), (args, kwargs or {}))
        return function(*args, **kwargs)


class Stop(Exception):
    """Ends a forward pass that has got as far as it should."""


@contextmanager
def overriding(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Have these functions run in place of the modules."""
    own = {module: module.forward for module in forwards}
    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module, forward in own.items():
            vars(module)["forward"] = forward
