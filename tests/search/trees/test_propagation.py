import numpy as np
import pytest
from random_trees import RANGES, X, predict_tree, sample_tree

from evorun.losses import SquaredError
from evorun.models.expression.expression_tree import from_genome, to_genome
from evorun.search.trees.formula_builder import LeastSquaresProblem
from evorun.search.trees.input_space import InputSpace
from evorun.search.trees.tree_fitter import TreeData, TreeFitter
from evorun.search.trees.tree_settings import TreeSettings

Y = np.random.default_rng(1).normal(size=len(X))


@pytest.mark.parametrize("seed", range(12))
def test_loss_and_gradient_match_finite_differences(seed):
    def compute_loss(genome):
        return np.mean((predict_tree(from_genome(genome)) - Y) ** 2)

    data = TreeData(X.astype(np.float32), Y[:, None], np.ones(len(X)), SquaredError())
    fitter = TreeFitter.create_per_output(data, TreeSettings(), InputSpace([], 0, RANGES))[0]
    genome = to_genome(sample_tree(seed))
    fit = fitter.tune_weights(genome, 0)
    assert fit.loss == pytest.approx(compute_loss(genome), rel=1e-4)
    expected = []
    for node, field in fit.free:
        step = np.zeros_like(genome)
        step[node, field] = 1e-6
        expected.append((compute_loss(genome + step) - compute_loss(genome - step)) / 2e-6)
    gradients = fit.gram[len(expected), : len(expected)]
    np.testing.assert_allclose(-2 * gradients / len(X), expected, 1e-3, 1e-3)

    problem = LeastSquaresProblem(dict(enumerate(X.T)), Y, np.ones(len(X)), 1.0)
    matrix, norms = problem.compute_jacobian(genome, fit.free)
    exact = -2 * norms * (problem.compute_residuals(genome) @ matrix) / len(X)
    np.testing.assert_allclose(exact, expected, 1e-5, 1e-6)
