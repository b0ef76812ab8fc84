"""The fit of the levels and seasons that groups of series share, for new series."""

import numpy as np

from evorun.data.time.panel import Origins, Panel
from evorun.models.forecast import windows
from evorun.models.forecast.decomposition import estimate_profiles
from evorun.models.forecast.peer_model import ALL_SERIES, PeerModel
from evorun.models.forecast.window_batch import WindowLayout
from evorun.search.forecast.effect_selection import encode_groups

MAX_PEER_CELLS = 2_000_000  # series times steps, in the sample
MIN_PEER_SERIES = 3
LEVEL_UNIT_FRACTION = 0.05  # of the median level; above it, levels are logarithmic
BACKFITTING_PASSES = 8
MIN_SPREAD = 0.02


def fit_peers(panel: Panel, layout: WindowLayout) -> PeerModel | None:
    """Return None without static values, or with too few series. `layout` has the effects."""
    if not panel.attributes:
        return None
    present = int(np.median(panel.ends.step))
    order = np.random.default_rng(0).permutation(panel.ends.series)
    series = np.sort(order[: MAX_PEER_CELLS // layout.window_length])
    origins = Origins(series, np.full(len(series), present))
    values = layout.create_batch(panel, origins, 1).values
    has_values = ~np.isnan(values).all(1)
    if has_values.sum() < MIN_PEER_SERIES:
        return None
    values, (labels, groups) = values[has_values], encode_groups(panel, series[has_values])
    groups = [np.zeros(len(values), int), *groups]
    memberships = [codes == np.arange(codes.max() + 1)[:, None] for codes in groups]

    span = round(max([layout.step_count, *layout.seasons]))
    means = windows.compute_mean(values)
    recent_means = windows.compute_mean(values[:, -span:], means)
    unit = LEVEL_UNIT_FRACTION * float(np.median(np.abs(recent_means)) or np.abs(means).max() or 1)
    levels, spread = _fit_levels(np.arcsinh(recent_means / unit), memberships)
    seasons = layout.seasons if layout.nonnegative else []
    residuals = values / np.where(means != 0, np.abs(means), np.nan)[:, None] - 1
    profiles = []
    for membership in memberships:
        counts = membership @ (1.0 * ~np.isnan(residuals))
        averages = membership @ np.nan_to_num(residuals) / np.where(counts > 0, counts, np.nan)
        by_season = estimate_profiles(averages, seasons)[1]
        sizes = membership.sum(1, keepdims=True)
        shrunk = {season: by_season[season] * sizes / (sizes + 1) for season in seasons}
        for season, profile in shrunk.items():
            phases = windows.compute_phases(np.arange(1 - values.shape[1], 1), season)
            residuals = residuals - membership.T @ profile[:, phases]
        profiles.append(np.hstack([np.empty((len(membership), 0)), *shrunk.values()]))
    noise = float(np.nan_to_num(windows.compute_median(windows.compute_mean_change(residuals, 1))))
    return PeerModel(
        group_labels=[ALL_SERIES, *labels],
        levels=levels,
        profiles=np.vstack(profiles),
        seasons=list(seasons),
        reference_step=present,
        level_unit=unit,
        level_spread=max(spread, MIN_SPREAD),
        noise=max(noise, MIN_SPREAD),
    )


def _fit_levels(levels: np.ndarray, memberships: list[np.ndarray]) -> tuple[np.ndarray, float]:
    """Return each group's random effect, and the leave-one-out error of their sums.

    The first of `memberships`, shape (group, series), is the intercept.
    """
    effects = [np.zeros(len(membership)) for membership in memberships]
    residuals, noise, leverages = levels, float(levels.var()), np.zeros((len(effects), len(levels)))
    for _ in range(BACKFITTING_PASSES):
        for index, membership in enumerate(memberships):
            residuals = residuals + effects[index] @ membership
            counts = membership.sum(1)
            means = membership @ residuals / counts
            variance = max(np.mean(means**2 - noise / counts), 0.01 * noise) + 1e-12
            gains = 1 / (counts + bool(index) * noise / variance)
            effects[index], leverages[index] = gains * counts * means, gains @ membership
            residuals = residuals - effects[index] @ membership
        leverage = np.minimum(leverages.sum(0), 0.8)
        noise = float(np.mean(residuals**2 / (1 - leverage)))
    return np.concatenate(effects), float(np.sqrt(np.mean((residuals / (1 - leverage)) ** 2)))
