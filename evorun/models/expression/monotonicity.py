"""Proves that a tree is monotone on a box of inputs, by interval arithmetic on its derivative.

The proof is conservative: it may fail for a monotone tree, and never succeeds for another.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from evorun.models.expression.algebra import DomainError, InputRanges, Range, compute_bounds
from evorun.models.expression.expression_tree import INPUT, PI, SIGMA, ExpressionNode, make_product
from evorun.models.expression.operators import CODES, LINEAR, OPERATORS, TINY
from evorun.models.expression.tree_predictor import TreeInput

MAX_BISECTIONS = 8  # of the constrained input's range; x / (b + x) needs narrow intervals
JUMP_SLOPE = 1e100  # stands for the infinite slope of a step
# The net inputs at which an operator's derivative has an extremum. Others fail the proof.
INFLECTION_POINTS = {
    "sigmoid": [0.0],
    "tanh": [0.0],
    "atan": [0.0],
    "bell": [-(0.5**0.5), 0.5**0.5],
    "exp": [],
    "log": [],
    "at_least_one": [],
}


def is_monotone(
    tree: ExpressionNode,
    inputs: Sequence[TreeInput],
    directions: Mapping[int, int],
    ranges: InputRanges,
) -> bool:
    """Return True if `tree` provably obeys `directions` within `ranges`.

    `directions` is by feature index, and `ranges` by input code, in the inputs' scaled units.
    """
    if any(node.kind == PI for node in tree.list_nodes()):  # only preset `paper` has them
        return False
    codes = tree.list_inputs()
    box = {code: ranges[code] for code in codes}
    for feature, direction in directions.items():
        scales = {
            code: inputs[code].scale
            for code in codes
            if inputs[code].feature_index == feature and inputs[code].level is None
        }
        if scales and not _prove_direction(tree, box, scales, direction, MAX_BISECTIONS):
            return False
    return True


def _prove_direction(
    tree: ExpressionNode,
    box: dict[int, Range],
    scales: dict[int, float],
    direction: int,
    depth: int,
) -> bool:
    """`scales` holds the divisor of each input that reads the constrained feature."""
    try:
        slope = _bound_slope(tree, box, {code: direction / scale for code, scale in scales.items()})
    except ArithmeticError:
        return False
    low, high = slope or (0.0, 0.0)
    if low >= 0 or high <= 0 or not depth:
        return low >= 0
    for is_upper in (True, False):
        half = dict(box)
        for code, scale in scales.items():
            start, stop = box[code]
            middle = (start + stop) / 2
            half[code] = (middle, stop) if is_upper == (scale > 0) else (start, middle)
        if not _prove_direction(tree, half, scales, direction, depth - 1):
            return False
    return True


def _bound_slope(
    node: ExpressionNode, box: dict[int, Range], slopes: dict[int, float]
) -> Range | None:
    """Return the range of the derivative, or None if `node` reads no input in `slopes`."""
    if node.kind == INPUT:
        return (slopes[node.code],) * 2 if node.code in slopes else None
    terms = []
    for index, child in enumerate(node.children):
        if (slope := _bound_slope(child, box, slopes)) is None:
            continue
        slope = _multiply_ranges(slope, (child.weight, child.weight))
        if node.kind != SIGMA:
            others = make_product(*node.children[:index], *node.children[index + 1 :])
            slope = _multiply_ranges(slope, compute_bounds(others, box))
            slope = _multiply_ranges(slope, _bound_lowered_power(child, box))
        terms.append(slope)
    if not terms:
        return None
    total = sum(low for low, _ in terms), sum(high for _, high in terms)
    if node.code == LINEAR:
        return total
    net = compute_bounds(node._replace(code=LINEAR), box)
    return _multiply_ranges(total, _bound_derivative(node.code, *net))


def _bound_lowered_power(factor: ExpressionNode, box: dict[int, Range]) -> Range:
    """Return the range of `factor`'s value to the power of its exponent minus 1."""
    if factor.weight == 1:
        return 1.0, 1.0
    low, high = compute_bounds(factor, box)
    if low == 0 < factor.weight < 1:  # a root is steep at 0, but has no pole
        low, high = TINY, max(high, TINY)
    power = make_product(ExpressionNode(INPUT, 0, factor.weight - 1))
    return compute_bounds(power, [(low, high)])


def _bound_derivative(code: int, low: float, high: float) -> Range:
    operator = OPERATORS[code]
    match operator.name:
        case "sin":
            return OPERATORS[CODES["cos"]].compute_range(low, high)
        case "cos":
            return _multiply_ranges(OPERATORS[CODES["sin"]].compute_range(low, high), (-1, -1))
        case "threshold":
            return 0.0, JUMP_SLOPE
    if operator.name not in INFLECTION_POINTS or low <= operator.domain_min:
        raise DomainError
    points = np.clip([low, high, *INFLECTION_POINTS[operator.name]], low, high)
    with np.errstate(all="ignore"):
        values = operator.derivative(points, operator.function(points))
    return float(values.min()), float(values.max())


def _multiply_ranges(first: Range, second: Range) -> Range:
    corners = [a * b for a in first for b in second]
    if not math.isfinite(sum(corners)):
        raise DomainError
    return min(corners), max(corners)
