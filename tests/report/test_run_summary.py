import pandas as pd
import pytest

from evorun.report.report_opening import compose_opening
from evorun.report.run_summary import RunSummary
from evorun.report.text_tables import to_markdown
from evorun.tasks.run_metadata import RunMetadata

SPEC = {
    "engine.kind": "edge",
    "metric": "log_loss",
    "repeats": 1,
    "level": 0.9,
    "data.target": "default",
    "data.positive": None,
    "data.lags": None,
}


def create_summary(scores, metric="log_loss", **fields):
    """Return the summary of a run that is significantly better than a linear model."""
    gain = {"baseline": "linear", "value": 3180.0, "low": 0.01, "high": 6400.0}
    fields = {"spec": SPEC | {"metric": metric}, "test_row_count": 2000, "gains": [gain]} | fields
    return RunSummary(RunMetadata(status="running", **fields), pd.DataFrame({"repeat": 0} | scores))


def create_binary_summary(true_positives, false_positives, prevalence=0.05):
    scores = {
        "model": ["edge", "majority", "linear"],
        "accuracy": [0.948, 0.9485, 0.94],
        "balanced_accuracy": 0.5,
        "log_loss": [0.1, 0.2, 0.15],
        "off_by_1": float("nan"),
    }
    decision = {"positive": "yes", "threshold": 0.31, "prevalence": prevalence, "reason": "even"}
    decision |= {"true_positives": true_positives, "false_positives": false_positives}
    return create_summary(scores, decision=decision | {"false_negatives": 103 - true_positives})


def test_rare_class_summary_starts_with_recall():
    text = compose_opening(create_binary_summary(40, 60))
    assert "caught 40 of the 103 rows where default is 'yes' (39%)" in text
    assert "100 alarms, 60 were false" in text
    assert "of the time" not in text


def test_balanced_summary_starts_with_accuracy():
    text = compose_opening(create_binary_summary(40, 60, prevalence=0.4))
    assert text.index("right 94.8% of the time") < text.index("caught 40")


@pytest.mark.parametrize("counts", [(0, 0), (103, 1897), (0, 3)])
def test_degenerate_classifier_is_reported_as_unusable(counts):
    summary = create_binary_summary(*counts)
    text = compose_opening(summary)
    assert "unusable" in to_markdown(summary.build_blocks())
    assert "no use" in text
    assert "better" not in text
    assert "94.8%" not in text


def test_output_has_threshold_and_only_applicable_metrics():
    text = to_markdown(create_binary_summary(40, 60).build_blocks())
    assert "threshold of 0.31. True positives: 40, false positives: 60, false negatives: 63" in text
    assert "| log_loss" in text
    assert "off_by_1" not in text


def test_regression_is_compared_with_baselines_only():
    scores = {
        "model": ["edge", "mean", "linear", "best_model"],
        "rmse": [550.0, 40_000, 3730, 549],
        "mae": [1281.4, 30_321, 2000, 280],
    }
    summary = create_summary(scores, "rmse")
    assert (
        "by 1,281 on average, where always guessing the best constant misses by 30,321"
        in compose_opening(summary)
    )
    assert "better than a linear model" in compose_opening(summary)
    assert "is 3,180 (95% interval 0.01 to 6,400)" in summary.describe_gain()


@pytest.mark.parametrize(("error", "expected"), [(2.24, "far worse"), (0.9, "not clearly")])
def test_large_loss_is_stated_even_if_its_interval_includes_zero(error, expected):
    scores = {"model": ["edge", "mean", "linear"], "mae": [error, 3.0, 0.85]}
    gains = [{"baseline": "linear", "value": 0.85 - error, "low": -4.0, "high": 0.2}]
    summary = create_summary(scores, "mae", gains=gains)
    assert expected in compose_opening(summary) and expected in summary.describe_gain()
