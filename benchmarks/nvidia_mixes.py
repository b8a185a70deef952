"""Compare what the built-in recipes quantize with what NVIDIA's releases do, from headers alone.

The folder holds the models' configs and the releases' hf_quant_config.json, named OWNER--MODEL_FILE.
transformers gives each model's tensors, in BF16, and a copy of the last layer stands for its draft layer.
Exits with 1 if any matrix differs.
Run from the repository's root: python -m benchmarks.nvidia_mixes CONFIG_FOLDER
"""

import argparse
import json
import re
import sys
from fnmatch import translate
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from fp4mix.export.targets.vllm import build_configs
from fp4mix.models.source import open_source
from fp4mix.recipes.loading import load_recipe
from fp4mix.recipes.planning import plan_vllm
from tests.support.bolt_headers import write_shards

# The release, the model whose config it has, and our recipe.
RELEASES = [
    ("Qwen3.5-397B-A17B", "Qwen--Qwen3.5-397B-A17B", "nvidia-experts"),
    ("Gemma-4-26B-A4B", "google--gemma-4-26B-A4B", "nvidia-experts"),
    ("DeepSeek-V3.2", "deepseek-ai--DeepSeek-V3.2", "nvidia-deepseek"),
    ("GLM-5.2", "zai-org--GLM-5.2", "nvidia-experts"),
    ("MiniMax-M2.7", "MiniMaxAI--MiniMax-M2.7", "nvidia-experts"),
    ("DeepSeek-V3.1", "deepseek-ai--DeepSeek-V3", "nvidia-deepseek"),
    ("Qwen3.6-27B", "Qwen--Qwen3.5-27B", "nvidia-qwen3.6"),
]
STACKED_ON_THE_HUB = ("qwen3_5_moe", "gemma4")


def published_tensors(config):
    """The shapes by name, and the modules that ModelOpt could quantize: Linear ones and experts' matrices."""
    with torch.device("meta"):
        kind = getattr(transformers, config["architectures"][0])
        model = kind(kind.config_class.from_dict(config))
    tensors = {
        name: each for name, each in model.state_dict().items() if name not in model.all_tied_weights_keys
    }
    if config["model_type"] not in STACKED_ON_THE_HUB:
        tensors = revert_weight_conversion(model, tensors)
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    modules = {name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    for name, shape in shapes.items():
        if re.search(r"\.experts\.\d+\.", name):
            modules.add(name.removesuffix(".weight"))
        elif name.endswith(".experts.down_proj"):
            experts = name.removesuffix(".down_proj")
            modules |= {
                f"{experts}.{n}.{part}_proj" for n in range(shape[0]) for part in ("gate", "up", "down")
            }
    text = config.get("text_config", config)
    last = rf".*\blayers\.{text['num_hidden_layers'] - 1}\."
    draft = None
    if text.get("num_nextn_predict_layers"):
        draft = f"model.layers.{text['num_hidden_layers']}."
    elif text.get("mtp_num_hidden_layers"):
        draft = "mtp.layers.0."
    if draft:
        shapes |= {re.sub(last, draft, name): shape for name, shape in shapes.items()}
        modules |= {re.sub(last, draft, name) for name in modules}
    return shapes, modules


def nvidias(quantization, modules):
    """The algorithm of each quantized module."""
    if quantization["quant_algo"] == "MIXED_PRECISION":
        return {name: entry["quant_algo"] for name, entry in quantization["quantized_layers"].items()}
    excluded = re.compile("|".join(map(translate, quantization["exclude_modules"])))
    return {name: quantization["quant_algo"] for name in modules if not excluded.match(name)}


def ours(config, shapes, recipe):
    """The export's hf_quant_config.json."""
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "config.json").write_text(json.dumps(config))
        write_shards(folder, {name: ("BF16", shape) for name, shape in shapes.items()}, 64)
        return build_configs(plan_vllm(open_source(folder), load_recipe(recipe)))[1]["quantization"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder, failed = parser.parse_args().folder, False
    print(
        "| Release | Recipe | Matrices | NVIDIA quantizes | fp4mix | Differ | KV cache |\n" + "|---" * 7 + "|"
    )
    for release, source, recipe in RELEASES:
        config = json.loads((folder / f"{source}_config.json").read_text())
        config.pop("quantization_config", None)
        stated = json.loads((folder / f"nvidia--{release}-NVFP4_hf_quant_config.json").read_text())[
            "quantization"
        ]
        shapes, modules = published_tensors(config)
        theirs, written = nvidias(stated, modules), ours(config, shapes, recipe)
        layers = written["quantized_layers"]
        own = {name: entry["quant_algo"] for name, entry in layers.items() if not name.endswith(".experts")}
        differing = sorted(name for name in own.keys() | theirs.keys() if own.get(name) != theirs.get(name))
        caches = [each["kv_cache_quant_algo"] for each in (stated, written)]
        counts = " | ".join(f"{len(each):,}" for each in (modules, theirs, own, differing))
        print(f"| {release} | {recipe} | {counts} | {caches[0]}, {caches[1]} |", *differing[:3], flush=True)
        failed |= bool(differing) or caches[0] != caches[1]
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
