"""Seeds for laws that are sparse sums of products once the target is transformed.

The square of a distance, the reciprocal of a parallel resistance and the logarithm of a Boltzmann
factor are such sums. Stepwise regression finds them where mutations would need several changes.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from evorun.models.expression.algebra import get_factors, simplify_tree
from evorun.models.expression.expression_tree import (
    SIGMA,
    ExpressionNode,
    evaluate_tree,
    make_leaf,
    make_product,
    make_sum,
)
from evorun.models.expression.operators import CODES, EXP, LOG
from evorun.search.trees.tree_fitter import TreeFitter
from evorun.search.trees.tree_mutations import extract_common_factors

ROW_COUNT = 128
# The terms that each step keeps: from the best power law, and from a whole dictionary.
FIRST_SCHEDULE: tuple[int, ...] = (1, 2, 2, 3, 3, 4, 4, 6, 6, 10, 10)
SECOND_SCHEDULE = (8, 4, 2, 3, 4)
ADDED_TERMS = 16  # in each step
POOL_SIZE = 200  # of the candidate terms from which those are selected
MAX_EXPONENT = 6
MAX_FUNCTION_ATOMS = 64
MAX_SHORT_TERMS = 4  # a longer sum may be an approximation, and is a seed only if it is exact
MAX_EXACT_TERMS = 6  # except under a root, where squared differences expand to many terms
TERM_COST = 14.0  # in deviance
RESIDUAL_FLOOR = 1e-6  # relative; the inputs have float32 precision
MAX_EXACT_ERROR = 3 * RESIDUAL_FLOOR**2
WEIGHT_PERCENTILE = 10  # of abs(target), below which the errors are absolute
LENGTH_DISCOUNT = 0.8  # on the gain of a term, per unit of its total degree
ARGUMENT_RANGE = (0.3, 40.0)  # of the largest argument of a function, in user units
SQUARE_TOLERANCE = 1e-3  # on the cross term of a square
LOGARITHM = 0  # stands for this transform among the powers of the target
# The functions that the terms may contain, and the powers of the target that are tried with them.
STAGES = (
    ((), (1, 2, -1, -2, LOGARITHM)),
    (("sin", "cos"), (1, 2)),
    (("sin", "cos", "exp", "log"), (1, LOGARITHM)),
)

type Exponents = tuple[int, ...]  # one per atom


@dataclass(frozen=True)
class TermSearch:
    """Stepwise regression over products of powers of `atoms`."""

    atoms: np.ndarray  # shape (atom_count, row_count)
    shifts: np.ndarray  # changes of the exponents, shape (shift_count, atom_count)
    shift_values: np.ndarray  # shape (shift_count, row_count)
    target: np.ndarray  # weighted
    sqrt_weight: np.ndarray
    fixed: np.ndarray  # regressors that are always included, shape (count, row_count)

    def evaluate_term(self, term: Exponents) -> np.ndarray:
        used = np.flatnonzero(term)
        return self.sqrt_weight * (self.atoms[used] ** np.array(term)[used, None]).prod(0)

    def select_dictionary(self, first: Exponents, input_count: int) -> list[Exponents]:
        """Return `first` and all products up to degree 2, alone and times the best one function.

        On narrow ranges, adding terms a few at a time approximates a function by its series.
        """
        unit = np.eye(len(self.atoms), dtype=int)
        pairs = itertools.combinations_with_replacement([0 * unit[0], *unit[:input_count]], 2)
        base = list(dict.fromkeys([first, *(tuple((a + b).tolist()) for a, b in pairs)]))
        columns = np.array(list(map(self.evaluate_term, base)))

        def compute_error(index: int) -> float:
            design = np.vstack([self.fixed, columns, columns * self.atoms[index], self.target])
            return abs(np.linalg.qr(design.T, mode="r")[-1, -1])

        best = min(range(input_count, len(self.atoms)), key=compute_error)
        return [*base, *map(tuple, (base + unit[best]).tolist())]

    def find_terms(
        self, initial: list[Exponents], schedule: tuple[int, ...]
    ) -> tuple[dict[Exponents, float], np.ndarray, float]:
        """Return the best terms' coefficients, those of `fixed`, and the relative squared error.

        Each step adds many terms. Once the law's are among them, all others become insignificant.
        """
        terms = {term: self.evaluate_term(term) for term in initial}
        best: tuple[dict[Exponents, float], np.ndarray, float] = {}, np.empty(0), math.inf
        best_cost = math.inf
        for max_count in schedule:
            basis, coefficients, error = self._eliminate_terms(terms, max_count)
            cost = len(self.target) * math.log(error) + TERM_COST * len(terms)
            if cost < best_cost:
                fixed, values = np.split(coefficients, [len(self.fixed)])
                best = dict(zip(terms, values.tolist(), strict=True)), fixed, error
                best_cost = cost
                if error < MAX_EXACT_ERROR:
                    break
            terms |= self._select_terms(terms, basis)
        return best

    def _eliminate_terms(
        self, terms: dict[Exponents, np.ndarray], max_count: int
    ) -> tuple[np.ndarray, np.ndarray, float]:
        """Delete the least significant `terms`. Return a basis, the coefficients and the error."""
        total, fixed_count = self.target @ self.target, len(self.fixed)
        design = np.vstack([self.fixed, *terms.values()]).T
        norms = np.linalg.norm(design, axis=0)
        basis, triangle = np.linalg.qr(design / norms)
        factor = np.linalg.inv(triangle)  # of the coefficients' covariance
        projection = basis.T @ self.target
        error = np.square(self.target - basis @ projection).sum() / total + RESIDUAL_FLOOR**2
        keys, kept = list(terms), list(range(len(norms)))
        lengths = np.append(np.zeros(fixed_count), np.abs(keys).sum(1))
        while len(kept) > fixed_count + 1:
            increases = (factor @ projection) ** 2 / np.square(factor).sum(1) / total
            scores = increases * LENGTH_DISCOUNT ** lengths[kept]
            weakest = fixed_count + scores[fixed_count:].argmin()
            is_weak = len(self.target) * math.log1p(increases[weakest] / error) < TERM_COST
            if not is_weak and len(kept) <= fixed_count + max_count:
                break
            direction = factor[weakest] / np.linalg.norm(factor[weakest])
            factor = np.delete(factor - np.outer(factor @ direction, direction), weakest, 0)
            error += increases[weakest]
            del terms[keys[kept.pop(weakest) - fixed_count]]
        basis, triangle = np.linalg.qr((design / norms)[:, kept])
        return basis, np.linalg.solve(triangle, basis.T @ self.target) / norms[kept], error

    def _select_terms(
        self, terms: dict[Exponents, np.ndarray], basis: np.ndarray
    ) -> dict[Exponents, np.ndarray]:
        """Return the neighbors of the terms and of the constant that most reduce the residuals."""
        residuals = self.target - basis @ (basis.T @ self.target)
        parents = {(0,) * len(self.atoms): self.sqrt_weight} | terms
        values = np.array(list(parents.values())).T
        directions = np.column_stack([residuals, basis])
        outer_products = (values[:, :, None] * directions[:, None]).reshape(len(basis), -1)
        products = self.shift_values @ outer_products
        products = products.reshape(len(self.shifts), len(parents), -1) ** 2
        squares = self.shift_values**2 @ values**2
        remainders = squares - products[:, :, 1:].sum(2)
        gains = np.where(remainders > 1e-11 * squares, products[:, :, 0] / remainders, 0.0)
        exponents = self.shifts[:, None] + np.array(list(parents))
        lengths = np.abs(exponents).sum(2)
        is_allowed = np.abs(exponents).max(2) <= MAX_EXPONENT
        gains = np.nan_to_num(gains, posinf=0) * is_allowed * LENGTH_DISCOUNT**lengths
        order = np.argsort(-gains, axis=None)[:POOL_SIZE]
        pool = exponents.reshape(-1, len(self.atoms))[order[gains.ravel()[order] > 0]]
        columns = values.T[order % len(parents)] * self.shift_values[order // len(parents)]
        columns = columns[: len(pool)] / np.linalg.norm(columns[: len(pool)], axis=1, keepdims=True)
        # Forward selection in the pool, so that the new terms differ from each other.
        orthogonal = columns - columns @ basis @ basis.T
        discounts = LENGTH_DISCOUNT ** np.abs(pool).sum(1)
        selected = {}
        for _ in range(min(ADDED_TERMS, len(pool))):
            remainders = np.square(orthogonal).sum(1)
            scores = np.where(remainders > 1e-12, (orthogonal @ residuals) ** 2 / remainders, 0)
            scores *= discounts
            if not scores[index := scores.argmax()] > 0:
                break
            term = tuple(pool[index].tolist())
            selected[term] = self.evaluate_term(term)
            direction = orthogonal[index] / math.sqrt(remainders[index])
            orthogonal -= np.outer(orthogonal @ direction, direction)
        return selected


def iter_linearized_laws(
    fitter: TreeFitter, codes: list[int], *, with_functions: bool
) -> Iterator[list[ExpressionNode]]:
    """For each transform, until one is exact, yield any trees of the uncentered inputs `codes`."""
    data, allowed = fitter.data, fitter.settings.allowed_operators
    rows = np.flatnonzero(data.y[:, 0])[:ROW_COUNT]
    y, columns = data.y[rows, 0], dict(enumerate(data.x[rows].T.astype(float)))
    can_divide = np.array([columns[code].all() and "div" in allowed for code in codes])
    divisors = list(itertools.compress(codes, can_divide))
    logarithms = np.log(np.abs([columns[code] for code in divisors])).reshape(-1, len(y))
    design = np.column_stack([*logarithms, np.ones(len(y))])
    for names, powers in STAGES if with_functions else STAGES[:1]:
        functions = _list_function_atoms(fitter, codes, columns, allowed.intersection(names))
        if names and not functions:
            continue
        nodes = [*map(make_leaf, codes), *functions]
        atoms = np.array([evaluate_tree(node, columns, len(y)) for node in nodes])
        shifts = _list_shifts(can_divide, len(nodes))
        shift_values = np.ones((len(shifts), len(y)))
        for values, changes in zip(atoms, shifts.T, strict=True):
            shift_values[changes != 0] *= values ** changes[changes != 0, None]
        exponents = np.zeros(len(nodes))  # of the best power law
        exponents[np.flatnonzero(can_divide)] = np.linalg.lstsq(design, np.log(np.abs(y)))[0][:-1]
        for power in powers:
            if (abs(power) == 2 and y.min() < 0 < y.max()) or (not power and "exp" not in allowed):
                continue
            try:
                with np.errstate(all="ignore"):
                    target = y**power if power else np.log(np.abs(y))
                    weight = 1 / np.hypot(target, np.percentile(np.abs(target), WEIGHT_PERCENTILE))
                    weight, fixed = (weight, logarithms[:0]) if power else (weight**0, logarithms)
                    search = TermSearch(atoms, shifts, shift_values, target * weight, weight, fixed)
                    first = (power * exponents).round().clip(-4, 4).astype(int)
                    initial, schedule = [tuple(first.tolist())], FIRST_SCHEDULE
                    if names:
                        initial = search.select_dictionary(initial[0], len(codes))
                        schedule = SECOND_SCHEDULE
                    terms, free_exponents, error = search.find_terms(initial, schedule)
                is_short = 0 < len(terms) <= MAX_SHORT_TERMS
                is_exact = error < MAX_EXACT_ERROR and (power == 2 or len(terms) <= MAX_EXACT_TERMS)
                if not (is_short or is_exact):
                    yield []
                    continue
                factors = [_build_sum(nodes, terms).with_weight(1 / (power or 1))]
                if power == LOGARITHM:
                    factors = [make_sum(*factors, code=EXP)]
                    rounded = free_exponents.round(3).tolist()
                    factors += map(make_leaf, divisors, rounded, strict=True)
                sign = 1.0 if power % 2 else float(np.sign(y[0]))
                tree = simplify_tree(make_sum(make_product(*factors, weight=sign)))
                yield [simplify_tree(extract_common_factors(tree)), tree]
            except ArithmeticError, np.linalg.LinAlgError:
                continue
            if is_exact and len(terms) <= (MAX_EXACT_TERMS if power == 2 else MAX_SHORT_TERMS - 1):
                return


def _build_sum(nodes: list[ExpressionNode], terms: dict[Exponents, float]) -> ExpressionNode:
    products = (
        make_product(*map(ExpressionNode.with_weight, nodes, term, strict=True), weight=coefficient)
        for term, coefficient in terms.items()
    )
    return complete_squares(simplify_tree(make_sum(*products)))


def _list_shifts(can_divide: np.ndarray, atom_count: int) -> np.ndarray:
    """Return the changes of one or two exponents, of which at most one is a function's."""
    unit = np.eye(atom_count, dtype=int)
    single = [
        power * unit[index]
        for index, is_divisor in enumerate(can_divide)
        for power in ((1, 2, -1, -2) if is_divisor else (1, 2))
    ]
    simple = [shift for shift in single if np.abs(shift).max() == 1]
    functions = list(unit[len(can_divide) : atom_count])
    pairs = [a + b for a, b in itertools.combinations(single, 2)]
    pairs += [a + b for a, b in itertools.product(simple, functions)]
    shifts = np.unique([*single, *functions, *pairs], axis=0)
    return shifts[shifts.any(1)]


