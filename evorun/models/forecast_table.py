"""The table of `forecast`: a distribution's columns beside the times and the series' names."""

from dataclasses import replace

import numpy as np
import pandas as pd

from evorun.data.time.future_steps import FutureSteps
from evorun.data.time.series_calendar import OUTPUT_COLUMNS
from evorun.models.forecast.distribution import Distribution
from evorun.models.forecast.reconciliation import HierarchyForecast
from evorun.models.forecast.sampling import (
    HIERARCHY_CELLS,
    StepSelection,
    compute_columns,
    compute_hierarchy_columns,
)
from evorun.models.forecast_options import ForecastOptions

PREVIEW_CELLS = 1_000_000  # in place of HIERARCHY_CELLS


def build_forecast_table(
    future: FutureSteps, distribution: Distribution, level: float, options: ForecastOptions
) -> pd.DataFrame:
    """Return a row per series and open step or, for a sum, per series."""
    keys = future.history.series_keys[future.series].tolist()
    selection = StepSelection(future.step_indices, future.is_open)
    columns = compute_columns(distribution, keys, selection, level, options)
    return _add_key_columns(future, columns, options)[0]


def build_hierarchy_table(
    future: FutureSteps, forecast: HierarchyForecast, level: float, options: ForecastOptions
) -> pd.DataFrame:
    """Return the rows of the aggregates, whose inner keys are missing, then of the series."""
    hierarchy, selection = forecast.hierarchy, StepSelection(future.step_indices, future.is_open)
    max_cells = PREVIEW_CELLS if options.is_preview else HIERARCHY_CELLS
    columns = compute_hierarchy_columns(forecast, selection, level, options, max_cells)
    leaves = np.arange(len(future.origins))
    examples = np.empty(hierarchy.aggregate_count, int)  # a leaf of each, for its times
    examples[hierarchy.ancestors] = leaves[:, None]
    rows = np.append(examples, leaves)
    nodes = replace(
        future,
        end_indices=future.end_indices[rows],
        steps=future.steps[rows],
        repeats=future.repeats[rows],
        is_open=hierarchy.extend_to_nodes(future.is_open) > 0,
    )
    table, node_indices = _add_key_columns(nodes, columns, options)
    names = future.calendar.series_columns
    if len(names) == 1 and names[0] not in OUTPUT_COLUMNS:
        table.insert(list(table).index("series") + 1, names[0], table.series)
    for depth, name in enumerate(names):
        if name not in OUTPUT_COLUMNS:
            table[name] = table[name].where(hierarchy.levels[node_indices] > depth)
    return table.assign(series=pd.array(hierarchy.names, "str").take(node_indices))


def _add_key_columns(
    future: FutureSteps, columns: np.ndarray, options: ForecastOptions
) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the table of `columns`, shape (series, step, column), and each row's series."""
    values = pd.DataFrame(columns.reshape(-1, columns.shape[2]), columns=options.column_names)
    if not options.is_sum:
        return future.build_table(values), np.nonzero(future.is_open)[0]
    first, last = (
        replace(
            future,
            steps=future.steps[:, [index]],
            repeats=future.repeats[:, [index]],
            is_open=np.ones((len(values), 1), bool),
        ).build_table(values)
        for index in (0, -1)
    )
    first.insert(1, "last_time", last.time)
    return first.rename(columns={"time": "first_time"}), np.arange(len(values))
