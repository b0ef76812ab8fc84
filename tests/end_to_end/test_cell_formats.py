"""Commands on files whose cells are written differently from the training file's."""

import numpy as np
import openpyxl
import pandas as pd
import pytest
from conftest import parse_csv, predict_frame, run_cli, run_spec


def write_percent_workbook(path, frame):
    workbook = openpyxl.Workbook()
    workbook.active.append(list(frame))
    for index, row in enumerate(frame.itertuples(index=False), 2):
        workbook.active.append(row)
        workbook.active.cell(index, 1).number_format = "0.0%"
    workbook.save(path)


def test_text_and_workbook_percentages_predict_the_same():
    rates = np.random.default_rng(0).integers(1, 150, 80)
    run_spec(pd.DataFrame({"rate": [f"{rate}%" for rate in rates], "y": 2 * rates + 1}))
    write_percent_workbook("new.xlsx", pd.DataFrame({"rate": [0.12, 1.2, 0.01125]}))
    predictions = parse_csv(run_cli("predict", "run", "new.xlsx").out).prediction
    assert predictions.tolist() == pytest.approx([25, 241, 3.25], rel=0.01)

    write_percent_workbook("data.xlsx", pd.DataFrame({"rate": rates / 100, "y": 2 * rates + 1}))
    run_spec(None, data={"path": "data.xlsx"}, out="workbook_run")
    pd.DataFrame({"rate": ["12%"]}).to_csv("new.csv", index=False)
    predictions = parse_csv(run_cli("predict", "workbook_run", "new.csv").out).prediction
    assert predictions[0] == pytest.approx(25, rel=0.01)


def test_date_format_option_resolves_ambiguous_dates():
    rng = np.random.default_rng(0)
    offsets = rng.integers(365, size=100)
    days = pd.Timestamp("2023") + pd.to_timedelta(offsets, "D")
    run_spec(pd.DataFrame({"day": days, "size": rng.random(100), "y": offsets + 0.5}))
    expected, _ = predict_frame(pd.DataFrame({"day": ["2023-06-22", "2023-01-06"], "size": 0.5}))
    for cells, pattern in ((["22/06/2023", "06/01/2023"], "%d/%m/%Y"), ([45099, 44932], "excel")):
        actual, _ = predict_frame(
            pd.DataFrame({"day": cells, "size": 0.5}), "--date-format", pattern
        )
        pd.testing.assert_frame_equal(actual, expected)
        assert run_cli("predict", "run", "new.csv", status=2).code == "invalid_date"


def test_forecast_continues_two_digit_years():
    months = pd.date_range("1960", "2023-12", freq="QS")
    frame = pd.DataFrame({"month": months.strftime("%d-%b-%y"), "y": np.arange(len(months)) + 0.5})
    run_spec(frame, data={"time": "month", "steps": 2})
    assert parse_csv(run_cli("forecast", "run").out).time.tolist() == ["2024-01-01", "2024-04-01"]
    frame[:-4].to_csv("history.csv", index=False)
    forecast = run_cli("forecast", "run", "--history", "history.csv", "--date-format", "%d-%b-%y")
    assert parse_csv(forecast.out).time[0] == "2023-01-01"


def test_duration_target_is_predicted_in_seconds():
    laps = np.random.default_rng(0).integers(1, 40, 80)
    times = [f"{seconds // 3600}:{seconds // 60 % 60:02}:00" for seconds in 300 * laps]
    run_spec(pd.DataFrame({"laps": laps, "y": times}))
    assert predict_frame(pd.DataFrame({"laps": [20]}))[0].prediction[0] == pytest.approx(
        6000, rel=0.01
    )
