"""The `vllm serve` and `docker run` commands that fit a finished checkpoint.

`folder` is where the files are now. `model` is what the command calls them: an absolute path, a folder's base
name (for a command run beside it), or a Hub id (`owner/name`). The last two leave no local path in the text.
"""

import json
import os
import shlex
from pathlib import Path
from typing import Any

from fp4mix.inputs import parse_json

PARSER_FILE = "ultra_v3_reasoning_parser.py"
DOCKER_IMAGE = "vllm/vllm-openai:v0.35.0"
# Every sequence that may run holds a recurrent state, and vLLM does not start without room for them all.
# This is its default on small GPUs. Its 1,024 on large ones would take 35 GB for Bolt.
_HYBRID_SEQUENCES = 256
_RECURRENT_KEYS = ("mamba_", "ssm_", "linear_conv_")

# vLLM's tool parsers, each with the text by which a chat template shows that it uses that syntax.
_TOOL_SYNTAX = (
    ("qwen3_coder", ("<tool_call>", "<function=")),
    ("hermes", ("<tool_call>",)),
    ("gemma4", ("<|tool_call>",)),
    ("granite", ("<|start_of_role|>", "<|tool_call|>")),
    ("mistral", ("[TOOL_CALLS]",)),
    ("llama3_json", ("<|start_header_id|>", "ipython")),
)


def serve_command(folder: Path, model: str) -> str:
    """One shell line; for a Hub id whose parser has to be fetched first, two."""
    # A name that starts with a dash would be read as an option.
    words = ["vllm", "serve", shlex.quote(f"./{model}" if model.startswith("-") else model)]
    parser = PARSER_FILE if _is_hub_id(model) else os.path.join(model, PARSER_FILE)
    words += _options(folder, _absolute(parser))
    return _fetch_parser(folder, model) + " ".join(words)


def docker_command(folder: Path, model: str) -> str:
    words = ["docker run --rm --gpus all --ipc=host -p 127.0.0.1:8000:8000"]
    if _is_hub_id(model):
        parser = f"/parsers/{PARSER_FILE}"
        words += ["-e HF_TOKEN -v ~/.cache/huggingface:/root/.cache/huggingface"]
        words += [_mount(PARSER_FILE, parser)] if _uses_parser_file(folder) else []
        words += [DOCKER_IMAGE, shlex.quote(model)]
    else:
        parser = f"/model/{PARSER_FILE}"
        words += [_mount(model, "/model"), DOCKER_IMAGE, "/model"]
    return _fetch_parser(folder, model) + " ".join(words + _options(folder, parser))


def _options(folder: Path, parser_path: str) -> list[str]:
    """Words ready for a shell, as `parser_path` must be."""
    config, template = _read_json(folder / "config.json"), _chat_template(folder)
    model_type = str(config.get("model_type"))
    words = []
    if config.get("auto_map") or _read_json(folder / "tokenizer_config.json").get("auto_map"):
        words += ["--trust-remote-code"]
    if (config.get("quantization_config") or {}).get("kv_cache_scheme"):
        words += ["--kv-cache-dtype", "fp8"]
    sections = [config, *(value for value in config.values() if isinstance(value, dict))]
    if any(key.startswith(_RECURRENT_KEYS) for section in sections for key in section):
        words += ["--max-num-seqs", str(_HYBRID_SEQUENCES)]
    if "llm_config" in config and config.get("vision_config"):
        words += ["--limit-mm-per-prompt", shlex.quote(json.dumps({"image": 1, "video": 1}))]
    for name, marks in _TOOL_SYNTAX:
        if all(mark in template for mark in marks):
            words += ["--enable-auto-tool-choice", "--tool-call-parser", name]
            break
    if _uses_parser_file(folder):
        words += ["--reasoning-parser-plugin", parser_path, "--reasoning-parser", "ultra_v3"]
    elif "enable_thinking" in template:
        built_in = {"nemotron_h": "nemotron_v3", "qwen3": "qwen3", "gemma4": "gemma4"}
        for family, name in built_in.items():
            words += ["--reasoning-parser", name] if model_type.startswith(family) else []
    return words


def _uses_parser_file(folder: Path) -> bool:
    # With a model that never thinks, the parser would report every answer as reasoning.
    return (folder / PARSER_FILE).is_file() and "<think>" in _chat_template(folder)


def _fetch_parser(folder: Path, model: str) -> str:
    if _is_hub_id(model) and _uses_parser_file(folder):
        return shlex.join(["hf", "download", model, PARSER_FILE, "--local-dir", "."]) + "\n"
    return ""


def _is_hub_id(model: str) -> bool:
    return "/" in model and not os.path.isabs(model)


def _absolute(path: str) -> str:
    # vLLM raises TypeError on a plugin path that starts with a dot, and Docker wants absolute paths.
    return shlex.quote(path) if os.path.isabs(path) else f'"$PWD"/{shlex.quote(path)}'


def _mount(path: str, target: str) -> str:
    if ":" not in path:
        return f"-v {_absolute(path)}:{target}:ro"
    # `-v` cannot express a colon. The value of `--mount` is a CSV row, so the field is quoted for that too.
    source = _absolute(path.replace('"', '""'))
    return f"""--mount 'type=bind,"source='{source}'",target={target},readonly'"""


def _chat_template(folder: Path) -> str:
    """The text of the checkpoint's chat templates, looked for in transformers' order."""
    if (path := folder / "chat_template.jinja").is_file():
        return path.read_text(encoding="utf-8", errors="replace")
    for name in ("chat_template.json", "tokenizer_config.json"):
        if template := _read_json(folder / name).get("chat_template"):
            return str(template)  # Either one template or a list of named ones.
    return ""


def _read_json(path: Path) -> dict[str, Any]:
    value = parse_json(path.read_bytes(), path.name) if path.is_file() else {}
    return value if isinstance(value, dict) else {}
