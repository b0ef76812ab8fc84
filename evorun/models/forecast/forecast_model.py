"""A fitted forecasting model, independent of its search."""

from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Annotated, Any, Protocol

import numpy as np

from evorun.data.time.panel import Origins, Panel
from evorun.field_annotations import Array, check_indices
from evorun.models.ensemble_graph import Graph
from evorun.models.forecast import windows
from evorun.models.forecast.distribution import Distribution, Forecast
from evorun.models.forecast.error_model import ErrorModel
from evorun.models.forecast.global_models import Correction, compute_features, compute_knot_weights
from evorun.models.forecast.quantile_pooling import QuantileModel, pool_quantiles
from evorun.models.forecast.window_batch import (
    LOCAL_MEMBERS,
    SERIES_KINDS,
    WindowBatch,
    WindowLayout,
)
from evorun.models.forecast.window_distribution import build_distribution
from evorun.runtime.thread_map import map_in_threads


class WindowModel(Protocol):
    def forecast(self, batch: WindowBatch, step_count: int) -> np.ndarray:
        """Return shape (origin, step), in the units of `batch.values`."""


@dataclass(frozen=True)
class ForecastMember:
    """A local member has only a name. Any other also has one of the last two fields."""

    model: str
    settings: dict[str, Any] = field(default_factory=dict)
    validation: float | None = None  # mean absolute error, in window units
    cost: float = 0.0  # estimated microseconds to forecast one step of a batch
    correction: Correction | None = None
    window_model: WindowModel | None = None

    def validate_fields(self) -> None:
        if not (self.correction or self.window_model or self.model in LOCAL_MEMBERS):
            raise ValueError(f"{self.model!r} is not a local member, and has no fitted model")


@dataclass(frozen=True)
class ForecastFormula:
    text: str
    latex: str
    legend: list[str]


@dataclass(frozen=True, eq=False)
class ForecastModel:
    layout: WindowLayout
    graph: Graph
    members: list[ForecastMember]
    # Each member's weight, by series kind and knot.
    trust: Annotated[np.ndarray, Array(float, f"{len(SERIES_KINDS)} knots members")]
    errors: ErrorModel
    quantile: float | None = None  # forecast instead of the mean or median
    tree_formula: ForecastFormula | None = None

    def validate_fields(self) -> None:
        check_indices([node.member for node in self.graph], len(self.members), "a node's member")
        if self.trust.shape[2] != len(self.members):
            raise ValueError("the trust does not match the members")

    @property
    def seasons(self) -> list[float]:
        return self.layout.seasons

    @property
    def window_length(self) -> int:
        return self.layout.window_length

    def compute_trust_by_step(self) -> np.ndarray:
        """Return the weights, shape (trained step, member), averaged over the series kinds."""
        return self._interpolate_trust(np.arange(1, self.layout.step_count + 1)).mean(0)

    def get_formula(self, latex: bool = False) -> str | None:
        if self.tree_formula is None:
            return None
        return self.tree_formula.latex if latex else self.tree_formula.text

    def get_legend(self) -> list[str]:
        return self.tree_formula.legend if self.tree_formula else []

    def forecast(
        self, panel: Panel, origins: Origins, step_count: int, level: float = 0.9
    ) -> Forecast:
        """Return the forecasts, which are NaN where an origin's window has no value."""
        return forecast_panel([self], panel, origins, step_count)[0].compute_forecast(level)

    def predict_adjusted(self, batch: WindowBatch) -> np.ndarray:
        """Return the pooled forecast before `batch.restore`, shape (origin, step)."""
        step = np.arange(1, batch.step_count + 1)
        ahead = np.tile(step[: self.layout.step_count], (len(batch.values), 1))
        weights = self._interpolate_trust(step)
        point = np.zeros((len(batch.values), batch.step_count))
        for index, values in enumerate(self._forecast_members(batch, ahead)):
            point += weights[batch.kind, :, index] * values
        return point

    def predict_distribution(self, batch: WindowBatch) -> Distribution:
        point = self.predict_adjusted(batch)
        distribution = build_distribution(self.errors, batch, point, self._extend_steps)
        for member, weight in zip(self.members, self.trust.mean((0, 1)), strict=True):
            if (
                isinstance(model := member.window_model, QuantileModel)
                and not self.errors.is_legacy
            ):
                distribution = pool_quantiles(
                    distribution, model, weight, batch, self._extend_steps
                )
        return replace(distribution, quantile=self.quantile)

    def _forecast_members(self, batch: WindowBatch, ahead: np.ndarray) -> list[np.ndarray]:
        inputs = compute_features(batch, ahead) if any(m.correction for m in self.members) else None
        forecasts = []
        for member in self.members:
            if member.correction and inputs:
                change = member.correction.predict(inputs).reshape(ahead.shape)
                change *= (batch.unit * batch.has_variation)[:, None]
            elif model := member.window_model:
                trained = ahead.shape[1]
                change = model.forecast(batch, trained) - batch.anchor[:, :trained]
            else:
                forecasts.append(batch.forecast(member.model))
                continue
            change = self._extend_steps(change, batch.step_count)
            forecasts.append(np.maximum(batch.anchor + change, batch.adjusted_floor))
        return forecasts

    def _extend_steps(self, values: np.ndarray, step_count: int) -> np.ndarray:
        """Extend `values` to `step_count` steps by repeating the last season, or the last value."""
        trained = values.shape[1]
        period = max([1, *(season for season in self.seasons if season <= trained)])
        phases = windows.compute_phases(np.arange(1, step_count - trained + 1), period)
        return np.hstack([values, values[:, trained - round(period) + phases]])

    def _interpolate_trust(self, step: np.ndarray) -> np.ndarray:
        """Return the weights, shape (series kind, step, member)."""
        return compute_knot_weights(step, self.layout.step_count, self.trust.shape[1]) @ self.trust


