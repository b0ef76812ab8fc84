"""Converters of evolved features."""

from collections.abc import Callable

import numpy as np

from evorun.export.onnx_export import tensors as ops
from evorun.export.onnx_export.nearest_points import scan_points, search_cells
from evorun.export.onnx_export.tensors import Tensor, convert
from evorun.export.onnx_export.trees import find_intervals
from evorun.models.features import neighbor_index, nodes
from evorun.models.features.feature_set import FeatureSet

MAX_SCANNED_POINTS = 5000  # with more, the server searches a k-d tree instead
MAX_CELL_DIMENSIONS = 3  # in more, `search_cells` skips too few points to beat a scan
ARITHMETIC_OPERATORS = {"add": "Add", "multiply": "Mul", "divide": "Div"}


@convert.register
def convert_feature_set(feature_set: FeatureSet, x: Tensor) -> Tensor:
    blocks = [convert(feature.node, x) for feature in feature_set.features]
    return ops.match_precision(ops.concatenate([x, *blocks]), x)


@convert.register
def convert_input_column(node: nodes.InputColumn, x: Tensor) -> Tensor:
    return ops.select_columns(x, [node.index])


@convert.register
def convert_arithmetic(node: nodes.Arithmetic, x: Tensor) -> Tensor:
    left, right = convert(node.left, x), node.weight * convert(node.right, x)
    values = ops.apply_elementwise(ARITHMETIC_OPERATORS[node.operator], left, right)
    return ops.where(abs(values) > nodes.MAX_MAGNITUDE, np.nan, values)


@convert.register
def convert_group_key(key: nodes.GroupKey, x: Tensor) -> Tensor:
    """Return the int64 codes."""
    values = convert(key.input, x)
    codes = values if key.edges is None else find_intervals(values, [key.edges])
    return ops.cast(ops.where(ops.is_nan(values), 0.0, codes + 1), np.int64)


@convert.register
def convert_group_lookup(node: nodes.GroupLookup, x: Tensor) -> Tensor:
    cells = convert(node.keys[0], x)
    for key in node.keys[1:]:
        cells = cells * ops.create_integers(key.size) + convert(key, x)
    positions = np.arange(len(node.cells))
    indices = ops.map_values(ops.reshape(cells, -1), node.cells.astype(np.int64), positions, -1)
    default = np.full(node.values.shape[1], np.nan if node.default is None else node.default)
    return ops.gather_rows(np.vstack([node.values, default]), indices)


@convert.register
def convert_subspace(subspace: nodes.Subspace, x: Tensor) -> Tensor:
    values = ops.concatenate([convert(node, x) for node in subspace.inputs])
    z = ops.fill_missing((values - subspace.center) / subspace.scale, 0.0)
    z = ops.clip(z, -nodes.MAX_COORDINATE, nodes.MAX_COORDINATE)
    return subspace.weight * z / (1 + subspace.compression * abs(z)) ** 0.5


@convert.register
def convert_neighbor_mean(node: nodes.NeighborMean, x: Tensor) -> Tensor:
    if len(node.points) <= MAX_SCANNED_POINTS:
        return _average_neighbors(node, x, scan_points)
    is_low_dimensional = node.points.shape[1] <= MAX_CELL_DIMENSIONS
    means = _average_neighbors(node, x, search_cells if is_low_dimensional else scan_points)
    return ops.apply_operator(
        ops.SHORTCUT,
        x,
        means,
        width=means.width,
        function=lambda rows: node.compute(rows),  # unlike a method, it has a short, unique repr
        warm_up_rows=neighbor_index.MAX_BRUTE_FORCE_DISTANCES // len(node.points) + 1,
    )


def _average_neighbors(
    node: nodes.NeighborMean, x: Tensor, find_nearest: Callable[[Tensor, np.ndarray, int], Tensor]
) -> Tensor:
    """`find_nearest` ranks by a matrix product. The distances are then computed exactly."""
    coordinates, points = convert(node.subspace, x), node.points.astype(float)
    count = min(node.neighbor_count + 1, len(points))
    indices = find_nearest(coordinates, points, count)
    differences = ops.gather_rows(points, indices) - ops.reshape(
        coordinates, -1, 1, points.shape[1]
    )
    distances = ops.reshape(ops.reduce_columns(differences, "ReduceL2"), -1, count)
    radius = ops.maximum(ops.reduce_columns(distances, "ReduceMax"), neighbor_index.MIN_RADIUS)
    votes = ops.maximum(1 - neighbor_index.TIE_MARGIN - distances / radius, 0.0)
    table = np.column_stack([node.sums, node.sizes]).astype(float)
    totals = ops.sum_weighted_rows(table, indices, votes)
    sizes = ops.select_columns(totals, [-1]) + neighbor_index.PRIOR_VOTES
    return ops.select_columns(totals, range(node.sums.shape[1])) / sizes
