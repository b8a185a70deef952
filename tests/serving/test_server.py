"""`vllm serve`, started by the line that an export prints, answers the OpenAI client."""

import base64
import contextlib
import io
import itertools
import json
import os
import re
import signal
import socket
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fp4mix import cli
from fp4mix.output.manifest import read_manifest
from tests.serving.engine import TIMEOUT_SECONDS
from tests.serving.test_parser import TOOLS
from tests.support.real_models import SMOLLM2, SMOLLM2_COMMIT
from tests.support.tiny_models import build
from tests.support.tiny_tokenizer import make_tokenizer

pytestmark = pytest.mark.serving

CPU_OPTIONS = "--enforce-eager --max-model-len 1024 --max-num-seqs 4 --kv-cache-memory-bytes 134217728"
THOUGHT, ANSWER = "They ask about Paris.", "It is sunny there."
CALL = "\n<function=weather>\n<parameter=city>\nParis\n</parameter>\n</function>\n"
QUESTION = [{"role": "user", "content": "How is the weather in Paris?"}]
# Without tools, a request ends the scripted reply before its call.
NO_CALL = {"stop": ["<tool_call>"]}


def build_scripted_bolt(folder):
    """A random Bolt that always thinks THOUGHT, says ANSWER and makes CALL, each of which is one token."""
    phrases = {"<SPECIAL_3>": THOUGHT, "<SPECIAL_4>": ANSWER, "<SPECIAL_5>": CALL}
    script = "\n<SPECIAL_3></think><SPECIAL_4><tool_call><SPECIAL_5></tool_call><|im_end|>"

    def point_each_token_at_the_next(tensors):
        embeddings, head = (
            tensors[f"language_model.{name}.weight"] for name in ("backbone.embeddings", "lm_head")
        )
        for token, following in itertools.pairwise(make_tokenizer().encode(script).ids):
            embeddings[token] = 500 * head[following]

    build("bolt", folder, servable_tower=True, edit=point_each_token_at_the_next)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    for token in tokenizer["added_tokens"]:
        if phrase := phrases.get(token["content"]):
            tokenizer["model"]["vocab"][phrase] = tokenizer["model"]["vocab"].pop(token["content"])
            token.update(content=phrase, special=False)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def export_and_read_the_last_line(source, out, flags):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert cli.run(["export", str(source), str(out), *flags.split()]) == 0
    command = printed.getvalue().splitlines()[-1]
    assert command.startswith("vllm serve ")
    return command


@contextlib.contextmanager
def chat_server(command, log):
    """Yields a function that takes the arguments of a chat completion."""
    import openai

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command += f" --host 127.0.0.1 --port {port} {CPU_OPTIONS}"
    direct = openai.DefaultHttpxClient(trust_env=False)  # Past any proxy that the environment names.
    client = openai.OpenAI(
        base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0, http_client=direct
    )
    with log.open("w") as output:
        server = subprocess.Popen(
            command, shell=True, cwd="/", stdout=output, stderr=output, start_new_session=True
        )
    try:
        deadline, model = time.monotonic() + TIMEOUT_SECONDS, None
        while model is None:
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-6000:]
            try:
                model = client.models.list().data[0].id
            except openai.APIConnectionError:
                time.sleep(1)
        yield lambda **request: client.chat.completions.create(model=model, temperature=0, **request)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


@pytest.fixture(scope="module")
def bolt(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    source = build_scripted_bolt(folder / "source")
    command = export_and_read_the_last_line(source, folder / "Bolt's 3.5 export", "--samples 4 --seq-len 256")
    with chat_server(command, folder / "server.log") as chat:
        yield chat


def deltas_of(stream):
    return [chunk.choices[0].delta for chunk in stream]


def joined(deltas, field):
    return "".join(getattr(delta, field, None) or "" for delta in deltas)


def test_reasoning_and_content(bolt):
    message = bolt(messages=QUESTION, **NO_CALL).choices[0].message
    assert (message.reasoning, message.content) == (THOUGHT, ANSWER)


def test_thinking_off(bolt):
    message = bolt(messages=QUESTION, reasoning_effort="none", **NO_CALL).choices[0].message
    assert (message.reasoning, message.content) == (None, ANSWER)


def test_a_tool_call(bolt):
    [choice] = bolt(messages=QUESTION, tools=TOOLS).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.reasoning, choice.message.content) == (
        "tool_calls",
        THOUGHT,
        ANSWER,
    )
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Paris"})


def test_streaming(bolt):
    deltas = deltas_of(bolt(messages=QUESTION, tools=TOOLS, stream=True))
    pieces = [call.function for delta in deltas for call in delta.tool_calls or []]
    assert (joined(deltas, "reasoning"), joined(deltas, "content")) == (THOUGHT, ANSWER)
    assert (joined(pieces, "name"), json.loads(joined(pieces, "arguments"))) == ("weather", {"city": "Paris"})


def test_forced_content_shows_that_the_parser_in_use_is_ours(bolt):
    force = {"chat_template_kwargs": {"force_nonempty_content": True}}
    # The reply ends at `</think>`, where neither the source's parser nor vLLM's own gives any content.
    deltas = deltas_of(bolt(messages=QUESTION, max_tokens=2, stream=True, extra_body=force))
    assert joined(deltas, "content") == THOUGHT


def test_an_image_reaches_the_language_model(bolt):
    def ask(colour):
        file = io.BytesIO()
        Image.new("RGB", (96, 64), colour).save(file, "PNG")
        url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
        parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is this?"}]
        reply = bolt(
            messages=[{"role": "user", "content": parts}], extra_body={"prompt_logprobs": 0}, **NO_CALL
        )
        assert reply.choices[0].message.content == ANSWER
        return np.array(
            [entry["logprob"] for place in reply.prompt_logprobs[-20:] for entry in place.values()]
        )

    red = ask("red")
    assert np.abs(red - ask("red")).max() < 0.01 < 0.05 < np.abs(red - ask("blue")).max()


def test_the_readmes_export_verifies_and_knows_a_fact(tmp_path):
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    [flags] = re.findall(rf"fp4mix export {SMOLLM2} --revision {SMOLLM2_COMMIT} out/(.*)", readme)
    source, out = os.environ["FP4MIX_SMOLLM2"], tmp_path / "out"
    command = export_and_read_the_last_line(source, out, flags)
    assert read_manifest(out).variants[0].recipe["rounding"] == "gptq"
    assert cli.run(["verify", str(out), "--source", source]) == 0
    with chat_server(command, tmp_path / "server.log") as chat:
        reply = chat(messages=[{"role": "user", "content": "What is the capital of France?"}], max_tokens=16)
    assert "Paris" in reply.choices[0].message.content
