"""Migration of a forecast member's fields `autoregression` and `pretrained` to `window_model`."""

from typing import Any

from evorun.storage.codec import TYPE_KEY

TAG_BY_FIELD = {"autoregression": "autoregression", "pretrained": "chronos"}


def migrate_window_models(value: Any) -> Any:
    if isinstance(value, list):
        return [migrate_window_models(item) for item in value]
    if not isinstance(value, dict):
        return value
    migrated = {name: migrate_window_models(item) for name, item in value.items()}
    if migrated.keys() >= {"model", "correction", *TAG_BY_FIELD}:
        for name, tag in TAG_BY_FIELD.items():
            if fields := migrated.pop(name):
                if name == "pretrained":
                    fields = {"weights": fields | {"kind": "forecast"}}
                migrated["window_model"] = fields | {TYPE_KEY: tag}
    return migrated
