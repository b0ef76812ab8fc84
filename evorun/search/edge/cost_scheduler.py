"""The part of EDGE's scheduler that fits a config into a fraction of the total time."""

import math
from collections.abc import Sequence
from dataclasses import replace

from evorun.learners.registry import get_family
from evorun.runtime.search_context import SearchContext
from evorun.search.edge.edge_settings import EdgeSettings
from evorun.search.edge.fold_fitter import FoldFitter
from evorun.search.edge.graph_evaluation import EvaluatedMember
from evorun.search.edge.reservoir import Reservoir
from evorun.search.learner_config import LearnerConfig
from evorun.search.scheduler import Scheduler

MIN_SAMPLE_ROWS = 500
UNBUDGETED_SECONDS = 40.0  # total estimated fitting time
PREDICTION_FRACTION = 0.04  # of the budget, for predicting the test rows
PRETRAINED_PREDICTION_FACTOR = 6  # on that fraction, for a pretrained model that the spec asks for
# For the first bagged model. Otherwise a short search with many test rows has only linear models.
FIRST_BAGGED_PREDICTION_FACTOR = 4


class CostScheduler(Scheduler[EvaluatedMember]):
    """Without a budget, all times are estimates, so that no choice depends on the clock."""

    fitter: FoldFitter
    prior_slowdown = 2.0  # the rates are those of one fast, otherwise idle core

    def __init__(
        self,
        fitter: FoldFitter,
        configs: Sequence[LearnerConfig],
        reservoir: Reservoir,
        settings: EdgeSettings,
        context: SearchContext,
        *,
        refit_growth: float,
    ) -> None:
        super().__init__(fitter, configs)
        self.reservoir = reservoir
        self.settings = settings
        self.refit_growth = refit_growth
        self.has_budget = context.budget.seconds is not None
        self.total_seconds = UNBUDGETED_SECONDS
        self.max_row_cost = settings.max_cost or math.inf  # microseconds to predict a row
        self._test_row_count = context.prediction_row_count

    def _apply_budget(self) -> None:
        """Derive the limits from the time that remains at the first `ask`."""
        if self.has_budget:
            self.total_seconds = self._remaining_seconds * self._slot_count
            seconds = PREDICTION_FRACTION * self._remaining_seconds
            self.max_row_cost = min(self.max_row_cost, 1e6 * seconds / max(self._test_row_count, 1))

    def _get_progress(self) -> float:
        """Return the fraction of the total time that is used."""
        if self.has_budget:
            return 1 - self._remaining_seconds * self._slot_count / self.total_seconds
        return sum(map(self.fitter.estimate_fit_cost, self.asked)) / self.total_seconds

    def _count_rows(self, config: LearnerConfig) -> int:
        return config.rows or self.fitter.row_count

    def _count_read_rows(self, config: LearnerConfig) -> int:
        """Apply the family's `max_rows` too, unless it loses little on a sample."""
        family, row_count = get_family(config.model), self._count_rows(config)
        return row_count if family.is_low_capacity else min(row_count, family.max_rows or row_count)

    def _limit_cost(self, config: LearnerConfig, fraction: float) -> LearnerConfig | None:
        """Return `config` within `fraction` of the total time: coarser, then on fewer rows."""
        max_cost, row_count = self._get_max_cost(config, fraction), self._count_rows(config)
        while not self._is_affordable(config, max_cost):
            if (coarser := self.reservoir.refine_config(config, -1)) != config:
                config = coarser
            elif (row_count := row_count * 3 // 4) >= MIN_SAMPLE_ROWS:
                config = replace(config, rows=row_count)
            else:
                return None
        return config

    def _get_max_cost(self, config: LearnerConfig, fraction: float) -> float:
        seconds = fraction * self.total_seconds
        if self.has_budget:
            return self._compute_max_cost(config, seconds, self.refit_growth)
        if self.settings.pool_size:
            return seconds
        return min(seconds, self.total_seconds * (1 - self._get_progress()))

    def _is_affordable(self, config: LearnerConfig, max_cost: float) -> bool:
        factor = self._get_prediction_factor(config)
        max_row_cost = min(factor * self.max_row_cost, self.settings.max_cost or math.inf)
        return (
            self.fitter.estimate_fit_cost(config) <= max_cost
            and self.fitter.estimate_prediction_cost(config) <= max_row_cost
        )

    def _get_prediction_factor(self, config: LearnerConfig) -> int:
        """Return the multiple of `max_row_cost` that `config` may take."""
        if (family := get_family(config.model)).weights_kind:
            return PRETRAINED_PREDICTION_FACTOR
        is_first = family.is_bagged and not any(get_family(c.model).is_bagged for c in self.asked)
        return FIRST_BAGGED_PREDICTION_FACTOR if is_first else 1
