"""The level and the seasons that a new series takes from the series with its static values."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np

from evorun.data.time.panel import Origins, Panel
from evorun.field_annotations import Array
from evorun.models.forecast import windows
from evorun.models.forecast.effect_model import list_group_labels, sum_groups

ALL_SERIES = "all"  # the group of every series
MAX_PEER_CYCLES = 3  # with more cycles of a season, a series has only its own profile
MAX_PEER_VALUES = 12  # with more values, a series has only its own level
MIN_SEASON_FACTOR = 0.2
MAX_LEVEL_SPREAD = 1.5


@dataclass(frozen=True, eq=False)
class PeerModel:
    """A series' parameters are sums over its groups. A level is asinh(value / `level_unit`)."""

    group_labels: list[str]
    levels: Annotated[np.ndarray, Array(float, "groups")]
    profiles: Annotated[np.ndarray, Array(float, "groups phases")]  # relative, season by season
    seasons: list[float]
    reference_step: int  # the step before phase 0
    level_unit: float
    level_spread: float  # the standard deviation of a new series' level around its groups'
    noise: float  # the standard deviation of one value around its series' level

    def validate_fields(self) -> None:
        if self.profiles.shape != (len(self.group_labels), sum(map(round, self.seasons))):
            raise ValueError("the profiles do not match the groups and the seasons")

    def compute_season_factors(
        self, panel: Panel, origins: Origins, offsets: np.ndarray, value_counts: np.ndarray
    ) -> np.ndarray:
        """Return shape (season, origin, offset); 1 where the window has enough own cycles."""
        factors = np.ones((len(self.seasons), len(origins), len(offsets)))
        stops = np.cumsum([round(season) for season in self.seasons])
        for factor, season, stop in zip(factors, self.seasons, stops, strict=True):
            if len(rows := np.flatnonzero(value_counts < MAX_PEER_CYCLES * season)):
                profiles = self.profiles[:, stop - round(season) : stop]
                profiles = self._sum_groups(panel, origins[rows], profiles)
                distances = origins.step[rows, None] - self.reference_step + offsets
                phases = windows.compute_phases(distances, season)
                factor[rows] += np.take_along_axis(profiles, phases, 1)
        return np.maximum(factors, MIN_SEASON_FACTOR)

    def shrink_levels(
        self, panel: Panel, origins: Origins, values: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the windows moved towards their groups' level, and that level's uncertainty.

        An empty window gets the level as its last value, if its series has static values.
        """
        values, counts = values.copy(), (~np.isnan(values)).sum(1)
        has_static = [
            any(panel.attributes.get(key or "", [])) for key in panel.get_keys(origins.series)
        ]
        rows = np.flatnonzero((counts < MAX_PEER_VALUES) & has_static)
        prior = self._sum_groups(panel, origins[rows], self.levels)
        own = windows.compute_mean(values[rows], 0)
        weight = self.noise**2 / (self.noise**2 + counts[rows] * self.level_spread**2)
        posterior = weight * prior + (1 - weight) * np.arcsinh(own / self.level_unit)
        level = self.level_unit * np.sinh(posterior)
        # Scaling keeps zeros. It is not possible without a value, or across a change of sign.
        is_scaled = own * level > 0
        values[rows[is_scaled]] *= (level[is_scaled] / own[is_scaled])[:, None]
        values[rows[~is_scaled], -1] = level[~is_scaled]
        spread = np.zeros((len(values), 1))
        spread[rows, 0] = np.minimum(self.level_spread * np.sqrt(weight), MAX_LEVEL_SPREAD)
        return values, spread

    def _sum_groups(self, panel: Panel, origins: Origins, rows: np.ndarray) -> np.ndarray:
        keys = panel.get_keys(origins.series)
        labels = [[ALL_SERIES, *list_group_labels(panel, key)] for key in keys]
        return sum_groups(labels, self.group_labels, rows)
