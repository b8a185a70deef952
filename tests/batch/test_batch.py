import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from huggingface_hub import ModelCard, snapshot_download

from fp4mix import InputError, export_model, plan_export, run_batch, verify_checkpoint
from fp4mix.cli import run
from fp4mix.export.stage import Run
from tests.support.exports import contents, write_recipe, write_samples
from tests.support.hub_server import READ_TOKEN, is_large
from tests.support.real_models import SMOLLM2

ROOT = Path(__file__).parents[2]
EVAL = {"text": str(ROOT / "LICENSE"), "chunks": 2, "chunk_tokens": 32}


@pytest.fixture
def jobs(tiny, tmp_path):
    """Writes a job list, by default for a tiny model and without calibration."""

    def write(*entries, **defaults):
        defaults = {"source": str(tiny("llama")), "rounding": "max"} | defaults
        (tmp_path / "jobs.yaml").write_text(yaml.safe_dump({"defaults": defaults, "jobs": list(entries)}))
        return tmp_path / "jobs.yaml"

    return write


@pytest.fixture
def stages(monkeypatch):
    """The (output, stage) of every stage that is written."""
    written, fill = [], Run.write_remaining

    def recording(self, index):
        written.append((self.job.output.name, index))
        fill(self, index)

    monkeypatch.setattr(Run, "write_remaining", recording)
    return written


def statuses(result):
    return [job.status for job in result.jobs]


def weights(folder):
    return contents(folder, "*.safetensors")


def test_failures_stop_no_other_job_and_the_status_is_1(jobs, tiny, tmp_path, capsys):
    def spoil(tensors):
        tensors["model.layers.1.mlp.up_proj.weight"][0, 0] = float("nan")

    path = jobs(
        {"output": "a", "source": str(tiny("llama", edit=spoil))},
        {"output": "b"},
        {"output": "c", "recipe": "mlp-nvfp5"},
        {"output": "d", "eval": {"text": "missing.txt"}},
    )
    assert run(["batch", str(path), "--json"]) == 1
    printed = capsys.readouterr()
    rows = json.loads(printed.out)["jobs"]
    assert [row["status"] for row in rows] == ["failed", "done", "failed", "failed"]
    assert "layers.1.mlp.up_proj" in rows[0]["error"] and "missing.txt" in rows[3]["error"]
    assert 0 < rows[1]["output_bytes"] < rows[1]["source_bytes"]
    # The last jobs' mistakes are known before the first job runs.
    assert printed.err.index("missing.txt") < printed.err.index("layers.1.mlp.up_proj")
    assert sorted(os.listdir(tmp_path)) == ["b", "jobs.yaml"]
    assert verify_checkpoint(tmp_path / "b").ok


def test_a_rerun_does_only_what_changed(jobs, tmp_path, stages, capsys):
    assert statuses(run_batch(jobs({"output": "a"}, {"output": "b"}, {"output": "c"}))) == ["done"] * 3
    before = weights(tmp_path / "b")
    next((tmp_path / "c").glob("*.safetensors")).unlink()
    stages.clear()
    path = jobs(
        {"output": "a", "base_model": "acme/tiny"}, {"output": "b", "rounding": "search"}, {"output": "c"}
    )
    assert run(["batch", str(path)]) == 0
    rows = [line.split()[:3] for line in capsys.readouterr().out.splitlines()[2:]]
    assert rows == [["a", "mlp-nvfp4", "skipped"], ["b", "mlp-nvfp4", "done"], ["c", "mlp-nvfp4", "done"]]
    assert {name for name, _ in stages} == {"b", "c"}
    assert weights(tmp_path / "b") != before == weights(tmp_path / "c")
    assert ModelCard.load(tmp_path / "a" / "README.md").data.base_model == "acme/tiny"


