"""The report's section on actual against expected totals."""

from typing import Any

import numpy as np

from evorun.formatting import format_number
from evorun.report.charts import ORANGE, Axis, Trace, render_chart
from evorun.report.rendering import Figure
from evorun.report.text_tables import Cells, format_percent
from evorun.tasks.run_metadata import ActualExpected, SegmentTotals


def build_actual_expected_section(
    totals: ActualExpected, target: str, exposure: str | None
) -> dict[str, Any]:
    """Return the variables of `actual_expected.html`."""
    heading = "decile" if len(totals.deciles) == 10 else "group"
    rows = [*totals.deciles, totals.total]
    return {
        "exposure": exposure,
        "figure": _plot_deciles(totals.deciles, heading, target, exposure),
        "deciles": _build_cells(heading, rows, exposure),
        "factors": {
            name: _build_cells("", levels, exposure) for name, levels in totals.factors.items()
        },
    }


def describe_total(total: SegmentTotals, target: str) -> str:
    """Return a clause that follows "the model"."""
    expected, actual = format_number(total.expected), format_number(total.actual)
    text = f"expected {target!r} to total {expected}, and the actual total was {actual}"
    if total.expected <= 0 or total.low is None or total.high is None:
        return text
    ratio, low, high = (
        format_percent(value / total.expected) for value in (total.actual, total.low, total.high)
    )
    verdict = "which chance can explain"
    if not total.low <= total.expected <= total.high:
        verdict = f"so it predicts too {'little' if total.actual > total.expected else 'much'}"
    return f"{text}: {ratio} of expected (95% interval {low} to {high}), {verdict}"


def _build_cells(heading: str, segments: list[SegmentTotals], exposure: str | None) -> Cells:
    cells = [[heading, exposure or "rows", "actual", "expected", "A/E", "95% interval"]]
    for segment in segments:
        ratio = f"{segment.actual / segment.expected:.2f}" if segment.expected > 0 else ""
        interval = ""
        if segment.expected > 0 and segment.low is not None and segment.high is not None:
            interval = f"{segment.low / segment.expected:.2f}–{segment.high / segment.expected:.2f}"
        size = segment.size if exposure else segment.row_count
        sums = (format_number(value, 3) for value in (size, segment.actual, segment.expected))
        cells.append([segment.label, *sums, ratio, interval])
    return cells


def _plot_deciles(
    deciles: list[SegmentTotals], heading: str, target: str, exposure: str | None
) -> Figure | None:
    if not deciles:
        return None
    totals = np.array([(d.actual, d.expected, d.low, d.high) for d in deciles], float)
    actual, expected, low, high = totals.T / [decile.size for decile in deciles]
    x = np.arange(1, len(deciles) + 1)
    traces = [
        Trace("actual, with its interval", x, actual, band=(low, high)),
        Trace("expected", x, expected, ORANGE),
    ]
    output = f"{target} / {exposure}" if exposure else target
    return Figure("", svg=render_chart(traces, Axis(f"{heading} of prediction"), Axis(output)))