def _list_function_atoms(
    fitter: TreeFitter, codes: list[int], columns: dict[int, np.ndarray], allowed: frozenset[str]
) -> list[ExpressionNode]:
    """Return functions of inputs, and of their pairs, whose arguments need no constant."""
    space = fitter.space
    user_leaves = {code: make_leaf(code, space.inputs[code].scale) for code in codes}
    arguments: list[tuple[ExpressionNode, tuple[str, ...]]] = [
        (make_sum(user_leaves[code]), ("sin", "cos", "exp")) for code in codes
    ]
    for a, b in itertools.combinations(codes, 2):
        arguments.append(
            (make_sum(user_leaves[a], user_leaves[b].with_weight(-user_leaves[b].weight)), ("cos",))
        )
    for power, pairs in ((1, itertools.combinations), (-1, itertools.permutations)):
        for a, b in pairs(codes, 2):
            weight = user_leaves[a].weight * user_leaves[b].weight ** power
            product = make_sum(make_product(make_leaf(a), make_leaf(b, power), weight=weight))
            arguments.append((product, ("sin", "cos", "exp") if power == 1 else ("exp",)))
    log_codes = [code for code in codes if code in space.positive and "log" in allowed]
    atoms = [make_sum(make_leaf(code), code=LOG) for code in log_codes]
    for code in log_codes:
        maximum = user_leaves[code].weight * space.ranges[code][1]
        if maximum < 1:  # a rate, as in (1 + rate) ** years
            atoms.append(make_sum(user_leaves[code], bias=1.0, code=LOG))
    for argument, names in arguments:
        largest = np.abs(evaluate_tree(argument, columns, len(columns[0]))).max()
        if ARGUMENT_RANGE[0] < largest < ARGUMENT_RANGE[1]:
            atoms += [
                make_sum(argument.with_weight(-1.0 if name == "exp" else 1.0), code=CODES[name])
                for name in names
                if name in allowed
            ]
    return atoms[:MAX_FUNCTION_ATOMS]


