"""Target encoding: a category with many levels as the shrunken mean target of each level."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from annotated_types import Ge

from evorun.field_annotations import Array

PRIOR_WEIGHT_RANGE = (0.1, 50.0)  # in rows; the estimate is unreliable at both extremes
MAX_ENCODED_CLASSES = 8  # the most frequent classes get one column each


@dataclass(frozen=True)
class TargetEncoder:
    feature: Annotated[int, Ge(0)]
    means: Annotated[np.ndarray, Array(float, "levels outputs")]  # minus the overall mean

    def transform(self, x: np.ndarray) -> np.ndarray:
        """Return each row's level means. A missing or unknown level gets 0, the overall mean."""
        codes = x[:, self.feature]
        known = ~np.isnan(codes)
        return np.where(known[:, None], self.means[np.where(known, codes, 0).astype(int)], 0)


def center_targets(targets: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Return centered `targets` without the redundant column of two classes, or rare classes."""
    means = np.average(targets, 0, weight)
    kept = np.argsort(-means, kind="stable")[: 1 if len(means) == 2 else MAX_ENCODED_CLASSES]
    return (targets - means)[:, kept]


@dataclass(frozen=True)
class LevelStatistics:
    """Weighted sums of centered targets per level."""

    sizes: np.ndarray  # the total weight of each level
    sums: np.ndarray  # shape (level_count, output_count)
    squares: float  # over all levels and outputs

    @staticmethod
    def from_codes(
        codes: np.ndarray, level_count: int, targets: np.ndarray, weight: np.ndarray
    ) -> LevelStatistics:
        weight = np.where(np.isnan(codes), 0, weight)
        codes = np.nan_to_num(codes).astype(int)
        sizes = np.bincount(codes, weight, level_count)
        sums = [np.bincount(codes, weight * column, level_count) for column in targets.T]
        return LevelStatistics(sizes, np.column_stack(sums), (weight @ targets**2).sum())

    def estimate_prior_weight(self) -> float:
        """Return the overall mean's weight in rows: within-level over between-level variance.

        These are the ANOVA estimates of a one-way random effects model.
        """
        seen = self.sizes > 0
        total_weight = self.sizes.sum()
        level_count = seen.sum()
        if level_count < 2 or total_weight <= level_count:
            return PRIOR_WEIGHT_RANGE[1]
        explained = (self.sums[seen] ** 2 / self.sizes[seen, None]).sum()
        within = (self.squares - explained) / (total_weight - level_count)
        effective_weight = total_weight - self.sizes @ self.sizes / total_weight
        between = (explained - (level_count - 1) * within) / effective_weight
        return float(np.clip(within / between if between > 0 else np.inf, *PRIOR_WEIGHT_RANGE))

    def compute_means(self, prior_weight: float) -> np.ndarray:
        return self.sums / (self.sizes[:, None] + prior_weight)


def cross_fit_means(
    codes: np.ndarray, level_count: int, targets: np.ndarray, weight: np.ndarray, folds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the shrunken means per level, and the out-of-fold means per row.

    Means that include a row's own target would leak it into a model that is trained on them.
    """
    statistics = LevelStatistics.from_codes(codes, level_count, targets, weight)
    prior_weight = statistics.estimate_prior_weight()
    out_of_fold = np.zeros(targets.shape)
    for fold in np.unique(folds):
        in_fold = folds == fold
        others = LevelStatistics.from_codes(codes, level_count, targets, weight * ~in_fold)
        encoder = TargetEncoder(0, others.compute_means(prior_weight))
        out_of_fold[in_fold] = encoder.transform(codes[in_fold, None])
    return statistics.compute_means(prior_weight), out_of_fold
