"""The rows on which features are fitted: inside a fold for training, and all of them to predict."""

import hashlib
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, cast

import numpy as np

from evorun.data.splits import RowSplit, Splitter
from evorun.metrics import TargetData
from evorun.models.features.feature_set import EvolvedFeature, FeatureSet
from evorun.models.features.nodes import (
    Arithmetic,
    ArithmeticOperator,
    FeatureNode,
    GroupKey,
    InputColumn,
    Subspace,
    combine_codes,
)
from evorun.models.target_encoding import LevelStatistics
from evorun.robust_statistics import clip_outliers
from evorun.search.features.aggregators import (
    Aggregator,
    GroupAggregator,
    NeighborAggregator,
    TargetMeanAggregator,
)
from evorun.search.features.definitions import (
    ARITHMETIC,
    NEIGHBOR_MEAN,
    Definition,
    Expression,
    FeatureJson,
    count_listed_neighbors,
    count_target_columns,
    format_definition,
    list_columns,
)

# With fewer, a training row's features come from far fewer rows than a new row's.
INNER_SPLIT_COUNT = 10
STATISTICS_ROWS = 4000  # sampled for bin edges and scales
MAX_CACHED_CELLS = 12_000_000
TAIL_COMPRESSION = 0.5  # of a numeric coordinate, so that a skewed column's tail does not dominate
LEVEL_DISTANCE = 2.0  # between consecutive levels of a category, in a number's standard deviations


