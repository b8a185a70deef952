"""One record of calibration data, in any of the common layouts, as a `Row`."""

from __future__ import annotations

import base64
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fp4mix.errors import InputError
from fp4mix.inputs import parse_json

# How text marks the place of an image, as LLaVA's datasets do.
IMAGE_MARK = "<image>"

_CONVERSATION_KEYS = ("messages", "conversations", "conversation")
_IMAGE_KEYS = {"image", "images"}
_EXCHANGE_KEYS = (
    ("prompt", "completion"),
    ("prompt", "response"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("question", "answer"),
)
CONTENT_KEYS = ("input_ids", *_CONVERSATION_KEYS, "text", *(pair[0] for pair in _EXCHANGE_KEYS))

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "bing", "bard"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}

Message = dict[str, Any]
# An encoded image, or the file that holds it.
ImageSource = bytes | Path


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
    """None for a blank record. Image paths start from `folder`, and are refused without one."""
    try:
        return _read_row({"text": record} if isinstance(record, str) else record, where, column, folder)
    except ValueError as error:
        raise InputError(f"{where}: {error}") from None


def fold_key(key: Any) -> str:
    return str(key).strip().lower().replace(" ", "_").replace("-", "_")


def _fields(record: Any, what: str) -> dict[str, Any]:
    if not isinstance(record, Mapping):
        raise ValueError(f"{what} should be an object with keys, but is {str(record)[:60]!r}.")
    fields = {fold_key(key): value for key, value in record.items()}
    if len(fields) < len(record):
        raise ValueError(f"two keys of {what} differ only in capitals or spaces. Keep one.")
    return fields


