"""The report's first paragraph, which is the only part written for non-specialists."""

from evorun.formatting import format_count, format_number
from evorun.metrics import get_metric
from evorun.models.decision_policy import RARE_CLASS_FRACTION
from evorun.report.actual_expected_section import describe_total
from evorun.report.run_summary import RunSummary
from evorun.report.text_tables import format_percent, format_score
from evorun.tasks.run_metadata import DecisionSummary

BASELINES = {
    "majority": "always guessing the same class",
    "mean": "always guessing the best constant",
    "persistence": "repeating the last known value",
    "seasonal_naive": "repeating the last season",
    "smoothing": "exponential smoothing",
    "linear": "a linear model",
    "gmdh": "GMDH, a network of quadratic polynomials",
    "best_model": "the best single model of the search",  # a baseline only in format 1
}
MAX_BALANCED_ACCURACY_DEFICIT = 0.1  # above it, accuracy hides the low recall of rare classes


def compose_opening(summary: RunSummary) -> str:
    metadata, horizon = summary.metadata, summary.describe_horizon()
    scope = f"on {format_count(metadata.test_row_count, 'row')} that it had not seen"
    if metadata.backtest:
        scope = f"forecasting {horizon}, on values that it had not seen"
    elif horizon:
        scope += f", {horizon}"
    if metadata.spec["repeats"] > 1:
        scope = f"in the first repeat, {scope}"
    describe = _describe_accuracy if "accuracy" in summary.metrics else _describe_error
    text = f"{scope.capitalize()}, the model {describe(summary)}."
    if "cost" in summary.metrics:
        cost, base = (format_number(summary.get_score("cost", m), 3) for m in (None, "majority"))
        text += f" Its decisions cost {cost} a row, against {base} for {BASELINES['majority']}."
    return f"{text} {_compare_with_baseline(summary)}"


def _describe_error(summary: RunSummary) -> str:
    spec = summary.metadata.spec
    if spec["metric"] == "pinball":
        return f"predicts the {format_percent(spec['quantile'], 1)} quantile, and not the mean"
    if not (totals := summary.metadata.actual_expected):
        return _describe_absolute_error(summary)
    text = describe_total(totals.total, spec["data.target"])
    if spec.get("data.exposure") or get_metric(spec["metric"]).loss_class.has_log_link:
        return text  # where most values are 0, a constant 0 has the lowest absolute error
    return f"{text}. It {_describe_absolute_error(summary)}"


def _describe_absolute_error(summary: RunSummary) -> str:
    spec = summary.metadata.spec
    baseline = next(name for name in summary.metrics.model[1:] if name != "linear")
    error, base = (format_number(summary.get_score("mae", m), 3) for m in (None, baseline))
    if baseline == summary.metadata.gains[0].baseline and spec["metric"] == "mae":
        return f"misses by {error} on average"
    return f"misses by {error} on average, where {BASELINES[baseline]} misses by {base}"


def _describe_accuracy(summary: RunSummary) -> str:
    accuracy, balanced = map(summary.get_score, ("accuracy", "balanced_accuracy"))
    base = f"{format_percent(summary.get_score('accuracy', 'majority'), 1)} for"
    text = f"is right {format_percent(accuracy, 1)} of the time, against {base} "
    text += BASELINES["majority"]
    if decision := summary.metadata.decision:
        detections = _describe_detections(summary, decision)
        is_rare = min(decision.prevalence, 1 - decision.prevalence) < RARE_CLASS_FRACTION
        is_constant = decision.predicted_positives in (0, summary.metadata.test_row_count)
        is_misleading = is_rare or is_constant or decision.reason in ("costs", "given")
        return detections if is_misleading else f"{text}. It {detections}"
    if accuracy - balanced > MAX_BALANCED_ACCURACY_DEFICIT:
        text += f". Rare classes fare worse: the mean over classes is {format_percent(balanced)}"
    return text


def _describe_detections(summary: RunSummary, decision: DecisionSummary) -> str:
    true_count, false_count = decision.true_positives, decision.false_positives
    positive_count = true_count + decision.false_negatives
    negative_count = summary.metadata.test_row_count - positive_count
    condition = f"where {summary.metadata.spec['data.target']} is {decision.positive!r}"
    positives = f"the {format_count(positive_count, 'row')} {condition}"
    false_alarms = format_count(false_count, "false alarm")
    if not positive_count:
        return f"had no row {condition} to catch, and raised {false_alarms}"
    if not (predicted_count := decision.predicted_positives):
        return f"flagged no row, so it caught none of {positives}"
    if predicted_count == summary.metadata.test_row_count:
        return f"flagged every row: {positives}, and {false_alarms}"
    text = (
        f"caught {true_count:,} of {positives} ({format_percent(true_count / positive_count)}). "
        f"Of its {format_count(predicted_count, 'alarm')}, {false_count:,} "
        f"{'was' if false_count == 1 else 'were'} false "
        f"({format_percent(false_count / predicted_count)})"
    )
    if decision.prevalence > 1 - RARE_CLASS_FRACTION:
        negatives = format_count(negative_count, "other row")
        text += f", so it cleared {negative_count - false_count:,} of the {negatives}"
    return text


def _compare_with_baseline(summary: RunSummary) -> str:
    if summary.is_degenerate:
        return (
            "As it stands, it is of no use for finding them. The report shows what other "
            "thresholds would catch: set `threshold` or `costs` to choose one."
        )
    if not summary.relation:
        return "The test rows are too few to be sure that it beats a simpler method."
    name, baseline = summary.metadata.spec["metric"], summary.metadata.gains[0].baseline
    metric = get_metric(name)
    score, base = (format_score(summary.get_score(name, m), name) for m in (None, baseline))
    is_probabilistic = "accuracy" in summary.metrics and not metric.score_counts
    is_rate = baseline == "mean" and summary.metadata.spec.get("data.exposure")
    method = "the same rate for every row" if is_rate else BASELINES[baseline]
    text = (
        f"{'Judged by its probabilities, it' if is_probabilistic else 'It'} is {summary.relation} "
        f"{method}, the best of the simple methods: its "
        f"{'error' if metric.lower_is_better else 'score'} ({name}) is {score} against {base}."
    )
    if summary.relation == "far worse than":
        text += " The difference rests on few test rows, so its size is uncertain."
    return text
