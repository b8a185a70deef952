"""Conversations as text, through the model's template as far as it goes."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from fp4mix.calibration.data.messages import Message
from fp4mix.calibration.data.rows import Row
from fp4mix.errors import InputError

# Some templates write today's date, which would change the samples overnight and spoil a resume.
_FIXED_DATE = "{% macro strftime_now(format) %}January 15, 2026{% endmacro %}\n"
_PROBE = "fp4mix_probe"
_QUESTION = {"role": "user", "content": "Why?"}
_THINK, _END_THINK = "<think>", "</think>"
# No template looks for these.
_DISGUISES = {_THINK: "\ufdd0", _END_THINK: "\ufdd1"}

_ADAPTED = (
    "The model's chat template is missing, or does not take {count:,} conversations as they are. "
    "Their roles, tool calls or reasoning were written as plain text."
)
_DROPPED = (
    "The model's chat template leaves {what} out of {{count:,}} conversations, so calibration lacks it too."
)


class ChatWriter:
    """What the template refuses or has no place for (tools, reasoning, a system turn) is written as text."""

    def __init__(self, backend: Any) -> None:
        self.backend = backend

    def write(self, row: Row, restores_reasoning: bool) -> tuple[str, list[str]]:
        """The text, and a warning with a `count` to fill in for each way in which it differs from the row."""
        text, adapted = self._write(row)
        last = row.messages[-1]
        if restores_reasoning and _reasoning(last) not in text:
            content = _inline_reasoning(last)["content"]
            for tag, disguise in _DISGUISES.items():
                content = content.replace(tag, disguise)
            last = {key: last[key] for key in last if key != "reasoning_content"} | {"content": content}
            text, adapted = self._write(replace(row, messages=(*row.messages[:-1], last)))[0], True
            for tag, disguise in _DISGUISES.items():
                text = text.replace(disguise, tag)
        parts = {
            "some turns' reasoning": [_reasoning(message) for message in row.messages],
            "the list of tools": [name for tool in row.tools if (name := _tool_name(tool)).isascii()],
        }
        dropped = [what for what, texts in parts.items() if not all(part in text for part in texts)]
        if row.messages[0]["role"] == "system" and row.messages[0]["content"] and self._drops_system:
            dropped.append("the system turn")
        return text, [_ADAPTED] * adapted + [_DROPPED.format(what=what) for what in dropped]

    def _write(self, row: Row) -> tuple[str, bool]:
        """The text, and whether the conversation had to be adapted."""
        given = (list(row.messages), list(row.tools))
        messages, tools = given
        if not self._shows_reasoning:
            messages = [_inline_reasoning(message) for message in messages]
        uses_tools = tools or any(
            "tool_calls" in message or message["role"] == "tool" for message in messages
        )
        # transformers chooses a template of this name for a conversation with tools.
        named = self.backend.chat_template if isinstance(self.backend.chat_template, dict) else {}
        if uses_tools and not (tools and "tool_use" in named) and not self._shows_tools:
            messages, tools = _inline_tools(messages, tools), []
        if not self.backend.chat_template:
            return "".join(f"{turn['role'].title()}: {turn['content']}\n\n" for turn in messages), True
        if text := self._try(messages, tools):
            return text, (messages, tools) != given
        try:
            return self._render(_alternate(_inline_tools(messages, tools)), []), True
        except Exception as error:
            raise InputError(
                f"{row.where}: the model's chat template refuses this conversation ({error}). "
                "Mend the row or the template, or calibrate on plain text."
            ) from None

    @cached_property
    def _drops_system(self) -> bool:
        return _PROBE not in (self._try([{"role": "system", "content": _PROBE}, _QUESTION], []) or _PROBE)

    @cached_property
    def _shows_reasoning(self) -> bool:
        reply = {"role": "assistant", "content": "Because.", "reasoning_content": _PROBE}
        return _PROBE in (self._try([_QUESTION, reply], []) or "")

    @cached_property
    def _shows_tools(self) -> bool:
        call = {
            "id": "call00001",
            "type": "function",
            "function": {"name": "ask", "arguments": {"q": _PROBE}},
        }
        return _PROBE in (
            self._try([_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}], []) or ""
        )

    def _try(self, messages: Sequence[Message], tools: Sequence[Any]) -> str | None:
        try:
            return self._render(messages, tools)
        except Exception:  # A template is a program, and fails in any way.
            return None

    def _render(self, messages: Sequence[Message], tools: Sequence[Any]) -> str:
        template = _FIXED_DATE + self.backend.get_chat_template(tools=tools or None)
        return str(
            self.backend.apply_chat_template(
                list(messages), tools=list(tools) or None, chat_template=template, tokenize=False
            )
        )


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _reasoning(message: Message) -> str:
    before, closed, _ = message["content"].partition(_END_THINK)
    inline = before.rpartition(_THINK)[2] if closed and message["role"] == "assistant" else ""
    return str(message.get("reasoning_content", inline)).strip()


def _tool_name(tool: Any) -> str:
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    return str(function.get("name", "")) if isinstance(function, dict) else ""


def _inline_reasoning(message: Message) -> Message:
    if "reasoning_content" not in message:
        return message
    plain = dict(message)
    plain["content"] = f"<think>\n{plain.pop('reasoning_content')}\n</think>\n{plain['content']}"
    return plain


def _inline_tools(messages: Sequence[Message], tools: Sequence[Any]) -> list[Message]:
    plain = []
    for message in messages:
        role, content = message["role"], message["content"]
        for call in message.get("tool_calls", ()):
            content += f"\n<tool_call>\n{_as_json(call['function'])}\n</tool_call>"
        if role == "tool":
            role, content = "user", f"<tool_response>\n{content}\n</tool_response>"
        reasoning = {key: message[key] for key in message.keys() & {"reasoning_content"}}
        plain.append({"role": role, "content": content.lstrip("\n")} | reasoning)
    if tools:
        system = plain.pop(0)["content"] + "\n\n" if plain[0]["role"] == "system" else ""
        plain.insert(0, {"role": "system", "content": system + "Tools:\n" + "\n".join(map(_as_json, tools))})
    return plain


def _alternate(messages: Sequence[Message]) -> list[Message]:
    """Only user and assistant, in turn, which is all that the strictest templates take."""
    turns = [{"role": "user", "content": ""}]
    for message in map(_inline_reasoning, messages):
        role = "assistant" if message["role"] == "assistant" else "user"
        if role != turns[-1]["role"]:
            turns.append({"role": role, "content": ""})
        turns[-1]["content"] = f"{turns[-1]['content']}\n\n{message['content']}".strip()
    return turns
