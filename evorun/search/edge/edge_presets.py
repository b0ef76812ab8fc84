"""Everything that the presets `auto` and `paper` decide for EDGE."""

from dataclasses import dataclass, field, replace
from typing import Any

from evorun.search.edge.graph_variation import PAPER_MUTATIONS
from evorun.search.edge.reservoir import ModelSpace, Reservoir
from evorun.search.task_policy import PAPER_POLICY, TaskPolicy

PAPER_RESERVOIR = Reservoir([
    ModelSpace("decision_tree", {"max_depth": [5, 10, 20, None], "min_samples_leaf": [1, 5]}),
    ModelSpace("random_forest", {"n_estimators": [20, 50, 100], "max_depth": [10, 20, None]}),
    ModelSpace(
        "gradient_boosting",
        {"n_estimators": [100, 200], "max_depth": [4, 8, None], "random_splits": [False, True]},
        {"learning_rate": 0.2, "l2_regularization": 0.1, "max_features": 0.2, "max_bins": 63},
    ),
])  # fmt: skip


@dataclass(frozen=True)
class EdgePreset:
    """The field defaults are preset `auto`."""

    task_policy: TaskPolicy
    default_settings: dict[str, Any] = field(default_factory=dict)
    reservoir: Reservoir | None = None  # None: built for the data, from the portfolio
    schedules_fits: bool = True  # by trust; else the pool is drawn uniformly
    calibrates: bool = True  # members, the decision threshold, and the output's smoothing and floor
    uses_likelihood: bool = True  # in the fitness; else only the metric
    allows_log_pooling: bool = True
    new_edge_trust: float = 0.1  # small, so that a child is close to its parent
    seeds_and_prunes: bool = True  # start from flat pools, and prune the final graph


EDGE_PRESETS = {
    "auto": EdgePreset(TaskPolicy(packs_text=True, uses_repeats=True)),
    "paper": EdgePreset(
        replace(PAPER_POLICY, test_fraction=0.1, class_metric="accuracy"),
        default_settings={
            "population": 20,
            "generations": 30,
            "fresh": 2,
            "elite": 2,
            "pool_size": 12,
            "folds": 1,
            "trust_ratio": 0,
            "crossover_rate": 1.0,
            "mutations": [mutation.__name__ for mutation in PAPER_MUTATIONS],
            "node_penalty": 0,
        },
        reservoir=PAPER_RESERVOIR,
        schedules_fits=False,
        calibrates=False,
        uses_likelihood=False,
        allows_log_pooling=False,
        new_edge_trust=1.0,
        seeds_and_prunes=False,
    ),
}
