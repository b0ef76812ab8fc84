"""Row weights for a target whose errors grow with it, estimated during the search."""

import numpy as np

from evorun.losses import SquaredError
from evorun.search.trees.tree_fitter import TreeFitter

MIN_TARGET_SPAN = 20.0  # the ratio of the 95th to the 5th percentile of abs(y)
MIN_REWEIGHTING_GAIN = 0.5  # in deviance per row
MAX_EFFECTIVE_ROWS = 300  # with more, unweighted squared error fits well enough
MAX_RELATIVE_ERROR = 0.1  # a higher median means an approximation, which weights would bias
FLOAT32_ERROR = 1e-7  # relative
MIN_RELATIVE_FLOOR = 1e-10  # relative to the large values; float32 cannot resolve less
FLOOR_PERCENTILES = (5, 20, 50, 80)  # of abs(y), below which the noise is constant


def estimate_precisions(fitter: TreeFitter, genome: np.ndarray) -> np.ndarray | None:
    """Return each row's precision if the residuals clearly grow with the output, else None.

    The variance model is (prediction ** 2 + floor ** 2) ** power, with a power of 0.5 or 1.
    """
    data = fitter.data
    is_nonzero = data.y[:, 0] != 0  # an exact zero would claim infinite precision
    if data.is_noise_known or data.loss != SquaredError() or not data.weight[is_nonzero].any():
        return None
    y = data.y[is_nonzero, 0]
    low, high = np.percentile(np.abs(y), (5, 95))
    if not high > MIN_TARGET_SPAN * low:
        return None
    prediction = fitter.predict_raw(genome)
    if not np.isfinite(prediction).all():
        return None
    if np.median(np.abs(prediction[is_nonzero] / y - 1)) > MAX_RELATIVE_ERROR:
        return None
    squares = (prediction[is_nonzero] - y) ** 2 + (FLOAT32_ERROR * y) ** 2
    weights = data.weight[is_nonzero] / data.weight[is_nonzero].sum()
    best = None
    min_deviance = np.log(weights @ squares) - MIN_REWEIGHTING_GAIN
    for floor in np.percentile(np.abs(y), FLOOR_PERCENTILES):
        for power in (0.5, 1.0):
            variance = (prediction**2 + max(floor, MIN_RELATIVE_FLOOR * high) ** 2) ** power
            used = variance[is_nonzero]
            deviance = np.log(weights @ (squares / used)) + weights @ np.log(used)
            if deviance < min_deviance:
                best, min_deviance = 1 / variance, deviance
    if best is None:
        return None
    variance = 1 / best
    effective_rows = variance.sum() ** 2 / (variance @ variance)
    return best if effective_rows < MAX_EFFECTIVE_ROWS else None


def apply_noise_weights(fitter: TreeFitter, genome: np.ndarray) -> TreeFitter:
    if (precision := estimate_precisions(fitter, genome)) is None:
        return fitter
    # Keep the weighted target's RMS at 1, which the prior and the damping assume.
    weight = fitter.data.weight * precision
    mean_square = np.average(fitter.data.y[:, 0] ** 2, weights=weight)
    return fitter.with_weights(weight, mean=1 / mean_square)