def complete_squares(unit: ExpressionNode) -> ExpressionNode:
    """Rewrite terms u^2 + 2 * u * v + v^2 of a sum in normal form as (u + v)^2."""
    assert unit.kind == SIGMA
    terms: dict[frozenset, float] = {}  # each coefficient, by its term's (base, exponent) pairs
    for term in unit.children:
        pairs = ((factor.with_weight(1.0), factor.weight) for factor in get_factors(term))
        terms[frozenset(pairs)] = term.weight
    if unit.bias:
        terms[frozenset()] = unit.bias
    squares = []
    for first, second in itertools.combinations(list(terms), 2):
        if first not in terms or second not in terms or terms[first] * terms[second] <= 0:
            continue
        u, v = dict(first), dict(second)
        cross = frozenset((k, p) for k in u | v if (p := (u.get(k, 0) + v.get(k, 0)) / 2))
        ratio = terms.get(cross, 0.0) / (2 * terms[first])
        if abs(ratio**2 * terms[first] / terms[second] - 1) < SQUARE_TOLERANCE:
            common = {k: min(u.get(k, 0), v.get(k, 0)) for k in u | v}
            roots = [
                make_product(
                    *(k.with_weight((side.get(k, 0) - p) / 2) for k, p in sorted(common.items()))
                )
                for side in (u, v)
            ]
            square = make_sum(roots[0], roots[1].with_weight(ratio), weight=2.0)
            factors = itertools.starmap(ExpressionNode.with_weight, sorted(common.items()))
            squares.append(make_product(square, *factors, weight=terms[first]))
            del terms[first], terms[second], terms[cross]
    others = [
        make_product(*itertools.starmap(ExpressionNode.with_weight, sorted(key)), weight=weight)
        for key, weight in terms.items()
    ]
    return make_sum(*squares, *others)
