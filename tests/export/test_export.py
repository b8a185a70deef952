"""Whole exports without data: what is written, what is left alone, and where it may go."""

import json
import os
import shutil
from collections import namedtuple

import numpy as np
import pytest
from safetensors import safe_open

from fp4mix import Fp4mixError, InputError, export_model, plan_export
from fp4mix.cli import run
from fp4mix.export import remaining, resources
from fp4mix.export.job import prepare
from fp4mix.export.options import ExportOptions
from fp4mix.export.run import run_jobs
from fp4mix.export.targets.vllm import VllmTarget
from fp4mix.export.workspace import locked
from fp4mix.ranks import Ranks
from tests.support.decode import decode, read_tensors, split_experts
from tests.support.exports import contents, copy_of, edit_json, write_recipe
from tests.support.tiny_models import KINDS


def as_bytes(tensors):
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in tensors.items()}


@pytest.mark.parametrize("kind", KINDS)
def test_every_family_decodes_close_to_its_source_and_keeps_the_rest(tiny, tmp_path, kind):
    def add_oddities(tensors):
        tensors["something.else"] = np.arange(6, dtype=np.float32).reshape(2, 3)

    source = tiny(kind, edit=add_oddities, mtp=kind in ("bolt", "nemotron_h"))
    out = export_model(source, tmp_path / "out", recipe="mlp-nvfp4", rounding="max").output
    stored, original = read_tensors(out), read_tensors(source)
    decoded, wanted = decode(out), split_experts(decode(source))
    assert decoded.keys() == wanted.keys()
    rounded = {name for name in wanted if f"{name}_scale" in stored}
    assert rounded
    assert not any(word in name for name in rounded for word in ("mtp", "vision", "attn", "gate.", "router"))
    for name in rounded:
        assert 0.05 < np.linalg.norm(decoded[name] - wanted[name]) / np.linalg.norm(wanted[name]) < 0.12
    kept = wanted.keys() - rounded
    assert as_bytes({name: stored[name] for name in kept}) == as_bytes(
        {name: original[name] for name in kept}
    )


def test_fused_partners_in_different_shards_share_a_global_scale(tiny, tmp_path):
    source = tiny("llama", shards=12)
    where = json.loads((source / "model.safetensors.index.json").read_text())["weight_map"]
    recipe = write_recipe(tmp_path, ("*_proj", "nvfp4-w4a16"))
    stored = read_tensors(export_model(source, tmp_path / "out", recipe=recipe, rounding="max").output)
    original = decode(source)
    for partners in (["self_attn.q", "self_attn.k", "self_attn.v"], ["mlp.gate", "mlp.up"], ["mlp.down"]):
        names = [f"model.layers.1.{partner}_proj.weight" for partner in partners]
        amax = max(np.abs(original[name]).max() for name in names)
        assert {float(stored[f"{name}_scale_2"]) for name in names} == {float(amax / np.float32(2688))}
    assert where["model.layers.1.mlp.gate_proj.weight"] != where["model.layers.1.mlp.up_proj.weight"]


@pytest.mark.parametrize("width", [64, 128])  # The stacked gate and up, or the down projection, is square.
def test_stacked_experts_give_the_bytes_of_separate_ones(tiny, tmp_path, width):
    stacked = tiny("qwen3_moe", stacked=True, moe_intermediate_size=width)
    separate = tiny(
        "qwen3_moe",
        moe_intermediate_size=width,
        edit=lambda tensors: tensors.update(split_experts(decode(stacked))),
    )
    export_model(stacked, tmp_path / "a", rounding="search")
    export_model(separate, tmp_path / "b", rounding="search")
    assert as_bytes(read_tensors(tmp_path / "a")) == as_bytes(read_tensors(tmp_path / "b"))


def test_stacked_experts_that_are_kept_stay_stacked(tiny, tmp_path):
    recipe = write_recipe(tmp_path, {"component": "experts", "layers": "0", "format": "nvfp4-w4a16"})
    out = export_model(tiny("granitemoe"), tmp_path / "out", recipe=recipe, rounding="max").output
    name = "model.layers.1.block_sparse_moe.input_linear.weight"
    assert as_bytes(read_tensors(out))[name] == as_bytes(read_tensors(tiny("granitemoe")))[name]


