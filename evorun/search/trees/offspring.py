"""Offspring generation under preset `auto`: steps, leaps and rewrites.

A step is a small mutation of one of the best trees. A leap restructures a short tree and retunes
its exponents on a few rows, which is how exact laws are found. A rewrite looks for a shorter
equivalent form.
"""

import math
import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from evorun.models.expression.algebra import is_defined, simplify_tree
from evorun.models.expression.expression_tree import (
    KIND,
    POWER,
    SIGMA,
    ExpressionNode,
    make_leaf,
    to_genome,
)
from evorun.runtime.user_hooks import USER_MUTATION
from evorun.search.trees import tree_mutations as mutations
from evorun.search.trees.niche_archive import MAX_SHORT_LENGTH, NicheArchive
from evorun.search.trees.poles import justifies_pole
from evorun.search.trees.propagation import BRANCH, MULTIPLIES, PROPOSAL_COUNT, SITE
from evorun.search.trees.science_forms import COMPONENTS, FormFitter
from evorun.search.trees.tree_fitter import TreeFitter, TuningResult
from evorun.search.trees.tree_generators import EPSILON, BranchSampler
from evorun.search.trees.tree_population import (
    Individual,
    Population,
    TreeOffspring,
    UserMutation,
)
from evorun.search.trees.tuning_kernels import HALF_INTEGER, INTEGER, REAL, classify_exponent

BRANCH_COUNT = 32  # split between law branches and smooth ones by the leap rate
MIN_BRANCHES = 4  # extra, of each kind
DONOR_BRANCHES = 6
MAX_LEAF_BRANCHES = 24
ROOT_FRACTION = 0.2  # of the proposals that are forced to the root
MULTIPLY_FRACTION = 0.3  # of the proposals at a sum that multiply it instead of adding
STEP_FRACTION = {False: 0.05, True: 0.5}  # of the Gauss-Newton step, by `is_leap`

LEAP_TUNING_STEPS = 40
MAX_LOG_SAVING_FACTOR = 2.5  # for snapping a leap's exponents
MAX_LEAP_LOSS_RATIO = 2.0  # to the parent's loss
LAW_LIKE_LOSS = 0.02  # the unexplained fraction of variance below which leaps pay more
LAW_STEP_FACTOR = 4  # on the tuning steps, which an offspring then needs to match its parent
LEAP_RATES = {False: 0.25, True: 0.65}  # by whether the data is law-like
NOISE_FREE_LOSS = 2e-5  # the unexplained fraction below which steps only lengthen an approximation
NOISE_FREE_LEAP_RATE = 0.85
CLASSIFICATION_LEAP_RATE = 0.1  # classes seldom follow a law
LEAP_DECAY_GENERATION = 100  # most laws are found by then, so the leap rate decays
MIN_LEAP_DECAY = 0.2
COMPONENT_RATE = 0.01  # of the leaps; each costs as much as ten others
REWRITE_RATES = {False: 0.04, True: 0.5}  # by whether the best tree is short and exact
# By their labels in the lineage.
MUTATIONS: dict[str, Callable[[ExpressionNode, BranchSampler], ExpressionNode]] = {
    "bend": mutations.insert_activation,
    "cut": mutations.drop_child,
    "multiply": mutations.multiply_subtree,
    "rearrange": mutations.rewrite_tree,
    "recurve": mutations.swap_curve,
    "shift": mutations.add_offset,
    "steepen": mutations.replace_high_powers,
    "straighten": mutations.expand_taylor_series,
    "swap": mutations.mutate_node,
    "wrap": mutations.wrap_subtree,
}
STEP_WEIGHTS = {"bend": 4, "swap": 3, "shift": 2, "cut": 1}
LEAP_WEIGHTS = {"multiply": 5, "wrap": 3, "recurve": 3, "straighten": 1, "steepen": 1}
LEAP_WEIGHTS |= {"swap": 2, "shift": 2, "cut": 2, "rearrange": 2}


