"""What one commit must write and delete for a repository to hold an export."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path

from huggingface_hub.errors import RepositoryNotFoundError

from fp4mix.checkpoint.hub import download_range
from fp4mix.checkpoint.hub_listing import list_repository
from fp4mix.errors import InputError
from fp4mix.output.card import read_card, render_card
from fp4mix.output.card_text import card_sections
from fp4mix.output.manifest import (
    CARD_NAME,
    MANIFEST_NAME,
    FileRecord,
    Manifest,
    SourceRecord,
    can_share,
    merge_manifests,
    parse_manifest,
)
from fp4mix.output.markdown import is_unedited
from fp4mix.output.report import REPORT_NAME, REPORT_PAGE_NAME, Report, parse_report, read_report
from fp4mix.output.report_page import render_page

# What a loader would take for part of the model, whoever uploaded it.
_LOADED = re.compile(
    r"[^/]*\.safetensors(\.index\.json)?|pytorch_model[^/]*\.bin(\.index\.json)?|hf_quant_config\.json"
)
_REPLACE = "Choose another repository, or pass --replace (`replace: true` in a job list)."


@dataclass(frozen=True)
class Remote:
    """A repository's main branch."""

    repo_id: str
    # None: the repository does not exist.
    commit: str | None = None
    files: dict[str, tuple[int, str]] = field(default_factory=dict)

    def read(self, name: str) -> bytes | None:
        if self.commit is None or name not in self.files:
            return None
        size, _ = self.files[name]
        return download_range(self.repo_id, self.commit, name, 0, size) if size else b""

    def lists(self, name: str, file: FileRecord) -> bool:
        """Whether the listing agrees with the record. It gives a SHA-256 for large files only."""
        size, digest = self.files.get(name, (None, ""))
        return size == file.size and (len(digest) != len(file.sha256) or digest == file.sha256)


@dataclass(frozen=True)
class UploadPlan:
    # The files that the manifest hashes.
    files: dict[str, Path]
    # The manifest, the report and the card, which also describe what the repository keeps.
    documents: dict[str, bytes]
    deletions: list[str]


def read_remote(repo_id: str) -> Remote:
    try:
        return Remote(repo_id, *list_repository(repo_id))
    except RepositoryNotFoundError:
        return Remote(repo_id)


def read_remote_manifest(remote: Remote, source: SourceRecord, target: str, replace: bool) -> Manifest | None:
    """Refuses a repository that holds something else. `replace` allows a model that is not our export."""
    data = remote.read(MANIFEST_NAME)
    if data is None:
        weights = [name for name in remote.files if _LOADED.fullmatch(name) or name.endswith(".gguf")]
        if weights and not replace:
            raise InputError(
                f"{remote.repo_id} holds a model that fp4mix did not upload ({weights[0]}). {_REPLACE}"
            )
        return None
    manifest = parse_manifest(data, f"{MANIFEST_NAME} in {remote.repo_id}")
    if (held := manifest.variants[0].target) != target:
        raise InputError(
            f"{remote.repo_id} holds a {held} export, and this is a {target} one. Choose another repository."
        )
    if target == "gguf" and not can_share(manifest, source, target):
        raise InputError(
            f"{remote.repo_id} holds GGUF files of {manifest.source.name}, and these come from a different "
            f"model, {source.name}. Choose another repository."
        )
    if manifest.source.name != source.name and not replace:
        raise InputError(
            f"{remote.repo_id} holds an export of {manifest.source.name}, not of {source.name}. {_REPLACE}"
        )
    return manifest


def plan_upload(folder: Path, local: Manifest, remote: Remote, replace: bool) -> UploadPlan:
    target = local.variants[0].target
    published = read_remote_manifest(remote, local.source, target, replace)
    manifest, report = local, read_report(folder)
    if report:
        report = Report(
            source=report.source, variants=[row for row in report.variants if local.variant(row.name)]
        )
    if published and target == "gguf":
        manifest = _join(published, local, remote)
        report = _join_reports(report, published, manifest, remote)
    documents = {
        MANIFEST_NAME: manifest.to_json(),
        CARD_NAME: _card(folder, manifest, report, remote, published),
    }
    if report:
        documents |= {REPORT_NAME: report.to_json(), REPORT_PAGE_NAME: render_page(report)}
    stale = {*published.files, REPORT_NAME, REPORT_PAGE_NAME} if published else set()
    if target == "vllm":
        stale.update(filter(_LOADED.fullmatch, remote.files))
    return UploadPlan(
        files={name: folder / name for name in local.files},
        documents={name: text.encode() for name, text in documents.items()},
        deletions=sorted(stale.intersection(remote.files).difference(manifest.files, documents)),
    )


def _join(published: Manifest, local: Manifest, remote: Remote) -> Manifest:
    merged = merge_manifests(published, local)
    # Files that were deleted or replaced on the Hub are no longer ours to list.
    lost = {
        name
        for name, file in merged.files.items()
        if name not in local.files and not remote.lists(name, file)
    }
    return Manifest(
        source=merged.source,
        variants=[variant for variant in merged.variants if lost.isdisjoint(variant.files)],
        side_files={name: file for name, file in merged.side_files.items() if name not in lost},
    )


def _join_reports(
    report: Report | None, published: Manifest, merged: Manifest, remote: Remote
) -> Report | None:
    """Published entries stay while their files do, unless the local folder has measured the same files."""
    data = remote.read(REPORT_NAME)
    for entry in parse_report(data, f"{REPORT_NAME} in {remote.repo_id}").variants if data else []:
        before, after = published.variant(entry.name), merged.variant(entry.name)
        ours = report.variant(entry.name) if report else None
        if before and after and before.files == after.files and not (ours and ours.quality):
            report = (report or Report(source=merged.source.name, variants=[])).with_variant(entry)
    return report


def _card(
    folder: Path, manifest: Manifest, report: Report | None, remote: Remote, published: Manifest | None
) -> str:
    card = read_card(folder)
    if published and published.source.name == manifest.source.name and (card is None or is_unedited(card)):
        # Edits made on the Hub are kept, unless there are local ones.
        theirs = (remote.read(CARD_NAME) or b"").decode(errors="replace").replace("\r\n", "\n")
        card = theirs if theirs.strip() and not is_unedited(theirs) else card
    return render_card(card, card_sections(folder, manifest, report, remote.repo_id))
