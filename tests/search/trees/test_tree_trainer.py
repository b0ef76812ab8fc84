"""End-to-end behavior of the tree engine under preset `auto`."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import make_regression_frame

from evorun import NeuralTreeRegressor
from evorun.data.schema.column_formats import ColumnFormat
from evorun.data.schema.feature_schema import Schema
from evorun.data.splits import Splitter
from evorun.errors import InputError
from evorun.losses import SquaredError
from evorun.metrics import TargetData
from evorun.models.trainer_protocol import Dataset
from evorun.runtime.search_context import SearchContext
from evorun.search.trees.tree_settings import TreeSettings
from evorun.search.trees.tree_trainer import TreeTrainer

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def sample_uniform(row_count=300, seed=0, **ranges):
    rng = np.random.default_rng(seed)
    return pd.DataFrame({name: rng.uniform(*bounds, row_count) for name, bounds in ranges.items()})


def fit_regressor(x, y, generations=10, seed=0, **arguments):
    model = NeuralTreeRegressor(random_state=seed, n_jobs=1, generations=generations, **arguments)
    return model.fit(x, np.asarray(y))


def make_dataset(x, y, loss):
    formats = dict.fromkeys(x, ColumnFormat("number"))
    splitter = Splitter(np.zeros(len(x), int))
    return Dataset(x, formats, TargetData(np.asarray(y, float), loss), splitter, "rmse")


@pytest.mark.parametrize(
    ("law", "ranges"),
    [
        ("m * a", {"m": (1, 5), "a": (-9, 9)}),
        ("1.84 * b * H^1.5", {"b": (1, 5), "H": (0.1, 1)}),
        ("3.1 * L^0.73 * K^0.27", {"L": (1, 9), "K": (1, 9)}),
        ("2.5e-07 * M / r^2", {"M": (1e28, 9e29), "r": (1e-30, 9e-30)}),
        ("sqrt(-q) / r", {"q": (-9, -1), "r": (1, 5)}),
        ("F * d * cos(a)", {"F": (1, 5), "d": (1, 5), "a": (1, 3)}),
        ("A * exp(-k * t)", {"A": (1, 5), "k": (0.1, 1), "t": (0.1, 3)}),
    ],
)
def test_law_is_recovered_exactly_and_extrapolates(law, ranges):
    def evaluate_law(x):
        return eval(
            law.replace("^", "**"), {"exp": np.exp, "sqrt": np.sqrt, "cos": np.cos}, dict(x.items())
        )

    x = sample_uniform(**ranges, unused=(1, 5))
    model = fit_regressor(x, evaluate_law(x), 25 if "cos" in law else 3)
    assert model.formula() == f"y = {law}"
    far = x.assign(**{name: x[name] * 4 for name in list(ranges)[1:]})
    np.testing.assert_allclose(model.predict(far), evaluate_law(far), 1e-12)


@pytest.mark.parametrize("seed", range(4))
def test_product_of_skewed_columns_beats_linear_model(seed):
    rng = np.random.default_rng(seed)
    x = pd.DataFrame({"units": rng.lognormal(2, 1.2, 300), "price": rng.lognormal(3, 1.2, 300)})
    assert fit_regressor(x, x.units * x.price, 2, seed).formula() == "y = units * price"


def test_law_is_recovered_under_multiplicative_noise():
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"a": rng.lognormal(0, 1.5, 400), "b": rng.lognormal(0, 1, 400)})
    model = fit_regressor(x, 3 * x.a / x.b * rng.normal(1, 0.05, 400), 12)
    wide = pd.DataFrame({"a": [1e-3, 1e4], "b": [10, 0.1]})
    np.testing.assert_allclose(model.predict(wide), 3 * wide.a / wide.b, 0.02)


def test_small_term_is_recovered_in_wide_range_target():
    x = 10 ** sample_uniform(120, a=(-4, 4))
    np.testing.assert_allclose(
        fit_regressor(x, x.a**2 + 3 * x.a, 20).predict(x), x.a**2 + 3 * x.a, 1e-6
    )


def test_exact_zeros_and_constant_target():
    x = sample_uniform(120, a=(-3, 3)).clip(0)
    assert fit_regressor(x, np.sqrt(x.a), 6).formula() == "y = sqrt(a)"
    assert fit_regressor(x, np.full(120, 7.5), 2).formula() == "y = 7.5"


def test_pure_noise_gives_short_formula():
    x = sample_uniform(100, a=(1, 2), b=(1, 2), c=(-1, 1))
    assert len(fit_regressor(x, np.random.default_rng(1).normal(size=100), 15).formula()) < 50


def test_pole_between_training_rows_is_kept_only_for_a_law():
    x = pd.DataFrame({"a": np.r_[np.linspace(1, 1.9, 100), np.linspace(2.1, 3, 100)]})
    assert fit_regressor(x, 1 / (x.a - 2), 3).formula() == "y = 1 / (a - 2)"
    model = fit_regressor(x, 1 / (x.a - 2) + np.random.default_rng(0).normal(0, 2, 200), 8)
    assert np.abs(model.predict(pd.DataFrame({"a": np.linspace(1, 3, 20_001)}))).max() < 1e3


def test_operators_limit_the_formula():
    x = sample_uniform(a=(1, 5), b=(1, 5))
    y = np.sqrt(x.a) / x.b + np.sin(x.a)
    text = fit_regressor(x, y, 8, options={"operators": ["mul", "tanh"]}).formula()
    assert not any(
        token in text for token in ("/", "sqrt", "sin", "cos", "exp", "log", "^0.", "^1.")
    )
    assert fit_regressor(x, x.a / x.b, 2, options={"operators": ["div"]}).formula() == "y = a / b"
    with pytest.raises(InputError, match="sqrt"):  # the suggested name
        fit_regressor(x, y, options={"operators": ["sqr"]})


def test_squashes_is_rejected_under_auto():
    x = sample_uniform(40, a=(1, 5))
    with pytest.raises(InputError) as excinfo:
        fit_regressor(x, x.a, options={"squashes": ["tanh"]})
    assert excinfo.value.code == "unused_key"


def test_lineage_uses_documented_operator_labels():
    x = sample_uniform(100, a=(1, 5), b=(1, 5))
    y = np.sin(x.a) + np.random.default_rng(1).normal(0, 0.3, 100)
    labels = {label.removeprefix("leap: ") for label in fit_regressor(x, y).lineage_.operators}
    manual = (Path(__file__).parents[3] / "docs/research.md").read_text()
    first_cells = re.findall(r"(?m)^\| (.*?) \|", manual.replace("`", ""))
    assert {"bend", "grow"} <= labels <= set(", ".join(first_cells).split(", "))


def test_mae_fits_the_median():
    x, rng = sample_uniform(600, a=(0, 10)), np.random.default_rng(1)
    y = x.a + 30 * (rng.random(600) < 0.1)
    errors = {
        m: np.abs(fit_regressor(x, y, 4, metric=m).predict(x) - x.a).mean() for m in ("mae", "rmse")
    }
    assert errors["mae"] < 0.5 < 2 < errors["rmse"]


def test_custom_loss_with_link_needs_no_kernel():
    class PoissonLoss(SquaredError):
        def compute_scaling(self, y, weights):
            return 0.0, 1.0

        def apply_inverse_link(self, raw):
            return np.exp(raw)

        def compute_loss(self, raw, y):
            return (np.exp(raw) - y - y * (raw - np.log(np.maximum(y, 1e-9))))[:, 0]

        def compute_gradient(self, raw, y):
            return np.exp(raw) - y

        def compute_hessian(self, raw, y):
            return np.exp(raw) + 1e-9

    x = sample_uniform(800, a=(-1, 1), b=(-1, 1))
    rate = np.exp(1 + 1.5 * x.a)
    task = make_dataset(x, np.random.default_rng(1).poisson(rate), PoissonLoss())
    schema = Schema.from_frame(x, task.formats)
    trained = TreeTrainer(task, schema, TreeSettings(generations=3), 0).train(SearchContext())
    np.testing.assert_allclose(trained.predictor.predict(x.to_numpy())[:, 0], rate, 0.15)


def test_refit_keeps_exponents_and_updates_front():
    x = sample_uniform(600, b=(1, 5), H=(0.1, 1))
    y = 2 * x.b * x.H**1.5 + np.random.default_rng(1).normal(0, 0.01, 600)
    first = make_dataset(x[:200], y[:200], SquaredError())
    trainer = TreeTrainer(
        first, Schema.from_frame(x[:200], first.formats), TreeSettings(generations=4), 0
    )
    trained = trainer.train(SearchContext())
    full = replace(make_dataset(x, 1.5 * y, SquaredError()), frame=x[["H", "b"]])
    schema = Schema.from_frame(full.frame, full.formats)
    refitted, _ = trainer.refit(trained, full, schema, SearchContext())
    (term,) = refitted.roots[0].children
    assert [factor.weight for factor in term.children] == [1, 1.5]
    for tree in refitted.fronts[0]:
        output = refitted.with_front_trees([tree]).predict(schema.encode(full.frame))
        assert output.mean() == pytest.approx(1.5 * y.mean(), rel=0.1)


def test_divergent_tree_is_clipped_and_interval_widens():
    x, rng = sample_uniform(300, a=(0, 1), b=(0, 1)), np.random.default_rng(1)
    y = np.exp(9 * x.a - 8) + rng.normal(0, 0.5, 300)
    model = fit_regressor(x, y, 12)
    assert model.formula().startswith("y = clip(")
    rows = pd.DataFrame({"a": [0.5, 3.0], "b": 0.5})
    inner_width, outer_width = np.diff(model.predict_interval(rows))[:, 0]
    assert model.predict(rows)[1] < 2 * y.max() and outer_width > 3 * inner_width


def test_multi_output_fits_one_tree_per_output():
    frame = make_regression_frame(400)
    x, y = frame[["a", "b", "c"]], np.column_stack([frame.a * frame.b, 5 - frame.c])
    np.testing.assert_allclose(fit_regressor(x, y, 5, max_nodes=12).predict(x), y, atol=1e-9)
