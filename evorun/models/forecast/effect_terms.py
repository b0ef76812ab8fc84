"""The design matrix of the effects: holidays, events, prices and weather as regression columns.

A block is an array of shape (column, row) over the rows of a panel. The columns of one block share
a prior variance, so a block is the unit that the fit shrinks or drops.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Annotated, NamedTuple

import numpy as np
import pandas as pd

from evorun.data.time.panel import Panel
from evorun.data.time.public_holidays import compute_day_ranges
from evorun.data.time.time_axis import TimeAxis
from evorun.data.time.time_grids import DAY
from evorun.data.time.timeline import concatenate_ranges
from evorun.errors import InputError
from evorun.field_annotations import Array
lazy from evorun.models.forecast import effect_kernels

HOLIDAYS = "data.holidays"  # the component of a calendar; a column may be named `holidays`
NEAR_DAYS, FAR_DAYS = (-1, 1), (-3, -2, 2, 3)  # from an event; negative days precede it
COARSE_MARGIN_DAYS = 7  # before and after a holiday, where a step is longer than a day
REST_DAY_WEIGHT = 0.25  # of the days around an event that are days of rest anyway
EVENT_HARMONICS, NUMBER_HARMONICS = 4, 2  # of the day, by which an effect varies
SMOOTHING_DAYS = (0.15, 1.0)  # time constants of a delayed response, as of a building to heat
SMOOTHING_STEPS = 3.0  # the same for daily data
# Prior variances relative to that of a main effect. They start the fit, and decide between
# collinear blocks: a holiday seen only on workdays is assumed to add nothing on a Sunday.
MINOR_PRIOR = 0.1
ANY_DAY_PRIOR = 0.01


class Block(NamedTuple):
    component: str  # that `explain` reports it under
    name: str
    build: Callable[[], np.ndarray]
    prior: float = 1.0
    is_shared: bool = False  # no series has its own coefficients

    @property
    def key(self) -> str:
        return f"{self.component}: {self.name}"


@dataclass(frozen=True)
class NumberTerm:
    """A known-ahead number. It is measured from its series' mean, in units of `scale`."""

    name: str
    index: int  # of its covariate
    is_log: bool  # with a log link, its slope is then an elasticity
    scale: float
    low: float  # beyond these bounds, the effect is constant
    high: float
    knots: list[float]  # of a piecewise linear effect
    has_interactions: bool

    def transform_values(self, columns: np.ndarray) -> np.ndarray:
        values = columns[:, self.index]
        return np.log(np.maximum(values, 1e-300)) if self.is_log else values


@dataclass(frozen=True)
class EventTerm:
    """A known-ahead flag or category. Its most frequent value means that there is no event."""

    name: str
    indices: list[int]  # of the covariate of each event
    values: list[float]  # that mark each event in that covariate
    is_rare: bool


@dataclass(frozen=True, eq=False)
class WeekPattern:
    """How an ordinary day differs from the day of rest, by phase of the week."""

    steps_per_day: int
    workday: Annotated[np.ndarray, Array(float, "phases")]  # 1 on a workday, 0 on the day of rest
    contrast: Annotated[np.ndarray, Array(float, "phases")]  # the same, shaped by the time of day

    def get_workday(self, steps: np.ndarray) -> np.ndarray:
        return self.workday.astype(np.float32)[steps % len(self.workday)]

    def get_contrast(self, steps: np.ndarray) -> np.ndarray:
        return self.contrast.astype(np.float32)[steps % len(self.contrast)]

    def compute_harmonics(self, steps: np.ndarray, count: int) -> np.ndarray:
        period = self.steps_per_day
        return compute_harmonics(np.arange(period), period, count)[:, steps % period]


@dataclass(frozen=True)
class HolidayDates:
    """A public calendar. Its dates are stored, so a saved model does not read the package."""

    axis: TimeAxis
    days: dict[str, list[int]]  # since 1970, ascending, by name
    last_year: int
    is_labeled_by_end: bool = False  # a week's or a quarter's time is its last day or month

    @property
    def is_daily(self) -> bool:
        return (self.axis.grid.duration or DAY) <= DAY

    def count_days(self, steps: np.ndarray, first: int, last: int) -> np.ndarray:
        """Count each holiday's days in each step, as a mean over delays from `first` to `last`."""
        start, stop = compute_day_ranges(self.axis, steps, self.is_labeled_by_end)
        counts = np.zeros((len(self.days), len(steps)), np.float32)
        for row, days in zip(counts, self.days.values(), strict=True):
            for delay in range(first, last + 1):
                row += np.searchsorted(days, stop - delay) - np.searchsorted(days, start - delay)
        return counts / (last - first + 1)

    def check_step(self, step: int) -> None:
        year = self.axis.to_times(np.array([step]))[0].astype("M8[Y]").astype(int) + 1970
        if year > self.last_year:
            raise InputError(
                f"the model stores holidays up to {self.last_year}, and the forecast reaches "
                f"{year}. Forecast fewer steps, or train again on later rows",
                code="holidays_out_of_range",
            )


