"""A forecasting problem, its sample of (origin, step ahead) rows, and their validation folds."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from evorun.data.time.panel import Origins, Panel
from evorun.data.time.series_calendar import Calendar
from evorun.losses import Loss, SmoothAbsoluteError, SquaredError
from evorun.models.forecast.error_model import compute_error_features
from evorun.models.forecast.global_models import WindowFeatures, compute_features, select_steps
from evorun.models.forecast.window_batch import LOCAL_MEMBERS, WindowLayout
from evorun.runtime.search_context import SearchContext
from evorun.search.forecast.effect_fitting import fit_effects
from evorun.search.forecast.effect_selection import add_window_regression
from evorun.search.forecast.layout_selection import choose_layout
from evorun.search.forecast.peer_fitting import fit_peers
from evorun.search.forecast.stage_limit import StageLimit

MEAN_METRICS = ("mse", "rmse", "r2", "poisson", "tweedie", "gamma")  # the others fit a quantile
ROWS_PER_ORIGIN = 6  # or more, if there are few origins
SMALL_SAMPLE_ROWS = 20_000  # up to this, every step of every origin is included
MAX_CANDIDATE_ORIGINS = 300_000
MAX_BATCH_SIZE = 500  # origins between deadline checks
MAX_TARGET_VALUE = 30.0  # training targets are clipped to this many units from the anchor
EFFECT_BUDGET_FRACTION = 0.4  # of the search's time
SAMPLING_BUDGET_FRACTION = 0.35  # of the time after the effects
DEFAULT_FOLD_COUNT = 2
VALIDATION_FRACTIONS = (0.25, 0.45)  # of a series: the bounds on twice the forecast steps


@dataclass(frozen=True)
class ForecastProblem:
    panel: Panel
    step_count: int
    metric: str = "mase"
    quantile: float = 0.5  # of the metric `pinball`
    first_step: int = 1  # earlier steps are trained on, but not validated
    lags: Sequence[int] | None = None  # lag features; lag 1 is the last value
    target: str = "y"  # its name in a formula
    calendar: Calendar | None = None  # for holidays, and the weekday and time of day of a step

    @property
    def predicts_median(self) -> bool:
        return self.metric not in MEAN_METRICS

    @property
    def loss(self) -> Loss:
        return SmoothAbsoluteError() if self.predicts_median else SquaredError()

    @property
    def scale_exponent(self) -> int:
        """The exponent of a series' scale in the metric."""
        if self.metric in ("mase", "mape", "rmsle", "gamma"):
            return 0
        return 1 if self.predicts_median else 2


