import numpy as np
import pandas as pd
import pytest
from conftest import make_classification_frame, make_regression_frame

from evorun import EDGEClassifier, EDGERegressor
from evorun.errors import InputError

LINEAR = {"reservoir": ["linear"], "generations": 0, "n_jobs": 1}


@pytest.fixture(scope="module")
def model():
    frame = make_regression_frame().assign(y=lambda f: 10 * f.a - f.b + f.y / 100)
    return EDGERegressor(**LINEAR).fit(frame[["a", "b"]], frame.y).model_


@pytest.mark.parametrize(
    "rows",
    [
        {"b": 0.1, "a": 0.9},
        [{"b": 0.1, "a": 0.9}],
        [{"B": "0.1", "other": [1], "a": 0.9}],
        {"b": [0.1], "a": [0.9]},
        pd.Series({"b": 0.1, "a": 0.9}),
        pd.DataFrame({"b": [0.1], "a": [0.9]}, index=["first"]),
        [[0.9, 0.1]],
        np.array([[0.9, 0.1]]),
    ],
    ids=range(8),
)
def test_predict_accepts_all_input_types(model, rows):
    assert model.predict(rows) == pytest.approx([8.9], abs=0.1)


def test_unsupported_calls_raise_input_error(model):
    row = {"a": 1, "b": 1}
    frame = make_classification_frame()
    classifier = EDGEClassifier(**LINEAR).fit(frame[["a", "b"]], frame.y).model_
    for call, code in [
        (model.formula, "no_formula"),
        (model.forecast, "not_a_series_model"),
        (lambda: model.predict_proba(row), "not_a_classifier"),
        (lambda: classifier.predict_interval(row), "not_a_regressor"),
        (lambda: model.predict({"a": 1}), "missing_column"),
        (lambda: model.predict({"a": [1, 2], "b": [1]}), "invalid_table"),
    ]:
        with pytest.raises(InputError) as excinfo:
            call()
        assert excinfo.value.code == code


def test_lower_level_narrows_interval(model):
    low, high = model.predict_interval([[0, 0]], 0.5)[0]
    lower, higher = model.predict_interval([[0, 0]])[0]
    assert lower < low < high < higher


def test_training_rows_are_marked(model):
    rows = make_regression_frame().head(3)
    assert model.mark_training_rows(rows.assign(a=rows.a + [0, 1e-2, 0])).tolist() == [1, 0, 1]
