"""Assignment of input rows to steps, with notes on the rows that are merged, moved or dropped."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from evorun.data.schema import converters
from evorun.data.schema.column_formats import ColumnFormat, match_column_case, parse_frame
from evorun.data.schema.diagnostics import Diagnostics, describe_first_cell
from evorun.data.time.series_calendar import Calendar, infer_series_columns, parse_offset_minutes
from evorun.data.time.series_roles import apply_mask, read_attributes
from evorun.data.time.time_axis import TIME_KEY, TimeAxis, format_times
from evorun.data.time.time_grids import DAY, MINUTE, as_numbers
from evorun.data.time.timeline import Timeline, compute_step_keys
from evorun.errors import InputError
from evorun.formatting import format_count

MAX_DUPLICATE_FRACTION = 0.2  # of rows; more duplicate times imply several series
FREQUENCY_SAMPLE_ROWS = 200_000
MAX_TOTAL_STEPS = 50_000_000  # of all series, including missing steps
SPARSE_GAP_FRACTION = 0.05  # of rows; above it, absent rows may mean zero
IDLE_FACTOR = 3  # a series of events has ended after this multiple of its longest interval
DUPLICATES_NOTE = "Averaged"


def read_timeline(
    calendar: Calendar,
    cells: pd.DataFrame,
    formats: Mapping[str, ColumnFormat],
    diagnostics: Diagnostics,
) -> Timeline:
    """Parse new rows with a fitted `calendar`."""
    cells = match_column_case(cells, calendar.time_names).reset_index(drop=True)
    if cells.empty:
        raise InputError("the data has no rows", code="no_rows")
    input_indices = np.full(len(cells), -1)
    cells = calendar.add_key_columns(_drop_untimed_rows(cells, calendar.time_names, diagnostics))
    frame, utc_offsets = parse_frame(cells, formats, diagnostics), None
    if calendar.time and calendar.has_offsets:
        utc_offsets = parse_offset_minutes(cells[calendar.time], formats[calendar.time])
    _, timeline = build_timeline(
        calendar, frame, diagnostics.notes, cells=cells, utc_offsets=utc_offsets, is_fitted=True
    )
    input_indices[cells.index] = timeline.input_indices
    return replace(timeline, input_indices=input_indices)


def _drop_untimed_rows(
    cells: pd.DataFrame, names: list[str], diagnostics: Diagnostics
) -> pd.DataFrame:
    """Drop the rows whose time contains no digit, such as empty rows and totals."""
    times = cells.filter(names)
    has_time = np.zeros(len(cells), bool)
    for _, values in times.items():
        codes, text = converters.factorize_text(values)
        has_time |= text.str.contains(r"\d").to_numpy()[codes]
    if has_time.all() or not has_time.any():
        return cells
    diagnostics.record_cells("held no time, so the row was skipped", times.iloc[:, 0], ~has_time)
    return cells[has_time]


def build_timeline(
    calendar: Calendar,
    frame: pd.DataFrame,
    notes: list[str],
    *,
    cells: pd.DataFrame | None = None,
    utc_offsets: np.ndarray | None = None,
    is_fitted: bool = False,
) -> tuple[Calendar, Timeline]:
    """Return `calendar` and the timeline of parsed rows. Unless `is_fitted`, infer the axis.

    `cells` has the same rows before parsing, for the spelling of the series names, and the static
    and mask columns.
    """
    for name in filter(None, (calendar.time, calendar.series)):
        if (is_missing := frame[name].isna().to_numpy()).any():
            message = (
                f"{name!r} has missing values ({describe_first_cell(frame[name], is_missing)})"
            )
            raise InputError(message, code="missing_series_key")
    if calendar.series is None:
        _reject_undeclared_series(calendar, frame)
    cells = frame if cells is None else cells
    series, names = calendar.factorize_series(frame, cells)
    attributes = read_attributes(calendar, cells, series, names)
    if calendar.time:
        codes, times = pd.factorize(frame[calendar.time].to_numpy(), sort=True)
    else:
        codes = pd.Series(series).groupby(series).cumcount().to_numpy()
        times = np.arange(codes.max() + 1.0)
    order = np.argsort(compute_step_keys(series, codes), kind="stable")
    if calendar.series is None and (np.diff(order) < 0).any():
        notes.append(f"Sorted the rows by {calendar.time!r}.")
    if calendar.time and not is_fitted:
        labeled = order[frame[calendar.target].notna().to_numpy()[order]]
        axis = _infer_axis(calendar, times, codes[labeled], series[labeled])
        calendar = replace(calendar, axis=axis)
    row_counts = np.bincount(codes, minlength=len(times))
    if resampling := calendar.resampling:
        sample = order[-FREQUENCY_SAMPLE_ROWS:]
        resampling = resampling.with_readings(times[codes[sample]], series[sample], calendar.axis)
        calendar = replace(calendar, resampling=resampling)
    else:
        _reject_off_grid_times(calendar, times, row_counts, is_fitted)

    steps, is_open = _assign_steps(calendar, times, row_counts, notes)
    order = order[is_open[codes[order]]]
    rows = Timeline(frame, series, steps[codes], names, utc_offsets).select_rows(order)
    if not is_open.all():  # a series may have lost all its rows
        remaining, series = np.unique(rows.series, return_inverse=True)
        rows = replace(rows, series=series, series_names=rows.get_names(remaining))
    timeline = _aggregate_duplicate_steps(calendar, rows, notes)
    _check_total_steps(calendar, timeline)
    if resampling:
        if resampling.aggregate == "sum":
            timeline = _finalize_sums(calendar, timeline, rows, times, notes)
        labels = {str(calendar.time): calendar.axis.to_times(timeline.steps)}
        timeline = replace(timeline, frame=timeline.frame.assign(**labels).reset_index(drop=True))
    notes += _describe_missing_rows(calendar, timeline)
    input_indices = np.full(len(frame), -1)
    input_indices[order] = timeline.find_rows(rows.series, rows.steps)
    timeline = replace(timeline, input_indices=input_indices, attributes=attributes)
    return calendar, apply_mask(calendar, timeline, cells, notes) if calendar.mask else timeline


def _infer_axis(
    calendar: Calendar, times: np.ndarray, codes: np.ndarray, series: np.ndarray
) -> TimeAxis:
    """Infer the axis. `codes` index `times` for the labeled rows, sorted by series and time."""
    if not len(codes):
        message = f"no row has a value of {calendar.target!r}"
        raise InputError(message, ("data", "target"), code="empty_target")
    row_counts = np.bincount(codes, minlength=len(times))
    occurring = times[row_counts > 0]
    if calendar.resampling:
        return calendar.resampling.build_axis(occurring)
    intervals = np.diff(as_numbers(times)[codes[-FREQUENCY_SAMPLE_ROWS:]])
    is_within_series = (np.diff(series[-FREQUENCY_SAMPLE_ROWS:]) == 0) & (intervals > 0)
    return TimeAxis.from_times(occurring, intervals[is_within_series], row_counts[row_counts > 0])


def _assign_steps(
    calendar: Calendar, times: np.ndarray, row_counts: np.ndarray, notes: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the step of each distinct time, and whether that time is open."""
    axis = calendar.axis
    if calendar.resampling:
        times = calendar.resampling.get_period_labels(times, axis)
    steps, is_open = axis.locate_times(times)
    if not is_open.all():
        first = format_times(times[~is_open][:1])[0]
        if not is_open.any():
            message = f"the model has no step at any of the times, such as {first}"
            raise InputError(message, TIME_KEY, code="closed_times")
        count = format_count(row_counts[~is_open].sum(), "row")
        notes.append(f"Skipped {count} at times that rarely occur, first {first}.")
    is_moved = is_open & (axis.to_times(steps) != times)
    if axis.grid.unit == "microsecond" and is_moved.any():
        notes.append(
            f"Moved {format_count(row_counts[is_moved].sum(), 'row')} to the nearest step, first "
            f"{format_times(times[is_moved][:1])[0]} to {calendar.format_step(steps[is_moved][0])}."
        )
    return steps, is_open


