"""The contract of every transform. A new entry of `TRANSFORM_TAGS` needs a case here."""

import json

import numpy as np
import pytest
from scipy.stats import norm

from evorun.learners.linear import LinearModel
from evorun.models import transforms as steps
from evorun.models.pipeline import FeatureStack, Pipeline, Predecessor
from evorun.storage.codec import Decoder, Encoder
from evorun.storage.file_io import dump_arrays, load_arrays

NAN = np.nan
X = np.array([[1.0, 2.0], [-5.0, 0.0], [3.0, 1.0]])
X_MISSING = np.array([[1.0, NAN], [NAN, 0.0], [3.0, 1.0]])
FIRST, SECOND = np.array([0]), np.array([1])
# Every row of this image is (0, 1), so the Sobel gradient is 4, to the right, at all four pixels.
EDGE_IMAGE = np.array([[0.0, 1, 0, 1]])
POOLED_EDGE = np.sqrt(4 * 4) * np.exp(-steps.GRADIENT_BLUR / 16)
# (transform, input, expected output)
CASES = [
    (steps.SelectColumns(SECOND), X, [[2], [0], [1]]),
    (steps.Concatenate([[steps.SelectColumns(SECOND)], []]), X, X[:, [1, 0, 1]]),
    (steps.Cast("float32"), X / 3, np.float32(X / 3)),
    (steps.Impute(np.array([7.0, 8.0])), X_MISSING, [[1, 8], [7, 0], [3, 1]]),
    (steps.FlagMissing(SECOND), X_MISSING, [[1], [0], [0]]),
    (steps.OneHot(np.array([1, 1]), np.array([0, 1])), X_MISSING, [[0, 0], [1, 0], [0, 1]]),
    (steps.Clip(np.array([[0.0, 0.5], [2, 9]])), X, [[1, 2], [0, 0.5], [2, 1]]),
    (steps.Standardize(np.ones(2), np.array([2, np.inf])), X, [[0, 0], [-3, 0], [1, 0]]),
    (steps.CompressTails(), X, [[1, 2], [-4 - np.log(2), 0], [3, 1]]),
    (
        steps.RankNormalize(np.array([[-5.0, 1, 3], [0, 0, 1]])),
        X,
        np.column_stack([norm.ppf([3 / 6, 1 / 6, 5 / 6]), X[:, 1]]),
    ),
    (steps.Ramps(FIRST, np.zeros(1), np.array([2.0]), -1, 3), X_MISSING, [[1], [-1], [3]]),
    (steps.CombinePairs(np.array([[1, 0, 1], [3, 0, 1]])), X, [[-1, 0.5], [-5, NAN], [2, 3]]),
    (steps.Project(np.array([[1.0], [10.0]])), X, [[21], [-5], [13]]),
    (steps.Project(np.array([1.0, 10.0])), X, [[1, 20], [-5, 0], [3, 10]]),
    (
        steps.PoolGradients(2, 2),
        np.vstack([EDGE_IMAGE, 1 - EDGE_IMAGE]),
        POOLED_EDGE * np.eye(2, 8),
    ),
    (steps.UnscaleTarget(1.0, 2.0), X, 1 + 2 * X),
    (steps.UnscaleTarget(0.0, 1.0, 2.0, 0.5), X[:, :1], np.exp([[1], [-5], [2]]) - 0.5),
]
parametrize_case = pytest.mark.parametrize(
    ("step", "x", "expected"), CASES, ids=[type(case[0]).__name__ for case in CASES]
)


def test_every_transform_has_a_case():
    assert {type(case[0]) for case in CASES} == set(steps.TRANSFORM_TAGS.values())


@parametrize_case
def test_output_matches_expected_without_modifying_input(step, x, expected):
    x = x.copy()
    x.flags.writeable = False
    np.testing.assert_allclose(step.transform(x), expected, rtol=1e-12)


@parametrize_case
def test_rows_are_independent(step, x, expected):
    rows = [step.transform(row[None]) for row in x]
    np.testing.assert_allclose(np.concatenate(rows), expected, rtol=1e-12)


@parametrize_case
def test_transform_round_trips_through_codec(step, x, expected):
    encoder = Encoder()
    text = json.dumps(encoder.encode_value(step))
    decoder = Decoder(load_arrays(dump_arrays(encoder.arrays)), [])
    loaded = decoder.decode_value(json.loads(text), steps.Transform)
    np.testing.assert_array_equal(loaded.transform(x), step.transform(x))


def test_selected_rows_are_transformed_in_blocks(monkeypatch):
    monkeypatch.setattr(steps, "TRANSFORM_BLOCK_CELLS", 1)
    x, row_indices = np.arange(600.0).reshape(300, 2), np.arange(299, 0, -2)
    actual = steps.apply_transforms([steps.SelectColumns(SECOND)], x, row_indices)
    np.testing.assert_array_equal(actual, x[row_indices, 1:])


def test_pipeline_adds_residual_offset_before_output_transforms():
    first_column = Pipeline([], LinearModel(np.array([[1.0], [0.0]]), np.zeros(1), 0))
    pipeline = Pipeline(
        [steps.SelectColumns(np.array([1, 2]))],
        LinearModel(np.array([[10.0], [100.0]]), np.zeros(1), 0),
        output_transforms=[steps.UnscaleTarget(1.0, 2.0)],
        stack=FeatureStack(np.arange(2), predecessors=[Predecessor(first_column, "residual")]),
    )
    np.testing.assert_allclose(pipeline.predict(X), 1 + 2 * X @ [[101], [10]])


def test_pipeline_predicts_zero_for_absent_classes():
    pipeline = Pipeline([], LinearModel(np.zeros((2, 1)), np.zeros(1), 2), 3, [0, 2])
    np.testing.assert_allclose(pipeline.predict(X), [[0.5, 0, 0.5]] * 3)
