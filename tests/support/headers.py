"""Checkpoints of zeros, given by their tensors' names, for tests of roles and plans."""

import json

from fp4mix.models.source import open_source
from fp4mix.recipes.loading import load_recipe
from fp4mix.recipes.planning import plan_vllm
from tests.support.bolt_headers import write_shards

WIDTH = 128
ATTENTION = "self_attn.q_proj self_attn.k_proj self_attn.v_proj self_attn.o_proj"
LATENT = " ".join(
    f"self_attn.{name}" for name in ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj")
)
INDEXER = "self_attn.indexer.wq_b self_attn.indexer.wk self_attn.indexer.weights_proj"
DELTA_NET = " ".join(
    f"linear_attn.{name}" for name in ("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj")
)
MLP = "mlp.gate_proj mlp.up_proj mlp.down_proj"
EXPERTS, SHARED = (MLP.replace("mlp.", f"mlp.{name}.") for name in ("experts.0", "shared_experts"))


def matrices(names, prefix=""):
    return {f"{prefix}{name}.weight": (WIDTH, WIDTH) for name in names.split()}


def write_model(
    folder, kind, *layers, stack="model.layers.", outside="model.embed_tokens lm_head", more=(), **config
):
    """Each layer is the names of its square matrices. `more` gives other tensors' shapes."""
    shapes = matrices(outside) | dict(more)
    for number, names in enumerate(layers):
        shapes |= matrices(names, f"{stack}{number}.")
    (folder := folder / "model").mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": kind, "hidden_size": WIDTH} | config))
    write_shards(folder, {name: ("BF16", shape) for name, shape in shapes.items()}, 1)
    return folder


def plan_of(source, recipe):
    return plan_vllm(open_source(source), load_recipe(recipe))


def quantized(source, recipe):
    """Each quantized module's format, by its name without the stack's."""
    plan = plan_of(source, recipe)
    entries = (entry for entry in plan.entries.values() if entry.format)
    return {entry.weight.module.removeprefix(plan.model.stack): entry.format_name for entry in entries}


def in_layer(number, names, format_name):
    return {f"{number}.{name}": format_name for name in names.split()}
