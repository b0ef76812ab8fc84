"""The Chronos member, with a mock of its pipeline. `test_torch_models.py` runs the real one."""

import json
import sys
from contextlib import nullcontext
from pathlib import Path
from statistics import NormalDist
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from conftest import expect_error, run_cli, run_spec

import evorun
from evorun.learners.learner import OptionalDependency
from evorun.learners.pretrained import chronos
from evorun.learners.pretrained.weights import Weights
from evorun.models.forecast.forecast_model import ForecastMember
from evorun.search import pretrained_loading
from evorun.search.edge.edge_settings import EdgeSettings
from evorun.search.forecast import forecast_search, pretrained_pooling
from evorun.storage.codec import Decoder
from evorun.storage.forecast_migration import migrate_window_models

VALUES = np.random.default_rng(0).normal(size=210)
FRAME = pd.DataFrame({"y": VALUES[:200]})


@pytest.fixture
def pipeline(monkeypatch):
    """The mock knows `VALUES`, which no other member can learn, up to `bias` and `deviation`."""
    mock = SimpleNamespace(bias=0.0, deviation=0.1, inputs=[])

    def predict_quantiles(inputs, steps, levels, batch_size, cross_learning):
        assert not cross_learning
        mock.inputs += inputs
        offsets = mock.bias + mock.deviation * np.array([*map(NormalDist().inv_cdf, levels)])
        futures = [VALUES[len(item["target"]) :][:steps, None] + offsets for item in inputs]
        return [SimpleNamespace(numpy=lambda v=v: v[None]) for v in futures], None

    mock.predict_quantiles = predict_quantiles
    monkeypatch.setattr(OptionalDependency, "require", lambda *_: None)
    monkeypatch.setattr(chronos, "load_pipeline", lambda weights: mock)
    monkeypatch.setattr(chronos, "use_torch_threads", nullcontext)
    monkeypatch.setitem(pretrained_loading.LOADERS, "forecast", lambda weights: mock)
    Path("weights").mkdir()
    Path("weights/config.json").write_text(
        json.dumps({"chronos_pipeline_class": "Chronos2Pipeline"})
    )
    Path("weights/model.safetensors").touch()
    return mock


def fit_forecaster(frame=FRAME, pretrained="weights", options=None, **arguments):
    options = {"pool_size": 3, "generations": 1} | (options or {})
    return evorun.Forecaster(
        "y", steps=2, n_jobs=1, pretrained=pretrained, options=options, **arguments
    ).fit(frame)


def get_entry(forecaster):
    return forecaster.leaderboard_.set_index("model").loc["chronos"]


def test_missing_extra_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "chronos", None)
    with expect_error("missing_extra", "evorun[chronos]"):
        forecast_search.check_settings(EdgeSettings(pretrained="weights"))


@pytest.mark.parametrize("options", [{}, {"require": ["chronos"]}])
def test_accurate_member_is_trusted_and_saved(pipeline, options):
    fit_forecaster(options=options).save("model")
    assert run_cli("forecast", "model", status=2).code == "module_not_allowed"
    forecast = evorun.load("model", allow=["chronos"]).forecast()
    np.testing.assert_allclose(forecast.prediction, VALUES[200:202], atol=0.05)


def test_interval_follows_its_quantiles(pipeline):
    forecaster = fit_forecaster()
    assert forecaster.leaderboard_.trust.sum() == pytest.approx(1)
    forecaster.save("model")
    pipeline.deviation = 0.8
    forecast = evorun.load("model", allow=["chronos"]).forecast()
    np.testing.assert_allclose(forecast.upper - forecast.lower, 2 * 1.645 * 0.8, rtol=0.2)


def test_useless_member_leaves_the_model_unchanged(pipeline):
    pipeline.bias = 10.0
    forecaster = fit_forecaster()
    assert get_entry(forecaster).trust == 0
    forecaster.save("model")
    expected = fit_forecaster(pretrained=None).forecast()
    pd.testing.assert_frame_equal(evorun.load("model").forecast(), expected)


@pytest.mark.parametrize("origin_seconds", [10, 100])
def test_slow_member_gets_fewer_origins_or_is_left_out(pipeline, monkeypatch, origin_seconds):
    estimates = dict.fromkeys(pretrained_pooling.CONTEXT_LENGTHS, origin_seconds)
    monkeypatch.setattr(pretrained_pooling, "_estimate_origin_seconds", lambda *_: estimates)
    forecaster = fit_forecaster(time_budget=1000)
    entry = get_entry(forecaster)
    if origin_seconds == 100:
        assert entry.status == "dropped: too slow for the budget" and not pipeline.inputs
    else:
        assert entry.status == "kept" and "origins" in entry.limit
        assert len(pipeline.inputs) * origin_seconds <= 1000 * pretrained_pooling.BUDGET_FRACTION


def test_saved_spec_replays_the_limits(pipeline, monkeypatch):
    estimates = dict.fromkeys(pretrained_pooling.CONTEXT_LENGTHS, 10)
    monkeypatch.setattr(pretrained_pooling, "_estimate_origin_seconds", lambda *_: estimates)
    engine = {"kind": "edge", "pretrained": "weights", "pool_size": 3, "generations": 1}
    run_spec(FRAME, data={"steps": 2}, engine=engine, budget={"seconds": 1000})
    run_cli("run", "run/spec.yaml", "--out", "replay")
    assert Path("replay/predictions.csv").read_text() == Path("run/predictions.csv").read_text()


@pytest.mark.parametrize("options", [{}, {"require": ["chronos"]}])
def test_saved_spec_has_the_commit_without_a_budget(pipeline, monkeypatch, options):
    snapshot = Path("weights").rename("a" * 40)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, name, **__: snapshot / name)
    engine = {"kind": "edge", "pretrained": "maker/model", "pool_size": 1, "generations": 1}
    run_spec(FRAME[:40], data={"steps": 2}, engine=engine | options)
    assert f"maker/model@{snapshot}" in Path("run/spec.yaml").read_text()


def test_category_is_passed_as_one_array_of_strings(pipeline):
    rng = np.random.default_rng(1)
    frame = FRAME.assign(kind=rng.choice(["a", "b", "c"], 200), price=rng.random(200))
    fit_forecaster(frame, known_ahead=["kind"])
    item = max(pipeline.inputs, key=lambda item: len(item["target"]))
    (name,) = item["future_covariates"]
    kinds = item["past_covariates"].pop(name)
    assert kinds.dtype.kind == "U"
    assert list(pd.factorize(kinds)[0]) == list(pd.factorize(frame.kind[: len(kinds)])[0])
    (prices,) = item["past_covariates"].values()
    assert np.corrcoef(prices, frame.price[: len(prices)])[0, 1] == pytest.approx(1)


def test_format_2_member_is_migrated():
    member = {"model": "chronos", "correction": None, "autoregression": None}
    migrated = migrate_window_models(member | {"pretrained": {"source": "maker/model"}})
    decoded = Decoder({}, []).decode_value(migrated, ForecastMember)
    assert decoded.window_model == chronos.ChronosModel(Weights("forecast", "maker/model"))
