"""How far vLLM's logprobs are from those of a plain transformers model in F32."""

import numpy as np

from tests.support.decode import decode
from tests.support.tiny_models import reference_model

# NVFP4 weights alone, served in F16. What remains is F16 rounding.
TIGHT = 0.003
# FP8 inputs and cache too, served in BF16. The plain model rounds neither.
FP8_NOISE = 0.12

# Methods as `Loaded` describes them.
W4A16 = ("ModelOptLinearMethod", "kNvfp4Static", None)
W4A16_EXPERTS = ("ModelOptNvFp4FusedMoE", "W4A16_NVFP4")


def distance(served, source, export=None):
    """The mean difference in logprob on the median prompt, from the export's weights or else the source's.

    The median, because at a near tie a router picks another expert in 16 bits than in 32, which disturbs the
    rest of that prompt. A fault disturbs them all.
    """
    import torch

    model = reference_model(source, export and decode(export))
    tokens = torch.tensor(served.tokens)
    logprobs = model(tokens, use_cache=False).logits[:, :-1].log_softmax(-1)
    expected = logprobs.gather(2, tokens[:, 1:, None])[..., 0].numpy()
    by_prompt = np.abs(expected - served.logprobs).mean(axis=1)
    print(
        f"distance {np.median(by_prompt):.4f} from the {'export' if export else 'source'}:",
        by_prompt.round(3),
    )
    return float(np.median(by_prompt))


def missing_parameters(loaded):
    """What the checkpoint left unfilled, but for the placeholders that vLLM discards or derives."""

    def is_needed(name):
        module, _, part = name.rpartition(".")
        if part.endswith("input_scale"):
            return loaded.methods[module] not in (W4A16, W4A16_EXPERTS)
        return part not in ("q_scale", "prob_scale")

    return list(filter(is_needed, loaded.unfilled))
