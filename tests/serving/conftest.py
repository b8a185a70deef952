"""Modules here import vLLM only inside functions, so that they can be collected where it is not installed."""

import os

import pytest

from tests.serving.engine import import_vllm


@pytest.fixture(scope="session", autouse=True)
def vllm():
    if "FP4MIX_SMOLLM2" not in os.environ:
        pytest.fail("The serving tests need the environment that tests/serving/run sets up.", pytrace=False)
    import_vllm()
