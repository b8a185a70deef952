"""Which calibration tokens may guide rounding."""

import numpy as np
import pytest

from fp4mix.calibration.data.encoder import Sample
from fp4mix.calibration.data.evidence import COUNTS, weigh_evidence

TEXT = np.random.default_rng(0).permutation(np.arange(10, 4106)).reshape(32, 128).tolist()


def weigh(rows, images=()):
    return weigh_evidence([Sample(np.array(row, np.int64), images) for row in rows])


def test_ordinary_text_counts_whole_and_draws_no_warning():
    evidence = weigh([*TEXT, [1, *TEXT[0][:20], 5, 5, 5, 5, *TEXT[1][:20]]])
    assert (np.concatenate(evidence.verdicts) == COUNTS).all()
    assert evidence.warnings == []


@pytest.mark.parametrize(
    ("rows", "useful", "cause"),
    [
        ([[0] * 112 + row[:16] for row in TEXT], 32 * 16, "are padding"),
        ([[1] + [0] * 112 + row[:16] for row in TEXT], 32 * 16, "are padding"),
        ([[0] * 3 + row[:3] for row in TEXT], 32 * 3, "are padding"),
        ([row[:16] + [0] * 112 for row in TEXT], 32 * 15, "are padding"),
        ([[7] * 128] * 32, 0, "runs of one token"),
        ([TEXT[0][:10] * 100], 10 + 31, "repeat an earlier passage"),
        (TEXT * 2, 32 * 128, "repeat an earlier passage"),
        ([[token] for row in TEXT for token in row], 0, "open a very short sample"),
        (np.reshape(TEXT, (-1, 2)).tolist(), 32 * 64, "open a very short sample"),
        (TEXT[:1], 128, "too few"),
    ],
)
def test_poor_data_is_named_with_its_cause(rows, useful, cause):
    [warning] = weigh(rows).warnings
    assert f"poor: {useful:,} of its {sum(map(len, rows)):,} tokens" in warning
    assert cause in warning


def test_repeats_add_no_trust():
    ample = np.random.default_rng(1).integers(0, 50_000, (256, 128)).tolist()
    assert weigh(TEXT * 8).token_worth == weigh(TEXT).token_worth < 0.2
    assert weigh(ample).token_worth > 0.99


def test_the_placeholders_of_images_are_not_padding():
    assert weigh([[1] + [9] * 600] * 2, images=(object(),)).tally[COUNTS] == 1202
