"""Converts the Shapley values of a member's log odds to those of its calibrated probability."""

from dataclasses import dataclass

import numpy as np

ODDS_EPSILON = 1e-3  # keeps the log odds of a probability of 0 finite
QUADRATURE_POINTS = 3
RIDGE_PENALTY = 1e-3  # towards the identity, for a background of few rows


def to_log_odds(probabilities: np.ndarray) -> np.ndarray:
    return np.log(probabilities + ODDS_EPSILON) - np.log(1 - probabilities + ODDS_EPSILON)


@dataclass(frozen=True)
class ProbabilityLink:
    """The calibrated log odds are `weights` times (z, tanh(z / 2), 1), for the raw log odds z."""

    starts: np.ndarray  # z of each background row
    weights: list[float]

    @staticmethod
    def from_outputs(starts: np.ndarray, probabilities: np.ndarray) -> ProbabilityLink:
        basis = np.column_stack([starts, np.tanh(starts / 2), np.ones(len(starts))])
        gram = basis.T @ basis + RIDGE_PENALTY * np.eye(3)
        change = np.linalg.solve(gram, basis.T @ (to_log_odds(probabilities) - starts))
        return ProbabilityLink(starts, (change + [1, 0, 0]).tolist())

    def convert_values(self, differences: np.ndarray) -> np.ndarray:
        """`differences`, shape (row_count, background_count, player_count), add to `starts`.

        Owen's integral runs over the chance that each other player has joined. The sum of their
        differences is taken to be its mean, plus or minus one standard deviation.
        """
        differences = differences.astype(np.float32)
        others = differences.sum(2, keepdims=True) - differences
        spread = np.sqrt(np.abs(np.vecdot(differences, differences)[..., None] - differences**2))
        starts, values = self.starts.astype(np.float32)[:, None], np.zeros_like(differences)
        nodes, weights = np.array(np.polynomial.legendre.leggauss(QUADRATURE_POINTS)).tolist()
        for node, weight in zip(nodes, weights, strict=True):
            chance = (node + 1) / 2
            for sign in (-1, 1):
                absent = starts + chance * others + sign * (chance * (1 - chance)) ** 0.5 * spread
                step = self._apply_link(absent + differences) - self._apply_link(absent)
                values += weight / 4 * step
        return values.mean(1, dtype=float)

    def _apply_link(self, z: np.ndarray) -> np.ndarray:
        """Return the calibrated probability, minus one half."""
        slope, probability_weight, bias = self.weights
        return np.tanh((slope * z + probability_weight * np.tanh(z / 2) + bias) / 2) / 2
