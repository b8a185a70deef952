"""Moving a verified export into its output, of which only what fp4mix wrote is ever removed.

Renaming the work to `fp4mix-publishing-VARIANT` settles the matter. Every step after that can be repeated,
so the next run completes what a kill cut short. The user's files never leave the output.
"""

from __future__ import annotations

import filecmp
import logging
import os
import shutil
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path

from fp4mix.checkpoint.source import CONFIG_NAME, NUMBERED_SHARD, SINGLE_SHARD_NAME
from fp4mix.errors import InputError
from fp4mix.export.destination import PUBLISHING, arriving_export, readable_manifest, work_folder
from fp4mix.export.job import Job
from fp4mix.export.options import Overwrite
from fp4mix.export.workspace import Workspace, locked
from fp4mix.inputs.records import Record
from fp4mix.output.card import read_card, updated_card
from fp4mix.output.manifest import (
    CARD_NAME,
    MANIFEST_NAME,
    UNHASHED_NAMES,
    FileRecord,
    Manifest,
    can_share,
    merge_manifests,
    read_manifest,
    record_file,
    write_manifest,
)
from fp4mix.output.markdown import is_unedited
from fp4mix.output.report import read_report, write_report

_log = logging.getLogger(__name__)

_DOCUMENTS = (MANIFEST_NAME, *UNHASHED_NAMES)
_JOURNAL_NAME = "outgoing.json"
# They make a folder look finished and loadable, so they leave first and arrive last.
_RANK = {MANIFEST_NAME: 2, CONFIG_NAME: 1}


class _Outgoing(Record):
    """The names to clear in the output, each with what the old manifest says of it."""

    files: dict[str, FileRecord | None]


def check_replaceable(job: Job, wanted: Iterable[str] | None = None) -> _Outgoing:
    """What has to leave the output. Anything of the user's among it takes --overwrite."""
    output, target = job.output, job.target
    job.check_destination()
    names = {*(wanted or (*target.side_files(), *(layout.name for layout in target.layouts())))}
    old = readable_manifest(output)
    listed = old.files if old else {}
    if old and _joins(job, old):
        # These will be merged, so one that cannot be read is refused now.
        read_card(output), read_report(output)
        replaced = old.variant(target.variant)
        stale = {MANIFEST_NAME, *replaced.files} if replaced else set()
    else:
        # Loaders would take a stray shard for one of the new export's.
        shards = (
            name for name in _entries(output) if name == SINGLE_SHARD_NAME or NUMBERED_SHARD.search(name)
        )
        stale = {*_DOCUMENTS, *listed, *shards}
    # The command's own inputs stay, even those that an earlier export wrote.
    data = (source.location for source in job.plan.recipe.calibration.sources)
    inputs = (job.options.recipe, job.options.imatrix, *data)
    used = {Path(path).resolve() for path in inputs if path}
    stale = {name for name in stale if output / name not in used}
    files = {name: None if output / name in used else listed.get(name) for name in sorted(names | stale)}
    if job.options.overwrite is not Overwrite.ALWAYS and not arriving_export(output):
        for name, record in files.items():
            if (path := _occupant(output, name)) and not _is_ours(output, path, record):
                raise InputError(
                    f"{path} is in the way of this export, and was added or changed since the last. Move "
                    "it, delete it if it is only damaged, or pass --overwrite (`overwrite: true` in a job "
                    "list), which only renames it."
                )
    return _Outgoing(files=files)


def publish(job: Job, workspace: Workspace) -> list[str]:
    """Make the verified files the output, or add their variant to it. Returns warnings."""
    output, staged = job.output, workspace.files
    _complete_pending(output)
    new, old = read_manifest(staged), readable_manifest(output)
    outgoing = check_replaceable(job, new.files)
    if old and _joins(job, old):
        _merge_documents(staged, new, output, old)
        for name in new.side_files:
            if new.side_files[name] == outgoing.files[name] and _is_copy(output / name, staged / name):
                del outgoing.files[name]
                (staged / name).unlink()
        if any(outgoing.files.values()):
            outgoing.files[MANIFEST_NAME] = None
    (workspace.folder / _JOURNAL_NAME).write_text(outgoing.model_dump_json())
    for name in _files_in(staged):
        # An earlier attempt may have left others.
        if name in new.files or name in _DOCUMENTS:
            _sync(staged / name)
        else:
            _remove(staged, name)
    for path in (workspace.folder / _JOURNAL_NAME, staged, workspace.folder):
        _sync(path)
    workspace.folder.rename(work_folder(output) / f"{PUBLISHING}{job.target.variant}")
    _sync(work_folder(output))
    _complete_pending(output)
    known = {name.split("/")[0] for name in (*new.files, *_DOCUMENTS)}
    others = [name for name in _entries(output) if name not in known and not name.startswith(".")]
    if not others or new.variants[0].target == "gguf":
        return []
    return [
        f"{output} also holds {', '.join(others)}, which the export does not list. A server reads any "
        "template, config or adapter in the folder, so move away those that belong to another model."
    ]


