"""The table task: predict one column from the others."""

import time
from collections.abc import Iterable
from dataclasses import replace
from importlib import import_module

import numpy as np
import pandas as pd

from evorun.data.schema.feature_schema import Schema
from evorun.data.splits import sample_row_indices
from evorun.errors import InputError
from evorun.formatting import format_count, format_list
from evorun.models.base_model import Model
from evorun.models.prediction import Prediction
from evorun.models.table_model import TableModel
from evorun.runtime.search_context import SearchContext
from evorun.runtime.thread_limits import limit_native_threads
from evorun.search.edge.reservoir_validation import validate_reservoir
from evorun.tasks import fold_results
from evorun.tasks import table_evaluation as evaluation
from evorun.tasks.actual_expected import compare_totals
from evorun.tasks.base_task import Scores, Task, TaskResult
from evorun.tasks.fold_results import FoldResult
from evorun.tasks.insights import INSIGHTS_BUDGET_FRACTION, MAX_SECONDS, InsightEstimator
from evorun.tasks.leak_detection import LeakFinding, detect_leaks
from evorun.tasks.monotone_settings import describe_constrained_codes
from evorun.tasks.run_metadata import Insights, RefitSummary, RepeatMetadata
from evorun.tasks.scoring import compute_score, list_score_names
from evorun.tasks.table_baselines import predict_baselines
from evorun.tasks.table_budget import estimate_scoring_seconds
from evorun.tasks.table_loader import Table
from evorun.tasks.table_splits import TableFold, TableSplitter, create_folds, resolve_split
from evorun.tasks.table_training import TableTraining, check_coverage, learn_schema, train_table
from evorun.tasks.task_settings import TaskSettings, choose_metric

MIN_TRAINING_ROWS = 6  # five folds, and one more
RARE_CLASS_ROWS = 10  # a smaller class is reported, because its scores are unreliable
PLOTTED_ROWS = 1000  # training rows
INSIGHT_ROW_COUNT = 1500  # that the insights predict, however small the budget
INSIGHT_SECONDS_PER_OUTPUT = 2e-3  # for those rows and each class
# The passes over the columns after a search, in units of the time to learn the schema: one each
# for the intervals and the test rows, and more for the insights, the refit and the saved profile.
TEST_SCHEMA_PASSES = 1.5
SAVED_SCHEMA_PASSES = 6
INTERVAL_SECONDS = 0.15
PREDICTION_CALL_SECONDS = 0.02  # the part of a prediction's time that does not grow with its rows
ENGINE_MODULES = {"edge": ".edge.edge_trainer", "tree": ".trees.tree_trainer"}


