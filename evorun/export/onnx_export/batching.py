"""Rewrites that reduce inference time and memory: stacking similar graphs, and row blocks."""

from collections.abc import Callable, Sequence

import numpy as np

from evorun.export.onnx_export import tensors as ops
from evorun.export.onnx_export.tensors import Subgraph, Tensor, apply_operator, create_integers

BLOCK_CELLS = 300_000  # of the widest intermediate tensor, so that it stays in the CPU's cache
BLOCK_ROW_LIMITS = (128, 1024)  # onnxruntime runs each tree on 128 rows at a time
MAX_BLOCK_CELLS = 8_000_000  # bounds the memory of a very wide graph, despite those limits
MIN_BLOCKED_WIDTH = 1000  # narrower graphs avoid the overhead of `Scan`


def stack_tensors(tensors: Sequence[Tensor]) -> Tensor:
    """Return the shape (len(tensors), row_count, width)."""
    joined = apply_operator("Concat", *tensors, axis=0) if len(tensors) > 1 else tensors[0]
    return ops.reshape(joined, len(tensors), -1, tensors[0].width)


def stack_graphs(tensors: Sequence[Tensor]) -> Tensor:
    """Like `stack_tensors`, but operators that differ only in their constants become one.

    A member's fits have the same structure, and one row's time is mostly overhead per operator.
    """
    results: dict[tuple[bytes, ...], Tensor] = {}

    def merge_group(group: Sequence[Tensor], may_broadcast: bool) -> Tensor:
        keys = tuple(tensor.key for tensor in group)
        if len(set(keys)) == 1:
            return group[0] if may_broadcast else stack_tensors(group)
        if keys not in results:
            results[keys] = merge_operators(group)
        return results[keys]

    def merge_operators(group: Sequence[Tensor]) -> Tensor:
        first = group[0]
        if first.operator == ops.CONSTANT:
            values = [np.atleast_2d(tensor.attributes["value"]) for tensor in group]
            return ops.create_constant(np.stack(values))
        if not first.is_rowwise or len(set(map(_get_signature, group))) > 1:
            return stack_tensors(group)
        operands = zip(*(tensor.inputs for tensor in group), strict=True)
        inputs = tuple(merge_group(operand, first.operator != "Concat") for operand in operands)
        return Tensor(first.operator, inputs, first.attributes, first.width, is_rowwise=True)

    return merge_group(tensors, may_broadcast=False)


def _get_signature(tensor: Tensor) -> tuple[object, ...]:
    """Return a value that is equal for operators that can be merged."""
    operands = [
        (source.width, source.operator == ops.CONSTANT and source.attributes["value"].shape)
        for source in tensor.inputs
    ]
    indices = tensor.inputs[1].key if tensor.operator == "Gather" else None
    return tensor.operator, tensor.is_rowwise, repr(tensor.attributes), indices, *operands


def apply_in_blocks(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Return `function(x)`. If it has wide intermediates, it is applied to blocks of rows.

    A kernel has a cell per row and training row, so a large batch would exhaust the memory.
    """
    block = Tensor(ops.INPUT, (), {"dtype": np.dtype(float), "shape": (None, x.width)}, x.width)
    block.is_float32 = x.is_float32
    output = function(block)
    max_width = max(map(_count_row_cells, ops.iter_tensors([output])))
    if max_width < MIN_BLOCKED_WIDTH:
        return function(x)
    block_size = int(np.clip(BLOCK_CELLS // max_width, *BLOCK_ROW_LIMITS))
    block_size = min(block_size, 1 + MAX_BLOCK_CELLS // max_width)
    row_count = apply_operator("Shape", x, end=1)
    # All blocks have the same length. An empty batch is one empty block.
    block_count = row_count / create_integers([block_size]) + create_integers([1])
    padding = apply_operator("Mod", -row_count, block_count)
    pads = apply_operator("Concat", create_integers([0, 0]), padding, create_integers([0]), axis=0)
    shape = apply_operator("Concat", block_count, create_integers([-1, x.width]), axis=0)
    blocks = apply_operator("Reshape", apply_operator("Pad", x, pads), shape)
    outputs = apply_operator("Scan", blocks, body=Subgraph((block,), output), num_scan_inputs=1)
    padded = ops.reshape(outputs, -1, output.width)
    return apply_operator("Slice", padded, create_integers([0]), row_count, width=output.width)


def _count_row_cells(tensor: Tensor) -> int:
    if tensor.operator == "Gather" and not tensor.is_rowwise:  # a table's row for each index
        table, indices = tensor.inputs
        is_matrix = table.operator == ops.CONSTANT and table.attributes["value"].ndim == 2
        return tensor.width * (indices.width if is_matrix else 1)
    return 0 if tensor.operator == ops.CONSTANT else tensor.width
