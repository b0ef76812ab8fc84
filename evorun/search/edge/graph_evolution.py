"""Evolution of graphs over a pool of fitted members."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from pydantic import TypeAdapter

from evorun.errors import RunError
from evorun.models.ensemble_graph import (
    EnsembleNode,
    Graph,
    build_flat_pool,
    compute_influence,
    extract_subgraph,
    validate_graph,
)
from evorun.runtime.lineage import Lineage
from evorun.runtime.search_context import Record, SearchContext, State, create_rng
from evorun.runtime.user_hooks import USER_MUTATION
from evorun.search.edge import graph_variation
from evorun.search.edge.edge_settings import EdgeSettings
from evorun.search.edge.graph_evaluation import GraphEvaluator
from evorun.search.edge.graph_hooks import GraphConverter
from evorun.search.edge.graph_lineage import GraphChild, GraphLineageRecorder
from evorun.search.edge.trust import TrustData, fit_trust, prune_edges
from evorun.search.learner_config import LearnerConfig

TRUST_EVALUATIONS = 12  # gradient evaluations per trust step
INITIAL_TRUST_DECAY = 0.7  # per rank, in a flat pool
# In nats or errors over all validation rows: what a classifier must gain to replace its graph.
SINGLE_MEMBER_MARGIN = 1.0
EVOLUTION_STREAM = 2  # first element of the random streams' spawn key


@dataclass
class GraphEvolution:
    evaluator: GraphEvaluator
    seed: int
    context: SearchContext
    fixed_graph: Graph | None  # if set, only its trust evolves
    origins: Sequence[str] = ()  # of each member, for the lineage
    scale: float = 1.0  # the target's divisor

    def __post_init__(self) -> None:
        evaluator, state = self.evaluator, self.context.state
        self.settings, self.preset = evaluator.settings, evaluator.preset
        self.space = graph_variation.GraphSpace(
            len(evaluator.members),
            evaluator.width,
            new_trust=self.preset.new_edge_trust,
            log_pooling=self.preset.allows_log_pooling and evaluator.width > 1,
            cycles=self.settings.cycles,
        )
        self.history: list[Record] = state.get("history", [])
        self.lineage = Lineage(**state["lineage"]) if self.history else Lineage()
        self._recorder = GraphLineageRecorder(evaluator, self.origins, self.lineage, self.scale)
        self._converter = GraphConverter(evaluator.members, evaluator.width)

    def run(self, generation_count: int, state: State, reserved_seconds: float) -> Graph:
        """Return the best graph. `state` is saved in each generation's checkpoint."""
        context = self.context
        record = partial(self._record_generation, generation_count=generation_count, state=state)
        if saved := context.state.get("graphs"):
            population = self._restore_population(saved)
        else:
            population = record(self._create_initial_population(), "start")
        while not self._should_stop(population[0]):
            generation = len(self.history)
            if generation > generation_count or context.get_remaining_seconds() < reserved_seconds:
                break
            if (step := self.settings.get_step_kind(generation)) == "topology":
                children = self._run_topology_step(population, generation)
            elif not (children := self._run_trust_step(population, reserved_seconds)):
                break
            population = record(children, step)
        best = population[0]
        if not self.fixed_graph:
            best = self._prune_graph(best) if self.preset.seeds_and_prunes else best
            if self.evaluator.compute_violation(best) and not context.is_stopped():
                message = "no graph of the fitted models satisfies `require`, `max_nodes` and "
                raise RunError(f"{message}`max_cost`. Relax them", code="infeasible_constraints")
        self._recorder.record_final_graph(population[0], best, len(self.history) - 1)
        return best

    def _should_stop(self, best: Graph) -> bool:
        if self.context.hooks.callback is None:
            return False
        return self.context.hooks.should_stop(self.history[-1], self._converter.to_hook_graph(best))

    def _restore_population(self, saved: object) -> list[Graph]:
        """Return a checkpoint's graphs. Raise ValueError if one is malformed."""
        graphs = TypeAdapter(list[Graph]).validate_python(saved)
        for graph in graphs:
            validate_graph(graph, len(self.evaluator.members))
            widths = {len(row) for node in graph for row in node.trust}
            if not graph or widths - {self.evaluator.width}:
                raise ValueError("a saved graph is empty, or its trust has the wrong width")
        return graphs

    def _run_topology_step(self, population: list[Graph], generation: int) -> list[GraphChild]:
        settings, size = self.settings, self.settings.population
        rng = create_rng(self.seed, EVOLUTION_STREAM, generation)

        def select_parent() -> Graph:
            return population[rng.integers(len(population), size=settings.tournament).min()]

        children = [GraphChild(graph) for graph in population[: min(settings.elite, size - 1)]]
        children += self._create_random_children(min(settings.fresh, size), rng)
        while len(children) < size:
            pair = parents = select_parent(), select_parent()
            if is_crossed := rng.random() < settings.crossover_rate:
                pair = graph_variation.cross_graphs(*parents, self.space, rng)
            for graph, parent in zip(pair, parents, strict=True):
                child, operator = self._mutate_graph(graph, rng)
                if is_crossed:
                    operator = "crossover" if child == graph else f"crossover + {operator}"
                child = child if len(child) <= settings.max_nodes else parent
                children.append(GraphChild(child, operator))
        return children[:size]

    def _mutate_graph(self, graph: Graph, rng: np.random.Generator) -> GraphChild:
        hooks, converter = self.context.hooks, self._converter
        if hooks.mutation is not None:
            encode = partial(converter.from_hook_graph, space=self.space)
            if child := hooks.apply_mutation(converter.to_hook_graph(graph), rng, encode):
                return GraphChild(child, USER_MUTATION)
        name = graph_variation.choose_item(self.settings.list_mutations(), rng)
        return GraphChild(graph_variation.mutate_graph(graph, [name], self.space, rng), name)

    def _create_random_children(self, count: int, rng: np.random.Generator) -> list[GraphChild]:
        names = self.settings.list_mutations()
        graphs = (graph_variation.create_random_graph(names, self.space, rng) for _ in range(count))
        return [GraphChild(graph, "random graph") for graph in graphs]

    def _run_trust_step(self, population: list[Graph], reserved_seconds: float) -> list[GraphChild]:
        """Return no children if the time runs out, since a replay has only whole steps."""
        tuned = {}
        for graph in dict.fromkeys(population):
            if self.context.get_remaining_seconds() < reserved_seconds:
                return []
            tuned[graph] = self._tune_trust(graph, TRUST_EVALUATIONS)
        return [GraphChild(tuned[graph], "trust step") for graph in population]

    def _tune_trust(self, graph: Graph, evaluation_count: int) -> Graph:
        fitted = fit_trust(graph, self.evaluator.trust_data, evaluation_count)
        pruned = [] if self.fixed_graph else [prune_edges(fitted, self.settings.min_trust)]
        return self.evaluator.rank_graphs([graph, fitted, *pruned])[0]

    def _create_initial_population(self) -> list[GraphChild]:
        if self.fixed_graph:
            return [GraphChild(self.fixed_graph, "given graph")]
        settings, seeds = self.settings, []
        if settings.require or settings.max_cost or settings.max_nodes < 3:
            seeds.append(GraphChild(self._build_cheapest_graph(), "cheapest graph"))
        if self.preset.seeds_and_prunes:
            self._recorder.record_members()
            for graph in self._build_seed_graphs()[: settings.population]:
                seeds.append(GraphChild(graph, "pooled seed" if len(graph) > 1 else None))
        rng = create_rng(self.seed, EVOLUTION_STREAM, 0)
        return seeds + self._create_random_children(settings.population - len(seeds), rng)

    def _build_cheapest_graph(self) -> Graph:
        """Return a graph that satisfies the constraints, if any graph does."""
        members = self.evaluator.members
        order = sorted(range(len(members)), key=lambda member: members[member].row_microseconds)
        cheapest = {members[member].config.model: member for member in reversed(order)}
        families = dict.fromkeys(self.settings.require)
        required = [cheapest[family] for family in families if family in cheapest]
        return build_flat_pool(required or order[:1], self.evaluator.width, self.space.log_pooling)

    def _build_seed_graphs(self) -> list[Graph]:
        """Return the best member and flat pools of ever fewer trusted members, fittest first."""
        evaluator, data = self.evaluator, self.evaluator.trust_data
        singles: list[Graph] = [(EnsembleNode(i),) for i in range(len(evaluator.members))]
        seeds = evaluator.rank_graphs(singles)[:1]
        cheapest = self._build_cheapest_graph() if self.settings.require else ()
        required = {node.member: 1.0 for node in cheapest}
        for log_pooling in (False, True)[: 1 + self.space.log_pooling]:
            graph = fit_flat_pool(data, log_pooling, 3 * TRUST_EVALUATIONS)
            graph = prune_edges(graph, self.settings.min_trust)
            weights = compute_influence(graph) | required
            order, best_fitness = sorted(weights, key=lambda member: -weights[member]), np.inf
            while len(order) > 1:
                graph = _reduce_flat_pool(graph, order, evaluator.width, log_pooling)
                seeds.append(graph := fit_trust(graph, data, TRUST_EVALUATIONS))
                if (fitness := evaluator.compute_fitness(graph)) > best_fitness:
                    break
                best_fitness, weights = fitness, compute_influence(graph) | required
                order = sorted(order, key=lambda member: -weights[member])[: len(order) * 5 // 6]
        return evaluator.rank_graphs(seeds)

    def _prune_graph(self, graph: Graph) -> Graph:
        """Try each node as the sink, and remove each node that does not improve the fitness."""
        evaluator, graph = self.evaluator, self._tune_trust(graph, 2 * TRUST_EVALUATIONS)
        while True:
            options = [extract_subgraph(graph, index) for index in range(len(graph))]
            options += [_remove_node(graph, index) for index in range(len(graph) - 1)]
            if (best := evaluator.rank_graphs([graph, *options])[0]) == graph:
                break
            graph = best
        options = [graph, *((EnsembleNode(node.member),) for node in graph)]
        if self.context.hooks.fitness is not None:
            return evaluator.rank_graphs(options)[0]
        data = evaluator.trust_data
        margin = SINGLE_MEMBER_MARGIN / data.effective_row_count if evaluator.width > 1 else 0.0
        options.sort(key=lambda option: evaluator.compute_loss(option) - margin * (option == graph))
        return min(options, key=evaluator.compute_violation)

    def _record_generation(
        self, children: list[GraphChild], step: str, generation_count: int, state: State
    ) -> list[Graph]:
        """Record and checkpoint a generation. Return its graphs, fittest first."""
        graphs = self.evaluator.rank_graphs([child.graph for child in children])
        self._recorder.record_children(children, len(self.history))
        record = {
            "generation": len(self.history),
            "step": step,
            "best_fitness": self.evaluator.compute_fitness(graphs[0]),
            "validation": self._recorder.compute_validation_score(graphs[0]),
            "nodes": len(graphs[0]),
            "mean_nodes": float(np.mean([len(graph) for graph in graphs])),
        }
        self.history.append(record)
        if not self.context.is_stopped():  # an interrupted generation must not be resumed from
            serialized = [[vars(node) for node in graph] for graph in graphs]
            progress = {"history": list(self.history), "lineage": self.lineage.get_state()}
            self.context.save_checkpoint(state | progress | {"graphs": serialized})
        self.context.report_progress(record | {"generations": generation_count})
        return graphs


def fit_flat_pool(trust_data: TrustData, log_pooling: bool, evaluation_count: int) -> Graph:
    """Return the graph in which all members feed the best one, with fitted trust."""
    width = trust_data.target_data.loss.output_count
    order = sorted(range(len(trust_data.predictions)), key=trust_data.compute_member_loss)
    *sources, sink = build_flat_pool(order, width, log_pooling)
    weights = INITIAL_TRUST_DECAY ** np.arange(len(sink.trust))
    trust = tuple((float(weight),) * width for weight in weights / weights.sum())
    return fit_trust((*sources, replace(sink, trust=trust)), trust_data, evaluation_count)


def build_fixed_graph(
    settings: EdgeSettings, configs: list[LearnerConfig], width: int
) -> Graph | None:
    """Return `settings.graph`, if it is set, with equal trust. `configs` are the pool's members."""
    if not settings.graph:
        return None
    keys = [config.key for config in configs]
    network = graph_variation.build_network(list(settings.graph.nodes), settings.graph.edges, width)
    network.graph["unroll_count"] = settings.cycles
    log = settings.preset_config.allows_log_pooling and width > 1
    for name, node in settings.graph.nodes.items():
        member = keys.index(LearnerConfig(node.model, node.settings).key)
        network.add_node(name, member=member, log=log, confidence=(1.0,) * width)
    return graph_variation.from_networkx(network)


def _reduce_flat_pool(flat: Graph, members: list[int], width: int, log_pooling: bool) -> Graph:
    """Return a flat pool of `members`, starting from their trust in `flat`."""
    inputs = [flat[-1].member, *(flat[predecessor].member for predecessor in flat[-1].predecessors)]
    previous = dict(zip(inputs, flat[-1].trust, strict=False))
    *sources, sink = build_flat_pool(members, width, log_pooling)
    return (*sources, replace(sink, trust=tuple(previous.get(m, (0.05,) * width) for m in members)))


def _remove_node(graph: Graph, index: int) -> Graph:
    others = set(range(len(graph))) - {index}
    return extract_subgraph(tuple(node.with_predecessors(others) for node in graph), len(graph) - 1)
