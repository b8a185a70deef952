"""Which calibration tokens say something about other text, and how far they may be trusted.

Every token goes through the model and counts for the static scales. Only these guide the rounding.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fp4mix.calibration.data.encoder import Sample

# A token is a repeat if it has come before, after the same tokens, this many in all.
_PASSAGE = 32
# Ordinary text has a token a few times in a row, as in "10000". More is padding.
_LONGEST_RUN = 4
# A first token's activations are unlike any other's, so it counts only beside this many others.
_FEWEST_BESIDE_FIRST = 32
_HASH_BASE = np.uint64(0x9E3779B97F4A7C15)

# A calibration set of this many tokens is taken at its word.
_AMPLE_TOKENS = 32768
_LEAST_WORTH = 1 / 8
# Data is called poor when fewer of its tokens count, or a smaller share.
_POOR_TOKENS, _POOR_SHARE = 1024, 0.8

COUNTS, PADDING, REPEAT, START = range(4)
_FAULTS = {
    PADDING: "are padding or runs of one token (drop them, or give an `attention_mask`)",
    REPEAT: "repeat an earlier passage",
    START: "open a very short sample",
}


@dataclass(frozen=True)
class Evidence:
    # For each sample, the verdict on each of its tokens.
    verdicts: Sequence[np.ndarray]

    @property
    def tally(self) -> list[int]:
        """The number of tokens with each verdict."""
        return np.bincount(np.concatenate(self.verdicts), minlength=1 + len(_FAULTS)).tolist()

    @property
    def token_worth(self) -> float:
        """A small set is a narrow one too: it has few documents, and their tokens resemble each other."""
        return min(1.0, max(_LEAST_WORTH, (self.tally[COUNTS] / _AMPLE_TOKENS) ** 1.5))

    @property
    def warnings(self) -> list[str]:
        tally = self.tally
        if tally[COUNTS] >= max(_POOR_TOKENS, _POOR_SHARE * sum(tally)):
            return []
        faults = [
            f"{tally[verdict]:,} {fault}"
            for verdict, fault in _FAULTS.items()
            if tally[verdict] > sum(tally) / 20
        ]
        why = f", since {' and '.join(faults)}" if faults else ", which is too few"
        return [
            f"The calibration data is poor: {tally[COUNTS]:,} of its {sum(tally):,} tokens are of use{why}. "
            "Rounding on it may gain little over --rounding search, and static scales may be too narrow. "
            "Give more text, and more varied, or leave out --calib, --samples and --seq-len."
        ]


def weigh_evidence(samples: Sequence[Sample]) -> Evidence:
    passages = np.concatenate([_passage_hashes(sample.input_ids) for sample in samples])
    verdicts = np.full(len(passages), REPEAT, np.uint8)
    verdicts[np.unique(passages, return_index=True)[1]] = COUNTS
    by_sample = np.split(verdicts, np.cumsum([len(sample.input_ids) for sample in samples])[:-1])
    for sample, own in zip(samples, by_sample, strict=True):
        if sample.images:
            # One id stands for all the patches of all the images.
            own[:] = COUNTS
            continue
        own[_is_padding(sample.input_ids)] = PADDING
        if own[0] == COUNTS and np.count_nonzero(own == COUNTS) <= _FEWEST_BESIDE_FIRST:
            own[0] = START
    return Evidence(by_sample)


def _passage_hashes(ids: np.ndarray) -> np.ndarray:
    """For each token, a hash of the passage that ends with it."""
    powers = np.cumprod(np.full(_PASSAGE, _HASH_BASE))
    return np.convolve(ids.astype(np.uint64) + np.uint64(1), powers)[: len(ids)]


def _is_padding(ids: np.ndarray) -> np.ndarray:
    runs = np.cumsum(np.diff(ids, prepend=ids[0]) != 0)
    # Attention over copies of the first token finds only that token, so each copy acts as a first token.
    padding = (np.bincount(runs)[runs] > _LONGEST_RUN) | (runs == 0)
    padding[0] = False
    return padding
