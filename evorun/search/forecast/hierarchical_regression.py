"""Linear regression whose coefficients are a shared part plus deviations of groups and series.

Each part has normal priors, one variance per block of columns. The variances maximize the evidence,
by MacKay's fixed-point update (1992, "Bayesian interpolation").
"""

from dataclasses import dataclass, replace

import numpy as np

DEVIATION_PRIOR = 0.1  # initial variance of a deviation, relative to the shared coefficient's
MIN_NOISE_FRACTION = 1e-6  # of the target's variance; the statistics come from float32 products
MIN_VARIANCE = 1e-14


@dataclass(frozen=True)
class Statistics:
    """Each series' weighted cross products of the columns, with the target as the last column."""

    products: np.ndarray  # (series, column + 1, column + 1)
    counts: np.ndarray  # of rows

    def estimate_noise(self, coefficients: np.ndarray, degrees: np.ndarray | float) -> np.ndarray:
        """Return each series' residual variance. A prior row stabilizes a short series."""
        vectors = np.column_stack([-coefficients, np.ones(len(coefficients))])
        squares = np.vecdot(vectors, np.matvec(self.products, vectors))
        totals = self.products[:, -1, -1]
        squares = np.maximum(squares, MIN_NOISE_FRACTION * totals)
        counts = np.maximum(self.counts - degrees, 0.5)
        noise = (squares + np.median(squares / counts)) / (counts + 1)
        return np.where(totals > 0, noise, np.inf)  # a constant series shows no effect


@dataclass(frozen=True)
class Level:
    """The prior of one level's coefficients: `loadings` times independent normal variables."""

    loadings: np.ndarray  # (column, variable)
    blocks: np.ndarray  # of each variable
    variances: np.ndarray  # of each block

    def compute_posterior(self, gram: np.ndarray) -> Posterior:
        """Return the units' posteriors, given `gram` of shape (unit, column, column)."""
        factor = self.loadings * np.sqrt(self.variances[self.blocks])
        cross = gram @ factor
        covariance = np.linalg.inv(factor.T @ cross + np.eye(factor.shape[1]))
        return Posterior(self, factor, cross, covariance)


