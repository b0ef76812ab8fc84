"""Aggregation of rows into periods, such as days or weeks, with boundaries fixed in training."""

from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import pandas as pd

from evorun.data.time.time_axis import TimeAxis
from evorun.data.time.time_grids import DAY, EvenGrid
from evorun.errors import InputError

MAX_PERIODS = 50_000_000
SAMPLE_PERIODS = 120  # enough to infer the grid of any frequency
MIN_REGULAR_FRACTION = 0.9  # of steps with exactly one row, for regular readings
# Ticks lie just before noon, so every time snaps to its own day.
DAILY_AXIS = TimeAxis(EvenGrid("microsecond", DAY, DAY / 2 - 1000))
RESAMPLE_KEY = ("data", "resample")
REQUIRES_DATES = "`resample` requires a `time` column of dates"


@dataclass(frozen=True)
class Resampling:
    """A pandas frequency, and the properties of the training rows that it aggregates.

    Rows are `regular` readings, where an absent row is missing, or events, where it is zero.
    """

    rule: str
    aggregate: Literal["mean", "sum"] = "mean"
    averaged: list[str] = field(default_factory=list)  # columns that are never summed
    zeros: bool = False  # whether a period without events is 0 rather than missing
    readings: TimeAxis | None = None  # axis of the unaggregated rows, for sums
    regular: bool = False

    @property
    def fills_zeros(self) -> bool:
        return self.aggregate == "sum" and self.zeros and not self.regular

    def is_summed(self, column: str) -> bool:
        return self.aggregate == "sum" and column not in self.averaged

    def build_axis(self, times: np.ndarray) -> TimeAxis:
        """Return the axis of the periods of sorted `times`. Its step 0 fixes their boundaries."""
        if times.dtype.kind != "M":
            raise InputError(REQUIRES_DATES, RESAMPLE_KEY, code="resample_requires_dates")
        first = pd.Series(0, times[:1]).resample(self.rule).size().index[0]
        sample = pd.date_range(first, periods=SAMPLE_PERIODS, freq=self.rule, unit="us").to_numpy()
        grid = TimeAxis.from_times(sample, np.diff(sample).astype(np.int64)).grid
        periods = self.get_period_labels(times, TimeAxis(grid))
        return TimeAxis.from_grid(grid, periods, keep_all=self.aggregate == "sum")

    def get_period_labels(self, times: np.ndarray, axis: TimeAxis) -> np.ndarray:
        """Return the label of each time's period, as `pandas.resample` assigns it."""
        offset = pd.tseries.frequencies.to_offset(self.rule)
        anchor = pd.Timestamp(axis.grid.to_times(np.zeros(1, np.int64))[0])
        length = (anchor + offset - anchor).to_timedelta64()
        if np.ptp(times) / length > MAX_PERIODS:
            message = f"resample={self.rule!r} gives over {MAX_PERIODS:,} periods. Use longer ones"
            raise InputError(message, RESAMPLE_KEY, code="too_many_periods")
        if isinstance(offset, pd.offsets.Tick | pd.offsets.Day):
            return times - (times - anchor.to_datetime64()) % length
        start = anchor
        while start > times.min():
            start -= SAMPLE_PERIODS * offset
        labels = pd.date_range(start, times.max() + 2 * offset, freq=offset, unit="us").to_numpy()
        if pd.Grouper(freq=offset).closed == "right":  # periods labeled by their last day
            return labels[np.searchsorted(labels, times.astype("M8[D]"))]
        return labels[np.searchsorted(labels, times, side="right") - 1]

    def with_readings(self, times: np.ndarray, series: np.ndarray, axis: TimeAxis) -> Resampling:
        """Infer `readings` and `regular` from rows sorted by series and time."""
        if self.aggregate != "sum" or self.readings:
            return self
        distinct = np.unique(times)
        intervals = np.diff(times).astype(np.int64)[np.diff(series) == 0]
        try:
            readings = TimeAxis.from_times(distinct, intervals[intervals > 0])
        except InputError:
            readings = None
        if readings is None or len(readings.find_off_grid_times(distinct)):
            return replace(self, readings=DAILY_AXIS)
        jumps = np.diff(readings.locate_times(times)[0])[np.diff(series) == 0]
        is_finer = (readings.grid.duration or 0) < (axis.grid.duration or 0)
        is_filled = np.count_nonzero(jumps) > MIN_REGULAR_FRACTION * max(len(jumps), jumps.sum())
        return replace(self, readings=readings, regular=bool(is_finer and is_filled))

    def find_partial_periods(
        self, times: np.ndarray, periods: np.ndarray, reading_counts: np.ndarray, axis: TimeAxis
    ) -> np.ndarray:
        """Return a mask of the period labels `periods` that the data covers only in part.

        `times` are sorted and distinct. For events, only the first and last periods can be partial.
        """
        assert self.readings
        first, last = self.readings.locate_times(times[[0, -1]])[0]
        if self.regular:
            covered = self.readings.to_times(np.arange(first - 1, last + 2))
            expected = pd.Series(self.get_period_labels(covered, axis)).value_counts()
            return reading_counts < expected.reindex(periods, fill_value=0).to_numpy()
        partial = []
        if (self.readings.grid.duration or 0) >= DAY:
            adjacent_times = self.readings.to_times(np.array([first - 1, last + 1]))
            partial = list(self.get_period_labels(adjacent_times, axis))
        if (axis.grid.duration or 0) <= DAY:  # do the last period's events stop unusually early?
            labels = self.get_period_labels(times, axis)
            ends = np.flatnonzero(np.append(labels[1:] != labels[:-1], True))
            durations = (times[ends] - labels[ends]).astype(np.int64)
            if len(ends) > 10 and durations[-1] < 0.9 * durations[:-1].min():
                partial.append(labels[-1])
        return np.isin(periods, np.array(partial, "M8[us]"))
