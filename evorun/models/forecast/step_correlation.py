"""The correlation of forecast errors between steps, as a mixture of Gaussian processes.

Each process has unit variance and is drawn in linear time, for any number of steps.
"""

import numpy as np

PROCESSES = ("white_noise", "constant", "random_walk", "autoregressive", "seasonal")
AUTOREGRESSION = 0.75  # the lag-1 correlation of the process `autoregressive`
# Series are grouped by how fast their errors grow with the step. Each row has a weight per process.
PRIOR_WEIGHTS = {
    "stationary": (0.6, 0.15, 0.1, 0.15, 0.0),
    "drifting": (0.25, 0.15, 0.45, 0.15, 0.0),
    "random_walk": (0.05, 0.1, 0.8, 0.05, 0.0),
    "sparse": (0.8, 0.15, 0.05, 0.0, 0.0),
}
GROUPS = tuple(PRIOR_WEIGHTS)
PRIOR_CORRELATIONS = np.array(list(PRIOR_WEIGHTS.values()))
GROWTH_EXPONENTS = (0.05, 0.25, 0.5, 0.0)  # typical of each group
GROWTH_EDGES = (0.15, 0.4)  # between the first three groups, of the exponent of that growth


def compute_correlations(first: np.ndarray, second: np.ndarray, season: int) -> np.ndarray:
    """Return each process's correlation between two arrays of steps, shape (pair, process)."""
    distance = np.abs(first - second)
    columns = (
        distance == 0,
        np.ones(len(distance)),
        np.sqrt(np.minimum(first, second) / np.maximum(first, second)),
        AUTOREGRESSION**distance,
        distance % season == 0,
    )
    return np.column_stack(columns)


def draw_scores(
    weights: np.ndarray, season: int, step_count: int, path_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return standard normal scores, shape (step, path), for a weight per process."""
    white, constant, walk, autoregressive, seasonal = np.sqrt(weights)
    shape, steps = (step_count, path_count), np.arange(step_count)
    scores = white * rng.standard_normal(shape) + constant * rng.standard_normal(path_count)
    if walk:
        scores += walk / np.sqrt(steps + 1)[:, None] * rng.standard_normal(shape).cumsum(0)
    if autoregressive:
        noise = rng.standard_normal(shape)
        noise[1:] *= np.sqrt(1 - AUTOREGRESSION**2)
        for lag in 2 ** np.arange(5):  # the recursion by doubling; lags past 31 are negligible
            noise[lag:] += AUTOREGRESSION**lag * noise[:-lag]
        scores += autoregressive * noise
    if seasonal:
        phases = rng.standard_normal((min(season, step_count), path_count))
        scores += seasonal * phases[steps % season]
    return scores
