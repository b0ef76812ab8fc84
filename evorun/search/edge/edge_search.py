"""One EDGE search: fit a pool of members, then evolve graphs on their stored predictions."""

from dataclasses import dataclass

import numpy as np

from evorun.errors import Interrupted, RunError
from evorun.models.ensemble_graph import Graph
from evorun.runtime.process_pool import TIMEOUT_ERROR, Workers
from evorun.runtime.search_context import Record, SearchContext
from evorun.search.edge.edge_settings import EdgeSettings, ReplayLog
from evorun.search.edge.feature_scheduler import FeatureScheduler, FeatureSearchFitter
from evorun.search.edge.fold_fitter import LIKELY_MEMBERS, RefitCost
from evorun.search.edge.graph_evaluation import (
    MAX_TRUST_CELLS,
    MIN_TRUST_ROWS,
    EvaluatedMember,
    GraphEvaluator,
)
from evorun.search.edge.graph_evolution import GraphEvolution, build_fixed_graph
from evorun.search.edge.graph_hooks import HookGraphEvaluator
from evorun.search.edge.graph_lineage import infer_origins
from evorun.search.edge.reservoir import Reservoir
from evorun.search.edge.trust_scheduler import TrustScheduler
from evorun.search.edge.uniform_pool import draw_uniform_pool
from evorun.search.fit_queue import FitQueue
from evorun.search.learner_config import LearnerConfig
from evorun.search.scheduler import Scheduler

# Fitted after the deadline if no other fit finished. It takes a few hundredths of a second.
FALLBACK_CONFIG = LearnerConfig("decision_tree", {"max_depth": 4, "min_samples_leaf": 3}, 1000)
# Evolution gets a constant plus a rate per predicted cell, up to a fraction of the budget.
EVOLUTION_SECONDS = 0.35
CELLS_PER_SECOND = 60_000
MAX_EVOLUTION_FRACTION = 0.04
# Seeding and pruning cannot be interrupted. Seconds per member and cell of a trust step:
SEEDING_SECONDS_PER_CELL = 1e-7
PRUNING_SECONDS_PER_CELL = 1e-7
POOLING_MICROSECONDS = 0.1  # to calibrate and pool one member's output for one class
PREDICTION_SAFETY_FACTOR = 2  # on estimated prediction costs, which assume large batches
MAX_FIXED_GRAPH_STEPS = 4


@dataclass(frozen=True)
class EdgeSearchResult:
    graph: Graph
    evolution: GraphEvolution
    failures: list[Record]
    is_fallback: bool


