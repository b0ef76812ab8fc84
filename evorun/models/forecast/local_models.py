"""The local members, which forecast a series from its window alone, without training."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from evorun.models.forecast import smoothing, windows
from evorun.models.forecast.decomposition import (
    CovariateRegression,
    estimate_profiles,
    remove_seasons,
)
from evorun.models.forecast.smoothing import BANK, MAX_FILTER_STEPS, FilterStates

MEDIAN_CYCLES = 7  # past seasons in the seasonal median
SHORT_SEASON = 24  # in steps; the median of a longer season needs three cycles
MAX_OVERSHOOT = 1.5  # of a multiplicative forecast over the window's maximum
MAX_LOG_BIAS = 0.4  # larger errors are rarely lognormal
MIN_GROWTH_STEPS = 4  # over which a series without a season measures its growth
LOG_SCALE_TEMPERING = 0.4  # of the likelihood ratio between the log and the linear scale


@dataclass(frozen=True)
class WindowComponents:
    """A decomposition on one scale. The filters' input is (adjusted - center) / unit."""

    adjusted: np.ndarray  # without seasons and known-ahead effects
    effect: np.ndarray  # of known-ahead covariates, on the window and the steps ahead
    terms: np.ndarray  # seasonal terms plus effects, for the steps ahead
    center: np.ndarray
    unit: np.ndarray
    states: FilterStates

    @staticmethod
    def from_windows(values: np.ndarray, models: LocalModels) -> WindowComponents:
        width = values.shape[1]
        step_count = models.step_count
        effect = np.zeros((1, width + step_count))
        if models.regression:
            effect = models.effect_weight * models.regression.compute_effects(values)
            values = values - effect[:, :width]
        adjusted, terms = remove_seasons(
            values, models.seasons, step_count, models.long_noise_margin
        )
        recent = adjusted[:, -MAX_FILTER_STEPS:]
        center = windows.get_last_value(adjusted)
        unit = windows.compute_mean(np.abs(recent - center), 0)[:, None]
        unit = np.where(unit > 0, unit, 1)
        scaled = (recent - center) / unit
        scaled[np.isnan(scaled).all(1), -1] = 0  # no value within the filters' range
        states = smoothing.filter_windows(scaled, models.horizon)
        return WindowComponents(adjusted, effect, terms + effect[:, width:], center, unit, states)

    @cached_property
    def weights(self) -> np.ndarray:
        return self.states.compute_weights(self.states.log_likelihood)

    @cached_property
    def far_weights(self) -> np.ndarray:
        return self.states.compute_weights(self.states.far_log_likelihood)

    @cached_property
    def level(self) -> np.ndarray:
        """The level from simple exponential smoothing."""
        simple = (BANK["damping"] == 0) & (BANK["decay"] == 0)
        weights = self.states.compute_weights(self.states.log_likelihood, simple)
        return self.center + self.unit * self.states.forecast(weights, 1)

    @cached_property
    def near_error(self) -> np.ndarray:
        return self.unit[:, 0] * np.vecdot(self.weights, self.states.near_error)

    @cached_property
    def far_error(self) -> np.ndarray:
        return self.unit[:, 0] * np.vecdot(self.far_weights, self.states.far_error)

    def forecast(self, weights: np.ndarray) -> np.ndarray:
        path = self.states.forecast(weights, self.terms.shape[1])
        return self.center + self.unit * path + self.terms