def test_an_interrupted_batch_resumes(jobs, tiny, tmp_path, stages):
    def interrupt(activity, finished):
        if len(stages) == 2:
            raise KeyboardInterrupt

    path = jobs({"output": "a"})
    with pytest.raises(KeyboardInterrupt):
        run_batch(path, progress=interrupt)
    assert statuses(run_batch(path)) == ["done"]
    assert len(stages) > 2 and len(stages) == len(set(stages))
    export_model(tiny("llama"), tmp_path / "whole", rounding="max")
    assert weights(tmp_path / "a") == weights(tmp_path / "whole")


def test_a_job_replaces_only_its_own_models_export(jobs, tiny):
    run_batch(jobs({"output": "a"}))
    other = {"output": "a", "source": str(tiny("qwen2"))}
    assert "overwrite: true" in run_batch(jobs(other)).jobs[0].error
    assert statuses(run_batch(jobs({"output": "a", "rounding": "search", "overwrite": False}))) == ["failed"]
    assert statuses(run_batch(jobs(other, overwrite=True))) == ["done"]


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([{"output": "a"}, {"output": "b/../a"}], "two jobs write"),
        ([{"output": "a"}, {"output": "a/b"}], "one inside the other"),
        ([{"output": "a", "recipe": ["rocmfpx-q8", "rocmfpx-q8"]}], "two jobs write"),
        ([{"output": "a", "upload": "acme/x"}, {"output": "b", "upload": "acme/X"}], "two jobs upload"),
    ],
)
def test_jobs_that_would_undo_each_other_are_refused(hub, jobs, stages, entries, message):
    with pytest.raises(InputError, match=message):
        run_batch(jobs(*entries))
    assert stages == []


def test_a_refused_list_asks_for_no_repository(hub, jobs, tmp_path):
    with pytest.raises(InputError, match="two jobs write"):
        run_batch(jobs({"upload": "others/a"}, {"upload": "others/b"}, output="deep/a"))
    assert {method for method, _, _ in hub.requests} == {"GET"}
    assert not (tmp_path / "deep").exists()


def test_a_dry_run_plans_and_writes_nothing(hub, jobs, tmp_path):
    result = run_batch(jobs({"output": "a", "upload": "others/a"}), dry_run=True)
    assert statuses(result) == ["planned"] and result.jobs[0].output_bytes > 0
    assert os.listdir(tmp_path) == ["jobs.yaml"]
    assert {method for method, _, _ in hub.requests} == {"GET"}


def test_jobs_with_one_source_and_data_calibrate_once(jobs, tiny, tmp_path, monkeypatch):
    from fp4mix.calibration.calibrate import Calibration

    passes, step = set(), Calibration.observe
    monkeypatch.setattr(Calibration, "observe", lambda self, *given: passes.add(self) or step(self, *given))
    options = write_samples(tmp_path) | {"rounding": "gptq"}
    recipe = write_recipe(tmp_path, ("*_proj", "fp8"))
    entry = {"recipe": ["mlp-nvfp4", "recipe.yaml"], "output": "{recipe}"}
    assert run_batch(jobs(entry, **options | {"calib": "samples.jsonl"})).ok
    assert len(passes) == 1
    export_model(tiny("llama"), tmp_path / "alone", recipe=recipe, **options)
    assert weights(tmp_path / "recipe") == weights(tmp_path / "alone")


def test_a_gate_blocks_its_upload_and_figures_are_measured_once(hub, jobs, tmp_path, monkeypatch):
    entries = [
        {"output": "a", "upload": "acme/a", "max_kld": 10},
        {"output": "b", "upload": "acme/b", "max_kld": 1e-9, "min_same_top": "1%"},
    ]
    first = run_batch(jobs(*entries, eval=EVAL))
    assert (statuses(first), first.ok, list(hub.repos)) == (["done", "blocked"], False, ["acme/a"])
    assert "over max_kld" in first.jobs[1].error and "min_same_top" not in first.jobs[1].error
    assert f"{first.jobs[0].kld:.4f}" in hub.repos["acme/a"].files["README.md"].decode()
    assert first.jobs[1].same_top < 1
    with monkeypatch.context() as patch:
        patch.setattr("fp4mix.batch.run.evaluate_checkpoint", None)
        entries[1] |= {"max_kld": 10, "min_same_top": 1}
        assert "under min_same_top" in run_batch(jobs(*entries, eval=EVAL)).jobs[1].error
        del entries[1]["min_same_top"]
        assert statuses(run_batch(jobs(*entries, eval=EVAL))) == ["skipped", "done"]
    assert list(hub.repos) == ["acme/a", "acme/b"]
    [longer] = run_batch(jobs(entries[0], eval=EVAL | {"chunks": 3})).jobs
    assert not longer.exported and longer.kld != first.jobs[0].kld


