"""The tables of `explain` for a forecaster: `prediction`, and components that add up to it."""

import numpy as np
import pandas as pd

from evorun.data.schema.diagnostics import Diagnostics
from evorun.data.time.future_steps import FutureSteps
from evorun.data.time.panel import Origins
from evorun.data.time.timeline import Timeline
from evorun.models.direct_strategy import DirectStrategy
from evorun.models.forecast.components import REMAINDER, Components, compute_components
from evorun.models.forecast.forecast_model import forecast_panel
from evorun.models.forecast.hierarchy import Hierarchy
from evorun.models.forecast_options import PREVIEW_OPTIONS


def explain_future(
    strategy: DirectStrategy, future: FutureSteps, diagnostics: Diagnostics
) -> pd.DataFrame:
    """Return the rows of the forecast of `future`. An aggregate's components sum its series'."""
    table = strategy.forecast_table(future, strategy.level, PREVIEW_OPTIONS, diagnostics)
    panel, origins = strategy.build_inputs(future, Diagnostics())
    step_count, is_open = int(future.step_indices.max()) + 1, future.is_open
    components = compute_components(strategy.forecast_model, panel, origins, step_count)
    for name, values in components.items():
        components[name] = np.take_along_axis(values, future.step_indices, 1) * is_open
    if strategy.reconciler:
        hierarchy = Hierarchy.from_names(future.history.get_names(future.series))
        is_open = hierarchy.extend_to_nodes(is_open) > 0
        components = {name: hierarchy.extend_to_nodes(x) for name, x in components.items()}
    components = {name: values[is_open] for name, values in components.items()}
    return _add_components(table.drop(columns=["lower", "upper"]), components)


def explain_rows(strategy: DirectStrategy, history: Timeline, target: str) -> pd.DataFrame:
    """Return a row for each of `history.input_indices`, as `predict` forecasts it."""
    assert history.input_indices is not None
    indices, horizon = history.input_indices, strategy.horizon
    origins = Origins(history.series[indices], history.steps[indices] - horizon)
    model, panel = strategy.forecast_model, strategy.build_panel(history, target)
    components = compute_components(model, panel, origins, horizon)
    point = strategy.predict_rows(history, target, strategy.level, Diagnostics()).point
    components = {name: values[:, -1] for name, values in components.items()}
    table = _add_components(pd.DataFrame({"prediction": point}), components)
    return table.mask(pd.Series(indices < 0), axis=0)


def explain_origins(
    strategy: DirectStrategy, history: Timeline, target: str, origins: Origins, step_count: int
) -> pd.DataFrame:
    """Return a row for each origin and step, without reconciliation."""
    model, panel = strategy.forecast_model, strategy.build_panel(history, target)
    point = forecast_panel([model], panel, origins, step_count)[0].point
    components = compute_components(model, panel, origins, step_count)
    table = pd.DataFrame({"prediction": point.ravel()})
    return _add_components(table, {name: values.ravel() for name, values in components.items()})


def _add_components(table: pd.DataFrame, components: Components) -> pd.DataFrame:
    """Append `components`. A key column with a component's name, such as `level`, is renamed."""
    components = components | {REMAINDER: table.prediction.to_numpy() - sum(components.values())}
    table = table.rename(columns={name: f"{name} (series)" for name in components})
    return pd.concat([table, pd.DataFrame(components)], axis=1)
