"""A tree as formulas for an Excel table, which parse cells as the model does."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import batched

import numpy as np
import pandas as pd

from evorun.data.parsers.date_parser import ISO
from evorun.data.parsers.number_parser import HOURS_MINUTES, MINUTES_SECONDS
from evorun.data.parsers.text_parser import FALSE_WORDS, PLAIN_NUMBER, TRUE_WORDS, format_cell
from evorun.data.schema.column_formats import MAX_MAGNITUDE, ColumnFormat, parse_column
from evorun.data.schema.diagnostics import Diagnostics
from evorun.data.schema.feature_schema import Column, Feature, encode_column
from evorun.errors import InputError
from evorun.export.formula_outputs import describe_probabilities, format_outputs, get_formulas
from evorun.models.base_model import Model
from evorun.models.exposure import Exposure
from evorun.models.expression.formulas import FormulaFormatter
from evorun.models.expression.notation import ExcelNotation
from evorun.models.expression.tree_predictor import MISSING_LEVEL

MAX_FORMULA_LENGTH = 8192
MAX_LITERAL_LENGTH = 120  # Excel allows 255 UTF-16 code units
UNIX_EPOCH_SERIAL = 25569
DATE_PARTS = {
    "days": f"({{0}} - {UNIX_EPOCH_SERIAL})",
    "month": "MONTH({0})",
    "day": "DAY({0})",
    "weekday": "WEEKDAY({0}, 3)",
    "hour": "(24 * MOD({0}, 1))",
}
DIGITS = "{0,1,2,3,4,5,6,7,8,9}"
LIMIT_MARKS = '{"<",">","=","≤","≥"}'
LOCAL_DECIMAL_MARK = "MID(1 / 2, 2, 1)"
# TRIM removes only spaces. CHAR(160) depends on the code page, so that character is a literal.
WHITESPACE = {"\n": "CHAR(10)", "\r": "CHAR(13)", "\t": "CHAR(9)", "\xa0": '"\xa0"'}
# Characters on common keyboards that the model normalizes and LOWER does not.
EQUIVALENTS = {"²": "2", "³": "3", "\u00b5": "\u03bc"}
format_number = ExcelNotation().format_number


def convert_model(model: Model) -> str:
    """Return one line per output."""
    formulas = get_formulas(model)
    if model.needs_history:
        message = "an Excel formula cannot read a series' lags. Use --to python"
        raise InputError(message, code="unsupported_excel_input")
    spellings = {name.casefold(): cell for name, cell in model.file_header.spellings.items()}
    labels = [f" + N({_quote_text(text)})" for text in describe_probabilities(formulas)] or [""]
    exposure = model.table_model.exposure if model.table_model else None
    for parses_text in (True, False):
        reader = _CellReader(formulas, spellings, parses_text)
        factor = reader.format_exposure(exposure) if exposure else None
        outputs = format_outputs(formulas, ExcelNotation(), reader.format_input, factor)
        lines = [f"={output}{label}" for output, label in zip(outputs, labels, strict=True)]
        if (length := max(map(len, lines))) <= MAX_FORMULA_LENGTH:
            return "".join(f"{line}\n" for line in lines)
    message = f"the formula has {length:,} characters, over Excel's {MAX_FORMULA_LENGTH:,}"
    raise InputError(f"{message}. Export a smaller tree with --size", code="formula_too_long")


@dataclass(frozen=True)
class _CellReader:
    """Expressions for a tree's inputs."""

    formulas: FormulaFormatter
    header_spellings: dict[str, str]  # by case-folded name
    parses_text: bool  # False is shorter, and gives #N/A for any text in a column of numbers

    def format_input(self, code: int) -> str:
        tree_input = self.formulas.predictor.inputs[code]
        feature = self.formulas.get_feature(code)
        column = feature.column
        kind = column.format.kind
        cell = self._format_reference(column.name)
        if kind == "category" and tree_input.effects is None:
            if tree_input.level is None or tree_input.level == MISSING_LEVEL:
                return f"(1 - {_match_levels(cell, column, range(len(column.parts)))})"
            return _match_levels(cell, column, [tree_input.level])
        if kind not in ("number", "date"):
            raise InputError(
                f"Excel cannot compute the input {self.formulas.format_input_name(code)}. "
                "Export it with --to python, or a smaller tree with --size",
                code="unsupported_excel_input",
            )
        is_present, number = self._read_number(cell, column.format)
        if tree_input.level == MISSING_LEVEL:
            result, missing_result = "0", "1"
        else:
            result = _encode_number(number, feature)
            missing_result = "0" if feature.condition else format_number(tree_input.fill_value)
        if is_missing := _match_missing_codes(number, column.format):
            result = f"IF({is_missing}, {missing_result}, {result})"
        return f"IF({is_present}, {result}, {missing_result})"

    def format_exposure(self, exposure: Exposure) -> str:
        """Return the exposure, or #N/A where `predict` rejects it."""
        is_present, number = self._read_number(
            self._format_reference(exposure.name), exposure.format
        )
        tests = filter(None, [f"{number}<=0", _match_missing_codes(number, exposure.format)])
        return f"IF({is_present}, IF(OR({', '.join(tests)}), NA(), {number}), NA())"

    def _format_reference(self, column_name: str) -> str:
        name = self.header_spellings.get(column_name.casefold(), column_name)
        return "[@[" + "".join(f"'{mark}" if mark in "[]#'@" else mark for mark in name) + "]]"

    def _read_number(self, cell: str, column_format: ColumnFormat) -> tuple[str, str]:
        """Return a test that `cell` is not missing, and its value or a date's serial number."""
        number, parsed = _convert_cell(cell, column_format)
        if not self.parses_text:
            return f'{cell}<>""', f"IF(ISTEXT({cell}), NA(), {number})"
        has_digit = f"COUNT(FIND({DIGITS}, {cell}))"  # 0 for `n/a` and for an error value
        is_present = has_digit
        if column_format.notation == "boolean":
            word = f"LOWER(TRIM({cell}))"
            is_word = f"{word}={_format_texts(TRUE_WORDS + FALSE_WORDS)}"
            is_present = f"IFERROR(OR({has_digit}, ISLOGICAL({cell}), {is_word}), 0)"
            parsed = f"IF({has_digit}, {parsed}, 1 * OR({word}={_format_texts(TRUE_WORDS)}))"
        if words := [word for word in column_format.missing_words if any(map(str.isdigit, word))]:
            is_word = f"OR(EXACT(LOWER(TRIM({cell})), {_format_texts(words)}))"
            is_present = f"IF({is_present}, NOT({is_word}))"
        return is_present, f"IF(ISTEXT({cell}), {parsed}, {number})"


