"""The registry of learner families, and the validation of their names and settings."""

import inspect
from collections.abc import Collection, Iterable, Mapping
from importlib import import_module
from typing import Any, get_args

from evorun.errors import InputError, Key
from evorun.formatting import suggest_option
from evorun.learners.autoregression import AutoregressionLearner
from evorun.learners.boosting import BoostingLearner
from evorun.learners.discriminant import DiscriminantLearner
from evorun.learners.external_estimator import ExternalEstimatorLearner, validate_parameter_name
from evorun.learners.forest import DecisionTreeLearner, ExtraTreesLearner, RandomForestLearner
from evorun.learners.gaussian_process import GaussianProcessLearner
from evorun.learners.kernel_ridge import KernelRidgeLearner
from evorun.learners.learner import EDGES_SETTING, TARGET_SETTING, Learner
from evorun.learners.linear import LinearLearner
from evorun.learners.mlp import MlpLearner
from evorun.learners.neighbors import NeighborsLearner
from evorun.learners.nested_search import NestedGraphLearner, NeuralTreeLearner
from evorun.learners.preprocessing import PREPROCESSING_STYLES
from evorun.learners.pretrained.chronos import ChronosLearner
from evorun.learners.pretrained.tabicl import TabIclLearner
from evorun.learners.pretrained.text_learners import TextKernelLearner, TextLinearLearner
from evorun.learners.single_index import SingleIndexLearner
from evorun.learners.sparse_linear import SparseLinearLearner
from evorun.learners.svm import SvmLearner
from evorun.losses import Loss
from evorun.models.pipeline import EdgePayload

# A search samples in this order, so reordering changes seeded results.
ALL_FAMILIES: dict[str, type[Learner]] = {
    family.name: family
    for family in (
        LinearLearner,
        DiscriminantLearner,
        NeighborsLearner,
        KernelRidgeLearner,
        SvmLearner,
        MlpLearner,
        BoostingLearner,
        DecisionTreeLearner,
        ExtraTreesLearner,
        RandomForestLearner,
        NeuralTreeLearner,
        NestedGraphLearner,
        SparseLinearLearner,
        SingleIndexLearner,
        AutoregressionLearner,
        ChronosLearner,
        GaussianProcessLearner,
        TextKernelLearner,
        TextLinearLearner,
        TabIclLearner,
    )
}
TABLE_FAMILIES = {name: cls for name, cls in ALL_FAMILIES.items() if cls.input_kind == "table"}
FAMILIES = {name: cls for name, cls in TABLE_FAMILIES.items() if not cls.weights_kind}
PRETRAINED_FAMILIES = {name: cls for name, cls in TABLE_FAMILIES.items() if cls.weights_kind}
EDGE_PAYLOADS = get_args(EdgePayload)
# Settings that every family accepts. They configure the pipeline, not the learner.
PIPELINE_SETTINGS = ("prepare", "screen", TARGET_SETTING, EDGES_SETTING)


def get_family(model: str) -> type[Learner]:
    """Return the family. Any unregistered name is an external estimator. Nothing is imported."""
    return ALL_FAMILIES.get(model, ExternalEstimatorLearner)


def create_learner(
    model: str, settings: Mapping[str, Any], allowed: Collection[str] = ()
) -> Learner:
    """Create a learner. `allowed` lists the import paths that `check_model` has accepted."""
    if family := ALL_FAMILIES.get(model):
        if family.dependency:
            family.dependency.require()
        return family.from_settings(get_hyperparameters(settings))
    if model not in allowed:
        raise _create_not_allowed_error(model, ())
    return ExternalEstimatorLearner(_import_object(model), get_hyperparameters(settings))


def get_hyperparameters(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in PIPELINE_SETTINGS}


def is_allowed(path: str, modules: Iterable[str]) -> bool:
    return any(path.startswith(f"{module}.") for module in modules)


