"""The short, commented spec that `evorun init` writes."""

import sys
from contextlib import suppress
from typing import Any

import pandas as pd

from evorun.data.schema.identifiers import is_identifier
from evorun.errors import InputError
from evorun.experiment.exposure_suggestion import find_exposure_column
from evorun.experiment.yaml_io import to_yaml
from evorun.formatting import format_list
from evorun.tasks.leak_detection import LeakFinding
from evorun.tasks.table_loader import Table, read_table

FILE_KEYS = ("sheet", "encoding", "header", "header_rows", "decimal", "date_format", "missing")
MAX_COVARIATES = 3  # with more, one series in time is likelier a table of measurements
MIN_AUTOCORRELATION = 0.7  # for a target to be treated as a series
ENGINE_SECTION = """\
engine:
  kind: edge  # the most accurate; `tree` gives a small formula
# budget: {seconds: 60}  # without it, a fixed amount of work that suits the data's size
"""


def try_read_series(table: Table, findings: list[LeakFinding]) -> Table | None:
    """Return the file read as one or several series, or None if it seems to be a plain table."""
    if table.data.lags:
        return table
    keys: dict[str, Any] = {"lags": "auto", "task": None}
    if not table.features:  # the target alone
        return read_table(table.data.model_copy(update=keys))
    time = _select_finding(findings, "time")
    series = _select_finding(findings, "series")
    if not time or not time.is_certain or len(table.target.classes) == 2:
        return None
    keys |= {"time": time.column, "series": series and series.column}
    data = table.data.model_copy(update=keys)
    covariates = set(table.features) - {*data.time_columns, *data.series_columns}
    covariates = {name for name in covariates if not is_identifier(table.frame[name])}
    if not series and len(covariates) > MAX_COVARIATES:
        return None
    with suppress(InputError):  # its times are uneven, or they repeat
        series_table = read_table(data)
        if not series_table.target.classes and (
            series or _is_autocorrelated(series_table, covariates & set(series_table.features))
        ):
            return series_table
    return None


def format_starter_spec(table: Table, findings: list[LeakFinding], path: str) -> str:
    data = table.data
    lines = ["data:", _format_key("path", path), _format_key("target", data.target)]
    lines += [
        _format_key(key, getattr(data, key)) for key in FILE_KEYS if getattr(data, key) is not None
    ]
    lines += _format_series_keys(table) if data.lags else _format_table_keys(table, findings)
    return "\n".join([*lines, ENGINE_SECTION])


def _format_series_keys(table: Table) -> list[str]:
    data = table.data
    lines = [_format_key("time", data.time)] if data.time else []
    if data.series:
        lines.append(_format_key("series", data.series, "each is forecast on its own scale"))
    if table.target.classes:
        lines.append(_format_key("lags", "auto", "forecast the class from its own past"))
    else:
        order = "" if data.time else "; the file's order is the time"
        step_count = table.calendar.axis.default_step_count
        lines.append(_format_key("steps", step_count, f"how far ahead to forecast{order}"))
    keys = {*data.time_columns, *data.series_columns}
    if covariates := [name for name in table.features if name not in keys]:
        comment = "keep those whose future you will give with --future"
        lines.append(_format_key("known_ahead", covariates[:10], comment, is_active=False))
    return lines


def _format_table_keys(table: Table, findings: list[LeakFinding]) -> list[str]:
    classes = table.target.classes
    lines = [
        _format_key("task", table.data.task, "or regression" if classes else "or classification")
    ]
    if len(classes) == 2:
        rare = table.frame[table.target.name].value_counts().idxmin()
        lines.append(
            _format_key("positive", rare, "the class that precision, recall and F1 are about")
        )
    if exposure := find_exposure_column(table):
        comment = "predictions are proportional to it" + "; needs task: regression" * bool(classes)
        lines.append(_format_key("exposure", exposure, comment, is_active=False))
    if leaks := [finding for finding in findings if finding.key == "drop"]:
        lines.append(_format_drop_key(leaks, len(table.features)))
    time = _select_finding(findings, "time")
    has_time = time is not None and time.is_certain
    if time:
        lines.append(
            _format_key("time", time.column, "test on the latest rows", is_active=has_time)
        )
    if group := _select_finding(findings, "group"):
        comment = "keep each group on one side of the split"
        lines.append(
            _format_key("group", group.column, comment, is_active=group.is_certain and not has_time)
        )
    if series := _select_finding(findings, "series"):
        comment = "forecast each series from its past"
        lines.append(_format_key("series", series.column, comment, is_active=False))
    if has_time:
        lines.append(
            _format_key("lags", "auto", "forecast the target from its own past", is_active=False)
        )
    return lines


def _format_drop_key(leaks: list[LeakFinding], feature_count: int) -> str:
    """Drop the certain leaks, unless no feature would remain. Otherwise return a comment."""
    certain = [leak.column for leak in leaks if leak.is_certain]
    comment = "these leak the target"
    if not 0 < len(certain) < feature_count:
        return _format_key("drop", [leak.column for leak in leaks], comment, is_active=False)
    if others := [leak.column for leak in leaks if not leak.is_certain]:
        comment += f", and so may {format_list(others)}"
    return _format_key("drop", certain, comment)


def _is_autocorrelated(series: Table, covariates: set[str]) -> bool:
    """Return True if the target correlates more with its lags than with any covariate."""
    assert series.timeline
    timeline = series.timeline
    name = series.target.name
    values = timeline.frame[name].reset_index(drop=True)
    lags = [1, *map(round, series.calendar.axis.seasons[:2])]
    past = pd.DataFrame({lag: timeline.get_lagged(name, lag) for lag in lags})
    numbers = timeline.frame[list(covariates)].select_dtypes("number").reset_index(drop=True)
    threshold = max(MIN_AUTOCORRELATION, _compute_max_correlation(numbers, values))
    return _compute_max_correlation(past, values) > threshold


def _compute_max_correlation(columns: pd.DataFrame, values: pd.Series) -> float:
    """Return the largest absolute correlation of any of `columns` with `values`."""
    varied = columns.loc[:, (columns.nunique() > 1) & (columns.count() >= len(values) / 4)]
    return max([0.0, *varied.corrwith(values).abs().dropna()])


def _select_finding(findings: list[LeakFinding], key: str) -> LeakFinding | None:
    options = [finding for finding in findings if finding.key == key]
    return max(options, key=lambda finding: finding.is_certain, default=None)


def _format_key(key: str, value: Any, comment: str = "", is_active: bool = True) -> str:
    text = to_yaml({key: value}, width=sys.maxsize).strip()
    text = text[1:-1] if text.startswith("{") else text
    return f"  {'' if is_active else '# '}{text}" + (f"  # {comment}" if comment else "")
