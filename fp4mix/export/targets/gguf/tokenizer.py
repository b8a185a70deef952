"""A tokenizer.json as GGUF metadata.

llama.cpp has a fixed set of tokenizers, chosen by name. One that is not quite the source's still loads, and
splits text wrongly, so anything not recognised here is refused.
"""

from __future__ import annotations

import json
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fp4mix.checkpoint.gguf_writer import gguf_package
from fp4mix.checkpoint.side_files import require_whole
from fp4mix.checkpoint.source import CONFIG_NAME, read_json
from fp4mix.checkpoint.store import FileStore
from fp4mix.errors import InputError
from fp4mix.models.gguf import USE_CONVERTER

_TOKENIZER = "tokenizer.json"
_SETTINGS = re.compile(
    r"(tokenizer|tokenizer_config|chat_template)\.json|(chat_template|additional_chat_templates/[^/]+)\.jinja"
)
_SPACE = "▁"
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
# llama.cpp prints no control token, and its parser for Gemma 4's replies must see these.
_GEMMA4_VISIBLE = re.compile(
    r'<\|(channel|tool_call|tool_response)>|<(channel|tool_call|tool_response)\|>|<\|"\|>'
)

_GPT2_WORDS = "byte-level words"
_DIGITS = "single digits"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*|"
_MARKS, _SPACES = r"| ?[^\s\p{L}\p{N}]+", r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3_WORDS = _WORDS + r"\p{N}{1,3}" + _MARKS + r"[\r\n]*" + _SPACES
# llama.cpp's name for a way to split text, and for whether a word in the vocabulary skips the merges.
_SPLITTERS: dict[tuple[tuple[str, ...], bool], str] = {
    ((_GPT2_WORDS,), False): "gpt-2",
    ((_DIGITS, _GPT2_WORDS), False): "smollm",
    ((_LLAMA3_WORDS,), True): "llama-bpe",
    ((_LLAMA3_WORDS,), False): "smaug-bpe",
    ((_WORDS + r"\p{N}" + _MARKS + r"[\r\n]*" + _SPACES,), False): "qwen2",
    ((_CASED_WORDS + r"\p{N}" + _MARKS + r"[\r\n/]*" + _SPACES,), True): "tekken",
}


def tokenizer_files(store: FileStore) -> list[str]:
    return [*filter(_SETTINGS.fullmatch, store.sizes), *read_settings(store)[1]]


def add_tokenizer(writer: Any, store: FileStore, vocabulary_size: int) -> None:
    """Add to a GGUFWriter one token for each row of the embeddings, the special ids and the chat template."""
    if _TOKENIZER not in store.sizes:
        raise InputError(
            f"{store.label} has no {_TOKENIZER}, and a GGUF file holds its tokenizer. Add the model's own."
        )
    tokenizer = read_json(store, _TOKENIZER)
    require_whole(store, [name for name in store.sizes if name.endswith(".jinja")])
    try:
        _add_vocabulary(writer, store, tokenizer, vocabulary_size)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise InputError(
            f"The tokenizer files of {store.label} are damaged ({type(error).__name__}: {error}). "
            "Download them again."
        ) from None


