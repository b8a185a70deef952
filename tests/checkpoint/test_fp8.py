"""An FP8 source must behave as its twin: the BF16 checkpoint that this file dequantizes by itself."""

import itertools
import json
import re
import shutil

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2, float8_e8m0fnu

from fp4mix import evaluate_checkpoint, export_model, plan_export, verify_checkpoint
from fp4mix.cli import run
from fp4mix.errors import InputError
from fp4mix.models.source import open_source
from tests.support.decode import read_tensors
from tests.support.exports import edit_json, write_recipe, write_samples

NAMES = {"bfloat16": "BF16", "float32": "F32", "float16": "F16", "uint8": "U8", "int8": "I8"}
NAMES |= {"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2", "float8_e8m0fnu": "F8_E8M0"}
WHOLE, ROW = (10**6, 10**6), (1, 10**6)
UP = "model.layers.0.mlp.up_proj"


def compressed(**weights):
    scheme = {"weights": {"type": "float", "num_bits": 8, "symmetric": True, **weights}}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": scheme}}


def spelling(
    block, config, suffix="_scale", shape=lambda scale: scale, scales=np.float32, codes=float8_e4m3fn
):
    return {
        "block": block,
        "config": config,
        "suffix": suffix,
        "shape": shape,
        "scales": scales,
        "codes": codes,
    }


BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
SPELLINGS = {
    "deepseek": spelling((128, 128), BLOCKS, "_scale_inv"),
    "power of two": spelling((128, 128), BLOCKS, "_scale_inv", scales=float8_e8m0fnu),
    "other blocks": spelling((48, 80), BLOCKS | {"weight_block_size": [48, 80]}, "_scale_inv"),
    "e5m2": spelling(WHOLE, {"quant_method": "fp8"}, shape=np.squeeze, codes=float8_e5m2),
    "compressed tensor": spelling(WHOLE, compressed(strategy="tensor"), shape=np.ravel, scales=bfloat16),
    "compressed channel": spelling(ROW, compressed(strategy="channel"), scales=bfloat16),
    "compressed block": spelling((64, 128), compressed(strategy="block", block_structure=[64, 128])),
    "compressed group": spelling((1, 32), compressed(strategy="group", group_size=32)),
    # Marked by hf_quant_config.json alone.
    "modelopt tensor": spelling(WHOLE, None, shape=np.squeeze),
    "modelopt channel": spelling(ROW, None, shape=lambda scale: scale[..., 0]),
    "modelopt block": spelling((128, 128), None, shape=lambda scale: np.expand_dims(scale, (-3, -1))),
}


