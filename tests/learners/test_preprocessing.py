import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import norm
from sklearn.datasets import load_digits
from threads import limit_to_one_thread  # noqa: F401

from evorun.learners.learner import TrainingSet
from evorun.learners.linear import LinearLearner
from evorun.learners.preprocessing import PREPROCESSING_STYLES, RAW_STYLES, fit_preprocessing
from evorun.learners.registry import FAMILIES, create_learner
from evorun.losses import LogLoss, SquaredError
from evorun.models.transforms import PAIR_OPERATIONS, apply_transforms

TABLE_STYLES = [style for style in PREPROCESSING_STYLES if style != "gradients"]


def generate_mixed_table():
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.lognormal(size=200), rng.integers(3, size=200), np.ones(200)])
    train = TrainingSet(x, np.log(x[:, 0]) + x[:, 1], SquaredError())
    x[::17, :2] = np.nan
    return train, [0, 3, 0]


@pytest.mark.parametrize("style", [style for style in TABLE_STYLES if style not in RAW_STYLES])
def test_missing_values_categories_and_constants_become_finite_numbers(style):
    train, levels = generate_mixed_table()
    transforms = fit_preprocessing(train, style, levels)
    z = apply_transforms(transforms, train.x)
    assert np.isfinite(
        apply_transforms(transforms, np.array([[1e9, np.nan, 7], [np.nan] * 3]))
    ).all()
    np.testing.assert_allclose(apply_transforms(transforms, train.x, np.array([5])), z[[5]])
    fitted = LinearLearner(C=100.0).fit(replace(train, x=z)).predict(z)[:, 0]
    assert np.corrcoef(fitted, train.y)[0, 1] > 0.8


def test_rank_maps_a_skewed_number_to_normal_scores():
    x = np.random.default_rng(0).lognormal(size=(5000, 1))
    transforms = fit_preprocessing(TrainingSet(x, x[:, 0], SquaredError()), "rank", [0])
    z = apply_transforms(transforms, x)
    levels = [0.1, 0.3, 0.5, 0.9]
    np.testing.assert_allclose(np.quantile(z, levels), norm.ppf(levels), atol=0.05)


def test_screen_keeps_informative_columns():
    x = np.random.default_rng(0).normal(size=(400, 500))
    train = TrainingSet(x, x[:, 7] ** 2 + x[:, 300], SquaredError())
    assert fit_preprocessing(train, "standard", [0] * 500, screen=2)[0].indices.tolist() == [7, 300]


def test_gradients_beat_pixels_on_shifted_digits():
    x, y = load_digits(return_X_y=True)
    shifted = np.roll(x[600:900].reshape(-1, 8, 8), 1, axis=1).reshape(-1, 64)
    train = TrainingSet(x[:600], y[:600], LogLoss(10))

    def compute_accuracy(style):
        transforms = fit_preprocessing(train, style, [0] * 64, image=[8, 8])
        model = LinearLearner(max_iter=500).fit(
            replace(train, x=apply_transforms(transforms, train.x))
        )
        return (model.predict(apply_transforms(transforms, shifted)).argmax(1) == y[600:900]).mean()

    assert compute_accuracy("gradients") > compute_accuracy("pca") + 0.1


def measure_peak_memory_ratio(function, x):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1] / x.nbytes
    finally:
        tracemalloc.stop()


def generate_wide_table(loss):
    """One columns-by-columns matrix would be 75 times its size."""
    x = np.random.default_rng(0).normal(size=(40, 3000))
    y = (x[:, 0] > 0).astype(int) if loss.is_classification else x[:, 0]
    return TrainingSet(x, y, loss)


@pytest.mark.parametrize("style", TABLE_STYLES)
def test_wide_preprocessing_uses_linear_memory(style):
    train = generate_wide_table(LogLoss(2))

    def preprocess_table():
        apply_transforms(fit_preprocessing(train, style, [0] * 3000), train.x)

    assert measure_peak_memory_ratio(preprocess_table, train.x) < 45


@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in ("edge", "neural_tree")])
def test_wide_fit_uses_linear_memory(name):
    settings = {"n_estimators": 3} if "n_estimators" in FAMILIES[name].search_space else {}
    learner = create_learner(name, {"epochs": 1} if name == "mlp" else settings)
    train = generate_wide_table(SquaredError() if learner.supports_regression else LogLoss(2))
    learner.fit(replace(train, x=train.x[:, :5]))  # its imports are not counted
    assert measure_peak_memory_ratio(lambda: learner.fit(train).predict(train.x), train.x) < 30


@pytest.mark.parametrize("loss", [SquaredError(), LogLoss(2)])
@pytest.mark.parametrize("operation", [np.add, np.subtract])
def test_informative_pair_ranks_first(loss, operation):
    rng = np.random.default_rng(0)
    x = rng.uniform(1, 5, (1500, 7)).astype(np.float32)
    x[:, 0] = rng.integers(3, size=len(x))
    hidden = operation(x[:, 2], x[:, 5])
    y = (hidden > np.median(hidden)).astype(int)
    x[::20, 2] = np.nan
    transforms = fit_preprocessing(TrainingSet(x, y, loss), "pairs", [3] + [0] * 6)
    pairs = transforms[0].branches[1][0].pairs
    operation_index, *columns = pairs[0]
    assert sorted(columns) == [2, 5]
    equivalent = {np.add: np.multiply, np.subtract: np.divide}  # on positive numbers
    assert PAIR_OPERATIONS[operation_index] in (operation, equivalent[operation])
    assert 0 not in pairs[:, 1:]
    np.testing.assert_array_equal(apply_transforms(transforms, x)[:, :7], x)


@pytest.mark.parametrize("levels", [[0], [2, 2], [0, 2]])
def test_a_table_without_two_numbers_has_no_pairs(levels):
    x = np.random.default_rng(0).integers(2, size=(30, len(levels))).astype(np.float32)
    transforms = fit_preprocessing(TrainingSet(x, x[:, 0], SquaredError()), "pairs", levels)
    np.testing.assert_array_equal(apply_transforms(transforms, x), x)
