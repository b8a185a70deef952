"""The Mamba-2 recurrence in F32, one token at a time. A, B, C, D and dt are the paper's names."""

import torch
from torch.nn import functional


def step(state, x, dt, A, B, C, D):
    """state [heads, P, N], updated in place; x [heads, P]; B, C [groups, N]; dt, A and D broadcast."""
    B, C = (grouped.float().repeat_interleave(len(x) // len(grouped), 0)[:, None] for grouped in (B, C))
    x = x.float()
    state.mul_((dt[..., None] * A).exp()).add_((dt * x)[..., None] * B)
    return (state * C).sum(-1) + D * x


def mamba_chunk_scan_fwd_cpu(out, states, x, dt, A, B, C, D, z, cu_seqlens):
    assert z is None
    starts, out = cu_seqlens.tolist(), out.view(x.shape)
    A, D = A.float()[:, None, None], D.view(len(A), -1)
    for index in range(len(starts) - 1):
        for token in range(starts[index], starts[index + 1]):
            out[token] = step(states[index], x[token], dt[token, :, None], A, B[token], C[token], D)


def selective_state_update_cpu(
    states, x, dt, A, B, C, D, z, dt_bias, dt_softplus, sources, targets, null_block, out, accepted, starts
):
    assert z is None and accepted is None and dt_softplus
    slots = zip(sources.flatten().tolist(), targets.flatten().tolist(), strict=True)
    for index, (source, target) in enumerate(slots):
        if source != null_block:
            state = states[source].float().clone()
            duration = functional.softplus(dt[index].float() + dt_bias.float())
            out[index] = step(state, x[index], duration, A.float(), B[index], C[index], D.float())
            states[target] = state


def causal_conv1d_update_cpu_vec(x, states, weight, bias, activation, slots, starts, padding):
    assert x.dim() == 2 and activation in ("silu", "swish")
    out, history = x.clone(), weight.size(1) - 1
    for index, slot in enumerate(slots.flatten().tolist()):
        if slot != padding:
            window = torch.cat([states[slot, :, :history].float(), x[index, :, None].float()], -1)
            states[slot, :, :history] = window[:, 1:]
            out[index] = functional.silu((window * weight).sum(-1) + (0 if bias is None else bias))
    return out


def install():
    from vllm import _cpu_ops

    _cpu_ops.mamba_chunk_scan_fwd_cpu = mamba_chunk_scan_fwd_cpu
    _cpu_ops.selective_state_update_cpu = selective_state_update_cpu
    torch.ops._C.causal_conv1d_update_cpu_vec = causal_conv1d_update_cpu_vec
