"""The metric registry. An `output` has shape (row_count, output_count), as in `losses.py`."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Literal

import numpy as np

from evorun.errors import InputError
from evorun.formatting import format_count, suggest_option
from evorun.losses import (
    LOG_EPSILON,
    AbsoluteError,
    Gamma,
    LogLinkLoss,
    LogLoss,
    Loss,
    PercentageError,
    Pinball,
    Poisson,
    SmoothAbsoluteError,
    SquaredError,
    SquaredLogError,
    Tweedie,
)

MetricDomain = Literal["classes", "numbers", "forecasts"]
type OutputScorer = Callable[[TargetData, np.ndarray], float]

# Multiclass decisions weight each class by its inverse frequency to one of these powers.
INVERSE_FREQUENCY_POWERS = (0, 0.25, 0.5, 0.75, 1)


@dataclass(frozen=True)
class TargetData:
    """A target's values (class indices or numbers), with their loss and row weights."""

    y: np.ndarray
    loss: Loss = field(default_factory=SquaredError)
    weight: np.ndarray | None = None
    positive: int | None = None
    naive_error: np.ndarray | None = None  # MASE's denominator, per row
    event: int | None = None  # like `positive`, but metrics still average over both classes

    def select_rows(self, row_indices: np.ndarray) -> TargetData:
        optional = self.weight, self.naive_error
        weight, naive = (None if array is None else array[row_indices] for array in optional)
        return replace(self, y=self.y[row_indices], weight=weight, naive_error=naive)

    @property
    def class_count(self) -> int:
        return self.loss.class_count

    @property
    def event_index(self) -> int:
        """The index of the class of interest in binary classification."""
        named = self.event if self.positive is None else self.positive
        return 1 if named is None else named

    @cached_property
    def normalized_weights(self) -> np.ndarray:
        if self.weight is None or not self.weight.any():
            return np.full(len(self.y), 1 / len(self.y))
        return self.weight / self.weight.sum()

    @cached_property
    def effective_row_count(self) -> float:
        """Kish's effective sample size: the row count, if all weights are equal."""
        weights = self.normalized_weights
        return len(self.y) if self.weight is None else float(1 / (weights @ weights))

    @cached_property
    def class_priors(self) -> np.ndarray:
        return np.bincount(self.y, self.normalized_weights, self.class_count)

    @cached_property
    def true_class_indices(self) -> np.ndarray:
        """The flat index of each row's true class in an array of (class_count, row_count)."""
        return self.y * len(self.y) + np.arange(len(self.y))

    def compute_score(
        self, metric: str, output: np.ndarray, decision: np.ndarray | None = None
    ) -> float:
        definition = get_metric(metric)
        if definition.score_counts is None:
            assert definition.score_output
            return float(definition.score_output(self, output))
        labels, weights = predict_labels(output, decision), self.normalized_weights
        correct = np.bincount(self.y, weights * (labels == self.y), self.class_count)
        predicted = np.bincount(labels, weights, self.class_count)
        return float(definition.score_counts(self, correct, predicted))

    def compute_error(
        self, metric: str, output: np.ndarray, decision: np.ndarray | None = None
    ) -> float:
        """Return the score converted so that lower is better and 0 is perfect; 0.5 if undefined."""
        value = self.compute_score(metric, output, decision)
        if get_metric(metric).lower_is_better:
            return value
        return 0.5 if np.isnan(value) else 1 - value

    def tune_decision(self, metric: str, output: np.ndarray) -> np.ndarray | None:
        """Return the class weights for `predict_labels` that maximize a label metric, or None."""
        if (score_counts := get_metric(metric).score_counts) is None:
            return None
        if self.class_count != 2:
            inverse_frequency = 1 / np.maximum(self.class_priors, 1 / len(self.y))
            options = [inverse_frequency**power for power in INVERSE_FREQUENCY_POWERS]
            return min(options, key=lambda option: self.compute_error(metric, output, option))
        order = np.argsort(output[:, 1], kind="stable")
        probability, weights = output[order, 1].astype(float), self.normalized_weights[order]
        split_indices = np.flatnonzero(np.diff(probability) > 1e-9)
        if not len(split_indices):
            return None
        negatives = np.cumsum(weights)[split_indices]
        true_negatives = np.cumsum(weights * (self.y[order] == 0))[split_indices]
        true_positives = self.class_priors[1] - (negatives - true_negatives)
        correct = np.column_stack([true_negatives, true_positives])
        scores = score_counts(self, correct, np.column_stack([negatives, 1 - negatives]))
        thresholds = (probability[split_indices] + probability[split_indices + 1]) / 2
        best = np.argmax(scores - 1e-9 * np.abs(thresholds - 0.5))
        if scores[best] <= self.compute_score(metric, output) + 1e-12:
            return None
        return np.array([thresholds[best], 1 - thresholds[best]])


