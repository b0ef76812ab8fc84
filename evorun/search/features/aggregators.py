"""Features that summarize other rows: those of the same cell, or the nearest ones.

An aggregator does the work that needs no target once, for all rows. A split then costs little more
than a `bincount` of its reference rows, which are the only ones whose values it reads.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from evorun.models.features.neighbor_index import average_neighbors, build_tree, query_tree
from evorun.models.features.nodes import (
    Arithmetic,
    FeatureNode,
    GroupKey,
    GroupLookup,
    NeighborMean,
    Subspace,
    apply_operator,
)
from evorun.models.target_encoding import LevelStatistics
from evorun.search.features.definitions import count_listed_neighbors

MAX_INCOMPLETE_FRACTION = 0.2  # of neighbor lists with too few reference rows, before a new search

# Maps (codes, code_count, row_indices) to those rows' sums of centered targets per code.
type TargetSummer = Callable[[np.ndarray, int, np.ndarray], LevelStatistics]


class Aggregator(Protocol):
    def compute_split(self, reference: np.ndarray, query: np.ndarray) -> np.ndarray:
        """Return the outputs for the row indices `query`, as fitted on those of `reference`."""

    def fit_node(self) -> FeatureNode:
        """Return the feature as fitted on all rows."""


class GroupAggregator:
    """The frequency of a row's cell, its mean of `values`, or the row's deviation from that."""

    def __init__(
        self,
        operator: str,
        keys: list[GroupKey],
        cells: np.ndarray,
        values: np.ndarray,
        *,
        weight: np.ndarray,
        value_node: FeatureNode,
    ) -> None:
        self.operator = operator
        self.keys = keys
        self.values = values
        self.weight = weight
        self.value_node = value_node  # computes `values`
        self.cells, self.cell_indices = _factorize(cells)

    def compute_split(self, reference: np.ndarray, query: np.ndarray) -> np.ndarray:
        outputs = self._compute_cell_values(reference)[self.cell_indices[query]]
        if self.operator == "group_deviation":
            outputs = apply_operator("add", self.values[query], -outputs)
        return outputs[:, None]

    def fit_node(self) -> FeatureNode:
        values = self._compute_cell_values(np.arange(len(self.weight)))[:, None]
        default = 0.0 if self.operator == "frequency" else None
        lookup = GroupLookup(self.keys, self.cells, values, default)
        if self.operator == "group_deviation":
            return Arithmetic("add", self.value_node, lookup, -1.0)
        return lookup

    def _compute_cell_values(self, reference: np.ndarray) -> np.ndarray:
        codes, weight, count = self.cell_indices[reference], self.weight[reference], len(self.cells)
        if self.operator == "frequency":
            return np.bincount(codes, weight, count) / (weight.sum() or 1)
        values = self.values[reference]
        is_known = ~np.isnan(values)
        sums = np.bincount(codes, np.where(is_known, values, 0) * weight, count)
        return apply_operator("divide", sums, np.bincount(codes, is_known * weight, count))


class TargetMeanAggregator:
    """The mean target of a row's cell, shrunk toward the overall mean, which is 0."""

    def __init__(self, keys: list[GroupKey], cells: np.ndarray, sum_targets: TargetSummer) -> None:
        self.keys = keys
        self.sum_targets = sum_targets
        self.cells, self.cell_indices = _factorize(cells)

    def compute_split(self, reference: np.ndarray, query: np.ndarray) -> np.ndarray:
        return self._compute_means(reference).take(self.cell_indices[query], 0)

    def fit_node(self) -> FeatureNode:
        means = self._compute_means(np.arange(len(self.cell_indices)))
        return GroupLookup(self.keys, self.cells, means, default=0.0)

    def _compute_means(self, reference: np.ndarray) -> np.ndarray:
        statistics = self.sum_targets(self.cell_indices[reference], len(self.cells), reference)
        return statistics.compute_means(statistics.estimate_prior_weight())


