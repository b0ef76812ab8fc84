"""`data.monotone` for formulas.

The search keeps only trees that are provably monotone on the training ranges. The final formula is
then proved for all values, with each input clipped to its training range if the proof needs that.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from evorun.data.schema.feature_schema import Schema
from evorun.data.schema.format_inference import MAX_SCALED_MAGNITUDE
from evorun.errors import InputError
from evorun.models.expression.algebra import Range
from evorun.models.expression.expression_tree import ExpressionNode, from_genome, make_sum
from evorun.models.expression.monotonicity import is_monotone
from evorun.models.expression.tree_predictor import FrontTree, TreeInput, TreePredictor
from evorun.search.trees.input_space import InputSpace

ALL_VALUES = (-MAX_SCALED_MAGNITUDE, MAX_SCALED_MAGNITUDE)  # parsing rejects larger ones


def drop_violating_terms(tree: ExpressionNode, space: InputSpace) -> ExpressionNode | None:
    """Return None if `tree` is monotone, or else the sum of its terms that are."""

    def is_proved(node: ExpressionNode) -> bool:
        return is_monotone(node, space.inputs, space.directions, space.ranges)

    if is_proved(tree):
        return None
    terms = [term for term in tree.children if tree.is_sum and is_proved(make_sum(term))]
    terms = terms[: len(tree.children) - 1]  # so that repeated calls terminate
    return make_sum(*terms, bias=tree.bias or 1e-3)  # a bias of 0 would not be tuned


def get_directions(schema: Schema) -> dict[int, int]:
    """Return the direction of each constrained feature, by its index."""
    directions = [] if schema.directions is None else schema.directions.tolist()
    return {index: direction for index, direction in enumerate(directions) if direction}


def constrain_predictor(
    predictor: TreePredictor, x: np.ndarray, directions: Mapping[int, int], *, may_reselect: bool
) -> TreePredictor:
    """Return `predictor` with only formulas that are monotone for all values of all inputs.

    `x` holds the training features. If the selected formula fails the proof, the most accurate one
    that passes replaces it with `may_reselect`. Otherwise InputError is raised.
    """
    if not directions:
        return predictor
    inputs = predictor.inputs
    ranges = [_get_training_range(tree_input, x) for tree_input in inputs]
    front = predictor.fronts[0] if predictor.fronts else []

    def is_proved(tree: FrontTree, box: list[Range]) -> bool:
        return is_monotone(from_genome(tree.nodes), inputs, directions, box)

    candidates = [FrontTree(predictor.trees[0], None, True, predictor.limits[0])]
    candidates += sorted(front, key=lambda tree: tree.error or np.inf) if may_reselect else []
    if (selected := next((tree for tree in candidates if is_proved(tree, ranges)), None)) is None:
        message = "the fitted formula does not provably satisfy `monotone` on the training ranges"
        message += ". Check its directions, and `engine.template` if it is set"
        raise InputError(message, ("data", "monotone"), code="monotone_formula")
    clipped = list(inputs)
    for code, tree_input in enumerate(inputs):
        if tree_input.level is not None or tree_input.effects is not None:
            continue
        if is_proved(selected, widened := [*ranges[:code], ALL_VALUES, *ranges[code + 1 :]]):
            ranges = widened
        else:
            clipped[code] = replace(tree_input, low=ranges[code][0], high=ranges[code][1])
    kept = [
        replace(tree, is_selected=tree.nodes == selected.nodes)
        for tree in front
        if is_proved(tree, ranges)
    ]
    predictor = replace(predictor, inputs=clipped, fronts=[kept] if front else [])
    return predictor.with_front_trees([selected])


def _get_training_range(tree_input: TreeInput, x: np.ndarray) -> Range:
    if tree_input.level is not None:
        return 0.0, 1.0
    effects = tree_input.effects  # an unknown level has the effect 0
    values = tree_input.read_unscaled(x) if effects is None else np.append(effects, 0.0)
    return float(values.min()), float(values.max())
