from dataclasses import replace

import numpy as np
import pytest
from conftest import both_engines, expect_error
from numpy.testing import assert_allclose, assert_array_equal

from evorun.data.time.panel import Covariate, Origins, Panel
from evorun.errors import Interrupted, RunError
from evorun.runtime.budget import Budget
from evorun.runtime.search_context import SearchContext
from evorun.search.edge.edge_settings import EdgeSettings
from evorun.search.forecast import forecast_search
from evorun.search.forecast.origin_sample import ForecastProblem
from evorun.search.trees.tree_settings import TreeSettings

SETTINGS = {"edge": EdgeSettings(generations=2), "tree": TreeSettings(generations=5)}
QUICK = {"pool_size": 7, "generations": 2}  # the local members and the linear one


def make_noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def fit_panel(panel, steps, kind=None, context=None, metric="mase", **keys):
    settings = SETTINGS[kind] if kind else EdgeSettings(**QUICK | keys)
    forecast_search.check_settings(settings)
    return forecast_search.fit_forecaster(
        ForecastProblem(panel, steps, metric), settings, 0, context or SearchContext()
    )


def forecast_series(series, steps, kind=None, ahead=None, **fields):
    panel = Panel.from_series(series, **fields)
    return fit_panel(panel, steps, kind).model.forecast(panel, panel.ends, ahead or steps)


def get_member_names(result):
    return {member.model for member in result.model.members}


@pytest.fixture(scope="module")
def shops():
    """Three weekly series with missing values and two covariates, one named like a member."""
    columns = make_noise(3 * 90, 2, seed=1)
    values = 50 + 5 * np.resize(make_noise(7), 270) + 3 * columns[:, 0] + make_noise(270, seed=2)
    values[::17] = np.nan
    covariates = [Covariate("theta", known_ahead=True), Covariate("visits")]
    series = np.split(values * np.repeat([1, 30, 1000], 90), 3)
    return Panel.from_series(series, columns=columns, covariates=covariates, seasons=[7])


@pytest.fixture(scope="module", params=["edge", "tree"])
def model(request, shops):
    return fit_panel(shops, 7, request.param).model


def test_forecast_is_independent_of_values_after_origin(model, shops):
    origins = Origins(np.arange(3), np.full(3, 60))
    later = np.tile(np.arange(90) > 60, 3)
    columns = shops.columns.copy()
    columns[later, 1] = 1e6
    changed = replace(shops, values=np.where(later, -1e9, shops.values), columns=columns)
    before, after = (model.forecast(panel, origins, 12) for panel in (shops, changed))
    for part in ("point", "lower", "upper"):
        assert_array_equal(getattr(before, part), getattr(after, part))


def test_forecast_is_independent_of_batch_and_step_count(model, shops):
    origins = Origins(np.array([0, 1, 2, 0]), np.array([2, 20, 80, 9]))
    together = model.forecast(shops, origins, 20)
    for row in range(4):
        alone = model.forecast(shops, origins[row : row + 1], 3)
        assert_allclose(alone.point[0], together.point[row, :3], rtol=1e-3)
        assert_allclose(alone.upper[0], together.upper[row, :3], rtol=1e-3)


def test_forecast_is_scale_equivariant(model, shops):
    origins = Origins(np.arange(3), np.full(3, 80))
    plain = model.forecast(shops, origins, 7)
    scaled = model.forecast(replace(shops, values=1e-6 * shops.values), origins, 7)
    assert_allclose(1e6 * scaled.point, plain.point, rtol=1e-3)
    assert_allclose(1e6 * scaled.lower, plain.lower, rtol=1e-3)


def test_intervals_are_nested_and_empty_window_gives_nan(model, shops):
    origins = Origins(np.zeros(2, int), np.array([70, -1]))
    narrow, wide = (model.forecast(shops, origins, 7, level) for level in (0.5, 0.9999))
    ordered = [wide.lower, narrow.lower, narrow.point, narrow.upper, wide.upper]
    assert (np.diff(ordered, axis=0)[:, 0] > 0).all()
    assert np.isnan(ordered)[:, 1].all()


