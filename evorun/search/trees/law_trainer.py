"""Training on all rows, for a small sample or a template: the search, then `law_selection`."""

import math
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import numpy as np
from scipy.special import stdtrit

from evorun.data.schema.feature_schema import Schema
from evorun.errors import InputError
from evorun.formatting import format_count, format_list
from evorun.models.expression.algebra import simplify_tree, substitute_inputs
from evorun.models.expression.estimates import Estimates
from evorun.models.expression.expression_tree import evaluate_tree, from_genome, make_sum, to_genome
from evorun.models.expression.tree_predictor import FrontTree, TreePredictor
from evorun.models.intervals import LEVEL_STEPS, Intervals
from evorun.models.prediction import Prediction
from evorun.models.trainer_protocol import Dataset, TrainingResult
from evorun.runtime.search_context import SearchContext, create_rng
from evorun.search.trees import template_fitting
from evorun.search.trees.auto_preset import AutoPreset
from evorun.search.trees.curve_fitting import CurveFit, Sample
from evorun.search.trees.formula_builder import FormulaBuilder
from evorun.search.trees.law_selection import (
    PROPORTIONAL_NOISE_COST,
    Candidate,
    LawFitter,
    rank_candidates,
    select_distinct_forms,
)
from evorun.search.trees.left_out_fitting import fit_without_row, predict_left_out
from evorun.search.trees.monotone_trees import constrain_predictor
from evorun.search.trees.offspring import is_valid_tree
from evorun.search.trees.science_forms import Seed, list_seeds
from evorun.search.trees.template_binding import bind_template
from evorun.search.trees.template_fitting import TEMPLATE_KEY, TemplateCurve
from evorun.search.trees.tree_fitter import TreeFitter
from evorun.search.trees.tree_generators import EPSILON, LINEAR_STEPS
from evorun.search.trees.tree_population import Population
from evorun.search.trees.tree_preset import TreeProblem
from evorun.search.trees.tree_search import TreeSearch
from evorun.search.trees.tree_trainer import TreeTrainer

SEED_STREAM = (1 << 30) + 1
FOLD_STREAM = (1 << 30) + 2
REFITTED_TREES = 8  # of the seeds under each noise model, and of the evolved trees
MAX_REFITTED_CELLS = 20_000  # rows * trees
SELECTION_SECONDS = 0.2
SEARCH_FOLDS = 3
MAX_FOLD_GENERATIONS = 6
MAX_LAW_COST = 25.0  # an evolved form that costs more is an approximation, and may be clipped
# In deviance per row. A template is fitted by least squares unless the case against it is clear.
MIN_PROPORTIONAL_GAIN = 1.5


