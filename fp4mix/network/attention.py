"""Attention over whole samples, with a view of the keys and values as they would enter the cache."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

ATTENTION = "fp4mix"
# A sliding window's queries go this many at a time, so that its mask does not grow with the sample.
_QUERY_TOKENS = 512

CacheTap = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def tap_cache(attention: nn.Module, tap: CacheTap) -> None:
    """Have the keys and values pass through `tap`, after any rotation."""
    vars(attention)["cache_tap"] = tap


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if tap := vars(module).get("cache_tap"):
        key, value = tap(key, value)
    window = options.get("sliding_window") or getattr(module, "sliding_window", None)
    if window and window < 0:
        raise ValueError(f"sliding_window is {window}")
    is_causal = getattr(module.config, "is_causal", True)
    # With fewer KV heads than query heads, CUDA would fall back to a kernel of quadratic memory.
    key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for part in (key, value))
    if window and window < query.shape[2]:
        reach = (window - 1, 0) if is_causal else (window, window)
        output = _attend_nearby(query, key, value, scaling, *reach)
    else:
        output = scaled_dot_product_attention(query, key, value, is_causal=is_causal, scale=scaling)
    return output.transpose(1, 2).contiguous(), None


def _attend_nearby(
    query: Tensor, key: Tensor, value: Tensor, scale: float | None, behind: int, ahead: int
) -> Tensor:
    """Each query sees its own position, and so many behind it and ahead of it."""
    # Every run of queries takes a view of this one mask, whose first column is `behind` before the run.
    seen = query.new_ones(_QUERY_TOKENS, behind + _QUERY_TOKENS + ahead)
    mask = seen.triu_().tril_(behind + ahead).log_()
    outputs = []
    for start in range(0, query.shape[2], _QUERY_TOKENS):
        queries = query[:, :, start : start + _QUERY_TOKENS]
        near = slice(max(0, start - behind), start + _QUERY_TOKENS + ahead)
        keys, values = key[:, :, near], value[:, :, near]
        own_mask = mask[: queries.shape[2], max(0, behind - start) :][:, : keys.shape[2]]
        outputs.append(scaled_dot_product_attention(queries, keys, values, own_mask, scale=scale))
    return torch.cat(outputs, dim=2)


AttentionInterface.register(ATTENTION, _attend)