class BranchGrower:
    """Random branches and their outputs, shared by one batch of offspring."""

    def __init__(self, breeder: Breeder) -> None:
        self.fitter, self.sampler, self.rng = breeder.fitter, breeder.sampler, breeder.rng
        sampler, archive = breeder.sampler, breeder.archive
        law_count = round(BRANCH_COUNT * breeder.leap_rate)
        smooth_count = BRANCH_COUNT - law_count + MIN_BRANCHES
        self.branches = [sampler.sample_law_branch() for _ in range(law_count + MIN_BRANCHES)]
        for _ in range(DONOR_BRANCHES):
            self.branches.append(sampler.sample_subtree(archive.sample_uniform().tree))
        self.leap_branch_count = len(self.branches)
        self.branches += [sampler.sample_smooth_branch() for _ in range(smooth_count)]
        self.branches += map(make_leaf, self._select_inputs(archive))
        self.values = self.fitter.evaluate_branches(self.branches)
        self.sizes = np.array([len(branch.list_nodes()) for branch in self.branches])

    def _select_inputs(self, archive: NicheArchive) -> list[int]:
        """Of many inputs, select half by their gradient in a good tree, and half at random."""
        codes = self.fitter.space.linear
        if len(codes) <= MAX_LEAF_BRANCHES:
            return codes
        gradients = self.fitter.compute_input_gradients(archive.sample_front().genome)
        order = np.argsort(-np.abs(gradients[codes]), kind="stable")[: MAX_LEAF_BRANCHES // 2]
        return [codes[k] for k in order] + self.sampler.random.sample(codes, len(order))

    def add_branch(self, tree: ExpressionNode, genome: np.ndarray, is_leap: bool) -> ExpressionNode:
        """Add the proposed branch with the best Gauss-Newton gain per node.

        It becomes a term of a sum, or multiplies a node by (1 + branch).
        """
        uniforms = self.rng.random((4, PROPOSAL_COUNT))
        proposals = np.empty((PROPOSAL_COUNT, 3), np.int64)
        count = self.leap_branch_count if is_leap else len(self.branches)
        proposals[:, BRANCH] = uniforms[0] * count
        proposals[:, SITE] = uniforms[1] * len(genome) * (uniforms[2] > ROOT_FRACTION)
        is_sigma = genome[proposals[:, SITE], KIND] == SIGMA
        proposals[:, MULTIPLIES] = ~is_sigma | (uniforms[3] < MULTIPLY_FRACTION)
        gains, weights = self.fitter.score_proposals(genome, self.values, proposals)
        costs = 1 + self.sizes[proposals[:, BRANCH]] + 2 * proposals[:, MULTIPLIES]
        best = int(np.argmax(gains / costs))
        index, site, multiplies = proposals[best].tolist()
        branch, sampler = self.branches[index], self.sampler
        term = branch.with_weight(float(weights[best]) * STEP_FRACTION[is_leap] or EPSILON)

        def transform_node(node: ExpressionNode) -> ExpressionNode:
            if not multiplies:
                return mutations.add_term(node if is_leap else mutations.add_free_bias(node), term)
            if is_leap and sampler.draw_bool(0.3):
                return mutations.multiply_by_branch(node, branch, sampler)
            exponent = sampler.sample_exponent() if is_leap and sampler.draw_bool(0.5) else 1.0
            return mutations.scale_by_binomial(node, term, exponent)

        return mutations.ensure_sum_root(mutations.replace_subtree(tree, site, transform_node))


def is_valid_tree(tree: ExpressionNode, fitter: TreeFitter, *, may_have_pole: bool = False) -> bool:
    """Return whether the exponents are allowed and no pole is within the inputs' ranges."""
    allowed = fitter.settings.allowed_operators
    if not {"div", "power"} <= allowed:
        max_kind = REAL if "power" in allowed else HALF_INTEGER if "sqrt" in allowed else INTEGER
        products = (node for node in tree.list_nodes() if node.kind == POWER)
        for exponent in (float(factor.weight) for node in products for factor in node.children):
            if classify_exponent(exponent) > max_kind or (exponent < 0 and "div" not in allowed):
                return False
    return may_have_pole or is_defined(tree, fitter.space.ranges)


class Breeder:
    """Generates one batch of offspring, which share a random stream and a `BranchGrower`."""

    def __init__(
        self,
        trees: Population,
        fitter: TreeFitter,
        rng: np.random.Generator,
        generation: int,
        *,
        has_user_fitness: bool,
    ) -> None:
        self.fitter, self.rng = fitter, rng
        self.random = random.Random(int(rng.integers(1 << 62)))
        self.archive = NicheArchive(trees, len(fitter.data), self.random, has_user_fitness)
        best, space, settings = self.archive.best, fitter.space, fitter.settings
        preferred = sorted(set(map(space.to_uncentered, best.tree.list_inputs())))
        self.sampler = BranchSampler(self.random, space, settings.allowed_operators, preferred)
        unexplained = best.loss / (fitter.baseline_loss + fitter.loss_floor)
        is_law_like = unexplained < LAW_LIKE_LOSS and not fitter.blocks.is_logistic
        self.steps = settings.tuning_steps * (LAW_STEP_FACTOR if is_law_like else 1)
        rate = CLASSIFICATION_LEAP_RATE if fitter.blocks.is_logistic else LEAP_RATES[is_law_like]
        self.is_noise_free = is_law_like and unexplained < NOISE_FREE_LOSS
        rate = NOISE_FREE_LEAP_RATE if self.is_noise_free else rate
        decay = min(1, LEAP_DECAY_GENERATION / (1 + generation)) ** 2
        self.leap_rate = rate * max(MIN_LEAP_DECAY, decay)
        is_short_and_exact = best.loss < fitter.loss_floor and best.length <= MAX_SHORT_LENGTH
        self.rewrite_rate = REWRITE_RATES[is_short_and_exact]
        self._operator = ""  # the lineage label of the offspring in progress

    @cached_property
    def grower(self) -> BranchGrower:
        return BranchGrower(self)

    def make_offspring(self, mutation: UserMutation | None) -> TreeOffspring:
        """Return one offspring. Its `individual` is None if the archive would reject it."""
        user_tree = mutation(self.archive.sample_front().tree, self.rng) if mutation else None
        individual, prefix = None, ""
        with suppress(ArithmeticError):  # a pole, or a constant that overflows
            if user_tree is not None:
                self._operator = USER_MUTATION
                individual = self._tune_tree(mutations.add_free_bias(simplify_tree(user_tree)))
            elif self.sampler.draw_bool(self.rewrite_rate):
                individual = self._make_rewrite()
            elif self.sampler.draw_bool(self.leap_rate):
                prefix = "leap: "
                individual = self._make_leap()
            else:
                individual = self._make_step()
        return TreeOffspring(individual, prefix + self._operator)

    def tune_seed(
        self, tree: ExpressionNode, label: str, *, is_tuned: bool = True
    ) -> TreeOffspring:
        """Return a seed as an offspring. Unless `is_tuned`, its weights may be far from optimal."""
        with suppress(ArithmeticError):
            tree = simplify_tree(tree)
            individual = self._tune_tree(tree) if is_tuned else self.tune_leap(tree, math.inf)
            return TreeOffspring(individual, label)
        return TreeOffspring(None, label)

    def _add_component(self, parent: Individual) -> Individual | None:
        """Add a wave or a peak along one input, started from the residuals of `parent`."""
        self._operator = "listed form"
        code = self.sampler.sample_centered()
        if code >= self.fitter.space.centered_count:
            return None
        form_fitter = FormFitter(self.fitter.screening_fitter, code, self.rng)
        extended = form_fitter.fit_form(self.random.choice(list(COMPONENTS)), parent)
        return extended and self._tune_tree(simplify_tree(extended.tree))

    def _apply_mutation(self, tree: ExpressionNode, weights: dict[str, int]) -> ExpressionNode:
        self._operator = self.random.choices(list(weights), list(weights.values()))[0]
        return mutations.ensure_sum_root(MUTATIONS[self._operator](tree, self.sampler))

    def _make_rewrite(self) -> Individual | None:
        self._operator = "rewrite"
        tree = self.archive.sample_elite().tree
        if self.sampler.draw_bool(0.5):
            tree = simplify_tree(self.fitter.space.remove_centering(tree))
        tree = mutations.rewrite_tree(tree, self.sampler)
        if self.sampler.draw_bool(0.4):
            tree = mutations.rewrite_tree(tree, self.sampler)
        return self._tune_tree(tree)

    def _tune_tree(self, tree: ExpressionNode) -> Individual | None:
        genome = to_genome(tree)
        if not self.fitter.has_capacity(genome):
            return None
        return self._prune_and_score(self.fitter.tune_weights(genome, self.steps))

    def _make_step(self) -> Individual | None:
        parent = self.archive.sample_front()
        tree = parent.tree
        draw = self.random.random()
        if draw < 0.1:
            self._operator = "prune"
            return self._prune_and_score(self.fitter.tune_weights(parent.genome, 0), force=True)
        if draw < 0.72 or not tree.children:
            self._operator = "grow"
            tree = mutations.add_free_bias(tree)
            tree = self.grower.add_branch(tree, parent.genome, is_leap=False)
        elif draw < 0.78:
            self._operator = "crossover"
            tree = mutations.cross_trees(tree, self.archive.sample_uniform().tree, self.sampler)
        elif draw < 0.82 and self.sampler.tunes_exponents:
            self._operator = "loosen"
            tree = mutations.free_exponents(tree, self.sampler)
        else:
            tree = self._apply_mutation(mutations.add_free_bias(tree), STEP_WEIGHTS)
        return self._tune_tree(tree)

    def _make_leap(self) -> Individual | None:
        parent = self.archive.sample_short(self.is_noise_free)
        if not self.fitter.blocks.is_logistic and self.sampler.draw_bool(COMPONENT_RATE):
            return self._add_component(parent)
        tree = parent.tree
        has_centered = tree.list_inputs()[:1] < [self.fitter.space.centered_count]
        if has_centered and self.sampler.draw_bool(0.7):
            self._operator = "rewrite"
            tree = simplify_tree(self.fitter.space.remove_centering(tree))
        draw = self.random.random()
        if draw < 0.4:
            self._operator = "grow"
            if self.sampler.draw_bool(0.4):
                tree = self._try_free_exponents(tree)
            genome = to_genome(tree)
            if not self.fitter.has_capacity(genome):
                return None
            tree = self.grower.add_branch(tree, genome, is_leap=True)
        elif draw < 0.45:
            self._operator = "crossover"
            donor = self.random.choice(self.archive.short_trees).tree
            tree = mutations.cross_trees(tree, donor, self.sampler)
        else:
            tree = self._apply_mutation(tree, LEAP_WEIGHTS)
            if self.sampler.draw_bool(0.25):
                tree = self._apply_mutation(simplify_tree(tree), LEAP_WEIGHTS)
        normalize = self._try_free_exponents if self.sampler.draw_bool(0.7) else simplify_tree
        tree = normalize(tree)
        if self.sampler.draw_bool(0.3):
            tree = mutations.add_free_bias(tree)
        return self.tune_leap(tree, MAX_LEAP_LOSS_RATIO * parent.loss + self.fitter.loss_floor)

    def _try_free_exponents(self, tree: ExpressionNode) -> ExpressionNode:
        if self.sampler.tunes_exponents:
            return mutations.free_exponents(tree, self.sampler)
        return simplify_tree(tree)

    def tune_leap(self, tree: ExpressionNode, max_loss: float) -> Individual | None:
        """Tune a tree whose weights may be far from optimal, first on the screening rows."""
        screening, genome = self.fitter.screening_fitter, to_genome(tree)
        if not screening.has_capacity(genome):
            return None
        screening.tune_weights(genome, 1, root_only=True)
        fit = screening.tune_weights(genome, LEAP_TUNING_STEPS)
        if not fit.loss < max_loss:
            return None
        # Until the law is found, residuals are bias, not noise, and overstate the evidence.
        saving_factor = math.exp(self.random.uniform(0, MAX_LOG_SAVING_FACTOR))
        for _ in range(2):
            shorter = screening.prune_tree(fit, saving_factor) if fit.loss < math.inf else None
            if shorter is None:
                break
            fit = screening.tune_weights(shorter, LEAP_TUNING_STEPS // 2)
        return self._prune_and_score(self.fitter.tune_weights(fit.genome, self.steps))

    def _prune_and_score(self, fit: TuningResult, force: bool = False) -> Individual | None:
        """Prune a tuned tree. Return it in normal form, or None if the archive would reject it."""
        fitter = self.fitter
        while fit.loss < math.inf:
            is_too_large = not self._is_within_limits(fit)
            penalty = fitter.compute_length_penalty(fit.loss)
            shorter = fitter.prune_tree(fit, penalty, force or is_too_large)
            if shorter is None:
                break
            fit = fitter.tune_weights(shorter, (self.steps + 1) // 2)
            force = False
            if not is_too_large:
                break
        if fit.loss == math.inf or not self.archive.can_admit(individual := fitter.score_fit(fit)):
            return None
        tree = simplify_tree(individual.tree)
        genome = to_genome(tree)
        if not (tree.children and fitter.has_capacity(genome)):
            return None
        if not is_valid_tree(tree, fitter, may_have_pole=True):
            return None
        if not is_defined(tree, fitter.space.ranges):
            if not justifies_pole(replace(individual, genome=genome), self.archive.best, fitter):
                return None
        fit = fitter.tune_weights(genome, 0)
        is_valid = fit.loss < math.inf and self._is_within_limits(fit)
        return fitter.score_fit(fit) if is_valid else None

    def _is_within_limits(self, fit: TuningResult) -> bool:
        settings = self.fitter.settings
        max_weights = settings.max_weights or math.inf
        return len(fit.genome) <= settings.max_nodes and len(fit.free) <= max_weights
