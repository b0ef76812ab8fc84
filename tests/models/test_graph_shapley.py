import numpy as np
import pandas as pd
import pytest
from conftest import expect_error

from evorun.learners.boosting import BoostingLearner
from evorun.learners.learner import TrainingSet
from evorun.learners.linear import LinearLearner
from evorun.learners.registry import get_family
from evorun.losses import LogLoss, SquaredError
from evorun.models.ensemble import GraphPredictor, MemberSummary
from evorun.models.ensemble_graph import build_flat_pool
from evorun.models.graph_shapley import GraphShapleyGame
from evorun.models.pipeline import Pipeline
from evorun.models.reasons import select_reasons, validate_reason_count
from evorun.models.shapley import ShapleyGame
from evorun.models.transforms import Impute

PLAYER_INDICES = np.array([0, 1, 1, 2, 3, 4])


def fit_graph(class_count):
    """Return a pool of boosting, a forest and a linear model, with its training rows."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 6))
    x[:, 4] = rng.integers(6, size=400)
    y = x[:, 0] * x[:, 1] * np.sign(x[:, 3]) + x[:, 2] + 2 * (x[:, 4] % 2)
    x[rng.random(x.shape) < 0.1] = np.nan
    loss = LogLoss(class_count) if class_count else SquaredError()
    if class_count:
        y = np.digitize(y, np.quantile(y, np.arange(1, class_count) / class_count))
    impute = Impute(np.zeros(6))
    raw = TrainingSet(x, y, loss, categorical_indices=[4], splits_rare_levels=True)
    filled = TrainingSet(impute.transform(x), y, loss)
    forest = get_family("extra_trees").from_settings({"n_estimators": 5})
    parts = [
        ([], BoostingLearner(n_estimators=20, min_samples_leaf=5).fit(raw)),
        ([impute], forest.fit(filled)),
        ([impute], LinearLearner().fit(filled)),
    ]
    fitted = [[Pipeline(*part, class_count, list(range(class_count)))] for part in parts]
    graph = build_flat_pool(range(3), max(1, class_count), log_pooling=False)
    return GraphPredictor(graph, [MemberSummary("", {}, [], 0, 1)] * 3, fitted=fitted), x


def compute_both(class_count, microseconds):
    predictor, x = fit_graph(class_count)
    exact = ShapleyGame(predictor.predict, x[:16], PLAYER_INDICES, 10**6)
    game = GraphShapleyGame(predictor, exact, microseconds)
    rows, outputs = x[16:76], np.arange(60) % max(1, class_count)
    values = game.compute_values(rows, outputs)
    total = game.base[outputs] + values.sum(1)
    np.testing.assert_allclose(total, predictor.predict(rows)[np.arange(60), outputs], atol=1e-9)
    np.testing.assert_allclose(game.compute_values(rows[7:8], outputs[7:8]), values[7:8], atol=1e-6)
    return values, exact.compute_values(rows, outputs)


def test_trees_and_linear_models_equal_the_enumeration_of_coalitions():
    np.testing.assert_allclose(*compute_both(0, 10**6), atol=1e-5)


@pytest.mark.parametrize(("class_count", "microseconds"), [(0, 60), (2, 10**4), (3, 10**4)])
def test_approximate_values_sum_exactly_and_are_close(class_count, microseconds):
    values, expected = compute_both(class_count, microseconds)
    assert np.abs(values - expected).mean() < 0.25 * np.abs(expected).mean()


def test_reasons_are_ordered_by_magnitude_and_omit_columns_without_effect():
    contributions = pd.DataFrame({"age": [0.1, 0.0], "debt": [-0.3, 0.2]}, index=[7, 9])
    reasons = select_reasons(contributions, 3)
    assert reasons.loc[7].tolist()[:4] == ["debt", -0.3, "age", 0.1]
    assert reasons.loc[9].tolist()[:2] == ["debt", 0.2]
    assert reasons.isna().sum(axis=1).tolist() == [2, 4]


@pytest.mark.parametrize("count", [0, -1, 101, 1.5, True])
def test_invalid_reason_count_is_rejected(count):
    with expect_error("invalid_reasons"):
        validate_reason_count(count)
