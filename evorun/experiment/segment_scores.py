"""`evaluate --by`: the scores, rates and calibration of each segment of a column."""

from functools import partial

import numpy as np
import pandas as pd

from evorun.data.schema.diagnostics import Diagnostics
from evorun.data.schema.format_inference import infer_formats
from evorun.errors import InputError
from evorun.experiment.scored_rows import ScoredRows
from evorun.formatting import format_count
from evorun.tasks.sampling_error import Estimate
from evorun.tasks.segments import MIN_SEGMENT_ROWS, assign_segments, format_segment_value

MAX_SEGMENTS = 100  # the largest are scored
MAX_DISTINCT_VALUES = 24  # of `by`; a column with more is binned
MIN_CLASS_ROWS = 10  # in the denominator of a rate within a class, such as the recall
# For two classes, these need `MIN_CLASS_ROWS` rows of each.
CLASS_SCORES = ("recall", "precision", "f1", "balanced_accuracy", "roc_auc", "average_precision")


def score_segments(
    rows: ScoredRows, indices: np.ndarray, name: str, diagnostics: Diagnostics
) -> pd.DataFrame:
    """Return a row for each segment of the column `name`, among the scored rows `indices`."""
    cells = rows.cells[name].iloc[indices]
    infer = partial(infer_formats, cells.to_frame(), missing=rows.saved.spec.get("data.missing"))
    try:
        formats, typed = infer(Diagnostics())
    except InputError:  # a column of mixed types is treated as categorical
        formats, typed = infer(Diagnostics(), {name: "category"})
    codes, names = assign_segments(typed[name], MAX_DISTINCT_VALUES)
    present, first, sizes = np.unique(codes, return_index=True, return_counts=True)
    if len(present) > MAX_SEGMENTS:
        diagnostics.notes += [f"Scored the {MAX_SEGMENTS} largest of {len(sizes):,} segments."]
    scorer = _SegmentScorer(rows, indices)
    labels, records = [], []
    for index in np.sort(np.argsort(-sizes, kind="stable")[:MAX_SEGMENTS]):
        code = present[index]
        is_spelled = formats[name].kind in ("category", "text") and code < len(names) - 1
        labels.append(format_segment_value(cells.iloc[first[index]]) if is_spelled else names[code])
        records.append({"rows": sizes[index]} | scorer.score_segment(indices[codes == code]))
    if small_count := sum(len(record) == 1 for record in records):
        segments = format_count(small_count, "segment")
        diagnostics.notes.append(f"Did not score {segments} of under {MIN_SEGMENT_ROWS} rows.")
    return pd.DataFrame(records, pd.Index(labels, name=name)).dropna(axis=1, how="all")


class _SegmentScorer:
    def __init__(self, rows: ScoredRows, indices: np.ndarray) -> None:
        self.rows = rows
        self.event_size = 0.0
        if not rows.saved.model.labels and rows.sample.weight[indices].any():
            y, point = rows.y[indices], rows.prediction.point[indices]
            self.event_size = rows.sample.select_rows(indices).estimate_event_size(y, point)

    def score_segment(self, indices: np.ndarray) -> dict[str, float]:
        """Return nothing for a segment with too few rows of positive weight."""
        rows = self.rows
        indices = indices[rows.sample.weight[indices] > 0]
        if len(indices) < MIN_SEGMENT_ROWS:
            return {}
        scores, known = rows.compute_scores(indices), rows.drop_unknown_classes(indices)
        if len(known) < MIN_SEGMENT_ROWS:
            return {"accuracy": scores["accuracy"]}
        if len(rows.saved.model.labels) == 2:
            return self._add_rates(scores, known)
        if rows.saved.model.labels:
            return scores
        sample, point = rows.sample.select_rows(known), rows.prediction.point[known]
        actual = sample.estimate_actual(rows.y[known], point, self.event_size)
        return scores | {"predicted": sample.compute_mean(point)} | _to_columns("actual", actual)

    def _add_rates(self, scores: dict[str, float], indices: np.ndarray) -> dict[str, float]:
        """Return a binary classifier's `scores` with its rates, and without unsupported scores."""
        sample = self.rows.sample.select_rows(indices)
        prediction = self.rows.prediction.select_rows(indices)
        event = self.rows.get_target_data(indices).event_index
        is_positive, is_flagged = self.rows.y[indices] == event, prediction.point == event
        if min(is_positive.sum(), (~is_positive).sum()) < MIN_CLASS_ROWS:
            scores |= dict.fromkeys(CLASS_SCORES, np.nan)
        if min(is_flagged.sum(), (~is_flagged).sum()) < MIN_CLASS_ROWS:
            scores["precision"] = np.nan
        scores |= _to_columns("flagged_rate", sample.estimate_proportion(is_flagged))
        for name, mask in (("false_positive_rate", ~is_positive), ("positive_recall", is_positive)):
            rate = Estimate(np.nan)
            if mask.sum() >= MIN_CLASS_ROWS:
                rate = sample.select_rows(mask).estimate_proportion(is_flagged[mask])
            scores |= _to_columns(name, rate)
        scores["predicted"] = sample.compute_mean(prediction.output[:, event])
        return scores | _to_columns("actual", sample.estimate_proportion(is_positive))


def _to_columns(name: str, estimate: Estimate) -> dict[str, float]:
    return {name: estimate.value, f"{name}_low": estimate.low, f"{name}_high": estimate.high}
