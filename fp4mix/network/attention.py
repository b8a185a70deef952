"""Attention whose memory does not grow with a sample's length squared, with a view of what it would cache.

Models are told that attention is `eager`, since some leave work to the kernel under any other name.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, causal_mask_function, eager_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from fp4mix.network.deferred import Deferred

_QUERY_TOKENS = 512
# What only the model's own function computes, though it can take the queries in runs.
_BY_QUERY = {"softcap", "s_aux"}

CacheTap = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


@contextmanager
def lean_attention(tap: CacheTap | None = None) -> Iterator[None]:
    """The keys and values pass through `tap`, after any rotation."""
    ALL_ATTENTION_FUNCTIONS["eager"], ALL_MASK_ATTENTION_FUNCTIONS["eager"] = partial(_attend, tap), _mask
    try:
        yield
    finally:
        del ALL_ATTENTION_FUNCTIONS["eager"], ALL_MASK_ATTENTION_FUNCTIONS["eager"]


def _mask(**settings: Any) -> Tensor:
    settings["allow_is_bidirectional_skip"] = False
    build = partial(eager_mask, **settings)
    shape = (settings["batch_size"], 1, settings["q_length"], settings["kv_length"])
    is_causal = settings["mask_function"] is causal_mask_function
    return Deferred.of(shape, torch.float32, settings["device"], fetch=build, is_causal=is_causal)


def _attend(
    tap: CacheTap | None,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **options: Any,
) -> tuple[Tensor, None]:
    if tap:
        key, value = tap(key, value)
    if (options.get("sliding_window") or 0) < 0:
        raise ValueError(f"sliding_window is {options['sliding_window']}")
    extras = {name for name, each in options.items() if torch.is_tensor(each) or (name == "softcap" and each)}
    # These are for other kernels. The mask says the same.
    extras -= {"position_ids", "indices"}

    def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **causal: Any) -> Tensor:
        if extras:
            own = sys.modules[type(module).__module__].eager_attention_forward
            return own(module, query, key, value, mask, **options)[0]
        # With fewer KV heads than query heads, CUDA would fall back to a kernel of quadratic memory.
        key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for part in (key, value))
        # So would a CPU, with values narrower than the keys.
        width = value.shape[-1]
        value = pad(value, (0, key.shape[-1] - width)) if width < key.shape[-1] else value
        output = scaled_dot_product_attention(query, key, value, mask, scale=options.get("scaling"), **causal)
        return output[..., :width].transpose(1, 2).contiguous()

    if extras - _BY_QUERY or not isinstance(attention_mask, Deferred):
        return attend(query, key, value, attention_mask), None
    lazy: Any = attention_mask
    if lazy.is_causal and not extras:
        return attend(query, key, value, None, is_causal=True), None
    outputs = []
    for number, queries in enumerate(query.split(_QUERY_TOKENS, dim=2)):
        mask = lazy.fetch(q_offset=number * _QUERY_TOKENS, q_length=queries.shape[2])
        seen = (mask.amax((0, 1, 2)) == 0).nonzero()
        near = slice(int(seen[0]), int(seen[-1]) + 1)
        outputs.append(attend(queries, key[:, :, near], value[:, :, near], mask[..., near]))
    return torch.cat(outputs, dim=1), None