class TableTask(Task):
    def __init__(self, settings: TaskSettings, table: Table, allow: Iterable[str] = ()) -> None:
        engine = settings.engine
        self.table, self.settings = table, settings
        metric = choose_metric(settings, table.data.task == "classification")
        split = resolve_split(settings.split, table, self._get_test_fraction())
        update = {"data": table.data, "split": split, "metric": metric}
        self.settings = settings.model_copy(update=update)
        folds = self.create_folds(0)
        fold, dataset = folds[-1], folds[-1].dataset
        start_time = time.monotonic()
        self._saved_fold_schema = schema = self._learn_schema(fold)
        self._schema_seconds = time.monotonic() - start_time
        if engine.kind == "edge":
            validate_reservoir(engine, dataset.target_data.loss, allow)
        self.uses_workers = bool(engine.worker_modules)
        self.score_names = list_score_names(dataset.target_data, dataset.decision_policy.costs)
        column_notes = self._describe_columns(fold, schema)
        self.notes = [*table.notes, *column_notes, *self._describe_split(folds)]
        leaks = [finding.text for finding in self._filter_leaks(detect_leaks(table, split.kind))]
        self.warnings = [*table.warnings, *fold.warnings, *leaks]
        self.warnings += describe_constrained_codes(dataset)

    @property
    def should_refit(self) -> bool:
        refit = self.settings.refit
        return self.settings.engine.task_policy.refit if refit is None else refit

    def create_folds(self, repeat: int) -> list[TableFold]:
        splitter = TableSplitter(self.table, self.settings.split)
        folds = []
        for fold in map(self._add_features, create_folds(self.table, self.settings, repeat)):
            _validate_fold(fold, "bins" if self.table.data.bins else "target")
            size = splitter.count_validation_rows(fold.partition)
            folds.append(replace(fold, dataset=replace(fold.dataset, validation_size=size)))
        return folds

    def run(self, repeat: int, context: SearchContext) -> TaskResult:
        """Save the last fold's model, which in a time split has the most training rows."""
        folds = self.create_folds(repeat)
        test_counts = [len(fold.partition.test) for fold in folds]
        results = fold_results.restore_folds(context.state, test_counts[:-1])
        for fold in folds[len(results) :]:
            is_saved = repeat == 0 and fold is folds[-1]
            test_count = len(fold.partition.test) + len(fold.partition.selection)
            row_count = test_count + (PLOTTED_ROWS + INSIGHT_ROW_COUNT if is_saved else 0)
            fold_context = fold_results.create_fold_context(context, results, len(folds))
            fold_context = replace(
                fold_context, prediction_row_count=row_count, test_row_count=test_count
            )
            # Baselines run before the search, so that the budget is charged their actual time.
            with fold_context.budget.charge_startup(), limit_native_threads():
                schema = self._saved_fold_schema if is_saved else self._learn_schema(fold)
                baselines = self._fit_baselines(fold, schema)
            training = self._train_fold(fold, fold_context, repeat, len(results), is_saved=is_saved)
            if context.is_stopped():
                scores = refitted = None
                break
            result, predictions = self._test_fold(fold, training, baselines, fold_context)
            results.append(result)
        else:
            scores, refitted = self._finalize_repeat(
                folds, results, training, predictions, fold_context, is_saved=is_saved
            )
        with limit_native_threads():
            model = self._build_saved_model(fold, training, refitted) if repeat == 0 else None
        return TaskResult(model, training.validation_loss, None if context.is_stopped() else scores)

    def _learn_schema(self, fold: TableFold) -> Schema:
        return learn_schema(fold.dataset.select_rows(fold.partition.train), self.settings.engine)

    def _train_fold(
        self, fold: TableFold, context: SearchContext, repeat: int, index: int, *, is_saved: bool
    ) -> TableTraining:
        settings = self.settings
        dataset = replace(
            fold.dataset.select_rows(fold.partition.train),
            model_seed=self.derive_seed(0) if settings.split.fixed else None,
            refit_row_count=len(self._get_refit_indices(fold)) if is_saved else 0,
        )
        with context.budget.charge_startup():
            import_module(ENGINE_MODULES[settings.engine.kind], "evorun.search")
        # Reserve time for the steps after the search. The engine reserves for predicting and refit.
        output_count = dataset.target_data.loss.output_count
        seconds = estimate_scoring_seconds(len(fold.partition.test), output_count)
        seconds += 0.0 if fold.target.classes else INTERVAL_SECONDS
        seconds += self._schema_seconds * (SAVED_SCHEMA_PASSES if is_saved else TEST_SCHEMA_PASSES)
        if is_saved:
            seconds += min(INSIGHTS_BUDGET_FRACTION * (context.budget.seconds or 0), MAX_SECONDS)
            seconds += INSIGHT_SECONDS_PER_OUTPUT * output_count
        context = replace(context, budget=context.budget.reserve_seconds(seconds))
        seed, index = self.derive_seed(repeat), repeat * (settings.split.folds or 1) + index
        return train_table(dataset, fold.target, settings, context, seed=seed, replay_index=index)

    def _test_fold(
        self,
        fold: TableFold,
        training: TableTraining,
        baselines: dict[str, Prediction],
        context: SearchContext,
    ) -> tuple[FoldResult, evaluation.ModelPredictions]:
        search_seconds = context.budget.elapsed_seconds
        selection_score = None
        with limit_native_threads():
            tested = evaluation.predict_with_members(fold, fold.partition.test, training)
            if len(indices := fold.partition.selection):
                prediction = evaluation.predict_with_members(fold, indices, training).whole
                target_data = fold.get_target_data(indices)
                selection_score = compute_score(prediction, target_data, fold.dataset.metric)
        predictions = {str(self.settings.engine.kind): tested.whole} | baselines
        if tested.best_single:
            predictions[evaluation.BEST_MEMBER] = tested.best_single
        result = FoldResult(
            predictions,
            history=training.result.history,
            failures=training.result.failures,
            work=training.result.replay_log,
            search_seconds=search_seconds,
            selection=selection_score,
            shortfall=training.result.shortfall,
        )
        return result, tested

    def _finalize_repeat(
        self,
        folds: list[TableFold],
        results: list[FoldResult],
        training: TableTraining,
        tested: evaluation.ModelPredictions,
        context: SearchContext,
        *,
        is_saved: bool,
    ) -> tuple[Scores, TableModel | None]:
        """Score the pooled test rows and refit. The other arguments are of the last fold."""
        prediction_seconds = context.budget.elapsed_seconds - results[-1].search_seconds
        fold, settings = folds[-1], self.settings
        test_indices = [fold.partition.test for fold in folds]
        indices = np.concatenate(test_indices)
        pooled = fold_results.pool_predictions(results)
        prediction = pooled[settings.engine.kind]
        table = self._build_prediction_table(fold, indices, prediction)
        if settings.split.folds:
            table["fold"] = np.repeat(range(len(folds)), list(map(len, test_indices)))
        tables, insights = {"predictions.csv": table}, Insights()
        tables["leaderboard.csv"] = pd.DataFrame(training.result.leaderboard)
        with limit_native_threads():
            metrics, gain = evaluation.score_predictions(fold, indices, pooled, settings.level)
            node_scores, node_gains = evaluation.score_members(fold, tested)
            if is_saved:
                budget = _compute_insights_budget(fold, training, context, prediction_seconds)
                insights = self._compute_insights(fold, training, tested.whole, budget)
            if is_saved and not settings.data.sigma:  # whose weights do not count rows
                spellings = self.table.level_spellings
                totals = compare_totals(fold, indices, prediction, insights.importance, spellings)
                insights = insights.model_copy(update={"actual_expected": totals})
            if is_saved and not fold.target.classes:
                plotted = fold.partition.train[-PLOTTED_ROWS:]
                fitted = evaluation.predict_with_members(fold, plotted, training).whole
                tables["training.csv"] = self._build_prediction_table(fold, plotted, fitted)

        refit_indices = self._get_refit_indices(fold)
        refitted = undercoverage = None
        replay_logs = [result.work for result in results]
        if is_saved and self.should_refit:
            dataset = fold.dataset.select_rows(refit_indices)
            refitted, replay_logs[-1] = training.refit(dataset, context)
        refit = self._summarize_refit(training, refitted, len(refit_indices))
        if settings.engine.task_policy.checks_coverage:
            # Test rows may only affect a model that was refitted on them.
            may_widen = bool(refitted and np.isin(fold.partition.test, refit_indices).all())
            target_data = fold.get_target_data(indices)
            model = refitted or training.model
            model, undercoverage = check_coverage(model, prediction, target_data, may_widen)
            refitted = refitted and model
        if is_saved and not fold.lags:
            tables |= _build_curve_tables(fold, refitted or training.model)
        metadata = RepeatMetadata(
            **dict(insights),
            test_row_count=len(indices),
            decision=evaluation.summarize_decisions(fold, indices, prediction, training),
            node_scores=node_scores,
            lineage=training.result.lineage,
            is_fallback=any(result.shortfall for result in results),
            refit=refit,
            undercoverage=undercoverage,
        )
        selections = [result.selection for result in results if result.selection is not None]
        scores = Scores(
            [metrics[0] | node_gains, *metrics[1:]],
            gain,
            metadata,
            history=results[-1].history,
            failures=[failure for result in results for failure in result.failures],
            work=replay_logs,
            search_seconds=sum(result.search_seconds for result in results),
            selection=float(np.mean(selections)) if selections else None,
            tables=tables,
        )
        return scores, refitted

    def _summarize_refit(
        self, training: TableTraining, refitted: TableModel | None, row_count: int
    ) -> RefitSummary:
        """`row_count` is that of the requested refit, or 0."""
        count = len(training.dataset.frame)
        if refitted is not None and refitted is not training.model:
            return RefitSummary(
                status="refitted", training_row_count=count, refit_row_count=row_count
            )
        if row_count and refitted is None:
            return RefitSummary(status="out_of_time", training_row_count=count)
        return RefitSummary(status="not_refitted", training_row_count=count)

    def _get_test_fraction(self) -> float | None:
        return self.settings.engine.task_policy.test_fraction

    def _filter_leaks(self, findings: list[LeakFinding]) -> list[LeakFinding]:
        return findings

    def _add_features(self, fold: TableFold) -> TableFold:
        return fold

    def _fit_baselines(self, fold: TableFold, schema: Schema) -> dict[str, Prediction]:
        return predict_baselines(fold, schema)

    def _build_saved_model(
        self, fold: TableFold, training: TableTraining, refitted: TableModel | None
    ) -> Model:
        indices = self._get_refit_indices(fold) if refitted else fold.partition.train
        model = replace(refitted or training.model, header=self.table.header)
        if model.exposure:  # an array has the file's column order
            model = replace(model, columns=[c for c in self.table.frame if c in model.columns])
        return model.with_training_profile(fold.dataset.frame, indices)

    def _get_refit_indices(self, fold: TableFold) -> np.ndarray:
        if not self.should_refit:
            return np.empty(0, int)
        if self.table.test_file_row_count and self.settings.refit is None:
            return np.setdiff1d(fold.partition.labeled, fold.partition.test)
        return fold.partition.labeled

    def _compute_insights(
        self, fold: TableFold, training: TableTraining, prediction: Prediction, budget: float | None
    ) -> Insights:
        """A lag model gets only importances, because its output may be a difference."""
        estimator = InsightEstimator(
            training.model,
            fold.dataset.frame.iloc[fold.partition.test],
            prediction=prediction,
            target_data=fold.get_target_data(fold.partition.test),
            spellings=self.table.level_spellings,
            budget=budget,
            exposure=fold.get_exposure(fold.partition.test),
        )
        return estimator.compute_importance() if fold.lags else estimator.compute_all()

    def _build_prediction_table(
        self, fold: TableFold, row_indices: np.ndarray, prediction: Prediction
    ) -> pd.DataFrame:
        classes, actual = fold.target.classes, fold.actual[row_indices]
        frame = prediction.to_frame(classes)
        frame.insert(0, "row", self.table.frame.index[row_indices])
        frame.insert(1, "actual", np.array(classes, object)[actual] if classes else actual)
        return frame

    def _describe_columns(self, fold: TableFold, schema: Schema) -> list[str]:
        return schema.describe_columns(fold.dataset.frame)

    def _describe_split(self, folds: list[TableFold]) -> list[str]:
        partition, data, kind = folds[-1].partition, self.table.data, self.settings.split.kind
        lines = []
        if classes := folds[-1].target.classes:
            counts = np.bincount(folds[-1].actual[partition.labeled], minlength=len(classes))
            lines.append(f"{len(classes)} classes: {format_list(classes, 12)}.")
            rare = np.flatnonzero(counts < RARE_CLASS_ROWS)[:30]
            if names := ", ".join(f"{classes[code]!r} ({counts[code]})" for code in rare):
                lines.append(f"Rare classes, with row counts: {names}.")
        if kind == "group" and not data.group:
            lines.append(
                "Many rows are duplicates. They stay on one side of each split, so the score is "
                "that of new rows."
            )
        method = {"random": "at random", "group": "by group", "time": "in time"}[kind or ""]
        method = "from the test file" if data.test_path else method
        selection = f", {count:,} to select by" if (count := len(partition.selection)) else ""
        test_count = sum(len(fold.partition.test) for fold in folds)
        if len(folds) > 1:
            sizes = f"{format_count(test_count, 'row')} to test in {len(folds)} folds{selection}"
        else:
            train_rows = format_count(len(partition.train), "row")
            sizes = f"{train_rows} to train{selection} and {test_count:,} to test"
        return [*lines, *partition.notes, f"{sizes}, {method}."]


