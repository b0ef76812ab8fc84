"""The report's sections on a forecast, and the page of `evorun forecast --plot`."""

from typing import Any

import numpy as np
import pandas as pd

from evorun.export.diagrams import build_diagrams
from evorun.formatting import format_number
from evorun.models.direct_strategy import DirectStrategy
from evorun.models.forecast.forecast_model import ForecastModel
from evorun.models.series_model import SeriesModel, count_chart_steps
from evorun.report import charts
from evorun.report.charts import BLUE, DARK_GRAY, GRAY, ORANGE, Axis, Trace, render_chart
from evorun.report.component_charts import plot_components, plot_model_components
from evorun.report.model_sections import format_settings
from evorun.report.rendering import Figure, render_template
from evorun.report.text_tables import Cells, format_percent, format_score
from evorun.storage.run_directory import RunDirectory
from evorun.tasks.run_metadata import RunMetadata

MAX_PLOTS = 60  # on the page of `--plot`
MAX_LISTED_SERIES = 10
LEVEL_COMPARISONS = ("unreconciled", "seasonal_naive")
CAPTIONS = {
    "total": "The sum of all series.",
    "largest": "Among the largest series.",
    "worst": "Among the least accurate series.",
}


def build_forecast_sections(
    directory: RunDirectory, metadata: RunMetadata, model: SeriesModel
) -> dict[str, Any]:
    """Return the variables of `forecast.html`."""
    kind, target, forecaster = metadata.spec["engine.kind"], model.target_name, model.forecast_model
    lines = directory.read_table("shown.csv", dtype={"series": "str"}).fillna({"series": ""})
    plots = [
        Figure(name, CAPTIONS.get(reason, ""), _plot_series(rows, target))
        for (reason, name), rows in lines.groupby(["why", "series"], sort=False)
    ]
    directory.write_file("test.svg", plots[0].svg or "")
    sections = {
        "target": target,
        "plots": plots,
        "has_forecasts": (lines.part == "forecast").any(),
        "statistic": model.statistic,
        "by_level": _build_level_section(directory, kind, model) if model.has_hierarchy else None,
        "components": plot_model_components(model, list(lines.series.unique())),
        "by_step": _plot_scores_by_step(directory, kind, model.level),
        "by_series": _build_series_section(directory, kind) if model.calendar.series else None,
        "seasons": " and ".join(format_number(season, 5) for season in forecaster.seasons),
    }
    if formula := forecaster.get_formula():
        return sections | {"formula": {"lines": [formula], "legend": forecaster.get_legend()}}
    nodes = _build_member_cells(forecaster)
    return sections | {"graph": {"diagram": build_diagrams(model)[0], "nodes": nodes}}


def render_forecast_page(
    past: pd.DataFrame,
    forecast: pd.DataFrame,
    target: str,
    level: float,
    components: pd.DataFrame | None = None,
) -> str:
    """Return HTML with a chart per series, for the `MAX_PLOTS` with the largest forecasts.

    `components` is the table of `explain` for the rows of `forecast`.
    """
    past, forecast = (rows.assign(series=rows.get("series", "")) for rows in (past, forecast))
    sizes = forecast.prediction.abs().groupby(forecast.series, sort=False).mean()
    names = sizes.index if len(sizes) <= MAX_PLOTS else sizes.nlargest(MAX_PLOTS).index
    histories = dict(list(past[past.series.isin(names)].groupby("series", observed=True)))
    forecasts = dict(list(forecast[forecast.series.isin(names)].groupby("series")))
    plots = []
    for name in names:
        history = histories.get(name, past[:0])  # a new series has none
        history = history.loc[: history.actual.last_valid_index()]
        history = history.tail(count_chart_steps(len(forecasts[name]))).assign(part="history")
        rows = pd.concat([history, forecasts[name].assign(part="forecast")])
        plots.append(Figure(name, svg=_plot_series(rows, target)))
        if components is not None:
            plots += plot_components(name, components.loc[forecasts[name].index], target)
    note = f"The {MAX_PLOTS} largest of {len(sizes):,} series." if len(sizes) > len(names) else ""
    return render_template("plot.html", target=target, level=level, plots=plots, note=note)


