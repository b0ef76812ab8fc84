"""Exponential smoothing as a likelihood-weighted bank of state-space models.

Each model is a level with a damped slope, plus a decaying deviation and noise. Its steady-state
filter is simple or damped-trend exponential smoothing (Harvey 1989, "Forecasting, structural time
series models and the Kalman filter"). The gains do not depend on the data, so they are computed
once and nothing is optimized per series.
"""

from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np

lazy from evorun.models.forecast import smoothing_kernels

MAX_FILTER_STEPS = 400
ERROR_DISCOUNT = 0.995  # per step, in a model's likelihood
LIKELIHOOD_TEMPERING = 0.8  # every model is misspecified, so the weights are flattened
OUTLIER_THRESHOLD = 3.0  # of a robust filter, in recent mean absolute errors


class FilterConfig(NamedTuple):
    """One state-space model. Variances are relative to that of a one-step change."""

    alpha: float  # the smoothing constant, without slope or deviation
    damping: float = 0.0  # of the slope
    slope_noise: float = 0.0
    first_slope: float = 0.0  # the slope's initial variance
    decay: float = 0.0  # of the deviation
    robust: bool = False  # clips outlying errors
    prior: float = 1.0


ALPHAS = (0.02, 0.07, 0.15, 0.3, 0.5, 0.75, 1.0)
SLOPES = (  # damping, noise, first variance, prior
    (0.0, 0.0, 0.0, 2.0),
    (1.0, 0.0, 0.003, 2.0),
    (1.0, 0.0, 0.3, 3.0),
    (0.98, 0.003, 0.1, 1.0),
    (0.95, 0.05, 1.0, 0.5),
    (0.85, 0.3, 1.0, 0.5),
    (0.5, 2.0, 3.0, 0.5),
)
# Damped trends; mean reversion; unconstrained slopes; simple smoothing; a constant level.
FILTER_BANK = [
    *(FilterConfig(a, *s[:3], robust=a < 0.6, prior=s[3]) for s, a in product(SLOPES, ALPHAS)),
    *(
        FilterConfig(alpha, slope[0], slope[1], slope[2], decay, prior=0.5)
        for slope, decay, alpha in product(SLOPES[:2], (0.4, 0.7, 0.9, 0.97), (0.02, 0.1, 0.3))
    ),
    *(FilterConfig(1.0, 1.0, noise, 1e4, prior=0.2) for noise in (0.1, 0.0)),
    *map(FilterConfig, (0.04, 0.1, 0.2, 0.4)),
    FilterConfig(0.0, prior=30.0),
]
BANK = dict(zip(FilterConfig._fields, np.array(FILTER_BANK, float).T.copy(), strict=True))


@dataclass(frozen=True)
class FilterStates:
    """The filters' states at the end of each window. Arrays have shape (window, filter)."""

    level: np.ndarray
    slope: np.ndarray
    deviation: np.ndarray
    near_error: np.ndarray  # RMSE one step ahead
    far_error: np.ndarray  # RMSE `horizon` steps ahead; NaN if the window is too short
    log_likelihood: np.ndarray  # tempered
    far_log_likelihood: np.ndarray

    def compute_weights(
        self, log_likelihood: np.ndarray, allowed: np.ndarray | bool = True
    ) -> np.ndarray:
        scores = np.where(allowed, log_likelihood + np.log(BANK["prior"]), -np.inf)
        weights = np.exp(scores - scores.max(1, keepdims=True))
        return weights / weights.sum(1, keepdims=True)

    def forecast(self, weights: np.ndarray, step_count: int) -> np.ndarray:
        forecasts = np.repeat(np.vecdot(weights, self.level)[:, None], step_count, 1)
        for name, state in (("damping", self.slope), ("decay", self.deviation)):
            rates, group = np.unique(BANK[name], return_inverse=True)
            paths = np.cumprod(np.repeat(rates[:, None], step_count, 1), 1)
            paths = paths.cumsum(1) if name == "damping" else paths
            forecasts += (weights * state) @ np.eye(len(rates))[group] @ paths
        return forecasts


