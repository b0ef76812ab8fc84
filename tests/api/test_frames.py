"""Frames of other libraries, integer column labels, and the types of targets."""

import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from datetime import date, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from conftest import QUICK_ENGINES, ROOT, make_classification_frame, make_regression_frame

import evorun
from evorun import EDGEClassifier, EDGERegressor, Forecaster, NeuralTreeRegressor
from evorun.data.readers.frames import as_frame
from evorun.errors import InputError

LINEAR = {"reservoir": ["linear"], "generations": 0, "n_jobs": 1, "random_state": 0}
CONVERTERS = {
    "polars": pl.from_pandas,
    "lazy": lambda frame: pl.from_pandas(frame).lazy(),
    "arrow": pa.Table.from_pandas,
    "batch": pa.RecordBatch.from_pandas,
}
libraries = pytest.mark.parametrize("convert", CONVERTERS.values(), ids=CONVERTERS)


def create_mixed_frame():
    rng = np.random.default_rng(0)
    frame = make_regression_frame(120).assign(
        day=pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 300, 120), unit="D"),
        color=pd.Categorical(rng.choice(["red", "blue"], 120)),
    )
    return frame.assign(y=frame.y + 5 * (frame.color == "red") + frame.day.dt.day_of_year / 30)


@libraries
def test_frames_are_read_by_name_and_type(convert):
    X = create_mixed_frame()
    y = X.pop("y")
    reference = EDGERegressor(**LINEAR).fit(X, y)
    fitted = EDGERegressor(**LINEAR).fit(convert(X), pl.Series("y", y))
    reordered = convert(X.iloc[:, ::-1])
    for model in (fitted, fitted.model_):
        assert model.predict(reordered) == pytest.approx(reference.predict(X))
    explained = fitted.explain(convert(X.iloc[:2, ::-1]))
    pd.testing.assert_frame_equal(explained, reference.explain(X.head(2)))
    scores = evorun.evaluate(fitted.model_, convert(X.assign(y=y))).scores
    assert scores.new["r2"] == pytest.approx(reference.score(X, y))


def test_run_accepts_polars_frame():
    frame = create_mixed_frame()
    spec = {"data": {"target": "y"}, "engine": QUICK_ENGINES["tree"]}
    expected = evorun.run(spec, frame, "pandas", jobs=1)
    actual = evorun.run(spec, pl.from_pandas(frame), "polars", jobs=1)
    pd.testing.assert_frame_equal(actual.metrics, expected.metrics)
    assert len(repr(actual).splitlines()) <= 10 and "rmse" in repr(actual)


def test_forecaster_accepts_polars_frame():
    days = [date(2024, 1, 1) + timedelta(index) for index in range(70)]
    frame = pl.DataFrame({"sold": np.arange(70) % 7 + 10.0, "day": days})
    options = {"reservoir": ["seasonal_naive"]}
    fitted = Forecaster("sold", "day", steps=np.int64(3), n_jobs=1, options=options).fit(frame)
    forecast = fitted.forecast(history=frame.select("day", "sold").lazy())
    assert forecast.prediction.tolist() == pytest.approx([10, 11, 12])


def test_arrow_types_keep_exact_values():
    frame = as_frame(pl.DataFrame({"id": [2**60 + 1, None], "price": [Decimal("1.50"), None]}))
    assert frame.id[0] == 2**60 + 1 and frame.price[0] == 1.5


@pytest.mark.parametrize("labels", [(450, 550), (0, 1), (1, 0), (1, 2), (7, "b")])
def test_integer_labels_are_matched_by_name(labels):
    values = np.random.default_rng(0).uniform(1, 9, (80, 2))
    X = pd.DataFrame(dict(zip(labels, values.T, strict=True)))
    y = values @ [10, 1]
    fitted = EDGERegressor(**LINEAR).fit(X, y)
    expected = pytest.approx(fitted.predict(X))
    assert fitted.score(X, y) > 0.99
    for model in (fitted, fitted.model_):
        assert model.predict(X.iloc[:, ::-1]) == expected
        pd.testing.assert_frame_equal(model.explain(X.iloc[:2, ::-1]), model.explain(X.head(2)))
    assert fitted.model_.predict(values) == expected
    assert fitted.model_.predict(X.iloc[:, ::-1].to_dict("records")) == expected


