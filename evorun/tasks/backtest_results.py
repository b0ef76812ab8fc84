"""The scores of a backtest, its tables by step and by series, and its chart data."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from evorun.data.schema.diagnostics import Diagnostics
from evorun.data.splits import Splitter
from evorun.data.time.future_steps import FutureSteps
from evorun.data.time.series_calendar import NAME_SEPARATOR, Calendar
from evorun.data.time.timeline import Timeline
from evorun.losses import Loss
from evorun.metrics import get_metric, list_reported_metrics
from evorun.models.direct_strategy import DirectStrategy
from evorun.models.forecast.hierarchy import TOTAL_NAME
from evorun.models.forecast_options import PREVIEW_OPTIONS
from evorun.models.hierarchy_history import align_history, build_aggregate_history
from evorun.models.prediction import Prediction
from evorun.models.series_model import SeriesModel, count_chart_steps
from evorun.runtime.search_context import Record
from evorun.tasks.backtest import FORECAST_COLUMNS, MAX_BACKTEST_SERIES, Backtest
from evorun.tasks.base_task import Scores
from evorun.tasks.hierarchy_backtest import HierarchyResults
from evorun.tasks.run_metadata import BacktestExtent, Gain, RepeatMetadata
from evorun.tasks.scoring import estimate_gain

LEADING_SCORES = ("mase", "mae", "rmse", "interval_score", "coverage")
MIN_BOOTSTRAP_GROUPS = 4  # with fewer, the confidence interval is uninformative
WORST_SERIES_COUNT = 3
LARGEST_SERIES_COUNT = 3


def list_forecast_metrics(loss: Loss) -> list[str]:
    others = list_reported_metrics(loss, "forecasts", "numbers")
    return list(dict.fromkeys([*LEADING_SCORES, *others]))


@dataclass(frozen=True)
class BacktestResults:
    """Each model's forecasts of a backtest's rows. The engine's model comes first."""

    backtest: Backtest
    forecasts: dict[str, pd.DataFrame]
    timeline: Timeline
    calendar: Calendar
    level: float
    aggregates: HierarchyResults | None = None

    @property
    def model_forecast(self) -> pd.DataFrame:
        return next(iter(self.forecasts.values()))

    def compute_scores(self, metric: str) -> Scores:
        backtest, row_keys, level = self.backtest, self.backtest.row_keys, self.level
        names = list_forecast_metrics(backtest.target_data.loss)
        metrics = [
            {"model": model}
            | {name: backtest.compute_score(name, forecast, level) for name in names}
            for model, forecast in self.forecasts.items()
        ]
        tables = {
            "predictions.csv": self._build_prediction_table(),
            "by_step.csv": self._score_by("step").reset_index(),
        }
        if self.calendar.series:
            by_series = self._by_series.reset_index()
            tables["by_series.csv"] = by_series.assign(series=self._names[by_series.series])
        if self.aggregates:
            tables["by_level.csv"] = self.aggregates.score_levels(
                backtest, self.forecasts, self.calendar.series_columns, level
            )
        extent = BacktestExtent(
            first_step=row_keys.step.min(),
            last_step=row_keys.step.max(),
            origin_count=len(backtest.origins),
            series_count=row_keys.series.nunique(),
        )
        metadata = RepeatMetadata(test_row_count=len(row_keys), backtest=extent)
        return Scores(metrics, self._compute_gain(metric, metrics[1:]), metadata, tables=tables)

    def build_chart_table(self, model: SeriesModel) -> pd.DataFrame:
        """Return history, backtest and forecast rows of the largest and the worst series."""
        errors = self._by_series.xs(next(iter(self.forecasts)), level="model").mase
        reasons = dict.fromkeys(errors.index, "all")
        if len(errors) > WORST_SERIES_COUNT:
            series = self.backtest.row_keys.series
            sizes = pd.Series(np.abs(self.backtest.target_data.y)).groupby(series).mean()
            worst = errors.nlargest(WORST_SERIES_COUNT).index
            largest = sizes.drop(worst).nlargest(LARGEST_SERIES_COUNT).index
            reasons = dict.fromkeys(largest, "largest") | dict.fromkeys(worst, "worst")
        charts = [
            (self._names[index], reason, self._build_chart_lines(index, model))
            for index, reason in reasons.items()
        ]
        if self.aggregates:
            charts.insert(0, (TOTAL_NAME, "total", self._build_total_lines(self.aggregates, model)))
        forecasts = self._forecast_series(model, self.timeline.series_keys[list(reasons)])
        for name, _, lines in charts:
            if name in forecasts:
                lines["forecast"] = forecasts[name]
        return pd.concat(
            rows.assign(part=part, series=name, why=reason)
            for name, reason, lines in charts
            for part, rows in lines.items()
        ).reset_index(drop=True)

    @cached_property
    def _by_series(self) -> pd.DataFrame:
        return self._score_by("series")

    @cached_property
    def _names(self) -> np.ndarray:
        names = self.timeline.series_names.values()
        return np.array([NAME_SEPARATOR.join(parts) for parts in names], object)

    def _score_by(self, key: str) -> pd.DataFrame:
        groups = self.backtest.row_keys[key].to_numpy()
        tables = {
            model: self.backtest.score_groups(groups, forecast, self.level)
            for model, forecast in self.forecasts.items()
        }
        return pd.concat(tables, names=["model", key])

    def _compute_gain(self, metric: str, baselines: list[Record]) -> Gain:
        sign = 1 if get_metric(metric).lower_is_better else -1
        best = min(baselines, key=lambda row: sign * row[metric])["model"]
        forecasts = (self.model_forecast, self.forecasts[best])
        prediction, baseline = (Prediction(rows.prediction.to_numpy()) for rows in forecasts)
        target_data, groups = self.backtest.get_target_data(metric), self.backtest.group_rows()
        splitter = Splitter(np.zeros(len(groups), int), groups)
        gain = estimate_gain(
            prediction, baseline, target_data, rows=splitter, metric=metric, baseline_name=best
        )
        has_enough_groups = len(np.unique(groups)) >= MIN_BOOTSTRAP_GROUPS
        return gain if has_enough_groups else Gain(baseline=best, value=gain.value)

    def _build_prediction_table(self) -> pd.DataFrame:
        keys, timeline = self.backtest.row_keys, self.timeline
        indices = timeline.find_rows(keys.series.to_numpy(), (keys.origin + keys.step).to_numpy())
        columns = {"row": timeline.frame.index[indices], "actual": self.backtest.target_data.y}
        columns |= dict(self.model_forecast.items())
        columns |= self.calendar.build_key_columns(timeline, indices)
        return pd.DataFrame(columns | {"step": keys.step})

    @cached_property
    def _chart_calendar(self) -> Calendar:
        """Charts use naive wall times."""
        return replace(self.calendar, time_columns=None, zone=None)

    def _build_chart_lines(self, index: int, model: SeriesModel) -> dict[str, pd.DataFrame]:
        """Return one series' `history` and `backtest`."""
        calendar, stored = replace(self._chart_calendar, series=None), model.stored_timeline
        end_indices = stored.find_last_values(calendar.target)
        end = stored.steps[end_indices[stored.series_keys == self.timeline.series_keys[index]]]
        start = end - count_chart_steps(model.step_count) - model.step_count
        history = self.timeline.slice_series(np.array([index]), start, end)
        keys = self.backtest.row_keys[self.backtest.row_keys.series == index]
        return {
            "history": calendar.to_frame(replace(history, utc_offsets=None)),
            "backtest": self._select_chart_rows(keys, self.model_forecast, start[0], model),
        }

    def _build_total_lines(
        self, aggregates: HierarchyResults, model: SeriesModel
    ) -> dict[str, pd.DataFrame]:
        stored, target = model.stored_timeline, self.calendar.target
        step_count = count_chart_steps(model.step_count) + model.step_count
        latest = replace(stored.select_latest(target, step_count), utc_offsets=None)
        history = build_aggregate_history(self._chart_calendar, latest)
        keys = aggregates.rows.query("level == 0")
        forecast = next(iter(aggregates.forecasts.values()))
        lines = {"history": history[history.series == TOTAL_NAME]}
        if len(self.timeline.series_names) <= MAX_BACKTEST_SERIES:  # else the total is a sample's
            lines["backtest"] = self._select_chart_rows(keys, forecast, latest.steps.min(), model)
        return lines

    def _select_chart_rows(
        self, keys: pd.DataFrame, forecast: pd.DataFrame, start: int, model: SeriesModel
    ) -> pd.DataFrame:
        """Return the rows of `forecast` to draw, of those whose `origin` and `step` are `keys`."""
        assert isinstance(model.strategy, DirectStrategy)
        if model.strategy.horizon < model.step_count:  # the latest origin with the most steps
            keys = keys[keys.origin == keys.groupby("origin").size()[::-1].idxmax()]
        steps = (keys.origin + keys.step).loc[lambda steps: steps >= start]
        times = self._chart_calendar.to_user_times(steps.to_numpy()).to_numpy()
        return forecast.loc[steps.index].assign(time=times)

    def _forecast_series(self, model: SeriesModel, keys: np.ndarray) -> dict[str, pd.DataFrame]:
        """Return forecasts by series name, unless they need future values or take too long.

        A hierarchy is forecast whole, and otherwise only the series `keys` are.
        """
        calendar, stored = self._chart_calendar, replace(model.stored_timeline, utc_offsets=None)
        is_large = model.has_hierarchy and len(stored.series_names) > MAX_BACKTEST_SERIES
        if model.strategy.future_names or is_large:
            return {}
        if model.has_hierarchy:
            stored = align_history(calendar, stored, stored, [])
        forecasts: dict[str, pd.DataFrame] = {}
        for key in [None] if model.has_hierarchy else keys:
            future = FutureSteps.from_history(
                calendar, stored, model.step_count, [], align=True, key=key
            )
            if len(future.origins):
                table = model.strategy.forecast_table(
                    future, self.level, PREVIEW_OPTIONS, Diagnostics()
                )
                groups = table.groupby(table.get("series", np.full(len(table), "")))
                forecasts |= {name: rows[["time", *FORECAST_COLUMNS]] for name, rows in groups}
        return forecasts
