"""The derivatives of a tree's output with respect to its weights, in float64."""

from collections.abc import Mapping

import numpy as np

from evorun.models.expression.expression_tree import BIAS, INPUT, KIND, POWER, SIGMA, WEIGHT
from evorun.models.expression.operators import LINEAR, OPERATORS, Values, log, power


@np.errstate(all="ignore")
def compute_jacobian(
    genome: np.ndarray, free: np.ndarray, columns: Mapping[int, np.ndarray], row_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the output, shape (row_count,), and its Jacobian, shape (row_count, len(free)).

    `free` holds (node, field) indices into `genome`, which has no pi units. A derivative that is
    not finite is returned as 0.
    """
    nodes = genome.tolist()
    parents, last_at_depth = [], {-1.0: -1}
    for node, (depth, *_) in enumerate(nodes):
        parents.append(last_at_depth[depth - 1])
        last_at_depth[depth] = node
    net: list[Values] = [np.float64(row[KIND] == POWER) for row in nodes]
    out: dict[int, Values] = {}
    derivative: dict[int, Values] = {}  # d root output / d net, after the second loop
    for node in reversed(range(len(nodes))):
        _, kind, code, weight, bias = nodes[node]
        if kind == INPUT:
            out[node] = columns[int(code)]
        else:
            operator, argument = OPERATORS[int(code)], net[node] + bias if bias else net[node]
            out[node] = operator.function(argument)
            derivative[node] = 1.0 if code == LINEAR else operator.derivative(argument, out[node])
        if node and nodes[parents[node]][KIND] == SIGMA:
            net[parents[node]] = net[parents[node]] + weight * out[node]
        elif node:
            net[parents[node]] = net[parents[node]] * power(out[node], weight)
    for node in sorted(derivative)[1:]:
        parent = parents[node]
        derivative[node] = derivative[node] * nodes[node][WEIGHT] * derivative[parent]
        if nodes[parent][KIND] == POWER:
            derivative[node] = derivative[node] * net[parent] / out[node]
    matrix = np.empty((len(free), row_count))
    for index, (node, field) in enumerate(free.tolist()):
        parent = parents[node]
        if field == BIAS:
            matrix[index] = derivative[node]
        elif nodes[parent][KIND] == SIGMA:
            matrix[index] = derivative[parent] * out[node]
        else:
            matrix[index] = derivative[parent] * net[parent] * log(out[node])
    matrix[~np.isfinite(matrix)] = 0.0
    return out[0] + np.zeros(row_count), matrix.T
