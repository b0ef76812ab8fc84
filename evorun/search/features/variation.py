"""Random features, and mutations and crossovers of successful ones."""

import math
import random
import re
import statistics
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from evorun.search.features.definitions import (
    ARITHMETIC,
    NEIGHBOR_MEAN,
    TARGET_MEAN,
    Definition,
    Expression,
    list_columns,
)
from evorun.search.features.entity_keys import find_entity_keys
from evorun.search.features.feature_table import FeatureTable, compute_scale

# Each kind of feature is a subpopulation. The other two kinds are named by their operator.
ARITHMETIC_KIND = "arithmetic"
GROUP_KIND = "group_statistic"
KINDS = (ARITHMETIC_KIND, GROUP_KIND, TARGET_MEAN, NEIGHBOR_MEAN)

MAX_EXPRESSION_COLUMNS = 4  # longer formulas are hard to read
MAX_KEYS = 8
MAX_COORDINATES = 8
SEED_SIZES = (2, 3, 5, 8)  # of the most relevant columns
RANDOM_SIZES = (2, 2, 3, 4, 6, 8)
MAX_SMOOTH_COORDINATES = 4  # with more, only the nearest few rows are near
ENTITY_KEYS = 6
ENTITY_ROWS = 3000
ENTITY_STARTS = 4  # the columns with the most even distributions
MAX_CELLS = 2**62
BIN_COUNTS = (4, 12, 40, 1000)
NEIGHBOR_COUNTS = (3, 8, 20)
COORDINATE_WEIGHTS = (0.25, 0.5, 1.0, 2.0, 4.0)
WEIGHT_RANGE = (1 / 16, 16)
WEIGHT_FACTORS = (0.5, 0.7, 1.4, 2.0)  # that mutate the weight of a sum
MAX_UNIT_RATIO = 10  # of two terms' scales, up to which they may share a unit
EXPRESSION_RATE = 0.1  # of inputs that are evolved arithmetic in place of a column
NAME_WORD = re.compile(r"[A-Z]+(?![a-z])|[^\W\d_][^\W\d_A-Z]*")  # of snake case or camel case
MIN_TOTAL_COLUMNS = 3  # random children cover the pairs
MIN_NUMBER_VALUES = 3  # a column with fewer is only a key


def get_kind(definition: Definition) -> str:
    if definition.operator in ARITHMETIC:
        return ARITHMETIC_KIND
    return definition.operator if definition.uses_target else GROUP_KIND


