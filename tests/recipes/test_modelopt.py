import json
import re

import pytest
import yaml

import fp4mix
from fp4mix.checkpoint.source import open_checkpoint, open_store
from fp4mix.errors import InputError
from fp4mix.models.describe import describe_model
from fp4mix.recipes.loading import dump_recipe, load_recipe
from fp4mix.recipes.matching import match_rules
from tests.support.decode import read_tensors
from tests.support.modelopt_exports import LIGHTNING, modelopt_checkpoint

pytestmark = pytest.mark.slow

NVFP4 = {"num_bits": "e2m1", "block_sizes": {-1: 16, "type": "dynamic", "scale_bits": "e4m3"}}
FP8 = {"num_bits": "e4m3"}


def model_of(folder):
    return describe_model(open_checkpoint(open_store(folder)))


def formats(recipe, model):
    found = match_rules(model.weights.values(), recipe, model.layer_count).formats
    return {name.removesuffix(".weight"): number_format for name, number_format in found.items()}


def write(folder, *entries, algorithm="max"):
    config = [{"quantizer_name": "*", "enable": False}]
    for pattern, setting in entries:
        config.append({"quantizer_name": pattern, "enable" if isinstance(setting, bool) else "cfg": setting})
    body = {"metadata": {"recipe_type": "ptq"}, "quantize": {"algorithm": algorithm, "quant_cfg": config}}
    (folder / "mine.yaml").write_text(yaml.safe_dump(body))
    return folder / "mine.yaml"


def test_the_lightning_recipe_gives_modelopts_own_formats(tiny, tmp_path):
    source, theirs, ours = tiny("nemotron_h"), tmp_path / "theirs", tmp_path / "ours"
    modelopt_checkpoint(source, theirs, LIGHTNING)
    fp4mix.export_model(source, ours, recipe=LIGHTNING, samples=2, seq_len=64)

    def summary(folder):
        config = json.loads((folder / "hf_quant_config.json").read_text())["quantization"]
        stored = {
            name: (array.dtype.name, array.shape)
            for name, array in read_tensors(folder).items()
            if array.dtype.itemsize == 1
        }
        # The routed experts of a layer may be listed one by one or together.
        algorithms = {
            re.sub(r"\.experts\..*", ".experts", name).replace("model.", "backbone."): entry["quant_algo"]
            for name, entry in config["quantized_layers"].items()
        }
        return stored, algorithms, config["kv_cache_quant_algo"]

    assert summary(ours) == summary(theirs)
    assert set(summary(ours)[1].values()) == {"FP8", "W4A16_NVFP4"}


def test_the_built_in_lightning_recipe_is_the_same_mix_under_the_wrapper(tiny, capsys):
    model = model_of(tiny("bolt", mtp=True))
    assert formats(load_recipe(LIGHTNING, model), model) == formats(load_recipe("nemotron-lightning"), model)
    assert capsys.readouterr().out == ""


def test_a_general_recipe_says_where_it_departs(tiny):
    model = model_of(tiny("llama"))
    recipe = load_recipe("general/ptq/nvfp4_mlp_only-kv_fp8_cast", model)
    assert formats(recipe, model) == formats(load_recipe("mlp-nvfp4-w4a4"), model)
    assert (recipe.kv_cache, recipe.rounding) == ("fp8", "max")
    assert "KV scales are calibrated" in recipe.description


@pytest.mark.parametrize(
    ("name", "setting"),
    [("nvfp4_act_headroom", {"headroom": "auto"}), ("nvfp4_experts_only_input_scale1", {"constant": 1})],
)
def test_headroom_and_fixed_input_scales_carry_over(tiny, name, setting):
    recipe = load_recipe(f"general/ptq/{name}-kv_fp8_cast", model_of(tiny("qwen3_moe")))
    assert (recipe.published()["input_scales"], recipe.rounding) == ({"nvfp4-w4a4": setting}, "max")


def test_input_scales_that_are_fixed_for_only_some_modules_are_refused(tiny, tmp_path):
    path = write(
        tmp_path,
        ("*mlp*_quantizer", FP8),
        ("*output_quantizer", False),
        ("*down_proj.input_quantizer", FP8 | {"constant_amax": 448.0}),
    )
    with pytest.raises(InputError, match="input scales of some fp8 modules"):
        load_recipe(path, model_of(tiny("llama")))


def test_the_w4a4_recipe_is_the_mix_of_nemotron_3_super(tiny):
    model, theirs = (
        model_of(tiny("bolt", mtp=True)),
        "models/nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16/ptq/nvfp4-mse",
    )
    assert formats(load_recipe(theirs, model), model) == formats(load_recipe("nemotron-bolt-w4a4"), model)


def test_later_entries_win_and_the_translation_is_an_ordinary_recipe(tiny, tmp_path):
    model = model_of(tiny("llama"))
    path = write(
        tmp_path,
        ("*mlp*weight_quantizer", NVFP4),
        ("*down_proj*", False),
        ("*layers.1.*down_proj.weight_quantizer", True),
        ("*layers.0.*input_quantizer", NVFP4),
        ("*layers.0.*down_proj*", False),
        ("*o_proj.weight_quantizer", FP8 | {"axis": 0}),
        ("*self_attn*", False),
        ("*o_proj.weight_quantizer", True),
        ("*o_proj.input_quantizer", FP8 | {"type": "dynamic", "block_sizes": {-1: None}}),
        algorithm="gptq",
    )
    (tmp_path / "ours.yaml").write_text(dump_recipe(load_recipe(path, model)))
    recipe = load_recipe(tmp_path / "ours.yaml")
    found = formats(recipe, model)
    modules = ("mlp.up_proj", "mlp.down_proj", "self_attn.o_proj", "self_attn.q_proj")
    assert [[found.get(f"model.layers.{layer}.{module}") for module in modules] for layer in (0, 1)] == [
        ["nvfp4-w4a4", None, "fp8-dynamic", None],
        ["nvfp4-w4a16", "nvfp4-w4a16", "fp8-dynamic", None],
    ]
    assert recipe.rounding == "gptq"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("int4_blockwise_weight_only", "num_bits: 4"),
        ("mxfp4_mlp_weight_only", "'scale_bits': (8, 0)"),
        ("nvfp4_default-kv_nvfp4_cast", "k_bmm_quantizer"),
        ("no_such_recipe", "ModelOpt cannot load"),
    ],
)
def test_what_cannot_be_honoured_is_named(tiny, name, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_recipe(f"general/ptq/{name}", model_of(tiny("qwen3_moe")))


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (("*o_proj.weight_quantizer", FP8), r"weights \(FP8\) .* inputs \(off\)"),
        (("*o_proj.output_quantizer", FP8), "quantizes the output"),
        (("*q_bmm_quantizer", FP8), "q_bmm_quantizer"),
        (("*layers.0.*[kv]_bmm_quantizer", FP8), "one format for the whole KV cache"),
        (("lm_head.weight_quantizer", NVFP4), "tied to the embeddings"),
        (("*embed_tokens.weight_quantizer", NVFP4), "embed_tokens"),
        (("*mlp*", False), "quantizes no module"),
    ],
)
def test_an_entry_that_cannot_be_honoured_is_named(tiny, tmp_path, entry, message):
    path = write(tmp_path, ("*mlp*weight_quantizer", NVFP4), entry)
    with pytest.raises(InputError, match=message):
        load_recipe(path, model_of(tiny("llama", tie_word_embeddings=True)))
