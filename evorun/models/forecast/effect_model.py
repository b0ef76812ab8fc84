"""Fitted effects of holidays and known-ahead columns, with coefficients for each series."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

import numpy as np

from evorun.data.time.panel import Origins, Panel
from evorun.data.time.series_calendar import NAME_SEPARATOR
from evorun.field_annotations import Array
from evorun.models.forecast import windows
from evorun.models.forecast.effect_terms import HOLIDAYS, EffectTerms

CHUNK_ROWS = 100_000  # of series that are processed together


@dataclass(frozen=True, eq=False)
class EffectModel:
    """An effect is a log factor if `is_log`, else a shift in units of its series' scale."""

    terms: EffectTerms
    is_log: bool
    block_sizes: dict[str, int]  # the column count of each block that the fit kept, by key
    shared: Annotated[np.ndarray, Array(float, "columns")]
    group_labels: list[str]  # see `list_group_labels`
    group_deviations: Annotated[np.ndarray, Array(float, "groups columns")]
    keys: list[str]  # of the series that have their own coefficients, centers and scale
    coefficients: Annotated[np.ndarray, Array(float, "series columns")]
    centers: Annotated[np.ndarray, Array(float, "series numbers")]
    scales: Annotated[np.ndarray, Array(float, "series")]
    low: float = -np.inf  # bounds of the total effect
    high: float = np.inf

    def validate_fields(self) -> None:
        expected = (sum(self.block_sizes.values()), len(self.group_labels), len(self.keys))
        if (len(self.shared), len(self.group_deviations), len(self.scales)) != expected:
            raise ValueError("the coefficients do not match the blocks, the groups or the keys")

    @cached_property
    def components(self) -> list[str]:
        names = [HOLIDAYS, *(event.name for event in self.terms.events)]
        names += [number.name for number in self.terms.numbers]
        return [name for name in names if any(k.startswith(f"{name}: ") for k in self.block_sizes)]

    def compute_effects(
        self,
        panel: Panel,
        origins: Origins,
        window_length: int,
        step_count: int,
        component: str | None = None,
    ) -> Panel:
        """Return the effects around `origins`, as a panel with the series indices of `panel`.

        Its values are the totals, or those of `component`. Its one column is the part that depends
        on the next day's known-ahead rows.
        """
        starts, stops = np.full(len(panel), np.iinfo(int).max // 2), panel.starts - 1
        np.minimum.at(starts, origins.series, origins.step - window_length + 1)
        np.maximum.at(stops, origins.series, origins.step + step_count)
        starts = np.maximum(starts, panel.starts)
        lengths = np.maximum(stops - starts + 1, 0)
        if self.terms.holidays and len(origins):
            self.terms.holidays.check_step(int(origins.step.max()) + step_count)
        parts = [np.empty((2, 0), np.float32)]
        for series in iter_chunks(np.flatnonzero(lengths), lengths):
            rows = panel.slice_series(series, starts[series], stops[series])
            parts.append(
                self._compute_rows(rows, *self._get_parameters(panel, series, rows), component)
            )
        total, lead = np.hstack(parts)
        return Panel(total, np.append(0, lengths.cumsum()), starts, lead[:, None])

    def select_windows(self, effects: Panel, origins: Origins, offsets: np.ndarray) -> np.ndarray:
        """Return the result of `compute_effects` at `offsets`, shape (origin, offset)."""
        if not len(effects.values):
            return np.zeros((len(origins), len(offsets)))
        totals = effects.get_windows(origins, offsets).astype(float)
        # A forecast has no rows beyond its last step, so a backtest must not read them either.
        last = offsets[-self.terms.week.steps_per_day :]
        totals[:, -len(last) :] -= effects.get_windows(origins, last, effects.columns)[:, :, 0]
        return np.nan_to_num(totals).clip(self.low, self.high)

    def get_scales(self, keys: Sequence[str | None], values: np.ndarray) -> np.ndarray:
        """Return shape (window, 1). An unknown series' scale is that of its window `values`."""
        indices = self._find_series(keys)
        own = windows.compute_mean(np.abs(values), 0)
        return np.where(indices >= 0, np.append(self.scales, 0)[indices], own)[:, None]

    def _get_parameters(
        self, panel: Panel, series: np.ndarray, rows: Panel
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the coefficients and the centers of `series`, whose rows are `rows`."""
        keys = panel.get_keys(series)
        indices = self._find_series(keys)
        coefficients = np.tile(self.shared, (len(series), 1))
        centers = np.zeros((len(series), len(self.terms.numbers)))
        if len(unknown := np.flatnonzero(indices < 0)):
            centers = self.terms.compute_centers(rows)
            labels = [list_group_labels(panel, keys[index]) for index in unknown]
            coefficients[unknown] += sum_groups(labels, self.group_labels, self.group_deviations)
        is_known = indices >= 0
        coefficients[is_known] = self.coefficients[indices[is_known]]
        centers[is_known] = self.centers[indices[is_known]]
        return coefficients.astype(np.float32), centers

    def _compute_rows(
        self, rows: Panel, coefficients: np.ndarray, centers: np.ndarray, component: str | None
    ) -> np.ndarray:
        output, lengths = np.zeros((2, len(rows.values)), np.float32), np.diff(rows.offsets)
        stops = dict(zip(self.block_sizes, np.cumsum([*self.block_sizes.values()]), strict=True))
        for block in self.terms.iter_blocks(rows, centers):
            if (key := block.key) in stops and component in (None, block.component):
                slopes = coefficients.T[stops[key] - self.block_sizes[key] : stops[key]]
                effect = np.einsum("cr,cr->r", block.build(), slopes.repeat(lengths, 1))
                is_lead = block.name.endswith("lead") and block.component != HOLIDAYS
                output[: 1 + is_lead] += effect
        return output

    def _find_series(self, keys: Sequence[str | None]) -> np.ndarray:
        return np.array([self._series_indices.get(key, -1) for key in keys], int)

    @cached_property
    def _series_indices(self) -> dict[str | None, int]:
        return {key: index for index, key in enumerate(self.keys)}


def list_group_labels(panel: Panel, key: str | None) -> list[str]:
    """Return the groups of a series, as `attribute=value`: its static values and key parts."""
    parts = (key or "").split(NAME_SEPARATOR)
    labels = [f"key{index}={part}" for index, part in enumerate(parts) if len(parts) > 1]
    values = panel.attributes.get(key or "", [])
    return labels + [f"static{index}={value}" for index, value in enumerate(values) if value]


def sum_groups(labels: list[list[str]], known_labels: list[str], rows: np.ndarray) -> np.ndarray:
    """Return, for each list in `labels`, the sum of the `rows` of those in `known_labels`."""
    indices = {label: index for index, label in enumerate(known_labels)}
    sums = [rows[[indices[label] for label in own if label in indices]].sum(0) for own in labels]
    return np.reshape(sums, (len(labels), *rows.shape[1:]))


def iter_chunks(series: np.ndarray, lengths: np.ndarray) -> Iterator[np.ndarray]:
    """Yield parts of `series` with about CHUNK_ROWS rows. `lengths` is indexed by series."""
    chunk_indices = lengths[series].cumsum() // CHUNK_ROWS
    if len(series):
        yield from np.split(series, np.flatnonzero(np.diff(chunk_indices)) + 1)
