"""The error-feedback solver, against textbook GPTQ and coordinate descent in F64."""

import numpy as np
import pytest
import torch

from fp4mix.quantize import gptq
from fp4mix.quantize.covariance import Covariance, regularise_covariance
from fp4mix.quantize.gptq import solve
from fp4mix.quantize.grids import E2M1_LEVELS, E4M3_LEVELS, E4M3_VALUES, FixedScales, Levels, SearchedScales

CANDIDATES = (0, -2, -1, 1, 2, 3, 4, 5, 6)
GRIDS = {
    "e2m1": (E2M1_LEVELS, [0, 0.5, 1, 1.5, 2, 3, 4, 6]),
    "rocmfp4": (Levels(1, 2.0, -10, 10), [0, 1, 2, 3, 4, 6, 8, 10]),
    "3-bit": (Levels(0, 1.0, -4, 4), [0, 1, 2, 4]),
    "6-bit": (Levels.integers(-31, 31), list(range(32))),
    "e4m3": (E4M3_LEVELS, list(E4M3_VALUES[:127])),
}


def problem(rows, columns, batch=1, tokens=2048):
    """Weights, and the covariance of correlated inputs of unequal size."""
    generator = torch.Generator().manual_seed(rows + columns)
    mixing = torch.randn(batch, columns, columns, generator=generator) / torch.arange(1, columns + 1)[:, None]
    inputs = torch.randn(batch, tokens, columns, generator=generator) @ mixing
    inputs *= torch.randn(batch, 1, columns, generator=generator).mul(0.5).exp()
    return torch.randn(batch, rows, columns, generator=generator) * 0.05, inputs.mT @ inputs / tokens


def nearest_rank(values, magnitudes):
    return np.abs(np.abs(values)[:, None] - magnitudes).argmin(axis=1) * np.sign(values).astype(int)


def level_of(level_indices, magnitudes):
    return np.asarray(magnitudes)[np.abs(level_indices)] * np.sign(level_indices)


def textbook_steps(weights, inverse_factor, columns, round_column):
    """GPTQ as published: each error, over a row of the inverse's Cholesky factor, moves the later columns."""
    weights, cost = weights.copy(), 0
    for j in columns:
        error = (weights[:, j] - round_column(j, weights[:, j])[1]) / inverse_factor[j, j]
        weights[:, j:] -= np.outer(error, inverse_factor[j, j:])
        cost = cost + error**2
    return weights, cost


def textbook_descent(weights, feedback, values, round_column):
    """Each column in turn goes to the level nearest its best value, with all the others held."""
    covariance, level_indices = feedback.matrices[0].double().numpy(), np.empty(values.shape, int)
    for j in range(len(covariance)):
        best = values[:, j] + (weights[0].numpy() - values) @ covariance[j] / covariance[j, j]
        level_indices[:, j], values[:, j] = round_column(j, best)
    return level_indices


def textbook_fixed(weights, feedback, round_column):
    order, current, inverse_factor = in_solving_order(weights, feedback, 1)
    moved = textbook_steps(
        current, inverse_factor, range(len(order)), lambda j, x: round_column(order[j], x)
    )[0]
    return textbook_descent(weights, feedback, moved[:, order.argsort()], round_column)


def in_solving_order(weights, feedback, group):
    order = feedback.factors(group).order[0].numpy()
    covariance = feedback.matrices[0].double().numpy()[np.ix_(order, order)]
    return order, weights[0].double().numpy()[:, order], np.linalg.cholesky(np.linalg.inv(covariance)).T


