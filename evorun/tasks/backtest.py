"""Temporal splits of a forecast task, and rolling-origin backtests on the held-out steps."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from evorun.data.data_settings import SplitSettings
from evorun.data.time.future_steps import find_origins
from evorun.data.time.panel import Origins, Panel
from evorun.data.time.series_calendar import Calendar
from evorun.errors import InputError
from evorun.metrics import TargetData, compute_interval_scores
from evorun.models.forecast.distribution import Distribution
from evorun.models.forecast.forecast_model import ForecastModel, forecast_panel
from evorun.models.forecast.windows import compute_naive_error
from evorun.tasks.table_loader import Table
from evorun.tasks.table_splits import TableSplitter, resolve_split

FORECAST_COLUMNS = ["prediction", "lower", "upper"]
# These limits keep a backtest to a small fraction of a short budget.
MAX_BACKTEST_SERIES = 2000
MAX_ORIGINS = 600  # over all series; `MIN_ORIGINS` per series takes precedence
MAX_BACKTEST_ROWS = 100_000
MIN_ORIGINS = 3
MAX_HIERARCHY_ORIGINS = 3600
MAX_HIERARCHY_TIMES = 24  # at which all series of a hierarchy are forecast
MIN_BOOTSTRAP_SERIES = 10  # to resample whole series rather than time blocks
TEST_FRACTION = 0.2
MAX_TEST_FRACTION = 1 / 3  # up to which the default grows to contain all forecast steps
MIN_TRAINING_STEPS = 3  # one difference, and one validation value


@dataclass(frozen=True)
class HoldoutWindow:
    """Held-out steps: for each series, those after `cuts` and up to `stops`."""

    cuts: np.ndarray
    stops: np.ndarray

    @property
    def length(self) -> int:
        return int((self.stops - self.cuts).max())


@dataclass(frozen=True)
class Backtest:
    """Forecast origins, and one row for each step ahead that has an observed value."""

    origins: Origins
    is_scored: np.ndarray  # shape (origin_count, step_count)
    target_data: TargetData

    @staticmethod
    def from_window(
        panel: Panel,
        window: HoldoutWindow,
        first_step: int,
        step_count: int,
        *,
        max_series: int = MAX_BACKTEST_SERIES,
        time_count: int | None = None,
        groups: np.ndarray | None = None,
    ) -> Backtest:
        """Select the origins. They depend on which values are missing, never on the values.

        `time_count` replaces the default number of origins per series. A sample of the series
        keeps those with the same entry of `groups` together.
        """
        step_count = min(step_count, window.length)
        series = _sample_series(panel, window, max_series, groups)
        origins = _spread_origins(panel, series, window, step_count, first_step, time_count)
        distances = np.arange(1, step_count + 1)
        actual = panel.get_windows(origins, distances)
        is_in_window = origins.step[:, None] + distances <= window.stops[origins.series, None]
        is_scored = is_in_window & ~np.isnan(actual) & (distances >= first_step)
        is_used = is_scored.any(axis=1)
        origins, is_scored, actual = origins[is_used], is_scored[is_used], actual[is_used]
        scale, weight = np.empty(0), None
        if len(origins):
            scale = compute_naive_error(panel, origins, get_mase_season(panel))
        if panel.weights is not None:
            weight = panel.get_windows(origins, distances, panel.weights)[is_scored]
        scale = scale[np.nonzero(is_scored)[0]]
        target_data = TargetData(actual[is_scored], weight=weight, naive_error=scale)
        return Backtest(origins, is_scored, target_data)

    @property
    def step_count(self) -> int:
        return self.is_scored.shape[1]

    @cached_property
    def row_keys(self) -> pd.DataFrame:
        """Each row's `series`, `origin` and `step` ahead."""
        indices, steps = np.nonzero(self.is_scored)
        origins = self.origins[indices]
        return pd.DataFrame({"series": origins.series, "origin": origins.step, "step": steps + 1})

    def select_origins(self, mask: np.ndarray) -> Backtest:
        row_indices = np.flatnonzero(mask[np.nonzero(self.is_scored)[0]])
        target_data = self.target_data.select_rows(row_indices)
        return Backtest(self.origins[mask], self.is_scored[mask], target_data)

    def forecast(
        self, models: list[ForecastModel], panel: Panel, thread_count: int = 1
    ) -> tuple[Backtest, list[Distribution]]:
        """Return the backtest of the forecastable origins, and each model's distribution.

        An origin without a value in the models' context is dropped.
        """
        distributions = forecast_panel(models, panel, self.origins, self.step_count, thread_count)
        has_forecast = ~np.isnan([item.center[:, 0] for item in distributions]).any(axis=0)
        if not has_forecast.any():
            message = "every held-out value follows a gap longer than the model's context"
            raise InputError(message, ("split",), code="empty_backtest")
        return self.select_origins(has_forecast), [item[has_forecast] for item in distributions]

    def build_frame(self, distribution: Distribution, level: float) -> pd.DataFrame:
        """Return the point forecast and the interval of each row."""
        forecast = distribution.compute_forecast(level)
        columns = np.dstack([forecast.point, forecast.lower, forecast.upper])
        return pd.DataFrame(columns[self.is_scored], columns=FORECAST_COLUMNS)

    def forecast_persistence(self, panel: Panel) -> pd.DataFrame:
        """Return the last value at or before each origin, as a forecast without an interval."""
        series, steps = self.row_keys.series, self.row_keys.origin
        row_indices = panel.offsets[series] + steps - panel.starts[series]
        point = pd.Series(panel.values).ffill().to_numpy()[row_indices]
        return pd.DataFrame({"prediction": point, "lower": np.nan, "upper": np.nan})

    def get_target_data(self, metric: str) -> TargetData:
        """Return the targets for `metric`. For MASE, rows with a naive error of 0 have weight 0."""
        target_data = self.target_data
        assert target_data.naive_error is not None
        has_scale = target_data.naive_error > 0
        if metric != "mase" or has_scale.all():
            return target_data
        scale = np.where(has_scale, target_data.naive_error, 1.0 if has_scale.any() else np.nan)
        weight = target_data.normalized_weights * has_scale
        return replace(target_data, weight=weight, naive_error=scale)

    def compute_score(self, metric: str, forecast: pd.DataFrame, level: float) -> float:
        target_data = self.get_target_data(metric)
        if metric not in ("interval_score", "coverage"):
            return target_data.compute_score(metric, forecast[["prediction"]].to_numpy())
        return float(target_data.normalized_weights @ self._compute_losses(forecast, level)[metric])

    def score_groups(
        self, groups: np.ndarray, forecast: pd.DataFrame, level: float
    ) -> pd.DataFrame:
        """Return MASE, MAE, RMSE, interval score and coverage for each of `groups`."""
        losses = self._compute_losses(forecast, level)
        weights = losses.notna().mul(self.target_data.normalized_weights, axis=0)
        means = (losses * weights).groupby(groups).sum() / weights.groupby(groups).sum()
        return means.assign(rmse=np.sqrt(means.rmse))

    def group_rows(self) -> np.ndarray:
        """Return each row's bootstrap group: its series, or its series and time block."""
        row_keys = self.row_keys
        groups = row_keys.series.to_numpy()
        if row_keys.series.nunique() < MIN_BOOTSTRAP_SERIES:
            times = (row_keys.origin + row_keys.step).to_numpy()
            block = max(self.step_count, round((np.ptp(times) + 1) ** (1 / 3)))
            groups = (times - times.min()) // block * (groups.max() + 1) + groups
        return groups

    def _compute_losses(self, forecast: pd.DataFrame, level: float) -> pd.DataFrame:
        actual, scale = self.target_data.y, self.target_data.naive_error
        assert scale is not None
        error, lower, upper = (forecast.prediction - actual).abs(), forecast.lower, forecast.upper
        excess = np.maximum(lower - actual, actual - upper)
        losses = {
            "mase": error / np.where(scale > 0, scale, np.nan),
            "mae": error,
            "rmse": error**2,
            "interval_score": compute_interval_scores(lower, upper, actual, level),
            "coverage": (excess <= 0).astype(float).where(excess.notna()),
        }
        return pd.DataFrame(losses)


