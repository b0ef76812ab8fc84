"""The two representations of a tree: nested nodes, and a genome of shape (node_count, 5).

A unit computes operator(bias + net). `net` is the sum of its children's weighted outputs (sigma),
their product (pi), or the product of their powers with the weights as exponents (power).
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from evorun.models.expression.operators import AT_LEAST_ONE, LINEAR, OPERATORS, power

# Columns of a genome, whose rows are in preorder. CODE indexes the inputs or `OPERATORS`.
DEPTH, KIND, CODE, WEIGHT, BIAS = range(5)
INPUT, SIGMA, PI, POWER = range(4)
MAX_NODES = 2000  # of a tree that is read from a file
MAX_DEPTH = 250
MAX_OUTPUT = 1e300  # replaces an infinite output


class ExpressionNode(NamedTuple):
    kind: int
    code: int
    weight: float = 1.0  # of the edge to the parent
    bias: float = 0.0
    children: tuple[ExpressionNode, ...] = ()

    def with_weight(self, weight: float) -> ExpressionNode:
        if weight == self.weight:
            return self
        return ExpressionNode(self.kind, self.code, weight, self.bias, self.children)

    def with_children(self, children: Iterable[ExpressionNode]) -> ExpressionNode:
        return ExpressionNode(self.kind, self.code, self.weight, self.bias, tuple(children))

    @property
    def is_sum(self) -> bool:
        return self.kind == SIGMA and self.code == LINEAR

    def list_nodes(self) -> list[ExpressionNode]:
        """Return the subtree's nodes in preorder, like the rows of its genome."""
        nodes = [self]
        for child in self.children:
            nodes += child.list_nodes() if child.children else (child,)
        return nodes

    @property
    def size(self) -> int:
        """The node count without guards. A shifted input such as (x - 3) counts as one."""
        units = [node for node in self.list_nodes()[1:] if node.kind == SIGMA]
        guards = sum(unit.code == AT_LEAST_ONE for unit in units)
        shifts = sum(unit.is_sum and len(unit.list_nodes()) == 2 for unit in units)
        return len(self.list_nodes()) - guards - shifts

    def list_inputs(self) -> list[int]:
        return sorted({node.code for node in self.list_nodes() if node.kind == INPUT})


def make_leaf(code: int, weight: float = 1.0) -> ExpressionNode:
    return ExpressionNode(INPUT, code, weight)


def make_sum(
    *terms: ExpressionNode, bias: float = 0.0, code: int = LINEAR, weight: float = 1.0
) -> ExpressionNode:
    return ExpressionNode(SIGMA, code, weight, bias, terms)


def make_product(*factors: ExpressionNode, weight: float = 1.0) -> ExpressionNode:
    """Return a power unit. Each factor's weight is its exponent."""
    return ExpressionNode(POWER, LINEAR, weight, 0.0, factors)


def negate_tree(tree: ExpressionNode) -> ExpressionNode:
    """Return a tree whose output is minus that of `tree`. A sum keeps its shape."""
    if not tree.is_sum:
        return make_sum(tree.with_weight(-1.0))
    terms = (term.with_weight(-term.weight) for term in tree.children)
    return make_sum(*terms, bias=0.0 - tree.bias)


def to_genome(tree: ExpressionNode) -> np.ndarray:
    fields: list[float] = []

    def append_node(node: ExpressionNode, depth: int) -> None:
        fields.append(depth)
        fields.extend(node[:4])
        for child in node.children:
            append_node(child, depth + 1)

    append_node(tree, 0)
    return np.array(fields, float).reshape(-1, 5)


def from_genome(genome: np.ndarray | list[list[float]]) -> ExpressionNode:
    rows = genome.tolist() if isinstance(genome, np.ndarray) else genome
    pending: dict[float, list[ExpressionNode]] = {}  # by depth, until their parent is reached
    for depth, kind, code, weight, bias in reversed(rows):
        children = tuple(reversed(pending.pop(depth + 1, ())))
        node = ExpressionNode(int(kind), int(code), weight, bias, children)
        pending.setdefault(depth, []).append(node)
    return pending[0][0]


def validate_genome(genome: np.ndarray, input_count: int, max_nodes: int = MAX_NODES) -> None:
    """Raise ValueError unless `genome` encodes a tree. The kernels do not check bounds."""
    if genome.dtype != float or genome.shape[1:] != (5,) or not 0 < len(genome) <= max_nodes:
        raise ValueError(f"a genome must be a float array of shape (1 to {max_nodes}, 5)")
    depth, kind, code = genome[:, :WEIGHT].T
    depth_change = np.diff(depth)
    is_valid = (
        np.isfinite(genome).all()
        and (genome[:, :WEIGHT] % 1 == 0).all()
        and depth[0] == 0
        and ((depth[1:] > 0) & (depth[1:] <= MAX_DEPTH)).all()
        and (depth_change <= (kind[:-1] != INPUT)).all()
        and ((kind >= INPUT) & (kind <= POWER)).all()
        and ((code >= 0) & (code < np.where(kind == INPUT, input_count, len(OPERATORS)))).all()
    )
    if not is_valid:
        raise ValueError("a genome has an invalid depth, kind, code or weight")


def is_linear(tree: ExpressionNode) -> bool:
    return all(node.kind == INPUT or node.is_sum for node in tree.list_nodes())


def evaluate_tree(
    tree: ExpressionNode, columns: Mapping[int, np.ndarray], row_count: int
) -> np.ndarray:
    """Return the output in float64, shape (row_count,). It is always finite."""

    def evaluate_node(node: ExpressionNode) -> np.ndarray:
        if node.kind == INPUT:
            return columns[node.code]
        net = np.zeros(row_count) if node.kind == SIGMA else np.ones(row_count)
        for child in node.children:
            if node.kind == SIGMA:
                net += child.weight * evaluate_node(child)
            elif node.kind == PI:
                net *= child.weight * evaluate_node(child)
            else:
                net *= power(evaluate_node(child), child.weight)
        return OPERATORS[node.code].function(net + node.bias)

    with np.errstate(all="ignore"):
        output = evaluate_node(tree)
    if np.isfinite(output).all():
        return output
    return np.nan_to_num(output, posinf=MAX_OUTPUT, neginf=-MAX_OUTPUT)
