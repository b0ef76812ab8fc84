"""The fit of the effects on all years and all series.

Smoothing is linear, so the forecast errors of a series without its effects are the errors of the
series minus those of the design's columns. Regressing the former on the latter therefore gives the
effects that make the series easiest to forecast, whatever its level and season do.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise

import numpy as np

from evorun.data.time.panel import Panel
from evorun.data.time.series_calendar import Calendar
from evorun.data.time.timeline import concatenate_ranges
from evorun.models.forecast import effect_kernels
from evorun.models.forecast.effect_model import (
    EffectModel,
    iter_chunks,
    list_group_labels,
    sum_groups,
)
from evorun.models.forecast.effect_terms import (
    Block,
    EffectTerms,
    compute_harmonics,
    compute_series_means,
)
from evorun.models.forecast.window_batch import MIN_FACTOR, Sparsity, WindowLayout
from evorun.search.forecast.effect_selection import choose_terms, encode_groups
from evorun.search.forecast.hierarchical_regression import (
    Columns,
    RegressionFit,
    Statistics,
    fit_regression,
)
from evorun.search.forecast.stage_limit import StageLimit

# The shared effects and the priors are fitted on a sample of series within these limits.
MAX_SAMPLE_ROWS = 120_000
SAMPLE_SERIES_RANGE = (10, 300)
HOLIDAY_COST = 3  # divides those limits, since a calendar adds about 100 columns
MAX_SERIES_STEPS = 30_000  # the latest
HOLDOUT_FRACTION = 0.25  # of each series: selects the link and the shrinkage
MAX_HOLDOUT_LOSS = 1.03  # relative to no effects; above it, the model has none
MAX_SHORT_HOLDOUT_LOSS = 0.7  # the same with fewer rows than columns, which fit by chance
# A holdout loss must be this much lower to displace an earlier candidate. A factor stays right when
# the level changes, so the log link comes first and has the larger margin.
LINK_PREFERENCE, MIN_IMPROVEMENT = 1.025, 1.005
MIN_ZERO_FRACTION = 0.03  # of a series, for Poisson regression; rarer zeros are small values
ZERO_LOG_VALUE = 0.02  # replaces those, relative to the series' mean
LEVEL_RATES = (0.15, 0.03, 0.5)  # of the smoothing; the first is the initial one
SEASON_RATE = 0.4  # fast, so that a season's drift over the year is not fitted as an effect
INFLATIONS = (3.0, 1.0, 12.0)  # of the noise variance; the first is the initial one
QUICK_ITERATIONS, FINAL_ITERATIONS = 5, 10
COUNT_ITERATIONS = 2  # further reweighting steps if a series has zeros and the link is log
HUBER_THRESHOLD = 2.5  # in mean absolute residuals
YEAR_HARMONICS = 3
MIN_BLOCK_EVIDENCE = 0.2  # in noise variances; a block that explains less is dropped
MAX_SPARSE_FRACTION = 0.1  # of series; with more, effects are factors, which keep zeros
LOG_EFFECT_MARGIN = 0.25  # beyond the range of the training rows' total log effects
BASELINE = ""  # the component of the columns that are fitted, but left to the members


@dataclass(frozen=True)
class EffectData:
    """Rows of some series, with their design for one link."""

    rows: Panel
    terms: EffectTerms
    is_log: bool
    layout: WindowLayout
    period: int  # of the smoothing
    block_keys: list[str] | None = None  # None keeps all blocks

    @cached_property
    def centers(self) -> np.ndarray:
        return self.terms.compute_centers(self.rows)

    @cached_property
    def scales(self) -> np.ndarray:
        return np.nan_to_num(compute_series_means(np.abs(self.rows.values), self.rows))

    @cached_property
    def blocks(self) -> list[tuple[Block, np.ndarray]]:
        """The blocks with their values. Those of BASELINE, a drift and long seasons, are last."""
        steps = concatenate_ranges(self.rows.starts, self._lengths)
        drift = (steps - self._to_rows(self.rows.starts))[None].astype(np.float32) / 100
        blocks = [
            *self.terms.iter_blocks(self.rows, self.centers),
            Block(BASELINE, "drift", drift.copy),
        ]
        for season in self.layout.seasons + self.layout.cycles:
            if season != round(season) or season > self.period:
                distances = np.arange(steps.min(), steps.max() + 1)
                waves = compute_harmonics(distances, season, YEAR_HARMONICS)
                blocks.append(
                    Block(BASELINE, f"{season}", partial(waves.take, steps - steps.min(), 1))
                )
        keys = self.block_keys
        built = ((block, block.build()) for block in blocks if keys is None or block.key in keys)
        return [(block, values) for block, values in built if len(values)]

    @cached_property
    def columns(self) -> Columns:
        blocks, sizes = [block for block, _ in self.blocks], [len(x) for _, x in self.blocks]
        components = np.unique([block.component for block in blocks], return_inverse=True)[1]
        is_shared = np.repeat([block.is_shared for block in blocks], sizes)
        priors = np.array([block.prior for block in blocks])
        return Columns(
            np.arange(len(blocks)).repeat(sizes), components.repeat(sizes), is_shared, priors
        )

    @cached_property
    def design(self) -> np.ndarray:
        return np.vstack([values for _, values in self.blocks], dtype=np.float32)

    @cached_property
    def effect_size(self) -> int:
        """The number of leading columns that are not of BASELINE."""
        return sum(len(x) for block, x in self.blocks if block.component != BASELINE)

    @cached_property
    def is_holdout(self) -> np.ndarray:
        ages = concatenate_ranges(0 * self._lengths, self._lengths)
        return ages >= self._to_rows((1 - HOLDOUT_FRACTION) * self._lengths)

    @cached_property
    def has_zeros(self) -> np.ndarray:
        """Per row: whether its series has more than a few zeros."""
        fractions = compute_series_means(1.0 * (self.rows.values == 0), self.rows)
        return self._to_rows(fractions > MIN_ZERO_FRACTION)

    def compute_effects(self, coefficients: np.ndarray) -> np.ndarray:
        size = self.effect_size
        return self._multiply_rows(coefficients[:, :size], self.design[:size])

    def compute_statistics(
        self, rate: float, coefficients: np.ndarray | None, is_used: np.ndarray | bool = True
    ) -> Statistics:
        """Return the statistics of the rows `is_used`, reweighted around `coefficients`."""
        target, weights = self._compute_working_target(coefficients)
        errors = np.vstack([self.design, target], dtype=np.float32)
        is_scored = self._filter_columns(errors, ~np.isnan(target), rate) & is_used
        if coefficients is not None:
            sizes = np.abs(errors[-1] - self._multiply_rows(coefficients, errors[:-1]))
            mean_sizes = compute_series_means(np.where(is_scored, sizes, np.nan), self.rows)
            limit = self._to_rows(mean_sizes)
            huber = np.fmin(1, (HUBER_THRESHOLD * limit + 1e-30) / (sizes + 1e-30))
            weights = weights * np.where(self.has_zeros, 1, huber)
        errors *= np.sqrt(weights * is_scored).astype(np.float32)
        parts = (errors[:, start:stop] for start, stop in pairwise(self.rows.offsets))
        counts = np.diff(np.append(0, is_scored.cumsum())[self.rows.offsets])
        return Statistics(np.array([part @ part.T for part in parts], float), counts)

    def score_effects(self, effects: np.ndarray) -> tuple[float, float]:
        """Return the mean scaled holdout error with `effects`, and the level rate that gives it."""
        factor = np.exp(effects.clip(-20, 20)) if self.is_log else np.ones(len(effects))
        adjusted = (self._values - (0 if self.is_log else effects)) / factor
        has_value = ~np.isnan(adjusted)
        powers = np.where(self.has_zeros, 2, 1)  # the median of an intermittent series is 0
        losses = {}
        for rate in LEVEL_RATES:
            errors = adjusted[None].astype(np.float32)
            is_scored = self._filter_columns(errors, has_value & (factor > MIN_FACTOR), rate)
            errors = np.where(factor > MIN_FACTOR, errors[0] * factor, self._values - factor)
            is_scored = self.is_holdout & (is_scored | (factor <= MIN_FACTOR))
            row_losses = np.where(is_scored, np.abs(errors) ** powers, np.nan)
            means = compute_series_means(row_losses, self.rows)
            series_losses = means ** (1 / powers[self.rows.offsets[:-1]]) / self._spreads
            losses[rate] = float(np.nansum(series_losses))
        return min((loss, rate) for rate, loss in losses.items())

    def _compute_working_target(
        self, coefficients: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the target on the link's scale, and its weights.

        A series with zeros has no logarithm, so it gets a step of Poisson regression instead.
        """
        values, weights = self._values, np.ones(len(self._values))
        if not self.is_log:
            return values - self._to_rows(compute_series_means(values, self.rows)), weights
        logs = np.log(np.maximum(values, ZERO_LOG_VALUE) + 0.1 * self.has_zeros)
        if coefficients is None or not self.has_zeros.any():
            return logs, weights
        effects = self.compute_effects(coefficients).clip(-8, 8)
        factor = np.exp(effects)
        expected = factor / self._to_rows(compute_series_means(factor + 0 * values, self.rows))
        working = effects + np.minimum(values / expected, 1000)
        return np.where(self.has_zeros, working, logs), np.where(self.has_zeros, expected, 1)

    def _filter_columns(
        self, columns: np.ndarray, has_value: np.ndarray, rate: float
    ) -> np.ndarray:
        """Replace `columns` by their forecast errors, and return the mask of the scored rows."""
        is_scored, horizon = np.empty(len(has_value), bool), max(1, self.layout.step_count // 2)
        effect_kernels.compute_forecast_errors(
            columns,
            has_value,
            self.rows.offsets,
            self.period,
            horizon,
            (rate, SEASON_RATE),
            is_scored,
        )
        return is_scored

    def _multiply_rows(self, coefficients: np.ndarray, columns: np.ndarray) -> np.ndarray:
        pairs = zip(coefficients.astype(np.float32), pairwise(self.rows.offsets), strict=True)
        return np.concatenate(
            [row @ columns[:, start:stop] for row, (start, stop) in pairs], dtype=float
        )

    def _to_rows(self, values: np.ndarray) -> np.ndarray:
        return values.repeat(self._lengths)

    @cached_property
    def _lengths(self) -> np.ndarray:
        return np.diff(self.rows.offsets)

    @cached_property
    def _values(self) -> np.ndarray:
        return self.rows.values / self._to_rows(np.where(self.scales > 0, self.scales, 1))

    @cached_property
    def _spreads(self) -> np.ndarray:
        means = self._to_rows(compute_series_means(self._values, self.rows))
        spreads = compute_series_means(np.abs(self._values - means), self.rows)
        return np.where(spreads > 0, spreads, np.inf)


@dataclass(frozen=True)
class EffectCandidate:
    """A fit without the holdout rows."""

    data: EffectData
    fit: RegressionFit
    loss: float
    rate: float


def has_effect_terms(panel: Panel, calendar: Calendar | None) -> bool:
    return bool(calendar and calendar.holidays) or any(c.known_ahead for c in panel.covariates)


def fit_effects(
    panel: Panel, layout: WindowLayout, calendar: Calendar | None, limit: StageLimit | None = None
) -> EffectModel | None:
    """Return the effects of the holidays and known-ahead columns, or None if they do not help.

    Past `limit`, no further candidate is tried, and the remaining series get their groups' effects.
    """
    if not has_effect_terms(panel, calendar):
        return None
    limit = limit or StageLimit()
    series, stops = panel.ends.series, np.zeros(len(panel), int)
    stops[series] = panel.ends.step
    starts = np.maximum(panel.starts, stops - MAX_SERIES_STEPS + 1)
    lengths = stops - starts + 1
    order = np.random.default_rng(0).permutation(series)
    cost = HOLIDAY_COST if calendar and calendar.holidays else 1
    count = int(np.searchsorted(cost * lengths[order].cumsum(), MAX_SAMPLE_ROWS))
    count = max(SAMPLE_SERIES_RANGE[0], min(count, SAMPLE_SERIES_RANGE[1] // cost))
    sample, others = np.sort(order[:count]), np.sort(order[count:])
    rows = panel.slice_series(sample, starts[sample], stops[sample])
    labels, groups = encode_groups(panel, sample)
    best = _select_candidate(_list_designs(panel, rows, layout, calendar), groups, limit)
    if best is None:
        return None

    data, fit = best.data, best.fit
    for is_pruned in (False, True):
        statistics = data.compute_statistics(best.rate, fit.coefficients)
        fit = fit_regression(statistics, data.columns, groups, fit.inflation, FINAL_ITERATIONS)
        if not is_pruned:
            data, fit = _prune_blocks(data, fit, statistics)
    if not (size := data.effect_size):
        return None
    deviations = np.vstack([np.empty((0, len(fit.shared))), *fit.group_deviations])
    parts = [(fit.coefficients, data.centers, data.scales)]
    for chunk in iter_chunks(others, lengths):
        part = replace(data, rows=panel.slice_series(chunk, starts[chunk], stops[chunk]))
        series_labels = [list_group_labels(panel, key) for key in panel.get_keys(chunk)]
        coefficients = means = fit.shared + sum_groups(series_labels, labels, deviations)
        if limit.allow_stage():
            coefficients = fit.fit_series(part.compute_statistics(best.rate, means), means)
        parts.append((coefficients, part.centers, part.scales))
    keys = panel.get_keys(np.append(sample, others))
    has_key = [key is not None for key in keys]
    coefficients, centers, scales = (
        np.concatenate(arrays)[has_key] for arrays in zip(*parts, strict=True)
    )
    effects = data.compute_effects(fit.coefficients)
    margin = LOG_EFFECT_MARGIN if data.is_log else 1e30
    return EffectModel(
        terms=data.terms,
        is_log=data.is_log,
        block_sizes={block.key: len(x) for block, x in data.blocks if block.component != BASELINE},
        shared=fit.shared[:size],
        group_labels=labels,
        group_deviations=deviations[:, :size],
        keys=[key for key in keys if key is not None],
        coefficients=coefficients[:, :size].astype(np.float32),
        centers=centers,
        scales=scales,
        low=float(min(effects.min(), 0) - 4 * margin),
        high=float(max(effects.max(), 0) + margin),
    )


def _list_designs(
    panel: Panel, rows: Panel, layout: WindowLayout, calendar: Calendar | None
) -> list[EffectData]:
    """Return a design for each link, and with a long step labeled by its start or by its end."""
    span = np.median(np.diff(rows.offsets))
    period = max([1, *(round(s) for s in layout.seasons if s == round(s) and 4 * s <= span)])
    links = [False]
    if layout.nonnegative:
        recent = rows.get_windows(rows.ends, np.arange(1 - layout.window_length, 1))
        is_sparse = Sparsity.from_windows(recent, round(min(layout.seasons, default=1))).is_sparse
        links = [True] if is_sparse.mean() > MAX_SPARSE_FRACTION else [True, False]
    designs = []
    for is_log in links:
        terms = choose_terms(panel, rows, calendar, is_log)
        designs.append(EffectData(rows, terms, is_log, layout, period))
        if terms.holidays and not terms.holidays.is_daily:
            terms = replace(terms, holidays=replace(terms.holidays, is_labeled_by_end=True))
            designs.append(EffectData(rows, terms, is_log, layout, period))
    return designs


def _select_candidate(
    designs: list[EffectData], groups: list[np.ndarray], limit: StageLimit
) -> EffectCandidate | None:
    """Return the design and the shrinkage with the lowest holdout loss, unless none is better."""

    def fit_candidate(
        data: EffectData, statistics: Statistics, inflation: float
    ) -> EffectCandidate:
        fit = fit_regression(statistics, data.columns, groups, inflation, QUICK_ITERATIONS)
        return EffectCandidate(
            data, fit, *data.score_effects(data.compute_effects(fit.coefficients))
        )

    def weight_rows(data: EffectData, candidate: EffectCandidate | None) -> Statistics:
        if candidate is None:
            return data.compute_statistics(LEVEL_RATES[0], None, ~data.is_holdout)
        return data.compute_statistics(candidate.rate, candidate.fit.coefficients, ~data.is_holdout)

    def choose_better(best: EffectCandidate | None, other: EffectCandidate) -> EffectCandidate:
        if best is None:
            return other
        margin = MIN_IMPROVEMENT if best.data.is_log == other.data.is_log else LINK_PREFERENCE
        return other if other.loss * margin < best.loss else best

    best = None
    while designs and (best is None or limit.allow_stage()):
        data = designs.pop(0)  # frees the rejected design
        if not data.effect_size:
            continue
        candidate = fit_candidate(data, weight_rows(data, None), INFLATIONS[0])
        for _ in range(COUNT_ITERATIONS if data.is_log and data.has_zeros.any() else 0):
            candidate = fit_candidate(data, weight_rows(data, candidate), INFLATIONS[0])
        best = choose_better(best, candidate)
    if best is None:
        return None
    data, statistics = best.data, weight_rows(best.data, best)
    for index, inflation in enumerate(INFLATIONS):
        if limit.allow_stage():
            best = choose_better(
                best if index else None, fit_candidate(data, statistics, inflation)
            )
    plain_loss = data.score_effects(np.zeros(len(data.rows.values)))[0]
    is_short = statistics.counts.sum() < data.effect_size
    max_loss = plain_loss * (MAX_SHORT_HOLDOUT_LOSS if is_short else MAX_HOLDOUT_LOSS)
    return best if best.loss < max_loss else None


def _prune_blocks(
    data: EffectData, fit: RegressionFit, statistics: Statistics
) -> tuple[EffectData, RegressionFit]:
    """Drop the blocks that explain almost nothing, which saves their cost in every forecast."""
    noise = fit.inflation * statistics.estimate_noise(fit.coefficients, 0)
    norms = np.diagonal(statistics.products, axis1=1, axis2=2)[:, :-1] / noise[:, None]
    evidence = np.bincount(data.columns.blocks, (norms * fit.coefficients**2).sum(0))
    is_kept = evidence > MIN_BLOCK_EVIDENCE * len(noise) ** 0.5
    is_kept |= [block.name == "drift" for block, _ in data.blocks]
    keys = [block.key for (block, _), keep in zip(data.blocks, is_kept, strict=True) if keep]
    coefficients = fit.coefficients[:, is_kept[data.columns.blocks]]
    return replace(data, block_keys=keys), replace(fit, coefficients=coefficients)
