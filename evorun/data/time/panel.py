"""Series on integer steps as dense arrays, and the encoding of their covariates."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from evorun.data.schema.column_formats import ColumnFormat
from evorun.data.schema.diagnostics import Diagnostics
from evorun.data.schema.outliers import find_outliers
from evorun.data.time.timeline import Timeline, concatenate_ranges

MAX_LEVELS = 1000
MAX_ONE_HOT_LEVELS = 24  # for a known-ahead category
MAX_DISTINCT_FRACTION = 0.5  # of rows; a category with more levels is an identifier


@dataclass(frozen=True)
class Covariate:
    """One numeric column of `Panel.columns`."""

    name: str
    known_ahead: bool = False  # if False, it is visible only up to the origin
    levels: int = 0  # of a category, whose values are codes from 0; 0 for a number
    source: str = ""  # the input column, if this is an indicator of one of its values


@dataclass(frozen=True)
class Origins:
    """Forecast origins: a series index in the panel, and the last visible step."""

    series: np.ndarray
    step: np.ndarray

    def __len__(self) -> int:
        return len(self.series)

    def __getitem__(self, row_indices: np.ndarray | slice) -> Origins:
        return Origins(self.series[row_indices], self.step[row_indices])


@dataclass(frozen=True)
class Panel:
    """Series concatenated in flat arrays, with one row per step and NaN for missing values.

    All series share one axis, so a step has the same seasonal phase in each. Future values of
    known-ahead covariates are rows whose value is NaN.
    """

    values: np.ndarray
    offsets: np.ndarray  # series i has the rows from offsets[i] up to offsets[i + 1]
    starts: np.ndarray  # the step of each series' first row, which may be negative
    columns: np.ndarray | None = None  # a column for each covariate
    covariates: list[Covariate] = field(default_factory=list)
    seasons: list[float] = field(default_factory=list)  # the calendar's cycles, such as 7, 365.25
    user_seasons: list[float] = field(default_factory=list)  # if any, they replace the calendar's
    weights: np.ndarray | None = None  # sample weight of each row as a target
    keys: list[str] = field(default_factory=list)  # of the first series; later ones have none
    attributes: dict[str, list[str]] = field(default_factory=dict)  # static values, by key
    effects: Panel | None = None  # see `WindowLayout.attach_effects`

    @staticmethod
    def from_series(
        series: Sequence[Any], starts: Sequence[int] | None = None, **fields: Any
    ) -> Panel:
        """Build a panel from one array per series. `starts` defaults to step 0."""
        offsets = np.cumsum([0, *map(len, series)])
        first_steps = np.zeros(len(series), int) if starts is None else np.asarray(starts)
        return Panel(np.concatenate(series, dtype=float), offsets, first_steps, **fields)

    def __len__(self) -> int:
        return len(self.starts)

    @cached_property
    def observed(self) -> Origins:
        """The series and step of every value that is not missing, in the order of the rows."""
        row_indices = np.flatnonzero(~np.isnan(self.values))
        series = np.searchsorted(self.offsets, row_indices, side="right") - 1
        return Origins(series, row_indices - self.offsets[series] + self.starts[series])

    @cached_property
    def ends(self) -> Origins:
        """The series and step of the last value of each non-empty series."""
        return self.observed[np.flatnonzero(np.diff(self.observed.series, append=-1))]

    @property
    def spans(self) -> np.ndarray:
        """For each of `ends`, the number of steps from its series' first row, inclusive."""
        return self.ends.step - self.starts[self.ends.series] + 1

    @property
    def last_steps(self) -> np.ndarray:
        """The step of each series' last row, whether or not it has a value."""
        return self.starts + np.diff(self.offsets) - 1

    def get_windows(
        self, origins: Origins, distances: np.ndarray, source: np.ndarray | None = None
    ) -> np.ndarray:
        """Return values at `distances` from each origin, NaN where the series has no row.

        Distance 0 is the origin and 1 the first step ahead. `distances` may have one row per
        origin. `source` defaults to `values`.
        """
        source = self.values if source is None else source
        first, stop = self.offsets[origins.series, None], self.offsets[origins.series + 1, None]
        row_indices = first + (origins.step - self.starts[origins.series])[:, None] + distances
        windows = source.take(row_indices, axis=0, mode="clip")
        windows[(row_indices < first) | (row_indices >= stop)] = np.nan
        return windows

    def get_keys(self, series: np.ndarray) -> list[str | None]:
        """Return the key of each of `series`. In a panel without any, it is the index."""
        if not self.keys:
            return list(map(str, series))
        return [self.keys[index] if index < len(self.keys) else None for index in series]

    def slice_series(self, series: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> Panel:
        """Return the values and columns of `series`, from `starts` to `stops`, padded with NaN."""
        lengths = np.maximum(stops - starts + 1, 0)
        first_indices = self.offsets[series] + starts - self.starts[series]
        row_indices = concatenate_ranges(first_indices, lengths)
        is_absent = row_indices < self.offsets[series].repeat(lengths)
        is_absent |= row_indices >= self.offsets[series + 1].repeat(lengths)

        def select_rows(source: np.ndarray) -> np.ndarray:
            rows = source.take(row_indices, axis=0, mode="clip")
            rows[is_absent] = np.nan
            return rows

        columns = None if self.columns is None else select_rows(self.columns)
        return Panel(select_rows(self.values), np.append(0, lengths.cumsum()), starts, columns)

    def truncate_after(self, last_steps: int | np.ndarray) -> Panel:
        """Drop the rows after `last_steps`, a scalar or one per series. Series may be emptied."""
        lengths = np.diff(self.offsets)
        kept_counts = np.clip(last_steps - self.starts + 1, 0, lengths)
        is_kept = np.arange(len(self.values)) < np.repeat(self.offsets[:-1] + kept_counts, lengths)
        return replace(
            self,
            values=self.values[is_kept],
            offsets=np.append(0, kept_counts.cumsum()),
            columns=None if self.columns is None else self.columns[is_kept],
            weights=None if self.weights is None else self.weights[is_kept],
        )


@dataclass(frozen=True)
class CovariateEncoder:
    """The encoding of one input column as one or more covariates."""

    name: str
    known_ahead: bool
    levels: list[str] = field(default_factory=list)  # of a category, by descending frequency
    missing_code: float | None = None  # if a missing cell means "none", as for holidays
    # Training outliers, such as -999. Each has an indicator covariate, and is replaced by `fill` in
    # the main one, so that it cannot determine the slope.
    outliers: list[float] = field(default_factory=list)
    fill: float = 0.0

    @staticmethod
    def from_values(
        values: pd.Series, column_format: ColumnFormat, known_ahead: bool
    ) -> CovariateEncoder | str:
        """Return the encoder of a training column, or the reason to drop the column."""
        name = str(values.name)
        distinct = values.dropna().unique()
        if column_format.kind not in ("number", "category"):
            return "neither numbers nor categories"
        if len(distinct) + values.hasnans < 2:
            return "constant"
        if column_format.kind == "number":
            is_flag = len(distinct) == 1 and distinct[0] != 0
            numbers = values.dropna().to_numpy(float)
            if outliers := find_outliers(numbers).values:
                fill = float(np.median(numbers[~np.isin(numbers, outliers)]))
                return CovariateEncoder(name, known_ahead, outliers=outliers, fill=fill)
            return CovariateEncoder(name, known_ahead, missing_code=0.0 if is_flag else None)
        if len(distinct) > MAX_LEVELS or len(distinct) > MAX_DISTINCT_FRACTION * len(values):
            return "an ID"
        counts = values.value_counts()
        levels = sorted(distinct, key=lambda level: (-counts[level], level))
        if values.hasnans:
            return CovariateEncoder(name, known_ahead, ["", *levels], missing_code=0.0)
        return CovariateEncoder(name, known_ahead, levels)

    @property
    def covariates(self) -> list[Covariate]:
        if self._is_one_hot:
            return [
                Covariate(f"{self.name} is {level}", True, source=self.name)
                for level in self.levels[1:]
            ]
        indicators = [
            Covariate(f"{self.name} is {value:.15g}", self.known_ahead, source=self.name)
            for value in self.outliers
        ]
        return [Covariate(self.name, self.known_ahead, len(self.levels)), *indicators]

    def encode_values(self, frame: pd.DataFrame, diagnostics: Diagnostics | None) -> np.ndarray:
        """Return shape (row_count, len(covariates)). A level unseen in training is NaN."""
        values = frame[self.name]
        missing = np.nan if self.missing_code is None else self.missing_code
        if not self.levels:
            column = np.where(values.isna(), missing, values.to_numpy(float))[:, None]
            indicators = column == np.array(self.outliers)
            column[indicators.any(1)] = self.fill
            return np.hstack([column, indicators])
        codes, distinct = pd.factorize(values)
        indices = pd.Index(self.levels).get_indexer(np.asarray(distinct, object))
        indices = np.append(indices, -1)[codes]
        if diagnostics is not None:
            is_unseen = (indices < 0) & (codes >= 0)
            diagnostics.record_cells("had a level unseen in training", values, is_unseen)
        column = np.where(codes < 0, missing, np.where(indices < 0, np.nan, indices))[:, None]
        if not self._is_one_hot:
            return column
        return np.where(np.isnan(column), np.nan, column == np.arange(1, len(self.levels)))

    @property
    def _is_one_hot(self) -> bool:
        return self.known_ahead and 0 < len(self.levels) <= MAX_ONE_HOT_LEVELS


def build_panel(
    timeline: Timeline,
    target: str,
    encoders: list[CovariateEncoder],
    columns: list[np.ndarray],
    weight: str | None = None,
) -> Panel:
    """Return the panel of `timeline`, whose encoded covariates are the 2-D blocks `columns`."""
    starts = timeline.steps[timeline.first_indices]
    lengths = timeline.steps[timeline.last_indices] - starts + 1
    offsets = np.append(0, lengths.cumsum())
    row_indices = timeline.steps + (offsets[:-1] - starts)[timeline.series]

    def scatter_rows(values: np.ndarray | pd.Series) -> np.ndarray:
        dense = np.full((offsets[-1], *values.shape[1:]), np.nan)
        dense[row_indices] = values
        return dense

    return Panel(
        values=scatter_rows(timeline.frame[target]),
        offsets=offsets,
        starts=starts,
        columns=np.hstack([scatter_rows(block) for block in columns]) if encoders else None,
        covariates=[covariate for encoder in encoders for covariate in encoder.covariates],
        weights=np.nan_to_num(scatter_rows(timeline.frame[weight])) if weight else None,
        keys=timeline.series_keys[timeline.series[timeline.first_indices]].tolist(),
        attributes=timeline.attributes,
    )
