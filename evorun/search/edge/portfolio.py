"""The default Reservoir of preset `auto`, and the models that it fits first."""

from dataclasses import replace
from typing import Any

import numpy as np

from evorun.learners.registry import FAMILIES
from evorun.losses import Loss
from evorun.metrics import TargetData
from evorun.search.edge.reservoir import ModelSpace, Reservoir
from evorun.search.learner_config import LearnerConfig


def _make_config(model: str, **changes: Any) -> LearnerConfig:
    return LearnerConfig(model, FAMILIES[model].default_settings | changes)


def _stack_on_residual(config: LearnerConfig, source: LearnerConfig) -> LearnerConfig:
    return config.with_edges([(source, "residual")])


PILOT_BOOSTING = _make_config("gradient_boosting", max_leaf_nodes=32, max_bins=255, subsample=1.0)
FINE_BOOSTING = _make_config("gradient_boosting", max_bins=255)
RANDOM_BOOSTING = _make_config(
    "gradient_boosting", max_leaf_nodes=64, min_samples_leaf=2, random_splits=True, subsample=1.0
)
SHALLOW_BOOSTING = _make_config(
    "gradient_boosting", max_leaf_nodes=4, random_splits=True, l2_regularization=5.0
)
STEPS = _make_config("linear", prepare="steps", C=0.3)
LOGISTIC_STEPS = _make_config("linear", prepare="steps", C=0.1)
# The other styles compress a skewed column's tail, which breaks an exactly linear relation.
PLAIN_LINEAR = _make_config("linear", prepare="plain", C=100.0)
SPARSE = _make_config("sparse_linear")
GAUSSIAN_PROCESS = _make_config("gaussian_process")

# Preset `auto` first fits one of these lists, in order. It starts with pilots: quick fits of
# dissimilar families, whose trust decides which of the rest are fitted.
PILOT_COUNT = 5
MAX_PILOT_BOOSTING_CLASSES = 5  # it fits a tree per class, so with more it waits for trust
CLASSIFICATION_CONFIGS = [
    _make_config("linear"),
    PILOT_BOOSTING,
    _make_config("extra_trees", n_estimators=100),
    _make_config("discriminant"),
    _make_config("knn"),
    _make_config("mlp"),
    RANDOM_BOOSTING,
    LOGISTIC_STEPS,
    SHALLOW_BOOSTING,
    _make_config("discriminant", pooling=1.0, ridge=1e-4),
    _make_config("svm"),
    _make_config("kernel_ridge", prepare="range", shape="gauss", width=0.7, ridge=0.01),
    _make_config("svm", prepare="whiten"),
    _make_config("gradient_boosting"),
    _make_config("knn", prepare="rank", n_neighbors=32, power=4.0),
    GAUSSIAN_PROCESS,
    _make_config("kernel_ridge", shape="matern", width=0.5, ridge=0.01),
    _make_config("extra_trees", max_features=0.6),
    _make_config("random_forest"),
]
REGRESSION_CONFIGS = [
    _make_config("linear"),
    PILOT_BOOSTING,
    PLAIN_LINEAR,
    _make_config("extra_trees", n_estimators=100, max_features=0.6),
    STEPS,
    _make_config("knn", n_neighbors=8),
    GAUSSIAN_PROCESS,
    _stack_on_residual(FINE_BOOSTING, _make_config("linear")),
    _make_config("kernel_ridge"),
    _make_config("single_index"),
    _make_config("mlp", noise=0.0),
    _make_config("neural_tree"),
    _stack_on_residual(FINE_BOOSTING, STEPS),
    SHALLOW_BOOSTING,
    RANDOM_BOOSTING,
    _make_config("knn", prepare="rank", n_neighbors=32, power=4.0),
    _stack_on_residual(FINE_BOOSTING, _make_config("neural_tree")),
    _make_config("random_forest", max_features=0.33),
    _stack_on_residual(
        _make_config("extra_trees", n_estimators=100, max_features=0.6), _make_config("linear")
    ),
]
MIN_SCREENED_FEATURES = 300  # from here some models get only the top-ranked features
SCREENED_CONFIGS = [
    _make_config("gradient_boosting", screen=32),
    _make_config("linear", screen=32),
    _make_config("kernel_ridge", prepare="relevance", screen=32),
]
# These select few features, but are slow to find them among thousands.
SELECTING_FAMILIES = ("neural_tree", "random_forest")
SELECTING_SCREEN_SIZE = 128
IMAGE_CONFIGS = [
    _make_config("linear", prepare="pca"),
    _make_config("svm", prepare="gradients"),
    _make_config("mlp", prepare="gradients", width=256, epochs=15, noise=0.2),
    _make_config("discriminant", prepare="gradients"),
    _make_config("svm", prepare="pca"),
    _make_config("knn", prepare="gradients", n_neighbors=8),
    _make_config("extra_trees", n_estimators=100, max_features="sqrt"),
]
# These follow the pilots for a nonnegative, right-skewed target, whose effects tend to multiply.
SKEWED_CONFIGS = [
    _make_config("linear", prepare="steps", C=0.03, target="poisson"),
    _make_config("gradient_boosting", max_bins=255, target="log"),
    _make_config("gradient_boosting", max_bins=255, target="poisson"),
]
MIN_SKEWNESS = 0.5
MAX_EARLY_GAUSSIAN_ROWS = 200  # with fewer, a search without a budget fits only eight members
IMAGE_STYLES = ["gradients", "pca"]
SCREEN_SIZES = [8, 16, 32, 64, 128, 256]


