import runpy
from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import (
    ROOT,
    both_engines,
    expect_error,
    parse_csv,
    predict_frame,
    read_scores,
    run_cli,
    run_spec,
    write_spec,
)

import evorun
from evorun.experiment.spec_document import SpecDocument
from evorun.tasks.table_loader import read_table
from evorun.tasks.task_factory import create_task

TIME = {"time": "when"}


def make_wave(row_count=200, freq="D", seed=0):
    noise = np.random.default_rng(seed).normal(0, 0.1, row_count)
    when = pd.date_range("2020-01-05", periods=row_count, freq=freq)
    return pd.DataFrame({"when": when, "y": np.sin(np.arange(row_count) * 0.5) + noise})


def make_task(frame, data, **keys):
    spec = SpecDocument.from_file(
        Path(write_spec(frame, "tree", data, engine={"kind": "tree", "preset": "paper"}, **keys))
    ).validate_spec()
    return create_task(spec, read_table(spec.data))


def run_forecast(*args):
    result = run_cli("forecast", "run", *args)
    return parse_csv(result.out), result.err


def test_quantile_model_refuses_outputs_that_need_a_distribution():
    engine = {"kind": "edge", "graph": {"nodes": {"only": {"model": "linear"}}}, "generations": 1}
    run_spec(make_wave(80), data=TIME | {"lags": 2}, engine=engine, metric="pinball", quantile=0.9)
    assert evorun.load("run").statistic == "q0.9" and len(run_forecast()[0]) == 1
    for option in ("--sum", "--quantiles=0.5"):
        assert run_cli("forecast", "run", option, status=2).code == "quantile_without_distribution"


@pytest.mark.parametrize("steps", [0, 2.5, "3"])
def test_steps_must_be_a_positive_integer(steps):
    with expect_error("invalid_steps", repr(steps)):
        evorun.load(ROOT / "tests/stored/series").forecast(steps)


def test_rows_are_sorted_and_lags_skip_no_step():
    frame = make_wave(40, "W").assign(y=np.arange(40.0)).drop(index=15)
    task = make_task(pd.concat([frame, frame.loc[[5]]]).iloc[::-1], TIME | {"lags": 2})
    assert all(
        any(word in note for note in task.notes) for word in ("Sorted", "1 gap", "duplicate time")
    )
    fold = task.create_folds(0)[0]
    rows = np.append(fold.partition.train, fold.partition.test)
    assert sorted(fold.actual[rows]) == [*range(2, 15), *range(18, 40)]
    np.testing.assert_array_equal(fold.dataset.frame.iloc[rows], fold.actual[rows, None] - [1, 2])


def test_horizon_lags_every_column_that_is_not_known_ahead():
    frame = make_wave(60).assign(
        y=np.arange(60.0), rain=np.arange(60.0) + 0.25, holiday=np.arange(60.0) + 0.5
    )
    fold = make_task(
        frame, TIME | {"lags": [1, 3], "horizon": 4, "known_ahead": ["holiday"]}
    ).create_folds(0)[0]
    expected = {"y[t-4]": 26, "y[t-6]": 24, "rain[t-4]": 26.25, "rain[t-6]": 24.25, "holiday": 30.5}
    assert fold.dataset.frame.iloc[30].to_dict() == expected
    assert fold.partition.train.max() == fold.partition.test.min() - 4


def test_sums_are_of_whole_periods_only():
    frame = make_wave(200).assign(y=np.arange(200.0)).drop(index=100)
    sums = make_task(
        frame, TIME | {"lags": 1, "resample": "W", "aggregate": "sum"}
    ).table.frame.dropna()
    weeks = frame.resample("W", on="when").y.agg(["sum", "count"]).query("count == 7")
    assert sums.y.tolist() == weeks["sum"].tolist()


@pytest.mark.parametrize("data", [TIME | {"horizon": 1}, TIME], ids=["recursive", "direct"])
def test_test_values_do_not_change_the_scored_tree(data):
    frame = make_wave(100).assign(y=lambda f: f.y + np.arange(100) / 20)
    shifted = frame.assign(y=frame.y.mask(frame.index >= 80, frame.y + 50))
    engine = {"kind": "tree", "generations": 1, "population": 20}
    run_spec(frame, data=data, engine=engine, refit=False)
    run_spec(shifted, data=data, out="other", engine=engine, refit=False)
    expected = evorun.load("run").predict(frame)
    np.testing.assert_array_equal(evorun.load("other").predict(frame), expected)


