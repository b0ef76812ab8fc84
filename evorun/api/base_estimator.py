"""Base classes of the four scikit-learn estimators."""

import os
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_array, check_consistent_length, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from evorun.data.readers import frames
from evorun.data.readers.frames import convert_to_pandas
from evorun.data.readers.header_layout import Header, build_column_names, map_spellings
from evorun.data.schema.target_column import MAX_CLASSES, TargetColumn
from evorun.errors import InputError
from evorun.experiment.spec_document import SpecDocument, convert_to_builtins
from evorun.formatting import format_list
from evorun.models.base_model import collect_notices, warn_notice
from evorun.models.pandas_lock import hold_pandas_lock
from evorun.models.prediction import DEFAULT_LEVEL, Prediction
from evorun.models.table_model import TableModel
from evorun.runtime.budget import Budget
from evorun.runtime.process_pool import resolve_job_count, start_workers
from evorun.runtime.search_context import SearchContext
from evorun.runtime.user_hooks import Callback, Fitness, Hooks, Mutation
from evorun.storage import model_io
from evorun.tasks.column_roles import move_index_to_columns
from evorun.tasks.estimator_training import EstimatorData, Targets, fit_table
from evorun.tasks.key_scopes import check_key_scopes, get_key_scopes
from evorun.tasks.task_settings import TaskSettings
from evorun.tasks.warm_start import WarmStart, resolve_warm_start

TASK_KEYS = ("metric", "quantile", "threshold", "costs", "level")
DATA_KEYS = (
    "monotone",
    "exposure",
    "sigma",
    "units",
    "time",
    "columns",
    "decimal",
    "date_format",
    "missing",
    "timezone",
    "image",
)
DURATION_KINDS = ("timedelta", "timedelta64", "time")  # results of pandas' infer_dtype


