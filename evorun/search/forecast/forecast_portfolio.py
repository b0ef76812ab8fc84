"""Selection and validation of the members that a forecast search fits."""

from collections.abc import Iterable

from evorun.errors import InputError
from evorun.formatting import suggest_option
from evorun.learners.learner import EDGES_SETTING, TARGET_SETTING
from evorun.learners.pretrained.chronos import ChronosLearner
from evorun.learners.registry import ALL_FAMILIES, FAMILIES, check_model
from evorun.learners.window_learner import WindowLearner
from evorun.losses import SquaredError
from evorun.models.forecast.window_batch import LOCAL_MEMBERS
from evorun.runtime.search_context import SearchContext
from evorun.search.edge.edge_settings import EdgeSettings
from evorun.search.edge.reservoir import Reservoir
from evorun.search.edge.reservoir_validation import list_setting_values
from evorun.search.edge.uniform_pool import draw_uniform_pool
from evorun.search.learner_config import LearnerConfig
from evorun.search.pretrained_loading import load_weights

WINDOW_FAMILIES = {
    name: cls for name, cls in ALL_FAMILIES.items() if issubclass(cls, WindowLearner)
}
# Consecutive rows are correlated, so regularization is much stronger than for a table.
SMOOTH_BOOSTING = {
    "n_estimators": 80,
    "max_leaf_nodes": 15,
    "min_samples_leaf": 150,
    "max_features": 0.3,
    "max_bins": 63,
    "random_splits": True,
}
DEEP_BOOSTING = SMOOTH_BOOSTING | {
    "n_estimators": 150,
    "max_leaf_nodes": 31,
    "min_samples_leaf": 40,
}
SMOOTH_NETWORK = {"width": 64, "epochs": 6, "learning_rate": 0.004, "decay": 8.0, "noise": 0.3}
DEEP_NETWORK = {"width": 64, "epochs": 16, "learning_rate": 0.006, "decay": 0.5}
# The default pool in fitting order, with each member's prior trust. Members with none are by far
# the best on some series, and poor on most.
DEFAULT_POOL = [
    (LearnerConfig("smoothing"), 1.0),
    (LearnerConfig("theta"), 1.0),
    (LearnerConfig("decomposition"), 1.0),
    (LearnerConfig("linear"), 3.0),
    (LearnerConfig("seasonal_median"), 0.0),
    (LearnerConfig("seasonal_naive"), 0.0),
    (LearnerConfig("naive"), 0.0),
    (LearnerConfig("gradient_boosting", SMOOTH_BOOSTING), 1.0),
    (LearnerConfig("autoregression"), 0.0),
    (LearnerConfig("mlp", SMOOTH_NETWORK), 0.5),
    (LearnerConfig("mlp", DEEP_NETWORK), 0.0),
    (LearnerConfig("gradient_boosting", DEEP_BOOSTING), 0.5),
]
RESERVOIR_POOL_SIZE = 12  # default number of draws from `engine.reservoir`


def get_prior_trust(config: LearnerConfig) -> float:
    if family := WINDOW_FAMILIES.get(config.model):
        return family.prior_trust
    return next((trust for default, trust in DEFAULT_POOL if default == config), 0.0)


def choose_pool(settings: EdgeSettings, seed: int) -> list[LearnerConfig]:
    """Return the configs to fit. Required ones are first, so that a deadline skips them last."""
    if settings.graph:
        nodes = [LearnerConfig(node.model, node.settings) for node in settings.graph.nodes.values()]
        return list({config.key: config for config in nodes}.values())
    if settings.reservoir:
        reservoir = Reservoir([entry.to_model_space() for entry in settings.reservoir])
        sized = settings.model_copy(update={"pool_size": settings.pool_size or RESERVOIR_POOL_SIZE})
        pool = draw_uniform_pool(reservoir.exclude_models(settings.forbid), sized, seed)
    else:
        pool = [config for config, _ in DEFAULT_POOL if config.model not in settings.forbid]
    pool[:0] = map(LearnerConfig, _list_pretrained(settings))
    first = {config.model: config for config in reversed(pool)}
    required = [first.get(model, LearnerConfig(model)) for model in dict.fromkeys(settings.require)]
    return [*required, *(other for other in pool if other not in required)][: settings.pool_size]


def load_pretrained(settings: EdgeSettings, context: SearchContext) -> dict[str, WindowLearner]:
    """Return the learners that `settings.pretrained` enables, by name, with their weights."""
    if not _list_pretrained(settings):
        return {}
    weights = load_weights(settings.pretrained_sources, ["forecast"], context)["forecast"]
    return {ChronosLearner.name: ChronosLearner(weights=weights)}


def check_members(settings: EdgeSettings, allow: Iterable[str]) -> None:
    """Reject an unknown member, setting or value. Only modules in `allow` are imported."""
    pretrained = _list_pretrained(settings)
    for name in pretrained:
        check_model(name, {}, SquaredError(), key=("engine", "pretrained"), input_kind="windows")
    trained = [name for name, family in WINDOW_FAMILIES.items() if not family.weights_kind]
    builtin = [*LOCAL_MEMBERS, *trained, *pretrained]
    families = [name for name in FAMILIES if name != "edge" and FAMILIES[name].supports_regression]
    for path, entry in settings.collect_models().items():
        model, options, key = entry.model, list_setting_values(entry), ("engine", *path)
        unsupported = options if model in builtin else {EDGES_SETTING, TARGET_SETTING}
        if invalid := options.keys() & unsupported:
            message = f"{model} has no setting {min(invalid)!r} in a forecast. Remove it"
            raise InputError(message, key, code="invalid_model_setting")
        if model in families or "." in model:
            check_model(model, options, SquaredError(), allow=allow, key=key)
        elif model not in builtin:
            suggestion = suggest_option(model, builtin + families)
            message = f"a forecast has no model {model!r}. {suggestion}"
            raise InputError(message, (*key, "model"), code="unknown_model")
    offered = [entry.model for entry in settings.reservoir or []]
    models = offered + pretrained if offered else builtin + families
    settings.validate_constraints(models, [*LOCAL_MEMBERS, *ALL_FAMILIES])
    if not choose_pool(settings, 0):
        message = "`forbid` lists every model of the default pool. Remove one"
        raise InputError(message, ("engine", "forbid"), code="all_models_forbidden")


def _list_pretrained(settings: EdgeSettings) -> list[str]:
    names = [name for name, family in WINDOW_FAMILIES.items() if family.weights_kind]
    return [name for name in names if settings.pretrained and name not in settings.forbid]