def forecast_panel(
    models: list[ForecastModel],
    panel: Panel,
    origins: Origins,
    step_count: int,
    thread_count: int = 1,
) -> list[Distribution]:
    """Return each model's distribution, which is NaN where an origin's window has no value.

    Consecutive models with one layout share their batches, so each window is smoothed once.
    """
    groups = groupby(models, lambda model: model.layout)
    return [
        distribution
        for _, group in groups
        for distribution in _forecast_layout(list(group), panel, origins, step_count, thread_count)
    ]


def _forecast_layout(
    models: list[ForecastModel], panel: Panel, origins: Origins, step_count: int, thread_count: int
) -> list[Distribution]:
    layout, is_empty = models[0].layout, np.ones(len(origins), bool)
    panel = layout.attach_effects(panel, origins, step_count)

    def forecast_batch(indices: np.ndarray) -> tuple[np.ndarray, list[Distribution]]:
        batch = layout.create_batch(panel, origins[indices], step_count)
        if not batch.value_count.all():
            indices = indices[batch.value_count > 0]
            if not len(indices):
                return indices, []
            batch = layout.create_batch(panel, origins[indices], step_count)
        return indices, [model.predict_distribution(batch) for model in models]

    batch_indices, parts = [], []
    batches = layout.iter_batches(panel, origins, step_count)
    for indices, distributions in map_in_threads(forecast_batch, batches, thread_count):
        if len(indices):
            is_empty[indices] = False
            batch_indices.append(indices)
            parts.append(distributions)
    missing = np.full((is_empty.sum(), step_count), np.nan)
    parts.append([Distribution.from_scale(model.errors, missing, missing) for model in models])
    order = np.argsort(np.concatenate([*batch_indices, np.flatnonzero(is_empty)]))
    return [Distribution.from_parts(batches)[order] for batches in zip(*parts, strict=True)]