def _aggregate_duplicate_steps(calendar: Calendar, rows: Timeline, notes: list[str]) -> Timeline:
    """Merge the rows of each step: average or sum numbers, and keep the last of other values."""
    is_first = np.append(True, (np.diff(rows.steps) != 0) | (np.diff(rows.series) != 0))
    if is_first.all():
        return rows
    resampling, frame = calendar.resampling, rows.frame
    if resampling is None:
        count = format_count((~is_first).sum(), "row")
        if 1 - is_first.mean() > MAX_DUPLICATE_FRACTION:
            raise InputError(
                f"{count} have a duplicate time. Set `series` to the columns that identify the "
                "series, or aggregate the rows with `resample`",
                TIME_KEY,
                code="duplicate_times",
            )
        first = calendar.format_step(rows.steps[~is_first][0])
        notes.append(f"{DUPLICATES_NOTE} {count} with a duplicate time, first {first}.")
    groups = frame.groupby(is_first.cumsum(), sort=False)

    def aggregate_column(name: str) -> pd.Series:
        if name == calendar.time or not is_numeric_dtype(frame[name]):
            return groups[name].last()
        is_summed = resampling and resampling.is_summed(name)
        return groups[name].sum(min_count=1) if is_summed else groups[name].mean()

    merged = pd.DataFrame({name: aggregate_column(name) for name in frame})
    last_rows = rows.select_rows(np.roll(is_first, -1))
    return replace(last_rows, frame=merged.set_axis(frame.index[is_first]))


