"""What the SQL export writes differently for SQLite, PostgreSQL and DuckDB."""

import math
import re
from collections.abc import Iterable, Mapping

from evorun.data.parsers.text_parser import MISSING_NUMBER_WORDS
from evorun.errors import InputError
from evorun.formatting import CONTROL_CHARACTER

# Characters that a terminal, an editor or a server setting could alter inside a literal.
UNSAFE_CHARACTER = re.compile(rf"({CONTROL_CHARACTER.pattern}|[\t\n\\\xa0])")


class Dialect:
    """PostgreSQL. Its NaN equals itself, and is greater than every other number."""

    raises_range_errors = True  # an overflow or an underflow fails the query
    float_type = "DOUBLE PRECISION"
    identifier_quote = '"'
    character_function = "CHR"
    max_function, min_function = "GREATEST", "LEAST"

    def format_number(self, value: float) -> str:
        """Return a float literal. An unquoted number would be a decimal or an integer."""
        text = {math.inf: "Infinity", -math.inf: "-Infinity"}.get(value, repr(float(value)))
        return f"'{text}'::FLOAT8"

    def quote_identifier(self, name: str) -> str:
        if CONTROL_CHARACTER.search(name):
            message = f"the column name {name!r} has a control character. Rename it, and run again"
            raise InputError(message, code="unsupported_sql_input")
        quote = self.identifier_quote
        return quote + name.replace(quote, 2 * quote) + quote

    def quote_text(self, text: str) -> str:
        parts = [
            f"{self.character_function}({ord(part)})"
            if index % 2
            else "'{}'".format(part.replace("'", "''"))
            for index, part in enumerate(UNSAFE_CHARACTER.split(text))
            if part
        ]
        return " || ".join(parts) or "''"

    def format_membership(self, value: str, texts: Iterable[str]) -> str:
        return f"{value} IN ({', '.join(map(self.quote_text, texts))})"

    def format_lookup(self, key: str, values: Mapping[str, float], default: float) -> str:
        """Return the value of the literal in `values` that equals `key`, or else `default`."""
        number = self.format_number
        if len(distinct := set(values.values())) == 1:
            cases = f"WHEN {key} IN ({', '.join(values)}) THEN {number(*distinct)}"
        else:
            cases = " ".join(
                [key, *(f"WHEN {text} THEN {number(values[text])}" for text in values)]
            )
        return f"CASE {cases} ELSE {number(default)} END"

    def read_number(self, cell: str) -> str:
        """Return the value of `cell` as a float, or NULL if it is missing."""
        return self.replace_nan(f"CAST({cell} AS {self.float_type})")

    def read_seconds(self, cell: str) -> str:
        """Return the seconds since 1970 of a date or a time, or NULL if it is missing."""
        return f"CAST(EXTRACT(EPOCH FROM CAST({cell} AS TIMESTAMP)) AS {self.float_type})"

    def read_date_field(self, cell: str, field: str) -> str:
        """`field` is `month`, `day` or `dow`, which is 0 on Sunday."""
        return f"CAST(EXTRACT({field.upper()} FROM CAST({cell} AS TIMESTAMP)) AS INTEGER)"

    def detect_unreadable(self, cell: str, value: str) -> list[str]:
        """Return conditions for a `cell` that is silently read as the NULL `value`."""
        return []  # the cast raises an error

    def replace_nan(self, value: str) -> str:
        """Return `value` with NULL in place of NaN."""
        return f"NULLIF({value}, 'NaN'::FLOAT8)"

    def replace_infinities(self, value: str) -> str:
        """Return `value` with NaN in place of an infinity, whose sine would raise an error."""
        low, high = map(self.format_number, (-math.inf, math.inf))
        return f"COALESCE(NULLIF(NULLIF({value}, {low}), {high}), 'NaN'::FLOAT8)"


class DuckDbDialect(Dialect):
    raises_range_errors = False
    float_type = "DOUBLE"

    def format_number(self, value: float) -> str:
        return _format_exponential(value) if math.isfinite(value) else super().format_number(value)

    def format_lookup(self, key: str, values: Mapping[str, float], default: float) -> str:
        """DuckDB would evaluate `key` again for each branch of a CASE."""
        if len(set(values.values())) == 1:
            return super().format_lookup(key, values, default)
        position = f"LIST_POSITION([{', '.join(values)}], {key})"
        numbers = ", ".join(map(self.format_number, values.values()))
        return f"COALESCE([{numbers}][{position}], {self.format_number(default)})"


class SqliteDialect(Dialect):
    """NaN is NULL, and any column may hold text."""

    raises_range_errors = False
    float_type = "REAL"
    identifier_quote = "`"  # a double-quoted name that matches no column would be a string
    character_function = "CHAR"
    max_function, min_function = "MAX", "MIN"

    def format_number(self, value: float) -> str:
        text = repr(float(value)).replace("inf", "9e999")
        return f"({text})" if value < 0 else text

    def read_number(self, cell: str) -> str:
        return f"CASE WHEN CAST({cell} AS NUMERIC) = {cell} THEN CAST({cell} AS REAL) END"

    def read_seconds(self, cell: str) -> str:
        """A number would be read as a Julian day, so only ISO text is a date."""
        return f"CASE WHEN {cell} LIKE '____-__-__%' THEN UNIXEPOCH({cell}, 'subsec') END"

    def read_date_field(self, cell: str, field: str) -> str:
        directive = {"month": "%m", "day": "%d", "dow": "%w"}[field]
        return f"CAST(STRFTIME('{directive}', {cell}) AS INTEGER)"

    def detect_unreadable(self, cell: str, value: str) -> list[str]:
        is_missing = self.format_membership(f"LOWER(TRIM({cell}))", MISSING_NUMBER_WORDS)
        return [f"({value} IS NULL AND NOT {is_missing})"]

    def replace_nan(self, value: str) -> str:
        return value

    def replace_infinities(self, value: str) -> str:
        return value


def _format_exponential(value: float) -> str:
    """DuckDB reads a literal with an exponent as a float."""
    text = repr(float(value))
    text = text if "e" in text else f"{text}e0"
    return f"({text})" if text.startswith("-") else text


DIALECTS = {"postgresql": Dialect(), "sqlite": SqliteDialect(), "duckdb": DuckDbDialect()}
