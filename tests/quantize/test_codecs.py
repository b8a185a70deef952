"""The NVFP4 and FP8 kernels against bytes worked out by hand and against the plain reference."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from ml_dtypes import bfloat16, float8_e4m3fn

from fp4mix.quantize.formats.vllm import VLLM_FORMATS
from fp4mix.quantize.kernels.magnitude import absolute_max
from tests.support import reference_codecs as reference
from tests.support.matrices import assert_same_parts, awkward_matrix, random_importance, random_matrix

ROOT = Path(__file__).parents[2]
NVFP4, FP8, FP8_DYNAMIC = (VLLM_FORMATS[name] for name in ("nvfp4-w4a16", "fp8", "fp8-dynamic"))
DTYPES = [bfloat16, np.float16, np.float32]
every_encoder = pytest.mark.parametrize(
    ("number_format", "search"),
    [(NVFP4, False), (NVFP4, True), (FP8, False), (FP8_DYNAMIC, False)],
    ids=["nvfp4", "nvfp4-search", "fp8", "fp8-dynamic"],
)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)


@st.composite
def matrices(draw):
    shape = (draw(st.integers(1, 5)), 16 * draw(st.integers(1, 5)))
    elements = st.floats(-(2.0**20), 2.0**20, width=32) | st.integers(-24, 24).map(lambda n: n / 4)
    values = draw(arrays(np.float32, shape, elements=elements))
    return (values * np.float32(2.0 ** draw(st.integers(-120, 100)))).astype(
        draw(st.sampled_from(DTYPES[::2]))
    )


def encode(number_format, weight, **options):
    return number_format.encode(weight, absolute_max(weight), **options)


def block_errors(weight, parts, importance):
    blocks = weight.astype(np.float32).reshape(len(weight), -1, 16)
    return reference.block_errors(blocks, parts["weight_scale"], parts["weight_scale_2"], importance)


def test_nvfp4_bytes_by_hand():
    levels = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]
    ties = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6, -0.01, -0.25, 0.26, 0.74, 2.51, 4.99, 5.01, -5]
    weight = np.array([np.multiply(levels, 448), np.multiply(ties, 2)], np.float32)
    parts = encode(NVFP4, weight)
    assert parts["weight_scale_2"] == 1
    assert parts["weight_scale"].tobytes().hex() == "7e40"
    assert parts["weight"].tobytes().hex(" ", 8) == "1032547690badcfe 20426476881165e7"


def test_fp8_bytes_by_hand():
    weight = np.array([[448, -448, 1, 1.0625, 1.1875, 2**-6, 2**-9, 2**-10, 3 * 2**-10, -0.0, 15.5, 432]]) / 4
    parts = encode(FP8, weight.astype(np.float32))
    assert parts["weight_scale"] == 0.25
    assert parts["weight"].tobytes().hex(" ") == "7e fe 38 38 3a 08 01 00 02 80 58 7e"


def test_fp8_dynamic_scales_each_row():
    parts = FP8_DYNAMIC.encode(np.array([[224, 1], [-7, 3.5], [0, 0]], bfloat16), amax=1e9)
    assert parts["weight_scale"].tolist() == [0.5, 1 / 64, 1]
    assert parts["weight"].tobytes().hex(" ") == "7e 40 fe 76 00 00"


def test_codes_fit_the_stored_scale_not_the_ideal_one():
    # The ideal scale, 1.05, is stored as 1. Under it 2.55 would be 2.43 and round down.
    weight = np.zeros((1, 16), np.float32)
    weight[0, :2] = 6.3, 2.55
    assert NVFP4.decode(NVFP4.encode(weight, amax=2688))[0, :2].tolist() == [6, 3]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(5, 16), (7, 48), (16, 256), (33, 1856)])
def test_max_gives_the_reference_bytes(shape, dtype):
    weight = awkward_matrix(*shape, dtype=dtype)
    assert_same_parts(encode(NVFP4, weight), reference.encode_nvfp4(weight, 21))
    assert_same_parts(encode(FP8, weight), reference.encode_fp8(weight, 21))


@pytest.mark.parametrize("amax", [448.0, 2688.0, 300.7])
def test_every_bf16_value_gives_the_reference_bytes(amax):
    values = np.arange(2**16, dtype=np.uint16).view(bfloat16).astype(np.float32)
    weight = (
        np.where(np.isfinite(values) & (np.abs(values) < 1e30), values, 0).astype(bfloat16).reshape(-1, 16)
    )
    assert_same_parts(FP8.encode(weight, amax), reference.encode_fp8(weight, amax))
    assert_same_parts(NVFP4.encode(weight, amax), reference.encode_nvfp4(weight, amax))


@pytest.mark.parametrize("columns", [1, 15, 40])
def test_fp8_takes_any_row_length(columns):
    weight = random_matrix(3, columns)
    parts = encode(FP8_DYNAMIC, weight)
    assert_same_parts(parts, reference.encode_fp8(weight, np.abs(weight).max(1)))
    np.testing.assert_array_equal(FP8_DYNAMIC.decode(parts), reference.decode_fp8(parts))


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("shape", [(9, 16), (37, 48), (40, 1856)])
def test_search_finds_the_reference_scales(shape, weighted):
    weight = random_matrix(*shape)
    importance = random_importance(shape[1]) if weighted else np.ones(shape[1])
    parts = encode(NVFP4, weight, search=True, importance=importance if weighted else None)
    expected = reference.encode_nvfp4(weight, absolute_max(weight), True, importance)
    # The kernel adds errors in F32, so it may choose the other of two scales that tie.
    errors = [block_errors(weight, each, importance) for each in (parts, expected)]
    np.testing.assert_allclose(*errors, rtol=1e-4)
    same = parts["weight_scale"] == expected["weight_scale"]
    assert same.mean() > 0.995
    assert (parts["weight"] == expected["weight"])[np.repeat(same, 8, axis=1)].all()


def test_each_method_lowers_the_error_that_it_aims_at():
    weight, importance = random_matrix(64, 512), random_importance(512)
    plain, searched, weighted = (
        (NVFP4.decode(encode(NVFP4, weight, **options)) - weight.astype(np.float32)) ** 2
        for options in ({}, {"search": True}, {"search": True, "importance": importance})
    )
    assert searched.sum() < 0.85 * plain.sum()
    assert (weighted * importance).sum() < 0.8 * (searched * importance).sum()


@pytest.mark.parametrize("level", [0.0, 1e-44, 1e38])
def test_even_importance_of_any_size_is_the_plain_search(level):
    weight = random_matrix(8, 64)
    weighted = encode(NVFP4, weight, search=True, importance=np.full(64, level, np.float32))
    assert_same_parts(weighted, encode(NVFP4, weight, search=True))


def test_every_code_decodes_like_the_reference():
    codes = np.arange(256, dtype=np.uint8)
    scales = np.repeat(codes, 32).reshape(256, 32).view(float8_e4m3fn)
    parts = {"weight": np.tile(codes, (256, 1)), "weight_scale": scales, "weight_scale_2": np.float32([0.3])}
    np.testing.assert_array_equal(NVFP4.decode(parts), reference.decode_nvfp4(parts))
    parts = {"weight": codes.reshape(4, 64).view(float8_e4m3fn), "weight_scale": np.float32([0.3])}
    np.testing.assert_array_equal(FP8.decode(parts), reference.decode_fp8(parts))


@every_encoder
@pytest.mark.parametrize("outlier", [0.0, 1e-40, 1.0, 1e37])
def test_scales_are_usable_and_zeros_stay_zero(number_format, search, outlier):
    weight = random_matrix(4, 64) * bfloat16(outlier >= 1)
    weight[1] = weight[2, :16] = 0
    weight[3, 5] = outlier
    parts = encode(number_format, weight, search=search)
    for name in parts.keys() - {"weight"}:
        scales = parts[name].astype(np.float32)
        assert np.isfinite(scales).all()
        assert (scales >= (2**-6 if parts[name].dtype == float8_e4m3fn else 2**-126)).all()
    decoded = number_format.decode(parts)
    assert not decoded[weight == 0].any()
    assert decoded[3, 5] == pytest.approx(outlier, rel=0.1, abs=1e-30)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, -np.inf, -96.0, 96.0])
def test_absolute_max_misses_nothing(value, dtype):
    weight = random_matrix(3, 40, dtype=dtype)
    weight[2, 39] = value
    np.testing.assert_equal(absolute_max(weight), abs(value))


@every_encoder
def test_runs_of_rows_on_threads_give_the_bytes_of_the_whole(number_format, search):
    weight = awkward_matrix(23, 80)
    options = {"search": search, "importance": random_importance(80) if search else None}
    whole = number_format.encode(weight, 21, **options)
    with ThreadPoolExecutor(3) as pool:
        runs = list(
            pool.map(lambda rows: number_format.encode(rows, 21, **options), np.split(weight, [1, 8]))
        )
    joined = {k: np.concatenate([run[k] for run in runs]) if whole[k].ndim else runs[1][k] for k in whole}
    assert_same_parts(joined, whole)
    assert_same_parts(number_format.encode(np.asfortranarray(weight), 21, **options), whole)


@pytest.mark.parametrize("number_format", VLLM_FORMATS.values(), ids=VLLM_FORMATS)
def test_parts_are_as_planned(number_format):
    names = {"uint8": "U8", "float8_e4m3fn": "F8_E4M3", "float32": "F32"}
    parts = encode(number_format, random_matrix(130, 256))
    found = {name: (names[array.dtype.name], array.shape) for name, array in parts.items()}
    assert found == number_format.part_specs(130, 256)


@every_encoder
@pytest.mark.parametrize("size", [0.0, 1e-24, 1.0, 1e30])
def test_squared_error_is_that_of_the_decoded_matrix(number_format, search, size):
    weight = random_matrix(19, 208) * bfloat16(size)
    parts = encode(number_format, weight, search=search)
    original = weight.astype(np.float64)
    expected = (((number_format.decode(parts) - original) ** 2).sum(), (original**2).sum())
    np.testing.assert_allclose(number_format.squared_error(weight, parts), expected, rtol=1e-5)


@pytest.mark.parametrize(("number_format", "part"), [(NVFP4, "weight_scale"), (FP8, "weight")])
def test_squared_error_shows_a_nan(number_format, part):
    weight = random_matrix(4, 32)
    parts = encode(number_format, weight)
    parts[part][3, 1] = np.nan
    assert np.isnan(number_format.squared_error(weight, parts)[0])


def test_shapes_that_do_not_fit_never_reach_a_kernel():
    weight = random_matrix(4, 32)
    parts = encode(NVFP4, weight)
    with pytest.raises(ValueError, match="multiple of 16, not 40"):
        encode(NVFP4, random_matrix(2, 40))
    with pytest.raises(ValueError, match="shape"):
        NVFP4.decode(parts | {"weight": parts["weight"][:2]})
    with pytest.raises(ValueError, match="shape"):
        NVFP4.squared_error(random_matrix(5, 32), parts)
    with pytest.raises(ValueError, match="shape"):
        FP8.squared_error(random_matrix(5, 32), encode(FP8, weight))


@seeded
@given(matrices())
def test_any_matrix_gives_the_reference_bytes_and_values(weight):
    amax = np.abs(weight.astype(np.float32)).max()
    assert absolute_max(weight) == amax
    for number_format, encoder, decoder in [
        (NVFP4, reference.encode_nvfp4, reference.decode_nvfp4),
        (FP8, reference.encode_fp8, reference.decode_fp8),
    ]:
        parts = encode(number_format, weight)
        assert_same_parts(parts, encoder(weight, amax))
        np.testing.assert_array_equal(number_format.decode(parts), decoder(parts))


@seeded
@given(matrices())
def test_no_weight_moves_by_more_than_one_scale_step(weight):
    parts = encode(NVFP4, weight)
    step = np.repeat(parts["weight_scale"].astype(np.float32) * parts["weight_scale_2"], 16, axis=1)
    assert (np.abs(NVFP4.decode(parts) - weight.astype(np.float32)) <= step * 1.0001).all()


@seeded
@given(matrices())
def test_search_is_as_good_as_the_reference_on_any_matrix(weight):
    importance = np.ones(weight.shape[1])
    parts = encode(NVFP4, weight, search=True)
    expected = reference.encode_nvfp4(weight, absolute_max(weight), search=True)
    found, least = (block_errors(weight, each, importance) for each in (parts, expected))
    assert (found <= least * 1.0001 + 1e-8 * expected["weight_scale"].astype(np.float64) ** 2).all()


def test_the_formats_import_without_numba_or_torch():
    code = "import sys, fp4mix.quantize.formats.vllm; sys.exit(bool({'numba', 'torch'} & sys.modules.keys()))"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


_DIGEST = """
import hashlib
from fp4mix.quantize.formats.vllm import VLLM_FORMATS
from tests.support.matrices import awkward_matrix, random_importance

