"""The gated delta rule of Qwen's linear attention in F32, one token at a time."""

import torch
from torch.nn import functional


def unit(vectors, heads):
    """Of length 1, and repeated for the value heads that share them."""
    vectors = vectors[0].float()
    vectors = vectors * (vectors.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    return vectors.repeat_interleave(heads // vectors.size(1), 1)


def fused_gdn_gating_cpu(A_log, a, b, dt_bias):
    """The logarithm of each token's decay, and its strength of writing."""
    return -A_log.float().exp() * functional.softplus(a.float() + dt_bias.float()), b.float().sigmoid()


def recur(query, key, value, log_decay, strength, states, slots, starts):
    """query, key and value are [1, tokens, heads, size]. states [slots, heads, key, value] are updated."""
    heads, out = value.size(2), torch.empty_like(value[0])
    query, key = unit(query, heads) * key.size(-1) ** -0.5, unit(key, heads)
    for slot, first, end in zip(slots.tolist(), starts[:-1].tolist(), starts[1:].tolist(), strict=True):
        state = states[slot].float()
        for token in range(first, end):
            state = state * log_decay[token, :, None, None].exp()
            surprise = value[0, token] - (key[token, :, :, None] * state).sum(1)
            state = state + key[token, :, :, None] * (strength[token, :, None] * surprise)[:, None]
            out[token] = (query[token, :, :, None] * state).sum(1)
        states[slot] = state
    return out


def prefill(*, query, key, value, g, beta, initial_state, initial_state_indices, cu_seqlens, **_):
    return recur(query, key, value, g, beta, initial_state, initial_state_indices, cu_seqlens)[None], None


def decode(*, A_log, dt_bias, q, k, v, a, b, initial_state_source, initial_state_indices, cu_seqlens, **_):
    gates = fused_gdn_gating_cpu(A_log, a, b, dt_bias)
    return recur(q, k, v, *gates, initial_state_source, initial_state_indices, cu_seqlens)[:, None]


def install():
    from vllm import _cpu_ops
    from vllm.forward_context import get_forward_context
    from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention

    def core(mixed_qkv, b, a, out, layer_name):
        """vLLM's own entry point takes only BF16, whose noise would hide small faults."""
        context = get_forward_context()
        layer = context.no_compile_layers[gdn_attention._resolve_layer_name(layer_name)]
        if context.attn_metadata is not None:
            metadata = context.attn_metadata[layer.prefix]
            gdn_attention._cpu_gdn_attention_nonspec(layer, metadata, mixed_qkv, b, a, out)

    gdn_attention.register_cpu_gdn_attention_ops()
    torch.ops.vllm.cpu_gdn_attention_core = core
    _cpu_ops.fused_gdn_gating_cpu = fused_gdn_gating_cpu
    _cpu_ops.chunk_gated_delta_rule_cpu = prefill
    _cpu_ops.fused_sigmoid_gating_delta_rule_update_cpu = decode
