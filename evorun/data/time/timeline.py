"""Parsed rows of one or more series, indexed by series and step."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

STEP_BITS = 42  # a key holds the series above these bits, and the step in them

SeriesNames = dict[str, list[str]]  # by key: the parts of each name, in the input's spelling


def compute_step_keys(series: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Return integer keys that sort by series, then by step."""
    return (series.astype(np.int64) << STEP_BITS) + steps


def concatenate_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    return np.arange(lengths.sum()) + np.repeat(starts + lengths - lengths.cumsum(), lengths)


@dataclass(frozen=True)
class Timeline:
    """Parsed rows, sorted by series and step."""

    frame: pd.DataFrame  # indexed by the row in the file, or by period after resampling
    series: np.ndarray  # each row's index into `series_names`
    steps: np.ndarray
    series_names: SeriesNames = field(default_factory=lambda: {"": []})
    utc_offsets: np.ndarray | None = None  # per row, in minutes
    input_indices: np.ndarray | None = None  # timeline index of each input row, or -1
    is_masked: np.ndarray | None = None  # per row: it is past, but its target was removed
    attributes: dict[str, list[str]] = field(default_factory=dict)  # static values, by series key

    @staticmethod
    def from_parts(
        parts: Sequence[Timeline], names: SeriesNames, attributes: dict[str, list[str]]
    ) -> Timeline:
        """Merge the rows of `parts`, whose series index `names`, and sort them."""
        utc_offsets = [part.utc_offsets for part in parts if part.utc_offsets is not None]
        masks = [
            np.zeros(len(part.steps), bool) if part.is_masked is None else part.is_masked
            for part in parts
        ]
        has_mask = any(part.is_masked is not None for part in parts)
        merged = Timeline(
            pd.concat([part.frame for part in parts], ignore_index=True),
            np.concatenate([part.series for part in parts]),
            np.concatenate([part.steps for part in parts]),
            names,
            np.concatenate(utc_offsets) if len(utc_offsets) == len(parts) else None,
            is_masked=np.concatenate(masks) if has_mask else None,
            attributes=attributes,
        )
        return merged.select_rows(np.argsort(merged._keys, kind="stable"))

    @cached_property
    def _keys(self) -> np.ndarray:
        return compute_step_keys(self.series, self.steps)

    @cached_property
    def series_keys(self) -> np.ndarray:
        return np.array(list(self.series_names), object)

    @cached_property
    def first_indices(self) -> np.ndarray:
        """The index of each series' first row."""
        return np.flatnonzero(np.diff(self.series, prepend=-1))

    @cached_property
    def last_indices(self) -> np.ndarray:
        return np.flatnonzero(np.diff(self.series, append=-1))

    def get_names(self, series: np.ndarray) -> SeriesNames:
        return {key: self.series_names[key] for key in self.series_keys[series]}

    def get_utc_offsets(self, row_indices: np.ndarray) -> np.ndarray | None:
        return None if self.utc_offsets is None else self.utc_offsets[row_indices]

    def find_rows(self, series: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Return the row index of each (series, step), or -1 if there is no such row."""
        keys = compute_step_keys(series, steps)
        row_indices = np.searchsorted(self._keys, keys).clip(max=len(self.steps) - 1)
        return np.where(self._keys[row_indices] == keys, row_indices, -1)

    def find_windows(self, row_indices: np.ndarray, distances: np.ndarray) -> np.ndarray:
        """Return the rows at `distances` from each row, shape (row_count, len(distances))."""
        steps = self.steps[row_indices, None] + distances
        return self.find_rows(self.series[row_indices, None], steps)

    def find_last_values(self, column: str) -> np.ndarray:
        """Return the row of the last non-missing `column` in each series that has one."""
        row_indices = np.flatnonzero(self.frame[column].notna())
        return row_indices[np.flatnonzero(np.diff(self.series[row_indices], append=-1))]

    def find_last_steps(self, end_indices: np.ndarray) -> np.ndarray:
        """Return the step of each row of `end_indices`, or of its series' last masked row."""
        last_steps = np.full(len(self.series_names), np.iinfo(np.int64).min)
        if self.is_masked is not None:
            np.maximum.at(last_steps, self.series[self.is_masked], self.steps[self.is_masked])
        return np.maximum(self.steps[end_indices], last_steps[self.series[end_indices]])

    def get_values(self, column: str, row_indices: np.ndarray) -> np.ndarray:
        """Return `column` at `row_indices`, in their shape. Index -1 gives a missing value."""
        values = np.asarray(self.frame[column].array.take(row_indices.ravel()))
        missing_by_kind: dict[str, Any] = {"M": np.datetime64("NaT", "us"), "O": None}
        missing = missing_by_kind.get(values.dtype.kind, np.nan)
        return np.where(row_indices >= 0, values.reshape(row_indices.shape), missing)

    def get_lagged(self, column: str, lag: int) -> np.ndarray:
        return self.get_values(column, self.find_rows(self.series, self.steps - lag))

    def select_rows(self, rows: np.ndarray) -> Timeline:
        """Return the `rows` (indices or a mask), with unchanged series indices."""
        frame, utc_offsets = self.frame.iloc[rows], self.get_utc_offsets(rows)
        is_masked = None if self.is_masked is None else self.is_masked[rows]
        keys = self.series[rows], self.steps[rows], self.series_names
        return Timeline(frame, *keys, utc_offsets, None, is_masked, self.attributes)

    def add_rows(self, names: SeriesNames, step: int) -> Timeline:
        """Return a copy in which each series of `names` has a row at `step`, empty if added."""
        all_names = self.series_names | names
        series = pd.Index(list(all_names)).get_indexer(list(names))
        keys = np.union1d(self._keys, compute_step_keys(series, np.array(step)))
        series = (keys + (1 << STEP_BITS - 1)) >> STEP_BITS  # steps may be negative
        return self._reindex_rows(series, keys - (series << STEP_BITS), series, all_names)

    def slice_series(self, series: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> Timeline:
        """Return `series`, renumbered from 0, with a row for each step from `starts` to `stops`.

        `starts` are clipped to each series' first row. Added rows have missing values.
        """
        starts = np.maximum(starts, self.steps[np.searchsorted(self.series, series)])
        lengths = stops - starts + 1
        steps = concatenate_ranges(starts, lengths)
        indices = np.arange(len(series)).repeat(lengths)
        return self._reindex_rows(series.repeat(lengths), steps, indices, self.get_names(series))

    def _reindex_rows(
        self, series: np.ndarray, steps: np.ndarray, new_series: np.ndarray, names: SeriesNames
    ) -> Timeline:
        """Return a row for each (series, step), numbered as `new_series`. Absent rows are empty."""
        keys = compute_step_keys(series, steps)
        previous = np.searchsorted(self._keys, keys, side="right") - 1
        row_indices = np.where(self._keys[previous] == keys, previous, -1)
        frame = self.frame.reset_index(drop=True).reindex(row_indices).reset_index(drop=True)
        is_masked = (
            None if self.is_masked is None else np.append(self.is_masked, False)[row_indices]
        )
        offsets = self.get_utc_offsets(previous)
        return Timeline(frame, new_series, steps, names, offsets, None, is_masked, self.attributes)

    def select_latest(self, column: str, step_count: int) -> Timeline:
        """Return each series from `step_count` steps up to its last `column`, to its last row."""
        end_indices = self.find_last_values(column)
        series = self.series[end_indices]
        stops = self.steps[np.searchsorted(self.series, series, side="right") - 1]
        return self.slice_series(series, self.steps[end_indices] - step_count + 1, stops)
