"""Arguments, from flags, job lists or Python, checked by their annotations before any work."""

from __future__ import annotations

import errno
import functools
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, create_model, field_validator

from fp4mix.errors import InputError
from fp4mix.inputs.validation import explain


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @classmethod
    def of(cls, /, **values: Any) -> Self:
        """None stands for an option that was not given."""
        try:
            return cls(**{key: value for key, value in values.items() if value is not None})
        except ValidationError as error:
            raise InputError(" ".join(sentence for _, sentence in explain(error, cls))) from None

    @field_validator("*", mode="before")
    @classmethod
    def _read_path(cls, value: Any, info: ValidationInfo) -> Any:
        """Every option that may be a path. A job list gives its folder as the context."""
        assert info.field_name
        kind = cls.model_fields[info.field_name].annotation
        is_path = value is not None and Path in (kind, *get_args(kind))
        return read_path(value, info.field_name, info.context) if is_path else value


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


def read_path(value: object, key: str, base: Path | None = None) -> str | Path:
    """The path or name with any `~` expanded, and text kept as text. Raises ValueError.

    `base` is where a relative path starts, if not in the current folder.
    """
    if not isinstance(value, str | bytes | os.PathLike):
        raise ValueError(f"`{key}` should be one name or path, but is of type {type(value).__name__}.")
    text = os.fsdecode(value)
    if not text.strip():
        raise ValueError(f"`{key}` is empty. Give a name or a path.")
    if "\0" in text:
        raise ValueError(f"`{key}` holds a zero byte, which no path can. Remove it.")
    expanded = os.path.expanduser(text)
    place = (base or Path()) / expanded
    if expanded.startswith("~") and not os.path.exists(place):
        raise ValueError(
            f"`{key}` is {text!r}, and there is no user {Path(text).parts[0][1:]!r}. Write ~/{text[1:]} "
            f"for your home folder, or ./{text}."
        )
    try:
        place.stat()
    except UnicodeEncodeError:
        raise ValueError(f"this locale cannot spell `{key}`, {text!a}. Set LC_ALL=C.UTF-8.") from None
    except OSError as error:
        if error.errno in (errno.ELOOP, errno.ENAMETOOLONG):
            raise ValueError(f"`{key}` cannot be {text[:80]!r}: {error.strerror}. Check the path.") from None
    # Path drops the ./ of ./~name, and a second expansion would then look for that user.
    if str(Path(expanded)).startswith("~"):
        expanded = str(place.absolute())
    return Path(expanded) if isinstance(value, os.PathLike) else expanded
