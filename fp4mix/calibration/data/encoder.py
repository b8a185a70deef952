"""Rows as the token sequences that the model will see."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from fp4mix.calibration.data.chat import ChatWriter
from fp4mix.calibration.data.image_inputs import ImageLayout, Picture, image_layout
from fp4mix.calibration.data.messages import IMAGE_MARK
from fp4mix.calibration.data.rows import Row
from fp4mix.calibration.data.selection import cut, interleave
from fp4mix.calibration.data.tally import Tally
from fp4mix.calibration.data.tokenizer import Tokenizer, load_tokenizer, text_setting
from fp4mix.checkpoint.store import FileStore
from fp4mix.errors import InputError
from fp4mix.recipes.schema import MAX_SEQ_LEN


@dataclass(frozen=True, eq=False)
class Sample:
    # int64, of shape [tokens].
    input_ids: np.ndarray
    images: tuple[Picture, ...] = ()


@dataclass
class Encoder:
    """The tokenizer loads on first use, so rows of `input_ids` need none."""

    store: FileStore
    config: Mapping[str, Any]
    trust_remote_code: bool
    seq_len: int
    # Whether to put back a last turn's reasoning that the chat template cuts out.
    restores_reasoning: bool = True
    # How many conversations each of ChatWriter's remarks applies to.
    remarks: Counter[str] = field(default_factory=Counter)
    # Images are opened only for the rows that are drawn.
    image_rows: Tally = field(default_factory=Tally)

    def begin(self, restores_reasoning: bool) -> None:
        """Start on another source, with the same tokenizer."""
        self.restores_reasoning, self.remarks, self.image_rows = restores_reasoning, Counter(), Tally()

    def as_given(self, row: Row) -> Sample:
        if not row.input_ids:
            raise InputError(
                f"{row.where}: this row has no `input_ids`, but the first has. Keep to one kind."
            )
        self._check_length(row, len(row.input_ids), "Cut the rows to that length, or give their text.")
        size = text_setting(self.config, "vocab_size") or 1 << 31
        if max(row.input_ids) >= size:
            raise InputError(
                f"{row.where}: token {max(row.input_ids):,} is outside this model's {size:,} embeddings. "
                "Tokenize the data with the model's own tokenizer."
            )
        return Sample(np.array(row.input_ids, np.int64))

    def mix(self, groups: Iterable[Iterable[Row]], enough: float = math.inf) -> list[Sample]:
        """The samples of each group, interleaved. Groups are read until there are `enough` samples' worth."""
        made, ends, total = [], [], 0.0
        for group in groups:
            samples, documents = [], []
            for row in group:
                if row.input_ids:
                    samples.append(self.as_given(row))
                elif row.images:
                    if sample := self.image_rows.attempt(self._with_images, row):
                        samples.append(sample)
                else:
                    documents.append(self._document(row))
            # One long conversation must not fill the quota alone.
            total += len(samples) + min(sum(map(len, documents)) / self.seq_len, 4)
            if documents:
                runs, end = cut(documents, self.seq_len - len(self._start))
                samples += map(self._sample, runs)
                ends.append(end)
            made.append(samples)
            if total >= enough:
                break
        runs, end = cut(ends, self.seq_len - len(self._start)) if ends else ([], [])
        return interleave([*made, list(map(self._sample, runs))]) + ([self._sample(end)] if end else [])

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.store, self.config, self.trust_remote_code)

    @cached_property
    def _chat(self) -> ChatWriter:
        return ChatWriter(self._tokenizer.backend)

    @cached_property
    def _layout(self) -> ImageLayout:
        return image_layout(self.store, self.config)

    @property
    def _start(self) -> list[int]:
        return [] if self._tokenizer.bos is None else [self._tokenizer.bos]

    def _check_length(self, row: Row, tokens: int, remedy: str) -> None:
        most = text_setting(self.config, "max_position_embeddings") or MAX_SEQ_LEN
        if tokens > most:
            raise InputError(
                f"{row.where}: this row is {tokens:,} tokens, but the model has {most:,} positions. {remedy}"
            )

    def _sample(self, tokens: list[int], images: tuple[Picture, ...] = ()) -> Sample:
        return Sample(np.array(self._start + tokens, np.int64), images)

    def _text(self, row: Row) -> str:
        if not row.messages:
            return row.text
        text, remarks = self._chat.write(row, self.restores_reasoning)
        self.remarks.update(remarks)
        return text

    def _tokens(self, text: str) -> list[int]:
        """Without the start token that a template may write: each sample gets exactly one."""
        tokens = self._tokenizer.encode(text)
        return tokens[1:] if tokens[:1] == self._start else tokens

    def _document(self, row: Row) -> list[int]:
        tokens = self._tokens(self._text(row))
        end = self._tokenizer.backend.eos_token_id
        return tokens if row.messages or end is None or tokens[-1:] == [end] else [*tokens, end]

    def _with_images(self, row: Row) -> Sample:
        layout = self._layout
        # Images get half of the sample, where the model allows them to be that small.
        budget = self.seq_len // (2 * len(row.images))
        pictures = tuple(layout.picture(source, budget, row.where) for source in row.images)
        counts = [layout.token_count(picture) for picture in pictures]
        first, *rest = self._text(row).split(IMAGE_MARK)
        text = first + "".join(
            layout.placeholder(count) + after for count, after in zip(counts, rest, strict=False)
        )
        tokens = self._tokens(text)
        places = [index for index, token in enumerate(tokens) if token == layout.token_id]
        if len(rest) != len(pictures) or len(places) != sum(counts):
            raise InputError(
                f"{row.where}: the images need {sum(counts)} tokens, but the template and tokenizer give "
                f"{len(places)}. Check that the tokenizer reads {IMAGE_MARK} as token {layout.token_id}."
            )
        sample = self._sample(tokens[: max(self.seq_len - len(self._start), places[-1] + 2)], pictures)
        self._check_length(row, len(sample.input_ids), "Give it fewer images, or less text before them.")
        return sample