@dataclass(eq=False, repr=False)  # generates the `__init__` that scikit-learn expects
class BaseEvolutionaryEstimator(BaseEstimator):
    _kind: ClassVar[str]
    _engine_keys: ClassVar[tuple[str, ...]]  # arguments that are keys of a spec's `engine`

    preset: str = "auto"
    time_budget: float | None = None
    n_jobs: int | None = None
    random_state: Any = None
    _: KW_ONLY
    metric: str | None = None
    quantile: float | None = None
    positive: Any = None
    threshold: float | None = None
    costs: dict[Any, Any] | None = None
    generations: int | None = None
    level: float = DEFAULT_LEVEL
    exposure: str | None = None
    sigma: str | None = None
    time: str | list[str] | None = None
    columns: dict[str, str] | None = None
    monotone: dict[str, str] | None = None
    decimal: str | None = None
    date_format: str | None = None
    missing: list[float] | None = None
    timezone: str | None = None
    options: dict[str, Any] | None = None
    mutation: Mutation | None = None
    fitness: Fitness | None = None
    callback: Callback | None = None
    warm_start: bool = False

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Evolve a model on all the rows.

        Parameters
        ----------
        X : DataFrame or array
            The features. A pandas, polars or Arrow frame may hold text, dates and missing values.
        y : array
            The target. Durations are converted to seconds.
        sample_weight : array, optional
            A weight for each row.
        groups : array, optional
            Rows of one group share a fold. By default, duplicate rows do.
        """
        budget, jobs = convert_to_builtins((self.time_budget, self.n_jobs))
        if budget is not None and not (isinstance(budget, int | float) and budget > 0):
            message = f"time_budget={budget!r} must be a positive number of seconds"
            raise InputError(message, code="invalid_value")
        hooks = Hooks(self.mutation, self.fitness, self.callback)
        jobs = resolve_job_count(jobs)
        context = SearchContext(jobs, Budget(budget), notify_user=warn_notice, hooks=hooks)
        instances: dict[str, Any] = {}
        self._settings = settings = self._validate_settings(instances)
        if settings.engine.worker_modules:
            start_workers(context.jobs, settings.engine.worker_modules)
        y, sample_weight, groups = map(convert_to_pandas, (y, sample_weight, groups))
        names = list(pd.DataFrame(y).columns) if isinstance(y, pd.Series | pd.DataFrame) else []
        names = [name if isinstance(name, str) else "y" for name in names]
        y = self._validate_target(y)
        X = self._validate_training_features(X)
        check_consistent_length(X, y, groups)
        weight = _validate_weights(sample_weight, len(y))
        if weight is not None and not weight.all():  # rows of weight 0 must not affect classes_
            row_indices = np.flatnonzero(weight)
            X = X.iloc[row_indices] if isinstance(X, pd.DataFrame) else X[row_indices]
            y, weight = y[row_indices], weight[row_indices]
            groups = None if groups is None else np.asarray(groups)[row_indices]
        if len(y) < 2:
            raise InputError("fit requires at least two rows, got one sample", code="too_few_rows")
        estimator_data = EstimatorData(
            cells=self._to_cells(X),
            targets=self._encode_targets(y, names),
            weight=weight,
            groups=None if groups is None else pd.Series(np.asarray(groups).ravel()),
            positive=self._get_positive_code(),
            raw_rows=X if instances else None,
            class_labels=getattr(self, "classes_", None),
            estimator_instances=instances,
        )
        self._warm_start = self._resolve_warm_start(estimator_data, context)
        fitted, result = fit_table(estimator_data, settings, context, self._warm_start)
        labels = list(getattr(self, "feature_names_in_", []))
        spellings = map_spellings(build_column_names(labels), labels)
        header = Header(fitted[0].columns, spellings=spellings)
        is_text = isinstance(y.flat[0], str) and estimator_data.class_labels is not None
        self.models_ = [replace(model, string_labels=is_text, header=header) for model in fitted]
        self.history_ = result.history
        self.lineage_ = result.lineage
        self.failures_ = result.failures
        self.leaderboard_ = pd.DataFrame(result.leaderboard)
        self._is_single_output = y.ndim == 1
        return self

    @property
    def model_(self) -> TableModel:
        """The fitted model, of the type that `evorun.load` returns."""
        check_is_fitted(self)
        return self.models_[0]

    def explain(self, X: Any, *, words: bool = False, background: Any = None) -> pd.DataFrame:
        """Return `prediction`, `base` and each column's Shapley value. See `Model.explain`."""
        model = self._get_single_model("explain")
        with hold_pandas_lock():
            if background is not None:
                background = self._to_cells(self._validate_features(background))
            cells = self._to_cells(self._validate_features(X))
            return self._decode_labels(model.explain(cells, words=words, background=background))

    def _predict_with_reasons(self, X: Any, count: int) -> pd.DataFrame:
        model = self._get_single_model("reasons")
        with hold_pandas_lock():
            cells = self._to_cells(self._validate_features(X))
            return self._decode_labels(model.predict(cells, reasons=count))

    def _decode_labels(self, table: pd.DataFrame) -> pd.DataFrame:
        if self.models_[0].labels:
            table["prediction"] = self.classes_[table["prediction"].cat.codes]
        return table

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the model to the directory `folder`, for `evorun.load` and the commands."""
        model_io.save_model(self._get_single_model("save"), Path(folder))

    def _resolve_warm_start(self, data: EstimatorData, context: SearchContext) -> WarmStart | None:
        if not self.warm_start:
            return None
        groups = None if data.groups is None else pd.factorize(data.groups)[0]
        arrays = [*(y for _, y in data.targets), data.weight, groups, data.positive]
        previous = getattr(self, "_warm_start", None)
        return resolve_warm_start(previous, self._settings, context, data.cells, arrays)

    def _get_single_model(self, method: str) -> TableModel:
        check_is_fitted(self)
        if len(self.models_) > 1:
            message = f"{method} supports one target, got {len(self.models_)}. Fit each separately"
            raise InputError(message, code="multiple_targets")
        return self.model_

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        tags.non_deterministic = self.time_budget is not None
        return tags

    def _get_engine_keys(self, instances: dict[str, Any]) -> dict[str, Any]:
        """Return the keys of a spec's `engine`, and add estimator objects to `instances`."""
        return _get_set_parameters(self, self._engine_keys)

    def _encode_targets(self, y: np.ndarray, names: list[str]) -> Targets:
        raise NotImplementedError

    def _get_positive_code(self) -> int | None:
        return None

    def _validate_settings(self, instances: dict[str, Any]) -> TaskSettings:
        """Return the constructor's arguments, validated as a spec."""
        engine = self._get_engine_keys(instances) | (self.options or {})
        values = {
            "data": _get_set_parameters(self, DATA_KEYS),
            "engine": engine | {"kind": self._kind},
            "seed": int(check_random_state(self.random_state).randint(2**31 - 1)),
        } | _get_set_parameters(self, TASK_KEYS)
        settings = SpecDocument.from_mapping(values, type(self).__name__).validate_spec()
        task = "classification" if isinstance(self, ClassifierMixin) else "regression"
        check_key_scopes(get_key_scopes(settings, settings.data.model_copy(update={"task": task})))
        if self.positive is not None and task == "regression":
            raise InputError("`positive` applies only to a classifier", code="unused_key")
        return settings

    def _validate_target(self, y: Any) -> np.ndarray:
        multi_output = self.__sklearn_tags__().target_tags.multi_output
        is_numeric = isinstance(self, RegressorMixin)
        y = _convert_durations(y) if is_numeric else y
        return validate_data(self, y=y, multi_output=multi_output, y_numeric=is_numeric)

    def _validate_training_features(self, X: Any) -> Any:
        """Return `X` as a pandas frame or an array, and record its columns."""
        X = convert_to_pandas(X)
        if isinstance(X, pd.DataFrame):
            _check_not_empty(X)
            # scikit-learn records string labels only, and rejects a mix of types.
            is_named = not frames.has_default_labels(X)
            named = X.set_axis([str(label) for label in X.columns], axis=1) if is_named else X
            validate_data(self, named, skip_check_array=True)
            return X
        return validate_data(self, X, dtype=None, ensure_all_finite=False)

    def _validate_features(self, X: Any) -> Any:
        """Return `X` as an array, or as a pandas frame whose columns will be matched by name."""
        X = convert_to_pandas(X)
        if not isinstance(X, pd.DataFrame):
            return validate_data(self, X, reset=False, dtype=None, ensure_all_finite=False)
        _check_not_empty(X)
        names = self._get_feature_names()
        has_string_labels = all(isinstance(label, str) for label in X.columns.tolist())
        if has_string_labels and not hasattr(self, "feature_names_in_"):
            if not set(names) <= set(X.columns.tolist()):  # training had no names to match
                validate_data(self, X, reset=False, skip_check_array=True)
                return X.set_axis(names, axis=1)
        return X

    def _get_feature_names(self) -> list[str]:
        names = getattr(self, "feature_names_in_", frames.get_default_names(self.n_features_in_))
        return build_column_names(list(names))

    def _to_cells(self, X: Any) -> pd.DataFrame:
        frame = frames.as_frame(X, self._get_feature_names())
        return move_index_to_columns(frame, self._settings.data)

    def _predict_targets(self, X: Any, level: float | None = None) -> list[Prediction]:
        """Return one prediction per target."""
        check_is_fitted(self)
        with collect_notices() as diagnostics:
            X = self._validate_features(X)
            cells = self._to_cells(X)
            return [model.predict_cells(cells, diagnostics, level, X) for model in self.models_]


