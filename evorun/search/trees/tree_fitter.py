"""The training rows of a search, and the tuning, pruning and scoring of trees on them."""

import math
import threading
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from evorun.losses import Loss, Pinball, SquaredError
from evorun.models.expression.algebra import Range
from evorun.models.expression.expression_tree import (
    DEPTH,
    WEIGHT,
    ExpressionNode,
    evaluate_tree,
    from_genome,
    make_sum,
    to_genome,
)
from evorun.robust_statistics import clip_isolated_outliers
from evorun.search.trees.input_space import InputSpace
from evorun.search.trees.monotone_trees import drop_violating_terms
from evorun.search.trees.propagation import (
    EXTRA_NODES,
    MAX_LOSS,
    RowBlocks,
    Workspace,
    allocate_workspace,
    compute_block_loss,
    compute_gram,
    find_parents,
    propagate_forward,
    to_blocks,
    to_column_blocks,
)
from evorun.search.trees.tree_population import Individual
from evorun.search.trees.tree_settings import TreeSettings
from evorun.search.trees.tuning_kernels import (
    compute_prior,
    find_free_weights,
    get_exponent_lengths,
    measure_length,
    run_levenberg_marquardt,
    score_proposals,
    snap_weights,
)

OUTPUT_MARGIN = 0.25  # of the target's training range, on each side
NEGLIGIBLE_WEIGHT = 1e-3  # of the mean weight: a lighter row does not extend that range
MAX_MEAN_WEIGHT = 1e24  # keeps the weighted squares within float32
MAX_LOGIT = 12.0

SCREENING_ROWS = 192  # enough to tell whether a leap converges
PRECISION_FLOOR = 1e-11  # the loss that float32 rounding can cause, relative to mean(y ** 2)
MIN_DEVIANCE_GAIN = 0.2  # far below what noise can cause
PRECISION_PENALTY = 0.16  # a unit of length costs 2.5 times as much where noise is 1% of the spread
DIMENSIONAL_CONSTANT_LENGTH = 1.5  # extra for each dimension that the constants must supply
IRLS_STEPS = 2  # Levenberg-Marquardt steps between reweightings
REPAIR_STEPS = 6  # of tuning, after terms that violate `data.monotone` are dropped
NO_PROPOSALS = np.empty((0, 0, 0), np.float32), np.empty((0, 3), np.int64)

_thread_state = threading.local()


