"""Training and refitting an EDGE graph on a dataset."""

import json
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from evorun.data.schema.feature_schema import Schema
from evorun.data.splits import RowSplit
from evorun.metrics import get_metric
from evorun.models.ensemble import GraphPredictor, MemberSummary, Predictor
from evorun.models.ensemble_graph import EnsembleNode, Graph, compute_influence
from evorun.models.trainer_protocol import Dataset, PredictorOutputs, TrainingResult
from evorun.runtime.budget import Budget
from evorun.runtime.search_context import Record, SearchContext, create_rng
from evorun.search.edge.edge_search import run_edge_search
from evorun.search.edge.edge_settings import EdgeSettings, ReplayLog
from evorun.search.edge.feature_scheduler import FeatureSearchFitter
from evorun.search.edge.fold_fitter import FoldFitter, RefitCost
from evorun.search.edge.fold_fitting import INNER_FOLD_COUNT, FoldDataset, find_originals
from evorun.search.edge.graph_evaluation import EvaluatedMember
from evorun.search.edge.monotone_reservoir import constrain_reservoir
from evorun.search.edge.portfolio import add_skewed_configs
from evorun.search.edge.pretrained_members import PretrainedMembers
from evorun.search.edge.reservoir import Reservoir
from evorun.search.edge.reservoir_validation import build_reservoir, validate_resumed_members
from evorun.search.features.column_names import name_columns
from evorun.search.features.definitions import format_features
from evorun.search.features.feature_table import fit_feature_set
from evorun.search.fit_queue import FitQueue
from evorun.search.leaderboard import KEPT, REDUNDANT, LeaderboardEntry, rank_entries
from evorun.search.learner_config import LearnerConfig
from evorun.search.scheduler import Scheduler
from evorun.search.trees.kernel_marker import has_cached_kernels
lazy from evorun.search.trees.tree_search import load_kernels

# (fold count, row count above which one validation part is as reliable)
RANDOM_FOLDS = 5, 30_000
TIME_FOLDS = 3, 120_000  # they validate only on the later half, and one part covers one period
VALIDATION_FRACTION = 1 / 9  # of the training rows: the paper's 80/10/10
MAX_VALIDATION_ROWS = 40_000  # more would only slow the search
# Pseudo-count: n error-free validation rows cannot show an error rate far below 1 / n.
SMOOTHING_ROWS = 0.5
# A refit may overrun the budget by the sum of these, which is inside the documented tolerance.
REFIT_GRACE_SECONDS = 0.15
REFIT_GRACE_FRACTION = 0.03
FORMULA_MODELS = ("linear", "neural_tree")
MIN_FORMULA_TRUST = 0.9  # above this, FORMULA_MODELS decide how a graph extrapolates
ZERO_TOLERANCE = 0.01  # of the target's scale; an exact formula may undershoot 0 by this


@dataclass(frozen=True, kw_only=True)
class GraphTrainingResult(TrainingResult):
    predictor: GraphPredictor
    best_single: GraphPredictor

    def predict_outputs(self, x: np.ndarray) -> PredictorOutputs:
        graph, (single,) = self.predictor, self.best_single.members
        predictions = graph.predict_members(x)
        members = [graph.unscale_output(prediction.values) for prediction in predictions]
        is_in_graph = single in graph.members
        best = members[graph.members.index(single)] if is_in_graph else self.best_single.predict(x)
        combined = graph.apply_matches(x, graph.combine_predictions(predictions))
        return PredictorOutputs(combined, members, best)


