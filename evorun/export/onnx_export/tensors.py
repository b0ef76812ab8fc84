"""An expression graph of ONNX operators, with NumPy's arithmetic syntax.

Unless stated otherwise, a tensor is float64 and has the shape (row_count, width). Tensors with the
same `key` have the same value, and are written once. One that no output needs is not written.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import singledispatch
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from evorun.errors import InputError

type Operand = Tensor | np.ndarray | float

# Nodes that are not operators.
INPUT = "input"  # of the model or of a subgraph
CONSTANT = "constant"
SECOND_OUTPUT = "second_output"  # of its input's operator
SHORTCUT = "shortcut"  # its second input, which its attribute `function` computes from its first
REFUSAL = "refusal"  # raises its attribute `error` if an output needs it


@dataclass(eq=False, repr=False)
class Tensor:
    operator: str
    inputs: tuple[Tensor, ...]
    attributes: dict[str, Any]
    width: int  # the length of the last axis
    is_rowwise: bool = False  # the operator accepts more leading axes
    is_float32: bool = False  # `predict` holds these values in float32
    key: bytes = field(init=False)

    __array_ufunc__ = None  # makes `array * tensor` call `__rmul__`

    def __post_init__(self) -> None:
        digest = hashlib.blake2b(self.operator.encode())
        for part in (*self.inputs, *self.attributes.keys(), *self.attributes.values()):
            digest.update(_to_bytes(part))
        self.key = digest.digest()

    def __add__(self, other: Operand) -> Tensor:
        return self if _is_neutral(other, 0, self) else apply_elementwise("Add", self, other)

    def __sub__(self, other: Operand) -> Tensor:
        return self if _is_neutral(other, 0, self) else apply_elementwise("Sub", self, other)

    def __rsub__(self, other: Operand) -> Tensor:
        return apply_elementwise("Sub", other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return self if _is_neutral(other, 1, self) else apply_elementwise("Mul", self, other)

    def __truediv__(self, other: Operand) -> Tensor:
        return self if _is_neutral(other, 1, self) else apply_elementwise("Div", self, other)

    def __neg__(self) -> Tensor:
        return apply_elementwise("Neg", self)

    def __abs__(self) -> Tensor:
        return apply_elementwise("Abs", self)

    def __pow__(self, exponent: float) -> Tensor:
        if exponent in (1, 2):
            return self if exponent == 1 else self * self
        if name := {0.5: "Sqrt", -1.0: "Reciprocal"}.get(exponent):
            return apply_elementwise(name, self)
        return apply_elementwise("Pow", self, exponent)

    def __matmul__(self, matrix: np.ndarray) -> Tensor:
        if not matrix.size:
            return fill_rows(self, np.zeros(matrix.shape[1]))
        return Tensor("MatMul", (self, to_tensor(matrix)), {}, matrix.shape[1], is_rowwise=True)

    def __lt__(self, other: Operand) -> Tensor:  # type: ignore[misc]
        return apply_elementwise("Less", self, other)

    def __gt__(self, other: Operand) -> Tensor:  # type: ignore[misc]
        return apply_elementwise("Greater", self, other)

    def __ge__(self, other: Operand) -> Tensor:
        return apply_elementwise("GreaterOrEqual", self, other)

    def __and__(self, other: Tensor) -> Tensor:
        return apply_elementwise("And", self, other)

    def __or__(self, other: Tensor) -> Tensor:
        return apply_elementwise("Or", self, other)

    __radd__ = __add__
    __rmul__ = __mul__


class Subgraph(NamedTuple):
    """The body of `If` or `Scan`. It may read any tensor that the operator's inputs depend on."""

    inputs: tuple[Tensor, ...]
    output: Tensor


@singledispatch
def convert(step: object, x: Tensor) -> Tensor:
    """Return the tensor of `step.transform(x)` or `step.predict(x)`, for a saved class."""
    message = f"a model with a {type(step).__name__} cannot be exported to ONNX. Use `evorun serve`"
    raise InputError(message, code="unsupported_onnx_model")


def _to_bytes(value: Any) -> bytes:
    if isinstance(value, Tensor | Subgraph):
        return value.key if isinstance(value, Tensor) else value.output.key
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return f"{value.dtype}{value.shape}".encode() + value.tobytes()
    return f"{value.tolist() if isinstance(value, np.ndarray) else value!r},".encode()


def _is_neutral(operand: Operand, neutral: float, other: Tensor) -> bool:
    if isinstance(operand, Tensor) or np.ndim(operand) > 1 or np.size(operand) > other.width:
        return False
    return not other.is_float32 and bool(np.all(operand == neutral))


