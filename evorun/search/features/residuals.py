"""Tests of a candidate feature against the residuals of a model's out-of-fold predictions.

Rows are ordered so that the first `search_count` guide evolution, and the rest only confirm its
results. Arrays have shape (output_count, row_count), or cover only the first rows.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

# A histogram's bins start at these quantiles. Trees underfit the tails most, so those are narrow.
BIN_QUANTILES = np.array([0, 1, 3, 6, 11, 18, 27, 38, 50, 62, 73, 82, 89, 94, 97, 99]) / 100
COARSE_BINS = [0, 3, 6, 8, 10, 13]  # the first fine bin of each coarse bin
BIN_PRIOR_ROWS = 10  # shrinks a bin's Newton step
ODDS_EPSILON = 0.02  # added to a feature's class frequency, which is often 0
MIN_PROBABILITY = 1e-6
STEP_FACTORS = (0.25, 0.5, 1.0)  # of the Newton step, for the line search
TINY = 1e-30


class Confirmation(NamedTuple):
    residuals: Residuals  # after the feature's correction
    z_score: float  # of that correction on the confirmation rows
    loss_decrease: float  # on the confirmation rows


@dataclass(frozen=True)
class Residuals:
    """The error is the log loss of `scores` as logits, or else their squared error."""

    scores: np.ndarray  # of the encoded classes, relative to all others; or the predictions
    targets: np.ndarray
    weight: np.ndarray
    groups: np.ndarray  # codes of rows whose errors are not independent
    search_count: int
    is_classification: bool

    @staticmethod
    def convert_probabilities(probabilities: np.ndarray) -> np.ndarray:
        """Return the `scores` for the probabilities of the encoded classes."""
        probabilities = np.maximum(probabilities.astype(float), MIN_PROBABILITY)
        return np.log(probabilities / np.maximum(1 - probabilities.sum(0), MIN_PROBABILITY))

    @cached_property
    def _log_normalizer(self) -> np.ndarray:
        maximum = np.maximum(self.scores.max(0), 0)
        return maximum + np.log(np.exp(self.scores - maximum).sum(0) + np.exp(-maximum))

    @cached_property
    def outputs(self) -> np.ndarray:
        return np.exp(self.scores - self._log_normalizer) if self.is_classification else self.scores

    @cached_property
    def losses(self) -> np.ndarray:
        if self.is_classification:
            return self.weight * (self._log_normalizer - (self.scores * self.targets).sum(0))
        return self.weight * (self.targets - self.scores)[0] ** 2 / 2

    @cached_property
    def errors(self) -> np.ndarray:
        """The negative gradient of `losses`."""
        return self.weight * (self.targets - self.outputs)

    @cached_property
    def hessian(self) -> np.ndarray:
        if self.is_classification:
            return self.weight * self.outputs * (1 - self.outputs)
        return self.weight[None]

    @cached_property
    def _linked_outputs(self) -> np.ndarray:
        return self._apply_link(self.outputs)

    @cached_property
    def _histogram_terms(self) -> np.ndarray:
        count = self.search_count
        return build_histogram_terms(
            self.errors[:, :count], (self.weight * self.hessian)[:, :count]
        )

    def _apply_link(self, values: np.ndarray) -> np.ndarray:
        if not self.is_classification:
            return values
        values = np.clip(values, 0, 1)
        return np.log((values + ODDS_EPSILON) / (1 - values + ODDS_EPSILON))

    def score_histograms(self, values: np.ndarray) -> np.ndarray:
        """Return, per row of `values`, the errors' chi-square over its bins in excess of chance."""
        return score_histograms(values, self._histogram_terms)

    def score_estimates(self, estimates: np.ndarray) -> float:
        """Return the signed, squared z-score of what `estimates` of the targets add."""
        row_count = min(estimates.shape[1], self.search_count)
        direction = self._compute_estimate_direction(estimates[:, :row_count])
        terms = np.einsum("or,or->r", direction, self.errors[:, :row_count])
        return float(terms.sum() * abs(terms.sum()) / (terms @ terms + TINY))

    def confirm_estimates(self, estimates: np.ndarray) -> Confirmation:
        """Two confirmation rows that are in each other's estimates add the same term twice."""
        result = self._confirm_direction(self._compute_estimate_direction(estimates))
        variance_ratio = 2 - self.search_count / len(self.weight)
        return result._replace(z_score=result.z_score / variance_ratio**0.5)

    def confirm_histogram(self, values: np.ndarray) -> Confirmation:
        """Test a step per bin of `values`, fitted on the search rows."""
        count = self.search_count
        edges = np.sort(values[:count])[(BIN_QUANTILES[1:] * count).astype(int)]
        fine = np.where(np.isnan(values), len(BIN_QUANTILES), edges.searchsorted(values, "right"))
        coarse = np.searchsorted([*COARSE_BINS[1:], len(BIN_QUANTILES)], fine, "right")
        direction = np.zeros_like(self.scores)
        for output, errors, hessian in zip(direction, self.errors, self.hessian, strict=True):
            errors, hessian = errors[:count] - errors[:count].mean(), hessian[:count]
            for bins in (fine, coarse):
                sums, sizes = (
                    np.bincount(bins[:count], w, bins.max() + 1) for w in (errors, hessian)
                )
                output += (sums / (sizes + BIN_PRIOR_ROWS * hessian.mean() + TINY))[bins]
        return self._confirm_direction(direction)

    def _compute_estimate_direction(self, estimates: np.ndarray) -> np.ndarray:
        """Return the part of `estimates` that is not a linear function of `outputs`."""
        row_count = estimates.shape[1]
        hessian = self.hessian[:, :row_count]
        fractions = hessian / (hessian.sum(1, keepdims=True) + TINY)
        new, current = (
            values - np.vecdot(values, fractions)[:, None]
            for values in (self._apply_link(estimates), self._linked_outputs[:, :row_count])
        )
        weighted = hessian * current
        return new - current * (np.vdot(weighted, new) / (np.vdot(weighted, current) + TINY))

    def _confirm_direction(self, direction: np.ndarray) -> Confirmation:
        """Fit the step on the confirmation rows: on the others, selection has inflated it."""
        rows = slice(self.search_count, None)
        terms = np.einsum("or,or->r", direction[:, rows], self.errors[:, rows])
        group_terms = np.bincount(self.groups[rows], terms)
        z_score = float(terms.sum() / np.sqrt(group_terms @ group_terms + TINY))
        if z_score <= 1:
            return Confirmation(self, z_score, 0.0)
        step = terms.sum() / ((self.hessian * direction**2)[:, rows].sum() + TINY)
        trials = [replace(self, scores=self.scores + f * step * direction) for f in STEP_FACTORS]
        best = min(trials, key=lambda trial: trial.losses[rows].sum())
        decrease = float((self.losses - best.losses)[rows].sum())
        # Fitting the step explains 1 of the squared z-score even without an effect.
        return Confirmation(best, z_score, decrease * (1 - z_score**-2))


