"""The survivors under preset `auto`: the fittest tree of each niche of length and form."""

import math
import random

from evorun.search.trees.tree_fitter import MIN_DEVIANCE_GAIN
from evorun.search.trees.tree_population import Individual, Population, sort_by_fitness

NICHE_WIDTH = 2.5  # in description length
MAX_SHORT_LENGTH = 48.0  # of a leap's parent
NODE_STEP = 5  # nodes, between the niches of longer trees
NICHES_PER_LENGTH = 4
MAX_BLOAT_DEVIANCE = 60.0  # by which a long tree may trail the best one and be kept
LOG_PENALTY_RANGE = (1.0, 6.0)  # per unit of length, in a tournament of short trees
TOURNAMENT_SIZES = (2, 4, 8, 16)
PLAIN_LENGTH_RANGE = (12.0, 40.0)  # of a limit on a parent's length, on noise-free data


def get_niche(tree: Individual) -> tuple[int, int]:
    """Return (length bin, form). The form is the operator set, or a long tree's size bin."""
    is_short = tree.length <= MAX_SHORT_LENGTH
    form = tree.operator_mask if is_short else -(len(tree.genome) // NODE_STEP)
    return int(tree.length / NICHE_WIDTH), form


def select_survivors(trees: Population) -> Population:
    """Return the fittest tree of each niche, sorted by fitness."""
    kept: dict[int, dict[int, Individual]] = {}
    for tree in sort_by_fitness(trees):
        length, form = get_niche(tree)
        if len(forms := kept.setdefault(length, {})) < NICHES_PER_LENGTH:
            forms.setdefault(form, tree)
    return sort_by_fitness([tree for forms in kept.values() for tree in forms.values()])


class NicheArchive:
    """Samples parents from the survivors, and tests whether an offspring would survive.

    A user's fitness has an unknown scale, so only its order is used.
    """

    def __init__(
        self, trees: Population, row_count: int, generator: random.Random, has_user_fitness: bool
    ) -> None:
        self.has_user_fitness = has_user_fitness
        self.trees = trees
        self.best = trees[0]
        self.row_count = row_count
        self.random = generator
        self.short_trees = [tree for tree in trees if tree.length <= MAX_SHORT_LENGTH] or trees
        by_nodes: dict[int, Individual] = {}
        self.thresholds: dict[int, dict[int, float]] = {}  # the fitness to beat, by niche
        for tree in trees:
            by_nodes.setdefault(len(tree.genome), tree)
            length, form = get_niche(tree)
            self.thresholds.setdefault(length, {})[form] = tree.fitness
        self.front = list(by_nodes.values())

    def sample_uniform(self) -> Individual:
        return self.random.choice(self.trees)

    def sample_front(self) -> Individual:
        """Return the fittest tree of a random node count, biased toward the best."""
        return self.front[int(len(self.front) * self.random.random() ** 3)]

    def sample_elite(self) -> Individual:
        """Return the best tree about half the time, else another one."""
        return self.trees[int(len(self.trees) * self.random.random() ** 8)]

    def sample_short(self, is_noise_free: bool) -> Individual:
        """Return a short tree, by a tournament with a random length penalty."""
        penalty = 0.0
        if not self.has_user_fitness:
            penalty = math.exp(self.random.uniform(*LOG_PENALTY_RANGE)) / self.row_count
        trees = self.short_trees
        if is_noise_free and not self.has_user_fitness:  # the longer trees only add digits
            max_length = self.random.uniform(*PLAIN_LENGTH_RANGE)
            trees = [tree for tree in trees if tree.length <= max_length] or trees
        contestants = self.random.choices(trees, k=self.random.choice(TOURNAMENT_SIZES))
        return min(contestants, key=lambda tree: tree.fitness + penalty * tree.length)

    def can_admit(self, tree: Individual) -> bool:
        if self.has_user_fitness:
            return True
        best, row_count = self.best, self.row_count
        is_longer = tree.length > max(MAX_SHORT_LENGTH, best.length)
        if is_longer and len(tree.genome) >= len(best.genome):
            if tree.fitness > best.fitness + MAX_BLOAT_DEVIANCE / row_count:
                return False
        length, form = get_niche(tree)
        thresholds = self.thresholds.get(length, {})
        default = max(thresholds.values()) if len(thresholds) >= NICHES_PER_LENGTH else math.inf
        return tree.fitness < thresholds.get(form, default) - MIN_DEVIANCE_GAIN / row_count
