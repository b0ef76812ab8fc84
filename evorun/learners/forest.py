"""scikit-learn's trees and forests, stored as flat arrays.

These take a quarter of the space, load quickly, and do not depend on scikit-learn's version.
"""

import math
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from annotated_types import Ge

from evorun.field_annotations import Array, check_indices
from evorun.learners.external_estimator import Estimator, fit_estimator, validate_parameter_name
from evorun.learners.learner import Count, Learner, ProblemSize, Proportion, TrainingSet
from evorun.losses import Loss
from evorun.models.decision_trees import BLOCK_ROWS, FlatTrees, TreeSum
from evorun.robust_statistics import clip_outliers, compute_group_quantiles, get_quantile_window

DEPTH_FACTOR = 1.3  # a grown tree's mean depth, over a balanced one's
MIN_OUT_OF_BAG_TREES = 20  # a row is then in every bootstrap sample with probability 1e-4
LEAF_QUANTILE_WIDTH = 1e-6  # a leaf stores one target, or the midpoint of two
# Values of scikit-learn's `Tree.split_kind`.
NUMERIC_SPLIT = 0
HASH_SPLIT = 2


@dataclass(frozen=True)
class CategoricalFeature:
    index: Annotated[int, Ge(0)]
    categories: Annotated[np.ndarray, Array(float, "categories")]  # sorted training values

    def encode_values(self, values: np.ndarray) -> np.ndarray:
        """Return each value's index in `categories`, or NaN if it is missing or unknown."""
        codes = np.searchsorted(self.categories, values)
        return np.where(np.append(self.categories, np.nan)[codes] == values, codes, np.nan)


