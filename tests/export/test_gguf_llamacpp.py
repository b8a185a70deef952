"""Stock llama.cpp as the judge of our GGUF files."""

import ctypes
import re

import gguf
import numpy as np
import pytest
from tokenizers import Tokenizer

import fp4mix
from fp4mix.checkpoint.gguf import GgufFile
from fp4mix.checkpoint.gguf_source import GgufStore
from fp4mix.checkpoint.imatrix import read_imatrix
from fp4mix.models.gguf import gguf_row_reader, gguf_slots
from fp4mix.models.source import open_source
from fp4mix.quantize.formats.ggml import GGUF_FORMATS
from tests.support import llamacpp
from tests.support.gguf_samples import TEXT, TOKENIZER_KINDS, export_file, write_recipe, write_tokenizer
from tests.support.tiny_models import build, reference_model

pytestmark = pytest.mark.llamacpp

LENGTH = 64
LINEAR_ROPE = {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


@pytest.fixture
def text_file(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT * 3)
    return tmp_path / "text.txt"


def add_biases(tensors):
    random = np.random.default_rng(0)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[name.removesuffix("weight") + "bias"] = random.normal(0, 0.3, len(tensors[name]))


def drop_shared_keys(tensors):
    """As transformers saves a Gemma 4."""
    for name in [name for name in tensors if re.search(r"language_model.layers.[45].self_attn.[kv]_", name)]:
        del tensors[name]


def largest_difference(path, source, weights, text_file, folder):
    """Between llama.cpp's log probabilities and transformers', over the latter's spread."""
    import torch

    tokens, theirs = llamacpp.log_probabilities(path, text_file, LENGTH, folder)
    logits = reference_model(source, weights)(torch.from_numpy(tokens)[None], use_cache=False).logits
    expected = logits[0, LENGTH // 2 : -1].log_softmax(-1).numpy()
    above_floor = expected > expected.max(axis=1, keepdims=True) - 15
    return np.abs(theirs - expected)[above_floor].max() / expected.std()


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("gemma4", {}),
        ("gemma4", {"edit": drop_shared_keys, "final_logit_softcapping": None}),
        ("llama", {"tie_word_embeddings": True, "rope_parameters": LLAMA3_ROPE}),
        ("llama", {"edit": add_biases, "attention_bias": True, "mlp_bias": True}),
        ("mistral", {"rope_parameters": LINEAR_ROPE, "sliding_window": None}),
    ],
)
def test_logits_match_transformers(kind, changes, text_file, tmp_path):
    source = build(kind, tmp_path / "source", **changes)
    if kind == "gemma4":
        write_tokenizer(source, "gemma4")
    path = export_file(source, tmp_path / "out", write_recipe(tmp_path, "f16"))
    assert largest_difference(path, source, None, text_file, tmp_path) < 0.02


@pytest.mark.parametrize("kind", ["llama", "gemma4"])
def test_llama_cpp_computes_with_the_nvfp4_weights_that_we_decode(kind, tiny, text_file, tmp_path):
    path = export_file(tiny(kind), tmp_path / "out", "gguf-nvfp4", rounding="search")
    model = open_source(tiny(kind))
    read = gguf_row_reader(model, GgufFile(GgufStore(path), path.name))
    weights = [model.weights[name] for name in gguf_slots(model)]
    decoded = {each.name: read(each, 0, each.rows).astype(np.float32).reshape(each.shape) for each in weights}
    from_ours, from_source = (
        largest_difference(path, tiny(kind), each, text_file, tmp_path) for each in (decoded, None)
    )
    # What is left comes from llama.cpp rounding its activations to 8 bits.
    assert from_ours < 0.2 * from_source


