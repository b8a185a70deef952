"""The manifest: what an export was made from, and the hash of every file that shapes the model."""

from __future__ import annotations

import hashlib
import platform
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, field_serializer

from fp4mix.errors import InputError
from fp4mix.inputs.records import Record, parse_record, replace_text
from fp4mix.output.report import REPORT_NAME, REPORT_PAGE_NAME

MANIFEST_NAME = "fp4mix-manifest.json"
MANIFEST_VERSION = 2
CARD_NAME = "README.md"
SOURCE_CARD_NAME = "SOURCE_README.md"
# `eval` and users edit these, so the manifest holds no hash of them.
UNHASHED_NAMES = (CARD_NAME, REPORT_NAME, REPORT_PAGE_NAME)


def _stays_inside(name: str) -> str:
    if "\\" in name or "\0" in name or {"", ".", ".."} & set(name.split("/")):
        raise ValueError("a file's name must be a relative path inside the folder")
    return name


FileName = Annotated[str, AfterValidator(_stays_inside)]


class FileRecord(Record):
    size: int = Field(ge=0)
    sha256: str = Field(pattern="^[0-9a-f]{64}$")


class SourceRecord(Record):
    # A Hub id or a folder's base name.
    name: str
    repo_id: str | None = None
    revision: str | None = None
    tensor_bytes: int
    # For GGUF: a hash of a sample of the weights, which tells apart models of one name and size.
    sample_sha256: str | None = None


class DataRecord(Record):
    # "builtin", a dataset id or a file's base name.
    name: str
    samples: int
    tokens: int


class CalibrationRecord(Record):
    # The sources' names.
    data: str
    samples: int
    seq_len: int
    tokens: int
    sha256: str
    # Only of a mixture.
    sources: list[DataRecord] = Field(default_factory=list, exclude_if=lambda sources: not sources)


class ComponentRecord(Record):
    """One row of the plan's table: the tensors of one component that share a format."""

    component: str
    format: str
    tensors: int
    parameters: int
    bytes: int


class Variant(Record):
    """One quantized model. A vLLM folder holds one, and a GGUF folder one for each preset."""

    name: str
    target: Literal["vllm", "gguf"]
    recipe: dict[str, Any]
    # What shaped the bytes besides the recipe.
    options: dict[str, Any] = Field(default_factory=dict)
    calibration: CalibrationRecord | None = None
    # A hash of all the inputs: an export with the same one need not run again.
    fingerprint: str
    tools: dict[str, str]
    components: list[ComponentRecord]
    files: dict[FileName, FileRecord]

    @property
    def file_bytes(self) -> int:
        """Of the weight files. A GGUF variant's first file is its model."""
        names = [name for name in self.files if name.endswith(".safetensors")] or list(self.files)[:1]
        return sum(self.files[name].size for name in names)

    @property
    def tensor_bytes(self) -> int:
        return sum(row.bytes for row in self.components)

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.tensor_bytes / max(1, sum(row.parameters for row in self.components))


class Manifest(Record):
    version: int = 1
    source: SourceRecord
    variants: list[Variant] = Field(min_length=1)
    # Copied from the source unchanged, and shared by the variants.
    side_files: dict[FileName, FileRecord] = Field(default_factory=dict)

    @field_serializer("version")
    def _oldest_version(self, _: int) -> int:
        """Only a mixture needs version 2, so that earlier releases still read every other export."""
        return 2 if any(each.calibration and each.calibration.sources for each in self.variants) else 1

    @property
    def files(self) -> dict[str, FileRecord]:
        """Every hashed file."""
        own = {name: file for variant in self.variants for name, file in variant.files.items()}
        return dict(sorted((self.side_files | own).items()))

    def variant(self, name: str) -> Variant | None:
        return next((variant for variant in self.variants if variant.name == name), None)

    def only(self, name: str) -> Manifest:
        """The manifest of one variant alone."""
        if (variant := self.variant(name)) is None:
            names = ", ".join(variant.name for variant in self.variants)
            raise InputError(f"The export has no variant {name!r}. Choose from: {names}.")
        return self.model_copy(update={"variants": [variant]})

    def to_json(self) -> str:
        return self.model_dump_json(indent=2) + "\n"


def record_file(path: Path) -> FileRecord:
    """Hash a file. The GIL is released meanwhile, so threads can hash several."""
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
        return FileRecord(size=file.tell(), sha256=digest.hexdigest())


def record_bytes(data: bytes) -> FileRecord:
    return FileRecord(size=len(data), sha256=hashlib.sha256(data).hexdigest())


def tool_versions(packages: Iterable[str]) -> dict[str, str]:
    """The versions of fp4mix, Python and these installed packages, none of which is imported."""
    return {name: metadata.version(name) for name in ("fp4mix", *packages)} | {
        "python": platform.python_version()
    }


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST_NAME
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Pass the folder that `fp4mix export` wrote.")
    if not path.is_file():
        raise InputError(f"{folder} has no {MANIFEST_NAME}. Pass a folder that `fp4mix export` wrote.")
    return parse_manifest(path.read_bytes(), path)


def parse_manifest(data: bytes, where: object) -> Manifest:
    remedy = "Restore the file, or export again."
    return parse_record(Manifest, data, where=where, version=MANIFEST_VERSION, remedy=remedy)


def write_manifest(folder: Path, manifest: Manifest) -> None:
    replace_text(folder / MANIFEST_NAME, manifest.to_json())


def can_share(old: Manifest, source: SourceRecord, target: str) -> bool:
    """Whether a new variant may join these: only GGUF files of one model stand side by side."""
    keys = ("name", "tensor_bytes", "sample_sha256")
    same_model = all(getattr(old.source, key) == getattr(source, key) for key in keys)
    return same_model and target == "gguf" and all(variant.target == "gguf" for variant in old.variants)


def merge_manifests(old: Manifest, new: Manifest) -> Manifest:
    """The new variants, and the old ones that keep their name and their files to themselves."""
    if not all(can_share(old, new.source, variant.target) for variant in new.variants):
        raise InputError(
            f"An export of {new.source.name} cannot join the export of {old.source.name}: only GGUF files "
            "of one model share a folder. Choose another folder."
        )
    taken = new.files.keys()
    kept = [
        variant
        for variant in old.variants
        if new.variant(variant.name) is None and taken.isdisjoint(variant.files)
    ]
    return Manifest(
        source=new.source.model_copy(update={"repo_id": new.source.repo_id or old.source.repo_id}),
        variants=sorted([*kept, *new.variants], key=lambda variant: variant.name),
        side_files=dict(sorted((old.side_files | new.side_files).items())),
    )
