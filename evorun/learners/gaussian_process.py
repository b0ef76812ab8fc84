"""Gaussian process regression with a length scale per column (automatic relevance determination).

The posterior mean is a kernel ridge model of the rescaled columns. The hyperparameters depend on
the targets, which makes closed-form leave-one-out predictions optimistic by at most about twice the
columns over the target values. Unless that is negligible, every fold tunes its own.
"""

from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
from annotated_types import Ge
lazy from scipy.linalg import lapack
lazy from scipy.optimize import minimize

from evorun.learners.kernel_ridge import (
    MAX_EXPONENT,
    MIN_WEIGHT,
    QUANTILE_ITERATIONS,
    KernelRidgeLearner,
    KernelRidgeModel,
    KernelShape,
)
from evorun.learners.learner import Learner, ProblemSize, TrainingSet
from evorun.losses import Loss
from evorun.models.distances import compute_mean_squared_distance, compute_squared_distances
from evorun.models.pipeline import Pipeline
from evorun.models.transforms import Standardize
from evorun.robust_statistics import clip_outliers

BLOCK_ROWS = 300  # the likelihood treats blocks of this size as independent: its cost is linear
MAX_EVALUATIONS = 25  # of the likelihood; later steps hardly change a prediction
INITIAL_RIDGE = 0.1  # the noise variance over the signal variance
RIDGE_BOUNDS = (1e-6, 30.0)
LOG_SCALE_BOUNDS = (-7.0, 4.0)  # around a root mean squared distance of 1 between rows
LOG_SCALE_VARIANCE = 1.5  # of the prior that ties each column's log length scale to their mean


