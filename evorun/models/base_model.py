"""`Model`, the interface returned by `evorun.load`, `Run.model` and an estimator's `model_`."""

import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from inspect import currentframe
from traceback import walk_stack
from typing import TYPE_CHECKING, Any, ClassVar, Self, overload

import numpy as np
import pandas as pd

from evorun.data.readers.frames import as_frame
from evorun.data.readers.header_layout import Header
from evorun.data.schema.column_formats import override_formats
from evorun.data.schema.diagnostics import Diagnostics
from evorun.data.schema.drift import ColumnShift
from evorun.errors import DataNotice, InputError
from evorun.formatting import format_list
from evorun.models.expression.formulas import FormulaFormatter
from evorun.models.expression.parameters import build_parameter_frame
from evorun.models.forecast_options import NO_OPTIONS, ForecastOptions
from evorun.models.pandas_lock import hold_pandas_lock
from evorun.models.prediction import Prediction
from evorun.models.reasons import select_reasons, validate_reason_count

if TYPE_CHECKING:
    from evorun.models.table_model import TableModel

INTEGER_LABEL = r"0|-?[1-9][0-9]{0,17}"
FLOAT_LABEL = r"-?(0|[1-9][0-9]{0,14})(\.0|\.[0-9]*[1-9])?"  # not a code such as 007 or 1.10
SERIES_EXPLANATION_ERROR = (
    "a series model has no Shapley values, and one on a table of lags has no components. "
    "See the feature importance in the run's report"
)
NOT_A_SERIES_ERROR = "this is a table model. To forecast, set `data.time` and `data.steps`"


