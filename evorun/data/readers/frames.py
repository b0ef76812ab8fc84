"""Convert the tabular objects that Python callers pass to pandas frames with column names."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
lazy import narwhals as nw

from evorun.data.readers.header_layout import build_column_names
from evorun.errors import InputError

FLOAT_DIGITS = 15  # decimal digits that a float64 always represents exactly
UNNAMED_INDEX_PREFIX = "__index_level_"  # of the columns in which Arrow stores a pandas index
NATIVE_TYPES = (pd.DataFrame, pd.Series, np.ndarray, Mapping, list, tuple)


def convert_to_pandas(value: Any) -> Any:
    """Return another library's frame or series as a pandas one, and any other value unchanged.

    Column names and types are preserved. A lazy frame is collected.
    """
    if isinstance(value, NATIVE_TYPES):
        return value
    if isinstance(value, pa.RecordBatch):
        value = pa.table(value)
    wrapped = nw.from_native(value, allow_series=True, pass_through=True)
    if isinstance(wrapped, nw.LazyFrame):
        wrapped = wrapped.collect()
    if isinstance(wrapped, nw.Series):
        table = pa.table({"values": wrapped.to_arrow()})
        return convert_arrow_table(table)["values"].rename(wrapped.name or None)
    if isinstance(wrapped, nw.DataFrame):
        names = [name for name in wrapped.columns if not name.startswith(UNNAMED_INDEX_PREFIX)]
        return convert_arrow_table(wrapped.to_arrow().select(names))
    return value


def convert_arrow_table(table: pa.Table) -> pd.DataFrame:
    """Return `table` as a frame with dates as datetime64, and without rounding any integer."""
    names = table.column_names
    columns = [_cast_decimals(column) for column in table.columns]
    frame = pa.table(columns, names).to_pandas(date_as_object=False)
    for name, column in zip(names, columns, strict=True):
        if isinstance(frame[name].dtype, pd.PeriodDtype):
            frame[name] = frame[name].dt.to_timestamp()
        elif pa.types.is_integer(column.type) and column.null_count:  # float64 would round them
            dtype = pd.UInt64Dtype() if column.type == pa.uint64() else pd.Int64Dtype()
            frame[name] = column.to_pandas(types_mapper={column.type: dtype}.get)
    return frame


def _cast_decimals(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Cast decimals to float64, but long integers to strings: every digit of an ID matters."""
    if not pa.types.is_decimal(column.type):
        return column
    text = pc.cast(column, pa.large_string())
    if column.type.scale == 0 and column.type.precision > FLOAT_DIGITS:
        return text
    return pc.cast(text, pa.float64())


def get_default_names(column_count: int) -> list[str]:
    """Return the names that training gives to the columns of an array."""
    return [f"x{index}" for index in range(column_count)]


def has_default_labels(frame: pd.DataFrame) -> bool:
    """Return True if the columns are labelled 0, 1, 2, ..., as in `pd.DataFrame(array)`."""
    return frame.columns.tolist() == list(range(frame.shape[1]))


def as_frame(rows: Any, training_columns: list[str] | None = None) -> pd.DataFrame:
    """Return `rows` as a frame whose column names are strings.

    `rows` is a frame of any supported library, a dict of columns, one or more records, or an array.
    An array's columns are named by `training_columns`, in order.
    """
    rows = convert_to_pandas(rows)
    if isinstance(rows, pd.Series) and _is_record(rows, training_columns):
        rows = rows.to_dict()
    if isinstance(rows, Mapping):
        if any(map(pd.api.types.is_list_like, rows.values())):
            rows = {name: convert_to_pandas(column) for name, column in rows.items()}
        else:
            rows = [rows]
    is_records = isinstance(rows, list | tuple) and bool(rows) and isinstance(rows[0], Mapping)
    try:
        # Without `object`, a missing value in one record would turn long integers into floats.
        frame = pd.DataFrame(rows, dtype=object if is_records else None, copy=False)
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"cannot convert to a table: {error}", code="invalid_table") from None
    if training_columns is None:
        return frame.set_axis(build_column_names(frame.columns.tolist()), axis=1)
    if isinstance(rows, np.ndarray | list | tuple) and not is_records and has_default_labels(frame):
        return _rename_by_position(frame, training_columns)
    return _rename_by_label(frame, training_columns)


def _is_record(series: pd.Series, training_columns: list[str] | None) -> bool:
    """Return True if `series` is one row, indexed by column labels, and not one column."""
    if series.index.inferred_type == "string":
        return True
    names = training_columns or []
    return len(names) > 1 and set(names) <= set(map(str, series.index.tolist()))


def _rename_by_label(frame: pd.DataFrame, training_columns: list[str]) -> pd.DataFrame:
    """Match integer labels as names. Fall back on position only if one side has no names."""
    labels = frame.columns.tolist()
    names = build_column_names(labels)
    if not all(isinstance(label, Integral) for label in labels):
        return frame.set_axis(names, axis=1)
    trained_on_array = training_columns == get_default_names(len(training_columns))
    if trained_on_array:
        names = [f"x{name}" for name in names]
    if not set(training_columns) <= set(names) and (trained_on_array or has_default_labels(frame)):
        return _rename_by_position(frame, training_columns)
    return frame.set_axis(names, axis=1)


def _rename_by_position(frame: pd.DataFrame, training_columns: list[str]) -> pd.DataFrame:
    if frame.shape[1] != len(training_columns):
        message = f"expected {len(training_columns)} columns, got {frame.shape[1]}"
        raise InputError(message, code="wrong_column_count")
    return frame.set_axis(training_columns, axis=1)
