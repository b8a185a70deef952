"""The ultra_v3 plugin inside vLLM's parser stack, driven as its chat endpoint drives it."""

import itertools
import json
import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fp4mix
from fp4mix.output.serve_command import PARSER_FILE
from tests.serving.engine import in_fork

pytestmark = pytest.mark.serving

PLUGIN = Path(fp4mix.__file__).parent / "parsers" / PARSER_FILE
THOUGHT, ANSWER = "If a < b then\nb is larger.", "Take b, the larger."
CALL = "<tool_call>\n<function=weather>\n<parameter=city>\nParis\n</parameter>\n</function>\n</tool_call>"
CALLED = [("weather", {"city": "Paris"})]
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}]
OFF, FORCE = {"enable_thinking": False}, {"force_nonempty_content": True}
FORCED = {"chat_template_kwargs": FORCE}


@dataclass(frozen=True)
class Case:
    output: str
    reasoning: str = ""
    content: str = ""
    calls: list = field(default_factory=list)
    request: dict = field(default_factory=dict)
    server_defaults: dict = field(default_factory=dict)
    promoted: bool = False  # The content is the reasoning, which a stream has by then sent as well.

    def expected(self, streamed):
        return self.content if streamed and self.promoted else self.reasoning, self.content, self.calls


CASES = {
    "thinking on": Case(f"{THOUGHT}</think>{ANSWER}", THOUGHT, ANSWER),
    "cut off while thinking": Case(THOUGHT, THOUGHT),
    "off in the request": Case(ANSWER, content=ANSWER, request={"chat_template_kwargs": OFF}),
    "off by effort": Case(ANSWER, content=ANSWER, request={"reasoning_effort": "none"}),
    "off by effort, a call": Case(CALL, calls=CALLED, request={"reasoning_effort": "none"}),
    "off by default": Case(ANSWER, content=ANSWER, server_defaults=OFF),
    "off by default, a call": Case(CALL, calls=CALLED, server_defaults=OFF),
    "the answer quotes a tag": Case(f"{THOUGHT}</think>use <think> here", THOUGHT, "use <think> here"),
    "a call": Case(f"{THOUGHT}\n</think>\n{CALL}", THOUGHT, calls=CALLED),
    "a call with no closing tag": Case(THOUGHT + CALL, THOUGHT, calls=CALLED),
    "blank answer, not forced": Case(f"{THOUGHT}</think>", THOUGHT),
    "forced, cut off": Case(THOUGHT, content=THOUGHT, request=FORCED, promoted=True),
    # With no space before the tag: vLLM drops that space from a stream that ends here.
    "forced, cut off in a tag": Case("a</thi", content="a</thi", request=FORCED, promoted=True),
    "forced, no answer": Case(f"{THOUGHT}</think>", content=THOUGHT, request=FORCED, promoted=True),
    "forced, blank answer": Case(f"{THOUGHT}</think>\n", content=THOUGHT, request=FORCED, promoted=True),
    "forced by default": Case(
        f"{THOUGHT}\n</think> \n", content=THOUGHT, server_defaults=FORCE, promoted=True
    ),
    "forced, answered": Case(f"{THOUGHT}</think>\n\n{ANSWER}", THOUGHT, f"\n\n{ANSWER}", request=FORCED),
    "forced, the answer is half a tag": Case(f"{THOUGHT}</think><", THOUGHT, "<", request=FORCED),
    "forced, a call": Case(f"{THOUGHT}</think>\n{CALL}", THOUGHT, calls=CALLED, request=FORCED),
    "forced, a call with no closing tag": Case(THOUGHT + CALL, THOUGHT, calls=CALLED, request=FORCED),
    "forced, thinking off": Case(ANSWER, content=ANSWER, request={"chat_template_kwargs": OFF | FORCE}),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@pytest.fixture(scope="module")
def tokenizer(tiny):
    from vllm.reasoning import ReasoningParserManager
    from vllm.tokenizers import get_tokenizer

    ReasoningParserManager.import_reasoning_parser(str(PLUGIN))
    return get_tokenizer(str(tiny("nemotron_h")))


def begin(tokenizer, case, tool_parser="qwen3_coder", name="ultra_v3"):
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.parser import ParserManager

    messages = [{"role": "user", "content": "Which is larger?"}]
    tools = {"tools": TOOLS} if tool_parser else {}
    request = ChatCompletionRequest(model="tiny", messages=messages, **tools, **case.request)
    arguments = (
        request.build_chat_params(None, "auto").with_defaults(case.server_defaults).chat_template_kwargs
    )
    prompt = tokenizer.apply_chat_template(messages, tokenize=False, **arguments)
    stack = ParserManager.get_parser(tool_parser, name, enable_auto_tools=bool(tool_parser))
    return stack(tokenizer, request.tools, chat_template_kwargs=arguments), request, tokenizer.encode(prompt)


def parse_whole(tokenizer, case, **stack):
    parser, request, _ = begin(tokenizer, case, **stack)
    reasoning, content, calls = parser.parse(case.output, request, enable_auto_tools=bool(request.tools))
    return reasoning or "", content or "", [(call.name, json.loads(call.arguments)) for call in calls or []]


def parse_stream(tokenizer, case, cuts=None, **stack):
    """Feed the output in chunks that end at `cuts`, by default after every token."""
    parser, request, prompt = begin(tokenizer, case, **stack)
    tokens = tokenizer.encode(case.output)
    bounds = [0, *(range(1, len(tokens)) if cuts is None else sorted(cuts)), len(tokens)]
    chunks = [tokens[start:end] for start, end in itertools.pairwise(bounds)]
    reasoning, content, calls = "", "", {}
    for number, chunk in enumerate(chunks, 1):
        delta = parser.parse_delta(
            tokenizer.decode(chunk), chunk, request, prompt, finished=number == len(chunks)
        )
        if delta is None:
            continue
        reasoning, content = reasoning + (delta.reasoning or ""), content + (delta.content or "")
        for call in delta.tool_calls:
            name, arguments = calls.get(call.index, ("", ""))
            calls[call.index] = name + (call.function.name or ""), arguments + (call.function.arguments or "")
    return reasoning, content, [(name, json.loads(arguments)) for name, arguments in calls.values()]


@each_case
def test_whole(tokenizer, case):
    assert parse_whole(tokenizer, case) == case.expected(streamed=False)


@each_case
def test_token_by_token(tokenizer, case):
    assert parse_stream(tokenizer, case) == case.expected(streamed=True)


@each_case
@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(data=st.data())
def test_any_chunking(tokenizer, case, data):
    # A cut at the very end leaves an empty last chunk, as when the end-of-turn token comes alone.
    cuts = data.draw(st.sets(st.integers(1, len(tokenizer.encode(case.output)))))
    assert parse_stream(tokenizer, case, cuts) == case.expected(streamed=True)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.calls])
