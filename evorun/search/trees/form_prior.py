"""The prior cost of an evolved formula's form, in deviance units, without that of its constants.

A cost is twice the negative log of a probability, so it also pays for the search's freedom to
choose among the many forms of that size.
"""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from evorun.models.expression.algebra import get_factors
from evorun.models.expression.expression_tree import (
    INPUT,
    POWER,
    SIGMA,
    ExpressionNode,
    evaluate_tree,
    is_linear,
    make_sum,
)
from evorun.models.expression.operators import LINEAR, OPERATORS
from evorun.search.trees.tuning_kernels import classify_exponent

UNLISTED_COST = 10.0  # of a form that is not linear, a power law, or one of `science_forms`
INTERCEPT_COST = 3.0  # of one beside a power law
LEAF_COST = 1.5
SUM_COST = 2.0  # of a sum inside a product
FUNCTION_COSTS = {"exp": 3.0, "log": 4.0, "sin": 8.0, "cos": 8.0}
OTHER_FUNCTION_COST = 9.0  # such as `tanh` and `bell`
NESTING_COST = 8.0  # of a function inside another
EXPONENT_COSTS = (2.0, 5.5, 9.0, 1.0)  # by kind; a real exponent also costs as a constant
DEGREE_COST = 1.0  # per unit of abs(exponent) above 2
UNOBSERVED_SHAPE_COST = 10.0  # as for a form that is not listed
MIN_PEAK_FLANK = 0.5  # in widths, on each side; the peak has lost a fifth of its height there


def is_power_law(tree: ExpressionNode) -> bool:
    """Return whether `tree` is one product of powers of inputs, with or without an intercept."""
    return len(tree.children) == 1 and all(f.kind == INPUT for f in get_factors(tree.children[0]))


def compute_form_cost(tree: ExpressionNode, input_count: int) -> float:
    leaf_cost = 2 * math.log(input_count)

    def compute_node_cost(node: ExpressionNode, is_nested: bool) -> float:
        if node.kind == INPUT:
            return leaf_cost
        cost = 0.0
        if node.kind == POWER:
            for exponent in (factor.weight for factor in node.children if factor.weight != 1):
                cost += EXPONENT_COSTS[classify_exponent(float(exponent))]
                cost += DEGREE_COST * min(max(abs(exponent) - 2, 0), 10)
        elif node.code != LINEAR:
            cost = FUNCTION_COSTS.get(OPERATORS[node.code].name, OTHER_FUNCTION_COST)
            cost, is_nested = cost + NESTING_COST * is_nested, True
        elif node is not tree:
            cost = SUM_COST
        return cost + sum(compute_node_cost(child, is_nested) for child in node.children)

    if is_linear(tree):
        return compute_node_cost(tree, False)
    if is_power_law(tree):
        # Each input is in the product or not, so their order needs no code.
        leaf_cost = min(leaf_cost, 2 * math.log(input_count / len(tree.list_inputs())) + 1)
        return compute_node_cost(tree, False) + INTERCEPT_COST * bool(tree.bias)
    leaf_cost += LEAF_COST
    return UNLISTED_COST + compute_node_cost(tree, False)


@np.errstate(all="ignore")
def compute_shape_cost(
    tree: ExpressionNode, columns: Mapping[int, np.ndarray], row_count: int
) -> float:
    """Return the cost of the peaks and waves of which the rows show only a part.

    Such a term acts as a flexible step, and it turns back beyond the rows without any evidence.
    """
    count = 0
    for node in tree.list_nodes():
        argument = node._replace(code=LINEAR)
        if _get_function_name(node) in ("sin", "cos") and not is_linear(argument):
            # A linear argument is exempt: it is an angle, which may have any range.
            count += np.ptp(evaluate_tree(argument, columns, row_count)) < 2 * np.pi
        for offset in _iter_peak_offsets(node):
            values = evaluate_tree(offset, columns, row_count)
            count += min(-values.min(), values.max()) < MIN_PEAK_FLANK
    return UNOBSERVED_SHAPE_COST * int(count)


def _iter_peak_offsets(node: ExpressionNode) -> Iterator[ExpressionNode]:
    """Yield `v` if `node` is exp(-v^2) or divides by 1 + v^2, where `v` has a fitted center."""
    name = _get_function_name(node)
    if name == "bell" and node.bias:
        yield node._replace(code=LINEAR)
    sums = [(node, -1.0)] if name == "exp" else []
    if node.kind == POWER:
        sums = [(f, f.bias) for f in node.children if f.is_sum and f.weight < 0 and f.bias]
    for parent, divisor in sums:
        match parent.children:
            case [ExpressionNode(children=[base]) as square] if square.kind == POWER:
                if base.weight == 2 and base.bias and (factor := square.weight / divisor) > 0:
                    yield make_sum(base.with_weight(math.sqrt(factor)))


def _get_function_name(node: ExpressionNode) -> str | None:
    return OPERATORS[node.code].name if node.kind == SIGMA else None
