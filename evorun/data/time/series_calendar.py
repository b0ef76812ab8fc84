"""The time and series columns of a table, and the formatting of steps as the user's times."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import timedelta, timezone
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from evorun.data.parsers.text_parser import format_cell
from evorun.data.schema import converters
from evorun.data.schema.column_formats import ColumnFormat, parse_frame, require_model_columns
from evorun.data.schema.diagnostics import Diagnostics
from evorun.data.time.resampling import Resampling
from evorun.data.time.time_axis import TimeAxis, format_times
from evorun.data.time.time_columns import TimeColumns
from evorun.data.time.time_grids import DAY, HOUR
from evorun.data.time.timeline import SeriesNames, Timeline
from evorun.formatting import format_list

NAME_SEPARATOR = " / "  # between the parts of a series' name
NAME_FORMAT = ColumnFormat("category", keep_na=True)
OUTPUT_COLUMNS = ("time", "series", "prediction", "lower", "upper", "actual", "repeat", "row")
MAX_SERIES_COLUMNS = 3
MAX_CANDIDATES = 8  # searched for a combination that identifies the series
OFFSET_SAMPLE_ROWS = 1000  # inspected for UTC offsets


@dataclass(frozen=True)
class Calendar:
    """The time and series columns, as inferred in training. Without `time`, row order is time.

    `time` and `series` each name one column; `add_key_columns` derives it from several.
    """

    target: str
    time: str | None = None
    series: str | None = None
    time_columns: TimeColumns | None = None
    series_columns: list[str] = field(default_factory=list)
    resampling: Resampling | None = None
    axis: TimeAxis = field(default_factory=TimeAxis)  # inferred by `build_timeline`
    zone: str | None = None  # such as Europe/Berlin
    has_offsets: bool = False  # without a zone, whether times carry their own offsets
    holidays: str | None = None  # such as US-CA; the model of their effects stores the dates
    static: list[str] = field(default_factory=list)  # columns with one value per series
    mask: str | None = None  # the column that flags the targets to ignore
    user_seasons: list[float] = field(default_factory=list)  # `data.season`, in steps

    @property
    def time_names(self) -> list[str]:
        """The input columns that compose the time."""
        if self.time_columns:
            return list(self.time_columns.parts)
        return [self.time] if self.time else []

    @property
    def key_columns(self) -> set[str]:
        """The input and derived columns that identify a row's time and series."""
        return {*filter(None, (self.time, self.series)), *self.time_names, *self.series_columns}

    def select_covariates(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name not in (self.target, self.time, self.series)]

    def add_key_columns(self, cells: pd.DataFrame) -> pd.DataFrame:
        """Return `cells` with the time and the series key in one column each."""
        cells = require_model_columns(cells, [*self.time_names, *self.series_columns])
        added = {}
        if self.time and self.time_columns:
            added[self.time] = self.time_columns.parse_times(cells)
        if self.series and len(self.series_columns) > 1:
            added[self.series] = _join_name_parts(cells[self.series_columns])
        return cells.assign(**added) if added else cells

    def factorize_series(
        self, frame: pd.DataFrame, cells: pd.DataFrame
    ) -> tuple[np.ndarray, SeriesNames]:
        """Return each row's index among the sorted series keys, and the names as in `cells`."""
        if self.series is None:
            return np.zeros(len(frame), np.int32), {"": []}
        codes, keys = pd.factorize(frame[self.series])
        order = np.argsort(np.asarray(keys, object))
        first_indices = np.flatnonzero(~pd.Index(codes).duplicated())[order]
        rows = cells[self.series_columns or [self.series]].iloc[first_indices].to_numpy(object)
        names = ([format_cell(cell).strip() for cell in row] for row in rows)
        return np.argsort(order).astype(np.int32)[codes], dict(zip(keys[order], names, strict=True))

    def build_name_columns(self, timeline: Timeline, row_indices: np.ndarray) -> dict[str, Any]:
        """Return the output column `series`, and the input columns if several compose the name."""
        if not self.series:
            return {}
        names, series = timeline.series_names.values(), timeline.series[row_indices]
        columns = {"series": [NAME_SEPARATOR.join(parts) for parts in names]}
        for index, column in enumerate(self.series_columns):
            if len(self.series_columns) > 1 and column not in OUTPUT_COLUMNS:
                columns[column] = [parts[index] for parts in names]
        return {name: pd.Categorical(values).take(series) for name, values in columns.items()}

    def build_key_columns(self, timeline: Timeline, row_indices: np.ndarray) -> dict[str, Any]:
        """Return the output columns that identify the rows: `time`, if any, and the series."""
        steps, offsets = timeline.steps[row_indices], timeline.get_utc_offsets(row_indices)
        times = {"time": self.to_user_times(steps, offsets)} if self.time else {}
        return times | self.build_name_columns(timeline, row_indices)

    def to_frame(self, timeline: Timeline) -> pd.DataFrame:
        """Return the columns `time`, any `series`, and `actual`."""
        columns = {"time": self.to_user_times(timeline.steps, timeline.utc_offsets)}
        columns |= self.build_name_columns(timeline, np.arange(len(timeline.steps)))
        return pd.DataFrame(columns).assign(actual=timeline.frame[self.target].to_numpy())

    def get_next_steps(self, origins: np.ndarray, step_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the steps after `origins` and a mask of repeats, both (origin_count, step_count).

        At a daylight-saving transition, the skipped hour is omitted and the ambiguous hour repeats.
        """
        duration = self.axis.grid.duration
        if not (self.zone and duration and len(origins)) or duration > HOUR:
            steps = origins[:, None] + 1 + np.arange(step_count)
            return steps, np.zeros(steps.shape, bool)
        distinct, inverse = np.unique(origins, return_inverse=True)
        # all skipped hours but one are offset by repeated hours
        margin = 2 * int(HOUR // duration) + 1
        step_rows, repeats = [], []
        for origin in distinct:
            steps = origin + 1 + np.arange(step_count + margin)
            wall = pd.DatetimeIndex(self.axis.to_times(steps))
            summer, winter = (
                wall.tz_localize(self.zone, ambiguous=np.full(len(wall), dst), nonexistent="NaT")
                for dst in (True, False)
            )
            exists = ~summer.isna()
            is_ambiguous = exists & (summer != winter)
            instants = np.append(summer.asi8[exists], winter.asi8[is_ambiguous])
            order = np.argsort(instants)[:step_count]
            step_rows.append(np.append(steps[exists], steps[is_ambiguous])[order])
            repeats.append(order >= exists.sum())
        return np.array(step_rows)[inverse], np.array(repeats)[inverse]

    def to_user_times(
        self,
        steps: np.ndarray,
        utc_offsets: np.ndarray | None = None,
        repeats: np.ndarray | None = None,
    ) -> pd.Series:
        """Return the times of `steps` in the input's format: codes, dates, or zoned times."""
        if self.time is None:  # row numbers; a loaded grid would make them floats
            return pd.Series(steps)
        codes, distinct = pd.factorize(steps)
        times = self.axis.to_times(distinct)
        if self.time_columns and self.time_columns.code and not self.resampling:
            return pd.Series(self.time_columns.code.format_codes(times)[codes], dtype="str")
        wall = pd.Series(times[codes])
        is_daily = (self.axis.grid.duration or DAY) >= DAY
        if times.dtype.kind != "M" or (is_daily and (times == times.astype("M8[D]")).all()):
            return wall
        if self.zone:
            summer = np.ones(len(wall), bool) if repeats is None else ~repeats
            return wall.dt.tz_localize(self.zone, ambiguous=summer, nonexistent="shift_forward")
        return wall if utc_offsets is None else _apply_utc_offsets(wall, utc_offsets)

    def format_step(self, step: int) -> str:
        times = self.to_user_times(np.array([step]))
        return str(times.iloc[0] if times.dtype == "str" else format_times(times)[0])


def format_series(names: SeriesNames) -> str:
    return format_list(NAME_SEPARATOR.join(parts) for parts in names.values())


def parse_offset_minutes(values: pd.Series, column_format: ColumnFormat) -> np.ndarray | None:
    """Return each cell's UTC offset in minutes, or None if the times have no offsets."""
    sample, pattern = values.iloc[:: 1 + len(values) // OFFSET_SAMPLE_ROWS], column_format.pattern
    if column_format.kind != "date" or np.isnat(converters.to_times(sample, pattern).offset).all():
        return None
    zone = column_format.timezone if column_format.strict else None  # 0.2.0 kept each offset
    minutes = converters.to_times(values, pattern, zone).offset / np.timedelta64(1, "m")
    return pd.Series(minutes).ffill().bfill().to_numpy(np.int16)


def infer_series_columns(frame: pd.DataFrame, time: str) -> list[str]:
    """Return the smallest set of columns that, with `time`, identifies at least 95% of the rows."""
    max_repeats = frame[time].value_counts().max()
    sizes = {name: frame[name].nunique() for name in frame.columns[:200] if name != time}
    # Prefer a category to a number that identifies the same series.
    ranked = sorted(sizes, key=lambda name: (frame[name].dtype != "category", sizes[name]))
    candidates = [name for name in ranked if 1 < sizes[name] <= 1.5 * max_repeats]
    for count in range(1, MAX_SERIES_COLUMNS + 1):
        for names in combinations(candidates[: MAX_CANDIDATES if count > 1 else None], count):
            is_unique = frame.duplicated([time, *names]).mean() < 0.05
            if is_unique and (~frame.duplicated(list(names))).sum() <= 1.5 * max_repeats:
                return [name for name in frame if name in names]
    return []


def _join_name_parts(parts: pd.DataFrame) -> pd.Categorical:
    """Return one key per row of `parts`, missing if any part is missing."""
    parsed = parse_frame(parts, dict.fromkeys(parts, NAME_FORMAT), Diagnostics())
    groups = parsed.groupby(list(parsed), observed=True, sort=False).ngroup()
    codes = groups.fillna(-1).to_numpy(np.int64)
    first_indices = np.flatnonzero(~groups.duplicated().to_numpy() & (codes >= 0))
    keys = [NAME_SEPARATOR.join(row) for row in parsed.iloc[first_indices].to_numpy(object)]
    names, levels = pd.factorize(np.array(keys, object))
    return pd.Categorical.from_codes(np.append(names, -1)[codes], levels)


def _apply_utc_offsets(wall: pd.Series, utc_offsets: np.ndarray) -> pd.Series:
    """Return zone-aware times, or strings if the offsets differ: a column has only one zone."""
    text = np.empty(len(wall), object)
    for minutes in np.unique(utc_offsets):
        rows = utc_offsets == minutes
        times = wall[rows].dt.tz_localize(timezone(timedelta(minutes=int(minutes))))
        if rows.all():
            return times
        text[rows] = format_times(times)
    return pd.Series(text, dtype="str")
