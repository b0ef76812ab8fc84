"""Symbolic simplification and interval arithmetic for trees.

In normal form the root is a linear sum. A sum's terms are inputs, functions and products, and a
product's factors are inputs, functions and sums. Like terms and like factors are merged, and one
coefficient is factored out of each nested sum, so no constant is redundant.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache

import numpy as np

from evorun.models.expression.expression_tree import (
    INPUT,
    PI,
    POWER,
    SIGMA,
    ExpressionNode,
    make_leaf,
    make_product,
    make_sum,
)
from evorun.models.expression.operators import EXP, LINEAR, LOG, OPERATORS

Factors = tuple[ExpressionNode, ...]  # each with its exponent as its weight
Terms = dict[Factors, float]  # each product's coefficient; () is the constant
PivotRule = Callable[[Terms], float]  # selects the coefficient to factor out of a sum
Range = tuple[float, float]
InputRanges = Sequence[Range] | Mapping[int, Range]  # by input code

MAX_EXPANDED_POWER = 4
MAX_EXP_BIAS = 30.0  # a larger constant stays inside exp, since as a factor it could overflow


class DomainError(ArithmeticError):
    """A tree has a pole, or leaves an operator's domain, within its inputs' ranges."""


def get_largest_pivot(terms: Terms) -> float:
    """For the search, whose inputs are scaled: no weight in a nested sum then exceeds 1."""
    return max(terms.values(), key=abs)


def get_display_pivot(terms: Terms) -> float:
    """For printing: gives (x - 3) instead of (1 - 0.333 * x), and prefers (1 - v / c)."""
    for factors, coefficient in terms.items():
        if len(factors) == 1 and factors[0].kind == INPUT and factors[0].weight == 1:
            return coefficient
    return terms.get(()) or next(iter(terms.values()))


def get_constant_pivot(terms: Terms) -> float:
    """Gives (1 + k * x), which keeps the coefficients of a - a / (1 + k * x) equal."""
    return terms.get(()) or get_largest_pivot(terms)


def factor_equal_terms(tree: ExpressionNode) -> ExpressionNode:
    """Rewrite a - a * v as a * (1 - v), if all terms of the root have one coefficient.

    The result is not in normal form, but it has one constant in place of several.
    """
    weights = [*([tree.bias] if tree.bias else []), *(term.weight for term in tree.children)]
    if len(weights) < 2 or not all(
        math.isclose(abs(w), abs(weights[0]), rel_tol=1e-13) for w in weights
    ):
        return tree
    common = tree.bias or max(weights)
    if abs(common) == 1:
        return tree
    terms = (term.with_weight(math.copysign(1, term.weight / common)) for term in tree.children)
    return make_sum(make_product(make_sum(*terms, bias=float(bool(tree.bias))), weight=common))


def expand_shifted_powers(node: ExpressionNode) -> ExpressionNode:
    """Expand each term (x + c) ** n, for an integer n above 1, into powers of x."""
    node = node.with_children(map(expand_shifted_powers, node.children))
    if node.kind != POWER or len(node.children) != 1:
        return node
    (base,) = node.children
    is_shift = base.is_sum and [child.kind for child in base.children] == [INPUT]
    if not is_shift or base.weight not in range(2, MAX_EXPANDED_POWER + 1):
        return node
    degree, x = int(base.weight), make_sum(*base.children)
    terms = (
        make_product(x.with_weight(k), weight=math.comb(degree, k) * base.bias ** (degree - k))
        for k in range(degree + 1)
    )
    return make_sum(*terms, weight=node.weight)


def simplify_tree(tree: ExpressionNode, pivot: PivotRule = get_largest_pivot) -> ExpressionNode:
    return _build_sum(_expand_node(tree, pivot))


def substitute_inputs(
    tree: ExpressionNode, subtrees: Mapping[int, ExpressionNode]
) -> ExpressionNode:
    """Return `tree` with each input in `subtrees` replaced by its subtree."""
    if tree.kind == INPUT:
        return subtrees[tree.code].with_weight(tree.weight) if tree.code in subtrees else tree
    return tree.with_children(substitute_inputs(child, subtrees) for child in tree.children)


def get_factors(term: ExpressionNode) -> Factors:
    return term.children if term.kind == POWER else (term.with_weight(1.0),)


_make_cached_leaf = cache(make_leaf)  # this module dominates the search's time outside the kernels


def _build_sum(terms: Terms, code: int = LINEAR, divisor: float = 1.0) -> ExpressionNode:
    children = []
    for factors, coefficient in terms.items():
        if factors:
            is_single = len(factors) == 1 and factors[0].weight == 1
            term = factors[0] if is_single else make_product(*factors)
            children.append(term.with_weight(coefficient / divisor))
    return make_sum(*children, bias=terms.get((), 0.0) / divisor, code=code)


def _add_terms(terms: Terms, other: Terms, factor: float) -> None:
    for factors, coefficient in other.items():
        terms[factors] = terms.get(factors, 0.0) + factor * coefficient


def _expand_node(node: ExpressionNode, pivot: PivotRule) -> Terms:
    """Return the terms of a node's output, without its edge weight."""
    if node.kind == INPUT:
        return {(_make_cached_leaf(node.code),): 1.0}
    terms: Terms = {}
    if node.kind == SIGMA:
        for child in node.children:
            _add_terms(terms, _expand_node(child, pivot), child.weight)
    elif node.kind == PI:
        parts = [(child, 1.0) for child in node.children]
        coefficient = math.prod(child.weight for child in node.children)
        _add_terms(terms, _expand_factors(parts, pivot), coefficient)
    else:
        terms = _expand_factors([(child, child.weight) for child in node.children], pivot)
    if node.bias:
        terms[()] = terms.get((), 0.0) + node.bias
    if not math.isfinite(sum(terms.values())):
        raise DomainError
    terms = {factors: coefficient for factors, coefficient in terms.items() if coefficient}
    return terms if node.code == LINEAR else _apply_operator(node.code, terms, pivot)


