"""Parse whole columns cell by cell, for exported Python, which has NumPy but not pandas."""

import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from evorun.data.parsers.date_parser import (
    POSIX_LAST_YEAR,
    get_timezone,
    mask_missing_dates,
    parse_other_format,
    parse_time,
)
from evorun.data.parsers.number_parser import (
    find_decimal_marks,
    has_ambiguous_mark,
    is_missing_code,
    match_amount,
    parse_number,
)
from evorun.data.parsers.text_parser import (
    find_levels,
    format_cell,
    is_missing_cell,
    split_words,
    to_category_key,
)


def find_column(columns: Mapping[Any, Any], name: str) -> Any:
    """Return the column `name`, or else the only one whose name differs from it in case."""
    keys = {" ".join(unicodedata.normalize("NFC", str(key)).split()): key for key in columns}
    matches = [candidate for candidate in keys if candidate.casefold() == name.casefold()]
    if name not in keys and len(matches) != 1:
        raise KeyError(name)
    return columns[keys[name if name in keys else matches[0]]]


def read_numbers(
    cells: Iterable[Any],
    *,
    name: str,
    decimal: str | None = None,
    unit: str = "",
    notation: str = "",
    missing: Sequence[float] = (),
    largest: float,
    strict: bool = False,
) -> np.ndarray:
    """Return floats, with NaN for missing values. If `strict`, an invalid cell is a ValueError."""
    if getattr(cells, "dtype", None) in (float, int) and notation != "percent_sign":
        numbers = np.asarray(cells, float)
    else:
        parsed = (parse_number(cell, decimal, unit, notation) for cell in cells)
        numbers = np.array([np.inf if number is None else number for number in parsed], float)
    numbers = np.where(is_missing_code(numbers, missing), np.nan, numbers)
    is_invalid = np.abs(numbers) > largest
    if strict:
        reject_cells(name, cells, is_invalid, "is not a number in the format of the training data")
    return np.where(is_invalid, np.nan, numbers)


def find_number_column(columns: Mapping[Any, Any], name: str, decimal: str) -> Any:
    """Call `find_column`, and reject a cell such as `1.234` if other cells contradict `decimal`."""
    cells = find_column(columns, name)
    if getattr(cells, "dtype", None) in (float, int):
        return cells
    ambiguous = [has_ambiguous_mark(cell) for cell in cells]
    if not any(ambiguous):
        return cells
    for evidence in (cells, (cell for key in columns for cell in columns[key])):
        amounts = (match_amount(cell) for cell in evidence if isinstance(cell, str))
        marks = [find_decimal_marks(amount["digits"]) for amount in amounts if amount]
        if marks.count("," if decimal == "." else ".") > marks.count(decimal):
            problem = f"is ambiguous: other cells do not use the decimal mark {decimal!r}"
            reject_cells(name, cells, ambiguous, problem)
        if decimal in marks:
            break
    return cells


def read_dates(
    cells: Iterable[Any],
    *,
    name: str,
    pattern: str,
    zone: str | None,
    missing: Sequence[float] = (),
    last_year: int = POSIX_LAST_YEAR,
    rejects_utc: bool = False,
    strict: bool = False,
) -> np.ndarray:
    """Return local times, with NaT if missing. If `strict`, an invalid cell is a ValueError."""
    times = []
    is_invalid = []
    for cell in cells:
        time = parse_time(cell, pattern, last_year)
        time = time or parse_other_format(cell, pattern, last_year, strict)
        if rejects_utc and time and time.tzinfo and not time.utcoffset():
            time = None
        is_invalid.append(time is None and not is_missing_cell(cell))
        if time and time.tzinfo and zone and 1 < time.year < 9999:
            time = time.astimezone(get_timezone(zone))
        times.append(time and time.replace(tzinfo=None))
    if strict:
        reject_cells(name, cells, is_invalid, "is not a date in the format of the training data")
    return mask_missing_dates(np.array(times, "M8[us]"), missing)


def reject_cells(name: str, cells: Iterable[Any], is_invalid: Any, problem: str) -> None:
    """Raise a ValueError for the first of `cells` that is `is_invalid`."""
    if np.any(is_invalid):
        index = int(np.argmax(is_invalid))
        cell = format_cell(list(cells)[index])
        raise ValueError(f"{cell!r} in row {index + 1} of {name!r} {problem}")


def read_categories(
    cells: Iterable[Any], *, decimal: str | None, names: bool, levels: Sequence[str]
) -> np.ndarray:
    """Return category keys as `levels` spells them, with None for missing values."""
    keys = [to_category_key(cell, decimal, names) for cell in cells]
    indexed_keys = zip(keys, find_levels(keys, levels), strict=True)
    return np.array([key if index < 0 else levels[index] for key, index in indexed_keys], object)


def has_word(keys: Iterable[str | None], word: str, bigrams: bool = False) -> np.ndarray:
    return np.array([word in split_words(key, bigrams) for key in keys], float)
