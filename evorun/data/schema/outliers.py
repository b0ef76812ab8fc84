"""Detect sentinel codes such as -999 and isolated outliers, and add indicator features for them.

A detected value may be real, so it is never removed. In a feature, it would dominate the scale in
every learner that standardizes. So the main feature takes the median there, and an indicator marks
the value. This is invertible on the training values, and keeps a code distinct from a missing
value.
"""

import math
import re
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import pandas as pd

from evorun.data.parsers.date_parser import get_date_part
from evorun.data.schema.converters import is_sentinel_date
from evorun.data.schema.feature_schema import Column, Schema

# Codes that loggers, surveys and file formats write: nines, and the ends of integer types.
SENTINEL_CODE = re.compile(
    r"9{2,}(\.9+)?|9{2,}[78]|8{3,}|7{3,}|6{3,}|3276[78]|65535|214748364[78]|4294967295"
)
MAX_OUTLIERS = 5  # distinct values per column
MIN_INLIERS = 10
# Minimum distances from the median, in multiples of the largest distance of the other values:
NEGATIVE_CODE_DISTANCE = 3  # a repeated -999, or -1 among positive values: never a cap
CODE_DISTANCE = 5  # a code such as 999. Among ages it has 18; the US census' capped 99999 has 2.4.
ISOLATED_DISTANCE = 10  # any other value that occurs once, or a code among mostly zeros
EXTREME_DISTANCE = 1000  # for any tail; a nearer repeated value may be a fixed fee
MAX_EXTREME_FRACTION = 0.1  # rows of such a value per other row; with more it is a level
MIN_FILL_VALUE = 1e20  # such as NetCDF's 9.97e36, which may fill any fraction of the rows
SHIFT_ROWS = 2  # the last rows: if they are all far above the rest, the level has moved
TAIL_ROWS = 20  # from which the weight of a tail is estimated
ISOLATED_P_VALUE = 1e-3  # the probability of flagging a real value of that tail
EXTREME_P_VALUE = 0.01  # the same beyond EXTREME_DISTANCE, so that a short column suffices
MIN_TREND_T_STATISTIC = 4  # of the rank correlation between a column and the target


@dataclass(frozen=True)
class Outliers:
    codes: list[float]
    isolated: list[float]

    @property
    def values(self) -> list[float]:
        return sorted(self.codes + self.isolated)


def find_outliers(values: np.ndarray) -> Outliers:
    """Return the nonzero values that lie far from all others, beyond what a heavy tail explains."""
    sorted_values = np.sort(values.astype(float, copy=False))
    sorted_values = sorted_values[: sorted_values.searchsorted(np.nan)]
    codes: list[float] = []
    isolated: list[float] = []
    if not _can_have_outliers(sorted_values):
        return Outliers(codes, isolated)
    while len(sorted_values) > MIN_INLIERS and len(codes) + len(isolated) < MAX_OUTLIERS:
        candidates = _find_end_codes(sorted_values) or _find_isolated_values(sorted_values)
        if not candidates:
            break
        for value in candidates:
            if is_sentinel(value) or np.count_nonzero(sorted_values == value) > 1:
                codes.append(value)
            else:
                isolated.append(value)
        sorted_values = sorted_values[~np.isin(sorted_values, candidates)]
    others = [value for value in codes + isolated if not is_sentinel(value)]
    if others and min(others) > 0 and np.isin(values[-SHIFT_ROWS:], others).all():  # a level shift
        return Outliers(sorted(filter(is_sentinel, codes)), [])
    return Outliers(sorted(codes), sorted(isolated))


def _can_have_outliers(sorted_values: np.ndarray) -> bool:
    """Screen out most columns: an outlier needs a few dominant spacings, or a negative code."""
    spacings = np.diff(sorted_values)
    if np.count_nonzero(spacings) < 2:
        return False
    spacings.sort()
    minimum = float(sorted_values[0])
    has_negative_code = minimum < 0 and is_sentinel(minimum)
    return 2 * spacings[-MAX_OUTLIERS:].sum() > spacings.sum() or has_negative_code


def is_sentinel(value: float) -> bool:
    """Return True if `value` has the digits of a sentinel code, such as -999."""
    return bool(SENTINEL_CODE.fullmatch(f"{abs(value):.15g}"))


