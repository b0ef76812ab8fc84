"""Migration from format 2 (evorun 0.2.0) to format 3, on JSON values and arrays."""

import tomllib
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np

from evorun.storage.codec import TYPE_KEY
from evorun.storage.forecast_migration import migrate_window_models
from evorun.storage.pipeline_migration import migrate_pipelines
from evorun.storage.series_migration import migrate_series

Encoded = dict[str, Any]


def migrate_format_2(
    model: Encoded, arrays: dict[str, np.ndarray], probes: list[Encoded]
) -> tuple[Encoded, dict[str, np.ndarray], list[Encoded]]:
    """Return the model, its arrays and its probes in format 3."""
    model, arrays, probes = migrate_pipelines(
        migrate_window_models(_rename_fields(model)), arrays, probes
    )
    return migrate_series(model, arrays, probes)


def _rename_fields(value: Any, record_type: str = "") -> Any:
    """Return `value` with format 3's field names. `record_type` applies if it has no tag."""
    if isinstance(value, list):
        return [_rename_fields(item, record_type) for item in value]
    if not isinstance(value, dict):
        return value
    fields = _read_field_table().get(value.get(TYPE_KEY, record_type), {})
    renamed = {}
    for name, item in value.items():
        field = fields.get(name, {})
        if "values" in field and item is not None:
            item = {key: _rename_fields(entry, field["values"]) for key, entry in item.items()}
        else:
            item = _rename_fields(item, field.get("type", ""))
        renamed[field.get("name", name)] = item
    return renamed


@cache
def _read_field_table() -> dict[str, dict[str, dict[str, str]]]:
    return tomllib.loads(files("evorun.storage").joinpath("format_2_fields.toml").read_text())
