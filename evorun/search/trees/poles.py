"""When a tree may have a pole within its inputs' ranges: a close fit, defined on every row."""

from collections.abc import Mapping

import numpy as np

from evorun.models.expression.algebra import is_defined
from evorun.models.expression.expression_tree import POWER, SIGMA, ExpressionNode, evaluate_tree
from evorun.models.expression.operators import LINEAR, OPERATORS
from evorun.search.trees.tree_fitter import TreeFitter
from evorun.search.trees.tree_population import Individual

MIN_POLE_ROWS = 20  # among fewer, a pole between two rows can fit their noise
MAX_POLE_LOSS = 0.02  # the unexplained fraction of the variance
MAX_POLE_LENGTH = 60.0
MAX_POLE_LOSS_RATIO = 0.25  # to the loss of the best tree, if that has no pole
MAX_LAW_LOSS = 1e-3  # of a tree with a pole that is longer than `MAX_NOISY_LENGTH`
MAX_NOISY_LENGTH = 20.0


def is_defined_on_rows(tree: ExpressionNode, columns: Mapping[int, np.ndarray], count: int) -> bool:
    """Return whether no row has a zero divisor, or a negative root or logarithm."""
    for node in tree.list_nodes():
        if node.kind == SIGMA and (domain_min := OPERATORS[node.code].domain_min) > -np.inf:
            if evaluate_tree(node._replace(code=LINEAR), columns, count).min() <= domain_min:
                return False
        for factor in node.children if node.kind == POWER else ():
            if factor.weight < 0 or factor.weight % 1:
                base = evaluate_tree(factor, columns, count)
                if (factor.weight % 1 and base.min() < 0) or (factor.weight < 0 and not base.all()):
                    return False
    return True


def is_admissible(individual: Individual, fitter: TreeFitter) -> bool:
    """Return whether the tree has no pole, or else fits like a law and is defined on the rows."""
    if is_defined(individual.tree, fitter.space.ranges):
        return True
    data = fitter.data
    if data.loss.is_classification or len(data) < MIN_POLE_ROWS:
        return False
    max_loss = MAX_LAW_LOSS if individual.length > MAX_NOISY_LENGTH else MAX_POLE_LOSS
    if individual.length > MAX_POLE_LENGTH or individual.loss > max_loss * fitter.baseline_loss:
        return False
    return is_defined_on_rows(individual.tree, dict(enumerate(data.x.T)), len(data))


def justifies_pole(individual: Individual, best: Individual, fitter: TreeFitter) -> bool:
    """Return whether a tree with a pole is far better than `best`, or `best` has one too."""
    if not is_admissible(individual, fitter):
        return False
    if individual.loss < MAX_POLE_LOSS_RATIO * best.loss + fitter.loss_floor:
        return True
    if individual.loss < best.loss and individual.length < best.length / 2:
        return True
    return not is_defined(best.tree, fitter.space.ranges)
