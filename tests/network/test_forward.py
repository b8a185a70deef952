"""The layer-by-layer pass, judged through the public API by a plain forward pass of the whole model."""

import json
import re
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch

from fp4mix import InputError, evaluate_checkpoint, export_model
from fp4mix.network import pool
from tests.support.decode import read_tensors
from tests.support.exports import SAMPLES, contents, copy_of, edit_json, write_recipe, write_samples
from tests.support.plain_eval import cut, log_probabilities
from tests.support.plain_forward import auto_model, plain_ranges
from tests.support.tiny_configs import GRANITE_MULTIPLIERS
from tests.support.tiny_models import build, random_tensor

TEXT = topics["execmodel"][:3000]
# F32's noise is below a tenth of this.
TOLERANCE = 1e-4
NEVER_QUANTIZED = r"(gate|router\.layer|embed_tokens|per_layer_model_projection)$"


def add_biases(pattern):
    def edit(tensors):
        for name in [name for name in tensors if re.search(rf"({pattern})\.weight$", name)]:
            bias = name.removesuffix("weight") + "bias"
            tensors[bias] = random_tensor(bias, tensors[name].shape[:1], 0)

    return edit


def make_first_layer_dense(tensors):
    for name in [name for name in tensors if "layers.0.mlp." in name]:
        tensor = tensors.pop(name)
        if "shared_expert." in name:
            tensors[name.replace("shared_expert.", "")] = tensor


def remember_for_long(tensors):
    for name in tensors:
        if name.endswith("A_log"):
            tensors[name] -= 4


def lively(folder, kind, edit=None, **overrides):
    """Norms, biases and Mamba's parameters lie far enough from their defaults that leaving one out shows."""

    def enliven(tensors):
        if edit:
            edit(tensors)
        for vector in (
            tensor for tensor in tensors.values() if tensor.ndim == 1 and tensor.dtype.kind == "f"
        ):
            vector += 2 * (vector - vector.mean())

    return build(kind, folder / kind, edit=enliven, **overrides)


def export_static(source, folder, samples=SAMPLES, **options):
    recipe = write_recipe(folder, ("*", "fp8"), kv_cache="fp8")
    options = {"rounding": "max", "recipe": recipe} | write_samples(folder, samples) | options
    return export_model(source, folder / "out", **options).output


def our_figures(source, folder, samples=SAMPLES, length=64, **options):
    out, figures = export_static(source, folder, samples, **options), {}
    for name, array in read_tensors(out).items():
        if name.endswith(".input_scale"):
            figures[name.removesuffix(".input_scale")] = float(array) * 448
        elif match := re.search(r"layers\.(\d+)\..*\.([kv])_scale", name):
            figures[int(match[1]), match[2]] = float(array) * 448
    (folder / "text.txt").write_text(TEXT, encoding="utf-8")
    scoring = {"text": folder / "text.txt", "chunks": 1, "chunk_tokens": length, "weights_only": True}
    quality = evaluate_checkpoint(out, source, record=False, **scoring).quality
    return figures | {"perplexity": quality.source_perplexity}


