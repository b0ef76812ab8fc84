"""Decomposition of windows into seasonal profiles and effects of known-ahead covariates."""

import math
from dataclasses import dataclass

import numpy as np

from evorun.models.forecast.windows import compute_cycle_indices, compute_mean, compute_phases
lazy from evorun.models.forecast import smoothing_kernels

CYCLE_DISCOUNT = 0.84  # a cycle's weight relative to the next
MAX_CYCLES = 26  # older ones add little to a profile
NEIGHBOR_HARMONICS = 5  # on each side, averaged to estimate a harmonic's power
NOISE_MARGIN = 2.0  # a harmonic needs power > (1 + NOISE_MARGIN / sqrt(phases)) * noise
MIN_LONG_PERIOD = 100  # of a fractional period, to which `long_noise_margin` applies
RAW_POWER_WEIGHT = 0.15  # of a harmonic's unsmoothed power in that estimate
REGRESSION_STEPS = 1500  # limited, so that an effect can change over the years
MIN_SQUARED_T = 2.0  # an effect is dropped below this t statistic squared, and shrunk above
JITTER = 1e-6  # regularizes collinear columns
MIN_SUPPORT = 4  # differences needed to extrapolate a slope; two rows give four


def remove_seasons(
    values: np.ndarray, seasons: list[float], step_count: int, long_noise_margin: float = 0.0
) -> tuple[np.ndarray, np.ndarray]:
    """Return the seasonally adjusted windows and the seasonal terms of the steps ahead."""
    adjusted, profiles = estimate_profiles(values, seasons, long_noise_margin)
    terms = np.zeros((len(values), step_count))
    for period, profile in profiles.items():
        terms += profile[:, compute_phases(np.arange(1, step_count + 1), period)]
    return adjusted, terms


def estimate_profiles(
    values: np.ndarray, seasons: list[float], long_noise_margin: float = 0.0
) -> tuple[np.ndarray, dict[float, np.ndarray]]:
    """Return the seasonally adjusted windows, and each season's profile, shape (window, phase).

    Seasons are removed shortest first, then the shorter ones are re-estimated (backfitting).
    Periods may be fractional. Unless it is 0, `long_noise_margin` replaces NOISE_MARGIN for a year
    of days, and applies to the noise's effective number of harmonics, which a level shift lowers.
    """
    past = np.arange(1 - values.shape[1], 1)
    adjusted = values
    profiles: dict[float, np.ndarray] = {}
    for period in [*seasons, *seasons[-2::-1]]:
        phases = compute_phases(past, period)
        if period in profiles:
            adjusted = adjusted + profiles[period][:, phases]
        is_long = period > MIN_LONG_PERIOD and period != round(period)
        profiles[period] = _estimate_profile(adjusted, period, seasons, is_long * long_noise_margin)
        adjusted = adjusted - profiles[period][:, phases]
    return adjusted, profiles


def _estimate_profile(
    values: np.ndarray, period: float, seasons: list[float], long_margin: float
) -> np.ndarray:
    """Return the denoised deviation from the trend, shape (window, phase)."""
    values = np.ascontiguousarray(values[:, -math.ceil(MAX_CYCLES * period) :])
    phase_count = round(period)
    remainder = np.full_like(values, np.nan)
    smoothing_kernels.remove_trend(values, phase_count, remainder)
    indices = compute_cycle_indices(values.shape[1], period, math.ceil(values.shape[1] / period))
    averages = np.zeros((3, len(values), phase_count))
    smoothing_kernels.average_cycles(remainder, indices, CYCLE_DISCOUNT, averages)
    means, variances, contrasts = averages

    # A Wiener filter, which also removes the harmonics of shorter seasons.
    repeated_count = (variances > 0).sum(1, keepdims=True)
    spectrum = np.fft.rfft(means)[:, 1:]
    noise_spectrum = _smooth_spectrum(np.abs(np.fft.rfft(contrasts)[:, 1:]) ** 2) + 1e-300
    noise = phase_count * variances.sum(1, keepdims=True) / np.maximum(repeated_count, 1)
    shape = noise_spectrum / noise_spectrum.mean(1, keepdims=True)
    noise = noise * shape
    margin = long_margin * (shape**2).mean(1, keepdims=True) ** 0.5 if long_margin else NOISE_MARGIN
    power = np.abs(spectrum) ** 2
    power = RAW_POWER_WEIGHT * power + (1 - RAW_POWER_WEIGHT) * _smooth_spectrum(power)
    gain = 1 - np.minimum((1 + margin / phase_count**0.5) * noise, power) / (power + 1e-300)
    gain[repeated_count[:, 0] < max(2, phase_count / 4)] = 0  # too few repeats to estimate noise
    for repeat in (round(period / s) for s in seasons if s < period and period % s == 0):
        gain[:, repeat - 1 :: repeat] = 0
    return np.fft.irfft(np.pad(spectrum * gain, ((0, 0), (1, 0))), phase_count)


