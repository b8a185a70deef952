"""What a module is for, from its name and those of its neighbours."""

from __future__ import annotations

import re
from collections.abc import Mapping, Set
from dataclasses import dataclass

from fp4mix.models.families.base import Family
from fp4mix.models.weights import Split

NOT_LINEAR = "only the matrices of linear layers are quantized"
UNKNOWN_MODULE = "fp4mix does not know how vLLM loads it"
_ROUTER_REASON = "vLLM never quantizes a router"


@dataclass(frozen=True)
class Role:
    component: str
    split: Split | None = None
    # vLLM's name for the matrix that it joins this one into.
    fused_as: str | None = None
    leads: bool = False
    protected: str | None = None
    on_request: bool = False


def _matrices(rows: str, columns: str, whole: str = "") -> dict[str, Split | None]:
    sides: dict[Split | None, str] = {"rows": rows, "columns": columns, None: whole}
    return {name: split for split, names in sides.items() for name in names.split()}


_MLP = _matrices(
    "gate_proj up_proj gate_up_proj w1 w3 fc1 c_fc fc_in dense_h_to_4h input_linear ff_proj Wi",
    "down_proj w2 fc2 c_proj fc_out dense_4h_to_h output_linear ff_out Wo",
)
_ATTENTION = _matrices(
    "q_proj k_proj v_proj qkv_proj query_key_value c_attn Wqkv att_proj",
    "o_proj out_proj dense c_proj attn_out Wo wo_b",
)
_LOW_RANK = _matrices("q_b_proj kv_b_proj wq_b", "", "q_a_proj kv_a_proj_with_mqa wq_a wkv")
_LINEAR_ATTENTION = _matrices(
    "q_proj k_proj v_proj in_proj_qkvz in_proj_ba f_b_proj g_b_proj", "o_proj out_proj"
)
_MAMBA = _matrices("", "out_proj", "in_proj")
_FUSED_EVERYWHERE = (
    ("qkv_proj", ("q_proj", "k_proj", "v_proj")),
    ("gate_up_proj", ("gate_proj", "up_proj")),
    ("gate_up_proj", ("w1", "w3")),
)

MLP_BLOCKS = ("mlp", "mlps", "mlp_block", "feed_forward", "ffn", "moe", "block_sparse_moe", "shared_mlp", "")
_ATTENTION_BLOCKS = {"self_attn", "self_attention", "attn", "attention"}
_SHARED_EXPERTS = {"shared_expert", "shared_experts", "share_expert"}
_ROUTERS = {"gate", "router", "shared_expert_gate"}
_NORM = re.compile(r"norm|(^|\.)ln(_|$)", re.IGNORECASE)


def is_norm(module: str) -> bool:
    return bool(_NORM.search(module))


def role_in_layer(module: str, neighbours: Set[str], family: Family) -> Role:
    """`module` is relative to its layer. `neighbours` are the names that its parent holds."""
    *parents, name = words = [word for word in module.split(".") if not word.isdecimal()] or [""]
    block = parents[-1] if parents else ""
    if _ROUTERS.intersection(words):
        return Role("router", protected=_ROUTER_REASON)
    if is_norm(module):
        return Role("norms", protected=NOT_LINEAR)
    if name in ("per_layer_input_gate", "per_layer_projection"):
        return Role("per_layer")
    if name in ("fc1_latent_proj", "fc2_latent_proj"):
        return Role("latent")
    component, known = _kind_of_block(parents, name, neighbours)
    declared = [(whole, parts) for whole, parts in family.fused.items() if known and neighbours >= {*parts}]
    if name not in known and not any(name in parts for _, parts in declared):
        return Role(component, protected=UNKNOWN_MODULE)
    joined = (fusion for fusion in (*declared, *_FUSED_EVERYWHERE) if name in fusion[1])
    fused_as, parts = next(joined, (None, (name,)))
    # Recipes were stored while wildcards left these alone.
    on_request = component == "linear_attention" or block == "indexer" or name in _LOW_RANK
    return Role(component, known.get(name, "rows"), fused_as, name != parts[-1], on_request=on_request)


def _kind_of_block(
    parents: list[str], name: str, neighbours: Set[str]
) -> tuple[str, Mapping[str, Split | None]]:
    """The component, and the names of the matrices in it that vLLM takes quantized."""
    block = parents[-1] if parents else ""
    # A state that decays is what sets linear attention apart where it has attention's name.
    if block == "linear_attn" or (block in _ATTENTION_BLOCKS and "A_log" in neighbours):
        return "linear_attention", _LINEAR_ATTENTION
    # Any kind of block may be called a mixer.
    if block == "mamba" or (block == "mixer" and "in_proj" in neighbours):
        return "mamba", _MAMBA
    if block in _ATTENTION_BLOCKS or (block == "mixer" and name in _ATTENTION):
        return "attention", _ATTENTION | _LOW_RANK
    if _ATTENTION_BLOCKS.intersection(parents):
        return "attention", {"wq_b": None} if block == "indexer" else {}
    if block == "experts":
        return "experts", _MLP
    if block in _SHARED_EXPERTS or parents == ["mlp", "shared_mlp"]:
        return "shared_experts", _MLP
    if block in (*MLP_BLOCKS, "mixer") and name in _MLP:
        return "mlp", _MLP
    return "other", {}


_AUDIO = re.compile(r"(^|\.)(\w*(audio|sound|speech)\w*|talker|token2wav|code2wav)(\.|$)")
_VISION = re.compile(
    r"(^|\.)(\w*(vision|visual|image|video|projector|resampler|merge|aligner)\w*"
    r"|vit|mlp1|mlp_AR|connector|qformer|sam_model|vqmodel)(\.|$)"
)
_EMBEDDINGS = re.compile(
    r"(^|\.)(embed(_tokens|_in)?|(word_|tok_|input_)?embeddings?|tokens_embed|wte|shared|w)$"
)
_HEAD = re.compile(r"(^|\.)(lm_head|head|embed_out|unembed|output|(lm_head|predictions)\.decoder)$")
DRAFT = re.compile(r"(^|\.)mtp\w*\.")


def tower_of(name: str) -> str | None:
    return "audio" if _AUDIO.search(name) else "vision" if _VISION.search(name) else None


def role_outside_layers(module: str) -> Role:
    if tower := tower_of(module):
        return Role(tower, protected=f"vLLM runs the {tower} tower unquantized")
    if _EMBEDDINGS.search(module):
        return Role("embeddings", protected="embeddings are looked up, not multiplied")
    if _HEAD.search(module):
        return Role("lm_head")
    if "per_layer" in module:
        return Role("per_layer", protected=UNKNOWN_MODULE)
    return Role("norms", protected=NOT_LINEAR) if is_norm(module) else Role("other", protected=UNKNOWN_MODULE)
