"""The sums that calibration takes, and the refit made from them, against plain F64 arithmetic."""

import pytest
import torch

from fp4mix.calibration.statistics import Moments, Observations
from fp4mix.errors import InputError
from fp4mix.quantize.covariance import LARGEST_SHIFT, fit_drift, shifted
from fp4mix.ranks import Ranks

CPU = torch.device("cpu")


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def unit_rows(*shape, seed=0):
    return torch.nn.functional.normalize(noise(*shape, seed=seed), dim=1)


def all_of(rows):
    return torch.ones(len(rows), dtype=torch.bool)


def moments_of(rows, drift, shares=None):
    moments = Moments(1, rows.shape[1], drift.shape[1], CPU)
    for run in torch.arange(len(rows)).split(300):
        moments.add(0, rows[run], drift[run], all_of(run) if shares is None else shares[run])
    moments.finish(Ranks())
    return moments


def test_moments_are_means_weighted_by_the_router():
    rows, drift, shares = unit_rows(700, 400), unit_rows(700, 24, seed=1), noise(700, seed=2).sigmoid()
    moments = moments_of(rows, drift, shares)
    scaled, total = rows.double() * shares[:, None], shares.double().square().sum()
    assert torch.allclose(moments.covariance[0].double(), scaled.T @ scaled / total, atol=1e-8)
    assert torch.allclose(moments.cross[0].double(), scaled.T @ drift.double() / total, atol=1e-7)
    assert moments.tokens.item() == pytest.approx(total.item() ** 2 / (shares**4).sum().item())


def test_one_huge_token_hardly_moves_the_moments():
    rows, drift = noise(600, 32), noise(600, 32, seed=1)
    usual = moments_of(rows, drift)
    rows[0] *= 1e4
    drift[1] *= 1e4
    moments = moments_of(rows, drift)
    assert (moments.covariance - usual.covariance).norm() < 0.01 * usual.covariance.norm()
    assert (moments.cross - usual.cross).norm() < 0.15 * usual.cross.norm()


def test_loud_tokens_that_do_not_count_leave_no_trace_though_they_are_most():
    rows, drift, counts = noise(600, 32), noise(600, 32, seed=1), torch.arange(600) % 300 >= 260
    rows[~counts], drift[~counts] = 1e3 * rows[0], 1e3 * drift[0]
    alone = Moments(1, 32, 32, CPU)
    for run in torch.arange(600)[counts].split(40):
        alone.add(0, rows[run], drift[run], all_of(run))
    alone.finish(Ranks())
    among = moments_of(rows, drift, counts)
    assert among.tokens.item() == 80
    torch.testing.assert_close((among.covariance, among.cross), (alone.covariance, alone.cross))

    seen = Observations(1, 32, CPU)
    seen.add(0, rows, counts)
    seen.finish(Ranks(), ["padded"])
    assert (seen.tokens.item(), seen.inputs(0).tokens, seen.inputs(0).amax) == (80, 600, rows.abs().max())
    assert 0.5 < seen.energy.mean() < 1


def test_ranges_and_mean_squares_are_those_of_the_raw_inputs():
    rows = noise(500, 32)
    rows[0, 5] = -1e4
    seen = Observations(2, 32, CPU)
    for run in rows.split(300):
        seen.add(0, run, all_of(run))
    seen.finish(Ranks(), ["busy", "idle"])
    assert (seen.inputs(0).amax, seen.inputs(0).tokens, seen.inputs(1).tokens) == (1e4, 500, 0)
    assert seen.inputs(0).mean_squares == pytest.approx(rows.double().square().mean(0).numpy(), rel=1e-4)
    assert seen.energy[0].max() < 1.5
    assert not seen.energy[1].any()


@pytest.mark.parametrize("value", [torch.nan, -torch.inf, 1e30])
def test_inputs_that_are_not_finite_or_overflow_are_refused_by_name(value):
    seen = Observations(2, 32, CPU)
    seen.add(0, noise(9, 32), all_of(range(9)))
    seen.add(1, noise(9, 32).index_fill(0, torch.tensor([4]), value), torch.arange(9) != 4)
    with pytest.raises(InputError, match="inputs of second"):
        seen.finish(Ranks(), ["first", "second"])


def fitted_map(rows, drift):
    moments = moments_of(rows, drift)
    return fit_drift(moments.covariance, moments.cross, moments.tokens)[0]


def test_a_drift_that_follows_the_inputs_is_found():
    rows, truth = noise(8000, 16), noise(24, 16, seed=1)
    assert (fitted_map(rows, rows @ truth.T + noise(8000, 24, seed=2)) - truth).norm() < 0.15 * truth.norm()


@pytest.mark.parametrize("tokens", [1, 10, 64, 2000])
def test_a_drift_that_is_only_noise_is_not_learnt(tokens):
    fitted = fitted_map(noise(tokens, 64), noise(tokens, 64, seed=1))
    assert (noise(1000, 64, seed=2) @ fitted.T).square().mean() < 0.02


def test_no_row_moves_further_than_the_limit():
    weights, shifts = noise(3, 64), noise(3, 64, seed=1) * torch.tensor([[1e-3], [10], [1]])
    weights[2] = 0
    moved = shifted(weights, shifts) - weights
    assert torch.allclose(moved[0], shifts[0], atol=1e-6)
    assert (moved[1].norm() / weights[1].norm()).item() == pytest.approx(LARGEST_SHIFT)
    assert not moved[2].any()
