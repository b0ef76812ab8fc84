"""The families that run a search of their own: `neural_tree` and `edge`."""

from dataclasses import asdict, dataclass, replace
from typing import Annotated, Any, Literal

import numpy as np
from annotated_types import Ge, Le, Len
lazy import pandas as pd

from evorun.formatting import suggest_option
from evorun.learners.learner import Count, Learner, Positive, ProblemSize, TrainingSet
from evorun.losses import Loss, Pinball
from evorun.metrics import TargetData, get_metric, list_metrics
from evorun.models.pipeline import Pipeline
from evorun.models.transforms import Cast, SelectColumns
lazy from evorun.data.schema.column_formats import ColumnFormat
lazy from evorun.data.schema.feature_schema import Column, Schema
lazy from evorun.data.splits import Splitter
lazy from evorun.models.trainer_protocol import Dataset
lazy from evorun.runtime.search_context import SearchContext
lazy from evorun.search.trees.tree_settings import TreeSettings
lazy from evorun.search.trees.tree_trainer import TreeTrainer

ENGINE_SETTINGS = ("preset", "pool_size", "generations", "max_nodes")
# Half the default: in a graph, time is better spent on other members.
TREE_POPULATION = {"auto": {"population": 16}, "paper": {}}


@dataclass(frozen=True)
class NeuralTreeLearner(Learner):
    generations: Annotated[int, Ge(0)] = 30
    max_nodes: Annotated[int, Ge(3), Le(500)] = 50
    preset: Literal["auto", "paper"] = "auto"

    name = "neural_tree"
    default_preprocessing = "plain"
    is_bagged = True
    is_low_capacity = True
    max_rows = 100_000  # its search reads fewer, and the rest would only be copied
    search_space = {"generations": [15, 30, 60, 120], "max_nodes": [20, 35, 50, 80]}
    default_settings = {"generations": 30, "max_nodes": 50}
    refinement_steps = {"generations": 1}
    fit_rates = {"call": 0.02, "generations": 3e-3, "generation_rows": 1e-5}
    predict_rates = {"trees": 0.3}

    def count_work(self, size: ProblemSize) -> dict[str, float]:
        rows = min(size.row_count, 2048 * (1 + self.generations / 50))  # its row sample grows
        generations = size.output_count * self.generations * (self.max_nodes / 50) ** 1.3
        return {
            "call": 1,
            "generations": generations,
            "generation_rows": generations * rows,
            "trees": size.output_count,
        }

    def fit(self, train: TrainingSet) -> Pipeline:
        dataset, schema = _build_dataset(train, _get_default_metric(train))
        settings = TreeSettings.model_validate(asdict(self) | TREE_POPULATION[self.preset])
        trainer = TreeTrainer(dataset, schema, settings, _derive_seed(train.seed), keep_front=False)
        return Pipeline(
            [_select_used_columns(schema), Cast()], trainer.train(SearchContext()).predictor
        )


@dataclass(frozen=True)
class NestedGraphLearner(Learner):
    """An EDGE search, with those settings of `EDGEClassifier` that cannot name a module."""

    preset: Literal["auto", "paper"] = "auto"
    pool_size: Annotated[int, Ge(1), Le(1000)] | None = None
    generations: Annotated[int, Ge(0)] | None = None
    max_nodes: Annotated[int, Ge(1), Le(200)] | None = None
    time_budget: Positive | None = None
    metric: str | None = None
    positive: Annotated[int, Ge(0), Le(1)] | None = None  # the class's index
    image: Annotated[list[Count], Len(2, 2)] | None = None
    random_state: Annotated[int, Ge(0)] | None = None
    n_jobs: int | None = None  # ignored: every member uses one core

    name = "edge"
    default_preprocessing = "plain"
    fit_rates = {"call": 1.0, "cells": 1e-4}
    predict_rates = {"call": 100.0}

    @classmethod
    def validate_setting(cls, setting: str, value: Any, loss: Loss) -> str | None:
        metrics = list_metrics("classes" if loss.is_classification else "numbers")
        if setting == "metric" and value is not None and str(value) not in metrics:
            return f"cannot take metric: {value!r}. {suggest_option(value, metrics)}"
        return super().validate_setting(setting, value, loss)

    def fit(self, train: TrainingSet) -> Pipeline:
        if train.graph_search is None:
            raise ValueError("the family 'edge' can be fitted only inside a search of a table")
        uses_accuracy = self.preset == "paper" and train.loss.is_classification
        metric = self.metric or ("accuracy" if uses_accuracy else _get_default_metric(train))
        dataset, schema = _build_dataset(train, metric, self.image, self.positive)
        schema = replace(schema, is_float32=True)
        values = {name: getattr(self, name) for name in ENGINE_SETTINGS}
        settings = {name: value for name, value in values.items() if value is not None}
        seed = _derive_seed(train.seed if self.random_state is None else self.random_state)
        predictor = train.graph_search(dataset, schema, settings, seed, self.time_budget)
        return Pipeline([_select_used_columns(schema), Cast("float32")], predictor)


def _build_dataset(
    train: TrainingSet, metric: str, image: list[int] | None = None, positive: int | None = None
) -> tuple[Dataset, Schema]:
    """Return `train` as an engine's input. The columns are named by their indices."""
    low, high = np.fmin.reduce(train.x), np.fmax.reduce(train.x)  # NaN for an empty column
    has_missing = np.isnan(train.x).any(0)
    is_used = (low < high) | (has_missing & (low == high)) | (image is not None)
    if not is_used.any():
        raise ValueError("every feature is constant or empty")
    low, high = np.nan_to_num([low, high]).tolist()
    number = ColumnFormat("number")
    columns = [
        Column(str(index), number, has_missing=has_missing[index], low=low[index], high=high[index])
        for index in np.flatnonzero(is_used)
    ]
    loss_class = get_metric(metric).loss_class
    loss = train.loss if isinstance(train.loss, loss_class) else loss_class()
    splitter = Splitter(train.y if loss.is_classification else np.zeros(len(train.y), int))
    target_data = TargetData(train.y, loss, train.weight, positive)
    dataset = Dataset(pd.DataFrame(), {}, target_data, splitter, metric, image=image)
    return replace(dataset, x=train.x[:, is_used]), Schema(columns, {})


def _select_used_columns(schema: Schema) -> SelectColumns:
    return SelectColumns(np.array([int(column.name) for column in schema.columns]))


def _get_default_metric(train: TrainingSet) -> str:
    if train.loss.target_quantile is not None:
        return "pinball" if isinstance(train.loss, Pinball) else "mae"
    return "log_loss" if train.loss.is_classification else "rmse"


def _derive_seed(random_state: int) -> int:
    """Return the seed that an estimator with this `random_state` searches with."""
    return int(np.random.RandomState(random_state).randint(2**31 - 1))
