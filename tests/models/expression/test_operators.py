"""The contract of every row of the operator table."""

import numpy as np
import pytest
import sympy

from evorun.models.expression.operators import OPERATORS
from evorun.search.trees.propagation import apply_operator

pytestmark = pytest.mark.parametrize("operator", OPERATORS, ids=lambda operator: operator.name)


def sample_domain(operator):
    return np.linspace(max(operator.domain_min + 0.05, -9), 9, 256)


def test_derivative_matches_finite_differences(operator):
    v = sample_domain(operator)
    differences = (operator.function(v + 1e-6) - operator.function(v - 1e-6)) / 2e-6
    np.testing.assert_allclose(
        operator.derivative(v, operator.function(v)), differences, 1e-6, 1e-8
    )


def test_kernel_matches_numpy(operator):
    v = sample_domain(operator).astype(np.float32)
    out, derivative = np.empty_like(v), np.empty_like(v)
    apply_operator(OPERATORS.index(operator), np.float32(0), v, out, derivative)
    exact = operator.function(v.astype(float))
    np.testing.assert_allclose(out, exact, 3e-6, 3e-6)
    np.testing.assert_allclose(derivative, operator.derivative(v, exact), 1e-5, 1e-5)


def test_export_templates_match_function(operator):
    v = sample_domain(operator)
    np.testing.assert_allclose(
        eval(operator.numpy.format("v"), {"np": np, "v": v}), operator.function(v)
    )
    expression = sympy.sympify(operator.sympy.format("v - 1"))
    assert float(expression.subs("v", 1.7)) == pytest.approx(operator.function(np.array(0.7)))


def test_range_is_tight_and_parity_is_correct(operator):
    for low, high in np.sort(np.random.default_rng(0).choice(sample_domain(operator), (30, 2))):
        outputs = operator.function(np.linspace(low, high, 4001))
        assert operator.compute_range(low, high) == pytest.approx(
            (outputs.min(), outputs.max()), abs=1e-4
        )
    if operator.parity:
        v = sample_domain(operator)
        np.testing.assert_allclose(operator.function(-v), operator.parity * operator.function(v))
