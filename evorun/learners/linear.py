"""Logistic regression, ridge regression, and linear models of the other losses."""

import warnings
from dataclasses import dataclass
from typing import Annotated

import numpy as np
lazy from scipy.linalg import cholesky, solve, solve_triangular
lazy from scipy.optimize import nnls
lazy from sklearn.exceptions import ConvergenceWarning
lazy from sklearn.linear_model import LogisticRegression

from evorun.field_annotations import Array
from evorun.learners.learner import Count, Learner, Positive, ProblemSize, TrainingSet, is_wide
from evorun.learners.quantile_regression import (
    LINEAR_ITERATIONS,
    compute_intercept_shift,
    fit_quantile,
)
from evorun.losses import SquaredError, convert_scores
from evorun.models.pipeline import ClassCount

NEWTON_PARAMETERS = 150  # below this many, Newton's method beats L-BFGS
MAX_IRLS_ITERATIONS = 30
IRLS_TOLERANCE = 1e-4  # the relative decrease of the loss at which IRLS stops


@dataclass(frozen=True)
class LinearModel:
    coefficients: Annotated[np.ndarray, Array(float, "columns outputs")]
    bias: Annotated[np.ndarray, Array(float, "outputs")]
    class_count: ClassCount

    def predict(self, x: np.ndarray, offset: np.ndarray | float = 0.0) -> np.ndarray:
        return convert_scores(x @ self.coefficients + self.bias + offset, self.class_count)


@dataclass(frozen=True)
class LinearLearner(Learner):
    C: Positive = 1.0
    max_iter: Count = 100

    name = "linear"
    saved_classes = {"linear": LinearModel}
    supports_log_link = True
    supports_monotone = True
    is_low_capacity = True
    search_space = {
        "prepare": ["standard", "rank", "steps", "whiten"],
        "C": [0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 100.0],
    }
    default_settings = {"prepare": "standard", "C": 1.0}
    fit_rates = {
        "call": 0.005,
        "cells": 2e-8,
        "gram_products": 1e-10,
        "solve_products": 2e-11,
        "row_outputs": 1e-6,
    }
    quantile_cost_factor = 10.0
    predict_rates = {"call": 0.1, "columns": 0.01}

    def count_work(self, size: ProblemSize) -> dict[str, float]:
        cells, rank = size.cell_count, size.rank
        if size.is_regression:
            work = {"gram_products": cells * rank, "solve_products": rank**3, "row_outputs": 0.0}
        else:
            work = {"gram_products": 0, "solve_products": 0}
            work["cells"] = cells * (2 + size.output_count / 4)
            work["row_outputs"] = size.row_count * size.output_count
        return super().count_work(size) | work

    def fit(self, train: TrainingSet) -> LinearModel:
        center = np.average(train.x, 0, train.weight).astype(train.x.dtype)
        x = train.x - center
        if train.loss.is_classification and train.directions is None:
            coefficients, bias = self._solve_logistic(x, train)
        elif train.loss == SquaredError():
            coefficients, bias = solve_ridge(
                x, train.targets, train.weight, self.C, train.directions
            )
        elif train.loss.target_quantile is None:
            coefficients, bias = self._solve_irls(x, train)
        else:
            coefficients, bias = self._solve_quantile(x, train)
        return LinearModel(coefficients, bias - center @ coefficients, train.loss.class_count)

    def _solve_logistic(self, x: np.ndarray, train: TrainingSet) -> tuple[np.ndarray, np.ndarray]:
        is_small = x.shape[1] * (train.loss.class_count - 1) < NEWTON_PARAMETERS
        solver = "newton-cholesky" if is_small else "lbfgs"
        model = LogisticRegression(alpha=1 / self.C, max_iter=self.max_iter, solver=solver)
        # `max_iter` bounds the time on purpose, and the last steps hardly change a prediction.
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model.fit(x, train.y, train.weight)
        return model.coef_.T.astype(float), model.intercept_

    def _solve_quantile(self, x: np.ndarray, train: TrainingSet) -> tuple[np.ndarray, np.ndarray]:
        def solve_weighted(weight: np.ndarray) -> tuple[LinearModel, np.ndarray]:
            center = weight @ x / weight.sum()
            coefficients, bias = solve_ridge(
                x - center, train.targets, weight, self.C, train.directions
            )
            model = LinearModel(coefficients, bias - center @ coefficients, 0)
            return model, model.predict(x)[:, 0]

        x = x.astype(float)
        model = fit_quantile(train, solve_weighted, LINEAR_ITERATIONS, weak_penalty=True)
        shift = compute_intercept_shift(train, model.predict(x)[:, 0])
        return model.coefficients, model.bias + shift

    def _solve_irls(self, x: np.ndarray, train: TrainingSet) -> tuple[np.ndarray, np.ndarray]:
        """Solve by iteratively reweighted least squares. Of two classes, the first scores 0."""
        loss, targets, weight = train.loss, train.targets, train.get_sample_weight()
        raw_prediction, best_value = np.zeros(targets.shape), np.inf
        best = np.zeros((x.shape[1], 1)), np.zeros(1)
        for _ in range(MAX_IRLS_ITERATIONS):
            hessian = loss.compute_hessian(raw_prediction, targets)
            response = raw_prediction - loss.compute_gradient(raw_prediction, targets) / hessian
            working_weight = weight * hessian[:, -1]
            center = np.average(x, 0, working_weight)
            coefficients, bias = solve_ridge(
                x - center, response[:, -1:], working_weight, self.C, train.directions
            )
            raw_prediction[:, -1:] = (x - center) @ coefficients + bias
            penalty = np.sum(coefficients**2) / self.C / 2
            value = weight @ loss.compute_loss(raw_prediction, targets) + penalty
            if not value < best_value - IRLS_TOLERANCE * abs(value):
                break
            best, best_value = (coefficients, bias - center @ coefficients), value
        return best


def solve_ridge(
    x: np.ndarray,
    targets: np.ndarray,
    weight: np.ndarray | None,
    C: float,
    signs: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return (coefficients, bias) for centered `x`. `signs` applies to a single output."""
    bias = np.average(targets, 0, weight)
    sqrt_weight = 1.0 if weight is None else np.sqrt(weight)[:, None]
    x = np.multiply(sqrt_weight, x, dtype=float)
    residual = sqrt_weight * (targets - bias)
    if signs is not None and signs.any():
        gram = x.T @ x + np.eye(x.shape[1]) / C
        return _solve_with_signs(gram, x.T @ residual[:, 0], signs)[:, None], bias
    if is_wide(*x.shape):  # the dual problem has the same solution, from a rows-by-rows matrix
        return x.T @ solve(x @ x.T + np.eye(len(x)) / C, residual, assume_a="sym"), bias
    return solve(x.T @ x + np.eye(x.shape[1]) / C, x.T @ residual, assume_a="sym"), bias


def _solve_with_signs(gram: np.ndarray, moments: np.ndarray, signs: np.ndarray) -> np.ndarray:
    """Minimize `w @ gram @ w / 2 - moments @ w` subject to `signs * w >= 0`.

    With the free columns first, the Cholesky factor's last block is a problem in the others alone.
    """
    order, count = np.argsort(signs != 0, kind="stable"), np.count_nonzero(signs == 0)
    upper = cholesky(gram[np.ix_(order, order)])
    target = solve_triangular(upper, moments[order], trans="T")
    signs = signs[order[count:]]
    bounded = signs * nnls(upper[count:, count:] * signs, target[count:])[0]
    free = solve_triangular(upper[:count, :count], target[:count] - upper[:count, count:] @ bounded)
    return np.append(free, bounded)[np.argsort(order)]