@dataclass
class LawTrainer(TreeTrainer):
    encodes_effects = False

    def train(self, context: SearchContext) -> TrainingResult:
        with context.budget.charge_startup():
            import_module("scipy.optimize")
        self._create_preset(context)
        row_indices = self._select_rows(self.dataset, self.schema, context)
        problem, _ = self._build_problem(row_indices, len(row_indices))
        self._fit_listed_forms(problem, self.dataset, self.schema, row_indices)
        # A tree with nearly one weight per row would interpolate them, and end the search.
        max_weights = min(self.settings.max_weights or math.inf, max(2, 2 * len(row_indices) // 3))
        self.preset = replace(
            self.preset,
            settings=self.preset.settings.model_copy(update={"max_weights": max_weights}),
            seeds=tuple(seed.individual.tree for seed in self._seeds[0]),
        )
        seconds = SELECTION_SECONDS * (3 if self.dataset.refit_row_count else 1)
        data, y = self._fitters[0].fitter.data, self.dataset.target_data.y[row_indices]
        search_context = replace(context, budget=context.budget.reserve_seconds(seconds))
        search, (self._population,) = self._run_search(data, data, y, search_context)
        self._generation_count = len(search.history) - 1
        predictor, fit = self._select_formula(self._population)
        order = np.argsort(row_indices)
        result = self._build_result(
            search, predictor, row_indices[order], predict_left_out(fit)[order, None]
        )
        return replace(result, intervals=_build_intervals(fit))

    def refit(
        self, result: TrainingResult, dataset: Dataset, schema: Schema, context: SearchContext
    ) -> tuple[TreePredictor, Any]:
        """Select again on the rows of `dataset`, among the listed forms and the evolved trees."""
        row_indices = self._select_rows(dataset, schema, SearchContext())
        problem, constants, _ = self._map_problem(dataset, schema, row_indices)
        self._fit_listed_forms(problem, dataset, schema, row_indices)
        trees = (simplify_tree(substitute_inputs(old.tree, constants)) for old in self._population)
        fitter = self._fitters[0].fitter
        population = [fitter.fit_individual(to_genome(tree), LINEAR_STEPS) for tree in trees]
        return self._select_formula(population)[0], result.replay_log

    def cross_validate(self, predictor: TreePredictor, level: float) -> Prediction:
        """Predict each row by the form, noise model and constants that the other rows select.

        A row chooses among the listed forms, and the trees of a short search without its fold.
        """
        row_indices, problem = self._row_indices, self._fitters[0].problem
        x = self.dataset.encode_features(self.schema)
        point = predictor.predict(x)[:, 0]  # remains for a row that lacks an input of the template
        bounds = np.full((2, len(point)), np.nan)
        folds = np.arange(len(row_indices)) % SEARCH_FOLDS
        for fold in range(SEARCH_FOLDS):
            candidates = (
                [Candidate(self._template)] if self._template else self._search_fold(folds, fold)
            )
            criteria = np.array([c.fit.compute_deleted_criteria() for c in candidates])
            for row in np.flatnonzero(folds == fold):
                candidate = candidates[criteria[:, row].argmin()]
                fit = fit_without_row(candidate.fit, int(row))
                nodes = fit.curve.build_genome(fit.values).tolist()
                limits = self._compute_limits(candidate)
                model = TreePredictor(self._inputs, [nodes], [limits], in_user_units=True)
                model = replace(model, estimates=[fit.curve.build_estimates(fit)])
                features = problem.x[row : row + 1]
                output = model.predict(features)[:, 0]
                margins = np.full((2, 1), stdtrit(fit.degrees_of_freedom, (1 + level) / 2))
                half_widths = model.adjust_half_widths(features, output, margins)[:, 0]
                point[row_indices[row]] = output[0]
                bounds[:, row_indices[row]] = output[0] + [-1, 1] * half_widths
        return Prediction(point, None, *bounds)

    def _search_fold(self, folds: np.ndarray, fold: int) -> list[Candidate]:
        """Return the forms that the rows outside `fold` rank highest, each fitted to all rows.

        The listed forms start from their fits to all rows, and the search has their row weights.
        """
        rows, rng = np.flatnonzero(folds != fold), create_rng(self.seed, FOLD_STREAM, fold)
        generations = min(self._generation_count, MAX_FOLD_GENERATIONS)
        settings = self.preset.settings.model_copy(update={"generations": generations})
        preset, seed = replace(self.preset, settings=settings, seeds=()), int(rng.integers(2**31))
        data = self._fitters[0].fitter.data[rows]
        (population,) = TreeSearch(preset, data, self.space, seed, SearchContext()).run()
        candidates = []
        for law_fitter, seeds in zip(self._fitters, self._seeds, strict=True):
            fitter = law_fitter.fitter.with_data(law_fitter.fitter.data[rows])
            retuned = [
                Seed(fitter.fit_individual(tree.genome.copy(), LINEAR_STEPS), cost)
                for tree, cost in (*seeds, *(Seed(tree, None) for tree in population))
            ]
            candidates += self._fit_shortlist(replace(law_fitter, fitter=fitter), retuned, rng)
        return candidates

    def _fit_shortlist(
        self, law_fitter: LawFitter, seeds: list[Seed], rng: np.random.Generator
    ) -> list[Candidate]:
        """Fit the best of `seeds` and of the plain trees, and the constant, which always exists."""
        fitter = law_fitter.fitter
        offspring = AutoPreset(self.settings).create_plain_trees(fitter, rng)
        trees = [*seeds, *(Seed(tree, None) for tree, _ in offspring if tree)]
        finite = [seed for seed in trees if seed.individual.loss < math.inf]
        constant = fitter.fit_individual(to_genome(make_sum(bias=EPSILON)), LINEAR_STEPS)
        candidates = law_fitter.fit_candidates(finite, self._count_refitted_trees())
        return candidates + law_fitter.fit_candidates([Seed(constant, 0.0)], 1)

    def _select_rows(self, dataset: Dataset, schema: Schema, context: SearchContext) -> np.ndarray:
        """Return the rows in random order, without those that lack an input of the template."""
        row_indices = np.arange(len(dataset.frame))
        if self.settings.template:
            curve = bind_template(self.settings, dataset, schema, [], self.target_name)[0]
            is_missing = dataset.frame[list(curve.column_codes)].isna().any(axis=1).to_numpy()
            if is_missing.all():
                message = f"no row has a value in all of {format_list(curve.column_codes)}"
                raise InputError(message, TEMPLATE_KEY, code="too_few_rows")
            if is_missing.any():
                rows = format_count(is_missing.sum(), "row")
                context.notify_user(f"The fit excludes {rows} without an input of the template.")
            row_indices = row_indices[~is_missing]
        return self._sample_rows(row_indices)

    def _fit_listed_forms(
        self, problem: TreeProblem, dataset: Dataset, schema: Schema, row_indices: np.ndarray
    ) -> None:
        """Fit the template and the seeds. Sort `_fitters` by the evidence for their noise model."""
        self._inputs, self._row_indices, self._schema = (
            problem.space.user_inputs,
            row_indices,
            schema,
        )
        curve = None
        if self.settings.template:
            curve, self._inputs = bind_template(
                self.settings, dataset, schema, self._inputs, self.target_name
            )
        samples = self._list_samples(problem, dataset, row_indices)
        rng = create_rng(self.seed, SEED_STREAM)
        self._template = curve and self._fit_template(curve, samples, rng)
        dimensions = None
        if self.units:
            dimensions = self.units.to_tree_units(self._inputs, schema, as_dimensions=True)
        results = []
        for sample in samples:
            data = replace(problem.data, is_noise_known=True)
            if sample.is_proportional:
                data = data.with_weights(1 / np.square(sample.y / np.abs(sample.y).max()))
            (fitter,) = TreeFitter.create_per_output(data, self.settings, problem.space)
            law_fitter = LawFitter(fitter, sample, problem, dimensions)
            seeds = list_seeds(fitter, rng, optimizes_starts=True)
            seeds = [s for s in seeds if is_valid_tree(s.individual.tree, fitter)]
            listed = self._fit_shortlist(law_fitter, seeds, rng)
            criterion = min((candidate.fit.criterion for candidate in listed), default=math.inf)
            results.append((criterion, law_fitter, seeds, listed))
        results.sort(key=lambda result: result[0])
        self._fitters = [result[1] for result in results]
        self._seeds = [result[2] for result in results]
        self._listed = [candidate for result in results for candidate in result[3]]

    def _count_refitted_trees(self) -> int:
        return int(np.clip(MAX_REFITTED_CELLS // len(self._row_indices), 2, REFITTED_TREES))

    def _list_samples(
        self, problem: TreeProblem, dataset: Dataset, row_indices: np.ndarray
    ) -> list[Sample]:
        """Return the rows under each noise model that applies to them."""
        y, weight = dataset.target_data.y[row_indices], dataset.target_data.weight
        columns = {code: source.transform(problem.x) for code, source in enumerate(self._inputs)}
        weight = np.ones(len(y)) if weight is None else weight[row_indices]
        if not self.has_sigma:
            weight = weight / weight.mean()
        additive = Sample(columns, y.astype(float), weight, self.has_sigma)
        proportional = replace(additive, is_proportional=True)
        has_one_sign = abs(np.sign(y).sum()) == len(y)
        if self.settings.noise == "proportional":
            if not has_one_sign or self.has_sigma:
                message = (
                    "proportional noise needs a target of one sign, no zero, and no `data.sigma`"
                )
                raise InputError(message, ("engine", "noise"), code="invalid_noise")
            return [proportional]
        is_open = self.settings.noise == "auto" and not (self.has_sigma or np.ptp(weight))
        return [additive, proportional] if is_open and has_one_sign and np.ptp(y) else [additive]

    def _fit_template(
        self, curve: TemplateCurve, samples: list[Sample], rng: np.random.Generator
    ) -> CurveFit:
        fit = template_fitting.fit_template(curve, samples[0], rng)
        if not fit.is_finite:
            message = "the template is not finite on every row, for any constants that were tried"
            raise InputError(message, TEMPLATE_KEY, code="template_not_finite")
        for sample in samples[1:]:
            other = template_fitting.refit_with_noise(fit, sample, rng)
            other = replace(other, form_cost=PROPORTIONAL_NOISE_COST)
            if other.criterion < fit.criterion - MIN_PROPORTIONAL_GAIN * len(sample):
                fit = other
        tree = from_genome(curve.build_genome(fit.values))
        output = evaluate_tree(tree, fit.sample.columns, len(fit.sample))
        if not np.allclose(output, fit.output, 1e-6, 1e-6 * np.abs(fit.output).max()):
            message = "the template's fit has a power or a logarithm outside its domain"
            raise InputError(message, TEMPLATE_KEY, code="template_not_finite")
        return replace(fit, is_listed=True)

    def _select_formula(self, population: Population) -> tuple[TreePredictor, CurveFit]:
        first, *others = self._fitters
        trees = [Seed(tree, None) for tree in population if tree.loss < math.inf]
        evolved = rank_candidates(first.fit_candidates(trees, self._count_refitted_trees()))
        genomes = [candidate.genome for candidate in evolved[:2] if candidate.genome is not None]
        for other in others:
            tuned = (other.fitter.fit_individual(genome.copy(), LINEAR_STEPS) for genome in genomes)
            evolved += other.fit_candidates([Seed(t, None) for t in tuned if t.loss < math.inf], 2)
        candidates = select_distinct_forms([*self._listed, *evolved])
        if self._template:
            candidates.insert(0, Candidate(self._template))
        selected = candidates[0].fit
        front = [self._build_front_tree(candidate, selected) for candidate in candidates]
        predictor = TreePredictor(
            inputs=self._inputs,
            trees=[front[0].nodes],
            limits=[front[0].limits],
            fronts=[sorted(front, key=lambda tree: tree.size)],
            in_user_units=True,
            estimates=[selected.curve.build_estimates(selected)],
        )
        x, directions = first.problem.x, first.problem.space.directions
        predictor = constrain_predictor(predictor, x, directions, may_reselect=False)
        return self._attach_units(predictor, self._schema), selected

    def _attach_constant_units(
        self, estimates: Estimates, predictor: TreePredictor, schema: Schema
    ) -> Estimates:
        assert self.units
        if not self._template:
            return super()._attach_constant_units(estimates, predictor, schema)
        curve = self._template.curve
        assert isinstance(curve, TemplateCurve)
        units = self.units.format_template_units(curve.template, curve.constants)
        pairs = zip(estimates.parameters, curve.labels, strict=True)
        return replace(
            estimates, parameters=[replace(p, unit=units[name]) for p, (name, _) in pairs]
        )

    def _build_front_tree(self, candidate: Candidate, selected: CurveFit) -> FrontTree:
        fit = candidate.fit
        values, sample = fit.round_values(), fit.sample
        genome = fit.curve.build_genome(values)
        if isinstance(fit.curve, TemplateCurve):
            genome = fit.curve.build_simplified_genome(values, sample)
        errors = (sample.y - predict_left_out(fit)) * np.sqrt(sample.weight / sample.weight.sum())
        return FrontTree(
            genome.tolist(),
            math.hypot(*errors),
            is_selected=fit is selected,
            limits=self._compute_limits(candidate),
            criterion=fit.criterion - selected.criterion,
        )

    def _compute_limits(self, candidate: Candidate) -> tuple[float, float] | None:
        if candidate.genome is None or candidate.fit.form_cost <= MAX_LAW_COST:
            return None
        fitter, problem = self._fitters[0].fitter, self._fitters[0].problem
        builder = FormulaBuilder(fitter, problem.x, problem.scaling, always_clip=False)
        return builder.compute_limits(candidate.genome.copy())


def _build_intervals(fit: CurveFit) -> Intervals:
    """Return Student's quantiles, which the predictor scales by each row's deviation."""
    levels = np.arange(1, LEVEL_STEPS) / LEVEL_STEPS
    return Intervals(stdtrit(fit.degrees_of_freedom, (1 + levels) / 2).tolist())
