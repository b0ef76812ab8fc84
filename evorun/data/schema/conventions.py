"""Infer how a training column writes numbers: its decimal mark, unit and notation."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from statistics import median

import numpy as np
import pandas as pd

from evorun.data.parsers.number_parser import (
    CLOCK_DURATION,
    FRACTION,
    HOURS_MINUTES,
    LIMIT_MARK,
    METRIC_UNITS,
    MINUTES_SECONDS,
    find_decimal_marks,
    has_ambiguous_mark,
    match_amount,
    parse_amount,
    parse_duration,
    split_unit,
)
from evorun.data.parsers.text_parser import normalize_cell
from evorun.data.schema.converters import SAMPLE_SIZE, get_distinct_text, sample_evenly
from evorun.errors import InputError

Amount = re.Match[str]  # of `number_parser.AMOUNT`

MAX_MARK_CELLS = 2000  # of a table's first rows, searched for a decimal mark
MAX_NUMBER_SHAPES = 2000  # distinct digit layouts that are sampled per column
MIN_VALUE_BESIDE_MILLIONS = 1e4  # beside such numbers `2m` is two million; beside 1.8 it is metres
MAX_FRACTION = 2  # a column whose numbers are mostly below this holds fractions: 12% is 0.12
MAX_PERCENT = 200  # and one whose numbers are mostly below this holds percentages: 12% is 12
MAX_INVALID_DURATIONS = 0.1  # as a fraction of a duration column's distinct cells
DECIMAL_COMMA_CURRENCIES = ("€", "EUR", "R$")


def sample_amounts(values: pd.Series) -> list[Amount]:
    """Return `AMOUNT` matches for a sample of the text cells, and one for each digit layout."""
    text = select_text_cells(values).dropna()
    sampled = sample_evenly(text, 200).tolist()
    if len(sampled) < len(text):
        text = text.drop_duplicates()
        shapes = text.str.replace(r"[0-9]", "0", regex=True)
        sampled += text[~shapes.duplicated().to_numpy()].head(MAX_NUMBER_SHAPES).tolist()
    return [amount for amount in map(match_amount_or_limit, sampled) if amount]


def match_amount_or_limit(text: str) -> Amount | None:
    return match_amount(text) or match_amount(LIMIT_MARK.sub("", normalize_cell(text)))


def infer_decimal_mark(amounts: Iterable[Amount]) -> str | None:
    """Return the decimal mark that more `amounts` require, or None if none requires either."""
    votes = Counter(find_decimal_marks(amount["digits"]) for amount in amounts)
    if not votes["."] and not votes[","]:
        return None
    return "," if votes[","] > votes["."] else "."


def infer_table_decimal_mark(frame: pd.DataFrame) -> str | None:
    """Return the decimal mark that the first rows of any column require, or None."""
    names = [name for name, dtype in frame.dtypes.items() if dtype.kind in "OU"][:MAX_MARK_CELLS]
    head = frame.head(max(20, 10 * MAX_MARK_CELLS // max(1, len(names))))[names]
    cells = (cell for cell in head.to_numpy().ravel() if isinstance(cell, str))
    marked = list(dict.fromkeys(cell for cell in cells if "," in cell or "." in cell))
    amounts = filter(None, map(match_amount_or_limit, marked[:MAX_MARK_CELLS]))
    mark = infer_decimal_mark(amount for amount in amounts if amount["digits"][-1].isdigit())
    if mark or not marked:
        return mark
    columns = (values for _, values in head.items() if has_three_decimals(values))
    return "," if any(map(is_grouped_by_points, map(sample_amounts, columns))) else None


def check_same_decimal_mark(training: pd.DataFrame, test: pd.DataFrame) -> None:
    """Reject a cell such as `1.234` if the two tables use different decimal marks."""
    marks = infer_table_decimal_mark(training), infer_table_decimal_mark(test)
    if None in marks or marks[0] == marks[1]:
        return
    for name in training.columns.intersection(test.columns):
        amounts = [*sample_amounts(training[name]), *sample_amounts(test[name])]
        if ambiguous := [amount[0] for amount in amounts if has_ambiguous_mark(amount[0])]:
            raise InputError(
                f"the training file uses the decimal mark {marks[0]!r} and the test file "
                f"{marks[1]!r}, so {ambiguous[0]!r} in {name!r} is ambiguous. Use one mark in both",
                ("data", "test_path"),
                code="ambiguous_decimal",
            )


def has_three_decimals(values: pd.Series) -> bool:
    """Return True if a text cell in `values` has a point before exactly three digits."""
    return bool(select_text_cells(values).str.contains(r"\d\.\d{3}(?:\D|$)").any())


def select_text_cells(values: pd.Series) -> pd.Series:
    """Return `values` with a missing value in place of each cell that is not a string."""
    if isinstance(values.dtype, pd.StringDtype):
        return values
    return pd.Series([cell if isinstance(cell, str) else None for cell in values], dtype="str")


def is_grouped_by_points(amounts: list[Amount]) -> bool:
    """Return True for a column such as `612` and `1.800`, where no cell determines the mark.

    A writer that omits the `.000` of 612 would omit the zeros of 1.800 too, if they were decimals.
    """
    digits = (amount["digits"] for amount in amounts)
    has_trailing_zero = any("." in text and text.endswith("0") for text in digits)
    return has_trailing_zero and _has_only_hundreds(amounts) and not infer_decimal_mark(amounts)


def find_ambiguous_amount(amounts: list[Amount]) -> str | None:
    """Return a cell whose mark may separate decimals or thousands, if no cell determines which."""
    if amounts and all("," in amount["digits"] for amount in amounts):
        return amounts[0][0]
    first = next((amount for amount in amounts if "." in amount["digits"]), None)
    if first is None:
        return None
    unit = (first["currency"] or "") + (first["suffix"] or "")
    is_ambiguous = unit.startswith(DECIMAL_COMMA_CURRENCIES) or _has_only_hundreds(amounts)
    return first[0] if is_ambiguous else None


def _has_only_hundreds(amounts: list[Amount]) -> bool:
    """Return True if the longest integer without a separator has three digits."""
    digits = (amount["digits"] for amount in amounts)
    return max(map(len, filter(str.isdigit, digits)), default=0) == 3


def infer_notation(numbers: np.ndarray, unit: str, amounts: list[Amount]) -> str:
    """Return the notation, as `number_parser` defines it, of a column that holds no durations."""
    if unit:
        return "percent_sign" if unit == "%" and not has_bare_number(amounts) else "plain"
    magnitudes = np.abs(numbers[~np.isnan(numbers) & (numbers != 0)].astype(float))
    if not len(magnitudes) or (numbers[numbers != 0] == 1).sum() == len(magnitudes):
        return "boolean"
    sample = np.sort(magnitudes[:: 1 + len(magnitudes) // SAMPLE_SIZE])
    upper_decile = sample[len(sample) * 9 // 10]
    if upper_decile < MAX_FRACTION:
        return "fraction"
    return "percent" if upper_decile < MAX_PERCENT else "plain"


def infer_duration_notation(values: pd.Series, notes: list[str]) -> str | None:
    """Return `h:mm` or `m:ss` for a column of durations or times of day, and else None."""
    if values.dtype.kind == "m":
        return HOURS_MINUTES
    for candidates in (sample_evenly(values.dropna(), 20), values):
        text = list(map(normalize_cell, get_distinct_text(candidates).tolist()))
        invalid_count = sum(parse_duration(cell, HOURS_MINUTES) is None for cell in text)
        limit = MAX_INVALID_DURATIONS * len(text) + 1 if candidates is values else len(text) / 2
        if invalid_count > limit:
            return None
    if 2 * invalid_count >= len(text) or not any(":" in cell or "T" in cell for cell in text):
        return None
    clocks = [match for match in map(CLOCK_DURATION.fullmatch, text) if match]
    short = [match for match in clocks if re.fullmatch(r"-?\d+:\d\d(?:[.,]\d+)?", match[0])]
    if not short:
        return HOURS_MINUTES
    long_hours = [int(match["first"]) for match in clocks if match["third"]]
    has_fraction = any(match["fraction"] for match in short)
    exceeds_day = any(int(match["first"]) > 24 for match in short)
    # Race times drop a zero hour (59:30, 1:02:10), and clock times drop zero seconds.
    omits_hours = bool(long_hours) and min(long_hours) == 1 and max(long_hours) < 10
    is_minutes = has_fraction or exceeds_day or omits_hours
    fields = "minutes and seconds" if is_minutes else "hours and minutes"
    notes.append(f"Parsed {short[0][0]!r} in {values.name!r} as {fields}, in seconds.")
    return MINUTES_SECONDS if is_minutes else HOURS_MINUTES


def has_bare_number(amounts: list[Amount]) -> bool:
    """Return True if a nonzero amount has no unit."""
    bare = (amount for amount in amounts if not amount["currency"] and not amount["suffix"])
    return any(amount["digits"].strip("0.,") for amount in bare)


def infer_unit(amounts: list[Amount], decimal: str | None) -> str:
    """Return the column's most common unit, without a magnitude."""
    values_by_unit: dict[tuple[str, str], list[float]] = defaultdict(list)
    for amount in amounts:
        if (value := parse_amount(amount["digits"], decimal)) is not None:
            values_by_unit[amount["currency"] or "", amount["suffix"] or ""].append(value)
    bare = [value for value in values_by_unit.pop(("", ""), []) if value]
    if not values_by_unit:
        return ""
    suffixes = {currency + suffix for currency, suffix in values_by_unit}
    if suffixes == {"%"} and bare and max(bare) <= 1 < median(values_by_unit["", "%"]):
        return FRACTION
    if suffixes == {"m"} and max(bare, default=0) < MIN_VALUE_BESIDE_MILLIONS:
        return "m"
    if len(suffixes) == 1 and not bare and suffixes <= {"K", "M", "B"}:
        symbol = suffixes.pop()
        if any(amount[0].endswith(f" {symbol}") for amount in amounts):  # kelvins, moles or bytes
            return symbol
    unit_counts: Counter[str] = Counter()
    is_metric = len(suffixes) > 1 and any(suffixes <= set(family) for family in METRIC_UNITS)
    for (currency, suffix), values in values_by_unit.items():
        unit_counts[suffix if is_metric else split_unit(currency, suffix)[1]] += len(values)
    del unit_counts[""]
    if not unit_counts:
        return FRACTION
    return min(unit_counts, key=lambda unit: (-unit_counts[unit], unit))
