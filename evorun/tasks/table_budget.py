"""Estimates the uninterruptible overhead around a table's search, and the minimum time budget.

The estimates depend only on the table's shape, so machine load never causes a rejection.
`benchmarks/shapes.py budgets` compares them with the wall time.
"""

import math
from contextlib import suppress
from dataclasses import dataclass

import pandas as pd

from evorun.data.data_settings import DataSettings
from evorun.data.schema.format_inference import infer_number_format
from evorun.data.schema.target_column import MAX_CLASSES, infer_target
from evorun.data.splits import sample_row_indices
from evorun.errors import InputError
from evorun.formatting import format_count
from evorun.search.trees.tree_settings import estimate_formula_seconds
from evorun.tasks.task_settings import TaskSettings

NEGLIGIBLE_OVERHEAD_SECONDS = 2.0  # a table with less is accepted at any budget
SAFETY_FACTOR = 1.5  # on the estimated overhead, for slower machines and a short search
FIT_FINISHING_FRACTION = 0.4  # of an estimator's overhead: the intervals and the saved profile
INTERVAL_SECONDS_PER_ROW = 2e-5  # to fit the residual scale
MAX_INTERVAL_ROWS = 20_000
SAMPLED_CELL_LIMITS = (200, 100)  # rows and columns from which the amount of text is estimated
SAMPLED_TARGET_COUNT = 2000  # cells that tell a numeric target from classes
MIN_TEXT_LENGTH = 30  # characters; shorter cells are numbers, dates or levels
# After a test row is predicted: scoring it, writing it, and reading it again for the report.
SCORING_SECONDS = 0.12
SCORING_SECONDS_PER_ROW = 6e-6
SCORING_SECONDS_PER_OUTPUT = 2.5e-6


@dataclass(frozen=True)
class OverheadRates:
    """Seconds of overhead per unit of a table's size, on one core of an AMD EPYC."""

    startup: float
    column: float
    row: float
    cell: float
    character: float  # of text
    output: float  # one row's probability of one class


RUN_RATES = OverheadRates(4.0, column=5e-3, row=6e-6, cell=2.5e-7, character=2e-6, output=1.5e-6)
# An estimator reads no file, and has no baselines, test rows or report.
FIT_RATES = OverheadRates(2.5, column=2.2e-3, row=2e-6, cell=5e-8, character=8e-7, output=5e-7)


@dataclass(frozen=True)
class TableShape:
    row_count: int
    column_count: int
    class_count: int  # 0 for a numeric target
    character_count: int = 0  # in text cells

    @staticmethod
    def from_cells(cells: pd.DataFrame, class_count: int) -> TableShape:
        """Measure untyped feature `cells`. A text that repeats is counted once, as it is parsed."""
        row_count, column_count = cells.shape
        row_indices, column_indices = map(
            sample_row_indices, cells.shape, SAMPLED_CELL_LIMITS, strict=True
        )
        sample = cells.iloc[:, column_indices].iloc[row_indices].to_numpy(object).ravel()
        texts = {cell for cell in sample if isinstance(cell, str) and len(cell) >= MIN_TEXT_LENGTH}
        character_count = sum(map(len, texts)) * cells.size // max(1, len(sample))
        return TableShape(row_count, column_count, class_count, character_count)

    def estimate_overhead_seconds(self, rates: OverheadRates, engine_kind: str) -> float:
        seconds = (
            rates.column * self.column_count
            + self.row_count * (rates.row + rates.cell * self.column_count)
            + rates.character * self.character_count
            + rates.output * self.row_count * self.class_count
        )
        if engine_kind == "tree" and self.class_count > 2:
            seconds += estimate_formula_seconds(self.class_count, self.row_count)
        return seconds


def check_budget(
    seconds: float, shape: TableShape, settings: TaskSettings, rates: OverheadRates, parameter: str
) -> None:
    """Raise `budget_too_small` if `seconds`, the value of `parameter`, is below the minimum."""
    overhead = shape.estimate_overhead_seconds(rates, settings.engine.kind)
    if overhead < NEGLIGIBLE_OVERHEAD_SECONDS:
        return
    overhead *= (1 + (settings.split.folds or 1)) / 2  # about half of it recurs in each fold
    minimum = math.ceil(rates.startup + SAFETY_FACTOR * overhead)
    if seconds >= minimum:
        return
    sizes = [format_count(shape.row_count, "row"), format_count(shape.column_count, "column")]
    if shape.class_count > 2:
        sizes.append(f"{shape.class_count:,} classes")
    if shape.character_count:
        sizes.append(f"about {float(f'{shape.character_count:.2g}'):,.0f} characters of text")
    raise InputError(
        f"{parameter}={float(seconds):g} is too small for this table ({', '.join(sizes)}): "
        f"the work before and after the search would overrun it. The minimum is {minimum} s",
        ("budget", "seconds"),
        code="budget_too_small",
    )


def check_run_budget(
    seconds: float | None, settings: TaskSettings, data: DataSettings, cells: pd.DataFrame
) -> None:
    """Check a run's budget on the `cells` of its file, before the slow typing of its columns."""
    if seconds is None or settings.engine.work or data.lags or data.target not in cells:
        return
    features = cells.drop(columns=[data.target, *data.ignored_columns], errors="ignore")
    shape = TableShape.from_cells(features, _count_classes(cells[data.target], data))
    check_budget(seconds, shape, settings, RUN_RATES, "budget.seconds")


def check_fit_budget(
    seconds: float | None, settings: TaskSettings, cells: pd.DataFrame, class_count: int
) -> float:
    """Check an estimator's `time_budget`, and return the seconds to reserve after its search."""
    if seconds is None:
        return 0.0
    shape = TableShape.from_cells(cells, class_count)
    check_budget(seconds, shape, settings, FIT_RATES, "time_budget")
    # A tree's search reserves for its own formulas.
    finishing = FIT_FINISHING_FRACTION * shape.estimate_overhead_seconds(FIT_RATES, "edge")
    interval_rows = 0 if class_count else min(len(cells), MAX_INTERVAL_ROWS)
    return finishing + INTERVAL_SECONDS_PER_ROW * interval_rows


def estimate_scoring_seconds(test_row_count: int, output_count: int) -> float:
    per_row = SCORING_SECONDS_PER_ROW + SCORING_SECONDS_PER_OUTPUT * output_count
    return SCORING_SECONDS + per_row * test_row_count


def _count_classes(values: pd.Series, data: DataSettings) -> int:
    if data.bins:
        return data.bins if isinstance(data.bins, int) else len(data.bins) - 1
    sample = values.iloc[sample_row_indices(len(values), SAMPLED_TARGET_COUNT)]
    with suppress(InputError):  # `read_table` reports it, with the table's own conventions
        is_numeric = data.task == "regression" or infer_number_format(sample, data.decimal, [])
        if data.task != "classification" and is_numeric:
            target = infer_target(sample, data.task, data.decimal, [], missing=data.missing)[0]
            return len(target.classes)
        if (class_count := values.nunique()) <= MAX_CLASSES:
            return class_count
    return 0
