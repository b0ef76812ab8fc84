"""Validation and final fits of a forecast's members, through the fit queue."""

import pickle
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import cloudpickle
import numpy as np

from evorun.learners.learner import Learner, ProblemSize, TrainingSet
from evorun.learners.preprocessing import fit_preprocessing
from evorun.learners.registry import create_learner
from evorun.learners.window_learner import WindowLearner, WindowSet
from evorun.models.forecast.forecast_model import ForecastMember, WindowModel
from evorun.models.forecast.global_models import (
    Correction,
    StepLinear,
    WindowFeatures,
    clip_softly,
    compute_knot_weights,
)
from evorun.models.forecast.window_batch import LOCAL_MEMBERS
from evorun.models.pipeline import Pipeline
from evorun.models.transforms import apply_transforms, to_float32
from evorun.runtime.search_context import SearchContext
from evorun.search.fingerprint import CacheKeys
from evorun.search.forecast.origin_sample import (
    MAX_BATCH_SIZE,
    ForecastProblem,
    OriginSample,
    RollingValidation,
    ValidationFold,
)
from evorun.search.learner_config import LearnerConfig
from evorun.search.scheduler import Call

RIDGE_PENALTY = 100.0  # at C = 1, in distinct targets; shrinks towards the anchor
IRLS_ITERATIONS = 4  # towards least absolute error
SMOOTHING_FRACTION = 0.15  # of the mean error; below it the absolute loss is quadratic
SLOPE_KNOTS = 2  # the first and the last step; more knots gave no gain
MAX_NOVELTY = 6.0  # a squared Mahalanobis distance over its mean; a correction fades beyond it
NOVELTY_RIDGE = 0.02  # added to each estimate's variance
MIN_DISTINCT_TARGETS = 30  # needed to fit a global member
MAX_WINDOWS = 1000  # the latest, for a window learner
LOCAL_COST = 10.0  # microseconds to forecast one step of a batch


@dataclass
class ValidatedMember:
    config: LearnerConfig
    member: ForecastMember  # fitted on the whole sample
    forecasts: np.ndarray  # of the validation rows
    seconds: float = 0.0

    @staticmethod
    def from_local(name: str, rows: OriginSample) -> ValidatedMember:
        forecasts = rows.local[:, LOCAL_MEMBERS.index(name)]
        return ValidatedMember(
            LearnerConfig(name), ForecastMember(name, cost=LOCAL_COST), forecasts
        )

    def compute_error(self, rows: OriginSample) -> float:
        return float(rows.weight @ np.abs(self.forecasts - rows.target))


