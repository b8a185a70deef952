"""Sharded safetensors in ModelOpt's format, for `vllm serve`."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

from fp4mix.checkpoint.loaded_files import require_whole
from fp4mix.checkpoint.quant_config import HF_QUANT_CONFIG_NAME
from fp4mix.checkpoint.safetensors import lay_out
from fp4mix.checkpoint.side_files import SideFiles, describe_gaps, find_side_files
from fp4mix.checkpoint.source import CONFIG_NAME, INDEX_NAME
from fp4mix.checkpoint.store import FolderStore
from fp4mix.checkpoint.tensors import TensorSpec
from fp4mix.checkpoint.writer import FileLayout
from fp4mix.export.targets.base import Target
from fp4mix.export.vllm_config import build_configs, without_origin_path
from fp4mix.models.families import nemotron_h
from fp4mix.output.manifest import CARD_NAME, MANIFEST_NAME, SOURCE_CARD_NAME, UNHASHED_NAMES
from fp4mix.output.serve_command import PARSER_FILE, serve_command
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
        self._adds_parser = choice == "ultra_v3" or (
            choice == "auto" and plan.model.family is nemotron_h.FAMILY
        )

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
