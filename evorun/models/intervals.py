"""Conformal prediction intervals, with a separate lower and upper width for each row."""

from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np

from evorun.field_annotations import Array
from evorun.models.prediction import validate_level

LEVEL_STEPS = 1000  # margins are stored for levels in steps of 0.001
PREDICTION_FEATURE = -1  # the feature index that means the point prediction
ZERO_SNAP_FRACTION = 0.03  # of the prediction; a larger value overcovers


@dataclass(frozen=True)
class PiecewiseLinear:
    """A function of one feature: linear between the knots and constant beyond them."""

    feature: int
    knots: Annotated[np.ndarray, Array(float, "knots")]
    values: Annotated[np.ndarray, Array(float, "knots")]
    missing_value: float = 0.0

    def evaluate(self, x: np.ndarray, point: np.ndarray) -> np.ndarray:
        column = point if self.feature == PREDICTION_FEATURE else x[:, self.feature]
        values = np.interp(column, self.knots, self.values)
        return np.where(np.isnan(column), self.missing_value, values)


@dataclass(frozen=True)
class ResidualScale:
    """An additive model of log half-width: the sum of the `size` terms plus one term per side."""

    size: list[PiecewiseLinear]
    sides: list[PiecewiseLinear]  # lower, upper

    def predict_widths(self, x: np.ndarray, point: np.ndarray) -> np.ndarray:
        """Return relative half-widths, shape (2, row_count), for encoded features `x`."""
        size = sum(curve.evaluate(x, point) for curve in self.size)
        return np.exp([size + side.evaluate(x, point) for side in self.sides])

    def is_valid(self, feature_count: int) -> bool:
        features = range(PREDICTION_FEATURE, feature_count)
        is_valid = all(c.feature in features and len(c.knots) for c in self.size + self.sides)
        return is_valid and len(self.sides) == 2


@dataclass(frozen=True)
class Intervals:
    """A row's half-widths are the margin of the level times its residual scale."""

    margins: list[float]  # per level, from `first_step` / 1000 upwards
    first_step: int = 1
    residual_scale: ResidualScale | None = None  # None: the margin is the half-width of every row
    nonnegative: bool = False  # clip the lower bound at 0 unless the prediction is negative
    has_many_zeros: bool = False  # snap a lower bound just above 0 to 0

    @staticmethod
    def from_residuals(residuals: np.ndarray, weight: np.ndarray | None = None) -> Intervals:
        """Calibrate on scaled validation residuals. A level of 0.9 needs at least nine.

        With `weight`, a level is a fraction of the total weight. The finite-sample correction then
        uses the effective sample size, and may at most halve the uncovered fraction.
        """
        steps = np.arange(1, LEVEL_STEPS)
        ranks = -(-(len(residuals) + 1) * steps // LEVEL_STEPS)
        supported = ranks <= len(residuals)
        if weight is None or not supported.any():
            return Intervals(np.sort(np.abs(residuals))[ranks[supported] - 1].tolist())
        levels = steps[supported] / LEVEL_STEPS
        corrected = levels * (1 + weight @ weight / weight.sum() ** 2)
        levels = np.minimum(corrected, (1 + levels) / 2) - 1e-12
        margins = np.quantile(np.abs(residuals), levels, weights=weight, method="inverted_cdf")
        return Intervals(margins.tolist())

    def get_margin(self, level: float) -> float | None:
        index = int(np.ceil(validate_level(level) * LEVEL_STEPS - 1e-6)) - self.first_step
        return self.margins[index] if 0 <= index < len(self.margins) else None

    def scale_margins(self, factor: float) -> Intervals:
        return replace(self, margins=[factor * margin for margin in self.margins])

    def compute_bounds(self, point: np.ndarray, half_widths: np.ndarray) -> tuple[np.ndarray, ...]:
        lower = point - half_widths[0]
        upper = point + half_widths[1]
        if self.nonnegative:
            snap_limit = ZERO_SNAP_FRACTION * point if self.has_many_zeros else 0
            lower = np.where((point >= 0) & (lower < snap_limit), 0.0, lower)
        return lower, upper
