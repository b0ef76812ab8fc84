"""The latest rows that a series model stores, and their extension with newer rows."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from evorun.data.time.series_calendar import Calendar
from evorun.data.time.series_roles import merge_attributes
from evorun.data.time.timeline import SeriesNames, Timeline, concatenate_ranges
from evorun.formatting import format_count

# Up to this many changed values, or half of the shared steps, are revisions of the stored series.
MAX_REVISED_VALUES = 7


@dataclass(frozen=True)
class SeriesHistory:
    """The saved form of a `Timeline`. Columns of strings are lists."""

    series_names: SeriesNames
    row_counts: np.ndarray  # per series
    steps: np.ndarray
    columns: dict[str, np.ndarray | list[Any]]
    utc_offsets: np.ndarray | None = None
    is_masked: np.ndarray | None = None
    attributes: dict[str, list[str]] = field(default_factory=dict)

    @staticmethod
    def from_timeline(timeline: Timeline) -> SeriesHistory:
        columns: dict[str, np.ndarray | list[Any]] = {}
        for name, values in timeline.frame.items():
            is_text = values.dtype.kind == "O"
            cells = values.to_numpy(object, na_value=None) if is_text else values.to_numpy()
            columns[str(name)] = cells.tolist() if is_text else cells
        names, row_counts = timeline.series_names, np.bincount(timeline.series)
        roles = timeline.is_masked, timeline.attributes
        return SeriesHistory(
            names, row_counts, timeline.steps, columns, timeline.utc_offsets, *roles
        )

    def to_timeline(self) -> Timeline:
        series = np.arange(len(self.row_counts)).repeat(self.row_counts)
        frame = pd.DataFrame(self.columns)
        timeline = Timeline(frame, series, self.steps, self.series_names, self.utc_offsets)
        return replace(timeline, is_masked=self.is_masked, attributes=self.attributes)

    def validate_fields(self) -> None:
        arrays = [self.steps, *self.columns.values(), self.utc_offsets, self.is_masked]
        lengths = {len(array) for array in arrays if array is not None}
        if len(self.series_names) != len(self.row_counts) or lengths != {self.row_counts.sum()}:
            raise ValueError("row_counts does not match the series names or the columns")


def extend_history(
    calendar: Calendar, stored: Timeline, incoming: Timeline, context_length: int, notes: list[str]
) -> Timeline:
    """Return `incoming` plus the rows of `stored` that it continues; it wins at shared steps.

    The result has the series of `incoming`. A series is not extended if it starts no later than
    the stored one, skips over `context_length` steps after its end, or contradicts its values.
    """
    incoming = replace(
        incoming, attributes=merge_attributes(stored.attributes, incoming.attributes)
    )
    if calendar.time is None:
        if np.bincount(incoming.series).mean() < np.bincount(stored.series).mean():
            notes.append(
                "The model has no `time` column, so these rows replace its longer stored history. "
                "If they continue it, put the earlier rows before them."
            )
        return incoming
    series = pd.Index(incoming.series_keys).get_indexer(stored.series_keys)[stored.series]
    order = np.argsort(series, kind="stable")
    stored = replace(stored, series=series).select_rows(order[series[order] >= 0])
    is_kept = _find_continued_rows(calendar.target, stored, incoming, context_length, notes)
    if not is_kept.any():
        return incoming
    stored = stored.select_rows(is_kept)
    notes.append(f"Continued the model's stored history of {len(stored.first_indices):,} series.")
    parts = [stored, incoming]

    last_indices = stored.last_indices
    starts = stored.steps[last_indices] + 1
    stops = incoming.steps[incoming.first_indices][stored.series[last_indices]]
    lengths = np.maximum(stops - starts, 0)
    if len(skipped := concatenate_ranges(starts, lengths)):
        is_zero = calendar.resampling is not None and calendar.resampling.fills_zeros
        notes.append(
            f"{format_count(len(skipped), 'step')} between the stored history and the new rows, "
            f"first {calendar.format_step(skipped[0])}, counted as {0 if is_zero else 'missing'}."
        )
        if is_zero:
            zeros = pd.DataFrame({calendar.target: np.zeros(len(skipped))})
            rows = stored.select_rows(last_indices.repeat(lengths))
            parts.append(replace(rows, frame=zeros, steps=skipped, is_masked=None))

    merged = Timeline.from_parts(parts, incoming.series_names, incoming.attributes)
    incoming_indices = np.append(merged.find_rows(incoming.series, incoming.steps), -1)
    return replace(merged, input_indices=incoming_indices[incoming.input_indices])


def _find_continued_rows(
    target: str, stored: Timeline, incoming: Timeline, context_length: int, notes: list[str]
) -> np.ndarray:
    """Return a mask of the rows of `stored` to add to `incoming`."""

    def count_by_series(mask: np.ndarray) -> np.ndarray:
        return np.bincount(stored.series[mask], minlength=len(incoming.first_indices))

    has_value = stored.frame[target].notna().to_numpy()
    incoming_indices = incoming.find_rows(stored.series, stored.steps)
    old_values = stored.frame[target].to_numpy()
    new_values = incoming.get_values(target, incoming_indices)
    is_shared = has_value & pd.notna(new_values)
    is_changed = is_shared & (old_values != new_values)
    if new_values.dtype.kind == "f":
        is_changed &= ~np.isclose(old_values, new_values, atol=0)
    revision_limit = np.maximum(MAX_REVISED_VALUES, count_by_series(is_shared) / 2)
    is_contradicted = count_by_series(is_changed) > revision_limit

    starts = incoming.steps[incoming.first_indices]
    distances = starts[stored.series] - stored.steps
    is_in_context = (distances > 0) & (distances <= context_length + 1)
    is_continued = count_by_series(has_value & is_in_context) > 0
    if contradicted_count := int((is_continued & is_contradicted).sum()):
        notes.append(
            f"The rows of {contradicted_count:,} series contradict the model's stored history, so "
            "they replace it."
        )
    # Stored values after the last incoming value would move the forecast's origin.
    ends = starts - 1
    if incoming.is_masked is not None:  # also of a series whose new rows are all masked
        np.maximum.at(ends, incoming.series[incoming.is_masked], incoming.steps[incoming.is_masked])
    end_indices = incoming.find_last_values(target)
    ends[incoming.series[end_indices]] = incoming.find_last_steps(end_indices)
    is_past = has_value if stored.is_masked is None else has_value | stored.is_masked
    is_later = is_past & (stored.steps > ends[stored.series])
    return (is_continued & ~is_contradicted)[stored.series] & (incoming_indices < 0) & ~is_later
