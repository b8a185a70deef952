"""`weighted` and `gptq` exports of tiny models, judged by transformers on unseen tokens."""

import json

import numpy as np
import pytest
import torch

from fp4mix import export_model
from fp4mix.calibration.calibrate import Calibration
from fp4mix.errors import InputError
from fp4mix.quantize import covariance
from tests.support.bolt_headers import block_settings
from tests.support.decode import decode, read_tensors
from tests.support.exports import contents, write_recipe, write_samples
from tests.support.tiny_models import build, reference_model

IDS = torch.from_numpy(np.random.default_rng(0).integers(20, 384, (40, 128)))
SEEN, UNSEEN = IDS[:32], IDS[32:]
NVFP4 = {"component": ["mlp", "experts", "shared_experts"], "format": "nvfp4-w4a16"}


def export(source, folder, rounding, rule=NVFP4, samples=SEEN):
    folder.mkdir()
    data = write_samples(folder, samples.tolist()) if rounding != "search" else {}
    recipe = write_recipe(folder, rule)
    return export_model(source, folder / "out", recipe=recipe, rounding=rounding, **data).output


def logit_error(source, output):
    exact, rounded = (
        reference_model(source, weights)(UNSEEN, use_cache=False).logits for weights in (None, decode(output))
    )
    # The median passes over the few tokens that a router sent elsewhere.
    return (rounded - exact).square().sum(dim=-1).median().item()


def uneven(tensors):
    """As in a trained model, some inputs are much louder than others, and the embeddings are correlated."""
    random = np.random.default_rng(1)
    for name, array in tensors.items():
        if name.endswith("norm.weight") and array.shape == (128,):
            array *= np.exp(0.5 * random.standard_normal(128, dtype=np.float32) - 0.25)
        elif "embed" in name and array.shape == (384, 128):
            array *= 0.5
            array += array[:, :12] @ random.standard_normal((12, 128), dtype=np.float32) / 2


@pytest.mark.parametrize("kind", ["llama", "granitemoe"])
def test_each_rounding_beats_the_one_before_and_the_refit_pays(kind, tmp_path, monkeypatch):
    source = build(kind, tmp_path / "source", edit=uneven, num_hidden_layers=3)
    search, weighted, gptq = (
        logit_error(source, export(source, tmp_path / name, name)) for name in ("search", "weighted", "gptq")
    )
    monkeypatch.setattr(covariance, "LARGEST_SHIFT", 0.0)
    unfitted = logit_error(source, export(source, tmp_path / "unfitted", "gptq"))
    assert weighted < 0.95 * search
    assert unfitted < 0.9 * weighted
    assert gptq < 0.95 * unfitted


@pytest.mark.parametrize("name", ["fp8", "fp8-dynamic"])
def test_feedback_helps_fp8_too(name, tmp_path):
    source = build("llama", tmp_path / "source", edit=uneven)
    rule = {"component": ["attention", "mlp", "lm_head"], "format": name}
    plain, gptq = (logit_error(source, export(source, tmp_path / r, r, rule)) for r in ("max", "gptq"))
    assert gptq < 0.6 * plain


def test_the_same_inputs_give_the_same_bytes_and_weights_stay_near_the_source(tiny, tmp_path):
    source = tiny("qwen2_moe")
    first, second = (export(source, tmp_path / name, "gptq", samples=SEEN[:8]) for name in "ab")
    assert contents(first, "*.safetensors") == contents(second, "*.safetensors")
    original = decode(source)
    errors = [
        np.linalg.norm(w - original[name]) / np.linalg.norm(w) for name, w in decode(first).items() if w.any()
    ]
    assert 0.05 < max(errors) < 0.15


def test_the_report_has_the_errors_that_the_written_weights_make(tiny, tmp_path):
    source, name = tiny("llama"), "model.layers.0.mlp.up_proj"
    output, model, inputs = export(source, tmp_path / "gptq", "gptq"), reference_model(source), []
    model.get_submodule(name).register_forward_pre_hook(lambda _, given: inputs.append(given[0].numpy()))
    model(SEEN, use_cache=False)
    exact = decode(source)[f"{name}.weight"]
    miss, norm = decode(output)[f"{name}.weight"] - exact, np.linalg.norm
    matrices = json.loads((output / "fp4mix-report.json").read_text())["variants"][0]["matrices"]
    reported = next(matrix for matrix in matrices if matrix["name"] == name)
    assert reported["weight_error"] == pytest.approx(norm(miss) / norm(exact), rel=1e-3)
    assert reported["output_error"] == pytest.approx(
        norm(inputs[0] @ miss.T) / norm(inputs[0] @ exact.T), rel=0.05
    )


