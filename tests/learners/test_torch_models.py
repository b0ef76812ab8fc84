"""The real packages on tiny random checkpoints. Only this module imports PyTorch.

The imports are local: pytest resolves a module's `lazy import`s when it collects the module, even
if its tests are deselected, and `make test` does not install PyTorch.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import expect_error
from stored_runs import TORCH_RUNS, check_expected_outputs, check_report, check_resume
from tiny_checkpoints import write_chronos, write_tabicl
from tiny_encoder import write_encoder

import evorun
from evorun.learners.learner import TrainingSet
from evorun.learners.pretrained.tabicl import TabIclLearner, load_network
from evorun.learners.pretrained.text_encoder import load_encoder
from evorun.learners.pretrained.weights import REGRESSOR_FILE, pin_source
from evorun.losses import LogLoss, Pinball, SquaredError
from evorun.search.forecast import pretrained_pooling
from evorun.serving.flat_predictor import FlatPredictor
from evorun.storage.codec import Decoder, Encoder

# `transformers` imports an extension module that uses a deprecated C API.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]


def test_bert_matches_transformers():
    import torch
    import transformers

    directory = write_encoder(Path("encoder"))
    bert = load_encoder(pin_source("encoder", "text")).bert
    token_ids = np.random.default_rng(0).integers(400, size=(3, 7))
    reference = transformers.BertModel.from_pretrained(directory, add_pooling_layer=False)
    means = reference(torch.tensor(token_ids)).last_hidden_state.mean(1).detach().numpy()
    expected = means / np.linalg.norm(means, axis=1, keepdims=True)
    for model in (bert, bert.to_torch("cpu")):
        np.testing.assert_allclose(model.embed_tokens(token_ids), expected, atol=3e-4)


@pytest.mark.parametrize("loss", [LogLoss(3), LogLoss(5), SquaredError(), Pinball(quantile=0.8)])
def test_tabicl_matches_its_package(loss):
    import tabicl

    path = write_tabicl("tabicl", max_classes=4 * loss.is_classification)
    weights = pin_source("tabicl", "table", is_classification=loss.is_classification)
    x = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32).astype(float)
    y = np.arange(30) % loss.class_count if loss.is_classification else x[:30, 0]
    fitted = TabIclLearner(2, weights=weights).fit(TrainingSet(x[:30], y, loss, seed=1))
    encoder = Encoder()
    model = Decoder(encoder.arrays, []).decode_value(encoder.encode_value(fitted))
    arguments = {"n_estimators": 2, "model_path": path, "random_state": 1}
    if loss.is_classification:
        expected = tabicl.TabICLClassifier(**arguments).fit(x[:30], y).predict_proba(x[30:])
    else:
        statistic = "quantiles" if loss.target_quantile else "mean"
        estimator = tabicl.TabICLRegressor(**arguments).fit(x[:30], y)
        expected = estimator.predict(x[30:], statistic, [0.8]).reshape(-1, 1)
    np.testing.assert_allclose(model.predict(x[30:]), expected, atol=1e-4)
    x[30, 1] = np.nan  # alone, this row's column would be entirely missing
    served = FlatPredictor(model, 3, is_float32=False).predict(x[30:31])
    np.testing.assert_allclose(served, model.predict(x[30:])[:1], atol=1e-4)


def test_tabicl_checkpoint_cannot_hold_objects():
    import torch

    Path("tabicl").mkdir()
    torch.save({"config": replace, "state_dict": {}}, Path("tabicl", REGRESSOR_FILE))
    with expect_error("pretrained_unavailable"):
        load_network(pin_source("tabicl", "table"))


@pytest.mark.parametrize("version", [2, 3])
def test_chronos_forecasts_with_covariates_and_is_reloaded(version, monkeypatch):
    write_chronos("weights", version)
    monkeypatch.setattr(pretrained_pooling, "fit_weight", lambda *_: 0.5)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"y": rng.normal(size=42), "kind": rng.choice(["a", "b", "c"], 42)})
    frame = frame.assign(price=rng.random(42), day=pd.date_range("2020", periods=42))
    arguments = {"steps": 2, "known_ahead": ["kind"], "options": {"pool_size": 2, "generations": 1}}
    forecaster = evorun.Forecaster("y", "day", pretrained="weights", n_jobs=1, **arguments)
    future = frame[40:][["day", "kind"]]
    forecast = forecaster.fit(frame[:40]).forecast(future=future)
    assert forecaster.leaderboard_.set_index("model").trust["chronos"] == 0.5
    assert (forecast.lower < forecast.prediction).all()
    forecaster.save("model")
    model = evorun.load("model", allow=["chronos"])
    pd.testing.assert_frame_equal(model.forecast(future=future), forecast)


@pytest.mark.parametrize("run", TORCH_RUNS, ids=lambda run: run.name)
def test_stored_run_with_pretrained_member_opens(run):
    check_expected_outputs(run)
    check_report(run)
    check_resume(run)