def create_constant(values: Any, dtype: Any = None) -> Tensor:
    array = np.asarray(values, dtype)
    return Tensor(CONSTANT, (), {"value": array}, array.shape[-1] if array.ndim else 1)


def to_tensor(operand: Operand) -> Tensor:
    return operand if isinstance(operand, Tensor) else create_constant(operand, float)


def create_integers(values: Any) -> Tensor:
    return create_constant(values, np.int64)


def apply_operator(operator: str, *inputs: Tensor, width: int = 1, **attributes: Any) -> Tensor:
    return Tensor(operator, inputs, attributes, width)


def apply_elementwise(operator: str, *operands: Operand, **attributes: Any) -> Tensor:
    inputs = tuple(map(to_tensor, operands))
    (width,) = np.broadcast_shapes(*(tensor.width for tensor in inputs))
    return Tensor(operator, inputs, attributes, width, is_rowwise=True)


def iter_tensors(
    outputs: Sequence[Tensor],
    known: Any = (),
    get_inputs: Callable[[Tensor], Sequence[Tensor]] = attrgetter("inputs"),
) -> Iterator[Tensor]:
    """Yield `outputs` and their dependencies in topological order, except the keys in `known`."""
    visited = set()
    pending = [(tensor, False) for tensor in reversed(outputs)]
    while pending:
        tensor, has_inputs = pending.pop()
        if has_inputs:
            yield tensor
        elif tensor.key not in visited and tensor.key not in known:
            visited.add(tensor.key)
            pending += [
                (tensor, True),
                *((source, False) for source in reversed(get_inputs(tensor))),
            ]


def cast(x: Tensor, dtype: Any = float) -> Tensor:
    return apply_elementwise("Cast", x, to=np.dtype(dtype))


def round_to_float32(x: Tensor) -> Tensor:
    if x.is_float32:
        return x
    rounded = cast(cast(x, np.float32))
    rounded.is_float32 = True
    return rounded


def match_precision(x: Tensor, reference: Tensor) -> Tensor:
    """Round `x` as `x.astype(reference.dtype)` does in `predict`."""
    return round_to_float32(x) if reference.is_float32 else x


def where(condition: Tensor, if_true: Operand, if_false: Operand) -> Tensor:
    return apply_elementwise("Where", condition, if_true, if_false)


def is_nan(x: Tensor) -> Tensor:
    return apply_elementwise("IsNaN", x)


def is_equal(x: Tensor, other: Operand) -> Tensor:
    return apply_elementwise("Equal", x, other)


def fill_missing(x: Tensor, values: Operand) -> Tensor:
    return where(is_nan(x), values, x)


def maximum(x: Tensor, other: Operand) -> Tensor:
    return apply_elementwise("Max", x, other)


def minimum(x: Tensor, other: Operand) -> Tensor:
    return apply_elementwise("Min", x, other)


def clip(x: Tensor, low: Operand, high: Operand) -> Tensor:
    return minimum(maximum(x, low), high)


def exp(x: Tensor) -> Tensor:
    return apply_elementwise("Exp", x)


def log(x: Tensor) -> Tensor:
    return apply_elementwise("Log", x)


def floor(x: Tensor) -> Tensor:
    return apply_elementwise("Floor", x)


def softmax(x: Tensor) -> Tensor:
    return apply_elementwise("Softmax", x, axis=-1)


def reduce_columns(x: Tensor, operator: str = "ReduceSum") -> Tensor:
    """Reduce the last axis to a length of 1."""
    return Tensor(operator, (x, create_integers([-1])), {}, 1, is_rowwise=True)


def reduce_axis(x: Tensor, axis: int, operator: str = "ReduceSum") -> Tensor:
    """Remove `axis`, which is not the last."""
    return apply_operator(operator, x, create_integers([axis]), width=x.width, keepdims=0)


def normalize_rows(x: Tensor) -> Tensor:
    return x / reduce_columns(x)


def reshape(x: Tensor, *shape: int) -> Tensor:
    """At most one length in `shape` is -1, for the rows."""
    return apply_operator("Reshape", x, create_integers(shape), width=max(shape[-1], 1))


def fill_rows(reference: Tensor, values: Any) -> Tensor:
    """Return the vector `values` for each row of `reference`."""
    while reference.operator in ("Gather", "Concat") and reference.is_rowwise:
        reference = reference.inputs[0]  # which does not depend on a refused block after it
    row_count = apply_operator("Shape", reference, end=1)
    shape = apply_operator("Concat", row_count, create_integers([len(values)]), axis=0)
    return apply_operator("Expand", to_tensor(values), shape, width=len(values))


