"""The evolution of a feature set against a model's out-of-fold residuals.

Each round evolves one subpopulation per kind of feature on the search rows, then selects features
greedily, each of which must also lower the loss on the confirmation rows. The next round evolves
against what the selected features leave unexplained. Work is counted by formula, not by the clock.
"""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from evorun.data.splits import RowSplit
from evorun.search.features.candidate_evaluator import CandidateEvaluator, FeatureCandidate
from evorun.search.features.definitions import (
    NEIGHBOR_MEAN,
    TARGET_MEAN,
    Definition,
    FeatureJson,
    estimate_row_seconds,
)
from evorun.search.features.feature_table import FeatureTable
from evorun.search.features.residuals import Residuals
from evorun.search.features.variation import ARITHMETIC_KIND, GROUP_KIND, Variation, get_kind

MIN_VALIDATION_ROWS = 200  # fewer could confirm only what any model finds
# Per kind: its fraction of a round's time before any gain is known, and children per generation.
TIME_FRACTIONS = {ARITHMETIC_KIND: 0.2, GROUP_KIND: 0.1, TARGET_MEAN: 0.25, NEIGHBOR_MEAN: 0.45}
CHILD_COUNTS = {ARITHMETIC_KIND: 100, GROUP_KIND: 20, TARGET_MEAN: 16, NEIGHBOR_MEAN: 6}
# A round takes this long per validation row, within these limits.
ROUND_ROW_SECONDS = 6e-5
ROUND_SECONDS = 0.15, 0.4
MAX_DRAWS_PER_CHILD = 5  # a draw fails if it is invalid, repeated or too slow
DRAW_SECONDS = 1e-5  # the estimated cost of one draw
SCREENING_ROWS = 1000  # the first stage of successive halving
PROMOTED_FRACTION = 0.2  # of a generation, to all search rows
POPULATION_SIZE = 12  # per kind
RANDOM_CHILD_RATE = 0.3
MIGRATION_RATE = 0.2  # of parents that come from any kind
MIN_PARENT_FITNESS = 4.0  # a squared z-score; a lower one is likely noise
MIN_FITNESS = 6.0  # a squared z-score on the search rows, to be tested on the others
MIN_Z_SCORE = 2.0  # of each feature, on the confirmation rows
MIN_FEATURE_GAIN = 0.0005  # a fraction of the confirmation rows' loss, like every gain
MIN_VARIANT_Z_SCORE = 3.0
MAX_VARIANTS = 2  # per kind
VARIANT_TIME_RATIO = 0.15  # like `FITTING_TIME_RATIO`, for one variant
MAX_VARIANT_CORRELATION = 0.97
# A set needs this sum of (z-score ** 2 - MIN_Z_SCORE ** 2) and this gain, or it is dropped.
MIN_EVIDENCE = 6.0
MIN_ROUND_EVIDENCE = 2.0  # to search for another round
MIN_SET_GAIN = 0.005
MAX_REJECTIONS = 2  # per kind and selection; each test is a chance of a false discovery
MAX_FEATURES = 16
MAX_NEIGHBOR_FEATURES = 4  # each adds about 0.1 ms to the prediction of one record
MAX_ADDED_COLUMNS = 32
FITTING_TIME_RATIO = 1.0  # of the time to compute a set for all folds, to that of the search
MIN_ROUND_GAIN = 0.003  # below it, a round counts as stalled
MAX_STALLED_ROUNDS = 2


@dataclass
class Selection:
    residuals: Residuals  # that the features leave
    features: list[tuple[FeatureCandidate, float]] = field(default_factory=list)  # with their gains
    evidence: float = 0.0

    @property
    def gain(self) -> float:
        return sum(gain for _, gain in self.features)

    @property
    def is_significant(self) -> bool:
        return self.evidence >= MIN_EVIDENCE and self.gain >= MIN_SET_GAIN


def search_features(
    table: FeatureTable,
    folds: Sequence[RowSplit],
    predictions: np.ndarray,
    max_seconds: float,
    initial: Sequence[FeatureJson] = (),
) -> list[FeatureJson]:
    """Return `initial`, followed by any features that improve `predictions`, each with its `gain`.

    `predictions` are out of fold, shape (validation_row_count, output_count), in the order of
    `folds`. `max_seconds` limits estimated work. Without a significant gain, far less is used.
    """
    if len(predictions) < MIN_VALIDATION_ROWS or len(table.column_indices) < 2:
        return list(initial)
    evolution = FeatureEvolution(table, folds, predictions, max_seconds, initial)
    selected = evolution.run()
    return [*initial, *(c.definition.to_json() | {"gain": round(g, 4)} for c, g in selected)]


