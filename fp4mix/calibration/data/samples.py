"""Calibration data as token sequences. Nothing is padded."""

from __future__ import annotations

import hashlib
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
from fp4mix.calibration.data.rows import Records, Row, read_row
from fp4mix.calibration.data.selection import PASSAGE_CHARACTERS_PER_TOKEN, draw_rows
from fp4mix.calibration.data.tally import Tally
from fp4mix.calibration.data.tokenizer import text_setting
from fp4mix.checkpoint.store import FileStore
from fp4mix.errors import InputError
from fp4mix.inputs import read_text
from fp4mix.recipes.schema import BUILTIN_DATA, CalibrationSettings

CORPUS_FOLDER = Path(__file__).parent / "corpus"
# Samples are drawn from this much of a local file, or from more when they need it.
SCANNED_CHARACTERS = 128_000_000


@dataclass(frozen=True, eq=False)
class Samples(Sequence[Sample]):
    items: tuple[Sample, ...]
    # Names the data in published files: never a path.
    label: str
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
    is_builtin = settings.data == BUILTIN_DATA
    encoder = Encoder(store, config, trust_remote_code, seq_len, restores_reasoning=not is_builtin)
    samples = encoder.mix(_corpus())[:count] if is_builtin else _user_samples(settings, encoder, warnings)
    if not samples:
        raise _no_text(settings)
    result = Samples(tuple(samples), settings.label)
    if len(result) < count:
        warnings.append(
            f"The calibration data gives {len(result):,} of the {count:,} samples asked for "
            f"({result.tokens:,} tokens). All of it is used."
        )
    if longer := sum(len(sample.input_ids) > seq_len for sample in result):
        warnings.append(
            f"{longer:,} samples are longer than {seq_len:,} tokens: `input_ids` and images are not cut."
        )
    return Samples(result.items, result.label, tuple(warnings))


def sample_lengths(settings: CalibrationSettings, store: FileStore, config: Mapping[str, Any]) -> list[int]:
    """The samples' lengths, as far as the first rows of local data tell them without a tokenizer."""
    seq_len = min(settings.seq_len, text_setting(config, "max_position_embeddings") or settings.seq_len)
    if settings.data != BUILTIN_DATA and not (dataset := open_dataset(settings)).is_heavy:
        with _read_rows(dataset, settings, []) as rows:
            first = list(islice(rows, 1))
            if first and first[0].input_ids:
                encoder = Encoder(store, config, False, seq_len)
                given = islice(chain(first, rows), settings.samples)
                return [len(encoder.as_given(row).input_ids) for row in given]
        if not first:
            raise _no_text(settings)
    return [seq_len] * settings.samples


def _no_text(settings: CalibrationSettings) -> InputError:
    return InputError(f"{settings.data} holds no text to calibrate on. Give other data.")


def _corpus() -> Iterator[list[Row]]:
    for path in sorted(CORPUS_FOLDER.glob("*.txt")):
        texts = [text.strip("\n") for text in read_text(path).split("\n%%%\n")]
        yield [Row(path.name, text=text) for text in texts if text.strip()]
    for path in sorted(CORPUS_FOLDER.glob("*.jsonl")):
        yield list(_rows(read_records(path), None, None, Tally()))


def _rows(records: Records, column: str | None, folder: Path | None, tally: Tally) -> Iterator[Row]:
    return (
        row for where, record in records if (row := tally.attempt(read_row, record, where, column, folder))
    )


@contextmanager
def _read_rows(
    dataset: Dataset, settings: CalibrationSettings, warnings: list[str]
) -> Iterator[Iterator[Row]]:
    tally = Tally()
    with closing(dataset.records):
        rows = _rows(dataset.records, settings.options.get("column"), dataset.folder, tally)
        yield rows
        # The few rows that were wanted are too few to condemn the data.
        while 0 < tally.used <= tally.broken and next(rows, None):
            pass
    warnings += tally.close()


def _user_samples(settings: CalibrationSettings, encoder: Encoder, warnings: list[str]) -> list[Sample]:
    dataset, count = open_dataset(settings), settings.samples
    with _read_rows(dataset, settings, warnings) as rows:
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