def predict_labels(probabilities: np.ndarray, decision: np.ndarray | None = None) -> np.ndarray:
    """Return class indices. `decision` holds class weights, or costs by (actual, predicted)."""
    if decision is not None and decision.ndim == 2:
        return (probabilities @ decision).argmin(1)
    return (probabilities if decision is None else probabilities * decision).argmax(1)


def compute_interval_scores(
    lower: np.ndarray, upper: np.ndarray, y: np.ndarray, level: float
) -> np.ndarray:
    """Return the interval score per row: Gneiting and Raftery (2007), eq. 43."""
    return upper - lower + 2 / (1 - level) * np.maximum(0, np.maximum(lower - y, y - upper))


@dataclass(frozen=True)
class Metric:
    """It has `score_output`, or `score_counts` of each class's correct and predicted weight."""

    domain: MetricDomain
    loss_class: type[Loss]  # what the engines minimize for this metric
    score_output: OutputScorer | None = None
    score_counts: Callable[[TargetData, np.ndarray, np.ndarray], np.ndarray] | None = None
    lower_is_better: bool = False
    unit_power: float = 0  # the score's unit is the target's to this power
    follows_loss: bool = False  # it ranks models as `loss_class` does
    is_opt_in: bool = False  # reported only when it is the run's metric