def _expand_factors(parts: list[tuple[ExpressionNode, float]], pivot: PivotRule) -> Terms:
    """Return the terms of the product of (node, exponent) pairs."""
    coefficient = 1.0
    exponents: dict[ExpressionNode, float] = {}
    for node, exponent in parts:
        if node.kind == INPUT:
            base = _make_cached_leaf(node.code)
            exponents[base] = exponents.get(base, 0.0) + exponent
            continue
        if not exponent:
            continue
        terms = _expand_node(node, pivot)
        if not terms:
            return {}
        scale = pivot(terms) if exponent % 1 == 0 else abs(pivot(terms))
        coefficient *= scale**exponent
        factors = next(iter(terms))
        if len(terms) > 1 or terms[factors] != scale or _takes_magnitude(factors, exponent):
            factors = (_build_sum(terms, divisor=scale),)
        for factor in factors:
            base = factor.with_weight(1.0)
            exponents[base] = exponents.get(base, 0.0) + factor.weight * exponent
    exponents = {base: p for base, value in exponents.items() if (p := _round_exponent(value))}

    exponentials = [base for base in exponents if base.kind == SIGMA and base.code == EXP]
    if len(exponentials) > 1 or (exponentials and exponents[exponentials[0]] != 1):
        rates = [base._replace(code=LINEAR, weight=exponents.pop(base)) for base in exponentials]
        merged = [(make_sum(bias=coefficient), 1.0), (make_sum(*rates, code=EXP), 1.0)]
        return _expand_factors([*merged, *exponents.items()], pivot)

    factors = tuple(sorted(base.with_weight(exponent) for base, exponent in exponents.items()))
    if len(factors) == 1 and factors[0].is_sum and factors[0].weight == 1:
        return {key: coefficient * value for key, value in _expand_node(factors[0], pivot).items()}
    return {factors: coefficient}


