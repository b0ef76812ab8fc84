"""The Pareto front of the final trees under preset `auto`, and the selection of one tree."""

import numpy as np

from evorun.models.expression.expression_tree import is_linear, to_genome
from evorun.search.trees.noise_weights import apply_noise_weights
from evorun.search.trees.tree_fitter import TreeData, TreeFitter
from evorun.search.trees.tree_generators import LINEAR_STEPS, build_linear_trees
from evorun.search.trees.tree_population import Individual, ParetoFront, Population, get_fittest

MAX_FRONT_SIZE = 16
MAX_SELECTION_ROWS = 8192  # training rows that score the front
MAX_CROSS_VALIDATED_ROWS = 2048  # on more, the training loss is as informative
FOLD_COUNT = 5
MAX_UNSELECTED_INPUTS = 24  # selection among so few adds more noise than it removes
# The optimism of a training loss, per row and unit of length: from the weights, which
# cross-validation measures, and from the structure, which was selected on all folds.
WEIGHT_OPTIMISM = 0.7
STRUCTURE_OPTIMISM = 1.5
LENGTH_COST = 0.0004  # the fraction of the loss that one unit of length must save
VALIDATION_WEIGHT = 2.0  # of a validation row, relative to a training row
MIN_Z_SCORE = 2.5  # by which a tree must beat the best linear model
MIN_Z_SCORE_IF_SHORTER = 1.0
TIE_Z_SCORE = 0.5  # by which a shorter tree may trail the best one
SPURIOUS_TERM_LENGTH = 8.0  # of a term that a close fit may contain by chance
MAX_TIE_FRACTION = 0.1  # of the loss, by which a shorter tree may trail the best one


def select_front(
    archive: Population,
    fitter: TreeFitter,
    train: TreeData,
    validation: TreeData,
    *,
    is_single: bool,
    prefer_short: bool,
) -> ParetoFront:
    """Select the best tree, or with `prefer_short` the shortest that is not clearly worse.

    Unless the model has one output (`is_single`), fewer trees are scored, without cross-validation.
    """
    split = min(len(train), MAX_SELECTION_ROWS)  # the validation rows start here
    data = train[:split].append_rows(validation)
    combined = apply_noise_weights(fitter.with_data(data), get_fittest(archive).genome)
    fitter = fitter.with_data(combined.data[:split])
    max_count = MAX_FRONT_SIZE if is_single else MAX_FRONT_SIZE // 2
    trees = _reduce_front(_find_pareto_front(archive), fitter, max_count)
    linear = _fit_linear_baseline(fitter)
    trees = sorted([*trees, linear], key=lambda tree: tree.length)

    limits = train.append_rows(validation).compute_limits()
    cross_validate = is_single and split <= MAX_CROSS_VALIDATED_ROWS
    weight_optimism = 0 if cross_validate else WEIGHT_OPTIMISM
    length_cost = LENGTH_COST * fitter.settings.size_penalty if prefer_short else 0.0
    losses, validation_losses = [], []
    for tree in trees:
        output = data.clip_output(combined.predict_raw(tree.genome), limits)
        validation_losses.append(validation.compute_reported_loss(output[split:]))
        if cross_validate:
            output[:split] = data.clip_output(_predict_out_of_fold(tree, fitter), limits)
        row_losses = combined.data.compute_deviances(output)
        optimism = STRUCTURE_OPTIMISM * (tree is not linear) + weight_optimism
        row_losses[:split] *= np.exp(min(optimism * tree.length / split, 10))
        row_losses[split:] *= VALIDATION_WEIGHT
        row_losses += combined.loss_floor * (4 + tree.length)  # the shortest exact tree wins
        losses.append(row_losses * np.exp(length_cost * tree.length))
    extra_penalty = max(fitter.compute_length_penalty(trees[-1].loss) - 1, 0)
    slack = SPURIOUS_TERM_LENGTH * extra_penalty / len(data)
    selected = _select_shortest(trees, losses, slack, MAX_TIE_FRACTION if prefer_short else 0.0)
    return ParetoFront([tree.genome for tree in trees], validation_losses, selected)


def _select_shortest(
    trees: Population, losses: list[np.ndarray], slack: float, tolerance: float
) -> int:
    means = np.array([values.mean() for values in losses])

    def compare_losses(index: int, other: int) -> tuple[float, float]:
        """Return the log ratio of two mean losses, and its standard error.

        On this scale, a large gain on a few rows is not hidden by its own variance.
        """
        difference = losses[index] / means[index] - losses[other] / means[other]
        return np.log(means[index] / means[other]), difference.std() / np.sqrt(len(difference))

    linear = [index for index, tree in enumerate(trees) if is_linear(tree.tree)]
    best_linear = min(linear, key=means.__getitem__)
    eligible = list(linear)
    for index, tree in enumerate(trees):
        gain, error = compare_losses(best_linear, index)
        is_longer = tree.length > trees[best_linear].length
        if gain > error * (MIN_Z_SCORE if is_longer else MIN_Z_SCORE_IF_SHORTER):
            eligible.append(index)
    best = min(eligible, key=means.__getitem__)
    for index in sorted(eligible):
        loss, error = compare_losses(index, best)
        if loss <= min(TIE_Z_SCORE * error + slack, tolerance):
            return index
    return best


def _find_pareto_front(archive: Population) -> Population:
    """Return the trees that fit better than all shorter ones, shortest first."""
    front: Population = []
    for tree in sorted(archive, key=lambda tree: (round(tree.length, 6), tree.loss)):
        if not front or tree.loss < front[-1].loss:
            front.append(tree)
    return front


def _reduce_front(front: Population, fitter: TreeFitter, max_count: int) -> Population:
    """Drop the trees closest to the line between their neighbors."""
    front = list(front)

    def compute_prominence(index: int) -> float:
        before, tree, after = front[index - 1 : index + 2]
        first, middle, last = (fitter.to_deviance(point.loss) for point in (before, tree, after))
        fraction = (tree.length - before.length) / (after.length - before.length)
        return (first + fraction * (last - first) - middle) * (after.length - before.length)

    while len(front) > max_count:
        del front[min(range(1, len(front) - 1), key=compute_prominence)]
    return front


def _fit_linear_baseline(fitter: TreeFitter) -> Individual:
    """Return the linear model to beat: of all inputs if they are few, else of the useful ones."""
    trees = build_linear_trees(fitter.data[:4096], fitter.space, fitter.settings)
    if len(trees[-1].children) <= min(MAX_UNSELECTED_INPUTS, len(fitter.data) / 8):
        trees = trees[-1:]
    return get_fittest([fitter.fit_individual(to_genome(tree), LINEAR_STEPS) for tree in trees])


def _predict_out_of_fold(tree: Individual, fitter: TreeFitter) -> np.ndarray:
    """Return each row's output, with the weights tuned on the other folds."""
    fold = np.arange(len(fitter.data)) % FOLD_COUNT
    raw_prediction = np.empty(len(fold))
    for k in np.unique(fold):
        genome = tree.genome.copy()
        fitter.with_weights(fitter.data.weight * (fold != k)).tune_weights(genome, 4)
        raw_prediction[fold == k] = fitter.predict_raw(genome)[fold == k]
    return raw_prediction
