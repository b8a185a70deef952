"""Publishing an export on the Hub, in one commit."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import LocalTokenNotFoundError
from huggingface_hub.utils.sha import git_hash

from fp4mix.checkpoint.hub_errors import HubUnreachableError
from fp4mix.checkpoint.hub_listing import list_repository
from fp4mix.checkpoint.store import FolderStore
from fp4mix.errors import Fp4mixError
from fp4mix.output.manifest import CARD_NAME, Manifest, read_manifest, record_bytes
from fp4mix.output.variants import find_variants
from fp4mix.upload.access import check_card, check_repo_id, create_repository, upload_errors
from fp4mix.upload.changes import Remote, UploadPlan, plan_upload, read_remote
from fp4mix.verify.findings import condense
from fp4mix.verify.run import verify_checkpoint

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class UploadResult:
    repo_id: str
    url: str
    # None in a dry run.
    commit: str | None
    # Whether the repository is new.
    created: bool
    # Every file of the export, with its size.
    files: dict[str, int]
    # Those that the repository lacked, or held in another version.
    changed: list[str]
    deleted: list[str]


def upload_checkpoint(
    output: str | Path,
    repo_id: str,
    *,
    private: bool = True,
    replace: bool = False,
    variant: str | None = None,
    dry_run: bool = False,
) -> UploadResult:
    """Verify an export and make a Hub repository hold it.

    `private` applies if the repository is new, and `replace` if it holds another model.
    `variant` picks one file of a GGUF folder.
    """
    folder = Path(output).expanduser()
    whole = read_manifest(folder)
    manifest = whole if variant is None else whole.only(*find_variants(FolderStore(folder), whole, variant))
    check_repo_id(repo_id, manifest.source.repo_id)
    with upload_errors(repo_id):
        if not dry_run and get_token() is None:
            raise LocalTokenNotFoundError
    if problems := verify_checkpoint(folder, variant=variant).problems:
        raise Fp4mixError(
            f"{folder} fails verification, so nothing was uploaded:\n" + "\n".join(condense(problems))
        )
    remote = _look(repo_id, dry_run)
    with upload_errors(repo_id):
        plan = plan_upload(folder, manifest, remote, replace)
    files = {name: file.size for name, file in manifest.files.items()}
    files |= {name: len(data) for name, data in plan.documents.items()}
    known = {*whole.files, *files}
    if strangers := [name for name in FolderStore(folder).sizes if name not in known and name[0] != "."]:
        log.warning("These files are not part of the export, and are not uploaded: %s.", ", ".join(strangers))
    changed = _differences(plan, manifest, remote.files)
    commit = None
    if not dry_run:
        with upload_errors(repo_id):
            commit, plan = _send(folder, manifest, remote, plan, private, replace)
    url = f"{HfApi().endpoint}/{repo_id}"
    return UploadResult(repo_id, url, commit, remote.commit is None, files, changed, plan.deletions)


def _look(repo_id: str, dry_run: bool) -> Remote:
    try:
        with upload_errors(repo_id):
            if get_token() is not None:
                return read_remote(repo_id)
        reason = "No token was found."
    except HubUnreachableError as error:
        if not dry_run:
            raise
        reason = str(error)
    log.warning("%s The dry run assumes a new repository.", reason)
    return Remote(repo_id)


def _send(
    folder: Path, manifest: Manifest, remote: Remote, plan: UploadPlan, private: bool, replace: bool
) -> tuple[str, UploadPlan]:
    api, repo_id = HfApi(), remote.repo_id
    if changed := _differences(plan, manifest, remote.files):
        check_card(repo_id, plan.documents[CARD_NAME])
    if remote.commit is None:
        create_repository(repo_id, private=private)
    # Large files go first, so that the repository changes in one step. The Hub skips those that it has.
    additions = [CommitOperationAdd(name, path) for name, path in plan.files.items()]
    if changed:
        api.preupload_lfs_files(repo_id, additions, free_memory=False)
    # That may have taken an hour, in which another job may have added its preset.
    remote = read_remote(repo_id)
    plan = plan_upload(folder, manifest, remote, replace)
    if remote.commit and not plan.deletions and not _differences(plan, manifest, remote.files):
        return remote.commit, plan
    commit = api.create_commit(
        repo_id,
        [
            *additions,
            *(CommitOperationAdd(name, data) for name, data in plan.documents.items()),
            *(CommitOperationDelete(name, is_folder=False) for name in plan.deletions),
        ],
        commit_message=f"Upload {', '.join(variant.name for variant in manifest.variants)} with fp4mix",
        parent_commit=remote.commit,
    ).oid
    _, listed = list_repository(repo_id, commit)
    if wrong := _differences(plan, manifest, listed) + [name for name in plan.deletions if name in listed]:
        raise Fp4mixError(
            f"After the commit, {repo_id} differs from the export in {', '.join(wrong)}. "
            "Check that no .gitignore there excludes them, and run the command again."
        )
    return commit, plan


def _differences(plan: UploadPlan, manifest: Manifest, listed: Mapping[str, tuple[int, str]]) -> list[str]:
    """The files that a listing lacks, or shows with another size or hash."""
    records = manifest.files | {name: record_bytes(data) for name, data in plan.documents.items()}

    def agrees(name: str) -> bool:
        size, digest = listed.get(name, (None, ""))
        if size != records[name].size:
            return False
        if len(digest) == len(records[name].sha256):
            return digest == records[name].sha256
        # Small files are listed by git's object id, which is shorter.
        return digest == git_hash(
            plan.documents[name] if name in plan.documents else plan.files[name].read_bytes()
        )

    return [name for name in records if not agrees(name)]
