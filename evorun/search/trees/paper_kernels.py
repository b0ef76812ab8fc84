"""Kernels of preset `paper`: the breeder genetic algorithm of Zhang, Ohm and Mühlenbein."""

from typing import NamedTuple

import numpy as np

from evorun.models.expression.expression_tree import (
    BIAS,
    CODE,
    DEPTH,
    INPUT,
    KIND,
    PI,
    SIGMA,
    WEIGHT,
)
from evorun.models.expression.operators import LINEAR
from evorun.runtime.jit import compile_kernel
from evorun.search.trees.propagation import (
    MAX_LOSS,
    RowBlocks,
    Workspace,
    compute_block_loss,
    find_parents,
    find_subtree_end,
    propagate_forward,
)

CROSSED, MUTATED, RANDOM = 1, 2, 4  # flags: how an offspring was made


class PackedTrees(NamedTuple):
    """Genomes padded to one array, which a kernel can fill."""

    nodes: np.ndarray  # tree, node, field
    size: np.ndarray
    loss: np.ndarray
    fitness: np.ndarray
    flags: np.ndarray


class BreederParameters(NamedTuple):
    """The fields of `TreeSettings` that the kernels read."""

    max_nodes: int
    max_complexity: int
    initial_depth: int
    initial_branching: int
    tuning_steps: int
    squashes: np.ndarray  # operator codes
    pi_share: float
    crossover_rate: float
    mutation_rate: float
    size_penalty: float
    step_range: float
    step_slope: float
    weight_limit: float


@compile_kernel
def draw_index(rng: np.random.Generator, count: int) -> int:
    return int(rng.random() * count)


@compile_kernel
def copy_rows(source: np.ndarray, target: np.ndarray, start: int, depth_offset: float) -> None:
    for row in range(len(source)):
        for field in range(5):
            target[start + row, field] = source[row, field]
        target[start + row, DEPTH] += depth_offset


