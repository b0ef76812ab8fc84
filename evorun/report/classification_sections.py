"""A classifier's report sections: confusion matrix, thresholds, lift, ROC and calibration."""

from typing import Any

import numpy as np
import pandas as pd

from evorun.formatting import format_number
from evorun.report.charts import ORANGE, Axis, Trace, create_reference_line, render_chart
from evorun.report.rendering import Figure
from evorun.report.text_tables import Cells, format_percent
from evorun.tasks.run_metadata import DecisionSummary

CURVE_POINTS = 150  # spaced along the ROC curve, and as many again by threshold
MAX_BINS = 10
MIN_MEAN_BIN_ROWS = 20
MIN_BIN_ROWS = 5
Z_95 = 1.96
MAX_CLASSES = 40  # in the confusion matrix and the per-class table
TABULATED_RECALLS = (0.25, 0.5, 0.75, 0.9)  # the threshold table has a row near each
LIFT_FRACTION = 0.1  # of the rows, at which the lift is quoted
CHANCE = create_reference_line("chance", (0, 1), (0, 1))


def compute_threshold_curve(is_positive: np.ndarray, probability: np.ndarray) -> pd.DataFrame:
    """Return counts and rates at each descending threshold, from no positives to all rows.

    A row is predicted positive if its probability is at least `threshold`.
    """
    order = np.argsort(-probability)
    last_of_ties = np.flatnonzero(np.diff(probability[order], append=-1))
    curve = pd.DataFrame({"threshold": np.append(np.inf, probability[order[last_of_ties]])})
    predicted = pd.Series(np.append(0, last_of_ties + 1))
    curve["true_positives"] = np.append(0, np.cumsum(is_positive[order])[last_of_ties])
    curve["false_positives"] = predicted - curve.true_positives
    return curve.assign(
        recall=curve.true_positives / is_positive.sum(),
        precision=curve.true_positives / predicted,
        false_positive_rate=curve.false_positives / (~is_positive).sum(),
        positive_rate=predicted / len(probability),
    )


def downsample_curve(curve: pd.DataFrame) -> pd.DataFrame:
    """Return a subset of the rows of `curve` that is dense enough to plot."""
    steps = np.linspace(0, 1, CURVE_POINTS)
    along_roc = np.searchsorted(curve.recall + curve.false_positive_rate, 2 * steps)
    by_threshold = _find_thresholds(curve, steps * curve.threshold[1])
    return curve.iloc[np.unique([0, 1, *along_roc, *by_threshold])]


def _find_thresholds(curve: pd.DataFrame, thresholds: np.ndarray) -> np.ndarray:
    """Return the rows of `curve` whose positives are strictly above `thresholds`."""
    return np.searchsorted(-curve.threshold, -thresholds) - 1