def resume_publishing(output: Path) -> list[str]:
    """Complete what a killed run had begun to publish. Returns the names of those variants."""
    if not os.path.isdir(work_folder(output)):
        return []
    with ExitStack() as held:
        try:
            held.enter_context(locked(output))
        except InputError:
            return []  # That run is alive, and completes its own.
        return _complete_pending(output)


def _complete_pending(output: Path) -> list[str]:
    variants = []
    for pending in work_folder(output).glob(f"{PUBLISHING}*"):
        variants.append(pending.name.removeprefix(PUBLISHING))
        if (pending / "files" / MANIFEST_NAME).is_file():
            _move_in(pending / "files", pending / _JOURNAL_NAME, output)
        shutil.rmtree(Workspace(output, variants[-1]).measurements, ignore_errors=True)
        shutil.rmtree(pending)
    return variants


def _move_in(staged: Path, journal: Path, output: Path) -> None:
    manifest = read_manifest(staged)
    if journal.exists():
        outgoing = _Outgoing.model_validate_json(journal.read_bytes()).files
        for name in sorted(outgoing, key=lambda name: -_RANK.get(name, 0)):
            _clear(output, name, outgoing[name], staged / name)
        journal.unlink()
        _sync(journal.parent)
    if not _entries(output):
        # Unless the user has deleted the output since, with what had already arrived.
        if all((staged / name).is_file() for name in manifest.files):
            staged.rename(output)
            _sync(output.parent)
        return
    for name in sorted({*_files_in(staged)} - {CARD_NAME}, key=lambda name: (_RANK.get(name, 0), name)):
        if name == MANIFEST_NAME:
            (staged / CARD_NAME).write_bytes(updated_card(output, manifest).encode())
            os.replace(staged / CARD_NAME, output / CARD_NAME)
            _sync(output)
        elif name not in _DOCUMENTS:
            _clear(output, name, None, staged / name)
        (output / name).parent.mkdir(parents=True, exist_ok=True)
        os.replace(staged / name, output / name)
    _sync(output)


def _joins(job: Job, old: Manifest) -> bool:
    return can_share(old, job.source, job.plan.recipe.target)


def _merge_documents(staged: Path, new: Manifest, output: Path, old: Manifest) -> None:
    merged, report, earlier = merge_manifests(old, new), read_report(staged), read_report(output)
    assert report
    for variant in earlier.variants if earlier else ():
        if merged.variant(variant.name) and not report.variant(variant.name):
            report = report.with_variant(variant)
    write_report(staged, report)
    write_manifest(staged, merged)


def _clear(output: Path, name: str, record: FileRecord | None, incoming: Path) -> None:
    path = _occupant(output, name)
    if path is None:
        return
    if _is_ours(output, path, record) or _is_copy(path, incoming):
        _remove(output, name)
        return
    places = (path.with_name(f"{path.name}.kept-{number}") for number in count(1))
    kept = path.rename(next(place for place in places if not os.path.lexists(place)))
    _log.warning(f"{path} is not known to be as fp4mix wrote it, so it is kept as {kept.name}.")


def _occupant(output: Path, name: str) -> Path | None:
    """What stands at this name, or a file or link that stands where one of its folders would."""
    for parent in reversed(Path(name).parents[:-1]):
        if (output / parent).is_symlink() or (output / parent).is_file():
            return output / parent
    return output / name if os.path.lexists(output / name) else None


def _is_ours(output: Path, path: Path, record: FileRecord | None) -> bool:
    if not path.is_file():
        return False
    if path == output / CARD_NAME:
        with suppress(InputError):
            return is_unedited(read_card(output) or "")
        return False
    if path.parent == output and path.name in _DOCUMENTS:
        return True
    if record is None or path.stat().st_size != record.size:
        return False
    # Hashing the weights would take minutes.
    return path.suffix in (".safetensors", ".gguf") or record_file(path) == record


def _is_copy(path: Path, incoming: Path) -> bool:
    return path.is_file() and incoming.is_file() and filecmp.cmp(path, incoming, shallow=False)


def _remove(folder: Path, name: str) -> None:
    """The file, and the folders that it leaves empty."""
    (folder / name).unlink()
    with suppress(OSError):
        for parent in Path(name).parents[:-1]:
            (folder / parent).rmdir()


def _entries(folder: Path) -> list[str]:
    return sorted(os.listdir(folder)) if folder.is_dir() else []


def _files_in(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir()]


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
