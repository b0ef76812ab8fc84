"""Lag features of a series, selected on training rows."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np
import pandas as pd

from evorun.data.schema.converters import to_categories
from evorun.data.time.series_calendar import Calendar
from evorun.data.time.timeline import Timeline
from evorun.formatting import format_count

LagGetter = Callable[[str, int], np.ndarray]  # (column, lag) -> one value per target row
TrendKind = Literal["stationary", "random_walk", "trending"]

MAX_PAST_SEASONS = 20  # in a seasonal mean
SEASON_DECAY = 0.88  # weight of a season relative to the next
MAX_LAGS = 16  # for `auto`, and at most one for every ten values
MIN_LAGS = 3  # also the lag count for a series of classes
LAG_PENALTY = 4  # deviance per lag: twice Akaike's, for shorter formulas
MIN_COMPLETE_FRACTION = 0.6  # of rows without a missing lag
ORDER_SAMPLE_ROWS = 20_000  # the latest rows, on which the lag count is selected
MIN_TREND_CORRELATION = 0.8  # between level and time
MAX_DIFFERENCE_VARIANCE = 0.3  # relative to the level's variance, for a random walk
MAX_DESCRIBED_TERMS = 14
MAX_LAGS_WITH_SEASON = 4  # more would duplicate the seasonal terms


@dataclass(frozen=True)
class LagTerm:
    """`column` at `lag`, minus its value at `minus_lag`; with `season`, averaged over seasons."""

    column: str
    lag: int
    minus_lag: int | None = None
    season: int = 0

    @property
    def name(self) -> str:
        name = f"{self.column}[t-{self.lag}]" if self.lag else self.column
        if self.minus_lag is not None:
            name = f"({name} - {LagTerm(self.column, self.minus_lag).name})"
        return f"usual({name.strip('()')})" if self.season else name

    @property
    def shifts(self) -> range:
        return range(0, MAX_PAST_SEASONS * self.season, self.season) if self.season else range(1)

    def compute_values(self, get_lagged: LagGetter) -> np.ndarray:
        if self.minus_lag is None and not self.season:
            return get_lagged(self.column, self.lag)
        values = np.array([get_lagged(self.column, self.lag + shift) for shift in self.shifts])
        if self.minus_lag is not None:
            values -= [get_lagged(self.column, self.minus_lag + shift) for shift in self.shifts]
        weights = SEASON_DECAY ** np.arange(len(values))
        totals = weights @ np.isfinite(values)
        return weights @ np.nan_to_num(values) / np.where(totals, totals, np.nan)


@dataclass(frozen=True)
class LagPlan:
    target: str
    horizon: int
    terms: list[LagTerm]
    required_lags: list[int]  # lags at which the target must not be missing
    base_lag: int | None = None  # the model predicts the difference from this lag

    @property
    def known_ahead(self) -> list[str]:
        return [term.column for term in self.terms if not term.lag]

    @property
    def base_name(self) -> str | None:
        return LagTerm(self.target, self.base_lag).name if self.base_lag else None

    @property
    def max_lag(self) -> int:
        ends = [max(term.lag, term.minus_lag or 0) + term.shifts[-1] for term in self.terms]
        return max(ends + self.required_lags)

    def build_features(self, get_lagged: LagGetter) -> pd.DataFrame:
        columns = {term.name: term.compute_values(get_lagged) for term in self.terms}
        for name, values in columns.items():
            if values.dtype.kind == "O":
                columns[name] = to_categories(pd.Series(values), keep_na=True)
        return pd.DataFrame(columns)

    def get_base_values(self, get_lagged: LagGetter) -> np.ndarray | float:
        return 0.0 if self.base_lag is None else get_lagged(self.target, self.base_lag)

    def has_required_lags(self, get_lagged: LagGetter) -> np.ndarray:
        return np.all(
            [pd.notna(get_lagged(self.target, lag)) for lag in self.required_lags], axis=0
        )

    def select_seasonal_rows(self, features: pd.DataFrame, row_indices: np.ndarray) -> np.ndarray:
        """Return the `row_indices` with all seasonal terms, or all if that would drop half."""
        is_known = features[[term.name for term in self.terms if term.season]].notna().all(axis=1)
        kept_indices = row_indices[is_known.to_numpy()[row_indices]]
        return kept_indices if len(kept_indices) > len(row_indices) / 2 else row_indices

    def describe_terms(self) -> str:
        prefix = "the change in " if self.base_lag else ""
        names = ", ".join(term.name for term in self.terms[:MAX_DESCRIBED_TERMS])
        hidden_count = len(self.terms) - MAX_DESCRIBED_TERMS
        suffix = f" and {hidden_count} more" if hidden_count > 0 else ""
        horizon_text = format_count(self.horizon, "step")
        return f"Predicts {prefix}{self.target!r} {horizon_text} ahead, from {names}{suffix}."


def expand_lags(lags: int | list[int]) -> list[int]:
    return list(range(1, lags + 1)) if isinstance(lags, int) else sorted(set(lags))


def select_lags(
    calendar: Calendar,
    timeline: Timeline,
    lags: int | list[int] | Literal["auto"],
    *,
    horizon: int,
    seasons: list[int],
    known_ahead: list[str],
    adapt: bool,
) -> LagPlan:
    """Select the terms on the training rows `timeline`. `adapt` enables differencing and means."""
    target = calendar.target
    is_auto = lags == "auto"
    is_numeric = timeline.frame[target].dtype.kind == "f"
    if is_auto and not seasons and is_numeric and calendar.axis.seasons:
        shortest = round(calendar.axis.seasons[0])
        seasons = [shortest] if _is_seasonal(timeline, target, shortest) else []
    if isinstance(lags, str):
        lags = _select_lag_count(timeline, target, horizon) if is_numeric else MIN_LAGS
        if seasons and adapt:
            lags = min(lags, MAX_LAGS_WITH_SEASON)
    lag_steps = [horizon + order - 1 for order in expand_lags(lags)]
    terms = [LagTerm(target, lag) for lag in lag_steps]
    base = None
    trend = (
        _classify_trend(timeline, target, lag_steps[0]) if adapt and is_numeric else "stationary"
    )
    if trend != "stationary":
        differences = [LagTerm(target, a, b) for a, b in pairwise(lag_steps)]
        terms = differences if trend == "trending" and differences else [terms[0], *differences]
        base = lag_steps[0]
    for season in seasons:
        lag = -(-horizon // season) * season
        if adapt and is_numeric:
            terms += _build_seasonal_terms(target, lag, lag_steps, season, base)
        else:
            terms.append(LagTerm(target, lag))
    excluded = {target, *calendar.key_columns, *known_ahead}
    for column in (name for name in timeline.frame if name not in excluded):
        column_lags = lag_steps[:1]
        if timeline.frame[column].dtype.kind in "iuf":
            column_lags = lag_steps[:2] if is_auto else lag_steps
        terms += [LagTerm(column, lag) for lag in column_lags]
    terms += [LagTerm(column, 0) for column in filter(None, (calendar.series, *known_ahead))]
    return LagPlan(target, horizon, list(dict.fromkeys(terms)), lag_steps, base)


def _build_seasonal_terms(
    target: str, lag: int, lag_steps: list[int], season: int, base: int | None
) -> list[LagTerm]:
    """Return seasonal means at the phase of the target and at the phases of the latest lags."""
    if base is None:
        return [LagTerm(target, lag + shift, None, season) for shift in (0, *lag_steps[:2])]
    pairs = [(0, base), *pairwise(lag_steps)]
    return [LagTerm(target, lag + first, lag + second, season) for first, second in pairs]


def _select_lag_count(timeline: Timeline, target: str, horizon: int) -> int:
    """Return the autoregressive order with the best penalized likelihood."""
    value_count = int(timeline.frame[target].count())
    for max_order in range(int(np.clip(value_count // 10, 1, MAX_LAGS)), 0, -1):
        lags = [0, *range(horizon, horizon + max_order)]
        columns = [timeline.get_lagged(target, lag)[-ORDER_SAMPLE_ROWS:] for lag in lags]
        matrix = np.column_stack(columns)[np.isfinite(columns).all(axis=0)]
        if len(matrix) >= MIN_COMPLETE_FRACTION * min(value_count, ORDER_SAMPLE_ROWS):
            break
    if len(matrix) < max_order + 4:
        return 1
    matrix = matrix - matrix.mean(0)

    def compute_criterion(order: int) -> float:
        x = matrix[:, 1 : order + 1]
        y = matrix[:, 0]
        error = np.mean((y - x @ np.linalg.lstsq(x, y)[0]) ** 2)
        return float(len(y) * np.log(error + 1e-12 * y.var() + 1e-300) + LAG_PENALTY * order)

    return min(range(min(MIN_LAGS, max_order), max_order + 1), key=compute_criterion)


def _classify_trend(timeline: Timeline, target: str, lag: int) -> TrendKind:
    values = timeline.frame[target].to_numpy()
    by_series = pd.Series(values).groupby(timeline.series)
    level = values - by_series.transform("mean").to_numpy()
    change = values - timeline.get_lagged(target, lag)
    is_known = np.isfinite(change)
    if is_known.sum() < 5 or not level[is_known].std() > 0:
        return "stationary"
    steps = pd.Series(timeline.steps)
    time = (steps - steps.groupby(timeline.series).transform("mean")).to_numpy()
    if abs(np.corrcoef(time[is_known], level[is_known])[0, 1]) > MIN_TREND_CORRELATION:
        return "trending"
    is_random_walk = change[is_known].var() < MAX_DIFFERENCE_VARIANCE * np.nanvar(values)
    return "random_walk" if is_random_walk else "stationary"


def _is_seasonal(timeline: Timeline, target: str, season: int) -> bool:
    """Return True if the mean first difference depends on the phase of `season` (an F test)."""
    change = pd.Series(timeline.frame[target].to_numpy() - timeline.get_lagged(target, 1))
    row_count = int(change.count())
    if row_count < 2 * season:
        return False
    phase_means = change.groupby(timeline.steps % season).transform("mean")[change.notna()]
    between = phase_means.var() / (season - 1)
    within = (change - phase_means).var() / (row_count - season)
    return bool(between > (1 + 4 * np.sqrt(2 / (season - 1))) * within)
