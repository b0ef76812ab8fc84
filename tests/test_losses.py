"""The contract of every loss."""

import lightgbm
import numpy as np
import pytest
from sklearn import metrics as sk

from evorun.errors import InputError
from evorun.losses import Pinball
from evorun.metrics import METRICS, TargetData, create_loss

LOSS_CLASSES = dict.fromkeys(metric.loss_class for metric in METRICS.values())
LOSSES = [cls(3 if cls.is_classification else 0) for cls in LOSS_CLASSES] + [Pinball(quantile=0.8)]
parametrize_loss = pytest.mark.parametrize("loss", LOSSES, ids=lambda loss: type(loss).__name__)


def generate_case(loss, row_count=30):
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=row_count) if loss.is_classification else rng.gamma(2, size=row_count)
    return y, rng.normal(size=(row_count, loss.output_count))


def compute_finite_differences(function, point):
    steps = 1e-6 * np.eye(point.size).reshape(-1, *point.shape)
    return (
        np.reshape([function(point + step) - function(point - step) for step in steps], point.shape)
        / 2e-6
    )


@parametrize_loss
def test_gradient_matches_finite_differences(loss):
    y, scores = generate_case(loss)
    targets = loss.encode_targets(y)
    expected = compute_finite_differences(
        lambda point: loss.compute_loss(point, targets).sum(), scores
    )
    np.testing.assert_allclose(loss.compute_gradient(scores, targets), expected, atol=1e-6)


@parametrize_loss
def test_short_newton_step_lowers_loss_per_row(loss):
    y, scores = generate_case(loss)
    targets = loss.encode_targets(y)
    step = loss.compute_gradient(scores, targets) / loss.compute_hessian(scores, targets)
    assert (
        loss.compute_loss(scores - 0.01 * step, targets) < loss.compute_loss(scores, targets)
    ).all()


@parametrize_loss
def test_likelihood_gradient_matches_finite_differences(loss):
    y, scores = generate_case(loss)
    predictions, weights = (
        loss.apply_inverse_link(scores).T.copy(),
        np.full(len(y), 1 / len(y)),
    )
    low, high = loss.valid_range
    assert ((low <= predictions) & (predictions <= high)).all()
    expected = compute_finite_differences(
        lambda point: loss.compute_negative_log_likelihood(point, y, weights)[0], predictions
    )
    np.testing.assert_allclose(
        loss.compute_negative_log_likelihood(predictions, y, weights)[1], expected, 1e-4, 1e-6
    )


@pytest.mark.parametrize("loss", [loss for loss in LOSSES if not loss.is_relative], ids=str)
def test_lightgbm_fits_the_same_constant(loss):
    y, _ = generate_case(loss, 2000)
    data = lightgbm.Dataset(np.zeros((len(y), 1)), y)
    booster = lightgbm.train(
        loss.get_lightgbm_parameters() | {"verbosity": -1, "num_threads": 1}, data, 1
    )
    scores, targets = np.zeros((len(y), loss.output_count)), loss.encode_targets(y)
    for _ in range(100):
        scores -= (
            0.5
            * loss.compute_gradient(scores, targets).sum(0)
            / loss.compute_hessian(scores, targets).sum(0)
        )
    reference = booster.predict(np.zeros((1, 1))).ravel()
    np.testing.assert_allclose(loss.apply_inverse_link(scores)[0], reference, 0.03)


@pytest.mark.parametrize(
    ("metric", "reference", "options"),
    [
        ("rmsle", sk.root_mean_squared_log_error, {}),
        ("mape", sk.mean_absolute_percentage_error, {}),
        ("poisson", sk.mean_poisson_deviance, {}),
        ("tweedie", sk.mean_tweedie_deviance, {"power": 1.5}),
        ("gamma", sk.mean_gamma_deviance, {}),
        ("pinball", sk.mean_pinball_loss, {"alpha": 0.8}),
    ],
)
def test_loss_metric_agrees_with_scikit_learn(metric, reference, options):
    y, output, weight = np.random.default_rng(0).gamma(2, size=(3, 50))
    y[:5] = 0.1 if metric in ("mape", "gamma") else 0
    loss = create_loss(metric, y, quantile=options.get("alpha"))
    actual = TargetData(y, loss, weight).compute_score(metric, output[:, None])
    assert actual == pytest.approx(reference(y, output, sample_weight=weight, **options))


@pytest.mark.parametrize(
    ("metric", "minimum", "code"),
    [
        ("poisson", -1, "target_out_of_range"),
        ("tweedie", -1, "target_out_of_range"),
        ("rmsle", -0.5, "target_out_of_range"),
        ("gamma", 0, "target_out_of_range"),
        ("mape", 0, "target_out_of_range"),
        ("pinball", 0, "quantile_mismatch"),
    ],
)
def test_invalid_target_or_quantile_is_rejected(metric, minimum, code):
    with pytest.raises(InputError) as excinfo:
        create_loss(metric, np.array([minimum, 1, np.nan]))
    assert excinfo.value.code == code
