"""Members, fitted as the search fits them, under extreme cells, weights and each metric."""

import pickle
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from threads import limit_to_one_thread  # noqa: F401

from evorun.learners.registry import FAMILIES
from evorun.metrics import TargetData, create_loss
from evorun.search.edge.fold_fitter import FoldFitter
from evorun.search.edge.fold_fitting import FoldDataset
from evorun.search.learner_config import LearnerConfig

ROW_COUNT = 300
SETTINGS = {
    "neural_tree": {"generations": 2},
    "decision_tree": {"min_samples_leaf": 10},
    "random_forest": {"n_estimators": 20, "min_samples_leaf": 3},
    "extra_trees": {"n_estimators": 20, "min_samples_leaf": 3},
    "gradient_boosting": {"n_estimators": 50, "max_leaf_nodes": 4},
    "mlp": {"width": 16},
    "kernel_ridge": {"ridge": 0.3},
}
REGRESSORS = [
    name for name, family in FAMILIES.items() if family.supports_regression and name != "edge"
]


def fit_candidate(name, x, y, metric="rmse", weight=None, **settings):
    """Return out-of-fold predictions in row order, and the first fit's predict function."""
    class_count = 2 if metric == "log_loss" else 0
    target_data = TargetData(y, create_loss(metric, y, class_count), weight)
    center, scale = target_data.loss.compute_scaling(y, target_data.normalized_weights)
    rows = np.arange(len(y))
    folds = [(np.setdiff1d(rows, validation), validation) for validation in np.split(rows, 3)]
    scaled = target_data if class_count else replace(target_data, y=(y - center) / scale)
    data = FoldDataset(x.astype("f4"), scaled, [0] * x.shape[1], folds, 0, True, y, (center, scale))
    fitter = FoldFitter(
        data, SimpleNamespace(share_value=lambda data: data), metric, calibrates=False
    )
    config = LearnerConfig(name, SETTINGS.get(name, {}) | settings)
    calls = {part: fitter.create_call(config, part) for part in fitter.list_parts(config)}
    member = fitter.build_member(config, {part: run(*args) for part, (run, *args) in calls.items()})
    model = pickle.loads(member.models[0])

    def predict(new_x):
        return center + scale * model.predict(np.array(new_x, "f4"))[:, -1]

    return center + scale * member.predictions.values[-1], predict


def get_max_deviation(name):
    """A neural tree extrapolates ten training ranges, and the other families one."""
    return 1200 if name == "neural_tree" else 200


def generate_linear_rows():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 100, (ROW_COUNT, 2))
    return x, x[:, 0] + rng.normal(0, 3, ROW_COUNT)


@pytest.mark.parametrize("name", REGRESSORS)
@pytest.mark.parametrize(
    ("rows", "value"), [(7, 1e9), (slice(0, None, 20), -999)], ids=["one_cell", "sentinel"]
)
def test_training_outliers_do_not_degrade_other_rows(name, rows, value):
    x, y = generate_linear_rows()
    x[rows, 0] = value
    predictions, _ = fit_candidate(name, x, y)
    assert np.abs(predictions - y)[x[:, 0] != value].mean() < 5  # a constant has 25
    assert np.abs(predictions - y).max() < get_max_deviation(name)


@pytest.mark.parametrize("name", REGRESSORS)
def test_extreme_new_value_gives_bounded_prediction(name):
    _, predict = fit_candidate(name, *generate_linear_rows())
    assert np.abs(predict([[1e9, 50], [-1e9, 50], [50, 1e30]]) - 50).max() < get_max_deviation(name)


def test_distant_feature_values_keep_their_linear_effect():
    x, y = generate_linear_rows()
    x[::30, 0] = y[::30] = np.linspace(2000, 3000, 10)
    _, predict = fit_candidate("linear", x, y)
    np.testing.assert_allclose(predict([[50, 50], [2500, 50]]), [50, 2500], rtol=0.02)


@pytest.mark.parametrize("name", ["linear", "sparse_linear", "decision_tree", "random_forest"])
def test_median_fit_keeps_a_rare_distant_group(name):
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.uniform(5, 20, ROW_COUNT), np.arange(ROW_COUNT) % 20 == 0])
    y = np.where(x[:, 1], 999.0, x[:, 0] + rng.normal(0, 0.1, ROW_COUNT))
    _, predict = fit_candidate(name, x, y, "mae")
    assert predict([[12, 1]])[0] == pytest.approx(999, rel=0.05)


@pytest.mark.parametrize("name", REGRESSORS)
@pytest.mark.parametrize("metric", ["mape", "rmsle", "poisson", "tweedie"])
def test_predictions_have_the_scale_that_the_metric_prefers(name, metric):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 2, (ROW_COUNT, 1))
    y = 10 * np.exp(x[:, 0]) * rng.lognormal(0, 0.7, ROW_COUNT)
    predictions, _ = fit_candidate(name, x, y, metric)
    target_data = TargetData(y, create_loss(metric, y))
    losses = [
        target_data.compute_score(metric, factor * predictions[:, None]) for factor in (1, 0.9, 1.1)
    ]
    constant = np.full((ROW_COUNT, 1), target_data.loss.fit_constant(y, None))
    assert losses[0] <= min(*losses, target_data.compute_score(metric, constant))


@pytest.mark.parametrize("name", ["random_forest", "extra_trees"])
def test_forest_predicts_heavily_weighted_rows(name):
    x, y = generate_linear_rows()
    weight = np.where(np.arange(ROW_COUNT) % 20 == 0, 20.0, 1.0)
    predictions, _ = fit_candidate(name, x, y, weight=weight, bootstrap=True)
    assert np.abs(predictions - y)[::20].mean() < 10


def test_forest_with_balanced_class_weights_predicts_the_rare_class():
    x, _ = generate_linear_rows()
    y = (x[:, 0] > 95).astype(int)
    probabilities, _ = fit_candidate("random_forest", x, y, "log_loss", class_weight="balanced")
    assert np.median(probabilities[y == 1]) > 0.8
