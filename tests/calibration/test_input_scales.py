"""Static input scales: headroom, constants, how often they clip, and the refit that answers them."""

import json
from collections import defaultdict

import numpy as np
import pytest
import torch

from fp4mix import InputError, evaluate_checkpoint, export_model, plan_export, verify_checkpoint
from fp4mix.calibration import sides
from fp4mix.calibration.statistics import Moments
from fp4mix.cli import run
from fp4mix.recipes.loading import dump_recipe, load_recipe
from tests.evaluation.test_kld import CHUNKS, LENGTH, TEXT, ids_of
from tests.support.decode import decode, read_tensors
from tests.support.exports import SAMPLES, as_flags, write_recipe, write_samples
from tests.support.plain_eval import as_served
from tests.support.ranks import two_ranks
from tests.support.tiny_models import reference_model

W4A4, DOWN = "nvfp4-w4a4", "model.layers.1.mlp.down_proj"
RULES = [("*.mlp.*", W4A4), ("*.o_proj", "fp8")]


def scales_of(out):
    stored = read_tensors(out).items()
    return {name.removesuffix(".input_scale"): float(each) for name, each in stored if "input_scale" in name}


def inputs_of(model, samples):
    """[tokens, columns] for each linear layer."""
    seen = defaultdict(list)
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda _, given, name=name: seen[name].append(given[0][0]))
    with torch.no_grad():
        for ids in samples:
            model(torch.as_tensor(ids)[None], use_cache=False)
    return {name: torch.cat(rows) for name, rows in seen.items()}


def test_headroom_is_a_factor_or_follows_the_quietest_blocks(tiny, tmp_path):
    source, settings = tiny("llama"), {W4A4: {"headroom": "auto"}, "fp8": {"headroom": 2.5}}
    recipe = write_recipe(tmp_path, *RULES, input_scales=settings)
    out = export_model(source, tmp_path / "out", recipe=recipe, **write_samples(tmp_path)).output
    inputs, scales = inputs_of(reference_model(source), SAMPLES), scales_of(out)
    assert len(scales) == 8
    for name, scale in scales.items():
        if "o_proj" in name:
            assert 448 * scale == pytest.approx(2.5 * inputs[name].abs().max().item(), rel=1e-3)
        else:
            blocks = inputs[name].abs().reshape(-1, 16).amax(1)
            # A bin of the histogram is up to an eighth wide.
            assert 0.85 < 2688 * scale / (16384 * blocks.quantile(0.01)) < 1.01


def test_experts_headroom_comes_from_all_their_tokens(tiny, tmp_path):
    source, recipe = (
        tiny("mixtral"),
        write_recipe(tmp_path, ("*.experts.*", W4A4), input_scales={W4A4: {"headroom": "auto"}}),
    )
    out = export_model(source, tmp_path / "out", recipe=recipe, **write_samples(tmp_path)).output
    for matrix in ("w1", "w2"):
        own = [
            scale for name, scale in scales_of(out).items() if ".1.block" in name and name.endswith(matrix)
        ]
        assert len(own) == 4 and len(set(own)) == 1


def test_a_budget_avoids_a_format_whose_constant_would_clip(tiny, tmp_path):
    source, options = tiny("llama"), {"rounding": "search", "overwrite": True} | write_samples(tmp_path)
    size, losses = int(0.7 * (source / "model.safetensors").stat().st_size), []
    for keys in ({}, {"input_scales": {"fp8": {"constant": 1e-5}}}):
        out = export_model(
            source, tmp_path / "out", recipe=write_recipe(tmp_path, **keys), target_size=size, **options
        ).output
        measured = json.loads((out / "fp4mix-sensitivity.json").read_text())["kld"][DOWN]
        losses.append(measured["fp8"] / measured["nvfp4-w4a16"])
    assert losses[0] < 1 < losses[1]


def test_headroom_never_clips_what_calibration_saw():
    scale = load_recipe("mlp-nvfp4-w4a4").input_scale(W4A4).model_copy(update={"headroom": "auto"})
    assert scale.of(2688, amax=5376.0, quiet=1e-3) == 2


@pytest.mark.slow
def test_two_ranks_find_the_same_headroom(tiny, tmp_path):
    recipe = write_recipe(tmp_path, ("*.experts.*", W4A4), input_scales={W4A4: {"headroom": "auto"}})
    source, options = tiny("mixtral"), {"recipe": recipe} | write_samples(tmp_path)
    results = two_ranks("export", source, tmp_path / "two", *as_flags(options))
    assert [status for *_, status in results] == [0, 0], results
    assert scales_of(tmp_path / "two") == scales_of(export_model(source, tmp_path / "one", **options).output)


