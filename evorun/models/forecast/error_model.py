"""Forecast errors: a log-linear model of their scale, their quantiles, and their correlation."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from annotated_types import Ge

from evorun.field_annotations import Array
from evorun.models.forecast import windows
from evorun.models.forecast.global_models import SMOOTHERS, compute_knot_weights, select_steps
from evorun.models.forecast.step_correlation import (
    GROUPS,
    GROWTH_EDGES,
    PRIOR_CORRELATIONS,
    PROCESSES,
)
from evorun.models.forecast.window_batch import WindowBatch

QUANTILE_KNOTS = 3  # steps at which quantiles are stored
LOGITS = np.linspace(-7, 7, 141)  # of the stored quantile levels
PROBABILITIES = 1 / (1 + np.exp(-LOGITS))
RECENT_STEPS = 6
REFERENCE_STEPS = 200
MIN_RANGE_VALUES = 12  # needed to estimate a series' range
PAST_CYCLES = 12
ERROR_LOG_OFFSET = 0.005  # in window units

# Prior coefficients of the log error scale, from a regression on the backtests of the tuning half
# of benchmarks/forecasts.py.
PRIOR_SLOPES = {
    "constant": -0.43,
    "step": 0.0,
    "expected_error": -0.11,
    "one_step_error": -0.06,
    "disagreement": 0.17,
    "unlike_last_season": 0.12,
    "growth": 0.32,
    "multiplying_growth": -0.32,
    "recent_change": 0.17,
    "change_at_phase": 0.34,
    "shortness": 1.3,
    "effect": 0.3,
}
PRIOR_COEFFICIENTS = np.array(list(PRIOR_SLOPES.values()))
SCALE_COLUMNS = slice(1, 1 + len(PRIOR_SLOPES))  # of the error features
ONE_STEP_COLUMN = 1 + list(PRIOR_SLOPES).index("one_step_error")
GROUP_COLUMN, OCCURRENCE_COLUMN = -2, -1


def compute_error_features(batch: WindowBatch, ahead: np.ndarray) -> np.ndarray:
    """Return shape (origin, step, feature).

    The features are smoothing's log error, those of PRIOR_SLOPES, the correlation group, and a
    sparse series' probability of a positive value.
    """
    local = batch.local
    unit = batch.unit[:, None]
    anchor = select_steps(batch.anchor, ahead)
    near, power = _estimate_smoothing_error(batch, anchor)
    expected = near * ahead**power

    def compute_distance(member: str) -> np.ndarray:
        return np.abs(select_steps(batch.forecast(member), ahead) - anchor) / unit / expected

    recent, reference = (
        windows.compute_mean_change(local.additive.adjusted[:, -count - 1 :], 1)[:, None] / unit
        for count in (RECENT_STEPS, REFERENCE_STEPS)
    )
    magnitude = windows.compute_mean(np.abs(batch.values[:, -REFERENCE_STEPS:]), batch.magnitude)
    growth = np.log((np.abs(anchor) + unit) / (magnitude[:, None] + unit))
    inputs = {
        "constant": np.ones(1),
        "step": np.log(ahead),
        "expected_error": np.log(expected),
        "one_step_error": np.log(near),
        "disagreement": np.log(sum(map(compute_distance, SMOOTHERS)) + 0.3),
        "unlike_last_season": np.log1p(compute_distance("seasonal_naive")),
        "growth": growth,
        "multiplying_growth": growth * local.log_weight,
        "recent_change": np.log(recent / (reference + ERROR_LOG_OFFSET) + 0.2),
        "change_at_phase": _compute_phase_volatility(batch, ahead),
        "shortness": batch.value_count[:, None] ** -0.5,
        "effect": np.log1p(
            select_steps(batch.effect_size / batch.factor.clip(1), ahead) / expected
        ),
    }
    is_sparse, occurrence = batch.sparsity.is_sparse, np.ones(ahead.shape)
    group = np.digitize(power.mean(1), GROWTH_EDGES)
    group[is_sparse] = GROUPS.index("sparse")
    size = windows.compute_mean(batch.sparsity.positive_values)[:, None]
    occurrence[is_sparse] = select_steps(batch.anchor_mean, ahead)[is_sparse] / size
    scale_inputs = (inputs[name] for name in PRIOR_SLOPES)
    columns = np.broadcast_arrays(np.log(expected), *scale_inputs, group[:, None], occurrence)
    return np.nan_to_num(np.stack(columns, -1).astype(np.float32)).clip(-12, 12)


def compute_max_error(batch: WindowBatch, point: np.ndarray) -> np.ndarray:
    """Return a bound on the errors within an 80% interval, from the window's range.

    Without it, a single level shift would widen the interval proportionally at every step.
    """
    count = batch.value_count[:, None]
    step = np.arange(1, batch.step_count + 1)
    value_range = np.nanmax(batch.values, 1, keepdims=True) - batch.local.minimum
    limit = value_range * (0.75 + 2 * step / count) + np.abs(point - batch.local.last)
    return np.where(count >= MIN_RANGE_VALUES, limit, np.inf)


def _estimate_smoothing_error(
    batch: WindowBatch, anchor: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return smoothing's one-step error and the exponent of its growth with the step.

    In a short window both are shrunk to a random walk's: one unit, and 1/2.
    """
    local, unit, count = batch.local, batch.unit[:, None], batch.value_count[:, None]
    linear, logs, size = local.additive, local.multiplicative, np.abs(anchor)
    near = local.combine_scales(linear.near_error[:, None], logs.near_error[:, None] * size) / unit
    far = local.combine_scales(linear.far_error[:, None], logs.far_error[:, None] * size) / unit
    near = 1 + np.clip((count - 1) / 8, 0, 1) * np.nan_to_num(near - 1) + ERROR_LOG_OFFSET
    power = np.clip(np.log((far + ERROR_LOG_OFFSET) / near) / np.log(batch.local.horizon), 0, 1.2)
    spans = count / batch.local.horizon
    return near, 0.5 + spans / (spans + 5) * np.nan_to_num(power - 0.5)