@dataclass(frozen=True)
class TreeData:
    x: np.ndarray  # scaled, float32
    y: np.ndarray  # one column per tree: the scaled target, or a class indicator
    weight: np.ndarray
    loss: Loss
    mean_weight: float = 1.0  # `weight` is normalized to this mean
    is_noise_known: bool = False  # `weight` is each row's precision, and is not estimated again

    def __len__(self) -> int:
        return len(self.y)

    def clip_extreme_targets(self) -> TreeData:
        """For a quantile, clip isolated extreme targets.

        The optimum is unchanged, but their constant loss would hide every relative gain.
        """
        if self.loss.target_quantile is None or not len(self):
            return self
        return replace(self, y=clip_isolated_outliers(self.y[:, 0])[:, None])

    def __getitem__(self, rows: slice | np.ndarray) -> TreeData:
        return replace(self, x=self.x[rows], y=self.y[rows], weight=self.weight[rows])

    def with_weights(self, weight: np.ndarray) -> TreeData:
        """Return a copy whose weighted target is not tiny, as the damping and the limits assume."""
        squares = self.y[:, 0] ** 2 + 1e-300
        ratio = squares.mean() / np.average(squares, weights=weight) if weight.any() else 1.0
        return replace(self, weight=weight, mean_weight=float(np.clip(ratio, 1, MAX_MEAN_WEIGHT)))

    def select_output(self, index: int) -> TreeData:
        return replace(self, y=self.y[:, index : index + 1])

    def append_rows(self, other: TreeData) -> TreeData:
        x = np.concatenate([self.x, other.x])
        y = np.concatenate([self.y, other.y])
        return replace(self, x=x, y=y, weight=np.concatenate([self.weight, other.weight]))

    def _normalize_weights(self, weight: np.ndarray) -> np.ndarray:
        return weight / (weight.mean() or 1) * self.mean_weight

    def compute_sqrt_weights(self, factor: np.ndarray | float = 1.0) -> np.ndarray:
        """Return sqrt(weight * factor) in blocks."""
        return to_column_blocks(np.sqrt(self._normalize_weights(self.weight * factor)))

    def pack_blocks(self) -> list[RowBlocks]:
        """Return one `RowBlocks` per column of `y`. They share `x`."""
        x = to_blocks(self.x, padding=self.x[:1].T)  # a real row, because zeros could be a pole
        weights, is_logistic = self.compute_sqrt_weights(), self.loss.is_classification
        targets = map(to_column_blocks, self.y.T)
        return [RowBlocks(x, y, weights, len(self), is_logistic) for y in targets]

    def compute_limits(self, margin: float = OUTPUT_MARGIN) -> Range:
        """Return the range to clip outputs to: that of `y`, extended by `margin` of itself."""
        if self.loss.is_classification:
            return -MAX_LOGIT, MAX_LOGIT
        y = self.y[self.weight * self.mean_weight >= NEGLIGIBLE_WEIGHT * self.weight.mean()]
        padding = margin * np.ptp(y)
        return float(y.min() - padding), float(y.max() + padding)

    def invert_link(self, raw_prediction: np.ndarray) -> np.ndarray:
        return self.loss.apply_inverse_link(raw_prediction[:, None])[:, 0]

    def clip_output(self, raw_prediction: np.ndarray, limits: Range) -> np.ndarray:
        """Clip `raw_prediction`, in link space, so that the predictions are within `limits`."""
        output = np.nan_to_num(raw_prediction)
        with np.errstate(over="ignore"):
            predictions = output if self.loss.is_classification else self.invert_link(output)
        if np.array_equal(predictions, output):
            return np.clip(output, *limits)
        inside = output[(limits[0] <= predictions) & (predictions <= limits[1])]
        return np.clip(output, inside.min(), inside.max()) if len(inside) else output

    def predict_clipped(self, tree: ExpressionNode, train: TreeData) -> np.ndarray:
        """Return the tree's output in link space, clipped to the limits of `train`."""
        output = evaluate_tree(tree, dict(enumerate(self.x.T)), len(self))
        return self.clip_output(output, train.compute_limits())

    def compute_reported_loss(self, raw_prediction: np.ndarray) -> float:
        """Return the mean deviance for classes, pinball loss for a quantile, or else the MSE."""
        if self.loss.is_classification:
            return float(self.compute_deviances(raw_prediction).mean())
        if isinstance(self.loss, Pinball):
            errors = self.loss.compute_errors(raw_prediction, self.y[:, 0])
        else:
            errors = (self.invert_link(raw_prediction) - self.y[:, 0]) ** 2
        return float((errors * self._normalize_weights(self.weight)).mean()) / self.mean_weight

    def to_error(self, loss: float, scale: float) -> float | None:
        """Convert a reported loss to the log loss, or the pinball loss or RMSE in user units."""
        if np.isnan(loss):
            return None
        if self.loss.is_classification:
            return loss / 2
        return (loss if isinstance(self.loss, Pinball) else loss**0.5) * scale

    def compute_deviances(self, raw_prediction: np.ndarray) -> np.ndarray:
        """Return twice each row's weighted loss, for the first output."""
        if self.loss.is_classification:
            losses = np.logaddexp(0, raw_prediction) - self.y[:, 0] * raw_prediction
        else:
            losses = self.loss.compute_loss(raw_prediction[:, None], self.y)
        return 2 * losses * self._normalize_weights(self.weight)


class TuningResult(NamedTuple):
    """A tuned genome, with the Gram matrix at its weights."""

    genome: np.ndarray
    parents: np.ndarray
    free: np.ndarray
    loss: float
    noise: float  # the variance of a residual
    gram: np.ndarray


