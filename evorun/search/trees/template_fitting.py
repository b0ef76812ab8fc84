"""Binds `engine.template` to a table's columns, and fits it without starting values."""

import itertools
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from evorun.errors import InputError
from evorun.models.expression.algebra import factor_equal_terms, get_display_pivot, simplify_tree
from evorun.models.expression.estimates import Estimates, Parameter
from evorun.models.expression.expression_tree import (
    ExpressionNode,
    evaluate_tree,
    make_leaf,
    make_sum,
    to_genome,
)
from evorun.models.expression.notation import Notation
from evorun.models.expression.operators import Values
from evorun.search.trees.curve_fitting import Curve, CurveFit, Sample
from evorun.search.trees.dimensions import infer_template_units
from evorun.search.trees.start_values import DIFFERENCE_STEP, RIDGE, ProjectedProblem
from evorun.search.trees.subspace_fitting import fit_near_start
from evorun.search.trees.templates import Template

TEMPLATE_KEY = ("engine", "template")
MAX_START_ROWS = 200
BATCH_SIZE = 150  # of starts
OPTIMIZED_STARTS = 6  # per round
MAX_START_EVALUATIONS = 40
RANKING_RIDGE = 0.02
MAX_ROUNDS = 12
MAX_STALLED_ROUNDS = 1  # plus one for every two nonlinear constants
LOG_SCALE_SPREAD = 1.1  # the standard deviation of log10(start / its natural scale)
SAME_LOSS_TOLERANCE = 1e-6


@dataclass(frozen=True)
class GroupColumn:
    """A category whose levels each have their own value of some constants."""

    name: str
    codes: dict[str, int]  # of each level's indicator input
    unseen_code: int | None  # of the indicator of a new level, unless that is among `codes`


