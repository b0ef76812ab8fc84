"""Decision trees, and piecewise linear functions, by the operator `TreeEnsemble`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from evorun.export.onnx_export import tensors as ops
from evorun.export.onnx_export.tensors import Tensor, convert
from evorun.learners.forest import NUMERIC_SPLIT, ForestModel
from evorun.models.decision_trees import BoostedTrees, FlatTrees
from evorun.robust_statistics import get_quantile_window

# Values of the attribute `nodes_modes`.
BRANCH_LEQ = 0
BRANCH_MEMBER = 6


def sum_leaves(
    trees: FlatTrees,
    x: Tensor,
    targets: np.ndarray,
    missing_right: np.ndarray | None = None,
    left_sets: Mapping[int, np.ndarray] | None = None,
) -> Tensor:
    """Return a column per target, to which tree `t` adds its leaf if `targets[t]` is its index.

    `left_sets` holds the values that go left at each categorical split, in the order of the splits.
    """
    split_count = len(trees.children)
    # A tree without splits is written as one split whose two children are its leaf.
    is_leaf = trees.roots < 0
    roots = np.where(is_leaf, split_count + is_leaf.cumsum() - 1, trees.roots)
    children = np.vstack([trees.children, np.repeat(trees.roots[is_leaf, None], 2, 1)])
    padding = (0, int(is_leaf.sum()))
    missing_left = np.ones(split_count, int) if missing_right is None else 1 - missing_right
    modes = np.full(len(children), BRANCH_LEQ, np.uint8)
    membership = {}
    if left_sets:
        modes[list(left_sets)] = BRANCH_MEMBER
        # A set must not be empty, and no code is -1.
        sets = [np.append(codes if len(codes) else -1, np.nan) for codes in left_sets.values()]
        membership["membership_values"] = np.concatenate(sets)
    indices = np.where(children < 0, ~children, children)
    width = int(targets.max()) + 1
    attributes = {
        "n_targets": width,
        "tree_roots": roots.tolist(),
        "nodes_modes": modes,
        "nodes_featureids": np.pad(trees.feature, padding).tolist(),
        "nodes_splits": np.pad(trees.threshold, padding).astype(float),
        "nodes_missing_value_tracks_true": np.pad(missing_left, padding).tolist(),
        "nodes_truenodeids": indices[:, 0].tolist(),
        "nodes_falsenodeids": indices[:, 1].tolist(),
        "nodes_trueleafs": (children[:, 0] < 0).astype(int).tolist(),
        "nodes_falseleafs": (children[:, 1] < 0).astype(int).tolist(),
        "leaf_targetids": targets[_find_leaf_trees(trees)].tolist(),
        "leaf_weights": trees.leaves.astype(float),
    }
    return Tensor("TreeEnsemble", (x,), attributes | membership, width)


def _find_leaf_trees(trees: FlatTrees) -> np.ndarray:
    """Return the index of each leaf's tree."""
    leaf_trees = np.zeros(len(trees.leaves), int)
    nodes, owners = trees.roots, np.arange(len(trees.roots))
    while len(nodes):
        is_leaf = nodes < 0
        leaf_trees[~nodes[is_leaf]] = owners[is_leaf]
        nodes, owners = trees.children[nodes[~is_leaf]].ravel(), owners[~is_leaf].repeat(2)
    return leaf_trees


@convert.register
def convert_boosted_trees(trees: BoostedTrees, x: Tensor) -> Tensor:
    octets = np.ascontiguousarray(trees.left_codes, "<u4").view(np.uint8)
    codes = map(np.flatnonzero, np.unpackbits(octets, axis=1, bitorder="little"))
    left_sets = dict(zip(np.flatnonzero(trees.categorical).tolist(), codes, strict=True))
    targets = np.arange(len(trees.roots)) % trees.output_count
    return sum_leaves(trees, x, targets, trees.missing_right | trees.categorical, left_sets)


