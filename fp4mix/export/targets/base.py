"""What differs between the kinds of output. The pipeline is the same for all."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from fp4mix.calibration.findings import Inputs
from fp4mix.checkpoint.fp8 import Fp8Checkpoint
from fp4mix.checkpoint.writer import FileLayout, TensorWriter
from fp4mix.errors import Fp4mixError
from fp4mix.quantize.rounding import Piece
from fp4mix.recipes.plan import Entry, Plan
from fp4mix.recipes.schema import Recipe


class Target(ABC):
    """One plan's files."""

    plan: Plan
    # Its name in the manifest. Variants with different names may share a folder.
    variant: str
    # The packages whose versions shape the bytes.
    tools: tuple[str, ...] = ()

    @property
    def request(self) -> Recipe:
        """The recipe that was asked for. Under a size budget the plan's is what was chosen for it."""
        return self.plan.recipe

    def disk_bytes(self, tokens: int) -> int:
        """The room to set aside for the weights, with this many calibration tokens."""
        return self.plan.output_bytes

    @property
    def notes(self) -> list[str]:
        """What the user should know before it starts."""
        notes, checkpoint = [*self.plan.model.notes, *self.plan.notes], self.plan.model.checkpoint
        if isinstance(checkpoint, Fp8Checkpoint):
            notes.append(
                f"{checkpoint.store.label} is FP8, so what stays unquantized is written in 16 bits or more. "
                "Its BF16 release, if there is one, gives a closer export."
            )
        return notes

    def obstacles(self) -> list[str]:
        """Why the export would be refused, where the sizes can be planned all the same."""
        return []

    @property
    def settings(self) -> dict[str, object]:
        """What shapes the files besides the source, the recipe and the samples. It gets published."""
        return {}

    @abstractmethod
    def layouts(self) -> list[FileLayout]:
        """The weight files. They hold the plan's tensors and the `constants`."""

    def constants(self) -> Mapping[str, np.ndarray]:
        """Tensors that come from no weight."""
        return {}

    @abstractmethod
    def side_files(self) -> Mapping[str, str]:
        """The source's files that are copied, by their names in the output."""

    def source_files(self) -> list[str]:
        """The source's files that shape the output, besides its config and its weights."""
        return list(self.side_files().values())

    def importance(self, entry: Entry) -> np.ndarray | None:
        """Each column's mean squared input, where it is known without calibration."""
        return None

    def observe(self, entry: Entry, inputs: Inputs, kept: Path) -> None:  # noqa: B027
        """Learn what calibration saw. Files put in the folder `kept` outlast an interruption."""

    def store(self, writer: TensorWriter, entry: Entry, piece: Piece) -> None:
        """Called from several threads."""
        first_row = entry.first_row + piece.first_row
        block_rows = entry.format.block_rows if entry.format else 1
        if first_row % block_rows:
            raise Fp4mixError(f"{piece.name} was cut within a block of rows. This is a bug in fp4mix.")
        for part, array in piece.parts.items():
            tall = 1 if part == "weight" else block_rows
            offset = first_row // tall * (array.nbytes // -(-piece.rows // tall)) if array.ndim else 0
            writer.write(entry.outputs[part].name, array, offset)

    @abstractmethod
    def finish(self, folder: Path, kept: Path) -> list[str]:
        """Write the remaining files, and return their names."""

    @abstractmethod
    def verify(self, folder: Path) -> list[str]:
        """What is wrong with the finished folder."""

    @abstractmethod
    def serve_command(self, folder: Path) -> str:
        """The shell line that runs the published folder."""
