import numpy as np
import pandas as pd
import pytest

from evorun.data.time.time_axis import TimeAxis
from evorun.data.time.time_grids import as_numbers

OPENING_HOURS = pd.DatetimeIndex(
    [
        t
        for t in pd.date_range("2024", periods=1200, freq="h")
        if 9 <= t.hour < 17 and t.weekday() < 6
    ]
)


def infer_axis(times):
    times = np.unique(np.asarray(times))
    return TimeAxis.from_times(times, np.diff(as_numbers(times)))


def to_datetimes(times):
    return pd.DatetimeIndex(times).as_unit("us").to_numpy()


def make_date_range(freq, periods=150, start="2015-01-01"):
    return pd.date_range(start, periods=periods, freq=freq)


@pytest.mark.parametrize(
    ("times", "seasons"),
    [
        (make_date_range("15min", 900), [96, 672, 35064]),
        (make_date_range("h"), [24, 168, 8766]),
        (make_date_range("D"), [7, 365.25]),
        (make_date_range("B"), [5, 260.89]),
        (make_date_range("W"), [52.18]),
        (make_date_range("4W"), [13.04]),
        (make_date_range("SMS"), [24]),
        (make_date_range("SME"), [24]),
        (make_date_range("MS"), [12]),
        (make_date_range("ME"), [12]),
        (make_date_range("BME"), [12]),
        (make_date_range("BMS"), [12]),
        (make_date_range("WOM-3FRI"), [12]),
        (make_date_range("LWOM-THU"), [12]),
        (make_date_range("MS") + pd.Timedelta(days=14), [12]),
        (make_date_range("QS"), [4]),
        (make_date_range("BQE"), [4]),
        (make_date_range("YE", 40), []),
        (
            make_date_range(pd.offsets.CustomBusinessDay(weekmask="Mon Tue Wed Thu Fri Sat")),
            [6, 313.07],
        ),
        (make_date_range(pd.offsets.CustomBusinessDay(weekmask="Mon Wed Fri")), [3, 156.54]),
        (make_date_range(pd.offsets.CustomBusinessDay(weekmask="Tue Fri")), [2, 104.36]),
        (
            make_date_range("h", 2000)[np.isin(make_date_range("h", 2000).hour, [8, 12, 18])],
            [3, 21, 1095.75],
        ),
        (make_date_range("MS")[np.isin(make_date_range("MS").month, range(4, 11))], [7]),
        (OPENING_HOURS, [8, 48, 2504.57]),
    ],
)
def test_axis_extrapolates_calendar_frequency(times, seasons):
    times = to_datetimes(times)
    axis = infer_axis(times[:-20])
    steps, is_open = axis.locate_times(times[:-20])
    assert is_open.all()
    assert (np.diff(steps) == 1).all()
    np.testing.assert_array_equal(axis.to_times(steps[-1] + 1 + np.arange(20)), times[-20:])
    assert axis.seasons == seasons


@pytest.mark.parametrize("seed", range(12))
def test_random_missing_rows_close_no_phase(seed):
    rng = np.random.default_rng(seed)
    times = to_datetimes(make_date_range(["h", "D", "MS"][seed % 3], rng.integers(40, 600)))
    kept = np.flatnonzero(rng.random(len(times)) > 0.25)
    steps, is_open = infer_axis(times[kept]).locate_times(times)
    assert is_open.all()
    assert (np.diff(steps) == 1).all()


def test_rare_phase_is_closed_unless_recent():
    days = to_datetimes(make_date_range("D", 700, "2024-01-01"))
    sunday = np.arange(700) % 7 == 6
    assert infer_axis(days[~sunday | (np.arange(700) // 14 == 25)]).steps_per_week == 6
    assert infer_axis(days[~sunday | (np.arange(700) > 650)]).steps_per_week == 7


def test_holiday_preserves_weekly_phase():
    days = to_datetimes(make_date_range("B", 100, "2024-01-01").delete([10, 33]))
    steps = infer_axis(days).locate_times(days)[0]
    np.testing.assert_array_equal(steps % 5, pd.DatetimeIndex(days).day_of_week)


def test_jittered_times_snap_to_round_grid():
    seconds = np.random.default_rng(0).integers(-300, 300, len(OPENING_HOURS))
    times = to_datetimes(OPENING_HOURS + pd.to_timedelta(seconds, "s"))
    axis = infer_axis(times)
    np.testing.assert_array_equal(
        axis.to_times(axis.locate_times(times)[0]), to_datetimes(OPENING_HOURS)
    )


def test_event_times_are_off_grid():
    seconds = np.random.default_rng(0).exponential(3600, 500).cumsum().round()
    times = to_datetimes(pd.Timestamp("2024") + pd.to_timedelta(seconds, "s"))
    assert len(infer_axis(times).find_off_grid_times(times))


def test_rounded_decimal_years_do_not_drift():
    axis = infer_axis((1950 + np.arange(840) / 12).round(3))
    assert axis.to_times(np.array([840])) == pytest.approx(2020, abs=1e-3)
    assert axis.seasons == [12]
