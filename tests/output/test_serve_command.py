import csv
import json
import shutil
import subprocess

import pytest

from fp4mix.output.serve_command import PARSER_FILE, docker_command, serve_command


def run_in_shell(text, cwd):
    """The argument lists that a real shell makes of the text."""
    recorder = "".join(
        f'{name}() {{ printf "%s\\0" {name} "$@" END; }}\n' for name in ("vllm", "docker", "hf")
    )
    output = subprocess.run(
        ["bash", "-c", recorder + text], cwd=cwd, capture_output=True, text=True, check=True
    )
    return [call.split("\0") for call in output.stdout.split("\0END\0")[:-1]]


def value_of(option, words):
    return words[words.index(option) + 1] if option in words else None


@pytest.fixture
def bolt(tiny, tmp_path):
    folder = shutil.copytree(tiny("bolt"), tmp_path / "bolt")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"kv_cache_scheme": {"dynamic": False, "num_bits": 8, "type": "float"}}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_bolt_gets_every_option_it_needs(bolt):
    assert run_in_shell(serve_command(bolt, str(bolt)), "/") == [
        [
            *("vllm", "serve", str(bolt), "--trust-remote-code", "--kv-cache-dtype", "fp8"),
            *("--max-num-seqs", "256", "--limit-mm-per-prompt", '{"image": 1, "video": 1}'),
            *("--enable-auto-tool-choice", "--tool-call-parser", "qwen3_coder"),
            *("--reasoning-parser-plugin", str(bolt / PARSER_FILE), "--reasoning-parser", "ultra_v3"),
        ]
    ]


def test_a_plain_model_gets_none(tiny):
    assert serve_command(tiny("llama"), "/models/llama") == "vllm serve /models/llama"


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "nemotron_h", "mamba_num_heads": 16},
        {"model_type": "granitemoehybrid", "mamba_d_state": 128},
        {"model_type": "qwen3_5", "text_config": {"linear_conv_kernel_dim": 4}},
    ],
)
def test_a_model_with_recurrent_state_gets_a_limit_on_sequences(tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert serve_command(tmp_path, "model") == "vllm serve model --max-num-seqs 256"


@pytest.mark.parametrize(
    "name", ["two words", "it's", "$(echo x)", "`x`;y", ".hidden", "-dash", 'a:b,"c"', "é"]
)
@pytest.mark.parametrize("absolute", [True, False])
def test_awkward_names_reach_the_programs_intact(bolt, name, absolute):
    folder = bolt.rename(bolt.with_name(name))
    model = str(folder) if absolute else name

    [serve] = run_in_shell(serve_command(folder, model), folder.parent)
    assert folder.parent / serve[2] == folder
    assert not serve[2].startswith("-")
    assert value_of("--reasoning-parser-plugin", serve) == str(folder / PARSER_FILE)

    [docker] = run_in_shell(docker_command(folder, model), folder.parent)
    if ":" in name:
        assert f"source={folder}" in next(csv.reader([value_of("--mount", docker)]))
    else:
        assert value_of("-v", docker) == f"{folder}:/model:ro"
    assert value_of("--reasoning-parser-plugin", docker) == f"/model/{PARSER_FILE}"


@pytest.mark.parametrize("command", [serve_command, docker_command])
@pytest.mark.parametrize("model", ["bolt", "owner/bolt"])
def test_commands_for_a_card_hold_no_local_path(bolt, command, model):
    assert str(bolt.parent) not in command(bolt, model)


def test_a_hub_id_fetches_the_parser_to_where_the_server_looks(bolt, tmp_path):
    fetch, serve = run_in_shell(serve_command(bolt, "owner/bolt"), tmp_path)
    assert fetch == ["hf", "download", "owner/bolt", PARSER_FILE, "--local-dir", "."]
    assert serve[2] == "owner/bolt"
    assert value_of("--reasoning-parser-plugin", serve) == str(tmp_path / PARSER_FILE)
    _, docker = run_in_shell(docker_command(bolt, "owner/bolt"), tmp_path)
    assert f"{tmp_path / PARSER_FILE}:{value_of('--reasoning-parser-plugin', docker)}:ro" in docker


def test_a_model_that_never_thinks_gets_no_reasoning_parser(bolt):
    (bolt / "chat_template.jinja").write_text("{{ messages }}")
    assert "--reasoning-parser" not in serve_command(bolt, "bolt")


@pytest.mark.parametrize(
    ("model_type", "template", "tools", "reasoning"),
    [
        ("qwen2", "<tool_call>{json}</tool_call>", "hermes", None),
        ("qwen3_moe", "enable_thinking <think> <tool_call>", "hermes", "qwen3"),
        ("qwen3", "<think> only in past turns <tool_call>", "hermes", None),
        ("nemotron_h", "enable_thinking <think> <tool_call><function=", "qwen3_coder", "nemotron_v3"),
        ("gemma4", "enable_thinking <|tool_call>", "gemma4", "gemma4"),
        ("granitemoe", "<|start_of_role|> <|tool_call|>", "granite", None),
        ("mistral", [{"name": "tool_use", "template": "[TOOL_CALLS]"}], "mistral", None),
        ("llama", "<|start_header_id|>ipython", "llama3_json", None),
    ],
)
def test_parsers_follow_the_chat_template(tmp_path, model_type, template, tools, reasoning):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    words = serve_command(tmp_path, "model").split()
    assert value_of("--tool-call-parser", words) == tools
    assert value_of("--reasoning-parser", words) == reasoning