def test_a_blocked_preset_stays_out_of_a_shared_repository(hub, jobs, tmp_path):
    entries = [{"recipe": "rocmfpx-q3", "max_kld": 1e-9}, {"recipe": ["rocmfpx-q8", "rocmfp4-fast"]}]
    result = run_batch(jobs(*entries, output="gguf", upload="acme/gguf", eval=EVAL, rounding="search"))
    assert statuses(result) == ["blocked", "done", "done"]
    files = hub.repos["acme/gguf"].files
    assert len(list((tmp_path / "gguf").glob("*.gguf"))) == 3 and sum(map(is_large, files)) == 2
    assert not [name for name, data in files.items() if not is_large(name) and b"Q3_0" in data]
    assert verify_checkpoint(snapshot_download("acme/gguf")).problems == []


@pytest.mark.parametrize(
    ("token", "repo_id", "cause"),
    [
        ("", "acme/a", "no token was found"),
        ("hf_wrong", "acme/a", "refused the token"),
        (READ_TOKEN, "acme/a", "may only read"),
        (None, "others/new", "access is denied"),
        (None, "others/theirs", "access is denied"),
    ],
)
def test_credentials_are_checked_before_quantizing(hub, jobs, stages, monkeypatch, token, repo_id, cause):
    hub.publish("others/theirs", {"README.md": b""})
    if token is not None:
        monkeypatch.setenv("HF_TOKEN", token)
    [job] = run_batch(jobs({"output": "a", "upload": repo_id})).jobs
    assert job.status == "failed" and cause in job.error
    assert stages == []


@pytest.mark.parametrize(
    "fault",
    [
        ("POST", "/preupload/", 401),
        ("POST", "/repos/create", 429),
        ("PUT", "/store/", 500),
        ("POST", "/commit/", 500),
    ],
)
def test_a_failed_upload_is_completed_without_quantizing_again(hub, jobs, stages, fault):
    path = jobs({"output": "a", "upload": "acme/a"})
    hub.fail(*fault)
    assert run(["batch", str(path)]) == 1
    assert stages
    stages.clear()
    hub.faults.clear()
    [job] = run_batch(path).jobs
    assert (job.status, job.exported, job.uploaded, stages) == ("done", False, f"{hub.url}/acme/a", [])
    assert verify_checkpoint(snapshot_download("acme/a")).problems == []


def test_a_hub_source_is_streamed_through_dropped_connections(hub, jobs, tiny, tmp_path):
    source = tiny("llama", shards=10, num_hidden_layers=10)
    repo = hub.publish("acme/tiny", source)
    held = []

    def watch(activity, finished):
        held.append(
            sum(
                name.endswith(".safetensors")
                for top, _, names in os.walk(tmp_path)
                if "downloads" in top
                for name in names
            )
        )
        if activity.startswith("planning"):
            return
        if not hub.faults:
            hub.fail("GET", "/cdn/", "drop", times=3)

    path = jobs({"source": "acme/tiny", "output": "a", "stream_download": True})
    assert statuses(run_batch(path, progress=watch)) == ["done"]
    assert hub.faults[0].times == 0
    assert 0 < max(held) <= 6
    assert statuses(run_batch(path)) == ["skipped"]
    assert [path.name for path in tmp_path.iterdir() if contents(path)] == ["a"]
    assert not list(tmp_path.glob("*partial"))
    export_model(source, tmp_path / "local", rounding="max")
    assert weights(tmp_path / "a") == weights(tmp_path / "local")
    assert repo.head in ModelCard.load(tmp_path / "a" / "README.md").text


