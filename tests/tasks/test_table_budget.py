"""Time budgets, on a fake clock: what is charged, what is reserved, and what is rejected."""

import re

import numpy as np
import pandas as pd
import pytest
from conftest import (
    both_engines,
    make_regression_frame,
    read_metadata,
    run_cli,
    run_spec,
    write_spec,
)

import evorun
from evorun.errors import InputError
from evorun.experiment.spec import Spec
from evorun.metrics import TargetData
from evorun.models.ensemble_graph import MemberPredictions
from evorun.runtime.budget import Budget
from evorun.runtime.search_context import SearchContext
from evorun.search.edge.edge_settings import EdgeSettings
from evorun.search.edge.graph_evaluation import EvaluatedMember, GraphEvaluator
from evorun.search.edge.graph_evolution import GraphEvolution
from evorun.search.edge.reservoir import LearnerConfig
from evorun.search.trees.kernel_marker import has_cached_kernels, mark_kernels_cached
from evorun.search.trees.tree_search import TreeSearch
from evorun.tasks import table_loader, table_task
from evorun.tasks.table_budget import RUN_RATES, TableShape, check_budget


class FakeClock:
    """Replaces the `time` module of `Budget`. It moves only when a test advances it."""

    def __init__(self, monkeypatch):
        self.monkeypatch = monkeypatch
        self.seconds = 0.0
        monkeypatch.setattr("evorun.runtime.budget.time", self)

    def monotonic(self):
        return self.seconds

    def charge_calls(self, owner, name, seconds):
        """Make each call of `owner.name` take `seconds`."""
        original = getattr(owner, name)

        def call_slowly(*args, **keywords):
            self.seconds += seconds
            return original(*args, **keywords)

        self.monkeypatch.setattr(owner, name, call_slowly)


@pytest.fixture
def clock(monkeypatch):
    return FakeClock(monkeypatch)


def create_spec(kind):
    return Spec.model_validate({"data": {"target": "y"}, "engine": {"kind": kind}})


def create_wide_frame():
    return pd.DataFrame(np.random.default_rng(0).integers(9, size=(12, 2000))).add_prefix("x")


def parse_minimum(message):
    return int(re.search(r"minimum is (\d+) s", message)[1])


def test_slow_baselines_and_insights_end_within_the_budget(clock, monkeypatch):
    spec = create_spec("tree")
    task = table_task.TableTask(spec, table_loader.read_table(spec.data, make_regression_frame(60)))
    task._schema_seconds = 0.0
    task.run(0, SearchContext(budget=Budget(0.001, elapsed=1)))  # compiles the kernels
    clock.charge_calls(table_task, "predict_baselines", 30)
    clock.charge_calls(table_task.InsightEstimator, "compute_all", 2)
    clock.charge_calls(TreeSearch, "_record_generation", 4)  # once per generation
    context = SearchContext(budget=Budget(100))
    repeat = task.run(0, context)
    assert 80 < context.budget.elapsed_seconds <= 100 and len(repeat.scores.history) > 3


def test_interrupted_trust_step_is_discarded_so_that_a_replay_matches(clock):
    rng = np.random.default_rng(0)
    y = rng.normal(size=200)
    members = [
        EvaluatedMember(LearnerConfig("any"), MemberPredictions(y + rng.normal(size=(1, 200))))
        for _ in range(4)
    ]

    def evolve(context, generation_count):
        evaluator = GraphEvaluator(members, TargetData(y), "rmse", EdgeSettings())
        evolution = GraphEvolution(evaluator, 0, context, None)
        return evolution.run(generation_count, {}, 0), len(evolution.history) - 1

    clock.charge_calls(GraphEvolution, "_tune_trust", 1)
    graph, generation_count = evolve(SearchContext(budget=Budget(2.5)), 30)
    assert clock.seconds == 4  # three graphs of the step, and the final simplification
    assert evolve(SearchContext(), generation_count)[0] == graph


@both_engines
@pytest.mark.parametrize(
    "shape",
    [TableShape(6000, 40, 10), TableShape(20_000, 10, 10), TableShape(6000, 40, 2, 600_000)],
)
def test_ordinary_table_is_accepted_at_any_budget(kind, shape):
    assert check_budget(0.1, shape, create_spec(kind), RUN_RATES, "budget.seconds") is None


@both_engines
@pytest.mark.parametrize(
    "shape",
    [
        TableShape(200, 10_000, 0),
        TableShape(5000, 10, 1000),
        TableShape(1_000_000, 50, 0),
        TableShape(20_000, 1, 2, 20_000_000),
    ],
)
def test_rejection_reports_minimum_budget(kind, shape):
    def check_seconds(seconds):
        check_budget(seconds, shape, create_spec(kind), RUN_RATES, "budget.seconds")

    with pytest.raises(InputError) as excinfo:
        check_seconds(3)
    assert excinfo.value.code == "budget_too_small"
    minimum = parse_minimum(str(excinfo.value))
    check_seconds(minimum)
    with pytest.raises(InputError):
        check_seconds(minimum - 0.5)


def test_shape_counts_distinct_text_only():
    cells = pd.DataFrame({
        "note": [f"{index:050}" for index in range(2000)],
        "level": "a long name of a level, repeated in every row",
        "x": 0.5,
    })  # fmt: skip
    assert TableShape.from_cells(cells, 0).character_count == pytest.approx(100_000, rel=0.01)


def test_wide_table_is_rejected_before_its_columns_are_typed(monkeypatch):
    monkeypatch.delattr(table_loader, "read_columns")
    spec = write_spec(create_wide_frame().assign(y=np.arange(12) / 7), budget={"seconds": 3})
    assert run_cli("run", spec, "--out", "run", status=2).code == "budget_too_small"


def test_many_classes_are_rejected_in_python():
    frame = make_regression_frame(4000).assign(y=[f"k{index % 1000}" for index in range(4000)])
    spec = {"data": {"target": "y"}, "engine": {"kind": "edge"}, "budget": {"seconds": 3}}
    with pytest.raises(InputError) as excinfo:
        evorun.run(spec, frame, "run")
    assert excinfo.value.code == "budget_too_small"
    with pytest.raises(InputError) as excinfo:
        evorun.NeuralTreeClassifier(time_budget=3).fit(frame.drop(columns="y"), frame.y)
    assert excinfo.value.code == "budget_too_small"


def test_kernel_marker_is_invalid_on_another_host(monkeypatch, tmp_path):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    assert not has_cached_kernels("auto")
    mark_kernels_cached("auto")
    assert has_cached_kernels("auto") and not has_cached_kernels("paper")
    monkeypatch.setattr("platform.node", lambda: "another host")
    assert not has_cached_kernels("auto")


def test_test_rows_do_not_widen_intervals_without_a_refit():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"day": np.arange(500), "a": rng.normal(size=500)})
    frame["y"] = frame.a + rng.normal(0, np.where(frame.day < 400, 0.1, 0.4))
    run_spec(frame, "tree", {"time": "day"}, refit=False)
    scored = pd.read_csv("run/predictions.csv")[["lower", "upper"]]
    np.testing.assert_allclose(evorun.load("run").predict_interval(frame[400:]), scored, atol=1e-5)
    assert not read_metadata()["undercoverage"]["is_widened"]