def test_multiple_series():
    shops = {"North": 0, "South": 100, "West": 200}
    frame = pd.concat(
        [
            make_wave(80, seed=level).assign(shop=name, y=make_wave(80, seed=level).y + level)
            for name, level in shops.items()
        ]
    )
    data = TIME | {"lags": 3}
    assert run_spec(frame, "tree", data, status=2).code == "undeclared_series"
    fold = make_task(frame, data | {"series": "shop"}).create_folds(0)[0]
    assert np.abs(fold.dataset.frame["y[t-3]"] - fold.actual).max() < 5
    run_spec(frame, "tree", data | {"series": "shop"})
    forecast, _ = run_forecast("--steps", 2)
    assert forecast.series.tolist() == np.repeat(list(shops), 2).tolist()
    np.testing.assert_allclose(forecast.prediction, forecast.series.map(shops), atol=3)
    actual, _ = predict_frame(frame.iloc[::-1])
    assert (
        actual.prediction.isna().sum() == 3
        and np.nanmax(np.abs(actual.prediction - frame.y.to_numpy()[::-1])) < 3
    )


@both_engines
def test_long_forecasts_stay_finite_and_their_intervals_widen(kind):
    run_spec(frame := make_wave(), kind, TIME | {"lags": 6})
    assert read_scores().rmse[kind] < 0.6 * read_scores().rmse["persistence"]
    forecast, _ = run_forecast("--steps", 100)
    assert (
        list(forecast) == ["time", "prediction", "lower", "upper"]
        and forecast.time[0] == "2020-07-23"
    )
    width = forecast.upper - forecast.lower
    assert (
        np.isfinite(width).all() and (width.diff()[1:] > -1e-9).all() and width[99] > 2 * width[0]
    )
    np.testing.assert_allclose(forecast.prediction[:4], np.sin(np.arange(200, 204) * 0.5), atol=0.4)
    frame[:100].to_csv("past.csv", index=False)
    assert run_forecast("--steps", 1, "--history", "past.csv")[0].prediction[0] == pytest.approx(
        predict_frame(frame)[0].prediction[100]
    )
    frame.assign(y=1000 * frame.y).to_csv("scaled.csv", index=False)
    scaled, notices = run_forecast("--steps", 50, "--history", "scaled.csv")
    assert np.isfinite(scaled.prediction).all() and "outside the training range" in notices


def test_trend_and_season_are_extrapolated_and_exported():
    steps = np.arange(168)
    expected = 2 * steps + 30 * (steps % 12 == 11) + 10 * np.sin(steps * np.pi / 6)
    frame = make_wave(144, "ME").assign(
        y=lambda f: expected[:144] + np.random.default_rng(0).normal(0, 0.5, 144)
    )
    run_spec(frame, "tree", TIME | {"horizon": 1})
    forecast, _ = run_forecast("--steps", 24)
    assert forecast.time[1] == "2032-02-29"
    np.testing.assert_allclose(forecast.prediction, expected[144:], atol=5)
    run_cli("export", "run", "--to", "python", "-o", "exported.py")
    actual = runpy.run_path("exported.py")["predict"]({"y": frame.y.to_numpy()})
    np.testing.assert_allclose(actual, evorun.load("run").predict(frame), rtol=1e-9)


def test_known_ahead_columns_come_from_the_future_file():
    frame = make_wave(210).assign(offer=np.random.default_rng(0).integers(2, size=210))
    frame["y"] += 10 * frame.offer - np.sin(np.arange(210) * 0.5)
    run_spec(frame[:200], "tree", TIME | {"lags": 1, "known_ahead": ["offer"]})
    assert run_cli("forecast", "run", "--steps", 10, status=2).code == "future_required"
    frame[200:].drop(columns="y").to_csv("future.csv", index=False)
    np.testing.assert_allclose(
        run_forecast("--steps", 10, "--future", "future.csv")[0].prediction,
        10 * frame.offer[200:],
        atol=0.5,
    )


