"""Preset `paper`: data scaled to [0, 1], a breeder genetic algorithm, and its fittest tree."""

from concurrent.futures import Executor
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.random import Generator

from evorun.data.schema.feature_schema import RANGE_MARGIN, Schema
from evorun.losses import Loss
from evorun.models.expression.expression_tree import from_genome, is_linear, to_genome
from evorun.models.expression.operators import CODES
from evorun.models.expression.tree_predictor import FrontTree, TreeInput, TreePredictor
from evorun.runtime.user_hooks import USER_MUTATION
from evorun.search.trees.input_space import InputSpace, TreeTargetScaling, build_inputs
from evorun.search.trees.paper_kernels import (
    BreederParameters,
    PackedTrees,
    fill_offspring,
    is_within_limits,
    run_hill_climbing,
)
from evorun.search.trees.tree_fitter import OUTPUT_MARGIN, TreeData, TreeFitter
from evorun.search.trees.tree_population import (
    Individual,
    ParetoFront,
    Population,
    TreeOffspring,
    sort_by_fitness,
)
from evorun.search.trees.tree_preset import TreePreset, TreeProblem
from evorun.search.trees.tree_settings import PRESET_DEFAULTS

LINEAR_MARGIN = 2.0  # of the input and output ranges of a linear model, which cannot diverge
REFIT_STEP_FACTOR = 20
# Indexed by `PackedTrees.flags`.
LINEAGE_LABELS = ("tuning alone", "crossover", "mutation", "crossover + mutation", "random tree")


