import numpy as np
import pytest

from evorun.models.expression.expression_tree import (
    evaluate_tree,
    make_leaf,
    make_product,
    make_sum,
)
from evorun.models.expression.monotonicity import is_monotone
from evorun.models.expression.operators import CODES, OPERATORS
from evorun.models.expression.tree_predictor import TreeInput

INPUTS = [TreeInput(0), TreeInput(1)]
X, Z = make_leaf(0), make_leaf(1)
SATURATION = make_product(X, make_sum(X, bias=0.06, weight=-1))


@pytest.mark.parametrize(
    ("tree", "x_range", "z_range", "expected"),
    [
        (make_product(X, Z), (-1, 1), (0, 1), True),
        (make_product(X, Z), (-1, 1), (-0.01, 1), False),
        (make_product(make_leaf(0, 0.5)), (0, 4), (0, 1), True),
        (make_product(make_leaf(0, 2)), (-0.1, 4), (0, 1), False),
        (make_sum(make_product(make_leaf(0, -1), weight=-1)), (-1, 1), (0, 1), False),
        (make_sum(X, make_sum(X, code=CODES["sin"], weight=0.9)), (-99, 99), (0, 1), True),
        (make_sum(X, make_sum(X, code=CODES["sin"], weight=1.1)), (-99, 99), (0, 1), False),
        (SATURATION, (0.02, 1.1), (0, 1), True),
    ],
)
def test_known_functions(tree, x_range, z_range, expected):
    assert is_monotone(tree, INPUTS, {0: 1}, [x_range, z_range]) is expected


def generate_tree(rng, depth):
    if not depth or rng.random() < 0.2:
        return make_leaf(int(rng.integers(2)))
    children = [generate_tree(rng, depth - 1) for _ in range(rng.integers(1, 3))]
    if rng.random() < 0.3:
        return make_product(*(c.with_weight(rng.choice([1, 2, 3, -1, 0.5])) for c in children))
    terms = (child.with_weight(rng.normal()) for child in children)
    return make_sum(*terms, bias=rng.normal(), code=int(rng.integers(len(OPERATORS))))


def test_no_proved_tree_violates_its_direction():
    rng, proved_count = np.random.default_rng(0), 0
    for _ in range(600):
        tree, direction = generate_tree(rng, 3), int(rng.choice([-1, 1]))
        ranges = np.sort(rng.uniform(-1, 3, (2, 2))).tolist()
        if 0 in tree.list_inputs() and is_monotone(tree, INPUTS, {0: direction}, ranges):
            x, z = np.meshgrid(np.linspace(*ranges[0], 100), np.linspace(*ranges[1], 5))
            output = evaluate_tree(tree, {0: x.ravel(), 1: z.ravel()}, 500).reshape(5, 100)
            assert (direction * np.diff(output) >= -1e-9 * (1 + np.abs(output).max())).all()
            proved_count += 1
    assert proved_count > 50
