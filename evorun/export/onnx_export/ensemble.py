"""Converters of pipelines and graphs: stacking, calibration, pooling and exact matches."""

import itertools
from collections.abc import Sequence

import numpy as np

from evorun.export.onnx_export import tensors as ops
from evorun.export.onnx_export.batching import stack_graphs, stack_tensors
from evorun.export.onnx_export.formulas import convert_tree_units
from evorun.export.onnx_export.tensors import Tensor, convert
from evorun.export.onnx_export.transforms import convert_in_order
from evorun.losses import LOG_EPSILON
from evorun.models.ensemble import GraphPredictor
from evorun.models.ensemble_graph import Graph, compute_influence
from evorun.models.exact_matches import ExactMatches
from evorun.models.expression.tree_predictor import TreePredictor
from evorun.models.member_calibration import IDENTITY_WEIGHTS
from evorun.models.pipeline import ODDS_EPSILON, FeatureStack, Pipeline, Predecessor

MAX_EXACT_INTEGER = 2**53  # in float64


@convert.register
def convert_pipeline(pipeline: Pipeline, x: Tensor) -> Tensor:
    features, offset = _convert_features(pipeline, x)
    output = convert(pipeline.predictor, features)
    if pipeline.present_classes != list(range(pipeline.class_count)):
        output @= np.eye(pipeline.class_count)[pipeline.present_classes]
    return convert_in_order(pipeline.output_transforms, output + offset)


def _convert_features(pipeline: Pipeline, x: Tensor) -> tuple[Tensor, Tensor | float]:
    """Return the predictor's input, and the offset to its output."""
    offset: Tensor | float = 0.0
    if pipeline.stack:
        x, offset = _convert_stack(pipeline.stack, x)
    return convert_in_order(pipeline.transforms, x), offset


def _convert_stack(stack: FeatureStack, x: Tensor) -> tuple[Tensor, Tensor | float]:
    blocks = [ops.select_columns(x, stack.dense_indices)]
    blocks += [convert(encoder, x) for encoder in stack.encoders]
    offset: Tensor | float = 0.0
    for predecessor in stack.predecessors:
        output = convert(predecessor.pipeline, x)
        blocks.append(_convert_edge(predecessor, x, output))
        if predecessor.payload == "residual":
            offset = output
    return ops.match_precision(ops.concatenate(blocks), x), offset


def _convert_edge(predecessor: Predecessor, x: Tensor, output: Tensor) -> Tensor:
    if class_count := predecessor.pipeline.class_count:
        output = ops.select_columns(output, [1]) if class_count == 2 else output
        output = ops.log(output + ODDS_EPSILON) - ops.log(1 - output + ODDS_EPSILON)
    if predecessor.unit_range is None:
        return output
    low, high = predecessor.unit_range
    units = ops.clip(_convert_units(predecessor.pipeline, x), low, high)
    return ops.concatenate([output, (units - low) / np.where(high > low, high - low, 1)])


def _convert_units(model: object, x: Tensor) -> Tensor:
    if isinstance(model, Pipeline):
        return _convert_units(model.predictor, _convert_features(model, x)[0])
    if isinstance(model, TreePredictor):
        return convert_tree_units(model, x)
    return ops.select_columns(x, [])


@convert.register
def convert_graph(predictor: GraphPredictor, x: Tensor) -> Tensor:
    inputs: dict[int | None, Tensor] = {None: x}
    inputs.update(enumerate(convert(added, x) for added in predictor.feature_sets))
    pairs = zip(predictor.members, predictor.fitted, strict=True)
    members = stack_tensors([_average_fits(fits, inputs[m.feature_set]) for m, fits in pairs])
    members = _calibrate_members(members, [member.calibration for member in predictor.members])
    output = _pool_members(predictor.graph, members, len(predictor.members))
    output = output * predictor.scale + predictor.center
    output = output * (1 - predictor.smoothing) + predictor.smoothing / output.width
    if predictor.floor is not None:
        output = ops.maximum(output, predictor.floor)
    if matches := predictor.exact_matches:
        indices = find_matching_rows(matches, x)
        factors = ops.gather_rows(np.append(1 - matches.weights, 1)[:, None], indices)
        offsets = np.vstack([matches.offsets, np.zeros(output.width)])
        output = factors * output + ops.gather_rows(offsets, indices)
    return output


