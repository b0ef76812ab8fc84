"""Seeds for laws of the form product * shape(group), where both are products of powers.

On logarithmic axes such a law bends in one direction only, which gives the group's exponents.
"""

import itertools
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from evorun.models.expression.expression_tree import (
    ExpressionNode,
    make_leaf,
    make_product,
    make_sum,
)
from evorun.search.trees.dimensions import Monomial
from evorun.search.trees.templates import parse_template
from evorun.search.trees.tree_fitter import TreeFitter

ROW_COUNT = 160
# Functions of u = k * group, each with the operator that it needs. Each takes a fitted exponent.
SHAPES = {
    "exp(u)": "exp", "1 - exp(u)": "exp", "1 + exp(u)": "exp", "1 + u": "add", "log(1 + u)": "log",
    "tanh(u)": "tanh", "sin(u)": "sin", "cos(u)": "cos",
}  # fmt: skip
RATES = np.geomspace(0.01, 100, 41)  # of k, for a group whose median is 1
REFINEMENTS = [np.geomspace(1 / ratio, ratio, 21) for ratio in (1.13, 1.01, 1.001)]
MAX_GROUPS = 8
MAX_EXPONENT = 4
SMOOTHER_DEGREE = 7
MIN_COMPONENT = 0.15  # of the direction, relative to its largest, for an input to be in the group
REFINED_COUNT = 12
SEED_COUNT = 4
MAX_LOG_ERROR = 1.0  # the mean absolute residual of a seed


class _ShapeFit(NamedTuple):
    error: float
    rate: float
    outer_exponent: float
    exponents: np.ndarray  # of the product


def iter_group_laws(fitter: TreeFitter, codes: list[int]) -> Iterator[ExpressionNode]:
    """Yield the best fitting trees of the uncentered inputs `codes`, with untuned constants."""
    data = fitter.data
    rows = np.flatnonzero(data.y[:, 0])[:ROW_COUNT]
    codes = [code for code in codes if data.x[rows, code].all()]
    if not codes:
        return
    x, y = data.x[rows][:, codes].astype(float), np.log(np.abs(data.y[rows, 0]))
    design = np.column_stack([np.log(np.abs(x)), np.ones(len(y))])
    inverse = np.linalg.pinv(design)
    shapes = [text for text, name in SHAPES.items() if name in fitter.settings.allowed_operators]

    target = y - design @ (inverse @ y)

    @np.errstate(all="ignore")
    def fit_rates(text: str, group: np.ndarray, rates: np.ndarray) -> _ShapeFit:
        shape = parse_template(text).evaluate({"u": np.outer(rates, group)})
        logarithms = np.log(np.abs(shape))
        residuals = logarithms - logarithms @ inverse.T @ design.T
        steps = np.where((shape > 0).all(1), 2, 1)
        outer = (residuals @ target / np.square(residuals).sum(1) * steps).round() / steps
        outer = np.ones(len(rates)) if text == "exp(u)" else outer.clip(-MAX_EXPONENT, MAX_EXPONENT)
        errors = np.nan_to_num(np.abs(target - outer[:, None] * residuals).mean(1), nan=np.inf)
        best = errors.argmin()
        exponents = inverse @ (y - outer[best] * logarithms[best])
        return _ShapeFit(errors[best], float(rates[best]), float(outer[best]), exponents[:-1])

    results = []
    dimensionless = fitter.space.dimensions.groups if fitter.space.dimensions else []
    dimensionless = [monomial for monomial in dimensionless if monomial.keys() <= set(codes)]
    for powers in _list_groups(design[:, :-1], y, dimensionless, codes):
        group = np.prod(x**powers, axis=1)
        rates = np.append(RATES, -RATES) / np.median(np.abs(group))
        for text in shapes:
            results.append((fit_rates(text, group, rates), text, powers))
    results.sort(key=lambda result: result[0].error)
    refined = []
    for fit, text, powers in results[:REFINED_COUNT]:
        for factors in REFINEMENTS:
            fit = fit_rates(text, np.prod(x**powers, axis=1), fit.rate * factors)  # noqa: PLW2901
        refined.append((fit, text, powers))
    refined.sort(key=lambda result: result[0].error)
    for (error, rate, outer, exponents), text, powers in refined[:SEED_COUNT]:
        if error < MAX_LOG_ERROR:
            argument = make_product(*_make_powers(codes, powers), weight=rate)
            shape = parse_template(text).build_tree({"u": make_sum(argument)}).with_weight(outer)
            steps = np.where((x > 0).all(0), 2, 1)  # a negative base needs an integer exponent
            rounded = (exponents * steps).round() / steps
            yield make_sum(make_product(shape, *_make_powers(codes, rounded)))


def _make_powers(codes: list[int], exponents: np.ndarray) -> list[ExpressionNode]:
    return list(map(make_leaf, codes, exponents.tolist(), strict=True))


def _list_groups(
    logarithms: np.ndarray, y: np.ndarray, dimensionless: list[Monomial], codes: list[int]
) -> list[np.ndarray]:
    """Return integer exponents: by descent from the Hessian's main axis, and `dimensionless`."""
    count, spreads = len(codes), logarithms.std(0) + 1e-12
    z = (logarithms - logarithms.mean(0)) / spreads
    pairs = list(itertools.combinations_with_replacement(range(count), 2))
    design = np.column_stack([*(z[:, i] * z[:, j] for i, j in pairs), z, np.ones(len(y))])
    hessian = np.zeros((count, count))
    hessian[*np.transpose(pairs)] = np.linalg.lstsq(design, y)[0][: len(pairs)]
    values, eigenvectors = np.linalg.eigh(hessian + hessian.T)
    direction = eigenvectors[:, np.abs(values).argmax()] / spreads
    direction /= np.abs(direction).max()

    @cache
    def compute_error(powers: tuple[float, ...]) -> float:
        """Fit a power law times a smooth function of the group."""
        position = logarithms @ powers
        if not position.std() > 0 or max(map(abs, powers)) > MAX_EXPONENT:
            return np.inf
        ranks = np.argsort(np.argsort(position)) / len(y)
        smooth = np.vander(2 * ranks - 1, SMOOTHER_DEGREE + 1)
        design = np.column_stack([z, smooth, (position - position.mean()) ** 2])
        return float(np.abs(y - design @ np.linalg.lstsq(design, y)[0]).mean())

    optima = []
    for start in (direction.round(), np.sign(direction) * (np.abs(direction) > MIN_COMPONENT)):
        best, previous = tuple(start.tolist()), None
        while best != previous:
            steps = np.vstack([np.eye(count), -np.eye(count)])
            neighbors = map(tuple, (best + steps).tolist())
            previous, best = best, min([best, *neighbors], key=compute_error)
        optima.append(best)
    optimum = np.array(min(optima, key=compute_error))
    optimum /= np.gcd.reduce(optimum.astype(int)) or 1
    vectors = [
        optimum,
        *(np.array([group.get(code, 0) for code in codes]) for group in dimensionless),
    ]
    vectors = [vector * 2 if (vector % 1).any() else vector for vector in vectors]
    groups = (tuple(size * vector) for vector, size in itertools.product(vectors, (1, -1, 2, -2)))
    return [np.array(group, float) for group in list(dict.fromkeys(groups))[:MAX_GROUPS]]
