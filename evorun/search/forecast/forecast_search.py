"""Entry points of the forecast search: fit a model to a panel, refit it, or fit a baseline."""

import math
import time
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numba.core import event
from pydantic import NonNegativeInt, PositiveInt, TypeAdapter
from threadpoolctl import threadpool_limits

from evorun.data.time.panel import Panel
from evorun.errors import Interrupted, RunError
from evorun.learners.pretrained.weights import PretrainedLearner
from evorun.learners.window_learner import WindowLearner
from evorun.models.forecast import effect_kernels
from evorun.models.forecast.forecast_model import ForecastModel
from evorun.models.forecast.local_models import LocalModels
from evorun.runtime.lineage import Lineage
from evorun.runtime.process_pool import TIMEOUT_ERROR
from evorun.runtime.search_context import Record, SearchContext, State, create_rng, ignore_value
from evorun.runtime.thread_workers import ThreadWorkers
from evorun.search.edge.edge_settings import EdgeSettings, ForecastRefit, ReplayLog
from evorun.search.fit_queue import FitQueue
from evorun.search.forecast.combination import Combination, combine_members
from evorun.search.forecast.effect_fitting import has_effect_terms
from evorun.search.forecast.forecast_leaderboard import build_leaderboard
from evorun.search.forecast.forecast_portfolio import check_members, choose_pool, load_pretrained
from evorun.search.forecast.formula_search import search_formula
from evorun.search.forecast.member_fitting import ForecastFitter, ValidatedMember
from evorun.search.forecast.origin_sample import ForecastProblem, RollingValidation, draw_validation
from evorun.search.learner_config import LearnerConfig
from evorun.search.scheduler import Scheduler, describe_failure
from evorun.search.trees.tree_settings import TreeForecastLog, TreeSettings

DEFAULT_ORIGINS = 8000  # in a sample, without a budget
ORIGINS_PER_CORE_SECOND = 1000  # with a budget
MAX_SAMPLE_ORIGINS = 40_000
TREE_ORIGINS = 3000  # a small formula gains nothing from more
BASELINE_ORIGINS = 200  # a baseline needs them only for its intervals
GRAPH_SECONDS = 0.5  # reserved for evolution and the intervals
# A refit that is short of time is still better than a model without the latest steps, unless it has
# a smaller fraction of the search's rows, or lacks members with more of the trust.
MIN_REFIT_ROW_FRACTION = 0.25
MAX_MISSING_TRUST = 0.34
LIMITED_EFFECTS_NOTICE = (
    "The budget ended the fit of the effects early, so they may be less exact. "
    "For the full fit, increase `budget.seconds`."
)


@dataclass(frozen=True)
class ForecastSearchResult:
    search: GraphForecastSearch | TreeForecastSearch
    model: ForecastModel
    history: list[Record]
    lineage: Lineage
    work: Any  # for `engine.work`: a ReplayLog, a TreeForecastLog or a generation count
    failures: list[Record] = field(default_factory=list)
    leaderboard: list[Record] = field(default_factory=list)
    validation: tuple[RollingValidation, np.ndarray] | None = None  # with its rows' forecasts
    fit_seconds: float = 0.0  # after the sampling


@dataclass(frozen=True)
class RefitLimits:
    fit_seconds: float  # that sampling leaves for the members, if it can
    min_row_count: float
    effect_stages: int | None  # with fewer, the effects could have another form
    trust: dict[str, float]  # by config key; infinite for a member that the settings require

    @staticmethod
    def from_result(result: ForecastSearchResult, settings: EdgeSettings) -> RefitLimits:
        assert result.validation
        trust = {}
        for member, weight in zip(
            result.model.members, result.model.trust.mean((0, 1)), strict=True
        ):
            is_required = settings.graph or member.model in settings.require
            key = LearnerConfig(member.model, member.settings).key
            trust[key] = math.inf if is_required else weight
        row_count = MIN_REFIT_ROW_FRACTION * len(result.validation[0].sample)
        return RefitLimits(result.fit_seconds, row_count, result.work.effect_stages, trust)

    def allows_sample(self, data: RollingValidation, context: SearchContext) -> bool:
        is_large = context.budget.seconds is None or len(data.sample) >= self.min_row_count
        has_time = context.get_remaining_seconds() > 0
        return is_large and has_time and data.effect_stages == self.effect_stages

    def allows_missing(self, configs: Iterable[LearnerConfig]) -> bool:
        return sum(self.trust.get(config.key, 0) for config in configs) <= MAX_MISSING_TRUST


