"""Squared Euclidean distances between rows."""

from collections.abc import Iterator

import numpy as np

BATCH_DISTANCES = 400_000  # computed at once, so that they stay in the CPU's cache


def compute_squared_distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return _compute_reference_distances(a, as_reference(b))


def as_reference(b: np.ndarray) -> np.ndarray:
    """Return the factor of the distances that depends only on `b`, for a model to cache."""
    return np.column_stack([-2 * b, np.ones(len(b), b.dtype), np.vecdot(b, b)])


def _compute_reference_distances(a: np.ndarray, reference: np.ndarray) -> np.ndarray:
    distances = np.column_stack([a, np.vecdot(a, a), np.ones(len(a), a.dtype)]) @ reference.T
    return clip_negatives(distances)


def clip_negatives(matrix: np.ndarray) -> np.ndarray:
    """Set negative values to 0, in place. NumPy is four times as slow with a scalar 0."""
    return np.maximum(matrix, np.zeros(matrix.shape[-1], matrix.dtype), out=matrix)


def compute_mean_squared_distance(x: np.ndarray) -> float:
    """Return the mean over all pairs of rows, or 1 if that is 0."""
    return 2 * float(x.var(0, dtype=float).sum()) or 1.0


def iter_distances(x: np.ndarray, reference: np.ndarray, width: int = 1) -> Iterator[np.ndarray]:
    """Yield the distances of batches of `x`. `width` is the caller's temporary cells per row."""
    batch_size = max(32, BATCH_DISTANCES // max(width, len(reference)))
    for start in range(0, len(x), batch_size):
        yield _compute_reference_distances(x[start : start + batch_size], reference)
