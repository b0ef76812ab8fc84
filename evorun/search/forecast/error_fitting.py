"""Fitting of an `ErrorModel` to a model's validation errors."""

import re
from dataclasses import replace

import numpy as np
from scipy.optimize import nnls
from scipy.special import expit, ndtri

from evorun.data.time.panel import Panel
from evorun.models.forecast.error_model import (
    GROUP_COLUMN,
    LOGITS,
    OCCURRENCE_COLUMN,
    PRIOR_COEFFICIENTS,
    PROBABILITIES,
    QUANTILE_KNOTS,
    SCALE_COLUMNS,
    ErrorModel,
)
from evorun.models.forecast.global_models import compute_knot_weights
from evorun.models.forecast.step_correlation import (
    GROUPS,
    PRIOR_CORRELATIONS,
    compute_correlations,
)
from evorun.search.forecast.origin_sample import OriginSample, RollingValidation

SLOPE_PRIOR_SIZE = 100.0  # prior strengths are effective sample sizes
QUANTILE_PRIOR_SIZE = 15.0
SKEW_PRIOR_SIZE = 60.0  # large, since a validation bias rarely persists
CORRELATION_PRIOR_SIZE = 15.0
TAIL_PROBABILITY = 0.1  # below it, a quantile's sample size shrinks proportionally
BASE_KNOT_WEIGHT = 0.1  # an error's weight at knots far from its step
SCORING_STEPS = 12
DAMPING = 0.7  # per Fisher scoring step
MAX_SCALED_ERROR = 8.0  # clips the gradient
PAIR_DISTANCES = (1, 2, 3, 4, 5, 7, 9, 12, 17, 24, 35, 48, 70)  # between the rows of one origin
MAX_PAIRS = 50_000
# The drift's variance over one forecast period, times the squared number of validated periods, in
# one-step variances. More raised the interval score of panels whose series do not drift.
UNSEEN_DRIFT = 12.0
COMMON_CORRELATION = 0.1  # between the series' errors; from here on, the drift has its full weight
MIN_DRIFT_WEIGHT = 0.25  # a few periods cannot rule out a correlation
MIN_PERIOD_COUNT = 2.0  # with fewer, the prior has much of the weight
MAX_DRIFT_VARIANCE = 0.4  # per step; a random walk has 1
OCCURRENCE_RANGE = (0.05, 0.95)  # bounds the influence of a surprise in a sparse series
# By ceiling, the words of a target's name that imply it. A percentage below 1 may yet exceed 1.
FRACTION_WORDS = {"share", "fraction", "proportion"}
CEILING_WORDS = {1.0: FRACTION_WORDS, 100.0: {"%", "pct", "percent", "percentage", *FRACTION_WORDS}}
UNBOUNDED_WORDS = {"per", "price", "value", "change", "growth"}  # as in "earnings per share"
MIN_STEPS_NEAR_CEILING = 6  # beyond those that a steady approach takes

TAILS = np.minimum(PROBABILITIES, 1 - PROBABILITIES)
PRIOR_QUANTILES = -np.sign(LOGITS) * np.log(2 * TAILS)  # Laplace, with mean absolute value 1


def fit_error_model(data: RollingValidation, rows: OriginSample, errors: np.ndarray) -> ErrorModel:
    """Fit the scale, quantiles and correlation of `errors`, which are in window units."""
    step_count, problem = rows.step_count, data.problem
    model = ErrorModel(
        PRIOR_COEFFICIENTS,
        np.tile(PRIOR_QUANTILES, (QUANTILE_KNOTS, 1)),
        step_count,
        season=round(min(data.layout.seasons, default=1)),
        ceiling=infer_ceiling(problem.panel, problem.target, step_count),
    )
    groups = rows.error_features[:, GROUP_COLUMN]
    is_dense = groups != GROUPS.index("sparse")  # sparse series use their own quantiles
    if is_dense.any():
        model = _fit_marginal(model, rows[is_dense], errors[is_dense])
    correlations = PRIOR_CORRELATIONS.copy()
    for group in np.unique(groups).astype(int):
        is_member = groups == group
        correlations[group] = _fit_correlation(model, rows[is_member], errors[is_member], group)
    drift_variance = estimate_drift_variance(
        rows, errors / model.predict_scale(rows.error_features)
    )
    return replace(model, correlations=correlations, drift_variance=drift_variance)


