"""Calibration data as token sequences. Nothing is padded."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, overload

import numpy as np

from fp4mix.calibration.data.datasets import Dataset, open_dataset
from fp4mix.calibration.data.encoder import Encoder, Sample
from fp4mix.calibration.data.evidence import Evidence, weigh_evidence
from fp4mix.calibration.data.files import read_records
from fp4mix.calibration.data.mixture import blend
from fp4mix.calibration.data.rows import Row, read_row
from fp4mix.calibration.data.selection import PASSAGE_CHARACTERS_PER_TOKEN, draw_rows
from fp4mix.calibration.data.tally import Tally
from fp4mix.calibration.data.tokenizer import text_setting
from fp4mix.checkpoint.store import FileStore
from fp4mix.errors import InputError
from fp4mix.inputs import read_text
from fp4mix.recipes.data_sources import DataSource, shares_of, without_paths
from fp4mix.recipes.schema import CalibrationSettings

CORPUS_FOLDER = Path(__file__).parent / "corpus"
# Samples are drawn from this much of a local file, or from more when they need it.
SCANNED_CHARACTERS = 128_000_000
# A source that is used up may fall this far short of its share, by rounding to whole samples.
_NEAR_ENOUGH = 0.9


@dataclass(frozen=True)
class Contribution:
    # Names a source in published files: never a path.
    name: str
    samples: int
    tokens: int


@dataclass(frozen=True, eq=False)
class Samples(Sequence[Sample]):
    items: tuple[Sample, ...]
    sources: tuple[Contribution, ...]
    warnings: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.items)

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Sample]: ...
    def __getitem__(self, index: int | slice) -> Sample | Sequence[Sample]:
        return self.items[index]

    @property
    def tokens(self) -> int:
        return sum(len(sample.input_ids) for sample in self.items)

    @cached_property
    def evidence(self) -> Evidence:
        return weigh_evidence(self.items)

    @cached_property
    def digest(self) -> str:
        """SHA-256 of exactly what the model will see."""
        digest = hashlib.sha256()
        for sample in self.items:
            sizes = [len(sample.input_ids), len(sample.images)]
            sizes += [size for image in sample.images for size in (len(image.data), *image.grid)]
            digest.update(np.concatenate([sizes, sample.input_ids]).astype("<i8").tobytes())
            for image in sample.images:
                digest.update(image.data)
        return digest.hexdigest()


def load_samples(
    settings: CalibrationSettings,
    store: FileStore,
    config: Mapping[str, Any],
    trust_remote_code: bool = False,
) -> Samples:
    warnings = []
    count, seq_len = settings.samples, settings.seq_len
    if seq_len > (positions := text_setting(config, "max_position_embeddings") or seq_len):
        warnings.append(f"The model has {positions:,} positions, so samples are that long, not {seq_len:,}.")
        seq_len = positions
    sources, pools = settings.sources, []
    encoder = Encoder(store, config, trust_remote_code, seq_len)
    names = [source.name for source in without_paths(sources)]
    for source, name, dataset in zip(sources, names, _open_all(settings), strict=True):
        remarks = list(dataset.remarks) if dataset else []
        encoder.begin(restores_reasoning=not source.is_builtin)
        pool = _user_samples(source, dataset, count, encoder, remarks) if dataset else encoder.mix(_corpus())
        if not pool:
            raise _no_text(source)
        pools.append(pool)
        warnings += [f"{name}: {remark}" for remark in remarks] if len(sources) > 1 else remarks
    lengths, shares = [[len(sample.input_ids) for sample in pool] for pool in pools], shares_of(sources)
    chosen = blend(lengths, shares, count)
    taken = Counter(number for number, _ in chosen)
    used = tuple(
        Contribution(name, taken[number], sum(lengths[number][: taken[number]]))
        for number, name in enumerate(names)
    )
    result = Samples(tuple(pools[number][place] for number, place in chosen), used)
    for own, pool, share in zip(used, pools, shares, strict=True):
        if own.samples == len(pool) and own.tokens < _NEAR_ENOUGH * share * result.tokens:
            warnings.append(
                f"{own.name} is too small for its share of {share:.0%}: all its {own.tokens:,} tokens are "
                f"used once, and make {own.tokens / result.tokens:.0%}. Give more of it, or fewer --samples."
            )
    if len(result) < count:
        warnings.append(
            f"The calibration data gives {len(result):,} of the {count:,} samples asked for "
            f"({result.tokens:,} tokens). All of it is used."
        )
    if longer := sum(len(sample.input_ids) > seq_len for sample in result):
        warnings.append(
            f"{longer:,} samples are longer than {seq_len:,} tokens: `input_ids` and images are not cut."
        )
    return Samples(result.items, used, tuple(warnings))


def sample_lengths(settings: CalibrationSettings, store: FileStore, config: Mapping[str, Any]) -> list[int]:
    """The samples' lengths, as far as the first rows of local data tell them without a tokenizer."""
    seq_len = min(settings.seq_len, text_setting(config, "max_position_embeddings") or settings.seq_len)
    sources, count = settings.sources, settings.samples
    encoder, lengths = Encoder(store, config, False, seq_len), [[seq_len] * count] * len(sources)
    for number, (source, dataset) in enumerate(zip(sources, _open_all(settings), strict=True)):
        if dataset and not dataset.is_heavy:
            with _read_rows(source, dataset, []) as rows:
                first = list(islice(rows, 1))
                if first and first[0].input_ids:
                    given = islice(chain(first, rows), count)
                    lengths[number] = [len(encoder.as_given(row).input_ids) for row in given]
            if not first:
                raise _no_text(source)
    return [lengths[number][place] for number, place in blend(lengths, shares_of(sources), count)]


