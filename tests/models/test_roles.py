"""Roles come from names and shapes, and a few declared facts."""

import numpy as np
import pytest

from fp4mix import InputError, export_model, plan_export, verify_checkpoint
from fp4mix.export.targets.vllm import build_configs
from fp4mix.models.source import open_source
from tests.support.decode import read_tensors
from tests.support.exports import write_recipe, write_samples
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

NVFP4 = "nvfp4-w4a16"
TOWER = {"model.visual.blocks.0.mlp.fc1.weight": (4096, 128)}
TOWER |= {"model.audio_tower.layers.0.fc1.weight": (4096, 128)}


@pytest.mark.parametrize(
    ("stack", "mlp", "embeddings", "head", "norm"),
    [
        (
            "gpt_neox.layers.",
            "mlp.dense_h_to_4h mlp.dense_4h_to_h",
            "gpt_neox.embed_in",
            "embed_out",
            "gpt_neox.final_layer_norm",
        ),
        ("transformer.h.", "mlp.c_fc mlp.c_proj", "transformer.wte", "", "transformer.ln_f"),
        (
            "transformer.blocks.",
            "ffn.up_proj ffn.down_proj",
            "transformer.word_embeddings",
            "",
            "transformer.norm_f",
        ),
        (
            "model.decoder.layers.",
            "fc1 fc2",
            "model.decoder.embed_tokens",
            "lm_head",
            "model.decoder.final_layer_norm",
        ),
        ("layers.", "feed_forward.w1 feed_forward.w2 feed_forward.w3", "embed", "head", "norm"),
        (
            "thinker.model.layers.",
            "shared_mlp.input_linear shared_mlp.output_linear",
            "thinker.model.embed_tokens",
            "thinker.lm_head",
            "thinker.model.norm",
        ),
    ],
)
def test_a_decoder_is_found_whatever_its_names(tmp_path, stack, mlp, embeddings, head, norm):
    more = {"word_embeddings_layernorm.weight": (128,), f"{norm}.weight": (128,)} | TOWER
    source = write_model(tmp_path, "novel", mlp, mlp, stack=stack, outside=f"{embeddings} {head}", more=more)
    model = open_source(source)
    assert (model.layer_count, model.layer_prefix(1), model.final_norm) == (2, f"{stack}1.", f"{norm}.weight")
    assert (model.embeddings, model.head) == (f"{embeddings}.weight", f"{head or embeddings}.weight")
    assert [model.weights[name].component for name in TOWER] == ["vision", "audio"]
    assert quantized(source, "mlp-nvfp4") == in_layer(0, mlp, NVFP4) | in_layer(1, mlp, NVFP4)


@pytest.mark.parametrize(
    "config",
    [
        {"n_layer": 2},
        {"n_layers": 2},
        {"num_layers": 2},
        {"thinker_config": {"text_config": {"num_hidden_layers": 2}}},
    ],
)
def test_layers_are_counted_in_any_spelling(tmp_path, config):
    with pytest.raises(InputError, match=r"lacks model\.layers\.1\.\*"):
        open_source(write_model(tmp_path, "novel", MLP, **config))


def test_a_model_without_norm_weights_is_known_by_its_embeddings(tmp_path):
    assert open_source(write_model(tmp_path, "olmo", MLP)).final_norm == "model.embed_tokens.weight"


def test_every_model_type_of_transformers_can_run(tmp_path):
    from transformers.models.auto import modeling_auto

    from fp4mix.models.config import why_not_runnable
    from fp4mix.models.families.declared import UNKNOWN

    kinds = {
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    }
    kinds &= modeling_auto.CONFIG_MAPPING_NAMES.keys()
    assert len(kinds) > 150
    assert {kind for kind in {*kinds, "llam"} if why_not_runnable({}, {"model_type": kind}, UNKNOWN)} == {
        "llam"
    }


def test_a_family_without_facts_says_what_was_assumed(tmp_path):
    plan = plan_export(write_model(tmp_path, "olmo2", f"{ATTENTION} {MLP}"), rounding="search")
    assert plan.family == "unknown"
    assert any("'olmo2'" in note and "fuses only gate_up_proj" in note for note in plan.warnings)


def test_conv1d_matrices_are_refused_with_the_cause(tmp_path):
    more = {"model.layers.0.mlp.c_fc.bias": (128,)}
    with pytest.raises(InputError, match="vLLM transposes it at load"):
        plan_export(write_model(tmp_path, "gpt2", "mlp.c_fc mlp.c_proj", more=more))


def hybrid(folder):
    more = TOWER | matrices(MLP, "mtp.layers.0.") | matrices(MLP, "model.layers.2.")
    layers = f"{DELTA_NET} {MLP}", f"{LATENT} {INDEXER} {EXPERTS} {SHARED}"
    return write_model(folder, "novel", *layers, more=more, num_hidden_layers=2, num_nextn_predict_layers=1)


