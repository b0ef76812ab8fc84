"""Changes to the input that must not change the model, for both engines and for forecasts."""

import tempfile
from contextlib import chdir
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from conftest import ALL_OPERATOR_ENGINES, both_engines, parse_csv, run_cli

import evorun

TABLE_ROW_COUNT = 120
FORECAST_STEPS = 4
FORECAST_ENGINES = {
    "edge": {
        "kind": "edge",
        "generations": 1,
        "reservoir": [{"model": "linear"}, {"model": "smoothing"}],
    },
    "tree": {"kind": "tree", "generations": 2},
}
FORECAST_KEYS = {
    "time": "day",
    "series": "shop",
    "steps": FORECAST_STEPS,
    "known_ahead": ["price", "event"],
}
FILE_WRITERS = {
    "data.csv": lambda frame, path: frame.to_csv(path, index=False),
    "data.xlsx": lambda frame, path: frame.to_excel(path, index=False),
    "data.parquet": lambda frame, path: frame.to_parquet(path, index=False),
}
# A source is parsed before an engine is chosen, so each one is trained on by one engine.
TRAINING_SOURCES = {"edge": ["data.csv", "data.parquet"], "tree": ["data.xlsx", "polars"]}

pytestmark = pytest.mark.slow
tasks = pytest.mark.parametrize("task", ["regression", "classification", "forecast"])


