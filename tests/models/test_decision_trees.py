from dataclasses import replace

import lightgbm
import numpy as np
import pytest

from evorun.models.decision_trees import BoostedTrees
from evorun.models.leaf_masks import LeafMasks


def train_booster(seed, **parameters):
    """A booster, and new rows with missing values and unknown codes in every column."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(3000, 4)).round(1)
    x[:, 0] = rng.integers(70, size=3000)
    y = np.sin(x[:, 0]) + x[:, 1] * x[:, 2] + x[:, 3]
    x[::7, seed % 3] = np.nan
    class_count = parameters.get("num_class", 2)
    y = np.digitize(y, [-1, 1][: class_count - 1]) if "objective" in parameters else y
    dataset = lightgbm.Dataset(x, y, categorical_feature=[0])
    booster = lightgbm.train({"verbosity": -1, "num_threads": 1} | parameters, dataset, 15)
    new = x[:2500].copy()
    new[:8, 0] = [-3, -1, 70, 95, 96, 97, 1e6, 0]
    new[rng.random(new.shape) < 0.1] = np.nan
    return booster, new


@pytest.mark.parametrize(
    "parameters",
    [{}, {"objective": "binary"}, {"objective": "multiclass", "num_class": 3}, {"min_data": 2000}],
)
@pytest.mark.parametrize("seed", range(3))
def test_flat_trees_match_lightgbm(seed, parameters):
    booster, x = train_booster(seed, **parameters)
    trees = BoostedTrees.from_text(booster.model_to_string())
    trees.validate_fields()
    expected = booster.predict(x, raw_score=True, num_threads=1).reshape(len(x), -1)
    np.testing.assert_allclose(trees.compute_scores(x), expected, atol=1e-12)
    np.testing.assert_allclose(trees.compute_scores(x[:50]), expected[:50], atol=1e-12)


@pytest.mark.parametrize("leaf_count", [2, 8, 9, 16, 33, 64, 65])
def test_leaf_masks_of_each_width_match_lightgbm(leaf_count):
    booster, x = train_booster(1, num_leaves=leaf_count, min_data=2)
    trees = BoostedTrees.from_text(booster.model_to_string())
    masks = LeafMasks.from_trees(trees.roots, trees.children, trees.leaves)
    assert (masks is None) == (leaf_count > 64)
    expected = booster.predict(x, num_threads=1)
    np.testing.assert_allclose(trees.compute_scores(x)[:, 0], expected, atol=1e-12)


def test_corrupt_trees_are_rejected():
    trees = BoostedTrees.from_text(train_booster(0)[0].model_to_string())
    for changes, message in (
        ({"children": trees.children * 10**4}, "out of bounds"),
        ({"children": np.zeros_like(trees.children)}, "does not end"),
        ({"left_codes": trees.left_codes[1:]}, "sets"),
        ({"output_count": 2}, "whole rounds"),
    ):
        with pytest.raises(ValueError, match=message):
            replace(trees, **changes).validate_fields()


def test_categories_of_different_sizes_match_lightgbm():
    rng, level_counts = np.random.default_rng(0), [200, 5, 40]
    x = rng.integers(level_counts, size=(3000, 3)).astype(float)
    dataset = lightgbm.Dataset(x, np.sin(x).sum(1), categorical_feature=[0, 1, 2])
    booster = lightgbm.train(
        {"verbosity": -1, "num_threads": 1, "min_data_per_group": 5}, dataset, 9
    )
    trees = BoostedTrees.from_text(booster.model_to_string())
    new = rng.integers(-2, np.add(level_counts, 40), size=(500, 3)).astype(float)
    for rows in (new, new[:200]):  # by masks, then by traversal
        expected = booster.predict(rows, num_threads=1)
        np.testing.assert_allclose(trees.compute_scores(rows)[:, 0], expected, atol=1e-12)
