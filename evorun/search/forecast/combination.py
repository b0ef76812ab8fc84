"""Combination of validated members into a model: EDGE's graph, trust by group, and intervals."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from evorun.metrics import TargetData
from evorun.models.ensemble_graph import EnsembleNode, Graph, MemberPredictions, compute_influence
from evorun.models.forecast.forecast_model import ForecastModel
from evorun.models.forecast.global_models import compute_knot_weights
from evorun.models.forecast.window_batch import SERIES_KINDS
from evorun.runtime.lineage import Lineage
from evorun.runtime.search_context import Record, SearchContext, State, create_rng
from evorun.search.edge.edge_settings import EdgeSettings
from evorun.search.edge.graph_evaluation import EvaluatedMember, GraphEvaluator
from evorun.search.edge.graph_evolution import GraphEvolution, build_fixed_graph
from evorun.search.edge.trust import TrustData, fit_trust
from evorun.search.forecast.error_fitting import fit_error_model
from evorun.search.forecast.forecast_portfolio import get_prior_trust
from evorun.search.forecast.member_fitting import ValidatedMember
from evorun.search.forecast.origin_sample import ForecastProblem, OriginSample, RollingValidation

TRUST_KNOTS = 2  # the first and the last step
MAX_EVALUATION_ROWS = 12_000
LARGE_EFFECTIVE_SIZE = 50.0  # from here on, members need no prior trust
MAX_PRIOR_WEIGHT = 0.5  # of the prior pool in a forecast
GROUP_SHRINKAGE = 150.0  # effective size at which a group's trust has half the weight
TRUST_STEPS = 20  # optimizer steps per group
INTERVAL_BUDGET_FRACTION = 0.02  # reserved for the intervals
BASELINE_MEMBERS = ("naive", "seasonal_naive", "smoothing")
MAX_ERROR_RATIO = 1.25  # to the best baseline, above which that replaces the model


@dataclass(frozen=True)
class Combination:
    members: list[ValidatedMember]
    graph: Graph = (EnsembleNode(0),)
    shifts: np.ndarray | float = 0.0  # of the graph's weights, shape (series kind, knot, member)

    @property
    def trust(self) -> np.ndarray:
        weights = _compute_weights(self.graph, len(self.members))
        return np.maximum(np.tile(weights, (len(SERIES_KINDS), TRUST_KNOTS, 1)) + self.shifts, 0)

    def predict_rows(self, rows: OriginSample) -> np.ndarray:
        """Return the pooled forecast of the validation `rows`."""
        trust = self.trust / self.trust.sum(2, keepdims=True)
        knots = compute_knot_weights(rows.features.step, rows.step_count, TRUST_KNOTS)
        weights = np.einsum("rk,rkm->mr", knots, trust[rows.kind])
        return (weights * np.array([member.forecasts for member in self.members])).sum(0)

    def build_model(self, data: RollingValidation, rows: OriginSample) -> ForecastModel:
        """Return the model of the graph's members, with intervals from its errors on `rows`."""
        used, members = sorted({node.member for node in self.graph}), []
        for validated in (self.members[index] for index in used):
            error = float(np.abs(rows.target - validated.forecasts).mean()) if len(rows) else None
            members.append(replace(validated.member, validation=error))
        trust = self.trust[:, :, used]
        return ForecastModel(
            layout=data.layout,
            graph=tuple(replace(node, member=used.index(node.member)) for node in self.graph),
            members=members,
            trust=trust / trust.sum(2, keepdims=True),
            errors=fit_error_model(data, rows, rows.y - self.predict_rows(rows)),
            quantile=data.problem.quantile if data.problem.metric == "pinball" else None,
        )

    def apply_fallback(
        self,
        rows: OriginSample,
        problem: ForecastProblem,
        context: SearchContext,
        forbidden: Sequence[str] = (),
    ) -> Combination:
        """Return the best baseline if it is far better on the validation `rows`, else `self`.

        The search clips its targets around the anchor, which hides a bad anchor. This does not.
        """
        power = 1 if problem.predicts_median else 2

        def compute_error(values: np.ndarray) -> float:
            return float(rows.weight @ np.abs(values - rows.y) ** power) ** (1 / power)

        names = [name for name in BASELINE_MEMBERS if name not in forbidden]
        baselines = [ValidatedMember.from_local(name, rows) for name in names]
        best = min(baselines, key=lambda member: compute_error(member.forecasts), default=None)
        max_ratio = max(MAX_ERROR_RATIO, 1 + 2 * rows.estimate_effective_size() ** -0.5)
        error = compute_error(self.predict_rows(rows))
        if best is None or error <= max_ratio * compute_error(best.forecasts) + 1e-6:
            return self
        name = best.config.model
        context.notify_user(f"The baseline {name} validated far better, so it replaces the model.")
        return Combination([best])


