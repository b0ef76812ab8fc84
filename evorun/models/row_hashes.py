"""Hashes of a model's training rows, by which `evaluate` recognizes those rows in a file."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
import pandas as pd
from annotated_types import Ge, Le

from evorun.data.schema.feature_schema import Column, Schema
from evorun.field_annotations import Array

MAX_HASHES = 100_000  # 800 kB in a saved model
MAX_COLUMNS = 64  # bounds the hashing time on a wide table
MULTIPLIER = np.uint64(0x100000001B3)  # the 64-bit FNV prime; any odd number mixes the columns


@dataclass(frozen=True)
class RowHashes:
    """A bottom-k sketch: the `MAX_HASHES` smallest hashes of the distinct training rows.

    Only features are hashed, so the sketch cannot be used to test guesses of a row's target.
    """

    hashes: Annotated[np.ndarray, Array(int, "hashes")]
    max_hash: Annotated[int, Ge(0), Le(2**63 - 1)]  # rows with a larger hash are not recorded
    # Of the training rows, those that have a duplicate: the chance that a new row matches one.
    duplicate_fraction: Annotated[float, Ge(0), Le(1)]

    @staticmethod
    def from_hashes(row_hashes: np.ndarray) -> RowHashes:
        distinct, counts = np.unique(row_hashes, return_counts=True)
        max_hash = int(distinct[MAX_HASHES - 1]) if len(distinct) > MAX_HASHES else 2**63 - 1
        duplicate_fraction = float(counts[counts > 1].sum() / len(row_hashes))
        return RowHashes(distinct[:MAX_HASHES].copy(), max_hash, duplicate_fraction)

    @property
    def is_complete(self) -> bool:
        return self.max_hash == 2**63 - 1

    def mark_matches(self, row_hashes: np.ndarray) -> np.ndarray:
        """Return 1 for a training row's hash, 0 for another, and NaN above `max_hash`."""
        return np.where(row_hashes <= self.max_hash, np.isin(row_hashes, self.hashes), np.nan)


def select_hashed_columns(schema: Schema) -> list[Column]:
    """Return at most `MAX_COLUMNS` evenly spaced columns of `schema`."""
    return schema.columns[:: -(-len(schema.columns) // MAX_COLUMNS)]


def hash_rows(typed: pd.DataFrame, schema: Schema) -> np.ndarray:
    """Return a non-negative int64 hash of the features of each row of `typed`."""
    hashes = np.zeros(len(typed), np.uint64)
    for column in select_hashed_columns(schema):
        values = typed[column.name]
        if column.format.kind == "number":
            # float32 gives a value the same hash after a round trip through text; +0 removes -0.
            with np.errstate(over="ignore"):
                numbers = values.to_numpy(np.float32) + np.float32(0)
            values = pd.Series(np.where(np.isnan(numbers), np.float32("nan"), numbers))
        elif column.format.kind == "date":
            values = pd.Series(values.to_numpy("M8[us]"))
        hashes = hashes * MULTIPLIER + pd.util.hash_pandas_object(values, index=False).to_numpy()
    return (hashes >> np.uint64(1)).astype(np.int64)
