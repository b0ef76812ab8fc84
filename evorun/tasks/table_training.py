"""Trains a `TableModel` and its intervals with either engine, for runs and estimators."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from evorun.data.schema.feature_schema import Schema
from evorun.data.schema.keys import add_key_features
from evorun.data.schema.outliers import add_outlier_indicators
from evorun.data.schema.target_column import TargetColumn
from evorun.errors import InputError
from evorun.formatting import format_list, sort_names
from evorun.metrics import TargetData, get_metric
from evorun.models.expression.tree_predictor import TreePredictor
from evorun.models.intervals import Intervals
from evorun.models.prediction import Prediction
from evorun.models.residual_scale import (
    TAIL_PROBABILITY,
    Residuals,
    cross_fit_residuals,
    fit_residual_scale,
)
from evorun.models.table_model import TableModel
from evorun.models.trainer_protocol import Dataset, Trainer, TrainingResult
from evorun.runtime.search_context import SearchContext
from evorun.runtime.thread_limits import limit_native_threads
from evorun.search.leaderboard import list_front_entries
from evorun.search.trees.tree_settings import MAX_SMALL_SAMPLE_ROWS
from evorun.tasks.exposure_training import fit_exposure, rescale_residuals
from evorun.tasks.formula_training import create_tree_trainer, fits_all_rows
from evorun.tasks.match_fitting import add_exact_matches, select_unique_rows
from evorun.tasks.monotone_settings import add_directions
from evorun.tasks.run_metadata import Undercoverage
from evorun.tasks.task_settings import EngineSettings, TaskSettings
lazy from evorun.search.edge.edge_trainer import GraphTrainer

# These keep the five fits of the residual scale within about 0.1 s.
RESIDUAL_ROW_LIMITS = (2000, 10_000)
MAX_RESIDUAL_CELLS = 400_000
MAX_RESIDUAL_FEATURES = 100
# Intervals are widened if test coverage is below the level by both of these.
MIN_COVERAGE_DEFICIT = 0.02
COVERAGE_Z_SCORE = 2.33  # one-sided p = 0.01


def learn_schema(
    dataset: Dataset, engine: EngineSettings, previous: Schema | None = None
) -> Schema:
    """Learn the encoding of `dataset`. In a refit, `previous` is the schema of the search."""
    frame, image, policy = dataset.frame, dataset.image, engine.task_policy
    if image:
        non_numeric = [name for name in frame if dataset.formats[name].kind != "number"]
        if non_numeric or np.prod(image) != frame.shape[1]:
            cause = f"{format_list(non_numeric)} is not" if non_numeric else f"got {frame.shape[1]}"
            message = f"image={image} requires {np.prod(image)} numeric columns; {cause}"
            raise InputError(message, ("data", "image"), code="invalid_image")
    elif policy.sorts_columns and not dataset.is_recursive:  # lags already have a fixed order
        frame = frame[sort_names(frame)]
    schema = Schema.from_frame(
        frame,
        dataset.formats,
        keep_constant=image is not None,
        all_levels=policy.keeps_all_levels,
        pack_texts=policy.packs_text,
    )
    schema = add_directions(schema, dataset)
    if policy.uses_repeats and not (image or dataset.is_recursive):
        schema = add_key_features(schema, frame, dataset.target_data, dataset.splitter, previous)
    is_law = fits_all_rows(dataset, engine)
    if not image and not (engine.kind == "tree" and engine.is_parametric):
        y = None if dataset.target_data.class_count else dataset.target_data.y
        # Few rows cannot show that an extreme value is on a law's curve.
        only_codes = is_law and len(frame) <= MAX_SMALL_SAMPLE_ROWS
        schema = add_outlier_indicators(schema, frame, y, previous, only_codes=only_codes)
    if engine.kind == "tree":  # a formula uses the original units
        return replace(schema, is_float32=False)
    return schema if image else schema.rescale_for_float32()


@dataclass(frozen=True)
class TableTraining:
    """A finished search, and the model that it selected."""

    dataset: Dataset
    engine: EngineSettings
    trainer: Trainer
    result: TrainingResult
    model: TableModel

    @property
    def validation_loss(self) -> float:
        result = self.result
        if not len(result.validation_indices):
            return result.history[-1]["best_fitness"]
        validation = self.dataset.target_data.select_rows(result.validation_indices)
        return validation.compute_error(self.dataset.metric, result.out_of_fold, result.decision)

    def refit(self, dataset: Dataset, context: SearchContext) -> tuple[TableModel | None, Any]:
        """Return the model refitted on `dataset` (None on a timeout) and a new replay log."""
        if self.result.is_fitted_on_all_rows and len(dataset.frame) == len(self.dataset.frame):
            return self.model, self.result.replay_log
        dataset = replace(dataset, splitter=dataset.splitter.to_validation_splitter())
        schema = learn_schema(dataset, self.engine, self.model.schema)
        intervals = self.model.intervals
        with limit_native_threads():
            predictor, log = self.trainer.refit(self.result, dataset, schema, context)
            if predictor is None:
                return None, log
            if self.engine.task_policy.uses_repeats:
                predictor = add_exact_matches(predictor, dataset, schema, self.dataset, self.result)
            if intervals and intervals.residual_scale:  # its feature indices have changed
                searched = rescale_residuals(self.dataset, self.result, self.model.exposure)
                unmatched = select_unique_rows(self.result, self.dataset)
                residuals = _sample_residuals(searched, schema, unmatched)
                intervals = replace(intervals, residual_scale=fit_residual_scale(residuals))
        if intervals and dataset.target_data.y.min() < 0:
            intervals = replace(intervals, nonnegative=False)
        return replace(self.model, schema=schema, predictor=predictor, intervals=intervals), log


def train_table(
    dataset: Dataset,
    target: TargetColumn,
    settings: TaskSettings,
    context: SearchContext,
    *,
    seed: int,
    replay_index: int = 0,
) -> TableTraining:
    """Run one search. `replay_index` selects its entry of `engine.work`."""
    dataset = replace(dataset, splitter=dataset.splitter.to_validation_splitter())
    engine, target_data = settings.engine, dataset.target_data
    schema = learn_schema(dataset, engine)
    trainer: Trainer
    if engine.kind == "tree":  # only the engine in use is imported
        trainer = create_tree_trainer(
            dataset,
            schema,
            settings,
            context,
            target_name=target.name,
            seed=seed,
            replay_index=replay_index,
        )
    else:
        trainer = GraphTrainer(dataset, schema, engine, seed, replay_index)
    with limit_native_threads():
        result = trainer.train(context)
        if engine.task_policy.uses_repeats:
            predictor = add_exact_matches(result.predictor, dataset, schema, dataset, result)
            result = replace(result, predictor=predictor)
        exposure = fit_exposure(dataset, result)
        rescaled = rescale_residuals(dataset, result, exposure)
        is_adaptive = engine.task_policy.scales_intervals and not (exposure and exposure.counts)
        unmatched = select_unique_rows(result, dataset)
        intervals = learn_intervals(rescaled, schema, unmatched, is_adaptive)
    result = _apply_decision_policy(result, dataset)
    if isinstance(result.predictor, TreePredictor):
        result = replace(result, leaderboard=list_front_entries(result.predictor))
    decision, costs = result.decision, dataset.decision_policy.costs
    model = TableModel(
        schema,
        result.predictor,
        target,
        columns=[*dataset.frame, *([exposure.name] if exposure else [])],
        exposure=exposure,
        decision=None if decision is None or decision.ndim == 2 else decision.tolist(),
        intervals=intervals,
        level=settings.level,
        positive=target_data.event_index if target_data.class_count == 2 else None,
        costs=None if costs is None else costs.tolist(),
    )
    return TableTraining(dataset, engine, trainer, result, model)


def _apply_decision_policy(result: TrainingResult, dataset: Dataset) -> TrainingResult:
    """Return `result` with the policy's decision rule. Engines tune only for label metrics."""
    policy, metric, indices = dataset.decision_policy, dataset.metric, result.validation_indices
    decision = policy.get_fixed_decision(dataset.target_data)
    if decision is None and len(indices) and not get_metric(metric).score_counts:
        validation = dataset.target_data.select_rows(indices)
        decision = policy.choose_decision(validation, metric, result.out_of_fold)
    if decision is None:
        return result
    return replace(result, decision=decision, best_single_decision=decision)


