"""Paths as people type them."""

import errno
import os
from pathlib import Path


def read_path(value: object, key: str, base: Path | None = None) -> str | Path:
    """The path or name with any `~` expanded, and text kept as text. Raises ValueError.

    `base` is where a relative path starts, if not in the current folder.
    """
    if not isinstance(value, str | bytes | os.PathLike):
        raise ValueError(f"`{key}` should be one name or path, but is of type {type(value).__name__}.")
    text = os.fsdecode(value)
    if not text.strip():
        raise ValueError(f"`{key}` is empty. Give a name or a path.")
    if "\0" in text:
        raise ValueError(f"`{key}` holds a zero byte, which no path can. Remove it.")
    expanded = os.path.expanduser(text)
    place = (base or Path()) / expanded
    if expanded.startswith("~") and not os.path.exists(place):
        raise ValueError(
            f"`{key}` is {text!r}, and there is no user {Path(text).parts[0][1:]!r}. Write ~/{text[1:]} "
            f"for your home folder, or ./{text}."
        )
    try:
        place.stat()
    except UnicodeEncodeError:
        raise ValueError(f"this locale cannot spell `{key}`, {text!a}. Set LC_ALL=C.UTF-8.") from None
    except OSError as error:
        if error.errno in (errno.ELOOP, errno.ENAMETOOLONG):
            raise ValueError(f"`{key}` cannot be {text[:80]!r}: {error.strerror}. Check the path.") from None
    # Path drops the ./ of ./~name, and a second expansion would then look for that user.
    if str(Path(expanded)).startswith("~"):
        expanded = str(place.absolute())
    return Path(expanded) if isinstance(value, os.PathLike) else expanded
