"""The Reservoir under `data.monotone`: only members that are monotone by construction."""

from dataclasses import replace
from typing import Any

from evorun.errors import InputError, Key
from evorun.formatting import format_list
from evorun.learners.learner import EDGES_SETTING
from evorun.learners.monotone import MONOTONE_STYLES
from evorun.learners.registry import FAMILIES, get_family
from evorun.search.edge.edge_settings import EdgeSettings
from evorun.search.edge.reservoir import ModelSpace, Reservoir
from evorun.search.edge.reservoir_validation import list_setting_values
from evorun.search.learner_config import LearnerConfig

# They replace the initial configs of the families that cannot be constrained.
ADDED_CONFIGS: list[tuple[str, dict[str, Any]]] = [
    ("gradient_boosting", {"max_leaf_nodes": 4, "n_estimators": 600}),
    ("mlp", {"prepare": "steps", "width": 64}),
    ("gradient_boosting", {"max_leaf_nodes": 8, "random_splits": True, "n_estimators": 600}),
]


def constrain_reservoir(reservoir: Reservoir) -> Reservoir:
    """Return `reservoir` without the families and preprocessing styles that are not monotone."""
    entries = [_restrict_styles(e) for e in reservoir.entries if _is_monotone_family(e.model)]
    initial = reservoir.initial_configs
    pilots = list(filter(_is_monotone_config, initial[: reservoir.pilot_count]))
    others = list(filter(_is_monotone_config, initial[reservoir.pilot_count :]))
    if initial:
        models = {entry.model for entry in entries}
        configs = (LearnerConfig(m, FAMILIES[m].default_settings | s) for m, s in ADDED_CONFIGS)
        added = [config for config in configs if config.model in models]
        pilots, others = pilots + added[:1], others + added[1:]
    return replace(
        reservoir, entries=entries, initial_configs=pilots + others, pilot_count=len(pilots)
    )


def validate_monotone_models(settings: EdgeSettings) -> None:
    """Raise InputError for a model in the spec that cannot be constrained."""
    for key, entry in settings.collect_models().items():
        _validate_model(entry.model, list_setting_values(entry), ("engine", *key))
    for model in settings.require:
        _validate_model(model, {}, ("engine", "require"))


def _validate_model(model: str, options: dict[str, Any], key: Key) -> None:
    if not _is_monotone_family(model):
        names = format_list([name for name in FAMILIES if _is_monotone_family(name)], len(FAMILIES))
        message = f"model {model!r} cannot satisfy `data.monotone`. These can: {names}"
        raise InputError(message, key, code="monotone_model")
    for style in options.get("prepare", []):
        if style not in MONOTONE_STYLES:
            names = format_list(MONOTONE_STYLES, len(MONOTONE_STYLES))
            message = f"`prepare: {style}` cannot satisfy `data.monotone`. These can: {names}"
            raise InputError(message, key, code="monotone_model")
    for edges in options.get(EDGES_SETTING, []):
        for source, _ in LearnerConfig(model, {EDGES_SETTING: edges}).edges:
            _validate_model(source.model, list_setting_values(source), key)


def _is_monotone_family(model: str) -> bool:
    return get_family(model).supports_monotone


def _is_monotone_config(config: LearnerConfig) -> bool:
    is_monotone = config.settings.get("prepare", "raw") in MONOTONE_STYLES
    sources = (source for source, _ in config.edges)
    return (
        is_monotone and _is_monotone_family(config.model) and all(map(_is_monotone_config, sources))
    )


def _restrict_styles(entry: ModelSpace) -> ModelSpace:
    if "prepare" not in entry.space:
        return entry
    styles = [style for style in entry.space["prepare"] if style in MONOTONE_STYLES]
    return replace(entry, space={**entry.space, "prepare": styles})
