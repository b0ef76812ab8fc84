"""`evorun.Forecaster`: the forecast task on a DataFrame."""

import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Self

import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from evorun.data.readers.frames import as_frame, convert_to_pandas
from evorun.errors import InputError
from evorun.experiment.spec_document import SpecDocument, convert_to_builtins
from evorun.models.base_model import warn_notice
from evorun.models.pandas_lock import hold_pandas_lock
from evorun.models.prediction import DEFAULT_LEVEL
from evorun.runtime.budget import Budget
from evorun.runtime.process_pool import resolve_job_count
from evorun.runtime.search_context import SearchContext
from evorun.storage import model_io
from evorun.tasks.forecast_budget import check_forecast_budget
from evorun.tasks.key_scopes import check_key_scopes, get_key_scopes
from evorun.tasks.table_loader import read_table
from evorun.tasks.task_factory import create_task, is_forecast
from evorun.tasks.warm_start import resolve_warm_start

DATA_KEYS = (
    "target", "time", "series", "steps", "known_ahead", "season", "resample", "aggregate",
    "timezone", "drop", "date_format", "hierarchy", "holidays", "static", "mask", "missing",
)  # fmt: skip
DEFAULT_INDEX_NAME = "time"  # for an unnamed DatetimeIndex


@dataclass(eq=False, repr=False)
class Forecaster(BaseEstimator):
    """Forecasts one series or many, by the same code as `evorun run` and `evorun forecast`.

    Parameters
    ----------
    target : str
        The column to forecast.
    time : str or list of str, optional
        The column of times, or its parts. By default, an index of dates, or else the rows' order.
    series : str or list of str, optional
        The columns that identify a series.
    steps : int, optional
        The number of steps to forecast. The default depends on the frequency.
    hierarchy : list of str, optional
        In place of `series`: its columns, outermost first. Forecasts then add up at every level.
    known_ahead : list of str, optional
        Columns whose future is known, and is given to `forecast`.
    holidays : str, optional
        A calendar of public holidays, such as "DE" or "US-CA".
    static : list of str, optional
        Columns with one value per series. A new series is forecast from those that share them.
    mask : str, optional
        A column that flags the values to ignore, as in a stock-out.
    season, resample, aggregate, timezone, drop, date_format, missing : optional
        As under `data` in a spec.
    engine : {"edge", "tree"}
        A graph of models, or one formula.
    pretrained : str or list of str, optional
        A pretrained forecaster to add, such as "amazon/chronos-2", by hub name or directory.
    metric : str, optional
        What the search optimises. By default `mase`, or `rmse` where most training values are 0.
    quantile : float, optional
        For the metric "pinball": the fraction of actual values expected below the forecast.
    level : float
        The nominal coverage of the intervals.
    time_budget : float, optional
        Seconds. Without it, a fixed amount of work, which one `random_state` repeats exactly.
    n_jobs : int, optional
        Cores to use. By default, all.
    random_state : int
        A spec's `seed`.
    options : dict, optional
        Any other key of a spec's `engine`.
    warm_start : bool
        The next `fit` on the same data continues this search, for another `time_budget`.

    Attributes
    ----------
    model_ : Model
        The fitted model, as `evorun.load` gives it.
    metrics_ : DataFrame
        The backtest's scores, with a row for the model and for each baseline.
    leaderboard_ : DataFrame
        Every member tried, with its settings, validation error, times, and trust or `status`.
    backtest_ : DataFrame
        The backtest's forecasts beside the actual values.
    by_level_ : DataFrame or None
        For a hierarchy, the backtest's scores at each level.

    Examples
    --------
    >>> model = Forecaster(target="sold", time="date", series="shop", steps=7).fit(sales)
    >>> model.forecast()
    """

    target: str
    time: str | Sequence[str] | None = None
    series: str | Sequence[str] | None = None
    steps: int | None = None
    _: KW_ONLY
    hierarchy: Sequence[str] | None = None
    known_ahead: Sequence[str] | None = None
    holidays: str | None = None
    static: Sequence[str] | None = None
    mask: str | None = None
    season: int | Sequence[int] | None = None
    resample: str | None = None
    aggregate: str = "mean"
    timezone: str | None = None
    drop: Sequence[str] | None = None
    date_format: str | None = None
    missing: Sequence[float | str] | None = None
    engine: str = "edge"
    pretrained: str | list[str] | None = None
    metric: str | None = None
    quantile: float | None = None
    level: float = DEFAULT_LEVEL
    time_budget: float | None = None
    n_jobs: int | None = None
    random_state: int = 0
    options: dict[str, Any] | None = None
    warm_start: bool = False

    def fit(self, frame: Any) -> Self:
        """Backtest on the latest steps, and then fit on all of them."""
        frame = _convert_time_frame(frame)
        data = {key: value for key in DATA_KEYS if (value := getattr(self, key)) is not None}
        if self.time is None and isinstance(frame.index, pd.DatetimeIndex):
            data["time"] = frame.index.name
        engine = {"pretrained": self.pretrained} if self.pretrained else {}
        values = {
            "data": data | {"lags": "auto"},
            "engine": engine | (self.options or {}) | {"kind": self.engine},
            "seed": self.random_state or 0,
            "metric": self.metric,
            "quantile": self.quantile,
            "level": self.level,
            "budget": {"seconds": self.time_budget},
        }
        spec = SpecDocument.from_mapping(values, type(self).__name__).validate_spec()
        jobs = resolve_job_count(convert_to_builtins(self.n_jobs))
        context = SearchContext(jobs, Budget(spec.budget.seconds), notify_user=warn_notice)
        check_cells = partial(check_forecast_budget, spec.budget.seconds, spec)
        table = read_table(spec.data, as_frame(frame), check_cells)
        for notice in (*table.notices, *table.warnings):
            warn_notice(notice)
        check_key_scopes(get_key_scopes(spec, table.data, is_forecast=is_forecast(spec, table)))
        previous, self._warm_start = getattr(self, "_warm_start", None), None
        if self.warm_start:
            arrays = [table.digest, spec.seed]
            self._warm_start = resolve_warm_start(previous, spec, context, pd.DataFrame(), arrays)
            context = self._warm_start.create_context(context)
        result = create_task(spec, table).run(0, context)
        assert result.model and result.scores
        self.model_ = result.model
        self.metrics_ = pd.DataFrame(result.scores.metrics)
        self.leaderboard_ = result.scores.tables["leaderboard.csv"]
        self.backtest_ = result.scores.tables["predictions.csv"]
        self.by_level_ = result.scores.tables.get("by_level.csv")
        return self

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
        """The next values of each series: `time`, any `series`, `prediction`, `lower`, `upper`.

        Parameters
        ----------
        steps : int, optional
            By default, the fitted `steps`.
        history : DataFrame, optional
            Newer rows, which extend the stored history, or a whole history. They may hold new
            series.
        future : DataFrame, optional
            The known-ahead columns, with their times.
        level : float, optional
            Of the intervals. By default, the forecaster's.
        quantiles : list of float, optional
            Adds a column for each, such as `q0.95`.
        sum : bool
            Gives one row for each series, of the total over the steps. Its prediction is a mean.
        paths : int, optional
            Adds this many sample paths, as the columns `path1`, `path2` and so on.
        """
        check_is_fitted(self)
        frames = _convert_optional_frames(history, future)
        return self.model_.forecast(
            steps, *frames, level, quantiles=quantiles, sum=sum, paths=paths
        )

    def explain(
        self, steps: int | None = None, history: Any = None, future: Any = None
    ) -> pd.DataFrame:
        """The rows of `forecast`, with components that add up to `prediction`.

        They are `level`, `trend`, each season, `holidays`, each other column, and `other`.
        """
        check_is_fitted(self)
        history, future = _convert_optional_frames(history, future)
        return self.model_.explain(steps=steps, history=history, future=future)

    def formula(self) -> str:
        """The formula, for `engine="tree"`."""
        check_is_fitted(self)
        return self.model_.formula()

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the model to a directory, which `evorun.load` and the commands then read."""
        check_is_fitted(self)
        model_io.save_model(self.model_, folder)


def _convert_optional_frames(history: Any, future: Any) -> tuple[Any, Any]:
    with hold_pandas_lock():
        history, future = (
            rows if rows is None else _convert_time_frame(rows) for rows in (history, future)
        )
    return history, future


def _convert_time_frame(rows: Any) -> pd.DataFrame:
    """Return `rows` as a DataFrame. An index of dates or periods becomes a named DatetimeIndex."""
    try:
        frame = pd.DataFrame(convert_to_pandas(rows), copy=False)
    except (ValueError, TypeError) as error:
        raise InputError(f"cannot read the rows as a table: {error}", code="invalid_rows") from None
    if isinstance(frame.index, pd.PeriodIndex):
        frame = frame.to_timestamp()
    if isinstance(frame.index, pd.DatetimeIndex) and frame.index.name is None:
        frame = frame.rename_axis(DEFAULT_INDEX_NAME)
    return frame
