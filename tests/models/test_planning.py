"""A planner's features together, with the tree engine. The data has known effects."""

from dataclasses import replace

import holidays
import numpy as np
import pandas as pd
import pytest
from conftest import expect_error, parse_csv, run_cli
from numpy.testing import assert_allclose

import evorun
from evorun.serving.series_service import SeriesService

DAYS = pd.date_range("2021-09-01", "2023-12-26")
STEP_COUNT = 7  # from 20 December
LEVELS = {"a": 1000, "b": 100, "c": 120, "d": 20, "e": 24}
GROUPS = {"a": "north", "b": "north", "c": "north", "d": "south", "e": "south"}


def make_sales():
    """A promotion doubles the sales, a holiday halves them, and `e` ends in a stock-out."""
    rng, calendar = np.random.default_rng(0), holidays.country_holidays("DE")
    factor = np.array([0.5 if day in calendar or day.weekday() == 6 else 1 for day in DAYS])
    parts = []
    for store, level in LEVELS.items():
        promotion = (rng.random(len(DAYS)) < 0.2) & (DAYS < DAYS[-STEP_COUNT])
        is_out = (store == "e") & (DAYS > DAYS[-STEP_COUNT - 10])
        sold = rng.poisson(level * factor * (1 + promotion)) * ~is_out
        columns = {"region": GROUPS[store], "store": store, "size": level > 50, "out": is_out}
        parts.append(pd.DataFrame({"t": DAYS, "offer": 1 * promotion, "y": sold} | columns))
    return pd.concat(parts, ignore_index=True)


SALES = make_sales()
PAST = SALES[SALES.t < DAYS[-STEP_COUNT]]
FUTURE = SALES.loc[SALES.t >= DAYS[-STEP_COUNT], ["t", "region", "store", "size", "offer"]]


@pytest.fixture(scope="module")
def model():
    roles = {"known_ahead": ["offer"], "holidays": "DE", "static": ["size"], "mask": "out"}
    settings = {"engine": "tree", "options": {"generations": 1}, "n_jobs": 1, "season": 7}
    forecaster = evorun.Forecaster("y", "t", None, STEP_COUNT, hierarchy=["region", "store"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("evorun.search.forecast.forecast_search.TREE_ORIGINS", 400)
        patch.setattr("evorun.tasks.forecast_task.ForecastTask.should_refit", False)
        return forecaster.set_params(**roles, **settings).fit(PAST)


def get_predictions(model, future):
    return model.forecast(future=future).pivot(index="time", columns="series", values="prediction")


def test_forecast_shows_the_holidays_and_not_the_stock_out(model):
    table = get_predictions(model, FUTURE)
    factors = np.array([1, 1, 1, 1, 0.5, 0.5, 0.5])  # a Sunday, then two holidays
    assert_allclose(table["(total)"], sum(LEVELS.values()) * factors, rtol=0.15)
    assert_allclose(table["south / e"], LEVELS["e"] * factors, rtol=0.25)


def test_promotion_of_one_series_raises_the_total_by_its_uplift(model):
    promoted = FUTURE.assign(offer=1 * (FUTURE.store == "a"))
    change = (get_predictions(model, promoted) - get_predictions(model, FUTURE)).iloc[1]
    assert_allclose(change[["(total)", "north / a"]], LEVELS["a"], rtol=0.1)
    assert change[["north / b", "north / c", "south"]].abs().max() < 5


def test_new_series_gets_the_level_of_similar_ones(model):
    new = FUTURE[FUTURE.store == "d"].assign(store="new")
    before, after = (get_predictions(model, rows) for rows in (FUTURE, pd.concat([FUTURE, new])))
    assert 12 < after["south / new"].iloc[0] < 50
    assert_allclose(after["(total)"] - before["(total)"], after["south / new"], rtol=0.25)


def test_new_series_is_rejected_by_a_model_without_peers(model):
    fitted, strategy = model.model_.forecast_model, model.model_.strategy
    fitted = replace(fitted, layout=replace(fitted.layout, peers=None))
    without_peers = replace(model.model_, strategy=replace(strategy, forecast_model=fitted))
    new = FUTURE[FUTURE.store == "d"].assign(store="new")
    with expect_error("series_without_history", "south / new"):
        without_peers.forecast(future=pd.concat([FUTURE, new]))


def test_unmasked_zeros_of_an_integer_column_get_a_warning(model):
    with pytest.warns(UserWarning, match="south / e.*data.mask"):
        model.forecast(history=PAST.assign(out=False), future=FUTURE)


def test_quantiles_totals_and_paths_agree(model):
    steps = model.forecast(future=FUTURE, quantiles=[0.8], paths=400)
    paths = steps.filter(like="path")
    assert (paths % 1 == 0).all(axis=None)
    assert_allclose(paths.quantile(0.8, axis=1), steps["q0.8"], rtol=0.03, atol=1.5)
    totals = model.forecast(future=FUTURE, quantiles=[0.8], sum=True)
    sums = paths.groupby(steps.series, sort=False).sum()
    assert_allclose(sums.quantile(0.8, axis=1), totals["q0.8"], rtol=0.04)
    assert_allclose(sums.mean(axis=1), totals.prediction, rtol=0.04)


def test_saved_model_explains_its_forecast(model):
    model.save("model")
    FUTURE.to_csv("future.csv", index=False)
    table = parse_csv(run_cli("explain", "model", "--future", "future.csv").out)
    assert_allclose(table.prediction, model.forecast(future=FUTURE).prediction, rtol=1e-5)
    total = table[table.series == "(total)"].set_index("time")
    assert total.holidays["2023-12-25"] == pytest.approx(-sum(LEVELS.values()) / 2, rel=0.3)
    assert (total.other.abs() < 0.1 * total.level).all()


def test_server_limit_includes_the_sample_paths_of_a_hierarchy(model):
    with expect_error("forecast_too_large"):
        SeriesService(model.model_).predict_body({"steps": 50_000})
