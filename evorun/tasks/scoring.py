"""Test scores, and the confidence interval of the gain over a baseline."""

from dataclasses import replace

import numpy as np
lazy from scipy.special import stdtrit

from evorun.data.splits import Splitter
from evorun.metrics import (
    METRICS,
    TargetData,
    compute_interval_scores,
    get_metric,
    list_metrics,
    list_reported_metrics,
)
from evorun.models.prediction import DEFAULT_LEVEL, Prediction
from evorun.tasks.run_metadata import Gain
from evorun.tasks.sampling_error import assign_sampling_units

BOOTSTRAP_DRAW_LIMITS = (20, 400)  # a standard error needs few draws
BOOTSTRAP_CELLS = 4e6  # over all draws, which keeps the bootstrap under a tenth of a second


def compute_score(prediction: Prediction, target_data: TargetData, metric: str) -> float:
    return target_data.compute_score(metric, _get_scored_output(prediction, target_data, metric))


def compute_loss(prediction: Prediction, target_data: TargetData, metric: str) -> float:
    return target_data.compute_error(metric, _get_scored_output(prediction, target_data, metric))


def _get_scored_output(prediction: Prediction, target_data: TargetData, metric: str) -> np.ndarray:
    """Return the output, or the one-hot predicted classes if `metric` is computed on labels."""
    if get_metric(metric).score_counts:
        return prediction.point[:, None] == np.arange(target_data.class_count)
    return prediction.output


def list_score_names(target_data: TargetData, costs: np.ndarray | None = None) -> list[str]:
    gains = ["gain_best", "gain_worst"]
    if not target_data.loss.is_classification:
        metrics = list_reported_metrics(target_data.loss, "numbers")
        return [*metrics, "coverage", "interval_score", *gains]
    binary = ["positive_recall"] if target_data.class_count == 2 else []
    cost = [] if costs is None else ["cost"]
    return [*list_metrics("classes"), *binary, *cost, "off_by_1", *gains]


def compute_scores(
    prediction: Prediction,
    target_data: TargetData,
    *,
    level: float = DEFAULT_LEVEL,
    is_ordinal: bool = False,
    costs: np.ndarray | None = None,
) -> dict[str, float]:
    """Return every score, with NaN if it does not apply. `level` is that of the intervals."""
    y = target_data.y
    weights = target_data.normalized_weights
    scores = {
        name: compute_score(prediction, target_data, name) if name in METRICS else np.nan
        for name in list_score_names(target_data, costs)
    }
    if is_ordinal:
        scores["off_by_1"] = float(weights @ (np.abs(prediction.point - y) <= 1))
    if target_data.class_count == 2 and target_data.class_priors[event := target_data.event_index]:
        binary_data = replace(target_data, positive=event)
        scores["positive_recall"] = compute_score(prediction, binary_data, "recall")
    if costs is not None:
        scores["cost"] = float(weights @ costs[y, prediction.point])
    lower = prediction.lower
    upper = prediction.upper
    if lower is not None and upper is not None:
        scores["coverage"] = float(weights @ prediction.is_covered(y))
        scores["interval_score"] = float(weights @ compute_interval_scores(lower, upper, y, level))
    return scores


def estimate_gain(
    prediction: Prediction,
    baseline: Prediction,
    target_data: TargetData,
    *,
    rows: Splitter,
    metric: str,
    baseline_name: str,
    min_draw_count: int = 0,
) -> Gain:
    """Return the gain over `baseline`, with a 95% interval from a paired bootstrap.

    Whole groups, or blocks of time, are resampled where `rows` are not independent.
    """

    def compute_gain(sample: TargetData) -> float:
        first, second = (compute_score(model, sample, metric) for model in (prediction, baseline))
        return second - first if get_metric(metric).lower_is_better else first - second

    units = assign_sampling_units(rows)
    count = units.max() + 1
    rng = np.random.default_rng(0)
    draws = []
    draw_count = int(np.clip(BOOTSTRAP_CELLS / prediction.output.size, *BOOTSTRAP_DRAW_LIMITS))
    for _ in range(max(draw_count, min_draw_count)):
        counts = np.bincount(rng.integers(count, size=count), minlength=count)
        weight = target_data.normalized_weights * counts[units]
        draws.append(compute_gain(replace(target_data, weight=weight)))
    finite = np.array(draws)[np.isfinite(draws)]
    value = compute_gain(target_data)
    if count < 2 or len(finite) < 2 or np.isnan(value):
        return Gain(baseline=baseline_name, value=None if np.isnan(value) else value)
    margin = stdtrit(count - 1, 0.975) * finite.std(ddof=1) * np.sqrt(count / (count - 1))
    return Gain(baseline=baseline_name, value=value, low=value - margin, high=value + margin)