def estimate_drift_variance(rows: OriginSample, ratios: np.ndarray) -> float:
    """Return the variance per step of a level drift that the validation `rows` could have missed.

    A drift that a panel's series share is observed once per forecast period, however many they
    are. It is more likely if their scaled errors `ratios` are correlated. A single series gets
    none, since the prior of its scale is from true backtests.
    """
    keys = rows.origins.step * rows.step_count + rows.features.step
    cells, ratios = np.unique(keys, return_inverse=True)[1], ratios.clip(-4, 4)
    counts = np.bincount(cells)
    if not (pair_count := counts @ (counts - 1)):
        return 0.0
    covariance = ((np.bincount(cells, ratios) ** 2).sum() - ratios @ ratios) / pair_count
    correlation = covariance / (np.mean(ratios**2) + 1e-300)
    weight = np.clip(correlation / COMMON_CORRELATION, MIN_DRIFT_WEIGHT, 1)
    period_count = max(MIN_PERIOD_COUNT, rows.age.max() / rows.step_count)
    return float(min(MAX_DRIFT_VARIANCE, weight * UNSEEN_DRIFT / period_count**2 / rows.step_count))


def infer_ceiling(panel: Panel, target: str, step_count: int) -> float | None:
    """Return 1 or 100 if the values are fractions or percentages, and otherwise None.

    Unless the name `target` says so, the values must have stayed within reach of that ceiling for
    longer than a steady rise would, and must not be rising steadily towards it.
    """
    values = panel.values
    low, high = np.nanmin(values), np.nanmax(values)
    if low < 0 or not 0 < high <= 100:
        return None
    ceiling = 1.0 if high <= 1 else 100.0
    words = set(re.findall("%|[a-z]+", target.lower()))
    if words & CEILING_WORDS[ceiling] and not words & UNBOUNDED_WORDS:
        return ceiling
    series, values = panel.observed.series, values[~np.isnan(values)]
    if not (values % 1).any() and ceiling == 1:  # a rare count, which may yet reach 2
        return None
    is_pair = series[step_count:] == series[:-step_count]
    changes = np.abs(values[step_count:] - values[:-step_count])[is_pair]
    if not len(changes):
        return None
    near_counts = np.bincount(series, values + np.quantile(changes, 0.9) > ceiling)
    nearest = values[series == near_counts.argmax()]
    if near_counts.max() < 1.5 * step_count + MIN_STEPS_NEAR_CEILING:
        return None
    first, middle, last = np.array_split(nearest, 3)
    earlier_rise, rise = middle.mean() - first.mean(), last.mean() - middle.mean()
    earlier_gain, gain = np.diff(np.maximum.accumulate([first.max(), middle.max(), last.max()]))
    is_steady = 0.6 * earlier_rise < rise < 3 * earlier_rise and gain > 0.3 * earlier_gain
    return None if is_steady and rise > ceiling - high > 0 else ceiling


