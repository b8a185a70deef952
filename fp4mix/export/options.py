"""The options of an export, whether they come from flags, from a job list or from Python."""

from __future__ import annotations

from enum import IntEnum
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter, field_validator

from fp4mix.inputs import Count, DeviceName, Options, one_of
from fp4mix.recipes.data_sources import Data
from fp4mix.recipes.schema import MAX_SAMPLES, MAX_SEQ_LEN, RoundingName, Size

ImatrixForm = Literal["gguf", "dat"]


class Overwrite(IntEnum):
    """Which finished export in the output may be replaced."""

    NEVER = 0
    # The same model's, unless that touches anything of the user's.
    OWN = 1
    ALWAYS = 2


class PlanOptions(Options):
    """Those that are None come from the recipe."""

    source: str | Path
    revision: str | None = None
    recipe: str | Path | None = None
    rounding: RoundingName | None = None
    target_size: Size | None = None
    calib: Data | None = None
    samples: Count | None = Field(None, ge=1, le=MAX_SAMPLES)
    seq_len: Count | None = Field(None, ge=2, le=MAX_SEQ_LEN)
    imatrix: Path | None = None
    save_imatrix: Annotated[ImatrixForm, one_of("save_imatrix", ImatrixForm)] | None = None
    device: DeviceName = "auto"
    trust_remote_code: bool = False
    stream_download: bool = False
    shard_size: Size = 5_000_000_000


class ExportOptions(PlanOptions):
    output: Path
    overwrite: Overwrite = Overwrite.NEVER
    # The Hub id that the card names, when the source is a folder.
    base_model: str | None = Field(None, pattern=r"^[\w.-]+/[\w.-]+$")

    @field_validator("overwrite", mode="plain")
    @classmethod
    def _read_overwrite(cls, value: Any) -> Overwrite:
        return Overwrite.ALWAYS if TypeAdapter(bool).validate_python(value) else Overwrite.NEVER
