"""Scored trees, their Pareto front, and their serialization in a checkpoint."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from evorun.models.expression.expression_tree import ExpressionNode, from_genome, validate_genome
from evorun.runtime.search_context import State


@dataclass(frozen=True, eq=False)
class Individual:
    genome: np.ndarray
    loss: float
    fitness: float  # lower is better
    length: float = 0.0  # description length; only under `auto`
    operator_mask: int = 0  # one bit per operator used; only under `auto`

    @cached_property
    def tree(self) -> ExpressionNode:
        return from_genome(self.genome)


class TreeOffspring(NamedTuple):
    individual: Individual | None  # None if it was discarded
    operator: str  # its label in the lineage


@dataclass(frozen=True)
class ParetoFront:
    genomes: list[np.ndarray]  # shortest first; not tuned on the validation rows
    losses: list[float]  # `TreeData.compute_reported_loss` on the validation rows
    selected_index: int

    def limit_size(self, max_count: int) -> ParetoFront:
        """Keep the selected tree, and some that beat all shorter ones on the validation rows."""
        improving = np.flatnonzero(self.losses <= np.minimum.accumulate(self.losses))
        steps = np.linspace(0, len(improving) - 1, max_count - 1).round().astype(int)
        kept = sorted({self.selected_index, *improving[steps].tolist()})
        genomes, losses = [self.genomes[k] for k in kept], [self.losses[k] for k in kept]
        return ParetoFront(genomes, losses, kept.index(self.selected_index))


Population = list[Individual]
# A user's mutation returns None to fall back to the built-in mutations.
UserMutation = Callable[[ExpressionNode, np.random.Generator], ExpressionNode | None]


def get_fittest(trees: Population) -> Individual:
    return min(trees, key=lambda tree: tree.fitness)


def sort_by_fitness(trees: Population) -> Population:
    return sorted(trees, key=lambda tree: tree.fitness)


def serialize_populations(populations: list[Population]) -> State:
    individuals = [tree for trees in populations for tree in trees]
    return {
        "nodes": np.concatenate([tree.genome for tree in individuals]),
        "size": np.array([len(tree.genome) for tree in individuals]),
        "scores": np.array([(c.loss, c.fitness, c.length, c.operator_mask) for c in individuals]).T,
        "ends": np.cumsum([len(trees) for trees in populations])[:-1].tolist(),
    }


def deserialize_populations(state: State, input_count: int, max_nodes: int) -> list[Population]:
    """Raise ValueError for a genome that the kernels could not run safely."""
    genomes = np.split(state["nodes"], np.cumsum(state["size"])[:-1])
    individuals = []
    scores = state["scores"].T.tolist()
    for genome, (loss, fitness, length, operator_mask) in zip(genomes, scores, strict=True):
        validate_genome(genome, input_count, max_nodes)
        individuals.append(Individual(genome.copy(), loss, fitness, length, int(operator_mask)))
    ends = [0, *state["ends"], len(individuals)]
    return [individuals[start:end] for start, end in itertools.pairwise(ends)]
