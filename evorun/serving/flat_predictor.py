"""Runs a predictor's expression graph, that of the ONNX export, as a flat list of NumPy calls.

For a few rows, time is mostly overhead per call. The graph merges a member's fits and has no nested
objects, so it needs a fraction of the calls of `predict`.
"""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from evorun.export.onnx_export import tensors as ops
from evorun.export.onnx_export.tensors import Tensor, convert
from evorun.serving.compiled_trees import CompiledTrees


def _compute_softmax(x: np.ndarray, axis: int) -> np.ndarray:
    exponentials = np.exp(x - np.maximum.reduce(x, axis, keepdims=True))
    return exponentials / np.add.reduce(exponentials, axis, keepdims=True)


def _find_smallest(x: np.ndarray, count: np.ndarray, largest: int) -> tuple[np.ndarray, np.ndarray]:
    rows = np.arange(len(x))[:, None]
    indices = x.argpartition(count[0] - 1, 1)[:, : count[0]]
    indices = indices[rows, x[rows, indices].argsort(1)]
    return x[rows, indices], indices


def _reduce_axis(
    function: Callable[..., np.ndarray], x: np.ndarray, axes: np.ndarray, keepdims: int = 1
) -> np.ndarray:
    return function(x, axis=int(axes[0]), keepdims=bool(keepdims))


def _create_encoder(
    keys_tensor: np.ndarray, values_tensor: np.ndarray, default_tensor: np.ndarray
) -> Callable[[np.ndarray], np.ndarray]:
    order = np.argsort(keys_tensor)  # NaN is last, also for `searchsorted`
    keys, values = keys_tensor[order], values_tensor[order]

    def map_values(x: np.ndarray) -> np.ndarray:
        indices = np.minimum(keys.searchsorted(x), len(keys) - 1)
        nearest = keys[indices]
        is_match = (nearest == x) | (np.isnan(nearest) & np.isnan(x))
        return np.where(is_match, values[indices], default_tensor)

    return map_values


# By ONNX operator: a function of its inputs, and of its attributes as keywords.
OPERATORS: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "Atan": np.arctan,
    "Cast": lambda x, to: x.astype(to),
    "Clip": np.ndarray.clip,
    "Concat": lambda *blocks, axis: np.concatenate(blocks, axis),
    "CumSum": lambda x, axis: x.cumsum(int(axis)),
    "Div": np.divide,
    "Equal": np.equal,
    "Exp": np.exp,
    "Expand": lambda values, shape: np.full(shape, values),
    "Gather": lambda x, indices, axis=0: x.take(indices, axis),
    "GatherElements": np.take_along_axis,
    "Greater": np.greater,
    "Identity": np.asarray,
    "IsNaN": np.isnan,
    "Less": np.less,
    "Log": np.log,
    "MatMul": np.matmul,
    "Max": np.maximum,
    "Min": np.minimum,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Pow": np.power,
    "Reciprocal": np.reciprocal,
    "ReduceL1": partial(_reduce_axis, lambda x, **options: np.add.reduce(np.abs(x), **options)),
    "ReduceL2": partial(_reduce_axis, np.linalg.vector_norm),
    "ReduceMax": partial(_reduce_axis, np.maximum.reduce),
    "ReduceMean": partial(_reduce_axis, np.mean),
    "ReduceSum": partial(_reduce_axis, np.add.reduce),
    "ReduceSumSquare": partial(_reduce_axis, lambda x, **options: np.add.reduce(x * x, **options)),
    "Relu": partial(np.maximum, 0.0),
    "Reshape": np.ndarray.reshape,
    "Shape": lambda x, start=0, end=None: np.array(x.shape[start:end]),
    "Sign": np.sign,
    "Sin": np.sin,
    "Slice": lambda x, starts, ends, axes: x[:, starts[0] : ends[0]],
    "Softmax": _compute_softmax,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Tanh": np.tanh,
    "TopK": _find_smallest,
    "Unsqueeze": lambda x, axes: np.expand_dims(x, int(axes[0])),
    "Where": np.where,
}


class FlatPredictor:
    """Computes `predictor.predict(x)` for a few rows, up to rounding."""

    def __init__(self, predictor: object, feature_count: int, is_float32: bool) -> None:
        x = Tensor(ops.INPUT, (), {}, feature_count, is_float32=is_float32)
        slots = {x.key: 0}
        self.constants: list[Any] = [None]  # by slot
        self.steps: list[tuple[Callable[..., Any], list[int], int]] = []
        output = convert(predictor, x)
        for tensor in ops.iter_tensors([output], {x.key}, _get_inputs):
            if tensor.operator == ops.SECOND_OUTPUT:
                slots[tensor.key] = slots[tensor.inputs[0].key] + 1
                continue
            slot = slots[tensor.key] = len(self.constants)
            inputs = [slots[source.key] for source in _get_inputs(tensor)]
            if tensor.operator == ops.CONSTANT:
                self.constants.append(np.array(tensor.attributes["value"], order="C"))
            elif tensor.operator == "TopK":  # the pair, which is then unpacked into two slots
                self.steps += [(_bind_operator(tensor), inputs, slot)]
                self.steps += [(itemgetter(index), [slot], slot + index) for index in (1, 0)]
                self.constants += [None, None]
            else:
                self.steps.append((_bind_operator(tensor), inputs, slot))
                self.constants.append(None)
        self.output_slot = slots[output.key]

    @np.errstate(all="ignore")
    def predict(self, x: np.ndarray) -> np.ndarray:
        values = self.constants.copy()
        values[0] = x.astype(float)
        for function, inputs, slot in self.steps:
            values[slot] = function(*[values[index] for index in inputs])
        return values[self.output_slot]


def _get_inputs(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.inputs[:1] if tensor.operator == ops.SHORTCUT else tensor.inputs


def _bind_operator(tensor: Tensor) -> Callable[..., Any]:
    """Return a function of the operator's inputs."""
    attributes = tensor.attributes
    match tensor.operator:
        case "TreeEnsemble":
            return CompiledTrees(attributes)
        case "LabelEncoder":
            return _create_encoder(**attributes)
        case ops.SHORTCUT:  # a first call builds its index, which would stall a request
            attributes["function"](np.zeros((attributes["warm_up_rows"], tensor.inputs[0].width)))
            return attributes["function"]
        case ops.REFUSAL:
            return attributes["function"]
    function = OPERATORS[tensor.operator]
    return partial(function, **attributes) if attributes else function
