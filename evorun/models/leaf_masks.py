"""Batch prediction of small trees by bit masks, after QuickScorer (Lucchese et al., 2015).

A tree's leaves are numbered from left to right. A split that a row fails, so that it would go
right, clears the bits of its left subtree, and the lowest remaining bit is the row's leaf. One
table row per feature value holds the combined masks of all trees, so no tree is traversed.
"""

from dataclasses import dataclass
from functools import reduce
from operator import iand

import numpy as np

MAX_LEAVES = 64  # the bits of the widest integer
MIN_MASK_ROWS = 250  # for fewer, building the tables takes longer than a traversal
MAX_MASK_BYTES = 800  # per row and tree, over all features; more is slower than a traversal
MAX_TABLE_BYTES = 2**26  # over all features
BLOCK_TREES = 256
BLOCK_BYTES = 2**18  # of masks, which then fit in the CPU's cache


@dataclass(frozen=True)
class LeafMasks:
    tree_indices: np.ndarray  # of each split
    masks: np.ndarray  # of each split: the leaves that remain if a row goes right
    leaf_values: np.ndarray  # shape (tree_count, max leaf count), from left to right

    @staticmethod
    def from_trees(roots: np.ndarray, children: np.ndarray, leaves: np.ndarray) -> LeafMasks | None:
        """Return None if a tree has over `MAX_LEAVES` leaves. Node codes are as in `FlatTrees`."""
        node_count = len(children) + len(leaves)  # a leaf's negative code indexes from the end
        if (np.bincount(np.append(roots, children) % node_count, minlength=node_count) != 1).any():
            return None
        levels = [roots[roots >= 0]]
        while len(levels[-1]):
            nodes = children[levels[-1]].ravel()
            levels.append(nodes[nodes >= 0])
        sizes = np.ones(node_count, int)
        for splits in reversed(levels):
            sizes[splits] = sizes[children[splits]].sum(1)
        if (leaf_count := sizes.max()) > MAX_LEAVES:
            return None
        starts, trees = np.zeros((2, node_count), int)
        trees[roots] = np.arange(len(roots))
        for splits in levels:
            left, right = children[splits].T
            starts[left], starts[right] = starts[splits], starts[splits] + sizes[left]
            trees[left] = trees[right] = trees[splits]
        leaf_codes, left = ~np.arange(len(leaves)), children[:, 0]
        values = np.zeros((len(roots), leaf_count))
        values[trees[leaf_codes], starts[leaf_codes]] = leaves
        dtype = np.min_scalar_type(2 ** int(leaf_count) - 1)
        masks = ~(((1 << sizes[left].astype(dtype)) - 1) << starts[left].astype(dtype))
        return LeafMasks(trees[: len(children)], masks, values)

    def build_threshold_table(
        self, splits: np.ndarray, threshold: np.ndarray, missing_right: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the masks by code and tree, and the edges between codes. NaN has the last code."""
        edges, ranks = np.unique(threshold, return_inverse=True)
        table = self._create_table(len(edges) + 2)
        trees, masks = self.tree_indices[splits], self.masks[splits]
        np.bitwise_and.at(table[-1], trees[missing_right], masks[missing_right])
        np.bitwise_and.at(table.reshape(-1), (ranks + 1) * table.shape[1] + trees, masks)
        for previous, row in zip(table[:-2], table[1:-1], strict=True):
            row &= previous
        return table, edges

    def build_category_table(self, splits: np.ndarray, goes_right: np.ndarray) -> np.ndarray:
        """Return the masks by code and tree. `goes_right` has shape (split_count, code_count)."""
        table = np.ascontiguousarray(self._create_table(goes_right.shape[1]).T)
        order = np.argsort(self.tree_indices[splits], kind="stable")
        trees, cleared = self.tree_indices[splits[order]], ~self.masks[splits[order], None]
        ranks = np.arange(len(trees)) - trees.searchsorted(trees)
        for rank in range(ranks.max() + 1):  # one split per tree; `reduceat` is far slower
            selected = np.flatnonzero(ranks == rank)
            table[trees[selected]] &= ~(cleared[selected] * goes_right[order[selected]])
        return np.ascontiguousarray(table.T)

    def sum_leaves(self, tables: list[tuple[np.ndarray, np.ndarray]], width: int) -> np.ndarray:
        """Return shape (row_count, width), from each feature's table and the rows' codes in it.

        Tree `t` adds to column `t % width`.
        """
        tree_count, leaf_count = self.leaf_values.shape
        total = np.zeros((len(tables[0][1]), width))
        block_trees = width * max(1, BLOCK_TREES // width)
        block_rows = BLOCK_BYTES // (block_trees * self.masks.itemsize)
        for first in range(0, tree_count, block_trees):
            trees = slice(first, first + block_trees)
            blocks = [(np.ascontiguousarray(table[:, trees]), codes) for table, codes in tables]
            offsets = np.arange(tree_count)[trees] * leaf_count - 1
            for start in range(0, len(total), block_rows):
                rows = slice(start, start + block_rows)
                masks = reduce(iand, (table.take(codes[rows], 0) for table, codes in blocks))
                masks ^= masks - 1  # the lowest bit, and all below it
                values = self.leaf_values.take(np.bitwise_count(masks) + offsets)
                total[rows] += values.reshape(len(values), -1, width).sum(1)
        return total

    def _create_table(self, code_count: int) -> np.ndarray:
        return ~np.zeros((code_count, len(self.leaf_values)), self.masks.dtype)
