"""Preset `auto`: gradient-guided growth and pruning, along a front of error against length."""

import math
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.random import Generator

from evorun.data.schema.feature_schema import Schema
from evorun.losses import Loss, Pinball
from evorun.models.expression.algebra import simplify_tree
from evorun.models.expression.estimates import Estimates
from evorun.models.expression.expression_tree import (
    ExpressionNode,
    from_genome,
    make_leaf,
    to_genome,
)
from evorun.models.expression.operators import OPERATORS
from evorun.models.expression.tree_predictor import FrontTree, TreePredictor
from evorun.search.trees import front_selection
from evorun.search.trees import tree_mutations as mutations
from evorun.search.trees.formula_builder import FormulaBuilder
from evorun.search.trees.group_laws import iter_group_laws
from evorun.search.trees.input_space import InputSpace, TreeTargetScaling, build_inputs
from evorun.search.trees.linearized_laws import iter_linearized_laws
from evorun.search.trees.niche_archive import select_survivors
from evorun.search.trees.noise_weights import apply_noise_weights
from evorun.search.trees.offspring import Breeder, is_valid_tree
from evorun.search.trees.science_forms import list_seeds
from evorun.search.trees.tree_fitter import TreeData, TreeFitter
from evorun.search.trees.tree_generators import (
    EPSILON,
    LINEAR_STEPS,
    build_dimensional_laws,
    build_exponential_law,
    build_linear_trees,
    build_power_laws,
)
from evorun.search.trees.tree_population import (
    Individual,
    ParetoFront,
    Population,
    TreeOffspring,
    get_fittest,
    sort_by_fitness,
)
from evorun.search.trees.tree_preset import TreePreset, TreeProblem
from evorun.search.trees.tree_settings import MAX_TUNED_ROWS

MAX_UNCENTERED_MEAN = 30.0  # in stds; a target further from 0 is centered, to keep precision
MAX_FRONT_FORMULAS = 10
MAX_ADDED_INPUTS = 4  # per tree, in a refit
MIN_ADDED_GAIN = 12.0  # in deviance; high, because a refit has no validation rows
REFIT_STEPS = 10
# The generations that get seeds, each with the largest unexplained fraction of the variance.
SEEDING_LOSSES = {2: 1e-3, 7: 0.05, 20: 1e-5, 60: 1e-5}
MIN_SEEDING_ROWS = 60  # with fewer, stepwise regression fits by chance
MAX_NARROW_INPUTS = 6  # of a seed; the number of candidate terms grows with their square
MAX_SOLVED_LENGTH = 26.0  # a longer exact tree may be an approximation of a shorter one


