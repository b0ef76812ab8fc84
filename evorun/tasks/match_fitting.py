"""Fits how much a row's exact copies in the training data say about its target.

The search holds copies out together, so its model is tuned for new rows. A matched row gets
`(k * prior + sum of the copies' targets) / (k + copy count)`, where `prior` is the copies'
out-of-fold output. `k` is fitted by predicting each training row from its other copies.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from evorun.data.schema.feature_schema import Schema
from evorun.data.schema.keys import sum_by_level
from evorun.metrics import TargetData
from evorun.models.ensemble import GraphPredictor, Predictor
from evorun.models.exact_matches import ExactMatches, to_row_keys
from evorun.models.intervals import Intervals
from evorun.models.trainer_protocol import Dataset, TrainingResult

PRIOR_WEIGHTS = np.append(1e-12, np.geomspace(1e-3, 30, 19))  # the candidates for `k`, in rows
MIN_RELATIVE_MARGIN = 1e-9  # of the largest target; covers rounding where copies always agree
MIN_REPEATED_ROWS = 20  # distinct rows that have a copy
MIN_UNIQUE_ROWS = 100  # to calibrate intervals on them alone
MIN_Z_SCORE = 2.0  # of the gain over the prior alone, across distinct rows
MAX_CELLS = 5_000_000  # of the encoded table; bounds the fitting time and the model's size


def add_exact_matches(
    predictor: Predictor,
    dataset: Dataset,
    schema: Schema,
    searched: Dataset,
    result: TrainingResult,
) -> Predictor:
    """Return `predictor` with the rows of `dataset` as exact matches, if that lowers the loss.

    `result` is the search on `searched`, whose rows are those of `dataset` or, in a refit, fewer.
    """
    splitter = searched.splitter
    if not isinstance(predictor, GraphPredictor) or splitter.groups is None:
        return predictor
    if splitter.times is not None or len(dataset.frame) * len(schema.features) > MAX_CELLS:
        return predictor
    if schema.directions is not None:  # a lookup is not monotone
        return predictor
    if dataset.target_data.loss.target_quantile not in (None, 0.5):  # the blend is a mean
        return predictor
    if dataset.exposure:  # its intervals depend on each row's exposure
        return predictor
    indices = result.validation_indices
    x, searched_x = dataset.encode_features(schema), searched.encode_features(schema)
    codes = pd.factorize(np.array(to_row_keys(x) + to_row_keys(searched_x), object))[0]
    codes, searched_codes = np.split(codes, [len(x)])
    if pd.Series(splitter.groups).groupby(searched_codes).nunique().max() > 1:
        return predictor  # validation saw matches, so the members already use them
    validation = searched.target_data.select_rows(indices)
    matches = fit_exact_matches(
        x, codes, dataset.target_data, (searched_codes[indices], validation, result.out_of_fold)
    )
    return replace(predictor, exact_matches=matches)


def select_unique_rows(result: TrainingResult, dataset: Dataset) -> TrainingResult:
    """Return `result` with only the validation rows that have no copy, if it has exact matches.

    A new row without a match resembles these. Rows that repeat tend to be easier to predict.
    """
    predictor, groups = result.predictor, dataset.splitter.groups
    if not isinstance(predictor, GraphPredictor) or not predictor.exact_matches:
        return result
    is_unique = ~pd.Series(groups).duplicated(keep=False).to_numpy()[result.validation_indices]
    if is_unique.sum() < MIN_UNIQUE_ROWS:
        return result
    indices, output = result.validation_indices[is_unique], result.out_of_fold[is_unique]
    return replace(result, validation_indices=indices, out_of_fold=output)


def fit_exact_matches(
    x: np.ndarray,
    codes: np.ndarray,
    target_data: TargetData,
    validation: tuple[np.ndarray, TargetData, np.ndarray],
) -> ExactMatches | None:
    """Return None unless copies predict each other's targets better than the model does.

    `codes` numbers the distinct rows of `x` from 0. `validation` holds the codes, the targets and
    the out-of-fold output of the validation rows.
    """
    validation_codes, validation_data, priors = validation
    mean_weight = 1.0 if target_data.weight is None else float(target_data.weight.mean())
    fitted = _fit_prior_weight(validation_codes, validation_data, priors, mean_weight)
    if fitted is None:
        return None
    prior_weight, intervals = fitted
    weight, weighted_targets = _weigh_targets(target_data, mean_weight)
    counts, sums = np.bincount(codes, weight), sum_by_level(codes, weighted_targets)[1]
    weights, offsets = counts / (counts + prior_weight), sums / (counts + prior_weight)[:, None]
    # The final model has seen the copies, so its output would count them twice. It is the prior
    # only of the rows that were never validated.
    known, first = np.unique(validation_codes, return_index=True)
    known, first = known[known < len(counts)], first[known < len(counts)]
    offsets[known] += (1 - weights[known, None]) * priors[first]
    weights[known] = 1
    rows = np.ascontiguousarray(x[np.unique(codes, return_index=True)[1]])
    return ExactMatches(rows, weights, offsets, intervals)


def _fit_prior_weight(
    codes: np.ndarray, target_data: TargetData, priors: np.ndarray, mean_weight: float
) -> tuple[float, Intervals | None] | None:
    """Return `k` and the matched rows' intervals, or None if the gain is not significant."""
    sizes = np.bincount(codes)
    if (sizes > 1).sum() < MIN_REPEATED_ROWS:
        return None
    repeated = np.flatnonzero(sizes[codes] > 1)
    codes, priors = codes[repeated], priors[repeated].astype(float)
    target_data = target_data.select_rows(repeated)
    weight, weighted_targets = _weigh_targets(target_data, mean_weight)
    counts, sums = np.bincount(codes, weight), sum_by_level(codes, weighted_targets)[1]
    other_counts, other_sums = (counts[codes] - weight)[:, None], sums[codes] - weighted_targets

    def predict_left_out(prior_weight: float) -> np.ndarray:
        return (prior_weight * priors + other_sums) / (prior_weight + other_counts)

    def compute_gains(prior_weight: float) -> np.ndarray:
        losses = _compute_row_losses(predict_left_out(prior_weight), target_data)
        return np.bincount(codes, weight * (prior_losses - losses))

    prior_losses = _compute_row_losses(priors, target_data)
    candidates = PRIOR_WEIGHTS
    if target_data.class_count or target_data.loss.has_log_link:  # 0 risks an infinite loss
        candidates = np.maximum(candidates, 1 / (sizes > 1).sum())
    prior_weight = float(max(candidates, key=lambda k: compute_gains(k).sum()))
    gains = compute_gains(prior_weight)
    if gains.sum() <= MIN_Z_SCORE * np.linalg.norm(gains):
        return None
    if target_data.class_count:
        return prior_weight, None
    errors = np.abs(predict_left_out(prior_weight)[:, 0] - target_data.y)
    errors += MIN_RELATIVE_MARGIN * np.abs(target_data.y).max()
    weights = None if target_data.weight is None else target_data.normalized_weights
    return prior_weight, Intervals.from_residuals(errors, weights)


def _weigh_targets(target_data: TargetData, mean_weight: float) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's weight in units of `mean_weight`, and its target times that weight."""
    y, weight = target_data.y, target_data.weight
    weight = np.ones(len(y)) if weight is None else weight / mean_weight
    return weight, weight[:, None] * target_data.loss.encode_targets(y)


def _compute_row_losses(output: np.ndarray, target_data: TargetData) -> np.ndarray:
    """Return the search's loss per row, for `output` in the target's units."""
    loss = target_data.loss
    targets = loss.encode_targets(target_data.y)
    if not loss.is_classification:
        scale = loss.compute_scaling(target_data.y, target_data.normalized_weights)[1]
        output, targets = output / scale, targets / scale
    if loss.is_classification or loss.has_log_link:
        output = np.log(np.maximum(output, 1e-12))
    return loss.compute_loss(output, targets)