def test_a_constant_needs_no_data_and_so_suits_draft_layers(tiny, tmp_path):
    source, rule = tiny("bolt", mtp=True), {"component": ["experts", "draft"], "match": "*.experts.*"}
    recipe = write_recipe(tmp_path, rule | {"format": W4A4}, input_scales={"NVFP4_W4A4": {"constant": 0.5}})
    result = export_model(source, tmp_path / "out", recipe=recipe, rounding="search")
    scales = scales_of(result.output)
    assert result.calibration_tokens == 0 and set(scales.values()) == {0.5}
    assert any("mtp" in name for name in scales) and verify_checkpoint(result.output, source).problems == []
    (tmp_path / "again.yaml").write_text(dump_recipe(load_recipe(recipe)))
    assert load_recipe(tmp_path / "again.yaml").input_scales == load_recipe(recipe).input_scales


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"nvfp4-w4a16": {"headroom": 2}}, "only fp8 and nvfp4-w4a4"),
        ({"headroom": 2}, "names a format first"),
        ({"fp8": {"headroom": "auto"}}, "Give fp8 a factor"),
        ({"fp8": {"headroom": 0.5}}, "from 1 to 1024"),
        ({"fp8": {"headroom": "inf"}}, "from 1 to 1024"),
        ({"fp8": {"constant": 0}}, "`constant` is"),
        ({"fp8": {"constant": "nan"}}, "`constant` is"),
        ({"fp8": {"constant": 1, "headroom": 2}}, "one of the two"),
        ({"fp8": {"headrom": 2}}, "Did you mean `headroom`"),
    ],
)
def test_a_bad_setting_is_refused_by_its_line(tmp_path, settings, message):
    with pytest.raises(InputError, match=rf"line \d+: .*{message}"):
        load_recipe(write_recipe(tmp_path, *RULES, input_scales=settings))


def test_a_setting_that_reaches_nothing_draws_a_warning(tiny, tmp_path):
    recipe = write_recipe(tmp_path, RULES[0], input_scales={"fp8": {"headroom": 2}})
    assert any("setting for fp8" in each for each in plan_export(tiny("llama"), recipe=recipe).warnings)


def test_eval_counts_the_tokens_that_each_scale_clips(tiny, tmp_path, capsys):
    source, recipe = tiny("llama"), write_recipe(tmp_path, (DOWN, "fp8"), ("*.0.mlp.*", W4A4), kv_cache="fp8")
    few = write_samples(tmp_path, [SAMPLES[-1]])
    out = export_model(source, tmp_path / "out", recipe=recipe, rounding="max", **few).output
    (tmp_path / "text.txt").write_text(TEXT[:1500], encoding="utf-8")
    options = {"text": tmp_path / "text.txt", "chunks": CHUNKS, "chunk_tokens": LENGTH}
    model = reference_model(source, decode(out))
    with as_served(model, out):
        inputs = inputs_of(model, ids_of(source))

    command = ["eval", str(out), "--source", str(source), *as_flags(options)]
    assert run([*command, "--json"]) == 0
    found = {each["name"]: each for each in json.loads(capsys.readouterr().out)["clipping"]}
    for name, top in (
        (DOWN, 448),
        ("model.layers.0.mlp.down_proj", 2688),
        ("model.layers.0.mlp.gate_proj", 2688),
    ):
        peaks, own = (
            inputs[name].abs().amax(1).numpy() / (top * scales_of(out)[name]),
            found.pop(f"{name}.input_scale"),
        )
        assert 0 < own["share"] == pytest.approx((peaks > 1).mean(), abs=0.01)
        assert own["peak"] == pytest.approx(peaks.max(), rel=0.02)
    assert sorted(name[-7:] for name in found) == ["k_scale", "k_scale", "v_scale", "v_scale"]
    assert all(0 < each["share"] < 1 < each["peak"] for each in found.values())
    assert run(command) == 0 and "7 of 7 static scales clip" in capsys.readouterr().out
    assert evaluate_checkpoint(out, source, weights_only=True, **options).clipping == []


@pytest.mark.parametrize(("kind", "pattern"), [("llama", "*.mlp.*"), ("mixtral", "*.experts.*")])
@pytest.mark.parametrize("number_format", [W4A4, "nvfp4-w4a16"])
def test_the_refit_sees_inputs_on_the_servers_grid(tiny, tmp_path, monkeypatch, kind, pattern, number_format):
    levels, add = [], Moments.add

    def watch(self, index, rows, *rest):
        levels.extend(len(np.unique(block)) for block in rows.abs().reshape(-1, 16)[:20].numpy())
        add(self, index, rows, *rest)

    monkeypatch.setattr(Moments, "add", watch)
    recipe = write_recipe(tmp_path, (pattern, number_format))
    export_model(tiny(kind), tmp_path / "out", recipe=recipe, **write_samples(tmp_path))
    assert max(levels) <= 8 if number_format == W4A4 else min(levels) > 8


def test_the_rounded_model_goes_on_as_the_server_would(tiny, tmp_path, monkeypatch):
    streams, finish = [], sides.RoundedModel.finish_layer

    def keep(self):
        finish(self)
        streams.append(torch.cat(list(self.stream.rows("hidden"))).clone())

    monkeypatch.setattr(sides.RoundedModel, "finish_layer", keep)
    source, recipe = tiny("llama"), write_recipe(tmp_path, RULES[0])
    out = export_model(source, tmp_path / "out", recipe=recipe, **write_samples(tmp_path, SAMPLES[:1])).output
    model, ids = reference_model(source, decode(out)), torch.tensor(SAMPLES[:1])
    with torch.no_grad():
        plain = model(ids, output_hidden_states=True).hidden_states[1][0]
        with as_served(model, out):
            served = model(ids, output_hidden_states=True).hidden_states[1][0]
    assert min((stream - served).norm() for stream in streams) < 0.05 * (plain - served).norm()
