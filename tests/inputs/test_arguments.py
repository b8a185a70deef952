"""A slip in an argument, a path or the environment is refused before any work."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import fp4mix
from fp4mix import InputError
from fp4mix.batch.job_list import read_job_list
from fp4mix.cli import run
from fp4mix.ranks import join_ranks
from tests.support.exports import write_recipe


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "line",
    [
        "export SOURCE ~out",
        "export ~out a",
        "export SOURCE a --calib ~out",
        "export SOURCE a --recipe rocmfpx-q8 --imatrix ~out",
        "plan ~out",
        "plan SOURCE --recipe ~out",
        "verify ~out",
        "verify SOURCE --source ~out",
        "eval ~out --source SOURCE",
        "eval SOURCE --source SOURCE --text ~out",
        "eval SOURCE --source SOURCE --cache ~out",
        "batch ~out",
        "upload ~out acme/a",
    ],
)
def test_a_tilde_without_its_slash_is_refused_wherever_a_path_goes(tiny, capsys, line):
    assert run([str(tiny("llama")) if word == "SOURCE" else word for word in line.split()]) == 2
    assert "Write ~/out for your home folder, or ./~out" in capsys.readouterr().err
    assert os.listdir() == []


def test_the_advice_works(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for typed, meant in [("~/out", "home/out"), ("./~out", "~out")]:
        assert fp4mix.export_model(tiny("llama"), typed, rounding="max").output == tmp_path / meant
    assert fp4mix.verify_checkpoint(Path("./~out")).ok


def test_paths_in_files_are_read_as_those_in_flags(tiny, tmp_path):
    path = tmp_path / "lists/jobs.yaml"
    path.parent.mkdir()
    path.write_text("jobs:\n- source: a/b\n  output: ./~out")
    assert read_job_list(path)[0].settings.output == tmp_path / "lists/~out"
    path.write_text(path.read_text().replace("./", ""))
    with pytest.raises(InputError, match=r"line 3: .*no user 'out'"):
        read_job_list(path)
    recipe = write_recipe(tmp_path, ("*.mlp.*", "fp8"), calibration={"data": "~data.txt"})
    with pytest.raises(InputError, match=r"line 2: .*Write ~/data\.txt"):
        fp4mix.export_model(tiny("llama"), "out", recipe=recipe)


@pytest.mark.parametrize(
    ("output", "cause"), [("loop", "symbolic links"), ("a\0b", "zero byte"), ("a" * 300, "too long")]
)
def test_a_path_that_cannot_exist_is_refused(tiny, output, cause):
    os.symlink("loop", "loop")
    with pytest.raises(InputError, match=cause):
        fp4mix.export_model(tiny("llama"), output, rounding="max")


@pytest.mark.parametrize(
    ("name", "arguments", "keywords", "message"),
    [
        ("run_batch", [{"jobs": []}], {}, "`jobs` should be one name or path, but is of type dict"),
        ("run_batch", ["a"], {"dry_run": "maybe"}, "`dry_run` is .* a valid boolean"),
        ("export_model", ["a", None], {}, "`output` is missing"),
        ("export_model", ["a", "b", "mlp-nvfp4"], {}, "too many positional"),
        ("export_model", ["a", "b"], {"progress": True}, "`progress` is True. Input should be callable"),
        ("export_model", ["a", "b"], {"overwrite": "own"}, "`overwrite` is .* a valid boolean"),
        ("plan_export", ["a"], {"recipe": {"rules": []}}, "`recipe` should be one name or path"),
        ("plan_export", ["a"], {"cls": 1}, "unknown key `cls`"),
        ("verify_checkpoint", [3], {}, "`output` should be one name or path"),
        ("verify_checkpoint", ["a"], {"variant": 8}, "`variant` is .* a valid string"),
        ("verify_checkpoint", ["a"], {"sorce": "b"}, "'sorce'. It takes .output, source"),
        ("evaluate_checkpoint", ["a", object()], {}, "`source` should be one name or path"),
        ("upload_checkpoint", ["a", ("acme", "a")], {}, "`repo_id` is .* a valid string"),
        ("list_recipes", ["mlp-nvfp4"], {}, "too many positional"),
    ],
)
def test_a_wrong_python_argument_is_an_input_error(name, arguments, keywords, message):
    with pytest.raises(InputError, match=message):
        getattr(fp4mix, name)(*arguments, **keywords)


def test_the_functions_can_be_sent_to_a_process_pool():
    assert pickle.loads(pickle.dumps(fp4mix.export_model)) is fp4mix.export_model


def test_a_launchers_variables_silence_no_command_that_works_alone():
    variables = os.environ | {"RANK": "1", "WORLD_SIZE": "2"}
    assert b"mlp-nvfp4" in subprocess.check_output([sys.executable, "-m", "fp4mix", "recipes"], env=variables)


def test_a_stray_rank_silences_no_export_and_a_bad_world_size_is_refused(tiny, monkeypatch, capsys):
    line = ["export", str(tiny("llama")), "out", "--rounding", "max"]
    monkeypatch.setenv("RANK", "1")
    for size, status, said in [("two", 2, "WORLD_SIZE is 'two'"), ("", 0, "Wrote and verified")]:
        join_ranks.cache_clear()
        monkeypatch.setenv("WORLD_SIZE", size)
        assert run(line) == status and said in "".join(capsys.readouterr())
