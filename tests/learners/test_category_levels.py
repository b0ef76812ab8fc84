import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression, Ridge

from evorun.learners.boosting import BoostingLearner
from evorun.learners.learner import TrainingSet
from evorun.learners.sparse_linear import SparseLinearLearner
from evorun.losses import LogLoss, SquaredError
from evorun.models.target_encoding import LevelStatistics, center_targets, cross_fit_means


def generate_levels(row_count, level_count, noise, seed=0):
    rng = np.random.default_rng(seed)
    codes = rng.integers(level_count, size=row_count)
    return codes.astype(float), rng.normal(size=level_count)[codes] + rng.normal(
        0, noise, row_count
    )


def estimate_prior_weight(codes, level_count, targets):
    weight = np.ones(len(codes))
    return LevelStatistics.from_codes(
        codes, level_count, center_targets(targets, weight), weight
    ).estimate_prior_weight()


@pytest.mark.parametrize("noise", [0.5, 1, 3])
def test_prior_weight_is_variance_ratio(noise):
    codes, y = generate_levels(20_000, 2000, noise)
    assert estimate_prior_weight(codes, 2000, y[:, None]) == pytest.approx(noise**2, rel=0.15)


def test_cross_fitted_mean_uses_other_folds():
    codes = np.array([0, 0, 0, 1, 1, np.nan] * 2 + [2])
    targets = np.array([9, 9, 9, -3, -3, 50, 5, 5, 5, -7, -7, 50, 4.0])[:, None]
    weight, folds = np.ones(13), np.repeat([0, 1], [6, 7])
    means, out_of_fold = cross_fit_means(codes, 3, targets, weight=weight, folds=folds)
    prior = LevelStatistics.from_codes(codes, 3, targets, weight).estimate_prior_weight()
    np.testing.assert_allclose(means[:, 0], np.array([42, -20, 4]) / (np.array([6, 4, 1]) + prior))
    expected = [15 / (3 + prior), -14 / (2 + prior), 0, 27 / (3 + prior), 0]
    np.testing.assert_allclose(out_of_fold[[0, 3, 5, 6, 12], 0], expected)


def test_sparse_regression_matches_one_hot_ridge():
    codes, y = generate_levels(1500, 200, 1)
    model = SparseLinearLearner().fit(
        TrainingSet(codes[:, None], y, SquaredError(), level_counts=[200])
    )
    ridge = Ridge(estimate_prior_weight(codes, 200, y[:, None])).fit(
        np.eye(200)[codes.astype(int)], y
    )
    actual = model.predict(np.append(np.arange(200), np.nan)[:, None])[:, 0]
    np.testing.assert_allclose(actual, ridge.predict(np.eye(201, 200)), atol=0.01)


@pytest.mark.parametrize("classes", [2, 3])
def test_sparse_classification_matches_one_hot_logistic_regression(classes):
    codes, y = generate_levels(1500, 100, 1)
    y, loss = np.digitize(y, [0, 1][: classes - 1]), LogLoss(classes)
    model = SparseLinearLearner().fit(TrainingSet(codes[:, None], y, loss, level_counts=[100]))
    fractions = np.bincount(y) / len(y)
    penalty = estimate_prior_weight(codes, 100, loss.encode_targets(y)) * np.max(
        fractions * (1 - fractions)
    )
    reference = LogisticRegression(alpha=penalty, tol=1e-8, max_iter=1000)
    reference.fit(np.eye(100)[codes.astype(int)], y)
    actual = model.predict(np.arange(100.0)[:, None])
    np.testing.assert_allclose(actual, reference.predict_proba(np.eye(100)), atol=0.01)


def test_boosting_splits_on_the_levels_of_a_small_table():
    codes, y = generate_levels(90, 8, 0.05)
    train = TrainingSet(
        codes[:, None], y, SquaredError(), categorical_indices=[0], splits_rare_levels=True
    )
    actual = BoostingLearner(min_samples_leaf=5).fit(train).predict(train.x)[:, 0]
    assert np.mean((actual - y) ** 2) < 0.1 * y.var()
