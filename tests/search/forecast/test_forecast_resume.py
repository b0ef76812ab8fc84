"""A forecast search that is stopped, by the user or by its deadline, and resumed."""

import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import run_cli, write_spec

import evorun
from evorun.data.time.panel import Panel
from evorun.errors import Interrupted
from evorun.experiment.plan import Plan
from evorun.experiment.runner import RunOptions
from evorun.experiment.spec_document import SpecDocument
from evorun.learners.forest import DecisionTreeLearner
from evorun.runtime.budget import Budget
from evorun.runtime.process_pool import TIMEOUT_ERROR
from evorun.runtime.search_context import SearchContext
from evorun.search.edge.edge_settings import EdgeSettings
from evorun.search.forecast.forecast_search import fit_forecaster
from evorun.search.forecast.origin_sample import ForecastProblem

VALUES = 50 + np.random.default_rng(0).normal(size=(8, 90)).cumsum(1)
PROBLEM = ForecastProblem(Panel.from_series(list(VALUES)), 2)
MODELS = [{"model": name} for name in ("theta", "linear", "decision_tree", "autoregression")]
EDGE = {"kind": "edge", "reservoir": MODELS, "generations": 3, "population": 6}


def run_until(spec, key=None, value=None):
    """Run or resume `spec` until a progress record has `value` at `key`. Return the records."""
    records = []

    def is_stopped():
        return key is not None and any(record.get(key) == value for record in records)

    options = RunOptions(resume=True, report_progress=records.append, is_stopped=is_stopped)
    Plan(SpecDocument.from_file(Path(spec))).run(Path("run"), options, None)
    return records


@pytest.mark.slow
@pytest.mark.parametrize("engine", [EDGE, {"kind": "tree", "generations": 3, "population": 20}])
def test_resumed_run_equals_uninterrupted_run(engine, monkeypatch):
    frame = pd.DataFrame({"t": np.tile(np.arange(90), 4), "id": np.repeat(list("abcd"), 90)})
    data = {"time": "t", "series": "id", "steps": 2}
    spec = write_spec(frame.assign(y=VALUES[:4].ravel()), data=data, engine=engine)
    run_cli("run", spec, "--out", "expected", "--jobs", 1)
    monkeypatch.setenv("EVORUN_CACHE", "empty_cache")
    for stop in [("fitted", 1), ("generation", 1)] if engine is EDGE else [("generation", 1)]:
        with pytest.raises(Interrupted):
            run_until(spec, *stop)
        assert evorun.load("run").forecast().prediction.notna().all()
    generations = [record["generation"] for record in run_until(spec) if "generation" in record]
    assert generations[0] == 2
    for name in ("predictions.csv", "metrics.csv", "history.csv"):
        assert Path("run", name).read_text() == Path("expected", name).read_text()
    assert evorun.load("run").forecast().equals(evorun.load("expected").forecast())


@pytest.mark.parametrize("cause", ["stop_request", "deadline"])
def test_running_fit_is_cancelled(cause, monkeypatch):
    started, ended, budget = threading.Event(), threading.Event(), Budget(1e5)

    def fit_forever(self, train):
        try:
            started.set()
            if cause == "deadline":
                budget.exclude_seconds(-1e6)
            while True:
                started.wait()
        finally:
            ended.set()

    monkeypatch.setattr(DecisionTreeLearner, "fit", fit_forever)
    context = SearchContext(
        budget=budget, is_stopped=lambda: cause == "stop_request" and started.is_set()
    )
    result = fit_forecaster(PROBLEM, EdgeSettings(reservoir=MODELS[:3]), 0, context)
    assert ended.wait(30)
    assert result.failures == [{"model": "decision_tree", "settings": {}, "error": TIMEOUT_ERROR}]
    assert {member.model for member in result.model.members} <= {"theta", "linear"}


def test_budgeted_resume_keeps_the_sample_and_members():
    states, settings = [], EdgeSettings(**EDGE)
    first = fit_forecaster(PROBLEM, settings, 0, SearchContext(save_state=states.append))
    state = states[-2]  # one generation before the end
    resumed = fit_forecaster(PROBLEM, settings, 0, SearchContext(budget=Budget(0), state=state))
    assert resumed.work.members == first.work.members
    assert resumed.history == first.history[:-1] and not resumed.failures


def test_checkpoint_cannot_add_a_model():
    context = SearchContext(state={"members": [{"model": "sklearn.svm.SVR"}], "graphs": [[]]})
    with pytest.raises(ValueError, match="checkpoint"):
        fit_forecaster(PROBLEM, EdgeSettings(**EDGE), 0, context)
