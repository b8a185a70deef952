import json

import numpy as np
import pytest

from fp4mix import InputError, export_model, plan_export
from fp4mix.cli import run
from tests.support import bolt_headers
from tests.support.decode import read_tensors
from tests.support.exports import copy_of, edit_json, write_recipe


def formats(plan):
    return {
        (row.component, row.format) for row in plan.components if row.format not in ("bf16", "f32", "i64")
    }


def test_bolt_74b_has_the_published_size(tmp_path):
    plan = plan_export(bolt_headers.write_bolt_headers(tmp_path))
    assert (plan.source_bytes, plan.output_bytes) == (149_770_189_864, 47_772_692_520)
    matrices = {
        name: sum(r.tensors for r in plan.components if r.format == name) for name in ("nvfp4-w4a16", "fp8")
    }
    assert matrices == {"nvfp4-w4a16": 27_728, "fp8": 80 + 16}
    assert plan.tensor_parallel == [1, 2, 4, 8]
    assert plan.peak_memory_bytes < 6 << 30
    assert plan.disk_bytes > plan.output_bytes


@pytest.mark.parametrize("kind", ["llama", "granitemoe", "qwen2_moe", "gemma4"])
def test_the_plan_is_what_gets_written(tiny, tmp_path, kind):
    export_model(tiny(kind), tmp_path / "out", rounding="max")
    written = sum(array.nbytes for array in read_tensors(tmp_path / "out").values())
    assert plan_export(tiny(kind)).output_bytes == written


def test_a_hub_id_is_planned_without_its_weights(tiny, hub, tmp_path):
    hub.publish("acme/tiny", tiny("bolt"))
    plan = plan_export("acme/tiny")
    assert plan.output_bytes == plan_export(tiny("bolt")).output_bytes
    assert plan.download_bytes >= plan.source_bytes
    assert not list(tmp_path.rglob("*.safetensors"))


def test_streaming_is_planned_with_room_for_a_few_shards(tiny, hub):
    hub.publish("acme/tiny", tiny("bolt", shards=30))
    assert (
        0
        < plan_export("acme/tiny", stream_download=True).download_bytes
        < plan_export("acme/tiny").download_bytes / 2
    )


def test_default_recipes(tiny):
    assert formats(plan_export(tiny("qwen2_moe"))) == {
        ("experts", "nvfp4-w4a16"),
        ("shared_experts", "nvfp4-w4a16"),
    }
    assert formats(plan_export(tiny("bolt", mtp=True))) == {
        ("experts", "nvfp4-w4a16"),
        ("shared_experts", "nvfp4-w4a16"),
        ("mamba", "fp8"),
        ("kv_cache", "fp8"),
    }


@pytest.mark.parametrize(
    ("kind", "rules", "message"),
    [
        ("llama", [("*.v_proj", "fp8")], r"layers\.0\.self_attn\.qkv_proj as one module"),
        ("llama", [("*.gate_proj", "fp8"), ("*.mlp.*", "nvfp4-w4a16")], r"mlp\.gate_up_proj as one module"),
        ("bolt", [("*.experts.2.*", "nvfp4-w4a16")], r"layers\.1\.mixer\.experts as one module"),
        ("bolt", [("*.experts.*.up_proj", "nvfp4-w4a16")], r"mixer\.experts as one module"),
        ("granitemoe", [("*.input_linear", "nvfp4-w4a16")], r"block_sparse_moe\.experts as one module"),
        ("llama", [("*.mpl.*", "nvfp4-w4a16")], r"'\*\.mpl\.\*' matches no module"),
        ("llama", [(["*.mlp.*", "*.nothing"], "fp8")], r"'\*\.nothing' matches no module"),
        ("llama", [("*.down_proj.weight", "fp8")], "no `.weight` at the end"),
        ("llama", [("*", "fp8"), ("*.mlp.*", "nvfp4-w4a16")], "Rule 2 .* the first match wins"),
        ("llama", [{"component": "experts", "format": "fp8"}], "selects no module"),
        ("llama", [("*", "bf16")], "quantizes nothing"),
        ("bolt", [("*.gate", "fp8")], "never quantizes a router"),
        ("bolt", [("*.experts.*", "fp8-dynamic")], "linear layers only"),
    ],
)
def test_recipes_that_vllm_could_not_load_or_that_do_nothing(tiny, tmp_path, kind, rules, message):
    with pytest.raises(InputError, match=message):
        plan_export(tiny(kind), recipe=write_recipe(tmp_path, *rules))


def test_layers_narrow_a_rule_and_optional_rules_may_miss(tiny, tmp_path):
    recipe = write_recipe(
        tmp_path,
        {"match": "*mtp.*", "format": "bf16", "optional": True},
        {"match": "*.mlp.*", "layers": "-1", "format": "fp8-dynamic"},
        ("*.mlp.*", "nvfp4-w4a16"),
    )
    export_model(tiny("llama"), tmp_path / "out", recipe=recipe, rounding="max")
    tensors = read_tensors(tmp_path / "out")
    dtypes = [tensors[f"model.layers.{layer}.mlp.up_proj.weight"].dtype.name for layer in (0, 1)]
    assert dtypes == ["uint8", "float8_e4m3fn"]


