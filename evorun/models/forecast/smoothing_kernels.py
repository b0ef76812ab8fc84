"""Compiled loops of the local models. Each array row is one window."""

import numpy as np

from evorun.runtime.jit import compile_kernel

ERROR_HUBER = np.float32(2.0)  # Huber threshold, in recent mean absolute errors
REWEIGHTING_PASSES = 5  # per seasonal profile
PROFILE_HUBER = 3.0  # in mean deviations; values beyond it are downweighted


@compile_kernel
def remove_trend(values: np.ndarray, period: int, out: np.ndarray) -> None:
    """Subtract a centered moving average over `period`, extrapolated linearly at both ends.

    A missing value is imputed from one period earlier, shifted to the current level.
    """
    width, half = values.shape[1], period // 2
    filled, trend = np.empty(width), np.empty(width)
    for row in range(len(values)):
        first = 0
        while first < width and np.isnan(values[row, first]):
            first += 1
        low, high = first + half, width - 1 - half
        if high < low:
            continue
        for t in range(first, width):
            filled[t] = values[row, t]
            if np.isnan(filled[t]):
                filled[t] = filled[t - 1]
                if t - period > first:
                    filled[t] += filled[t - period] - filled[t - period - 1]
        total = 0.0
        for t in range(first, low + half):
            total += filled[t]
        for t in range(low, high + 1):
            total += filled[t + half]
            ends = 0.0 if period % 2 else (filled[t - half] + filled[t + half]) / 2
            trend[t] = (total - ends) / period
            total -= filled[t - half]
        span = min(period, high - low)
        start_slope = (trend[low + span] - trend[low]) / max(span, 1)
        end_slope = (trend[high] - trend[high - span]) / max(span, 1)
        for t in range(first, low):
            trend[t] = trend[low] + start_slope * (t - low)
        for t in range(high + 1, width):
            trend[t] = trend[high] + end_slope * (t - high)
        for t in range(first, width):
            out[row, t] = values[row, t] - trend[t]


@compile_kernel
def average_cycles(values: np.ndarray, indices: np.ndarray, memory: float, out: np.ndarray) -> None:
    """Compute each phase's mean over the cycles, downweighting old and outlying values.

    `indices` is from `compute_cycle_indices`. `out`, shape (3, window, phase), receives the mean,
    its variance, and an odd-even contrast that has the mean's noise but no signal. The last two
    stay 0 for a phase with one value.
    """
    phase_count, cycle_count = indices.shape
    for row in range(len(values)):
        limit = np.inf
        for _ in range(REWEIGHTING_PASSES):
            deviation = count = 0.0
            for phase in range(phase_count):
                odd = even = odd_weight = even_weight = squares = weight_squares = 0.0
                recency, center = 1.0, out[0, row, phase]
                for cycle in range(cycle_count - 1, -1, -1):
                    index = indices[phase, cycle]
                    if index < 0 or np.isnan(values[row, index]):
                        continue
                    value = values[row, index]
                    distance = abs(value - center)
                    weight = recency * ((limit / distance) ** 2 if distance > limit else 1.0)
                    deviation += weight * distance
                    count += weight
                    odd, even = even + weight * value, odd
                    odd_weight, even_weight = even_weight + weight, odd_weight
                    squares += weight * value * value
                    weight_squares += weight * weight
                    recency *= memory
                weight = odd_weight + even_weight
                mean = (odd + even) / weight if weight else 0.0
                out[0, row, phase] = mean
                if odd_weight and even_weight:
                    fraction = weight_squares / weight**2
                    variance = max(squares / weight - mean**2, 0.0) / max(1 - fraction, 1e-9)
                    out[1, row, phase] = variance * fraction + 1e-300
                    out[2, row, phase] = (odd / odd_weight - even / even_weight) / 2
            limit = PROFILE_HUBER * deviation / count if deviation else np.inf


@compile_kernel
def run_filters(
    values: np.ndarray,
    gains: np.ndarray,
    models: np.ndarray,
    horizon: int,
    memory: np.float32,
    out: np.ndarray,
) -> None:
    """Run a bank of Kalman filters whose states are level, slope and a transient deviation.

    `gains[k]` holds the three gains and 1 / (the error's standard deviation) for the k-th value.
    `models` holds each filter's damping, decay, their effects after `horizon` steps, and its
    clipping threshold in recent errors. `out[row]` receives the final states and the discounted
    sums of squared errors at 1 and at `horizon` steps.
    """
    width, count = values.shape[1], models.shape[1]
    past_forecasts = np.empty((horizon, count), np.float32)
    recent = np.empty(count, np.float32)
    damping, decay, slope_factor, decay_factor = models[0], models[1], models[2], models[3]
    tolerance = models[4]
    for row in range(len(values)):
        level, slope, deviation = out[row, 0], out[row, 1], out[row, 2]
        near, far = out[row, 3], out[row, 4]
        value_count = age = 0
        for t in range(width):
            value, slot = values[row, t], past_forecasts[t % horizon]
            if not value_count:
                if np.isnan(value):
                    continue
                for g in range(count):
                    level[g], recent[g] = value, 0
                value_count = 1
            elif np.isnan(value):
                for g in range(count):
                    slope[g] *= damping[g]
                    deviation[g] *= decay[g]
                    level[g] += slope[g]
            else:
                gain = gains[value_count]
                rate = np.float32(max(1 / value_count, 0.1))
                floor = np.float32(1e30 if value_count < 8 else 0)
                for g in range(count):
                    step, transient = slope[g] * damping[g], deviation[g] * decay[g]
                    error = value - level[g] - step - transient
                    recent[g] += rate * (abs(error) - recent[g])
                    limit = tolerance[g] * recent[g] + floor
                    clipped_error = min(abs(error), ERROR_HUBER * recent[g] + floor)
                    near[g] = memory * near[g] + abs(error) * clipped_error * gain[3, g] ** 2
                    error = min(max(error, -limit), limit)
                    level[g] += step + gain[0, g] * error
                    slope[g] = step + gain[1, g] * error
                    deviation[g] = transient + gain[2, g] * error
                if age >= horizon:
                    for g in range(count):
                        far[g] = memory * far[g] + (value - slot[g]) ** 2
                value_count += 1
            for g in range(count):
                slot[g] = level[g] + slope_factor[g] * slope[g] + decay_factor[g] * deviation[g]
            age += 1
