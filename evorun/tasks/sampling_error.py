"""95% confidence intervals of means and proportions, for weighted and dependent rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
lazy from scipy.special import gammaincinv, stdtrit

from evorun.data.splits import Splitter

TAILS = np.array([0.025, 0.975])
NORMAL_QUANTILE = 1.959964
MIN_NONZERO_ROWS = 10  # from which a subset's own values give the size of an event
MIN_RELATIVE_DEVIATION = 1e-6  # keeps a gamma distribution's shape finite


class Estimate(NamedTuple):
    value: float
    low: float = np.nan  # NaN if the rows are all of one unit
    high: float = np.nan


def assign_sampling_units(rows: Splitter) -> np.ndarray:
    """Return a code per row for the independent units: rows, whole groups, or blocks of time."""
    units = np.arange(len(rows)) if rows.groups is None else rows.groups
    if rows.times is not None:
        steps = np.unique(rows.times, return_inverse=True)[1]
        units = steps // max(rows.horizon, round((steps.max() + 1) ** (1 / 3)))
    return np.unique(units, return_inverse=True)[1]


@dataclass(frozen=True)
class Sample:
    """The design of some rows. Each array argument has one value per row."""

    weight: np.ndarray  # not all zero
    units: np.ndarray  # rows of one unit may be correlated

    def select_rows(self, row_indices: np.ndarray) -> Sample:
        return Sample(self.weight[row_indices], self.units[row_indices])

    @cached_property
    def _fractions(self) -> np.ndarray:
        return self.weight / self.weight.sum()

    @cached_property
    def _unit_codes(self) -> np.ndarray:
        return np.unique(self.units, return_inverse=True)[1]

    @cached_property
    def _t_quantile(self) -> float:
        """The half-width in standard errors, with the correction for few units."""
        count = self._unit_codes.max() + 1
        return stdtrit(count - 1, TAILS[1]) * np.sqrt(count / (count - 1)) if count > 1 else np.nan

    def compute_mean(self, values: np.ndarray) -> float:
        return float(self._fractions @ values)

    def _compute_variance(self, values: np.ndarray) -> float:
        """Return the cluster-robust variance of the weighted mean of `values`."""
        sums = np.bincount(self._unit_codes, self._fractions * (values - self.compute_mean(values)))
        return float(sums @ sums)

    def estimate_mean(self, values: np.ndarray) -> Estimate:
        mean = self.compute_mean(values)
        margin = self._t_quantile * np.sqrt(self._compute_variance(values))
        return Estimate(mean, mean - margin, mean + margin)

    def estimate_proportion(self, mask: np.ndarray) -> Estimate:
        """Return Wilson's interval, at the sample size that the weights and the units leave."""
        proportion = self.compute_mean(mask)
        row_variance = proportion * (1 - proportion)
        if mask.all() or not mask.any():  # the correlation within a unit is unknown, so assume 1
            inverse_size = float(np.sum(np.bincount(self._unit_codes, self._fractions) ** 2))
        else:
            clustered = self._compute_variance(mask) / max(row_variance, np.finfo(float).tiny)
            inverse_size = max(clustered, self._fractions @ self._fractions)
        spread = self._t_quantile**2 * inverse_size
        margin = np.sqrt(max(0, spread * (row_variance + spread / 4))) if spread > 0 else np.nan
        low, high = (proportion + spread / 2 + np.array([-margin, margin])) / (1 + spread)
        return Estimate(proportion, *np.clip([low, high], 0, 1))

    def estimate_event_size(self, y: np.ndarray, predicted: np.ndarray) -> float:
        """Return the variance of the total of `y` over that total: 1 for Poisson counts."""
        actual = self.compute_mean(y)
        if actual <= 0:  # no event was seen, so assume counts
            return float(self._fractions @ self.weight)
        return self._compute_ratio_variance(y, predicted) / actual * self.weight.sum()

    def estimate_actual(self, y: np.ndarray, predicted: np.ndarray, event_size: float) -> Estimate:
        """Return the mean of `y`, with the interval to which the mean of `predicted` is compared.

        For non-negative `y` it is a gamma interval whose upper end allows for one more event, so it
        has a width even if every value is 0. `event_size` comes from a larger sample.
        """
        actual, expected = self.compute_mean(y), self.compute_mean(predicted)
        if y.min() < 0 or expected <= 0 or np.isnan(self._t_quantile):
            _, low, high = self.estimate_mean(y - predicted)
            return Estimate(actual, expected + low, expected + high)
        if np.count_nonzero(y) >= MIN_NONZERO_ROWS:
            event_size = self.estimate_event_size(y, predicted)
        variance = self._compute_ratio_variance(y, predicted)
        variance *= (self._t_quantile / NORMAL_QUANTILE) ** 2
        extra = np.array([0, event_size / self.weight.sum()])
        means = np.maximum(actual + extra, np.finfo(float).tiny)
        shapes = 1 / np.maximum((variance + extra**2) / means / means, MIN_RELATIVE_DEVIATION**2)
        low, high = gammaincinv(shapes, TAILS) * means / shapes
        return Estimate(actual, min(low, actual), max(high, actual))

    def _compute_ratio_variance(self, y: np.ndarray, predicted: np.ndarray) -> float:
        """Return the variance of the mean of `y`, if it is a constant multiple of `predicted`."""
        expected = self.compute_mean(predicted)
        ratio = self.compute_mean(y) / expected if expected > 0 else 1.0
        return self._compute_variance(y - ratio * predicted)
