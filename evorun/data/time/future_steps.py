"""The origins and steps of a forecast, and the values of covariates at those steps."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from evorun.data.schema.column_formats import ColumnFormat, match_column_case, parse_frame
from evorun.data.schema.diagnostics import Diagnostics
from evorun.data.time.series_calendar import Calendar, format_series
from evorun.data.time.series_roles import describe_zero_runs, merge_attributes, read_attributes
from evorun.data.time.time_columns import detect_date_format
from evorun.data.time.timeline import Timeline
from evorun.data.time.timeline_builder import DUPLICATES_NOTE, read_timeline
from evorun.errors import InputError
from evorun.formatting import format_count, format_list

MAX_FORECAST_STEPS = 100_000
MAX_FORECAST_ROWS = 50_000_000  # about 2 GB
PRESENT_QUANTILE = 0.9  # of the series' last steps; robust to a few stray rows
CLOSED_WEEKS = 6  # a series is closed at a time of the week without a value for this long
MIN_OPEN_FRACTION = 0.85  # of its other steps must have a value


def find_origins(calendar: Calendar, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each series' origin step, and whether it is active, from its last step in `ends`.

    A series that trails the others by at most `max_idle_steps` has missing values at its end.
    """
    if calendar.time is None:
        return ends, np.ones(len(ends), bool)
    present = np.quantile(ends, PRESENT_QUANTILE, method="higher")
    return np.maximum(ends, present), ends >= present - calendar.axis.max_idle_steps


