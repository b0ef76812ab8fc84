"""A table member's fit jobs: their costs, cache keys and results, and the cost of refitting."""

import pickle
from dataclasses import dataclass, replace

import numpy as np

from evorun.learners.learner import TARGET_SETTING, Learner, compute_cost
from evorun.learners.preprocessing import PREPROCESSING_RATES, count_preprocessing_work
from evorun.losses import Pinball
from evorun.models.ensemble_graph import MemberPredictions
from evorun.models.member_calibration import (
    apply_calibration,
    fit_bias_correction,
    fit_probability_calibration,
)
from evorun.runtime.process_pool import Workers
from evorun.search.edge.fit_job import ALL_ROWS, FitJob, FitJobResult, run_fit_job
from evorun.search.edge.fold_fitting import INNER_FOLD_COUNT, FoldDataset
from evorun.search.edge.graph_evaluation import EvaluatedMember
from evorun.search.features.definitions import estimate_fold_seconds, estimate_row_microseconds
from evorun.search.fingerprint import CacheKeys
from evorun.search.learner_config import ROUNDS_SETTING, LearnerConfig
from evorun.search.scheduler import Call


class FoldFitter:
    """Fits a config in parts: on each fold, on all rows, or both.

    With `refit`, or without folds, only the models to keep are fitted, and no rows are predicted.
    """

    def __init__(
        self,
        data: FoldDataset,
        workers: Workers,
        metric: str,
        *,
        calibrates: bool,
        refit: bool = False,
    ) -> None:
        self.data = data
        self.metric = metric
        self.calibrates = calibrates
        self.refit = refit or not data.folds
        self.row_count = len(data.x)
        self.target_data = data.target_data.select_rows(data.validation_indices)
        self._handle = workers.share_value(data)
        self._costs: dict[str, float] = {}
        self._learners: dict[str, Learner] = {}
        # By config key, for those that can be continued: each part's result, and `refit_seconds`.
        self._truncated: dict[str, tuple[dict[int, FitJobResult], float]] = {}
        target, folds = data.target_data, [indices for fold in data.folds for indices in fold]
        arrays = [data.x, target.y, target.weight, data.target, data.inner_folds, *folds]
        arrays += [data.directions, data.originals]
        arrays += [data.splitter.groups, data.splitter.times] if data.splitter else []
        columns = data.levels, data.texts, data.image, data.uses_all_levels, data.names
        parameters = target.loss, data.seed, data.scaling, data.has_independent_rows, *columns
        self._cache_keys = CacheKeys(
            arrays, (*parameters, data.shares_bins, data.pretrained.weights)
        )

    def list_parts(self, config: LearnerConfig) -> list[int]:
        folds = list(range(len(self.data.folds)))
        if self._uses_fold_models(config):
            return folds
        return [ALL_ROWS] if self.refit or self._uses_leave_one_out(config) else [ALL_ROWS, *folds]

    def estimate_fit_cost(self, config: LearnerConfig) -> float:
        """Return the estimated seconds of all parts. Only a refit pays for `config.parent`."""
        if config.key not in self._costs:
            added, costs = config, []
            if parent := config.parent:
                rounds = config.settings[ROUNDS_SETTING] - parent.settings[ROUNDS_SETTING]
                settings = config.settings | {ROUNDS_SETTING: rounds}
                added = replace(config, settings=settings, continued_at=[])
                costs = [self.estimate_fit_cost(parent)] if self.refit else []
            costs += [self._estimate_part_cost(added, part) for part in self.list_parts(config)]
            self._costs[config.key] = sum(costs)
        return self._costs[config.key]

    def estimate_prediction_cost(self, config: LearnerConfig) -> float:
        """Return the estimated microseconds per row of a batch."""
        fit_count = len(self.data.folds) if self._uses_fold_models(config) else 1
        costs = []
        for model in (config, *(source for source, _ in config.edges)):
            size = self.data.compute_fit_size(model, config.rows or self.row_count)
            costs.append(self._get_learner(model).estimate_predict_cost(size))
        return fit_count * sum(costs) + estimate_row_microseconds(config.features)

    def compute_cache_key(self, config: LearnerConfig, part: int) -> str | None:
        """Return None for an estimator instance, which has no source to fingerprint."""
        if config.model in self.data.instances:
            return None
        job = self._create_job(config, part)
        return self._cache_keys.create_key(config, self._get_learner(config), job[1:4])

    def create_call(self, config: LearnerConfig, part: int) -> Call:
        job = self._create_job(config, part)
        if parent_results := self._get_parent_fit(config)[0]:
            job = job._replace(parent_result=parent_results[part])
        return run_fit_job, self._handle, job

    def build_member(self, config: LearnerConfig, parts: dict[int, bytes]) -> EvaluatedMember:
        by_part: dict[int, FitJobResult] = {p: pickle.loads(parts[p]) for p in sorted(parts)}
        results = list(by_part.values())
        predictions = np.ascontiguousarray(np.concatenate([result.output for result in results]).T)
        calibration = self._fit_calibration(config, predictions) if predictions.size else []
        kept = [by_part[part] for part in by_part if self._create_job(config, part).keeps_model]
        refit_seconds = self._get_parent_fit(config)[1] + sum(result.seconds for result in kept)
        if is_truncated := 2 * sum(result.is_truncated for result in results) > len(results):
            self._truncated[config.key] = by_part, refit_seconds
        return EvaluatedMember(
            config,
            MemberPredictions(apply_calibration(predictions, calibration)),
            row_microseconds=self.estimate_prediction_cost(config),
            calibration=calibration,
            models=[result.model for result in kept],
            seconds=sum(result.seconds for result in results),
            refit_seconds=refit_seconds,
            measured_microseconds=len(kept) * results[-1].row_microseconds
            + estimate_row_microseconds(config.features),
            is_truncated=is_truncated,
        )

    def _get_parent_fit(self, config: LearnerConfig) -> tuple[dict[int, FitJobResult], float]:
        """Return the entry of `_truncated` that `config` continues, or else an empty one."""
        return self._truncated.get(parent.key if (parent := config.parent) else "", ({}, 0.0))

    def _fit_calibration(self, config: LearnerConfig, predictions: np.ndarray) -> list[float]:
        target, loss = self.target_data, self.target_data.loss
        center, scale = self.data.scaling
        if loss.is_classification:
            return fit_probability_calibration(predictions, target) if self.calibrates else []
        if loss.has_log_link or TARGET_SETTING in config.settings:
            return fit_bias_correction(predictions, target, zero=-center / scale)
        if isinstance(loss, Pinball) or (self.calibrates and loss.target_quantile):
            return fit_bias_correction(predictions, target, zero=None)
        return []

    def _create_job(self, config: LearnerConfig, part: int) -> FitJob:
        keep = part == ALL_ROWS or self._uses_fold_models(config)
        predict = not self.refit and (part != ALL_ROWS or self._uses_leave_one_out(config))
        return FitJob(config, part, keeps_model=keep, predicts=predict)

    def _estimate_part_cost(self, config: LearnerConfig, part: int) -> float:
        data = self.data
        sizes = (self.row_count, 0) if part == ALL_ROWS else map(len, data.folds[part])
        available_count, test_count = sizes
        row_count = data.compute_fit_size(config, available_count).row_count
        if self._uses_leave_one_out(config):
            test_count = self.row_count - row_count

        def estimate_seconds(model: LearnerConfig) -> float:
            learner, size = self._get_learner(model), data.compute_fit_size(model, row_count)
            style, column_count = data.get_preprocessing_style(model), len(data.dense_features)
            work = count_preprocessing_work(
                style, size, column_count, validation_row_count=test_count
            )
            seconds = compute_cost(work, PREPROCESSING_RATES) + learner.estimate_fit_cost(size)
            return seconds + 1e-6 * test_count * learner.estimate_predict_cost(size)

        cost = estimate_seconds(config)
        cost += estimate_fold_seconds(config.features, self.row_count, len(data.folds))
        for source, _ in config.edges:
            is_single_fit = data.can_leave_one_out(source) or data.is_low_capacity(source)
            cost += estimate_seconds(source) * (1 if is_single_fit else INNER_FOLD_COUNT)
        return cost

    def _get_learner(self, config: LearnerConfig) -> Learner:
        if config.key not in self._learners:
            self._learners[config.key] = self.data.create_learner(config)
        return self._learners[config.key]

    def _uses_leave_one_out(self, config: LearnerConfig) -> bool:
        return not self.refit and len(self.data.folds) > 1 and self.data.can_leave_one_out(config)

    def _uses_fold_models(self, config: LearnerConfig) -> bool:
        """Return False for chronological folds, whose models lack the latest rows."""
        if len(self.data.folds) == 1 and not self.refit:
            return True
        validates_all_rows = len(self.data.validation_indices) == self.row_count
        return self._get_learner(config).is_bagged and validates_all_rows


