"""Shapley values of a function of encoded rows, relative to background rows.

A player is a set of features that change together. A coalition's payoff is the mean output when its
players take the explained row's values and the others take a background row's.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from evorun.data.schema.feature_schema import BATCH_CELLS

BACKGROUND_ROWS = 32
TOP_PLAYER_COUNT = 48  # per row, that remain separate in a screened game
MIN_PERMUTATION_PAIRS = 8  # per row, however expensive the function is


@dataclass(frozen=True)
class ShapleyGame:
    """Exact if `max_evaluations` covers every coalition, and sampled otherwise.

    Sampling uses antithetic permutations, which are exact up to pairwise interactions and always
    sum to the output (Mitchell et al., "Sampling Permutations for Shapley Value Estimation", 2022).
    All rows share the permutations.
    """

    function: Callable[[np.ndarray], np.ndarray]  # returns shape (row_count, output_count)
    background: np.ndarray  # from `select_representatives`, so any prefix is representative
    player_indices: np.ndarray  # per feature; -1 if the function ignores it
    max_evaluations: int  # per row
    min_pair_count: int = MIN_PERMUTATION_PAIRS
    seed: int | tuple[int, ...] = 0

    @cached_property
    def player_count(self) -> int:
        return int(self.player_indices.max()) + 1

    @cached_property
    def is_exact(self) -> bool:
        evaluation_count = len(self.background) * 2**self.player_count
        return evaluation_count <= self.max_evaluations or self.player_count < 2

    @cached_property
    def base(self) -> np.ndarray:
        """The mean output on the background rows in use."""
        starts = self.background if self.is_exact else self.background[self._permutations[0]]
        return self.function(starts).mean(0)

    def compute_values(self, x: np.ndarray, output_indices: np.ndarray) -> np.ndarray:
        """Return shape (row_count, player_count). `output_indices` selects each row's output."""
        payoffs = self._compute_payoffs(x, output_indices)
        if self.is_exact:
            by_coalition = payoffs.reshape(len(x), 2**self.player_count, len(self.background))
            return by_coalition.mean(2) @ _compute_coalition_weights(self.player_count)
        ranks = self._permutations[1]
        steps = np.diff(payoffs.reshape(len(x), len(ranks), self.player_count + 1))
        return np.take_along_axis(steps, ranks[None], 2).mean(1)

    @cached_property
    def _permutations(self) -> tuple[np.ndarray, np.ndarray]:
        """Per permutation: its background row, and the step at which each player joins."""
        background_count = len(self.background)
        pair_count = max(self.min_pair_count, self.max_evaluations // (2 * self.player_count + 2))
        if pair_count > background_count:
            pair_count -= pair_count % background_count  # equal weights for the background rows
        ranks = np.random.default_rng(self.seed).random((pair_count, self.player_count)).argsort(1)
        starts = np.tile(np.arange(pair_count) % background_count, 2)
        return starts, np.vstack([ranks, self.player_count - 1 - ranks])

    @cached_property
    def _mixtures(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Per mixed row: background index, permutation index and step; then the feature ranks.

        A feature takes the explained row's value once the step exceeds its rank.
        """
        if self.is_exact:
            ranks = 1 - _enumerate_coalitions(self.player_count)
            order, start = np.indices((len(ranks), len(self.background))).reshape(2, -1)
            step = np.ones_like(order)
        else:
            starts, ranks = self._permutations
            order, step = np.indices((len(ranks), self.player_count + 1)).reshape(2, -1)
            start = starts[order]
        return start, order, step, np.pad(ranks, ((0, 0), (0, 1)))[:, self.player_indices]

    def _compute_payoffs(self, x: np.ndarray, output_indices: np.ndarray) -> np.ndarray:
        """Return the output for every mixture of every row, flattened."""
        start, order, step, ranks = self._mixtures
        payoffs = np.empty(len(x) * len(start))
        batch_size = 1 + BATCH_CELLS // x.shape[1]
        for first in range(0, len(payoffs), batch_size):
            indices = np.arange(first, min(first + batch_size, len(payoffs)))
            row, mixture = np.divmod(indices, len(start))
            joined = ranks[order[mixture]] < step[mixture, None]
            mixed = np.where(joined, x[row], self.background[start[mixture]])
            payoffs[indices] = self.function(mixed)[np.arange(len(row)), output_indices[row]]
        return payoffs


def _enumerate_coalitions(player_count: int) -> np.ndarray:
    """Return a membership matrix of shape (2**player_count, player_count)."""
    return np.arange(2**player_count)[:, None] >> np.arange(player_count) & 1


def _compute_coalition_weights(player_count: int) -> np.ndarray:
    """Return the coefficient of each coalition's payoff in each player's Shapley value."""
    members = _enumerate_coalitions(player_count)
    counts = [player_count * math.comb(player_count - 1, size) for size in range(player_count)]
    return (2 * members - 1) / np.array(counts)[members.sum(1, keepdims=True) - members]


def select_representatives(
    x: np.ndarray, output: np.ndarray, reference_output: np.ndarray
) -> np.ndarray:
    """Return indices of rows whose means match those of `x` and `reference_output`.

    Selection is greedy (kernel herding), so every prefix is representative too.
    """
    filled = np.nan_to_num(x.astype(float))
    quartiles = np.sort(filled, 0)[np.arange(1, 4) * len(x) // 4]
    indicators = [np.isnan(x), *(filled > quartile for quartile in quartiles)]
    features = np.hstack([_standardize_columns(filled, filled), *indicators])
    # The output weighs as much as all the features together, since its mean becomes the base.
    weight = np.sqrt(x.shape[1] / output.shape[1])
    scaled_output = weight * _standardize_columns(output, reference_output)
    moments = np.hstack([features - features.mean(0), scaled_output])
    distance = (moments**2).sum(1)  # squared norm of the selected rows' sum if this row were added
    selected = []
    for _ in range(min(BACKGROUND_ROWS, len(x))):
        selected.append(best := int(distance.argmin()))
        distance += moments @ (2 * moments[best])
        distance[best] = np.inf
    return np.array(selected)


def _standardize_columns(values: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Standardize `values` by the mean and standard deviation of `reference`."""
    magnitude = np.abs(reference).max(0)  # divided out first, so that squares do not overflow
    magnitude = np.where(magnitude > 0, magnitude, 1)
    scaled = reference / magnitude
    deviation = scaled.std(0)
    return (values / magnitude - scaled.mean(0)) / np.where(deviation > 0, deviation, 1)


@dataclass(frozen=True)
class ScreenedShapleyGame:
    """Approximates a game of many players by screening each row's single-player effects.

    The top players stay separate and the rest are merged into one, whose value is divided in
    proportion to their single effects. The values still sum to the output.
    """

    full_game: ShapleyGame

    @cached_property
    def base(self) -> np.ndarray:
        return self._reference_game.base

    def compute_values(self, x: np.ndarray, output_indices: np.ndarray) -> np.ndarray:
        values = list(map(self._compute_row_values, x, output_indices, strict=True))
        return np.reshape(values, (len(x), self.full_game.player_count))

    def _compute_row_values(self, row: np.ndarray, output_index: int) -> np.ndarray:
        values = self._compute_single_effects(row, output_index)
        order = np.argsort(-np.abs(values), kind="stable")
        top_players = np.sort(order[:TOP_PLAYER_COUNT])
        others = order[TOP_PLAYER_COUNT:]
        game = self._create_reduced_game(top_players)
        reduced_values = game.compute_values(row[None], np.array([output_index]))[0]
        values[top_players] = reduced_values[:-1]
        weights = np.abs(values[others]) if values[others].any() else np.ones(len(others))
        values[others] += (reduced_values[-1] - values[others].sum()) * weights / weights.sum()
        return values

    def _compute_single_effects(self, row: np.ndarray, output_index: int) -> np.ndarray:
        game = self.full_game
        players = np.arange(game.player_count)[:, None]
        outputs = [
            game.function(np.where(game.player_indices == batch, self._median_row, row))
            for batch in np.array_split(players, 1 + len(players) * len(row) // BATCH_CELLS)
        ]
        return (game.function(row[None]) - np.concatenate(outputs))[:, output_index]

    @cached_property
    def _median_row(self) -> np.ndarray:
        """Each player's features, from the background row at the median of its first feature."""
        background, players = self.full_game.background, self.full_game.player_indices
        middle = np.argsort(background, 0, kind="stable")[len(background) // 2]
        _, first, player = np.unique(players, return_index=True, return_inverse=True)
        return background[middle[first][player], np.arange(background.shape[1])]

    def _create_reduced_game(self, top_players: np.ndarray) -> ShapleyGame:
        reduced_indices = np.full(self.full_game.player_count, len(top_players))
        reduced_indices[top_players] = np.arange(len(top_players))
        players = self.full_game.player_indices
        players = np.where(players < 0, -1, reduced_indices[players])
        return replace(self.full_game, player_indices=players)

    @cached_property
    def _reference_game(self) -> ShapleyGame:
        """Any reduced game: all have the same permutations, and so the same base."""
        return self._create_reduced_game(np.arange(TOP_PLAYER_COUNT))
