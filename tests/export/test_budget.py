import itertools
import json
import re
import subprocess
import sys

import numpy as np
import pytest
import yaml

from fp4mix import export_model, plan_export, run_batch
from fp4mix.calibration.sensitivity import SensitivityPass
from fp4mix.cli import run
from fp4mix.errors import InputError
from fp4mix.recipes.budget import Group
from fp4mix.recipes.budget_solver import choose_formats
from tests.support.decode import read_tensors
from tests.support.exports import write_recipe
from tests.support.ranks import two_ranks

QUICK = {"samples": 2, "seq_len": 24, "rounding": "search"}
FLAGS = ["--samples", "2", "--seq-len", "24", "--rounding", "search"]
# The tiny Llama takes about 0.31 MB in NVFP4, 0.45 MB in FP8 and 0.79 MB in BF16.
SIZE = 400_000


class Stop(BaseException):
    """Stands for a kill."""


def file_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def model_files(folder):
    return {
        path.name: path.read_bytes() for path in folder.iterdir() if re.match("model|config|hf_", path.name)
    }


def algorithms(folder):
    layers = json.loads((folder / "config.json").read_text())["quantization_config"]["quantized_layers"]
    return {name: layer["quant_algo"] for name, layer in layers.items()}


def smallest_size(source, **options):
    with pytest.raises(InputError, match="smallest possible size") as refusal:
        plan_export(source, target_size=1000, **options)
    return int(re.search(r"--target-size (\d+)", str(refusal.value))[1])


@pytest.fixture
def stages(monkeypatch):
    """The stages of measuring that have run."""
    seen, run_stage = [], SensitivityPass._run_stage

    def counted(self, stage, found):
        seen.append(stage)
        return run_stage(self, stage, found)

    monkeypatch.setattr(SensitivityPass, "_run_stage", counted)
    return seen


@pytest.fixture(scope="module")
def fitted(tiny, tmp_path_factory):
    return export_model(
        tiny("llama"), tmp_path_factory.mktemp("fitted") / "out", target_size=SIZE, **QUICK
    ).output


@pytest.mark.parametrize("seed", range(6))
def test_the_solver_finds_what_trying_every_choice_finds(seed, capfd):
    random = np.random.default_rng(seed)
    groups, losses = [], {}
    for number in range(6):
        size, loss = int(random.integers(10**3, 10**8)), 10 ** random.uniform(-6, -2)
        groups.append(
            Group(str(number), (), {"nvfp4-w4a16": 9 * size, "fp8": 16 * size, "bf16": 32 * size}, False)
        )
        losses[str(number)] = {"nvfp4-w4a16": loss, "fp8": loss * random.uniform(0.05, 1.3)}

    def totals(names):
        pairs = list(zip(groups, names, strict=True))
        extra = sum(group.sizes[name] - group.sizes["nvfp4-w4a16"] for group, name in pairs)
        return extra, sum(losses[group.name].get(name, 0) for group, name in pairs)

    every = [
        totals(names) for names in itertools.product(groups[0].sizes, repeat=6) if set(names) != {"bf16"}
    ]
    for share in (0, 0.1, 0.4, 0.8, 2):
        spare = int(share * max(every)[0])
        extra, loss = totals(choose_formats(groups, losses, spare).values())
        assert extra <= spare
        assert loss == pytest.approx(min(loss for extra, loss in every if extra <= spare), rel=1e-3)
    assert capfd.readouterr().out == ""


def test_the_files_fill_the_size_and_nothing_is_left_beside_them(fitted):
    assert 0.95 * SIZE < file_bytes(fitted) <= SIZE
    assert set(algorithms(fitted).values()) == {"W4A16_NVFP4", "FP8"}
    assert [path.name for path in fitted.parent.iterdir()] == ["out"]


def test_the_bits_go_where_the_damage_would_be(tiny, tmp_path):
    def mute(layer):
        def edit(tensors):
            for module in ("mlp.down_proj", "self_attn.o_proj"):
                tensors[f"model.layers.{layer}.{module}.weight"] *= 1e-3

        return edit

    for muted in (0, 1):
        out = export_model(
            tiny("llama", edit=mute(muted)), tmp_path / str(muted), target_size=SIZE, **QUICK
        ).output
        by_layer = [
            [algo for name, algo in algorithms(out).items() if f".{n}." in name] for n in (muted, 1 - muted)
        ]
        assert by_layer[0] == ["W4A16_NVFP4"] * 7
        assert by_layer[1].count("W4A16_NVFP4") <= 3


