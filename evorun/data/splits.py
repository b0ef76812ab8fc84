"""Split rows so that no information from held-out rows reaches a fit."""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
lazy import pandas as pd

from evorun.errors import InputError

RowSplit = tuple[np.ndarray, np.ndarray]  # training indices, held-out indices

# The fraction of the earlier half of the rows that a split by time and group must keep.
MIN_ENDED_FRACTION = 0.5
MIN_TRAINING_FRACTION = 0.1  # of the rows before a split in time


@dataclass(frozen=True)
class Splitter:
    """Splits rows by stratum, group and time. Without groups and times, rows are independent."""

    strata: np.ndarray  # the class of each row, or zeros
    groups: np.ndarray | None = None
    times: np.ndarray | None = None
    horizon: int = 1  # in the units of `times`

    def __len__(self) -> int:
        return len(self.strata)

    @property
    def is_independent(self) -> bool:
        return self.groups is None and self.times is None

    def select_rows(self, row_indices: np.ndarray) -> Splitter:
        groups = None if self.groups is None else self.groups[row_indices]
        times = None if self.times is None else self.times[row_indices]
        return Splitter(self.strata[row_indices], groups, times, self.horizon)

    def to_validation_splitter(self) -> Splitter:
        """Drop `times` if the groups overlap in time too much to leave training rows."""
        if self.groups is None or self.times is None:
            return self
        is_early = self.times < np.median(self.times)
        ended_count = np.isin(self.groups[is_early], self.groups[~is_early], invert=True).sum()
        is_feasible = ended_count > MIN_ENDED_FRACTION * is_early.sum()
        return self if is_feasible else replace(self, times=None)

    def split_holdout(self, size: float, rng: np.random.Generator) -> RowSplit:
        """Hold out `size` rows, as a fraction or a count: the latest, if there are times."""
        count = int(np.clip(round(size if size >= 1 else size * len(self)), 1, len(self) - 1))
        if self.times is not None:
            return self.split_at_time(np.sort(self.times)[-count])
        group, strata, sizes = self._summarize_groups()
        order = np.argsort(self._draw_stratified_keys(strata, rng), kind="stable")
        if self.groups is not None:
            count = 1 + int(np.abs(sizes[order].cumsum()[:-1] - count).argmin())
        return _to_split(np.isin(group, order[:count]))

    def split_at_time(self, start: float, stop: float = np.inf) -> RowSplit:
        """Hold out [start, stop), and train on the targets up to the first forecast's origin."""
        assert self.times is not None
        is_held_out = (self.times >= start) & (self.times < stop)
        is_training = self.times <= start - self.horizon
        if not is_training.any() or not is_held_out.any():
            part = "held-out" if is_training.any() else "training"
            message = f"the time split leaves no {part} rows. Change the sizes under `split`"
            if part == "training" and self.horizon > 1:
                message += f", or reduce data.horizon={self.horizon}"
            raise InputError(message, ("split",), code="too_few_rows")
        if self.groups is not None:
            earlier_count = is_training.sum()
            is_training &= ~np.isin(self.groups, self.groups[is_held_out])
            if is_training.sum() < MIN_TRAINING_FRACTION * earlier_count:
                raise InputError(
                    f"the time split leaves {is_training.sum():,} of {earlier_count:,} rows "
                    "for training: the other groups also have held-out rows. Remove `data.group` "
                    "to test on later rows of known groups, or `data.time` to test on new groups",
                    ("data", "group"),
                    code="groups_span_time_split",
                )
        return np.flatnonzero(is_training), np.flatnonzero(is_held_out)

    def split_folds(self, fold_count: int, rng: np.random.Generator) -> list[RowSplit]:
        """With times, the later half is cut into blocks, each trained on all earlier rows."""
        if self.times is not None:
            quantiles = np.linspace(0.5, 1, fold_count, endpoint=False)
            starts = np.unique(np.quantile(self.times, quantiles, method="higher")).tolist()
            return [self.split_at_time(*span) for span in pairwise([*starts, np.inf])]
        group, strata, _ = self._summarize_groups()
        fold = np.empty(len(strata), int)
        fold[np.lexsort((rng.random(len(strata)), strata))] = np.arange(len(strata)) % fold_count
        return [_to_split(fold[group] == index) for index in np.unique(fold)]

    def assign_folds(self, fold_count: int, rng: np.random.Generator) -> np.ndarray:
        """Return each row's fold for cross-fitting. Groups stay together, and times are ignored."""
        group = np.arange(len(self))
        if self.groups is not None:
            group = np.unique(self.groups, return_inverse=True)[1]
        return (rng.permutation(group.max() + 1) % fold_count)[group]

    def _summarize_groups(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each row's group, and each group's stratum and size."""
        if self.groups is None:
            return np.arange(len(self)), self.strata, np.ones(len(self), int)
        _, first, group, sizes = np.unique(self.groups, True, True, True)
        if len(sizes) < 2:
            message = f"a split by `data.group` needs at least 2 groups, got {len(sizes)}"
            raise InputError(message, ("data", "group"), code="too_few_groups")
        return group, self.strata[first], sizes

    @staticmethod
    def _draw_stratified_keys(strata: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return random sort keys that interleave the strata, with one member of each last."""
        order = np.lexsort((rng.random(len(strata)), strata))
        sizes = np.bincount(strata)
        rank = np.empty(len(strata))
        rank[order] = np.arange(len(strata)) - (sizes.cumsum() - sizes)[strata[order]]
        keys = (rank + rng.random(len(sizes))[strata]) / sizes[strata]
        return keys + (rank == sizes[strata] - 1)


def _to_split(is_held_out: np.ndarray) -> RowSplit:
    return np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)


def encode_groups(groups: pd.Series) -> np.ndarray:
    """Return an integer code per row. Each missing value is a separate group."""
    codes = groups.astype("category").cat.codes.to_numpy(int)
    return np.where(codes < 0, -1 - np.arange(len(codes)), codes)


def rank_times(times: pd.Series) -> np.ndarray:
    return pd.factorize(times, sort=True)[0]


def sample_row_indices(row_count: int, max_count: int) -> np.ndarray:
    """Return at most `max_count` indices, at random: evenly spaced ones could all be Mondays."""
    return np.random.default_rng(0).choice(row_count, min(row_count, max_count), replace=False)
