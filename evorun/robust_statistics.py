"""Weighted quantiles, and statistics that a few extreme values cannot dominate."""

import numpy as np

MAX_MAGNITUDE_RATIO = 50.0  # times the median magnitude: the most that one value adds to the mean
# A value is an outlier if it lies this many times as far from the median as the next nearer one.
OUTLIER_DISTANCE_RATIO = 8.0
ISOLATED_FRACTION = 0.005  # of the values at each end; at least one
MIN_INLIER_COUNT = 5  # values other than the median; fewer do not define a range


def compute_quantile(values: np.ndarray, quantile: float, weight: np.ndarray | None) -> float:
    """Return the smallest value whose cumulative `weight` fraction reaches `quantile`."""
    return float(np.quantile(values, quantile, weights=weight, method="inverted_cdf"))


def compute_robust_scale(deviations: np.ndarray, weight: np.ndarray | None) -> float:
    """Return the weighted mean of |deviations|, each capped at a multiple of their median."""
    magnitudes = np.abs(deviations)
    nonzero_weight = (magnitudes > 0) * (1.0 if weight is None else weight)
    if not nonzero_weight.any():
        return 0.0
    cap = MAX_MAGNITUDE_RATIO * compute_quantile(magnitudes, 0.5, nonzero_weight)
    return float(np.average(np.minimum(magnitudes, cap), weights=weight))


def compute_group_quantiles(
    groups: np.ndarray, values: np.ndarray, weight: np.ndarray, bounds: tuple[float, float]
) -> np.ndarray:
    """Return each group's weighted quantile function, averaged between the two `bounds`.

    `groups` holds indices from 0, with none absent. The result has shape (group_count,).
    """
    order = np.lexsort((values, groups))
    groups = groups[order]
    fractions = weight[order] / np.bincount(groups, weight[order])[groups]
    cumulative = fractions.cumsum() - groups
    overlap = np.clip(cumulative, *bounds) - np.clip(cumulative - fractions, *bounds)
    return np.bincount(groups, overlap * values[order]) / np.bincount(groups, overlap)


def get_quantile_window(quantile: float) -> tuple[float, float]:
    """Return the levels to average over, so that a quantile of few values is continuous."""
    half_width = 0.2 * min(quantile, 1 - quantile)
    return quantile - half_width, quantile + half_width


def find_inlier_range(columns: np.ndarray) -> np.ndarray:
    """Return each column's minimum and maximum without outliers, shape (2, column_count).

    Outliers are a minority that a gap separates from the rest, so a heavy tail has none.
    NaN is ignored, and a column with no other value has the range (0, 0).
    """
    ordered = np.sort(columns.T, axis=1)
    counts = np.count_nonzero(~np.isnan(ordered), axis=1)[:, None]
    medians = np.take_along_axis(ordered, counts // 2, axis=1)
    distances = np.abs(ordered - medians)
    ranked = np.sort(distances, axis=1)
    tie_counts = np.count_nonzero(ranked == 0, axis=1)[:, None]
    min_kept = tie_counts + np.maximum((counts - tie_counts) // 2 + 1, MIN_INLIER_COUNT)
    precedes_jump = ranked[:, 1:] / OUTLIER_DISTANCE_RATIO > ranked[:, :-1]
    precedes_jump &= np.arange(1, len(columns)) >= min_kept
    radius = ranked[:, :-1].min(axis=1, where=precedes_jump, initial=np.inf, keepdims=True)
    is_inlier = distances <= radius
    minimum = ordered.min(axis=1, where=is_inlier, initial=np.inf)
    maximum = ordered.max(axis=1, where=is_inlier, initial=-np.inf)
    return np.where(counts.T > 0, [minimum, maximum], 0.0).astype(float)


def clip_outliers(values: np.ndarray) -> np.ndarray:
    """Clip one-dimensional `values` one inlier range beyond that range, so outliers stay apart."""
    minimum, maximum = find_inlier_range(values[:, None])[:, 0]
    return np.clip(values, 2 * minimum - maximum, 2 * maximum - minimum)


def clip_isolated_outliers(values: np.ndarray) -> np.ndarray:
    """Like `clip_outliers`, but keep a group of outliers large enough to have a quantile."""
    ordered, clipped = np.sort(values), clip_outliers(values)
    count = min(1 + int(ISOLATED_FRACTION * len(values)), len(values) // 2)
    return np.clip(values, min(ordered[count], clipped.min()), max(ordered[~count], clipped.max()))
