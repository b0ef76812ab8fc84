"""Schedules the feature search among the fits, and adds its features to the trusted families."""

import json
import zlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from evorun.learners.boosting import BoostingLearner
from evorun.learners.forest import ExtraTreesLearner
from evorun.learners.registry import get_family
from evorun.models.ensemble_graph import MemberPredictions
from evorun.search.edge.feature_job import run_feature_job
from evorun.search.edge.fold_fitter import FoldFitter
from evorun.search.edge.graph_evaluation import EvaluatedMember
from evorun.search.edge.pilot_scheduler import MUTANT_FRACTION
from evorun.search.edge.trust_scheduler import REFINEMENT_PHASES, TrustScheduler
from evorun.search.features.definitions import FeatureJson
from evorun.search.features.feature_search import MIN_VALIDATION_ROWS
from evorun.search.learner_config import LearnerConfig
from evorun.search.scheduler import Call

SEARCH_MODEL = "feature_search"  # the model name of a search's config
BOOSTING = BoostingLearner.name
FOREST = ExtraTreesLearner.name
MIN_FOREST_TRUST = 0.4  # to search before boosting is fitted, as with many classes
SEARCH_FRACTION = 0.1  # of the total time, for one search
MIN_TOTAL_SECONDS = 6.0  # with less, the pilots need all of it
MIN_SEARCH_SECONDS, MAX_SEARCH_SECONDS = 0.1, 8.0  # of estimated work
TRIAL_TIME_FACTOR = 2  # on the best boosting's time; left to fit it again with the features
UNBUDGETED_SEARCH_SECONDS = 1.0
# The fraction of the total time after which the first, second and third search no longer start.
SEARCH_DEADLINES = (0.55, 0.3, 0.3)
MIN_FEATURE_TRUST = 0.15  # for a family other than boosting to get the features
# A set with this gain gets a refined first boosting fit, and the first deadline for another search.
MIN_PROMISING_GAIN = 0.05
FEATURE_MUTATION_RATE = 0.3  # of mutations whose parent lacks the latest features


class FeatureSearchFitter(FoldFitter):
    """Also runs a feature search, as a config of one part whose "member" holds the features."""

    _search_predictions: np.ndarray  # of the one pending search

    def create_search(
        self, predictions: np.ndarray, max_seconds: float, initial: list[FeatureJson]
    ) -> LearnerConfig:
        self._search_predictions = np.ascontiguousarray(predictions)
        settings = {"max_seconds": max_seconds, "pool": zlib.crc32(self._search_predictions.data)}
        return LearnerConfig(SEARCH_MODEL, settings, features=initial)

    def list_parts(self, config: LearnerConfig) -> list[int]:
        return [0] if config.model == SEARCH_MODEL else super().list_parts(config)

    def estimate_fit_cost(self, config: LearnerConfig) -> float:
        if config.model == SEARCH_MODEL:
            return config.settings["max_seconds"]
        return super().estimate_fit_cost(config)

    def compute_cache_key(self, config: LearnerConfig, part: int) -> str | None:
        if config.model == SEARCH_MODEL:
            return self._cache_keys.create_key(config, BoostingLearner(), part)
        return super().compute_cache_key(config, part)

    def create_call(self, config: LearnerConfig, part: int) -> Call:
        if config.model == SEARCH_MODEL:
            return run_feature_job, self._handle, config, self._search_predictions
        return super().create_call(config, part)

    def build_member(self, config: LearnerConfig, parts: dict[int, bytes]) -> EvaluatedMember:
        if config.model == SEARCH_MODEL:
            config = replace(config, features=json.loads(parts[0]))
            return EvaluatedMember(config, MemberPredictions(np.empty((0, 0))))
        return super().build_member(config, parts)


