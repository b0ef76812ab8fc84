"""Scores and drift of a saved model on new rows."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from evorun.data.readers.header_layout import clean_name
from evorun.data.schema import target_column
from evorun.data.schema.diagnostics import Diagnostics
from evorun.data.schema.drift import ColumnShift
from evorun.errors import InputError
from evorun.experiment.model_comparison import Comparison, check_comparable, compare_models
from evorun.experiment.scored_rows import (
    Overlap,
    SavedModel,
    TrainingOverlap,
    is_direct_forecaster,
    score_chunks,
    score_periods,
)
from evorun.experiment.segment_scores import score_segments
from evorun.formatting import format_count
from evorun.models.series_model import SeriesModel

SERIES_NOTE = "Rows are predicted from the preceding rows. Test scores may be of later steps."


@dataclass(frozen=True)
class Evaluation:
    """The result of `evorun.evaluate`."""

    target: str
    rows: int  # the count of rows read
    labelled: int  # of those, the count with a label
    scored: int  # of those, the count with a prediction
    metric: str  # that the model was selected by
    positive: str | None  # of two classes, the one that the segments' rates are about
    scores: pd.DataFrame | None  # by metric: `new` and, for a run, `test`; None without labels
    # By segment of `by`: `rows`, the metrics, `predicted`, `actual` and, for two classes,
    # `flagged_rate` and `false_positive_rate`. A 95% interval is `<name>_low` to `<name>_high`.
    segments: pd.DataFrame | None
    comparison: Comparison | None  # with the model of `against`
    drift: list[ColumnShift] | None  # None if the model has no training profile
    notes: list[str]
    # The count of scored rows with the features of a training row or, for a series, in the period
    # of the run's data. None if the model cannot tell.
    trained: int | None
    is_trained_estimate: bool
    overlap: Overlap | None  # how those rows overlap; `chance` if duplicates explain their count


def evaluate_model(
    saved: SavedModel,
    chunks: Iterable[pd.DataFrame],
    diagnostics: Diagnostics,
    *,
    by: str | None = None,
    against: SavedModel | None = None,
) -> Evaluation:
    """Evaluate a model. Of each chunk, only the predictions, labels and role columns are kept."""
    model, target, table = saved.model, saved.model.target_name, saved.model.table_model
    by = None if by is None else clean_name(by)
    models = [saved, against] if against else [saved]
    has_periods = is_direct_forecaster(model) and model.calendar.resampling and not against
    is_resampled = (
        isinstance(entry.model, SeriesModel) and entry.model.calendar.resampling for entry in models
    )
    if any(is_resampled) and not has_periods:
        message = "with `data.resample`, only a model with `steps` is scored, and without --against"
        raise InputError(message, code="resampled_model")
    if against:
        check_comparable(saved, against)
    other_diagnostics = Diagnostics()
    if has_periods:
        rows, other = score_periods(saved, next(iter(chunks)), by, diagnostics), []
    else:
        rows, *other = score_chunks(
            models, chunks, by, [diagnostics, other_diagnostics][: len(models)]
        )
    is_labeled = ~np.isnan(rows.y)
    if is_labeled.any() and (missing_count := (~is_labeled).sum()):
        diagnostics.notes.append(f"Excluded {format_count(missing_count, 'row')} without a label.")
    indices = np.flatnonzero(rows.is_scored)
    scores, segments = None, None
    if len(indices):
        if not model.labels:
            diagnostics.notes += target_column.describe_outliers(pd.Series(rows.y, name=target))
        scores = pd.DataFrame({"new": rows.compute_scores(indices)})
        if saved.scores is not None:
            scores["test"] = saved.scores
        scores = scores.dropna(how="all").rename_axis("metric")
        if by:
            segments = score_segments(rows, indices, by, diagnostics)
    elif by:
        raise InputError(f"--by requires rows with a label in {target!r}", code="no_labels")
    if model.needs_history and not is_direct_forecaster(model):
        diagnostics.notes.append(SERIES_NOTE)
    diagnostics.drift_notices.clear()  # `drift` includes them
    notes = diagnostics.format_notices()
    if against:
        other_notes = [note for note in other_diagnostics.format_notices() if note not in notes]
        notes += [f"For {against.name}: {note}" for note in other_notes]
    overlap = TrainingOverlap.from_marks(model, rows.training_marks[indices])
    positive_index = 1 if table is None or table.positive is None else table.positive
    return Evaluation(
        target,
        rows=len(rows.y),
        labelled=int(is_labeled.sum()),
        scored=len(indices),
        metric=saved.metric,
        positive=model.labels[positive_index] if len(model.labels) == 2 else None,
        scores=scores,
        segments=segments,
        comparison=compare_models(rows, *other) if other else None,
        drift=model.detect_drift(diagnostics),
        notes=notes,
        trained=overlap.count,
        is_trained_estimate=overlap.is_estimate,
        overlap=overlap.kind,
    )
