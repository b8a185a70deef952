"""An interrupted export leaves nothing that looks finished, and its rerun gives an unbroken one's bytes."""

import errno
import os
import random
import signal
import subprocess
import sys
import time

import pytest
import torch

from fp4mix import Fp4mixError, InputError, export_model
from fp4mix.cli import run
from fp4mix.export.run import run_jobs
from fp4mix.export.targets.vllm import VllmTarget
from tests.support.exports import SAMPLES, as_flags, contents, copy_of, write_samples


def interrupted(source, out, at, **options):
    def press_ctrl_c(activity, finished):
        if activity.startswith(at):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        export_model(source, out, progress=press_ctrl_c, **options)
    assert not out.exists()


def stages_run(source, out, **options):
    seen = []
    export_model(source, out, progress=lambda activity, _: seen.append(activity), **options)
    return seen[1:-1]


@pytest.mark.parametrize(
    ("kind", "rounding", "at", "redone"),
    [
        ("bolt", "gptq", "layer 5", 4),
        ("bolt", "max", "layer 1", 8),
        ("gemma4", "gptq", "layer 6", 2),
        ("granitemoe", "search", "layer 2", 2),
        ("granitemoe", "weighted", "verifying", 0),
    ],
)
def test_a_rerun_goes_on_from_the_last_finished_layer(tiny, tmp_path, kind, rounding, at, redone):
    options = write_samples(tmp_path) | {"rounding": rounding}
    export_model(tiny(kind), tmp_path / "unbroken", **options)
    interrupted(tiny(kind), tmp_path / "out", at, **options)
    assert len(stages_run(tiny(kind), tmp_path / "out", **options)) == redone
    for pattern in ("*.safetensors", "*.json"):
        assert contents(tmp_path / "out", pattern) == contents(tmp_path / "unbroken", pattern)
    assert not list(tmp_path.glob("*partial"))


@pytest.mark.parametrize("change", ["source", "recipe", "calibration data"])
def test_changed_inputs_are_not_mixed_in(tiny, tmp_path, change):
    source, out, options = copy_of(tiny("llama"), tmp_path), tmp_path / "out", write_samples(tmp_path)
    interrupted(source, out, "layer 2", **options)
    if change == "source":
        (source / "model.safetensors").write_bytes((tiny("llama", seed=1) / "model.safetensors").read_bytes())
    elif change == "recipe":
        options["rounding"] = "weighted"
    else:
        write_samples(tmp_path, SAMPLES[::-1])
    with pytest.raises(InputError, match=f"the {change} changed.*--overwrite"):
        export_model(source, out, **options)
    assert list(tmp_path.glob("out.*/*/stages/1.json"))
    assert stages_run(source, out, overwrite=True, **options)[0] == "embeddings"
    export_model(source, tmp_path / "fresh", **options)
    assert contents(out, "*.safetensors") == contents(tmp_path / "fresh", "*.safetensors")


def test_a_source_that_changes_as_a_run_resumes_leaves_no_stale_work(tiny, tmp_path, monkeypatch):
    source, out = copy_of(tiny("llama"), tmp_path), tmp_path / "out"
    interrupted(source, out, "layer 2", rounding="max")

    def replace_then_run(*arguments):
        (source / "model.safetensors").write_bytes((tiny("llama", seed=1) / "model.safetensors").read_bytes())
        return run_jobs(*arguments)

    with monkeypatch.context() as patch, pytest.raises(InputError, match="during this run"):
        patch.setattr("fp4mix.export.run.run_jobs", replace_then_run)
        export_model(source, out, rounding="max")
    assert stages_run(source, out, rounding="max")[0] == "embeddings"


def test_a_changed_side_file_is_picked_up_without_starting_again(tiny, tmp_path):
    source = copy_of(tiny("llama"), tmp_path)
    interrupted(source, tmp_path / "out", "layer 2", rounding="max")
    (source / "LICENSE").write_text("amended")
    assert stages_run(source, tmp_path / "out", rounding="max") == ["layer 2 of 2", "head"]
    assert (tmp_path / "out" / "LICENSE").read_text() == "amended"


