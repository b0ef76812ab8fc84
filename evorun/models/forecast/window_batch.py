"""Batches of windows, and the layout that defines their length, seasons and covariates."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from evorun.data.time.panel import Covariate, Origins, Panel
from evorun.models.forecast import windows
from evorun.models.forecast.effect_model import EffectModel
from evorun.models.forecast.local_models import LocalModels
from evorun.models.forecast.peer_model import PeerModel

ANCHOR_MEMBERS = ("smoothing", "theta", "decomposition")
LOCAL_MEMBERS = ("naive", "seasonal_naive", "seasonal_median", *ANCHOR_MEMBERS)
SERIES_KINDS = ("plain", "seasonal", "sparse")  # each kind has its own trust
BATCH_CELLS = 400_000  # per batch, so that its arrays fit the CPU cache
MAX_HORIZON = 100  # filters are scored at half the forecast steps, up to this
HINGE_KNOTS = (0.0, 1.0)  # of a piecewise linear effect, in standard deviations
MIN_UNIT_DIFFERENCES = 4  # with fewer, the unit is shrunk to the panel's variation
MIN_SIGN_VALUES = 24  # needed to infer from one series that it is non-negative
SPARSITY_STEPS = 60  # that decide sparsity, or three seasons if that is longer
MIN_FACTOR = 0.15  # a value under a smaller effect, such as a closure, says nothing of the level
MIN_ZERO_FRACTION = 0.05  # in a series of small counts


@dataclass(frozen=True)
class Sparsity:
    """A model of intermittent series: a value is 0, or else a draw from the positive values.

    The probability of a positive value is chosen to match the forecast mean.
    """

    zero_fraction: np.ndarray  # of each window's recent values
    has_counts: np.ndarray  # non-negative integers, including zeros
    is_sparse: np.ndarray
    positive_values: np.ndarray  # of each sparse window: sorted, then padded with NaN

    @staticmethod
    def from_windows(values: np.ndarray, season: int) -> Sparsity:
        recent = values[:, -max(SPARSITY_STEPS, 3 * season) :]
        is_zero = np.where(np.isnan(recent), np.nan, recent == 0)
        zero_fraction = windows.compute_mean(is_zero, 0)
        # Seasonal zeros, as at night, differ from the previous cycle less than random zeros do.
        change = windows.compute_mean_change(is_zero, season, 1)
        is_sparse = (zero_fraction > 0.5) & (change >= zero_fraction * (1 - zero_fraction))
        is_sparse &= (np.nanmin(values, 1) == 0) & (values > 0).any(1)
        has_counts = (zero_fraction > MIN_ZERO_FRACTION) & ~((recent % 1 > 0) | (recent < 0)).any(1)
        positives = np.sort(np.where(values[is_sparse] > 0, values[is_sparse], np.nan))
        return Sparsity(zero_fraction, has_counts, is_sparse, positives)

    def round_counts(self, means: np.ndarray) -> np.ndarray:
        """Return the Poisson median, about floor(mean + 1/3), for windows of counts."""
        return np.where(self.has_counts[:, None], np.floor(means + 1 / 3), means)

    def compute_medians(self, means: np.ndarray) -> np.ndarray:
        """Return `means`, with 0 where a sparse series is more likely zero than positive."""
        medians = means.copy()
        medians[self.is_sparse] *= self._compute_ratio(means) >= 0.5
        return medians

    def _compute_ratio(self, means: np.ndarray) -> np.ndarray:
        """Return mean / mean positive value: up to 1, the probability of a positive value."""
        return means[self.is_sparse] / windows.compute_mean(self.positive_values)[:, None]


@dataclass(frozen=True)
class WindowLayout:
    step_count: int  # that the model was trained for
    window_length: int
    seasons: list[float] = field(default_factory=list)  # shortest first
    cycles: list[float] = field(default_factory=list)  # periods longer than a window
    lags: list[int] = field(default_factory=list)
    covariates: list[Covariate] = field(default_factory=list)
    covariate_means: list[float] = field(default_factory=list)
    covariate_stds: list[float] = field(default_factory=list)
    hinge_indices: list[int] = field(default_factory=list)  # covariates with a nonlinear effect
    variation: float = 0.1  # the typical one-step change, relative to the magnitude
    predicts_median: bool = True  # otherwise the mean
    nonnegative: bool = False  # no training value was below 0
    bounded_effects: bool = False  # do not extrapolate a slope that few rows support
    bounded_growth: bool = False  # limit multiplicative forecasts near the window's maximum
    window_effects: bool = True  # regress on covariates within each window, as 0.2.0 did
    effects: EffectModel | None = None
    peers: PeerModel | None = None
    # The weight of a regression within each window, of what `effects` leave, on `hinge_indices`.
    residual_weight: float = 0.0
    long_noise_margin: float = 0.0  # see `estimate_profiles`
    corrects_log_bias: bool = False  # a multiplicative forecast is a mean, not a geometric mean
    has_sparse_prior: bool = False  # a feature lets members shrink sparse series to a common rate
    unlagged_events: list[str] = field(default_factory=list)  # columns whose lags `effects` cover

    def iter_batches(self, panel: Panel, origins: Origins, step_count: int) -> Iterator[np.ndarray]:
        """Yield indices into `origins`, in batches of similar history length."""
        lengths = self._compute_lengths(panel, origins)
        order = np.argsort(-lengths, kind="stable")
        while len(order):
            size = self.get_batch_size(lengths[order[0]], step_count)
            yield order[:size]
            order = order[size:]

    def get_batch_size(self, length: int, step_count: int) -> int:
        """Return the origins per batch for histories of `length`, with filters and features."""
        cells = min(length, self.window_length) + 100 + 4 * step_count
        return math.ceil(BATCH_CELLS / (cells * (1 + len(self.covariates) / 2)))

    def attach_effects(self, panel: Panel, origins: Origins, step_count: int) -> Panel:
        """Return `panel` with the effects that all batches of `origins` share."""
        if self.effects is None:
            return panel
        effects = self.effects.compute_effects(panel, origins, self.window_length, step_count)
        return replace(panel, effects=effects)

    def create_batch(self, panel: Panel, origins: Origins, step_count: int) -> WindowBatch:
        width = int(self._compute_lengths(panel, origins).max(initial=1))
        values = panel.get_windows(origins, np.arange(1 - width, 1))
        offsets = np.arange(1 - width, step_count + 1)
        columns = np.empty((len(origins), len(offsets), 0))
        if self.covariates:
            columns = panel.get_windows(origins, offsets, panel.columns)
            columns = (columns - self.covariate_means) / self.covariate_stds
            columns[:, width:, [not item.known_ahead for item in self.covariates]] = np.nan
        no_effect = np.zeros((len(origins), step_count))
        batch = WindowBatch(
            self,
            origins,
            values,
            columns,
            step_count,
            values,
            no_effect + 1,
            no_effect,
            no_effect[:, :1],
        )
        return self._remove_effects(batch, panel, offsets) if self.effects or self.peers else batch

    def _remove_effects(self, batch: WindowBatch, panel: Panel, offsets: np.ndarray) -> WindowBatch:
        origins, observed, width = batch.origins, batch.values, batch.values.shape[1]
        factor, shift = (
            np.ones((len(origins), len(offsets))),
            np.zeros((len(origins), len(offsets))),
        )
        if model := self.effects:
            effects = panel.effects or self.attach_effects(panel, origins, batch.step_count).effects
            assert effects is not None
            totals = model.select_windows(effects, origins, offsets)
            if model.is_log:
                factor = np.exp(totals)
            else:
                shift = totals * model.get_scales(panel.get_keys(origins.series), observed)
        is_closed = factor[:, :width] < MIN_FACTOR
        is_closed &= ~(is_closed | np.isnan(observed)).all(1, keepdims=True)
        if self.peers:
            factor *= self.peers.compute_season_factors(
                panel, origins, offsets, batch.value_count
            ).prod(0)
        values = np.where(is_closed, np.nan, (observed - shift[:, :width]) / factor[:, :width])
        spread = batch.level_spread
        if self.peers:
            values, spread = self.peers.shrink_levels(panel, origins, values)
            observed = np.where(batch.value_count[:, None] > 0, observed, values)
        return replace(
            batch,
            values=values,
            observed=observed,
            factor=factor[:, width:],
            shift=shift[:, width:],
            level_spread=spread,
        )

    def _compute_lengths(self, panel: Panel, origins: Origins) -> np.ndarray:
        return np.clip(origins.step - panel.starts[origins.series] + 1, 1, self.window_length)


@dataclass(frozen=True)
class WindowBatch:
    """The data available at a batch of origins. Each window must contain at least one value.

    Members see and forecast the series without its effects. `restore` adds them back.
    """

    layout: WindowLayout
    origins: Origins
    values: np.ndarray  # (origin, step), up to the origin, without the effects
    columns: np.ndarray  # (origin, step, covariate), standardized, including the steps ahead
    step_count: int
    observed: np.ndarray  # `values` with their effects
    factor: np.ndarray  # (origin, step ahead)
    shift: np.ndarray
    level_spread: np.ndarray  # (origin, 1): the standard deviation of a new series' log level
    _forecasts: dict[str, np.ndarray] = field(default_factory=dict)

    @cached_property
    def local(self) -> LocalModels:
        layout, known = self.layout, None
        is_known = [item.known_ahead and not item.levels for item in layout.covariates]
        indices = np.flatnonzero(is_known) if layout.window_effects else layout.hinge_indices
        if len(indices):  # those covariates at lags 0 and 1, and the hinge terms
            current = self.columns.mT[:, indices]
            nonlinear = self.columns.mT[:, layout.hinge_indices]
            previous = np.dstack([np.full_like(current[:, :, :1], np.nan), current[:, :, :-1]])
            hinges = [np.maximum(nonlinear - knot, 0) for knot in HINGE_KNOTS]
            known = np.concatenate([current, previous, *hinges], 1)
        horizon = min(max(2, layout.step_count // 2), MAX_HORIZON)
        return LocalModels(
            self.values,
            known,
            layout.seasons,
            self.step_count,
            horizon,
            layout.bounded_effects,
            layout.bounded_growth,
            1.0 if layout.window_effects else layout.residual_weight,
            layout.long_noise_margin,
            layout.corrects_log_bias,
        )

    @cached_property
    def effect(self) -> np.ndarray:
        """The effect at each step ahead, in window units."""
        magnitude = np.abs(self.anchor_mean)
        return (magnitude * np.log(self.factor) + self.shift) / self.unit[:, None]

    @property
    def effect_size(self) -> np.ndarray:
        return np.abs(self.effect)

    def adjust(self, targets: np.ndarray) -> np.ndarray:
        """Return `targets`, shape (origin, step), without their effects; NaN in a closure."""
        return np.where(self.factor < MIN_FACTOR, np.nan, (targets - self.shift) / self.factor)

    def restore(self, adjusted: np.ndarray) -> np.ndarray:
        """Return `adjusted`, shape (origin, step, ...), with the effects of the steps ahead."""
        index = (..., *[None] * (adjusted.ndim - 2))
        return adjusted * self.factor[index] + self.shift[index]

    @cached_property
    def value_count(self) -> np.ndarray:
        return (~np.isnan(self.values)).sum(1)

    @cached_property
    def magnitude(self) -> np.ndarray:
        """The mean absolute value over the last season, or at least 4 steps."""
        span = round(max([4, *self.layout.seasons[:1]]))
        return windows.compute_mean(np.abs(self.values[:, -span:]), np.abs(self.local.last[:, 0]))

    @cached_property
    def unit(self) -> np.ndarray:
        """Each window's scale: approximately its seasonal naive error, and never 0."""
        change = windows.compute_mean_change(self.values, 1)
        if np.isnan(change).any():  # no two consecutive values
            spread = windows.compute_mean(np.abs(self.values - self.local.last))
            change = np.where(np.isnan(change), spread, change)
        unit = change
        if seasons := self.layout.seasons:
            season = round(seasons[0])
            seasonal = windows.compute_mean_change(self.values, season, change)
            seasonal = np.maximum(seasonal, change / 20)
            unit = np.where(self.value_count >= season + MIN_UNIT_DIFFERENCES, seasonal, change)
        shrinkage = np.maximum(1 - (self.value_count - 1) / MIN_UNIT_DIFFERENCES, 0)
        unit = unit + shrinkage * (self.layout.variation * self.magnitude - unit)
        return np.maximum(unit, 1e-9 * self.magnitude + 1e-30)

    @cached_property
    def has_variation(self) -> np.ndarray:
        return np.nanmax(self.values, 1) > self.local.minimum[:, 0]

    @cached_property
    def sparsity(self) -> Sparsity:
        return Sparsity.from_windows(self.values, round(min(self.layout.seasons, default=1)))

    @cached_property
    def kind(self) -> np.ndarray:
        """Each window's index in SERIES_KINDS. Seasonal means that seasons explain its changes."""
        lag = max(1, round(min(self.layout.seasons, default=0) / 4))
        adjusted_change = windows.compute_mean_change(self.local.additive.adjusted, lag)
        is_seasonal = adjusted_change < 0.75 * windows.compute_mean_change(self.values, lag)
        return np.where(self.sparsity.is_sparse, SERIES_KINDS.index("sparse"), 1 * is_seasonal)

    @cached_property
    def floor(self) -> np.ndarray:
        """The lower bound of forecasts: 0 if a series was never negative, else -inf."""
        is_sign_known = self.layout.nonnegative | (self.value_count >= MIN_SIGN_VALUES)
        return np.where(is_sign_known & ~(self.observed < 0).any(1), 0, -np.inf)[:, None]

    @cached_property
    def adjusted_floor(self) -> np.ndarray:
        """The lower bound of a forecast before `restore`."""
        return np.where(self.local.minimum >= 0, self.floor, -np.inf)

    @cached_property
    def anchor(self) -> np.ndarray:
        """The base forecast, relative to which global members' inputs and outputs are measured."""
        return self.convert_means(self.anchor_mean)

    @cached_property
    def anchor_mean(self) -> np.ndarray:
        return np.mean([self._forecast_mean(member) for member in ANCHOR_MEMBERS], 0)

    def forecast(self, member: str) -> np.ndarray:
        """Return a local member's forecast, shape (origin, step)."""
        return self.convert_means(self._forecast_mean(member))

    def convert_means(self, means: np.ndarray) -> np.ndarray:
        """Return `means`, converted to medians for sparse series if the layout predicts medians."""
        needs_medians = self.layout.predicts_median and self.sparsity.is_sparse.any()
        return self.sparsity.compute_medians(means) if needs_medians else means

    def _forecast_mean(self, member: str) -> np.ndarray:
        if member not in self._forecasts:
            means = getattr(self.local, f"forecast_{member}")()
            self._forecasts[member] = np.maximum(means, self.adjusted_floor)
        return self._forecasts[member]
