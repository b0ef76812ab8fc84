"""The report's section on the search: fitness by generation, and each operator's gain."""

from typing import Any

from evorun.formatting import format_number
from evorun.report.charts import Axis, Trace, downsample_rows, render_chart
from evorun.report.rendering import Bar, Figure
from evorun.report.text_tables import Cells, format_percent, format_score
from evorun.storage.run_directory import RunDirectory
from evorun.tasks.run_metadata import RunMetadata

MIN_FITNESS_RANGE = 0.02  # of the axis, as a fraction of the best fitness
MAX_OPERATOR_BARS = 8  # about the height of the adjacent chart
FITNESS_DIGITS = 5  # late gains are small


def build_search_section(directory: RunDirectory, metadata: RunMetadata) -> dict[str, Any] | None:
    """Return the `search` variable of `search.html`, or None for a forecast without a search."""
    if metadata.backtest and metadata.is_fallback:
        return None
    credits_by_gain = sorted(metadata.lineage.operators.items(), key=lambda item: -item[1]["gain"])
    total = sum(credit["gain"] for _, credit in credits_by_gain) or 1.0
    operators, bars = [["operator", "children", "new bests", "fraction of the gain"]], []
    omitted_count = -len(metadata.lineage.changes)
    for name, credit in credits_by_gain:
        bar = Bar(name, credit["gain"] / total, format_percent(credit["gain"] / total, 1))
        operators.append([name, f"{credit['children']:,}", f"{credit['new_bests']:,}", bar.text])
        bars += [bar] if bar.value else []
        omitted_count += credit["new_bests"]
    figures = [_plot_fitness(directory)]
    if bars:
        caption = "Each operator's fraction of the total decrease in fitness."
        figures.append(Figure("Gain by operator", caption, bars=bars[:MAX_OPERATOR_BARS]))
    tables = {"changes": _build_change_cells(metadata), "operators": operators}
    return tables | {"figures": figures, "omitted_count": omitted_count}


def _plot_fitness(directory: RunDirectory) -> Figure:
    history = downsample_rows(directory.read_table("history.csv").query("repeat == 0"))
    fitness = history.best_fitness.to_numpy()
    upper_limit = fitness.min() + MIN_FITNESS_RANGE * abs(fitness.min())
    axes = Axis("generation"), Axis("best fitness", included_values=(upper_limit,))
    svg = render_chart([Trace("", history.generation.to_numpy(), fitness)], *axes)
    return Figure("Fitness by generation", "Lower is better.", svg)


def _build_change_cells(metadata: RunMetadata) -> Cells:
    """Return a row per new best. A forecast's validation scores are scaled, so they are omitted."""
    is_scored = metadata.spec["engine.kind"] == "edge" and not metadata.backtest
    metrics = [metadata.spec["metric"]] if is_scored else []
    headers = [f"validation {metric}" for metric in metrics]
    cells = [["generation", "operator", "fitness", *headers, "nodes", "best"]]
    for change in metadata.lineage.changes:
        row = [f"{change['generation']:,}", change["operator"]]
        row.append(format_number(change["fitness"], FITNESS_DIGITS))
        row += [format_score(change["validation"], metric) for metric in metrics]
        cells.append([*row, format_number(change["nodes"]), change["best"]])
    return cells
