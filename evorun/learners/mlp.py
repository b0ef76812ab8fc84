"""A float32 multilayer perceptron, several times faster than scikit-learn's on small tables."""

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

import numpy as np

from evorun.field_annotations import Array
from evorun.learners.learner import (
    Count,
    Learner,
    NonNegative,
    Positive,
    ProblemSize,
    TrainingSet,
    ValidationSet,
)
from evorun.learners.monotone import to_weight_bounds
from evorun.losses import Loss, compute_softmax, convert_scores
from evorun.models.distances import clip_negatives
from evorun.models.pipeline import ClassCount

VALIDATION_COUNT = 12  # per fit; the weights with the lowest validation loss are kept
MLP_VALIDATION_ROWS = 4000
TEMPERATURES = (1, 0.6)  # calibration follows, so validation tolerates overconfidence
NOISE_BATCHES = 8  # of input noise, drawn once and then read at random offsets
WARMUP_FRACTION = 0.1  # of the steps, over which the learning rate rises
# Adam keeps decayed sums of the gradient and of its square. STEP_SCALE makes their ratio that of
# the means: (1 - MOMENTUM) / sqrt(1 - SQUARE_MOMENTUM).
MOMENTUM = 0.9
SQUARE_MOMENTUM = 0.98
STEP_SCALE = 0.7
EPSILON = 1e-3


@dataclass(frozen=True)
class MlpModel:
    layer_sizes: list[Count]  # including the input and the output
    weights: Annotated[np.ndarray, Array(float, "weights")]
    class_count: ClassCount

    def validate_fields(self) -> None:
        if len(self.layer_sizes) < 2 or len(self.weights) != count_weights(self.layer_sizes):
            raise ValueError("the weight count does not match `layer_sizes`")

    def predict(self, x: np.ndarray) -> np.ndarray:
        scores = compute_activations(x.astype(float), self._layers)[-1]
        return convert_scores(scores, self.class_count)

    @cached_property
    def _layers(self) -> list[np.ndarray]:
        return split_layers(self.weights.astype(float), self.layer_sizes)


