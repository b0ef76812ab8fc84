"""Inference of a training table's calendar, and construction of its timeline."""

from dataclasses import replace
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

from evorun.data.data_settings import DataSettings
from evorun.data.schema import converters
from evorun.data.schema.column_formats import ColumnFormat
from evorun.data.schema.diagnostics import Diagnostics, describe_first_cell
from evorun.data.schema.format_inference import infer_formats
from evorun.data.time.public_holidays import HOLIDAYS_KEY, check_holiday_code
from evorun.data.time.resampling import REQUIRES_DATES, RESAMPLE_KEY, Resampling
from evorun.data.time.series_calendar import Calendar, parse_offset_minutes
from evorun.data.time.time_axis import TIME_KEY, TimeAxis
from evorun.data.time.time_columns import TimeColumns, detect_times, infer_digit_date_pattern
from evorun.data.time.time_grids import as_numbers
from evorun.data.time.timeline import Timeline
from evorun.data.time.timeline_builder import MAX_DUPLICATE_FRACTION, build_timeline
from evorun.errors import InputError

MAX_TIME_PARTS = 5  # year, month, day, hour and minute
TEST_KEY = ("data", "test_path")


def infer_calendar(data: DataSettings, cells: pd.DataFrame) -> Calendar:
    """Return the calendar of `data`, with a default axis that `build_timeline` replaces."""
    columns = None
    if data.time_columns:
        columns = TimeColumns.from_cells(cells, data.time_columns, data.date_format)
    resampling = None
    if data.resample:
        if not data.time:
            raise InputError(REQUIRES_DATES, RESAMPLE_KEY, code="resample_requires_dates")
        # Known-ahead columns are averaged: the sum of a flag would count the events.
        resampling = Resampling(data.resample, data.aggregate, data.known_ahead, zeros=True)
    if data.holidays:
        check_holiday_code(data.holidays)
    return Calendar(
        target=data.target or "",
        time=data.time_name,
        series=data.series_name,
        time_columns=columns,
        series_columns=data.series_columns,
        resampling=resampling,
        zone=data.timezone or _get_column_zone(cells, data.time_name),
        holidays=data.holidays,
        static=data.static,
        mask=data.mask,
        user_seasons=[float(season) for season in data.seasons],
    )


def infer_time_columns(data: DataSettings, cells: pd.DataFrame, features: list[str]) -> list[str]:
    """Return `features` if together they are the evenly spaced times of one series, else []."""
    if data.time or data.series or data.group or not 0 < len(features) <= MAX_TIME_PARTS:
        return []
    if set(features) & set(data.columns):
        return []
    times = detect_times(cells, features, data.date_format)
    if times is None or pd.isna(times).any():
        return []
    distinct = np.unique(times)
    if len(distinct) < max(3, (1 - MAX_DUPLICATE_FRACTION) * len(times)):
        return []
    axis = TimeAxis.from_times(distinct, np.diff(as_numbers(distinct)))
    return [] if len(axis.find_off_grid_times(distinct)) else features


def parse_time_column(
    cells: pd.Series, parsed: pd.Series, column_format: ColumnFormat, data: DataSettings
) -> tuple[ColumnFormat, np.ndarray]:
    """Return the column's format and times. Integers such as 20240131 and 202401 are dates."""
    if column_format.kind == "number" and (pattern := infer_digit_date_pattern(cells)):
        column_format = ColumnFormat("date", pattern=pattern, timezone=data.timezone)
        parsed = pd.Series(converters.to_times(cells, pattern).local)
    elif column_format.kind not in ("number", "date"):
        kinds: dict[str, Any] = {str(cells.name): "date"}  # raises a more specific error
        infer_formats(cells.to_frame(), Diagnostics(), kinds, date_format=data.date_format)
        raise InputError(f"{cells.name!r} must be dates or numbers", TIME_KEY, code="invalid_time")
    if (is_missing := parsed.isna().to_numpy()).any():
        message = f"{cells.name!r} lacks a valid time ({describe_first_cell(cells, is_missing)})"
        raise InputError(message, TIME_KEY, code="invalid_time")
    return column_format, parsed.to_numpy()


def load_series(
    calendar: Calendar,
    frame: pd.DataFrame,
    cells: pd.DataFrame,
    formats: dict[str, ColumnFormat],
    *,
    test_row_count: int,
    notes: list[str],
) -> tuple[Calendar, Timeline, int]:
    """Return the calendar, the timeline, and the timeline's test row count.

    The last `test_row_count` rows of `frame` are from the test file.
    """
    time, utc_offsets = calendar.time, None
    if test_row_count and (time or calendar.series):
        times = frame[time].to_numpy() if time else np.zeros(len(frame))
        if times[-test_row_count:].min() <= times[:-test_row_count].max():
            message = "all times in a series' test file must follow those of the training file"
            raise InputError(message, TEST_KEY, code="test_file_overlap")
    if time and calendar.zone:
        formats[time] = replace(formats[time], timezone=calendar.zone)
    elif time and not calendar.time_columns:
        utc_offsets = parse_offset_minutes(cells[time], formats[time])
        calendar = replace(calendar, has_offsets=utc_offsets is not None)
    calendar, timeline = build_timeline(
        calendar, frame, notes, cells=cells, utc_offsets=utc_offsets
    )
    if calendar.holidays and calendar.axis.grid.unit == "number":
        message = "`holidays` requires a `time` column of dates"
        raise InputError(message, HOLIDAYS_KEY, code="holidays_require_dates")
    if utc_offsets is not None and np.ptp(utc_offsets):
        notes.append(
            "Times are local, and forecasts use each series' last UTC offset. Set `timezone` to "
            "follow later daylight-saving changes."
        )
    if test_row_count:
        assert timeline.input_indices is not None
        indices = timeline.input_indices[-test_row_count:]
        if not len(test_steps := timeline.steps[indices[indices >= 0]]):
            message = "every row of the test file is at a time that rarely occurs"
            raise InputError(message, TEST_KEY, code="closed_times")
        test_row_count = int((timeline.steps >= test_steps.min()).sum())
    return calendar, replace(timeline, input_indices=None), test_row_count


def _get_column_zone(cells: pd.DataFrame, time: str | None) -> str | None:
    """Return the time zone in the dtype of the column `time`, if any."""
    zone = getattr(cells[time].dtype, "tz", None) if time in cells else None
    return zone.key if isinstance(zone, ZoneInfo) else None