def _add_vocabulary(writer: Any, store: FileStore, tokenizer: dict[str, Any], size: int) -> None:
    model, is_gemma4 = tokenizer["model"], writer.arch == "gemma4"
    if model.get("type", "BPE") != "BPE":
        raise InputError(
            f"{store.label} has a {model['type']} tokenizer, and only BPE is converted. {USE_CONVERTER}"
        )
    settings, _ = read_settings(store)
    tokenizer["added_tokens"] = added_tokens(tokenizer, settings, size)
    tokens, kinds = _tokens(tokenizer, size, store.label, is_gemma4)
    by_pieces = bool(model.get("byte_fallback"))
    merges_by_score = by_pieces and not is_gemma4
    if by_pieces:
        adds_space = _adds_space(tokenizer, store.label)
        if adds_space and is_gemma4:
            raise _unknown_splitting(store.label)
        writer.add_tokenizer_model("gemma4" if is_gemma4 else "llama")
        writer.add_token_scores(_scores(tokens, model["merges"]))
        writer.add_add_space_prefix(adds_space)
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_splitter(tokenizer, store.label))
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)

    # In transformers the file wins over the settings' template, and in the gguf package it loses.
    if "chat_template.jinja" in store.sizes:
        # The package reads no template at all beside empty settings.
        settings = {key: settings[key] for key in settings.keys() - {"chat_template"}} | {
            "backend": "tokenizers"
        }
    with tempfile.TemporaryDirectory() as folder:
        documents = {_TOKENIZER: tokenizer, SETTINGS_NAME: settings}
        for name in {CONFIG_NAME, *filter(_SETTINGS.fullmatch, store.sizes)} - documents.keys():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).symlink_to(store.path(name).absolute())
        for name, document in documents.items():
            Path(folder, name).write_text(json.dumps(document))
        special = gguf_package().SpecialVocab(folder, load_merges=not merges_by_score, n_vocab=size)
    # Unless told, llama.cpp guesses from the tokenizer's name. Gemma does not work without the token.
    special.add_special_token["bos"] = is_gemma4 or special.add_special_token.get("bos", False)
    special.add_to_gguf(writer, quiet=True)


def _tokens(
    tokenizer: Mapping[str, Any], size: int, label: str, is_gemma4: bool
) -> tuple[list[str], list[int]]:
    model = tokenizer["model"]
    found = {index: (token, _NORMAL) for token, index in model["vocab"].items()}
    if model.get("byte_fallback"):
        bytes_ = (f"<0x{byte:02X}>" for byte in range(256))
        found |= {model["vocab"][token]: (token, _BYTE) for token in bytes_ if token in model["vocab"]}
    for added in tokenizer.get("added_tokens") or ():
        token = added["content"]
        if token == model.get("unk_token"):
            kind = _UNKNOWN
        elif added.get("special") and not (is_gemma4 and _GEMMA4_VISIBLE.fullmatch(token)):
            kind = _CONTROL
        else:
            # llama.cpp looks for user-defined tokens in the text as it is, where no space is written so.
            kind = _NORMAL if _SPACE in token and added["id"] in found else _USER_DEFINED
        found[added["id"]] = (token, kind)
    if max(found) >= size:
        raise InputError(
            f"{_TOKENIZER} of {label} has token {max(found):,}, but the model has {size:,} embeddings. "
            "Put the model's own tokenizer files in its folder."
        )
    listed = [found.get(index) or (f"[PAD{index}]", _UNUSED) for index in range(size)]
    return [token for token, _ in listed], [kind for _, kind in listed]


def _scores(tokens: list[str], merges: list[Any]) -> list[float]:
    """llama.cpp joins the pair that makes the highest score, which is thus the one merged first."""
    ranks: dict[str, int] = {}
    for rank, merge in enumerate(merges):
        ranks.setdefault("".join(merge.split(" ") if isinstance(merge, str) else merge), rank)
    return [-float(ranks.get(token, len(merges))) for token in tokens]


def _steps(tokenizer: Mapping[str, Any], stage: str) -> list[dict[str, Any]]:
    step = tokenizer.get(stage)
    if step and step["type"] == "Sequence":
        return list(step.get("normalizers") or step.get("pretokenizers") or ())
    return [step] if step else []


def _unknown_splitting(label: str) -> InputError:
    return InputError(
        f"{_TOKENIZER} of {label} splits text in a way that fp4mix does not know. {USE_CONVERTER}"
    )


