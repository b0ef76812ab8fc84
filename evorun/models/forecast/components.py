"""The split of a forecast into its level, trend, seasons, holidays and covariates."""

from collections import defaultdict
from copy import copy

import numpy as np

from evorun.data.time.panel import Origins, Panel
from evorun.data.time.series_calendar import OUTPUT_COLUMNS
from evorun.models.forecast.effect_terms import HOLIDAYS
from evorun.models.forecast.forecast_model import ForecastModel
from evorun.models.forecast.window_batch import WindowBatch, WindowLayout

REMAINDER = "other"  # the members' departure from the smoothers, rounding, bounds, reconciliation
WINDOW_EFFECTS = "covariates"  # of a regression on several columns within each window
RESERVED_NAMES = ("level", "trend", "holidays", REMAINDER, *OUTPUT_COLUMNS)

Components = dict[str, np.ndarray]


def compute_components(
    model: ForecastModel, panel: Panel, origins: Origins, step_count: int
) -> Components:
    """Return each component but REMAINDER, shape (origin, step); NaN without a history."""
    layout, parts = model.layout, {}
    if effects := layout.effects:
        parts = {
            name: effects.compute_effects(
                panel, origins, 1 + layout.window_length, step_count, name
            )
            for name in effects.components
        }
    panel = layout.attach_effects(panel, origins, step_count)
    names = ["level", "trend", *map(_format_season, layout.seasons)]
    names += ["holidays"] * (HOLIDAYS in parts) + list(map(_format_input, _group_columns(layout)))
    output: dict[str, np.ndarray] = defaultdict(lambda: np.full((len(origins), step_count), np.nan))
    for indices in layout.iter_batches(panel, origins, step_count):
        indices = indices[layout.create_batch(panel, origins[indices], step_count).value_count > 0]
        if len(indices):
            batch = layout.create_batch(panel, origins[indices], step_count)
            components = _split_batch(model, batch, panel, parts)
            for name in dict.fromkeys([*names, *components]):
                output[name][indices] = components.get(name, 0)
    return dict(output)


def _split_batch(
    model: ForecastModel, batch: WindowBatch, panel: Panel, parts: dict[str, Panel]
) -> Components:
    layout, local, origins = batch.layout, batch.local, batch.origins
    ahead = np.arange(1, batch.step_count + 1)
    level, seasons = local.compute_level_and_seasons()
    components = {_format_season(period): values for period, values in seasons.items()}
    if local.regression:
        name, indices = WINDOW_EFFECTS, layout.hinge_indices
        if len(indices) == 1 and not layout.window_effects:
            name = _format_input(layout.covariates[indices[0]].name)
        components[name] = local.additive.effect[:, -batch.step_count :]
    trend = batch.anchor_mean - level - sum(components.values())
    components = defaultdict(
        lambda: np.zeros_like(trend), components | {"level": level, "trend": trend}
    )

    # A trained member may read a column too. Its share is what hiding that column changes.
    adjusted = model.predict_adjusted(batch)
    for name, indices in _group_columns(layout).items():
        hidden, columns = copy(batch), batch.columns.copy()  # the copy keeps the smoothing
        columns[:, :, indices] = np.nan
        vars(hidden)["columns"] = columns
        components[_format_input(name)] += adjusted - model.predict_adjusted(hidden)

    logs = {}
    if effects := layout.effects:
        scales = effects.get_scales(panel.get_keys(origins.series), batch.observed)
        for name, part in parts.items():
            values = effects.select_windows(part, origins, ahead)
            if effects.is_log:
                logs[_format_input(name)] = values
            else:
                components[_format_input(name)] += values * scales
    if peers := layout.peers:
        counts = (~np.isnan(batch.observed)).sum(1)
        factors = peers.compute_season_factors(panel, origins, ahead, counts)
        logs |= dict(zip(map(_format_season, peers.seasons), np.log(factors), strict=True))
    # The factors' joint change is shared in proportion to their logarithms.
    total = sum(logs.values(), np.zeros_like(adjusted))
    ratio = np.divide(batch.factor - 1, total, out=np.ones_like(total), where=np.abs(total) > 1e-4)
    for name, values in logs.items():
        components[name] += adjusted * ratio * values
    return components


def _group_columns(layout: WindowLayout) -> dict[str, list[int]]:
    """Return the indices of each input column's covariates."""
    indices = defaultdict(list)
    for index, covariate in enumerate(layout.covariates):
        indices[covariate.source or covariate.name].append(index)
    return indices


def _format_season(period: float) -> str:
    return f"season_{period:g}"


def _format_input(name: str) -> str:
    if name == HOLIDAYS:
        return "holidays"
    return f"{name} (column)" if name in RESERVED_NAMES or name.startswith("season_") else name
