"""Sharded safetensors in ModelOpt's format, for `vllm serve`."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from importlib import metadata
from pathlib import Path, PureWindowsPath
from typing import Any

from fp4mix.checkpoint.quant_config import HF_QUANT_CONFIG_NAME
from fp4mix.checkpoint.safetensors import lay_out
from fp4mix.checkpoint.side_files import SideFiles, describe_gaps, find_side_files, require_whole
from fp4mix.checkpoint.source import CONFIG_NAME, INDEX_NAME
from fp4mix.checkpoint.store import FolderStore
from fp4mix.checkpoint.tensors import TensorSpec
from fp4mix.checkpoint.writer import FileLayout
from fp4mix.export.targets.base import Target
from fp4mix.models.families.declared import NEMOTRON_H
from fp4mix.models.stacks import UNSPLIT_STACKS
from fp4mix.output.manifest import CARD_NAME, MANIFEST_NAME, SOURCE_CARD_NAME, UNHASHED_NAMES
from fp4mix.output.serve_command import PARSER_FILE, serve_command
from fp4mix.quantize.formats.vllm import VLLM_FORMATS
from fp4mix.recipes.plan import Plan
from fp4mix.verify.findings import condense
from fp4mix.verify.vllm import check_export

_PARSER_SOURCE = Path(__file__).parents[2] / "parsers" / PARSER_FILE
_EXAMPLES = 4


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _EXAMPLES} more" if len(names) > _EXAMPLES else ""
    return ", ".join(names[:_EXAMPLES]) + more


class VllmTarget(Target):
    variant = "vllm"

    def __init__(self, plan: Plan, shard_size: int) -> None:
        self.plan, self._shard_size = plan, shard_size
        choice = plan.recipe.reasoning_parser
        self._adds_parser = choice == "ultra_v3" or (choice == "auto" and plan.model.family is NEMOTRON_H)

    @cached_property
    def _found(self) -> SideFiles:
        checkpoint = self.plan.model.checkpoint
        found = find_side_files(checkpoint)
        # Planning downloads no more than it must. The run fetches and checks the rest at its start.
        require_whole(
            checkpoint.store, [name for name in found.kept if not checkpoint.store.download_room([name])]
        )
        return found

    @property
    def notes(self) -> list[str]:
        notes = [*super().notes, *describe_gaps(self.plan.model.checkpoint)]
        if carried := sum(entry.is_carried for entry in self.plan.entries.values()):
            notes.append(f"{carried:,} fp8-block matrices keep the source's codes and scales.")
        if self._adds_parser and PARSER_FILE in self._found.kept:
            notes.append(
                f"fp4mix's {PARSER_FILE} replaces the source's copy. "
                "To keep that one, set `reasoning_parser: none` in the recipe."
            )
        if stale := self._found.left_behind:
            notes.append(f"Other weights, training files and unfetched files stay behind: {_some(stale)}.")
        if unusual := [name for name in self._found.unusual if name in self.side_files()]:
            notes.append(
                f"Files of unknown use are copied, and `upload` would publish them: {_some(unusual)}. "
                "Move any that are private out of the source."
            )
        return notes

    @property
    def settings(self) -> dict[str, object]:
        return {"shard_size": self._shard_size}

    @cached_property
    def _layouts(self) -> list[FileLayout]:
        shards: list[list[TensorSpec]] = [[]]
        filled = 0
        for stage in self.plan.stages:
            for spec in self.plan.tensors_of(stage):
                size = spec.size
                if filled and filled + size > self._shard_size:
                    shards.append([])
                    filled = 0
                shards[-1].append(spec)
                filled += size
        layouts = []
        for number, specs in enumerate(shards, 1):
            header, spans = lay_out(specs)
            size = len(header) + sum(size for _, size in spans.values())
            layouts.append(
                FileLayout(f"model-{number:05}-of-{len(shards):05}.safetensors", header, spans, size)
            )
        return layouts

    def layouts(self) -> list[FileLayout]:
        return self._layouts

    def side_files(self) -> Mapping[str, str]:
        ours = {MANIFEST_NAME, *UNHASHED_NAMES, *([PARSER_FILE] if self._adds_parser else [])}
        card = {SOURCE_CARD_NAME: CARD_NAME} if CARD_NAME in self._found.kept else {}
        return {name: name for name in self._found.kept if name not in ours} | card

    def finish(self, folder: Path, kept: Path) -> list[str]:
        embedded, separate = build_configs(self.plan)
        weight_map = {name: layout.name for layout in self._layouts for name in layout.spans}
        documents = {
            INDEX_NAME: {
                "metadata": {"total_size": self.plan.output_bytes},
                "weight_map": dict(sorted(weight_map.items())),
            },
            HF_QUANT_CONFIG_NAME: separate,
            CONFIG_NAME: without_origin_path(self.plan.model.checkpoint.config)
            | {"quantization_config": embedded},
        }
        files = {
            name: (json.dumps(document, indent=2) + "\n").encode() for name, document in documents.items()
        }
        if self._adds_parser:
            files[PARSER_FILE] = _PARSER_SOURCE.read_bytes()
        for name, data in files.items():
            (folder / name).write_bytes(data)
        return list(files)

    def verify(self, folder: Path) -> list[str]:
        return condense(check_export(FolderStore(folder), self.plan))

    def serve_command(self, folder: Path) -> str:
        return serve_command(folder, str(folder))


# The release of ModelOpt whose format this is. vLLM refuses any other producer's name.
_PRODUCER = {"name": "modelopt", "version": "0.49.0"}
# Without every one of these keys vLLM drops the KV scales and says nothing.
_FP8_KV_SCHEME = {"dynamic": False, "num_bits": 8, "type": "float"}


def _quantized_layers(plan: Plan) -> dict[str, dict[str, Any]]:
    layers = {}
    for entry in plan.entries.values():
        if entry.format:
            number_format = VLLM_FORMATS[entry.format.name]
            blocks = {"group_size": number_format.row_multiple} if number_format.row_multiple > 1 else {}
            # vLLM runs a layer's routed experts as one module. TensorRT-LLM looks for their matrices' keys.
            whole = [] if entry.weight.expert is None else [entry.weight.group]
            for module in (*whole, entry.weight.module):
                layers[plan.model.family.key(module)] = {"quant_algo": number_format.algorithm, **blocks}
    return layers


def _ignored(plan: Plan) -> list[str]:
    """Routed experts that are not listed would take a neighbour's format.

    Nothing else is named here: unlisted linears are unquantized anyway, and these names match as substrings.
    """
    kept = (entry.weight for entry in plan.entries.values() if not entry.format)
    routed = (w for w in kept if w.protected in UNSPLIT_STACKS or (w.expert is not None and not w.protected))
    return list(dict.fromkeys(plan.model.family.key(weight.group) for weight in routed))


def without_origin_path(config: Mapping[str, Any]) -> dict[str, Any]:
    """transformers may have noted the folder that a model came from. Its base name is enough to publish."""
    cleaned = {
        key: without_origin_path(value) if isinstance(value, dict) else value for key, value in config.items()
    }
    if isinstance(origin := cleaned.get("_name_or_path"), str) and re.match(r"[/~.]|\w:\\", origin):
        cleaned["_name_or_path"] = PureWindowsPath(origin).name
    return cleaned


def build_configs(plan: Plan) -> tuple[dict[str, Any], dict[str, Any]]:
    """`quantization_config` for config.json, and hf_quant_config.json."""
    layers, ignored = _quantized_layers(plan), _ignored(plan)
    makers = {"producer": _PRODUCER, "exporter": {"name": "fp4mix", "version": metadata.version("fp4mix")}}
    embedded = {
        "quant_method": "modelopt",
        "quant_algo": "MIXED_PRECISION",
        **({"kv_cache_scheme": _FP8_KV_SCHEME} if plan.has_fp8_cache else {}),
        **makers,
        "ignore": ignored,
        "quantized_layers": layers,
    }
    separate = {
        "quant_algo": "MIXED_PRECISION",
        "kv_cache_quant_algo": "FP8" if plan.has_fp8_cache else None,
        "exclude_modules": ignored,
        "quantized_layers": layers,
    }
    return embedded, {**makers, "quantization": separate}
