"""The definition of a feature, which evolution varies: its JSON form, its name and its cost."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from evorun.models.expression.expression_tree import (
    ExpressionNode,
    make_leaf,
    make_product,
    make_sum,
)
from evorun.models.expression.notation import Notation

ARITHMETIC = ("add", "multiply", "divide")
GROUP_STATISTICS = ("group_mean", "group_deviation", "frequency")
TARGET_MEAN = "target_mean"
NEIGHBOR_MEAN = "neighbor_mean"
MAX_INPUTS = 10
MAX_DEPTH = 4
MAX_PARAMETER = 1000  # of a bin count, a neighbor count or a coordinate's weight
MAX_TARGET_COLUMNS = 10  # the most frequent classes get one column each

# Seconds per row, at the speed that the learners' `fit_rates` assume.
ARITHMETIC_SECONDS = 5e-9  # per column that is read
KEY_SECONDS = 3e-8  # to code one key, and find the distinct cells
AGGREGATION_SECONDS = 4e-8  # per output, over a fold's inner splits
VOTE_SECONDS = 1.2e-8  # per listed neighbor
TREE_SECONDS = 2.5e-7  # to build a k-d tree
QUERY_SECONDS = 1e-7  # per listed neighbor, in two dimensions
QUERY_GROWTH = 1.3  # per further dimension

type Expression = Definition | str  # arithmetic, or a column's name
type FeatureJson = dict[str, Any]


class Definition(NamedTuple):
    """An unfitted feature.

    | `operator` | `inputs` | `parameters` |
    | --- | --- | --- |
    | `add` | a, b | The weight of b |
    | `multiply`, `divide` | a, b | None |
    | `frequency`, `target_mean` | Keys | Each key's bin count, which a category ignores |
    | `group_mean`, `group_deviation` | A value, then keys | Each key's bin count |
    | `neighbor_mean` | Coordinates | Each coordinate's weight, then the neighbor count |
    """

    operator: str
    inputs: tuple[Expression, ...]
    parameters: tuple[float, ...] = ()

    @property
    def uses_target(self) -> bool:
        return self.operator in (TARGET_MEAN, NEIGHBOR_MEAN)

    @property
    def keys(self) -> list[tuple[Expression, float]]:
        """Each key with its bin count, or each coordinate with its weight."""
        has_value = self.operator in ("group_mean", "group_deviation")
        return list(zip(self.inputs[has_value:], self.parameters, strict=False))

    @property
    def neighbor_count(self) -> int:
        return int(self.parameters[-1])

    def to_json(self) -> FeatureJson:
        inputs = [item if isinstance(item, str) else item.to_json() for item in self.inputs]
        return {"operator": self.operator, "inputs": inputs, "parameters": list(self.parameters)}

    @staticmethod
    def from_json(value: FeatureJson) -> Definition:
        inputs = (i if isinstance(i, str) else Definition.from_json(i) for i in value["inputs"])
        return Definition(value["operator"], tuple(inputs), tuple(value.get("parameters", ())))


def list_columns(expression: Expression) -> list[str]:
    """Return the name of each column that `expression` reads, once per use."""
    if isinstance(expression, str):
        return [expression]
    return [name for item in expression.inputs for name in list_columns(item)]


def validate_features(features: Any) -> str | None:
    """Return an error message unless the untrusted `features` is a list of definitions."""
    if not isinstance(features, list):
        return f"`features` must be a list, not {features!r:.60}"
    for feature in features:
        if not _is_definition(feature, depth=0):
            return f"`features` has an invalid definition: {feature!r:.120}"
    return None


def _is_definition(value: Any, depth: int) -> bool:
    if not isinstance(value, dict) or depth > MAX_DEPTH:
        return False
    operator, inputs = value.get("operator"), value.get("inputs")
    parameters = value.get("parameters", [])
    if not (isinstance(operator, str) and isinstance(inputs, list) and type(parameters) is list):
        return False
    numbers = [*parameters, value.get("gain", 0)]
    if not all(type(number) in (int, float) and abs(number) < 1e300 for number in numbers):
        return False
    if not all(isinstance(item, str) or _is_definition(item, depth + 1) for item in inputs):
        return False
    if operator in ARITHMETIC:
        return len(inputs) == 2 and len(parameters) == (operator == "add")
    extra_counts = {"group_mean": -1, "group_deviation": -1, NEIGHBOR_MEAN: 1}
    return (
        depth == 0
        and operator in (*GROUP_STATISTICS, TARGET_MEAN, NEIGHBOR_MEAN)
        and 0 < len(inputs) <= MAX_INPUTS
        and 0 < len(parameters) == len(inputs) + extra_counts.get(operator, 0)
        and all(0 < number <= MAX_PARAMETER for number in parameters)
        and parameters[-1] >= 1
    )


def format_features(features: Sequence[FeatureJson]) -> list[str]:
    return [format_definition(Definition.from_json(feature)) for feature in features]


def format_definition(definition: Expression) -> str:
    if isinstance(definition, str) or definition.operator in ARITHMETIC:
        names = list(dict.fromkeys(list_columns(definition)))
        terms = _list_terms(definition, names, 1.0)
        return Notation().format_sum(make_sum(*terms), dict(enumerate(names)))
    keys = ", ".join(format_definition(key) for key, _ in definition.keys)
    value = format_definition(definition.inputs[0])
    match definition.operator:
        case "group_mean":
            return f"mean({value} by {keys})"
        case "group_deviation":
            return f"{value} - mean({value} by {keys})"
        case "frequency":
            return f"frequency({keys})"
        case "target_mean":
            return f"mean(target by {keys})"
    return f"mean(target of {definition.neighbor_count} nearest in {keys})"


def _list_terms(expression: Expression, names: list[str], weight: float) -> list[ExpressionNode]:
    """Return `weight * expression` as the terms of a sum in the trees' normal form."""
    if isinstance(expression, str) or expression.operator != "add":
        return [make_product(*_list_factors(expression, names, 1.0), weight=weight)]
    left, right = expression.inputs
    right_weight = float(f"{weight * expression.parameters[0]:.6g}")
    return _list_terms(left, names, weight) + _list_terms(right, names, right_weight)


