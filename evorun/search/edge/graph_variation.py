"""Mutation and crossover of graphs, which are edited as networkx DiGraphs.

A DiGraph is acyclic and has one sink. Edges that close cycles are stored in its `back` attribute.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
lazy import networkx as nx

from evorun.models.ensemble_graph import EnsembleNode, Graph

BackEdges = dict[tuple[Any, Any], tuple[float, ...]]  # trust by (tail, head)


def get_back_edges(network: nx.DiGraph) -> BackEdges:
    """Return the mutable mapping of the edges that close cycles."""
    return network.graph.setdefault("back", {})


def renumber_back_edges(network: nx.DiGraph, start: int = 0) -> BackEdges:
    """Return the back edges between existing nodes, with nodes numbered in order from `start`."""
    indices = {name: index for index, name in enumerate(network, start)}
    return {
        (indices[tail], indices[head]): trust
        for (tail, head), trust in get_back_edges(network).items()
        if tail in network and head in network
    }


def to_networkx(graph: Graph, width: int) -> nx.DiGraph:
    network = nx.DiGraph(unroll_count=max(node.unroll_count for node in graph))
    for index, node in enumerate(graph):
        confidence = node.trust[0] if node.trust else (1.0,) * width
        network.add_node(index, member=node.member, log=node.log_pooling, confidence=confidence)
        for tail, trust in node.list_edges():
            if tail < index:
                network.add_edge(tail, index, trust=trust)
            else:
                get_back_edges(network)[tail, index] = trust
    return network


def from_networkx(network: nx.DiGraph) -> Graph:
    """Return `network` as a graph, without the back edges that no longer close a cycle."""
    order = nx.lexicographical_topological_sort(network, lambda name: network.nodes[name]["member"])
    indices = {name: index for index, name in enumerate(order)}
    edges = list(network.edges(data="trust"))
    for (tail, head), trust in get_back_edges(network).items():
        if head in network and tail in nx.descendants(network, head):
            edges.append((tail, head, trust))
    inputs: dict[Any, dict[int, tuple[float, ...]]] = {name: {} for name in indices}
    for tail, head, trust in edges:
        inputs[head][indices[tail]] = trust
    nodes = []
    for name, index in indices.items():
        attributes, tails = network.nodes[name], tuple(sorted(inputs[name]))
        node = EnsembleNode(attributes["member"])
        if tails:
            node_trust = (attributes["confidence"], *(inputs[name][tail] for tail in tails))
            unroll_count = network.graph["unroll_count"] if tails[-1] > index else 0
            log_pooling = bool(attributes["log"])
            node = EnsembleNode(node.member, tails, node_trust, log_pooling, unroll_count)
        nodes.append(node)
    return tuple(nodes)


def is_ensemble(network: nx.DiGraph) -> bool:
    sink_count = sum(not degree for _, degree in network.out_degree)
    return sink_count == 1 and nx.is_directed_acyclic_graph(network)


def build_network(names: Sequence[str], edges: Iterable[tuple[str, str]], width: int) -> nx.DiGraph:
    """Return a static graph with equal trust. Raise ValueError unless all nodes reach one sink.

    The sink is the node without successors, or else the last. Shortest paths to it are forward
    edges. Any other edge that would close a cycle is a back edge.
    """
    declared = nx.DiGraph()
    declared.add_nodes_from(names)
    declared.add_edges_from(edges)
    sink = next((name for name in names if not declared.out_degree[name]), names[-1])
    forward = [(tail, head) for head, tail in nx.bfs_edges(declared, sink, reverse=True)]
    if len(forward) < len(names) - 1:
        name = min(set(names) - {sink} - {tail for tail, _ in forward})
        raise ValueError(f"the graph needs one sink, but has no path from {name!r} to {sink!r}")
    network = nx.create_empty_copy(declared)
    for tail, head in [*forward, *declared.edges]:
        if nx.has_path(network, head, tail):
            get_back_edges(network)[tail, head] = (1.0,) * width
        else:
            network.add_edge(tail, head, trust=(1.0,) * width)
    return network


@dataclass(frozen=True)
class GraphSpace:
    """The possible values of new nodes and edges."""

    member_count: int
    width: int  # entries in a trust vector
    new_trust: float = 1.0
    log_pooling: bool = False
    cycles: int = 0  # times a cycle is unrolled; 0 forbids cycles

    def create_trust(self) -> tuple[float, ...]:
        return (self.new_trust,) * self.width

    def draw_node(self, network: nx.DiGraph, rng: np.random.Generator) -> dict:
        """Return a new node's attributes, preferring a member that `network` lacks."""
        used = {member for _, member in network.nodes(data="member")}
        unused = [member for member in range(self.member_count) if member not in used]
        member = choose_item(unused or range(self.member_count), rng)
        log = self.log_pooling and rng.random() < 0.5
        return {"member": member, "log": log, "confidence": (1.0,) * self.width}


