"""Support vector machines. libsvm fits them, and matrix products predict faster than it does."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated

import numpy as np
lazy from sklearn.svm import SVC, SVR

from evorun.field_annotations import Array
from evorun.learners.learner import DISTANCE_STYLES, Learner, Positive, ProblemSize, TrainingSet
from evorun.learners.quantile_regression import compute_intercept_shift, compute_side_weights
from evorun.losses import compute_softmax
from evorun.models.distances import as_reference, compute_mean_squared_distance, iter_distances
from evorun.models.pipeline import ClassCount

KERNEL_CACHE_MB = 300
QUANTILE_REFITS = 2  # each about halves the distance from the median to the target quantile
MARGIN_SLOPE = 3  # the log odds of a margin of 1, until calibration corrects them


@dataclass(frozen=True)
class SvmModel:
    x: Annotated[np.ndarray, Array(float, "vectors columns")]
    class_ends: Annotated[np.ndarray, Array(int, "groups")]  # of each class's vectors
    duals: Annotated[np.ndarray, Array(float, "vectors others")]
    bias: Annotated[np.ndarray, Array(float, "pairs")]
    gamma: Positive
    class_count: ClassCount

    def predict(self, x: np.ndarray) -> np.ndarray:
        batches = iter_distances(x.astype(float), self._reference, self.class_count**2)
        kernels = (np.exp(-self.gamma * distances) for distances in batches)
        return np.concatenate([self._predict_from_kernel(kernel) for kernel in kernels])

    @cached_property
    def _reference(self) -> np.ndarray:
        return as_reference(self.x.astype(float))

    def _predict_from_kernel(self, kernel: np.ndarray) -> np.ndarray:
        if not self.class_count:
            return kernel @ self.duals + self.bias
        spans = map(slice, [0, *self.class_ends[:-1]], self.class_ends, strict=True)
        sums = np.stack([kernel[:, span] @ self.duals[span] for span in spans], 1)
        first, second = np.triu_indices(self.class_count, 1)
        margins = np.zeros((len(kernel), self.class_count, self.class_count))
        margins[:, first, second] = sums[:, first, second - 1] + sums[:, second, first] + self.bias
        margins -= margins.transpose(0, 2, 1)
        # Pairwise coupling after Price et al. (1995).
        return compute_softmax(-np.log(np.exp(np.clip(-MARGIN_SLOPE * margins, -40, 40)).sum(2)))


@dataclass(frozen=True)
class SvmLearner(Learner):
    C: Positive = 10.0
    gamma: Positive = 1.0  # a factor on scikit-learn's "scale"

    name = "svm"
    saved_classes = {"svm": SvmModel}
    max_rows = 60_000
    search_space = {
        "prepare": DISTANCE_STYLES,
        "C": [0.3, 1.0, 3.0, 10.0, 30.0, 100.0],
        "gamma": [0.1, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0],
    }
    default_settings = {"prepare": "standard", "C": 10.0, "gamma": 1.0}
    related_families = ("knn", "kernel_ridge", "discriminant")
    fit_rates = {"call": 0.005, "pairs": 1e-8, "pair_columns": 2e-10}
    quantile_cost_factor = 1 + QUANTILE_REFITS
    predict_rates = {"rows": 0.002, "cells": 1e-5}

    def count_work(self, size: ProblemSize) -> dict[str, float]:
        if size.is_regression:
            passes = 2.0  # a regression has two variables for each row
        else:
            passes = 0.3 if size.output_count > 2 else 1.3  # pairs of classes are small problems
        pairs = size.row_count**2 * passes * (1 + self.C / 30)  # a large C converges slowly
        work = {"pairs": pairs, "pair_columns": pairs * size.column_count}
        return super().count_work(size) | work

    def fit(self, train: TrainingSet) -> SvmModel:
        """SVR's loss is close to the absolute error, so its intercept is refitted for a mean."""
        model = self._fit_libsvm(train)
        if train.loss.is_classification:
            return model
        quantile = train.loss.target_quantile
        if quantile is not None and quantile != 0.5:
            for _ in range(QUANTILE_REFITS):
                sides = compute_side_weights(train.y - model.predict(train.x)[:, 0], quantile)
                model = self._fit_libsvm(replace(train, weight=train.get_sample_weight() * sides))
        shift = compute_intercept_shift(train, model.predict(train.x)[:, 0])
        return replace(model, bias=model.bias + shift)

    def _fit_libsvm(self, train: TrainingSet) -> SvmModel:
        gamma = 2 * self.gamma / compute_mean_squared_distance(train.x)
        estimator_class = SVC if train.loss.is_classification else SVR
        model = estimator_class(C=self.C, gamma=gamma, cache_size=KERNEL_CACHE_MB)
        model.fit(train.x, train.y, None if train.weight is None else train.weight + 1e-6)
        sign = -1 if train.loss.class_count == 2 else 1  # scikit-learn swaps two classes
        return SvmModel(
            x=model.support_vectors_.astype(np.float32),
            class_ends=model.n_support_.cumsum(),
            duals=sign * model.dual_coef_.T,
            bias=sign * model.intercept_,
            gamma=gamma,
            class_count=train.loss.class_count,
        )
