"""The dataset that workers share, and fitting one member on a subset of its rows."""

import zlib
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from evorun.data.schema.text_packing import TextSpan
from evorun.data.splits import RowSplit, Splitter
from evorun.learners.binning import BinCache, SharedRows
from evorun.learners.external_estimator import (
    Estimator,
    ExternalEstimatorLearner,
    ExternalEstimatorModel,
)
from evorun.learners.learner import (
    TARGET_SETTING,
    GraphSearch,
    Learner,
    ProblemSize,
    TrainingSet,
    ValidationSet,
)
from evorun.learners.monotone import trace_directions
from evorun.learners.preprocessing import (
    MAX_ONE_HOT,
    RAW_STYLES,
    SUPERVISED_STYLES,
    estimate_column_count,
    find_categorical_indices,
    fit_preprocessing,
    transform_target,
)
from evorun.learners.pretrained.pretrained_inputs import PretrainedInputs
from evorun.learners.registry import create_learner, get_family, get_hyperparameters
from evorun.losses import Loss
from evorun.metrics import TargetData
from evorun.models.pipeline import CertainClassModel, FittedModel, Pipeline
from evorun.models.raw_columns import RawColumns
from evorun.models.transforms import Standardize, Transform, apply_transforms, to_float32
from evorun.robust_statistics import clip_outliers
from evorun.search.features.definitions import count_columns
from evorun.search.features.feature_table import FeatureTable
from evorun.search.learner_config import LearnerConfig

# Preprocessing is fitted on a sample of this size.
PREPROCESSING_CELLS = 2_000_000
MIN_PREPROCESSING_ROWS = 4000
MAX_WIDENED_CELLS = 20_000_000  # `steps` is several times wider than the table, so it is capped
MAX_EARLY_STOPPING_ROWS = 20_000  # they are scored after every round
MIN_LEAVE_ONE_OUT_ROWS = 20  # with fewer, leaving a row out biases the mean against it
LOW_CAPACITY_ROWS_PER_COLUMN = 30  # from here a low-capacity model barely overfits
INNER_FOLD_COUNT = 4  # more give better stacked features, at one fit per fold
TEXT_SAMPLE_ROWS = 1000  # for estimating text lengths
NO_ROWS = np.empty(0, int)


