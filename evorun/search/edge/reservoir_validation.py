"""Validation of the models that a spec or a checkpoint names, before any is imported."""

from collections.abc import Iterable
from typing import Any

from pydantic import TypeAdapter

from evorun.errors import InputError
from evorun.learners.registry import PRETRAINED_FAMILIES, TABLE_FAMILIES, check_model
from evorun.losses import Loss
from evorun.search.edge.edge_settings import EdgeSettings, IntegerRange, ModelSettings
from evorun.search.edge.portfolio import build_default_reservoir
from evorun.search.edge.reservoir import Reservoir
from evorun.search.learner_config import LearnerConfig


def build_reservoir(settings: EdgeSettings, loss: Loss, **data_traits: Any) -> Reservoir:
    """Return the spec's Reservoir, or else its preset's, including forbidden models."""
    if settings.reservoir:
        return Reservoir([entry.to_model_space() for entry in settings.reservoir])
    return settings.preset_config.reservoir or build_default_reservoir(loss, **data_traits)


def validate_reservoir(
    settings: EdgeSettings,
    loss: Loss,
    allowed_modules: Iterable[str],
    instance_names: Iterable[str] = (),
) -> None:
    """Raise InputError for an invalid model. `instance_names` are estimators passed in Python."""
    for key, entry in settings.collect_models().items():
        if entry.model not in instance_names:
            options = list_setting_values(entry)
            check_model(entry.model, options, loss, allow=allowed_modules, key=("engine", *key))
    models = [entry.model for entry in build_reservoir(settings, loss).entries]
    models += PRETRAINED_FAMILIES if settings.pretrained else []
    settings.validate_constraints(models, TABLE_FAMILIES)


def validate_resumed_members(members: object, settings: EdgeSettings, loss: Loss) -> None:
    """Require each external estimator in a checkpoint to match the spec, including its settings."""
    for config in TypeAdapter(list[LearnerConfig]).validate_python(members):
        if not any(_contains_config(entry, config) for entry in settings.collect_models().values()):
            try:
                check_model(config.model, list_setting_values(config), loss)
            except InputError as error:
                cause = str(error).partition(". ")[0]
                message = f"cannot resume: a checkpoint's model is not in the spec: {cause}"
                raise InputError(message, code="checkpoint_mismatch") from None


def list_setting_values(entry: ModelSettings | LearnerConfig) -> dict[str, list[Any]]:
    """Return the values to validate for each setting. A range gives only its bounds."""
    options = {name: [value] for name, value in entry.settings.items()}
    for name, values in getattr(entry, "space", {}).items():
        options[name] = [values.min, values.max] if isinstance(values, IntegerRange) else values
    return options


def _contains_config(entry: ModelSettings | LearnerConfig, config: LearnerConfig) -> bool:
    options = list_setting_values(entry)
    if config.model != entry.model or config.settings.keys() != options.keys():
        return False
    for name, value in config.settings.items():
        span: Any = getattr(entry, "space", {}).get(name)
        is_integer_range = isinstance(span, IntegerRange) and type(value) is int
        if not (span.min <= value <= span.max if is_integer_range else value in options[name]):
            return False
    return True