def _list_factors(expression: Expression, names: list[str], power: float) -> list[ExpressionNode]:
    if isinstance(expression, str):
        return [make_leaf(names.index(expression), power)]
    if expression.operator == "add":
        return [make_sum(*_list_terms(expression, names, 1.0), weight=power)]
    left, right = expression.inputs
    right_power = -power if expression.operator == "divide" else power
    return _list_factors(left, names, power) + _list_factors(right, names, right_power)


def count_target_columns(class_count: int) -> int:
    return min(class_count, MAX_TARGET_COLUMNS) if class_count > 2 else 1


def count_columns(features: Sequence[FeatureJson], class_count: int) -> int:
    """Return the number of columns that `features` append."""
    width = count_target_columns(class_count)
    return sum(width if Definition.from_json(item).uses_target else 1 for item in features)


def count_listed_neighbors(neighbor_count: int) -> int:
    """Return a list length that nearly always has enough neighbors among 70% of the rows."""
    return math.ceil(1.45 * (neighbor_count + 1) + 1.5 * math.sqrt(neighbor_count + 1))


def estimate_query_seconds(definition: Definition) -> float:
    """Return the seconds to find one row's neighbors."""
    count = count_listed_neighbors(definition.neighbor_count) + 6
    return QUERY_SECONDS * count * QUERY_GROWTH ** (len(definition.inputs) - 2)


def estimate_row_seconds(definition: Definition, fold_count: int = 1) -> float:
    """Return the seconds per row to compute the columns of `fold_count` folds in one process."""
    seconds = ARITHMETIC_SECONDS * len(list_columns(definition))
    if definition.operator in ARITHMETIC:
        return seconds
    seconds += KEY_SECONDS * len(definition.inputs) + fold_count * 2 * AGGREGATION_SECONDS
    if definition.operator == NEIGHBOR_MEAN:
        seconds += fold_count * VOTE_SECONDS * count_listed_neighbors(definition.neighbor_count)
        seconds += TREE_SECONDS + estimate_query_seconds(definition)
    return seconds


def estimate_fold_seconds(
    features: Sequence[FeatureJson], row_count: int, fold_count: int = 5
) -> float:
    """Return one fold's part of the seconds to compute `features`, on two workers.

    Each worker searches for neighbors once, and reuses the result for its other folds.
    """
    count = max(1, math.ceil(fold_count / 2))
    definitions = map(Definition.from_json, features)
    return row_count * sum(estimate_row_seconds(item, count) / count for item in definitions)


def estimate_row_microseconds(features: Sequence[FeatureJson]) -> float:
    """Return the microseconds to compute `features` for one row of a batch."""
    return 1e6 * sum(estimate_row_seconds(Definition.from_json(item)) for item in features)
