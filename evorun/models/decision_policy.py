"""Converts probabilities to classes by a threshold, a cost matrix or the metric's optimum."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from evorun.metrics import TargetData, get_metric, predict_labels

DecisionReason = Literal["given", "costs", "metric", "rare", "even"]

RARE_CLASS_FRACTION = 0.2  # a class with a smaller prior is rare
MIN_FLAGGED_RATIO = 0.25  # predicted positives at threshold 0.5, over actual positives
MIN_AUC_Z_SCORE = 3.0


@dataclass(frozen=True)
class DecisionPolicy:
    """Chooses a decision rule: class weights, a cost matrix, or None for the argmax."""

    threshold: float | None = None  # on the probability of the positive class
    costs: np.ndarray | None = None  # by actual class, then by predicted class
    adjusts_for_rare_class: bool = False  # lower the threshold if 0.5 predicts almost no positives

    def get_fixed_decision(self, target_data: TargetData) -> np.ndarray | None:
        """Return the rule that `threshold` or `costs` determines, if either is set."""
        if self.threshold is not None:
            return _convert_threshold_to_weights(self.threshold, target_data.event_index)
        if self.costs is None or target_data.class_count > 2:
            return self.costs
        # Minimum expected cost: positive if p * false_negative > (1 - p) * false_positive.
        regret = self.costs[[0, 1], [1, 0]] - self.costs.diagonal()
        return regret / regret.sum()

    def is_tuned(self, target_data: TargetData, metric: str) -> bool:
        """Return True if `choose_decision` needs out-of-fold probabilities."""
        if self.get_fixed_decision(target_data) is not None:
            return False
        return get_metric(metric).score_counts is not None or self._is_rare(target_data)

    def choose_decision(
        self, target_data: TargetData, metric: str, probabilities: np.ndarray
    ) -> np.ndarray | None:
        """Return the decision rule, given out-of-fold `probabilities`."""
        if not self.is_tuned(target_data, metric):
            return self.get_fixed_decision(target_data)
        if get_metric(metric).score_counts:
            return target_data.tune_decision(metric, probabilities)
        return _find_break_even_weights(target_data, probabilities)

    def get_reason(self, metric: str, decision: np.ndarray | None) -> DecisionReason:
        if self.threshold is not None:
            return "given"
        if self.costs is not None:
            return "costs"
        if decision is None:
            return "even"
        return "metric" if get_metric(metric).score_counts else "rare"

    def _is_rare(self, target_data: TargetData) -> bool:
        if not self.adjusts_for_rare_class or target_data.class_count != 2:
            return False
        return bool(0 < target_data.class_priors[target_data.event_index] < RARE_CLASS_FRACTION)


def _convert_threshold_to_weights(threshold: float, event: int) -> np.ndarray:
    weights = np.full(2, threshold)
    weights[event] = 1 - threshold
    return weights


def _find_break_even_weights(data: TargetData, probabilities: np.ndarray) -> np.ndarray | None:
    """Return the class weights at which precision equals recall for the rare class.

    Return None if threshold 0.5 predicts enough positives, or the ranking is no better than chance.
    """
    event, weights = data.event_index, data.normalized_weights
    rate = data.class_priors[event]
    if weights @ (predict_labels(probabilities) == event) >= MIN_FLAGGED_RATIO * rate:
        return None
    deviation = np.sqrt(weights @ weights / (12 * rate * (1 - rate)))  # Mann-Whitney
    if data.compute_score("roc_auc", probabilities) < 0.5 + MIN_AUC_Z_SCORE * deviation:
        return None
    cutoff = np.quantile(probabilities[:, event], 1 - rate, weights=weights, method="inverted_cdf")
    # Slightly lower to include ties, and rounded to the printed precision.
    return _convert_threshold_to_weights(float(f"{0.99 * cutoff:.3g}"), event)
