import json
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest

from fp4mix.errors import InputError
from fp4mix.quantize.formats.ggml import GGUF_FORMATS, format_for_rows
from fp4mix.quantize.formats.ggml_scales import SCALE_OF_BYTE

ANSWERS = json.loads((Path(__file__).parents[1] / "data" / "rocmfpx_answers.json").read_text())
ROCMFPX = [name for name, each in GGUF_FORMATS.items() if each.needs_fork]
STOCK = ["q4_k", "q5_k", "q6_k", "q5_0", "q5_1", "q8_0", "ggml-nvfp4-unscaled"]
BLOCKED = [*ROCMFPX, *STOCK, "ggml-nvfp4"]
MAGNITUDES = {
    "q4_0_rocmfp4": (0, 1, 2, 3, 4, 6, 8, 10),
    "q4_0_rocmfp4_fast": (0, 1, 2, 3, 4, 6, 8, 10),
    "q6_0_rocmfpx": range(32),
    "q8_0_rocmfpx": range(128),
    "q3_0_rocmfpx": (0, 1, 2, 4),
    "ggml-nvfp4-unscaled": (0, 1, 2, 3, 4, 6, 8, 12),
}


def floats(text):
    return np.frombuffer(bytes.fromhex(text), "<f4")


def decode_hex(name, text):
    return GGUF_FORMATS[name].decode({"weight": np.frombuffer(bytes.fromhex(text), np.uint8)[None]})


def round_trip(name, weight, **how):
    number_format = GGUF_FORMATS[name]
    return number_format.decode(number_format.encode(weight, float(np.abs(weight).max()), **how))


def cost(decoded, weight, importance):
    return (decoded.astype(np.float64) - weight.astype(np.float64)) ** 2 * importance


def matrix(rows=40, columns=512):
    random = np.random.default_rng(0)
    weight = (random.standard_t(5, (rows, columns)) * 0.05).astype(ml_dtypes.bfloat16)
    return weight, random.lognormal(0, 1.5, columns).astype(np.float32)


@pytest.mark.parametrize("name", ANSWERS["types"])
def test_every_code_decodes_to_the_known_bits(name):
    known = ANSWERS["types"][name]
    assert GGUF_FORMATS[name].type_id == known["id"]
    assert decode_hex(name, known["every_code"]["bytes"]).tobytes().hex() == known["every_code"]["values"]


def test_every_scale_byte_has_the_known_value():
    assert SCALE_OF_BYTE.tobytes().hex() == ANSWERS["scale_of_byte"]


@pytest.mark.parametrize("name", ROCMFPX)
@pytest.mark.parametrize("row", ANSWERS["rows"])
def test_no_group_has_more_weighted_error_than_the_forks(name, row):
    weight = floats(ANSWERS["rows"][row]["values"])[None]
    importances = (np.ones(64, np.float32), floats(ANSWERS["rows"][row]["importance"]))
    number_format = GGUF_FORMATS[name]
    group = number_format.scales.group
    for importance, text in zip(importances, ANSWERS["types"][name]["encoded"][row], strict=True):
        theirs, ours = (
            cost(decoded, weight, importance).reshape(-1, group).sum(axis=1)
            for decoded in (decode_hex(name, text), round_trip(name, weight, importance=importance))
        )
        codes, _ = number_format.unpack(np.frombuffer(bytes.fromhex(text), np.uint8)[None])
        uses_code_32 = (codes.reshape(-1, group) == 32).any(axis=1) & (name == "q6_0_rocmfpx")
        assert ((ours <= theirs * (1 + 1e-6)) | uses_code_32).all()


@pytest.mark.parametrize("name", MAGNITUDES)
def test_the_search_finds_the_best_of_all_scales(name):
    random = np.random.default_rng(1)
    weight = (random.standard_t(3, (24, 64)) * np.logspace(-4, 3, 24)[:, None]).astype(np.float32)
    importance = (random.lognormal(0, 3, 64) * (random.random(64) > 0.1)).astype(np.float32)
    group = GGUF_FORMATS[name].scales.group
    grids = SCALE_OF_BYTE[1:127, None].astype(np.float64) * np.array(MAGNITUDES[name])
    misses = np.array([np.abs(np.abs(weight)[..., None] - grid).min(axis=-1) for grid in grids])
    best = (misses**2 * importance).reshape(126, -1, group).sum(axis=-1).min(axis=0)
    found = cost(round_trip(name, weight, importance=importance), weight, importance)
    np.testing.assert_allclose(found.reshape(-1, group).sum(axis=-1), best, rtol=1e-4)


@pytest.mark.parametrize("name", STOCK)
def test_stock_types_decode_as_the_gguf_package_does(name):
    number_format, (weight, importance) = GGUF_FORMATS[name], matrix()
    kind = gguf.GGMLQuantizationType(number_format.type_id)
    assert gguf.GGML_QUANT_SIZES[kind] == (number_format.row_multiple, number_format.block_bytes)
    encoded = number_format.encode(weight, 0.0, importance=importance)["weight"]
    noise = np.random.default_rng(2).integers(0, 128 if "nvfp4" in name else 256, encoded.shape, np.uint8)
    for packed in (encoded, noise):
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(
                number_format.decode({"weight": packed}), gguf.dequantize(packed, kind)
            )


