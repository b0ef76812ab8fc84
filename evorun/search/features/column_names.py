"""The names by which a feature's definition refers to encoded columns."""

from evorun.data.schema.feature_schema import Feature, Schema
from evorun.models.expression.formulas import quote_name


def name_columns(schema: Schema) -> list[str]:
    """Return a name per encoded column. It is unique, except for packed text."""
    return [_name_column(feature) for feature in schema.features]


def _name_column(feature: Feature) -> str:
    column, name = feature.column, quote_name(feature.column.name)
    if feature.is_key:
        return f"level({name})"
    if feature.condition:
        operator, threshold = feature.condition
        return f"[{name} {operator} {threshold}]"
    if column.format.kind == "text":
        return f"packed({name})" if feature.packed else f"[{name} has {quote_name(feature.part)}]"
    if column.format.kind == "date":
        return f"{feature.part}({name})"
    return name if (column.center, column.scale) == (0, 1) else f"scaled({name})"