def build_histogram_terms(errors: np.ndarray, relative_variances: np.ndarray) -> np.ndarray:
    """Return centered `errors`, then their variances, shape (row_count, 2 * output_count).

    A variance averages the observed square, which resists outliers, and the expected one, without
    which a bin that lacks a rare class would seem significant.
    """
    errors = errors - errors.mean(1, keepdims=True)
    errors /= errors.std() or 1
    variances = (errors**2 + relative_variances / (relative_variances.mean() or 1)) / 2
    return np.ascontiguousarray(np.vstack([errors, variances]).T, np.float32)


def score_histograms(values: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """Return a score per row of `values`, shape (candidate_count, row_count).

    Bins are ranges of ranks, so a score ignores the values' scale, and NaN sorts last.
    """
    starts = (BIN_QUANTILES * values.shape[1]).astype(int)
    fine = np.add.reduceat(terms.take(np.argsort(values, 1), 0), starts, 1)
    scores = []
    for totals in (fine, np.add.reduceat(fine, COARSE_BINS, 1)):
        sums, variances = np.split(totals, 2, 2)
        chi_square = (sums**2 / (variances + 1)).sum((1, 2))
        bin_count = sums[0].size
        scores.append(chi_square - bin_count - np.sqrt(bin_count))  # less its mean, and a margin
    return np.maximum(*scores)
