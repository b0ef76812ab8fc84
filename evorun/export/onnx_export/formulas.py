"""The converter of neural trees."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import numpy as np

from evorun.export.onnx_export import tensors as ops
from evorun.export.onnx_export.tensors import Tensor, convert
from evorun.models.expression.expression_tree import INPUT, MAX_OUTPUT, POWER, SIGMA, ExpressionNode
from evorun.models.expression.operators import OPERATORS, TINY
from evorun.models.expression.tree_predictor import (
    MAX_EXPORTED_UNITS,
    MISSING_LEVEL,
    TreeInput,
    TreePredictor,
)

MAX_ATAN_ARGUMENT = 1e30  # finite in float32


def _compute_sin(v: Tensor) -> Tensor:
    return ops.apply_elementwise("Sin", v)


def _compute_cos(v: Tensor) -> Tensor:
    """Older runtimes have no float64 `Cos`."""
    return 1 - 2 * _compute_sin(0.5 * v) ** 2


def _compute_atan(v: Tensor) -> Tensor:
    """Refine the float32 `Atan`, the only one in onnxruntime, by the tangent of its error."""
    v = ops.clip(v, -MAX_ATAN_ARGUMENT, MAX_ATAN_ARGUMENT)
    angle = ops.cast(ops.apply_elementwise("Atan", ops.cast(v, np.float32)))
    sine, cosine = _compute_sin(angle), _compute_cos(angle)
    return angle + (v * cosine - sine) / (cosine + v * sine)


FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "linear": lambda v: v,
    "sigmoid": lambda v: 0.5 + 0.5 * ops.apply_elementwise("Tanh", 0.5 * v),
    "threshold": lambda v: ops.where(v > 0, 1.0, -1.0),
    "tanh": lambda v: ops.apply_elementwise("Tanh", v),
    "bell": lambda v: ops.exp(-(v * v)),
    "exp": ops.exp,
    "log": lambda v: ops.log(ops.maximum(abs(v), TINY)),
    "sin": _compute_sin,
    "cos": _compute_cos,
    "at_least_one": lambda v: ops.maximum(v, 1.0),
    "atan": _compute_atan,
}


@convert.register
def convert_tree_predictor(predictor: TreePredictor, x: Tensor) -> Tensor:
    outputs = TreeEvaluator(predictor, x).compute_outputs(predictor.roots)
    if any(predictor.limits):
        limits = np.array([limits or (-math.inf, math.inf) for limits in predictor.limits])
        outputs = ops.clip(outputs, *limits.T)
    if not predictor.class_count:
        return outputs * predictor.scale + predictor.center
    log_odds = outputs @ np.array([[-1.0, 1.0]]) if predictor.class_count == 2 else outputs
    return ops.normalize_rows((1 + ops.exp(-log_odds)) ** -1)


def convert_tree_units(predictor: TreePredictor, x: Tensor) -> Tensor:
    """Return the tensor of `predictor.predict_units(x)`."""
    units = [node for root in predictor.roots for node in root.list_nodes()[1:] if node.children]
    if not units:
        return ops.select_columns(x, [])
    return TreeEvaluator(predictor, x).compute_outputs(units[:MAX_EXPORTED_UNITS])


@convert.register
def convert_tree_input(tree_input: TreeInput, x: Tensor) -> Tensor:
    values = ops.select_columns(x, [tree_input.feature_index])
    if tree_input.level == MISSING_LEVEL:
        values = ops.cast(ops.is_nan(values))
    elif tree_input.level is not None:
        values = ops.cast(ops.is_equal(values, tree_input.level))
    elif tree_input.effects is not None:
        values = ops.look_up_levels(values, tree_input.effects[:, None])
    else:
        values = ops.fill_missing(values, tree_input.fill_value)
    if tree_input.low is not None and tree_input.high is not None:
        values = ops.clip(values, tree_input.low, tree_input.high)
    return (values - tree_input.center) / tree_input.scale


@dataclass(frozen=True)
class TreeEvaluator:
    """Evaluates trees whose leaves index `predictor.inputs`, on the features `x`."""

    predictor: TreePredictor
    x: Tensor

    def compute_outputs(self, trees: list[ExpressionNode]) -> Tensor:
        """Return a finite column for each of `trees`."""
        outputs = ops.concatenate(list(map(self.compute_output, trees)))
        return ops.clip(ops.fill_missing(outputs, 0.0), -MAX_OUTPUT, MAX_OUTPUT)

    def compute_output(self, node: ExpressionNode) -> Tensor:
        if node.kind == INPUT:
            return convert(self.predictor.inputs[node.code], self.x)
        return FUNCTIONS[OPERATORS[node.code].name](self.compute_net(node) + node.bias)

    def compute_net(self, unit: ExpressionNode) -> Tensor:
        """Return the sum or the product of the children, without the bias."""
        if not unit.children:
            return self.create_column(float(unit.kind != SIGMA))
        apply_weight = _compute_power if unit.kind == POWER else operator.mul
        terms = (apply_weight(self.compute_output(child), child.weight) for child in unit.children)
        return reduce(operator.add if unit.kind == SIGMA else operator.mul, terms)

    def create_column(self, value: float) -> Tensor:
        return ops.fill_rows(self.x, [value])


def _compute_power(base: Tensor, exponent: float) -> Tensor:
    if exponent % 1:
        return abs(base) ** exponent
    if exponent < 0 and exponent % 2:  # `predict` adds a bias to each unit, which turns -0 into 0
        return ops.where(ops.is_equal(base, 0.0), math.inf, base**exponent)
    return base**exponent