def check_model(
    model: str,
    options: Mapping[str, Iterable[Any]],
    loss: Loss,
    *,
    allow: Iterable[str] = (),
    key: Key = (),
    input_kind: str = "table",
) -> None:
    """Raise InputError for an invalid model, setting or value. Only `allow` is imported."""
    family, model_key = get_family(model), (*key, "model")
    is_external = family is ExternalEstimatorLearner
    external_class = _load_estimator_class(model, allow, model_key) if is_external else None
    if family.input_kind not in ("table", input_kind):
        message = f"model {model!r} supports only forecasts. Set `data.steps`, or remove it"
        raise InputError(message, model_key, code="unsupported_model")
    if not loss.is_classification and not family.supports_regression:
        message = f"model {model!r} supports only classification, but the target is numeric"
        raise InputError(message, model_key, code="unsupported_model")
    if family.dependency:
        family.dependency.require(model_key)
    for setting, values in options.items():
        for value in values:
            if setting == TARGET_SETTING:
                supports_log_link = family.supports_log_link and EDGES_SETTING not in options
                reason = _validate_target(value, loss, supports_log_link)
            elif setting == EDGES_SETTING and not family.accepts_sparse:
                reason = _validate_edges(value, loss, (*key, setting))
            elif setting in PIPELINE_SETTINGS and not family.accepts_sparse:
                reason = _validate_preprocessing(setting, value)
            elif external_class:
                reason = validate_parameter_name(external_class, setting)
            else:
                reason = family.validate_setting(setting, value, loss)
            if reason:
                raise InputError(f"{model} {reason}", (*key, setting), code="invalid_model_setting")


def _load_estimator_class(path: str, allow: Iterable[str], key: Key) -> type:
    if "." not in path:
        message = f"unknown model {path!r}. {suggest_option(path, FAMILIES)}"
        raise InputError(message, key, code="unknown_model")
    if not is_allowed(path, allow):
        raise _create_not_allowed_error(path, key)
    try:
        estimator_class = _import_object(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"cannot load {path!r}: {error}", key, code="import_failed") from None
    if not (inspect.isclass(estimator_class) and hasattr(estimator_class, "get_params")):
        raise InputError(f"{path!r} is not a scikit-learn estimator", key, code="not_an_estimator")
    return estimator_class


def _import_object(path: str) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(import_module(module), name)


def _create_not_allowed_error(path: str, key: Key) -> InputError:
    return InputError(
        f"{path!r} is not a built-in model, and importing it runs its code. If you trust "
        f"it, add --allow-module {path.partition('.')[0]}",
        key,
        code="module_not_allowed",
    )


def _validate_edges(edges: Any, loss: Loss, key: Key) -> str | None:
    """Return an error message unless each predecessor is a built-in family without edges."""
    if type(edges) is not list or not all(map(_is_edge, edges)):
        return (
            f"cannot take learns_from: {edges!r:.80}. Use a list of {{model, settings, carries}}."
        )
    models = [name for name in TABLE_FAMILIES if name != NestedGraphLearner.name]
    carried = [edge.get("carries", "output") for edge in edges]
    for index, (edge, carries) in enumerate(zip(edges, carried, strict=True)):
        model, settings = edge["model"], edge.get("settings", {})
        if model not in models:
            return f"cannot learn from {model!r}. {suggest_option(model, models)}"
        if carries not in EDGE_PAYLOADS:
            return f"cannot learn from {carries!r}. {suggest_option(carries, EDGE_PAYLOADS)}"
        if carries == "units" and model != NeuralTreeLearner.name:
            return f"cannot learn from the units of {model!r}. Only a neural_tree has units."
        if nested := settings.keys() & {EDGES_SETTING, TARGET_SETTING}:
            return f"cannot learn from a model that has its own {min(nested)!r}."
        options = {name: [value] for name, value in settings.items()}
        check_model(model, options, loss, key=(*key, index))
    if carried.count("residual") > (0 if loss.is_classification else 1):
        return "can learn the residual of one model only, and only for regression."
    return None


def _is_edge(edge: Any) -> bool:
    field_types = {"model": str, "settings": dict, "carries": str}
    if type(edge) is not dict or "model" not in edge:
        return False
    return all(type(value) is field_types.get(name) for name, value in edge.items())


def _validate_preprocessing(setting: str, value: Any) -> str | None:
    if setting == "prepare" and str(value) not in PREPROCESSING_STYLES:
        return f"cannot take prepare: {value!r}. {suggest_option(value, PREPROCESSING_STYLES)}"
    if setting == "screen" and value is not None and not (type(value) is int and value > 0):
        return f"cannot take screen: {value!r}. Use a positive integer."
    return None


def _validate_target(value: Any, loss: Loss, supports_log_link: bool) -> str | None:
    options = ["log", "poisson"] if supports_log_link else ["log"]
    if loss.is_classification:
        return "takes `target` only for regression."
    if value not in options:
        return f"cannot take target: {value!r}. {suggest_option(value, options)}"
    return None
