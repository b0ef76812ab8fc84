"""A single-index model: a smooth function of one linear combination of columns (Ichimura, 1993).

It fits a target that is a fine step function of a score, which axis-aligned splits cannot.
"""

from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np

from evorun.field_annotations import Array
from evorun.learners.learner import Learner, Positive, ProblemSize, TrainingSet
from evorun.learners.linear import LinearLearner, solve_ridge
from evorun.learners.quantile_regression import compute_intercept_shift, fit_quantile
from evorun.models.pipeline import ClassCount
from evorun.robust_statistics import compute_robust_scale

INDEX_BINS = 1024  # along the index
BANDWIDTHS = np.array([1, 4, 16, 64])  # of the Gaussian kernels that are tried, in bins
LINE_PRIOR_WEIGHT = 0.5  # in rows: shrinks the curve to the line where rows are sparse
TUNED_COLUMNS = 3  # those with the largest coefficients
TUNING_ROWS = 2000  # each trial of a coefficient smooths all of them
# Steps for a coefficient, in standard errors: a coarse pass, then a fine one.
LINE_SEARCH_STEPS = (np.linspace(-4, 4, 25), np.linspace(-0.3, 0.3, 7))
QUANTILE_ITERATIONS = 15  # of the curve, once the coefficients are fixed
MIN_PROBABILITY = 1e-6


@dataclass(frozen=True)
class SingleIndexModel:
    coefficients: Annotated[np.ndarray, Array(float, "columns")]
    loadings: Annotated[np.ndarray, Array(float, "outputs")]  # of the straight line in the index
    knots: Annotated[np.ndarray, Array(float, "knots")]
    curves: Annotated[np.ndarray, Array(float, "outputs knots")]  # what is added to that line
    class_count: ClassCount

    def predict(self, x: np.ndarray) -> np.ndarray:
        index = x @ self.coefficients
        curves = [np.interp(index, self.knots, curve) for curve in self.curves]
        scores = np.outer(index, self.loadings) + np.column_stack(curves)
        if not self.class_count:
            return scores
        scores = np.maximum(scores, MIN_PROBABILITY)
        return scores / scores.sum(1, keepdims=True)


@dataclass(frozen=True)
class SingleIndexLearner(Learner):
    """Not `is_low_capacity`: a curve may have hundreds of knots, so it overfits its own rows."""

    C: Positive = 10.0

    name = "single_index"
    saved_classes = {"single_index": SingleIndexModel}
    max_rows = 100_000  # ample for one curve
    search_space = {"prepare": ["standard", "rank", "steps"], "C": [0.01, 0.1, 1.0, 10.0]}
    default_settings = {"prepare": "standard", "C": 10.0}
    fit_rates = {"outputs": 0.008, "tuned_cells": 3e-6, "gram_products": 1e-10}
    quantile_cost_factor = 3.0
    predict_rates = {"call": 0.1, "columns": 0.01}

    def count_work(self, size: ProblemSize) -> dict[str, float]:
        return super().count_work(size) | {
            "outputs": size.output_count,
            "tuned_cells": min(size.row_count, TUNING_ROWS) * size.output_count,
            "gram_products": size.cell_count * size.rank,
        }

    def fit(self, train: TrainingSet) -> SingleIndexModel:
        if train.loss.target_quantile is not None:
            return self._fit_quantile(train)
        weight = train.get_sample_weight()
        center = np.average(train.x, 0, weight)
        x = train.x - center
        ridge_coefficients, bias = solve_ridge(x, train.targets, weight, self.C)
        loadings = np.linalg.svd(x @ ridge_coefficients, full_matrices=False).Vh[0]
        data = _IndexData(x, train.targets - bias, weight, loadings)
        direction = data.sample_rows(train.seed).tune_coefficients(ridge_coefficients @ loadings)
        _, knots, curves = data.fit_smoother(x @ direction)
        shift = center @ direction
        curves += (bias - shift * loadings)[:, None]
        return SingleIndexModel(direction, loadings, knots + shift, curves, train.loss.class_count)

    def _fit_quantile(self, train: TrainingSet) -> SingleIndexModel:
        """Fit a quantile line, tune it on clipped residuals, then reweight the curve."""
        line = LinearLearner(C=self.C).fit(train)
        weight, loadings = train.get_sample_weight(), np.ones(1)
        center = np.average(train.x, 0, weight)
        bias = line.bias + center @ line.coefficients
        data = _IndexData(train.x - center, train.targets - bias, weight, loadings)
        fitted = data.x @ line.coefficients
        limit = 2 * compute_robust_scale((data.targets - fitted)[:, 0], weight)
        clipped = replace(data, targets=np.clip(data.targets, fitted - limit, fitted + limit))
        start = line.coefficients[:, 0].copy()
        direction = clipped.sample_rows(train.seed).tune_coefficients(start)
        index, shift = data.x @ direction, center @ direction

        def solve_weighted(weight: np.ndarray) -> tuple[SingleIndexModel, np.ndarray]:
            _, knots, curves = replace(data, weight=weight).fit_smoother(index)
            model = SingleIndexModel(direction, loadings, knots + shift, curves + bias - shift, 0)
            return model, model.predict(train.x)[:, 0]

        model = fit_quantile(train, solve_weighted, QUANTILE_ITERATIONS)
        intercept_shift = compute_intercept_shift(train, model.predict(train.x)[:, 0])
        return replace(model, curves=model.curves + intercept_shift)


