"""A directed graph ensemble, and the propagation of predictions through it.

Predictions have shape (width, row_count), where `width` is the class count, or 1 in regression.

Each node starts with its member's predictions, and the nodes then pool in order. An edge from a
later node is a back edge. A graph with back edges repeats the pass `unroll_count` more times with
the same trust, like an unrolled recurrent network.
"""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from evorun.field_annotations import check_indices
from evorun.losses import LOG_EPSILON, compute_softmax

MAX_UNROLL_COUNT = 10  # each is a full pass, and outputs converge long before


@dataclass(frozen=True)
class EnsembleNode:
    member: int
    predecessors: tuple[int, ...] = ()  # node indices
    trust: tuple[tuple[float, ...], ...] = ()  # per class: self-confidence, then each predecessor
    log_pooling: bool = False
    unroll_count: int = 0  # extra passes, if it has a back edge

    def list_edges(self) -> list[tuple[int, tuple[float, ...]]]:
        """Return each predecessor's index and trust."""
        return list(zip(self.predecessors, self.trust[1:], strict=True))

    def with_predecessors(self, allowed: Container[int]) -> EnsembleNode:
        """Return the node with only its edges from the nodes in `allowed`."""
        trust = {tail: row for tail, row in self.list_edges() if tail in allowed}
        if not trust:
            return EnsembleNode(self.member)
        return replace(self, predecessors=tuple(trust), trust=(self.trust[0], *trust.values()))


Graph = tuple[EnsembleNode, ...]  # in the order of pooling, so the sink is last


@dataclass
class MemberPredictions:
    values: np.ndarray

    @cached_property
    def logs(self) -> np.ndarray:
        return np.log(self.values + LOG_EPSILON)


PredictionsByMember = Mapping[int, MemberPredictions] | Sequence[MemberPredictions]


class PoolingRecord(NamedTuple):
    """One evaluation of a node, as the backward pass needs it."""

    node_index: int
    inputs: list[MemberPredictions]
    output: np.ndarray
    divisor: np.ndarray | None


def _list_pooling_order(graph: Graph) -> list[int]:
    return list(range(len(graph))) * (1 + max(node.unroll_count for node in graph))


def _pool_inputs(
    inputs: list[MemberPredictions], trust: np.ndarray, log_pooling: bool
) -> tuple[np.ndarray, Any]:
    """Return a node's output, and the normalizing divisor if the node is linear."""
    arrays = [source.logs if log_pooling else source.values for source in inputs]
    weights = trust.astype(arrays[0].dtype)[:, :, None] + (0 if log_pooling else LOG_EPSILON)
    total = weights[0] * arrays[0]
    for weight, array in zip(weights[1:], arrays[1:], strict=True):
        total += weight * array
    if log_pooling:
        return compute_softmax(total, 0), None
    divisor = total.sum(0) if len(total) > 1 else weights.sum()
    total /= divisor
    return total, divisor


def propagate_predictions(
    graph: Graph,
    predictions: PredictionsByMember,
    trust: list[np.ndarray] | None = None,
    tape: list[PoolingRecord] | None = None,
) -> np.ndarray:
    """Return the sink's output. `trust` overrides each node's, and `tape` records each pooling."""
    outputs = [predictions[node.member] for node in graph]
    for index in _list_pooling_order(graph):
        if (node := graph[index]).predecessors:
            inputs = [predictions[node.member], *(outputs[tail] for tail in node.predecessors)]
            weights = np.array(node.trust) if trust is None else trust[index]
            output, divisor = _pool_inputs(inputs, weights, node.log_pooling)
            outputs[index] = MemberPredictions(output)
            if tape is not None:
                tape.append(PoolingRecord(index, inputs, output, divisor))
    return outputs[-1].values


def predict_graph(graph: Graph, predictions: PredictionsByMember) -> np.ndarray:
    """Return the sink's output. Linear nodes with class-independent trust reduce to one average."""
    if any(node.log_pooling or any(min(row) != max(row) for row in node.trust) for node in graph):
        return propagate_predictions(graph, predictions)
    (first, weight), *others = compute_influence(graph).items()
    total = weight * predictions[first].values
    for member, weight in others:
        total += weight * predictions[member].values
    return total


def compute_influence(graph: Graph) -> dict[int, float]:
    """Return each member's weight in the sink's output, from trust averaged over the classes."""
    node_weights = [0.0] * (len(graph) - 1) + [1.0]
    weights: dict[int, float] = {}
    for index in reversed(_list_pooling_order(graph)):
        node = graph[index]
        trust = [sum(row) + LOG_EPSILON for row in node.trust] if node.predecessors else [1.0]
        member_weight, *rest = (node_weights[index] * value / sum(trust) for value in trust)
        weights[node.member] = weights.get(node.member, 0.0) + member_weight
        node_weights[index] = 0.0
        for predecessor, weight in zip(node.predecessors, rest, strict=True):
            node_weights[predecessor] += weight
    for node, weight in zip(graph, node_weights, strict=True):  # the initial values of back edges
        weights[node.member] += weight
    return weights


def extract_subgraph(graph: Graph, sink: int) -> Graph:
    """Return the subgraph of `sink` and the nodes that reach it by forward edges."""
    kept = {sink}
    for index in range(sink, -1, -1):
        if index in kept:
            kept.update(tail for tail in graph[index].predecessors if tail < index)
    new_indices = {old: new for new, old in enumerate(sorted(kept))}
    nodes = []
    for old in new_indices:
        node = graph[old].with_predecessors(kept)
        if not any(tail > old for tail in node.predecessors):
            node = replace(node, unroll_count=0)
        nodes.append(replace(node, predecessors=tuple(new_indices[i] for i in node.predecessors)))
    return tuple(nodes)


def build_flat_pool(members: Sequence[int], width: int, log_pooling: bool) -> Graph:
    """Return the graph in which all other `members` feed the first, with equal trust."""
    sink, *others = members
    trust = ((1 / len(members),) * width,) * len(members) if others else ()
    sources = tuple(map(EnsembleNode, others))
    return (*sources, EnsembleNode(sink, tuple(range(len(sources))), trust, log_pooling))


def validate_graph(graph: Graph, member_count: int) -> None:
    """Raise ValueError if a deserialized graph is malformed."""
    for index, node in enumerate(graph):
        check_indices([node.member], member_count, "a node's member")
        limit = len(graph) if node.unroll_count else index
        check_indices(list(node.predecessors), limit, "a node's predecessor")
        check_indices([node.unroll_count], MAX_UNROLL_COUNT + 1, "a node's unroll_count")
        if node.predecessors and len(node.trust) != len(node.predecessors) + 1:
            raise ValueError("a node's trust does not match its predecessors")
        if not np.isfinite(np.array(node.trust, float)).all():
            raise ValueError("a node's trust is not finite")