@dataclass(frozen=True)
class LocalModels:
    """The local members for a batch of windows, each of which has at least one value.

    Seasons, effects and trends may be additive or multiplicative, so each window is decomposed on
    both the linear and the log scale.
    """

    values: np.ndarray
    known_covariates: np.ndarray | None  # (window, column, step), including the steps ahead
    seasons: list[float]
    step_count: int
    horizon: int  # the step whose errors weight the filters in `decomposition`
    bounded_effects: bool = True
    bounded_growth: bool = True
    effect_weight: float = 1.0  # of the regression on `known_covariates`
    long_noise_margin: float = 0.0
    corrects_log_bias: bool = False

    @cached_property
    def last(self) -> np.ndarray:
        return windows.get_last_value(self.values)

    @cached_property
    def minimum(self) -> np.ndarray:
        return np.nanmin(self.values, 1, keepdims=True)

    @cached_property
    def regression(self) -> CovariateRegression | None:
        if (known := self.known_covariates) is None:
            return None
        return CovariateRegression.from_windows(
            self.values, known, self.seasons, self.bounded_effects
        )

    @cached_property
    def additive(self) -> WindowComponents:
        return WindowComponents.from_windows(self.values, self)

    @cached_property
    def multiplicative(self) -> WindowComponents:
        return WindowComponents.from_windows(self._logs, self)

    @cached_property
    def log_weight(self) -> np.ndarray:
        """The multiplicative model's weight, shape (window, 1), from the likelihood ratio."""
        logs = self._logs[:, -MAX_FILTER_STEPS:]
        recency = smoothing.ERROR_DISCOUNT ** np.arange(logs.shape[1])[::-1] * ~np.isnan(logs)
        count = recency.sum(1)
        jacobian = np.nansum(recency * logs, 1) / np.maximum(count, 1e-9)
        with np.errstate(divide="ignore", invalid="ignore"):
            log_ratio = np.log(self.additive.near_error / self.multiplicative.near_error) - jacobian
        log_odds = LOG_SCALE_TEMPERING * count * np.nan_to_num(log_ratio, posinf=9, neginf=-9)
        return np.where(self.minimum > 0, 0.5 + 0.5 * np.tanh(log_odds / 2)[:, None], 0)

    def forecast_naive(self) -> np.ndarray:
        return np.repeat(self.last, self.step_count, 1)

    def forecast_seasonal_naive(self) -> np.ndarray:
        """Return the last value at the same phase of the shortest season."""
        if not self.seasons:
            return self.forecast_naive()
        period = self.seasons[0]
        cycles = windows.select_cycles(self.values, period, MEDIAN_CYCLES)
        profile = windows.get_last_value(cycles.reshape(-1, MEDIAN_CYCLES)).reshape(len(cycles), -1)
        return np.where(np.isnan(profile), self.last, profile)[:, self._compute_phases(period)]

    def forecast_seasonal_median(self) -> np.ndarray:
        """Return the median at the same phase of recent cycles, or else of the last values."""
        width = self.values.shape[1]
        effect = self.additive.effect
        values = self.values - effect[:, :width]
        forecasts = np.repeat(windows.get_last_value(values), self.step_count, 1)
        for period in [1, *self.seasons]:
            cycles = windows.select_cycles(values, period, MEDIAN_CYCLES)
            has_values = (~np.isnan(cycles)).sum(2) >= (1 if period <= SHORT_SEASON else 3)
            if period == round(period):
                phases, medians = self._compute_phases(period), windows.compute_median(cycles)
                forecasts = np.where(has_values[:, phases], medians[:, phases], forecasts)
        return forecasts + effect[:, width:]

    def forecast_additive_smoothing(self) -> np.ndarray:
        return self.additive.forecast(self.additive.weights)

    def forecast_multiplicative_smoothing(self) -> np.ndarray:
        forecasts = self._invert_log(self.multiplicative.forecast(self.multiplicative.weights))
        return np.where(self.minimum >= 0, forecasts, self.forecast_additive_smoothing())

    def forecast_smoothing(self) -> np.ndarray:
        additive = self.forecast_additive_smoothing()
        return self.combine_scales(additive, self.forecast_multiplicative_smoothing())

    def forecast_decomposition(self) -> np.ndarray:
        """Return the seasons plus the filters, weighted by their errors at `horizon` steps."""
        logs = self.multiplicative.forecast(self.multiplicative.far_weights)
        additive = self.additive.forecast(self.additive.far_weights)
        return self.combine_scales(additive, self._invert_log(logs))

    def forecast_theta(self) -> np.ndarray:
        """Return simple smoothing plus half the linear trend (Hyndman and Billah 2003)."""
        ahead = np.arange(1, self.step_count + 1)
        linear, logs = self.additive, self.multiplicative
        slope = windows.compute_slope(linear.adjusted[:, -MAX_FILTER_STEPS:])
        additive = linear.level + slope / 2 * ahead + linear.terms
        slope = windows.compute_slope(np.exp(logs.adjusted[:, -MAX_FILTER_STEPS:]))
        trend = np.maximum(np.exp(logs.level) + slope / 2 * ahead, 1e-300)
        return self.combine_scales(additive, self._invert_log(np.log(trend) + logs.terms))

    def compute_level_and_seasons(self) -> tuple[np.ndarray, dict[float, np.ndarray]]:
        """Return the level at the origin, and what each season adds at the steps ahead."""
        linear, logs, width = self.additive, self.multiplicative, self.values.shape[1]

        def compute_terms(values: np.ndarray, parts: WindowComponents) -> dict[float, np.ndarray]:
            values = values - parts.effect[:, :width]
            profiles = estimate_profiles(values, self.seasons, self.long_noise_margin)[1]
            return {period: x[:, self._compute_phases(period)] for period, x in profiles.items()}

        terms, log_terms = compute_terms(self.values, linear), compute_terms(self._logs, logs)
        total = sum(log_terms.values(), np.zeros((len(self.values), self.step_count)))
        ratio = np.divide(np.expm1(total), total, out=np.ones_like(total), where=total != 0)
        path = self._invert_log(logs.forecast(logs.weights) - logs.terms)
        seasons = {p: self.combine_scales(terms[p], path * ratio * log_terms[p]) for p in terms}
        return self.combine_scales(linear.level, np.exp(logs.level)), seasons

    @cached_property
    def _offset(self) -> np.ndarray:
        """The shift that makes each window positive before the log transform."""
        spread = windows.compute_mean(self.values - self.minimum)[:, None]
        return np.where(self.minimum > 0, 0, np.where(spread > 0, spread / 4, 1) - self.minimum)

    @cached_property
    def _logs(self) -> np.ndarray:
        return np.log(self.values + self._offset)

    @cached_property
    def _log_bias(self) -> np.ndarray | float:
        """The log of a lognormal's mean over its median, shape (window, step)."""
        if not self.corrects_log_bias:
            return 0.0
        near = np.nan_to_num(self.multiplicative.near_error[:, None]) ** 2
        far = np.fmax(self.multiplicative.far_error[:, None] ** 2, near)
        growth = np.minimum(np.log(np.arange(1, self.step_count + 1)) / np.log(self.horizon), 1)
        return np.minimum((near + growth * (far - near)) / 2, MAX_LOG_BIAS)

    def _invert_log(self, logs: np.ndarray) -> np.ndarray:
        """Invert the log transform of forecasts, shape (window, step), below a ceiling.

        The ceiling is MAX_OVERSHOOT times the window's maximum. It rises with the trend, or at the
        rate at which the last season raised that maximum, by at most twice the log range.
        """
        logs = logs + self._log_bias
        high = np.nanmax(self._logs, 1, keepdims=True)
        growth = np.minimum(2 * (high - np.nanmin(self._logs, 1, keepdims=True)), 20)
        if self.bounded_growth:
            period = round(max([MIN_GROWTH_STEPS, *self.seasons[:1]]))
            earlier_high = np.fmax.reduce(self._logs[:, :-period], 1, initial=-np.inf)[:, None]
            rate = np.maximum(windows.compute_slope(self._logs), (high - earlier_high) / period)
            steps = np.arange(1, self.step_count + 1)
            growth = np.minimum(growth, np.log(MAX_OVERSHOOT) + rate * steps)
        return np.exp(np.minimum(logs, high + growth)) - self._offset

    def combine_scales(self, additive: np.ndarray, multiplicative: np.ndarray) -> np.ndarray:
        return additive + self.log_weight * (multiplicative - additive)

    def _compute_phases(self, period: float) -> np.ndarray:
        return windows.compute_phases(np.arange(1, self.step_count + 1), period)
