"""One turn of a conversation, in any of the common layouts, as chat templates expect it."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from fp4mix.calibration.data.fields import ImageSource, as_fields, as_image, as_list, as_text, fold_key

# How text marks the place of an image, as LLaVA's datasets do.
IMAGE_MARK = "<image>"
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "bing", "bard"), "assistant"),
    **dict.fromkeys(
        ("tool", "function", "observation", "ipython", "function_response", "tool_response"), "tool"
    ),
}
_CALLING_ROLES = ("function_call", "tool_call")
_CONTENT_KEYS = {"content", "value", "tool_calls", "function_call", *REASONING_KEYS}
# The value of ShareGPT's calling turn.
_CALLS = re.compile(r"\s*(?:<think>(.*?)</think>)?\s*(?:<tool_call>)?(.*?)(?:</tool_call>\s*)?", re.DOTALL)

Message = dict[str, Any]


def role_of(turn: Any) -> str:
    fields = as_fields(turn, "a message")
    speaker = fold_key(fields.get("role") or fields.get("from"))
    return _ROLES.get(speaker, speaker)


def has_role(turn: Any) -> bool:
    return role_of(turn) in (*_ROLES, *_CALLING_ROLES)


def read_message(turn: Any, images: list[ImageSource | None], folder: Path | None) -> Message:
    """Each image part adds its image to `images`, or None if it only marks a place."""
    role, fields = role_of(turn), as_fields(turn, "a message")
    given = {key: value for key, value in fields.items() if value is not None}
    content = given.get("content", given.get("value", ""))
    thoughts = [as_text(given[key], key) for key in REASONING_KEYS if given.get(key)][:1]
    calls = as_list(given.get("tool_calls") or [], "tool_calls")
    if role in _CALLING_ROLES:
        thought, listed = _CALLS.fullmatch(as_text(content, "value")).groups("")  # type: ignore[union-attr]
        calls = as_list(listed if listed.startswith("[") else f"[{listed}]", "value")
        role, content, thoughts = "assistant", "", thoughts or [thought.strip()]
    elif not calls and given.get("function_call"):
        calls = [given["function_call"]]
    if role not in _ROLES:
        raise ValueError(
            f"a message's `role` (or `from`) is {role[:40]!r}. Use system, user, assistant or tool."
        )
    if not fields.keys() & _CONTENT_KEYS and given.keys() - {"role", "from", "name", "tool_call_id"}:
        raise ValueError(f"a message has no `content` (or `value`), only: {', '.join(given)[:200]}.")
    if isinstance(content, list) and (role != "tool" or all(map(_is_part, content))):
        content = "".join(_part(part, thoughts, images, folder) for part in content)
    elif role == "tool" and not isinstance(content, str):
        content = json.dumps(content, ensure_ascii=False, default=str)
    message: Message = {"role": role, "content": as_text(content, "content")}
    message |= {key: as_text(given[key], key) for key in ("name", "tool_call_id") if key in given}
    if reasoning := "".join(thoughts):
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [_tool_call(call) for call in calls]
    return message


def _is_part(part: Any) -> bool:
    return isinstance(part, str) or (
        isinstance(part, dict) and part.get("type") in ("text", "image", "image_url")
    )


def _part(part: Any, thoughts: list[str], images: list[ImageSource | None], folder: Path | None) -> str:
    if isinstance(part, str):
        return part
    fields = as_fields(part, "a part of a message")
    kind = fold_key(fields.get("type"))
    if kind in ("image", "image_url"):
        source = next(filter(None, map(fields.get, ("image", "image_url", "url", "path"))), None)
        images.append(as_image(source, folder) if source else None)
        return IMAGE_MARK + "\n"
    if kind not in ("text", "input_text", "output_text", *REASONING_KEYS):
        raise ValueError(f"a message has a part of type {kind[:40]!r}. Only text and images are read.")
    text = as_text(next((fields[key] for key in (kind, "text", "value") if key in fields), None), "text")
    if kind in REASONING_KEYS:
        thoughts.append(text)
        return ""
    return text


def _tool_call(call: Any) -> dict[str, Any]:
    fields = as_fields(call, "a tool call")
    function = as_fields(fields.get("function") or fields, "a tool call")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        # OpenAI's API writes them as JSON text, and most templates want the object.
        arguments = as_list(f"[{arguments}]", "arguments")
        arguments = arguments[0] if arguments else {}
    named = {"name": as_text(function.get("name"), "name"), "arguments": arguments}
    return {"type": "function", "function": named} | ({"id": fields["id"]} if fields.get("id") else {})
