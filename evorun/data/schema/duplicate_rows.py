"""Detect duplicate rows, which inflate a score if they fall on both sides of a split."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from evorun.data.schema.column_formats import ColumnFormat
from evorun.data.schema.feature_schema import Schema
from evorun.data.schema.identifiers import is_counter, is_identifier
from evorun.errors import InputError

MIN_DUPLICATE_FRACTION = 0.02  # of rows; fewer duplicates barely change a score
MIN_DISTINCT_ROWS = 20  # with fewer, groups of duplicates cannot be held out
MIN_CHANCE_RATIO = 10  # repeats over those of independently shuffled columns
MAX_SHUFFLED_COLUMNS = 50  # more would not make a chance match any rarer
BATCH_ROWS = 20_000  # of text, whose encoding is wide
HASH_MULTIPLIER = np.uint64(1_000_003)


@dataclass(frozen=True)
class Duplicates:
    group_codes: np.ndarray  # one per row, shared by its duplicates
    count: int = 0  # of rows that repeat an earlier one
    is_excessive: bool = False  # far more rows repeat than would by chance


def find_duplicates(
    frame: pd.DataFrame, formats: Mapping[str, ColumnFormat], y: np.ndarray
) -> Duplicates:
    """Compare rows by `y` and their features, so an ID or unused column hides no duplicate.

    If the features alone repeat far above chance, rows that differ only in `y` share a group too.
    Otherwise a held-out row would find in training exactly the copies that contradict it.
    """
    hashes, shuffled = np.zeros((2, len(frame)), np.uint64)
    rng = np.random.default_rng(0)
    target_hashes = _hash_rows(y)
    shuffled_targets = rng.permutation(target_hashes)
    names = (name for name in sorted(frame) if not _is_row_number(frame, name))
    for count, name in enumerate(names, 1):
        column = _hash_features(frame[[name]], formats)
        hashes = hashes * HASH_MULTIPLIER + column
        if count < MAX_SHUFFLED_COLUMNS:
            shuffled = shuffled * HASH_MULTIPLIER + rng.permutation(column)
        if count in (2, 8, 32) and len(pd.unique(hashes)) == len(hashes):
            break  # further columns cannot make these rows equal
    codes, distinct = pd.factorize(hashes * HASH_MULTIPLIER + target_hashes)
    count = len(frame) - len(distinct)
    if count <= MIN_DUPLICATE_FRACTION * len(frame) or len(distinct) < MIN_DISTINCT_ROWS:
        return Duplicates(codes, count)
    # Columns with few values repeat by chance, but chance also leaves many rows unique.
    chance_sizes = np.bincount(pd.factorize(shuffled * HASH_MULTIPLIER + shuffled_targets)[0])
    has_more_repeats = count > MIN_CHANCE_RATIO * (len(frame) - len(chance_sizes))
    lacks_unique = (chance_sizes == 1).sum() > len(frame) / 5 > 10 * (np.bincount(codes) == 1).sum()
    feature_codes, distinct = pd.factorize(hashes)
    chance_count = len(frame) - len(pd.unique(shuffled))
    if has_more_repeats and count > MIN_CHANCE_RATIO * chance_count:
        codes = feature_codes if len(distinct) >= MIN_DISTINCT_ROWS else codes
    return Duplicates(codes, count, bool(has_more_repeats or lacks_unique))


def _is_row_number(frame: pd.DataFrame, name: str) -> bool:
    return frame.shape[1] > 1 and (is_identifier(frame[name]) or is_counter(frame[name]))


def _hash_features(column: pd.DataFrame, formats: Mapping[str, ColumnFormat]) -> np.ndarray:
    values = column.iloc[:, 0]
    if formats[str(values.name)].kind in ("number", "date"):
        return _hash_rows(values.to_numpy())
    try:
        schema = Schema.from_frame(column, formats, all_levels=True)
    except InputError:  # no model would use it
        return np.zeros(len(column), np.uint64)
    starts = range(0, len(column), BATCH_ROWS)
    batches = (column.iloc[start : start + BATCH_ROWS] for start in starts)
    return np.concatenate([_hash_rows(schema.encode(batch)) for batch in batches])


def _hash_rows(values: np.ndarray) -> np.ndarray:
    return pd.util.hash_pandas_object(pd.DataFrame(values), index=False).to_numpy()
