"""Sample paths of a predictive distribution, and the output columns that come from it.

A series' paths are drawn from a stream seeded by its key, so other series do not affect them.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
lazy from scipy.special import ndtr, ndtri

from evorun.errors import InputError
from evorun.models.forecast.distribution import Distribution
from evorun.models.forecast.reconciliation import HierarchyForecast
from evorun.models.forecast.step_correlation import draw_scores
from evorun.models.forecast_options import ForecastOptions
from evorun.runtime.thread_map import map_in_threads

CHUNK_CELLS = 100_000  # of (series, step, path), so that a chunk stays in the CPU cache
TOTAL_CELLS = 30_000  # of (step, path), drawn for the quantiles of one series' total
TOTAL_PATH_RANGE = (200, 4000)
HIERARCHY_CELLS = 10_000_000  # of (leaf, step, path), drawn for the quantiles of the aggregates
HIERARCHY_PATH_RANGE = (100, 4000)
MAX_AGGREGATE_CELLS = 100_000_000  # of (aggregate, step, path); three such arrays take 2.4 GB
POOL_CELLS = 100_000  # of (step, path), from which many leaves resample their paths
MAX_SCORE = 6.0  # keeps a probability away from 0 and 1


@dataclass(frozen=True)
class StepSelection:
    """The steps to output, each array of shape (series, output step)."""

    indices: np.ndarray  # among a distribution's steps
    is_open: np.ndarray  # a closed step adds nothing to a sum

    def __getitem__(self, rows: np.ndarray | slice) -> StepSelection:
        return StepSelection(self.indices[rows], self.is_open[rows])

    def select_values(self, values: np.ndarray, is_sum: bool = False) -> np.ndarray:
        """Map (series, step, sample) to the output steps, or to their sum as a single step."""
        if not np.array_equiv(self.indices, np.arange(self.indices.shape[1])):
            values = np.take_along_axis(values, self.indices[..., None], 1)
        if not self.is_open.all():
            values = np.where(self.is_open[..., None], values, 0)
        return values.sum(1, keepdims=True) if is_sum else values


def compute_columns(
    distribution: Distribution,
    keys: Sequence[str],
    selection: StepSelection,
    level: float,
    options: ForecastOptions,
) -> np.ndarray:
    """Return `options.column_names`, shape (series, output step, column)."""
    summary = _summarize_series(distribution, selection, level, options)
    if not options.path_count:
        return summary
    paths = [
        selection[rows].select_values(
            _evaluate_scores(part, _draw_series_scores(part, keys[rows], options.path_count)),
            options.is_sum,
        )
        for rows, part in _iter_chunks(distribution, options.path_count)
    ]
    return np.concatenate([summary, np.concatenate(paths)], 2)


def compute_hierarchy_columns(
    forecast: HierarchyForecast,
    selection: StepSelection,
    level: float,
    options: ForecastOptions,
    max_cells: int = HIERARCHY_CELLS,
) -> np.ndarray:
    """Return `options.column_names`, shape (node, output step, column). `selection` is of leaves.

    An aggregate's mean and paths are the sums of its leaves', and its quantiles are of such paths.
    """
    hierarchy, leaves, is_sum = forecast.hierarchy, forecast.leaves, options.is_sum
    path_count = int(np.clip(max_cells // leaves.center.size, *HIERARCHY_PATH_RANGE))
    if forecast.aggregates.center.size * path_count > MAX_AGGREGATE_CELLS:
        raise InputError(
            f"steps={leaves.step_count} is too many to draw paths for "
            f"{hierarchy.aggregate_count:,} aggregates. Reduce it",
            code="forecast_too_large",
        )
    step_count = 1 if is_sum else selection.indices.shape[1]
    totals = np.zeros((hierarchy.aggregate_count, step_count, path_count))
    for rows, paths in _iter_joint_paths(
        forecast, path_count, options.thread_count, is_pooled=True
    ):
        hierarchy.add_leaves(totals, selection[rows].select_values(paths, is_sum), rows)
    mean = hierarchy.sum_leaves(selection.select_values(leaves.mean[..., None], is_sum))
    aggregates = _summarize_samples(mean, totals, level, options)
    summary = np.concatenate([aggregates, _summarize_series(leaves, selection, level, options)])
    if not options.path_count:
        return summary
    samples = [
        selection[rows].select_values(values, is_sum)
        for rows, values in _iter_joint_paths(forecast, options.path_count, options.thread_count)
    ]
    return np.concatenate([summary, hierarchy.extend_to_nodes(np.concatenate(samples))], 2)


def _summarize_series(
    distribution: Distribution, selection: StepSelection, level: float, options: ForecastOptions
) -> np.ndarray:
    """Return the columns before the paths. Only the quantiles of a total need sampling."""
    if options.is_sum:
        return _summarize_totals(distribution, selection, level, options)
    parts = []
    for rows, part in _iter_chunks(distribution, 2 + len(options.quantiles)):
        forecast = part.compute_forecast(level)
        quantiles = part.compute_quantiles(options.quantiles)
        columns = np.dstack([forecast.point, forecast.lower, forecast.upper, quantiles])
        parts.append(selection[rows].select_values(columns))
    return np.concatenate(parts)


def _summarize_totals(
    distribution: Distribution, selection: StepSelection, level: float, options: ForecastOptions
) -> np.ndarray:
    """The series of one correlation group share their draws, which saves most of the work."""
    errors, step_count = distribution.errors, distribution.step_count
    path_count = int(np.clip(TOTAL_CELLS // step_count, *TOTAL_PATH_RANGE))
    output = np.empty((len(distribution), 1, 3 + len(options.quantiles)))
    for group in np.unique(distribution.group):
        weights, rng = errors.step_correlations[group], np.random.default_rng(0)
        scores = draw_scores(weights, errors.season, step_count, path_count // 2, rng)
        probabilities = _to_probabilities(np.hstack([scores, -scores]))[None]
        indices = np.flatnonzero(distribution.group == group)
        for rows, part in _iter_chunks(distribution[indices], path_count // 2):
            steps = selection[indices[rows]]
            totals = steps.select_values(part.evaluate_quantiles(probabilities), is_sum=True)
            point = steps.select_values(part.mean[..., None], is_sum=True)
            summary = _summarize_samples(point, totals, level, options)
            if (quantile := distribution.quantile) is not None:
                summary[..., 0] = np.quantile(totals, quantile, axis=2, method="inverted_cdf")
            output[indices[rows]] = summary
    return output


def _summarize_samples(
    point: np.ndarray, samples: np.ndarray, level: float, options: ForecastOptions
) -> np.ndarray:
    """Return `point`, then quantiles along the last axis. Those of whole numbers are whole."""
    probabilities = np.array([(1 - level) / 2, (1 + level) / 2, *options.quantiles])
    count = samples.shape[2]
    ranks = np.clip(np.rint(probabilities.round(12) * (count + 1)).astype(int), 1, count)
    return np.concatenate([point, np.sort(samples)[..., ranks - 1]], 2)


def _iter_joint_paths(
    forecast: HierarchyForecast, path_count: int, thread_count: int, *, is_pooled: bool = False
) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield chunks of leaves with their paths. Each aggregate adds a factor to its leaves.

    With `is_pooled`, the leaves resample shared draws, which is faster.
    """
    hierarchy, count = forecast.hierarchy, forecast.hierarchy.aggregate_count
    correlations, parents = forecast.compute_common_correlations()[..., None], hierarchy.parents
    common = _draw_series_scores(forecast.aggregates, hierarchy.keys[:count], path_count)
    common[0] *= np.sqrt(correlations[0])
    for node in range(1, count):
        loading = np.sqrt(correlations[node] - correlations[parents[node]])
        common[node] = common[parents[node]] + loading * common[node]
    leaf_keys, leaf_parents = hierarchy.keys[count:], parents[count:]
    draw_own = _create_pool(forecast.leaves, path_count) if is_pooled else _draw_series_scores

    def draw_chunk(chunk: tuple[slice, Distribution]) -> tuple[slice, np.ndarray]:
        rows, part = chunk
        scores = draw_own(part, leaf_keys[rows], path_count)
        scores *= np.sqrt(1 - correlations[leaf_parents[rows]])
        return rows, _evaluate_scores(part, scores + common[leaf_parents[rows]])

    return map_in_threads(draw_chunk, _iter_chunks(forecast.leaves, path_count), thread_count)


