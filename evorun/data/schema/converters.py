"""Vectorized conversion of columns to numbers, times and category keys.

`evorun.data.parsers` defines each cell's value. Arrow or pandas converts the common cases of a long
column to the same values, so no value depends on the other rows.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from evorun.data.parsers.date_parser import (
    ISO,
    POSIX_LAST_YEAR,
    get_timezone,
    parse_other_format,
    parse_time,
)
from evorun.data.parsers.number_parser import (
    CURRENCY,
    MAGNITUDES,
    get_unit_exponent,
    parse_amount,
    parse_number,
)
from evorun.data.parsers.text_parser import (
    MISSING_NUMBER_WORDS,
    MISSING_WORDS,
    format_cell,
    is_missing_cell,
    mask_missing_word,
    normalize_case,
    normalize_cell,
    to_category_key,
)

PLAUSIBLE_YEARS = range(1800, 2200)
NO_TIME = np.datetime64("NaT", "us")
NO_OFFSET = np.timedelta64("NaT", "us")
MAX_LOOP_CELLS = 64  # up to this length, a Python loop is faster than Arrow's kernels
SAMPLE_SIZE = 500  # cells that are cast first, since a cast that fails everywhere is slow
COMMON_MISSING_WORDS = pa.array(["", "NA", "n/a", "N/A"])
COMMON_MAGNITUDES = ("k", "K", "M")
ISO_TIME = r"[12]\d{3}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d{1,6})?)?(?:Z|[-+]\d\d:\d\d)?)?"
# The directives that pandas parses as Python does, each with the text that it may be given.
PANDAS_DIRECTIVES = {
    "%Y": r"[12]\d{3}", "%y": r"\d\d", "%m": r"\d\d?", "%d": r"\d\d?", "%H": r"\d\d?",
    "%I": r"\d\d?", "%M": r"\d\d", "%S": r"[0-5]\d", "%p": "[AP]M", "%b": "[A-Za-z]{3}",
    "%B": "[A-Za-z]+",
}  # fmt: skip


@dataclass(frozen=True)
class ParsedNumbers:
    values: np.ndarray
    is_invalid: np.ndarray  # neither a number nor missing; the value is NaN


@dataclass(frozen=True)
class ParsedTimes:
    local: np.ndarray  # datetime64[us], without a zone
    offset: np.ndarray  # timedelta64[us] from UTC; NaT for a cell that has none
    is_invalid: np.ndarray  # neither a time nor missing
    has_other_pattern: np.ndarray  # parsed with another pattern than the column's


def sample_evenly(values: pd.Series, size: int = SAMPLE_SIZE) -> pd.Series:
    """Return at least `size` evenly spaced cells."""
    return values.iloc[:: max(1, len(values) // size)]


def factorize_text(values: pd.Series) -> tuple[np.ndarray, pd.Series]:
    """Return each row's code, and the distinct cells as text, followed by an empty string."""
    if values.dtype == object and not _is_text(values):  # where 1 would equal True
        values = pd.Series([format_cell(cell) for cell in values], dtype="str")
    codes, uniques = pd.factorize(values)
    if not isinstance(uniques.dtype, pd.StringDtype):
        uniques = [format_cell(value) for value in uniques]
    text = pd.concat([pd.Series(uniques, dtype="str"), pd.Series([""])], ignore_index=True)
    return np.where(codes < 0, len(uniques), codes), text.str.strip()


def get_distinct_text(values: pd.Series) -> pd.Series:
    """Return the distinct cells as text, without those that mean a missing number or date."""
    text = factorize_text(values)[1]
    return text[~text.str.lower().isin(MISSING_NUMBER_WORDS)]


def mask_missing_words(values: pd.Series, words: Sequence[str]) -> pd.Series:
    """Return `values` with a missing value in place of each of `words`."""
    if not words or (values.dtype.kind in "iuf" and not {"inf", "-inf"} & set(words)):
        return values
    codes, text = factorize_text(values)
    is_missing = np.array([mask_missing_word(cell, words) is None for cell in text.tolist()])[codes]
    return values.mask(is_missing) if is_missing.any() else values


