"""Forecast safeguards: bounded effects, the baseline fallback, default metrics and refits."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from evorun.data.time.panel import Covariate, Panel
from evorun.errors import InputError
from evorun.experiment.spec_document import SpecDocument
from evorun.models.forecast.local_models import LocalModels
from evorun.runtime.budget import Budget
from evorun.runtime.search_context import SearchContext
from evorun.search.edge.edge_settings import EdgeSettings
from evorun.search.forecast import forecast_search, origin_sample
from evorun.search.forecast.layout_selection import choose_layout
from evorun.search.forecast.member_fitting import ForecastFitter
from evorun.search.forecast.origin_sample import ForecastProblem
from evorun.search.trees.tree_settings import TreeSettings
from evorun.storage.codec import Encoder
from evorun.tasks.table_loader import read_table
from evorun.tasks.task_factory import create_task

GRAPH = {"kind": "edge", "pool_size": 4, "generations": 1}
DAYS = pd.date_range("2024-01-01", periods=120)


def make_task(frame, data=None, **keys):
    data = {"target": "y", "time": "t", "steps": 4} | (data or {})
    spec = SpecDocument.from_mapping({"data": data, "engine": GRAPH} | keys).validate_spec()
    return create_task(spec, read_table(spec.data, frame))


def make_noise(seed=0):
    return np.random.default_rng(seed).normal(size=len(DAYS))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("case", ["nearly_binary", "nearly_constant", "one_step_change"])
def test_slope_of_one_row_is_not_extrapolated(case, seed):
    rng = np.random.default_rng(seed)
    flag = 1.0 * (rng.random(101) < 0.3)
    values = (100 + 200 * flag[:100]) * np.exp(0.05 * rng.normal(size=100))
    flag[[50, 100]] = 0
    values[50] = 160
    column = flag.copy() if case == "nearly_binary" else np.zeros(101)
    column[50 : 100 if case == "one_step_change" else 51] = 0.01
    column[100] = 0.6
    known = np.array([flag, column])[None]
    forecast = LocalModels(values[None], known, [], 1, 2).forecast_smoothing().item()
    assert 80 < forecast < 300


def test_well_supported_slope_is_extrapolated():
    price = np.append(make_noise(1), 8)
    values = -100 + 10 * price[:-1] + 0.1 * make_noise()
    forecast = LocalModels(values[None], price[None, None], [], 1, 2).forecast_smoothing().item()
    assert forecast == pytest.approx(-20, abs=1)


def test_no_member_extrapolates_a_nearly_constant_column():
    frame = pd.DataFrame({"t": DAYS, "price": 2.0, "y": 100 + make_noise()})
    frame.loc[60, ["price", "y"]] = 2.01, 110
    all_members = {"kind": "edge", "generations": 1}
    model = (
        make_task(frame, {"known_ahead": ["price"]}, engine=all_members)
        .run(0, SearchContext())
        .model
    )
    future = pd.DataFrame({"t": pd.date_range(DAYS[-1], periods=5)[1:], "price": 3.0})
    assert model.forecast(future=future).prediction.between(85, 125).all()


def test_missing_value_code_does_not_flatten_the_slope():
    temperature = 15 + 5 * make_noise(1)
    frame = pd.DataFrame({"t": DAYS, "x": temperature, "y": 10 * temperature + make_noise()})
    frame.loc[[20, 50], "x"] = -999
    scores = make_task(frame, {"known_ahead": ["x"]}, refit=False).run(0, SearchContext()).scores
    assert scores.metrics[0]["mae"] < 8  # 40 without the slope


@pytest.mark.parametrize("settings", [EdgeSettings(**GRAPH), TreeSettings(generations=1)])
def test_baseline_replaces_a_far_worse_model(settings, monkeypatch):
    """Unbounded effects stand for any fault that all smoothers share."""
    monkeypatch.setattr(
        origin_sample,
        "choose_layout",
        lambda *args: replace(choose_layout(*args), bounded_effects=False, window_effects=True),
    )
    column = np.zeros(120)
    column[[40, 105, 112, 117]] = 0.001, 1, -50, 5000
    values = 100 + make_noise()
    values[40] = 130
    panel = Panel.from_series([values], columns=column[:, None], covariates=[Covariate("x", True)])
    model = forecast_search.fit_forecaster(
        ForecastProblem(panel, 2), settings, 0, SearchContext()
    ).model
    assert [member.model for member in model.members] in (["naive"], ["seasonal_naive"])


def make_sparse_demand(sparse_count):
    rates = np.where(np.arange(10) < sparse_count, 0.3, 20)
    counts = np.random.default_rng(0).poisson(rates[:, None], (10, 60))
    parts = np.repeat(list("abcdefghij"), 60)
    return pd.DataFrame({"t": np.tile(DAYS[:60], 10), "part": parts, "y": counts.ravel()})


@pytest.mark.parametrize(("sparse_count", "expected"), [(10, "rmse"), (2, "rmse"), (0, "mase")])
def test_default_metric_depends_on_sparse_series(sparse_count, expected):
    frame = make_sparse_demand(sparse_count)
    assert make_task(frame, {"series": "part"}).settings.metric == expected


@pytest.mark.parametrize(("metric", "expected_mean"), [(None, 0.3), ("mase", 0)])
def test_sparse_demand_is_forecast_by_its_mean_unless_mase_is_given(metric, expected_mean):
    task = make_task(make_sparse_demand(10), {"series": "part"}, metric=metric, refit=False)
    forecast = task.run(0, SearchContext()).model.forecast()
    assert forecast.prediction.mean() == pytest.approx(expected_mean, abs=0.07)


def test_test_rows_do_not_change_the_scored_model():
    frame = pd.DataFrame({"t": DAYS, "y": 50 + make_noise(), "flag": 0.0, "x": make_noise(1)})
    frame["event"] = np.resize(["none", "none", "fair", "match", "none"], len(DAYS))
    changed = frame.copy()
    changed.loc[96:, ["flag", "x", "event"]] = 1.0, 999.0, "match"
    changed.loc[96:, "y"] = 30 * make_noise(2)[96:]
    changed.loc[110, "event"] = "strike"
    encoded = []
    for rows in (frame, changed):
        data = {"known_ahead": ["flag", "event"]}
        model = make_task(rows, data, refit=False).run(0, SearchContext()).model
        encoder = Encoder()
        document = json.dumps(encoder.encode_value([model.strategy, model.calendar]))
        arrays = [array.tobytes() for array in encoder.arrays.values()]
        encoded.append((document, arrays))
    assert encoded[0] == encoded[1]


@pytest.mark.parametrize("data", [{}, {"steps": None, "lags": 3}], ids=["forecast", "lag_table"])
def test_zero_weight_is_refused(data):
    frame = pd.DataFrame({"t": DAYS, "y": make_noise(), "w": np.arange(len(DAYS))})
    with pytest.raises(InputError) as excinfo:
        make_task(frame, data | {"weight": "w"})
    assert excinfo.value.code == "zero_weight_in_series"


def test_refit_learns_a_level_that_only_test_steps_have():
    frame = pd.DataFrame({"t": DAYS, "y": 50 + make_noise(), "event": "none"})
    frame.loc[[100, 105, 111, 114], ["event", "y"]] = "fair", 90.0
    model = make_task(frame, {"known_ahead": ["event"]}).run(0, SearchContext()).model
    future = pd.DataFrame({"t": pd.date_range(DAYS[-1], periods=3)[1:], "event": ["fair", "none"]})
    np.testing.assert_allclose(model.forecast(2, future=future).prediction, [90, 50], atol=5)


@pytest.mark.parametrize("kind", ["edge", "tree"])
def test_late_refit_saves_the_scored_model(kind, monkeypatch):
    frame = pd.DataFrame({"t": DAYS, "y": 50 + make_noise().cumsum()})
    keys = {"engine": GRAPH if kind == "edge" else {"kind": "tree", "generations": 1}}
    expected = make_task(frame, refit=False, **keys).run(0, SearchContext()).model.forecast()
    refit = forecast_search.refit_forecaster

    def refit_after_deadline(result, panel, context):
        return refit(result, panel, replace(context, budget=Budget(0)))

    monkeypatch.setattr(forecast_search, "refit_forecaster", refit_after_deadline)
    repeat = make_task(frame, **keys).run(0, SearchContext(budget=Budget(1e5)))
    pd.testing.assert_frame_equal(repeat.model.forecast(), expected)
    assert repeat.scores.metadata.refit.status == "out_of_time"


def test_refit_and_its_replay_are_abandoned_if_a_member_times_out(monkeypatch):
    panel = Panel.from_series(list(50 + np.random.default_rng(0).normal(size=(4, 70)).cumsum(1)))
    settings = EdgeSettings(generations=1, pool_size=2, require=["gradient_boosting"])
    problem = ForecastProblem(panel.truncate_after(60), 3)
    result = forecast_search.fit_forecaster(problem, settings, 0, SearchContext())

    with monkeypatch.context() as patch:
        patch.setattr(ForecastFitter, "estimate_fit_cost", lambda *_: 1e9)
        late = forecast_search.refit_forecaster(result, panel, SearchContext(budget=Budget(1e5)))
    assert late.model is result.model and late.work.stale and not result.work.stale
    settings = settings.model_copy(update={"work": [late.work]})
    replayed = forecast_search.fit_forecaster(problem, settings, 0, SearchContext())
    assert (
        forecast_search.refit_forecaster(replayed, panel, SearchContext()).model is replayed.model
    )
