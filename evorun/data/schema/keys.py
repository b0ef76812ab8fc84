"""Detect integer columns that are keys, such as a household's number, by held-out validation.

A key's values have effects of their own, which their neighbors on the number line do not share. The
column keeps its numeric feature and gains a categorical one, so a wrong guess loses no information.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from evorun.data.schema.feature_schema import Column, Schema
from evorun.data.schema.identifiers import compute_linear_residuals
from evorun.data.splits import RowSplit, Splitter, sample_row_indices
from evorun.errors import InputError
from evorun.metrics import TargetData

MIN_KEY_LEVELS = 20  # with fewer, a tree isolates each value in a few splits
MIN_REPEATED_ROWS = 50  # rows whose value has occurred before
MAX_TESTED_ROWS = 20_000
MAX_TESTED_COLUMNS = 100  # those with the most distinct values
MAX_TESTED_CLASSES = 4  # the most frequent
MAX_KEYS = 3
FOLD_COUNT = 3
MIN_GAIN = 0.007  # of the residual variance, beyond what neighboring values explain
MIN_Z_SCORE = 4.0  # of that gain, across rows
MIN_LEVEL_Z_SCORE = 2.5  # across levels; one special value, such as a count of 0, reaches 1
WINDOW_RADII = (1, 4, 16)  # in distinct values: the smoothers that a key must improve on
PRIOR_ROWS = 2.0  # shrinks a window's mean towards 0
SCREENING_BIN_LEVELS = 3


def add_key_features(
    schema: Schema,
    frame: pd.DataFrame,
    target_data: TargetData,
    splitter: Splitter,
    previous: Schema | None = None,
) -> Schema:
    """Return `schema` with `keys` in each key column. A refit keeps the choice of `previous`."""
    if previous:
        names = [column.name for column in previous.columns if column.keys]
    else:
        numbers = (column for column in schema.columns if column.format.kind == "number")
        candidates = [column.name for column in numbers if not column.direction]
        names = _select_keys(frame, candidates, target_data, splitter)
    columns = [
        _add_keys(column, frame[column.name])
        if column.name in names and column.format.kind == "number"
        else column
        for column in schema.columns
    ]
    return replace(schema, columns=columns)


def _add_keys(column: Column, values: pd.Series) -> Column:
    keys, counts = np.unique(values.dropna().to_numpy(float), return_counts=True)
    return replace(column, keys=keys[np.argsort(-counts, kind="stable")].tolist())


def _select_keys(
    frame: pd.DataFrame, names: list[str], target_data: TargetData, splitter: Splitter
) -> list[str]:
    """Select greedily, so that a key's attributes, such as a household's income, are not chosen."""
    rows = np.sort(sample_row_indices(len(frame), MAX_TESTED_ROWS))
    if not (ranks := _rank_candidates(frame, names, rows)):
        return []
    try:
        validation_splitter = splitter.select_rows(rows).to_validation_splitter()
        folds = validation_splitter.split_folds(FOLD_COUNT, np.random.default_rng(0))
    except InputError:  # the search reports it, if it needs these folds
        return []
    targets = _encode_targets(target_data.y[rows], target_data.loss.is_classification)
    residuals = compute_linear_residuals(frame, rows, targets)
    selected: list[str] = []
    while len(selected) < MAX_KEYS:
        gains = {
            name: _validate_key(codes, residuals, folds)
            for name, codes in ranks.items()
            if name not in selected and _has_level_effects(codes, residuals)
        }
        if max(gains.values(), default=0) < MIN_GAIN:
            break
        selected.append(max(gains, key=gains.__getitem__))
        codes = ranks[selected[-1]]
        counts, sums = sum_by_level(codes, residuals, codes.max() + 1)
        residuals = residuals - (sums / counts)[codes]
    return selected


def _rank_candidates(
    frame: pd.DataFrame, names: list[str], rows: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the dense rank of each value in `rows`, for each column of repeating integers."""
    ranks = {}
    for name in names:
        values = frame[name].to_numpy()
        if (values[rows[:: 1 + len(rows) // 50]] % 1 > 0).any() or (values[rows] % 1 > 0).any():
            continue
        levels, codes = np.unique(values[rows], return_inverse=True)
        if MIN_KEY_LEVELS <= len(levels) <= len(rows) - MIN_REPEATED_ROWS:
            ranks[name] = codes
    ordered = sorted(ranks, key=lambda name: -ranks[name].max())
    return {name: ranks[name] for name in ordered[:MAX_TESTED_COLUMNS]}


def _encode_targets(y: np.ndarray, has_classes: bool) -> np.ndarray:
    if not has_classes:
        return pd.Series(y).rank().to_numpy()[:, None]  # robust to outliers
    classes = pd.Series(y).value_counts().index.to_numpy()
    return (y[:, None] == classes[: min(MAX_TESTED_CLASSES, len(classes) - 1)]).astype(float)


def sum_by_level(
    codes: np.ndarray, values: np.ndarray, level_count: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Return counts, shape (level_count, 1), and sums, shape (level_count, output_count)."""
    sums = np.column_stack([np.bincount(codes, column, level_count) for column in values.T])
    return np.bincount(codes, minlength=level_count)[:, None], sums


def _has_level_effects(codes: np.ndarray, residuals: np.ndarray) -> bool:
    """Screen cheaply: do the levels explain more than bins of adjacent levels, beyond chance?"""
    explained, degrees = [], []
    for groups in (codes, codes // SCREENING_BIN_LEVELS):
        counts, sums = sum_by_level(groups, residuals, groups.max() + 1)
        explained.append((sums**2 / counts).sum())
        degrees.append(len(counts))
    total = (residuals**2).sum()
    noise_variance = (total - explained[0]) / (len(codes) - degrees[0])
    excess = explained[0] - explained[1] - (degrees[0] - degrees[1]) * noise_variance
    standard_error = noise_variance * np.sqrt(2 * (degrees[0] - degrees[1]) / residuals.shape[1])
    return bool(excess > max(MIN_GAIN / 2 * total, MIN_Z_SCORE / 2 * standard_error))


def _validate_key(codes: np.ndarray, residuals: np.ndarray, folds: list[RowSplit]) -> float:
    """Return the fraction of held-out variance that a level's own mean adds to its neighbors'."""
    level_count, blocks = codes.max() + 1, []
    radii = np.array([0, *WINDOW_RADII])
    for training, validation in folds:
        statistics = sum_by_level(codes[training], residuals[training], level_count)
        starts = np.maximum(codes[validation, None] - radii, 0)
        stops = np.minimum(codes[validation, None] + radii + 1, level_count)
        cumulative = (np.cumulative_sum(s, axis=0, include_initial=True) for s in statistics)
        counts, sums = (totals[stops] - totals[starts] for totals in cumulative)
        means = sums / (counts + PRIOR_ROWS)
        blocks.append(np.concatenate([residuals[validation, None], means], 1))
    table = np.concatenate(blocks).transpose(0, 2, 1).reshape(-1, 1 + len(radii))
    pair, smoothers = table[:, :2], table[:, 2:]
    actual, own_mean = (pair - smoothers @ np.linalg.lstsq(smoothers, pair)[0]).T
    products = actual * own_mean
    validation_codes = np.concatenate([codes[validation] for _, validation in folds])
    by_level = np.bincount(validation_codes.repeat(residuals.shape[1]), products)
    row_limit = MIN_Z_SCORE * np.linalg.norm(products)
    if products.sum() <= max(row_limit, MIN_LEVEL_Z_SCORE * np.linalg.norm(by_level)):
        return 0.0
    return float(products.sum() ** 2 / (own_mean @ own_mean) / (pair[:, 0] @ pair[:, 0]))