Motif = tuple[int, int, int]


def choose_item[Item](items: Sequence[Item], rng: np.random.Generator) -> Item:
    return items[int(rng.integers(len(items)))]


def delete_edge(network: nx.DiGraph, space: GraphSpace, rng: np.random.Generator) -> None:
    back = get_back_edges(network)
    if removable := [*(edge for edge in network.edges if network.out_degree[edge[0]] > 1), *back]:
        edge = choose_item(removable, rng)
        if edge in back:
            del back[edge]
        else:
            network.remove_edge(*edge)


def add_edge(network: nx.DiGraph, space: GraphSpace, rng: np.random.Generator) -> None:
    descendants = {head: nx.descendants(network, head) for head in network}
    existing = {*network.edges, *get_back_edges(network)}
    pairs = ((tail, head) for head in network for tail in network if tail != head)
    options = [edge for edge in pairs if edge not in existing]
    if not space.cycles:
        options = [(tail, head) for tail, head in options if tail not in descendants[head]]
    if not options:
        return
    tail, head = choose_item(options, rng)
    if tail in descendants[head]:
        get_back_edges(network)[tail, head] = space.create_trust()
        network.graph["unroll_count"] = space.cycles
    else:
        network.add_edge(tail, head, trust=space.create_trust())


def delete_node(network: nx.DiGraph, space: GraphSpace, rng: np.random.Generator) -> None:
    def count_sinks_without(name: int) -> int:
        orphan_count = sum(network.out_degree[tail] == 1 for tail in network.pred[name])
        return orphan_count + bool(network.out_degree[name])

    if options := [name for name in network if count_sinks_without(name) == 1]:
        network.remove_node(choose_item(options, rng))


def add_node(network: nx.DiGraph, space: GraphSpace, rng: np.random.Generator) -> None:
    head, name = choose_item(list(network), rng), max(network) + 1
    network.add_node(name, **space.draw_node(network, rng))
    network.add_edge(name, head, trust=space.create_trust())


def swap_nodes(network: nx.DiGraph, space: GraphSpace, rng: np.random.Generator) -> None:
    if len(network) > 1:
        a, b = (network.nodes[int(name)] for name in rng.choice(list(network), 2, replace=False))
        a["member"], b["member"] = b["member"], a["member"]


def merge_nodes(network: nx.DiGraph, space: GraphSpace, rng: np.random.Generator) -> None:
    """Merge a node into its only successor, keeping either one's member."""
    if options := [edge for edge in network.edges if network.out_degree[edge[0]] == 1]:
        tail, head = choose_item(options, rng)
        for predecessor, edge in list(network.pred[tail].items()):
            if not network.has_edge(predecessor, head):
                trust = np.multiply(edge["trust"], network[tail][head]["trust"])
                network.add_edge(predecessor, head, trust=tuple(trust.tolist()))
        if rng.random() < 0.5:
            network.nodes[head]["member"] = network.nodes[tail]["member"]
        network.remove_node(tail)


def split_node(network: nx.DiGraph, space: GraphSpace, rng: np.random.Generator) -> None:
    """Move some predecessors of a node to a duplicate of it that uses the other pooling."""
    if options := [name for name in network if network.in_degree[name]]:
        head, duplicate = choose_item(options, rng), max(network) + 1
        attributes, tails = network.nodes[head], list(network.pred[head])
        log = space.log_pooling and not attributes["log"]
        network.add_node(duplicate, **attributes | {"log": log})
        moved = [tail for tail in tails if rng.random() < 0.5] or tails[:1]
        trust = np.sum([network[tail][head]["trust"] for tail in moved], 0)
        for tail in moved:
            network.add_edge(tail, duplicate, **network[tail][head])
            network.remove_edge(tail, head)
        network.add_edge(duplicate, head, trust=tuple(trust.tolist()))


def switch_pooling(network: nx.DiGraph, space: GraphSpace, rng: np.random.Generator) -> None:
    if space.log_pooling and (options := [name for name in network if network.in_degree[name]]):
        attributes = network.nodes[choose_item(options, rng)]
        attributes["log"] = not attributes["log"]


