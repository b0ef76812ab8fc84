"""Detects leakage: columns that reveal the target, duplicates, and undeclared times or groups."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

from evorun.data.data_settings import unwrap_single_name
from evorun.data.schema.identifiers import ID_NAME, is_counter, is_identifier, split_camel_case
from evorun.data.time.period_codes import infer_code
from evorun.data.time.series_calendar import infer_series_columns
from evorun.data.time.time_columns import YEAR_RANGE, is_clock
from evorun.formatting import format_count, format_list
from evorun.tasks.table_loader import Table

SAMPLE_CELLS = 400_000  # searched for leaks, which keeps the search under a second
SAMPLE_ROWS = (400, 20_000)
PANEL_SAMPLE_ROWS = 50_000  # searched for series keys
MIN_GROUP_COUNT = 8
MAX_DISTINCT_FRACTION = 0.7  # above it, most groups would have one row
MIN_NONZERO_FRACTION = 0.9  # of a class's rows; below it, the column may be a legitimate predictor
MIN_TIME_COUNT = 5  # needed to hold out a fifth of the rows
LEAK_THRESHOLD = 0.98  # the fraction of the error that one column must explain
MIN_NEIGHBOR_PAIRS = 20
MIN_CHANCE_CHANGES = 4  # of class between neighbors; with fewer expected, 0 is not significant
RANK_ERROR_FACTOR = 10  # separates a strong predictor from the target in other units
MIN_COVERED_FRACTION = 0.4  # of a class's rows, that a leaking mask must select
MAX_RARE_FRACTION = 0.02  # of all rows; revealing their class barely changes a score
MAX_P_VALUE = 1e-6
MIN_SERIES_STEPS = 16  # fewer distinct times are a sampling schedule, too short to forecast from
MIN_CALENDAR_VALUE = 1000  # years, yyyymm codes and Unix times are all larger
MIN_EVEN_STEP_FRACTION = 0.9  # of the steps between a column's distinct values
# Patterns for the last words of a column name; see `_has_name`.
GROUP_NAME = "(subject|patient|customer|user|client|person|household|session|account|participant)s?"
# A count or a ratio, such as `num_accounts` or `income_per_person`, of what GROUP_NAME matches.
QUANTITY_NAME = r"(n|num|number|no|nb|count|total|sum|avg|mean|per|as)[\W_].*|.*s"
ELAPSED_NAME = r"(since|after|until|elapsed|dose)([\W_].*)?"
SUBJECT_NAME = r"(subject|patient|participant|dose)([\W_].*)?"
YEAR_NAME = "year|yr|yyyy|fy|jahr|ann[ée]e|a[ñn]o|anno"
TIME_NAME = (
    "date|(date|unix)?time|timestamp|ts|epoch|period|yearmon(th)?|yyyymm(dd)?|month|week|day"
)
# The columns that may complete a year, from coarse to fine.
PERIOD_NAMES = ("quarter|qtr", "month|mon|mo|mm|period", "week|wk", "day|dd|doy", "hour|hr")


@dataclass(frozen=True)
class LeakFinding:
    text: str
    key: str | None = None  # the key under `data` that fixes it
    column: str | list[str] | None = None
    is_certain: bool = False  # `init` applies the fix instead of suggesting it


def detect_leaks(table: Table, split_kind: str | None = None) -> list[LeakFinding]:
    """Return the findings. `split_kind` is the resolved `split.kind`, or None without a spec."""
    data = table.data
    if data.lags:
        return []
    findings = _detect_duplicates(table, split_kind)
    if data.image:
        return findings
    sample_size = int(np.clip(SAMPLE_CELLS / max(1, len(table.features)), *SAMPLE_ROWS))
    row_indices = np.sort(np.random.default_rng(0).permutation(len(table.frame))[:sample_size])
    # Shuffle, so that rows with equal values are not sorted by their target.
    sample = table.frame.iloc[np.random.default_rng(1).permutation(row_indices)]
    y = table.target.encode_values(sample[table.target.name])
    y = y if table.target.classes else pd.Series(y).rank().to_numpy()
    for name in table.features:
        if is_identifier(table.frame[name]) or is_counter(table.frame[name]):
            continue  # `screen_identifiers` reports these
        for detect in (_detect_missingness_leak, _detect_value_leak, _detect_nonzero_leak):
            if finding := detect(table, sample[name], y):
                findings.append(finding)
                break
    if not data.time:
        leaks = [finding.column for finding in findings if finding.key == "drop"]
        times = [_find_time_columns(table, name) for name in table.features if name not in leaks]
        for names in filter(None, times):
            if not any(names[0] in other[1:] for other in times):
                findings += _detect_time_order(table, names)
    return findings


def _detect_duplicates(table: Table, split_kind: str | None) -> list[LeakFinding]:
    duplicates = table.duplicates
    data = table.data
    if table.test_file_row_count and duplicates.is_excessive:
        train, test = np.split(duplicates.group_codes, [-table.test_file_row_count])
        overlap_count = int(np.isin(test, train).sum())
        text = f"The training file also contains {format_count(overlap_count, 'test row')}."
        return [LeakFinding(text)] if overlap_count else []
    kept_together = split_kind == "group" and not data.group
    if duplicates.count and (split_kind is None or (duplicates.is_excessive and not kept_together)):
        rows = format_count(duplicates.count, "duplicate row")
        return [LeakFinding(f"Found {rows}. Duplicates on both sides of a split inflate scores.")]
    return []


def _detect_missingness_leak(table: Table, values: pd.Series, y: np.ndarray) -> LeakFinding | None:
    """Detect a column such as a cancellation date, which only one class has."""
    is_missing = values.isna().to_numpy()
    if not is_missing.any() or is_missing.all():
        return None
    for state, mask in (("present", ~is_missing), ("missing", is_missing)):
        if match := _find_masked_value(mask, y):
            classes = table.target.classes
            condition = f"is {classes[int(match[0])]!r}" if classes else "has one value"
            cause = f": it is {state} only where {table.target.name!r} {condition}"
            # A column that is missing in one rare class of many may still predict all the others.
            is_rare = state == "missing" and mask.mean() < MAX_RARE_FRACTION
            is_certain = match[1] > LEAK_THRESHOLD and (len(classes) == 2 or not is_rare)
            return _create_leak_finding(table, str(values.name), cause, is_certain)
    return None


def _detect_nonzero_leak(table: Table, values: pd.Series, y: np.ndarray) -> LeakFinding | None:
    """Detect a column such as a card's spending, which is 0 outside one class."""
    name = str(values.name)
    classes = table.target.classes
    if not classes or table.formats[name].kind != "number" or values.nunique() <= 2:
        return None
    match = _find_masked_value((values.fillna(0) != 0).to_numpy(), y)
    if not match or match[1] < MIN_NONZERO_FRACTION:
        return None
    cause = f": it differs from 0 only where {table.target.name!r} is {classes[int(match[0])]!r}"
    return _create_leak_finding(table, name, cause, is_certain=False)


