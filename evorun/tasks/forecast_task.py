"""The forecast task: every step ahead of every series, scored by a backtest."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from evorun.data.schema.feature_schema import describe_dropped_columns
from evorun.data.time.lags import expand_lags
from evorun.data.time.panel import CovariateEncoder, Panel, build_panel
from evorun.errors import InputError
from evorun.formatting import format_count, format_list
from evorun.metrics import create_loss, list_metrics
from evorun.models.direct_strategy import DirectStrategy
from evorun.models.forecast.forecast_model import ForecastModel
from evorun.models.forecast.reconciliation import Reconciler
from evorun.models.series_model import SeriesModel
from evorun.runtime.search_context import SearchContext
from evorun.search.forecast import forecast_search
from evorun.search.forecast.origin_sample import MEAN_METRICS, ForecastProblem
from evorun.search.forecast.pretrained_pooling import PretrainedPool, is_pooled
from evorun.tasks.backtest import Backtest, HoldoutWindow, count_hierarchy_times, split_series
from evorun.tasks.backtest_results import BacktestResults, list_forecast_metrics
from evorun.tasks.base_task import Task, TaskResult
from evorun.tasks.forecast_budget import PanelShape
from evorun.tasks.hierarchy_backtest import (
    MAX_VALIDATION_SERIES,
    choose_reconciler,
    count_node_origins,
    find_innermost_groups,
    iter_hierarchy_origins,
    reconcile_backtest,
    validate_hierarchy,
)
from evorun.tasks.run_metadata import RefitSummary
from evorun.tasks.table_loader import Table
from evorun.tasks.task_settings import TaskSettings, check_metric

BASELINES = ("seasonal_naive", "smoothing")
# Of the budget after the backtest and saving. The rest is for the refit and a safety margin.
SEARCH_FRACTION = 0.45  # the refit does the same work again
SEARCH_FRACTION_WITHOUT_REFIT = 0.8
MIN_SPARSE_FRACTION = 0.1  # of the series are mostly 0, for the default forecast to be the mean
MEAN_FORECAST_NOTE = "Many values are 0, so the metric is rmse. `metric: mase` gives medians."


class ForecastTask(Task):
    supports_hooks = False

    def __init__(self, settings: TaskSettings, table: Table, allow: Iterable[str] = ()) -> None:
        assert table.timeline
        data = table.data
        self.table, self.timeline, self.calendar = table, table.timeline, table.calendar
        forecast_search.check_settings(settings.engine, tuple(allow))
        _check_keys(settings)
        default = self.calendar.axis.default_step_count
        has_horizon = "horizon" in data.model_fields_set
        self.step_count = data.steps or (data.horizon if has_horizon else default)
        self.split = split = split_series(table, settings.split, self.step_count)
        self.encoders, dropped = self._fit_encoders(split.last_training_steps)
        self.panel = panel = self._build_panel(self.encoders)
        self.training_panel = panel.truncate_after(split.last_training_steps)
        default_metric = "rmse" if data.hierarchy else _choose_metric(self.training_panel)
        self.metric = settings.metric or default_metric
        self.loss = create_loss(self.metric, panel.values, quantile=settings.quantile)
        self.backtest = self._create_backtest(split.test, "test")
        window = split.selection
        self.selection = self._create_backtest(window, "selection") if window else None
        data = data.model_copy(update={"steps": self.step_count})
        update = {"data": data, "split": split.settings, "metric": self.metric}
        self.settings = settings.model_copy(update=update)
        self.score_names = list_forecast_metrics(self.loss)
        self.refit_encoders = self.encoders
        if self.should_refit:
            self.refit_encoders, dropped = self._fit_encoders(panel.last_steps)
        self.notes = [*table.notes, *self._describe_task(), *describe_dropped_columns(dropped)]
        if not settings.metric and self.metric == "rmse" and not data.hierarchy:
            self.notes.append(MEAN_FORECAST_NOTE)
        self.warnings = table.warnings

    @property
    def should_refit(self) -> bool:
        refit = self.settings.refit
        return not self.table.test_file_row_count if refit is None else refit

    def run(self, repeat: int, context: SearchContext) -> TaskResult:
        budget, refit = context.budget, self.should_refit and repeat == 0
        shape = PanelShape(
            len(self.panel.values),
            len(self.panel),
            self.step_count,
            bool(self.table.data.hierarchy),
        )
        saving_seconds = shape.estimate_saving_seconds() if repeat == 0 else 0.0
        problem, seed = self._create_problem(), self.derive_seed(repeat)
        engine = self.settings.engine
        search_context, pool = context, self._load_pretrained(problem, context, repeat)
        if pool:
            engine = engine.model_copy(update={"pretrained": None})
        if budget.seconds is not None:
            backtest_seconds = shape.estimate_backtest_seconds() * (1 + bool(self.selection))
            remaining = budget.remaining_seconds - (pool.reserve_seconds if pool else 0)
            available = max(remaining - backtest_seconds - saving_seconds, remaining / 3)
            fraction = SEARCH_FRACTION if refit else SEARCH_FRACTION_WITHOUT_REFIT
            limit = budget.elapsed_seconds + fraction * available
            search_context = replace(context, budget=budget.with_limit(limit))
        result = forecast_search.fit_forecaster(
            problem, engine, seed, context=search_context, repeat=repeat
        )
        if pool:
            pool, result = pool.validate_member(result, context)
        extend_model = pool.extend_model if pool else lambda model: model
        tested, backtest = extend_model(result.model), self.backtest
        if pool and pool.max_test_origins:
            backtest = _sample_origins(backtest, pool.max_test_origins)
            context.notify_user(
                f"To meet the budget with the pretrained model, the backtest uses "
                f"{len(backtest.origins):,} of its {len(self.backtest.origins):,} origins."
            )
        search_seconds = budget.elapsed_seconds
        loss = result.history[-1]["best_fitness"] if result.history else np.inf
        if context.is_stopped():
            reconciler = Reconciler("bottom_up") if self.table.data.hierarchy else None
            model = self._build_saved_model(result.model, self.encoders, reconciler)
            return TaskResult(model if repeat == 0 else None, loss)
        with threadpool_limits(1):
            reconciler = self._choose_reconciler(tested, context.jobs)
            models: dict[str, ForecastModel] = {self.settings.engine.kind: tested}
            models |= {name: _fit_baseline(name, problem) for name in BASELINES}
            results = self._run_backtest(backtest, models, reconciler, context.jobs)
            scores = replace(
                results.compute_scores(self.metric),
                selection=self._score_selection(tested, reconciler),
                history=result.history,
                failures=result.failures,
                work=[result.work],
                search_seconds=search_seconds,
            )
        leaderboard = {"leaderboard.csv": pd.DataFrame(result.leaderboard)}
        scores = replace(scores, tables=scores.tables | leaderboard)
        if repeat > 0:
            return TaskResult(None, loss, scores)
        fitted, summary = result.model, RefitSummary(status="not_refitted")
        if refit:
            is_unchanged = self.refit_encoders == self.encoders
            panel = self.panel if is_unchanged else self._build_panel(self.refit_encoders)
            refit_context = replace(context, budget=budget.reserve_seconds(saving_seconds))
            refitted = forecast_search.refit_forecaster(result, panel, refit_context)
            fitted, scores = refitted.model, replace(scores, work=[refitted.work])
            summary = RefitSummary(status="out_of_time" if fitted is result.model else "refitted")
        encoders = self.encoders if fitted is result.model else self.refit_encoders
        model = self._build_saved_model(extend_model(fitted), encoders, reconciler)
        update = {"lineage": result.lineage, "is_fallback": not result.history, "refit": summary}
        tables = scores.tables | {"shown.csv": results.build_chart_table(model)}
        scores = replace(scores, tables=tables, metadata=scores.metadata.model_copy(update=update))
        return TaskResult(model, loss, None if context.is_stopped() else scores)

    def _load_pretrained(
        self, problem: ForecastProblem, context: SearchContext, repeat: int
    ) -> PretrainedPool | None:
        engine, test_count = self.settings.engine, len(self.backtest.origins)
        if engine.kind != "edge" or not is_pooled(engine):
            return None
        fixed_count = len(self.selection.origins) if self.selection else 0
        if self.table.data.hierarchy:  # reconciliation needs all series, also for its validation
            test_count, fixed_count = 0, count_node_origins(self.timeline, fixed_count + test_count)
        return PretrainedPool.from_settings(
            engine, problem, context, repeat=repeat, test_count=test_count, fixed_count=fixed_count
        )

    def _fit_encoders(self, ends: np.ndarray) -> tuple[list[CovariateEncoder], dict[str, str]]:
        """Fit on each series up to `ends`. Return the encoders, and why other columns have none."""
        table = self.table
        is_training = self.timeline.steps <= ends[self.timeline.series]
        encoders, dropped = [], {}
        for name in (name for name in table.features if name not in self.calendar.key_columns):
            values, known_ahead = table.frame[name][is_training], name in table.data.known_ahead
            encoder = CovariateEncoder.from_values(values, table.formats[name], known_ahead)
            if isinstance(encoder, str):
                dropped[name] = encoder
            else:
                encoders.append(encoder)
        return encoders, dropped

    def _build_panel(self, encoders: list[CovariateEncoder]) -> Panel:
        """Return all steps before `split.end`."""
        data, calendar = self.table.data, self.calendar
        blocks = [encoder.encode_values(self.timeline.frame, None) for encoder in encoders]
        panel = build_panel(self.timeline, calendar.target, encoders, blocks, data.weight)
        panel = replace(panel, seasons=calendar.axis.seasons, user_seasons=calendar.user_seasons)
        return panel if self.split.ends is None else panel.truncate_after(self.split.ends)

    def _create_backtest(self, window: HoldoutWindow, key: str) -> Backtest:
        horizon = self.table.data.horizon
        time_count, groups = None, None
        if self.table.data.hierarchy:
            time_count = count_hierarchy_times(len(self.panel), self.step_count)
            groups = find_innermost_groups(self.timeline)
        backtest = Backtest.from_window(
            self.panel, window, horizon, self.step_count, time_count=time_count, groups=groups
        )
        if not len(backtest.target_data.y):
            raise InputError(
                f"no value in the {key} part has a value {format_count(horizon, 'step')} before "
                f"it to forecast from. Increase `split.{key}`",
                ("split", key),
                code="empty_backtest",
            )
        return replace(backtest, target_data=replace(backtest.target_data, loss=self.loss))

    def _create_problem(self) -> ForecastProblem:
        data = self.table.data
        return ForecastProblem(
            self.training_panel,
            self.step_count,
            metric=self.metric,
            quantile=self.settings.quantile or 0.5,
            first_step=data.horizon,
            lags=expand_lags(data.lags) if isinstance(data.lags, int | list) else None,
            target=self.calendar.target,
            calendar=self.calendar,
        )

    def _choose_reconciler(self, model: ForecastModel, jobs: int) -> Reconciler | None:
        if not self.table.data.hierarchy:
            return None
        origins = validate_hierarchy(
            model, self.training_panel, self.timeline, self.step_count, jobs
        )
        return choose_reconciler(origins, len(self.panel) <= MAX_VALIDATION_SERIES)

    def _run_backtest(
        self,
        backtest: Backtest,
        models: dict[str, ForecastModel],
        reconciler: Reconciler | None,
        jobs: int = 1,
    ) -> BacktestResults:
        """The first of `models` is the engine's."""
        level, (name, model) = self.settings.level, next(iter(models.items()))
        backtest, outputs = backtest.forecast([*models.values()], self.panel, jobs)
        distributions, aggregates = dict(zip(models, outputs, strict=True)), None
        forecasts = {key: backtest.build_frame(item, level) for key, item in distributions.items()}
        forecasts["persistence"] = backtest.forecast_persistence(self.panel)
        if reconciler:
            origins = iter_hierarchy_origins(backtest, outputs[0], model, self.panel, self.timeline)
            forecasts[name], aggregates = reconcile_backtest(
                backtest, list(origins), reconciler, distributions, level
            )
        return BacktestResults(backtest, forecasts, self.timeline, self.calendar, level, aggregates)

    def _score_selection(self, model: ForecastModel, reconciler: Reconciler | None) -> float | None:
        if self.selection is None:
            return None
        results = self._run_backtest(self.selection, {"model": model}, reconciler)
        return results.backtest.compute_score(self.metric, results.model_forecast, results.level)

    def _build_saved_model(
        self, model: ForecastModel, encoders: list[CovariateEncoder], reconciler: Reconciler | None
    ) -> SeriesModel:
        strategy = DirectStrategy(
            model, encoders, self.table.data.horizon, self.settings.level, reconciler
        )
        table, ends = self.table, self.split.ends
        return SeriesModel.from_timeline(
            strategy,
            self.calendar,
            table.formats,
            self.timeline,
            self.step_count,
            table.header,
            ends,
        )

    def _describe_task(self) -> list[str]:
        series_count, origins = len(self.panel), self.backtest.origins
        scope = f" in {series_count:,} series" if self.calendar.series else ""
        preposition = "at" if self.table.data.horizon == self.step_count else "up to"
        distance = f"{preposition} {format_count(self.step_count, 'step')} ahead"
        step = self.calendar.axis.describe_step()
        lines = [f"Forecasts {self.calendar.target!r}{scope}, {distance}. {step}"]
        lines.append(self._describe_statistic())
        known_ahead = {encoder.name: encoder.known_ahead for encoder in self.refit_encoders}
        for is_known, label in ((True, "Known ahead"), (False, "Known only up to the origin")):
            if names := [name for name in known_ahead if known_ahead[name] == is_known]:
                lines.append(f"{label}: {format_list(names, 12)}.")
        if self.calendar.holidays:
            lines.append(f"Public holidays: {self.calendar.holidays}.")
        tested_count = len(np.unique(origins.series))
        sample = f", in {tested_count:,} of the series" if tested_count < series_count else ""
        if self.settings.engine.kind == "edge" and self.settings.engine.pretrained:
            sample += ", or from fewer if the leaderboard says so"
        lines.append(
            f"The last {format_count(self.split.test.length, 'step')} are held out, and forecast "
            f"from {format_count(len(origins), 'origin')}{sample}."
        )
        if (ends := self.split.ends) is not None:
            row_count = (self.timeline.steps > ends[self.timeline.series]).sum()
            lines.append(f"Left out {format_count(row_count, 'row')} at or after `split.end`.")
        return lines

    def _describe_statistic(self) -> str:
        if names := self.table.data.hierarchy:
            return f"Forecasts are means, reconciled across {', '.join(names)} and the total."
        if self.metric == "pinball":
            return (
                f"Forecasts are {self.settings.quantile or 0.5:g}-quantiles, which do not add up."
            )
        if self.metric in MEAN_METRICS:
            return "Forecasts are means, which add up."
        return "Forecasts are medians, which do not add up. For totals, use `forecast --sum`."


