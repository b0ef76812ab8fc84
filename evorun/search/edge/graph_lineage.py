"""The lineage of the best graph, from the pool's single models through each operator."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from evorun.learners.registry import get_family
from evorun.metrics import get_metric
from evorun.models.ensemble_graph import EnsembleNode, Graph, compute_influence
from evorun.runtime.lineage import Lineage
from evorun.search.edge.graph_evaluation import GraphEvaluator
from evorun.search.learner_config import LearnerConfig

INITIAL_ORIGIN = "opening model"
MAX_DESCRIBED_MEMBERS = 4


class GraphChild(NamedTuple):
    graph: Graph
    operator: str | None = None  # None for an unchanged graph


def infer_origins(configs: list[LearnerConfig], initial_configs: list[LearnerConfig]) -> list[str]:
    """Return the scheduler operation that produced each config, given the earlier ones."""
    unsampled = [replace(config, rows=None) for config in configs]
    coarse = list(map(_remove_refinements, configs))
    initial = list(map(_remove_refinements, initial_configs))
    featureless = [replace(config, features=[]) for config in coarse]
    edgeless = [config.with_edges([]) for config in coarse]

    def infer_origin(index: int) -> str:
        if configs[index].continued_at:
            return "more rounds"
        if unsampled[index] in unsampled[:index]:
            return "more rows"
        if coarse[index] in coarse[:index]:
            return "mutated settings"
        if replace(coarse[index], features=[]) in featureless[:index]:
            return "evolved features"
        if not index or coarse[index] in initial:
            return INITIAL_ORIGIN
        return "learns_from edge" if edgeless[index] in edgeless[:index] else "mutated settings"

    return [infer_origin(index) for index in range(len(configs))]


def _remove_refinements(config: LearnerConfig) -> LearnerConfig:
    names = get_family(config.model).refinement_steps
    settings = {name: value for name, value in config.settings.items() if name not in names}
    return replace(config.to_full_fit(), settings=settings)


@dataclass
class GraphLineageRecorder:
    evaluator: GraphEvaluator
    origins: Sequence[str]  # per member; empty without a scheduler
    lineage: Lineage
    scale: float  # the target's divisor

    def compute_validation_score(self, graph: Graph) -> float:
        """Return the score by the search's metric, in the target's units."""
        metric = get_metric(self.evaluator.metric)
        loss = self.evaluator.compute_loss(graph)
        return (loss if metric.lower_is_better else 1 - loss) * self.scale**metric.unit_power

    def record_members(self) -> None:
        """Record one-node graphs: the initial members together, then each later one."""
        names = self.origins or ["single model"] * len(self.evaluator.members)
        singles = [GraphChild((EnsembleNode(member),), name) for member, name in enumerate(names)]
        self.record_children([child for child in singles if child.operator == names[0]], 0)
        for child in singles:
            if child.operator != names[0]:
                self.record_children([child], 0)

    def record_children(self, children: list[GraphChild], generation: int) -> None:
        """Count the new graphs, and record the fittest if it is feasible and a new best."""
        operators = {graph: operator for graph, operator in reversed(children) if operator}
        self.lineage.count_children(operator for _, operator in children if operator)
        if not operators:
            return
        best = self.evaluator.rank_graphs([graph for graph, _ in children if graph in operators])[0]
        changes, rank = self.lineage.changes, (self.evaluator.compute_fitness(best), len(best))
        is_better = not changes or rank < (changes[-1]["fitness"], changes[-1]["nodes"])
        if is_better and not self.evaluator.compute_violation(best):
            self._record_best(best, operators[best], generation)

    def record_final_graph(self, evolved: Graph, final: Graph, generation: int) -> None:
        if final != evolved:
            self.lineage.count_children(["final pruning"])
            self._record_best(final, "final pruning", generation)
        if self.origins:
            trust: Counter[str] = Counter()
            for member, fraction in compute_influence(final).items():
                trust.update({self.origins[member]: fraction})
            self.lineage.trust = dict(trust.most_common())

    def _record_best(self, graph: Graph, operator: str, generation: int) -> None:
        fitness = self.evaluator.compute_fitness(graph)
        previous_fitness = self.lineage.changes[-1]["fitness"] if self.lineage.changes else fitness
        self.lineage.record_best(
            generation,
            operator,
            fitness=fitness,
            gain=max(0.0, previous_fitness - fitness),
            validation=self.compute_validation_score(graph),
            nodes=len(graph),
            best=self._describe_graph(graph),
        )

    def _describe_graph(self, graph: Graph) -> str:
        if len(graph) == 1:
            return self._describe_member(graph[0].member)
        weights = Counter(compute_influence(graph)).most_common(MAX_DESCRIBED_MEMBERS)
        text = ", ".join(f"{self._describe_member(member)} {w:.0%}" for member, w in weights)
        if omitted_count := len({node.member for node in graph}) - len(weights):
            text += f" and {omitted_count} more"
        return f"{text}; edges: {sum(len(node.predecessors) for node in graph)}"

    def _describe_member(self, member: int) -> str:
        config = self.evaluator.members[member].config
        names = [source.model for source, _ in config.edges]
        sources = ", ".join([*names, "evolved features"] if config.features else names)
        name = f"#{member} {config.model}"
        return f"{name} (from {sources})" if sources else name
