"""Calibration of a member's probabilities, or of its numeric bias, on out-of-fold predictions."""

import numpy as np
lazy from scipy.optimize import minimize

from evorun.losses import compute_softmax
from evorun.metrics import TargetData

IDENTITY_WEIGHTS = np.array([1.0, 0.0, 0.0])  # of the probability features
MAX_CALIBRATION_CELLS = 100_000  # enough for so few parameters
# L2 penalties toward the identity, in nats over all rows. A bias overfits more easily.
FEATURE_PENALTY = 0.2
BIAS_PENALTY = 4.0
MIN_TARGET_FRACTION = 1e-3  # of the mean target: replaces 0, whose logarithm a metric may take


def _expand_probabilities(probabilities: np.ndarray) -> np.ndarray:
    """Return three monotone features. The last two are moderate at a probability of 0."""
    return np.stack([np.log(probabilities + 1e-9), np.log(probabilities + 0.02), 4 * probabilities])


def apply_calibration(predictions: np.ndarray, weights: list[float]) -> np.ndarray:
    """Return calibrated `predictions`, shape (output_count, row_count).

    For classes, `weights` holds a temperature per probability feature, then a bias per class. For
    regression it holds a factor, an offset and optionally a minimum.
    """
    if not weights:
        return predictions
    if len(predictions) == 1:
        factor, offset, *minimum = weights
        return np.maximum(factor * predictions + offset, minimum[0] if minimum else -np.inf)
    values = np.array(weights, predictions.dtype)
    logits = np.tensordot(values[:3], _expand_probabilities(predictions), 1) + values[3:, None]
    return compute_softmax(logits, 0)


def fit_probability_calibration(probabilities: np.ndarray, data: TargetData) -> list[float]:
    if (step := probabilities.size // MAX_CALIBRATION_CELLS) > 1:
        probabilities = probabilities[:, ::step]
        data = data.select_rows(np.arange(0, len(data.y), step))
    features = _expand_probabilities(probabilities)
    features = (features - features.mean(1, keepdims=True)).reshape(3, -1)
    row_weights = data.normalized_weights.astype(np.float32)
    start = np.append(IDENTITY_WEIGHTS, np.zeros(data.class_count))
    penalty = np.append([FEATURE_PENALTY] * 3, [BIAS_PENALTY] * data.class_count)
    penalty /= data.effective_row_count
    # The optimizer works in these units, which equalize the curvature.
    unit = np.append([1.0] * 3, [np.sqrt(data.class_count)] * data.class_count)

    def compute_objective(scaled: np.ndarray) -> tuple[float, np.ndarray]:
        values = (scaled * unit).astype(np.float32)
        logits = (values[:3] @ features).reshape(probabilities.shape) + values[3:, None]
        residuals = compute_softmax(logits, 0)
        loss = -data.normalized_weights @ np.log(residuals.ravel()[data.true_class_indices] + 1e-30)
        residuals.ravel()[data.true_class_indices] -= 1
        residuals *= row_weights
        gradient = np.append(features @ residuals.ravel(), residuals.sum(1))
        change = values - start
        return float(loss + penalty @ change**2), (gradient + 2 * penalty * change) * unit

    bounds = [(0, 50)] * 3 + [(None, None)] * data.class_count
    options = {"maxfun": 40, "ftol": 1e-6}
    result = minimize(
        compute_objective, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options
    )
    return (result.x * unit).tolist()


def fit_bias_correction(output: np.ndarray, data: TargetData, zero: float | None) -> list[float]:
    """Return the linear correction of `output`, shape (1, row_count), that minimizes the loss.

    The exponential of a log-space fit underestimates the mean, and least squares misses a quantile.
    With `zero`, the standardized value of 0, the correction is a pure factor.
    """
    rows = np.arange(0, len(data.y), 1 + len(data.y) // MAX_CALIBRATION_CELLS)
    output, data = output[:, rows].astype(float), data.select_rows(rows)
    y, minimum = data.y, []
    if data.loss.has_log_link:
        minimum = [float(y[y > 0].min(initial=MIN_TARGET_FRACTION * y.mean()))]

    def to_weights(parameters: np.ndarray) -> list[float]:
        factor = float(np.exp(parameters[0]))
        return [factor, float(parameters[1]) if zero is None else zero * (1 - factor), *minimum]

    def compute_objective(parameters: np.ndarray) -> float:
        corrected = apply_calibration(output, to_weights(parameters))
        return data.loss.compute_negative_log_likelihood(corrected, y, data.normalized_weights)[0]

    size = 2 if zero is None else 1
    options = {"initial_simplex": 0.1 * np.eye(size + 1, size), "xatol": 1e-3, "maxfev": 100}
    result = minimize(compute_objective, np.zeros(size), method="Nelder-Mead", options=options)
    return to_weights(result.x)