def test_long_forecast_is_finite_and_seasonal(model, shops):
    result = model.forecast(shops, shops.ends[:1], 100_000)
    assert np.isfinite(result.upper).all() and result.lower.min() >= 0
    assert np.corrcoef(result.point[0, 71:141], np.resize(make_noise(7), 400)[161:231])[0, 1] > 0.9


@both_engines
def test_scale_is_per_series_including_unseen_series(kind):
    panel = Panel.from_series([10 + make_noise(60), 1e5 + 1000 * make_noise(60, seed=1)])
    model = fit_panel(panel, 3, kind).model
    result = model.forecast(panel, panel.ends, 3)
    assert_allclose(result.point.T, np.tile([10, 1e5], (3, 1)), rtol=0.07)
    assert 7 < result.lower[0].min() and result.upper[0].max() < 13
    new = Panel.from_series([[500, 520]])
    result = model.forecast(new, new.ends, 3)
    assert_allclose(result.point, 520, rtol=0.04)
    assert (result.lower < 500).all() and (result.upper > 540).all()


def test_weekly_season_is_fitted_on_hourly_data():
    time = np.arange(24 * 7 * 3 + 12)
    wave = 100 + 10 * np.sin(time * np.pi / 12) - 40 * (time // 24 % 7 > 4)
    result = forecast_series([(wave + make_noise(len(time)))[:-12]], 12, seasons=[24, 168, 8766])
    assert_allclose(result.point[0], wave[-12:], atol=3)


@both_engines
def test_promotion_affects_only_its_step(kind):
    promo = 1.0 * (np.random.default_rng(0).random(112) < 0.15)
    promo[104:] = [1, 0, 0, 0, 1, 0, 0, 0]
    values = 100 + np.arange(112) + 50 * promo
    seen = np.where(np.arange(112) < 105, values, np.nan)
    fields = {"columns": promo[:, None], "covariates": [Covariate("promo", known_ahead=True)]}
    assert_allclose(forecast_series([seen], 7, kind, **fields).point[0], values[105:], atol=0.5)


@both_engines
@pytest.mark.parametrize("rate", [0.95, 1.04])
def test_exponential_trend_is_extrapolated(kind, rate):
    values = 1000 * rate ** np.arange(84)
    assert_allclose(
        forecast_series([values[:60]], 6, kind, ahead=24).point[0], values[60:], rtol=0.02
    )


def test_nonnegative_series_has_nonnegative_forecast():
    line = 200 - 2 * np.arange(95) + make_noise(95)
    result = forecast_series([line, line - 50], 14)
    assert result.lower[0].min() == 0 and result.point[0, -1] < 0.5
    assert result.point[1, -1] == pytest.approx(-66, abs=3)


def test_level_shift_is_not_extrapolated():
    result = forecast_series(
        [np.append(10 + make_noise(92), 5000 + 30 * make_noise(8))], 7, seasons=[7]
    )
    assert_allclose(result.point, 5000, rtol=0.05)
    assert result.upper.max() < 13_000


def test_metric_selects_median_or_mean_of_sparse_counts():
    panel = Panel.from_series(list(np.random.default_rng(0).poisson(0.3, (4, 150))))
    medians, means = (
        fit_panel(panel, 3, metric=m).model.forecast(panel, panel.ends, 3) for m in ("mase", "rmse")
    )
    assert not medians.point.any() and not medians.lower.any()
    assert (medians.upper >= 1).all()
    assert means.point.mean() == pytest.approx(0.3, abs=0.06)


@both_engines
def test_annual_peak_is_fitted_from_thirty_months(kind):
    months = 100 + 80 * (np.arange(42) % 12 == 11)
    result = forecast_series([months[:30] + 3 * make_noise(30)], 12, kind, seasons=[12])
    assert_allclose(result.point[0], months[30:], atol=10)


@both_engines
@pytest.mark.parametrize("values", [[4], [4, 4], [4] * 50, [0] * 50, [4, np.nan, np.nan, 4]])
def test_constant_series_has_constant_forecast(kind, values):
    assert_allclose(forecast_series([values], 5, kind, seasons=[7]).point, values[0], atol=1e-9)


def test_logistic_map_is_predicted():
    values = [0.3]
    while len(values) < 400:
        values.append(3.9 * values[-1] * (1 - values[-1]))
    panel, origins = Panel.from_series([values]), Origins(np.zeros(90, int), np.arange(300, 390))
    result = fit_panel(panel.truncate_after(300), 2, pool_size=9).model.forecast(panel, origins, 2)
    assert np.abs(result.point - panel.get_windows(origins, np.arange(1, 3))).mean() < 0.01


def test_intervals_and_quantile_are_calibrated_at_every_scale_and_step():
    sizes = np.geomspace(0.01, 1e4, 40)[:, None]
    panel = Panel.from_series(list(sizes * make_noise(40, 170).cumsum(1)))
    origins = Origins(np.tile(np.arange(40), 20), np.repeat(np.arange(100, 160, 3), 40))
    actual = panel.get_windows(origins, np.arange(1, 7))
    problem = ForecastProblem(panel.truncate_after(100), 6, metric="pinball", quantile=0.8)
    model = forecast_search.fit_forecaster(problem, EdgeSettings(**QUICK), 0, SearchContext()).model
    for level in (0.8, 0.95):
        result = model.forecast(panel, origins, 6, level)
        inside = (result.lower <= actual) & (actual <= result.upper)
        parts = (
            inside[:, 0],
            inside[:, -1],
            inside[origins.series < 10],
            inside[origins.series > 29],
        )
        assert_allclose([part.mean() for part in parts], level, atol=0.06)
    assert np.mean(actual <= result.point) == pytest.approx(0.8, abs=0.05)


def test_seasonal_naive_baseline_repeats_last_season(shops):
    origins = Origins(np.array([0]), np.array([60]))
    result = forecast_search.fit_baseline("seasonal_naive", ForecastProblem(shops, 7)).forecast(
        shops, origins, 14
    )
    assert_allclose(result.point[0], np.tile(shops.values[54:61], 2))


def forecast_points(model, panel):
    return model.forecast(panel, panel.ends, 7).point


def test_budgeted_run_is_replayed_with_any_job_count():
    panel = Panel.from_series(list(50 + make_noise(12, 70).cumsum(1)))
    budgeted = fit_panel(
        panel.truncate_after(60), 3, context=SearchContext(budget=Budget(0)), pool_size=None
    )
    assert {failure["model"] for failure in budgeted.failures} >= {"mlp", "gradient_boosting"}
    assert budgeted.work.members[0].rows == 500
    replayed = fit_panel(
        panel.truncate_after(60), 3, context=SearchContext(jobs=2), work=[budgeted.work]
    )
    assert_array_equal(
        forecast_points(replayed.model, panel), forecast_points(budgeted.model, panel)
    )
    refitted = [
        forecast_search.refit_forecaster(result, panel, SearchContext()).model
        for result in (budgeted, replayed)
    ]
    assert_array_equal(forecast_points(refitted[0], panel), forecast_points(refitted[1], panel))


def test_refit_detects_new_season():
    panel = Panel.from_series([np.resize([5, 9, 2, 7, 1], 90) + 0.2 * make_noise(90)])
    result = fit_panel(panel.truncate_after(11), 5)
    assert result.model.seasons == []
    assert forecast_search.refit_forecaster(result, panel, SearchContext()).model.seasons == [5]


def test_stop_request_keeps_local_members_or_interrupts(shops):
    stopped = SearchContext(is_stopped=lambda: True)
    result = fit_panel(shops, 7, "edge", stopped)
    assert not any(member.correction for member in result.model.members)
    assert forecast_search.refit_forecaster(result, shops, stopped).model is result.model
    with pytest.raises(Interrupted):
        fit_panel(shops, 7, context=stopped, reservoir=[{"model": "mlp"}])


def test_edge_settings_apply_to_forecasts(shops):
    assert len(fit_panel(shops, 7, max_nodes=2).model.graph) <= 2
    assert "naive" in get_member_names(fit_panel(shops, 7, require=["naive"]))
    assert not get_member_names(fit_panel(shops, 7, forbid=["linear", "theta"])) & {
        "linear",
        "theta",
    }
    reservoir = [{"model": "decision_tree", "space": {"max_depth": [2, 3]}}, {"model": "theta"}]
    result = fit_panel(shops, 7, reservoir=reservoir, generations=1)
    assert len(result.work.members) == 3 and len(result.history) == 2
    assert get_member_names(result) <= {"decision_tree", "theta"}


def test_static_graph_with_fixed_trust_averages_members(shops):
    shops = replace(shops, columns=None, covariates=[])  # a baseline has no learned effects
    graph = {"nodes": {"a": {"model": "naive"}, "b": {"model": "theta"}}, "edges": [["a", "b"]]}
    result = fit_panel(shops, 7, graph=graph, trust_ratio=0)
    alone = [
        forecast_search.fit_baseline(name, ForecastProblem(shops, 7)) for name in ("naive", "theta")
    ]
    assert_allclose(
        forecast_points(result.model, shops), np.mean([forecast_points(m, shops) for m in alone], 0)
    )


@pytest.mark.parametrize(
    ("keys", "code"),
    [
        ({"reservoir": [{"model": "thetta"}]}, "unknown_model"),
        ({"reservoir": [{"model": "edge"}]}, "unknown_model"),
        ({"reservoir": [{"model": "theta", "settings": {"a": 1}}]}, "invalid_model_setting"),
        ({"reservoir": [{"model": "mlp", "settings": {"widht": 1}}]}, "invalid_model_setting"),
        ({"reservoir": [{"model": "mlp", "settings": {"target": "log"}}]}, "invalid_model_setting"),
        ({"reservoir": [{"model": "theta"}], "forbid": ["theta"]}, "all_models_forbidden"),
        ({"reservoir": [{"model": "sklearn.linear_model.Ridge"}]}, "module_not_allowed"),
        ({"require": ["chronos"]}, "unknown_model"),
    ],
)
def test_invalid_member_is_rejected(keys, code):
    with expect_error(code):
        forecast_search.check_settings(EdgeSettings(**keys))


def test_required_member_needs_enough_rows():
    with pytest.raises(RunError) as excinfo:
        fit_panel(Panel.from_series([make_noise(12)]), 3, require=["mlp"])
    assert excinfo.value.code == "series_too_short"


def test_tree_model_has_formula_and_legend():
    lead = make_noise(300)
    values = 20 + 5 * np.roll(lead, 1) + 0.1 * make_noise(300, seed=1)
    panel = Panel.from_series([values], columns=lead[:, None], covariates=[Covariate("orders")])
    model = forecast_search.fit_forecaster(
        ForecastProblem(panel, 1, target="sold"), SETTINGS["tree"], 0, SearchContext()
    ).model
    assert (
        model.get_formula().startswith("sold = base + scale * (")
        and "orders[" in model.get_formula()
    )
    assert model.get_legend()[0].startswith("base is")
    assert model.forecast(panel, panel.ends, 1).point.item() == pytest.approx(
        20 + 5 * lead[-1], abs=1
    )


def test_tree_of_unpredictable_series_is_a_constant():
    panel = Panel.from_series(list(100 + np.random.default_rng(0).normal(size=(12, 20)).cumsum(1)))
    problem = ForecastProblem(panel, 3)
    result = forecast_search.fit_forecaster(problem, SETTINGS["tree"], 0, SearchContext())
    assert result.history
    constant = float(result.model.get_formula().removeprefix("y = base + scale * (")[:-1])
    batch = result.model.layout.create_batch(panel, panel.ends, 3)
    expected = batch.anchor + constant * batch.unit[:, None]
    np.testing.assert_allclose(result.model.predict_adjusted(batch), expected)