class BaseEvolutionaryClassifier(ClassifierMixin, BaseEvolutionaryEstimator):
    def predict(self, X: Any, *, reasons: int | None = None) -> np.ndarray | pd.DataFrame:
        """Return the class label of each row. For `reasons`, see `Model.predict`."""
        if reasons is not None:
            return self._predict_with_reasons(X, reasons)
        codes = self._predict_targets(X)[0].point
        return self.classes_[codes]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return probabilities of shape (row_count, class_count), in the order of `classes_`."""
        return self._predict_targets(X)[0].output

    def _encode_targets(self, y: np.ndarray, names: list[str]) -> Targets:
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        if not 2 <= (class_count := len(self.classes_)) <= MAX_CLASSES:
            message = f"y must have 2 to {MAX_CLASSES:,} classes, got {class_count:,} class(es)"
            raise InputError(message, code="invalid_class_count")
        labels = [str(label) for label in self.classes_.tolist()]
        return [(TargetColumn(names[0] if names else "y", labels), codes)]

    def _get_positive_code(self) -> int | None:
        if self.positive is None:
            return None
        labels = self.classes_.tolist()
        if self.positive not in labels or len(labels) > 2:
            message = (
                f"positive={self.positive!r} must be one of two classes in y: {format_list(labels)}"
            )
            raise InputError(message, code="invalid_positive_class")
        return labels.index(self.positive)


class BaseEvolutionaryRegressor(RegressorMixin, BaseEvolutionaryEstimator):
    def predict(self, X: Any, *, reasons: int | None = None) -> np.ndarray | pd.DataFrame:
        """Return shape (row_count,), or (row_count, target_count) if `y` had two dimensions.

        For `reasons`, see `Model.predict`.
        """
        if reasons is not None:
            return self._predict_with_reasons(X, reasons)
        output = np.hstack([prediction.output for prediction in self._predict_targets(X)])
        return output[:, 0] if self._is_single_output else output

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R² of the predictions for `X`. Durations in `y` are converted to seconds, as in `fit`."""
        return super().score(X, _convert_durations(convert_to_pandas(y)), sample_weight)

    def predict_interval(self, X: Any, level: float | None = None) -> np.ndarray:
        """Return (lower, upper) bounds along the last axis. `level` defaults to the estimator's."""
        predictions = self._predict_targets(X, level)
        bounds = np.stack([prediction.get_bounds() for prediction in predictions], 1)
        return bounds[:, 0] if self._is_single_output else bounds

    def _encode_targets(self, y: np.ndarray, names: list[str]) -> Targets:
        columns = y.reshape(len(y), -1).astype(float).T
        pairs = zip(names or ["y"] * len(columns), columns, strict=True)
        return [(TargetColumn(name), column) for name, column in pairs]


