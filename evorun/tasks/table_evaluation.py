"""Test scores of a table's model, its members and the baselines."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from evorun.models.prediction import Prediction
from evorun.runtime.search_context import Record
from evorun.tasks.run_metadata import DecisionSummary, Gain
from evorun.tasks.scoring import compute_loss, compute_score, compute_scores, estimate_gain
from evorun.tasks.table_splits import TableFold
from evorun.tasks.table_training import TableTraining

BEST_MEMBER = "best_model"


@dataclass(frozen=True)
class ModelPredictions:
    """Predictions of the model, of each member, and of the best single model of the search."""

    whole: Prediction
    members: list[Prediction]
    best_single: Prediction | None


def predict_with_members(
    fold: TableFold, row_indices: np.ndarray, training: TableTraining
) -> ModelPredictions:
    model = training.model
    result = training.result
    batches = []
    parts = []
    remaining = row_indices
    for x in model.iter_batches(fold.dataset.frame.iloc[row_indices]):
        batches.append(result.predict_outputs(x))
        indices, remaining = np.split(remaining, [len(x)])
        part = model.build_prediction(batches[-1].combined + fold.offset[indices, None], x=x)
        parts.append(model.apply_exposure(part, fold.get_exposure(indices)))

    def concatenate_outputs(outputs: Sequence[np.ndarray], decision: Any) -> Prediction:
        return Prediction.from_output(
            fold.restore_output(np.concatenate(outputs), row_indices), decision
        )

    members = zip(*(batch.members for batch in batches), strict=True)
    singles = [batch.best_single for batch in batches if batch.best_single is not None]
    return ModelPredictions(
        Prediction.from_parts(parts),
        [concatenate_outputs(outputs, result.decision) for outputs in members],
        concatenate_outputs(singles, result.best_single_decision) if singles else None,
    )


def score_predictions(
    fold: TableFold, row_indices: np.ndarray, predictions: dict[str, Prediction], level: float
) -> tuple[list[Record], Gain]:
    """Return each model's scores, and the first model's gain over the best baseline."""
    dataset = fold.dataset
    target_data = fold.get_target_data(row_indices)
    metric = dataset.metric
    costs = dataset.decision_policy.costs
    score = partial(compute_scores, level=level, is_ordinal=bool(fold.target.edges), costs=costs)
    model, *baselines = (name for name in predictions if name != BEST_MEMBER)
    best = min(baselines, key=lambda name: compute_loss(predictions[name], target_data, metric))
    pair = predictions[model], predictions[best]
    splitter = dataset.splitter.select_rows(row_indices)
    gain = estimate_gain(*pair, target_data, rows=splitter, metric=metric, baseline_name=best)
    return [{"model": name} | score(predictions[name], target_data) for name in predictions], gain


def score_members(fold: TableFold, predictions: ModelPredictions) -> tuple[list[float], Record]:
    """Return the members' test scores, and the graph's gain over the best and the worst.

    As in the EDGE paper, gains are in points of accuracy or in percent of RMSE.
    """
    target_data = fold.get_target_data(fold.partition.test)
    metric = "accuracy" if fold.target.classes else "rmse"
    graph = compute_score(predictions.whole, target_data, metric)
    nodes = [compute_score(member, target_data, metric) for member in predictions.members]
    if fold.target.classes:
        gains = [100 * (graph - node) for node in nodes]
    else:
        gains = [100 * ((node - graph) / node) if node else np.nan for node in nodes]
    return nodes, {"gain_best": min(gains), "gain_worst": max(gains)} if gains else {}


def summarize_decisions(
    fold: TableFold, row_indices: np.ndarray, prediction: Prediction, training: TableTraining
) -> DecisionSummary | None:
    """Return the threshold and its confusion counts, or None if the model has no threshold."""
    if training.model.threshold is None:
        return None
    dataset = training.dataset
    positive = dataset.target_data.event_index
    is_actual = fold.get_target_data(row_indices).y == positive
    is_predicted = prediction.point == positive
    return DecisionSummary(
        positive=training.model.labels[positive],
        threshold=training.model.threshold,
        reason=dataset.decision_policy.get_reason(dataset.metric, training.result.decision),
        prevalence=np.mean(dataset.target_data.y == positive),
        true_positives=(is_predicted & is_actual).sum(),
        false_positives=(is_predicted & ~is_actual).sum(),
        false_negatives=(~is_predicted & is_actual).sum(),
    )
