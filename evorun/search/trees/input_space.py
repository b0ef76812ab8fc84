"""Conversion of features and targets to the search's scaled values, and back to user units."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from evorun.data.schema.feature_schema import Schema
from evorun.models.expression.algebra import Range, substitute_inputs
from evorun.models.expression.expression_tree import ExpressionNode, make_sum
from evorun.models.expression.operators import LINEAR
from evorun.models.expression.tree_predictor import MISSING_LEVEL, TreeInput
from evorun.models.target_encoding import TargetEncoder, center_targets, cross_fit_means
from evorun.models.trainer_protocol import Dataset
from evorun.search.trees.dimensions import DimensionalPrior

MAX_LEVELS = 30  # indicator inputs per category
EFFECT_FOLDS = 10  # each costs only a sum
MIN_TOLERANCE = 0.05  # the deviance that any rounding may cost
MAX_TOLERANCE = 5.0  # the deviance allowed for a number much rounder than chance would give

InputKey = tuple[str, str, str | int | None]  # the column, its part, and the level's name


def build_inputs(schema: Schema, x: np.ndarray, targets: np.ndarray | None) -> list[TreeInput]:
    """Return an unscaled input for each number, selected level and missing-value indicator."""
    inputs = []
    for index, feature in enumerate(schema.features):
        values, is_missing = x[:, index], np.isnan(x[:, index])
        if feature.level_count:
            levels = _select_levels(values, feature.level_count, targets)
            inputs += [TreeInput(index, level) for level in levels]
        else:
            mean = 0.0 if is_missing.all() else float(values[~is_missing].mean())
            inputs.append(TreeInput(index, fill_value=mean))
        if is_missing.any():
            inputs.append(TreeInput(index, MISSING_LEVEL))
    return inputs


def _select_levels(codes: np.ndarray, count: int, targets: np.ndarray | None) -> list[int]:
    """Select by mean `targets`, which belong to the first rows, or else by frequency."""
    if count == 2:
        return [0]
    if targets is None or count <= MAX_LEVELS:
        return list(range(min(count, MAX_LEVELS)))
    codes = np.nan_to_num(codes[: len(targets)], nan=count).astype(int)
    sums = np.array([np.bincount(codes, y, count + 1) for y in (targets - targets.mean(0)).T])
    strength = (sums**2).sum(0) / (1 + np.bincount(codes, None, count + 1))
    return sorted(np.argsort(-strength[:count], kind="stable")[:MAX_LEVELS].tolist())


def _scale_by_maximum(tree_input: TreeInput, x: np.ndarray) -> TreeInput:
    return replace(tree_input, scale=float(np.abs(tree_input.read_unscaled(x)).max()) or 1.0)


def transform_inputs(inputs: list[TreeInput], x: np.ndarray) -> np.ndarray:
    return np.array([tree_input.transform(x) for tree_input in inputs], np.float32).T


def compute_ranges(inputs: list[TreeInput], x: np.ndarray) -> list[Range]:
    columns = (tree_input.transform(x) for tree_input in inputs)
    return [(float(values.min()), float(values.max())) for values in columns]


@dataclass(frozen=True)
class InputSpace:
    """The inputs of a search. Under `auto`, each number appears twice.

    The first `centered_count` inputs are standardized, which suits sums and activations. The next
    `centered_count` are the same numbers, only scaled, because centering would hide a power law.
    Indicators come last.
    """

    inputs: list[TreeInput]
    centered_count: int
    ranges: list[Range]  # of the scaled values
    dimensions: DimensionalPrior | None = None  # from `data.units`
    directions: dict[int, int] = field(default_factory=dict)  # `data.monotone`, by feature index

    @staticmethod
    def from_inputs(unscaled: list[TreeInput], x: np.ndarray) -> InputSpace:
        standardized, scaled, indicators = [], [], []
        for tree_input in unscaled:
            if tree_input.level is None:  # the fill value is printed, so it is rounded
                error = 0.05 * float(tree_input.read_unscaled(x).std())
                fill_value = round_within_error(tree_input.fill_value, error)
                tree_input = replace(tree_input, fill_value=fill_value)
            values = tree_input.read_unscaled(x)
            if not np.ptp(values) or ((values == 0) | (values == 1)).all():
                indicators.append(_scale_by_maximum(tree_input, x))
                continue
            center, scale = float(values.mean()), float(values.std())
            standardized.append(replace(tree_input, center=center, scale=scale))
            scaled.append(replace(tree_input, scale=compute_magnitude(values)))
        inputs = standardized + scaled + indicators
        return InputSpace(inputs, len(standardized), compute_ranges(inputs, x))

    @cached_property
    def uncentered(self) -> list[int]:
        return list(range(self.centered_count, 2 * self.centered_count))

    @cached_property
    def linear(self) -> list[int]:
        """The inputs of a linear model."""
        return [*range(self.centered_count), *range(2 * self.centered_count, len(self.inputs))]

    @cached_property
    def positive(self) -> list[int]:
        """The strictly positive inputs, which can take any exponent."""
        return [code for code in self.uncentered if self.ranges[code][0] > 0]

    def to_uncentered(self, code: int) -> int:
        return code + self.centered_count if code < self.centered_count else code

    def remove_centering(self, tree: ExpressionNode) -> ExpressionNode:
        """Return an equivalent tree that uses only uncentered inputs."""
        subtrees = {}
        for code in tree.list_inputs():
            if (other := self.to_uncentered(code)) != code:
                subtrees[code] = self.inputs[code].to_subtree(other, self.inputs[other].scale)
        return substitute_inputs(tree, subtrees)

    @property
    def user_inputs(self) -> list[TreeInput]:
        """The inputs of a final formula: each one once, in user units."""
        return [replace(tree_input, scale=1.0) for tree_input in self.inputs[self.centered_count :]]

    def get_user_range(self, code: int) -> Range:
        low, high = self.ranges[self.centered_count + code]
        scale = self.inputs[self.centered_count + code].scale
        return min(low * scale, high * scale), max(low * scale, high * scale)

    def to_user_units(self, tree: ExpressionNode) -> ExpressionNode:
        """Return an equivalent tree of `user_inputs`."""
        subtrees = {
            code: self.inputs[code].to_subtree(self.to_uncentered(code) - self.centered_count)
            for code in tree.list_inputs()
        }
        return substitute_inputs(tree, subtrees)

    def map_to_schema(
        self, old: Schema, new: Schema, x: np.ndarray, targets: np.ndarray
    ) -> tuple[InputSpace, dict[int, ExpressionNode]]:
        """Return this space for schema `new`, with the same codes and the new inputs appended.

        Also return the constant that replaces each input that `new` lacks.
        """
        indices = {(feature.column.name, feature.part): k for k, feature in enumerate(new.features)}
        keys = [_get_input_key(tree_input, old) for tree_input in self.inputs]
        inputs, constants = [], {}
        for code, (source, (name, part, level)) in enumerate(zip(self.inputs, keys, strict=True)):
            index = indices.get((name, part))
            if index is not None and not isinstance(level, str):
                inputs.append(replace(source, feature_index=index))
            elif index is not None and level in (levels := new.features[index].column.parts):
                inputs.append(replace(source, feature_index=index, level=levels.index(str(level))))
            else:
                inputs.append(TreeInput(0, MISSING_LEVEL))
                constants[code] = make_sum(bias=(source.fill_value - source.center) / source.scale)
        known = set(keys)
        for tree_input in build_inputs(new, x, targets):
            if _get_input_key(tree_input, new) not in known:
                inputs.append(_scale_by_maximum(tree_input, x))
        return InputSpace(inputs, self.centered_count, compute_ranges(inputs, x)), constants


def compute_magnitude(values: np.ndarray) -> float:
    """Return the geometric mean, which keeps power laws near 1, or the RMS for mixed signs."""
    if values.min() > 0 or values.max() < 0:
        return float(np.sign(values[0]) * np.exp(np.log(np.abs(values)).mean()))
    return float(np.sqrt(np.mean(values**2)))


def _get_input_key(tree_input: TreeInput, schema: Schema) -> InputKey:
    feature, level = schema.features[tree_input.feature_index], tree_input.level
    name = level if level is None or level == MISSING_LEVEL else feature.column.parts[level]
    return feature.column.name, feature.part, name


def round_within_error(value: float, error: float) -> float:
    """Return the shortest decimal near `value`. A rounder one may be more `error`s away."""
    if not value or not 0 < error < math.inf:
        return value
    for digits in range(1, 17):
        trial = float(f"{value:.{digits}g}")
        spacing = 10.0 ** (math.floor(math.log10(abs(value))) + 1 - digits)
        tolerance = min(max(2 * math.log(spacing / error / 5), MIN_TOLERANCE), MAX_TOLERANCE)
        if abs(trial - value) <= min(error * math.sqrt(tolerance), 0.05 * abs(value)):
            return trial
    return value


@dataclass(frozen=True)
class TreeTargetScaling:
    """target = center + scale * link(tree), where `link` is an operator code."""

    center: float = 0.0
    scale: float = 1.0
    link: int = LINEAR

    def apply_link(self, tree: ExpressionNode) -> ExpressionNode:
        return tree if self.link == LINEAR else make_sum(tree._replace(code=self.link))

    def to_user_units(self, tree: ExpressionNode) -> ExpressionNode:
        return make_sum(self.apply_link(tree).with_weight(self.scale), bias=self.center)


@dataclass(frozen=True)
class EffectEncoder:
    """Target-encodes each category in `column_names` as one numeric input.

    The search sees cross-fitted effects, and the predictor looks them up by level.
    """

    column_names: frozenset[str]
    seed: int

    def to_numeric_schema(self, schema: Schema) -> Schema:
        columns = [
            replace(column, format=replace(column.format, kind="number"))
            if column.name in self.column_names
            else column
            for column in schema.columns
        ]
        return replace(schema, columns=columns)

    def encode_rows(
        self, schema: Schema, dataset: Dataset, row_indices: np.ndarray, train_count: int
    ) -> tuple[np.ndarray, dict[int, np.ndarray]]:
        """Return the features, with effects fitted on the first `train_count` rows.

        Also return the effects fitted on all rows, by feature index.
        """

        def fit_effects(codes: np.ndarray, level_count: int) -> tuple[np.ndarray, np.ndarray]:
            indices, rng = row_indices[: len(codes)], np.random.default_rng(self.seed)
            data = dataset.target_data.select_rows(indices)
            weight = data.normalized_weights * len(indices)
            targets = center_targets(data.loss.encode_targets(data.y)[:, -1:], weight)
            folds = dataset.splitter.select_rows(indices).assign_folds(EFFECT_FOLDS, rng)
            return cross_fit_means(codes, level_count, targets, weight=weight, folds=folds)

        x = dataset.encode_features(schema, row_indices)
        effects = {}
        for index, feature in enumerate(schema.features):
            if feature.column.name in self.column_names:
                codes = x[:, index].copy()
                effects[index] = fit_effects(codes, feature.level_count)[0][:, 0]
                means, out_of_fold = fit_effects(codes[:train_count], feature.level_count)
                validation = TargetEncoder(0, means).transform(codes[train_count:, None])
                x[:, index] = np.append(out_of_fold, validation)
        return x, effects
