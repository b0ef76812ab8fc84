"""Exact nearest neighbors in a few dimensions, and the weighted mean of their targets."""

from typing import Any

import numpy as np
lazy from scipy.spatial import KDTree

from evorun.models.distances import BATCH_DISTANCES

# A k-d tree is built once this many distances were needed, which take about as long as its import.
MAX_BRUTE_FORCE_DISTANCES = 10_000_000
TIE_MARGIN = 1e-6  # a point within this fraction of the radius has no vote, despite rounding
PRIOR_VOTES = 0.01  # for the overall mean, which is the result if all neighbors are tied
MIN_RADIUS = 1e-100
BLOCK_ROWS = 4096  # bounds the memory of the neighbors' gathered targets


class NeighborIndex:
    """Searches by brute force at first, so that predicting a few rows needs only NumPy."""

    def __init__(self, points: np.ndarray) -> None:
        self._points = points
        self._columns = np.ascontiguousarray(points.T)
        self._distance_count = 0
        self._tree: Any = None

    def find_nearest(self, queries: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return distances and indices, shape (query_count, at most `count`), in any order."""
        count = min(count, len(self._points))
        self._distance_count += len(queries) * len(self._points)
        if self._distance_count > MAX_BRUTE_FORCE_DISTANCES:
            self._tree = self._tree or build_tree(self._points)
            return query_tree(self._tree, queries, count)
        distances = np.empty((len(queries), count))
        indices = np.empty((len(queries), count), np.intp)
        batch_size = max(1, BATCH_DISTANCES // 4 // len(self._points))
        for start in range(0, len(queries), batch_size):
            batch = slice(start, start + batch_size)
            squares = np.zeros((len(queries[batch]), len(self._points)))
            for column, values in zip(self._columns, queries[batch].T, strict=True):
                differences = column - values[:, None]
                squares += np.square(differences, out=differences)
            indices[batch] = np.argpartition(squares, count - 1, 1)[:, :count]
            distances[batch] = np.sqrt(np.take_along_axis(squares, indices[batch], 1))
        return distances, indices


def build_tree(points: np.ndarray) -> Any:
    return KDTree(points, leafsize=24, balanced_tree=False, compact_nodes=False)


def query_tree(tree: Any, queries: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return ascending distances and their indices, shape (query_count, at most `count`)."""
    count = min(count, tree.n)
    distances, indices = tree.query(queries, count)
    return distances.reshape(-1, count), indices.reshape(-1, count)


def average_neighbors(
    distances: np.ndarray,
    radius: np.ndarray,
    indices: np.ndarray,
    sums: np.ndarray,
    sizes: np.ndarray,
) -> np.ndarray:
    """Return `votes @ sums / (votes @ sizes + PRIOR_VOTES)` over each row's `indices`.

    `radius`, shape (row_count, 1), is the distance of the first point beyond the neighbors. Votes
    fall linearly to 0 there, so the result does not depend on how ties are broken.
    """
    votes = np.maximum(1 - TIE_MARGIN - distances / np.maximum(radius, MIN_RADIUS), 0)
    totals = np.empty((len(votes), sums.shape[1]))
    for start in range(0, len(votes), BLOCK_ROWS):
        block = slice(start, start + BLOCK_ROWS)
        totals[block] = np.einsum("rn,rno->ro", votes[block], sums.take(indices[block], 0))
    return totals / (np.einsum("rn,rn->r", votes, sizes.take(indices)) + PRIOR_VOTES)[:, None]