def normalize_labels(text: pd.Series) -> pd.Series:
    """Return `text` with its case, Unicode form and whitespace normalized."""
    return text.map(normalize_cell).map(normalize_case).astype("str")


def to_categories(
    values: pd.Series, decimal: str | None = None, keep_na: bool = False
) -> pd.Categorical:
    """Return the `to_category_key` of each cell."""
    if len(values) <= MAX_LOOP_CELLS:
        row_keys = [to_category_key(cell, decimal, keep_na) for cell in values.tolist()]
        indices = {key: index for index, key in enumerate(dict.fromkeys(filter(None, row_keys)))}
        codes = np.array([indices[key] if key else -1 for key in row_keys], int)
        return pd.Categorical.from_codes(codes, pd.Index(list(indices), "str"), validate=False)
    codes, text = factorize_text(values)
    key = text.str.lower()
    is_plain = text.str.fullmatch(r"[!-~]{2,}(?: [!-~]+)*") & ~text.str.fullmatch(r"-?\d+[.,]0*")
    is_other = ~is_plain | key.isin(MISSING_WORDS)
    key[is_other] = [to_category_key(cell, decimal, keep_na) for cell in text[is_other].tolist()]
    level_codes, levels = pd.factorize(key)
    return pd.Categorical.from_codes(level_codes[codes], levels, validate=False)


def to_numbers(values: pd.Series, decimal: str | None = None, unit: str = "") -> ParsedNumbers:
    """Return the `parse_amount` of each cell. Infinities are invalid."""
    if pd.api.types.is_numeric_dtype(values.dtype) and values.dtype.kind != "c":
        is_native = isinstance(values.dtype, np.dtype) and values.dtype.kind in "iuf"
        numbers = values.to_numpy() if is_native else values.to_numpy(float, na_value=np.nan)
        return _mark_infinities(numbers)
    if values.dtype.kind == "m" and unit == "s":
        return _mark_infinities(values.dt.total_seconds().to_numpy(float, na_value=np.nan))
    if isinstance(values.dtype, pd.CategoricalDtype):
        values = values.astype(object)
    if len(values) <= MAX_LOOP_CELLS or not _is_text(values):
        return _mark_infinities(_parse_amounts(values.tolist(), decimal, unit))
    if (plain := try_cast_numbers(values, decimal)) is not None:
        return plain
    codes, text = factorize_text(values)
    is_parsed, numbers = _parse_common_numbers(text, decimal, unit)
    numbers[~is_parsed] = _parse_amounts(text[~is_parsed].tolist(), decimal, unit)
    return _mark_infinities(numbers[codes])


def apply_notation(
    values: pd.Series, numbers: ParsedNumbers, decimal: str | None, unit: str, notation: str
) -> ParsedNumbers:
    """Extend `numbers`, the `to_numbers` of `values`, to each cell's `parse_number`."""
    pending = numbers.is_invalid
    if notation == "percent_sign":
        pending = pending | (np.abs(numbers.values) <= 1)
    if not pending.any():
        return numbers
    codes, text = factorize_text(values[pending])
    parsed = [parse_number(cell, decimal, unit, notation) for cell in text.tolist()]
    result = np.array(numbers.values, float)
    result[pending] = np.array([np.inf if value is None else value for value in parsed])[codes]
    return _mark_infinities(result)


def try_cast_numbers(values: pd.Series, decimal: str | None) -> ParsedNumbers | None:
    """Return the values of a text column that holds only numbers such as -1.5e3, or else None."""
    if not _is_text(values):
        return None
    text = pa.array(values, pa.large_string(), from_pandas=True)
    if decimal == ",":  # a point may separate thousands, so it must fail the cast
        text = pc.replace_substring(pc.replace_substring(text, ".", "?"), ",", ".")
    for cast in (_cast_numbers, _cast_padded_numbers):
        with suppress(pa.ArrowInvalid):
            if len(text) > SAMPLE_SIZE:
                cast(text[:SAMPLE_SIZE])
            return _mark_infinities(cast(text))
    return None


