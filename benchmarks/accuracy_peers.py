"""A peer's calibrated NVFP4 export of a model's MLPs. accuracy.py runs this.

python benchmarks/accuracy_peers.py METHOD SOURCE SAMPLES.jsonl OUT
"""

import copy
import json
import sys
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def fake_quantize(weights, amax, global_amax, quantize_scales=True, largest_scale=448.0, dtype=None, *_):
    """Stands in on a CPU for ModelOpt's Triton kernel. The scales and their search remain ModelOpt's."""
    assert quantize_scales
    unit = global_amax.float() / (6 * largest_scale)
    codes = (amax.float().reshape(-1, 1) / (6 * unit)).clamp(2**-9, 448).to(torch.float8_e4m3fn)
    steps = codes.float() * unit
    scaled = (weights.reshape(len(steps), -1) / steps).clamp_(-6, 6)
    # The power of two at or below each magnitude, and at least 1, is twice the spacing of E2M1 there.
    spacing = (scaled.view(torch.int32) & 0x7F800000).view(torch.float32).clamp_(min=1).mul_(0.5)
    rounded = scaled.div_(spacing).round_().mul_(spacing).mul_(steps)
    return rounded.reshape(weights.shape).to(dtype or weights.dtype)


def modelopt(source, samples, output, algorithm=None):
    """By default its local-Hessian method, which tries each scale under the block's input covariance."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.tensor_quant import StaticBlockwiseFP4FakeQuantFunction

    # In F32, which holds the BF16 weights exactly and is several times faster on most CPUs.
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    StaticBlockwiseFP4FakeQuantFunction.forward = staticmethod(lambda _, *given: fake_quantize(*given))
    config = copy.deepcopy(mtq.NVFP4_W4A4_WEIGHT_LOCAL_HESSIAN_CFG)
    config["algorithm"] = algorithm or config["algorithm"]
    config["quant_cfg"] += [
        {"quantizer_name": name, "enable": False} for name in ("*self_attn*", "*input_quantizer")
    ]

    def calibrate(model):
        for ids in samples:
            model(torch.tensor([ids]), use_cache=False, logits_to_keep=1)

    export_hf_checkpoint(mtq.quantize(model, config, calibrate), export_dir=output)


def llm_compressor(source, samples, output, **settings):
    """Its GPTQ, with defaults but for `settings`."""
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    oneshot(
        model=model,
        processor=AutoTokenizer.from_pretrained(source),
        dataset=Dataset.from_list([{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in samples]),
        recipe=GPTQModifier(
            targets="Linear", scheme="NVFP4A16", ignore=["lm_head", "re:.*self_attn.*"], **settings
        ),
        num_calibration_samples=len(samples),
        max_seq_length=max(map(len, samples)),
    )
    model.save_pretrained(output, save_compressed=True)


METHODS = {
    "modelopt-hessian": modelopt,
    # As in its recipe nvfp4_default-kv_none-gptq.
    "modelopt-gptq": partial(modelopt, algorithm={"method": "gptq", "layerwise": {"enable": True}}),
    "llm-compressor-gptq": llm_compressor,
    "llm-compressor-imatrix": partial(llm_compressor, weight_observer="imatrix_mse"),
}

if __name__ == "__main__":
    method, source, samples, output = sys.argv[1:]
    rows = [json.loads(line)["input_ids"] for line in Path(samples).read_text().splitlines()]
    METHODS[method](source, rows, output)
