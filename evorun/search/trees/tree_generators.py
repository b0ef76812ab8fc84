"""Generators for preset `auto`: random branches for mutations, and the initial trees."""

import itertools
import math
import random
from dataclasses import dataclass

import numpy as np

from evorun.models.expression.algebra import compute_bounds, is_defined
from evorun.models.expression.expression_tree import (
    INPUT,
    ExpressionNode,
    make_leaf,
    make_product,
    make_sum,
)
from evorun.models.expression.operators import CODES, EXP, FUNCTIONS, LOG, OPERATORS
from evorun.search.trees.input_space import InputSpace
from evorun.search.trees.tree_fitter import TreeData
from evorun.search.trees.tree_settings import TreeSettings

MAX_DONOR_NODES = 12  # of a branch copied from another tree
ACTIVATIONS = ("tanh", "bell", "sigmoid", "threshold")  # bounded, so safe on any sum of inputs
EXPONENTS = (1, 1, 1, 1, -1, -1, -1, 2, -2)
OUTER_EXPONENTS = (-1, -1, -1, -2, -0.5, 0.5, 2)  # of a sum
ANGLES = (1, 1, 1, 2, 0.5, math.pi, 2 * math.pi, math.pi / 180)  # radians per user unit
MAX_ANGLE = 30.0  # radians, at an input's typical magnitude
UNARY_FRACTION = 0.18  # of the law branches that are a function of one input
GROUP_FRACTION = 0.4  # of the monomials that are dimensionless groups, given `data.units`
MAX_SCALE_RATIO = 30.0  # of two inputs that may be subtracted in user units
EPSILON = 1e-3  # moves a constant off a structural value, so that it is tuned

LINEAR_STEPS = 12  # tuning steps of a linear tree
MAX_FACTORS = 12  # of an initial power law
MIN_MAGNITUDE = 1e-12  # replaces a scaled value of zero in a logarithm


def make_binomial(term: ExpressionNode, weight: float, exponent: float) -> ExpressionNode:
    """Return the factor (1 + weight * term) ** exponent."""
    return make_sum(term.with_weight(weight), bias=1.0, weight=exponent)


def build_monomial(exponents: dict[int, float], space: InputSpace) -> ExpressionNode:
    """Return a product of powers of uncentered inputs, with the weight that gives user units."""
    log_unit = sum(p * math.log(abs(space.inputs[code].scale)) for code, p in exponents.items())
    leaves = (make_leaf(code, power) for code, power in exponents.items())
    return make_product(*leaves, weight=math.exp(min(max(log_unit, -100), 100)))


