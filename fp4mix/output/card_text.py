"""What a model card says."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import yaml

from fp4mix.inputs import format_size
from fp4mix.output.card_metadata import card_metadata
from fp4mix.output.manifest import MANIFEST_NAME, SOURCE_CARD_NAME, Manifest, Variant
from fp4mix.output.markdown import METADATA, code, code_block, table, text
from fp4mix.output.report import REPORT_PAGE_NAME, Quality, Report
from fp4mix.output.serve_command import docker_command, serve_command
from fp4mix.quantize.formats.ggml import GGUF_FORMATS

_FORK = "[HarshaVardhan3002/ROCmFPX](https://github.com/HarshaVardhan3002/ROCmFPX)"
_LICENCE_FILE = re.compile(r"(licen[cs]e|copying|notice|use_policy)[^/]*", re.IGNORECASE)

Qualities = Mapping[str, Quality]


def card_sections(
    folder: Path, manifest: Manifest, report: Report | None, repo_id: str | None
) -> dict[str, str]:
    """The card's parts, in order. Commands name `repo_id`, or else the current folder."""
    qualities = {row.name: row.quality for row in (report.variants if report else []) if row.quality}
    metadata = card_metadata(folder, manifest)
    is_gguf = manifest.variants[0].target == "gguf"
    parts = {
        METADATA: [_dump(metadata)],
        "title": _title(manifest),
        "quality": ["## Size and quality", *_quality(manifest, qualities)],
        "usage": _run_gguf(manifest, repo_id) if is_gguf else _serve(folder, repo_id),
        "precision": ["## Precision", *_precision(manifest)],
        "method": ["## How it was made", *_method(manifest, report)],
        "credit": ["## Credit and licence", _credit(manifest, metadata)],
    }
    return {name: "\n\n".join(paragraphs) for name, paragraphs in parts.items()}


def _dump(data: object) -> str:
    return yaml.safe_dump(data, sort_keys=False, allow_unicode=True, width=110)


def _source(manifest: Manifest) -> str:
    repo_id = manifest.source.repo_id
    return (
        f"[{text(repo_id)}](https://huggingface.co/{quote(repo_id)})"
        if repo_id
        else code(manifest.source.name)
    )


def _label(variant: Variant) -> str:
    return code(
        next(iter(variant.files)) if variant.target == "gguf" else variant.recipe.get("name", variant.name)
    )


def _title(manifest: Manifest) -> list[str]:
    name = text((manifest.source.repo_id or manifest.source.name).rpartition("/")[2])
    first = manifest.variants[0]
    if first.target == "gguf":
        return [
            f"# {name}, GGUF",
            f"The text model of {_source(manifest)}, quantized for llama.cpp by fp4mix.",
        ]
    summary = f"{_source(manifest)}, quantized for vLLM by fp4mix."
    return [
        f"# {name}, {text(first.recipe.get('name', first.name))}",
        f"{summary} {text(first.recipe.get('description', ''))}".strip(),
    ]


def _quality(manifest: Manifest, qualities: Qualities) -> list[str]:
    rows = []
    tests: dict[str, list[Variant]] = {}
    variants = sorted(manifest.variants, key=lambda variant: -variant.file_bytes)
    for variant in variants:
        figures = ["not measured"] * 3
        if quality := qualities.get(variant.name):
            figures = [
                f"{quality.kld:.4f} ± {quality.kld_stderr:.4f}",
                f"{quality.same_top:.1%}",
                f"{quality.perplexity:.2f} ({quality.source_perplexity:.2f})",
            ]
            protocol = f"{quality.chunks} chunks of {quality.chunk_tokens} tokens of {code(quality.text)}"
            tests.setdefault(protocol + ", weights only" * quality.weights_only, []).append(variant)
        rows.append(
            [_label(variant), format_size(variant.file_bytes), f"{variant.bits_per_weight:.2f}", *figures]
        )
    first = "File" if variants[0].target == "gguf" else "Recipe"
    header = [first, "Size", "Bits a weight", "KLD", "Same top", "Perplexity (source's)"]
    notes = [f"The source's tensors take {format_size(manifest.source.tensor_bytes)}."]
    if tests:
        notes.append(
            "KLD is the mean KL divergence from the source's next-token distribution, with its standard "
            "error; lower is better. Same top is how often both rank the same token first."
        )
    for protocol, measured in tests.items():
        which = "Measured" if len(tests) == 1 else f"{', '.join(map(_label, measured))}: measured"
        notes.append(f"{which} by `fp4mix eval` on {protocol}.")
    flags = [
        f"> **{_label(variant)} is both larger and worse than {_label(better)}.**"
        for variant in variants
        if (better := _smaller_and_better(variant, variants, qualities))
    ]
    return [table(header, rows, text_columns=1), *flags, " ".join(notes)]


