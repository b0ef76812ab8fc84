"""Vectorized conversion, compared with known values and with single-cell parsing."""

from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from evorun.data.parsers.date_parser import DATE_PATTERNS, ISO
from evorun.data.schema import converters
from evorun.data.schema.date_inference import TIME_PATTERNS

INVALID_CELLS = [
    "",
    " ",
    "n/a",
    "NA",
    "nan",
    "-",
    "inf",
    "now",
    "today",
    "x",
    "1e999",
    "0x10",
    "1_000",
]


def create_column(texts):
    return pd.Series(texts, dtype="str")


def mutate_texts(texts, rng, alphabet):
    """Return each text with one character replaced, removed or inserted."""
    changed = []
    for text in texts:
        index = rng.integers(len(text) + 1)
        changed.append(text[:index] + rng.choice(["", *alphabet]) + text[index + rng.integers(2) :])
    return changed


def format_numbers(values, decimal, group, unit):
    marks = str.maketrans({",": group, ".": decimal})
    digits = [f"{value:,.2f}".translate(marks) for value in values]
    return [f"${text}" if unit == "$" else f"{text} {unit}".strip() for text in digits]


@pytest.mark.parametrize(
    ("decimal", "group", "unit"),
    [
        (".", "", ""),
        (".", ",", "$"),
        (".", "'", "kg"),
        (",", "", ""),
        (",", ".", "%"),
        (",", "\u202f", ""),
    ],
)
def test_numbers_round_trip_independently_of_other_rows(decimal, group, unit):
    rng = np.random.default_rng(0)
    values = (rng.normal(size=100) * 10.0 ** rng.integers(8, size=100)).round(2)
    texts = format_numbers(values, decimal, group, unit)
    for stored in (".", ",", None):  # two decimals can be read only one way
        np.testing.assert_array_equal(
            converters.to_numbers(create_column(texts), stored, unit).values, values
        )

    texts += [f"({text})" for text in texts[:20]] + [f"{text}k" for text in texts[:20]]
    texts += INVALID_CELLS + mutate_texts(texts, rng, "0.,- ek$()M")
    batch = converters.to_numbers(create_column(texts), decimal, unit)
    for index, text in enumerate(texts):
        for other_cells in ([], ["1"] * 70) if index % 4 == 0 else ([],):
            actual = converters.to_numbers(create_column([text, *other_cells]), decimal, unit)
            np.testing.assert_equal(
                (actual.values[0], actual.is_invalid[0]),
                (batch.values[index], batch.is_invalid[index]),
                text,
            )


@pytest.mark.parametrize(
    ("cell", "decimal", "unit", "value"),
    [
        ("5.000", ",", "", 5000),
        ("5.000", ".", "", 5),
        ("0,125", ".", "", 0.125),
        ("12,34,567", ",", "", 1234567),
        ("1.2k", None, "", 1200),
        ("1,1 Mio €", ",", "€", 1_100_000),
        ("1.2k", None, "k", 1.2),
        ("500 g", None, "kg", 0.5),
        ("5 kg", None, "", 5),
        (1.074, ",", "", 1.074),
        (Decimal("1.074"), ",", "", 1.074),
        ("5 lb", None, "kg", np.nan),
        ("€5", None, "$", np.nan),
        ("5%", None, "", np.nan),
        ("5m", None, "", np.nan),
        ("5k", None, "m", np.nan),
        (10**400, None, "", np.nan),
    ],
    ids=lambda value: str(value)[:12],
)
def test_single_number(cell, decimal, unit, value):
    actual = converters.to_numbers(pd.Series([cell, None], dtype=object), decimal, unit)
    np.testing.assert_array_equal(actual.values, [value, np.nan])
    assert actual.is_invalid.tolist() == [np.isnan(value), False]