@dataclass(frozen=True)
class FoldDataset:
    """Everything that a worker needs. It is sent once."""

    x: np.ndarray
    target_data: TargetData  # a numeric target is standardized
    levels: list[int]
    folds: list[RowSplit]
    seed: int
    has_independent_rows: bool  # no times, and no groups except those of `originals`
    target: np.ndarray  # `target_data.y` in the user's units
    scaling: tuple[float, float] = (0.0, 1.0)  # the target's center and scale
    image: list[int] | None = None
    pretrained: PretrainedInputs = field(default_factory=PretrainedInputs)
    allowed_paths: tuple[str, ...] = ()  # the only estimators that may be imported
    graph_search: GraphSearch | None = None
    instances: dict[str, Estimator] = field(default_factory=dict)  # passed in Python, by name
    raw: Any = None  # the user's X and class labels, for `instances`
    labels: np.ndarray | None = None
    texts: list[TextSpan] = field(default_factory=list)
    # Each row's inner fold, for cross-fitting stacked features.
    inner_folds: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    uses_all_levels: bool = False  # including rare category levels
    splitter: Splitter | None = None  # with `names`, for evolved features
    names: list[str] = field(default_factory=list)
    originals: np.ndarray | None = None  # if the groups are copies: the index of each row's first
    directions: np.ndarray | None = None  # per feature, under `data.monotone`
    shares_bins: bool = False  # boosting's bin edges come from all rows, not from a fold's
    bin_cache: BinCache = field(default_factory=BinCache)

    @cached_property
    def validation_indices(self) -> np.ndarray:
        return np.concatenate([indices for _, indices in self.folds] or [NO_ROWS])

    @cached_property
    def distinct_row_count(self) -> int:
        return len(self.x if self.originals is None else np.unique(self.originals))

    @cached_property
    def dense_features(self) -> np.ndarray:
        """The indices of numeric and categorical features."""
        packed = [index for text in self.texts for index in range(text.start, text.stop)]
        return np.delete(np.arange(len(self.levels)), packed)

    @cached_property
    def dense_levels(self) -> list[int]:
        return [self.levels[feature] for feature in self.dense_features]

    @cached_property
    def high_cardinality_features(self) -> list[int]:
        """The indices of categories with too many levels to one-hot encode."""
        features = [feature for feature, count in enumerate(self.levels) if count > MAX_ONE_HOT]
        return features if self.uses_all_levels else []

    @cached_property
    def sparse_width(self) -> int:
        """The estimated nonzero count per row, with one term per byte of text."""
        term_count = sum(text.estimate_mean_bytes(self.x[:TEXT_SAMPLE_ROWS]) for text in self.texts)
        other_count = len(self.levels) - sum(text.stop - text.flags for text in self.texts)
        return round(term_count) + other_count

    @cached_property
    def feature_table(self) -> FeatureTable:
        assert self.splitter
        excluded = set(range(len(self.levels))) - set(self.dense_features.tolist())
        if self.directions is not None:
            excluded.update(np.flatnonzero(self.directions).tolist())
        columns = self.x, self.names, self.levels
        return FeatureTable(*columns, self.target_data, self.splitter, self.seed, excluded)

    def append_features(self, config: LearnerConfig, split: RowSplit) -> FoldDataset:
        """Return the dataset with `config.features`, fitted on the training rows of `split`."""
        if not config.features:
            return self
        x = self.feature_table.append_fold_columns(config.features, *split)
        added = [0] * (x.shape[1] - len(self.levels))
        directions = None if self.directions is None else np.pad(self.directions, (0, len(added)))
        return replace(self, x=x, levels=self.levels + added, directions=directions)

    @property
    def fitted_loss(self) -> Loss:
        """The loss that learners fit: a relative loss is fitted in log space."""
        loss = self.target_data.loss
        return loss.get_log_space_loss() if loss.is_relative else loss

    def select_weights(self, row_indices: np.ndarray) -> np.ndarray | None:
        """Return the rows' weights scaled to a mean of 1, or None if the data is unweighted."""
        if self.target_data.weight is None:
            return None
        return self.target_data.select_rows(row_indices).normalized_weights * len(row_indices)

    def select_raw_rows(self, row_indices: np.ndarray) -> Any:
        return None if self.raw is None else self.raw.take(row_indices, axis=0)

    def derive_seed(self, config: LearnerConfig, part: int) -> int:
        """Return a fit's seed. `part` is any integer that identifies its rows."""
        return zlib.crc32(f"{self.seed} {part} {config.key}".encode()) >> 1

    def get_preprocessing_style(self, config: LearnerConfig) -> str:
        return str(config.settings.get("prepare", get_family(config.model).default_preprocessing))

    def create_learner(self, config: LearnerConfig) -> Learner:
        if config.model not in self.instances:
            learner = create_learner(config.model, config.settings, self.allowed_paths)
            return self.pretrained.bind_weights(learner)
        parameters = get_hyperparameters(config.settings)
        return ExternalEstimatorLearner(self.instances[config.model], parameters)

    def rescale_target(self, config: LearnerConfig) -> tuple[FoldDataset, list[Transform]]:
        """Return the dataset with the target that `config` fits, and the inverse transforms."""
        learner, loss = self.create_learner(config), self.target_data.loss
        scale_name = config.settings.get(TARGET_SETTING)
        if isinstance(learner, ExternalEstimatorLearner) and (learner.is_fitted or not scale_name):
            return self, []
        if not (scale_name or loss.has_log_link):
            return self, []
        unscaled = replace(self.target_data, y=self.target)
        has_link = learner.supports_log_link and not config.edges  # a residual has no link
        scaled, unscale = transform_target(unscaled, scale_name, supports_log_link=has_link)
        inverse: list[Transform] = [unscale, Standardize(*np.array(self.scaling)[:, None])]
        return replace(self, target_data=scaled, target=scaled.y, scaling=(0.0, 1.0)), inverse

    def compute_fit_size(self, config: LearnerConfig, row_count: int) -> ProblemSize:
        """Return the learner's input size when `row_count` rows are available."""
        family, style = get_family(config.model), self.get_preprocessing_style(config)
        added = [0] * count_columns(config.features, self.target_data.class_count)
        levels = (self.dense_levels + added)[: config.settings.get("screen")]
        width = self.sparse_width if family.accepts_sparse else estimate_column_count(style, levels)
        row_count = min(row_count, config.rows or row_count, family.max_rows or row_count)
        if style == "steps":
            row_count = min(row_count, MAX_WIDENED_CELLS // width)
        class_count = self.target_data.class_count
        output_count = class_count if class_count > 2 else 1
        fits_quantile = self.fitted_loss.target_quantile is not None
        return ProblemSize(row_count, width, output_count, not class_count, fits_quantile)

    def sample_rows(self, config: LearnerConfig, row_indices: np.ndarray, seed: int) -> np.ndarray:
        """Return `row_indices`, subsampled to the row limit of `config`."""
        count = self.compute_fit_size(config, len(row_indices)).row_count
        if count == len(row_indices):
            return row_indices
        return np.sort(np.random.default_rng(seed).permutation(row_indices)[:count])

    def is_stacked(self, config: LearnerConfig) -> bool:
        """Return True if `config` gets derived features in place of the encoded ones."""
        if not (config.edges or self.high_cardinality_features or self.texts):
            return False
        learner = self.create_learner(config)
        if config.model in self.instances and isinstance(learner, ExternalEstimatorLearner):
            return not (learner.is_fitted or learner.is_pipeline)
        return not learner.accepts_sparse

    def can_leave_one_out(self, config: LearnerConfig) -> bool:
        """Return True if one fit can replace the folds, which needs target-independent features."""
        if not self.has_independent_rows or len(self.x) < MIN_LEAVE_ONE_OUT_ROWS:
            return False
        if config.edges or config.features or self.high_cardinality_features:
            return False
        if config.settings.get("screen"):
            return False
        if self.get_preprocessing_style(config) in SUPERVISED_STYLES:
            return False
        weight, learner = self.target_data.weight, self.create_learner(config)
        size = self.compute_fit_size(config, len(self.x))
        target_count = self.distinct_row_count * size.output_count
        if target_count < learner.min_leave_one_out_ratio * size.column_count:
            return False
        is_weighted = weight is not None and bool(np.ptp(weight))
        return learner.supports_leave_one_out(self.fitted_loss, weighted=is_weighted)

    def is_low_capacity(self, config: LearnerConfig) -> bool:
        """Return True if `config` is a low-capacity model with enough rows not to overfit."""
        if self.high_cardinality_features or not get_family(config.model).is_low_capacity:
            return False
        size = self.compute_fit_size(config, len(self.x))
        return size.row_count >= LOW_CAPACITY_ROWS_PER_COLUMN * size.column_count


def find_originals(x: np.ndarray, y: np.ndarray, splitter: Splitter) -> np.ndarray | None:
    """Return the index of each row's first copy, or None unless every group is a set of copies."""
    if splitter.groups is None or splitter.times is not None:
        return None
    _, firsts, inverse = np.unique(splitter.groups, True, True)
    originals = firsts[inverse]
    copies = np.flatnonzero(originals != np.arange(len(x)))
    is_equal = (np.array_equal(a[copies], a[originals[copies]], equal_nan=True) for a in (y, x))
    return originals if len(firsts) >= MIN_LEAVE_ONE_OUT_ROWS and all(is_equal) else None


def fit_member(
    data: FoldDataset,
    config: LearnerConfig,
    split: RowSplit,
    *,
    seed: int,
    leave_out: bool,
    previous_model: FittedModel | None = None,
) -> tuple[Pipeline, np.ndarray | None]:
    """Return the fitted member, and its leave-one-out predictions if `leave_out`."""
    row_indices, validation_indices = split
    learner = data.create_learner(config)
    if data.directions is not None and not learner.supports_monotone:
        raise ValueError(f"model {config.model!r} cannot satisfy `data.monotone`")
    class_count = data.target_data.class_count
    external = learner if isinstance(learner, ExternalEstimatorLearner) else None
    instance = external if config.model in data.instances else None
    uses_raw = instance is not None and (instance.is_fitted or instance.is_pipeline)
    raw_columns = RawColumns.from_rows(data.raw) if uses_raw else None
    if instance and instance.is_fitted:
        prefitted = replace(instance.wrap_prefitted(class_count), scaling=data.scaling)
        classes = [] if data.labels is None else prefitted.find_class_indices(data.labels)
        return Pipeline([], prefitted, class_count, classes, raw_columns=raw_columns), None
    train, classes = _build_training_set(data, row_indices, seed, original_units=bool(external))
    if len(classes) == 1:
        return Pipeline([], CertainClassModel(), class_count, classes), None
    transforms = [] if uses_raw else _fit_preprocessing(data, config, train, row_indices)
    training_steps = to_float32(transforms)
    if data.directions is not None:
        train = replace(train, directions=trace_directions(transforms, data.directions))
    if uses_raw:
        train = replace(train, x=data.select_raw_rows(row_indices))
    else:
        train = replace(train, x=apply_transforms(training_steps, data.x, row_indices))
    if data.get_preprocessing_style(config) in RAW_STYLES:
        indices = find_categorical_indices(transforms, data.levels)
        train = replace(train, categorical_indices=indices)
    if learner.accepts_sparse:
        train = replace(train, level_counts=data.levels, texts=data.texts)
    if learner.is_bagged:
        validation = _build_validation_set(data, validation_indices, training_steps, classes)
        train = replace(train, validation=validation, previous_model=previous_model)
        is_whole_table = not transforms and sum(map(len, split)) == len(data.x)
        if data.shares_bins and validation and is_whole_table:
            train = replace(train, shared_rows=SharedRows(data.bin_cache, data.x, row_indices))
    model, left_out = learner.fit_leave_one_out(train) if leave_out else (learner.fit(train), None)
    if isinstance(model, ExternalEstimatorModel):
        model = replace(model, scaling=data.scaling)
    fitted = Pipeline(transforms, model, class_count, classes, raw_columns=raw_columns)
    return fitted, None if left_out is None else fitted.expand_classes(left_out)


def _build_training_set(
    data: FoldDataset, row_indices: np.ndarray, seed: int, *, original_units: bool
) -> tuple[TrainingSet, list[int]]:
    """Return a training set without `x`, and the classes that occur in `row_indices`."""
    loss, classes = data.target_data.loss, np.empty(0, int)
    y = (data.target if original_units else data.target_data.y)[row_indices]
    if loss.is_classification:
        classes, y = np.unique(y, return_inverse=True)
        loss = replace(loss, class_count=len(classes))
    train = TrainingSet(
        np.empty(0),
        y,
        loss,
        weight=data.select_weights(row_indices),
        seed=seed,
        splits_rare_levels=data.uses_all_levels,
        graph_search=data.graph_search,
        directions=data.directions,
    )
    return train, classes.tolist()


def _fit_preprocessing(
    data: FoldDataset, config: LearnerConfig, train: TrainingSet, row_indices: np.ndarray
) -> list[Transform]:
    count = max(MIN_PREPROCESSING_ROWS, PREPROCESSING_CELLS // len(data.levels))
    indices = np.random.default_rng(train.seed).permutation(len(row_indices))[:count]
    sample = replace(train, x=data.x[row_indices[indices]], y=train.y[indices], weight=None)
    if train.loss.target_quantile is not None:  # supervised styles use squared errors
        sample = replace(sample, y=clip_outliers(sample.y))
    screen = config.settings.get("screen")
    style = data.get_preprocessing_style(config)
    return fit_preprocessing(sample, style, data.levels, image=data.image, screen=screen)


def _build_validation_set(
    data: FoldDataset, indices: np.ndarray, transforms: list[Transform], classes: list[int]
) -> ValidationSet | None:
    """Return the early-stopping rows among `indices`, excluding any not in `classes`."""
    y = data.target_data.y
    indices = indices[np.isin(y[indices], classes)] if classes else indices
    indices = indices[:: 1 + len(indices) // MAX_EARLY_STOPPING_ROWS]
    if not len(indices):
        return None
    x = apply_transforms(transforms, data.x, indices)
    codes = np.searchsorted(classes, y[indices]) if classes else y[indices]
    return ValidationSet(x, codes, data.select_weights(indices))