def test_a_rule_for_everything_spares_what_must_stay_and_says_so(tiny, tmp_path):
    recipe = write_recipe(tmp_path, ("*", "nvfp4-w4a16"))
    plan = plan_export(tiny("bolt", mtp=True), recipe=recipe)
    quantized = {component for component, _ in formats(plan)}
    assert quantized == {"attention", "experts", "shared_experts", "mamba", "latent", "lm_head"}
    notes = " ".join(plan.warnings)
    assert all(word in notes for word in ("router", "vision tower", "draft", "embeddings", "linear layers"))


def test_a_tied_head_stays_even_when_it_is_stored(tiny, tmp_path):
    def store_head(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]

    source = tiny("llama", tie_word_embeddings=True, edit=store_head)
    plan = plan_export(source, recipe=write_recipe(tmp_path, ("*", "nvfp4-w4a16")))
    assert {component for component, _ in formats(plan)} == {"attention", "mlp"}
    assert any("lm_head" in note and "tied" in note for note in plan.warnings)


def test_bad_shapes_are_found_in_the_headers(tiny):
    with pytest.raises(
        InputError, match=r"layers\.0\.mlp\.down_proj\.weight .* 40 inputs, not a multiple of 16"
    ):
        plan_export(tiny("llama", intermediate_size=40))
    with pytest.raises(InputError, match="take 96 inputs, and vLLM needs a multiple of 64"):
        plan_export(tiny("mixtral", hidden_size=96))


@pytest.mark.parametrize(("width", "sizes"), [(1856, [1, 2, 4]), (1792, [1, 2, 4, 8, 16])])
def test_tensor_parallel_sizes_keep_blocks_whole(tiny, width, sizes):
    source = tiny("mixtral", intermediate_size=width, num_attention_heads=16, head_dim=8, num_hidden_layers=1)
    assert plan_export(source).tensor_parallel == sizes


def renamed(source, folder):
    source = copy_of(source, folder)
    edit_json(source / "config.json", lambda config: config.update(model_type="novel"))
    return source


def test_an_unknown_architecture_gets_a_data_free_export(tiny, tmp_path):
    result = export_model(renamed(tiny("qwen3_moe"), tmp_path), tmp_path / "novel")
    assert result.rounding == "search"
    assert "'novel'" in " ".join(result.warnings)
    export_model(tiny("qwen3_moe"), tmp_path / "known", rounding="search")
    novel, known = (read_tensors(tmp_path / name) for name in ("novel", "known"))
    assert {name: array.tobytes() for name, array in novel.items()} == {
        n: a.tobytes() for n, a in known.items()
    }


def test_an_unknown_architecture_says_what_is_missing(tiny, tmp_path):
    with pytest.raises(InputError, match=r"needs calibration.*'novel'.*--rounding search"):
        plan_export(renamed(tiny("llama"), tmp_path / "a"), rounding="gptq")

    def misname(tensors):
        for name in [name for name in tensors if "put_linear" in name]:
            tensors[name.replace("block_sparse_moe.", "mlp.experts.odd_")] = tensors.pop(name)

    with pytest.raises(InputError, match="stacked in a layout that fp4mix does not know"):
        plan_export(renamed(tiny("granitemoe", edit=misname), tmp_path / "b"))


@pytest.mark.parametrize(
    ("kind", "gone", "message"),
    [
        (
            "mixtral",
            "layers.1.block_sparse_moe.experts.3.",
            r"lacks model\.layers\.1\.block_sparse_moe\.experts\.3",
        ),
        ("mixtral", "layers.0.block_sparse_moe.experts.1.w3", r"lacks .*experts\.1\.w3\.weight"),
        ("llama", "layers.1.", r"lacks model\.layers\.1\.\*"),
        ("llama", "lm_head", r"lacks lm_head\.weight"),
    ],
)
def test_a_source_with_holes_is_refused(tiny, kind, gone, message):
    def remove(tensors):
        for name in [name for name in tensors if gone in name]:
            del tensors[name]

    with pytest.raises(InputError, match=message):
        plan_export(tiny(kind, edit=remove))


def test_a_config_that_does_not_fit_the_weights_stops_before_any_work(tiny, tmp_path):
    def widen(tensors):
        tensors["model.layers.1.input_layernorm.weight"] = np.ones(130, np.float32)

    with pytest.raises(InputError, match=r"layers\.1\.input_layernorm\.weight has the shape \[130\]"):
        export_model(tiny("llama", edit=widen), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_the_command_prints_a_table_or_json(tiny, capsys):
    assert run(["plan", str(tiny("bolt")), "--json"]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert figures["source_bytes"] == sum(array.nbytes for array in read_tensors(tiny("bolt")).values())
    assert run(["plan", str(tiny("bolt"))]) == 0
    table = capsys.readouterr().out
    assert f"{figures['output_bytes']:,} bytes" in table
    assert "Tensor-parallel sizes that load: 1, 2\n" in table