@dataclass(frozen=True)
class _IndexData:
    x: np.ndarray  # centered, as are the targets
    targets: np.ndarray
    weight: np.ndarray
    loadings: np.ndarray

    def sample_rows(self, seed: int) -> _IndexData:
        rows = np.random.default_rng(seed).permutation(len(self.x))[:TUNING_ROWS]
        return replace(self, x=self.x[rows], targets=self.targets[rows], weight=self.weight[rows])

    def tune_coefficients(self, direction: np.ndarray) -> np.ndarray:
        """Refine `direction` in place: least squares is too imprecise for fine steps."""
        index = self.x @ direction
        noise = np.std(self.targets @ self.loadings - index)
        columns = np.argsort(-np.abs(direction) * self.x.std(0))[:TUNED_COLUMNS]
        chosen = self.x[:, columns]
        errors = noise * np.sqrt(np.diag(np.linalg.inv(chosen.T @ chosen + np.eye(len(columns)))))
        for steps in LINE_SEARCH_STEPS:
            for column, error in zip(columns, errors, strict=True):
                candidates = index + np.outer(steps * error, self.x[:, column])
                best = np.argmin([self.fit_smoother(candidate)[0] for candidate in candidates])
                direction[column] += steps[best] * error
                index = candidates[best]
        return direction

    def fit_smoother(self, index: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """Return (error, knots, curves) of a kernel smoother of the line's residuals.

        The bandwidth minimizes `error`, the leave-one-out squared error.
        """
        knots, spacing = np.linspace(index.min(), index.max(), INDEX_BINS, retstep=True)
        bins = np.rint((index - knots[0]) / (spacing or 1)).astype(int)
        residuals = self.targets.T - np.outer(self.loadings, index)
        row_terms = np.vstack([self.weight, self.weight * residuals])  # the count, then the sums
        totals = np.array([np.bincount(bins, terms, INDEX_BINS) for terms in row_terms])
        spectrum = np.fft.rfft(totals, 2 * INDEX_BINS) * _KERNELS[:, None]
        smoothed = np.fft.irfft(spectrum)[..., :INDEX_BINS]
        smoothed[:, 0] += LINE_PRIOR_WEIGHT
        left_out = smoothed.take(bins, 2) - row_terms
        errors = ((left_out[:, 1:] / left_out[:, :1] - residuals) ** 2).sum(1) @ self.weight
        best = errors.argmin()
        return errors[best], knots, smoothed[best, 1:] / smoothed[best, 0]


_DISTANCES = np.fft.fftfreq(2 * INDEX_BINS, 1 / (2 * INDEX_BINS))
_KERNELS = np.fft.rfft(np.exp(-0.5 * (_DISTANCES / BANDWIDTHS[:, None]) ** 2))
