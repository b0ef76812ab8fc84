"""Kernels for a tree's output, loss and derivatives, one block of rows at a time.

The elementary functions are float32 approximations that vectorize.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np
from numba.extending import overload

from evorun.models.expression import operators
from evorun.models.expression.expression_tree import (
    BIAS,
    CODE,
    DEPTH,
    INPUT,
    KIND,
    PI,
    POWER,
    SIGMA,
    WEIGHT,
)
from evorun.models.expression.operators import HALF, ONE, OPERATORS, TWO, ZERO
from evorun.runtime.jit import OPTIONS, compile_inline, compile_inner_kernel, compile_short_kernel

BLOCK_ROWS = 512  # processed at once, so that a kernel's arrays stay in the CPU cache
PROPOSAL_COUNT = 80  # branches that one `grow` mutation compares
EXTRA_NODES = 200  # by which a tree may exceed `max_nodes` before it is pruned

BRANCH, SITE, MULTIPLIES = range(3)  # the columns of an array of proposed branches
MAX_LOSS = 1e30  # a larger loss means that float32 has overflowed

f32 = np.float32
LOG_OF_ZERO = f32(-1e4)  # low enough that even a small power of zero is zero
EXP_RANGE = f32(60)  # beyond it, a product of two values overflows float32
SQRT_HALF_BITS = 0x3F3504F3  # of the square root of a half


class RowBlocks(NamedTuple):
    """Training rows in padded float32 blocks. Padding rows have zero weight."""

    x: np.ndarray  # block, column, row
    y: np.ndarray  # block, row
    sqrt_weight: np.ndarray  # block, row
    row_count: int
    is_logistic: bool


class Workspace(NamedTuple):
    """One thread's buffers, each of shape (nodes or weights, rows of a block)."""

    net: np.ndarray
    out: np.ndarray
    adjoint: np.ndarray  # d root output / d node output
    derivative: np.ndarray  # d unit output / d net; after the backward pass, d root output / d net
    jacobian: np.ndarray
    residual: np.ndarray


def _allocate_aligned(*shape: int) -> np.ndarray:
    """Return zeros aligned to a cache line, which makes wide vector loads twice as fast."""
    buffer = np.zeros(math.prod(shape) + 16, np.float32)
    start = -buffer.ctypes.data % 64 // 4
    return buffer[start : start + math.prod(shape)].reshape(shape)


def to_blocks(values: np.ndarray, padding: np.ndarray | float = 0.0) -> np.ndarray:
    """Reshape `values` from (row, column) to (block, column, row)."""
    block_count = math.ceil(len(values) / BLOCK_ROWS)
    width = 64 * math.ceil(len(values) / block_count / 64)
    blocks = _allocate_aligned(block_count, values.shape[1], width)
    blocks[-1] = padding
    for index in range(block_count):
        part = values[index * width : (index + 1) * width]
        blocks[index, :, : len(part)] = part.T
    return blocks


def to_column_blocks(values: np.ndarray) -> np.ndarray:
    return to_blocks(values[:, None])[:, 0]


def allocate_workspace(max_nodes: int, width: int) -> Workspace:
    node_count = max_nodes + EXTRA_NODES
    heights = [*[node_count] * 4, 2 * node_count + PROPOSAL_COUNT + 8, 1]
    return Workspace(*(_allocate_aligned(height, width) for height in heights))


def register_overload[Function: Callable](original: Callable) -> Callable[[Function], Function]:
    """Register the decorated function as the compiled form of `original`."""

    def register(function: Function) -> Function:
        options: Any = OPTIONS | {"forceinline": True}
        overload(original, jit_options=options, strict=False)(lambda v: function)
        return cast(Function, original)

    return register


@register_overload(operators.exp_negative)
def exp_negative(v: f32) -> f32:
    """Accurate to about 1e-6: the series of exp(-v / 16), squared four times."""
    t = min(v, f32(16)) * f32(-1 / 16)
    e = f32(1 / 24) + t * (f32(1 / 120) + t * (f32(1 / 720) + t * f32(1 / 5040)))
    e = ONE + t * (ONE + t * (HALF + t * (f32(1 / 6) + t * e)))
    e *= e
    e *= e
    e *= e
    return e * e


