"""Trains on all rows of a table, without a test set, for the estimators' `fit`."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from evorun.data.schema.duplicate_rows import find_duplicates
from evorun.data.schema.format_inference import split_missing
from evorun.data.schema.target_column import TargetColumn, describe_outliers, infer_target
from evorun.data.splits import Splitter, encode_groups, rank_times
from evorun.errors import InputError
from evorun.formatting import format_count
from evorun.metrics import TargetData, create_loss
from evorun.models.table_model import BACKGROUND_CANDIDATE_ROWS, TableModel
from evorun.models.trainer_protocol import Dataset, TrainingResult
from evorun.runtime.search_context import SearchContext
from evorun.search.edge.reservoir_validation import validate_reservoir
from evorun.tasks.column_roles import TypedColumns, read_columns, screen_features
from evorun.tasks.decision_settings import create_policy, infer_positive_class
from evorun.tasks.exposure_training import convert_to_rates
from evorun.tasks.formula_training import check_unit_names, compute_row_weights
from evorun.tasks.monotone_settings import describe_constrained_codes, resolve_directions
from evorun.tasks.table_budget import check_fit_budget
from evorun.tasks.table_training import train_table
from evorun.tasks.task_settings import TaskSettings, choose_metric
from evorun.tasks.warm_start import WarmStart

Targets = list[tuple[TargetColumn, np.ndarray]]  # with class codes or numbers


@dataclass(frozen=True)
class EstimatorData:
    cells: pd.DataFrame
    targets: Targets
    weight: np.ndarray | None = None
    groups: pd.Series | None = None
    positive: int | None = None
    raw_rows: Any = None  # this and the next two: as in `Dataset`
    class_labels: np.ndarray | None = None
    estimator_instances: dict[str, Any] = field(default_factory=dict)


def fit_table(
    data: EstimatorData,
    settings: TaskSettings,
    context: SearchContext,
    warm_start: WarmStart | None = None,
) -> tuple[list[TableModel], TrainingResult]:
    """Return one model per target and the last target's result. The targets share the budget."""
    budget, engine = context.budget, settings.engine
    class_count = sum(len(target.classes) for target, _ in data.targets)
    finishing_seconds = check_fit_budget(budget.seconds, settings, data.cells, class_count)
    notices: list[str] = []
    columns = read_columns(data.cells, settings.data, notices)
    models: list[TableModel] = []
    for number, (target, y) in enumerate(data.targets, 1):
        if not target.classes:
            target = replace(target, missing=tuple(split_missing(settings.data.missing)[0]))
        dataset = _create_dataset(data, columns, target, y, settings, notices=notices)
        notices += describe_constrained_codes(dataset)
        while notices:
            context.notify_user(notices.pop(0))
        if engine.kind == "edge":
            validate_reservoir(engine, dataset.target_data.loss, (), data.estimator_instances)
        limit = budget.with_limit(budget.seconds and budget.seconds * number / len(data.targets))
        search_context = replace(
            context,
            budget=limit.reserve_seconds(finishing_seconds),
            prediction_row_count=2 * min(len(y), BACKGROUND_CANDIDATE_ROWS),  # `explain` background
        )
        if warm_start:
            search_context = warm_start.create_context(search_context, number - 1)
        seed = warm_start.seed if warm_start else settings.seed
        training = train_table(dataset, target, settings, search_context, seed=seed)
        if training.result.shortfall:
            context.notify_user("time_budget was too short for a search. The model is a fallback.")
        model = training.model
        if dataset.refit_row_count:
            model = training.refit(dataset, replace(context, budget=limit))[0] or model
        model = replace(model, columns=list(columns.cells))
        models.append(model.with_training_profile(dataset.frame))
    return models, training.result


def _find_labeled_rows(values: pd.Series, settings: TaskSettings, notices: list[str]) -> np.ndarray:
    """Return a mask of the rows whose numeric target is not listed in `data.missing`."""
    values = infer_target(values, "regression", None, [], missing=settings.data.missing)[2]
    notices += describe_outliers(values)
    if values.count() < 2:
        raise InputError(f"{values.name!r} has under two non-missing values", code="too_few_rows")
    if missing_count := values.isna().sum():
        notices.append(f"Excluded {format_count(missing_count, 'row')} without a target.")
    return values.notna().to_numpy()


def _create_dataset(
    data: EstimatorData,
    columns: TypedColumns,
    target: TargetColumn,
    y: np.ndarray,
    settings: TaskSettings,
    *,
    notices: list[str],
) -> Dataset:
    """Return the labeled rows of one target, without ID columns."""
    typed, weight, groups, raw_rows = columns.frame, data.weight, data.groups, data.raw_rows
    classes, time = target.classes, settings.data.time_name
    if not classes:
        mask = _find_labeled_rows(pd.Series(y, name=target.name), settings, notices)
        if not mask.all():
            typed, y = typed[mask], y[mask]
            weight, groups, raw_rows = (
                None if values is None else values[mask] for values in (weight, groups, raw_rows)
            )
    frame = typed[columns.features]
    metric = choose_metric(settings, bool(classes))
    loss = create_loss(metric, y, len(classes), settings.quantile)
    event = infer_positive_class(settings, classes, y)
    weight = compute_row_weights(typed, settings.data, weight)
    check_unit_names(settings.data, [*columns.cells, *(other.name for other, _ in data.targets)])
    target_data = TargetData(y, loss, weight, data.positive, event=event)
    group_codes = None if groups is None else encode_groups(groups)
    if groups is None and not time:
        duplicates = find_duplicates(frame, columns.formats, y)
        group_codes = duplicates.group_codes if duplicates.is_excessive else None
    strata = y if classes else np.zeros(len(y), int)
    screening = screen_features(frame, columns.formats, y, settings.data, bool(classes))
    notices += [*screening.notes, *screening.warnings]
    dataset = Dataset(
        frame.drop(columns=screening.dropped),
        columns.formats,
        target_data,
        splitter=Splitter(strata, group_codes, rank_times(typed[time]) if time else None),
        metric=metric,
        image=settings.data.image,
        directions=resolve_directions(settings, columns.features, classes, target_data),
        raw_rows=raw_rows,
        class_labels=data.class_labels,
        estimator_instances=data.estimator_instances,
        refit_row_count=len(y) if time else 0,  # otherwise the latest rows are only validated on
        # scikit-learn's tools expect the most probable class, however rare the other is.
        decision_policy=create_policy(settings, classes, target_data, flags_rare=False),
    )
    return convert_to_rates(dataset, typed, settings.data.exposure)
