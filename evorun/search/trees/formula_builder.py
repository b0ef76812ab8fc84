"""Conversion of an `auto` tree to its final formula: tuned, guarded, rounded, in user units."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from evorun.losses import SquaredError
from evorun.models.expression.algebra import (
    InputRanges,
    Range,
    get_display_pivot,
    is_defined,
    simplify_tree,
)
from evorun.models.expression.estimates import Estimates, NoiseModel, Parameter
from evorun.models.expression.expression_tree import (
    BIAS,
    CODE,
    DEPTH,
    KIND,
    POWER,
    SIGMA,
    WEIGHT,
    evaluate_tree,
    from_genome,
    to_genome,
)
from evorun.models.expression.jacobian import compute_jacobian
from evorun.models.expression.operators import AT_LEAST_ONE, LINEAR, OPERATORS
from evorun.search.trees.curve_fitting import factor_covariance, normalize_columns
from evorun.search.trees.input_space import MAX_TOLERANCE, TreeTargetScaling, round_within_error
from evorun.search.trees.noise_weights import apply_noise_weights
from evorun.search.trees.output_clipping import add_pole_guards, needs_clipping
from evorun.search.trees.poles import is_admissible
from evorun.search.trees.propagation import find_parents
from evorun.search.trees.tree_fitter import TreeFitter
from evorun.search.trees.tuning_kernels import find_free_weights

MAX_UNDERSHOOT = 1e-3  # below zero on the training rows, in target stds
MAX_PRECISION_LOSS = 1e-2  # in the norm of the scaled residuals; rounding costs far less
MAX_WEIGHTED_LOSS_RATIO = 10.0  # a larger rise in the unweighted loss means a wrong form
FINAL_STEPS = 20
ROUNDING_ROWS = 1024
EXACT_LOSS_RATIO = 1e4  # to `TreeFitter.loss_floor`
REFINEMENT_STEPS = 4
MIN_NOISE = 3e-7  # relative to the target's std; leaves an exact constant about 8 digits
RIDGE = 1e-5  # limits how far one constant moves to compensate for another
NOISE_FACTORS = (1.0, 0.1, 1e-2, 1e-3, 1e-5)  # tried in order until the loss is preserved


@dataclass(frozen=True)
class FormulaBuilder:
    fitter: TreeFitter  # of all rows
    x: np.ndarray  # their encoded features
    scaling: TreeTargetScaling
    always_clip: bool

    def finalize_tree(
        self, genome: np.ndarray
    ) -> tuple[np.ndarray, Range | None, Estimates] | None:
        """Return the formula, its clip limits and estimates; None for a pole or an overflow."""
        tuned = genome.copy()
        fitter = apply_noise_weights(self.fitter, tuned)
        if fitter is not self.fitter:  # the row weights depend on the residuals
            fitter.tune_weights(tuned, FINAL_STEPS)
            fitter = apply_noise_weights(self.fitter, tuned)
            unweighted = self.fitter.tune_weights(genome.copy(), FINAL_STEPS)
            max_loss = MAX_WEIGHTED_LOSS_RATIO * (unweighted.loss + self.fitter.loss_floor)
            if self.fitter.tune_weights(tuned, 0).loss > max_loss:
                fitter, tuned = self.fitter, unweighted.genome
        builder = replace(self, fitter=fitter)
        fits = [fitter.tune_weights(tuned, FINAL_STEPS), fitter.tune_weights(genome, 0)]
        if fitter.space.directions:  # the untuned tree may beat a repaired one
            fits = sorted(map(fitter.enforce_directions, fits), key=lambda fit: fit.loss)
        for fit in fits:
            if fit.loss < math.inf and is_admissible(fitter.score_fit(fit), fitter):
                with suppress(ArithmeticError):
                    guarded = add_pole_guards(fit.genome, fitter)
                    formula, estimates = builder.build_formula(guarded)
                    return formula, builder.compute_limits(guarded), estimates
        return None

    def compute_limits(self, genome: np.ndarray) -> Range | None:
        """Return the clip limits in user units, rounded outward, or None if none are needed."""
        data = self.fitter.data
        if data.loss.is_classification:
            return data.compute_limits()
        center, scale = self.scaling.center, self.scaling.scale
        never_negative = center + scale * data.y.min() >= 0
        minimum = center / scale + data.invert_link(self.fitter.predict_raw(genome)).min()
        undershoots = never_negative and minimum < -MAX_UNDERSHOOT
        is_forced = self.always_clip and len(genome) > 1  # a constant needs no guard
        if not (is_forced or undershoots or needs_clipping(genome, self.fitter)):
            return None
        low, high = (center + scale * end for end in data.compute_limits())
        if never_negative:
            low = max(low, 0.0)
        decimals = 1 - math.floor(math.log10(high - low or abs(high) or 1))
        step = 10.0**-decimals
        low = round(math.floor(low / step) * step, decimals)
        return low, round(math.ceil(high / step) * step, decimals)

    def build_formula(self, genome: np.ndarray) -> tuple[np.ndarray, Estimates]:
        """Return the genome in user units, with rounded constants, and their covariance."""
        fitter, space, x = self.fitter, self.fitter.space, self.x[:ROUNDING_ROWS]
        fit, codes = fitter.tune_weights(genome, 0), from_genome(genome).list_inputs()
        problem = LeastSquaresProblem(
            columns={code: space.inputs[code].transform(x) for code in codes},
            target=fitter.data.y[: len(x), 0],
            sqrt_weight=np.sqrt(fitter.compute_irls_weights(genome)[: len(x)]),
            noise=math.sqrt(fit.noise * len(x) / len(fitter.data)),
        )
        is_exact = fit.loss < EXACT_LOSS_RATIO * fitter.loss_floor
        with np.errstate(all="ignore"):
            if is_exact and fitter.data.loss == SquaredError():
                genome = tune_in_float64(genome, problem)
                residuals = problem.compute_residuals(genome)
                problem = replace(problem, noise=float(np.sqrt(np.mean(residuals**2))))
            # Exponents come first, while the inputs are near 1 and their powers move little.
            genome = round_constants(genome, problem, space.ranges, exponents=True)
            genome, problem = self._round_in_user_units(genome, problem)
            return genome, self._estimate_covariance(genome, problem)

    def _estimate_covariance(self, genome: np.ndarray, problem: LeastSquaresProblem) -> Estimates:
        data, parents = self.fitter.data, find_parents(genome)
        free = find_free_weights(genome, parents)
        is_guard = (genome[:, KIND] == SIGMA) & (genome[:, CODE] == AT_LEAST_ONE)
        free = free[~((free[:, 1] == WEIGHT) & (is_guard | is_guard[parents])[free[:, 0]])]
        row_count = len(problem.target)
        output = evaluate_tree(from_genome(genome), problem.columns, row_count)
        deviation = problem.noise * math.sqrt(len(data) / row_count)  # of a weighted residual
        if (quantile := data.loss.target_quantile) is not None:
            # The variance of a quantile depends on the density of the residuals at it.
            step = min(len(data) ** (-1 / 3), quantile, 1 - quantile) / 2
            low, high = np.quantile(problem.target - output, (quantile - step, quantile + step))
            deviation = math.sqrt(quantile * (1 - quantile)) * (high - low) / (2 * step)
            weight = data.weight[:row_count]
            problem = replace(problem, sqrt_weight=np.sqrt(weight / weight.mean()))
        chi_squared, degrees = None, max(len(data) - len(free), 1)
        if not data.loss.is_classification:
            deviation *= math.sqrt(len(data) / degrees)
        if data.is_noise_known and data.loss == SquaredError():  # from `data.sigma`
            unit = self.scaling.scale**2 * data.weight.mean() / data.mean_weight
            chi_squared = deviation**2 * unit
            deviation = max(deviation, unit**-0.5)
        factor = np.empty((0, 0))
        errors: list[float | None] = []
        if len(free):
            noise = deviation * math.sqrt(row_count / len(data))
            factor, errors = factor_covariance(*problem.compute_jacobian(genome, free), noise)
        noise_model = NoiseModel.from_deviations(output, deviation / problem.sqrt_weight)
        return Estimates(
            list(map(Parameter, genome[*free.T].tolist(), errors, strict=True)),
            genome.tolist(),
            [(node, field) for node, field in free.tolist()],
            factor,
            noise=None if data.loss.is_classification else noise_model,
            reduced_chi_squared=chi_squared,
        )

    def _round_in_user_units(
        self, genome: np.ndarray, problem: LeastSquaresProblem
    ) -> tuple[np.ndarray, LeastSquaresProblem]:
        space, scaling, x = self.fitter.space, self.scaling, self.x[:ROUNDING_ROWS]
        if scaling.link != LINEAR:  # the weights are those of the tree's output before the link
            output, link = self.fitter.predict_raw(genome)[: len(x)], OPERATORS[scaling.link]
            slope = link.derivative(output, link.function(output))
            problem = replace(problem, sqrt_weight=problem.sqrt_weight / slope)
        tree = from_genome(genome)
        error = np.linalg.norm(problem.compute_residuals(to_genome(scaling.apply_link(tree))))
        tree = simplify_tree(scaling.to_user_units(space.to_user_units(tree)), get_display_pivot)
        inputs = space.user_inputs
        problem = LeastSquaresProblem(
            columns={code: inputs[code].transform(x) for code in tree.list_inputs()},
            target=scaling.center + scaling.scale * problem.target,
            sqrt_weight=problem.sqrt_weight / scaling.scale,
            noise=problem.noise,
        )
        exact = to_genome(tree)
        if not np.linalg.norm(problem.compute_residuals(exact)) < 1.01 * error + MAX_PRECISION_LOSS:
            raise OverflowError("a constant overflows or underflows in user units")
        ranges = {code: space.get_user_range(code) for code in tree.list_inputs()}
        exact = _drop_negligible_biases(exact, problem)
        return round_constants(exact, problem, ranges, exponents=False), problem


def _drop_negligible_biases(genome: np.ndarray, problem: LeastSquaresProblem) -> np.ndarray:
    """Drop the biases that undoing the centering leaves behind, where they have no effect."""
    before = problem.compute_residuals(genome)
    tolerance = 2 * max(problem.noise, MIN_NOISE)
    for node in np.flatnonzero(genome[:, BIAS]):
        trial = genome.copy()
        trial[node, BIAS] = 0.0
        if np.linalg.norm(problem.compute_residuals(trial) - before) < tolerance:
            genome = trial
    return to_genome(simplify_tree(from_genome(genome), get_display_pivot))


@dataclass(frozen=True)
class LeastSquaresProblem:
    """The weighted least squares that approximate the loss on a subset of the rows."""

    columns: Mapping[int, np.ndarray]
    target: np.ndarray
    sqrt_weight: np.ndarray
    noise: float  # the std of a weighted residual, rescaled to this row count

    def compute_residuals(self, genome: np.ndarray) -> np.ndarray:
        output = evaluate_tree(from_genome(genome), self.columns, len(self.target))
        return self.sqrt_weight * (self.target - output)

    def compute_jacobian(
        self, genome: np.ndarray, free: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the Jacobian with one unit-norm column per free weight, and the column norms."""
        jacobian = compute_jacobian(genome, free, self.columns, len(self.target))[1]
        matrix = np.nan_to_num(jacobian * self.sqrt_weight[:, None], posinf=0, neginf=0)
        return normalize_columns(matrix)


