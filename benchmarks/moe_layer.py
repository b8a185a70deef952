"""Calibrate one random MoE layer of a large model's real sizes, and set the peak memory beside the plan's.

Exits with 1 if the peak is above the estimate of `plan`, or above 12 GiB.
Run from the repository's root: python -m benchmarks.moe_layer FOLDER qwen3.5
"""

import argparse
import json
import shutil
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import fp4mix
from benchmarks.bolt_blocks import write_samples
from benchmarks.measure import measure, processor
from tests.support.bolt_headers import write_shards
from tests.support.exports import as_flags
from tests.support.tiny_tokenizer import write_tokenizer

MOST_BYTES = 12 << 30
MODELS = {
    # Qwen3.5-397B-A17B, with linear attention.
    "qwen3.5": {"model_type": "qwen3_5_moe_text", "layer_types": ["linear_attention"], "vocab_size": 248320}
    | {"hidden_size": 4096, "linear_num_value_heads": 64, "linear_num_key_heads": 16}
    | {"num_experts": 512, "num_experts_per_tok": 10}
    | {"moe_intermediate_size": 1024, "shared_expert_intermediate_size": 1024},
    # transformers' defaults are DeepSeek V3's sizes.
    "deepseek-v3": {"model_type": "deepseek_v3", "first_k_dense_replace": 0},
}


def layout_of(config):
    """Qwen stacks its experts, and DeepSeek stores them one by one."""
    with torch.device("meta"):
        state = AutoModelForCausalLM.from_config(config).state_dict()
    shapes = {name: tuple(tensor.shape) for name, tensor in state.items()}
    if config.model_type == "deepseek_v3":
        start = "model.layers.0.mlp.experts."
        del shapes[start + "gate_up_proj"]
        count, outer, inner = shapes.pop(start + "down_proj")
        matrices = {"gate_proj": (inner, outer), "up_proj": (inner, outer), "down_proj": (outer, inner)}
        shapes |= {
            f"{start}{n}.{name}.weight": shape for n in range(count) for name, shape in matrices.items()
        }
    return {name: ("BF16", shape) for name, shape in shapes.items()}


def build(folder, config):
    """Values are cut from one pool, because drawing twelve billion takes minutes."""
    folder.mkdir(parents=True)
    write_shards(folder, layout_of(config), 1)
    pool = (np.random.default_rng(0).standard_normal(50_000_017, np.float32) * 0.02).astype(
        ml_dtypes.bfloat16
    )
    (path,) = folder.glob("*.safetensors")
    with path.open("r+b") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
        while left := path.stat().st_size - file.tell():
            file.write(pool.view(np.uint8)[:left])
        for name, entry in header.items():
            if "norm" in name:
                file.seek(8 + length + entry["data_offsets"][0])
                file.write(np.ones(entry["shape"], pool.dtype).tobytes())
    write_tokenizer(folder, reasoning=False)
    config.save_pretrained(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="needs up to 40 GB")
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--rounding", default="gptq")
    parser.add_argument("--experts", type=int, help="fewer than the real number, for a shorter run")
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--seq-len", type=int, default=512)
    args = parser.parse_args()

    source, output, data = (
        args.folder / f"{args.model}-{name}" for name in ("source", "output", "data.jsonl")
    )
    config = AutoConfig.for_model(num_hidden_layers=1, **MODELS[args.model])
    if args.experts:
        setattr(config, "num_experts" if args.model == "qwen3.5" else "n_routed_experts", args.experts)
    try:
        build(source, config)
        write_samples(data, args.samples, args.seq_len, config.vocab_size)
        options = {"rounding": args.rounding, "calib": data, "samples": args.samples, "seq_len": args.seq_len}
        plan = fp4mix.plan_export(source, **options)
        print(f"{processor()}, {args.samples} x {args.seq_len} tokens, {args.rounding}", flush=True)
        command = [sys.executable, "-m", "fp4mix", "export", source, output, "--device", "cpu"]
        usage = measure([*command, *as_flags(options)])
    finally:
        for folder in (source, output):
            shutil.rmtree(folder, ignore_errors=True)
    print(f"{args.model}: {usage}; `plan` estimated {plan.peak_memory_bytes / 2**20:,.0f} MiB")
    return int(usage.peak_bytes > min(plan.peak_memory_bytes, MOST_BYTES))


if __name__ == "__main__":
    sys.exit(main())
