"""The effects' fit and the refit keep the budget, and a replay repeats what they did."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from evorun.data.time.panel import Covariate, Panel
from evorun.runtime.budget import Budget
from evorun.runtime.search_context import SearchContext
from evorun.search.edge.edge_settings import EdgeSettings, ReplayLog
from evorun.search.forecast import effect_fitting, origin_sample
from evorun.search.forecast.forecast_search import fit_forecaster, refit_forecaster
from evorun.search.forecast.origin_sample import ForecastProblem
from evorun.search.trees.tree_settings import TreeSettings

SETTINGS = EdgeSettings(pool_size=4, generations=1)


def replay_search(problem, work):
    work = ReplayLog.model_validate_json(work.model_dump_json())
    settings = SETTINGS.model_copy(update={"work": [work]})
    return fit_forecaster(problem, settings, 0, SearchContext())


def forecast_points(result, panel):
    return result.model.forecast(panel, panel.ends, 3).point


@pytest.fixture
def problem(monkeypatch):
    """Return 14 series with an offer, of which 10 are in the effects' sample."""
    monkeypatch.setattr(effect_fitting, "SAMPLE_SERIES_RANGE", (10, 10))
    rng = np.random.default_rng(0)
    offers = 1.0 * (rng.random((14, 50)) < 0.3)
    sales = 50 * np.exp(offers * rng.normal(0.5, 0.2, (14, 1)) + rng.normal(0, 0.03, offers.shape))
    covariates = [Covariate("offer", known_ahead=True)]
    panel = Panel.from_series(list(sales), columns=offers.reshape(-1, 1), covariates=covariates)
    return ForecastProblem(panel, 3)


def count_shared_series(result):
    effects = result.model.layout.effects
    return np.isclose(effects.coefficients, effects.shared).all(1).sum()


def test_tree_effects_past_the_deadline_are_shared_and_replayed(problem):
    keys = {"generations": 1, "population": 20}
    late = fit_forecaster(problem, TreeSettings(**keys), 0, SearchContext(budget=Budget(0)))
    assert late.work.effect_stages == 0 and count_shared_series(late) == 4
    settings = TreeSettings(**keys, work=[late.work.model_dump()])
    replayed = fit_forecaster(problem, settings, 0, SearchContext())
    assert replayed.work == late.work
    assert_array_equal(*(forecast_points(result, problem.panel) for result in (replayed, late)))


def test_effects_past_the_deadline_are_shared_and_replayed(problem, monkeypatch):
    panel = problem.panel
    complete = fit_forecaster(problem, SETTINGS, 0, SearchContext())
    assert complete.work.effect_stages is None and count_shared_series(complete) == 0
    notices = []
    context = SearchContext(budget=Budget(0), notify_user=notices.append)
    late = fit_forecaster(problem, SETTINGS, 0, context)
    assert any("effects" in notice for notice in notices)
    assert late.work.effect_stages == 0 and count_shared_series(late) == 4
    assert_allclose(late.model.layout.effects.shared[0], 0.5, atol=0.15)
    replayed = replay_search(problem, late.work)
    assert_array_equal(forecast_points(replayed, panel), forecast_points(late, panel))

    budget, choose_terms = Budget(1e5), effect_fitting.choose_terms

    def choose_terms_slowly(*args):
        budget.exclude_seconds(-3e4)
        return choose_terms(*args)

    monkeypatch.setattr(effect_fitting, "choose_terms", choose_terms_slowly)
    slow = replace(complete, fit_seconds=1e5)
    assert refit_forecaster(slow, panel, SearchContext(budget=budget)).model is complete.model


def test_refit_shrinks_its_sample_to_the_remaining_time_and_is_replayed(monkeypatch):
    panel = Panel.from_series(list(50 + np.random.default_rng(0).normal(size=(20, 70)).cumsum(1)))
    problem = ForecastProblem(panel.truncate_after(60), 3)
    result = fit_forecaster(problem, SETTINGS, 0, SearchContext())
    budget, build_rows = Budget(1e5), origin_sample._build_rows

    def build_rows_slowly(*args):
        budget.exclude_seconds(-5e4)
        return build_rows(*args)

    with monkeypatch.context() as patch:
        patch.setattr(origin_sample, "_build_rows", build_rows_slowly)
        slow = replace(result, fit_seconds=1e5)
        refitted = refit_forecaster(slow, panel, SearchContext(budget=budget))
    assert refitted.model is not result.model
    assert {member.rows for member in refitted.work.refit.members} == {origin_sample.MAX_BATCH_SIZE}
    replayed = refit_forecaster(replay_search(problem, refitted.work), panel, SearchContext())
    assert_array_equal(forecast_points(replayed, panel), forecast_points(refitted, panel))
