from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from evorun.data.time.resampling import Resampling
from evorun.data.time.series_calendar import Calendar
from evorun.data.time.timeline_builder import build_timeline
from evorun.errors import InputError


def make_rows(times, y=1.0, **others):
    return pd.DataFrame({"t": pd.DatetimeIndex(times).as_unit("us"), "y": y} | others)


def build_test_timeline(frame, rule=None, aggregate="mean", **keys):
    resampling = Resampling(rule, aggregate, zeros=True) if rule else None
    notes = []
    calendar, timeline = build_timeline(
        Calendar("y", "t", resampling=resampling, **keys), frame, notes
    )
    return calendar, timeline, " ".join(notes)


def make_events(days=300, seed=0):
    rng = np.random.default_rng(seed)
    seconds = np.sort(rng.integers(days * 86_400, size=days))
    return make_rows(pd.Timestamp("2023-01-04") + pd.to_timedelta(seconds, "s"), rng.random(days))


@pytest.mark.parametrize(
    "rule", ["7h", "D", "7D", "B", "W", "2W", "W-WED", "MS", "2MS", "ME", "QE"]
)
def test_periods_match_pandas_and_keep_training_boundaries(rule):
    frame = make_events(900)
    expected = frame.resample(rule, on="t").y.mean().dropna()
    calendar, timeline, _ = build_test_timeline(frame, rule)
    pd.testing.assert_series_equal(timeline.frame.set_index("t").y, expected, check_freq=False)
    later = build_timeline(calendar, frame[123:], [], is_fitted=True)[1].frame.set_index("t").y[1:]
    pd.testing.assert_series_equal(later, expected[later.index[0] :], check_freq=False)


def test_periods_extend_before_training_start():
    frame = make_events(900)
    calendar, timeline, _ = build_test_timeline(frame[500:], "2W")
    extended = build_timeline(calendar, frame, [], is_fitted=True)[1]
    assert set(timeline.frame.t) < set(extended.frame.t)
    assert extended.frame.t.iloc[0] - frame.t.iloc[0] < pd.Timedelta(days=14)


def test_days_without_an_event_sum_to_zero():
    frame = make_events()
    _, timeline, notes = build_test_timeline(frame, "D", "sum")
    expected = frame.resample("D", on="t").y.sum()
    np.testing.assert_allclose(timeline.frame.y, expected)
    assert f"{(expected == 0).sum()} periods without a row" in notes


def test_zero_filling_stops_only_for_ended_series():
    days = pd.date_range("2024-01-01", periods=200)
    sold = {"daily": days, "slow": days[:-4:9], "gone": days[:50]}
    frame = pd.concat(
        [make_rows(times, item=name) for name, times in sold.items()], ignore_index=True
    )
    timeline = build_test_timeline(frame.astype({"item": "category"}), "D", "sum", series="item")[1]
    ends = timeline.frame.groupby("item").t.max()
    assert ends.to_dict() == {"daily": days[-1], "slow": days[-1], "gone": days[49]}


def test_absent_regular_readings_are_missing():
    frame = make_rows(pd.date_range("2024-01-01", periods=24 * 40, freq="h"))
    _, timeline, notes = build_test_timeline(frame.drop(index=[*range(48, 72), 200]), "D", "sum")
    assert timeline.frame.y.dropna().tolist() == [24] * 38
    assert "1 incomplete period" in notes


def test_truncated_last_period_is_missing():
    rng = np.random.default_rng(0)
    seconds = np.sort(rng.integers(30 * 86_400 + 36_000, size=3000))
    frame = make_rows(pd.Timestamp("2024") + pd.to_timedelta(seconds, "s"))
    values = build_test_timeline(frame, "D", "sum")[1].frame.y
    assert values.isna().tolist() == [False] * 30 + [True]


def test_every_row_has_an_index_or_a_note():
    days = pd.date_range("2024-01-01", periods=140)
    days = days[(days.day_of_week < 6) | (days == "2024-02-04")]
    frame = make_rows(days.append(days[[3]]), np.arange(len(days) + 1.0)).sample(
        frac=1, random_state=0
    )
    _, timeline, notes = build_test_timeline(frame)
    is_kept = timeline.input_indices >= 0
    assert frame.t[~is_kept].tolist() == [pd.Timestamp("2024-02-04")]
    np.testing.assert_array_equal(
        timeline.frame.t.iloc[timeline.input_indices[is_kept]], frame.t[is_kept]
    )
    assert "Skipped 1 row" in notes
    assert "Averaged 1 row" in notes
    assert "gap" not in notes


def test_mistyped_year_is_rejected_before_allocation():
    times = pd.date_range("2024-01-01", periods=100, freq="min").append(pd.DatetimeIndex(["2204"]))
    with pytest.raises(InputError, match="2204") as excinfo:
        build_test_timeline(make_rows(times))
    assert excinfo.value.code == "too_many_steps"


def test_duplicate_times_error_names_series_columns():
    index = pd.MultiIndex.from_product([pd.date_range("2024", periods=30), ["a", "b"], [1, 2, 3]])
    frame = index.to_frame(index=False, name=["t", "store", "item"]).assign(y=np.arange(180.0))
    with pytest.raises(InputError, match="store, item") as excinfo:
        build_test_timeline(frame)
    assert excinfo.value.code == "undeclared_series"


@pytest.mark.parametrize("start", ["2024-03-30", "2024-10-26"])
def test_next_steps_follow_dst_transitions(start):
    hours = pd.date_range(start, periods=60, freq="h", tz="Europe/Berlin", unit="us")
    calendar, timeline, _ = build_test_timeline(make_rows(hours[:20].tz_localize(None)))
    calendar = replace(calendar, zone="Europe/Berlin")
    steps, repeats = calendar.get_next_steps(timeline.steps[-1:], 40)
    assert calendar.to_user_times(steps[0], None, repeats[0]).tolist() == hours[20:].tolist()