def _splitter(tokenizer: Mapping[str, Any], label: str) -> str:
    splits = []
    steps = _steps(tokenizer, "pre_tokenizer")
    for step in steps:
        match step:
            case {"type": "ByteLevel", "add_prefix_space": False}:
                splits += [_GPT2_WORDS] if step.get("use_regex", True) else []
            case {"type": "Digits", "individual_digits": True}:
                splits.append(_DIGITS)
            case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
                splits.append(pattern)
            case _:
                raise _unknown_splitting(label)
    name = _SPLITTERS.get((tuple(splits), bool(tokenizer["model"].get("ignore_merges"))))
    # llama.cpp never normalises. Its own converter lets NFC pass too, since nearly all text is in that form.
    normalises = any(step["type"] != "NFC" for step in _steps(tokenizer, "normalizer"))
    if name is None or normalises or steps[-1]["type"] != "ByteLevel":
        raise _unknown_splitting(label)
    return name


def _adds_space(tokenizer: Mapping[str, Any], label: str) -> bool:
    """Whether a tokenizer that writes spaces as ▁ starts the text with one."""
    adds = replaces = False
    for step in _steps(tokenizer, "normalizer") + _steps(tokenizer, "pre_tokenizer"):
        match step:
            case {"type": "Prepend", "prepend": "▁"}:
                adds = True
            case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
                replaces = True
            case {"type": "Metaspace", "replacement": "▁", "split": False}:
                adds, replaces = adds or step.get("prepend_scheme") != "never", True
            case {"type": "Split", "pattern": {"String": " "}} if replaces:
                # No space is left to split at.
                pass
            case _:
                raise _unknown_splitting(label)
    if not replaces:
        raise _unknown_splitting(label)
    return adds


SETTINGS_NAME = "tokenizer_config.json"
_SPECIAL_TOKENS, _ADDED_TOKENS = "special_tokens_map.json", "added_tokens.json"
_DECODER = "added_tokens_decoder"
# In the order in which transformers adds them.
_ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))


def read_settings(store: FileStore) -> tuple[dict[str, Any], list[str]]:
    """The tokenizer's settings, and the names of the older files that add to them."""

    def read(name: str) -> dict[str, Any]:
        return read_json(store, name) if name in store.sizes else {}

    settings = read(SETTINGS_NAME)
    if _DECODER in settings:
        return settings, []
    older = {
        _SPECIAL_TOKENS: {
            key: token
            for key, token in read(_SPECIAL_TOKENS).items()
            if _text(token) != _text(settings.get(key))
        },
        _ADDED_TOKENS: {_ADDED_TOKENS: tokens} if (tokens := read(_ADDED_TOKENS)) else {},
    }
    return settings | older[_SPECIAL_TOKENS] | older[_ADDED_TOKENS], [name for name in older if older[name]]


def added_tokens(
    tokenizer: Mapping[str, Any], settings: Mapping[str, Any], size: int
) -> list[dict[str, Any]]:
    """As tokenizer.json would list them. A token that is new takes the next id, whatever id it claims."""
    vocabulary = tokenizer["model"]["vocab"]
    added = {token["content"]: token for token in tokenizer.get("added_tokens") or ()}
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    named = [settings.get(key) for key in (*_ROLES, *(key for key in settings if key.endswith("_token")))]
    named += extra.values() if isinstance(extra, dict) else extra
    special = [text for text in map(_text, named) if text and isinstance(text, str)]

    numbered = sorted(settings.get(_DECODER, {}).items(), key=lambda item: int(item[0]))
    wanted = {token["content"]: bool(token.get("special")) for _, token in numbered}
    older = settings.get(_ADDED_TOKENS, {})
    wanted |= {text: text in special for text in sorted(older, key=older.get) if text not in added}
    wanted |= {text: True for text in special if text not in added and text not in wanted}

    next_id = max([len(vocabulary), *(token["id"] + 1 for token in added.values())])
    for text, is_special in wanted.items():
        index = added[text]["id"] if text in added else vocabulary.get(text, next_id)
        next_id += index == next_id
        # A token without an embedding, often a padding token, never reaches the model.
        if index < size:
            added[text] = {"id": index, "content": text, "special": is_special}
    return list(added.values())


def _text(token: Any) -> Any:
    return token.get("content", token) if isinstance(token, dict) else token
