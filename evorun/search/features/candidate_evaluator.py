"""Computes candidate features on held-out rows, and counts the estimated seconds of that work."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from evorun.data.splits import RowSplit
from evorun.models.features.nodes import apply_operator
from evorun.search.features.aggregators import Aggregator
from evorun.search.features.definitions import (
    ARITHMETIC,
    KEY_SECONDS,
    NEIGHBOR_MEAN,
    TREE_SECONDS,
    Definition,
    Expression,
    estimate_query_seconds,
    list_columns,
)
from evorun.search.features.feature_table import FeatureTable
from evorun.search.features.residuals import (
    Confirmation,
    Residuals,
    build_histogram_terms,
    score_histograms,
)

MAX_SCORED_ROWS = 9000  # they resolve a gain of 0.2%
MAX_REFERENCE_ROWS = 24_000  # besides the scored rows
SEARCH_FRACTION = 0.6  # of the scored rows; the others confirm
MAX_COLUMNS = 48  # the most relevant ones; pairs of more could not be covered
RANKING_ROWS = 2000
UNIFORM_PRIOR = 0.4  # the probability of ignoring relevance, since an interaction may hide it
BATCH_CELLS = 200_000
# Subtracted from a fitness per column, and per nested operator, which has most ways to overfit.
COLUMN_PENALTY = 0.5
OPERATOR_PENALTY = 8.0

# Estimated seconds, like those of `definitions.py`.
CALL_SECONDS = 4e-5  # of a NumPy routine's fixed costs, per candidate and split
SORT_SECONDS = 1e-8  # per row of a histogram
OUTPUT_SECONDS = 4e-9  # per row and output of a histogram or an aggregation
CONFIRMATION_SECONDS = 5e-8  # per row and output


@dataclass
class FeatureCandidate:
    definition: Definition
    values: np.ndarray  # shape (output_count, row_count), for the first scored rows
    penalty: float
    is_total: bool = False  # one of few seeded sums, so it has no screening or operator penalty
    fitness: float = 0.0
    aggregator: Aggregator | None = None  # kept between the stages of screening


class CandidateEvaluator:
    def __init__(
        self,
        table: FeatureTable,
        folds: Sequence[RowSplit],
        predictions: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        validation = np.concatenate([indices for _, indices in folds])
        fold_indices = np.repeat(np.arange(len(folds)), [len(indices) for _, indices in folds])
        groups = table.splitter.groups
        order, search_count = _order_rows(
            validation if groups is None else groups[validation], fold_indices, rng
        )
        scored, self._fold_indices = validation[order], fold_indices[order]
        self._references = [training for training, _ in folds]
        if len(table.x) > MAX_SCORED_ROWS + MAX_REFERENCE_ROWS:
            kept = np.union1d(scored, rng.choice(len(table.x), MAX_REFERENCE_ROWS, replace=False))
            table, scored = table.select_rows(kept), kept.searchsorted(scored)
            self._references = [np.flatnonzero(np.isin(kept, rows)) for rows in self._references]
        self.table, self._rows = table, scored
        self.seconds = 0.0
        self._columns: dict[str, np.ndarray] = {}
        is_classification = table.target_data.loss.is_classification
        if is_classification:
            scores = Residuals.convert_probabilities(predictions[order].T[table.encoded_classes])
        else:
            scores = table.transform_numbers(predictions[order].T)
        groups = table.splitter.groups
        self.base_residuals = Residuals(
            np.ascontiguousarray(scores),
            table.targets.take(scored, 1),
            table.weight[scored],
            np.unique(scored if groups is None else groups[scored], return_inverse=True)[1],
            search_count,
            is_classification,
        )
        self._target_means = (table.targets @ table.weight / len(table.x))[:, None]

    def compute_column_priors(self) -> dict[str, float]:
        """Return a descending weight for the columns on which the predictions depend most."""
        count = min(RANKING_ROWS, self.base_residuals.search_count)
        outputs = self.base_residuals.outputs[:, :count]
        terms = build_histogram_terms(outputs, np.ones_like(outputs))
        names, indices = zip(*self.table.column_indices.items(), strict=True)
        columns = self.table.x[np.ix_(self._rows[:count], indices)].T
        batches = np.array_split(columns, 1 + min(len(columns) - 1, columns.size // BATCH_CELLS))
        scores = np.concatenate([score_histograms(batch.copy(), terms) for batch in batches])
        self.seconds += columns.size * (SORT_SECONDS + OUTPUT_SECONDS * len(outputs))
        best = np.argsort(-scores, kind="stable")[:MAX_COLUMNS]
        relevance = np.sqrt(np.maximum(scores[best], 1), dtype=float)
        priors = (1 - UNIFORM_PRIOR) * relevance / relevance.sum() + UNIFORM_PRIOR / len(best)
        return {names[index]: prior for index, prior in zip(best, priors.tolist(), strict=True)}

    def create_candidate(self, definition: Definition, is_total: bool = False) -> FeatureCandidate:
        output_count = len(self.table.targets) if definition.uses_target else 1
        column_count = len(list_columns(definition))
        nested_count = 0 if is_total else column_count - len(definition.inputs)
        penalty = COLUMN_PENALTY * column_count + OPERATOR_PENALTY * nested_count
        return FeatureCandidate(definition, np.empty((output_count, 0)), penalty, is_total)

    def score_candidates(
        self, candidates: Sequence[FeatureCandidate], residuals: Residuals, row_count: int
    ) -> None:
        """Set each candidate's `fitness`, from the first `row_count` rows."""
        output_count, histograms = len(residuals.scores), []
        for candidate in candidates:
            self._extend_values(candidate, row_count)
            self.seconds += row_count * (SORT_SECONDS + OUTPUT_SECONDS * output_count)
            if candidate.definition.uses_target:
                candidate.fitness = residuals.score_estimates(candidate.values[:, :row_count])
                self.seconds += CALL_SECONDS + 2 * OUTPUT_SECONDS * row_count * output_count
            else:
                histograms.append(candidate)
        batch_size = max(1, BATCH_CELLS // (row_count * output_count))
        for start in range(0, len(histograms), batch_size):
            batch = histograms[start : start + batch_size]
            values = np.array([candidate.values[0, :row_count] for candidate in batch])
            values[np.isnan(values)] = np.inf  # NumPy sorts NaN without SIMD
            for candidate, score in zip(batch, residuals.score_histograms(values), strict=True):
                candidate.fitness = float(score)
        for candidate in candidates:
            candidate.fitness -= candidate.penalty

    def confirm_candidate(self, candidate: FeatureCandidate, residuals: Residuals) -> Confirmation:
        self._extend_values(candidate, len(self._rows))
        self.seconds += 4 * CALL_SECONDS + CONFIRMATION_SECONDS * residuals.scores.size
        if candidate.definition.uses_target:
            return residuals.confirm_estimates(candidate.values)
        return residuals.confirm_histogram(candidate.values[0])

    def _extend_values(self, candidate: FeatureCandidate, stop: int) -> None:
        """Compute `candidate` up to row `stop`, each row from its own fold's training rows."""
        definition, (output_count, start) = candidate.definition, candidate.values.shape
        if start >= stop:
            return
        self.seconds += CALL_SECONDS
        if definition.operator in ARITHMETIC:
            candidate.values = self._compute_expression(definition, stop)[None]
            return
        is_neighbors, row_count = definition.operator == NEIGHBOR_MEAN, len(self.table.x)
        if candidate.aggregator is None:
            candidate.aggregator = self.table.create_aggregator(definition)
            self.seconds += row_count * (KEY_SECONDS + TREE_SECONDS * is_neighbors)
        values = np.empty((stop - start, output_count))
        rows, fold_indices = self._rows[start:stop], self._fold_indices[start:stop]
        for fold in np.flatnonzero(np.bincount(fold_indices)):
            in_fold, reference = fold_indices == fold, self._references[fold]
            values[in_fold] = candidate.aggregator.compute_split(reference, rows[in_fold])
            self.seconds += 2 * CALL_SECONDS + OUTPUT_SECONDS * row_count * (2 + output_count)
        if is_neighbors:
            self.seconds += len(rows) * estimate_query_seconds(definition)
        offset = self._target_means if definition.uses_target else 0
        candidate.values = np.hstack([candidate.values, values.T + offset])

    def _compute_expression(self, expression: Expression, row_count: int) -> np.ndarray:
        if isinstance(expression, str):
            if expression not in self._columns:
                column = self.table.x[self._rows, self.table.column_indices[expression]]
                self._columns[expression] = column.astype(float)
            return self._columns[expression][:row_count]
        left, right = (self._compute_expression(item, row_count) for item in expression.inputs)
        if expression.parameters:
            right = expression.parameters[0] * right
        return apply_operator(expression.operator, left, right)


def _order_rows(
    groups: np.ndarray, fold_indices: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, int]:
    """Return the positions of the search rows, then of confirmation rows, and the first count.

    No group has rows of both. Search rows are sorted by fold, so a screening needs few splits.
    """
    codes = np.unique(groups, return_inverse=True)[1]
    keys = rng.permutation(codes.max() + 1)[codes]
    is_search = keys <= np.quantile(keys, SEARCH_FRACTION, method="lower")
    max_search_count = round(SEARCH_FRACTION * MAX_SCORED_ROWS)
    search = rng.permutation(np.flatnonzero(is_search))[:max_search_count]
    others = rng.permutation(np.flatnonzero(~is_search))[: MAX_SCORED_ROWS - max_search_count]
    return np.append(search[np.argsort(fold_indices[search], kind="stable")], others), len(search)