def _detect_value_leak(table: Table, values: pd.Series, y: np.ndarray) -> LeakFinding | None:
    name = str(values.name)
    class_count = len(table.target.classes)
    kind = table.formats[name].kind
    level_count = values.nunique()
    is_time = name in table.data.time_columns or (kind == "date" and not class_count)
    if kind == "text" or is_time or level_count < 2:
        return None
    has_group_name = bool(ID_NAME.fullmatch(split_camel_case(name))) or _has_name(name, GROUP_NAME)
    if kind == "number" and _has_name(name, QUANTITY_NAME):
        has_group_name = False
    is_integer_id = kind == "number" and has_group_name and not (values % 1 > 0).any()
    is_group = (kind == "category" or is_integer_id) and (
        level_count >= max(MIN_GROUP_COUNT, 2 * class_count)
    )
    if is_group and table.frame[name].nunique() > MAX_DISTINCT_FRACTION * len(table.frame):
        if kind == "category":  # it cannot predict the many rows whose level occurs once
            return None
        is_group = False
    is_predictive = _compute_explained_fraction(values, y, class_count, is_group) > LEAK_THRESHOLD
    if is_predictive and not is_group:
        # A smooth trend in a time, or in another evenly spaced input, is no leak.
        is_axis = kind == "number" and _is_axis(table, name)
        if is_axis and not class_count:
            return None
        return _create_leak_finding(table, name, "", is_certain=not is_axis)
    if is_group and not table.data.group and (has_group_name or is_predictive):
        text = f"{name!r} looks like a group. `data.group` keeps each on one side of the split."
        return LeakFinding(text, "group", name, is_certain=is_predictive)
    return None