def _convert_cell(cell: str, column_format: ColumnFormat) -> tuple[str, str]:
    """Return `cell` in the column's unit: one expression for a number, and one for text."""
    if column_format.kind == "date":  # VALUE would parse other patterns by the system locale
        is_iso = column_format.pattern == ISO
        return cell, f'VALUE(SUBSTITUTE({cell}, "T", " "))' if is_iso else "NA()"
    if column_format.notation in (HOURS_MINUTES, MINUTES_SECONDS):  # Excel counts time in days
        text = cell
        if column_format.notation == MINUTES_SECONDS:
            text = f'IF(ISERROR(FIND(":", {cell}, FIND(":", {cell}) + 1)), "0:", "") & {cell}'
        return f"ROUND(86400 * {cell}, 6)", f"ROUND(86400 * VALUE({text}), 6)"
    number = f"1 * {cell}" if column_format.notation == "boolean" else cell
    unit = "%" if column_format.notation == "percent" else column_format.unit
    if unit == "%":  # a cell that shows 12% holds 0.12
        is_fraction = f'LEFT(CELL("format", {cell}))="P"'
        if column_format.notation == "percent_sign":
            is_fraction = f"OR(ABS({cell})<=1, {is_fraction})"
        number = f"{cell} * IF({is_fraction}, 100, 1)"
    text = f"MID({cell}, 1 + COUNT(FIND({LIMIT_MARKS}, {cell})), 99)"
    if unit and not unit.isdigit():
        text = f'SUBSTITUTE({text}, {_quote_text(unit)}, "")'
    if column_format.decimal == "," or unit:
        mark = '"."' if column_format.decimal == "," else '","'
        is_grouped = f"ISNUMBER(VALUE(MID({cell}, FIND({mark}, {cell}) + 3, 1)))"
        text = f'SUBSTITUTE(SUBSTITUTE({text}, IF({is_grouped}, {mark}, " "), ""), ",", ".")'
    return number, f'VALUE(SUBSTITUTE({text}, ".", {LOCAL_DECIMAL_MARK}))'


