"""Classify a row as data, names or units by comparing it with the rows below."""

import itertools
import re
from collections.abc import Iterable
from functools import partial

from evorun.data.parsers.text_parser import is_missing_cell
from evorun.data.schema.converters import PLAUSIBLE_YEARS

MIN_ROWS_BELOW_UNITS = 3  # fewer rows do not show which columns hold numbers
MIN_SENTENCE_WORDS = 4  # few names of columns are as long
NUMBER = re.compile(r"[-+]?[\d.,]*\d\.?([eE][-+]?\d+)?")
VALUE_PREFIX = re.compile(r"\W{0,3}\d")  # starts like a number, an amount or a date
# 1/s, 10^3, 1,000 t, '000, and an index's base such as 2015=100
UNIT_WITH_DIGIT = re.compile(
    r"\W?(1/[a-zA-Z]|10(\^|[⁰¹²³⁴-⁹⁻])|1[\s.,']?000\s?[^\d\s.,]|\d{4}[^=]{0,12}=\s*100\b)"
    r"|[('$£€]{1,3}000s?\b|000s"
)
PLACEHOLDER = re.compile(r"[*.…]+")  # of a withheld value
PLAIN_WORD = re.compile(r"[a-zA-Z ]{4,}")  # the symbols of units are shorter
COLUMN_WIDTH = re.compile(r"\d+[sdn]")  # the row below the header in the USGS's RDB format


def find_numeric_columns(body: list[list[str]]) -> list[int]:
    indices = []
    for index, column in enumerate(zip(*body, strict=True)):
        others = list(itertools.filterfalse(VALUE_PREFIX.match, column))
        word_count = sum(not is_missing_cell(cell) for cell in others)
        if len(column) - len(others) > word_count:
            indices.append(index)
    return indices


def can_be_header(row: list[str]) -> bool:
    """Return True if the cells of `row` are distinct words, or labels such as years."""
    names = [cell for cell in row if not is_missing_cell(cell)]
    values = list(filter(VALUE_PREFIX.match, names))
    return len(set(names)) == len(names) > 1 and (not values or _is_label_sequence(values))


def is_data_row(row: list[str], body: list[list[str]]) -> bool:
    """Return True if the candidate header `row` resembles the rows of `body`."""
    body = [cells for cells in body if cells != row]
    if not body or _is_label_sequence([cell for cell in row if NUMBER.fullmatch(cell)]):
        return False
    columns = list(zip(*body, strict=True))
    recurring = [cell for cell, column in zip(row, columns, strict=True) if cell and cell in column]
    numeric = [index for index in find_numeric_columns(body) if not is_missing_cell(row[index])]
    if not all(VALUE_PREFIX.match(row[index]) for index in numeric):
        return False
    similar = [index for index in numeric if _has_column_shape(row[index], columns[index])]
    outlier_count = sum(_is_out_of_range(row[index], columns[index]) for index in similar)
    if 2 * outlier_count < len(similar):
        return True
    # One name may be a level of its column too, as `smoker` is, but not beside sentences alone.
    word_counts = (len(cell.split()) for cell in row if cell not in recurring)
    sentence_count = sum(count >= MIN_SENTENCE_WORDS for count in word_counts)
    return len(recurring) > 1 or (bool(recurring) and sentence_count == len(row) - 1)


def _is_label_sequence(numbers: list[str]) -> bool:
    """Return True for increasing years, pandas' 0, 1, 2, or an even scale such as wavelengths."""
    if len(numbers) < 2 or not all(map(str.isdecimal, numbers)) or max(map(len, numbers)) > 4:
        return False
    values = [int(number) for number in numbers]
    steps = {after - before for before, after in itertools.pairwise(values)}
    if all(value in PLAUSIBLE_YEARS for value in values):
        return steps == {1} or (len(values) > 2 and min(steps) > 0)
    if len(steps) > 1 or steps == {0}:
        return False
    return len(values) > 3 or values == [0, 1, 2]


def _has_column_shape(cell: str, column: Iterable[str]) -> bool:
    """Return True for a number, or a date or amount with the digit layout of a cell in `column`."""
    if NUMBER.fullmatch(cell):
        return True
    shape = partial(re.sub, r"\d+", "0")
    return shape(cell) in map(shape, column)


def _is_out_of_range(cell: str, column: Iterable[str]) -> bool:
    """Return True if `cell` is a number far outside the range of `column`, as a year label is."""
    try:
        number = float(cell.replace(",", "."))
        values = [float(other.replace(",", ".")) for other in column if NUMBER.fullmatch(other)]
        spread = max(values) - min(values)
    except ValueError:
        return False
    return spread > 0 and not min(values) - 2 * spread <= number <= max(values) + 2 * spread


def is_unit_row(row: list[str], body: list[list[str]], target_index: int | None = None) -> bool:
    """Return True if `row` has words above numeric columns, and no value that recurs in `body`."""
    if len(row) > 1 and all(map(COLUMN_WIDTH.fullmatch, row)):
        return not any(all(map(COLUMN_WIDTH.fullmatch, cells)) for cells in body)
    if len(body) < MIN_ROWS_BELOW_UNITS:
        return False
    if len(row) > 1 and not any(cell.strip("-\u2013") for cell in row):
        return True
    if any(map(_is_column_value, row, zip(*body, strict=True), strict=True)):
        return False
    numeric = set(find_numeric_columns(body))
    words = {row[index] for index in numeric if not is_missing_cell(row[index])}
    words = {word for word in words if not PLACEHOLDER.fullmatch(word)}
    labeled = [index for index, cell in enumerate(row) if cell and index not in numeric]
    if len(words) != 1 or not labeled:
        return bool(words)
    # One word beside a class, or a plain word beside a name ("Ann, absent"), is data.
    has_class = target_index in labeled and row[target_index][0].isalnum()
    return not has_class and not PLAIN_WORD.fullmatch(words.pop())


def is_lower_header(row: list[str], body: list[list[str]]) -> bool:
    """Return True if `row` has only names or years above the numeric columns of `body`."""
    if all(is_missing_cell(row[index]) for index in find_numeric_columns(body)):
        return False
    columns = zip(row, zip(*body, strict=True), strict=True)
    values = [(cell, column) for cell, column in columns if _is_column_value(cell, column)]
    if not {cell for cell, _ in values} <= set(map(str, PLAUSIBLE_YEARS)):
        return False
    # Years repeat under each spanning name, or lie outside the range of their columns.
    years_repeat = 2 <= len({cell for cell, _ in values}) <= len(values) / 2
    return years_repeat or all(itertools.starmap(_is_out_of_range, values))


def _is_column_value(cell: str, column: tuple[str, ...]) -> bool:
    """Return True if `cell` is a number, a date or an amount, or recurs in `column`."""
    if cell in column and not is_missing_cell(cell):
        return True
    if not VALUE_PREFIX.match(cell):
        return False
    # `1000 kg` is a unit above bare numbers, and a value above `500 kg`.
    are_bare = all(map(NUMBER.fullmatch, filter(VALUE_PREFIX.match, column)))
    return not (are_bare and UNIT_WITH_DIGIT.match(cell) and not NUMBER.fullmatch(cell))