@dataclass(frozen=True, eq=False)
class TemplateCurve(Curve):
    template: Template
    column_codes: dict[str, int]
    numbers: dict[str, float]  # pi, and columns that are constant
    groups: dict[str, GroupColumn] = field(default_factory=dict)  # by constant

    @cached_property
    def constants(self) -> list[str]:
        return [
            name for name in self.template.names if name not in self.column_codes | self.numbers
        ]

    @cached_property
    def labels(self) -> list[tuple[str, str | None]]:
        """The constant and the level of each value."""
        levels: dict[str, list] = {name: list(group.codes) for name, group in self.groups.items()}
        return [(name, level) for name in self.constants for level in levels.get(name, [None])]

    def split_values(self, values: np.ndarray) -> dict[str, np.ndarray]:
        owners = np.array([name for name, _ in self.labels])
        return {name: values[owners == name] for name in self.constants}

    def get_known_values(self, sample: Sample) -> dict[str, Values]:
        return self.numbers | {name: sample.columns[k] for name, k in self.column_codes.items()}

    def differentiate(self, values: np.ndarray, sample: Sample) -> tuple[np.ndarray, np.ndarray]:
        """By central differences, one for each constant: a row depends on one level's value."""
        known, masks = self.get_known_values(sample), {}
        for name, parts in self.split_values(values).items():
            masks[name] = np.ones((len(sample), 1))
            if group := self.groups.get(name):
                masks[name] = np.transpose([sample.columns[code] for code in group.codes.values()])
            known[name] = masks[name] @ parts
        blocks = [np.empty((len(sample), 0))]
        for name, mask in masks.items():
            step = DIFFERENCE_STEP * np.where(known[name], np.abs(known[name]), 1.0)
            high, low = self.template.evaluate(known | {name: known[name] + [step, -step]})
            blocks.append(mask * ((high - low) / (2 * step))[:, None])
        return self.template.evaluate(known) + np.zeros(len(sample)), np.hstack(blocks)

    def _build_tree(self, values: np.ndarray, shifts: Mapping[str, float]) -> ExpressionNode:
        """A new level has the mean of the others' values, plus the entry in `shifts`."""
        known: dict[str, float | ExpressionNode] = {**self.numbers}
        known |= {name: make_leaf(code) for name, code in self.column_codes.items()}
        for name, parts in self.split_values(values).items():
            known[name] = float(parts[0])
            if group := self.groups.get(name):
                leaves = list(map(make_leaf, group.codes.values(), parts.tolist(), strict=True))
                if group.unseen_code is not None:
                    leaves.append(make_leaf(group.unseen_code, parts.mean() + shifts.get(name, 0)))
                known[name] = make_sum(*leaves)
        return self.template.build_tree(known)

    def build_genome(self, values: np.ndarray) -> np.ndarray:
        return to_genome(self._build_tree(values, {}))

    def build_simplified_genome(self, values: np.ndarray, sample: Sample) -> np.ndarray:
        """Return the normal form, unless it differs on the rows, as that of sqrt(v^2) may."""
        tree = self._build_tree(values, {})
        with suppress(ArithmeticError):
            simple = factor_equal_terms(simplify_tree(tree, get_display_pivot))
            outputs = [evaluate_tree(form, sample.columns, len(sample)) for form in (simple, tree)]
            if np.allclose(outputs[0], outputs[1], rtol=1e-10, atol=0):
                return to_genome(simple)
        return to_genome(tree)

    def build_estimates(self, fit: CurveFit) -> Estimates:
        genome, (factor, errors) = self.build_genome(fit.values), fit.covariance
        changes = [np.zeros_like(genome)]  # of the genome, along each direction of the covariance
        for direction in factor.T:
            relative = np.abs(direction) / np.where(fit.values, np.abs(fit.values), np.inf)
            step = DIFFERENCE_STEP / max(relative.max(), DIFFERENCE_STEP)
            changes.append((self.build_genome(fit.values + step * direction) - genome) / step)
        for name, parts in self.split_values(fit.values).items():
            if len(parts) > 1:  # a new level varies as the known ones do
                shifted = self._build_tree(fit.values, {name: DIFFERENCE_STEP * parts.std(ddof=1)})
                changes.append((to_genome(shifted) - genome) / DIFFERENCE_STEP)
        stacked = np.nan_to_num(np.stack(changes, -1)[..., 1:])
        is_varying = stacked.any(-1)
        names = [name if level is None else f"{name}[{level}]" for name, level in self.labels]
        rounded = self.split_values(fit.round_values())
        texts = {name: Notation().format_number(parts[0]) for name, parts in rounded.items()}
        texts |= {name: f"{name}[{group.name}]" for name, group in self.groups.items()}
        estimates = Estimates(
            list(map(Parameter, fit.values.tolist(), errors, names, strict=True)),
            genome.tolist(),
            [(node, column) for node, column in np.argwhere(is_varying).tolist()],
            stacked[is_varying],
            template=self.template.text,
            template_formula=self.template.substitute_names(texts),
        )
        return fit.add_noise_model(estimates)


def fit_template(curve: TemplateCurve, sample: Sample, rng: np.random.Generator) -> CurveFit:
    """Find the global optimum with the constants shared by all levels, then fit each level's."""
    if len(sample) <= len(curve.labels):
        message = f"the template has {len(curve.labels)} constants, for only {len(sample)} rows"
        raise InputError(message, TEMPLATE_KEY, code="too_few_rows")
    rows = sample.select_rows(slice(max(MAX_START_ROWS, 2 * len(curve.constants))))
    linear = curve.template.find_linear_names(curve.constants)
    problem = ProjectedProblem(
        curve.template,
        curve.get_known_values(rows),
        linear,
        [name for name in curve.constants if name not in linear],
        rows.y,
        rows.sqrt_weight / (np.abs(rows.y) if rows.is_proportional else 1),
    )
    start = _search_starts(problem, rng) if problem.nonlinear else np.empty(0)
    values = problem.complete_values(_choose_equivalent(problem, start))
    start = np.array([values[name] for name, _ in curve.labels])
    return fit_near_start(curve, np.nan_to_num(start), sample, tolerance=1e-14, max_evaluations=400)


