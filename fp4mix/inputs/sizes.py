"""Byte counts as people write them."""

import re
from fractions import Fraction

from fp4mix.errors import InputError

_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}
_SIZE = re.compile(r"([0-9]{1,18}(?:\.[0-9]{1,18})?|\.[0-9]{1,18})\s*([a-z]*)")


def parse_size(text: str) -> int:
    """Bytes from `140MB`, `44 GiB` or a plain whole number. MB and GB are powers of 1000."""
    parts = _SIZE.fullmatch(text.strip().lower())
    if parts and parts[2] in ("k", "m", "g", "t"):
        start = parts[1] + parts[2].upper()
        raise InputError(
            f"The size {text!r} is ambiguous. Write {start}B (powers of 1000) or {start}iB (powers of 1024)."
        )
    if not parts or parts[2] not in _UNITS or (_UNITS[parts[2]] == 1 and "." in parts[1]):
        raise InputError(f"{text!r} is not a size. Write it like 140MB, 1.5GB or 44GiB.")
    size = int(Fraction(parts[1]) * _UNITS[parts[2]])
    if size == 0:
        raise InputError(f"The size {text!r} is zero bytes. Write it like 140MB, 1.5GB or 44GiB.")
    return size


def format_size(size: float) -> str:
    """Four significant digits in powers of 1000, such as `47.77 GB`."""
    if abs(size) < 999.5:
        return f"{size:.0f} B"
    for unit in ("kB", "MB", "GB", "TB"):
        size /= 1000
        if abs(size) < 999.95:
            return f"{size:#.4g} {unit}"
    return f"{size:,.0f} TB"
