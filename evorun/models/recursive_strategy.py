"""Recursive forecasts: a table model on lag features, whose predictions are fed back as lags."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from evorun.data.schema.diagnostics import Diagnostics
from evorun.data.schema.feature_schema import Column
from evorun.data.time.future_steps import FutureSteps
from evorun.data.time.lags import LagGetter, LagPlan, LagTerm
from evorun.data.time.series_calendar import Calendar
from evorun.data.time.timeline import Timeline
from evorun.errors import InputError
from evorun.formatting import format_count, format_list
from evorun.models.forecast.distribution import Distribution
from evorun.models.forecast.error_model import (
    LOGITS,
    PRIOR_COEFFICIENTS,
    PROBABILITIES,
    QUANTILE_KNOTS,
    ErrorModel,
)
from evorun.models.forecast.step_correlation import GROWTH_EDGES, PRIOR_CORRELATIONS
from evorun.models.forecast_options import ForecastOptions
from evorun.models.forecast_table import build_forecast_table
from evorun.models.prediction import DEFAULT_LEVEL, Prediction
from evorun.models.table_model import TableModel

MAX_GROWTH_BLOCKS = 12  # of `horizon` steps each, over which interval growth is measured
MAX_GROWTH_ORIGINS = 150  # enough for a 90% quantile
MIN_ERROR_COUNT = 5  # at one distance, to estimate their quantile

Windows = dict[str, np.ndarray]  # by column: shape (origin_count, max_lag + step_count)


@dataclass(frozen=True)
class RecursiveStrategy:
    table_model: TableModel
    lag_plan: LagPlan
    growth: list[float] = field(default_factory=lambda: [1.0])  # interval factor per block
    nonnegative: bool = False  # clip forecasts at 0, unless the history has a negative value
    quantile: float | None = None  # that `table_model` predicts; None for a mean or a class

    @property
    def level(self) -> float:
        return self.table_model.level

    @property
    def statistic(self) -> str:
        if self.quantile is not None:
            return "median" if self.quantile == 0.5 else f"q{self.quantile:g}"
        return "class" if self.table_model.labels else "mean"

    @property
    def input_names(self) -> list[str]:
        return list(dict.fromkeys(term.column for term in self.lag_plan.terms))

    @property
    def future_names(self) -> list[str]:
        return self.input_names

    def encode_rows(
        self, timeline: Timeline, target: str, diagnostics: Diagnostics | None
    ) -> Timeline:
        """Return `timeline`: the table model encodes the lag features itself."""
        return timeline

    def predict_rows(
        self, history: Timeline, target: str, level: float, diagnostics: Diagnostics
    ) -> Prediction:
        """Return a prediction for each of `history.input_indices`."""
        assert history.input_indices is not None
        has_lags = self.lag_plan.has_required_lags(history.get_lagged)
        row_indices = np.intersect1d(np.flatnonzero(has_lags), history.input_indices)
        width = max(1, len(self.table_model.labels))
        output = np.full((len(history.steps) + 1, width), np.nan)  # the last row is for index -1
        output[row_indices] = self._predict_output(
            lambda name, lag: history.get_lagged(name, lag)[row_indices], diagnostics
        )
        return self.table_model.build_prediction(output[history.input_indices], level)

    def forecast_table(
        self, future: FutureSteps, level: float, options: ForecastOptions, diagnostics: Diagnostics
    ) -> pd.DataFrame:
        if options and self.table_model.labels:
            message = "quantiles, sum and paths require a numeric target, and this one has classes"
            raise InputError(message, code="not_a_regressor")
        if options and self.quantile not in (None, 0.5):  # its errors are not centered on 0
            raise InputError(
                "quantiles, sum and paths require a mean or a median, and this model of lags "
                f"predicts quantile={self.quantile:g}. Train with `data.steps`, or `metric: mae`",
                code="quantile_without_distribution",
            )
        horizon, history, indices = self.lag_plan.horizon, future.history, future.step_indices
        if self.table_model.target.edges and indices.shape[1] > horizon:
            message = f"steps={indices.shape[1]} exceeds {horizon}: a binned target cannot be a lag"
            raise InputError(message, code="binned_target_recursion")
        self._check_history(future, diagnostics)
        step_count = int(indices.max()) + 1
        windows = self._build_windows(future.calendar, history, future.end_indices, step_count)
        self._fill_covariates(windows, future, diagnostics)
        output = self._forecast_windows(windows, step_count, diagnostics)
        blocks = np.arange(step_count) // horizon
        growth = np.take(self.growth, blocks, mode="clip")
        growth *= np.sqrt(np.maximum(1, (blocks + 1) / len(self.growth)))
        is_nonnegative = self.nonnegative and not (history.frame[self.lag_plan.target] < 0).any()
        rows = np.concatenate(np.take_along_axis(output, indices[:, :, None], axis=1))
        prediction = self.table_model.build_prediction(rows, level, growth[indices.ravel()])
        if is_nonnegative:
            arrays = prediction.arrays
            prediction = Prediction(**{name: np.maximum(arrays[name], 0) for name in arrays})
        table = future.build_table(prediction.to_frame(self.table_model.labels))
        if not options:
            return table
        distribution = self._build_distribution(output[:, :, 0], growth, is_nonnegative)
        extended = build_forecast_table(future, distribution, level, options)
        return extended if options.is_sum else extended.assign(**table[["lower", "upper"]])

    def _build_distribution(
        self, point: np.ndarray, growth: np.ndarray, is_nonnegative: bool
    ) -> Distribution:
        """Return the symmetric distribution whose central intervals are the conformal ones."""
        if self.table_model.get_margin(DEFAULT_LEVEL) is None:
            message = "the model had too few validation rows for quantiles, a sum or paths"
            raise InputError(message, code="no_intervals")
        levels = 2 * PROBABILITIES[LOGITS > 0.05] - 1
        margins = np.array([self.table_model.get_margin(level) for level in levels], float)
        last = np.flatnonzero(~np.isnan(margins))[-1]  # beyond it, the tail is exponential
        logits = LOGITS[LOGITS > 0.05]
        margins = np.where(logits > logits[last], margins[last] * logits / logits[last], margins)
        margins = np.nan_to_num(margins)
        quantiles = np.tile(np.concatenate([-margins[::-1], [0], margins]), (QUANTILE_KNOTS, 1))
        errors = ErrorModel(PRIOR_COEFFICIENTS, quantiles, 1, PRIOR_CORRELATIONS)
        distribution = Distribution.from_scale(errors, point, np.broadcast_to(growth, point.shape))
        exponent = np.log(self.growth[-1]) / np.log(max(2, len(self.growth)))
        distribution = replace(
            distribution,
            floor=np.full(len(point), 0 if is_nonnegative else -np.inf),
            group=np.full(len(point), np.digitize(exponent, GROWTH_EDGES)),
        )
        return distribution.with_mean(point)

    def measure_growth(
        self, calendar: Calendar, timeline: Timeline, validation_indices: np.ndarray
    ) -> list[float]:
        """Return the interval factor per block, from rolling origins in the validation rows."""
        if self.table_model.labels or self.table_model.get_margin(DEFAULT_LEVEL) is None:
            return [1.0]
        horizon, max_lag = self.lag_plan.horizon, self.lag_plan.max_lag
        origins = timeline.find_windows(validation_indices, np.array([-horizon]))[:, 0]
        origins = origins[origins >= 0][:: 1 + len(origins) // MAX_GROWTH_ORIGINS]
        block_count = min(MAX_GROWTH_BLOCKS, max(2, len(validation_indices) // (3 * horizon)))
        step_count = block_count * horizon
        windows = self._build_windows(calendar, timeline, origins, step_count)
        steps = timeline.steps[origins, None] + 1 + np.arange(step_count)
        is_validation = steps <= timeline.steps[validation_indices].max()
        actual = np.where(is_validation, windows[calendar.target][:, max_lag:], np.nan)
        for name in windows.keys() - set(self.lag_plan.known_ahead):
            windows[name][:, max_lag:] = timeline.get_values(name, np.array([-1]))
        errors = np.abs(self._forecast_windows(windows, step_count, None)[:, :, 0] - actual)
        errors = errors[:, horizon - 1 :: horizon]
        has_enough = np.isfinite(errors).sum(axis=0) >= MIN_ERROR_COUNT
        sizes = [np.nanquantile(block, DEFAULT_LEVEL) for block in errors.T[has_enough]]
        if not sizes or not sizes[0] > 0:
            return [1.0]
        return np.maximum.accumulate(np.divide(sizes, sizes[0])).tolist()

    def _check_history(self, future: FutureSteps, diagnostics: Diagnostics) -> None:
        history, target, step_count = future.history, self.lag_plan.target, future.steps.shape[1]
        lags = self.lag_plan.required_lags
        ages = np.unique([lag - 1 - step for lag in lags for step in range(min(step_count, lag))])
        if np.ptp(history.steps[history.frame[target].notna()]) < ages[-1]:
            message = f"the history is too short: the model requires {ages[-1] + 1} steps"
            raise InputError(message, code="history_too_short")
        values = history.get_values(target, history.find_windows(future.end_indices, -ages))
        if missing_count := pd.isna(values).sum():
            count = format_count(missing_count, "missing value")
            diagnostics.notes.append(f"Forward-filled {count} in the recent history.")

    def _build_windows(
        self, calendar: Calendar, history: Timeline, origins: np.ndarray, step_count: int
    ) -> Windows:
        """Return each input column around the rows `origins`."""
        distances = np.arange(1 - self.lag_plan.max_lag, step_count + 1)
        row_indices = history.find_windows(origins, distances)
        windows = {}
        for name in (calendar.target, *self.input_names):
            if name == calendar.series:
                keys = history.series_keys[history.series[origins, None]]
                windows[name] = keys.repeat(len(distances), axis=1)
            elif name == calendar.time:
                windows[name] = calendar.axis.to_times(history.steps[origins, None] + distances)
            else:
                windows[name] = history.get_values(name, row_indices)
        return windows

    def _fill_covariates(
        self, windows: Windows, future: FutureSteps, diagnostics: Diagnostics
    ) -> None:
        """Write the future's columns into `windows`, in place."""
        cells = np.arange(len(future.origins))[:, None], self.lag_plan.max_lag + future.step_indices
        constant_names = []
        for name in future.calendar.select_covariates(windows):
            window = windows[name]
            if (values := (future.covariates or {}).get(name)) is not None:
                window[cells] = np.where(pd.isna(values), window[cells], values)
            if name in self.lag_plan.known_ahead:
                future.require_values(name, pd.notna(window[cells]))
            elif pd.isna(window[cells]).any():
                constant_names.append(name)
        if constant_names and future.steps.shape[1] > self.lag_plan.horizon:
            names = format_list(constant_names)
            diagnostics.notes.append(f"Held {names} at the last value. --future can supply values.")

    def _forecast_windows(
        self, windows: Windows, step_count: int, diagnostics: Diagnostics | None
    ) -> np.ndarray:
        """Return the outputs, shape (origin_count, step_count, width). Modifies `windows`."""
        plan = self.lag_plan
        first, required = plan.max_lag, max(plan.required_lags)
        for name, window in windows.items():
            filled = pd.DataFrame(window.T).ffill().bfill(limit=required).to_numpy().T
            span = slice(first - required if name == plan.target else first, None)
            window[:, span] = filled[:, span]

        def create_getter(start: int, stop: int) -> LagGetter:
            return lambda name, lag: windows[name][:, start - lag : stop - lag].ravel()

        origin_count = len(windows[plan.target])
        if not self.table_model.target.edges:
            for start in range(first, first + step_count, plan.horizon):
                stop = min(start + plan.horizon, first + step_count)
                values = self._predict_target(create_getter(start, stop))
                windows[plan.target][:, start:stop] = values.reshape(origin_count, stop - start)
        output = self._predict_output(create_getter(first, first + step_count), diagnostics)
        return output.reshape(origin_count, step_count, output.shape[1])

    def _predict_output(self, get_lagged: LagGetter, diagnostics: Diagnostics | None) -> np.ndarray:
        features = self.lag_plan.build_features(get_lagged)
        base = np.reshape(self.lag_plan.get_base_values(get_lagged), (-1, 1))
        return self.table_model.predict_output(features, diagnostics) + base

    def _predict_target(self, get_lagged: LagGetter) -> np.ndarray:
        """Return the values to feed back. Numeric inputs bypass pandas, which would dominate."""
        model = self.table_model
        if model.labels:
            codes = model.build_prediction(self._predict_output(get_lagged, None)).point
            return np.array(model.labels, object)[codes]
        if (inputs := self._numeric_inputs) is None:
            return self._predict_output(get_lagged, None)[:, 0]
        columns = [column.scale_numbers(term.compute_values(get_lagged)) for column, term in inputs]
        x = np.array(columns, np.float32 if model.schema.is_float32 else float).T
        return model.predictor.predict(x)[:, 0] + self.lag_plan.get_base_values(get_lagged)

    @cached_property
    def _numeric_inputs(self) -> list[tuple[Column, LagTerm]] | None:
        """The model's columns with their terms, if all are numbers without indicators."""
        columns = self.table_model.schema.columns
        terms = {term.name: term for term in self.lag_plan.terms}
        if any(column.format.kind != "number" or column.outliers for column in columns):
            return None
        return [(column, terms[column.name]) for column in columns]
