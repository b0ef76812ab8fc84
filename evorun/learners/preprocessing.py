"""Fitting the transforms that turn encoded features and the target into a learner's input."""

import itertools
from dataclasses import replace
from typing import NamedTuple

import numpy as np
lazy from scipy.linalg import cho_solve, lapack

from evorun.learners.learner import ProblemSize, TrainingSet, is_wide
from evorun.losses import Poisson, SquaredError
from evorun.metrics import TargetData
from evorun.models import transforms as steps
from evorun.models.distances import compute_mean_squared_distance, compute_squared_distances
from evorun.models.transforms import Transform, apply_transforms, to_float32
from evorun.robust_statistics import find_inlier_range

PREPROCESSING_STYLES = {
    "raw": "unchanged, with missing values and category codes",
    "pairs": "raw, plus a few sums, differences, products or ratios of two numeric columns",
    "plain": "missing values imputed and flagged, categories one-hot encoded",
    "standard": "plain, with numbers standardized and their tails compressed",
    "range": "plain, with numbers scaled by their range",
    "rank": "plain, with numbers mapped to a normal distribution",
    "steps": "standard, plus ramps between the quantiles of each number",
    "whiten": "standard, decorrelated within the classes",
    "relevance": "standard, with each column scaled by its relevance to the target",
    "metric": "standard, with each direction scaled by its relevance to the target",
    "pca": "the principal components of range",
    "gradients": "the principal components of an image's pooled gradient directions",
}
LEARNED_METRICS = ("relevance", "metric")
SUPERVISED_STYLES = ("pairs", "whiten", *LEARNED_METRICS)
PCA_STYLES = ("pca", "gradients")
RAW_STYLES = ("raw", "pairs")

MAX_ONE_HOT = 40  # the most frequent levels of a category; the others are all zeros
RAMP_COUNT = 8  # per numeric column under `steps`
RANK_KNOTS = 65  # quantiles, between which `rank` interpolates
PCA_COMPONENTS = 80
SCREEN_ROWS = 4000  # enough to rank features one at a time
# New values are clipped this many training ranges beyond each end. `plain` feeds neural trees,
# whose formulas may be laws that extrapolate.
EXTRAPOLATION_MARGIN = 1.0
PLAIN_EXTRAPOLATION_MARGIN = 10.0
WHITENING_FLOOR = 0.01  # of the mean variance, so that noise directions are not amplified
METRIC_ROWS = 1200  # the cost of a learned metric is quadratic in its rows
METRIC_RIDGE = 0.03  # of the kernel fit whose gradients define the metric
METRIC_ROUNDS = 3  # refits under the previous metric; multiclass targets get one, for their cost
METRIC_OUTPUTS = 30  # the maximum number of classes whose gradients are averaged
MAX_PAIRS = 8
MAX_PAIR_COLUMNS = 12  # the most informative columns, all of whose pairs are scored
PAIR_SCREEN_ROWS = 3000
PAIR_BINS = 12
BACKFIT_PASSES = 3  # that remove the columns' main effects from the target
LOG_SHIFT = 0.1  # in standard deviations: the minimum of a target that is shifted for a logarithm
MAX_TARGET_RATIO = 3.0  # caps an exponentiated prediction, relative to the largest target
# Seconds per unit of `count_preprocessing_work`, like a learner's `fit_rates`.
PREPROCESSING_RATES = {
    "call": 0.004,
    "cells": 1e-8,
    "image_cells": 5e-8,
    "pair_rows": 8e-6,
    "metric_pairs": 4e-8,
    "metric_products": 3e-11,
    "eigen_products": 3e-10,
    "covariance_products": 4e-11,
}


class NumericStatistics(NamedTuple):
    """Training statistics of the numeric columns. Indices count numeric columns only."""

    missing_indices: np.ndarray
    center: np.ndarray
    scale: np.ndarray
    quantiles: np.ndarray | None  # standardized, shape (column_count, knot_count)
    bounds: np.ndarray | None = None  # shape (2, column_count); None for images
    tails: steps.Ramps | None = None  # from a bound to the extreme, per side with outliers


