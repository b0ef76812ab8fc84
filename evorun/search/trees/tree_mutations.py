"""The mutations of preset `auto`. Each returns a new tree whose weights are not yet tuned."""

from collections.abc import Callable

import numpy as np

from evorun.models.expression.algebra import (
    compute_bounds,
    get_factors,
    simplify_tree,
    substitute_inputs,
)
from evorun.models.expression.expression_tree import (
    INPUT,
    POWER,
    SIGMA,
    ExpressionNode,
    make_leaf,
    make_product,
    make_sum,
)
from evorun.models.expression.operators import EXP, LINEAR, OPERATORS
from evorun.search.trees.tree_generators import EPSILON, BranchSampler, make_binomial

LINEAR_SCALE = 0.4  # at this input scale, an activation is nearly linear
HIGH_EXPONENT = 2.5  # rare in real power laws
MAX_NEW_EXPONENTS = 36  # that `free_exponents` adds to one tree
NEW_INPUT_COUNT = 4  # unused inputs that `free_exponents` tries

MAX_REARRANGED_NODES = 32  # in a larger tree, nested sums multiply the work
MAX_EXPANDED_NODES = 24  # of a product that is fully expanded

NodeTransform = Callable[[ExpressionNode], ExpressionNode]


def replace_subtree(
    tree: ExpressionNode, site: int, transform_node: NodeTransform
) -> ExpressionNode:
    """Apply `transform_node` to the subtree at preorder index `site`, keeping its edge weight."""
    if site == 0:
        return transform_node(tree.with_weight(1.0)).with_weight(tree.weight)
    children = list(tree.children)
    site -= 1
    for index, child in enumerate(children):
        size = len(child.list_nodes()) if child.children else 1
        if site < size:
            children[index] = replace_subtree(child, site, transform_node)
            break
        site -= size
    return tree.with_children(children)


def mutate_subtree(
    tree: ExpressionNode,
    sampler: BranchSampler,
    transform_node: NodeTransform,
    is_eligible: Callable[[ExpressionNode], bool] = lambda node: True,
) -> ExpressionNode:
    sites = [site for site, node in enumerate(tree.list_nodes()) if is_eligible(node)]
    return replace_subtree(tree, sampler.random.choice(sites), transform_node) if sites else tree


def is_function(node: ExpressionNode) -> bool:
    return node.kind == SIGMA and node.code != LINEAR


def ensure_sum_root(tree: ExpressionNode) -> ExpressionNode:
    """The kernels require a linear sum at the root."""
    return tree if tree.is_sum else make_sum(tree.with_weight(1 + EPSILON))


def add_term(unit: ExpressionNode, term: ExpressionNode) -> ExpressionNode:
    return ExpressionNode(SIGMA, unit.code, unit.weight, unit.bias, (*unit.children, term))


def add_free_bias(unit: ExpressionNode) -> ExpressionNode:
    return unit if unit.bias else unit._replace(kind=SIGMA, bias=EPSILON)


def scale_by_binomial(
    node: ExpressionNode, term: ExpressionNode, exponent: float = 1.0
) -> ExpressionNode:
    """Return node * (1 + term / exponent) ** exponent, which is about node * (1 + term)."""
    return make_product(node, make_binomial(term, term.weight / exponent, exponent))


def multiply_by_branch(
    node: ExpressionNode, branch: ExpressionNode, sampler: BranchSampler
) -> ExpressionNode:
    """Return node * branch. Half the time, the branch's inputs become constants in `node`."""
    if sampler.draw_bool(0.5):
        constants = {code: make_sum(bias=1.0) for code in branch.list_inputs()}
        count = sampler.space.centered_count
        centered = [code - count for code in constants if count <= code < 2 * count]
        constants |= dict.fromkeys(centered, make_sum(bias=0.1))
        node = substitute_inputs(node, constants)
    return make_product(node, branch)


def multiply_subtree(tree: ExpressionNode, sampler: BranchSampler) -> ExpressionNode:
    """Multiply the tree or a subtree by a random law branch."""
    branch = sampler.sample_law_branch()
    if not tree.children:
        return make_sum(branch.with_weight(1 + EPSILON))
    if sampler.draw_bool(0.5):
        factor = tree._replace(bias=0.0) if sampler.draw_bool(0.5) else tree
        return multiply_by_branch(factor, branch, sampler)
    return mutate_subtree(tree, sampler, lambda node: multiply_by_branch(node, branch, sampler))


