"""Where a checkpoint's files live."""

from __future__ import annotations

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from fp4mix.errors import DamagedWeightsError, InputError

# Where the Hub client keeps a download. The folder's own name is only a commit hash.
_SNAPSHOT = re.compile(r"/models--([\w.-]+)/snapshots/([0-9a-f]{40})$", re.ASCII)


class FileStore(ABC):
    """A folder or a Hub repository as it was when it was opened. Safe to use from threads.

    Names are relative, with forward slashes.
    """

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

    def changed(self, names: Iterable[str]) -> list[str]:
        """Those that were written, removed or added since the store was opened."""
        return []

    def names_now(self) -> Iterable[str]:
        """The files that have been added at the top, among others."""
        return self.sizes

    def require_unchanged(self, names: Iterable[str], error: type[InputError] = DamagedWeightsError) -> None:
        if changed := self.changed(names):
            raise error(
                f"{changed[0]} in {self.label} was written, removed or added during this run. Run the same "
                "command again, once the model is whole and nothing writes to it."
            )

    def download_room(self, names: Sequence[str]) -> tuple[Path, int] | None:
        """The folder that reading these files would fill, and by how many bytes at most."""
        return None

    def look_ahead(self, now: Sequence[str], later: Sequence[str]) -> None:  # noqa: B027
        """Wait for the shards to be read now, and name the later ones, in order. No other is needed."""

    def close(self) -> None:  # noqa: B027
        """Stop downloads, and drop the copies that belong to this store alone."""


class _State(NamedTuple):
    size: int
    modified: int
    # Moves even when a copy keeps the size and the modification time.
    touched: int


class FolderStore(FileStore):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # What belongs to the checkpoint, and is never written to.
        self.place = folder
        if snapshot := _SNAPSHOT.search(folder.resolve().as_posix()):
            self.repo_id, self.revision = snapshot[1].replace("--", "/", 1), snapshot[2]
        self.label = self.repo_id or folder.resolve().name
        self._fix(sorted(_list_files(folder)))

    def _fix(self, names: Iterable[str]) -> None:
        self._states = {name: state for name in names if (state := self._state(name))}
        self.sizes = {name: state.size for name, state in self._states.items()}

    def _state(self, name: str) -> _State | None:
        try:
            status = self.path(name).stat()
        except FileNotFoundError:
            # If the whole folder is gone, its disk may come back with every file as it was.
            self.folder.stat()
            return None
        return _State(status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def changed(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if self._state(name) != self._states.get(name)]

    def names_now(self) -> Iterable[str]:
        return [path.name for path in self.place.glob("*") if path.is_file()]

    def read_range(self, name: str, start: int, length: int) -> bytes:
        with self.path(name).open("rb") as file:
            file.seek(start)
            return file.read(length)

    def path(self, name: str) -> Path:
        return self.folder / name

    def stamp(self, name: str) -> str:
        return f"{self._states[name].size}:{self._states[name].modified}"


def _list_files(folder: Path) -> set[str]:
    found = set()
    # No other link to a folder is followed: it may lead to anything.
    templates = os.walk(folder / "additional_chat_templates")
    for parent, folders, files in chain(os.walk(folder), templates):
        # Hidden folders hold git's and the Hub client's bookkeeping.
        folders[:] = [name for name in folders if not name.startswith(".") and name != "__pycache__"]
        for name in files:
            path = Path(parent, name)
            if not path.exists():
                raise InputError(f"{path} is a link to nothing. Restore its target, or remove it.")
            if path.is_file():
                found.add(path.relative_to(folder).as_posix())
    return found
