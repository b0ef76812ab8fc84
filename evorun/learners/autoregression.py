"""Kernel ridge regression of every step ahead on a series' last values.

The other members start from smoothing, which suits levels, trends and seasons. This one suits
nonlinear dynamics, such as cycles of varying length or chaotic maps.
"""

import itertools
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from evorun.field_annotations import Array
from evorun.learners.window_learner import WindowLearner, WindowSet
from evorun.models.distances import compute_squared_distances
lazy from evorun.models.forecast.window_batch import WindowBatch
lazy from evorun.models.forecast.windows import compute_mean, select_lags

LAG_COUNTS = (3, 8, 20)
GAMMAS = (0.03, 0.2, 1.0)  # applied to the mean squared distance of standardized values
RIDGES = (1e-6, 3e-4, 0.03, 1.0)
TUNING_ROWS = 500
MOMENT_TOLERANCE = 0.5  # in training standard deviations; see `_choose_scaling`


@dataclass(frozen=True)
class LagKernel:
    lags: list[int]
    gamma: float
    ridge: float

    def compute_gram(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return np.exp(-self.gamma / len(self.lags) * compute_squared_distances(left, right))

    def solve_ridge(self, states: np.ndarray, targets: np.ndarray) -> np.ndarray:
        gram = self.compute_gram(states, states)
        return np.linalg.solve(gram + self.ridge * np.eye(len(gram)), targets)


@dataclass(frozen=True, eq=False)
class Autoregression:
    kernel: LagKernel
    states: Annotated[np.ndarray, Array(float, "rows lags")]
    weights: Annotated[np.ndarray, Array(float, "rows steps")]
    training_moments: tuple[float, float]  # mean and standard deviation

    def forecast(self, batch: WindowBatch, step_count: int) -> np.ndarray:
        center, std = _choose_scaling(batch.values, self.training_moments)
        states = select_lags((batch.values - center) / std, self.kernel.lags)
        prediction = self.kernel.compute_gram(states, self.states) @ self.weights[:, :step_count]
        return center + std * prediction * batch.has_variation[:, None]


@dataclass(frozen=True)
class AutoregressionLearner(WindowLearner):
    name = "autoregression"
    saved_classes = {"autoregression": Autoregression}
    max_steps = 100
    fit_rates = {"call": 0.3}
    predict_rates = {}

    def fit_windows(self, window_sets: list[WindowSet]) -> list[Autoregression]:
        kernel, models = _choose_kernel(window_sets[-1]), []
        for values, future, _ in window_sets:
            moments = _compute_median_moments(values)
            center, std = _choose_scaling(values, moments)
            states = select_lags((values - center) / std, kernel.lags)
            weights = kernel.solve_ridge(states, (future - center) / std)
            models.append(Autoregression(kernel, states, weights, moments))
        return models


def _choose_kernel(train: WindowSet) -> LagKernel:
    """Return the kernel that best forecasts the last third of the windows."""
    values, future, lags = train.values[-TUNING_ROWS:], train.future[-TUNING_ROWS:], train.lags
    center, std = _choose_scaling(values, _compute_median_moments(values))
    scaled = (values - center) / std
    targets = (future - center) / std
    cut = 2 * len(values) // 3
    training_count = max(cut // 2, cut - future.shape[1])  # no overlap with validation targets
    errors = []
    for lag_set in [lags] if lags else [range(1, count + 1) for count in LAG_COUNTS]:
        states = select_lags(scaled, list(lag_set))
        for gamma, ridge in itertools.product(GAMMAS, RIDGES):
            kernel = LagKernel(list(lag_set), gamma, ridge)
            weights = kernel.solve_ridge(states[:training_count], targets[:training_count])
            prediction = kernel.compute_gram(states[cut:], states[:training_count]) @ weights
            errors.append((np.abs(prediction - targets[cut:]).mean(), kernel))
    return min(errors, key=lambda pair: pair[0])[1]


def _compute_moments(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    center = compute_mean(values)[:, None]
    std = np.sqrt(compute_mean((values - center) ** 2))[:, None]
    return center, np.where(std > 0, std, 1)


def _compute_median_moments(values: np.ndarray) -> tuple[float, float]:
    center, std = _compute_moments(values)
    return float(np.median(center)), float(np.median(std))


def _choose_scaling(values: np.ndarray, moments: tuple[float, float]) -> tuple[np.ndarray, ...]:
    """Return each window's moments, or the training `moments` if close, to avoid their noise."""
    center, std = _compute_moments(values)
    distance = np.maximum(np.abs(center - moments[0]), np.abs(std - moments[1]))
    is_near = distance < MOMENT_TOLERANCE * moments[1]
    return np.where(is_near, moments[0], center), np.where(is_near, moments[1], std)