def _has_name(name: str, pattern: str) -> bool:
    """Return True if `pattern` matches the last words of the column `name`."""
    return bool(re.fullmatch(rf"(.*[\W_])?({pattern})", split_camel_case(name), re.IGNORECASE))


def _is_axis(table: Table, name: str) -> bool:
    """Return True if the numeric column is a time, or a grid such as 0, 0.5, 1 in row order."""
    values = table.frame[name]
    is_ordered = values.is_monotonic_increasing or values.is_monotonic_decreasing
    is_time = bool(_find_time_columns(table, name) or _has_name(name, TIME_NAME))
    if is_time or _has_name(name, ELAPSED_NAME):
        return is_ordered or values.nunique() <= MAX_DISTINCT_FRACTION * len(values)
    return is_ordered and values.is_unique and _is_evenly_spaced(values)


def _is_evenly_spaced(values: pd.Series) -> bool:
    steps = np.diff(np.unique(values.dropna().to_numpy(float)))
    if not len(steps):
        return False
    return bool(np.isclose(steps, np.median(steps), rtol=0.15).mean() >= MIN_EVEN_STEP_FRACTION)


def _is_elapsed_time(table: Table, name: str) -> bool:
    """Return True for a time from each subject's own origin, such as hours since a dose.

    Such a time does not order the rows of different subjects, so no row is another's future.
    """
    values = table.frame[name]
    if table.formats[name].kind != "number" or values.min() >= MIN_CALENDAR_VALUE:
        return False
    if _has_name(name, ELAPSED_NAME):
        return True
    is_short = name.lower() == "time" and values.nunique() < MIN_SERIES_STEPS
    if values.is_monotonic_increasing or values.is_monotonic_decreasing:
        return is_short and not _is_evenly_spaced(values)
    has_subjects = any(_has_name(other, SUBJECT_NAME) for other in table.frame)
    return has_subjects or is_short or not _is_evenly_spaced(values)


def _create_leak_finding(table: Table, name: str, cause: str, is_certain: bool) -> LeakFinding:
    text = f"{name!r} leaks the target{cause}. Drop it, unless it is known at prediction time."
    return LeakFinding(text, "drop", name, is_certain=is_certain and len(table.features) > 1)


def _find_time_columns(table: Table, name: str) -> list[str]:
    """Return the columns of a time that starts with `name`, such as year and month, or []."""
    kind = table.formats[name].kind
    values = table.frame[name]
    if values.hasnans or kind == "text":
        return []
    if kind == "category":
        return [name] if infer_code(pd.Series(values.cat.categories)) else []
    if kind == "date":
        is_daily = (values == values.dt.normalize()).all()
        clocks = [other for other in table.features if is_daily and _is_time_of_day(table, other)]
        return [name, *clocks[:1]]
    if _has_name(name, TIME_NAME):
        return [] if _is_elapsed_time(table, name) else [name]
    low, high = values.min(), values.max()
    if not (_has_name(name, YEAR_NAME) or YEAR_RANGE[0] <= low < high <= YEAR_RANGE[1]):
        return []
    candidates = [other for other in table.features if table.frame[other].nunique() <= 366]
    finer = [other for period in PERIOD_NAMES for other in candidates if _has_name(other, period)]
    return [name, *finer]


