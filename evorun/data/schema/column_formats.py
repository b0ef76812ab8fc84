"""Column formats, and parsing a frame with the formats inferred in training."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, is_dataclass, replace
from datetime import datetime
from typing import Any, Literal
from zoneinfo import ZoneInfo, available_timezones

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from evorun.data.parsers.date_parser import (
    EXCEL,
    ISO,
    POSIX_LAST_YEAR,
    get_timezone,
    mask_missing_dates,
    try_strptime,
)
from evorun.data.parsers.number_parser import (
    FRACTION,
    has_ambiguous_mark,
    is_missing_code,
    parse_amount,
)
from evorun.data.parsers.text_parser import normalize_cell
from evorun.data.schema import conventions, converters
from evorun.data.schema.converters import ParsedNumbers, ParsedTimes
from evorun.data.schema.diagnostics import Diagnostics, reject_values
from evorun.errors import InputError
from evorun.formatting import format_list, suggest_option

ColumnKind = Literal["number", "category", "date", "text", "ignore"]

MAX_MAGNITUDE = 1e30  # by default; float32 overflows at 3e38
INVALID_CELL_ISSUE = "could not be parsed, and counted as missing"
MISSING_REMEDY = "Correct it, leave it empty, or train with it in `data.missing`"


@dataclass(frozen=True)
class ColumnFormat:
    """The parameters, inferred in training, with which a column's cells are parsed."""

    kind: ColumnKind
    decimal: str | None = None  # of numbers, and of integers that are a category's levels
    unit: str = ""
    pattern: str = ISO
    timezone: str | None = "UTC"  # for times with an offset; None keeps each local time
    missing: tuple[float, ...] = ()  # codes for a missing value; for dates, in days since 1970
    missing_words: tuple[str, ...] = ()  # the same for text, normalized and in lower case
    max_magnitude: float = MAX_MAGNITUDE
    keep_na: bool = False  # `NA` and `null` are levels, and only an empty cell is missing
    strict: bool = False  # an unparsable cell is an error; in models up to 0.2.0 it is missing
    notation: str = ""  # of numbers: see `number_parser`
    fixed_decimal: bool = False  # `decimal` applies even where other cells contradict it
    last_year: int = POSIX_LAST_YEAR  # the latest year that two digits can mean
    rejects_utc: bool = False  # training had several offsets, so a UTC time has no known local time
    # Cells that only Unicode normalization maps to their level, for the Excel export.
    spellings: tuple[str, ...] = field(default=(), compare=False)

    @property
    def checks_decimal(self) -> bool:
        """Whether a cell such as `1.234` is an error if other cells contradict `decimal`."""
        return self.kind == "number" and self.strict and not self.fixed_decimal

    def validate_fields(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"{self.decimal!r} is not a decimal mark")
        if not 1900 <= self.last_year <= 9999:
            raise ValueError(f"last_year={self.last_year} is not between 1900 and 9999")
        if self.timezone not in (None, "UTC"):
            try:
                get_timezone(str(self.timezone))
            except KeyError, ValueError, OSError:
                validate_timezone(str(self.timezone))


def validate_timezone(name: str) -> str:
    try:
        ZoneInfo(name)
    except KeyError, ValueError, OSError:
        hint = suggest_option(name, sorted(available_timezones()))
        raise ValueError(f"{name!r} is not a time zone. {hint}") from None
    return name


def check_date_format(pattern: str | None) -> None:
    """Reject a pattern that cannot parse its own `strftime` output."""
    if pattern is None or pattern in (ISO, EXCEL):
        return
    example = datetime.fromisoformat("2024-03-18T15:30:45+00:00")
    with suppress(ValueError):
        if "%" in pattern and try_strptime(normalize_cell(example.strftime(pattern)), pattern):
            return
    raise InputError(
        f"date_format={pattern!r} cannot parse dates. Use each of Python's strptime codes at most "
        "once, as in '%d/%m/%Y %H:%M'",
        ("data", "date_format"),
        code="invalid_date_format",
    )


def override_formats[T](model: T, date_format: str | None = None, decimal: str | None = None) -> T:
    """Return a copy of the dataclass `model` with these settings in each nested `ColumnFormat`."""
    changes: dict[str, dict[str, Any]] = {}
    if date_format is not None:
        check_date_format(date_format)
        changes["date"] = {"pattern": date_format}
    if decimal is not None:
        if decimal not in (".", ","):
            raise InputError(f"decimal={decimal!r} must be '.' or ','", code="invalid_decimal")
        changes["number"] = {"decimal": decimal, "fixed_decimal": True}
    return _replace_formats(model, changes) if changes else model


