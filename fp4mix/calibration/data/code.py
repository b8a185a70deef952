"""Source files as calibration text, and how a folder of them is told from a dataset with a few scripts."""

from __future__ import annotations

import re
from collections.abc import Iterable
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
# What a project of code keeps about itself, in the formats of data.
_SETTINGS = re.compile(
    r"(^|/)(package|composer|\w*config[\w.]*)\.json$|(CMakeLists|NOTICE|requirements-\w+)\.txt$"
)
# A data file where a dataset would keep it counts for this many source files.
_WORTH_OF_DATA = 10


def code_names(
    folder: Path, names: Iterable[str], image_suffixes: tuple[str, ...]
) -> tuple[list[str], list[str]]:
    """The folder's source files and documents, unless it is rather a dataset, and a warning if in doubt."""

    def size(files: Iterable[str]) -> int:
        return sum((folder / name).stat().st_size for name in files)

    own = {name for name in names if not _FOREIGN.search(name) and (folder / name).is_file()}
    own = {name for name in own if not _SETTINGS.search(name)}
    code, data = set(filter(_CODE.search, own)), data_names(own)
    documents = {name for name in own if name.lower().endswith(_DOCUMENTS)}
    images = {name for name in own if name.lower().endswith(image_suffixes)}
    others = own.difference(code, data, documents, images)
    worth = sum(_WORTH_OF_DATA if name.startswith("data/") or "/" not in name else 1 for name in data)
    beats_data = len(code) > worth + len(images) and size(code) > size(data)
    if beats_data and (len(code) >= len(others) or size(code) > size(others)):
        unread = ", ".join(data)[:200]
        doubt = f"The folder is read as code, without its data files ({unread}). A glob can name those."
        return sorted(code | documents), [doubt] if data else []
    # A dataset's card does not make it a folder of documents.
    if not (data or images) and len(documents - {"README.md"}) >= max(1, len(own) / 2):
        return sorted(code | documents), []
    doubt = f"The folder is read as a dataset, without its {len(code):,} source files. A glob can name those."
    return [], [doubt] if len(code) > max(2, len(data)) else []


def records_of_files(paths: Iterable[Path], column: str | None) -> Records:
    """Among many source files, one that is not text is a broken row. Damaged data files are refused."""
    for path in paths:
        try:
            yield from read_records(path, column)
        except InputError as error:
            if kind_of(path.name):
                raise
            yield str(path), ValueError(str(error).removeprefix(str(path)).lstrip(":, "))
