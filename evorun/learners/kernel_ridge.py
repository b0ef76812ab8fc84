"""Kernel ridge regression. For classification it fits the class indicators."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Literal

import numpy as np
lazy from scipy.linalg import cho_solve, lapack

from evorun.field_annotations import Array
from evorun.learners.learner import DISTANCE_STYLES, Learner, Positive, ProblemSize, TrainingSet
from evorun.learners.quantile_regression import fit_quantile
from evorun.losses import Loss
from evorun.models.distances import (
    as_reference,
    compute_mean_squared_distance,
    compute_squared_distances,
    iter_distances,
)
from evorun.models.pipeline import ClassCount

KernelShape = Literal["laplace", "matern", "gauss"]

# Single precision is twice as fast. It is used from this many rows, if the ridge is large enough
# to keep the factorization stable: a smooth kernel needs more.
FLOAT32_MIN_ROWS = 1500
FLOAT32_MIN_RIDGE = {"laplace": 1e-3, "matern": 1e-2, "gauss": 1e-2}
BLOCK_ROWS = 128  # of the Gram matrix, computed at once
MAX_EXPONENT = 30  # beyond it the kernel would be subnormal, which is very slow
QUANTILE_ITERATIONS = 8  # each factorizes the Gram matrix
MAX_WEIGHT_RATIO = 8.0  # by which reweighting may shrink a row's ridge, for a stable factorization
MIN_WEIGHT = 1e-15  # keeps the ridge of a row with weight 0 finite
SOFTPLUS_SLOPE = 20  # turns an indicator's estimate, which may be negative, into a probability


@dataclass(frozen=True)
class KernelRidgeModel:
    x: Annotated[np.ndarray, Array(float, "rows columns")]
    duals: Annotated[np.ndarray, Array(float, "rows outputs")]
    center: Annotated[np.ndarray, Array(float, "outputs")]
    shape: KernelShape
    scale: Positive
    class_count: ClassCount

    def predict(self, x: np.ndarray) -> np.ndarray:
        batches = iter_distances(x.astype(float) / self.scale, self._reference)
        sums = [_compute_kernel(self.shape, distances) @ self.duals for distances in batches]
        return self.convert_scores(np.concatenate(sums) + self.center)

    @cached_property
    def _reference(self) -> np.ndarray:
        return as_reference(self.x.astype(float) / self.scale)

    def convert_scores(self, scores: np.ndarray) -> np.ndarray:
        if not self.class_count:
            return scores
        positive = np.logaddexp(0, SOFTPLUS_SLOPE * scores) + 1e-12
        return positive / positive.sum(1, keepdims=True)


@dataclass(frozen=True)
class KernelRidgeLearner(Learner):
    shape: KernelShape = "laplace"
    width: Positive = 1.0  # in root mean squared distances between rows
    ridge: Positive = 0.01

    name = "kernel_ridge"
    saved_classes = {"kernel_ridge": KernelRidgeModel}
    max_rows = 9000
    search_space = {
        "prepare": DISTANCE_STYLES,
        "shape": ["laplace", "matern", "gauss"],
        "width": [0.06, 0.12, 0.25, 0.35, 0.5, 0.7, 1.0, 2.0, 4.0, 8.0],
        "ridge": [1e-5, 1e-4, 0.001, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0],
    }
    default_settings = {"prepare": "standard", "shape": "laplace", "width": 1.0, "ridge": 0.1}
    related_families = ("knn", "svm", "discriminant", "neural_tree")
    fit_rates = {"call": 0.003, "pairs": 5e-9, "pair_columns": 2e-11, "solve_products": 6e-12}
    quantile_cost_factor = QUANTILE_ITERATIONS
    predict_rates = {"rows": 0.006, "cells": 4e-5}

    def count_work(self, size: ProblemSize) -> dict[str, float]:
        return super().count_work(size) | {"solve_products": size.row_count**3}

    def fit(self, train: TrainingSet) -> KernelRidgeModel:
        def solve_weighted(weight: np.ndarray) -> tuple[KernelRidgeModel, np.ndarray]:
            weight = np.minimum(weight, MAX_WEIGHT_RATIO * train.get_sample_weight())
            model = self._solve_duals(replace(train, weight=weight))[0]
            return model, train.y - model.duals[:, 0] * self._compute_penalty(weight)

        if train.loss.target_quantile is None:
            return self._solve_duals(train)[0]
        return fit_quantile(train, solve_weighted, QUANTILE_ITERATIONS)

    def supports_leave_one_out(self, loss: Loss, *, weighted: bool) -> bool:
        """The weights of a quantile fit depend on every row's target."""
        return loss.target_quantile is None

    def _compute_penalty(self, weight: np.ndarray | None) -> np.ndarray | float:
        """Return what is added to the Gram matrix's diagonal for each row."""
        return self.ridge if weight is None else self.ridge / (weight + MIN_WEIGHT)

    def fit_leave_one_out(self, train: TrainingSet) -> tuple[KernelRidgeModel, np.ndarray]:
        """A row's leave-one-out residual is its dual over its entry of the inverse's diagonal."""
        model, upper = self._solve_duals(train)
        inverse = lapack.get_lapack_funcs("trtri", (upper,))(upper, overwrite_c=True)[0]
        diagonal = np.einsum("ij,ij->i", inverse, inverse)
        return model, model.convert_scores(train.targets - model.duals / diagonal[:, None])

    def _solve_duals(self, train: TrainingSet) -> tuple[KernelRidgeModel, np.ndarray]:
        """Return the model and the Cholesky factor of its Gram matrix."""
        rows = train.x.astype(np.float32)
        scale = self.width * compute_mean_squared_distance(rows) ** 0.5
        uses_float32 = len(rows) >= FLOAT32_MIN_ROWS and self.ridge >= FLOAT32_MIN_RIDGE[self.shape]
        x = (rows if uses_float32 else rows.astype(float)) / scale
        gram = np.empty((len(x), len(x)), x.dtype)
        for start in range(0, len(x), BLOCK_ROWS):  # LAPACK reads one triangle
            end = start + BLOCK_ROWS
            distances = compute_squared_distances(x[start:end], x[:end])
            gram[start:end, :end] = _compute_kernel(self.shape, distances)
        np.fill_diagonal(gram, 1 + self._compute_penalty(train.weight))
        upper, failed = lapack.get_lapack_funcs("potrf", (gram,))(gram.T, overwrite_a=True)
        if failed:
            raise ArithmeticError(f"the Gram matrix is singular with ridge={self.ridge}")
        center = np.average(train.targets, 0, train.weight)
        centered = (train.targets - center).astype(x.dtype)
        duals = cho_solve((upper, False), centered, check_finite=False).astype(float)
        model = KernelRidgeModel(rows, duals, center, self.shape, scale, train.loss.class_count)
        return model, upper


def _compute_kernel(shape: KernelShape, exponent: np.ndarray) -> np.ndarray:
    """Return the kernel of the squared distances in `exponent`, which is overwritten."""
    if shape != "gauss":
        np.sqrt(exponent + 1e-6 if shape == "laplace" else 3 * exponent, out=exponent)
    decay = np.exp(-np.minimum(exponent, MAX_EXPONENT, out=exponent))
    return decay * (1 + exponent) if shape == "matern" else decay