def insert_activation(tree: ExpressionNode, sampler: BranchSampler) -> ExpressionNode:
    """Pass a subtree through an activation, at a scale where it is nearly linear."""
    odd = [code for code in sampler.functions if OPERATORS[code].parity < 0] or sampler.activations
    if not odd:
        return tree
    code = odd[0] if sampler.draw_bool(0.8) else sampler.random.choice(odd)
    bias = sampler.random.gauss(0, 0.1)

    def transform_node(node: ExpressionNode) -> ExpressionNode:
        argument = node.with_weight(LINEAR_SCALE)
        return make_sum(make_sum(argument, bias=bias, code=code, weight=1 / LINEAR_SCALE))

    return mutate_subtree(tree, sampler, transform_node)


def wrap_subtree(tree: ExpressionNode, sampler: BranchSampler) -> ExpressionNode:
    """Put a subtree inside a power or a function."""

    def transform_node(node: ExpressionNode) -> ExpressionNode:
        draw = sampler.random.random()
        if draw < 0.35 and sampler.functions:
            return sampler.sample_function(node)
        if draw < 0.5:
            return make_product(node, sampler.sample_binomial(node))
        return make_product(node.with_weight(sampler.sample_exponent()))

    if sampler.draw_bool(0.3):
        return transform_node(tree)
    return mutate_subtree(tree, sampler, transform_node)


def swap_curve(tree: ExpressionNode, sampler: BranchSampler) -> ExpressionNode:
    """Replace exp(v) or (1 + v / p) ** p by the same form with another p and the same slope.

    Tuning cannot change the sign of p, because p passes through infinity.
    """

    def is_curve(node: ExpressionNode) -> bool:
        return node.kind == SIGMA and (node.code == EXP or (node.is_sum and node.bias != 0))

    def sample_curve(factor: ExpressionNode) -> ExpressionNode:
        constant = factor._replace(children=())
        slope = factor.weight if factor.code == EXP else factor.weight / factor.bias
        terms = make_sum(*factor.children)
        if EXP in sampler.functions and sampler.draw_bool(0.15):
            return make_product(constant, make_sum(terms.with_weight(slope), code=EXP))
        exponent = sampler.sample_exponent()
        return make_product(constant, make_binomial(terms, slope / exponent, exponent))

    def transform_node(node: ExpressionNode) -> ExpressionNode:
        factors = list(get_factors(node))
        index = sampler.random.choice([k for k, child in enumerate(factors) if is_curve(child)])
        factors[index] = sample_curve(factors[index])
        return make_product(*factors)

    def has_curve(node: ExpressionNode) -> bool:
        if node.kind == POWER:
            return any(map(is_curve, node.children))
        return node.code == EXP and is_curve(node)

    return mutate_subtree(tree, sampler, transform_node, has_curve)


def expand_taylor_series(tree: ExpressionNode, sampler: BranchSampler) -> ExpressionNode:
    """Replace one function, or all, by its second-order Taylor series."""

    def to_series(unit: ExpressionNode) -> ExpressionNode:
        with np.errstate(all="ignore"):
            points = OPERATORS[unit.code].function(unit.bias + EPSILON * np.arange(-1, 2))
        before, value, after = points.tolist()
        slope = (after - before) / (2 * EPSILON)
        curvature = (after - 2 * value + before) / EPSILON**2
        net = make_sum(*unit.children)
        terms = net.with_weight(slope), make_product(net.with_weight(2)).with_weight(curvature / 2)
        return make_sum(*terms, bias=value).with_weight(unit.weight)

    def expand_all(node: ExpressionNode) -> ExpressionNode:
        node = node.with_children(map(expand_all, node.children))
        return to_series(node) if is_function(node) else node

    if sampler.draw_bool(0.5):
        return expand_all(tree)
    return mutate_subtree(tree, sampler, to_series, is_function)


def replace_high_powers(tree: ExpressionNode, sampler: BranchSampler) -> ExpressionNode:
    """Replace a product's high powers by an exponential: v ** k is near exp(k * (v - 1))."""

    def get_high_powers(node: ExpressionNode) -> list[ExpressionNode]:
        inputs = [child for child in node.children if child.kind == INPUT and node.kind == POWER]
        return [child for child in inputs if abs(child.weight) >= HIGH_EXPONENT]

    def transform_node(unit: ExpressionNode) -> ExpressionNode:
        powers = get_high_powers(unit)
        rate = sampler.random.choice((-1, 1)) * max(abs(child.weight) for child in powers)
        base = make_product(*(child.with_weight(round(child.weight / rate)) for child in powers))
        others = [child for child in unit.children if child not in powers]
        return make_product(*others, make_sum(base.with_weight(rate), bias=-rate, code=EXP))

    if EXP not in sampler.functions:
        return tree
    return mutate_subtree(tree, sampler, transform_node, lambda node: bool(get_high_powers(node)))