def _replace_formats(value: Any, changes: Mapping[str, dict[str, Any]]) -> Any:
    """Apply `changes`, by kind, to each `ColumnFormat` in `value`, copying only what changes."""
    if isinstance(value, ColumnFormat):
        return replace(value, **changes.get(value.kind, {}))
    children: dict[Any, Any]
    if isinstance(value, list | dict):
        children = value if isinstance(value, dict) else dict(enumerate(value))
    elif is_dataclass(value) and not isinstance(value, type):
        children = {spec.name: getattr(value, spec.name) for spec in fields(value) if spec.init}
    else:
        return value
    updated: Any = {key: _replace_formats(child, changes) for key, child in children.items()}
    if all(updated[key] is child for key, child in children.items()):
        return value
    if isinstance(value, list):
        return list(updated.values())
    return updated if isinstance(value, dict) else replace(value, **updated)


def match_column_case(frame: pd.DataFrame, expected_names: Iterable[str | None]) -> pd.DataFrame:
    """Rename each column that is the only case-insensitive match of one of `expected_names`."""
    names = set(filter(None, expected_names))
    if names.issubset(frame.columns.tolist()):
        return frame
    other_names = [name for name in frame.columns if name not in names]
    counts = Counter(name.casefold() for name in other_names)
    absent = {name.casefold(): name for name in sorted(names) if name not in frame.columns}
    renames = {
        name: absent[name.casefold()]
        for name in other_names
        if name.casefold() in absent and counts[name.casefold()] == 1
    }
    return frame.rename(columns=renames) if renames else frame


def require_column(frame: pd.DataFrame, name: str, *key: str | int) -> None:
    if name not in frame.columns:
        hint = suggest_option(name, frame.columns)
        raise InputError(f"the data has no column {name!r}. {hint}", key, code="unknown_column")


def require_model_columns(frame: pd.DataFrame, names: Collection[str]) -> pd.DataFrame:
    """Return `frame` with its columns in the case of `names`, all of which it must have."""
    frame = match_column_case(frame, names)
    if missing := [name for name in names if name not in frame.columns]:
        other_names = [name for name in frame.columns if name not in names]
        hint = suggest_option(missing[0], other_names) if other_names else ""
        hint = hint if hint.startswith("Did") else ""
        message = f"the model needs the column {format_list(missing)}, which the data lacks. {hint}"
        raise InputError(message.strip(), code="missing_column")
    return frame


def parse_frame(
    frame: pd.DataFrame, formats: Mapping[str, ColumnFormat], diagnostics: Diagnostics
) -> pd.DataFrame:
    """Return the columns that `formats` names, typed. Each cell is parsed independently."""
    frame = require_model_columns(frame, formats)
    check_decimal_marks(frame, formats)
    typed = {name: parse_column(frame[name], fmt, diagnostics) for name, fmt in formats.items()}
    return pd.DataFrame(typed, index=frame.index, copy=False)


def parse_column(values: pd.Series, fmt: ColumnFormat, diagnostics: Diagnostics) -> Any:
    """Return an array of numbers or times, or a Categorical of keys."""
    values = converters.mask_missing_words(values, fmt.missing_words)
    if fmt.kind == "number":
        return clean_numbers(values, parse_numbers(values, fmt), fmt, diagnostics)
    if fmt.kind != "date":
        return converters.to_categories(values, fmt.decimal, fmt.keep_na)
    times = parse_times(values, fmt)
    if fmt.strict:
        _check_times(values, times, fmt)
    diagnostics.record_cells(INVALID_CELL_ISSUE, values, times.is_invalid)
    diagnostics.record_cells("had a different date format", values, times.has_other_pattern)
    return mask_missing_dates(times.local, fmt.missing)


def parse_numbers(values: pd.Series, fmt: ColumnFormat) -> ParsedNumbers:
    """Return the numbers in `values`. Invalid cells are flagged, not rejected."""
    numbers = converters.to_numbers(values, fmt.decimal, fmt.unit)
    return converters.apply_notation(values, numbers, fmt.decimal, fmt.unit, fmt.notation)


