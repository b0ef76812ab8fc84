"""The common curves of science, fitted from many starts: the seeds and one move of the search."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from evorun.models.expression.algebra import (
    factor_equal_terms,
    get_constant_pivot,
    is_defined,
    simplify_tree,
)
from evorun.models.expression.expression_tree import (
    SIGMA,
    ExpressionNode,
    make_leaf,
    make_sum,
    to_genome,
)
from evorun.models.expression.operators import LINEAR, OPERATORS
from evorun.search.trees.start_values import ProjectedProblem
from evorun.search.trees.templates import parse_template
from evorun.search.trees.tree_fitter import TreeFitter
from evorun.search.trees.tree_population import Individual

# x is the input over its largest magnitude, and z is the standardized input. Capitals are linear
# constants. The first letter of another one selects its starting values in `_sample_starts`.
# Each form has a prior cost in deviance units, by how often textbooks use it.
FORMS = {
    "A*x^n": 1, "A*x^n + B": 4, "A*x + B*x^2": 2, "A*z + B*z^2 + C": 3, "A*x^2 + B": 4,
    "A*z + B*z^2 + C*z^3 + D": 7, "A*log(x) + B": 4, "A/x + B": 4, "A*(x + h)^n": 7,
    # Growth and decay
    "A*exp(r*z)": 1, "A*exp(r*z) + B": 2, "A*exp(-k*x^n)": 6, "A*exp(t/x)": 4,
    "A*exp(t/(x + h))": 5, "A*exp(r*z)/(x + h)": 8, "A*exp(-k*x) + B*x + C": 8,
    "A*exp(-k1*x) + B*exp(-k2*x)": 2, "A*exp(-k1*x) + B*exp(-k2*x) + C": 4,
    "A*exp(-k1*x) + B*exp(-k2*x) + C*exp(-k3*x)": 4,
    # Saturation
    "A*(1 - exp(-k*x))": 1, "A*x/(x + h)": 1, "A/(x + h)": 3, "A/(x + h) + B": 4,
    "A*(1 - (1 + k*x)^-2)": 7, "A*(1 - (1 + k*x)^-0.5)": 7, "A*x/(x + h) + B*x": 7,
    # Sigmoids: logistic, Gompertz, Richards, Hill and Weibull
    "A/(1 + exp(r*(z - m)))": 1, "A/(1 + exp(r*(z - m))) + B": 3, "A*exp(-exp(r*(z - m)))": 4,
    "A*(1 + exp(r*(z - m)))^-e": 6, "A/(1 + (x/h)^e)": 3, "A*(1 - 1/(1 + (x/h)^e))": 3,
    "A/(1 + (x/h)^e) + B": 3, "A*(1 - exp(-(x/h)^e))": 6,
    # A rise and a fall
    "A*(exp(-k1*x) - exp(-k2*x))": 2, "A*x*exp(-k*x)": 4, "A*x^e*exp(-k*x)": 6,
    "A*exp(-((z - m)/s)^2)": 1, "A/(1 + ((z - m)/s)^2)": 4, "A/(1 + ((z - m)/s)^2) + B": 5,
    "A*x/(h + x + k*x^2)": 6, "A/sqrt((x^2 - h^2)^2 + s^2*x^2)": 8,
    # Rational functions
    "(A*x^2 + B*x)/(x^2 + h1*x + h2)": 8, "(A + B*z + C*z^2)/(1 + u1*z + u2*z^2)": 8,
    "(A + B*z + C*z^2 + D*z^3)/(1 + u1*z + u2*z^2 + u3*z^3)": 9,
    # Waves, which also pay for the choice among many frequencies
    "A*sin(w*z + p)": 9, "A*exp(r*z)*sin(w*z + p)": 10, "A*exp(r*z)*sin(w*z + p) + B": 11,
}  # fmt: skip
# A spectrum or a record is a baseline plus several of one component.
BASELINES = {"A": 0, "A*z + B": 2, "A*exp(r*z)": 2}
COMPONENTS = {"A*exp(-((z - m)/s)^2) + B": 5, "A*sin(w*z + p) + B": 9}
MAX_COMPONENTS = 4
MIN_COMPONENT_GAIN = 8.0  # in deviance, below which no further component is tried
# By operator, the pattern of the forms that need it. They are not fitted if it is forbidden.
OPERATOR_PATTERNS = {"exp": "exp", "log": "log", "sin": "sin", "div": r"/(x|\(|sqrt)"}

START_COUNT = 48  # per nonlinear constant
TUNED_STARTS = 2
TUNING_STEPS = 50
START_TOLERANCE = 1e-2  # on the relative decrease of the loss
MAX_START_EVALUATIONS = 15
MAX_START_ROWS = 160
MAX_CYCLES = 120  # over the input's range
FREQUENCIES_PER_CYCLE = 5
PERIODOGRAM_PEAKS = 3
MAX_SEED_ROWS = 256
MAX_CURVE_INPUTS = 8  # a wider table is not a curve
MAX_SEEDED_INPUTS = 2
MIN_SMOOTHNESS = 0.8  # the variance of the ranks that one of several inputs must explain alone


class Seed(NamedTuple):
    individual: Individual  # not in normal form: equal coefficients are factored out
    cost: float | None  # the prior cost of a listed form; None for an evolved one


@dataclass(frozen=True)
class FormFitter:
    """Fits forms of one input."""

    fitter: TreeFitter
    code: int  # of the centered input
    rng: np.random.Generator
    optimizes_starts: bool = False

    @cached_property
    def _inputs(self) -> dict[str, ExpressionNode]:
        code = self.fitter.space.to_uncentered(self.code)
        magnitude = max(map(abs, self.fitter.space.ranges[code]))
        return {"x": make_sum(make_leaf(code, 1 / magnitude)), "z": make_leaf(self.code)}

    @cached_property
    def _columns(self) -> dict[str, np.ndarray]:
        rows, (leaf,) = (
            self.fitter.data.x[:MAX_START_ROWS].astype(float),
            self._inputs["x"].children,
        )
        return {"x": rows[:, leaf.code] * leaf.weight, "z": rows[:, self.code]}

    def iter_seeds(self) -> Iterator[Seed]:
        for text, cost in FORMS.items():
            if individual := self.fit_form(text):
                yield Seed(individual, cost)
        for text, baseline_cost in BASELINES.items():
            if baseline := self.fit_form(text):
                for component, cost in COMPONENTS.items():
                    for count, tree in enumerate(self._iter_sums(baseline, component), 1):
                        yield Seed(tree, baseline_cost + cost * count)

    def _iter_sums(self, previous: Individual, component: str) -> Iterator[Individual]:
        for _ in range(MAX_COMPONENTS):
            if not (extended := self.fit_form(component, previous)):
                return
            yield extended
            gain = self.fitter.to_deviance(previous.loss) - self.fitter.to_deviance(extended.loss)
            if gain * len(self.fitter.data) < MIN_COMPONENT_GAIN:
                return
            previous = extended

    def fit_form(self, text: str, base: Individual | None = None) -> Individual | None:
        """Return the tuned form, or None if it has a pole, too many nodes or a forbidden function.

        With `base`, the form is fitted to its residuals and added to it, without the intercept B.
        """
        fitter, template = self.fitter, parse_template(text)
        forbidden = OPERATOR_PATTERNS.keys() - fitter.settings.allowed_operators
        if any(re.search(OPERATOR_PATTERNS[name], text) for name in forbidden):
            return None
        y = fitter.data.y[:MAX_START_ROWS, 0]
        if base:
            y = y - fitter.predict_raw(base.genome)[: len(y)]
        linear = [name for name in template.names if name.isupper()]
        nonlinear = [name for name in template.names if name not in (*linear, *self._inputs)]
        weight = fitter.data.weight[: len(y)]
        problem = ProjectedProblem(template, self._columns, linear, nonlinear, y, np.sqrt(weight))
        starts = np.empty((START_COUNT * len(nonlinear) or 1, len(nonlinear)))
        for index, name in enumerate(nonlinear):
            starts[:, index] = self._sample_starts(name[0], len(starts), y)
        order = np.argsort(problem.compute_losses(starts))
        starts = starts[order[: min(len(nonlinear), TUNED_STARTS) or 1]]
        if self.optimizes_starts and len(linear) == 1 < len(nonlinear) < len(y):
            # The float32 tuner stalls where the amplitude varies by decades with the others.
            starts[0] = problem.optimize_start(starts[0], START_TOLERANCE, MAX_START_EVALUATIONS)[0]
        tuned = []
        for start in starts:
            values = problem.complete_values(start) | ({"B": 0.0} if base else {})
            with suppress(ArithmeticError):
                tree = template.build_tree({**values, **self._inputs})
                tree = simplify_tree(
                    make_sum(base.tree, tree) if base else tree, get_constant_pivot
                )
                genome = to_genome(factor_equal_terms(tree))
                if len(genome) <= fitter.settings.max_nodes and self._has_allowed_functions(tree):
                    individual = fitter.fit_individual(genome, TUNING_STEPS)
                    if individual.loss < math.inf and is_defined(
                        individual.tree, fitter.space.ranges
                    ):
                        tuned.append(individual)
        return min(tuned, key=lambda individual: individual.loss, default=None)

    def _has_allowed_functions(self, tree: ExpressionNode) -> bool:
        codes = {node.code for node in tree.list_nodes() if node.kind == SIGMA} - {LINEAR}
        return {OPERATORS[code].name for code in codes} <= self.fitter.settings.allowed_operators

    def _sample_starts(self, kind: str, count: int, y: np.ndarray) -> np.ndarray:
        rng, x = self.rng, np.abs(self._columns["x"])
        smallest = max(x[x > 0].min(initial=1.0), 1e-6)

        def sample_logarithmic(low: float, high: float) -> np.ndarray:
            return low * (high / low) ** rng.random(count)

        match kind:
            case "k":  # a decay rate
                return sample_logarithmic(0.1, min(5 / smallest, 1e3))
            case "h":  # a half-saturation point
                return sample_logarithmic(smallest / 2, 10)
            case "r":  # a rate of either sign
                return sample_logarithmic(0.1, 10) * rng.choice((-1, 1), count)
            case "t":  # an activation energy
                return sample_logarithmic(0.1, 200) * rng.choice((-1, 1), count)
            case "n" | "e":  # an exponent of either sign, or a positive one
                return rng.uniform(-3, 4, count) if kind == "n" else sample_logarithmic(0.3, 6)
            case "m":  # a location, drawn mostly where the target deviates
                deviation = np.square(y - np.median(y))
                deviation += deviation.mean() + 1e-300
                locations = rng.choice(self._columns["z"], count, p=deviation / deviation.sum())
                return locations + rng.normal(0, 0.02, count)
            case "s":  # a width
                return sample_logarithmic(0.03, 2)
            case "w":
                return rng.choice(find_frequencies(self._columns["z"], y), count)
            case "p":  # a phase
                return rng.uniform(0, np.pi, count)
        return rng.normal(0, 0.6, count)


def find_frequencies(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the angular frequencies of the highest peaks of the periodogram of `y` along `x`."""
    distinct = np.unique(x)
    if len(distinct) < 2:
        return np.ones(1)
    extent = distinct[-1] - distinct[0]
    max_cycles = min(extent / np.median(np.diff(distinct)) / 2, MAX_CYCLES)  # Nyquist's limit
    frequencies = 2 * np.pi / extent * np.arange(0.4, max_cycles, 1 / FREQUENCIES_PER_CYCLE)
    phases = np.outer(frequencies, x).astype(np.float32)
    power = np.hypot(np.cos(phases) @ (y - y.mean()), np.sin(phases) @ (y - y.mean()))
    padded = np.pad(power, 1)
    peaks = np.flatnonzero(~((power < padded[:-2]) | (power < padded[2:])))
    return frequencies[peaks[np.argsort(-power[peaks])[:PERIODOGRAM_PEAKS]]]


