"""The sentences and tables of `evorun evaluate --against`."""

import math

from evorun.experiment.model_comparison import Comparison
from evorun.experiment.scored_rows import TrainingOverlap
from evorun.formatting import format_count, format_number
from evorun.report.text_tables import Cells, format_percent, format_score

MAX_CHANGES = 20  # pairs of classes, the most frequent


def describe_comparison(comparison: Comparison, overlap: TrainingOverlap) -> list[str]:
    """Return the verdict and its caveats. `overlap` is that of the evaluated model."""
    sentences = [_describe_gain(comparison)]
    overlaps = (comparison.model_name, overlap), (comparison.other_name, comparison.other_overlap)
    if comparison.excluded:
        counts = " and ".join(
            f"{name} was trained on {'about ' * entry.is_estimate}{entry.count:,}"
            for name, entry in overlaps
            if entry.kind in ("rows", "period")
        )
        rows = format_count(comparison.excluded, "row")
        sentences.append(f"The comparison excludes {rows}: {counts}.")
    for name, entry in overlaps if comparison.scores is not None else ():
        if entry.count is None or entry.kind == "chance":
            sentences.append(f"It is unknown whether {name} was trained on these rows.")
    return [*sentences, _describe_changes(comparison)]


def _describe_gain(comparison: Comparison) -> str:
    if comparison.scores is None:
        rows = format_count(comparison.scored, "new labeled row")
        return f"With {rows}, the models' scores cannot be compared."
    metric, row = next(comparison.scores.iterrows())
    relation = "not clearly different from"
    if row.low > 0 or row.high < 0:
        relation = "better than" if row.low > 0 else "worse than"
    gain, low, high = (format_number(row[name], 3) for name in ("gain", "low", "high"))
    interval = (
        "one group has no interval" if math.isnan(row.low) else f"95% interval {low} to {high}"
    )
    return (
        f"On {format_count(comparison.scored, 'row')}, {comparison.model_name} is {relation} "
        f"{comparison.other_name}: {metric} is {format_score(row.model, metric)} against "
        f"{format_score(row.other, metric)}, a gain of {gain} ({interval})."
    )


def _describe_changes(comparison: Comparison) -> str:
    count, has_classes = len(comparison.changed), comparison.changes.index.nlevels > 1
    change = "The decision changes" if has_classes else "The prediction changes by over 5%"
    fraction = format_percent(count / max(1, comparison.rows), 1)
    return f"{change} for {count:,} of {format_count(comparison.rows, 'row')} ({fraction})."


def build_gain_cells(comparison: Comparison) -> Cells:
    if comparison.scores is None:
        return []
    cells = [["metric", comparison.model_name, comparison.other_name, "gain", "95% interval"]]
    for metric, row in comparison.scores.iterrows():
        scores = (format_score(row[name], metric) for name in ("model", "other"))
        gain, low, high = (format_number(row[name], 3) for name in ("gain", "low", "high"))
        cells.append([metric, *scores, gain, "" if math.isnan(row.low) else f"{low} to {high}"])
    return cells


def build_change_cells(comparison: Comparison) -> Cells:
    """Return the changes from the other model's predictions to the evaluated one's."""
    table, has_classes = comparison.changes.head(MAX_CHANGES), comparison.changes.index.nlevels > 1
    if table.empty:
        return []
    suffix = " right" if has_classes else ""
    names = {"model": comparison.model_name + suffix, "other": comparison.other_name + suffix}
    if not comparison.scored:
        table = table[["rows"]]
    elif comparison.scored == comparison.rows:
        table = table.drop(columns="scored")
    cells = [["change", *(names.get(name, name) for name in table)]]
    for change, row in table.iterrows():
        cells.append([" → ".join(change) if has_classes else change, *map(format_score, row)])
    return cells
