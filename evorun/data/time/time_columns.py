"""Times given as period codes, or as components in several columns."""

import re
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pandas as pd

from evorun.data.schema import converters
from evorun.data.schema.column_formats import ColumnFormat, parse_column, parse_times
from evorun.data.schema.diagnostics import Diagnostics, describe_first_cell
from evorun.data.schema.format_inference import infer_date_format
from evorun.data.time import period_codes
from evorun.data.time.period_codes import FiscalYear, PeriodCode, compute_period_starts
from evorun.data.time.time_axis import TIME_KEY
from evorun.errors import InputError
from evorun.formatting import format_list

TimePart = Literal[
    "code", "date", "year", "half", "quarter", "month", "week", "day", "clock", "hour", "minute",
    "second",
]  # fmt: skip

NAME_PATTERNS: dict[TimePart, str] = {
    "quarter": r"quarter|qtr|^q$",
    "week": r"week|^wk$",
    "day": r"day|^doy$",
    "month": r"month|^mo(n|nth)?$|^mnth$",
    "year": r"year|^yr$",
    "hour": r"hour|^hr$",
    "minute": r"minute|^min$",
    "second": r"second|^sec$",
}
MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
CLOCK_PATTERN = r"^(?:\S+[ T])??(\d\d?)[:.]?(\d\d)(?:[:.](\d\d(?:\.\d+)?))? ?([ap])?\.?m?\.?$"
SECONDS_PER_PART: dict[TimePart, int] = {"clock": 1, "hour": 3600, "minute": 60, "second": 1}
PART_RANGES: dict[TimePart, tuple[int, int]] = {
    "year": (1, 9999),
    "half": (1, 2),
    "quarter": (1, 4),
    "month": (1, 12),
    "week": (0, 53),
    "day": (1, 366),
    "clock": (0, 86_400),
    "hour": (0, 24),
    "minute": (0, 59),
    "second": (0, 60),
}
NEXT_PART: dict[TimePart, TimePart] = {
    "month": "day",
    "date": "hour",
    "day": "hour",
    "hour": "minute",
    "minute": "second",
}
YEAR_RANGE = (1500, 2200)


