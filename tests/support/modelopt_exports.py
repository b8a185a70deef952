"""Checkpoints that ModelOpt itself makes of the tiny models."""

import copy

LIGHTNING = "models/nvidia/NVIDIA-Nemotron-3.5-Lightning-30B-A3B-BF16/ptq/w4a16_nvfp4_4o6"


def modelopt_checkpoint(source, out, preset, kv_cache=False):
    """`preset` is the name of one of ModelOpt's configs, or the path of one of its recipes."""
    import modelopt.torch.quantization as mtq
    import torch
    import transformers
    from modelopt.recipe import load_recipe
    from modelopt.torch.export import export_hf_checkpoint

    if "/" in preset:
        # Its searches for scales need a GPU.
        config = load_recipe(preset).quantize.model_dump() | {"algorithm": "max"}
    else:
        config = copy.deepcopy(getattr(mtq, preset))
    if kv_cache:
        config["quant_cfg"] += copy.deepcopy(mtq.FP8_KV_CFG["quant_cfg"])
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    ids = torch.randint(21, 384, (2, 64), generator=torch.Generator().manual_seed(0))
    mtq.quantize(model, config, lambda model: model(ids, use_cache=False))
    export_hf_checkpoint(model, export_dir=out)
    return out