@dataclass
class GraphTrainer:
    dataset: Dataset
    schema: Schema
    settings: EdgeSettings
    seed: int
    repeat: int = 0

    def train(self, context: SearchContext) -> TrainingResult:
        dataset, settings, target_data = self.dataset, self.settings, self.dataset.target_data
        self.model_seed = self.seed if dataset.model_seed is None else dataset.model_seed
        loss = target_data.loss
        self.scaling = loss.compute_scaling(target_data.y, target_data.normalized_weights)
        replay_logs = settings.work or []
        self.replay = replay_logs[self.repeat] if self.repeat < len(replay_logs) else None
        validate_resumed_members(context.state.get("members", []), settings, loss)
        folds = self._split_folds(dataset)
        data = self._build_fold_dataset(dataset, self.schema, folds)
        self.pretrained = pretrained = PretrainedMembers.from_settings(
            settings, data, context, self.replay
        )
        data = pretrained.share_inputs(data)
        context = replace(
            context, budget=context.budget.reserve_seconds(pretrained.reserve_seconds)
        )
        reservoir = build_reservoir(
            settings,
            loss,
            image=dataset.image is not None,
            feature_count=len(data.dense_features),
            sparse=bool(data.texts or data.high_cardinality_features),
            has_text=bool(data.texts),
        )
        reservoir = pretrained.extend_reservoir(add_skewed_configs(reservoir, target_data))
        if data.directions is not None:
            reservoir = constrain_reservoir(reservoir)
        reservoir = reservoir.exclude_models(settings.forbid)
        growth = dataset.refit_row_count / len(dataset.splitter)
        growth = 0.0 if growth == 1 and len(folds) > 1 else growth  # 0: no refit
        with context.budget.charge_startup():
            _compile_tree_kernels(settings, reservoir, dataset, context)
        with context.open_workers(
            [*settings.worker_modules, *pretrained.worker_modules]
        ) as workers:
            calibrates = settings.preset_config.calibrates
            fitter = FeatureSearchFitter(data, workers, dataset.metric, calibrates=calibrates)
            self.refit_cost = RefitCost(workers.slot_count, growth)
            self.result = run_edge_search(
                settings,
                reservoir,
                fitter,
                workers,
                context,
                seeds=(self.model_seed, self.seed),
                refit=self.refit_cost,
                work=self.replay,
            )
        result, evolution = self.result, self.result.evolution
        self.evaluator = evaluator = evolution.evaluator
        configs = [member.config for member in evaluator.members]
        single = min(((EnsembleNode(i),) for i in range(len(configs))), key=evaluator.compute_loss)
        predictor = self._build_predictor(result.graph, data, evaluator.members)
        output = evaluator.predict_validation_rows(result.graph)
        return GraphTrainingResult(
            predictor=predictor,
            decision=evaluator.fit_decision(output),
            validation_indices=data.validation_indices,
            out_of_fold=predictor.unscale_output(output),
            history=evolution.history,
            lineage=evolution.lineage,
            replay_log=ReplayLog(
                members=configs,
                generations=len(evolution.history) - 1,
                pretrained=pretrained.sources,
            ),
            failures=result.failures,
            leaderboard=self._build_leaderboard(data),
            shortfall=result.is_fallback,
            is_fitted_on_all_rows=len(folds) > 1,
            best_single=self._build_predictor(single, data, evaluator.members),
            best_single_decision=evaluator.fit_decision(evaluator.predict_validation_rows(single)),
        )

    def refit(
        self, result: TrainingResult, dataset: Dataset, schema: Schema, context: SearchContext
    ) -> tuple[GraphPredictor | None, ReplayLog]:
        """Refit the members of the same graph."""
        used = sorted({node.member for node in self.result.graph})
        members = [self.evaluator.members[index] for index in used]
        log = result.replay_log.model_copy(update={"stale": used})
        grace = REFIT_GRACE_SECONDS + REFIT_GRACE_FRACTION * (context.budget.seconds or 0)
        if (self.replay and self.replay.stale) or context.get_remaining_seconds() < -grace:
            return None, log
        seconds = self.refit_cost.estimate_seconds(members, bagged=True)
        bagged = self.replay.bagged if self.replay else seconds < context.get_remaining_seconds()
        log.bagged = bagged and any(len(member.models) > 1 for member in members)
        folds = self._split_folds(dataset) if log.bagged else []
        data = self.pretrained.share_inputs(self._build_fold_dataset(dataset, schema, folds))
        with context.open_workers(self.settings.worker_modules) as workers:
            fitter = FoldFitter(data, workers, dataset.metric, calibrates=False, refit=True)
            scheduler = Scheduler(fitter, [member.config for member in members])
            FitQueue(scheduler, workers, context, lambda: -grace).run()
        if len(refitted := scheduler.get_members()) < len(members):
            return None, log
        log.stale = []
        predictor = self._build_predictor(
            self.result.graph, data, dict(zip(used, refitted, strict=True))
        )
        floor = predictor.floor if dataset.target_data.y.min() >= 0 else None
        return replace(predictor, floor=floor), log

    def _split_folds(self, dataset: Dataset) -> list[RowSplit]:
        splitter, size = dataset.splitter, dataset.validation_size
        rng = create_rng(self.model_seed, 0)
        fold_count, max_rows = RANDOM_FOLDS if splitter.times is None else TIME_FOLDS
        if size or len(self.dataset.splitter) > max_rows:
            fold_count = 1
        if (fold_count := self.settings.folds or fold_count) > 1:
            return splitter.split_folds(fold_count, rng)
        default_size = min(max(1, round(VALIDATION_FRACTION * len(splitter))), MAX_VALIDATION_ROWS)
        return [splitter.split_holdout(size or default_size, rng)]

    def _build_fold_dataset(
        self, dataset: Dataset, schema: Schema, folds: list[RowSplit]
    ) -> FoldDataset:
        (center, scale), target_data = self.scaling, dataset.target_data
        if not target_data.loss.is_classification:
            target_data = replace(target_data, y=(target_data.y - center) / scale)
        rng = create_rng(self.model_seed, 3)
        models = tuple(entry.model for entry in self.settings.collect_models().values())
        x = dataset.encode_features(schema, order="C")
        originals = None
        if self.settings.preset_config.schedules_fits:
            originals = find_originals(x, target_data.y, dataset.splitter)
        return FoldDataset(
            x=x,
            splitter=dataset.splitter,
            names=name_columns(schema),
            originals=originals,
            shares_bins=self.settings.preset_config.schedules_fits,
            target_data=target_data,
            levels=[feature.level_count for feature in schema.features],
            folds=folds,
            seed=self.model_seed,
            has_independent_rows=dataset.splitter.is_independent or originals is not None,
            target=dataset.target_data.y,
            scaling=self.scaling,
            image=dataset.image,
            allowed_paths=models,
            graph_search=run_nested_search if "edge" in models else None,
            instances=dataset.estimator_instances or {},
            raw=dataset.raw_rows,
            labels=dataset.class_labels,
            texts=schema.text_spans,
            directions=schema.directions,
            inner_folds=dataset.splitter.assign_folds(INNER_FOLD_COUNT, rng),
            uses_all_levels=self.settings.task_policy.keeps_all_levels,
        )

    def _summarize_member(self, member: EvaluatedMember) -> MemberSummary:
        metric, config, cost = self.dataset.metric, member.config, member.row_microseconds
        score = self.evaluator.target_data.compute_score(metric, member.predictions.values.T)
        score *= self.scaling[1] ** get_metric(metric).unit_power
        return MemberSummary(config.model, config.json_settings, member.calibration, score, cost)

    def _build_leaderboard(self, data: FoldDataset) -> list[Record]:
        trust, entries = compute_influence(self.result.graph), []
        for index, member in enumerate(self.evaluator.members):
            summary = self._summarize_member(member)
            entry = LeaderboardEntry(
                summary.model,
                summary.validation,
                trust=float(trust.get(index, 0.0)),
                status=KEPT if index in trust else REDUNDANT,
                fit_seconds=member.seconds,
                predict_microseconds=member.measured_microseconds,
                rows=data.compute_fit_size(member.config, len(data.x)).row_count,
                settings=json.dumps(summary.settings, ensure_ascii=False),
                features=_describe_features(member.config),
            )
            entries.append(entry)
        entries += map(LeaderboardEntry.from_failure, self.result.failures)
        if not (self.settings.graph or self.replay):
            entries = list(self.pretrained.annotate_entries(entries, len(data.x)))
        return rank_entries(entries, get_metric(self.dataset.metric).lower_is_better)

    def _build_predictor(
        self,
        graph: Graph,
        data: FoldDataset,
        fits: Mapping[int, EvaluatedMember] | Sequence[EvaluatedMember],
    ) -> GraphPredictor:
        """`fits` are the members, by pool index, as fitted on `data`."""
        used = sorted({node.member for node in graph})
        nodes = tuple(replace(node, member=used.index(node.member)) for node in graph)
        summaries, feature_lists = [], []
        for member in (self.evaluator.members[index] for index in used):
            summary = self._summarize_member(member)
            if features := member.config.features:
                feature_lists += [] if features in feature_lists else [features]
                summary = replace(summary, feature_set=feature_lists.index(features))
            summaries.append(summary)
        fitted = [[pickle.loads(model) for model in fits[index].models] for index in used]
        sets = [fit_feature_set(features, data.feature_table) for features in feature_lists]
        predictor = GraphPredictor(nodes, summaries, *self.scaling, fitted, feature_sets=sets)
        if not self.settings.preset_config.calibrates:
            return predictor
        if (validation := self.evaluator.target_data).loss.is_classification:
            return replace(predictor, smoothing=SMOOTHING_ROWS / (len(validation.y) + 1))
        return replace(predictor, floor=self._choose_floor(graph))

    def _choose_floor(self, graph: Graph) -> float | None:
        """Return 0 for a nonnegative target, unless the graph is a formula that stays above it."""
        if self.dataset.target_data.y.min() < 0:
            return None
        (center, scale), members = self.scaling, self.evaluator.members
        minimum = center + scale * self.evaluator.predict_validation_rows(graph).min()
        weights = compute_influence(graph).items()
        trust = sum(weight for i, weight in weights if members[i].config.model in FORMULA_MODELS)
        return None if trust > MIN_FORMULA_TRUST and minimum > -ZERO_TOLERANCE * scale else 0.0


