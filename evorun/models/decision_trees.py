"""Decision trees as flat arrays, which are validated and evaluated with NumPy alone.

A node's code is its split index, or `~leaf_index` for a leaf. `children` holds the codes of each
split's left and right child. LightGBM aborts the process on corrupt model text, so evorun's own
models never pass it any.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Annotated, NamedTuple, Protocol, runtime_checkable

import numpy as np
from annotated_types import Ge

from evorun.field_annotations import Array, check_indices
from evorun.models.leaf_masks import MAX_MASK_BYTES, MAX_TABLE_BYTES, MIN_MASK_ROWS, LeafMasks

BLOCK_ROWS = 2000
BLOCK_PATHS = 30_000  # (row, tree) pairs traversed together; they fit in the CPU's cache
# The bits of a split's `decision_type`, from LightGBM's tree.h.
CATEGORICAL = 1
DEFAULT_LEFT = 2
MISSING_IS_NAN = 8  # without it, a missing value counts as 0

# Maps split indices, and the values of their features, to a mask of those that go right.
SplitRouter = Callable[[np.ndarray, np.ndarray], np.ndarray]


class TreeSum(NamedTuple):
    """Trees whose leaves add up to a score, in one layout for boosting and forests."""

    children: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray
    missing_right: np.ndarray
    set_indices: np.ndarray  # per split, its row of `right_codes`; -1 if it is numeric
    right_codes: np.ndarray  # shape (sets, codes + 2); the outer columns are for unknown codes
    roots: np.ndarray
    leaves: np.ndarray
    dtype: type  # in which features are compared


@runtime_checkable
class TreeEnsemble(Protocol):
    def get_tree_sum(self, output_index: int) -> TreeSum | None:
        """Return the trees of one output, or None if it does not increase with their sum."""


@dataclass(frozen=True)
class FlatTrees:
    roots: Annotated[np.ndarray, Array(int, "trees")]
    children: Annotated[np.ndarray, Array(int, "splits 2")]
    feature: Annotated[np.ndarray, Array(int, "splits")]
    threshold: Annotated[np.ndarray, Array(float, "splits")]
    leaves: np.ndarray

    def validate_fields(self) -> None:
        """Require children to follow their parents, so that every traversal terminates."""
        codes = np.append(self.roots, self.children).astype(np.int64) + len(self.leaves)
        check_indices(codes, len(self.leaves) + len(self.children), "a tree's node")
        is_forward = (self.children < 0) | (self.children > np.arange(len(self.children))[:, None])
        if not len(self.roots) or not is_forward.all():
            raise ValueError("a tree has a path that does not end")

    def sum_leaves(self, x: np.ndarray, roots: np.ndarray, route_right: SplitRouter) -> np.ndarray:
        """Return, for each row of `x`, the sum of the leaves that it reaches from `roots`."""
        leaves = self.leaves.reshape(len(self.leaves), -1)
        total = np.zeros((len(x), leaves.shape[1]))
        for rows, indices in self.find_leaves(x, roots, route_right):
            total[rows] += leaves.take(indices, 0).sum(0, dtype=float)
        return total

    def find_leaves(
        self, x: np.ndarray, roots: np.ndarray, route_right: SplitRouter
    ) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield a row slice and its leaf indices in consecutive trees, shape (trees, rows)."""
        flat_children = self.children.ravel()
        block_size = max(1, min(len(x), BLOCK_ROWS))
        trees_per_block = BLOCK_PATHS // block_size
        for start in range(0, len(x), block_size):
            rows = slice(start, start + block_size)
            values = x[rows].ravel()
            offsets = np.arange(0, len(values), x.shape[1])
            for first in range(0, len(roots), trees_per_block):
                block_roots = roots[first : first + trees_per_block]
                leaf_codes = np.repeat(block_roots, len(offsets)).astype(np.intp)
                active = np.flatnonzero(leaf_codes >= 0)
                nodes = leaf_codes[active]
                offset = np.tile(offsets, len(block_roots))[active]
                while len(nodes):
                    right = route_right(nodes, values.take(offset + self.feature.take(nodes)))
                    nodes = flat_children.take(2 * nodes + right).astype(np.intp)
                    is_leaf = nodes < 0
                    if is_leaf.any():
                        leaf_codes[active] = nodes
                        kept = np.flatnonzero(~is_leaf)
                        active, nodes = active.take(kept), nodes.take(kept)
                        offset = offset.take(kept)
                yield rows, ~leaf_codes.reshape(len(block_roots), len(offsets))


