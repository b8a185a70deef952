"""`verify` reads the two configs as vLLM does, whoever wrote them."""

import json

import pytest

from fp4mix import InputError, export_model, verify_checkpoint
from tests.support.damage import edit_configs, edit_tensors, remove, replace, swap_nibbles, unhashed_copy
from tests.support.decode import read_tensors
from tests.support.exports import edit_json, write_recipe, write_samples
from tests.support.modelopt_exports import LIGHTNING, modelopt_checkpoint

LAYERS = "language_model.backbone.layers."
SCHEME = {"dynamic": False, "num_bits": 8, "type": "float"}


@pytest.fixture(scope="module")
def export(tiny, tmp_path_factory):
    """Layer 1 has BF16 routed experts beside an NVFP4 shared one."""
    folder = tmp_path_factory.mktemp("mixed")
    rules = [("*.1.mixer.experts.*", "bf16"), ("*experts.*", "nvfp4-w4a16"), ("*.mixer.?_proj", "fp8")]
    recipe = write_recipe(folder, *rules, kv_cache="fp8")
    export_model(tiny("bolt"), folder / "out", recipe=recipe, rounding="max", **write_samples(folder))
    return folder / "out"


@pytest.fixture
def copy(export, tmp_path):
    return unhashed_copy(export, tmp_path)


def problems(folder, source=None):
    return "\n".join(verify_checkpoint(folder, source).problems)


def edit_embedded(folder, change):
    edit_json(folder / "config.json", lambda config: change(config["quantization_config"]))


def unlist(key):
    return lambda fields: fields["quantized_layers"].pop(LAYERS + key)


def list_as(key, algorithm, **more):
    return lambda fields: fields["quantized_layers"].update({LAYERS + key: {"quant_algo": algorithm, **more}})


def exclude(*names):
    return lambda fields: fields["ignore"].extend(names)


def respell(old, new):
    def change(fields):
        fields["quantized_layers"] = {k.replace(old, new): v for k, v in fields["quantized_layers"].items()}
        fields["ignore"] = [name.replace(old, new) for name in fields["ignore"]]

    return change


TAKEN_AS_PLAIN = " is quantized on disk, and vLLM takes it as unquantized"
TRAPS = {
    "kept experts inherit the shared one's format": (
        lambda fields: fields["ignore"].clear(),
        "1.mixer.experts is not quantized on disk, and by config.json vLLM takes it as W4A16_NVFP4",
    ),
    "exclusion by substring": (exclude("layers.4"), f"4.mixer.experts{TAKEN_AS_PLAIN}"),
    "exclusion by wildcard": (exclude("*.o_proj"), f"3.mixer.o_proj{TAKEN_AS_PLAIN}"),
    "one expert excluded": (
        exclude(f"{LAYERS}6.mixer.experts.0.up_proj"),
        f"6.mixer.experts{TAKEN_AS_PLAIN}",
    ),
    "one fused part excluded": (exclude(f"{LAYERS}3.mixer.v_proj"), "only some of its parts are excluded"),
    "unlisted": (unlist("3.mixer.o_proj"), f"3.mixer.o_proj{TAKEN_AS_PLAIN}"),
    "wrapper prefix left out": (respell("language_model.", ""), f"3.mixer.qkv_proj{TAKEN_AS_PLAIN}"),
    "wildcard key": (respell("3.mixer.o_proj", "*.o_proj"), f"3.mixer.o_proj{TAKEN_AS_PLAIN}"),
    "fused parts differ": (list_as("3.mixer.k_proj", "NVFP4"), "its parts are listed as FP8 and NVFP4"),
    "one expert differs": (list_as("4.mixer.experts.1.up_proj", "FP8"), "vLLM runs all of"),
    "listed and not quantized": (
        list_as("0.mixer.in_proj", "FP8"),
        "0.mixer.in_proj is not quantized on disk",
    ),
    "wrong format": (list_as("3.mixer.o_proj", "W4A16_NVFP4"), "is F8_E4M3, and W4A16_NVFP4 needs a U8"),
    "per channel": (list_as("3.mixer.o_proj", "FP8_PER_CHANNEL_PER_TOKEN"), "needs F32 [128]"),
    "unknown algorithm": (list_as("3.mixer.o_proj", "FP9"), "the quant_algo FP9"),
    "router listed": (list_as("1.mixer.gate", "FP8"), "mixer.gate, which is no quantized module"),
    "group size": (list_as("4.mixer.experts", "W4A16_NVFP4", group_size=32), "group_size 32"),
    "nothing listed": (lambda fields: fields["quantized_layers"].clear(), "lists no quantized_layers"),
    "layers as a list": (lambda fields: fields.update(quantized_layers=[1]), "quantized_layers is [1]"),
}


@pytest.mark.parametrize("trap", TRAPS)
def test_a_module_that_vllm_would_misread_is_named(copy, trap):
    change, expected = TRAPS[trap]
    edit_configs(copy, change)
    assert expected in problems(copy)


@pytest.mark.parametrize(
    "change",
    [
        respell(".backbone.", ".model."),
        unlist("4.mixer.experts"),
        unlist("3.mixer.k_proj"),
        list_as("3.mixer.o_proj", "fp8"),
        exclude("*vision*", "language_model.lm_head", f"{LAYERS}0*"),
    ],
)
def test_other_spellings_that_vllm_reads_rightly_pass(copy, change):
    edit_configs(copy, change)
    assert problems(copy) == ""


