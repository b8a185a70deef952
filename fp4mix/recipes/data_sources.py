"""How calibration data is named: one source or several, each `LOCATION:option=value,option=value`."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, ValidationInfo

from fp4mix.inputs import FieldError, fold_word, read_path, suggest

BUILTIN_DATA = "builtin"
MAX_SOURCES = 100
_OPTIONS = ("column", "config", "split", "share")


@dataclass(frozen=True)
class DataSource:
    # A file, a folder, a glob, a Hub dataset or BUILTIN_DATA.
    location: str
    # The options as they were written, with their colons.
    suffix: str = ""

    @classmethod
    def of(cls, text: str) -> DataSource:
        location = text
        while not os.path.exists(location) and (found := re.fullmatch(r"(.+): ?\w+ ?=[^:/]*", location)):
            location = found[1]
        is_builtin = fold_word(location) in (BUILTIN_DATA, "built-in")
        return cls(BUILTIN_DATA if is_builtin else location, text.removeprefix(location))

    def __str__(self) -> str:
        return self.location + self.suffix

    def at(self, location: str | Path) -> DataSource:
        return replace(self, location=str(location))

    @property
    def pairs(self) -> list[tuple[str, str]]:
        parts = (option.partition("=") for option in re.split("[:,]", self.suffix)[1:])
        return [(name.strip().lower(), value.strip()) for name, _, value in parts]

    @property
    def options(self) -> dict[str, str]:
        """Those that choose its rows."""
        return {name: value for name, value in self.pairs if name != "share"}

    @property
    def share(self) -> float | None:
        if (text := dict(self.pairs).get("share")) is None:
            return None
        number = re.fullmatch(r"(\d{0,9}\.?\d{1,9}) ?(%?)", text)
        if not number or not float(number[1]):
            raise ValueError(f"`share` cannot be {text[:80]!r}. Write a number above 0, like 3, 0.25 or 25%.")
        return float(number[1]) / (100 if number[2] else 1)

    @property
    def is_builtin(self) -> bool:
        return self.location == BUILTIN_DATA

    @property
    def is_glob(self) -> bool:
        return bool(re.search(r"[*?[]", self.location)) and not os.path.exists(self.location)

    @property
    def names_dataset(self) -> bool:
        shaped = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", self.location, re.ASCII)
        return bool(shaped) and not os.path.exists(self.location)

    @property
    def name(self) -> str:
        options = ",".join(f"{name}={value}" for name, value in self.options.items())
        return self.location + (f":{options}" if options else "")


def sources_of(data: str | Sequence[str]) -> list[DataSource]:
    return [DataSource.of(text) for text in ([data] if isinstance(data, str) else data)]


def spell(sources: Sequence[DataSource]) -> str | tuple[str, ...]:
    """The opposite of `sources_of`."""
    return str(sources[0]) if len(sources) == 1 else tuple(map(str, sources))


def without_paths(sources: Sequence[DataSource]) -> list[DataSource]:
    """As published files name them: by a dataset's id or a base name, numbered where two are alike."""
    published, times = [], Counter[str]()
    for source in sources:
        if not (source.is_builtin or source.names_dataset):
            source = source.at(Path(os.path.abspath(source.location)).name)
        times[source.name] += 1
        published.append(source.at(f"{source.location} ({n})") if (n := times[source.name]) > 1 else source)
    return published


def shares_of(sources: Sequence[DataSource]) -> list[float]:
    """They add up to 1. A source without a share has 1, or its part of what the others leave of 1."""
    given = [source.share for source in sources if source.share]
    is_rest = 0 < len(given) < len(sources) and sum(given) < 1 - 1e-9
    default = (1 - sum(given)) / (len(sources) - len(given)) if is_rest else 1.0
    weights = [source.share or default for source in sources]
    return [weight / sum(weights) for weight in weights]


def _check(source: DataSource) -> None:
    names = [name for name, _ in source.pairs]
    for name in names:
        if re.fullmatch(r"\d+%?", name):
            raise ValueError("commas part the options of calibration data. Write a share like 0.25.")
        if name not in _OPTIONS:
            raise ValueError(f"calibration data has no option `{name}`. {suggest(name, _OPTIONS)}")
    if names.count("share") > 1:
        raise ValueError(f"{source} has two shares. Keep one.")
    if source.is_builtin and source.options:
        raise ValueError(f"`builtin` has no {min(source.options)}. Its only option is `share`.")
    _ = source.share


def _read_data(value: Any, info: ValidationInfo) -> str | tuple[str, ...]:
    """A recipe or a job list gives its folder as the context."""
    key, is_list = str(info.field_name), isinstance(value, list | tuple)
    if is_list and not 0 < len(value) <= MAX_SOURCES:
        raise ValueError(f"`{key}` has {len(value)} sources. Give 1 to {MAX_SOURCES}: a glob counts as one.")
    sources: dict[object, DataSource] = {}
    for place, item in enumerate(value if is_list else [value]):
        try:
            if isinstance(item, dict):
                raise ValueError(
                    f"`{key}` takes names like chats.jsonl:share=3, with no space after a colon."
                )
            source = DataSource.of(str(read_path(item, key, info.context)))
            _check(source)
            place_on_disk = source.is_builtin or os.path.realpath(Path(info.context or "", source.location))
            first = sources.setdefault((place_on_disk, frozenset(source.options.items())), source)
            if first.share != source.share:
                raise ValueError(f"{source.location} is given twice, with different shares. Keep one.")
        except ValueError as error:
            raise FieldError(str(error), *([place] if is_list else [])) from None
    return spell(list(sources.values()))


Data = Annotated[str | tuple[str, ...], BeforeValidator(_read_data)]
