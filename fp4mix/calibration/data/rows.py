"""What a record of calibration data means, whichever container it came from."""

from __future__ import annotations

import json
from collections.abc import Collection, Generator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, product
from pathlib import Path
from typing import Any

from fp4mix.calibration.data.fields import ImageSource, as_fields, as_image, as_list, as_text, fold_key
from fp4mix.calibration.data.messages import (
    IMAGE_MARK,
    REASONING_KEYS,
    Message,
    has_role,
    read_message,
    role_of,
)
from fp4mix.errors import InputError

# The place of each record, and the record, or the ValueError that says why it could not be parsed.
Records = Generator[tuple[str, Any], None, None]

_CONVERSATION_KEYS = ("messages", "conversations", "conversation")
_IMAGE_KEYS = {"image", "images"}
_TOOL_KEYS = ("tools", "functions", "metadata")
_ASK_KEYS = ("prompt", "instruction", "question", "problem", "message_1", "input")
_REPLY_KEYS: tuple[str, ...] = (
    "completion",
    "response",
    "output",
    "generated_solution",
    "solution",
    "answer",
)
_REPLY_KEYS += ("chosen", "chosen_response", "completions", "generation", "message_2")
# The first pair that a row has is its exchange.
_EXCHANGE_KEYS = (
    ("prompt", "completion"),
    ("prompt", "response"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("question", "answer"),
    *product(_ASK_KEYS, _REPLY_KEYS),
)
CONTENT_KEYS = ("input_ids", *_CONVERSATION_KEYS, "text", *_ASK_KEYS, "chosen", "article", "segments")


class BrokenRowError(InputError):
    """One row cannot be used, which says nothing of the others."""

    def __init__(self, where: str, cause: object) -> None:
        super().__init__(f"{where}: {cause}")
        self.where = where

    def __reduce__(self) -> tuple[Any, ...]:
        return InputError, self.args


@dataclass(frozen=True)
class Row:
    """Holds one of `text`, `messages` and `input_ids`."""

    # The file and line, for messages.
    where: str
    text: str = ""
    # Each has a standard `role` and a string `content`, and perhaps reasoning and tool calls.
    messages: tuple[Message, ...] = ()
    tools: tuple[Any, ...] = ()
    input_ids: tuple[int, ...] = ()
    # One for each IMAGE_MARK in the text or the messages, in order.
    images: tuple[ImageSource, ...] = ()


def read_row(record: Any, where: str, column: str | None, folder: Path | None) -> Row | None:
    """None for an empty record. Image paths start from `folder`, and are refused without one."""
    try:
        if isinstance(record, ValueError):
            raise record
        fields = as_fields({"text": record} if isinstance(record, str | None) else record, "a row")
        return _read_row(_narrow(fields, fold_key(column)) if column else fields, where, folder)
    except ValueError as error:
        raise BrokenRowError(where, error) from None


def used_keys(keys: Collection[str]) -> tuple[str, ...]:
    """The columns that a table with this header is read by."""
    layouts = (*((key,) for key in ("input_ids", *_CONVERSATION_KEYS, "text")), *_EXCHANGE_KEYS)
    return next((layout for layout in layouts if all(key in keys for key in layout)), CONTENT_KEYS)


def _is_blank(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def _read_row(fields: dict[str, Any], where: str, folder: Path | None) -> Row | None:
    given = {key: _unpack(key, value) for key, value in fields.items() if not _is_blank(value)}
    listed = given.get("images", given.get("image", []))
    images = [as_image(item, folder) for item in (listed if isinstance(listed, list) else [listed])]
    if "input_ids" in given:
        if images:
            raise ValueError("a row with images needs `text` or `messages`, not `input_ids`.")
        ids = _token_ids(given["input_ids"], given.get("attention_mask"))
        return Row(where, input_ids=ids) if ids else None
    if turns := _turns(given):
        return _conversation(given, turns, images, where, folder)
    text = _plain_text(given)
    # Beside an image, text under an unknown key is likely its caption.
    wordy = any(isinstance(given[key], str | list) for key in given.keys() - _IMAGE_KEYS)
    if text or (images and ("text" in fields or not wordy)):
        return Row(where, text=_missing_marks(images, text) + text, images=tuple(images))
    has_exchange = any(ask in fields and reply in fields for ask, reply in _EXCHANGE_KEYS)
    if given and not has_exchange and not fields.keys() & {"input_ids", "text", *_CONVERSATION_KEYS}:
        raise ValueError(
            f"this row has no `text`, `messages` or `input_ids`, only: {', '.join(given)[:200]}. "
            "Rename the column to use, or put `:column=NAME` after the file or dataset."
        )
    return None


def _unpack(key: str, value: Any) -> Any:
    """A table holds turns and lists of images as JSON text, in columns that may also hold plain text."""
    if isinstance(value, str) and key != "text" and value.startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            parsed = json.loads(value)
            if key in ("images", "completions", "history", "functions", "metadata") or _are_turns(parsed):
                return parsed
    return value


def _listed(given: Mapping[str, Any], key: str) -> list[Any]:
    """For names that other data uses for other things."""
    return given[key] if isinstance(given.get(key), list) else []


def _are_turns(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return (
        isinstance(first, dict)
        and has_role(first)
        and any(first.keys() >= keys for keys in ({"role", "content"}, {"from", "value"}))
    )


def _narrow(fields: dict[str, Any], column: str) -> dict[str, Any]:
    if column not in fields:
        raise ValueError(f"there is no column `{column}`. Choose from: {', '.join(fields)[:200]}.")
    value, kind = _unpack(column, fields[column]), "text"
    if column in _IMAGE_KEYS:
        return {column: value}
    if column in ("input_ids", *_CONVERSATION_KEYS):
        kind = column
    elif isinstance(value, list) and value:
        kind = "input_ids" if isinstance(value[0], int) else "messages"
    return {key: fields.get(key) for key in (*_IMAGE_KEYS, *_TOOL_KEYS, "attention_mask")} | {kind: value}


def _plain_text(given: Mapping[str, Any]) -> str:
    for key in ("text", "chosen", "article"):
        if key in given:
            return as_text(given[key], key)
    segments = as_list(given.get("segments", []), "segments")
    return "".join(as_text(as_fields(segment, "a segment").get("text"), "text") for segment in segments)


def _whole_numbers(value: Any, key: str) -> list[int]:
    items = as_list(value, key)
    if all(type(item) is int and item >= 0 for item in items):
        return items
    digits = [str(item).strip().removesuffix(".0") for item in items]
    if bad := [item for item in digits if not item.isdecimal()]:
        raise ValueError(f"`{key}` should be a flat list of whole numbers from 0, but holds {bad[0][:40]!r}.")
    return [int(item) for item in digits]


def _token_ids(value: Any, mask: Any) -> tuple[int, ...]:
    ids = _whole_numbers(value, "input_ids")
    if mask is None:
        return tuple(ids)
    attended = _whole_numbers(mask, "attention_mask")
    if len(attended) != len(ids):
        raise ValueError(f"`attention_mask` has {len(attended)} entries for {len(ids)} `input_ids`.")
    return tuple(token for token, keep in zip(ids, attended, strict=True) if keep)


def _turns(given: Mapping[str, Any]) -> list[Any]:
    for key in _CONVERSATION_KEYS:
        if key in given:
            turns = as_list(given[key], key)
            # Preference data keeps the last reply apart.
            is_open = turns and "chosen" in given and role_of(turns[-1]) != "assistant"
            return _answered(turns, given, "chosen") if is_open else turns
    if "text" in given:
        return []
    for ask, reply in _EXCHANGE_KEYS:
        if ask in given and reply in given:
            return _answered(_asking(given, ask), given, reply)
    if isinstance(given.get("chosen"), list):
        return list(given["chosen"])
    # A longer text beside a prompt is likely its reply, under a name that we do not know.
    texts = [value for key, value in given.items() if isinstance(value, str) and not key.startswith("system")]
    prompt = given.get("prompt")
    if isinstance(prompt, list) or (texts and prompt == max(texts, key=len)):
        return _asking(given, "prompt")
    return []


def _asking(given: Mapping[str, Any], ask: str) -> list[Any]:
    if isinstance(given[ask], list):
        return list(given[ask])
    history = _listed(given, "history")
    if all(isinstance(pair, list) and len(pair) == 2 and isinstance(pair[0], str) for pair in history):
        history = [
            {"role": ("user", "assistant")[index % 2], "content": text}
            for index, text in enumerate(chain.from_iterable(history))
        ]
    elif not _are_turns(history):
        history = []
    keys = dict.fromkeys((ask, "context", "article", "input"))
    request = "\n\n".join(as_text(given[key], key) for key in keys if key in given)
    return [*history, {"role": "user", "content": request}]


def _answered(turns: list[Any], given: Mapping[str, Any], key: str) -> list[Any]:
    reply = given[key]
    if isinstance(reply, dict):
        return [*turns, reply]
    if isinstance(reply, list) and reply and not isinstance(reply[0], str):
        # It may be the whole conversation, prompt and all.
        return reply if role_of(reply[0]) in ("system", "user") else turns + reply
    text = "\n".join(as_text(step, key) for step in reply) if isinstance(reply, list) else str(reply)
    # NVIDIA's sets use `reasoning` as a switch.
    thoughts = {
        name: given[name]
        for name in REASONING_KEYS
        if isinstance(given.get(name), str) and given[name] not in ("on", "off")
    }
    return [*turns, {"role": "assistant", "content": text} | thoughts]


def _conversation(
    given: Mapping[str, Any], turns: list[Any], images: list[ImageSource], where: str, folder: Path | None
) -> Row | None:
    system = given.get("system") or (role_of(turns[0]) != "system" and given.get("system_prompt"))
    parts: list[ImageSource | None] = []
    opening = [{"role": "system", "content": system}] if system else []
    messages = [read_message(turn, parts, folder) for turn in opening + turns]
    inline = [part for part in parts if part]
    if inline and images:
        raise ValueError("images are given both in the messages and beside them. Keep one way.")
    images = images or inline
    if parts and not images:
        raise ValueError("a message has an image part, but no image. Add `images` to the row.")
    asking = next((message for message in messages if message["role"] == "user"), messages[0])
    asking["content"] = _missing_marks(images, *(m["content"] for m in messages)) + asking["content"]
    if not any(m["content"].strip() or m.keys() & {"tool_calls", "reasoning_content"} for m in messages):
        return None
    return Row(where, messages=tuple(messages), tools=_tools(given), images=tuple(images))


def _tools(given: Mapping[str, Any]) -> tuple[Any, ...]:
    metadata = given.get("metadata")
    tools = given.get("tools") or (isinstance(metadata, dict) and _listed(metadata, "tools"))
    if tools:
        return tuple(as_list(tools, "tools"))
    return tuple({"type": "function", "function": function} for function in _listed(given, "functions"))


def _missing_marks(images: list[ImageSource], *texts: str) -> str:
    """Images that the text does not place go first."""
    marks = sum(text.count(IMAGE_MARK) for text in texts)
    if images and marks not in (0, len(images)):
        raise ValueError(f"the row has {len(images)} images and {marks} places for them. Make them agree.")
    return "" if marks else (IMAGE_MARK + "\n") * len(images)
