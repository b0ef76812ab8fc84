"""Spellings of levels and missing values, for exports that cannot run the parsers."""

from collections.abc import Iterable
from decimal import Decimal

import numpy as np

from evorun.data.parsers.text_parser import (
    FALSE_WORDS,
    PLAIN_NUMBER,
    TRUE_WORDS,
    find_levels,
    format_cell,
    mask_missing_word,
    to_category_key,
)
from evorun.data.schema.column_formats import ColumnFormat
from evorun.data.schema.feature_schema import Column

BOOLEAN_SPELLINGS = (*TRUE_WORDS, *FALSE_WORDS, "0", "1", "0.0", "1.0")


def find_level_codes(column: Column, cells: Iterable[str]) -> dict[str, int]:
    """Return the index of the level that `predict` reads each of `cells` as, or -1."""
    fmt = column.format
    distinct = list(dict.fromkeys(cells))
    masked = (mask_missing_word(cell, fmt.missing_words) for cell in distinct)
    keys = [to_category_key(cell, fmt.decimal, fmt.keep_na) for cell in masked]
    return dict(zip(distinct, find_levels(keys, column.parts), strict=True))


def list_level_spellings(column: Column) -> dict[str, int]:
    """Return the level index by spelling: each level, and its forms as a number or a boolean."""
    numbers = [level for level in column.parts if PLAIN_NUMBER.fullmatch(level)]
    numerals = [
        text
        for level in numbers
        for number in (format_cell(float(level)), f"{Decimal(level).normalize():f}"[:40])
        for text in (number, f"{number}.0")
    ]
    letters = [word.upper() for word in BOOLEAN_SPELLINGS if len(word) == 1]
    cells = [*column.parts, *column.format.spellings, *numerals, *BOOLEAN_SPELLINGS, *letters]
    return {cell: code for cell, code in find_level_codes(column, cells).items() if code >= 0}


def list_missing_codes(column_format: ColumnFormat) -> list[float]:
    """Return the numbers, or a date's days since 1970, that `predict` reads as missing."""
    codes = set(column_format.missing)
    if column_format.kind == "number":
        codes |= {float(np.float32(code)) for code in codes if abs(code) < 1e38}
        codes |= {float(word) for word in column_format.missing_words if word in ("inf", "-inf")}
    return sorted(codes)