@pytest.mark.parametrize(
    ("kind", "rounding"),
    [
        ("llama", "search"),
        pytest.param("bolt", "gptq", marks=pytest.mark.slow),
        *(
            pytest.param(kind, "weighted", marks=pytest.mark.slow)
            for kind in ("granitemoe", "gemma4", "qwen2_moe")
        ),
    ],
)
def test_the_recipe_in_the_output_reproduces_it(tiny, tmp_path, kind, rounding):
    size = int(1.3 * smallest_size(tiny(kind)))
    first = export_model(
        tiny(kind), tmp_path / "first", target_size=size, **QUICK | {"rounding": rounding}
    ).output
    assert 0.95 * size < file_bytes(first) <= size
    recipe = first / "fp4mix-recipe.yaml"
    assert "target_size" not in yaml.safe_load(recipe.read_text())
    assert model_files(export_model(tiny(kind), tmp_path / "again", recipe=recipe).output) == model_files(
        first
    )


def test_the_smallest_size_is_exact_with_many_shards_too(tiny, tmp_path, capsys):
    source, out = tiny("llama"), tmp_path / "out"
    size = smallest_size(source, shard_size="40kB")
    command = ["export", str(source), str(out), *FLAGS, "--shard-size", "40kB", "--target-size"]
    assert run([*command, str(size - 1)]) == 2
    assert f"{size:,} bytes" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())
    assert run([*command, str(size), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["output_bytes"] < file_bytes(out) == size


def test_a_byte_less_than_a_choice_takes_gives_another(tiny, tmp_path, stages):
    size = SIZE
    for _ in range(4):
        out = export_model(tiny("llama"), tmp_path / "out", target_size=size, overwrite=True, **QUICK).output
        assert 0.95 * size < file_bytes(out) <= size
        size = file_bytes(out) - 1
    assert stages.count(0) == 1


def test_with_room_to_spare_one_group_is_still_quantized(tiny, tmp_path):
    result = export_model(tiny("llama"), tmp_path / "out", target_size="1GB", **QUICK)
    assert 1 <= len(algorithms(result.output)) <= 3
    assert any("at least one" in warning for warning in result.warnings)


def test_a_recipes_bf16_rules_and_kinds_of_format_hold(tiny, tmp_path):
    recipe = write_recipe(
        tmp_path,
        {"match": ["*.0.self_attn.q_proj", "lm_head"], "format": "bf16"},
        {"component": "mlp", "format": "nvfp4-w4a4"},
        target_size="480kB",
    )
    result = export_model(tiny("llama"), tmp_path / "out", recipe=recipe, **QUICK)
    found = algorithms(result.output)
    assert file_bytes(result.output) <= 480_000
    assert not [name for name in found if re.search(r"0\.self_attn\.[qkv]|lm_head", name)]
    assert "NVFP4" in found.values()
    assert "W4A16_NVFP4" not in [algo for name, algo in found.items() if "mlp" in name]
    assert any("no rule reaches" in warning and "attention" in warning for warning in result.warnings)
    assert smallest_size(tiny("llama"), recipe=recipe) > smallest_size(tiny("llama")) + 100_000


def test_a_format_that_vllm_cannot_load_is_not_offered(tiny, tmp_path):
    source = tiny("llama", intermediate_size=200)
    out = export_model(source, tmp_path / "out", target_size=smallest_size(source), **QUICK).output
    assert {name for name, algo in algorithms(out).items() if algo == "FP8"} == {
        f"model.layers.{layer}.mlp.down_proj" for layer in (0, 1)
    }


def test_what_cannot_be_fitted_is_refused(tiny, tmp_path):
    with pytest.raises(InputError, match="for vLLM recipes"):
        plan_export(tiny("llama"), recipe="rocmfp4-fast", target_size="1MB")
    with pytest.raises(InputError, match="needs measurements"):
        plan_export(tiny("llama", model_type="olmo9"), target_size="1MB")
    with pytest.raises(InputError, match="leaves nothing"):
        plan_export(
            tiny("llama"), recipe=write_recipe(tmp_path, {"match": "*", "format": "bf16"}), target_size=SIZE
        )


def test_a_damaged_source_is_named_and_leaves_nothing(tiny, tmp_path):
    def damage(tensors):
        tensors["model.layers.1.mlp.up_proj.weight"][3, 4] = np.nan

    with pytest.raises(InputError, match=r"layers\.1\.mlp\.up_proj\.weight holds NaN"):
        export_model(tiny("llama", edit=damage), tmp_path / "out", target_size=SIZE, **QUICK)
    assert not any(tmp_path.iterdir())


def test_plan_gives_the_range_without_torch(tiny):
    code = (
        "import sys; from fp4mix.cli import run; run(['plan', sys.argv[1], '--target-size', '400kB']); "
        "assert not {'torch', 'numba', 'scipy', 'transformers'} & set(sys.modules)"
    )
    text = subprocess.run(
        [sys.executable, "-c", code, tiny("llama")], check=True, capture_output=True, text=True
    ).stdout
    assert f"smallest choice, with weight files of {smallest_size(tiny('llama')):,} bytes" in text


@pytest.mark.parametrize(
    "activity",
    [
        "measuring layer 2 of 2, forward",
        "measuring layer 2 of 2, backward",
        "measuring layer 1 of 2, backward",
        "head",
    ],
)
def test_a_rerun_repeats_no_stage_and_gives_the_same_files(tiny, tmp_path, fitted, stages, activity):
    def stop(doing, finished):
        if doing == activity:
            raise Stop

    with pytest.raises(Stop):
        export_model(tiny("llama"), tmp_path / "out", target_size=SIZE, progress=stop, **QUICK)
    out = export_model(tiny("llama"), tmp_path / "out", target_size=SIZE, **QUICK).output
    assert stages == list(range(8))
    assert model_files(out) == model_files(fitted)
    assert (out / "fp4mix-sensitivity.json").read_text() == (fitted / "fp4mix-sensitivity.json").read_text()
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_damaged_work_and_other_samples_are_measured_afresh(tiny, tmp_path, fitted, stages):
    def stop(doing, finished):
        if doing.endswith("backward"):
            raise Stop

    with pytest.raises(Stop):
        export_model(tiny("llama"), tmp_path / "out", target_size=SIZE, progress=stop, **QUICK)
    next(tmp_path.glob("*partial/**/1/hidden")).write_bytes(b"cut")
    out = export_model(tiny("llama"), tmp_path / "out", target_size=SIZE, **QUICK).output
    assert model_files(out) == model_files(fitted)
    export_model(tiny("llama"), out, target_size=SIZE, overwrite=True, **QUICK | {"samples": 3})
    assert stages.count(0) == 3


def test_a_batch_measures_once_and_a_finished_one_never(tiny, tmp_path, fitted, stages):
    jobs = [{"output": str(tmp_path / str(size)), "target_size": size} for size in (350_000, SIZE)]
    defaults = {"source": str(tiny("llama")), **QUICK}
    (tmp_path / "jobs.yaml").write_text(yaml.safe_dump({"defaults": defaults, "jobs": jobs}))
    run_batch(tmp_path / "jobs.yaml")
    assert model_files(tmp_path / str(SIZE)) == model_files(fitted)
    assert file_bytes(tmp_path / "350000") <= 350_000
    written = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/*")}
    skipped = run_batch(tmp_path / "jobs.yaml").jobs[1]
    assert skipped.output_bytes == sum(array.nbytes for array in read_tensors(fitted).values())
    assert stages.count(0) == 1
    assert {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/*")} == written


@pytest.mark.slow
def test_a_streamed_source_is_never_on_disk_whole(tiny, tmp_path, hub):
    source, held = tiny("llama", num_hidden_layers=8, shards=12), []
    hub.publish("acme/tiny", source)

    def count(doing, finished):
        held.append(len(list(tmp_path.glob("streamed.fp4mix-partial/downloads-0/*/*.safetensors"))))

    options = {"target_size": "1MB", **QUICK}
    streamed = export_model(
        "acme/tiny", tmp_path / "streamed", stream_download=True, progress=count, **options
    )
    assert 0 < max(held) <= 7
    assert model_files(streamed.output) == model_files(
        export_model(source, tmp_path / "local", **options).output
    )
    assert not list(tmp_path.glob("*partial"))


@pytest.mark.slow
def test_two_processes_measure_what_one_does(tiny, tmp_path, fitted):
    ranks = two_ranks("export", tiny("llama"), tmp_path / "out", *FLAGS, "--target-size", str(SIZE))
    assert [status for _, _, status in ranks] == [0, 0], ranks
    one, two = (
        json.loads((out / "fp4mix-sensitivity.json").read_text())["kld"] for out in (fitted, tmp_path / "out")
    )
    for group, losses in one.items():
        assert two[group] == pytest.approx(losses, rel=0.01)
    assert read_tensors(tmp_path / "out").keys() == read_tensors(fitted).keys()
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