class ForecastFitter:
    """A table learner has a part per fold and one for the final fit. A window learner has one."""

    def __init__(
        self, data: RollingValidation, seed: int, pretrained: dict[str, WindowLearner]
    ) -> None:
        self.data = data
        self.seed = seed
        self.pretrained = pretrained
        self._linear_models: list[StepLinear] = []
        target_count = min(rows.count_distinct_targets() for rows in data.training_samples)
        self._has_enough_rows = bool(data.folds) and target_count >= MIN_DISTINCT_TARGETS
        panel, problem = data.problem.panel, data.problem
        arrays = [panel.values, panel.offsets, panel.starts, panel.columns, panel.weights]
        parameters = (
            data.layout,
            data.origin_count,
            data.effect_stages,
            problem.metric,
            problem.first_step,
            problem.lags,
        )
        self._cache_keys = CacheKeys(arrays, (*parameters, seed, [fold.age for fold in data.folds]))

    def fit_base_members(
        self, configs: list[LearnerConfig], context: SearchContext
    ) -> list[ValidatedMember]:
        """Fit the linear models that table learners correct, regardless of the deadline.

        Return the members among `configs` that need no further fit.
        """
        if self._has_enough_rows and not context.is_stopped():
            with ThreadPoolExecutor(context.jobs) as pool:
                fit = partial(fit_linear, problem=self.data.problem)
                self._linear_models = list(pool.map(fit, self.data.training_samples))
        members = []
        for config in configs:
            if config.model in LOCAL_MEMBERS:
                members.append(ValidatedMember.from_local(config.model, self.data.rows))
            elif config.model == "linear" and "C" not in config.settings and self._linear_models:
                with suppress(ArithmeticError):  # the queue then records the failure
                    parts = {part: self._fit_part(config, part) for part in self.list_parts(config)}
                    members.append(self.build_member(config, parts))
        return members

    def has_enough_data(self, config: LearnerConfig) -> bool:
        learner = self._create_learner(config)
        if not isinstance(learner, WindowLearner):
            return self._has_enough_rows
        if self.data.layout.step_count > learner.max_steps:
            return False
        return bool(learner.weights_kind) or (
            self._has_enough_rows
            and len(self._select_windows(self.data.folds[-1].age).values) >= MIN_DISTINCT_TARGETS
        )

    def list_parts(self, config: LearnerConfig) -> list[int]:
        is_split = not isinstance(self._create_learner(config), WindowLearner)
        return list(range(len(self.data.training_samples))) if is_split else [-1]

    def estimate_fit_cost(self, config: LearnerConfig) -> float:
        sizes = [_get_size(self.data.training_samples[part]) for part in self.list_parts(config)]
        return sum(map(self._create_learner(config).estimate_fit_cost, sizes))

    def compute_cache_key(self, config: LearnerConfig, part: int) -> str | None:
        """Return None for a pretrained model, whose files are not fingerprinted."""
        if config.model in self.pretrained:
            return None
        return self._cache_keys.create_key(config, self._create_learner(config), part)

    def create_call(self, config: LearnerConfig, part: int) -> Call:
        return self._fit_part, config, part

    def build_member(self, config: LearnerConfig, parts: dict[int, bytes]) -> ValidatedMember:
        results = [pickle.loads(parts[part]) for part in sorted(parts)]
        members, forecasts, seconds = zip(*results, strict=True)
        clipped = np.maximum(np.concatenate(forecasts), self.data.rows.floor)
        return ValidatedMember(config, members[-1], clipped, sum(seconds))

    def _create_learner(self, config: LearnerConfig) -> Learner:
        """`config` must have passed `check_members`, since its model is imported."""
        name = config.model
        return self.pretrained.get(name) or create_learner(name, config.settings, [name])

    def _fit_part(self, config: LearnerConfig, part: int) -> bytes:
        """Return the pickled member, its forecasts of the part's validation rows, and seconds."""
        start_time, data, learner = time.thread_time(), self.data, self._create_learner(config)
        cost = LOCAL_COST + learner.estimate_predict_cost(_get_size(data.sample))
        member = ForecastMember(config.model, config.json_settings, cost=cost)
        if isinstance(learner, WindowLearner):
            ages = [0, *(fold.age for fold in data.folds)]
            final, *models = learner.fit_windows([self._select_windows(age) for age in ages])
            member = replace(member, window_model=final)
            forecasts = list(map(self._forecast_windows, models, data.folds, strict=True))
        else:
            correction = self._fit_correction(config, learner, part)
            member = replace(member, correction=correction)
            indices = [fold.validation_indices for fold in data.folds[part : part + 1]]
            forecasts = [correction.predict(data.sample.features[rows]) for rows in indices]
        values = np.concatenate([np.empty(0), *forecasts])
        if not np.isfinite(values).all():
            raise ArithmeticError("the predictions contain NaN or infinity")
        return cloudpickle.dumps((member, values, time.thread_time() - start_time))

    def _fit_correction(self, config: LearnerConfig, learner: Learner, part: int) -> Correction:
        """Fit a table learner to the residual of the linear model."""
        rows, linear = self.data.training_samples[part], self._linear_models[part]
        problem, settings = self.data.problem, config.settings
        if config.model == "linear":
            return Correction(
                fit_linear(rows, problem, 1 / settings["C"]) if "C" in settings else linear
            )
        seed = zlib.crc32(f"{self.seed} {part} {config.key}".encode()) >> 1
        if learner.max_rows and len(rows) > learner.max_rows:
            rows = rows[np.random.default_rng(seed).permutation(len(rows))[: learner.max_rows]]
        x, residual = rows.features.x, rows.target - linear.predict(rows.features)
        scale = 2 * float(np.abs(residual).mean()) or 1.0
        weight = (rows.weight + 1e-12) / (rows.weight + 1e-12).mean()
        train = TrainingSet(x, residual / scale, problem.loss, weight=weight, seed=seed)
        style = settings.get("prepare", learner.default_preprocessing)
        screen = settings.get("screen")
        transforms = to_float32(fit_preprocessing(train, style, [0] * x.shape[1], screen=screen))
        model = learner.fit(replace(train, x=apply_transforms(transforms, x)))
        return Correction(linear, Pipeline(transforms, model), scale)

    def _select_windows(self, age: int) -> WindowSet:
        """Return the latest windows whose targets end `age` or more steps before the series."""
        sample, problem, layout = self.data.sample, self.data.problem, self.data.layout
        first, _ = sample.find_distinct_origins()
        origins, ages = sample.origins[first], sample.age[first]
        future = problem.panel.get_windows(origins, np.arange(1, layout.step_count + 1))
        usable = np.flatnonzero((ages - layout.step_count >= age) & ~np.isnan(future).any(1))
        usable = usable[np.argsort(-ages[usable], kind="stable")][-MAX_WINDOWS:]
        batch = layout.create_batch(problem.panel, origins[usable], layout.step_count)
        return WindowSet(batch.values, (future[usable] - batch.shift) / batch.factor, problem.lags)

    def _forecast_windows(self, model: WindowModel, fold: ValidationFold) -> np.ndarray:
        rows, panel = self.data.sample[fold.validation_indices], self.data.problem.panel
        first, inverse = rows.find_distinct_origins()
        parts = []
        for indices in np.split(first, range(MAX_BATCH_SIZE, len(first), MAX_BATCH_SIZE)):
            batch = self.data.layout.create_batch(panel, rows.origins[indices], rows.step_count)
            parts.append(model.forecast(batch, rows.step_count))
        return (np.vstack(parts)[inverse, rows.features.step - 1] - rows.anchor) / rows.unit