class Model(ABC):
    """A fitted model. A method that does not apply to it raises `InputError`.

    `rows` is a pandas or polars frame, an Arrow table, a dict of columns, one record or a list of
    records, all read by column name; or an array, read in training order. Models are thread-safe.
    """

    needs_history: ClassVar[bool] = False  # a prediction reads earlier rows

    @property
    @abstractmethod
    def labels(self) -> list[str]:
        """The class labels as written in the training data. Empty for regression."""

    @property
    @abstractmethod
    def target_name(self) -> str: ...

    @property
    @abstractmethod
    def file_header(self) -> Header:
        """The training file's header layout, used to read new files."""

    @property
    def array_columns(self) -> list[str] | None:
        """The column names of an array input, or None if arrays are not supported."""
        return None

    @property
    def table_model(self) -> TableModel | None:
        """This model, or the one that it applies to lags. None for the forecast engine."""
        return None

    def mark_training_rows(self, frame: pd.DataFrame) -> np.ndarray | None:
        """Return, per row of unparsed cells, 1 if training saw it, 0 if not, or NaN if unknown."""
        return None

    def mark_masked_rows(self, frame: pd.DataFrame) -> np.ndarray:
        """Return, per row of unparsed cells, whether `data.mask` excludes it from scores."""
        return np.zeros(len(frame), bool)

    @abstractmethod
    def predict_cells(
        self,
        frame: pd.DataFrame,
        diagnostics: Diagnostics,
        level: float | None = None,
        raw_rows: Any = None,
    ) -> Prediction:
        """Predict a frame of unparsed cells. `raw_rows` is the caller's original input."""

    @abstractmethod
    def formula(self) -> str:
        """Return the formulas in the original column names and units, one per line."""

    def get_parameters(self) -> pd.DataFrame:
        """Return the `value` and `standard_error` of a formula's constants, indexed by name.

        `attrs["formula"]` is the formula in those names. `data.units` adds the column `unit`, and
        `data.sigma` adds `attrs["reduced_chi_squared"]`.
        """
        if self.table_model is None:
            message = "a forecast model has no fitted constants of a formula"
            raise InputError(message, code="no_formula")
        return build_parameter_frame(self.get_formulas())

    @abstractmethod
    def get_formulas(self) -> FormulaFormatter:
        """Return the formatter of the trees of `table_model`, which must not be None."""

    @abstractmethod
    def get_legend(self) -> list[str]:
        """Return definitions of the uncommon functions in `formula()`."""

    @cached_property
    def classes_(self) -> np.ndarray:
        """`labels` as an array: of booleans, integers or floats if all parse as such."""
        return parse_labels(self.labels)

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        # Stops `dataclass` from generating a __repr__ that prints every field.
        cls.__repr__ = Model.__repr__  # type: ignore[method-assign]

    def __repr__(self) -> str:
        """Summarize the model in a few lines, without any cell value or class label."""
        target = f"{len(self.labels)} classes" if self.labels else "numbers"
        lines = [f"target: {self.target_name[:60]!r} ({target})", *self._describe_fields()]
        return "\n  ".join([type(self).__name__, *lines])

    def _describe_fields(self) -> list[str]:
        names = [name for name in self.file_header.names if name != self.target_name]
        return [f"columns: {format_list(names) or 'none'}"]

    def with_formats(self, date_format: str | None = None, decimal: str | None = None) -> Self:
        """Return a copy that parses new rows with `date_format` and the decimal mark `decimal`."""
        return override_formats(self, date_format=date_format, decimal=decimal)

    @overload
    def predict(self, rows: Any, *, reasons: None = None) -> np.ndarray: ...

    @overload
    def predict(self, rows: Any, *, reasons: int) -> pd.DataFrame: ...

    def predict(self, rows: Any, *, reasons: int | None = None) -> np.ndarray | pd.DataFrame:
        """Return a class label or a number per row.

        With `reasons`, return a frame of `prediction` and each row's `reasons` largest
        contributions: `reason_1`, `contribution_1` and so on.
        """
        if reasons is not None:
            with collect_notices() as diagnostics:
                frame = as_frame(rows, self.array_columns)
                table = pd.concat(self.iter_reasons(frame, diagnostics, reasons))
                return self._cast_predictions(table)
        point = self._predict_rows(rows).point
        if not self.labels:
            return point
        classes = self.classes_ if (point >= 0).all() else np.array([*self.classes_, None])
        return classes[point]

    def predict_proba(self, rows: Any) -> np.ndarray:
        """Return probabilities of shape (row_count, class_count), in the order of `classes_`."""
        if (probabilities := self._predict_rows(rows).probabilities) is None:
            raise InputError("predict_proba requires a classifier", code="not_a_classifier")
        return probabilities

    def predict_interval(self, rows: Any, level: float | None = None) -> np.ndarray:
        """Return (lower, upper) bounds, shape (row_count, 2). `level` defaults to the run's."""
        if self.labels:
            raise InputError("predict_interval requires a regressor", code="not_a_regressor")
        return self._predict_rows(rows, level).get_bounds()

    def explain(
        self,
        rows: Any = None,
        *,
        words: bool = False,
        background: Any = None,
        steps: int | None = None,
        history: Any = None,
        future: Any = None,
    ) -> pd.DataFrame:
        """Return `prediction`, `base` and each column's Shapley value, per row.

        `base` and the Shapley values sum to the prediction; for classes, to the probability of the
        positive class (binary) or of the predicted class. `words` adds a column `<name> words` per
        text column. `background` replaces the training rows as the reference distribution.

        A forecaster gives its level, trend, seasons, holidays and columns instead. Without `rows`,
        it explains the forecast of `steps`, `history` and `future`.
        """
        check_explanation_arguments(rows is not None, steps, history, future)
        with collect_notices() as diagnostics:
            if rows is None:
                history, future = (x if x is None else as_frame(x) for x in (history, future))
                return self.explain_forecast_cells(steps, history, future, diagnostics)
            model = self
            if background is not None:
                model = self.with_background(as_frame(background, self.array_columns), diagnostics)
            frame = as_frame(rows, self.array_columns)
            table = pd.concat(model.explain_cells(frame, diagnostics, words=words))
            return self._cast_predictions(table)

    def explain_cells(
        self, frame: pd.DataFrame, diagnostics: Diagnostics, *, words: bool = False
    ) -> Iterator[pd.DataFrame]:
        """Yield the table of `explain` in batches, for a frame of unparsed cells."""
        raise InputError(SERIES_EXPLANATION_ERROR, code="not_explainable")

    def explain_forecast_cells(
        self,
        steps: int | None,
        history: pd.DataFrame | None,
        future: pd.DataFrame | None,
        diagnostics: Diagnostics,
    ) -> pd.DataFrame:
        """Return the table of `explain` for a forecast, from frames of unparsed cells."""
        message = "explain requires `rows`, or a file of them, for a table model"
        raise InputError(message, code="not_a_series_model")

    def iter_reasons(
        self, frame: pd.DataFrame, diagnostics: Diagnostics, count: int
    ) -> Iterator[pd.DataFrame]:
        """Yield `prediction` and the `count` largest contributions, for unparsed cells."""
        validate_reason_count(count)
        for table in self.explain_cells(frame, diagnostics):
            yield pd.concat([table.iloc[:, :1], select_reasons(table.iloc[:, 2:], count)], axis=1)

    def with_background(self, frame: pd.DataFrame, diagnostics: Diagnostics) -> Model:
        """Return a copy whose Shapley background is sampled from `frame`."""
        raise InputError(SERIES_EXPLANATION_ERROR, code="not_explainable")

    @abstractmethod
    def read_labels(self, values: pd.Series, diagnostics: Diagnostics) -> np.ndarray:
        """Parse a column of new target values, as `TargetColumn.parse_labels` does."""

    def detect_drift(self, diagnostics: Diagnostics) -> list[ColumnShift] | None:
        """Return the drifted columns among the rows recorded in `diagnostics`."""
        return None

    def forecast(
        self,
        steps: int | None = None,
        history: Any = None,
        future: Any = None,
        level: float | None = None,
        *,
        quantiles: Sequence[float] | None = None,
        sum: bool = False,
        paths: int | None = None,
    ) -> pd.DataFrame:
        """Return the next `steps` values per series: `time`, `prediction`, `lower` and `upper`.

        `quantiles` adds columns such as `q0.95`, and `paths` that many sample paths. `sum` gives
        one row per series, of the total over the steps.
        """
        options = ForecastOptions.from_arguments(quantiles, sum, paths)
        with collect_notices() as diagnostics:
            history = None if history is None else as_frame(history)
            future = None if future is None else as_frame(future)
            table = self.forecast_cells(steps, history, future, diagnostics, level, options)
            return self._cast_predictions(table)

    def forecast_cells(
        self,
        steps: int | None,
        history: pd.DataFrame | None,
        future: pd.DataFrame | None,
        diagnostics: Diagnostics,
        level: float | None = None,
        options: ForecastOptions = NO_OPTIONS,
    ) -> pd.DataFrame:
        """Return the table of `forecast`, for frames of unparsed cells."""
        raise InputError(NOT_A_SERIES_ERROR, code="not_a_series_model")

    def get_recent_history(self, history: pd.DataFrame | None) -> pd.DataFrame:
        """Return the values that precede a forecast: `time`, `series` if any, and `actual`."""
        raise InputError(NOT_A_SERIES_ERROR, code="not_a_series_model")

    def _cast_predictions(self, table: pd.DataFrame) -> pd.DataFrame:
        """Give the categories of `table["prediction"]` the types of `classes_`."""
        if self.labels:
            table["prediction"] = table["prediction"].cat.rename_categories(self.classes_)
        return table

    def _predict_rows(self, rows: Any, level: float | None = None) -> Prediction:
        with collect_notices() as diagnostics:
            frame = as_frame(rows, self.array_columns)
            return self.predict_cells(frame, diagnostics, level, raw_rows=rows)