def add_offset(tree: ExpressionNode, sampler: BranchSampler) -> ExpressionNode:
    """Add a constant or another input to a factor or to a function's argument."""

    def transform_node(node: ExpressionNode) -> ExpressionNode:
        if node.kind == SIGMA:
            return add_free_bias(node)
        if sampler.draw_bool(0.5):
            return make_sum(node, bias=sampler.random.gauss(0, 0.2))
        return sampler.sample_difference(node.code)

    return mutate_subtree(tree, sampler, transform_node, lambda node: node.kind != POWER)


def mutate_node(tree: ExpressionNode, sampler: BranchSampler) -> ExpressionNode:
    """Change an input's column, a unit's function, or a factor's exponent."""

    def transform_node(node: ExpressionNode) -> ExpressionNode:
        if node.kind == INPUT:
            centered = sampler.draw_bool(0.5)
            return make_leaf(sampler.sample_centered() if centered else sampler.sample_uncentered())
        if node.kind == POWER:
            factors = list(node.children)
            index = sampler.random.randrange(len(factors))
            step = sampler.random.choice((-1, 1, 1))
            factors[index] = factors[index].with_weight(factors[index].weight + step)
            return node.with_children(factors)
        code = sampler.random.choice([LINEAR, *sampler.functions])
        return node._replace(code=code, bias=node.bias if sampler.draw_bool(0.5) else 0.0)

    if sampler.draw_bool(0.5):
        return mutate_subtree(tree, sampler, transform_node, is_function)
    return mutate_subtree(tree, sampler, transform_node, lambda node: node is not tree)


def drop_child(tree: ExpressionNode, sampler: BranchSampler) -> ExpressionNode:
    def transform_node(unit: ExpressionNode) -> ExpressionNode:
        index = sampler.random.randrange(len(unit.children))
        return unit.with_children([*unit.children[:index], *unit.children[index + 1 :]])

    return mutate_subtree(tree, sampler, transform_node, lambda node: bool(node.children))


def cross_trees(
    tree: ExpressionNode, donor: ExpressionNode, sampler: BranchSampler
) -> ExpressionNode:
    """Replace a random subtree of `tree` by one of `donor`."""
    subtree = sampler.random.choice(donor.list_nodes())
    return mutate_subtree(tree, sampler, lambda _: subtree, lambda node: node is not tree)


def free_exponents(tree: ExpressionNode, sampler: BranchSampler) -> ExpressionNode:
    """Make the exponents of positive factors tunable, and add positive inputs to each term.

    Tuning can then move between power laws, and snapping removes the unneeded factors.
    """
    space = sampler.space
    tree = simplify_tree(tree)
    used = {space.to_uncentered(code) for code in tree.list_inputs()}
    others = sampler.random.sample(space.positive, min(NEW_INPUT_COUNT, len(space.positive)))
    columns = sorted(used.intersection(space.positive).union(others))
    term_count = sum(len(node.children) for node in tree.list_nodes() if node.kind == SIGMA)
    probability = MAX_NEW_EXPONENTS / max(1, term_count * len(columns))
    if sampler.draw_bool(0.3):
        probability = 0.0

    def convert_factor(factor: ExpressionNode) -> ExpressionNode:
        can_vary = factor.code in space.uncentered if factor.kind == INPUT else factor.is_sum
        if can_vary and compute_bounds(factor, space.ranges)[0] >= 0:
            factor = factor.with_weight(factor.weight + EPSILON)
        return factor if factor.kind == INPUT else convert_sum(factor)

    def convert_term(term: ExpressionNode) -> ExpressionNode:
        factors = get_factors(term)
        present = [factor.code for factor in factors if factor.kind == INPUT]
        codes = [code for code in columns if code not in present and sampler.draw_bool(probability)]
        new = [make_leaf(code, EPSILON) for code in codes]
        return make_product(*map(convert_factor, factors), *new, weight=term.weight)

    def convert_sum(unit: ExpressionNode) -> ExpressionNode:
        return unit.with_children(map(convert_term, unit.children))

    return convert_sum(tree)


