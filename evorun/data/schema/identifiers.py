"""Detect numeric ID and counter columns, and test whether they predict the target."""

import re
from collections.abc import Container, Mapping
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
lazy from scipy.special import fdtrc

from evorun.data.schema.column_formats import ColumnFormat
from evorun.data.splits import sample_row_indices
from evorun.formatting import format_list

ID_NAME = re.compile(
    r"(.*[\W_])?(id|key|index|idx|uuid|no\.?|nr|row|rownames|serial|#)|unnamed.*|id[\W_].*",
    re.IGNORECASE,
)
SAVED_INDEX_NAME = re.compile(r"rownames|unnamed.*", re.IGNORECASE)  # as R and pandas write it
EXPLICIT_ID_NAME = re.compile(r"(.*[\W_])?id", re.IGNORECASE)
ID_SUFFIX = re.compile(r".*(id|no|nr|num|number|code)", re.IGNORECASE)  # as in PARCELNO
TIMESTAMP_NAME = re.compile(r".*(time|date|epoch).*|(.*[\W_])?(ts|at|t)", re.IGNORECASE)
MIN_ROW_COUNT = 10
MIN_DISTINCT_FRACTION = 0.95
MIN_SUFFIXED_ID = 1e5  # six digits, in a column with an ID_SUFFIX
MIN_UNNAMED_ID = 1e9  # ten digits, in a column of any name whose values all have the same length
MAX_TESTED_ROWS = 20_000
MAX_TESTED_CLASSES = 10
BIN_COUNTS = (2, 8, 32, 256)  # from a trend to blocks of neighbouring IDs
MAX_COVARIATES = 50  # whose linear effect is removed before an ID is tested
SIGNIFICANCE_LEVEL = 0.005  # the probability of keeping an ID that is unrelated to the target
MAX_SORTED_CHANGE_RATIO = 0.05  # class changes between adjacent rows, relative to a shuffled file


@dataclass(frozen=True)
class IdentifierScreening:
    dropped: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def notes(self) -> list[str]:
        return [f"Dropped as an ID: {format_list(self.dropped)}."] if self.dropped else []


def screen_identifiers(
    frame: pd.DataFrame,
    formats: Mapping[str, ColumnFormat],
    y: np.ndarray,
    *,
    categorical: bool,
    keep: Container[str] = (),
) -> IdentifierScreening:
    """Decide, from the training rows in `frame`, which ID columns to drop and which to warn of.

    An ID is dropped if it does not predict `y`, or if it only numbers rows that are sorted by `y`.
    A counter with any other name, such as `cycle`, is always used.
    """
    dropped: list[str] = []
    warnings = []
    for name, values in frame.items():
        if name in keep or formats[name].kind != "number":
            continue
        is_id = is_identifier(values)
        is_sorted = is_counter(values) and _is_sorted(y, categorical)
        if is_id and frame.shape[1] > len(dropped) + 1:
            if is_sorted:
                warnings.append(
                    f"The rows are sorted by the target, so {name!r} leaks it and is not "
                    f"used. If it is a measurement, set `columns: {{{name}: number}}` under `data`."
                )
            if is_sorted or not _is_predictive(frame, name, y, categorical):
                dropped.append(name)
                continue
        if is_sorted:
            warnings.append(
                f"{name!r} counts rows that are sorted by the target, so it leaks the target. "
                "Unless it is a measurement, list it in `data.drop`."
            )
        elif is_id:
            warnings.append(
                f"{name!r} looks like an ID, and is used as a feature. Unless the IDs of new rows "
                "are as predictive, list it in `data.drop`."
            )
    return IdentifierScreening(dropped, warnings)


