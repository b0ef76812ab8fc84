"""Any scikit-learn estimator as a member: an instance, or a class named by its import path."""

import inspect
from dataclasses import dataclass, field
from typing import Annotated, Any, Protocol

import numpy as np
lazy from sklearn.base import clone
lazy from sklearn.exceptions import NotFittedError
lazy from sklearn.frozen import FrozenEstimator
lazy from sklearn.pipeline import Pipeline
lazy from sklearn.utils.validation import check_is_fitted, has_fit_parameter

from evorun.field_annotations import ExternalEstimatorField
from evorun.formatting import suggest_option
from evorun.learners.learner import Learner, Positive, TrainingSet
from evorun.losses import compute_softmax
from evorun.models.pipeline import ClassCount


class Estimator(Protocol):
    def get_params(self) -> dict[str, Any]: ...
    def set_params(self, **parameters: Any) -> Estimator: ...
    def fit(self, X: Any, y: np.ndarray, **options: Any) -> object: ...
    def predict(self, X: Any) -> np.ndarray: ...


@dataclass(frozen=True)
class ExternalEstimatorModel:
    estimator: Annotated[Estimator, ExternalEstimatorField]
    class_count: ClassCount
    scaling: tuple[float, Positive] = (0.0, 1.0)  # the center and scale that standardize its output

    def predict(self, x: Any) -> np.ndarray:
        estimator = self.estimator
        if not self.class_count:
            center, scale = self.scaling
            return (np.asarray(estimator.predict(x), float).reshape(-1, 1) - center) / scale
        if hasattr(estimator, "predict_proba"):
            return np.asarray(estimator.predict_proba(x), float)
        if hasattr(estimator, "decision_function"):
            scores = estimator.decision_function(x)
            scores = np.column_stack([-scores, scores]) if scores.ndim == 1 else scores
            return compute_softmax(scores)
        classes = getattr(estimator, "classes_", range(self.class_count))
        return (np.asarray(estimator.predict(x))[:, None] == classes).astype(float)

    def find_class_indices(self, labels: np.ndarray) -> list[int]:
        """Return the index in `labels` of each class of a prefitted estimator."""
        known = labels.tolist()
        return [known.index(label) for label in getattr(self.estimator, "classes_", known)]


@dataclass(frozen=True)
class ExternalEstimatorLearner(Learner):
    """It receives the target in its original units, which its loss and settings may assume."""

    source: Any  # an estimator, or its class
    settings: dict[str, Any] = field(default_factory=dict)

    name = "outside"
    saved_classes = {"external_estimator": ExternalEstimatorModel}
    fit_rates = {"call": 0.02, "cells": 1e-6}  # an estimate, which a budgeted run corrects
    predict_rates = {"call": 10.0}

    def fit(self, train: TrainingSet) -> ExternalEstimatorModel:
        estimator: Any
        if inspect.isclass(self.source):
            estimator = self.source(**self.settings)
        else:
            estimator = clone(self.source).set_params(**self.settings)
        return ExternalEstimatorModel(fit_estimator(estimator, train), train.loss.class_count)

    @property
    def is_fitted(self) -> bool:
        if isinstance(self.source, type):
            return False
        try:
            check_is_fitted(self.source)
        except NotFittedError:
            return False
        return True

    @property
    def is_pipeline(self) -> bool:
        return isinstance(self.source, Pipeline)

    def wrap_prefitted(self, class_count: int) -> ExternalEstimatorModel:
        source = self.source.estimator if isinstance(self.source, FrozenEstimator) else self.source
        return ExternalEstimatorModel(source, class_count)


def fit_estimator(estimator: Estimator, train: TrainingSet) -> Estimator:
    """Fit on one core with `train.seed`. Without `sample_weight` support, resample by weight."""
    for path, value in estimator.get_params().items():
        name = path.rpartition("__")[2]
        if name == "n_jobs" and value is not None:
            estimator.set_params(**{path: 1})
        if name == "random_state" and value is None:
            estimator.set_params(**{path: train.seed})
    if train.weight is None:
        estimator.fit(train.x, train.y)
    elif has_fit_parameter(estimator, "sample_weight"):
        estimator.fit(train.x, train.y, sample_weight=train.weight)
    else:
        row_count = len(train.y)
        probabilities = train.weight / train.weight.sum()
        sampled = np.random.default_rng(train.seed).choice(row_count, row_count, p=probabilities)
        class_representatives = np.unique(train.y, return_index=True)[1][: train.loss.class_count]
        row_indices = np.append(sampled, class_representatives)
        estimator.fit(train.x.take(row_indices, axis=0), train.y[row_indices])
    return estimator


def validate_parameter_name(estimator_class: type, setting: str) -> str | None:
    """Return an error message if `estimator_class` does not accept `setting`, else None."""
    parameters = inspect.signature(estimator_class).parameters
    has_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if setting in parameters or has_kwargs:
        return None
    return f"has no setting {setting!r}. {suggest_option(setting, parameters)}"
