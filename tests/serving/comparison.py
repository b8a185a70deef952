"""How far vLLM's logprobs are from those of a plain transformers model in F32."""

import re

import ml_dtypes
import numpy as np

from tests.support.decode import decode, read_tensors
from tests.support.tiny_models import reference_model

# The bounds come from the formats. The logits spread by about 1, so n independent roundings, each with a
# relative error e, move a logprob by at most about 0.8 * e * sqrt(n) on average.
# NVFP4 weights alone, served in F16: e = 0.0002, and the deepest model rounds 100 times, which gives 0.0016.
TIGHT = 0.003
# FP8 inputs and cache too, which the plain model does not round: e = 0.026, 12 times, gives 0.07.
FP8_NOISE = 0.1
# 4-bit inputs to the MLPs: e = 0.095, 4 times.
FP4_NOISE = 0.15

# Methods as `Loaded` describes them.
W4A16 = ("ModelOptLinearMethod", "kNvfp4Static", None)
FP8_BLOCK = ("ModelOptLinearMethod", "kFp8Static128BlockSym", "kFp8Dynamic128Sym")
W4A16_EXPERTS = ("ModelOptNvFp4FusedMoE", "W4A16_NVFP4")


def distance(served, source, export=None, reference=reference_model):
    """The mean difference in logprob, from the export's decoded weights or else the source's."""
    import torch

    model = reference(source, export and decode(export))
    tokens = torch.tensor(served.tokens)
    logprobs = model(tokens, use_cache=False).logits[:, :-1].log_softmax(-1)
    expected = logprobs.gather(2, tokens[:, 1:, None])[..., 0].numpy()
    mean = float(np.abs(expected - served.logprobs).mean())
    print(f"distance from the {'export' if export else 'source'} {mean:.4f}")
    return mean


def assert_kv_scales_arrive(served, export):
    """Returns them by layer, as attention uses them."""

    def layer_of(name):
        return int(re.search(r"layers\.(\d+)\.", name)[1])

    stored = {
        (layer_of(name), name[-7]): float(scale.astype(ml_dtypes.bfloat16))  # vLLM rounds them as it loads.
        for name, scale in read_tensors(export).items()
        if name.endswith((".k_scale", ".v_scale"))
    }
    assert stored and all(0 < scale < 0.1 for scale in stored.values())
    in_use = {layer_of(name): scales for name, scales in served.kv_scales.items()}
    assert in_use == {layer: ("fp8_e4m3", stored[layer, "k"], stored[layer, "v"]) for layer in in_use}
    assert in_use.keys() == {layer for layer, _ in stored}
    return in_use


def missing_parameters(loaded):
    """What the checkpoint left unfilled, but for the placeholders that vLLM discards or derives."""

    def is_needed(name):
        module, _, part = name.rpartition(".")
        if part.endswith("input_scale"):
            return loaded.methods[module] not in (W4A16, W4A16_EXPERTS)
        return part not in ("q_scale", "prob_scale")

    return list(filter(is_needed, loaded.unfilled))
