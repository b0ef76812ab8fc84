"""`data.exposure`: the predictor gives a rate, which each row's exposure multiplies.

Fitting the rate y / exposure with the weights exposure ** `Loss.scale_power` minimizes the same sum
of errors as fitting y with an offset, so the engines and their members need no offset of their own.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
import pandas as pd
from annotated_types import Ge, Gt, Le

from evorun.data.parsers.number_parser import parse_number
from evorun.data.schema.column_formats import ColumnFormat
from evorun.data.schema.diagnostics import reject_values
from evorun.models.count_distribution import CountDistribution
from evorun.models.prediction import Prediction


@dataclass(frozen=True)
class Exposure:
    """The exposure column, and how an interval for the rate becomes one for the target."""

    name: str
    format: ColumnFormat
    reference: Annotated[float, Gt(0)] = 1.0  # the exposure at which the rate's interval holds
    width_power: Annotated[float, Ge(0), Le(1)] = 1.0  # widths grow as exposure ** `width_power`
    nonnegative: bool = False  # clip the lower bound at 0 unless the prediction is negative
    zero_scale: Annotated[float, Ge(0)] = 0.0  # P(target is 0) = exp(-prediction / `zero_scale`)
    counts: CountDistribution | None = None  # if set, it gives the bounds

    def read_values(self, typed: pd.DataFrame) -> np.ndarray:
        """Return the exposure of each row of a parsed frame. Raise InputError unless positive."""
        column = typed[self.name]
        values = column.to_numpy(float)
        checks = (
            ("missing", np.isnan(values), "Fill it in, or remove the row"),
            ("negative", values < 0, "Correct it, or remove the row"),
            ("zero", values == 0, "Remove the row: its prediction would be 0 for any rate"),
        )
        for issue, mask, remedy in checks:
            text = f"is the exposure, and is {issue} in {mask.sum():,} of {len(mask):,} rows"
            reject_values(column, mask, text, remedy, f"{issue}_exposure")
        return values

    def read_record(self, record: Mapping[Any, Any]) -> np.ndarray | None:
        """Return a record's exposure, shape (1,), or None if its cell needs parsing or an error."""
        cell, fmt = record.get(self.name), self.format
        if not isinstance(cell, int | float) or fmt.missing:
            return None
        number = parse_number(cell, fmt.decimal, fmt.unit, fmt.notation)
        return np.array([number]) if number and 0 < number <= fmt.max_magnitude else None

    def scale_prediction(self, rate: Prediction, values: np.ndarray, level: float) -> Prediction:
        """Return the prediction of the target, given that of the rate and the exposure `values`."""
        point = rate.point * values
        if rate.lower is None or rate.upper is None:
            return Prediction(point)
        if self.counts:
            lower, upper = self.counts.compute_bounds(point, level)
        else:
            factor = self.compute_width_factor(values)
            lower = point - factor * (rate.point - rate.lower)
            upper = point + factor * (rate.upper - rate.point)
        if self.nonnegative:
            is_zero = (lower < 0) | (point < self.get_zero_limit(level))
            lower = np.where((point >= 0) & is_zero, 0.0, lower)
        return Prediction(point, None, lower, upper)

    def scale_explanations(
        self, tables: Iterable[pd.DataFrame], typed: pd.DataFrame
    ) -> Iterator[pd.DataFrame]:
        """Multiply the batches that explain the rates of `typed` by each row's exposure."""
        remaining = self.read_values(typed)
        for table in tables:
            values, remaining = np.split(remaining, [len(table)])
            for index in np.flatnonzero([dtype.kind == "f" for dtype in table.dtypes]):
                table.isetitem(index, table.iloc[:, index] * values)
            yield table

    def compute_width_factor(self, values: np.ndarray) -> np.ndarray:
        """Return the ratio of the target's half-width to the rate's, for each exposure."""
        return self.reference * (values / self.reference) ** self.width_power

    def get_zero_limit(self, level: float) -> float:
        """Return the prediction below which a target of 0 is too probable to be left out."""
        return -self.zero_scale * math.log((1 - level) / 2)

    def widen_counts(self, factor: float) -> Exposure:
        """Return a copy whose intervals for counts are `factor` times as wide."""
        return replace(self, counts=self.counts and replace(self.counts, width_factor=factor))


@dataclass(frozen=True)
class ExposureData:
    """What a `Dataset` of rates keeps of the original rows."""

    column: Exposure
    values: np.ndarray
    y: np.ndarray  # the original target
    weight: np.ndarray | None  # the user's row weights

    def select_rows(self, row_indices: np.ndarray) -> ExposureData:
        weight = None if self.weight is None else self.weight[row_indices]
        return ExposureData(self.column, self.values[row_indices], self.y[row_indices], weight)
