"""The result of `evorun evaluate`, as text and as HTML."""

import math
from collections.abc import Callable
from functools import partial

import pandas as pd

from evorun.experiment.model_evaluation import Evaluation
from evorun.experiment.scored_rows import TrainingOverlap
from evorun.formatting import format_count, format_list, format_number
from evorun.report import comparison_section
from evorun.report.text_tables import Block, Cells, TextTable, format_percent, format_score
lazy from evorun.report.rendering import render_template

# The segment table shows those of these that apply, after the model's own metric.
SEGMENT_METRICS = ("accuracy", "roc_auc", "cost", "mae", "r2", "coverage")
RATE_HEADINGS = {
    "flagged_rate": "flagged",
    "false_positive_rate": "false-positive rate",
    "positive_recall": "recall",
}


def build_evaluation_blocks(evaluation: Evaluation) -> list[Block]:
    tables = [TextTable(cells) for cells in _build_tables(evaluation).values() if cells]
    lines = [_summarize_evaluation(evaluation), *(f"- {shift}" for shift in evaluation.drift or [])]
    if note := _describe_rates(evaluation):
        lines.insert(0, note)
    blocks: list[Block] = [*tables, "\n".join(lines)]
    if evaluation.comparison:
        blocks += [TextTable(cells) for cells in _build_comparison(evaluation).values() if cells]
        blocks.append("\n".join(_describe_comparison(evaluation)))
    return blocks


def render_evaluation_page(evaluation: Evaluation) -> str:
    variables = vars(evaluation) | _build_tables(evaluation) | _build_comparison(evaluation)
    variables |= {"verdict": _describe_comparison(evaluation), "note": _describe_rates(evaluation)}
    return render_template("evaluation.html", text=_summarize_evaluation(evaluation), **variables)


def _build_comparison(evaluation: Evaluation) -> dict[str, Cells]:
    if not (comparison := evaluation.comparison):
        return {}
    gains = comparison_section.build_gain_cells(comparison)
    return {"gains": gains, "changes": comparison_section.build_change_cells(comparison)}


def _describe_comparison(evaluation: Evaluation) -> list[str]:
    if not evaluation.comparison:
        return []
    overlap = TrainingOverlap(
        evaluation.trained, evaluation.is_trained_estimate, evaluation.overlap
    )
    return comparison_section.describe_comparison(evaluation.comparison, overlap)


def _describe_rates(evaluation: Evaluation) -> str:
    if evaluation.segments is None or "actual" not in evaluation.segments:
        return ""
    subject = "The predicted and actual values are means"
    if evaluation.positive is not None:
        subject = f"The rates are of the class {evaluation.positive!r}"
    return f"{subject}, with 95% intervals in parentheses."


def _summarize_evaluation(evaluation: Evaluation) -> str:
    drift = "Drift was not measured." if evaluation.drift is None else "No column has drifted."
    if evaluation.drift:
        drift = f"Drifted: {format_list(shift.column for shift in evaluation.drift)}."
    sentences = _describe_score(evaluation), _describe_overlap(evaluation), drift
    return " ".join(filter(None, sentences))


def _describe_score(evaluation: Evaluation) -> str:
    if evaluation.scores is None and evaluation.labelled:
        return "No labeled row has a prediction to score: the model needs the preceding rows."
    if evaluation.scores is None:
        return f"No row has a label in {evaluation.target!r} to score."
    scored = evaluation.scores.dropna(subset="new")
    metric = evaluation.metric if evaluation.metric in scored.index else scored.index[0]
    row = scored.loc[metric].dropna()
    rows = format_count(evaluation.scored, "new row" if evaluation.trained == 0 else "row")
    test = f", against {format_score(row.test, metric)} on the test rows" if "test" in row else ""
    return f"On {rows}, {metric} is {format_score(row.new, metric)}{test}."


def _describe_overlap(evaluation: Evaluation) -> str:
    count = f"{'about ' * evaluation.is_trained_estimate}{evaluation.trained or 0:,}"
    texts = {
        "rows": f"The model was trained on {count} of these rows, so the scores are optimistic.",
        "period": f"{count} of these rows are in the period of the run's data, so the scores are "
        "optimistic.",
        "chance": f"{count} of these rows have the features of a training row, which may be "
        "chance, since the training data has many duplicates.",
    }
    return texts.get(evaluation.overlap or "", "")


def _build_tables(evaluation: Evaluation) -> dict[str, Cells]:
    scores: Cells = []
    segments: Cells = []
    if (table := evaluation.scores) is not None:
        scores.append(["metric", *table.columns])
        scores += [[name, *(format_score(x, name) for x in row)] for name, row in table.iterrows()]
    if (table := evaluation.segments) is not None:
        names = pd.Index([evaluation.metric, *SEGMENT_METRICS]).intersection(table.columns)
        segments.append([table.index.name, "rows", *names])
        for segment, row in table.iterrows():
            values = (format_score(row[name], name) for name in names)
            segments.append([segment, f"{row.rows:,.0f}", *values])
    return {"scores": scores, "segments": segments} | _build_estimate_tables(evaluation)


def _build_estimate_tables(evaluation: Evaluation) -> dict[str, Cells]:
    """Return the segments' decision rates, and their predicted against actual values."""
    if (table := evaluation.segments) is None or "actual" not in table:
        return {}
    table = table.dropna(subset="actual")
    format_value: Callable[[float], str] = partial(format_percent, decimals=1)
    if evaluation.positive is None:
        format_value = format_number

    def build_cells(headings: dict[str, str]) -> Cells:
        if not (names := [name for name in headings if name in table]):
            return []
        cells = [[table.index.name, *(headings[name] for name in names)]]
        for segment, row in table.iterrows():
            cells.append([segment, *(_format_estimate(row, name, format_value) for name in names)])
        return cells

    calibration = build_cells({"predicted": "predicted", "actual": "actual"})
    return {"rates": build_cells(RATE_HEADINGS), "calibration": calibration}


def _format_estimate(row: pd.Series, name: str, format_value: Callable[[float], str]) -> str:
    value, low, high = (row.get(name + suffix, math.nan) for suffix in ("", "_low", "_high"))
    if math.isnan(low):
        return "" if math.isnan(value) else format_value(value)
    return f"{format_value(value)} ({format_value(low).removesuffix('%')} to {format_value(high)})"
