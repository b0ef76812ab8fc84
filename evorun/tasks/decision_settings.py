"""A spec's `positive`, `threshold` and `costs`, resolved to class codes."""

from typing import Any

import numpy as np
import pandas as pd

from evorun.data.schema import converters
from evorun.errors import InputError, Key
from evorun.formatting import suggest_option
from evorun.metrics import TargetData
from evorun.models.decision_policy import DecisionPolicy
from evorun.tasks.task_settings import TaskSettings

NEGATIVE_LABELS = {"1": "0", "1.0": "0.0", "yes": "no", "true": "false", "y": "n"}


def find_class_code(name: str, classes: list[str], key: Key) -> int:
    *keys, normalized_name = converters.normalize_labels(pd.Series([*classes, name]))
    if normalized_name not in keys:
        message = f"unknown class {name!r}. {suggest_option(name, classes)}"
        raise InputError(message, key, code="unknown_class")
    return keys.index(normalized_name)


def infer_positive_class(settings: TaskSettings, classes: list[str], y: np.ndarray) -> int | None:
    """Return the default positive class of two: the rarer. Return None unless there are two.

    With `threshold`, `costs` or `data.monotone`, a class `yes`, `true` or 1 is positive, however
    frequent.
    """
    if len(classes) != 2:
        return None
    if settings.threshold is not None or settings.costs or settings.data.monotone:
        if (code := find_affirmative_class(classes)) is not None:
            return code
    return int(np.bincount(y, minlength=2).argmin())


def find_affirmative_class(classes: list[str]) -> int | None:
    """Return the code of `yes`, `true` or 1, if the other of two `classes` is its negation."""
    keys = converters.normalize_labels(pd.Series(classes))
    return next((c for c in (0, 1) if NEGATIVE_LABELS.get(keys[c]) == keys[1 - c]), None)


def create_policy(
    settings: TaskSettings, classes: list[str], target_data: TargetData, *, flags_rare: bool
) -> DecisionPolicy:
    if settings.threshold is not None and len(classes) != 2:
        problem = f"has {len(classes)}. Use `costs`" if classes else "is numeric"
        message = f"`threshold` requires two classes, but the target {problem}"
        raise InputError(message, ("threshold",), code="requires_two_classes")
    costs = _build_cost_matrix(settings.costs, classes, target_data) if settings.costs else None
    return DecisionPolicy(settings.threshold, costs, flags_rare)


def _build_cost_matrix(
    cost_spec: dict[str, Any], classes: list[str], target_data: TargetData
) -> np.ndarray:
    """Return costs by actual and predicted class. An unlisted misclassification costs 1."""
    if not classes:
        message = "`costs` requires classes, but the target is numeric"
        raise InputError(message, ("costs",), code="requires_classes")
    costs = 1 - np.eye(len(classes))
    for actual, row in cost_spec.items():
        key = ("costs", actual)
        if isinstance(row, dict):
            for predicted, cost in row.items():
                code = find_class_code(predicted, classes, (*key, predicted))
                costs[find_class_code(actual, classes, key), code] = cost
        elif len(classes) == 2:
            event = target_data.event_index
            code = event if actual == "false_negative" else 1 - event
            costs[code, 1 - code] = row
        else:
            message = f"`{actual}` requires two classes, but the target has {len(classes)}"
            fix = "Give `costs` by actual class, then by predicted class"
            raise InputError(f"{message}. {fix}", key, code="requires_two_classes")
    for name, row, correct_cost in zip(classes, costs, costs.diagonal(), strict=True):
        if row.min() < correct_cost or row.max() == correct_cost:
            message = f"misclassifying {name!r} must cost more than predicting it correctly"
            raise InputError(message, ("costs",), code="invalid_costs")
    return costs
