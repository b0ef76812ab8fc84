"""Each learner against an independent reference."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.base import is_classifier
from sklearn.datasets import load_iris
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import ExtraTreesRegressor, RandomForestClassifier
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneOut
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier
from threads import limit_to_one_thread  # noqa: F401

from evorun.learners import learner as base
from evorun.learners.boosting import BoostingLearner
from evorun.learners.discriminant import DiscriminantLearner
from evorun.learners.forest import ForestModel, RandomForestLearner
from evorun.learners.kernel_ridge import KernelRidgeLearner
from evorun.learners.learner import TrainingSet
from evorun.learners.linear import LinearLearner
from evorun.learners.mlp import (
    MlpLearner,
    compute_activations,
    count_weights,
    propagate_gradients,
    split_layers,
)
from evorun.learners.neighbors import NeighborsLearner
from evorun.learners.svm import SvmLearner
from evorun.losses import AbsoluteError, LogLoss, SquaredError


@pytest.mark.parametrize(
    "estimator_class", [RandomForestClassifier, ExtraTreesRegressor, DecisionTreeClassifier]
)
def test_flat_forest_matches_scikit_learn(estimator_class):
    reference = estimator_class(random_state=0).fit(*load_iris(return_X_y=True))
    new = np.random.default_rng(0).uniform(0, 8, (2500, 4))
    expected = (
        reference.predict_proba(new)
        if is_classifier(reference)
        else reference.predict(new)[:, None]
    )
    np.testing.assert_allclose(
        ForestModel.from_estimator(reference).predict(new), expected, atol=1e-6
    )


@pytest.mark.parametrize("learner", [KernelRidgeLearner(), NeighborsLearner()])
def test_leave_one_out_matches_refits(learner):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(60, 3)).astype(np.float32), rng.normal(size=60)
    _, actual = learner.fit_leave_one_out(TrainingSet(x, y, SquaredError()))
    expected = [
        learner.fit(TrainingSet(x[fit], y[fit], SquaredError())).predict(x[validation_indices])[0]
        for fit, validation_indices in LeaveOneOut().split(x)
    ]
    np.testing.assert_allclose(actual, expected, atol=0.03)


def test_out_of_bag_predictions_exclude_own_row():
    rng = np.random.default_rng(0)
    train = TrainingSet(rng.normal(size=(300, 3)), rng.integers(2, size=300), LogLoss(2))
    model, left_out = RandomForestLearner({"n_estimators": 30}).fit_leave_one_out(train)
    assert (model.predict(train.x).argmax(1) == train.y).mean() > 0.95
    assert (left_out.argmax(1) == train.y).mean() < 0.6


@pytest.mark.parametrize("first", [0, 1])
def test_svm_labels_match_libsvm(first):
    x, y = (part[50 * first :] for part in load_iris(return_X_y=True))
    model = SvmLearner().fit(TrainingSet(x, y - first, LogLoss(3 - first)))
    reference = SVC(C=10, gamma=model.gamma).fit(x, y - first)
    np.testing.assert_array_equal(model.predict(x).argmax(1), reference.predict(x))


@pytest.mark.parametrize("columns", [5, 1500])
def test_ridge_matches_scikit_learn_on_tall_and_wide_data(columns):
    rng = np.random.default_rng(0)
    x, y, weight = rng.normal(size=(40, columns)), rng.normal(size=30), rng.uniform(0, 2, 30)
    model = LinearLearner(C=0.01).fit(TrainingSet(x[:30], y, SquaredError(), weight))
    reference = Ridge(alpha=100).fit(x[:30], y, weight)
    np.testing.assert_allclose(model.predict(x)[:, 0], reference.predict(x), atol=1e-9)


def test_pooled_discriminant_matches_lda():
    x, y = load_iris(return_X_y=True)
    model = DiscriminantLearner(pooling=1.0, ridge=1e-6).fit(TrainingSet(x, y, LogLoss(3)))
    reference = LinearDiscriminantAnalysis().fit(x, y)
    np.testing.assert_array_equal(model.predict(x).argmax(1), reference.predict(x))


def test_row_space_discriminant_matches_full_rank(monkeypatch):
    x = np.random.default_rng(0).normal(size=(40, 60))
    train = TrainingSet(x[:21], np.arange(21) % 3, LogLoss(3))
    full = DiscriminantLearner(ridge=0.5).fit(train)
    monkeypatch.setattr(base, "WIDE_COLUMNS", 10)
    reduced = DiscriminantLearner(ridge=0.5).fit(train)
    assert full.roots.shape == (3, 60, 60) and reduced.roots.shape == (3, 21, 21)
    np.testing.assert_allclose(reduced.predict(x), full.predict(x), atol=1e-9)


@pytest.mark.parametrize("loss", [SquaredError(), AbsoluteError(), LogLoss(3)])
def test_mlp_gradient_matches_finite_differences(loss):
    rng = np.random.default_rng(0)
    sizes = [4, 6, 5, loss.output_count]
    x, weights = rng.normal(size=(20, 4)), rng.normal(0, 0.5, count_weights(sizes))
    y = rng.integers(3, size=20) if loss.is_classification else rng.normal(size=20)
    targets = loss.encode_targets(y)

    def compute_loss(flat):
        return loss.compute_loss(
            compute_activations(x, split_layers(flat, sizes))[-1], targets
        ).sum()

    layers, gradient = split_layers(weights, sizes), np.zeros_like(weights)
    *activations, scores = compute_activations(x, layers)
    propagate_gradients(
        loss.compute_gradient(scores, targets), activations, layers, split_layers(gradient, sizes)
    )
    steps = 1e-6 * np.eye(len(weights))
    differences = [
        (compute_loss(weights + step) - compute_loss(weights - step)) / 2e-6 for step in steps
    ]
    np.testing.assert_allclose(gradient, differences, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("learner", [BoostingLearner(max_leaf_nodes=2), MlpLearner(width=16)])
def test_absolute_error_fits_the_median_and_squared_error_the_mean(learner):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1000, 1)).astype(np.float32)
    train = TrainingSet(x, x[:, 0] + 5.0 * (rng.random(1000) < 0.2), SquaredError())
    mean = learner.fit(train).predict(x) - x
    median = learner.fit(replace(train, loss=AbsoluteError())).predict(x) - x
    assert np.median(mean) == pytest.approx(1, abs=0.25)
    assert np.median(median) == pytest.approx(0, abs=0.15)


def test_early_stopping_limits_trees_on_noise():
    rng = np.random.default_rng(0)
    train = TrainingSet(rng.normal(size=(500, 3)), rng.normal(size=500), SquaredError())
    assert len(BoostingLearner(early_stopping=True).fit(train).trees.roots) < 20