def _compute_phase_volatility(batch: WindowBatch, ahead: np.ndarray) -> np.ndarray:
    """Return the log volatility at the target's phase of the longest season, over the mean."""
    seasons = batch.layout.seasons or [1.0]
    adjusted = batch.local.additive.adjusted
    lag = round(seasons[0])
    changes = np.abs(adjusted[:, lag:] - adjusted[:, :-lag])
    changes = windows.select_last_steps(changes, adjusted.shape[1])
    cycles = windows.select_cycles(changes, seasons[-1], PAST_CYCLES)
    by_phase = windows.compute_mean(cycles.transpose(0, 2, 1))
    ratio = by_phase / (windows.compute_mean(by_phase)[:, None] + 1e-300)
    counts = (~np.isnan(cycles)).sum(2)
    shrunk = np.log((counts * ratio + 2) / (counts + 2))
    return np.take_along_axis(shrunk, windows.compute_phases(ahead, seasons[-1]), 1)


@dataclass(frozen=True, eq=False)
class ErrorModel:
    slopes: Annotated[np.ndarray, Array(float, "features")]  # the first of PRIOR_SLOPES
    quantiles: Annotated[np.ndarray, Array(float, f"{QUANTILE_KNOTS} {len(LOGITS)}")]
    step_count: int  # that it was fitted on
    # The weights of the copula's processes. None in a model of version 0.2.0.
    correlations: Annotated[np.ndarray, Array(float, f"{len(GROUPS)} {len(PROCESSES)}")] | None = (
        None
    )
    season: Annotated[int, Ge(1)] = 1  # of the process `seasonal`
    ceiling: float | None = None  # 1 or 100, if the target is a fraction or a percentage
    # The least variance that each step adds, relative to the variance of the one-step error.
    drift_variance: Annotated[float, Ge(0)] = 0.0

    @property
    def is_legacy(self) -> bool:
        """If True, quantiles are neither centered, rounded nor bounded above, as in 0.2.0."""
        return self.correlations is None

    @property
    def step_correlations(self) -> np.ndarray:
        return PRIOR_CORRELATIONS if self.correlations is None else self.correlations

    def validate_fields(self) -> None:
        if len(self.slopes) > len(PRIOR_SLOPES):
            raise ValueError("slopes has more entries than there are features")
        if not (self.step_correlations >= 0).all():
            raise ValueError("correlations has a negative weight")

    def predict_scale(self, inputs: np.ndarray) -> np.ndarray:
        return np.exp(inputs[..., 0] + inputs[..., 1 : 1 + len(self.slopes)] @ self.slopes)

    def compute_drift_factor(self, inputs: np.ndarray) -> np.ndarray | float:
        """Return the factor on the scale that gives errors at least the growth of a drifting level.

        `inputs` has shape (origin, step, feature), for consecutive steps from 1.
        """
        if not self.drift_variance:
            return 1.0
        min_growth = np.sqrt(1 + self.drift_variance * np.arange(1, inputs.shape[1] + 1))
        return np.maximum(1, min_growth * np.exp(inputs[..., ONE_STEP_COLUMN] - inputs[..., 0]))

    def compute_errors(self, logits: np.ndarray, step_count: int) -> np.ndarray:
        """Return the scaled errors at the quantile levels `logits`. The tails are exponential.

        `logits` and the result broadcast to (origin, step, sample).
        """
        table = self._compute_knot_weights(min(step_count, self._last_step)) @ self.quantiles
        slopes = np.diff(table, append=table[:, -1:])
        inner = np.clip(logits, LOGITS[0], LOGITS[-1])
        position = (inner - LOGITS[0]) * ((len(LOGITS) - 1) / np.ptp(LOGITS))
        index = position.astype(np.intp)
        cells = index + np.minimum(np.arange(step_count), len(table) - 1)[:, None] * len(LOGITS)
        errors = table.take(cells) + (position - index) * slopes.take(cells)
        return errors * np.maximum(1, np.abs(logits) / LOGITS[-1])

    def compute_mean_shift(self, distance: np.ndarray, side: int, inverse: bool) -> np.ndarray:
        """Return the mean of the scaled errors, clipped at a bound `distance` from the location.

        `distance` has shape (origin, step). `side` is 1 for a floor and -1 for a ceiling. With
        `inverse`, `distance` is from the mean, and the result is the location minus the mean.
        """
        masses = np.diff((PROBABILITIES[1:] + PROBABILITIES[:-1]) / 2, prepend=0, append=1)
        shift = np.zeros(distance.shape)
        knot_weights = self._compute_knot_weights(distance.shape[1])
        for errors, weights in zip(side * self.quantiles, knot_weights.T, strict=True):
            locations = np.sort(-errors)  # above the bound; the mean is linear between them
            means = np.maximum(locations[:, None] + errors, 0) @ masses
            known, unknown = (means, locations) if inverse else (locations, means)
            shift += weights * np.interp(distance, known, unknown - known)
        return side * shift

    @property
    def _last_step(self) -> int:
        """The step from which the quantiles are constant."""
        return max(self.step_count, 2)

    def _compute_knot_weights(self, step_count: int) -> np.ndarray:
        return compute_knot_weights(np.arange(1, step_count + 1), self.step_count, QUANTILE_KNOTS)
