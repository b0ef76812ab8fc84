"""Random trees of sigma and power units, which are defined for inputs from 0.5 to 2."""

import numpy as np

from evorun.models.expression.algebra import is_defined
from evorun.models.expression.expression_tree import (
    evaluate_tree,
    make_leaf,
    make_product,
    make_sum,
)
from evorun.models.expression.operators import CODES

RANGES = [(0.5, 2.0)] * 3
X = np.random.default_rng(0).uniform(0.5, 2, (100, 3))
SMOOTH = [code for name, code in CODES.items() if name not in ("threshold", "at_least_one")]


def _sample_node(rng, depth):
    if depth == 0 or rng.random() < 0.25:
        return make_leaf(int(rng.integers(3)))
    children = [_sample_node(rng, depth - 1) for _ in range(rng.integers(1, 4))]
    if rng.random() < 0.4:
        exponents = rng.choice([1, 1, 2, -1, 0.5, 0.37], len(children)).tolist()
        return make_product(
            *(child.with_weight(p) for child, p in zip(children, exponents, strict=True))
        )
    terms = [child.with_weight(float(rng.normal())) for child in children]
    code = int(rng.choice(SMOOTH)) if rng.random() < 0.6 else CODES["linear"]
    return make_sum(*terms, bias=float(rng.normal()), code=code)


def predict_tree(tree, inputs=X):
    return evaluate_tree(tree, dict(enumerate(inputs.T)), len(inputs))


def sample_tree(seed):
    rng = np.random.default_rng(seed)
    while True:
        tree = make_sum(
            _sample_node(rng, 3).with_weight(0.7), _sample_node(rng, 2).with_weight(-0.4), bias=0.3
        )
        if is_defined(tree, RANGES) and np.abs(predict_tree(tree)).max() < 30:
            return tree
