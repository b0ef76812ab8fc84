"""The unreconciled forecasts of a hierarchy's aggregates, from sums of their leaves' windows.

The leaves' effects are removed before summing, and an aggregate's effect is the sum of theirs. A
promotion of one item thus raises its totals by that item's uplift, which a mean price cannot show.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import batched
from typing import Any

import numpy as np

from evorun.data.time.panel import Origins, Panel
from evorun.data.time.timeline import SeriesNames
from evorun.models.ensemble_graph import EnsembleNode
from evorun.models.forecast import windows
from evorun.models.forecast.distribution import Distribution
from evorun.models.forecast.forecast_model import ForecastMember, ForecastModel
from evorun.models.forecast.hierarchy import Hierarchy, WindowSums
from evorun.models.forecast.reconciliation import HierarchyForecast
from evorun.models.forecast.window_batch import WindowBatch, WindowLayout

WEIGHT_STEPS = 100  # a leaf's weight is its mean absolute value over these last steps
DRIFT_RATIO = 2.5  # an aggregate's drift variance over a leaf's: noise cancels, and drift does not


def select_smoothing(model: ForecastModel) -> ForecastModel:
    """Return `model` with only the member `smoothing`, which is fitted to each window.

    The trust and the trained members suit the leaves. Summing removes most of their noise, so an
    aggregate shows a trend that those members would shrink.
    """
    members, trust = [ForecastMember("smoothing")], np.ones((len(model.trust), 1, 1))
    return replace(model, graph=(EnsembleNode(0),), members=members, trust=trust)


def iter_base_forecasts(
    models: Sequence[ForecastModel],
    panel: Panel,
    names: SeriesNames,
    origins: Origins,
    leaves: Distribution,
) -> Iterator[tuple[np.ndarray, list[HierarchyForecast]]]:
    """Yield, per step of `origins`, their indices and a forecast with each model's aggregates.

    `leaves` is the forecast from `origins`; those without one are omitted. `names` are of the
    series of `panel`, and `models` share one layout.
    """
    layout, step_count, items = models[0].layout, leaves.step_count, list(names.items())
    order = np.argsort(origins.step, kind="stable")
    order = order[~np.isnan(leaves.center[order, 0])]
    if not len(order):
        return
    models = [_scale_drift(model) for model in models]
    panel, series = layout.attach_effects(panel, origins, step_count), np.empty(0, int)
    times = np.split(order, np.flatnonzero(np.diff(origins.step[order])) + 1)
    # A model's call has a fixed cost, so a small hierarchy's times are forecast together.
    size = max(1, layout.get_batch_size(layout.window_length, step_count) // len(items))
    for group in batched(times, size, strict=False):
        hierarchies, batches = [], []
        for own in (origins[indices] for indices in group):
            if not np.array_equal(series, own.series):
                series = own.series
                hierarchy = Hierarchy.from_names(dict(items[index] for index in series))
            hierarchies.append(hierarchy)
            batches.append(build_aggregate_batch(layout, hierarchy, panel, own, step_count))
        batch, stop = _concatenate_batches(batches), 0
        aggregates = [model.predict_distribution(batch) for model in models]
        for indices, nodes in zip(group, hierarchies, strict=True):
            rows = slice(stop, stop := stop + nodes.aggregate_count)
            lengths = origins.step[indices] - panel.starts[origins.series[indices]] + 1
            parts = leaves[indices], lengths
            yield indices, [HierarchyForecast(nodes, item[rows], *parts) for item in aggregates]


def _scale_drift(model: ForecastModel) -> ForecastModel:
    variance = DRIFT_RATIO * model.errors.drift_variance
    return replace(model, errors=replace(model.errors, drift_variance=variance))


def _concatenate_batches(batches: list[WindowBatch]) -> WindowBatch:
    """Join results of `build_aggregate_batch`, of which later ones may have longer windows."""

    def join_arrays(name: str) -> np.ndarray:
        arrays = [getattr(batch, name) for batch in batches]
        width = max(array.shape[1] for array in arrays)
        return np.concatenate([windows.select_last_steps(array, width) for array in arrays])

    names = ("values", "columns", "observed", "factor", "shift", "level_spread")
    arrays: dict[str, Any] = {name: join_arrays(name) for name in names}
    steps = np.concatenate([batch.origins.step for batch in batches])
    return replace(batches[0], origins=Origins(np.arange(len(steps)), steps), **arrays)


def _compute_step_weights(batch: WindowBatch, weight: np.ndarray, season: float) -> np.ndarray:
    """Return each leaf's size at the phase of each step ahead, shrunk to its overall `weight`."""
    sizes = np.abs(windows.select_cycles(batch.values, season, math.ceil(WEIGHT_STEPS / season)))
    by_phase = (np.nansum(sizes, 2) + weight) / ((~np.isnan(sizes)).sum(2) + 1)
    return by_phase[:, windows.compute_phases(np.arange(1, batch.step_count + 1), season)]


def build_aggregate_batch(
    layout: WindowLayout, hierarchy: Hierarchy, panel: Panel, leaves: Origins, step_count: int
) -> WindowBatch:
    """Return a window per aggregate. `leaves` share one step, and each has a value in its window.

    `panel` has its effects attached. Factors and covariates are means, weighted by leaf size.
    """
    count, step = hierarchy.aggregate_count, leaves.step[0]
    width = int(np.clip(step - panel.starts[leaves.series].min() + 1, 1, layout.window_length))
    season = min(layout.seasons, default=1)
    sums = WindowSums(hierarchy, width, round(season))
    weights, factors, shifts = np.zeros((3, count, step_count))
    shape = (count, width + step_count, len(layout.covariates))
    column_sums, column_weights = np.zeros((2, *shape))
    for indices in layout.iter_batches(panel, leaves, step_count):
        batch = layout.create_batch(panel, leaves[indices], step_count)
        sums.add_windows(batch.values, indices)
        weight = windows.compute_mean(np.abs(batch.values[:, -WEIGHT_STEPS:]), 0)[:, None] + 1e-100
        step_weights = _compute_step_weights(batch, weight, season)
        hierarchy.add_leaves(weights, step_weights, indices)
        hierarchy.add_leaves(factors, step_weights * batch.factor, indices)
        hierarchy.add_leaves(shifts, batch.shift, indices)
        if layout.covariates:
            columns, is_known = batch.columns, ~np.isnan(batch.columns)
            steps, known_weights = slice(-columns.shape[1], None), is_known * weight[..., None]
            weighted = np.where(is_known, columns, 0) * known_weights
            hierarchy.add_leaves(column_sums[:, steps], weighted, indices)
            hierarchy.add_leaves(column_weights[:, steps], known_weights, indices)
    column_weights[..., [item.levels > 0 for item in layout.covariates]] = 0  # codes have no mean
    values = sums.get_values()
    return WindowBatch(
        layout,
        Origins(np.arange(count), np.full(count, step)),
        values,
        column_sums / np.where(column_weights > 0, column_weights, np.nan),
        step_count,
        observed=values,
        factor=factors / weights,
        shift=shifts,
        level_spread=np.zeros((count, 1)),
    )
