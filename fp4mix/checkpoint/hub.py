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
from huggingface_hub import constants, hf_hub_download, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff, tqdm
from huggingface_hub.utils._xet import abort_xet_session

from fp4mix.checkpoint.hub_errors import hub_errors
from fp4mix.checkpoint.hub_listing import TIMEOUT_SECONDS, find_listing, snapshot_folder
from fp4mix.checkpoint.store import FileStore
from fp4mix.errors import Fp4mixError, InputError

log = logging.getLogger(__name__)

_SHARD_SUFFIXES = (".safetensors", ".gguf")
# When streaming, the disk holds the shards in use, those fetched ahead, and those kept for a later layer.
_SHARDS_IN_USE = 4  # Bolt's largest layer spans this many.
_SHARDS_AHEAD = 2
_SHARDS_KEPT = 1
_RANGE_TRIES = 5
_STOP_SECONDS = 5
_COMPARED_BYTES = 1 << 16


class HubStore(FileStore):
    """One commit of a repository.

    Files go to the Hub client's cache. With `stream_into` they go to a folder there instead, which no other
    process may use, and shards are deleted once passed; the cache is then only read.
    """

    repo_id: str
    revision: str

    def __init__(self, repo_id: str, revision: str | None = None, stream_into: Path | None = None) -> None:
        self.label = self.repo_id = repo_id
        self.revision, files = find_listing(repo_id, revision, remember=stream_into is None)
        self.sizes = {name: size for name, (size, _) in sorted(files.items())}
        self._stamps = {name: stamp for name, (_, stamp) in files.items()}
        self._snapshot = snapshot_folder(repo_id, self.revision)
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
                if self._is_whole(folder, name):
                    file.seek(start)
                    return file.read(length)
        return self._download_range(name, start, length)

    def _download_range(self, name: str, start: int, length: int) -> bytes:
        with hub_errors(self.repo_id, f"read {name} of"):
            return download_range(self.repo_id, self.revision, name, start, length)

    def path(self, name: str) -> Path:
        if name not in self.sizes:
            raise InputError(f"{self.repo_id} has no file {name} at commit {self.revision}.")
        folder = self._own or self._snapshot
        with self._file_locks[name]:
            if not self._is_whole(folder, name):
                self._fetch(name, folder / name)
        return folder / name

    def _is_whole(self, folder: Path, name: str) -> bool:
        return (folder / name).is_file() and (folder / name).stat().st_size == self.sizes[name]

    def stamp(self, name: str) -> str:
        return self._stamps[name]

    def download_room(self, names: Sequence[str]) -> tuple[Path, int] | None:
        missing = sorted(self.sizes[name] for name in set(names) if not self._is_whole(self._snapshot, name))
        if not missing:
            return None
        if self._own is None:
            return Path(constants.HF_HUB_CACHE), sum(missing)
        return self._own.parent, sum(missing[-(_SHARDS_IN_USE + _SHARDS_AHEAD + _SHARDS_KEPT) :])

    def look_ahead(self, now: Sequence[str], later: Sequence[str]) -> None:
        with self._lock:
            self._queue = []
        upcoming = [name for name in dict.fromkeys(later) if name not in now]
        if self._own is not None:
            upcoming, distant = upcoming[:_SHARDS_AHEAD], upcoming[_SHARDS_AHEAD:]
            held = [
                name for name in self.sizes if name.endswith(_SHARD_SUFFIXES) and (self._own / name).exists()
            ]
            kept = [name for name in distant if name in held][:_SHARDS_KEPT]
            for name in set(held).difference(now, upcoming, kept):
                (self._own / name).unlink(missing_ok=True)
        # Only the main thread hears Ctrl-C, so the waiting is not left to the threads that read.
        for name in now:
            self.path(name)
        with self._lock:
            self._queue = upcoming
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
            deadline = time.monotonic() + _STOP_SECONDS
            while worker.is_alive() and time.monotonic() < deadline:
                # Xet goes on whatever its progress bar raises.
                abort_xet_session()
                worker.join(timeout=0.1)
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
            except (Exception, KeyboardInterrupt) as error:
                # Whoever needs the file tries again, and reports the failure. An aborted Xet interrupts.
                log.debug("Could not fetch %s ahead of need: %s", name, error)

    def _fetch(self, name: str, path: Path) -> None:
        if self._own is not None:
            self._prepare_own_folder(self._own)
            path.unlink(missing_ok=True)
            if self._is_whole(self._snapshot, name):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.symlink_to(self._snapshot / name)
                return
        cached = self._snapshot / name
        is_damaged = cached.is_file() and not self._is_whole(self._snapshot, name)
        if is_damaged and not self._is_cut_short(name, cached):
            raise InputError(
                f"{cached} was edited: it is not the Hub's {name}. To use it, pass its folder as the source. "
                f"To restore it, run `hf download {self.repo_id} {name} --force-download`."
            )
        if name.endswith(_SHARD_SUFFIXES):
            log.info("Downloading %s (%.2f GB)", name, self.sizes[name] / 1e9)
        with hub_errors(self.repo_id, f"download {name} from"):
            hf_hub_download(
                self.repo_id,
                name,
                revision=self.revision,
                local_dir=self._own,
                force_download=is_damaged,
                tqdm_class=_stoppable_progress(self._closing),
            )

    def _is_cut_short(self, name: str, path: Path) -> bool:
        """Whether it ends as the Hub's file reads at that place, so that replacing it loses nothing."""
        size = path.stat().st_size
        if not 0 < size < self.sizes[name]:
            return size == 0
        with path.open("rb") as file:
            start = file.seek(max(0, size - _COMPARED_BYTES))
            return file.read() == self._download_range(name, start, size - start)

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
    """A progress bar that draws nothing. Its updates are the only hook for stopping a plain download."""

    class Progress(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **(options | {"disable": True}))

        def update(self, n: float | None = 1) -> None:
            if closing.is_set():
                raise Fp4mixError("The download was stopped.")

    return Progress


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
        "GET", url, headers=headers, timeout=TIMEOUT_SECONDS, retry_on_exceptions=()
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
