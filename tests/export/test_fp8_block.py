"""Exports in `fp8-block`, from BF16 and from a source that is block FP8 already."""

import numpy as np
import pytest

from fp4mix import InputError, evaluate_checkpoint, export_model, plan_export, verify_checkpoint
from fp4mix.export import remaining
from tests.checkpoint.test_fp8 import UP, fp8_and_twin
from tests.support import damage, published
from tests.support.decode import decode, read_tensors, split_experts
from tests.support.exports import write_recipe, write_samples
from tests.support.reference_codecs import encode_fp8_block

SIZES = {"hidden_size": 256, "head_dim": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
SIZES |= {"num_hidden_layers": 1}
MOE = SIZES | {"moe_intermediate_size": 256, "stacked": True}
DENSE = SIZES | {"intermediate_size": 384}
EXPERT = "model.layers.0.mlp.experts.1.up_proj"
QUERIES = "model.layers.0.self_attn.q_proj"


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    monkeypatch.setattr(remaining, "_RUN_ELEMENTS", 10_000)
    monkeypatch.setattr(remaining, "_HELD_ELEMENTS", 10_000)
    monkeypatch.setattr("fp4mix.calibration.dense._CPU_RUN", 10_000)


def in_blocks(source, folder, **options):
    recipe = write_recipe(folder, ("*_proj", "fp8-block"))
    return export_model(source, folder / "out", recipe=recipe, **{"rounding": "max"} | options).output


def kld(out, source):
    text = out.with_name("text.txt")
    text.write_text("The quick brown fox jumps over the lazy dog. " * 9)
    return evaluate_checkpoint(out, source, text=text, chunks=1, chunk_tokens=32, record=False).quality.kld


def test_linears_and_experts_get_the_scale_tensors_that_vllm_loads(tiny, tmp_path):
    source = tiny("qwen3_moe", **MOE)
    out, original = in_blocks(source, tmp_path), split_experts(read_tensors(source))
    stored = read_tensors(out)
    for module, scale, shape in (
        (QUERIES, "weight_scale", (2, 1, 2, 1)),
        (EXPERT, "weight_scale_inv", (2, 2)),
    ):
        expected = encode_fp8_block(original[f"{module}.weight"])
        assert {name for name in stored if name.startswith(module)} == {
            f"{module}.weight",
            f"{module}.{scale}",
        }
        assert stored[f"{module}.weight"].tobytes() == expected["weight"].tobytes()
        np.testing.assert_array_equal(stored[f"{module}.{scale}"], expected["weight_scale"].reshape(shape))
    result = verify_checkpoint(out, source)
    assert result.ok and not result.warnings
    assert 0 < kld(out, source) < 0.02


@pytest.mark.parametrize("rounding", ["weighted", "gptq"])
def test_calibrated_roundings_stay_near_the_source(tiny, tmp_path, rounding):
    source = tiny("qwen3_moe", **MOE)
    out = in_blocks(source, tmp_path, rounding=rounding, **write_samples(tmp_path))
    original, decoded = decode(source), decode(out, source)
    for name in (f"{QUERIES}.weight", "model.layers.0.mlp.experts.down_proj"):
        assert 0 < np.linalg.norm(decoded[name] - original[name]) < 0.1 * np.linalg.norm(original[name])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            damage.replace(f"{QUERIES}.weight_scale", lambda scale: scale[:, 0, :, 0]),
            "needs F32 [2, 1, 2, 1]",
        ),
        (damage.replace(f"{EXPERT}.weight_scale_inv", lambda scale: 2 * scale), "misses the source's"),
        (damage.replace(f"{EXPERT}.weight_scale_inv", np.zeros_like), "holds 0"),
        (
            lambda held: held.update({f"{EXPERT}.weight_scale": held.pop(f"{EXPERT}.weight_scale_inv")}),
            f"{EXPERT}.weight_scale_inv is missing",
        ),
    ],
)
def test_verify_finds_wrong_scales(tiny, tmp_path, change, message):
    source = tiny("qwen3_moe", **MOE)
    copy = damage.unhashed_copy(in_blocks(source, tmp_path), tmp_path)
    damage.edit_tensors(copy, change)
    assert message in " ".join(verify_checkpoint(copy, source).problems)


