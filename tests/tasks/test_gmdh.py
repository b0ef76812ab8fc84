from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import read_scores, run_spec
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures

from evorun.tasks import gmdh
from evorun.tasks.gmdh import GMDH

PAPER = {"kind": "tree", "preset": "paper", "population": 10, "generations": 1}


def fit_gmdh(x, y):
    return GMDH.fit(x, y, np.ones(len(y)))


def predict_with_sklearn(x, y, weight, new):
    """Return the predictions and depth of textbook GMDH, without scaling, screening or clipping."""

    def fit_quadratic(inputs, row_indices):
        model = make_pipeline(PolynomialFeatures(2), LinearRegression())
        return model.fit(
            inputs[row_indices], y[row_indices], linearregression__sample_weight=weight[row_indices]
        )

    fit, validation = np.split(np.arange(len(y)), [2 * len(y) // 3])
    selecting, final = x, np.vstack([x, new])
    best_error, depth = np.inf, 0
    while True:
        pairs = [list(pair) for pair in combinations(range(selecting.shape[1]), 2)]
        outputs = [fit_quadratic(selecting[:, p], fit).predict(selecting[:, p]) for p in pairs]
        errors = [
            np.average((output - y)[validation] ** 2, weights=weight[validation])
            for output in outputs
        ]
        if min(errors) >= 0.99 * best_error:
            return final[len(y) :, 0], depth
        best = np.argsort(errors)[:8]
        best_error, depth = min(errors), depth + 1
        selecting = np.column_stack([outputs[index] for index in best])
        inputs = [final[:, pairs[index]] for index in best]
        final = np.column_stack([fit_quadratic(u, np.arange(len(y))).predict(u) for u in inputs])


@pytest.mark.parametrize("seed", range(3))
def test_matches_textbook_algorithm(seed):
    rng = np.random.default_rng(seed)
    x, new = rng.uniform(-2, 2, (150, 4)), rng.uniform(-1, 1, (20, 4))
    y = x[:, 0] * x[:, 1] + 2 * np.sin(x[:, 2]) + x[:, 3] + rng.normal(0, 0.3, 150)
    weight = rng.uniform(0.5, 2, 150)
    expected, depth = predict_with_sklearn(x, y, weight, new)
    model = GMDH.fit(x, y, weight)
    assert len(model.layers) == depth > 1
    np.testing.assert_allclose(model.predict(new)[:, 0], expected, atol=1e-6)


def test_wide_table_needs_few_fits(monkeypatch):
    fits, solve = [], np.linalg.lstsq
    monkeypatch.setattr(np.linalg, "lstsq", lambda a, b: fits.append(a.shape) or solve(a, b))
    x = np.random.default_rng(0).random((300, 500))
    y = 3 * x[:, 400] * x[:, 77] - x[:, 77] ** 2 + 2 * x[:, 77] + 5
    np.testing.assert_allclose(
        fit_gmdh(x[:250], y[:250]).predict(x[250:])[:, 0], y[250:], atol=1e-8
    )
    assert len(fits) < 500 + 1000


@pytest.mark.parametrize("shape", [(6, 1), (6, 5), (40, 2), (40, 9)])
def test_predictions_are_clipped(shape):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=shape), rng.normal(size=shape[0])
    x[:, 1:2] = 7
    predictions = fit_gmdh(x, y).predict(rng.normal(0, 1e200, (50, shape[1])))
    margin = 1.001 * gmdh.CLIP_MARGIN * np.ptp(y)
    assert ((predictions >= y.min() - margin) & (predictions <= y.max() + margin)).all()


def create_henon_series(row_count=200):
    """A chaotic series that is a quadratic of its last two values."""
    y = [0.1, 0.3]
    while len(y) < row_count:
        y.append(1 - 1.4 * y[-1] ** 2 + 0.3 * y[-2])
    return pd.DataFrame({"y": y})


def test_paper_tree_on_series_has_gmdh_baseline():
    result = run_spec(create_henon_series(), data={"lags": 4}, engine=PAPER)
    assert read_scores().rmse["gmdh"] < 1e-9 and read_scores().rmse["linear"] > 0.5
    assert "gmdh" in result.out and "gmdh" in Path("run/report.html").read_text().lower()


def test_categorical_series_has_no_gmdh_baseline():
    run_spec(pd.DataFrame({"y": ["Sun", "Cloud", "Rain"] * 40}), data={"lags": 2}, engine=PAPER)
    assert list(read_scores().index) == ["tree", "majority", "persistence", "linear"]
