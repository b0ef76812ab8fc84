"""Baselines for a table. Each gets the same metric, weights and threshold tuning as the model."""

from dataclasses import replace

import numpy as np

from evorun.data.schema.feature_schema import BATCH_CELLS, Schema
from evorun.data.schema.outliers import add_outlier_indicators
from evorun.formatting import sort_names
from evorun.learners.learner import TrainingSet
from evorun.learners.linear import LinearLearner
from evorun.learners.preprocessing import MAX_ONE_HOT, fit_preprocessing, transform_target
from evorun.learners.sparse_linear import SparseLinearLearner
from evorun.losses import PercentageError
from evorun.metrics import TargetData, get_metric
from evorun.models.pipeline import FittedModel, Pipeline
from evorun.models.prediction import Prediction
from evorun.models.trainer_protocol import Dataset
from evorun.models.transforms import apply_transforms
from evorun.tasks.gmdh import GMDH
from evorun.tasks.table_splits import TableFold

MAX_FIT_CELLS = 1_000_000  # keeps a baseline's fit a small part of the budget
MAX_TEXT_FIT_CELLS = 10_000_000  # in a table with text, where most cells are zero
MIN_FIT_ROWS = 2000  # overrides the cell limit on a wide table
MAX_GMDH_ROWS = 5000  # ample for a unit's six coefficients
THRESHOLD_FOLDS = 3  # for out-of-fold threshold tuning
UNREGULARIZED_ROWS_PER_COLUMN = 5  # with more rows, least squares needs no penalty
UNREGULARIZED_C = 1e6
TIE_BREAK = 1e-9  # times the class prior, so that the most frequent class wins a tie
PSEUDOCOUNT = 0.01  # per class, so that no probability is zero
ABSENT_CLASS_PROBABILITY = 1e-6


def predict_baselines(fold: TableFold, schema: Schema) -> dict[str, Prediction]:
    train, row_count = fold.get_target_data(fold.partition.train), len(fold.partition.test)
    if train.loss.is_classification:
        predictions = {"majority": _predict_majority(train, fold.dataset, row_count)}
    else:
        if fold.dataset.exposure:  # a constant rate
            train = fold.dataset.target_data.select_rows(fold.partition.train)
        constant = np.full(row_count, train.loss.fit_constant(train.y, train.normalized_weights))
        exposure = fold.get_exposure(fold.partition.test)
        predictions = {"mean": Prediction(constant if exposure is None else constant * exposure)}
    if not fold.dataset.image:
        predictions["linear"] = _predict_linear(fold, schema)
    return predictions


def predict_gmdh(fold: TableFold, schema: Schema) -> Prediction:
    """Return GMDH's test predictions. The latest training rows select its units."""
    dataset, test = fold.dataset, fold.partition.test
    assert dataset.splitter.times is not None
    rng = np.random.default_rng(0)
    indices = _sample_rows(fold.partition.train, schema, MAX_FIT_CELLS, rng)[:MAX_GMDH_ROWS]
    indices = indices[np.lexsort((indices, dataset.splitter.times[indices]))]
    target_data = dataset.target_data.select_rows(indices)
    train = TrainingSet(dataset.encode_features(schema, indices), target_data.y, target_data.loss)
    level_counts = [feature.level_count for feature in schema.features]
    transforms = fit_preprocessing(train, "plain", level_counts)
    gmdh = GMDH.fit(apply_transforms(transforms, train.x), train.y, target_data.normalized_weights)
    output = _predict_in_batches(Pipeline(transforms, gmdh), dataset, schema, test)
    return Prediction.from_output(output + fold.offset[test, None])


def _predict_majority(train: TargetData, dataset: Dataset, row_count: int) -> Prediction:
    """Predict the class prior. Under a label metric, the label is the best constant one."""
    counts = train.class_priors * len(train.y) + PSEUDOCOUNT
    prior, decision = counts / counts.sum(), dataset.decision_policy.get_fixed_decision(train)
    if decision is None and (score_counts := get_metric(dataset.metric).score_counts):
        constant_predictions = np.eye(train.class_count)
        scores = score_counts(
            train, constant_predictions * train.class_priors, constant_predictions
        )
        decision = constant_predictions[np.argmax(scores + TIE_BREAK * prior)]
    return Prediction.from_output(np.tile(prior, (row_count, 1)), decision)


