"""`verify` and `eval` read a config without vLLM. Here vLLM's own classes read the same ones."""

import itertools
import json
import random

import pytest

from fp4mix.checkpoint.quant_config import read_quant_configs
from fp4mix.checkpoint.source import Checkpoint
from fp4mix.checkpoint.store import FolderStore

pytestmark = pytest.mark.serving

QKV = ("q_proj", "k_proj", "v_proj")
MODULES = ("in_proj", "o_proj", "qkv_proj", "experts", "shared_experts.up_proj")
KEYS = (*MODULES, *QKV, "experts.0.up_proj", "experts.1.down_proj", "gate")
MIXERS = [f"backbone.layers.{layer}.mixer" for layer in (1, 10)]
NAMES = [f"{mixer}.{key}" for mixer in MIXERS for key in KEYS]
PATTERNS = ["backbone.layers.1", "backbone.layers.1*", "backbone.layers.1.*", "*experts*", "*.o_proj", "qkv"]


def ours(fields, folder):
    return read_quant_configs(Checkpoint(FolderStore(folder), {"quantization_config": fields}, {}))[0]


def theirs(fields):
    from vllm.model_executor.layers.quantization.modelopt import ModelOptMixedPrecisionConfig
    from vllm.model_executor.models.nemotron_h import NemotronHForCausalLM

    config = ModelOptMixedPrecisionConfig.from_config(json.loads(json.dumps(fields)))
    config.apply_vllm_mapper(NemotronHForCausalLM.hf_to_vllm_mapper.get_rename_mapper())
    config.packed_modules_mapping = NemotronHForCausalLM.packed_modules_mapping
    return config


def mixed(layers, **more):
    return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers, **more}


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except ValueError:
        return "refused"


def resolve(config, prefix):
    return None if config.is_layer_excluded(prefix) else config._resolve_quant_algo(prefix)


def test_every_module_resolves_as_in_vllm(tmp_path):
    chance, seen = random.Random(0), set()
    for _ in range(500):
        keys = chance.sample(NAMES, chance.randint(1, 10))
        layers = {key: {"quant_algo": chance.choice(["FP8", "w4a16_nvfp4"])} for key in keys}
        fields = mixed(layers, ignore=chance.sample(NAMES + PATTERNS, chance.randint(0, 3)))
        own, reference = ours(fields, tmp_path), theirs(fields)
        for mixer, module in itertools.product(MIXERS, MODULES):
            shards = [f"{mixer}.{shard}" for shard in QKV if module == "qkv_proj"]
            expected = outcome(resolve, reference, f"{mixer}.{module}".replace("backbone", "model"))
            assert outcome(own.algorithm_of, f"{mixer}.{module}", shards) == expected, (fields, mixer, module)
            seen.add(expected)
    assert seen == {None, "FP8", "W4A16_NVFP4", "refused"}


@pytest.mark.parametrize(
    "spelling",
    [
        {"kv_cache_scheme": {"dynamic": False, "num_bits": 8, "type": "float"}},
        {"kv_cache_scheme": {"num_bits": 8, "type": "float"}},
        {"kv_cache_scheme": {"dynamic": False, "num_bits": 8, "type": "int"}},
        {"kv_cache_scheme": "FP8"},
        {"kv_cache_quant_algo": "FP8"},
        {},
    ],
)
def test_the_kv_cache_is_read_as_in_vllm(tmp_path, spelling):
    from vllm.utils.torch_utils import get_kv_cache_quant_algo_string

    fields = mixed({NAMES[0]: {"quant_algo": "FP8"}}, **spelling)
    own = ours(fields, tmp_path)
    assert (own.kv_cache == "FP8") == str(get_kv_cache_quant_algo_string(fields)).startswith("fp8")
    assert own.loads_kv_scales == bool(theirs(fields).kv_cache_quant_method)
