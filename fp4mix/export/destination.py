"""The output folder: where it may be, what it holds, and which export may replace that."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from fp4mix.checkpoint.store import FileStore, FolderStore
from fp4mix.errors import InputError
from fp4mix.export.options import Overwrite
from fp4mix.inputs.records import NewerVersionError
from fp4mix.output.manifest import MANIFEST_NAME, Manifest, SourceRecord, can_share, read_manifest

WORK_SUFFIX = ".fp4mix-partial"
# A variant's work takes this name once it has verified, and keeps it until it is all in the output.
PUBLISHING = "fp4mix-publishing-"


def work_folder(output: Path) -> Path:
    """Beside the output, so that publishing is a rename."""
    return output.parent / (output.name + WORK_SUFFIX)


def nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if os.path.exists(folder))


def check_place(output: Path, source: FileStore) -> None:
    if output.is_mount() or output == Path.cwd():
        kind = "a mount point" if output.is_mount() else "the current folder"
        raise InputError(f"{output} is {kind}, which a rename cannot replace. Choose a folder inside it.")
    work, parent = work_folder(output), nearest_existing(output.parent)
    if isinstance(source, FolderStore):
        folder = source.place.resolve()
        for place in (output, work):
            if place.is_relative_to(folder) or folder.is_relative_to(place):
                raise InputError(
                    f"The output {place} and the source {folder} overlap, and the source is never written "
                    "to. Choose a folder outside it."
                )
    for folder in (parent, *filter(os.path.isdir, [output]), *filter(os.path.lexists, [work])):
        if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
            raise InputError(f"{folder} is not a folder that you can write to. Choose another output.")
    if len(os.fsencode(work.name)) > os.pathconf(parent, "PC_NAME_MAX"):
        raise InputError(f"The name of {output} leaves no room for {WORK_SUFFIX}. Choose a shorter one.")
    if work.exists() and work.stat().st_dev != parent.stat().st_dev:
        raise InputError(f"{work} is on another disk than {output}, so no rename joins them. Remove it.")


def readable_manifest(output: Path) -> Manifest | None:
    """None if it is missing or damaged. Then no file is known to be ours."""
    with suppress(InputError):
        return read_manifest(output)
    return None


def arriving_export(output: Path) -> Path | None:
    """The files that a kill left on their way into the output. A dry run leaves them there."""
    manifests = work_folder(output).glob(f"{PUBLISHING}*/files/{MANIFEST_NAME}")
    return next((path.parent for path in manifests), None)


def holds_variant(output: Path, name: str, fingerprint: str) -> bool:
    manifest = readable_manifest(output)
    variant = manifest.variant(name) if manifest else None
    if not (manifest and variant and variant.fingerprint == fingerprint):
        return False
    files = manifest.side_files | variant.files
    return all(
        (output / name).is_file() and (output / name).stat().st_size == files[name].size for name in files
    )


def check_destination(
    output: Path, source: SourceRecord, target: str, variant: str, overwrite: Overwrite
) -> None:
    if not output.exists() or (output.is_dir() and not any(output.iterdir())):
        return
    arriving = arriving_export(output)
    if not (arriving or (output / MANIFEST_NAME).is_file()):
        raise InputError(
            f"{output} already exists and is not an export of fp4mix, and --overwrite replaces only those. "
            "Choose another output, or remove it yourself."
        )
    try:
        old = read_manifest(arriving or output)
    except InputError as error:
        if overwrite is Overwrite.ALWAYS and not isinstance(error, NewerVersionError):
            return
        raise
    shares, held = can_share(old, source, target), old.variants[0].target
    if not shares and any(each.target == "gguf" and each.name != variant for each in old.variants):
        raise InputError(
            f"{output} holds GGUF files of {old.source.name}, and only GGUF files of the same weights under "
            "the same name can join them. Choose another output, or remove the folder yourself."
        )
    is_own = shares or (old.source.name == source.name and held == target == "vllm")
    if (old.variant(variant) or not shares) and overwrite < (Overwrite.OWN if is_own else Overwrite.ALWAYS):
        raise InputError(
            f"{output} already holds a finished export of {old.source.name}. Choose another output, or pass "
            "--overwrite (`overwrite: true` in a job list)."
        )
