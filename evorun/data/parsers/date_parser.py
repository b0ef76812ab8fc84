"""Parse one cell as a date or a time."""

import re
from collections.abc import Sequence
from datetime import datetime, timedelta, timezone, tzinfo
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

from evorun.data.parsers.text_parser import normalize_cell

ISO = "ISO8601"
EXCEL = "excel"  # the pattern of serial numbers in Excel's 1900 date system
EXCEL_SERIAL_RANGE = (61, 2_958_466)  # from 1 March 1900, after Excel's nonexistent leap day
POSIX_LAST_YEAR = 2068  # the latest year that `strptime` reads from two digits
DATE_PATTERNS = (
    "%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y", "%Y/%m/%d", "%d-%m-%Y", "%m-%d-%Y", "%d-%m-%y",
    "%m-%d-%y", "%d.%m.%Y", "%d.%m.%y", "%Y.%m.%d", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y",
    "%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%b %Y", "%B %Y", "%b-%Y", "%b-%y", "%m/%Y", "%Y/%m",
    "%Y %b", "%Y %B", "%Y-%b",
)  # fmt: skip
DATE_FIELD = re.compile(r"[%\w]+")
PATTERN_SHAPES = {pattern: DATE_FIELD.sub("_", pattern) for pattern in DATE_PATTERNS}
DATE_PARTS = ("days", "month", "day", "weekday", "hour")
ISO_DATE = re.compile(r"(\d{4})(?:-(\d\d?)(?:-(\d\d?))?|[- ]?Q([1-4]))", re.ASCII)
TIME_OF_DAY = re.compile(
    r"(?:T|,? )(\d\d?):(\d\d?)(?::(\d\d?)(?:[.,](\d+))?)? ?([AP]M)?"
    r" ?(Z|UTC|GMT|[-+]\d\d(?::?\d\d)?)?$",
    re.ASCII | re.IGNORECASE,
)


def parse_time(cell: Any, pattern: str, last_year: int = POSIX_LAST_YEAR) -> datetime | None:
    """Return the time in `cell`, with its UTC offset if any. ISO dates match every `pattern`."""
    text = normalize_cell(cell)
    if pattern == EXCEL and re.fullmatch(r"\d+(?:[.,]\d+)?", text, re.ASCII):
        days = float(text.replace(",", "."))
        if not EXCEL_SERIAL_RANGE[0] <= days < EXCEL_SERIAL_RANGE[1]:
            return None
        return datetime(1899, 12, 30) + timedelta(milliseconds=int(days * 86400e3 + 0.5))
    time = parse_time_text(text, pattern)
    return shift_century(time, text, last_year) if "%y" in pattern else time


def parse_time_text(text: str, pattern: str) -> datetime | None:
    if pattern != ISO and (time := try_strptime(text, pattern)):
        return time
    if text[4:8:3] == "--":
        try:
            return datetime.fromisoformat(text)
        except ValueError:
            pass
    date_text = TIME_OF_DAY.sub("", text)
    date = parse_iso_date(date_text)
    if date is None and pattern != ISO:
        date = try_strptime(date_text, re.split(r"[T ]%[HI]", pattern)[0])
    return date and add_time_of_day(date, text)


def parse_other_format(cell: Any, pattern: str, last_year: int, strict: bool) -> datetime | None:
    """Return the time of a cell that does not match `pattern`, if it has one interpretation."""
    text = normalize_cell(cell)
    candidates = parse_date_candidates(text)
    if len(set(candidates.values())) != 1:
        return None
    if strict and all(has_conflicting_order(other, pattern) for other in candidates):
        return None
    return shift_century(add_time_of_day(next(iter(candidates.values())), text), text, last_year)


def has_conflicting_order(other: str, pattern: str) -> bool:
    """Return True if a cell that matches `other` makes the column's field order uncertain.

    Beside 12/25/2024, a day-first column's 01/02/2024 may be month-first too. And 23-06-22 may
    start with its year, unless `pattern` has the same order.
    """
    if other[:5] == pattern[:5] or not re.match(r"%[dm].%[dm]", other):
        return False
    return other.endswith("%y") or pattern.startswith(other[3:5] + other[2] + other[:2])