def check_explanation_arguments(has_rows: bool, *forecast_arguments: Any) -> None:
    if has_rows and any(argument is not None for argument in forecast_arguments):
        message = "give either rows to explain, or a forecast's `steps`, `history` and `future`"
        raise InputError(message, code="unused_key")


def parse_labels(labels: list[str]) -> np.ndarray:
    """Return class labels as booleans, integers or floats, or else as an array of strings."""
    lowercase = [label.lower() for label in labels]
    if sorted(lowercase) == ["false", "true"]:
        return np.array(lowercase) == "true"
    if all(re.fullmatch(INTEGER_LABEL, label) for label in labels):
        return np.array(labels).astype(int)
    if all(re.fullmatch(FLOAT_LABEL, label) for label in labels):
        numbers = np.array(labels).astype(float)
        if len(set(numbers)) == len(labels):
            return numbers
    return np.array(labels, object)


@contextmanager
def collect_notices() -> Iterator[Diagnostics]:
    """Hold the pandas lock during the block, then emit its diagnostics as warnings."""
    diagnostics = Diagnostics()
    with hold_pandas_lock():
        yield diagnostics
    for notice in diagnostics.format_notices():
        warn_notice(notice)


def warn_notice(text: str) -> None:
    """Emit a `DataNotice` attributed to the line that called evorun."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in walk_stack(currentframe())]
    entry = max(depth for depth, name in enumerate(modules) if name.startswith("evorun."))
    warnings.warn(text, DataNotice, stacklevel=entry + 2)


def as_record(rows: Any) -> Mapping[Any, Any] | None:
    """Return the cells by column name if `rows` is a single row, else None."""
    if isinstance(rows, pd.DataFrame):
        if len(rows) != 1:
            return None
        with hold_pandas_lock():
            cells = dict(zip(rows.columns.tolist(), rows.to_numpy(object)[0].tolist(), strict=True))
        return cells if len(cells) == rows.shape[1] else None
    record = rows[0] if isinstance(rows, list) and len(rows) == 1 else rows
    if isinstance(record, Mapping) and not any(map(pd.api.types.is_list_like, record.values())):
        return record
    return None
