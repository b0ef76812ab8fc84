"""Selection of the next Reservoir model to fit, guided by the trust of the members so far."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from evorun.learners.svm import SvmLearner
from evorun.runtime.search_context import SearchContext, create_rng
from evorun.search.edge.edge_settings import EdgeSettings
from evorun.search.edge.fold_fitter import FoldFitter
from evorun.search.edge.graph_evaluation import EvaluatedMember
from evorun.search.edge.member_ranking import MemberRanking
from evorun.search.edge.pilot_scheduler import (
    MAX_REFINEMENT_STEPS,
    MUTANT_FRACTION,
    SMALL_TABLE_ROWS,
    PilotScheduler,
)
from evorun.search.edge.reservoir import Reservoir, mutate_edges
from evorun.search.edge.uniform_pool import MAX_POOL_SIZE, SCHEDULER_STREAM
from evorun.search.learner_config import LearnerConfig

MAX_MUTATION_ATTEMPTS = 50  # to find a new config within the cost limit
DECISION_LAG = 4  # without a budget, a choice ignores this many of the latest fits
MIN_UNBUDGETED_SECONDS = 8.0  # after which the search ends unless it still improves
MIN_DOUBLING_GAIN = 0.003  # of the pool's error, over the second half of the time

# The fraction of the total fitting time that one config may use.
UNRELATED_FRACTION = 0.12  # for a deferred family whose trust no other family predicts
PRIORITY_FRACTION = 0.1  # for a deferred config that precedes the others
CHEAP_FRACTION = 0.015  # for a mutant between two deferred configs
UNTRUSTED_FRACTION = 0.03  # plus half of its families' trust
UNTRUSTED_SOURCE_FRACTION = 0.08  # for a member's predecessors, plus half of their trust

# Each phase starts at a fraction of the total time, and refines the families with a minimum trust.
REFINEMENT_PHASES = ((0.25, 0.2), (0.58, 0.1))
FINAL_REFINEMENT_COUNT = 4  # the last phase also starts this many configs before the pool is full
MIN_REFINEMENT_GROWTH = 1.3  # of the cost
MAX_REFINEMENT_FRACTION = 0.75  # of the remaining time, and otherwise the family's trust

MIN_CONTINUED_TRUST = 0.25  # of a member, or of the family whose best member it is
CHEAP_MUTANTS_PER_DEFERRED = 2  # more tune the fast families, but delay the deferred configs
MIN_TUNED_TRUST = 0.12  # of a family, for cheap mutants
MIN_SUBSAMPLE_TRUST = 0.2  # to fit an expensive model on a subsample
MIN_SUBSAMPLE_FRACTION = 0.4  # of the rows of its related families
RANKING_GROWTH = 1.2  # with a budget, trust is refitted when the pool's cost grows by this factor
# The SVM's multiclass cost assumes separable classes. Each error adds support vectors, and with
# more than SVM_CLASS_COUNT classes it does so in proportionally more pairs of classes.
SVM, SVM_SLOWDOWN_PER_ERROR, SVM_CLASS_COUNT = SvmLearner.name, 14, 7
# The edge mutation rate grows with the pool, up to these. Classification has no residual edge,
# which is the most useful kind.
REGRESSION_EDGE_RATE = 0.5
CLASSIFICATION_EDGE_RATE = 0.15
COST_OFFSET_FITS = 30  # total time / this is added to each cost in parent selection


class TrustScheduler(PilotScheduler):
    """Preset `auto`: cheap and diverse configs, then trusted ones refined or mutated."""

    def __init__(
        self,
        fitter: FoldFitter,
        reservoir: Reservoir,
        settings: EdgeSettings,
        context: SearchContext,
        *,
        seed: int,
        refit_growth: float,
    ) -> None:
        super().__init__(fitter, reservoir, settings, context, seed=seed, refit_growth=refit_growth)
        self._cheap_mutant_count = 0  # that may precede the next deferred config
        self._refined_phases: set[tuple[int, str]] = set()  # (phase index, family)
        self._refined_families: set[str] = set()  # for which a refinement was fitted
        self._error_history: list[tuple[float, float]] = []  # (estimated seconds, log error)
        self._ranking = MemberRanking([], (), np.empty(0), np.empty(0), {})

    def estimate_slowdown(self, config: LearnerConfig | None = None) -> float:
        slowdown = super().estimate_slowdown(config)
        is_new_svm = config and config.model == SVM and SVM not in self._ranking.best
        if is_new_svm and (class_count := self.fitter.target_data.class_count) > 2:
            factor = SVM_SLOWDOWN_PER_ERROR * max(1, class_count / SVM_CLASS_COUNT)
            return slowdown * (1 + factor * self._ranking.error_rate)
        return slowdown

    def list_candidates(self) -> list[EvaluatedMember]:
        if not (members := self.get_members()) or not self.has_budget:
            return members
        self._update_ranking(members)
        pairs = zip(self._ranking.members, self._ranking.trust, strict=True)
        untrusted = {id(member) for member, trust in pairs if trust < self.settings.min_trust / 2}
        return [member for member in members if id(member) not in untrusted]

    def _iter_proposals(self) -> Iterator[LearnerConfig | None]:
        self._apply_budget()
        yield from self._iter_initial_configs()
        while self._count_configs() < self.planned_count:
            count = len(self.asked)
            visible_count = count if self.has_budget else max(count - DECISION_LAG, 1)
            while not self.has_budget and self._list_pending(visible_count):
                yield None
            config = self._choose_config(visible_count)
            if not config and visible_count < count:
                while self._list_pending():
                    yield None
                config = self._choose_config(count)
            if not config and not (self.has_budget and self._list_pending()):
                return
            yield config

    def _choose_config(self, visible_count: int) -> LearnerConfig | None:
        """Return the next config, based only on the first `visible_count` fits."""
        if not (members := self.get_members(visible_count)):
            return None
        self._update_ranking(members)
        return self._choose_ranked_config(visible_count)

    def _update_ranking(self, members: list[EvaluatedMember]) -> None:
        ranked_count = len(self._ranking.members)
        costs = np.array([self.fitter.estimate_fit_cost(member.config) for member in members])
        costs += self.total_seconds / COST_OFFSET_FITS
        ranked = set(map(id, self._ranking.members))
        ranked_cost = costs[[id(member) in ranked for member in members]].sum()
        has_grown = costs.sum() > RANKING_GROWTH * ranked_cost or not self.has_budget
        if len(members) > ranked_count and (has_grown or self._has_due_refinement(members)):
            self._ranking = MemberRanking.from_members(members, self.fitter.target_data, costs)
            if not self.has_budget:
                seconds = sum(self.fitter.estimate_fit_cost(member.config) for member in members)
                error = self._ranking.compute_log_error(self.fitter.target_data)
                self._error_history.append((seconds, error))

    def _has_converged(self) -> bool:
        """Return True if the second half of an unbudgeted search's time gained almost nothing."""
        if self.has_budget or self.settings.pool_size:
            return False
        seconds, error = self._error_history[-1]
        earlier = [value for time, value in self._error_history if time <= seconds / 2]
        has_stalled = min(earlier, default=math.inf) - error < MIN_DOUBLING_GAIN
        return has_stalled and seconds >= MIN_UNBUDGETED_SECONDS

    def _choose_ranked_config(self, visible_count: int) -> LearnerConfig | None:
        if self._has_converged():
            return None
        return (
            self._continue_fit(visible_count)
            or self._refine_family(visible_count)
            or self._create_cheap_mutant()
            or self._pop_deferred(visible_count)
            or self._create_mutant()
            or self._refine_family(visible_count, is_final=True)
        )

    def _get_phase(self) -> int | None:
        """Return the index into `REFINEMENT_PHASES`, or None before the first."""
        is_filling = self.planned_count - self._count_configs() <= FINAL_REFINEMENT_COUNT
        is_explored = len(self.asked) > len(self.configs)
        if is_filling and is_explored and self.fitter.row_count >= SMALL_TABLE_ROWS:
            return len(REFINEMENT_PHASES) - 1
        count = sum(start <= self._get_progress() for start, _ in REFINEMENT_PHASES)
        return count - 1 if count else None

    def _has_due_refinement(self, members: list[EvaluatedMember]) -> bool:
        """Return True if the next choice depends on one of `members` that is not ranked."""
        ranked = set(map(id, self._ranking.members))
        unranked = [member for member in members if id(member) not in ranked]
        if any(member.is_truncated for member in unranked):
            return True
        if (phase := self._get_phase()) is None:
            return False
        trusted = self._ranking.list_trusted_families(REFINEMENT_PHASES[phase][1])
        families = {member.config.model for member in unranked}.intersection(trusted)
        return any((phase, family) not in self._refined_phases for family in families)

    def _continue_fit(self, visible_count: int) -> LearnerConfig | None:
        """Return the continuation of the most trusted member that was still improving."""
        ranking, awaited = self._ranking, self._list_awaited_families(visible_count)
        for index in np.argsort(-ranking.trust, kind="stable"):
            member = ranking.members[index]
            config = member.config
            if not member.is_truncated or config.rows or config.model in awaited:
                continue
            is_best = member is ranking.best[config.model]
            trust = ranking.sum_trust([config.model]) if is_best else ranking.trust[index]
            child = self.reservoir.continue_config(config)
            if child and child not in self.asked and trust >= MIN_CONTINUED_TRUST:
                fraction = self._get_refinement_fraction(config.model)
                if self._is_affordable(child, self._get_max_cost(child, fraction)):
                    return child
        return None

    def _refine_family(self, visible_count: int, is_final: bool = False) -> LearnerConfig | None:
        """Return a refinement of a trusted family's best member, once per phase and family."""
        phase = len(REFINEMENT_PHASES) - 1 if is_final else self._get_phase()
        if phase is None:
            return None
        awaited = self._list_awaited_families(visible_count)
        for family in self._ranking.list_trusted_families(REFINEMENT_PHASES[phase][1]):
            # Its untried initial configs add more than a second refinement.
            has_untried = any(c.model == family and not c.edges for c in self._deferred)
            if family in self._refined_families and has_untried and not is_final:
                continue
            if family not in awaited and (phase, family) not in self._refined_phases:
                self._refined_phases.add((phase, family))
                parent = self._ranking.best[family]
                if not phase and not self._is_underfitted(parent):  # other configs add more
                    continue
                child = self._grow_config(parent.config)
                restarted = replace(parent.config, continued_at=[])
                min_cost = MIN_REFINEMENT_GROWTH * self.fitter.estimate_fit_cost(restarted)
                if child and self.fitter.estimate_fit_cost(child) > min_cost:
                    self._refined_families.add(family)
                    return child
        return None

    def _is_underfitted(self, member: EvaluatedMember) -> bool:
        """Return True if `member` was subsampled, or made as coarse as possible."""
        config = member.config
        is_coarsest = self.reservoir.refine_config(config, -1).settings == config.settings
        return bool(config.rows) or is_coarsest

    def _list_unseen(self, visible_count: int) -> list[LearnerConfig]:
        return self._list_pending() if self.has_budget else self.asked[visible_count:]

    def _list_awaited_families(self, visible_count: int) -> set[str]:
        """Return the families whose best member an unseen, more expensive fit may replace."""
        cost, best = self.fitter.estimate_fit_cost, self._ranking.best
        unseen = (config for config in self._list_unseen(visible_count) if config.model in best)
        return {c.model for c in unseen if c.continued_at or cost(c) > cost(best[c.model].config)}

    def _get_refinement_fraction(self, family: str) -> float:
        trust = min(self._ranking.sum_trust([family]), MAX_REFINEMENT_FRACTION)
        return trust * (1 - self._get_progress())

    def _grow_config(self, config: LearnerConfig) -> LearnerConfig | None:
        """Return `config` with the rows, then the refinements, that its family's trust allows."""
        config, fraction = config.to_full_fit(), self._get_refinement_fraction(config.model)
        step_count = MAX_REFINEMENT_STEPS if self.has_budget else 1
        options = [self.reservoir.refine_config(config, step) for step in range(step_count + 1)]
        max_cost = self._get_max_cost(config, fraction)
        affordable = [option for option in options if self._is_affordable(option, max_cost)]
        child = affordable[-1] if affordable else self._limit_cost(options[0], fraction)
        return None if child in self.asked else child

    def _pop_deferred(self, visible_count: int) -> LearnerConfig | None:
        for config in sorted(self._deferred, key=lambda config: not self._has_priority(config)):
            adapted = self._adapt_deferred(config, visible_count)
            if (sized := adapted and self._limit_by_trust(adapted)) and sized not in self.asked:
                self._deferred.remove(config)
                self._cheap_mutant_count = CHEAP_MUTANTS_PER_DEFERRED * self.has_budget
                return sized
        return None

    def _has_priority(self, config: LearnerConfig) -> bool:
        """Return True if `config` cheaply tries a new family or new features, on all rows."""
        is_new = all(config.model != other.model for other in self.asked)
        sized = (is_new or config.features) and self._limit_cost(config, PRIORITY_FRACTION)
        return bool(sized and not sized.rows)

    def _adapt_deferred(self, config: LearnerConfig, visible_count: int) -> LearnerConfig | None:
        """Return `config` as it is to be fitted now, or None if it should wait."""
        return config

    def _limit_by_trust(self, config: LearnerConfig) -> LearnerConfig | None:
        """Return `config` on the rows that its related families' trust allows; None if too few."""
        is_new = not config.families & self._ranking.best.keys()
        if is_new and config.model not in self.reservoir.related:
            return self._limit_cost(config, UNRELATED_FRACTION)
        related = (*config.families, *self.reservoir.related.get(config.model, ()))
        trust = self._ranking.sum_trust(related)
        if self._has_expensive_sources(config):
            return None
        sized = self._limit_cost(config, min(MUTANT_FRACTION, UNTRUSTED_FRACTION + trust / 2))
        if sized is None or (row_count := self._count_read_rows(sized)) == self.fitter.row_count:
            return sized
        fitted = [other.config for other in self._ranking.members if other.config.model in related]
        min_rows = MIN_SUBSAMPLE_FRACTION * max(map(self._count_read_rows, fitted), default=0)
        if best := self._ranking.best.get(config.model):
            min_rows = max(min_rows, self._count_read_rows(best.config))
        return sized if trust > MIN_SUBSAMPLE_TRUST and row_count >= min_rows else None

    def _has_expensive_sources(self, config: LearnerConfig) -> bool:
        """Return True if the predecessors of `config` take more time than their trust allows."""
        if not config.edges:
            return False
        cost = self.fitter.estimate_fit_cost
        seconds = cost(config) - cost(config.with_edges([]))
        seconds *= self.estimate_slowdown(config) if self.has_budget else 1
        trust = self._ranking.sum_trust([source.model for source, _ in config.edges])
        return seconds > (UNTRUSTED_SOURCE_FRACTION + trust / 2) * self.total_seconds

    def _create_cheap_mutant(self) -> LearnerConfig | None:
        """Tune trusted, fast families between the deferred configs, which may use all the time."""
        if not self._cheap_mutant_count:
            return None
        self._cheap_mutant_count -= 1
        rng, ranking = create_rng(self.seed, SCHEDULER_STREAM, len(self.asked)), self._ranking
        families = ranking.list_trusted_families(MIN_TUNED_TRUST)
        for _ in range(MAX_MUTATION_ATTEMPTS // 5):
            parent = ranking.draw_config(rng, ranking.parent_probabilities)
            child = self.reservoir.mutate_config(parent.to_full_fit(), rng)
            is_new = child.model in families and child not in self.asked
            if is_new and self._is_affordable(child, self._get_max_cost(child, CHEAP_FRACTION)):
                return child
        return None

    def _create_mutant(self) -> LearnerConfig | None:
        rng, ranking = create_rng(self.seed, SCHEDULER_STREAM, len(self.asked)), self._ranking
        keys = {replace(config, continued_at=[]).key for config in self.asked}
        for _ in range(MAX_MUTATION_ATTEMPTS):
            parent = ranking.draw_config(rng, ranking.parent_probabilities)
            child = self._mutate_config(parent, rng)
            if child.key in keys:
                continue
            fraction = UNTRUSTED_FRACTION + ranking.sum_trust([child.model]) / 2
            sized = self._limit_cost(child, min(MUTANT_FRACTION, fraction))
            min_rows = self._count_rows(parent)
            if sized and self._count_rows(sized) >= min_rows and sized.key not in keys:
                return sized
        return None

    def _mutate_config(self, parent: LearnerConfig, rng: np.random.Generator) -> LearnerConfig:
        child, ranking = parent.to_full_fit(), self._ranking
        loss = self.fitter.target_data.loss
        max_edge_rate = CLASSIFICATION_EDGE_RATE if loss.is_classification else REGRESSION_EDGE_RATE
        edge_rate = min(max_edge_rate, len(self.asked) / MAX_POOL_SIZE)
        if self.reservoir.mutates_edges and rng.random() < edge_rate:
            # Half uniformly, since an untrusted member can still be a useful input.
            probabilities = (ranking.trust / ranking.trust.sum() + 1 / len(ranking.trust)) / 2
            return mutate_edges(child, ranking.draw_config(rng, probabilities), loss, rng)
        if parent.rows is None or rng.random() < 0.5:
            return self.reservoir.mutate_config(child, rng)
        return child
