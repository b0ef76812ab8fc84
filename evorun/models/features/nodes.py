"""The nodes of an evolved feature. Each is a saved dataclass that computes in float64."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal, Protocol

import numpy as np
from annotated_types import Ge

from evorun.field_annotations import Array
from evorun.models.features.neighbor_index import NeighborIndex, average_neighbors

MAX_MAGNITUDE = 1e30  # a larger result is undefined; float32 overflows at 3e38
MAX_COORDINATE = 1e12  # keeps squared distances finite

ArithmeticOperator = Literal["add", "multiply", "divide"]
UFUNCS = {"add": np.add, "multiply": np.multiply, "divide": np.divide}


class FeatureNode(Protocol):
    def compute(self, x: np.ndarray) -> np.ndarray:
        """Return shape (row_count, output_count). A node that is an input has one output."""


@dataclass(frozen=True)
class InputColumn:
    index: Annotated[int, Ge(0)]

    def compute(self, x: np.ndarray) -> np.ndarray:
        return x[:, self.index, None].astype(float)


@dataclass(frozen=True)
class Arithmetic:
    """`operator(left, weight * right)`, or NaN where that is undefined or above `MAX_MAGNITUDE`."""

    operator: ArithmeticOperator
    left: FeatureNode
    right: FeatureNode
    weight: float = 1.0

    def compute(self, x: np.ndarray) -> np.ndarray:
        return apply_operator(
            self.operator, self.left.compute(x), self.weight * self.right.compute(x)
        )


def apply_operator(operator: str, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        values = UFUNCS[operator](left, right)
    values[np.abs(values) > MAX_MAGNITUDE] = np.nan
    return values


@dataclass(frozen=True)
class GroupKey:
    """Codes a value from 0 to `size` - 1.

    NaN is 0. A category's level is 1 + its code, and a number 1 + the count of `edges` below it.
    """

    input: FeatureNode
    size: Annotated[int, Ge(1)]
    edges: Annotated[np.ndarray, Array(float, "edges")] | None = None  # None for a category

    def compute_codes(self, x: np.ndarray) -> np.ndarray:
        values = self.input.compute(x)[:, 0]
        codes = values if self.edges is None else self.edges.searchsorted(values)
        return np.where(np.isnan(values), 0, codes + 1).astype(np.int64)


@dataclass(frozen=True)
class GroupLookup:
    """A stored statistic of the training rows that share all `keys`, or else `default`."""

    keys: list[GroupKey]
    cells: Annotated[np.ndarray, Array(int, "cells")]  # ascending results of `combine_codes`
    values: Annotated[np.ndarray, Array(float, "cells outputs")]
    default: float | None = None  # None stands for NaN

    def validate_fields(self) -> None:
        if not self.keys or not len(self.cells):
            raise ValueError("a group lookup needs a key and a cell")

    def compute(self, x: np.ndarray) -> np.ndarray:
        cells = combine_codes(self.keys, [key.compute_codes(x) for key in self.keys])
        indices = np.minimum(self.cells.searchsorted(cells), len(self.cells) - 1)
        default = np.nan if self.default is None else self.default
        return np.where((self.cells[indices] == cells)[:, None], self.values[indices], default)


def combine_codes(keys: list[GroupKey], codes: list[np.ndarray]) -> np.ndarray:
    """Return each row's cell: its `codes` as a mixed-radix number, the first most significant."""
    cells = codes[0]
    for key, key_codes in zip(keys[1:], codes[1:], strict=True):
        cells = cells * key.size + key_codes
    return cells


@dataclass(frozen=True)
class Subspace:
    """Coordinates `weight * z / sqrt(1 + compression * |z|)`, for `z = (input - center) / scale`.

    `z` is clipped to `MAX_COORDINATE`, and is 0 for NaN.
    """

    inputs: list[FeatureNode]
    center: Annotated[np.ndarray, Array(float, "inputs")]
    scale: Annotated[np.ndarray, Array(float, "inputs")]
    compression: Annotated[np.ndarray, Array(float, "inputs")]
    weight: Annotated[np.ndarray, Array(float, "inputs")]

    def validate_fields(self) -> None:
        if not 0 < len(self.inputs) == len(self.center):
            raise ValueError("a subspace needs one center for each input")

    def compute(self, x: np.ndarray) -> np.ndarray:
        z = (np.hstack([node.compute(x) for node in self.inputs]) - self.center) / self.scale
        z = np.where(np.isnan(z), 0, np.minimum(np.maximum(z, -MAX_COORDINATE), MAX_COORDINATE))
        return self.weight * z / np.sqrt(1 + self.compression * np.abs(z))


@dataclass(frozen=True)
class NeighborMean:
    """The mean centered target at the `neighbor_count` nearest `points`: see `average_neighbors`.

    Training rows with equal coordinates form one point.
    """

    subspace: Subspace
    points: Annotated[np.ndarray, Array(float, "points inputs")]
    sums: Annotated[np.ndarray, Array(float, "points outputs")]  # of weight * centered target
    sizes: Annotated[np.ndarray, Array(float, "points")]  # the sum of the weights
    neighbor_count: Annotated[int, Ge(1)]

    def validate_fields(self) -> None:
        if not len(self.points) or self.points.shape[1] != len(self.subspace.inputs):
            raise ValueError("the neighbors' points do not match their subspace")

    @cached_property
    def _index(self) -> NeighborIndex:
        return NeighborIndex(self.points)

    def compute(self, x: np.ndarray) -> np.ndarray:
        coordinates = self.subspace.compute(x)
        distances, indices = self._index.find_nearest(coordinates, self.neighbor_count + 1)
        radius = distances.max(1, keepdims=True)
        return average_neighbors(distances, radius, indices, self.sums, self.sizes)


FEATURE_TAGS: dict[str, type] = {
    "input_column": InputColumn,
    "arithmetic": Arithmetic,
    "group_lookup": GroupLookup,
    "neighbor_mean": NeighborMean,
}
