"""Quantile regression for any learner that solves weighted least squares."""

from collections.abc import Callable

import numpy as np

from evorun.learners.learner import TrainingSet
from evorun.robust_statistics import clip_isolated_outliers, compute_quantile, compute_robust_scale

# Residuals below this fraction of the residual scale share one weight. It halves from 1.
MIN_SMOOTHING = 0.03
MIN_SCALE = 1e-6  # of the target's spread: bounds the weights of an exact fit
TOLERANCE = 1e-3  # the change of the predictions, over the residual scale, that ends the iteration
LINEAR_ITERATIONS = 30  # the maximum for a linear solver, whose iterations are cheap


def fit_quantile[Model](
    train: TrainingSet,
    solve: Callable[[np.ndarray], tuple[Model, np.ndarray]],
    max_iterations: int,
    *,
    weak_penalty: bool = False,
) -> Model:
    """Minimize the pinball loss of `train.loss` by iteratively reweighted least squares.

    `solve` takes row weights, and returns a model of `train.y` and its predictions for the
    training rows, shape (row_count,). The first weights come from the constant model, so no
    iteration gives an extreme target full weight.

    The weights scale with the residuals, so `solve`'s penalty acts as it does in least squares.
    With `weak_penalty` they scale with the target's spread instead: the pinball loss has a bounded
    gradient, and the penalty would otherwise remove a large effect that few rows have.
    """
    quantile = train.loss.target_quantile
    assert quantile is not None
    sample_weight = train.get_sample_weight()
    predictions = np.full(len(train.y), train.loss.fit_constant(train.y, sample_weight))
    deviations = np.abs(clip_isolated_outliers(train.y) - predictions)
    spread = np.average(deviations, weights=sample_weight)
    for iteration in range(max_iterations):
        residuals = train.y - predictions
        scale = max(compute_robust_scale(residuals, sample_weight), MIN_SCALE * spread) or 1.0
        smoothing = max(0.5**iteration, MIN_SMOOTHING)
        weight = sample_weight / np.maximum(np.abs(residuals) / scale, smoothing)
        if weak_penalty:
            weight *= max(1.0, spread / scale)
        if iteration:
            weight *= compute_side_weights(residuals, quantile)
        previous = predictions
        model, predictions = solve(weight)
        change = np.average(np.abs(predictions - previous), weights=sample_weight)
        if smoothing == MIN_SMOOTHING and change < TOLERANCE * scale:
            break
    return model


def compute_side_weights(residuals: np.ndarray, quantile: float) -> np.ndarray:
    """Return the weights that turn the absolute error into twice the pinball loss."""
    return 2 * np.where(residuals > 0, quantile, 1 - quantile)


def compute_intercept_shift(train: TrainingSet, predictions: np.ndarray) -> float:
    """Return the constant to add to `predictions`: the residuals' target quantile, or mean."""
    residuals, quantile = train.y - predictions, train.loss.target_quantile
    if quantile is None:
        return float(np.average(residuals, weights=train.weight))
    return compute_quantile(residuals, quantile, train.weight)
