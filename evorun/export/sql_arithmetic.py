"""A tree as a SQL expression with IEEE 754 results, in which no row raises an error.

PostgreSQL raises an error on overflow and underflow. Each expression thus has bounds on its
magnitude, and a product that could leave the range of float64 is computed from logarithms.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from evorun.export.sql_dialects import Dialect
from evorun.models.expression.expression_tree import INPUT, PI, SIGMA, ExpressionNode
from evorun.models.expression.operators import OPERATORS, TINY

MAX_DIGITS = 300  # products are computed directly between 1e-300 and 1e300
MAX_EXP_ARGUMENT = 700.0  # in PostgreSQL; beyond it, the result is 0 or infinite
CANCELLED_DIGITS = 17  # a nonzero sum is at least this many digits below its largest term


class Expression(NamedTuple):
    """SQL text that is safe as an operand, and the bounds of log10 of a finite nonzero value."""

    text: str
    min_digits: float
    max_digits: float
    is_nonnegative: bool = False  # known to be so; saves a second copy of `text` for its sign


@dataclass(frozen=True)
class SqlArithmetic:
    dialect: Dialect

    def create_constant(self, value: float) -> Expression:
        digits = math.log10(abs(value) or 1)
        return Expression(self.dialect.format_number(value), digits, digits, value >= 0)

    def format_clip(self, text: str, low: float, high: float) -> str:
        """`text` must not be NULL or NaN."""
        dialect = self.dialect
        low_text, high_text = map(dialect.format_number, (low, high))
        return f"{dialect.min_function}({dialect.max_function}({text}, {low_text}), {high_text})"

    def convert_node(self, node: ExpressionNode, inputs: Mapping[int, Expression]) -> Expression:
        if node.kind == INPUT:
            return inputs[node.code]
        if node.kind == SIGMA:
            terms = [self._convert_term(child, inputs) for child in node.children]
        else:
            terms = [self.multiply(self._list_factors(node, inputs))]
        return self.apply_function(OPERATORS[node.code].name, self.add(terms, node.bias))

    def _convert_term(self, term: ExpressionNode, inputs: Mapping[int, Expression]) -> Expression:
        return self.scale(self.convert_node(term, inputs), term.weight)

    def _list_factors(
        self, node: ExpressionNode, inputs: Mapping[int, Expression]
    ) -> list[tuple[Expression, float]]:
        if node.kind == PI:
            return [(self._convert_term(child, inputs), 1.0) for child in node.children]
        return [(self.convert_node(c, inputs), c.weight) for c in node.children if c.weight]

    def scale(self, value: Expression, factor: float) -> Expression:
        return (
            value if factor == 1 else self.multiply([(self.create_constant(factor), 1), (value, 1)])
        )

    def add(self, terms: Sequence[Expression], bias: float = 0.0) -> Expression:
        if bias or not terms:
            terms = [*terms, self.create_constant(bias)]
        if len(terms) == 1:
            return terms[0]
        smallest = terms[-1].min_digits if bias else min(term.min_digits for term in terms)
        largest = max(term.max_digits for term in terms) + math.log10(len(terms))
        text = " + ".join(term.text for term in terms)
        is_nonnegative = all(term.is_nonnegative for term in terms)
        return Expression(f"({text})", smallest - CANCELLED_DIGITS, largest, is_nonnegative)

    def multiply(self, factors: Sequence[tuple[Expression, float]]) -> Expression:
        """Return the product of (base, exponent) pairs. A fractional power takes abs(base)."""
        if not factors:
            return self.create_constant(1.0)
        if len(factors) == 1 and factors[0][1] == 1:
            return factors[0][0]
        ranges = [sorted((base.min_digits * p, base.max_digits * p)) for base, p in factors]
        lows, highs = zip(*ranges, strict=True)
        # These bound every partial product too.
        extent = max(-sum(min(low, 0) for low in lows), sum(max(high, 0) for high in highs))
        if self.dialect.raises_range_errors and extent > MAX_DIGITS:
            return self._multiply_logarithms(factors)
        text = " * ".join(self._format_power(base.text, exponent) for base, exponent in factors)
        return Expression(f"({text})", sum(lows), sum(highs))

    def _format_power(self, base: str, exponent: float) -> str:
        if exponent == 1:
            return base
        base = f"ABS({base})" if exponent % 1 else base
        power, infinity = map(self.dialect.format_number, (exponent, math.inf))
        if exponent > 0:
            return f"POWER({base}, {power})"
        if self.dialect.raises_range_errors:
            return f"COALESCE(POWER(NULLIF({base}, 0), {power}), {infinity})"
        return f"POWER({base} + 0, {power})"  # the sum turns -0 into 0, as a unit's bias does

    def _multiply_logarithms(self, factors: Sequence[tuple[Expression, float]]) -> Expression:
        number = self.dialect.format_number
        logarithms = " + ".join(
            f"{number(exponent)} * COALESCE(LN(NULLIF(ABS({base.text}), 0)), {number(-math.inf)})"
            for base, exponent in factors
        )
        magnitude = self._compute_exp(Expression(f"({logarithms})", -math.inf, math.inf))
        signs = [
            f"CASE WHEN {base.text} < 0 THEN -1 ELSE 1 END"
            for base, exponent in factors
            if exponent % 2 == 1 and not base.is_nonnegative
        ]
        text = " * ".join([*signs, magnitude.text])
        return magnitude._replace(text=f"({text})", is_nonnegative=not signs)

    def _compute_exp(self, value: Expression) -> Expression:
        text, limit = value.text, 10 ** min(value.max_digits, math.log10(MAX_EXP_ARGUMENT) + 1)
        if self.dialect.raises_range_errors and limit > MAX_EXP_ARGUMENT:
            bound, infinity = map(self.dialect.format_number, (-MAX_EXP_ARGUMENT, -math.inf))
            for _ in range(2):  # one side, then the other; unlike LEAST, GREATEST keeps NaN
                text = f"COALESCE(NULLIF(GREATEST(-{text}, {bound}), {bound}), {infinity})"
        digits = min(limit, MAX_EXP_ARGUMENT) / math.log(10)
        return Expression(f"EXP({text})", -digits, digits, is_nonnegative=True)

    def apply_function(self, name: str, value: Expression) -> Expression:
        """Apply the operator `name` of `OPERATORS`."""
        dialect, text = self.dialect, value.text
        number = dialect.format_number
        bounded = min(value.min_digits, 0) - 1, math.log10(math.pi / 2)  # linear near 0
        match name:
            case "linear":
                return value
            case "sigmoid":
                half = number(0.5)
                return Expression(
                    f"({half} + {half} * TANH({half} * {text}))", -CANCELLED_DIGITS, 0
                )
            case "threshold":
                condition = f"{dialect.replace_nan(text)} > 0"
                return Expression(
                    f"CASE WHEN {condition} THEN {number(1)} ELSE {number(-1)} END", 0, 0
                )
            case "tanh" | "atan":
                return Expression(f"{name.upper()}({text})", bounded[0], bounded[1])
            case "sin" | "cos":
                call = f"{name.upper()}({dialect.replace_infinities(text)})"
                return Expression(call, min(bounded[0], -2 * CANCELLED_DIGITS), 0)
            case "bell":
                square = self.multiply([(value, 2)])
                return self._compute_exp(square._replace(text=f"(-{square.text})"))._replace(
                    max_digits=0
                )
            case "exp":
                return self._compute_exp(value)
            case "log":
                call = f"LN({dialect.max_function}(ABS({text}), {number(TINY)}))"
                return Expression(call, -CANCELLED_DIGITS, 3)
            case "at_least_one":
                call = f"{dialect.max_function}({text}, {number(1)})"
                return Expression(call, 0, max(value.max_digits, 0))
        raise NotImplementedError(f"the operator {name!r} has no SQL form")
