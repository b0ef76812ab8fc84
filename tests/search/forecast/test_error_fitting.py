"""The inferred ceiling of percentages, the copula between steps, and the drift."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from evorun.data.time.panel import Panel
from evorun.models.forecast.step_correlation import compute_correlations, draw_scores
from evorun.search.forecast.error_fitting import fit_process_weights, infer_ceiling
from evorun.search.forecast.forecast_search import fit_baseline
from evorun.search.forecast.origin_sample import ForecastProblem

STEPS = np.arange(72)
NOISE = np.random.default_rng(0).normal(size=72)
ADOPTION = 100 / (1 + np.exp(4 - STEPS / 8))


@pytest.mark.parametrize(
    ("values", "target", "expected"),
    [
        (ADOPTION, "y", 100),
        (ADOPTION / 100, "y", 1),
        (100 - 3 * np.abs(NOISE), "y", 100),
        (40 + NOISE, "load_pct", 100),
        (40 + NOISE, "y", None),
        ((28 + STEPS) / 100, "market_share", 1),
        ((28 + STEPS) / 100, "earnings_per_share", None),
        ((28 + STEPS) / 100, "interest_pct", None),
        (28 + STEPS, "Share price", None),
        (28 + STEPS, "y", None),
        (40 + 0.55 * STEPS + 20 * np.sin(STEPS * np.pi / 6), "y", None),
        (1.1 * ADOPTION, "percent", None),
        (1.0 * (NOISE > 1), "y", None),
    ],
)
def test_ceiling_needs_a_name_or_evidence(values, target, expected):
    assert infer_ceiling(Panel.from_series([values]), target, 6) == expected


def test_drawn_scores_have_the_correlation_that_is_fitted():
    weights = np.array([0.1, 0.2, 0.3, 0.25, 0.15])
    covariance = np.cov(draw_scores(weights, 4, 16, 20_000, np.random.default_rng(0)))
    first, second = np.triu_indices(16, 1)
    products = covariance[first, second]
    assert_allclose(np.diag(covariance), 1, atol=0.04)
    assert_allclose(products, compute_correlations(first + 1, second + 1, 4) @ weights, atol=0.04)
    prior = np.full(5, 0.2)
    fitted = fit_process_weights(first + 1, second + 1, products, np.ones(len(first)), 4, prior)
    assert_allclose(fitted, weights, atol=0.05)


def fit_smoothing(values):
    panel = Panel.from_series(list(values))
    return fit_baseline("smoothing", ForecastProblem(panel, 6)), panel


def test_errors_common_to_a_short_panel_widen_its_later_steps():
    rng = np.random.default_rng(0)
    own, common = rng.normal(size=(8, 40)), rng.normal(size=40)
    model, panel = fit_smoothing(100 + own + common)
    assert model.errors.drift_variance > 2 * fit_smoothing(100 + own)[0].errors.drift_variance
    assert fit_smoothing(100 + own[:1])[0].errors.drift_variance == 0

    # The level starts to rise by half a standard deviation per step.
    future = 100 + 2**0.5 * (rng.normal(size=(500, 8, 6)) + np.arange(1, 7) / 2)

    def compute_coverage(errors):
        forecast = replace(model, errors=errors).forecast(panel, panel.ends, 6)
        return np.mean((forecast.lower <= future) & (future <= forecast.upper))

    without_drift = compute_coverage(replace(model.errors, drift_variance=0))
    assert compute_coverage(model.errors) > without_drift + 0.1