class PaperPreset(TreePreset):
    batch_size = 50
    has_powers = encodes_effects = requires_validation = fits_any_loss = adapts_search = False

    @cached_property
    def parameters(self) -> BreederParameters:
        values = {name: getattr(self.settings, name) for name in BreederParameters._fields}
        squashes = self.settings.squashes or PRESET_DEFAULTS["paper"]["squashes"]
        values["squashes"] = np.array([CODES[name] for name in squashes])
        values["max_complexity"] = self.settings.max_complexity or 3 * self.settings.max_nodes
        return BreederParameters(**values)

    def fit_scaling(self, y: np.ndarray, loss: Loss) -> TreeTargetScaling:
        return TreeTargetScaling(float(y.min()), float(np.ptp(y)) or 1.0)

    def build_space(self, schema: Schema, x: np.ndarray, targets: np.ndarray) -> InputSpace:
        inputs = []
        for tree_input in build_inputs(schema, x, None):
            values = tree_input.read_unscaled(x)
            center, scale = float(values.min()), float(np.ptp(values)) or 1.0
            inputs.append(replace(tree_input, center=center, scale=scale))
        return InputSpace(_set_clip_ranges(inputs, x, RANGE_MARGIN), 0, [])

    def get_row_limit(self, generation: int) -> int:
        return 20_000

    def create_population(self, fitter: TreeFitter, rng: Generator) -> list[TreeOffspring]:
        return self.make_offspring([], self.settings.population, fitter, rng, 0)

    def select_parents(self, trees: Population) -> tuple[Population, Population]:
        ranked = sort_by_fitness(trees)
        count = max(1, round(self.settings.parents * self.settings.population))
        return ranked[:count], ranked[: self.settings.elite]

    def make_offspring(
        self, parents: Population, count: int, fitter: TreeFitter, rng: Generator, generation: int
    ) -> list[TreeOffspring]:
        breed = partial(self._generate_individuals, fitter, rng)
        genomes = [parent.genome for parent in parents]
        if self.mutation is None or not parents:
            children = breed(genomes, count)
            return [TreeOffspring(child, LINEAGE_LABELS[flags]) for child, flags in children]
        offspring = []
        for child, flags in breed(genomes, count, mutation_rate=0.0, tuning_steps=0):
            if (tree := self.mutation(child.tree, rng)) is None:
                ((child, new_flags),) = breed([child.genome], 1, crossover_rate=0.0)
                label = LINEAGE_LABELS[flags | new_flags]
            else:
                genome = to_genome(tree)
                if not is_within_limits(genome, self.parameters):
                    genome = child.genome  # as in crossover, an oversized change is undone
                ((child, _),) = breed([genome], 1, crossover_rate=0.0, mutation_rate=0.0)
                label = f"crossover + {USER_MUTATION}" if flags else USER_MUTATION
            offspring.append(TreeOffspring(child, label))
        return offspring

    def _generate_individuals(
        self,
        fitter: TreeFitter,
        rng: Generator,
        genomes: list[np.ndarray],
        count: int,
        **changes: Any,
    ) -> list[tuple[Individual, int]]:
        """Return `count` offspring with their flags. `changes` override `parameters`."""
        parameters = self.parameters._replace(**changes)
        parents = _allocate_trees(len(genomes), parameters.max_nodes)
        for index, genome in enumerate(genomes):
            parents.size[index] = len(genome)
            parents.nodes[index, : len(genome)] = genome
        children = _allocate_trees(count, parameters.max_nodes)
        fill_offspring(parents, children, parameters, fitter.blocks, fitter.workspace, rng)
        return [
            (Individual(nodes[:size], loss, fitness), int(flags))
            for nodes, size, loss, fitness, flags in zip(*children, strict=True)
        ]

    def select_front(
        self,
        trees: Population,
        train: TreeData,
        validation: TreeData,
        space: InputSpace,
        is_single: bool,
    ) -> ParetoFront:
        """Select the fittest tree, and keep those that fit better than all smaller ones."""
        ranked = sort_by_fitness(trees)
        by_size = {len(tree.genome): tree for tree in reversed(ranked)}
        kept, min_loss = [], np.inf
        for _, tree in sorted(by_size.items()):
            min_loss = min(min_loss, tree.loss)
            if tree.loss <= min_loss or tree is ranked[0]:
                kept.append(tree)
        outputs = (validation.predict_clipped(tree.tree, train) for tree in kept)
        losses = [np.nan] * len(kept)
        if len(validation):
            losses = list(map(validation.compute_reported_loss, outputs))
        return ParetoFront([tree.genome for tree in kept], losses, kept.index(ranked[0]))

    def get_refit_space(self, space: InputSpace, old_count: int, x: np.ndarray) -> InputSpace:
        return replace(space, inputs=_set_clip_ranges(space.inputs[:old_count], x, RANGE_MARGIN))

    def refit_front(self, front: ParetoFront, fitter: TreeFitter, old_count: int) -> ParetoFront:
        steps = REFIT_STEP_FACTOR * self.settings.tuning_steps
        parameters = self.parameters._replace(tuning_steps=steps)
        genomes = [genome.copy() for genome in front.genomes]
        for genome in genomes:
            rng = np.random.default_rng(0)
            run_hill_climbing(genome, fitter.blocks, fitter.workspace, parameters, rng)
        return replace(front, genomes=genomes)

    def build_predictor(
        self, fronts: list[ParetoFront], problem: TreeProblem, executor: Executor
    ) -> TreePredictor:
        data, scaling = problem.data, problem.scaling
        selected = [front.genomes[front.selected_index].tolist() for front in fronts]
        all_linear = all(is_linear(from_genome(genome)) for genome in selected)
        input_margin = LINEAR_MARGIN if all_linear else RANGE_MARGIN
        margin = LINEAR_MARGIN if all_linear else OUTPUT_MARGIN

        def build_front_trees(front: ParetoFront) -> list[FrontTree]:
            errors = [data.to_error(loss, scaling.scale) for loss in front.losses]
            return [
                FrontTree(genome.tolist(), errors[index], index == front.selected_index)
                for index, genome in enumerate(front.genomes)
            ]

        return TreePredictor(
            inputs=_set_clip_ranges(problem.space.inputs, problem.x, input_margin),
            trees=selected,
            limits=[data.select_output(k).compute_limits(margin) for k in range(len(fronts))],
            class_count=data.loss.class_count,
            center=scaling.center,
            scale=scaling.scale,
            fronts=list(map(build_front_trees, fronts)),
        )


def _allocate_trees(count: int, max_nodes: int) -> PackedTrees:
    size, flags = np.zeros((2, count), np.int64)
    loss, fitness = np.zeros((2, count))
    return PackedTrees(np.zeros((count, max_nodes, 5)), size, loss, fitness, flags)


def _set_clip_ranges(inputs: list[TreeInput], x: np.ndarray, margin: float) -> list[TreeInput]:
    """Clip each input to its range in `x` plus `margin`, because products diverge outside it."""
    clipped = []
    for tree_input in inputs:
        low, high = 0.0, 1.0
        if tree_input.level is None:
            values = tree_input.read_unscaled(x)
            padding = margin * np.ptp(values)
            low, high = float(values.min() - padding), float(values.max() + padding)
        clipped.append(replace(tree_input, low=low, high=high))
    return clipped
