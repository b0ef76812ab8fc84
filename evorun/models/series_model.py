"""The saved model of one or more series: a strategy, a calendar, and the latest rows."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from evorun.data.readers.header_layout import Header
from evorun.data.schema.column_formats import ColumnFormat, match_column_case
from evorun.data.schema.diagnostics import Diagnostics
from evorun.data.schema.target_column import TargetColumn
from evorun.data.time.future_steps import CLOSED_WEEKS, FutureSteps
from evorun.data.time.lags import LagPlan
from evorun.data.time.series_calendar import Calendar, format_series
from evorun.data.time.series_roles import parse_mask
from evorun.data.time.stored_history import SeriesHistory, extend_history
from evorun.data.time.timeline import Timeline
from evorun.data.time.timeline_builder import read_timeline
from evorun.errors import InputError
from evorun.formatting import format_count
from evorun.models.base_model import SERIES_EXPLANATION_ERROR, Model
from evorun.models.direct_strategy import DirectStrategy
from evorun.models.expression.formulas import FormulaFormatter
from evorun.models.forecast.forecast_model import ForecastModel
from evorun.models.forecast_explanation import explain_future, explain_rows
from evorun.models.forecast_options import NO_OPTIONS, ForecastOptions
from evorun.models.hierarchy_history import align_history, build_aggregate_history
from evorun.models.prediction import Prediction, validate_level
from evorun.models.recursive_strategy import RecursiveStrategy
from evorun.models.table_model import TableModel

MAX_CHART_STEPS = 500
SUM_OF_MEANS_NOTE = (
    "The prediction of a total is its mean. It differs from the sum of the steps' predictions, "
    "which are medians."
)

Strategy = DirectStrategy | RecursiveStrategy


def count_chart_steps(step_count: int) -> int:
    """Return the number of past steps to plot before a forecast of `step_count` steps."""
    return int(np.clip(3 * step_count, 60, MAX_CHART_STEPS))


@dataclass(frozen=True)
class SeriesModel(Model):
    """Reads the history and the future and selects the origins; `strategy` computes the values."""

    strategy: Strategy
    calendar: Calendar
    formats: dict[str, ColumnFormat]  # of the input columns
    history: SeriesHistory  # as `strategy` encodes it
    step_count: int  # the default for a forecast
    header: Header | None = None

    needs_history = True

    @staticmethod
    def from_timeline(
        strategy: Strategy,
        calendar: Calendar,
        formats: dict[str, ColumnFormat],
        timeline: Timeline,
        step_count: int,
        header: Header | None,
        last_steps: np.ndarray | None,
    ) -> SeriesModel:
        """Return a model that stores the end of `timeline`, up to each series' `last_steps`."""
        names = [calendar.target, calendar.time, calendar.series, *strategy.input_names]
        formats = {name: formats[name] for name in names if name}
        frame = timeline.frame[[calendar.target, *calendar.select_covariates(formats)]]
        timeline = strategy.encode_rows(replace(timeline, frame=frame), calendar.target, None)
        if last_steps is not None:
            timeline = timeline.select_rows(timeline.steps <= last_steps[timeline.series])
        latest = timeline.select_latest(calendar.target, _count_context_steps(strategy, calendar))
        history = SeriesHistory.from_timeline(latest)
        return SeriesModel(strategy, calendar, formats, history, step_count, header)

    @property
    def is_direct(self) -> bool:
        return isinstance(self.strategy, DirectStrategy)

    @property
    def has_hierarchy(self) -> bool:
        return isinstance(self.strategy, DirectStrategy) and self.strategy.reconciler is not None

    @property
    def statistic(self) -> str:
        """What `prediction` is: `mean`, `median`, a quantile such as `q0.9`, or `class`."""
        return self.strategy.statistic

    @property
    def forecast_model(self) -> ForecastModel:
        assert isinstance(self.strategy, DirectStrategy)
        return self.strategy.forecast_model

    @property
    def lag_plan(self) -> LagPlan:
        assert isinstance(self.strategy, RecursiveStrategy)
        return self.strategy.lag_plan

    @property
    def table_model(self) -> TableModel | None:
        return self.strategy.table_model

    @property
    def labels(self) -> list[str]:
        return self.table_model.labels if self.table_model else []

    @property
    def level(self) -> float:
        return self.strategy.level

    @property
    def target_name(self) -> str:
        return self.calendar.target

    @property
    def file_header(self) -> Header:
        calendar = self.calendar
        names = [calendar.target, *calendar.select_covariates(self.formats)]
        return self.header or Header([*calendar.time_names, *calendar.series_columns, *names])

    def with_table_model(self, table_model: TableModel) -> SeriesModel:
        assert isinstance(self.strategy, RecursiveStrategy)
        return replace(self, strategy=replace(self.strategy, table_model=table_model))

    def get_formulas(self) -> FormulaFormatter:
        assert self.table_model
        return self.table_model.get_formulas(self.lag_plan.base_name)

    def formula(self, latex: bool = False) -> str:
        if not self.is_direct:
            return "\n".join(self.get_formulas().format_equations(latex=latex))
        if (text := self.forecast_model.get_formula(latex)) is None:
            message = "a graph of models has no formula. Use `engine: {kind: tree}`"
            raise InputError(message, code="no_formula")
        return text

    def get_legend(self) -> list[str]:
        if self.is_direct:
            return self.forecast_model.get_legend()
        return self.get_formulas().format_legend()

    def read_labels(self, values: pd.Series, diagnostics: Diagnostics) -> np.ndarray:
        if self.table_model:
            return self.table_model.read_labels(values, diagnostics)
        column_format = self.formats[self.target_name]
        missing = column_format.missing if column_format.strict else ()  # 0.2.0 inferred codes
        target = TargetColumn(self.target_name, format=column_format, missing=missing)
        return target.parse_labels(values, diagnostics)

    def mark_training_rows(self, frame: pd.DataFrame) -> np.ndarray | None:
        if self.calendar.time is None:
            return None
        stored = self.stored_timeline
        last_step = stored.steps[stored.find_last_values(self.target_name)].max()
        timeline = read_timeline(self.calendar, frame, self.formats, Diagnostics())
        return np.append(timeline.steps <= last_step, np.nan)[timeline.input_indices]

    def mark_masked_rows(self, frame: pd.DataFrame) -> np.ndarray:
        frame = match_column_case(frame, [self.calendar.mask])
        if self.calendar.mask not in frame:
            return super().mark_masked_rows(frame)
        return parse_mask(frame[self.calendar.mask])

    def predict_cells(
        self,
        frame: pd.DataFrame,
        diagnostics: Diagnostics,
        level: float | None = None,
        raw_rows: Any = None,
    ) -> Prediction:
        """Forecast each row from `horizon` steps before it. Without history, it is missing."""
        history = self.read_history(frame, diagnostics)
        assert history.input_indices is not None
        level = self.level if level is None else validate_level(level)
        prediction = self.strategy.predict_rows(history, self.target_name, level, diagnostics)
        if missing_count := np.isnan(prediction.output[history.input_indices >= 0, 0]).sum():
            count = format_count(missing_count, "row")
            diagnostics.notes.append(f"No prediction for {count} without enough history.")
        return prediction

    def forecast_cells(
        self,
        steps: int | None,
        history: pd.DataFrame | None,
        future: pd.DataFrame | None,
        diagnostics: Diagnostics,
        level: float | None = None,
        options: ForecastOptions = NO_OPTIONS,
    ) -> pd.DataFrame:
        level = self.level if level is None else validate_level(level)
        plan = self._plan_steps(steps, history, future, diagnostics)
        options.check_size(plan.steps.size)
        table = self.strategy.forecast_table(plan, level, options, diagnostics)
        if options.is_sum and self.is_direct and self.statistic == "median":
            diagnostics.notes.append(SUM_OF_MEANS_NOTE)
        return table

    def explain_cells(
        self, frame: pd.DataFrame, diagnostics: Diagnostics, *, words: bool = False
    ) -> Iterator[pd.DataFrame]:
        if not isinstance(self.strategy, DirectStrategy):
            return super().explain_cells(frame, diagnostics)
        history = self.read_history(frame, diagnostics)
        return iter([explain_rows(self.strategy, history, self.target_name).set_axis(frame.index)])

    def explain_forecast_cells(
        self,
        steps: int | None,
        history: pd.DataFrame | None,
        future: pd.DataFrame | None,
        diagnostics: Diagnostics,
    ) -> pd.DataFrame:
        if not isinstance(self.strategy, DirectStrategy):
            raise InputError(SERIES_EXPLANATION_ERROR, code="not_explainable")
        plan = self._plan_steps(steps, history, future, diagnostics)
        return explain_future(self.strategy, plan, diagnostics)

    def _plan_steps(
        self,
        steps: int | None,
        history: pd.DataFrame | None,
        future: pd.DataFrame | None,
        diagnostics: Diagnostics,
    ) -> FutureSteps:
        calendar, notes, stored = self.calendar, diagnostics.notes, self.history.series_names
        timeline = self._read_forecast_history(history, diagnostics)
        if omitted := {key: stored[key] for key in stored if key not in timeline.series_names}:
            names = format_series(omitted)
            notes.append(f"Skipped {len(omitted):,} series that are not in the history: {names}.")
        step_count = self.step_count if steps is None else steps
        plan = FutureSteps.from_history(calendar, timeline, step_count, notes, align=self.is_direct)
        if self.is_direct:
            plan = _drop_series_without_context(plan, self.forecast_model.window_length, notes)
        if future is not None:
            columns = calendar.select_covariates(self.strategy.future_names)
            plan = plan.with_covariates(future, columns, self.formats, stored, diagnostics)
            if self.is_direct and self.forecast_model.layout.peers is None:
                _reject_new_series(plan)
        return plan

    def get_recent_history(self, history: pd.DataFrame | None) -> pd.DataFrame:
        timeline = self._read_forecast_history(history, Diagnostics())
        timeline = timeline.select_latest(self.target_name, MAX_CHART_STEPS)
        if not self.has_hierarchy:
            return self.calendar.to_frame(timeline)
        totals = build_aggregate_history(self.calendar, timeline)
        return pd.concat([totals, self.calendar.to_frame(timeline)], ignore_index=True)

    def compute_probe(self) -> np.ndarray:
        """Return a short forecast to compare on loading. A table model has its own probe."""
        if not isinstance(self.strategy, DirectStrategy):
            return np.empty(0)
        step_count = min(self.step_count, 3)
        return self.strategy.forecast_sample(self.stored_timeline, self.target_name, step_count)

    @cached_property
    def stored_timeline(self) -> Timeline:
        return self.history.to_timeline()

    def _read_forecast_history(
        self, frame: pd.DataFrame | None, diagnostics: Diagnostics
    ) -> Timeline:
        timeline = self.read_history(frame, diagnostics)
        if not self.has_hierarchy:
            return timeline
        return align_history(self.calendar, timeline, self.stored_timeline, diagnostics.notes)

    def read_history(self, frame: pd.DataFrame | None, diagnostics: Diagnostics) -> Timeline:
        """Return the encoded rows of `frame`, with the stored rows that they continue."""
        calendar, stored = self.calendar, self.stored_timeline
        if frame is None:
            return stored
        incoming = read_timeline(calendar, frame, self.formats, diagnostics)
        incoming = self.strategy.encode_rows(incoming, calendar.target, diagnostics)
        context_length = _count_context_steps(self.strategy, calendar)
        return extend_history(calendar, stored, incoming, context_length, diagnostics.notes)


