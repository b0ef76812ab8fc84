"""Converters of the learners' fitted models, except decision trees and formulas."""

import numpy as np

from evorun.errors import InputError
from evorun.export.onnx_export import tensors as ops
from evorun.export.onnx_export.tensors import Tensor, convert
from evorun.export.onnx_export.transforms import convert_in_order
from evorun.export.onnx_export.trees import average_quantiles, interpolate
from evorun.learners import discriminant, kernel_ridge, mlp, single_index, svm
from evorun.learners.boosting import BoostingModel
from evorun.learners.external_estimator import ExternalEstimatorModel
from evorun.learners.linear import LinearModel
from evorun.learners.neighbors import NeighborsModel
from evorun.learners.pretrained.tabicl import TabIclModel
from evorun.learners.pretrained.text_learners import EmbedTexts
from evorun.learners.sparse_linear import SparseLinearModel
from evorun.models.distances import as_reference
from evorun.models.pipeline import CertainClassModel, FittedModel
from evorun.robust_statistics import get_quantile_window

MAX_SVM_LOG_ODDS = 40
MAX_SOFTPLUS_EXPONENT = 40.0  # beyond it, softplus is the identity in float64


def convert_scores(scores: Tensor, class_count: int) -> Tensor:
    if class_count == 2 and scores.width == 1:
        scores = scores @ np.array([[0.0, 1.0]])
    return ops.softmax(scores) if class_count else scores


def compute_distances(x: Tensor, rows: np.ndarray, factor: float = 1.0) -> Tensor:
    """Return `factor` times the squared distances to `rows`. Rounding can change the sign of 0."""
    reference = as_reference(rows.astype(float)).T
    augmented = [x, ops.reduce_columns(x, "ReduceSumSquare"), ops.fill_rows(x, np.ones(1))]
    return ops.concatenate(augmented) @ (factor * reference)


def create_refusal(model: FittedModel, x: Tensor, width: int, error: InputError) -> Tensor:
    """Return a node that raises `error` in an export, and that the server runs as `predict`."""
    dtype = np.float32 if x.is_float32 else float
    return ops.apply_operator(
        ops.REFUSAL, x, width=width, error=error, function=lambda x: model.predict(x.astype(dtype))
    )


@convert.register
def refuse_external_estimator(model: ExternalEstimatorModel, x: Tensor) -> Tensor:
    error = InputError(
        "an external estimator cannot be exported to ONNX. Remove it from `engine.reservoir`, "
        "or use `evorun serve`",
        ("engine", "reservoir"),
        code="unsupported_onnx_member",
    )
    return create_refusal(model, x, model.class_count or 1, error)


@convert.register
def refuse_tabicl(model: TabIclModel, x: Tensor) -> Tensor:
    return create_refusal(model, x, model.class_count or 1, _create_pretrained_error())


@convert.register
def refuse_embedding(step: EmbedTexts, x: Tensor) -> Tensor:
    width, error = step.dimension * len(step.spans), _create_pretrained_error()
    return ops.apply_operator(
        ops.REFUSAL, x, width=width, error=error, function=lambda x: step.transform(x).astype(float)
    )


def _create_pretrained_error() -> InputError:
    message = "a pretrained model cannot be exported to ONNX. Remove it, or use `evorun serve`"
    return InputError(message, ("engine", "pretrained"), code="unsupported_onnx_member")


@convert.register
def convert_certain_class(model: CertainClassModel, x: Tensor) -> Tensor:
    return ops.fill_rows(x, np.ones(1))


@convert.register
def convert_boosting(model: BoostingModel, x: Tensor) -> Tensor:
    return convert_scores(convert(model.trees, x), model.class_count)


@convert.register
def convert_linear(model: LinearModel, x: Tensor) -> Tensor:
    return convert_scores(x @ model.coefficients + model.bias, model.class_count)


@convert.register
def convert_sparse_linear(model: SparseLinearModel, x: Tensor) -> Tensor:
    linear, categories = model.linear, model.columns.categories
    if model.columns.texts:
        message = "free text cannot be exported to ONNX. Ignore it in `data.columns`"
        error = InputError(message, code="unsupported_onnx_input")
        return create_refusal(model, x, linear.class_count or 1, error)
    scores = convert_in_order(model.number_transforms, x) @ linear.coefficients + linear.bias
    if categories:
        features, level_counts = np.array(categories).T
        codes = ops.select_columns(x, features) + (level_counts.cumsum() - level_counts)
        indices = ops.cast(ops.fill_missing(codes, -1.0), np.int64)
        table = np.vstack([model.coefficients, np.zeros(scores.width)])
        scores += ops.reduce_axis(ops.gather_rows(table, indices), 1)
    return convert_scores(scores, linear.class_count)


@convert.register
def convert_mlp(model: mlp.MlpModel, x: Tensor) -> Tensor:
    *hidden_layers, last = mlp.split_layers(model.weights, model.layer_sizes)
    for matrix in hidden_layers:
        x = ops.apply_elementwise("Relu", x @ matrix[:-1] + matrix[-1])
    return convert_scores(x @ last[:-1] + last[-1], model.class_count)