class FeatureEvolution:
    def __init__(
        self,
        table: FeatureTable,
        folds: Sequence[RowSplit],
        predictions: np.ndarray,
        max_seconds: float,
        initial: Sequence[FeatureJson],
    ) -> None:
        self.max_seconds = max_seconds
        self.row_count, self.fold_count = len(table.x), len(folds)
        self.initial = [Definition.from_json(feature) for feature in initial]
        self.evaluator = CandidateEvaluator(
            table, folds, predictions, np.random.default_rng(table.seed)
        )
        self.rng = random.Random(f"{table.seed} {len(initial)}")
        self.populations: dict[str, list[FeatureCandidate]] = {}
        self.elites: list[FeatureCandidate] = []  # the fittest of earlier rounds
        self.seen = set(self.initial)
        base = self.evaluator.base_residuals
        self.base_loss = float(base.losses[base.search_count :].sum()) or 1.0

    def run(self) -> list[tuple[FeatureCandidate, float]]:
        evaluator = self.evaluator
        base = evaluator.base_residuals
        if len(base.weight) - base.search_count < MIN_VALIDATION_ROWS / 4:  # one group dominates
            return []
        variation = Variation(evaluator.table, evaluator.compute_column_priors(), self.rng)
        self.populations = {kind: [] for kind in variation.list_kinds()}
        round_seconds = float(np.clip(ROUND_ROW_SECONDS * len(base.weight), *ROUND_SECONDS))
        best, stalled_count = Selection(base), 0
        while self.populations and stalled_count < MAX_STALLED_ROUNDS:
            seconds = min(round_seconds, self.max_seconds - evaluator.seconds)
            for kind, fraction in self._allocate_time(best).items():
                self._evolve_kind(kind, variation, best.residuals, fraction * seconds)
            elites = [c for group in self.populations.values() for c in group[: MAX_VARIANTS + 1]]
            self.elites += elites
            selection = self._select_features([candidate for candidate, _ in best.features])
            stalled_count = 0 if selection.gain > best.gain + MIN_ROUND_GAIN else stalled_count + 1
            best = max(best, selection, key=lambda item: (item.is_significant, item.gain))
            is_out_of_time = evaluator.seconds + seconds / 3 >= self.max_seconds
            if best.evidence < MIN_ROUND_EVIDENCE or is_out_of_time:
                break
            self._rescore_populations(best.residuals)
        if not best.is_significant:
            return []
        self._add_variants(best)
        return best.features

    def _allocate_time(self, selection: Selection) -> dict[str, float]:
        """Return each kind's fraction of a round, which grows with its fraction of the gain."""
        weights = {kind: TIME_FRACTIONS[kind] for kind in self.populations}
        for candidate, gain in selection.features:
            kind = get_kind(candidate.definition)
            weights[kind] += 4 * TIME_FRACTIONS[kind] * gain / selection.gain
        return {kind: weight / sum(weights.values()) for kind, weight in weights.items()}

    def _evolve_kind(
        self, kind: str, variation: Variation, residuals: Residuals, seconds: float
    ) -> None:
        evaluator, population = self.evaluator, self.populations[kind]
        deadline = evaluator.seconds + seconds
        while evaluator.seconds < deadline and (children := self._create_children(kind, variation)):
            if residuals.search_count > 1.5 * SCREENING_ROWS:
                evaluator.score_candidates(children, residuals, SCREENING_ROWS)
                children, count = _sort_by_fitness(children), int(PROMOTED_FRACTION * len(children))
                children = [c for rank, c in enumerate(children) if rank <= count or c.is_total]
            evaluator.score_candidates(children, residuals, residuals.search_count)
            population[:] = _sort_by_fitness(population + children)[:POPULATION_SIZE]
            if kind == ARITHMETIC_KIND:
                variation.expressions = [c.definition for c in _filter_parents(population)]

    def _create_children(self, kind: str, variation: Variation) -> list[FeatureCandidate]:
        kind_parents = _filter_parents(self.populations[kind])
        all_parents = _sort_by_fitness(_filter_parents(self._list_population()))
        fittest = {name: group[0].definition for name, group in self.populations.items() if group}
        seeds = variation.create_seeds(kind, fittest)
        children: list[FeatureCandidate] = []
        for _ in range(MAX_DRAWS_PER_CHILD * CHILD_COUNTS[kind]):
            self.evaluator.seconds += DRAW_SECONDS
            parents = all_parents if self.rng.random() < MIGRATION_RATE else kind_parents
            parent = None if self.rng.random() < RANDOM_CHILD_RATE else self._draw_parent(parents)
            donor = self._draw_parent(all_parents)
            is_total = bool(seeds) and kind == ARITHMETIC_KIND
            child = seeds.pop() if seeds else variation.create_child(kind, parent, donor)
            if child and child not in self.seen and self._is_affordable([child]):
                self.seen.add(child)
                children.append(self.evaluator.create_candidate(child, is_total))
            if len(children) == CHILD_COUNTS[kind]:
                break
        return children

    def _draw_parent(self, ranked: list[FeatureCandidate]) -> Definition | None:
        return ranked[int(len(ranked) * self.rng.random() ** 3)].definition if ranked else None

    def _rescore_populations(self, residuals: Residuals) -> None:
        for population in self.populations.values():
            self.evaluator.score_candidates(population, residuals, residuals.search_count)
            population[:] = _sort_by_fitness(population)

    def _select_features(self, incumbents: list[FeatureCandidate]) -> Selection:
        """Select anew from the base residuals, so that a better feature displaces its parent."""
        selection = Selection(self.evaluator.base_residuals)
        candidates = self._rank_candidates(self._list_candidates(incumbents), selection)
        rejection_counts: Counter[str] = Counter()
        while candidates:
            candidate = candidates.pop(0)
            if rejection_counts[kind := get_kind(candidate.definition)] >= MAX_REJECTIONS:
                continue
            confirmation = self.evaluator.confirm_candidate(candidate, selection.residuals)
            gain = confirmation.loss_decrease / self.base_loss
            if confirmation.z_score < MIN_Z_SCORE or gain < MIN_FEATURE_GAIN:
                rejection_counts[kind] += 1
                continue
            selection.features.append((candidate, gain))
            selection.residuals = confirmation.residuals
            selection.evidence += confirmation.z_score**2 - MIN_Z_SCORE**2
            candidates = self._rank_candidates(candidates, selection)
        return selection

    def _add_variants(self, selection: Selection) -> None:
        """Add features that would pass alone, but that no longer improve a linear correction.

        A learner still gains from them, as from neighbors at another scale.
        """
        base = self.evaluator.base_residuals
        selected = [candidate.definition for candidate, _ in selection.features]
        candidates = [c for c in self._list_candidates([]) if c.definition not in selected]
        test_counts: Counter[str] = Counter()
        for candidate in self._rank_candidates(candidates, Selection(base)):
            definition, kind = candidate.definition, get_kind(candidate.definition)
            is_affordable = self._is_affordable([*selected, definition])
            if test_counts[kind] >= MAX_VARIANTS or not is_affordable:
                continue
            seconds = self.row_count * estimate_row_seconds(definition, self.fold_count)
            if seconds > VARIANT_TIME_RATIO * self.max_seconds:
                continue
            if any(_is_redundant(candidate, other) for other, _ in selection.features):
                continue
            test_counts[kind] += 1
            if self.evaluator.confirm_candidate(candidate, base).z_score >= MIN_VARIANT_Z_SCORE:
                confirmation = self.evaluator.confirm_candidate(candidate, selection.residuals)
                selection.features.append((candidate, confirmation.loss_decrease / self.base_loss))
                selection.residuals = confirmation.residuals
                selected.append(definition)

    def _list_population(self) -> list[FeatureCandidate]:
        return [candidate for group in self.populations.values() for candidate in group]

    def _list_candidates(self, incumbents: list[FeatureCandidate]) -> list[FeatureCandidate]:
        candidates = incumbents + self.elites + self._list_population()
        return list({candidate.definition: candidate for candidate in candidates}.values())

    def _rank_candidates(
        self, candidates: list[FeatureCandidate], selection: Selection
    ) -> list[FeatureCandidate]:
        """Return those that could join `selection`, by their fitness for its residuals."""
        selected, residuals = [c.definition for c, _ in selection.features], selection.residuals
        candidates = [c for c in candidates if self._is_affordable([*selected, c.definition])]
        self.evaluator.score_candidates(candidates, residuals, residuals.search_count)
        return [c for c in _sort_by_fitness(candidates) if c.fitness >= MIN_FITNESS]

    def _is_affordable(self, new: list[Definition]) -> bool:
        """Return True if a set with the `new` features is within the limits of size and time."""
        definitions, width = self.initial + new, len(self.evaluator.table.targets)
        seconds = self.row_count * sum(estimate_row_seconds(d, self.fold_count) for d in new)
        return (
            len(definitions) <= MAX_FEATURES
            and sum(d.operator == NEIGHBOR_MEAN for d in definitions) <= MAX_NEIGHBOR_FEATURES
            and sum(width if d.uses_target else 1 for d in definitions) <= MAX_ADDED_COLUMNS
            and seconds <= FITTING_TIME_RATIO * self.max_seconds
        )


def _sort_by_fitness(candidates: list[FeatureCandidate]) -> list[FeatureCandidate]:
    return sorted(candidates, key=lambda candidate: -candidate.fitness)


def _is_redundant(candidate: FeatureCandidate, other: FeatureCandidate) -> bool:
    """Return True if the first outputs of both are nearly linear functions of each other."""
    first = np.nan_to_num(candidate.values[0, :SCREENING_ROWS])
    second = np.nan_to_num(other.values[0, : len(first)])
    first, second = first - first.mean(), second - second.mean()
    norms = np.linalg.norm(first) * np.linalg.norm(second)
    return bool(abs(first @ second) >= MAX_VARIANT_CORRELATION * norms)


def _filter_parents(candidates: list[FeatureCandidate]) -> list[FeatureCandidate]:
    return [candidate for candidate in candidates if candidate.fitness >= MIN_PARENT_FITNESS]
