"""Exact interventional Shapley values of decision trees.

For one row and one background row, a leaf is reached by the coalitions that contain some players
and lack some others. That game has a closed form (Lundberg et al., "From local explanations to
global understanding with explainable AI for trees", 2020).
"""

import numpy as np

from evorun.models.decision_trees import TreeSum
from evorun.models.tree_routing import get_route_index, pack_splits
from evorun.runtime.jit import compile_kernel

ROW_SIDE, BACKGROUND_SIDE = 1, -1  # the row whose value a player has on the current path


class TreeShapley:
    """The values of `trees`, whose feature `i` belongs to the player `players[i]`."""

    def __init__(
        self, trees: TreeSum, players: np.ndarray, player_count: int, background: np.ndarray
    ) -> None:
        self.dtype = trees.dtype
        self.player_count = player_count
        self.background = self._cast_rows(background)
        arrays = trees.roots.astype(np.int32), trees.leaves.astype(float), players.astype(np.int32)
        self.arrays = (*pack_splits(trees), *arrays)

    def compute_values(self, x: np.ndarray, draw_count: int) -> tuple[np.ndarray, int]:
        """Return the values, shape (row_count, player_count), and the count of visited splits.

        Each tree uses the next `draw_count` background rows. With all of them, values are exact.
        """
        values = np.zeros((len(x), self.player_count))
        rows = self._cast_rows(x), self.background
        return values, _add_values(self.arrays, *rows, draw_count, values)

    def _cast_rows(self, x: np.ndarray) -> np.ndarray:
        return x.astype(self.dtype).astype(float, order="C")


@compile_kernel
def _add_values(
    arrays: tuple, x: np.ndarray, background: np.ndarray, draw_count: int, values: np.ndarray
) -> int:
    children, feature, threshold, missing_right, set_indices, routes, code_count = arrays[:7]
    roots, leaves, players = arrays[7:]

    def get_child(node: int, value: float) -> int:
        index = get_route_index(
            value, threshold[node], missing_right[node], set_indices[node], code_count
        )
        return children[node, routes[index]]

    size = values.shape[1] + 1
    weights = np.zeros((size, size))  # [a, b] is (a - 1)! b! / (a + b)! / draw_count
    for a in range(1, size):
        weights[a, 0] = 1 / a / draw_count
        for b in range(1, size):
            weights[a, b] = weights[a, b - 1] * b / (a + b)
    sides = np.zeros(size, np.int64)
    path = np.zeros(size, np.int64)  # the players on which the two rows disagreed
    deferred = np.zeros(size, np.int64)  # per entry of `path`, the background row's child
    step_count = 0
    for draw in range(len(roots) * draw_count):
        root, reference = roots[draw // draw_count], draw % len(background)
        for row in range(len(x)):
            node, depth, present = root, 0, 0
            while True:
                while node >= 0:
                    step_count += 1
                    column = feature[node]
                    player = players[column]
                    other = get_child(node, background[reference, column])
                    node = other if sides[player] < 0 else get_child(node, x[row, column])
                    if node != other and sides[player] == 0:
                        path[depth], deferred[depth], sides[player] = player, other, ROW_SIDE
                        depth += 1
                        present += 1
                gain = leaves[~node] * weights[present, depth - present]
                loss = -leaves[~node] * weights[depth - present, present]
                for index in range(depth):
                    values[row, path[index]] += gain if sides[path[index]] == ROW_SIDE else loss
                while depth > 0 and sides[path[depth - 1]] == BACKGROUND_SIDE:
                    depth -= 1
                    sides[path[depth]] = 0
                if depth == 0:
                    break
                sides[path[depth - 1]] = BACKGROUND_SIDE
                present -= 1
                node = deferred[depth - 1]
    return step_count
