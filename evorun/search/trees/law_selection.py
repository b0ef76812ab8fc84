"""Selection among formulas by marginal likelihood, which needs no validation rows."""

import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from evorun.models.expression.algebra import (
    Range,
    expand_shifted_powers,
    factor_equal_terms,
    get_constant_pivot,
    get_display_pivot,
    is_defined,
    simplify_tree,
)
from evorun.models.expression.expression_tree import (
    DEPTH,
    WEIGHT,
    ExpressionNode,
    from_genome,
    is_linear,
    to_genome,
)
from evorun.models.expression.monotonicity import is_monotone
from evorun.models.expression.tree_predictor import MAX_RIVAL_CRITERION
from evorun.search.trees.curve_fitting import CurveFit, Sample, TreeCurve, fit_curve
from evorun.search.trees.dimensions import TreeUnits
from evorun.search.trees.form_prior import compute_form_cost, compute_shape_cost, is_power_law
from evorun.search.trees.output_clipping import extend_range
from evorun.search.trees.poles import is_defined_on_rows
from evorun.search.trees.propagation import find_parents
from evorun.search.trees.science_forms import Seed
from evorun.search.trees.tree_fitter import TreeFitter
from evorun.search.trees.tree_preset import TreeProblem
from evorun.search.trees.tuning_kernels import HALF_INTEGER, find_free_weights

MIN_DEGREES_OF_FREEDOM = 2  # with one, some form nearly always passes through all points
# Prior costs, in deviance units:
PROPORTIONAL_NOISE_COST = 4.0
NEARBY_POLE_COST = 6.0  # within half of an input's range beyond the rows
INNER_POLE_COST = 12.0  # between the rows
DIMENSIONAL_CONSTANT_COST = 2.0
MAX_SNAP_Z_SCORE = 4.0  # of an exponent's distance from a multiple of a half
MAX_FRONT_FORMULAS = 10
MAX_FRONT_DIFFERENCE = 40.0  # for a form with more constants than the selected one
MIN_CURVE_DISTANCE = 0.05  # between distinct forms: the norm over the rows, in standard deviations


class Candidate(NamedTuple):
    fit: CurveFit
    genome: np.ndarray | None = None  # of an evolved tree, in the search's scaled inputs

    @property
    def tree(self) -> ExpressionNode:
        return from_genome(self.fit.curve.build_genome(self.fit.values))