@dataclass
class BranchSampler:
    """Samples the random branches of one batch of offspring."""

    random: random.Random
    space: InputSpace
    allowed: frozenset[str]
    preferred_inputs: list[int]  # the best tree's uncentered inputs, which tend to interact

    def __post_init__(self) -> None:
        self.functions = [CODES[name] for name in FUNCTIONS if name in self.allowed]
        self.activations = [CODES[name] for name in ACTIVATIONS if name in self.allowed]
        self.unary_functions = [
            code for code in self.functions if code == LOG or OPERATORS[code].is_periodic
        ]
        self.tunes_exponents = bool({"div", "sqrt", "power"} & self.allowed)

    def draw_bool(self, probability: float) -> bool:
        return self.random.random() < probability

    def sample_uncentered(self) -> int:
        if self.preferred_inputs and self.draw_bool(0.7):
            return self.random.choice(self.preferred_inputs)
        return self.space.to_uncentered(self.random.choice(self.space.linear))

    def sample_centered(self) -> int:
        code = self.sample_uncentered()
        return code - self.space.centered_count if code < 2 * self.space.centered_count else code

    def sample_smooth_branch(self) -> ExpressionNode:
        """Return a product of two centered inputs, or an activation of a sum of a few."""
        if not self.activations or self.draw_bool(0.3):
            return make_product(*(make_leaf(self.sample_centered()) for _ in range(2)))
        gauss, term_count = self.random.gauss, self.random.choice((1, 1, 2, 2, 3))
        terms = [make_leaf(self.sample_centered(), gauss()) for _ in range(term_count)]
        code = self.random.choice(self.functions if self.draw_bool(0.2) else self.activations)
        bias = gauss()
        if (domain_min := OPERATORS[code].domain_min) > -math.inf:
            low, _ = compute_bounds(make_sum(*terms), self.space.ranges)
            bias = domain_min + abs(bias) + EPSILON - low
        return make_sum(*terms, bias=bias, code=code)

    def sample_law_branch(self) -> ExpressionNode:
        """Return a monomial: alone, inside a function, or as a power of (1 + monomial)."""
        draw = self.random.random()
        if self.unary_functions and self.draw_bool(UNARY_FRACTION):
            return self.sample_unary_branch()
        monomial, unit = self.sample_monomial()
        if draw < 0.35:
            return monomial
        if draw < 0.75 and self.functions:
            return self.sample_function(monomial, unit)
        return self.sample_binomial(monomial)

    def sample_unary_branch(self) -> ExpressionNode:
        """Return the log, sine or cosine of one input in user units."""
        leaf, code = make_leaf(self.sample_uncentered()), self.random.choice(self.unary_functions)
        if code == LOG:
            return make_sum(leaf, code=code) if leaf.code in self.space.positive else leaf
        radians = 1 if self.draw_bool(0.5) else self.random.choice(ANGLES)
        angle = self.space.inputs[leaf.code].scale * radians
        weight = angle if abs(angle) < MAX_ANGLE else 1 + EPSILON
        return make_sum(leaf.with_weight(weight), code=code)

    def sample_subtree(self, donor: ExpressionNode) -> ExpressionNode:
        nodes = [node for node in donor.list_nodes()[1:] if node.children]
        if nodes and len((node := self.random.choice(nodes)).list_nodes()) <= MAX_DONOR_NODES:
            return node.with_weight(1.0)
        return self.sample_smooth_branch()

    def sample_monomial(self) -> tuple[ExpressionNode, float]:
        """Return a product of powers, and the weight that converts it to user units."""
        dimensions = self.space.dimensions
        if dimensions and dimensions.groups and self.draw_bool(GROUP_FRACTION):
            group, sign = self.random.choice(dimensions.groups), self.random.choice((1, -1, 1, 2))
            exponents = {code: sign * power for code, power in group.items()}
            product = build_monomial(exponents, self.space)
            if is_defined(product, self.space.ranges):
                return product.with_weight(1.0), abs(product.weight)
        factors = []
        log_unit = 0.0
        for _ in range(self.random.choice((1, 1, 2, 2, 2, 3, 3, 4))):
            code = self.sample_uncentered()
            base = self.sample_difference(code) if self.draw_bool(0.12) else make_leaf(code)
            exponent = self.random.choice(EXPONENTS)
            low, high = self.space.ranges[code]
            if base.kind != INPUT or low <= 0 <= high or "div" not in self.allowed:
                exponent = self.random.choice((1, 2)) if base.kind != INPUT else abs(exponent)
            factors.append(base.with_weight(exponent))
            log_unit += exponent * math.log(abs(self.space.inputs[code].scale))
        return make_product(*factors), math.exp(min(max(log_unit, -100), 100))

    def sample_difference(self, code: int) -> ExpressionNode:
        """Return input `code` minus another input, in user units."""
        other = self.sample_uncentered()
        ratio = self.space.inputs[other].scale / self.space.inputs[code].scale
        if other == code or not 1 / MAX_SCALE_RATIO < abs(ratio) < MAX_SCALE_RATIO:
            return make_leaf(code)
        return make_sum(make_leaf(code), make_leaf(other, -ratio * (1 + EPSILON)))

    def sample_function(self, argument: ExpressionNode, unit: float = 1.0) -> ExpressionNode:
        code = self.random.choice(self.functions)
        operator = OPERATORS[code]
        weight = self.random.lognormvariate(0, 0.8)
        if operator.is_periodic:
            natural = unit * self.random.choice(ANGLES)
            weight = natural if 0.1 < natural < MAX_ANGLE and self.draw_bool(0.7) else 2 * weight
        elif operator.domain_min > -math.inf:
            bias = float(self.draw_bool(0.5))
            return make_sum(argument.with_weight(weight), bias=bias, code=code)
        elif self.draw_bool(0.7):
            weight = -weight
        return make_sum(argument.with_weight(weight), code=code)

    def sample_binomial(self, term: ExpressionNode) -> ExpressionNode:
        """Return a power of (1 + weight * term), with a weight that keeps the base positive."""
        low, high = compute_bounds(term, self.space.ranges)
        weight = self.random.lognormvariate(0, 1)
        if low < 0 or self.draw_bool(0.4):
            weight = self.random.choice((-1, -1, 1)) * self.random.uniform(0.2, 0.9)
            weight /= max(-low, high, EPSILON)
        return make_product(make_binomial(term, weight, self.sample_exponent()))

    def sample_exponent(self) -> float:
        exponent = self.random.choice(OUTER_EXPONENTS)
        if "div" not in self.allowed:
            exponent = abs(exponent)
        return exponent if {"sqrt", "power"} & self.allowed else math.ceil(exponent) or -1


