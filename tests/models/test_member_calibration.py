import numpy as np
import pytest

from evorun.losses import LogLoss, compute_softmax
from evorun.metrics import TargetData
from evorun.models.member_calibration import apply_calibration, fit_probability_calibration


@pytest.mark.parametrize("temperature", [0.3, 1, 4])
def test_calibration_recovers_the_true_probabilities(temperature):
    rng = np.random.default_rng(0)
    logits = 1.5 * rng.normal(size=(3, 8000))
    y = (logits + rng.gumbel(size=logits.shape)).argmax(0)
    distorted = compute_softmax(temperature * (logits + [[0.5], [0], [0]]), 0).astype(np.float32)
    actual = apply_calibration(
        distorted, fit_probability_calibration(distorted, TargetData(y, LogLoss(3)))
    )
    assert np.abs(actual - compute_softmax(logits, 0)).mean() < 0.015