def _average_class_rates(data: TargetData, correct: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Return the positive class's rate, or else the mean over the classes that occur."""
    rates = correct / np.maximum(totals, 1e-300)
    if data.positive is not None:
        return rates[..., data.positive]
    return rates[..., data.class_priors > 0].mean(-1)


def _score_recall(data: TargetData, correct: np.ndarray, _: np.ndarray) -> np.ndarray:
    return _average_class_rates(data, correct, data.class_priors)


def _score_f1(data: TargetData, correct: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    return _average_class_rates(data, correct, (predicted + data.class_priors) / 2)


def _score_balanced_accuracy(data: TargetData, correct: np.ndarray, _: np.ndarray) -> np.ndarray:
    return _average_class_rates(replace(data, positive=None), correct, data.class_priors)


def _score_log_loss(data: TargetData, output: np.ndarray) -> float:
    true_probabilities = output[np.arange(len(output)), data.y]
    return -data.normalized_weights @ np.log(np.clip(true_probabilities, 1e-15, 1))


def _score_roc_auc(data: TargetData, output: np.ndarray) -> float:
    """Return the one-vs-rest AUC, averaged over the classes that occur."""
    present = np.flatnonzero(data.class_priors)
    if len(present) < 2:
        return np.nan
    areas = []
    for label in present[1:] if data.class_count == 2 else present:
        rank = np.unique(output[:, label], return_inverse=True)[1]
        positives = np.bincount(rank, data.normalized_weights * (data.y == label))
        negatives = np.bincount(rank, data.normalized_weights * (data.y != label))
        concordant = positives @ (negatives.cumsum() - negatives / 2)
        areas.append(concordant / positives.sum() / negatives.sum())
    return float(np.mean(areas))


def _score_average_precision(data: TargetData, output: np.ndarray) -> float:
    """Return that of the event class, or else the mean over the classes that occur."""
    labels = [data.event_index] if data.class_count == 2 else range(data.class_count)
    areas = []
    for label in (label for label in labels if data.class_priors[label]):
        rank = np.unique(-output[:, label], return_inverse=True)[1]
        positives = np.bincount(rank, data.normalized_weights * (data.y == label))
        predicted = np.maximum(np.bincount(rank, data.normalized_weights).cumsum(), 1e-300)
        areas.append(positives @ (positives.cumsum() / predicted) / positives.sum())
    return float(np.mean(areas)) if areas else np.nan


def _score_brier(data: TargetData, output: np.ndarray) -> float:
    """Return the sum over classes, halved for two classes as in scikit-learn."""
    true_probabilities = output[np.arange(len(output)), data.y]
    total = data.normalized_weights @ ((output**2).sum(1) - 2 * true_probabilities + 1)
    return total / 2 if data.class_count == 2 else total


def _score_mse(data: TargetData, output: np.ndarray) -> float:
    return float(data.normalized_weights @ (output[:, 0] - data.y) ** 2)


def _score_mae(data: TargetData, output: np.ndarray) -> float:
    return data.normalized_weights @ np.abs(output[:, 0] - data.y)


def _score_r2(data: TargetData, output: np.ndarray) -> float:
    variance = _score_mse(data, np.array([[data.normalized_weights @ data.y]]))
    return 1 - _score_mse(data, output) / variance if np.ptp(data.y) and variance else np.nan


def _score_mase(data: TargetData, output: np.ndarray) -> float:
    return data.normalized_weights @ (np.abs(output[:, 0] - data.y) / data.naive_error)


def _score_loss(data: TargetData, output: np.ndarray) -> float:
    """Return the weighted mean of the loss's own `compute_errors`."""
    loss, point = data.loss, output[:, 0].astype(float)
    assert isinstance(loss, Pinball | LogLinkLoss)
    if loss.has_log_link:
        point = np.maximum(point, LOG_EPSILON)
    return float(data.normalized_weights @ loss.compute_errors(point, data.y))


def _with_square_root(score: OutputScorer) -> OutputScorer:
    return lambda data, output: score(data, output) ** 0.5


_ErrorMetric = partial(Metric, lower_is_better=True, follows_loss=True)
_OptInMetric = partial(_ErrorMetric, "numbers", is_opt_in=True)

METRICS = {
    "accuracy": Metric("classes", LogLoss, score_counts=lambda _, correct, __: correct.sum(-1)),
    "recall": Metric("classes", LogLoss, score_counts=_score_recall),
    "precision": Metric("classes", LogLoss, score_counts=_average_class_rates),
    "f1": Metric("classes", LogLoss, score_counts=_score_f1),
    "balanced_accuracy": Metric("classes", LogLoss, score_counts=_score_balanced_accuracy),
    "log_loss": _ErrorMetric("classes", LogLoss, _score_log_loss),
    "roc_auc": Metric("classes", LogLoss, _score_roc_auc),
    "average_precision": Metric("classes", LogLoss, _score_average_precision),
    "brier": Metric("classes", LogLoss, _score_brier, lower_is_better=True),
    "mse": _ErrorMetric("numbers", SquaredError, _score_mse, unit_power=2),
    "rmse": _ErrorMetric("numbers", SquaredError, _with_square_root(_score_mse), unit_power=1),
    "mae": _ErrorMetric("numbers", AbsoluteError, _score_mae, unit_power=1),
    "r2": Metric("numbers", SquaredError, _score_r2, follows_loss=True),
    "rmsle": _OptInMetric(SquaredLogError, _with_square_root(_score_loss)),
    "mape": _OptInMetric(PercentageError, _score_loss),
    "poisson": _OptInMetric(Poisson, _score_loss, unit_power=2 - Poisson.power),
    "tweedie": _OptInMetric(Tweedie, _score_loss, unit_power=2 - Tweedie.power),
    "gamma": _OptInMetric(Gamma, _score_loss),
    "pinball": _OptInMetric(Pinball, _score_loss, unit_power=1),
    "mase": _ErrorMetric("forecasts", SmoothAbsoluteError, _score_mase),
}


def get_metric(name: str) -> Metric:
    if name not in METRICS:
        message = f"unknown metric {name!r}. {suggest_option(name, METRICS)}"
        raise InputError(message, ("metric",), code="unknown_metric")
    return METRICS[name]


def list_metrics(*domains: MetricDomain) -> list[str]:
    return [name for name, metric in METRICS.items() if metric.domain in domains]


def list_reported_metrics(loss: Loss, *domains: MetricDomain) -> list[str]:
    return [
        name
        for name in list_metrics(*domains)
        if not METRICS[name].is_opt_in or METRICS[name].loss_class is type(loss)
    ]


def create_loss(
    metric: str, y: np.ndarray, class_count: int = 0, quantile: float | None = None
) -> Loss:
    """Return the loss of `metric`. Raise InputError if `y` is outside its valid range."""
    loss_class = get_metric(metric).loss_class
    if (loss_class is Pinball) != (quantile is not None):
        message = "`metric: pinball` and `quantile` (such as 0.9) must be set together"
        key = "metric" if quantile is None else "quantile"
        raise InputError(message, (key,), code="quantile_mismatch")
    loss = loss_class(class_count) if quantile is None else Pinball(quantile=quantile)
    known = y[:0] if class_count else y[~np.isnan(y)]
    if len(invalid := known[~loss.is_valid_target(known)]):
        bound = ">= 0" if loss.is_valid_target(np.zeros(1))[0] else "> 0"
        remedy = "tweedie" if loss_class is Gamma and invalid.min() == 0 else "mae or rmse"
        message = (
            f"metric {metric!r} requires a target {bound}, which fails in "
            f"{format_count(len(invalid), 'row')} (minimum {invalid.min():g}). Use {remedy}"
        )
        raise InputError(message, ("metric",), code="target_out_of_range")
    return loss