@pytest.mark.parametrize("pattern", ["*", "*.layers.*", "*proj*"])
def test_wildcards_reach_only_the_kinds_that_they_did_in_the_first_release(tmp_path, pattern):
    source, recipe = hybrid(tmp_path), write_recipe(tmp_path, (pattern, NVFP4))
    head = {"lm_head": NVFP4} if pattern == "*" else {}
    expected = in_layer(0, MLP, NVFP4) | in_layer(1, f"self_attn.o_proj {EXPERTS} {SHARED}", NVFP4) | head
    assert quantized(source, recipe) == expected
    notes = " ".join(plan_of(source, recipe).notes)
    assert "name the `component`" in notes and "`component: draft`" in notes


@pytest.mark.parametrize(
    ("rule", "layer", "names"),
    [
        ({"component": "linear_attention"}, 0, DELTA_NET),
        ({"match": "*.linear_attn.*"}, 0, DELTA_NET),
        ({"match": "*.kv_b_proj"}, 1, "self_attn.kv_b_proj"),
        ({"component": "attention"}, 1, LATENT.replace("self_attn.o_proj", "self_attn.indexer.wq_b")),
    ],
)
def test_a_rule_that_names_them_gets_what_a_wildcard_passed_over(tmp_path, rule, layer, names):
    found = quantized(hybrid(tmp_path), write_recipe(tmp_path, ("*", NVFP4), rule | {"format": "fp8"}))
    assert {name: kind for name, kind in found.items() if kind == "fp8"} == in_layer(layer, names, "fp8")


def test_a_stored_rule_that_keeps_the_others_outlives_them(tmp_path):
    recipe = write_recipe(tmp_path, {"component": "other", "format": "bf16"}, ("*.mlp.*", NVFP4))
    assert quantized(write_model(tmp_path, "novel", f"{DELTA_NET} {MLP}"), recipe) == in_layer(0, MLP, NVFP4)


@pytest.mark.parametrize(
    ("kind", "layer", "pattern", "group"),
    [
        ("qwen3_5_text", DELTA_NET, "*.in_proj_z", "in_proj_qkvz"),
        ("deepseek_v3", LATENT, "*.q_a_proj", "fused_qkv_a_proj"),
        (
            "glm5_next_text",
            f"{ATTENTION} self_attn.b_proj self_attn.f_a_proj self_attn.g_a_proj",
            "*.[qkv]_proj",
            "in_proj_qkvbfg_a",
        ),
    ],
)
def test_declared_partners_need_one_format(tmp_path, kind, layer, pattern, group):
    with pytest.raises(InputError, match=f"{group} as one module"):
        plan_of(write_model(tmp_path, kind, layer), write_recipe(tmp_path, (pattern, NVFP4)))


def test_granites_mamba_is_listed_under_vllms_name_and_verifies(tmp_path):
    source = write_model(tmp_path, "granitemoehybrid", "mamba.in_proj mamba.out_proj")
    recipe = write_recipe(tmp_path, {"component": "mamba", "format": "fp8-dynamic"})
    listed = build_configs(plan_of(source, recipe))[0]["quantized_layers"]
    assert listed.keys() == {"model.layers.0.mixer.in_proj", "model.layers.0.mixer.out_proj"}
    assert verify_checkpoint(export_model(source, tmp_path / "out", recipe=recipe, rounding="max").output).ok


def test_latent_attention_gets_an_fp8_cache_without_scales(tmp_path):
    recipe = write_recipe(tmp_path, ("*.o_proj", NVFP4), kv_cache="fp8")
    plan = plan_of(write_model(tmp_path, "deepseek_v3", LATENT, ATTENTION), recipe)
    assert plan.kv_scales.keys() == {1}
    assert any("scale 1.0" in note for note in plan.notes)


@pytest.mark.parametrize("rounding", ["search", "gptq"])
def test_drafts_are_quantized_on_request_and_without_data(tiny, tmp_path, rounding):
    source = tiny("nemotron_h", mtp=True)
    recipe = write_recipe(tmp_path, {"component": ["mlp", "experts", "draft"], "format": NVFP4})
    options = {"recipe": recipe, "rounding": rounding} | write_samples(tmp_path)
    out = export_model(source, tmp_path / "out", **options).output
    drafts = {name: array.dtype for name, array in read_tensors(out).items() if name.startswith("mtp.")}
    assert (
        drafts["mtp.layers.0.mixer.q_proj.weight"]
        == drafts["mtp.layers.1.mixer.experts.0.up_proj.weight"]
        == np.uint8
    )
    assert drafts["mtp.layers.1.mixer.gate.weight"] != np.uint8
    assert verify_checkpoint(out, source).ok


@pytest.mark.parametrize(
    ("rule", "options", "message"),
    [
        ({"component": "draft", "format": "fp8"}, {}, "no input scale"),
        ({"match": "mtp.*", "format": NVFP4}, {}, "only a rule with `component: draft`"),
        ({"component": "draft", "format": NVFP4}, {"target_size": "1GB"}, "cannot weigh draft layers"),
    ],
)
def test_what_drafts_cannot_have_is_refused(tiny, tmp_path, rule, options, message):
    with pytest.raises(InputError, match=message):
        plan_export(tiny("nemotron_h", mtp=True), recipe=write_recipe(tmp_path, rule), **options)
