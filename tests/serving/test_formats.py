"""The formats beyond the default recipes: vLLM picks the right method for each and fills every parameter."""

import numpy as np
import pytest

from tests.serving.comparison import (
    FP4_NOISE,
    FP8_BLOCK,
    FP8_NOISE,
    TIGHT,
    W4A16,
    distance,
    missing_parameters,
)
from tests.serving.engine import load, serve
from tests.support.decode import read_tensors

pytestmark = pytest.mark.serving

W4A4 = ("ModelOptLinearMethod", "kNvfp4Static", "kNvfp4Dynamic")
FP8 = ("ModelOptLinearMethod", "kFp8StaticTensorSym", "kFp8StaticTensorSym")
FP8_DYNAMIC = ("ModelOptLinearMethod", "kFp8StaticTokenSym", "kFp8DynamicTokenSym")
# Marlin, here as on GPUs before Blackwell, leaves the inputs of W4A4 layers in 16 bits.
WEIGHTS_ONLY = {"dtype": "float16", "linear_backend": "marlin"}


def recipe(components, number_format):
    return {"rules": [{"component": components, "format": number_format}]}


def methods_of(loaded, *endings):
    return {method for name, method in loaded.methods.items() if name.endswith(endings)}


def assert_experts_hold(loaded, out, matrices, parts):
    """The parameters of layer 1's routed experts are the tensors on disk, each in its place."""
    stored = read_tensors(out)
    *inputs, output = matrices
    for part in parts:
        for joined, names in (("w13", inputs), ("w2", [output])):
            [found] = [
                value
                for name, value in loaded.expert_parameters.items()
                if ".layers.1." in name and name.endswith(f".{joined}_{part}")
            ]
            for expert, row in enumerate(found):
                pieces = [
                    value.astype(np.float32).ravel()
                    for matrix in names
                    for name, value in stored.items()
                    if ".layers.1." in name and name.endswith(f".experts.{expert}.{matrix}.{part}")
                ]
                # FP8 experts have one input scale for gate and up, so that one is compared with both.
                np.testing.assert_array_equal(np.concatenate(pieces), row.ravel() if row.ndim else row)


EXPERTS = pytest.mark.parametrize(
    ("kind", "matrices"),
    [("bolt", ("up_proj", "down_proj")), ("granitemoe", ("gate_proj", "up_proj", "down_proj"))],
)


def test_w4a4_linears(tiny, export):
    out = export(tiny("llama"), "mlp-nvfp4-w4a4")
    served = serve(out, dtype="float16")
    assert methods_of(served.loaded, "gate_up_proj", "down_proj") == {W4A4}
    assert missing_parameters(served.loaded) == []
    # vLLM's emulation rounds the inputs with the calibrated scales.
    assert 5 * TIGHT < distance(served, tiny("llama"), out) < FP4_NOISE
    assert distance(serve(out, **WEIGHTS_ONLY), tiny("llama"), out) < TIGHT


@EXPERTS
def test_w4a4_experts(tiny, export, kind, matrices):
    out = export(tiny(kind), "mlp-nvfp4-w4a4")
    served = serve(out, **WEIGHTS_ONLY)
    assert methods_of(served.loaded, "routed_experts") == {("ModelOptNvFp4FusedMoE", "NVFP4")}
    assert missing_parameters(served.loaded) == []
    assert_experts_hold(
        served.loaded, out, matrices, ("weight", "weight_scale", "weight_scale_2", "input_scale")
    )
    assert distance(served, tiny(kind), out) < TIGHT


@EXPERTS
def test_fp8_experts(tiny, export, kind, matrices):
    out = export(tiny(kind), recipe("experts", "fp8"))
    loaded = load(out)
    assert methods_of(loaded, "routed_experts") == {("ModelOptFp8MoEMethod", "FP8")}
    assert missing_parameters(loaded) == []
    assert_experts_hold(loaded, out, matrices, ("weight", "weight_scale", "input_scale"))


def test_fp8_block(tiny, export):
    source = tiny("qwen3_moe", hidden_size=256, head_dim=128, moe_intermediate_size=384)
    out = export(source, recipe(["attention", "experts"], "fp8-block"))
    loaded = load(out)
    assert methods_of(loaded, "qkv_proj", "o_proj") == {FP8_BLOCK}
    assert {method[0] for method in methods_of(loaded, "routed_experts")} == {"Fp8MoEMethod"}
    assert missing_parameters(loaded) == []
    assert_experts_hold(loaded, out, ("gate_proj", "up_proj", "down_proj"), ("weight", "weight_scale_inv"))


@pytest.mark.parametrize("kind", ["llama", "bolt"])
def test_fp8_dynamic(tiny, export, kind):
    out = export(tiny(kind), recipe(["attention", "mlp", "shared_experts", "mamba"], "fp8-dynamic"))
    served = serve(out)
    assert methods_of(served.loaded, "qkv_proj", "o_proj", "up_proj", "down_proj", "in_proj", "out_proj") == {
        FP8_DYNAMIC
    }
    assert missing_parameters(served.loaded) == []
    assert distance(served, tiny(kind), out) < FP8_NOISE


@pytest.mark.parametrize(
    ("kind", "settings", "method"),
    [
        ("bolt", "nemotron-lightning", W4A16),
        ("llama", recipe("lm_head", "nvfp4-w4a4"), W4A4),
        ("qwen3", recipe("lm_head", "fp8"), FP8),
        ("nemotron_h", recipe("lm_head", "fp8-dynamic"), FP8_DYNAMIC),
    ],
    ids=["nemotron-lightning", "nvfp4-w4a4", "fp8", "fp8-dynamic"],
)
def test_a_quantized_head(tiny, export, kind, settings, method):
    out = export(tiny(kind), settings)
    served = serve(out)
    assert methods_of(served.loaded, "lm_head") == {method}
    assert missing_parameters(served.loaded) == []
    assert distance(served, tiny(kind), out) < FP8_NOISE
