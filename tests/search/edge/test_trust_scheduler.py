"""The scheduler, with a stub fitter whose costs and errors are known."""

from dataclasses import replace

import numpy as np
import pytest

from evorun.learners.boosting import BoostingLearner
from evorun.losses import SquaredError
from evorun.metrics import TargetData
from evorun.models.ensemble_graph import MemberPredictions
from evorun.runtime.process_pool import CallResult
from evorun.runtime.search_context import SearchContext
from evorun.search.edge.cost_scheduler import UNBUDGETED_SECONDS
from evorun.search.edge.edge_settings import EdgeSettings
from evorun.search.edge.graph_evaluation import EvaluatedMember
from evorun.search.edge.portfolio import build_default_reservoir
from evorun.search.edge.reservoir import ModelSpace, Reservoir
from evorun.search.edge.trust_scheduler import TrustScheduler
from evorun.search.fit_queue import FitQueue
from evorun.search.learner_config import LearnerConfig
from evorun.search.scheduler import Scheduler

NOISE = {"good": 0.2, "poor": 3.0, "like_good": 0.2, "like_poor": 3.0}
SECONDS = {"good": 0.1, "poor": 0.1, "like_good": 8.0, "like_poor": 8.0}
RESERVOIR = Reservoir(
    [ModelSpace(model, {"size": range(30)}) for model in NOISE],
    [LearnerConfig(model, {"size": 10}) for model in NOISE],
    pilot_count=2,
    related={"like_good": ("good",), "like_poor": ("poor",)},
)


class StubFitter:
    """Both the fitter and the workers. The latest call finishes first."""

    row_count = 2000
    target_data = TargetData(np.random.default_rng(99).normal(size=row_count))

    def __init__(self, slot_count):
        self.slot_count, self.results, self.call_count = slot_count, [], 0

    def list_parts(self, config):
        return [0]

    def estimate_fit_cost(self, config):
        return SECONDS[config.model] * (config.rows or self.row_count) / self.row_count

    def estimate_prediction_cost(self, config):
        return 1.0

    def create_call(self, config, part):
        return (bytes,)

    def build_member(self, config, parts):
        noise = np.random.default_rng(config.settings["size"]).normal(size=(1, self.row_count))
        values = self.target_data.y + NOISE[config.model] * noise
        return EvaluatedMember(config, MemberPredictions(values))

    def submit(self, function, timeout):
        self.call_count += 1
        self.results.append(CallResult(self.call_count, b""))
        return self.call_count

    def collect_results(self, timeout):
        return [self.results.pop()]


def run_scheduler(slot_count=1, **keys):
    stub, context, settings = StubFitter(slot_count), SearchContext(), EdgeSettings(**keys)
    scheduler = TrustScheduler(stub, RESERVOIR, settings, context, seed=0, refit_growth=0)
    FitQueue(scheduler, stub, context).run()
    return scheduler.asked


def test_pilots_are_first_and_time_is_allocated_by_trust():
    models = [config.model for config in run_scheduler()]
    assert models[:2] == ["good", "poor"] and "like_good" in models and "like_poor" not in models
    assert models.count("good") > 2 * models.count("poor")
    assert sum(map(StubFitter(1).estimate_fit_cost, run_scheduler())) <= UNBUDGETED_SECONDS


def test_unbudgeted_choices_are_independent_of_worker_count():
    assert run_scheduler(1) == run_scheduler(3)
    assert len({config.key for config in run_scheduler(pool_size=20)}) == 20


def test_finer_mutation_lowers_learning_rate_and_adds_rounds():
    reservoir = build_default_reservoir(SquaredError(), feature_count=5)
    parent, rng = (
        LearnerConfig(BoostingLearner.name, BoostingLearner.default_settings),
        np.random.default_rng(0),
    )
    children = [reservoir.mutate_config(parent, rng).settings for _ in range(200)]
    finer = BoostingLearner.default_settings | {"learning_rate": 0.06, "n_estimators": 600}
    assert 30 < children.count(finer) < 70


class BoostingStub(StubFitter):
    """Boosting's cost is proportional to its rounds and rows, and it never converges."""

    def __init__(self, round_seconds):
        super().__init__(1)
        self.round_seconds = round_seconds

    def estimate_fit_cost(self, config):
        rounds = config.settings["n_estimators"] - max(config.continued_at, default=0)
        return self.round_seconds * rounds * (config.rows or self.row_count) / self.row_count

    def build_member(self, config, parts):
        cost = self.estimate_fit_cost(replace(config, continued_at=[]))
        values = self.target_data.y[None] * (1 - 0.1 / cost)
        return EvaluatedMember(config, MemberPredictions(values), is_truncated=True)


