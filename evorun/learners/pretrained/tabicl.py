"""TabICL, a transformer that predicts a row from training rows in its context."""

import threading
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Annotated, Any

import numpy as np
from annotated_types import Ge, Le

from evorun.field_annotations import Array
from evorun.learners.learner import ProblemSize, Proportion, TrainingSet
from evorun.learners.pretrained.devices import choose_device
from evorun.learners.pretrained.weights import (
    DEPENDENCIES,
    PretrainedLearner,
    Weights,
    translate_errors,
)
from evorun.models.pipeline import ClassCount
from evorun.models.transforms import Impute

EstimatorCount = Annotated[int, Ge(1), Le(64)]
_NETWORK_LOCK = threading.Lock()  # all models share the network, which holds each call's context


@dataclass(frozen=True)
class TabIclModel:
    weights: Weights
    x: Annotated[np.ndarray, Array(float, "rows columns")]  # the context, without NaN
    y: Annotated[np.ndarray, Array(float, "rows")]
    fill_values: Annotated[np.ndarray, Array(float, "columns")]  # impute missing values
    class_count: ClassCount
    estimator_count: EstimatorCount
    seed: int
    quantile: Proportion | None = None  # predicted instead of the mean

    def predict(self, x: np.ndarray) -> np.ndarray:
        """Impute first: TabICL masks a column that is missing in all rows of a batch."""
        if not len(x):
            return np.empty((0, self.class_count or 1))
        x = Impute(self.fill_values).transform(x.astype(float))
        statistic = ("mean", None) if self.quantile is None else ("quantiles", [self.quantile])
        with _NETWORK_LOCK:
            if self.class_count:
                return self._estimator.predict_proba(x).astype(float)
            return self._estimator.predict(x, *statistic).reshape(-1, 1).astype(float)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_estimator"}

    @cached_property
    def _estimator(self) -> Any:
        """The package's estimator. It caches the context's keys and values where it can."""
        network, config = load_network(self.weights)
        from tabicl import TabICLClassifier, TabICLRegressor

        estimator = (TabICLClassifier if self.class_count else TabICLRegressor)(
            n_estimators=self.estimator_count,
            kv_cache=self.class_count <= network.max_classes,
            device=choose_device(),
            random_state=self.seed,
        )
        # Its `fit` would read the checkpoint again for every fold.
        vars(estimator).update(model_=network, model_config_=config, _load_model=lambda: None)
        y = self.y.astype(int) if self.class_count else self.y
        return estimator.fit(self.x.astype(float), y)


@dataclass(frozen=True)
class TabIclLearner(PretrainedLearner):
    """It ignores sample weights, and reads category codes as numbers, as its package does."""

    n_estimators: EstimatorCount = 1  # permutations of the columns and classes, averaged

    name = "tabicl"
    saved_classes = {"tabicl": TabIclModel}
    weights_kind = "table"
    dependency = DEPENDENCIES["table"]
    default_preprocessing = "raw"
    max_rows = 50_000
    search_space = {"n_estimators": [1, 2, 4, 8]}
    default_settings = {"n_estimators": 1}
    refinement_steps = {"n_estimators": 1}
    # Per estimator, from TabICLv2's operation counts. A 2 GHz Xeon takes twice as long.
    fit_rates = {"call": 0.05, "rows": 6e-4, "cells": 3e-5, "pairs": 3e-7}
    predict_rates = {"call": 600.0, "columns": 30.0, "rows": 0.3}

    def count_work(self, size: ProblemSize) -> dict[str, float]:
        return {unit: self.n_estimators * count for unit, count in super().count_work(size).items()}

    def fit(self, train: TrainingSet) -> TabIclModel:
        fill_values = np.ma.masked_invalid(train.x).mean(0, dtype=float).filled(0.0)
        return TabIclModel(
            self.get_weights(),
            Impute(fill_values).transform(train.x).astype(np.float32),
            train.y.astype(float),
            fill_values,
            train.loss.class_count,
            self.n_estimators,
            train.seed,
            train.loss.target_quantile,
        )


@lru_cache(2)
def load_network(weights: Weights) -> tuple[Any, dict[str, Any]]:
    """Return the network and its configuration. `weights_only` admits no code in the file."""
    path = weights.fetch_directory() / weights.file_names[0]
    with translate_errors(weights.source):
        import torch
        from tabicl._model.tabicl import TabICL

        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        network = TabICL(**checkpoint["config"])
        network.load_state_dict(checkpoint["state_dict"])
    return network.eval(), checkpoint["config"]