def to_times(
    values: pd.Series,
    pattern: str,
    timezone: str | None = None,
    last_year: int = POSIX_LAST_YEAR,
    strict: bool = False,
) -> ParsedTimes:
    """Return the `parse_time` of each cell. Cells with a UTC offset are converted to `timezone`."""
    if values.dtype.kind == "M" and not isinstance(values.dtype, pd.ArrowDtype):
        all_false = np.zeros(len(values), bool)
        times = ParsedTimes(*_split_utc_offset(pd.DatetimeIndex(values)), all_false, all_false)
    elif len(values) <= MAX_LOOP_CELLS:
        times = _parse_cells(values.tolist(), pattern, last_year, strict)
    else:
        codes, text = factorize_text(values)
        times = _parse_time_column(text, pattern, last_year, strict)
        times = ParsedTimes(*(array[codes] for array in vars(times).values()))
    if timezone is None or np.isnat(times.offset).all():
        return times
    instants = np.where(is_sentinel_date(times.local), NO_TIME, times.local - times.offset)
    converted = pd.DatetimeIndex(instants, tz="UTC").tz_convert(get_timezone(timezone))
    local, offset = _split_utc_offset(converted)
    local = np.where(np.isnat(offset), times.local, local)
    return ParsedTimes(local, offset, times.is_invalid, times.has_other_pattern)


def is_sentinel_date(times: np.ndarray) -> np.ndarray:
    """Return a mask of the years 1 and 9999, which databases use for "never" and "not yet"."""
    return (times < np.datetime64("0002")) | (times >= np.datetime64("9999"))


def _is_text(values: pd.Series) -> bool:
    return pd.api.types.infer_dtype(values) == "string"


def _mark_infinities(numbers: np.ndarray) -> ParsedNumbers:
    is_inf = np.isinf(numbers)
    return ParsedNumbers(np.where(is_inf, np.nan, numbers) if is_inf.any() else numbers, is_inf)


def _parse_amounts(cells: Sequence[Any], decimal: str | None, unit: str) -> np.ndarray:
    """Return each cell's value, with infinity for an invalid cell."""
    numbers = (parse_amount(cell, decimal, unit) for cell in cells)
    return np.array([np.inf if number is None else number for number in numbers], float)


def _cast_numbers(text: pa.Array) -> np.ndarray:
    return pc.cast(text, pa.float64()).to_numpy(zero_copy_only=False)


def _cast_padded_numbers(text: pa.Array) -> np.ndarray:
    text = pc.ascii_trim_whitespace(text)
    return _cast_numbers(pc.if_else(pc.is_in(text, COMMON_MISSING_WORDS), None, text))