@register_overload(operators.tanh)
def tanh(v: f32) -> f32:
    e = exp_negative(TWO * abs(v))
    magnitude = (ONE - e) / (ONE + e)
    return magnitude if v > ZERO else -magnitude


@register_overload(operators.step)
def step(v: f32) -> f32:
    return ONE if v > ZERO else -ONE


@register_overload(operators.exp)
def exp(v: f32) -> f32:
    """A power of two, written into the exponent bits, times the series of the remainder."""
    if v < -EXP_RANGE:
        return ZERO
    if v > EXP_RANGE:
        return f32(np.inf)
    exponent_bits = np.floor(v * f32(1.4426950408889634) + HALF)
    t = v - exponent_bits * f32(0.6931471805599453)
    e = f32(1 / 24) + t * (f32(1 / 120) + t * f32(1 / 720))
    e = ONE + t * (ONE + t * (HALF + t * (f32(1 / 6) + t * e)))
    return e * np.int32((np.int32(exponent_bits) + 127) << 23).view(f32)


@register_overload(operators.log)
def log(v: f32) -> f32:
    """The exponent bits, plus the series of 2 atanh for a mantissa near 1."""
    bits = f32(abs(v)).view(np.int32)
    exponent_bits = np.int32(bits - SQRT_HALF_BITS) >> 23
    mantissa = np.int32(bits - (exponent_bits << 23)).view(f32)
    z = (mantissa - ONE) / (mantissa + ONE)
    q = z * z
    series = ONE + q * (f32(1 / 3) + q * (f32(1 / 5) + q * f32(1 / 7)))
    value = f32(np.int32(exponent_bits)) * f32(0.6931471805599453) + TWO * z * series
    value = LOG_OF_ZERO if v == ZERO else value
    return value if abs(v) < f32(np.inf) else abs(v)


@register_overload(operators.sin)
def sin(v: f32) -> f32:
    """The series on half a period, with the sign of that half period."""
    half_periods = np.floor(v * f32(1 / np.pi) + HALF)
    t = v - half_periods * f32(np.pi)
    q = t * t
    series = f32(-1 / 5040) + q * (f32(1 / 362880) + q * f32(-1 / 39916800))
    series = t * (ONE + q * (f32(-1 / 6) + q * (f32(1 / 120) + q * series)))
    return series if half_periods == TWO * np.floor(HALF * half_periods) else -series


@register_overload(operators.cos)
def cos(v: f32) -> f32:
    return sin(v + f32(np.pi / 2))


def _build_dispatch(code: int) -> Callable:
    """Return an inlined chain of loops, one for each operator from `code` on."""
    if code == len(OPERATORS):
        return compile_inline(lambda operator_code, bias, net, out, derivatives: None)
    function = compile_inline(OPERATORS[code].function)
    derivative = compile_inline(OPERATORS[code].derivative)
    apply_next = _build_dispatch(code + 1)

    def apply_from_code(
        operator_code: int, bias: f32, net: np.ndarray, out: np.ndarray, derivatives: np.ndarray
    ) -> None:
        if operator_code == code:
            for r in range(len(net)):
                y = function(net[r] + bias)
                derivatives[r] = derivative(net[r] + bias, y)
                out[r] = y
        else:
            apply_next(operator_code, bias, net, out, derivatives)

    return compile_inline(apply_from_code)


_dispatch_operator = _build_dispatch(0)


# These two are compiled separately: inlined in a loop over nodes, they do not vectorize.
@compile_inner_kernel
def apply_operator(
    code: int, bias: f32, net: np.ndarray, out: np.ndarray, derivatives: np.ndarray
) -> None:
    """Write the outputs and derivatives of operator `code`."""
    _dispatch_operator(code, bias, net, out, derivatives)


