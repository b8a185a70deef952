"""YAML settings files, with the line of every value.

Scalars stay text until a schema gives them a type. YAML's own guesses would read the revision 0123456 as an
octal number, and `no` as false.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from fp4mix.errors import InputError
from fp4mix.inputs.text import read_text
from fp4mix.inputs.validation import Location, explain

MAX_YAML_CHARACTERS = 4_000_000
# These two, and the characters, are counted with every alias expanded.
MAX_YAML_VALUES = 200_000
MAX_YAML_DEPTH = 32

_PROBLEMS_SHOWN = 5
_NULLS = ("", "~", "null", "Null", "NULL")
_QUOTE_THE_STAR = 'YAML reads a leading * as an alias. Put a pattern in quotes, like "*.mlp.*".'
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)

Model = TypeVar("Model", bound=BaseModel)


@dataclass(frozen=True)
class Document:
    path: Path
    # Dicts, lists, strings and None. Keys are in lower case, with underscores for hyphens and spaces.
    data: Any
    lines: Mapping[Location, int]

    def where(self, at: Location) -> str:
        """The file and line of a value such as ("rules", 0, "format"), or of the nearest one around it."""
        while at not in self.lines:
            at = at[:-1]
        return f"{self.path}, line {self.lines[at]}"

    def validate(self, model: type[Model], data: Any = None, *origins: Location) -> Model:
        """The whole document as `model`, or `data` that was merged from `origins`, strongest first."""
        try:
            return model.model_validate(data if origins else self.data, context=self.path.parent)
        except ValidationError as error:
            problems = [
                f"{self.where(self._origin_of(at, origins or ((),)))}: {cause}"
                for at, cause in explain(error, model)[:_PROBLEMS_SHOWN]
            ]
            raise InputError("\n".join(problems)) from None

    def _origin_of(self, at: Location, origins: tuple[Location, ...]) -> Location:
        return next((origin for origin in origins if origin + at[:1] in self.lines), origins[0]) + at


def read_yaml(path: Path) -> Document:
    text = read_text(path, MAX_YAML_CHARACTERS)
    if found := re.search(r"^[ -]*(\w+:)?\xa0", text, re.MULTILINE):
        line = text.count("\n", 0, found.end()) + 1
        raise InputError(
            f"{path}, line {line}: a no-break space, as copied from web pages. Type a plain one."
        )
    try:
        root = _Builder(path, yaml.parse(text, _LOADER)).document()
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(path, text, error) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, max(text.find(chr(error.character)), 0)) + 1
        raise InputError(
            f"{path}, line {line}: YAML does not allow the character U+{error.character:04X}. Remove it."
        ) from None
    lines: dict[Location, int] = {}
    return Document(path, _expand(root, (), lines), lines)


@dataclass(frozen=True)
class _Node:
    value: str | list[_Node] | dict[str, _Node] | None
    line: int
    count: int = 1
    characters: int = 0
    depth: int = 0


class _Builder:
    """Builds from the parser's events, so that a limit stops the work before it is done."""

    def __init__(self, path: Path, events: Iterator[Any]) -> None:
        self.path = path
        self.events = events
        self.anchors: dict[str, _Node] = {}
        self.count = 0
        self.characters = 0

    def document(self) -> _Node:
        root = None
        for event in self.events:
            if isinstance(event, yaml.DocumentStartEvent):
                node = self._node(next(self.events), 0)
                if node.value is None:
                    continue
                if root is not None:
                    raise self._refuse(node.line, "a second document starts here. Remove the `---` above.")
                root = node
        if root is None:
            raise InputError(f"{self.path} is empty.")
        return root

    def _refuse(self, line: int, cause: str) -> InputError:
        return InputError(f"{self.path}, line {line}: {cause}")

    def _node(self, event: Any, depth: int) -> _Node:
        line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise self._refuse(line, f"no anchor `&{event.anchor}` is above. {_QUOTE_THE_STAR}")
            node = self.anchors[event.anchor]
            self._charge(line, node.count, node.characters, depth + node.depth)
            return node
        if event.tag is not None:
            raise self._refuse(
                line, "YAML reads a leading ! as a tag. Remove it, or put the value in quotes."
            )
        count, characters = self.count, self.characters
        self._charge(line, 1, len(getattr(event, "value", "")), depth)
        value: str | list[_Node] | dict[str, _Node] | None
        children = []
        if isinstance(event, yaml.ScalarEvent):
            value = None if not event.style and event.value in _NULLS else event.value
        else:
            while not isinstance(inner := next(self.events), yaml.CollectionEndEvent):
                children.append(self._node(inner, depth + 1))
            value = children if isinstance(event, yaml.SequenceStartEvent) else self._mapping(children)
        height = max((child.depth + 1 for child in children), default=0)
        node = _Node(value, line, self.count - count, self.characters - characters, height)
        if event.anchor:
            self.anchors[event.anchor] = node
        return node

    def _charge(self, line: int, count: int, characters: int, depth: int) -> None:
        self.count += count
        self.characters += characters
        for amount, limit, unit in (
            (self.count, MAX_YAML_VALUES, "values"),
            (self.characters, MAX_YAML_CHARACTERS, "characters"),
            (depth, MAX_YAML_DEPTH, "levels of nesting"),
        ):
            if amount > limit:
                raise self._refuse(line, f"over the limit of {limit:,} {unit}, with aliases expanded.")

    def _mapping(self, children: list[_Node]) -> dict[str, _Node]:
        mapping: dict[str, _Node] = {}
        for key, node in zip(children[::2], children[1::2], strict=True):
            if not isinstance(key.value, str):
                raise self._refuse(key.line, "a key must be a plain word. Put braces in quotes.")
            name = re.sub(r"[-\s]", "_", key.value.strip().lstrip("-").lower())
            if name in mapping:
                raise self._refuse(
                    key.line,
                    f"the key `{name}` is already on line {mapping[name].line}. "
                    "Keep one, or start a new list item with `- `.",
                )
            mapping[name] = _Node(node.value, key.line)
        if merged := mapping.pop("<<", None):
            for base in merged.value if isinstance(merged.value, list) else [merged]:
                if not isinstance(base.value, dict):
                    raise self._refuse(merged.line, "`<<` takes the alias of a set of keys.")
                mapping = base.value | mapping
        return mapping