class ForecastEvaluator(GraphEvaluator):
    """Validation rows overlap, so EDGE's penalties use their effective sample size."""

    def __init__(
        self, members: list[ValidatedMember], data: RollingValidation, settings: EdgeSettings
    ) -> None:
        indices = create_rng(0).permutation(len(data.rows))[:MAX_EVALUATION_ROWS]
        self.rows, pool = data.rows[indices], []
        for validated in members:
            predictions = MemberPredictions(validated.forecasts[None, indices])
            pool.append(EvaluatedMember(validated.config, predictions, validated.member.cost))
        target = TargetData(self.rows.target, data.problem.loss, self.rows.weight)
        super().__init__(pool, target, "mae" if data.problem.predicts_median else "rmse", settings)
        # Forecasts face distribution shift, so the penalties decay more slowly than for a table.
        # The constants are from the tuning half of benchmarks/forecasts.py.
        size = data.rows.estimate_effective_size()
        scale = 0.12 * size**0.35
        self.trust_data = replace(self.trust_data, effective_row_count=size, penalty_scale=scale)

    def compute_loss(self, graph: Graph) -> float:
        """A single member is penalized for the selection bias of short folds."""
        penalty = self.trust_data.effective_row_count**-0.5 if len(graph) == 1 else 0
        return super().compute_loss(graph) * (1 + penalty)


def combine_members(
    members: list[ValidatedMember],
    data: RollingValidation,
    settings: EdgeSettings,
    *,
    seed: int,
    context: SearchContext,
    state: State,
) -> tuple[Combination, list[Record], Lineage]:
    """Return the best combination, and its history and lineage. Checkpoints include `state`."""
    rows, is_default_pool = data.rows, not (settings.graph or settings.reservoir)
    if is_default_pool and len(rows):
        members = _filter_members(members, rows, settings)
    start = build_fixed_graph(settings, [member.config for member in members], 1)
    if not len(rows):
        prior = _build_prior_graph(members)
        graph = start or (prior if len(prior) <= settings.max_nodes else (EnsembleNode(0),))
        return Combination(members, graph), [], Lineage()

    evaluator = ForecastEvaluator(members, data, settings)
    is_fixed = start and not (settings.trust_ratio or settings.schedule)
    evolution = GraphEvolution(evaluator, seed, context, start)
    reserve = INTERVAL_BUDGET_FRACTION * (context.budget.seconds or 0)
    graph = evolution.run(0 if is_fixed else settings.generations, state, reserve)
    shifts = 0.0 if is_fixed else _fit_group_shifts(graph, evaluator)
    graph, weight = _add_prior_pool(graph, members, evaluator) if is_default_pool else (graph, 1.0)
    combination = Combination(members, graph, weight * shifts)
    if is_default_pool and not settings.require:
        combination = combination.apply_fallback(rows, data.problem, context, settings.forbid)
    return combination, evolution.history, evolution.lineage


