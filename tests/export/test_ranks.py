"""Two CPU ranks on loopback."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import yaml

from fp4mix import export_model
from tests.support.exports import as_flags, contents, write_samples
from tests.support.plain_forward import klds_with_fixed_routing
from tests.support.ranks import LOOPBACK, free_port, two_ranks

pytestmark = pytest.mark.slow

SAMPLES = np.random.default_rng(0).integers(20, 384, (24, 64)).tolist()


def assert_work_is_halved(ranks):
    assert [status for _, _, status in ranks] == [0, 0], ranks
    first, second = (json.loads(stdout.splitlines()[-1]) for stdout, _, _ in ranks)
    assert first["tokens"] == second["tokens"]
    assert 0.4 < first["weights"] / (first["weights"] + second["weights"]) < 0.6
    return first


def test_gptq_is_shared_out_survives_a_dead_rank_and_loses_no_quality(tiny, tmp_path):
    source, options = tiny("bolt"), write_samples(tmp_path, SAMPLES)
    arguments = ["export", source, tmp_path / "two", *as_flags(options)]
    (_, message, status), _ = two_ranks(*arguments, DIE="1:4")
    assert status == 1
    assert "Another process of this launch stopped" in message
    assert "Traceback" not in message
    assert not (tmp_path / "two").exists()

    ranks = two_ranks(*arguments)
    assert_work_is_halved(ranks)
    assert "after the layer 3 of 7" in ranks[0][1]
    command = [sys.executable, "-m", "fp4mix", "export", source, tmp_path / "one", *as_flags(options)]
    subprocess.run(command, env=os.environ | LOOPBACK, check=True)
    # What a rank would round by, were the other's statistics lost.
    export_model(source, tmp_path / "half", **write_samples(tmp_path, SAMPLES[::2]))
    ids = torch.from_numpy(np.random.default_rng(1).integers(20, 384, (64, 64)))
    one, two, half = klds_with_fixed_routing(
        source, [tmp_path / name for name in ("one", "two", "half")], ids
    )
    assert two == pytest.approx(one, rel=0.02)
    assert half != pytest.approx(one, rel=0.02)


def test_search_gives_the_single_process_bytes(tiny, tmp_path):
    options = write_samples(tmp_path, SAMPLES) | {"rounding": "search"}
    work = assert_work_is_halved(two_ranks("export", tiny("bolt"), tmp_path / "two", *as_flags(options)))
    assert work["tokens"] == 12 * 64
    export_model(tiny("bolt"), tmp_path / "one", **options)
    assert contents(tmp_path / "two", "*.safetensors") == contents(tmp_path / "one", "*.safetensors")


def test_a_batch_under_accelerate_outlives_a_job_that_fails_on_one_rank(tiny, tmp_path):
    def spoil(tensors):
        tensors["model.layers.1.block_sparse_moe.experts.2.w2.weight"][0, 0] = np.nan

    jobs = [{"source": str(tiny("mixtral", edit=spoil)), "output": "bad"}]
    jobs.append({"source": str(tiny("mixtral")), "output": "two"})
    (tmp_path / "jobs.yaml").write_text(yaml.safe_dump({"defaults": {"rounding": "max"}, "jobs": jobs}))
    launch = ["launch", "--multi_gpu", "--num_processes", "2", "--num_machines", "1"]
    launch += ["--main_process_ip", "127.0.0.1", "--main_process_port", free_port()]
    command = [sys.executable, "-m", "accelerate.commands.accelerate_cli", *launch, "-m", "fp4mix"]
    result = subprocess.run(
        [*command, "batch", tmp_path / "jobs.yaml"], env=os.environ | LOOPBACK, capture_output=True, text=True
    )
    assert result.returncode != 0
    assert "experts.2.w2.weight holds NaN" in result.stdout + result.stderr
    export_model(tiny("mixtral"), tmp_path / "one", rounding="max")
    assert contents(tmp_path / "two", "*.safetensors") == contents(tmp_path / "one", "*.safetensors")