def fit_preprocessing(
    train: TrainingSet,
    style: str,
    level_counts: list[int],
    *,
    image: list[int] | None = None,
    screen: int | None = None,
    compress_tails: bool = True,
) -> list[Transform]:
    """`screen` keeps that many features: those with the best univariate scores."""
    if screen and screen < len(level_counts) and not image:
        kept = np.sort(np.argsort(-_score_features(train), kind="stable")[:screen])
        train, level_counts = replace(train, x=train.x[:, kept]), [level_counts[i] for i in kept]
        if train.directions is not None:
            train = replace(train, directions=train.directions[kept])
        transforms = fit_preprocessing(train, style, level_counts, compress_tails=compress_tails)
        return [steps.SelectColumns(kept), *transforms]
    if style == "raw":
        return []
    numeric_indices = np.flatnonzero(np.equal(level_counts, 0))
    if style == "pairs":
        if train.directions is not None:
            numeric_indices = numeric_indices[train.directions[numeric_indices] == 0]
        return [steps.Concatenate([[], [_select_pairs(train, numeric_indices)]])]
    statistics = _compute_statistics(train.x[:, numeric_indices], style, is_image=bool(image))
    transforms = build_encoding(style, level_counts, statistics, image, compress_tails)
    if style not in (*SUPERVISED_STYLES, *PCA_STYLES):
        return transforms
    z = apply_transforms(to_float32(transforms), train.x).astype(float)
    if style == "relevance" or not is_wide(*z.shape):
        return [*transforms, steps.Project(_fit_projection(style, z, train))]
    basis = np.linalg.qr(z.T).Q  # of the row space, outside which the data has no variance
    return [*transforms, steps.Project(basis @ _fit_projection(style, z @ basis, train))]


def build_encoding(
    style: str,
    level_counts: list[int],
    statistics: NumericStatistics,
    image: list[int] | None,
    compress_tails: bool,
) -> list[Transform]:
    """Return the transforms to scaled numbers, missing flags, outlier ramps and one-hot levels."""
    numeric_indices = np.flatnonzero(np.equal(level_counts, 0))
    has_categories = any(level_counts)
    numbers: list[Transform] = [steps.SelectColumns(numeric_indices)] if has_categories else []
    extras: list[Transform] = []
    if style == "gradients":
        if not image:
            raise ValueError("`prepare: gradients` requires `data.image`")
        zeros = np.zeros(len(numeric_indices))
        numbers += [steps.Impute(zeros), steps.Standardize(zeros, statistics.scale), steps.Cast()]
        numbers.append(steps.PoolGradients(*image))
    else:
        numbers += _build_scaling(style, statistics, compress_tails)
        if len(statistics.missing_indices):
            extras.append(steps.FlagMissing(numeric_indices[statistics.missing_indices]))
        if (tails := statistics.tails) and len(tails.indices):
            extras.append(replace(tails, indices=numeric_indices[tails.indices]))
    if has_categories:
        widths = np.minimum(level_counts, MAX_ONE_HOT)
        extras.append(steps.OneHot(*np.nonzero(np.arange(MAX_ONE_HOT) < widths[:, None])))
    if extras:
        return [steps.Concatenate([numbers, *([step] for step in extras)]), steps.Cast()]
    return [*numbers, steps.Cast()]