def tune_in_float64(genome: np.ndarray, problem: LeastSquaresProblem) -> np.ndarray:
    """Take Gauss-Newton steps in float64, for a fit that float32 cannot resolve."""
    free = find_free_weights(genome, find_parents(genome))
    residuals = problem.compute_residuals(genome)
    for _ in range(REFINEMENT_STEPS if len(free) else 0):
        matrix, norms = problem.compute_jacobian(genome, free)
        trial = genome.copy()
        trial[*free.T] += np.linalg.lstsq(matrix, residuals, rcond=1e-9)[0] / norms
        trial_residuals = problem.compute_residuals(trial)
        if not trial_residuals @ trial_residuals < residuals @ residuals:
            break
        genome, residuals = trial, trial_residuals
    return genome


def round_constants(
    genome: np.ndarray, problem: LeastSquaresProblem, ranges: InputRanges, *, exponents: bool
) -> np.ndarray:
    """Round the exponents, or else all other constants. The remaining weights compensate.

    No pole moves into the inputs' `ranges`.
    """
    parents = find_parents(genome)
    free = find_free_weights(genome, parents)
    is_exponent = (free[:, 1] == WEIGHT) & (genome[parents[free[:, 0]], KIND] == POWER)
    if not exponents:
        free = free[~is_exponent]
        is_exponent = is_exponent[~is_exponent]
    count = int(is_exponent.sum()) if exponents else len(free)
    if not count:
        return genome
    free = free[np.lexsort((genome[free[:, 0], DEPTH], is_exponent))]  # the last is rounded first
    matrix, norms = problem.compute_jacobian(genome, free)
    triangle = np.asarray(np.linalg.qr(np.vstack([matrix, RIDGE * np.eye(len(free))]), mode="r"))
    before = problem.compute_residuals(genome)
    noise = max(problem.noise, MIN_NOISE * _compute_target_std(problem))
    was_defined = is_defined(from_genome(genome), ranges)
    for factor in NOISE_FACTORS:
        trial = genome.copy()
        values = genome[*free.T]
        trial[*free.T] = _round_nearest_plane(values, triangle, norms, factor * noise, count)
        change = np.linalg.norm(problem.compute_residuals(trial) - before)
        is_close = change <= noise * math.sqrt(2 * MAX_TOLERANCE * count)
        if is_close and (not was_defined or is_defined(from_genome(trial), ranges)):
            return trial
    return genome


def _compute_target_std(problem: LeastSquaresProblem) -> float:
    weight = problem.sqrt_weight**2
    centered = problem.sqrt_weight * (problem.target - weight @ problem.target / weight.sum())
    return float(centered.std()) or float(np.abs(problem.target).max())


def _round_nearest_plane(
    values: np.ndarray, triangle: np.ndarray, norms: np.ndarray, noise: float, count: int
) -> np.ndarray:
    """Round the last `count` values by Babai's algorithm, each conditional on the later ones."""
    shifts = np.zeros(len(values))
    result = values.copy()
    for k in reversed(range(len(values))):
        result[k] -= triangle[k, k + 1 :] @ shifts[k + 1 :] / triangle[k, k] / norms[k]
        if k >= len(values) - count:
            error = noise / abs(triangle[k, k]) / norms[k]
            result[k] = round_within_error(float(result[k]), float(error))
        shifts[k] = (result[k] - values[k]) * norms[k]
    return result