@pytest.mark.parametrize(
    ("kind", "overrides", "components"),
    [
        ("llama", {}, ["attention", "mlp"]),
        # One layer, and nothing rounded before its router, so that the routing is the source's.
        ("granitemoe", {"num_hidden_layers": 1}, ["experts"]),
        ("bolt", block_settings("EM", "8x64", top_k=2), ["experts", "shared_experts", "latent", "mamba"]),
    ],
)
def test_later_layers_are_calibrated_on_what_the_written_weights_compute(
    tiny, tmp_path, monkeypatch, kind, overrides, components
):
    source, found = tiny(kind, **overrides), []
    monkeypatch.setattr(Calibration, "save", lambda self, plan, *_: found.append(self.rounded[plan].stream))
    output = export(source, tmp_path / "gptq", "gptq", NVFP4 | {"component": components}, SEEN[:4])
    model, expected = reference_model(source, decode(output)), []
    model.model.layers[-1].register_forward_hook(lambda _, __, hidden: expected.append(hidden))
    model(SEEN[:4], use_cache=False)
    torch.testing.assert_close(
        torch.cat(list(found[-1].rows("hidden"))), expected[0].flatten(0, 1), atol=2e-3, rtol=1e-3
    )


@pytest.fixture(scope="module")
def starved(tmp_path_factory):
    """A Bolt layer whose router favours some experts, so that others see a few tokens or none."""

    def edit(tensors):
        uneven(tensors)
        name = next(name for name in tensors if name.endswith("e_score_correction_bias"))
        tensors[name][:] = 40 - np.linspace(0, 0.9, 24)
        latent = next(name for name in tensors if "fc1_latent" in name)
        tensors[latent] *= np.exp(np.random.default_rng(2).normal(-0.5, 0.7, (64, 1)))

    folder = tmp_path_factory.mktemp("starved")
    return build("bolt", folder, edit=edit, **block_settings("E", "24x160", top_k=2))


def routed_tokens(output):
    report = json.loads((output / "fp4mix-report.json").read_text())
    return np.array(report["variants"][0]["experts"][0]["tokens"])


def expert_errors(source, output):
    """Each expert's output error on all the layer's unseen inputs, whether routed to it or not."""
    model, inputs = reference_model(source), []
    latent = model.model.layers[0].mixer.fc1_latent_proj
    latent.register_forward_hook(lambda _, __, rows: inputs.append(rows.reshape(-1, 64).numpy()))
    model(UNSEEN, use_cache=False)

    def outputs(weights):
        names = (f"language_model.backbone.layers.0.mixer.experts.{number}" for number in range(24))
        pairs = ((weights[f"{name}.up_proj.weight"], weights[f"{name}.down_proj.weight"]) for name in names)
        return np.stack([np.maximum(inputs[0] @ up.T, 0) ** 2 @ down.T for up, down in pairs])

    return np.square(outputs(decode(output)) - outputs(decode(source))).sum(axis=(1, 2))


@pytest.mark.parametrize("rounding", ["gptq", "weighted"])
def test_an_expert_with_few_tokens_or_none_is_no_worse_than_under_search(starved, tmp_path, rounding):
    output = export(starved, tmp_path / rounding, rounding, samples=SEEN[:8])
    tokens = routed_tokens(output)
    shares = expert_errors(starved, output) / expert_errors(
        starved, export(starved, tmp_path / "s", "search")
    )
    for chosen in (tokens == 0, (tokens > 0) & (tokens < 16), tokens >= 16):
        assert chosen.sum() >= 2
    assert shares.max() < 1


def test_starved_experts_that_undo_drift_leave_the_model_no_worse_than_under_search(tmp_path):
    """Deep in a model the refit moves weights on purpose, so the judge is the model's output."""

    def edit(tensors):
        uneven(tensors)
        for name in tensors:
            if name.endswith("e_score_correction_bias"):
                tensors[name][:] = 40 - np.linspace(0, 0.9, 24)

    source = build("bolt", tmp_path / "source", edit=edit, **block_settings("EEE", "24x160 " * 3, top_k=2))
    output = export(source, tmp_path / "gptq", "gptq", samples=SEEN[:8])
    ours, searched = decode(output), decode(export(source, tmp_path / "search", "search"))
    layers = json.loads((output / "fp4mix-report.json").read_text())["variants"][0]["experts"]
    few = [
        f".layers.{layer['layer']}.mixer.experts.{number}."
        for layer in layers
        for number, tokens in enumerate(layer["tokens"])
        if tokens < 32
    ]
    swapped = ours | {name: searched[name] for name in ours if any(expert in name for expert in few)}
    exact, *others = (
        reference_model(source, weights)(UNSEEN, use_cache=False).logits for weights in (None, ours, swapped)
    )
    with_ours, with_searched = ((logits - exact).square().sum(dim=-1) for logits in others)
    is_routed_there = (with_ours - with_searched).abs() > 1e-3 * with_ours
    assert is_routed_there.sum() > 50
    assert (with_ours / with_searched)[is_routed_there].median() < 1


