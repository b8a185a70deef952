"""`verify` on damaged tensors and files. The manifest is gone unless a test says otherwise."""

import json
import os
import re
import shutil
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from fp4mix import Fp4mixError, InputError, export_model, verify_checkpoint
from fp4mix.cli import run
from fp4mix.export.targets.vllm import VllmTarget
from tests.support.damage import (
    INDEX,
    edit_configs,
    edit_tensors,
    remove,
    replace,
    set_byte,
    swap_nibbles,
    unhashed_copy,
)
from tests.support.decode import read_tensors
from tests.support.exports import edit_json, write_recipe, write_samples
from tests.support.tiny_models import KINDS

LAYERS = "language_model.backbone.layers."
MAMBA, MOE, ATTENTION = (f"{LAYERS}{layer}.mixer." for layer in (0, 1, 3))
EXPERT, LAST_EXPERT = f"{MOE}experts.2.up_proj.", f"{LAYERS}6.mixer.experts.5."
KEY_SCALE = f"{ATTENTION}k_proj.k_scale"


@pytest.fixture(scope="module")
def bolt(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bolt")
    export_model(tiny("bolt"), folder / "out", shard_size="300KB", **write_samples(folder))
    return folder / "out"


@pytest.fixture
def copy(bolt, tmp_path):
    return unhashed_copy(bolt, tmp_path)


def everything_in_nvfp4(source, folder):
    export_model(source, folder / "out", recipe=write_recipe(folder, ("*", "nvfp4-w4a16")), rounding="search")
    return unhashed_copy(folder / "out", folder)


def problems(folder, source=None):
    result = verify_checkpoint(folder, source)
    assert result.ok == (not result.problems)
    return "\n".join(result.problems)


def test_an_export_is_sound_with_and_without_its_manifest(bolt, copy, tiny):
    edit_tensors(copy, lambda tensors: None)
    whole, bare = (verify_checkpoint(folder, tiny("bolt")) for folder in (bolt, copy))
    assert (whole.problems, whole.warnings, bare.problems, bare.warnings) == ([], [], [], [])
    assert whole.hashed_files > 10 and bare.hashed_files == 0


def scaled(factor):
    return lambda array: (array.astype(np.float32) * factor).astype(array.dtype)


DAMAGES = {
    "FP8 input scale missing": (
        remove(f"{MAMBA}in_proj.input_scale"),
        f"{MAMBA}in_proj.input_scale is missing",
    ),
    "expert missing": (remove(f"{MOE}experts.2."), f"{MOE}experts.2.* is missing"),
    "last expert missing": (remove(LAST_EXPERT), f"{LAST_EXPERT}* is missing"),
    "all experts missing": (remove(f"{MOE}experts."), f"{MOE}experts.* is missing"),
    "matrix missing": (remove(EXPERT), f"{EXPERT}weight is missing"),
    "only the codes missing": (lambda tensors: tensors.pop(f"{EXPERT}weight"), "scales nothing"),
    "global scale missing": (remove(f"{EXPERT}weight_scale_2"), f"{EXPERT}weight_scale_2 is missing"),
    "all scales missing": (remove(f"{EXPERT}weight_scale"), f"{EXPERT}weight_scale is missing"),
    "last layer missing": (remove(f"{LAYERS}6."), f"{LAYERS}6.* is missing"),
    "two layers missing": (remove(f"{LAYERS}1.", f"{LAYERS}2."), f"{LAYERS}1.* to {LAYERS}2.* is missing"),
    "head missing": (remove("language_model.lm_head"), "lm_head.weight is missing"),
    "block scales as U8": (
        replace(f"{EXPERT}weight_scale", lambda scales: scales.view(np.uint8)),
        f"{EXPERT}weight_scale is U8",
    ),
    "block scales transposed": (replace(f"{EXPERT}weight_scale", np.transpose), "needs F8_E4M3 [96, 4]"),
    "rows cut": (replace(f"{ATTENTION}q_proj.weight", lambda rows: rows[:64]), "implies [128, 128]"),
    "NaN block scale": (set_byte(f"{EXPERT}weight_scale", 0x7F), f"{EXPERT}weight_scale holds NaN in 1 "),
    "negative block scale": (set_byte(f"{EXPERT}weight_scale", 0xB8), "is negative in 1 "),
    "subnormal block scale": (set_byte(f"{EXPERT}weight_scale", 7), "is subnormal in 1 "),
    "block scales never written": (replace(f"{EXPERT}weight_scale", np.zeros_like), "is all zeros"),
    "NaN global scale": (replace(f"{EXPERT}weight_scale_2", scaled(np.nan)), "weight_scale_2 holds nan"),
    "zero input scale": (replace(f"{MAMBA}out_proj.input_scale", scaled(0)), "input_scale holds 0"),
    "infinite FP8 scale": (replace(f"{MAMBA}in_proj.weight_scale", scaled(np.inf)), "weight_scale holds inf"),
    "NaN in FP8": (set_byte(f"{MAMBA}in_proj.weight", 0xFF), f"{MAMBA}in_proj.weight holds NaN"),
    "NaN in a norm": (replace(f"{LAYERS}0.norm.weight", scaled(np.nan)), "0.norm.weight holds NaN"),
    "FP8 stored as BF16": (
        replace(f"{MAMBA}in_proj.weight", lambda codes: codes.astype(ml_dtypes.bfloat16)),
        f"{MAMBA}in_proj.weight is BF16",
    ),
    "stray input scale": (
        replace(f"{EXPERT}input_scale", lambda _: np.float32(0.1)),
        "input_scale is dropped",
    ),
    "one KV scale missing": (remove(KEY_SCALE), f"{KEY_SCALE} is missing"),
    "both KV scales missing": (remove(KEY_SCALE, f"{ATTENTION}v_proj.v_scale"), "v_scale is missing"),
    "zero KV scale": (replace(KEY_SCALE, scaled(0)), f"{KEY_SCALE} holds 0"),
    "default KV scale": (replace(KEY_SCALE, np.ones_like), f"{KEY_SCALE} is 1.0"),
    "KV scale a head": (replace(KEY_SCALE, lambda scale: np.tile(scale, 2)), f"{KEY_SCALE} is F32 [2]"),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_damage_is_named_without_the_source(copy, damage):
    change, expected = DAMAGES[damage]
    edit_tensors(copy, change)
    assert expected in problems(copy)


def zero_a_row(rows):
    rows[np.abs(rows.astype(np.float32)).sum(1).argmax()] = 0
    return rows


def swap_experts(tensors):
    for part in ("weight", "weight_scale", "weight_scale_2"):
        one, other = (f"{MOE}experts.{number}.up_proj.{part}" for number in (1, 2))
        tensors[one], tensors[other] = tensors[other], tensors[one]


BIAS = f"{MOE}gate.e_score_correction_bias"
SUBTLE_DAMAGES = {
    "nibbles swapped": (
        replace(f"{EXPERT}weight", swap_nibbles),
        f"{EXPERT}weight misses the source's by 1.",
    ),
    "experts swapped": (swap_experts, f"{EXPERT}weight misses"),
    "reciprocal scale": (replace(f"{EXPERT}weight_scale_2", np.reciprocal), f"{EXPERT}weight misses"),
    "scale a fifth too large": (replace(f"{EXPERT}weight_scale_2", scaled(1.2)), "times the source's"),
    "FP8 scale a fifth too small": (
        replace(f"{MAMBA}in_proj.weight_scale", scaled(0.8)),
        "in_proj.weight misses",
    ),
    "one row lost": (replace(f"{EXPERT}weight_scale", zero_a_row), "in 1 of its rows"),
    "one bit of a kept tensor": (
        lambda tensors: tensors[BIAS].view(np.uint32).__ixor__(np.uint32([0, 0, 0, 1])),
        f"{BIAS} is not quantized, and differs",
    ),
    "router bias in BF16": (replace(BIAS, lambda bias: bias.astype(ml_dtypes.bfloat16)), f"{BIAS} is BF16"),
    "projector missing": (remove("mlp1.1."), "mlp1.1.weight is missing, and the source has it"),
    "stranger": (
        replace("extra.weight", lambda _: np.ones(3, np.float32)),
        "extra.weight is not in the source",
    ),
}


@pytest.mark.parametrize("damage", SUBTLE_DAMAGES)
def test_damage_that_only_the_source_shows(copy, tiny, damage):
    change, expected = SUBTLE_DAMAGES[damage]
    edit_tensors(copy, change)
    assert problems(copy) == ""
    assert expected in problems(copy, tiny("bolt"))


def test_w4a4_experts_need_input_scales(copy):
    edit_configs(copy, lambda fields: fields["quantized_layers"][f"{MOE}experts"].update(quant_algo="NVFP4"))
    assert f"{EXPERT}input_scale is missing, which NVFP4 needs" in problems(copy)


@pytest.mark.parametrize("kind", KINDS)
def test_any_module_of_the_language_model_is_missed(tiny, tmp_path, kind):
    """One of each name, from the last layer and the last expert that have it."""
    export = everything_in_nvfp4(tiny(kind), tmp_path)
    assert problems(export, tiny(kind)) == ""
    names = sorted(name for name in read_tensors(export) if "_scale" not in name or "scalar" in name)
    names = [name for name in names if not any(word in name for word in ("vision", "mlp1"))]
    if kind == "gemma4":
        names = [name for name in names if ".4.self_attn" not in name and ".5.self_attn" not in name]
    lasts = {
        "".join(c for c in name.replace(".w", ".W") if not c.isdigit()) + name[-9:]: name for name in names
    }
    # Half at a time, so that no layer or expert goes as a whole.
    for half, chosen in enumerate((list(lasts.values())[0::2], list(lasts.values())[1::2])):
        copy = unhashed_copy(export, tmp_path / str(half))
        edit_tensors(copy, remove(*chosen))
        found = problems(copy)
        for name in chosen:
            stem = name.removeprefix("language_model.") if "lm_head" in name else name
            assert f"{stem} is missing" in found or f"{name.rsplit('.', 2)[0]}.* is missing" in found


def test_the_config_counts_experts_and_layers(tiny, tmp_path):
    copy = everything_in_nvfp4(tiny("mixtral"), tmp_path)
    block = "model.layers.1.block_sparse_moe."
    edit_tensors(copy, remove(f"{block}experts.3."))
    edit_tensors(copy, replace(f"{block}gate.weight", lambda router: router[:3]))
    assert f"{block}experts.3.* is missing" in problems(copy)
    edit_json(copy / "config.json", lambda config: config.update(num_hidden_layers=1, num_local_experts=3))
    found = problems(copy)
    assert "layers.0.block_sparse_moe.experts.3.w1.weight has no place" in found
    assert "layers.1.self_attn.q_proj.weight is quantized, and must not be" in found


def test_fused_partners_share_their_global_scale(tiny, tmp_path):
    copy = everything_in_nvfp4(tiny("qwen3_moe"), tmp_path)
    for module in ("self_attn.v_proj", "mlp.experts.1.up_proj"):
        edit_tensors(copy, replace(f"model.layers.0.{module}.weight_scale_2", scaled(1.01)))
    [attention, expert] = sorted(verify_checkpoint(copy).problems, reverse=True)
    assert "v_proj" in attention and "experts.1.gate_proj" in expert and "weight_scale_2" in expert


def test_awkward_weights_are_within_bounds(tiny, tmp_path):
    def edit(tensors):
        tensors["model.layers.0.mlp.up_proj.weight"] *= 1e-7
        tensors["model.layers.0.mlp.down_proj.weight"] *= 0
        tensors["model.layers.1.mlp.up_proj.weight"][3, 5] = 1e6
        tensors["model.layers.1.mlp.down_proj.weight"][:9] *= 1e-5

    source = tiny("llama", edit=edit)
    for number_format in ("nvfp4-w4a16", "fp8", "fp8-dynamic"):
        out, recipe = tmp_path / number_format, write_recipe(tmp_path, ("*", number_format))
        export_model(source, out, recipe=recipe, **write_samples(tmp_path))
        assert problems(out, source) == ""


def test_an_unknown_architecture_is_checked_as_far_as_it_can_be(tiny, tmp_path):
    copy = everything_in_nvfp4(tiny("llama", model_type="novel"), tmp_path)
    result = verify_checkpoint(copy)
    assert result.ok and "'novel'" in result.warnings[0]
    edit_tensors(copy, remove("model.layers.1.mlp.down_proj."))
    assert "lists model.layers.1.mlp.down_proj, which is no quantized module" in problems(copy)


def test_every_damaged_shard_is_named(copy):
    first, second, third = sorted(copy.glob("*.safetensors"))[:3]
    first.unlink()
    os.truncate(second, second.stat().st_size - 1)
    third.write_bytes(b"")
    found = verify_checkpoint(copy).problems
    assert [problem.split()[0] for problem in found] == [first.name, second.name, third.name]


def test_the_index_agrees_with_the_shards(copy):
    edit_json(copy / INDEX, lambda index: index["weight_map"].pop(KEY_SCALE))
    edit_json(copy / INDEX, lambda index: index["weight_map"].update(ghost=index["weight_map"][BIAS]))
    found = problems(copy)
    assert f"puts {KEY_SCALE} in no shard" in found and "puts ghost in" in found
    edit_json(copy / INDEX, lambda index: index["weight_map"].update(ghost="../elsewhere.safetensors"))
    assert problems(copy).startswith("../elsewhere.safetensors is missing")
    (copy / INDEX).unlink()
    assert problems(copy) == f"{INDEX} is missing."


def test_side_files_are_the_sources(copy, tiny):
    (copy / "tokenizer.json").unlink()
    (copy / "SOURCE_README.md").write_text("Another card")
    edit_json(copy / "config.json", lambda config: config["llm_config"].update(routed_scaling_factor=1.0))
    assert sorted(verify_checkpoint(copy, tiny("bolt")).problems) == [
        "SOURCE_README.md differs from the source's.",
        "config.json differs from the source's in: llm_config.routed_scaling_factor.",
        "tokenizer.json is missing, and the source has it.",
    ]


def test_the_manifest_shows_any_change_but_the_cards(bolt, copy):
    manifest = copy / "fp4mix-manifest.json"
    manifest.write_bytes((bolt / manifest.name).read_bytes())
    (copy / "README.md").write_text("Mine")
    (copy / "fp4mix-report.json").unlink()
    assert problems(copy) == ""
    shard = sorted(copy.glob("*.safetensors"))[0]
    data = bytearray(shard.read_bytes())
    data[len(data) // 2] ^= 1
    shard.write_bytes(data)
    (copy / "LICENSE").unlink()
    found = problems(copy)
    assert f"{shard.name} has changed" in found and "LICENSE is missing" in found
    manifest.write_text("{")
    assert re.search(r"fp4mix-manifest.json in copy, line \d+, .*not valid JSON", problems(copy))


def test_a_downloaded_snapshot_and_a_hub_id_verify(bolt, tiny, tmp_path, hub):
    (tmp_path / "snapshot" / ".cache").mkdir(parents=True)
    (tmp_path / "snapshot" / ".gitattributes").write_text("*.safetensors filter=lfs")
    for path in bolt.iterdir():
        (tmp_path / "snapshot" / path.name).symlink_to(path)
    hub.publish("acme/quantized", bolt)
    hub.publish("acme/source", tiny("bolt"))
    assert problems(tmp_path / "snapshot") == problems("acme/quantized", "acme/source") == ""


def test_gguf_presets_are_verified_one_by_one(tiny, tmp_path):
    source, out = tiny("llama"), tmp_path / "out"
    for recipe in ("rocmfp4-fast", "gguf-nvfp4"):
        export_model(source, out, recipe=recipe, rounding="max")
    assert len(verify_checkpoint(out, source).variants) == 2 and problems(out, source) == ""
    [broken], [sound] = out.glob("*FAST.gguf"), out.glob("*NVFP4.gguf")
    os.truncate(broken, broken.stat().st_size - 999)
    for folder in (out, unhashed_copy(out, tmp_path)):
        assert broken.name in problems(folder) and broken.name in problems(folder / broken.name)
        assert problems(folder / sound.name, source) == ""
    assert verify_checkpoint(out, variant="gguf-nvfp4").ok
    with pytest.raises(InputError, match="no variant 'q9'"):
        verify_checkpoint(out, variant="q9")


def test_the_command_names_every_problem_and_exits_with_1(bolt, copy, tiny, tmp_path, capsys):
    assert run(["verify", str(bolt), "--source", str(tiny("bolt"))]) == 0
    assert "is sound" in capsys.readouterr().out
    edit_tensors(copy, remove(KEY_SCALE, LAST_EXPERT))
    edit_tensors(copy, lambda tensors: [tensors.pop(name) for name in list(tensors) if name.endswith("_2")])
    assert run(["verify", str(copy)]) == 1
    printed = capsys.readouterr()
    assert KEY_SCALE in printed.out and LAST_EXPERT in printed.out and "has 42 problems" in printed.err
    assert run(["verify", str(copy), "--json"]) == 1
    assert len(json.loads(capsys.readouterr().out)["problems"]) == 42
    (tmp_path / "empty").mkdir()
    for refused in (tiny("llama"), tmp_path / "empty", tmp_path / "nowhere"):
        assert run(["verify", str(refused)]) == 2
    assert run(["verify", str(bolt), "--source", str(bolt)]) == 2


def test_a_fault_that_comes_back_is_shown_twenty_times(tiny, tmp_path, capsys):
    copy = everything_in_nvfp4(tiny("qwen3_moe", num_experts=16), tmp_path)
    edit_tensors(
        copy, lambda tensors: [tensors.pop(n) for n in list(tensors) if "up_proj.weight_scale_2" in n]
    )
    assert run(["verify", str(copy)]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 20 and lines[-1].endswith("And 12 more like it.")


def test_verify_does_not_import_torch(bolt, tiny):
    script = "import sys, fp4mix.cli; print(fp4mix.cli.run(sys.argv[1:]), 'torch' in sys.modules)"
    command = [sys.executable, "-c", script, "verify", str(bolt), "--source", str(tiny("bolt"))]
    assert subprocess.run(command, capture_output=True, text=True).stdout.endswith("0 False\n")


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (replace("model.layers.0.mlp.up_proj.weight_scale_2", scaled(0)), "weight_scale_2 holds 0"),
        (replace("model.norm.weight", lambda norm: norm.astype(np.float32)), "not as planned"),
    ],
)
def test_an_export_that_fails_verification_is_not_published(tiny, tmp_path, monkeypatch, change, expected):
    finish = VllmTarget.finish

    def finish_badly(target, folder, kept):
        written = finish(target, folder, kept)
        edit_tensors(folder, change)
        return written

    monkeypatch.setattr(VllmTarget, "finish", finish_badly)
    with pytest.raises(Fp4mixError, match=expected):
        export_model(tiny("llama"), tmp_path / "out", rounding="max")
    assert not (tmp_path / "out").exists()


ATTEMPTS = 12
JUNK = [None, True, 0, -1, 10**15, 1.5, "", "text", [], [None], {}, {"name": []}]
SHAPES = [(), (0,), (0, 0), (8, 0), (0, 8), (1,), (3, 3), (2, 2, 2)]


@pytest.mark.parametrize("kind", ["qwen2_moe", "gemma4", "nemotron_h"])
def test_no_junk_in_a_config_or_a_header_ends_in_a_traceback(tiny, tmp_path, kind):
    export, random = everything_in_nvfp4(tiny(kind), tmp_path), np.random.default_rng(0)

    def pick(choices):
        return list(choices)[random.integers(len(choices))]

    def spoil_config(config):
        holder = pick([config.get("text_config", config), config["quantization_config"]])
        holder[pick(holder)] = pick(JUNK)

    def spoil_tensors(tensors):
        for name in [pick(tensors) for _ in range(8)]:
            tensors[name] = np.ones(pick(SHAPES), pick([tensors[name].dtype, np.uint8, np.int64]))

    for attempt in range(ATTEMPTS):
        copy = unhashed_copy(export, tmp_path / str(attempt))
        edit_json(copy / "config.json", spoil_config)
        verify_checkpoint(copy)
        shutil.copyfile(export / "config.json", copy / "config.json")
        edit_tensors(copy, spoil_tensors)
        assert problems(copy, tiny(kind))
        shutil.rmtree(copy)
