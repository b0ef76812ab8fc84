"""Trust steps: fitting trust and self-confidence by gradient, and pruning weak edges.

An input's trust in class k is level * exp(log_offset[k]). Penalties are in nats over all rows, so
they vanish as the row count grows.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import minimize

from evorun.losses import LOG_EPSILON
from evorun.metrics import TargetData
from evorun.models.ensemble_graph import (
    EnsembleNode,
    Graph,
    PoolingRecord,
    PredictionsByMember,
    extract_subgraph,
    propagate_predictions,
)

LEVEL_L2_PENALTY = 25.0  # shrinks a node's trust towards equal weights
# The assumed correlation of errors within a family. At 0, near-copies would escape the L2 penalty
# by splitting their trust, and outvote every other family.
FAMILY_CORRELATION = 0.75
OFFSET_L2_PENALTY = 20.0  # shrinks each class's trust towards the level
# A linear node is scale-invariant, so a penalty fixes its trust's sum at 1. It must outweigh the L2
# penalty on the levels.
MIN_SUM_PENALTY = 0.2
SUM_PENALTY_RATIO = 100
# On a log pool's total trust above 1. Without errors to learn from, it would grow overconfident.
SHARPENING_PENALTY = 5.0
MAX_LEVEL = 8  # in a log pool, a larger exponent would only be overconfidence
MAX_OFFSET = 0.3  # in the scaled units of `fit_trust`


@dataclass(frozen=True)
class TrustData:
    """The members' out-of-fold predictions and the targets to which trust is fitted."""

    predictions: PredictionsByMember
    target_data: TargetData
    effective_row_count: float
    shrinkage: float = 1.0
    penalty_scale: float = 1.0
    families: Sequence[str] = ()  # of each member, for `FAMILY_CORRELATION`

    @property
    def penalty_weight(self) -> float:
        """The factor that converts a trust penalty in nats to a mean loss."""
        return self.shrinkage * self.penalty_scale / self.effective_row_count

    def compute_likelihood_loss(self, output: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the mean negative log likelihood of `output`, and its gradient."""
        data = self.target_data
        return data.loss.compute_negative_log_likelihood(output, data.y, data.normalized_weights)

    def compute_member_loss(self, member: int) -> float:
        return self.compute_likelihood_loss(self.predictions[member].values)[0]


def to_trust_parameters(graph: Graph) -> np.ndarray:
    """Return one row per input of each pooling node: its level, then its log offsets."""
    trust = np.array([row for node in graph for row in node.trust])
    logs = np.log(trust + 1e-30)
    log_offset = logs - logs.mean(1, keepdims=True)
    return np.column_stack([trust.mean(1) / np.exp(log_offset).mean(1), log_offset])


def _run_backward_pass(
    graph: Graph, trust: list[np.ndarray], tape: list[PoolingRecord], output_gradient: np.ndarray
) -> np.ndarray:
    """Return the loss gradient for each trust value, summed over the unrolled cycles."""
    is_classification = len(output_gradient) > 1
    trust_gradients = [np.zeros_like(rows) for rows in trust]
    node_gradients = {len(graph) - 1: output_gradient}  # with respect to each node's output
    for index, inputs, output, divisor in reversed(tape):
        if index not in node_gradients:  # an earlier pass matters only through back edges
            continue
        node, gradient = graph[index], node_gradients.pop(index)
        if is_classification:
            gradient = gradient - np.einsum("kn,kn->n", gradient, output)
        gradient = gradient * output if node.log_pooling else gradient / divisor
        arrays = (source.logs if node.log_pooling else source.values for source in inputs)
        trust_gradients[index] += [np.vecdot(gradient, array) for array in arrays]
        if not is_classification:
            trust_gradients[index] -= np.vecdot(gradient, output)
        for position, tail in enumerate(node.predecessors, 1):
            if graph[tail].predecessors:
                upstream = gradient * trust[index][position].astype(gradient.dtype)[:, None]
                if node.log_pooling:
                    upstream = upstream / (inputs[position].values + LOG_EPSILON)
                node_gradients[tail] = node_gradients.get(tail, 0) + upstream
    return np.concatenate(trust_gradients)


def compute_trust_loss(
    graph: Graph, parameters: np.ndarray, trust_data: TrustData, with_gradient: bool = True
) -> tuple[float, np.ndarray]:
    """Return the penalized loss of `graph` with trust `parameters`, and its gradient."""
    level, log_offset = parameters[:, :1], parameters[:, 1:]
    trust = level * np.exp(log_offset)
    ends = np.cumsum([len(node.trust) for node in graph])
    spans = [slice(end - len(node.trust), end) for node, end in zip(graph, ends, strict=True)]
    by_node = [trust[span] for span in spans]
    tape: list[PoolingRecord] = []
    output = propagate_predictions(graph, trust_data.predictions, by_node, tape)
    loss, output_gradient = trust_data.compute_likelihood_loss(output)
    gradient = np.zeros_like(parameters)
    if with_gradient:
        by_trust = _run_backward_pass(graph, by_node, tape, output_gradient)
        gradient = np.column_stack([(by_trust * np.exp(log_offset)).sum(1), by_trust * trust])
    l2_penalty = np.append(LEVEL_L2_PENALTY, [OFFSET_L2_PENALTY] * log_offset.shape[1])
    l2_penalty *= trust_data.penalty_weight
    gradient += 2 * l2_penalty * parameters
    loss += float((l2_penalty * parameters**2).sum())
    sum_penalty = MIN_SUM_PENALTY + SUM_PENALTY_RATIO * l2_penalty[0]
    sharpening_penalty = SHARPENING_PENALTY * trust_data.shrinkage / trust_data.effective_row_count
    for node, span in zip(graph, spans, strict=True):
        if node.predecessors:
            if trust_data.families:
                related = _sum_related_levels(graph, node, level[span, 0], trust_data.families)
                related *= FAMILY_CORRELATION * l2_penalty[0]
                loss += float(related @ level[span, 0])
                gradient[span, 0] += 2 * related
            excess, penalty = level[span].sum() - 1, sum_penalty
            if node.log_pooling:
                excess, penalty = max(excess, 0), sharpening_penalty
            loss += penalty * excess**2
            gradient[span, 0] += 2 * penalty * excess
    return loss, gradient


def _sum_related_levels(
    graph: Graph, node: EnsembleNode, levels: np.ndarray, families: Sequence[str]
) -> np.ndarray:
    """Return, for each input of `node`, the total level of the other inputs in its family."""
    members = [node.member, *(graph[tail].member for tail in node.predecessors)]
    names = np.array([families[member] for member in members])
    return (names == names[:, None]) @ levels - levels


def compute_penalized_loss(graph: Graph, trust_data: TrustData) -> float:
    if len(graph) == 1:
        penalty = LEVEL_L2_PENALTY * trust_data.penalty_weight
        return trust_data.compute_member_loss(graph[0].member) + penalty
    parameters = to_trust_parameters(normalize_trust(graph))
    return compute_trust_loss(graph, parameters, trust_data, with_gradient=False)[0]


def normalize_trust(graph: Graph) -> Graph:
    """Return an equivalent graph in which each linear node's trust sums to 1."""
    nodes = []
    for node in graph:
        if node.predecessors and not node.log_pooling:
            trust = np.array(node.trust) + LOG_EPSILON
            node = replace(node, trust=_to_tuples(trust / trust.mean(1).sum()))
        nodes.append(node)
    return tuple(nodes)


def fit_trust(graph: Graph, trust_data: TrustData, evaluation_count: int) -> Graph:
    """Return `graph` after about `evaluation_count` L-BFGS-B evaluations of its trust."""
    if len(graph) == 1:
        return graph
    start = to_trust_parameters(normalize_trust(graph))
    width, row_count = start.shape[1] - 1, trust_data.effective_row_count
    unit = np.append(1.0, [min(10.0, 2.0 * (width + 1))] * width)  # equalizes the curvature

    def compute_loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient = compute_trust_loss(graph, values.reshape(start.shape) * unit, trust_data)
        return loss * row_count, (gradient * unit).ravel() * row_count

    bounds = ([(0, MAX_LEVEL)] + [(-MAX_OFFSET, MAX_OFFSET)] * width) * len(start)
    options = {"maxfun": evaluation_count, "maxls": 6, "ftol": 1e-6, "gtol": 0.02}
    x0 = (start / unit).ravel()
    result = minimize(compute_loss, x0, method="L-BFGS-B", jac=True, bounds=bounds, options=options)
    parameters = result.x.reshape(start.shape) * unit
    rows = iter(_to_tuples(parameters[:, :1] * np.exp(parameters[:, 1:])))
    nodes = (replace(node, trust=tuple(next(rows) for _ in node.trust)) for node in graph)
    return normalize_trust(tuple(nodes))


def prune_edges(graph: Graph, min_trust: float) -> Graph:
    """Remove edges below the fraction `min_trust` of a node's trust, and the nodes this orphans.

    A node whose self-confidence is below `min_trust` takes the member of its most trusted source.
    """
    nodes = list(graph)
    for index, node in enumerate(graph):
        if not node.predecessors:
            continue
        levels = np.mean(node.trust, 1)
        confidence, *fractions = levels / (levels.sum() + LOG_EPSILON)
        pairs = zip(node.predecessors, fractions, strict=True)
        kept = {predecessor: fraction for predecessor, fraction in pairs if fraction >= min_trust}
        sources = [predecessor for predecessor in kept if not nodes[predecessor].predecessors]
        if confidence < min_trust and sources:
            replacement = max(sources, key=kept.__getitem__)
            trust = (node.trust[1 + node.predecessors.index(replacement)], *node.trust[1:])
            node = replace(node, member=nodes[replacement].member, trust=trust)
            del kept[replacement]
        nodes[index] = node.with_predecessors(kept)
    return extract_subgraph(tuple(nodes), len(nodes) - 1)


def _to_tuples(trust: np.ndarray) -> tuple[tuple[float, ...], ...]:
    return tuple(map(tuple, trust.tolist()))