def _get_size(rows: OriginSample) -> ProblemSize:
    return ProblemSize(len(rows), rows.features.x.shape[1], 1, is_regression=True)


def fit_linear(rows: OriginSample, problem: ForecastProblem, strength: float = 1.0) -> StepLinear:
    """Fit a ridge regression without intercept, which leaves the anchor unchanged on few rows."""
    knots = compute_knot_weights(rows.features.step, rows.step_count, SLOPE_KNOTS)
    x = clip_softly(rows.features.linear_inputs)
    x = (knots.astype(np.float32)[:, :, None] * x[:, None]).reshape(len(x), -1)
    residual = y = rows.target.astype(np.float32)
    ridge = strength * RIDGE_PENALTY * len(y) / rows.count_distinct_targets() * np.eye(x.shape[1])
    for _ in range(IRLS_ITERATIONS):
        root = np.sqrt(compute_irls_weights(rows, residual, problem)).astype(np.float32)
        weighted = x * root[:, None]
        gram = (weighted.T @ weighted).astype(float)
        penalty = (np.abs(residual).mean() ** 2 + 1e-12) * ridge + 1e-6 * np.diag(gram.diagonal())
        slopes = np.linalg.solve(gram + penalty, weighted.T @ (root * y))
        residual = y - x @ slopes.astype(np.float32)
    return StepLinear(slopes.reshape(SLOPE_KNOTS, -1), _fit_whitening(rows.features))


def _fit_whitening(features: WindowFeatures) -> np.ndarray:
    """Return the whitening of the estimates, scaled so that MAX_NOVELTY has a norm of 1."""
    x = clip_softly(features.x[:, : features.names.index("size")])
    moments = (x.T @ x).astype(float) / len(x)
    precision = np.linalg.inv(moments + NOVELTY_RIDGE * np.eye(len(moments)))
    mean_distance = max(1, np.sum(precision * moments))  # squared
    return np.linalg.cholesky(precision) / np.sqrt(MAX_NOVELTY * mean_distance)


def compute_irls_weights(
    rows: OriginSample, residual: np.ndarray, problem: ForecastProblem
) -> np.ndarray:
    """Return the weights for one reweighted least-squares step on the problem's loss."""
    weight, errors = rows.weight + 1e-12, np.abs(residual)
    if problem.predicts_median:
        weight = weight / np.maximum(errors, SMOOTHING_FRACTION * errors.mean() + 1e-9)
    return weight / weight.mean()