def generate_table(seed, task="regression", row_count=TABLE_ROW_COUNT):
    """Return a frame with a column of each kind, all of which affect `y`."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({
        "area": rng.uniform(20, 120, row_count).round(2),
        "rooms": rng.integers(1, 6, row_count),
        "district": rng.choice(["North", "Süd", "East End"], row_count),
        "garden": rng.random(row_count) < 0.4,
        "listed": rng.choice(pd.date_range("2023-01-01", periods=400), row_count),
    })  # fmt: skip
    y = frame.area + 9 * frame.rooms + 30 * (frame.district == "Süd") + 20 * frame.garden
    y = (y + frame.listed.dt.month + rng.normal(0, 3, row_count)).round(2)
    frame.loc[rng.random(row_count) < 0.05, "area"] = np.nan
    return frame.assign(y=np.where(y > 120, "high", "low") if task == "classification" else y)


def generate_panel(seed, day_count=70):
    """Return two daily series. The last FORECAST_STEPS days have covariates and no target."""
    rng = np.random.default_rng(seed)
    days = pd.date_range("2024-01-01", periods=day_count + FORECAST_STEPS)
    frame = pd.MultiIndex.from_product([days, ["A", "B"]], names=["day", "shop"]).to_frame(False)
    frame["price"] = rng.uniform(2, 4, len(frame)).round(2)
    frame["event"] = rng.choice(["regular", "fair"], len(frame), p=[0.8, 0.2])
    y = 80 + 3 * frame.day.dt.day_of_week - 9 * frame.price + 15 * (frame.event == "fair")
    y = (y + rng.normal(0, 1, len(frame))).round(1)
    return frame.assign(y=y.where(frame.day < days[day_count]))


def generate_data(seed, task):
    return generate_panel(seed) if task == "forecast" else generate_table(seed, task)


def run_spec(source, kind, task, data_keys=None, **spec_keys):
    """Return the run on `source`, which is a path or a frame."""
    is_path = isinstance(source, str)
    data = {"target": "y"} | (FORECAST_KEYS if task == "forecast" else {}) | (data_keys or {})
    spec = {
        "data": data | ({"path": source} if is_path else {}),
        "engine": (FORECAST_ENGINES if task == "forecast" else ALL_OPERATOR_ENGINES)[kind],
    }
    directory = Path(tempfile.mkdtemp(dir="."), "run").resolve()
    return evorun.run(spec | spec_keys, None if is_path else source, directory, jobs=1)


@pytest.fixture(scope="module")
def get_reference_run(tmp_path_factory):
    """Return a function that caches the run on the pandas frame of seed 0."""

    @cache
    def create_run(kind, task):
        with chdir(tmp_path_factory.mktemp("reference")), pytest.MonkeyPatch.context() as patch:
            patch.setenv("EVORUN_CACHE", "cache")
            return run_spec(generate_data(0, task), kind, task)

    return create_run


def compute_outputs(model, task, rows):
    """Return probabilities, or predictions with their intervals, shape (row_count, n)."""
    if task == "forecast":
        return model.forecast(history=rows)[["prediction", "lower", "upper"]].to_numpy()
    if task == "classification":
        return model.predict_proba(rows)
    return np.column_stack([model.predict(rows), model.predict_interval(rows)])


def assert_models_equal(actual_run, expected_run, task):
    rows = generate_data(99, task)
    expected = compute_outputs(expected_run.model, task, rows)
    assert np.ptp(expected[:, 0]) > 0
    np.testing.assert_allclose(compute_outputs(actual_run.model, task, rows), expected, rtol=1e-9)


def assert_runs_equal(actual_run, expected_run, task):
    assert_models_equal(actual_run, expected_run, task)
    pd.testing.assert_frame_equal(actual_run.metrics, expected_run.metrics, rtol=1e-9)


@both_engines
@tasks
def test_training_is_independent_of_input_format_and_column_order(kind, task, get_reference_run):
    for seed, source in enumerate(TRAINING_SOURCES[kind], 1):
        frame = generate_data(0, task).sample(frac=1, axis=1, random_state=seed)
        if source == "polars":
            source = pl.from_pandas(frame)
        else:
            FILE_WRITERS[source](frame, source)
        assert_runs_equal(run_spec(source, kind, task), get_reference_run(kind, task), task)


@both_engines
@tasks
def test_prediction_is_independent_of_input_format_and_column_order(kind, task, get_reference_run):
    run = get_reference_run(kind, task)
    rows = generate_data(2, task)
    expected = compute_outputs(run.model, task, rows)
    rows = rows.sample(frac=1, axis=1, random_state=2)
    for frame in (rows, pl.from_pandas(rows)):
        np.testing.assert_allclose(compute_outputs(run.model, task, frame), expected, rtol=1e-12)
    for path, write_file in FILE_WRITERS.items():
        write_file(rows, path)
        command = (
            ["forecast", run.path, "--history"] if task == "forecast" else ["predict", run.path]
        )
        actual = parse_csv(run_cli(*command, path).out).select_dtypes("number")
        np.testing.assert_allclose(actual, expected, rtol=1e-9)


@both_engines
@pytest.mark.parametrize("task", ["regression", "classification"])
def test_rows_of_zero_weight_change_nothing(kind, task):
    rng = np.random.default_rng(3)
    frame = generate_table(3, task).assign(weight=rng.uniform(0.5, 2, TABLE_ROW_COUNT).round(2))
    ignored_rows = generate_table(4, task, 50).assign(
        weight=0.0, district="Harbour", rooms=900, y=5000.0 if task == "regression" else "other"
    )
    ignored_rows.index = rng.uniform(0, TABLE_ROW_COUNT, len(ignored_rows))
    extended_frame = pd.concat([frame, ignored_rows]).sort_index().reset_index(drop=True)
    runs = [run_spec(rows, kind, task, {"weight": "weight"}) for rows in (extended_frame, frame)]
    assert_runs_equal(*runs, task)


@pytest.mark.parametrize("estimator_class", [evorun.EDGERegressor, evorun.NeuralTreeRegressor])
def test_zero_sample_weight_changes_nothing(estimator_class):
    features = generate_table(5)
    is_ignored = np.arange(TABLE_ROW_COUNT) % 3 == 0
    y = features.pop("y").mask(is_ignored, 5000)
    options = {"reservoir": ["linear", "knn"]} if estimator_class is evorun.EDGERegressor else {}
    estimator = estimator_class(generations=2, n_jobs=1, random_state=0, **options)
    weights = np.random.default_rng(5).uniform(0.5, 2, TABLE_ROW_COUNT) * ~is_ignored
    estimator.fit(features[~is_ignored], y[~is_ignored], sample_weight=weights[~is_ignored])
    expected = estimator.predict_interval(features)
    actual = estimator.fit(features, y, sample_weight=weights).predict_interval(features)
    np.testing.assert_allclose(actual, expected, rtol=1e-9)


def corrupt_rows(frame, is_changed, task):
    """Return a copy in which the rows of `is_changed` have codes, outliers and unseen levels."""
    if task == "forecast":
        changes = {"price": -999.0, "event": "strike", "y": 0.0}
    else:
        changes = {"area": -999.0, "rooms": 10**7, "district": "Harbour"}
    return frame.assign(
        **{name: frame[name].mask(is_changed, value) for name, value in changes.items()}
    )


@both_engines
@tasks
def test_test_rows_do_not_change_the_scored_model(kind, task):
    frame = generate_data(6, task).dropna(subset="y")
    expected_run = run_spec(frame, kind, task, refit=False)
    if task == "forecast":
        is_test = frame.day >= pd.to_datetime(expected_run.predictions.time).min()
    else:
        is_test = frame.index.isin(expected_run.predictions.row)
    actual_run = run_spec(corrupt_rows(frame, is_test, task), kind, task, refit=False)
    assert not actual_run.metrics.equals(expected_run.metrics)
    assert_models_equal(actual_run, expected_run, task)


@both_engines
def test_test_file_targets_do_not_change_the_model(kind):
    generate_table(7).to_csv("train.csv", index=False)
    test_rows = generate_table(8, row_count=40)
    predictions = []
    for targets in (test_rows.y, test_rows.y.mask(test_rows.index < 5, 2.5e6)):
        test_rows.assign(y=targets).to_csv("test.csv", index=False)
        run = run_spec("train.csv", kind, "regression", {"test_path": "test.csv"})
        np.testing.assert_array_equal(run.predictions.actual, targets)
        predictions.append(run.model.predict(test_rows))
    np.testing.assert_array_equal(*predictions)
