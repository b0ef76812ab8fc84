"""Parsing and fitting of `engine.template`, against SciPy's fits from good starting values."""

import numpy as np
import pytest
from scipy.optimize import curve_fit

from evorun.models.expression.expression_tree import evaluate_tree, from_genome, make_leaf
from evorun.search.trees.curve_fitting import Sample
from evorun.search.trees.template_fitting import TemplateCurve, fit_template
from evorun.search.trees.templates import parse_template

X = np.linspace(0.5, 4, 30)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("y = -x^2 + 3**x", -(X**2) + 3**X),
        ('lambda * "x" / (1e-1 + x)', 3 * X / (0.1 + X)),
        ("x^x - log10(x) + tan(x / 9)", X**X - np.log10(X) + np.tan(X / 9)),
        ("max(x, 2) * abs(x − 3) + arctan(x)", np.maximum(X, 2) * abs(X - 3) + np.arctan(X)),
        ("sqrt((x - 2)^2) + cosh(x)", abs(X - 2) + np.cosh(X)),
    ],
)
def test_template_and_its_trees_match_numpy(text, expected):
    template = parse_template(text)
    np.testing.assert_allclose(template.evaluate({"x": X, "lambda": 3.0}), expected)
    tree = template.build_tree({"x": make_leaf(0), "lambda": 3.0})
    np.testing.assert_allclose(evaluate_tree(tree, {0: X}, len(X)), expected)
    curve, sample = TemplateCurve(template, {"x": 0}, {"lambda": 3.0}), Sample({0: X}, X, X)
    simplified = from_genome(curve.build_simplified_genome(np.empty(0), sample))
    np.testing.assert_allclose(evaluate_tree(simplified, {0: X}, len(X)), expected)


@pytest.mark.parametrize(
    "text",
    ["", "a x", "a * (x", "x.real", "open(x)", "x[0]", "a if x else b", "exp(a, x)", "x // a"]
    + ["-" * 900 + "x", "x+" * 600 + "x", "cosh(" * 30 + "x" + ")" * 30],
    ids=lambda text: text[:14],
)
def test_invalid_template_is_rejected(text):
    with pytest.raises(ValueError):  # noqa: PT011
        parse_template(text)


@pytest.mark.parametrize(
    ("text", "function", "true_values"),
    [
        ("a * exp(b / (x + c))", lambda x, a, b, c: a * np.exp(b / (x + c)), [2e-3, 9e3, 700]),
        (
            "a * exp(-b * x) + c * exp(-d * x)",
            lambda x, a, b, c, d: a * np.exp(-b * x) + c * np.exp(-d * x),
            [5, 0.002, 9, 0.03],
        ),
        (
            "a * exp(-(x - m)^2 / s^2)",
            lambda x, a, m, s: a * np.exp(-((x - m) ** 2) / s**2),
            [1e-6, 310, 25],
        ),
    ],
)
def test_template_needs_no_starting_values(text, function, true_values):
    rng, x = np.random.default_rng(0), np.linspace(0, 500, 40)
    y = function(x, *true_values)
    y += 0.003 * y.std() * rng.normal(size=len(x))
    values, covariance = curve_fit(function, x, y, true_values, xtol=1e-13, ftol=1e-13)
    curve = TemplateCurve(parse_template(text), {"x": 0}, {})
    fit = fit_template(curve, Sample({0: x}, y, np.ones(len(x))), rng)
    np.testing.assert_allclose(fit.values, values, 1e-4)
    np.testing.assert_allclose(fit.covariance[1], np.sqrt(np.diag(covariance)), 1e-2)


def test_redundant_constants_have_no_standard_error():
    curve = TemplateCurve(parse_template("a * b * x + c"), {"x": 0}, {})
    rng = np.random.default_rng(0)
    fit = fit_template(curve, Sample({0: X}, 2 * X + rng.normal(size=30), np.ones(30)), rng)
    assert [error is None for error in fit.covariance[1]] == [True, True, False]


def test_negative_base_with_a_variable_exponent_is_outside_the_domain():
    output = parse_template("(1 - b)^x").evaluate({"b": 1.5, "x": np.arange(1.0, 4)})
    assert np.isnan(output).all()
