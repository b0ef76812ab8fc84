"""Notices report skipped and reinterpreted input, with its location."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import make_regression_frame, parse_csv, read_metadata, run_cli, run_spec, write_spec

import evorun
from evorun.errors import DataNotice


def create_daily_series():
    dates = pd.date_range("2020", periods=80).astype(str)
    return pd.DataFrame({"day": dates, "y": (10 + np.sin(np.arange(80))).round(2)})


def test_notice_is_attributed_to_the_caller():
    run_spec(make_regression_frame())
    with pytest.warns(DataNotice) as caught:
        evorun.load("run").predict({"a": 1000, "b": 1, "c": 1})
    assert {notice.filename for notice in caught} == {__file__}


@pytest.mark.parametrize("lags", ["auto", [1, 2]])
def test_series_gets_one_prediction_per_row(lags):
    run_spec(create_daily_series(), data={"time": "day", "lags": lags})
    lines = create_daily_series().to_csv(index=False).splitlines()
    Path("new.csv").write_text("\n".join([*lines[:40], ",", ",7", *lines[40:], "Total,800\n"]))
    result = run_cli("predict", "run", "new.csv")
    actual, clean = parse_csv(result.out), parse_csv(run_cli("predict", "run", "data.csv").out)
    assert actual.prediction[[39, 40, 82]].isna().all()
    assert actual.drop([39, 40, 82]).reset_index(drop=True).equals(clean)
    assert "3 values in 'day'" in result.err


@pytest.mark.parametrize("series", [False, True])
def test_target_spike_is_scored_and_named(series):
    frame = create_daily_series() if series else make_regression_frame(80)
    frame.loc[75, "y"] = 9000
    assert "without a target" not in run_spec(frame).err
    assert "first in row 76" in read_metadata()["warnings"][0]


def test_consecutive_years_are_no_id():
    assert (
        "as an ID"
        not in run_cli(
            "check", write_spec(make_regression_frame(80).assign(ab=range(1920, 2000)))
        ).out
    )


@pytest.mark.parametrize("line", ["\xa0\xa0target: y", "  target:\xa0y", "  drop: [a,\xa0b]"])
def test_a_no_break_space_in_a_spec_is_named(line):
    Path("spec.yaml").write_text(f"data:  # a,\xa0b\n  path: a\xa0b.csv\n{line}\n")
    assert "spec.yaml:3:" in run_cli("check", "spec.yaml", status=2).err
