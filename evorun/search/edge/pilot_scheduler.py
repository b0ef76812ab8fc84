"""The part of EDGE's scheduler that proposes the initial configs, before any trust is known."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from evorun.learners.registry import get_family
from evorun.runtime.search_context import SearchContext, create_rng
from evorun.search.edge.cost_scheduler import MIN_SAMPLE_ROWS, CostScheduler
from evorun.search.edge.edge_settings import EdgeSettings
from evorun.search.edge.fold_fitter import FoldFitter
from evorun.search.edge.reservoir import Reservoir
from evorun.search.edge.uniform_pool import MAX_POOL_SIZE, SCHEDULER_STREAM, draw_required_configs
from evorun.search.learner_config import LearnerConfig

UNBUDGETED_MUTANTS = 8  # after the initial configs
SMALL_TABLE_ROWS = 200  # with fewer, a large pool only overfits the validation rows
MAX_REFINEMENT_STEPS = 3  # each about doubles the cost; 1 without a budget
MIN_PILOT_ROW_FRACTION = 0.25  # of the rows of an earlier pilot

# The fraction of the total fitting time that one config may use.
PILOT_FRACTION = 0.06
LOW_CAPACITY_PILOT_FRACTION = 0.025  # it loses little on a subsample
BAGGED_PILOT_SECONDS, BAGGED_PILOT_FRACTIONS = 2.0, (0.12, 0.4)  # it is most often the best
INITIAL_FRACTION = 0.2
MUTANT_FRACTION = 0.35
# With less total time, pilots get the fraction of this many seconds, so that they see enough rows.
MIN_PILOT_BASE_SECONDS = 8.0


class PilotScheduler(CostScheduler):
    """A pilot is a quick fit whose trust decides which of the other initial configs are fitted."""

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
        rng = create_rng(seed, SCHEDULER_STREAM)
        rounds = [[entry.draw_config(rng) for entry in reservoir.entries] for _ in range(2)]
        drawn = [config for row in rounds for config in sorted(row, key=fitter.estimate_fit_cost)]
        initial = reservoir.initial_configs or drawn
        self.required = draw_required_configs(reservoir, settings, rng)
        configs = self.required + initial
        super().__init__(fitter, configs, reservoir, settings, context, refit_growth=refit_growth)
        self.seed = seed
        size = UNBUDGETED_MUTANTS + (len(initial) if fitter.row_count >= SMALL_TABLE_ROWS else 0)
        size = MAX_POOL_SIZE if self.has_budget else max(size, len(self.required))
        self.planned_count = settings.pool_size or size
        self._deferred: list[LearnerConfig] = []  # initial configs that wait for the pilots

    def _count_configs(self) -> int:
        """Return the number that counts towards `planned_count`."""
        return len(self.asked)

    def _iter_initial_configs(self) -> Iterator[LearnerConfig]:
        """Yield the pilots. Defer the other initial configs if they depend on the pilots' trust."""
        tried = [config.to_full_fit() for config in self.asked]
        for config in self.configs:
            if config in tried or self._count_configs() >= self.planned_count:
                continue
            tried.append(config)
            yield from self._iter_urgent_configs()
            is_required = config in self.required or not self.asked
            can_defer = bool(self.reservoir.related) and not is_required
            is_pilot = self._is_pilot(config)
            if can_defer and not is_pilot:
                self._deferred.append(config)
                continue
            fraction = self._get_pilot_fraction(config) if is_pilot else INITIAL_FRACTION
            sized = self._limit_cost(config, fraction)
            if self.has_budget and not sized:  # or a short budget would omit whole families
                smallest = self.reservoir.refine_config(config, -MAX_REFINEMENT_STEPS)
                if self.fitter.row_count > MIN_SAMPLE_ROWS:
                    smallest = replace(smallest, rows=MIN_SAMPLE_ROWS)
                sized = self._limit_cost(smallest, MUTANT_FRACTION)
            if not sized and is_required:
                sized = replace(config, rows=MIN_SAMPLE_ROWS)
            if sized and can_defer and self._has_too_few_rows(sized):
                self._deferred.append(config)
            elif sized and sized not in self.asked:
                yield sized

    def _is_pilot(self, config: LearnerConfig) -> bool:
        """Return True for the Reservoir's pilots, and low-capacity models above `max_rows`."""
        family, initial = get_family(config.model), self.reservoir.initial_configs
        is_capped = family.is_low_capacity and self.fitter.row_count > (family.max_rows or math.inf)
        return config in (initial if is_capped else initial[: self.reservoir.pilot_count])

    def _has_too_few_rows(self, pilot: LearnerConfig) -> bool:
        """Return True if an earlier flexible model has so many more rows that `pilot` must lose."""
        flexible = (config for config in self.asked if get_family(config.model).is_bagged)
        row_count = max(map(self._count_rows, flexible), default=0)
        is_flexible = not get_family(pilot.model).is_low_capacity
        return is_flexible and self._count_rows(pilot) < MIN_PILOT_ROW_FRACTION * row_count

    def _iter_urgent_configs(self) -> Iterator[LearnerConfig]:
        """Yield what should not wait for the remaining pilots."""
        return iter(())

    def _get_pilot_fraction(self, config: LearnerConfig) -> float:
        family = get_family(config.model)
        if family.accepts_sparse or family.weights_kind:  # a subsample would lose the most
            return MUTANT_FRACTION
        if family.is_bagged:
            fraction = BAGGED_PILOT_SECONDS / self.total_seconds
            return float(np.clip(fraction, *BAGGED_PILOT_FRACTIONS))
        fraction = LOW_CAPACITY_PILOT_FRACTION if family.is_low_capacity else PILOT_FRACTION
        return fraction * max(1.0, MIN_PILOT_BASE_SECONDS / self.total_seconds)
