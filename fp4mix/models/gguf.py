"""What each weight of a model is in a GGUF file: its name, its row order, and whether it may be quantized."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np

from fp4mix.checkpoint.gguf import GgufFile
from fp4mix.checkpoint.gguf_source import GgufCheckpoint
from fp4mix.checkpoint.tensors import QUANTIZABLE_DTYPES
from fp4mix.errors import InputError
from fp4mix.models.families.declared import GEMMA4_MOE
from fp4mix.models.model import Model
from fp4mix.models.roles import NOT_LINEAR
from fp4mix.models.weights import RowReader, Weight

USE_CONVERTER = (
    "Convert it with llama.cpp's convert_hf_to_gguf.py --outtype bf16, then pass that file as SOURCE, "
    "with --imatrix."
)

_SHARED_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
# Modules of the decoder and of its layers, by architecture.
_NAMES = {
    "llama": _SHARED_NAMES | {"post_attention_layernorm": "ffn_norm"},
    "gemma4": _SHARED_NAMES
    | {
        "embed_tokens_per_layer": "per_layer_token_embd",
        "per_layer_model_projection": "per_layer_model_proj",
        "per_layer_projection_norm": "per_layer_proj_norm",
        "self_attn.q_norm": "attn_q_norm",
        "self_attn.k_norm": "attn_k_norm",
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
        "layer_scalar": "layer_output_scale",
    },
}
_ARCHITECTURES = {"llama": "llama", "mistral": "llama", "gemma4_text": "gemma4"}
_NOT_TEXT = re.compile(r"(^|\.)\w*(vision|audio)\w*\.|\.rotary_emb\.inv_freq$")
_READ_AS_FLOATS = re.compile(
    r"_norm\.|ffn_gate_inp|altup|laurel|per_layer_model_proj|position_embd|token_types|pos_embd|rel_pos"
    r"|attn_rel_b|conv1d|shortconv\.conv\.|time_mix_(first|[wvag]\d|decay_w\d|lerp_fused)|patch_(embd|merger)"
)


@dataclass(frozen=True, slots=True)
class Slot:
    """A weight's place in the file."""

    tensor: str
    # Of the whole tensor, which for experts holds several weights.
    shape: tuple[int, ...]
    # The dtype that it has if it is not quantized.
    dtype: str
    # Why it cannot be quantized. None: it can.
    protected: str | None
    # llama.cpp's Llama rotates neighbouring outputs, and transformers' the two halves of a head. So within
    # each head of this many rows the halves are interleaved. 0: rows keep their order.
    head_size: int = 0

    @property
    def module(self) -> str:
        return self.tensor.removesuffix(".weight")

    def positions(self, start: int, stop: int) -> np.ndarray:
        """Where the source's rows from `start` to `stop` go. A bias has an entry for each row."""
        rows = np.arange(start, stop)
        if not self.head_size:
            return rows
        within = rows % self.head_size
        half, pair = np.divmod(within, self.head_size // 2)
        return rows - within + 2 * pair + half


def gguf_architecture(model: Model) -> str:
    model_type = str(model.text_config.get("model_type"))
    if isinstance(model.checkpoint, GgufCheckpoint):
        return model_type
    if model_type not in _ARCHITECTURES or model.family is GEMMA4_MOE:
        kind = f"this variant of {model_type!r}" if model_type in _ARCHITECTURES else repr(model_type)
        raise InputError(
            f"fp4mix writes GGUF metadata for Llama and for dense Gemma 4, and "
            f"{model.checkpoint.store.label} is {kind}. {USE_CONVERTER}"
        )
    return _ARCHITECTURES[model_type]


def gguf_slots(model: Model) -> dict[str, Slot]:
    """By weight name. Towers, buffers and the copy of a tied head have none: they are left out."""
    if isinstance(model.checkpoint, GgufCheckpoint):
        stored = {name: model.checkpoint.tensors[weight.tensor] for name, weight in model.weights.items()}
        return {
            name: Slot(each.name, each.shape, each.dtype, why_unquantized(each.name, each.shape, each.dtype))
            for name, each in stored.items()
        }
    architecture = gguf_architecture(model)
    return {
        name: _slot(model, weight, architecture)
        for name, weight in model.weights.items()
        if not _NOT_TEXT.search(name) and (weight.component != "lm_head" or name == model.head)
    }


def gguf_row_reader(model: Model, file: GgufFile) -> RowReader:
    """Reads an export of the model as the source has it: by the source's weights, in their row order."""
    slots = gguf_slots(model)
    for slot in slots.values():
        if slot.tensor not in file.header.tensors or file.header.tensors[slot.tensor].shape != slot.shape:
            raise InputError(
                f"{file.name} has no {slot.tensor} of shape {list(slot.shape)}, so it was not made from "
                f"{model.checkpoint.store.label}. Pass its own source."
            )

    def read(weight: Weight, start: int, stop: int) -> np.ndarray:
        slot = slots[weight.name]
        if not slot.head_size:
            return file.read_rows(slot.tensor, weight.first_row + start, weight.first_row + stop)
        if len(slot.shape) == 1:
            return file.read_rows(slot.tensor, 0, 1)[:, slot.positions(0, weight.columns)]
        positions = slot.positions(start, stop)
        first = int(positions.min())
        return file.read_rows(slot.tensor, first, int(positions.max()) + 1)[positions - first]

    return read


def why_unquantized(tensor: str, shape: tuple[int, ...], dtype: str) -> str | None:
    # llama.cpp does not count outer dimensions of 1.
    if all(size == 1 for size in shape[:-1]) or 0 in shape or not tensor.endswith(".weight"):
        return NOT_LINEAR
    if _READ_AS_FLOATS.search(tensor):
        return "llama.cpp never quantizes routers, convolutions, position tables and a few small projections"
    return None if dtype in QUANTIZABLE_DTYPES else f"its dtype is {dtype}"


def _slot(model: Model, weight: Weight, architecture: str) -> Slot:
    label = model.checkpoint.store.label
    inner = weight.name.removeprefix(
        model.prefix if weight.layer is None else model.layer_prefix(weight.layer)
    )
    module = inner.removesuffix(".weight").removesuffix(".bias")
    name = "output" if weight.component == "lm_head" else _NAMES[architecture].get(module)
    is_bias = inner.endswith(".bias")
    takes_bias = architecture == "llama" and weight.component in ("attention", "mlp")
    if name is None or (is_bias and not takes_bias) or weight.dtype not in QUANTIZABLE_DTYPES:
        raise InputError(
            f"llama.cpp's {architecture} has no place for {weight.name} ({weight.dtype}) of {label}. "
            f"{USE_CONVERTER}"
        )
    tensor = (
        ("" if weight.layer is None else f"blk.{weight.layer}.") + name + (".bias" if is_bias else ".weight")
    )
    # llama.cpp adds and multiplies by vectors in F32 only.
    dtype = "F32" if len(weight.shape) < 2 else weight.dtype
    rotated = architecture == "llama" and name in ("attn_q", "attn_k")
    head_size = llama_head_size(model) if rotated else 0
    if rotated and (head_size % 2 or not head_size or weight.shape[0] % head_size):
        raise InputError(
            f"{weight.name} has {weight.shape[0]} outputs, which do not make heads of {head_size} as the "
            f"config of {label} says. Take the config and the weights from one version."
        )
    return Slot(tensor, weight.shape, dtype, why_unquantized(tensor, weight.shape, dtype), head_size)


def llama_head_size(model: Model) -> int:
    config = model.text_config
    size = config.get("head_dim") or config.get("hidden_size", 0) // (config.get("num_attention_heads") or 1)
    return size if type(size) is int else 0