def _average_fits(fits: Sequence[Pipeline], x: Tensor) -> Tensor:
    if len(fits) == 1:
        return convert(fits[0], x)
    outputs = stack_graphs([convert(fit, x) for fit in fits])
    if not fits[0].class_count:
        return ops.reduce_axis(outputs, 0, "ReduceMean")
    has_class = np.array([np.isin(range(fit.class_count), fit.present_classes) for fit in fits])
    weights = has_class / np.maximum(has_class.sum(0), 1)
    logs = ops.reduce_axis(ops.log(outputs + 1e-30) * weights[:, None], 0)
    return ops.softmax(logs + np.where(has_class.any(0), 0, -np.inf))


def _calibrate_members(members: Tensor, calibrations: Sequence[list[float]]) -> Tensor:
    """`members` and the result have the shape (member_count, row_count, width)."""
    if not any(calibrations):
        return members
    if members.width == 1:
        identity = [1.0, 0.0, -np.inf]
        table = np.array([[*weights, *identity[len(weights) :]] for weights in calibrations])
        factor, offset, minimum = table.T[:, :, None, None]
        return ops.maximum(factor * members + offset, minimum)
    identity = [*IDENTITY_WEIGHTS, *np.zeros(members.width)]
    table = np.array([weights or identity for weights in calibrations])[:, None]
    logits = table[..., 0:1] * ops.log(members + 1e-9) + table[..., 1:2] * ops.log(members + 0.02)
    calibrated = ops.softmax(logits + 4 * table[..., 2:3] * members + table[..., 3:])
    if all(calibrations):
        return calibrated
    is_calibrated = np.array(list(map(bool, calibrations)))[:, None, None]
    return ops.where(ops.create_constant(is_calibrated), calibrated, members)


def _pool_members(graph: Graph, members: Tensor, member_count: int) -> Tensor:
    """Return the sink's output. A node sums all its unpooled inputs in one product."""
    if not any(node.log_pooling or any(min(r) != max(r) for r in node.trust) for node in graph):
        influence = compute_influence(graph)
        weights = np.array([influence.get(member, 0.0) for member in range(member_count)])
        return ops.reduce_axis(members * weights[:, None, None], 0)
    pooled: dict[int, Tensor] = {}
    for _ in range(1 + max(node.unroll_count for node in graph)):
        for index, node in enumerate(graph):
            if not node.predecessors:
                continue
            trust = np.array(node.trust) + (0 if node.log_pooling else LOG_EPSILON)
            weights = np.zeros((member_count, 1, members.width))
            weights[node.member] = trust[0]
            terms = []
            for tail, row in zip(node.predecessors, trust[1:], strict=True):
                if tail in pooled:
                    terms.append(row * _apply_link(pooled[tail], node.log_pooling))
                else:
                    weights[graph[tail].member] += row
            total = sum(terms, ops.reduce_axis(weights * _apply_link(members, node.log_pooling), 0))
            if node.log_pooling:
                pooled[index] = ops.softmax(total)
            else:
                pooled[index] = (
                    ops.normalize_rows(total) if total.width > 1 else total / trust.sum()
                )
    if graph[-1].predecessors:
        return pooled[len(graph) - 1]
    sink = ops.create_integers(graph[-1].member)
    return ops.apply_operator("Gather", members, sink, width=members.width)


def _apply_link(predictions: Tensor, log_pooling: bool) -> Tensor:
    return ops.log(predictions + LOG_EPSILON) if log_pooling else predictions


def find_matching_rows(matches: ExactMatches, x: Tensor) -> Tensor:
    """Return the index in `matches.rows` of each row of `x`, or -1, shape (row_count,).

    Cells become integer codes, whose linear hash selects the one candidate to compare with.
    """
    values, codes = np.unique(matches.rows.astype(float) + 0.0, return_inverse=True)
    max_multiplier = MAX_EXACT_INTEGER // (len(values) * x.width)
    for seed in itertools.count():
        multipliers = np.random.default_rng(seed).integers(1, max_multiplier, x.width)
        hashes = codes @ multipliers
        if len(np.unique(hashes)) == len(np.unique(codes, axis=0)):
            break
    cells = ops.map_values(x, values, np.arange(len(values), dtype=float), -1)
    row_hashes = ops.reshape(cells @ multipliers[:, None], -1)
    candidates = ops.map_values(row_hashes, hashes.astype(float), np.arange(len(hashes)), -1)
    expected = ops.cast(ops.gather_rows(codes.astype(np.int32), candidates))
    is_different = ops.reshape(ops.reduce_columns(cells - expected, "ReduceL1"), -1) > 0
    return ops.where(is_different, ops.create_integers(-1), candidates)