def _plot_series(rows: pd.DataFrame, target: str) -> str:
    """Return an SVG of `rows`, whose `part` is `history`, `backtest` or `forecast`."""
    rows = rows.assign(time=charts.parse_positions(rows.time))
    traces = []
    for name, color in (("history", DARK_GRAY), ("backtest", ORANGE), ("forecast", BLUE)):
        if (part := charts.downsample_rows(rows[rows.part == name])).empty:
            continue
        columns = ["actual"] if name == "history" else ["prediction", "lower", "upper"]
        x, values = charts.insert_line_breaks(part.time.to_numpy(), part[columns].to_numpy(float))
        line, *band = values.T
        bounds = (band[0], band[1]) if band and np.isfinite(band[0]).any() else None
        traces.append(Trace(name, x, line, color, band=bounds))
    return render_chart(traces, Axis("time"), Axis(target))


def _plot_scores_by_step(directory: RunDirectory, kind: str, level: float) -> list[Figure]:
    """Return the error and coverage figures, or none for a one-step forecast."""
    table = directory.read_table("by_step.csv").query("repeat == 0")
    if table.step.nunique() == 1:
        return []
    models = {name: charts.downsample_rows(rows) for name, rows in table.groupby("model")}
    metric = "mase" if table.mase.notna().any() else "mae"
    x, x_axis = models[kind].step.to_numpy(), Axis("steps ahead")
    colors = {kind: BLUE, "seasonal_naive": ORANGE, "smoothing": GRAY}
    errors = [Trace(name, x, models[name][metric].to_numpy(), colors[name]) for name in colors]
    nominal = charts.create_reference_line("nominal", (x[0], x[-1]), (level, level))
    coverage = [Trace("observed", x, models[kind].coverage.to_numpy()), nominal]
    return [
        Figure("Error", svg=render_chart(errors, x_axis, Axis(metric, included_values=(0,)))),
        Figure("Interval coverage", svg=render_chart(coverage, x_axis, charts.COVERAGE_AXIS)),
    ]


def _build_series_section(directory: RunDirectory, kind: str) -> dict[str, Any]:
    table = directory.read_table("by_series.csv", dtype={"series": "str"}).query("repeat == 0")
    scores, naive = (table[table.model == m].set_index("series") for m in (kind, "seasonal_naive"))
    cells = [["series", "mase", "mae", "mae of seasonal_naive", "coverage"]]
    for name, row in scores.nlargest(MAX_LISTED_SERIES, "mase").iterrows():
        coverage = "" if np.isnan(row.coverage) else format_percent(row.coverage)
        errors = format_score(row.mae), format_score(naive.mae[name])
        cells.append([str(name), format_score(row.mase, "mase"), *errors, coverage])
    return {"worst": cells, "wins": f"{(scores.mae < naive.mae).sum():,} of {len(scores):,}"}


def _build_level_section(directory: RunDirectory, kind: str, model: SeriesModel) -> dict[str, Any]:
    table = directory.read_table("by_level.csv", dtype={"level": "str"}).query("repeat == 0")
    scores, *others = (table[table.model == name] for name in (kind, *LEVEL_COMPARISONS))
    cells = [
        ["level", "mase", "rmse", *(f"rmse, {name}" for name in LEVEL_COMPARISONS), "coverage"]
    ]
    for index, row in enumerate(scores.to_dict("records")):
        errors = [format_score(rows.rmse.iloc[index]) for rows in (scores, *others)]
        mase, coverage = format_score(row["mase"], "mase"), format_percent(row["coverage"])
        cells.append([row["level"], mase, *errors, coverage])
    assert isinstance(model.strategy, DirectStrategy) and model.strategy.reconciler
    return {"cells": cells, "method": model.strategy.reconciler.method}


def _build_member_cells(forecaster: ForecastModel) -> Cells:
    """Return a row per member, with its trust at the first and the last step."""
    trust = forecaster.compute_trust_by_step()
    steps = sorted({1, len(trust)})
    cells = [["node", *(f"trust at step {step}" for step in steps), "validation error", "settings"]]
    for index, member in enumerate(forecaster.members):
        row = [f"{index + 1}. {member.model}"]
        row += [format_percent(trust[step - 1, index]) for step in steps]
        score = "" if member.validation is None else format_score(member.validation)
        cells.append([*row, score, format_settings(member.settings)])
    return cells