def _search_starts(problem: ProjectedProblem, rng: np.random.Generator) -> np.ndarray:
    """Optimize the best of many random starts, after rounds that redraw parts of each one."""
    sampler, count = _StartSampler(problem, rng), len(problem.nonlinear)
    best, best_loss, stalled_count = np.ones(count), math.inf, 0
    for round_index in range(MAX_ROUNDS):
        stalled_count += 1
        for index in range(OPTIMIZED_STARTS):
            # A ridge ranks terms that add up above terms that cancel, which tend to be a dead end.
            ridge = RANKING_RIDGE if index % 2 else RIDGE
            start = best if round_index and index < 2 and count > 1 else None
            for _ in range(1 if start is not None else 1 + (count > 2) * count // 2):
                batch = sampler.sample_starts()
                if start is not None:
                    # Constants that are adjacent in the text tend to describe one peak or term.
                    offsets = np.arange(count) - rng.integers(count, size=(len(batch), 1))
                    is_redrawn = (offsets >= 0) & (offsets <= rng.integers(2, size=(len(batch), 1)))
                    batch = np.where(is_redrawn, batch, start)
                start = batch[problem.compute_losses(batch, ridge).argmin()]
            assert start is not None
            values, loss = problem.optimize_start(start, SAME_LOSS_TOLERANCE, MAX_START_EVALUATIONS)
            if loss < best_loss * (1 - SAME_LOSS_TOLERANCE):
                stalled_count = 0 if loss < 0.999 * best_loss else stalled_count
                best, best_loss = values, loss
        if stalled_count >= MAX_STALLED_ROUNDS + count // 2:
            break
    return best


def _choose_equivalent(problem: ProjectedProblem, values: np.ndarray) -> np.ndarray:
    """Among equal fits, prefer positive constants, and like terms in ascending order."""
    max_loss = problem.compute_losses(values[None])[0] * (1 + SAME_LOSS_TOLERANCE)
    max_loss += 1e-24 * np.square(problem.y * problem.sqrt_weight).sum()
    count = len(values)
    for _ in range(count * count):
        options = [
            np.where(np.arange(count) == k, -values, values) for k in np.flatnonzero(values < 0)
        ]
        for (first, second), size in itertools.product(
            itertools.combinations(range(count), 2), (1, 2)
        ):
            if first + size <= second <= count - size and abs(values[first]) > abs(values[second]):
                options.append(swapped := values.copy())
                swapped[first : first + size] = values[second : second + size]
                swapped[second : second + size] = values[first : first + size]
        if (
            not options
            or not (is_equal := problem.compute_losses(np.array(options)) <= max_loss).any()
        ):
            break
        values = options[is_equal.argmax()]
    return values


class _StartSampler:
    """Draws each constant near the scale that dimensional analysis gives it."""

    def __init__(self, problem: ProjectedProblem, rng: np.random.Generator) -> None:
        self.rng = rng
        known = {name: values for name, values in problem.known.items() if np.ndim(values)}
        self.columns = [*known.values(), problem.y]
        *bases, target = np.eye(len(self.columns))  # each column is a dimension of its own
        constants = [*problem.linear, *problem.nonlinear]
        units = infer_template_units(
            problem.template, constants, dict(zip(known, bases, strict=True)), target
        )[0]
        self.exponents = units[len(problem.linear) :]

    def sample_starts(self) -> np.ndarray:
        return np.transpose([self._sample_constant(row) for row in self.exponents])

    def _sample_constant(self, exponents: np.ndarray) -> np.ndarray:
        rng, count = self.rng, BATCH_SIZE
        values = 10 ** rng.normal(0, LOG_SCALE_SPREAD, count) * rng.choice((-1, 1, 1), count)
        for column, exponent in zip(self.columns, exponents, strict=True):
            scales = np.array([np.abs(column).max(), np.median(np.abs(column)), column.std()])
            values *= rng.choice(np.where(scales, scales, 1.0), count) ** exponent
            if np.isclose(exponent, 1) and np.isclose(np.abs(exponents).sum(), 1):  # a location
                inside = rng.uniform(column.min(), column.max(), count)
                values = np.where(rng.random(count) < 0.4, inside, values)
        return values


def refit_with_noise(fit: CurveFit, sample: Sample, rng: np.random.Generator) -> CurveFit:
    """Return the template under the noise model of `sample`: from `fit`, or from new starts."""
    assert isinstance(fit.curve, TemplateCurve)
    continued = fit_near_start(fit.curve, fit.values, sample, tolerance=1e-14, max_evaluations=100)
    if continued.is_finite:
        return continued
    return fit_template(fit.curve, sample, rng)