@dataclass(frozen=True)
class TimeColumns:
    """The columns that compose a time, and the component that each one contains."""

    parts: dict[str, TimePart]
    date: ColumnFormat = field(default_factory=lambda: ColumnFormat("date"))  # of the part `date`
    code: PeriodCode | FiscalYear | None = None  # of the part `code`
    weekmask: str = period_codes.MONDAY

    @staticmethod
    def from_cells(
        cells: pd.DataFrame, names: list[str], date_format: str | None = None
    ) -> TimeColumns | None:
        """Infer the components of the columns `names`, or None for one date or number column."""
        if len(names) == 1:
            if date_format or cells[names[0]].dtype.kind == "M":
                return None
            values = cells[names[0]]
            may_be_code = period_codes.has_code_pattern(_get_distinct_text(values.head(100)))
            code = period_codes.infer_code(_get_distinct_text(values)) if may_be_code else None
            return TimeColumns({names[0]: "code"}, code=code) if code else None
        parts: dict[str, TimePart] = {}
        date = ColumnFormat("date")
        for name in names:
            has_date = {"date", "year"} & set(parts.values())
            if not has_date and (detected := detect_date_format(cells[name], date_format)):
                parts[name], date = "date", detected
            else:
                parts[name] = _infer_part(cells[name], list(parts.values()), name == names[-1])
        kinds = list(parts.values())
        if len(set(kinds)) < len(kinds) or ("date" in kinds) == ("year" in kinds):
            raise InputError(
                f"{format_list(names)} do not compose a time. List a date and a time of day, or a "
                "year and its parts in descending order, such as [year, month, day]",
                TIME_KEY,
                code="invalid_time_columns",
            )
        weekmask = period_codes.MONDAY
        if "week" in kinds and "year" in kinds:
            numbers = {part: _parse_part(cells[name], part) for name, part in parts.items()}
            weekmask = period_codes.infer_week_start(numbers["year"], numbers["week"])
        return TimeColumns(parts, date, weekmask=weekmask)

    def parse_times(self, cells: pd.DataFrame) -> np.ndarray:
        """Return each row's time as datetime64[us]."""
        if self.code:
            values = cells[next(iter(self.parts))]
            if values.dtype.kind == "M":
                return values.to_numpy("M8[us]")
            codes, text = converters.factorize_text(values)
            times = self.code.parse_codes(text)[codes]
            _reject_invalid(values, np.isnat(times), f"the code of a {self.code.unit}")
            return times
        columns = {part: cells[name] for name, part in self.parts.items()}
        times = self._parse_days(columns)
        for part in SECONDS_PER_PART.keys() & columns.keys():
            seconds = _parse_part(columns[part], part) * SECONDS_PER_PART[part]
            times = times + (seconds * 1e6).astype("m8[us]")
        return times

    def is_code(self, text: str) -> bool:
        """Return True if `text` is a period in exactly this column's code."""
        if self.code is None:
            return False
        times = self.code.parse_codes(pd.Series([text]))
        return not np.isnat(times[0]) and self.code.format_codes(times)[0] == text

    def _parse_days(self, columns: dict[TimePart, pd.Series]) -> np.ndarray:
        if "date" in columns:
            values = columns["date"]
            days = parse_column(values, self.date, Diagnostics())
            _reject_invalid(values, np.isnat(days), "a date")
            return days
        years = _parse_part(columns["year"], "year")
        units: tuple[period_codes.PeriodUnit, ...] = ("month", "day", "week", "quarter", "half")
        unit = next((unit for unit in units if unit in columns), None)
        if unit is None:
            raise InputError("a time of day requires a day", TIME_KEY, code="invalid_time_columns")
        if unit == "day" and "week" in columns:
            unit = "week"
        starts = compute_period_starts(years, _parse_part(columns[unit], unit), unit, self.weekmask)
        if unit == "day" or "day" not in columns:
            return starts
        days = starts + (_parse_part(columns["day"], "day") - 1).astype("m8[D]")
        if unit == "month":
            _reject_invalid(columns["day"], days.astype("M8[M]") != starts, "a day of its month")
        return days


def infer_digit_date_pattern(values: pd.Series) -> str | None:
    """Return the strptime pattern of integers that are dates, such as 20240131 or 202401."""
    if not _get_distinct_text(values.head(100)).str.fullmatch(r"\d{6}(\d\d)?").all():
        return None
    text = _get_distinct_text(values)
    for pattern, digits in (("%Y%m%d", r"(1[89]|2[01])\d{6}"), ("%Y%m", r"(1[89]|2[01])\d{4}")):
        matches = len(text) and text.str.fullmatch(digits).all()
        if matches and not converters.to_times(text, pattern).is_invalid.any():
            return pattern
    return None


def detect_date_format(values: pd.Series, date_format: str | None = None) -> ColumnFormat | None:
    """Return the date format of `values`, or None if they are not dates."""
    if pattern := infer_digit_date_pattern(values):
        return ColumnFormat("date", pattern=pattern, timezone=None)
    return infer_date_format(values, date_format)


def detect_times(
    cells: pd.DataFrame, names: list[str], date_format: str | None
) -> np.ndarray | None:
    """Return the times of the columns `names`, or None unless cells or names identify them."""

    def is_time_part(values: pd.Series) -> bool:
        name = _get_part_by_name(str(values.name))
        return bool(detect_date_format(values, date_format) or name or is_clock(values))

    if len(names) > 1 and not all(is_time_part(cells[name]) for name in names):
        return None
    try:
        if columns := TimeColumns.from_cells(cells, names, date_format):
            return columns.parse_times(cells)
    except InputError:
        return None
    values = cells[names[0]]
    if column_format := detect_date_format(values, date_format):
        return parse_times(values, column_format).local
    years = converters.to_numbers(values).values
    has_time_name = re.search(r"year|^yr$|date|time|period|month|quarter", names[0].lower())
    are_years = ((years > YEAR_RANGE[0]) & (years < YEAR_RANGE[1])).all()
    return years if has_time_name and are_years else None


