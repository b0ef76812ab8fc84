"""The report's sections on importance, partial dependence, segments, words and explained rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from evorun.formatting import format_number
from evorun.report.actual_expected_section import build_actual_expected_section
from evorun.report.charts import PALETTE, Axis, Trace, parse_positions, render_chart
from evorun.report.rendering import Bar, Figure
from evorun.report.text_tables import Cells, format_percent
from evorun.tasks.run_metadata import Effect, Insights, RowExplanation

MAX_IMPORTANCE_BARS = 12
TITLES = {
    "highest": "Highest prediction",
    "lowest": "Lowest prediction",
    "worst error": "Largest error",
}


@dataclass(frozen=True)
class InsightSections:
    insights: Insights
    target: str
    is_classifier: bool
    exposure: str | None = None

    def build_variables(self) -> dict[str, Any]:
        """Return the variables of `insights.html` and `actual_expected.html`."""
        importances = list(self.insights.importance.items())[:MAX_IMPORTANCE_BARS]
        totals = self.insights.actual_expected
        return {
            "totals": totals and build_actual_expected_section(totals, self.target, self.exposure),
            "importance": [Bar(name, value, format_percent(value)) for name, value in importances],
            "importance_note": _describe_error(self.insights.importance_error, is_fraction=True),
            "effects": list(map(self._plot_effect, self.insights.effects)),
            "segments": self._build_segment_cells(),
            "words": self._plot_words(),
            "explanations": list(map(self._plot_explanation, self.insights.explained)),
        }

    def _build_segment_cells(self) -> Cells:
        if not (segments := self.insights.segments) or not segments.worst:
            return []
        cells = [["segment", "rows", segments.measure]]
        for segment in segments.worst:
            condition = f"{segment.column} is {segment.segment}"
            cells.append([condition, f"{segment.row_count:,}", self._format_output(segment.error)])
        return [*cells, ["all test rows", "", self._format_output(segments.overall)]]

    def _plot_words(self) -> list[Figure]:
        """Return a figure per text column."""
        words = sorted(self.insights.words, key=lambda word: -word.effect)
        classes = {word.label for word in words}
        columns: dict[str, list[Bar]] = {}
        for word in words:
            label = word.word if len(classes) == 1 else f"{word.word} → {word.label}"
            columns.setdefault(word.column, []).append(self._create_bar(label, word.effect))
        output = self._describe_rate(*classes) if len(classes) == 1 else "class probability"
        caption = f"Each word's effect on the {output}{', in points' * self.is_classifier}."
        return [Figure(f"Words in {name}", caption, bars=bars) for name, bars in columns.items()]

    def _format_output(self, value: float) -> str:
        return format_percent(value, 1) if self.is_classifier else format_number(value, 3)

    def _create_bar(self, label: str, value: float) -> Bar:
        size = self._format_output(abs(value)).removesuffix("%")
        return Bar(label, value, size if size == "0" else ("+" if value > 0 else "−") + size)

    def _describe_output(self, label: str | None) -> str:
        return f"probability of {label!r}" if self.is_classifier else f"predicted {self.target}"

    def _describe_rate(self, label: str | None) -> str:
        """Name the predictor's output, which an exposure has not yet multiplied."""
        return self._describe_output(label) + (f" / {self.exposure}" if self.exposure else "")

    def _plot_effect(self, effect: Effect) -> Figure:
        first, *others = effect.curves
        output = self._describe_rate(first)
        note = _describe_error(effect.error, is_fraction=self.is_classifier)
        if effect.kind not in ("number", "date"):
            levels = sorted(zip(effect.curves[first], effect.values, strict=True), reverse=True)
            bars = [Bar(str(level), value, self._format_output(value)) for value, level in levels]
            return Figure(effect.column, f"Mean {output}. {note}".strip(), bars=bars)
        x = parse_positions(pd.Series(effect.values))
        traces = [
            Trace(name if others else "", x, np.array(curve), color)
            for (name, curve), color in zip(sorted(effect.curves.items()), PALETTE, strict=False)
        ]
        # All plots share one y range, so that a small effect looks small.
        curves = [curve for other in self.insights.effects for curve in other.curves.values()]
        y_values = tuple(np.concatenate(curves))
        y_axis = Axis("probability" if others else output, self.is_classifier, y_values)
        return Figure(effect.column, note, render_chart(traces, Axis(effect.column), y_axis))

    def _plot_explanation(self, row: RowExplanation) -> Figure:
        bars = [self._create_bar(f"{p.column} = {p.value}", p.contribution) for p in row.parts]
        if row.rest:
            bars.append(self._create_bar("all other columns", row.rest))
        actual = repr(row.actual) if isinstance(row.actual, str) else format_number(row.actual)
        caption = (
            f"Row {row.row}: the {self._describe_output(row.label)} is "
            f"{self._format_output(row.total)}, from a base of {self._format_output(row.base)}. "
            f"Actual: {actual}."
        )
        return Figure(TITLES[row.reason], caption, bars=bars)


def _describe_error(error: float | None, *, is_fraction: bool) -> str:
    if not error:
        return ""
    bound = f"{format_number(100 * error, 2)} points" if is_fraction else format_number(error, 2)
    return f"Sampling error: at most about ±{bound}."