@dataclass(frozen=True, eq=False)
class EffectTerms:
    week: WeekPattern
    numbers: list[NumberTerm] = field(default_factory=list)
    events: list[EventTerm] = field(default_factory=list)
    holidays: HolidayDates | None = None

    def iter_blocks(self, rows: Panel, centers: np.ndarray) -> Iterator[Block]:
        """Yield the blocks of `rows`. `centers` has shape (series, number)."""
        lengths = np.diff(rows.offsets)
        steps = concatenate_ranges(rows.starts, lengths)
        ages = steps - rows.starts.repeat(lengths)

        def shift_rows(block: np.ndarray, delay: int) -> np.ndarray:
            is_inside = ages >= delay if delay > 0 else ages - delay < lengths.repeat(lengths)
            return np.roll(block, delay, 1) * is_inside

        if self.holidays:
            yield from self._iter_holiday_blocks(self.holidays, steps)
        if rows.columns is None:
            return
        for event in self.events:
            yield from self._iter_flag_blocks(event, rows.columns, steps, shift_rows)
        for term, center in zip(self.numbers, centers.T, strict=True):
            values = (term.transform_values(rows.columns) - center.repeat(lengths)) / term.scale
            values = np.nan_to_num(values.clip(term.low, term.high).astype(np.float32), copy=False)
            yield from self._iter_number_blocks(term, values[None], rows.offsets, steps, shift_rows)

    def _iter_holiday_blocks(self, holidays: HolidayDates, steps: np.ndarray) -> Iterator[Block]:
        inverse, distinct = pd.factorize(steps)  # series share their steps

        @cache
        def count_days(first: int, last: int) -> np.ndarray:
            return holidays.count_days(distinct, first, last)

        def build_rows(block: Block) -> np.ndarray:
            return block.build().take(inverse, 1)

        def iter_coarse_blocks() -> Iterator[Block]:
            margin = COARSE_MARGIN_DAYS
            for name, delays in (("on", (0, 0)), ("before", (-margin, -1)), ("after", (1, margin))):
                prior, counts = MINOR_PRIOR if any(delays) else 1.0, count_days(*delays)
                yield Block(HOLIDAYS, f"{name} any", counts.sum(0)[None].copy, prior)
                yield Block(HOLIDAYS, f"{name} each", counts.copy, prior, is_shared=any(delays))

        blocks = iter_coarse_blocks()
        if holidays.is_daily:
            delays: dict[str, tuple[int, ...]] = {"near": NEAR_DAYS, "far": FAR_DAYS}
            blocks = self._iter_event_blocks(HOLIDAYS, lambda d: count_days(d, d), delays, distinct)
        for block in blocks:
            yield block._replace(build=partial(build_rows, block))

    def _iter_flag_blocks(
        self,
        term: EventTerm,
        columns: np.ndarray,
        steps: np.ndarray,
        shift_rows: Callable[[np.ndarray, int], np.ndarray],
    ) -> Iterator[Block]:
        # In an aggregate, a flag is the fraction of its series that have the event.
        distances = np.abs(columns.T[term.indices] - np.array(term.values)[:, None])
        flags = np.fmax(1 - distances, 0).astype(np.float32)
        if term.is_rare:
            # Only one day before: the rows of a later event may lie beyond the forecast.
            delays: dict[str, tuple[int, ...]] = {"lead": (-1,), "near": (1,)}
            if len(self.week.workday) > 1:
                delays["far"] = (2, 3)
            get_flags = cache(lambda days: shift_rows(flags, days * self.week.steps_per_day))
            yield from self._iter_event_blocks(term.name, get_flags, delays, steps)
            return
        yield Block(term.name, "each", lambda: flags)
        yield Block(term.name, "lag", lambda: shift_rows(flags, 1), MINOR_PRIOR)
        if len(self.week.workday) > 1:
            yield Block(term.name, "rest day", lambda: flags * self._get_rest(steps), MINOR_PRIOR)

    def _iter_event_blocks(
        self,
        component: str,
        get_flags: Callable[[int], np.ndarray],
        delays: dict[str, tuple[int, ...]],
        steps: np.ndarray,
    ) -> Iterator[Block]:
        """Yield blocks for any event and for each, where `get_flags(days)` delays the events.

        The main effect scales with the day's difference from the day of rest. So an event replaces
        the weekly pattern, and one on a weekend does not get both drops.
        """
        week, event_count = self.week, len(get_flags(0))
        has_week = len(week.workday) > 1

        def get_any(days: int) -> np.ndarray:
            return get_flags(days).max(0, keepdims=True)

        def build_main(get: Callable[[int], np.ndarray]) -> np.ndarray:
            return get(0) * week.get_contrast(steps)

        def build_neighbors(get: Callable[[int], np.ndarray], days: tuple[int, ...]) -> np.ndarray:
            weight = REST_DAY_WEIGHT + (1 - REST_DAY_WEIGHT) * week.get_contrast(steps)
            return np.vstack([get(day) for day in days]) * (weight * (1 - get_any(0)))

        def build_bridge(day: int) -> np.ndarray:
            """A workday between an event and a weekend."""
            is_next_to_weekend = week.get_workday(steps + day * week.steps_per_day) < 0.75
            return build_neighbors(get_any, (day,)) * is_next_to_weekend

        for name, get in [("any", get_any), ("each", get_flags)][: min(2, event_count)]:
            yield Block(component, name, partial(build_main, get))
            if has_week:
                yield Block(component, f"{name} on any day", partial(get, 0), ANY_DAY_PRIOR)
            for label, days in delays.items():
                yield Block(
                    component,
                    f"{name} {label}",
                    partial(build_neighbors, get, days),
                    MINOR_PRIOR,
                    is_shared=name == "each",
                )
        if has_week:
            yield Block(component, "bridge", lambda: build_bridge(1), MINOR_PRIOR)
            yield Block(component, "bridge lead", lambda: build_bridge(-1), MINOR_PRIOR)
        if week.steps_per_day > 2:

            def build_day_shape() -> np.ndarray:
                harmonics = week.compute_harmonics(steps, EVENT_HARMONICS)
                return get_any(0) * week.get_workday(steps) * harmonics

            yield Block(component, "time of day", build_day_shape, MINOR_PRIOR)

    def _iter_number_blocks(
        self,
        term: NumberTerm,
        values: np.ndarray,
        offsets: np.ndarray,
        steps: np.ndarray,
        shift_rows: Callable[[np.ndarray, int], np.ndarray],
    ) -> Iterator[Block]:
        week, knots = self.week, np.array(term.knots, np.float32)[:, None]

        def build_hinges(x: np.ndarray) -> np.ndarray:
            return np.maximum((x - knots) * np.where(knots < 0, -1, 1).astype(np.float32), 0)

        @cache
        def build_basis(time_constant: float) -> np.ndarray:
            x = values.copy()
            if time_constant:
                effect_kernels.smooth_rows(x[0], offsets, -np.expm1(-1 / time_constant))
            return np.vstack([x, build_hinges(x)])

        def build_day_shape(time_constant: float) -> np.ndarray:
            harmonics = week.compute_harmonics(steps, NUMBER_HARMONICS)
            return (harmonics[:, None] * build_basis(time_constant)).reshape(-1, len(steps))

        yield Block(term.name, "slope", lambda: values)
        yield Block(term.name, "lag", lambda: shift_rows(values, 1), MINOR_PRIOR)
        if term.knots:
            yield Block(term.name, "hinges", lambda: build_hinges(values), MINOR_PRIOR)
        if not term.has_interactions or len(week.workday) == 1:
            return
        yield Block(
            term.name, "rest day", lambda: build_basis(0) * self._get_rest(steps), MINOR_PRIOR
        )
        time_constants = [SMOOTHING_STEPS]
        if week.steps_per_day > 2:
            time_constants = [days * week.steps_per_day for days in SMOOTHING_DAYS]
            for constant in (0, time_constants[-1]):
                name = f"time of day, delay {constant:g}"
                yield Block(term.name, name, partial(build_day_shape, constant), MINOR_PRIOR)
        for constant in time_constants:
            yield Block(
                term.name, f"delay {constant:g}", partial(build_basis, constant), MINOR_PRIOR
            )

    def _get_rest(self, steps: np.ndarray) -> np.ndarray:
        return 1 - self.week.get_workday(steps)

    def compute_centers(self, rows: Panel) -> np.ndarray:
        """Return each series' mean of each number, shape (series, number); 0 without a value."""
        centers = np.zeros((len(rows), len(self.numbers)))
        for index, term in enumerate(self.numbers):
            assert rows.columns is not None
            centers[:, index] = compute_series_means(term.transform_values(rows.columns), rows)
        return np.nan_to_num(centers)


def compute_series_means(values: np.ndarray, rows: Panel) -> np.ndarray:
    """Return the mean of `values`, one per row of `rows`, in each series. NaN is ignored."""
    series, is_present = np.arange(len(rows)).repeat(np.diff(rows.offsets)), ~np.isnan(values)
    counts = np.bincount(series, is_present, len(rows))
    totals = np.bincount(series, np.where(is_present, values, 0), len(rows))
    return totals / np.where(counts > 0, counts, np.nan)


def compute_harmonics(steps: np.ndarray, period: float, count: int) -> np.ndarray:
    """Return sines and cosines, shape (column, step), of up to `count` harmonics of `period`."""
    orders = np.arange(1, min(count, int((period - 1) // 2)) + 1)[:, None]
    angles = (2 * np.pi / period * (steps % period)).astype(np.float32) * orders.astype(np.float32)
    return np.vstack([np.sin(angles), np.cos(angles)])
