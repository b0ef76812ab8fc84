"""Prices, counts and quantiles, fitted by both engines."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import (
    ALL_OPERATOR_ENGINES,
    QUICK_ENGINES,
    both_engines,
    make_regression_frame,
    read_scores,
    run_spec,
)

import evorun
from evorun.metrics import TargetData, create_loss

NOISE = 0.7  # of a price's logarithm
# Each metric's optimal prediction, divided by the exponential of the expected logarithm.
BEST_FACTOR = {
    "rmsle": 1,
    "mape": np.exp(-(NOISE**2)),
    "poisson": np.exp(NOISE**2 / 2),
    "tweedie": np.exp(NOISE**2 / 2),
    "pinball": np.exp(1.2816 * NOISE),
}
BOOSTING = {"model": "gradient_boosting", "settings": {"n_estimators": 40, "max_leaf_nodes": 4}}


def create_prices(row_count=1000, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.uniform(-1, 1, size=(row_count, 2)).round(3), columns=["a", "b"])
    median = 1000 * np.exp(1.5 * frame.a)
    return frame.assign(y=median * rng.lognormal(0, NOISE, row_count)), median.to_numpy()


def create_single_member_engine(member):
    return QUICK_ENGINES["edge"] | {"reservoir": [member], "pool_size": 1}


@pytest.mark.slow
@pytest.mark.parametrize("metric", BEST_FACTOR)
@pytest.mark.parametrize(
    "engine",
    [
        ALL_OPERATOR_ENGINES["tree"],
        create_single_member_engine(BOOSTING),
        create_single_member_engine(
            {"model": "knn", "settings": {"n_neighbors": 50, "power": 0.0}}
        ),
    ],
    ids=["tree", "boosting", "knn"],
)
def test_saved_model_approaches_the_optimal_score(metric, engine):
    quantile = 0.9 if metric == "pinball" else None
    run_spec(create_prices()[0], engine=engine, metric=metric, quantile=quantile)
    new, median = create_prices(5000, seed=1)
    y = new.y.to_numpy()
    target_data = TargetData(y, create_loss(metric, y, quantile=quantile))
    best = target_data.compute_score(metric, BEST_FACTOR[metric] * median[:, None])
    assert target_data.compute_score(metric, evorun.load("run").predict(new)[:, None]) < 1.12 * best
    assert read_scores()[metric]["linear"] < read_scores()[metric]["mean"]


@pytest.mark.parametrize("target", ["log", "poisson"])
def test_member_with_transformed_target_predicts_the_mean(target):
    run_spec(
        create_prices(3000)[0],
        engine=create_single_member_engine({"model": "linear", "settings": {"target": target}}),
    )
    new, median = create_prices(200, seed=1)
    np.testing.assert_allclose(
        evorun.load("run").predict(new), BEST_FACTOR["poisson"] * median, 0.1
    )


@both_engines
def test_counts_get_no_negative_prediction(kind):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(400, 4)), columns=list("abcd"))
    frame["y"] = rng.poisson(np.exp(frame.sum(axis=1) / 2))
    run_spec(frame, kind, {"task": "regression"})
    model, wider = evorun.load("run"), frame.clip(upper=frame.median(), axis=1)
    assert model.predict(wider).min() >= 0
    assert model.predict_interval(wider).min() >= 0


@both_engines
@pytest.mark.filterwarnings("ignore::evorun.errors.DataNotice")
def test_linear_trend_extrapolates_below_zero(kind):
    a = np.linspace(0, 10, 100)
    run_spec(
        pd.DataFrame({"a": a, "y": 2 * a + 5}),
        engine=create_single_member_engine({"model": "linear"})
        if kind == "edge"
        else QUICK_ENGINES[kind],
    )
    assert evorun.load("run").predict({"a": -4})[0] < -2


@both_engines
def test_refitted_model_has_per_row_intervals(kind):
    """The last rows change which level is commonest, so the refit numbers the levels anew."""
    rng = np.random.default_rng(0)
    shop = np.where(
        np.arange(2000) < 1600, rng.choice(["calm", "noisy"], 2000, p=[0.6, 0.4]), "noisy"
    )
    frame = pd.DataFrame({"day": np.arange(2000), "shop": shop, "a": rng.uniform(size=2000)})
    frame["y"] = 10 * frame.a + rng.normal(0, np.where(shop == "noisy", 3, 0.3))
    run_spec(frame, kind, {"time": "day"})
    model = evorun.load("run")
    lower, upper = model.predict_interval(frame, 0.8).T
    fresh = 10 * frame.a + rng.normal(0, np.where(shop == "noisy", 3, 0.3))
    inside = fresh.between(lower, upper).groupby(shop).mean()
    np.testing.assert_allclose(inside, 0.8, atol=0.08)
    np.testing.assert_allclose(
        model.predict_interval(frame.iloc[0].to_dict(), 0.8), [[lower[0], upper[0]]]
    )
    rows = pd.read_csv("run/predictions.csv")
    missed = (rows.actual - rows.actual.clip(rows.lower, rows.upper)).abs()
    assert read_scores().interval_score[kind] == pytest.approx(
        (rows.upper - rows.lower + 20 * missed).mean()
    )


@both_engines
def test_undercovering_intervals_are_widened_after_a_shift(kind):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"day": np.arange(1000), "a": rng.normal(size=1000)})
    frame["y"] = frame.a + rng.normal(0, np.where(frame.day < 800, 0.1, 0.4))
    run_spec(frame, kind, {"time": "day"})
    assert read_scores().coverage[kind] < 0.5
    lower, upper = evorun.load("run").predict_interval(frame[800:]).T
    assert frame.y[800:].between(lower, upper).mean() == pytest.approx(0.9, abs=0.04)


def test_quantile_front_reports_pinball_loss():
    frame = make_regression_frame(1500).assign(y=np.random.default_rng(1).normal(50, 10, 1500))
    run_spec(frame, metric="pinball", quantile=0.9)
    assert "pinball loss" in Path("run/report.html").read_text()
    chosen = next(tree for tree in evorun.load("run").get_tree().fronts[0] if tree.is_selected)
    assert chosen.error == pytest.approx(10 * 0.1755, rel=0.2)  # the normal density at 90%