def _match_missing_codes(number: str, column_format: ColumnFormat) -> str:
    """Return a test that `number` is a missing-value code, or "" if the column has none."""
    offset = UNIX_EPOCH_SERIAL if column_format.kind == "date" else 0
    tests = []
    if column_format.missing:
        tests.append(f"{number}={_format_numbers(code + offset for code in column_format.missing)}")
    if column_format.max_magnitude < MAX_MAGNITUDE:
        tests.append(f"ABS({number})>{format_number(column_format.max_magnitude)}")
    return f"OR({', '.join(tests)})" if tests else ""


def _encode_number(number: str, feature: Feature) -> str:
    """Return an expression for `feature` of a non-missing `number`."""
    column = feature.column
    if column.format.kind == "date":
        number = DATE_PARTS["days" if feature.condition else feature.part].format(number)
    if feature.condition:
        return ExcelNotation().format_indicator(number, *feature.condition)
    if feature.is_limited:
        return ExcelNotation().replace_outliers(number, column.limits, column.fill)
    return number


def _match_levels(cell: str, column: Column, level_indices: Iterable[int]) -> str:
    """Return an expression that is 1 if `cell` has one of these levels of `column`, and else 0."""
    indices = list(level_indices)

    def select_cells[Cell](candidates: Iterable[Cell]) -> list[Cell]:
        """Return the `candidates` that the model's own reader maps to those levels."""
        cells = list(candidates)
        keys = parse_column(pd.Series(cells, dtype=object), column.format, Diagnostics())
        matches = np.isin(encode_column(pd.Series(keys), column)[0], indices)
        return [candidate for candidate, match in zip(cells, matches, strict=True) if match]

    numbers = {float(level) for level in column.parts if PLAIN_NUMBER.fullmatch(level)}
    numbers = set(select_cells(numbers | {0.0, 1.0}))
    words = TRUE_WORDS + FALSE_WORDS
    levels = [column.parts[index] for index in indices]
    numerals = [format_cell(number) + zeros for number in sorted(numbers) for zeros in ("", ".0")]
    letters = [word.upper() for word in words if len(word) == 1]
    texts = select_cells([*levels, *numerals, *words, *letters])
    equivalents = {old: new for old, new in EQUIVALENTS.items() if new in "".join(texts)}
    text = cell
    for old, new in (dict.fromkeys(WHITESPACE, " ") | equivalents).items():
        text = f'SUBSTITUTE({text}, {WHITESPACE.get(old) or _quote_text(old)}, "{new}")'
    text = f"TRIM({text})"

    def normalize_text(spelling: str) -> str:
        """Return what the expression `text` makes of `spelling`."""
        table = str.maketrans(dict.fromkeys(WHITESPACE, " ") | equivalents)
        return " ".join(filter(None, spelling.translate(table).split(" ")))

    # EXACT has no wildcards. Single-letter levels are case-sensitive.
    case_insensitive = [key for key in texts if len(key) > 1]
    case_sensitive = [key for key in texts if len(key) == 1]
    spellings = map(normalize_text, select_cells(column.format.spellings))
    case_sensitive += [spelling for spelling in spellings if spelling not in texts]
    tests = _compare_texts(f"LOWER({text})", case_insensitive)
    tests += _compare_texts(text, case_sensitive)
    if numbers:
        tests.append(f"AND(ISNUMBER({cell}), OR({cell}={_format_numbers(sorted(numbers))}))")
    for boolean in select_cells([True, False]):
        tests.append(f"AND(ISLOGICAL({cell}), {cell}={str(boolean).upper()})")
    return f"IFERROR(1 * OR({', '.join(tests)}), 0)"


def _compare_texts(text: str, candidates: list[str]) -> list[str]:
    """Return tests that `text` is one of `candidates`. An array holds only short literals."""
    short = [candidate for candidate in candidates if len(candidate) <= MAX_LITERAL_LENGTH]
    operands = [_quote_text(candidate) for candidate in candidates if candidate not in short]
    if short:
        operands.append(_format_texts(short))
    return [f"EXACT({text}, {operand})" for operand in operands]


def _format_numbers(numbers: Iterable[float]) -> str:
    return "{" + ",".join(map(format_number, numbers)) + "}"


def _format_texts(texts: Iterable[str]) -> str:
    return "{" + ",".join(map(_quote_text, dict.fromkeys(texts))) + "}"


def _quote_text(text: str) -> str:
    chunks = ("".join(chunk) for chunk in batched(text, MAX_LITERAL_LENGTH, strict=False))
    return " & ".join('"' + chunk.replace('"', '""') + '"' for chunk in chunks)
