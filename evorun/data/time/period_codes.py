"""Codes of calendar periods, such as 2019-W02, Q1 2005 and 1985/86."""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import numpy as np
import pandas as pd

from evorun.data.time.time_grids import ONE_DAY, ONE_MONTH

PeriodUnit = Literal["half", "quarter", "month", "week", "day"]

PERIODS_PER_YEAR: dict[PeriodUnit, int] = {
    "half": 2,
    "quarter": 4,
    "month": 12,
    "week": 53,
    "day": 366,
}
UNIT_BY_LETTER: dict[str, PeriodUnit] = {
    "h": "half",
    "s": "half",
    "q": "quarter",
    "m": "month",
    "w": "week",
}
YEAR = r"(?P<year>1[6-9]\d\d|2[01]\d\d)"
YEAR_FIRST = (
    rf"^(?P<prefix>){YEAR}(?P<middle>[ ._:/-]?(?i:[hsqmw]|wk|week ?)?)(?P<period>\d{{1,3}})$"
)
YEAR_LAST = (
    rf"^(?P<prefix>(?i:[hsqw]|wk ?|week ?))(?P<period>\d\d?)(?P<middle>[ ._/,-]{{1,2}}){YEAR}$"
)
FISCAL = rf"^(?P<prefix>(?i:fy ?)?){YEAR}(?P<middle> ?[/\-–] ?)(?P<next>(?:\d\d)?\d\d)$"
MONDAY = "1000000"
SUNDAY = "0000001"