def _is_time_of_day(table: Table, name: str) -> bool:
    values = table.frame[name]
    kind = table.formats[name].kind
    if values.hasnans or name.lower() not in ("time", "hour", "hr"):
        return False
    if kind == "category":
        return is_clock(values)
    return kind == "number" and values.isin(range(25)).all()


def _detect_time_order(table: Table, names: list[str]) -> list[LeakFinding]:
    """Report every date column, and a numeric time only if the rows are sorted by it."""
    frame = table.frame
    first = table.frame[names[0]]
    times = frame.groupby(names, sort=False, observed=True, dropna=False).ngroup()
    if times.max() + 1 < MIN_TIME_COUNT:
        return []
    head = frame[[name for name in table.features if name not in names]].head(PANEL_SAMPLE_ROWS)
    head = head.assign(**{names[0]: times.to_numpy()[:PANEL_SAMPLE_ROWS]})
    has_repeats = head[names[0]].duplicated().mean() > 0.2
    series = infer_series_columns(head, names[0]) if has_repeats else []
    is_ordered = first.is_monotonic_increasing or first.is_monotonic_decreasing or bool(series)
    if not is_ordered and table.formats[names[0]].kind != "date":
        return []
    label = format_list(names).replace(", ", " with ", 1)
    text = f"{label} looks like a time. A random split leaks the future; set `data.time`."
    findings = [LeakFinding(text, "time", unwrap_single_name(names), is_certain=is_ordered)]
    if series:
        label = format_list(series).replace(", ", " with ", 1)
        text = f"{label} identifies several series. To forecast each, set `data.series`."
        findings.append(LeakFinding(text, "series", unwrap_single_name(series)))
    return findings


def _compute_explained_fraction(
    values: pd.Series, y: np.ndarray, class_count: int, as_codes: bool
) -> float:
    """Return the fraction of the error removed by predicting `y` from its neighbor in `values`.

    `y` holds class codes or ranks. With `as_codes`, only equal values are neighbors. The
    reference error is that of the rows that have a neighbor, in random order.
    """
    is_categorical = values.dtype == "category"
    keys = values.cat.codes.to_numpy() if is_categorical else values.to_numpy()
    order = np.argsort(keys, kind="stable")
    keys, y = keys[order], y[order]
    is_pair = keys[1:] == keys[:-1] if as_codes or is_categorical else np.ones(len(y) - 1, bool)
    steps = np.diff(y)[is_pair]
    paired = y[np.append(is_pair, False) | np.append(False, is_pair)]
    if len(steps) < MIN_NEIGHBOR_PAIRS or not np.ptp(paired):
        return 0.0
    if not class_count:
        return float(1 - RANK_ERROR_FACTOR * np.mean(steps**2) / (2 * paired.var()))
    fractions = np.bincount(paired) / len(paired)
    min_change_count = np.count_nonzero(fractions) - 1 if is_pair.all() else 0
    chance_count = len(steps) * (1 - fractions @ fractions) - min_change_count
    if chance_count < MIN_CHANCE_CHANGES:
        return 0.0
    return float(1 - (np.count_nonzero(steps) - min_change_count) / chance_count)


def _find_masked_value(mask: np.ndarray, y: np.ndarray) -> tuple[float, float] | None:
    """Return the one value of `y` that `mask` selects, with the fraction of its rows selected."""
    if not mask.any():
        return None
    values, counts = np.unique(y[mask], return_counts=True)
    value, count = values[counts.argmax()], counts.max()
    row_count = int((y == value).sum())
    prior = row_count / len(y)
    is_pure = 1 - count / mask.sum() <= (1 - LEAK_THRESHOLD) * (1 - prior)
    if is_pure and count >= MIN_COVERED_FRACTION * row_count and prior**count < MAX_P_VALUE:
        return value, count / row_count
    return None
