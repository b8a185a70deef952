"""The Hub metadata at the top of a model card."""

from __future__ import annotations

import logging
import re
from pathlib import Path
from typing import Any

import yaml

from fp4mix.output.manifest import SOURCE_CARD_NAME, Manifest

log = logging.getLogger(__name__)

# What quantizing leaves true. The source's benchmark results, above all, are not carried over.
_INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")
_FORMAT_TAGS = {"nvfp4": "nvfp4", "fp8": "fp8", "rocmfp": "rocmfpx"}
_FRONT_MATTER = re.compile(r"\s*---\n(.*?)\n---[ \t]*(\n|\Z)", re.DOTALL)


def card_metadata(folder: Path, manifest: Manifest) -> dict[str, Any]:
    metadata = inherited_metadata(folder / SOURCE_CARD_NAME)
    target = manifest.variants[0].target
    if target == "gguf":
        # The files hold the text model alone.
        metadata["pipeline_tag"] = "text-generation"
    if manifest.source.repo_id:
        metadata["base_model"] = manifest.source.repo_id
    formats = " ".join(row.format for variant in manifest.variants for row in variant.components)
    return metadata | {
        "base_model_relation": "quantized",
        "library_name": target,
        "tags": [
            "fp4mix",
            "quantized",
            target,
            *(tag for part, tag in _FORMAT_TAGS.items() if part in formats),
        ],
    }


def inherited_metadata(source_card: Path) -> dict[str, Any]:
    if not source_card.is_file():
        return {}
    front = _FRONT_MATTER.match(source_card.read_text(encoding="utf-8-sig", errors="replace"))
    try:
        # This loader leaves every scalar a string, so the language `no` stays Norwegian.
        fields = yaml.load(front[1], yaml.BaseLoader) if front else {}
    except (yaml.YAMLError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        log.warning("The source card's metadata is not valid YAML. Add its licence to README.md yourself.")
        return {}
    return {key: fields[key] for key in _INHERITED if _is_words(fields.get(key))}


def _is_words(value: object) -> bool:
    words = value if isinstance(value, list) else [value]
    return bool(value) and all(
        isinstance(word, str) and word.isprintable() and len(word) < 2000 for word in words
    )