def _filter_members(
    members: list[ValidatedMember], rows: OriginSample, settings: EdgeSettings
) -> list[ValidatedMember]:
    """On few rows, drop members without prior trust unless they clearly beat all that have it."""
    effective_size = rows.estimate_effective_size()
    errors = np.array([member.compute_error(rows) for member in members])
    has_prior = np.array([get_prior_trust(member.config) > 0 for member in members])
    if effective_size >= LARGE_EFFECTIVE_SIZE or not has_prior.any():
        return members
    is_kept = has_prior | (errors < errors[has_prior].min() * np.exp(-(effective_size**-0.5)))
    pairs = zip(members, is_kept, strict=True)
    return [member for member, keep in pairs if keep or member.config.model in settings.require]


def _add_prior_pool(
    graph: Graph, members: list[ValidatedMember], evaluator: GraphEvaluator
) -> tuple[Graph, float]:
    """Add a sink that pools `graph` with the prior pool, unless the latter is clearly worse.

    Return the new graph and the weight of `graph` in it.
    """
    prior = _build_prior_graph(members)
    *sources, sink = prior
    ratio = (evaluator.compute_loss(prior) + 1e-12) / (evaluator.compute_loss(graph) + 1e-12)
    tolerance = 0.1 + 0.4 * evaluator.trust_data.effective_row_count**-0.5
    weight = MAX_PRIOR_WEIGHT * np.exp(-((max(0, np.log(ratio)) / tolerance) ** 2))
    if weight < evaluator.settings.min_trust or not sources:
        return graph, 1.0
    nodes = [*graph, *(node for node in sources if node not in graph)]
    feeds = {
        nodes.index(node): weight * trust
        for node, (trust,) in zip(sources, sink.trust[1:], strict=True)
    }
    feeds[len(graph) - 1] = feeds.get(len(graph) - 1, 0) + 1 - weight
    trust = tuple((float(value),) for value in (weight * sink.trust[0][0], *feeds.values()))
    blended = (*nodes, EnsembleNode(sink.member, tuple(feeds), trust))
    return (graph, 1.0) if evaluator.compute_violation(blended) else (blended, 1 - weight)


def _build_prior_graph(members: list[ValidatedMember]) -> Graph:
    """Return the flat pool of the members with prior trust, or of all if none has any."""
    trust = np.array([get_prior_trust(member.config) for member in members])
    trust = trust / trust.sum() if trust.any() else np.full(len(members), 1 / len(members))
    sink, *others = np.argsort(-trust, kind="stable")[: np.count_nonzero(trust)].tolist()
    weights = tuple((float(trust[index]),) for index in (sink, *others)) if others else ()
    return (*map(EnsembleNode, others), EnsembleNode(sink, tuple(range(len(others))), weights))


def _compute_weights(graph: Graph, member_count: int) -> np.ndarray:
    weights = compute_influence(graph)
    return np.array([weights.get(member, 0.0) for member in range(member_count)])


def _fit_group_shifts(graph: Graph, evaluator: ForecastEvaluator) -> np.ndarray:
    """Return the weight changes from refitting trust per series kind and knot, with shrinkage."""
    rows, shared, count = evaluator.rows, evaluator.trust_data, len(evaluator.members)
    knots = compute_knot_weights(rows.features.step, rows.step_count, TRUST_KNOTS)
    shifts = np.zeros((len(SERIES_KINDS), TRUST_KNOTS, count))
    for kind, knot in np.ndindex(len(SERIES_KINDS), TRUST_KNOTS):
        weight = rows.weight * knots[:, knot] * (rows.kind == kind)
        if len(indices := np.flatnonzero(weight)):
            size = shared.effective_row_count * weight.sum() / rows.weight.sum()
            values = [member.predictions.values[:, indices] for member in evaluator.members]
            target = replace(evaluator.target_data.select_rows(indices), weight=weight[indices])
            predictions = list(map(MemberPredictions, values))
            group = TrustData(predictions, target, size, shared.shrinkage, shared.penalty_scale)
            fitted = _compute_weights(fit_trust(graph, group, TRUST_STEPS), count)
            change = fitted - _compute_weights(graph, count)
            shifts[kind, knot] = size / (size + GROUP_SHRINKAGE) * change
    return shifts