def replace_model(network: nx.DiGraph, space: GraphSpace, rng: np.random.Generator) -> None:
    member = space.draw_node(network, rng)["member"]
    network.nodes[choose_item(list(network), rng)]["member"] = member


def find_motifs(network: nx.DiGraph) -> list[Motif]:
    """Return every three-node chain, fan-in and feed-forward loop, in topological order.

    In all three the second node feeds the third, and the first feeds either or both.
    """
    return [
        (first, second, third)
        for second, third in network.edges
        for first in sorted({*network.pred[second], *network.pred[third]})
        if first < second
    ]


def swap_motifs(network: nx.DiGraph, space: GraphSpace, rng: np.random.Generator) -> None:
    """Exchange two disjoint motifs, or rewire a motif that overlaps all others."""
    if not (motifs := find_motifs(network)):
        return
    selected = choose_item(motifs, rng)
    if disjoint := [motif for motif in motifs if set(motif).isdisjoint(selected)]:
        _swap_disjoint_motifs(network, selected, choose_item(disjoint, rng))
    else:
        _reshape_motif(network, selected, rng)


def _swap_disjoint_motifs(network: nx.DiGraph, first: Motif, second: Motif) -> None:
    mapping = dict(zip(first + second, second + first, strict=True))
    both = nx.union(network.subgraph(first), network.subgraph(second))
    network.remove_edges_from(both.edges)
    relabeled = nx.relabel_nodes(both, mapping)
    network.update(relabeled.edges(data=True), relabeled.nodes(data=True))


def _reshape_motif(network: nx.DiGraph, motif: Motif, rng: np.random.Generator) -> None:
    first, second, third = motif
    heads = [head for head in (second, third) if network.has_edge(first, head)]
    trust = network[first][heads[0]]["trust"]
    shapes = [shape for shape in ([second], [third], [second, third]) if shape != heads]
    shape = choose_item(shapes, rng)
    network.remove_edges_from((first, head) for head in heads if head not in shape)
    network.add_edges_from(((first, head) for head in shape if head not in heads), trust=trust)


PAPER_MUTATIONS = (delete_edge, add_edge, delete_node, add_node, swap_nodes)
AUTO_MUTATIONS = (*PAPER_MUTATIONS, merge_nodes, split_node, switch_pooling, replace_model)
GRAPH_MUTATIONS = {mutation.__name__: mutation for mutation in (*AUTO_MUTATIONS, swap_motifs)}


def mutate_graph(
    graph: Graph, names: Sequence[str], space: GraphSpace, rng: np.random.Generator
) -> Graph:
    """Apply one of the mutations `names`, chosen uniformly. With no legal move it is a no-op."""
    network = to_networkx(graph, space.width)
    GRAPH_MUTATIONS[choose_item(names, rng)](network, space, rng)
    return from_networkx(network)


def create_random_graph(names: Sequence[str], space: GraphSpace, rng: np.random.Generator) -> Graph:
    """Return a two-node graph after one mutation."""
    network = nx.DiGraph()
    network.add_node(0, **space.draw_node(network, rng))
    add_node(network, space, rng)
    return mutate_graph(from_networkx(network), names, space, rng)


def cross_graphs(
    a: Graph, b: Graph, space: GraphSpace, rng: np.random.Generator
) -> tuple[Graph, Graph]:
    """Cut both parents in topological order, and join each left part to the other's right part.

    A left node without a remaining successor is connected to a random right node.
    """
    lefts, rights = [], []
    for graph in (a, b):
        network = to_networkx(graph, space.width)
        cut_index = int(rng.integers(min(1, len(graph) - 1), len(graph)))
        lefts.append(network.subgraph(range(cut_index)).copy())
        rights.append(network.subgraph(range(cut_index, len(graph))).copy())

    def join_parts(left: nx.DiGraph, right: nx.DiGraph) -> Graph:
        child = nx.disjoint_union(left, right)
        back_edges = renumber_back_edges(left) | renumber_back_edges(right, len(left))
        child.graph = {"unroll_count": space.cycles, "back": back_edges}
        for tail in range(len(left)):
            if not child.out_degree[tail]:
                head = choose_item(range(len(left), len(child)), rng)
                child.add_edge(tail, head, trust=space.create_trust())
        return from_networkx(child)

    return join_parts(lefts[0], rights[1]), join_parts(lefts[1], rights[0])
