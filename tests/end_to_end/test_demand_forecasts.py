"""Holidays, static columns, masks and `explain`, on one simulated panel of daily sales."""

import sys

import numpy as np
import pandas as pd
import pytest
from conftest import run_cli
from numpy.testing import assert_allclose

import evorun
from evorun.data.data_settings import DataSettings
from evorun.errors import DataNotice, InputError
from evorun.tasks.table_loader import read_table

DAYS = pd.date_range("2022-11-01", "2024-05-04")
LAST_DAY = pd.Timestamp("2024-04-27")  # of the history; 1 May is a holiday
HOLIDAYS = pd.to_datetime(
    [f"2023-{day}" for day in ("01-01", "04-07", "04-10", "05-01", "05-18", "05-29", "10-03")]
    + [f"{year}-12-{day}" for year in (2022, 2023) for day in (25, 26)]
    + [f"2024-{day}" for day in ("01-01", "03-29", "04-01", "05-01")]
)
KEYS = {"target": "sold", "time": "date", "series": "item"}


def simulate_item(name, kind, seed):
    """Beer sells 200 a day and twice that on Saturdays; tea sells 20."""
    rng = np.random.default_rng(seed)
    price = rng.choice([2.0, 2.0, 1.6], len(DAYS))
    mean = 200.0 * (1 + (DAYS.day_of_week == 5)) if kind == "beer" else np.full(len(DAYS), 20.0)
    mean = mean * (price / 2) ** -2 * np.where(DAYS.isin(HOLIDAYS), 0.5, 1)
    columns = {"date": DAYS, "item": name, "kind": kind, "price": price, "mean": mean}
    return pd.DataFrame(columns | {"sold": rng.poisson(mean), "empty": 0})


ITEMS = pd.concat(simulate_item(f"i{i}", ["beer", "tea"][i % 2], i) for i in range(8))
HISTORY = ITEMS[ITEMS.date <= LAST_DAY].drop(columns="mean").reset_index(drop=True)
HISTORY.loc[HISTORY.date > LAST_DAY - pd.Timedelta(days=5), ["sold", "empty"]] = 0, 1
FUTURE = ITEMS[ITEMS.date > LAST_DAY].reset_index(drop=True)
PRICES = FUTURE[["date", "item", "price"]]
NEW_ITEM = simulate_item("new", "beer", 99).tail(9)


@pytest.fixture(scope="module")
def forecaster():
    roles = {"known_ahead": ["price"], "holidays": "DE", "static": ["kind"], "mask": "empty"}
    options = {"generations": 1, "pool_size": 4}
    return evorun.Forecaster(**KEYS, **roles, steps=7, n_jobs=1, options=options).fit(HISTORY)


def test_forecast_follows_the_masked_end_with_holiday_and_price(forecaster):
    forecast = forecaster.forecast(future=PRICES)
    assert forecast.time.tolist() == FUTURE.date.tolist()
    assert_allclose(forecast.prediction, FUTURE["mean"], rtol=0.1, atol=3)


def test_masked_values_are_not_scored(forecaster, tmp_path):
    assert forecaster.backtest_.time.max() <= LAST_DAY - pd.Timedelta(days=5)
    forecaster.save(tmp_path / "model")
    rows = HISTORY[HISTORY.date > LAST_DAY - pd.Timedelta(days=8)]
    assert evorun.evaluate(tmp_path / "model", rows).scored == 3 * 8


def test_new_rows_that_are_all_masked_move_the_origin(forecaster):
    rows = FUTURE.query("item == 'i0'").assign(sold=0, empty="yes")
    forecast = forecaster.forecast(1, rows[:2], rows[["date", "item", "price"]])
    assert forecast.time.item() == rows.date[2]
    assert forecast.prediction.item() == pytest.approx(rows["mean"][2], rel=0.1)


def test_saved_model_forecasts_without_the_holidays_package(forecaster, tmp_path, monkeypatch):
    forecaster.save(tmp_path / "model")
    monkeypatch.setattr("evorun.data.time.public_holidays.holidays", None)
    monkeypatch.setitem(sys.modules, "holidays", None)
    actual = evorun.load(tmp_path / "model").forecast(future=PRICES)
    pd.testing.assert_frame_equal(actual, forecaster.forecast(future=PRICES))


