"""`evaluate --against`: the paired comparison of two saved models on the same rows."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from evorun.data.schema.diagnostics import Diagnostics
from evorun.data.splits import Splitter
from evorun.errors import InputError
from evorun.experiment.scored_rows import SavedModel, ScoredRows, TrainingOverlap
from evorun.formatting import format_list
from evorun.metrics import list_reported_metrics
from evorun.models.prediction import Prediction
from evorun.tasks.scoring import compute_score, estimate_gain
from evorun.tasks.segments import MIN_SEGMENT_ROWS

CLASS_METRICS = ("log_loss", "roc_auc", "accuracy")  # compared after the model's own metric
NUMBER_METRICS = ("rmse", "mae")
MIN_DRAW_COUNT = 100  # of the bootstrap, for the metric that decides
CHANGE_EDGES = (-0.25, -0.1, -0.05, 0.05, 0.1, 0.25)  # relative to the other model's prediction
CHANGE_LABELS = (
    "down over 25%", "down 10 to 25%", "down 5 to 10%", "within 5%", "up 5 to 10%", "up 10 to 25%",
    "up over 25%",
)  # fmt: skip


@dataclass(frozen=True)
class Comparison:
    """`Evaluation.comparison`: `model` is the evaluated one, and `other` that of `against`."""

    model_name: str
    other_name: str
    rows: int  # the count that both models predict
    scored: int  # of those, the count with a label that neither model is known to have trained on
    excluded: int  # the count of labeled rows that were left out as possible training rows
    other_overlap: TrainingOverlap
    # By metric, the deciding one first: `model`, `other`, and `gain` with its 95% interval from
    # `low` to `high`, which is positive if `model` is better. None if too few rows are scored.
    scores: pd.DataFrame | None
    # By change of class or band of relative change: `rows` and `scored`. Then `model` and `other`
    # count correct decisions or, for numbers, are the mean predictions beside the mean `actual`.
    changes: pd.DataFrame
    changed: pd.DataFrame  # `other` and `model`, indexed by position, where they differ (by 5%)


def check_comparable(saved: SavedModel, other: SavedModel) -> None:
    """Raise InputError unless both models predict the same quantity."""
    first, second = (_describe_prediction(model) for model in (saved, other))
    conflicts: list[tuple[object, ...]] = [
        (name, first[name], second[name]) for name in first if first[name] != second[name]
    ]
    weights = [x.spec.get("data.weight") or x.spec.get("data.sigma") for x in (saved, other)]
    if all(weights) and weights[0] != weights[1]:
        conflicts.append(("weight column", *weights))
    if not conflicts and sorted(_map_classes(saved, other)) != list(range(len(saved.model.labels))):
        conflicts.append(("classes", *(format_list(x.model.labels) for x in (saved, other))))
    if conflicts:
        name, value, other_value = conflicts[0]
        raise InputError(
            f"{saved.name} and {other.name} cannot be compared: they differ in {name} ({value} "
            f"against {other_value})",
            code="incomparable_runs",
        )


def _describe_prediction(saved: SavedModel) -> dict[str, object]:
    model, table = saved.model, saved.model.table_model
    return {
        "target": repr(model.target_name.casefold()),
        "task": "classification" if model.labels else "regression",
        "kind of data": "a series" if model.needs_history else "a table",
        "bin edges": table.target.edges if table else [],
        "`quantile`": saved.spec.get("quantile") or "none",
        "`data.horizon`": saved.spec.get("data.horizon") or 1,
    }


def _map_classes(saved: SavedModel, other: SavedModel) -> np.ndarray:
    """Return the index in `saved` of each class of `other`, whose spelling may differ, or -1."""
    if saved.model.labels == other.model.labels:
        return np.arange(len(saved.model.labels))
    codes = saved.model.read_labels(pd.Series(other.model.labels, dtype="str"), Diagnostics())
    return np.nan_to_num(codes, nan=-1).astype(int)


def compare_models(rows: ScoredRows, other_rows: ScoredRows) -> Comparison:
    prediction, other, labels = rows.prediction, other_rows.prediction, rows.saved.model.labels
    if labels:
        codes = _map_classes(rows.saved, other_rows.saved)
        point = np.where(other.point < 0, -1, codes[other.point])
        other = Prediction(point, other.output[:, np.argsort(codes)])
    is_predicted = ~np.isnan(prediction.output[:, 0] + other.output[:, 0])
    labeled = np.flatnonzero(is_predicted & ~np.isnan(rows.y) & (rows.sample.weight > 0))
    labeled = rows.drop_unknown_classes(labeled)
    is_scored = np.zeros(len(is_predicted), bool)
    is_scored[labeled] = True
    for model_rows in (rows, other_rows):
        marks = model_rows.training_marks
        overlap = TrainingOverlap.from_marks(model_rows.saved.model, marks[labeled])
        if overlap.kind in ("rows", "period"):
            is_scored &= marks == 0  # NaN, beyond a large model's sketch, may be a training row
    scored = np.flatnonzero(is_scored)
    table = pd.DataFrame({"other": other.point, "model": prediction.point, "actual": rows.y})
    table = table.assign(scored=is_scored, weight=rows.sample.weight)[is_predicted]
    changes, changed = _count_changes(table, labels) if labels else _bin_changes(table)
    return Comparison(
        rows.saved.name,
        other_rows.saved.name,
        rows=len(table),
        scored=len(scored),
        excluded=len(labeled) - len(scored),
        other_overlap=overlap,
        scores=_compare_scores(rows, other, scored) if len(scored) >= MIN_SEGMENT_ROWS else None,
        changes=changes,
        changed=changed,
    )


def _compare_scores(rows: ScoredRows, other: Prediction, indices: np.ndarray) -> pd.DataFrame:
    target_data, sample = rows.get_target_data(indices), rows.sample.select_rows(indices)
    pair = [prediction.select_rows(indices) for prediction in (rows.prediction, other)]
    has_classes = bool(target_data.class_count)
    supported = list_reported_metrics(target_data.loss, "classes" if has_classes else "numbers")
    own_metric = "mae" if rows.saved.metric == "mase" else rows.saved.metric
    candidates = dict.fromkeys([own_metric, *(CLASS_METRICS if has_classes else NUMBER_METRICS)])
    records: dict[str, list[float | None]] = {}
    for metric in (name for name in candidates if name in supported):
        gain = estimate_gain(
            pair[0],
            pair[1],
            target_data,
            rows=Splitter(indices, sample.units),
            metric=metric,
            baseline_name="other",
            min_draw_count=0 if records else MIN_DRAW_COUNT,
        )
        scores = [compute_score(prediction, target_data, metric) for prediction in pair]
        if gain.value is not None:
            records[metric] = [*scores, gain.value, gain.low, gain.high]
    if (costs := rows.costs) is not None:
        own, others = (costs[target_data.y, prediction.point] for prediction in pair)
        means = map(sample.compute_mean, (own, others))
        records["cost"] = [*means, *sample.estimate_mean(others - own)]
    columns = ["model", "other", "gain", "low", "high"]
    return pd.DataFrame.from_dict(records, "index", float, columns).rename_axis("metric")


def _count_changes(table: pd.DataFrame, labels: list[str]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return `Comparison.changes` and `.changed` for classes, the most frequent change first."""
    table = table[table.model != table.other]
    changed = pd.DataFrame(
        {name: pd.Categorical.from_codes(table[name], labels) for name in ("other", "model")},
        table.index,
    )
    correct = {name: table.scored & (table[name] == table.actual) for name in ("model", "other")}
    counts = pd.DataFrame({"rows": 1, "scored": table.scored} | correct)
    keys = [changed.other.rename("from"), changed.model.rename("to")]
    changes = counts.groupby(keys, observed=True).sum()
    return changes.sort_values("rows", ascending=False, kind="stable"), changed


def _bin_changes(table: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return `Comparison.changes` and `.changed` for numbers."""
    relative = ((table.model - table.other) / table.other.abs()).fillna(0)
    bands = np.searchsorted(CHANGE_EDGES, relative)
    records = {}
    for band, part in table.groupby(bands):
        scored = part[part.scored]
        record = {"rows": len(part), "scored": len(scored)}
        if len(scored) >= MIN_SEGMENT_ROWS:
            for name in ("model", "other", "actual"):
                record[name] = np.average(scored[name], weights=scored.weight)
        records[CHANGE_LABELS[band]] = record
    changes = pd.DataFrame.from_dict(records, "index").rename_axis("change")
    return changes, table.loc[bands != len(CHANGE_EDGES) // 2, ["other", "model"]]
