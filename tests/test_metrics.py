import numpy as np
import pytest
from sklearn import metrics as sk

from evorun.errors import InputError
from evorun.losses import LogLoss
from evorun.metrics import METRICS, TargetData


@pytest.mark.parametrize("class_count", [2, 4])
def test_metrics_agree_with_scikit_learn(class_count):
    rng = np.random.default_rng(class_count)
    y, probabilities, weight = (
        rng.integers(class_count, size=300),
        rng.dirichlet([1] * class_count, 300),
        rng.random(300),
    )
    labels, macro, w = probabilities.argmax(1), {"average": "macro"}, {"sample_weight": weight}
    expected = {
        "accuracy": sk.accuracy_score(y, labels, **w),
        "recall": sk.recall_score(y, labels, **macro, **w),
        "precision": sk.precision_score(y, labels, **macro, **w),
        "f1": sk.f1_score(y, labels, **macro, **w),
        "balanced_accuracy": sk.balanced_accuracy_score(y, labels, **w),
        "log_loss": sk.log_loss(y, probabilities, **w),
        "brier": sk.brier_score_loss(
            y, probabilities[:, 1] if class_count == 2 else probabilities, **w
        ),
        "average_precision": sk.average_precision_score(
            y, probabilities[:, 1] if class_count == 2 else probabilities, **w
        ),
        "roc_auc": sk.roc_auc_score(
            y, probabilities[:, 1] if class_count == 2 else probabilities, multi_class="ovr", **w
        ),
    }
    assert {
        name: TargetData(y, LogLoss(class_count), weight).compute_score(name, probabilities)
        for name in expected
    } == pytest.approx(expected)
    value = rng.normal(size=300)
    assert TargetData(value, weight=weight).compute_score("r2", probabilities) == pytest.approx(
        sk.r2_score(value, probabilities[:, 0], **w)
    )


def test_regression_metrics_agree_with_scikit_learn():
    rng = np.random.default_rng(0)
    y, output, weight = rng.normal(size=50), rng.normal(size=(50, 1)), rng.random(50)
    target_data = TargetData(y, weight=weight, naive_error=np.full(50, 4.0))
    mse = sk.mean_squared_error(y, output, sample_weight=weight)
    mae = sk.mean_absolute_error(y, output, sample_weight=weight)
    actual = [target_data.compute_score(name, output) for name in ("mse", "rmse", "mae", "mase")]
    assert actual == pytest.approx([mse, mse**0.5, mae, mae / 4])


def test_an_unknown_metric_is_an_error():
    with pytest.raises(InputError, match="'rmsee'") as excinfo:
        TargetData(np.zeros(3)).compute_score("rmsee", np.zeros((3, 1)))
    assert excinfo.value.code == "unknown_metric"


@pytest.mark.parametrize("metric", [name for name, row in METRICS.items() if row.score_counts])
def test_tuned_threshold_is_optimal(metric):
    rng = np.random.default_rng(1)
    probability = rng.beta(1, 6, 300)
    target_data = TargetData((rng.random(300) < probability) * 1, LogLoss(2), positive=1)
    output = np.column_stack([1 - probability, probability])
    chosen = target_data.compute_score(metric, output, target_data.tune_decision(metric, output))
    thresholds = np.sort(probability)[:-1] + 1e-10
    assert (
        chosen
        >= max(target_data.compute_score(metric, output, np.array([t, 1 - t])) for t in thresholds)
        - 1e-9
    )
