"""A saved and loaded model predicts what the library that fitted it predicts."""

import json

import lightgbm
import numpy as np
import pytest
from sklearn.base import is_classifier
from sklearn.kernel_ridge import KernelRidge as ReferenceKernelRidge
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.svm import SVC, SVR
from threads import limit_to_one_thread  # noqa: F401

from evorun.learners.learner import TrainingSet
from evorun.learners.registry import create_learner
from evorun.losses import AbsoluteError, LogLoss, Pinball, Poisson, SquaredError, Tweedie
from evorun.models.pipeline import FittedModel
from evorun.storage.codec import Decoder, Encoder
from evorun.storage.file_io import dump_arrays, load_arrays

TASKS = {"regression": SquaredError(), "binary": LogLoss(2), "multiclass": LogLoss(3)}
parametrize_task = pytest.mark.parametrize("loss", TASKS.values(), ids=TASKS)
parametrize_weighting = pytest.mark.parametrize(
    "weighted", [False, True], ids=["unweighted", "weighted"]
)


def generate_rows(loss, *, weighted, missing=True):
    """Return a training set, and new rows with unknown levels and more missing values."""
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.normal(size=(500, 2)), 2 * rng.integers(40, size=500)]).astype("f4")
    y = x[:, 0] + x[:, 1] + (x[:, 2] % 3 == 0) + rng.normal(0, 0.3, 500)
    x[300::9, 2] += 1
    if missing:
        x[::5, 0] = x[::11, 2] = x[300::7, 1] = np.nan
        y[::5] += 2
    else:
        x[:, 2] /= 40
    if loss.is_classification:
        y = np.digitize(y, np.quantile(y, np.arange(1, loss.class_count) / loss.class_count))
    elif loss.has_log_link:
        y = np.exp(y / 2)
    weight = rng.uniform(0.1, 1.9, 300) if weighted else None
    return TrainingSet(x[:300], y[:300], loss, weight, categorical_indices=[2]), x[300:]


def save_and_load(model):
    encoder = Encoder()
    text = json.dumps(encoder.encode_value(model))
    decoder = Decoder(load_arrays(dump_arrays(encoder.arrays)), [])
    return decoder.decode_value(json.loads(text), FittedModel)


def predict_with(estimator, x):
    return estimator.predict_proba(x) if is_classifier(estimator) else estimator.predict(x)[:, None]


@parametrize_task
@parametrize_weighting
@pytest.mark.parametrize("categorical_features", [None, [2]])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("decision_tree", {}),
        ("decision_tree", {"splitter": "random"}),
        ("random_forest", {"n_estimators": 4}),
        ("extra_trees", {"n_estimators": 4, "min_samples_leaf": 3}),
    ],
)
def test_forest_matches_scikit_learn(name, settings, categorical_features, loss, weighted):
    train, new_x = generate_rows(loss, weighted=weighted)
    if loss.class_count > 2 and name != "extra_trees" and "splitter" not in settings:
        categorical_features = None  # scikit-learn's best splitter refuses this combination
    settings = settings | {"categorical_features": categorical_features, "random_state": 0}
    learner = create_learner(name, settings)
    reference = learner._get_estimator_class(loss)(**settings).fit(train.x, train.y, train.weight)
    output = save_and_load(learner.fit(train)).predict(new_x)
    np.testing.assert_allclose(output, predict_with(reference, new_x), atol=1e-6)


@parametrize_weighting
@pytest.mark.parametrize("settings", [{}, {"random_splits": True, "max_bins": 15}])
@pytest.mark.parametrize(
    "loss",
    [*TASKS.values(), AbsoluteError(), Pinball(quantile=0.9), Poisson(), Tweedie()],
    ids=str,
)
def test_boosting_matches_lightgbm(loss, settings, weighted):
    train, new_x = generate_rows(loss, weighted=weighted)
    learner = create_learner("gradient_boosting", settings | {"n_estimators": 8})
    rows = lightgbm.Dataset(train.x, train.y, weight=train.weight, categorical_feature=[2])
    parameters = learner._build_parameters(train)
    expected = lightgbm.train(parameters, rows, 8).predict(
        new_x, raw_score=loss.has_log_link, num_threads=1
    )
    output = save_and_load(learner.fit(train)).predict(new_x)
    np.testing.assert_allclose(output[:, -1], expected.reshape(len(new_x), -1)[:, -1], atol=1e-9)


@parametrize_task
@parametrize_weighting
def test_linear_model_matches_scikit_learn(loss, weighted):
    train, new_x = generate_rows(loss, weighted=weighted, missing=False)
    reference = LogisticRegression(alpha=2, tol=1e-8) if loss.is_classification else Ridge(alpha=2)
    reference.fit(train.x.astype(float), train.y, train.weight)
    output = save_and_load(create_learner("linear", {"C": 0.5}).fit(train)).predict(new_x)
    np.testing.assert_allclose(output, predict_with(reference, new_x), atol=5e-3)


@parametrize_task
@parametrize_weighting
def test_svm_matches_libsvm_up_to_the_regression_intercept(loss, weighted):
    train, new_x = generate_rows(loss, weighted=weighted, missing=False)
    model = save_and_load(create_learner("svm", {}).fit(train))
    reference = (SVC if loss.is_classification else SVR)(C=10, gamma=model.gamma)
    expected = reference.fit(train.x, train.y, train.weight).predict(new_x)
    if loss.is_classification:
        # With three classes, libsvm votes and the model couples the pairwise margins.
        min_agreement = 1 if loss.class_count == 2 else 0.98
        assert np.mean(model.predict(new_x).argmax(1) == expected) >= min_agreement
    else:
        expected += np.average(train.y - reference.predict(train.x), weights=train.weight)
        np.testing.assert_allclose(model.predict(new_x)[:, 0], expected, atol=5e-3)


@parametrize_weighting
def test_kernel_ridge_matches_scikit_learn(weighted):
    train, new_x = generate_rows(SquaredError(), weighted=weighted, missing=False)
    model = save_and_load(create_learner("kernel_ridge", {"shape": "gauss"}).fit(train))
    mean = np.average(train.y, weights=train.weight)
    reference = ReferenceKernelRidge(0.01, kernel="rbf", gamma=model.scale**-2)
    reference.fit(train.x.astype(float), train.y - mean, train.weight)
    np.testing.assert_allclose(
        model.predict(new_x), mean + predict_with(reference, new_x), atol=1e-4
    )


@pytest.mark.parametrize("name", ["knn", "decision_tree", "random_forest"])
def test_saved_quantile_model_keeps_its_quantile(name):
    train, new_x = generate_rows(Pinball(quantile=0.9), weighted=True, missing=False)
    model = create_learner(name, {"n_estimators": 5} if name == "random_forest" else {}).fit(train)
    np.testing.assert_array_equal(save_and_load(model).predict(new_x), model.predict(new_x))