def _smooth_spectrum(power: np.ndarray) -> np.ndarray:
    count = power.shape[1]
    low = np.maximum(np.arange(count) - NEIGHBOR_HARMONICS, 0)
    high = np.minimum(np.arange(count) + NEIGHBOR_HARMONICS + 1, count)
    totals = np.pad(power.cumsum(1), ((0, 0), (1, 0)))
    return (totals[:, high] - totals[:, low]) / (high - low)


@dataclass(frozen=True)
class CovariateRegression:
    """A per-window regression on differences at `lag`."""

    design: np.ndarray  # (window, column, step), including the steps ahead
    differences: np.ndarray  # of the design: centered, normalized, 0 where missing
    norms: np.ndarray  # before normalization
    gram: np.ndarray
    lag: int
    is_bounded: bool  # see `WindowLayout.bounded_effects`

    @staticmethod
    def from_windows(
        values: np.ndarray, columns: np.ndarray, seasons: list[float], is_bounded: bool
    ) -> CovariateRegression:
        """`columns` has shape (window, column, step). Missing values are imputed by the mean."""
        periods = [round(s) for s in seasons if s == round(s) and 4 * s < REGRESSION_STEPS]
        width, lag = values.shape[1], max(periods, default=1)
        flat = columns.reshape(-1, columns.shape[2])
        design = (flat - compute_mean(flat[:, :width], 0)[:, None]).reshape(columns.shape)
        design[np.isnan(design)] = 0
        is_present = ~np.isnan(_compute_differences(values, lag))[:, None]
        differences = _compute_differences(design[:, :, :width], lag) * is_present
        means = differences.sum(2) / np.maximum(is_present.sum(2), 1)
        differences -= is_present * means[:, :, None]
        norms = np.sqrt(np.vecdot(differences, differences))
        norms[norms < 1e-9] = np.inf
        differences /= norms[:, :, None]
        gram = differences @ differences.mT
        return CovariateRegression(design, differences, norms, gram, lag, is_bounded)

    def compute_effects(self, values: np.ndarray) -> np.ndarray:
        """Return the covariates' total effect, shape (window, step), including the steps ahead."""
        y = _compute_differences(values, self.lag)
        degrees_of_freedom = (~np.isnan(y)).sum(1) - 1 - np.isfinite(self.norms).sum(1)
        y = np.nan_to_num(y - compute_mean(y)[:, None])
        moments = np.matvec(self.differences, y)
        identity = np.eye(self.gram.shape[1])
        inverse = np.linalg.inv(self.gram + JITTER * identity)
        slopes = np.matvec(inverse, moments)
        residual = y - np.vecmat(slopes, self.differences)
        noise = (np.vecdot(residual, residual) / np.maximum(degrees_of_freedom, 1))[:, None]

        # Empirical Bayes: estimate each slope's prior variance, then solve again.
        variance = noise * np.vecdot(inverse @ self.gram, inverse)
        prior = slopes**2 - MIN_SQUARED_T * variance
        if self.is_bounded:
            # A larger slope would explain more than all the variance, so it can only cancel that
            # of a column that differs from its own in a few rows.
            prior = np.minimum(prior, np.vecdot(y, y)[:, None])
        is_kept = (prior > 0) & (degrees_of_freedom > 1)[:, None]
        penalty = np.where(is_kept, noise / np.where(is_kept, prior, 1) + JITTER, 1e12)
        precision = self.gram + penalty[:, None] * identity
        if self.is_bounded:
            return self._compute_bounded_effects(precision, moments, values.shape[1])
        slopes = np.linalg.solve(precision, moments[:, :, None])
        return np.vecmat(slopes[:, :, 0] / self.norms, self.design)

    def _compute_bounded_effects(
        self, precision: np.ndarray, moments: np.ndarray, width: int
    ) -> np.ndarray:
        """Return the ridge fit, shape (window, step), with bounded extrapolation.

        Whitening removes from each column what earlier columns explain. After the `width` past
        steps, the remainder is clipped to its past range, plus a margin that grows with the
        effective number of differences behind its slope.
        """
        whitening = np.linalg.inv(np.linalg.cholesky(precision))
        design = (whitening / self.norms[:, None]) @ self.design
        squares = (whitening @ self.differences) ** 2
        support = squares.sum(2) ** 2 / (np.vecdot(squares, squares) + 1e-300)
        past = design[:, :, :width]
        low, high = past.min(2, keepdims=True), past.max(2, keepdims=True)
        margin = (high - low) * np.maximum(support / MIN_SUPPORT - 1, 0)[:, :, None]
        design[:, :, width:] = np.clip(design[:, :, width:], low - margin, high + margin)
        return np.vecmat(np.matvec(whitening, moments), design)


def _compute_differences(values: np.ndarray, lag: int) -> np.ndarray:
    recent = values[..., -REGRESSION_STEPS:]
    return recent[..., lag:] - recent[..., :-lag]
