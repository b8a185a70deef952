"""Modules here import vLLM only inside functions, so that they can be collected where it is not installed."""

import json
import os
from functools import cache, partial

import pytest

import fp4mix
from tests.serving.engine import import_vllm
from tests.serving.routing import route_by_token
from tests.support import published

# vLLM insists on the real sizes of latent caches and indexers, and on chunks of whole blocks.
LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_head_dim": 96, "head_dim": 64}
INDEXER = {"index_head_dim": 128}
HEAVY_COMPRESSION = "compress_rates.heavily_compressed_attention"
SIZES = {
    "deepseek_v3": LATENT,
    "deepseek_v32": LATENT | INDEXER,
    "glm_moe_dsa": LATENT | INDEXER,
    "glm5_next": {"kv_lora_rank": 512} | INDEXER,
    "deepseek_v4": {"head_dim": 512, "qk_rope_head_dim": 64, HEAVY_COMPRESSION: 128} | INDEXER,
    "llama4": {"attention_chunk_size": 128},
}


@pytest.fixture(scope="session", autouse=True)
def vllm():
    if "FP4MIX_SMOLLM2" not in os.environ:
        pytest.fail("The serving tests need the environment that tests/serving/run sets up.", pytrace=False)
    import_vllm()


@pytest.fixture(scope="session")
def tiny(tiny):
    return partial(tiny, edit=route_by_token)


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """`family(name, **overrides)` is the folder of a tiny model, laid out as published."""

    @cache
    def get(name, **overrides):
        folder = tmp_path_factory.mktemp(name) / f"tiny-{name}"
        # vLLM's Marlin path applies Llama 4's routing weight twice, which is right only if that is 1.
        edit = partial(route_by_token, gain=16 if name == "llama4" else 1)
        return published.build(name, folder, edit=edit, **SIZES.get(name, {}) | overrides)

    return get


@pytest.fixture(scope="session")
def export(tmp_path_factory):
    """`export(source, recipe)` is the folder of a `gptq` export. `recipe` is a name or a recipe's keys."""
    done = {}

    def get(source, recipe):
        key = repr((source, recipe))
        if key not in done:
            folder = tmp_path_factory.mktemp("export")
            if isinstance(recipe, dict):
                (folder / "recipe.yaml").write_text(json.dumps({"version": 1, **recipe}))
                recipe = folder / "recipe.yaml"
            fp4mix.export_model(
                source, folder / "out", recipe=recipe, rounding="gptq", samples=8, seq_len=128
            )
            done[key] = folder / "out"
        return done[key]

    return get
