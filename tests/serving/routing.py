"""Routers that rounding cannot sway.

A random router has near ties, at which vLLM's 16-bit arithmetic picks another expert than F32 does, and the
rest of that prompt then differs for no fault of the checkpoint.
"""

import re

import numpy as np

CHANNELS = 8
ROUTER = re.compile(r"\.(gate|router|router\.layer|router\.proj)\.weight$")
EMBEDDINGS = re.compile(r"\.(embed_tokens|embeddings)\.weight$")
# Llama 4 holds its experts as [inputs, outputs].
TURNED = "feed_forward.experts.down_proj"
WRITES_RESIDUAL = re.compile(r"\.(o_proj|out_proj|down_proj|w2|fc2_latent_proj|output_linear)(\.weight)?$")


def route_by_token(tensors, gain=1):
    """An `edit` for `tiny`: a token's id marks one of a few channels that no layer writes and routers read.

    Its two experts then score 2 and 1 times the mark, and all others -1 times it, all times `gain`.
    """
    routers = [value for name, value in tensors.items() if ROUTER.search(name)]
    if not routers:
        return
    [embeddings] = [value for name, value in tensors.items() if EMBEDDINGS.search(name)]
    tokens, hidden = embeddings.shape
    embeddings[:, :CHANNELS] = 4 * embeddings.std() * np.eye(CHANNELS)[np.arange(tokens) % CHANNELS]
    for name, value in tensors.items():
        if WRITES_RESIDUAL.search(name):
            outputs = value.swapaxes(-1, -2) if name.endswith(TURNED) else value
            if outputs.shape[-2] == hidden:
                outputs[..., :CHANNELS, :] = 0
    for router in routers:
        scores = [2, 1] + [-1] * (len(router) - 2)
        router[:] = 0
        router[:, :CHANNELS] = gain * np.stack(
            [np.roll(scores, channel) for channel in range(CHANNELS)], axis=1
        )
