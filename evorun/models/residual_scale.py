"""Fits a `ResidualScale` to validation residuals.

The constants were tuned with `benchmarks/intervals.py`.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from evorun.metrics import compute_interval_scores
from evorun.models.intervals import PREDICTION_FEATURE, PiecewiseLinear, ResidualScale
from evorun.robust_statistics import MAX_MAGNITUDE_RATIO, compute_quantile

MIN_EFFECTIVE_ROWS = 60  # with fewer, every row gets the same width
FOLD_COUNT = 4
TAIL_PROBABILITY = 0.05  # per side, at which the asymmetry is fitted
NOMINAL_LEVEL = 1 - 2 * TAIL_PROBABILITY
# Knot quantiles. The prediction is the most informative input, so it has the most knots.
FEATURE_KNOTS = (0.02, 0.25, 0.5, 0.75, 0.98)
PREDICTION_KNOTS = (0, 0.03, 0.15, 0.35, 0.65, 0.85, 0.97, 1)
SIDE_KNOTS = (0.1, 0.3, 0.5, 0.7, 0.9)
MAX_LEVELS = 12  # per category; less frequent levels share one coefficient
MAX_FEATURES = 10
MIN_FEATURE_Z_SCORE = 3.0  # of a feature's chi-square statistic
# Prior strengths, as equivalent row counts.
NO_EFFECT_ROWS = 30.0  # a feature has no effect
POWER_ROWS = 40.0  # the size is a power of the prediction
SAME_SIDES_ROWS = 150.0  # the asymmetry is constant
EVEN_ROWS = 100.0  # the two sides are equal
LARGE_EFFECT = 0.3  # on the logarithm of the size
POWER_OFFSET = 0.02  # of the largest prediction, so that the power leaves some size at zero
MAX_SCALED_RESIDUAL = 6.0  # larger ones are clipped
MIN_SIDE_FRACTION = 0.05  # of the interval's width, or of the error's size if that is more
ZERO_RESIDUAL_FRACTION = 0.05  # of the median residual; replaces a residual of exactly 0
FISHER_SCORING_STEPS = 6


@dataclass(frozen=True)
class Residuals:
    """Validation rows, in random order."""

    x: np.ndarray
    level_counts: dict[int, int]  # by candidate feature index; 0 for a numeric feature
    point: np.ndarray
    error: np.ndarray  # target minus prediction
    weight: np.ndarray | None = None

    @cached_property
    def effective_weight(self) -> np.ndarray:
        """Weights that sum to the effective sample size, which is the unit of the priors."""
        if self.weight is None or not self.weight.any():
            return np.ones(len(self.error))
        return self.weight * self.weight.sum() / (self.weight @ self.weight)

    def select_rows(self, row_indices: np.ndarray) -> Residuals:
        weight = None if self.weight is None else self.weight[row_indices]
        x, point, error = self.x[row_indices], self.point[row_indices], self.error[row_indices]
        return Residuals(x, self.level_counts, point, error, weight)

    def scale_errors(self, half_widths: np.ndarray) -> np.ndarray:
        """Return each absolute residual divided by the half-width on its side."""
        return np.maximum(-self.error / half_widths[0], self.error / half_widths[1])

    def score(self, half_widths: np.ndarray) -> float:
        """Return the mean interval score, after scaling `half_widths` to the nominal coverage."""
        margin = compute_quantile(self.scale_errors(half_widths), NOMINAL_LEVEL, self.weight)
        below, above = margin * half_widths
        scores = compute_interval_scores(-below, above, self.error, NOMINAL_LEVEL)
        return float(np.average(scores, weights=self.weight))


def cross_fit_residuals(residuals: Residuals) -> np.ndarray | None:
    """Return residuals scaled out of fold, or None if a constant width scores as well."""
    weight, error = residuals.effective_weight, residuals.error
    if weight.sum() < MIN_EFFECTIVE_ROWS or np.average(error == 0, weights=weight) > NOMINAL_LEVEL:
        return None
    half_widths = np.empty((2, len(error)))
    for fold in range(FOLD_COUNT):
        mask = np.arange(len(error)) % FOLD_COUNT == fold
        scale = fit_residual_scale(residuals.select_rows(~mask))
        half_widths[:, mask] = scale.predict_widths(residuals.x[mask], residuals.point[mask])
    is_better = residuals.score(half_widths) < residuals.score(np.ones_like(half_widths))
    return residuals.scale_errors(half_widths) if is_better else None


def fit_residual_scale(residuals: Residuals) -> ResidualScale:
    """Fit the scale on the prediction, add the significant features, then fit the asymmetry."""
    x, point, weight = residuals.x, residuals.point, residuals.effective_weight

    def scale_by(curves: list[PiecewiseLinear]) -> np.ndarray:
        return residuals.error / np.exp(sum(curve.evaluate(x, point) for curve in curves))

    curves = [_create_zero_curve(PREDICTION_FEATURE, point, PREDICTION_KNOTS, weight)]
    curves = _fit_size(residuals, curves)
    ratio = np.minimum(np.abs(scale_by(curves)), MAX_SCALED_RESIDUAL)
    if features := _screen_features(residuals, ratio):
        curves = _fit_size(residuals, [*curves, *features])
    return ResidualScale(curves, _fit_sides(point, scale_by(curves), weight))


def _create_zero_curve(
    feature: int, column: np.ndarray, quantiles: tuple[float, ...], weight: np.ndarray
) -> PiecewiseLinear:
    is_present = ~np.isnan(column) & (weight > 0)
    knots = np.zeros(1)
    if is_present.any():
        values, weight = column[is_present].astype(float), weight[is_present]
        knots = np.unique(np.quantile(values, quantiles, weights=weight, method="inverted_cdf"))
    return PiecewiseLinear(feature, knots, np.zeros(len(knots)))


def _build_basis(knots: np.ndarray, column: np.ndarray) -> np.ndarray:
    """Return the hat-function basis, with one column per knot and one for missing values."""
    position = np.where(np.isnan(column), len(knots), np.interp(column, knots, range(len(knots))))
    return np.maximum(0, 1 - np.abs(position[:, None] - np.arange(len(knots) + 1)))


def _screen_features(residuals: Residuals, ratio: np.ndarray) -> list[PiecewiseLinear]:
    """Return zero curves for the features on which the mean of `ratio` depends most."""
    weight = residuals.effective_weight
    ratio = ratio - np.average(ratio, weights=weight)
    ratio /= np.average(ratio**2, weights=weight) ** 0.5 or 1
    candidates: list[tuple[float, PiecewiseLinear]] = []
    for feature, level_count in residuals.level_counts.items():
        column = residuals.x[:, feature]
        if level_count:
            knots = np.arange(min(level_count, MAX_LEVELS + 1), dtype=float)
            curve = PiecewiseLinear(feature, knots, np.zeros(len(knots)))
        else:
            curve = _create_zero_curve(feature, column, FEATURE_KNOTS, weight)
        bins = np.searchsorted(curve.knots, column) + np.isnan(column)
        counts = np.bincount(bins, weight**2)  # the variance of `sums` under no effect
        sums = np.bincount(bins, weight * ratio)
        freedom = np.count_nonzero(counts) - 1
        chi_square = np.sum(sums**2 / np.maximum(counts, 1))
        if freedom and (z := (chi_square - freedom) / (2 * freedom) ** 0.5) > MIN_FEATURE_Z_SCORE:
            candidates.append((z, curve))
    return [curve for _, curve in sorted(candidates, key=lambda pair: -pair[0])[:MAX_FEATURES]]


def _fit_size(residuals: Residuals, curves: list[PiecewiseLinear]) -> list[PiecewiseLinear]:
    """Fit a log-link gamma regression of absolute residuals. `curves[0]` is the prediction's."""
    prediction_curve, *features = curves
    blocks = [_build_basis(prediction_curve.knots, residuals.point)]
    blocks += [_build_basis(curve.knots, residuals.x[:, curve.feature]) for curve in features]
    design = np.hstack(blocks)
    knot_count = len(prediction_curve.knots)
    weight = residuals.effective_weight
    weighted_design = design.T * weight
    information = weighted_design @ design
    curvature_penalty = POWER_ROWS * _build_curvature_projection(prediction_curve.knots)
    size = np.abs(residuals.error)
    nonzero_weight = weight * (size > 0)
    median = compute_quantile(size, 0.5, nonzero_weight) if nonzero_weight.any() else 1.0
    size[size == 0] = ZERO_RESIDUAL_FRACTION * median
    values = np.zeros(design.shape[1])
    mean_size = np.average(np.minimum(size, MAX_MAGNITUDE_RATIO * median), weights=weight)
    values[:knot_count] = prediction_curve.values if features else np.log(mean_size)
    for _ in range(FISHER_SCORING_STEPS):
        ratio = np.minimum(size / np.exp(design @ values), MAX_SCALED_RESIDUAL)
        # A heavy-tailed prior, which barely shrinks a large effect.
        penalty = np.diag(NO_EFFECT_ROWS / (1 + (values / LARGE_EFFECT) ** 2))
        penalty[:knot_count, :knot_count] = curvature_penalty
        gradient = weighted_design @ (ratio - 1) - penalty @ values
        values += np.linalg.solve(information + penalty, gradient)
    parts = np.split(values, np.cumsum([block.shape[1] for block in blocks])[:-1])
    return [
        replace(curve, values=part[:-1], missing_value=float(part[-1]))
        for curve, part in zip(curves, parts, strict=True)
    ]


