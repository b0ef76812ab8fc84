"""A series as a table of its own lags, scored at one horizon, as in the neural-tree paper."""

from dataclasses import replace

import numpy as np
import pandas as pd

from evorun.data.schema.column_formats import ColumnFormat
from evorun.data.schema.feature_schema import Schema
from evorun.data.time.lags import LagPlan, select_lags
from evorun.data.time.timeline import Timeline
from evorun.formatting import format_count
from evorun.models.prediction import Prediction
from evorun.models.recursive_strategy import RecursiveStrategy
from evorun.models.series_model import SeriesModel
from evorun.models.table_model import TableModel
from evorun.tasks.table_baselines import predict_gmdh
from evorun.tasks.table_splits import TableFold
from evorun.tasks.table_task import TableTask
from evorun.tasks.table_training import TableTraining

PERSISTENCE_PROBABILITY_RANGE = (0.51, 0.999)  # the last class is the argmax, and none gets 0


class LaggedTask(TableTask):
    @property
    def timeline(self) -> Timeline:
        assert self.table.timeline
        return self.table.timeline

    @property
    def should_refit(self) -> bool:
        return self.settings.refit is not False

    def _add_features(self, fold: TableFold) -> TableFold:
        get_lagged, parts, dataset = self.timeline.get_lagged, fold.partition, fold.dataset
        plan = self._select_lags(fold)
        frame, has_lags = plan.build_features(get_lagged), plan.has_required_lags(get_lagged)
        all_parts = (parts.train, parts.selection, parts.test)
        train, selection, test = (indices[has_lags[indices]] for indices in all_parts)
        train = plan.select_seasonal_rows(frame, train)
        labeled, notes = np.sort(np.concatenate([train, selection, test])), parts.notes
        if dropped_count := sum(map(len, all_parts)) - len(labeled):
            notes = [*notes, f"Skipped {format_count(dropped_count, 'row')} with missing lags."]
        parts = replace(
            parts, train=train, selection=selection, test=test, labeled=labeled, notes=notes
        )
        offset = fold.offset + plan.get_base_values(get_lagged) if plan.base_lag else fold.offset
        kinds = {term.name: dataset.formats[term.column].kind for term in plan.terms}
        dataset = replace(
            dataset,
            frame=frame,
            is_recursive=True,
            formats={name: ColumnFormat(kind) for name, kind in kinds.items()},
            target_data=replace(dataset.target_data, y=fold.actual - offset),
        )
        return replace(fold, partition=parts, dataset=dataset, offset=offset, lags=plan)

    def _select_lags(self, fold: TableFold) -> LagPlan:
        """Select the lags on training rows only."""
        table, data, timeline = self.table, self.table.data, self.timeline
        assert data.lags
        is_training = timeline.steps <= timeline.steps[fold.partition.train].max()
        frame = timeline.frame[[*table.features, fold.target.name]]
        return select_lags(
            table.calendar,
            replace(timeline, frame=frame).select_rows(is_training),
            data.lags,
            horizon=data.horizon,
            seasons=data.seasons,
            known_ahead=data.known_ahead,
            adapt=self.settings.engine.task_policy.adapts_lags and not fold.target.classes,
        )

    def _fit_baselines(self, fold: TableFold, schema: Schema) -> dict[str, Prediction]:
        constant, *others = super()._fit_baselines(fold, schema).items()
        baselines = dict([constant, ("persistence", self._predict_persistence(fold)), *others])
        if self.settings.engine.task_policy.has_gmdh_baseline and not fold.target.classes:
            baselines["gmdh"] = predict_gmdh(fold, schema)
        return baselines

    def _predict_persistence(self, fold: TableFold) -> Prediction:
        """Predict the last known value. A class gets the probability of its training accuracy."""
        assert fold.lags
        timeline, train, test = self.timeline, fold.partition.train, fold.partition.test
        lag = min(fold.lags.required_lags)
        previous = fold.actual[timeline.find_rows(timeline.series, timeline.steps - lag)]
        if not (class_count := len(fold.target.classes)):
            return Prediction(previous[test])
        accuracy = np.mean(previous[train] == fold.actual[train])
        accuracy = np.clip(accuracy, *PERSISTENCE_PROBABILITY_RANGE)
        is_previous = np.eye(class_count)[previous[test]]
        output = np.where(is_previous, accuracy, (1 - accuracy) / (class_count - 1))
        decision = fold.dataset.decision_policy.get_fixed_decision(fold.dataset.target_data)
        return Prediction.from_output(output, decision)

    def _build_saved_model(
        self, fold: TableFold, training: TableTraining, refitted: TableModel | None
    ) -> SeriesModel:
        """Measure the interval growth with the scored model, also if `refitted` is saved."""
        table, timeline, parts = self.table, self.timeline, fold.partition
        validation_indices = parts.train[training.result.validation_indices]
        strategy = self._build_strategy(fold, training.model, parts.train)
        growth = strategy.measure_growth(table.calendar, timeline, validation_indices)
        if refitted is not None:
            strategy = self._build_strategy(fold, refitted, parts.labeled)
        strategy, ends = replace(strategy, growth=growth), None
        if self.settings.split.end:
            ends = np.full(len(timeline.series_names), timeline.steps[parts.test].max())
        return SeriesModel.from_timeline(
            strategy,
            table.calendar,
            table.formats,
            timeline,
            table.data.horizon,
            table.header,
            ends,
        )

    def _build_strategy(
        self, fold: TableFold, model: TableModel, fitted_indices: np.ndarray
    ) -> RecursiveStrategy:
        assert fold.lags
        terms = [term for term in fold.lags.terms if term.name in model.schema.formats]
        can_clip = self.settings.engine.task_policy.adapts_lags and not model.labels
        nonnegative = can_clip and bool(np.nanmin(fold.actual[fitted_indices]) >= 0)
        lags = replace(fold.lags, terms=terms)
        quantile = fold.dataset.target_data.loss.target_quantile
        return RecursiveStrategy(model, lags, nonnegative=nonnegative, quantile=quantile)

    def _build_prediction_table(
        self, fold: TableFold, row_indices: np.ndarray, prediction: Prediction
    ) -> pd.DataFrame:
        frame = super()._build_prediction_table(fold, row_indices, prediction)
        return frame.assign(**self.table.calendar.build_key_columns(self.timeline, row_indices))

    def _describe_columns(self, fold: TableFold, schema: Schema) -> list[str]:
        assert fold.lags
        others = [line for line in schema.describe_columns() if not line.startswith("Numbers")]
        return [fold.lags.describe_terms(), *others]
