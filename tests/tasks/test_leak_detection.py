import numpy as np
import pandas as pd
import pytest
import yaml
from conftest import make_classification_frame, make_regression_frame

from evorun.data.data_settings import DataSettings
from evorun.experiment.starter_spec import format_starter_spec
from evorun.tasks.leak_detection import detect_leaks
from evorun.tasks.table_loader import read_table

ROW_COUNT = 240
DAYS = pd.Series(pd.Timestamp("2020") + pd.to_timedelta(np.arange(ROW_COUNT) * 7919 % 600, "D"))


def list_findings(frame, key):
    findings = detect_leaks(read_table(DataSettings(target="y"), frame))
    return [(finding.column, finding.is_certain) for finding in findings if finding.key == key]


@pytest.mark.parametrize(
    "column",
    [
        lambda left: DAYS.where(left),
        lambda left: DAYS.where(~left),
        lambda left: DAYS.where(left, pd.Timestamp("2099-12-31")),
        lambda left: pd.Series(["price", "moved", "service"] * 80).where(left),
        lambda left: pd.Series(np.arange(ROW_COUNT) % 50 + 0.5).where(left),
        lambda left: pd.Series([f"left over issue {row}" for row in range(ROW_COUNT)]).where(left),
    ],
    ids=["date", "blank date", "far date", "reason", "refund", "text"],
)
def test_column_present_in_one_class_is_a_leak(column):
    frame = make_classification_frame(ROW_COUNT)
    assert list_findings(frame.assign(later=column(frame.y == "yes")), "drop") == [("later", True)]


def test_partial_missingness_leak_is_uncertain():
    frame = make_classification_frame(ROW_COUNT)
    frame["cancelled"] = DAYS.where((frame.y == "yes") & (frame.c > -0.5))
    assert list_findings(frame, "drop") == [("cancelled", False)]


@pytest.mark.parametrize("seed", range(10))
def test_ordinary_columns_have_no_findings(seed):
    rng = np.random.default_rng(seed)
    frame = make_classification_frame(ROW_COUNT, seed).assign(
        y=lambda f: np.where(f.a + rng.normal(size=ROW_COUNT) > 2, "yes", "no"),
        b=lambda f: f.b.mask(rng.random(ROW_COUNT) < rng.random()),
        year_built=rng.integers(1900, 2000, ROW_COUNT),
        age=np.sort(rng.integers(20, 80, ROW_COUNT)),
    )
    assert not detect_leaks(
        read_table(DataSettings(target="y"), frame.sort_values("y" if seed % 2 else "age"))
    )


@pytest.mark.parametrize(
    ("columns", "time"),
    [
        ({"Year": 1780 + np.arange(ROW_COUNT)}, "Year"),
        ({"t": 1990 + np.arange(ROW_COUNT) / 12}, "t"),
        (
            {"month": np.arange(ROW_COUNT) % 12 + 1, "year": 2000 + np.arange(ROW_COUNT) // 12},
            ["year", "month"],
        ),
        (
            {"year": 1990 + np.arange(ROW_COUNT) % 30, "land": np.repeat(list("pqrstuvw"), 30)},
            "year",
        ),
        ({"timestamp": 1_700_000_000 + 60 * np.arange(ROW_COUNT)[::-1]}, "timestamp"),
        ({"created_ts": 1_700_000_000 + 97 * np.arange(ROW_COUNT) ** 2}, "created_ts"),
    ],
    ids=range(6),
)
def test_sorted_numeric_time_is_detected(columns, time):
    assert list_findings(make_regression_frame(ROW_COUNT).assign(**columns), "time") == [
        (time, True)
    ]


def test_time_of_a_smooth_trend_is_no_leak():
    months = np.arange(600)
    frame = pd.DataFrame({"year": 1960 + months // 12, "month": months % 12 + 1})
    frame["decimal date"] = (1960 + (months + 0.5) / 12).round(4)
    frame["y"] = 315 + 0.15 * months + 0.5 * np.sin(months * np.pi / 6)
    assert not list_findings(frame, "drop")
    assert list_findings(frame, "time")[0] == (["year", "month"], True)


@pytest.mark.parametrize(
    ("name", "is_group"),
    [("num_mort_accounts", False), ("open_accounts", False), ("n_user", False), ("account", True)],
)
def test_count_of_accounts_is_no_group(name, is_group):
    counts = np.random.default_rng(0).poisson(8, ROW_COUNT)
    assert (
        bool(list_findings(make_regression_frame(ROW_COUNT).assign(**{name: counts}), "group"))
        == is_group
    )


@pytest.mark.parametrize("hours", [[0, 0.25, 0.5, 1, 2, 4, 6, 8, 12, 24], range(24)])
@pytest.mark.parametrize("name", ["Time", "post_dose_time"])
def test_hours_since_a_dose_are_no_calendar_time(name, hours):
    subjects = np.repeat(np.arange(ROW_COUNT // len(hours)), len(hours))
    frame = pd.DataFrame({"Subject": subjects, name: np.resize(hours, ROW_COUNT)})
    frame["y"] = (10 + subjects / 100) * np.exp(-frame[name] / 8)
    assert not list_findings(frame, "time") and not list_findings(frame, "drop")


@pytest.mark.parametrize(("spending", "expected"), [(0.95, [("spent", False)]), (0.6, [])])
def test_nonzero_amount_in_one_class_is_reported(spending, expected):
    frame = make_classification_frame(ROW_COUNT)
    spends = (frame.y == "yes") & (np.arange(ROW_COUNT) % 20 < 20 * spending)
    assert list_findings(frame.assign(spent=frame.c.abs().where(spends, 0)), "drop") == expected


@pytest.mark.parametrize(
    "target",
    [
        lambda city: np.where(city == city.max(), "abroad", "home"),
        lambda city: np.sin(city),
        lambda city: [f"class {row}" for row in range(ROW_COUNT)],
    ],
    ids=["rare class", "constant within a level", "one row per class"],
)
def test_mostly_distinct_category_is_no_leak(target):
    city = pd.Series(np.maximum(np.arange(ROW_COUNT) // 2, np.arange(ROW_COUNT) - 40))
    frame = make_regression_frame(ROW_COUNT).assign(city="town " + city.astype(str), y=target(city))
    assert not list_findings(frame, "drop")


def test_rare_class_in_unique_levels_is_no_leak():
    frame = make_regression_frame(ROW_COUNT).assign(region=["north", "south"] * 120, y="home")
    frame.loc[:2, ["region", "y"]] = [[name, "abroad"] for name in ("Guam", "Palau", "Yap")]
    assert not list_findings(frame, "drop")


def test_category_that_renames_the_target_is_a_leak():
    frame = make_classification_frame(ROW_COUNT)
    frame["status"] = frame.y.map({"yes": "closed", "no": "open"})
    assert list_findings(frame, "drop") == [("status", True)]


def test_init_drops_certain_leaks_but_not_a_column_missing_in_one_rare_class():
    frame = make_regression_frame(600).assign(y=["north", "south", "west"] * 200)
    frame.loc[:5, ["a", "y"]] = [np.nan, "unknown"]
    table = read_table(DataSettings(target="y"), frame.assign(zone=frame.y + " zone"))
    findings = detect_leaks(table)
    assert {finding.column: finding.is_certain for finding in findings} == {
        "a": False,
        "zone": True,
    }
    assert yaml.safe_load(format_starter_spec(table, findings, "a.csv"))["data"]["drop"] == ["zone"]