def compute_period_starts(
    years: np.ndarray, periods: np.ndarray, unit: PeriodUnit, weekmask: str = MONDAY
) -> np.ndarray:
    """Return the first day of each 1-based period. Week 1 contains 4 January."""
    january = (years - 1970).astype("M8[Y]")
    if unit == "day":
        starts = january.astype("M8[D]") + (periods - 1) * ONE_DAY
    elif unit == "week":
        first = np.busday_offset(january.astype("M8[D]") + 3 * ONE_DAY, 0, "backward", weekmask)
        starts = first + 7 * (periods - 1) * ONE_DAY
    else:
        starts = (
            january.astype("M8[M]") + (periods - 1) * (12 // PERIODS_PER_YEAR[unit]) * ONE_MONTH
        )
    return starts.astype("M8[us]")


def infer_week_start(years: np.ndarray, weeks: np.ndarray) -> str:
    """Return the first day's weekmask: Monday for ISO weeks, Sunday for epidemiological ones."""
    years, weeks = np.unique(np.column_stack([years, weeks]), axis=0).T

    def count_irregular_weeks(weekmask: str) -> int:
        days = np.diff(compute_period_starts(years, weeks, "week", weekmask).astype("M8[D]"))
        return int((days.astype(int) != 7).sum())

    return min((MONDAY, SUNDAY), key=count_irregular_weeks)


def has_code_pattern(text: pd.Series) -> bool:
    patterns = (YEAR_FIRST, YEAR_LAST, FISCAL)
    return len(text) > 0 and any(text.str.match(pattern).all() for pattern in patterns)


def infer_period_unit(periods: np.ndarray) -> PeriodUnit | None:
    """Return the coarsest unit of which a year has at least `periods.max()`."""
    return next((unit for unit, count in PERIODS_PER_YEAR.items() if periods.max() <= count), None)


@dataclass(frozen=True)
class PeriodCode:
    """The format of a cell that contains a year and a period of that year."""

    unit: PeriodUnit
    prefix: str = ""  # the text before the period, where the year comes last
    middle: str = ""  # the text between the two
    digits: int = 1  # zero-padded width of the period
    weekmask: str = MONDAY

    @staticmethod
    def from_text(text: pd.Series) -> PeriodCode | None:
        """Return the code of distinct cells, or None if any has none or they are ordinary dates."""
        pattern = YEAR_FIRST if text.iloc[0][0].isdigit() else YEAR_LAST
        if not text.str.match(pattern).all():
            return None
        parts = text.str.extract(pattern)
        prefix = parts.prefix.iloc[0]
        middle = parts.middle.iloc[0]
        digits = int(parts.period.str.len().max()) if parts.period.str.match("0").any() else 1
        if not middle:
            digits = int(parts.period.str.len().min())
        code = PeriodCode("day", prefix, middle, digits)
        years, periods = code._parse_numbers(text)
        letter = (prefix + middle).strip(" ._:/,-").lower()[:1]
        unit = UNIT_BY_LETTER.get(letter) or _infer_unmarked_unit(years, periods)
        if (
            unit is None
            or periods.min() < (unit != "week")
            or periods.max() > PERIODS_PER_YEAR[unit]
        ):
            return None
        if _is_ordinary_date(unit, prefix, middle):
            return None
        weekmask = infer_week_start(years, periods) if unit == "week" else MONDAY
        return replace(code, unit=unit, weekmask=weekmask)

    def parse_codes(self, text: pd.Series) -> np.ndarray:
        """Return the first day of each cell's period, or NaT."""
        years, periods = self._parse_numbers(text)
        is_valid = (
            (years > 0)
            & (periods >= (self.unit != "week"))
            & (periods <= PERIODS_PER_YEAR[self.unit])
        )
        starts = compute_period_starts(years, periods, self.unit, self.weekmask)
        return np.where(is_valid, starts, np.datetime64("NaT", "us"))

    def format_codes(self, times: np.ndarray) -> np.ndarray:
        codes, days = pd.factorize(times)
        days = days.astype("M8[D]")
        # A week belongs to the year of its fourth day.
        reference_days = days + 3 * ONE_DAY if self.unit == "week" else days
        years = reference_days.astype("M8[Y]").astype(int) + 1970
        first = compute_period_starts(years, np.ones(len(years), int), self.unit, self.weekmask)
        if self.unit in ("week", "day"):
            length = 7 if self.unit == "week" else 1
            period_indices = (days - first.astype("M8[D]")).astype(int) // length
        else:
            length = 12 // PERIODS_PER_YEAR[self.unit]
            period_indices = (days.astype("M8[M]") - first.astype("M8[M]")).astype(int) // length
        periods = [str(index + 1).zfill(self.digits) for index in period_indices]
        cells = [
            f"{self.prefix}{period}{self.middle}{year}"
            if self.prefix
            else f"{year}{self.middle}{period}"
            for year, period in zip(years, periods, strict=True)
        ]
        return np.array(cells, object)[codes]

    def _parse_numbers(self, text: pd.Series) -> tuple[np.ndarray, np.ndarray]:
        """Return each cell's year and period, or zeros if it does not match."""
        parts = text.str.extract(YEAR_LAST if self.prefix else YEAR_FIRST).fillna("0")
        periods = parts.period
        if self.middle == ".":  # parsed as a number, 2022.10 loses its trailing zero
            periods = periods.str.ljust(self.digits, "0")
        return parts.year.astype(int).to_numpy(), periods.astype(int).to_numpy()


@dataclass(frozen=True)
class FiscalYear:
    """The format of a year that spans two calendar years, such as 1985/86 or FY2019-2020."""

    prefix: str
    middle: str
    digits: int  # of the second year
    unit: ClassVar[str] = "year"

    @staticmethod
    def from_text(text: pd.Series) -> FiscalYear | None:
        """Return the format of distinct cells, or None unless each names two consecutive years."""
        # A single cell such as 2001/02 is a month.
        if len(text) < 2 or np.isnat(FiscalYear.parse_codes(text)).any():
            return None
        prefix, _, middle, second = text.str.extract(FISCAL).iloc[0]
        return FiscalYear(prefix, middle, len(second))

    @staticmethod
    def parse_codes(text: pd.Series) -> np.ndarray:
        """Return 1 January of each cell's first year, or NaT."""
        parts = text.str.extract(FISCAL).fillna("0")
        first = parts.year.astype(int).to_numpy()
        second = parts.next.astype(int).to_numpy()
        is_valid = (second == first + 1) | (second == (first + 1) % 100)
        starts = (first - 1970).astype("M8[Y]").astype("M8[us]")
        return np.where(is_valid, starts, np.datetime64("NaT", "us"))

    def format_codes(self, times: np.ndarray) -> np.ndarray:
        years = times.astype("M8[Y]").astype(int) + 1970
        cells = [
            f"{self.prefix}{year}{self.middle}{str(year + 1)[-self.digits :]}" for year in years
        ]
        return np.array(cells, object)


def infer_code(text: pd.Series) -> FiscalYear | PeriodCode | None:
    """Return the period format of distinct cells, or None."""
    if not has_code_pattern(text):
        return None
    return FiscalYear.from_text(text) or PeriodCode.from_text(text)


def _infer_unmarked_unit(years: np.ndarray, periods: np.ndarray) -> PeriodUnit | None:
    """Return the unit of a code without a unit letter, or None for plain numbers."""
    unit = infer_period_unit(periods)
    if unit is None:
        return None
    distinct_count = len(np.unique(periods))
    if np.ptp(years):
        # A code wraps from the last period of a year to period 1.
        reaches_year_end = periods.max() >= 0.9 * PERIODS_PER_YEAR[unit]
        reaches_year_start = periods.min() <= 1 or distinct_count > 4
        return unit if reaches_year_end and reaches_year_start and distinct_count > 1 else None
    return unit if unit in ("month", "week") and distinct_count > 4 else None


def _is_ordinary_date(unit: PeriodUnit, prefix: str, middle: str) -> bool:
    """Return True for 2024-01, 202401, 2024-Q1 and the like, which the date parser handles."""
    ordinary = {"month": ("", "-", "/"), "quarter": ("Q", "-Q", " Q")}
    return not prefix and middle in ordinary.get(unit, ())
