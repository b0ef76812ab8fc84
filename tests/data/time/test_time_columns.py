import numpy as np
import pandas as pd
import pytest

from evorun.data.time.period_codes import PeriodCode
from evorun.data.time.time_columns import TimeColumns
from evorun.errors import InputError

MONDAYS = pd.date_range("2019-01-07", periods=160, freq="W-MON")
MONTHS = pd.date_range("2019-03-01", periods=40, freq="MS")
QUARTERS = pd.date_range("2019-04-01", periods=30, freq="QS")
HOURS = pd.date_range("2024-02-27", periods=120, freq="h")


def format_quarters(template):
    return [template.format(y=day.year, q=day.quarter) for day in QUARTERS]


@pytest.mark.parametrize(
    ("cells", "starts"),
    [
        (MONDAYS.strftime("%G%V"), MONDAYS),
        (MONDAYS.strftime("%G-W%V"), MONDAYS),
        (MONDAYS.strftime("%G W%V"), MONDAYS),
        (MONDAYS.strftime("%G-%V"), MONDAYS),
        (MONDAYS.strftime("Week %V %G"), MONDAYS),
        (MONTHS.strftime("%Y.%m"), MONTHS),
        (MONTHS.strftime("%YM%m"), MONTHS),
        ([f"{day.year}.{day.month}" for day in MONTHS], MONTHS),
        (format_quarters("{y}{q}"), QUARTERS),
        (format_quarters("{y}.{q}"), QUARTERS),
        (format_quarters("Q{q} {y}"), QUARTERS),
        (format_quarters("{y}q{q}"), QUARTERS),
    ],
)
def test_period_code_round_trips(cells, starts):
    text = pd.Series(cells, dtype="str")
    code = PeriodCode.from_text(text[:-10])
    np.testing.assert_array_equal(code.parse_codes(text), starts.to_numpy())
    assert code.format_codes(starts.to_numpy()).tolist() == text.tolist()


def test_numeric_code_restores_trailing_zero():
    frame = pd.DataFrame({"t": MONTHS.strftime("%Y.%m").astype(float)})
    np.testing.assert_array_equal(
        TimeColumns.from_cells(frame, ["t"]).parse_times(frame), MONTHS.to_numpy()
    )


def test_epidemiological_week_53_is_detected():
    weeks = [
        f"{year}{week:02}" for year, last in ((2014, 53), (2015, 52)) for week in range(1, last + 1)
    ]
    text = pd.Series([*weeks, "201601"], dtype="str")
    assert (np.diff(PeriodCode.from_text(text).parse_codes(text)) == np.timedelta64(7, "D")).all()


@pytest.mark.parametrize(
    "numbers",
    [
        np.arange(20_181, 20_260),
        np.arange(200_001, 200_300),
        2000 + np.arange(40) / 4,
        (2000 + np.arange(40) / 10).round(1),
        (2000 + np.arange(40) / 12).round(3),
        (2000 + np.arange(40) / 12).round(2),
        2000.5 + np.arange(40),
        np.arange(1950, 2020),
    ],
)
def test_plain_numbers_are_not_codes(numbers):
    assert TimeColumns.from_cells(pd.DataFrame({"t": numbers}), ["t"]) is None


@pytest.mark.parametrize(
    ("columns", "times"),
    [
        ({"year": MONTHS.year, "month": MONTHS.month}, MONTHS),
        ({"Month": MONTHS.strftime("%B"), "Year": MONTHS.year}, MONTHS),
        ({"Jahr": MONTHS.year, "Monat": MONTHS.month}, MONTHS),
        ({"year": QUARTERS.year, "period": format_quarters("Q{q}")}, QUARTERS),
        ({"year": MONDAYS.strftime("%G"), "week": MONDAYS.strftime("%V")}, MONDAYS),
        ({"a": HOURS.year, "b": HOURS.month, "c": HOURS.day, "d": HOURS.hour}, HOURS),
        ({"year": HOURS.year, "dayofyear": HOURS.day_of_year, "hour": HOURS.hour}, HOURS),
        ({"Date": HOURS.strftime("%d/%m/%Y"), "Time": HOURS.strftime("%H.%M.%S")}, HOURS),
        ({"Time": HOURS.strftime("%I:%M %p"), "Date": HOURS.strftime("%Y-%m-%d")}, HOURS),
        ({"Date": HOURS.strftime("%Y%m%d"), "Time": HOURS.hour * 100}, HOURS),
        ({"Date": HOURS.normalize(), "Time": HOURS.time}, HOURS),
        ({"dteday": HOURS.strftime("%Y-%m-%d"), "hr": HOURS.hour}, HOURS),
    ],
)
def test_parts_in_several_columns(columns, times):
    frame = pd.DataFrame({name: list(values) for name, values in columns.items()})
    parser = TimeColumns.from_cells(frame, list(frame))
    np.testing.assert_array_equal(parser.parse_times(frame), times.to_numpy())
    np.testing.assert_array_equal(parser.parse_times(frame[-1:]), times[-1:].to_numpy())


@pytest.mark.parametrize(
    ("columns", "code"),
    [
        ({"year": [2023, 2023], "month": [2, 2], "day": [28, 30]}, "invalid_time"),
        ({"year": [2023, 2023], "month": [12, 13]}, "invalid_time"),
        ({"month": [1, 2], "day": [1, 2]}, "invalid_time_columns"),
        ({"year": [2023, 2023], "shop": ["a", "b"]}, "invalid_time_columns"),
    ],
)
def test_invalid_time_parts_are_rejected(columns, code):
    frame = pd.DataFrame(columns)
    with pytest.raises(
        InputError,
    ) as excinfo:
        TimeColumns.from_cells(frame, list(frame)).parse_times(frame)
    assert excinfo.value.code == code


@pytest.mark.parametrize("template", ["{0}/{2:02}", "{0}-{1}", "FY{0}-{2:02}", "{0}–{2:02}"])
@pytest.mark.parametrize("years", [range(1985, 2005), range(2000, 2011)])
def test_fiscal_years_take_precedence_over_months(template, years):
    cells = [template.format(year, year + 1, (year + 1) % 100) for year in years]
    frame = pd.DataFrame({"t": cells})
    parser = TimeColumns.from_cells(frame[:-3], ["t"])
    times = parser.parse_times(frame)
    assert pd.DatetimeIndex(times).year.tolist() == list(years)
    assert parser.code.format_codes(times).tolist() == cells


def test_months_are_not_fiscal_years():
    assert TimeColumns.from_cells(pd.DataFrame({"t": MONTHS.strftime("%Y/%m")}), ["t"]) is None
