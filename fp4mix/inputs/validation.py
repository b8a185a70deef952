"""pydantic's errors, with the key that they concern and advice for a misspelt one."""

import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, BeforeValidator, ValidationError
from pydantic_core import ErrorDetails

Location = tuple[str | int, ...]


def _refuse_separators(value: Any) -> Any:
    # pydantic would read a German thousand, 1.000, as one.
    if isinstance(value, str) and re.fullmatch(r"\d+([.,' ]\d{3})+", value.strip()):
        raise ValueError(f"{value!r} is ambiguous. Write a whole number without separators.")
    return value


Count = Annotated[int, BeforeValidator(_refuse_separators)]


class FieldError(ValueError):
    """For a validator to raise when the fault lies at `at`, below the value that it checks."""

    def __init__(self, message: str, *at: str | int) -> None:
        super().__init__(message)
        self.at = at


def suggest(word: str, choices: Iterable[str]) -> str:
    """Advice for a word that is not among the choices."""
    names = list(choices)
    close = get_close_matches(word[:100].lower(), names, n=1)
    return f"Did you mean `{close[0]}`?" if close else f"Choose from: {', '.join(names)}."


def explain(error: ValidationError, model: type[BaseModel]) -> list[tuple[Location, str]]:
    """Each problem's place and sentence. Misspelt keys come first, as they often cause the rest."""
    problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    return [
        ((*problem["loc"], *getattr(problem.get("ctx", {}).get("error"), "at", ())), _cause(problem, model))
        for problem in problems
    ]


def _cause(problem: ErrorDetails, model: type[BaseModel]) -> str:
    kind, location, value = problem["type"], problem["loc"], problem["input"]
    keys = [part for part in location if isinstance(part, str)]
    subject = f"`{keys[-1]}`" if keys else "the file"
    if location and isinstance(location[-1], int):
        subject = f"item {location[-1] + 1} of {subject}"
    if kind == "value_error":
        return str(problem["ctx"]["error"])
    if kind == "missing":
        return f"{subject} is missing. Add it."
    if kind == "extra_forbidden":
        return f"unknown key {subject}. {_key_advice(keys, model)}"
    shown = "empty" if value is None else reprlib.repr(value)
    return f"{subject} is {shown}. {problem['msg']}."


def _key_advice(keys: list[str], model: type[BaseModel]) -> str:
    *parents, key = keys
    owner = model
    for parent in parents:
        field = owner.model_fields.get(parent)
        owner = next(_models_in(field.annotation), owner) if field else owner
    if parents and key in model.model_fields:
        return "It belongs at the top level: remove its indentation."
    for name, field in owner.model_fields.items():
        if any(key in inner.model_fields for inner in _models_in(field.annotation)):
            return f"It belongs under `{name}`: check its indentation."
    return suggest(key, owner.model_fields)


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if arguments := get_args(annotation):
        for argument in arguments:
            yield from _models_in(argument)
    elif isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation


def fold_word(word: str) -> str:
    return re.sub(r"[_\s]", "-", word.strip().lower())


def one_of(key: str, choices: Any, aliases: Mapping[str, str] | None = None) -> BeforeValidator:
    """Reads a word of the Literal `choices` in any capitals, with hyphens or underscores."""
    known = {fold_word(choice): choice for choice in get_args(choices)} | dict(aliases or {})

    def choose(word: Any) -> Any:
        if not isinstance(word, str):
            return word
        if fold_word(word) not in known:
            raise ValueError(f"`{key}` cannot be {word[:80]!r}. {suggest(word, get_args(choices))}")
        return known[fold_word(word)]

    return BeforeValidator(choose)


Device = Literal["auto", "cpu", "cuda"]
DeviceName = Annotated[Device, one_of("device", Device)]
