"""Formulas from small samples: selection, noise models, standard errors, intervals and units."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.optimize import curve_fit

import evorun
from evorun import NeuralTreeRegressor
from evorun.errors import DataNotice, InputError
from evorun.models.expression.algebra import get_display_pivot, simplify_tree
from evorun.models.expression.expression_tree import make_leaf
from evorun.search.trees.form_prior import compute_shape_cost
from evorun.search.trees.templates import parse_template

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
# Michaelis-Menten kinetics of treated cells: Treloar (1974), as in R's `Puromycin`.
PUROMYCIN = pd.DataFrame({"conc": np.repeat([0.02, 0.06, 0.11, 0.22, 0.56, 1.1], 2)})
RATE = pd.Series([76, 47, 97, 107, 123, 139, 159, 152, 191, 201, 207, 200.0], name="rate")


def fit_regressor(x, y, seed=0, sample_weight=None, **arguments):
    model = NeuralTreeRegressor(random_state=seed, n_jobs=1, **{"generations": 1} | arguments)
    return model.fit(pd.DataFrame(x), y, sample_weight)


@pytest.fixture(scope="module")
def kinetics():
    return fit_regressor(PUROMYCIN, RATE, generations=4, units={"conc": "mM", "rate": "mM/min"})


def test_saturation_law_has_least_squares_constants_and_units(kinetics):
    values, covariance = curve_fit(lambda x, a, b: a * x / (b + x), PUROMYCIN.conc, RATE)
    parameters = kinetics.get_parameters()
    assert kinetics.formula() == "rate = 212.7 * conc / (conc + 0.0641)"
    assert parameters.attrs["formula"] == "rate = c1 * conc / (conc + c2)"
    np.testing.assert_allclose(parameters.value, values, 1e-3)
    np.testing.assert_allclose(parameters.standard_error, np.sqrt(np.diag(covariance)), 1e-3)
    assert parameters.unit.tolist() == ["mM / min", "mM"]


def test_saved_model_keeps_parameters_and_intervals(kinetics, tmp_path):
    kinetics.save(tmp_path / "model")
    loaded = evorun.load(tmp_path / "model")
    pd.testing.assert_frame_equal(loaded.get_parameters(), kinetics.get_parameters())
    np.testing.assert_array_equal(
        loaded.predict_interval(PUROMYCIN), kinetics.predict_interval(PUROMYCIN)
    )


def test_front_has_distinct_forms(kinetics):
    tree, x = kinetics.model_.get_tree(), PUROMYCIN.to_numpy()
    outputs = np.array(
        [tree.with_front_trees([entry]).predict(x)[:, 0] for entry in tree.fronts[0]]
    )
    distances = np.abs(outputs[:, None] - outputs).max(2) + np.eye(len(outputs))
    assert len(outputs) >= 4 and distances.min() > 0.1


def test_line_has_textbook_prediction_interval():
    x = np.arange(8.0)
    y = 3 * x - 10 + np.random.default_rng(0).normal(size=8)
    new, line = np.array([3.5, 30.0]), stats.linregress(x, y)
    deviation = np.sqrt(np.sum((y - line.slope * x - line.intercept) ** 2) / 6)
    leverage = 1 / 8 + (new - x.mean()) ** 2 / (8 * x.var())
    expected = 2 * stats.t.ppf(0.95, 6) * deviation * np.sqrt(1 + leverage)
    bounds = fit_regressor({"x": x}, y).predict_interval(pd.DataFrame({"x": new}))
    np.testing.assert_allclose(np.diff(bounds)[:, 0], expected, 1e-6)


def test_interval_reaches_the_rival_forms_beyond_the_rows(kinetics):
    far, tree = pd.DataFrame({"conc": [20.0]}), kinetics.model_.get_tree()
    slope, intercept = np.polyfit(np.log(PUROMYCIN.conc), RATE, 1)  # which fits about as well
    assert kinetics.predict(far)[0] < 220 < slope * np.log(20) + intercept
    assert slope * np.log(20) + intercept < kinetics.predict_interval(far)[0, 1]
    alone = replace(kinetics.model_, predictor=replace(tree, fronts=[]))
    widths = [np.diff(model.predict_interval(PUROMYCIN)) for model in (kinetics, alone)]
    np.testing.assert_allclose(*widths, 0.15)


@pytest.mark.parametrize(
    ("text", "is_partial"),
    [
        ("3 * exp(-((x - 5) / 2)^2)", False),
        ("3 * exp(-((x - 10.5) / 4)^2)", True),
        ("3 / (1 + ((x - 5) / 2)^2)", False),
        ("3 / (1 + ((x - 0.5) / 4)^2)", True),
        ("3 * cos(0.1 * x)", False),
        ("3 * cos(0.2 * x^2)", False),
        ("3 * cos(0.02 * x^2)", True),
    ],
)
def test_partly_observed_peak_or_wave_has_a_cost(text, is_partial):
    tree = simplify_tree(parse_template(text).build_tree({"x": make_leaf(0)}), get_display_pivot)
    assert (compute_shape_cost(tree, {0: np.arange(11.0)}, 11) > 0) == is_partial


def test_proportional_noise_is_fitted_on_logarithmic_axes():
    x = np.geomspace(0.01, 5000, 30)
    y = 8 * x**0.7 * np.random.default_rng(0).lognormal(0, 0.4, 30)
    exponent = fit_regressor({"x": x}, y).get_parameters().loc["c2"]
    line = stats.linregress(np.log(x), np.log(y))
    np.testing.assert_allclose(exponent, [line.slope, line.stderr], 1e-3)


@pytest.mark.parametrize("row_count", [15, 400])
def test_sigma_spans_decades_and_gives_chi_squared(row_count):
    t = np.linspace(0.1, 14, row_count)
    truth = 806 * np.exp(-0.7 * t)
    y = truth * (1 + 0.03 * np.random.default_rng(0).normal(size=row_count))
    model = fit_regressor({"t": t, "error": 0.03 * truth}, y, sigma="error")
    predicted = model.predict(pd.DataFrame({"t": t}))
    np.testing.assert_allclose(predicted, truth, 0.03)
    expected = np.sum(((y - predicted) / (0.03 * truth)) ** 2) / (row_count - 2)
    assert model.get_parameters().attrs["reduced_chi_squared"] == pytest.approx(expected, 0.03)


def test_damped_wave_of_many_cycles_is_found():
    t = np.linspace(0, 10, 150)
    y = 2 * np.exp(-0.2 * t) * np.cos(8.8 * t + 0.5) + np.random.default_rng(0).normal(0, 0.05, 150)
    values = fit_regressor({"t": t}, y).get_parameters().value
    np.testing.assert_allclose(values[:3], [2, 0.2, 8.8], 0.05)
    assert len(values) == 4


def test_steep_curve_is_fitted_despite_large_exponent():
    kelvin = np.linspace(290, 380, 12)
    truth = 4e6 * np.exp(-5200 / kelvin)
    y = truth + np.random.default_rng(0).normal(0, 0.04, 12)
    model = fit_regressor({"kelvin": kelvin}, y)
    np.testing.assert_allclose(model.predict(pd.DataFrame({"kelvin": kelvin})), truth, atol=0.1)


def test_per_group_matches_indicator_regression():
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"tree": np.repeat([1, 2, 3], 5), "age": rng.uniform(1, 9, 15)})
    y = 4 * x.tree * x.age + 2 + rng.normal(size=15)
    model = fit_regressor(x, y, template="a * age + b", per_group={"tree": ["a"]})
    design = np.column_stack([*((x.tree == k) * x.age for k in (1, 2, 3)), np.ones(15)])
    values, squared_error, *_ = np.linalg.lstsq(design, y)
    errors = np.sqrt(np.diag(np.linalg.inv(design.T @ design)) * squared_error / 11)
    parameters = model.get_parameters()
    assert parameters.index.tolist() == ["a[1]", "a[2]", "a[3]", "b"]
    np.testing.assert_allclose(parameters, np.column_stack([values, errors]), 1e-6)
    new = pd.DataFrame({"tree": [2, 9], "age": 5.0})
    with pytest.warns(DataNotice):
        (known_width,), (unseen_width,) = np.diff(model.predict_interval(new))
    assert unseen_width > 5 * known_width


def test_template_without_a_complete_row_is_rejected():
    values = np.tile([1.0, 2.0, 4.0, 3.0], 2)
    x = {"u": np.where(values < 3, values, np.nan), "v": np.where(values < 3, np.nan, values)}
    with pytest.raises(InputError) as excinfo:
        fit_regressor(x, np.sin(np.arange(8.0)), template="a * u + b * v")
    assert excinfo.value.code == "too_few_rows"


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ({"template": "a * Conc"}, "invalid_template"),
        ({"template": "speed = a * conc"}, "invalid_template"),
        ({"template": "a * log(-conc)"}, "template_not_finite"),
        ({"template": "a * conc", "metric": "mae"}, "not_least_squares"),
        ({"template": "a * conc", "per_group": {"state": ["k"]}}, "invalid_per_group"),
        ({"template": "a * conc", "preset": "paper"}, "unused_key"),
        ({"units": {"conc": "furlongs per"}}, "invalid_unit"),
        ({"units": {"conc": "m**9**9**9"}}, "invalid_unit"),
        ({"units": {"conc": "m**2,**2,**3"}}, "invalid_unit"),
        ({"units": {"conc": "m^1e999"}}, "invalid_unit"),
        ({"units": {"mass": "kg"}}, "missing_column"),
        ({"sigma": "state"}, "invalid_sigma"),
    ],
)
def test_invalid_argument_is_rejected(arguments, code):
    with pytest.raises(InputError) as excinfo:
        fit_regressor(PUROMYCIN.assign(state=[0, 2] * 6), RATE, **arguments)
    assert excinfo.value.code == code


def test_large_sample_has_least_squares_errors():
    rng = np.random.default_rng(0)
    x = pd.DataFrame(rng.normal(size=(1500, 2)), columns=["a", "b"])
    model = fit_regressor(x, 3.3 * x.a - 1.7 * x.b + rng.normal(size=1500))
    np.testing.assert_allclose(model.get_parameters().standard_error, 1500**-0.5, 0.1)
    near, far = np.diff(model.predict_interval(pd.DataFrame({"a": [0, 90], "b": 0})))[:, 0]
    assert far > 2 * near


@pytest.mark.parametrize(
    "law",
    ["sqrt(a**2 + b**2 - 2 * a * b * cos(c))", "a * b / (a - b)", "a * (1 - exp(-b / c))"],
)
def test_clean_law_is_recovered_by_the_seeds(law):
    def evaluate_law(x):
        return eval(law, vars(np).copy(), dict(x.items()))

    rng = np.random.default_rng(0)
    x, new = (pd.DataFrame(rng.uniform(1, top, (300, 3)), columns=list("abc")) for top in (3, 9))
    model = fit_regressor(x, evaluate_law(x), generations=7 if "cos" in law else 2)
    np.testing.assert_allclose(model.predict(new), evaluate_law(new), 1e-5)