def parse_times(values: pd.Series, fmt: ColumnFormat) -> ParsedTimes:
    """Return the times in `values`. Invalid cells are flagged, not rejected."""
    return converters.to_times(values, fmt.pattern, fmt.timezone, fmt.last_year, fmt.strict)


def clean_numbers(
    values: pd.Series, numbers: ParsedNumbers, fmt: ColumnFormat, diagnostics: Diagnostics
) -> np.ndarray:
    """Return `numbers` with NaN for missing codes. Invalid cells are rejected if `strict`."""
    is_missing = is_missing_code(numbers.values, fmt.missing)
    is_too_large = (np.abs(numbers.values) > np.float64(fmt.max_magnitude)) & ~is_missing
    if fmt.strict:
        _check_numbers(values, numbers.is_invalid, fmt)
        issue = f"has a number whose magnitude exceeds {fmt.max_magnitude:g}"
        reject_values(values, is_too_large, issue, MISSING_REMEDY, "number_too_large")
    diagnostics.record_cells(INVALID_CELL_ISSUE, values, numbers.is_invalid | is_too_large)
    is_missing |= is_too_large
    return np.where(is_missing, np.nan, numbers.values) if is_missing.any() else numbers.values


def _check_numbers(values: pd.Series, is_invalid: np.ndarray, fmt: ColumnFormat) -> None:
    if not is_invalid.any():
        return
    cell = values.iloc[int(is_invalid.argmax())]
    if fmt.notation == "percent_sign" and parse_amount(cell, fmt.decimal, "%") is not None:
        issue = "had percent signs in training, so a bare number may be a fraction or a percentage"
        remedy = "Add the sign, as in '12%'"
        reject_values(values, is_invalid, issue, remedy, "ambiguous_percentage")
    expected = "a finite number" if fmt.unit in ("", FRACTION) else f"a number in {fmt.unit!r}"
    issue = f"has a cell that is not {'a duration' if ':' in fmt.notation else expected}"
    remedy = f"{MISSING_REMEDY}. For a category, set the column's kind in `data.columns`"
    reject_values(values, is_invalid, issue, remedy, "invalid_number")


def _check_times(values: pd.Series, times: ParsedTimes, fmt: ColumnFormat) -> None:
    expected = "an ISO date" if fmt.pattern == ISO else f"a date in format {fmt.pattern!r}"
    issue = f"has a cell that is neither {expected} nor unambiguous in another format"
    remedy = (
        "Set --date-format (`data.date_format` in training, `model.with_formats` in Python) to a "
        "pattern such as '%d/%m/%Y', or to 'excel' for serial numbers. If it is a missing value, "
        "leave it empty or train with it in `data.missing`"
    )
    reject_values(values, times.is_invalid, issue, remedy, "invalid_date")
    if fmt.rejects_utc:
        issue = "had several UTC offsets in training, so the local time of a UTC cell is unknown"
        remedy = "Write it with its local offset, or train with `data.timezone`"
        is_utc = times.offset == np.timedelta64(0, "us")
        reject_values(values, is_utc, issue, remedy, "ambiguous_timezone")


def check_decimal_marks(frame: pd.DataFrame, formats: Mapping[str, ColumnFormat]) -> None:
    """Reject a cell such as `1.234` if its column, or else `frame`, uses the other decimal mark."""
    text_names = {name for name, dtype in frame.dtypes.items() if dtype.kind in "OU"}
    names = [name for name, fmt in formats.items() if fmt.checks_decimal and name in text_names]
    table_mark = conventions.infer_table_decimal_mark(frame) if names else None
    for name in names:
        text = conventions.select_text_cells(frame[name])
        mark = "." if formats[name].decimal == "," else ","
        if table_mark != mark and not pc.any(pc.match_substring(pa.array(text), mark)).as_py():
            continue
        if (conventions.infer_decimal_mark(conventions.sample_amounts(text)) or table_mark) == mark:
            codes, cells = converters.factorize_text(text)
            is_ambiguous = np.array([has_ambiguous_mark(cell) for cell in cells.tolist()])[codes]
            issue = f"is ambiguous: these rows use the decimal mark {mark!r}, unlike training"
            remedy = f"Set --decimal {mark!r} (in Python, `model.with_formats`)"
            reject_values(frame[name], is_ambiguous, issue, remedy, "ambiguous_decimal")