def build_default_reservoir(
    loss: Loss,
    *,
    image: bool = False,
    feature_count: int = 0,
    sparse: bool = False,
    has_text: bool = False,
) -> Reservoir:
    """Return the Reservoir. `sparse` is True for data with text or a high-cardinality category."""
    families = {
        name: family
        for name, family in FAMILIES.items()
        if family.search_space and (loss.is_classification or family.supports_regression)
    }
    entries = [ModelSpace(n, f.search_space, finer=f.refinement_steps) for n, f in families.items()]
    if image:
        initial = [config for config in IMAGE_CONFIGS if config.model in families]
        return Reservoir([_set_image_styles(entry) for entry in entries], initial, pilot_count=1)
    initial = CLASSIFICATION_CONFIGS if loss.is_classification else REGRESSION_CONFIGS
    related = {name: f.related_families for name, f in families.items() if f.related_families}
    pilot_count = PILOT_COUNT
    if not loss.is_classification:
        entries = list(map(_add_plain_style, entries))
        pilot_count += 1
    if loss.class_count > MAX_PILOT_BOOSTING_CLASSES:
        slow = [LOGISTIC_STEPS, RANDOM_BOOSTING, SHALLOW_BOOSTING]  # their cost grows per class
        initial = [c for c in initial if c not in slow and c.model != PILOT_BOOSTING.model] + slow
        initial.insert(pilot_count, FINE_BOOSTING)
    if feature_count >= MIN_SCREENED_FEATURES:
        dense = [entry for entry in entries if not families[entry.model].accepts_sparse]
        entries = [replace(e, space={**e.space, "screen": SCREEN_SIZES}) for e in dense] + entries
        initial = SCREENED_CONFIGS + [_add_screen(config) for config in initial]
        pilot_count += len(SCREENED_CONFIGS)
    if sparse:
        stacked = FINE_BOOSTING.with_edges(
            [(SPARSE, "output" if loss.is_classification else "residual")]
        )
        initial = [*initial[:pilot_count], stacked, *initial[pilot_count:]]
        # Without text, a short budget must reach the first flexible pilot before this slow one.
        initial.insert(0 if has_text else 2, SPARSE)
        pilot_count += 1
    return Reservoir(entries, initial, pilot_count, related=related, mutates_edges=True)


def add_skewed_configs(reservoir: Reservoir, target_data: TargetData) -> Reservoir:
    """Return `reservoir`, with log and Poisson models after the pilots if the target is skewed."""
    y, initial, pilot_count = target_data.y, reservoir.initial_configs, reservoir.pilot_count
    if not initial or target_data.class_count or target_data.loss.has_log_link or y.min() < 0:
        return reservoir
    if np.mean(((y - y.mean()) / (y.std() or 1)) ** 3) < MIN_SKEWNESS:
        return reservoir
    skewed = SKEWED_CONFIGS
    if target_data.loss.target_quantile is not None:  # a Poisson member estimates the mean
        skewed = [config for config in SKEWED_CONFIGS if config.settings["target"] == "log"]
    position = pilot_count
    if len(y) < MAX_EARLY_GAUSSIAN_ROWS and GAUSSIAN_PROCESS in initial:
        position = max(position, initial.index(GAUSSIAN_PROCESS) + 1)
    initial = [*initial[:position], *skewed, *initial[position:]]
    return replace(reservoir, initial_configs=initial)


def _add_plain_style(entry: ModelSpace) -> ModelSpace:
    if entry.model != PLAIN_LINEAR.model:
        return entry
    return replace(entry, space={**entry.space, "prepare": [*entry.space["prepare"], "plain"]})


def _add_screen(config: LearnerConfig) -> LearnerConfig:
    if config.model not in SELECTING_FAMILIES:
        return config
    return replace(config, settings=config.settings | {"screen": SELECTING_SCREEN_SIZE})


def _set_image_styles(entry: ModelSpace) -> ModelSpace:
    if "prepare" not in entry.space:
        return entry
    return replace(entry, space={**entry.space, "prepare": IMAGE_STYLES})
