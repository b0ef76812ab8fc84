"""Types a table's columns and assigns the roles given under `data`, for runs and estimators."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from evorun.data.data_settings import DataSettings
from evorun.data.parsers.text_parser import normalize_cell
from evorun.data.schema import column_formats
from evorun.data.schema.column_formats import ColumnFormat, ColumnKind, require_column
from evorun.data.schema.conventions import infer_table_decimal_mark
from evorun.data.schema.diagnostics import Diagnostics
from evorun.data.schema.format_inference import infer_formats
from evorun.data.schema.identifiers import IdentifierScreening, screen_identifiers
from evorun.data.time.series_calendar import Calendar
from evorun.errors import InputError
from evorun.formatting import format_list
from evorun.tasks.series_loader import infer_calendar, parse_time_column

MAX_SPELLED_LEVELS = 2000  # frequent levels appear early, and the report shows few others
MAX_STABLE_LEVELS = 100  # with more, a subset of a category's rows may be inferred as text
ROLES = ("target", "weight", "sigma", "exposure", "mask", "group")  # besides time and series
SHARED_ROLES = ({"group", "series"}, {"weight", "exposure"})  # that one column may both have
COLUMN_LIST_KEYS = ("drop", "known_ahead", "static", "columns", "monotone")


@dataclass(frozen=True)
class TypedColumns:
    cells: pd.DataFrame  # unparsed, with the column names in the spec's case
    frame: pd.DataFrame  # typed: the features and the roles, but not the target
    formats: dict[str, ColumnFormat]
    features: list[str]
    dropped: list[str]  # by `data.drop` or the kind `ignore`
    calendar: Calendar  # derives the time and series keys

    def collect_level_spellings(self) -> dict[str, dict[str, str]]:
        """Return, for each categorical feature, the original text of each level."""
        spellings = {}
        for name in self.features:
            if self.formats[name].kind == "category":
                keys = self.frame[name]
                first = np.flatnonzero(~keys.duplicated() & keys.notna())[:MAX_SPELLED_LEVELS]
                cells = map(normalize_cell, self.cells[name].iloc[first])
                spellings[name] = dict(zip(keys.iloc[first], cells, strict=True))
        return spellings


def move_index_to_columns(frame: pd.DataFrame, data: DataSettings) -> pd.DataFrame:
    """Return `frame` with every index level that has a role in `data` as a column."""
    roles = [name for _, name in _list_roles(data)]
    levels = [name for name in frame.index.names if name in roles and name not in frame]
    return frame.reset_index(levels) if levels else frame


def read_columns(
    cells: pd.DataFrame, data: DataSettings, notices: list[str], excluded_names: Iterable[str] = ()
) -> TypedColumns:
    roles = [name for _, name in _list_roles(data)]
    listed = [name for key in COLUMN_LIST_KEYS for name in getattr(data, key)]
    cells = column_formats.match_column_case(cells, [*roles, *listed])
    _validate_column_names(cells, data)
    kinds: dict[str, ColumnKind] = {k: v for k, v in data.columns.items() if v != "ignore"}
    ignored = set(data.ignored_columns)
    excluded = {*ignored, *excluded_names}
    if conflicts := [name for name in data.known_ahead if name in excluded]:
        message = f"`known_ahead` lists the dropped column {format_list(conflicts)}"
        raise InputError(message, ("data", "known_ahead"), code="conflicting_roles")
    if conflicts := [name for name in data.static if name in {*excluded, *data.known_ahead}]:
        message = f"`static` lists the dropped or known-ahead column {format_list(conflicts)}"
        raise InputError(message, ("data", "static"), code="conflicting_roles")
    if data.mask in data.known_ahead:
        message = f"`known_ahead` lists the mask {data.mask!r}"
        raise InputError(message, ("data", "known_ahead"), code="conflicting_roles")
    calendar = infer_calendar(data, cells)
    keyed = calendar.add_key_columns(cells)
    not_features = {*excluded, data.target, data.weight, data.sigma, data.exposure, data.group}
    not_features |= {data.mask, *data.static} - {*data.series_columns}
    features = [name for name in cells if name not in not_features]
    kinds |= {name: "number" for name in (data.weight, data.sigma, data.exposure) if name}
    used = {*features, *roles, *data.static, calendar.time, calendar.series} - {data.target}
    diagnostics = Diagnostics()
    formats, frame = infer_formats(
        keyed[[name for name in keyed if name in used]],
        diagnostics,
        kinds,
        decimal=data.decimal or infer_table_decimal_mark(cells),
        date_format=data.date_format,
        missing=[] if data.image else data.missing,
        timezone=data.timezone,
        key_columns=[name for name in (data.group, calendar.series, *data.series_columns) if name],
        exact_columns=[name for name in (data.weight, data.sigma, *data.time_columns) if name],
    )
    if time := calendar.time:
        formats[time], frame[time] = parse_time_column(
            keyed[time], frame[time], formats[time], data
        )
    if calendar.time_columns:  # the parsed time column does not exist in new files
        features = [name for name in features if name != calendar.time]
    notices += diagnostics.format_notices()
    dropped = [name for name in cells if name in ignored and name not in roles]
    return TypedColumns(
        cells, frame, formats, features=features, dropped=dropped, calendar=calendar
    )


def screen_features(
    frame: pd.DataFrame,
    formats: Mapping[str, ColumnFormat],
    y: np.ndarray,
    data: DataSettings,
    categorical: bool,
) -> IdentifierScreening:
    """Screen the training rows for IDs, except in pixels and in columns that `data` names."""
    if data.image:
        return IdentifierScreening()
    keep = find_named_columns(data)
    return screen_identifiers(frame, formats, y, categorical=categorical, keep=keep)


def find_named_columns(data: DataSettings) -> set[str]:
    """Return the columns to which `data` gives a kind or a role."""
    return {*data.columns, *data.known_ahead, *(name for _, name in _list_roles(data))}


def _list_roles(data: DataSettings) -> list[tuple[str, str]]:
    """Return (role, column name) pairs."""
    scalar_roles = [(role, name) for role in ROLES if (name := getattr(data, role)) is not None]
    time_roles = [("time", name) for name in data.time_columns]
    return [*scalar_roles, *time_roles, *(("series", name) for name in data.series_columns)]


def _validate_column_names(cells: pd.DataFrame, data: DataSettings) -> None:
    role_by_name: dict[str, str] = {}
    for role, name in _list_roles(data):
        require_column(cells, name, "data", role)
        if name in role_by_name and {role, role_by_name[name]} not in SHARED_ROLES:
            message = f"{name!r} cannot be both the {role_by_name[name]} and the {role}"
            raise InputError(message, ("data", role), code="conflicting_roles")
        role_by_name[name] = role
    for key in COLUMN_LIST_KEYS:
        for name in getattr(data, key):
            require_column(cells, name, "data", key)
            if name == data.target:
                message = f"`{key}` cannot list the target {name!r}. Set its type with `task`"
                raise InputError(message, ("data", key), code="conflicting_roles")


def select_retypable_cells(columns: TypedColumns, data: DataSettings) -> pd.DataFrame:
    """Return the cells of the features whose format may differ on a subset of the rows."""
    names = [
        name
        for name in columns.features
        if name not in data.time_columns
        and not data.image
        and not _has_stable_format(columns.frame[name], columns.formats[name])
    ]
    return columns.cells[names]


def retype_features(
    frame: pd.DataFrame,
    formats: Mapping[str, ColumnFormat],
    cells: pd.DataFrame,
    data: DataSettings,
    train_indices: np.ndarray,
) -> tuple[pd.DataFrame, dict[str, ColumnFormat]]:
    """Return `frame` and `formats`, with each column of `cells` typed from `train_indices` alone.

    Splitting needs a typed table, so the first inference reads the test rows too. A column keeps
    that format if its training rows are ambiguous, as when only a test date tells days from months.
    The cells of `data.test_path` must match the training format.
    """
    formats = dict(formats)
    retyped = {}
    training_cells = cells.iloc[train_indices] if cells.size else cells
    for name in cells:
        column_format = formats[name]
        try:
            column_format = infer_formats(
                training_cells[[name]],
                Diagnostics(),
                data.columns,
                decimal=data.decimal or column_format.decimal,
                date_format=data.date_format,
                missing=data.missing,
                timezone=data.timezone,
            )[0][name]
            column_format = replace(column_format, fixed_decimal=formats[name].fixed_decimal)
            if column_format != formats[name]:
                retyped[name] = column_formats.parse_column(
                    cells[name], column_format, Diagnostics()
                )
                formats[name] = column_format
        except InputError:
            if data.test_path and column_format != formats[name]:
                raise
    return frame.assign(**retyped), formats


def _has_stable_format(values: pd.Series, column_format: ColumnFormat) -> bool:
    """Return True for plain numbers, and for a category of a few levels without digits."""
    if column_format.kind == "category":
        levels = values.cat.categories
        is_small = len(levels) <= min(MAX_STABLE_LEVELS, len(values) / 10)
        return is_small and not levels.str.contains(r"\d").any()
    is_plain = column_format.kind == "number" and not column_format.unit
    return is_plain and column_format.max_magnitude == column_formats.MAX_MAGNITUDE
