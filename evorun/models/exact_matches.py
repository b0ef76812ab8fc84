"""Predictions for rows whose features equal those of training rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

import numpy as np

from evorun.field_annotations import Array
from evorun.models.intervals import Intervals


@dataclass(frozen=True)
class ExactMatches:
    """A row that equals `rows[i]` has the output `(1 - weights[i]) * output + offsets[i]`.

    Missing values are equal to each other.
    """

    rows: Annotated[np.ndarray, Array(float, "rows features")]  # distinct and encoded
    weights: Annotated[np.ndarray, Array(float, "rows")]
    offsets: Annotated[np.ndarray, Array(float, "rows outputs")]
    intervals: Intervals | None = None  # of matched rows, with a constant width; None for classes

    def validate_fields(self) -> None:
        if not len(self.rows) or not ((self.weights >= 0) & (self.weights <= 1)).all():
            raise ValueError("exact matches need at least one row, and weights from 0 to 1")

    def find_rows(self, x: np.ndarray) -> np.ndarray:
        """Return the index in `rows` of each row of `x`, or -1."""
        indices = self._indices
        return np.array([indices.get(key, -1) for key in to_row_keys(x)], int)

    def blend_output(self, x: np.ndarray, output: np.ndarray) -> np.ndarray:
        indices = self.find_rows(x)
        blended = (1 - self.weights[indices, None]) * output + self.offsets[indices]
        return np.where(indices[:, None] < 0, output, blended)

    def replace_half_widths(
        self, x: np.ndarray, half_widths: np.ndarray, level: float
    ) -> np.ndarray:
        """Return `half_widths`, shape (2, row_count), with the matched rows' margin at `level`."""
        if self.intervals is None or (margin := self.intervals.get_margin(level)) is None:
            return half_widths
        return np.where(self.find_rows(x) < 0, half_widths, margin)

    @cached_property
    def _indices(self) -> dict[bytes, int]:
        return {key: index for index, key in enumerate(to_row_keys(self.rows))}


def to_row_keys(x: np.ndarray) -> list[bytes]:
    """Return each row's bytes, with one representation of NaN and of zero."""
    rows = np.ascontiguousarray(np.where(np.isnan(x), np.nan, x.astype(float) + 0.0))
    return rows.view(f"V{rows.itemsize * rows.shape[1]}")[:, 0].tolist()