def select_forward(x: np.ndarray, y: np.ndarray, weight: np.ndarray, max_count: int) -> list[int]:
    """Return column indices in forward-selection order, for least squares with an intercept."""
    sqrt_weight = np.sqrt(weight)
    x = x.T * sqrt_weight
    x -= np.outer(x @ sqrt_weight / max(sqrt_weight @ sqrt_weight, 1e-300), sqrt_weight)
    gradient = x @ (y * sqrt_weight)
    variance = (x * x).sum(1)
    floor = 1e-6 * variance + 1e-12 * weight.mean()
    order: list[int] = []
    basis = np.empty((0, len(x)))  # each column's projection on each selected, orthogonalized one
    while len(order) < max_count and (variance > floor).any():
        gains = np.where(variance > floor, gradient**2 / np.maximum(variance, floor), -1)
        best = int(np.argmax(gains))
        projection = (x @ x[best] - basis[:, best] @ basis) / np.sqrt(variance[best])
        gradient = gradient - projection * gradient[best] / np.sqrt(variance[best])
        variance = variance - projection**2
        basis = np.vstack([basis, projection])
        order.append(best)
    return order


def build_linear_trees(
    data: TreeData, space: InputSpace, settings: TreeSettings
) -> list[ExpressionNode]:
    """Return untuned linear trees, from a constant up to the size that `settings` allow."""
    max_count = min(settings.max_nodes, settings.max_weights or settings.max_nodes) - 1
    order = select_forward(data.x[:, space.linear], data.y[:, 0], data.weight, max_count)
    terms = [make_leaf(space.linear[index], EPSILON) for index in order]
    sizes = {*range(min(8, len(order))), *np.linspace(0, len(order), 6).astype(int).tolist()}
    return [make_sum(*terms[:size], bias=EPSILON) for size in sorted(sizes)]


def build_power_laws(data: TreeData, space: InputSpace) -> list[ExpressionNode]:
    """Fit log(abs(y)) linearly in log(abs(x)). Return trees with free and rounded exponents."""
    is_nonzero = data.y[:, 0] != 0
    if data.loss.is_classification or not space.centered_count or is_nonzero.sum() < 3:
        return []
    x = np.abs(data.x[is_nonzero][:, space.uncentered])
    x = np.log(np.maximum(x, MIN_MAGNITUDE), dtype=float)
    y = np.log(np.abs(data.y[is_nonzero, 0]))
    order = select_forward(x, y, np.ones(len(y)), MAX_FACTORS)
    design = np.column_stack([x[:, order], np.ones(len(y))])
    exponents = np.linalg.lstsq(design, y)[0][:-1].tolist()
    free, rounded = [], []
    for index, exponent in zip(order, exponents, strict=True):
        code = space.uncentered[index]
        low, high = space.ranges[code]
        if low <= 0 <= high and not data.x[:, code].all():
            exponent = max(exponent, 0.0)
        is_free = low > 0 or (low == 0 and exponent > 0.1)
        free.append(make_leaf(code, exponent + EPSILON**2 if is_free else round(exponent)))
        rounded.append(make_leaf(code, round(exponent)))
    laws = [make_product(*factors, weight=1 + EPSILON) for factors in (free, rounded)]
    return [make_sum(law, bias=bias) for law in laws for bias in (0.0, EPSILON)]


def build_exponential_law(data: TreeData, space: InputSpace) -> list[ExpressionNode]:
    """Fit log(abs(y)) linearly in x, for a target of one sign."""
    y = data.y[:, 0]
    if data.loss.is_classification or abs(np.sign(y).sum()) < len(y):
        return []
    x, logarithms = data.x[:, space.linear].astype(float), np.log(np.abs(y))
    order = select_forward(x, logarithms, np.ones(len(y)), MAX_FACTORS)
    design = np.column_stack([x[:, order], np.ones(len(y))])
    *rates, intercept = np.linalg.lstsq(design, logarithms)[0]
    terms = (make_leaf(space.linear[k], float(rate)) for k, rate in zip(order, rates, strict=True))
    weight = math.copysign(math.exp(min(intercept, 50)), y[0])
    return [make_sum(make_sum(*terms, code=EXP, weight=weight))]


def build_dimensional_laws(space: InputSpace) -> list[ExpressionNode]:
    """Return products of the target's dimension: alone, summed, and times a group's binomial."""
    if not (dimensions := space.dimensions) or not dimensions.scales:
        return []
    scales = [build_monomial(scale, space).with_weight(0.5) for scale in dimensions.scales]
    trees = [*map(make_sum, scales), make_sum(*scales)]
    for scale, group in itertools.product(scales[:3], dimensions.groups[:4]):
        for exponent in (1, -1, -0.5):
            binomial = make_binomial(build_monomial(group, space), EPSILON, exponent)
            trees.append(make_sum(make_product(scale.with_weight(1.0), binomial, weight=0.5)))
    return trees
