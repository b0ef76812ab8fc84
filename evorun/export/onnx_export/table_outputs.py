"""A table model's inputs and outputs: the decision rule, the intervals and the exposure."""

import json
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from evorun.export.onnx_export import tensors as ops
from evorun.export.onnx_export.batching import apply_in_blocks
from evorun.export.onnx_export.ensemble import find_matching_rows
from evorun.export.onnx_export.formula_intervals import SIDES, adjust_half_widths
from evorun.export.onnx_export.inputs import (
    ROW_AXIS,
    clean_numbers,
    create_input,
    create_text_error,
    encode_features,
)
from evorun.export.onnx_export.tensors import Tensor, convert
from evorun.export.onnx_export.trees import interpolate
from evorun.models.count_distribution import tabulate_quantile
from evorun.models.exposure import Exposure
from evorun.models.intervals import (
    PREDICTION_FEATURE,
    ZERO_SNAP_FRACTION,
    Intervals,
    ResidualScale,
)
from evorun.models.table_model import TableModel

INPUT_SUFFIX = "_input"  # for a column that has an output's name


class Output(NamedTuple):
    tensor: Tensor
    dtype: np.dtype = np.dtype(float)
    shape: Sequence[int | str] = (ROW_AXIS,)


def convert_table_model(
    model: TableModel,
) -> tuple[list[Tensor], dict[str, Output], dict[str, str]]:
    """Return the inputs, the outputs by name, and the metadata."""
    has_intervals = not model.labels and model.get_margin() is not None
    extra_names = ["probabilities"] if model.labels else ["lower", "upper"] * has_intervals
    formats = model.input_formats
    inputs = {}
    for name, column_format in formats.items():
        input_name = name
        while input_name in ("prediction", *extra_names, *(formats.keys() - {name})):
            input_name += INPUT_SUFFIX
        inputs[name] = create_input(input_name, column_format)
    x = encode_features(model.schema, inputs)
    if model.has_formula:  # it may leave a text column unused
        output = convert(model.predictor, x)
    elif texts := [name for name in formats if formats[name].kind == "text"]:
        raise create_text_error(texts[0])
    else:
        output = apply_in_blocks(partial(convert, model.predictor), x)
    metadata = {"target": model.target_name}
    if model.labels:
        metadata["classes"] = json.dumps(model.classes_.tolist(), ensure_ascii=False)
        return list(inputs.values()), _decide_classes(model, output), metadata
    bounds = _compute_bounds(model, x, output) if has_intervals else None
    if exposure := model.exposure:
        output, bounds = _apply_exposure(
            exposure, inputs[exposure.name], output, bounds, model.level
        )
    outputs = {"prediction": Output(ops.reshape(output, -1))}
    if bounds is not None:
        metadata["level"] = str(model.level)
        for index, name in enumerate(extra_names):
            outputs[name] = Output(
                ops.apply_operator("Gather", bounds, ops.create_integers(index), axis=1)
            )
    return list(inputs.values()), outputs, metadata


def _decide_classes(model: TableModel, probabilities: Tensor) -> dict[str, Output]:
    if model.costs and not model.decision:
        scores = probabilities @ -np.array(model.costs, float)
    else:
        scores = probabilities * np.array(model.decision or 1.0)
    labels = ops.gather_rows(
        model.classes_, ops.apply_operator("ArgMax", scores, axis=1, keepdims=0)
    )
    return {
        "prediction": Output(labels, model.classes_.dtype),
        "probabilities": Output(probabilities, shape=(ROW_AXIS, len(model.labels))),
    }


def _compute_bounds(model: TableModel, x: Tensor, point: Tensor) -> Tensor:
    """Return the lower and the upper bound, as `TableModel.build_prediction` does."""
    intervals = model.intervals
    assert intervals
    half_widths = ops.to_tensor(np.full(2, model.get_margin()))
    if intervals.residual_scale:
        half_widths *= _predict_widths(intervals.residual_scale, x, point)
    if model.has_formula:
        half_widths = adjust_half_widths(model.get_tree(), x, point, half_widths)
    matches = model.graph_predictor and model.graph_predictor.exact_matches
    if matches and matches.intervals:
        if (margin := matches.intervals.get_margin(model.level)) is not None:
            indices = ops.reshape(find_matching_rows(matches, x), -1, 1)
            half_widths = ops.where(indices < ops.create_integers(0), half_widths, margin)
    return _snap_lower_bound(intervals, point, point + half_widths * SIDES)


def _predict_widths(scale: ResidualScale, x: Tensor, point: Tensor) -> Tensor:
    curves = [*scale.size, *scale.sides]
    features = [x.width if c.feature == PREDICTION_FEATURE else c.feature for c in curves]
    columns = ops.select_columns(ops.concatenate([x, point]), features)
    terms = interpolate(columns, [(curve.knots, curve.values) for curve in curves])
    terms = ops.fill_missing(terms, np.array([curve.missing_value for curve in curves]))
    return ops.exp(terms @ np.vstack([np.ones((len(scale.size), 2)), np.eye(2)]))


def _snap_lower_bound(intervals: Intervals, point: Tensor, bounds: Tensor) -> Tensor:
    if not intervals.nonnegative:
        return bounds
    limit = ZERO_SNAP_FRACTION * point if intervals.has_many_zeros else 0.0
    return _zero_lower_bound(bounds, (point >= 0) & (bounds < limit))


def _zero_lower_bound(bounds: Tensor, condition: Tensor) -> Tensor:
    return ops.where(condition & ops.create_constant(SIDES < 0), 0.0, bounds)


def _apply_exposure(
    exposure: Exposure, cells: Tensor, rate: Tensor, bounds: Tensor | None, level: float
) -> tuple[Tensor, Tensor | None]:
    """Return the prediction and the bounds of the target, given those of the `rate`."""
    values = clean_numbers(ops.reshape(cells, -1, 1), [exposure.format])
    is_invalid = ops.apply_elementwise("Not", values > 0)
    values = ops.require_all(values, is_invalid, f"the exposure {exposure.name!r} must be positive")
    point = rate * values
    if bounds is None:
        return point, None
    if counts := exposure.counts:
        curves = [tabulate_quantile(counts, (1 + side * level) / 2) for side in SIDES.tolist()]
        quantiles = ops.floor(interpolate(ops.select_columns(point, [0, 0]), curves))
        bounds = SIDES * ops.maximum(SIDES * quantiles, SIDES * point)
        bounds += (counts.width_factor - 1) * (bounds - point)
    else:
        factor = exposure.reference * (values / exposure.reference) ** exposure.width_power
        bounds = point + factor * (bounds - rate)
    if exposure.nonnegative:
        is_zero = (bounds < 0) | (point < exposure.get_zero_limit(level))
        bounds = _zero_lower_bound(bounds, (point >= 0) & is_zero)
    return point, bounds
