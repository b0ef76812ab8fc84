"""Kernels that tune a tree's weights, measure its description length and prune it."""

import numpy as np

from evorun.models.expression.expression_tree import BIAS, CODE, INPUT, KIND, POWER, SIGMA, WEIGHT
from evorun.models.expression.operators import LINEAR, LOG, OPERATORS
from evorun.runtime.jit import compile_kernel, compile_short_kernel
from evorun.search.trees.propagation import (
    MAX_LOSS,
    RowBlocks,
    Workspace,
    compute_gram,
    find_subtree_end,
)

# Weights have a Student's t prior. Inputs and target are scaled, so most weights are below 1; the
# heavy tail allows the large ones that an exact law may need.
PRIOR_PRECISION = 6.0
PRIOR_DEGREES = 4.0  # of freedom
LOGISTIC_PRIOR_DEGREES = 50.0  # nearly Gaussian, or the logits of separable classes diverge
MAX_REJECTED_STEPS = 4  # consecutive; each multiplies the damping by 10
INITIAL_DAMPING = 1e-3
MIN_DAMPING = 1e-7  # the Gram matrix has float32 precision

# Description lengths are in deviance units: twice the log likelihood that a part must gain.
# Structural constants are not tuned: an exponent in twelfths, a bias of 0, and the coefficient of 1
# that a sum keeps under a power or a logarithm.
CONSTANT_LENGTH = 1.8  # with its input, a term of a linear model costs 2.5
LEAF_LENGTH = 0.7
FACTOR_LENGTH = 2.0  # an input in a product, which has no coefficient to pay for it
CENTERED_LENGTH = 0.5  # extra for a centered factor, which is printed as (x - 3.2)
FUNCTION_LENGTH = 2.0
PERIODIC_LENGTH = 2.5  # extra for a periodic function, whose frequency can fit noise
PERIODIC_MASK = sum(1 << code for code, operator in enumerate(OPERATORS) if operator.is_periodic)
INTEGER, HALF_INTEGER, FRACTION, REAL = range(4)  # exponent kinds; FRACTION is thirds or quarters
EXPONENT_LENGTHS = (0.6, 2.0, 4.5, 6.5)  # by kind; an exponent of 1 costs nothing
DEGREE_LENGTH = 0.6  # extra per unit of abs(exponent) above 1
MAX_SNAP_DENOMINATOR = 4
MAX_SIMPLE_EXPONENT = 8  # a larger exponent counts as REAL
FORBIDDEN_LENGTH = 1e12


@compile_short_kernel
def compute_prior(
    genome: np.ndarray, parents: np.ndarray, free: np.ndarray, is_logistic: bool
) -> tuple[float, np.ndarray]:
    """Return twice the negative log prior, and each weight's precision at its current value."""
    degrees = LOGISTIC_PRIOR_DEGREES if is_logistic else PRIOR_DEGREES
    penalty = 0.0
    precision = np.zeros(len(free))
    for k in range(len(free)):
        node, field = free[k, 0], free[k, 1]
        if node == 0:  # the intercept is never shrunk
            continue
        is_exponent = field == WEIGHT and genome[parents[node], KIND] != SIGMA
        base_precision = 1.0 if is_exponent else PRIOR_PRECISION
        scale = 1 + base_precision * genome[node, field] * genome[node, field] / degrees
        penalty += degrees * np.log(scale)
        precision[k] = base_precision / scale
    return penalty, precision


@compile_short_kernel
def compute_cholesky(
    gram: np.ndarray, ridge: np.ndarray, noise: float, damping: float
) -> np.ndarray:
    """Return the lower factor of `gram` with noise * ridge and damping added to the diagonal."""
    count = len(ridge)
    lower = np.empty((count, count))
    for i in range(count):
        for k in range(i + 1):
            value = gram[i, k]
            for m in range(k):
                value -= lower[i, m] * lower[k, m]
            if k < i:
                lower[i, k] = value / lower[k, k]
            else:
                extra = noise * ridge[i] + damping * (gram[i, i] + 1.0) + 1e-12
                lower[i, i] = np.sqrt(abs(value) + extra)  # rounding can leave it below zero
    return lower


@compile_short_kernel
def solve_lower(lower: np.ndarray, values: np.ndarray) -> None:
    for i in range(len(lower)):
        value = values[i]
        for k in range(i):
            value -= lower[i, k] * values[k]
        values[i] = value / lower[i, i]


@compile_short_kernel
def solve_upper(lower: np.ndarray, values: np.ndarray) -> None:
    for i in range(len(lower) - 1, -1, -1):
        value = values[i] = values[i] / lower[i, i]
        for k in range(i):
            values[k] -= lower[i, k] * value