@pytest.mark.parametrize(
    ("grid", "group", "unit"),
    [("e2m1", 16, 1e-4), ("rocmfp4", 32, 0.5), ("3-bit", 16, 0.5), ("6-bit", 16, 0.5)],
)
def test_searched_scales_match_textbook_gptq_run_under_every_candidate(grid, group, unit):
    levels, magnitudes = GRIDS[grid]
    weights, covariance = problem(40, 160)
    feedback = regularise_covariance(covariance, 2048)
    rounded = solve(weights, feedback, levels, SearchedScales(group, torch.tensor([unit]), 1, CANDIDATES))

    order, current, inverse_factor = in_solving_order(weights, feedback, group)
    codes, rows = np.empty((40, 160 // group), int), np.arange(40)

    def on_grid(values, code):
        level_index = nearest_rank(values / (E4M3_VALUES[code] * unit), magnitudes)
        return level_index, level_of(level_index, magnitudes) * (E4M3_VALUES[code] * unit)

    for first in range(0, 160, group):
        columns = range(first, first + group)
        plain = nearest_rank(
            np.abs(current[:, columns]).max(axis=1) / (magnitudes[-1] * unit), E4M3_VALUES[:127]
        )
        tried = np.clip(plain + np.array(CANDIDATES)[:, None], 1, 126)
        trials = [
            textbook_steps(current, inverse_factor, columns, lambda _, x, code=code: on_grid(x, code))
            for code in tried
        ]
        moved, costs = map(np.stack, zip(*trials, strict=True))
        best = costs.argmin(axis=0)
        current, codes[:, order[first] // group] = moved[best, rows], tried[best, rows]
    level_indices = textbook_descent(
        weights, feedback, current[:, order.argsort()], lambda j, x: on_grid(x, codes[:, j // group])
    )

    # One near-tie between F32 and F64 changes the rest of its row.
    same = (rounded.level_indices[0].numpy() == level_indices).all(axis=1) & (
        rounded.scale_codes[0].numpy() == codes
    ).all(axis=1)
    assert same.sum() >= 38


def test_fp8_matches_textbook_gptq_at_any_width():
    levels, magnitudes = GRIDS["e4m3"]
    weights, covariance = problem(21, 139)
    steps = weights.abs().amax(dim=2, keepdim=True) / 448
    feedback = regularise_covariance(covariance, 2048)
    rounded = solve(weights, feedback, levels, FixedScales(steps))

    def round_column(_, values):
        level_index = nearest_rank(values / steps.flatten().numpy(), magnitudes)
        return level_index, level_of(level_index, magnitudes) * steps.flatten().numpy()

    level_indices = textbook_fixed(weights, feedback, round_column)
    assert (rounded.level_indices[0].numpy() == level_indices).all(axis=1).sum() >= 19


@pytest.mark.parametrize(("lowest", "highest"), [(0, 15), (-32, 31)])
def test_fixed_steps_may_have_offsets_and_be_negative_or_zero(lowest, highest):
    weights, covariance = problem(20, 160)
    generator = torch.Generator().manual_seed(0)
    steps = torch.randn(1, 20, 5, generator=generator) * 0.005
    steps[0, 3, 1] = 0
    offsets = torch.randn(1, 20, 5, generator=generator) * 0.02
    feedback = regularise_covariance(covariance, 2048)
    rounded = solve(weights, feedback, Levels.integers(lowest, highest), FixedScales(steps, offsets))

    def round_column(j, values):
        step, offset = (tensor[0, :, j // 32].numpy() for tensor in (steps, offsets))
        ideal = np.divide(values - offset, step, out=np.zeros(20), where=step != 0)
        level_index = np.clip(np.rint(ideal), lowest, highest)
        return level_index, level_index * step + offset

    level_indices = textbook_fixed(weights, feedback, round_column)
    assert (level_indices.min(), level_indices.max()) == (lowest, highest)
    assert (rounded.level_indices[0].numpy() == level_indices).all(axis=1).sum() >= 19


def solve_e2m1(weights, feedback):
    units = weights.abs().amax(dim=(1, 2)).clamp(min=1e-9) / 1536
    rounded = solve(weights, feedback, E2M1_LEVELS, SearchedScales(16, units, 8, CANDIDATES))
    steps = E4M3_VALUES[rounded.scale_codes.numpy()].repeat(16, axis=2) * units.numpy()[:, None, None]
    return torch.from_numpy(level_of(rounded.level_indices.numpy(), GRIDS["e2m1"][1]) * steps).float()


def test_batches_runs_of_rows_and_threads_do_not_change_the_result(monkeypatch):
    weights, covariance = problem(500, 64, batch=3)
    before = weights.clone()
    alone = [solve_e2m1(weights[[i]], regularise_covariance(covariance[[i]], 2048)) for i in range(3)]
    feedback = regularise_covariance(covariance, 2048)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert torch.equal(solve_e2m1(weights, feedback), torch.cat(alone))
    monkeypatch.setattr(gptq, "_CPU_WEIGHTS", 3 * 64 * 48)
    assert torch.equal(solve_e2m1(weights, feedback), torch.cat(alone))
    assert torch.equal(weights, before)


def test_one_covariance_serves_a_batch():
    weights, covariance = problem(16, 160, batch=2)
    shared = solve_e2m1(weights, regularise_covariance(covariance[:1], 2048))
    assert torch.equal(shared, solve_e2m1(weights, regularise_covariance(covariance[[0, 0]], 2048)))


def awkward_covariances():
    covariance = problem(1, 64)[1][0]
    dead = covariance.clone()
    dead[8:], dead[:, 8:] = 0, 0
    loud = torch.ones(64).index_fill(0, torch.tensor([3, 4, 40]), 1e6)
    return {
        "zero": torch.zeros(64, 64),
        "level_index one": torch.ones(64, 64),
        "mostly dead": dead,
        "twin outliers": torch.outer(loud, loud) + covariance,
        "tiny": covariance * 1e-36,
        "huge": covariance * 1e30,
        "indefinite": torch.ones(64, 64) - 1e-3 * torch.eye(64),
    }


@pytest.mark.parametrize("name", awkward_covariances())
@pytest.mark.parametrize("tokens", [0, 1, 1e6])
def test_an_awkward_covariance_still_gives_weights_near_the_source(name, tokens):
    weights = problem(32, 64)[0]
    decoded = solve_e2m1(weights, regularise_covariance(awkward_covariances()[name][None], tokens))
    assert (decoded - weights).norm() < 0.2 * weights.norm()


def test_a_matrix_that_f32_cannot_factor_is_damped_until_it_can():
    factors = Covariance(torch.ones(1, 64, 64)).factors(16)
    rebuilt = factors.lower[0].T @ torch.diag(factors.pivots[0]) @ factors.lower[0]
    assert torch.allclose(rebuilt, torch.ones(64, 64), atol=0.02)


def test_zero_weights_stay_zero():
    feedback = regularise_covariance(problem(1, 64)[1], 2048)
    assert not solve_e2m1(torch.zeros(1, 5, 64), feedback).any()
