"""Results go to stdout, and progress and errors to stderr. Users' text is never read as markup."""

from __future__ import annotations

import dataclasses
import json
import logging
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from fp4mix.errors import Progress
from fp4mix.ranks import is_follower

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# A log gets a progress line at most this often.
_LOG_SECONDS = 10.0


def _plain(text: str) -> str:
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def say(text: str = "") -> None:
    # Of processes that share their work, one speaks for all, but for errors.
    if not is_follower():
        print(_plain(text))


def note(text: str) -> None:
    if not is_follower():
        print(_plain(text), file=sys.stderr, flush=True)


def report_error(text: str) -> None:
    print(f"error: {_plain(text)}", file=sys.stderr)


def print_json(result: Any) -> None:
    """A dataclass, or anything that holds them."""

    def convert(value: Any) -> Any:
        if dataclasses.is_dataclass(value):
            return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return value.model_dump(mode="json") if hasattr(value, "model_dump") else os.fspath(value)

    say(json.dumps(result, indent=2, default=convert))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> None:
    """The columns after the first `text_columns` hold numbers. No cell is cut or wrapped."""
    lines = [list(header), *([_plain(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        cells = [
            cell.ljust(width) if place < text_columns else cell.rjust(width)
            for place, (cell, width) in enumerate(zip(line, widths, strict=True))
        ]
        say("  ".join(cells).rstrip())


def format_seconds(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else str(timedelta(seconds=round(seconds)))


class _NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


@contextmanager
def show_logs() -> Iterator[None]:
    logger, handler = logging.getLogger("fp4mix"), _NoteHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


class _Clock:
    """Estimates the time left from the pace since the work last stood at zero."""

    def __init__(self) -> None:
        self._start = time.monotonic()

    def time_left(self, finished: float) -> str:
        if finished == 0:
            self._start = time.monotonic()
        if not 0.005 < finished < 1:
            return ""
        return f"about {format_seconds((time.monotonic() - self._start) * (1 - finished) / finished)} left"


@contextmanager
def show_progress() -> Iterator[Progress]:
    """A bar on a terminal, and a line now and then in a log."""
    clock = _Clock()
    # The bar starts before the processes have met, and two on one terminal would garble it.
    if sys.stderr.isatty() and os.environ.get("RANK", "0") == "0":
        from rich import console, progress

        columns = (
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TextColumn("{task.fields[left]}", markup=False),
        )
        screen = console.Console(stderr=True)
        with progress.Progress(*columns, console=screen, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task("", total=1, left="")
            yield lambda activity, finished: bar.update(
                task, description=_plain(activity), completed=finished, left=clock.time_left(finished)
            )
    else:
        last = -_LOG_SECONDS

        def log(activity: str, finished: float) -> None:
            nonlocal last
            left = clock.time_left(finished)
            if time.monotonic() - last >= _LOG_SECONDS:
                last = time.monotonic()
                note(f"{finished:4.0%} {activity}" + (f", {left}" if left else ""))

        yield log
