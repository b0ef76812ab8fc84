"""Every family minimizes the loss that it is given."""

import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from threads import limit_to_one_thread  # noqa: F401

from evorun.learners.learner import TrainingSet
from evorun.learners.linear import LinearLearner
from evorun.learners.registry import FAMILIES, create_learner
from evorun.losses import AbsoluteError, Pinball, SquaredError
from evorun.metrics import TargetData, create_loss
from evorun.search.edge.edge_trainer import run_nested_search

SETTINGS = {
    "neural_tree": {"generations": 2},
    "edge": {"pool_size": 1, "generations": 0},
    "decision_tree": {"min_samples_leaf": 40},
    "random_forest": {"n_estimators": 30, "min_samples_leaf": 10},
    "extra_trees": {"n_estimators": 30, "min_samples_leaf": 10},
    "gradient_boosting": {"n_estimators": 80, "max_leaf_nodes": 3},
    "mlp": {"width": 16},
    "knn": {"n_neighbors": 32, "power": 0.0},
    "kernel_ridge": {"ridge": 1.0, "shape": "gauss"},
    "svm": {"C": 1.0},
}
REGRESSORS = [name for name, family in FAMILIES.items() if family.supports_regression]


def generate_skewed_rows(row_count, seed):
    """Return x and y. The noise is lognormal: 69% of it is below its mean."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1.7, 1.7, (row_count, 2)).astype(np.float32)
    return x, x[:, 0].astype(float) + rng.lognormal(size=row_count)


def fit_and_predict(name, loss, x, y, new_x):
    center, scale = loss.compute_scaling(y, np.full(len(y), 1 / len(y)))
    train = TrainingSet(x, (y - center) / scale, loss, seed=1, graph_search=run_nested_search)
    return (
        center
        + scale * create_learner(name, SETTINGS.get(name, {})).fit(train).predict(new_x)[:, 0]
    )


@pytest.mark.parametrize("name", REGRESSORS)
@pytest.mark.parametrize(
    "loss",
    [AbsoluteError(), Pinball(quantile=0.85), Pinball(quantile=0.2)],
    ids=["median", "q85", "q20"],
)
def test_fraction_below_prediction_matches_quantile(name, loss):
    new_x, new_y = generate_skewed_rows(3000, 1)
    predictions = fit_and_predict(name, loss, *generate_skewed_rows(800, 0), new_x)
    assert np.mean(new_y < predictions) == pytest.approx(loss.target_quantile, abs=0.06)


@pytest.mark.parametrize("name", REGRESSORS)
def test_squared_error_fits_the_mean(name):
    x, y = generate_skewed_rows(800, 0)
    assert fit_and_predict(name, SquaredError(), x, y, x).mean() == pytest.approx(
        y.mean(), abs=0.15
    )


@pytest.mark.parametrize("name", REGRESSORS)
def test_median_fit_ignores_one_extreme_target(name):
    x, y = generate_skewed_rows(500, 0)
    y[7] = 1e9
    new_x, _ = generate_skewed_rows(500, 1)
    errors = fit_and_predict(name, AbsoluteError(), x, y, new_x) - (new_x[:, 0] + 1)
    assert np.abs(errors).mean() < 0.4


@pytest.mark.parametrize("quantile", [0.1, 0.5, 0.9])
def test_linear_quantile_loss_matches_linear_programming(quantile):
    from sklearn.linear_model import QuantileRegressor

    rng = np.random.default_rng(0)
    x, weight = rng.normal(size=(300, 3)), rng.uniform(0.1, 1.9, 300)
    y = x @ [1, -2, 0.5] + 0.01 * np.exp(x[:, 0] / 2) * rng.lognormal(size=300)
    target_data = TargetData(y, Pinball(quantile=quantile), weight)
    model = LinearLearner(C=1e6).fit(TrainingSet(x, y, target_data.loss, weight))
    exact = QuantileRegressor(quantile=quantile, alpha=0).fit(x, y, weight).predict(x)[:, None]
    assert target_data.compute_score(
        "pinball", model.predict(x)
    ) < 1.01 * target_data.compute_score("pinball", exact)


@pytest.mark.parametrize(
    "metric", ["rmse", "mae", "pinball", "mape", "rmsle", "poisson", "tweedie"]
)
def test_constant_minimises_the_metric(metric):
    y, weight = np.random.default_rng(0).lognormal(size=(2, 200))
    loss = create_loss(metric, y, quantile=0.9 if metric == "pinball" else None)

    def compute_loss(constant):
        return TargetData(y, loss, weight).compute_score(metric, np.full((200, 1), constant))

    optimum = minimize_scalar(compute_loss, bounds=(0.01, 20)).fun
    assert compute_loss(loss.fit_constant(y, weight)) <= optimum + 1e-9