def split_camel_case(name: str) -> str:
    """Return `name` with a space between its words, as in `order Id`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)


def is_identifier(values: pd.Series) -> bool:
    """Return True for nearly distinct integers that have the name or the length of an ID."""
    if not _has_leading_integers(values):
        return False
    name = split_camel_case(str(values.name))
    if not ID_NAME.fullmatch(name):
        low, high = float(values.min()), float(values.max())
        suffixed = low >= MIN_SUFFIXED_ID and ID_SUFFIX.fullmatch(name)
        fixed_length = low >= MIN_UNNAMED_ID and int(np.log10(low)) == int(np.log10(high))
        if not suffixed and (not fixed_length or TIMESTAMP_NAME.fullmatch(name)):
            return False
    return values.nunique() > MIN_DISTINCT_FRACTION * len(values)


def is_counter(values: pd.Series) -> bool:
    """Return True for increasing integers with a typical step of 1, allowing for held-out rows."""
    if not _has_leading_integers(values) or not values.is_monotonic_increasing:
        return False
    steps = np.diff(values.to_numpy(float))
    return bool(steps.min() == 1 and np.median(steps) <= 2)


def _has_leading_integers(values: pd.Series) -> bool:
    if len(values) < MIN_ROW_COUNT or values.dtype.kind not in "iuf":
        return False
    return not (values.to_numpy()[:50] % 1 != 0).any()


def _is_sorted(y: np.ndarray, categorical: bool) -> bool:
    """Return True if numbers are monotonic, or if each class forms one or a few blocks."""
    steps = np.diff(y)
    if not categorical:
        return bool((steps >= 0).all() or (steps <= 0).all())
    fractions = np.unique(y, return_counts=True)[1] / len(y)
    shuffled_changes = len(steps) * (1 - fractions @ fractions)
    extra_changes = np.count_nonzero(steps) - (len(fractions) - 1)
    return bool(extra_changes <= MAX_SORTED_CHANGE_RATIO * shuffled_changes)


def _is_predictive(frame: pd.DataFrame, name: str, y: np.ndarray, categorical: bool) -> bool:
    """Return True if ranges of the column `name` differ in the target, by F-tests on ranks.

    The residuals of the other columns reveal a weak effect, and their magnitudes an interaction.
    New rows continue an increasing `id` beyond its training range, so only its trend is of use.
    """
    is_increasing = frame[name].is_monotonic_increasing
    if is_increasing and SAVED_INDEX_NAME.fullmatch(name):
        return False
    trend_only = is_increasing and EXPLICIT_ID_NAME.fullmatch(split_camel_case(name))
    row_indices = sample_row_indices(len(frame), MAX_TESTED_ROWS)
    row_indices = row_indices[np.argsort(frame[name].to_numpy()[row_indices], kind="stable")]
    targets = y[row_indices, None].astype(float)
    if categorical:
        common_classes = pd.Series(y[row_indices]).value_counts().index[:MAX_TESTED_CLASSES]
        targets = (targets == common_classes.to_numpy()).astype(float)
    residuals = compute_linear_residuals(frame.drop(columns=name), row_indices, targets)
    responses = residuals if trend_only else np.hstack([targets, residuals, np.abs(residuals)])
    ranks = pd.DataFrame(responses).rank().to_numpy()
    ranks = (ranks - ranks.mean(0))[:, np.ptp(ranks, axis=0) > 0]
    row_count = len(row_indices)
    p_values = []
    for bin_count in {min(count, row_count // 4) for count in ((2,) if trend_only else BIN_COUNTS)}:
        edges = np.linspace(0, row_count, bin_count + 1).astype(int)
        between = (np.add.reduceat(ranks, edges[:-1]) ** 2 / np.diff(edges)[:, None]).sum(0)
        within = np.maximum((ranks**2).sum(0) - between, 1e-12)
        degrees = bin_count - 1, row_count - bin_count
        p_values += fdtrc(*degrees, between / degrees[0] / (within / degrees[1])).tolist()
    return min(p_values, default=1) * len(p_values) < SIGNIFICANCE_LEVEL


def compute_linear_residuals(
    frame: pd.DataFrame, row_indices: np.ndarray, targets: np.ndarray
) -> np.ndarray:
    """Return `targets`, shape (len(row_indices), output_count), less a linear fit on `frame`."""
    covariates = [np.ones(len(row_indices))]
    for name in sorted(frame)[: min(MAX_COVARIATES, len(row_indices) // 4)]:
        values = frame[name]
        if values.dtype.kind in "iuf":
            numbers = values.to_numpy()[row_indices].astype(float)
            present = numbers[~np.isnan(numbers)]
            if len(present) and (deviation := present.std()):
                covariates.append(np.nan_to_num((numbers - present.mean()) / deviation))
        elif values.dtype == "category":
            codes = values.array.codes[row_indices].astype(int) + 1  # 0 is a missing value
            counts = np.bincount(codes)
            if np.count_nonzero(counts[1:]) < len(row_indices) // 10:
                covariates.append(np.bincount(codes, targets[:, 0])[codes] / counts[codes])
    design = np.column_stack(covariates)
    return targets - design @ np.linalg.lstsq(design, targets)[0]