def _get_part_by_name(name: str) -> TimePart | None:
    matches = (part for part, pattern in NAME_PATTERNS.items() if re.search(pattern, name.lower()))
    return next(matches, None)


def is_clock(values: pd.Series) -> bool:
    return bool(_get_distinct_text(values.head(100)).str.contains(r"^\d\d?\.\d\d\.|\d:\d\d").any())


def _infer_part(values: pd.Series, previous: list[TimePart], is_last: bool) -> TimePart:
    """Infer a column's time component from its cells, its name, or `previous`."""
    text = _get_distinct_text(values)
    named = _get_part_by_name(str(values.name))
    after_day = bool({"date", "day"} & set(previous))
    if is_clock(values) and named in (None, "hour"):
        return "clock"
    numbers = _parse_part_numbers(text)
    numbers = numbers[np.isfinite(numbers)]
    if not len(numbers):
        message = f"{values.name!r} is not a component of a time: it has {format_list(text, 3)}"
        raise InputError(message, TIME_KEY, code="invalid_time_columns")
    if named in (None, "hour") and after_day and "hour" not in previous and numbers.max() >= 100:
        return "clock"  # such as 830 for half past eight
    if named:
        return named
    if numbers.min() >= 1000:
        return "year"
    if text.str.lower().str[:3].isin(MONTHS).all():
        return "month"
    if previous and previous[-1] in NEXT_PART:
        return NEXT_PART[previous[-1]]
    if not is_last and numbers.max() <= 12:
        return "month"
    return period_codes.infer_period_unit(numbers) or "day"


def _parse_part(values: pd.Series, part: TimePart) -> np.ndarray:
    """Return the component `part` of each row as a number; a time of day is in seconds."""
    codes, text = converters.factorize_text(values)
    numbers = _parse_clock_seconds(text) if part == "clock" else _parse_part_numbers(text)
    low, high = PART_RANGES[part]
    valid = (numbers >= low) & (numbers <= high)
    if part not in SECONDS_PER_PART:
        valid &= numbers % 1 == 0
    expected = "a time of day" if part == "clock" else f"a valid {part}"
    _reject_invalid(values, ~valid[codes], expected)
    return numbers[codes] if part in SECONDS_PER_PART else numbers[codes].astype(np.int64)


def _parse_part_numbers(text: pd.Series) -> np.ndarray:
    """Parse numbers with an optional prefix, as in Q3, and English month names."""
    digits = pd.to_numeric(text.str.extract(r"^\D{0,8}?(\d+(?:\.\d+)?)$")[0]).to_numpy(float)
    month = pd.Index(MONTHS).get_indexer(text.str.lower().str[:3])
    return np.where(np.isnan(digits) & (month >= 0), month + 1, digits)


def _parse_clock_seconds(text: pd.Series) -> np.ndarray:
    padded = text.mask(text.str.fullmatch(r"\d{1,3}"), text.str.zfill(4))
    groups = padded.str.lower().str.extract(CLOCK_PATTERN)
    hour, minute, second = (pd.to_numeric(groups[index]).to_numpy(float) for index in range(3))
    hour = np.where(groups[3].isna(), hour, hour % 12 + 12 * (groups[3] == "p"))
    return 3600 * hour + 60 * np.where(minute < 60, minute, np.nan) + np.nan_to_num(second)


def _get_distinct_text(values: pd.Series) -> pd.Series:
    text = converters.factorize_text(values)[1]
    return text[text != ""]


def _reject_invalid(values: pd.Series, is_invalid: np.ndarray, expected: str) -> None:
    if is_invalid.any():
        cell = describe_first_cell(values, is_invalid)
        message = f"{values.name!r} must have {expected} in each row ({cell})"
        raise InputError(message, TIME_KEY, code="invalid_time")