@pytest.mark.parametrize(
    ("failure", "message"),
    [(InputError("The token has expired."), "expired"), (torch.OutOfMemoryError(), "--device cpu")],
)
def test_a_failure_part_way_keeps_the_finished_layers(tiny, tmp_path, failure, message):
    def fail(activity, finished):
        if activity.startswith("layer 2"):
            raise failure

    with pytest.raises(Fp4mixError, match=message):
        export_model(tiny("llama"), tmp_path / "out", rounding="max", progress=fail)
    assert stages_run(tiny("llama"), tmp_path / "out", rounding="max") == ["layer 2 of 2", "head"]


def test_work_of_another_number_of_processes_is_not_thrown_away_unasked(tiny, tmp_path):
    options = write_samples(tmp_path)
    interrupted(tiny("llama"), tmp_path / "out", "layer 2", **options)
    [saved] = tmp_path.glob("out.*/*/streams-0-of-1")
    saved.rename(saved.with_name("streams-0-of-4"))
    with pytest.raises(InputError, match="shared among 4 processes"):
        export_model(tiny("llama"), tmp_path / "out", **options)
    assert saved.with_name("streams-0-of-4").exists()


@pytest.mark.parametrize("damaged", ["streams-*/2/quantized/hidden", "files/*.safetensors"])
def test_damaged_work_is_redone(tiny, tmp_path, damaged):
    options = write_samples(tmp_path)
    export_model(tiny("llama"), tmp_path / "unbroken", **options)
    interrupted(tiny("llama"), tmp_path / "out", "layer 2", **options)
    [path] = tmp_path.glob(f"out.*/*/{damaged}")
    os.truncate(path, 1000)
    assert stages_run(tiny("llama"), tmp_path / "out", **options)[0] == "embeddings"
    assert contents(tmp_path / "out", "*.safetensors") == contents(tmp_path / "unbroken", "*.safetensors")


def test_a_full_disk_leaves_nothing_finished_and_the_rerun_resumes(tiny, tmp_path, monkeypatch):
    store = VllmTarget.store

    def run_out(self, writer, entry, piece):
        if entry.weight.layer == 1:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        store(self, writer, entry, piece)

    with monkeypatch.context() as full, pytest.raises(Fp4mixError, match=r"no room left.*same command again"):
        full.setattr(VllmTarget, "store", run_out)
        export_model(tiny("llama"), tmp_path / "out", rounding="max")
    assert not (tmp_path / "out").exists()
    [files] = tmp_path.glob("out.*/*/files")
    assert run(["verify", str(files)]) != 0
    assert stages_run(tiny("llama"), tmp_path / "out", rounding="max") == ["layer 2 of 2", "head"]


@pytest.mark.slow
def test_killed_at_random_points_it_gives_the_same_bytes(tiny, tmp_path):
    source, out, chance = tiny("qwen2_moe", num_hidden_layers=30), tmp_path / "out", random.Random(5)
    options = write_samples(tmp_path)
    script = (
        "import fp4mix, sys; fp4mix.export_model(*sys.argv[1:3], calib=sys.argv[3], samples=5, "
        "progress=lambda doing, _: doing.startswith('layer') and print(doing.split()[1], flush=True))"
    )
    reached = 1
    for _ in range(4):
        command = [sys.executable, "-c", script, source, out, options["calib"]]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
            # The layer that was in hand is redone, and the one before it if it was not yet safe on disk.
            assert reached - 1 <= int(child.stdout.readline()) <= reached + 1
            for _ in range(chance.randint(2, 4)):
                reached = int(child.stdout.readline())
            time.sleep(chance.uniform(0, 0.08))
            child.kill()
            reached = max([reached, *map(int, child.stdout)])
        assert child.returncode == -signal.SIGKILL
        assert not out.exists()
    for folder in (out, tmp_path / "unbroken"):
        command = [sys.executable, "-m", "fp4mix", "export", source, folder, *as_flags(options)]
        subprocess.run(command, check=True)
    assert contents(out).keys() == contents(tmp_path / "unbroken").keys()
    assert contents(out, "*.safetensors") == contents(tmp_path / "unbroken", "*.safetensors")