class AutoPreset(TreePreset):
    batch_size = 16
    has_powers = encodes_effects = requires_validation = fits_any_loss = adapts_search = True

    def fit_scaling(self, y: np.ndarray, loss: Loss) -> TreeTargetScaling:
        """The target is centered only if necessary, because a law has no intercept."""
        center, scale = loss.compute_scaling(y, np.full(len(y), 1 / len(y)))
        if not np.ptp(y):
            scale = abs(center) or 1.0
        points = np.array([-1.0, 0.5, 2.0])
        expected = loss.apply_inverse_link(points)
        is_link = [np.allclose(operator.function(points), expected) for operator in OPERATORS]
        center *= abs(center) > MAX_UNCENTERED_MEAN * scale
        return TreeTargetScaling(center, scale, is_link.index(True))

    def build_space(self, schema: Schema, x: np.ndarray, targets: np.ndarray) -> InputSpace:
        return InputSpace.from_inputs(build_inputs(schema, x, targets), x)

    def get_row_limit(self, generation: int) -> int:
        """Few rows find the large effects quickly. Smaller effects need more."""
        return 2048 << min(4, int(np.log2(1 + generation / 25)))

    def create_population(self, fitter: TreeFitter, rng: Generator) -> list[TreeOffspring]:
        offspring = self.create_plain_trees(fitter, rng)
        if not self._should_seed_laws(fitter):
            return offspring
        trees = sort_by_fitness([child.individual for child in offspring if child.individual])
        breeder = self._create_breeder(trees, fitter, rng, 0)
        seeds = self.seeds
        if seeds is None and trees[0].loss > fitter.loss_floor:
            seeds = tuple(seed.individual.tree for seed in list_seeds(fitter, rng))
        offspring += [breeder.tune_seed(seed, "listed form") for seed in seeds or ()]
        laws = build_dimensional_laws(fitter.space)
        return offspring + [breeder.tune_seed(law, "units", is_tuned=False) for law in laws]

    def create_plain_trees(self, fitter: TreeFitter, rng: Generator) -> list[TreeOffspring]:
        """Return the linear models, and the power and exponential laws of all inputs."""
        linear = build_linear_trees(fitter.data, fitter.space, self.settings)
        trees = [fitter.fit_individual(to_genome(tree), LINEAR_STEPS) for tree in linear]
        breeder = self._create_breeder(trees, fitter, rng, 0)
        offspring = [TreeOffspring(tree, "linear model") for tree in trees]
        for law in build_power_laws(fitter.data, fitter.space):
            offspring.append(TreeOffspring(breeder.tune_leap(law, math.inf), "power law"))
        if self._should_seed_laws(fitter) and "exp" in self.settings.allowed_operators:
            laws = build_exponential_law(fitter.data, fitter.space)
            offspring += [breeder.tune_seed(law, "listed form", is_tuned=False) for law in laws]
        return offspring

    def iter_seeds(
        self, parents: Population, fitter: TreeFitter, rng: Generator, generation: int
    ) -> Iterator[list[TreeOffspring]]:
        """Yield laws found by regression: early for few inputs, and later for a close fit."""
        if generation not in SEEDING_LOSSES or not self._should_seed_laws(fitter):
            return
        best, space = parents[0], fitter.space
        if _is_solved(best, fitter) or np.count_nonzero(fitter.data.y) < MIN_SEEDING_ROWS:
            return
        used = {space.to_uncentered(code) for code in best.tree.list_inputs()}
        codes = [code for code in space.uncentered if code in used]
        is_first = generation == min(SEEDING_LOSSES)
        if is_first and space.centered_count <= MAX_NARROW_INPUTS:
            codes = space.uncentered
        elif best.loss > SEEDING_LOSSES[generation] * fitter.baseline_loss:
            return
        if not 0 < len(codes) <= MAX_NARROW_INPUTS:
            return
        breeder = self._create_breeder(parents, fitter, rng, generation)
        shuffled = fitter.with_data(fitter.data[rng.permutation(len(fitter.data))[:512]])
        laws = iter_group_laws(shuffled, codes)
        offspring = [breeder.tune_seed(law, "listed form", is_tuned=False) for law in laws]
        yield offspring
        if not any(tree and _is_solved(tree, fitter) for tree, _ in offspring):
            for trees in iter_linearized_laws(shuffled, codes, with_functions=not is_first):
                yield [breeder.tune_seed(tree, "linearized") for tree in trees]

    def _should_seed_laws(self, fitter: TreeFitter) -> bool:
        """Return False for a graph's member and a forecast's correction, which approximate."""
        loss = fitter.data.loss
        is_direct = not (loss.is_classification or loss.has_log_link or loss.is_relative)
        return self.prefer_short and not self.always_clip and is_direct

    def _create_breeder(
        self, trees: Population, fitter: TreeFitter, rng: Generator, generation: int
    ) -> Breeder:
        return Breeder(trees, fitter, rng, generation, has_user_fitness=self.has_user_fitness)

    def select_parents(self, trees: Population) -> tuple[Population, Population]:
        survivors = select_survivors(trees)
        return survivors, survivors

    def make_offspring(
        self, parents: Population, count: int, fitter: TreeFitter, rng: Generator, generation: int
    ) -> list[TreeOffspring]:
        breeder = self._create_breeder(parents, fitter, rng, generation)
        return [breeder.make_offspring(self.mutation) for _ in range(count)]

    def select_front(
        self,
        trees: Population,
        train: TreeData,
        validation: TreeData,
        space: InputSpace,
        is_single: bool,
    ) -> ParetoFront:
        (fitter,) = TreeFitter.create_per_output(train[:1], self.settings, space)
        prefer_short = is_single and self.prefer_short
        front = front_selection.select_front(
            trees, fitter, train, validation, is_single=is_single, prefer_short=prefer_short
        )
        max_count = MAX_FRONT_FORMULAS if is_single else 2
        front = front.limit_size(max_count if self.prefer_short else 1)
        if not self.has_user_fitness:
            return front
        best = get_fittest(trees)
        loss = validation.compute_reported_loss(validation.predict_clipped(best.tree, train))
        return ParetoFront([*front.genomes, best.genome], [*front.losses, loss], len(front.genomes))

    def refit_front(self, front: ParetoFront, fitter: TreeFitter, old_count: int) -> ParetoFront:
        trees = [simplify_tree(from_genome(genome)) for genome in front.genomes]
        fitter = apply_noise_weights(fitter, to_genome(trees[front.selected_index]))
        genomes = [to_genome(_add_new_inputs(tree, fitter, old_count)) for tree in trees]
        return replace(front, genomes=genomes)

    def build_predictor(
        self, fronts: list[ParetoFront], problem: TreeProblem, executor: Executor
    ) -> TreePredictor:
        data, space = problem.data, problem.space
        fitters = TreeFitter.create_per_output(data[:MAX_TUNED_ROWS], self.settings, space)
        results = executor.map(partial(self._build_formulas, problem), fronts, fitters)
        formulas, estimates = map(list, zip(*results, strict=True))
        selected = [next(tree for tree in trees if tree.is_selected) for trees in formulas]
        return TreePredictor(
            inputs=space.user_inputs,
            trees=[tree.nodes for tree in selected],
            limits=[tree.limits for tree in selected],
            class_count=data.loss.class_count,
            fronts=formulas,
            in_user_units=True,
            fits_quantile=isinstance(data.loss, Pinball),
            estimates=estimates if self.prefer_short and not self.always_clip else [],
        )

    def _build_formulas(
        self, problem: TreeProblem, front: ParetoFront, fitter: TreeFitter
    ) -> tuple[list[FrontTree], Estimates]:
        """Return one formula per size. If the selected tree has none, the next best is selected."""
        builder = FormulaBuilder(fitter, problem.x, problem.scaling, self.always_clip)
        by_size: dict[int, FrontTree] = {}
        estimates = []
        for index in [front.selected_index, *np.argsort(front.losses, kind="stable").tolist()]:
            if by_size and index == front.selected_index:
                continue
            if formula := builder.finalize_tree(front.genomes[index]):
                genome, limits, covariance = formula
                estimates.append(covariance)
                error = problem.data.to_error(front.losses[index], problem.scaling.scale)
                tree = FrontTree(genome.tolist(), error, not by_size, limits)
                by_size.setdefault(tree.size, tree)
        return [by_size[size] for size in sorted(by_size)], estimates[0]


