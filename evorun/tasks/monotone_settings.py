"""A spec's `data.monotone`, validated against the table and resolved to directions."""

from dataclasses import replace

from evorun.data.parsers.text_parser import format_cell
from evorun.data.schema.feature_schema import Schema
from evorun.data.schema.outliers import find_outliers
from evorun.errors import InputError
from evorun.formatting import format_list
from evorun.metrics import TargetData
from evorun.models.trainer_protocol import Dataset
from evorun.search.edge.monotone_reservoir import validate_monotone_models
from evorun.tasks.decision_settings import find_affirmative_class
from evorun.tasks.task_settings import TaskSettings

KEY = ("data", "monotone")
SIGNS = {"increasing": 1, "decreasing": -1}


def resolve_directions(
    settings: TaskSettings, features: list[str], classes: list[str], target_data: TargetData
) -> dict[str, int]:
    """Return the sign of each constrained column's effect on the number, or on class 1."""
    data = settings.data
    if not data.monotone:
        return {}
    if len(classes) > 2:
        message = f"`monotone` requires a numeric target or two classes, got {len(classes)} classes"
        raise InputError(message, KEY, code="monotone_multiclass")
    if data.image:
        raise InputError("`monotone` cannot be combined with `image`", KEY, code="monotone_image")
    if settings.engine.kind == "tree" and settings.engine.preset == "paper":
        message = "a formula of `preset: paper` cannot be constrained. Use `preset: auto`"
        raise InputError(message, KEY, code="monotone_model")
    if settings.engine.kind == "edge":
        validate_monotone_models(settings.engine)
    if names := [name for name in data.monotone if name not in features]:
        message = f"`monotone` lists {format_list(names)}, which is dropped or has another role"
        raise InputError(message, (*KEY, names[0]), code="conflicting_roles")
    if classes and target_data.positive is None and find_affirmative_class(classes) is None:
        raise InputError(
            "`monotone` constrains the probability of the positive class. Set `positive` to "
            f"{classes[0]!r} or {classes[1]!r}",
            KEY,
            code="monotone_without_positive",
        )
    sign = -1 if classes and target_data.event_index == 0 else 1
    return {name: sign * SIGNS[direction] for name, direction in data.monotone.items()}


def add_directions(schema: Schema, dataset: Dataset) -> Schema:
    """Raise InputError unless every constrained column holds numbers."""
    if not (directions := dataset.directions):
        return schema
    for name in directions:
        if (kind := dataset.formats[name].kind) != "number":
            raise InputError(
                f"`monotone` requires a column of numbers, but {name!r} has the kind {kind!r}. "
                "Convert it to numbers in the intended order",
                (*KEY, name),
                code="monotone_column_kind",
            )
    columns = [replace(c, direction=directions.get(c.name, 0)) for c in schema.columns]
    return replace(schema, columns=columns)


def describe_constrained_codes(dataset: Dataset) -> list[str]:
    """Return a warning for each constrained column with a likely missing-value code."""
    warnings = []
    for name in dataset.directions:
        if name in dataset.frame and dataset.formats[name].kind == "number":
            if codes := find_outliers(dataset.frame[name].to_numpy(float)).codes:
                warnings.append(
                    f"{name!r} is monotone, so its outlier {format_cell(codes[0])} counts as a "
                    "real value. If it is a code for a missing value, list it in `data.missing`."
                )
    return warnings
