"""End-to-end forecasts of synthetic series with known behavior."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import make_regression_frame, parse_csv, read_scores, run_cli, run_spec, write_spec

import evorun
from evorun.errors import DataNotice, InputError

FAST_OPTIONS = {"pool_size": 4, "generations": 1}  # three smoothers and the linear member
ENGINE = {"kind": "edge"} | FAST_OPTIONS


def make_noise(size, std=1.0, seed=0):
    return np.random.default_rng(seed).normal(0, std, size)


def make_days(count, start="2024-01-01"):
    return pd.date_range(start, periods=count)


def fit_forecaster(frame, **keys):
    keys = {"time": "t", "options": FAST_OPTIONS, "n_jobs": 1} | keys
    return evorun.Forecaster("y", **keys).fit(frame)


def make_constant_series(sizes, count=80):
    parts = [
        pd.DataFrame(
            {"t": make_days(count), "shop": name, "y": size * (1 + make_noise(count, 0.02, seed))}
        )
        for seed, (name, size) in enumerate(sizes.items())
    ]
    return pd.concat(parts, ignore_index=True)


@pytest.fixture(scope="module")
def shops():
    frame = make_constant_series({"Small": 10, "NA": 100_000, "Closed": 50})
    frame = frame[(frame.shop != "Closed") | (frame.t < "2024-02-01")]
    return fit_forecaster(frame, series="shop", steps=5)


@pytest.fixture(scope="module")
def promotions():
    promo = (np.random.default_rng(0).random(212) < 0.2).astype(int)
    promo[205:] = [1, 0, 0, 0, 1, 0, 0]
    frame = pd.DataFrame({"date": make_days(212), "promo": promo})
    frame["y"] = 100 + np.arange(212) + 50 * promo + make_noise(212)
    return fit_forecaster(frame[:206], time="date", known_ahead=["promo"], steps=6), frame[206:]


def test_series_are_scaled_separately_and_ended_series_is_dropped(shops):
    with pytest.warns(DataNotice, match="ended.*'Closed'"):
        forecast = shops.forecast()
    assert forecast.series.tolist() == ["NA"] * 5 + ["Small"] * 5
    assert forecast.time.min() == pd.Timestamp("2024-03-21")
    size = forecast.series.map({"Small": 10, "NA": 100_000})
    np.testing.assert_allclose(forecast.prediction, size, rtol=0.04)
    assert ((forecast.upper - forecast.lower) / size).between(0.02, 0.2).all()


def test_a_new_series_is_forecast_from_two_values(shops):
    history = pd.DataFrame({"t": make_days(2, "2025-01-01"), "shop": "New Town", "y": [500, 520]})
    forecast = shops.forecast(3, history)
    assert set(forecast.series) == {"New Town"}
    np.testing.assert_allclose(forecast.prediction, 520, atol=30)


def test_a_series_that_lags_a_day_is_forecast_for_the_same_days(shops):
    forecast = shops.forecast(2, make_constant_series({"a": 10, "b": 20})[:-1])
    assert forecast.time.dt.day.tolist() == [21, 22, 21, 22]


def test_a_series_is_not_forecast_for_its_own_closed_day(shops):
    history = make_constant_series({"a": 10, "b": 20})
    history = history[(history.shop == "a") | (history.t.dt.day_of_week < 6)]
    with pytest.warns(DataNotice, match="1 step"):
        forecast = shops.forecast(7, history)
    assert forecast[forecast.time.dt.day_of_week == 6].series.tolist() == ["a"]


def test_a_lower_level_narrows_every_interval(shops):
    history = make_constant_series({"a": 10})
    wide, narrow = (shops.forecast(5, history, level=level) for level in (0.95, 0.5))
    assert (wide.lower < narrow.lower).all()
    assert (wide.upper > narrow.upper).all()


def test_a_very_long_forecast_is_finite(shops):
    forecast = shops.forecast(10_000, make_constant_series({"a": 10}))
    assert np.isfinite(forecast[["prediction", "lower", "upper"]]).all(axis=None)
    assert forecast.time.iloc[-1] == make_days(10_080)[-1]


def test_future_is_matched_by_name_and_time(promotions):
    model, future_rows = promotions
    future = future_rows[::-1].rename(columns={"date": "Date"}).drop(columns="y")
    np.testing.assert_allclose(model.forecast(future=future).prediction, future_rows.y, atol=5)


@pytest.mark.parametrize(
    ("change", "code", "detail"),
    [
        (lambda rows: None, "future_required", "2024-07-25"),
        (lambda rows: rows[1:], "missing_future_value", "2024-07-25"),
        (lambda rows: rows.drop(columns="promo"), "missing_future_column", "'promo'"),
        (lambda rows: rows.rename(columns={"date": "day"}), "misnamed_time_column", "'day'"),
    ],
)
def test_incomplete_future_is_rejected(promotions, change, code, detail):
    model, future_rows = promotions
    with pytest.raises(InputError, match=detail) as excinfo:
        model.forecast(future=change(future_rows))
    assert excinfo.value.code == code


def test_missing_cell_is_a_level_of_known_ahead_column():
    holiday = pd.Series(np.where(np.random.default_rng(0).random(156) < 0.15, "Feast", None))
    holiday[150:] = [None, "Feast", None, None, None, None]
    frame = pd.DataFrame({"t": make_days(156), "holiday": holiday})
    frame["y"] = 100 - 60 * holiday.notna() + make_noise(156)
    forecast = fit_forecaster(frame[:150], known_ahead=["holiday"], steps=6).forecast(
        future=frame[150:]
    )
    np.testing.assert_allclose(forecast.prediction, frame.y[150:], atol=6)


def test_hourly_weekends_in_opening_hours_and_wall_time():
    hours = pd.date_range("2024-02-05", "2024-04-15 23:00", freq="h", tz="Europe/Berlin")
    hours = hours[(hours.hour >= 7) & (hours.hour < 19)]
    y = 100 + 50 * (hours.hour == 8) - 40 * (hours.day_of_week >= 5) + make_noise(len(hours))
    frame = pd.DataFrame({"t": [hour.isoformat() for hour in hours], "y": y})
    forecast = fit_forecaster(frame[:-12]).forecast()
    assert [time.isoformat() for time in forecast.time] == frame.t[-12:].tolist()
    np.testing.assert_allclose(forecast.prediction, y[-12:], atol=6)


@pytest.mark.parametrize("as_text", [True, False])
def test_daily_sums_across_a_change_of_clocks_are_of_local_days(as_text):
    hours = pd.date_range("2024-02-01", "2024-04-04 23:00", freq="h", tz="America/New_York")
    frame = pd.DataFrame({"t": hours.astype(str) if as_text else hours, "y": hours.day * 1.0})
    model = fit_forecaster(frame, resample="D", aggregate="sum", steps=1)
    past = model.model_.get_recent_history(None).set_index("time").actual
    assert past["2024-03-09":"2024-03-11"].tolist() == [9 * 24, 10 * 23, 11 * 24]
    assert model.forecast().time.tolist() == [pd.Timestamp("2024-04-05")]


def test_closed_sundays_and_missing_holidays():
    dates = make_days(176)[make_days(176).day_of_week < 6]
    frame = pd.DataFrame({"t": dates, "y": np.where(dates.day_of_week == 5, 240, 100)})
    frame["y"] += make_noise(len(frame))
    forecast = fit_forecaster(frame[:-7].drop(index=[20, 61, 62, 130]), steps=7).forecast()
    assert forecast.time.tolist() == frame.t[-7:].tolist()
    np.testing.assert_allclose(forecast.prediction, frame.y[-7:], atol=6)


def test_sums_of_rare_events_count_the_empty_days_and_stay_above_zero():
    dates = make_days(300)[np.random.default_rng(0).random(300) < 0.6]
    frame = pd.DataFrame({"t": dates, "y": 10 + make_noise(len(dates))})
    forecast = fit_forecaster(frame, resample="D", aggregate="sum", metric="rmse").forecast()
    assert 4 < forecast.prediction.mean() < 8
    assert forecast.lower.min() >= 0


def test_decay_does_not_cross_zero():
    frame = pd.DataFrame({"t": np.arange(60), "y": 1000 * 0.95 ** np.arange(60)})
    forecast = fit_forecaster(frame, steps=24).forecast()
    assert forecast.prediction.iloc[-1] == pytest.approx(1000 * 0.95**83, rel=0.3)
    assert forecast.lower.min() >= 0


def test_thirty_months_in_two_columns_of_stores_and_items():
    months = pd.date_range("2021-07-01", periods=30, freq="MS")
    parts = [
        pd.DataFrame({"year": months.year, "month": months.strftime("%b"), "store": store}).assign(
            item=item, y=item * (100 + 80 * (months.month == 12) + make_noise(30, seed=item))
        )
        for store in ("North", "South")
        for item in (1, 2)
    ]
    forecast = fit_forecaster(
        pd.concat(parts), time=["year", "month"], series=["store", "item"]
    ).forecast()
    assert list(forecast) == ["time", "series", "store", "item", "prediction", "lower", "upper"]
    assert forecast.series.unique().tolist() == ["North / 1", "North / 2", "South / 1", "South / 2"]
    expected = forecast["item"].astype(int) * (100 + 80 * (forecast.time == "2024-12-01"))
    np.testing.assert_allclose(forecast.prediction, expected, rtol=0.15)


def test_backtest_matches_forecast_without_lookahead():
    frame = make_constant_series({"a": 10, "b": 300}, 60)
    data = {"time": "t", "series": "shop", "steps": 4}
    run_spec(frame, data=data, engine=ENGINE, refit=False)
    tested = pd.read_csv("run/predictions.csv", parse_dates=["time"])
    np.testing.assert_allclose(tested.actual, frame.y[tested.row])
    tested["origin"] = tested.time - pd.to_timedelta(tested.step, "D")
    origin = tested.origin.unique()[2]
    forecast = evorun.load("run").forecast(history=frame[frame.t <= origin])
    columns = ["prediction", "lower", "upper"]
    np.testing.assert_allclose(
        forecast[columns], tested[tested.origin == origin][columns], rtol=1e-6
    )

    later = frame.assign(y=frame.y.mask(frame.t > origin, 3 * frame.y))
    run_spec(later, data=data, out="other", engine=ENGINE, refit=False)
    other = pd.read_csv("other/predictions.csv")
    early = tested.origin <= origin
    np.testing.assert_array_equal(other[early][columns], tested[early][columns])

    error = (tested.prediction - tested.actual).abs()
    excess = (tested.lower - tested.actual).clip(0) + (tested.actual - tested.upper).clip(0)
    past = {name: rows.set_index("t").y for name, rows in frame.groupby("shop")}
    naive = [
        past[s][:t].diff(7).abs().mean() for s, t in zip(tested.series, tested.origin, strict=True)
    ]
    interval_scores = tested.upper - tested.lower + 20 * excess
    expected = [losses.mean() for losses in (error / naive, error, excess == 0, interval_scores)]
    actual = read_scores().loc["edge", ["mase", "mae", "coverage", "interval_score"]]
    assert actual.tolist() == pytest.approx(expected)
    by_step = pd.read_csv("run/by_step.csv").query("model == 'edge'")
    np.testing.assert_allclose(by_step.mae, error.groupby(tested.step).mean())
    assert "1 to 4 steps ahead" in Path("run/metrics.md").read_text()


def test_init_on_a_panel_of_week_codes_to_a_plot():
    weeks = pd.date_range("2022-01-03", periods=103, freq="7D").strftime("%G-W%V")
    frame = make_constant_series({"<b>Bold": 10, "Plain": 20}, 103).assign(t=[*weeks, *weeks])
    frame.to_csv("sales.csv", index=False)
    run_cli("init", "sales.csv", "--target", "y")
    overrides = [f"--set=engine.{key}={value}" for key, value in FAST_OPTIONS.items()]
    run_cli("run", "sales.yaml", "--out", "run", *overrides)
    forecast = parse_csv(run_cli("forecast", "run", "--plot", "plot.html", "--level", 0.8).out)
    assert forecast.time[:3].tolist() == ["2023-W52", "2024-W01", "2024-W02"]
    for page in map(Path.read_text, (Path("plot.html"), Path("run/report.html"))):
        assert "&lt;b&gt;Bold" in page
        assert "<b>Bold" not in page
        assert page.count("<polygon") >= 2
    assert "digraph" in run_cli("export", "run", "--to", "dot").out
    assert run_cli("forecast", "run", "--plot", "-", status=2).code


def test_time_and_target_imply_a_series_and_horizon_scores_one_step():
    frame = make_constant_series({"a": 10}).drop(columns="shop")
    run_spec(frame, engine=ENGINE)
    assert len(parse_csv(run_cli("forecast", "run").out)) == 14
    result = run_spec(frame, data={"horizon": 3}, out="third", engine=ENGINE, refit=False)
    tested = pd.read_csv("third/predictions.csv")
    assert set(tested.step) == {3}
    assert " 3 steps ahead" in result.out
    predicted = evorun.load("third").predict(frame)
    assert np.isnan(predicted[:3]).all()
    np.testing.assert_allclose(predicted[tested.row], tested.prediction, rtol=1e-6)


def test_a_saved_forecaster_is_read_by_the_commands(promotions):
    model, future_rows = promotions
    model.save("saved")
    future_rows.to_csv("future.csv", index=False)
    forecast = parse_csv(run_cli("forecast", "saved", "--future", "future.csv").out)
    np.testing.assert_allclose(forecast.prediction, model.forecast(future=future_rows).prediction)


def test_forecast_times_use_fiscal_year_code():
    years = np.arange(1970, 1998)
    frame = pd.DataFrame({"fy": [f"{y}/{y - 1899}" for y in years], "y": 2.0 * years})
    run_spec(frame, "edge", {"time": "fy", "steps": 3}, engine=ENGINE)
    assert parse_csv(run_cli("forecast", "run").out).time.tolist() == [
        "1998/99",
        "1999/00",
        "2000/01",
    ]


@pytest.mark.parametrize(("start", "rows"), [("2005/06", 5), ("2005-06", 4), ("2005-01-01", 5)])
@pytest.mark.parametrize("keys", [{}, {"lags": [1]}])
def test_a_split_takes_a_time_in_the_code_of_the_data(start, rows, keys):
    fiscal = [f"{year}/{(year + 1) % 100:02}" for year in range(1980, 2010)]
    spec = write_spec(
        make_regression_frame(30).assign(fy=fiscal),
        data={"time": "fy"} | keys,
        split={"test": start},
    )
    assert f" and {rows} to test" in run_cli("check", spec).out
