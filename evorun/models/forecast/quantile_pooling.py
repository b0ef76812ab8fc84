"""Pooling of a predictive distribution with the quantiles that a member forecasts itself."""

from collections.abc import Callable
from dataclasses import replace
from typing import Protocol, runtime_checkable

import numpy as np

lazy from evorun.models.forecast.distribution import Distribution
lazy from evorun.models.forecast.window_batch import WindowBatch

# The midpoints of ten equally likely bins, so that the quantiles' mean estimates the mean.
QUANTILE_LEVELS = (0.05, 0.15, 0.25, 0.35, 0.45, 0.55, 0.65, 0.75, 0.85, 0.95)


@runtime_checkable
class QuantileModel(Protocol):
    def forecast_quantiles(self, batch: WindowBatch, step_count: int) -> np.ndarray:
        """Return shape (origin, step, level) for `QUANTILE_LEVELS`, in the units of the window."""


def pool_quantiles(
    distribution: Distribution,
    model: QuantileModel,
    weight: float,
    batch: WindowBatch,
    extend_steps: Callable[[np.ndarray, int], np.ndarray],
) -> Distribution:
    """Return `distribution` with `weight` of each step's scale taken from `model`'s quantiles.

    The shape stays that of the validation errors, whose tails reach beyond `QUANTILE_LEVELS`.
    """
    step_count, levels = batch.step_count, np.array(QUANTILE_LEVELS)
    trained_count = min(step_count, batch.layout.step_count)
    spread = extend_steps(model.forecast_quantiles(batch, trained_count).std(2), step_count)
    spread *= np.sqrt(np.maximum(np.arange(1, step_count + 1) / trained_count, 1))  # a random walk
    errors = distribution.errors.compute_errors(np.log(levels / (1 - levels)), step_count)
    scale = spread * batch.factor / np.maximum(errors.std(-1), 1e-12)
    return replace(distribution, scale=(1 - weight) * distribution.scale + weight * scale)