@dataclass(frozen=True)
class Posterior:
    """In terms of the standardized variables. Arrays start with the axis of the units."""

    level: Level
    factor: np.ndarray  # (column, variable)
    cross: np.ndarray  # gram @ factor
    covariance: np.ndarray

    def marginalize_level(
        self, gram: np.ndarray, moments: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `gram` and `moments` for the level above, with this level integrated out."""
        gain = self.cross @ self.covariance
        return gram - gain @ self.cross.mT, moments - np.matvec(gain, moments @ self.factor)

    def solve_level(self, moments: np.ndarray) -> tuple[np.ndarray, np.ndarray, Level]:
        """Return the coefficients, each unit's degrees of freedom, and the updated prior."""
        level, means = self.level, np.matvec(self.covariance, moments @ self.factor)
        degrees = np.maximum(1 - np.diagonal(self.covariance, axis1=1, axis2=2), 0)
        squares, total_degrees = (
            np.bincount(level.blocks, values.sum(0), len(level.variances)) + 1e-9
            for values in (means**2, degrees)
        )
        variances = np.maximum(level.variances * squares / total_degrees, MIN_VARIANCE)
        return means @ self.factor.T, degrees.sum(1), replace(level, variances=variances)


@dataclass(frozen=True)
class Columns:
    """Integer and boolean arrays have an entry per column."""

    blocks: np.ndarray
    components: np.ndarray
    is_shared: np.ndarray
    priors: np.ndarray  # of each block, relative to the target's variance


@dataclass(frozen=True)
class RegressionFit:
    shared: np.ndarray
    group_deviations: list[np.ndarray]  # for each attribute, shape (group, column)
    coefficients: np.ndarray  # (series, column), with all deviations
    series_level: Level | None
    inflation: float

    def fit_series(self, statistics: Statistics, means: np.ndarray) -> np.ndarray:
        """Return the coefficients of further series, whose prior `means` are (series, column)."""
        if self.series_level is None:
            return means
        coefficients, degrees = means, np.zeros(len(means))
        for _ in range(2):
            noise = self.inflation * statistics.estimate_noise(coefficients, degrees)
            gram, moments = _split_products(statistics, noise)
            posterior = self.series_level.compute_posterior(gram)
            deviations, degrees, _ = posterior.solve_level(moments - np.matvec(gram, means))
            coefficients = means + deviations
        return coefficients


def fit_regression(
    statistics: Statistics,
    columns: Columns,
    groups: list[np.ndarray],
    inflation: float,
    iteration_count: int,
) -> RegressionFit:
    """Fit all levels. `groups` has each series' group, or -1, for each attribute.

    `inflation` multiplies the noise variance, since autocorrelated rows carry less evidence.
    """
    series_count, size = len(statistics.counts), len(columns.blocks)
    target_squares = statistics.products[:, -1, -1].sum()
    variances = columns.priors * target_squares / max(1, statistics.counts.sum())
    top = Level(np.eye(size), columns.blocks, variances + MIN_VARIANCE)
    shared, coefficients = np.zeros(size), np.zeros((series_count, size))
    levels = [_create_deviation_level(columns, top.variances) for _ in range(1 + len(groups))]
    memberships = [1.0 * (codes == np.arange(codes.max() + 1)[:, None]) for codes in groups]
    deviations = [np.zeros((len(membership), size)) for membership in memberships]
    degrees = np.zeros(series_count)
    attributes = list(enumerate(memberships)) or [(-1, np.empty((0, series_count)))]

    def sum_deviations(excluded: int | None = None) -> np.ndarray:
        parts = (m.T @ deviations[i] for i, m in enumerate(memberships) if i != excluded)
        return sum(parts, np.zeros((series_count, size)))

    for _ in range(iteration_count):
        levels = [_update_loadings(level, columns, shared) for level in levels]
        noise = inflation * statistics.estimate_noise(coefficients, degrees)
        gram, moments = pooled_gram, pooled_moments = _split_products(statistics, noise)
        if series_count > 1:
            series_posterior = levels[0].compute_posterior(gram)
            pooled_gram, pooled_moments = series_posterior.marginalize_level(gram, moments)
        # Each attribute is solved jointly with the shared part, while the others are fixed.
        for index, membership in attributes:
            residual = pooled_moments - np.matvec(pooled_gram, sum_deviations(index))
            is_ungrouped = ~membership.any(0)
            top_gram, top_moments = pooled_gram[is_ungrouped].sum(0), residual[is_ungrouped].sum(0)
            if len(membership):
                group_gram = np.tensordot(membership, pooled_gram, 1)
                group_moments = membership @ residual
                posterior = levels[index + 1].compute_posterior(group_gram)
                reduced_gram, reduced_moments = posterior.marginalize_level(
                    group_gram, group_moments
                )
                top_gram = top_gram + reduced_gram.sum(0)
                top_moments = top_moments + reduced_moments.sum(0)
            top_posterior = top.compute_posterior(top_gram[None])
            (shared,), top_degrees, updated_top = top_posterior.solve_level(top_moments[None])
            if len(membership):
                group_residual = group_moments - group_gram @ shared
                deviations[index], _, levels[index + 1] = posterior.solve_level(group_residual)
        top, coefficients = updated_top, shared + sum_deviations()
        degrees = np.repeat(top_degrees / series_count, series_count)
        if series_count > 1:
            residual = moments - np.matvec(gram, coefficients)
            series_deviations, series_degrees, levels[0] = series_posterior.solve_level(residual)
            coefficients, degrees = coefficients + series_deviations, degrees + series_degrees
    series_level = levels[0] if series_count > 1 else None
    return RegressionFit(shared, deviations, coefficients, series_level, inflation)


def _split_products(statistics: Statistics, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    products = statistics.products / noise[:, None, None]
    return products[:, :-1, :-1], products[:, :-1, -1]


def _create_deviation_level(columns: Columns, variances: np.ndarray) -> Level:
    """Return a variable per column that is not shared, and one that scales each component."""
    size, count = len(columns.blocks), columns.components.max() + 1
    loadings = np.hstack([np.eye(size)[:, ~columns.is_shared], np.zeros((size, count))])
    blocks = np.append(columns.blocks[~columns.is_shared], len(variances) + np.arange(count))
    return Level(loadings, blocks, DEVIATION_PRIOR * np.append(variances, np.ones(count)))


def _update_loadings(level: Level, columns: Columns, shared: np.ndarray) -> Level:
    count = columns.components.max() + 1
    by_component = shared[:, None] * (columns.components[:, None] == np.arange(count))
    return replace(level, loadings=np.hstack([level.loadings[:, :-count], by_component]))
