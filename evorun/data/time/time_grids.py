"""Regular time grids: evenly spaced, or on fixed days of the month."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pandas as pd

SECOND = 1_000_000  # microseconds
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
WEEK = 7 * DAY
YEAR = 365.25 * DAY
ONE_DAY = np.timedelta64(1, "D")
ONE_MONTH = np.timedelta64(1, "M")

# Common sampling intervals, in microseconds.
ROUND_STEPS = np.array(
    [
        *(unit * count for unit in (SECOND, MINUTE) for count in (1, 2, 3, 5, 6, 10, 15, 20, 30)),
        *(HOUR * count for count in (1, 2, 3, 4, 6, 8, 12)),
        *(DAY * count for count in (1, 7, 14)),
    ]
)
PHASE_TOLERANCE = 0.1  # Fraction of a step within which a grid's phase snaps to a round time.
LAST_DAY = 31
EVERY_DAY = "1111111"
WORKING_DAYS = "1111100"


@dataclass(frozen=True)
class EvenGrid:
    """A grid with tick k at `origin + k * step`. For dates, the unit is microseconds."""

    unit: Literal["number", "microsecond"] = "number"
    step: float = 1
    origin: float = 0

    @property
    def duration(self) -> float | None:
        """Microseconds between two ticks, or None for a numeric grid."""
        return None if self.unit == "number" else self.step

    def to_ticks(self, times: np.ndarray) -> np.ndarray:
        """Return the fractional tick of each of `times`."""
        return (as_numbers(times) - self.origin) / self.step

    def to_times(self, ticks: np.ndarray) -> np.ndarray:
        exact = self.origin + ticks * self.step
        if self.unit == "number":
            return exact.round(10)
        return exact.round().astype(np.int64).astype("M8[us]")


@dataclass(frozen=True)
class MonthGrid:
    """Ticks on some days of every `step`-th month, counted from the month `origin`.

    A day that `weekmask` excludes moves to the nearest included day of its month, in the
    direction of `roll`. So the last working day is day 31 rolled back over the weekend, and the
    first Monday is day 7 rolled back to a Monday.
    """

    unit: Literal["month"]
    step: int
    origin: int
    days: list[int]
    weekmask: str = EVERY_DAY
    roll: Literal["modifiedpreceding", "modifiedfollowing"] = "modifiedpreceding"

    @property
    def duration(self) -> float:
        return YEAR / 12 * self.step / len(self.days)

    def to_ticks(self, times: np.ndarray) -> np.ndarray:
        """Return each time's fractional tick, using the nearest of `days` in its month."""
        months = (times.astype("M8[M]").astype(np.int64) - self.origin) / self.step
        nearest = np.abs(_get_day_of_month(times)[:, None] - np.array(self.days)).argmin(axis=1)
        return months * len(self.days) + nearest

    def to_times(self, ticks: np.ndarray) -> np.ndarray:
        period, day_index = np.divmod(ticks, len(self.days))
        month = (self.origin + period * self.step).astype("M8[M]")
        last_day = (month + ONE_MONTH).astype("M8[D]") - ONE_DAY
        day = np.minimum(
            month.astype("M8[D]") + (np.take(self.days, day_index) - 1) * ONE_DAY, last_day
        )
        return np.busday_offset(day, 0, roll=self.roll, weekmask=self.weekmask).astype("M8[us]")


Grid = EvenGrid | MonthGrid


def as_numbers(times: np.ndarray) -> np.ndarray:
    """Return dates as integer microseconds, and numbers as floats."""
    if times.dtype.kind == "M":
        return times.astype("M8[us]").astype(np.int64)
    return times.astype(float)


def round_ticks(grid: Grid, times: np.ndarray) -> np.ndarray:
    return grid.to_ticks(times).round().astype(np.int64)


def compute_exact_fraction(grid: Grid, times: np.ndarray) -> float:
    """Return the fraction of `times` that lie exactly on a tick of `grid`."""
    return float(np.mean(grid.to_times(round_ticks(grid, times)) == times))