@pytest.mark.parametrize("rounding", ["search", "gptq"])
def test_a_block_source_gets_nvfp4_experts_and_keeps_its_other_codes_and_scales(tiny, tmp_path, rounding):
    source, _ = fp8_and_twin(tiny("qwen3_moe", **MOE), tmp_path)
    options = {"recipe": "experts-nvfp4-fp8-block", "rounding": rounding} | write_samples(tmp_path)
    out = export_model(source, tmp_path / "out", **options).output
    before, after = read_tensors(source), read_tensors(out)
    assert after[f"{EXPERT}.weight"].dtype == np.uint8
    for name in (f"model.layers.0.self_attn.{letter}_proj.weight" for letter in "qkvo"):
        assert after[name].tobytes() == before[name].tobytes()
        assert after[f"{name}_scale"].tobytes() == before[f"{name}_scale_inv"].tobytes()
    [row] = [row for row in plan_export(source, **options).components if row.component == "attention"]
    assert row.output_bytes == row.source_bytes
    assert verify_checkpoint(out, source).ok


def test_stacked_experts_keep_their_codes_and_scales(tiny, tmp_path):
    source, _ = fp8_and_twin(tiny("qwen3_moe", **MOE), tmp_path)
    before, after = read_tensors(source), read_tensors(in_blocks(source, tmp_path))
    stack = "model.layers.0.mlp.experts.gate_up_proj"
    assert after[f"{EXPERT}.weight"].tobytes() == before[stack][1, 256:].tobytes()
    np.testing.assert_array_equal(after[f"{EXPERT}.weight_scale_inv"], before[f"{stack}_scale_inv"][1, 2:])


@pytest.mark.parametrize(
    ("spelling", "is_kept"),
    [("power of two", True), ("modelopt tensor", True), ("compressed block", False), ("e5m2", False)],
)
def test_other_fp8_is_rounded_again_only_if_it_must_be(tiny, tmp_path, spelling, is_kept):
    source, twin = fp8_and_twin(tiny("llama", **DENSE), tmp_path, spelling)
    out, meant = in_blocks(source, tmp_path), read_tensors(twin)[f"{UP}.weight"]
    if is_kept:
        assert decode(out)[f"{UP}.weight"].astype(meant.dtype).tobytes() == meant.tobytes()
    else:
        assert read_tensors(out)[f"{UP}.weight"].tobytes() == encode_fp8_block(meant)["weight"].tobytes()


@pytest.mark.parametrize(
    ("kind", "pattern", "message"),
    [
        ("llama", "*.down_proj", "192 inputs, not a multiple of 128"),
        ("llama", ["*.gate_proj", "*.up_proj"], "gate_proj.* joins its 192 rows"),
        ("llama", "lm_head", "takes no block scales"),
        ("nemotron_h", "*.in_proj", "takes no block scales"),
    ],
)
def test_what_vllm_could_not_load_is_refused(tiny, tmp_path, kind, pattern, message):
    with pytest.raises(InputError, match=message):
        plan_export(tiny(kind), recipe=write_recipe(tmp_path, (pattern, "fp8-block")))


def test_rows_that_vllm_reorders_get_no_blocks(tmp_path):
    source = published.build("llama4", tmp_path / "source", num_key_value_heads=4)
    with pytest.raises(InputError, match=r"[qk]_proj.*reorders its rows"):
        plan_export(source, recipe=write_recipe(tmp_path, ("*.self_attn.*", "fp8-block")))


@pytest.mark.parametrize(("head", "keys", "sizes"), [(128, 1, [1, 2, 4]), (64, 4, [1, 2])])
def test_every_gpu_gets_whole_blocks_of_rows(tiny, tmp_path, head, keys, sizes):
    source = tiny("llama", head_dim=head, num_attention_heads=4, num_key_value_heads=keys)
    assert (
        plan_export(source, recipe=write_recipe(tmp_path, ("*.[qkv]_proj", "fp8-block"))).tensor_parallel
        == sizes
    )