def test_unknown_integer_label_is_an_error():
    X = pd.DataFrame({450: np.arange(40.0) % 7, 550: np.arange(40.0) % 5})
    fitted = EDGERegressor(**LINEAR).fit(X, X[450] + X[550])
    with pytest.raises(InputError, match="550"):
        fitted.predict(X.rename(columns={550: 650}))


@pytest.mark.parametrize(
    "classes", [(False, True), (0.0, 1.0), (-1, 1), ("0", "1"), ("False", "True")]
)
def test_class_labels_keep_their_type(classes):
    X = make_classification_frame(80)
    y = np.array(classes)[(X.pop("y") == "yes").astype(int)]
    fitted = EDGEClassifier(**LINEAR).fit(X, y)
    fitted.save("model")
    expected = repr(fitted.predict(X.head(4)).tolist())
    for model in (fitted.model_, evorun.load("model")):
        assert repr(model.predict(X.head(4)).tolist()) == expected
        assert repr(model.explain(X.head(4)).prediction.tolist()) == expected


@pytest.mark.parametrize("convert", [pd.Series, np.asarray, list, pl.Series])
def test_duration_target_is_in_seconds(convert):
    X = pd.DataFrame({"minutes": np.arange(60.0) % 13})
    y = convert(pd.to_timedelta(X.minutes, unit="min").dt.as_unit("us"))
    fitted = NeuralTreeRegressor(generations=2, n_jobs=1, random_state=0).fit(X, y)
    assert fitted.predict(X) == pytest.approx(60 * X.minutes, abs=0.1)
    assert fitted.score(X, y) > 0.999


def test_with_formats_changes_the_date_format():
    X = create_mixed_frame()
    model = EDGERegressor(**LINEAR).fit(X.drop(columns="y"), X.y).model_
    respelled = X.assign(day=X.day.dt.strftime("%d/%m/%Y"))
    assert model.with_formats("%d/%m/%Y").predict(respelled) == pytest.approx(model.predict(X))


def test_date_target_is_an_error():
    with pytest.raises(InputError) as excinfo:
        EDGERegressor(**LINEAR).fit(
            make_regression_frame(20), pd.Series(pd.date_range("2024", periods=20))
        )
    assert excinfo.value.code == "date_target"


def test_numpy_values_are_accepted_as_arguments():
    frame = make_regression_frame(60)
    fitted = EDGERegressor(
        reservoir=[{"model": "knn", "space": {"n_neighbors": np.arange(2, 4)}}],
        pool_size=np.int64(2),
        level=np.float32(0.8),
        n_jobs=np.int64(1),
        random_state=np.int64(0),
    ).fit(frame[["a", "b"]], frame.y)
    fitted.save("model")
    model = evorun.load("model")
    assert model.level == 0.8
    assert {member.settings["n_neighbors"] for member in model.predictor.members} <= {2, 3}


@pytest.mark.parametrize("name", ["graph_classes", "series_shops", "format2/forecast"])
def test_model_repr_is_short_and_has_no_cell_values(name):
    model = evorun.load(ROOT / "tests/stored" / name)
    text = repr(model)
    assert len(text.splitlines()) <= 10 and len(text) < 400
    assert repr(model.target_name) in text
    assert not any(repr(label) in text for label in model.labels)


def test_concurrent_predictions_leave_warning_filters_unchanged():
    X = create_mixed_frame()
    y = X.pop("y")
    fitted = EDGERegressor(**LINEAR).fit(X, y)
    expected = fitted.predict(X)
    filters = list(warnings.filters)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as pool:
            models = [fitted, fitted.model_] * 40
            predictions = list(pool.map(lambda model: model.predict(X), models))
    finally:
        sys.setswitchinterval(interval)
    assert warnings.filters == filters
    assert (np.array(predictions) == expected).all()
