"""GGUF exports, read back with the gguf package."""

import json
import shutil
import sys

import gguf
import numpy as np
import pytest

import fp4mix
from fp4mix.checkpoint.gguf import GgufFile
from fp4mix.checkpoint.gguf_source import GgufStore
from fp4mix.checkpoint.imatrix import Imatrix, Importance, encode_imatrix, read_imatrix
from fp4mix.errors import InputError
from fp4mix.export import remaining
from fp4mix.models.source import open_source
from tests.support.decode import read_tensors
from tests.support.gguf_samples import TEXT, export_file, write_moe_source, write_recipe
from tests.support.tiny_models import build

LITTLE_DATA = {"samples": 4, "seq_len": 32}


def read(path):
    return {each.name: gguf.dequantize(each.data, each.tensor_type) for each in gguf.GGUFReader(path).tensors}


def opened(path):
    return GgufFile(GgufStore(path), path.name)


def write_imatrix(path, means):
    entries = {
        name: Importance(np.float32(each), np.ones(len(each), np.float32)) for name, each in means.items()
    }
    path.write_bytes(encode_imatrix(Imatrix(entries, 1, 1, "text"), path.name))
    return path


@pytest.mark.parametrize("run_elements", [1 << 20, 5 * 128])
def test_llamas_query_and_key_rows_are_interleaved(tiny, tmp_path, monkeypatch, run_elements):
    monkeypatch.setattr(remaining, "_RUN_ELEMENTS", run_elements)
    found = read(export_file(tiny("llama"), tmp_path / "out", write_recipe(tmp_path, "keep")))
    source = read_tensors(tiny("llama"))
    for part in "qk":
        halves = source[f"model.layers.1.self_attn.{part}_proj.weight"].reshape(-1, 2, 16, 128)
        np.testing.assert_array_equal(
            found[f"blk.1.attn_{part}.weight"], halves.swapaxes(1, 2).reshape(-1, 128)
        )
    np.testing.assert_array_equal(
        found["blk.1.attn_v.weight"], source["model.layers.1.self_attn.v_proj.weight"]
    )
    np.testing.assert_array_equal(found["output.weight"], source["lm_head.weight"])


def test_gemma_has_the_names_of_the_gguf_packages_map_and_no_tower(tiny, tmp_path):
    found = read(export_file(tiny("gemma4"), tmp_path / "out", write_recipe(tmp_path, "keep")))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GEMMA4, 6)
    expected = {
        names.get_name(name.replace("language_model.", "").removesuffix(".weight")) + ".weight": values
        for name, values in read_tensors(tiny("gemma4")).items()
        if "language_model" in name
    }
    assert found.keys() == {*expected, "rope_freqs.weight"}
    assert all(np.array_equal(found[name], expected[name]) for name in expected)


def test_presets_share_a_folder_and_a_card(tiny, tmp_path):
    output, kept = tmp_path / "out", {}
    labels = {
        "rocmfpx-q8": ("Q8_0_ROCMFPX", 111),
        "rocmfpx-q6": ("Q6_K_ROCMFPX", 110),
        "rocmfp4-strix": ("Q4_0_ROCMFP4_STRIX", 105),
        "rocmfp4-fast": ("Q4_0_ROCMFP4_FAST", 103),
        "rocmfpx-q3": ("Q3_0_ROCMFPX", 112),
        "gguf-nvfp4": ("NVFP4", 39),
    }
    for recipe, (label, file_type) in labels.items():
        path = export_file(tiny("llama"), output, recipe, rounding="search")
        assert (path.name, opened(path).header.number("general.file_type")) == (
            f"tiny-llama-{label}.gguf",
            file_type,
        )
        kept[path] = path.read_bytes()
    with pytest.raises(InputError, match="--overwrite"):
        export_file(tiny("llama"), output, "gguf-nvfp4", rounding="max")
    assert export_file(
        tiny("llama"), output, "gguf-nvfp4", rounding="max", overwrite=True
    ).read_bytes() != kept.pop(path)
    card = (output / "README.md").read_text()
    assert all(path.read_bytes() == data and path.name in card for path, data in kept.items())
    assert fp4mix.verify_checkpoint(output, source=tiny("llama")).problems == []
    assert (output / "LICENSE").is_file()
    assert not any(str(tmp_path.parent).encode() in path.read_bytes() for path in output.iterdir())


