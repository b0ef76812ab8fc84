"""Public holidays from the `holidays` package, and the days that the steps of an axis cover."""

import re
from collections import defaultdict
from datetime import date
from functools import cache

import numpy as np
lazy import holidays

from evorun.data.time.time_axis import TimeAxis
from evorun.data.time.time_grids import DAY
from evorun.errors import InputError
from evorun.formatting import format_list, suggest_option

HOLIDAYS_KEY = ("data", "holidays")
MAX_DAYS_PER_YEAR = 40  # of one name; some calendars list every Sunday
# Future dates of lunar feasts have this label, and are the same holidays as the past ones.
ESTIMATED_LABEL = re.compile(r" \(estimated\)|, estimated")
EPOCH = date(1970, 1, 1).toordinal()


def check_holiday_code(code: str) -> None:
    """Raise unless `code` is a supported country, such as `DE`, or subdivision, such as `US-CA`."""
    country, _, subdivision = code.partition("-")
    countries = holidays.registry.EntityLoader.get_country_codes()
    if country not in (countries := list(countries)):
        message = (
            f"holidays={code!r} is not a country code such as DE, or one with a subdivision such "
            f"as US-CA. {suggest_option(country, countries)}"
        )
        raise InputError(message.strip(), HOLIDAYS_KEY, code="unknown_holidays")
    subdivisions = holidays.country_holidays(country).subdivisions
    if "-" in code and subdivision not in map(str.upper, subdivisions):
        message = (
            f"holidays={code!r} has an unknown subdivision. "
            f"{country} has {format_list(subdivisions, 60) or 'none'}"
        )
        raise InputError(message, HOLIDAYS_KEY, code="unknown_holidays")


@cache
def load_holidays(code: str, first_year: int, last_year: int) -> dict[str, list[int]]:
    """Return each holiday's dates, as days since 1970, by its English name."""
    country, _, subdivision = code.partition("-")
    entity = holidays.country_holidays(country)
    # The package reads the locale unless it is given a language that it supports.
    language = "en_US" if "en_US" in entity.supported_languages else entity.default_language
    calendar = holidays.country_holidays(
        country,
        next((name for name in entity.subdivisions if name.upper() == subdivision), None),
        years=range(first_year, last_year + 1),
        expand=False,
        language=language,
    )
    days = defaultdict(list)
    for day in sorted(calendar):
        for name in calendar.get_list(day):
            days[ESTIMATED_LABEL.sub("", name)].append(day.toordinal() - EPOCH)
    max_count = MAX_DAYS_PER_YEAR * len({day.year for day in calendar})
    return {name: days[name] for name in sorted(days) if len(days[name]) <= max_count}


def compute_day_ranges(
    axis: TimeAxis, steps: np.ndarray, is_labeled_by_end: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Return the first day of each step and the day after its last, as days since 1970."""
    times, grid = axis.to_times(steps), axis.grid
    if grid.unit == "month" and len(grid.days) == 1:
        first_month = times.astype("M8[M]").astype(np.int64) + is_labeled_by_end * (1 - grid.step)
        start, stop = (
            month.astype("M8[M]").astype("M8[D]").astype(np.int64)
            for month in (first_month, first_month + grid.step)
        )
        return start, stop
    day_count = max(1, round((grid.duration or DAY) / DAY))
    start = times.astype("M8[D]").astype(np.int64) + is_labeled_by_end * (1 - day_count)
    return start, start + day_count