@compile_inner_kernel
def multiply_by_power(net: np.ndarray, base: np.ndarray, exponent: f32, sign: f32) -> None:
    """Multiply `net` by abs(base) ** exponent, and by `sign` where `base` is negative."""
    for r in range(len(net)):
        magnitude = exp(exponent * log(base[r]))
        net[r] *= sign * magnitude if base[r] < ZERO else magnitude


@compile_short_kernel
def find_parents(genome: np.ndarray) -> np.ndarray:
    parents = np.empty(len(genome), np.int64)
    parents[0] = -1
    for node in range(1, len(genome)):
        parent = node - 1
        while genome[parent, DEPTH] >= genome[node, DEPTH]:
            parent = parents[parent]
        parents[node] = parent
    return parents


@compile_inline
def find_subtree_end(genome: np.ndarray, node: int) -> int:
    """Return the exclusive end index of the subtree at `node`."""
    end = node + 1
    while end < len(genome) and genome[end, DEPTH] > genome[node, DEPTH]:
        end += 1
    return end


@compile_inner_kernel
def propagate_forward(
    genome: np.ndarray, parents: np.ndarray, x: np.ndarray, workspace: Workspace
) -> None:
    """Write each node's net input, output and derivative to `workspace`."""
    net, out, derivative = workspace.net, workspace.out, workspace.derivative
    width = x.shape[1]
    for node in range(len(genome)):
        if genome[node, KIND] != INPUT:
            start = ZERO if genome[node, KIND] == SIGMA else ONE
            for r in range(width):
                net[node, r] = start
    for node in range(len(genome) - 1, -1, -1):
        code = int(genome[node, CODE])
        if genome[node, KIND] == INPUT:
            for r in range(width):
                out[node, r] = x[code, r]
        else:
            apply_operator(code, f32(genome[node, BIAS]), net[node], out[node], derivative[node])
        if node == 0:
            break
        parent = parents[node]
        weight = f32(genome[node, WEIGHT])
        if genome[parent, KIND] == SIGMA:
            for r in range(width):
                net[parent, r] += weight * out[node, r]
        elif genome[parent, KIND] == PI or weight == ONE:
            for r in range(width):
                net[parent, r] *= weight * out[node, r]
        else:
            sign = -ONE if genome[node, WEIGHT] % 2 == 1 else ONE
            multiply_by_power(net[parent], out[node], weight, sign)


@compile_inner_kernel
def compute_block_loss(blocks: RowBlocks, block: int, workspace: Workspace) -> float:
    """Return the block's squared error or deviance; write its residuals and root adjoints."""
    y, sqrt_weight = blocks.y, blocks.sqrt_weight
    out, adjoint, residual = workspace.out, workspace.adjoint, workspace.residual
    total = ZERO
    if not blocks.is_logistic:
        for r in range(y.shape[1]):
            error = sqrt_weight[block, r] * (y[block, r] - out[0, r])
            adjoint[0, r], residual[0, r] = sqrt_weight[block, r], error
            total += error * error
        return float(total)
    for r in range(y.shape[1]):
        logit = out[0, r]
        e = exp_negative(abs(logit))
        probability = (ONE if logit > ZERO else e) / (ONE + e)
        std = np.sqrt(max(probability * (ONE - probability), f32(1e-4)))
        adjoint[0, r] = sqrt_weight[block, r] * std
        residual[0, r] = sqrt_weight[block, r] * (y[block, r] - probability) / std
        z = e / (TWO + e)  # log(1 + e) = 2 atanh(z)
        q = z * z
        series = ONE + q * (f32(1 / 3) + q * (f32(0.2) + q * (f32(1 / 7) + q / f32(9))))
        log_loss = TWO * z * series + max(logit, ZERO) - y[block, r] * logit
        total += TWO * sqrt_weight[block, r] * sqrt_weight[block, r] * log_loss
    return float(total)


