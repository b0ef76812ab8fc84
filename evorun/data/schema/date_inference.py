"""Infer a training column's date pattern, century and time zone."""

import re
from datetime import datetime
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

from evorun.data.parsers.date_parser import (
    DATE_PATTERNS,
    EXCEL,
    ISO,
    parse_date_candidates,
    parse_time,
    try_strptime,
)
from evorun.data.parsers.text_parser import is_missing_cell, normalize_cell
from evorun.data.schema.converters import ParsedTimes, get_distinct_text, sample_evenly, to_times
from evorun.errors import InputError

MAX_INVALID_DATES = 0.1  # as a fraction of a date column's distinct cells
TIME_PATTERNS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
# How many years after the present a column's dates may end: by default, and by the column's name.
DEFAULT_HORIZON_YEARS = 10
HORIZON_YEARS_BY_NAME = {r"birth|born|dob|geburt|naissance|nacimiento": 0, r"matur|expir|due": 50}
FIRST_YEAR = 1900  # two digits never mean an earlier year
MAX_CONTIGUOUS_STEP = 5  # years; a range with no larger step at the present continues past it


def infer_date_pattern(values: pd.Series, date_format: str | None) -> str | None:
    """Return the pattern that parses most of `values`, or None if too many are not dates."""
    cells = map(normalize_cell, sample_evenly(values.dropna(), 50).tolist())
    sample = [cell for cell in cells if not is_missing_cell(cell)]
    sample = sample or get_distinct_text(values).head(50).tolist()
    patterns = _find_candidate_patterns([cell for cell in sample if len(cell) < 80], date_format)
    if not patterns:
        return None
    text = get_distinct_text(values)
    subset = sample_evenly(text)  # rules out most patterns before the whole column is parsed
    counts = {pattern: _count_mismatches(to_times(subset, pattern)) for pattern in patterns}
    max_count = min(min(counts.values()) + 2, len(subset) / 2 + 1)
    parsed = {key: to_times(text, key) for key in patterns if counts[key] <= max_count}
    if not parsed:
        return None
    counts = {pattern: _count_mismatches(times) for pattern, times in parsed.items()}
    best, *ties = [pattern for pattern in counts if counts[pattern] == min(counts.values())]
    if parsed[best].is_invalid.sum() > max(MAX_INVALID_DATES * len(text), int(len(text) > 3)):
        return None
    for tie in ties:
        if (differs := parsed[tie].local.view(int) != parsed[best].local.view(int)).any():
            raise InputError(
                f"the dates in {values.name!r}, such as {text[differs].iloc[0]!r}, match both "
                f"{best!r} and {tie!r}. Set `data.date_format` or --date-format to one of them",
                code="ambiguous_date",
            )
    return best


def _count_mismatches(times: ParsedTimes) -> int:
    return int((times.is_invalid | times.has_other_pattern).sum())


def _find_candidate_patterns(sample: list[str], date_format: str | None) -> list[str]:
    """Return each date pattern that matches a cell of `sample`, with its time of day if any."""
    if date_format == EXCEL:
        if any(parse_time(cell, EXCEL) and not parse_time(cell, ISO) for cell in sample):
            return [EXCEL]
    elif date_format and any(try_strptime(cell, date_format) for cell in sample):
        return [date_format]
    patterns = [ISO] if any(parse_time(cell, ISO) for cell in sample) else []
    examples = {date: cell for cell in sample for date in parse_date_candidates(cell)}
    for date in filter(examples.__contains__, DATE_PATTERNS):
        times = (time for time in TIME_PATTERNS if try_strptime(examples[date], date + time))
        patterns.append(date + next(times, ""))
    return patterns


def infer_year_range(two_digit_years: set[int], present_year: int, horizon: int) -> tuple[int, int]:
    """Return the first and last year of the shortest range that holds `two_digit_years`.

    Its century is the latest in which it ends at most `horizon` years after the present.
    """
    limit = present_year + horizon
    years = sorted(limit - (limit - year) % 100 for year in two_digit_years)
    steps = np.diff([*years, years[0] + 100]).tolist()
    is_past = [year <= present_year for year in years]
    step, _, last_year = max(zip(steps, is_past, years, strict=True))
    first_year = last_year + step - 100
    if first_year >= FIRST_YEAR:
        return first_year, last_year
    if horizon and steps[-1] <= MAX_CONTIGUOUS_STEP < step:  # such as 1995 to 2045
        return first_year + 100, last_year + 100
    return years[0], years[-1]


def infer_last_year(values: pd.Series, pattern: str, notes: list[str]) -> int:
    """Return the latest year that two digits can mean in the date column `values`."""
    present_year = datetime.now().year
    years = set()
    if "%y" in pattern:
        text = get_distinct_text(values)
        pairs = zip(to_times(text, pattern).local.tolist(), text.tolist(), strict=True)
        years = {time.year % 100 for time, cell in pairs if time and f"{time.year:04}" not in cell}
    if not years:
        return present_year + DEFAULT_HORIZON_YEARS
    name = str(values.name).lower()
    horizons = (count for words, count in HORIZON_YEARS_BY_NAME.items() if re.search(words, name))
    horizon = next(horizons, DEFAULT_HORIZON_YEARS)
    first, last = infer_year_range(years, present_year, horizon)
    notes.append(
        f"Parsed the two-digit years in {values.name!r} as {first} to {last}. For another "
        "century, write four digits."
    )
    margin = (99 - (last - first)) // 2  # new rows get half of the unused years on each side
    return min(last + margin, max(last, present_year) + max(horizon, DEFAULT_HORIZON_YEARS))


def infer_timezone(values: pd.Series, pattern: str) -> tuple[str | None, bool]:
    """Return the zone or only offset of a date column, and whether to reject UTC in new rows."""
    if isinstance(zone := getattr(values.dtype, "tz", None), ZoneInfo):
        return zone.key, False
    if np.isnat(to_times(sample_evenly(values.dropna()), pattern).offset).all():
        return None, False
    offsets = to_times(values, pattern).offset
    minutes = np.unique(offsets[~np.isnat(offsets)] / np.timedelta64(1, "m"))
    if len(minutes) > 1 or minutes[0] % 1:
        return None, 0 not in minutes
    hours, remainder = divmod(int(abs(minutes[0])), 60)
    return f"{'-' if minutes[0] < 0 else '+'}{hours:02}:{remainder:02}", False