def _create_pool(
    distribution: Distribution, path_count: int
) -> Callable[[Distribution, Sequence[str], int], np.ndarray]:
    """Return a function like `_draw_series_scores`, which resamples a pool of paths per group.

    Each step of a pool has exactly normal quantiles. Otherwise all leaves would share its sampling
    error, which would add up in their total.
    """
    errors, step_count = distribution.errors, distribution.step_count
    size = max(2 * path_count, POOL_CELLS // step_count)
    quantiles = ndtri((np.arange(size) + 0.5) / size)
    pools = np.empty((len(errors.step_correlations), size, step_count))
    for group in np.unique(distribution.group):
        weights, rng = errors.step_correlations[group], np.random.default_rng(0)
        scores = draw_scores(weights, errors.season, step_count, size, rng)
        np.put_along_axis(pools[group].T, scores.argsort(), quantiles[None], 1)

    def resample_scores(part: Distribution, keys: Sequence[str], count: int) -> np.ndarray:
        indices = _create_rng(keys[0]).integers(size, size=(len(keys), count))
        return np.ascontiguousarray(pools[part.group[:, None], indices].mT)

    return resample_scores


def _create_rng(key: str) -> np.random.Generator:
    digest = hashlib.sha256(key.encode(errors="surrogatepass")).digest()
    return np.random.default_rng(int.from_bytes(digest))


def _draw_series_scores(
    distribution: Distribution, keys: Sequence[str], path_count: int
) -> np.ndarray:
    """Return normal scores, shape (series, step, path), independent between the series."""
    errors, step_count = distribution.errors, distribution.step_count
    scores = np.empty((len(keys), step_count, path_count))
    for index, (key, group) in enumerate(zip(keys, distribution.group, strict=True)):
        weights, rng = errors.step_correlations[group], _create_rng(key)
        scores[index] = draw_scores(weights, errors.season, step_count, path_count, rng)
    return scores


def _evaluate_scores(distribution: Distribution, scores: np.ndarray) -> np.ndarray:
    return distribution.evaluate_quantiles(_to_probabilities(scores))


def _to_probabilities(scores: np.ndarray) -> np.ndarray:
    return ndtr(np.clip(scores, -MAX_SCORE, MAX_SCORE))


def _iter_chunks(
    distribution: Distribution, sample_count: int
) -> Iterator[tuple[slice, Distribution]]:
    size = max(1, CHUNK_CELLS // (distribution.step_count * sample_count))
    for start in range(0, len(distribution), size):
        rows = slice(start, start + size)
        yield rows, distribution[rows]
