"""Parse one cell as a number, with its currency, unit, magnitude, bound or duration.

A column's `notation` records what its training cells held:

| Notation | Cells |
| `plain` | Numbers whose scale does not determine what `12%` means |
| `fraction`, `percent` | Numbers without a unit, among which `12%` is 0.12, or 12 |
| `percent_sign` | Only numbers with a percent sign, so a bare 0.12 is ambiguous |
| `boolean` | Only 0 and 1 |
| `h:mm`, `m:ss` | Durations, with that meaning of `12:30` |
| Empty | Unknown: the model was saved by evorun 0.2.0 or earlier |
"""

import math
import re
from collections.abc import Sequence
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from evorun.data.parsers.text_parser import (
    PLAIN_NUMBER,
    format_cell,
    is_missing_cell,
    normalize_cell,
    parse_boolean,
)

CURRENCY = r"[$€£¥₹]|R\$|US\$|USD|EUR|GBP|CHF"
AMOUNT = re.compile(
    rf"(?P<open>\()?(?P<sign>[-+]?) ?(?P<currency>{CURRENCY})? ?(?P<minus>-?)"
    r"(?P<digits>[.,]?\d(?:[\d.,' ]*\d)?[.,]?)(?P<power>[eE][-+]?\d{1,4})?(?P<trailing>-?)"
    r" ?(?P<suffix>[^\d\s.,()+:/-][^\d()]{0,11}\d?)?\)?",
    re.ASCII,
)
# The digits that each decimal mark allows. Commas may group in twos, as in India.
DIGITS_BY_MARK = {
    ".": re.compile(r"(?:\d*|[1-9]\d{0,2}(?:(?:,\d\d\d?)*,\d{3}|(?:[' ]\d{3})+))(?:\.\d*)?"),
    ",": re.compile(r"(?:\d*|[1-9]\d{0,2}(?:(?:\.\d{3})+|(?:[' ]\d{3})+))(?:,\d*)?"),
}
FRACTION = "1"  # the unit of a column in which 15% is 0.15, and 2m is two million
# The values of MAGNITUDES and METRIC_UNITS are powers of ten.
MAGNITUDES = {
    "k": 3, "K": 3, "thousand": 3, "m": 6, "M": 6, "mn": 6, "MM": 6, "Mio": 6, "million": 6,
    "B": 9, "bn": 9, "billion": 9,
}  # fmt: skip
METRIC_UNITS = (
    {"mg": -3, "g": 0, "kg": 3, "t": 6},
    {"mm": -3, "cm": -2, "m": 0, "km": 3},
    {"ml": -3, "mL": -3, "cl": -2, "l": 0, "L": 0},
    {"ms": -3, "s": 0},
    {"W": 0, "kW": 3, "MW": 6, "GW": 9},
    {"Wh": 0, "kWh": 3, "MWh": 6, "GWh": 9},
    {"Hz": 0, "kHz": 3, "MHz": 6, "GHz": 9},
    {"B": 0, "kB": 3, "KB": 3, "MB": 6, "GB": 9, "TB": 12},
    {FRACTION: 0, "%": -2},
)
MAGNITUDE_SUFFIX = re.compile(rf"({'|'.join(MAGNITUDES)})(?:$| (.+)|({CURRENCY}))")


def parse_amount(cell: Any, decimal: str | None = None, unit: str = "") -> float | None:
    """Return the value of `cell` in `unit`: NaN if it is missing, None if it is not a number.

    `decimal` applies only to text that is valid with both marks, such as `1,234`.
    """
    if isinstance(cell, float):
        return cell
    text = format_cell(cell)
    if not isinstance(cell, (str, np.timedelta64)):
        if text in ("True", "False"):
            return float(cell)
        if text and isinstance(cell, (Real, Decimal)):
            return float(cell) if len(text) < 300 else math.inf
    if decimal != "," and PLAIN_NUMBER.fullmatch(text):
        return float(text)
    amount = match_amount(text)
    if amount is None:
        return math.nan if is_missing_cell(text) else None
    digits = amount["digits"]
    marks = find_decimal_marks(digits)
    unit_exponent = get_unit_exponent(amount["currency"] or "", amount["suffix"] or "", unit)
    if not marks or unit_exponent is None:
        return None
    mark = decimal if decimal and decimal in marks else marks[0]
    integer_part, _, fraction = digits.partition(mark)
    exponent = int((amount["power"] or "e0")[1:]) + unit_exponent
    value = float(f"{''.join(filter(str.isdigit, integer_part))}.{fraction}e{exponent}")
    is_negative = amount["sign"] == "-" or amount["open"] or amount["minus"] or amount["trailing"]
    return -value if is_negative else value


def is_missing_code(numbers: np.ndarray, codes: Sequence[float]) -> np.ndarray:
    """Return a mask of the `numbers` that equal one of `codes` or its float32 rounding."""
    matches = np.zeros(len(numbers), bool)
    for code in np.array(codes, float):
        matches |= numbers == code
        if abs(code) < 1e38:
            matches |= numbers == np.float64(np.float32(code))
    return matches


def match_amount(text: str) -> re.Match[str] | None:
    text = normalize_cell(text).replace("\u2212", "-").replace("\u2019", "'")
    return AMOUNT.fullmatch(text.lstrip("'"))


