"""The metadata of a GGUF file, and its name."""

from __future__ import annotations

import re
from collections import Counter

from fp4mix.checkpoint.gguf_header import STRING, UINT32, Field
from fp4mix.checkpoint.gguf_source import SUFFIX, GgufCheckpoint, model_name
from fp4mix.checkpoint.gguf_writer import collected_metadata, gguf_package, new_writer
from fp4mix.export.gguf.architectures import Constants, add_architecture
from fp4mix.export.gguf.tokenizer import add_tokenizer
from fp4mix.models.gguf_names import gguf_architecture, gguf_slots
from fp4mix.models.model import Model
from fp4mix.recipes.plan import Plan
from fp4mix.recipes.schema import Recipe

# They describe the source's file, not the model.
_STALE = re.compile(r"split\..*|quantize\..*|general\.(alignment|file_type|quantization_version)")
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
    constants = add_architecture(writer, model)
    writer.add_size_label(gguf_package().size_label(_text_parameters(model), 0, 0, 0))
    add_tokenizer(writer, store, model.weights[str(model.embeddings)].rows)
    return collected_metadata(writer), constants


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