@dataclass(frozen=True)
class OriginSample:
    """Rows of (origin, step ahead). Values are relative to the anchor, in window units."""

    features: WindowFeatures
    origins: Origins
    y: np.ndarray
    weight: np.ndarray
    unit: np.ndarray
    anchor: np.ndarray  # in the target's own units
    floor: np.ndarray
    kind: np.ndarray
    local: np.ndarray  # a column for each of LOCAL_MEMBERS
    error_features: np.ndarray
    recency: np.ndarray  # the squared fraction of its series that precedes the origin
    age: np.ndarray  # steps from the origin to its series' last value

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: np.ndarray) -> OriginSample:
        return OriginSample(**{name: part[rows] for name, part in vars(self).items()})

    @staticmethod
    def from_parts(parts: list[OriginSample]) -> OriginSample:
        series, steps = zip(*((p.origins.series, p.origins.step) for p in parts), strict=True)
        arrays = {
            name: np.concatenate([getattr(part, name) for part in parts])
            for name in vars(parts[0]).keys() - {"features", "origins"}
        }
        origins = Origins(np.concatenate(series), np.concatenate(steps))
        x = np.concatenate([part.features.x for part in parts])
        step = np.concatenate([part.features.step for part in parts])
        return OriginSample(replace(parts[0].features, x=x, step=step), origins, **arrays)

    @property
    def step_count(self) -> int:
        return self.features.step_count

    @property
    def target(self) -> np.ndarray:
        return np.clip(self.y, -MAX_TARGET_VALUE, MAX_TARGET_VALUE)

    def find_distinct_origins(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each distinct origin's first row, and each row's index into those."""
        return np.unique(self._encode_steps(0), return_index=True, return_inverse=True)[1:]

    def count_distinct_targets(self) -> int:
        return len(np.unique(self._encode_steps(self.features.step)))

    def estimate_effective_size(self) -> float:
        """Return the effective sample size. Errors are correlated within a series and a time."""
        time_count = len(np.unique(self.age - self.features.step))
        size = time_count**0.25 * self.count_distinct_targets() ** 0.75 / self.step_count**0.5
        return max(1.0, size)

    def _encode_steps(self, ahead: np.ndarray | int) -> np.ndarray:
        """Return a key per row that identifies its series and the step `ahead` of its origin."""
        series = self.origins.series
        return (self.origins.step + ahead) * (series.max(initial=0) + 1) + series


class ValidationFold(NamedTuple):
    """Consecutive origins of each series. Training uses the targets known at the first."""

    age: int  # steps from that first origin to its series' last value
    validation_indices: np.ndarray


@dataclass(frozen=True)
class RollingValidation:
    problem: ForecastProblem
    layout: WindowLayout
    sample: OriginSample
    origin_count: int  # the `max_origins` that reproduces the sample
    folds: list[ValidationFold]
    effect_stages: int | None = None  # that reproduces the effects; None for all

    @cached_property
    def rows(self) -> OriginSample:
        """The validation rows of all folds, concatenated."""
        indices = [fold.validation_indices for fold in self.folds]
        return self.sample[np.concatenate([np.empty(0, int), *indices])]

    @cached_property
    def training_samples(self) -> list[OriginSample]:
        """The training rows of each fold, then the whole sample for the final fit."""
        target_age = self.sample.age - self.sample.features.step
        return [*(self.sample[target_age >= fold.age] for fold in self.folds), self.sample]


def draw_validation(
    problem: ForecastProblem,
    max_origins: int,
    rng: np.random.Generator,
    context: SearchContext,
    *,
    fold_count: int | None = None,
    reserve_seconds: float = -math.inf,
    has_effects: bool = True,
    effect_stages: int | None = None,
) -> RollingValidation:
    """Fit the effects, and sample up to `max_origins` origins, favoring recent ones.

    Each stops once it has used its fraction of the time and under `reserve_seconds` remain.
    """

    def create_deadline_check(fraction: float) -> Callable[[], bool]:
        seconds = min(reserve_seconds, (1 - fraction) * max(0, context.get_remaining_seconds()))
        return lambda: context.get_remaining_seconds() < seconds or context.is_stopped()

    panel = problem.panel
    limit = StageLimit(effect_stages, create_deadline_check(EFFECT_BUDGET_FRACTION))
    layout = choose_layout(panel, problem.step_count, problem.lags, problem.predicts_median)
    origins, recency, available_count = _draw_origins(panel, max_origins, rng)
    if has_effects:
        if effects := fit_effects(panel, layout, problem.calendar, limit):
            events = [event.name for event in effects.terms.events if event.is_rare]
            layout = replace(layout, effects=effects, unlagged_events=events)
        layout = add_window_regression(layout, panel, problem.calendar)
        if peers := fit_peers(panel, layout):  # a new series varies as its peers do without effects
            layout = replace(layout, peers=peers, variation=peers.noise)
        problem = replace(problem, panel=layout.attach_effects(panel, origins, layout.step_count))
    is_expired = create_deadline_check(SAMPLING_BUDGET_FRACTION)
    # Each origin gets one step from each of `count` equal strata.
    count = min(layout.step_count, max(ROWS_PER_ORIGIN, SMALL_SAMPLE_ROWS // available_count))
    edges = np.linspace(1, layout.step_count + 1, count + 1).round().astype(int)
    ahead = edges[:-1] + (rng.random((len(origins), count)) * np.diff(edges)).astype(int)
    if problem.first_step > 1:
        ahead[:, -1] = layout.step_count
    size = min(
        layout.get_batch_size(np.diff(panel.offsets).max(), layout.step_count), MAX_BATCH_SIZE
    )

    def build_batch(start: int) -> OriginSample | None:
        if start and is_expired():
            return None
        batch = slice(start, start + size)
        return _build_rows(problem, layout, origins[batch], ahead[batch], recency[batch])

    with ThreadPoolExecutor(context.jobs) as pool:
        parts = list(pool.map(build_batch, range(0, len(origins), size)))
    if None in parts:
        parts = parts[: parts.index(None)]
        max_origins = len(parts) * size
    sample = OriginSample.from_parts([part for part in parts if part is not None])
    # The more origins were drawn, the less the sampling itself favors recent ones.
    fraction = min(max_origins, available_count) / available_count
    weight = sample.weight * (1 - fraction + fraction * sample.recency)
    sample = replace(sample, weight=weight / (weight.mean() if weight.any() else 1))
    folds = _split_folds(sample, problem, fold_count or DEFAULT_FOLD_COUNT)
    return RollingValidation(problem, layout, sample, max_origins, folds, limit.max_count)


def _split_folds(
    sample: OriginSample, problem: ForecastProblem, count: int
) -> list[ValidationFold]:
    step_count, length = sample.step_count, np.median(problem.panel.spans)
    span = np.clip(2 * step_count, *(fraction * length for fraction in VALIDATION_FRACTIONS))
    span = max(1, span, min(step_count, length - 2))
    edges = np.unique(np.linspace(0, span, count + 1).round().astype(int)).tolist()
    is_scored = sample.features.step >= min(problem.first_step, step_count)
    folds = [
        ValidationFold(far, np.flatnonzero((sample.age > near) & (sample.age <= far) & is_scored))
        for near, far in pairwise(edges)
    ]
    return [fold for fold in folds if len(fold.validation_indices)]


def _draw_origins(
    panel: Panel, max_origins: int, rng: np.random.Generator
) -> tuple[Origins, np.ndarray, int]:
    """Return origins (any prefix is a valid sample), their recency, and the number available."""
    observed = panel.observed
    first = np.flatnonzero(np.diff(observed.series, prepend=-1))
    counts = np.diff(first, append=len(observed))
    size = min(len(observed), MAX_CANDIDATE_ORIGINS)
    indices = np.sort(rng.choice(len(observed), size, replace=False))
    group = np.searchsorted(first, indices, side="right") - 1
    before = indices - first[group]
    count = counts[group]
    is_usable = (before < count - 1) | (counts.max() == 1)
    indices = indices[is_usable]
    recency = ((before + 0.5) / count)[is_usable] ** 2
    order = np.argsort(rng.exponential(size=len(indices)) / recency)[:max_origins]
    return observed[indices[order]], recency[order], len(indices)


def _build_rows(
    problem: ForecastProblem,
    layout: WindowLayout,
    origins: Origins,
    ahead: np.ndarray,
    recency: np.ndarray,
) -> OriginSample:
    panel = problem.panel
    batch = layout.create_batch(panel, origins, layout.step_count)
    anchor = select_steps(batch.anchor, ahead)
    unit = batch.unit[:, None]

    def expand_origins(values: np.ndarray) -> np.ndarray:
        return np.repeat(values, ahead.shape[1])

    def scale_values(values: np.ndarray) -> np.ndarray:
        return ((values - anchor) / unit).ravel()

    # An error in the target's units is the adjusted one times the effect's factor.
    factor = select_steps(batch.factor, ahead) ** (1 if problem.predicts_median else 2)
    weight = (unit**problem.scale_exponent * factor).ravel()
    targets = batch.adjust(panel.get_windows(origins, np.arange(1, layout.step_count + 1)))
    if panel.weights is not None:
        weight = weight * np.nan_to_num(panel.get_windows(origins, ahead, panel.weights)).ravel()
    local = map(batch.forecast, LOCAL_MEMBERS)
    last = panel.ends.step[np.searchsorted(panel.ends.series, origins.series)]
    sample = OriginSample(
        features=compute_features(batch, ahead),
        origins=Origins(expand_origins(origins.series), expand_origins(origins.step)),
        y=scale_values(select_steps(targets, ahead)),
        weight=weight,
        unit=expand_origins(batch.unit),
        anchor=anchor.ravel(),
        floor=scale_values(batch.adjusted_floor),
        kind=expand_origins(batch.kind),
        local=np.column_stack([scale_values(select_steps(values, ahead)) for values in local]),
        error_features=compute_error_features(batch, ahead).reshape(ahead.size, -1),
        recency=expand_origins(recency),
        age=expand_origins(last - origins.step),
    )
    # A constant window has no scale for its errors.
    return sample[~np.isnan(sample.y) & expand_origins(batch.has_variation)]
