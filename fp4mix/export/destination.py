"""The output folder: what may be written there, and how finished work appears in it."""

from __future__ import annotations

import os
from pathlib import Path

from fp4mix.checkpoint.store import FileStore, FolderStore
from fp4mix.errors import InputError
from fp4mix.evaluation.report import read_report, write_report
from fp4mix.export.card import write_card
from fp4mix.export.manifest import (
    MANIFEST_NAME,
    Manifest,
    SourceRecord,
    can_share,
    merge_manifests,
    read_manifest,
    write_manifest,
)


def work_folder(output: Path) -> Path:
    """Beside the output, so that publishing is a rename."""
    return output.with_name(f"{output.name}.fp4mix-partial")


def nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if os.path.exists(folder))


def check_place(output: Path, source: FileStore) -> None:
    if isinstance(source, FolderStore):
        folder = source.place.resolve()
        if output.is_relative_to(folder) or folder.is_relative_to(output):
            raise InputError(
                f"The output {output} and the source {folder} overlap, and the source is never written to. "
                "Choose a folder outside it."
            )
    if output.is_mount() or output == Path.cwd():
        kind = "a mount point" if output.is_mount() else "the current folder"
        raise InputError(f"{output} is {kind}, which a rename cannot replace. Choose a folder inside it.")
    parent = nearest_existing(output.parent)
    if not (parent.is_dir() and os.access(parent, os.W_OK | os.X_OK)):
        raise InputError(f"{parent} is not a folder that you can write to. Choose another output.")


def _existing(output: Path) -> Manifest | None:
    return read_manifest(output) if (output / MANIFEST_NAME).is_file() else None


def holds_variant(output: Path, name: str, fingerprint: str) -> bool:
    manifest = _existing(output)
    variant = manifest.variant(name) if manifest else None
    if not (manifest and variant and variant.fingerprint == fingerprint):
        return False
    files = manifest.side_files | variant.files
    return all(
        (output / name).is_file() and (output / name).stat().st_size == files[name].size for name in files
    )


def check_destination(output: Path, source: SourceRecord, target: str, variant: str, overwrite: bool) -> None:
    if not output.exists() or (output.is_dir() and not any(output.iterdir())):
        return
    if not (output / MANIFEST_NAME).is_file():
        raise InputError(
            f"{output} already exists and is not an export of fp4mix, and --overwrite replaces only those. "
            "Choose another output, or remove it yourself."
        )
    try:
        old = read_manifest(output)
    except InputError:
        if overwrite:
            return
        raise
    shares = can_share(old, source, target)
    if not shares and any(each.target == "gguf" and each.name != variant for each in old.variants):
        raise InputError(
            f"{output} holds GGUF files of {old.source.name}, and only GGUF files of the same weights under "
            "the same name can join them. Choose another output, or remove the folder yourself."
        )
    if not overwrite and (old.variant(variant) or not shares):
        raise InputError(
            f"{output} already holds a finished export. Choose another output, or pass --overwrite."
        )


def publish(staged: Path, output: Path) -> None:
    """Make the verified folder the output, or add its variant to those that are there."""
    new = read_manifest(staged)
    try:
        old = _existing(output)
    except InputError:
        old = None  # Only --overwrite gets this far with a damaged manifest.
    for path in staged.rglob("*"):
        _sync(path)
    if old and can_share(old, new.source, new.variants[0].target):
        _add_variant(staged, new, output, old)
        return
    replaced = staged.with_name("replaced")
    if output.exists():
        output.rename(replaced)
    try:
        staged.rename(output)
    except BaseException:
        if replaced.exists() and not output.exists():
            replaced.rename(output)
        raise
    _sync(output.parent)


def _add_variant(staged: Path, new: Manifest, output: Path, old: Manifest) -> None:
    merged = merge_manifests(old, new)
    report, earlier = read_report(staged), read_report(output)
    for name in new.files:
        (output / name).parent.mkdir(parents=True, exist_ok=True)
        os.replace(staged / name, output / name)
    write_manifest(output, merged)
    for name in old.files.keys() - merged.files.keys():
        (output / name).unlink(missing_ok=True)
    if report:
        for variant in earlier.variants if earlier else ():
            if merged.variant(variant.name) and not report.variant(variant.name):
                report = report.with_variant(variant)
        write_report(output, report)
    write_card(output)
    _sync(output)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
