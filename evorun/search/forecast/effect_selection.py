"""Selection of the effects' terms from a panel's covariates and calendar."""

from collections import defaultdict
from dataclasses import replace
from itertools import groupby

import numpy as np

from evorun.data.time.panel import Panel
from evorun.data.time.public_holidays import load_holidays
from evorun.data.time.series_calendar import Calendar
from evorun.data.time.time_axis import TimeAxis
from evorun.data.time.time_grids import DAY, YEAR
from evorun.data.time.timeline import concatenate_ranges
from evorun.models.forecast.effect_model import list_group_labels
from evorun.models.forecast.effect_terms import (
    EffectTerms,
    EventTerm,
    HolidayDates,
    NumberTerm,
    WeekPattern,
    compute_series_means,
)
from evorun.models.forecast.window_batch import WindowLayout

HOLIDAY_YEARS_AHEAD = 50  # stored with the model
MAX_EVENTS = 40  # of one column or calendar; the most frequent are kept
MAX_RARE_FRACTION = 0.15  # of rows; a rarer flag also affects the days around it
MAX_LINEAR_LEVELS = 12  # a number with more distinct values gets hinge terms
MAX_LEVEL_ROWS = 100_000  # sampled to count those
RESIDUAL_WEIGHT = 0.6  # of a window's own regression, which is noisy
HINGE_QUANTILES = (0.08, 0.3, 0.55, 0.78, 0.94)
MAX_INTERACTING_NUMBERS = 4  # with more, no effect varies with the time of day or week
MAX_NONLINEAR_NUMBERS = 12
MIN_PRICE_RATIO = 0.2  # of the minimum to the mean, in each series, for a log transform
# Extrapolation beyond the training range, in standard deviations. A log link compounds it.
LINEAR_MARGIN, LOG_MARGIN = 6.0, 0.5
MIN_REST_CONTRAST = 0.03  # relative to the level; a smaller difference makes no day of rest
FRIDAY, SATURDAY, SUNDAY = 1, 2, 3  # days since 1970 modulo 7


def choose_terms(panel: Panel, rows: Panel, calendar: Calendar | None, is_log: bool) -> EffectTerms:
    """Return the terms of `panel`, given `rows`, a sample of its series."""
    axis = calendar.axis if calendar and calendar.axis.grid.unit != "number" else None
    terms = EffectTerms(_estimate_week_pattern(rows, axis))
    if calendar and calendar.holidays and axis:
        terms = replace(terms, holidays=_load_dates(calendar.holidays, axis, panel))
    if panel.columns is None or rows.columns is None:
        return terms
    events: dict[str, list[tuple[int, float]]] = {}
    numbers = {}
    for index, covariate in enumerate(panel.covariates):
        column = rows.columns[:, index]
        distinct, counts = np.unique(column[~np.isnan(column)], return_counts=True)
        if not covariate.known_ahead or len(distinct) < 2:
            continue
        if covariate.source:
            events.setdefault(covariate.source, []).append((index, 1.0))
        elif covariate.levels or distinct.tolist() == [0, 1]:
            values = distinct[np.argsort(-counts, kind="stable")][1 : MAX_EVENTS + 1]
            events[covariate.name] = [(index, float(value)) for value in values]
        else:
            numbers[index] = len(distinct)
    for name, pairs in events.items():
        indices, marks = map(list, zip(*pairs, strict=True))
        is_rare = (rows.columns[:, indices] == marks).any(1).mean() < MAX_RARE_FRACTION
        terms.events.append(EventTerm(name, indices, marks, bool(is_rare)))
    for index, level_count in numbers.items():
        has_hinges = level_count > MAX_LINEAR_LEVELS and len(numbers) <= MAX_NONLINEAR_NUMBERS
        term = _create_number_term(panel.covariates[index].name, index, rows, is_log, has_hinges)
        if term:
            terms.numbers.append(
                replace(term, has_interactions=len(numbers) <= MAX_INTERACTING_NUMBERS)
            )
    return terms


