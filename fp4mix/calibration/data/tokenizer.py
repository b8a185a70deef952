"""The source's tokenizer, and text cut into the chunks that llama-perplexity scores."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fp4mix.checkpoint.source import read_json
from fp4mix.checkpoint.store import FileStore
from fp4mix.errors import InputError

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json", "tiktoken.model")
_COMPANIONS = (
    "added_tokens.json",
    "chat_template.jinja",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer_config.json",
)


@dataclass(frozen=True)
class Tokenizer:
    # transformers' tokenizer.
    backend: Any
    # The token that starts every sequence, for a model that has one.
    bos: int | None
    # The rows of the model's embedding table, where the config says.
    vocabulary_size: int | None

    def encode(self, text: str, *, parse_special: bool = True) -> list[int]:
        """The text's own tokens, with none added."""
        ids: list[int] = self.backend.encode(
            text, add_special_tokens=False, split_special_tokens=not parse_special, verbose=False
        )
        if ids and self.vocabulary_size and max(ids) >= self.vocabulary_size:
            raise InputError(
                f"The tokenizer gives token {max(ids):,}, but the model has {self.vocabulary_size:,} "
                "embeddings. Put the model's own tokenizer files in its folder."
            )
        return ids


def text_setting(config: Mapping[str, Any], key: str) -> Any:
    """A setting of the language model, which a multimodal config nests."""
    return (config.get("llm_config") or config.get("text_config") or config).get(key)


def read_settings(store: FileStore, name: str) -> dict[str, Any]:
    """An optional JSON side file."""
    return read_json(store, name) if name in store.sizes else {}


def load_tokenizer(store: FileStore, config: Mapping[str, Any], trust_remote_code: bool = False) -> Tokenizer:
    if not any(name in store.sizes for name in _VOCABULARIES):
        raise InputError(
            f"{store.label} has no tokenizer.json, so text cannot be tokenized. Add the model's tokenizer "
            "files, or calibrate on JSON Lines rows with `input_ids`."
        )
    settings = read_settings(store, "tokenizer_config.json")
    backend = _load_backend(store, settings, trust_remote_code)
    backend.chat_template = backend.chat_template or read_settings(store, "chat_template.json").get(
        "chat_template"
    )
    # As llama.cpp decides it. Gemma's chat templates write the token, so its tokenizers may not add it.
    adds_bos = str(config.get("model_type")).startswith("gemma") or settings.get("add_bos_token")
    if adds_bos is None:
        adds_bos = backend.encode("a")[:1] == [backend.bos_token_id]
    return Tokenizer(backend, backend.bos_token_id if adds_bos else None, text_setting(config, "vocab_size"))


def _load_backend(store: FileStore, settings: Mapping[str, Any], trust_remote_code: bool) -> Any:
    import transformers

    names = [name for name in (*_VOCABULARIES, *_COMPANIONS) if name in store.sizes]
    names += [name for name in store.sizes if re.fullmatch(r"additional_chat_templates/[^/]+\.jinja", name)]
    # A model's own tokenizer class rebuilds the pipeline, and for SmolLM2 loses the step that splits digits.
    # The generic class takes tokenizer.json as it is.
    loader: Any = transformers.TokenizersBackend
    if "tokenizer.json" not in names:
        loader = transformers.AutoTokenizer
        if "auto_map" in settings and not trust_remote_code:
            raise InputError(f"The tokenizer of {store.label} is its own code. Pass --trust-remote-code.")
        names += [name for name in store.sizes if "/" not in name and name.endswith(".py")]
        names += ["config.json"] if "tokenizer_class" not in settings else []
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_bytes(store.path(name).read_bytes())
        try:
            return loader.from_pretrained(folder, trust_remote_code=trust_remote_code)
        except Exception as error:  # The tokenizers library raises plain Exception.
            raise InputError(
                f"The tokenizer of {store.label} cannot be loaded ({type(error).__name__}: {error}). "
                "Download its tokenizer files again."
            ) from None


def evaluation_chunks(text: str, tokenizer: Tokenizer, length: int, count: int | None = None) -> np.ndarray:
    """The first `count` whole chunks, or all there are, as [chunks, length], by llama-perplexity's rules."""
    start = [] if tokenizer.bos is None else [tokenizer.bos]
    ids = start + tokenizer.encode(text.removesuffix("\n"), parse_special=False)
    if len(ids) < length:
        raise InputError(
            f"The text has {len(ids):,} tokens, and one chunk needs {length:,}. Give a longer one."
        )
    chunks = np.array(ids[: len(ids) // length * length], np.int64).reshape(-1, length)[:count]
    # llama.cpp overwrites the first token rather than shifting the rest.
    if start:
        chunks[:, 0] = start[0]
    return chunks