def _build_curvature_projection(knots: np.ndarray) -> np.ndarray:
    """Return the projection onto deviations from a power law (a line, for negative knots)."""
    is_positive = knots[0] >= 0 and knots[-1] > 0
    position = np.log(knots + POWER_OFFSET * knots[-1]) if is_positive else knots
    line = np.linalg.qr(np.vander(position - position.mean(), 2))[0]
    return np.eye(len(knots)) - line @ line.T


def _fit_sides(point: np.ndarray, scaled: np.ndarray, weight: np.ndarray) -> list[PiecewiseLinear]:
    """Return each side's curve: local quantiles, shrunk towards the global quantiles."""
    curve = _create_zero_curve(PREDICTION_FEATURE, point, SIDE_KNOTS, weight)
    order = np.argsort(scaled)

    def estimate_sides(weight: np.ndarray, prior: np.ndarray | None, strength: float) -> np.ndarray:
        """Return the log half-widths, shrunk towards `prior` (default: symmetry)."""
        cumulative = (weight[order].cumsum() - weight[order] / 2) / weight.sum()
        tails = np.interp([TAIL_PROBABILITY, 1 - TAIL_PROBABILITY], cumulative, scaled[order])
        sides = tails * [-1, 1]
        sides = np.log(np.maximum(sides, MIN_SIDE_FRACTION * max(sides.sum(), 1)))
        center = np.log(np.exp(sides).mean()) if prior is None else prior
        return center + weight.sum() / (weight.sum() + strength) * (sides - center)

    overall = estimate_sides(weight, None, EVEN_ROWS)
    knot_weights = _build_basis(curve.knots, point)[:, :-1].T * weight
    local = [estimate_sides(row, overall, SAME_SIDES_ROWS) for row in knot_weights]
    return [replace(curve, values=np.array(side)) for side in zip(*local, strict=True)]