def count_hierarchy_times(series_count: int, step_count: int) -> int:
    """Return the origins per series of a hierarchy's backtest, whose sample paths are costly."""
    series_count = min(series_count, MAX_BACKTEST_SERIES)
    default = max(MIN_ORIGINS, min(MAX_ORIGINS, MAX_BACKTEST_ROWS // step_count) // series_count)
    return min(default, MAX_HIERARCHY_TIMES, MAX_HIERARCHY_ORIGINS // series_count)


def get_mase_season(panel: Panel) -> int:
    """Return the shortest season of the spec or the calendar, which is the same for all models."""
    return round(min(panel.user_seasons or panel.seasons or [1]))


def _sample_series(
    panel: Panel, window: HoldoutWindow, max_count: int, groups: np.ndarray | None
) -> np.ndarray:
    """Return at most `max_count` of the series that have values in `window`, sorted."""
    series = panel.ends.series
    starts = panel.observed.step[np.searchsorted(panel.observed.series, series)]
    series = series[(panel.ends.step > window.cuts[series]) & (starts < window.stops[series])]
    if len(series) <= max_count:
        return series
    rng = np.random.default_rng(0)
    if groups is None:
        return np.sort(rng.choice(series, max_count, replace=False))
    series = rng.permutation(series)
    ranks = rng.permutation(groups.max() + 1)[groups[series]]
    return np.sort(series[np.argsort(ranks, kind="stable")[:max_count]])


def _spread_origins(
    panel: Panel,
    series: np.ndarray,
    window: HoldoutWindow,
    step_count: int,
    first_step: int,
    time_count: int | None,
) -> Origins:
    """Return origins spread evenly over `window`, with all steps inside it where possible."""
    starts = panel.observed.step[np.searchsorted(panel.observed.series, series)]
    length = window.length
    candidate_count = max(length - step_count + 1, min(MIN_ORIGINS, length - first_step + 1))
    max_count = min(MAX_ORIGINS, MAX_BACKTEST_ROWS // step_count) // max(1, len(series))
    count = min(candidate_count, time_count or max(MIN_ORIGINS, max_count))
    stride = (candidate_count - 1) // max(1, count - 1) or 1
    while math.gcd(stride, get_mase_season(panel)) > 1:  # vary the origins' seasonal phase
        stride -= 1
    shifts = candidate_count - 1 - stride * np.arange(count)[::-1]
    origins = Origins(series.repeat(count), (window.cuts[series, None] + shifts).ravel())
    return origins[origins.step >= starts.repeat(count)]


@dataclass(frozen=True)
class ForecastSplit:
    """A model is trained on the steps before `selection`, or else before `test`."""

    settings: SplitSettings  # with defaults resolved
    test: HoldoutWindow
    selection: HoldoutWindow | None
    ends: np.ndarray | None  # each series' last step before `split.end`, if that is given

    @property
    def last_training_steps(self) -> np.ndarray:
        return (self.selection or self.test).cuts


def split_series(table: Table, split: SplitSettings, step_count: int) -> ForecastSplit:
    assert table.timeline
    timeline, file_row_count = table.timeline, table.test_file_row_count
    splitter = TableSplitter(table, resolve_split(split, table, TEST_FRACTION))
    if not len(indices := splitter.get_labeled_indices()):
        message = f"split.end={split.end!r} precedes every non-missing target value"
        raise InputError(message, ("split", "end"), code="empty_split")
    series, steps = timeline.series[indices], timeline.steps[indices]
    shifts = np.zeros(len(timeline.first_indices), np.int64)  # from a shared time to own steps
    if not table.calendar.time:  # align the series at their last steps
        np.maximum.at(shifts, series, steps)
    times = steps - shifts[series]
    if split.test is None and not file_row_count:
        size = _count_default_test_rows(table.calendar, series, times, step_count)
        split = split.model_copy(update={"test": size})
    split = resolve_split(split, table, TEST_FRACTION)

    windows, is_remaining = {}, np.ones(len(indices), bool)
    for key, part_size in (("test", split.test or 0), ("selection", split.selection or 0)):
        if key == "test" and file_row_count:
            start = np.sort(timeline.steps)[-file_row_count] - shifts[0]
        elif key == "test" or part_size:
            count = splitter.count_rows(part_size, indices[is_remaining], len(indices), key)
            start = np.partition(times[is_remaining], -count)[-count]
        else:
            break
        windows[key] = HoldoutWindow(shifts + start - 1, shifts + times[is_remaining].max())
        is_remaining &= times < start
    if (length := np.bincount(series[is_remaining], minlength=1).max()) < MIN_TRAINING_STEPS:
        message = f"the longest series has {length} training values, and needs {MIN_TRAINING_STEPS}"
        raise InputError(message, ("split",), code="too_few_rows")
    ends = None
    if split.end:
        ends, is_early = timeline.steps[timeline.first_indices] - 1, splitter.get_end_mask()
        np.maximum.at(ends, timeline.series[is_early], timeline.steps[is_early])
    return ForecastSplit(split, windows["test"], windows.get("selection"), ends)


def _count_default_test_rows(
    calendar: Calendar, series: np.ndarray, times: np.ndarray, step_count: int
) -> float:
    """Count the rows in the last fifth of the median series, or in enough steps for 3 origins."""
    first_times = times[np.flatnonzero(np.diff(series, prepend=-1))]
    last_times = times[np.flatnonzero(np.diff(series, append=-1))]
    origins, is_active = find_origins(calendar, last_times)
    length = np.median((last_times - first_times + 1)[is_active])
    min_step_count = min(step_count + MIN_ORIGINS - 1, int(MAX_TEST_FRACTION * length))
    test_step_count = max(1, round(TEST_FRACTION * length), min_step_count)
    return float((times > origins.min() - test_step_count).sum())