@pytest.mark.parametrize("value_count", [0, 2])
def test_new_series_takes_level_and_season_from_its_kind(forecaster, value_count):
    future = NEW_ITEM[2:][["date", "item", "kind", "price"]]
    if value_count:
        forecast = forecaster.forecast(history=NEW_ITEM[:2], future=future)
    else:
        forecast = forecaster.forecast(future=pd.concat([PRICES, future])).query("series == 'new'")
    assert_allclose(forecast.prediction, NEW_ITEM["mean"][2:], rtol=0.2)
    assert (forecast.lower < forecast.prediction).all()


def test_blank_static_cells_keep_the_stored_values(forecaster):
    rows = FUTURE.query("item == 'i0'")
    future = rows[["date", "item", "price"]]
    expected = forecaster.forecast(3, rows[:2], future)
    actual = forecaster.forecast(3, rows[:2].assign(kind=None), future)
    pd.testing.assert_frame_equal(actual, expected)


def test_new_series_without_static_values_is_rejected(forecaster):
    with pytest.raises(InputError) as excinfo:
        forecaster.forecast(future=pd.concat([PRICES, NEW_ITEM[["date", "item", "price"]]]))
    assert excinfo.value.code == "series_without_history"


def test_components_add_up_and_show_each_cause(forecaster):
    table = forecaster.explain(future=PRICES)
    assert table.prediction.equals(forecaster.forecast(future=PRICES).prediction)
    assert_allclose(table.loc[:, "level":].sum(axis=1), table.prediction)
    assert (table.other.abs() < 0.1 * table.prediction).all()
    beer = table[FUTURE.kind == "beer"].set_index("time")
    assert (beer.holidays["2024-05-01"] < -70).all()
    assert (beer.holidays["2024-05-04"].abs() < 25).all()
    assert (beer.season_7["2024-05-04"] > 130).all()
    assert ((table.price > 0) == (FUTURE.price < 2)).all()


def test_commands_explain_and_plot(forecaster, tmp_path):
    forecaster.save(tmp_path / "model")
    future, rows, page = tmp_path / "future.csv", tmp_path / "rows.csv", tmp_path / "plot.html"
    pd.concat([PRICES, NEW_ITEM[["date", "item", "kind", "price"]]]).to_csv(future, index=False)
    run_cli("explain", tmp_path / "model", "--future", future, "-o", rows)
    table = pd.read_csv(rows)
    assert len(table) == 9 * 7
    assert_allclose(table.loc[:, "level":].sum(axis=1), table.prediction, atol=0.01)
    run_cli("forecast", tmp_path / "model", "--future", future, "--plot", page)
    assert "Components of new" in page.read_text()


def test_rows_are_explained_as_they_are_predicted(forecaster):
    rows = FUTURE.query("item == 'i0'")
    assert_allclose(forecaster.model_.explain(rows).prediction, forecaster.model_.predict(rows))


def test_unmasked_run_of_zeros_gets_a_warning(forecaster):
    assert not read_table(DataSettings(**KEYS, mask="empty"), HISTORY).warnings
    assert "`data.mask`" in read_table(DataSettings(**KEYS), HISTORY).warnings[0]
    rows = FUTURE.query("item == 'i0'").assign(sold=0)
    with pytest.warns(DataNotice, match="data.mask"):
        forecaster.forecast(1, rows[:4], rows[["date", "item", "price"]])


def test_intermittent_series_get_no_warning():
    sold = np.random.default_rng(0).poisson(np.linspace(0.2, 3, len(HISTORY)))
    assert not read_table(DataSettings(**KEYS), HISTORY.assign(sold=sold)).warnings


@pytest.mark.parametrize(
    ("keys", "code"),
    [
        ({"static": ["price"]}, "varying_static"),
        ({"mask": "kind"}, "invalid_mask"),
        ({"holidays": "DE", "time": None}, "holidays_require_dates"),
    ],
)
def test_invalid_role_is_rejected(keys, code):
    with pytest.raises(InputError) as excinfo:
        read_table(DataSettings(**KEYS | keys), HISTORY)
    assert excinfo.value.code == code
