"""The worker's job: fit one config on one fold. Imports are minimal, for a fast worker start."""

import pickle
import time
from dataclasses import replace
from typing import NamedTuple

import cloudpickle
import numpy as np

from evorun.learners.boosting import BoostingLearner
from evorun.models.pipeline import Pipeline
from evorun.models.transforms import apply_in_order
from evorun.search.edge.fold_fitting import FoldDataset
from evorun.search.edge.stacked_fitting import fit_and_predict_left_out, fit_stacked
from evorun.search.learner_config import LearnerConfig

ALL_ROWS = -1  # the part that fits every row
TIMED_ROWS = 100  # predicted only for the timing, after a leave-one-out fit


class FitJob(NamedTuple):
    config: LearnerConfig
    part: int  # a fold's index, or ALL_ROWS
    keeps_model: bool
    predicts: bool  # out of fold; leave-one-out if `part` is ALL_ROWS
    parent_result: FitJobResult | None = None  # of `config.parent`; without it, that is fitted too


class FitJobResult(NamedTuple):
    output: np.ndarray
    model: bytes  # pickled; empty unless it is kept, or can be continued
    seconds: float
    row_microseconds: float  # to predict; NaN if `output` is empty
    is_truncated: bool  # it was still improving after its last round


def run_fit_job(data: FoldDataset, job: FitJob) -> bytes:
    """Return a pickled `FitJobResult`, which is also the cache entry."""
    start_time = time.process_time()
    result = _fit_part(data, job)
    return pickle.dumps(result._replace(seconds=time.process_time() - start_time))


def _fit_part(data: FoldDataset, job: FitJob) -> FitJobResult:
    config, all_rows = job.config, (np.arange(len(data.x)), np.empty(0, int))
    previous_model = None
    if parent := config.parent:
        parent_result = job.parent_result or _fit_part(data, job._replace(config=parent))
        if not parent_result.is_truncated:
            return parent_result
        previous_model = pickle.loads(parent_result.model).predictor
    training, validation = all_rows if job.part == ALL_ROWS else data.folds[job.part]
    seed = data.derive_seed(config.root, job.part)
    data, inverse = data.append_features(config, (training, validation)).rescale_target(config)
    output = np.empty((0, data.target_data.loss.output_count))
    row_microseconds = np.nan
    if job.predicts and job.part == ALL_ROWS:
        fitted, output = fit_and_predict_left_out(data, config, training, seed)
        output = output[data.validation_indices]
        row_microseconds = _time_prediction(fitted, data, training[:TIMED_ROWS])[1]
    else:
        sample = data.sample_rows(config, training, seed)
        split = sample, validation
        fitted, _ = fit_stacked(data, config, split, seed=seed, previous_model=previous_model)
        if job.predicts:
            output, row_microseconds = _time_prediction(fitted, data, validation)
    fitted, output = replace(fitted, output_transforms=inverse), apply_in_order(inverse, output)
    if not np.isfinite(output).all():
        raise ArithmeticError("the predictions contain NaN or infinity")
    learner = data.create_learner(config)
    is_truncated = isinstance(learner, BoostingLearner) and learner.is_truncated(fitted.predictor)
    model = cloudpickle.dumps(fitted) if job.keeps_model or is_truncated else b""
    return FitJobResult(output.astype(np.float32), model, 0.0, row_microseconds, is_truncated)


def _time_prediction(
    fitted: Pipeline, data: FoldDataset, row_indices: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return the output for `row_indices`, and the microseconds per row."""
    start_time = time.thread_time()
    output = fitted.predict(data.x[row_indices], data.select_raw_rows(row_indices))
    return output, 1e6 * (time.thread_time() - start_time) / max(len(row_indices), 1)
