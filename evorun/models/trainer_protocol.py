"""The interface between a task and an engine: `Dataset` in, `TrainingResult` out."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol

import numpy as np
import pandas as pd

from evorun.data.schema.column_formats import ColumnFormat
from evorun.data.schema.feature_schema import Schema
from evorun.data.splits import Splitter
from evorun.metrics import TargetData
from evorun.models.decision_policy import DecisionPolicy
from evorun.models.ensemble import Predictor
from evorun.models.exposure import ExposureData
from evorun.models.intervals import Intervals
from evorun.runtime.lineage import Lineage
from evorun.runtime.search_context import Record, SearchContext


@dataclass(frozen=True)
class Dataset:
    frame: pd.DataFrame  # typed features
    formats: dict[str, ColumnFormat]
    target_data: TargetData
    splitter: Splitter
    metric: str
    validation_size: float | None = None  # a fraction or a row count
    image: list[int] | None = None
    model_seed: int | None = None  # for the members, where repeats share them
    raw_rows: Any = None  # these three serve estimator objects in the Reservoir
    class_labels: np.ndarray | None = None
    estimator_instances: dict[str, Any] | None = None
    refit_row_count: int = 0  # of the refit, which shares the budget
    is_recursive: bool = False  # predictions are fed back as features
    decision_policy: DecisionPolicy = field(default_factory=DecisionPolicy)
    x: np.ndarray | None = None  # in a nested search: encoded features, in place of `frame`
    directions: dict[str, int] = field(default_factory=dict)  # see `Column.direction`
    exposure: ExposureData | None = None  # if set, `target_data` holds the rates

    def encode_features(
        self, schema: Schema, rows: np.ndarray | slice = slice(None), order: Literal["C", "F"] = "F"
    ) -> np.ndarray:
        if self.x is None:
            return schema.encode(self.frame.iloc[rows], order=order)
        return np.asarray(self.x[rows], np.float32 if schema.is_float32 else float, order)

    def select_rows(self, row_indices: np.ndarray) -> Dataset:
        return replace(
            self,
            frame=self.frame.iloc[row_indices],
            target_data=self.target_data.select_rows(row_indices),
            splitter=self.splitter.select_rows(row_indices),
            exposure=self.exposure and self.exposure.select_rows(row_indices),
        )


@dataclass(frozen=True)
class PredictorOutputs:
    """The output of a predictor and of its members."""

    combined: np.ndarray
    members: list[np.ndarray] = field(default_factory=list)
    best_single: np.ndarray | None = None  # of the member with the best validation loss


@dataclass(frozen=True)
class TrainingResult:
    predictor: Predictor
    decision: np.ndarray | None  # class weights tuned for a label metric
    validation_indices: np.ndarray
    out_of_fold: np.ndarray  # the output for `validation_indices`
    history: list[Record]
    replay_log: Any
    failures: list[Record] = field(default_factory=list)
    shortfall: bool = False  # the budget allowed no search
    is_fitted_on_all_rows: bool = True
    best_single_decision: np.ndarray | None = None
    lineage: Lineage = field(default_factory=Lineage)
    intervals: Intervals | None = None  # from the engine's own noise model, in place of conformal
    leaderboard: list[Record] = field(default_factory=list)

    def predict_outputs(self, x: np.ndarray) -> PredictorOutputs:
        return PredictorOutputs(self.predictor.predict(x))


class Trainer(Protocol):
    def train(self, context: SearchContext) -> TrainingResult: ...

    def refit(
        self, result: TrainingResult, dataset: Dataset, schema: Schema, context: SearchContext
    ) -> tuple[Predictor | None, Any]:
        """Return the predictor refitted on `dataset` (None on a timeout) and a new replay log."""
