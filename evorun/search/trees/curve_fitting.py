"""Maximum-likelihood fits in float64 and user units, with their criterion and covariance."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
lazy from scipy.optimize import leastsq

from evorun.models.expression.estimates import (
    MAX_DIGITS,
    Estimates,
    NoiseModel,
    Parameter,
    round_to_error,
)
from evorun.models.expression.jacobian import compute_jacobian

MAX_EVALUATIONS = 100
TOLERANCE = 1e-7  # on the relative decrease of the squared error
MAX_RESIDUAL = 1e100  # replaces a residual that is not finite
MIN_RELATIVE_NOISE = 1e-9  # a closer fit counts as exact
MIN_SINGULAR_VALUE = 1e-11  # of the unit-norm Jacobian; the data leaves such a direction open
MAX_OPEN_FRACTION = 1e-4  # of a constant in those directions, for it to have a standard error
MAX_ROUNDING_CHANGE = 0.15  # the norm of the change in the residuals, in standard deviations
MIN_LISTED_DEGREES = 6  # of freedom; with fewer, one of the many listed forms fits by chance
MAX_LEVERAGE = 1 - 1e-9


@dataclass(frozen=True, eq=False)
class Sample:
    """The rows of a fit, and the model of their noise."""

    columns: Mapping[int, np.ndarray]  # by input code
    y: np.ndarray
    weight: np.ndarray  # 1 / sigma ** 2 if `has_sigma`, else known up to a factor
    has_sigma: bool = False
    is_proportional: bool = False  # the residuals are log(y / prediction)

    def __len__(self) -> int:
        return len(self.y)

    def select_rows(self, rows: np.ndarray | slice) -> Sample:
        columns = {code: values[rows] for code, values in self.columns.items()}
        return replace(self, columns=columns, y=self.y[rows], weight=self.weight[rows])

    @cached_property
    def sqrt_weight(self) -> np.ndarray:
        return np.sqrt(self.weight)

    @cached_property
    def min_variance(self) -> float:
        """The least variance of a weighted residual that a fit may claim."""
        mean_square = 1.0 if self.is_proportional else float(np.mean(self.weight * self.y**2))
        return max(float(self.has_sigma), MIN_RELATIVE_NOISE**2 * mean_square, 1e-300)

    @cached_property
    def deviations(self) -> np.ndarray:
        """The weighted residuals of the best constant."""
        values = np.log(np.abs(self.y)) if self.is_proportional else self.y
        return self.sqrt_weight * (values - np.average(values, weights=self.weight))

    @cached_property
    def log_jacobians(self) -> np.ndarray:
        """Per row, the deviance that converts a density of the residual to one of `y`."""
        return 2 * np.log(np.abs(self.y)) if self.is_proportional else -np.log(self.weight)

    @np.errstate(all="ignore")
    def compute_residuals(self, output: np.ndarray) -> np.ndarray:
        errors = np.log(self.y / output) if self.is_proportional else self.y - output
        errors *= self.sqrt_weight
        return np.where(np.abs(errors) < MAX_RESIDUAL, errors, MAX_RESIDUAL)

    @np.errstate(all="ignore")
    def weigh_jacobian(self, output: np.ndarray, jacobian: np.ndarray) -> np.ndarray:
        """Return minus the Jacobian of the residuals."""
        factor = self.sqrt_weight / output if self.is_proportional else self.sqrt_weight
        matrix = jacobian * factor[:, None]
        return np.where(np.isfinite(matrix), matrix, 0.0)


class Curve(ABC):
    """A formula as a function of its constants."""

    @abstractmethod
    def differentiate(self, values: np.ndarray, sample: Sample) -> tuple[np.ndarray, np.ndarray]:
        """Return the output, shape (row_count,), and its Jacobian, shape (row_count, constants)."""

    @abstractmethod
    def build_genome(self, values: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def build_estimates(self, fit: CurveFit) -> Estimates: ...


@dataclass(frozen=True, eq=False)
class TreeCurve(Curve):
    genome: np.ndarray
    free: np.ndarray  # (node, field) indices

    def differentiate(self, values: np.ndarray, sample: Sample) -> tuple[np.ndarray, np.ndarray]:
        return compute_jacobian(self.build_genome(values), self.free, sample.columns, len(sample))

    def build_genome(self, values: np.ndarray) -> np.ndarray:
        genome = self.genome.copy()
        genome[*self.free.T] = values
        return genome

    def build_estimates(self, fit: CurveFit) -> Estimates:
        parameters = list(map(Parameter, fit.values.tolist(), fit.covariance[1], strict=True))
        indices = [(node, field) for node, field in self.free.tolist()]
        nodes = self.build_genome(fit.values).tolist()
        return fit.add_noise_model(Estimates(parameters, nodes, indices, fit.covariance[0]))


@dataclass(frozen=True, eq=False)
class CurveFit:
    curve: Curve
    sample: Sample
    values: np.ndarray
    output: np.ndarray
    jacobian: np.ndarray  # weighted
    form_cost: float  # twice the negative log prior of the form
    is_listed: bool = False  # one of `science_forms` or a template, and not the result of a search

    @cached_property
    def residuals(self) -> np.ndarray:
        return self.sample.compute_residuals(self.output)

    @cached_property
    def squared_error(self) -> float:
        return float(self.residuals @ self.residuals)

    @property
    def is_finite(self) -> bool:
        """Whether every row is in the domain of the curve and of the noise model."""
        return bool(np.abs(self.residuals).max() < MAX_RESIDUAL)

    @property
    def degrees_of_freedom(self) -> int:
        return max(len(self.sample) - len(self.values), 1)

    @property
    def variance(self) -> float:
        """Of a weighted residual. With `data.sigma`, the reduced chi-squared if that exceeds 1."""
        return max(self.squared_error / self.degrees_of_freedom, self.sample.min_variance)

    @cached_property
    def criterion(self) -> float:
        """Twice the negative log posterior of the form and its noise model, up to a constant."""
        sample = self.sample
        sums = self.squared_error, sample.deviations @ sample.deviations, sample.log_jacobians.sum()
        return float(self._compute_criterion(len(sample), *sums))

    def compute_deleted_criteria(self) -> np.ndarray:
        """Return `criterion` without each row in turn, for the curve linearized at `values`."""
        sample, squares = self.sample, self.sample.deviations**2
        if len(sample) - 1 <= len(self.values):
            return np.full(len(sample), math.inf)
        errors = self.squared_error - self.residuals**2 / (1 - self.leverages)
        mean_leverages = np.minimum(sample.weight / sample.weight.sum(), MAX_LEVERAGE)
        totals = squares.sum() - squares / (1 - mean_leverages)
        log_jacobians = sample.log_jacobians.sum() - sample.log_jacobians
        return self._compute_criterion(
            len(sample) - 1, errors.clip(0), totals.clip(0), log_jacobians
        )

    def _compute_criterion(
        self,
        row_count: int,
        squared_error: np.ndarray | float,
        total_squares: np.ndarray | float,
        log_jacobian: np.ndarray | float,
    ) -> np.ndarray:
        """The marginal likelihood under Zellner's g-prior, with g set by the target's spread.

        Each constant costs log(1 + signal / noise), and only the remaining degrees of freedom are
        evidence of a small variance, so a fit through all points gains nothing.
        """
        count = len(self.values)
        variance = np.maximum(squared_error / max(row_count - count, 1), self.sample.min_variance)
        deviance = squared_error / variance + row_count * np.log(variance) + log_jacobian
        constant_cost = 1 + np.log1p(total_squares / max(count, 1) / variance)
        if self.is_listed and row_count - count >= MIN_LISTED_DEGREES:
            # The prior of an established form's constants is narrower: between this one and BIC's.
            constant_cost = np.minimum(constant_cost, (constant_cost + 1 + math.log(row_count)) / 2)
        return deviance + count * constant_cost + self.form_cost

    @cached_property
    def leverages(self) -> np.ndarray:
        jacobian = normalize_columns(self.jacobian)[0]
        basis, singular_values, _ = np.linalg.svd(jacobian, full_matrices=False)
        basis = basis[:, singular_values > MIN_SINGULAR_VALUE]  # the other directions fit no row
        return np.minimum(np.square(basis).sum(1), MAX_LEVERAGE)

    @np.errstate(over="ignore")
    def predict_left_out(self) -> np.ndarray:
        """Return each row's prediction by the linearized fit to the other rows."""
        errors = self.residuals / (1 - self.leverages) / self.sample.sqrt_weight
        y = self.sample.y
        return y * np.exp(-errors.clip(-50, 50)) if self.sample.is_proportional else y - errors

    @cached_property
    def covariance(self) -> tuple[np.ndarray, list[float | None]]:
        return factor_covariance(*normalize_columns(self.jacobian), math.sqrt(self.variance))

    def round_values(self) -> np.ndarray:
        """Round to the digits of the standard errors, or to more for correlated constants."""
        tolerance = MAX_ROUNDING_CHANGE * math.sqrt(self.variance)
        pairs = list(zip(self.values.tolist(), self.covariance[1], strict=True))
        for extra_digits in range(MAX_DIGITS):
            rounded = np.array([round_to_error(*pair, extra_digits) for pair in pairs])
            output = self.curve.differentiate(rounded, self.sample)[0]
            if np.linalg.norm(self.sample.compute_residuals(output) - self.residuals) <= tolerance:
                return rounded
        return self.values

    def add_noise_model(self, estimates: Estimates) -> Estimates:
        sample, deviation = self.sample, math.sqrt(self.variance)
        noise = NoiseModel(deviation, 1.0, is_lognormal=True)
        if not sample.is_proportional:
            noise = NoiseModel.from_deviations(self.output, deviation / sample.sqrt_weight)
        chi_squared = self.squared_error / self.degrees_of_freedom if sample.has_sigma else None
        return replace(
            estimates,
            noise=noise,
            degrees_of_freedom=self.degrees_of_freedom,
            reduced_chi_squared=chi_squared,
        )


