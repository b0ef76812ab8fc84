"""The predictive distribution behind every point, interval, quantile, total and sample path."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
lazy from scipy.special import ndtri

from evorun.models.forecast.error_model import ErrorModel


@dataclass(frozen=True)
class Forecast:
    """Each array has shape (origin, step)."""

    point: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


@dataclass(frozen=True, eq=False)
class Distribution:
    """A marginal distribution per origin and step. `errors` has the copula between the steps.

    A value is a location plus a scaled error, within the series' bounds. In a sparse series it is
    0, or else one of its equally likely `sizes`, with the probability that gives `sparse_mean`.
    """

    errors: ErrorModel
    is_mean: bool  # `center` is the mean, and otherwise the median
    quantile: float | None  # the point forecast, in place of the center
    sizes: np.ndarray  # of all sparse origins, each sorted
    # Shape (origin, step). An origin without a forecast has NaN.
    center: np.ndarray
    scale: np.ndarray
    max_error: np.ndarray
    sparse_mean: np.ndarray
    # Shape (origin,).
    floor: np.ndarray
    ceiling: np.ndarray
    direction: np.ndarray  # 1 if the series never falls, -1 if it never rises, else 0
    is_count: np.ndarray
    level_spread: np.ndarray  # the standard deviation of a new series' log level, else 0
    group: np.ndarray  # a row of `errors.step_correlations`
    size_start: np.ndarray  # in `sizes`
    size_count: np.ndarray  # 0 unless sparse

    def __len__(self) -> int:
        return len(self.center)

    def __getitem__(self, rows: np.ndarray | slice) -> Distribution:
        return replace(self, **{name: getattr(self, name)[rows] for name in ORIGIN_FIELDS})

    @staticmethod
    def from_parts(parts: Sequence[Distribution]) -> Distribution:
        """Concatenate the origins of `parts`, which come from one model."""
        shifts = np.cumsum([0, *(len(part.sizes) for part in parts[:-1])])
        parts = [
            replace(part, size_start=part.size_start + shift)
            for part, shift in zip(parts, shifts, strict=True)
        ]
        names = ("sizes", *ORIGIN_FIELDS)
        arrays: dict[str, Any] = {
            name: np.concatenate([getattr(part, name) for part in parts]) for name in names
        }
        return replace(parts[0], **arrays)

    @staticmethod
    def from_scale(errors: ErrorModel, center: np.ndarray, scale: np.ndarray) -> Distribution:
        """Return an unbounded, continuous distribution around the median `center`."""
        unbounded, zeros = np.full(len(center), np.inf), np.zeros(len(center), int)
        return Distribution(
            errors,
            is_mean=False,
            quantile=None,
            sizes=np.empty(0),
            center=center,
            scale=scale,
            max_error=np.full(center.shape, np.inf),
            sparse_mean=center,
            floor=-unbounded,
            ceiling=unbounded,
            direction=zeros,
            is_count=zeros > 0,
            level_spread=np.zeros(len(center)),
            group=zeros,
            size_start=zeros,
            size_count=zeros,
        )

    @property
    def step_count(self) -> int:
        return self.center.shape[1]

    @cached_property
    def point(self) -> np.ndarray:
        if self.quantile is None and (self.is_mean or self.errors.is_legacy):
            return self.center
        return self.compute_quantiles([self.quantile or 0.5])[..., 0]

    @cached_property
    def mean(self) -> np.ndarray:
        if self.is_mean:
            return self.center
        dense = self.center + self._compute_mean_shift(inverse=False)
        dense = self.clip_values(dense * np.exp(self.level_spread[:, None] ** 2 / 2))
        return np.where(self.size_count[:, None] > 0, self.sparse_mean, dense)

    @cached_property
    def variance(self) -> np.ndarray:
        """An approximation that ignores the bounds, for weighting series against each other."""
        variance = 2 * np.minimum(self.scale, self.max_error) ** 2  # as for Laplace errors
        is_sparse = self.size_count > 0
        size, mean = self._compute_size_moment(1), self.sparse_mean[is_sparse]
        size_ratio = self._compute_size_moment(2) / size
        variance[is_sparse] = mean * np.maximum(size_ratio - mean, size / 10)
        return variance + np.expm1(self.level_spread[:, None] ** 2) * self.mean**2

    def with_mean(self, mean: np.ndarray) -> Distribution:
        """Return the distribution moved to `mean`, or as near as the bounds allow."""
        mean = self.clip_values(mean)
        return replace(self, center=mean, sparse_mean=mean, is_mean=True, quantile=None)

    def clip_values(self, values: np.ndarray) -> np.ndarray:
        """Return `values`, shape (origin, step, ...), within each series' bounds and direction."""
        shape = (-1, *[1] * (values.ndim - 1))
        values = np.clip(values, self.floor.reshape(shape), self.ceiling.reshape(shape))
        for direction, extreme in ((1, np.maximum), (-1, np.minimum)):
            rows = self.direction == direction
            if rows.any():
                values[rows] = extreme.accumulate(values[rows], axis=1)
        return values

    def compute_quantiles(self, probabilities: Sequence[float]) -> np.ndarray:
        """Return shape (origin, step, probability)."""
        return self.evaluate_quantiles(np.array(probabilities, float)[None, None])

    def compute_forecast(self, level: float) -> Forecast:
        """Return the point forecast with the central interval at `level`."""
        bounds = self.compute_quantiles([(1 - level) / 2, (1 + level) / 2])
        lower, upper = bounds[..., 0], bounds[..., 1]
        if self.quantile is None:  # the mean of a skewed distribution may lie outside
            point = np.where(self.is_count[:, None], np.rint(self.point), self.point)
            lower, upper = np.minimum(lower, point), np.maximum(upper, point)
        return Forecast(self.point, lower, upper)

    def evaluate_quantiles(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the values at `probabilities`, which broadcast to (origin, step, sample)."""
        logits = np.log(probabilities / (1 - probabilities))
        values = self.scale[..., None] * self.errors.compute_errors(logits, self.step_count)
        if self.is_mean and not self.errors.is_legacy:
            values += self._compute_mean_shift(inverse=True)[..., None]
        limit = self.max_error[..., None] * np.maximum(1, np.abs(logits) / 2)
        values = np.clip(values, -limit, limit, out=values)
        values += self.center[..., None]

        def select_probabilities(mask: np.ndarray) -> np.ndarray:
            return probabilities[mask] if len(probabilities) == len(self) else probabilities

        if (is_new := self.level_spread > 0).any():
            values[is_new] = self[is_new]._add_level_spread(
                values[is_new], select_probabilities(is_new)
            )
        if (is_sparse := self.size_count > 0).any():
            values[is_sparse] = self._evaluate_sparse(select_probabilities(is_sparse), is_sparse)
        values = self.clip_values(values)
        return np.rint(values, out=values, where=self.is_count[:, None, None])

    def _add_level_spread(self, values: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        """Multiply by a lognormal level. The errors shrink so that the two variances add up."""
        spread, center = self.level_spread[:, None, None], self.center[..., None]
        level_deviation = spread * np.abs(center)
        error_deviation = np.sqrt(2) * self.scale[..., None]
        weight = error_deviation / (np.hypot(error_deviation, level_deviation) + level_deviation)
        logs = spread * ndtri(probabilities) - self.is_mean * spread**2 / 2
        return (center + weight * (values - center)) * np.exp(logs)

    def _evaluate_sparse(self, probabilities: np.ndarray, is_sparse: np.ndarray) -> np.ndarray:
        start, count = (part[is_sparse, None, None] for part in (self.size_start, self.size_count))
        # Up to 1, the probability of a positive value.
        ratio = (self.sparse_mean[is_sparse] / self._compute_size_moment(1))[..., None]
        level = 1 - (1 - probabilities) / np.clip(ratio, 1e-300, 1)  # among the positive values
        indices = np.minimum((np.maximum(level, 0) * count).astype(int), count - 1)
        return np.where(level > 0, self.sizes[start + indices] * np.maximum(ratio, 1), 0)

    def _compute_size_moment(self, power: int) -> np.ndarray:
        """Return the mean of `sizes ** power` per sparse origin, shape (sparse origin, 1)."""
        is_sparse = self.size_count > 0
        start, count = self.size_start[is_sparse, None], self.size_count[is_sparse, None]
        offsets = np.arange(count.max(initial=0))
        sizes = self.sizes.take(start + offsets, mode="clip") * (offsets < count)
        return (sizes**power).sum(1, keepdims=True) / count

    def _compute_mean_shift(self, *, inverse: bool) -> np.ndarray:
        """Return mean - location for a location at `center`, given skew and the nearer bound.

        With `inverse`, return location - mean for a mean at `center`.
        """
        scale = np.maximum(self.scale, 1e-300)
        above, below = self.center - self.floor[:, None], self.ceiling[:, None] - self.center
        with np.errstate(over="ignore"):
            distance = np.minimum(above, below) / scale
        is_floor = above <= below
        shift = self.errors.compute_mean_shift(distance, 1, inverse)
        if not is_floor.all():
            shift = np.where(is_floor, shift, self.errors.compute_mean_shift(distance, -1, inverse))
        return scale * shift


ORIGIN_FIELDS = [item.name for item in fields(Distribution)][4:]
