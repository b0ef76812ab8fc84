"""Detect columns whose distribution in new rows differs from training.

A column is summarized by counts, which add up over the chunks of a file. A change is reported if it
is both large and significant in a G-test of the training and the new counts.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import NormalDist
from typing import Literal

import numpy as np
import pandas as pd

from evorun.data.schema.diagnostics import Diagnostics
from evorun.data.schema.feature_schema import Column, encode_column
from evorun.data.splits import sample_row_indices
from evorun.formatting import format_number

DRIFT_SAMPLE_ROWS = 5000  # of the training rows, and of each chunk of new ones
MIN_ROWS = 5
BIN_COUNT = 10  # a number's deciles, or a category's most common levels
MIN_LEVEL_ROWS = 10  # for a level to have its own bin
TAIL_FRACTION = 0.01  # of the training magnitudes, at each end, lie outside `magnitude_range`
FALSE_POSITIVE_RATE = 0.005  # over all columns, for independent rows without drift
# The fraction of the present (or typical) rows that must have become missing (or atypical):
MIN_REPORTED_RISE = 0.05
MIN_SEVERE_RISE = 0.25  # for `predict` to report it too
MAX_DRIFT_NOTICES = 5  # by `predict`
MIN_REPORTED_DISTANCE = 0.2  # the total variation distance between the histograms

# A summary is a vector: the counts of missing, present, atypical and typical cells, the sum of the
# numbers, and the count of each bin.
MISSING = slice(0, 2)
ATYPICAL = slice(2, 4)
SUM = 4
HISTOGRAM = slice(5, None)


@dataclass(frozen=True)
class ColumnShift:
    column: str
    change: Literal["missing", "range", "levels", "distribution"]
    size: float  # the fraction of the rows that changed
    text: str

    @property
    def is_severe(self) -> bool:
        return self.change != "distribution" and self.size >= MIN_SEVERE_RISE

    def __str__(self) -> str:
        return f"{self.column!r} {self.text}"


@dataclass(frozen=True)
class ColumnProfile:
    """A column's training distribution.

    A level is atypical if training lacked it, and a number if its magnitude is outside
    `magnitude_range`. Nonzero magnitudes show a change of unit even in a column that is centered or
    mostly zero.
    """

    magnitude_range: tuple[float, float] = (0.0, 0.0)
    edges: list[float] = field(default_factory=list)
    summary: list[float] = field(default_factory=list)

    def validate_fields(self) -> None:
        if len(self.summary) != HISTOGRAM.start + len(self.edges) + 1:
            raise ValueError("the length of `summary` does not match `edges`")

    @staticmethod
    def from_values(column: Column, values: pd.Series) -> ColumnProfile:
        """Count a value as atypical if it would be so with its own row left out."""
        numbers = _get_numbers(column, values)
        present = np.sort(numbers[~np.isnan(numbers)])
        magnitudes = np.sort(np.abs(present[present != 0]))
        profile = ColumnProfile()
        singleton_count = 0
        if column.format.kind == "category":
            level_counts = np.bincount(present.astype(int))
            bin_count = min(BIN_COUNT, int(np.count_nonzero(level_counts >= MIN_LEVEL_ROWS)))
            profile = ColumnProfile(edges=np.arange(bin_count, dtype=float).tolist())
            singleton_count = int(np.count_nonzero(level_counts == 1))  # the Good-Turing estimate
        elif len(magnitudes):
            tail = int(TAIL_FRACTION * len(magnitudes))
            edges = np.unique(present[np.arange(1, BIN_COUNT) * len(present) // BIN_COUNT])
            low, high = magnitudes[[tail, -1 - tail]].tolist()
            profile = ColumnProfile((low, high), edges.tolist())
            singleton_count = min(2, len(magnitudes))  # the two ends of the range
        summary = profile.summarize_values(column, values)
        summary[ATYPICAL] += singleton_count, -singleton_count
        return replace(profile, summary=summary.tolist())

    def summarize_values(self, column: Column, values: pd.Series) -> np.ndarray:
        is_missing = np.asarray(values.array.isna())
        numbers = _get_numbers(column, values)
        if len(numbers):
            numbers = numbers[~is_missing]
        if column.format.kind == "number":
            magnitudes = np.abs(numbers[numbers != 0])
            low, high = self.magnitude_range
            is_atypical = (magnitudes < low) | (magnitudes > high)
        else:
            is_atypical = np.isnan(numbers)  # which sorts last, among the rare levels
        bins = np.bincount(np.searchsorted(self.edges, numbers), minlength=len(self.edges) + 1)
        counts = [np.bincount(~mask, minlength=2) for mask in (is_missing, is_atypical)]
        return np.concatenate([*counts, [np.nansum(numbers)], bins])

    def detect_shift(self, column: Column, new: np.ndarray, z: float) -> ColumnShift | None:
        """Return the most severe change in the summary `new` that is significant at score `z`."""
        training = np.array(self.summary)
        is_category = column.format.kind == "category"
        shifts = []
        if rise := _compute_rise(training[MISSING], new[MISSING], z):
            text = f"is missing in {_format_fractions(training, new, MISSING)}."
            shifts.append(ColumnShift(column.name, "missing", rise, text))
        if rise := _compute_rise(training[ATYPICAL], new[ATYPICAL], z):
            rows = _format_fractions(training, new, ATYPICAL)
            if is_category:
                text = f"has a new level in {rows}."
                shifts.append(ColumnShift(column.name, "levels", rise, text))
            else:
                text = f"is outside its typical range in {rows}. {_format_means(training, new)}"
                text += " It may be in another unit." if rise >= MIN_SEVERE_RISE else ""
                shifts.append(ColumnShift(column.name, "range", rise, text))
        elif distance := _compute_distance(training[HISTOGRAM], new[HISTOGRAM], z):
            text = "has different level frequencies than in training."
            text = text if is_category else f"has shifted. {_format_means(training, new)}"
            shifts.append(ColumnShift(column.name, "distribution", distance, text))
        return max(shifts, key=_get_severity, default=None)


def fit_profiles(columns: Sequence[Column], frame: pd.DataFrame) -> list[ColumnProfile]:
    sample = _sample_rows(frame)
    return [ColumnProfile.from_values(column, sample[column.name]) for column in columns]


def update_drift(
    columns: Sequence[Column],
    profiles: Sequence[ColumnProfile],
    frame: pd.DataFrame,
    diagnostics: Diagnostics,
) -> None:
    """Add a chunk of typed rows to `diagnostics`, and update its notices of severe drift."""
    if len(frame) < MIN_ROWS or not profiles:
        return
    sample = _sample_rows(frame)
    summaries = diagnostics.drift_summaries
    for column, profile in zip(columns, profiles, strict=True):
        summary = profile.summarize_values(column, sample[column.name])
        summaries[column.name] = summaries.get(column.name, 0) + summary
    shifts = detect_shifts(columns, profiles, diagnostics)
    notices = [str(shift) for shift in shifts if shift.is_severe]
    if (count := len(notices)) > MAX_DRIFT_NOTICES:
        notices[MAX_DRIFT_NOTICES:] = [f"{count:,} columns have drifted. See `evorun evaluate`."]
    diagnostics.drift_notices = notices


def detect_shifts(
    columns: Sequence[Column], profiles: Sequence[ColumnProfile], diagnostics: Diagnostics
) -> list[ColumnShift]:
    """Return the shifts in the rows that `update_drift` recorded, the most severe first."""
    if not diagnostics.drift_summaries:
        return []
    z = -NormalDist().inv_cdf(FALSE_POSITIVE_RATE / (3 * len(columns)))  # each has three tests
    candidates = (
        profile.detect_shift(column, diagnostics.drift_summaries[column.name], z)
        for column, profile in zip(columns, profiles, strict=True)
    )
    return sorted(filter(None, candidates), key=_get_severity, reverse=True)


def _sample_rows(frame: pd.DataFrame) -> pd.DataFrame:
    if len(frame) <= DRIFT_SAMPLE_ROWS:
        return frame
    return frame.iloc[sample_row_indices(len(frame), DRIFT_SAMPLE_ROWS)]


def _get_severity(shift: ColumnShift) -> tuple[bool, float]:
    return shift.is_severe, shift.size


def _get_numbers(column: Column, values: pd.Series) -> np.ndarray:
    """Return numbers or category codes. Text and dates have none, since new values are expected."""
    if column.format.kind == "number":
        return values.to_numpy(float)
    if column.format.kind == "category":
        return encode_column(values, column)[0]
    return np.empty(0)


def _compute_rise(training: np.ndarray, new: np.ndarray, z: float) -> float:
    """Return the fraction of the second count that moved to the first, or 0 if insignificant."""
    if not training[1] or not new.any():
        return 0.0
    rise = 1 - (new[1] / new.sum()) / (training[1] / training.sum())
    return float(rise) if rise >= MIN_REPORTED_RISE and _is_significant(training, new, z) else 0.0


def _compute_distance(training: np.ndarray, new: np.ndarray, z: float) -> float:
    """Return the total variation distance between two histograms, or 0 if insignificant."""
    if not training.any() or not new.any():
        return 0.0
    distance = np.abs(training / training.sum() - new / new.sum()).sum() / 2
    is_reported = distance >= MIN_REPORTED_DISTANCE and _is_significant(training, new, z)
    return float(distance) if is_reported else 0.0


def _is_significant(training: np.ndarray, new: np.ndarray, z: float) -> bool:
    """Run a G-test, with the Wilson-Hilferty approximation of the chi-squared quantile."""
    counts = np.array([training, new])[:, training + new > 0]
    expected = np.outer(counts.sum(1), counts.sum(0)) / counts.sum()
    g_statistic = 2 * (counts * np.log(np.where(counts > 0, counts / expected, 1))).sum()
    degrees = counts.shape[1] - 1
    variance = 2 / (9 * degrees)
    return bool(g_statistic > degrees * (1 - variance + z * np.sqrt(variance)) ** 3)


def _format_fractions(training: np.ndarray, new: np.ndarray, part: slice) -> str:
    before, after = (summary[part][0] / summary[part].sum() for summary in (training, new))
    return f"{after:.0%} of the rows ({before:.0%} in training)"


def _format_means(training: np.ndarray, new: np.ndarray) -> str:
    before, after = (summary[SUM] / summary[HISTOGRAM].sum() for summary in (training, new))
    return f"Its mean is {format_number(after)} ({format_number(before)} in training)."
