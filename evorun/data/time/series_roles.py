"""The columns `data.static` and `data.mask`, and runs of zeros that a mask may be missing for."""

from dataclasses import replace

import numpy as np
import pandas as pd

from evorun.data.parsers.text_parser import parse_boolean
from evorun.data.schema import converters
from evorun.data.schema.column_formats import match_column_case
from evorun.data.schema.diagnostics import describe_first_cell, reject_values
from evorun.data.time.series_calendar import Calendar, format_series
from evorun.data.time.timeline import SeriesNames, Timeline
from evorun.errors import InputError
from evorun.formatting import format_count

MIN_ZERO_RUN = 3  # steps
MIN_EARLIER_VALUES = 8  # before a run, to estimate the series' rate of zeros
FALSE_ALARM_RATE = 0.01  # expected chance runs in all series together
MAX_SIMILAR_RUNS = 2  # more are a pattern of the series, such as a closed season


def read_attributes(
    calendar: Calendar, cells: pd.DataFrame, series: np.ndarray, names: SeriesNames
) -> dict[str, list[str]]:
    """Return the values of `calendar.static` by series key, with "" for a missing value.

    `series` indexes `names` for each row of `cells`. Without those columns, the result is empty.
    """
    cells = match_column_case(cells, calendar.static)
    if not any(name in cells for name in calendar.static):
        return {}
    values = np.full((len(names), len(calendar.static)), "", object)
    for index, name in enumerate(calendar.static):
        if name not in cells:
            continue
        codes, levels = pd.factorize(converters.to_categories(cells[name], ".", keep_na=True))
        series_codes = np.full(len(names), -1)
        np.maximum.at(series_codes, series, codes)
        if (differs := (codes >= 0) & (codes != series_codes[series])).any():
            raise InputError(
                f"the static column {name!r} has several values in one series "
                f"({describe_first_cell(cells[name], differs)}). Correct it, or list it in "
                "`known_ahead`",
                ("data", "static"),
                code="varying_static",
            )
        values[:, index] = np.append(np.asarray(levels, object), "")[series_codes]
    return dict(zip(names, values.tolist(), strict=True))


def merge_attributes(old: dict[str, list[str]], new: dict[str, list[str]]) -> dict[str, list[str]]:
    """Return the static values of both by series key. A missing new value keeps the old one."""
    return old | {
        key: [value or kept for value, kept in zip(values, old.get(key, values), strict=True)]
        for key, values in new.items()
    }


def apply_mask(
    calendar: Calendar, timeline: Timeline, cells: pd.DataFrame, notes: list[str]
) -> Timeline:
    """Return `timeline` without the target of each step that has a masked row in `cells`."""
    assert calendar.mask and timeline.input_indices is not None
    cells = match_column_case(cells, [calendar.mask])
    if calendar.mask not in cells:
        notes.append(f"The rows have no column {calendar.mask!r}, so none is masked.")
        return timeline
    is_masked = np.zeros(len(timeline.steps) + 1, bool)  # the last is for index -1
    is_masked[timeline.input_indices[parse_mask(cells[calendar.mask])]] = True
    target = timeline.frame[calendar.target]
    # After a series' last value, the first row that is not masked starts the future rows.
    end_indices = timeline.find_last_values(calendar.target)
    ends = timeline.first_indices.copy()
    ends[timeline.series[end_indices]] = end_indices
    unmasked_counts = np.cumsum(~is_masked[:-1])
    is_masked = is_masked[:-1] & (unmasked_counts <= unmasked_counts[ends][timeline.series])
    if is_masked.any():
        count = format_count(is_masked.sum(), "value")
        notes.append(f"Masked {count} of {calendar.target!r} by {calendar.mask!r}.")
    frame = timeline.frame.assign(**{calendar.target: target.mask(is_masked)})
    return replace(timeline, frame=frame, is_masked=is_masked)


def parse_mask(cells: pd.Series) -> np.ndarray:
    """Return True for a true flag or a positive number, and False for an empty cell."""
    codes, levels = pd.factorize(converters.to_categories(cells))
    text = pd.Series(np.asarray(levels, object), dtype=object)
    numbers = pd.to_numeric(text.str.replace(",", "."), errors="coerce")
    flags = numbers.fillna(text.map(parse_boolean).astype(float))
    values = np.append(flags.to_numpy(float), 0)[codes]
    remedy = (
        "A mask has 1, true or yes where the target hides the demand, else 0, false, no or nothing"
    )
    reject_values(cells, ~(values >= 0), "is not a flag", remedy, code="invalid_mask")
    return values > 0


def describe_zero_runs(calendar: Calendar, timeline: Timeline, *, only_last: bool) -> list[str]:
    """Return a warning if a series has a run of zeros that its earlier values make improbable.

    With `only_last`, consider only the runs at the end of a series.
    """
    target = timeline.frame[calendar.target].to_numpy()
    if target.dtype.kind not in "iuf" or not (target == 0).any():
        return []
    row_indices = np.flatnonzero(~np.isnan(target))
    series, is_zero = timeline.series[row_indices], target[row_indices] == 0
    is_first = np.diff(series, prepend=-1) != 0
    starts = np.flatnonzero(is_first | np.append(True, is_zero[1:] != is_zero[:-1]))
    runs = pd.DataFrame({"series": series[starts], "start": starts})
    runs["length"] = np.diff(starts, append=len(series))
    runs["earlier_count"] = runs.groupby("series").length.cumsum() - runs.length
    runs["is_last"] = runs.series != runs.series.shift(-1)
    runs = runs[is_zero[starts]]
    lengths = runs.groupby("series").length
    earlier_longest = lengths.cummax().groupby(runs.series).shift(fill_value=0)
    zero_rate = (lengths.cumsum() - runs.length + 1) / (runs.earlier_count + 2)
    is_long = 2 * runs.length > lengths.transform("max")
    runs = runs[
        (runs.length >= np.maximum(MIN_ZERO_RUN, 2 * earlier_longest + 1))
        & (runs.earlier_count >= MIN_EARLIER_VALUES)
        & (zero_rate < 0.5)
        & (zero_rate**runs.length * len(timeline.first_indices) * 10 < FALSE_ALARM_RATE)
        & is_long
        & (is_long.groupby(runs.series).transform("sum") <= MAX_SIMILAR_RUNS)
        & (runs.is_last | (not only_last))
    ].sort_values("length", ascending=False, kind="stable")
    if runs.empty:
        return []
    names = timeline.get_names(runs.series.unique())
    scope = f" in {len(names):,} series ({format_series(names)})" if calendar.series else ""
    start = calendar.format_step(timeline.steps[row_indices[runs.start.iloc[0]]])
    return [
        f"{calendar.target!r} has a run of zeros unlike its earlier values{scope}, the longest of "
        f"{runs.length.iloc[0]:,} steps from {start}. They count as demand. If they are a "
        "stock-out or a closure, flag those rows in a column and name it in `data.mask`."
    ]
