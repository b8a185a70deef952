"""Causal attention over whole samples, with a view of the keys and values as they would enter the cache."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

ATTENTION = "fp4mix"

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
    mask = None
    if window and window < query.shape[2]:
        positions = torch.arange(query.shape[2], device=query.device)
        distance = positions[:, None] - positions
        mask = (distance >= 0) & (distance < window)
    # With fewer KV heads than query heads, CUDA would fall back to a kernel of quadratic memory.
    key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for part in (key, value))
    output = nn.functional.scaled_dot_product_attention(
        query, key, value, attn_mask=mask, is_causal=mask is None, scale=scaling
    )
    return output.transpose(1, 2).contiguous(), None


AttentionInterface.register(ATTENTION, _attend)
