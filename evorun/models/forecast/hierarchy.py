"""Nested groups of series. The series are the leaves, and each group's sum is an aggregate."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, starmap

import numpy as np
import pandas as pd
lazy from scipy import sparse

from evorun.data.schema.column_formats import parse_frame
from evorun.data.schema.diagnostics import Diagnostics
from evorun.data.time.panel import Origins, Panel
from evorun.data.time.series_calendar import NAME_FORMAT, NAME_SEPARATOR
from evorun.data.time.timeline import SeriesNames
from evorun.models.forecast import windows

TOTAL_NAME = "(total)"
WILDCARD = "*"  # ends an aggregate's key
CHUNK_CELLS = 1_000_000  # of leaves by steps
MIN_OBSERVED_FRACTION = 0.5  # of its leaves by size, for an aggregate to have a value


@dataclass(frozen=True, eq=False)
class Hierarchy:
    """Nodes are numbered from the total through each level's aggregates, then the leaves."""

    keys: list[str]  # of each node
    parts: list[list[str]]  # of each node's name; an aggregate has only the outer ones
    ancestors: np.ndarray  # shape (leaf, level): each leaf's aggregates, the total first

    @staticmethod
    def from_names(names: SeriesNames) -> Hierarchy:
        """Group the leaves by their outer parts, which match as the series' keys do."""
        leaf_parts = list(names.values())
        cells = pd.DataFrame(leaf_parts, dtype="str").rename(columns=str)
        parsed = parse_frame(cells, dict.fromkeys(cells, NAME_FORMAT), Diagnostics())
        key_parts = parsed.to_numpy(object).tolist()
        keys: list[str] = []
        parts, ancestors = [], np.empty(cells.shape, int)
        for level in range(cells.shape[1]):
            nodes: dict[tuple[str, ...], int] = {}
            for leaf, row in enumerate(key_parts):
                if (prefix := tuple(row[:level])) not in nodes:
                    nodes[prefix] = len(keys)
                    keys.append(NAME_SEPARATOR.join([*prefix, WILDCARD]))
                    parts.append(leaf_parts[leaf][:level])
                ancestors[leaf, level] = nodes[prefix]
        return Hierarchy([*keys, *names], [*parts, *leaf_parts], ancestors)

    @property
    def aggregate_count(self) -> int:
        return len(self.keys) - len(self.ancestors)

    @cached_property
    def levels(self) -> np.ndarray:
        """Each node's depth: 0 for the total."""
        return np.array([len(parts) for parts in self.parts])

    @cached_property
    def parents(self) -> np.ndarray:
        """Each node's parent. The total is its own."""
        parents = np.zeros(len(self.keys), int)
        parents[self.ancestors[:, 1:]] = self.ancestors[:, :-1]
        parents[self.aggregate_count :] = self.ancestors[:, -1]
        return parents

    @cached_property
    def names(self) -> list[str]:
        return [NAME_SEPARATOR.join(parts) or TOTAL_NAME for parts in self.parts]

    @cached_property
    def matrix(self) -> sparse.csc_array:
        """The summing matrix, shape (aggregate, leaf)."""
        leaf_count, level_count = self.ancestors.shape
        ones, offsets = np.ones(self.ancestors.size), np.arange(leaf_count + 1) * level_count
        shape = (self.aggregate_count, leaf_count)
        return sparse.csc_array((ones, self.ancestors.ravel(), offsets), shape=shape)

    @cached_property
    def child_matrices(self) -> list[tuple[slice, slice, sparse.csc_array]]:
        """Each aggregate level's nodes, their children, and the matrix that sums those."""
        edges = np.searchsorted(self.levels, np.arange(self.ancestors.shape[1] + 2))
        matrices = []
        for nodes, children in pairwise(starmap(slice, pairwise(edges))):
            rows = self.parents[children] - nodes.start
            matrix = sparse.csc_array((np.ones(len(rows)), rows, np.arange(len(rows) + 1)))
            matrices.append((nodes, children, matrix))
        return matrices

    def sum_leaves(self, values: np.ndarray) -> np.ndarray:
        """Return each aggregate's sum of `values`, whose first axis is over the leaves."""
        return (self.matrix @ values.reshape(len(values), -1)).reshape(-1, *values.shape[1:])

    def add_leaves(self, sums: np.ndarray, values: np.ndarray, leaves: np.ndarray | slice) -> None:
        """Add `values` of the chunk `leaves` to their aggregates' `sums`, in place."""
        ancestors = self.ancestors[leaves]
        nodes, rows = np.unique(ancestors.ravel(), return_inverse=True)
        offsets = np.arange(len(ancestors) + 1) * ancestors.shape[1]
        matrix = sparse.csc_array((np.ones(len(rows)), rows, offsets))
        sums[nodes] += (matrix @ values.reshape(len(values), -1)).reshape(-1, *values.shape[1:])

    def extend_to_nodes(self, values: np.ndarray) -> np.ndarray:
        """Return the aggregates' sums, followed by the leaves' `values`."""
        return np.concatenate([self.sum_leaves(values), values])

    def aggregate_panel(self, panel: Panel, series: np.ndarray, season: int) -> Panel:
        """Return the aggregates' values, given each leaf's index in `panel` as `series`."""
        start = panel.starts[series].min()
        distances = np.arange(panel.last_steps[series].max() - start + 1)
        sums, size = WindowSums(self, len(distances), season), max(1, CHUNK_CELLS // len(distances))
        for leaves in (slice(first, first + size) for first in range(0, len(series), size)):
            origins = Origins(series[leaves], np.full(len(series[leaves]), start))
            sums.add_windows(panel.get_windows(origins, distances), leaves)
        return Panel.from_series(list(sums.get_values()), [start] * self.aggregate_count)


class WindowSums:
    """Accumulates each aggregate's sum of its leaves' windows, which end at one step.

    Gaps and late starts are imputed, so that an aggregate always measures the same leaves.
    """

    def __init__(self, hierarchy: Hierarchy, width: int, season: int) -> None:
        self.hierarchy, self.season = hierarchy, season
        # The sums; the summed sizes of the observed leaves; those of the leaves that have started.
        self.totals = np.zeros((3, hierarchy.aggregate_count, width))

    def add_windows(self, values: np.ndarray, leaves: np.ndarray | slice) -> None:
        """`values` has shape (leaf, step), and may have fewer steps than the sums."""
        values = windows.select_last_steps(values, self.totals.shape[2])
        is_observed = ~np.isnan(values)
        size = windows.compute_mean(np.abs(values), 0)[:, None] + 1e-100
        has_started = np.logical_or.accumulate(is_observed, 1)
        parts = impute_gaps(values, self.season), is_observed * size, has_started * size
        for sums, part in zip(self.totals, parts, strict=True):
            self.hierarchy.add_leaves(sums, part, leaves)

    def get_values(self) -> np.ndarray:
        """Return shape (aggregate, step), with NaN where most of a sum would be imputed."""
        sums, observed, started = self.totals
        is_known = (observed > 0) & (observed >= MIN_OBSERVED_FRACTION * started)
        return np.where(is_known | ~is_known.any(1, keepdims=True), sums, np.nan)


def impute_gaps(values: np.ndarray, season: int) -> np.ndarray:
    """Replace NaN in (series, step) by the previous value at its phase, or else the next one.

    A phase without any value gets its cycle's mean, and an empty series gets 0.
    """
    width, rows = values.shape[1], np.isnan(values).any(1)
    if not rows.any():
        return values
    cycle_count = -(-width // season)
    cycles = windows.select_last_steps(values[rows], cycle_count * season)
    cycles = cycles.reshape(-1, cycle_count, season)
    is_observed = ~np.isnan(cycles)
    indices = np.where(is_observed, np.arange(cycle_count)[:, None], is_observed.argmax(1)[:, None])
    cycles = np.take_along_axis(cycles, np.maximum.accumulate(indices, 1), 1)
    means = windows.compute_mean(cycles.transpose(0, 2, 1), 0)[..., None]
    filled = values.copy()
    filled[rows] = np.where(np.isnan(cycles), means, cycles).reshape(len(cycles), -1)[:, -width:]
    return filled
