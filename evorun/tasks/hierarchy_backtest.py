"""The choice of a hierarchy's reconciliation on the training steps, and its scores by level."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from evorun.data.time.panel import Origins, Panel
from evorun.data.time.timeline import Timeline
from evorun.metrics import TargetData
from evorun.models.forecast.aggregate_forecasts import iter_base_forecasts, select_smoothing
from evorun.models.forecast.distribution import Distribution
from evorun.models.forecast.forecast_model import ForecastModel
from evorun.models.forecast.hierarchy import Hierarchy
from evorun.models.forecast.reconciliation import HierarchyForecast, Reconciler
from evorun.models.forecast.sampling import (
    HIERARCHY_CELLS,
    StepSelection,
    compute_hierarchy_columns,
)
from evorun.models.forecast.windows import compute_naive_error
from evorun.models.forecast_options import NO_OPTIONS
from evorun.tasks.backtest import (
    FORECAST_COLUMNS,
    MAX_BACKTEST_SERIES,
    MAX_HIERARCHY_TIMES,
    Backtest,
    HoldoutWindow,
    get_mase_season,
)

UNRECONCILED = "unreconciled"
TOTAL_LEVEL = "total"
MAX_VALIDATION_SERIES = 600  # a larger hierarchy is validated on a sample, without correlations
MAX_VALIDATION_ORIGINS = 1800  # over all series
VALIDATION_FRACTION = 0.5  # of the median series' training steps
MAX_RANK = 64
MIN_SHRINKAGE = 0.05
LOG_ERROR_DEVIATION = 0.7  # the standard error of a log RMSE over one forecast period
MIN_VALIDATION_PERIODS = 2  # one period has one trend, which the trained members have learned
BACKTEST_PATH_CELLS = 2_000_000  # over all origins, unless a hierarchy is too large for that
CANDIDATES = (
    Reconciler("mint", smooths_aggregates=True),
    Reconciler("mint"),
    Reconciler("bottom_up"),
)


@dataclass(frozen=True, eq=False)
class HierarchyOrigin:
    """The unreconciled forecasts from one time, of the leaves that have a scored value after it."""

    step: int
    indices: np.ndarray  # of the leaves, among the backtest's origins
    base: HierarchyForecast
    smoothed: HierarchyForecast  # with the aggregates of `select_smoothing`
    is_scored: np.ndarray  # shape (leaf, step)
    leaf_actual: np.ndarray  # shape (leaf, step)
    naive_error: np.ndarray  # of each aggregate

    def sum_scored(self, values: np.ndarray | int) -> np.ndarray:
        """Return each node's sum of the scored leaves' `values`, shape (node, step)."""
        return self.base.hierarchy.extend_to_nodes(np.where(self.is_scored, values, 0))

    @cached_property
    def actual(self) -> np.ndarray:
        """Shape (node, step). NaN where no leaf is scored."""
        return np.where(self.sum_scored(1) > 0, self.sum_scored(self.leaf_actual), np.nan)

    @cached_property
    def unscored_mean(self) -> np.ndarray:
        """The part of each node's own forecast that is of leaves without a value."""
        mean = self.base.leaves.mean
        return self.base.hierarchy.extend_to_nodes(mean) - self.sum_scored(mean)

    def get_base(self, reconciler: Reconciler) -> HierarchyForecast:
        return self.smoothed if reconciler.smooths_aggregates else self.base


def iter_hierarchy_origins(
    backtest: Backtest, leaves: Distribution, model: ForecastModel, panel: Panel, timeline: Timeline
) -> Iterator[HierarchyOrigin]:
    """Yield each time of `backtest`, whose forecasts by `model` are `leaves`."""
    origins, step_count = backtest.origins, backtest.step_count
    actual = panel.get_windows(origins, np.arange(1, step_count + 1))
    models, season = [model, select_smoothing(model)], get_mase_season(panel)
    forecasts = iter_base_forecasts(models, panel, timeline.series_names, origins, leaves)
    hierarchy = None
    for indices, (base, smoothed) in forecasts:
        if base.hierarchy is not hierarchy:
            hierarchy = base.hierarchy
            totals = hierarchy.aggregate_panel(panel, origins.series[indices], season)
        step, is_scored = origins.step[indices[0]], backtest.is_scored[indices]
        nodes = Origins(np.arange(len(totals)), np.full(len(totals), step))
        naive_error = compute_naive_error(totals, nodes, season)
        yield HierarchyOrigin(
            step, indices, base, smoothed, is_scored, actual[indices], naive_error
        )


def find_innermost_groups(timeline: Timeline) -> np.ndarray:
    """Return each series' parent, so that a sample of the series can consist of whole groups."""
    return Hierarchy.from_names(timeline.series_names).ancestors[:, -1]