def _predict_linear(fold: TableFold, schema: Schema) -> Prediction:
    """Return the test predictions of a linear model of the same features and loss."""
    dataset, train, test = fold.dataset, fold.partition.train, fold.partition.test
    target_data, policy = dataset.target_data, dataset.decision_policy
    if _is_sparse(schema):  # the engine's schema may omit levels and words
        frame = dataset.frame.iloc[train][sort_names(dataset.frame)]
        schema = Schema.from_frame(frame, dataset.formats, all_levels=True, pack_texts=True)
        y = None if target_data.class_count else target_data.y[train]
        schema = add_outlier_indicators(schema, frame, y)
    cell_count = MAX_TEXT_FIT_CELLS if schema.text_spans else MAX_FIT_CELLS
    cell_count //= max(1, target_data.class_count // 2)
    rng = np.random.default_rng(0)
    train = np.sort(_sample_rows(train, schema, cell_count, rng))
    output = _fit_predict_linear(dataset, schema, train, test)
    decision = policy.get_fixed_decision(target_data)
    if policy.is_tuned(target_data.select_rows(train), dataset.metric):
        splitter = dataset.splitter.select_rows(train).to_validation_splitter()
        splits = [(train[a], train[b]) for a, b in splitter.split_folds(THRESHOLD_FOLDS, rng)]
        outputs = np.concatenate([_fit_predict_linear(dataset, schema, *split) for split in splits])
        validation = target_data.select_rows(np.concatenate([split[1] for split in splits]))
        decision = policy.choose_decision(validation, dataset.metric, outputs)
    return Prediction.from_output(fold.restore_output(output, test), decision)


def _fit_predict_linear(
    dataset: Dataset, schema: Schema, train_indices: np.ndarray, test_indices: np.ndarray
) -> np.ndarray:
    target_data = dataset.target_data.select_rows(train_indices)
    x = dataset.encode_features(schema, train_indices)
    if not target_data.loss.is_classification:
        scaled, scale = transform_target(target_data, supports_log_link=True)
        model = _fit_linear(x, scaled, schema)
        factor = 1.0
        if isinstance(target_data.loss, PercentageError):  # its optimum is below the median
            ratios = target_data.y / scale.transform(model.predict(x))[:, 0]
            factor = target_data.loss.fit_constant(ratios, target_data.normalized_weights)
        return factor * scale.transform(_predict_in_batches(model, dataset, schema, test_indices))
    output = np.full((len(test_indices), target_data.loss.output_count), ABSENT_CLASS_PROBABILITY)
    present, codes = np.unique(target_data.y, return_inverse=True)
    if len(present) == 1:
        output[:, present] = 1
        return output
    loss = replace(target_data.loss, class_count=len(present))
    model = _fit_linear(x, replace(target_data, y=codes, loss=loss), schema)
    output[:, present] = _predict_in_batches(model, dataset, schema, test_indices)
    return output


def _sample_rows(
    row_indices: np.ndarray, schema: Schema, cell_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return a shuffled subset of `row_indices` with about `cell_count` encoded cells."""
    return rng.permutation(row_indices)[: max(MIN_FIT_ROWS, cell_count // len(schema.features))]


def _predict_in_batches(
    model: FittedModel, dataset: Dataset, schema: Schema, indices: np.ndarray
) -> np.ndarray:
    size = max(1, BATCH_CELLS // len(schema.features))
    batches = np.split(indices, range(size, len(indices), size))
    return np.concatenate([model.predict(dataset.encode_features(schema, b)) for b in batches])


def _is_sparse(schema: Schema) -> bool:
    has_text = any(column.format.kind == "text" for column in schema.columns)
    return has_text or any(feature.level_count > MAX_ONE_HOT for feature in schema.features)


def _fit_linear(x: np.ndarray, target_data: TargetData, schema: Schema) -> FittedModel:
    train = TrainingSet(
        x,
        target_data.y,
        target_data.loss,
        weight=None if target_data.weight is None else target_data.normalized_weights * len(x),
        level_counts=[feature.level_count for feature in schema.features],
        texts=schema.text_spans,
    )
    if _is_sparse(schema):
        return SparseLinearLearner().fit(train)
    transforms = fit_preprocessing(train, "standard", train.level_counts, compress_tails=False)
    row_count, column_count = train.x.shape
    is_wide = row_count < UNREGULARIZED_ROWS_PER_COLUMN * column_count
    learner = LinearLearner(C=1.0 if is_wide or train.loss.is_classification else UNREGULARIZED_C)
    model = learner.fit(replace(train, x=apply_transforms(transforms, train.x)))
    return Pipeline(transforms, model)
