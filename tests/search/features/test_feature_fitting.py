from dataclasses import replace

import numpy as np
import pytest

from evorun.data.splits import Splitter
from evorun.losses import LogLoss
from evorun.metrics import TargetData
from evorun.models.features import neighbor_index
from evorun.models.features.feature_set import FeatureSet
from evorun.search.features.definitions import (
    Definition,
    count_columns,
    format_features,
    validate_features,
)
from evorun.search.features.feature_table import FeatureTable, fit_feature_set
from evorun.storage.codec import Decoder, Encoder

ROW_COUNT = 300
NAMES = ["a", "b", "shop"]
TRAINING, VALIDATION = np.arange(240), np.arange(240, ROW_COUNT)


def define(operator, inputs, *parameters):
    return {"operator": operator, "inputs": inputs, "parameters": list(parameters)}


RATIO = define("divide", ["a", "b"])
DEVIATION = define("group_deviation", ["a", "shop"], 1)
FREQUENCY = define("frequency", ["shop"], 1)
CROSS = define("target_mean", ["b", "shop"], 4, 1)
NEIGHBORS = define("neighbor_mean", ["a", "b"], 1, 2, 3)
SUPERVISED = [CROSS, NEIGHBORS, define("neighbor_mean", [RATIO, "shop"], 1, 1, 8)]
FEATURES = [RATIO, DEVIATION, FREQUENCY, define("group_mean", ["a", "b"], 12), *SUPERVISED]


def create_table(class_count=0, weight=None, groups=None, times=None):
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.normal(size=ROW_COUNT), *rng.integers(0, 6, (2, ROW_COUNT))])
    x[::17, 0] = x[::23, 2] = np.nan
    target_data = TargetData(rng.normal(size=ROW_COUNT), weight=weight)
    if class_count:
        target_data = TargetData(rng.integers(0, class_count, ROW_COUNT), LogLoss(class_count))
    splitter = Splitter(np.zeros(ROW_COUNT, int), groups, times)
    return FeatureTable(x, NAMES, [0, 0, 6], target_data, splitter, seed=0)


def find_affected_rows(table, changed_rows):
    """Return the rows whose fold columns depend on the targets of `changed_rows`."""
    y = table.target_data.y.copy()
    y[changed_rows] += 5
    changed = replace(table, target_data=replace(table.target_data, y=y))
    before, after = (
        t.append_fold_columns(FEATURES, TRAINING, VALIDATION) for t in (table, changed)
    )
    return np.flatnonzero(~np.isclose(before, after, equal_nan=True).all(1))


def test_fold_columns_ignore_validation_targets():
    assert not len(find_affected_rows(create_table(), VALIDATION))


def test_fold_columns_ignore_own_target():
    affected = find_affected_rows(create_table(), [5])
    assert len(affected) and 5 not in affected


def test_fold_columns_ignore_targets_of_own_group():
    groups = np.arange(ROW_COUNT) // 6
    affected = find_affected_rows(create_table(groups=groups), groups == 3)
    assert len(affected) and 3 not in groups[affected]


def test_fold_columns_ignore_later_targets():
    times = np.arange(ROW_COUNT) // 2
    affected = find_affected_rows(create_table(times=times), times == 60)
    assert times[affected].min() > 60


@pytest.mark.parametrize("class_count", [0, 2, 3, 14])
def test_validation_columns_match_set_fitted_on_same_rows(class_count):
    table = create_table(class_count)
    # Each validation row repeats a training row, so bin edges, scales and classes barely differ.
    doubled = table.select_rows(np.tile(np.arange(ROW_COUNT), 2))
    features = [RATIO, DEVIATION, FREQUENCY, CROSS, NEIGHBORS]
    training, validation = np.split(np.arange(2 * ROW_COUNT), 2)
    actual = doubled.append_fold_columns(features, training, validation)[validation]
    expected = fit_feature_set(features, table).append_columns(table.x)
    assert actual.shape[1] == len(NAMES) + count_columns(features, class_count)
    np.testing.assert_allclose(actual, expected, atol=1e-9)


def test_group_statistics_match_weighted_averages():
    weight = np.random.default_rng(1).random(ROW_COUNT)
    table = create_table(weight=weight)
    a, _, shop = table.x.T
    is_known = (shop == 2) & ~np.isnan(a)
    mean = np.average(a[is_known], weights=weight[is_known])
    actual = fit_feature_set([DEVIATION, FREQUENCY], table).append_columns(np.array([[1.0, 0, 2]]))
    np.testing.assert_allclose(actual[0, 3:], [1 - mean, weight[shop == 2].sum() / weight.sum()])


