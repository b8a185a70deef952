"""Modules here import vLLM only inside functions, so that they can be collected where it is not installed."""

import json
import os
from functools import partial

import pytest

import fp4mix
from tests.serving.engine import import_vllm
from tests.serving.routing import route_by_token


@pytest.fixture(scope="session", autouse=True)
def vllm():
    if "FP4MIX_SMOLLM2" not in os.environ:
        pytest.fail("The serving tests need the environment that tests/serving/run sets up.", pytrace=False)
    import_vllm()


@pytest.fixture(scope="session")
def tiny(tiny):
    return partial(tiny, edit=route_by_token)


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