def _find_end_codes(sorted_values: np.ndarray) -> list[float]:
    """Return a code at either end, with the codes and single values beyond it."""
    for end in (-1, 0):
        inliers = sorted_values
        candidates: list[float] = []
        while len(candidates) < MAX_OUTLIERS:
            value = float(inliers[end])
            start = inliers.searchsorted(value)
            stop = inliers.searchsorted(value, "right")
            inliers = inliers[:start] if end else inliers[stop:]
            if value == 0 or len(inliers) < MIN_INLIERS or inliers[0] == inliers[-1]:
                break
            candidates.append(value)
            if _is_code(value, inliers, row_count=int(stop - start)):
                return candidates
            if stop - start > 1 and not is_sentinel(value):
                break
    return []


def _is_code(value: float, inliers: np.ndarray, row_count: int) -> bool:
    """Return True if `value`, beyond one end of the sorted `inliers`, is a missing-value code."""
    has_sentinel_digits = is_sentinel(value)
    if not has_sentinel_digits and row_count == 1:
        return False
    is_only_negative = value < 0 <= inliers[0]
    if has_sentinel_digits and is_only_negative:
        return True
    low, median, high = inliers[[len(inliers) // 10, len(inliers) // 2, len(inliers) * 9 // 10]]
    nearest = inliers[-1] if value > median else inliers[0]
    spread = max(abs(nearest - median), (high - low) / 2) or inliers[-1] - inliers[0]
    distance = abs(value - median) / spread
    if has_sentinel_digits and row_count > 1 and value < 0:
        return distance > NEGATIVE_CODE_DISTANCE
    if has_sentinel_digits:
        return distance > (CODE_DISTANCE if median or value < 0 else ISOLATED_DISTANCE)
    is_frequent = row_count > MAX_EXTREME_FRACTION * len(inliers)
    if is_frequent and not is_only_negative and abs(value) < MIN_FILL_VALUE:
        return False
    if distance <= (NEGATIVE_CODE_DISTANCE if is_only_negative else EXTREME_DISTANCE):
        return False
    return bool(median and np.count_nonzero(np.diff(inliers)) >= MIN_INLIERS)


def _find_isolated_values(sorted_values: np.ndarray) -> list[float]:
    """Return single values beyond a spacing that the tail of the others cannot explain.

    In a Pareto tail, i * log(d_i / d_(i+1)) of the sorted distances d is exponential with one mean
    for all i (Renyi). So one such spacing L, beside the sum S of the next m, has the p-value
    (1 + L / S) ** -m for any tail index.
    """
    size = TAIL_ROWS + MAX_OUTLIERS + 1
    ends = np.append(sorted_values[:size], sorted_values[size:][-size:])
    distances = np.abs(ends - sorted_values[len(sorted_values) // 2])
    order = np.argsort(-distances)[: min(size, len(sorted_values) * 3 // 4)]
    order = order[distances[order] > 0]
    spacings = -np.diff(np.log(distances[order]))
    for count in np.flatnonzero(spacings[:MAX_OUTLIERS] > np.log(ISOLATED_DISTANCE))[::-1] + 1:
        candidates = ends[order[:count]]
        tail = spacings[count : count + TAIL_ROWS]
        if len(tail) < MIN_INLIERS / 2 or len(set(candidates)) < count or not candidates.all():
            continue
        spread = tail @ np.arange(1, len(tail) + 1)
        p_value = (spread / (spread + spacings[count - 1])) ** len(tail)
        is_extreme = spacings[count - 1] > np.log(EXTREME_DISTANCE)
        if p_value < (EXTREME_P_VALUE if is_extreme else ISOLATED_P_VALUE):
            return sorted(candidates.tolist())
    return []


def add_outlier_indicators(
    schema: Schema,
    frame: pd.DataFrame,
    y: np.ndarray | None,
    previous: Schema | None = None,
    *,
    only_codes: bool = False,
) -> Schema:
    """Return `schema` with indicators learned from `frame`. `y` is None for a class target.

    In a refit, `previous` is the schema of the search. Each value that it saw keeps its encoding,
    since the model's structure was chosen for it. `only_codes` omits all but codes such as -999.
    """
    previous_columns = {column.name: column for column in previous.columns} if previous else {}
    columns = []
    for column in schema.columns:
        if column.format.kind == "number" and not column.direction:  # `fill` breaks the order
            numbers = frame[column.name].to_numpy(float)
            outliers = [v for v in _select_outliers(numbers, y) if is_sentinel(v) or not only_codes]
            column = _add_number_indicators(
                column, numbers, outliers, previous_columns.get(column.name)
            )
        elif column.format.kind == "date":
            column = _add_date_indicators(column, frame[column.name].to_numpy("M8[us]"))
        columns.append(column)
    return replace(schema, columns=columns)


def _add_number_indicators(
    column: Column, numbers: np.ndarray, outliers: list[float], previous: Column | None
) -> Column:
    if previous:
        outliers = [value for value in outliers if not previous.low <= value <= previous.high]
    if previous and previous.outliers:
        low, high = previous.limits
        beyond_limits = np.unique(numbers[(numbers < low) | (numbers > high)])
        if len(beyond_limits) <= 2 * MAX_OUTLIERS:  # more are a tail or a new level
            outliers += beyond_limits.tolist()
    if not outliers:
        return column
    inliers = numbers[~np.isin(numbers, outliers) & ~np.isnan(numbers)]
    column = replace(column, low=float(inliers.min()), high=float(inliers.max()))
    return _add_thresholds(column, sorted(set(outliers)), inliers)


def _select_outliers(numbers: np.ndarray, y: np.ndarray | None) -> list[float]:
    """Return the outliers of `numbers`, except on a side where `y` shows them to be measured."""
    if not (outliers := find_outliers(numbers).values):
        return []
    is_outlier = np.isin(numbers, outliers)
    is_inlier = ~is_outlier & ~np.isnan(numbers)
    median = np.median(numbers[is_inlier])
    for sign in (-1, 1):
        side = is_outlier & (sign * (numbers - median) > 0)
        if y is None or not side.any() or (sign < 0 and is_sentinel(numbers[side].min())):
            continue
        if _is_on_trend(sign * numbers[is_inlier], y[is_inlier], float(np.median(y[side]))):
            is_outlier &= ~side
    return np.unique(numbers[is_outlier]).tolist()


def _add_date_indicators(column: Column, times: np.ndarray) -> Column:
    is_outlier = is_sentinel_date(times)
    if not is_outlier.any():
        return column
    days = get_date_part(times, "days")
    inliers = days[~is_outlier & ~np.isnat(times)]
    if not len(inliers):
        return column
    ends = {float(days[is_outlier].min()), float(days[is_outlier].max())}
    one_per_side = {value > inliers[0]: value for value in sorted(ends)}
    return _add_thresholds(column, sorted(one_per_side.values()), inliers)


def _is_on_trend(x: np.ndarray, y: np.ndarray, outlier_y: float) -> bool:
    """Return True if `outlier_y`, at an outlier above all `x`, extends the trend of `y` in `x`.

    The outlier is then a measurement, and the unchanged column predicts it best.
    """
    if y.min() <= outlier_y <= y.max() or not np.ptp(y):
        return False
    correlation = np.corrcoef(pd.Series(x).rank(), pd.Series(y).rank())[0, 1]
    standard_error = math.sqrt(max(0, 1 - correlation**2) / (len(y) - 2))
    return bool(np.sign(outlier_y - y[0]) * correlation > MIN_TREND_T_STATISTIC * standard_error)


def _add_thresholds(column: Column, outliers: list[float], inliers: np.ndarray) -> Column:
    low, high = float(inliers.min()), float(inliers.max())
    below = [*(value for value in outliers if value < low), low]
    above = [high, *(value for value in outliers if value > high)]
    thresholds = [_round_midpoint(*bounds) for bounds in (*pairwise(below), *pairwise(above))]
    fill = float(np.quantile(inliers, 0.5, method="lower"))
    return replace(column, outliers=below[:-1] + above[1:], thresholds=thresholds, fill=fill)


def _round_midpoint(low: float, high: float) -> float:
    """Return a number with few digits near the midpoint, since formulas print it."""
    return round((low + high) / 2, -math.floor(math.log10((high - low) / 2)))
