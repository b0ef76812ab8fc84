"""Guards against extrapolation: clipping a tree's output, and bounding its divisors."""

import numpy as np

from evorun.models.expression.algebra import Range, compute_bounds, is_defined, simplify_tree
from evorun.models.expression.expression_tree import (
    POWER,
    SIGMA,
    ExpressionNode,
    evaluate_tree,
    from_genome,
    is_linear,
    make_sum,
    to_genome,
)
from evorun.models.expression.operators import AT_LEAST_ONE, LOG
from evorun.search.trees.tree_fitter import TreeData, TreeFitter

EXTRAPOLATION_MARGIN = 0.5  # of an input's range, by which the test extends it
MAX_OVERSHOOT = 2.0  # in target ranges, beyond the target's extremes
MAX_LAW_LENGTH = 20.0  # a tree of two or three short terms may be a law at any noise level
MAX_LAW_LOSS = 1e-3  # so may a tree that leaves less than this fraction of the variance
POLE_MARGIN = 0.25  # of a divisor's range; a smaller distance to zero gets a guard
EXTREME_ROWS = 64
CORNER_COUNT = 512
MAX_TEST_ROWS = 4096
OUTER_FRACTION = 0.1  # of the rows, by input distance; plus half this at each end of the output
MAX_UNCLIPPED_RATIO = 0.7  # unclipped loss / clipped loss, on the outer rows
MAX_HOLDOUT_RATIO = 4.0  # unclipped loss / the loss of a tree fitted on the outer rows too


def _can_be_law(genome: np.ndarray, fitter: TreeFitter) -> bool:
    tree = fitter.fit_individual(genome, 0)
    return tree.length <= MAX_LAW_LENGTH or tree.loss < MAX_LAW_LOSS * fitter.baseline_loss


def add_pole_guards(genome: np.ndarray, fitter: TreeFitter) -> np.ndarray:
    """Unless the tree may be a law, bound divisors and log arguments at their training extreme.

    Clipping the output is not enough: one row at that limit can outweigh all other errors.
    """
    if _can_be_law(genome, fitter):
        return genome

    def add_guard(part: ExpressionNode) -> ExpressionNode:
        near, far = sorted(compute_bounds(part, fitter.space.ranges), key=abs)
        if abs(near) > POLE_MARGIN * abs(far - near):
            return part
        ratio = make_sum(part.with_weight(1 / near), code=AT_LEAST_ONE)
        return make_sum(ratio.with_weight(near)).with_weight(part.weight)

    def visit_node(node: ExpressionNode) -> ExpressionNode:
        children = [visit_node(child) for child in node.children]
        if node.kind == POWER:
            children = [add_guard(child) if child.weight < 0 else child for child in children]
        elif node.kind == SIGMA and node.code == LOG:
            argument = add_guard(make_sum(*children, bias=node.bias))
            return make_sum(argument, code=LOG, weight=node.weight)
        return node.with_children(children)

    return to_genome(simplify_tree(visit_node(from_genome(genome))))


def needs_clipping(genome: np.ndarray, fitter: TreeFitter) -> bool:
    """Return whether the tree diverges just outside the data, with no support from extreme rows.

    An approximation also needs clipping if it diverges at the corners of the input box.
    """
    tree = from_genome(genome)
    if is_linear(tree) or not is_defined(tree, fitter.space.ranges):  # only a law keeps a pole
        return False
    fitter = fitter.with_max_rows(MAX_TEST_ROWS)
    if not _can_be_law(genome, fitter):
        if not _is_bounded(tree, _sample_corners(tree, fitter), fitter.data):
            return True
    return not (_is_bounded_beyond_range(tree, fitter) or _can_extrapolate(genome, tree, fitter))