@compile_kernel
def run_levenberg_marquardt(
    genome: np.ndarray,
    parents: np.ndarray,
    free: np.ndarray,
    blocks: RowBlocks,
    workspace: Workspace,
    steps: int,
    tolerance: float,
    no_proposals: tuple[np.ndarray, np.ndarray],
) -> tuple[float, np.ndarray]:
    """Tune the `free` weights in place. Return the final loss and Gram matrix.

    The ridge is the prior times the noise variance, so it shrinks noisy fits and not exact ones.
    Tuning ends when a step's relative gain is below `tolerance`.
    """
    count = len(free)
    accepted = np.empty(count)
    step = np.empty(count)
    gram = np.empty((0, 0))
    ridge = np.empty(0)
    loss = np.inf
    cost = MAX_LOSS
    noise = 0.0
    damping = 8 * INITIAL_DAMPING
    rejected = 0
    while True:
        penalty, precision = compute_prior(genome, parents, free, blocks.is_logistic)
        limit = cost - noise * penalty / blocks.row_count
        trial_loss, trial_gram = compute_gram(
            genome, parents, free, blocks, workspace, limit, no_proposals[0], no_proposals[1]
        )
        if trial_loss < limit:
            loss, gram, ridge = trial_loss, trial_gram, precision
            noise = 1.0 if blocks.is_logistic else loss
            # A close fit has narrow valleys, in which a damped step gains little.
            is_undamped = damping <= 10 * max(loss, MIN_DAMPING)
            converged = limit - trial_loss < tolerance * loss and is_undamped
            cost = loss + noise * penalty / blocks.row_count
            steps -= 1
            if steps < 0 or converged:
                return loss, gram
            for k in range(count):
                accepted[k] = genome[free[k, 0], free[k, 1]]
            damping = max(min(damping / 8, loss), MIN_DAMPING)
            rejected = 0
        elif loss == np.inf:
            return loss, trial_gram
        else:
            damping *= 10
            rejected += 1
        for k in range(count):
            step[k] = gram[count, k] - noise * ridge[k] * accepted[k]
        lower = compute_cholesky(gram, ridge, noise, damping)
        solve_lower(lower, step)
        solve_upper(lower, step)
        failed = rejected == MAX_REJECTED_STEPS
        for k in range(count):
            genome[free[k, 0], free[k, 1]] = accepted[k] if failed else accepted[k] + step[k]
        if failed:
            return loss, gram


@compile_short_kernel
def score_proposals(
    gram: np.ndarray, ridge: np.ndarray, noise: float, proposal_count: int
) -> np.ndarray:
    """Return each proposal's loss reduction and weight, shape (2, proposal_count).

    Both are those of one Gauss-Newton step, in which the tree's own weights move too.
    """
    count = len(ridge)
    lower = compute_cholesky(gram, ridge, noise, 1e-6)
    for row in range(count, count + 1 + proposal_count):
        solve_lower(lower, gram[row])
    scores = np.zeros((2, proposal_count))
    for k in range(proposal_count):
        row = count + 1 + k
        curvature = gram[row, row] * 1.00001
        gradient = gram[row, count]
        for m in range(count):
            curvature -= gram[row, m] * gram[row, m]
            gradient -= gram[row, m] * gram[count, m]
        curvature = max(curvature, 0.0) + noise * PRIOR_PRECISION + 1e-9
        if gradient * gradient / curvature < MAX_LOSS:
            scores[0, k] = gradient * gradient / curvature
            scores[1, k] = gradient / curvature
    return scores


def get_exponent_lengths(allowed: frozenset[str]) -> np.ndarray:
    """Return the length of each kind of exponent. A forbidden kind is always rounded away."""
    lengths = np.array(EXPONENT_LENGTHS)
    if "power" not in allowed:
        lengths[FRACTION if "sqrt" in allowed else HALF_INTEGER :] = FORBIDDEN_LENGTH
    return lengths


@compile_short_kernel
def classify_exponent(exponent: float) -> int:
    twelfths = np.rint(12 * exponent)
    if not (abs(twelfths - 12 * exponent) < 1e-12 and abs(exponent) <= MAX_SIMPLE_EXPONENT):
        return REAL
    if twelfths % 12 == 0:
        return INTEGER
    return HALF_INTEGER if twelfths % 6 == 0 else FRACTION


@compile_short_kernel
def find_free_weights(genome: np.ndarray, parents: np.ndarray) -> np.ndarray:
    """Return the (node, field) index of each tunable weight, shape (count, 2)."""
    indices = np.empty((2 * len(genome), 2), np.int64)
    count = 0
    for node in range(len(genome)):
        for field in range(WEIGHT, BIAS + 1):
            value = genome[node, field]
            unit = parents[node] if field == WEIGHT else node
            if unit < 0 or value == 0:
                continue
            if genome[unit, KIND] == POWER:
                is_fixed = classify_exponent(value) != REAL
            else:
                code = genome[unit, CODE]
                is_fixed = abs(value) == 1 and unit > 0 and (code == LINEAR or code == LOG)
            if not is_fixed:
                indices[count, 0] = node
                indices[count, 1] = field
                count += 1
    return indices[:count]


