import doctest
import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from conftest import make_classification_frame, make_regression_frame, parse_csv, run_cli
from sklearn.base import is_classifier
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils.estimator_checks import parametrize_with_checks

import evorun
from evorun import EDGEClassifier, EDGERegressor, NeuralTreeClassifier, NeuralTreeRegressor
from evorun.api import estimators
from evorun.errors import InputError

QUICK = {"generations": 0, "n_jobs": 1, "random_state": 0}
MODELS = ["linear", "knn", "decision_tree"]
# scikit-learn's checks fit each estimator over a hundred times.
SHARED_ARGUMENTS = {"generations": 1, "n_jobs": 1, "random_state": 0}
EDGE_ARGUMENTS = {"reservoir": MODELS, "pool_size": 3, "options": {"folds": 2, "population": 2}}
TREE_ARGUMENTS = {"options": {"operators": [], "population": 8}}
ESTIMATORS = [
    EDGEClassifier(**SHARED_ARGUMENTS, **EDGE_ARGUMENTS),
    EDGERegressor(**SHARED_ARGUMENTS, **EDGE_ARGUMENTS),
    NeuralTreeClassifier(**SHARED_ARGUMENTS, **TREE_ARGUMENTS),
    NeuralTreeRegressor(**SHARED_ARGUMENTS, **TREE_ARGUMENTS),
]
EXEMPT = {
    "check_sample_weight_equivalence_on_dense_data": "repeating a row changes which rows are held "
    "out, so it is not the same as weighting it",
}
all_estimators = pytest.mark.parametrize("estimator", ESTIMATORS, ids=lambda e: type(e).__name__)


@pytest.mark.slow
@parametrize_with_checks(ESTIMATORS, expected_failed_checks=lambda _: EXEMPT)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def create_xy(estimator):
    frame = (make_classification_frame if is_classifier(estimator) else make_regression_frame)(150)
    return frame[["a", "b", "c"]], frame.y


@pytest.mark.slow
@all_estimators
def test_pipelines_cross_validation_and_grid_search(estimator):
    x, y = create_xy(estimator)
    assert cross_val_score(make_pipeline(StandardScaler(), estimator), x, y, cv=2).min() > 0.75
    assert GridSearchCV(estimator, {"max_nodes": [3, 8]}, cv=2).fit(x, y).best_score_ > 0.75


@all_estimators
def test_pickled_estimator_validates_column_names(estimator):
    x, y = create_xy(estimator)
    fitted = pickle.loads(pickle.dumps(estimator.fit(x, y)))
    np.testing.assert_array_equal(fitted.predict(x), estimator.predict(x))
    with pytest.raises(ValueError, match="'a'"):
        fitted.predict(x.rename(columns={"a": "z"}))


@all_estimators
def test_zero_weight_rows_are_ignored(estimator):
    x, y = create_xy(estimator)
    wrong = y.where(np.arange(150) % 2 == 0, y.to_numpy()[::-1])
    weight = 1.0 * (np.arange(150) % 2 == 0)
    assert estimator.fit(x, wrong, weight).score(x, y) > 0.85


def test_reservoir_accepts_estimator_objects():
    frame = make_classification_frame()
    pipeline = make_pipeline(
        make_column_transformer((StandardScaler(), ["a"])), LogisticRegression()
    )
    reservoir = [pipeline, (DecisionTreeClassifier(), {"max_depth": range(1, 4)})]
    model = EDGEClassifier("paper", reservoir=reservoir, options={"require": ["Pipeline"]}, **QUICK)
    assert model.fit(frame[["a", "b"]], frame.y).score(frame[["a", "b"]], frame.y) > 0.95
    assert not model.failures_


@pytest.mark.slow
def test_docstring_examples():
    results = doctest.testmod(estimators)
    assert results.attempted > 10 and not results.failed
    assert "reservoir : list" in EDGERegressor.__doc__


@all_estimators
def test_saved_estimator_predicts_in_cli(estimator):
    x, y = create_xy(estimator)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        estimator.fit(x, y).save("saved")
    loaded = evorun.load("saved")
    assert type(loaded) is type(estimator.model_)
    x.to_csv("new.csv", index=False)
    written = parse_csv(run_cli("predict", "saved", "new.csv").out).prediction
    for predictions in (loaded.predict(x), written):
        assert list(predictions) == pytest.approx(list(estimator.predict(x)))


def create_near_duplicates(noise_scale):
    rng = np.random.default_rng(0)
    x = np.repeat(rng.normal(size=(100, 4)), 3, 0) + noise_scale * rng.normal(size=(300, 4))
    return pd.DataFrame(x).add_prefix("x"), np.repeat(rng.normal(size=100), 3)


def compute_validation_error(x, y, groups=None, **keys):
    model = EDGERegressor(reservoir=["knn"], **QUICK, **keys)
    return model.fit(x, y, groups=groups).history_[-1]["validation"]


def test_duplicates_share_a_fold_despite_ids():
    x, y = create_near_duplicates(0)
    assert compute_validation_error(x.assign(ref=[f"R{row}" for row in range(300)]), y) > 0.8


def test_groups_share_a_fold():
    x, y = create_near_duplicates(1e-3)
    assert compute_validation_error(x, y) < 0.3
    assert compute_validation_error(x, y, np.arange(300) // 3) > 0.8


def test_time_argument_validates_on_later_rows():
    x = pd.DataFrame({"t": np.arange(300) / 7, "day": pd.date_range("2020", periods=300)})
    y = np.random.default_rng(0).normal(size=300).cumsum()
    error = compute_validation_error(x, y, time="day")
    assert error > 2 * compute_validation_error(x[["t"]], y)
    assert compute_validation_error(x.set_index("day"), y, time="day") == error


def test_parsing_arguments_are_applied():
    rng = np.random.default_rng(0)
    amount, code = rng.integers(1000, 9999, 120), rng.integers(3, size=120)
    x = pd.DataFrame({
        "amount": [f"{value:,}" for value in amount],
        "code": code,
        "day": [f"0{day}/0{day % 3 + 1}/2020" for day in rng.integers(1, 9, 120)],
    })  # fmt: skip
    y = amount / 1000 + 5 * (code == 1)
    keys = {"decimal": ",", "date_format": "%d/%m/%Y", "columns": {"code": "category"}}
    model = EDGERegressor(reservoir=["linear"], **QUICK, **keys).fit(x, y)
    assert model.predict(x.head(1).assign(amount="2,5", code=1))[0] == pytest.approx(7.5, abs=0.3)
    with pytest.raises(InputError) as excinfo:
        EDGERegressor(reservoir=["linear"], n_jobs=1).fit(x, y)
    assert excinfo.value.code == "ambiguous_decimal"


def test_mae_metric_fits_the_median():
    rng = np.random.default_rng(0)
    x = rng.random((600, 2))
    y = x[:, 0] + 10 * (rng.random(600) < 0.2) * rng.random(600)

    def compute_bias(metric):
        model = EDGERegressor(reservoir=["gradient_boosting"], metric=metric, **QUICK)
        return np.mean(model.fit(x, y).predict(x) - x[:, 0])

    assert abs(compute_bias("mae")) < 0.3 and compute_bias("rmse") > 0.7