def test_the_disk_must_hold_all_the_unfinished_jobs(jobs, tiny, monkeypatch):
    run_batch(jobs({"output": "a"}))
    room = int(1.5 * plan_export(tiny("llama"), rounding="max").disk_bytes)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=room))
    result = run_batch(jobs({"output": "a"}, {"output": "b"}, {"output": "c"}), dry_run=True)
    assert statuses(result) == ["skipped", "planned", "failed"]
    assert "With the jobs before it" in result.jobs[2].error


def test_a_repository_with_another_model_is_refused_before_quantizing(hub, jobs, stages):
    repo = hub.publish("acme/a", {"model.safetensors": b"theirs"})
    assert "replace: true" in run_batch(jobs({"output": "a", "upload": "acme/a"})).jobs[0].error
    assert stages == []
    assert run_batch(jobs({"output": "a", "upload": "acme/a", "replace": True})).ok
    assert b"theirs" not in repo.files.values()


@pytest.mark.slow
def test_two_ranks_stay_in_step_after_one_fails_and_upload_once(hub, jobs, tmp_path):
    homes = [tmp_path / "home-0", tmp_path / "home-1"]
    for home in homes:
        home.mkdir()
    shutil.copy(ROOT / "LICENSE", homes[0] / "text.txt")
    path = jobs(
        {"output": "bad", "eval": EVAL | {"text": "~/text.txt"}},
        {"output": "a", "upload": "acme/a", "eval": EVAL},
    )
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    shared = {"GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", "fp4mix", "batch", path, "--json"],
            env=os.environ | shared | {"RANK": str(rank), "HOME": str(home)},
            stdout=subprocess.PIPE,
        )
        for rank, home in enumerate(homes)
    ]
    try:
        printed = [rank.communicate(timeout=600)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [1, 1] and printed[1] == b""
    bad, good = json.loads(printed[0])["jobs"]
    assert "home-1/text.txt" in bad["error"]
    assert good["status"] == "done" and good["kld"] > 0
    assert sum(path.endswith("/commit/main") for _, path, _ in hub.requests) == 1
    assert verify_checkpoint(snapshot_download("acme/a")).problems == []


@pytest.mark.slow
def test_the_example_makes_two_variants_of_smollm2(tmp_path):
    examples = shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=shutil.ignore_patterns("out"))
    shutil.copy(ROOT / "LICENSE", tmp_path)
    listed = yaml.safe_load((examples / "smollm2.yaml").read_text())
    # As written, it takes five minutes.
    listed["defaults"]["rounding"] = "search"
    listed["defaults"]["eval"] |= {"chunks": 1, "cache": "cache"}
    # A planted fault: the search for scales does nothing, which costs 15%.
    listed["jobs"].append(listed["jobs"][0] | {"recipe": "mlp-nvfp4", "rounding": "max", "output": "faulty"})
    (examples / "smollm2.yaml").write_text(yaml.safe_dump(listed))
    mlp, both, faulty = run_batch(examples / "smollm2.yaml").jobs
    assert (mlp.status, both.status) == ("done", "done")
    assert both.output_bytes < mlp.output_bytes
    # Nothing is sampled: the rounding uses no data and the text is fixed, so only F32's noise is left.
    expected = pytest.approx([0.0764, 0.1435], rel=0.02)
    assert [mlp.kld, both.kld] == expected
    assert faulty.kld > mlp.kld and [faulty.kld, both.kld] != expected
    card = ModelCard.load(mlp.output / "README.md")
    assert (card.data.base_model, card.data.license) == (SMOLLM2, "apache-2.0")
