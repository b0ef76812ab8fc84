"""Encode one record without pandas, for low-latency prediction."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from evorun.data.parsers.column_parsers import read_dates
from evorun.data.parsers.date_parser import parse_time
from evorun.data.parsers.number_parser import has_ambiguous_mark, is_missing_code, parse_number
from evorun.data.parsers.text_parser import mask_missing_word, to_category_key
from evorun.data.schema.feature_schema import Column, Schema


def encode_record(schema: Schema, record: Mapping[Any, Any]) -> np.ndarray | None:
    """Return the features of `record`, shape (1, feature_count), as `Schema.encode` would.

    Return None if a name differs from training, or if a cell may need a notice or an error.
    """
    features: list[float] = []
    for column in schema.columns:
        if column.name not in record:
            return None
        cell = record[column.name]
        if type(cell) in (int, float) and column.is_identity and column.low <= cell <= column.high:
            features.append(cell)
        elif (block := _encode_cell(cell, column)) is not None:
            features += block.tolist()
        else:
            return None
    return np.array([features], np.float32 if schema.is_float32 else float)


def _encode_cell(cell: Any, column: Column) -> np.ndarray | None:
    fmt = column.format
    cell = mask_missing_word(cell, fmt.missing_words)
    if fmt.kind == "number":
        return _encode_number(cell, column)
    if fmt.kind == "date":
        if fmt.rejects_utc or parse_time(cell, fmt.pattern) is None:
            return None
        options: Any = {"missing": fmt.missing, "last_year": fmt.last_year}
        time = read_dates([cell], name="", pattern=fmt.pattern, zone=fmt.timezone, **options)
        return None if np.isnat(time[0]) else column.encode_times(time)[:, 0]
    key = to_category_key(cell, fmt.decimal, fmt.keep_na)
    encoded = column.encode_keys([key])[0]
    is_known = column.has_missing if key is None else not np.isnan(encoded[0])
    return encoded if is_known else None


def _encode_number(cell: Any, column: Column) -> np.ndarray | None:
    fmt = column.format
    if fmt.checks_decimal and has_ambiguous_mark(cell):
        return None
    number = parse_number(cell, fmt.decimal, fmt.unit, fmt.notation)
    if number is None or abs(number) > fmt.max_magnitude:
        return None
    numbers = np.array([number])
    if math.isnan(number) or (fmt.missing and is_missing_code(numbers, fmt.missing)[0]):
        return column.encode_numbers(np.array([np.nan]))[:, 0] if column.has_missing else None
    return None if column.is_out_of_range(number) else column.encode_numbers(numbers)[:, 0]
