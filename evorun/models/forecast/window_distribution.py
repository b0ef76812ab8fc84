"""The predictive distribution of a batch of windows, with the bounds that each window has kept."""

from collections.abc import Callable
from dataclasses import replace
from statistics import NormalDist

import numpy as np

from evorun.models.forecast import windows
from evorun.models.forecast.distribution import Distribution
from evorun.models.forecast.error_model import (
    GROUP_COLUMN,
    ErrorModel,
    compute_error_features,
    compute_max_error,
)
from evorun.models.forecast.step_correlation import GROUPS, GROWTH_EXPONENTS
from evorun.models.forecast.window_batch import WindowBatch

MIN_COUNT_VALUES = 8  # whole numbers, from which a series is taken for a count
MIN_BOUND_VALUES = 24  # needed to infer a direction, or that a series is never positive
MIN_RISE_FRACTION = 0.2  # of a running total's steps; a rarer change is a level shift
MIN_SATURATIONS = 4  # separate returns to one extreme value, which make it a bound
POISSON_MEDIAN_OFFSET = 1 / 6  # a small count's median is about its mean minus this, rounded
SPARSE_SPAN = 10  # steps, of the shorter moving average
SPARSE_LEVEL_WEIGHT = 0.75
SIZE_COUNT = 200  # quantiles that represent a sparse series' positive values
SIZE_SCORES = np.array([NormalDist().inv_cdf((i + 0.5) / SIZE_COUNT) for i in range(SIZE_COUNT)])
SIZE_PRIOR_COUNT = 2.0  # the strength of the prior on their variation, in positive values
SIZE_PRIOR_VARIATION = 0.1  # a squared coefficient of variation
MAX_SIZE_VARIATION = 3.0  # up to which the Wilson-Hilferty approximation holds


def build_distribution(
    errors: ErrorModel,
    batch: WindowBatch,
    point: np.ndarray,
    extend_steps: Callable[[np.ndarray, int], np.ndarray],
) -> Distribution:
    """Return the distribution around `point`, which is the forecast before `batch.restore`.

    `extend_steps` continues an array past the trained steps.
    """
    step = np.arange(1, batch.step_count + 1)
    trained = step[: batch.layout.step_count]
    features = compute_error_features(batch, np.tile(trained, (len(point), 1)))
    scale = errors.predict_scale(features) * errors.compute_drift_factor(features)
    scale = extend_steps(scale * batch.unit[:, None], batch.step_count)
    scale *= np.sqrt(np.maximum(step / len(trained), 1))  # as for a random walk
    sparsity, is_mean = batch.sparsity, not batch.layout.predicts_median
    if errors.is_legacy and not is_mean:
        point = sparsity.round_counts(sparsity.compute_medians(point))
    distribution = replace(
        Distribution.from_scale(errors, batch.restore(point), scale * batch.factor),
        is_mean=is_mean,
        max_error=compute_max_error(batch, point) * batch.factor,
        sparse_mean=batch.anchor_mean,
        floor=batch.floor[:, 0],
        group=features[:, 0, GROUP_COLUMN].astype(int),
    )
    if errors.is_legacy:
        return _add_sizes(distribution, sparsity.is_sparse, sparsity.positive_values)

    distribution = apply_support(_add_missing_history(distribution, batch), batch.observed)
    center = distribution.center
    if is_mean:
        distribution = distribution.with_mean(center)
    else:
        center = center - POISSON_MEDIAN_OFFSET * sparsity.has_counts[:, None]
        center, sparse_mean = distribution.clip_values(center), _estimate_sparse_mean(batch)
        distribution = replace(distribution, center=center, sparse_mean=sparse_mean)
    is_sparse = sparsity.is_sparse & (batch.observed > 0).any(1)
    values = batch.observed[is_sparse]
    sizes = _smooth_sizes(np.where(values > 0, values, np.nan), distribution.is_count[is_sparse])
    return _add_sizes(distribution, is_sparse, sizes)


def _estimate_sparse_mean(batch: WindowBatch) -> np.ndarray:
    """Return the mean of sparse windows, for a model whose members forecast medians.

    The smoothers' trends and seasons are mostly noise there, so a level gets most of the weight.
    That moves from a long average to a short one as far as they differ by more than chance.
    """
    mean, rows = batch.anchor_mean.copy(), batch.sparsity.is_sparse
    values, ages = batch.values[rows], np.arange(batch.values.shape[1])[::-1]
    is_present = ~np.isnan(values)
    ages = np.maximum(ages - is_present[:, ::-1].argmax(1)[:, None], 0)

    def compute_average(samples: np.ndarray, span: np.ndarray | float) -> np.ndarray:
        weights = np.exp(-ages / span) * is_present
        return np.nansum(samples * weights, 1, keepdims=True) / weights.sum(1, keepdims=True)

    long_span = np.maximum(SPARSE_SPAN, batch.value_count[rows, None] / 3)
    short, long = compute_average(values, SPARSE_SPAN), compute_average(values, long_span)
    noise = compute_average((values - long) ** 2, long_span) / (2 * SPARSE_SPAN) + 1e-300
    level = short + (long - short) * noise / (1.5 * noise + (long - short) ** 2)
    mean[rows] += SPARSE_LEVEL_WEIGHT * (level - mean[rows])
    return np.maximum(batch.restore(mean), 0)


