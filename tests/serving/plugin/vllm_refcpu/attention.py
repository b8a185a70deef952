"""Paged attention. An FP8 cache really holds E4M3 bytes, scaled by the k and v scales that vLLM loaded."""

import torch
from torch.nn import functional

FP8 = torch.float8_e4m3fn


def cpu_attn_reshape_and_cache(
    key, value, key_cache, value_cache, slots, isa, k_scale=1.0, v_scale=1.0, kv_cache_dtype="auto"
):
    used = slots >= 0
    block, offset = slots[used] // key_cache.size(2), slots[used] % key_cache.size(2)
    for states, cache, scale in ((key, key_cache, k_scale), (value, value_cache, v_scale)):
        states = states[: len(slots)][used]
        if cache.element_size() == 1:
            assert kv_cache_dtype in ("fp8", "fp8_e4m3"), kv_cache_dtype
            states = (states.float() / scale).clamp(-448, 448).to(FP8).view(torch.uint8)
            cache = cache.view(torch.uint8)
        cache[block, :, offset] = states


def read_cache(cache, blocks, length, scale):
    """One request's states, [heads, length, head size], in F32."""
    blocks = blocks[: -(-length // cache.size(2))].long()
    if cache.element_size() == 1:
        states = cache.view(torch.uint8)[blocks].view(FP8).float() * scale
    else:
        states = cache[blocks].float()
    return states.transpose(0, 1).flatten(1, 2)[:, :length]


def cpu_attention_with_kv_cache(
    *, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **options
):
    assert options["causal"] and not options["softcap"]
    assert options["alibi_slopes"] is options["s_aux"] is options["dynamic_causal"] is None
    starts, window = query_start_loc.tolist(), options["sliding_window"]
    for index, length in enumerate(seq_lens.tolist()):
        first, end = starts[index], starts[index + 1]
        if first == end:
            continue
        distance = torch.arange(length - (end - first), length)[:, None] - torch.arange(length)
        output[first:end] = functional.scaled_dot_product_attention(
            query[first:end].float().transpose(0, 1),
            read_cache(key_cache, block_table[index], length, options["k_scale"]),
            read_cache(value_cache, block_table[index], length, options["v_scale"]),
            (distance >= 0) & (distance < (window if window > 0 else length)),
            scale=scale,
            enable_gqa=True,
        ).transpose(0, 1)


def install():
    from vllm import _cpu_ops
    from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding
    from vllm.v1.attention.backends import cpu_attn

    RotaryEmbedding.forward_cpu = RotaryEmbedding.forward_native
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    _cpu_ops.cpu_attn_reshape_and_cache = cpu_attn_reshape_and_cache
    _cpu_ops.cpu_attention_with_kv_cache = cpu_attention_with_kv_cache
    cpu_attn._get_attn_isa = lambda *_, **__: "vec"
    cpu_attn.CPUAttentionBackend.supports_kv_cache_dtype = classmethod(lambda backend, dtype: True)
