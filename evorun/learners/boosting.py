"""Histogram gradient boosting, by LightGBM."""

import math
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any

import numpy as np
from annotated_types import Ge
lazy import lightgbm

from evorun.learners.binning import BINNING_ROWS
from evorun.learners.learner import (
    Count,
    Learner,
    NonNegative,
    Positive,
    ProblemSize,
    Proportion,
    TrainingSet,
)
from evorun.losses import convert_scores
from evorun.models.decision_trees import BoostedTrees, TreeSum
from evorun.models.leaf_masks import MAX_LEAVES
from evorun.models.pipeline import ClassCount, FittedModel

MIN_TREE_COLUMNS = 4  # sampled per tree, regardless of `max_features`
MIN_SUBSAMPLED_ROWS = 20  # a sample of fewer could be empty
RARE_LEVEL_ROWS = 5  # per side of a categorical split; LightGBM's 100 excludes small tables
MAX_ROUND_FACTOR = 3  # of the expected rounds; it bounds the cost of a very large `n_estimators`
# LightGBM would choose its histogram layout by timing both, so this many cells decide instead.
ROW_WISE_CELLS = 2_000_000


@dataclass(frozen=True)
class BoostingModel:
    trees: BoostedTrees
    class_count: ClassCount

    def validate_fields(self) -> None:
        if self.trees.output_count != (self.class_count if self.class_count > 2 else 1):
            raise ValueError("the boosted trees do not match the classes")

    @property
    def round_count(self) -> int:
        return len(self.trees.roots) // self.trees.output_count

    def predict(self, x: np.ndarray) -> np.ndarray:
        return convert_scores(self.trees.compute_scores(x), self.class_count)

    def get_tree_sum(self, output_index: int) -> TreeSum | None:
        if self.trees.output_count > 1:
            return None
        trees = self.trees.get_tree_sum()
        is_negative_class = self.class_count == 2 and output_index == 0
        return trees._replace(leaves=-trees.leaves) if is_negative_class else trees


