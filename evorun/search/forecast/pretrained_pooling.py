"""Pools a pretrained forecaster with the finished graph of a forecast search.

It is hundreds of times slower than any other member. Validating it on a subset of the origins, for
one weight, leaves the others their full sample.
"""

import json
import math
import time
from dataclasses import dataclass, replace

import numpy as np

from evorun.data.time.panel import Origins
from evorun.learners.pretrained.chronos import ChronosLearner, ChronosModel
from evorun.learners.pretrained.weights import Weights
from evorun.models.ensemble_graph import EnsembleNode
from evorun.models.forecast.forecast_model import ForecastMember, ForecastModel
from evorun.runtime.search_context import SearchContext, create_rng
from evorun.search.edge.edge_settings import EdgeSettings, ForecasterLimits
from evorun.search.forecast.forecast_search import ForecastSearchResult
from evorun.search.forecast.layout_selection import choose_layout
from evorun.search.forecast.origin_sample import ForecastProblem, OriginSample
from evorun.search.leaderboard import KEPT, REDUNDANT, TOO_SLOW, LeaderboardEntry, rank_entries
from evorun.search.pretrained_loading import load_weights

MODEL = ChronosLearner.name
BUDGET_FRACTION = 0.55  # at most, for its validation and its backtest
VALIDATION_FRACTION = 0.45  # of its origins; the others are for the backtest
MAX_VALIDATION_ORIGINS = 400  # enough for one weight
MIN_ORIGINS = 30  # of both kinds; with fewer, neither its weight nor the test score is reliable
# Half of the context can cost a sixth of its accuracy, so it is cut only to reach MIN_ORIGINS.
CONTEXT_LENGTHS = (None, 2048, 1024, 512, 256)
FINAL_ORIGINS = 12  # for the report's chart and the saved model's probe
TIMED_CELLS = 2000  # values of the windows that measure its speed
FIXED_STEPS = 32  # a window's cost beyond its past and future steps, in steps
BATCH_ORIGINS = 32  # between checks for a stop request
# The prior on its weight. On public panels, it trails the graph on short windows, and leads it on
# long ones.
PRIOR_LENGTHS, PRIOR_WEIGHTS = (50, 1000), (0.3, 0.6)
PRIOR_DEVIATION = 0.2
MIN_WEIGHT = 0.1  # a smaller weight does not pay for its prediction time
WEIGHT_GRID = np.linspace(0, 0.99, 100)


def is_pooled(settings: EdgeSettings) -> bool:
    """Return False if there is no forecaster, or if the spec makes it an ordinary member."""
    named = {entry.model for key, entry in settings.collect_models().items() if key[0] != "work"}
    is_named = MODEL in {*named, *settings.require, *settings.forbid}
    is_limited = (
        settings.max_cost or settings.max_nodes < EdgeSettings.model_fields["max_nodes"].default
    )
    return bool(settings.pretrained_sources) and not (is_named or is_limited or settings.graph)


