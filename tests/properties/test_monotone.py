"""`data.monotone` holds for every row and any value, on data that contradicts it."""

import numpy as np
import pandas as pd
import pytest
from conftest import expect_error, predict_frame, read_metadata, run_spec
from scipy.optimize import lsq_linear
from sklearn.linear_model import Ridge

from evorun import EDGEClassifier, EDGERegressor, NeuralTreeClassifier, NeuralTreeRegressor, load
from evorun.learners.linear import solve_ridge
from evorun.learners.registry import FAMILIES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

MONOTONE = {"up": "increasing", "down": "decreasing"}
MAGNITUDES = np.append(np.linspace(0, 4, 17), [6, 30, 998, 999, 1000, 1e4, 1e9, 1e18, 1e30])
GRID = np.unique([-MAGNITUDES, MAGNITUDES])
ROW_COUNT = 300
BOOSTING = {"model": "gradient_boosting", "settings": {"n_estimators": 15, "min_samples_leaf": 3}}
FAST_SETTINGS = {
    "gradient_boosting": {"n_estimators": 15, "min_samples_leaf": 3, "prepare": "pairs"},
    "random_forest": {"n_estimators": 5},
    "extra_trees": {"n_estimators": 5, "screen": 4},
    "mlp": {"width": 16, "epochs": 5, "prepare": "rank"},
    "linear": {"prepare": "steps", "learns_from": [BOOSTING]},
    "sparse_linear": {"ramps": True},
}


def generate_rows(seed=0):
    """Return features with outliers, blanks and copies, and a target that is not monotone."""
    rng = np.random.default_rng(seed)
    x = pd.DataFrame(rng.normal(size=(ROW_COUNT, 4)), columns=["up", "down", "a", "b"])
    x["shop"] = [f"s{code}" for code in rng.integers(45, size=ROW_COUNT)]
    y = x.up + 1.5 * np.sin(3 * x.up) - np.abs(x.down + 1) + x.a * x.up + x.b
    y += rng.normal(0, 0.2, ROW_COUNT)
    x.loc[:4, "up"], y[:5] = 999.0, y.min()
    x.loc[5:9, "down"], y[5:10] = -999.0, y.min()
    x.loc[10:19, "up"] = x.loc[15:29, "a"] = np.nan
    return pd.concat([x, x[:60]], ignore_index=True), np.append(y, y[:60])


def assert_monotone(predict, x):
    """Sweep each constrained column over `GRID`, in training rows and in extreme ones."""
    rng = np.random.default_rng(1)
    extreme = x[:20].assign(**{name: rng.choice(GRID, 20) for name in ("up", "down", "a", "b")})
    rows = pd.concat([x[:30], extreme, x[30:33].assign(shop="unknown")], ignore_index=True)
    for name, sign in (("up", 1), ("down", -1)):
        swept = rows.loc[rows.index.repeat(len(GRID))].assign(**{name: np.tile(GRID, len(rows))})
        output = np.asarray(predict(swept), float).reshape(len(rows), len(GRID))
        tolerance = 1e-9 * (1 + np.abs(output[:, 1:]))
        assert (sign * np.diff(output) >= -tolerance).all(), name
        assert np.ptp(output, axis=1).max() > 0, f"{name} is unused"


def build_graph_options():
    """Return a fixed graph of every monotone family, so that none can be pruned away."""
    names = [name for name, family in FAMILIES.items() if family.supports_monotone]
    nodes = {name: {"model": name, "settings": FAST_SETTINGS.get(name, {})} for name in names}
    edges = [[name, names[0]] for name in names[1:]]
    return {"graph": {"nodes": nodes, "edges": edges}, "folds": 2}


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["mae", "poisson"])
def test_regression_graph_of_all_families_is_monotone(metric):
    x, y = generate_rows()
    estimator = EDGERegressor(metric=metric, monotone=MONOTONE, options=build_graph_options())
    estimator.set_params(n_jobs=1, random_state=0).fit(x, y - y.min())
    assert_monotone(estimator.predict, x)


def test_positive_class_and_decision_are_monotone():
    x, y = generate_rows()
    positive = "high"  # the first class, and the more frequent one
    labels = np.where(y > np.quantile(y, 0.3), positive, "low")
    estimator = EDGEClassifier(monotone=MONOTONE, positive=positive, options=build_graph_options())
    estimator.set_params(metric="f1", n_jobs=1, random_state=0).fit(x, labels)
    column = estimator.classes_.tolist().index(positive)
    assert_monotone(lambda rows: estimator.predict_proba(rows)[:, column], x)
    assert_monotone(lambda rows: estimator.predict(rows) == positive, x)
    assert estimator.model_.monotone == MONOTONE


