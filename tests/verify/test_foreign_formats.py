"""`verify` and `eval` name another tool's format, and do not call it damage."""

import shutil

import gguf
import ml_dtypes
import numpy as np
import pytest

from fp4mix.cli import run
from tests.support.damage import edit_tensors
from tests.support.exports import edit_json
from tests.support.gguf_samples import export_file, write_moe_source

MODULE = "model.layers.0.mlp.up_proj."
SCALE = np.ones((), np.float32)
FP8 = {"weight": np.zeros((192, 128), ml_dtypes.float8_e4m3fn), "weight_scale": SCALE}
PACKED = {"qweight": np.zeros((16, 192), np.int32), "scales": np.ones((1, 192), np.float16)}
NIBBLES = np.zeros((192, 64), np.uint8)
MLX = {"group_size": 64, "bits": 4}


def method(name):
    return {"quantization_config": {"quant_method": name}}


def said(capsys, status, *arguments):
    assert run(list(map(str, arguments))) == status
    return " ".join("".join(capsys.readouterr()).split())


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny("llama"), tmp_path / "theirs")


@pytest.mark.parametrize(
    ("name", "keys", "parts"),
    [
        (
            "compressed-tensors",
            method("compressed-tensors"),
            {"weight_packed": NIBBLES, "weight_scale": SCALE},
        ),
        ("compressed-tensors", {"compression_config": {"quant_method": "compressed-tensors"}}, FP8),
        ("fp8", method("fp8"), FP8),
        ("quark", {"text_config": method("quark")}, FP8),
        ("awq", method("awq"), PACKED),
        ("gptq", method("gptq"), PACKED),
        ("bitsandbytes", method("bitsandbytes"), {"weight": NIBBLES, "weight.absmax": SCALE}),
        ("bitsandbytes", {"quantization_config": {"load_in_4bit": True}}, {"weight": NIBBLES}),
        ("MLX", {"quantization": MLX, "quantization_config": MLX}, {"weight": NIBBLES, "scales": SCALE}),
    ],
)
def test_a_foreign_checkpoint_is_refused_by_name(tiny, folder, capsys, name, keys, parts):
    def pack(tensors):
        del tensors[MODULE + "weight"]
        tensors.update({MODULE + part: value for part, value in parts.items()})

    edit_tensors(folder, pack)
    edit_json(folder / "config.json", lambda config: config.update(keys))
    for command in ("verify", "eval"):
        assert f"in the format {name}," in said(capsys, 2, command, folder, "--source", tiny("llama"))


def test_so_is_one_whose_weights_are_pickles(folder, capsys):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "pickles (pytorch_model.bin)" in said(capsys, 2, "verify", folder)
    (folder / "quantize_config.json").write_text('{"bits": 4}')
    assert "in the format GPTQ" in said(capsys, 2, "verify", folder)


def test_an_export_that_claims_another_format_is_damaged(tiny, tmp_path, capsys):
    out = tmp_path / "out"
    said(capsys, 0, "export", tiny("llama"), out, "--rounding", "max")
    edit_json(out / "config.json", lambda config: config.update(method("fp8")))
    assert "config.json has" in said(capsys, 1, "verify", out)


def retype(path, type_id):
    data = bytearray(path.read_bytes())
    # After the name come the number of dimensions and two sizes.
    place = data.rindex(b"token_embd.weight") + len(b"token_embd.weight") + 4 + 2 * 8
    data[place : place + 4] = type_id.to_bytes(4, "little")
    path.write_bytes(data)


@pytest.mark.parametrize(("type_id", "name"), [(23, "ggml type 23 (IQ4_XS)"), (999, "ggml type 999")])
def test_an_unknown_ggml_type_is_damage_only_in_an_export(tiny, tmp_path, capsys, type_id, name):
    path = export_file(tiny("llama"), tmp_path / "out", "rocmfp4-fast", rounding="max")
    retype(path, type_id)
    assert f"ggml type {type_id}" in said(capsys, 1, "verify", path)
    alone = path.rename(tmp_path / path.name)
    assert name in said(capsys, 2, "verify", alone)
    assert f"ggml type {type_id}" in said(capsys, 2, "eval", alone, "--source", tiny("llama"))


def test_a_split_gguf_and_an_adapter_are_not_called_damaged(tmp_path, capsys):
    write_moe_source(tmp_path / "model.gguf", split_max_tensors=10)
    assert "one of 2 parts" in said(capsys, 2, "verify", tmp_path)
    writer = gguf.GGUFWriter(tmp_path / "lora.gguf", "llama")
    writer.add_type("adapter")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    assert "is an adapter" in said(capsys, 2, "verify", tmp_path / "lora.gguf")
