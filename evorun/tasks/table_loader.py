"""Loads a spec's data into a typed `Table`."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import pandas as pd
import pyarrow as pa

from evorun.data import named_datasets
from evorun.data.data_settings import DataSettings, unwrap_single_name
from evorun.data.parsers.text_parser import format_cell
from evorun.data.readers.header_layout import Header
from evorun.data.readers.table_reader import TableReader
from evorun.data.schema import converters, target_column
from evorun.data.schema.column_formats import ColumnFormat, match_column_case, require_column
from evorun.data.schema.conventions import check_same_decimal_mark, infer_table_decimal_mark
from evorun.data.schema.diagnostics import Diagnostics
from evorun.data.schema.duplicate_rows import Duplicates, find_duplicates
from evorun.data.schema.format_inference import infer_formats, infer_number_format, split_missing
from evorun.data.schema.identifiers import IdentifierScreening, is_identifier
from evorun.data.schema.target_column import TargetColumn
from evorun.data.time.series_calendar import Calendar
from evorun.data.time.series_roles import describe_zero_runs
from evorun.data.time.timeline import Timeline
from evorun.errors import InputError
from evorun.formatting import format_count, format_list, sort_names
from evorun.tasks import column_roles
from evorun.tasks.column_roles import TypedColumns, find_named_columns, read_columns
from evorun.tasks.series_loader import infer_time_columns, load_series

MIN_LABELED_ROWS = 10
MIN_FORMULA_ROWS = 4  # for a `SmallSampleTask`


@dataclass(frozen=True)
class Table:
    data: DataSettings  # with the inferred keys filled in
    frame: pd.DataFrame  # typed, with the target and the other roles; indexed by row in the file
    formats: dict[str, ColumnFormat]
    features: list[str]
    target: TargetColumn
    test_file_row_count: int  # the trailing rows, from `data.test_path`
    digest: str
    decisions: list[str]  # notes on the inferred task and the dropped columns
    notices: list[str]  # notes on converted cells and removed rows
    header: Header | None  # of the file
    level_spellings: dict[str, dict[str, str]]  # the original text of each categorical level
    calendar: Calendar
    timeline: Timeline | None  # set for a series
    warnings: list[str]  # possible leakage
    retypable_cells: pd.DataFrame  # of features whose format is inferred again from training rows

    @property
    def notes(self) -> list[str]:
        return [*self.decisions, *self.notices]

    @cached_property
    def duplicates(self) -> Duplicates:
        return self._find_duplicates(self.frame)

    @cached_property
    def training_duplicates(self) -> Duplicates:
        """The duplicates among the rows that are not from `data.test_path`."""
        if not self.test_file_row_count:
            return self.duplicates
        return self._find_duplicates(self.frame.iloc[: -self.test_file_row_count])

    def _find_duplicates(self, frame: pd.DataFrame) -> Duplicates:
        y = self.target.encode_values(frame[self.target.name])
        return find_duplicates(frame[self.features], self.formats, y)


@dataclass(frozen=True)
class _RawTable:
    """A table before its columns are typed."""

    frame: pd.DataFrame
    header: Header | None = None
    excluded_names: list[str] = field(default_factory=list)
    test_file_row_count: int = 0


def read_table(
    data: DataSettings,
    frame: pd.DataFrame | None = None,
    check_cells: Callable[[DataSettings, pd.DataFrame], None] | None = None,
) -> Table:
    """Read and type the table. `frame` replaces the file; `check_cells` runs before typing."""
    notices: list[str] = []
    data, raw = _read_training_cells(data, frame, notices)
    if data.test_path:
        raw = _append_test_cells(raw, data, notices)
    if data.weight and not data.lags:  # a series rejects such rows
        raw = _remove_zero_weight_rows(raw, data, notices)
    if check_cells:
        check_cells(data, raw.frame)
    table = _build_table(raw, data, notices)
    del raw
    pa.default_memory_pool().release_unused()  # the file's text, which is larger than its values
    return table


def _build_table(raw: _RawTable, data: DataSettings, file_notices: list[str]) -> Table:
    notices = list(file_notices)
    columns = read_columns(raw.frame, data, notices, raw.excluded_names)
    candidates = [] if data.is_table else _exclude_identifiers(columns, data)
    if time_names := infer_time_columns(data, columns.cells, candidates):
        notices = list(file_notices)
        data = data.model_copy(update={"time": unwrap_single_name(time_names)})
        columns = read_columns(raw.frame, data, notices, raw.excluded_names)
    if data.time and not (data.lags or data.is_table):
        if set(_exclude_identifiers(columns, data)) <= set(data.time_columns):
            data = data.model_copy(update={"lags": "auto"})
    if data.lags:
        columns = replace(columns, features=_select_covariates(columns, data, notices))
    test_count = raw.test_file_row_count
    target, target_format, values = _read_target_column(columns, data, notices, test_count)
    frame = pd.concat([columns.frame, values], axis=1)
    formats = columns.formats | {target.name: target_format}
    task = "classification" if target.classes or data.bins else "regression"
    decisions = [f"The task is {task}{'' if data.task else ' (inferred)'}, of {target.name!r}."]
    if time_names:
        decisions.append(f"Inferred a series: the only other column is {format_list(time_names)}.")
    if data.exposure:
        decisions.append(f"Predictions are proportional to the exposure, {data.exposure!r}.")
    if columns.dropped:
        decisions.append(f"Dropped by the spec: {format_list(columns.dropped, 12)}.")
    if excluded := [name for name in raw.excluded_names if name not in (data.target, data.group)]:
        decisions.append(f"Dropped by the data set's card: {format_list(excluded, 12)}.")
    data = data.model_copy(update={"task": task})
    digest = _compute_digest(frame)
    calendar, timeline, retypable = columns.calendar, None, pd.DataFrame()
    if data.lags:
        _check_series_weights(frame, data)
        calendar, timeline, test_count = load_series(
            calendar, frame, columns.cells, formats, test_row_count=test_count, notes=notices
        )
        frame = timeline.frame
    else:
        retypable = column_roles.select_retypable_cells(columns, data)
        if not (mask := values.notna().to_numpy()).all():
            notices.append(f"Excluded {format_count((~mask).sum(), 'row')} without a target.")
            frame, retypable = frame[mask], retypable[mask]
            test_count = int(mask[len(mask) - test_count :].sum())
            if raw.test_file_row_count and not test_count:
                message = f"the test file has no value of {target.name!r}"
                raise InputError(message, ("data", "test_path"), code="unlabeled_test_file")
    _validate_table(frame, data)
    warnings = target_column.describe_outliers(values) if task == "regression" else []
    if timeline and task == "regression":
        warnings += describe_zero_runs(calendar, timeline, only_last=False)
    return Table(
        data=data,
        frame=frame,
        formats=formats,
        features=columns.features,
        target=target,
        test_file_row_count=test_count,
        digest=digest,
        decisions=decisions,
        notices=notices,
        header=raw.header,
        level_spellings=columns.collect_level_spellings(),
        calendar=calendar,
        timeline=timeline,
        warnings=warnings,
        retypable_cells=retypable,
    )


def _read_training_cells(
    data: DataSettings, frame: pd.DataFrame | None, notices: list[str]
) -> tuple[DataSettings, _RawTable]:
    if frame is not None:
        if data.name:
            message = "pass either a frame or `data.name`, not both"
            raise InputError(message, ("data", "name"), code="conflicting_data_sources")
        if not data.target:
            raise InputError("`data.target` is required", ("data",), code="missing_key")
        frame = column_roles.move_index_to_columns(frame, data).reset_index(drop=True)
        return data.model_copy(update={"path": None}), _RawTable(frame)
    if data.path:
        return data, _read_file("path", data, notices)
    if not data.name:
        raise InputError("`data.path` or `data.name` is required", ("data",), code="missing_key")
    card = named_datasets.get_card(data.name)
    is_default_target = data.target in (None, card["data"]["target"])
    defaults = {
        key: value
        for key, value in card["data"].items()
        if getattr(data, key) is None and (is_default_target or key == "time")
    }
    raw = _RawTable(named_datasets.load_dataset(data.name), None, card.get("never_features", []))
    return data.model_copy(update=defaults), raw


def _append_test_cells(raw: _RawTable, data: DataSettings, notices: list[str]) -> _RawTable:
    key = ("data", "test_path")
    if data.test_path == data.path:
        raise InputError("`test_path` is the training file", key, code="test_is_training_file")
    test = _read_file("test_path", data, notices, trained=raw.header, is_labeled=True).frame
    test, ignored = match_column_case(test, raw.frame.columns), data.ignored_columns
    if names := [name for name in raw.frame if name not in test and name not in ignored]:
        raise InputError(f"the test file lacks {format_list(names)}", key, code="missing_column")
    check_same_decimal_mark(raw.frame, test)
    combined = pd.concat([raw.frame, test.reindex(columns=raw.frame.columns)])
    return replace(raw, frame=combined, test_file_row_count=len(test))


def _remove_zero_weight_rows(raw: _RawTable, data: DataSettings, notices: list[str]) -> _RawTable:
    """Remove the rows of weight 0 before any other cell is read, so that they affect nothing."""
    name = data.weight or ""
    frame = match_column_case(raw.frame, [name])
    require_column(frame, name, "data", "weight")
    decimal = data.decimal or infer_table_decimal_mark(frame)
    cells = frame[[name]]
    typed = infer_formats(cells, Diagnostics(), {name: "number"}, decimal, exact_columns=[name])[1]
    kept = (typed[name] != 0).to_numpy()
    if kept.all():
        return raw
    training_count = len(kept) - raw.test_file_row_count
    test_count = int(kept[training_count:].sum())
    if not kept[:training_count].any() or (raw.test_file_row_count and not test_count):
        part = "test" if kept[:training_count].any() else "training"
        message = f"the weights in {name!r} are all zero in the {part} data"
        raise InputError(message, ("data", "weight"), code="zero_weights")
    notices.append(f"Excluded {format_count((~kept).sum(), 'row')} of weight 0.")
    return replace(raw, frame=frame[kept], test_file_row_count=test_count)


def _exclude_identifiers(columns: TypedColumns, data: DataSettings) -> list[str]:
    """Return the features that do not look like IDs, or all of them if there are no others."""
    named = find_named_columns(data)
    features = columns.features
    others = [name for name in features if name in named or not is_identifier(columns.frame[name])]
    return others or features


def _select_covariates(columns: TypedColumns, data: DataSettings, notices: list[str]) -> list[str]:
    """Return a series' features without increasing IDs, which only repeat the order of steps.

    They are sorted by name, except in a named set, so the file's column order has no effect.
    """
    named = find_named_columns(data)
    dropped = [
        name
        for name, values in columns.frame[columns.features].items()
        if name not in named and is_identifier(values) and values.is_monotonic_increasing
    ]
    notices += IdentifierScreening(dropped).notes
    covariates = [name for name in columns.features if name not in dropped]
    return covariates if data.name else sort_names(covariates)


def _read_file(key: str, data: DataSettings, notices: list[str], **options: Any) -> _RawTable:
    """Read the file named by `key` of `data`."""
    options |= data.model_dump(include={"header", "header_rows", "encoding", "target"})
    reader = TableReader(getattr(data, key), data.sheet, notices, **options)
    try:
        return _RawTable(reader.read_frame(), reader.detected_header)
    except InputError as error:
        raise error.with_default_key(("data", key)) from None


def _read_target_column(
    columns: TypedColumns, data: DataSettings, notices: list[str], test_count: int
) -> tuple[TargetColumn, ColumnFormat, pd.Series]:
    """Return the target, its format and its values. The last `test_count` rows decide nothing."""
    values = columns.cells[data.target]
    task = data.task
    decimal = data.decimal or infer_table_decimal_mark(columns.cells)
    values_without_missing = converters.mask_missing_words(values, split_missing(data.missing)[1])
    if data.bins or data.exposure:
        task = "regression"
    elif data.lags and task is None and infer_number_format(values_without_missing, decimal, []):
        task = "regression"  # a series with few distinct integers holds counts
    try:
        return target_column.infer_target(
            values,
            task,
            decimal,
            notices,
            missing=data.missing,
            features=columns.frame[_exclude_identifiers(columns, data)],
            training_count=len(values) - test_count,
        )
    except InputError as error:
        raise error.with_default_key(("data", "target")) from None


def _compute_digest(frame: pd.DataFrame) -> str:
    row_hashes = pd.util.hash_pandas_object(frame).to_numpy()
    return hashlib.sha256(repr(list(frame)).encode() + row_hashes.tobytes()).hexdigest()


def _check_series_weights(frame: pd.DataFrame, data: DataSettings) -> None:
    if data.weight and ((frame[data.weight] == 0) & frame[data.target].notna()).any():
        raise InputError(
            f"{data.weight!r} is 0 in some rows, but every value of a series is an input to later "
            f"forecasts. To exclude a row, leave its {data.target!r} empty",
            ("data", "weight"),
            code="zero_weight_in_series",
        )


def check_row_count(row_count: int, min_count: int = MIN_LABELED_ROWS) -> None:
    if row_count < min_count:
        raise InputError(
            f"at least {MIN_LABELED_ROWS} rows must have a target, got {row_count}. A formula of "
            f"numbers (`engine.kind: tree`, without a split) needs {MIN_FORMULA_ROWS}",
            code="too_few_rows",
        )


def _validate_table(frame: pd.DataFrame, data: DataSettings) -> None:
    target = frame[data.target]
    values = target.dropna()
    check_row_count(len(values), MIN_LABELED_ROWS if data.lags else MIN_FORMULA_ROWS)
    if values.nunique() < 2:
        message = f"the target {data.target!r} is constant: {format_cell(values.iloc[0])!r}"
        raise InputError(message, ("data", "target"), code="constant_target")
    if data.group and data.lags == "auto" and data.task == "regression":
        raise InputError(
            "`data.group` does not apply to a forecast, which is tested on the later steps of "
            f"every series. Set `series: {data.group}` instead to forecast each group, or give "
            "`data.lags` as a count for a one-step model that is tested on new groups",
            ("data", "group"),
            code="group_in_forecast",
        )
    if data.weight:
        target_column.check_weights(frame[data.weight][target.notna().to_numpy()])
