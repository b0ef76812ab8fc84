"""Statistics of windows, shape (window, step). A window is a series' history up to an origin.

Members read a series only through its window, so no value after the origin can leak.
"""

import numpy as np

from evorun.data.time.panel import Origins, Panel


def compute_mean(values: np.ndarray, default: np.ndarray | float = np.nan) -> np.ndarray:
    """Return the mean along axis 1, ignoring NaN, or `default` if all values are NaN."""
    is_present = ~np.isnan(values)
    if is_present.all() and values.shape[1]:
        return values.mean(1)
    count = np.count_nonzero(is_present, 1)
    total = np.where(is_present, values, 0).sum(1)
    return np.where(count > 0, total / np.maximum(count, 1), default)


def compute_median(values: np.ndarray) -> np.ndarray:
    """Return the median along the last axis, ignoring NaN. Faster than `np.nanmedian`."""
    ordered = np.sort(values)
    count = (~np.isnan(values)).sum(-1, keepdims=True)
    middle = np.concatenate([(count - 1) // 2, count // 2], -1)
    return np.take_along_axis(ordered, middle, -1).mean(-1)


def select_lags(values: np.ndarray, lags: list[int]) -> np.ndarray:
    """Return a column per lag; lag 1 is the last step. NaN is filled forward, then backward."""
    recent = select_last_steps(values, max(lags)).copy()
    padded = select_last_steps(values, max(values.shape[1], *lags))
    recent[:, :1] = get_last_value(padded[:, : 1 - max(lags) or None])
    is_present = ~np.isnan(recent)
    first = is_present.argmax(1)[:, None]
    indices = np.maximum.accumulate(np.where(is_present, np.arange(max(lags)), first), 1)
    return np.take_along_axis(recent, indices[:, np.negative(lags)], 1)


def get_last_value(values: np.ndarray) -> np.ndarray:
    """Return each window's last non-missing value, shape (window, 1)."""
    offset = np.isnan(values[:, ::-1]).argmin(1)
    return values[np.arange(len(values)), -1 - offset, None]


def select_last_steps(values: np.ndarray, count: int) -> np.ndarray:
    """Return the last `count` steps, left-padded with NaN if the window is shorter."""
    padding_count = max(0, count - values.shape[1])
    padding = np.full((len(values), padding_count, *values.shape[2:]), np.nan)
    return np.concatenate([padding, values[:, -count:]], 1) if padding_count else values[:, -count:]


def compute_mean_change(
    values: np.ndarray, lag: int, default: np.ndarray | float = np.nan
) -> np.ndarray:
    return compute_mean(np.abs(values[:, lag:] - values[:, :-lag]), default)


def compute_slope(values: np.ndarray) -> np.ndarray:
    """Return the least-squares slope, shape (window, 1), shrunk towards 0 for short windows."""
    is_present = ~np.isnan(values)
    times = np.arange(values.shape[1])
    times = is_present * (times - (is_present @ times / np.maximum(is_present.sum(1), 1))[:, None])
    return (np.vecdot(times, np.nan_to_num(values)) / (np.vecdot(times, times) + 5))[:, None]


def compute_phases(distances: np.ndarray, period: float) -> np.ndarray:
    """Return the seasonal phase of each distance from the origin. Distance 1 has phase 0."""
    phase_count = round(period)
    return np.rint((distances - 1) % period * phase_count / period).astype(int) % phase_count


def compute_cycle_indices(width: int, period: float, cycle_count: int) -> np.ndarray:
    """Return column indices, shape (phase, cycle), oldest first; negative before the window."""
    phase_count = round(period)
    offsets = np.arange(phase_count)[:, None] * period / phase_count
    distances = offsets - period * np.arange(cycle_count, 0, -1)
    return width + np.minimum(np.rint(distances).astype(np.int64), -1)


def select_cycles(values: np.ndarray, period: float, cycle_count: int) -> np.ndarray:
    """Return the last `cycle_count` cycles, shape (window, phase, cycle), oldest first."""
    indices = compute_cycle_indices(values.shape[1], period, cycle_count)
    cycles = values.take(indices, 1, mode="clip")
    cycles[:, indices < 0] = np.nan
    return cycles


def compute_naive_error(panel: Panel, origins: Origins, season: float = 1) -> np.ndarray:
    """Return the denominator of MASE: the mean absolute seasonal difference up to each origin.

    Where that is NaN or 0, return the one-step difference, which may also be NaN or 0.
    """
    errors = np.full(len(origins), np.nan)
    order = np.argsort(origins.series, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(origins.series[order])) + 1)
    for indices in groups if len(origins) else []:
        series = origins.series[indices[0]]
        values = panel.values[panel.offsets[series] : panel.offsets[series + 1]]
        lengths = origins.step[indices] - panel.starts[series] + 1
        for lag in dict.fromkeys([round(season), 1]):
            changes = np.abs(values[lag:] - values[:-lag])
            pair_counts = np.clip(lengths - lag, 0, len(changes))
            totals = np.append(0, np.nancumsum(changes))[pair_counts]
            counts = np.append(0, np.cumsum(~np.isnan(changes)))[pair_counts]
            error = totals / np.where(counts > 0, counts, np.nan)
            errors[indices] = np.where(errors[indices] > 0, errors[indices], error)
    return errors