def transform_target(
    target_data: TargetData, requested: str | None = None, *, supports_log_link: bool
) -> tuple[TargetData, steps.UnscaleTarget]:
    """Return the target that a learner fits, and the inverse. `requested` is the setting `target`.

    A relative loss is fitted in log space. Without `supports_log_link`, others use squared error.
    """
    y, weights, loss = target_data.y, target_data.normalized_weights, target_data.loss
    max_log, shift = None, 0.0
    if requested == "poisson":
        y, loss = np.maximum(y, 0), Poisson()
    elif requested == "log" or loss.is_relative:
        shift = loss.log_shift or (0.0 if y.min() > 0 else LOG_SHIFT * y.std() - y.min())
        y, loss = np.log(y + shift), loss.get_log_space_loss()
        max_log = float(y.max() + np.log(MAX_TARGET_RATIO))
    elif not supports_log_link:
        loss = SquaredError()
    center, scale = loss.compute_scaling(y, weights)
    scaled = replace(target_data, y=(y - center) / scale, loss=loss)
    if loss.has_log_link:
        max_log = float(np.log(MAX_TARGET_RATIO * max(y.max(), scale)))
        center, scale = float(np.log(scale)), 1.0
    return scaled, steps.UnscaleTarget(center, scale, max_log, shift)


def find_categorical_indices(transforms: list[Transform], level_counts: list[int]) -> list[int]:
    """Return the output columns of one of `RAW_STYLES` that hold category codes."""
    if transforms and isinstance(transforms[0], steps.SelectColumns):
        level_counts = [level_counts[index] for index in transforms[0].indices]
    return np.flatnonzero(level_counts).tolist()


