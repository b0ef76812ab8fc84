"""Converters of the steps of a pipeline."""

from collections.abc import Sequence

import numpy as np

from evorun.export.onnx_export import tensors as ops
from evorun.export.onnx_export.tensors import Tensor, convert
from evorun.export.onnx_export.trees import interpolate
from evorun.models import transforms as steps
from evorun.models.target_encoding import TargetEncoder

PAIR_OPERATORS = {np.add: "Add", np.subtract: "Sub", np.multiply: "Mul", np.divide: "Div"}


def convert_in_order(transforms: Sequence[steps.Transform], x: Tensor) -> Tensor:
    for step in transforms:
        x = convert(step, x)
    return x


@convert.register
def convert_selection(step: steps.SelectColumns, x: Tensor) -> Tensor:
    return ops.select_columns(x, step.indices)


@convert.register
def convert_concatenation(step: steps.Concatenate, x: Tensor) -> Tensor:
    return ops.concatenate([convert_in_order(branch, x) for branch in step.branches])


@convert.register
def convert_cast(step: steps.Cast, x: Tensor) -> Tensor:
    if step.dtype == "float32":
        return ops.round_to_float32(x)
    return ops.apply_elementwise("Identity", x) if x.is_float32 else x


@convert.register
def convert_imputation(step: steps.Impute, x: Tensor) -> Tensor:
    return ops.fill_missing(x, step.values)


@convert.register
def convert_missing_flags(step: steps.FlagMissing, x: Tensor) -> Tensor:
    return ops.cast(ops.is_nan(ops.select_columns(x, step.indices)))


@convert.register
def convert_one_hot(step: steps.OneHot, x: Tensor) -> Tensor:
    return ops.cast(ops.is_equal(ops.select_columns(x, step.indices), step.codes))


@convert.register
def convert_clip(step: steps.Clip, x: Tensor) -> Tensor:
    return ops.clip(x, *step.bounds)


@convert.register
def convert_standardization(step: steps.Standardize, x: Tensor) -> Tensor:
    return (x - step.center) / step.scale


@convert.register
def convert_tail_compression(step: steps.CompressTails, x: Tensor) -> Tensor:
    magnitude = abs(x)
    tail = ops.log(ops.maximum(magnitude - (steps.TAIL_START - 1), 1.0)) + steps.TAIL_START
    return ops.apply_elementwise("Sign", x) * ops.minimum(magnitude, tail)


@convert.register
def convert_rank_normalization(step: steps.RankNormalize, x: Tensor) -> Tensor:
    if not step.knots:
        return x
    ranked = list(step.knots)
    scores = interpolate(ops.select_columns(x, ranked), list(step.knots.values()))
    order = np.arange(x.width)
    order[ranked] = x.width + np.arange(len(ranked))
    return ops.select_columns(ops.concatenate([x, scores]), order)


@convert.register
def convert_ramps(step: steps.Ramps, x: Tensor) -> Tensor:
    fractions = (ops.select_columns(x, step.indices) - step.starts) / (step.ends - step.starts)
    return (step.high - step.low) * ops.clip(ops.fill_missing(fractions, 0.0), 0, 1) + step.low


@convert.register
def convert_pairs(step: steps.CombinePairs, x: Tensor) -> Tensor:
    if not len(step.pairs):
        return ops.select_columns(x, [])
    operations, first, second = step.pairs.T
    operands = ops.select_columns(x, first), ops.select_columns(x, second)
    names = [PAIR_OPERATORS[operation] for operation in steps.PAIR_OPERATIONS]
    results = ops.concatenate([ops.apply_elementwise(name, *operands) for name in names])
    values = ops.select_columns(results, operations * len(first) + np.arange(len(first)))
    values = ops.match_precision(values, x)
    return ops.match_precision(ops.where(abs(values) < np.inf, values, np.nan), x)


@convert.register
def convert_projection(step: steps.Project, x: Tensor) -> Tensor:
    return x * step.matrix if step.matrix.ndim == 1 else x @ step.matrix


@convert.register
def convert_gradient_pooling(step: steps.PoolGradients, x: Tensor) -> Tensor:
    padded = np.pad(np.arange(x.width).reshape(step.height, step.width), 1, mode="edge")
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3)).reshape(-1, 3, 3)

    def apply_sobel(indices: np.ndarray) -> Tensor:
        """Differentiate along the last axis of `indices`, and smooth along the one before."""
        top, middle, bottom = (
            ops.select_columns(x, indices[:, row, 2]) - ops.select_columns(x, indices[:, row, 0])
            for row in range(3)
        )
        return top + 2 * middle + bottom

    dx, dy = apply_sobel(windows), apply_sobel(windows.transpose(0, 2, 1))
    axial = [sign * u - abs(v) for u, v in ((dx, dy), (dy, dx)) for sign in (1, -1)]
    diagonal = [2**0.5 * ops.minimum(s * dx, t * dy) for s in (1, -1) for t in (1, -1)]
    weights = np.kron(*map(steps.compute_pooling_weights, (step.height, step.width)))
    pooled = [ops.maximum(channel, 0.0) @ weights for channel in axial + diagonal]
    return ops.concatenate(pooled) ** 0.5


@convert.register
def convert_target_unscaling(step: steps.UnscaleTarget, x: Tensor) -> Tensor:
    values = step.center + step.scale * x
    if step.max_log is None:
        return values
    return ops.exp(ops.minimum(values, step.max_log)) - step.shift


@convert.register
def convert_target_encoder(encoder: TargetEncoder, x: Tensor) -> Tensor:
    return ops.look_up_levels(ops.select_columns(x, [encoder.feature]), encoder.means)