def _factorize(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Like `np.unique` with `return_inverse`, but without sorting if the range is small."""
    if cells.min() < 0 or cells.max() > 8 * len(cells):
        return np.unique(cells, return_inverse=True)
    distinct = np.flatnonzero(np.bincount(cells))
    indices = np.empty(distinct[-1] + 1, np.intp)
    indices[distinct] = np.arange(len(distinct))
    return distinct, indices[cells]


@dataclass
class _NeighborLists:
    """Each point's nearest points, found on first use."""

    tree: Any
    length: int
    is_known: np.ndarray = field(init=False)
    distances: np.ndarray = field(init=False)
    indices: np.ndarray = field(init=False)

    def __post_init__(self) -> None:
        shape = self.tree.n, min(self.length, self.tree.n)
        self.is_known = np.zeros(self.tree.n, bool)
        self.distances, self.indices = np.empty(shape), np.empty(shape, np.intp)

    def get_lists(self, point_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        is_new = np.zeros(self.tree.n, bool)
        is_new[point_indices] = ~self.is_known[point_indices]
        if is_new.any():
            new = self.tree.indices[is_new[self.tree.indices]]  # in leaf order, for the CPU's cache
            lists = query_tree(self.tree, self.tree.data[new], self.length)
            self.distances[new], self.indices[new] = lists
            self.is_known[new] = True
        return self.distances.take(point_indices, 0), self.indices.take(point_indices, 0)


class NeighborAggregator:
    """The mean target at the nearest distinct points."""

    def __init__(
        self,
        subspace: Subspace,
        coordinates: np.ndarray,
        neighbor_count: int,
        sum_targets: TargetSummer,
    ) -> None:
        self.subspace = subspace
        self.neighbor_count = neighbor_count
        self.sum_targets = sum_targets
        # Irrational multipliers give distinct rows distinct sums, and one column sorts quickly.
        hashes = sum(column * np.sin(index + 1) for index, column in enumerate(coordinates.T))
        distinct, self.point_indices = np.unique(hashes, return_inverse=True)
        self.points = np.empty((len(distinct), coordinates.shape[1]))
        self.points[self.point_indices] = coordinates

    @cached_property
    def _lists(self) -> _NeighborLists:
        return _NeighborLists(build_tree(self.points), count_listed_neighbors(self.neighbor_count))

    def compute_split(self, reference: np.ndarray, query: np.ndarray) -> np.ndarray:
        statistics, count = self._sum_targets(reference), self.neighbor_count
        is_occupied = statistics.sizes > 0
        if not is_occupied.any() or not len(query):
            return np.zeros((len(query), statistics.sums.shape[1]))
        distances, indices = self._lists.get_lists(self.point_indices[query])
        is_beyond = is_occupied.take(indices).cumsum(1, np.int16) > count
        if 1 - is_beyond[:, -1].mean() > MAX_INCOMPLETE_FRACTION:  # as in a split by group or time
            occupied = np.flatnonzero(is_occupied)
            queries = self.points[self.point_indices[query]]
            distances, indices = query_tree(build_tree(self.points[occupied]), queries, count + 1)
            indices, radius = occupied[indices], distances[:, -1:]
        else:
            is_beyond[:, -1] = True
            radius = np.take_along_axis(distances, is_beyond.argmax(1)[:, None], 1)
        return average_neighbors(distances, radius, indices, statistics.sums, statistics.sizes)

    def fit_node(self) -> FeatureNode:
        statistics = self._sum_targets(np.arange(len(self.point_indices)))
        kept = statistics.sizes > 0
        sums, sizes = statistics.sums[kept], statistics.sizes[kept]
        return NeighborMean(self.subspace, self.points[kept], sums, sizes, self.neighbor_count)

    def _sum_targets(self, reference: np.ndarray) -> LevelStatistics:
        return self.sum_targets(self.point_indices[reference], len(self.points), reference)