@pytest.mark.parametrize("kind", TOKENIZER_KINDS)
def test_tokens_match_the_sources(kind, tmp_path):
    source = build("gemma4" if kind == "gemma4" else "llama", tmp_path / "source")
    tokenizer = write_tokenizer(source, kind)
    path = export_file(source, tmp_path / "out", write_recipe(tmp_path, "keep"))
    text = TEXT + " ".join(reversed(TEXT.split(" "))) + "é🙂<eos>and <|tool_call>more"
    assert llamacpp.tokenize(path, text, tmp_path) == tokenizer.encode(text).ids


@pytest.mark.parametrize(("form", "flags"), [("gguf", ()), ("dat", ("--output-format", "dat"))])
def test_importance_matrices_agree_both_ways(form, flags, tiny, text_file, tmp_path):
    source = tiny("llama")
    plain = export_file(source, tmp_path / "plain", write_recipe(tmp_path, "f16"))
    theirs = tmp_path / f"theirs.{form}"
    sizes = ("-c", LENGTH, "--chunks", 4, "-t", 1, "--no-ppl", "--process-output")
    llamacpp.run("llama-imatrix", "-m", plain, "-f", text_file, "-o", theirs, *sizes, *flags)
    ids = Tokenizer.from_file(str(source / "tokenizer.json")).encode(TEXT * 3).ids
    rows = [f'{{"input_ids": {ids[start : start + LENGTH]}}}\n' for start in range(0, 4 * LENGTH, LENGTH)]
    (tmp_path / "ids.jsonl").write_text("".join(rows))
    data = {"calib": tmp_path / "ids.jsonl", "samples": 4, "seq_len": LENGTH}
    fp4mix.export_model(source, tmp_path / "out", recipe="rocmfp4-fast", save_imatrix=form, **data)
    [ours] = (tmp_path / "out").glob(f"imatrix-*.{form}")

    expected, found = read_imatrix(theirs), read_imatrix(ours)
    assert found.entries.keys() == expected.entries.keys()
    assert found.chunk_count == expected.chunk_count == 4
    for name, entry in expected.entries.items():
        np.testing.assert_allclose(found.entries[name].means, entry.means, rtol=0.02)
    quantized = []
    for arguments in (("--imatrix", theirs), ("--imatrix", ours), ()):
        llamacpp.run("llama-quantize", *arguments, plain, tmp_path / "quantized.gguf", "Q4_0", 1)
        tensors = gguf.GGUFReader(tmp_path / "quantized.gguf").tensors
        quantized.append(np.concatenate([np.ravel(each.data) for each in tensors if "ffn_up" in each.name]))
    assert (quantized[1] != quantized[0]).mean() < 0.1 * (quantized[2] != quantized[0]).mean()


@pytest.mark.parametrize("name", ["q4_k", "q5_k", "q6_k", "q5_0", "q5_1", "q8_0", "ggml-nvfp4-unscaled"])
@pytest.mark.parametrize("loudest", [1, 1e6])
def test_our_weighted_error_is_below_llama_cpps(name, loudest):
    [library] = llamacpp.program("llama-quantize").resolve().parent.parent.glob("lib/libggml-base.so")
    quantize = ctypes.CDLL(library).ggml_quantize_chunk
    quantize.argtypes = [ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3, ctypes.c_void_p]
    random, number_format = np.random.default_rng(0), GGUF_FORMATS[name]
    weight = (0.04 * random.standard_t(6, (32, 1024))).astype(np.float32)
    importance = random.lognormal(0, 1, 1024).astype(np.float32)
    importance[300] *= loudest
    ours = number_format.encode(weight, 0.0, importance=importance)["weight"]
    theirs = np.empty_like(ours)
    quantize(
        number_format.type_id, weight.ctypes.data, theirs.ctypes.data, 0, 32, 1024, importance.ctypes.data
    )
    kind = gguf.GGMLQuantizationType(number_format.type_id)
    errors = [((gguf.dequantize(each, kind) - weight) ** 2 * importance).sum() for each in (ours, theirs)]
    assert errors[0] < errors[1]