def test_large_matrices_in_runs_and_small_shards_give_the_same_tensors(tiny, tmp_path, monkeypatch):
    recipe = write_recipe(tmp_path, ("*.mlp.*", "nvfp4-w4a16"), ("*", "fp8-dynamic"))
    whole = export_model(tiny("llama"), tmp_path / "whole", recipe=recipe, rounding="search").output
    monkeypatch.setattr(remaining, "_RUN_ELEMENTS", 1000)
    monkeypatch.setattr(remaining, "_HELD_ELEMENTS", 1000)
    cut = export_model(
        tiny("llama"), tmp_path / "cut", recipe=recipe, rounding="search", shard_size="100kB"
    ).output
    assert as_bytes(read_tensors(cut)) == as_bytes(read_tensors(whole))
    index = json.loads((cut / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(index.values())) > 2
    for shard in set(index.values()):
        with safe_open(cut / shard, "numpy") as file:
            assert set(file.keys()) == {name for name in index if index[name] == shard}


@pytest.mark.parametrize("rounding", ["max", "gptq"])
@pytest.mark.parametrize(("module", "value"), [("mlp.up_proj", np.inf), ("self_attn.q_proj", np.nan)])
def test_a_weight_that_is_not_finite_is_refused_by_name(tiny, tmp_path, rounding, module, value):
    def spoil(tensors):
        tensors[f"model.layers.1.{module}.weight"][3, 5] = value

    with pytest.raises(InputError, match=rf"model\.layers\.1\.{module}\.weight holds NaN or Inf"):
        export_model(tiny("llama", edit=spoil), tmp_path / "out", rounding=rounding, samples=2, seq_len=16)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("rounding", ["max", "search", "gptq"])
def test_a_zero_matrix_decodes_to_zeros(tiny, tmp_path, rounding):
    name = "model.layers.0.mlp.down_proj.weight"
    source = tiny("llama", edit=lambda tensors: tensors[name].fill(0))
    out = export_model(source, tmp_path / "out", rounding=rounding, samples=2, seq_len=16).output
    assert not decode(out)[name].any()


def test_side_files_become_real_identical_files_and_stale_weights_stay_behind(tiny, tmp_path):
    blobs = copy_of(tiny("bolt"), tmp_path)
    edit_json(blobs / "config.json", lambda config: config.update(unheard_of={"é": [1.5, None]}))
    (blobs / "templates").mkdir()
    (blobs / "templates" / "tools.jinja").write_text("{{ tools }}")
    stale = [
        "pytorch_model.bin",
        "pytorch_model.bin.index.json",
        "model-00009-of-00009.safetensors",
        "a.gguf",
    ]
    for name in stale:
        (blobs / name).write_text("old")
    snapshot = shutil.copytree(blobs, tmp_path / "snapshot", copy_function=os.symlink)
    before = contents(blobs)

    result = export_model(snapshot, tmp_path / "out", recipe="mlp-nvfp4", rounding="max")
    written = contents(result.output)
    assert contents(blobs) == before
    assert not any(path.is_symlink() for path in result.output.rglob("*"))
    assert not written.keys() & set(stale)
    rewritten = {"config.json", "README.md", "ultra_v3_reasoning_parser.py", *stale}
    for name in before.keys() - rewritten:
        assert name.startswith("model") or written[name] == before[name]
    assert written["SOURCE_README.md"] == before["README.md"]
    config = json.loads(written["config.json"])
    del config["quantization_config"]
    assert config == json.loads(before["config.json"])
    assert "replaces the source's copy" in " ".join(result.warnings)
    assert b"ultra_v3" in written["ultra_v3_reasoning_parser.py"] != before["ultra_v3_reasoning_parser.py"]
    assert not any(str(tmp_path).encode() in data for data in written.values())


def test_a_training_runs_files_and_paths_are_not_published(tiny, tmp_path):
    source = copy_of(tiny("llama"), tmp_path)
    edit_json(source / "config.json", lambda config: config.update(_name_or_path=str(tmp_path / "run7")))
    for name in ("checkpoint-500/config.json", "wandb/latest/notes", "train.log", "trainer_state.json"):
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_text(str(tmp_path))
    written = contents(export_model(source, tmp_path / "out", rounding="max").output)
    assert [name for name, data in written.items() if str(tmp_path).encode() in data] == []
    assert json.loads(written["config.json"])["_name_or_path"] == "run7"
    assert run(["verify", str(tmp_path / "out"), "--source", str(source)]) == 0


def test_what_a_server_would_miss_is_pointed_out(tiny, tmp_path):
    source = copy_of(tiny("bolt"), tmp_path)
    assert not any("lacks" in note or "no tokenizer" in note for note in plan_export(source).warnings)
    for name in ("tokenizer.json", "configuration_nemotron_h_puzzle.py"):
        (source / name).unlink()
    notes = " ".join(plan_export(source).warnings)
    assert "has no tokenizer" in notes
    assert "lacks configuration_nemotron_h_puzzle.py" in notes


def test_a_recipe_can_keep_the_sources_parser(tiny, tmp_path):
    recipe = write_recipe(tmp_path, ("*.experts.*", "nvfp4-w4a16"), reasoning_parser="none", rounding="max")
    out = export_model(tiny("bolt"), tmp_path / "out", recipe=recipe).output
    assert contents(out, "ultra*") == contents(tiny("bolt"), "ultra*")


def test_an_existing_output_is_replaced_only_when_asked_and_only_if_ours(tiny, tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    export_model(tiny("llama"), out, rounding="max", shard_size="100kB")
    first = contents(out)
    with pytest.raises(InputError, match="--overwrite"):
        export_model(tiny("llama"), out, rounding="search")
    assert contents(out) == first
    export_model(tiny("llama"), out, rounding="search", overwrite=True)
    assert list(contents(out, "*.safetensors")) == ["model-00001-of-00001.safetensors"]

    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "thesis.txt").write_text("years of work")
    for path in (tmp_path / "mine", tmp_path / "mine" / "thesis.txt"):
        with pytest.raises(InputError, match="not an export of fp4mix"):
            export_model(tiny("llama"), path, rounding="max", overwrite=True)
    assert contents(tmp_path / "mine") == {"thesis.txt": b"years of work"}
    assert {path.name for path in tmp_path.iterdir()} == {"out", "mine"}


@pytest.mark.parametrize("place", ["source", "source/inside", ".", "link/inside"])
def test_the_source_is_never_written_to(tiny, tmp_path, place):
    source = copy_of(tiny("llama"), tmp_path)
    (tmp_path / "link").symlink_to(source)
    with pytest.raises(InputError, match="overlap"):
        export_model(source, tmp_path / place, rounding="max", overwrite=True)
    assert contents(source) == contents(tiny("llama"))


def test_too_little_disk_or_memory_is_found_at_the_start(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "free")(100_000))
    with pytest.raises(InputError, match=r"needs .* on the disk of .* 100\.0 kB free"):
        export_model(tiny("llama"), tmp_path / "out", rounding="max")
    monkeypatch.setattr(resources, "memory_limit", lambda: 10**8)
    with pytest.raises(InputError, match="of memory, and this machine allows 100"):
        export_model(tiny("llama"), tmp_path / "new/folders/out", rounding="max")
    assert not list(tmp_path.iterdir())


