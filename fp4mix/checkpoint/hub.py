"""A checkpoint in a Hub repository, downloaded as it is needed."""

from __future__ import annotations

import contextlib
import logging
import shutil
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import httpx2
from huggingface_hub import HfApi, RepoFile, constants, hf_hub_download, hf_hub_url
from huggingface_hub.errors import RevisionResolutionError
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff, tqdm

from fp4mix.checkpoint.hub_errors import HubUnreachableError, hub_errors
from fp4mix.checkpoint.store import FileStore, FolderStore
from fp4mix.errors import Fp4mixError, InputError

log = logging.getLogger(__name__)

_SHARD_SUFFIXES = (".safetensors", ".gguf")
# When streaming, the disk holds the shards in use, those fetched ahead, and those kept for a later layer.
_SHARDS_IN_USE = 4  # Bolt's largest layer spans this many.
_SHARDS_AHEAD = 2
_SHARDS_KEPT = 1
_TIMEOUT_SECONDS = 30
_RANGE_TRIES = 5


class HubStore(FileStore):
    """One commit of a repository.

    Files go to the Hub client's cache. With `stream_into` they go to a folder there instead, which no other
    process may use, and shards are deleted once passed; the cache is then only read.
    """

    repo_id: str
    revision: str

    def __init__(self, repo_id: str, revision: str | None = None, stream_into: Path | None = None) -> None:
        self.label = self.repo_id = repo_id
        try:
            self.revision, files = _list_online(repo_id, revision, remember=stream_into is None)
        except HubUnreachableError as error:
            self.revision, files = _list_cached(repo_id, revision, error)
        self.sizes = {name: size for name, (size, _) in sorted(files.items())}
        self._stamps = {name: stamp for name, (_, stamp) in files.items()}
        self._snapshot = _snapshot_folder(repo_id, self.revision)
        self._own = stream_into / f"hub-{self.revision}" if stream_into else None
        # The folders around it that go when they are empty, innermost first. Set once it is ready.
        self._made: list[Path] = []
        self._file_locks = {name: threading.Lock() for name in files}
        self._lock = threading.Lock()
        self._queue: list[str] = []
        self._worker: threading.Thread | None = None
        self._closing = threading.Event()

    def read_range(self, name: str, start: int, length: int) -> bytes:
        length = min(length, self.sizes[name] - start)
        if length <= 0:
            return b""
        for folder in filter(None, (self._snapshot, self._own)):
            with contextlib.suppress(FileNotFoundError), (folder / name).open("rb") as file:
                file.seek(start)
                return file.read(length)
        with hub_errors(self.repo_id, f"read {name} of"):
            return download_range(self.repo_id, self.revision, name, start, length)

    def path(self, name: str) -> Path:
        if name not in self.sizes:
            raise InputError(f"{self.repo_id} has no file {name} at commit {self.revision}.")
        path = (self._own or self._snapshot) / name
        with self._file_locks[name]:
            if not path.is_file():
                self._fetch(name, path)
        return path

    def stamp(self, name: str) -> str:
        return self._stamps[name]

    def download_room(self, names: Sequence[str]) -> tuple[Path, int] | None:
        missing = sorted(self.sizes[name] for name in set(names) if not (self._snapshot / name).is_file())
        if not missing:
            return None
        if self._own is None:
            return Path(constants.HF_HUB_CACHE), sum(missing)
        return self._own.parent, sum(missing[-(_SHARDS_IN_USE + _SHARDS_AHEAD + _SHARDS_KEPT) :])

    def look_ahead(self, now: Sequence[str], later: Sequence[str]) -> None:
        upcoming = [name for name in dict.fromkeys(later) if name not in now]
        if self._own is not None:
            upcoming, distant = upcoming[:_SHARDS_AHEAD], upcoming[_SHARDS_AHEAD:]
            held = [
                name for name in self.sizes if name.endswith(_SHARD_SUFFIXES) and (self._own / name).exists()
            ]
            kept = [name for name in distant if name in held][:_SHARDS_KEPT]
            for name in set(held).difference(now, upcoming, kept):
                (self._own / name).unlink(missing_ok=True)
        with self._lock:
            self._queue = [*now, *upcoming]
            if self._worker is None:
                # A daemon, so that Ctrl-C does not wait for a download.
                self._worker = threading.Thread(target=self._fetch_queued, daemon=True)
                self._worker.start()

    def close(self) -> None:
        with self._lock:
            self._queue = []
            worker = self._worker
        if worker is not None:
            self._closing.set()
            worker.join(timeout=5)
            self._closing = threading.Event()
        if self._own is not None and self._made:
            shutil.rmtree(self._own, ignore_errors=True)
            with contextlib.suppress(OSError):
                for folder in self._made:
                    folder.rmdir()
            self._made = []

    def _fetch_queued(self) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    self._worker = None
                    return
                name = self._queue.pop(0)
            try:
                self.path(name)
            except Exception as error:
                # Whoever needs the file tries again, and reports the failure.
                log.debug("Could not fetch %s ahead of need: %s", name, error)

    def _fetch(self, name: str, path: Path) -> None:
        if self._own is not None:
            self._prepare_own_folder(self._own)
            if (self._snapshot / name).is_file():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.unlink(missing_ok=True)
                path.symlink_to(self._snapshot / name)
                return
        if name.endswith(_SHARD_SUFFIXES):
            log.info("Downloading %s (%.2f GB)", name, self.sizes[name] / 1e9)
        with hub_errors(self.repo_id, f"download {name} from"):
            hf_hub_download(
                self.repo_id,
                name,
                revision=self.revision,
                local_dir=self._own,
                tqdm_class=_stoppable_progress(self._closing),
            )

    def _prepare_own_folder(self, own: Path) -> None:
        """Clear what a killed run left: half shards, and shards of another commit. Whole ones are reused."""
        with self._lock:
            if self._made:
                return
            self._made = [own.parent, *(folder for folder in own.parent.parents if not folder.exists())]
            own.mkdir(parents=True, exist_ok=True)
            for folder in own.parent.glob("hub-" + "[0-9a-f]" * 40):
                if folder != own:
                    shutil.rmtree(folder)
            for partial in own.rglob("*.incomplete"):
                partial.unlink()