@convert.register
def convert_discriminant(model: discriminant.DiscriminantModel, x: Tensor) -> Tensor:
    projected = x if model.basis is None else x @ model.basis
    class_count, rank = model.means.shape
    centers = np.einsum("cr,crs->cs", model.means, model.roots).ravel()
    whitened = ops.reshape(projected @ np.hstack(list(model.roots)) - centers, -1, rank)
    distances = ops.reshape(ops.reduce_columns(whitened, "ReduceSumSquare"), -1, class_count)
    if model.basis is not None:
        residuals = x - projected @ model.basis.T
        distances += ops.reduce_columns(residuals, "ReduceSumSquare") / model.ridge
    dof = discriminant.DEGREES_OF_FREEDOM + x.width
    return ops.softmax(model.bias - (dof + x.width) / 2 * ops.log(distances / dof + 1))


@convert.register
def convert_single_index(model: single_index.SingleIndexModel, x: Tensor) -> Tensor:
    index = x @ np.repeat(model.coefficients[:, None], len(model.loadings), 1)
    scores = index * model.loadings + interpolate(index, [(model.knots, c) for c in model.curves])
    if not model.class_count:
        return scores
    return ops.normalize_rows(ops.maximum(scores, single_index.MIN_PROBABILITY))


@convert.register
def convert_kernel_ridge(model: kernel_ridge.KernelRidgeModel, x: Tensor) -> Tensor:
    limit = float(kernel_ridge.MAX_EXPONENT)
    factor = (3 if model.shape == "matern" else 1) / model.scale**2

    def compute_clipped(sign: float, low: float, high: float) -> Tensor:
        distances = compute_distances(x, model.x, sign * factor)
        distances += 1e-6 if model.shape == "laplace" else 0
        return ops.apply_elementwise("Clip", distances, low, high)

    if model.shape == "gauss":
        kernel = ops.exp(compute_clipped(-1, -limit, 0))
    else:
        exponent = compute_clipped(1, 0, limit**2) ** 0.5
        kernel = ops.exp(-exponent)
        kernel = kernel * (1 + exponent) if model.shape == "matern" else kernel
    scores = kernel @ model.duals + model.center
    if not model.class_count:
        return scores
    scores *= kernel_ridge.SOFTPLUS_SLOPE
    # ONNX has no log1p, so this is Goldberg's log(u) * v / (u - 1) with u = 1 + v.
    small = ops.exp(-ops.minimum(abs(scores), MAX_SOFTPLUS_EXPONENT))
    rounded = small + 1
    log1p = ops.where(rounded > 1, ops.log(rounded) * small / (rounded - 1), small)
    return ops.normalize_rows(ops.maximum(scores, 0.0) + log1p + 1e-12)


@convert.register
def convert_svm(model: svm.SvmModel, x: Tensor) -> Tensor:
    kernel = ops.exp(compute_distances(x, model.x, -model.gamma))
    if not (class_count := model.class_count):
        return kernel @ model.duals + model.bias
    if class_count == 2:
        sums = kernel @ model.duals
        margins = (sums + model.bias) @ np.array([[0.0, 1.0, -1.0, 0.0]])
    else:
        sections = np.split(np.arange(len(model.x)), model.class_ends[:-1])
        # Column `i * class_count + j` is the sum over class i's vectors, against class j.
        sums = ops.concatenate([
            ops.slice_columns(kernel, rows) @ np.insert(model.duals[rows], index, 0, 1)
            for index, rows in enumerate(sections)
        ])  # fmt: skip
        bias = np.zeros((class_count, class_count))
        bias[np.triu_indices(class_count, 1)] = model.bias
        transposed = np.arange(bias.size).reshape(bias.shape).T.ravel()
        signs = np.sign(transposed - np.arange(bias.size))
        margins = (sums + ops.select_columns(sums, transposed)) * signs + (bias - bias.T).ravel()
    odds = ops.exp(ops.clip(-svm.MARGIN_SLOPE * margins, -MAX_SVM_LOG_ODDS, MAX_SVM_LOG_ODDS))
    totals = ops.reshape(ops.reduce_columns(ops.reshape(odds, -1, class_count)), -1, class_count)
    return ops.normalize_rows(totals**-1)


@convert.register
def convert_neighbors(model: NeighborsModel, x: Tensor) -> Tensor:
    distances = compute_distances(x, model.x)
    count = min(model.n_neighbors, len(model.x) - 1) + 1
    nearest, _ = ops.find_smallest(distances, ops.create_integers([count]))
    farthest = ops.maximum(ops.reduce_columns(nearest, "ReduceMax"), 0.0)
    radius = farthest * 1.001 + model.distance_offset / 100
    # With ties, more than `count` rows lie within the radius. The others' votes are 0.
    squares, indices = ops.find_smallest(distances, ops.compute_max_true_count(distances < radius))
    squares = ops.maximum(squares, 0.0)
    votes = ops.maximum(1 - squares / radius, 0.0) * ops.gather_rows(model.weight, indices)
    votes *= (squares + model.distance_offset) ** (-model.power / 2)
    targets = model.targets.astype(float)
    if model.quantile is not None:
        values = ops.gather_rows(targets[:, 0], indices)
        output = average_quantiles(values, votes, get_quantile_window(model.quantile))
    else:
        output = ops.sum_weighted_rows(targets, indices, votes) / ops.reduce_columns(votes)
    # `stack_graphs` stops at a reshape. The width of `votes` differs between a member's fits.
    return ops.reshape(output, -1, output.width)