def _takes_magnitude(factors: Factors, exponent: float) -> bool:
    """Whether the power is like (sin(v)^2)^0.5, which merged exponents would give a sign."""
    return any(
        f.kind != INPUT and f.weight % 2 == 0 and f.weight * exponent % 2 == 1 for f in factors
    )


def _round_exponent(exponent: float) -> float:
    """Remove rounding error from sums of halves, thirds and quarters."""
    if exponent % 1 == 0:
        return exponent
    if not math.isfinite(exponent):
        raise DomainError
    twelfths = round(12 * exponent)
    return twelfths / 12 if abs(12 * exponent - twelfths) < 1e-11 else exponent


def _is_logarithm(factors: Factors) -> bool:
    first, *others = factors
    return not others and (first.kind, first.code, first.weight) == (SIGMA, LOG, 1)


def _apply_operator(code: int, terms: Terms, pivot: PivotRule) -> Terms:
    operator = OPERATORS[code]
    bias = terms.pop((), 0.0)
    if not terms:
        with np.errstate(all="ignore"):
            return {(): float(operator.function(np.float64(bias)))}
    if code == EXP and (logarithm := next(filter(_is_logarithm, terms), None)):
        base = logarithm[0]._replace(code=LINEAR, weight=terms.pop(logarithm))
        return _expand_node(make_product(base, _build_sum(terms, code)._replace(bias=bias)), pivot)
    if code == EXP and abs(bias) < MAX_EXP_BIAS:
        return {(_build_sum(terms, code),): math.exp(bias)}
    sign = 1.0
    if operator.extrema is not None and operator.is_periodic:
        half_periods = round(bias / operator.extrema[1])
        bias -= half_periods * operator.extrema[1]
        sign = -1.0 if half_periods % 2 else 1.0
    inner_sign = -1.0 if operator.parity and pivot(terms) < 0 else 1.0
    if bias:
        terms[()] = bias
    if code == LOG:
        scale = abs(pivot(terms))
        return {(_build_sum(terms, code, scale),): 1.0, (): math.log(scale)}
    sign *= inner_sign if operator.parity < 0 else 1.0
    return {(_build_sum(terms, code, inner_sign),): sign}


def compute_bounds(node: ExpressionNode, ranges: InputRanges) -> Range:
    """Return the output range of a tree without pi units. Raises ArithmeticError at a pole."""
    if node.kind == INPUT:
        return ranges[node.code]
    low = high = 0.0 if node.kind == SIGMA else 1.0
    for child in node.children:
        child_low, child_high = compute_bounds(child, ranges)
        if node.kind == SIGMA:
            child_low, child_high = child_low * child.weight, child_high * child.weight
            low += child_low if child_low < child_high else child_high
            high += child_high if child_low < child_high else child_low
        else:
            if child.weight != 1:
                child_low, child_high = _compute_power_bounds(child_low, child_high, child.weight)
            corners = (low * child_low, low * child_high, high * child_low, high * child_high)
            low, high = min(corners), max(corners)
    low += node.bias
    high += node.bias
    if not math.isfinite(high - low):
        raise DomainError
    if node.code == LINEAR:
        return low, high
    if low <= OPERATORS[node.code].domain_min:
        raise DomainError
    with np.errstate(over="ignore"):
        return OPERATORS[node.code].compute_range(low, high)


def _compute_power_bounds(low: float, high: float, exponent: float) -> Range:
    if (exponent < 0 and low <= 0 <= high) or (exponent % 1 and low < 0):
        raise DomainError
    ends = [low**exponent, high**exponent]
    if low < 0 < high:
        ends.append(0.0)
    return min(ends), max(ends)


def is_defined(tree: ExpressionNode, ranges: InputRanges) -> bool:
    try:
        compute_bounds(tree, ranges)
    except ArithmeticError:
        return False
    return True
