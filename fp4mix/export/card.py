"""The model card."""

from pathlib import Path

from fp4mix.export.manifest import CARD_NAME, read_manifest
from fp4mix.records import replace_text


def write_card(folder: Path) -> None:
    replace_text(folder / CARD_NAME, f"# {read_manifest(folder).source.name}\n")