def test_neighbor_mean_weights_votes_by_distance():
    x = np.array([[code, 0.0] for code in range(4)])
    y = np.array([4.0, 0.0, -1.0, -3.0])
    table = FeatureTable(x, ["a", "b"], [4, 0], TargetData(y), Splitter(np.zeros(4, int)), 0)
    feature_set = fit_feature_set([define("neighbor_mean", ["a", "b"], 1, 1, 2)], table)
    expected = (1 * 4.0 + 0.5 * 0.0) / (1.5 + neighbor_index.PRIOR_VOTES)
    assert feature_set.append_columns(x[:1])[0, 2] == pytest.approx(expected, 1e-5)


def test_zero_weight_rows_have_no_effect():
    table = create_table(weight=(np.arange(ROW_COUNT) % 3 > 0).astype(float))
    assert not len(find_affected_rows(table, slice(None, None, 3)))


def test_undefined_values_and_unknown_cells():
    table = create_table().select_rows(np.flatnonzero(create_table().x[:, 2] < 5))
    rows = np.array([[1, 0, 5], [1e38, 1e-38, np.nan], [np.nan] * 3], np.float32)
    with np.errstate(all="raise", under="ignore"):
        columns = fit_feature_set(FEATURES, table).append_columns(rows)[:, 3:]
    assert np.isnan(columns[:, :2]).all()
    assert not columns[:, [2, 4]].any()
    assert np.isfinite(columns[:, 4:]).all()


def test_row_is_independent_of_batch_and_search_method(monkeypatch):
    table = create_table(class_count=3)
    tied = np.round(table.x)  # many points are equally distant
    feature_set = fit_feature_set(FEATURES, replace(table, x=tied))
    singles = np.vstack([feature_set.append_columns(row[None]) for row in tied[:40]])
    monkeypatch.setattr(neighbor_index, "MAX_BRUTE_FORCE_DISTANCES", 0)
    np.testing.assert_allclose(feature_set.append_columns(tied)[:40], singles, atol=1e-12)


def test_feature_set_round_trips_through_codec():
    table, encoder = create_table(class_count=3), Encoder()
    feature_set = fit_feature_set(FEATURES, table)
    encoded = encoder.encode_value(feature_set)
    decoded = Decoder(encoder.arrays, None).decode_value(encoded, FeatureSet)
    np.testing.assert_equal(decoded.append_columns(table.x), feature_set.append_columns(table.x))


def test_feature_of_absent_column_is_dropped():
    table = replace(create_table(), names=["a", "renamed", "shop"])
    assert len(fit_feature_set([RATIO, FREQUENCY], table).features) == 1
    assert table.append_fold_columns([RATIO, FREQUENCY], TRAINING, VALIDATION).shape[1] == 4


def test_arithmetic_names_evaluate_to_the_feature():
    difference = define("add", ["a", define("add", ["b", "shop"], 0.5)], -2)
    features = [difference, define("divide", [RATIO, difference]), define("divide", ["a", RATIO])]
    table = replace(create_table(), x=1 + np.random.default_rng(0).random((ROW_COUNT, 3)))
    expected = fit_feature_set(features, table).append_columns(table.x)[:, 3:]
    columns = dict(zip(NAMES, table.x.T, strict=True))
    actual = [eval(name, columns) for name in format_features(features)]
    np.testing.assert_allclose(np.transpose(actual), expected)


def test_aggregate_names():
    assert format_features([DEVIATION, FREQUENCY, *SUPERVISED[::2]]) == [
        "a - mean(a by shop)",
        "frequency(shop)",
        "mean(target by b, shop)",
        "mean(target of 8 nearest in a / b, shop)",
    ]


def test_valid_definitions_round_trip():
    assert validate_features(FEATURES) is None
    assert [Definition.from_json(feature).to_json() for feature in FEATURES] == FEATURES


@pytest.mark.parametrize(
    "features",
    [
        "a / b",
        [None],
        [define("power", ["a", "b"])],
        [define("divide", ["a"])],
        [define("add", ["a", "b"], float("nan"))],
        [define("multiply", ["a", CROSS])],
        [define("group_mean", ["a"])],
        [define("neighbor_mean", ["a", "b"], 1, 1, 0)],
        [RATIO | {"gain": "high"}],
    ],
)
def test_invalid_definitions_are_rejected(features):
    assert "`features`" in validate_features(features)
