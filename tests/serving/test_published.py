"""Today's families, from sources laid out as their makers publish them."""

import pytest

from tests.serving.comparison import (
    FP8_BLOCK,
    FP8_NOISE,
    TIGHT,
    assert_kv_scales_arrive,
    distance,
    missing_parameters,
)
from tests.serving.engine import load, serve
from tests.support.decode import read_tensors
from tests.support.published import reference_model

pytestmark = pytest.mark.serving

QWEN = ("qwen3_5", "qwen3_5_moe", "qwen3_next", "qwen3_vl", "qwen3_vl_moe")
SERVED = (*QWEN, "gemma4", "gemma3", "glm4_moe", "minimax_m2", "mistral3", "llama4", "granitemoehybrid")
MLPS = ["mlp", "experts", "shared_experts"]
MIXERS = ["attention", "linear_attention", "mamba"]
ALL_NVFP4 = {"rules": [{"component": [*MLPS, *MIXERS], "format": "nvfp4-w4a16"}]}
MIXED = {
    "rules": [{"component": MLPS, "format": "nvfp4-w4a16"}, {"component": MIXERS, "format": "fp8"}],
    "kv_cache": "fp8",
}
# With MIXED the tiny Qwen3-Next misses FP8_NOISE, at 0.101. Its delta net amplifies rounding: FP8 inputs move
# transformers' own logprobs by 0.100. So that mix is only loaded, and this one is served.
FP8_FULL_ATTENTION = MIXED | {"rules": [{"component": "attention", "format": "fp8"}, *ALL_NVFP4["rules"]]}


def on_cuda(package, name, *aliases):
    """The class that vLLM picks on NVIDIA's GPUs. On a CPU it would pick another, with its own loader."""
    path = f"vllm.models.{package}.nvidia.model:{name}"
    return {"model_class_overrides": dict.fromkeys((name, *aliases), path)}


TOWER = {"language_model_only": False}
SPARSE = on_cuda("deepseek_v32", "DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM")
# Families that cannot run on a CPU, or only with something left out.
LOAD_OPTIONS = {
    "qwen3_5": TOWER | on_cuda("qwen3_5", "Qwen3_5ForConditionalGeneration"),
    "qwen3_5_moe": TOWER | on_cuda("qwen3_5", "Qwen3_5MoeForConditionalGeneration"),
    "qwen3_next": {},
    "qwen3_vl": TOWER,
    "gemma4": TOWER,
    "deepseek_v3": {},
    "deepseek_v32": SPARSE,
    "glm_moe_dsa": SPARSE,
    "glm5_next": {},
    "qwen4_exp": {"engram_config": {"cpu_offload": False}},
}


def quantized_bytes(out):
    stored = read_tensors(out)
    return sum(stored[name].size for name in stored if f"{name}_scale" in stored)


@pytest.mark.parametrize("name", [*SERVED, "deepseek_v3"])
def test_nvfp4_matches_tightly(family, export, name):
    out = export(family(name), ALL_NVFP4)
    served = serve(out, dtype="float16")
    assert missing_parameters(served.loaded) == []
    assert distance(served, family(name), out, reference_model) < TIGHT
    assert distance(served, family(name), None, reference_model) > 5 * TIGHT


@pytest.mark.parametrize("name", SERVED)
def test_a_whole_recipe_matches_and_its_kv_scales_reach_attention(family, export, name):
    out = export(family(name), FP8_FULL_ATTENTION if name == "qwen3_next" else MIXED)
    served = serve(out)
    assert missing_parameters(served.loaded) == []
    assert distance(served, family(name), out, reference_model) < FP8_NOISE
    assert_kv_scales_arrive(served, out)


def test_latent_attention_in_fp8_matches(family, export):
    out = export(family("deepseek_v3"), MIXED)
    served = serve(out, kv_cache_dtype="bfloat16")  # A CPU has no latent FP8 cache.
    assert distance(served, family("deepseek_v3"), out, reference_model) < FP8_NOISE


def test_block_fp8_beside_nvfp4_experts_matches(family, export):
    """As in the real model, the rows of `kv_a_proj_with_mqa` end in half a block."""
    source = family("deepseek_v3", q_lora_rank=128, intermediate_size=256, moe_intermediate_size=128)
    out = export(source, "experts-nvfp4-fp8-block")
    served = serve(out, kv_cache_dtype="bfloat16")
    assert served.loaded.methods["model.layers.1.self_attn.fused_qkv_a_proj"] == FP8_BLOCK
    assert missing_parameters(served.loaded) == []
    assert distance(served, source, out, reference_model) < FP8_NOISE


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        *((name, MIXED) for name in LOAD_OPTIONS if name != "gemma4"),
        ("qwen3_5_moe", "nvidia-qwen3.6"),
        ("gemma4", "nvidia-experts"),
        ("deepseek_v32", "nvidia-deepseek"),
        # Its class for CUDA cannot be built here, and that for CPUs renames all scales but these.
        ("deepseek_v4", "mlp-nvfp4"),
    ],
    ids=lambda value: value if isinstance(value, str) else "mixed",
)
def test_loads_whole(family, export, name, recipe):
    out, options = export(family(name), recipe), LOAD_OPTIONS.get(name, {})
    loaded = load(out, **options)
    assert missing_parameters(loaded) == []
    # A layer that vLLM built in BF16 would be filled too, with the unscaled codes.
    assert loaded.quantized_bytes == quantized_bytes(out)
    assert any(module.startswith("vis") for module in loaded.methods) == (options.items() >= TOWER.items())


@pytest.mark.parametrize("name", ["qwen3_5_moe", "qwen3_next", "deepseek_v3", "glm4_moe"])
@pytest.mark.parametrize("components", [["draft"], MLPS], ids=["quantized", "kept"])
def test_draft_layers_load(family, export, name, components):
    out = export(family(name), {"rules": [{"component": components, "format": "nvfp4-w4a16"}]})
    loaded = load(out, draft=True)
    assert missing_parameters(loaded) == []
    assert loaded.quantized_bytes == (quantized_bytes(out) if "draft" in components else 0)