def check_settings(settings: EdgeSettings | TreeSettings, allow: Iterable[str] = ()) -> None:
    """Reject settings that a forecast cannot use."""
    if settings.kind == "edge":
        check_members(settings, allow)


def fit_forecaster(
    problem: ForecastProblem,
    settings: EdgeSettings | TreeSettings,
    seed: int,
    context: SearchContext,
    repeat: int = 0,
) -> ForecastSearchResult:
    start_time = time.monotonic()
    with event.install_recorder("numba:compile") as compiled:
        LocalModels(np.arange(12.0)[None] % 4, None, [4.0], 1, 2).forecast_smoothing()
        if has_effect_terms(problem.panel, problem.calendar):
            effect_kernels.compile_kernels()
    if compiled.buffer:
        context.budget.exclude_seconds(time.monotonic() - start_time)
    pretrained = load_pretrained(settings, context) if settings.kind == "edge" else {}
    with threadpool_limits(1):
        if settings.kind == "tree":
            return TreeForecastSearch.from_settings(problem, settings, seed, repeat).run(context)
        replay = dict(enumerate(settings.work or [])).get(repeat)
        return GraphForecastSearch(problem, settings, seed, pretrained, replay).run(context)


def refit_forecaster(
    result: ForecastSearchResult, panel: Panel, context: SearchContext
) -> ForecastSearchResult:
    """Return `result` with its work repeated on a longer `panel`, and its `work` updated.

    With a budget, the sample shrinks to fit it. The model is unchanged after a stop request, or if
    the refit falls short of its `RefitLimits`.
    """
    search = replace(result.search, problem=replace(result.search.problem, panel=panel))
    with threadpool_limits(1):
        refitted = search.replay_work(result, _drop_checkpoints(context))
    return result if context.is_stopped() else refitted


def fit_baseline(name: str, problem: ForecastProblem) -> ForecastModel:
    """Return the model of one local member, without effects, and with its own intervals."""
    with threadpool_limits(1):
        data = draw_validation(
            problem, BASELINE_ORIGINS, create_rng(0), SearchContext(), has_effects=False
        )
    return Combination([ValidatedMember.from_local(name, data.rows)]).build_model(data, data.rows)


@dataclass(frozen=True)
class TreeForecastSearch:
    problem: ForecastProblem
    settings: TreeSettings
    seed: int
    max_origins: int = TREE_ORIGINS
    effect_stages: int | None = None

    @staticmethod
    def from_settings(
        problem: ForecastProblem, settings: TreeSettings, seed: int, repeat: int
    ) -> TreeForecastSearch:
        """Return the search, with the limits of any `settings.work` for `repeat`."""
        work = dict(enumerate(settings.work or [])).get(repeat)
        limits = (work.origins, work.effect_stages) if isinstance(work, TreeForecastLog) else ()
        return TreeForecastSearch(problem, settings.with_replay(repeat), seed, *limits)

    def run(self, context: SearchContext) -> ForecastSearchResult:
        data = self._draw_sample(context, math.inf)
        if data.effect_stages != self.effect_stages:
            context.notify_user(LIMITED_EFFECTS_NOTICE)
        if context.is_stopped() or not self._is_complete(data):  # a resume has another sample
            context = _drop_checkpoints(context)
        start_time = time.monotonic()
        model, history, lineage = search_formula(data, self.settings, self.seed, context)
        work: Any = max(0, len(history) - 1)
        origins, stages = data.origin_count, data.effect_stages
        if origins < TREE_ORIGINS or stages is not None:
            work = TreeForecastLog(generations=work, origins=origins, effect_stages=stages)
        return ForecastSearchResult(
            replace(self, max_origins=origins, effect_stages=stages),
            model,
            history,
            lineage,
            work,
            leaderboard=build_leaderboard(model),
            fit_seconds=time.monotonic() - start_time,
        )

    def replay_work(
        self, result: ForecastSearchResult, context: SearchContext
    ) -> ForecastSearchResult:
        """Return `result` with the refitted model, unless the budget cuts any of the work."""
        if context.get_remaining_seconds() <= 0:
            return result
        data = self._draw_sample(context, result.fit_seconds)
        if not self._is_complete(data):
            return result
        generations = max(0, len(result.history) - 1)
        settings = self.settings.model_copy(update={"generations": generations or None})
        model, history, _ = search_formula(data, settings, self.seed, context)
        is_late = context.budget.seconds is not None and max(0, len(history) - 1) < generations
        return result if is_late else replace(result, model=model)

    def _draw_sample(self, context: SearchContext, reserve_seconds: float) -> RollingValidation:
        return draw_validation(
            self.problem,
            self.max_origins,
            create_rng(self.seed, 0),
            context,
            reserve_seconds=reserve_seconds,
            effect_stages=self.effect_stages,
        )

    def _is_complete(self, data: RollingValidation) -> bool:
        """Return True if no deadline limited the effects or the origins of `data`."""
        return (data.origin_count, data.effect_stages) == (self.max_origins, self.effect_stages)


