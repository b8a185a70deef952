"""The report: the evidence that an export carries, as JSON and as a page."""

from __future__ import annotations

from pathlib import Path

from pydantic import Field

from fp4mix.inputs.records import Record, parse_record, replace_text
from fp4mix.output.report_page import render_page

REPORT_NAME = "fp4mix-report.json"
REPORT_PAGE_NAME = "fp4mix-report.html"
REPORT_VERSION = 1


class MatrixError(Record):
    name: str
    layer: int | None
    component: str
    format: str
    # Stored bits a weight, scales included.
    bits: float
    # |W - Q| / |W|, in the Frobenius norm. None: not measured.
    weight_error: float | None
    # |(W - Q) X| / |W X| on the calibration inputs X.
    output_error: float | None = None


class ExpertTokens(Record):
    layer: int
    # The calibration tokens routed to each expert.
    tokens: list[int]


class ActivationRange(Record):
    """The largest magnitude that calibration saw at a module's input, or in its keys or values."""

    name: str
    layer: int | None
    component: str
    amax: float


class Quality(Record):
    """What `eval` measured against the source."""

    kld: float
    kld_stderr: float
    kld_p99: float
    # A share, from 0 to 1.
    same_top: float
    perplexity: float
    source_perplexity: float
    # A dataset id or a file's base name.
    text: str
    text_sha256: str
    chunks: int
    chunk_tokens: int
    weights_only: bool

    def same_test(self, other: Quality) -> bool:
        keys = ("text_sha256", "chunks", "chunk_tokens", "weights_only")
        return all(getattr(self, key) == getattr(other, key) for key in keys)


class VariantReport(Record):
    name: str
    recipe: str | None = None
    # Of the whole model, tensors that were left alone included.
    tensor_bytes: int
    bits_per_weight: float
    warnings: list[str] = Field(default_factory=list)
    quality: Quality | None = None
    experts: list[ExpertTokens] = Field(default_factory=list)
    activations: list[ActivationRange] = Field(default_factory=list)
    matrices: list[MatrixError] = Field(default_factory=list)


class Report(Record):
    version: int = REPORT_VERSION
    # A Hub id or a folder's base name.
    source: str
    variants: list[VariantReport]

    def variant(self, name: str) -> VariantReport | None:
        return next((variant for variant in self.variants if variant.name == name), None)

    def with_variant(self, new: VariantReport) -> Report:
        others = [variant for variant in self.variants if variant.name != new.name]
        return Report(source=self.source, variants=sorted([*others, new], key=lambda variant: variant.name))

    def to_json(self) -> str:
        return self.model_dump_json() + "\n"


def read_report(folder: Path) -> Report | None:
    """None if the folder has no report, which users are free to delete."""
    path = folder / REPORT_NAME
    return parse_report(path.read_bytes(), path) if path.is_file() else None


def parse_report(data: bytes, where: object) -> Report:
    return parse_record(Report, data, where=where, version=REPORT_VERSION, remedy="Restore or delete it.")


def write_report(folder: Path, report: Report) -> None:
    replace_text(folder / REPORT_NAME, report.to_json())
    replace_text(folder / REPORT_PAGE_NAME, render_page(report))
