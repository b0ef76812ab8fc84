"""The losses that the engines minimize. Each owns its link, target scaling and derivatives.

`raw_prediction` is a model's output before the inverse link, and `output` after it. They and
`targets` have shape (row_count, output_count): one column per class, or one for regression.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from evorun.robust_statistics import compute_quantile, compute_robust_scale

LOG_EPSILON = 1e-12  # added to a probability before its logarithm is taken
SMOOTH_SLOPE = 5.0  # of tanh: residuals under 1/5 of the target's scale get a smaller gradient
SHARP_SLOPE = 100.0  # the same, where more smoothing would bias a quantile or a ratio
NORMAL_DEVIATION_RATIO = 1.25  # a normal's standard deviation over its mean absolute deviation
MAX_LOG_OUTPUT = 30.0  # relative to the target's scale; keeps a squared output within float32


def compute_softmax(logits: np.ndarray, axis: int = 1) -> np.ndarray:
    exponentials = np.exp(logits - logits.max(axis, keepdims=True))
    return exponentials / exponentials.sum(axis, keepdims=True)


def convert_scores(scores: np.ndarray, class_count: int) -> np.ndarray:
    """Return probabilities, or `scores` for regression. Two classes may share a log-odds column."""
    if class_count == 2 and scores.shape[1] == 1:
        scores = np.column_stack([np.zeros_like(scores), scores])
    return compute_softmax(scores) if class_count else scores


def _compute_log_cosh(error: np.ndarray, slope: float = SHARP_SLOPE) -> np.ndarray:
    """Return a twice differentiable approximation of |error|."""
    return (np.logaddexp(slope * error, -slope * error) - math.log(2)) / slope


def _compute_log_cosh_weight(error: np.ndarray, slope: float = SHARP_SLOPE) -> np.ndarray:
    """Return the curvature of the quadratic upper bound of `_compute_log_cosh` at `error`."""
    magnitude = np.maximum(np.abs(error), 1e-6)
    return np.tanh(slope * magnitude) / magnitude


@dataclass(frozen=True)
class Loss(ABC):
    """The defaults describe an unbounded numeric target with the identity link."""

    class_count: int = 0  # 0 for regression
    is_classification: ClassVar[bool] = False
    valid_range: ClassVar[tuple[float, float]] = (-math.inf, math.inf)  # of an output
    has_log_link: ClassVar[bool] = False
    is_relative: ClassVar[bool] = False  # errors are ratios, so learners fit the log target
    log_shift: ClassVar[float] = 0.0  # added to the target before that logarithm is taken
    # Multiplying a row's target and output by c multiplies its error by c ** `scale_power`.
    scale_power: ClassVar[float | None] = None

    @property
    def output_count(self) -> int:
        return max(1, self.class_count)

    @property
    def target_quantile(self) -> float | None:
        """The quantile of the target that minimizes the loss, or None if no quantile does."""
        return None

    @property
    def estimates_mean(self) -> bool:
        """Whether the mean of a numeric target minimizes the loss, so that predictions add up."""
        return not (self.is_classification or self.is_relative) and self.target_quantile is None

    def fit_constant(self, y: np.ndarray, weight: np.ndarray | None) -> float:
        """Return the constant prediction with the lowest loss on the numeric target `y`."""
        if self.target_quantile is None:
            return float(np.average(y, weights=weight))
        return compute_quantile(y, self.target_quantile, weight)

    def is_valid_target(self, y: np.ndarray) -> np.ndarray:
        """Return a mask of the targets that can be fitted and scored."""
        return y >= self.valid_range[0]

    def get_log_space_loss(self) -> Loss:
        """Return the loss for a model of the log target."""
        return SquaredError()

    def compute_scaling(self, y: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
        """Return the (center, scale) that standardize `y`. `weights` sum to 1."""
        if self.target_quantile is not None:  # an extreme target must not shrink all the others
            center = compute_quantile(y, 0.5, weights)
            return center, NORMAL_DEVIATION_RATIO * compute_robust_scale(y - center, weights) or 1.0
        center = float(weights @ y)
        return center, float(weights @ (y - center) ** 2) ** 0.5 or 1.0

    def encode_targets(self, y: np.ndarray) -> np.ndarray:
        """Return `y` as the output of a perfect model."""
        return y[:, None]

    def apply_inverse_link(self, raw_prediction: np.ndarray) -> np.ndarray:
        return raw_prediction

    @abstractmethod
    def compute_loss(self, raw_prediction: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return the loss per row, shape (row_count,)."""

    @abstractmethod
    def compute_gradient(self, raw_prediction: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return the gradient of `compute_loss` with respect to `raw_prediction`."""

    @abstractmethod
    def compute_hessian(self, raw_prediction: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return a positive approximation of the Hessian's diagonal, for Newton steps or IRLS."""

    @abstractmethod
    def compute_negative_log_likelihood(
        self, predictions: np.ndarray, y: np.ndarray, weights: np.ndarray
    ) -> tuple[float, np.ndarray]:
        """Return the mean negative log likelihood, up to a constant, and its gradient.

        `predictions` is an output transposed to (output_count, row_count). `weights` sum to 1.
        """

    def get_lightgbm_parameters(self) -> dict[str, Any]:
        """Return the equivalent LightGBM objective. A relative loss is fitted in log space."""
        return self.get_log_space_loss().get_lightgbm_parameters()


class SquaredError(Loss):
    scale_power = 2.0

    def compute_loss(self, raw_prediction: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return 0.5 * (raw_prediction - targets)[:, 0] ** 2

    def compute_gradient(self, raw_prediction: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return raw_prediction - targets

    def compute_hessian(self, raw_prediction: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return np.ones_like(raw_prediction)

    def compute_negative_log_likelihood(
        self, predictions: np.ndarray, y: np.ndarray, weights: np.ndarray
    ) -> tuple[float, np.ndarray]:
        error = predictions[0] - y
        mse = weights @ error**2 + 1e-14
        return float(0.5 * np.log(mse)), (weights * error / mse)[None]

    def get_lightgbm_parameters(self) -> dict[str, Any]:
        return {"objective": "l2"}


class AbsoluteError(Loss):
    slope: ClassVar[float] = SHARP_SLOPE
    scale_power = 1.0

    @property
    def target_quantile(self) -> float:
        return 0.5

    def compute_loss(self, raw_prediction: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return _compute_log_cosh((raw_prediction - targets)[:, 0], self.slope)

    def compute_gradient(self, raw_prediction: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return np.tanh(self.slope * (raw_prediction - targets))

    def compute_hessian(self, raw_prediction: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return _compute_log_cosh_weight(raw_prediction - targets, self.slope)

    def compute_negative_log_likelihood(
        self, predictions: np.ndarray, y: np.ndarray, weights: np.ndarray
    ) -> tuple[float, np.ndarray]:
        error = predictions[0] - y
        magnitude = np.sqrt(error**2 + 1e-8)
        mean = weights @ magnitude
        return float(np.log(mean)), (weights * error / magnitude / mean)[None]

    def get_lightgbm_parameters(self) -> dict[str, Any]:
        return {"objective": "l1"}

    def get_log_space_loss(self) -> Loss:
        return self


class SmoothAbsoluteError(AbsoluteError):
    """The absolute error with a wide quadratic region, for which the forecast models are tuned."""

    slope = SMOOTH_SLOPE


@dataclass(frozen=True)
class Pinball(Loss):
    """The quantile loss, smoothed at zero like `AbsoluteError`."""

    quantile: float = 0.5
    scale_power = 1.0

    @property
    def target_quantile(self) -> float:
        return self.quantile

    def compute_errors(self, output: np.ndarray, y: np.ndarray) -> np.ndarray:
        return (output - y) * ((output > y) - self.quantile)

    def compute_loss(self, raw_prediction: np.ndarray, targets: np.ndarray) -> np.ndarray:
        error = (raw_prediction - targets)[:, 0]
        return 0.5 * _compute_log_cosh(error) + (0.5 - self.quantile) * error

    def compute_gradient(self, raw_prediction: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return 0.5 * np.tanh(SHARP_SLOPE * (raw_prediction - targets)) + 0.5 - self.quantile

    def compute_hessian(self, raw_prediction: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return 0.5 * _compute_log_cosh_weight(raw_prediction - targets)

    def compute_negative_log_likelihood(
        self, predictions: np.ndarray, y: np.ndarray, weights: np.ndarray
    ) -> tuple[float, np.ndarray]:
        error = predictions[0] - y
        magnitude = np.sqrt(error**2 + 1e-8)
        mean = weights @ (0.5 * magnitude + (0.5 - self.quantile) * error)
        gradient = 0.5 * error / magnitude + 0.5 - self.quantile
        return float(np.log(mean)), (weights * gradient / mean)[None]

    def get_lightgbm_parameters(self) -> dict[str, Any]:
        return {"objective": "quantile", "alpha": self.quantile}

    def get_log_space_loss(self) -> Loss:
        return self


class LogLinkLoss(Loss):
    """A loss for a non-negative target. The output is exp(`raw_prediction`)."""

    valid_range = (0.0, math.inf)
    has_log_link = True
    likelihood_power: ClassVar[float] = 0.5  # 0.5 for errors that grow quadratically

    @abstractmethod
    def compute_errors(self, output: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the metric's error per row."""

    @abstractmethod
    def compute_error_gradient(self, output: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the derivative of `_compute_smooth_errors` with respect to `output`."""

    def _compute_smooth_errors(self, output: np.ndarray, y: np.ndarray) -> np.ndarray:
        return self.compute_errors(output, y)

    def compute_scaling(self, y: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
        return 0.0, float(weights @ y) or 1.0

    def apply_inverse_link(self, raw_prediction: np.ndarray) -> np.ndarray:
        return np.exp(np.clip(raw_prediction, -MAX_LOG_OUTPUT, MAX_LOG_OUTPUT))

    def compute_loss(self, raw_prediction: np.ndarray, targets: np.ndarray) -> np.ndarray:
        output = self.apply_inverse_link(raw_prediction)
        return 0.5 * self._compute_smooth_errors(output, targets)[:, 0]

    def compute_gradient(self, raw_prediction: np.ndarray, targets: np.ndarray) -> np.ndarray:
        output = self.apply_inverse_link(raw_prediction)
        return 0.5 * self.compute_error_gradient(output, targets) * output

    def compute_negative_log_likelihood(
        self, predictions: np.ndarray, y: np.ndarray, weights: np.ndarray
    ) -> tuple[float, np.ndarray]:
        """Use a quasi-likelihood whose dispersion is the mean error."""
        output, power = np.maximum(predictions[0], LOG_EPSILON).astype(float), self.likelihood_power
        mean = weights @ self._compute_smooth_errors(output, y) + 1e-14
        gradient = power * weights * self.compute_error_gradient(output, y) / mean
        return float(power * np.log(mean)), gradient[None]


class Tweedie(LogLinkLoss):
    """For amounts that are often zero, such as claims. The variance is mean ** `power`."""

    power: ClassVar[float] = 1.5
    scale_power = 2 - power

    def compute_errors(self, output: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the unit deviance."""
        a, b = 1 - self.power, 2 - self.power
        return 2 * (y**b / (a * b) - y * output**a / a + output**b / b)

    def compute_error_gradient(self, output: np.ndarray, y: np.ndarray) -> np.ndarray:
        return 2 * (output - y) / output**self.power

    def compute_hessian(self, raw_prediction: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return the Fisher information, floored so that a Newton step is at most 4."""
        output = self.apply_inverse_link(raw_prediction)
        return np.maximum(output, targets / 5) * output ** (1 - self.power)

    def get_lightgbm_parameters(self) -> dict[str, Any]:
        return {"objective": "tweedie", "tweedie_variance_power": self.power}


class Poisson(Tweedie):
    power = 1.0
    scale_power = 2 - power

    def compute_errors(self, output: np.ndarray, y: np.ndarray) -> np.ndarray:
        return 2 * (y * np.log(np.where(y > 0, y / output, 1)) - y + output)

    def get_lightgbm_parameters(self) -> dict[str, Any]:
        return {"objective": "poisson"}


class Gamma(Tweedie):
    """For positive amounts whose standard deviation is proportional to their mean."""

    power = 2.0
    scale_power = 2 - power

    def is_valid_target(self, y: np.ndarray) -> np.ndarray:
        return y > 0

    def compute_errors(self, output: np.ndarray, y: np.ndarray) -> np.ndarray:
        ratio = y / output
        return 2 * (ratio - 1 - np.log(np.maximum(ratio, LOG_EPSILON)))

    def get_lightgbm_parameters(self) -> dict[str, Any]:
        return {"objective": "gamma"}


class SquaredLogError(LogLinkLoss):
    is_relative = True
    log_shift = 1.0

    def fit_constant(self, y: np.ndarray, weight: np.ndarray | None) -> float:
        return float(np.expm1(np.average(np.log1p(y), weights=weight)))

    def compute_scaling(self, y: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
        """Return the identity, because `log_shift` is in the target's original units."""
        return 0.0, 1.0

    def compute_errors(self, output: np.ndarray, y: np.ndarray) -> np.ndarray:
        return (np.log1p(output) - np.log1p(y)) ** 2

    def compute_error_gradient(self, output: np.ndarray, y: np.ndarray) -> np.ndarray:
        return 2 * (np.log1p(output) - np.log1p(y)) / (1 + output)

    def compute_hessian(self, raw_prediction: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return the Gauss-Newton weight, raised below the target to shorten the step."""
        output = self.apply_inverse_link(raw_prediction)
        larger = np.maximum(output, targets)
        return output / (1 + output) * larger / (1 + larger)


class PercentageError(LogLinkLoss):
    is_relative = True
    likelihood_power = 1.0
    scale_power = 0.0

    def fit_constant(self, y: np.ndarray, weight: np.ndarray | None) -> float:
        return compute_quantile(y, 0.5, (1.0 if weight is None else weight) / y)

    def is_valid_target(self, y: np.ndarray) -> np.ndarray:
        return y > 0

    def compute_errors(self, output: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.abs(output / y - 1)

    def _compute_smooth_errors(self, output: np.ndarray, y: np.ndarray) -> np.ndarray:
        return _compute_log_cosh(output / y - 1)

    def compute_error_gradient(self, output: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.tanh(SHARP_SLOPE * (output / y - 1)) / y

    def compute_hessian(self, raw_prediction: np.ndarray, targets: np.ndarray) -> np.ndarray:
        ratio = self.apply_inverse_link(raw_prediction) / targets
        return 0.5 * _compute_log_cosh_weight(ratio - 1) * ratio * np.maximum(ratio, 1)

    def get_log_space_loss(self) -> Loss:
        return AbsoluteError()


class LogLoss(Loss):
    """The cross-entropy of a target of class indices."""

    is_classification = True
    valid_range = (0.0, 1.0)

    def compute_scaling(self, y: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
        return 0.0, 1.0

    def encode_targets(self, y: np.ndarray) -> np.ndarray:
        return np.eye(self.class_count)[y]

    def apply_inverse_link(self, raw_prediction: np.ndarray) -> np.ndarray:
        return compute_softmax(raw_prediction)

    def compute_loss(self, raw_prediction: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return np.logaddexp.reduce(raw_prediction, 1) - (raw_prediction * targets).sum(1)

    def compute_gradient(self, raw_prediction: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return compute_softmax(raw_prediction) - targets

    def compute_hessian(self, raw_prediction: np.ndarray, targets: np.ndarray) -> np.ndarray:
        probabilities = compute_softmax(raw_prediction)
        return probabilities * (1 - probabilities) + LOG_EPSILON

    def compute_negative_log_likelihood(
        self, predictions: np.ndarray, y: np.ndarray, weights: np.ndarray
    ) -> tuple[float, np.ndarray]:
        flat_indices = y * len(y) + np.arange(len(y))
        true_probabilities = predictions.ravel()[flat_indices] + LOG_EPSILON
        gradient = np.zeros(predictions.size, predictions.dtype)
        gradient[flat_indices] = -weights / true_probabilities
        return float(-weights @ np.log(true_probabilities)), gradient.reshape(predictions.shape)

    def get_lightgbm_parameters(self) -> dict[str, Any]:
        if self.class_count == 2:
            return {"objective": "binary"}
        return {"objective": "multiclass", "num_class": self.class_count}