@dataclass(frozen=True)
class PretrainedPool:
    weights: Weights
    limits: ForecasterLimits
    reserve_seconds: float = 0.0  # for its validation and its backtest
    member: ForecastMember | None = None  # once it is validated, unless it is dropped
    weight: float = 0.0

    @staticmethod
    def from_settings(
        settings: EdgeSettings,
        problem: ForecastProblem,
        context: SearchContext,
        *,
        repeat: int,
        test_count: int,
        fixed_count: int,
    ) -> PretrainedPool:
        """Load the weights, and choose the limits that meet the budget.

        After the search, the model forecasts `test_count` origins, which may be subsampled, and
        `fixed_count` origins, which may not.
        """
        replay = dict(enumerate(settings.work or [])).get(repeat)
        weights = load_weights(settings.pretrained_sources, ["forecast"], context)["forecast"]
        if replay or context.budget.seconds is None:
            return PretrainedPool(weights, (replay and replay.forecaster) or ForecasterLimits())
        estimates = _estimate_origin_seconds(weights, problem, context)
        seconds = BUDGET_FRACTION * context.get_remaining_seconds()
        fixed_count += FINAL_ORIGINS
        for context_length in CONTEXT_LENGTHS:
            count = int(max(0.0, seconds) / estimates[context_length]) - fixed_count
            if count >= MIN_ORIGINS:
                break
        if count < MIN_ORIGINS:
            return PretrainedPool(weights, ForecasterLimits(validation_origins=0))
        validation_count = max(round(VALIDATION_FRACTION * count), count - test_count)
        validation_count = min(validation_count, MAX_VALIDATION_ORIGINS)
        tested_count = min(test_count, count - validation_count)
        limits = ForecasterLimits(
            context_length=context_length if estimates[context_length] < estimates[None] else None,
            validation_origins=validation_count,
            test_origins=tested_count if tested_count < test_count else None,
        )
        seconds = estimates[context_length] * (validation_count + tested_count + fixed_count)
        return PretrainedPool(weights, limits, seconds)

    @property
    def max_test_origins(self) -> int | None:
        return self.limits.test_origins if self.member else None

    def validate_member(
        self, result: ForecastSearchResult, context: SearchContext
    ) -> tuple[PretrainedPool, ForecastSearchResult]:
        """Return the pool with its weight, and `result` with its leaderboard and replay log."""
        entry, pool = LeaderboardEntry(MODEL, status=TOO_SLOW), self
        if self.limits.validation_origins != 0:
            entry, pool = self._fit_weight(result, context)
        others = [LeaderboardEntry(**record) for record in result.leaderboard]
        entries = [replace(other, trust=other.trust * (1 - pool.weight)) for other in others]
        work = result.work.model_copy(
            update={"forecaster": self.limits, "pretrained": [self.weights.source]}
        )
        return pool, replace(result, leaderboard=rank_entries([*entries, entry]), work=work)

    def extend_model(self, model: ForecastModel) -> ForecastModel:
        """Return `model` with a new sink that pools its graph with the forecaster."""
        if self.member is None:
            return model
        trust = np.dstack([model.trust * (1 - self.weight), np.zeros(model.trust.shape[:2])])
        trust[:, :, -1] = self.weight
        edges = (len(model.graph) - 1,), ((self.weight,), (1 - self.weight,))
        graph = (*model.graph, EnsembleNode(len(model.members), *edges))
        return replace(model, graph=graph, members=[*model.members, self.member], trust=trust)

    def _fit_weight(
        self, result: ForecastSearchResult, context: SearchContext
    ) -> tuple[LeaderboardEntry, PretrainedPool]:
        assert result.validation
        data, pooled = result.validation
        model, limits = ChronosModel(self.weights, self.limits.context_length), self.limits
        first, inverse = data.rows.find_distinct_origins()
        count = limits.validation_origins or MAX_VALIDATION_ORIGINS
        chosen = np.sort(create_rng(0).permutation(len(first))[:count])
        is_chosen = np.isin(inverse, chosen)
        rows, pooled, origins = data.rows[is_chosen], pooled[is_chosen], data.rows.origins[first]
        start_time, start_cpu = time.monotonic(), time.process_time()
        forecasts = np.zeros((len(first), data.layout.step_count))
        for indices in np.array_split(chosen, 1 + len(chosen) // BATCH_ORIGINS):
            if len(indices) and not context.is_stopped():
                batch = data.layout.create_batch(
                    data.problem.panel, origins[indices], rows.step_count
                )
                forecasts[indices] = model.forecast(batch, rows.step_count)
        values = forecasts[inverse[is_chosen], rows.features.step - 1]
        values = np.maximum((values - rows.anchor) / rows.unit, rows.floor)
        is_valid = np.isfinite(values).all() and not context.is_stopped()
        length = min(data.layout.window_length, limits.context_length or math.inf)
        prior = compute_prior_weight(np.minimum(data.problem.panel.spans, length))
        weight = fit_weight(rows, pooled, values, data.problem, prior) if is_valid else 0.0
        error = float(np.abs(rows.target - values).mean()) if len(rows) else math.nan
        cost = 1e6 * (time.monotonic() - start_time) / max(1, len(chosen) * rows.step_count)
        notes = [f"validated on {len(chosen):,} of {len(first):,} origins"] * (
            len(chosen) < len(first)
        )
        notes += [f"tested on {limits.test_origins} origins"] * bool(weight and limits.test_origins)
        notes += [f"reads the last {limits.context_length} steps"] * bool(limits.context_length)
        entry = LeaderboardEntry(
            MODEL,
            error,
            trust=weight,
            status=KEPT if weight else REDUNDANT,
            fit_seconds=time.process_time() - start_cpu,
            predict_microseconds=cost,
            settings=json.dumps({"source": self.weights.source}, ensure_ascii=False),
            limit=", ".join(notes),
        )
        cost = ChronosLearner.predict_rates["call"]  # a saved model holds no timing
        member = ForecastMember(MODEL, {}, error if len(rows) else None, cost, window_model=model)
        return entry, replace(self, member=member if weight else None, weight=weight)


def compute_prior_weight(lengths: np.ndarray) -> float:
    """Return the weight before validation, given the steps that it reads of each series."""
    position = np.log(max(1, np.median(lengths)))
    return round(float(np.interp(position, np.log(PRIOR_LENGTHS), PRIOR_WEIGHTS)), 2)


def fit_weight(
    rows: OriginSample,
    pooled: np.ndarray,
    values: np.ndarray,
    problem: ForecastProblem,
    prior: float,
) -> float:
    """Return the most probable weight of `values` against `pooled`, or 0 if it is small."""
    if not len(rows):
        return prior
    power = 1 if problem.predicts_median else 2
    errors = np.abs(pooled + WEIGHT_GRID[:, None] * (values - pooled) - rows.target)
    log_losses = np.log(errors**power @ rows.weight + 1e-300) / power
    penalties = ((WEIGHT_GRID - prior) / PRIOR_DEVIATION) ** 2 / 2
    weight = WEIGHT_GRID[np.argmin(rows.estimate_effective_size() * log_losses + penalties)]
    return round(float(weight), 2) if weight >= MIN_WEIGHT else 0.0


def _estimate_origin_seconds(
    weights: Weights, problem: ForecastProblem, context: SearchContext
) -> dict[int | None, float]:
    """Return the seconds to forecast one origin for each of `CONTEXT_LENGTHS`, by a timing."""
    panel = problem.panel
    layout = choose_layout(panel, problem.step_count, problem.lags, problem.predicts_median)
    lengths = np.minimum(panel.spans, layout.window_length)

    def count_steps(context_length: int | None) -> np.ndarray:
        past = np.minimum(lengths, context_length or math.inf)
        return past + layout.step_count + FIXED_STEPS

    def time_forecast(origins: Origins, context_length: int | None) -> float:
        batch = layout.create_batch(panel, origins, layout.step_count)
        start_time = time.monotonic()
        ChronosModel(weights, context_length).forecast(batch, layout.step_count)
        return time.monotonic() - start_time

    # The first call also reads the weights from disk, which is part of loading them.
    context.budget.exclude_seconds(time_forecast(panel.ends[:1], 1))
    shortest = CONTEXT_LENGTHS[-1]
    cell_count = count_steps(shortest).mean() * (1 + len(layout.covariates))
    indices = np.linspace(0, len(lengths) - 1, math.ceil(TIMED_CELLS / cell_count)).astype(int)
    step_seconds = (
        time_forecast(panel.ends[indices], shortest) / count_steps(shortest)[indices].sum()
    )
    return {length: step_seconds * count_steps(length).mean() for length in CONTEXT_LENGTHS}
