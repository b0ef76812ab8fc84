"""The members' trust in a flat pool, from which the scheduler allocates time."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from evorun.metrics import TargetData
from evorun.models.ensemble_graph import Graph, compute_influence, predict_graph
from evorun.search.edge.graph_evaluation import EvaluatedMember, sample_trust_data
from evorun.search.edge.graph_evolution import fit_flat_pool
from evorun.search.learner_config import LearnerConfig

RANKING_TRUST_STEPS = 15  # an approximate fit suffices for ranking
MIN_LOG_LOSS = 1e-9
MIN_PARENT_WEIGHT = 0.01  # for the best member of a family without trust


@dataclass(frozen=True)
class MemberRanking:
    members: list[EvaluatedMember]
    pool: Graph
    trust: np.ndarray  # of each member, in `pool`
    parent_probabilities: np.ndarray
    best: dict[str, EvaluatedMember]  # by family: the member with the lowest loss
    error_rate: float = 0.0  # of the best classifier

    @staticmethod
    def from_members(
        members: list[EvaluatedMember], target_data: TargetData, costs: np.ndarray
    ) -> MemberRanking:
        """Select parents by trust / sqrt(`costs`), with a bonus for each family's lowest loss."""
        data = sample_trust_data(members, target_data, 1.0)
        pool = fit_flat_pool(data, target_data.loss.is_classification, RANKING_TRUST_STEPS)
        weights = compute_influence(pool)
        trust = np.array([weights[index] for index in range(len(members))])
        losses = [data.compute_member_loss(index) for index in range(len(members))]
        models = np.array([member.config.model for member in members])
        best_indices = {str(models[index]): index for index in np.argsort(losses)[::-1]}
        scores = trust / 2
        for model, index in best_indices.items():
            scores[index] += MIN_PARENT_WEIGHT + trust[models == model].sum() / 2
        scores /= np.sqrt(costs)
        best = {model: members[index] for model, index in best_indices.items()}
        error_rate = 0.0
        if target_data.class_count:
            codes = members[np.argmin(losses)].predictions.values.argmax(0)
            error_rate = float(np.mean(codes != target_data.y))
        return MemberRanking(members, pool, trust, scores / scores.sum(), best, error_rate)

    def predict_pool(self) -> np.ndarray:
        """Return the pool's out-of-fold output, shape (output_count, row_count)."""
        return predict_graph(self.pool, [member.predictions for member in self.members])

    def compute_log_error(self, target_data: TargetData) -> float:
        """Return the logarithm of the pool's error, so that a difference is a relative gain."""
        loss, weights = target_data.loss, target_data.normalized_weights
        value, _ = loss.compute_negative_log_likelihood(self.predict_pool(), target_data.y, weights)
        return math.log(max(value, MIN_LOG_LOSS)) if loss.is_classification else value

    def sum_trust(self, families: Collection[str]) -> float:
        return self.trust[[member.config.model in families for member in self.members]].sum()

    def list_trusted_families(self, min_trust: float) -> list[str]:
        """Return the families with at least `min_trust`, the most trusted first."""
        families = [family for family in self.best if self.sum_trust([family]) >= min_trust]
        return sorted(families, key=lambda family: -self.sum_trust([family]))

    def draw_config(self, rng: np.random.Generator, probabilities: np.ndarray) -> LearnerConfig:
        return self.members[int(rng.choice(len(self.members), p=probabilities))].config
