"""GGUF headers and importance matrices, whole and damaged."""

import struct

import gguf
import numpy as np
import pytest

from fp4mix.checkpoint.gguf import read_gguf_header
from fp4mix.checkpoint.gguf_source import GgufStore, model_name
from fp4mix.checkpoint.imatrix import Imatrix, Importance, encode_imatrix, read_imatrix
from fp4mix.errors import InputError
from fp4mix.models.source import open_source
from tests.support.gguf_samples import write_moe_source

MEANS = np.float32([[1, 2, 4], [0, 0, 0]])
IMATRIX = Imatrix({"up": Importance(MEANS, np.float32([1024, 0]))}, 2, 512, "notes.txt")


@pytest.fixture
def model(tmp_path):
    write_moe_source(tmp_path / "moe.gguf")
    return tmp_path / "moe.gguf"


def test_the_header_reads_as_in_the_gguf_package(model):
    header, theirs = read_gguf_header(GgufStore(model), model.name), gguf.GGUFReader(model)
    assert [
        (each.name, each.type_id, each.shape, each.size, header.offsets[each.name])
        for each in header.tensors.values()
    ] == [
        (each.name, each.tensor_type, tuple(each.shape[::-1]), each.n_bytes, each.data_offset)
        for each in theirs.tensors
    ]
    assert header.metadata["tokenizer.ggml.tokens"].value[:2] == [b"\xff\xfe", b"t0"]
    assert header.number("novelmoe.block_count") == 2


def patched(data, after, offset, value):
    at = data.index(after) + len(after) + offset
    return data[:at] + value + data[at + len(value) :]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "not a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (lambda data: data[:300], "ends inside its header"),
        (lambda data: data[:-100], "is truncated"),
        (lambda data: patched(data, b"GGUF", 0, b"\0\0\0\3"), "little-endian"),
        (lambda data: patched(data, b"GGUF", 4, b"\xff" * 8), "claims"),
        (lambda data: patched(data, b"GGUF", 20, b"\xff" * 8), "ends inside its header"),
        (lambda data: patched(data, b"ggml.tokens", 8, b"\xff" * 8), "claims"),
        (lambda data: patched(data, b"ggml.tokens", 4, b"\x09"), "value type 9"),
        (lambda data: patched(data, b"token_embd.weight", 0, b"\x40"), "64 dimensions"),
        (lambda data: patched(data, b"token_embd.weight", 20, b"\x02"), "quantized type"),
        (lambda data: patched(data, b"token_embd.weight", 24, b"\x20"), "gap or an overlap"),
        (lambda data: data.replace(b"blk.1.attn_norm", b"blk.0.attn_norm"), "appears twice"),
        (lambda data: patched(data, b"block_count", 4, b"\x01"), "says that it has 1 layers"),
        (lambda data: encode_imatrix(IMATRIX, "imatrix.gguf"), "not a model"),
    ],
)
def test_a_damaged_source_is_refused(model, damage, message):
    model.write_bytes(damage(model.read_bytes()))
    with pytest.raises(InputError, match=message):
        open_source(model)


def test_no_changed_byte_of_a_header_gives_a_traceback(model):
    data, random = model.read_bytes(), np.random.default_rng(0)
    end = min(read_gguf_header(GgufStore(model), model.name).offsets.values())
    refused = 0
    with model.open("r+b", buffering=0) as file:
        for at in random.choice(end, 300, replace=False):
            file.seek(at)
            file.write(bytes([random.integers(256)]))
            try:
                open_source(model)
            except InputError:
                refused += 1
            file.seek(0)
            file.write(data[:end])
    assert refused > 100


def test_a_split_source_needs_all_its_parts(tmp_path):
    tensors = write_moe_source(tmp_path / "moe-BF16.gguf", split_max_tensors=8)
    parts = sorted(tmp_path.iterdir())
    for source in (parts[1], tmp_path):
        checkpoint = open_source(source).checkpoint
        assert len(checkpoint.shards) == 3
        assert all(np.array_equal(checkpoint.read(name), tensors[name]) for name in tensors)
    parts[2].unlink()
    with pytest.raises(InputError, match=r"00003-of-00003\.gguf is missing"):
        open_source(parts[0])
    with pytest.raises(InputError, match="Keep all the parts together"):
        open_source(parts[0].rename(tmp_path / "renamed.gguf"))


@pytest.mark.parametrize(
    "label", ["nvidia/Bolt-E4B-BF16", "Bolt-E4B.f16.gguf", "Bolt-E4B-bf16-00001-of-00002.gguf", "Bolt-E4B"]
)
def test_file_names_start_with_the_models(label):
    assert model_name(label) == "Bolt-E4B"


def test_an_imatrix_has_llama_cpps_gguf_form(tmp_path):
    (path := tmp_path / "imatrix.gguf").write_bytes(encode_imatrix(IMATRIX, path.name))
    reader = gguf.GGUFReader(path)
    assert {each.name: each.data.tolist() for each in reader.tensors} == {
        "up.in_sum2": [[1024, 2048, 4096], [0, 0, 0]],
        "up.counts": [[1024], [0]],
    }
    keys = ("general.type", "imatrix.datasets", "imatrix.chunk_count", "imatrix.chunk_size")
    assert [reader.fields[key].contents() for key in keys] == ["imatrix", ["notes.txt"], 2, 512]
    np.testing.assert_array_equal(read_imatrix(path).entries["up"].means, MEANS)


def test_an_imatrix_has_llama_cpps_older_form(tmp_path):
    entry = struct.pack("<ii2sii6f", 1, 2, b"up", 2, 6, 2, 4, 8, 2, 2, 2)
    assert encode_imatrix(IMATRIX, "imatrix.dat") == entry + struct.pack("<ii9s", 2, 9, b"notes.txt")
    for trailer, dataset in ((b"", ""), (struct.pack("<ii11s", 2, 11, b"/home/a/b.c"), "b.c")):
        (tmp_path / "any.name").write_bytes(entry + trailer)
        imatrix = read_imatrix(tmp_path / "any.name")
        assert (imatrix.entries["up"].means.tolist(), imatrix.dataset) == ([[1, 2, 4, 1, 1, 1]], dataset)


@pytest.mark.parametrize("name", ["imatrix.gguf", "imatrix.dat"])
def test_a_bad_imatrix_is_refused(tmp_path, model, name):
    poisoned = Imatrix({"up": Importance(np.float32([[1, np.nan]]), np.float32([4]))}, 1, 4, "text")
    cases = {
        encode_imatrix(poisoned, name): "non-finite importance for up",
        encode_imatrix(IMATRIX, name)[:-40]: "truncated|cut short",
        b"Some calibration text.": "not an importance matrix",
        model.read_bytes(): "may be a model",
    }
    for data, message in cases.items():
        (tmp_path / name).write_bytes(data)
        with pytest.raises(InputError, match=message):
            read_imatrix(tmp_path / name)