def fit_curve(
    curve: Curve,
    start: np.ndarray,
    sample: Sample,
    form_cost: float,
    *,
    tolerance: float = TOLERANCE,
    max_evaluations: int = MAX_EVALUATIONS,
) -> CurveFit:
    """Fit by MINPACK's Levenberg-Marquardt. `sample` must have at least len(start) rows."""

    @lru_cache(1)
    def differentiate(values: bytes) -> tuple[np.ndarray, np.ndarray]:
        output, jacobian = curve.differentiate(np.frombuffer(values), sample)
        return output, sample.weigh_jacobian(output, jacobian)

    values = start
    if len(start):
        with np.errstate(all="ignore"):
            values = leastsq(
                lambda values: sample.compute_residuals(differentiate(values.tobytes())[0]),
                start,
                Dfun=lambda values: -differentiate(values.tobytes())[1],
                full_output=True,  # else it warns at `maxfev`
                ftol=tolerance,
                xtol=1e-14,
                maxfev=max_evaluations,
            )[0]
        values = values if np.isfinite(values).all() else start
    return CurveFit(curve, sample, values, *differentiate(values.tobytes()), form_cost)


def normalize_columns(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `matrix` with columns of unit norm, and their norms."""
    peaks = np.abs(matrix).max(0) + 1e-300  # first, so that no square overflows
    norms = peaks * np.maximum(np.linalg.norm(matrix / peaks, axis=0), 1)
    return matrix / norms, norms


@np.errstate(over="ignore")
def factor_covariance(
    jacobian: np.ndarray, norms: np.ndarray, deviation: float
) -> tuple[np.ndarray, list[float | None]]:
    """Return F, such that F @ F.T is the covariance of the constants, and their standard errors.

    `jacobian` has unit-norm columns, and `deviation` is that of a residual. A constant that the
    data does not determine has the standard error None.
    """
    _, singular_values, directions = np.linalg.svd(jacobian, full_matrices=False)
    is_determined = singular_values > MIN_SINGULAR_VALUE
    directions = directions[is_determined].T
    factor = directions * (deviation / singular_values[is_determined])
    errors = np.linalg.norm(factor, axis=1) / norms
    is_open = (1 - np.square(directions).sum(1) > MAX_OPEN_FRACTION) | ~np.isfinite(errors)
    factor = np.nan_to_num(factor / norms[:, None], posinf=0, neginf=0)
    return factor, [None if is_open[k] else float(error) for k, error in enumerate(errors)]