def test_a_gguf_source_gives_what_its_hugging_face_model_gives(tiny, tmp_path):
    plain = export_file(
        tiny("llama"), tmp_path / "plain", write_recipe(tmp_path, "keep", gguf={"label": "BF16"})
    )
    imatrix = write_imatrix(tmp_path / "imatrix.gguf", {"blk.0.attn_q.weight": [np.arange(128)]})
    direct = export_file(tiny("llama"), tmp_path / "direct", "gguf-nvfp4", imatrix=imatrix)
    indirect = export_file(plain, tmp_path / "plain" / "inside", None, imatrix=imatrix)
    assert indirect.name == direct.name
    assert opened(indirect).header.metadata == opened(direct).header.metadata
    expected, found = read(direct), read(indirect)
    assert expected.keys() == found.keys()
    assert all(np.array_equal(expected[name], found[name]) for name in expected)


def stated(path, prefix):
    fields = gguf.GGUFReader(path).fields
    return {key: (field.types, field.contents()) for key, field in fields.items() if key.startswith(prefix)}


def test_nvfp4_matrices_and_no_others_are_denied_four_bit_inputs(tiny, tmp_path):
    path = export_file(tiny("llama"), tmp_path / "out", "gguf-nvfp4", rounding="max")
    names = sorted(each.name for each in gguf.GGUFReader(path).tensors if each.tensor_type.name == "NVFP4")
    kinds = gguf.GGUFValueType
    assert stated(path, "general.tensor_extra") == {
        "general.tensor_extra.name": ([kinds.ARRAY, kinds.STRING], names),
        "general.tensor_extra.prec_a4": ([kinds.ARRAY, kinds.BOOL], [False] * 14),
    }


