"""Quantiles, totals and sample paths, against processes whose distribution is known."""

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT, parse_csv, run_cli
from numpy.testing import assert_allclose, assert_array_equal

import evorun
from evorun.errors import InputError

STEP_COUNT = 6
MONTHS = pd.date_range("2015", periods=96, freq="MS")
STORED = ROOT / "tests" / "stored"


def build_frame(series):
    parts = [pd.DataFrame({"t": MONTHS, "id": name, "y": y}) for name, y in series.items()]
    return pd.concat(parts, ignore_index=True)


def fit_model(frame, **keys):
    options = {"reservoir": ["smoothing"], "generations": 1}
    model = evorun.Forecaster("y", "t", "id", STEP_COUNT, n_jobs=1, options=options, **keys)
    return model.fit(frame).model_


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    series = {f"noise{i}": 500 + 10 * rng.normal(size=96) for i in range(8)}
    series |= {f"walk{i}": 500 + 10 * rng.normal(size=96).cumsum() for i in range(8)}
    series |= {f"rare{i}": rng.poisson(0.3, 96) for i in range(8)}
    series |= {f"small{i}": rng.poisson(1.5, 96) for i in range(4)}
    series["capacity"] = np.minimum(80, 75 + 8 * rng.normal(size=96))
    series["cumulative"] = rng.exponential(size=96).cumsum() ** 0.8
    return build_frame(series)


@pytest.fixture(scope="module")
def medians(frame):
    return fit_model(frame, metric="mase")


@pytest.fixture(scope="module")
def means(frame):
    return fit_model(frame, metric="rmse")


def select_series(table, prefix):
    return table[table.series.str.startswith(prefix)]


def test_quantiles_match_the_interval_and_the_median(medians):
    table = medians.forecast(quantiles=[0.05, 0.5, 0.95])
    assert medians.statistic == "median"
    assert_allclose(table[["q0.05", "q0.5", "q0.95"]], table[["lower", "prediction", "upper"]])
    pd.testing.assert_frame_equal(table.iloc[:, :5], medians.forecast())


def test_paths_have_the_mean_and_the_quantiles_of_the_forecast(means):
    table = means.forecast(paths=3000).query("series != 'cumulative'")
    paths = table.filter(regex=r"path\d+").to_numpy()
    assert paths.shape[1] == 3000 and means.statistic == "mean"
    assert (np.abs(paths.mean(1) - table.prediction) < 0.12 * paths.std(1) + 0.01).all()
    assert ((paths > table.upper.to_numpy()[:, None]).mean(1) < 0.07).all()
    assert ((paths >= table.upper.to_numpy()[:, None]).mean(1) > 0.03).all()


@pytest.mark.parametrize(("prefix", "variance"), [("noise", 6), ("walk", 91)])
def test_total_has_the_spread_of_its_process(medians, prefix, variance):
    """A random walk's six-step total has 1 + 4 + ... + 36 times the variance of one step."""
    totals = select_series(medians.forecast(sum=True), prefix)
    expected = 2 * 1.645 * 10 * variance**0.5
    assert (totals.upper - totals.lower).mean() == pytest.approx(expected, rel=0.35)


def test_total_of_rare_counts_is_a_mean_although_each_median_is_zero(medians):
    totals = select_series(medians.forecast(sum=True, quantiles=0.95), "rare")
    assert not select_series(medians.forecast(), "rare").prediction.any()
    assert totals.prediction.mean() == pytest.approx(0.3 * STEP_COUNT, rel=0.25)
    assert totals["q0.95"].mean() == pytest.approx(4.5, abs=1.2)  # Poisson(1.8) has 4


def test_total_sums_the_means_and_the_paths(means):
    steps, totals = (means.forecast(paths=5, sum=is_sum) for is_sum in (False, True))
    columns = ["prediction", "path1", "path5"]
    assert_allclose(steps.groupby("series", sort=False)[columns].sum(), totals[columns])
    assert (totals.first_time == "2023-01-01").all() and (totals.last_time == "2023-06-01").all()


@pytest.mark.parametrize("is_sum", [False, True])
def test_counts_are_whole_numbers(means, is_sum):
    table = means.forecast(quantiles=[0.3, 0.99], paths=50, sum=is_sum)
    counts = table[table.series.str.match("rare|small")].loc[:, "lower":]
    assert (counts % 1 == 0).all(axis=None) and (counts >= 0).all(axis=None)
    assert (select_series(table, "noise").path1 % 1 > 0).all()


def test_capacity_and_running_total_are_kept(means, frame):
    table = means.forecast(24, quantiles=[0.001, 0.999], paths=100).set_index("series")
    assert table.loc["capacity", "prediction":].max(axis=None) == 80
    values = table.loc["cumulative", "prediction":].to_numpy(float)
    assert values.min() >= frame.y.iloc[-1] and (np.diff(values, axis=0) >= 0).all()
    assert (table.loc["noise0", "q0.999"] > frame.y[frame.id == "noise0"].max()).all()


@pytest.mark.parametrize("is_sum", [False, True])
def test_output_of_a_series_does_not_depend_on_the_others(means, frame, is_sum):
    options = {"quantiles": [0.8], "paths": 20, "sum": is_sum}
    together = means.forecast(**options).set_index("series").loc[:, "prediction":]
    for name in ("walk3", "rare2"):
        alone = means.forecast(history=frame[frame.id == name], **options)
        assert_allclose(alone.loc[:, "prediction":], together.loc[[name]], rtol=1e-6)


def test_paths_of_different_series_are_independent(means):
    table = select_series(means.forecast(1, paths=500), "noise").filter(regex=r"path\d+")
    assert np.abs(np.corrcoef(table) - np.eye(8)).max() < 0.2


def test_command_matches_python_after_saving(means):
    evorun.storage.model_io.save_model(means, "model")
    result = run_cli("forecast", "model", "--quantiles", "0.5,0.95", "--sum", "--paths", 2)
    table, expected = (
        parse_csv(result.out),
        means.forecast(quantiles=[0.5, 0.95], sum=True, paths=2),
    )
    assert_array_equal(table.columns, expected.columns)
    assert_allclose(table.loc[:, "prediction":], expected.loc[:, "prediction":], rtol=1e-5)
    assert run_cli("forecast", "model", "--sum", "--plot", "p.html", status=2).code == "unused_key"


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ({"quantiles": [95]}, "invalid_quantiles"),
        ({"quantiles": "0,5"}, "invalid_quantiles"),
        ({"quantiles": ["high"]}, "invalid_quantiles"),
        ({"paths": 0}, "invalid_paths"),
        ({"paths": 2.5}, "invalid_paths"),
        ({"paths": 100_000, "steps": 1000}, "forecast_too_large"),
    ],
)
def test_invalid_options_are_rejected(means, arguments, code):
    with pytest.raises(InputError) as excinfo:
        means.forecast(**arguments)
    assert excinfo.value.code == code


@pytest.mark.parametrize("name", ["format2/forecast_months", "format2/lags_graph"])
def test_stored_model_gains_the_outputs_and_keeps_its_interval(name):
    model = evorun.load(STORED / name)
    table = model.forecast(3, quantiles=[0.95], paths=400)
    pd.testing.assert_frame_equal(table.loc[:, :"upper"], model.forecast(3))
    assert_allclose(table["q0.95"] - table.prediction, table.upper - table.prediction, rtol=0.15)
    assert len(model.forecast(3, sum=True)) == len(table) // 3
