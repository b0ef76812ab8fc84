"""The report's curves against scikit-learn's."""

import numpy as np
import pandas as pd
import pytest
from sklearn.calibration import calibration_curve
from sklearn.metrics import confusion_matrix, precision_recall_curve, roc_auc_score, roc_curve

from evorun.report.classification_sections import (
    build_class_sections,
    compute_calibration,
    compute_threshold_curve,
    downsample_curve,
)
from evorun.report.regression_charts import compute_group_coverage
from evorun.tasks.run_metadata import DecisionSummary


def generate_probabilities(row_count, decimals=15):
    rng = np.random.default_rng(0)
    probability = rng.beta(0.4, 3, row_count).round(decimals)
    return rng.random(row_count) < probability, probability


@pytest.mark.parametrize("decimals", [1, 15])
def test_roc_precision_and_recall_with_and_without_ties(decimals):
    is_positive, probability = generate_probabilities(500, decimals)
    curve = compute_threshold_curve(is_positive, probability)
    roc = roc_curve(is_positive, probability, drop_intermediate=False)
    np.testing.assert_allclose([curve.false_positive_rate, curve.recall, curve.threshold], roc)
    precision, recall, _ = precision_recall_curve(is_positive, probability)
    np.testing.assert_allclose(curve.precision[1:], precision[-2::-1])
    np.testing.assert_allclose(curve.recall[1:], recall[-2::-1])


def test_downsampled_curve_preserves_area():
    is_positive, probability = generate_probabilities(100_000)
    curve = downsample_curve(compute_threshold_curve(is_positive, probability))
    area = np.trapezoid(curve.recall, curve.false_positive_rate)
    assert len(curve.recall) < 310
    assert area == pytest.approx(roc_auc_score(is_positive, probability), abs=1e-3)


def test_calibration_matches_sklearn():
    probability = np.linspace(0, 1, 1000)
    is_positive = np.random.default_rng(0).random(1000) < probability**2
    predicted, observed, lower, upper = compute_calibration(is_positive, probability)
    expected = calibration_curve(is_positive, probability, n_bins=10, strategy="uniform")
    np.testing.assert_allclose([observed, predicted], expected)
    assert ((lower - 1e-9 <= observed) & (observed <= upper)).all()


def test_threshold_table_and_confusion_matrix_match_sklearn():
    is_positive, probability = generate_probabilities(2000, 2)
    classes = np.array(["=bad", "good"])
    labels = classes[::-1]
    test = pd.DataFrame({
        "actual": labels[is_positive.astype(int)],
        "prediction": labels[(probability > 0.33).astype(int)],
        "p_=bad": probability,
        "p_good": 1 - probability,
        "p_id": "a series",
    })  # fmt: skip
    decision = DecisionSummary.model_construct(positive="=bad", threshold=0.33)
    sections = build_class_sections(test, classes.tolist(), decision)
    assert sections["confusion"] == confusion_matrix(test.actual, test.prediction).tolist()
    rows = sections["thresholds"][1:]
    assert len(rows) > 3
    assert "0.33 (in use)" in [row[0] for row in rows]
    for threshold, *counts in rows:
        matrix = confusion_matrix(is_positive, probability > float(threshold.split()[0]))
        assert counts == [f"{count:,}" for count in (matrix[1, 1], matrix[1, 0], matrix[0, 1])]


def test_group_coverage_detects_narrow_intervals():
    prediction = np.arange(200.0)[::-1]
    rows = pd.DataFrame({"prediction": prediction, "actual": 1.1 * prediction})
    groups = compute_group_coverage(rows.assign(lower=prediction - 9.95, upper=prediction + 9.95))
    assert groups[1].tolist() == [1, 1, 0.5, 0, 0]
