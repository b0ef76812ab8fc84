from types import SimpleNamespace

import pytest

from evorun.runtime.budget import Budget
from evorun.runtime.search_context import SearchContext
from evorun.search.edge.edge_settings import EdgeSettings
from evorun.search.edge.reservoir import ModelSpace, Reservoir
from evorun.search.edge.trust_scheduler import TrustScheduler
from evorun.search.learner_config import LearnerConfig

ROW_MICROSECONDS = {"linear": 0.1, "knn": 3.0, "gradient_boosting": 3.0, "mlp": 3.0}


@pytest.mark.parametrize(
    ("max_cost", "expected"), [(None, ["linear", "gradient_boosting"]), (2, ["linear"])]
)
def test_only_first_bagged_model_may_exceed_the_prediction_fraction(max_cost, expected):
    """4% of one second allows 1 microsecond for each of the 40,000 rows."""
    fitter = SimpleNamespace(
        row_count=2000,
        list_parts=lambda config: [0],
        estimate_fit_cost=lambda config: 0.001,
        estimate_prediction_cost=lambda config: ROW_MICROSECONDS[config.model],
    )
    configs = [LearnerConfig(model) for model in ROW_MICROSECONDS]
    reservoir = Reservoir([ModelSpace(model, {}) for model in ROW_MICROSECONDS], configs, 4)
    context = SearchContext(budget=Budget(1), prediction_row_count=40_000)
    settings = EdgeSettings(max_cost=max_cost)
    scheduler = TrustScheduler(fitter, reservoir, settings, context, seed=0, refit_growth=0)
    while scheduler.ask(1.0, 1):
        pass
    assert [config.model for config in scheduler.asked] == expected