def count_node_origins(timeline: Timeline, backtest_count: int) -> int:
    """Return about how many windows a run forecasts, given its backtests' origins of leaves.

    The validation and the report's chart add origins, and each leaf adds its share of aggregates.
    """
    leaf_count = len(timeline.series_names)
    validation_count = min(MAX_VALIDATION_ORIGINS, MAX_HIERARCHY_TIMES * leaf_count)
    chart_count = leaf_count if leaf_count <= MAX_BACKTEST_SERIES else 0
    node_count = len(Hierarchy.from_names(timeline.series_names).keys)
    return (backtest_count + validation_count + chart_count) * node_count // leaf_count


def validate_hierarchy(
    model: ForecastModel,
    training: Panel,
    timeline: Timeline,
    step_count: int,
    thread_count: int = 1,
) -> list[HierarchyOrigin]:
    """Return rolling forecasts over the later steps of `training`, in time order."""
    span = max(1, round(VALIDATION_FRACTION * np.median(training.spans)))
    span = min(span, MAX_HIERARCHY_TIMES * step_count)
    stops = np.full(len(training), training.ends.step.max())
    series_count = min(len(training), MAX_VALIDATION_SERIES)
    backtest = Backtest.from_window(
        training,
        HoldoutWindow(stops - span, stops),
        first_step=1,
        step_count=step_count,
        max_series=MAX_VALIDATION_SERIES,
        time_count=min(MAX_HIERARCHY_TIMES, MAX_VALIDATION_ORIGINS // series_count),
        groups=find_innermost_groups(timeline),
    )
    if not len(backtest.origins):
        return []
    backtest, (leaves,) = backtest.forecast([model], training, thread_count)
    return list(iter_hierarchy_origins(backtest, leaves, model, training, timeline))


def choose_reconciler(origins: list[HierarchyOrigin], is_complete: bool) -> Reconciler:
    """Return the first of CANDIDATES whose loss over all levels is within chance of the lowest.

    The model was trained and selected on these leaves, which favors the later candidates. MinT is
    compared without its correlations, which are fitted to the same errors. They are used only if
    `is_complete`, which says that `origins` are not of a sample of the series.
    """
    period_count = _count_times(origins) / origins[0].actual.shape[1] if origins else 0
    if period_count < MIN_VALIDATION_PERIODS:
        return CANDIDATES[0]
    losses = np.array([_compute_loss(candidate, origins) for candidate in CANDIDATES])
    best = CANDIDATES[np.argmax(losses - losses.min() <= LOG_ERROR_DEVIATION / period_count**0.5)]
    has_correlations = best.method == "mint" and is_complete
    return fit_correlations(best, origins) if has_correlations else best


def fit_correlations(reconciler: Reconciler, origins: list[HierarchyOrigin]) -> Reconciler:
    """Estimate the errors' correlation, with the shrinkage of Schäfer and Strimmer (2005)."""
    keys = pd.Index(dict.fromkeys(key for origin in origins for key in origin.base.hierarchy.keys))
    step_count = origins[0].actual.shape[1]
    by_origin = np.zeros((len(keys), len(origins), step_count))
    for number, origin in enumerate(origins):
        base = origin.get_base(reconciler)
        errors = origin.actual - (base.mean - origin.unscored_mean)
        scaled = errors / np.sqrt(base.variance + 1e-300)
        by_origin[keys.get_indexer(base.hierarchy.keys), number] = np.nan_to_num(scaled)
    scores = np.clip(by_origin, -5, 5).reshape(len(keys), -1)
    scores /= np.linalg.norm(scores, axis=1, keepdims=True) + 1e-300
    left, singular_values, _ = np.linalg.svd(scores, full_matrices=False)
    # Both sums are over distinct pairs of nodes. Errors of one time or origin are correlated.
    squares = scores**2
    correlation_sum = (singular_values**4).sum() - (squares.sum(1) ** 2).sum()
    product_sum = scores.shape[1] * ((squares.sum(0) ** 2).sum() - (squares**2).sum())
    noise = (product_sum - correlation_sum) * np.sqrt(step_count) / _count_times(origins)
    shrinkage = float(np.clip(noise / max(correlation_sum, 1e-300), MIN_SHRINKAGE, 1))
    factors = (left * singular_values)[:, :MAX_RANK]
    return replace(reconciler, shrinkage=shrinkage, keys=keys.tolist(), factors=factors)


def _compute_loss(reconciler: Reconciler, origins: list[HierarchyOrigin]) -> float:
    """Return the mean over the levels of the log root sum of squared errors."""
    totals = []
    for origin in origins:
        forecast = reconciler.reconcile(origin.get_base(reconciler))
        errors = origin.actual - origin.sum_scored(forecast.leaves.mean)
        totals.append(np.bincount(origin.base.hierarchy.levels, np.nansum(errors**2, 1)))
    return float(np.log(np.sum(totals, 0) + 1e-300).mean() / 2)


def _count_times(origins: list[HierarchyOrigin]) -> int:
    """Return the number of distinct times that `origins` forecast."""
    return len({item.step + step for item in origins for step in range(item.actual.shape[1])})


@dataclass(frozen=True)
class HierarchyResults:
    """The backtest of the aggregates, and the unreconciled forecast of the leaves."""

    backtest: Backtest  # with a row per aggregate and scored step
    rows: pd.DataFrame  # their `level`, `origin` and `step`
    forecasts: dict[str, pd.DataFrame]
    unreconciled_leaves: pd.DataFrame

    def score_levels(
        self, leaves: Backtest, forecasts: dict[str, pd.DataFrame], names: list[str], level: float
    ) -> pd.DataFrame:
        """Return each model's scores per level, given the leaves' backtest and key `names`."""
        forecasts, tables = forecasts | {UNRECONCILED: self.unreconciled_leaves}, {}
        leaf_levels = np.full(len(leaves.target_data.y), len(names))
        for model, forecast in self.forecasts.items():
            aggregates = self.backtest.score_groups(self.rows.level.to_numpy(), forecast, level)
            table = pd.concat(
                [aggregates, leaves.score_groups(leaf_levels, forecasts[model], level)]
            )
            tables[model] = table.set_axis([TOTAL_LEVEL, *names])
        return pd.concat(tables, names=["model", "level"]).reset_index()


def reconcile_backtest(
    backtest: Backtest,
    origins: list[HierarchyOrigin],
    reconciler: Reconciler,
    distributions: dict[str, Distribution],
    level: float,
) -> tuple[pd.DataFrame, HierarchyResults]:
    """Return the reconciled forecast of the backtest's rows, and the aggregates' results.

    The first of `distributions` is the model's. The others, the baselines, are summed bottom-up.
    """
    (name, unreconciled), *baselines = distributions.items()
    leaves = np.empty((*backtest.is_scored.shape, len(FORECAST_COLUMNS)))
    rows = []
    forecasts: dict[str, list[np.ndarray]] = {
        model: [] for model in (name, UNRECONCILED, *dict(baselines))
    }
    max_cells = min(HIERARCHY_CELLS, BACKTEST_PATH_CELLS // len(origins))
    for origin in origins:
        base, count = origin.base, origin.base.hierarchy.aggregate_count
        steps = np.broadcast_to(np.arange(backtest.step_count), origin.is_scored.shape)
        selection = StepSelection(steps, origin.is_scored)
        forecast = reconciler.reconcile(origin.get_base(reconciler))
        columns = compute_hierarchy_columns(forecast, selection, level, NO_OPTIONS, max_cells)
        leaves[origin.indices] = columns[count:]
        nodes, ahead = cells = np.nonzero(~np.isnan(origin.actual[:count]))
        keys = {"level": base.hierarchy.levels[nodes], "origin": origin.step, "step": ahead + 1}
        values = {"actual": origin.actual[cells], "naive_error": origin.naive_error[nodes]}
        rows.append(pd.DataFrame(keys | values))
        forecasts[name].append(columns[cells])
        own = _stack_means(base.aggregates, level) - origin.unscored_mean[:count, :, None]
        forecasts[UNRECONCILED].append(own[cells])
        for model, distribution in baselines:
            point = origin.sum_scored(distribution.point[origin.indices])[cells]
            forecasts[model].append(np.column_stack([point, np.full((len(point), 2), np.nan)]))

    def build_frame(values: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame(values, columns=FORECAST_COLUMNS)

    table = pd.concat(rows, ignore_index=True)
    target_data = TargetData(table.actual.to_numpy(), naive_error=table.naive_error.to_numpy())
    results = HierarchyResults(
        replace(backtest, target_data=target_data),
        table,
        {model: build_frame(np.concatenate(parts)) for model, parts in forecasts.items()},
        build_frame(_stack_means(unreconciled, level)[backtest.is_scored]),
    )
    return build_frame(leaves[backtest.is_scored]), results


def _stack_means(distribution: Distribution, level: float) -> np.ndarray:
    """Return the mean and the interval, shape (origin, step, 3)."""
    forecast = distribution.compute_forecast(level)
    return np.dstack([distribution.mean, forecast.lower, forecast.upper])
