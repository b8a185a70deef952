"""The options of an export, whether they come from flags, from a job list or from Python."""

from __future__ import annotations

from enum import IntEnum
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter, ValidationError, field_validator

from fp4mix.inputs import Count, DeviceName, Options, explain, one_of
from fp4mix.recipes.schema import MAX_SAMPLES, MAX_SEQ_LEN, CalibrationSettings, RoundingName, Size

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
    calib: str | Path | None = None
    samples: Count | None = Field(None, ge=1, le=MAX_SAMPLES)
    seq_len: Count | None = Field(None, ge=2, le=MAX_SEQ_LEN)
    imatrix: Path | None = None
    save_imatrix: Annotated[ImatrixForm, one_of("save_imatrix", ImatrixForm)] | None = None
    device: DeviceName = "auto"
    trust_remote_code: bool = False
    stream_download: bool = False
    shard_size: Size = 5_000_000_000

    @field_validator("calib")
    @classmethod
    def _check_data(cls, value: str | Path | None) -> str | Path | None:
        if value is not None:
            try:
                CalibrationSettings(data=str(value))
            except ValidationError as error:
                raise ValueError(explain(error, CalibrationSettings)[0][1]) from None
        return value


class ExportOptions(PlanOptions):
    output: Path
    overwrite: Overwrite = Overwrite.NEVER
    # The Hub id that the card names, when the source is a folder.
    base_model: str | None = Field(None, pattern=r"^[\w.-]+/[\w.-]+$")

    @field_validator("overwrite", mode="plain")
    @classmethod
    def _read_overwrite(cls, value: Any) -> Overwrite:
        return Overwrite.ALWAYS if TypeAdapter(bool).validate_python(value) else Overwrite.NEVER