@pytest.mark.parametrize(
    ("spelling", "expected"),
    [
        ({"kv_cache_scheme": SCHEME}, ""),
        ({"kv_cache_quant_algo": "FP8"}, "vLLM drops the KV scales and takes 1.0"),
        ({}, "vLLM leaves the KV scales unused"),
        ({"kv_cache_scheme": {"num_bits": 8, "type": "float"}}, "vLLM leaves the KV scales unused"),
    ],
)
def test_only_the_full_kv_scheme_gets_the_scales_used(copy, spelling, expected):
    edit_embedded(copy, lambda fields: fields.pop("kv_cache_scheme"))
    edit_embedded(copy, lambda fields: fields.update(spelling))
    assert expected in problems(copy) and bool(expected) == bool(problems(copy))


def test_routed_experts_are_listed_together_and_matrix_by_matrix(export):
    """TensorRT-LLM takes a layer's format from a key that starts with `experts.`, and vLLM from either."""
    matrices = {n.removesuffix(".weight_scale") for n in read_tensors(export) if n.endswith(".weight_scale")}
    expected = matrices | {f"{LAYERS}{layer}.mixer.experts" for layer in (4, 6)}
    for file, key in (("config.json", "quantization_config"), ("hf_quant_config.json", "quantization")):
        assert json.loads((export / file).read_text())[key]["quantized_layers"].keys() == expected


def test_the_two_configs_agree(copy):
    def change(document):
        unlist("3.mixer.o_proj")(document["quantization"])
        document["quantization"]["kv_cache_quant_algo"] = None

    edit_json(copy / "hf_quant_config.json", change)
    found = problems(copy)
    assert "disagree on the KV cache: FP8 and none" in found
    assert f"disagree on the format of {LAYERS}3.mixer.o_proj: FP8 and none" in found


def test_config_json_may_leave_the_layers_to_the_other_file(copy):
    edit_embedded(copy, lambda fields: fields.pop("quantized_layers"))
    assert problems(copy) == ""


def test_both_configs_are_there_and_name_the_format(copy):
    edit_embedded(copy, lambda fields: fields.update(quant_method="fp4mix"))
    assert "quant_method in config.json of copy is not `modelopt`" in problems(copy)
    edit_json(copy / "config.json", lambda config: config.pop("quantization_config"))
    assert problems(copy) == "The quantization_config of config.json is missing."
    edit_json(copy / "hf_quant_config.json", lambda document: document["producer"].update(name="fp4mix"))
    assert "producer.name in hf_quant_config.json" in problems(copy)
    (copy / "hf_quant_config.json").unlink()
    assert "has neither a quantization_config" in problems(copy)


def test_a_routers_exclusion_catches_the_mlp_beside_it(tiny, tmp_path):
    export_model(tiny("llama"), tmp_path / "out", rounding="max")
    copy = unhashed_copy(tmp_path / "out", tmp_path)
    edit_configs(copy, exclude("model.layers.0.mlp.gate"))
    assert problems(copy).startswith(f"model.layers.0.mlp.gate_up_proj{TAKEN_AS_PLAIN}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "preset", "kv_cache"),
    [
        ("llama", "FP8_DEFAULT_CFG", True),
        ("llama", "FP8_PER_CHANNEL_PER_TOKEN_CFG", False),
        ("qwen2_moe", "NVFP4_DEFAULT_CFG", True),
        ("qwen3_moe", "NVFP4_MLP_ONLY_CFG", False),
        ("mixtral", "FP8_DEFAULT_CFG", False),
        ("granitemoe", "W4A16_NVFP4_CFG", False),
        ("gemma4", "W4A16_NVFP4_CFG", False),
        ("nemotron_h", LIGHTNING, False),
    ],
)
def test_modelopts_own_checkpoints_pass_until_they_are_damaged(tiny, tmp_path, kind, preset, kv_cache):
    source = tiny(kind)
    theirs = modelopt_checkpoint(source, tmp_path / "theirs", preset, kv_cache)
    assert problems(theirs, source) == ""
    matrices = []
    edit_tensors(
        theirs, lambda tensors: matrices.extend(n[:-6] for n in tensors if n.endswith("weight_scale"))
    )
    first, last = matrices[0], matrices[-1]
    edit_tensors(theirs, replace(first, lambda codes: swap_nibbles(codes.view("u1")).view(codes.dtype)))
    edit_tensors(theirs, remove(last.removesuffix("weight")))
    assert f"{last} is missing" in problems(theirs)
    assert f"{first} misses the source's" in problems(theirs, source)


@pytest.mark.parametrize("algorithm", ["MXFP8", "W4A8_AWQ"])
def test_a_format_without_a_decoder_is_refused_by_name(copy, algorithm):
    edit_configs(copy, list_as("3.mixer.o_proj", algorithm))
    edit_embedded(copy, lambda fields: fields.pop("exporter"))
    (copy / "hf_quant_config.json").unlink()
    with pytest.raises(InputError, match=f"holds weights in {algorithm}"):
        verify_checkpoint(copy)