def _expand(node: _Node, at: Location, lines: dict[Location, int]) -> Any:
    lines[at] = node.line
    if isinstance(node.value, dict):
        return {key: _expand(child, (*at, key), lines) for key, child in node.value.items()}
    if isinstance(node.value, list):
        return [_expand(child, (*at, index), lines) for index, child in enumerate(node.value)]
    return node.value


def _syntax_error(path: Path, text: str, error: yaml.MarkedYAMLError) -> InputError:
    context = error.context or ""
    # An unclosed quote or bracket is only noticed further down.
    unclosed = any(word in context for word in ("quoted scalar", "flow", "simple key"))
    mark = (error.context_mark if unclosed else None) or error.problem_mark
    lines = text.split("\n")
    index = min(mark.line if mark else 0, len(lines) - 1)
    line = lines[index]
    # The parser stumbles over a title only on the next key.
    loose = [number for number, each in enumerate(lines[: index + 1]) if re.fullmatch(r"[\w`][^:]*", each)]
    if loose:
        index = loose[0]
        cause = f"{lines[index][:40]!r} is not `key: value`. Start a title with #, and remove a code fence."
    elif "alias" in context:
        cause = _QUOTE_THE_STAR
    elif re.match(r"[ -]*\t", line):
        cause = "this line is indented with a tab, which YAML does not allow. Use spaces."
    elif "nesting depth" in (error.problem or ""):
        cause = f"over the limit of {MAX_YAML_DEPTH} levels of nesting."
    elif "escape" in (error.problem or "") or "hexdecimal" in (error.problem or ""):
        cause = "a backslash in double quotes starts an escape. Use single quotes."
    else:
        cause = (
            f"not valid YAML ({error.problem}). Check the indentation, the quotes and the brackets, "
            "and quote any text that holds a colon."
        )
    return InputError(f"{path}, line {index + 1}: {cause}")
