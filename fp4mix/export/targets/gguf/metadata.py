"""The metadata of a GGUF file, and its name."""

from __future__ import annotations

import logging
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from fp4mix.checkpoint.gguf import ARRAY, STRING, UINT32, Field, GgufTensor
from fp4mix.checkpoint.gguf_source import SUFFIX, GgufCheckpoint, model_name
from fp4mix.checkpoint.gguf_writer import collected_metadata, gguf_package, new_writer
from fp4mix.checkpoint.source import read_json
from fp4mix.checkpoint.store import FileStore
from fp4mix.errors import InputError
from fp4mix.export.targets.gguf.architectures import Constants, add_architecture
from fp4mix.export.targets.gguf.tokenizer import add_tokenizer
from fp4mix.models.gguf import gguf_architecture, gguf_slots
from fp4mix.models.model import Model
from fp4mix.output.card_metadata import inherited_metadata
from fp4mix.output.manifest import CARD_NAME
from fp4mix.quantize.formats.ggml import GGUF_FORMATS
from fp4mix.recipes.plan import Plan
from fp4mix.recipes.schema import Recipe

log = logging.getLogger(__name__)

_BOOL = 7
# They describe the source's file, not the model.
_STALE = re.compile(
    r"split\..*|quantize\..*|general\.(alignment|file_type|quantization_version|tensor_extra\..*)"
)
GENERATION_CONFIG_NAME = "generation_config.json"
# The numbers there that llama.cpp's converter carries over, with their names under `general.sampling`.
_SAMPLING = {
    "temperature": ("temp", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "xtc_probability": ("xtc_probability", float),
    "xtc_threshold": ("xtc_threshold", float),
    "penalty_last_n": ("penalty_last_n", int),
    "penalty_repeat": ("penalty_repeat", float),
    "mirostat": ("mirostat", int),
    "mirostat_tau": ("mirostat_tau", float),
    "mirostat_eta": ("mirostat_eta", float),
}
# `general.file_type` of a file that is mostly of this format. The K-quants get their _S presets'.
_FILE_TYPES = {
    "f32": 0,
    "f16": 1,
    "q8_0": 7,
    "q5_0": 8,
    "q5_1": 9,
    "q4_k": 14,
    "q5_k": 16,
    "q6_k": 18,
    "bf16": 32,
    "ggml-nvfp4": 39,
    "ggml-nvfp4-unscaled": 39,
    "q4_0_rocmfp4": 100,
    "q4_0_rocmfp4_fast": 103,
    "q6_0_rocmfpx": 110,
    "q8_0_rocmfpx": 111,
    "q3_0_rocmfpx": 112,
}


def file_label(recipe: Recipe) -> str:
    return recipe.gguf.label if recipe.gguf else _plain(recipe.name)


def file_name(plan: Plan) -> str:
    return f"{_plain(model_name(plan.model.checkpoint.store.label))}-{file_label(plan.recipe)}{SUFFIX}"


def _plain(name: str) -> str:
    """Fit for a file's name, and not taken for a flag or a hidden file."""
    return re.sub(r"[^\w.-]+|^[.-]", "_", name)[:100]


def model_metadata(model: Model) -> tuple[dict[str, Field], Constants]:
    """What every file of this model says, and the tensors that it has besides the weights."""
    if isinstance(model.checkpoint, GgufCheckpoint):
        return {
            key: field for key, field in model.checkpoint.metadata.items() if not _STALE.fullmatch(key)
        }, {}
    store, writer = model.checkpoint.store, new_writer(gguf_architecture(model))
    writer.add_type("model")
    writer.add_name(model_name(store.label))
    _add_sampling(writer, store)
    _add_licence(writer, store)
    constants = add_architecture(writer, model)
    writer.add_size_label(gguf_package().size_label(_text_parameters(model), 0, 0, 0))
    add_tokenizer(writer, store, model.weights[str(model.embeddings)].rows)
    return collected_metadata(writer), constants


def _add_sampling(writer: Any, store: FileStore) -> None:
    try:
        settings = read_json(store, GENERATION_CONFIG_NAME) if GENERATION_CONFIG_NAME in store.sizes else {}
    except InputError as error:
        log.warning("%s Until then the GGUF file has no sampling defaults.", error)
        return
    for key, (name, kind) in _SAMPLING.items():
        if isinstance(value := settings.get(key), int | float) and abs(value) < 1 << 31:
            getattr(writer, f"add_sampling_{name}")(kind(value))


def _add_licence(writer: Any, store: FileStore) -> None:
    card = inherited_metadata(store.path(CARD_NAME)) if CARD_NAME in store.sizes else {}
    for key in ("license", "license_name", "license_link"):
        if value := card.get(key):
            getattr(writer, f"add_{key}")(",".join(value) if isinstance(value, list) else value)


def _text_parameters(model: Model) -> int:
    return sum(model.weights[name].parameters for name in gguf_slots(model))


def quantization_metadata(plan: Plan) -> dict[str, Field]:
    parameters: Counter[str] = Counter()
    for row in plan.rows:
        parameters[row.format] += row.parameters
    stated = plan.recipe.gguf.file_type if plan.recipe.gguf else None
    commonest = _FILE_TYPES.get(parameters.most_common(1)[0][0], 0)
    return {
        "general.file_type": Field(UINT32, commonest if stated is None else stated),
        "general.quantization_version": Field(UINT32, 2),
        "general.quantized_by": Field(STRING, b"fp4mix"),
    }


def activation_metadata(tensors: Sequence[GgufTensor]) -> dict[str, Field]:
    """On Blackwell, llama.cpp rounds the inputs of an NVFP4 matrix to 4 bits unless the file forbids it."""
    nvfp4 = GGUF_FORMATS["ggml-nvfp4"].type_id
    names = sorted(tensor.name.encode() for tensor in tensors if tensor.type_id == nvfp4)
    return {
        "general.tensor_extra.name": Field(ARRAY, names, STRING),
        "general.tensor_extra.prec_a4": Field(ARRAY, [False] * len(names), _BOOL),
    }