def compute_calibration(is_positive: np.ndarray, probability: np.ndarray) -> np.ndarray:
    """Return mean probability, observed frequency and its Wilson interval, shape (4, bin_count)."""
    bin_count = min(MAX_BINS, len(probability) // MIN_MEAN_BIN_ROWS)
    edges = np.linspace(probability.min(), probability.max(), bin_count + 1)
    bins = np.searchsorted(edges[1:-1], probability)
    totals = np.array([np.bincount(bins, values) for values in (None, probability, is_positive)])
    sizes, sums, positives = totals[:, totals[0] >= MIN_BIN_ROWS]
    center = (positives + Z_95**2 / 2) / (sizes + Z_95**2)
    margin = Z_95 * np.sqrt(positives * (1 - positives / sizes) + Z_95**2 / 4) / (sizes + Z_95**2)
    return np.array([sums / sizes, positives / sizes, center - margin, center + margin])


def build_class_sections(
    test: pd.DataFrame, classes: list[str], decision: DecisionSummary | None
) -> dict[str, Any]:
    """Return the variables of `classes.html` for `test`, which holds rows of `predictions.csv`."""
    codes = {name: code for code, name in enumerate(classes)}
    actual, predicted = (test[name].map(codes).to_numpy(int) for name in ("actual", "prediction"))
    # A series column follows the probabilities, and its name may start as theirs do.
    probabilities = test.filter(regex="^p_").iloc[:, : len(classes)].to_numpy(float)
    counts = np.zeros((len(classes), len(classes)), int)
    np.add.at(counts, (actual, predicted), 1)
    shown_codes = np.sort(np.argsort(-counts.sum(1), kind="stable")[:MAX_CLASSES])
    sections = {
        "names": [classes[code] for code in shown_codes],
        "confusion": counts[np.ix_(shown_codes, shown_codes)].tolist(),
        "class_count": len(classes),
    }
    if decision is None:
        is_correct = probabilities.argmax(1) == actual
        figures = _plot_calibration(is_correct, probabilities.max(1), "the top class")
        cells = _build_class_cells(counts, classes, shown_codes)
        return sections | {"by_class": cells, "figures": figures}
    code = classes.index(decision.positive)
    is_positive, probability = actual == code, probabilities[:, code]
    if is_positive.all() or not is_positive.any():
        return sections
    curve = compute_threshold_curve(is_positive, probability)
    points = downsample_curve(curve)
    current = counts[code, code], counts[1 - code, code]  # true and false positives
    rates = counts[[code, 1 - code], code] / counts[[code, 1 - code]].sum(1)
    calibration = _plot_calibration(is_positive, probability, repr(decision.positive))
    return sections | {
        "by_threshold": _plot_precision_recall(points[1:], decision.threshold),
        "thresholds": _build_threshold_cells(curve, decision.threshold, current),
        "figures": [_plot_lift(points, decision.positive), _plot_roc(points, *rates), *calibration],
    }


def _build_class_cells(counts: np.ndarray, classes: list[str], codes: np.ndarray) -> Cells:
    """Return a row for each of `codes` that has test rows, by ascending recall."""
    support, predicted, correct = counts.sum(1), counts.sum(0), counts.diagonal()
    errors = counts - np.diag(correct)
    cells = [["class", "rows", "recall", "precision", "most often predicted as"]]
    for code in sorted(codes[support[codes] > 0], key=lambda code: correct[code] / support[code]):
        recall = format_percent(correct[code] / support[code])
        precision = format_percent(correct[code] / predicted[code]) if predicted[code] else ""
        confused = classes[errors[code].argmax()] if errors[code].any() else ""
        cells.append([classes[code], f"{support[code]:,}", recall, precision, confused])
    return cells


def _build_threshold_cells(curve: pd.DataFrame, threshold: float, counts: tuple[int, int]) -> Cells:
    """Return `counts`, the true and false positives at `threshold`, among round alternatives."""
    exact = curve.threshold[np.searchsorted(curve.recall, TABULATED_RECALLS)]
    alternatives = np.array([float(f"{value:.2g}") for value in exact])
    labels = {
        (curve.true_positives[index], curve.false_positives[index]): format_number(value, 3)
        for index, value in zip(_find_thresholds(curve, alternatives), alternatives, strict=True)
        if index
    }
    labels[counts] = f"{format_number(threshold, 3)} (in use)"
    total = curve.true_positives.iloc[-1]
    cells = [["threshold", "true positives", "false negatives", "false positives"]]
    for (true_count, false_count), label in sorted(labels.items()):
        cells.append([label, f"{true_count:,}", f"{total - true_count:,}", f"{false_count:,}"])
    return cells


def _plot_precision_recall(curve: pd.DataFrame, threshold: float) -> Figure:
    x, recall, precision = curve[["threshold", "recall", "precision"]].to_numpy().T
    line = create_reference_line(f"in use: {format_number(threshold, 3)}", (threshold,) * 2, (0, 1))
    traces = [Trace("recall", x, recall), Trace("precision", x, precision, ORANGE), line]
    svg = render_chart(traces, Axis("threshold"), Axis("score", is_percent=True))
    return Figure("Precision and recall by threshold", svg=svg)


def _plot_lift(curve: pd.DataFrame, positive: str) -> Figure:
    x, y = curve[["positive_rate", "recall"]].to_numpy().T
    recall = float(np.interp(LIFT_FRACTION, x, y))
    caption = (
        f"The top {format_percent(LIFT_FRACTION)} of rows by probability of {positive!r} have a "
        f"recall of {format_percent(recall)}, a lift of {format_number(recall / LIFT_FRACTION, 2)}."
    )
    svg = _render_rates([Trace("model", x, y), CHANCE], "rows, by descending probability", "recall")
    return Figure("Lift", caption, svg)


def _plot_roc(curve: pd.DataFrame, recall: float, false_positive_rate: float) -> Figure:
    x, y = curve[["false_positive_rate", "recall"]].to_numpy().T
    point = Trace("in use", np.array([false_positive_rate]), np.array([recall]), ORANGE, "dots")
    svg = _render_rates([Trace("model", x, y), CHANCE, point], "false positive rate", "recall")
    return Figure("ROC curve", svg=svg)


def _plot_calibration(is_positive: np.ndarray, probability: np.ndarray, label: str) -> list[Figure]:
    """Return one figure, or none if no bin has enough rows."""
    x, y, lower, upper = compute_calibration(is_positive, probability)
    if not len(x):
        return []
    ideal = create_reference_line("ideal", (0, probability.max()), (0, probability.max()))
    traces = [Trace("model", x, y, band=(lower, upper)), Trace("", x, y, style="dots"), ideal]
    svg = _render_rates(traces, f"probability of {label}", "observed frequency")
    return [Figure("Calibration", "The band is the 95% Wilson interval.", svg)]


def _render_rates(traces: list[Trace], x_label: str, y_label: str) -> str:
    return render_chart(traces, Axis(x_label, is_percent=True), Axis(y_label, is_percent=True))