def estimate_column_count(style: str, level_counts: list[int]) -> int:
    """Return the approximate number of columns after preprocessing."""
    if style in RAW_STYLES:
        return len(level_counts) + (MAX_PAIRS if style == "pairs" else 0)
    one_hot_count = sum(min(count, MAX_ONE_HOT) for count in level_counts)
    numeric_count = level_counts.count(0)
    if style in PCA_STYLES:
        return min(PCA_COMPONENTS, one_hot_count + numeric_count)
    if style == "steps":  # many columns have too few distinct values for all their ramps
        return one_hot_count + numeric_count * (1 + RAMP_COUNT // 2)
    return one_hot_count + numeric_count


def count_preprocessing_work(
    style: str, size: ProblemSize, feature_count: int, validation_row_count: int
) -> dict[str, float]:
    """Return the counts for `PREPROCESSING_RATES`, including the validation rows' transform."""
    work = dict.fromkeys(PREPROCESSING_RATES, 0.0) | {"call": 1}
    cell_count = (size.row_count + validation_row_count) * max(feature_count, size.column_count)
    work["image_cells" if style == "gradients" else "cells"] = cell_count
    if style == "pairs":
        work["pair_rows"] = min(size.row_count, PAIR_SCREEN_ROWS) * (1 + size.output_count / 2)
    if style in LEARNED_METRICS:
        work["metric_pairs"] = min(size.row_count, METRIC_ROWS) ** 2
        work["metric_products"] = work["metric_pairs"] * size.column_count * (size.output_count + 6)
    if style in ("metric", "whiten", "pca"):
        size = size._replace(column_count=feature_count) if style == "pca" else size
        work["eigen_products"] = size.rank**3
        work["covariance_products"] = min(size.row_count, 5000) * size.column_count * size.rank
    return work


def _build_scaling(
    style: str, statistics: NumericStatistics, compress_tails: bool
) -> list[Transform]:
    _, center, scale, quantiles, bounds, _ = statistics
    transforms: list[Transform] = [steps.Impute(center)]
    if bounds is not None:
        transforms.append(steps.Clip(bounds))
    if style == "plain":
        return transforms
    transforms.append(steps.Standardize(center, scale))
    compression: list[Transform] = [steps.CompressTails()] if compress_tails else []
    if quantiles is None:
        return [*transforms, *compression]
    if style == "rank":
        return [*transforms, steps.RankNormalize(quantiles), *compression]
    is_ramp = np.diff(quantiles) > 0
    column, knot = np.nonzero(is_ramp & (is_ramp.sum(1) > 1)[:, None])
    ramps = steps.Ramps(column, quantiles[column, knot], quantiles[column, knot + 1], -0.5, 0.5)
    return [*transforms, steps.Concatenate([compression, [ramps]])]


def _compute_statistics(values: np.ndarray, style: str, *, is_image: bool) -> NumericStatistics:
    missing = np.isnan(values)
    bounds = tails = quantiles = None
    if not is_image:
        inlier_range = find_inlier_range(values)
        margin = PLAIN_EXTRAPOLATION_MARGIN if style == "plain" else EXTRAPOLATION_MARGIN
        bounds, tails = _fit_bounds(values, inlier_range, margin)
        values = np.clip(values, *inlier_range)
    values = values.astype(float, copy=False)
    center = np.zeros(values.shape[1])
    if style != "plain" or missing.any():
        center = np.where(missing, 0, values).sum(0) / np.maximum((~missing).sum(0), 1)
    values = np.where(missing, center, values)
    scale = np.ptp(values, axis=0) / 4 if style in ("range", *PCA_STYLES) else values.std(0)
    if is_image and len(scale):
        scale = np.full_like(scale, scale.max())
    scale = np.where(scale > 1e-12 * np.abs(center), scale, np.inf)
    if style in ("rank", "steps"):
        levels = np.linspace(0, 1, RANK_KNOTS if style == "rank" else RAMP_COUNT + 1)
        quantiles = np.quantile((values - center) / scale, levels, axis=0, method="nearest").T
    missing_indices = np.flatnonzero(missing.any(0))
    return NumericStatistics(missing_indices, center, scale, quantiles, bounds, tails)


def _fit_bounds(
    values: np.ndarray, inlier_range: np.ndarray, margin: float
) -> tuple[np.ndarray, steps.Ramps]:
    """Bound a side at `inlier_range` if it has outliers, and otherwise `margin` ranges beyond."""
    extremes = np.array([np.fmin.reduce(values), np.fmax.reduce(values)], float)
    direction = np.array([[-1.0], [1.0]])
    has_outliers = direction * (extremes - inlier_range) > 0
    outer = inlier_range + direction * margin * np.ptp(inlier_range, axis=0)
    starts, ends = inlier_range[has_outliers], extremes[has_outliers]
    tails = steps.Ramps(np.nonzero(has_outliers)[1], starts, ends, 0, steps.TAIL_START)
    return np.where(has_outliers, inlier_range, outer), tails


def _fit_projection(style: str, z: np.ndarray, train: TrainingSet) -> np.ndarray:
    if style in LEARNED_METRICS:
        row_indices = np.random.default_rng(train.seed).permutation(len(z))[:METRIC_ROWS]
        targets = train.loss.encode_targets(train.y[row_indices])
        matrix = _fit_metric(z[row_indices], targets, is_diagonal=style == "relevance")
        return matrix / (steps.Project(matrix).transform(z).std(0).max() or 1) * 2
    z = z - z.mean(0)
    if style == "whiten" and train.loss.is_classification:
        membership = train.targets
        z -= (membership.T @ z / np.maximum(membership.sum(0), 1)[:, None])[train.y]
    variances, axes = np.linalg.eigh(z.T @ z / len(z))
    if style == "whiten":
        return axes / np.sqrt(np.maximum(variances, 0) + WHITENING_FLOOR * variances.mean() + 1e-9)
    return axes[:, -PCA_COMPONENTS:] / np.sqrt(variances[-PCA_COMPONENTS:].mean() + 1e-12)


def _fit_metric(x: np.ndarray, targets: np.ndarray, is_diagonal: bool) -> np.ndarray:
    """Return a matrix, or its diagonal, that stretches the directions in which `targets` change.

    It is the average gradient outer product of a Laplace kernel fit (Radhakrishnan et al., 2024).
    """
    x = x.astype(np.float32)
    targets = (targets - targets.mean(0)).astype(np.float32)
    matrix = np.ones(x.shape[1]) if is_diagonal else np.eye(x.shape[1])
    for _ in range(METRIC_ROUNDS if targets.shape[1] <= 2 else 1):
        z = (x * matrix if is_diagonal else x @ matrix).astype(np.float32)
        z /= 2 * compute_mean_squared_distance(z) ** 0.5
        distances = np.sqrt(compute_squared_distances(z, z))
        gram = np.exp(-distances)
        derivative = np.where(distances > 0.01, gram / np.maximum(distances, 0.01), 0)
        np.fill_diagonal(gram, 1 + METRIC_RIDGE)
        duals = cho_solve((lapack.spotrf(gram.T, overwrite_a=True)[0], False), targets)
        moment = np.zeros_like(matrix)
        for dual in duals.T[: 1 if targets.shape[1] == 2 else METRIC_OUTPUTS]:
            gradients = (derivative @ dual)[:, None] * z - derivative @ (dual[:, None] * z)
            gradients = gradients * matrix if is_diagonal else gradients @ matrix.T
            moment += (gradients**2).sum(0) if is_diagonal else gradients.T @ gradients
        scales, axes = (moment, None) if is_diagonal else np.linalg.eigh(moment)
        scales = np.sqrt(np.maximum(scales, 0) / (scales.max() or 1) + 1e-6)
        matrix = scales if axes is None else axes * scales
    return matrix


def _score_features(train: TrainingSet) -> np.ndarray:
    """Return, per feature, the target's variance between its low, middle and high values."""
    x = train.x[:SCREEN_ROWS]
    x = np.clip(x, *find_inlier_range(x).astype(np.float32))
    targets = train.loss.encode_targets(train.y[:SCREEN_ROWS]).astype(np.float32)
    targets -= targets.mean(0)
    z = np.nan_to_num(x - np.nan_to_num(x).mean(0))
    edge = 0.5 * z.std(0)
    bands = (band.astype(np.float32) for band in (z < -edge, np.abs(z) <= edge, z > edge))
    return np.sum([((band.T @ targets) ** 2).sum(1) / (band.sum(0) + 1) for band in bands], 0)


def _select_pairs(train: TrainingSet, numeric_indices: np.ndarray) -> steps.CombinePairs:
    """Return the pairs that best explain the residual of an additive model of single columns."""
    x = train.x[:PAIR_SCREEN_ROWS]
    residual = train.loss.encode_targets(train.y[:PAIR_SCREEN_ROWS]).astype(float)
    residual -= residual.mean(0)
    bins = _bin_columns(x[:, numeric_indices])
    ranking = np.argsort([-np.sum(_compute_bin_means(codes, residual) ** 2) for codes in bins])
    effects = np.zeros((min(len(ranking), 2 * MAX_PAIR_COLUMNS), *residual.shape))
    for _ in range(BACKFIT_PASSES):
        for effect, column in zip(effects, ranking, strict=False):
            residual += effect
            effect[:] = _compute_bin_means(bins[column], residual)
            residual -= effect
    ranking = ranking[np.argsort(-np.sum(effects**2, (1, 2)))]
    columns = [column for column in ranking if len(np.unique(bins[column])) > 2][:MAX_PAIR_COLUMNS]
    pairs = np.array(list(itertools.combinations(numeric_indices[columns], 2)), int).reshape(-1, 2)
    gains = np.zeros((len(steps.PAIR_OPERATIONS), len(pairs)))
    for operation, gain in enumerate(gains):
        pair_bins = _bin_columns(steps.CombinePairs(np.insert(pairs, 0, operation, 1)).transform(x))
        gain[:] = [np.sum(_compute_bin_means(codes, residual) ** 2) for codes in pair_bins]
    best = np.argsort(-gains.max(0), kind="stable")[:MAX_PAIRS]
    return steps.CombinePairs(np.column_stack([gains.argmax(0), pairs])[best])


def _bin_columns(x: np.ndarray) -> list[np.ndarray]:
    """Return each column's quantile bin indices. Missing values fall in the last bin."""
    edges = np.sort(x, 0)[np.arange(1, PAIR_BINS) * len(x) // PAIR_BINS].T
    return list(map(np.searchsorted, edges, x.T, strict=True))


def _compute_bin_means(codes: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return, for each row, the mean target of its bin."""
    sums = np.column_stack([np.bincount(codes, target) for target in targets.T])
    return (sums / np.maximum(np.bincount(codes), 1)[:, None])[codes]
