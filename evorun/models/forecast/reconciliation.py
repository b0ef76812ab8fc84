"""Reconciliation of a hierarchy's forecasts: bottom-up, or MinT (Wickramasuriya et al. 2019)."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Literal

import numpy as np
import pandas as pd
from annotated_types import Gt, Le

from evorun.field_annotations import Array
from evorun.models.forecast.distribution import Distribution
from evorun.models.forecast.hierarchy import Hierarchy

MIN_RELATIVE_VARIANCE = 1e-12  # to the largest; a constant series has none
MIN_LEAF_STEPS = 12  # of history, for a leaf to take its full share of an adjustment
CHUNK_CELLS = 2_000_000  # of (node, step, factor)


@dataclass(frozen=True, eq=False)
class HierarchyForecast:
    """The distribution of each node of `hierarchy` from one origin."""

    hierarchy: Hierarchy
    aggregates: Distribution  # each forecast from its own history, and so not coherent
    leaves: Distribution
    history_lengths: np.ndarray | float = np.inf  # of the leaves, in steps

    @cached_property
    def mean(self) -> np.ndarray:
        """Shape (node, step), like `variance`."""
        return np.concatenate([self.aggregates.mean, self.leaves.mean])

    @cached_property
    def variance(self) -> np.ndarray:
        return np.concatenate([self.aggregates.variance, self.leaves.variance])

    def compute_common_correlations(self) -> np.ndarray:
        """Return, per aggregate and step, the correlation of leaves in different children of it.

        It gives the sum of the leaves the variance of the aggregate's own forecast. Independent
        leaves would make the intervals of a total far too narrow.
        """
        hierarchy, count = self.hierarchy, self.hierarchy.aggregate_count
        variance, parents = np.nan_to_num(self.variance), hierarchy.parents
        # The variance of each node if all its leaves moved together.
        max_variance = hierarchy.extend_to_nodes(np.sqrt(variance[count:])) ** 2
        covariance, max_covariance = variance[:count].copy(), max_variance[:count].copy()
        np.subtract.at(covariance, parents[1:], variance[1:])
        np.subtract.at(max_covariance, parents[1:], max_variance[1:])
        has_pairs = max_covariance > 1e-9 * max_variance[:count]
        correlations = np.zeros(covariance.shape)
        correlations[has_pairs] = np.clip(covariance[has_pairs] / max_covariance[has_pairs], 0, 1)
        for level in range(1, hierarchy.ancestors.shape[1]):
            nodes = np.flatnonzero(hierarchy.levels == level)
            correlations[nodes] = np.maximum(correlations[nodes], correlations[parents[nodes]])
        return correlations


@dataclass(frozen=True, eq=False)
class Reconciler:
    """MinT's error correlation is shrinkage * I + (1 - shrinkage) * factors @ factors.T."""

    method: Literal["bottom_up", "mint"]
    shrinkage: Annotated[float, Gt(0), Le(1)] = 1.0
    keys: list[str] = field(default_factory=list)  # of the nodes that have factors
    factors: Annotated[np.ndarray, Array(float, "nodes rank")] | None = None
    smooths_aggregates: bool = False  # they are forecast by `smoothing` alone, not by the model

    def validate_fields(self) -> None:
        row_count = 0 if self.factors is None else len(self.factors)
        if not len(self.keys) == len(set(self.keys)) == row_count:
            raise ValueError("keys does not match the factors")

    def reconcile(self, base: HierarchyForecast) -> HierarchyForecast:
        """Return `base` with its leaves moved to the reconciled means, within their bounds."""
        mean = self._compute_mint(base) if self.method == "mint" else base.leaves.mean
        return replace(base, leaves=base.leaves.with_mean(mean))

    def _compute_mint(self, base: HierarchyForecast) -> np.ndarray:
        """Return the leaves' generalized least-squares means, shape (leaf, step).

        Each step has its own variances, so its result does not depend on the number of steps. The
        covariance is a diagonal plus a low rank, which Woodbury's identity separates.
        """
        hierarchy, count = base.hierarchy, base.hierarchy.aggregate_count
        # A new leaf is imputed in its aggregates' history, which thus says nothing about it.
        weights = np.clip(np.reshape(base.history_lengths, (-1, 1)) / MIN_LEAF_STEPS, 0, 1) ** 2
        variance = np.concatenate([base.variance[:count], weights * base.variance[count:]])
        variance = np.maximum(variance / (variance.max(0) + 1e-300), MIN_RELATIVE_VARIANCE)
        variance = _limit_variances(hierarchy, variance)
        factors = np.zeros((len(variance), 0))
        if self.factors is not None:
            rows = pd.Index(self.keys).get_indexer(hierarchy.keys)
            factors = self.factors[rows] * (rows >= 0)[:, None] * np.sqrt(1 - self.shrinkage)
        diagonal = variance * np.maximum(1 - (factors**2).sum(1), self.shrinkage)[:, None]
        # An aggregate with one child repeats that child's history, so it adds no information.
        diagonal[np.flatnonzero(np.bincount(hierarchy.parents[1:]) == 1)] = np.inf

        means, size = [], max(1, CHUNK_CELLS // (factors.size + len(factors)))
        for steps in (slice(first, first + size) for first in range(0, variance.shape[1], size)):
            loadings = factors[:, None] * np.sqrt(variance[:, steps, None])
            values = np.dstack([base.mean[:, steps], loadings])
            coherent = _project_values(hierarchy, values, diagonal[:, steps])
            residuals = ((values - coherent) / np.sqrt(diagonal[:, steps, None])).swapaxes(0, 1)
            gram = residuals.mT @ residuals
            scores = np.linalg.solve(gram[:, 1:, 1:] + np.eye(factors.shape[1]), gram[:, 1:, :1])
            means.append(
                coherent[count:, :, 0] - np.vecdot(coherent[count:, :, 1:], scores[..., 0])
            )
        return np.hstack(means)


def _project_values(hierarchy: Hierarchy, values: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Return the coherent `values`, shape (node, step, column), by weighted least squares.

    An upward pass combines each aggregate with the sum of its children. A downward pass shares the
    difference among them, in proportion to their `variance`, shape (node, step).
    """
    values, variance, totals = values.copy(), variance[..., None].copy(), []
    for nodes, children, matrix in reversed(hierarchy.child_matrices):
        sums, sum_variance = (
            (matrix @ array[children].reshape(matrix.shape[1], -1)).reshape(array[nodes].shape)
            for array in (values, variance)
        )
        combined = 1 / (1 / sum_variance + 1 / variance[nodes])
        values[nodes] = sums + combined / variance[nodes] * (values[nodes] - sums)
        variance[nodes] = combined
        totals.append((sums, sum_variance))
    for nodes, children, _ in hierarchy.child_matrices:
        sums, sum_variance = totals.pop()
        rates = (values[nodes] - sums) / sum_variance
        values[children] += variance[children] * rates[hierarchy.parents[children] - nodes.start]
    return values


def _limit_variances(hierarchy: Hierarchy, variance: np.ndarray) -> np.ndarray:
    """Return `variance`, shape (node, step), with an aggregate's at most its children's mean.

    Children's errors share a part that a short validation understates, so their sum would get too
    much weight. With this limit no level loses much to its own forecast, as under least squares.
    """
    variance = variance.copy()
    for nodes, children, matrix in reversed(hierarchy.child_matrices):
        means = matrix @ variance[children] / matrix.sum(1)[:, None]
        variance[nodes] = np.minimum(variance[nodes], means)
    return variance