def learn_intervals(
    dataset: Dataset, schema: Schema, result: TrainingResult, is_adaptive: bool
) -> Intervals | None:
    """Return None for classes. If `is_adaptive`, the bounds may depend on the row and stop at 0."""
    target_data, indices = dataset.target_data, result.validation_indices
    if target_data.class_count:
        return None
    y = target_data.y
    errors = result.out_of_fold[:, 0] - y[indices]
    intervals = result.intervals or Intervals.from_residuals(errors, _get_weights(dataset, indices))
    if is_adaptive and not (dataset.is_recursive or result.intervals):
        residuals = _sample_residuals(dataset, schema, result)
        if (ratios := cross_fit_residuals(residuals)) is not None:
            conformal = Intervals.from_residuals(ratios, residuals.weight)
            intervals = replace(conformal, residual_scale=fit_residual_scale(residuals))
    has_many_zeros = bool(np.average(y == 0, weights=target_data.weight) > TAIL_PROBABILITY)
    nonnegative = is_adaptive and not dataset.exposure and bool(y.min() >= 0)  # see `Exposure`
    return replace(intervals, nonnegative=nonnegative, has_many_zeros=has_many_zeros)


def _sample_residuals(dataset: Dataset, schema: Schema, result: TrainingResult) -> Residuals:
    features = schema.features
    indices = np.flatnonzero([feature.column.format.kind != "text" for feature in features])
    levels = {int(index): features[index].level_count for index in indices[:MAX_RESIDUAL_FEATURES]}
    sample_size = np.clip(MAX_RESIDUAL_CELLS // len(features), *RESIDUAL_ROW_LIMITS)
    sample = np.random.default_rng(0).permutation(len(result.validation_indices))[:sample_size]
    row_indices = result.validation_indices[sample]
    point = result.out_of_fold[sample, 0].astype(float)
    x = schema.encode(dataset.frame.iloc[row_indices])
    errors = dataset.target_data.y[row_indices] - point
    return Residuals(x, levels, point, errors, _get_weights(dataset, row_indices))


def _get_weights(dataset: Dataset, row_indices: np.ndarray) -> np.ndarray | None:
    """Return the weights of `row_indices` as fractions, or None if the rows are unweighted."""
    if dataset.target_data.weight is None or not len(row_indices):
        return None
    return dataset.target_data.select_rows(row_indices).normalized_weights


def check_coverage(
    model: TableModel, tested: Prediction, target_data: TargetData, may_widen: bool
) -> tuple[TableModel, Undercoverage | None]:
    """Detect intervals that cover too few test rows, and widen those of `model` if `may_widen`."""
    if model.intervals is None or tested.lower is None or tested.upper is None:
        return model, None
    y, weights, level = target_data.y, target_data.normalized_weights, model.level
    coverage = weights @ tested.is_covered(y)
    deviation = np.sqrt(level * (1 - level) * (weights @ weights))
    if level - coverage < max(MIN_COVERAGE_DEFICIT, COVERAGE_Z_SCORE * deviation):
        return model, None
    half_widths = np.abs(np.where(y > tested.point, tested.upper, tested.lower) - tested.point)
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = np.nan_to_num(np.abs(y - tested.point) / half_widths, posinf=np.inf)
    factor = float(np.quantile(ratios, level, weights=weights, method="inverted_cdf"))
    if is_widened := may_widen and factor < np.inf:
        model = replace(model, intervals=model.intervals.scale_margins(factor))
        model = replace(model, exposure=model.exposure and model.exposure.widen_counts(factor))
    return model, Undercoverage(coverage=coverage, factor=factor, is_widened=is_widened)
