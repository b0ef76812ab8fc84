"""Exact nearest-neighbor search in ONNX, which has no spatial index."""

import numpy as np

from evorun.export.onnx_export import tensors as ops
from evorun.export.onnx_export.tensors import Tensor, apply_operator, create_integers

MIN_CELL_POINTS = 24  # trades the search among cells against that among their points
ROUNDING_MARGIN = 1e-6  # on a cell's radius, relative to the largest coordinate
PADDING_RANK = 1e300


def scan_points(queries: Tensor, points: np.ndarray, count: int) -> Tensor:
    """Return the indices of each query's `count` nearest `points`, by ranking all of them."""
    # `TopK` keeps a heap, which sorted points would update at nearly every step.
    order = np.random.default_rng(0).permutation(len(points))
    ranks = _append_ones(queries) @ _compute_rank_factors(points[order]).T
    return ops.gather_rows(order, ops.find_smallest(ranks, create_integers([count]))[1])


def search_cells(queries: Tensor, points: np.ndarray, count: int) -> Tensor:
    """Like `scan_points`, but skips the cells of a k-d tree that cannot hold a neighbor.

    Every cell has at least `count` points, so the far side of any cell bounds the search.
    """
    cells = _split_cells(points, np.arange(len(points)), max(count, MIN_CELL_POINTS))
    centers = np.array([(points[cell].min(0) + points[cell].max(0)) / 2 for cell in cells])
    radii = np.array([
        np.linalg.norm(points[cell] - center, axis=1).max()
        for cell, center in zip(cells, centers, strict=True)
    ])  # fmt: skip
    radii += ROUNDING_MARGIN * np.abs(points).max()
    augmented = _append_ones(queries)
    squares = augmented @ _compute_rank_factors(centers).T
    distances = abs(squares + ops.reduce_columns(queries, "ReduceSumSquare")) ** 0.5
    near_sides = distances - radii
    is_candidate = ops.reduce_columns(distances + radii, "ReduceMin") >= near_sides
    cell_count = ops.compute_max_true_count(is_candidate)
    _, candidates = ops.find_smallest(near_sides, cell_count)

    cell_size = max(map(len, cells))
    members = np.array([np.pad(c, (0, cell_size - len(c)), constant_values=-1) for c in cells])
    padding = np.append(np.zeros(points.shape[1]), PADDING_RANK)
    factors = np.vstack([_compute_rank_factors(points), padding])[members]
    products = apply_operator(
        "MatMul",
        ops.reshape(augmented, -1, 1, 1, augmented.width),
        apply_operator("Gather", ops.create_constant(factors.mT), candidates),
    )
    # The nominal width is the worst case, so that a batch is split into blocks.
    ranks = apply_operator("Flatten", products, width=members.size)
    _, positions = ops.find_smallest(ranks, create_integers([count]))
    indices = apply_operator("Flatten", ops.gather_rows(members, candidates))
    return ops.gather_columns(indices, positions)


def _split_cells(points: np.ndarray, indices: np.ndarray, min_size: int) -> list[np.ndarray]:
    """Split `indices` along the widest axis, into cells of `min_size` or slightly more points."""
    cell_count = len(indices) // min_size
    if cell_count < 2:
        return [indices]
    coordinates = points[indices]
    ordered = indices[coordinates[:, np.ptp(coordinates, axis=0).argmax()].argsort(stable=True)]
    halves = np.split(ordered, [len(indices) * (cell_count // 2) // cell_count])
    return [cell for half in halves for cell in _split_cells(points, half, min_size)]


def _compute_rank_factors(points: np.ndarray) -> np.ndarray:
    """Return rows whose product with (query, 1) is the squared distance, up to a constant."""
    return np.column_stack([-2 * points, np.vecdot(points, points)])


def _append_ones(x: Tensor) -> Tensor:
    return ops.concatenate([x, ops.fill_rows(x, np.ones(1))])