@dataclass(frozen=True)
class GraphForecastSearch:
    problem: ForecastProblem
    settings: EdgeSettings
    seed: int
    pretrained: dict[str, WindowLearner]
    replay: ReplayLog | None
    refit: RefitLimits | None = None  # a refit that falls short of them raises TimeoutError

    def run(self, context: SearchContext) -> ForecastSearchResult:
        settings, replay = self.settings, self.replay
        configs = [replace(member, rows=None) for member in replay.members] if replay else []
        configs, data = configs or choose_pool(settings, self.seed), self._draw_sample(context)
        if self.refit and not self.refit.allows_sample(data, context):
            raise TimeoutError
        if data.effect_stages is not None and not replay:
            context.notify_user(LIMITED_EFFECTS_NOTICE)
        start_time = time.monotonic()
        state: State = {"origin_count": data.origin_count, "effect_stages": data.effect_stages}
        fitter = ForecastFitter(data, self.seed, self.pretrained)
        graph_seconds = min(GRAPH_SECONDS, max(0, context.get_remaining_seconds()) / 4)
        fitted = {member.config.key: member for member in fitter.fit_base_members(configs, context)}
        if context.is_stopped():  # the sample or the base members may be incomplete
            context = _drop_checkpoints(context)
        queued = [
            item for item in configs if item.key not in fitted and fitter.has_enough_data(item)
        ]
        if any(LearnerConfig(**item) not in queued for item in context.state.get("members", [])):
            raise ValueError("the checkpoint has a member that the settings do not")
        optional = [config for config in queued if config.model not in self.pretrained]
        scheduler = Scheduler(fitter, queued, optional)
        with closing(ThreadWorkers(context.jobs)) as workers:
            context = FitQueue(scheduler, workers, context, lambda: graph_seconds).resume(state)

        fitted |= {member.config.key: member for member in scheduler.get_members()}
        errors = {config.key: TIMEOUT_ERROR for config in queued if config.key not in fitted}
        for failure in scheduler.get_failures():
            errors[LearnerConfig(failure["model"], failure["settings"]).key] = failure["error"]
        late = [config for config in queued if errors.get(config.key) == TIMEOUT_ERROR]
        if self.refit and not self.refit.allows_missing(late):
            raise TimeoutError
        failures = [
            describe_failure(item, errors[item.key]) for item in queued if item.key in errors
        ]
        members = [fitted[config.key] for config in configs if config.key in fitted]
        self._check_pool(configs, members, errors, context)
        if not members:
            context.notify_user(
                "No model could be fitted, so the forecast is exponential smoothing."
            )
            members = [ValidatedMember.from_local("smoothing", data.rows)]

        if replay:
            settings = settings.model_copy(update={"generations": replay.generations})
            context = replace(context, budget=context.budget.with_limit(None))
        state |= scheduler.get_state() | {"failures": failures}
        combination, history, lineage = combine_members(
            members, data, settings, seed=self.seed, context=context, state=state
        )
        configs = [config for config in configs if config not in late]
        loaded = [item for item in self.pretrained.values() if isinstance(item, PretrainedLearner)]
        work = ReplayLog(
            members=[replace(config, rows=data.origin_count) for config in configs],
            generations=len(history) - 1 if history else self.settings.generations,
            stale=replay.stale if replay else [],
            pretrained=[item.get_weights().source for item in loaded],
            effect_stages=data.effect_stages,
        )
        model = combination.build_model(data, data.rows)
        leaderboard = build_leaderboard(model, members, data.rows, failures)
        validation = data, combination.predict_rows(data.rows)
        seconds = time.monotonic() - start_time
        return ForecastSearchResult(
            self, model, history, lineage, work, failures, leaderboard, validation, seconds
        )

    def replay_work(
        self, result: ForecastSearchResult, context: SearchContext
    ) -> ForecastSearchResult:
        """Return `result` with the refitted model, and with what that refit did in its `work`.

        If the refit is abandoned, all members are marked stale, so that a replay skips it too.
        """
        assert result.validation
        work, replay = result.work, self.replay
        configs = [item for index, item in enumerate(work.members) if index not in work.stale]
        limits = RefitLimits.from_result(result, self.settings)
        stale = [replace(item, rows=None) for item in work.members if item not in configs]
        skipped = []  # imports may have left the search no time for some members
        if configs and not replay and context.budget.seconds is not None:
            pool = choose_pool(self.settings, self.seed)
            pool = [replace(item, rows=configs[0].rows) for item in pool]
            skipped = [item for item in pool if item not in configs]
        planned = replay.refit.members if replay and replay.refit else configs + skipped
        if planned and limits.allows_missing(stale) and context.get_remaining_seconds() > 0:
            with suppress(Interrupted, TimeoutError):
                plan = work.model_copy(update={"members": planned})
                refitted = replace(self, replay=plan, refit=limits).run(context)
                if (done := refitted.work.members) != configs:
                    work = work.model_copy(update={"refit": ForecastRefit(members=done)})
                return replace(result, model=refitted.model, work=work)
        update = {"stale": list(range(len(work.members)))}
        return replace(result, work=work.model_copy(update=update))

    def _draw_sample(self, context: SearchContext) -> RollingValidation:
        """Return the sample of a replay or a checkpoint, or else one that fits the budget."""
        stages, reserve = None, -math.inf
        if self.replay and (members := self.replay.members):
            count, stages = members[0].rows or DEFAULT_ORIGINS, self.replay.effect_stages
            reserve = self.refit.fit_seconds if self.refit else reserve
        elif saved_count := context.state.get("origin_count"):
            count = TypeAdapter(PositiveInt).validate_python(saved_count)
            saved_stages = context.state.get("effect_stages")
            stages = TypeAdapter(NonNegativeInt | None).validate_python(saved_stages)
        else:
            budgeted = ORIGINS_PER_CORE_SECOND * context.jobs * (context.budget.seconds or 0)
            limits = [learner.max_origins or math.inf for learner in self.pretrained.values()]
            count = int(min(max(budgeted, DEFAULT_ORIGINS), MAX_SAMPLE_ORIGINS, *limits))
            reserve = math.inf
        return draw_validation(
            self.problem,
            count,
            create_rng(self.seed, 0),
            context,
            fold_count=self.settings.folds,
            reserve_seconds=reserve,
            effect_stages=stages,
        )

    def _check_pool(
        self,
        configs: list[LearnerConfig],
        members: list[ValidatedMember],
        errors: dict[str, str],
        context: SearchContext,
    ) -> None:
        """Raise if a required member is missing, or if none is left because of an error."""
        fitted = [member.config for member in members]
        models = set(self.settings.require) - {config.model for config in fitted}
        is_static = bool(self.settings.graph)
        missing = [c for c in configs if c not in fitted and (is_static or c.model in models)]
        if context.is_stopped() and (missing or not members):
            raise Interrupted
        failed = [c for c in configs if errors.get(c.key, TIMEOUT_ERROR) != TIMEOUT_ERROR]
        for config in missing or ([] if members else failed):
            if config.key not in errors:
                message = f"the series are too short for the required model {config.model!r}"
                raise RunError(message, code="series_too_short")
            subject = "a required model" if missing else "every model"
            message = f"{subject} failed. {config.model}: {errors[config.key]}"
            raise RunError(message, code="fit_failed")


def _drop_checkpoints(context: SearchContext) -> SearchContext:
    return replace(context, state={}, save_state=ignore_value)