class FeatureScheduler(TrustScheduler):
    """Searches once boosting is fitted or a forest leads, and again while that improves it."""

    fitter: FeatureSearchFitter

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._features: list[FeatureJson] = []  # the latest set
        self._search_count = 0
        self._search_index: int | None = None  # of the search whose result is not yet used
        self._search_result: list[FeatureJson] = []
        self._trial: LearnerConfig | None = None  # the first boosting config with `_features`
        self._may_search = len(self.fitter.target_data.y) >= MIN_VALIDATION_ROWS

    def tell(self, index: int, result: EvaluatedMember | str) -> None:
        if index == self._search_index and not isinstance(result, str):
            self._search_result, self._results[index] = result.config.features, None
        else:
            super().tell(index, result)

    def restore_results(self, members: list[EvaluatedMember], failures: list[Any]) -> None:
        super().restore_results(members, failures)
        self._features = max([[], *(member.config.features for member in members)], key=len)

    def _count_configs(self) -> int:
        return len(self.asked) - self._search_count

    def _list_awaited_families(self, visible_count: int) -> set[str]:
        """New features may take any family's trust, so every refinement waits for them."""
        if self._is_awaiting_features(visible_count):
            return {BOOSTING, *self._ranking.best}
        return super()._list_awaited_families(visible_count)

    def _is_awaiting_features(self, visible_count: int) -> bool:
        """Return True from the start of a search until boosting is fitted with its features."""
        is_unseen = self._trial is not None and self._trial in self._list_unseen(visible_count)
        return is_unseen or self._search_index is not None

    def _adapt_deferred(self, config: LearnerConfig, visible_count: int) -> LearnerConfig | None:
        if config.model != BOOSTING:
            return config
        if self._is_awaiting_features(visible_count):
            return None
        best = self._ranking.best.get(BOOSTING)
        return replace(config, features=best.config.features if best else self._features)

    def _has_due_refinement(self, members: list[EvaluatedMember]) -> bool:
        is_unranked = all(member.config != self._trial for member in self._ranking.members)
        has_trial = is_unranked and any(member.config == self._trial for member in members)
        return has_trial or super()._has_due_refinement(members)

    def _choose_ranked_config(self, visible_count: int) -> LearnerConfig | None:
        return (
            self._use_search_result(visible_count)
            or self._start_search()
            or super()._choose_ranked_config(visible_count)
        )

    def _iter_urgent_configs(self) -> Iterator[LearnerConfig]:
        """With a budget, search beside the other pilots: the best fits wait for the result."""
        members = self.get_members() if self.has_budget and not self._search_count else []
        if any(member.config.model == BOOSTING for member in members):
            self._update_ranking(members)
            yield from filter(None, [self._start_search()])

    def _get_base_member(self) -> EvaluatedMember | None:
        """Return the best boosting or, while that waits for trust, a forest that has most of it."""
        ranking = self._ranking
        is_waiting = all(config.model != BOOSTING for config in self.asked)
        is_waiting = is_waiting and any(config.model == BOOSTING for config in self._deferred)
        if is_waiting and ranking.sum_trust([FOREST]) >= MIN_FOREST_TRUST:
            return ranking.best[FOREST]
        return ranking.best.get(BOOSTING)

    def _is_promising(self) -> bool:
        gain = sum(feature.get("gain", 0) for feature in self._search_result)
        return gain >= MIN_PROMISING_GAIN

    def _start_search(self) -> LearnerConfig | None:
        ranking, count, base = self._ranking, self._search_count, self._get_base_member()
        if not self._may_search or count == len(SEARCH_DEADLINES) or not base:
            return None
        is_late = self._get_progress() > SEARCH_DEADLINES[0 if self._is_promising() else count]
        is_late = is_late or self.total_seconds < MIN_TOTAL_SECONDS
        if is_late or base.config.features != self._features:
            return None
        seconds = UNBUDGETED_SEARCH_SECONDS
        if self.has_budget:
            trial_seconds = TRIAL_TIME_FACTOR * base.seconds / self._slot_count
            spare_seconds = (self._remaining_seconds - trial_seconds) / 2
            seconds = min(SEARCH_FRACTION * self.total_seconds, spare_seconds)
            seconds /= self.estimate_slowdown()
        if seconds < MIN_SEARCH_SECONDS:
            return None
        self._search_index, self._search_count, self._may_search = len(self.asked), count + 1, False
        seconds = round(min(seconds, MAX_SEARCH_SECONDS), 2)
        return self.fitter.create_search(ranking.predict_pool().T, seconds, self._features)

    def _use_search_result(self, visible_count: int) -> LearnerConfig | None:
        """Return the best boosting config with the new features, and defer the other families'."""
        index, ranking = self._search_index, self._ranking
        if index is None or index >= visible_count or index not in self._results:
            return None
        self._search_index = None
        if len(self._search_result) <= len(self._features):
            return None
        self._features, self._may_search = self._search_result, True
        families = ranking.list_trusted_families(MIN_FEATURE_TRUST)
        configs = [ranking.best[family].config for family in families if family != BOOSTING]
        # The linear pilot is nearly free, and with features it can beat boosting without any trust.
        linear = [member.config for member in ranking.members if member.config.model == "linear"]
        configs = linear[:1] + [config for config in configs if config not in linear[:1]]
        self._deferred[:0] = map(self._add_features, configs)
        if BOOSTING not in ranking.best:
            return None
        config = self._add_features(ranking.best[BOOSTING].config)
        start, min_trust = REFINEMENT_PHASES[0]
        is_due = self._get_progress() > start and ranking.sum_trust([BOOSTING]) >= min_trust
        if self._is_promising() and is_due:
            self._refined_phases.add((0, BOOSTING))
            self._trial = self._grow_config(config)
        else:
            self._trial = self._limit_cost(config, MUTANT_FRACTION)
        return self._trial

    def _mutate_config(self, parent: LearnerConfig, rng: np.random.Generator) -> LearnerConfig:
        if parent.features != self._features and rng.random() < FEATURE_MUTATION_RATE:
            return self._add_features(parent)
        return super()._mutate_config(parent, rng)

    def _add_features(self, config: LearnerConfig) -> LearnerConfig:
        """An external estimator keeps the user's columns, and a sparse model reads the schema's."""
        family = get_family(config.model)
        if not family.search_space or family.accepts_sparse:
            return config
        return replace(config.to_full_fit(), features=self._features)