def concatenate(blocks: Sequence[Tensor]) -> Tensor:
    """Join the columns of `blocks`."""
    parts = tuple(block for block in blocks if block.width) or (blocks[0],)
    if len(parts) == 1:
        return parts[0]
    width, is_float32 = sum(part.width for part in parts), all(part.is_float32 for part in parts)
    return Tensor("Concat", parts, {"axis": -1}, width, is_rowwise=True, is_float32=is_float32)


def select_columns(x: Tensor, columns: Any) -> Tensor:
    """Return `x[:, columns]`. The result depends only on the joined blocks that it reads."""
    indices = np.arange(x.width)[np.asarray(columns, np.int64)]
    if np.array_equal(indices, np.arange(x.width)):
        return x
    if x.operator == "Gather" and x.is_rowwise:
        return select_columns(x.inputs[0], x.inputs[1].attributes["value"][indices])
    if x.operator == "Concat" and len(indices):
        owners = np.repeat(np.arange(len(x.inputs)), [block.width for block in x.inputs])
        is_kept = np.isin(owners, owners[indices])
        if not is_kept.all():
            blocks = concatenate([x.inputs[index] for index in np.unique(owners[indices])])
            return select_columns(blocks, (is_kept.cumsum() - 1)[indices])
    inputs = x, create_integers(indices)
    return Tensor("Gather", inputs, {"axis": -1}, len(indices), True, x.is_float32)


def slice_columns(x: Tensor, columns: np.ndarray) -> Tensor:
    """Like `select_columns`, but faster for many consecutive `columns`."""
    start = int(columns[0]) if len(columns) else 0
    bounds = (create_integers([value]) for value in (start, start + len(columns), 1))
    return apply_operator("Slice", x, *bounds, width=len(columns))


def gather_rows(table: np.ndarray, indices: Tensor) -> Tensor:
    """Return `table[indices]`, for int64 `indices` of any shape."""
    width = table.shape[1] if table.ndim == 2 else indices.width
    return apply_operator("Gather", create_constant(table), indices, width=width)


def sum_weighted_rows(table: np.ndarray, indices: Tensor, weights: Tensor) -> Tensor:
    """Return, for each row, `weights @ table[indices]`."""
    rows = gather_rows(table, indices)
    product = apply_operator(
        "MatMul", apply_operator("Unsqueeze", weights, create_integers([1])), rows
    )
    return reshape(product, -1, table.shape[1])


def gather_columns(x: Tensor, indices: Tensor) -> Tensor:
    """Return `np.take_along_axis(x, indices, 1)`."""
    return apply_operator("GatherElements", x, indices, width=indices.width, axis=1)


def look_up_levels(codes: Tensor, table: np.ndarray) -> Tensor:
    """Return the row of the matrix `table` for one column of `codes`, and zeros for NaN."""
    indices = reshape(cast(fill_missing(codes, -1.0), np.int64), -1)
    return gather_rows(np.vstack([table, np.zeros(table.shape[1])]), indices)


def map_values(x: Tensor, keys: np.ndarray, values: np.ndarray, default: float) -> Tensor:
    """Replace each of `keys`, which may be strings or NaN, by its value; others by `default`."""
    tables = {"keys_tensor": keys, "values_tensor": values}
    default_tensor = np.array([default], values.dtype)
    return Tensor("LabelEncoder", (x,), tables | {"default_tensor": default_tensor}, x.width)


def find_smallest(x: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's `count` smallest values in ascending order, and their indices.

    The results have the nominal width 1, since `count` may be unknown before inference.
    """
    values = apply_operator("TopK", x, count, largest=0)
    return values, apply_operator(SECOND_OUTPUT, values)


def compute_max_true_count(flags: Tensor) -> Tensor:
    """Return the largest count of true `flags` in a row, or 1 if that is more, shape (1,)."""
    counts = reshape(reduce_columns(cast(flags, np.int32)), -1)
    counts = apply_operator("Concat", counts, create_constant([1], np.int32), axis=0)
    return cast(reduce_columns(counts, "ReduceMax"), np.int64)


def require_all(x: Tensor, is_invalid: Tensor, message: str) -> Tensor:
    """Return `x`, or fail inference with an error that quotes `message` if a cell `is_invalid`.

    ONNX has no assertion, so an invalid cell indexes out of bounds, in a node named `message`.
    """
    indices = where(is_invalid, create_integers(x.width), create_integers(np.arange(x.width)))
    return apply_operator("GatherElements", x, indices, width=x.width, axis=1, name=message)