digest = hashlib.sha256()
for number_format in VLLM_FORMATS.values():
    columns = 528 - 528 % number_format.row_multiple
    weight = awkward_matrix(200, columns)
    for options in ({}, {"search": True}, {"search": True, "importance": random_importance(columns)}):
        parts = number_format.encode(weight, 21, **options)
        for array in (*parts.values(), number_format.decode(parts)):
            digest.update(array.tobytes())
        digest.update(repr(number_format.squared_error(weight, parts)).encode())
print(digest.hexdigest())
"""


@pytest.mark.slow
def test_a_read_only_install_on_the_plainest_cpu_gives_the_same_bytes(tmp_path):
    for package in ("fp4mix", "tests"):
        shutil.copytree(ROOT / package, tmp_path / package, ignore=shutil.ignore_patterns("__pycache__"))
    # A file in a folder's place stops root too, which permissions would not.
    blocked = tmp_path / "fp4mix/quantize/kernels/__pycache__"
    blocked.touch()
    no_cache = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(blocked))
    plainest = no_cache | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "", "PYTHONPATH": str(tmp_path)}
    here, there = (
        subprocess.check_output([sys.executable, "-c", _DIGEST], cwd=folder, env=os.environ | variables)
        for folder, variables in [(ROOT, {}), (tmp_path, plainest)]
    )
    assert here == there
    assert not list(tmp_path.rglob("*.nbi"))
