"""Formatting of a tree in normal form as plain text, LaTeX, SymPy or an Excel formula."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction

from evorun.models.expression.algebra import Range, get_factors
from evorun.models.expression.expression_tree import (
    INPUT,
    ExpressionNode,
    make_product,
    negate_tree,
)
from evorun.models.expression.operators import OPERATORS, Operator

MAX_DENOMINATOR = 12  # of an exponent that is written as a fraction


@dataclass(frozen=True)
class Notation:
    """Plain text. Subclasses override what their syntax writes differently."""

    digits: int | None = None  # significant digits; None prints each number exactly

    def format_number(self, value: float) -> str:
        if self.digits is not None:
            return f"{value:.{self.digits}g}"
        short = f"{value:g}"
        return short if float(short) == value else repr(float(value)).removesuffix(".0")

    def format_group(self, text: str) -> str:
        return f"({text})"

    def format_product(self, factors: list[str]) -> str:
        return " * ".join(factors)

    def format_ratio(self, numerator: list[str], denominator: list[str]) -> str:
        divisor = self.format_product(denominator)
        if len(denominator) > 1:
            divisor = self.format_group(divisor)
        return f"{self.format_product(numerator)} / {divisor}"

    def format_call(self, operator: Operator, argument: str) -> str:
        name, arguments = operator.signature
        return f"{name}({arguments.format(argument)})"

    def format_sqrt(self, base: str) -> str:
        return f"sqrt({base})"

    def format_power(self, base: str, exponent: float) -> str:
        return f"{base}^{self.format_exponent(exponent)}"

    def format_exponent(self, value: float) -> str:
        fraction = Fraction(value).limit_denominator(MAX_DENOMINATOR)
        if fraction.denominator % 3 == 0 and float(fraction) == value:
            return f"({fraction})"
        return self.format_number(value)

    def format_clip(self, text: str, limits: Range) -> str:
        return f"clip({text}, {self.format_number(limits[0])}, {self.format_number(limits[1])})"

    def format_conditional(self, condition: str, if_true: str, if_false: str) -> str:
        return f"({if_true} if {condition} else {if_false})"

    def format_indicator(self, value: str, operator: str, threshold: float) -> str:
        """Return an expression that is 1 where `value` is beyond `threshold`, and else 0."""
        condition = f"{value} {operator} {self.format_number(threshold)}"
        return self.format_conditional(condition, "1", "0")

    def replace_outliers(self, value: str, limits: Range, fill: float) -> str:
        """Return an expression that is `fill` where `value` is outside `limits`."""
        text = value
        for operator, limit in zip("<>", limits, strict=True):
            if math.isfinite(limit):
                condition = f"{value} {operator} {self.format_number(limit)}"
                text = self.format_conditional(condition, self.format_number(fill), text)
        return text

    def format_sum(self, unit: ExpressionNode, names: Mapping[int, str]) -> str:
        """Format the unit's net input, starting with a positive term if there is one."""
        children = map(_move_sign_inward, unit.children)
        terms = [(term.weight, self._format_term(term, names)) for term in children]
        if unit.bias:
            position = 0 if unit.bias == 1 else len(terms)
            terms.insert(position, (unit.bias, self.format_number(abs(unit.bias))))
        first = next((index for index, (weight, _) in enumerate(terms) if weight > 0), 0)
        text = ""
        for weight, term in terms[first : first + 1] + terms[:first] + terms[first + 1 :]:
            if text:
                text += " - " if weight < 0 else " + "
            elif weight < 0:
                text = "-"
            text += term
        return text or "0"

    def _format_term(self, term: ExpressionNode, names: Mapping[int, str]) -> str:
        """Format a term without its sign. Two or more square roots are merged into one."""
        factors = get_factors(term)
        roots = [factor for factor in factors if abs(factor.weight) == 0.5]
        numerator: list[str] = []
        denominator: list[str] = []
        for factor in factors:
            if factor.weight and (len(roots) < 2 or factor not in roots):
                side = numerator if factor.weight > 0 else denominator
                side.append(self._format_factor(factor, names))
        if len(roots) >= 2:
            side, power = (numerator, 2) if any(r.weight > 0 for r in roots) else (denominator, -2)
            radicand = make_product(*(root.with_weight(power * root.weight) for root in roots))
            side.append(self.format_sqrt(self._format_term(radicand, names)))
        coefficient = self.format_number(abs(term.weight))
        if coefficient != "1" or not numerator:
            numerator.insert(0, coefficient)
        if denominator:
            return self.format_ratio(numerator, denominator)
        return self.format_product(numerator)

    def _format_factor(self, factor: ExpressionNode, names: Mapping[int, str]) -> str:
        exponent = abs(factor.weight)
        if factor.kind == INPUT:
            base = names[factor.code]
        elif factor.is_sum:
            base = self.format_sum(factor, names)
        else:
            base = self.format_call(OPERATORS[factor.code], self.format_sum(factor, names))
        if exponent == 0.5:
            return self.format_sqrt(base)
        if factor.is_sum:
            base = self.format_group(base)
        return base if exponent == 1 else self.format_power(base, exponent)