def _is_blank(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def _read_row(record: Any, where: str, column: str | None, folder: Path | None) -> Row | None:
    fields = _fields(record, "a row")
    if column:
        fields = _narrow(fields, fold_key(column))
    given = {key: value for key, value in fields.items() if not _is_blank(value)}
    listed = given.get("images", given.get("image", []))
    images = [_image(item, folder) for item in (listed if isinstance(listed, list) else [listed])]
    if "input_ids" in given:
        if images:
            raise ValueError("a row with images needs `text` or `messages`, not `input_ids`.")
        ids = _token_ids(given["input_ids"], given.get("attention_mask"))
        return Row(where, input_ids=ids) if ids else None
    if turns := _turns(given):
        inline: list[ImageSource] = []
        messages = [_message(turn, inline, folder) for turn in turns]
        if inline and images:
            raise ValueError("images are given both in the messages and beside them. Keep one way.")
        images = images or inline
        if not images and any(map(_has_image_part, turns)):
            raise ValueError("a message has an image part, but no image. Add `images` to the row.")
        asking = next((message for message in messages if message["role"] == "user"), messages[0])
        asking["content"] = _missing_marks(images, *(m["content"] for m in messages)) + asking["content"]
        tools = _as_list(given.get("tools", []), "tools")
        return Row(where, messages=tuple(messages), tools=tuple(tools), images=tuple(images))
    # Beside an image, text under an unknown key is likely its caption.
    wordy = any(isinstance(given[key], str | list) for key in given.keys() - _IMAGE_KEYS)
    if "text" in given or (images and ("text" in fields or not wordy)):
        text = _text(given.get("text", ""), "text")
        return Row(where, text=_missing_marks(images, text) + text, images=tuple(images))
    if given and not any(key in fields for key in ("input_ids", "text", *_CONVERSATION_KEYS)):
        raise ValueError(
            f"this row has no `text`, `messages` or `input_ids`, only: {', '.join(given)[:200]}. "
            "Rename the column to use, or put `:column=NAME` after the file or dataset."
        )
    return None


def _narrow(fields: dict[str, Any], column: str) -> dict[str, Any]:
    if column not in fields:
        raise ValueError(f"there is no column `{column}`. Choose from: {', '.join(fields)[:200]}.")
    value, kind = fields[column], "text"
    if column in _IMAGE_KEYS:
        return {column: value}
    if column in ("input_ids", *_CONVERSATION_KEYS):
        kind = column
    elif isinstance(value, list) and value:
        kind = "input_ids" if isinstance(value[0], int) else "messages"
    return {key: fields.get(key) for key in (*_IMAGE_KEYS, "tools", "attention_mask")} | {kind: value}


def _text(value: Any, key: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"`{key}` should be text, but is {str(value)[:60]}.")
    if not value.isascii() and re.search("[\ud800-\udfff]", value):
        raise ValueError(f"`{key}` holds half of a character, such as a lone \\ud83d. Remove it.")
    return value


def _as_list(value: Any, key: str) -> list[Any]:
    # Tables hold nested values as JSON text.
    if isinstance(value, str):
        try:
            value = parse_json(value.encode(errors="replace"), key)
        except InputError:
            raise ValueError(f"`{key}` should be a JSON list, but is {value[:60]!r}.") from None
    if not isinstance(value, list):
        raise ValueError(f"`{key}` should be a list, but is {str(value)[:60]}.")
    return value


def _whole_numbers(value: Any, key: str) -> list[int]:
    items = _as_list(value, key)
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
    system = [{"role": "system", "content": given["system"]}] if "system" in given else []
    for key in _CONVERSATION_KEYS:
        if key in given:
            turns = _as_list(given[key], key)
            return system + turns if turns else []
    for ask, reply in () if "text" in given else _EXCHANGE_KEYS:
        if ask in given and reply in given:
            if isinstance(given[ask], list):
                return system + given[ask] + _as_list(given[reply], reply)
            request = "\n\n".join(_text(given[key], key) for key in (ask, "context", "input") if key in given)
            answer = _text(given[reply], reply)
            return [*system, {"role": "user", "content": request}, {"role": "assistant", "content": answer}]
    return []


def _message(turn: Any, images: list[ImageSource], folder: Path | None) -> Message:
    fields = _fields(turn, "a message")
    # Parquet gives every message the keys of all, as nulls.
    given = {key: value for key, value in fields.items() if value is not None}
    speaker = fold_key(given.get("role", given.get("from")))
    if speaker == "function_call":
        given["tool_calls"], speaker = _as_list(f"[{given.pop('value', '')}]", "value"), "assistant"
    if speaker not in _ROLES:
        raise ValueError(
            f"a message's `role` (or `from`) is {speaker[:40]!r}. Use system, user, assistant or tool."
        )
    if not fields.keys() & {"content", "value", "tool_calls"}:
        raise ValueError(f"a message has no `content` (or `value`), only: {', '.join(fields)[:200]}.")
    content = given.get("content", given.get("value", ""))
    if isinstance(content, list):
        content = "".join(_part(part, images, folder) for part in content)
    message: Message = {"role": _ROLES[speaker], "content": _text(content, "content")}
    message |= {key: _text(given[key], key) for key in ("name", "tool_call_id") if key in given}
    if reasoning := given.get("reasoning_content") or given.get("reasoning") or given.get("thinking"):
        message["reasoning_content"] = _text(reasoning, "reasoning_content")
    if given.get("tool_calls"):
        message["tool_calls"] = [_tool_call(call) for call in _as_list(given["tool_calls"], "tool_calls")]
    return message


def _part(part: Any, images: list[ImageSource], folder: Path | None) -> str:
    if isinstance(part, str):
        return part
    fields = _fields(part, "a part of a message")
    kind = fold_key(fields.get("type"))
    if kind == "text":
        return _text(fields.get("text"), "text")
    if kind not in ("image", "image_url"):
        raise ValueError(f"a message has a part of type {kind[:40]!r}. Only text and images are read.")
    if source := next(
        (fields[key] for key in ("image", "image_url", "url", "path") if fields.get(key)), None
    ):
        images.append(_image(source, folder))
    return IMAGE_MARK + "\n"


def _has_image_part(turn: Mapping[str, Any]) -> bool:
    parts = turn.get("content")
    return isinstance(parts, list) and any(isinstance(p, Mapping) and p.get("type") == "image" for p in parts)


def _tool_call(call: Any) -> dict[str, Any]:
    fields = _fields(call, "a tool call")
    function = _fields(fields.get("function") or fields, "a tool call")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        # OpenAI's API writes them as JSON text, and most templates want the object.
        arguments = _as_list(f"[{arguments}]", "arguments")
        arguments = arguments[0] if arguments else {}
    named = {"name": _text(function.get("name"), "name"), "arguments": arguments}
    return {"type": "function", "function": named} | ({"id": fields["id"]} if fields.get("id") else {})


def _image(value: Any, folder: Path | None) -> ImageSource:
    if isinstance(value, Mapping):
        value = value.get("bytes") or value.get("path") or value.get("url")
    if isinstance(value, bytes):
        return value
    name = _text(value, "image").strip()
    if name.startswith("data:"):
        return base64.b64decode(name.partition(",")[2])
    name = name.removeprefix("file://")
    if "://" in name or folder is None:
        raise ValueError(
            f"the image {name[:100]} is not part of the data, and is not fetched. Give a local file's path "
            "in a local data file, or a dataset with an image column."
        )
    return folder / name.replace("\\", "/")


def _missing_marks(images: list[ImageSource], *texts: str) -> str:
    """Images that the text does not place go first."""
    marks = sum(text.count(IMAGE_MARK) for text in texts)
    if images and marks not in (0, len(images)):
        raise ValueError(f"the row has {len(images)} images and {marks} places for them. Make them agree.")
    return "" if marks else (IMAGE_MARK + "\n") * len(images)
