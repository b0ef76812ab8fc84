"""The predictor of fitted neural trees. It needs only NumPy."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any

import numpy as np

from evorun.errors import InputError
from evorun.field_annotations import Array
from evorun.models.expression.algebra import Range
from evorun.models.expression.estimates import Estimates
from evorun.models.expression.expression_tree import (
    ExpressionNode,
    evaluate_tree,
    from_genome,
    make_leaf,
    make_sum,
    validate_genome,
)
from evorun.models.target_encoding import TargetEncoder

MISSING_LEVEL = -1  # a missing value, or a level unseen in training
CLIPPED_MARGIN = 0.5  # the fraction of the clip range that widens a clipped row's interval
# The criterion's excess up to which a form is a rival. In `benchmarks/science.py simulated`, it
# gives intervals nearly their stated coverage beyond the rows.
MAX_RIVAL_CRITERION = 10.0
MAX_EXPORTED_UNITS = 16  # that a tree passes to another member of a graph
GenomeRows = list[list[float]]  # a genome as it is saved


@dataclass(frozen=True)
class TreeInput:
    """A numeric feature, a level's effect, or an indicator of a level or a missing value."""

    feature_index: int
    level: int | None = None
    fill_value: float = 0.0  # replaces a missing number
    low: float | None = None  # preset `paper` clips values to [low, high]
    high: float | None = None
    center: float = 0.0
    scale: float = 1.0
    effects: Annotated[np.ndarray, Array(float, "levels")] | None = None

    def read_unscaled(self, x: np.ndarray) -> np.ndarray:
        values = x[:, self.feature_index]
        if self.level is not None:
            return 1.0 * (np.isnan(values) if self.level == MISSING_LEVEL else values == self.level)
        if self.effects is not None:
            return TargetEncoder(self.feature_index, self.effects[:, None]).transform(x)[:, 0]
        return np.where(np.isnan(values), self.fill_value, values)

    def transform(self, x: np.ndarray) -> np.ndarray:
        values = self.read_unscaled(x)
        if self.low is not None:
            values = np.clip(values, self.low, self.high)
        return (values - self.center) / self.scale

    def to_subtree(self, code: int, unit: float = 1.0) -> ExpressionNode:
        """Return this input as a function of input `code`, whose value is unscaled / `unit`."""
        return make_sum(make_leaf(code, unit / self.scale), bias=-self.center / self.scale)


@dataclass(frozen=True)
class FrontTree:
    """A tree on the Pareto front of error against size."""

    nodes: GenomeRows
    error: float | None  # on the validation rows; see `TreePredictor.error_name`
    is_selected: bool = False
    limits: Range | None = None  # of its clipped output
    # Where selection is by marginal likelihood: the excess over the selected tree, in deviance.
    # `error` is then that of leave-one-out predictions.
    criterion: float | None = None

    @property
    def size(self) -> int:
        return from_genome(self.nodes).size


