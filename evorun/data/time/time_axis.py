"""The time axis of a series: the open ticks of a grid, numbered as consecutive steps."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
lazy from scipy.special import bdtr

from evorun.data.time import time_grids
from evorun.data.time.time_grids import DAY, WEEK, YEAR, EvenGrid, Grid, round_ticks
from evorun.errors import InputError
from evorun.formatting import format_count

TICK_TOLERANCE = 0.25  # in steps; half of all random times are this close to a tick
MIN_ON_TICK_FRACTION = 0.85  # of rows; the others snap to their nearest tick
MIN_FILLED_FRACTION = 0.7  # of steps, to accept a grid finer than the modal interval
RARE_FRACTION = 0.25  # a phase is closed below this relative frequency
FALSE_CLOSURE_RATE = 0.1  # probability that random missing rows close any phase
RECENT_CYCLES = 4  # a phase that occurs in most of these is open
FALLBACK_STEP_COUNT = 10  # to forecast, if the frequency is unknown
MAX_DEFAULT_STEP_COUNT = 96  # a day of quarter hours
TIME_KEY = ("data", "time")
UNITS = (
    (WEEK, "week"),
    (DAY, "day"),
    (time_grids.HOUR, "hour"),
    (time_grids.MINUTE, "minute"),
    (time_grids.SECOND, "second"),
    (1, "microsecond"),
)


@dataclass(frozen=True)
class TimeAxis:
    """A grid without its closed ticks, such as nights and Sundays.

    Of every `cycle` ticks, those whose phase is in `open_phases` are steps.
    """

    grid: Grid = field(default_factory=EvenGrid)
    cycle: int = 1
    open_phases: list[int] = field(default_factory=lambda: [0])

    @staticmethod
    def from_grid(
        grid: Grid,
        times: np.ndarray,
        row_counts: np.ndarray | None = None,
        *,
        keep_all: bool = False,
    ) -> TimeAxis:
        """Return the axis of `grid` without the weekly or yearly phases that are rare in `times`.

        `row_counts` has the rows per time, so that ticks with only a few jittered rows are ignored.
        With `keep_all`, only phases that never occur are closed.
        """
        ticks, inverse = np.unique(round_ticks(grid, times), return_inverse=True)
        if row_counts is not None:
            readings = np.bincount(inverse, row_counts)
            ticks = ticks[readings >= RARE_FRACTION * np.median(readings)]
        closed = _find_closed_phases(grid, ticks)
        if keep_all:
            closed[ticks % len(closed)] = False
        if not closed.any():
            return TimeAxis(grid)
        return TimeAxis(grid, len(closed), np.flatnonzero(~closed).tolist())

    @staticmethod
    def from_times(
        times: np.ndarray, intervals: np.ndarray, row_counts: np.ndarray | None = None
    ) -> TimeAxis:
        """Infer the axis from sorted distinct `times` and the `intervals` within each series."""
        if len(times) < 3 or not len(intervals):
            raise InputError("a series requires 3 distinct times", TIME_KEY, code="too_few_times")
        even = time_grids.infer_modal_grid(times, intervals)
        if times.dtype.kind != "M":
            return TimeAxis(even)
        exact_fraction = time_grids.compute_exact_fraction(even, times)
        monthly = time_grids.infer_month_grid(times, intervals)
        if monthly and _is_monthly(monthly, even, times):
            return TimeAxis.from_grid(monthly, times)
        if exact_fraction == 1 and np.median(intervals) < 10 * even.step:
            return TimeAxis.from_grid(even, times)
        finest = TimeAxis.from_grid(time_grids.infer_gcd_grid(times), times)
        steps, is_open = finest.locate_times(times)
        if is_open.all() and len(times) > MIN_FILLED_FRACTION * np.ptp(steps):
            return finest
        # On a tie, prefer round times unless most times match the modal grid exactly.
        candidates = [time_grids.infer_round_grid(times, intervals)]
        if np.median(intervals) < 10 * even.step:
            candidates.insert(0 if exact_fraction > 0.5 else 1, even)
        grid = max(candidates, key=lambda grid: _is_near_tick(grid, times).mean())
        return TimeAxis.from_grid(grid, times, None if exact_fraction > 0.5 else row_counts)

    def locate_times(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each time's nearest step, or the next if it is closed, and whether it is open."""
        cycles, phases = np.divmod(round_ticks(self.grid, times), self.cycle)
        steps = cycles * len(self.open_phases) + np.searchsorted(self.open_phases, phases)
        return steps, np.isin(phases, self.open_phases)

    def find_off_grid_times(
        self, times: np.ndarray, row_counts: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the `times` between two ticks, or none if they are rare enough to be snapped."""
        is_near = _is_near_tick(self.grid, times)
        is_rare = np.average(~is_near, weights=row_counts) <= 1 - MIN_ON_TICK_FRACTION
        return times[~(is_near | is_rare)]

    def to_times(self, steps: np.ndarray) -> np.ndarray:
        cycles, phases = np.divmod(steps, len(self.open_phases))
        return self.grid.to_times(cycles * self.cycle + np.take(self.open_phases, phases))

    @property
    def seasons(self) -> list[float]:
        """Steps per day, week and year, ascending. Steps per year may be fractional."""
        duration = self._duration
        if duration is None:
            return []
        daily = self._steps_per_day if DAY % duration == 0 else None
        yearly = round(len(self.open_phases) / self.cycle * YEAR / duration, 2)
        seasons = (daily, self.steps_per_week, yearly)
        return sorted({float(season) for season in seasons if season and season > 1.5})

    @property
    def default_step_count(self) -> int:
        """The default number of steps to forecast at this frequency."""
        duration = self._duration
        if duration is None:
            return FALLBACK_STEP_COUNT
        if duration < DAY:
            daily = self._steps_per_day or self._count_open(DAY / duration)
            return int(np.clip(daily, FALLBACK_STEP_COUNT, MAX_DEFAULT_STEP_COUNT))
        if duration == DAY:
            return self._count_open(14)
        # (maximum step duration, step count) for weeks, months and quarters.
        limits = ((YEAR / 13, 8), (YEAR / 5, 12), (YEAR / 1.5, 8))
        return next((steps for max_duration, steps in limits if duration <= max_duration), 5)

    @property
    def max_idle_steps(self) -> int:
        """The number of steps by which a series may trail the others and still be active."""
        return max(self.default_step_count, self.steps_per_week or 0)

    @property
    def steps_per_week(self) -> int | None:
        """None unless a week is a whole number of several ticks."""
        duration = self.grid.duration
        if duration is None or duration >= WEEK or WEEK % duration:
            return None
        return self._count_open(WEEK / duration)

    def describe_step(self) -> str:
        grid = self.grid
        if grid.unit == "number":
            return f"A step adds {grid.step:.4g} to the time."
        if grid.unit == "month":
            month_fraction = f"1/{len(grid.days)} of a month"
            length = month_fraction if len(grid.days) > 1 else format_count(grid.step, "month")
        else:
            size, name = next(unit for unit in UNITS if grid.step % unit[0] == 0 or unit[0] == 1)
            length = format_count(round(grid.step / size), name)
        if self.cycle == 1:
            return f"A step is {length}."
        cycle = "year" if grid.unit == "month" else "week"
        return f"A step is {length}; {len(self.open_phases)} of a {cycle}'s {self.cycle} occur."

    def _count_open(self, tick_count: float) -> int:
        return round(tick_count * len(self.open_phases) / self.cycle)

    @property
    def _duration(self) -> float | None:
        """Microseconds per tick. Numbers such as 2020.25 are interpreted as years."""
        grid = self.grid
        if grid.unit == "number" and 1000 < grid.origin < 2200 and 1 / 400 < grid.step <= 1:
            return YEAR / round(1 / grid.step) if grid.step < 1 or grid.origin > 1500 else None
        return grid.duration

    @property
    def _steps_per_day(self) -> int | None:
        """Steps per open day, or None if open days differ."""
        duration = self.grid.duration or DAY
        if self.cycle == 1 or duration >= DAY:
            return round(DAY / duration)
        count = len(self.open_phases)
        days = self.to_times(np.arange(count, 2 * count)).astype("M8[D]")
        counts = np.unique(days.astype(np.int64) % 7, return_counts=True)[1]
        return int(counts[0]) if not np.ptp(counts) else None


def format_times(times: np.ndarray | pd.Series) -> np.ndarray:
    """Return `times` as strings: dates in ISO format, with any UTC offset."""
    if times.dtype.kind != "M":
        return np.array([f"{time:.15g}" for time in times], object)
    codes, distinct = pd.factorize(times, use_na_sentinel=False)
    return pd.DatetimeIndex(distinct).astype(str).to_numpy(object)[codes]


def _is_near_tick(grid: Grid, times: np.ndarray) -> np.ndarray:
    ticks = grid.to_ticks(times)
    return np.abs(ticks - ticks.round()) <= TICK_TOLERANCE


def _is_monthly(monthly: time_grids.MonthGrid, even: EvenGrid, times: np.ndarray) -> bool:
    """Return True if `times` follow months (each 15th) rather than `even` (each fourth Monday)."""
    monthly_fraction = time_grids.compute_exact_fraction(monthly, times.astype("M8[D]"))
    even_fraction = time_grids.compute_exact_fraction(even, times)
    if len(monthly.days) > 1:
        return monthly_fraction > max(even_fraction, 0.5)
    # One sample per month is monthly, on any day of the month.
    is_irregular = _is_near_tick(even, times).mean() < MIN_ON_TICK_FRACTION
    return bool(monthly_fraction >= even_fraction or is_irregular)


def _find_closed_phases(grid: Grid, ticks: np.ndarray) -> np.ndarray:
    """Return a mask of the closed ticks of a week, or of a year for a monthly grid."""
    if grid.unit == "month":
        per_year = 12 * len(grid.days)
        return _find_rare_phases(ticks, per_year // grid.step if per_year % grid.step == 0 else 1)
    if grid.unit == "number" or DAY % grid.step or grid.step < time_grids.SECOND:
        return np.zeros(1, bool)
    ticks_per_day = int(DAY // grid.step)
    shift = int(grid.origin // grid.step)  # so that days start at midnight
    ticks = ticks + shift
    hours = np.tile(_find_rare_phases(ticks, ticks_per_day), 7)
    days = np.repeat(_find_rare_phases(np.unique(ticks // ticks_per_day), 7), ticks_per_day)
    return np.roll(hours | days | _find_rare_phases(ticks, 7 * ticks_per_day), -shift)


def _find_rare_phases(ticks: np.ndarray, cycle: int) -> np.ndarray:
    """Return a mask of the phases that are significantly rare in sorted `ticks` (binomial test)."""
    cycles, phases = np.divmod(ticks, cycle)
    active = np.unique(cycles)
    counts = np.bincount(phases, minlength=cycle)
    all_phases = np.arange(cycle)
    trial_counts = len(active) - (all_phases < phases[0]) - (all_phases > phases[-1])
    frequencies = counts / np.maximum(trial_counts, 1)
    is_common = frequencies >= RARE_FRACTION * np.median(frequencies[counts > 0])
    typical = min(0.99, frequencies[is_common].mean())
    recent_counts = np.bincount(phases[cycles >= active[-RECENT_CYCLES - 1 :][0]], minlength=cycle)
    is_rare = (frequencies < RARE_FRACTION * typical) & (recent_counts < RECENT_CYCLES - 1)
    if not is_rare.any() or np.median(counts[counts > 0]) < 2:  # too few cycles to show a pattern
        return np.zeros(cycle, bool)
    p_values = bdtr(counts, np.maximum(trial_counts, counts), typical)
    return is_rare & (cycle * p_values < FALSE_CLOSURE_RATE)
