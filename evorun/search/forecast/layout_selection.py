"""Selection of a panel's window layout: seasons, window length and covariate scaling."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from evorun.data.time.panel import Panel
from evorun.errors import InputError
from evorun.models.forecast import windows
from evorun.models.forecast.window_batch import Sparsity, WindowLayout

MIN_WINDOW_LENGTH = 400
MAX_TRAINED_STEPS = 2000  # local members extend a forecast beyond these
DEFAULT_LAG_COUNT = 6  # doubled if there is no season
SCALING_ROWS = 1_000_000  # used to standardize the covariates
MAX_PERIOD = 2100  # steps; a week of five-minute steps fits
MAX_SEASONS = 3
# A window has three years, so one year's level shift could pass for part of the yearly season.
LONG_NOISE_MARGIN = 4.0
SAMPLED_SERIES = 100
SAMPLED_STEPS = 4000
MAX_MULTIPLES = 8  # of a period, at which its autocorrelation is tested
MIN_CYCLES = 3.5  # needed to detect a season that is not in the calendar
# A period's autocorrelation must exceed that of other lags by these margins, and by MIN_Z_SCORE
# standard errors. Differences reveal sharp seasons, and levels smooth ones.
MIN_DIFFERENCE_MARGIN = 0.15
MIN_LEVEL_MARGIN = 0.6
MIN_Z_SCORE = 5.5
MIN_PERSISTENCE = 0.7  # autocorrelation at later multiples, relative to the maximum
DIVISOR_SCORE_RATIO = 0.75  # a divisor of the best period is preferred above this ratio


def choose_layout(
    panel: Panel, step_count: int, lags: Sequence[int] | None, predicts_median: bool
) -> WindowLayout:
    if not len(panel.ends):
        message = "every target value of the training steps is missing"
        raise InputError(message, ("data", "target"), code="empty_target")
    seasons, cycles = find_seasons(panel)
    lags = list(lags or range(1, DEFAULT_LAG_COUNT * (1 if seasons else 2) + 1))
    # Eight cycles of an integer period, and three of a year.
    lengths = [(8 if period == round(period) else 3.2) * period for period in seasons]
    ends = panel.ends[:: 1 + len(panel.ends) // 1000]
    recent = panel.get_windows(ends, np.arange(-MIN_WINDOW_LENGTH, 1))
    magnitude = windows.compute_mean(np.abs(recent)) + 1e-300
    variation = windows.compute_median(windows.compute_mean_change(recent, 1) / magnitude)
    is_sparse = Sparsity.from_windows(recent, round(min(seasons, default=1))).is_sparse
    layout = WindowLayout(
        step_count=max(1, min(step_count, MAX_TRAINED_STEPS, (int(panel.spans.max()) - 1) // 2)),
        window_length=math.ceil(max(MIN_WINDOW_LENGTH, *lags, *lengths)),
        seasons=seasons,
        cycles=cycles,
        lags=lags,
        variation=float(np.nan_to_num(variation, nan=WindowLayout.variation)),
        predicts_median=predicts_median,
        nonnegative=bool(np.nanmin(panel.values) >= 0),
        bounded_growth=True,
        bounded_effects=True,
        window_effects=False,
        long_noise_margin=LONG_NOISE_MARGIN,
        corrects_log_bias=not predicts_median,
        has_sparse_prior=not predicts_median and bool(is_sparse.any()),
    )
    if panel.columns is None or not panel.covariates:
        return layout
    indices = np.flatnonzero(~np.isnan(panel.values))[:: 1 + len(panel.values) // SCALING_ROWS]
    columns = panel.columns[indices].T
    means = windows.compute_mean(columns, 0)
    stds = np.sqrt(windows.compute_mean((columns - means[:, None]) ** 2, 0))
    return replace(
        layout,
        covariates=list(panel.covariates),
        covariate_means=means.tolist(),
        covariate_stds=np.where(stds > 1e-12 * np.abs(means), stds, 1).tolist(),
    )


def find_seasons(panel: Panel) -> tuple[list[float], list[float]]:
    """Return the periods that fit in a window, shortest first, and the longer calendar periods.

    Calendar periods are not tested: if a series lacks one, its profile shrinks to zero.
    """
    max_span = int(panel.spans.max())
    if panel.user_seasons:
        return sorted({float(period) for period in panel.user_seasons}), []
    calendar = sorted({float(period) for period in panel.seasons if period >= 2})
    seasons = [p for p in calendar if p <= MAX_PERIOD and (p <= 31 or 1.25 * p < max_span)]
    cycles = [period for period in calendar if period not in seasons and period < max_span]
    ends = panel.ends[:: 1 + len(panel.ends) // SAMPLED_SERIES]
    values = panel.get_windows(ends, np.arange(1 - min(max_span, SAMPLED_STEPS), 1))
    while len(seasons) < MAX_SEASONS and (period := _find_strongest_period(values, seasons)):
        seasons = sorted([*seasons, period])
    return seasons, cycles


def _find_strongest_period(values: np.ndarray, known: list[float]) -> float | None:
    times = np.arange(values.shape[1])
    periods = [round(period) for period in known if period == round(period)]
    changes = np.diff(values, prepend=np.nan)
    levels = values - windows.compute_slope(values) * times
    for series, margin in ((changes, MIN_DIFFERENCE_MARGIN), (levels, MIN_LEVEL_MARGIN)):
        correlation, pair_counts = _compute_autocorrelation(_subtract_profiles(series, periods))
        scores = {}
        for period in range(2, min(int(len(times) / MIN_CYCLES), MAX_PERIOD) + 1):
            if correlation[period] > margin and not any(_is_explained_by(s, period) for s in known):
                max_lag = min(MAX_MULTIPLES * period, len(times) * 3 // 4)
                lags = np.arange(period, max_lag + 1, period)
                divisors = [season for season in periods if period % season == 0]
                score = _compute_prominence(correlation, lags, divisors)
                noise = MIN_Z_SCORE / max(1, pair_counts[lags].sum()) ** 0.5
                if score > max(margin if divisors or not known else MIN_LEVEL_MARGIN, noise):
                    scores[period] = score
        if scores:
            best = max(scores, key=scores.__getitem__)
            min_score = DIVISOR_SCORE_RATIO * scores[best]
            return float(min(p for p in scores if best % p == 0 and scores[p] > min_score))
    return None


def _compute_prominence(correlation: np.ndarray, lags: np.ndarray, divisors: list[int]) -> float:
    """Return the autocorrelation at `lags` minus that at other lags and multiples of `divisors`.

    Return 0 if the phase drifts: later multiples decay, or a shorter lag correlates more.
    """
    period = lags[0]
    shorter = correlation[1:period]
    after_dip = shorter[np.cumsum(shorter < 0) > 0]
    late = correlation[lags[len(lags) // 2 :]].mean()
    if late < MIN_PERSISTENCE * after_dip.max(initial=correlation[period]):
        return 0.0
    peak = min(correlation[lags].mean(), late)
    other_lags = [np.arange(stride, lags[-1], stride) for stride in [1, *divisors]]
    return peak - max(0, *(correlation[other[other % period > 0]].mean() for other in other_lags))


def _is_explained_by(season: float, period: int) -> bool:
    """Return True if `period` divides `season`, or is nearly a multiple of a fractional one."""
    if season == round(season):
        return season % period == 0
    ratio = period / season
    return abs(ratio - round(ratio)) < 0.05 and ratio > 0.5


def _subtract_profiles(values: np.ndarray, periods: list[int]) -> np.ndarray:
    """Subtract each series' mean, and its mean at each phase of `periods`."""
    values = values - windows.compute_mean(values)[:, None]
    for period in periods:
        cycles = windows.select_cycles(values, period, -(-values.shape[1] // period))
        profile = windows.compute_mean(cycles.transpose(0, 2, 1), 0)
        phases = windows.compute_phases(np.arange(1 - values.shape[1], 1), period)
        values = values - profile[:, phases]
    return values


def _compute_autocorrelation(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the autocorrelation by lag, pooled over the series, and each lag's pair count."""
    std = np.sqrt(windows.compute_mean(values**2, 0))[:, None]
    is_present = ~np.isnan(values) & (std > 0)
    scaled = np.where(is_present, values, 0) / np.where(std > 0, std, 1)
    scaled = np.clip(scaled, -3, 3)  # otherwise two spikes would look like a season
    size = 2 * values.shape[1]
    products, pairs = (
        np.fft.irfft((np.abs(np.fft.rfft(part, size)) ** 2).sum(0), size)
        for part in (scaled, 1.0 * is_present)
    )
    return products / np.maximum(pairs, 1), np.maximum(pairs, 0)
