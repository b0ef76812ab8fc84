"""Quadratic discriminant analysis, which is linear at a `pooling` of 1."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from annotated_types import Ge, Le
lazy from scipy.linalg import solve_triangular

from evorun.field_annotations import Array
from evorun.learners.learner import Learner, Positive, ProblemSize, TrainingSet, is_wide
from evorun.losses import compute_softmax

POOLED_WEIGHT = 2  # in rows: of the pooled covariance in each class's covariance
# Added to the column count. Classes are Student's t, because Gaussian tails are overconfident.
DEGREES_OF_FREEDOM = 10


@dataclass(frozen=True)
class DiscriminantModel:
    means: Annotated[np.ndarray, Array(float, "classes rank")]
    roots: Annotated[np.ndarray, Array(float, "classes rank rank")]  # of the precision matrices
    bias: Annotated[np.ndarray, Array(float, "classes")]
    # For a wide table, a basis of its row space. Orthogonal to it, the variance is `ridge`.
    basis: Annotated[np.ndarray, Array(float, "columns rank")] | None = None
    ridge: Positive = 1.0

    def predict(self, x: np.ndarray) -> np.ndarray:
        projected = x if self.basis is None else x @ self.basis
        pairs = zip(self.means, self.roots, strict=True)
        squares = [(((projected - mean) @ root) ** 2).sum(1) for mean, root in pairs]
        distances = np.column_stack(squares)
        if self.basis is not None:
            distances += ((x - projected @ self.basis.T) ** 2).sum(1, keepdims=True) / self.ridge
        dof = DEGREES_OF_FREEDOM + x.shape[1]
        return compute_softmax(self.bias - (dof + x.shape[1]) / 2 * np.log1p(distances / dof))


@dataclass(frozen=True)
class DiscriminantLearner(Learner):
    pooling: Annotated[float, Ge(0), Le(1)] = 0.1
    ridge: Positive = 0.01

    name = "discriminant"
    saved_classes = {"discriminant": DiscriminantModel}
    supports_regression = False
    search_space = {
        "prepare": ["standard", "range", "rank"],
        "pooling": [0.0, 0.1, 0.3, 0.6, 1.0],
        "ridge": [1e-5, 1e-4, 0.001, 0.01, 0.03, 0.1, 0.3],
    }
    default_settings = {"prepare": "standard", "pooling": 0.1, "ridge": 0.01}
    related_families = ("linear",)
    fit_rates = {"call": 0.003, "solve_products": 1e-10, "cells": 2e-9, "gram_products": 2e-11}
    predict_rates = {"call": 0.2, "columns": 0.003, "matrix_cells": 5e-5}

    def count_work(self, size: ProblemSize) -> dict[str, float]:
        matrices = size.output_count + 1
        return {
            "call": 1,
            "solve_products": matrices * size.rank**3,
            "cells": matrices * size.cell_count,
            "gram_products": matrices * size.cell_count * size.rank,
            "columns": matrices * size.column_count,
            "matrix_cells": matrices * size.column_count * size.rank,
        }

    def fit(self, train: TrainingSet) -> DiscriminantModel:
        x = train.x.astype(float)
        basis = None
        if is_wide(*x.shape):
            basis = np.linalg.qr(x.T).Q
            x = x @ basis
        membership = train.targets * (1 if train.weight is None else train.weight[:, None] + 1e-9)
        sizes = membership.sum(0)
        means = membership.T @ x / sizes[:, None]
        deviations = (x - means[train.y]) * np.sqrt(membership.sum(1))[:, None]
        pooled = deviations.T @ deviations / sizes.sum()
        identity = np.eye(x.shape[1])
        roots = np.empty((len(sizes), *identity.shape))
        for class_index, size in enumerate(sizes):
            rows = deviations[train.y == class_index]
            covariance = (rows.T @ rows + POOLED_WEIGHT * pooled) / (size + POOLED_WEIGHT)
            blend = (1 - self.pooling) * covariance + self.pooling * pooled + self.ridge * identity
            roots[class_index] = solve_triangular(np.linalg.cholesky(blend), identity, lower=True).T
        bias = np.log(sizes) + np.log(np.diagonal(roots, 0, 1, 2)).sum(1)
        return DiscriminantModel(means, roots, bias, basis=basis, ridge=self.ridge)