def rewrite_tree(tree: ExpressionNode, sampler: BranchSampler) -> ExpressionNode:
    """Return an equivalent tree in another form, which may be shorter or easier to mutate."""
    draw = sampler.random.random()
    if draw < 0.25 or len(tree.list_nodes()) > MAX_REARRANGED_NODES:
        tree = mutate_subtree(tree, sampler, _expand_product, _has_sum_as_factor)
    elif draw < 0.4:
        tree = extract_common_factors(tree)
    elif draw < 0.75:
        tree = simplify_tree(extract_common_factors(tree))
        tree = simplify_tree(_expand_products(tree, keep_quotients=sampler.draw_bool(0.5)))
        if sampler.draw_bool(0.5):
            tree = extract_common_factors(tree)
    else:
        tree = mutate_subtree(tree, sampler, lambda unit: _extract_term(unit, sampler), _has_terms)
    return _minimize_phase(simplify_tree(tree), sampler)


def _has_terms(node: ExpressionNode) -> bool:
    return node.kind == SIGMA and bool(node.children)


def _extract_term(unit: ExpressionNode, sampler: BranchSampler) -> ExpressionNode:
    factors = get_factors(sampler.random.choice(unit.children))
    factors = factors if sampler.draw_bool(0.5) else (sampler.random.choice(factors),)
    return _extract_factors(unit, factors)


def _expand_products(node: ExpressionNode, keep_quotients: bool) -> ExpressionNode:
    """Expand products of sums. `keep_quotients` skips those that divide by a sum."""
    node = node.with_children(_expand_products(child, keep_quotients) for child in node.children)
    if not _has_sum_as_factor(node) or len(node.list_nodes()) > MAX_EXPANDED_NODES:
        return node
    if keep_quotients and any(factor.is_sum and factor.weight < 0 for factor in node.children):
        return node
    return _expand_product(node).with_weight(node.weight)


def _minimize_phase(node: ExpressionNode, sampler: BranchSampler) -> ExpressionNode:
    """Swap sine and cosine where that leaves a smaller bias."""
    node = node.with_children(_minimize_phase(child, sampler) for child in node.children)
    extrema = OPERATORS[node.code].extrema if node.kind == SIGMA else None
    if extrema is None or not OPERATORS[node.code].is_periodic or abs(node.bias) < extrema[1] / 4:
        return node
    for code in sampler.functions:
        other = OPERATORS[code].extrema
        if code != node.code and other and other[1] == extrema[1]:
            return node._replace(code=code, bias=node.bias + other[0] - extrema[0])
    return node


def _has_sum_as_factor(node: ExpressionNode) -> bool:
    return node.kind == POWER and any(child.is_sum and child.weight >= 1 for child in node.children)


def _expand_product(unit: ExpressionNode) -> ExpressionNode:
    inner = next(child for child in unit.children if child.is_sum and child.weight >= 1)
    reduced = inner.with_weight(inner.weight - 1)
    others = [reduced if child is inner else child for child in unit.children]
    terms = [make_product(*others, t.with_weight(1.0), weight=t.weight) for t in inner.children]
    return make_sum(*terms, make_product(*others, weight=inner.bias))


def _extract_factors(unit: ExpressionNode, factors: tuple[ExpressionNode, ...]) -> ExpressionNode:
    """Rewrite a sum as factors * (sum / factors)."""
    inverse = [factor.with_weight(-factor.weight) for factor in factors]
    terms = [make_product(t.with_weight(1.0), *inverse, weight=t.weight) for t in unit.children]
    inner = make_sum(*terms, make_product(*inverse, weight=unit.bias))
    return make_sum(make_product(*factors, inner), code=unit.code, weight=unit.weight)


def extract_common_factors(node: ExpressionNode) -> ExpressionNode:
    """Extract the common factors and denominators of every sum."""
    node = node.with_children(map(extract_common_factors, node.children))
    if node.kind != SIGMA or not node.children or len(node.list_nodes()) > MAX_REARRANGED_NODES:
        return node
    exponents = [
        {factor.with_weight(1.0): factor.weight for factor in get_factors(term)}
        for term in node.children
    ]
    if node.bias:
        exponents.append({})
    bases = dict.fromkeys(base for term in exponents for base in term)
    common = [base.with_weight(min(term.get(base, 0) for term in exponents)) for base in bases]
    return _extract_factors(node, tuple(factor for factor in common if factor.weight))
