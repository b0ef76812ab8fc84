"""Forecasts of windows that differ from the training data, and of the means of skewed series."""

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose

from evorun.data.time.panel import Covariate, Origins, Panel
from evorun.data.time.series_calendar import Calendar
from evorun.data.time.time_axis import TimeAxis
from evorun.models.forecast.global_models import compute_features
from evorun.runtime.search_context import SearchContext, create_rng
from evorun.search.edge.edge_settings import EdgeSettings
from evorun.search.forecast.forecast_search import fit_forecaster
from evorun.search.forecast.layout_selection import choose_layout
from evorun.search.forecast.origin_sample import ForecastProblem, draw_validation


def fit_linear_member(panel, step_count, metric="mase"):
    settings = EdgeSettings(reservoir=["linear"], generations=1)
    problem = ForecastProblem(panel, step_count, metric)
    return fit_forecaster(problem, settings, 0, SearchContext()).model


def test_window_follows_a_response_that_changed_after_training():
    rng, times = np.random.default_rng(0), pd.date_range("2024", periods=3000, freq="h")
    temperature = np.convolve(rng.normal(size=3011), np.ones(12), "valid")
    slope = np.where(np.arange(3000) < 1500, 1.0, 3.0)
    axis = TimeAxis.from_times(times.to_numpy("M8[us]"), np.diff(times.as_unit("us").asi8))
    panel = Panel.from_series(
        [200 + slope * temperature + rng.normal(0, 0.3, 3000)],
        columns=temperature[:, None],
        covariates=[Covariate("temperature", known_ahead=True)],
        seasons=axis.seasons,
    )
    problem = ForecastProblem(panel.truncate_after(1499), 48, calendar=Calendar("y", axis=axis))
    layout = draw_validation(problem, 5, create_rng(0), SearchContext()).layout
    batch = layout.create_batch(panel, Origins(np.array([0]), np.array([2951])), 48)
    forecast_slope = np.polyfit(temperature[-48:], batch.restore(batch.anchor)[0], 1)[0]
    assert 1.8 < forecast_slope < 3.2


def test_correction_fades_a_season_after_a_drop_that_training_never_saw():
    rng = np.random.default_rng(0)
    values = 100 + np.resize(rng.normal(0, 5, 52), 300) + rng.normal(size=(4, 300))
    model = fit_linear_member(Panel.from_series(list(values[:, :230]), seasons=[52.0]), 6)
    correction = model.members[0].correction

    def compute_applied_fraction():
        panel = Panel.from_series(list(values))
        batch = model.layout.create_batch(panel, panel.ends, 6)
        features = compute_features(batch, np.tile(np.arange(1, 7), (4, 1)))
        return np.median(correction.predict(features) / correction.linear.predict(features))

    assert_allclose(compute_applied_fraction(), 1)
    values[:, 245:275] -= 80
    assert compute_applied_fraction() < 0.2


def test_smoothers_forecast_the_mean_of_a_lognormal_series():
    panel = Panel.from_series(list(np.random.default_rng(0).lognormal(3, 0.7, (30, 200))))
    for predicts_median, expected in ((True, np.exp(3)), (False, np.exp(3 + 0.7**2 / 2))):
        layout = choose_layout(panel, 4, None, predicts_median)
        assert_allclose(
            layout.create_batch(panel, panel.ends, 4).anchor.mean(), expected, rtol=0.07
        )


def test_mean_of_a_rare_part_shrinks_towards_the_common_rate():
    values = 1.0 * (np.random.default_rng(0).random((100, 30)) < 0.2)
    model = fit_linear_member(Panel.from_series(list(values)), 3, "rmse")
    rare = Panel.from_series([1.0 * (np.arange(30) == 12)])
    batch = model.layout.create_batch(rare, rare.ends, 3)
    assert batch.anchor.mean() < 1 / 30 and 0.08 < model.predict_adjusted(batch).mean() < 0.25