def _convert_durations(y: Any) -> Any:
    """Return `y` in seconds if it holds durations or times of day, and otherwise unchanged."""
    if not isinstance(y, pd.DataFrame | pd.Series | np.ndarray | list | tuple):
        return y
    frame = pd.DataFrame(y).copy()
    kinds = [pd.api.types.infer_dtype(values) for _, values in frame.items()]
    if not {"date", "datetime", "datetime64"}.isdisjoint(kinds):
        message = "y holds dates. Subtract a start date to predict a duration"
        raise InputError(message, code="date_target")
    indices = [index for index, kind in enumerate(kinds) if kind in DURATION_KINDS]
    for index in indices:
        values = frame.iloc[:, index]
        durations = pd.to_timedelta(values.astype("str") if kinds[index] == "time" else values)
        frame.isetitem(index, durations.dt.total_seconds())
    return frame.to_numpy().reshape(np.shape(y)) if indices else y


def _check_not_empty(X: pd.DataFrame) -> None:
    if not X.size:
        raise InputError(f"X is empty: its shape is {X.shape}", code="empty_table")


def _get_set_parameters(estimator: BaseEstimator, names: tuple[str, ...]) -> dict[str, Any]:
    values = {name: getattr(estimator, name, None) for name in names}
    return {name: value for name, value in values.items() if value is not None}


def _validate_weights(sample_weight: Any, row_count: int) -> np.ndarray | None:
    if sample_weight is None:
        return None
    weight = check_array(sample_weight, ensure_2d=False, dtype=float, input_name="sample_weight")
    if weight.shape != (row_count,) or (weight < 0).any() or not weight.any():
        message = "sample_weight must have one non-negative weight per row, not all zero"
        raise InputError(message, code="invalid_weight")
    return weight
