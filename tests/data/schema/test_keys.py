import numpy as np
import pandas as pd
import pytest

from evorun import EDGERegressor, load
from evorun.data.schema.column_formats import ColumnFormat
from evorun.data.schema.feature_schema import Schema
from evorun.data.schema.keys import add_key_features
from evorun.data.schema.record_encoding import encode_record
from evorun.data.splits import Splitter
from evorun.metrics import TargetData

ROW_COUNT = 1500


@pytest.fixture(scope="module")
def households():
    """Return a frame and each row's household effect. `rooms` is an attribute of the household."""
    rng = np.random.default_rng(0)
    codes = rng.integers(150, size=ROW_COUNT)
    columns = {
        "household": 7 * codes + 1000,
        "rooms": rng.integers(30, size=150)[codes],
        "age": rng.integers(18, 90, ROW_COUNT),
        "noise": rng.normal(size=ROW_COUNT),
    }
    return pd.DataFrame(columns), rng.normal(size=150)[codes]


def fit_schema(frame, y, groups=None):
    schema = Schema.from_frame(frame, dict.fromkeys(frame, ColumnFormat("number")))
    splitter = Splitter(np.zeros(len(y), int), groups)
    return add_key_features(schema, frame, TargetData(np.asarray(y)), splitter)


def list_keys(schema):
    return [column.name for column in schema.columns if column.keys]


def test_only_the_key_becomes_a_category(households):
    frame, effects = households
    noise = np.random.default_rng(1).normal(size=ROW_COUNT)
    assert list_keys(fit_schema(frame, effects + frame.age / 20 + noise)) == ["household"]


@pytest.mark.parametrize("noise_scale", [0.0, 0.3, 100.0])
def test_smooth_effect_or_noise_adds_no_category(households, noise_scale):
    frame, _ = households
    noise = np.random.default_rng(1).normal(0, noise_scale, ROW_COUNT)
    assert list_keys(fit_schema(frame, np.sin(frame.age / 6) + noise)) == []


def test_key_is_rejected_if_validation_holds_out_its_groups(households):
    frame, effects = households
    assert list_keys(fit_schema(frame, effects, frame.household.to_numpy())) == []


def test_number_is_kept_and_unknown_key_has_no_code(households):
    frame, effects = households
    schema = fit_schema(frame[["household"]], effects)
    most_frequent = frame.household.mode()[0]
    values = [most_frequent, 1001, 1e6, np.nan]
    expected = [[most_frequent, 0], [1001, np.nan], [1e6, np.nan], [np.nan, np.nan]]
    np.testing.assert_array_equal(schema.encode(pd.DataFrame({"household": values})), expected)
    np.testing.assert_array_equal(encode_record(schema, {"household": 1001}), expected[1:2])


def test_saved_graph_predicts_from_the_key(households):
    frame, effects = households
    estimator = EDGERegressor(reservoir=["linear"], pool_size=1, n_jobs=1, random_state=0)
    estimator.fit(frame[:1200], effects[:1200]).save("model")
    predictions = load("model").predict(frame[1200:])
    assert np.mean((predictions - effects[1200:]) ** 2) < 0.1
