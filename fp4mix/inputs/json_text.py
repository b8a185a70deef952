"""JSON whose size is checked before any of it is built."""

import json
from collections import Counter
from typing import Any

from fp4mix.errors import InputError

# The index of a trillion-parameter model is about 15 MB and has 150,000 entries.
MAX_JSON_BYTES = 64_000_000
MAX_JSON_VALUES = 4_000_000


def parse_json(data: bytes, label: str, remedy: str = "Mend the file, or download it again.") -> Any:
    """`label` names the file in messages. NaN and Infinity pass, since transformers writes them."""
    if len(data) > MAX_JSON_BYTES:
        raise InputError(f"{label} is over the limit of {MAX_JSON_BYTES:,} bytes for JSON. Is it damaged?")
    if data.startswith(b"version https://git-lfs"):
        raise InputError(f"{label} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    if sum(map(data.count, b",[{")) > MAX_JSON_VALUES:
        raise InputError(f"{label} is over the limit of {MAX_JSON_VALUES:,} JSON values. Is it damaged?")
    try:
        return json.loads(data, object_pairs_hook=unique_keys)
    except UnicodeDecodeError as error:
        raise InputError(f"{label} is not JSON: byte {error.start:,} is not valid Unicode text.") from None
    except RecursionError:
        raise InputError(f"{label} is nested over the limit of Python's stack. Is it damaged?") from None
    except json.JSONDecodeError as error:
        raise InputError(
            f"{label}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}). {remedy}"
        ) from None
    except ValueError as error:
        raise InputError(f"{label}: {error}") from None


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"the key {key[:200]!r} appears twice. Keep one.")
    return mapping
