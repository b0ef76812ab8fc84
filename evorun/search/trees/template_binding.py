"""Resolves the names in `engine.template` and `engine.per_group` against a table's columns."""

import math
from collections.abc import Collection

import numpy as np

from evorun.data.schema.feature_schema import Schema
from evorun.errors import InputError
from evorun.formatting import format_list, suggest_option
from evorun.models.expression.tree_predictor import MISSING_LEVEL, TreeInput
from evorun.models.trainer_protocol import Dataset
from evorun.search.trees.template_fitting import TEMPLATE_KEY, GroupColumn, TemplateCurve
from evorun.search.trees.templates import parse_template
from evorun.search.trees.tree_settings import TreeSettings

PER_GROUP_KEY = ("engine", "per_group")
MAX_GROUP_CONSTANTS = 300
MAX_SHARED_CONSTANTS = 30


def bind_template(
    settings: TreeSettings,
    dataset: Dataset,
    schema: Schema,
    inputs: list[TreeInput],
    target_name: str,
) -> tuple[TemplateCurve, list[TreeInput]]:
    """Return the template as a curve, and `inputs` extended by the indicators that it needs."""
    template = parse_template(settings.template or "")
    if template.target not in (None, target_name):
        message = f"the template defines {template.target!r}, but the target is {target_name!r}"
        raise InputError(message, TEMPLATE_KEY, code="invalid_template")
    inputs = list(inputs)
    features = {f.column.name: k for k, f in reversed(list(enumerate(schema.features)))}

    def find_code(name: str, level: int | None = None) -> int:
        keys = [(known.feature_index, known.level) for known in inputs]
        if (key := (features[name], level)) not in keys:
            inputs.append(TreeInput(*key))
        return [*keys, key].index(key)

    codes, numbers = {}, {"pi": math.pi}
    for name in template.names:
        is_number = name in dataset.frame and dataset.formats[name].kind == "number"
        if is_number and name in features:
            codes[name] = find_code(name)
        elif is_number and dataset.frame[name].nunique() == 1:  # the schema omits it
            numbers[name] = float(dataset.frame[name].mean())
        elif name in dataset.formats or name == target_name:
            message = f"the template uses {name!r}, which is a column but not a numeric input"
            raise InputError(message, TEMPLATE_KEY, code="invalid_template")
    constants = [name for name in template.names if name not in codes | numbers]
    _check_constants(constants, codes, dataset.frame.columns)

    groups = {}
    for column, names in settings.per_group.items():
        if column not in features or not schema.features[features[column]].level_count:
            message = f"{column!r} must be a categorical input with at least two levels that repeat"
            raise InputError(message, PER_GROUP_KEY, code="invalid_per_group")
        levels = schema.features[features[column]].column.parts
        level_codes = {level: find_code(column, index) for index, level in enumerate(levels)}
        group = GroupColumn(column, level_codes, find_code(column, MISSING_LEVEL))
        if np.isnan(dataset.encode_features(schema)[:, features[column]]).any():
            group = GroupColumn(column, level_codes | {"(blank)": group.unseen_code or 0}, None)
        for name in names:
            if name not in constants or name in groups:
                message = f"{name!r} must be a constant of the template, and be listed once. "
                message += suggest_option(name, constants)
                raise InputError(message, PER_GROUP_KEY, code="invalid_per_group")
            groups[name] = group
    if (count := sum(len(group.codes) for group in groups.values())) > MAX_GROUP_CONSTANTS:
        message = f"per_group gives {count:,} constants. The limit is {MAX_GROUP_CONSTANTS}"
        raise InputError(message, PER_GROUP_KEY, code="invalid_per_group")
    return TemplateCurve(template, codes, numbers, groups), inputs


def _check_constants(constants: list[str], used: Collection[str], columns: Collection[str]) -> None:
    """Reject what is most likely a misspelled column, since any other name is a constant."""
    message = None
    unused = {name.casefold(): name for name in columns if name not in used}
    misspelled = [name for name in constants if len(name) > 2 and name.casefold() in unused]
    if misspelled:
        message = f"the template has {misspelled[0]!r}. The column is "
        message += repr(unused[misspelled[0].casefold()])
    elif not used:
        message = f"the template uses no input. The columns are {format_list(columns, 12)}"
    elif len(constants) > MAX_SHARED_CONSTANTS:
        message = f"the template has {len(constants)} constants. "
        message += f"The limit is {MAX_SHARED_CONSTANTS}"
    if message:
        raise InputError(message, TEMPLATE_KEY, code="invalid_template")
