from dataclasses import replace

import numpy as np
import pytest

from evorun.data.splits import Splitter
from evorun.losses import LogLoss
from evorun.metrics import TargetData
from evorun.search.features import candidate_evaluator
from evorun.search.features.definitions import Definition, list_columns, validate_features
from evorun.search.features.entity_keys import find_entity_keys
from evorun.search.features.feature_search import FeatureEvolution, search_features
from evorun.search.features.feature_table import FeatureTable

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

ROW_COUNT = 1000
SECONDS = 0.1


def create_problem(x, target_data, *, levels=None, groups=None, times=None, fitted=0.0):
    """Return a table, its folds, and out-of-fold predictions: `fitted`, or the class priors."""
    splitter = Splitter(np.zeros(len(x), int), groups, times)
    names = [f"x{index}" for index in range(x.shape[1])]
    table = FeatureTable(x, names, levels or [0] * len(names), target_data, splitter, seed=0)
    folds = splitter.split_folds(5, np.random.default_rng(0))
    output = target_data.class_priors if target_data.class_count else np.reshape(fitted, (-1, 1))
    output = np.broadcast_to(output, (len(x), target_data.loss.output_count))
    return table, folds, output[np.concatenate([indices for _, indices in folds])]


def list_first_columns(features):
    return sorted(set(list_columns(Definition.from_json(features[0]))))


def create_ratio_problem(column_count=5):
    rng = np.random.default_rng(0)
    x = rng.lognormal(size=(ROW_COUNT, column_count))
    y = np.abs(np.log(x[:, 1] / x[:, 3])) < 0.3
    fitted = 0.01 * np.log(x[:, 1] * x[:, 3])
    return create_problem(x, TargetData(y + 0.3 * rng.normal(size=ROW_COUNT)), fitted=fitted)


@pytest.mark.parametrize("column_count", [5, 300])
def test_search_finds_ratio(column_count):
    features = search_features(*create_ratio_problem(column_count), SECONDS)
    assert list_first_columns(features) == ["x1", "x3"]
    assert 0.3 < features[0]["gain"] < 0.75  # the ratio explains two thirds of the variance
    assert validate_features(features) is None


@pytest.mark.parametrize("pattern", ["{}_cost", "{}Cost", "Cost ({})"])
def test_search_finds_total_of_columns_that_share_a_word(pattern):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(ROW_COUNT, 12))
    y = np.cos(2 * x[:, :4].sum(1))  # no partial sum explains over 2% of it
    table, folds, predictions = create_problem(x, TargetData(y))
    names = [pattern.format(part) for part in ("food", "rent", "fuel", "tax")]
    table = replace(table, names=names + table.names[4:])
    assert list_first_columns(search_features(table, folds, predictions, SECONDS)) == sorted(names)


def test_search_is_deterministic_and_keeps_initial_features():
    first = search_features(*create_ratio_problem(), SECONDS)
    assert first == search_features(*create_ratio_problem(), SECONDS)
    second = search_features(*create_ratio_problem(), SECONDS, initial=first)
    assert second[: len(first)] == first
    assert len(set(map(Definition.from_json, second))) == len(second)


def test_search_omits_excluded_columns():
    table, folds, predictions = create_ratio_problem()
    evolution = FeatureEvolution(replace(table, excluded=[3]), folds, predictions, SECONDS, [])
    evolution.run()
    used = {name for definition in evolution.seen for name in list_columns(definition)}
    assert used == {"x0", "x1", "x2", "x4"}


def test_search_finds_cross_for_many_classes():
    rng = np.random.default_rng(0)
    x = rng.integers(0, 12, (ROW_COUNT, 4))
    target_data = TargetData((x[:, 0] + x[:, 2]) % 12, LogLoss(12))
    features = search_features(*create_problem(x.astype(float), target_data, levels=[12] * 4), 0.2)
    assert (features[0]["operator"], list_first_columns(features)) == ("target_mean", ["x0", "x2"])


@pytest.mark.parametrize("times", [None, np.arange(2 * ROW_COUNT)])
def test_search_finds_neighbors_in_row_sample(monkeypatch, times):
    monkeypatch.setattr(candidate_evaluator, "MAX_SCORED_ROWS", 600)
    monkeypatch.setattr(candidate_evaluator, "MAX_REFERENCE_ROWS", 1000)
    rng = np.random.default_rng(0)
    x = rng.random((2 * ROW_COUNT, 3), np.float32)
    y = np.sin(15 * x[:, 0] + 9 * x[:, 2] ** 2) * np.cos(17 * x[:, 2]).astype(float)
    x[::20, 0] = np.nan
    target_data = TargetData(y, weight=rng.integers(0, 3, len(y)).astype(float))
    features = search_features(*create_problem(x, target_data, times=times), SECONDS)
    assert features[0]["operator"] == "neighbor_mean"
    assert list_first_columns(features) == ["x0", "x2"]


@pytest.mark.parametrize("copy_count", [1, 4])
def test_search_stops_early_on_coin_flips(copy_count):
    rng = np.random.default_rng(0)
    groups = np.arange(ROW_COUNT) // copy_count
    x, y = rng.random((ROW_COUNT, 6))[groups], rng.integers(0, 2, ROW_COUNT)[groups]
    problem = create_problem(x, TargetData(y, LogLoss(2)), groups=groups)
    evolution = FeatureEvolution(*problem, max_seconds=5.0, initial=[])
    assert evolution.run() == []
    assert evolution.evaluator.seconds < 0.5


def test_search_accepts_degenerate_columns_and_exact_predictions():
    values = np.arange(ROW_COUNT) % 7.0
    x = np.column_stack([values, values * 1e35, values * np.nan, values * 0, values > 0])
    assert search_features(*create_problem(x, TargetData(values), fitted=values), 0.05) == []


def test_entity_keys_are_the_dependent_columns():
    rng = np.random.default_rng(0)
    attributes = rng.integers(0, 5, (5, 100))[:, rng.integers(0, 100, ROW_COUNT)]
    independent = rng.integers(0, 5, (3, ROW_COUNT))
    assert sorted(find_entity_keys(np.vstack([attributes, independent]), 0, 5)) == [0, 1, 2, 3, 4]
    assert find_entity_keys(independent, 0, 5) == []
