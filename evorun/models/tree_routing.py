"""The routing of a value at a split, for compiled kernels."""

import numpy as np

from evorun.models.decision_trees import TreeSum
from evorun.runtime.jit import compile_inline


def pack_splits(trees: TreeSum) -> tuple:
    """Return (children, feature, threshold, missing_right, set_indices, routes, code_count).

    `routes[get_route_index(...)]` is 1 for the right child. Types are fixed, to compile once.
    """
    routes = np.append([False, True], trees.right_codes)
    types = np.int32, np.int32, float, bool, np.int32, np.uint8
    pairs = zip((*trees[:5], routes), types, strict=True)
    arrays = (np.array(array, dtype, order="C") for array, dtype in pairs)
    return *arrays, trees.right_codes.shape[1]


@compile_inline
def get_route_index(
    value: float, threshold: float, missing_right: bool, set_index: int, code_count: int
) -> int:
    """Takes only scalars: numba's reference counting of an array argument costs 20 times more."""
    if set_index < 0:
        return int(missing_right if np.isnan(value) else value > threshold)
    return 2 + set_index * code_count + (int(min(value, code_count - 2)) + 1 if value >= 0 else 0)
