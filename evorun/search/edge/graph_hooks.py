"""User hooks in EDGE, which receive each graph as a networkx DiGraph."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import networkx as nx
import numpy as np

from evorun.models.ensemble_graph import Graph
from evorun.runtime.user_hooks import HeldOut, Hooks
from evorun.search.edge import graph_variation
from evorun.search.edge.fold_fitting import FoldDataset
from evorun.search.edge.graph_evaluation import EvaluatedMember, GraphEvaluator
from evorun.search.edge.graph_variation import GraphSpace, get_back_edges


@dataclass(frozen=True)
class PoolMember:
    """A fitted model that a node may hold."""

    index: int  # in the pool
    model: str
    settings: dict[str, Any] = field(compare=False)


@dataclass
class GraphConverter:
    """Converts between the engine's graphs and the DiGraphs that hooks receive."""

    members: list[EvaluatedMember]
    width: int

    @cached_property
    def pool(self) -> tuple[PoolMember, ...]:
        configs = enumerate(member.config for member in self.members)
        return tuple(PoolMember(i, config.model, config.json_settings) for i, config in configs)

    def to_hook_graph(self, graph: Graph) -> nx.DiGraph:
        network = graph_variation.to_networkx(graph, self.width)
        network.graph.update(pool=self.pool, sink=len(graph) - 1, back=get_back_edges(network))
        for node in network.nodes.values():
            node["member"] = self.pool[node["member"]]
        return network

    def from_hook_graph(self, hook_graph: nx.DiGraph, space: GraphSpace) -> Graph:
        """Raise ValueError if `hook_graph` is not a valid ensemble."""
        network = nx.convert_node_labels_to_integers(hook_graph, label_attribute="name")
        network.graph = {"unroll_count": space.cycles}
        for edge, trust in graph_variation.renumber_back_edges(hook_graph).items():
            if not space.cycles:
                raise ValueError("a `back` edge needs `cycles` above 0")
            get_back_edges(network)[edge] = self._parse_trust(trust)
        if not graph_variation.is_ensemble(network):
            raise ValueError("the DiGraph must be acyclic, with exactly one sink")
        for node in network.nodes.values():
            if node.get("member") not in self.pool:
                raise ValueError(f"node {node['name']!r} needs a `member` from graph.graph['pool']")
            node["member"] = node["member"].index
            node["confidence"] = self._parse_trust(node.get("confidence", 1.0))
            if node.setdefault("log", False) and self.width == 1:
                raise ValueError("log=True needs a classification target")
        for edge in network.edges.values():
            edge["trust"] = self._parse_trust(edge.get("trust", space.new_trust))
        return graph_variation.from_networkx(network)

    def _parse_trust(self, value: Any) -> tuple[float, ...]:
        trust = np.asarray(value, float)
        if trust.shape not in ((), (self.width,)) or not (np.isfinite(trust) & (trust >= 0)).all():
            expected = "a finite number >= 0, or one per class"
            raise ValueError(f"`trust` and `confidence` must be {expected}, not {value!r}")
        return tuple(np.broadcast_to(trust, self.width).tolist())


@dataclass(eq=False)
class HookGraphEvaluator(GraphEvaluator):
    """Ranks graphs by the user's fitness."""

    data: FoldDataset
    hooks: Hooks[nx.DiGraph]

    @cached_property
    def _converter(self) -> GraphConverter:
        return GraphConverter(self.members, self.width)

    def rank_graphs(self, graphs: list[Graph]) -> list[Graph]:
        """Rank by violation first, since no penalty outweighs a fitness of unknown scale."""
        return sorted(super().rank_graphs(graphs), key=self.compute_violation)

    def _evaluate_graph(self, graph: Graph) -> float:
        data, output = self.data, self.predict_validation_rows(graph).astype(float)
        if self.target_data.loss.is_classification:
            prediction = (output / output.sum(0)).T
        else:
            center, scale = data.scaling
            prediction = center + scale * output[0]
        y, weight = data.target[data.validation_indices], self.target_data.normalized_weights
        held_out = HeldOut(y, prediction, weight)
        return self.hooks.compute_fitness(self._converter.to_hook_graph(graph), held_out)
