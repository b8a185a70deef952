"""One GGUF file, for llama.cpp."""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Mapping
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np

from fp4mix.calibration.findings import Inputs
from fp4mix.checkpoint.gguf import PLAIN_TYPE_IDS, STRING, UINT32, Field, GgufTensor
from fp4mix.checkpoint.gguf_writer import lay_out_gguf
from fp4mix.checkpoint.imatrix import Imatrix, encode_imatrix, read_imatrix
from fp4mix.checkpoint.store import FolderStore
from fp4mix.checkpoint.tensors import DTYPES
from fp4mix.checkpoint.writer import FileLayout, TensorWriter
from fp4mix.errors import InputError
from fp4mix.export.targets.base import Target
from fp4mix.export.targets.gguf.architectures import Constants
from fp4mix.export.targets.gguf.importance import keep_importance, kept_importances, match_importances
from fp4mix.export.targets.gguf.metadata import (
    GENERATION_CONFIG_NAME,
    activation_metadata,
    file_label,
    file_name,
    model_metadata,
    quantization_metadata,
)
from fp4mix.export.targets.gguf.tokenizer import tokenizer_files
from fp4mix.models.gguf import gguf_slots
from fp4mix.output.manifest import CARD_NAME, SOURCE_CARD_NAME, read_manifest, record_file
from fp4mix.quantize.formats.ggml import GgmlFormat
from fp4mix.quantize.rounding import Piece
from fp4mix.recipes.plan import Entry, Plan
from fp4mix.verify.gguf import check_gguf

_LEGAL = re.compile(r"(licen[sc]e|notice|copying|use_policy)[^/]*", re.IGNORECASE)


class GgufTarget(Target):
    tools = ("gguf",)

    def __init__(self, plan: Plan, imatrix: Path | None, save_imatrix: str | None) -> None:
        self.plan, self._save_imatrix = plan, save_imatrix
        # The label ends the file's name, so two variants of a folder never want the same file.
        self.variant = file_label(plan.recipe)
        self._name, self._slots = file_name(plan), gguf_slots(plan.model)
        self._imatrix_path = imatrix
        self._imatrix = read_imatrix(imatrix) if imatrix else None
        self._importances, self._gaps = (
            match_importances(plan, self._imatrix, imatrix.name) if imatrix and self._imatrix else ({}, [])
        )
        self._needs_fork = any(
            isinstance(entry.format, GgmlFormat) and entry.format.needs_fork
            for entry in plan.entries.values()
        )

    @property
    def notes(self) -> list[str]:
        fork = "Stock llama.cpp refuses the ROCmFPX tensor types. The file needs a build of the ROCmFPX fork."
        return [*super().notes, *self._gaps, *([fork] if self._needs_fork else [])]

    def obstacles(self) -> list[str]:
        try:
            self.constants()
        except InputError as error:
            return [f"The export would be refused: {error}"]
        return []

    @property
    def settings(self) -> dict[str, object]:
        settings: dict[str, object] = {"file": self._name, "save_imatrix": self._save_imatrix}
        if path := self._imatrix_path:
            settings |= {"imatrix": path.name, "imatrix_sha256": record_file(path).sha256}
        return settings

    @cached_property
    def _model_metadata(self) -> tuple[dict[str, Field], Constants]:
        return model_metadata(self.plan.model)

    @cached_property
    def _tensors(self) -> list[GgufTensor]:
        """In the order of the work, which lets the file be hashed as it is written."""
        tensors = {
            name: GgufTensor(name, PLAIN_TYPE_IDS["F32"], each.shape)
            for name, each in self.constants().items()
        }
        for stage in self.plan.stages:
            for entry in stage.entries:
                for part, spec in entry.outputs.items():
                    if part == "weight" and isinstance(entry.format, GgmlFormat):
                        type_id, shape = entry.format.type_id, self._slots[entry.weight.name].shape
                    else:
                        type_id, shape = PLAIN_TYPE_IDS[spec.dtype], spec.shape or (1,)
                    tensors[spec.name] = GgufTensor(spec.name, type_id, shape)
        return list(tensors.values())

    @cached_property
    def _layout(self) -> FileLayout:
        metadata = (
            self._model_metadata[0] | quantization_metadata(self.plan) | activation_metadata(self._tensors)
        )
        if self._imatrix and self._imatrix_path:
            metadata |= {
                "quantize.imatrix.file": Field(STRING, self._imatrix_path.name.encode(errors="replace")),
                "quantize.imatrix.dataset": Field(STRING, self._imatrix.dataset.encode()),
                "quantize.imatrix.entries_count": Field(UINT32, len(self._imatrix.entries)),
                "quantize.imatrix.chunks_count": Field(UINT32, self._imatrix.chunk_count),
            }
        return lay_out_gguf(self._name, metadata, self._tensors)

    def layouts(self) -> list[FileLayout]:
        return [self._layout]

    def constants(self) -> Mapping[str, np.ndarray]:
        return self._model_metadata[1]

    def side_files(self) -> Mapping[str, str]:
        names = self.plan.model.checkpoint.store.sizes
        card = {SOURCE_CARD_NAME: CARD_NAME} if CARD_NAME in names else {}
        return {name: name for name in names if _LEGAL.fullmatch(name)} | card

    def source_files(self) -> list[str]:
        store = self.plan.model.checkpoint.store
        sampling = [GENERATION_CONFIG_NAME] if GENERATION_CONFIG_NAME in store.sizes else []
        return [*super().source_files(), *tokenizer_files(store), *sampling]

    def importance(self, entry: Entry) -> np.ndarray | None:
        return self._importances.get(entry.weight.name)

    def observe(self, entry: Entry, inputs: Inputs, kept: Path) -> None:
        if self._save_imatrix:
            keep_importance(entry, inputs, kept)

    def store(self, writer: TensorWriter, entry: Entry, piece: Piece) -> None:
        slot, spec = self._slots[entry.weight.name], entry.outputs["weight"]
        if "scale" in piece.parts:
            writer.write(entry.outputs["scale"].name, piece.parts["scale"])
        rows = piece.parts["weight"].astype(DTYPES[spec.dtype], copy=False)
        if len(slot.shape) == 1:
            rows = rows.reshape(-1, 1)
        places = slot.positions(piece.first_row, piece.first_row + len(rows)) + entry.first_row
        if slot.head_size:
            rows, places = rows[places.argsort()], np.sort(places)
        # A run that ends inside a head leaves gaps.
        edges = [0, *(np.flatnonzero(np.diff(places) != 1) + 1), len(rows)]
        for start, stop in pairwise(edges if len(rows) else ()):
            writer.write(spec.name, rows[start:stop], int(places[start]) * rows[0].nbytes)

    def finish(self, folder: Path, kept: Path) -> list[str]:
        if not self._save_imatrix:
            return []
        entries, settings = kept_importances(kept), self.plan.recipe.calibration
        tokens = max((int(entry.tokens[0]) for entry in entries.values()), default=0)
        imatrix = Imatrix(entries, math.ceil(tokens / settings.seq_len), settings.seq_len, settings.label)
        name = f"imatrix-{self.variant}.{self._save_imatrix}"
        (folder / name).write_bytes(encode_imatrix(imatrix, name))
        return [name]

    def verify(self, folder: Path) -> list[str]:
        return check_gguf(FolderStore(folder), self._name, read_manifest(folder).variants[0], None)

    def serve_command(self, folder: Path) -> str:
        return shlex.join(["llama-server", "--model", str(folder / self._name), "--jinja"])