def shift_century(time: datetime | None, text: str, last_year: int) -> datetime | None:
    """Move `time` into the 100 years up to `last_year`, unless `text` has its four-digit year."""
    if time is None or f"{time.year:04}" in text:
        return time
    try:
        return time.replace(year=last_year - (last_year - time.year) % 100)
    except ValueError:  # 29 February 1900
        return None


def get_timezone(name: str) -> tzinfo:
    """Return the time zone for an IANA name, or for a fixed offset such as `+09:00`."""
    return parse_utc_offset(name) if re.fullmatch(r"[-+]\d\d:\d\d", name) else ZoneInfo(name)


def get_date_part(times: np.ndarray, part: str) -> np.ndarray:
    """Return `part` of the datetime64[us] `times`. Days count from 1970, and Monday is 0."""
    values: np.ndarray
    if part == "days":
        values = times.astype("int64") / 86400e6
    elif part == "month":
        values = times.astype("M8[M]").astype("int64") % 12 + 1
    elif part == "day":
        values = (times.astype("M8[D]") - times.astype("M8[M]")).astype("int64") + 1
    elif part == "weekday":
        values = (times.astype("M8[D]").astype("int64") + 3) % 7
    else:
        values = times.astype("int64") % 86400_000_000 / 3600e6
    return np.where(np.isnat(times), np.nan, values)


def mask_missing_dates(times: np.ndarray, missing_days: Sequence[float]) -> np.ndarray:
    """Return `times` with NaT for each of `missing_days`, which count from 1970."""
    if not missing_days:
        return times
    is_missing = np.isin(get_date_part(times, "days"), missing_days)
    return np.where(is_missing, np.datetime64("NaT", "us"), times)


def parse_date_candidates(text: str) -> dict[str, datetime]:
    """Return the date for each of `DATE_PATTERNS` that matches `text` without its time of day."""
    text = TIME_OF_DAY.sub("", text)
    shape = DATE_FIELD.sub("_", text)
    patterns = (pattern for pattern in DATE_PATTERNS if PATTERN_SHAPES[pattern] == shape)
    return {pattern: date for pattern in patterns if (date := try_strptime(text, pattern))}


def try_strptime(text: str, pattern: str) -> datetime | None:
    # Python ignores a week without a weekday, and counts ISO weeks only within ISO years.
    if "%V" in pattern:
        pattern = pattern.replace("%Y", "%G")
    if re.search("%[UVW]", pattern) and not re.search("%[aAuwdj]", pattern):
        text += " 7" if "%U" in pattern else " 1"
        pattern += " %u"
    try:
        return datetime.strptime(text, pattern)
    except ValueError, re.error:
        return None


def parse_iso_date(date_text: str) -> datetime | None:
    """Parse a date such as 2024-1-5. A month, or a quarter such as 2024-Q1, gives its first day."""
    match = ISO_DATE.fullmatch(date_text)
    if match is None:
        return None
    month = int(match[2]) if match[2] else 3 * int(match[4]) - 2
    try:
        return datetime(int(match[1]), month, int(match[3] or 1))
    except ValueError:
        return None


def add_time_of_day(date: datetime, text: str) -> datetime | None:
    match = TIME_OF_DAY.search(text)
    if match is None:
        return date
    hour, minute, second = (int(part or 0) for part in match.group(1, 2, 3))
    fraction, meridiem, offset = match.group(4, 5, 6)
    if meridiem and hour <= 12:
        hour = hour % 12 + (12 if meridiem.upper() == "PM" else 0)
    microsecond = int((fraction or "").ljust(6, "0")[:6])
    try:
        time = date.replace(hour=hour, minute=minute, second=second, microsecond=microsecond)
        return time.replace(tzinfo=parse_utc_offset(offset)) if offset else time
    except ValueError:
        return None


def parse_utc_offset(offset: str) -> timezone:
    if offset.isalpha():
        return timezone(timedelta())
    magnitude = timedelta(hours=int(offset[1:3]), minutes=int(offset[3:].lstrip(":") or 0))
    return timezone(-magnitude if offset[0] == "-" else magnitude)
