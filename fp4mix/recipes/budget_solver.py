"""One format a group, at the least loss within a size: a multiple-choice knapsack, solved by HiGHS."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import csr_array

from fp4mix.errors import Fp4mixError
from fp4mix.recipes.budget import Choice, Group
from fp4mix.recipes.schema import KEEP

# The solver's tolerances are absolute, so sizes and losses are scaled to about this.
_SCALE = 1e6
# A limit on nodes and not on time, so that every machine makes the same choice.
_OPTIONS = {"mip_rel_gap": 1e-4, "node_limit": 100_000}


def choose_formats(groups: Sequence[Group], losses: Mapping[str, Mapping[str, float]], spare: int) -> Choice:
    """The best choice that takes at most `spare` bytes more than the smallest. `bf16` loses nothing."""
    if spare <= 0:
        return {group.name: group.smallest for group in groups}
    options = [
        (row, name) for row, group in enumerate(groups) for name in _worthwhile(group, losses[group.name])
    ]
    rows = [row for row, _ in options]
    extra = np.array(
        [groups[row].sizes[name] - groups[row].sizes[groups[row].smallest] for row, name in options]
    )
    loss = np.array([0.0 if name == KEEP else losses[groups[row].name][name] for row, name in options])
    unit = max(1.0, np.abs(extra).max() / _SCALE)
    constraints = [
        LinearConstraint(csr_array((np.ones(len(rows)), (rows, np.arange(len(rows))))), 1, 1),
        LinearConstraint(extra / unit, ub=spare / unit),
        # vLLM refuses a checkpoint in which nothing is quantized.
        LinearConstraint(np.array([name != KEEP for _, name in options], float), lb=1),
    ]
    with _silenced():
        result = milp(
            loss * (_SCALE / (loss.sum() or 1)),
            integrality=np.ones(len(options)),
            bounds=Bounds(0, 1),
            constraints=constraints,
            options=dict(_OPTIONS),
        )
    if result.x is None:
        raise Fp4mixError(f"The solver found no choice of formats: {result.message} This is a bug in fp4mix.")
    return {groups[row].name: name for (row, name), x in zip(options, result.x, strict=True) if x > 0.5}


def _worthwhile(group: Group, losses: Mapping[str, float]) -> list[str]:
    """Without the formats that are larger than another and no better."""
    return [
        name
        for name, size in group.sizes.items()
        if not any(
            group.sizes[other] < size and losses[other] <= losses.get(name, 0.0) for other in group.formats
        )
    ]


@contextmanager
def _silenced() -> Iterator[None]:
    """Some builds of HiGHS print a debugging line from C, which would land in the output of --json."""
    flush = ctypes.CDLL(None).fflush
    flush(None)
    stdout = os.dup(1)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        flush(None)
        os.dup2(stdout, 1)
        os.close(stdout)