@both_engines
def test_a_series_of_classes_in_the_files_order(kind):
    run_spec(pd.DataFrame({"y": ["Sun", "Cloud", "Rain"] * 40}), kind, {"lags": 2})
    assert read_scores().accuracy[kind] == 1 and read_scores().accuracy["persistence"] == 0
    assert run_forecast("--steps", 4)[0].prediction.tolist() == ["Sun", "Cloud", "Rain", "Sun"]


def test_resampled_row_gets_prediction_of_its_period():
    run_spec(frame := make_wave(400), "tree", TIME | {"lags": 2, "resample": "W"}, refit=False)
    actual = predict_frame(frame.iloc[::-1])[0].prediction.to_numpy()[::-1]
    weeks = pd.Series(actual, frame.when).resample("W").agg(["min", "max"])
    tested = pd.read_csv("run/predictions.csv")
    np.testing.assert_allclose(weeks.iloc[tested.row], tested[["prediction", "prediction"]])


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        (pd.bdate_range("2010", periods=120), "2010-06-18"),
        (pd.period_range("1990", periods=120, freq="Q").astype(str), "2020-01-01"),
        (pd.date_range("2010", periods=120).strftime("%Y%m%d"), "2010-05-01"),
        (pd.date_range("2021-03-01", periods=120, tz="Europe/Berlin"), "2021-06-29"),
        ((2000 + np.arange(120) / 12).round(3), "2010.00"),
    ],
    ids=["weekdays", "quarters", "digits", "summer time", "decimal years"],
)
def test_forecast_times_follow_series_frequency(times, expected):
    engine = {"kind": "edge", "pool_size": 1, "generations": 1}
    assert "gap" not in run_spec(make_wave(120).assign(when=times), data=TIME, engine=engine).err
    assert str(run_forecast("--steps", 1)[0].time[0]).startswith(expected)


def test_too_few_rows_give_no_interval():
    run_spec(make_wave(24), "tree", TIME | {"lags": 1})
    forecast, notices = run_forecast("--steps", 2)
    assert forecast.lower.isna().all() and "interval" in notices


def test_a_time_in_two_columns_splits_a_plain_table():
    months = pd.date_range("2010", periods=100, freq="MS").repeat(2)
    frame = pd.DataFrame({"year": months.year, "month": months.month, "x": np.arange(200) % 7})
    frame = frame.assign(y=frame.x + frame.month).sample(frac=1, random_state=0, ignore_index=True)
    run_spec(frame, "tree", {"time": ["year", "month"]})
    tested = frame.iloc[pd.read_csv("run/predictions.csv").row]
    assert (100 * tested.year + tested.month).min() == 201609
    np.testing.assert_allclose(
        predict_frame(frame.drop(columns="y"))[0].prediction, frame.y, atol=0.5
    )


def test_a_table_of_lags_keeps_codes_and_offsets():
    quarters = [f"Q{step % 4 + 1} {1990 + step // 4}" for step in range(120)]
    run_spec(make_wave(120).assign(when=quarters), "tree", TIME | {"lags": 2})
    assert run_forecast("--steps", 2, "--plot", "plot.html")[0].time.tolist() == [
        "Q1 2020",
        "Q2 2020",
    ]
    hours = pd.date_range("2024-03-29", periods=120, freq="h", tz="Europe/Berlin").astype(str)
    run_spec(make_wave(120).assign(when=hours), "tree", TIME | {"lags": 2}, "hours")
    assert str(evorun.load("hours").forecast(1).time[0]) == "2024-04-03 01:00:00+02:00"


def test_named_lags_do_not_forecast_a_stock_below_zero():
    run_spec(
        make_wave(100).assign(y=lambda f: 205 - 2 * np.arange(100) + f.y / 2),
        "tree",
        TIME | {"lags": 2},
    )
    forecast, _ = run_forecast("--steps", 20)
    assert (
        forecast.prediction[0] > 0
        and forecast.prediction.iloc[-1] == 0
        and forecast.lower.min() == 0
    )


@pytest.mark.parametrize("start", [date(2020, 4, 1), pd.Timestamp("2020-04-01")])
def test_a_split_from_python_takes_dates(start):
    spec = {
        "data": TIME | {"target": "y", "lags": 2},
        "split": {"test": start, "end": date(2020, 4, 21)},
        "engine": {"kind": "tree", "preset": "paper", "generations": 0},
    }
    times = evorun.run(spec, data=make_wave()).predictions.time
    assert (times.min(), times.max()) == ("2020-04-01", "2020-04-20")
