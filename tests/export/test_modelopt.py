"""Whole exports against nvidia-modelopt's own quantize and export, and its FP8 exports as sources."""

import copy

import numpy as np
import pytest
import torch

from fp4mix import export_model
from fp4mix.models.source import open_source
from tests.support.decode import read_tensors
from tests.support.exports import SAMPLES, write_recipe, write_samples

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

PRESETS = {
    "nvfp4-w4a16": "W4A16_NVFP4_CFG",
    "nvfp4-w4a4": "NVFP4_DEFAULT_CFG",
    "fp8": "FP8_DEFAULT_CFG",
    "fp8-dynamic": "FP8_PER_CHANNEL_PER_TOKEN_CFG",
}
LINEARS = ["attention", "mlp", "experts", "shared_experts", "mamba", "latent"]
PARTNERS = [("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")]
WEIGHT_PARTS = (".weight", ".weight_scale", ".weight_scale_2")


def share_fp8_scales(model):
    """ModelOpt leaves FP8 partners their own scales, and vLLM then rounds them again to the largest."""
    for module in model.modules():
        for names in PARTNERS:
            if all(isinstance(getattr(module, name, None), torch.nn.Linear) for name in names):
                quantizers = [getattr(module, name).weight_quantizer for name in names]
                largest = max(quantizer.amax for quantizer in quantizers).clone()
                for quantizer in quantizers:
                    quantizer.amax = largest


def modelopt_export(source, preset, out, head=False, shared=False):
    import modelopt.torch.quantization as mtq
    import transformers
    from modelopt.torch.export import export_hf_checkpoint

    settings = copy.deepcopy(getattr(mtq, preset))
    if head:
        rules = settings["quant_cfg"]
        settings["quant_cfg"] = [rule for rule in rules if "lm_head" not in rule["quantizer_name"]]
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)

    def calibrate(model):
        for ids in SAMPLES:
            model(torch.tensor([ids]), use_cache=False)

    mtq.quantize(model, settings, calibrate)
    if shared:
        share_fp8_scales(model)
    export_hf_checkpoint(model, export_dir=out)
    return out


def our_export(source, name, folder, head=False):
    recipe = write_recipe(folder, {"component": LINEARS + ["lm_head"] * head, "format": name})
    options = {"recipe": recipe, "rounding": "max", **write_samples(folder)}
    return read_tensors(export_model(source, folder / "ours", **options).output)


def differing(ours, theirs):
    """Among the quantized modules. Of the others, ModelOpt casts an F32 router to BF16."""

    def stored(tensors, module):
        parts = [tensors[module + part] for part in WEIGHT_PARTS if module + part in tensors]
        return [(part.dtype, part.squeeze().shape, part.tobytes()) for part in parts]

    modules = [key.removesuffix(".weight_scale") for key in theirs if key.endswith(".weight_scale")]
    assert modules
    return {module for module in modules if stored(ours, module) != stored(theirs, module)}


@pytest.mark.parametrize(
    ("kind", "name", "head"),
    [
        *(("llama", name, True) for name in PRESETS),
        ("llama", "nvfp4-w4a16", False),
        *((kind, name, False) for kind in ("nemotron_h", "qwen3_moe") for name in ("nvfp4-w4a4", "fp8")),
        ("nemotron_h", "nvfp4-w4a16", True),
    ],
)
def test_a_max_export_has_modelopts_weights_and_scales(tiny, tmp_path, kind, name, head):
    theirs = read_tensors(
        modelopt_export(tiny(kind), PRESETS[name], tmp_path / "theirs", head, name == "fp8")
    )
    ours = our_export(tiny(kind), name, tmp_path, head)
    assert ours.keys() == theirs.keys()
    assert ("lm_head.weight_scale" in ours) == head
    assert any(".experts.0." in key and key.endswith("weight_scale") for key in ours) == (kind != "llama")
    assert not differing(ours, theirs)


def test_left_to_itself_modelopt_differs_only_in_the_smaller_fp8_partners(tiny, tmp_path):
    theirs = read_tensors(modelopt_export(tiny("llama"), PRESETS["fp8"], tmp_path / "theirs"))
    smaller = set()
    for layer in ("model.layers.0", "model.layers.1"):
        for block, names in zip(("self_attn", "mlp"), PARTNERS, strict=True):
            modules = [f"{layer}.{block}.{name}" for name in names]
            smaller.update(sorted(modules, key=lambda module: theirs[f"{module}.weight_scale"])[:-1])
    assert differing(our_export(tiny("llama"), "fp8", tmp_path), theirs) == smaller


@pytest.mark.parametrize("name", ["nvfp4-w4a4", "fp8"])
@pytest.mark.parametrize("rounding", ["max", "gptq"])
def test_an_expert_that_no_token_reaches_has_input_scales(tiny, tmp_path, name, rounding):
    def shun(tensors):
        for key in tensors:
            if key.endswith("e_score_correction_bias"):
                tensors[key][1] = -40

    recipe = write_recipe(tmp_path, {"component": "experts", "format": name})
    source = tiny("nemotron_h", edit=shun)
    result = export_model(
        source, tmp_path / "out", recipe=recipe, rounding=rounding, **write_samples(tmp_path)
    )
    assert any("2 saw none" in warning for warning in result.warnings)
    tensors = read_tensors(result.output)
    modules = [key.removesuffix(".weight") for key in read_tensors(source) if ".experts." in key]
    assert modules
    for module in modules:
        assert 0 < tensors[f"{module}.input_scale"] < np.inf
        # vLLM takes the largest of a layer's, which an idle expert must not raise.
        if ".experts.1." in module:
            others = [
                module.replace(".experts.1.", f".experts.{n}.") + ".input_scale" for n in range(64) if n != 1
            ]
            assert tensors[f"{module}.input_scale"] <= max(tensors[key] for key in others if key in tensors)


@pytest.mark.parametrize(
    ("kind", "preset"),
    [
        ("nemotron_h", "FP8_DEFAULT_CFG"),
        ("llama", "FP8_PER_CHANNEL_PER_TOKEN_CFG"),
        ("llama", "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"),
    ],
)
def test_modelopts_fp8_export_reads_as_the_model_that_it_came_from(tiny, tmp_path, kind, preset):
    source = tiny(kind, intermediate_size=256, num_key_value_heads=4)
    plain, fp8 = open_source(source), open_source(modelopt_export(source, preset, tmp_path))
    assert fp8.weights.keys() == plain.weights.keys()
    assert fp8.checkpoint.tensor_bytes < 0.7 * plain.checkpoint.tensor_bytes
    for name, weight in plain.weights.items():
        original, read = plain.read(weight).astype(np.float32), fp8.read(fp8.weights[name]).astype(np.float32)
        # E4M3's rounding error is 2.7% of a normally distributed weight.
        assert np.linalg.norm(read - original) < 0.03 * np.linalg.norm(original), name
