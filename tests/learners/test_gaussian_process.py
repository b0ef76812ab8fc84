import numpy as np
import pytest
from scipy.optimize import approx_fprime
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Matern
from threads import limit_to_one_thread  # noqa: F401

from evorun.learners.gaussian_process import GaussianProcessLearner, compute_marginal_loss
from evorun.learners.kernel_ridge import KernelRidgeLearner
from evorun.learners.learner import TrainingSet
from evorun.losses import SquaredError


@pytest.mark.parametrize("shape", ["laplace", "matern", "gauss"])
def test_gradient_matches_finite_differences(shape):
    rng = np.random.default_rng(0)
    data = rng.normal(size=(30, 3)), rng.normal(size=(30, 2)), rng.uniform(0.5, 2, 30)
    parameters = np.array([-0.5, 0.2, -1.0, -2.0])
    expected = approx_fprime(parameters, lambda p: compute_marginal_loss(shape, p, *data)[0], 1e-6)
    np.testing.assert_allclose(compute_marginal_loss(shape, parameters, *data)[1], expected, 1e-3)


def test_likelihood_matches_scikit_learn():
    rng = np.random.default_rng(0)
    x, y, scales = rng.normal(size=(40, 2)), rng.normal(size=(40, 1)), np.array([0.7, 3.0])
    gram = Matern(scales)(x) + 0.2 * np.eye(40)
    variance = (y.T @ np.linalg.solve(gram, y)).item() / 40
    reference = GaussianProcessRegressor(variance * Matern(scales), alpha=0.2 * variance)
    expected = -reference.set_params(optimizer=None).fit(x, y).log_marginal_likelihood()
    loss, _ = compute_marginal_loss("matern", np.log([*1 / scales, 0.2]), x, y, np.ones(40))
    assert loss + 20 * (1 + np.log(2 * np.pi)) == pytest.approx(expected)


def test_length_scales_ignore_irrelevant_columns():
    x = np.random.default_rng(0).normal(size=(400, 10))
    y = np.sin(2 * x[:, 0]) * x[:, 1]
    train = TrainingSet(x[:200], y[:200], SquaredError())
    learned, isotropic = (
        np.mean((learner.fit(train).predict(x[200:])[:, 0] - y[200:]) ** 2)
        for learner in (GaussianProcessLearner(), KernelRidgeLearner("matern"))
    )
    assert learned < 0.2 * isotropic


def test_leave_one_out_error_is_close_to_the_error_on_new_rows():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4600, 6))
    y = np.sin(2 * x[:, 0]) + rng.normal(0, 0.5, len(x))
    residuals = y - np.sin(2 * x[:, 0])
    train = TrainingSet(x[:600], y[:600], SquaredError())
    model, left_out = GaussianProcessLearner().fit_leave_one_out(train)
    left_out_ratio = np.mean((left_out[:, 0] - y[:600]) ** 2) / np.mean(residuals[:600] ** 2)
    errors = model.predict(x[600:])[:, 0] - y[600:]
    assert left_out_ratio == pytest.approx(np.mean(errors**2) / np.mean(residuals[600:] ** 2), 0.05)