@dataclass(frozen=True)
class TreePredictor:
    inputs: list[TreeInput]
    trees: list[GenomeRows]  # one per class for over two classes, else one
    limits: list[Range | None]  # the range to which each tree's output is clipped
    class_count: int = 0
    center: float = 0.0
    scale: float = 1.0
    fronts: list[list[FrontTree]] = field(default_factory=list)
    in_user_units: bool = False  # the trees are the printed formulas, with rounded constants
    fits_quantile: bool = False
    estimates: list[Estimates] = field(default_factory=list)  # one per tree, or none

    @cached_property
    def roots(self) -> list[ExpressionNode]:
        return [from_genome(tree) for tree in self.trees]

    @cached_property
    def used_inputs(self) -> list[int]:
        return sorted({code for root in self.roots for code in root.list_inputs()})

    @cached_property
    def rivals(self) -> list[TreePredictor]:
        """The front's other forms that are about as probable. A template excludes them."""
        if not self.estimates or self.estimates[0].template is not None:
            return []
        return [
            self.with_front_trees([tree])
            for front in self.fronts
            for tree in front
            if tree.criterion is not None
            and tree.criterion < MAX_RIVAL_CRITERION
            and not tree.is_selected
        ]

    @property
    def error_name(self) -> str:
        """The metric of `FrontTree.error`."""
        if self.class_count:
            return "log loss"
        return "pinball loss" if self.fits_quantile else "RMSE"

    def predict(self, x: np.ndarray, raw: Any = None) -> np.ndarray:
        columns = {code: self.inputs[code].transform(x) for code in self.used_inputs}
        outputs = np.column_stack([evaluate_tree(root, columns, len(x)) for root in self.roots])
        for index, limits in enumerate(self.limits):
            if limits is not None:
                outputs[:, index] = np.clip(outputs[:, index], *limits)
        if not self.class_count:
            return outputs * self.scale + self.center
        log_odds = np.column_stack([-outputs, outputs]) if self.class_count == 2 else outputs
        probabilities = 1 / (1 + np.exp(-log_odds))
        return probabilities / probabilities.sum(1, keepdims=True)

    def adjust_half_widths(
        self, x: np.ndarray | None, point: np.ndarray, half_widths: np.ndarray
    ) -> np.ndarray:
        """Widen intervals, shape (2, row_count), for the constants, rival forms and clipping."""
        if self.estimates and x is not None:
            (estimates,) = self.estimates
            codes = from_genome(estimates.nodes).list_inputs()
            columns = {code: self.inputs[code].transform(x) for code in codes}
            rival_points = [rival.predict(x)[:, 0] for rival in self.rivals]
            widened = estimates.widen_intervals(columns, point, half_widths, rival_points)
            if self.limits[0] is not None and estimates.degrees_of_freedom is None:
                widened = np.minimum(widened, half_widths + CLIPPED_MARGIN * np.ptp(self.limits[0]))
            half_widths = widened
        return half_widths + self.compute_clip_margin(point)

    def compute_clip_margin(self, point: np.ndarray) -> np.ndarray:
        """Return the extra half-width of each row's interval: 0 unless `point` was clipped."""
        if not self.in_user_units or self.limits[0] is None:
            return np.zeros(len(point))
        low, high = self.limits[0]
        # A lower limit of 0 is the target's natural bound, not a sign of extrapolation.
        is_clipped = (point >= high) | ((point <= low) & (low != 0))
        return np.where(is_clipped, CLIPPED_MARGIN * (high - low), 0.0)

    def predict_units(self, x: np.ndarray) -> np.ndarray:
        """Return the outputs of the first hidden units, shape (row_count, unit_count)."""
        columns = {code: self.inputs[code].transform(x) for code in self.used_inputs}
        units = [node for root in self.roots for node in root.list_nodes()[1:] if node.children]
        values = [evaluate_tree(unit, columns, len(x)) for unit in units[:MAX_EXPORTED_UNITS]]
        return np.reshape(values, (len(values), len(x))).T

    def with_front_trees(self, trees: list[FrontTree]) -> TreePredictor:
        """Return a copy that predicts with `trees`, one per output."""
        limits = [tree.limits for tree in trees] if self.in_user_units else self.limits
        nodes = [tree.nodes for tree in trees]
        estimates = self.estimates if nodes == self.trees else []
        return replace(self, trees=nodes, limits=limits, estimates=estimates)

    def with_max_size(self, size: int) -> TreePredictor:
        """Return a copy that predicts with each front's largest tree of at most `size` nodes."""
        min_size = max((min(tree.size for tree in front) for front in self.fronts), default=0)
        if size < min_size:
            message = f"--size={size} selects no formula. Use {min_size} or more"
            raise InputError(message, code="size_too_small")
        fronts = ([tree for tree in front if tree.size <= size] for front in self.fronts)
        trees = [max(front, key=lambda tree: (tree.size, tree.is_selected)) for front in fronts]
        return self.with_front_trees(trees)

    def validate_fields(self) -> None:
        output_count = self.class_count if self.class_count > 2 else 1
        if len(self.trees) != output_count or len(self.limits) != output_count:
            raise ValueError(f"`trees` and `limits` must each have {output_count} entries")
        for nodes in [*self.trees, *(tree.nodes for front in self.fronts for tree in front)]:
            validate_genome(np.array(nodes, float), len(self.inputs))
        if len(self.estimates) not in (0, output_count):
            raise ValueError(f"`estimates` must have 0 or {output_count} entries")
        for estimates in self.estimates:
            estimates.validate_tree(len(self.inputs))