@dataclass(frozen=True, eq=False)
class TreeFitter:
    data: TreeData  # of one output
    blocks: RowBlocks
    settings: TreeSettings
    space: InputSpace

    @staticmethod
    def create_per_output(
        data: TreeData, settings: TreeSettings, space: InputSpace
    ) -> list[TreeFitter]:
        pairs = enumerate(data.pack_blocks())
        return [TreeFitter(data.select_output(k), blocks, settings, space) for k, blocks in pairs]

    def with_max_rows(self, row_count: int) -> TreeFitter:
        return self if len(self.data) <= row_count else self.with_data(self.data[:row_count])

    def with_data(self, data: TreeData) -> TreeFitter:
        return replace(self, data=data, blocks=data.pack_blocks()[0])

    def with_weights(self, weight: np.ndarray, mean: float | None = None) -> TreeFitter:
        data = replace(self.data, weight=weight, mean_weight=mean or self.data.mean_weight)
        blocks = self.blocks._replace(sqrt_weight=data.compute_sqrt_weights())
        return replace(self, data=data, blocks=blocks)

    @cached_property
    def screening_fitter(self) -> TreeFitter:
        return self.with_max_rows(SCREENING_ROWS)

    @cached_property
    def loss_floor(self) -> float:
        """The loss below which float32 cannot distinguish trees."""
        mean_square = np.mean((self.blocks.y * self.blocks.sqrt_weight) ** 2)
        return PRECISION_FLOOR * float(mean_square + 1e-9)

    @cached_property
    def _has_compiled_loss(self) -> bool:
        """The kernels implement squared error and log loss. Other losses use IRLS."""
        return self.blocks.is_logistic or self.data.loss == SquaredError()

    @property
    def workspace(self) -> Workspace:
        workspaces = vars(_thread_state).setdefault("workspaces", {})
        shape = self.settings.max_nodes, self.blocks.y.shape[1]
        if shape not in workspaces:
            workspaces[shape] = allocate_workspace(*shape)
        return workspaces[shape]

    def has_capacity(self, genome: np.ndarray) -> bool:
        """Return whether `genome` fits in the workspace. The kernels do not check bounds."""
        return len(genome) <= self.settings.max_nodes + EXTRA_NODES

    def predict_raw(self, genome: np.ndarray) -> np.ndarray:
        return self._from_blocks(self._evaluate_nodes(genome, np.zeros(1, int)))

    def _from_blocks(self, values: np.ndarray) -> np.ndarray:
        return values.ravel()[: self.blocks.row_count].astype(float)

    def evaluate_branches(self, branches: list[ExpressionNode]) -> np.ndarray:
        """Return the outputs of `branches`, shape (block, branch, row)."""
        genome = to_genome(make_sum(*branches))
        starts = np.flatnonzero(genome[:, DEPTH] == 1)
        parts = []
        for group in np.split(starts, np.flatnonzero(np.diff(starts // (EXTRA_NODES // 2))) + 1):
            end = starts[starts > group[-1]].min(initial=len(genome))
            part = np.concatenate([genome[:1], genome[group[0] : end]])
            parts.append(self._evaluate_nodes(part, group - group[0] + 1))
        return np.concatenate(parts, axis=1)

    def _evaluate_nodes(self, genome: np.ndarray, nodes: np.ndarray) -> np.ndarray:
        parents, workspace = find_parents(genome), self.workspace
        values = np.empty((len(self.blocks.x), len(nodes), self.blocks.y.shape[1]), np.float32)
        for block, x in enumerate(self.blocks.x):
            propagate_forward(genome, parents, x, workspace)
            values[block] = workspace.out[nodes]
        return values

    def tune_weights(self, genome: np.ndarray, steps: int, root_only: bool = False) -> TuningResult:
        """Tune `genome` in place. `root_only` moves only the root's bias and term weights."""
        parents = find_parents(genome)
        free = find_free_weights(genome, parents)
        if root_only:
            free = free[(free[:, 0] == 0) | ((parents[free[:, 0]] == 0) & (free[:, 1] == WEIGHT))]
        tolerance = MIN_DEVIANCE_GAIN / max(self.blocks.row_count, 200)
        steps_per_round = max(steps, 1) if self._has_compiled_loss else IRLS_STEPS
        for done in range(0, max(steps, 1), steps_per_round):
            blocks, count = self._build_irls_blocks(genome), min(steps_per_round, steps - done)
            noise, gram = run_levenberg_marquardt(
                genome, parents, free, blocks, self.workspace, count, tolerance, NO_PROPOSALS
            )
        loss = noise
        if not self._has_compiled_loss:
            with np.errstate(all="ignore"):
                loss = float(self.data.compute_deviances(self.predict_raw(genome)).mean())
            loss = loss if loss < MAX_LOSS and noise < MAX_LOSS else math.inf
        return TuningResult(genome, parents, free, loss, self._estimate_noise(noise), gram)

    def _estimate_noise(self, loss: float) -> float:
        return 1.0 if self.blocks.is_logistic else loss + self.loss_floor

    def _build_irls_blocks(self, genome: np.ndarray) -> RowBlocks:
        """Return the weighted least squares that approximate the loss at the current output."""
        if self._has_compiled_loss:
            return self.blocks
        output = self.predict_raw(genome)[:, None]
        with np.errstate(all="ignore"):
            gradient = self.data.loss.compute_gradient(output, self.data.y)[:, 0]
            hessian = self.data.loss.compute_hessian(output, self.data.y)[:, 0]
            y = to_column_blocks(output[:, 0] - gradient / hessian)
            return self.blocks._replace(y=y, sqrt_weight=self.data.compute_sqrt_weights(hessian))

    def compute_irls_weights(self, genome: np.ndarray) -> np.ndarray:
        """Return the row weights under which the residual variance is `TuningResult.noise`."""
        weight = self._from_blocks(self._build_irls_blocks(genome).sqrt_weight) ** 2
        if not self.blocks.is_logistic:
            return weight
        return weight * (1e-4 + 0.25 * (1 - np.tanh(self.predict_raw(genome) / 2) ** 2))

    def prune_tree(
        self, fit: TuningResult, saving_factor: float, force: bool = False
    ) -> np.ndarray | None:
        """Return the genome with rounder exponents or fewer terms, or None if no change pays."""
        _, ridge = compute_prior(fit.genome, fit.parents, fit.free, self.blocks.is_logistic)
        arrays = fit.genome, fit.parents, fit.free, fit.gram, ridge
        genome = snap_weights(*arrays, fit.noise, saving_factor, self._exponent_lengths, force)
        return genome if len(genome) else None

    @cached_property
    def _exponent_lengths(self) -> np.ndarray:
        return get_exponent_lengths(self.settings.allowed_operators)

    def score_proposals(
        self, genome: np.ndarray, branches: np.ndarray, proposals: np.ndarray
    ) -> np.ndarray:
        """Return each proposal's gain and weight, shape (2, proposal_count)."""
        parents = find_parents(genome)
        free = find_free_weights(genome, parents)
        blocks = self._build_irls_blocks(genome)
        loss, gram = compute_gram(
            genome, parents, free, blocks, self.workspace, MAX_LOSS, branches, proposals
        )
        _, ridge = compute_prior(genome, parents, free, blocks.is_logistic)
        return score_proposals(gram, ridge, self._estimate_noise(loss), len(proposals))

    def compute_input_gradients(self, genome: np.ndarray, block_count: int = 1) -> np.ndarray:
        """Return each input's dot product with the residuals, over the first blocks."""
        blocks, workspace, parents = self.blocks, self.workspace, find_parents(genome)
        gradients = np.zeros(blocks.x.shape[1])
        for block in range(block_count):
            propagate_forward(genome, parents, blocks.x[block], workspace)
            compute_block_loss(blocks, block, workspace)
            gradients += blocks.x[block] @ (workspace.residual[0] * workspace.adjoint[0])
        return gradients

    def enforce_directions(self, fit: TuningResult) -> TuningResult:
        """Drop terms and retune until the tree obeys `data.monotone`."""
        while self.space.directions and fit.loss < math.inf:
            if (tree := drop_violating_terms(from_genome(fit.genome), self.space)) is None:
                break
            fit = self.tune_weights(to_genome(tree), REPAIR_STEPS)
        return fit

    def score_fit(self, fit: TuningResult) -> Individual:
        """The fitness is the description length of the tree and its residuals, per row."""
        fit = self.enforce_directions(fit)
        arrays = fit.genome, fit.parents, fit.free
        length, operator_mask = measure_length(*arrays, self.space.centered_count)
        prior, _ = compute_prior(*arrays, self.blocks.is_logistic)
        if dimensions := self.space.dimensions:
            count = dimensions.units.count_dimensional_constants(from_genome(fit.genome))
            length += DIMENSIONAL_CONSTANT_LENGTH * count
        penalty = self.compute_length_penalty(fit.loss) * length + prior
        fitness = self.to_deviance(fit.loss) + penalty / self.blocks.row_count
        return Individual(fit.genome, fit.loss, fitness, length, operator_mask)

    def fit_individual(self, genome: np.ndarray, steps: int) -> Individual:
        """Tune `genome` in place, and score it."""
        return self.score_fit(self.tune_weights(genome, steps))

    def compute_length_penalty(self, loss: float) -> float:
        """Return the deviance that one unit of description length must save.

        It rises as `loss` falls: constants need more digits, and more forms fit by chance.
        """
        if self.blocks.is_logistic:
            return self.settings.size_penalty
        log_ratio = self.to_deviance(self.baseline_loss) - self.to_deviance(loss)
        return self.settings.size_penalty * (1 + PRECISION_PENALTY * max(log_ratio, 0.0))

    @cached_property
    def baseline_loss(self) -> float:
        """The loss of the best constant."""
        return self.tune_weights(to_genome(make_sum(bias=0.1)), 12).loss

    def to_deviance(self, loss: float) -> float:
        """Return the deviance per row. For regression, the noise variance is profiled out."""
        return loss if self.blocks.is_logistic else math.log(loss + self.loss_floor)
