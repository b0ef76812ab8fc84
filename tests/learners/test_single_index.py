import numpy as np
import pytest

from evorun.learners.learner import TrainingSet
from evorun.learners.single_index import SingleIndexLearner
from evorun.losses import SquaredError


def generate_step_function(seed, row_count):
    """A score of three columns, rounded down to steps of a sixth of its spread."""
    x = np.random.default_rng(seed).uniform(-1.7, 1.7, (row_count, 3))
    score = x @ [0.7, -0.5, 0.5]
    return x, np.floor(6 * score) / 6, score


@pytest.mark.parametrize("seed", range(3))
def test_step_function_fit_beats_true_line(seed):
    x, y, _ = generate_step_function(seed, 3000)
    model = SingleIndexLearner().fit(TrainingSet(x, y, SquaredError()))
    x, y, score = generate_step_function(seed + 10, 1000)
    assert np.mean((model.predict(x)[:, 0] - y) ** 2) < 0.5 * np.var(y - score)


def test_extrapolation_is_linear():
    x, y, _ = generate_step_function(0, 1000)
    model = SingleIndexLearner().fit(TrainingSet(x + 5, y, SquaredError()))
    assert model.predict(np.array([[15.0, 5, 5]]))[0, 0] == pytest.approx(7, abs=0.3)


def test_constant_columns_predict_mean():
    model = SingleIndexLearner().fit(TrainingSet(np.ones((9, 2)), np.arange(9.0), SquaredError()))
    assert model.predict(np.ones((1, 2)))[0, 0] == pytest.approx(4)