@dataclass(frozen=True)
class FutureSteps:
    """The steps to forecast. The 2-D arrays have shape (series_count, step_count)."""

    calendar: Calendar
    history: Timeline
    end_indices: np.ndarray  # in `history`, of each series' last value, or a new series' row
    origins: np.ndarray
    steps: np.ndarray
    repeats: np.ndarray  # True at the second occurrence of an ambiguous wall time
    is_open: np.ndarray  # False where a single series is closed
    covariates: dict[str, np.ndarray] | None = None  # None without a future table
    has_row: np.ndarray | None = None  # in the future table

    @staticmethod
    def from_history(
        calendar: Calendar,
        history: Timeline,
        step_count: int,
        notes: list[str],
        *,
        align: bool,
        key: str | None = None,
    ) -> FutureSteps:
        """Return the next steps of each active series, or only of the series `key`.

        With `align`, the series share one origin, and each skips its own closed times of the week.
        """
        end_indices = history.find_last_values(calendar.target)
        if not len(end_indices):
            message = f"the history has no value of {calendar.target!r}"
            raise InputError(message, code="empty_history")
        series, ends = history.series[end_indices], history.find_last_steps(end_indices)
        notes += describe_zero_runs(calendar, history, only_last=True)
        if empty := history.get_names(np.setdiff1d(history.series[history.first_indices], series)):
            notes.append(f"Skipped {len(empty):,} series without a value: {format_series(empty)}.")
        origins, is_active = find_origins(calendar, ends)
        if ended := history.get_names(series[~is_active]):
            notes.append(
                f"Skipped {len(ended):,} series that ended before the others, the latest at "
                f"{calendar.format_step(ends[~is_active].max())}: {format_series(ended)}."
            )
        if key is not None:
            is_active &= history.series_keys[series] == key
        origins = (origins if align else ends)[is_active]
        if not (isinstance(step_count, int | np.integer) and 1 <= step_count <= MAX_FORECAST_STEPS):
            message = f"steps={step_count!r} must be an integer from 1 to {MAX_FORECAST_STEPS:,}"
            raise InputError(message, code="invalid_steps")
        if step_count * len(origins) > MAX_FORECAST_ROWS:
            raise InputError(
                f"steps={step_count} for {len(origins):,} series exceeds the limit of "
                f"{MAX_FORECAST_ROWS:,} rows. Reduce it, or pass a --history of fewer series",
                code="forecast_too_large",
            )
        steps, repeats = calendar.get_next_steps(origins, step_count)
        end_indices, is_open = end_indices[is_active], np.ones(steps.shape, bool)
        if align and calendar.axis.steps_per_week:
            is_open = _find_open_steps(calendar, history, end_indices, steps, notes)
        return FutureSteps(calendar, history, end_indices, origins, steps, repeats, is_open)

    @cached_property
    def series(self) -> np.ndarray:
        return self.history.series[self.end_indices]

    @cached_property
    def step_indices(self) -> np.ndarray:
        """The distance of each step from its origin, minus 1."""
        return self.steps - self.origins[:, None] - 1

    def with_covariates(
        self,
        future: pd.DataFrame,
        names: list[str],
        formats: Mapping[str, ColumnFormat],
        stored_keys: Collection[str],
        diagnostics: Diagnostics,
    ) -> FutureSteps:
        """Return a copy with those of the columns `names` that `future` has.

        A series of `future` without a value in `history` or a key in `stored_keys` is new. It is
        added if it has static values, and is otherwise an error.
        """
        key_names = [*self.calendar.time_names, *self.calendar.series_columns]
        future = match_column_case(future, [*names, *key_names])
        plan = self._add_new_series(future, formats, stored_keys, diagnostics.notes)
        if plan is not self and not names:
            return plan
        if not (present_names := [name for name in names if name in future]):
            reason = f"it lacks {format_list(names)}" if names else "no column is `known_ahead`"
            diagnostics.notes.append(f"The future was not used: {reason}.")
            return replace(plan, covariates={})
        timeline, steps = plan._read_future(future, present_names, formats, diagnostics)
        series = np.zeros(len(steps), int)
        if any(name in future for name in self.calendar.series_columns):
            plan._require_history(timeline, np.isin(timeline.steps, steps), stored_keys)
            keys = plan.history.series_keys[plan.series]
            series = pd.Index(timeline.series_keys).get_indexer(keys)
        row_indices = timeline.find_rows(series[:, None], steps)
        covariates = {name: timeline.get_values(name, row_indices) for name in present_names}
        return replace(plan, covariates=covariates, has_row=row_indices >= 0)

    def _add_new_series(
        self,
        future: pd.DataFrame,
        formats: Mapping[str, ColumnFormat],
        stored_keys: Collection[str],
        notes: list[str],
    ) -> FutureSteps:
        calendar, history = self.calendar, self.history
        if not (calendar.static and calendar.series and set(calendar.series_columns) <= {*future}):
            return self
        cells = replace(calendar, time=None, time_columns=None).add_key_columns(future)
        frame = parse_frame(cells, {calendar.series: formats[calendar.series]}, Diagnostics())
        has_key = frame[calendar.series].notna().to_numpy()
        series, names = calendar.factorize_series(frame[has_key], cells[has_key])
        attributes = read_attributes(calendar, cells[has_key], series, names)
        attributes = merge_attributes(history.attributes, attributes)
        known_keys = {*stored_keys, *self._get_observed_keys()}
        names = {k: names[k] for k in names if k not in known_keys and any(attributes.get(k, []))}
        if not names:
            return self
        notes.append(
            f"Forecast {len(names):,} series without history from those with similar "
            f"{format_list(calendar.static)}: {format_series(names)}."
        )
        first = self.origins.argmin()
        attributes = history.attributes | {key: attributes[key] for key in names}
        extended = replace(history, attributes=attributes).add_rows(names, self.origins[first])
        added = pd.Index(extended.series_keys).get_indexer(list(names))
        end_indices = extended.find_rows(
            np.append(self.series, added),
            np.append(history.steps[self.end_indices], np.full(len(added), self.origins[first])),
        )
        rows = np.append(np.arange(len(self.origins)), np.full(len(added), first))
        is_open = np.vstack([self.is_open, np.ones((len(added), self.steps.shape[1]), bool)])
        arrays = self.origins[rows], self.steps[rows], self.repeats[rows], is_open
        return FutureSteps(calendar, extended, end_indices, *arrays)

    def _get_observed_keys(self) -> np.ndarray:
        history = self.history
        return history.series_keys[history.series[history.find_last_values(self.calendar.target)]]

    def _read_future(
        self,
        future: pd.DataFrame,
        present_names: list[str],
        formats: Mapping[str, ColumnFormat],
        diagnostics: Diagnostics,
    ) -> tuple[Timeline, np.ndarray]:
        """Return the rows of `future`, and the steps at which it has those of `self.steps`."""
        calendar, steps = replace(self.calendar, static=[], mask=None), self.steps
        if not any(name in future for name in calendar.series_columns):  # the same for all series
            calendar = replace(calendar, series=None, series_columns=[])
        if not any(name in future for name in calendar.time_names):
            _check_untimed(future.drop(columns=present_names), calendar.time_names, diagnostics)
            series_columns = calendar.series_columns
            calendar = Calendar(calendar.target, None, calendar.series, None, series_columns)
            steps = np.broadcast_to(np.arange(steps.shape[1]), steps.shape)
        used_names = filter(None, (*present_names, calendar.time, calendar.series))
        formats = {name: formats[name] for name in used_names}
        formats[calendar.target] = ColumnFormat("number")
        parsing = Diagnostics()
        timeline = read_timeline(
            calendar, future.assign(**{calendar.target: 0.0}), formats, parsing
        )
        parsing.notes = [note for note in parsing.notes if note.startswith(DUPLICATES_NOTE)]
        diagnostics.notes += [f"In the future: {notice}" for notice in parsing.format_notices()]
        return timeline, steps

    def require_values(self, name: str, is_known: np.ndarray) -> None:
        """Raise if the known-ahead column `name` is missing at an open step."""
        if not len(missing := np.argwhere(self.is_open & ~is_known)):
            return
        row, index = missing[0]
        location = self.calendar.format_step(self.steps[row, index])
        if self.covariates is None:
            raise InputError(
                f"the forecast requires {name!r} for each of its {self.steps.shape[1]} steps, from "
                f"{location} on. Pass the values with --future",
                code="future_required",
            )
        if name not in self.covariates:
            message = f"the future lacks the known-ahead column {name!r}"
            raise InputError(message, code="missing_future_column")
        if self.calendar.series:
            location += f" of {format_series(self.history.get_names(self.series[[row]]))}"
        if len(missing) > 1:
            location += f", and {format_count(len(missing) - 1, 'more step')}"
        raise InputError(f"the future lacks {name!r} for {location}", code="missing_future_value")

    def build_table(self, predictions: pd.DataFrame) -> pd.DataFrame:
        """Return the open steps of the row-major `predictions`, with times and series names."""
        is_open = self.is_open
        end_indices = self.end_indices[np.nonzero(is_open)[0]]
        utc_offsets = self.history.get_utc_offsets(end_indices)
        times = self.calendar.to_user_times(self.steps[is_open], utc_offsets, self.repeats[is_open])
        names = self.calendar.build_name_columns(self.history, end_indices)
        keys = pd.DataFrame({"time": times} | names).astype(dict.fromkeys(names, "str"))
        return pd.concat([keys, predictions[is_open.ravel()].reset_index(drop=True)], axis=1)

    def _require_history(
        self, future: Timeline, is_used: np.ndarray, stored_keys: Collection[str]
    ) -> None:
        target, static = self.calendar.target, self.calendar.static
        known_keys = {
            *stored_keys,
            *self._get_observed_keys(),
            *self.history.series_keys[self.series],
        }
        names = future.get_names(np.unique(future.series[is_used]))
        unknown_keys = sorted(names.keys() - known_keys)
        if unknown := {key: names[key] for key in unknown_keys}:
            remedy = f"give their {format_list(static)}" if static else "train with `data.static`"
            raise InputError(
                f"the future has rows of {len(unknown):,} series without a past value of "
                f"{target!r}: {format_series(unknown)}. Add one to --history, {remedy}, or remove "
                "those rows",
                code="series_without_history",
            )