def _add_missing_history(distribution: Distribution, batch: WindowBatch) -> Distribution:
    """Widen the distribution of a window that ends in a gap, and of a new series."""
    step, group = np.arange(1, batch.step_count + 1), distribution.group
    gap = np.isnan(batch.values[:, ::-1]).argmin(1)[:, None]
    scale = distribution.scale * (1 + gap / step) ** np.take(GROWTH_EXPONENTS, group)[:, None]
    spread = batch.level_spread[:, 0]
    is_new = spread * np.abs(distribution.center).mean(1) > scale.mean(1)
    group = np.where(is_new, GROUPS.index("random_walk"), group)
    return replace(distribution, scale=scale, level_spread=spread, group=group)


def apply_support(distribution: Distribution, values: np.ndarray) -> Distribution:
    """Return `distribution` limited to the kind of values in the windows `values`."""
    count, last = (~np.isnan(values)).sum(1), windows.get_last_value(values)[:, 0]
    low, high = np.fmin.reduce(values, 1), np.fmax.reduce(values, 1)
    is_long = count >= MIN_BOUND_VALUES
    floor = np.where(_is_saturated(-values, -low), low, distribution.floor)
    ceiling = np.where(is_long & (high <= 0) & (low < 0), 0, np.inf)
    if (shared_ceiling := distribution.errors.ceiling) is not None:
        ceiling = np.where(high <= shared_ceiling, np.minimum(ceiling, shared_ceiling), ceiling)
    ceiling = np.where(_is_saturated(values, high), high, ceiling)

    direction = np.zeros(len(values), int)
    changes = np.diff(values)
    for sign, extreme in ((1, np.fmax), (-1, np.fmin)):
        is_moving = (sign * changes > 0).sum(1) >= MIN_RISE_FRACTION * count
        rows = np.flatnonzero(is_long & is_moving & ~(sign * changes < 0).any(1))
        records = extreme.accumulate(values[rows], axis=1)  # also compares across gaps
        direction[rows[~(sign * values[rows] < sign * records).any(1)]] = sign
    distribution = replace(
        distribution,
        floor=np.where(direction > 0, last, floor),
        ceiling=np.where(direction < 0, last, ceiling),
        direction=direction,
        is_count=(count >= MIN_COUNT_VALUES) & (low >= 0) & ~(np.floor(values) < values).any(1),
    )
    return replace(distribution, center=distribution.clip_values(distribution.center))


def _is_saturated(values: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Return whether each window keeps returning to its maximum `high`, as to a capacity.

    The maximum must be far more frequent than the next value below it, which is not so in the
    tail of a count, and must have been reached in the first half of the window's values.
    """
    is_high = values == high[:, None]
    is_saturated = (is_high[:, 1:] > is_high[:, :-1]).sum(1) >= MIN_SATURATIONS
    values, is_high = values[is_saturated], is_high[is_saturated]
    below = np.fmax.reduce(np.where(is_high, np.nan, values), axis=1, keepdims=True)
    high_count, below_count = is_high.sum(1), (values == below).sum(1)
    is_frequent = high_count - below_count >= 1.5 * np.sqrt(high_count + below_count)
    ranks = (~np.isnan(values)).cumsum(1)
    is_early = (is_high & (2 * ranks <= ranks[:, -1:])).any(1)
    is_saturated[is_saturated] = is_frequent & is_early
    return is_saturated


def _smooth_sizes(positives: np.ndarray, is_count: np.ndarray) -> np.ndarray:
    """Return quantiles of a gamma distribution fitted to each row of NaN-padded `positives`."""
    count = (~np.isnan(positives)).sum(1, keepdims=True)
    mean = windows.compute_mean(positives)[:, None]
    squares = np.nansum((positives / mean - 1) ** 2, 1, keepdims=True)
    variation = (squares + SIZE_PRIOR_COUNT * SIZE_PRIOR_VARIATION) / (count - 1 + SIZE_PRIOR_COUNT)
    ninth = np.minimum(variation, MAX_SIZE_VARIATION) / 9
    sizes = np.maximum(1 - ninth + SIZE_SCORES * np.sqrt(ninth), 0) ** 3
    sizes *= mean / sizes.mean(1, keepdims=True)
    return np.where(is_count[:, None], np.maximum(np.rint(sizes), 1), sizes)


def _add_sizes(distribution: Distribution, is_sparse: np.ndarray, rows: np.ndarray) -> Distribution:
    """`rows` has the sorted, NaN-padded sizes of each sparse origin."""
    counts = np.zeros(len(distribution), int)
    counts[is_sparse] = (~np.isnan(rows)).sum(1)
    starts = counts.cumsum() - counts
    return replace(distribution, sizes=rows[~np.isnan(rows)], size_start=starts, size_count=counts)
