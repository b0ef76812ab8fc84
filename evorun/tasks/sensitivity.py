"""Permutation importance and partial dependence from a limited number of predictions.

Rows are sampled with unequal probabilities, and each estimate comes with a bound on its error.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

ERROR_FACTOR = 3.0  # standard errors in a bound, which must hold for many estimates together
PILOT_PAIR_COUNT = 16  # per column, to decide which columns get the remaining predictions
MAX_PAIR_COUNT = 4000
MAX_DONOR_COUNT = 5  # rows whose values one row receives in turn
OFF_GRID_WEIGHT = 3.0  # extra sampling weight of a row whose own value the curve does not cover
MIN_PROBABILITY = 1e-6  # keeps log odds finite


@dataclass(frozen=True)
class PrioritySample:
    """Indices drawn without replacement, and the inclusion probability of each."""

    indices: np.ndarray
    probabilities: np.ndarray

    def estimate_total(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the population total of `values`, shape (..., sample_size), and its variance."""
        expanded = values / self.probabilities
        return expanded.sum(-1), (expanded**2 * (1 - self.probabilities)).sum(-1)


def draw_sample(weights: np.ndarray, size: int) -> PrioritySample:
    """Draw up to `size` indices of positive `weights` by priority sampling.

    A larger `size` gives a superset of the indices.
    """
    priorities = weights / (1 - np.random.default_rng(0).random(len(weights)))
    order = np.argsort(-priorities, kind="stable")[: np.count_nonzero(weights)]
    indices = order[:size]
    if len(order) <= size:
        return PrioritySample(indices, np.ones(len(indices)))
    return PrioritySample(indices, np.minimum(1, weights[indices] / priorities[order[size]]))