def _find_open_steps(
    calendar: Calendar, history: Timeline, ends: np.ndarray, steps: np.ndarray, notes: list[str]
) -> np.ndarray:
    """Return False where a series is regularly closed. `ends` index the series' last values."""
    week = calendar.axis.steps_per_week or 1
    row_indices = history.find_windows(ends, np.arange(1 - CLOSED_WEEKS * week, 1))
    has_value = pd.notna(history.get_values(calendar.target, row_indices))
    if history.is_masked is not None:
        has_value |= np.append(history.is_masked, False)[row_indices]
    fractions = has_value.reshape(len(ends), CLOSED_WEEKS, week).mean(axis=1)
    is_regular = fractions.sum(axis=1) >= MIN_OPEN_FRACTION * np.count_nonzero(fractions, axis=1)
    phases = (steps - history.steps[ends, None] - 1) % week
    is_closed = np.take_along_axis(fractions == 0, phases, axis=1) & is_regular[:, None]
    if is_closed.any():
        notes.append(
            f"Skipped {format_count(is_closed.sum(), 'step')} at times of the week when their "
            f"series has had no value for {CLOSED_WEEKS} weeks."
        )
    return ~is_closed


def _check_untimed(unused: pd.DataFrame, time_names: list[str], diagnostics: Diagnostics) -> None:
    """Note that rows are matched by order, or raise if the `unused` columns contain dates."""
    if not time_names:
        return
    expected = format_list(time_names)
    if name := next((name for name in unused if detect_date_format(unused[name])), None):
        message = f"the future has its times in {name!r}. Rename that column to {expected}"
        raise InputError(message, code="misnamed_time_column")
    diagnostics.notes.append(f"The future has no {expected}, so its rows were matched by order.")
