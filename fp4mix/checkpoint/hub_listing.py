"""Which files a commit of a Hub repository has: from the Hub, or from a listing in the client's cache."""

from __future__ import annotations

import json
import logging
from contextlib import suppress
from pathlib import Path

from huggingface_hub import HfApi, RepoFile, constants, get_cached_repo_tree
from huggingface_hub.errors import CachedRepoTreeNotFoundError, RevisionResolutionError
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import build_hf_headers, paginate

from fp4mix.checkpoint.hub_errors import HubUnreachableError, hub_errors
from fp4mix.checkpoint.side_files import has_tokenizer
from fp4mix.checkpoint.store import FolderStore
from fp4mix.errors import InputError
from fp4mix.inputs.records import replace_text

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 30

# Each file's size and hash: SHA-256 for a large file, and git's object id for the rest.
Files = dict[str, tuple[int, str]]
# A commit and its files.
Listing = tuple[str, Files]


def snapshot_folder(repo_id: str, commit: str) -> Path:
    return _cache_folder(repo_id) / "snapshots" / commit


def _cache_folder(repo_id: str) -> Path:
    cache = Path(constants.HF_HUB_CACHE).expanduser().resolve()
    return cache / repo_folder_name(repo_id=repo_id, repo_type="model")


def _listing_path(repo_id: str, commit: str) -> Path:
    return _cache_folder(repo_id) / "trees" / f"{commit}.fp4mix"


def find_listing(repo_id: str, revision: str | None, *, remember: bool) -> Listing:
    """With `remember`, the cache keeps it for a run that cannot reach the Hub."""
    try:
        with hub_errors(repo_id, "find a folder or a Hub model named"):
            commit, files = list_repository(repo_id, revision)
    except HubUnreachableError as error:
        return _list_cached(repo_id, revision, error)
    notes = {_listing_path(repo_id, commit): json.dumps(files)}
    if revision != commit:
        notes[_cache_folder(repo_id) / "refs" / (revision or constants.DEFAULT_REVISION)] = commit
    # The cache may be read-only.
    with suppress(OSError):
        for path, text in notes.items() if remember else ():
            path.parent.mkdir(parents=True, exist_ok=True)
            replace_text(path, text)
    return commit, files


def list_repository(repo_id: str, revision: str | None = None) -> Listing:
    api = HfApi()
    commit = str(api.model_info(repo_id, revision=revision, timeout=TIMEOUT_SECONDS).sha)
    # The client's list_repo_tree takes no timeout, and would wait for ever.
    url = f"{api.endpoint}/api/models/{repo_id}/tree/{commit}"
    entries = paginate(url, {"recursive": True}, build_hf_headers(), timeout=TIMEOUT_SECONDS)
    return commit, _visible([RepoFile(**entry) for entry in entries if entry["type"] == "file"])


def _visible(files: list[RepoFile]) -> Files:
    return {
        file.path: (file.size, file.lfs.sha256 if file.lfs else file.blob_id)
        for file in files
        # As in a local folder, hidden folders hold other tools' bookkeeping.
        if not any(part[:1] in ("", ".") for part in file.path.split("/")[:-1])
    }


def _list_cached(repo_id: str, revision: str | None, failure: HubUnreachableError) -> Listing:
    try:
        commit = HfApi().resolve_revision(repo_id, revision=revision, local_files_only=True).resolved
    except RevisionResolutionError:
        commit = ""
    snapshot = snapshot_folder(repo_id, commit)
    if not (commit and snapshot.is_dir()):
        raise InputError(f"{failure} The local cache has no copy of it.") from failure
    log.warning("The Hub is out of reach, so %s is read from the local cache.", repo_id)
    with suppress(OSError, ValueError):
        saved = json.loads(_listing_path(repo_id, commit).read_bytes())
        return commit, {name: (size, stamp) for name, (size, stamp) in saved.items()}
    try:
        files = _visible(get_cached_repo_tree(repo_id, revision=commit))
    except CachedRepoTreeNotFoundError:
        files = {name: (size, commit) for name, size in FolderStore(snapshot).sizes.items()}
        # Only a user who asks for offline mode vouches for the cache.
        if not (constants.is_offline_mode() and has_tokenizer(files)):
            raise InputError(
                f"{failure} The local cache may lack some of its files. If you know that it is whole, pass "
                f"the folder {snapshot}."
            ) from failure
        log.warning("The cache has no list of its files, so any that were never downloaded are left out.")
    # The cache names each blob by the hash that the Hub lists, so stamps stay the same offline.
    blobs = {name: (snapshot / name).readlink().name for name in files if (snapshot / name).is_symlink()}
    return commit, {name: (size, blobs.get(name, stamp)) for name, (size, stamp) in files.items()}
