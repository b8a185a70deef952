"""Which of a checkpoint's other files travel with its weights, and whether they are whole."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from fp4mix.checkpoint.fp8 import Fp8Checkpoint
from fp4mix.checkpoint.safetensors import LFS_POINTER, read_header
from fp4mix.checkpoint.source import CONFIG_NAME, INDEX_NAME, NUMBERED_SHARD, PICKLE_SUFFIXES, Checkpoint
from fp4mix.checkpoint.store import FileStore, FolderStore
from fp4mix.errors import InputError
from fp4mix.inputs import MAX_JSON_BYTES

# They turn text and images into a model's input.
INPUT_FILE = re.compile(
    r"(tokenizer(_config)?|special_tokens_map|added_tokens|vocab|tekken|chat_template|\w*processor_config)\.json"
    r"|(chat_template|additional_chat_templates/[^/]+)\.jinja|(tokenization|\w*processing)_\w+\.py"
    r"|(merges|vocab)\.txt|tokenizer\.model[^/]*|[^/]+\.(model|tiktoken)"
)
LOADED_FILE = re.compile(rf"{INPUT_FILE.pattern}|generation_config\.json|configuration_\w+\.py")
# transformers' own block, which parses as Jinja's `with` does.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation\b")


def damaged_files(store: FileStore, names: Iterable[str]) -> Iterator[str]:
    """A sentence for each of these files that transformers reads and could not parse."""
    for name in names:
        if LOADED_FILE.fullmatch(name) and (fault := _fault(store, name)):
            yield f"{name} in {store.label} is cut short or damaged ({fault})."


def require_whole(store: FileStore, names: Iterable[str]) -> None:
    if damage := next(damaged_files(store, names), None):
        raise InputError(f"{damage} A server could not load it. Download or copy the file again.")


def _fault(store: FileStore, name: str) -> Exception | None:
    # A tokenizer of single characters has no merges.
    if not store.sizes[name] and name != "merges.txt":
        return ValueError("it is empty")
    if not name.endswith((".json", ".jinja", ".py")) or store.sizes[name] > MAX_JSON_BYTES:
        return None
    data = store.path(name).read_bytes()
    try:
        if name.endswith(".json"):
            json.loads(data.decode(), object_pairs_hook=len)
        elif name.endswith(".py"):
            ast.parse(data, name)
        else:
            return _template_fault(data.decode())
    except (ValueError, SyntaxError, RecursionError) as error:
        return error
    return None


def _template_fault(template: str) -> Exception | None:
    import jinja2

    try:
        jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(
            _GENERATION_TAG.sub(r"\1with", template)
        )
    except jinja2.TemplateSyntaxError as error:
        return ValueError(f"line {error.lineno}: {error.message}")
    return None


_WEIGHT_SUFFIXES = (
    *PICKLE_SUFFIXES,
    ".safetensors",
    ".gguf",
    ".onnx",
    ".onnx_data",
    ".h5",
    ".msgpack",
    ".ot",
    ".tflite",
)
# They describe the source's weights, not ours.
_DESCRIPTIONS = (CONFIG_NAME, INDEX_NAME, "hf_quant_config.json")
# What a training run leaves behind. It holds local paths or private data, and an export gets published.
_TRAINING = re.compile(
    r"^(checkpoint-\d+|global_step\d+|wandb|runs)/|\.tfevents\.|\.(log|out|err)$|^trainer_state\.json$"
    r"|\.(jsonl|ndjson|csv|tsv|parquet|arrow)(\.(gz|bz2|xz|zst))?$|(^|/)adapter_(config|model)\."
)
# Code, documents and their pictures, licences, and other programs' configs.
_USUAL = re.compile(
    r"\.(py|jinja|md|pdf|png|jpe?g|gif|svg|webp)$|^(licen[sc]e|notice|copying|use_policy)"
    r"|(config|^params|^modules)\.json$|(^|/)tokenizer\.",
    re.IGNORECASE,
)
_TOKENIZER = re.compile(r"tokenizer\.(json|model.*)|vocab\.(json|txt)|tekken\.json|.*\.(model|tiktoken)")
_LOADED_SUFFIXES = (".json", ".jinja", ".model", ".py", ".tiktoken", ".txt")
_LARGEST_POINTER = 1024


@dataclass(frozen=True)
class SideFiles:
    kept: tuple[str, ...]
    # Other copies of the weights, their indexes, training logs and data, and Git LFS pointers.
    left_behind: tuple[str, ...]

    @property
    def unusual(self) -> list[str]:
        """Those that are kept only because the model's code might open them."""
        return [name for name in self.kept if not (LOADED_FILE.fullmatch(name) or _USUAL.search(name))]


def find_side_files(checkpoint: Checkpoint) -> SideFiles:
    used = {*checkpoint.shards, *_DESCRIPTIONS}
    # Hidden files belong to git and to the operating system.
    others = [
        name
        for name in checkpoint.store.sizes
        if name not in used and not name.split("/")[-1].startswith(".")
    ]
    stale = {name for name in others if _is_stale(checkpoint, name)}
    for name in others:
        if name not in stale and _is_pointer(checkpoint.store, name):
            if name.endswith(_LOADED_SUFFIXES):
                raise InputError(
                    f"{name} in {checkpoint.store.label} is a Git LFS pointer, not the file. "
                    "Run `git lfs pull` there, or pass the Hub id."
                )
            stale.add(name)
    return SideFiles(tuple(name for name in others if name not in stale), tuple(sorted(stale)))


def _is_stale(checkpoint: Checkpoint, name: str) -> bool:
    if name == "recipe.yaml" and isinstance(checkpoint, Fp8Checkpoint):
        # llm-compressor's record of the quantization that is being replaced.
        return True
    if name.endswith(".safetensors") and "/" not in name:
        if name.startswith(("consolidated", "adapter_model")) or NUMBERED_SHARD.search(name):
            return True
        # With names of its own it is an extra that the model's code may open.
        return not checkpoint.tensors.keys().isdisjoint(read_header(checkpoint.store, name))
    return name.removesuffix(".index.json").endswith(_WEIGHT_SUFFIXES) or bool(_TRAINING.search(name))


def _is_pointer(store: FileStore, name: str) -> bool:
    small = isinstance(store, FolderStore) and store.sizes[name] < _LARGEST_POINTER
    return small and store.read_range(name, 0, len(LFS_POINTER)) == LFS_POINTER


def has_tokenizer(names: Iterable[str]) -> bool:
    return any(map(_TOKENIZER.fullmatch, names))


def describe_gaps(checkpoint: Checkpoint) -> list[str]:
    """What the source lacks that a server will ask for."""
    names, label = checkpoint.store.sizes, checkpoint.store.label
    gaps = []
    if not has_tokenizer(names):
        gaps.append(f"{label} has no tokenizer. Add its files, or serve the export with --tokenizer.")
    configs = [checkpoint.config, *(inner for inner in checkpoint.config.values() if isinstance(inner, dict))]
    maps = [config["auto_map"] for config in configs if isinstance(config.get("auto_map"), dict)]
    # "owner/name--module.Class" names code in another repository.
    files = {
        f"{name.split('.')[0]}.py" for each in maps if "--" not in (name := str(each.get("AutoConfig", "--")))
    }
    if missing := sorted(files - names.keys()):
        gaps.append(f"{label} lacks {', '.join(missing)}, which its config names. vLLM will need that code.")
    return gaps
