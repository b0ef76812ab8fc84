"""Loss and fitness of graphs, from their members' out-of-fold predictions."""

from dataclasses import dataclass, field, replace

import numpy as np

from evorun.metrics import TargetData, get_metric
from evorun.models.ensemble_graph import Graph, MemberPredictions, predict_graph
from evorun.search.edge.edge_settings import EdgeSettings
from evorun.search.edge.trust import TrustData, compute_penalized_loss
from evorun.search.learner_config import LearnerConfig

MAX_TRUST_CELLS = 120_000  # rows x classes; keeps a trust gradient near a millisecond
MIN_TRUST_ROWS = 2000  # overrides MAX_TRUST_CELLS when there are many classes
# Above this row count, each row is sampled at a rate proportional to the members' error on it.
MAX_UNSAMPLED_ROWS = 1500
SAMPLING_RATE_PER_ERROR = 30
MIN_SAMPLING_RATE = 0.1
FULL_PENALTY_NATS = 150  # the best member's total log loss at which penalties are unscaled
MIN_PENALTY_SCALE = 0.05
VIOLATION_PENALTY = 1e3  # exceeds any loss, so constraints take precedence
MISSING_FAMILY_VIOLATION = 2  # outweighs one node above `max_nodes`
MAX_CACHED_FITNESSES = 10_000


@dataclass
class EvaluatedMember:
    config: LearnerConfig
    predictions: MemberPredictions  # out of fold; calibrated under `auto`
    row_microseconds: float = 0.0  # estimated prediction time
    calibration: list[float] = field(default_factory=list)
    models: list[bytes] = field(default_factory=list)  # pickled
    seconds: float = 0.0
    refit_seconds: float = 0.0  # of the fits that produced `models`
    measured_microseconds: float = np.nan  # the measured `row_microseconds`
    is_truncated: bool = False  # most folds were still improving after their last round


def sample_trust_data(
    members: list[EvaluatedMember], target_data: TargetData, shrinkage: float
) -> TrustData:
    """Return the rows for trust steps: an importance sample that favors misclassified rows."""
    weights, is_classification = target_data.normalized_weights, target_data.loss.is_classification
    outputs = [member.predictions.values for member in members]
    rates = np.ones(len(weights))
    if is_classification and len(rates) > MAX_UNSAMPLED_ROWS:
        errors = np.sort([1 - out.ravel()[target_data.true_class_indices] for out in outputs], 0)
        mean_errors = errors[: 1 + 3 * len(members) // 4].mean(0)
        rates = np.clip(SAMPLING_RATE_PER_ERROR * mean_errors, MIN_SAMPLING_RATE, 1)
    max_rows = max(MAX_TRUST_CELLS / max(target_data.class_count, 4), MIN_TRUST_ROWS)
    rates *= min(1, max_rows / rates.sum())
    kept = np.flatnonzero(np.diff(np.floor(rates.cumsum() + 1e-6), prepend=0))
    predictions = [MemberPredictions(output.take(kept, 1)) for output in outputs]
    sample = replace(target_data, y=target_data.y[kept], weight=weights[kept] / rates[kept])
    data = TrustData(predictions, sample, 1 / (weights @ weights), shrinkage)
    if not is_classification:
        return data
    # When the best member is nearly perfect, unscaled penalties would dominate the likelihood.
    nats = data.effective_row_count * min(map(data.compute_member_loss, range(len(members))))
    scale = np.clip(nats / FULL_PENALTY_NATS, MIN_PENALTY_SCALE, 1)
    families = [member.config.model for member in members]
    return replace(data, penalty_scale=float(scale), families=families)


@dataclass(eq=False)
class GraphEvaluator:
    """Scores graphs over one pool of members by `metric` and the constraints in `settings`."""

    members: list[EvaluatedMember]
    target_data: TargetData
    metric: str
    settings: EdgeSettings

    def __post_init__(self) -> None:
        self.preset = self.settings.preset_config
        self.width = self.target_data.loss.output_count
        self.trust_data = sample_trust_data(self.members, self.target_data, self.settings.shrinkage)
        if not self.preset.uses_likelihood:
            self.trust_data = replace(self.trust_data, families=())
        self._predictions = [member.predictions for member in self.members]
        self._fitness_cache: dict[Graph, float] = {}
        self._counts_errors = self.metric == "accuracy" and not self.preset.calibrates
        if self._counts_errors:  # a tie goes to the first class, as it does in a prediction
            offset = np.linspace(1e-6 * self.width, 0, self.width, dtype=np.float32)[:, None]
            self._predictions = [MemberPredictions(p.values + offset) for p in self._predictions]

    def predict_validation_rows(self, graph: Graph) -> np.ndarray:
        """Return the graph's out-of-fold output, shape (width, row_count)."""
        return predict_graph(graph, [member.predictions for member in self.members])

    def compute_loss(self, graph: Graph) -> float:
        """Return the loss by `metric` on all validation rows."""
        data, output = self.target_data, predict_graph(graph, self._predictions)
        if self._counts_errors:
            is_wrong = output.ravel()[data.true_class_indices] < output.max(0)
            return float(data.normalized_weights @ is_wrong)
        return data.compute_error(self.metric, output.T, self.fit_decision(output))

    def fit_decision(self, output: np.ndarray) -> np.ndarray | None:
        if not self.preset.calibrates:
            return None
        return self.target_data.tune_decision(self.metric, output.T)

    def compute_violation(self, graph: Graph) -> float:
        """Return how far `graph` violates `require`, `max_nodes` and `max_cost`; 0 if feasible."""
        settings = self.settings
        members = [self.members[index] for index in {node.member for node in graph}]
        missing = set(settings.require) - {member.config.model for member in members}
        violation: float = max(0, len(graph) - settings.max_nodes)
        violation += MISSING_FAMILY_VIOLATION * len(missing)
        cost = sum(member.row_microseconds for member in members)
        if settings.max_cost and cost > settings.max_cost:
            violation += 1 + np.tanh(cost / settings.max_cost - 1)  # stays under 2
        return violation

    def compute_fitness(self, graph: Graph) -> float:
        """Return the cached fitness. Lower is better."""
        if graph not in self._fitness_cache:
            if len(self._fitness_cache) > MAX_CACHED_FITNESSES:
                self._fitness_cache.clear()
            self._fitness_cache[graph] = self._evaluate_graph(graph)
        return self._fitness_cache[graph]

    def rank_graphs(self, graphs: list[Graph]) -> list[Graph]:
        return sorted(graphs, key=lambda graph: (self.compute_fitness(graph), len(graph)))

    def _evaluate_graph(self, graph: Graph) -> float:
        data = self.trust_data
        node_penalty = self.settings.node_penalty * data.penalty_scale / data.effective_row_count
        fitness = node_penalty * len(graph)
        if self.preset.uses_likelihood:  # it also smooths a metric that is a step function
            fitness += compute_penalized_loss(graph, data)
        if not (self.preset.uses_likelihood and get_metric(self.metric).follows_loss):
            fitness += self.compute_loss(graph)
        return fitness + VIOLATION_PENALTY * self.compute_violation(graph)