def test_jobs_that_share_a_pass_must_fit_the_disk_together(tiny, tmp_path, monkeypatch):
    room = int(1.5 * plan_export(tiny("llama"), rounding="max").disk_bytes)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "free")(room))
    opened, options = {}, {"source": tiny("llama"), "rounding": "max"}
    jobs = [prepare(ExportOptions.of(output=tmp_path / name, **options), Ranks(), opened) for name in "ab"]
    (_, first), (_, second) = run_jobs(jobs, Ranks())
    assert first.output == tmp_path / "a"
    assert "With the jobs before it" in str(second)


def test_two_runs_cannot_write_one_output(tiny, tmp_path):
    with locked(tmp_path / "out"), pytest.raises(InputError, match="Another run is writing"):
        export_model(tiny("llama"), tmp_path / "out", rounding="max")


def test_what_fails_verification_is_not_published_and_the_old_export_stays(tiny, tmp_path, monkeypatch):
    out = export_model(tiny("llama"), tmp_path / "out", rounding="max").output
    before, store = contents(out), VllmTarget.store

    def forget_scales(self, writer, entry, piece):
        piece.parts.pop("weight_scale_2", None)
        store(self, writer, entry, piece)

    monkeypatch.setattr(VllmTarget, "store", forget_scales)
    with pytest.raises(Fp4mixError, match=r"(?s)failed its own verification.*weight_scale_2"):
        export_model(tiny("llama"), out, rounding="search", overwrite=True)
    assert contents(out) == before
    assert list(tmp_path.iterdir()) == [out]


def test_the_command_ends_with_a_summary_and_a_serve_line(tiny, tmp_path, capsys):
    out = tmp_path / "my [red]café"
    assert run(["export", str(tiny("llama")), str(out), "--rounding", "MAX"]) == 0
    assert capsys.readouterr().out.endswith(f"vllm serve '{out}'\n")
    assert run(["export", str(tiny("llama")), str(out), "--rounding", "search", "--overwrite", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["output"] == str(out)


@pytest.mark.parametrize(
    "flags",
    [
        ["--rounding", "best"],
        ["--samples", "0"],
        ["--device", "tpu"],
        ["--recipe", "nope"],
        ["--what"],
        ["--recipe", ""],
        ["--calib", ""],
        ["--calib", "a.csv:colum=b"],
    ],
)
def test_a_bad_flag_exits_with_2(tiny, tmp_path, capsys, flags):
    assert run(["export", str(tiny("llama")), str(tmp_path / "out"), *flags]) == 2
    error = capsys.readouterr().err
    assert flags[0].strip("-") in error
    assert "Traceback" not in error


def test_a_folder_in_the_hub_cache_is_known_by_its_repository_and_commit(tiny, tmp_path):
    source = shutil.copytree(tiny("llama"), tmp_path / "models--acme--tiny-7b" / "snapshots" / ("0a" * 20))
    export_model(source, tmp_path / "out", rounding="max")
    card = (tmp_path / "out" / "README.md").read_text()
    assert "base_model: acme/tiny-7b" in card and "# tiny-7b" in card
    assert (
        json.loads((tmp_path / "out/fp4mix-manifest.json").read_text())["source"]["revision"] == source.name
    )
