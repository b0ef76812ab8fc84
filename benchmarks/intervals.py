"""Compare per-row intervals with intervals of constant width, around the same model.

    python benchmarks/intervals.py [edge|tree] [SET ...]

Each data set is cut to 10,000 rows, and scored by two-fold cross-validation without a budget.
"""

import sys
import warnings
from unittest.mock import patch

import numpy as np
from suites import load_table

import evorun
from evorun.metrics import compute_interval_scores
from evorun.tasks import table_training

TUNING = (
    "diamonds saratoga cps_wages nmes_visits deliveries treasury qsar_aquatic_toxicity auto_mpg "
    "wankara ozone doctor_visits"
).split()
CONFIRMATION = ("ames sacramento gss_wages loans winequality_white plastic baseball cpus").split()
LEVEL = 0.9
MAX_ROWS = 10_000
MEMBERS = [
    "linear",
    {"model": "extra_trees", "settings": {"n_estimators": 30, "min_samples_leaf": 3}},
    {"model": "gradient_boosting", "settings": {"max_leaf_nodes": 12, "early_stopping": True}},
]
FIXED = {"n_jobs": 1, "random_state": 0}
ESTIMATORS = {
    "edge": evorun.EDGERegressor(reservoir=MEMBERS, pool_size=3, generations=2, **FIXED),
    "tree": evorun.NeuralTreeRegressor(generations=10, **FIXED),
}


def predict_both_intervals(estimator, train, test):
    """The test rows' predictions, their own intervals, and those of one width."""
    with patch.object(
        table_training, "learn_intervals", wraps=table_training.learn_intervals
    ) as learning:
        estimator.fit(train.drop(columns="target"), train.target)
    margin = table_training.learn_intervals(
        *learning.call_args.args[:3], is_adaptive=False
    ).get_margin(LEVEL)
    rows = test.drop(columns="target")
    point = estimator.predict(rows)
    ends = estimator.predict_interval(rows, LEVEL)
    return np.column_stack([test.target, point, ends, point - margin, point + margin])


def measure_table(estimator, name):
    frame = load_table(name).sample(frac=1, random_state=0)[:MAX_ROWS]
    halves = frame[::2], frame[1::2]
    fold_results = [predict_both_intervals(estimator, *pair) for pair in (halves, halves[::-1])]
    y, point, *ends = np.concatenate(fold_results).T
    fifths = np.array_split(np.argsort(point), 5)
    result, scores = {"rows": len(y)}, []
    for kind, (lower, upper) in {"by row": ends[:2], "one width": ends[2:]}.items():
        coverage = [100 * np.mean(((lower <= y) & (y <= upper))[rows]) for rows in fifths]
        result[f"coverage, {kind}"] = f"{min(coverage):.0f}-{max(coverage):.0f}%"
        scores.append(compute_interval_scores(lower, upper, y, LEVEL).mean())
    return result | {"score ratio": round(float(scores[0] / scores[1]), 2)}


if __name__ == "__main__":
    warnings.simplefilter("ignore", evorun.errors.DataNotice)
    kind, *names = sys.argv[1:] or ["edge"]
    for name in names or TUNING + CONFIRMATION:
        print(name, measure_table(ESTIMATORS[kind], name), flush=True)
