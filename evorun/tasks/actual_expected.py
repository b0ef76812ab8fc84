"""Actual against expected totals on the test rows: overall, by decile and by leading factor."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np
import pandas as pd

from evorun.models.prediction import Prediction
from evorun.tasks.run_metadata import ActualExpected, SegmentTotals
from evorun.tasks.sampling_error import Sample, assign_sampling_units
from evorun.tasks.segments import (
    MAX_DISTINCT_VALUES,
    MIN_SEGMENT_ROWS,
    Spellings,
    assign_segments,
    format_segment_value,
)
from evorun.tasks.table_splits import TableFold

DECILE_COUNT = 10
MAX_FACTORS = 4  # the most important columns
MIN_SKEWNESS = 0.5  # above it, a non-negative target is taken for a count or an amount
OTHER_LABEL = "all others"


def compare_totals(
    fold: TableFold,
    row_indices: np.ndarray,
    prediction: Prediction,
    factors: Iterable[str],
    spellings: Spellings,
) -> ActualExpected | None:
    """Return None unless the model predicts the mean of a count or an amount.

    `prediction` is for `row_indices`, and `factors` are column names in descending importance.
    """
    if not _is_count_or_amount(fold):
        return None
    dataset, target_data = fold.dataset, fold.get_target_data(row_indices)
    weight = np.ones(len(row_indices)) if target_data.weight is None else target_data.weight
    sample = Sample(weight, assign_sampling_units(dataset.splitter.select_rows(row_indices)))
    rows = _PredictedRows(sample, target_data.y, prediction.point, fold.get_exposure(row_indices))
    names = (name for name in factors if dataset.formats[name].kind != "text")
    by_factor = {
        name: rows.sum_by_level(dataset.frame[name].iloc[row_indices], spellings.get(name, {}))
        for name in islice(names, MAX_FACTORS)
    }
    return ActualExpected(
        total=rows.sum_rows("total", np.arange(len(row_indices))),
        deciles=rows.sum_by_decile(),
        factors={name: levels for name, levels in by_factor.items() if len(levels) > 1},
    )


def _is_count_or_amount(fold: TableFold) -> bool:
    target_data = fold.get_target_data(fold.partition.train)
    loss, y = target_data.loss, target_data.y
    if fold.lags or not loss.estimates_mean or y.min() < 0:
        return False
    if fold.dataset.exposure or loss.has_log_link:
        return True
    return bool(np.mean(((y - y.mean()) / y.std()) ** 3) > MIN_SKEWNESS)


@dataclass(frozen=True)
class _PredictedRows:
    sample: Sample
    y: np.ndarray
    point: np.ndarray
    exposure: np.ndarray | None

    @cached_property
    def event_size(self) -> float:
        return self.sample.estimate_event_size(self.y, self.point)

    @cached_property
    def sizes(self) -> np.ndarray:
        return self.sample.weight * (1.0 if self.exposure is None else self.exposure)

    def sum_rows(self, label: str, indices: np.ndarray) -> SegmentTotals:
        sample, point = self.sample.select_rows(indices), self.point[indices]
        means = sample.estimate_actual(self.y[indices], point, self.event_size)
        actual, low, high = sample.weight.sum() * np.array(means)
        has_interval = np.isfinite(low) and len(indices) >= min(MIN_SEGMENT_ROWS, len(self.y))
        return SegmentTotals(
            label=label,
            row_count=len(indices),
            size=self.sizes[indices].sum(),
            actual=actual,
            expected=sample.weight @ point,
            low=low if has_interval else None,
            high=high if has_interval else None,
        )

    def sum_by_decile(self) -> list[SegmentTotals]:
        """Return groups of equal exposure by predicted rate. Few rows give fewer than ten."""
        count = min(DECILE_COUNT, len(self.y) // MIN_SEGMENT_ROWS)
        rate = self.point if self.exposure is None else self.point / self.exposure
        # In float32, rates that differ only by the rounding of that division are tied.
        ranks = np.unique(rate.astype(np.float32), return_inverse=True)[1]
        sizes = np.bincount(ranks, self.sizes)
        codes = (count * (sizes.cumsum() - sizes / 2) / sizes.sum()).astype(int)[ranks]
        groups = [np.flatnonzero(codes == code) for code in np.unique(codes)]
        totals = [self.sum_rows(str(number), group) for number, group in enumerate(groups, 1)]
        return totals if len(totals) > 1 else []

    def sum_by_level(self, values: pd.Series, spellings: dict[str, str]) -> list[SegmentTotals]:
        """Return the largest levels or ranges of `values`, and the others pooled."""
        codes, labels = assign_segments(values)
        counts = np.bincount(codes)
        largest = np.sort(np.argsort(-counts, kind="stable")[:MAX_DISTINCT_VALUES])
        kept = largest[counts[largest] >= MIN_SEGMENT_ROWS]
        totals = [
            self.sum_rows(
                format_segment_value(spellings.get(labels[code], labels[code])),
                np.flatnonzero(codes == code),
            )
            for code in kept
        ]
        others = np.flatnonzero(~np.isin(codes, kept))
        return [*totals, self.sum_rows(OTHER_LABEL, others)] if len(others) else totals
