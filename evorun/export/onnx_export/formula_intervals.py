"""The width that a formula adds to its intervals, for its constants, rival forms and clipping."""

import itertools
import math
from collections.abc import Callable

import numpy as np

from evorun.export.onnx_export import tensors as ops
from evorun.export.onnx_export.formulas import FUNCTIONS, TreeEvaluator
from evorun.export.onnx_export.tensors import Operand, Tensor, convert
from evorun.models.expression.estimates import (
    MAX_LOG_HALF_WIDTH,
    MAX_VARIANCE_RATIO,
    MIN_RIVAL_RATIO,
    Estimates,
)
from evorun.models.expression.expression_tree import (
    BIAS,
    INPUT,
    SIGMA,
    WEIGHT,
    ExpressionNode,
    from_genome,
)
from evorun.models.expression.operators import OPERATORS
from evorun.models.expression.tree_predictor import CLIPPED_MARGIN, TreePredictor

SIDES = np.array([-1.0, 1.0])  # of the lower and the upper bound
# By operator name: the derivative, given the net input and the output.
DERIVATIVES: dict[str, Callable[[Tensor, Tensor], Operand]] = {
    "linear": lambda v, y: 1.0,
    "sigmoid": lambda v, y: y * (1 - y),
    "threshold": lambda v, y: 0.0,
    "tanh": lambda v, y: 1 - y * y,
    "bell": lambda v, y: -2 * v * y,
    "exp": lambda v, y: y,
    "log": lambda v, y: v**-1,
    "sin": lambda v, y: FUNCTIONS["cos"](v),
    "cos": lambda v, y: -FUNCTIONS["sin"](v),
    "at_least_one": lambda v, y: ops.cast(v > 1),
    "atan": lambda v, y: (1 + v * v) ** -1,
}


def adjust_half_widths(
    predictor: TreePredictor, x: Tensor, point: Tensor, half_widths: Tensor
) -> Tensor:
    """Return the tensor of `predictor.adjust_half_widths`, shape (row_count, 2)."""
    limits = predictor.limits[0]
    clipped_margin = CLIPPED_MARGIN * (limits[1] - limits[0]) if limits else math.inf
    for estimates in predictor.estimates:
        widened = _widen_intervals(estimates, TreeEvaluator(predictor, x), point, half_widths)
        if limits and estimates.degrees_of_freedom is None:
            widened = ops.minimum(widened, half_widths + clipped_margin)
        half_widths = widened
    if not predictor.in_user_units or limits is None:
        return half_widths
    low, high = limits
    is_clipped = (point >= high) | (-point >= -low) if low else point >= high
    return half_widths + ops.where(is_clipped, clipped_margin, 0.0)


def _widen_intervals(
    estimates: Estimates, evaluator: TreeEvaluator, point: Tensor, half_widths: Tensor
) -> Tensor:
    if (noise := estimates.noise) is None:
        return half_widths
    deviation = noise.scale * ops.maximum(abs(point), noise.floor) ** noise.power
    ratio = evaluator.create_column(0.0)
    if estimates.covariance_factor.size:
        directions = _compute_jacobian(estimates, evaluator) @ estimates.covariance_factor
        variance = ops.reduce_columns(directions, "ReduceSumSquare")
        ratio = ops.fill_missing(variance / deviation**2, 0.0)
    for rival in evaluator.predictor.rivals:
        rival_point = convert(rival, evaluator.x)
        difference = rival_point - point
        if noise.is_lognormal:
            difference = point * ops.log(ops.maximum(rival_point / point, MIN_RIVAL_RATIO))
        distance = ops.maximum(SIDES * difference, 0.0) / (half_widths * deviation)
        ratio = ops.maximum(ratio, ops.fill_missing(distance**2, 0.0))
    half_widths *= (1 + ops.minimum(ratio, MAX_VARIANCE_RATIO)) ** 0.5
    if estimates.degrees_of_freedom is None:
        return half_widths
    if not noise.is_lognormal:
        return half_widths * deviation
    log_widths = ops.minimum(half_widths * noise.scale, MAX_LOG_HALF_WIDTH)
    signs = SIDES * ops.apply_elementwise("Sign", point)
    return abs(point * (ops.exp(signs * log_widths) - 1))


def _compute_jacobian(estimates: Estimates, evaluator: TreeEvaluator) -> Tensor:
    """Return the derivatives by the weights at `estimates.indices`, with 0 where not finite."""
    derivatives: dict[tuple[int, int], Tensor] = {}
    node_indices = itertools.count()  # in preorder

    def propagate_gradient(node: ExpressionNode, gradient: Tensor) -> int:
        """Record the derivatives below `node`, given that by its output. Return its index."""
        index = next(node_indices)
        if node.kind == INPUT:
            return index
        net = evaluator.compute_net(node)
        derivative = DERIVATIVES[OPERATORS[node.code].name]
        gradient *= derivative(net + node.bias, evaluator.compute_output(node))
        derivatives[index, BIAS] = gradient
        for child in node.children:
            output = evaluator.compute_output(child)
            if node.kind == SIGMA:
                by_weight, by_output = gradient * output, gradient * child.weight
            else:
                by_weight = gradient * net * FUNCTIONS["log"](output)
                by_output = gradient * child.weight * net / output
            derivatives[propagate_gradient(child, by_output), WEIGHT] = by_weight
        return index

    propagate_gradient(from_genome(estimates.nodes), evaluator.create_column(1.0))
    jacobian = ops.concatenate([derivatives[node, field] for node, field in estimates.indices])
    return ops.where(abs(jacobian) < math.inf, jacobian, 0.0)
