"""The unencoded input of a user's own pipeline or fitted estimator."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
lazy import pandas as pd

from evorun.errors import InputError
from evorun.formatting import format_list
lazy from evorun.data.readers.header_layout import clean_name
lazy from evorun.data.schema.converters import to_numbers

type RawRows = pd.DataFrame | np.ndarray
RawKind = Literal["number", "boolean", "date", "text"]
# Keyed by the result of pandas' `infer_dtype`.
RAW_KINDS: dict[str, RawKind] = {
    "integer": "number",
    "floating": "number",
    "mixed-integer-float": "number",
    "boolean": "boolean",
    "datetime64": "date",
}
BOOLEANS = {"true": True, "false": False, "1": True, "0": False}


@dataclass(frozen=True)
class RawColumn:
    name: str | int
    kind: RawKind  # of its values
    categorical: bool  # it had pandas' `category` type

    def convert_values(self, values: pd.Series) -> pd.Series:
        if _infer_kind(values) != self.kind or self.kind == "text":
            values = _parse_values(values, self.kind)
        return values.astype("category") if self.categorical else values.infer_objects()


@dataclass(frozen=True)
class RawColumns:
    """The names and types of `X` in training, to which new rows are converted."""

    columns: list[RawColumn]
    is_frame: bool  # otherwise an array

    @staticmethod
    def from_rows(raw: RawRows) -> RawColumns:
        columns = [
            RawColumn(name, _infer_kind(values), categorical=values.dtype == "category")
            for name, values in pd.DataFrame(raw, copy=False).items()
        ]
        return RawColumns(columns, is_frame=isinstance(raw, pd.DataFrame))

    def select_columns(self, raw: RawRows | None) -> RawRows:
        """Return `raw` in the training layout. An array is read by position, a frame by name."""
        if raw is None:
            message = "an external estimator in this model requires unencoded rows"
            raise InputError(message, code="raw_rows_required")
        if isinstance(raw, np.ndarray) and not self.is_frame:
            return raw
        table = pd.DataFrame(raw, copy=False)
        in_order = list(table.columns) == [column.name for column in self.columns]
        if not in_order and not isinstance(raw, np.ndarray):
            table = self._select_by_name(table)
        pairs = zip(self.columns, table.items(), strict=True)
        typed = {column.name: column.convert_values(values) for column, (_, values) in pairs}
        return pd.DataFrame(typed) if self.is_frame else pd.DataFrame(typed).to_numpy()

    def _select_by_name(self, table: pd.DataFrame) -> pd.DataFrame:
        table = table.rename(columns=clean_name)
        names = [
            name
            if (name := clean_name(column.name)) in table or isinstance(column.name, str)
            else f"x{index}"
            for index, column in enumerate(self.columns)
        ]
        if absent := [name for name in names if name not in table]:
            message = f"an external estimator in this model also requires {format_list(absent)}"
            raise InputError(message, code="missing_column")
        return table[names]


def _infer_kind(values: pd.Series) -> RawKind:
    inner = values.cat.categories if values.dtype == "category" else values
    return RAW_KINDS.get(pd.api.types.infer_dtype(inner), "text")


def _parse_values(values: pd.Series, kind: RawKind) -> pd.Series:
    """Return a file's cells as `pandas.read_csv` would parse them."""
    values = values.mask(values.isin([""]))
    if kind == "text":
        return values
    if kind == "number":
        numbers = to_numbers(values)
        converted = pd.Series(numbers.values, values.index)
        is_invalid = numbers.is_invalid
    elif kind == "date":
        converted = pd.to_datetime(values, format="ISO8601", errors="coerce")
        is_invalid = converted.isna() & values.notna()
    else:
        converted = values.astype("str").str.lower().map(BOOLEANS)
        is_invalid = converted.isna() & values.notna()
    if is_invalid.any():
        invalid = format_list(values[is_invalid], 3)
        message = f"an external estimator requires a {kind} in {values.name!r}, not {invalid}"
        raise InputError(message, code="invalid_raw_value")
    return converted
