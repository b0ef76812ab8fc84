"""Compiled loops of the effects. Series i has the rows from `offsets[i]` up to `offsets[i + 1]`."""

import numpy as np

from evorun.runtime.jit import compile_kernel


@compile_kernel
def smooth_rows(values: np.ndarray, offsets: np.ndarray, rate: float) -> None:
    """Replace `values` by their exponential moving average."""
    for series in range(len(offsets) - 1):
        for row in range(offsets[series] + 1, offsets[series + 1]):
            values[row] = values[row - 1] + rate * (values[row] - values[row - 1])


@compile_kernel
def compute_forecast_errors(
    columns: np.ndarray,
    has_value: np.ndarray,
    offsets: np.ndarray,
    period: int,
    horizon: int,
    rates: tuple[float, float],
    is_scored: np.ndarray,
) -> None:
    """Replace `columns`, shape (column, row), by the errors of seasonal exponential smoothing.

    The forecasts are `horizon` steps ahead, and `rates` are those of the level and the season.
    `is_scored` receives False, and the errors 0, at a phase's first value and at a missing one.
    """
    count = len(columns)
    level, seasons = np.empty(count, np.float32), np.empty((period, count), np.float32)
    past_levels, visits = np.empty((horizon, count), np.float32), np.empty(period, np.int64)
    for series in range(len(offsets) - 1):
        update_count = 0
        for phase in range(period):
            visits[phase] = 0
        for row in range(offsets[series], offsets[series + 1]):
            phase, slot = row % period, row % horizon
            is_scored[row] = has_value[row] and visits[phase] > 0
            if is_scored[row]:
                update_count += 1
                visits[phase] += 1
                level_rate = max(rates[0], 1 / update_count)
                season_rate = max(rates[1], 1 / visits[phase]) * (1 - level_rate) * (period > 1)
                for c in range(count):
                    adjusted = columns[c, row] - seasons[phase, c]
                    columns[c, row] = adjusted - past_levels[slot, c]
                    error = adjusted - level[c]
                    level[c] += level_rate * error
                    seasons[phase, c] += season_rate * error
            else:
                for c in range(count):
                    if has_value[row] and not update_count:
                        level[c] = columns[c, row]
                        for index in range(horizon):
                            past_levels[index, c] = level[c]
                    if has_value[row]:
                        seasons[phase, c] = columns[c, row] - level[c]
                    columns[c, row] = 0
                if has_value[row]:
                    visits[phase], update_count = 1, max(update_count, 1)
            for c in range(count):
                past_levels[slot, c] = level[c]


def compile_kernels() -> None:
    """Call each kernel once, so that a search can exclude the compilation from its budget."""
    columns, offsets, mask = np.zeros((1, 2), np.float32), np.array([0, 2]), np.ones(2, bool)
    smooth_rows(columns[0], offsets, 0.5)
    compute_forecast_errors(columns, mask, offsets, 1, 1, (0.5, 0.5), mask.copy())
