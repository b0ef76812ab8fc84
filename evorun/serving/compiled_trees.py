"""The ONNX operator `TreeEnsemble`, as a compiled kernel.

NumPy needs about ten calls per tree level, which is most of a graph's time for one row. A server
can afford to load numba at start-up, whereas `predict` cannot.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from evorun.export.onnx_export.trees import BRANCH_MEMBER
from evorun.models.decision_trees import TreeSum
from evorun.models.tree_routing import get_route_index, pack_splits
from evorun.runtime.jit import compile_kernel


class CompiledTrees:
    def __init__(self, attributes: Mapping[str, Any]) -> None:
        arrays = {name: np.asarray(value) for name, value in attributes.items()}
        indices = np.column_stack([arrays["nodes_truenodeids"], arrays["nodes_falsenodeids"]])
        is_leaf = np.column_stack([arrays["nodes_trueleafs"], arrays["nodes_falseleafs"]])
        is_set = arrays["nodes_modes"] == BRANCH_MEMBER
        trees = TreeSum(
            children=np.where(is_leaf, ~indices, indices),
            feature=arrays["nodes_featureids"],
            threshold=arrays["nodes_splits"],
            missing_right=arrays["nodes_missing_value_tracks_true"] == 0,
            set_indices=np.where(is_set, is_set.cumsum() - 1, -1),
            right_codes=_tabulate_sets(arrays.get("membership_values", np.empty(0))),
            roots=arrays["tree_roots"].astype(np.int32),
            leaves=arrays["leaf_weights"],
            dtype=float,
        )
        trees.right_codes[:, 0] = trees.missing_right[is_set]
        self.arrays = pack_splits(trees), trees.roots, trees.leaves, arrays["leaf_targetids"]
        self.target_count = attributes["n_targets"]
        self.min_column_count = trees.feature.max() + 1

    def __call__(self, x: np.ndarray) -> np.ndarray:
        if x.shape[1] < self.min_column_count:  # the kernel does not check bounds
            raise ValueError(f"the trees read {self.min_column_count} features, not {x.shape[1]}")
        sums = np.zeros((len(x), self.target_count))
        _add_leaves(*self.arrays, np.array(x, float, order="C"), sums)
        return sums


def _tabulate_sets(members: np.ndarray) -> np.ndarray:
    """Return `TreeSum.right_codes` for the codes that go left, with NaN after each set."""
    is_end = np.isnan(members)
    codes = members[~is_end].astype(int)
    right_codes = np.ones((is_end.sum(), codes.max(initial=0) + 3), bool)
    right_codes[is_end.cumsum()[~is_end], codes + 1] = False
    return right_codes


@compile_kernel
def _add_leaves(
    splits: tuple,
    roots: np.ndarray,
    leaves: np.ndarray,
    targets: np.ndarray,
    x: np.ndarray,
    sums: np.ndarray,
) -> None:
    children, feature, threshold, missing_right, set_indices, routes, code_count = splits
    for root in roots:
        for row in range(len(x)):
            node = root
            while node >= 0:
                index = get_route_index(
                    x[row, feature[node]],
                    threshold[node],
                    missing_right[node],
                    set_indices[node],
                    code_count,
                )
                node = children[node, routes[index]]
            sums[row, targets[~node]] += leaves[~node]
