"""The side files that a server reads, and whether they are whole."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Iterable, Iterator

from fp4mix.checkpoint.store import FileStore
from fp4mix.errors import InputError
from fp4mix.inputs import MAX_JSON_BYTES

# They turn text and images into a model's input.
INPUT_FILE = re.compile(
    r"(tokenizer(_config)?|special_tokens_map|added_tokens|vocab|tekken|chat_template|\w*processor_config)\.json"
    r"|(chat_template|additional_chat_templates/[^/]+)\.jinja|(tokenization|\w*processing)_\w+\.py"
    r"|(merges|vocab)\.txt|tokenizer\.model[^/]*|[^/]+\.(model|tiktoken)"
)
LOADED_FILE = re.compile(rf"{INPUT_FILE.pattern}|generation_config\.json|configuration_\w+\.py")
# transformers' own block, which parses as Jinja's `with` does.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation\b")


def damaged_files(store: FileStore, names: Iterable[str]) -> Iterator[str]:
    """A sentence for each of these files that transformers reads and could not parse."""
    for name in names:
        is_text = name.endswith((".json", ".jinja", ".py")) and store.sizes[name] <= MAX_JSON_BYTES
        if is_text and LOADED_FILE.fullmatch(name) and (fault := _fault(name, store.path(name).read_bytes())):
            yield f"{name} in {store.label} is cut short or damaged ({fault})."


def require_whole(store: FileStore, names: Iterable[str]) -> None:
    if damage := next(damaged_files(store, names), None):
        raise InputError(f"{damage} A server could not load it. Download or copy the file again.")


def _fault(name: str, data: bytes) -> Exception | None:
    try:
        if name.endswith(".json"):
            json.loads(data.decode(), object_pairs_hook=len)
        elif name.endswith(".py"):
            ast.parse(data, name)
        else:
            return _template_fault(data.decode())
    except (ValueError, SyntaxError, RecursionError) as error:
        return error
    return None


def _template_fault(template: str) -> Exception | None:
    import jinja2

    try:
        jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(
            _GENERATION_TAG.sub(r"\1with", template)
        )
    except jinja2.TemplateSyntaxError as error:
        return ValueError(f"line {error.lineno}: {error.message}")
    return None
