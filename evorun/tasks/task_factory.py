"""Selects the task class for a spec and its table."""

from collections.abc import Iterable

from evorun.errors import InputError
from evorun.tasks.base_task import Task
from evorun.tasks.lagged_task import LaggedTask
from evorun.tasks.small_sample_task import SmallSampleTask, is_small_sample
from evorun.tasks.table_loader import Table, check_row_count
from evorun.tasks.table_task import TableTask
from evorun.tasks.task_settings import TaskSettings
lazy from evorun.tasks.forecast_task import ForecastTask


def create_task(settings: TaskSettings, table: Table, allow: Iterable[str] = ()) -> Task:
    """Return the task. `allow` lists the modules from which external estimators may be imported."""
    if is_forecast(settings, table):
        return ForecastTask(settings, table, allow)
    if is_small_sample(settings, table):
        return SmallSampleTask(settings, table, allow)
    check_row_count(len(table.frame))
    return (LaggedTask if table.data.lags else TableTask)(settings, table, allow)


def is_forecast(settings: TaskSettings, table: Table) -> bool:
    """Return True if the task is a `ForecastTask`, and not a table or a table of lags."""
    data, engine = table.data, settings.engine
    if not data.lags:
        return False
    is_supported = engine.task_policy.forecasts and data.task == "regression" and not data.group
    if data.steps and not is_supported:
        raise InputError(
            "`steps` requires a numeric target, preset `auto` and no `group`. Use `horizon`",
            ("data", "steps"),
            code="unsupported_steps",
        )
    # A tree with one `horizon` uses a lag table, which suits chaotic series.
    has_tree_horizon = engine.kind == "tree" and "horizon" in data.model_fields_set
    prefers_lags = data.lags != "auto" or has_tree_horizon
    return is_supported and bool(data.steps or data.series or not prefers_lags)