@compile_short_kernel
def measure_length(
    genome: np.ndarray, parents: np.ndarray, free: np.ndarray, centered_count: int
) -> tuple[float, int]:
    """Return the description length, and a bit mask of the operators used."""
    length = 0.0
    operator_mask = 0
    for k in range(len(free)):
        if free[k, 1] == BIAS or genome[parents[free[k, 0]], KIND] == SIGMA:
            length += CONSTANT_LENGTH
    for node in range(1, len(genome)):
        is_factor = genome[parents[node], KIND] == POWER
        if is_factor and genome[node, WEIGHT] != 1:
            length += EXPONENT_LENGTHS[classify_exponent(genome[node, WEIGHT])]
            extra_degree = max(abs(genome[node, WEIGHT]) - 1, 0.0)
            length += DEGREE_LENGTH * min(extra_degree, MAX_SIMPLE_EXPONENT)
        if genome[node, KIND] == INPUT:
            length += FACTOR_LENGTH if is_factor else LEAF_LENGTH
            length += CENTERED_LENGTH if is_factor and genome[node, CODE] < centered_count else 0.0
        elif genome[node, KIND] == SIGMA:
            length += 0.0 if genome[node, CODE] == LINEAR else FUNCTION_LENGTH
            length += PERIODIC_LENGTH if PERIODIC_MASK >> int(genome[node, CODE]) & 1 else 0.0
            operator_mask |= 1 << int(genome[node, CODE])
    return length, operator_mask


@compile_short_kernel
def snap_weights(
    genome: np.ndarray,
    parents: np.ndarray,
    free: np.ndarray,
    gram: np.ndarray,
    ridge: np.ndarray,
    noise: float,
    saving_factor: float,
    lengths: np.ndarray,
    force: bool,
) -> np.ndarray:
    """Return a copy with exponents rounded and terms dropped, or no rows if nothing changes.

    A change is made if the length saved, times `saving_factor`, exceeds its Wald statistic. The
    other weights compensate (optimal brain surgeon). `lengths` is by kind of exponent. `force`
    drops one term at any cost.
    """
    count, real = len(free), lengths[REAL]
    lower = compute_cholesky(gram, ridge, noise, 1e-7)
    inverse = np.zeros((count, count))
    for k in range(count):
        inverse[k, k] = 1.0
        solve_lower(lower, inverse[k])
        solve_upper(lower, inverse[k])
    result = genome.copy()
    changed = False
    while True:
        best, best_target, min_cost = -1, 0.0, np.inf
        for k in range(count):
            node, field = free[k, 0], free[k, 1]
            if not inverse[k, k] > 0:
                continue
            value = result[node, field]
            is_exponent = field == WEIGHT and genome[parents[node], KIND] == POWER
            drop_saving = real + FACTOR_LENGTH - LEAF_LENGTH if is_exponent else CONSTANT_LENGTH
            if field == WEIGHT:
                drop_saving += LEAF_LENGTH * (find_subtree_end(genome, node) - node)
            target, cost, max_gain = 0.0, np.inf, -np.inf
            for denominator in range(MAX_SNAP_DENOMINATOR + 1 if is_exponent else 1):
                rounded = np.rint(value * denominator) / denominator if denominator else 0.0
                saving = real - lengths[classify_exponent(rounded)] if rounded else drop_saving
                wald = (value - rounded) * (value - rounded) / inverse[k, k] / noise
                gain = saving_factor * saving - wald
                if gain > max_gain and (gain > 0 or (force and field == WEIGHT and not rounded)):
                    target, cost, max_gain = rounded, wald / saving, gain
            if cost < min_cost:
                best, best_target, min_cost = k, target, cost
        if best < 0:
            break
        changed = True
        force = force and not (best_target == 0 and free[best, 1] == WEIGHT)
        pivot = inverse[best, best]
        shift = (best_target - result[free[best, 0], free[best, 1]]) / pivot
        for k in range(count):
            if k != best and inverse[k, k] > 0:
                covariance = inverse[best, k]
                result[free[k, 0], free[k, 1]] += covariance * shift
                for m in range(count):
                    inverse[k, m] -= covariance / pivot * inverse[best, m]
        result[free[best, 0], free[best, 1]] = best_target
        inverse[best, best] = 0.0

    kept = node = 0
    while changed and node < len(result):
        if node and result[node, WEIGHT] == 0:
            node = find_subtree_end(result, node)
            continue
        for field in range(5):
            result[kept, field] = result[node, field]
        kept += 1
        node += 1
    return result[:kept]