def _parse_common_numbers(
    text: pd.Series, decimal: str | None, unit: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return a mask of the cells that are in the column's own format, and their values."""
    point, separator = (",", ".") if decimal == "," else (".", ",")
    bare = text.str.replace("\u00a0", " ").str.replace("\u202f", " ")
    is_bracketed = bare.str.startswith("(") & bare.str.endswith(")")
    if is_bracketed.any():
        bare = bare.mask(is_bracketed, "-" + bare.str.slice(1, -1))
    is_negative = bare.str.startswith("-").to_numpy(bool)
    bare = _strip_unit(bare.str.removeprefix("-"), unit)
    exponents = {symbol: get_unit_exponent("", symbol, unit) for symbol in COMMON_MAGNITUDES}
    symbols = [symbol for symbol in exponents if exponents[symbol] and unit not in MAGNITUDES]
    integer_pattern = rf"\d+|[1-9]\d{{0,2}}(?:(?:\{separator}\d{{3}})+|(?: \d{{3}})+)"
    pattern = rf"(?:{integer_pattern})(?:\{point}\d+)?(?:{'|'.join(symbols)})?"
    is_parsed = bare.str.fullmatch(pattern).to_numpy(bool)
    bare = bare[is_parsed].str.replace(separator, "").str.replace(" ", "").str.replace(point, ".")
    for symbol in symbols:
        bare = bare.str.replace(symbol, f"e{exponents[symbol]}")
    numbers = np.zeros(len(text))
    numbers[is_parsed] = _cast_numbers(pa.array(bare, pa.large_string()))
    return is_parsed, np.where(is_negative, -numbers, numbers)


def _strip_unit(text: pd.Series, unit: str) -> pd.Series:
    if not unit or parse_amount(f"1{unit}", unit=unit) != 1:
        return text
    bare = text.str.removesuffix(unit)
    if re.fullmatch(CURRENCY, unit):
        bare = bare.mask(text.str.startswith(unit), text.str.removeprefix(unit))
    return bare.str.strip(" ")


def _split_utc_offset(times: pd.DatetimeIndex) -> tuple[np.ndarray, np.ndarray]:
    local = times.tz_localize(None).to_numpy("M8[us]", copy=True)
    if times.tz is None:
        return local, np.full(len(local), NO_OFFSET)
    return local, local - times.tz_convert(None).to_numpy("M8[us]")


def _parse_cells(cells: list[Any], pattern: str, last_year: int, strict: bool) -> ParsedTimes:
    times: list[datetime | None] = []
    is_invalid = np.zeros(len(cells), bool)
    has_other_pattern = np.zeros(len(cells), bool)
    for index, cell in enumerate(cells):
        time = parse_time(cell, pattern, last_year)
        if time is None and not is_missing_cell(cell):
            time = parse_other_format(cell, pattern, last_year, strict)
            is_invalid[index] = time is None
            has_other_pattern[index] = time is not None
        times.append(time)
    local = pa.array([time and time.replace(tzinfo=None) for time in times], pa.timestamp("us"))
    offset = pa.array([time and time.utcoffset() for time in times], pa.duration("us"))
    return ParsedTimes(_copy_to_numpy(local), _copy_to_numpy(offset), is_invalid, has_other_pattern)


def _copy_to_numpy(array: pa.Array) -> np.ndarray:
    return np.array(array.to_numpy(zero_copy_only=False))


def _parse_time_column(text: pd.Series, pattern: str, last_year: int, strict: bool) -> ParsedTimes:
    local = np.full(len(text), NO_TIME)
    offset = np.full(len(text), NO_OFFSET)
    if pattern == ISO:
        mask = text.str.fullmatch(ISO_TIME).to_numpy(bool)
        with suppress(pa.ArrowInvalid):  # a day such as 30 February
            local[mask], offset[mask] = _cast_iso_times(text[mask])
    elif cell_regex := _build_cell_regex(pattern):
        mask = text.str.fullmatch(cell_regex).to_numpy(bool)
        local[mask] = pd.to_datetime(text[mask], format=pattern, errors="coerce", cache=False)
        if "%y" in pattern:  # pandas uses the POSIX century, so other years are parsed again
            years = local.astype("M8[Y]").astype(np.int64) + 1970
            local[(years > last_year) | (years <= last_year - 100)] = NO_TIME
    times = ParsedTimes(local, offset, np.zeros(len(text), bool), np.zeros(len(text), bool))
    is_unparsed = np.isnat(local)
    remaining = _parse_cells(text[is_unparsed].tolist(), pattern, last_year, strict)
    for name, array in vars(times).items():
        array[is_unparsed] = getattr(remaining, name)
    return times


def _cast_iso_times(text: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    cells = pa.array(text, pa.large_string())
    is_utc = pc.ends_with(cells, "Z")
    has_offset = pc.match_substring_regex(cells, r"[-+]\d\d:\d\d$")
    local_text = pc.if_else(has_offset, pc.binary_replace_slice(cells, -6, 99, ""), cells)
    local = _copy_to_numpy(pc.cast(pc.ascii_rtrim(local_text, "Z"), pa.timestamp("us")))
    aware_text = pc.if_else(pc.or_(is_utc, has_offset), cells, None)
    instants = pc.cast(aware_text, pa.timestamp("us", "UTC"))
    return local, local - _copy_to_numpy(instants)


def _build_cell_regex(pattern: str) -> str | None:
    """Return a regex for the cells that pandas may parse with `pattern`, or None."""
    parts = re.findall("%.?|[^%]", pattern)
    directives = [part for part in parts if part.startswith("%")]
    is_supported = len(PANDAS_DIRECTIVES.keys() & directives) == len(directives)  # and distinct
    if not is_supported or not pattern.isascii() or not {"%Y", "%y"} & set(directives):
        return None
    return "".join(PANDAS_DIRECTIVES.get(part, rf"\x{ord(part[0]):02x}") for part in parts)
