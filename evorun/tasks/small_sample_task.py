"""A table too small for a test set: the formula is fitted on all rows, and each row is left out."""

from dataclasses import replace

import numpy as np

from evorun.data.schema.feature_schema import Schema
from evorun.formatting import format_count
from evorun.losses import SquaredError
from evorun.metrics import get_metric
from evorun.models.prediction import Prediction
from evorun.runtime.search_context import SearchContext
from evorun.runtime.thread_limits import limit_native_threads
from evorun.search.trees.tree_settings import MAX_CURVE_COLUMNS
from evorun.tasks.base_task import TaskResult
from evorun.tasks.fold_results import FoldResult
from evorun.tasks.leak_detection import LeakFinding
from evorun.tasks.run_metadata import RefitSummary
from evorun.tasks.table_baselines import predict_baselines
from evorun.tasks.table_evaluation import ModelPredictions
from evorun.tasks.table_loader import Table
from evorun.tasks.table_splits import Partition, TableFold, create_folds
from evorun.tasks.table_task import TableTask
from evorun.tasks.table_training import TableTraining
from evorun.tasks.task_settings import TaskSettings
lazy from evorun.search.trees.law_trainer import LawTrainer

MAX_ROWS = 99  # with more, a fifth of the rows is a usable test set
SCORING_SECONDS = 0.6  # for the searches without each fold
SCORING_SECONDS_PER_ROW = 3e-3


def is_small_sample(settings: TaskSettings, table: Table) -> bool:
    """Return whether a formula's few rows are independent, and the spec asks for no split."""
    engine, split, data = settings.engine, settings.split, table.data
    if engine.kind != "tree" or data.task != "regression" or len(table.frame) > MAX_ROWS:
        return False
    sizes = split.test, split.validation, split.selection, split.end, split.folds
    is_split = any(size is not None for size in sizes) or split.kind not in (None, "random")
    if is_split or data.test_path or data.group or data.time or data.lags or data.exposure:
        return False
    if get_metric(settings.metric or "rmse").loss_class is not SquaredError:
        return False
    has_copies = split.kind is None and table.duplicates.is_excessive
    return engine.fits_all_rows(len(table.frame), len(table.features)) and not has_copies


class SmallSampleTask(TableTask):
    """Its one fold has all rows for both training and testing."""

    def create_folds(self, repeat: int) -> list[TableFold]:
        rows = np.arange(len(self.table.frame))
        (fold,) = create_folds(self.table, self.settings, repeat, Partition(rows, rows, rows))
        # A single input of 1, 2, 3 and so on is a curve's axis, not a row number.
        is_axis = len(self.table.features) == 1
        return [replace(fold, warnings=[]) if is_axis else fold]

    def run(self, repeat: int, context: SearchContext) -> TaskResult:
        if context.hooks.fitness and not self.settings.engine.is_parametric:  # type: ignore[union-attr]
            # A user's fitness needs held-out rows.
            return TableTask(self.settings, self.table).run(repeat, context)
        return super().run(repeat, context)

    def _get_test_fraction(self) -> None:
        return None

    def _filter_leaks(self, findings: list[LeakFinding]) -> list[LeakFinding]:
        """Omit the `drop` and `time` findings of a curve, whose inputs determine the target."""
        is_curve = len(self.table.features) <= MAX_CURVE_COLUMNS
        return [
            finding for finding in findings if not (is_curve and finding.key in ("drop", "time"))
        ]

    def _fit_baselines(self, fold: TableFold, schema: Schema) -> dict[str, Prediction]:
        rows = fold.partition.labeled
        partitions = (Partition(rows, np.delete(rows, row), rows[[row]]) for row in rows)
        parts = [predict_baselines(replace(fold, partition=part), schema) for part in partitions]
        return {name: Prediction.from_parts([part[name] for part in parts]) for name in parts[0]}

    def _train_fold(
        self, fold: TableFold, context: SearchContext, repeat: int, index: int, *, is_saved: bool
    ) -> TableTraining:
        seconds = SCORING_SECONDS + SCORING_SECONDS_PER_ROW * len(fold.partition.test)
        context = replace(context, budget=context.budget.reserve_seconds(seconds))
        return super()._train_fold(fold, context, repeat, index, is_saved=is_saved)

    def _get_refit_indices(self, fold: TableFold) -> np.ndarray:
        return np.empty(0, int)

    @property
    def should_refit(self) -> bool:
        return False

    def _test_fold(
        self,
        fold: TableFold,
        training: TableTraining,
        baselines: dict[str, Prediction],
        context: SearchContext,
    ) -> tuple[FoldResult, ModelPredictions]:
        """The scores get the leave-one-out predictions, and the insights the model's own."""
        result, fitted = super()._test_fold(fold, training, baselines, context)
        assert isinstance(training.trainer, LawTrainer)
        model = training.model
        with limit_native_threads():
            left_out = training.trainer.cross_validate(model.get_tree(), model.level)
        assert model.intervals and left_out.lower is not None and left_out.upper is not None
        point = left_out.point
        half_widths = np.array([point - left_out.lower, left_out.upper - point])
        left_out = Prediction(point, None, *model.intervals.compute_bounds(point, half_widths))
        return replace(result, predictions=result.predictions | {"tree": left_out}), fitted

    def _summarize_refit(self, training: TableTraining, *_: object) -> RefitSummary:
        return RefitSummary(status="leave_one_out", training_row_count=len(training.dataset.frame))

    def _describe_split(self, folds: list[TableFold]) -> list[str]:
        rows = format_count(len(self.table.frame), "row")
        text = f"All {rows} train the formula, and it is scored by leave-one-out cross-validation."
        return [*folds[0].partition.notes, text]