@dataclass(frozen=True)
class BoostedTrees(FlatTrees):
    """LightGBM's trees. Tree `t` adds to output `t % output_count`."""

    leaves: Annotated[np.ndarray, Array(float, "leaves")]
    output_count: Annotated[int, Ge(1)]
    missing_right: Annotated[np.ndarray, Array(bool, "splits")]
    categorical: Annotated[np.ndarray, Array(bool, "splits")]
    left_codes: Annotated[np.ndarray, Array(int, "sets words")]  # a bit set per categorical split

    @staticmethod
    def from_text(text: str) -> BoostedTrees:
        """Parse `Booster.model_to_string()`, without `zero_as_missing` or linear trees."""
        header_text, *blocks = re.split(r"\n(?=Tree=)", text.partition("\nend of trees")[0])
        header = _parse_fields(header_text)
        if header["tree_sizes"].split() != [str(len(block) + 1) for block in blocks]:
            raise ValueError("the boosted trees do not match the header's `tree_sizes`")
        trees = [_parse_fields(block) for block in blocks]

        def read_field(name: str, dtype: type) -> np.ndarray:
            return np.array(" ".join(tree[name] for tree in trees).split(), dtype)

        leaf_counts = read_field("num_leaves", int)
        leaves = read_field("leaf_value", float)
        if (leaf_counts < 1).any() or leaf_counts.sum() != len(leaves):
            raise ValueError("the boosted trees' leaves do not match their sizes")
        decision = read_field("decision_type", int)
        sides = np.column_stack([read_field("left_child", int), read_field("right_child", int)])
        roots, children = _renumber_nodes(leaf_counts, sides)
        threshold = read_field("threshold", float)
        default_right = decision & DEFAULT_LEFT == 0
        return BoostedTrees(
            output_count=int(header["num_tree_per_iteration"]),
            roots=roots,
            children=children,
            feature=read_field("split_feature", np.int32),
            threshold=threshold,
            missing_right=np.where(decision & MISSING_IS_NAN, default_right, threshold < 0),
            categorical=decision & CATEGORICAL > 0,
            left_codes=_parse_category_sets(trees),
            leaves=leaves,
        )

    def validate_fields(self) -> None:
        if len(self.roots) % self.output_count:
            raise ValueError("the boosted trees do not make whole rounds")
        if len(self.left_codes) != self.categorical.sum():
            raise ValueError("the categorical splits do not match their sets")
        super().validate_fields()

    def compute_scores(self, x: np.ndarray) -> np.ndarray:
        """Return the raw scores, shape (row_count, output_count)."""
        check_indices(self.feature, x.shape[1], "a tree's feature")
        if len(x) >= MIN_MASK_ROWS and (masks := self._leaf_masks):
            return masks.sum_leaves(list(self._iter_mask_codes(x)), self.output_count)
        route_right = partial(self._route_right, has_missing=bool(np.isnan(x).any()))
        roots = self.roots.reshape(-1, self.output_count).T
        return np.hstack([self.sum_leaves(x, output_roots, route_right) for output_roots in roots])

    def get_tree_sum(self) -> TreeSum:
        set_indices = np.where(self.categorical, self.categorical.cumsum() - 1, -1)
        splits = self.children, self.feature, self.threshold, self.missing_right, set_indices
        return TreeSum(*splits, self._right_codes, self.roots, self.leaves, float)

    def _route_right(self, splits: np.ndarray, values: np.ndarray, has_missing: bool) -> np.ndarray:
        right = values > self.threshold.take(splits)
        if has_missing:
            missing = np.flatnonzero(np.isnan(values))
            right[missing] = self.missing_right.take(splits.take(missing))
        if len(self.left_codes):
            octets, starts = self._padded_sets
            coded = np.flatnonzero(self.categorical.take(splits))
            codes = _clip_codes(values.take(coded), 32 * self.left_codes.shape[1])
            bits = octets.take(starts.take(splits.take(coded)) + (codes >> 3)) >> (codes & 7)
            right[coded] = bits & 1 == 0
        return right

    @cached_property
    def _leaf_masks(self) -> LeafMasks | None:
        """None if a traversal is faster, or if the tables would be too large."""
        masks = LeafMasks.from_trees(self.roots, self.children, self.leaves)
        if masks is None or not len(self.feature):
            return None
        feature_count = len(np.unique(2 * self.feature + self.categorical))
        code_count = len(np.unique(self.threshold[~self.categorical])) + 2 * feature_count
        for feature in np.unique(self.feature[self.categorical]):
            code_count += 32 * self._select_sets(feature).shape[1]
        sizes = masks.masks.itemsize * np.array([feature_count, code_count * len(self.roots)])
        return masks if (sizes <= (MAX_MASK_BYTES, MAX_TABLE_BYTES)).all() else None

    @cached_property
    def _mask_tables(self) -> list[tuple[int, np.ndarray, np.ndarray | None]]:
        """Each used feature's index, its table of masks and, if it is numeric, its edges."""
        masks, keys = self._leaf_masks, 2 * self.feature + self.categorical
        assert masks
        tables: list[tuple[int, np.ndarray, np.ndarray | None]] = []
        for key in np.unique(keys):
            splits = np.flatnonzero(keys == key)
            if key % 2:
                goes_right = _tabulate_right_codes(self._select_sets(key // 2))
                tables.append((key // 2, masks.build_category_table(splits, goes_right), None))
            else:
                rules = self.threshold[splits], self.missing_right[splits]
                tables.append((key // 2, *masks.build_threshold_table(splits, *rules)))
        return tables

    def _iter_mask_codes(self, x: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield each used feature's table of masks, and the rows' codes in it."""
        for feature, table, edges in self._mask_tables:
            column = x[:, feature]
            if edges is None:
                yield table, _clip_codes(column, len(table) - 2) + 1
            else:
                yield table, np.where(np.isnan(column), len(edges) + 1, edges.searchsorted(column))

    def _select_sets(self, feature: int) -> np.ndarray:
        """Return the rows of `left_codes` that split `feature`, without trailing zero words."""
        sets = self.left_codes[self.feature[self.categorical] == feature]
        return sets[:, : len(np.trim_zeros(sets.any(0), "b"))]

    @cached_property
    def _padded_sets(self) -> tuple[np.ndarray, np.ndarray]:
        """The sets' bytes, with a zero byte on each side, and each split's offset of code 0."""
        octets = np.pad(_view_octets(self.left_codes), ((0, 0), (1, 1)))
        return octets, (self.categorical.cumsum() - 1) * octets.shape[1] + 1

    @cached_property
    def _right_codes(self) -> np.ndarray:
        return _tabulate_right_codes(self.left_codes)


def _view_octets(sets: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(sets, "<u4").view(np.uint8)


def _clip_codes(values: np.ndarray, code_count: int) -> np.ndarray:
    """Return `values` as integers from -1, which includes NaN, to `code_count`."""
    return np.fmin(np.fmax(values, -1), code_count).astype(np.intp)


def _tabulate_right_codes(left_codes: np.ndarray) -> np.ndarray:
    """Return `TreeSum.right_codes`. The outer columns send missing and unknown codes right."""
    right = np.unpackbits(~_view_octets(left_codes), axis=1, bitorder="little").view(bool)
    return np.pad(right, ((0, 0), (1, 1)), constant_values=True)


def check_model_text(text: str) -> None:
    """Validate an external estimator's model text before LightGBM reads it."""
    header = _parse_fields(text.partition("\nTree=")[0])
    trees = BoostedTrees.from_text(text)
    if not 1 <= trees.output_count == int(header["num_class"]):
        raise ValueError("the boosted trees do not match the classes")
    trees.validate_fields()
    check_indices(trees.feature, int(header["max_feature_idx"]) + 1, "a tree's feature")


def _renumber_nodes(leaf_counts: np.ndarray, children: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return (roots, children) with per-tree node codes converted to global ones."""
    first_leaf = leaf_counts.cumsum() - leaf_counts
    first_split = first_leaf - np.arange(len(leaf_counts))
    tree = np.repeat(np.arange(len(leaf_counts)), leaf_counts - 1)[:, None]
    children = children + np.where(children < 0, -first_leaf[tree], first_split[tree])
    roots = np.where(leaf_counts > 1, first_split, ~first_leaf)
    return roots.astype(np.int32), children.astype(np.int32)


def _parse_category_sets(trees: list[dict[str, str]]) -> np.ndarray:
    sets = []
    for tree in trees:
        if tree["num_cat"] != "0":
            words = np.array(tree["cat_threshold"].split(), np.uint32)
            sets += np.split(words, np.array(tree["cat_boundaries"].split(), int)[1:-1])
    table = np.zeros((len(sets), max(map(len, sets), default=0)), np.uint32)
    for row, words in zip(table, sets, strict=True):
        row[: len(words)] = words
    return table


def _parse_fields(block: str) -> dict[str, str]:
    return dict(line.split("=", 1) for line in block.splitlines() if "=" in line)
