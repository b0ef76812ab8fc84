"""Fitting a member on derived features, and on all rows with leave-one-out predictions.

Target encodings and predecessors' outputs can leak the target. Ordinary stacking reuses one set of
out-of-fold predictions, so the training rows' features depend on the validation targets. Here each
fit cross-fits them on its own training rows.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from evorun.data.splits import RowSplit
from evorun.learners.registry import get_family
from evorun.models.pipeline import FeatureStack, FittedModel, Pipeline, Predecessor
from evorun.models.target_encoding import TargetEncoder, center_targets, cross_fit_means
from evorun.robust_statistics import clip_outliers
from evorun.search.edge.fold_fitting import NO_ROWS, FoldDataset, fit_member
from evorun.search.learner_config import LearnerConfig


def fit_stacked(
    data: FoldDataset,
    config: LearnerConfig,
    split: RowSplit,
    *,
    seed: int,
    leave_out: bool = False,
    previous_model: FittedModel | None = None,
) -> tuple[Pipeline, np.ndarray | None]:
    """Return the fitted member, and its leave-one-out predictions if `leave_out`."""
    fit = partial(fit_member, seed=seed, leave_out=leave_out, previous_model=previous_model)
    if not data.is_stacked(config):
        return fit(data, config, split)
    row_indices, validation_indices = split
    stack, x, offset = _fit_stacked_features(data, config, row_indices)
    if not get_family(config.model).is_bagged:  # only these stop early
        validation_indices = NO_ROWS
    if len(validation_indices):
        new_x, new_offset = stack.transform(data.x[validation_indices])
        x, offset = np.concatenate([x, new_x]), np.concatenate([offset, new_offset])
    all_indices = np.append(row_indices, validation_indices)
    target_data, target = data.target_data.select_rows(all_indices), data.target[all_indices]
    if offset.any():
        target_data = replace(target_data, y=target_data.y - offset[:, 0])
        target = target - offset[:, 0] * data.scaling[1]
    levels = data.dense_levels + [0] * (x.shape[1] - len(stack.dense_indices))
    stacked = replace(data, x=x, target_data=target_data, target=target, levels=levels, texts=[])
    if data.directions is not None:
        # Each predecessor is monotone and adds one last column, in which the member must rise.
        directions = np.zeros(x.shape[1], int)
        directions[: len(stack.dense_indices)] = data.directions[stack.dense_indices]
        directions[x.shape[1] - len(stack.predecessors) :] = 1
        stacked = replace(stacked, directions=directions)
    split = np.arange(len(row_indices)), np.arange(len(row_indices), len(all_indices))
    member, left_out = fit(stacked, config, split)
    return replace(member, stack=stack), left_out


def fit_and_predict_left_out(
    data: FoldDataset, config: LearnerConfig, row_indices: np.ndarray, seed: int
) -> tuple[Pipeline, np.ndarray]:
    """Return one fit, and for each row a prediction that is independent of that row's target."""
    inverse: np.ndarray | slice = slice(None)
    if data.originals is not None:  # a left-out row would otherwise be predicted from its copies
        _, firsts, inverse = np.unique(data.originals[row_indices], True, True)
        row_indices = row_indices[firsts]
    sample = data.sample_rows(config, row_indices, seed)
    fitted, left_out = fit_stacked(data, config, (sample, NO_ROWS), seed=seed, leave_out=True)
    output = np.empty((len(row_indices), data.target_data.loss.output_count))
    unseen = np.ones(len(row_indices), bool)
    if left_out is not None:
        unseen = ~np.isin(row_indices, sample)
        output[~unseen] = left_out
    if unseen.any():
        output[unseen] = fitted.predict(data.x[row_indices[unseen]])
    return fitted, output[inverse]


def _fit_stacked_features(
    data: FoldDataset, config: LearnerConfig, row_indices: np.ndarray
) -> tuple[FeatureStack, np.ndarray, np.ndarray]:
    """Return the feature transform, and its cross-fitted features and offsets for `row_indices`."""
    x, target_data = data.x[row_indices], data.target_data.select_rows(row_indices)
    y = target_data.y if target_data.loss.target_quantile is None else clip_outliers(target_data.y)
    means, cross_fitted = [], []
    for feature in data.high_cardinality_features:
        weight, folds = target_data.normalized_weights * len(x), data.inner_folds[row_indices]
        targets = center_targets(target_data.loss.encode_targets(y), weight)
        codes, level_count = x[:, feature], data.levels[feature]
        table, row_means = cross_fit_means(codes, level_count, targets, weight=weight, folds=folds)
        means.append(TargetEncoder(feature, table))
        cross_fitted.append(row_means)
    predecessors, outputs = [], []
    for source, carries in config.edges:
        fit, output = _fit_predecessor(data, source, row_indices)
        limits = np.quantile(fit.predict_units(x), [0, 1], axis=0) if carries == "units" else None
        predecessors.append(Predecessor(fit, carries, limits))
        outputs.append(output)
    stack = FeatureStack(data.dense_features, means, predecessors)
    return stack, *stack.join_features(x, cross_fitted, outputs)


def _fit_predecessor(
    data: FoldDataset, source: LearnerConfig, row_indices: np.ndarray
) -> tuple[Pipeline, np.ndarray]:
    """Return the fit of `source`, and its predictions for `row_indices`, cross-fitted if needed."""
    # The seed ignores the successor, so a mutated member keeps its parent's predecessors.
    seed = data.derive_seed(source, int(row_indices.sum()))

    def fit_subset(subset: np.ndarray) -> Pipeline:
        sample = data.sample_rows(source, subset, seed)
        return fit_stacked(data, source, (sample, NO_ROWS), seed=seed)[0]

    if data.can_leave_one_out(source):
        return fit_and_predict_left_out(data, source, row_indices, seed)
    full_fit = fit_subset(row_indices)
    folds = data.inner_folds[row_indices]
    if data.is_low_capacity(source) or not np.ptp(folds):
        return full_fit, full_fit.predict(data.x[row_indices])
    output = np.empty((len(row_indices), data.target_data.loss.output_count))
    for fold in np.unique(folds):
        fit = fit_subset(row_indices[folds != fold])
        output[folds == fold] = fit.predict(data.x[row_indices[folds == fold]])
    return full_fit, output
