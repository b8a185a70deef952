"""Unquantized experts in plain torch, including the ungated ones that vLLM refuses without a GPU."""

from functools import partial

import torch
from torch.nn import functional
from vllm.model_executor.layers.fused_moe.activation import apply_moe_activation
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts

_finish_config = FusedMoEConfig.__post_init__


def allow_ungated(config, *arguments):
    try:
        _finish_config(config, *arguments)
    except NotImplementedError as error:  # Raised by the method's last statement, so nothing is left undone.
        if "is_act_and_mul=False" not in str(error):
            raise


def apply_experts(self, output, hidden_states, w1, w2, topk_weights, topk_ids, activation, **options):
    if options["apply_router_weight_on_input"]:  # vLLM has done so already.
        topk_weights = torch.ones_like(topk_weights)
    total = torch.zeros(output.shape)
    for expert in topk_ids.unique().tolist():
        rows, choices = (topk_ids == expert).nonzero().T
        activated = hidden_states.new_empty(len(rows), w2.size(2))
        apply_moe_activation(activation, activated, hidden_states[rows] @ w1[expert].T)
        total.index_add_(0, rows, (activated @ w2[expert].T).float() * topk_weights[rows, choices, None])
    output.copy_(total)


def gated(activation, out, x):
    gate, up = x.chunk(2, -1)
    out.copy_(activation(gate) * up)


def install():
    torch.ops._C.silu_and_mul = partial(gated, functional.silu)
    torch.ops._C.gelu_tanh_and_mul = partial(gated, partial(functional.gelu, approximate="tanh"))
    FusedMoEConfig.__post_init__ = allow_ungated
    CPUUnquantizedExperts._supports_no_act_and_mul = staticmethod(lambda: True)
    CPUUnquantizedExperts._supports_activation = staticmethod(lambda activation: True)
    CPUUnquantizedExperts._supports_grouped_gemm = classmethod(lambda experts, config: (True, None))
    CPUUnquantizedExperts.process_weights_after_loading = lambda self, layer: None
    CPUUnquantizedExperts.apply = apply_experts
