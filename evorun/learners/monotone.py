"""Monotone constraints of a member.

A direction is 1 if the member's last output (the number, or the probability of class 1) must not
decrease with a column, -1 if it must not increase, and 0 if it is free. Every step after a member
(averaging its fits, calibration, pooling and the decision rule) is nondecreasing in that output, so
a graph of monotone members is monotone.
"""

from collections.abc import Sequence

import numpy as np

from evorun.models import transforms as steps

MONOTONE_STYLES = ("raw", "pairs", "plain", "standard", "range", "rank", "steps", "relevance")


def trace_directions(transforms: Sequence[steps.Transform], directions: np.ndarray) -> np.ndarray:
    """Return the directions in the outputs of `transforms` that imply `directions` in the inputs.

    Raise ValueError for a step that is not monotone in a constrained column.
    """
    for step in transforms:
        directions = _trace_step(step, directions)
    return directions


def _trace_step(step: steps.Transform, directions: np.ndarray) -> np.ndarray:
    match step:
        case _ if isinstance(step, steps.NONDECREASING_STEPS):
            return directions
        case steps.SelectColumns():
            return directions[step.indices]
        case steps.Concatenate():
            return np.concatenate([trace_directions(part, directions) for part in step.branches])
        case steps.Ramps():
            slopes = np.sign((step.high - step.low) * (step.ends - step.starts)).astype(int)
            return directions[step.indices] * slopes
        case steps.Project() if step.matrix.ndim == 1:
            return directions * np.sign(step.matrix).astype(int)
        case steps.FlagMissing():  # a missing value is neither above nor below a number
            return np.zeros(len(step.indices), int)
        case steps.OneHot() if not directions[step.indices].any():
            return np.zeros(len(step.indices), int)
        case steps.CombinePairs() if not directions[step.pairs[:, 1:]].any():
            return np.zeros(len(step.pairs), int)
    raise ValueError(f"the step {type(step).__name__} does not preserve `data.monotone`")


def to_weight_bounds(signs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and upper bounds of weights with these `signs`, where 0 is unbounded."""
    return np.where(signs > 0, 0, -np.inf), np.where(signs < 0, 0, np.inf)
