import numpy as np
import pandas as pd
import pytest
from conftest import predict_frame, read_scores, run_spec

from evorun import EDGERegressor, load
from evorun.losses import LogLoss
from evorun.metrics import TargetData
from evorun.tasks.match_fitting import fit_exact_matches


def fit_matches(codes, target_data, prior):
    """Fit rows whose only feature is their code, with `prior` as every out-of-fold output."""
    priors = np.tile(prior, (len(codes), 1))
    return fit_exact_matches(codes[:, None] * 1.0, codes, target_data, (codes, target_data, priors))


def test_blend_recovers_the_beta_binomial_posterior():
    rng = np.random.default_rng(0)
    codes = np.repeat(np.arange(2000), 3)
    y = rng.binomial(1, rng.beta(0.5, 0.5, 2000)[codes])
    matches = fit_matches(codes, TargetData(y, LogLoss(2)), [0.5, 0.5])
    output = matches.blend_output(np.arange(2000.0)[:, None], np.full((2000, 2), 0.5))
    np.testing.assert_allclose(output[:, 1], (np.bincount(codes, y) + 0.5) / 4, atol=0.02)
    np.testing.assert_allclose(output.sum(1), 1)


@pytest.mark.parametrize("seed", range(5))
def test_independent_targets_get_no_blend(seed):
    y = np.random.default_rng(seed).normal(size=900)
    assert fit_matches(np.repeat(np.arange(300), 3), TargetData(y), [0.0]) is None


def test_intervals_cover_new_copies():
    rng = np.random.default_rng(0)
    codes, means = np.repeat(np.arange(1000), 4), rng.normal(size=1000)
    matches = fit_matches(codes, TargetData(means[codes] + rng.normal(0, 0.3, 4000)), [0.0])
    x = np.arange(1000.0)[:, None]
    errors = matches.blend_output(x, np.zeros((1000, 1)))[:, 0] - rng.normal(means, 0.3)
    half_widths = matches.replace_half_widths(x, np.full((2, 1000), 9.0), 0.9)
    assert np.mean(np.abs(errors) <= half_widths[0]) == pytest.approx(0.9, abs=0.03)


@pytest.fixture(scope="module")
def copies():
    """Return rows with a target of pure noise, of which the first 100 occur three times."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(250, 4)).round(3), columns=["a", "b", "c", "y"])
    frame.loc[::7, "a"] = np.nan
    return pd.concat([frame, frame[:100], frame[:100]], ignore_index=True)


def test_saved_model_recalls_copies_but_the_score_does_not(copies):
    run_spec(copies, "edge")
    assert read_scores().loc["edge", "rmse"] > 0.7
    known, _ = predict_frame(copies[:250])
    np.testing.assert_allclose(known.prediction, copies.y[:250], atol=0.01)
    changed, _ = predict_frame(copies[:250].assign(b=copies.b + 0.001))
    assert np.mean((changed.prediction - copies.y[:250]) ** 2) > 0.3
    assert (known.upper - known.lower).max() < 0.1 < (changed.upper - changed.lower).min()
    record = load("run").predict(copies.iloc[7].to_dict())
    assert record[0] == pytest.approx(known.prediction[7])


def test_upper_quantile_gets_no_blend(copies):
    estimator = EDGERegressor(reservoir=["linear"], pool_size=1, metric="pinball", quantile=0.9)
    estimator.set_params(n_jobs=1, random_state=0).fit(copies.drop(columns="y"), copies.y)
    assert estimator.model_.predictor.exact_matches is None


def test_accidental_copies_of_discrete_rows_get_no_blend():
    rng = np.random.default_rng(0)
    x, y = rng.integers(8, size=(400, 3)), rng.normal(size=400)
    estimator = EDGERegressor(reservoir=["linear"], pool_size=1, n_jobs=1, random_state=0)
    estimator.fit(np.vstack([x, x[:200]]), np.append(y, y[:200]))
    assert estimator.model_.predictor.exact_matches is None
