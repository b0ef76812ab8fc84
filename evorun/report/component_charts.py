"""Charts of a forecast's components, for the report and for `evorun forecast --plot`."""

from collections.abc import Collection
from dataclasses import replace
from itertools import batched

import numpy as np
import pandas as pd

from evorun.data.time.panel import Origins
from evorun.data.time.series_calendar import NAME_SEPARATOR
from evorun.errors import InputError
from evorun.formatting import format_number
from evorun.models.direct_strategy import DirectStrategy
from evorun.models.forecast_explanation import explain_origins
from evorun.models.series_model import SeriesModel
from evorun.report import charts
from evorun.report.charts import PALETTE, Axis, Trace, render_chart
from evorun.report.rendering import Figure

MAX_REPORT_SERIES = 2
MAX_COMPONENTS = 2 * len(PALETTE)  # the largest; a chart has one color for each of its lines
MIN_RELATIVE_SIZE = 1e-3  # to the largest component; a smaller one is not drawn


def plot_components(name: str, rows: pd.DataFrame, target: str) -> list[Figure]:
    """Return the charts of one series' `rows` of `explain`. The level is in their caption."""
    rows = rows.assign(time=charts.parse_positions(rows.time))
    if "level" not in rows or rows.level.isna().all():
        return []
    sizes = rows.loc[:, "trend":].abs().max()
    names = sizes[sizes > MIN_RELATIVE_SIZE * sizes.max()].nlargest(MAX_COMPONENTS).index
    names = sizes.index[sizes.index.isin(names)]  # in one order, so that colors match across series
    rows = charts.downsample_rows(rows)
    caption = f"Added to a level of {format_number(rows.level.median(), 4)}."
    title, figures = f"Components of {name}" if name else "Components", []
    for group in batched(names, len(PALETTE), strict=False):
        traces = [
            Trace(label, rows.time.to_numpy(), rows[label].to_numpy(float), color)
            for label, color in zip(group, PALETTE, strict=False)
        ]
        svg = render_chart(traces, Axis("time"), Axis(target, included_values=(0,)))
        figures.append(Figure(title, caption, svg))
    return figures


def plot_model_components(model: SeriesModel, names: Collection[str]) -> list[Figure]:
    """Return charts of the first of the series `names` that `model` stores.

    They show the forecast or, if that needs future values, the last stored steps.
    """
    strategy, stored, target = model.strategy, model.stored_timeline, model.target_name
    assert isinstance(strategy, DirectStrategy)
    indices = {
        NAME_SEPARATOR.join(parts): i for i, parts in enumerate(stored.series_names.values())
    }
    calendar, figures = replace(model.calendar, time_columns=None, zone=None), []
    for name in [name for name in names if name in indices][:MAX_REPORT_SERIES]:
        history = stored.select_rows(stored.series == indices[name])
        end = history.find_last_steps(history.find_last_values(target))
        origins = Origins(np.zeros(1, int), end - bool(strategy.future_names) * model.step_count)
        history = history.slice_series(history.series[:1], history.steps[:1], end)
        try:
            rows = explain_origins(strategy, history, target, origins, model.step_count)
        except InputError as error:
            if error.code != "module_not_allowed":
                raise
            return []  # a report runs only pretrained weights that this process has already loaded
        times = calendar.to_user_times(origins.step + 1 + np.arange(model.step_count))
        figures += plot_components(name, pd.concat([times.rename("time"), rows], axis=1), target)
    return figures