def _stoppable_progress(closing: threading.Event) -> type[tqdm]:
    """A progress bar that draws nothing. Its updates are the client's only hook for stopping a download."""

    class Progress(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **(options | {"disable": True}))

        def update(self, n: float | None = 1) -> None:
            if closing.is_set():
                raise Fp4mixError("The download was stopped.")

    return Progress


def _snapshot_folder(repo_id: str, commit: str) -> Path:
    cache = Path(constants.HF_HUB_CACHE).expanduser().resolve()
    return cache / repo_folder_name(repo_id=repo_id, repo_type="model") / "snapshots" / commit


# A commit, and each file's size and hash: SHA-256 for a large file, and git's object id for the rest.
Listing = tuple[str, dict[str, tuple[int, str]]]


def list_repository(repo_id: str, revision: str | None = None) -> Listing:
    api = HfApi()
    commit = str(api.model_info(repo_id, revision=revision, timeout=_TIMEOUT_SECONDS).sha)
    return commit, {
        entry.path: (entry.size, entry.lfs.sha256 if entry.lfs else entry.blob_id)
        for entry in api.list_repo_tree(repo_id, revision=commit, recursive=True)
        # As in a local folder, hidden folders hold other tools' bookkeeping.
        if isinstance(entry, RepoFile)
        and not any(part[:1] in ("", ".") for part in entry.path.split("/")[:-1])
    }


def _list_online(repo_id: str, revision: str | None, *, remember: bool) -> Listing:
    with hub_errors(repo_id, "find a folder or a Hub model named"):
        listing = list_repository(repo_id, revision)
        if remember:
            # This notes the branch's commit in the cache, where an offline run finds it.
            HfApi().resolve_revision(repo_id, revision=revision)
    return listing


def _list_cached(repo_id: str, revision: str | None, failure: HubUnreachableError) -> Listing:
    refusal = InputError(f"{failure} The local cache has no copy of it.")
    try:
        commit = HfApi().resolve_revision(repo_id, revision=revision, local_files_only=True).resolved
    except RevisionResolutionError:
        raise refusal from failure
    snapshot = _snapshot_folder(repo_id, commit)
    sizes = FolderStore(snapshot).sizes
    if not any(name.endswith(_SHARD_SUFFIXES) for name in sizes):
        raise refusal from failure
    log.warning(
        "The Hub is out of reach, so %s is read from the %d files in the local cache. "
        "Files that were never downloaded are left out.",
        repo_id,
        len(sizes),
    )
    # The cache names each blob by the hash that the Hub lists, so stamps stay the same offline.
    stamps = {name: (snapshot / name).readlink().name for name in sizes if (snapshot / name).is_symlink()}
    return commit, {name: (size, stamps.get(name, commit)) for name, size in sizes.items()}


def download_range(repo_id: str, commit: str, name: str, start: int, length: int) -> bytes:
    url = hf_hub_url(repo_id, name, revision=commit)
    # The client's own retries do not cover a body that breaks off.
    for attempt in range(_RANGE_TRIES - 1):
        try:
            return _request_range(url, start, length)
        except httpx2.TransportError:
            time.sleep(attempt)
    return _request_range(url, start, length)


def _request_range(url: str, start: int, length: int) -> bytes:
    headers = build_hf_headers() | {
        "Range": f"bytes={start}-{start + length - 1}",
        "Accept-Encoding": "identity",
    }
    with http_stream_backoff(
        "GET", url, headers=headers, timeout=_TIMEOUT_SECONDS, retry_on_exceptions=()
    ) as response:
        hf_raise_for_status(response)
        # Some mirrors ignore the range and send the file from its start.
        skip = 0 if response.status_code == httpx2.codes.PARTIAL_CONTENT else start
        data = bytearray()
        for chunk in response.iter_bytes():
            data += chunk[skip:]
            skip = max(0, skip - len(chunk))
            if len(data) > length:
                break
    if len(data) < length:
        raise httpx2.ReadError(f"got {len(data)} of {length} bytes")
    return bytes(data[:length])
