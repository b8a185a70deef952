"""The `ultra_v3` reasoning parser for Nemotron models: a vLLM plugin that needs nothing but vLLM.

    vllm serve MODEL --reasoning-parser-plugin /absolute/path/to/ultra_v3_reasoning_parser.py \\
        --reasoning-parser ultra_v3 --enable-auto-tool-choice --tool-call-parser qwen3_coder

vLLM's own `nemotron_v3` parser splits reasoning, content and tool calls. This one completes its
`force_nonempty_content` template argument: a reply with a missing or blank answer gets its reasoning as
content, whole or streamed, whether the request or the server's defaults asked for that.
"""

from typing import Any

from vllm.reasoning import ReasoningParserManager

# By registered name, because the module that holds the class moves between vLLM releases.
NemotronParser: Any = ReasoningParserManager.get_reasoning_parser("nemotron_v3")


def is_blank(text: str | None) -> bool:
    return not text or text.isspace()


class UltraV3ReasoningParser(NemotronParser):
    """vLLM makes one for each reply, so an instance holds the state of one stream."""

    def __init__(self, tokenizer: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(tokenizer, *args, **kwargs)
        # The request's template arguments, already merged with the server's defaults.
        template_arguments = kwargs.get("chat_template_kwargs") or {}
        self._force_content = template_arguments.get("force_nonempty_content") is True
        self._reasoning: list[str] = []
        self._answered = False
        self._last_delta: Any = None
        self._drained = False

    def extract_reasoning(self, model_output: str, request: Any) -> tuple[str | None, str | None]:
        reasoning, content = super().extract_reasoning(model_output, request)
        if self._force_content and is_blank(content) and not is_blank(reasoning):
            return None, reasoning
        return (None if is_blank(reasoning) else reasoning), content

    def extract_reasoning_streaming(self, *args: Any, **kwargs: Any) -> Any:
        return self._observe(super().extract_reasoning_streaming(*args, **kwargs))

    def has_engine_confirmed_reasoning_end(self) -> bool:
        # vLLM stops consulting this parser once told that reasoning has ended, so wait for a real answer.
        waiting = self._force_content and not self._answered
        return not waiting and super().has_engine_confirmed_reasoning_end()

    def get_streaming_fallback_content(self, text: str, request: Any) -> str | None:
        """Called when a stream ends before reasoning has, and before `finish_streaming`."""
        if not self._force_content:
            return super().get_streaming_fallback_content(text, request)
        # Text that might have begun a tag is still held back, and may be reasoning or an answer.
        self._last_delta, self._drained = self._observe(super().finish_streaming()), True
        if self._answered:
            return None
        if self._last_delta is not None:
            self._last_delta.content = None
        return "".join(self._reasoning).rstrip() or None

    def finish_streaming(self) -> Any:
        return self._last_delta if self._drained else super().finish_streaming()

    def _observe(self, delta: Any) -> Any:
        if self._force_content and delta is not None:
            self._reasoning.append(delta.reasoning or "")
            self._answered = self._answered or not is_blank(delta.content)
        return delta


ReasoningParserManager.register_module("ultra_v3", module=UltraV3ReasoningParser)
