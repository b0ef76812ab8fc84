"""Infer each training column's kind and format from its cells."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from evorun.data.parsers.date_parser import EXCEL, ISO
from evorun.data.parsers.number_parser import FRACTION, is_missing_code
from evorun.data.parsers.text_parser import (
    PLAIN_NUMBER,
    UNSPACED,
    is_missing_cell,
    normalize_case,
    normalize_cell,
    parse_boolean,
)
from evorun.data.schema import conventions, converters
from evorun.data.schema.column_formats import (
    ColumnFormat,
    ColumnKind,
    check_date_format,
    clean_numbers,
    parse_column,
    parse_numbers,
)
from evorun.data.schema.converters import (
    ParsedNumbers,
    factorize_text,
    get_distinct_text,
    sample_evenly,
)
from evorun.data.schema.date_inference import infer_date_pattern, infer_last_year, infer_timezone
from evorun.data.schema.diagnostics import Diagnostics, describe_first_cell
from evorun.errors import InputError
from evorun.formatting import format_list

LARGE_MAGNITUDE = 1e20  # a column with several values above this gets MAX_SCALED_MAGNITUDE
MAX_SCALED_MAGNITUDE = 1e100  # squares overflow above 1e154
MAX_EXACT_INTEGER = 2**53  # in a float64
MAX_WORDS_PER_NUMBER = 0.4  # in a numeric column
MAX_SHORT_LIST_LEVELS = 12  # so few numbers with words among them are categories: 1, 2, 3+
MAX_SPELLINGS = 1000  # per column, which bounds the size of a saved model
CHARACTERS_PER_WORD = 2.5  # in scripts without spaces
MIN_CODE_WORDS = 5  # this many distinct words among integers make a column of codes: 113803, PC 175


def infer_formats(
    frame: pd.DataFrame,
    diagnostics: Diagnostics,
    kinds: Mapping[str, ColumnKind] | None = None,
    decimal: str | None = None,
    date_format: str | None = None,
    *,
    missing: Sequence[float | str] | None = None,
    timezone: str | None = None,
    key_columns: Container[str] = (),
    exact_columns: Container[str] = (),
) -> tuple[dict[str, ColumnFormat], pd.DataFrame]:
    """Return each column's format, and the frame as `parse_frame` would return it.

    `missing` is `data.missing`. It does not apply to `exact_columns`, nor to `key_columns`, which
    identify groups or series.
    """
    check_date_format(date_format or None)
    table_mark = conventions.infer_table_decimal_mark(frame)
    decimal = decimal or table_mark
    notes = diagnostics.notes
    formats = {}
    typed = {}
    for name, values in frame.items():
        is_key = name in key_columns
        kind = "category" if is_key else (kinds or {}).get(name)
        codes, words = split_missing(() if is_key or name in exact_columns else missing)
        values = converters.mask_missing_words(values, words)
        can_be_serial = date_format == EXCEL and (name in exact_columns or "date" in name.lower())
        if kind is None and can_be_serial and infer_date_pattern(values, EXCEL) == EXCEL:
            kind = "date"
        inferred = None
        if kind in (None, "number"):
            inferred = _infer_boolean_format(values, kind == "number")
            inferred = inferred or infer_number_format(values, decimal, notes, kind == "number")
        if inferred:
            fmt, numbers = inferred
            fmt = apply_missing_codes(fmt, numbers, codes)
            fmt = replace(fmt, fixed_decimal=table_mark not in (None, decimal))
            typed[name] = clean_numbers(values, numbers, fmt, diagnostics)
        else:
            fmt = _infer_nonnumeric_format(values, kind, date_format, timezone, notes)
            fmt = replace(fmt, decimal=decimal or ".", keep_na=is_key)
            if kind != "ignore":
                typed[name] = parse_column(values, fmt, diagnostics)
        formats[name] = replace(fmt, missing_words=words)
    return formats, pd.DataFrame(typed, index=frame.index, copy=False)


def infer_date_format(values: pd.Series, date_format: str | None = None) -> ColumnFormat | None:
    """Return the format of a column of dates, or None for any other column."""
    check_date_format(date_format or None)
    if infer_number_format(values, ".", []):
        return None
    return _infer_date_format(values, date_format, None, [])


def split_missing(missing: Sequence[float | str] | None) -> tuple[list[float], tuple[str, ...]]:
    """Return the numbers and the words of `data.missing`."""
    entries = [normalize_cell(entry).lower() for entry in missing or ()]
    numbers = [float(entry) for entry in entries if PLAIN_NUMBER.fullmatch(entry)]
    return numbers, tuple(entry for entry in entries if not PLAIN_NUMBER.fullmatch(entry))


def infer_number_format(
    values: pd.Series, decimal: str | None, notes: list[str], forced: bool = False
) -> tuple[ColumnFormat, ParsedNumbers] | None:
    """Return the format and values of a numeric column. Unless `forced`, any other gives None."""
    if not forced and not _can_hold_numbers(values):
        return None
    is_native = pd.api.types.is_numeric_dtype(values.dtype)
    numbers = converters.try_cast_numbers(values, decimal)
    numbers = converters.to_numbers(values) if is_native else numbers
    if numbers is None and (notation := conventions.infer_duration_notation(values, notes)):
        fmt = ColumnFormat("number", decimal, "s", strict=True, notation=notation)
        return fmt, parse_numbers(values, fmt)
    if numbers is None and not forced and not _is_mostly_numeric(values):
        return None
    amounts: list[conventions.Amount] = []
    ambiguous_cell = None
    unit = ""
    may_be_grouped = not is_native and not decimal and conventions.has_three_decimals(values)
    if numbers is None or may_be_grouped:
        amounts = conventions.sample_amounts(values)
        decimal = conventions.infer_decimal_mark(amounts) or decimal
        if decimal is None and conventions.is_grouped_by_points(amounts):
            decimal = ","
        ambiguous_cell = None if decimal else conventions.find_ambiguous_amount(amounts)
        if values.dtype == object:  # native numbers are evidence of the unit, but not of the mark
            amounts = conventions.sample_amounts(factorize_text(values)[1])
        unit = conventions.infer_unit(amounts, decimal)
        numbers = converters.to_numbers(values, decimal, unit)
    exact_numbers = numbers
    numbers = converters.apply_notation(values, numbers, decimal, unit, "plain")
    if not forced and _is_code_column(values, numbers, exact_numbers.is_invalid, unit):
        return None
    if ambiguous_cell:
        raise InputError(
            f"the separator of {ambiguous_cell!r} in {values.name!r} may mark decimals or "
            "thousands. Set `data.decimal` or --decimal to ',' or '.'",
            code="ambiguous_decimal",
        )
    if unit not in ("", FRACTION) and conventions.has_bare_number(amounts):
        notes.append(f"Parsed the numbers without a unit in {values.name!r} as {unit!r}.")
    if (is_limit := exact_numbers.is_invalid & ~numbers.is_invalid).any():
        example = describe_first_cell(values, is_limit)
        notes.append(f"Parsed each bound in {values.name!r} as its limit ({example}).")
    notation = conventions.infer_notation(numbers.values, unit, amounts)
    return ColumnFormat("number", decimal, unit, strict=True, notation=notation), numbers


def apply_missing_codes(
    fmt: ColumnFormat, numbers: ParsedNumbers, codes: list[float]
) -> ColumnFormat:
    """Return `fmt` with the `codes` of `data.missing`, and the magnitude limit for the rest."""
    large = numbers.values[np.abs(numbers.values) > np.float64(LARGE_MAGNITUDE)]
    if len(np.unique(large[~is_missing_code(large, codes)])) > 1:
        fmt = replace(fmt, max_magnitude=MAX_SCALED_MAGNITUDE)
    return replace(fmt, missing=tuple(codes))


def _infer_boolean_format(
    values: pd.Series, forced: bool
) -> tuple[ColumnFormat, ParsedNumbers] | None:
    """Return booleans as 0 and 1 if they mix spellings, such as `TRUE` and `1`, or if `forced`."""
    if values.dtype.kind not in "OU":
        return None
    first_cells = map(normalize_cell, values.array[:20].tolist())
    if any(not is_missing_cell(cell) and parse_boolean(cell) is None for cell in first_cells):
        return None
    spellings = {cell.lower() for cell in get_distinct_text(values).tolist()}
    if any(parse_boolean(spelling) is None for spelling in spellings):
        return None
    words = [spelling for spelling in spellings if spelling.isalpha()]
    is_mixed = len(spellings) > 2 and any(len(word) > 1 for word in words)
    if not words or not (forced or is_mixed):
        return None
    fmt = ColumnFormat("number", strict=True, notation="boolean")
    return fmt, parse_numbers(values, fmt)


def _can_hold_numbers(values: pd.Series) -> bool:
    """Return False for categorical, datetime and boolean columns. Booleans are a category."""
    if isinstance(values.dtype, pd.CategoricalDtype) or values.dtype.kind in "bM":
        return False
    return pd.api.types.infer_dtype(values) != "boolean"


def _is_mostly_numeric(values: pd.Series) -> bool:
    """Test a sample of `values`, so that a text column skips the inference of a unit."""
    sample = list(map(normalize_cell, sample_evenly(values, 100).tolist()))
    words = [cell for cell in sample if not conventions.match_amount_or_limit(cell)]
    return sum(not is_missing_cell(word) for word in words) <= len(sample) / 2


def _is_code_column(
    values: pd.Series, numbers: ParsedNumbers, is_inexact: np.ndarray, unit: str
) -> bool:
    """Return True for many words among numbers, a list such as 1, 2, 3+, leading zeros or long IDs.

    `is_inexact` flags the cells that are words or bounds.
    """
    if not is_inexact.any() and (numbers.values[:100] % 1 > 0).any():
        return False
    parsed = numbers.values[~np.isnan(numbers.values)]
    is_native = pd.api.types.is_numeric_dtype(values.dtype)
    if not is_native and is_inexact.any():
        is_short_list = is_inexact.sum() > 1 and len(np.unique(parsed)) <= MAX_SHORT_LIST_LEVELS
        if is_short_list or numbers.is_invalid.sum() > MAX_WORDS_PER_NUMBER * len(parsed):
            return True
        word_count = len(factorize_text(values[numbers.is_invalid])[1]) - 1
        is_bare = not unit or conventions.has_bare_number(conventions.sample_amounts(values))
        if word_count >= MIN_CODE_WORDS and is_bare and not (parsed % 1).any():
            return True
    if values.dtype.kind == "f" or not len(parsed) or (parsed[:100] % 1 != 0).any():
        return False
    is_long = max(parsed.max(), -float(parsed.min())) >= MAX_EXACT_INTEGER
    if is_long and _has_long_codes(values, parsed):
        return True
    return not is_native and bool(factorize_text(values)[1].str.fullmatch(r"0\d+").any())


def _has_long_codes(values: pd.Series, numbers: np.ndarray) -> bool:
    """Return True for integers too long for a float, if they would collide or if they repeat."""
    text = get_distinct_text(values)
    if not text.str.fullmatch(r"-?\d+").all() or text.str.endswith("000").all():
        return False
    return len(np.unique(numbers.astype(float))) < len(text) or len(text) <= len(numbers) / 2


def _infer_date_format(
    values: pd.Series, date_format: str | None, timezone: str | None, notes: list[str]
) -> ColumnFormat | None:
    pattern = ISO if values.dtype.kind == "M" else infer_date_pattern(values, date_format)
    if pattern is None:
        return None
    last_year = infer_last_year(values, pattern, notes)
    fmt = ColumnFormat("date", pattern=pattern, strict=True, last_year=last_year)
    timezone, rejects_utc = (timezone, False) if timezone else infer_timezone(values, pattern)
    return replace(fmt, timezone=timezone, rejects_utc=rejects_utc)


def _infer_nonnumeric_format(
    values: pd.Series,
    kind: ColumnKind | None,
    date_format: str | None,
    timezone: str | None,
    notes: list[str],
) -> ColumnFormat:
    if kind in (None, "date") and (fmt := _infer_date_format(values, date_format, timezone, notes)):
        return fmt
    if kind == "date":
        raise InputError(
            f"no date format matches {values.name!r}, which starts with "
            f"{format_list(values.head(3))}. Set `data.date_format`, such as '%d/%m/%Y'",
            code="unknown_date_format",
        )
    if kind is None:
        text = factorize_text(sample_evenly(values, 2000))[1]
        word_breaks = text.str.count(r"\s+") + text.str.count(UNSPACED) / CHARACTERS_PER_WORD
        is_prose = len(text) > min(100, len(values) / 2) and word_breaks.mean() >= 2
        kind = "text" if is_prose else "category"
    spellings = _find_unicode_spellings(values) if kind == "category" else ()
    return ColumnFormat(kind, timezone=timezone, spellings=spellings)


def _find_unicode_spellings(values: pd.Series) -> tuple[str, ...]:
    """Return the distinct cells of `values`, such as `m²`, whose key is not their lower case."""
    if values.dtype.kind != "O":
        return ()
    text = pd.Series(values.dropna().astype("str").unique(), dtype="str")
    cells = sorted(text[~text.str.isascii()].tolist())
    keys = {cell: normalize_case(normalize_cell(cell)).lower() for cell in cells}
    return tuple(cell for cell in cells if keys[cell] != cell.lower().strip())[:MAX_SPELLINGS]