def _smaller_and_better(variant: Variant, others: list[Variant], qualities: Qualities) -> Variant | None:
    own = qualities.get(variant.name)
    better = [
        other
        for other in others
        if own and (theirs := qualities.get(other.name)) and theirs.same_test(own)
        if other.file_bytes < variant.file_bytes and theirs.kld < own.kld
    ]
    return min(better, key=lambda other: qualities[other.name].kld, default=None)


def _serve(folder: Path, repo_id: str | None) -> list[str]:
    model = repo_id or "."
    return [
        "## Serve",
        "With vLLM:" if repo_id else "With vLLM, from this folder:",
        code_block(serve_command(folder, model), "sh"),
        "Or in vLLM's Docker image:",
        code_block(docker_command(folder, model), "sh"),
    ]


def _run_gguf(manifest: Manifest, repo_id: str | None) -> list[str]:
    builds: dict[str, list[str]] = {}
    for variant in manifest.variants:
        formats = [GGUF_FORMATS[row.format] for row in variant.components if row.format in GGUF_FORMATS]
        if any(format.needs_fork for format in formats):
            build = f"The ROCmFPX fork of llama.cpp, {_FORK}. Stock llama.cpp refuses these tensor types."
        elif any("nvfp4" in format.name for format in formats):
            build = "Stock llama.cpp with the NVFP4 type, such as build 9222."
        else:
            build = "Stock llama.cpp."
        builds.setdefault(build, []).append(_label(variant))
    file = next(iter(manifest.variants[0].files))
    commands = [["hf", "download", repo_id, file, "--local-dir", "."]] if repo_id else []
    commands.append(["llama-server", "--model", file, "--jinja"])
    return [
        "## Run",
        table(
            ["Files", "Load with"],
            [(", ".join(files), build) for build, files in builds.items()],
            text_columns=2,
        ),
        code_block("\n".join(map(shlex.join, commands)), "sh"),
    ]


def _precision(manifest: Manifest) -> list[str]:
    paragraphs = []
    for variant in manifest.variants:
        rows = [
            [
                text(row.component),
                code(row.format),
                f"{row.tensors:,}",
                f"{row.parameters:,}",
                f"{8 * row.bytes / row.parameters:.2f}" if row.parameters else "",
                format_size(row.bytes),
            ]
            for row in variant.components
        ]
        header = ["Component", "Format", "Tensors", "Parameters", "Bits a weight", "Size"]
        if variant.target == "gguf":
            paragraphs.append(f"### {_label(variant)}")
        paragraphs.append(table(header, rows, text_columns=2))
        if variant.recipe.get("kv_cache") == "fp8":
            paragraphs.append("The KV cache is FP8, with calibrated scales.")
    return paragraphs


def _method(manifest: Manifest, report: Report | None) -> list[str]:
    revision = manifest.source.revision
    paragraphs = []
    for variant in manifest.variants:
        facts = [f"Source: {_source(manifest)}" + (f" at {code(revision)}" if revision else "")]
        if rounding := variant.recipe.get("rounding"):
            facts.append(f"Rounding: {code(rounding)}")
        if used := variant.calibration:
            blend = ", ".join(f"{code(each.name)} ({each.tokens:,} tokens)" for each in used.sources)
            data = blend or code(used.data)
            facts.append(f"Calibration: {used.samples:,} samples ({used.tokens:,} tokens) of {data}")
        else:
            facts.append("Calibration: none")
        facts += [f"Option {code(key)}: {code(value)}" for key, value in variant.options.items() if value]
        facts.append(
            "Tools: " + text(", ".join(f"{name} {version}" for name, version in variant.tools.items()))
        )
        if evidence := report and report.variant(variant.name):
            facts += [f"Note: {text(warning)}" for warning in evidence.warnings]
        if variant.target == "gguf":
            paragraphs.append(f"### {_label(variant)}")
        paragraphs += [
            "\n".join(f"- {fact}" for fact in facts),
            "<details><summary>The resolved recipe</summary>",
            code_block(_dump(variant.recipe), "yaml"),
            "</details>",
        ]
    files = f"{_link(MANIFEST_NAME)} has the files' hashes, which `fp4mix verify` checks."
    if report:
        files += f" {_link(REPORT_PAGE_NAME)} shows the error by layer and component."
    return [*paragraphs, files]


def _credit(manifest: Manifest, metadata: Mapping[str, Any]) -> str:
    sentences = [f"The model is the work of the authors of {_source(manifest)}; fp4mix only quantized it."]
    if licence := metadata.get("license_name") or metadata.get("license"):
        names = licence if isinstance(licence, list) else [licence]
        sentences.append(f"Its licence, {', '.join(map(code, names))}, applies to these files too.")
    else:
        sentences.append(
            "No licence was found in the source's card, so check its terms before you use these files."
        )
    kept = [name for name in manifest.side_files if name == SOURCE_CARD_NAME or _LICENCE_FILE.fullmatch(name)]
    if kept:
        sentences.append(f"Kept from the source: {', '.join(map(_link, kept))}.")
    return " ".join(sentences)


def _link(name: str) -> str:
    return f"[{text(name)}]({quote(name)})"