@dataclass(frozen=True)
class MlpLearner(Learner):
    width: Count = 128
    layers: Count = 2
    epochs: Count = 30
    learning_rate: Positive = 0.005
    decay: NonNegative = 0.05
    noise: NonNegative = 0.0  # added to the inputs

    name = "mlp"
    saved_classes = {"mlp": MlpModel}
    is_bagged = True
    supports_log_link = True
    supports_monotone = True
    search_space = {
        "prepare": ["standard", "rank", "steps", "whiten", "relevance"],
        "width": [32, 64, 128, 256],
        "layers": [1, 2, 3],
        "epochs": [8, 15, 30, 60, 120],
        "learning_rate": [0.002, 0.005, 0.01, 0.02],
        "decay": [0.01, 0.1, 0.3, 1.0],
        "noise": [0.0, 0.1, 0.2, 0.4, 0.7],
    }
    default_settings = {
        "prepare": "standard",
        "width": 128,
        "layers": 2,
        "epochs": 30,
        "learning_rate": 0.01,
        "decay": 0.1,
        "noise": 0.1,
    }
    refinement_steps = {"epochs": 1}
    fit_rates = {"steps": 6e-5, "updates": 1.5e-9, "products": 6e-11, "activations": 2e-9}
    predict_rates = {"call": 1.0, "weights": 6e-5}

    def count_work(self, size: ProblemSize) -> dict[str, float]:
        batch_size, step_count = self._get_schedule(size.row_count)
        hidden_count = self.width * (self.layers - 1)
        weights = self.width * (size.column_count + hidden_count + size.output_count)
        return {
            "steps": step_count,
            "updates": step_count * weights,
            "products": step_count * weights * batch_size,
            "activations": step_count * batch_size * self.width * self.layers,
            "call": 1,
            "weights": weights,
        }

    def fit(self, train: TrainingSet) -> MlpModel:
        """Train with AdamW, a linear warmup and a linear decay to 0."""
        rng = np.random.default_rng(train.seed)
        x = np.ascontiguousarray(train.x, np.float32)
        targets = train.targets.astype(np.float32)
        sizes = [x.shape[1], *[self.width] * self.layers, targets.shape[1]]
        weights = np.zeros(count_weights(sizes), np.float32)
        layers = split_layers(weights, sizes)
        for matrix in layers[:-1]:
            matrix[:] = rng.normal(0, len(matrix) ** -0.5, matrix.shape)
        bounds = None
        if train.directions is not None:
            bounds = _constrain_weights(weights, sizes, train.directions)
        adam = AdamW(weights, self.decay)
        gradients = split_layers(adam.gradient, sizes)
        batch_size, step_count = self._get_schedule(len(x))
        noise_shape = NOISE_BATCHES * batch_size, x.shape[1]
        noise = self.noise * rng.standard_normal(noise_shape, np.float32)
        order, validation_interval = np.empty(0, int), step_count // VALIDATION_COUNT
        best_loss, best_weights = np.inf, weights
        for step in range(1, step_count + 1):
            if len(order) < batch_size:
                order = rng.permutation(len(x))
            row_indices, order = order[:batch_size], order[batch_size:]
            inputs = x[row_indices]
            if self.noise:
                inputs += noise[rng.integers((NOISE_BATCHES - 1) * batch_size) :][:batch_size]
            *activations, scores = compute_activations(inputs, layers)
            error = train.loss.compute_gradient(scores, targets[row_indices])
            if train.weight is not None:
                error *= train.weight[row_indices, None]
            propagate_gradients(error, activations, layers, gradients)
            progress = step / step_count
            schedule = min(progress / WARMUP_FRACTION, (1 - progress) / (1 - WARMUP_FRACTION))
            adam.update_weights(self.learning_rate * schedule)
            if bounds is not None:
                np.clip(weights, *bounds, out=weights)
            if train.validation is not None and (step_count - step) % validation_interval == 0:
                loss = _compute_validation_loss(train.validation, layers, train.loss)
                if loss < best_loss:
                    best_loss, best_weights = loss, weights.copy()
        return MlpModel(sizes, best_weights, train.loss.class_count)

    def _get_schedule(self, row_count: int) -> tuple[int, int]:
        """Return (batch_size, step_count), with up to 10 steps per epoch for a small table."""
        batch_size = min(row_count, 64 if row_count < 1500 else 128 if row_count < 10_000 else 256)
        steps_per_epoch = max(row_count // batch_size, min(row_count // 10, 10))
        return batch_size, max(VALIDATION_COUNT, self.epochs * steps_per_epoch)


class AdamW:
    """Loshchilov and Hutter (2019), in place. Each step reads `gradient`, and overwrites it."""

    def __init__(self, weights: np.ndarray, decay: float) -> None:
        self.weights, self.decay = weights, decay
        self.gradient, self._sum, self._squares, self._change = map(np.zeros_like, [weights] * 4)

    def update_weights(self, learning_rate: float) -> None:
        self.gradient += 1e-12  # the sums of a dead unit would decay into subnormal numbers
        self._sum *= MOMENTUM
        self._sum += self.gradient
        self._squares *= SQUARE_MOMENTUM
        self._squares += np.square(self.gradient, out=self.gradient)
        change = np.sqrt(self._squares, out=self._change)
        change += EPSILON
        np.divide(self._sum, change, out=change)
        change *= STEP_SCALE * learning_rate
        self.weights *= 1 - learning_rate * self.decay
        self.weights -= change


def _constrain_weights(weights: np.ndarray, sizes: list[int], directions: np.ndarray) -> np.ndarray:
    """Make the initial `weights` monotone in place, and return their bounds, shape (2, count).

    A layer's units alternately rise and fall with the output, and a weight has the sign of the
    product of its ends' directions. The falling units supply the concave terms.
    """
    signs = np.zeros_like(weights)
    layers = zip(split_layers(weights, sizes), split_layers(signs, sizes), strict=True)
    for matrix, layer_signs in layers:
        unit_directions = (-1) ** np.arange(matrix.shape[1])[::-1]  # the last output rises
        layer_signs[:-1] = np.outer(directions, unit_directions)
        # Weights of one sign add up coherently, so their scale must be smaller.
        matrix[:-1][directions != 0] *= max(1, np.count_nonzero(directions) / 4) ** -0.5
        directions = unit_directions
    weights[:] = np.where(signs, signs * np.abs(weights), weights)
    return np.array(to_weight_bounds(signs), np.float32)


def count_weights(sizes: list[int]) -> int:
    return sum((inputs + 1) * outputs for inputs, outputs in itertools.pairwise(sizes))


def split_layers(flat: np.ndarray, sizes: list[int]) -> list[np.ndarray]:
    """Return views of `flat`, one matrix per layer, whose last row is the bias."""
    shapes = [(inputs + 1, outputs) for inputs, outputs in itertools.pairwise(sizes)]
    parts = np.split(flat, np.cumsum([rows * columns for rows, columns in shapes])[:-1])
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


def compute_activations(x: np.ndarray, layers: list[np.ndarray]) -> list[np.ndarray]:
    """Return the inputs, each hidden layer's activations, and the raw scores."""
    activations = [x]
    for matrix in layers:
        net = activations[-1] @ matrix[:-1]
        net += matrix[-1]
        activations.append(net if matrix is layers[-1] else clip_negatives(net))
    return activations


def propagate_gradients(
    error: np.ndarray,
    activations: list[np.ndarray],
    layers: list[np.ndarray],
    gradients: list[np.ndarray],
) -> None:
    """Fill `gradients`. `error` is the loss's gradient with respect to the raw scores."""
    error[np.abs(error) < 1e-9] = 0  # subnormal numbers are very slow
    for depth in reversed(range(len(layers))):
        np.matmul(activations[depth].T, error, out=gradients[depth][:-1])
        error.sum(0, out=gradients[depth][-1])
        if depth:
            error = error @ layers[depth][:-1].T
            error *= activations[depth] > 0


def _compute_validation_loss(
    validation: ValidationSet, layers: list[np.ndarray], loss: Loss
) -> float:
    x, y = validation.x[:MLP_VALIDATION_ROWS], validation.y[:MLP_VALIDATION_ROWS]
    weight = 1.0 if validation.weight is None else validation.weight[:MLP_VALIDATION_ROWS]
    scores = compute_activations(x.astype(np.float32), layers)[-1]
    if not loss.is_classification:
        return float(np.mean(weight * loss.compute_loss(scores, loss.encode_targets(y))))
    rows = np.arange(len(y))
    losses = (-np.log(compute_softmax(t * scores)[rows, y] + 1e-9) for t in TEMPERATURES)
    return min(float(np.mean(weight * row_losses)) for row_losses in losses)
