"""Conformal margins and the residual scale, with and without row weights."""

import numpy as np
import pandas as pd
import pytest

from evorun.errors import InputError
from evorun.losses import LogLoss, compute_softmax
from evorun.metrics import TargetData
from evorun.models.intervals import Intervals
from evorun.models.member_calibration import fit_probability_calibration
from evorun.models.residual_scale import Residuals, cross_fit_residuals, fit_residual_scale


def test_margin_requires_nine_residuals():
    assert Intervals.from_residuals(np.arange(8.0)).get_margin(0.9) is None
    assert Intervals.from_residuals(-np.arange(1.0, 20)).get_margin(0.9) == 18


@pytest.mark.parametrize("level", [0.5, 0.8, 0.95])
def test_margin_covers_new_residuals(level):
    seen, new = np.random.default_rng(0).standard_t(3, (2, 20_000))
    margin = Intervals.from_residuals(seen).get_margin(level)
    assert np.mean(np.abs(new) <= margin) == pytest.approx(level, abs=0.015)


def test_percentage_level_is_rejected():
    with pytest.raises(InputError) as excinfo:
        Intervals.from_residuals(np.arange(99.0)).get_margin(90)
    assert excinfo.value.code == "invalid_level"


def create_residuals(row_count, seed, *, homoscedastic=False):
    """Skewed errors that grow with the prediction, and are larger in one level of a category."""
    rng = np.random.default_rng(seed)
    x = np.column_stack([rng.normal(size=row_count), rng.integers(3, size=row_count)])
    x[::7, 0] = np.nan
    point = rng.lognormal(5, 1, row_count)
    error = point * np.where(x[:, 1] == 2, 0.5, 0.1) * (rng.exponential(size=row_count) - 1)
    return Residuals(x, {0: 0, 1: 3}, point, rng.normal(size=row_count) if homoscedastic else error)


@pytest.mark.parametrize("level", [0.5, 0.9, 0.97])
def test_conditional_coverage_is_uniform(level):
    seen, new = create_residuals(4000, 0), create_residuals(20_000, 1)
    margin = Intervals.from_residuals(cross_fit_residuals(seen)).get_margin(level)
    below, above = margin * fit_residual_scale(seen).predict_widths(new.x, new.point)
    inside = pd.Series((-below <= new.error) & (new.error <= above))
    for groups in (pd.qcut(new.point, 5, labels=False), new.x[:, 1]):
        np.testing.assert_allclose(inside.groupby(groups).mean(), level, atol=0.045)
    assert np.median(above / below) > 1.7  # an exponential's 5% and 95% points give 2.1


def test_homoscedastic_noise_keeps_constant_width():
    assert cross_fit_residuals(create_residuals(2000, 0, homoscedastic=True)) is None


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(12))
def test_degenerate_residuals_give_finite_widths(seed):
    rng = np.random.default_rng(seed)
    base = create_residuals(80, seed)
    point = [base.point, np.zeros(80), -base.point, 1e12 + base.point.round()][seed % 4]
    error = [base.error * (rng.random(80) < 0.3), np.abs(base.error), 1e-20 * base.error][seed % 3]
    residuals = Residuals(np.where([True, False], np.nan, base.x), base.level_counts, point, error)
    cross_fit_residuals(residuals)
    half_widths = fit_residual_scale(residuals).predict_widths(residuals.x, point)
    assert np.isfinite(half_widths).all() and (half_widths > 0).all()


def test_lower_bound_snaps_to_zero():
    point, half_widths = np.array([2.0, 2.0, -1.0]), np.array([[1.95, 1, 1], [3, 3, 3]])
    intervals = Intervals([], nonnegative=True, has_many_zeros=True)
    lower, _ = intervals.compute_bounds(point, half_widths)
    assert lower.tolist() == [0, 1, -2]


@pytest.mark.parametrize("row_count", [9, 19, 100])
def test_equal_weights_give_the_unweighted_margin(row_count):
    errors = np.random.default_rng(0).normal(size=row_count)
    weighted = Intervals.from_residuals(errors, np.full(row_count, 7.0))
    for level in (0.5, 0.8, 0.9, 0.95):
        assert weighted.get_margin(level) == Intervals.from_residuals(errors).get_margin(level)


@pytest.mark.parametrize("light_weight", [0, 1e-6])
def test_negligible_rows_do_not_widen_intervals(light_weight):
    rng = np.random.default_rng(0)
    x = rng.uniform(1, 5, (2000, 1))
    is_light = rng.random(2000) < 0.3
    error = np.where(is_light, 450, x[:, 0] * rng.normal(size=2000))
    residuals = Residuals(
        x, {0: 0}, np.full(2000, 50.0), error, np.where(is_light, light_weight, 1.0)
    )
    margin = Intervals.from_residuals(cross_fit_residuals(residuals), residuals.weight).get_margin(
        0.9
    )
    half_widths = margin * fit_residual_scale(residuals).predict_widths(
        np.array([[2.0], [4.0]]), np.full(2, 50.0)
    )
    np.testing.assert_allclose(half_widths, 1.645 * np.array([[2, 4], [2, 4]]), rtol=0.15)


def test_margin_covers_the_level_by_weight():
    errors = np.random.default_rng(0).normal(size=4000)
    errors[::10] *= 10
    weight = np.where(np.arange(4000) % 10 == 0, 50.0, 1.0)
    covered = np.abs(errors) <= Intervals.from_residuals(errors, weight).get_margin(0.9)
    assert np.average(covered, weights=weight) == pytest.approx(0.9, abs=0.01)


def test_negligible_rows_do_not_change_calibration():
    rng = np.random.default_rng(0)
    probabilities = compute_softmax(rng.normal(size=(2, 1000)), 0).astype(np.float32)
    y = (rng.random(1000) < probabilities[1] ** 2).astype(int)
    weight = np.where(np.arange(1000) < 60, 1, 1e-9)
    expected = fit_probability_calibration(probabilities[:, :60], TargetData(y[:60], LogLoss(2)))
    actual = fit_probability_calibration(probabilities, TargetData(y, LogLoss(2), weight))
    np.testing.assert_allclose(actual, expected, atol=0.02)
