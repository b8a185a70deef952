"""The built-in recipes for the mixes of NVIDIA's releases."""

import pytest

from fp4mix.export.targets.vllm import build_configs
from tests.support.headers import (
    ATTENTION,
    DELTA_NET,
    EXPERTS,
    INDEXER,
    LATENT,
    MLP,
    SHARED,
    in_layer,
    matrices,
    plan_of,
    quantized,
    write_model,
)

W4A4, W4A16 = "nvfp4-w4a4", "nvfp4-w4a16"


def deepseek(folder):
    dense, sparse = (f"{LATENT} {INDEXER} {names}" for names in (MLP, f"{EXPERTS} {SHARED}"))
    config = {"num_hidden_layers": 2, "num_nextn_predict_layers": 1}
    return write_model(
        folder, "deepseek_v32", dense, sparse, more=matrices(sparse, "model.layers.2."), **config
    )


@pytest.mark.parametrize(
    ("recipe", "dense", "sparse"),
    [
        ("nvidia-experts", "", EXPERTS),
        ("nvidia-glm5-next", MLP, EXPERTS),
        ("nvidia-deepseek", f"{MLP} self_attn.o_proj", f"{EXPERTS} {SHARED} self_attn.o_proj"),
    ],
)
def test_the_w4a4_mixes(tmp_path, recipe, dense, sparse):
    source = deepseek(tmp_path)
    assert quantized(source, recipe) == in_layer(0, dense, W4A4) | in_layer(1, sparse, W4A4)
    embedded, separate = build_configs(plan_of(source, recipe))
    assert "kv_cache_scheme" in embedded and separate["quantization"]["kv_cache_quant_algo"] == "FP8"
    assert embedded["ignore"] == ["model.layers.2.mlp.experts"]


@pytest.mark.parametrize("mlp", [MLP, f"{EXPERTS} {SHARED}"], ids=["dense", "moe"])
def test_qwen_3_6(tmp_path, mlp):
    source = write_model(tmp_path, "qwen3_5_text", f"{DELTA_NET} {mlp}", f"{ATTENTION} {mlp}")
    recurrent = in_layer(0, "linear_attn.in_proj_qkv linear_attn.in_proj_z linear_attn.out_proj", "fp8")
    mlps = in_layer(0, mlp, W4A16) | in_layer(1, mlp, W4A16)
    assert quantized(source, "nvidia-qwen3.6") == recurrent | in_layer(1, ATTENTION, "fp8") | mlps | {
        "lm_head": W4A16
    }


def test_mistral_medium(tmp_path):
    found = quantized(
        write_model(tmp_path, "ministral3", *[f"{ATTENTION} {MLP}"] * 7), "nvidia-mistral-medium"
    )
    assert len(found) == 7 * 7
    inner = {name: kind for name, kind in found.items() if kind != "fp8"}
    assert inner == in_layer(4, MLP, W4A4) | in_layer(5, MLP, W4A4)


def test_the_block_recipe_covers_what_deepseeks_release_has_in_fp8(tmp_path):
    attention = f"{LATENT} self_attn.indexer.wq_b"
    expected = in_layer(0, f"{attention} {MLP}", "fp8-block") | in_layer(
        1, f"{attention} {SHARED}", "fp8-block"
    )
    expected |= in_layer(1, EXPERTS, W4A16) | in_layer(2, f"{attention} {SHARED} {EXPERTS}", "fp8-block")
    assert quantized(deepseek(tmp_path), "experts-nvfp4-fp8-block") == expected