def estimate_importance(
    predict: Callable[[np.ndarray], np.ndarray],
    x: np.ndarray,
    output: np.ndarray,
    masks: Sequence[np.ndarray],
    *,
    prediction_count: int,
    is_complete: bool,
) -> tuple[np.ndarray, float]:
    """Return each column's fraction of the mean absolute change in output, and an error bound.

    A column, given as a mask of features, is swapped between pairs of the shuffled rows `x`, whose
    outputs are `output`. `is_complete` says that `x` is the whole population.
    """
    row_count = len(x)
    pair_count = min(MAX_PAIR_COUNT, row_count * min(MAX_DONOR_COUNT, row_count - 1))
    if not pair_count or not masks:
        return np.zeros(len(masks)), 0.0
    shifts, row_indices = np.divmod(np.arange(pair_count), row_count)
    donors = (row_indices + shifts + 1) % row_count
    scale = np.abs(output).max() or 1.0  # divided out, so that squares do not overflow
    output_differences = _normalize_mean(np.abs(output[row_indices] - output[donors]).mean(1))
    weights = [
        _compute_pair_weights(x[:, mask], row_indices, donors) * (1 + output_differences)
        for mask in masks
    ]
    changes = np.full((len(masks), pair_count), np.nan)
    independent_count = pair_count if is_complete else row_count

    def estimate_changes(sizes: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Return each column's mean change and its variance. No pair is predicted twice."""
        samples = list(map(draw_sample, weights, sizes, strict=True))
        pending = np.zeros(changes.shape, bool)
        for column, sample in enumerate(samples):
            pending[column, sample.indices] = True
        columns, pairs = np.nonzero(pending & np.isnan(changes))
        if len(pairs):
            swapped = np.where(np.array(masks)[columns], x[donors[pairs]], x[row_indices[pairs]])
            changes[columns, pairs] = (
                np.abs(predict(swapped) - output[row_indices[pairs]]).mean(1) / scale
            )
        estimates = [
            _estimate_mean(sample, values, weight, independent_count)
            for sample, values, weight in zip(samples, changes, weights, strict=True)
        ]
        means, variances = np.array(estimates).T
        return means, variances

    means, variances = estimate_changes([PILOT_PAIR_COUNT] * len(masks))
    spare_count = max(0, prediction_count - PILOT_PAIR_COUNT * len(masks))
    # Half goes evenly to all columns: a pilot can miss an effect that few rows have.
    allocation = (1 + _normalize_mean(np.sqrt(variances))) / (2 * len(masks))
    means, variances = estimate_changes(
        [PILOT_PAIR_COUNT + int(spare_count * a) for a in allocation]
    )
    if not means.any():
        return means, 0.0
    fractions = means / means.sum()
    other_variances = variances.sum() - variances
    fraction_variances = (1 - fractions) ** 2 * variances + fractions**2 * other_variances
    error = ERROR_FACTOR * np.sqrt(fraction_variances.max()) / means.sum()
    return fractions, min(1.0, float(error))


def _compute_pair_weights(
    features: np.ndarray, row_indices: np.ndarray, donors: np.ndarray
) -> np.ndarray:
    """Return a weight per pair that grows with the distance, and is 0 for equal `features`."""
    first, second = features[row_indices].astype(float), features[donors]
    differs = ((first != second) & ~(np.isnan(first) & np.isnan(second))).any(1)
    return differs * (1 + _normalize_mean(np.nan_to_num(np.abs(first[:, 0] - second[:, 0]))))


def _estimate_mean(
    sample: PrioritySample, values: np.ndarray, weights: np.ndarray, independent_count: int
) -> tuple[float, float]:
    """Return the ratio estimate of the mean of `values`, and its variance.

    The variance adds that of drawing `sample` to that of drawing the pairs themselves.
    """
    if not len(sample.indices):
        return 0.0, 0.0
    sampled, sampled_weights = values[sample.indices], weights[sample.indices]
    ratio = sample.estimate_total(sampled)[0] / sample.estimate_total(sampled_weights)[0]
    mean = ratio * weights.mean()
    sampling_variance = (
        sample.estimate_total(sampled - ratio * sampled_weights)[1] / len(values) ** 2
    )
    pair_variance = max(0.0, sample.estimate_total(sampled**2)[0] / len(values) - mean**2)
    return float(mean), float(sampling_variance + pair_variance / independent_count)


@dataclass(frozen=True)
class PartialDependence:
    """The mean output of a population of rows when one column is set to each point of a grid.

    Each row's known output, shifted along the curve, approximates its output at every point. The
    sample only corrects that approximation, so an additive effect needs few predictions.
    """

    outputs: np.ndarray  # shape (row_count, output_count), with each row's own value
    positions: np.ndarray  # each row's value on the scale of `grid`; NaN if it has none
    grid: np.ndarray  # ascending
    test_row_count: int  # of which the rows are a random sample, or all

    def draw_rows(self, size: int) -> PrioritySample:
        """Draw `size` rows, preferring those whose output or value is unusual."""
        deviations = np.abs(self.outputs - self.outputs.mean(0)).mean(1)
        is_covered = (self.positions >= self.grid[0]) & (self.positions <= self.grid[-1])
        return draw_sample(1 + _normalize_mean(deviations) + OFF_GRID_WEIGHT * ~is_covered, size)

    def estimate_curve(
        self, sample: PrioritySample, sampled_outputs: np.ndarray, output_index: int
    ) -> tuple[np.ndarray, float]:
        """Return one output's curve and an error bound for all of its points.

        `sampled_outputs` has shape (point_count, sample_size, output_count).
        """
        is_probability = self.outputs.shape[1] > 1
        row_outputs = self.outputs[:, output_index]
        scale = 1.0 if is_probability else np.abs(row_outputs).max() or 1.0
        row_outputs, sampled = row_outputs / scale, sampled_outputs[..., output_index] / scale
        link = _compute_log_odds if is_probability else np.asarray
        shifts = np.average(link(sampled), axis=1, weights=1 / sample.probabilities)
        row_shifts = np.nan_to_num(np.interp(self.positions, self.grid, shifts), nan=shifts.mean())
        approximation = link(row_outputs) - row_shifts + shifts[:, None]
        if is_probability:
            approximation = 1 / (1 + np.exp(-approximation))
        residuals = sampled - approximation[:, sample.indices]
        corrections = np.average(residuals, axis=1, weights=1 / sample.probabilities)
        curve = approximation.mean(1) + corrections
        residuals -= corrections[:, None]
        variances = sample.estimate_total(residuals)[1]
        row_count = len(row_outputs)
        spreads = approximation.var(1) + sample.estimate_total(residuals**2)[0] / row_count
        variances = variances / row_count**2 + spreads * (1 / row_count - 1 / self.test_row_count)
        # The error of one more row allows for interactions that are absent from the sample.
        unseen = row_outputs.std() * (1 / len(sample.indices) - 1 / row_count)
        error = scale * ERROR_FACTOR * np.sqrt(variances.max() + unseen**2)
        return np.clip(curve, 0, 1) if is_probability else scale * curve, float(error)


def _compute_log_odds(probabilities: np.ndarray) -> np.ndarray:
    clipped = np.clip(probabilities, MIN_PROBABILITY, 1 - MIN_PROBABILITY)
    return np.log(clipped / (1 - clipped))


def _normalize_mean(values: np.ndarray) -> np.ndarray:
    """Scale non-negative `values` to a mean of 1. Zeros stay zeros."""
    return values / (values.mean() or 1.0)
