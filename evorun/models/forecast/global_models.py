"""The global members' features and fitted corrections. A row is an (origin, step ahead) pair."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np

from evorun.field_annotations import Array
from evorun.models.forecast import windows
from evorun.models.forecast.window_batch import WindowBatch
from evorun.models.pipeline import Pipeline

SMOOTHERS = ("additive_smoothing", "multiplicative_smoothing", "decomposition", "theta")
MAX_FEATURE_VALUE = 30.0  # features are clipped to this many units from the anchor
PAST_CYCLES = 4  # of each season, as separate features
LAG_RANGES = ((4, 8), (8, 16), (16, 32), (32, 64), (64, 128), (0, 400))  # averaged
MAX_COUNT_FEATURE = 30  # a window's length is clipped here, since it would leak the date
LOG_OFFSET = 0.01  # in window units
SPARSE_PRIOR_RATE = 0.25  # of positive values, in a typical sparse series
COVARIATE_LAGS = 4
MANY_COVARIATES = 8  # with this many or more, each has one lag
SOFT_CLIP_SCALE = 2.0  # in window units; larger inputs grow logarithmically
NamedColumns = Iterator[tuple[str, np.ndarray]]


@dataclass(frozen=True)
class WindowFeatures:
    """The columns of `x` are estimates of the target (relative to the anchor, in window units),
    then drivers that may shift it, then descriptors of the window and the step."""

    x: np.ndarray
    names: list[str]
    linear_count: int  # the estimates and drivers
    step: np.ndarray
    step_count: int  # of the layout

    @property
    def linear_inputs(self) -> np.ndarray:
        return self.x[:, : self.linear_count]

    def __getitem__(self, rows: np.ndarray) -> WindowFeatures:
        return replace(self, x=self.x[rows], step=self.step[rows])


def compute_features(batch: WindowBatch, ahead: np.ndarray) -> WindowFeatures:
    """Return a row per entry of `ahead`, shape (origin, step), which holds steps counted from 1."""
    anchor = select_steps(batch.anchor, ahead)
    unit = batch.unit[:, None]
    estimates = {name: (values - anchor) / unit for name, values in _iter_estimates(batch, ahead)}
    drivers = dict(_iter_drivers(batch, ahead))
    columns = estimates | drivers | dict(_iter_descriptors(batch, ahead))
    x = np.empty((len(columns), *ahead.shape), np.float32)
    for column, values in zip(x, columns.values(), strict=True):
        column[:] = np.clip(values, -MAX_FEATURE_VALUE, MAX_FEATURE_VALUE)
    x[np.isnan(x)] = 0
    x, linear_count = np.ascontiguousarray(x.reshape(len(x), -1).T), len(estimates) + len(drivers)
    return WindowFeatures(x, list(columns), linear_count, ahead.ravel(), batch.layout.step_count)


def compute_knot_weights(step: np.ndarray, last_step: int, knot_count: int) -> np.ndarray:
    """Return each step's interpolation weights on knots log-spaced from 1 to `last_step`."""
    position = np.minimum(np.log(step) / np.log(max(last_step, 2)), 1) * (knot_count - 1)
    return np.maximum(0, 1 - np.abs(position[..., None] - np.arange(knot_count)))


def select_steps(forecasts: np.ndarray, ahead: np.ndarray) -> np.ndarray:
    return np.take_along_axis(forecasts, ahead - 1, 1)


def _iter_estimates(batch: WindowBatch, ahead: np.ndarray) -> NamedColumns:
    local = batch.local
    for member in (*SMOOTHERS, "seasonal_median"):
        yield member, select_steps(batch.forecast(member), ahead)
    yield "last", local.last
    if batch.layout.has_sparse_prior:
        prior, sparsity = select_steps(batch.anchor, ahead), batch.sparsity
        sizes = windows.compute_mean(sparsity.positive_values)
        prior[sparsity.is_sparse] = SPARSE_PRIOR_RATE * sizes[:, None]
        yield "sparse_prior", prior

    terms = select_steps(local.additive.terms, ahead)
    factor = np.exp(select_steps(local.multiplicative.terms, ahead))
    linear_levels = _iter_levels(local.additive.adjusted, batch.layout.lags)
    log_levels = _iter_levels(local.multiplicative.adjusted, batch.layout.lags)
    for (name, linear), (_, log) in zip(linear_levels, log_levels, strict=True):
        yield name, local.combine_scales(linear[:, None] + terms, np.exp(log)[:, None] * factor)

    for period in batch.layout.seasons:
        yield from _iter_past_cycles(batch, ahead, period)


def _iter_levels(adjusted: np.ndarray, lags: list[int]) -> NamedColumns:
    """Yield the adjusted values at `lags`, then their means over LAG_RANGES."""
    recent = windows.select_lags(adjusted, [1, *lags])
    for index, lag in enumerate(lags, 1):
        yield f"lag_{lag}", recent[:, index]
    level = recent[:, 0]
    for near, far in LAG_RANGES:
        level = windows.compute_mean(adjusted[:, -far : -near or None], level)
        yield f"mean_{near + 1}_to_{far}", level