def list_seeds(
    fitter: TreeFitter, rng: np.random.Generator, *, optimizes_starts: bool = False
) -> list[Seed]:
    """Fit all forms to each input along which the target is nearly a curve."""
    input_cost = 2 * math.log(len(fitter.space.linear))
    return [
        Seed(individual, (cost or 0) + input_cost)
        for code in _select_curve_inputs(fitter)
        for individual, cost in FormFitter(
            fitter.with_max_rows(MAX_SEED_ROWS), code, rng, optimizes_starts
        ).iter_seeds()
    ]


def _select_curve_inputs(fitter: TreeFitter) -> list[int]:
    x, y = fitter.data.x[:, : fitter.space.centered_count], fitter.data.y[:, 0]
    if x.shape[1] > MAX_CURVE_INPUTS or not np.ptp(y):
        return []
    ranks = np.argsort(np.argsort(y, stable=True))
    steps = np.diff(ranks[np.argsort(x, axis=0, stable=True)], axis=0)
    smoothness = 1 - np.square(steps).mean(0) / (2 * ranks.var())
    codes = np.argsort(-smoothness, stable=True)[:MAX_SEEDED_INPUTS].tolist()
    return [code for code in codes if x.shape[1] == 1 or smoothness[code] > MIN_SMOOTHNESS]