@dataclass(frozen=True)
class FeatureTable:
    x: np.ndarray
    names: list[str]  # of the columns of `x`
    levels: list[int]
    target_data: TargetData
    splitter: Splitter
    seed: int
    excluded: Collection[int] = ()  # the indices of columns that no feature may use
    _cache: dict[Hashable, tuple[Any, int]] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def column_indices(self) -> dict[str, int]:
        """The index of each column that a feature may use."""
        excluded = set(self.excluded)
        return {name: index for index, name in enumerate(self.names) if index not in excluded}

    @cached_property
    def weight(self) -> np.ndarray:
        return self.target_data.normalized_weights * len(self.x)

    @cached_property
    def encoded_classes(self) -> np.ndarray:
        """The classes that get a column of a feature that uses the target."""
        priors, count = self.target_data.class_priors, self.target_data.class_count
        if count == 2:
            return np.array([1])
        return np.sort(np.argsort(-priors, kind="stable")[: count_target_columns(count)])

    @cached_property
    def targets(self) -> np.ndarray:
        """The values that features average, shape (output_count, row_count)."""
        y, loss = self.target_data.y, self.target_data.loss
        if loss.is_classification:
            return (y == self.encoded_classes[:, None]).astype(float)
        y = self.transform_numbers(y)
        return (y if loss.target_quantile is None else clip_outliers(y))[None]

    def transform_numbers(self, values: np.ndarray) -> np.ndarray:
        """Return numeric targets or predictions on the scale of `targets`."""
        y, loss = self.target_data.y, self.target_data.loss
        if not loss.is_relative:
            return values.astype(float)
        return np.log(np.maximum(values, y.min(), dtype=float) + loss.log_shift)

    def select_rows(self, row_indices: np.ndarray) -> FeatureTable:
        target_data = self.target_data.select_rows(row_indices)
        splitter = self.splitter.select_rows(row_indices)
        return replace(self, x=self.x[row_indices], target_data=target_data, splitter=splitter)

    def count_levels(self, expression: Expression) -> int:
        """Return the level count of a category, or 0 for a number."""
        return self.levels[self.column_indices[expression]] if isinstance(expression, str) else 0

    def can_compute(self, definition: Definition) -> bool:
        return all(name in self.column_indices for name in list_columns(definition))

    def append_fold_columns(
        self, features: Sequence[FeatureJson], training: np.ndarray, validation: np.ndarray
    ) -> np.ndarray:
        """Return `x` with the columns of `features`, for a fit on the row indices `training`.

        No value depends on a target outside `training`, or on that of its own row or group.
        """
        digest = hashlib.sha256(training.tobytes() + b"|" + validation.tobytes()).digest()
        splits: list[RowSplit] = []

        def compute_columns(definition: Definition) -> np.ndarray:
            if definition.operator in ARITHMETIC:
                return self.build_expression(definition).compute(self.x).astype(self.x.dtype)
            if not splits:
                splits.extend([*self._iter_inner_splits(training), (training, validation)])
            row_cells = 2
            if definition.operator == NEIGHBOR_MEAN:
                row_cells += 2 * count_listed_neighbors(definition.neighbor_count)
            create = partial(self.create_aggregator, definition)
            aggregator = self._get_cached(definition, create, row_cells * len(self.x))
            width = len(self.targets) if definition.uses_target else 1
            columns = np.full((len(self.x), width), np.nan, self.x.dtype)
            for reference, query in splits:
                columns[query] = aggregator.compute_split(reference, query)
            return columns

        blocks = [self.x]
        for definition in filter(self.can_compute, map(Definition.from_json, features)):
            cell_count = len(self.x) * (len(self.targets) if definition.uses_target else 1)
            create = partial(compute_columns, definition)
            blocks.append(self._get_cached((definition, digest), create, cell_count))
        return np.concatenate(blocks, 1)

    def _iter_inner_splits(self, training: np.ndarray) -> Iterator[RowSplit]:
        """Yield (reference, query) rows. With times, a block's reference rows all precede it."""
        splitter = self.splitter.select_rows(training)
        if (times := splitter.times) is None:
            folds = splitter.assign_folds(INNER_SPLIT_COUNT, np.random.default_rng(self.seed))
            for fold in np.flatnonzero(np.bincount(folds)):
                yield training[folds != fold], training[folds == fold]
            return
        quantiles = np.linspace(0, 1, INNER_SPLIT_COUNT, endpoint=False)
        starts = np.unique(np.quantile(times, quantiles, method="lower")).tolist()
        for start, stop in pairwise([*starts, np.inf]):
            is_query = (times >= start) & (times < stop)
            is_reference = (times < start) & (times <= start - splitter.horizon)
            if splitter.groups is not None:
                is_reference &= ~np.isin(splitter.groups, splitter.groups[is_query])
            yield training[is_reference], training[is_query]

    def build_expression(self, expression: Expression) -> FeatureNode:
        if isinstance(expression, str):
            return InputColumn(self.column_indices[expression])
        left, right = map(self.build_expression, expression.inputs)
        operator = cast(ArithmeticOperator, expression.operator)
        return Arithmetic(operator, left, right, *map(float, expression.parameters))

    def create_aggregator(self, definition: Definition) -> Aggregator:
        if definition.operator == NEIGHBOR_MEAN:
            axes = [self._get_axis(expression) for expression, _ in definition.keys]
            weight = np.array([weight for _, weight in definition.keys], float)
            inputs = [self.build_expression(expression) for expression in definition.inputs]
            center, scale, compression = np.array([statistics for statistics, _ in axes]).T.copy()
            subspace = Subspace(inputs, center, scale, compression, weight)
            coordinates = np.column_stack([values for _, values in axes]) * weight
            count = definition.neighbor_count
            return NeighborAggregator(subspace, coordinates, count, self._sum_targets)
        keys, codes = zip(*(self.get_key(*key) for key in definition.keys), strict=True)
        node = self.build_expression(definition.inputs[0])
        cells = combine_codes([*keys], [*codes])
        if definition.uses_target:
            return TargetMeanAggregator([*keys], cells, self._sum_targets)
        values = node.compute(self.x)[:, 0]
        return GroupAggregator(
            definition.operator, [*keys], cells, values, weight=self.weight, value_node=node
        )

    @cached_property
    def _target_columns(self) -> np.ndarray:
        """Each row's index in `encoded_classes`, or their count for another class."""
        columns = np.full(self.target_data.class_count, len(self.encoded_classes))
        columns[self.encoded_classes] = np.arange(len(self.encoded_classes))
        return columns[self.target_data.y]

    def _sum_targets(self, codes: np.ndarray, code_count: int, rows: np.ndarray) -> LevelStatistics:
        """Sum the `targets` of `rows` by their `codes`, centered on the mean of those rows."""
        weight, width = self.weight[rows], len(self.targets)
        sizes, total = np.bincount(codes, weight, code_count), weight.sum() or 1
        if width == 1:
            targets = self.targets[0, rows]
            centered = targets - targets @ weight / total
            sums = np.bincount(codes, weight * centered, code_count)[:, None]
            return LevelStatistics(sizes, sums, float(weight @ centered**2))
        columns = self._target_columns[rows]
        sums = np.bincount(codes * (width + 1) + columns, weight, code_count * (width + 1))
        means = np.bincount(columns, weight, width + 1)[:width] / total
        sums = sums.reshape(code_count, -1)[:, :width] - sizes[:, None] * means
        return LevelStatistics(sizes, sums, float(total * means @ (1 - means)))

    def sample_values(self, expression: Expression) -> np.ndarray:
        """Return the ascending values of a fixed sample of rows, without NaN, or else one 0."""

        def compute_values() -> np.ndarray:
            values = self.build_expression(expression).compute(self._sample)[:, 0]
            return np.sort(values[~np.isnan(values)]) if not np.isnan(values).all() else np.zeros(1)

        return self._get_cached(("sample", expression), compute_values, STATISTICS_ROWS)

    @cached_property
    def _sample(self) -> np.ndarray:
        rng, row_count = np.random.default_rng(self.seed), len(self.x)
        return self.x[rng.choice(row_count, min(row_count, STATISTICS_ROWS), replace=False)]

    def get_key(self, expression: Expression, bin_count: float) -> tuple[GroupKey, np.ndarray]:
        """Return a key, and the codes of all rows."""

        def create_key() -> tuple[GroupKey, np.ndarray]:
            node, level_count = self.build_expression(expression), self.count_levels(expression)
            key = GroupKey(node, level_count + 1)
            if not level_count:
                edges = _find_edges(self.sample_values(expression), int(bin_count))
                key = GroupKey(node, len(edges) + 2, edges)
            return key, key.compute_codes(self.x)

        return self._get_cached(("key", expression, bin_count), create_key, len(self.x))

    def _get_axis(self, expression: Expression) -> tuple[tuple[float, ...], np.ndarray]:
        """Return a coordinate's (center, scale, compression), and its values at a weight of 1."""

        def create_axis() -> tuple[tuple[float, ...], np.ndarray]:
            statistics = (-1.0, 1 / LEVEL_DISTANCE, 0.0)  # a missing level is the level -1
            if not self.count_levels(expression):
                values = self.sample_values(expression)
                statistics = (values[len(values) // 2], compute_scale(values), TAIL_COMPRESSION)
            center, scale, compression, weight = np.array([*statistics, 1.0])[:, None]
            axis = Subspace([self.build_expression(expression)], center, scale, compression, weight)
            return statistics, axis.compute(self.x)[:, 0]

        return self._get_cached(("axis", expression), create_axis, len(self.x))

    def _get_cached[Value](self, key: Hashable, create: Callable[[], Value], size: int) -> Value:
        """Return a value of about `size` cells. A full cache drops its least recently used half."""
        cache = self._cache  # each operation on it is atomic, since Dask's threads may share it
        if (entry := cache.pop(key, None)) is None:
            entry = create(), size
            while cache and size + sum(n for _, n in list(cache.values())) > MAX_CACHED_CELLS:
                for old_key in list(cache)[: 1 + len(cache) // 2]:
                    cache.pop(old_key, None)
        cache[key] = entry
        return entry[0]


def fit_feature_set(features: Sequence[FeatureJson], table: FeatureTable) -> FeatureSet:
    """Return `features` as fitted on all rows, except any whose column `table` lacks."""
    fitted = []
    for feature in features:
        if table.can_compute(definition := Definition.from_json(feature)):
            if definition.operator in ARITHMETIC:
                node = table.build_expression(definition)
            else:
                node = table.create_aggregator(definition).fit_node()
            gain = float(feature.get("gain", 0))
            fitted.append(EvolvedFeature(node, format_definition(definition), gain))
    return FeatureSet(fitted)


def compute_scale(ascending: np.ndarray) -> float:
    """Return a positive, robust estimate of the standard deviation of the `ascending` values."""
    margin = len(ascending) // 20
    central_range = ascending[~margin] - ascending[margin]  # 3.3 deviations of a normal
    return float(central_range / 3.3 or (ascending[-1] - ascending[0]) / 3.3 or 1.0)


def _find_edges(ascending: np.ndarray, bin_count: int) -> np.ndarray:
    """Return midpoints between distinct values: all, or those that follow the quantiles."""
    gaps = np.flatnonzero(np.diff(ascending))
    if len(gaps) >= bin_count:
        ranks = np.arange(1, bin_count) * len(ascending) // bin_count
        gaps = np.unique(gaps[np.minimum(gaps.searchsorted(ranks), len(gaps) - 1)])
    return (ascending[gaps] + ascending[gaps + 1]) / 2
