"""However experts are stored, vLLM gets the same matrices."""

import json

import numpy as np
import pytest

from fp4mix import InputError, export_model, plan_export, verify_checkpoint
from fp4mix.checkpoint.source import Checkpoint
from fp4mix.export import remaining
from fp4mix.export.targets.vllm import build_configs
from fp4mix.models.source import open_source
from tests.support.decode import read_tensors
from tests.support.exports import write_recipe
from tests.support.headers import ATTENTION, plan_of, write_model

STACKS = ("experts.gate_up_proj", "experts.down_proj")


def turn(tensors):
    for name in [name for name in tensors if name.endswith(STACKS)]:
        tensors[name] = np.ascontiguousarray(tensors[name].swapaxes(1, 2))


def stored(folder):
    return {name: (array.shape, array.tobytes()) for name, array in read_tensors(folder).items()}


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    monkeypatch.setattr(remaining, "_RUN_ELEMENTS", 1000)
    monkeypatch.setattr(remaining, "_HELD_ELEMENTS", 1000)


# The model's width is 128, so the first makes gate_up_proj square, and the second down_proj.
@pytest.mark.parametrize("width", [64, 128, 48])
def test_turned_experts_are_written_as_plain_ones(tiny, tmp_path, width):
    plain, turned = (
        tiny("qwen3_moe", stacked=True, moe_intermediate_size=width, edit=edit) for edit in (None, turn)
    )
    assert stored(plain) != stored(turned)
    expected = export_model(plain, tmp_path / "plain", rounding="max").output
    out = export_model(turned, tmp_path / "turned", rounding="max").output
    assert stored(out) == stored(expected)
    assert verify_checkpoint(out, turned).ok


def test_kept_turned_experts_stay_as_they_are_stored(tiny, tmp_path):
    source = tiny("qwen3_moe", stacked=True, moe_intermediate_size=48, edit=turn)
    recipe = write_recipe(tmp_path, {"component": "experts", "layers": 1, "format": "nvfp4-w4a16"})
    out = export_model(source, tmp_path / "out", recipe=recipe, rounding="max").output
    for name in (f"model.layers.0.mlp.{stack}" for stack in STACKS):
        assert stored(out)[name] == stored(source)[name]
    config = json.loads((out / "config.json").read_text())
    assert config["quantization_config"]["ignore"] == ["model.layers.0.mlp.experts"]
    assert verify_checkpoint(out, source).ok


def test_a_turned_expert_is_read_once_for_all_its_rows(tiny, monkeypatch):
    model, reads = open_source(tiny("qwen3_moe", stacked=True, moe_intermediate_size=48, edit=turn)), []
    read_rows = Checkpoint.read_rows
    monkeypatch.setattr(Checkpoint, "read_rows", lambda *given: reads.append(given[2:]) or read_rows(*given))
    for name in ("1.gate_proj", "1.up_proj", "2.gate_proj", "1.up_proj"):
        for row in range(48):
            model.read(model.weights[f"model.layers.0.mlp.experts.{name}.weight"], row, row + 1)
    # The third read shows that an expert is let go.
    assert reads == [(128, 256), (256, 384), (128, 256)]


def with_stacks(folder, **shapes):
    more = {f"model.layers.0.mlp.experts.{name}": shape for name, shape in shapes.items()}
    return write_model(folder, "novel", ATTENTION, more=more)


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        (
            {"gate_up_proj": (2, 128, 256), "down_proj": (2, 128, 128)}
            | {"gate_up_proj_bias": (2, 256), "down_proj_bias": (2, 128)},
            "stacked with biases",
        ),
        ({"w13_weight": (2, 256, 128), "w2_weight": (2, 128, 128)}, "interleaved"),
    ],
)
def test_stacks_that_vllm_cannot_take_apart_are_refused_only_when_reached(tmp_path, shapes, cause):
    source = with_stacks(tmp_path, **shapes)
    with pytest.raises(InputError, match=cause):
        plan_export(source)
    plan = plan_of(source, write_recipe(tmp_path, ("*.self_attn.*", "nvfp4-w4a16")))
    assert build_configs(plan)[0]["ignore"] == ["model.layers.0.mlp.experts"]


def test_experts_that_vllm_loads_only_stacked_are_kept_and_named(tmp_path):
    stacks = {f"model.layers.0.moe.{name}_proj.weight": (2, 128, 128) for name in ("gate", "up", "down")}
    source = write_model(tmp_path, "step3_text", ATTENTION, more=stacks)
    plan = plan_of(source, write_recipe(tmp_path, ("*", "nvfp4-w4a16")))
    assert stacks.keys() <= {spec.name for stage in plan.stages for spec in plan.tensors_of(stage)}
    assert any("only as stacks" in note for note in plan.notes)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"gate_up_proj": (2, 64, 128)}, r"lacks .*experts\.0\.down_proj"),
        ({"gate_up_proj": (2, 64, 96), "down_proj": (2, 128, 32)}, "for a model of width 128"),
    ],
)
def test_stacks_that_do_not_belong_together_are_refused(tmp_path, shapes, message):
    with pytest.raises(InputError, match=message):
        plan_export(with_stacks(tmp_path, **shapes))
