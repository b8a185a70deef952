"""Every state in which a kill could leave a folder.

An audit hook copies the folder before each file operation. No handler has run on a copy, as after SIGKILL.
"""

import os
import shutil
import sys
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

_CHANGES = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link", "os.symlink", "os.truncate"}
_watchers = []


def state_of(root):
    """By relative path: a file's bytes, a link's target, or None for a folder."""
    state = {}
    for path in sorted(root.rglob("*")):
        # Another thread may rename it meanwhile.
        with suppress(FileNotFoundError):
            held = path.readlink() if path.is_symlink() else None if path.is_dir() else path.read_bytes()
            state[path.relative_to(root).as_posix()] = held
    return state


def restore(root, state):
    shutil.rmtree(root)
    root.mkdir()
    for name, held in sorted(state.items()):
        if isinstance(held, Path):
            (root / name).symlink_to(held)
        elif held is None:
            (root / name).mkdir()
        else:
            (root / name).write_bytes(held)


@cache
def _install_hook():
    def hook(event, arguments):
        if _watchers and (
            event in _CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
        ):
            _watchers[0]()

    sys.addaudithook(hook)


@contextmanager
def states_after_kills(root, chance, once):
    """Yields a list that fills with the distinct states, from the first that satisfies `once`."""
    states = []

    def record():
        state = state_of(root)
        if (states or once(state)) and state not in states[-1:]:
            # A file with bytes that no file held before was being written, and a kill may cut it short.
            known = {*states[-1].values()} if states else {*state.values()}
            for name, held in state.items():
                if isinstance(held, bytes) and held and held not in known and "safetensors" not in name:
                    states.append(state | {name: held[: chance.randrange(len(held))]})
            states.append(state)

    _install_hook()
    _watchers.append(record)
    try:
        yield states
    finally:
        _watchers.clear()