def _iter_past_cycles(batch: WindowBatch, ahead: np.ndarray, period: float) -> NamedColumns:
    """Yield the values at the target's phase in past cycles, shifted to the last cycle's level."""
    name = f"season_{period:g}"
    length = round(period)
    phases = windows.compute_phases(ahead, period)
    anchor = select_steps(batch.anchor, ahead)
    cycles = windows.select_cycles(batch.values, period, PAST_CYCLES)[:, :, ::-1]
    means = windows.compute_mean(cycles)
    growth = means[:, :1] - means
    past = np.take_along_axis(cycles, phases[:, :, None], 1)
    yield f"{name}_mean", means[:, :1]
    for back in range(PAST_CYCLES):
        yield f"{name}_back_{back + 1}", past[:, :, back] + growth[:, back, None]
        if back:
            yield f"{name}_growth_{back}", anchor + growth[:, back, None]
    yield f"{name}_median", windows.compute_median(past + growth[:, None])
    for side, shift in (("before", -1), ("after", 1)):
        yield f"{name}_{side}", np.take_along_axis(cycles[:, :, 0], (phases + shift) % length, 1)
    for count in dict.fromkeys([1, max(2, length // 4)]):
        change = windows.compute_mean(cycles[:, -count:, 0] - cycles[:, -count:, 1])
        yield f"{name}_plus_change_{count}", past[:, :, 0] + change[:, None]


def _iter_drivers(batch: WindowBatch, ahead: np.ndarray) -> NamedColumns:
    layout = batch.layout
    width = batch.values.shape[1]
    scale = batch.unit[:, None]
    # Replaces an intercept: it models a common growth rate, and vanishes near 0.
    yield "size", batch.anchor[:, :1] / (np.abs(batch.anchor[:, :1]) + 10 * scale)
    if layout.effects:
        yield "effect", select_steps(batch.effect, ahead)
    elif batch.local.known_covariates is not None:
        yield "effect", select_steps(batch.local.additive.effect[:, width:], ahead) / scale
    lag_count = COVARIATE_LAGS if len(layout.covariates) < MANY_COVARIATES else 1
    for index, covariate in enumerate(layout.covariates):
        column = batch.columns[:, :, index]
        name = covariate.name
        if covariate.source in layout.unlagged_events:
            yield f"{name}[t]", select_steps(column[:, width:], ahead)
            continue
        recent = column[:, max(0, width - 4 * layout.step_count) : width]
        mean = windows.compute_mean(recent, 0)[:, None]
        yield f"{name}[origin]", windows.get_last_value(column[:, :width]) - mean
        distances = list(range(0 if covariate.known_ahead else 1, lag_count + 1))
        distances += [round(period) for period in layout.seasons[:lag_count]]
        for lag in dict.fromkeys(distances):
            indices = width - 1 + ahead - lag
            values = np.take_along_axis(column, np.maximum(indices, 0), 1) - mean
            label = f"{name}[t-{lag}]" if lag else f"{name}[t]"
            yield label, np.where(indices >= 0, values, np.nan)


def _iter_descriptors(batch: WindowBatch, ahead: np.ndarray) -> NamedColumns:
    layout = batch.layout
    local = batch.local
    unit = batch.unit[:, None]
    yield "log_step", np.log(ahead)
    yield "log_count", np.log(np.minimum(batch.value_count, MAX_COUNT_FEATURE))[:, None]
    yield "log_size", np.log(batch.magnitude[:, None] / unit + 0.1)
    yield "near_error", np.log(local.additive.near_error[:, None] / unit + LOG_OFFSET)
    yield "far_error", np.log(local.additive.far_error[:, None] / unit + LOG_OFFSET)
    recent = windows.compute_mean_change(local.additive.adjusted[:, -9:], 1)[:, None]
    yield "recent_change", np.log(recent / unit + LOG_OFFSET)
    yield "log_share", local.log_weight
    yield "zeros", batch.sparsity.zero_fraction[:, None]
    yield "seasonal_term", np.arcsinh(select_steps(local.additive.terms, ahead) / unit)
    for period in layout.seasons + layout.cycles:
        phase = (batch.origins.step[:, None] + ahead) % period / period
        yield f"phase_{period:g}", phase
        yield f"sin_{period:g}", np.sin(2 * np.pi * phase)
        yield f"cos_{period:g}", np.cos(2 * np.pi * phase)
    for index, covariate in enumerate(layout.covariates):
        if covariate.known_ahead:
            column = batch.columns[:, batch.values.shape[1] :, index]
            yield f"value_of_{covariate.name}", select_steps(column, ahead)


def clip_softly(x: np.ndarray) -> np.ndarray:
    return SOFT_CLIP_SCALE * np.arcsinh(x / SOFT_CLIP_SCALE)


@dataclass(frozen=True, eq=False)
class StepLinear:
    """A linear model of the estimates and drivers, with slopes interpolated over the steps."""

    slopes: Annotated[np.ndarray, Array(float, "knots inputs")]
    # Maps the estimates that training supports into the unit ball. None in a model of 0.2.0.
    whitening: Annotated[np.ndarray, Array(float, "estimates estimates")] | None = None

    def compute_support(self, features: WindowFeatures) -> np.ndarray | float:
        """Return a weight per row: 1, or less if its estimates are unlike those of training."""
        if self.whitening is None:
            return 1.0
        x = clip_softly(features.x[:, : len(self.whitening)]) @ self.whitening.astype(np.float32)
        return np.maximum(np.vecdot(x, x), 1) ** -2.0

    def predict(self, features: WindowFeatures) -> np.ndarray:
        weights = compute_knot_weights(features.step, features.step_count, len(self.slopes))
        return np.vecdot(weights, clip_softly(features.linear_inputs) @ self.slopes.T)


@dataclass(frozen=True)
class Correction:
    """A direct correction to the anchor: a linear model, a model of its residual, or both.

    It fades out where it would extrapolate, as after a level shift that training never saw.
    """

    linear: StepLinear | None = None
    model: Pipeline | None = None
    scale: float = 1.0  # of the model's output

    def predict(self, features: WindowFeatures) -> np.ndarray:
        prediction = self.linear.predict(features) if self.linear else np.zeros(len(features.x))
        if self.model:
            prediction = prediction + self.scale * self.model.predict(features.x)[:, 0]
        return prediction * self.linear.compute_support(features) if self.linear else prediction