def _finalize_sums(
    calendar: Calendar, periods: Timeline, rows: Timeline, times: np.ndarray, notes: list[str]
) -> Timeline:
    """Zero-fill `periods` without events, and mask the target of partly covered periods.

    `periods` aggregates `rows`, whose sorted distinct times are `times`.
    """
    resampling, axis = calendar.resampling, calendar.axis
    assert resampling
    if resampling.fills_zeros:
        periods = _fill_empty_periods(calendar, periods, notes)
    counts = _count_readings(calendar, periods, rows) if resampling.regular else periods.steps
    is_partial = resampling.find_partial_periods(times, axis.to_times(periods.steps), counts, axis)
    if is_partial.any():
        notes.append(f"Treated {format_count(is_partial.sum(), 'incomplete period')} as missing.")
    values = periods.frame[calendar.target].mask(is_partial)
    return replace(periods, frame=periods.frame.assign(**{calendar.target: values}))


def _count_readings(calendar: Calendar, periods: Timeline, rows: Timeline) -> np.ndarray:
    """Return the distinct readings per period, including those in an hour skipped by DST."""
    assert calendar.resampling and calendar.resampling.readings
    readings, times = calendar.resampling.readings, rows.frame[calendar.time]
    indices = periods.find_rows(rows.series, rows.steps)
    has_target = rows.frame[calendar.target].notna().to_numpy()
    steps = readings.locate_times(times.to_numpy())[0][has_target]
    is_distinct = np.append(True, (np.diff(steps) != 0) | (np.diff(indices[has_target]) != 0))
    counts = np.bincount(indices[has_target][is_distinct], minlength=len(periods.steps))
    offsets = rows.utc_offsets
    if calendar.zone:
        local = times.dt.tz_localize(calendar.zone, ambiguous="NaT", nonexistent="NaT")
        offsets = ((times - local.dt.tz_convert(None)) / pd.Timedelta(minutes=1)).ffill().to_numpy()
    if offsets is None:
        return counts
    skipped = np.nan_to_num(np.diff(offsets)).clip(0) * (np.diff(rows.series) == 0)
    minutes = np.bincount(indices[1:], skipped, minlength=len(counts))
    return counts + minutes * MINUTE // (readings.grid.duration or 1)


