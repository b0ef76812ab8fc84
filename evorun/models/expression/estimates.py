"""The uncertainty of a formula's constants and of its target, and the intervals that follow."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from evorun.field_annotations import Array
from evorun.models.expression.expression_tree import BIAS, INPUT, KIND, PI, WEIGHT, validate_genome
from evorun.models.expression.jacobian import compute_jacobian

ERROR_DIGITS = 2  # significant digits of a printed standard error
MAX_DIGITS = 15
MAX_LOG_HALF_WIDTH = 50.0  # keeps a bound finite under proportional noise
MAX_VARIANCE_RATIO = 1e100  # of the curve to the noise; replaces an overflow
MIN_RIVAL_RATIO = 1e-30  # to the prediction; under proportional noise, replaces a change of sign


@dataclass(frozen=True)
class Parameter:
    value: float
    standard_error: float | None  # None if the data does not determine the value
    name: str | None = None  # from a template; other constants are numbered as they are printed
    unit: str | None = None


@dataclass(frozen=True)
class NoiseModel:
    """A new row's standard deviation is scale * max(abs(prediction), floor) ** power."""

    scale: float
    power: float = 0.0
    floor: float = 0.0
    is_lognormal: bool = False  # the logarithm of the target is normal; `power` is then 1

    @staticmethod
    def from_deviations(prediction: np.ndarray, deviation: np.ndarray) -> NoiseModel:
        """Fit the model to each row's known standard deviation, on logarithmic axes."""
        is_usable = (prediction != 0) & (deviation > 0) & np.isfinite(prediction * deviation)
        if not is_usable.any():
            return NoiseModel(float(np.nan_to_num(np.median(deviation), posinf=0)))
        x, y = np.log(np.abs(prediction[is_usable])), np.log(deviation[is_usable])
        power = float(np.clip(np.mean((x - x.mean()) * (y - y.mean())) / (x.var() + 1e-12), 0, 1))
        log_scales = y - power * x
        scale = (
            math.exp(log_scales.max()) * np.exp(2 * (log_scales - log_scales.max())).mean() ** 0.5
        )
        return NoiseModel(float(scale), round(power, 12), math.exp(x.min()))

    def predict_deviations(self, prediction: np.ndarray) -> np.ndarray:
        return self.scale * np.maximum(np.abs(prediction), self.floor) ** self.power


@dataclass(frozen=True)
class Estimates:
    """The constants of one formula, with their covariance.

    `nodes` is the formula before rounding. The covariance of its weights at `indices`, which are
    (node, field) pairs, is `covariance_factor @ covariance_factor.T`. Without a `template`, these
    weights are the `parameters`.
    """

    parameters: list[Parameter]
    nodes: list[list[float]]
    indices: list[tuple[int, int]]
    covariance_factor: Annotated[np.ndarray, Array(float, "weights directions")]
    noise: NoiseModel | None = None  # None: the intervals do not use the covariance
    degrees_of_freedom: int | None = None  # set if the intervals are Student's, not conformal
    reduced_chi_squared: float | None = None  # against `data.sigma`
    template: str | None = None  # as the user wrote it
    template_formula: str | None = None  # the same, with the rounded values

    def validate_tree(self, input_count: int) -> None:
        genome = np.array(self.nodes, float)
        validate_genome(genome, input_count)
        is_valid = len(self.covariance_factor) == len(self.indices) and PI not in genome[:, KIND]
        is_valid &= self.template is not None or len(self.parameters) == len(self.indices)
        for node, field in self.indices:
            is_valid &= 0 <= node < len(genome) and (
                (field == WEIGHT and node > 0) or (field == BIAS and genome[node, KIND] != INPUT)
            )
        if not is_valid:
            raise ValueError("`indices` must match the tree, the parameters and the covariance")

    @np.errstate(all="ignore")
    def widen_intervals(
        self,
        columns: Mapping[int, np.ndarray],
        point: np.ndarray,
        half_widths: np.ndarray,
        rival_points: Sequence[np.ndarray] = (),
    ) -> np.ndarray:
        """Return `half_widths`, shape (2, row_count), with the uncertainty of the curve.

        On each side, that is the margin of the constants, or the distance to the farthest of
        `rival_points` if it is larger. With `degrees_of_freedom`, the given `half_widths` are in
        standard deviations.
        """
        if self.noise is None:
            return half_widths
        free = np.array(self.indices, int).reshape(-1, 2)
        jacobian = compute_jacobian(np.array(self.nodes), free, columns, len(point))[1]
        curve_variance = np.square(np.einsum("rw,wd->rd", jacobian, self.covariance_factor)).sum(1)
        deviation = self.noise.predict_deviations(point)
        ratio = np.nan_to_num(curve_variance / deviation**2)
        sides = np.array([[-1.0], [1.0]])
        for rival in rival_points:
            difference = rival - point
            if self.noise.is_lognormal:
                difference = point * np.log(np.maximum(rival / point, MIN_RIVAL_RATIO))
            distance = np.maximum(sides * difference, 0) / (half_widths * deviation)
            ratio = np.maximum(ratio, np.nan_to_num(distance * distance))
        half_widths = half_widths * np.sqrt(1 + np.minimum(ratio, MAX_VARIANCE_RATIO))
        if self.degrees_of_freedom is None:
            return half_widths
        if not self.noise.is_lognormal:
            return half_widths * deviation
        log_widths = np.minimum(half_widths * self.noise.scale, MAX_LOG_HALF_WIDTH)
        signs = sides * np.sign(point)
        return np.abs(point * np.expm1(signs * log_widths))


def round_to_error(value: float, error: float | None, extra_digits: int = 0) -> float:
    """Round `value` at the last printed digit of `error`, or `extra_digits` later."""
    return float(f"{value:.{count_digits(value, error, extra_digits)}g}")


def count_digits(value: float, error: float | None, extra_digits: int = 0) -> int:
    """Return the significant digits of `value` that match those printed of `error`."""
    if not value or error is None or error == math.inf:
        return min(ERROR_DIGITS + extra_digits, MAX_DIGITS)
    if not error:
        return MAX_DIGITS
    exponents = [math.floor(math.log10(abs(number))) for number in (value, error)]
    return min(ERROR_DIGITS + max(exponents[0] - exponents[1], 0) + extra_digits, MAX_DIGITS)