def filter_windows(values: np.ndarray, horizon: int) -> FilterStates:
    """Run every filter on each window. `values` should be centered and of about unit scale."""
    values = np.ascontiguousarray(values[:, -MAX_FILTER_STEPS:], np.float32)
    gains, log_stds = compute_kalman_gains()
    damping, decay = BANK["damping"], BANK["decay"]
    slope_factor = (damping[:, None] ** np.arange(1, horizon + 1)).sum(1)
    tolerance = np.where(BANK["robust"], OUTLIER_THRESHOLD, 1e9)
    models = np.array([damping, decay, slope_factor, decay**horizon, tolerance], np.float32)
    out = np.zeros((len(values), 5, len(FILTER_BANK)), np.float32)
    smoothing_kernels.run_filters(values, gains, models, horizon, np.float32(ERROR_DISCOUNT), out)
    level, slope, deviation, near, far = out.transpose(1, 0, 2)

    is_present = ~np.isnan(values)
    error_count = np.maximum(is_present.sum(1) - 1, 0)
    is_reached = np.arange(values.shape[1]) >= is_present.argmax(1)[:, None] + horizon
    count = _discount_count(error_count)[:, None]
    far_count = _discount_count((is_present & is_reached).sum(1))[:, None]
    near = np.sqrt(near / np.maximum(count, 1)) + 1e-7
    far = np.sqrt(far / np.maximum(far_count, 1)) + 1e-7
    # The profile likelihood of normal errors.
    likelihood = -LIKELIHOOD_TEMPERING * (count * np.log(near) + log_stds[error_count])
    far_likelihood = -LIKELIHOOD_TEMPERING * far_count / horizon**0.5 * np.log(far)
    near = np.where(count > 0, near / gains[error_count, 3], np.nan)
    far = np.where(far_count > 0, far, np.nan)
    return FilterStates(level, slope, deviation, near, far, likelihood, far_likelihood)


@cache
def compute_kalman_gains() -> tuple[np.ndarray, np.ndarray]:
    """Return the gains and the discounted sums of log error standard deviations, by value count."""
    alpha, decay = BANK["alpha"], BANK["decay"]
    noise = np.where(decay > 0, 0.02, 1 - alpha)
    shocks = np.where(decay > 0, 1 - alpha, 0)
    transition = np.zeros((len(FILTER_BANK), 3, 3))
    transition[:, 0, 0] = 1
    transition[:, 0, 1] = transition[:, 1, 1] = BANK["damping"]
    transition[:, 2, 2] = decay
    process_noise = np.eye(3) * np.column_stack([alpha**2, BANK["slope_noise"], shocks])[:, None]
    initial = [np.full(len(alpha), 1e8), BANK["first_slope"], shocks / (1 - decay**2)]
    covariance = np.eye(3) * np.column_stack(initial)[:, None]
    gains = np.empty((MAX_FILTER_STEPS, 4, len(FILTER_BANK)), np.float32)
    log_stds = np.zeros((MAX_FILTER_STEPS, len(FILTER_BANK)))
    for index in range(MAX_FILTER_STEPS):
        cross_covariance = covariance[:, 0] + covariance[:, 2]
        variance = cross_covariance[:, 0] + cross_covariance[:, 2] + noise
        gain = cross_covariance / variance[:, None]
        gains[index] = [*gain.T, variance**-0.5]
        if index:
            log_stds[index] = ERROR_DISCOUNT * log_stds[index - 1] + np.log(variance) / 2
        updated = covariance - gain[:, :, None] * cross_covariance[:, None]
        covariance = transition @ updated @ transition.mT + process_noise
    return gains, log_stds


def _discount_count(count: np.ndarray) -> np.ndarray:
    return (1 - ERROR_DISCOUNT**count) / (1 - ERROR_DISCOUNT)
