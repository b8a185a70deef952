"""How far vLLM's logprobs are from those of a plain transformers model in F32."""

import numpy as np

from tests.support.decode import decode
from tests.support.tiny_models import reference_model

# NVFP4 weights alone, served in F16. What remains is F16 rounding.
TIGHT = 0.003
# FP8 inputs and cache too, served in BF16. The plain model rounds neither.
FP8_NOISE = 0.1
# 4-bit inputs to the MLPs, which the plain model does not round either.
FP4_NOISE = 0.15

# Methods as `Loaded` describes them.
W4A16 = ("ModelOptLinearMethod", "kNvfp4Static", None)
W4A16_EXPERTS = ("ModelOptNvFp4FusedMoE", "W4A16_NVFP4")


def distance(served, source, export=None):
    """A prompt's mean difference in logprob, from the export's decoded weights or else the source's.

    It is the lower quartile over the prompts. At a near tie, rounding makes a router pick another expert,
    which disturbs the rest of that prompt, whereas a fault in the checkpoint disturbs every prompt.
    """
    import torch

    model = reference_model(source, export and decode(export))
    tokens = torch.tensor(served.tokens)
    logprobs = model(tokens, use_cache=False).logits[:, :-1].log_softmax(-1)
    expected = logprobs.gather(2, tokens[:, 1:, None])[..., 0].numpy()
    by_prompt = np.abs(expected - served.logprobs).mean(axis=1)
    quartile = float(np.quantile(by_prompt, 0.25))
    print(f"distance from the {'export' if export else 'source'} {quartile:.4f}, mean {by_prompt.mean():.4f}")
    return quartile


def missing_parameters(loaded):
    """What the checkpoint left unfilled, but for the placeholders that vLLM discards or derives."""

    def is_needed(name):
        module, _, part = name.rpartition(".")
        if part.endswith("input_scale"):
            return loaded.methods[module] not in (W4A16, W4A16_EXPERTS)
        return part not in ("q_scale", "prob_scale")

    return list(filter(is_needed, loaded.unfilled))