def _fill_empty_periods(calendar: Calendar, periods: Timeline, notes: list[str]) -> Timeline:
    """Add a row for each empty period from a series' start to the data's end, or its own end."""
    assert calendar.resampling
    starts, ends = periods.steps[periods.first_indices], periods.steps[periods.last_indices]
    intervals = np.append(np.diff(periods.steps), 0)
    intervals[periods.last_indices] = 0
    longest = np.maximum.reduceat(intervals, periods.first_indices)
    has_ended = ends.max() - ends > np.maximum(IDLE_FACTOR * longest, calendar.axis.max_idle_steps)
    stops = np.where(has_ended, ends, ends.max())
    filled = periods.slice_series(np.arange(len(starts)), starts, stops)
    is_empty, frame = periods.find_rows(filled.series, filled.steps) < 0, filled.frame
    for name in frame:
        if name == calendar.series:
            frame[name] = frame[name].ffill()
        elif calendar.resampling.is_summed(name) and is_numeric_dtype(frame[name]):
            frame[name] = frame[name].mask(is_empty, 0)
    if is_empty.any():
        notes.append(f"Filled {format_count(int(is_empty.sum()), 'period')} without a row with 0.")
    return filled


def _describe_missing_rows(calendar: Calendar, timeline: Timeline) -> list[str]:
    has_target = timeline.frame[calendar.target].notna().to_numpy()
    steps = timeline.steps[has_target]
    skipped = (np.diff(steps) - 1) * (np.diff(timeline.series[has_target]) == 0)
    notes = []
    if not has_target.all() and not calendar.resampling:
        notes.append(f"Found {format_count((~has_target).sum(), 'row')} without a target.")
    if gap_count := int(np.count_nonzero(skipped)):
        notes.append(
            f"Found {format_count(gap_count, 'gap')} of {format_count(skipped.sum(), 'step')} "
            f"in all, first after {calendar.format_step(steps[(skipped > 0).argmax()])}."
        )
    is_daily = (calendar.axis.grid.duration or 0) >= DAY and not calendar.resampling
    if is_daily and has_target.all() and gap_count > SPARSE_GAP_FRACTION * len(skipped):
        notes.append(
            "Absent rows are missing. If they mean 0, set `resample` and `aggregate: sum`."
        )
    return notes


def _reject_undeclared_series(calendar: Calendar, frame: pd.DataFrame) -> None:
    dates = (str(name) for name, dtype in frame.dtypes.items() if dtype.kind == "M")
    time = calendar.time or next(dates, None)
    if time is None or frame[time].duplicated().mean() <= MAX_DUPLICATE_FRACTION:
        return
    others = frame.drop(columns=[calendar.target, *calendar.time_names], errors="ignore")
    if names := infer_series_columns(others.assign(**{time: frame[time]}), time):
        key = names[0] if len(names) == 1 else f"[{', '.join(names)}]"
        raise InputError(
            f"the times in {time!r} repeat, once for each {' and '.join(map(repr, names))}, so the "
            f"file has several series. Add `series: {key}` under `data`, or drop that column",
            TIME_KEY,
            code="undeclared_series",
        )


def _reject_off_grid_times(
    calendar: Calendar, times: np.ndarray, row_counts: np.ndarray, is_fitted: bool
) -> None:
    if not len(off_grid := calendar.axis.find_off_grid_times(times, row_counts)):
        return
    first = format_times(off_grid[:1])[0]
    if is_fitted:
        raise InputError(
            f"{first} falls between two of the model's steps, such as {calendar.format_step(0)} "
            f"and {calendar.format_step(1)}. Use the frequency and phase of the training times",
            code="off_grid_time",
        )
    message = (
        f"the times are not evenly spaced, as at {first}. Set `resample`, such as `D` for days"
    )
    raise InputError(message, TIME_KEY, code="irregular_times")


def _check_total_steps(calendar: Calendar, timeline: Timeline) -> None:
    """Bound the size of the dense panel, which one mistyped year could make exceed memory."""
    intervals = np.diff(timeline.steps) * (np.diff(timeline.series) == 0)
    if intervals.sum() > max(MAX_TOTAL_STEPS, 2 * len(intervals)):
        start, stop = map(calendar.format_step, timeline.steps[intervals.argmax() :][:2])
        raise InputError(
            f"the series span over {MAX_TOTAL_STEPS:,} steps. The longest gap is from {start} to "
            f"{stop}: correct that time, or aggregate the rows with `resample`",
            TIME_KEY,
            code="too_many_steps",
        )