@dataclass(frozen=True)
class BoostingLearner(Learner):
    n_estimators: Count = 100
    learning_rate: Positive = 0.1
    max_leaf_nodes: Annotated[int, Ge(2)] = 31
    max_depth: Count | None = None
    min_samples_leaf: Count = 20
    max_features: Proportion = 1.0
    subsample: Proportion = 1.0
    l2_regularization: NonNegative = 1.0
    max_bins: Annotated[int, Ge(4)] = 255
    random_splits: bool = False
    early_stopping: bool = False

    name = "gradient_boosting"
    saved_classes = {"gradient_boosting": BoostingModel}
    default_preprocessing = "raw"
    is_bagged = True
    supports_log_link = True
    supports_monotone = True
    search_space = {
        "prepare": ["raw"],
        "learning_rate": [0.02, 0.035, 0.06, 0.1, 0.2],
        "max_leaf_nodes": [2, 3, 4, 8, 16, 32, 64, 128],
        "min_samples_leaf": [2, 5, 10, 20, 50, 100],
        "max_features": [0.15, 0.3, 0.5, 0.8, 1.0],
        "subsample": [0.5, 0.8, 1.0],
        "l2_regularization": [0.1, 1.0, 5.0, 20.0],
        "random_splits": [False, True],
        "max_bins": [15, 63, 255, 1023],
        "n_estimators": [150, 300, 600, 1200, 2400],
        "early_stopping": [True],
    }
    default_settings = {
        "prepare": "raw",
        "learning_rate": 0.1,
        "max_leaf_nodes": 16,
        "min_samples_leaf": 10,
        "max_features": 0.5,
        "subsample": 0.8,
        "l2_regularization": 1.0,
        "random_splits": False,
        "max_bins": 63,
        "n_estimators": 300,
        "early_stopping": True,
    }
    refinement_steps = {"learning_rate": -1, "n_estimators": 1}
    related_families = ("extra_trees", "random_forest")
    fit_rates = {
        "call": 0.01,
        "cells": 4e-8,
        "trees": 4e-5,
        "gradients": 2e-8,
        "histogram_cells": 3e-10,
        "bins": 3e-9,
    }
    predict_rates = {"call": 0.5, "kept_trees": 0.012}

    def count_work(self, size: ProblemSize) -> dict[str, float]:
        is_multiclass = size.output_count > 1
        rounds: float = self.n_estimators
        if self.early_stopping:  # it stops later at a low rate, and with more rows
            base = (20 if is_multiclass else 15) / self.learning_rate
            expected = base * (size.row_count / 4000) ** 0.4 + 30
            rounds = min(rounds, math.sqrt(rounds * expected), MAX_ROUND_FACTOR * expected)
        trees = rounds * size.output_count * (1.6 if is_multiclass else 1.3)  # with validation
        leaf_limit = 2 + size.row_count / self.min_samples_leaf
        leaves = min(self.max_leaf_nodes, 2 ** (self.max_depth or 20), leaf_limit)
        columns = 3 + size.column_count * self.max_features
        return {
            "call": 1,
            "cells": size.cell_count,
            "trees": trees,
            "gradients": trees * size.row_count,
            "histogram_cells": trees * size.row_count * columns * math.log2(leaves),
            "bins": trees * leaves * columns * (self.max_bins + 60),
            "kept_trees": rounds * size.output_count * (1 if leaves <= MAX_LEAVES else 5),
        }

    def fit(self, train: TrainingSet) -> BoostingModel:
        """Fit up to `n_estimators` rounds, including those of `train.previous_model`."""
        if self.early_stopping:
            train = train.with_validation()
        previous = train.previous_model if isinstance(train.previous_model, BoostingModel) else None
        first_round = previous.round_count if previous else 0
        parameters = self._build_parameters(replace(train, seed=train.seed ^ first_round))

        def compute_initial_scores(x: np.ndarray) -> np.ndarray | None:
            return previous.trees.compute_scores(x).ravel("F") if previous else None  # by output

        if train.shared_rows:
            dataset = train.shared_rows.create_dataset(train.categorical_indices, self.max_bins)
            parameters |= dataset.get_params()
        else:
            dataset = lightgbm.Dataset(train.x, categorical_feature=train.categorical_indices)
        dataset.set_label(train.y).set_weight(train.weight)
        dataset.set_init_score(compute_initial_scores(train.x))
        validation = []
        if self.early_stopping and train.validation is not None:
            parameters["early_stopping_round"] = self._stopping_rounds
            x, y, weight = train.validation
            scores = compute_initial_scores(x)
            validation = [lightgbm.Dataset(x, y, dataset, weight, init_score=scores)]
        round_count = self.n_estimators - first_round
        booster = lightgbm.train(  # it would otherwise print and parse the model once more
            parameters, dataset, round_count, validation, keep_training_booster=True
        )
        trees = BoostedTrees.from_text(booster.model_to_string())
        trees = _concatenate_trees(previous.trees, trees) if previous else trees
        return BoostingModel(trees, train.loss.class_count)

    def is_truncated(self, model: FittedModel) -> bool:
        """Return True if `model` was still improving when it reached `n_estimators`."""
        if not (self.early_stopping and isinstance(model, BoostingModel)):
            return False
        return model.round_count > self.n_estimators - self._stopping_rounds / 2

    @property
    def _stopping_rounds(self) -> int:
        return round(10 + 1.5 / self.learning_rate)

    def _build_parameters(self, train: TrainingSet) -> dict[str, Any]:
        row_count, column_count = train.x.shape
        rare_level_parameters = dict.fromkeys(("min_data_per_group", "cat_smooth"), RARE_LEVEL_ROWS)
        return train.loss.get_lightgbm_parameters() | {
            **_build_monotone_parameters(train),
            **(rare_level_parameters if train.splits_rare_levels else {}),
            "learning_rate": self.learning_rate,
            "num_leaves": self.max_leaf_nodes,
            "max_depth": self.max_depth or -1,
            "min_data_in_leaf": min(self.min_samples_leaf, 1 + row_count // 10),
            "feature_fraction": max(self.max_features, min(1, MIN_TREE_COLUMNS / column_count)),
            "bagging_fraction": self.subsample if row_count > MIN_SUBSAMPLED_ROWS else 1,
            "bagging_freq": 1,
            "lambda_l2": self.l2_regularization,
            "max_bin": self.max_bins,
            "bin_construct_sample_cnt": BINNING_ROWS,
            "extra_trees": self.random_splits,
            "seed": train.seed,
            "num_threads": 1,
            "deterministic": True,
            "force_col_wise" if train.x.size < ROW_WISE_CELLS else "force_row_wise": True,
            "verbosity": -1,
        }


def _concatenate_trees(first: BoostedTrees, second: BoostedTrees) -> BoostedTrees:
    """Return the trees whose scores are the sum of those of `first` and `second`."""

    def shift_codes(codes: np.ndarray) -> np.ndarray:
        return np.where(codes < 0, codes - len(first.leaves), codes + len(first.children))

    def pad_sets(trees: BoostedTrees) -> BoostedTrees:
        word_count = max(first.left_codes.shape[1], second.left_codes.shape[1])
        widths = (0, 0), (0, word_count - trees.left_codes.shape[1])
        return replace(trees, left_codes=np.pad(trees.left_codes, widths))

    second = replace(second, roots=shift_codes(second.roots), children=shift_codes(second.children))
    parts = pad_sets(first), pad_sets(second)
    names = [item.name for item in fields(BoostedTrees) if item.name != "output_count"]
    arrays: dict[str, Any] = {n: np.concatenate([getattr(p, n) for p in parts]) for n in names}
    return replace(first, **arrays)


def _build_monotone_parameters(train: TrainingSet) -> dict[str, Any]:
    """Method `basic` bounds a split's whole subtrees by its midpoint, so it is always monotone."""
    if train.directions is None or not train.directions.any():
        return {}
    parameters = {
        "monotone_constraints": train.directions.tolist(),
        "monotone_constraints_method": "basic",
    }
    if train.loss.target_quantile is None:
        return parameters
    # LightGBM's quantile objectives reset the leaves, so it refuses them. Calibration then shifts
    # this robust center to the quantile.
    return parameters | {"objective": "huber", "alpha": 0.5}