def _fit_marginal(model: ErrorModel, rows: OriginSample, errors: np.ndarray) -> ErrorModel:
    """Return `model` with fitted slopes and quantiles. The median of the quantiles is 0."""
    effective_size = rows.estimate_effective_size()
    slopes = _fit_scale(rows.error_features.astype(float), np.abs(errors), effective_size)
    model = replace(model, slopes=slopes)
    ratios = errors / model.predict_scale(rows.error_features)
    order = np.argsort(ratios)
    knot_weights = compute_knot_weights(rows.features.step[order], rows.step_count, QUANTILE_KNOTS)
    quantiles = []
    for weights in knot_weights.T + BASE_KNOT_WEIGHT:
        count = effective_size * weights.mean() * QUANTILE_KNOTS**0.5
        levels = (weights.cumsum() - weights / 2) / weights.sum()
        empirical = np.interp(PROBABILITIES, levels, ratios[order])
        symmetric = (empirical - empirical[::-1]) / 2
        skew = (empirical + empirical[::-1]) / 2
        tail = count * np.minimum(TAILS / TAIL_PROBABILITY, 1)
        width = PRIOR_QUANTILES + tail / (tail + QUANTILE_PRIOR_SIZE) * (
            symmetric - PRIOR_QUANTILES
        )
        row = np.sort(width + tail / (tail + SKEW_PRIOR_SIZE) * skew)
        quantiles.append(np.sort(row - row[len(row) // 2] * 2 * TAILS))
        quantiles[-1] -= quantiles[-1][len(row) // 2]
    return replace(model, quantiles=np.array(quantiles))


def _fit_scale(inputs: np.ndarray, errors: np.ndarray, effective_size: float) -> np.ndarray:
    """Return the coefficients of a gamma regression with a log link, by Fisher scoring."""
    offset, x = inputs[:, 0], inputs[:, SCALE_COLUMNS]
    penalty = np.full(x.shape[1], SLOPE_PRIOR_SIZE / effective_size)
    penalty[0] /= 4  # a weaker prior on the intercept
    hessian = x.T @ x / len(x) + np.diag(penalty)
    slopes = PRIOR_COEFFICIENTS
    for _ in range(SCORING_STEPS):
        ratio = np.minimum(errors / np.exp(offset + x @ slopes), MAX_SCALED_ERROR)
        gradient = x.T @ (ratio - 1) / len(x) - penalty * (slopes - PRIOR_COEFFICIENTS)
        slopes = slopes + DAMPING * np.linalg.solve(hessian, gradient)
    return slopes


def _fit_correlation(
    model: ErrorModel, rows: OriginSample, errors: np.ndarray, group: int
) -> np.ndarray:
    """Return one group's weight per process, from pairs of errors of the same origin."""
    origins, prior = rows.find_distinct_origins()[1], PRIOR_CORRELATIONS[group]
    firsts = [np.flatnonzero(origins[:-gap] == origins[gap:]) for gap in PAIR_DISTANCES]
    first = np.concatenate(firsts)
    second = first + np.repeat(PAIR_DISTANCES, list(map(len, firsts)))
    if not len(first):
        return prior
    first, second = (indices[:: 1 + len(indices) // MAX_PAIRS] for indices in (first, second))
    if GROUPS[group] == "sparse":
        # To first order, occurrences have the latent covariance times both normal densities.
        probability = np.clip(rows.error_features[:, OCCURRENCE_COLUMN], *OCCURRENCE_RANGE)
        density = np.exp(-(ndtri(probability) ** 2) / 2) / np.sqrt(2 * np.pi)
        is_positive = rows.y - rows.floor > 1e-6
        surprise = (is_positive - probability) / density
        products = surprise[first] * surprise[second]
        precision = density / np.sqrt(probability * (1 - probability))
        weights = precision[first] * precision[second]
    else:
        ratios = errors / model.predict_scale(rows.error_features)
        scores = ndtri(expit(np.interp(ratios, model.quantiles.mean(0), LOGITS)))
        scores /= np.sqrt(np.mean(scores**2)) + 1e-12
        products, weights = 1 - (scores[first] - scores[second]) ** 2 / 2, np.ones(len(first))
    steps = rows.features.step
    fitted = fit_process_weights(
        steps[first], steps[second], products, weights, model.season, prior
    )
    size = rows.estimate_effective_size()
    return prior + size / (size + CORRELATION_PRIOR_SIZE) * (fitted - prior)


def fit_process_weights(
    first: np.ndarray,
    second: np.ndarray,
    products: np.ndarray,
    weights: np.ndarray,
    season: int,
    prior: np.ndarray,
) -> np.ndarray:
    """Return the mixture whose correlation between the steps `first` and `second` fits `products`.

    A weak ridge keeps the `prior` weight of a process that these pairs do not identify.
    """
    x = compute_correlations(first, second, season)[:, 1:] * weights[:, None]
    ridge = 0.05 * np.linalg.norm(weights) * np.eye(x.shape[1])
    fitted, _ = nnls(np.vstack([x, ridge]), np.append(products * weights, ridge @ prior[1:]))
    fitted /= max(1, fitted.sum())
    return np.append(max(0, 1 - fitted.sum()), fitted)