def _move_sign_inward(term: ExpressionNode) -> ExpressionNode:
    """Rewrite -a / (b - c) as a / (c - b)."""
    factors = list(get_factors(term))
    for index, factor in enumerate(factors if term.weight < 0 else []):
        subtracts = any(child.weight < 0 for child in factor.children)
        if factor.is_sum and factor.weight % 2 == 1 and subtracts and not factor.bias:
            factors[index] = negate_tree(factor).with_weight(factor.weight)
            return make_product(*factors, weight=-term.weight)
    return term


class LatexNotation(Notation):
    def format_number(self, value: float) -> str:
        mantissa, _, power = super().format_number(value).partition("e")
        return rf"{mantissa} \times 10^{{{int(power)}}}" if power else mantissa

    def format_group(self, text: str) -> str:
        return rf"\left({text}\right)"

    def format_product(self, factors: list[str]) -> str:
        return r" \cdot ".join(factors)

    def format_ratio(self, numerator: list[str], denominator: list[str]) -> str:
        return rf"\frac{{{self.format_product(numerator)}}}{{{self.format_product(denominator)}}}"

    def format_call(self, operator: Operator, argument: str) -> str:
        name, arguments = operator.signature
        return rf"\operatorname{{{name}}}{self.format_group(arguments.format(argument))}"

    def format_sqrt(self, base: str) -> str:
        return rf"\sqrt{{{base}}}"

    def format_power(self, base: str, exponent: float) -> str:
        return f"{base}^{{{self.format_exponent(exponent).strip('()')}}}"

    def format_clip(self, text: str, limits: Range) -> str:
        low, high = map(self.format_number, limits)
        return r"\operatorname{clip}" + self.format_group(f"{text}, {low}, {high}")


class SympyNotation(Notation):
    """As in `predict`, a root takes the absolute value of its base."""

    def format_call(self, operator: Operator, argument: str) -> str:
        return operator.sympy.format(argument)

    def format_conditional(self, condition: str, if_true: str, if_false: str) -> str:
        return f"Piecewise(({if_true}, {condition}), ({if_false}, True))"

    def format_sqrt(self, base: str) -> str:
        return f"sqrt(Abs({base}))"

    def format_power(self, base: str, exponent: float) -> str:
        fraction = self.format_exponent(exponent)
        if fraction.startswith("("):
            fraction = "Rational" + fraction.replace("/", ", ")
        return f"Abs({base})**{fraction}" if exponent % 1 else f"{base}**{fraction}"

    def format_clip(self, text: str, limits: Range) -> str:
        return f"Min(Max({text}, {self.format_number(limits[0])}), {self.format_number(limits[1])})"


class ExcelNotation(Notation):
    """Powers are function calls, because a spreadsheet parses -x^2 as (-x)^2."""

    def format_number(self, value: float) -> str:
        return super().format_number(value).upper()

    def format_call(self, operator: Operator, argument: str) -> str:
        return operator.excel.format(argument)

    def format_conditional(self, condition: str, if_true: str, if_false: str) -> str:
        return f"IF({condition}, {if_true}, {if_false})"

    def format_sqrt(self, base: str) -> str:
        return f"SQRT(ABS({base}))"

    def format_power(self, base: str, exponent: float) -> str:
        base = f"ABS({base})" if exponent % 1 else base
        return f"POWER({base}, {self.format_exponent(exponent)})"

    def format_clip(self, text: str, limits: Range) -> str:
        return f"MIN(MAX({text}, {self.format_number(limits[0])}), {self.format_number(limits[1])})"
