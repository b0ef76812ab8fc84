"""The interface of a learner family.

A family is a subclass of `Learner`, listed in `registry.py`. Its module imports SciPy, scikit-learn
and the like lazily, so that a saved model predicts without them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from importlib.util import find_spec
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from annotated_types import Ge, Gt, Le
lazy from pydantic import TypeAdapter, ValidationError

from evorun.data.schema.text_packing import TextSpan
from evorun.errors import InputError, Key
from evorun.formatting import suggest_option
from evorun.learners.binning import SharedRows
from evorun.losses import Loss
from evorun.models.ensemble import Predictor
from evorun.models.pipeline import FittedModel
lazy from evorun.data.schema.feature_schema import Schema
lazy from evorun.models.trainer_protocol import Dataset

Positive = Annotated[float, Gt(0)]
NonNegative = Annotated[float, Ge(0)]
Proportion = Annotated[float, Gt(0), Le(1)]
Count = Annotated[int, Ge(1)]
WeightsKind = Literal["text", "table", "forecast"]

EDGES_SETTING = "learns_from"  # lists a member's predecessors
TARGET_SETTING = "target"  # selects a transform of a numeric target
DISTANCE_STYLES = ["standard", "range", "rank", "whiten", "relevance", "metric"]  # of `prepare`

# Runs EDGE on a data set, with some of the engine's settings, a seed and a budget in seconds.
type GraphSearch = Callable[[Dataset, Schema, dict[str, Any], int, float | None], Predictor]

MIN_EARLY_STOPPING_ROWS = 20  # with fewer, a 10% validation set is too noisy
# Above this column count, if it also exceeds the row count, solvers work in the row space.
WIDE_COLUMNS = 1000


class ValidationSet(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    weight: np.ndarray | None = None


@dataclass(frozen=True)
class TrainingSet:
    x: np.ndarray
    y: np.ndarray  # class indices with none absent, or standardized numbers
    loss: Loss
    weight: np.ndarray | None = None  # with mean 1
    seed: int = 0
    categorical_indices: list[int] = field(default_factory=list)
    splits_rare_levels: bool = False
    level_counts: list[int] = field(default_factory=list)  # with `texts`, for `accepts_sparse`
    texts: list[TextSpan] = field(default_factory=list)
    validation: ValidationSet | None = None  # for early stopping
    graph_search: GraphSearch | None = None  # for the `edge` family
    directions: np.ndarray | None = None  # per column, for `supports_monotone`; see `monotone.py`
    shared_rows: SharedRows | None = None  # `x` as rows of a table; only with `validation`
    previous_model: FittedModel | None = None  # a fit on the same rows, which boosting continues

    @property
    def targets(self) -> np.ndarray:
        return self.loss.encode_targets(self.y)

    def get_sample_weight(self) -> np.ndarray:
        return np.ones(len(self.y)) if self.weight is None else self.weight

    def with_validation(self) -> TrainingSet:
        """Return a copy with 10% of the rows held out, unless `validation` is already set."""
        if self.validation is not None or len(self.y) < MIN_EARLY_STOPPING_ROWS:
            return self
        mask = np.random.default_rng(self.seed).permutation(len(self.y)) % 10 == 0
        (x, y, weight), validation = (
            (self.x[rows], self.y[rows], None if self.weight is None else self.weight[rows])
            for rows in (~mask, mask)
        )
        return replace(self, x=x, y=y, weight=weight, validation=ValidationSet(*validation))


class ProblemSize(NamedTuple):
    row_count: int
    column_count: int  # after preprocessing
    output_count: int  # the class count, but 1 for binary classification and regression
    is_regression: bool = False
    fits_quantile: bool = False  # the loss has a `target_quantile`

    @property
    def cell_count(self) -> int:
        return self.row_count * self.column_count

    @property
    def rank(self) -> int:
        """The order of the square matrices that a linear solver factorizes."""
        return self.row_count if is_wide(self.row_count, self.column_count) else self.column_count


def is_wide(row_count: int, column_count: int) -> bool:
    return column_count > max(row_count, WIDE_COLUMNS)


class OptionalDependency(NamedTuple):
    module: str  # a top-level module, which the family imports lazily
    extra: str  # evorun's extra that installs it

    def require(self, key: Key = ()) -> None:
        """Raise InputError unless `module` is installed. It is not imported."""
        if find_spec(self.module) is None:
            message = f"{self.module!r} is not installed. Run: pip install 'evorun[{self.extra}]'"
            raise InputError(message, key, code="missing_extra")


@dataclass(frozen=True)
class Learner(ABC):
    """A family is a subclass, and its hyperparameters are the fields.

    Costs are formulas, not timings, so that a run without a budget does not depend on the clock.
    Each is the sum of `count_work` times rates, which `benchmarks/fit_costs.py` measures.
    """

    name: ClassVar[str]
    saved_classes: ClassVar[dict[str, type]] = {}  # the classes that `fit` returns, by saved tag
    default_preprocessing: ClassVar[str] = "standard"  # the default of the setting `prepare`

    # Capabilities.
    dependency: ClassVar[OptionalDependency | None] = None
    weights_kind: ClassVar[WeightsKind | None] = None  # it needs these from `engine.pretrained`
    input_kind: ClassVar[Literal["table", "windows"]] = "table"  # "windows": for forecasts only
    supports_regression: ClassVar[bool] = True
    supports_log_link: ClassVar[bool] = False  # every family fits means and quantiles
    supports_monotone: ClassVar[bool] = False  # its model obeys `TrainingSet.directions`
    accepts_sparse: ClassVar[bool] = False  # it reads all category levels and packed texts itself
    is_low_capacity: ClassVar[bool] = False  # about one parameter per column
    is_bagged: ClassVar[bool] = False  # its fold models are averaged instead of refitted
    max_rows: ClassVar[int | None] = None  # larger training sets are subsampled
    # Target values per column from which its leave-one-out predictions are unbiased enough.
    min_leave_one_out_ratio: ClassVar[float] = 0

    # Preset `auto` mutates `default_settings` within `search_space`, once the family or its
    # `related_families` have enough trust. With an empty space, it is used only if a spec names it.
    search_space: ClassVar[dict[str, list[Any]]] = {}
    default_settings: ClassVar[dict[str, Any]] = {}
    related_families: ClassVar[tuple[str, ...]] = ()
    refinement_steps: ClassVar[dict[str, int]] = {}  # index steps to a slower, often better fit

    # Costs per unit of `count_work`, on one core. The unit "call" is the fixed cost.
    fit_rates: ClassVar[dict[str, float]]  # seconds
    predict_rates: ClassVar[dict[str, float]]  # microseconds per row of a batch
    quantile_cost_factor: ClassVar[float] = 1.0  # a quantile fit's cost over a mean fit's

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        return cls(**settings)

    @classmethod
    def validate_setting(cls, setting: str, value: Any, loss: Loss) -> str | None:
        """Return the error message, to follow the family's name, if `value` is invalid."""
        annotations: dict[str, Any] = {f.name: f.type for f in fields(cls) if not f.kw_only}
        if setting not in annotations:
            return f"has no setting {setting!r}. {suggest_option(setting, annotations)}"
        try:
            TypeAdapter(annotations[setting]).validate_python(value, strict=True)
        except ValidationError as error:
            return f"cannot take {setting}: {value!r}. {error.errors()[0]['msg']}."
        return None

    @abstractmethod
    def fit(self, train: TrainingSet) -> FittedModel: ...

    def supports_leave_one_out(self, loss: Loss, *, weighted: bool) -> bool:
        """Return True if `fit_leave_one_out` can also predict each row without that row."""
        return False

    def fit_leave_one_out(self, train: TrainingSet) -> tuple[FittedModel, np.ndarray]:
        raise NotImplementedError

    def count_work(self, size: ProblemSize) -> dict[str, float]:
        """Return the count of each unit of work. Override it to add units to these."""
        rows, columns, cells = size.row_count, size.column_count, size.cell_count
        pairwise = {"pairs": rows**2, "pair_columns": rows * cells}
        return {"call": 1, "rows": rows, "columns": columns, "cells": cells, **pairwise}

    def estimate_fit_cost(self, size: ProblemSize) -> float:
        factor = self.quantile_cost_factor if size.fits_quantile else 1
        return factor * compute_cost(self.count_work(size), self.fit_rates)

    def estimate_predict_cost(self, size: ProblemSize) -> float:
        return compute_cost(self.count_work(size), self.predict_rates)


def compute_cost(work: Mapping[str, float], rates: Mapping[str, float]) -> float:
    return sum(rate * work[unit] for unit, rate in rates.items())