def test_without_a_tool_parser(tokenizer, name):
    case = CASES[name]
    assert parse_whole(tokenizer, case, tool_parser=None) == case.expected(streamed=False)
    assert parse_stream(tokenizer, case, tool_parser=None) == case.expected(streamed=True)


def test_vllms_own_parser_loses_a_forced_blank_answer(tokenizer):
    """The reason for the plugin. Once this fails, `nemotron_v3` may do in its place."""
    _, content, _ = parse_stream(tokenizer, CASES["forced, blank answer"], name="nemotron_v3")
    assert not content.strip()


def test_the_file_loads_without_fp4mix(tmp_path):
    def load_a_copy():
        from vllm.reasoning import ReasoningParserManager

        sys.modules.update({name: None for name in sys.modules if name.partition(".")[0] == "fp4mix"})
        with pytest.raises(ImportError):
            import fp4mix.errors  # noqa: F401
        ReasoningParserManager.reasoning_parsers.pop("ultra_v3", None)
        ReasoningParserManager.import_reasoning_parser(str(shutil.copy(PLUGIN, tmp_path)))
        return sys.modules[ReasoningParserManager.get_reasoning_parser("ultra_v3").__module__].__file__

    assert in_fork(load_a_copy) == str(tmp_path / PARSER_FILE)