def infer_modal_grid(times: np.ndarray, intervals: np.ndarray) -> EvenGrid:
    """Return the grid with the modal interval and phase. `times` are sorted and distinct."""
    values = as_numbers(times)
    if times.dtype.kind == "M" and (step := _compute_mode(intervals)) >= SECOND:
        phases = values % step
        return EvenGrid("microsecond", step, float(values[phases == _compute_mode(phases)][0]))
    # Refine the step over the whole range: a rounded step such as 1/12 would accumulate error.
    rounded_step = _compute_mode(np.array([float(f"{size:.9g}") for size in intervals[:10_000]]))
    step = np.ptp(values) / max(1, (np.diff(values) / rounded_step).round().sum())
    unit: Literal["number", "microsecond"] = "microsecond" if times.dtype.kind == "M" else "number"
    return EvenGrid(unit, float(step), float(values[0]))


def infer_gcd_grid(times: np.ndarray) -> EvenGrid:
    """Return the coarsest grid that contains all `times`, such as days for Tuesdays and Fridays."""
    values = as_numbers(times)
    return EvenGrid("microsecond", float(np.gcd.reduce(np.diff(values))), float(values[0]))


def infer_round_grid(times: np.ndarray, intervals: np.ndarray) -> EvenGrid:
    """Return the grid of round times that best matches jittered `times`."""
    values = as_numbers(times)
    step = ROUND_STEPS[np.abs(np.log(ROUND_STEPS / np.median(intervals))).argmin()]
    phase = np.angle(np.exp(2j * np.pi * (values % step) / step).mean()) / (2 * np.pi) * step
    finer_steps = ROUND_STEPS[step >= ROUND_STEPS][::-1]
    rounded = (size * round(phase / size) for size in finer_steps)
    phase = next(
        (candidate for candidate in rounded if abs(candidate - phase) <= PHASE_TOLERANCE * step),
        phase,
    )
    first_tick = round((values[0] - phase) / step)
    return EvenGrid("microsecond", float(step), float(phase + first_tick * step))


def infer_month_grid(times: np.ndarray, intervals: np.ndarray) -> MonthGrid | None:
    """Return the monthly grid that matches the most `times`, or None for over 3 ticks a month."""
    months = np.median(intervals) / (YEAR / 12)
    days_per_month = round(1 / months) if months < 0.9 else 1
    if days_per_month > 3:
        return None
    first_month = int(times[0].astype("M8[M]").astype(np.int64))
    step = max(1, round(_compute_mode((intervals / (YEAR / 12)).round())))
    base_grid = MonthGrid("month", step, first_month, _find_modal_days(times, days_per_month))
    candidates = [base_grid]
    candidates += [
        replace(base_grid, days=days, weekmask=WORKING_DAYS, roll=roll)
        for days in ([base_grid.days, [LAST_DAY], [1]] if days_per_month == 1 else [base_grid.days])
        for roll in ("modifiedpreceding", "modifiedfollowing")
    ]
    if days_per_month == 1:
        weekday = _compute_mode(pd.DatetimeIndex(times).day_of_week.to_numpy())
        weekmask = "".join("1" if day == weekday else "0" for day in range(7))
        candidates += [
            replace(base_grid, days=[day], weekmask=weekmask) for day in (7, 14, 21, 28, 31)
        ]
    dates = times.astype("M8[D]")
    return max(candidates, key=lambda candidate: compute_exact_fraction(candidate, dates))


def _find_modal_days(times: np.ndarray, day_count: int) -> list[int]:
    """Return `day_count` well-separated modal days of the month; a last day counts as 31."""
    days = _get_day_of_month(times)
    days[(times + ONE_DAY).astype("M8[M]") != times.astype("M8[M]")] = LAST_DAY
    modal_days: list[int] = []
    while len(modal_days) < day_count and len(days):
        modal_days.append(int(_compute_mode(days)))
        days = days[np.abs(days - modal_days[-1]) > LAST_DAY / day_count / 2]
    return sorted(modal_days)


def _get_day_of_month(times: np.ndarray) -> np.ndarray:
    return (times.astype("M8[D]") - times.astype("M8[M]")).astype(np.int64) + 1


def _compute_mode(values: np.ndarray) -> float:
    distinct, counts = np.unique(values, return_counts=True)
    return float(distinct[counts.argmax()])