@pytest.mark.parametrize("name", BLOCKED)
def test_each_rounding_beats_the_simpler_one(name):
    weight, importance = matrix()
    number_format = GGUF_FORMATS[name]
    plain, searched, weighted = (
        round_trip(name, weight, **how) for how in ({}, {"search": True}, {"importance": importance})
    )
    bits = 8 * number_format.block_bytes / number_format.row_multiple
    assert (
        cost(searched, weight, 1).sum()
        < cost(plain, weight, 1).sum()
        < 12 * 4**-bits * cost(0 * plain, weight, 1).sum()
    )
    assert cost(weighted, weight, importance).sum() < cost(searched, weight, importance).sum()


@pytest.mark.parametrize("name", BLOCKED)
def test_rows_do_not_depend_on_their_neighbours(name):
    weight, importance = matrix(rows=251, columns=256)
    whole, end = (
        GGUF_FORMATS[name].encode(rows, 1.0, importance=importance) for rows in (weight, weight[238:])
    )
    np.testing.assert_array_equal(whole["weight"][238:], end["weight"])
    shapes = {part: shape for part, (_, shape) in GGUF_FORMATS[name].part_specs(251, 256).items()}
    assert {part: array.shape for part, array in whole.items()} == shapes


@pytest.mark.parametrize("name", BLOCKED)
@pytest.mark.parametrize("search", [False, True])
def test_zeros_constants_and_extremes_stay_usable(name, search):
    weight = np.zeros((6, 256), np.float32)
    weight[1], weight[2], weight[3], weight[4, 7], weight[5, 3] = 0.25, -0.25, 1e-30, 3.0, 1e30
    usual = round_trip(name, weight[:5], search=search)
    assert not usual[0].any()
    np.testing.assert_allclose(usual, weight[:5], rtol=0.13, atol=0.02)
    assert np.isfinite(round_trip(name, weight, search=search)).all()


@pytest.mark.parametrize("name", BLOCKED)
def test_a_group_that_calibration_never_saw_keeps_its_values(name):
    weight, importance = matrix(rows=4)
    importance[:32] = 0
    decoded = round_trip(name, weight, importance=importance)
    assert cost(decoded, weight, 1)[:, :32].sum() < 0.15 * cost(0 * decoded, weight, 1)[:, :32].sum()


@pytest.mark.parametrize("name", BLOCKED)
def test_error_feedback_lowers_the_output_error(name):
    import torch

    from fp4mix.quantize.covariance import regularise_covariance
    from fp4mix.quantize.gptq import round_with_feedback

    random = np.random.default_rng(3)
    inputs = random.normal(size=(4096, 32)) @ random.normal(size=(32, 256)) + random.normal(size=(4096, 256))
    covariance = (inputs.T @ inputs / len(inputs)).astype(np.float32)
    weights = matrix(rows=42, columns=256)[0].astype(np.float32).reshape(2, 21, 256)
    feedback = regularise_covariance(torch.from_numpy(covariance)[None], len(inputs))
    number_format, amaxes = GGUF_FORMATS[name], torch.from_numpy(np.abs(weights).max(axis=(1, 2)))
    encoded = round_with_feedback(number_format, torch.from_numpy(weights), amaxes, feedback)
    for weight, parts in zip(weights, encoded, strict=True):
        plain = round_trip(name, weight, importance=covariance.diagonal().copy())
        before, after = (
            np.square((each - weight) @ inputs.T).sum() for each in (plain, number_format.decode(parts))
        )
        assert after < 0.7 * before
        assert name != "q6_0_rocmfpx" or 32 not in number_format.unpack(parts["weight"])[0]


def test_six_bit_code_32_and_invalid_scale_bytes_are_never_written():
    weight = -np.abs(matrix()[0].astype(np.float32)) * np.logspace(-3, 6, 40, dtype=np.float32)[:, None]
    number_format = GGUF_FORMATS["q6_0_rocmfpx"]
    for search in (False, True):
        codes, scales = number_format.unpack(number_format.encode(weight, 0.0, search=search)["weight"])
        assert 63 in codes and 32 not in codes
        assert scales.max() == 126


@pytest.mark.parametrize(
    ("wanted", "columns", "given"),
    [
        ("q4_k", 512, "q4_k"),
        ("q4_k", 576, "q5_0"),
        ("q5_k", 576, "q5_1"),
        ("q6_k", 576, "q8_0"),
        ("q6_k", 48, "f16"),
        ("q3_0_rocmfpx", 48, "f16"),
        ("ggml-nvfp4", 96, "q5_0"),
    ],
)
def test_fallbacks(wanted, columns, given):
    assert format_for_rows(GGUF_FORMATS[wanted], columns).name == given


def test_f16_refuses_what_it_cannot_hold():
    with pytest.raises(InputError, match="does not fit in F16"):
        GGUF_FORMATS["f16"].encode(np.full((1, 8), 1e5, np.float32), 1e5)
