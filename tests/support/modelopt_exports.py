"""Checkpoints that ModelOpt itself makes of the tiny models."""

import copy


def modelopt_checkpoint(source, out, preset, kv_cache=False):
    """`preset` names one of ModelOpt's configs, or is a dict."""
    import modelopt.torch.quantization as mtq
    import torch
    import transformers
    from modelopt.torch.export import export_hf_checkpoint

    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    config = copy.deepcopy(getattr(mtq, preset) if isinstance(preset, str) else preset)
    if kv_cache:
        config["quant_cfg"] += copy.deepcopy(mtq.FP8_KV_CFG["quant_cfg"])
    ids = torch.randint(21, 384, (2, 64), generator=torch.Generator().manual_seed(0))
    mtq.quantize(model, config, lambda model: model(ids, use_cache=False))
    export_hf_checkpoint(model, export_dir=out)
    return out
