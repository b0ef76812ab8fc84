"""Prediction intervals for counts, from a negative binomial distribution."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated

import numpy as np
from annotated_types import Ge, Le
lazy from scipy.optimize import minimize
lazy from scipy.special import betainc, gammaln

# Quantiles are exact up to 100, and interpolated between these counts above it.
TABULATED_COUNTS = np.append(np.arange(1.0, 100), np.geomspace(100, 1e9, 170).round())
EXTRAPOLATION_FACTOR = 1e30  # beyond the last count, a quantile is proportional to the mean
MEAN_LIMITS = (1e-12, 1e15)
BISECTION_STEPS = 45
# The lower limits give a Poisson distribution in effect, and keep the shape parameter finite.
LINEAR_LIMITS = (1e-6, 1e9)
QUADRATIC_LIMITS = (1e-8, 1e2)


@dataclass(frozen=True)
class CountDistribution:
    """A count of mean m has the variance m + `linear` * m + `quadratic` * m ** 2."""

    linear: Annotated[float, Ge(LINEAR_LIMITS[0]), Le(LINEAR_LIMITS[1])]  # clustered events
    quadratic: Annotated[float, Ge(QUADRATIC_LIMITS[0]), Le(QUADRATIC_LIMITS[1])]  # rate errors
    width_factor: Annotated[float, Ge(1)] = 1.0  # above 1 after undercoverage of the test rows

    @staticmethod
    def from_counts(
        y: np.ndarray, mean: np.ndarray, weights: np.ndarray, min_quadratic: float = 0.0
    ) -> CountDistribution:
        """Fit by maximum likelihood to counts `y` and their out-of-fold predictions `mean`."""
        limits = np.array([LINEAR_LIMITS, np.clip([min_quadratic, np.inf], *QUADRATIC_LIMITS)])

        def create_distribution(logs: np.ndarray) -> CountDistribution:
            return CountDistribution(*np.clip(np.exp(logs), *limits.T).tolist())

        def compute_objective(logs: np.ndarray) -> float:
            shape, odds = create_distribution(logs)._compute_parameters(mean)
            combinations = gammaln(y + shape) - gammaln(shape) - gammaln(y + 1)
            return -weights @ (combinations - y * np.log1p(1 / odds) - shape * np.log1p(odds))

        simplex = np.log([0.1, 1 / max(1, weights @ y)]) - 2 * np.eye(3, 2)
        options = {"initial_simplex": simplex, "xatol": 0.05, "fatol": 1e-6, "maxfev": 100}
        result = minimize(compute_objective, simplex[-1], method="Nelder-Mead", options=options)
        return create_distribution(result.x)

    def _compute_parameters(self, mean: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the shape and the scale of the gamma distribution that mixes the Poisson mean."""
        mean = np.maximum(mean, MEAN_LIMITS[0])
        odds = self.linear + self.quadratic * mean
        return mean / odds, odds

    def compute_probability_below(self, count: np.ndarray, mean: np.ndarray) -> np.ndarray:
        """Return P(y < `count`), for integer `count` >= 0."""
        shape, odds = self._compute_parameters(mean)
        return np.where(count > 0, betainc(shape, np.maximum(count, 1), 1 / (1 + odds)), 0.0)

    def compute_quantiles(self, mean: np.ndarray, level: float) -> list[np.ndarray]:
        """Return the two quantiles that leave at most (1 - `level`) / 2 on each side."""
        curves = (tabulate_quantile(self, (1 + sign * level) / 2) for sign in (-1, 1))
        return [np.floor(np.interp(mean, *curve)) for curve in curves]

    def compute_bounds(self, mean: np.ndarray, level: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the quantiles, extended to contain `mean` and widened by `width_factor`."""
        lower, upper = self.compute_quantiles(mean, level)
        lower, upper = np.minimum(lower, mean), np.maximum(upper, mean)
        excess = self.width_factor - 1
        return lower - excess * (mean - lower), upper + excess * (upper - mean)


@lru_cache(maxsize=32)
def tabulate_quantile(
    distribution: CountDistribution, probability: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return (means, counts). The quantile is the floor of their linear interpolation."""
    low, high = (np.full(len(TABULATED_COUNTS), np.log(limit)) for limit in MEAN_LIMITS)
    for _ in range(BISECTION_STEPS):
        middle = (low + high) / 2
        below = distribution.compute_probability_below(TABULATED_COUNTS, np.exp(middle))
        low, high = np.where(below < probability, (low, middle), (middle, high))
    means, first = np.unique(np.exp(high), return_index=True)
    counts = TABULATED_COUNTS[first]
    return (
        np.array([0, *means, EXTRAPOLATION_FACTOR * means[-1]]),
        np.array([0, *counts, EXTRAPOLATION_FACTOR * counts[-1]]),
    )