@convert.register
def convert_forest(forest: ForestModel, x: Tensor) -> Tensor:
    x, left_sets = _encode_categories(forest, ops.round_to_float32(x))
    tree_count, output_count = len(forest.roots), forest.leaves.shape[1]

    def evaluate_trees(leaves: np.ndarray, targets: np.ndarray) -> Tensor:
        trees = replace(forest, leaves=leaves)
        return sum_leaves(trees, x, targets, forest.missing_right, left_sets)

    if forest.quantile is not None:
        window = get_quantile_window(forest.quantile)
        values = evaluate_trees(forest.leaves[:, 0], np.arange(tree_count))
        ordered, _ = ops.find_smallest(values, ops.create_integers([tree_count]))
        weights = np.diff(np.clip(np.arange(tree_count + 1) / tree_count, *window))
        return ordered @ (weights[:, None] / weights.sum())
    if output_count == 1:
        return evaluate_trees(forest.leaves[:, 0], np.zeros(tree_count, int)) / tree_count
    # A leaf of `TreeEnsemble` holds one number, so it holds the index of its class frequencies.
    frequencies, leaf_indices = np.unique(forest.leaves, axis=0, return_inverse=True)
    indices = ops.cast(evaluate_trees(leaf_indices, np.arange(tree_count)), np.int64)
    leaves = ops.gather_rows(frequencies.astype(float), indices)
    return ops.reduce_axis(leaves, 1) / tree_count


def _encode_categories(forest: ForestModel, x: Tensor) -> tuple[Tensor, dict[int, np.ndarray]]:
    """Return `x` with the forest's own codes, and those that go left at each categorical split."""
    if (splits := forest.categorical) is None:
        return x, {}
    columns = [ops.select_columns(x, [index]) for index in range(x.width)]
    codes = {}
    for feature in splits.features:
        keys = feature.categories.astype(float)
        codes[feature.index] = np.arange(len(keys), dtype=np.uint32)
        values = codes[feature.index].astype(float)
        columns[feature.index] = ops.map_values(columns[feature.index], keys, values, np.nan)
    left_sets = {}
    for split in np.flatnonzero(splits.kinds != NUMERIC_SPLIT).tolist():
        candidates = codes[forest.feature[split]]
        left_sets[split] = candidates[splits.route_left(np.array([split]), candidates)]
    return ops.concatenate(columns), left_sets


def interpolate(x: Tensor, curves: Sequence[tuple[np.ndarray, np.ndarray]]) -> Tensor:
    """Return `np.interp(x[:, i], *curves[i])` for each column. NaN stays NaN."""
    edges = [
        np.nextafter(knots.astype(float), -np.inf) for knots, _ in curves
    ]  # closed on the left
    indices = ops.cast(find_intervals(x, edges), np.int64)
    segments = []
    for knots, values in curves:
        steps = np.diff(knots)
        slopes = np.diff(values) / np.where(steps > 0, steps, 1)
        segments.append([[knots[0], *knots], [values[0], *values], [0, *slopes, 0]])
    start, value, slope = (
        ops.gather_rows(row, indices) for row in np.hstack(segments, dtype=float)
    )
    return (x - start) * slope + value


def find_intervals(x: Tensor, edge_arrays: Sequence[np.ndarray]) -> Tensor:
    """Return `edges.searchsorted` of each column, plus the earlier columns' count of intervals."""
    children: list[list[int]] = []
    features: list[int] = []
    thresholds: list[float] = []

    def add_subtree(feature: int, edges: np.ndarray, first_leaf: int) -> int:
        if not len(edges):
            return ~first_leaf
        middle, split = len(edges) // 2, len(children)
        children.append([])
        features.append(feature)
        thresholds.append(edges[middle])
        left = add_subtree(feature, edges[:middle], first_leaf)
        children[split] = [left, add_subtree(feature, edges[middle + 1 :], first_leaf + middle + 1)]
        return split

    starts = np.cumsum([0, *(len(edges) + 1 for edges in edge_arrays)]).tolist()
    roots = [add_subtree(index, edges, starts[index]) for index, edges in enumerate(edge_arrays)]
    trees = FlatTrees(
        roots=np.array(roots),
        children=np.array(children, int).reshape(-1, 2),
        feature=np.array(features, int),
        threshold=np.array(thresholds),
        leaves=np.arange(starts[-1]),
    )
    return sum_leaves(trees, x, np.arange(len(roots)))


def average_quantiles(values: Tensor, weights: Tensor, window: tuple[float, float]) -> Tensor:
    """Return each row's weighted quantile function averaged over `window`, shape (row_count, 1)."""
    ordered, order = ops.find_smallest(values, ops.apply_operator("Shape", values, start=1))
    fractions = ops.normalize_rows(ops.gather_columns(weights, order))
    cumulative = ops.apply_operator("CumSum", fractions, ops.create_integers(1))
    overlap = ops.clip(cumulative, *window) - ops.clip(cumulative - fractions, *window)
    return ops.reduce_columns(overlap * ordered) / ops.reduce_columns(overlap)
