"""The table of families, read from vLLM's model files."""

from __future__ import annotations

from fp4mix.models.families.base import Config, Family

UNQUANTIZED = "vLLM builds it unquantized"
_CONV1D = "it is stored as [inputs, outputs], and vLLM transposes it at load, which scrambles a quantized one"

_LOW_RANK = {"fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa")}
_DELTA_NET = {"in_proj_qkvz": ("in_proj_qkv", "in_proj_z"), "in_proj_ba": ("in_proj_b", "in_proj_a")}
_QKV = ("q_proj", "k_proj", "v_proj")
_INDEXER = {r"\.indexer\.(wk|weights_proj)$": UNQUANTIZED}
_HEAD = {r"(^|\.)(lm_)?head$": UNQUANTIZED}

NEMOTRON_H = Family(
    "nemotron_h", ("nemotron_h", "nemotron_h_puzzle"), default_recipe="nemotron-bolt", has_shapes=True
)
GEMMA4 = Family("gemma4", ("gemma4_text",), has_shapes=True, ties_by_default=True)
GEMMA4_MOE = Family("gemma4_moe", ("gemma4_text",), ties_by_default=True)
LLAMA = Family("llama", ("llama", "mistral", "qwen2", "qwen3", "granite"), has_shapes=True)
MOE = Family("moe", ("granitemoe", "mixtral", "qwen2_moe", "qwen3_moe"), has_shapes=True)

FAMILIES = (
    NEMOTRON_H,
    LLAMA,
    GEMMA4,
    GEMMA4_MOE,
    MOE,
    Family("beam", ("beam",), {"qkv_gate_proj": (*_QKV, "gate_proj")}),
    Family("deepseek_v3", ("deepseek_v2", "deepseek_v3", "glm4_moe_lite"), _LOW_RANK),
    Family("deepseek_v32", ("deepseek_v32", "glm_moe_dsa"), _LOW_RANK, _INDEXER),
    Family(
        "deepseek_v4",
        ("deepseek_v4",),
        {"fused_wqa_wkv": ("wq_a", "wkv")},
        {r"\.compressor\.": UNQUANTIZED, r"\.wo_a$": "it is a matrix for each group of heads"}
        | _INDEXER
        | _HEAD,
    ),
    Family("falcon_h1", ("falcon_h1",), kept={r"\.mamba\.": "vLLM seeks its format under a garbled name"}),
    Family("gemma3", ("gemma3_text",), ties_by_default=True),
    Family("glm4_moe", ("glm4_moe",)),
    Family(
        "glm5_next",
        ("glm5_next_text",),
        {"in_proj_qkvbfg_a": (*_QKV, "b_proj", "f_a_proj", "g_a_proj")} | _LOW_RANK,
        _INDEXER,
    ),
    Family("gpt2", ("gpt2", "openai-gpt"), kept={r"\.c_(attn|proj|fc)$": _CONV1D}),
    Family("gpt_oss", ("gpt_oss",), kept=_HEAD),
    Family("granitemoehybrid", ("granitemoehybrid",), keys={".mamba.": ".mixer."}),
    Family("hrm", ("hrm_text",), layer_count="num_layers_per_stack"),
    Family("kimi_linear", ("kimi_linear",), {"in_proj_qkvgfab": (*_QKV, "b_proj", "f_a_proj")} | _LOW_RANK),
    Family("llama4", ("llama4_text",), reordered=r"\.[qk]_proj$"),
    Family("minimax_m2", ("minimax_m2",), keys={".block_sparse_moe.": ".mlp."}),
    Family("mistral3", ("ministral3",)),
    Family("muse_spark", ("muse_spark_text",), {"qkv_proj": (*_QKV, "gate_proj")}),
    Family("olmo_hybrid", ("olmo_hybrid",), {"in_proj_qkvz": (*_QKV, "g_proj")}),
    Family("step3", ("step3_text",), kept={r"\.moe\.experts\.": "vLLM loads its experts only as stacks"}),
    Family("qwen3_5", ("qwen3_5_text", "qwen3_5_moe_text"), _DELTA_NET),
    Family("qwen3_next", ("qwen3_next",), kept=_HEAD),
    Family("qwen3_vl", ("qwen3_vl_text", "qwen3_vl_moe_text")),
    Family(
        "qwen4_exp",
        ("qwen4_exp_text",),
        {"kv_proj": ("key_proj", "value_proj")} | _DELTA_NET,
        {"hyper_connection": UNQUANTIZED},
    ),
)
# Joining what vLLM leaves apart costs a little accuracy, and the opposite mistake spoils the model.
UNKNOWN = Family("unknown", (), _LOW_RANK | _DELTA_NET)


def family_of(config: Config) -> Family:
    found = next((family for family in FAMILIES if config.get("model_type") in family.model_types), UNKNOWN)
    return GEMMA4_MOE if found is GEMMA4 and config.get("enable_moe_block") else found