@pytest.mark.parametrize(("asked", "advice"), [(2, "and --samples 32."), (64, "and at least 32 samples.")])
def test_the_warning_about_starved_experts_says_what_to_pass(starved, tmp_path, asked, advice):
    options = write_samples(tmp_path, SEEN[:2].tolist()) | {"samples": asked}
    result = export_model(starved, tmp_path / "out", recipe=write_recipe(tmp_path, NVFP4), **options)
    tokens = routed_tokens(result.output)
    counts = (
        f"{(tokens < 128).sum()} of 24 experts saw fewer than 128 tokens, and {(tokens == 0).sum()} saw none"
    )
    assert any(warning.startswith(counts) and warning.endswith(advice) for warning in result.warnings)


def test_an_expert_without_tokens_gets_the_widest_input_scale_of_its_layer(starved, tmp_path):
    rule = {"component": "experts", "format": "nvfp4-w4a4"}
    output = export(starved, tmp_path / "max", "max", rule, SEEN[:8])
    stored, idle = read_tensors(output), routed_tokens(output) == 0
    for matrix in ("up_proj", "down_proj"):
        names = [
            f"language_model.backbone.layers.0.mixer.experts.{n}.{matrix}.input_scale" for n in range(24)
        ]
        scales = np.array([stored[name].item() for name in names])
        assert idle.any()
        assert (scales[idle] == scales[~idle].max()).all()


@pytest.mark.parametrize("rounding", ["gptq", "weighted"])
@pytest.mark.parametrize("samples", [SEEN[:, :1], torch.full((2, 64), 77)], ids=["one token", "one word"])
def test_data_that_says_nothing_leaves_every_matrix_as_search_does(tiny, tmp_path, samples, rounding):
    source, rule = tiny("qwen2_moe"), NVFP4 | {"component": ["attention", "experts", "shared_experts"]}
    exact = decode(source)
    searched, ours = (decode(export(source, tmp_path / r, r, rule, samples)) for r in ("search", rounding))
    errors = {name: [np.square(w[name] - exact[name]).sum() for w in (ours, searched)] for name in ours}
    assert sum(error > 0 for error, _ in errors.values()) > 20
    assert [name for name, (error, bound) in errors.items() if error > bound * (1 + 1e-4)] == []


@pytest.mark.parametrize("kind", ["llama", "granitemoe"])
def test_padding_and_repeated_samples_do_not_change_the_rounding(tiny, tmp_path, kind):
    source, text = tiny(kind), SEEN[:4, :64]
    padded = torch.nn.functional.pad(text, (0, 64), value=0).repeat(2, 1)
    clean, ours, other = (
        decode(export(source, tmp_path / str(number), "gptq", samples=samples))
        for number, samples in enumerate([text, padded, SEEN[4:8, :64]])
    )
    # Sums in another order may tip a tie, and the next layer inherits that.
    first = [name for name in clean if ".layers.0." in name and (clean[name] != other[name]).any()]
    changed, by_text = (np.mean([(w[name] != clean[name]).mean() for name in first]) for w in (ours, other))
    assert changed < by_text / 20


def test_the_summary_says_that_the_data_was_poor(tiny, tmp_path):
    options = write_samples(tmp_path, [[0] * 112 + row for row in SEEN[:4, :16].tolist()])
    result = export_model(tiny("llama"), tmp_path / "out", **options)
    assert any("poor: 64 of its 512 tokens are of use, since 444 are padding" in w for w in result.warnings)


def test_activations_that_overflow_are_refused_by_module(tmp_path):
    def edit(tensors):
        tensors["model.layers.1.mlp.up_proj.weight"] *= 1e30

    with pytest.raises(InputError, match=r"inputs of model\.layers\.1\.mlp\.down_proj"):
        export(build("llama", tmp_path / "source", edit=edit), tmp_path / "gptq", "gptq", samples=SEEN[:2])
    assert not (tmp_path / "gptq" / "out").exists()
