"""Today's families, from sources laid out as their makers publish them."""

import pytest

from tests.serving.comparison import FP8_NOISE, TIGHT, distance, missing_parameters
from tests.serving.engine import load, serve
from tests.serving.test_families import ALL_NVFP4
from tests.support.published import reference_model

pytestmark = pytest.mark.serving

SERVED = (
    *("qwen3_5", "qwen3_5_moe", "qwen3_next", "qwen3_vl", "qwen3_vl_moe", "gemma4", "gemma3", "deepseek_v3"),
    *("glm4_moe", "minimax_m2", "mistral3", "llama4", "granitemoehybrid"),
)
MIXED = {
    "rules": [
        {"component": ["mlp", "experts", "shared_experts"], "format": "nvfp4-w4a16"},
        {"component": ["attention", "mamba"], "format": "fp8"},
    ],
    "kv_cache": "fp8",
}


@pytest.mark.parametrize("name", SERVED)
def test_nvfp4_matches_tightly(family, export, name):
    out = export(family(name), ALL_NVFP4)
    served = serve(out, dtype="float16")
    assert missing_parameters(served.loaded) == []
    assert distance(served, family(name), out, reference_model) < TIGHT
    assert distance(served, family(name), None, reference_model) > 5 * TIGHT
