"""Seeded matrices for the tests of encoders, and a comparison of what they store."""

import numpy as np
from ml_dtypes import bfloat16


def random_matrix(rows, columns, seed=0, dtype=bfloat16):
    """Heavy tails and rows of unequal size, like trained weights."""
    rng = np.random.default_rng(seed)
    return (0.02 * rng.standard_t(5, (rows, columns)) * rng.lognormal(0, 0.5, (rows, 1))).astype(dtype)


def awkward_matrix(rows, columns, seed=0, dtype=bfloat16):
    """Also zeros of both signs, a row of them, blocks too quiet for any scale, and many exact ties."""
    weight = random_matrix(rows, columns, seed, np.float32)
    weight[0] = 0
    weight[1, :16] = -0.0
    weight[2] *= 1e-5
    weight[3] = np.resize(np.arange(-24, 25) / 4, columns)
    weight[4, 0] = 21
    return weight.astype(dtype)


def random_importance(columns, seed=0):
    return np.random.default_rng(seed).lognormal(0, 1.5, columns).astype(np.float32)


def assert_same_parts(got, expected):
    assert got.keys() == expected.keys()
    for name, array in expected.items():
        assert (got[name].dtype, got[name].shape) == (array.dtype, array.shape), name
        np.testing.assert_array_equal(_bytes(got[name]), _bytes(array), err_msg=name)


def _bytes(array):
    return np.ascontiguousarray(array).view(np.uint8)