@dataclass(frozen=True, eq=False)
class LawFitter:
    """Refits trees of the search in user units, under one noise model."""

    fitter: TreeFitter  # its row weights approximate that model
    sample: Sample
    problem: TreeProblem
    dimensions: TreeUnits | None  # of the user inputs

    @cached_property
    def _ranges(self) -> list[Range]:
        space = self.problem.space
        return list(map(space.get_user_range, range(len(space.user_inputs))))

    def fit_candidates(self, seeds: Iterable[Seed], max_count: int) -> list[Candidate]:
        """Fit the `max_count` most promising trees, and the best with each few constants."""
        ranked = sorted(
            ((*self._estimate_criterion(seed), k), seed) for k, seed in enumerate(seeds)
        )
        candidates: list[Candidate] = []
        counts = set()
        losses: list[tuple[int, float]] = []
        for (_, count, _), seed in ranked:
            loss = seed.individual.loss
            is_repeat = any(c == count and abs(loss - other) < 1e-5 * loss for c, other in losses)
            if count > max(len(self.sample) - MIN_DEGREES_OF_FREEDOM, 1) or is_repeat:
                continue
            if len(losses) < max_count or (count <= 3 and count not in counts):
                with suppress(ArithmeticError):
                    if fits := list(self._iter_fits(seed)):
                        genome = seed.individual.genome if seed.cost is None else None
                        candidates += [Candidate(fit, genome) for fit in fits]
                        counts.add(count)
                        losses.append((count, loss))
        return candidates

    def _estimate_criterion(self, seed: Seed) -> tuple[float, int]:
        """Return the criterion by the kernels' loss, up to a constant, and the constant count."""
        individual, fitter, row_count = seed.individual, self.fitter, len(self.sample)
        count = len(_find_constants(individual.genome))
        variance = individual.loss * row_count / max(row_count - count, 1) + fitter.loss_floor
        signal = fitter.baseline_loss * row_count / max(count, 1)
        cost = seed.cost
        if cost is None:
            cost = compute_form_cost(individual.tree, len(self._ranges))
        cost *= fitter.settings.size_penalty
        return row_count * math.log(variance) + count * math.log1p(signal / variance) + cost, count

    def _iter_fits(self, seed: Seed) -> Iterator[CurveFit]:
        """Yield the tree's fit, and for a power law also those with rounded exponents."""
        space, scaling = self.problem.space, self.problem.scaling
        tree = scaling.to_user_units(space.to_user_units(seed.individual.tree))
        forms = [simplify_tree(tree, get_display_pivot)]
        if (expanded := expand_shifted_powers(forms[0])) != forms[0]:
            forms.append(simplify_tree(expanded, get_display_pivot))
        if seed.cost is not None:
            forms.append(simplify_tree(tree, get_constant_pivot))
        genomes = [to_genome(factor_equal_terms(form)) for form in forms]
        fit = self._fit_genome(min(genomes, key=lambda g: len(_find_constants(g))), seed.cost)
        while fit:
            yield fit
            fit = self._snap_exponent(fit)

    def _snap_exponent(self, fit: CurveFit) -> CurveFit | None:
        """Return a power law with its nearest exponent rounded to a half, if one is near."""
        genome = fit.curve.build_genome(fit.values)
        if not is_power_law(from_genome(genome)):
            return None
        assert isinstance(fit.curve, TreeCurve)
        step = 0.5 if {"sqrt", "power"} & self.fitter.settings.allowed_operators else 1.0
        options = []
        for (node, _), value, error in zip(
            fit.curve.free, fit.values, fit.covariance[1], strict=True
        ):
            if genome[node, DEPTH] == 2 and error:
                for rounded in (round(value), step * round(value / step)):
                    z_score = abs(value - rounded) / error
                    options.append((z_score + HALF_INTEGER * bool(rounded % 1), node, rounded))
        if not options or min(options)[0] > MAX_SNAP_Z_SCORE:
            return None
        _, node, rounded = min(options)
        inputs = np.abs(self.sample.columns[int(genome[node, 2])])
        typical = np.exp(np.log(inputs[inputs > 0]).mean())
        genome[1, WEIGHT] *= typical ** (genome[node, WEIGHT] - rounded)
        genome[node, WEIGHT] = rounded
        genome = to_genome(simplify_tree(from_genome(genome)))
        if len(_find_constants(genome)) >= len(fit.values):  # a large exponent stays a constant
            return None
        return self._fit_genome(genome, None)

    def _fit_genome(self, genome: np.ndarray, cost: float | None) -> CurveFit | None:
        """`cost` is that of a listed form. Return None if a row is outside the domain."""
        sample, settings, free = self.sample, self.fitter.settings, _find_constants(genome)
        max_count = max(len(sample) - MIN_DEGREES_OF_FREEDOM, 1)
        if len(free) > min(max_count, settings.max_weights or max_count):
            return None
        curve = TreeCurve(genome, free)
        fit = fit_curve(curve, genome[*free.T], sample, 0.0)
        tree = from_genome(curve.build_genome(fit.values))
        if not fit.is_finite:
            return None
        space = self.problem.space
        if space.directions and not is_monotone(
            tree, space.user_inputs, space.directions, self._ranges
        ):
            return None
        # A free exponent keeps its full cost, so that it must clearly beat a round one.
        is_listed = is_linear(tree) or (cost is not None and not is_power_law(tree))
        if cost is None:
            cost = compute_form_cost(tree, len(self._ranges))
        cost += compute_shape_cost(tree, sample.columns, len(sample))
        if self.dimensions:
            cost += DIMENSIONAL_CONSTANT_COST * self.dimensions.count_dimensional_constants(tree)
        if not is_defined(tree, list(itertools.starmap(extend_range, self._ranges))):
            cost += NEARBY_POLE_COST
            if not is_defined(tree, self._ranges):
                is_exact = fit.variance < 1e-3 * np.mean(sample.deviations**2)
                if not (is_exact and is_defined_on_rows(tree, sample.columns, len(sample))):
                    return None
                cost += INNER_POLE_COST
        cost = settings.size_penalty * cost + PROPORTIONAL_NOISE_COST * sample.is_proportional
        return replace(fit, form_cost=cost, is_listed=is_listed)


def _find_constants(genome: np.ndarray) -> np.ndarray:
    return find_free_weights(genome, find_parents(genome))


def rank_candidates(candidates: Iterable[Candidate]) -> list[Candidate]:
    return sorted(candidates, key=lambda candidate: candidate.fit.criterion)


def select_distinct_forms(candidates: Iterable[Candidate]) -> list[Candidate]:
    """Return the best candidate, the best for each number of constants, and its close rivals."""
    ranked = rank_candidates(candidates)
    best = ranked[0].fit
    kept: list[Candidate] = []
    structures = set()
    for candidate in ranked:
        fit, difference = candidate.fit, candidate.fit.criterion - best.criterion
        count, structure = len(fit.values), _get_structure(fit)
        if structure in structures or any(_is_same_curve(fit, other.fit) for other in kept):
            continue
        structures.add(structure)
        counts = [len(other.fit.values) for other in kept]
        is_new_size = count not in counts and (
            count < len(best.values) or difference < MAX_FRONT_DIFFERENCE
        )
        has_room = len(kept) < MAX_FRONT_FORMULAS // 2
        if is_new_size or (has_room and difference < MAX_RIVAL_CRITERION):
            kept.append(candidate)
    return kept[:MAX_FRONT_FORMULAS]


def _get_structure(fit: CurveFit) -> tuple:
    """Return the formula without its constants and without the order of its terms."""

    def sort_node(node: ExpressionNode) -> tuple:
        return (*node[:4], sorted(map(sort_node, node.children)))

    return (repr(sort_node(from_genome(fit.curve.build_genome(np.full(len(fit.values), np.pi))))),)


def _is_same_curve(fit: CurveFit, other: CurveFit) -> bool:
    change = other.sample.compute_residuals(fit.output) - other.residuals
    return bool(np.linalg.norm(change) < MIN_CURVE_DISTANCE * math.sqrt(other.variance))
