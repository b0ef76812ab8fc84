"""A forecast task's splits, repeats and replays."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import parse_csv, run_cli, run_spec, write_spec

import evorun
from evorun.experiment.spec_document import SpecDocument
from evorun.tasks.table_loader import read_table
from evorun.tasks.task_factory import create_task

ENGINE = {"kind": "edge", "pool_size": 3, "generations": 1}
PANEL = {"time": "t", "series": "shop", "steps": 4}


def make_panel(lengths=(60, 60)):
    rng = np.random.default_rng(0)
    parts = [
        pd.DataFrame({"t": pd.date_range(end="2024-02-29", periods=length), "shop": f"s{index}"})
        for index, length in enumerate(lengths)
    ]
    frame = pd.concat(parts, ignore_index=True)
    return frame.assign(y=(50 + rng.normal(size=len(frame))).round(2))


def make_task(frame, data=PANEL, engine=ENGINE, **keys):
    spec = SpecDocument.from_file(
        Path(write_spec(frame, data=data, engine=engine, **keys))
    ).validate_spec()
    return create_task(spec, read_table(spec.data))


def get_scored_days(task, backtest=None):
    row_keys = (backtest or task.backtest).row_keys
    times = task.calendar.to_user_times((row_keys.origin + row_keys.step).to_numpy())
    return str(times.min().date()), str(times.max().date())


@pytest.mark.parametrize(
    ("split", "days"),
    [
        ({}, ("2024-02-18", "2024-02-29")),
        ({"test": 0.1}, ("2024-02-24", "2024-02-29")),
        ({"test": 20}, ("2024-02-20", "2024-02-29")),
        ({"test": "2024-02-10", "end": "2024-02-20"}, ("2024-02-10", "2024-02-19")),
    ],
)
def test_the_split_names_the_steps_that_are_scored(split, days):
    assert get_scored_days(make_task(make_panel(), split=split)) == days


def test_a_selection_part_lies_between_training_and_test():
    task = make_task(make_panel(), split={"test": 20, "selection": 20})
    assert get_scored_days(task, task.selection) == ("2024-02-10", "2024-02-19")
    assert task.calendar.format_step(task.split.last_training_steps[0]) == "2024-02-09"


def test_series_without_times_are_aligned_at_their_ends():
    task = make_task(make_panel((60, 30, 45)).drop(columns="t"), {"series": "shop", "steps": 4})
    row_keys = task.backtest.row_keys
    assert (row_keys.origin + row_keys.step).groupby(row_keys.series).max().tolist() == [59, 29, 44]


def test_origins_do_not_all_fall_on_one_weekday():
    origins = make_task(make_panel([130] * 200), PANEL | {"steps": 12}).backtest.origins
    assert len(set(origins.step % 7)) == len(set(origins.step)) > 1


@pytest.mark.parametrize(
    ("data", "engine", "kind"),
    [
        ({"time": "t"}, {}, "ForecastTask"),
        ({"time": "t", "lags": 3, "steps": 2}, {}, "ForecastTask"),
        ({"time": "t", "lags": 3}, {}, "LaggedTask"),
        ({"time": "t", "horizon": 3}, {}, "LaggedTask"),
        ({"time": "t", "horizon": 3}, {"kind": "edge"}, "ForecastTask"),
        ({"time": "t", "bins": 3}, {}, "LaggedTask"),
        ({"time": "t"}, {"preset": "paper"}, "LaggedTask"),
        ({"columns": {"t": "date"}}, {}, "SmallSampleTask"),
    ],
)
def test_task_type_depends_on_spec(data, engine, kind):
    task = make_task(make_panel([60]).drop(columns="shop"), data, {"kind": "tree"} | engine)
    assert type(task).__name__ == kind


def test_a_test_file_is_scored_and_forecast_from():
    frame = make_panel()
    frame[frame.t > "2024-02-20"].to_csv("test.csv", index=False)
    run_spec(frame[frame.t <= "2024-02-20"], data=PANEL | {"test_path": "test.csv"}, engine=ENGINE)
    tested = pd.read_csv("run/predictions.csv")
    assert tested.time.min() == "2024-02-21"
    np.testing.assert_array_equal(tested.actual, pd.read_csv("test.csv").y[tested.row])
    assert parse_csv(run_cli("forecast", "run").out).time[0] == "2024-03-01"


def test_series_starting_after_split_end_is_excluded():
    run_spec(make_panel((5, 60, 60)), data=PANEL, engine=ENGINE, split={"end": "2024-02-20"})
    forecast = evorun.load("run").forecast(1)
    assert forecast.series.tolist() == ["s1", "s2"]
    assert set(forecast.time) == {pd.Timestamp("2024-02-20")}


@pytest.mark.slow
def test_a_budgeted_run_of_two_repeats_is_replayed_by_its_spec():
    run_spec(make_panel(), data=PANEL, engine=ENGINE, repeats=2, budget={"seconds": 60})
    run_cli("run", "run/spec.yaml", "--out", "again")
    for name in ("predictions.csv", "metrics.csv"):
        assert Path("run", name).read_text() == Path("again", name).read_text()
    assert run_cli("forecast", "run").out == run_cli("forecast", "again").out


def test_sweep_selects_by_selection_score():
    result = run_spec(make_panel(), data=PANEL, engine=ENGINE, sweep={"engine.pool_size": [1, 2]})
    assert "selection" in result.out
    assert "mase" in result.out


def test_row_count_as_end_keeps_the_earliest_steps_of_every_series():
    training = make_task(make_panel(), split={"end": 100, "test": 20}).training_panel
    assert np.diff(training.offsets).tolist() == [40, 40]
