"""The public functions' arguments, checked by their annotations before any work."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from pydantic import create_model

from fp4mix.errors import InputError
from fp4mix.export.options import Options


def with_checked_arguments(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function that takes `**options` checks those itself."""
    signature = inspect.signature(function, eval_str=True)
    fields: dict[str, Any] = {
        name: (each.annotation, ... if each.default is each.empty else each.default)
        for name, each in signature.parameters.items()
        if each.kind is not each.VAR_KEYWORD
    }
    model = create_model(function.__name__, __base__=Options, **fields)

    @functools.wraps(function)
    def checked(*arguments: Any, **keywords: Any) -> Any:
        try:
            given = signature.bind(*arguments, **keywords).arguments
        except TypeError as error:
            raise InputError(f"{function.__name__}: {error}. It takes ({', '.join(fields)}).") from None
        named = model.of(**{name: given.pop(name, None) for name in fields})
        return function(**dict(named), **next(iter(given.values()), {}))

    # Where pickle will look for it.
    checked.__module__ = "fp4mix"
    return checked
