"""The few models that transformers does not build, or does not run, in a way that can be streamed."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from fp4mix.models.families.base import Config
from fp4mix.models.families.nemotron_h import LAYER_LISTS, describe_layers
from fp4mix.network.deferred import overriding

# At Bolt's width Mamba's scan takes half a GiB for this many tokens.
_SEGMENT_TOKENS = 512


def nemotron_configs(config: Config) -> list[dict[str, Any]]:
    """One for each layer, since transformers ignores `block_configs`."""
    # It takes the last two for n_routed_experts, and in Bolt's config they match no tensor.
    dropped = (
        *LAYER_LISTS,
        "num_hidden_layers",
        "num_nextn_predict_layers",
        "num_local_experts",
        "num_experts",
    )
    shared = {key: value for key, value in config.items() if key not in dropped and "mtp_" not in key}
    kinds, settings = zip(*describe_layers(config), strict=True)
    return [shared | own | {"model_type": "nemotron_h", "layers_block_type": list(kinds)} for own in settings]


def adapt(module: Any, config: Any) -> None:
    if hasattr(module, "ssm_state_size") and hasattr(module, "chunk_size"):
        module.forward = partial(_scan_in_segments, module, module.forward, config)
    elif type(module).__name__ == "Llama4TextMoe":
        _route_like_the_others(module)


def _scan_in_segments(
    mixer: Any, scan: Callable[..., Tensor], config: Any, hidden_states: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Mamba-2, over each sample in segments. The cache carries its state, and the gradient's."""
    samples, length, _ = hidden_states.shape
    if samples * length <= _SEGMENT_TOKENS:
        return scan(hidden_states, *args, **kwargs)
    inner = hidden_states.new_empty(samples, length, mixer.out_proj.in_features)
    # Even segments, because a last one of a single token would take a path that has no gradient.
    count = math.ceil(length / _SEGMENT_TOKENS)
    with overriding({mixer.out_proj: lambda rows: rows}):
        for sample in range(samples):
            cache = DynamicCache(config=config)
            for start, stop in pairwise(length * place // count for place in range(count + 1)):
                inner[sample, start:stop] = scan(hidden_states[sample, None, start:stop], cache)[0]
    return mixer.out_proj(inner)


def _route_like_the_others(block: Any) -> None:
    """Llama 4 gives every token to every expert, and the router weights the inputs, mostly by zero."""
    experts = block.experts
    if block.top_k != 1:
        raise ValueError("Llama 4's experts can be streamed only if each token has one")

    def run_block(hidden: Tensor) -> tuple[Tensor, Tensor]:
        rows = hidden.flatten(0, 1)
        scores, logits = block.router(rows)
        shares, chosen = scores.topk(1)
        return experts(rows * shares, chosen, torch.ones_like(shares)) + block.shared_expert(rows), logits

    def run_experts(rows: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        count = len(experts.down_proj)
        outputs = type(experts).forward(experts, rows.repeat(count, 1)).view(count, *rows.shape)
        return outputs[chosen[:, 0], torch.arange(len(rows))] * shares

    def gate(outputs: Tensor) -> Tensor:
        gates, ups = outputs.chunk(2, dim=-1)
        return experts.act_fn(gates) * ups

    block.forward, experts.forward, experts.has_gate, experts._apply_gate = run_block, run_experts, True, gate


def is_linear(module: nn.Module) -> bool:
    """Subclasses with a forward pass of their own, such as routers, compute something else."""
    return type(module).forward is nn.Linear.forward or type(module).__name__ == "FalconLinear"


def is_experts(module: nn.Module) -> bool:
    """Those of transformers' common interface, which takes inputs, chosen experts and their weights."""
    return hasattr(module, "has_gate")
