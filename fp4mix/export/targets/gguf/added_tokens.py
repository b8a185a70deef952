"""The tokens that transformers adds to a tokenizer.json, from the files beside it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fp4mix.checkpoint.source import read_json
from fp4mix.checkpoint.store import FileStore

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
