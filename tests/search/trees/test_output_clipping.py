import numpy as np
import pytest

from evorun.losses import SquaredError
from evorun.models.expression.expression_tree import (
    evaluate_tree,
    from_genome,
    make_leaf,
    make_product,
    make_sum,
    to_genome,
)
from evorun.models.expression.operators import LOG
from evorun.search.trees.input_space import InputSpace
from evorun.search.trees.output_clipping import add_pole_guards, needs_clipping
from evorun.search.trees.tree_fitter import TreeData, TreeFitter
from evorun.search.trees.tree_settings import TreeSettings


@pytest.mark.parametrize(("noise", "is_bounded"), [(1.0, True), (0.0, False)])
@pytest.mark.parametrize(
    "pole",
    [
        make_product(make_leaf(0), make_leaf(1, -2)).with_weight(0.1),
        make_sum(make_leaf(1), code=LOG).with_weight(-1.5),
    ],
    ids=["divisor", "logarithm"],
)
def test_pole_guards_apply_only_to_approximations(pole, noise, is_bounded):
    rng = np.random.default_rng(0)
    x = rng.uniform(0.2, 3, (200, 3))
    pairs = [
        make_product(make_leaf(k), make_leaf((k + 1) % 3, 2)).with_weight(0.3) for k in range(3)
    ]
    tree = make_sum(*pairs, pole)
    clean = evaluate_tree(tree, dict(enumerate(x.T)), len(x))
    y = clean + noise * rng.normal(size=len(x))
    data = TreeData(x.astype(np.float32), y[:, None], np.ones(len(x)), SquaredError())
    space = InputSpace([], 0, list(zip(x.min(0), x.max(0), strict=True)))
    fitter = TreeFitter.create_per_output(data, TreeSettings(), space)[0]
    guarded = from_genome(add_pole_guards(to_genome(tree), fitter))
    np.testing.assert_allclose(evaluate_tree(guarded, dict(enumerate(x.T)), len(x)), clean)
    near_pole = evaluate_tree(guarded, dict(enumerate(np.array([[1.0], [0.001], [1.0]]))), 1)
    assert (near_pole[0] < 5) == is_bounded


@pytest.mark.parametrize(("noise", "is_guarded"), [(0.3, True), (0.0, False)])
def test_approximation_that_diverges_at_corners_is_clipped(noise, is_guarded):
    rng = np.random.default_rng(0)
    x = rng.uniform(0.1, 0.5, (240, 6))
    x[np.arange(60), np.arange(60) % 6] = 5  # one column at a time is large
    tree = make_sum(
        *(
            make_product(*(make_leaf((k + j) % 6) for j in range(3))).with_weight(0.7)
            for k in range(6)
        )
    )
    y = evaluate_tree(tree, dict(enumerate(x.T)), len(x)) + noise * rng.normal(size=len(x))
    data = TreeData(x.astype(np.float32), y[:, None], np.ones(len(x)), SquaredError())
    space = InputSpace([], 0, list(zip(x.min(0), x.max(0), strict=True)))
    fitter = TreeFitter.create_per_output(data, TreeSettings(), space)[0]
    assert needs_clipping(to_genome(tree), fitter) == is_guarded
