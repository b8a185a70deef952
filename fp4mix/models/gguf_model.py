"""A GGUF file of any architecture, read as a model whose layers cannot be run."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from fp4mix.checkpoint.gguf_source import GgufCheckpoint
from fp4mix.checkpoint.tensors import TensorSpec
from fp4mix.errors import InputError
from fp4mix.models.families.base import Family
from fp4mix.models.gguf import why_unquantized
from fp4mix.models.model import Model
from fp4mix.models.weights import Weight

_FAMILY = Family(name="gguf", model_types=(), default_recipe="gguf-nvfp4")
_EMBEDDINGS, _HEAD = "token_embd.weight", "output.weight"
_MAX_LAYERS = 4096
_IN_LAYER = re.compile(r"blk\.(\d{1,6})\.")
# The first match wins.
_COMPONENTS = (
    ("norm", "norms"),
    (r"\.nextn\.", "draft"),
    ("ffn_gate_inp|exp_probs", "router"),
    ("_exps", "experts"),
    ("_shexp", "shared_experts"),
    ("ffn_latent", "latent"),
    (r"per_layer|\.(inp_gate|proj)\.", "per_layer"),
    ("token_embd", "embeddings"),
    (r"^output\.", "lm_head"),
    ("attn_", "attention"),
    ("ffn_", "mlp"),
    ("ssm_", "mamba"),
)


def describe_gguf(checkpoint: GgufCheckpoint) -> Model:
    weights = {weight.name: weight for tensor in checkpoint.tensors.values() for weight in _describe(tensor)}
    found = max((weight.layer + 1 for weight in weights.values() if weight.layer is not None), default=0)
    count = checkpoint.config["num_hidden_layers"] or found
    if not found <= count <= _MAX_LAYERS:
        raise InputError(
            f"{checkpoint.store.label} says that it has {count} layers, and holds tensors of {found}. "
            "Convert the model again."
        )
    embeddings = _EMBEDDINGS if _EMBEDDINGS in weights else None
    head = _HEAD if _HEAD in weights else embeddings
    reason = "a GGUF source has no config that transformers could build its layers from"
    return Model(checkpoint, _FAMILY, checkpoint.config, "blk.", count, weights, embeddings, head, reason)


def _describe(tensor: TensorSpec) -> Iterator[Weight]:
    in_layer = _IN_LAYER.match(tensor.name)
    whole = Weight(
        tensor.name,
        tensor.dtype,
        tensor.shape,
        tensor.name,
        component=next((name for pattern, name in _COMPONENTS if re.search(pattern, tensor.name)), "other"),
        layer=int(in_layer[1]) if in_layer else None,
        protected=why_unquantized(tensor.name, tensor.shape, tensor.dtype),
    )
    if len(tensor.shape) != 3 or whole.protected:
        yield whole
        return
    # Each matrix of a stack has importances of its own.
    for expert in range(tensor.shape[0]):
        yield replace(
            whole,
            name=f"{whole.module}.{expert}.weight",
            shape=tensor.shape[1:],
            first_row=expert * tensor.shape[1],
            expert=expert,
            group=whole.module,
        )