def write_shards(folder, *shards):
    for path in folder.glob("model*"):
        path.unlink()
    for number, tensors in enumerate(shards, 1):
        header, end = {}, 0
        for name, array in tensors.items():
            span = [end, end := end + array.nbytes]
            header[name] = {"dtype": NAMES[array.dtype.name], "shape": array.shape, "data_offsets": span}
        text = json.dumps(header).encode()
        data = b"".join(array.tobytes() for array in tensors.values())
        path = folder / f"model-{number}-of-{len(shards)}.safetensors"
        path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def quantize(weight, block, scales, codes):
    """The codes, the grid of scales and the weight that they stand for, one block at a time."""
    *stack, rows, columns = weight.shape
    grid = np.empty((*stack, -(-rows // block[0]), -(-columns // block[1])), scales)
    stored, meant = np.empty(weight.shape, codes), np.empty(weight.shape, bfloat16)
    for *matrix, row, column in itertools.product(*map(range, grid.shape)):
        place = (
            *matrix,
            *(slice(at * size, (at + 1) * size) for at, size in zip((row, column), block, strict=True)),
        )
        values = weight[place].astype(np.float32)
        grid[(*matrix, row, column)] = np.abs(values).max() / 200
        scale = np.float32(grid[(*matrix, row, column)])
        stored[place] = values / scale
        meant[place] = stored[place].astype(np.float32) * scale
    return stored, grid, meant


def fp8_and_twin(source, folder, name="deepseek", change=lambda tensors: None):
    """The scales get a shard of their own, with the activations' and the cache's."""
    way, tensors = SPELLINGS[name], read_tensors(source)
    twins, scales = dict(tensors), {}
    for key, weight in tensors.items():
        if ".layers." in key and weight.ndim > 1 and not re.search(r"gate\.|router|conv1d", key):
            tensors[key], grid, twins[key] = quantize(weight, way["block"], way["scales"], way["codes"])
            scales[key + way["suffix"]] = way["shape"](grid)
            scales[
                key.removesuffix("weight") + "input_scale" if "weight" in key else key + "_activation_scale"
            ] = np.float32(2)
        if key.endswith("k_proj.weight"):
            scales[key.replace("weight", "k_scale")] = scales[key.replace("k_proj.weight", "v_scale")] = (
                np.float32(3)
            )
    fp8, twin = (shutil.copytree(source, folder / part / "model") for part in ("fp8", "twin"))
    everything = tensors | scales
    change(everything)
    write_shards(
        fp8,
        *({key: everything[key] for key in everything if (key in tensors) == own} for own in (True, False)),
    )
    write_shards(twin, twins)
    if way["config"]:
        edit_json(fp8 / "config.json", lambda config: config.update(quantization_config=way["config"]))
    else:
        (fp8 / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    (fp8 / "recipe.yaml").write_text("QuantizationModifier: {scheme: FP8}\n")
    return fp8, twin


def exported(source, folder, **options):
    out = export_model(source, folder / f"out-{source.parent.name}", **options).output
    made = {path.name: path.read_bytes() for path in out.iterdir()}
    return {name: data for name, data in made.items() if not name.startswith(("fp4mix-", "README"))}


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.parametrize("kind", ["llama", "granitemoe", "qwen3_moe"])
def test_every_spelling_reads_as_its_twin(tiny, tmp_path, kind, name):
    # 192 and 160 leave ragged blocks, and the experts are stacked.
    sizes = {"qwen3_moe": {"moe_intermediate_size": 160, "stacked": True}}.get(kind, {})
    fp8, twin = fp8_and_twin(tiny(kind, num_hidden_layers=1, **sizes), tmp_path, name)
    ours, theirs = open_source(fp8), open_source(twin)
    assert ours.weights == theirs.weights
    assert ours.checkpoint.config == theirs.checkpoint.config
    for weight in ours.weights.values():
        assert ours.read(weight).tobytes() == theirs.read(weight).tobytes(), weight.name
        start = weight.rows // 3
        assert ours.read(weight, start).tobytes() == theirs.read(weight, start).tobytes(), weight.name


@pytest.mark.parametrize(
    ("kind", "name", "options"),
    [
        ("llama", "deepseek", {"rounding": "max"}),
        ("granitemoe", "modelopt channel", {"rounding": "search"}),
        ("llama", "compressed channel", {"rounding": "max", "recipe": "gguf-nvfp4"}),
        pytest.param("nemotron_h", "modelopt tensor", {"samples": 2, "seq_len": 24}, marks=pytest.mark.slow),
    ],
)
def test_the_export_is_its_twins(tiny, tmp_path, kind, name, options):
    fp8, twin = fp8_and_twin(tiny(kind), tmp_path, name)
    assert exported(fp8, tmp_path, **options) == exported(twin, tmp_path, **options)


def test_kept_stacks_of_experts_are_dequantized_too(tiny, tmp_path):
    fp8, twin = fp8_and_twin(tiny("granitemoe"), tmp_path)
    options = {"recipe": write_recipe(tmp_path, ("*.o_proj", "fp8-dynamic")), "rounding": "max"}
    assert exported(fp8, tmp_path, **options) == exported(twin, tmp_path, **options)


def test_the_plan_counts_the_bytes_that_the_source_has(tiny, tmp_path):
    fp8, twin = fp8_and_twin(tiny("granitemoe"), tmp_path)
    plan, stored = plan_export(fp8), read_tensors(fp8)
    assert plan.source_bytes == sum(array.nbytes for array in stored.values())
    assert sum(row.source_bytes for row in plan.components) == pytest.approx(plan.source_bytes, abs=100)
    assert plan.output_bytes == plan_export(twin).output_bytes
    assert any("is FP8" in note for note in plan.warnings)


def test_verify_and_eval_take_it_as_their_source(tiny, tmp_path):
    fp8, twin = fp8_and_twin(tiny("llama"), tmp_path)
    out = export_model(fp8, tmp_path / "out", rounding="max").output
    assert verify_checkpoint(out, source=fp8).ok
    text = tmp_path / "text.txt"
    text.write_text("The quick brown fox jumps over the lazy dog. " * 9)
    ours, theirs = (
        evaluate_checkpoint(out, source, text=text, chunks=1, chunk_tokens=32, record=False).quality
        for source in (fp8, twin)
    )
    assert ours.kld == theirs.kld > 0


def test_streaming_keeps_the_shard_of_the_scales_at_hand(tiny, tmp_path, hub):
    fp8, twin = fp8_and_twin(tiny("llama"), tmp_path)
    assert open_source(fp8).checkpoint.files_of(f"{UP}.weight") == tuple(
        f"model-{n}-of-2.safetensors" for n in (1, 2)
    )
    hub.publish("acme/fp8", fp8)
    out = export_model("acme/fp8", tmp_path / "out", rounding="max", stream_download=True).output
    name = "model-00001-of-00001.safetensors"
    assert (out / name).read_bytes() == exported(twin, tmp_path, rounding="max")[name]


def put(name, array):
    return lambda tensors: tensors.update({f"{UP}.{name}": array})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(f"{UP}.weight_scale_inv"), f"{UP}.weight of model has no scale"),
        (put("weight_scale", np.float32(1)), "has two scales"),
        (put("weight_scale_inv", np.ones((1, 2), np.float32)), "does not fit the [192, 128]"),
        (put("weight_scale_inv", np.ones((3, 2), np.float32)), "each block of 128 x 128"),
        (put("weight_scale_inv", np.ones((2, 1), np.uint8)), "is U8, which fp4mix cannot read as a scale"),
        (put("weight_scale_inv", np.array([[1], [np.inf]], np.float32)), "weight_scale_inv holds NaN or Inf"),
        (put("weight", np.full((192, 128), np.nan, float8_e4m3fn)), f"{UP}.weight holds NaN"),
        (put("weight", np.ones((192, 128), np.int8)), "already quantized, and not to FP8"),
        (put("weight", np.ones((192, 128), bfloat16)), "is the scale of no FP8 weight"),
        (put("weight_scale_2", np.float32(1)), "already quantized: it has the tensor"),
        (put("pre_quant_scale", np.ones(128, bfloat16)), "pre_quant_scale"),
    ],
)
def test_a_weight_that_cannot_be_read_is_named(tiny, tmp_path, capsys, change, message):
    fp8, _ = fp8_and_twin(tiny("llama"), tmp_path, change=change)
    assert run(["export", str(fp8), str(tmp_path / "out"), "--rounding", "max"]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.glob("out*"))


@pytest.mark.parametrize(
    ("description", "message"),
    [
        ({"quant_method": "awq"}, "its quant_method is 'awq'"),
        (compressed(symmetric=False), "zero points"),
        (compressed() | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "rotated"),
        (BLOCKS | {"weight_block_size": [128, 0]}, "two positive whole numbers"),
        (BLOCKS | {"weight_block_size": [32, 32]}, "each block of 32 x 32"),
        ("fp8", "cannot read"),
    ],
)
def test_a_description_that_a_scale_cannot_honour_is_refused(tiny, tmp_path, description, message):
    fp8, _ = fp8_and_twin(tiny("llama"), tmp_path)
    edit_json(fp8 / "config.json", lambda config: config.update(quantization_config=description))
    with pytest.raises(InputError, match=message):
        plan_export(fp8)


def test_our_own_fp8_export_is_no_source(tiny, tmp_path):
    recipe = write_recipe(tmp_path, ("*_proj", "fp8"))
    out = export_model(
        tiny("llama"), tmp_path / "out", recipe=recipe, rounding="max", **write_samples(tmp_path)
    ).output
    with pytest.raises(InputError, match="already quantized: it is an export of fp4mix"):
        plan_export(out)


@pytest.mark.parametrize(
    ("codes", "scale", "description"),
    [
        (("weight", np.int8), ("scale", float8_e8m0fnu), BLOCKS),
        (("weight_blocks", np.uint8), ("weight_scales", np.uint8), BLOCKS),
        (("weight_packed", np.uint8), ("weight_scale", np.uint8), {"format": "mxfp4-pack-quantized"}),
    ],
)
def test_mxfp4_is_refused_by_name(tiny, tmp_path, codes, scale, description):
    def pack(tensors):
        del tensors[f"{UP}.weight"], tensors[f"{UP}.weight_scale_inv"]
        put(codes[0], np.ones((192, 64), codes[1]))(tensors)
        put(scale[0], np.ones((192, 4), scale[1]))(tensors)

    fp8, _ = fp8_and_twin(tiny("llama"), tmp_path, change=pack)
    edit_json(fp8 / "config.json", lambda config: config.update(quantization_config=description))
    with pytest.raises(InputError, match="to MXFP4"):
        plan_export(fp8)