def plain_figures(source, samples=SAMPLES, length=64, model=None):
    model = model or auto_model(source)
    ranges = plain_ranges(model, source, samples)
    ids = cut(source, TEXT, 1, length, bos=1 if source.name == "gemma4" else None)
    loss = -log_probabilities(model, ids).gather(-1, ids[:, length // 2 + 1 :, None]).mean()
    figures = {name: amax for name, amax in ranges.items() if not re.search(NEVER_QUANTIZED, str(name))}
    return figures | {"perplexity": loss.exp().item()}


def disagreements(ours, plain):
    """Matrices that the plain pass never runs have nothing to agree with."""
    assert len(plain) > 8
    return {name for name, figure in plain.items() if ours.get(name) != pytest.approx(figure, rel=TOLERANCE)}


SLIDING_FIRST = {"layer_types": ["sliding_attention", "full_attention"]}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
BIASES = {"attention_bias": True, "mlp_bias": True, "edit": add_biases("_proj")}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
MODELS = {
    "llama": ("llama", BIASES | {"rope_scaling": YARN}),
    "granite": (
        "llama",
        {"model_type": "granite", "architectures": ["GraniteForCausalLM"]} | GRANITE_MULTIPLIERS,
    ),
    "mistral": ("mistral", {}),
    "mistral with layer_types": ("mistral", SLIDING_FIRST),
    "qwen2": ("qwen2", QWEN_WINDOW),
    "qwen3": ("qwen3", {}),
    "qwen3 that is not causal": ("qwen3", QWEN_WINDOW | {"is_causal": False}),
    "mixtral": ("mixtral", {"sliding_window": 9}),
    "granitemoe": ("granitemoe", {}),
    "qwen2_moe": ("qwen2_moe", QWEN_WINDOW),
    "qwen3_moe": ("qwen3_moe", {"stacked": True}),
    "gemma4": ("gemma4", {"num_hidden_layers": 4}),
    "nemotron_h": ("nemotron_h", {"hybrid_override_pattern": "ME*-"}),
    "bolt": ("bolt", {}),
}
DYNAMIC_ROPE = {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}, "max_position_embeddings": 64}
RARER_MODELS = {
    "dynamic rotary embeddings": ("llama", DYNAMIC_ROPE),
    "a dense layer among experts": (
        "qwen2_moe",
        {"mlp_only_layers": [0], "intermediate_size": 96, "edit": make_first_layer_dense},
    ),
    "gemma4 that looks ahead": ("gemma4", {"use_bidirectional_attention": "all"}),
    "gemma4 whose keys are values": ("gemma4", {"attention_k_eq_v": True}),
    "nemotron_h with biases": (
        "nemotron_h",
        {"use_bias": True, "mlp_bias": True, "time_step_limit": [0.05, 0.2]}
        | {"edit": add_biases(r"(mixer|shared_experts)\.(in|out|up|down)_proj")},
    ),
}


@pytest.mark.parametrize(
    "case", [*MODELS, *(pytest.param(case, marks=pytest.mark.slow) for case in RARER_MODELS)]
)
def test_scales_and_perplexity_are_a_plain_forward_passes(tmp_path, case):
    kind, overrides = (MODELS | RARER_MODELS)[case]
    source = lively(tmp_path, kind, **overrides)
    assert disagreements(our_figures(source, tmp_path), plain_figures(source)) == set()


def test_gptq_takes_its_scales_from_the_unrounded_model_too(tmp_path):
    source = lively(tmp_path, "qwen2_moe", num_hidden_layers=1)
    assert disagreements(our_figures(source, tmp_path, rounding="gptq"), plain_figures(source)) == set()


def test_the_comparison_notices_a_model_that_is_slightly_another(tmp_path):
    source = lively(tmp_path, "qwen2_moe", **QWEN_WINDOW)
    ours = our_figures(source, tmp_path)

    def noticed(fault):
        model = auto_model(source)
        fault(model.model)
        return disagreements(ours, plain_figures(source, model=model))

    def gate_too_early(model):
        """The logits stay as they are."""
        block = model.layers[1].mlp
        gate, forward, shares = block.shared_expert_gate, block.shared_expert.forward, []
        block.shared_expert.forward = lambda rows: (
            shares.append((rows @ gate.weight.T).sigmoid()) or forward(rows)
        )
        block.shared_expert.down_proj.register_forward_pre_hook(lambda _, inputs: inputs[0] * shares.pop())
        gate.register_forward_hook(lambda _, inputs, logits: torch.full_like(logits, torch.inf))

    assert noticed(gate_too_early) == {"model.layers.1.mlp.shared_expert.down_proj"}
    assert "perplexity" in noticed(lambda model: setattr(model.config, "sliding_window", 10))
    assert (1, "v") in noticed(lambda model: model.layers[1].self_attn.v_proj.bias.mul_(0.99))
    assert {"lm_head", "perplexity"} == noticed(lambda model: model.norm.weight.mul_(1.001))


def test_mistral_with_layer_types_needs_no_head_dim(tiny, tmp_path):
    """transformers' classes for it do, and vLLM's do not."""
    source = copy_of(tiny("mistral", **SLIDING_FIRST), tmp_path)
    with_it = contents(export_static(source, tmp_path), "*.safetensors")
    edit_json(source / "config.json", lambda config: config.pop("head_dim"))
    assert contents(export_static(source, tmp_path, overwrite=True), "*.safetensors") == with_it


@pytest.mark.parametrize(
    ("kind", "overrides"),
    [
        ("nemotron_h", {"hybrid_override_pattern": "M*", "edit": remember_for_long}),
        ("mistral", {"sliding_window": 600, "num_hidden_layers": 1}),
        pytest.param("mistral", {"sliding_window": 100, "is_causal": False}, marks=pytest.mark.slow),
    ],
)
def test_long_samples_are_run_in_parts_that_change_nothing(tmp_path, kind, overrides):
    source = lively(tmp_path, kind, **overrides)
    samples = [np.random.default_rng(size).integers(21, 384, size).tolist() for size in (1025, 513, 1)]
    ours = our_figures(source, tmp_path, samples, length=1100, seq_len=1100)
    assert disagreements(ours, plain_figures(source, samples, length=1100)) == set()


def test_a_budgets_gradient_passes_from_one_mamba_segment_to_the_last(tiny, tmp_path, monkeypatch):
    source = tiny("nemotron_h", hybrid_override_pattern="-M", edit=remember_for_long)
    options = {"target_size": "400kB", "rounding": "max"} | write_samples(tmp_path)

    def first_layers_sensitivities(name):
        out = export_model(source, tmp_path / name, **options).output
        measured = json.loads((out / "fp4mix-sensitivity.json").read_text())["kld"]
        return [kld for group, klds in measured.items() if "layers.0." in group for kld in klds.values()]

    whole = first_layers_sensitivities("whole")
    monkeypatch.setattr("fp4mix.network.adapters._SEGMENT_TOKENS", 26)
    assert whole and first_layers_sensitivities("cut") == pytest.approx(whole, rel=1e-3)


SLIPS = [
    ("llama", {"hidden_act": "swishy"}, "does not know 'swishy'"),
    ("llama", {"rope_scaling": {"rope_type": "yarm", "factor": 2.0}}, "does not know 'yarm'"),
    ("mistral", {"sliding_window": -24}, "sliding_window is -24"),
    ("mixtral", {"hidden_act": "swishy"}, "does not know 'swishy'"),
    ("mixtral", {"num_experts_per_tok": 20}, "config.json"),
    ("mixtral", {"num_experts_per_tok": 0}, "num_experts_per_tok is 0"),
    ("granitemoe", {"logits_scaling": None}, "config.json"),
    ("nemotron_h", {"chunk_size": 0}, "config.json"),
    ("nemotron_h", {"n_group": 3}, "config.json"),
]


@pytest.mark.parametrize(("kind", "slip", "message"), SLIPS)
def test_a_slip_in_the_config_is_refused_before_any_work(tiny, tmp_path, kind, slip, message):
    source, stages = copy_of(tiny(kind), tmp_path), []
    recipe = write_recipe(tmp_path, ("*.o_proj", "fp8-dynamic"))
    export_model(source, tmp_path / "good", recipe=recipe, rounding="max")
    edit_json(source / "config.json", lambda config: config.update(slip))
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")

    def note(activity, finished):
        stages.append(activity)

    with pytest.raises(InputError, match=message):
        export_static(source, tmp_path, progress=note)
    with pytest.raises(InputError, match=message):
        evaluate_checkpoint(tmp_path / "good", source, text=tmp_path / "text.txt", progress=note)
    assert not list(tmp_path.glob("out*")) and not re.search("layer|embed", " ".join(stages))


def test_spilling_every_activation_changes_no_byte(tiny, tmp_path, monkeypatch):
    options = write_samples(tmp_path)
    held = export_model(tiny("bolt"), tmp_path / "held", **options).output
    monkeypatch.setattr(pool, "CPU_ACTIVATION_BYTES", 0)
    monkeypatch.setattr(pool, "_WINDOW_ELEMENTS", 3000)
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
