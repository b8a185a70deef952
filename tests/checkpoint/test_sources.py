"""Reading checkpoints: judged by the safetensors library, and broken in the ways that downloads break."""

import json
import os

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors import SafetensorError
from safetensors.numpy import load_file, save, save_file

from fp4mix import InputError, export_model, plan_export
from fp4mix.checkpoint.safetensors import lay_out, read_header
from fp4mix.checkpoint.source import Checkpoint
from fp4mix.checkpoint.store import FolderStore
from fp4mix.checkpoint.tensors import DTYPES, TensorSpec
from fp4mix.checkpoint.writer import FileLayout, TensorWriter
from fp4mix.cli import run
from fp4mix.output.manifest import record_file
from tests.support.exports import copy_of, edit_json

INDEX, SECOND = "model.safetensors.index.json", "model-00002-of-00003.safetensors"
SEEDED = settings(
    derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
SPECS = st.dictionaries(
    st.text(min_size=1, max_size=8),
    st.tuples(st.sampled_from(["U8", "I16", "F32", "I64"]), st.lists(st.integers(0, 5), max_size=3)),
    min_size=1,
    max_size=6,
)


def arrays_for(specs):
    random = np.random.default_rng(0)
    return {
        name: np.asarray(random.integers(99, size=shape), DTYPES[dtype])
        for name, (dtype, shape) in specs.items()
    }


def described(arrays):
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in arrays.items()}


def read_all(folder):
    store = FolderStore(folder)
    checkpoint = Checkpoint(store, {}, read_header(store, "a.safetensors"))
    return {name: checkpoint.read(name) for name in checkpoint.tensors}


@SEEDED
@given(SPECS)
def test_we_read_what_the_library_writes(tmp_path, specs):
    save_file(arrays_for(specs), tmp_path / "a.safetensors")
    assert described(read_all(tmp_path)) == described(arrays_for(specs))


@SEEDED
@given(SPECS)
def test_the_library_reads_what_we_write_and_it_is_aligned(tmp_path_factory, specs):
    folder, arrays = tmp_path_factory.mktemp("written"), arrays_for(specs)
    header, spans = lay_out([TensorSpec(name, dtype, tuple(shape)) for name, (dtype, shape) in specs.items()])
    size = len(header) + sum(array.nbytes for array in arrays.values())
    writer = TensorWriter(folder, [FileLayout("a.safetensors", header, spans, size)])
    for name in reversed(arrays):
        writer.write(name, arrays[name])
        writer.settle([name])
    with pytest.raises(SafetensorError):
        load_file(folder / "a.safetensors")
    assert writer.finish() == {"a.safetensors": record_file(folder / "a.safetensors").sha256}
    writer.close()
    assert described(load_file(folder / "a.safetensors")) == described(arrays)
    assert all(spans[name][0] % array.itemsize == 0 for name, array in arrays.items())


@settings(SEEDED, max_examples=300)
@given(st.data())
def test_a_damaged_header_is_refused_or_read_as_the_library_reads_it(tmp_path, data):
    content = bytearray(save(arrays_for({"a": ("F32", [2, 3]), "b": ("U8", [5])})))
    place = data.draw(st.integers(0, len(content) - 1))
    content[place : place + data.draw(st.integers(0, 2))] = data.draw(
        st.binary(max_size=2) | st.sampled_from([b"-", b"1", b".", b"[", b'"', b"e"])
    )
    (tmp_path / "a.safetensors").write_bytes(content)
    try:
        ours = described(read_all(tmp_path))
    except InputError:
        with pytest.raises(SafetensorError):
            load_file(tmp_path / "a.safetensors")
    else:
        assert ours == described(load_file(tmp_path / "a.safetensors"))


def only_pickles(source):
    for path in source.glob("model*"):
        path.unlink()
    (source / "pytorch_model.bin").write_bytes(b"not to be opened")


def move_in_index(to):
    return lambda source: edit_json(
        source / INDEX,
        lambda index: index["weight_map"].update({"language_model.backbone.embeddings.weight": to}),
    )


def write(name, content):
    return lambda source: (source / name).write_bytes(content)


def without_index(source):
    (source / INDEX).unlink()
    (source / SECOND).unlink()


def huge_header(source):
    (source / SECOND).write_bytes((1 << 33).to_bytes(8, "little") + b"{")
    os.truncate(source / SECOND, 1 << 34)


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"
BROKEN = {
    f"{SECOND} in source is truncated": lambda source: os.truncate(source / SECOND, 100_000),
    "ends inside its header": lambda source: os.truncate(source / SECOND, 100),
    "only 0 bytes": write(SECOND, b""),
    "Git LFS pointer": write(SECOND, POINTER),
    "tokenizer.json in source is a Git LFS pointer": write("tokenizer.json", POINTER),
    "has only 6 layers": lambda source: edit_json(
        source / "config.json", lambda config: config["llm_config"]["block_configs"].pop()
    ),
    "not a safetensors file": write(SECOND, b"<!DOCTYPE html><title>Sign in</title>"),
    "over the limit of 100": huge_header,
    f"lists {SECOND}, which is missing": lambda source: (source / SECOND).unlink(),
    "disagrees with its shards": move_in_index(SECOND),
    "points outside the folder, to ../x": move_in_index("../x.safetensors"),
    "points outside the folder, to /x": move_in_index("/x.safetensors"),
    "has no weight_map": write(INDEX, b'{"weight_map": []}'),
    "has 2 of 3 shards": without_index,
    "only as pickles": only_pickles,
    "has no config.json": lambda source: (source / "config.json").unlink(),
    "does not hold a JSON object": write("config.json", b"[]"),
    "config.json in source": write("config.json", b"[" * 100_000),
    "is over the limit": lambda source: os.truncate(source / "config.json", 1 << 34),
    "link to nothing": lambda source: (source / "vocab.json").symlink_to("gone"),
    "num_attention_heads in config.json": lambda source: edit_json(
        source / "config.json", lambda config: config["llm_config"].update(num_attention_heads="four")
    ),
    "already quantized: it has hf_quant_config.json": write(
        "hf_quant_config.json", json.dumps({"quantization": {"quant_algo": "NVFP4"}}).encode()
    ),
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_source_is_named_for_what_it_is(tiny, tmp_path, capsys, message):
    source = copy_of(tiny("bolt"), tmp_path)
    BROKEN[message](source)
    assert run(["export", str(source), str(tmp_path / "out")]) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_our_own_output_is_no_source_with_or_without_its_configs(tiny, tmp_path):
    out = export_model(tiny("llama"), tmp_path / "out", rounding="max").output
    with pytest.raises(InputError, match="already quantized"):
        plan_export(out)
    (out / "hf_quant_config.json").unlink()
    edit_json(out / "config.json", lambda config: config.pop("quantization_config"))
    with pytest.raises(InputError, match="already quantized"):
        plan_export(out)


def test_a_mistyped_folder_is_not_looked_for_on_the_hub(tmp_path):
    with pytest.raises(InputError, match="There is no folder"):
        plan_export(str(tmp_path / "typo"))