def _is_solved(tree: Individual, fitter: TreeFitter) -> bool:
    return tree.loss < fitter.loss_floor and tree.length <= MAX_SOLVED_LENGTH


def _add_new_inputs(tree: ExpressionNode, fitter: TreeFitter, old_count: int) -> ExpressionNode:
    """Add new inputs greedily, each as a term or as a factor (1 + input) of the whole tree."""
    leaves = [make_leaf(code, EPSILON) for code in range(old_count, len(fitter.space.inputs))]
    if not leaves or not tree.children:
        return tree
    best = fitter.fit_individual(to_genome(tree), REFIT_STEPS)
    for _ in range(MAX_ADDED_INPUTS):
        gradients = np.abs(fitter.compute_input_gradients(best.genome, len(fitter.blocks.x)))
        threshold = best.fitness - MIN_ADDED_GAIN / len(fitter.data)
        improved = []
        for leaf in sorted(leaves, key=lambda leaf: -gradients[leaf.code])[:MAX_ADDED_INPUTS]:
            added = mutations.add_term(mutations.add_free_bias(best.tree), leaf)
            scaled = mutations.ensure_sum_root(mutations.scale_by_binomial(best.tree, leaf))
            for option in (added, scaled):
                tuned = fitter.fit_individual(to_genome(option), REFIT_STEPS)
                if tuned.fitness < threshold and is_valid_tree(tuned.tree, fitter):
                    improved.append(tuned)
        if not improved:
            break
        best = get_fittest(improved)
        tree = simplify_tree(best.tree)
    return tree
