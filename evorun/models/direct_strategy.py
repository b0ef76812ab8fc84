"""Direct forecasts: a `ForecastModel` predicts all steps ahead from one window."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import pandas as pd

from evorun.data.schema.diagnostics import Diagnostics
from evorun.data.time.future_steps import FutureSteps
from evorun.data.time.panel import CovariateEncoder, Origins, Panel, build_panel
from evorun.data.time.timeline import SeriesNames, Timeline
from evorun.models.forecast.aggregate_forecasts import iter_base_forecasts, select_smoothing
from evorun.models.forecast.distribution import Distribution
from evorun.models.forecast.forecast_model import ForecastModel, forecast_panel
from evorun.models.forecast.reconciliation import HierarchyForecast, Reconciler
from evorun.models.forecast_options import ForecastOptions
from evorun.models.forecast_table import build_forecast_table, build_hierarchy_table
from evorun.models.prediction import DEFAULT_LEVEL, Prediction
from evorun.runtime.thread_map import ALL_CORES

BATCH_ORIGINS = 20_000  # bounds the memory of `predict_rows`


@dataclass(frozen=True)
class DirectStrategy:
    forecast_model: ForecastModel
    encoders: list[CovariateEncoder]
    horizon: int = 1  # of `predict_rows`
    level: float = DEFAULT_LEVEL
    reconciler: Reconciler | None = None  # of a hierarchy

    table_model: ClassVar[None] = None

    @property
    def statistic(self) -> str:
        if (quantile := self.forecast_model.quantile) is not None:
            return f"q{quantile:g}"
        return (
            "median"
            if self.forecast_model.layout.predicts_median and not self.reconciler
            else "mean"
        )

    @property
    def input_names(self) -> list[str]:
        return [encoder.name for encoder in self.encoders]

    @property
    def future_names(self) -> list[str]:
        return [encoder.name for encoder in self.encoders if encoder.known_ahead]

    def encode_rows(
        self, timeline: Timeline, target: str, diagnostics: Diagnostics | None
    ) -> Timeline:
        """Return `target`, covariate i as `target[i]`, and each series' last UTC offset."""
        frame = timeline.frame
        blocks = (encoder.encode_values(frame, diagnostics) for encoder in self.encoders)
        covariates = (column for block in blocks for column in block.T)
        columns = {f"{target}[{index}]": column for index, column in enumerate(covariates)}
        utc_offsets = timeline.get_utc_offsets(timeline.last_indices[timeline.series])
        encoded = pd.DataFrame({target: frame[target]} | columns)
        return replace(timeline, frame=encoded, utc_offsets=utc_offsets)

    def predict_rows(
        self, history: Timeline, target: str, level: float, diagnostics: Diagnostics
    ) -> Prediction:
        """Return a prediction for each of `history.input_indices`."""
        assert history.input_indices is not None
        panel = self.build_panel(history, target)
        row_indices = np.intersect1d(np.arange(len(history.steps)), history.input_indices)
        output = np.full((3, len(history.steps) + 1), np.nan)  # the last is for index -1
        row_indices = row_indices[np.argsort(history.steps[row_indices], kind="stable")]
        steps = history.steps[row_indices]  # a batch has whole times, which a hierarchy needs
        starts = np.unique(np.searchsorted(steps, steps[BATCH_ORIGINS::BATCH_ORIGINS]))
        for batch in np.split(row_indices, starts):
            origins = Origins(history.series[batch], history.steps[batch] - self.horizon)
            distribution = self.forecast_origins(panel, history.series_names, origins, self.horizon)
            forecast = distribution.compute_forecast(level)
            output[:, batch] = np.array([forecast.point, forecast.lower, forecast.upper])[:, :, -1]
        point, lower, upper = output[:, history.input_indices]
        return Prediction(point, lower=lower, upper=upper)

    def forecast_origins(
        self, panel: Panel, names: SeriesNames, origins: Origins, step_count: int
    ) -> Distribution:
        """Return the distribution at `origins`. A hierarchy reconciles those of the same step."""
        (leaves,) = forecast_panel([self.forecast_model], panel, origins, step_count, ALL_CORES)
        if self.reconciler is None:
            return leaves
        mean = leaves.mean.copy()
        for indices, forecast in self._iter_reconciled(panel, names, origins, leaves):
            mean[indices] = forecast.leaves.mean
        return leaves.with_mean(mean)

    def _iter_reconciled(
        self, panel: Panel, names: SeriesNames, origins: Origins, leaves: Distribution
    ) -> Iterator[tuple[np.ndarray, HierarchyForecast]]:
        model, reconciler = self.forecast_model, self.reconciler
        assert reconciler
        model = select_smoothing(model) if reconciler.smooths_aggregates else model
        for indices, (base,) in iter_base_forecasts([model], panel, names, origins, leaves):
            yield indices, reconciler.reconcile(base)

    def forecast_table(
        self, future: FutureSteps, level: float, options: ForecastOptions, diagnostics: Diagnostics
    ) -> pd.DataFrame:
        panel, origins = self.build_inputs(future, diagnostics)
        model, step_count = self.forecast_model, int(future.step_indices.max()) + 1
        (leaves,) = forecast_panel([model], panel, origins, step_count, options.thread_count)
        if self.reconciler is None:
            return build_forecast_table(future, leaves, level, options)
        names = future.history.get_names(future.series)
        ((_, forecast),) = self._iter_reconciled(panel, names, origins, leaves)
        return build_hierarchy_table(future, forecast, level, options)

    def build_inputs(self, future: FutureSteps, diagnostics: Diagnostics) -> tuple[Panel, Origins]:
        """Return the context and the future covariates of each series of `future`, in its order."""
        starts = future.history.steps[future.end_indices] - self.forecast_model.window_length + 1
        history = future.history.slice_series(future.series, starts, future.steps.max(axis=1))
        panel = self.build_panel(history, future.calendar.target)
        self._fill_covariates(panel, future, diagnostics)
        return panel, Origins(np.arange(len(panel)), future.origins)

    def forecast_sample(self, history: Timeline, target: str, step_count: int) -> np.ndarray:
        """Return the point forecasts of the first two series, without future covariates."""
        panel = self.build_panel(history.select_rows(history.series < 2), target)
        return self.forecast_model.forecast(panel, panel.ends, step_count).point

    def build_panel(self, history: Timeline, target: str) -> Panel:
        columns = history.frame.drop(columns=target).to_numpy(float)
        return build_panel(history, target, self.encoders, [columns])

    def _fill_covariates(self, panel: Panel, future: FutureSteps, diagnostics: Diagnostics) -> None:
        """Write the known-ahead columns into the future rows of `panel`, in place."""
        row_indices = (panel.offsets[:-1] - panel.starts)[:, None] + future.steps
        stops = np.cumsum([len(encoder.covariates) for encoder in self.encoders])
        for encoder, stop in zip(self.encoders, stops, strict=True):
            if not encoder.known_ahead or panel.columns is None:
                continue
            block = panel.columns[:, stop - len(encoder.covariates) : stop]
            is_known = ~np.isnan(block[row_indices, 0])
            if (values := (future.covariates or {}).get(encoder.name)) is not None:
                is_set = pd.notna(values) if encoder.missing_code is None else future.has_row
                cells = pd.DataFrame({encoder.name: values[is_set]})
                block[row_indices[is_set]] = encoder.encode_values(cells, diagnostics)
                is_known |= is_set
            future.require_values(encoder.name, is_known)