@pytest.mark.slow
def test_default_search_is_monotone_after_refit_and_reload():
    x, y = generate_rows(seed=1)
    engine = {"kind": "edge", "pool_size": 6, "folds": 2, "generations": 3}
    result = run_spec(x.assign(y=y), data={"monotone": MONOTONE}, engine=engine)
    assert "999" in result.err + result.out
    assert not read_metadata()["failures"]
    assert load("run").monotone == MONOTONE
    assert_monotone(lambda rows: predict_frame(rows)[0].prediction, x)


@pytest.mark.parametrize("has_classes", [False, True])
def test_every_formula_on_the_front_is_monotone(has_classes):
    x, y = generate_rows()
    x = x.replace([999, -999], np.nan)
    estimator = NeuralTreeClassifier() if has_classes else NeuralTreeRegressor()
    estimator.set_params(monotone=MONOTONE, generations=8, n_jobs=1, random_state=0)
    model = estimator.fit(x, y > np.quantile(y, 0.3) if has_classes else y).model_
    predict = model.predict_proba if has_classes else model.predict
    assert_monotone(lambda rows: predict(rows).reshape(len(rows), -1)[:, -1], x)
    tree = model.get_tree()
    swept = np.repeat(np.random.default_rng(0).choice(GRID, (40, 5)), len(GRID), 0)
    swept[:, 3], swept[:, 4] = 0, np.tile(GRID, 40)  # the sorted columns end in `shop` and `up`
    for alternative in tree.fronts[0]:
        output = tree.with_front_trees([alternative]).predict(swept)[:, -1].reshape(40, -1)
        assert (np.diff(output) >= -1e-9 * (1 + np.abs(output[:, 1:]))).all()


@pytest.mark.parametrize("template", [None, "a * x / (b + x)"])
def test_small_sample_law_is_clipped_at_its_pole(template):
    x = pd.DataFrame({"x": np.geomspace(0.02, 1.1, 16)})
    y = 200 * x.x / (0.06 + x.x) + np.random.default_rng(0).normal(0, 2, 16)
    estimator = NeuralTreeRegressor(generations=2, n_jobs=1, options={"template": template})
    estimator.set_params(monotone={"x": "increasing"}, random_state=0).fit(x, y)
    assert estimator.score(x, y) > 0.98
    assert (np.diff(estimator.predict(pd.DataFrame({"x": GRID}))) >= 0).all()
    assert any("clipped" in note for note in estimator.model_.get_legend())


def test_template_with_the_opposite_direction_is_rejected():
    x = pd.DataFrame({"x": np.arange(12.0)})
    estimator = NeuralTreeRegressor(generations=1, n_jobs=1, options={"template": "a * x + b"})
    with expect_error("monotone_formula"):
        estimator.set_params(monotone={"x": "decreasing"}).fit(x, x.x + np.sin(x.x))


def test_sign_constrained_ridge_matches_scipy():
    rng = np.random.default_rng(0)
    x, y, signs = rng.normal(size=(50, 8)), rng.normal(size=(50, 1)), np.tile([1, 0, -1, 1], 2)
    x, y = x - x.mean(0), y - y.mean()
    bounds = np.where(signs > 0, 0, -np.inf), np.where(signs < 0, 0, np.inf)
    expected = lsq_linear(np.vstack([x, np.eye(8)]), np.append(y, [0] * 8), bounds, "bvls").x
    np.testing.assert_allclose(solve_ridge(x, y, None, 1.0, signs)[0][:, 0], expected, atol=1e-9)


@pytest.mark.parametrize(
    ("arguments", "code", "name"),
    [
        ({"monotone": {"shop": "increasing"}}, "monotone_column_kind", "shop"),
        ({"monotone": {"upp": "increasing"}}, "unknown_column", "upp"),
        ({"columns": {"up": "ignore"}}, "conflicting_roles", "up"),
        ({"reservoir": ["linear", "knn"]}, "monotone_model", "knn"),
        ({"reservoir": [Ridge()]}, "monotone_model", "Ridge"),
        ({"reservoir": [{"model": "mlp", "space": {"prepare": ["pca"]}}]}, "monotone_model", "pca"),
        ({"options": {"require": ["svm"]}}, "monotone_model", "svm"),
    ],
)
def test_unconstrainable_column_or_model_is_rejected(arguments, code, name):
    with expect_error(code, name):
        EDGERegressor(**{"monotone": MONOTONE, "n_jobs": 1} | arguments).fit(*generate_rows())


@pytest.mark.parametrize(
    ("labels", "code"), [("abc", "monotone_multiclass"), ("ab", "monotone_without_positive")]
)
def test_target_without_a_direction_is_rejected(labels, code):
    x, y = generate_rows()
    with expect_error(code):
        EDGEClassifier(monotone=MONOTONE, n_jobs=1).fit(x, np.resize(list(labels), len(y)))


def test_forecast_is_rejected():
    frame = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=80), "y": np.arange(80) % 7})
    data = {"time": "day", "steps": 2, "monotone": {"up": "increasing"}}
    assert run_spec(frame.assign(up=frame.y**2), data=data, status=2).code == "unused_key"