def _sample_origins(backtest: Backtest, count: int) -> Backtest:
    ranks = np.random.default_rng(0).permutation(len(backtest.origins))
    return backtest.select_origins(ranks < count)


def _fit_baseline(name: str, problem: ForecastProblem) -> ForecastModel:
    """Without correlations, the distribution leaves the member's own point forecast unchanged."""
    model = forecast_search.fit_baseline(name, problem)
    return replace(model, errors=replace(model.errors, correlations=None))


def _choose_metric(training: Panel) -> str:
    """Return `rmse` if many series are mostly 0, since their medians are 0, and else `mase`."""
    series = training.observed.series
    is_zero = training.values[~np.isnan(training.values)] == 0
    value_counts = np.bincount(series)
    zero_counts = np.bincount(series, is_zero)
    is_sparse = (2 * zero_counts > value_counts)[zero_counts < value_counts]
    has_sparse_series = is_sparse.sum() >= MIN_SPARSE_FRACTION * max(1, len(is_sparse))
    return "rmse" if has_sparse_series or is_zero.mean() > 0.5 else "mase"


def _check_keys(settings: TaskSettings) -> None:
    if settings.threshold is not None or settings.costs:
        key = "costs" if settings.costs else "threshold"
        message = f"`{key}` requires classes, and a forecast is a number"
        raise InputError(message, (key,), code="not_a_classifier")
    if settings.split.folds:
        message = "a forecast is tested from rolling origins. For more, increase `split.test`"
        raise InputError(message, ("split", "folds"), code="folds_in_forecast")
    if settings.metric == "pinball" and settings.data.hierarchy:
        message = "quantiles do not add up. For a hierarchy's, use `forecast --quantiles`"
        raise InputError(message, ("metric",), code="quantile_in_hierarchy")
    if settings.metric:
        check_metric(settings.metric, list_metrics("forecasts", "numbers"), "forecasts")