class Variation:
    """Draws columns in proportion to `priors`, which are in descending order."""

    def __init__(self, table: FeatureTable, priors: dict[str, float], rng: random.Random) -> None:
        self.table = table
        self.rng = rng
        self.columns = list(priors)
        self.numbers = [name for name in priors if self._is_number(name)]
        self.expressions: Sequence[Expression] = []  # the fittest arithmetic
        self._column_weights = list(accumulate(priors.values()))
        self._number_weights = list(accumulate(priors[name] for name in self.numbers))
        self._scales: dict[Expression, float] = {}

    def list_kinds(self) -> list[str]:
        """Return the kinds of feature that the columns allow."""
        has_pair, count = len(self.columns) > 1, len(self.numbers)
        allowed = count > 1, has_pair and count > 0, has_pair, has_pair and count > 0
        return [kind for kind, is_allowed in zip(KINDS, allowed, strict=True) if is_allowed]

    def create_seeds(self, kind: str, fittest: dict[str, Definition]) -> list[Definition]:
        """Return what a generation tries before random children. `fittest` is by kind."""
        if kind not in (TARGET_MEAN, NEIGHBOR_MEAN):
            return self._create_totals() if kind == ARITHMETIC_KIND and kind not in fittest else []
        subsets: list[list[str]] = []
        if kind not in fittest:
            columns = self.numbers if kind == NEIGHBOR_MEAN and self.numbers[1:] else self.columns
            subsets += [columns[:count] for count in SEED_SIZES]
            for entity in self._find_entities() if kind == TARGET_MEAN else []:
                subsets += [entity, [*entity, self.columns[0]]]
        if kind == NEIGHBOR_MEAN and TARGET_MEAN in fittest:  # crosses are far cheaper to explore
            subsets.append([c for c in list_columns(fittest[TARGET_MEAN]) if c in self.numbers])
        default = self._get_default_parameter(kind)
        seeds = [self._build_feature(kind, dict.fromkeys(subset, default)) for subset in subsets]
        if kind == NEIGHBOR_MEAN and (best := fittest.get(kind)):
            seeds += [best._replace(parameters=(*best.parameters[:-1], n)) for n in NEIGHBOR_COUNTS]
        return [seed for seed in seeds if seed]

    def _create_totals(self) -> list[Definition]:
        """Return the sums of numbers whose names share a word, as the parts of one total do.

        A partial sum may show no gain, so mutation would rarely reach them.
        """
        groups: dict[str, list[str]] = {}
        for name in self.numbers:
            for word in dict.fromkeys(NAME_WORD.findall(name)):
                groups.setdefault(word.lower(), []).append(name)
        totals = []
        for names in groups.values():
            if MIN_TOTAL_COLUMNS <= len(set(names)) == len(names) <= MAX_EXPRESSION_COLUMNS:
                total = Definition("add", (names[0], names[1]), (1.0,))
                for name in names[2:]:
                    total = Definition("add", (total, name), (1.0,))
                totals.append(total)
        return totals

    def _find_entities(self) -> list[list[str]]:
        """Return sets of columns in which rows match far more often than by chance."""
        row_count, bin_count = len(self.table.x), self._get_default_parameter(TARGET_MEAN)
        rng = np.random.default_rng(self.table.seed)
        rows = rng.choice(row_count, min(row_count, ENTITY_ROWS), replace=False)
        codes = np.array([self.table.get_key(name, bin_count)[1][rows] for name in self.columns])
        firsts = np.argsort([np.bincount(column).max() for column in codes], kind="stable")
        key_sets = [find_entity_keys(codes, first, ENTITY_KEYS) for first in firsts[:ENTITY_STARTS]]
        return [[self.columns[index] for index in keys] for keys in key_sets]

    def create_child(
        self, kind: str, parent: Definition | None, donor: Definition | None
    ) -> Definition | None:
        """Return a new feature of `kind`, or None for an invalid draw.

        Without `parent` it is random. `parent` and `donor` may be of other kinds.
        """
        if kind == ARITHMETIC_KIND:
            return self._create_arithmetic(parent if parent and get_kind(parent) == kind else None)
        if parent is None:
            count = self.rng.choice((1, 1, 2) if kind == GROUP_KIND else RANDOM_SIZES)
            keys = {self._draw_key(kind): self._draw_parameter(kind) for _ in range(count)}
            return self._build_feature(kind, keys)
        if get_kind(parent) != kind:
            return self._build_feature(kind, self._convert_keys(kind, parent))
        keys = dict(parent.keys)
        key, draw = self.rng.choice(list(keys)), self.rng.random()
        if draw < 0.35:
            keys.setdefault(self._draw_key(kind), self._draw_parameter(kind))
        elif draw < 0.45:
            del keys[key]
        elif draw < 0.6:
            keys[self._draw_key(kind)] = keys.pop(key)
        elif draw < 0.75:
            keys[key] = self.rng.choice(COORDINATE_WEIGHTS if kind == NEIGHBOR_MEAN else BIN_COUNTS)
        elif draw < 0.9 and donor:
            keys = self._convert_keys(kind, donor) | keys
        else:
            return self._build_feature(kind, keys)  # with a new neighbor count or value
        return self._build_feature(kind, keys, parent)

    def _build_feature(
        self, kind: str, keys: dict[Expression, float], parent: Definition | None = None
    ) -> Definition | None:
        """Return a feature in canonical form. What `keys` leave open is random, or `parent`'s."""
        inputs = tuple(sorted(keys, key=repr))
        if kind == NEIGHBOR_MEAN:
            if not 1 < len(inputs) <= MAX_COORDINATES or all(map(self.table.count_levels, inputs)):
                return None
            counts = NEIGHBOR_COUNTS[: None if len(inputs) <= MAX_SMOOTH_COORDINATES else 1]
            count = parent.neighbor_count if parent else self.rng.choice(counts)
            unit = statistics.median_low(keys.values())  # only the weights' ratios matter
            weights = np.clip([keys[item] / unit for item in inputs], *WEIGHT_RANGE).tolist()
            return Definition(kind, inputs, (*weights, count))
        sizes = [self.table.count_levels(item) or keys[item] for item in inputs]
        if not 0 < len(inputs) <= MAX_KEYS or math.prod(size + 2 for size in sizes) > MAX_CELLS:
            return None
        bin_counts = tuple(1 if self.table.count_levels(item) else keys[item] for item in inputs)
        if kind == TARGET_MEAN:
            return Definition(kind, inputs, bin_counts) if inputs[1:] else None
        operators = ("frequency", "group_mean", "group_mean", "group_deviation", "group_deviation")
        operator = parent.operator if parent else self.rng.choice(operators)
        if operator == "frequency":
            return Definition(operator, inputs, bin_counts)
        value = parent.inputs[0] if parent else self._draw_number()
        return None if value in inputs else Definition(operator, (value, *inputs), bin_counts)

    def _convert_keys(self, kind: str, source: Definition) -> dict[Expression, float]:
        """Return the inputs of `source` as keys of a feature of `kind`."""
        if source.operator in ARITHMETIC:
            return dict.fromkeys(list_columns(source), self._get_default_parameter(kind))
        is_compatible = (source.operator == NEIGHBOR_MEAN) == (kind == NEIGHBOR_MEAN)
        default = self._get_default_parameter(kind)
        return {
            key: value if is_compatible and not self.table.count_levels(key) else default
            for key, value in source.keys
        }

    def _create_arithmetic(self, parent: Definition | None) -> Definition | None:
        draw = self.rng.random()
        if parent is None:
            child = self._combine_expressions(self._draw_number(), self._draw_number())
        elif draw < 0.45:
            child = self._combine_expressions(parent, self._draw_number())
        elif draw < 0.55 and self.expressions:
            child = self._combine_expressions(parent, self.rng.choice(self.expressions))
        else:
            child = self._mutate_expression(parent)
        columns = list_columns(child)
        return child if len(set(columns)) == len(columns) <= MAX_EXPRESSION_COLUMNS else None

    def _mutate_expression(self, parent: Definition) -> Definition:
        kept, changed = parent.inputs if self.rng.random() < 0.5 else parent.inputs[::-1]
        draw, new = self.rng.random(), changed
        if draw < 0.2:
            return self._combine_expressions(kept, changed)
        if draw < 0.45 and parent.operator == "add":
            weight = _round_weight(parent.parameters[0] * self.rng.choice(WEIGHT_FACTORS))
            return parent._replace(parameters=(weight,))
        if not isinstance(changed, str):
            new = self._mutate_expression(changed)
        elif draw < 0.75:
            new = self._draw_number()
        else:
            new = self._combine_expressions(changed, self._draw_number())
        return parent._replace(inputs=tuple(new if i is changed else i for i in parent.inputs))

    def _combine_expressions(self, left: Expression, right: Expression) -> Definition:
        operator = self.rng.choice(("add", "add", "multiply", "divide", "divide"))
        if operator == "divide":
            return Definition(operator, (left, right) if self.rng.random() < 0.5 else (right, left))
        left, right = sorted((left, right), key=repr)
        if operator == "multiply":
            return Definition(operator, (left, right))
        weight = self._get_scale(left) / self._get_scale(right)
        if 1 / MAX_UNIT_RATIO < weight < MAX_UNIT_RATIO and self.rng.random() < 0.6:
            weight = 1.0
        signed_weight = _round_weight(self.rng.choice((-1, 1)) * weight)
        return Definition(operator, (left, right), (signed_weight,))

    def _get_scale(self, expression: Expression) -> float:
        if expression not in self._scales:
            self._scales[expression] = compute_scale(self.table.sample_values(expression))
        return self._scales[expression]

    def _is_number(self, name: str) -> bool:
        if self.table.count_levels(name):
            return False
        values = self.table.sample_values(name)
        return 1 + int((values[1:] > values[:-1]).sum()) >= MIN_NUMBER_VALUES

    def _draw_number(self) -> str:
        return self.rng.choices(self.numbers, cum_weights=self._number_weights)[0]

    def _draw_key(self, kind: str) -> Expression:
        if self.expressions and self.rng.random() < EXPRESSION_RATE:
            return self.rng.choice(self.expressions)
        if kind == NEIGHBOR_MEAN and self.rng.random() < 0.6:
            return self._draw_number()
        return self.rng.choices(self.columns, cum_weights=self._column_weights)[0]

    def _draw_parameter(self, kind: str) -> float:
        return 1.0 if kind == NEIGHBOR_MEAN else self.rng.choice(BIN_COUNTS)

    @staticmethod
    def _get_default_parameter(kind: str) -> float:
        return 1.0 if kind == NEIGHBOR_MEAN else BIN_COUNTS[2]


def _round_weight(weight: float) -> float:
    """Return `weight` with two significant digits, so that its printed form is exact."""
    return float(f"{weight:.2g}")
