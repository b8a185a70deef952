"""The estimates against the KL divergence of a whole transformers model with one group rounded."""

import numpy as np
import pytest
import torch

from fp4mix.calibration.data.encoder import Sample
from fp4mix.calibration.data.samples import Samples
from fp4mix.calibration.sensitivity import SensitivityPass
from fp4mix.errors import no_progress
from fp4mix.models.source import open_source
from fp4mix.quantize.formats.vllm import VLLM_FORMATS
from fp4mix.ranks import Ranks
from fp4mix.recipes.budget import open_groups
from fp4mix.recipes.schema import Recipe
from tests.support.tiny_models import reference_model

IDS = np.random.default_rng(0).integers(21, 384, (8, 48))
NVFP4 = VLLM_FORMATS["nvfp4-w4a16"]


def estimate(model, folder, formats, ids=IDS, device="cpu"):
    groups = open_groups(model, Recipe(version=1, rules=()))
    samples = Samples(tuple(Sample(row) for row in ids), ())
    wanted = {group.name: formats for group in groups}
    measuring = SensitivityPass(
        model,
        wanted,
        Recipe(version=1, rules=(), rounding="max"),
        samples,
        torch.device(device),
        Ranks(),
        folder,
    )
    return groups, measuring.run("key", no_progress)


def log_probabilities(judge):
    return judge(input_ids=torch.from_numpy(IDS), use_cache=False).logits.double().log_softmax(-1)


def divergence(source, other):
    return (source.exp() * (source - other)).sum(-1).mean().item()


def rounded(model, group, number_format):
    matrices = {weight: model.read(weight).astype(np.float32) for weight in group.weights}
    decoded = {}
    for weight, matrix in matrices.items():
        amax = max(
            np.abs(other).max() for partner, other in matrices.items() if partner.fused == weight.fused
        )
        decoded[weight.name] = number_format.decode(number_format.encode(matrix, amax))
    return decoded


@pytest.mark.parametrize(
    "kind",
    [
        "llama",
        *(
            pytest.param(kind, marks=pytest.mark.slow)
            for kind in ("bolt", "granitemoe", "qwen2_moe", "gemma4")
        ),
    ],
)
def test_each_groups_estimate_is_near_its_real_divergence(tiny, tmp_path, monkeypatch, kind):
    folder = tiny(kind)
    model = open_source(folder)
    groups, estimates = estimate(model, tmp_path, [NVFP4])
    # The estimate knows nothing of tokens that change experts, so the judges route as the source does.
    routes, topk = [], torch.topk

    def record(scores, *arguments, **options):
        routes.append(topk(scores, *arguments, **options).indices)
        return scores.gather(-1, routes[-1]), routes[-1]

    def replay(scores, *arguments, **options):
        routes.append(routes.pop(0))
        return scores.gather(-1, routes[-1]), routes[-1]

    def routed_by(choose, judge):
        with monkeypatch.context() as patch:
            patch.setattr(torch, "topk", choose)
            patch.setattr(torch.Tensor, "topk", choose)
            return log_probabilities(judge)

    source = routed_by(record, reference_model(folder))
    ratios = {}
    for group in groups:
        real = divergence(source, routed_by(replay, reference_model(folder, rounded(model, group, NVFP4))))
        if real == 0:
            assert estimates[group.name][NVFP4.name] == 0
        else:
            ratios[group.name] = round(estimates[group.name][NVFP4.name] / real, 2)
    assert len(ratios) > 5
    assert all(0.7 < ratio < 1.4 for ratio in ratios.values()), ratios


def test_rounded_inputs_count_too(tiny, tmp_path):
    folder, fp8 = tiny("llama"), VLLM_FORMATS["fp8"]
    model = open_source(folder)
    groups, estimates = estimate(model, tmp_path, [fp8])
    source = log_probabilities(reference_model(folder))

    def to_fp8(module, inputs):
        scale = inputs[0].abs().max() / 448
        return (inputs[0] / scale).to(torch.float8_e4m3fn).float() * scale

    for group in groups[:4]:
        judge = reference_model(folder, rounded(model, group, fp8))
        for weight in group.weights:
            judge.get_submodule(weight.module).register_forward_pre_hook(to_fp8)
        real = divergence(source, log_probabilities(judge))
        assert estimates[group.name]["fp8"] == pytest.approx(real, rel=0.25), group.name


def test_cutting_the_work_smaller_and_spilling_it_changes_nothing(tiny, tmp_path, monkeypatch):
    model = open_source(tiny("bolt"))
    ids = [*IDS[:2], IDS[2, :7], IDS[3, :1]]
    _, whole = estimate(model, tmp_path / "whole", [NVFP4], ids)
    monkeypatch.setattr("fp4mix.network.pool.CPU_ACTIVATION_BYTES", 0)
    monkeypatch.setattr("fp4mix.calibration.sensitivity._BATCH_TOKENS", 1)
    monkeypatch.setattr("fp4mix.calibration.backward._RUN_ELEMENTS", 5000)
    _, cut = estimate(model, tmp_path / "cut", [NVFP4], ids)
    for group, losses in whole.items():
        assert cut[group] == pytest.approx(losses, rel=1e-3)


def test_a_head_read_in_runs_gives_the_same_divergences(tiny, tmp_path, monkeypatch):
    model = open_source(tiny("llama"))
    _, whole = estimate(model, tmp_path / "whole", [NVFP4])
    monkeypatch.setattr("fp4mix.calibration.backward._HEAD_ROWS", 50)
    _, cut = estimate(model, tmp_path / "cut", [NVFP4])
    # The random signs differ.
    for group, losses in whole.items():
        assert cut[group] == pytest.approx(losses, rel=0.2)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["llama", "bolt"])
def test_a_gpu_measures_the_same(tiny, tmp_path, kind):
    model, formats = open_source(tiny(kind)), [NVFP4, VLLM_FORMATS["fp8"]]
    _, on_cpu = estimate(model, tmp_path / "cpu", formats)
    _, on_gpu = estimate(model, tmp_path / "gpu", formats, device="cuda")
    for group, losses in on_cpu.items():
        assert on_gpu[group] == pytest.approx(losses, rel=0.05)