def add_window_regression(
    layout: WindowLayout, panel: Panel, calendar: Calendar | None
) -> WindowLayout:
    """Return `layout` with a regression in each window, if a day has several steps.

    The response to a continuous number, such as the temperature, changes over the year, and such a
    window has enough steps to estimate it.
    """
    duration = calendar and calendar.axis.grid.unit != "number" and calendar.axis.grid.duration
    if panel.columns is None or not duration or duration >= DAY / 2:
        return layout
    columns = panel.columns[:: 1 + len(panel.values) // MAX_LEVEL_ROWS]
    indices = [
        index
        for index, covariate in enumerate(panel.covariates)
        if covariate.known_ahead
        and not covariate.levels
        and len(np.unique(columns[:, index])) > MAX_LINEAR_LEVELS
    ]
    if len(indices) > MAX_INTERACTING_NUMBERS:
        return layout
    return replace(layout, hinge_indices=indices, residual_weight=RESIDUAL_WEIGHT)


def _create_number_term(
    name: str, index: int, rows: Panel, has_log_link: bool, has_hinges: bool
) -> NumberTerm | None:
    """Return None if the column is constant within every series."""
    assert rows.columns is not None
    column, lengths = rows.columns[:, index], np.diff(rows.offsets)
    means = compute_series_means(column, rows).repeat(lengths)
    is_log = has_log_link and not ((column <= 0) | (column < MIN_PRICE_RATIO * means)).any()
    values = np.log(column) if is_log else column
    magnitude = np.nanmax(np.abs(values))
    values = values - compute_series_means(values, rows).repeat(lengths)
    values = values[~np.isnan(values)]
    if (scale := float(values.std())) <= 1e-9 * magnitude:
        return None
    values, margin = values / scale, LOG_MARGIN if has_log_link else LINEAR_MARGIN
    knots = np.unique(np.quantile(values, HINGE_QUANTILES).round(2)).tolist() if has_hinges else []
    low, high = float(values.min() - margin), float(values.max() + margin)
    return NumberTerm(name, index, is_log, scale, low, high, knots, has_interactions=False)


def _load_dates(code: str, axis: TimeAxis, panel: Panel) -> HolidayDates | None:
    """Return the holidays that occur in `panel`, or None if there is none or a step is a year."""
    times = axis.to_times(np.array([panel.starts.min(), panel.last_steps.max()]))
    first_year, last_year = (times.astype("M8[Y]").astype(int) + 1970).tolist()
    days = load_holidays(code, first_year - 1, last_year + HOLIDAY_YEARS_AHEAD)
    end = times[1].astype("M8[D]").astype(int) + 366
    counts = {name: np.searchsorted(days[name], end) for name in days}
    names = sorted(filter(counts.get, days), key=lambda name: -counts[name])
    if not names or (axis.grid.duration or 0) > YEAR / 2:
        return None
    kept = {name: days[name] for name in names[: MAX_EVENTS - 1]}
    # The others, such as a first observed Monday, still get the effect of any holiday.
    if others := sorted({day for name in days.keys() - kept for day in days[name]}):
        kept["other holidays"] = others
    return HolidayDates(axis, kept, last_year + HOLIDAY_YEARS_AHEAD)


def _estimate_week_pattern(rows: Panel, axis: TimeAxis | None) -> WeekPattern:
    """Return each phase's distance from the day of rest, pooled over the series of `rows`."""
    if axis is None or not (week := axis.steps_per_week):
        return WeekPattern(1, np.ones(1), np.ones(1))
    weekdays = axis.to_times(np.arange(week)).astype("M8[D]").astype(int) % 7
    day_names, day_counts = np.unique(weekdays, return_counts=True)
    is_even = not np.ptp(day_counts) and (axis.grid.duration or DAY) <= DAY
    day_length = int(day_counts[0]) if is_even else 1
    if not is_even or not {SATURDAY, SUNDAY} & set(day_names):
        return WeekPattern(day_length, np.ones(week), np.ones(week))

    lengths = np.diff(rows.offsets)
    scales = compute_series_means(np.abs(rows.values), rows).repeat(lengths)
    values = rows.values / np.where(scales > 0, scales, np.nan)
    cells = (
        np.arange(len(rows)).repeat(lengths) * week
        + concatenate_ranges(rows.starts, lengths) % week
    )
    is_present, size = ~np.isnan(values), len(rows) * week
    counts = np.bincount(cells[is_present], minlength=size)
    totals = np.bincount(cells[is_present], values[is_present], size)
    profiles = (totals / np.where(counts > 0, counts, np.nan)).reshape(-1, week)
    # Shape (day, time of day). The time of day is the step modulo `day_length`.
    phases = np.lexsort((np.arange(week) % day_length, weekdays)).reshape(-1, day_length)
    profiles = profiles[:, phases]
    deviations = np.nan_to_num(profiles - np.median(profiles, 1, keepdims=True))
    by_day = deviations.mean(2)
    sizes = dict(zip(day_names.tolist(), np.abs(by_day).mean(0), strict=True))
    rest_day = SUNDAY if SUNDAY in sizes else SATURDAY
    if sizes.get(FRIDAY, 0) > 4 * sizes[rest_day] and sizes[FRIDAY] > sizes.get(SATURDAY, 0):
        rest_day = FRIDAY
    rest = deviations[:, list(sizes).index(rest_day)]
    rest_mean, prior = rest.mean(1), len(rows) * MIN_REST_CONTRAST**2
    norm = rest_mean @ rest_mean + prior
    workday = (1 - rest_mean @ by_day / norm).clip(0, 2)[:, None]
    shape = ((rest_mean @ rest + prior) / norm).clip(-1, 3)
    pattern = WeekPattern(day_length, np.empty(week), np.empty(week))
    pattern.workday[phases], pattern.contrast[phases] = workday, workday * shape
    return pattern


def encode_groups(panel: Panel, series: np.ndarray) -> tuple[list[str], list[np.ndarray]]:
    """Return the labels of the groups of several series, and each attribute's group codes.

    A series outside an attribute's groups has the code -1.
    """
    members = defaultdict(list)
    for index, key in enumerate(panel.get_keys(series)):
        for label in list_group_labels(panel, key):
            members[label].append(index)
    # A static column may repeat a part of the key, so each set of members has one label.
    unique = {tuple(members[label]): label for label in sorted(members, reverse=True)}
    labels = sorted(label for indices, label in unique.items() if 1 < len(indices) < len(series))
    groups = []
    for _, attribute_labels in groupby(labels, lambda label: label.partition("=")[0]):
        groups.append(np.full(len(series), -1))
        for code, label in enumerate(attribute_labels):
            groups[-1][members[label]] = code
    return labels, groups
