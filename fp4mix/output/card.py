"""Writing an export's model card, and keeping it up to date."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from pathlib import Path

from fp4mix.inputs import read_text
from fp4mix.inputs.records import replace_text
from fp4mix.output.card_text import card_sections
from fp4mix.output.manifest import CARD_NAME, Manifest, read_manifest
from fp4mix.output.markdown import METADATA, compose, refresh
from fp4mix.output.report import Quality, Report, VariantReport, read_report, write_report

log = logging.getLogger(__name__)

_MAX_CARD_CHARACTERS = 10_000_000


def write_card(folder: Path, manifest: Manifest | None = None) -> None:
    replace_text(folder / CARD_NAME, updated_card(folder, manifest or read_manifest(folder)))


def updated_card(folder: Path, manifest: Manifest) -> str:
    """README.md from the manifest and the folder's report. In an existing one, users' edits stay."""
    return render_card(read_card(folder), card_sections(folder, manifest, read_report(folder), repo_id=None))


def read_card(folder: Path) -> str | None:
    path = folder / CARD_NAME
    return read_text(path, _MAX_CARD_CHARACTERS) if path.is_file() else None


def render_card(existing: str | None, sections: Mapping[str, str]) -> str:
    if existing is None:
        return compose(sections)
    card, edited = refresh(existing, sections)
    # Users are expected to edit the metadata and the title, and no new figure makes those stale.
    if stale := [name for name in edited if name not in (METADATA, "title")]:
        log.warning(
            "These parts of %s were edited or removed, so they are not updated: %s. "
            "Delete the file to get a new card.",
            CARD_NAME,
            ", ".join(stale),
        )
    return card


def record_quality(folder: Path, name: str, quality: Quality) -> None:
    """Put a variant's eval figures into the report and the card."""
    manifest = read_manifest(folder)
    [variant] = manifest.only(name).variants
    report = read_report(folder) or Report(source=manifest.source.name, variants=[])
    entry = report.variant(name) or VariantReport(
        name=name,
        recipe=variant.recipe.get("name"),
        tensor_bytes=variant.tensor_bytes,
        bits_per_weight=variant.bits_per_weight,
    )
    write_report(folder, report.with_variant(entry.model_copy(update={"quality": quality})))
    write_card(folder)