def run_edge_search(
    settings: EdgeSettings,
    reservoir: Reservoir,
    fitter: FeatureSearchFitter,
    workers: Workers,
    context: SearchContext,
    *,
    seeds: tuple[int, int],
    refit: RefitCost,
    work: ReplayLog | None = None,
) -> EdgeSearchResult:
    """`seeds` are for the pool and the evolution. `work` replays a search that had a budget."""
    target_data, budget_seconds = fitter.target_data, context.budget.seconds or 0
    row_count, width = len(target_data.y), target_data.loss.output_count
    cell_count = min(MAX_TRUST_CELLS, row_count * width)
    trust_cell_count = max(cell_count, min(row_count, MIN_TRUST_ROWS) * width)
    evolution_seconds = EVOLUTION_SECONDS + cell_count / CELLS_PER_SECOND
    evolution_seconds = min(evolution_seconds, MAX_EVOLUTION_FRACTION * budget_seconds)

    def estimate_reserve(is_seeded: bool = False) -> float:
        """Return the seconds to evolve, prune, predict and refit, if the slowest members win."""
        members = scheduler.get_members()
        cell_seconds = PRUNING_SECONDS_PER_CELL * min(len(members) + 1, LIKELY_MEMBERS)
        cell_seconds += 0 if is_seeded else SEEDING_SECONDS_PER_CELL * (len(members) + 1)
        slowdown, members = scheduler.estimate_slowdown(), scheduler.list_candidates()
        cell_seconds *= slowdown
        seconds = max(evolution_seconds / (8 if is_seeded else 1), cell_seconds * trust_cell_count)
        # A timing on few rows is mostly the fixed cost of a call, so the estimate bounds it.
        limits = (PREDICTION_SAFETY_FACTOR * slowdown * m.row_microseconds for m in members)
        timings = np.fmin([member.measured_microseconds for member in members], [*limits])
        costs = np.sort(timings)[-LIKELY_MEMBERS:] + POOLING_MICROSECONDS * width
        seconds += 1e-6 * context.prediction_row_count * float(costs.sum())
        return seconds + refit.estimate_reserve(members, budget_seconds)

    nodes = settings.graph.nodes.values() if settings.graph else []
    node_configs = [LearnerConfig(node.model, node.settings) for node in nodes]
    configs = work.members if work else node_configs
    scheduler = Scheduler(fitter, configs)
    initial_configs = None
    if settings.preset_config.schedules_fits and not node_configs:
        evolves_features = settings.feature_search and not fitter.data.image
        adaptive = (FeatureScheduler if evolves_features else TrustScheduler)(
            fitter, reservoir, settings, context, seed=seeds[0], refit_growth=refit.growth
        )
        scheduler, initial_configs = scheduler if configs else adaptive, list(adaptive.configs)
    elif not configs:
        scheduler = Scheduler(fitter, draw_uniform_pool(reservoir, settings, seeds[0]))
    context = FitQueue(scheduler, workers, context, estimate_reserve).resume()

    failures = scheduler.get_failures()
    if len(scheduler.get_members()) < max(1, len({config.key for config in node_configs})):
        scheduler = _fit_fallback(scheduler, workers, context, is_static=bool(node_configs))
    members = scheduler.get_members()
    configs = [member.config for member in members]
    arguments = members, target_data, fitter.metric, settings
    if context.hooks.fitness is None:
        evaluator = GraphEvaluator(*arguments)
    else:
        evaluator = HookGraphEvaluator(*arguments, fitter.data, context.hooks)
    generation_count = work.generations if work else settings.generations
    if fixed_graph := build_fixed_graph(settings, configs, width):
        has_trust_steps = settings.trust_ratio or settings.schedule
        generation_count = min(generation_count, MAX_FIXED_GRAPH_STEPS) if has_trust_steps else 0
    origins = infer_origins(configs, initial_configs) if initial_configs else ()
    _, scale = fitter.data.scaling
    evolution = GraphEvolution(evaluator, seeds[1], context, fixed_graph, origins, scale)
    state = scheduler.get_state() | {"failures": failures}
    graph = evolution.run(generation_count, state, estimate_reserve(is_seeded=True))
    return EdgeSearchResult(graph, evolution, failures, is_fallback=configs == [FALLBACK_CONFIG])


def _fit_fallback(
    pool: Scheduler[EvaluatedMember], workers: Workers, context: SearchContext, is_static: bool
) -> Scheduler[EvaluatedMember]:
    """Fit `FALLBACK_CONFIG` if timeouts left no member. Raise RunError for any other cause."""
    if context.is_stopped():
        raise Interrupted
    failures = pool.get_failures()
    errors = [failure for failure in failures if failure["error"] != TIMEOUT_ERROR]
    if not is_static and (not errors or len(errors) < len(failures)):
        fallback = Scheduler(pool.fitter, [FALLBACK_CONFIG])
        FitQueue(fallback, workers, SearchContext(cache=context.cache)).run()
        if not (errors := fallback.get_failures()):
            return fallback
    first = (errors or failures or [{"model": "the first", "error": TIMEOUT_ERROR}])[0]
    subject = "a node of the graph" if is_static else "every model"
    raise RunError(f"{subject} failed. {first['model']}: {first['error']}", code="fit_failed")
