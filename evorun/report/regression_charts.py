"""Charts of numeric predictions: against the actual values, their residuals and their coverage."""

import numpy as np
import pandas as pd

from evorun.formatting import format_number
from evorun.report import charts
from evorun.report.charts import Axis, Trace, create_reference_line, downsample_rows, render_chart
from evorun.report.rendering import Figure
from evorun.report.text_tables import format_percent

COVERAGE_GROUPS = 5
MIN_GROUP_ROWS = 20  # the coverage of fewer rows is mostly noise


def plot_predictions(rows: pd.DataFrame, target: str, *, is_series: bool) -> str:
    """Return an SVG of actual against predicted, or of the first series' last rows over time."""
    if "series" in rows:
        target = f"{target}, {rows.series.iloc[0]}"
        rows = rows[rows.series == rows.series.iloc[0]]
    columns = ["actual", "prediction", "lower", "upper"]
    if is_series:
        rows, x_label = rows.tail(charts.MAX_POINTS), "time" if "time" in rows else "row"
        positions = charts.parse_positions(rows[x_label])
        x, values = charts.insert_line_breaks(positions, rows[columns].to_numpy(float))
    else:
        values = downsample_rows(rows).sort_values("prediction")[columns].to_numpy(float)
        x, x_label = values[:, 1], f"predicted {target}"
    actual, predicted, lower, upper = values.T
    band = (lower, upper) if np.isfinite(lower).any() else None
    traces = [
        Trace("actual", x, actual, charts.DARK_GRAY, "line" if is_series else "dots"),
        Trace("predicted, with its interval" if band else "predicted", x, predicted, band=band),
    ]
    return render_chart(traces, Axis(x_label), Axis(target))


def plot_residuals(test: pd.DataFrame, target: str) -> Figure:
    quantiles = (test.actual - test.prediction).abs().quantile([0.5, 0.9])
    median, upper = (format_number(value, 3) for value in quantiles)
    actual, predicted = downsample_rows(test)[["actual", "prediction"]].to_numpy(float).T
    zero = create_reference_line("", (np.nanmin(predicted), np.nanmax(predicted)), (0, 0))
    traces = [Trace("", predicted, actual - predicted, charts.DARK_GRAY, "dots"), zero]
    svg = render_chart(traces, Axis(f"predicted {target}"), Axis("actual minus predicted"))
    return Figure("Residuals", f"Absolute error: median {median}, 90th percentile {upper}.", svg)


def compute_group_coverage(rows: pd.DataFrame) -> np.ndarray:
    """Return the median prediction and the coverage of equal groups, shape (2, group_count)."""
    is_covered = rows.actual.between(rows.lower, rows.upper).to_numpy()
    predicted = rows.prediction.to_numpy(float)
    group_count = min(COVERAGE_GROUPS, len(rows) // MIN_GROUP_ROWS)
    groups = np.array_split(np.argsort(predicted), group_count)
    return np.array([(np.median(predicted[group]), is_covered[group].mean()) for group in groups]).T


def plot_coverage(test: pd.DataFrame, target: str, level: float) -> list[Figure]:
    """Return one figure, or none if too few rows have an interval."""
    if len(rows := test.dropna(subset=["lower", "upper"])) < 2 * MIN_GROUP_ROWS:
        return []
    x, y = compute_group_coverage(rows)
    nominal = create_reference_line("nominal", (x[0], x[-1]), (level, level))
    traces = [Trace("observed", x, y), Trace("", x, y, style="dots"), nominal]
    svg = render_chart(traces, Axis(f"predicted {target}"), charts.COVERAGE_AXIS)
    extent = f"{format_percent(y.min())} to {format_percent(y.max())}"
    caption = f"The {format_percent(level, 1)} intervals covered {extent} across these groups."
    return [Figure("Interval coverage", caption, svg)]
