"""The layer-by-layer pass, judged by a plain forward pass of transformers' whole model."""

import numpy as np
import pytest
import torch
from transformers import DynamicCache

from fp4mix import InputError, export_model
from fp4mix.calibration import arrays, devices
from fp4mix.calibration.arrays import Room
from fp4mix.calibration.forward import embed, run_block
from fp4mix.export.sources import open_source
from fp4mix.models.loader import Loader
from tests.support.decode import read_tensors
from tests.support.exports import SAMPLES, contents, write_recipe, write_samples
from tests.support.tiny_models import KINDS, reference_model

CPU = torch.device("cpu")


def make_first_layer_dense(tensors):
    for name in [name for name in tensors if "layers.0.mlp." in name]:
        tensor = tensors.pop(name)
        if "shared_expert." in name:
            tensors[name.replace("shared_expert.", "")] = tensor


VARIANTS = [
    *((kind, {}) for kind in KINDS),
    ("qwen3_moe", {"stacked": True}),
    ("qwen2_moe", {"mlp_only_layers": [0], "intermediate_size": 96, "edit": make_first_layer_dense}),
    ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
]


@pytest.mark.parametrize(("kind", "overrides"), VARIANTS)
@torch.no_grad()
def test_logits_match_the_whole_model(tiny, tmp_path, kind, overrides):
    source = tiny(kind, **overrides)
    model = open_source(source)
    runner, loader = model.family.runner(model), Loader(model, CPU)
    # Room for some activations, so that others go to disk.
    stream = embed(runner, loader, [np.array(ids) for ids in SAMPLES], Room(CPU, 100_000, tmp_path))
    for index in range(model.layer_count):
        run_block(stream, runner.layer(loader, index), loader)
    hidden = runner.final_norm(loader)(torch.cat(list(stream.rows("hidden"))))
    logits = runner.finish_logits(hidden @ loader.rows(model.weights[model.head]).T)

    whole = reference_model(source)
    expected = torch.cat([whole(torch.tensor([ids]), use_cache=False).logits[0] for ids in SAMPLES])
    torch.testing.assert_close(logits, expected, atol=2e-4, rtol=2e-4)


def plain_ranges(source):
    """The largest input of each linear module, and of each layer's keys and values, from a plain pass."""
    whole, ranges = reference_model(source), {}

    def note(name, tensor):
        ranges[name] = max(ranges.get(name, 0), tensor.abs().max().item())

    for name, module in whole.named_modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(
                lambda _, inputs, name=name: note(name.split("layers.")[-1], inputs[0])
            )
    for ids in SAMPLES:
        cache = DynamicCache(config=whole.config)
        whole(torch.tensor([ids]), cache=cache, use_cache=True)
        for index, layer in enumerate(cache.layers):
            if getattr(layer, "keys", None) is not None:
                note(f"{index}.k_scale", layer.keys)
                note(f"{index}.v_scale", layer.values)
    return ranges


@pytest.mark.parametrize(("kind", "rounding"), [("bolt", "max"), ("bolt", "gptq"), ("qwen3", "max")])
def test_input_and_kv_scales_match_a_plain_forward_pass(tiny, tmp_path, kind, rounding):
    rules = [{"component": "experts", "format": "nvfp4-w4a16", "optional": True}, ("*", "fp8")]
    recipe = write_recipe(tmp_path, *rules, kv_cache="fp8", rounding=rounding)
    out = export_model(tiny(kind), tmp_path / "out", recipe=recipe, **write_samples(tmp_path)).output
    ours = {}
    for name, array in read_tensors(out).items():
        inner = name.removeprefix("language_model.").split("layers.")[-1]
        if name.endswith(".input_scale"):
            ours[inner.removesuffix(".input_scale")] = float(array) * 448
        elif name.endswith(("k_scale", "v_scale")):
            ours[f"{inner.split('.')[0]}.{inner.split('.')[-1]}"] = float(array) * 448
    assert ours == pytest.approx(plain_ranges(tiny(kind)), rel=1e-3)


def test_spilling_every_activation_changes_no_byte(tiny, tmp_path, monkeypatch):
    options = write_samples(tmp_path)
    held = export_model(tiny("bolt"), tmp_path / "held", **options).output
    monkeypatch.setattr(devices, "CPU_ACTIVATION_BYTES", 0)
    monkeypatch.setattr(arrays, "_WINDOW_ELEMENTS", 3000)
    spilled = export_model(tiny("bolt"), tmp_path / "spilled", **options).output
    assert contents(spilled, "*.safetensors") == contents(held, "*.safetensors")


def test_activations_that_overflow_are_refused_by_name(tiny, tmp_path):
    def overflow(tensors):
        tensors["model.layers.1.post_attention_layernorm.weight"].fill(3e38)

    with pytest.raises(InputError, match=r"model\.layers\.1\.mlp\.(gate|up)_proj"):
        export_model(tiny("llama", edit=overflow), tmp_path / "out", **write_samples(tmp_path))


def test_a_module_that_calibration_would_never_run_is_refused(tiny, tmp_path):
    def add_unused(tensors):
        tensors["backbone.layers.2.mixer.in_proj.weight"] = np.ones((32, 128), np.float32)

    with pytest.raises(InputError, match=r"layers\.2\.mixer\.in_proj\.weight has no place"):
        export_model(tiny("nemotron_h", edit=add_unused), tmp_path / "out", **write_samples(tmp_path))