def find_decimal_marks(digits: str) -> str:
    """Return the decimal marks with which `digits` is a valid number."""
    return "".join(mark for mark, pattern in DIGITS_BY_MARK.items() if pattern.fullmatch(digits))


def has_ambiguous_mark(cell: Any) -> bool:
    """Return True for text such as `1.234`, whose value depends on the decimal mark."""
    amount = match_amount(cell) if isinstance(cell, str) else None
    digits = amount["digits"] if amount else "0"
    return len(find_decimal_marks(digits)) == 2 and bool({*".,"} & {*digits})


def split_unit(currency: str, suffix: str) -> tuple[str, str]:
    """Return the magnitude and the unit of an amount: `$` and `k` give ("k", "$")."""
    if match := MAGNITUDE_SUFFIX.fullmatch(suffix):
        return match[1], currency + (match[2] or match[3] or "")
    return "", currency + suffix


def get_unit_exponent(currency: str, suffix: str, unit: str) -> int | None:
    """Return the power of ten that converts a cell to `unit`, or None if it is incompatible."""
    if currency + suffix in ("", unit):
        return 0
    for exponents in METRIC_UNITS:
        if not currency and suffix in exponents and unit in exponents:
            return exponents[suffix] - exponents[unit]
    magnitude, cell_unit = split_unit(currency, suffix)
    if not unit:  # `5 kg` is 5, but `5%` and `5m` are ambiguous
        return None if currency + suffix in ("%", "m") else MAGNITUDES.get(magnitude, 0)
    if cell_unit == unit or (not cell_unit and (unit == FRACTION or re.fullmatch(CURRENCY, unit))):
        return MAGNITUDES.get(magnitude, 0)
    return None


HOURS_MINUTES = "h:mm"
MINUTES_SECONDS = "m:ss"
SECONDS_PER_UNIT = {"s": 1, "min": 60, "h": 3600, "hours": 3600, "day": 86400, "days": 86400}
# Includes the text of a timedelta in Python (`-1 day, 23:00:00`) and pandas (`-1 days +23:00:00`).
CLOCK_DURATION = re.compile(
    r"(?:(?P<days>-?\d{1,9}) days?,? ?)?(?:(?P<sign>[-+]?)(?P<first>\d{1,9}):(?P<second>[0-5]\d)"
    r"(?::(?P<third>[0-5]\d))?(?:[.,](?P<fraction>\d+))? ?(?P<meridiem>[AP]M)?)?",
    re.ASCII | re.IGNORECASE,
)
ISO_DURATION = re.compile(
    r"(-?)P(?:(\d{1,9})D)?T(?=\d)(?:(\d{1,9})H)?(?:(\d{1,9})M)?(?:(\d{1,12}(?:\.\d+)?)S)?", re.ASCII
)


def parse_duration(text: str, notation: str) -> float | None:
    """Return the seconds in `text`, or None. `notation` says whether `12:30` is h:mm or m:ss."""
    if match := ISO_DURATION.fullmatch(text):
        days, hours, minutes, seconds = (Decimal(field or 0) for field in match.groups()[1:])
        return float(86400 * days + 3600 * hours + 60 * minutes + seconds) * (-1 if match[1] else 1)
    match = CLOCK_DURATION.fullmatch(text)
    if not text or match is None:
        return None
    first, second, third = (int(field or 0) for field in match.group("first", "second", "third"))
    if match["meridiem"]:
        if first > 12:
            return None
        first = first % 12 + (12 if match["meridiem"].upper() == "PM" else 0)
    if not match["first"] or match["third"] or match["meridiem"] or match["days"]:
        clock_seconds = 3600 * first + 60 * second + third
    elif match["fraction"] or notation == MINUTES_SECONDS:
        clock_seconds = 60 * first + second
    elif notation == HOURS_MINUTES:
        clock_seconds = 3600 * first + 60 * second
    else:
        return None
    seconds = Decimal(f"{match['sign'] or ''}{clock_seconds}.{match['fraction'] or 0}")
    return float(86400 * int(match["days"] or 0) + seconds)


LIMIT_MARK = re.compile(r"^(?:[<>]=?|[≤≥]) ?(?=.*\d)|(?<=\d)\+$")
PERCENT_UNITS = {"": FRACTION, "fraction": FRACTION, "percent": "%"}  # by notation


def parse_number(cell: Any, decimal: str | None, unit: str, notation: str) -> float | None:
    """Extend `parse_amount` to the bounds, booleans, durations and percentages of `notation`."""
    number = parse_amount(cell, decimal, unit)
    if number is not None:
        is_ambiguous = notation == "percent_sign" and 0 < abs(number) <= 1
        return None if is_ambiguous and "%" not in normalize_cell(cell) else number
    text = normalize_cell(cell)
    if notation and LIMIT_MARK.search(text):
        text = LIMIT_MARK.sub("", text)
        if (number := parse_amount(text, decimal, unit)) is not None:
            return None if math.isnan(number) else number
    if notation == "boolean":
        boolean = parse_boolean(text)
        return None if boolean is None else float(boolean)
    if notation and unit in SECONDS_PER_UNIT:
        seconds = parse_duration(text, notation)
        return None if seconds is None else seconds / SECONDS_PER_UNIT[unit]
    if not unit and notation in PERCENT_UNITS and text.endswith("%"):
        return parse_amount(text, decimal, PERCENT_UNITS[notation])
    return None