@dataclass(frozen=True)
class CategoricalSplits:
    """The routing of scikit-learn's `categorical_features`: `goes_left` in its tree/_utils.pxd."""

    features: list[CategoricalFeature]
    kinds: Annotated[np.ndarray, Array(int, "splits")]
    # The codes that go left as a bit set or, for a hash split, the seed in word 0.
    bitsets: Annotated[np.ndarray, Array(int, "splits 8")]

    @staticmethod
    def from_estimator(estimator: Any, trees: list[Any], is_split: np.ndarray) -> CategoricalSplits:
        indices = np.flatnonzero(estimator.is_categorical_).tolist()
        pairs = zip(indices, estimator._categorical_encoder.categories_, strict=True)
        return CategoricalSplits(
            [CategoricalFeature(i, values[~np.isnan(values)].astype("f4")) for i, values in pairs],
            np.concatenate([tree.split_kind for tree in trees])[is_split],
            np.concatenate([tree._left_cat_bitset for tree in trees])[is_split],
        )

    def route_left(self, splits: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """Return whether each code, of dtype uint32, goes left at its categorical split."""
        hashes = self.bitsets[splits, 0].astype(np.uint32) ^ codes
        hashes = (hashes ^ hashes >> 16) * np.uint32(0x7FEB352D)
        hashes = (hashes ^ hashes >> 15) * np.uint32(0x846CA68B)
        bits = self.bitsets[splits, codes // 32 % 8].astype(np.uint32) >> codes % 32
        return np.where(self.kinds[splits] == HASH_SPLIT, hashes ^ hashes >> 16, bits) & 1 == 1


@dataclass(frozen=True)
class ForestModel(FlatTrees):
    leaves: Annotated[np.ndarray, Array(float, "leaves outputs")]
    column_count: Count
    # None sends every missing value left, as models saved by 0.2.0 do.
    missing_right: Annotated[np.ndarray, Array(bool, "splits")] | None = None
    categorical: CategoricalSplits | None = None
    quantile: Proportion | None = None  # of the trees' predictions; None for their mean

    @staticmethod
    def from_estimator(estimator: Any) -> ForestModel:
        trees = [member.tree_ for member in getattr(estimator, "estimators_", [estimator])]
        sizes = [tree.node_count for tree in trees]
        starts = np.cumsum([0, *sizes[:-1]])
        pairs = np.hstack([[tree.children_left, tree.children_right] for tree in trees]).T
        is_split = pairs[:, 0] >= 0
        codes = np.where(is_split, is_split.cumsum() - 1, -(~is_split).cumsum()).astype(np.int32)
        leaves = [tree.value[tree.children_left < 0, 0] for tree in trees]
        missing_left = np.concatenate([tree.missing_go_to_left for tree in trees])[is_split]
        thresholds = np.concatenate([tree.threshold for tree in trees])[is_split]
        categorical = None
        if estimator.is_categorical_ is not None:
            categorical = CategoricalSplits.from_estimator(estimator, trees, is_split)
        return ForestModel(
            roots=codes[starts],
            children=codes[(pairs + np.repeat(starts, sizes)[:, None])[is_split]],
            feature=np.concatenate([tree.feature for tree in trees])[is_split].astype(np.int32),
            threshold=np.nan_to_num(thresholds),  # infinite where only missing values go right
            leaves=np.concatenate(leaves, dtype=np.float32),
            column_count=estimator.n_features_in_,
            missing_right=missing_left == 0,
            categorical=categorical,
        )

    def validate_fields(self) -> None:
        super().validate_fields()
        check_indices(self.feature, self.column_count, "a tree's feature")
        if self.categorical is not None:
            indices = [feature.index for feature in self.categorical.features]
            check_indices(indices, self.column_count, "a tree's categorical feature")
            if len(self.categorical.kinds) != len(self.feature):
                raise ValueError("the categorical splits do not match the trees")

    def predict(self, x: np.ndarray) -> np.ndarray:
        if self.quantile is not None:
            return self.predict_quantile(x)
        total = self.sum_leaves(self._encode_features(x), self.roots, self._route_right)
        return total / len(self.roots)

    def predict_quantile(self, x: np.ndarray, excluded: np.ndarray | None = None) -> np.ndarray:
        """Return `quantile` of the trees' predictions, shape (row_count, 1).

        `excluded`, shape (row_count, tree_count), marks trees to ignore. A row with none left is 0.
        """
        assert self.quantile is not None
        window = get_quantile_window(self.quantile)
        output = np.empty((len(x), 1))
        for start in range(0, len(x), BLOCK_ROWS):
            rows = slice(start, start + BLOCK_ROWS)
            blocks = self.find_leaves(self._encode_features(x[rows]), self.roots, self._route_right)
            values = self.leaves[np.concatenate([indices for _, indices in blocks]).T, 0]
            if excluded is not None:
                values[excluded[rows]] = np.nan
            counts = np.maximum(np.count_nonzero(~np.isnan(values), axis=1, keepdims=True), 1)
            levels = np.clip(np.arange(len(self.roots) + 1) / counts, *window)
            total = np.vecdot(np.diff(levels), np.nan_to_num(np.sort(values)))
            output[rows, 0] = total / (window[1] - window[0])
        return output

    def get_tree_sum(self, output_index: int) -> TreeSum | None:
        if self.quantile is not None or self.categorical is not None or self.missing_right is None:
            return None
        splits = self.children, self.feature, self.threshold, self.missing_right
        no_sets = np.full(len(self.feature), -1), np.empty((0, 2), bool)
        leaves = self.leaves[:, output_index] / len(self.roots)
        return TreeSum(*splits, *no_sets, self.roots, leaves, np.float32)

    def _encode_features(self, x: np.ndarray) -> np.ndarray:
        x = x.astype(np.float32)  # as scikit-learn compares them
        for feature in self.categorical.features if self.categorical else []:
            x[:, feature.index] = feature.encode_values(x[:, feature.index])
        return x

    def _route_right(self, splits: np.ndarray, values: np.ndarray) -> np.ndarray:
        right = values > self.threshold.take(splits)
        missing = np.isnan(values)
        if self.categorical is not None:
            coded = (self.categorical.kinds.take(splits) != NUMERIC_SPLIT) & ~missing
            codes = values[coded].astype(np.uint32)
            right[coded] = ~self.categorical.route_left(splits[coded], codes)
        if self.missing_right is not None and missing.any():
            right[missing] = self.missing_right.take(splits[missing])
        return right


@dataclass(frozen=True)
class ForestLearner(Learner):
    """A family whose settings are those of a scikit-learn class."""

    settings: Mapping[str, Any] = field(default_factory=dict)

    class_prefix: ClassVar[str]  # the class's path, without "Classifier" or "Regressor"
    estimator_defaults: ClassVar[dict[str, Any]]  # those that the costs depend on
    saved_classes = {"forest": ForestModel}
    default_preprocessing = "plain"
    supports_monotone = True
    fit_rates = {"trees": 1e-3, "visits": 8e-9}
    quantile_cost_factor = 1.5
    predict_rates = {"trees": 0.29, "votes": 0.01, "columns": 0.005}

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        return cls(settings)

    @classmethod
    def validate_setting(cls, setting: str, value: Any, loss: Loss) -> str | None:
        estimator_class = cls._get_estimator_class(loss)
        if message := validate_parameter_name(estimator_class, setting):
            return message
        try:
            estimator_class(**{setting: value})._validate_params()
        except ValueError as error:
            return f"cannot take {setting}: {value!r}. {error}"
        return None

    def count_work(self, size: ProblemSize) -> dict[str, float]:
        settings = {**self.estimator_defaults, **self.settings}
        match settings.get("max_features", 1.0 if size.is_regression else "sqrt"):
            case None:
                split_columns: float = size.column_count
            case float(fraction):
                split_columns = fraction * size.column_count
            case int(count):
                split_columns = count
            case _:
                split_columns = size.column_count**0.5
        full_depth = DEPTH_FACTOR * math.log2(size.row_count + 1)
        depth = min(settings.get("max_depth") or math.inf, full_depth)
        trees = settings["n_estimators"]
        visits = trees * size.row_count * depth * (split_columns + 3.7 + 0.3 * size.output_count)
        votes = trees * size.output_count
        return {"trees": trees, "visits": visits, "votes": votes, "columns": size.column_count}

    def fit(self, train: TrainingSet) -> ForestModel:
        estimator = self._fit_estimator(train, self.settings)
        if self._should_refit_leaves(train):
            return _fit_quantile_leaves(estimator, train)[0]
        return ForestModel.from_estimator(estimator)

    def supports_leave_one_out(self, loss: Loss, *, weighted: bool) -> bool:
        """scikit-learn bootstraps by weight, so a heavy row would never be out of bag."""
        settings = {**self.estimator_defaults, **self.settings}
        if weighted or settings.get("class_weight") or isinstance(settings.get("max_samples"), int):
            return False
        return settings["bootstrap"] and settings["n_estimators"] >= MIN_OUT_OF_BAG_TREES

    def _should_refit_leaves(self, train: TrainingSet) -> bool:
        """Return True for a quantile, unless a setting determines the leaves' values."""
        quantile = train.loss.target_quantile
        is_monotone = train.directions is not None or self.settings.get("monotonic_cst")
        is_native = quantile == 0.5 and self.settings.get("criterion") == "absolute_error"
        return not (quantile is None or is_native or is_monotone)

    def fit_leave_one_out(self, train: TrainingSet) -> tuple[ForestModel, np.ndarray]:
        """Return the model and its out-of-bag predictions."""
        if self._should_refit_leaves(train):
            model, in_bag = _fit_quantile_leaves(self._fit_estimator(train, self.settings), train)
            return model, model.predict_quantile(train.x, in_bag)
        forest: Any = self._fit_estimator(train, {**self.settings, "oob_score": lambda *_: 0.0})
        model = ForestModel.from_estimator(forest)
        if not train.loss.is_classification:
            return model, forest.oob_prediction_[:, None]
        votes = forest.oob_decision_function_
        return model, np.where(votes.any(1, keepdims=True), votes, 1 / train.loss.class_count)

    def _fit_estimator(self, train: TrainingSet, settings: Mapping[str, Any]) -> Estimator:
        if self._should_refit_leaves(train):  # one extreme target would decide the top splits
            train = replace(train, y=clip_outliers(train.y))
        if train.directions is not None:
            settings = {**settings, "monotonic_cst": train.directions}
        return fit_estimator(self._get_estimator_class(train.loss)(**settings), train)

    @classmethod
    def _get_estimator_class(cls, loss: Loss) -> type:
        suffix = "Classifier" if loss.is_classification else "Regressor"
        return pkgutil.resolve_name(cls.class_prefix + suffix)


def _fit_quantile_leaves(estimator: Any, train: TrainingSet) -> tuple[ForestModel, np.ndarray]:
    """Return a quantile regression forest, and the in-bag mask, shape (row_count, tree_count).

    Each tree's leaves store a different quantile of their rows' targets, so the trees'
    predictions for a row are a stratified sample of its conditional distribution.
    """
    quantile = train.loss.target_quantile
    assert quantile is not None
    trees = getattr(estimator, "estimators_", [estimator])
    samples = estimator.estimators_samples_ if getattr(estimator, "bootstrap", False) else None
    levels = (np.arange(len(trees)) + 0.5) / len(trees) if len(trees) > 1 else [quantile]
    nodes = estimator.apply(train.x).reshape(len(train.y), len(trees))
    in_bag = np.empty(nodes.shape, bool)
    leaves = []
    for index, (tree, level) in enumerate(zip(trees, levels, strict=True)):
        weight = train.get_sample_weight()
        if samples is not None:
            weight = np.bincount(samples[index], minlength=len(train.y))
        in_bag[:, index] = rows = weight > 0
        leaf_indices = (tree.tree_.children_left < 0).cumsum()[nodes[rows, index]] - 1
        bounds = level - LEAF_QUANTILE_WIDTH, level + LEAF_QUANTILE_WIDTH
        leaves.append(compute_group_quantiles(leaf_indices, train.y[rows], weight[rows], bounds))
    values = np.concatenate(leaves, dtype=np.float32)[:, None]
    return replace(ForestModel.from_estimator(estimator), leaves=values, quantile=quantile), in_bag


class DecisionTreeLearner(ForestLearner):
    name = "decision_tree"
    class_prefix = "sklearn.tree.DecisionTree"
    estimator_defaults = {"n_estimators": 1, "max_features": None, "bootstrap": False}


class RandomForestLearner(ForestLearner):
    name = "random_forest"
    class_prefix = "sklearn.ensemble.RandomForest"
    estimator_defaults = {"n_estimators": 100, "bootstrap": True}
    search_space = {
        "n_estimators": [50, 100, 200, 400],
        "max_features": ["sqrt", 0.33, 0.6, 1.0],
        "min_samples_leaf": [1, 2, 4, 8, 16],
        "bootstrap": [True],
    }
    default_settings = {
        "n_estimators": 200,
        "max_features": "sqrt",
        "min_samples_leaf": 2,
        "bootstrap": True,
    }
    refinement_steps = {"n_estimators": 1}
    related_families = ("extra_trees", "gradient_boosting")


class ExtraTreesLearner(ForestLearner):
    name = "extra_trees"
    class_prefix = "sklearn.ensemble.ExtraTrees"
    estimator_defaults = {"n_estimators": 100, "bootstrap": False}
    search_space = RandomForestLearner.search_space
    default_settings = {
        "n_estimators": 200,
        "max_features": 0.33,
        "min_samples_leaf": 1,
        "bootstrap": True,
    }
    refinement_steps = RandomForestLearner.refinement_steps
    related_families = ("random_forest",)
    fit_rates = {"trees": 1e-3, "visits": 4e-9}
