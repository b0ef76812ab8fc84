"""The effects' fit, against simulated series whose effects are known."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from dateutil.easter import easter
from numpy.testing import assert_allclose

from evorun.data.time.panel import Covariate, Origins, Panel
from evorun.data.time.public_holidays import check_holiday_code, load_holidays
from evorun.data.time.series_calendar import Calendar
from evorun.data.time.time_axis import TimeAxis
from evorun.errors import InputError
from evorun.search.forecast import effect_fitting
from evorun.search.forecast.layout_selection import choose_layout


def forecast_anchor(series, columns, step_count, times=None, holidays=None, **fields):
    """Fit on all but the last `step_count` steps, and forecast those with the smoothers."""
    calendar = None
    if times is not None:
        axis = TimeAxis.from_times(times.to_numpy("M8[us]"), np.diff(times.as_unit("us").asi8))
        calendar = Calendar("y", axis=axis, holidays=holidays)
        fields["seasons"] = axis.seasons
    if columns:
        fields["columns"] = np.column_stack([np.ravel(x) for x in columns.values()]).astype(float)
        fields["covariates"] = [Covariate(name, known_ahead=True) for name in columns]
    panel = Panel.from_series(series, **fields)
    origin = len(series[0]) - step_count - 1
    training = panel.truncate_after(origin)
    layout = choose_layout(training, step_count, None, predicts_median=False)
    layout = replace(layout, effects=effect_fitting.fit_effects(training, layout, calendar))
    origins = Origins(np.arange(len(panel)), np.full(len(panel), origin))
    batch = layout.create_batch(panel if columns else training, origins, step_count)
    return batch.restore(batch.anchor_mean)


def simulate_prices(series_count, rng):
    prices = rng.uniform(1, 9, (series_count, 1)) * rng.choice(
        [1, 0.9, 0.8, 0.6], (series_count, 81)
    )
    return prices, rng.uniform(20, 2000, (series_count, 1)), rng.lognormal(0, 0.1, prices.shape)


def test_series_with_constant_price_gets_the_shared_elasticity():
    prices, levels, noise = simulate_prices(20, np.random.default_rng(0))
    prices[0], prices[0, -1] = 4, 3
    means = levels * (prices / prices.max(1, keepdims=True)) ** -2
    forecast = forecast_anchor(means * noise, {"price": prices}, 1)
    assert_allclose(forecast[:, 0], means[:, -1], rtol=0.1)


@pytest.mark.parametrize("max_sample_series", [300, 10])
def test_series_keeps_its_own_elasticity(max_sample_series, monkeypatch):
    monkeypatch.setattr(effect_fitting, "SAMPLE_SERIES_RANGE", (10, max_sample_series))
    prices, levels, noise = simulate_prices(20, np.random.default_rng(1))
    prices[:, -1] = prices.min(1)
    means = levels * (prices / prices.max(1, keepdims=True)) ** np.linspace(-4, 0, 20)[:, None]
    assert_allclose(
        forecast_anchor(means * noise, {"price": prices}, 1)[:, 0], means[:, -1], rtol=0.15
    )


def test_series_with_constant_price_gets_its_groups_elasticity():
    prices, levels, noise = simulate_prices(20, np.random.default_rng(2))
    prices[:2], prices[:2, -1] = 4, 3
    means = levels * (prices / prices.max(1, keepdims=True)) ** np.tile([-3, -1], 10)[:, None]
    keys = [f"s{index}" for index in range(20)]
    attributes = {key: ["ab"[index % 2]] for index, key in enumerate(keys)}
    forecast = forecast_anchor(
        means * noise, {"price": prices}, 1, keys=keys, attributes=attributes
    )
    assert_allclose(forecast[:2, 0], means[:2, -1], rtol=0.1)


def test_price_far_below_any_seen_is_not_extrapolated():
    prices, levels, noise = simulate_prices(5, np.random.default_rng(3))
    values = levels * noise * (prices / prices.max(1, keepdims=True)) ** -3
    prices[:, -1] = 0.01
    assert (forecast_anchor(values, {"price": prices}, 1)[:, 0] < 1.5 * values.max(1)).all()


def test_promotion_multiplies_the_mean_of_intermittent_series():
    rng = np.random.default_rng(0)
    promotions = rng.random((60, 102)) < 0.2
    promotions[:, -2:] = False, True
    counts = rng.poisson(0.25 * 4.0**promotions)
    plain, promoted = forecast_anchor(counts, {"promotion": promotions}, 2).mean(0)
    assert (plain, promoted) == pytest.approx((0.25, 1), rel=0.2)


def test_temperature_effect_is_nonlinear_and_varies_with_the_hour():
    rng, times = np.random.default_rng(0), pd.date_range("2023", periods=24 * 150, freq="h")
    by_day = np.append(rng.normal(18, 7, 147), [5, 18, 31])
    temperature = by_day.repeat(24) + rng.normal(0, 1, len(times))
    sensitivity = 4 + 3 * np.sin(2 * np.pi * times.hour.to_numpy() / 24)
    means = 500 + sensitivity * np.abs(temperature - 18)
    values = means + rng.normal(0, 3, len(times))
    forecast = forecast_anchor([values], {"temperature": temperature}, 72, times)[0]
    assert np.abs(forecast - means[-72:]).mean() < 4  # the effect is up to 90


def test_irrelevant_covariate_changes_little():
    rng = np.random.default_rng(0)
    values, column = rng.normal(100, 5, (2, 1, 210))
    assert_allclose(forecast_anchor(values, {"x": column}, 10), 100, atol=2.5)


def test_holiday_on_a_weekend_does_not_get_both_drops():
    times = pd.date_range("2017-01-01", "2021-05-13")  # 1 May 2021 is a Saturday
    days = np.concatenate([*load_holidays("DE", 2016, 2021).values()]).astype("M8[D]")
    means = np.where(times.isin(days) | (times.day_of_week >= 5), 600, 1000)
    values = means + np.random.default_rng(0).normal(0, 10, len(times))
    forecast = forecast_anchor([values], {}, 14, times, "DE")[0]
    assert means[-1] == 600  # Ascension Day, a Thursday
    assert_allclose(forecast, means[-14:], atol=30)


def test_closure_on_holidays_is_forecast_and_keeps_the_level():
    times = pd.date_range("2018-01-01", "2021-04-11")  # the origin is Good Friday
    days = np.concatenate([*load_holidays("DE", 2017, 2021).values()]).astype("M8[D]")
    means = np.where(times.isin(days), 0, 200)
    values = np.random.default_rng(0).poisson(means)
    assert_allclose(forecast_anchor([values], {}, 9, times, "DE")[0], means[-9:], atol=12)


@pytest.mark.parametrize(
    ("frequency", "period", "end"),
    [("MS", "M", "2016-04"), ("W-SUN", "W", "2016-04-24"), ("W-MON", "W", "2016-04-25")],
)
def test_moving_feast_in_months_and_weeks(frequency, period, end):
    times = pd.date_range("2001", end, freq=frequency)  # Easter 2016 is in March
    fridays = pd.DatetimeIndex([easter(year) for year in range(2001, 2017)]) - pd.Timedelta(days=2)
    means = 100 + 40.0 * times.to_period(period).isin(fridays.to_period(period))
    values = means + np.random.default_rng(0).normal(0, 2, len(times))
    assert_allclose(forecast_anchor([values], {}, 6, times, "DE")[0], means[-6:], atol=6)


def test_holiday_names_ignore_the_locale(monkeypatch):
    monkeypatch.setenv("LANGUAGE", "de")
    assert load_holidays.__wrapped__("DE-BY", 2024, 2024)["Epiphany"] == [19728]  # 6 January


def test_estimated_dates_belong_to_their_holiday():
    assert not any("estimated" in name for name in load_holidays("TR", 2020, 2045))


@pytest.mark.parametrize("code", ["XX", "GERMANY", "US-XX", "DE-"])
def test_unknown_calendar_is_rejected(code):
    with pytest.raises(InputError) as excinfo:
        check_holiday_code(code)
    assert excinfo.value.code == "unknown_holidays"
