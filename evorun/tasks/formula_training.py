"""Chooses the tree engine's trainer, and reads the keys that describe measurements."""

import numpy as np
import pandas as pd

from evorun.data.data_settings import DataSettings
from evorun.data.schema.feature_schema import Schema
from evorun.errors import InputError
from evorun.formatting import suggest_option
from evorun.losses import SquaredError
from evorun.models.trainer_protocol import Dataset
from evorun.runtime.search_context import SearchContext
from evorun.tasks.task_settings import EngineSettings, TaskSettings
lazy from evorun.search.trees.column_units import ColumnUnits
lazy from evorun.search.trees.law_trainer import LawTrainer
lazy from evorun.search.trees.tree_trainer import TreeTrainer

SIGMA_RANGE = (1e-100, 1e100)  # keeps a weight of 1 / sigma ** 2 finite


def fits_all_rows(dataset: Dataset, engine: EngineSettings) -> bool:
    """Return whether the formula is selected by likelihood on all rows, without validation."""
    if engine.kind != "tree" or not engine.fits_all_rows(*dataset.frame.shape):
        return False
    if engine.is_parametric and dataset.is_recursive:
        message = "`template` and `noise` apply to a table, not to a series"
        raise InputError(message, ("engine",), code="unused_key")
    is_plain = dataset.target_data.loss == SquaredError() and not dataset.exposure
    if engine.is_parametric and not is_plain:
        message = "`template` and `noise` require a numeric target and the metric rmse, mse or r2"
        if dataset.exposure:
            message = "`template` and `noise` cannot be combined with `data.exposure`. Use that "
            message += "column in the template instead"
        raise InputError(message, ("engine",), code="not_least_squares")
    is_unsplit = dataset.splitter.is_independent and not dataset.validation_size
    return is_plain and (is_unsplit or engine.is_parametric)


def create_tree_trainer(
    dataset: Dataset,
    schema: Schema,
    settings: TaskSettings,
    context: SearchContext,
    *,
    target_name: str,
    seed: int,
    replay_index: int,
) -> TreeTrainer:
    engine, data = settings.engine, settings.data
    assert engine.kind == "tree"
    # A user's fitness scores validation rows.
    is_law = fits_all_rows(dataset, engine) and (engine.is_parametric or not context.hooks.fitness)
    with context.budget.charge_startup():
        trainer_class = LawTrainer if is_law else TreeTrainer
        units = ColumnUnits.from_texts(data.units, target_name) if data.units else None
    options = {"target_name": target_name, "has_sigma": bool(data.sigma), "units": units}
    return trainer_class(dataset, schema, engine, seed, replay_index, **options)  # type: ignore[arg-type]


def compute_row_weights(
    frame: pd.DataFrame, data: DataSettings, weight: np.ndarray | None
) -> np.ndarray | None:
    """Return 1 / sigma ** 2 if `data.sigma` is set, and else `weight`."""
    if not data.sigma:
        return weight
    key = ("data", "sigma")
    if weight is not None:
        message = "`sigma` sets the weights to 1 / sigma^2, so it cannot be combined with others"
        raise InputError(message, key, code="conflicting_roles")
    return invert_sigma(frame[data.sigma].to_numpy(float), data.sigma)


def invert_sigma(sigma: np.ndarray, name: str) -> np.ndarray:
    """Return 1 / sigma ** 2, for the values of the column `name`."""
    if (is_invalid := ~((SIGMA_RANGE[0] < sigma) & (sigma < SIGMA_RANGE[1]))).any():
        message = f"{name!r} must be positive in every row with a target, got "
        raise InputError(
            f"{message}{sigma[is_invalid][0]:g}", ("data", "sigma"), code="invalid_sigma"
        )
    return sigma**-2


def check_unit_names(data: DataSettings, names: list[str]) -> None:
    """Raise InputError unless each key of `data.units` is in `names`, with a valid unit."""
    for name in data.units:
        if name not in names:
            message = f"no column is named {name!r}. {suggest_option(name, names)}"
            raise InputError(message, ("data", "units", name), code="missing_column")
    if data.units:
        ColumnUnits.from_texts(data.units, "")
