"""Segments of rows by one column's values, and the segments with the highest error."""

import numpy as np
import pandas as pd

from evorun.data.parsers.text_parser import format_cell
from evorun.formatting import format_number
from evorun.metrics import TargetData
from evorun.tasks.run_metadata import Segment, SegmentErrors

MAX_DISTINCT_VALUES = 12  # up to this count, each number or date is its own segment
RANGE_COUNT = 5  # quantile bins for a column with more values
MIN_SEGMENT_ROWS = 20
MIN_EXCESS_STANDARD_ERRORS = 3.5  # among hundreds of segments, less is often chance
MIN_ERROR_RATIO = 1.25  # to the overall error
MAX_WORST_SEGMENTS = 5
MAX_TEXT_LENGTH = 60
MISSING_LABEL = "missing"

Spellings = dict[str, dict[str, str]]  # by column and level, as the file spells it


def format_segment_value(value: object) -> str:
    """Return a parsed `value` as text of at most about `MAX_TEXT_LENGTH` characters."""
    if pd.isna(value):
        return MISSING_LABEL
    if isinstance(value, pd.Timestamp):
        return value.isoformat(" ", "seconds").removesuffix(" 00:00:00")
    text = format_cell(value)
    return text if len(text) <= MAX_TEXT_LENGTH else text[:MAX_TEXT_LENGTH] + "..."


def assign_segments(
    values: pd.Series, max_count: int = MAX_DISTINCT_VALUES
) -> tuple[np.ndarray, list[str]]:
    """Return each value's segment code, and the segments' names. The last is for missing values."""
    if values.dtype.kind == "M" and values.nunique() > max_count:
        periods = (values.dt.to_period(length) for length in "DMQY")
        values = next((dates for dates in periods if dates.nunique() <= max_count), values.dt.year)
    codes, levels = pd.factorize(values, sort=True)
    is_missing = codes < 0
    if isinstance(values.dtype, pd.CategoricalDtype) or len(levels) <= max_count:
        names = list(map(format_segment_value, levels))
    else:
        ordered = np.sort(codes[~is_missing])
        highs = np.unique(ordered[np.arange(1, RANGE_COUNT + 1) * len(ordered) // RANGE_COUNT - 1])
        ranges = zip([0, *(highs[:-1] + 1)], highs, strict=True)
        names = [_format_range(levels[low], levels[high]) for low, high in ranges]
        codes = np.searchsorted(highs, codes)
    return np.where(is_missing, len(names), codes), [*names, MISSING_LABEL]


def find_worst_segments(
    frame: pd.DataFrame, point: np.ndarray, target_data: TargetData, spellings: Spellings
) -> SegmentErrors:
    """Return each column's segment with the highest error, if its excess is significant."""
    is_classifier = target_data.loss.is_classification
    errors = point != target_data.y if is_classifier else np.abs(point - target_data.y)
    weights = target_data.normalized_weights
    overall = weights @ errors
    deviation = np.sqrt(weights @ (errors - overall) ** 2)
    worst = []
    for name, values in frame.items():
        codes, labels = assign_segments(values)
        sizes = np.bincount(codes)
        totals = np.maximum(np.bincount(codes, weights), np.finfo(float).tiny)
        means = np.bincount(codes, weights * errors) / totals
        standard_errors = deviation * np.sqrt(np.bincount(codes, weights**2)) / totals
        is_worse = (sizes >= MIN_SEGMENT_ROWS) & (means > MIN_ERROR_RATIO * overall)
        is_worse &= means - overall > MIN_EXCESS_STANDARD_ERRORS * standard_errors
        if is_worse.any():
            code = np.where(is_worse, means, 0).argmax()
            text = format_segment_value(spellings.get(name, {}).get(labels[code], labels[code]))
            worst += [Segment(column=name, segment=text, row_count=sizes[code], error=means[code])]
    worst.sort(key=lambda segment: -segment.error)
    measure = "error rate" if is_classifier else "mean absolute error"
    return SegmentErrors(measure=measure, overall=overall, worst=worst[:MAX_WORST_SEGMENTS])


def _format_range(*ends: object) -> str:
    texts = (format_number(x) if isinstance(x, float) else format_segment_value(x) for x in ends)
    return " to ".join(dict.fromkeys(texts))
