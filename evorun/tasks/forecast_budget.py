"""Cost estimates for the uninterruptible parts of a forecast run, and its minimum budget.

They depend only on the data's shape, and are seconds on one core of an AMD EPYC.
"""

import math
from dataclasses import dataclass

import pandas as pd

from evorun.data.data_settings import DataSettings
from evorun.errors import InputError
from evorun.models.forecast.sampling import HIERARCHY_PATH_RANGE
from evorun.search.forecast.layout_selection import MIN_WINDOW_LENGTH
from evorun.tasks.backtest import (
    MAX_BACKTEST_SERIES,
    MAX_HIERARCHY_TIMES,
    MAX_ORIGINS,
    MIN_ORIGINS,
    count_hierarchy_times,
)
from evorun.tasks.hierarchy_backtest import BACKTEST_PATH_CELLS, MAX_VALIDATION_ORIGINS
from evorun.tasks.table_budget import NEGLIGIBLE_OVERHEAD_SECONDS, RUN_RATES, SAFETY_FACTOR
from evorun.tasks.task_settings import TaskSettings

READING_SECONDS_PER_ROW = 3e-6
ORIGIN_SECONDS = 1.5e-4  # to forecast from one origin with a graph and both baselines, plus:
ORIGIN_SECONDS_PER_PAST_STEP = 1.5e-6
ORIGIN_SECONDS_PER_STEP = 1.5e-5  # with scoring and writing that step
PATH_CELL_SECONDS = 1e-7  # to draw one step of one sample path
SAVING_SECONDS_PER_ROW = 1e-6  # the charts' lines and the stored history
SAVING_SECONDS_PER_ORIGIN = 1e-4  # the report's tables
DEFAULT_STEP_COUNT = 14  # assumed until the frequency is known


@dataclass(frozen=True)
class PanelShape:
    row_count: int
    series_count: int
    step_count: int
    has_hierarchy: bool = False

    @property
    def origin_count(self) -> int:
        """About how many origins the test backtest has."""
        if self.has_hierarchy:
            tested_count = min(self.series_count, MAX_BACKTEST_SERIES)
            return tested_count * count_hierarchy_times(self.series_count, self.step_count)
        tested_count = MIN_ORIGINS * min(self.series_count, MAX_BACKTEST_SERIES)
        return max(tested_count, min(MAX_ORIGINS, self.row_count // 5))

    def estimate_backtest_seconds(self) -> float:
        length = self.row_count / self.series_count
        step_count, origin_count = min(self.step_count, length / 3), self.origin_count
        origin_seconds = (
            ORIGIN_SECONDS
            + ORIGIN_SECONDS_PER_PAST_STEP * min(length, MIN_WINDOW_LENGTH)
            + ORIGIN_SECONDS_PER_STEP * step_count
        )
        if not self.has_hierarchy:
            return origin_count * origin_seconds
        validation_count = min(MAX_VALIDATION_ORIGINS, MAX_HIERARCHY_TIMES * self.series_count)
        path_cells = max(BACKTEST_PATH_CELLS, origin_count * step_count * HIERARCHY_PATH_RANGE[0])
        return (origin_count + validation_count) * origin_seconds + PATH_CELL_SECONDS * path_cells

    def estimate_saving_seconds(self) -> float:
        return (
            SAVING_SECONDS_PER_ROW * self.row_count + SAVING_SECONDS_PER_ORIGIN * self.origin_count
        )


def check_forecast_budget(
    seconds: float | None, settings: TaskSettings, data: DataSettings, cells: pd.DataFrame
) -> None:
    """Raise `budget_too_small` if `seconds` cannot cover a forecast of the series in `cells`."""
    key_cells = cells.filter(items=data.series_columns)
    is_panel = settings.engine.task_policy.forecasts and not data.bins and not key_cells.empty
    if seconds is None or settings.engine.work or not is_panel:
        return
    series_count = int((~key_cells.duplicated()).sum())
    shape = PanelShape(
        len(cells), series_count, data.steps or DEFAULT_STEP_COUNT, bool(data.hierarchy)
    )
    overhead = (
        READING_SECONDS_PER_ROW * shape.row_count
        + shape.estimate_backtest_seconds()
        + shape.estimate_saving_seconds()
    )
    minimum = math.ceil(RUN_RATES.startup + SAFETY_FACTOR * overhead)
    if overhead >= NEGLIGIBLE_OVERHEAD_SECONDS and seconds < minimum:
        raise InputError(
            f"budget.seconds={float(seconds):g} cannot cover reading and backtesting "
            f"{series_count:,} series ({shape.row_count:,} rows). The minimum is {minimum} s",
            ("budget", "seconds"),
            code="budget_too_small",
        )
