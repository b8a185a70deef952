"""Trained models, downloaded from the Hub."""

import pytest

from fp4mix.cli import run
from tests.support.real_models import SMOLLM2, SMOLLM2_COMMIT

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("source", "flags"),
    [
        (SMOLLM2, ["--revision", SMOLLM2_COMMIT, "--samples", "2", "--seq-len", "256"]),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", ["--rounding", "max"]),
    ],
)
def test_exports_and_verifies_against_its_source(tmp_path, source, flags):
    out = str(tmp_path / "out")
    assert run(["export", source, out, *flags]) == 0
    assert run(["verify", out, "--source", source]) == 0
