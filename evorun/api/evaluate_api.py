"""`evorun.evaluate`."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from evorun.data.readers.frames import as_frame
from evorun.data.schema.diagnostics import Diagnostics
from evorun.errors import InputError
from evorun.experiment.model_evaluation import Evaluation, evaluate_model
from evorun.experiment.scored_rows import SavedModel
from evorun.models.base_model import Model
from evorun.models.pandas_lock import hold_pandas_lock
from evorun.storage.model_io import load


def evaluate(
    model: Model | str | os.PathLike[str],
    rows: Any,
    by: str | None = None,
    *,
    against: Model | str | os.PathLike[str] | None = None,
    issued: Any = None,
    allow: Iterable[str] = (),
) -> Evaluation:
    """Score a model on new rows and detect drifted columns, as `evorun evaluate` does.

    Parameters
    ----------
    model : path or Model
        A model, or a run directory, which also provides the test scores, weights and groups.
    rows : DataFrame
        A pandas, polars or Arrow table, with or without the target column.
    by : str, optional
        Also score each segment of this column.
    against : path or Model, optional
        Another model of the same target, to compare with on the same rows.
    issued : DataFrame, optional
        An earlier result of `forecast`, to score in place of new forecasts.
    allow : list of str
        Modules whose estimators the saved model may contain.
    """
    allowed = [allow] if isinstance(allow, str) else list(allow)

    def open_model(source: Model | str | os.PathLike[str], name: str) -> SavedModel:
        if isinstance(source, Model):
            return SavedModel(source, name)
        if not isinstance(source, str | os.PathLike):
            message = f"`{name}` must be a path or a Model, got {type(source).__name__}"
            raise InputError(
                f"{message}. For an estimator, pass its `model_`", code="invalid_value"
            )
        return SavedModel.from_path(load(source, allowed), Path(source))

    saved = open_model(model, "model")
    other = None if against is None else open_model(against, "against")
    with hold_pandas_lock():
        if issued is not None:
            saved = saved.with_issued(as_frame(issued))
        return evaluate_model(saved, [as_frame(rows)], Diagnostics(), by=by, against=other)