def _sample_corners(tree: ExpressionNode, fitter: TreeFitter) -> np.ndarray:
    """Return rows in which each input is at a training extreme or has some row's value."""
    used = tree.list_inputs()
    x, rng = fitter.data.x[:, used].astype(float), np.random.default_rng(0)
    corners, default_rows = np.empty((CORNER_COUNT, len(used))), np.arange(CORNER_COUNT) % len(x)
    row_indices: dict[int, np.ndarray] = {}  # a column's centered and uncentered inputs share them
    for position, code in enumerate(used):
        ends = x[:, position].argmin(), x[:, position].argmax()
        is_extreme = rng.random(CORNER_COUNT) < 0.5
        drawn = np.where(is_extreme, rng.choice(ends, CORNER_COUNT), default_rows)
        drawn = row_indices.setdefault(fitter.space.to_uncentered(code), drawn)
        corners[:, position] = x[drawn, position]
    return corners


def _is_bounded(tree: ExpressionNode, x: np.ndarray, data: TreeData) -> bool:
    """Return whether all outputs on `x`, the tree's own inputs, are near the target's range."""
    columns = dict(zip(tree.list_inputs(), x.T, strict=True))
    with np.errstate(over="ignore"):
        output = data.invert_link(evaluate_tree(tree, columns, len(x)))
    low, high = data.compute_limits(MAX_OVERSHOOT)
    return bool(low <= output.min() and output.max() <= high)


def _is_bounded_beyond_range(tree: ExpressionNode, fitter: TreeFitter) -> bool:
    """Move each input beyond its range, in rows where it is extreme, and test the output."""
    used = tree.list_inputs()
    space, data = fitter.space, fitter.data
    wider = {code: extend_range(*space.ranges[code]) for code in used}
    if not is_defined(tree, wider):
        return False
    test_rows = []
    for code in used:
        if code < 2 * space.centered_count:
            order = np.argsort(data.x[:, code], kind="stable")
            ends = order[: EXTREME_ROWS // 2], order[-EXTREME_ROWS // 2 :]
            for side, row_indices in enumerate(ends):
                part = data.x[row_indices][:, used].astype(float)
                for other, other_code in enumerate(used):
                    if space.to_uncentered(other_code) == space.to_uncentered(code):
                        part[:, other] = wider[other_code][side]
                test_rows.append(part)
    return not test_rows or _is_bounded(tree, np.concatenate(test_rows), data)


def extend_range(low: float, high: float) -> Range:
    """A non-negative range stays non-negative."""
    padding = EXTRAPOLATION_MARGIN * (high - low)
    floor = low * (1 - EXTRAPOLATION_MARGIN) if low >= 0 else -np.inf
    return max(low - padding, floor), high + padding


def _can_extrapolate(genome: np.ndarray, tree: ExpressionNode, fitter: TreeFitter) -> bool:
    """Fit the inner rows. Return whether the outer rows are predicted well, and best unclipped."""
    data = fitter.data
    x = data.x[:, tree.list_inputs()]
    distance = (np.abs(x - x.mean(0)) / (x.std(0) + 1e-30)).max(1)
    fitted = fitter.predict_raw(genome)
    low, high = np.quantile(fitted, (OUTER_FRACTION / 2, 1 - OUTER_FRACTION / 2))
    outer = distance > np.quantile(distance, 1 - OUTER_FRACTION)
    outer |= (fitted < low) | (fitted > high)
    if outer.all() or not outer.any():
        return False
    genome = genome.copy()
    fitter.with_weights(data.weight * ~outer).tune_weights(genome, 12)
    unclipped = fitter.predict_raw(genome)
    clipped = data.clip_output(unclipped, (data.y[~outer].min(), data.y[~outer].max()))
    with np.errstate(all="ignore"):
        loss, clipped_loss, best_loss = (
            data.compute_deviances(raw)[outer].mean() for raw in (unclipped, clipped, fitted)
        )
    is_stable = loss < MAX_HOLDOUT_RATIO * (best_loss + 100 * fitter.loss_floor)
    return bool(is_stable and loss < MAX_UNCLIPPED_RATIO * clipped_loss)
