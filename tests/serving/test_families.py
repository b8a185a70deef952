"""Every family's exports give, in vLLM, the logprobs that their decoded weights give in transformers."""

import re
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.serving.comparison import FP8_NOISE, TIGHT, assert_kv_scales_arrive, distance, missing_parameters
from tests.serving.engine import PROMPTS, load, serve
from tests.support.decode import read_file
from tests.support.tiny_configs import GRANITE_MULTIPLIERS

pytestmark = pytest.mark.serving

MODELS = {
    "llama": ("llama", {}),
    "llama-tied": ("llama", {"tie_word_embeddings": True}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "mistral": ("mistral", {}),
    "gemma4": ("gemma4", {}),
    "gemma4-keys-as-values": ("gemma4", {"attention_k_eq_v": True, "num_global_key_value_heads": 2}),
    "granite": (
        "llama",
        {"model_type": "granite", "architectures": ["GraniteForCausalLM"], **GRANITE_MULTIPLIERS},
    ),
    "granitemoe": ("granitemoe", {}),
    "qwen2_moe": ("qwen2_moe", {}),
    "qwen3_moe": ("qwen3_moe", {}),
    "qwen3_moe-stacked": ("qwen3_moe", {"stacked": True}),
    "mixtral": ("mixtral", {}),
    "nemotron_h": ("nemotron_h", {"mtp": True}),
    "bolt": ("bolt", {}),
}
ALL_NVFP4 = {"rules": [{"match": "*", "format": "nvfp4-w4a16"}]}
# The mix of `nemotron-bolt`, for models without Mamba layers.
MIXED = {
    "rules": [
        {"component": ["mlp", "experts", "shared_experts"], "format": "nvfp4-w4a16"},
        {"component": "attention", "format": "fp8"},
    ],
    "kv_cache": "fp8",
}


@pytest.fixture(params=MODELS)
def source(request, tiny):
    kind, overrides = MODELS[request.param]
    return tiny(kind, **overrides)


def test_nvfp4_matches_tightly(source, export):
    out = export(source, ALL_NVFP4)
    served = serve(out, dtype="float16")
    assert missing_parameters(served.loaded) == []
    assert distance(served, source, out) < TIGHT
    # The bound is fine enough to tell the quantized weights from the original ones.
    assert distance(served, source) > 5 * TIGHT


def test_a_whole_recipe_matches_and_its_kv_scales_reach_attention(source, export):
    out = export(source, "nemotron-bolt" if source.name in ("tiny-nemotron_h", "tiny-bolt") else MIXED)
    served = serve(out)
    assert missing_parameters(served.loaded) == []
    assert distance(served, source, out) < FP8_NOISE
    in_use = assert_kv_scales_arrive(served, out)
    if source.name == "tiny-gemma4":  # Its last two layers read the caches of the two before them.
        assert (in_use[4], in_use[5]) == (in_use[2], in_use[3])


@pytest.mark.parametrize(
    ("recipe", "dtype", "bound"),
    [
        (
            {"rules": [{"component": ["experts", "shared_experts", "attention"], "format": "nvfp4-w4a16"}]},
            "float16",
            TIGHT,
        ),
        ("nemotron-bolt", "bfloat16", FP8_NOISE),
    ],
    ids=["nvfp4", "nemotron-bolt"],
)
def test_tensor_parallel_2(tiny, export, recipe, dtype, bound):
    out = export(tiny("bolt"), recipe)
    served = serve(out, dtype=dtype, tensor_parallel_size=2)
    assert missing_parameters(served.loaded) == []
    assert distance(served, tiny("bolt"), out) < bound


@pytest.mark.parametrize(("kind", "shared"), [("bolt", "shared_experts"), ("qwen2_moe", "shared_expert")])
def test_bf16_routed_experts_beside_an_nvfp4_shared_expert(tiny, export, kind, shared):
    out = export(tiny(kind), {"rules": [{"match": f"*.{shared}.*", "format": "nvfp4-w4a16"}]})
    served = serve(out, dtype="float16")
    methods = served.loaded.methods
    assert {methods[name][0] for name in methods if name.endswith("routed_experts")} == {
        "UnquantizedFusedMoEMethod"
    }
    assert {methods[name][0] for name in methods if "shared_experts." in name and name.endswith("_proj")} == {
        "ModelOptLinearMethod"
    }
    assert missing_parameters(served.loaded) == []
    assert distance(served, tiny(kind), out) < TIGHT


def damaged_copy(out, folder, pattern, damage):
    """Apply `damage` to each tensor whose name matches; where it returns None, drop the tensor."""
    shutil.copytree(out, folder)
    for path in folder.glob("*.safetensors"):
        tensors = {
            name: damage(value) if re.search(pattern, name) else value
            for name, value in read_file(path).items()
        }
        save_file({name: value for name, value in tensors.items() if value is not None}, path)
    return folder


def times(factor):
    return lambda scale: np.asarray(scale * np.float32(factor))


def negate_one_token(embeddings):
    """It is in two of the prompts at most, so the others stay right."""
    token = next(token for token in PROMPTS[0] if sum(token in prompt for prompt in PROMPTS) <= 2)
    return np.where(np.arange(len(embeddings))[:, None] == token, -embeddings, embeddings)


@pytest.mark.parametrize(
    ("kind", "pattern", "damage"),
    [
        ("llama", r"layers\.1\.mlp\.down_proj\.weight_scale_2", times(1.05)),
        ("bolt", r"layers\.4\.mixer\.experts\.2\.down_proj\.weight_scale_2", times(1.1)),
        ("granitemoe", r"layers\.0\.block_sparse_moe\.experts\.1\.down_proj\.weight_scale_2", times(1.25)),
        ("llama", r"embed_tokens", negate_one_token),
    ],
    ids=["a linear's scale", "a scale of one of Bolt's experts", "of one of Granite's", "one token"],
)
def test_a_small_fault_fails_the_tight_comparison(tiny, export, tmp_path, kind, pattern, damage):
    out = export(tiny(kind), ALL_NVFP4)
    served = serve(damaged_copy(out, tmp_path / "broken", pattern, damage), dtype="float16")
    assert distance(served, tiny(kind), out) > TIGHT


@pytest.mark.parametrize(
    ("pattern", "factor"),
    [
        (r"layers\.0\.mixer\.out_proj\.weight_scale", 1.5),
        (r"layers\.0\.mixer\.in_proj\.input_scale", 1 / 6),
    ],
    ids=["a weight's scale", "an input's scale"],
)
def test_one_wrong_fp8_scale_fails_the_whole_recipe_comparison(tiny, export, tmp_path, pattern, factor):
    out = export(tiny("bolt"), "nemotron-bolt")
    broken = damaged_copy(out, tmp_path / "broken", pattern, times(factor))
    assert distance(serve(broken), tiny("bolt"), out) > FP8_NOISE


def test_a_missing_scale_is_seen_as_an_unfilled_parameter(tiny, export, tmp_path):
    pattern = r"layers\.0\.mixer\.out_proj\.input_scale"
    broken = damaged_copy(export(tiny("bolt"), "nemotron-bolt"), tmp_path / "broken", pattern, lambda _: None)
    assert missing_parameters(load(broken)) == ["language_model.model.layers.0.mixer.out_proj.input_scale"]
