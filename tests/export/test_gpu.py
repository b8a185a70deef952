"""Whole exports and evaluations on a CUDA device, against the same on the CPU."""

import os
import subprocess
import sys
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch

import fp4mix
from tests.support.decode import read_tensors

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]

CALIBRATION = {"samples": 16, "seq_len": 128}
CALIBRATED_SCALES = ("input_scale", "k_scale", "v_scale")


def export_on_both(source, folder, **options):
    for device in ("cpu", "cuda"):
        fp4mix.export_model(source, folder / device, device=device, **options)
    return folder / "cpu", folder / "cuda"


def kld(output, source, device="cpu"):
    text = output.with_name("text.txt")
    text.write_text(topics["specialnames"], encoding="utf-8")
    options = {"text": text, "chunks": 16, "chunk_tokens": 128, "record": False, "device": device}
    return fp4mix.evaluate_checkpoint(output, source, **options).quality.kld


@pytest.mark.parametrize("rounding", ["max", "search"])
def test_a_data_free_export_uses_the_gpu_and_has_the_cpus_bytes(tiny, tmp_path, rounding):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.max_memory_allocated()
    here, there = export_on_both(tiny("granitemoe"), tmp_path, rounding=rounding)
    assert torch.cuda.max_memory_allocated() > before
    shards = list(here.glob("*.safetensors"))
    assert shards
    for shard in shards:
        assert shard.read_bytes() == (there / shard.name).read_bytes()


@pytest.mark.parametrize(("kind", "recipe"), [("bolt", "nemotron-bolt"), ("qwen2_moe", "mlp-nvfp4-w4a4")])
def test_calibration_finds_the_cpus_scales(tiny, tmp_path, kind, recipe):
    outputs = export_on_both(tiny(kind), tmp_path, recipe=recipe, rounding="max", **CALIBRATION)
    here, there = map(read_tensors, outputs)
    assert here.keys() == there.keys()
    assert any(name.endswith(CALIBRATED_SCALES) for name in here)
    for name, tensor in here.items():
        if name.endswith(CALIBRATED_SCALES):
            np.testing.assert_allclose(there[name], tensor, rtol=0.02, err_msg=name)
        else:
            assert there[name].tobytes() == tensor.tobytes(), name


@pytest.mark.parametrize(
    ("kind", "recipe", "rounding"),
    [
        ("bolt", "nemotron-bolt", "weighted"),
        ("bolt", "nemotron-lightning", "gptq"),
        ("granitemoe", "mlp-nvfp4", "gptq"),
        ("gemma4", "mlp-nvfp4", "gptq"),
        ("llama", "mlp-nvfp4-w4a4", "gptq"),
    ],
)
def test_calibrated_rounding_and_eval_agree_with_the_cpu(tiny, tmp_path, kind, recipe, rounding):
    source = tiny(kind)
    here, there = export_on_both(source, tmp_path, recipe=recipe, rounding=rounding, **CALIBRATION)
    expected = kld(here, source)
    assert kld(here, source, "cuda") == pytest.approx(expected, rel=0.05)
    # Products add in another order, and one changed code changes all that are rounded after it.
    assert kld(there, source) == pytest.approx(expected, rel=0.1)


def test_a_gguf_export_is_as_good_as_the_cpus(tiny, tmp_path):
    source = tiny("llama", hidden_size=256, intermediate_size=256)
    here, there = export_on_both(source, tmp_path, recipe="rocmfp4-fast", rounding="gptq", **CALIBRATION)
    assert kld(there, source, "cuda") == pytest.approx(kld(here, source), rel=0.1)


def test_two_processes_on_gpus_are_as_good_as_one(tiny, tmp_path):
    source = tiny("bolt")
    fp4mix.export_model(source, tmp_path / "one", rounding="gptq", device="cuda", **CALIBRATION)
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    launch += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    export = ["-m", "fp4mix", "export", source, tmp_path / "two", "--rounding", "gptq", "--device", "cuda"]
    export += [f"--{name.replace('_', '-')}={value}" for name, value in CALIBRATION.items()]
    subprocess.run(launch + export, check=True, timeout=300, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    assert kld(tmp_path / "two", source) == pytest.approx(kld(tmp_path / "one", source), rel=0.1)