def _describe_features(config: LearnerConfig) -> str:
    names = (" ".join(name.splitlines()) for name in format_features(config.features))
    pairs = zip(names, config.features, strict=True)
    return "\n".join(f"{name}: {feature.get('gain', 0):.1%}" for name, feature in pairs)


def run_nested_search(
    dataset: Dataset, schema: Schema, settings: dict[str, Any], seed: int, seconds: float | None
) -> Predictor:
    """Train the graph of one member of the family `edge`."""
    settings = settings | {"feature_search": False}  # its columns have no names
    trainer = GraphTrainer(dataset, schema, EdgeSettings.model_validate(settings), seed)
    return trainer.train(SearchContext(budget=Budget(seconds))).predictor


def _compile_tree_kernels(
    settings: EdgeSettings, reservoir: Reservoir, dataset: Dataset, context: SearchContext
) -> None:
    """Compile the tree kernels here, once, so that the workers find them in numba's cache."""
    nodes = settings.graph.nodes.values() if settings.graph else []
    initial = [*nodes] or reservoir.initial_configs or reservoir.entries
    configs = [LearnerConfig(entry.model, dict(entry.settings)) for entry in initial]
    models = set(settings.require).union(*(config.families for config in configs))
    is_regression = not dataset.target_data.class_count
    uses_trees = "neural_tree" in models or ("edge" in models and is_regression)
    if uses_trees and not has_cached_kernels("auto"):
        load_kernels("auto", context)