@compile_inline
def propagate_backward(genome: np.ndarray, parents: np.ndarray, workspace: Workspace) -> None:
    """Apply the chain rule from the root down. Only for sigma and power units."""
    net, out, adjoint, derivative, _, _ = workspace
    width = out.shape[1]
    for node in range(len(genome)):
        parent = parents[node]
        weight = f32(genome[node, WEIGHT])
        if node and genome[parent, KIND] == POWER:
            for r in range(width):
                others = ZERO if out[node, r] == ZERO else net[parent, r] / out[node, r]
                adjoint[node, r] = weight * derivative[parent, r] * others
        elif node:
            for r in range(width):
                adjoint[node, r] = weight * derivative[parent, r]
        if genome[node, KIND] != INPUT:
            for r in range(width):
                derivative[node, r] *= adjoint[node, r]


@compile_inner_kernel
def accumulate_gram(j: np.ndarray, column_count: int, gram: np.ndarray) -> None:
    """Add j @ j.T to the first columns of the lower triangle of `gram`, in register tiles."""
    for a in range(0, len(gram), 4):
        for b in range(0, min(a + 4, column_count), 2):
            s0 = s1 = s2 = s3 = t0 = t1 = t2 = t3 = ZERO
            for r in range(j.shape[1]):
                u, v = j[b, r], j[b + 1, r]
                p0, p1, p2, p3 = j[a, r], j[a + 1, r], j[a + 2, r], j[a + 3, r]
                s0, s1, s2, s3 = s0 + p0 * u, s1 + p1 * u, s2 + p2 * u, s3 + p3 * u
                t0, t1, t2, t3 = t0 + p0 * v, t1 + p1 * v, t2 + p2 * v, t3 + p3 * v
            for k, (s, t) in enumerate(((s0, t0), (s1, t1), (s2, t2), (s3, t3))):
                gram[a + k, b] += s
                if b + 1 < column_count:
                    gram[a + k, b + 1] += t


@compile_inner_kernel
def compute_gram(
    genome: np.ndarray,
    parents: np.ndarray,
    free: np.ndarray,
    blocks: RowBlocks,
    workspace: Workspace,
    max_loss: float,
    branches: np.ndarray,
    proposals: np.ndarray,
) -> tuple[float, np.ndarray]:
    """Return the mean loss (inf above `max_loss`) and the lower triangle of J @ J.T.

    J has a row for each free weight, one for the residuals, and one for the weight of each
    proposal, whose values are in `branches`. Products of two different proposals are omitted.
    """
    count = len(free)
    height = (count + len(proposals)) // 4 * 4 + 4
    gram = np.zeros((height, height))
    net, out, adjoint, derivative, j, residual = workspace
    width = out.shape[1]
    loss = 0.0
    for block in range(len(blocks.x)):
        propagate_forward(genome, parents, blocks.x[block], workspace)
        loss += compute_block_loss(blocks, block, workspace) / blocks.row_count
        if not loss < max_loss:
            return np.inf, gram
        propagate_backward(genome, parents, workspace)
        for k in range(count):
            node = free[k, 0]
            parent = parents[node]
            if free[k, 1] == BIAS:
                for r in range(width):
                    j[k, r] = derivative[node, r]
            elif genome[parent, KIND] == SIGMA:
                for r in range(width):
                    j[k, r] = derivative[parent, r] * out[node, r]
            else:
                for r in range(width):
                    j[k, r] = derivative[parent, r] * net[parent, r] * log(out[node, r])
        for r in range(width):
            j[count, r] = residual[0, r]
        for k in range(len(proposals)):
            branch, node = proposals[k, BRANCH], proposals[k, SITE]
            multiplies = proposals[k, MULTIPLIES]
            row = count + 1 + k
            square = ZERO
            for r in range(width):
                gradient = adjoint[node, r] * out[node, r] if multiplies else derivative[node, r]
                gradient *= branches[block, branch, r]
                j[row, r] = gradient
                square += gradient * gradient
            gram[row, row] += square
        accumulate_gram(j, count + 1, gram)
    return loss, gram