@dataclass(frozen=True)
class GaussianProcessLearner(Learner):
    shape: KernelShape = "matern"
    tuning_rows: Annotated[int, Ge(10)] = 600  # the sample that the length scales are fitted on

    name = "gaussian_process"
    max_rows = 6000
    min_leave_one_out_ratio = 100
    search_space = {
        "prepare": ["standard", "rank"],
        "shape": ["laplace", "matern", "gauss"],
        "tuning_rows": [600, 1200, 2400],
    }
    default_settings = {"prepare": "standard", "shape": "matern", "tuning_rows": 600}
    related_families = ("kernel_ridge", "knn", "svm", "mlp", "neural_tree", "linear")
    fit_rates = KernelRidgeLearner.fit_rates | {
        "call": 0.01,
        "block_pairs": 3e-7,
        "block_products": 2e-9,
    }
    quantile_cost_factor = QUANTILE_ITERATIONS / 2
    predict_rates = KernelRidgeLearner.predict_rates

    def count_work(self, size: ProblemSize) -> dict[str, float]:
        row_count = min(size.row_count, self.tuning_rows)
        pair_count = row_count**2 / -(-row_count // BLOCK_ROWS)
        return KernelRidgeLearner().count_work(size) | {
            "block_pairs": pair_count,
            "block_products": pair_count * (size.column_count + size.output_count),
        }

    def fit(self, train: TrainingSet) -> Pipeline:
        scaling, learner, scaled = self._prepare_kernel(train)
        return _to_pipeline(scaling, learner.fit(scaled))

    def supports_leave_one_out(self, loss: Loss, *, weighted: bool) -> bool:
        return KernelRidgeLearner().supports_leave_one_out(loss, weighted=weighted)

    def fit_leave_one_out(self, train: TrainingSet) -> tuple[Pipeline, np.ndarray]:
        scaling, learner, scaled = self._prepare_kernel(train)
        model, left_out = learner.fit_leave_one_out(scaled)
        return _to_pipeline(scaling, model), left_out

    def _prepare_kernel(
        self, train: TrainingSet
    ) -> tuple[Standardize, KernelRidgeLearner, TrainingSet]:
        """Return the tuned scaling of the columns, the tuned learner, and the scaled rows."""
        center = train.x.mean(0, dtype=float)
        unit = compute_mean_squared_distance(train.x) ** 0.5
        factors, ridge = self._tune_hyperparameters(replace(train, x=(train.x - center) / unit))
        scaling = Standardize(center, unit / factors)
        x = scaling.transform(train.x)
        width = compute_mean_squared_distance(x.astype(np.float32)) ** -0.5
        return scaling, KernelRidgeLearner(self.shape, width, ridge), replace(train, x=x)

    def _tune_hyperparameters(self, train: TrainingSet) -> tuple[np.ndarray, float]:
        """Return each column's inverse length scale and the ridge, by marginal likelihood."""
        y = train.y if train.loss.target_quantile is None else clip_outliers(train.y)
        targets, weight = train.loss.encode_targets(y), train.get_sample_weight()
        targets = targets[:, 1:] if train.loss.class_count == 2 else targets
        targets = targets - np.average(targets, 0, weight)
        indices = np.random.default_rng(train.seed).permutation(len(y))[: self.tuning_rows]
        blocks = [
            (train.x[rows], targets[rows], 1 / (weight[rows] + MIN_WEIGHT))
            for rows in np.array_split(indices, -(-len(indices) // BLOCK_ROWS))
        ]

        def compute_objective(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            terms = [compute_marginal_loss(self.shape, parameters, *block) for block in blocks]
            deviations = parameters[:-1] - parameters[:-1].mean()
            loss = sum(term[0] for term in terms) + deviations @ deviations / LOG_SCALE_VARIANCE / 2
            gradient = np.append(deviations / LOG_SCALE_VARIANCE, 0)
            gradient += sum(term[1] for term in terms)
            return loss / len(indices), gradient / len(indices)

        column_count = train.x.shape[1]
        parameters = minimize(
            compute_objective,
            np.append(np.zeros(column_count), np.log(INITIAL_RIDGE)),
            jac=True,
            method="L-BFGS-B",
            bounds=[LOG_SCALE_BOUNDS] * column_count + [tuple(np.log(RIDGE_BOUNDS))],
            options={"maxfun": MAX_EVALUATIONS, "ftol": 1e-4, "gtol": 1e-4},
        ).x
        return np.exp(parameters[:-1]), float(np.exp(parameters[-1]))


def _to_pipeline(scaling: Standardize, model: KernelRidgeModel) -> Pipeline:
    return Pipeline([scaling], model, model.class_count, list(range(model.class_count)))


def compute_marginal_loss(
    shape: KernelShape,
    parameters: np.ndarray,
    x: np.ndarray,
    targets: np.ndarray,
    noise_factors: np.ndarray,
) -> tuple[float, np.ndarray]:
    """Return the negative log marginal likelihood per output, up to a constant, and its gradient.

    `parameters` holds each column's log inverse length scale, then the log ridge. A row's noise is
    the ridge times its entry of `noise_factors`. The signal variance is profiled out. The gradient
    is equation 5.9 of Rasmussen and Williams (2006).
    """
    z, noise = x * np.exp(parameters[:-1]), np.exp(parameters[-1]) * noise_factors
    gram, slopes = _compute_kernel_and_slope(shape, compute_squared_distances(z, z))
    np.fill_diagonal(gram, 1 + noise)
    factor, failed = lapack.dpotrf(gram.T, overwrite_a=True)
    if failed:
        raise ArithmeticError(f"the Gram matrix is singular with ridge={np.exp(parameters[-1]):g}")
    duals = lapack.dpotrs(factor, targets)[0]
    variance = np.vdot(duals, targets) / targets.size + 1e-30
    loss = len(x) * np.log(variance) / 2 + np.log(factor.diagonal()).sum()
    triangle = lapack.dpotri(factor, overwrite_c=True)[0]  # of the inverse; the other one is 0
    scaled_duals = duals / (variance * targets.shape[1])
    noise_gradient = (triangle.diagonal() - np.vecdot(scaled_duals, duals)) @ noise / 2
    pair_weights = np.dot(scaled_duals, duals.T)
    pair_weights -= triangle
    pair_weights -= triangle.T
    pair_weights *= slopes
    np.fill_diagonal(pair_weights, 0)
    gradient = 2 * (pair_weights.sum(1) @ z**2 - np.vecdot(z.T, (pair_weights @ z).T))
    return float(loss), np.append(gradient, noise_gradient)


def _compute_kernel_and_slope(
    shape: KernelShape, squares: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return `KernelRidgeModel`'s kernel, and minus its derivative in the squared distance."""
    if shape == "gauss":
        kernel = np.exp(-np.minimum(squares, MAX_EXPONENT))
        return kernel, kernel.copy()
    exponent = np.sqrt(squares + 1e-6 if shape == "laplace" else 3 * squares)
    decay = np.exp(-np.minimum(exponent, MAX_EXPONENT, out=exponent))
    if shape == "laplace":
        return decay, decay / (2 * exponent)
    return decay * (1 + exponent), 1.5 * decay
