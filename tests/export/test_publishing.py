"""Replacing an output loses nothing of the user's, and a kill at any point of it is mended by the rerun."""

import os
import random
import shutil

import pytest
import yaml

from fp4mix import InputError, export_model, run_batch, upload_checkpoint, verify_checkpoint
from fp4mix.cli import run
from fp4mix.output.manifest import MANIFEST_NAME
from tests.support.exports import contents, edit_json, write_recipe, write_samples
from tests.support.kills import restore, state_of, states_after_kills

MAX, SEARCH = {"rounding": "max"}, {"rounding": "search"}
Q8, FAST = MAX | {"recipe": "rocmfpx-q8"}, MAX | {"recipe": "rocmfp4-fast"}
MINE = {"notes.txt": b"mine", ".git/HEAD": b"ref", "docs/mine/todo.md": b"later", "other.gguf": b"theirs"}


@pytest.fixture(scope="module")
def source(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny("llama", num_hidden_layers=1), tmp_path_factory.mktemp("nested") / "model")
    (folder / "docs").mkdir()
    (folder / "docs/usage.md").write_text("The source's.")
    return folder


def add(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def batch(source, out, *jobs, dry_run=False):
    path = out.with_name("jobs.yaml")
    path.write_text(yaml.safe_dump({"defaults": {"source": str(source), "output": out.name}, "jobs": jobs}))
    return run_batch(path, dry_run=dry_run).jobs


def overwrite(source, out, options):
    return export_model(source, out, overwrite=True, **options)


def rerun_batch(source, out, options):
    assert batch(source, out, options)[0].status == "done"


@pytest.mark.parametrize("replace", [overwrite, rerun_batch])
@pytest.mark.parametrize("old", [MAX | {"shard_size": "100kB"}, Q8])
def test_only_what_the_manifest_lists_is_replaced(source, tmp_path, replace, old):
    new = {"recipe": old.get("recipe")} | SEARCH
    clean = contents(export_model(source, tmp_path / "clean", **new).output)
    out = export_model(source, tmp_path / "out", **old).output
    add(out, MINE)
    (out / "link").symlink_to(tmp_path / "clean")
    replace(source, out, new)
    assert contents(out) == clean | MINE
    assert contents(out / "link") == clean
    assert verify_checkpoint(out).problems == []


def test_kept_files_are_named_and_stay_out_of_an_upload(hub, source, tmp_path):
    out = export_model(source, tmp_path / "out", **MAX).output
    add(out, MINE | {"adapter_config.json": b"{}"})
    assert "adapter_config.json, notes.txt, other.gguf, which" in overwrite(source, out, SEARCH).warnings[-1]
    upload_checkpoint(out, "acme/a")
    assert hub.repos["acme/a"].files.keys().isdisjoint({*MINE, "adapter_config.json"})


def test_the_commands_own_inputs_stay_even_if_an_export_wrote_them(source, tmp_path):
    out = tmp_path / "out"
    nested = shutil.copytree(source, tmp_path / "model")
    write_recipe(nested, ("*.mlp.*", "fp8"))
    export_model(nested, out, **MAX)
    options = write_samples(out) | MAX | {"recipe": out / "recipe.yaml"}
    inputs = {name: (out / name).read_bytes() for name in ("recipe.yaml", "samples.jsonl")}
    assert overwrite(source, out, options).calibration_tokens
    assert inputs.items() <= contents(out).items()


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        (MAX, SEARCH, "README.md"),
        (MAX, SEARCH, "tokenizer_config.json"),
        (MAX, SEARCH, "model-00002-of-00002.safetensors"),
        (Q8, FAST, "model-Q4_0_ROCMFP4_FAST.gguf"),
        (MAX, SEARCH, "model-00001-of-00001.safetensors"),
        (MAX, SEARCH, "model.safetensors"),
        (Q8, FAST, "LICENSE"),
    ],
)
def test_what_is_the_users_and_in_the_way_is_refused_or_else_renamed(
    source, tmp_path, caplog, old, new, name
):
    out = export_model(source, tmp_path / "out", **old).output
    with (out / name).open("a") as file:
        file.write("Mine.")
    add(out, {f"{name}.kept-1": b"older"})
    before = contents(out)
    error = batch(source, out, new, dry_run=True)[0].error
    assert f"{name} is in the way" in error and "overwrite: true" in error
    with pytest.raises(InputError, match="--overwrite"):
        export_model(source, out, **new)
    assert contents(out) == before
    overwrite(source, out, new)
    assert [(out / f"{name}.kept-{number}").read_bytes() for number in (1, 2)] == [b"older", before[name]]
    assert f"kept as {name}.kept-2" in caplog.text
    assert verify_checkpoint(out).problems == []


def test_a_batch_names_a_cut_short_file_and_mends_it_once_it_is_deleted(source, tmp_path):
    out = export_model(source, tmp_path / "out", **Q8).output
    [path], clean = out.glob("*.gguf"), contents(out, "*.gguf")
    os.truncate(path, 1000)
    assert "delete it if it is only damaged" in batch(source, out, Q8)[0].error
    path.unlink()
    rerun_batch(source, out, Q8)
    assert contents(out, "*.gguf") == clean


def test_verify_finds_a_whole_model_beside_the_shards(source, tmp_path):
    out = export_model(source, tmp_path / "out", **MAX).output
    shutil.copy(source / "model.safetensors", out)
    assert "transformers loads it instead" in " ".join(verify_checkpoint(out).problems)


