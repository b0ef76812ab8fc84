"""SQL expressions for a tree's inputs, which read a table's columns as the model does."""

import math
from dataclasses import dataclass, field

from evorun.data.parsers.text_parser import FALSE_WORDS, TRUE_WORDS, normalize_case
from evorun.data.schema.column_formats import MAX_MAGNITUDE, ColumnFormat
from evorun.data.schema.feature_schema import Column, Feature
from evorun.errors import InputError
from evorun.export.level_spellings import list_level_spellings, list_missing_codes
from evorun.export.sql_arithmetic import Expression, SqlArithmetic
from evorun.export.sql_dialects import Dialect
from evorun.models.expression.tree_predictor import MISSING_LEVEL, TreeInput

WHITESPACE = " \t\n\r\xa0"
SPACE_HALVINGS = 3  # collapses up to eight consecutive spaces
SECONDS_PER_DAY = 86400
MAX_DATE_DAYS = 1e7
NEGLIGIBLE_DIGITS = 40  # below a column's magnitude; PostgreSQL rounds such a value to 0
PRECISION_DIGITS = 16


@dataclass
class SqlInputs:
    dialect: Dialect
    header_spellings: dict[str, str]  # by column name, where the training file's header differs
    # Conditions on a row for which `predict` raises an error, and the expression is NULL.
    rejections: dict[str, None] = field(default_factory=dict)

    def convert_input(self, tree_input: TreeInput, feature: Feature) -> Expression:
        arithmetic, column = SqlArithmetic(self.dialect), feature.column
        if column.format.kind == "text":
            raise InputError(
                f"SQL cannot split the free text column {column.name!r} into words. Set its kind "
                "to `ignore` in `data.columns`, or use --to python",
                ("data", "columns", column.name),
                code="unsupported_sql_input",
            )
        if feature.level_count:
            value = self._convert_level(tree_input, feature)
        else:
            value = self._convert_number(tree_input, feature)
        if tree_input.low is not None and tree_input.high is not None:
            text = arithmetic.format_clip(value.text, tree_input.low, tree_input.high)
            largest = math.log10(max(abs(tree_input.low), abs(tree_input.high)) or 1)
            value = Expression(text, min(value.min_digits, largest), largest)
        centered = arithmetic.add([value], -tree_input.center)
        if tree_input.scale == 1:
            return centered
        text = f"({centered.text} / {self.dialect.format_number(tree_input.scale)})"
        shift = math.log10(tree_input.scale)
        return Expression(text, centered.min_digits - shift, centered.max_digits - shift)

    def read_number(self, name: str, column_format: ColumnFormat) -> str:
        """Return a number, or a date in days since 1970. It is NULL if missing."""
        dialect, cell = self.dialect, self._quote_column(name)
        number = dialect.format_number
        words = f"LOWER(TRIM(CAST({cell} AS TEXT)))"
        if column_format.kind == "date":
            value = f"({dialect.read_seconds(cell)} / {number(SECONDS_PER_DAY)})"
        elif column_format.notation == "boolean":  # PostgreSQL cannot cast a boolean to a float
            true, false = (dialect.format_membership(words, w) for w in (TRUE_WORDS, FALSE_WORDS))
            other = dialect.read_number(f"CAST({cell} AS TEXT)")
            value = (
                f"CASE WHEN {true} THEN {number(1)} WHEN {false} THEN {number(0)} ELSE {other} END"
            )
        else:
            value = dialect.read_number(cell)
        rejections = dialect.detect_unreadable(cell, value) if column_format.strict else []
        if missing_words := column_format.missing_words:
            is_word = dialect.format_membership(words, missing_words)
            value = f"CASE WHEN NOT {is_word} THEN {value} END"
            rejections = [f"({condition} AND NOT {is_word})" for condition in rejections]
        for code in list_missing_codes(column_format):
            value = f"NULLIF({value}, {number(code)})"
        if column_format.kind == "number":
            limit = number(column_format.max_magnitude)
            if column_format.strict:
                rejections.append(f"ABS({value}) > {limit}")
            else:
                value = f"CASE WHEN ABS({value}) <= {limit} THEN {value} END"
        self.rejections |= dict.fromkeys(rejections)
        return value

    def _quote_column(self, name: str) -> str:
        return self.dialect.quote_identifier(self.header_spellings.get(name, name))

    def _format_indicator(self, condition: str) -> Expression:
        one, zero = map(self.dialect.format_number, (1, 0))
        return Expression(f"CASE WHEN {condition} THEN {one} ELSE {zero} END", 0, 0)

    def _convert_number(self, tree_input: TreeInput, feature: Feature) -> Expression:
        column, number = feature.column, self.dialect.format_number
        value = self.read_number(column.name, column.format)
        if feature.condition:
            operator, threshold = feature.condition
            is_constant = tree_input.level == MISSING_LEVEL  # an indicator is never missing
            condition = "1 = 0" if is_constant else f"{value} {operator} {number(threshold)}"
            return self._format_indicator(condition)
        if tree_input.level == MISSING_LEVEL:
            return self._format_indicator(f"{value} IS NULL")
        if feature.is_limited:
            sides = zip("<>", column.limits, strict=True)
            is_outlier = " OR ".join(
                f"{value} {sign} {number(end)}" for sign, end in sides if math.isfinite(end)
            )
            value = f"CASE WHEN {is_outlier} THEN {number(column.fill)} ELSE {value} END"
        if column.format.kind == "date":
            value = self._format_date_part(column, feature.part, value)
            return Expression(
                f"COALESCE({value}, {number(tree_input.fill_value)})",
                -20,
                math.log10(MAX_DATE_DAYS),
            )
        text = f"COALESCE({value}, {number(tree_input.fill_value)})"
        return self.bound_magnitude(text, max(abs(column.low), abs(column.high)), column.format)

    def bound_magnitude(self, text: str, typical: float, column_format: ColumnFormat) -> Expression:
        """Return `text` with bounds. Where underflow is an error, a negligible value becomes 0."""
        digits = math.floor(math.log10(typical or 1)) - NEGLIGIBLE_DIGITS
        if self.dialect.raises_range_errors:
            shift = self.dialect.format_number(float(f"1e{digits}"))
            text = f"({text} + {shift} - {shift})"
        largest = math.log10(column_format.max_magnitude or MAX_MAGNITUDE)
        return Expression(text, digits - PRECISION_DIGITS - 1, largest)

    def _format_date_part(self, column: Column, part: str, days: str) -> str:
        dialect, cell = self.dialect, self._quote_column(column.name)
        if part == "days":
            return days
        if part == "hour":
            seconds, day = dialect.read_seconds(cell), dialect.format_number(SECONDS_PER_DAY)
            value = f"({seconds} - FLOOR({seconds} / {day}) * {day}) / 3600"
        elif part == "weekday":
            value = f"MOD({dialect.read_date_field(cell, 'dow')} + 6, 7)"
        else:
            value = dialect.read_date_field(cell, part)
        return f"CASE WHEN {days} IS NOT NULL THEN CAST({value} AS {dialect.float_type}) END"

    def _convert_level(self, tree_input: TreeInput, feature: Feature) -> Expression:
        """Return a level's indicator or effect, or the indicator of any other value."""
        dialect, column = self.dialect, feature.column
        default = float(tree_input.effects is None and tree_input.level in (None, MISSING_LEVEL))
        if tree_input.effects is not None:
            results = dict(enumerate(tree_input.effects.tolist()))
        elif default or tree_input.level is None:
            results = dict.fromkeys(range(feature.level_count), 0.0)
        else:
            results = {tree_input.level: 1.0}
        spellings = list_level_spellings(column)
        spellings = {text: code for text, code in spellings.items() if code in results}
        key, keys = self._normalize_level(column, spellings)
        literals = {dialect.quote_text(keys[text]): results[spellings[text]] for text in spellings}
        digits = [math.log10(abs(result)) for result in (1.0, *results.values()) if result]
        text = dialect.format_lookup(key, literals, default)
        return Expression(text, min(digits), max(digits))

    def _normalize_level(
        self, column: Column, spellings: dict[str, int]
    ) -> tuple[str, dict[str, str]]:
        """Return an expression that ignores case and whitespace, and its value per spelling."""
        quote = self.dialect.quote_text
        keys = {text: normalize_case(" ".join(text.split())) for text in spellings}
        text = f"CAST({self._quote_column(column.name)} AS TEXT)"
        if any(" " in key for key in keys.values()):
            for old in [*WHITESPACE[1:], *["  "] * SPACE_HALVINGS]:
                text = f"REPLACE({text}, {quote(old)}, ' ')"
            text = f"TRIM({text})"
        else:
            text = f"TRIM({text}, {quote(WHITESPACE)})"
        # Outside ASCII, LOWER depends on the database and its locale.
        lowercase = text
        letters = {c for key in keys.values() if len(key) > 1 for c in key if not c.isascii()}
        for letter in sorted(letters):
            if letter != letter.upper() and normalize_case(2 * letter.upper()) == 2 * letter:
                lowercase = f"REPLACE({lowercase}, {quote(letter.upper())}, {quote(letter)})"
        lowercase = f"LOWER({lowercase})"
        # A single letter is case-sensitive, unless both cases are one level, as `n` and `N` can be.
        singles = {key: spellings[spelling] for spelling, key in keys.items() if len(key) == 1}
        if any(not key.isascii() or singles.get(key.swapcase()) != singles[key] for key in singles):
            return f"CASE WHEN LENGTH({text}) = 1 THEN {text} ELSE {lowercase} END", keys
        return lowercase, keys