def _open_all(settings: CalibrationSettings) -> list[Dataset | None]:
    """A missing source is refused before any is read. None stands for the built-in corpus."""
    if settings.samples < len(sources := settings.sources):
        raise InputError(f"{len(sources)} sources of calibration data need as many samples. Raise --samples.")
    return [None if source.is_builtin else open_dataset(source) for source in sources]


def _no_text(source: DataSource) -> InputError:
    return InputError(f"{source} holds no text to calibrate on. Give other data.")


def _corpus() -> Iterator[list[Row]]:
    for path in sorted(CORPUS_FOLDER.glob("*.txt")):
        texts = [text.strip("\n") for text in read_text(path).split("\n%%%\n")]
        yield [Row(path.name, text=text) for text in texts if text.strip()]
    for path in sorted(CORPUS_FOLDER.glob("*.jsonl")):
        yield list(_rows(Dataset(read_records(path), None), None, Tally()))


def _rows(dataset: Dataset, column: str | None, tally: Tally) -> Iterator[Row]:
    for where, record in dataset.records:
        if row := tally.attempt(read_row, record, where, column, dataset.folder):
            yield row


@contextmanager
def _read_rows(source: DataSource, dataset: Dataset, warnings: list[str]) -> Iterator[Iterator[Row]]:
    tally = Tally()
    with closing(dataset.records):
        rows = _rows(dataset, source.options.get("column"), tally)
        yield rows
        # The few rows that were wanted are too few to condemn the data.
        while 0 < tally.used <= tally.broken and next(rows, None):
            pass
    warnings += tally.close()


def _user_samples(
    source: DataSource, dataset: Dataset, count: int, encoder: Encoder, warnings: list[str]
) -> list[Sample]:
    with _read_rows(source, dataset, warnings) as rows:
        first = list(islice(rows, 1))
        if first and first[0].input_ids:
            return [encoder.as_given(row) for row in islice(chain(first, rows), count)]
        enough = 4 * count * encoder.seq_len * PASSAGE_CHARACTERS_PER_TOKEN
        scan = max(enough, SCANNED_CHARACTERS) if dataset.folder else enough
        drawn, unread = draw_rows(chain(first, rows), count, encoder.seq_len, scan)
    samples = encoder.mix(([row] for row in drawn), enough=2 * count)[:count]
    if unread and dataset.folder:
        warnings.append(
            f"The calibration data is large, so samples come from about its first {scan:,} characters."
        )
    warnings += encoder.image_rows.close()
    warnings += [remark.format(count=times) for remark, times in encoder.remarks.items()]
    return samples