def test_a_gguf_sources_precision_of_inputs_is_not_inherited(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "source.gguf", "novel")
    writer.add_block_count(1)
    writer.add_array("general.tensor_extra.name", ["blk.0.ffn_up.weight"])
    writer.add_array("general.tensor_extra.prec_a4", [True])
    writer.add_tensor("blk.0.ffn_up.weight", np.ones((4, 64), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    path = export_file(tmp_path / "source.gguf", tmp_path / "out", write_recipe(tmp_path, "q8_0"))
    assert stated(path, "general.tensor_extra") == {}


def test_sampling_and_licence_are_those_that_the_gguf_package_finds(tiny, tmp_path):
    source = shutil.copytree(tiny("llama"), tmp_path / "source")
    settings = {"temperature": 1, "top_k": 64, "top_p": 0.95, "min_p": None, "do_sample": True}
    (source / "generation_config.json").write_text(json.dumps(settings))
    (source / "README.md").write_text("---\nlicense: other\nlicense_name: own\nlicense_link: LICENSE\n---\n")
    writer = gguf.GGUFWriter(tmp_path / "theirs.gguf", "llama")
    gguf.Metadata.load(model_path=source).set_gguf_meta_model(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    prefixes = ("general.sampling", "general.license")
    found = stated(export_file(source, tmp_path / "out", "gguf-nvfp4", rounding="max"), prefixes)
    assert found == stated(tmp_path / "theirs.gguf", prefixes) and len(found) == 6

    (source / "generation_config.json").write_text('{"temperature": 0.5, "top_k": "all", "top_p": NaN}')
    path = export_file(source, tmp_path / "out", "gguf-nvfp4", rounding="max", overwrite=True)
    assert stated(path, "general.sampling") == {"general.sampling.temp": ([gguf.GGUFValueType.FLOAT32], 0.5)}


def test_any_architecture_takes_its_importances_expert_by_expert(tmp_path):
    tensors = write_moe_source(tmp_path / "moe.gguf")
    means = np.full((3, 256), 1e-3)
    means[0, 0::8], means[1, 1::8], means[2] = 1, 1, 0
    imatrix = write_imatrix(tmp_path / "imatrix.dat", {"blk.1.ffn_up_exps.weight": means})
    result = fp4mix.export_model(
        tmp_path / "moe.gguf", tmp_path / "out", recipe="rocmfpx-q3", imatrix=imatrix
    )
    assert result.rounding == "weighted"
    assert any("no importances for 15 of the matrices" in warning for warning in result.warnings)

    file = opened(tmp_path / "out" / "moe-Q3_0_ROCMFPX.gguf")
    errors = (
        file.read_rows("blk.1.ffn_up_exps.weight", 0, 192).reshape(3, 64, 256)
        - tensors["blk.1.ffn_up_exps.weight"]
    )
    by_column = np.square(errors).reshape(3, -1, 8).mean(axis=1)
    assert by_column[0].argmin() == 0 and by_column[1].argmin() == 1
    assert by_column[2].max() < 1.3 * by_column[2].min()
    types = {name.removeprefix("blk.1."): tensor.type_id for name, tensor in file.header.tensors.items()}
    assert [
        types[f"{name}.weight"] for name in ("ssm_conv1d", "ffn_gate_inp", "attn_output", "attn_qkv")
    ] == [30, 30, 1, 12]
    source = open_source(tmp_path / "moe.gguf")
    for key in source.checkpoint.metadata.keys() - {"general.file_type"}:
        assert file.header.metadata[key] == source.checkpoint.metadata[key]
    assert fp4mix.verify_checkpoint(tmp_path / "out", source=tmp_path / "moe.gguf").problems == []


def test_calibration_reaches_the_tied_embeddings_and_spares_what_never_runs(tiny, tmp_path):
    path = export_file(tiny("gemma4"), tmp_path / "out", "rocmfpx-q3", save_imatrix="dat", **LITTLE_DATA)
    seen = read_imatrix(tmp_path / "out" / "imatrix-Q3_0_ROCMFPX.dat").entries.keys()
    quantized = {name for name in opened(path).header.tensors if opened(path).format_of(name)}
    shared = {f"blk.{layer}.attn_{part}.weight" for layer in (4, 5) for part in "kv"}
    assert quantized - shared - seen == {"per_layer_token_embd.weight"}
    assert shared < quantized
    assert fp4mix.verify_checkpoint(path.parent, source=tiny("gemma4")).problems == []


@pytest.mark.parametrize(
    ("recipe", "tensor", "offset", "data", "needs_source", "message"),
    [
        ("rocmfpx-q6", "blk.1.ffn_up.weight", 0, b"\x20", False, "has code 32"),
        ("rocmfp4-fast", "blk.1.ffn_up.weight", 16, b"\x7f", False, "scale is not a valid number"),
        ("gguf-nvfp4", "token_embd.weight", 0, b"\x00\x7c", False, "scale is not a valid number"),
        ("gguf-nvfp4", "blk.0.attn_q.scale", 0, bytes(4), False, "not a positive number"),
        ("gguf-nvfp4", "blk.0.attn_q.scale", 0, np.float32(0.01).tobytes(), True, "q_proj.weight is further"),
        ("rocmfp4-fast", "output_norm.weight", 0, b"\x01", True, "norm.weight differs"),
    ],
)
def test_damage_is_found(tiny, tmp_path, recipe, tensor, offset, data, needs_source, message):
    path = export_file(tiny("llama"), tmp_path / "out", recipe, rounding="max")
    with path.open("r+b") as file:
        file.seek(opened(path).header.offsets[tensor] + offset)
        file.write(data)
    # Away from its manifest, whose hashes would give the damage away.
    alone = path.rename(tmp_path / path.name)
    [fault] = fp4mix.verify_checkpoint(alone, source=tiny("llama") if needs_source else None).problems
    assert message in fault


def test_rows_that_hold_no_whole_block_become_f16_under_error_feedback(tiny, tmp_path):
    source = tiny("llama", intermediate_size=48)
    path = export_file(source, tmp_path / "out", "rocmfp4-fast", **LITTLE_DATA)
    assert opened(path).header.tensors["blk.1.ffn_down.weight"].dtype == "F16"
    assert fp4mix.verify_checkpoint(path.parent, source=source).problems == []


def test_a_missing_tensor_is_found(tiny, tmp_path):
    path = export_file(tiny("llama"), tmp_path / "out", "rocmfp4-fast", rounding="max")
    (tmp_path / "alone.gguf").write_bytes(path.read_bytes().replace(b"blk.1.attn_v.", b"blk.1.attn_x."))
    assert fp4mix.verify_checkpoint(tmp_path / "alone.gguf").problems == [
        "alone.gguf: it lacks blk.1.attn_v.weight."
    ]


def test_a_batch_of_presets_is_scored_and_uploaded_as_one(tiny, tmp_path, hub):
    defaults = {"source": str(tiny("llama")), "output": "out", **LITTLE_DATA}
    jobs = [{"recipe": name} for name in ("rocmfpx-q8", "rocmfp4-fast")]
    (tmp_path / "jobs.yaml").write_text(json.dumps({"defaults": defaults, "jobs": jobs}))
    fp4mix.run_batch(tmp_path / "jobs.yaml")
    (tmp_path / "text.txt").write_text(TEXT * 2)
    test = {"text": tmp_path / "text.txt", "chunks": 2, "chunk_tokens": 64}
    scores = fp4mix.evaluate_checkpoint(tmp_path / "out", tiny("llama"), **test).variants
    assert 0 < 20 * scores["Q8_0_ROCMFPX"].kld < scores["Q4_0_ROCMFP4_FAST"].kld
    card = (tmp_path / "out" / "README.md").read_text()
    assert "KLD" in card and "ROCmFPX fork" in card
    fp4mix.upload_checkpoint(tmp_path / "out", "acme/tiny-gguf")
    assert fp4mix.verify_checkpoint("acme/tiny-gguf").problems == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": "mlp-nvfp4"}, "GGUF files only"),
        ({"rounding": "gptq"}, "Pass --imatrix"),
        ({"samples": 4}, "Pass --imatrix"),
        ({"save_imatrix": "gguf"}, "runs none"),
        ({"revision": "main"}, "Leave --revision out"),
        ({"imatrix": {"other.weight": [[1]]}}, "covers none"),
        ({"imatrix": {"blk.0.ffn_up_exps.weight": [[1] * 256]}}, "256 importances .* needs 768"),
        ({"imatrix": {"output.weight": [[1] * 256]}, "rounding": "gptq"}, "`weighted` rounding alone"),
    ],
)
def test_options_that_do_not_fit_a_gguf_source_are_refused(tmp_path, options, message):
    write_moe_source(tmp_path / "moe.gguf")
    if "imatrix" in options:
        options = options | {"imatrix": write_imatrix(tmp_path / "imatrix.gguf", options["imatrix"])}
    with pytest.raises(InputError, match=message):
        fp4mix.export_model(tmp_path / "moe.gguf", tmp_path / "out", **options)
    assert not list(tmp_path.glob("out*"))


def test_a_quantized_gguf_is_no_source_and_a_source_is_never_replaced(tiny, tmp_path):
    with pytest.raises(InputError, match="already quantized"):
        fp4mix.plan_export(export_file(tiny("llama"), tmp_path / "out", "rocmfp4-fast", rounding="max"))
    plain = export_file(tiny("llama"), tmp_path / "plain", write_recipe(tmp_path, "keep"))
    with pytest.raises(InputError, match="overlap"):
        fp4mix.export_model(plain, plain.parent, overwrite=True)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("tokenizer.json", {"pre_tokenizer": {"type": "Whitespace"}}, "splits text in a way"),
        ("tokenizer.json", {"normalizer": {"type": "Lowercase"}}, "splits text in a way"),
        ("tokenizer.json", {"model": {"type": "Unigram"}}, "only BPE"),
        ("tokenizer.json", {"model": {"vocab": 3}}, "damaged"),
        ("tokenizer.json", {"added_tokens": [{"id": 999, "content": "<new>"}]}, "has token 999"),
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("config.json", {"hidden_act": "relu"}, "hidden_act = 'relu'"),
        ("config.json", {"rope_scaling": {"type": "dynamic"}}, "rope_type = 'dynamic'"),
        ("config.json", {"model_type": "mistral"}, "sliding_window = 4096"),
        ("config.json", {"head_dim": 48}, "do not make heads of 48"),
    ],
)
def test_what_the_file_could_not_express_is_refused(tiny, tmp_path, file, change, message):
    path = shutil.copytree(tiny("llama"), tmp_path / "source") / file
    if change:
        path.write_text(json.dumps(json.loads(path.read_text()) | change))
    else:
        path.unlink()
    with pytest.raises(InputError, match=message):
        fp4mix.export_model(path.parent, tmp_path / "out", recipe="gguf-nvfp4")
    assert not list(tmp_path.glob("out*"))
    try:
        foretold = " ".join(fp4mix.plan_export(path.parent, recipe="gguf-nvfp4").warnings)
    except InputError as error:
        foretold = str(error)
    assert message in foretold


def test_an_unknown_tensor_is_not_dropped(tmp_path):
    source = build(
        "llama", tmp_path / "source", edit=lambda tensors: tensors.update({"model.extra": np.ones(4)})
    )
    with pytest.raises(InputError, match=r"no place for model\.extra"):
        fp4mix.plan_export(source, recipe="gguf-nvfp4")


def test_the_extra_is_named_when_it_is_missing(tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert fp4mix.plan_export(tiny("llama"), recipe="gguf-nvfp4").output_bytes
    with pytest.raises(InputError, match=r"fp4mix\[gguf\]"):
        fp4mix.export_model(tiny("llama"), tmp_path / "out", recipe="gguf-nvfp4")


def test_a_hub_model_gives_the_same_file_as_its_folder(tiny, tmp_path, hub):
    hub.publish("acme/tiny-llama", tiny("llama"))
    files = [
        export_file(source, tmp_path / name, "rocmfp4-fast", rounding="max").read_bytes()
        for name, source in (("local", tiny("llama")), ("hub", "acme/tiny-llama"))
    ]
    assert files[0] == files[1]