def schedule_boosting(round_seconds):
    name, space = BoostingLearner.name, BoostingLearner.search_space
    entry = ModelSpace(name, space, finer=BoostingLearner.refinement_steps)
    reservoir = Reservoir([entry], [LearnerConfig(name, BoostingLearner.default_settings)], 1)
    stub, context, settings = BoostingStub(round_seconds), SearchContext(), EdgeSettings()
    scheduler = TrustScheduler(stub, reservoir, settings, context, seed=0, refit_growth=0)
    FitQueue(scheduler, stub, context).run()
    return scheduler.asked


@pytest.mark.parametrize(
    ("round_seconds", "expected"),
    [(0.001, (0.1, 300, None)), (0.02, (0.2, 150, None)), (0.06, (0.2, 150, 843))],
)
def test_expensive_pilot_is_made_coarser_before_it_is_subsampled(round_seconds, expected):
    pilot = schedule_boosting(round_seconds)[0]
    assert (pilot.settings["learning_rate"], pilot.settings["n_estimators"], pilot.rows) == expected


def test_improving_fit_is_continued():
    pilot, *others = configs = schedule_boosting(0.001)
    assert others[0].parent == pilot and others[0].settings["n_estimators"] == 600
    assert all(config.parent in configs for config in others if config.continued_at)


@pytest.mark.parametrize("round_seconds", [0.002, 0.004, 0.008])
def test_continued_member_can_be_refined_and_mutated(round_seconds):
    reservoir, rng = build_default_reservoir(SquaredError()), np.random.default_rng(0)
    config = next(config for config in schedule_boosting(round_seconds) if config.continued_at)
    children = [reservoir.refine_config(config, step_count) for step_count in (-3, -1, 1)]
    children += [reservoir.mutate_config(config, rng) for _ in range(50)]
    assert not any(child.continued_at for child in children)
    longest = reservoir.continue_config(reservoir.refine_config(config, 9))
    assert longest is None


class ConvergedStub(StubFitter):
    """Every fit takes 2 seconds and gives the same predictions."""

    def estimate_fit_cost(self, config):
        return 2.0

    def build_member(self, config, parts):
        return EvaluatedMember(config, MemberPredictions(self.target_data.y[None] / 2))


def schedule_converged(**keys):
    stub, context = ConvergedStub(1), SearchContext()
    reservoir = Reservoir(RESERVOIR.entries[:1], RESERVOIR.initial_configs[:1], 1)
    scheduler = TrustScheduler(
        stub, reservoir, EdgeSettings(**keys), context, seed=0, refit_growth=0
    )
    scheduler.planned_count = 14
    FitQueue(scheduler, stub, context).run()
    return scheduler.asked


def test_unbudgeted_search_ends_when_it_stops_improving():
    assert 4 <= len(schedule_converged()) <= 9
    assert len(schedule_converged(pool_size=14)) == 14


@pytest.mark.parametrize(("row_count", "expected"), [(50_000, False), (500_000, True)])
def test_neural_tree_is_a_pilot_on_a_very_large_table(row_count, expected):
    stub, reservoir = StubFitter(1), build_default_reservoir(SquaredError(), feature_count=5)
    stub.row_count, stub.estimate_fit_cost = row_count, lambda config: 0.1
    scheduler = TrustScheduler(
        stub, reservoir, EdgeSettings(), SearchContext(), seed=0, refit_growth=0
    )
    while scheduler.ask(100, 1):  # without results, only the pilots are proposed
        pass
    assert any(config.model == "neural_tree" for config in scheduler.asked) == expected


def test_new_combination_of_families_gets_its_slowest_timing():
    good, poor = RESERVOIR.initial_configs[2:]
    scheduler = Scheduler(StubFitter(1), [good, poor])
    for seconds in (8, 80):
        index, config = scheduler.ask(100, 1)
        scheduler.tell(index, EvaluatedMember(config, None, seconds=seconds))
    stacked = good.with_edges([(poor, "output")])
    assert scheduler.estimate_slowdown(stacked) == pytest.approx(10, rel=0.01)


def test_measured_times_correct_the_estimates():
    good, poor = RESERVOIR.initial_configs[2:]
    scheduler = Scheduler(StubFitter(1), [good])
    index, _ = scheduler.ask(100, 1)
    scheduler.tell(index, EvaluatedMember(good, MemberPredictions(np.zeros((1, 1))), seconds=40))
    assert scheduler.estimate_part_seconds(good) == pytest.approx(40, rel=0.01)
    assert SECONDS["like_poor"] < scheduler.estimate_part_seconds(poor) < 40