@compile_kernel
def cross_genomes(genome: np.ndarray, donor: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a copy of `genome` with a random subtree replaced by one of `donor`."""
    if len(genome) == 1:
        return donor.copy()
    start, source = 1 + draw_index(rng, len(genome) - 1), draw_index(rng, len(donor))
    stop, subtree = find_subtree_end(genome, start), donor[source : find_subtree_end(donor, source)]
    result = np.empty((len(genome) - (stop - start) + len(subtree), 5))
    copy_rows(genome[:start], result, 0, 0.0)
    copy_rows(subtree, result, start, genome[start, DEPTH] - subtree[0, DEPTH])
    copy_rows(genome[stop:], result, start + len(subtree), 0.0)
    return result


@compile_kernel
def mutate_genome_row(
    genome: np.ndarray, node: int, input_count: int, squashes: np.ndarray, rng: np.random.Generator
) -> None:
    """Change an input's column, or a unit's kind or squashing function, in place."""
    if genome[node, KIND] == INPUT:
        genome[node, CODE] = draw_index(rng, input_count)
    elif rng.random() < 0.5:
        genome[node, KIND] = SIGMA + PI - genome[node, KIND]
    else:
        genome[node, CODE] = squashes[draw_index(rng, len(squashes))]


@compile_kernel
def compute_mean_loss(
    genome: np.ndarray, parents: np.ndarray, blocks: RowBlocks, workspace: Workspace
) -> float:
    total = 0.0
    for block in range(len(blocks.x)):
        propagate_forward(genome, parents, blocks.x[block], workspace)
        total += compute_block_loss(blocks, block, workspace)
    return total / blocks.row_count if total < MAX_LOSS else np.inf


@compile_kernel
def run_hill_climbing(
    genome: np.ndarray,
    blocks: RowBlocks,
    workspace: Workspace,
    parameters: BreederParameters,
    rng: np.random.Generator,
) -> float:
    """Perturb one weight at a time in place, keeping improvements. Return the loss."""
    limit = parameters.weight_limit
    parents = find_parents(genome)
    loss = compute_mean_loss(genome, parents, blocks, workspace)
    for _ in range(parameters.tuning_steps):
        node = draw_index(rng, len(genome))
        is_bias = genome[node, KIND] != INPUT and (node == 0 or rng.random() < 0.5)
        field = BIAS if is_bias else WEIGHT
        old = genome[node, field]
        step = parameters.step_range * 2.0 ** (-rng.random() * parameters.step_slope)  # equation 1
        genome[node, field] = min(limit, max(-limit, old + (step if rng.random() < 0.5 else -step)))
        trial_loss = compute_mean_loss(genome, parents, blocks, workspace)
        if trial_loss < loss:
            loss = trial_loss
        else:
            genome[node, field] = old
    return loss


@compile_kernel
def compute_complexity(genome: np.ndarray) -> int:
    """Weights + units + layers (Zhang and Mühlenbein 1995). Each unit also has a bias weight."""
    units, layers = 0, 0
    for node in range(len(genome)):
        units += genome[node, KIND] != INPUT
        layers = max(layers, int(genome[node, DEPTH]))
    return (len(genome) - 1 + units) + units + layers


@compile_kernel
def sample_genome(
    input_count: int, parameters: BreederParameters, rng: np.random.Generator
) -> np.ndarray:
    limit, max_depth = parameters.weight_limit, parameters.initial_depth
    genome = np.zeros((parameters.max_nodes, 5))
    pending = np.zeros(max_depth + 1, np.int64)  # the nodes still to generate at each depth
    size, depth, planned_size, pending[0] = 0, 0, 1, 1
    while depth >= 0:
        if pending[depth] == 0:
            depth -= 1
            continue
        pending[depth] -= 1
        row = genome[size]
        row[DEPTH], row[WEIGHT] = depth, limit * (2 * rng.random() - 1)
        bias = limit * (2 * rng.random() - 1)
        child_count = 1 + draw_index(rng, parameters.initial_branching)
        child_count = min(child_count, parameters.max_nodes - planned_size)
        if depth == 0 or (depth < max_depth and child_count > 0 and rng.random() < 0.5):
            row[KIND] = PI if rng.random() < parameters.pi_share else SIGMA
            row[CODE] = parameters.squashes[draw_index(rng, len(parameters.squashes))]
            row[BIAS] = bias
            depth, planned_size = depth + 1, planned_size + child_count
            pending[depth] = child_count
        else:
            row[KIND], row[CODE] = INPUT, draw_index(rng, input_count)
        size += 1
    return genome[:size]


@compile_kernel
def is_within_limits(genome: np.ndarray, limits: BreederParameters) -> bool:
    return len(genome) <= limits.max_nodes and compute_complexity(genome) <= limits.max_complexity


@compile_kernel
def fill_offspring(
    parents: PackedTrees,
    children: PackedTrees,
    parameters: BreederParameters,
    blocks: RowBlocks,
    workspace: Workspace,
    rng: np.random.Generator,
) -> None:
    input_count, count = blocks.x.shape[1], len(parents.size)
    for child in range(len(children.size)):
        if count == 0:
            genome = sample_genome(input_count, parameters, rng)
            children.flags[child] = RANDOM
            while compute_complexity(genome) > parameters.max_complexity:
                genome = genome[:-1] if len(genome) > 2 else genome[:1]
                while len(genome) > 1 and genome[-1, KIND] != INPUT:
                    genome = genome[:-1]
        else:
            a, b = draw_index(rng, count), draw_index(rng, count)
            genome = parents.nodes[a, : parents.size[a]].copy()
            if rng.random() < parameters.crossover_rate:
                crossed = cross_genomes(genome, parents.nodes[b, : parents.size[b]], rng)
                if is_within_limits(crossed, parameters):
                    genome = crossed
                    children.flags[child] |= CROSSED
            for node in range(len(genome)):
                if rng.random() < parameters.mutation_rate:
                    mutate_genome_row(genome, node, input_count, parameters.squashes, rng)
                    children.flags[child] |= MUTATED
        if blocks.is_logistic:  # the logistic link is the root's sigmoid
            genome[0, CODE] = LINEAR
        loss = run_hill_climbing(genome, blocks, workspace, parameters, rng)
        copy_rows(genome, children.nodes[child], 0, 0.0)
        children.size[child], children.loss[child] = len(genome), loss
        cost = compute_complexity(genome) / (blocks.row_count * parameters.max_complexity)
        children.fitness[child] = loss + parameters.size_penalty * cost  # equation 2
