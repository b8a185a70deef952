"""Source files as calibration text, and how a folder of them is told from a dataset with a few scripts."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from fp4mix.calibration.data.files import data_names, kind_of, read_records
from fp4mix.calibration.data.rows import Records
from fp4mix.errors import InputError

_CODE = re.compile(
    r"\.(py|pyi|pyx|[cm]?js|[jt]sx|ts|vue|svelte|html|s?css|[ch]|[ch]pp|cc|cxx|cuh?|cs|fs|java|kt|scala|groovy"
    r"|go|rs|zig|swift|mm?|dart|rb|php|pl|pm|lua|r|jl|hs|ml|exs?|erl|clj|lisp|el|sql|(ba|z)?sh|ps1|f90|asm|s?v"
    r"|vhd|sol|proto|tf|lean|nix|cmake)$",
    re.IGNORECASE,
)
_DOCUMENTS = (".md", ".rst", ".tex", ".yaml", ".yml", ".toml")
# Hidden, installed or generated.
_FOREIGN = re.compile(r"(^|/)(\.|(node_modules|site-packages|__pycache__)/)|(\.min\.\w+|-lock\.\w+)$")

_log = logging.getLogger(__name__)


def code_names(folder: Path, names: Iterable[str], image_suffixes: tuple[str, ...]) -> list[str]:
    """The folder's source files and documents. Empty if it is rather a dataset."""

    def size(files: Sequence[str]) -> int:
        return sum((folder / name).stat().st_size for name in files)

    own = [name for name in names if not _FOREIGN.search(name) and (folder / name).is_file()]
    code, data = [name for name in own if _CODE.search(name)], data_names(own)
    documents = [name for name in own if name.lower().endswith(_DOCUMENTS)]
    images = [name for name in own if name.lower().endswith(image_suffixes)]
    is_code = len(code) > len(data) + len(images) and size(code) > size(data)
    # A dataset's card does not make it a folder of documents.
    is_prose = not (data or images) and len(set(documents) - {"README.md"}) >= max(1, len(own) / 2)
    if is_code and data:
        _log.warning(f"{folder} is read as code, without {', '.join(data)[:200]}. A glob can name those.")
    return sorted(code + documents) if is_code or is_prose else []


def records_of_files(paths: Iterable[Path], column: str | None) -> Records:
    """Among many source files, one that is not text is a broken row. Damaged data files are refused."""
    for path in paths:
        try:
            yield from read_records(path, column)
        except InputError as error:
            if kind_of(path.name):
                raise
            yield str(path), ValueError(str(error).removeprefix(str(path)).lstrip(":, "))
