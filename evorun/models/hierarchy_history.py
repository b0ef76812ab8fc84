"""The history from which a hierarchy is forecast: all its series, up to one common origin."""

from dataclasses import replace

import numpy as np
import pandas as pd

from evorun.data.time.future_steps import find_origins
from evorun.data.time.panel import build_panel
from evorun.data.time.series_calendar import Calendar, format_series
from evorun.data.time.timeline import Timeline
from evorun.formatting import format_count
from evorun.models.forecast.hierarchy import Hierarchy


def align_history(
    calendar: Calendar, history: Timeline, stored: Timeline, notes: list[str]
) -> Timeline:
    """Return `history` with the `stored` series that it omits, and no value after the origin.

    A total that silently lacked a series would be wrong.
    """
    target = calendar.target
    if history is not stored and len(ends := history.find_last_values(target)):
        history = _add_omitted_series(
            history, stored, history.find_last_steps(ends).max(), target, notes
        )
    if not len(ends := history.find_last_steps(history.find_last_values(target))):
        return history
    origin = find_origins(calendar, ends)[0].min()
    if history.is_masked is not None:
        history = replace(history, is_masked=history.is_masked & (history.steps <= origin))
    is_late = (history.steps > origin) & history.frame[target].notna().to_numpy()
    if not is_late.any():
        return history
    notes.append(
        f"A hierarchy has one origin, {calendar.format_step(origin)}, so the forecast ignores "
        f"{format_count(is_late.sum(), 'later value')} of "
        f"{format_series(history.get_names(np.unique(history.series[is_late])))}."
    )
    values = history.frame[target].mask(is_late)
    return replace(history, frame=history.frame.assign(**{target: values}))


def build_aggregate_history(calendar: Calendar, history: Timeline) -> pd.DataFrame:
    """Return `time`, `series` and `actual` of the aggregates of the active series, for charts."""
    end_indices = history.find_last_values(calendar.target)
    is_active = find_origins(calendar, history.find_last_steps(end_indices))[1]
    series = history.series[end_indices][is_active]
    hierarchy = Hierarchy.from_names(history.get_names(series))
    leaves = build_panel(history, calendar.target, [], [])
    panel = hierarchy.aggregate_panel(leaves, series, round(min(calendar.axis.seasons, default=1)))
    rows = panel.observed
    offsets = history.get_utc_offsets(end_indices[:1].repeat(len(rows)))
    columns = {
        "time": calendar.to_user_times(rows.step, offsets),
        "series": np.array(hierarchy.names, object)[rows.series],
        "actual": panel.values[~np.isnan(panel.values)],
    }
    return pd.DataFrame(columns)


def _add_omitted_series(
    history: Timeline, stored: Timeline, last_step: int, target: str, notes: list[str]
) -> Timeline:
    """A history without any stored series is of another hierarchy, and is returned unchanged."""
    is_omitted = ~pd.Index(stored.series_keys).isin(history.series_keys)
    is_added = is_omitted[stored.series] & (stored.steps <= last_step)
    if is_omitted.all() or not stored.frame[target][is_added].notna().any():
        return history
    added = stored.select_rows(is_added)
    indices, series = np.unique(added.series, return_inverse=True)
    names = stored.get_names(indices)
    notes.append(
        f"Used the stored history of {len(names):,} series that the totals need: "
        f"{format_series(names)}."
    )
    parts = [history, replace(added, series=series + len(history.series_names))]
    attributes = stored.attributes | history.attributes
    return Timeline.from_parts(parts, history.series_names | names, attributes)
