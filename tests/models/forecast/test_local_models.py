"""The local members, compared with independent results."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from evorun.models.forecast.decomposition import remove_seasons
from evorun.models.forecast.local_models import LocalModels
from evorun.models.forecast.smoothing import FILTER_BANK, FilterConfig, filter_windows
from evorun.models.forecast.window_batch import Sparsity


def create_local_models(values, steps, seasons=(), known=None):
    return LocalModels(np.atleast_2d(values).astype(float), known, list(seasons), steps, 3)


def forecast_one_filter(values, model, steps):
    return filter_windows(values[None], 2).forecast(
        np.eye(len(FILTER_BANK))[[FILTER_BANK.index(model)]], steps
    )[0]


def test_level_filter_equals_simple_exponential_smoothing():
    values = np.random.default_rng(0).normal(size=150).cumsum()
    level = values[0]
    for value in values:
        level += 0.2 * (value - level)
    assert_allclose(forecast_one_filter(values, FilterConfig(0.2), 3), level, rtol=1e-4)


@pytest.mark.parametrize("model", [model for model in FILTER_BANK if not model.robust][::3])
def test_filter_forecasts_conditional_mean(model):
    values, size = np.random.default_rng(1).normal(size=25).cumsum() / 3, 30
    time = np.arange(size)
    lag = time[:, None] - time
    later = np.tril(np.ones((size, size)))
    shocks = np.diag([model.first_slope, *[model.slope_noise] * (size - 1)])
    slopes = later * model.damping ** np.abs(lag)
    to_level = model.damping * np.tril(later, -1) @ slopes
    covariance = (
        1e7 + model.alpha**2 * np.minimum.outer(time, time) + to_level @ shocks @ to_level.T
    )
    if model.decay:
        covariance += (1 - model.alpha) / (1 - model.decay**2) * model.decay ** np.abs(lag)
    covariance += np.eye(size) * (0.02 if model.decay else 1 - model.alpha)
    expected = covariance[25:, :25] @ np.linalg.solve(covariance[:25, :25], values)
    assert_allclose(forecast_one_filter(values, model, 5), expected, atol=2e-3)


def test_theta_has_half_the_linear_slope():
    values = -50 + 0.8 * np.arange(200) + np.random.default_rng(0).normal(size=200)
    slope = np.polyfit(np.arange(200), values, 1)[0]
    assert_allclose(np.diff(create_local_models(values, 5).forecast_theta()), slope / 2, rtol=1e-3)


def test_seasonal_naive_skips_missing_value():
    actual = create_local_models([1, 2, 3, 4, np.nan, 6], 4, [3.0]).forecast_seasonal_naive()
    assert actual.tolist() == [[4, 2, 6, 4]]


def test_two_seasons_are_separated_from_trend_with_missing_values():
    rng, time = np.random.default_rng(0), np.arange(24 * 7 * 6 + 48)
    season = 10 * np.sin(time * np.pi / 12) - 40 * (time // 24 % 7 > 4)
    values = (0.05 * time + season + rng.normal(0, 0.3, len(time)))[:-48]
    values[rng.integers(200, len(values), 40)] = np.nan
    _, terms = remove_seasons(values[None], [24.0, 168.0], 48)
    assert_allclose(terms[0], season[-48:] - season[:168].mean(), atol=1)


def test_fractional_period_keeps_phase():
    wave = np.sin(2 * np.pi * np.arange(1100) / 52.18)
    _, terms = remove_seasons(wave[None, :600], [52.18], 500)
    assert_allclose(terms[0], wave[600:], atol=0.1)


@pytest.mark.parametrize("draw", ["normal", "exponential", "two values"])
def test_noise_gives_nearly_constant_forecast(draw):
    rng = np.random.default_rng(0)
    shape = (100, 300)
    values = (
        1.0 * (rng.random(shape) < 0.6) if draw == "two values" else getattr(rng, draw)(size=shape)
    )
    error = create_local_models(values, 14, [7.0]).forecast_additive_smoothing() - values.mean()
    assert np.sqrt(np.mean(error**2)) < 0.2 * values.std()


def test_effect_is_estimated_and_irrelevant_covariate_is_dropped():
    rng = np.random.default_rng(0)
    known = np.array([rng.random(205) < 0.2, rng.normal(size=205), np.ones(205)])
    values = -100 + np.arange(205) + 50 * known[0]
    actual = create_local_models(
        values[:200] + rng.normal(0, 0.5, 200), 5, known=known[None]
    ).forecast_smoothing()
    assert_allclose(actual[0], values[200:], atol=0.5)


def test_median_of_sparse_series_is_zero():
    values = np.tile([0, 0, 0, 2, 0, 0, 0, 0, 6, 0.0], 6)[None]
    sparsity, means = Sparsity.from_windows(values, 1), np.array([[0.8]])
    assert sparsity.compute_medians(means) == 0


def test_seasonal_or_leading_zeros_are_not_sparse():
    solar = np.maximum(np.sin(np.arange(240) * np.pi / 12) - 0.3, 0)
    launch = np.where(np.arange(240) < 225, 0, 100.0)
    assert not Sparsity.from_windows(solar[None], 24).is_sparse.any()
    assert not Sparsity.from_windows(launch[None], 1).is_sparse.any()


def test_multiplicative_forecast_of_a_shifted_cycle_stays_near_the_maximum():
    """The last peak comes half a cycle late, where the seasonal factor is lowest."""
    phases = np.arange(85) * 2 * np.pi / 10
    phases[-5:] -= np.linspace(0, np.pi, 5)
    values = np.exp(6 + 2.5 * np.cos(phases))
    models = create_local_models(values, 10, [10])
    assert replace(models, bounded_growth=False).forecast_theta().max() > 3 * values.max()
    assert (
        max(models.forecast_theta().max(), models.forecast_smoothing().max()) < 1.7 * values.max()
    )


def test_growth_limit_leaves_exponential_growth_unchanged():
    noise = np.random.default_rng(0).lognormal(0, 0.02, 90)
    models = create_local_models(noise * 1.1 ** np.maximum(np.arange(90) - 50, 0), 14)
    forecasts = models.forecast_multiplicative_smoothing()
    assert forecasts.max() > 2 * models.values.max()
    assert_allclose(
        forecasts, replace(models, bounded_growth=False).forecast_multiplicative_smoothing()
    )
