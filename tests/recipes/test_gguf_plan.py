import json

import pytest

import fp4mix
from fp4mix.errors import InputError
from fp4mix.models.source import open_source
from fp4mix.recipes.gguf_planning import plan_gguf
from fp4mix.recipes.loading import load_recipe
from tests.support import bolt_headers, layouts, tiny_configs
from tests.support.gguf_samples import write_moe_source, write_recipe

E4B = {
    "hidden_size": 2560,
    "intermediate_size": 10240,
    "num_hidden_layers": 42,
    "num_kv_shared_layers": 18,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "global_head_dim": 512,
    "hidden_size_per_layer_input": 256,
    "vocab_size": 262144,
    "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 7,
}
PUBLISHED_GB = {
    "rocmfpx-q8": 7.80,
    "rocmfpx-q6": 6.21,
    "rocmfp4-strix": 5.06,
    "rocmfp4-fast": 4.05,
    "rocmfpx-q3": 4.21,
}


@pytest.fixture(scope="module")
def e4b(tmp_path_factory):
    """E4B's shapes over a sparse file."""
    folder, config = tmp_path_factory.mktemp("e4b"), tiny_configs.gemma4(E4B)
    bolt_headers.write_shards(folder, layouts.gemma4(config), 1)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def formats(source, recipe):
    plan = plan_gguf(open_source(source), load_recipe(recipe), calibrated=False)
    return {
        entry.outputs["weight"].name.removesuffix(".weight"): entry.format_name
        for entry in plan.entries.values()
    }


def layers_with(found, module, number_format):
    return [layer for layer in range(42) if found[f"blk.{layer}.{module}"] == number_format]


@pytest.mark.parametrize("recipe", PUBLISHED_GB)
def test_e4b_has_the_published_size(e4b, recipe):
    assert fp4mix.plan_export(e4b, recipe=recipe).output_bytes / 1e9 == pytest.approx(
        PUBLISHED_GB[recipe], abs=0.03
    )


def test_the_three_bit_mix(e4b):
    found = formats(e4b, "rocmfpx-q3")
    extra = [0, 1, 2, 3, 4, *range(7, 36, 3), *range(36, 42)]
    assert layers_with(found, "ffn_gate", "q6_0_rocmfpx") == extra
    assert layers_with(found, "ffn_down", "q5_k") == sorted({*extra, *range(28, 42)})
    assert layers_with(found, "attn_k", "q5_k") == list(range(21))
    assert layers_with(found, "attn_v", "q4_k") == list(range(21, 42))
    assert {found[f"blk.9.{name}"] for name in ("attn_q", "attn_output")} == {"q5_k"}
    assert {found[f"blk.9.{name}"] for name in ("ffn_up", "inp_gate", "proj")} == {"q3_0_rocmfpx"}
    assert found["token_embd"] == found["per_layer_token_embd"] == "q4_0_rocmfp4_fast"
    assert (found["per_layer_model_proj"], found["blk.0.attn_norm"]) == ("bf16", "f32")


def test_the_six_bit_and_strix_mixes(e4b):
    six, strix = formats(e4b, "rocmfpx-q6"), formats(e4b, "rocmfp4-strix")
    assert layers_with(six, "attn_output", "q8_0_rocmfpx") == [0, 1]
    assert layers_with(six, "ffn_down", "q8_0_rocmfpx") == [0, 1, *range(36, 42)]
    assert strix["token_embd"] == strix["per_layer_token_embd"] == "q6_k"
    assert (strix["blk.3.attn_v"], strix["blk.3.attn_q"]) == ("q4_0_rocmfp4", "q4_0_rocmfp4_fast")


def test_fallbacks_and_what_is_left_out_are_announced(tiny):
    notes = " ".join(fp4mix.plan_export(tiny("gemma4"), recipe="rocmfpx-q3").warnings)
    assert "q5_k tensors will be q5_1, because their row length is not a multiple of 256" in notes
    assert "text model alone" in notes
    assert "Stock llama.cpp refuses" in notes
    assert "refuses" not in " ".join(fp4mix.plan_export(tiny("gemma4"), recipe="gguf-nvfp4").warnings)


def test_nvfp4_has_a_scale_tensor_only_where_llama_cpp_applies_it(tiny, tmp_path):
    found = formats(tiny("gemma4"), write_recipe(tmp_path, "ggml-nvfp4"))
    assert (found["blk.0.attn_q"], found["blk.0.proj"]) == ("ggml-nvfp4", "q5_0")
    assert found["blk.0.inp_gate"] == found["token_embd"] == "ggml-nvfp4-unscaled"
    write_moe_source(tmp_path / "moe.gguf")
    assert "ggml-nvfp4" not in formats(tmp_path / "moe.gguf", "gguf-nvfp4").values()


def test_rules_take_either_name_and_may_split_what_vllm_fuses(tiny, tmp_path):
    rules = [{"match": "*.self_attn.v_proj", "format": "q8_0"}, {"match": "blk.0.attn_q", "format": "q5_0"}]
    found = formats(tiny("llama"), write_recipe(tmp_path, "q8_0", rules=rules))
    assert [found[f"blk.0.attn_{part}"] for part in "qkv"] == ["q5_0", "bf16", "q8_0"]


@pytest.mark.parametrize("kind", ["qwen3", "mixtral", "bolt"])
def test_other_architectures_are_sent_to_the_converter(tiny, kind):
    with pytest.raises(InputError, match=r"convert_hf_to_gguf\.py.*--imatrix"):
        fp4mix.plan_export(tiny(kind), recipe="rocmfp4-fast")
