import numpy as np
import pytest
from conftest import make_regression_frame

from evorun import NeuralTreeRegressor
from evorun.models.expression.expression_tree import INPUT, PI, SIGMA, evaluate_tree, from_genome
from evorun.models.expression.operators import CODES
from evorun.search.trees import paper_kernels


def test_sigma_and_pi_units_match_manual_calculation():
    tree = np.array([
        [0, SIGMA, CODES["sigmoid"], 1, 0.5],
        [1, INPUT, 0, 2, 0],
        [1, PI, CODES["threshold"], -3, 0.25],
        [2, INPUT, 0, 1, 0],
        [2, INPUT, 1, -1, 0],
    ])  # fmt: skip
    output = evaluate_tree(from_genome(tree), {0: np.array([1.0]), 1: np.array([2.0])}, 1)
    assert output[0] == pytest.approx(1 / (1 + np.exp(-(0.5 + 2 + 3))))
    assert paper_kernels.compute_complexity(tree) == 6 + 2 + 2


@pytest.mark.slow
def test_size_penalty_reduces_node_count():
    x, y = make_regression_frame(100)[["a", "b", "c"]], np.random.default_rng(1).normal(size=100)

    def measure_size(penalty, seed):
        options = {"size_penalty": penalty, "population": 100}
        model = NeuralTreeRegressor(
            "paper", random_state=seed, generations=60, n_jobs=1, options=options
        )
        return model.fit(x, y).history_[-1]["mean_nodes"]

    penalized, free = (sum(measure_size(penalty, seed) for seed in range(3)) for penalty in (1, 0))
    assert penalized < 0.6 * free