def _drop_series_without_context(
    plan: FutureSteps, window_length: int, notes: list[str]
) -> FutureSteps:
    """Skip the series whose last `window_length` steps are all masked or missing."""
    is_kept = plan.origins - plan.history.steps[plan.end_indices] < window_length
    if is_kept.all():
        return plan
    names = plan.history.get_names(plan.series[~is_kept])
    text = f"{len(names):,} series without a value in {window_length:,} steps"
    if not is_kept.any():
        raise InputError(f"the history has only {text}", code="empty_history")
    notes.append(f"Skipped {text}: {format_series(names)}.")
    fields = ("end_indices", "origins", "steps", "repeats", "is_open")
    return replace(plan, **{name: getattr(plan, name)[is_kept] for name in fields})


def _reject_new_series(plan: FutureSteps) -> None:
    is_new = pd.isna(plan.history.get_values(plan.calendar.target, plan.end_indices))
    if names := plan.history.get_names(plan.series[is_new]):
        raise InputError(
            f"the model was trained on too few series to forecast one from `data.static` alone: "
            f"{format_series(names)}. Add a value to --history, or remove those rows",
            code="series_without_history",
        )


def _count_context_steps(strategy: Strategy, calendar: Calendar) -> int:
    """Return the number of each series' last steps that a forecast depends on."""
    if isinstance(strategy, RecursiveStrategy):
        return strategy.lag_plan.max_lag + 1
    week = calendar.axis.steps_per_week or 0
    return max(strategy.forecast_model.window_length, CLOSED_WEEKS * week)
