import numpy as np
import pytest
from random_trees import RANGES, X, predict_tree, sample_tree

from evorun.models.expression.algebra import (
    compute_bounds,
    get_display_pivot,
    get_largest_pivot,
    is_defined,
    simplify_tree,
)
from evorun.models.expression.expression_tree import (
    from_genome,
    make_leaf,
    make_product,
    make_sum,
    to_genome,
    validate_genome,
)
from evorun.models.expression.notation import Notation
from evorun.models.expression.operators import CODES, OPERATORS

A, B, C = map(make_leaf, range(3))
NAMES = dict(enumerate("abc"))


@pytest.mark.parametrize("pivot", [get_largest_pivot, get_display_pivot])
def test_simplification_formatting_and_bounds_agree_with_evaluation(pivot):
    scope = {operator.name: operator.function for operator in OPERATORS} | dict(
        zip("abc", X.T, strict=True)
    )
    for seed in range(60):
        tree = sample_tree(seed)
        simplified, expected = simplify_tree(tree, pivot), predict_tree(tree)
        np.testing.assert_allclose(predict_tree(simplified), expected, 1e-9, 1e-9)
        text = Notation().format_sum(simplified, NAMES).replace("^", "**")
        np.testing.assert_allclose(eval(text, scope | {"sqrt": np.sqrt}), expected, 1e-9, 1e-9)
        low, high = compute_bounds(tree, RANGES)
        assert low - 1e-9 <= expected.min() and expected.max() <= high + 1e-9
        assert from_genome(to_genome(tree)) == tree


@pytest.mark.parametrize(
    ("tree", "text"),
    [
        (make_sum(make_product(A, B, A), make_product(B, make_leaf(0, 2))), "2 * a^2 * b"),
        (make_sum(A, make_leaf(0, -1), bias=3.0), "3"),
        (make_product(A, make_leaf(1, -1), make_leaf(2, -2)), "a / (b * c^2)"),
        (
            make_product(make_leaf(0, 0.5), make_leaf(1, -0.5), make_leaf(2, 2 / 3)),
            "c^(2/3) * sqrt(a / b)",
        ),
        (make_product(A, make_sum(make_leaf(1, 2), bias=-6.0)), "2 * a * (b - 3)"),
        (
            make_product(make_sum(A, code=CODES["exp"]), make_sum(B, code=CODES["exp"])),
            "exp(a + b)",
        ),
        (
            make_sum(make_sum(A, code=CODES["log"]).with_weight(0.3), B, code=CODES["exp"]),
            "a^0.3 * exp(b)",
        ),
        (make_sum(make_leaf(0, -2), code=CODES["sin"]), "-sin(2 * a)"),
    ],
)
def test_normal_form_is_formatted_conventionally(tree, text):
    assert Notation().format_sum(simplify_tree(tree, get_display_pivot), NAMES) == text


def test_is_defined_detects_poles_and_negative_radicands():
    shifted = make_sum(A, bias=-1.0)
    assert not is_defined(make_product(shifted.with_weight(-2)), RANGES)
    assert not is_defined(make_product(shifted.with_weight(0.5)), RANGES)
    assert not is_defined(shifted._replace(code=CODES["log"]), RANGES)
    assert not is_defined(make_product(make_sum(A, code=CODES["cos"]).with_weight(-1)), RANGES)
    assert is_defined(make_product(make_sum(A, code=CODES["sin"]).with_weight(-1)), RANGES)


def test_output_is_finite_for_extreme_inputs():
    x = np.random.default_rng(0).choice([0, -1, 1e-30, 1e30, -1e30], (200, 3))
    assert all(np.isfinite(predict_tree(sample_tree(seed), x)).all() for seed in range(40))


@pytest.mark.parametrize(
    ("row", "field", "value"),
    [(1, 2, 3), (1, 0, 2), (0, 2, 99), (2, 0, 0), (1, 1, 7), (1, 3, np.nan)],
)
def test_corrupt_genome_is_rejected(row, field, value):
    genome = to_genome(make_sum(A, B))
    validate_genome(genome, 3)
    genome[row, field] = value
    with pytest.raises(ValueError, match="genome"):
        validate_genome(genome, 3)