def test_nothing_is_removed_or_written_through_a_link(source, tmp_path):
    out, disk = export_model(source, tmp_path / "out", **MAX).output, tmp_path / "disk"
    disk.mkdir()
    for name in ("docs", "model-00001-of-00001.safetensors"):
        (out / name).symlink_to((out / name).rename(disk / name))
    (disk / "docs/usage.md").write_text("Mine.")
    before = contents(disk)
    overwrite(source, out, SEARCH)
    assert contents(disk) == before
    assert verify_checkpoint(out).problems == []


def test_without_a_readable_manifest_nothing_that_differs_is_removed(source, tmp_path):
    out = export_model(source, tmp_path / "out", shard_size="100kB", **MAX).output
    before = contents(out, "*.safetensors")
    add(out, MINE | {MANIFEST_NAME: b"{"})
    assert "not valid JSON" in batch(source, out, SEARCH)[0].error
    assert batch(source, out, SEARCH | {"overwrite": True})[0].status == "done"
    assert {*before.values(), *MINE.values()} <= {*contents(out).values()}
    assert not list(out.glob("tokenizer*kept*"))
    assert verify_checkpoint(out).problems == []


def test_a_later_versions_export_is_not_replaced(source, tmp_path):
    out = export_model(source, tmp_path / "out", **MAX).output
    edit_json(out / MANIFEST_NAME, lambda manifest: manifest.update(version=99))
    with pytest.raises(InputError, match="Upgrade"):
        overwrite(source, out, SEARCH)


def test_the_users_things_at_the_work_folders_name_stay(source, tmp_path, capsys):
    add(tmp_path, {"a.fp4mix-partial": b"mine", "b.fp4mix-partial/notes.txt": b"mine"})
    inside = shutil.copytree(source, tmp_path / "c.fp4mix-partial/variant-vllm")
    before = contents(tmp_path)
    for model, out, status in [(source, "a", 2), (source, "b", 0), (inside, "c", 2), (source, "d" * 250, 2)]:
        assert run(["export", str(model), str(tmp_path / out), "--rounding", "max"]) == status
    assert before.items() <= contents(tmp_path).items()


SCENARIOS = {
    "fresh": ([], lambda source, out: export_model(source, out, **MAX)),
    "overwrite": ([MAX | {"shard_size": "200kB"}], lambda source, out: overwrite(source, out, MAX)),
    "a preset joins": ([Q8], lambda source, out: export_model(source, out, **FAST)),
    "batch": ([Q8], lambda source, out: batch(source, out, Q8 | SEARCH, FAST)),
}


def kill_everywhere(source, root, scenario):
    """Runs the scenario's command once. Returns it, and the states that kills could have left."""
    earlier, command = SCENARIOS[scenario]
    out, chance = root / "out", random.Random(scenario)
    for options in earlier:
        export_model(source, out, **options)
        add(out, MINE | {f"data/{chance.random()}": chance.randbytes(9)})
        with (out / "README.md").open("a") as card:
            card.write("My words.")

    def is_finishing(state):
        return any(name.endswith("/files/LICENSE") for name in state)

    with states_after_kills(root, chance, is_finishing) as states:
        command(source, out)
    return command, states


@pytest.mark.parametrize(
    "scenario",
    [pytest.param(name, marks=() if name == "overwrite" else pytest.mark.slow) for name in SCENARIOS],
)
def test_a_kill_at_any_file_operation_is_mended_by_the_rerun(source, tmp_path, scenario):
    out = tmp_path / "out"
    command, states = kill_everywhere(source, tmp_path, scenario)
    clean = state_of(tmp_path)
    mine = {name: held for name, held in states[0].items() if name.startswith("out/data/")}
    mine |= {f"out/{name}": data for name, data in MINE.items() if mine}
    assert len(states) > 20 and mine.items() <= clean.items()
    for state in states:
        restore(tmp_path, state)
        assert mine.items() <= state.items()
        assert not mine or any(b"My words." in data for data in contents(out, "README*").values())
        if (out / MANIFEST_NAME).exists():
            assert verify_checkpoint(out).problems == []
        elif (out / "config.json").exists():
            # A server would load it, so it is all one export.
            held = {name: data for name, data in state.items() if name.startswith("out/model")}
            assert held in [
                {name: data for name, data in whole.items() if name.startswith("out/model")}
                for whole in (states[0], clean)
            ]
        command(source, out)
        assert state_of(tmp_path) == clean


@pytest.mark.parametrize("since", ["nothing", "added", "deleted"])
def test_a_half_published_export_meets_what_happened_since(source, tmp_path, since):
    out, (_, states) = tmp_path / "out", kill_everywhere(source, tmp_path, "overwrite")
    weights = contents(out, "*.safetensors")
    restore(tmp_path, [state for state in states if "out/tokenizer.json" not in state][-1])
    assert batch(source, out, MAX, dry_run=True)[0].status == "planned"
    if since == "added":
        add(out, {"tokenizer.json": b"mine"})
    elif since == "deleted":
        shutil.rmtree(out)
    stages = []
    overwrite(source, out, MAX | {"progress": lambda stage, _: stages.append(stage)})
    assert ("head" in stages) == (since == "deleted")
    assert contents(out, "*.safetensors") == weights and verify_checkpoint(out).problems == []
    assert since != "added" or (out / "tokenizer.json.kept-1").read_bytes() == b"mine"
    assert sorted(os.listdir(tmp_path)) == ["jobs.yaml", "out"]
