"""Converts a target with `data.exposure` to a rate, and fits how its intervals scale."""

from dataclasses import replace

import numpy as np
import pandas as pd
lazy from scipy.optimize import brentq

from evorun.errors import InputError
from evorun.learners.external_estimator import ExternalEstimatorLearner
from evorun.models.count_distribution import CountDistribution
from evorun.models.exposure import Exposure, ExposureData
from evorun.models.residual_scale import NOMINAL_LEVEL, TAIL_PROBABILITY
from evorun.models.trainer_protocol import Dataset, TrainingResult

# From a sum of independent units of exposure to an error that is all in the rate.
WIDTH_POWERS = (0.5, 0.625, 0.75, 0.875, 1.0)
MAX_FITTED_ROWS = 10_000  # ample for two parameters
# A rate's relative variance is about the model's parameter count over the count of training events.
# Small counts cannot reveal it, but it dominates at a far larger exposure.
RATE_PARAMETER_COUNT = 10
# A count distribution is rejected if a tail's frequency differs from its own by both of these.
MAX_TAIL_ERROR = 0.015
MAX_TAIL_Z_SCORE = 3.0


def convert_to_rates(dataset: Dataset, typed: pd.DataFrame, name: str | None) -> Dataset:
    """Return `dataset` with the target per unit of the column `name` of `typed`, if it is set."""
    if name is None:
        return dataset
    target_data, key = dataset.target_data, ("data", "exposure")
    if (power := target_data.loss.scale_power) is None:
        message = f"metric {dataset.metric!r} does not scale with `data.exposure`. Use poisson"
        raise InputError(message, ("metric",), code="invalid_metric")
    for model, instance in (dataset.estimator_instances or {}).items():
        learner = ExternalEstimatorLearner(instance, {})
        if learner.is_fitted or learner.is_pipeline:
            message = (
                f"{model} is a pipeline or a fitted estimator, which would read {name!r} as a "
                "feature, so predictions would not be proportional to it. Remove it or `exposure`"
            )
            raise InputError(message, key, code="exposure_with_raw_member")
    column = Exposure(name, dataset.formats[name])
    try:
        values = column.read_values(typed)
    except InputError as error:
        raise error.with_default_key(key) from None
    row_weight = 1.0 if target_data.weight is None else target_data.weight
    if dataset.frame.columns.empty:
        rate = np.average(target_data.y / values, weights=values * row_weight)
        message = (
            f"the table has no feature column beside `exposure` {name!r}, so there is no model to "
            f"search for. The target's overall rate is {rate:.4g} per unit of {name!r}"
        )
        raise InputError(message, key, code="no_features")
    rates = replace(target_data, y=target_data.y / values, weight=values**power * row_weight)
    exposure = ExposureData(column, values, target_data.y, target_data.weight)
    return replace(dataset, target_data=rates, exposure=exposure)


def fit_exposure(dataset: Dataset, result: TrainingResult) -> Exposure | None:
    """Return the exposure column, with interval parameters fitted to the validation rows."""
    if dataset.exposure is None:
        return None
    column = replace(
        dataset.exposure.column,
        reference=float(np.average(dataset.exposure.values, weights=dataset.exposure.weight)),
        nonnegative=bool(dataset.exposure.y.min() >= 0),
    )
    if not len(result.validation_indices):
        return column
    sample = np.random.default_rng(0).permutation(len(result.validation_indices))[:MAX_FITTED_ROWS]
    rows = dataset.exposure.select_rows(result.validation_indices[sample])
    y, point = rows.y, result.out_of_fold[sample, 0] * rows.values
    weights = (
        np.full(len(y), 1 / len(y)) if rows.weight is None else rows.weight / rows.weight.sum()
    )
    has_means = column.nonnegative and dataset.target_data.loss.estimates_mean
    if has_means and not (dataset.exposure.y % 1).any():
        min_rate_variance = RATE_PARAMETER_COUNT / max(1.0, dataset.exposure.y.sum())
        counts = CountDistribution.from_counts(y, point, weights, min_rate_variance)
        if _has_calibrated_tails(counts, y, point, weights):
            return replace(column, counts=counts)
    width_power = _select_width_power(np.abs(y - point), rows.values / column.reference, weights)
    zero_scale = _fit_zero_scale(y, point, weights) if column.nonnegative else 0.0
    return replace(column, width_power=width_power, zero_scale=zero_scale)


def rescale_residuals(dataset: Dataset, result: TrainingResult, column: Exposure | None) -> Dataset:
    """Return `dataset` with each validation residual as it would be at the reference exposure.

    Intervals that are fitted to it cover the fraction of the rows, not that of the exposure.
    """
    if dataset.exposure is None or column is None:
        return dataset
    indices, rate = result.validation_indices, result.out_of_fold[:, 0]
    rows, y = dataset.exposure.select_rows(indices), dataset.target_data.y.copy()
    y[indices] = rate + (rows.y - rate * rows.values) / column.compute_width_factor(rows.values)
    target_data = replace(dataset.target_data, y=y, weight=dataset.exposure.weight)
    return replace(dataset, target_data=target_data)


def _has_calibrated_tails(
    counts: CountDistribution, y: np.ndarray, point: np.ndarray, weights: np.ndarray
) -> bool:
    """Return True if `y` is below and above the nominal interval as often as `counts` implies."""
    lower, upper = counts.compute_quantiles(point, NOMINAL_LEVEL)
    for limit in (lower, upper + 1):
        probability = counts.compute_probability_below(limit, point)
        deviation = np.sqrt(weights**2 @ (probability * (1 - probability)))
        error = abs(weights @ ((y < limit) - probability))
        if not error <= max(MAX_TAIL_ERROR, MAX_TAIL_Z_SCORE * deviation):
            return False
    return True


def _select_width_power(errors: np.ndarray, exposure: np.ndarray, weights: np.ndarray) -> float:
    """Return the power of `exposure` that maximizes the Laplace likelihood of `errors`."""
    relative = exposure / np.exp(weights @ np.log(exposure))
    if np.allclose(relative, 1):
        return WIDTH_POWERS[-1]  # unidentified, so the widest for a larger exposure
    return min(WIDTH_POWERS, key=lambda power: weights @ (errors / relative**power))


def _fit_zero_scale(y: np.ndarray, point: np.ndarray, weights: np.ndarray) -> float:
    """Return the s at which exp(-`point` / s) averages to the fraction of zeros; 0 if it is low."""
    zero_fraction, point = weights @ (y == 0), np.maximum(point, 0)
    if zero_fraction <= TAIL_PROBABILITY or not point.any():
        return 0.0

    def compute_excess(log_scale: float) -> float:
        return weights @ np.exp(-point / np.exp(log_scale)) - zero_fraction

    low, high = np.log(weights @ point) + np.array([-20, 20])
    if compute_excess(low) >= 0:  # the zeros are predicted exactly
        return 0.0
    return float(np.exp(high if compute_excess(high) <= 0 else brentq(compute_excess, low, high)))