def _build_curve_tables(fold: TableFold, model: TableModel) -> dict[str, pd.DataFrame]:
    """Return `points.csv`, a sample of the inputs and targets, if `model` is drawn as a curve."""
    if not (features := model.list_curve_features()):
        return {}
    labeled = fold.partition.labeled
    plotted = np.sort(labeled[sample_row_indices(len(labeled), PLOTTED_ROWS)])
    x = fold.dataset.encode_features(model.schema, plotted)
    columns = {f"input {number}": x[:, index] for number, index in enumerate(features, 1)}
    return {"points.csv": pd.DataFrame(columns | {"actual": fold.actual[plotted]})}


def _compute_insights_budget(
    fold: TableFold, training: TableTraining, context: SearchContext, prediction_seconds: float
) -> float | None:
    """Return the budget to size the insights by: less if the run is late or predicts slowly.

    `prediction_seconds` is the measured time to predict the test and selection rows.
    """
    if (budget := context.budget.seconds) is None:
        return None
    row_count = len(fold.partition.test) + len(fold.partition.selection)
    expected = 1e-6 * row_count * training.model.explainer.row_microseconds
    spare_seconds = context.get_remaining_seconds() / 2  # the other half is for the refit
    seconds = min(INSIGHTS_BUDGET_FRACTION * budget, MAX_SECONDS, spare_seconds)
    seconds /= max(1.0, (prediction_seconds - PREDICTION_CALL_SECONDS) / expected)
    return max(seconds, 1e-6) / INSIGHTS_BUDGET_FRACTION  # 0 would mean no budget


def _validate_fold(fold: TableFold, target_key: str) -> None:
    train, test = fold.partition.train, fold.partition.test
    if len(train) < MIN_TRAINING_ROWS or not len(test):
        message = f"too few rows: {len(train)} to train and {len(test)} to test"
        message = ". ".join([message, *fold.partition.notes])
        raise InputError(message, ("split",), code="too_few_rows")
    if not np.ptp(fold.actual[train]):
        message = "the target is constant in the training rows"
        raise InputError(message, ("data", target_key), code="constant_target")