LIKELY_MEMBERS = 4  # a graph rarely has more of the most expensive members
BAGGING_BUDGET_FRACTION = 0.15  # reserved to refit the fold models of bagged members
MAX_REFIT_FRACTION = 0.5  # of the budget
REFIT_SAFETY_FACTOR = 1.25  # covers data transfer and load imbalance


@dataclass(frozen=True)
class RefitCost:
    slots: int
    growth: float  # the refit's rows over the search's; 0 if there is no refit

    def estimate_seconds(self, members: list[EvaluatedMember], bagged: bool) -> float:
        """With `bagged`, every fold model of a bagged member is refitted."""
        fits = []
        for member in members:
            growth = min(self.growth, 1) if member.config.rows else self.growth
            seconds = growth * member.refit_seconds / len(member.models)
            fits += [seconds] * (len(member.models) if bagged else 1)
        return REFIT_SAFETY_FACTOR * max(sum(fits) / self.slots, *fits, 0.0)

    def estimate_reserve(self, members: list[EvaluatedMember], budget: float) -> float:
        """Return the seconds to reserve before the best graph's members are known."""
        if not (self.growth and budget):
            return 0.0
        slowest = sorted(members, key=lambda member: member.refit_seconds)[-LIKELY_MEMBERS:]
        seconds = min(self.estimate_seconds(slowest, bagged=True), BAGGING_BUDGET_FRACTION * budget)
        seconds = max(seconds, self.estimate_seconds(slowest, bagged=False))
        return min(seconds, MAX_REFIT_FRACTION * budget)
