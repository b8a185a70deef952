"""Where a checkpoint's files live."""

from __future__ import annotations

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path

from fp4mix.errors import InputError

# Where the Hub client keeps a download. The folder's own name is only a commit hash.
_SNAPSHOT = re.compile(r"/models--([\w.-]+)/snapshots/([0-9a-f]{40})$", re.ASCII)


class FileStore(ABC):
    """A folder or a Hub repository. Names are relative, with forward slashes. Safe to use from threads."""

    # How published files name this checkpoint: a Hub id or a base name, never a path.
    label: str
    repo_id: str | None = None
    revision: str | None = None
    # Every file's size, by name.
    sizes: Mapping[str, int]

    @abstractmethod
    def read_range(self, name: str, start: int, length: int) -> bytes:
        """Part of a file, without downloading the rest."""

    @abstractmethod
    def path(self, name: str) -> Path:
        """The whole file on this machine, downloaded if need be."""

    @abstractmethod
    def stamp(self, name: str) -> str:
        """A cheap value that changes whenever the file does."""

    def download_room(self, names: Sequence[str]) -> tuple[Path, int] | None:
        """The folder that reading these files would fill, and by how many bytes at most."""
        return None

    def look_ahead(self, now: Sequence[str], later: Sequence[str]) -> None:  # noqa: B027
        """Say which shards are about to be read, and which after those, in order. No other is needed."""

    def close(self) -> None:  # noqa: B027
        """Stop downloads, and drop the copies that belong to this store alone."""


class FolderStore(FileStore):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # What belongs to the checkpoint, and is never written to.
        self.place = folder
        if snapshot := _SNAPSHOT.search(folder.resolve().as_posix()):
            self.repo_id, self.revision = snapshot[1].replace("--", "/", 1), snapshot[2]
        self.label = self.repo_id or folder.resolve().name
        self.sizes = dict(sorted(_list_files(folder)))

    def read_range(self, name: str, start: int, length: int) -> bytes:
        with self.path(name).open("rb") as file:
            file.seek(start)
            return file.read(length)

    def path(self, name: str) -> Path:
        return self.folder / name

    def stamp(self, name: str) -> str:
        status = self.path(name).stat()
        return f"{status.st_size}:{status.st_mtime_ns}"


def _list_files(folder: Path) -> list[tuple[str, int]]:
    found = []
    for parent, folders, files in os.walk(folder):
        # Hidden folders hold git's and the Hub client's bookkeeping.
        folders[:] = [name for name in folders if not name.startswith(".") and name != "__pycache__"]
        for name in files:
            path = Path(parent, name)
            if not path.exists():
                raise InputError(f"{path} is a link to nothing. Download the model again, or remove it.")
            if path.is_file():
                found.append((path.relative_to(folder).as_posix(), path.stat().st_size))
    return found
