"""YAML settings files, with the line of every value.

Scalars stay text until a schema gives them a type. YAML's own guesses would read the revision 0123456 as an
octal number, and `no` as false.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError
from yaml.composer import Composer

from fp4mix.errors import InputError
from fp4mix.inputs.text import read_text
from fp4mix.inputs.validation import Location, explain

MAX_YAML_CHARACTERS = 4_000_000
# These two, and the characters, are counted with every alias expanded.
MAX_YAML_VALUES = 200_000
MAX_YAML_DEPTH = 32

_PROBLEMS_SHOWN = 5
_NULLS = ("", "~", "null", "Null", "NULL")
_PARSER: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_SYNTAX_ADVICE = (
    "Indent with spaces, start a title with #, remove a code fence, and put single quotes around a pattern "
    "like '*.mlp.*' or any text that holds a colon or a backslash."
)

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
    try:
        # To YAML it is a letter, so the line would silently belong to another level.
        if found := re.search(r"^[ -]*(\w+:)?\xa0", text, re.MULTILINE):
            line = text.count("\n", 0, found.end()) + 1
            raise _LineError(line, "a no-break space, as copied from web pages. Type a plain one.")
        roots = [root for root in yaml.compose_all(text, _Loader) if not _is_null(root)]
        if not roots:
            raise InputError(f"{path} is empty.")
        if len(roots) > 1:
            raise _LineError(_line(roots[1]), "a second document starts here. Remove the `---` above.")
        walk = _Walk({(): _line(roots[0])})
        return Document(path, walk.read(roots[0], (), 0), walk.lines)
    except _LineError as error:
        line, cause = error.args
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        # An unclosed quote or bracket is only noticed further down.
        start = f", {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
        cause = f"not valid YAML ({error.problem}{start}). {_SYNTAX_ADVICE}"
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, max(text.find(chr(error.character)), 0)) + 1
        cause = f"YAML does not allow the character U+{error.character:04X}. Remove it."
    raise InputError(f"{path}, line {line}: {cause}")


class _LineError(Exception):
    """A line, and what is wrong there."""


class _Composer(Composer):
    """Composes in Python, since the C composer would build millions of nodes before a limit is checked."""

    peek_event: Callable[[], Any]
    values = depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        self.values += 1
        _check_limits(event, self.values, self.depth)
        if isinstance(event, yaml.AliasEvent):
            return super().compose_node(parent, index)
        if event.tag is not None:
            raise _LineError(_line(event), "YAML reads a leading ! as a tag. Remove it, or use quotes.")
        # Set only once its value is whole, an anchor can be set again and cannot form a cycle.
        anchor, event.anchor = event.anchor, None
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        if anchor and node:
            self.anchors[anchor] = node
        return node


class _Loader(_Composer, _PARSER):
    def __init__(self, text: str) -> None:
        _PARSER.__init__(self, text)
        _Composer.__init__(self)


@dataclass
class _Walk:
    """Turns nodes into plain data, noting lines and counting what aliases expand to."""

    lines: dict[Location, int]
    values: int = 0
    characters: int = 0

    def read(self, node: yaml.Node, at: Location, depth: int) -> Any:
        self.values += 1
        self.characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        _check_limits(node, self.values, depth, self.characters)
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, at, depth + 1)
        if isinstance(node, yaml.SequenceNode):
            items = []
            for index, item in enumerate(node.value):
                self.lines[*at, index] = _line(item)
                items.append(self.read(item, (*at, index), depth + 1))
            return items
        return None if _is_null(node) else node.value

    def _mapping(self, node: yaml.MappingNode, at: Location, depth: int) -> dict[str, Any]:
        pairs: dict[str, tuple[int, yaml.Node]] = {}
        for key, value in node.value:
            if not isinstance(word := self.read(key, at, depth), str):
                raise _LineError(_line(key), "a key must be a plain word. Put braces in quotes.")
            name = re.sub(r"[-\s]", "_", word.strip().lstrip("-").lower())
            if name in pairs:
                raise _LineError(
                    _line(key),
                    f"the key `{name}` is already on line {pairs[name][0]}. "
                    "Keep one, or start a new list item with `- `.",
                )
            pairs[name] = _line(key), value
        mapping: dict[str, Any] = {}
        # PyYAML's flatten_mapping would hide repeated keys, and do its work before it can be counted.
        if "<<" in pairs:
            line, merged = pairs.pop("<<")
            for base in reversed(merged.value if isinstance(merged, yaml.SequenceNode) else [merged]):
                if not isinstance(base, yaml.MappingNode):
                    raise _LineError(line, "`<<` takes the alias of a set of keys.")
                mapping |= self.read(base, at, depth)
        for name, (line, value) in pairs.items():
            self.lines[*at, name] = line
            mapping[name] = self.read(value, (*at, name), depth)
        return mapping


def _check_limits(place: Any, values: int, depth: int, characters: int = 0) -> None:
    for amount, limit, unit in (
        (values, MAX_YAML_VALUES, "values"),
        (characters, MAX_YAML_CHARACTERS, "characters"),
        (depth, MAX_YAML_DEPTH, "levels of nesting"),
    ):
        if amount > limit:
            raise _LineError(_line(place), f"over the limit of {limit:,} {unit}, with aliases expanded.")


def _line(place: Any) -> int:
    return place.start_mark.line + 1


def _is_null(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and not node.style and node.value in _NULLS
