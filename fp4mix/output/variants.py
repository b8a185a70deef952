"""Find the quantized models in what `verify` or `eval` is given, whoever made it."""

from __future__ import annotations

from pathlib import Path

from fp4mix.checkpoint.gguf_source import SUFFIX, holds_only_gguf, open_gguf_file
from fp4mix.checkpoint.source import open_store
from fp4mix.checkpoint.store import FileStore, FolderStore
from fp4mix.errors import InputError
from fp4mix.output.manifest import MANIFEST_NAME, Manifest, parse_manifest

VLLM_VARIANT = "vllm"


def open_output(output: str | Path, variant: str | None) -> tuple[FileStore, str | None]:
    """A folder, a Hub id or one GGUF file, and the variant asked for. A file stands for its own variant."""
    file = open_gguf_file(output, None)
    if file is None:
        return open_store(output), variant
    if variant is not None:
        raise InputError(f"{output} is one file. Pass its folder, or leave --variant out.")
    is_in_export = (file.folder / MANIFEST_NAME).is_file()
    return FolderStore(file.folder) if is_in_export else file, file.label


def find_manifest(store: FileStore) -> Manifest | None:
    if MANIFEST_NAME not in store.sizes:
        return None
    return parse_manifest(store.path(MANIFEST_NAME).read_bytes(), f"{MANIFEST_NAME} in {store.label}")


def source_revision(manifest: Manifest | None, source: str | Path, asked: str | None) -> str | None:
    """The commit that the export was made from, unless another is asked for. The branch may have moved."""
    is_recorded = manifest and manifest.source.name == source and not Path(source).exists()
    return asked or (manifest.source.revision if manifest and is_recorded else None)


def find_variants(store: FileStore, manifest: Manifest | None, wanted: str | None) -> dict[str, str | None]:
    """Each variant's GGUF file by its name, or None for a checkpoint for vLLM.

    `wanted` is a variant's name, its file's or its recipe's.
    """
    variants: dict[str, str | None]
    if manifest:
        variants = {
            variant.name: next(iter(variant.files), None) if variant.target == "gguf" else None
            for variant in manifest.variants
        }
    elif holds_only_gguf(store):
        variants = {name: name for name in store.sizes if name.endswith(SUFFIX) and "imatrix" not in name}
    else:
        variants = {VLLM_VARIANT: None}
    if not variants:
        raise InputError(f"{store.label} holds no model. Pass the folder that `fp4mix export` wrote.")
    if wanted is None:
        return variants
    recipes = {each.name: each.recipe.get("name") for each in (manifest.variants if manifest else ())}
    for name, file in variants.items():
        if wanted.lower() in (str(word).lower() for word in (name, file, recipes.get(name)) if word):
            return {name: file}
    if wanted.endswith(SUFFIX) and wanted in store.sizes:
        return {wanted: wanted}
    raise InputError(f"{store.label} has no variant {wanted!r}. Choose from: {', '.join(variants)}.")