@pytest.mark.parametrize("seed", range(2, 8))
def test_dates_round_trip_independently_of_other_rows(seed):
    rng = np.random.default_rng(seed)
    minutes = rng.integers(50 * 365 * 1440, size=80).tolist()
    times = [datetime(1980, 1, 1) + timedelta(minutes=minute) for minute in minutes]
    if seed < 4:
        pattern = ISO
        zones = [None, UTC, timezone(timedelta(hours=9)), timezone(-timedelta(hours=3.5))]
        texts = [time.replace(tzinfo=rng.choice(zones)).isoformat() for time in times]
    else:
        pattern = rng.choice([day for day in DATE_PATTERNS if "%d" in day]) + rng.choice(
            TIME_PATTERNS[1:]
        )
        texts = [time.strftime(pattern) for time in times]
    assert converters.to_times(create_column(texts), pattern).local.tolist() == times

    changed = INVALID_CELLS + mutate_texts(texts, rng, "0169 :-/Z")
    for zone in (None, "Europe/Berlin"):
        single_results = [
            converters.to_times(create_column([text]), pattern, zone) for text in texts + changed
        ]
        for size in (len(texts) + 15, len(single_results)):
            batch = converters.to_times(create_column((texts + changed)[:size]), pattern, zone)
            for name, array in vars(batch).items():
                np.testing.assert_array_equal(
                    array, [vars(t)[name][0] for t in single_results[:size]]
                )


@pytest.mark.parametrize("typed", [False, True])
def test_offset_time_stays_local_without_timezone(typed):
    times = pd.Series(pd.date_range("2024-01-20", periods=2, freq="h", tz="Asia/Tokyo"))
    times = times if typed else times.astype("str")
    local_times = [datetime(2024, 1, 20, 0), datetime(2024, 1, 20, 1)]
    assert converters.to_times(times, ISO).local.tolist() == local_times
    assert converters.to_times(times, ISO).offset.tolist() == [timedelta(hours=9)] * 2
    converted = [time - timedelta(hours=8) for time in local_times]
    assert converters.to_times(times, ISO, "Europe/Berlin").local.tolist() == converted
    assert (
        converters.to_times(times, ISO, "Europe/Berlin").offset.tolist() == [timedelta(hours=1)] * 2
    )


@pytest.mark.parametrize(
    ("cell", "pattern", "day"),
    [
        ("2019-W02", "%Y-W%W", "2019-01-14"),
        ("2019-W02", "%Y-W%U", "2019-01-13"),
        ("2019-W02", "%G-W%V", "2019-01-07"),
        ("2019-W01", "%Y-W%V", "2018-12-31"),
        ("2019-Q3", ISO, "2019-07-01"),
        ("2019-2-3", ISO, "2019-02-03"),
        ("2019-02-03", "%d/%m/%Y", "2019-02-03"),
        ("3 Feb 2019", "%m/%d/%Y", "2019-02-03"),
        ("03/02/2019", "%d/%m/%Y %H:%M", "2019-02-03"),
        ("03/02/2019", ISO, "NaT"),
        ("2019-02-30", ISO, "NaT"),
    ],
)
def test_single_date(cell, pattern, day):
    np.testing.assert_array_equal(
        converters.to_times(create_column([cell]), pattern).local, np.datetime64(day, "us")
    )


@pytest.mark.parametrize("copies", [1, 20])
def test_category_keys(copies):
    keys = {
        " New  York": "new york", "İstanbul": "istanbul", "ΒΟΛΟΣ": "βολοσ", "A": "A", "20.0": "20",
        "-3.00": "-3", "1.10": "1.10", "007": "007", "N/A": "", "ｆｕｌｌ": "full",
    }  # fmt: skip
    actual = pd.Series(converters.to_categories(create_column(list(keys) * copies), "."))
    assert actual.astype(object).fillna("").tolist() == list(keys.values()) * copies
    mixed = pd.Series([True, 1, 1.0, 2**62 + 1, "NA"] * copies, dtype=object)
    assert list(converters.to_categories(mixed, keep_na=True))[:5] == [
        "true", "1", "1", "4611686018427387905", "na",
    ]  # fmt: skip
